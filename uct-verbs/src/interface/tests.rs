//! A confused peer, and a failing device: what only an interface's insides can bring about.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use uct_core::{
    DeviceKey, Flush, FlushScope, Header, InboundId, Post, Transport, View,
    conformance::{Event, Recorder},
};

use super::*;
use crate::{
    Config, domain::RcDomain, ibv::Pinned, queues::Notice, sizing::SEND_ENTRIES, sys, wire::Frame,
};

const CONN: ConnId = ConnId(0);

/// Two interfaces of one domain, and what each has reported.
struct Pair {
    origin: Interface,
    target: Interface,
    logs: [Recorder; 2],
}

impl Pair {
    fn connected() -> Self {
        Self::on(Adapter::for_tests(Config::default()))
    }

    fn on(adapter: Arc<Adapter>) -> Self {
        let domain = RcDomain::new(adapter, usize::MAX).unwrap();
        let open = || domain.interface(Alarm::new()).unwrap();
        let mut pair = Self { origin: open(), target: open(), logs: Default::default() };
        pair.origin.dial(CONN, &pair.target.address(), false).unwrap();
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

    /// Memory that the origin can read and write.
    fn memory(&self, len: usize) -> (Pinned, DeviceKey) {
        let access = sys::IBV_ACCESS_LOCAL_WRITE
            | sys::IBV_ACCESS_REMOTE_WRITE
            | sys::IBV_ACCESS_REMOTE_READ;
        let memory = Pinned::new(&self.target.queues.adapter.port.device, len, access).unwrap();
        let remote = memory.remote();
        (memory, DeviceKey { address: remote.address, handle: remote.key.into() })
    }

    /// Waits until both ends are destroyed, and checks that they gave everything back.
    fn assert_nothing_is_left(mut self) {
        let _ = self.origin.disconnect(CONN);
        self.until(|pair| (pair.origin.links.len() + pair.target.links.len() == 0).then_some(()));
        for side in [&self.origin, &self.target] {
            assert_eq!((side.resources.entries, side.senders, side.lossy), (SEND_ENTRIES, 0, 0));
            assert!(
                side.numbers.is_empty()
                    && side.dirty.is_empty()
                    && side.interface_flushes.is_empty()
            );
            assert!(!side.queues.has_pairs() && side.pending.is_empty());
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
    pair.origin.signal(0, Frame::Message(Direction::Outgoing, Header::default(), View::EMPTY));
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
    pair.origin.flush_read(0);
    pair.origin.chain = Chain::new();
    assert_eq!(pair.origin.flush_iface(FlushScope::Remote, Some(Token(1))), Ok(Flush::InFlight));

    pair.origin.queues.post(Notice::Broken(broken.clone()));
    let heard = pair.until(|pair| (pair.logs[0].events().len() >= 2).then(|| pair.logs[0].take()));
    assert_eq!(heard, [Event::Failed(CONN, broken.clone()), Event::IfaceFlushed(Token(1))]);
    assert_eq!(pair.origin.flush_iface(FlushScope::Remote, None), Ok(Flush::InFlight));
    assert_eq!(pair.origin.connect(ConnId(1), &pair.target.address()), Err(broken));
    pair.assert_nothing_is_left();
}

/// No read follows a fenced request that is in flight, so Soft-RoCE can run this with its own fence.
#[test]
#[ignore = "needs an RDMA device"]
fn only_a_device_with_a_fence_is_left_to_keep_a_put_behind_a_get() {
    for (has_fence, read_at_fence) in [(true, false), (true, true), (false, false), (false, true)] {
        let mut adapter = Adapter::for_tests(Config::default().read_at_fence(read_at_fence));
        Arc::get_mut(&mut adapter).unwrap().has_fence = has_fence;
        let mut pair = Pair::on(adapter);
        let (memory, key) = pair.memory(8);
        let put = |pair: &mut Pair, byte| {
            assert_eq!(pair.origin.put_short(CONN, [byte][..].into(), key), Ok(Post::Accepted));
        };
        let settle = |pair: &mut Pair| {
            assert_eq!(pair.origin.send(CONN, Header::default(), View::EMPTY), Ok(Post::Accepted));
            pair.until(|pair| pair.origin.has_left(Route::Outgoing(CONN)).then_some(()));
        };

        put(&mut pair, 1);
        assert_eq!(pair.origin.fence(CONN), has_fence || !read_at_fence);
        put(&mut pair, 2);
        let reads = u64::from(has_fence && read_at_fence);
        assert_eq!(pair.origin.links[0].sends.last_posted(), 2 + reads);
        settle(&mut pair);

        assert_eq!(pair.origin.get_buffered(CONN, 1, key, Token(0)), Ok(Post::Accepted));
        assert_eq!(pair.origin.fence(CONN), has_fence);
        if !has_fence {
            settle(&mut pair);
            assert!(pair.origin.fence(CONN));
        }
        put(&mut pair, 3);
        settle(&mut pair);
        assert_eq!(pair.logs[0].take(), [Event::Fetched(CONN, Token(0), vec![2])]);
        assert_eq!(memory.memory(0, 1).view().to_vec(), [3]);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn random_traffic_failures_and_disconnects_end_every_flush_and_leak_nothing() {
    const CONNS: u32 = 6;
    let mut pair = Pair::connected();
    let (_memory, key) = pair.memory(1024);
    let address = pair.target.address();
    (1..CONNS).for_each(|conn| pair.origin.dial(ConnId(conn), &address, false).unwrap());

    // The tokens that are out, with their connections.
    let mut owed = HashSet::<(Option<ConnId>, Token)>::new();
    let settle = |pair: &mut Pair, owed: &mut HashSet<_>| {
        for event in pair.logs[0].take() {
            match event {
                Event::Completed(conn, token) | Event::Fetched(conn, token, _) => {
                    assert!(owed.remove(&(Some(conn), token)));
                }
                Event::IfaceFlushed(token) => assert!(owed.remove(&(None, token))),
                Event::Failed(conn, _) => owed.retain(|(owner, _)| *owner != Some(conn)),
                _ => {}
            }
        }
    };
    let mut random = fastrand::Rng::with_seed(7);
    for step in 0..6000 {
        let (conn, token) = (ConnId(random.u32(..CONNS)), Token(step));
        let inbound = InboundId(random.u32(..2 * CONNS));
        let (Pair { origin, target, logs }, len) = (&mut pair, 1 << random.u8(..=10));
        let bytes = View::from(&[1; 1024][..len]);
        origin.batching = step / 500 % 2 == 1;
        match random.u16(..400) {
            0 => _ = origin.put_buffered(conn, bytes, key.at(1024)),
            1 => target.evict(inbound),
            roll if roll == 2 || origin.outgoing(conn).is_err() && roll < 100 => {
                let _ = origin.disconnect(conn);
                owed.retain(|(owner, _)| *owner != Some(conn));
                origin.dial(conn, &address, false).unwrap();
            }
            3..10 if origin.flush_iface(FlushScope::Remote, Some(token)) == Ok(Flush::InFlight) => {
                owed.insert((None, token));
            }
            10..30 if origin.flush(conn, FlushScope::Remote, token) == Ok(Flush::InFlight) => {
                owed.insert((Some(conn), token));
            }
            30..60 if origin.get_buffered(conn, len, key, token) == Ok(Post::Accepted) => {
                owed.insert((Some(conn), token));
            }
            60..70 => _ = origin.fence(conn),
            70..80 => _ = origin.pending_add(Route::Outgoing(conn)),
            80..90 => _ = origin.progress(&mut logs[0]),
            90..100 => _ = target.progress(&mut logs[1]),
            100..200 => _ = origin.put_buffered(conn, bytes, key),
            200..300 => _ = origin.send(conn, Header::default(), bytes),
            _ => _ = target.reply(inbound, Header::default(), bytes),
        }
        settle(&mut pair, &mut owed);
    }
    pair.until(|pair| {
        settle(pair, &mut owed);
        owed.is_empty().then_some(())
    });
    assert!(pair.logs[1].events().len() > 100, "hardly any message got through");
    (1..CONNS).for_each(|conn| _ = pair.origin.disconnect(ConnId(conn)));
    pair.assert_nothing_is_left();
}

/// The backlog takes several connect timeouts to clear.
#[test]
#[ignore = "needs an RDMA device"]
fn hundreds_of_dials_at_once_to_a_slow_target_all_connect() {
    const EACH: u32 = 50;
    let config = Config::default().connect_timeout(Duration::from_secs(2));
    let open = |config| {
        RcDomain::new(Adapter::for_tests(config), 0).unwrap().interface(Alarm::new()).unwrap()
    };
    let mut slow = config.clone();
    slow.accept_delay = Duration::from_millis(40);
    let target = open(slow);
    let mut origins = [(); 6].map(|()| (open(config.clone()), Recorder::default()));
    for (origin, _) in &mut origins {
        (0..EACH).for_each(|conn| origin.dial(ConnId(conn), &target.address(), false).unwrap());
    }
    let deadline = Instant::now() + Duration::from_secs(120);
    for (origin, log) in &mut origins {
        while log.events().len() < EACH as usize {
            assert!(Instant::now() < deadline, "gave up waiting");
            origin.progress(log);
            std::thread::sleep(Duration::from_millis(20));
        }
        assert_eq!(log.events().iter().find(|it| !matches!(it, Event::Connected(_))), None);
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_tick_probes_a_bounded_number_of_silent_links_and_the_next_takes_the_rest() {
    let mut pair = Pair::connected();
    let (address, count) = (pair.target.address(), upkeep::PROBES_PER_TICK + 10);
    (1..count).for_each(|conn| pair.origin.dial(ConnId(conn as u32), &address, false).unwrap());
    pair.until(|pair| (pair.origin.links.len() == count).then_some(()));
    pair.until(|pair| pair.origin.links.iter().all(|it| it.1.sends.in_flight() == 0).then_some(()));
    let mut probed = HashSet::new();
    for _ in 0..2 {
        pair.origin.links.iter_mut().for_each(|(_, it)| (it.heard, it.owes_probe) = (false, false));
        pair.origin.schedule_probes();
        let due: Vec<_> = pair.origin.links.iter().filter(|it| it.1.owes_probe).collect();
        assert_eq!(due.len(), upkeep::PROBES_PER_TICK);
        probed.extend(due.into_iter().map(|(id, _)| id));
    }
    assert_eq!(probed.len(), count);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_connection_apart_joins_no_queue_pair_and_lets_none_join_its_own() {
    let mut pair = Pair::connected();
    let (there, back) = (pair.target.address(), pair.origin.address());
    assert_eq!(pair.target.connect_apart(CONN, &back), Ok(uct_core::Connect::InProgress));
    pair.until(|pair| pair.logs[1].take().contains(&Event::Connected(CONN)).then_some(()));
    pair.origin.dial(ConnId(1), &there, false).unwrap();
    pair.until(|pair| pair.logs[0].take().contains(&Event::Connected(ConnId(1))).then_some(()));
    pair.until(|pair| (pair.origin.links.len() == 3 && pair.target.links.len() == 3).then_some(()));
}

#[test]
#[ignore = "needs an RDMA device"]
#[expect(unsafe_code, reason = "exposes bytes that outlast it")]
fn offers_pin_no_more_than_can_be_spared_unless_there_is_only_one() {
    use uct_core::Domain;

    let (domain, bytes) = (RcDomain::new(Adapter::for_tests(Config::default()), 8192), [7; 12288]);
    let domain = domain.unwrap();
    // SAFETY: the bytes outlast every registration, and never change.
    let expose = |len: usize| unsafe { domain.expose(bytes[..len].into()) }.unwrap();
    let long = expose(12288);
    assert!(long.is_some() && expose(4096).is_none());
    drop(long);
    assert_eq!([4096; 3].map(expose).map(|it| it.is_some()), [true, true, false]);
}
