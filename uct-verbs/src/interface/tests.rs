//! A confused peer, and a failing device: what only an interface's insides can bring about.

use std::time::{Duration, Instant};

use uct_core::{
    DeviceKey, Flush, FlushScope, Header, Post, Transport, View,
    conformance::{Event, Recorder},
};

use super::*;
use crate::{Config, port, station::Mail, wire::Frame};

const CONN: ConnId = ConnId(0);

/// Two interfaces of one domain, and what each has reported.
struct Pair {
    origin: Interface,
    target: Interface,
    logs: [Recorder; 2],
}

impl Pair {
    fn connected() -> Self {
        let config = match std::env::var("TEST_RC_PORTS") {
            Ok(ports) => Config::default().devices(ports.split(',')),
            Err(_) => Config::default(),
        };
        let port = port::open_all(&config).into_iter().flatten().flatten().next();
        let adapter =
            Arc::new(Adapter::new(port.expect("this test needs an RDMA device")).unwrap());
        let agent = Arc::new(Agent::start(&adapter).unwrap());
        let open =
            || Interface::new(&adapter, agent.clone(), Arc::default(), Alarm::new()).unwrap();
        let mut pair = Self { origin: open(), target: open(), logs: Default::default() };
        pair.origin.dial(CONN, &pair.target.address()).unwrap();
        pair.until(|pair| pair.logs[0].take().contains(&Event::Connected(CONN)).then_some(()));
        pair
    }

    fn until<R>(&mut self, mut poll: impl FnMut(&mut Self) -> Option<R>) -> R {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            self.origin.progress(&mut self.logs[0]);
            self.target.progress(&mut self.logs[1]);
            if let Some(found) = poll(self) {
                return found;
            }
            assert!(Instant::now() < deadline, "gave up waiting");
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn failure(&mut self) -> Error {
        self.until(|pair| match pair.logs[0].events().last() {
            Some(Event::Failed(CONN, error)) => Some(error.clone()),
            _ => None,
        })
    }

    /// Waits until both ends are destroyed, and checks that they gave everything back.
    fn assert_nothing_is_left(mut self) {
        let _ = self.origin.disconnect(CONN);
        self.until(|pair| (pair.origin.links.len() + pair.target.links.len() == 0).then_some(()));
        for side in [&self.origin, &self.target] {
            assert_eq!((side.supplies.entries, side.speakers, side.lossy), (SEND_ENTRIES, 0, 0));
            assert!(side.numbers.is_empty() && side.dirty.is_empty() && side.sweeps.is_empty());
            assert!(!side.station.has_wires());
        }
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_peer_that_grants_credits_it_never_owed_fails_its_connection() {
    let mut pair = Pair::connected();
    pair.target.links[0].owed = 1;
    pair.target.signal(0, Frame::Grant);
    let error = pair.failure();
    assert_eq!(error.kind(), ErrorKind::Protocol);
    assert!(error.to_string().contains("credits for messages that were never sent"), "{error}");
    pair.assert_nothing_is_left();
}

#[test]
#[ignore = "needs an RDMA device"]
fn nothing_is_delivered_after_a_damaged_frame() {
    let mut pair = Pair::connected();
    let send = |pair: &mut Pair| {
        assert_eq!(pair.origin.send(CONN, Header::default(), View::EMPTY), Ok(Post::Accepted));
    };
    send(&mut pair);
    // This claims to be a message, and has no header.
    pair.origin.signal(0, Frame::Message(Header::default(), View::EMPTY));
    send(&mut pair);
    assert_eq!(pair.failure().kind(), ErrorKind::PeerLost);
    let heard = pair.until(|pair| (pair.logs[1].events().len() >= 3).then(|| pair.logs[1].take()));
    assert!(matches!(heard[..], [Event::Accepted(_), Event::Message(..), Event::Lost(_)]));
    pair.assert_nothing_is_left();
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_failed_adapter_fails_every_connection_and_flush_and_refuses_new_ones() {
    let mut pair = Pair::connected();
    let broken = Error::new(ErrorKind::Io, "the adapter failed");
    // Neither reaches the device, as if it had stopped: they are dropped from the chain.
    pair.origin.batching = true;
    pair.origin.chained = Some(0);
    let nowhere = DeviceKey { address: 0, handle: 0 };
    assert_eq!(pair.origin.put_buffered(CONN, [0; 999][..].into(), nowhere), Ok(Post::Accepted));
    pair.origin.seal(0);
    pair.origin.chain = Chain::new();
    assert_eq!(pair.origin.flush_iface(FlushScope::Remote, Some(Token(1))), Ok(Flush::InFlight));

    pair.origin.station.post(Mail::Broken(broken.clone()));
    let heard = pair.until(|pair| (pair.logs[0].events().len() >= 2).then(|| pair.logs[0].take()));
    assert_eq!(heard, [Event::Failed(CONN, broken.clone()), Event::IfaceFlushed(Token(1))]);
    assert_eq!(pair.origin.flush_iface(FlushScope::Remote, None), Ok(Flush::InFlight));
    assert_eq!(pair.origin.connect(ConnId(1), &pair.target.address()), Err(broken));
    pair.assert_nothing_is_left();
}
