//! A confused peer, played by a bare transport, fails its own connection and nothing else.
//!
//! These tests know the wire format: the kind in a tag's lowest bits, and the subject from bit 12.
#![expect(unsafe_code, reason = "implements `Domain` and `Transport`, to give out a bare address")]

use std::sync::Arc;

use ucp_core::{AtomicOp, Endpoint, ErrorKind, Region, RemoteKey, Rights};
use uct_core::{
    Capabilities, ConnId, Connect, Disconnect, Domain, Events, Flush, FlushScope, Header,
    InboundId, Post, Result, Setup, Token, Transport,
    conformance::{Event, Recorder},
};
use uct_sim::Model;

use crate::support::*;

const CONN: ConnId = ConnId(0);
const SUBJECT: u32 = 12;
const KIND: u64 = 7;
// Commands.
const PUT: u64 = 0;
const GET: u64 = 1;
const ATOMIC: u64 = 2;
const WIDE_ATOMIC: u64 = ATOMIC | 1 << 10;
const PIECE: u64 = 4;
const PUTS: u64 = 5;
// Replies.
const DATA: u64 = 0;
const ACK: u64 = 1;
const REFUSED: u64 = 2;
const CREDIT: u64 = 3;
// Reasons for a refusal.
const REVOKED: u64 = 0;
const OUT_OF_BOUNDS: u64 = 1;
const RIGHTS: u64 = 2;
const MISALIGNED: u64 = 3;
const ATOMIC_DOMAIN: u64 = 4;
const NONSENSE: u64 = 7;

/// A lane that delivers long payloads in parts, and has a device for atomics that is never a rail.
fn lanes() -> [Model; 2] {
    let messages =
        Model::stream().batches(false).connect_time(Default::default()).queue_depth(1000);
    [messages, Model::ugni_rdma().latency(PATIENCE)]
}

/// A domain that does nothing but give its worker another interface's address.
#[derive(Clone, Debug)]
struct Front(Vec<u8>, Capabilities);

// SAFETY: it registers nothing.
unsafe impl Domain for Front {
    fn name(&self) -> &str {
        "stream"
    }

    fn device(&self) -> &str {
        "front"
    }

    fn open(&self, _: &Setup) -> Result<Box<dyn Transport>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: it takes no loan.
unsafe impl Transport for Front {
    fn capabilities(&self) -> Capabilities {
        self.1.clone()
    }

    fn address(&self) -> Vec<u8> {
        self.0.clone()
    }

    fn reaches(&self, _: &[u8]) -> Result<()> {
        unreachable!("its worker connects to nobody")
    }

    fn connect(&mut self, _: ConnId, _: &[u8]) -> Result<Connect> {
        unreachable!("its worker connects to nobody")
    }

    fn disconnect(&mut self, _: ConnId) -> Disconnect {
        Disconnect::Released
    }

    fn progress(&mut self, _: &mut dyn Events) -> usize {
        0
    }

    fn flush(&mut self, _: ConnId, _: FlushScope, _: Token) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn flush_iface(&mut self, _: FlushScope, _: Option<Token>) -> Result<Flush> {
        Ok(Flush::Done)
    }
}

/// A bare transport beside a healthy pair. The pair's origin has an endpoint to it.
struct Confused {
    bare: Box<dyn Transport>,
    ep: Endpoint,
    key: RemoteKey,
    log: Recorder,
    pair: Pair,
}

impl Confused {
    fn new() -> Self {
        let pair = Pair::new(lanes());
        let node = pair.network.add_node();
        let bare = node.port(0).domain().open(&Setup::new(pair.network.clock())).unwrap();
        let front = Arc::new(Front(bare.address(), bare.capabilities()));
        let Path { ep, key, .. } =
            pair.origin.path_to(&Rank::with_domains(&pair.network, vec![front], node));
        Self { bare, ep, key, log: Recorder::default(), pair }
    }

    fn settle(&mut self) -> Vec<Event> {
        self.pair.network.run_until_idle();
        while self.bare.progress(&mut self.log) > 0 {}
        self.log.take()
    }

    /// Takes the origin's messages, gives these replies, and says what became of the endpoint.
    fn reply(&mut self, replies: &[(u64, u64, usize)]) -> Option<ErrorKind> {
        self.settle();
        for &(tag, arg, len) in replies {
            let posted =
                self.bare.reply(InboundId(0), Header { tag, arg }, vec![1; len][..].into());
            assert_eq!(posted, Ok(Post::Accepted));
        }
        self.settle();
        self.others_are_unharmed();
        self.ep.error().map(|error| error.kind())
    }

    /// Sends the target these messages and then a good put, and gives the refusal: the number of the
    /// message, and the reason.
    fn send(&mut self, messages: &[(u64, u64, Vec<u8>)]) -> Option<(u64, u64)> {
        let packed = self.pair.target.worker.address();
        let len = self.bare.address().len();
        let address = packed.windows(len).find(|bytes| self.bare.reaches(bytes).is_ok()).unwrap();
        assert_eq!(self.bare.connect(CONN, address), Ok(Connect::Ready));
        let (region, _) = self.pair.heap();
        let last = (PUT | subject_of(&region), 0, vec![1]);
        for (tag, arg, payload) in messages.iter().chain([&last]) {
            let posted = self.bare.send(CONN, Header { tag: *tag, arg: *arg }, payload[..].into());
            assert_eq!(posted, Ok(Post::Accepted));
        }
        self.pair.network.run_until_idle();
        self.pair.target.node.port(0).unchoke();
        let refusal = self.settle().into_iter().find_map(|event| match event {
            Event::Reply(_, Header { tag, arg }, _) if tag & KIND == REFUSED => {
                Some((arg, tag >> SUBJECT))
            }
            _ => None,
        });
        assert_eq!(contents(&region)[0] == 1, refusal.is_none(), "nothing runs after a refusal");
        assert_eq!(self.bare.disconnect(CONN), Disconnect::Released);
        self.others_are_unharmed();
        refusal
    }

    fn others_are_unharmed(&self) {
        self.pair.path.ep.fetch(AtomicOp::Add(1_u64), &self.pair.path.key, FLAG, PATIENCE).unwrap();
        assert!(self.pair.path.is_filled(0));
    }
}

/// The subject by which messages name a region. In its key, that is the word before its address.
fn subject_of(region: &Region) -> u64 {
    let (key, address) = (region.key(), region.as_ptr().addr().to_le_bytes());
    let end = key.windows(8).position(|word| word == address).unwrap();
    u64::from_le_bytes(*key[..end].last_chunk().unwrap()) << SUBJECT
}

fn word(value: u64) -> Vec<u8> {
    value.to_le_bytes().into()
}

#[test]
fn the_target_checks_bounds_rights_and_alignment_again() {
    let mut peer = Confused::new();
    let context = peer.pair.target.context.clone();
    let regions = [
        context.allocate(1000, Rights::ALL),
        context.allocate(1000, Rights::NONE),
        context.region_builder(Rights::ALL).atomic_device("sim1").allocate(8),
    ]
    .map(|region| region.unwrap());
    let [open, shut, on_device] = regions.each_ref().map(subject_of);
    let cases = [
        (PUT | open, 1000, vec![1], OUT_OF_BOUNDS),
        (PUT | open, u64::MAX, vec![1; 2], OUT_OF_BOUNDS),
        (PUT | open, 1, vec![1; 1000], OUT_OF_BOUNDS),
        (GET | open, 1, word(1000), OUT_OF_BOUNDS),
        (GET | open, 1, word(u64::MAX), OUT_OF_BOUNDS),
        (WIDE_ATOMIC | open, 1000, word(1), OUT_OF_BOUNDS),
        (WIDE_ATOMIC | open, 4, word(1), MISALIGNED),
        (ATOMIC | on_device, 0, word(1), ATOMIC_DOMAIN),
        (PUT | shut, 0, vec![1], RIGHTS),
        (PUT | shut, 0, vec![1; 1000], RIGHTS),
        (GET | shut, 0, word(1), RIGHTS),
        (ATOMIC | shut, 0, word(1), RIGHTS),
        (PUT | 999 << SUBJECT, 0, vec![1], REVOKED),
    ];
    for (tag, arg, payload, why) in cases {
        let good = (GET | open, 0, word(8));
        assert_eq!(peer.send(&[good, (tag, arg, payload)]), Some((2, why)), "{tag:#x}, {arg}");
    }
    assert!(regions.iter().all(|region| contents(region).iter().all(|&byte| byte == 0)));
    assert_eq!(peer.send(&[(PUT | open, 0, vec![1; 1000])]), None);
}

#[test]
fn the_target_refuses_a_message_that_makes_no_sense() {
    let mut peer = Confused::new();
    let (region, _) = peer.pair.heap();
    let open = subject_of(&region);
    let cases = [
        (KIND, 0, vec![]),
        (GET | open, 0, vec![1; 7]),
        (GET | open, 0, word(0)),
        (GET | open, 0, vec![1; 1000]),
        (ATOMIC | open, 0, vec![1; 9]),
        (ATOMIC | 31 << 5 | open, 0, word(1)),
        (PIECE, u64::MAX, vec![]),
        (PIECE, 1, vec![1; 2]),
        (PIECE | 1 << 16 << SUBJECT, 0, vec![]),
    ];
    for case in cases {
        assert_eq!(peer.send(std::slice::from_ref(&case)), Some((1, NONSENSE)), "{case:x?}");
    }
}

#[test]
fn packed_puts_that_come_in_parts_are_checked_and_their_length_is_bounded() {
    let mut peer = Confused::new();
    let (region, _) = peer.pair.heap();
    let put = |offset: usize| [word((offset as u64) << 8 | 8), vec![1; 8]].concat();
    let run = |count: usize| (0..count).flat_map(|index| put(8 * index)).collect::<Vec<_>>();
    let mut send = |packed| peer.send(&[(PUTS | subject_of(&region), 0, packed)]);

    assert_eq!(send(run(65)), Some((1, NONSENSE)));
    assert_eq!(contents(&region), [0; LEN]);
    assert_eq!(send([run(40), put(LEN - 7)].concat()), Some((1, OUT_OF_BOUNDS)));
    assert_eq!(send(run(40)[..639].into()), Some((1, NONSENSE)));
    assert_eq!(send(run(64)), None);
    assert_eq!(contents(&region), [vec![1; 512], vec![0; LEN - 512]].concat());
}

#[test]
fn the_target_owes_one_connection_a_bounded_number_of_replies() {
    let mut peer = Confused::new();
    let (region, _) = peer.pair.heap();
    let get = (GET | subject_of(&region), 0, word(8));
    peer.pair.target.node.port(0).choke();
    assert_eq!(peer.send(&vec![get; 300]), Some((257, NONSENSE)));
}

#[test]
fn a_reply_that_fits_no_message_fails_its_endpoint() {
    let cases: [&[_]; 10] = [
        &[(ACK, 3, 0)],
        &[(CREDIT, 1, 0)],
        &[(KIND, 0, 0)],
        &[(REFUSED | 99 << SUBJECT, 1, 0)],
        &[(DATA, 1, 8)],
        &[(DATA, 2, 601)],
        &[(DATA, 2, 500), (DATA, 2, 101)],
        &[(DATA, 2, 100), (DATA, 2, 501)],
        &[(DATA, 2, 600), (DATA, 2, 1)],
        &[(ACK, 1, 300)],
    ];
    for replies in cases {
        let mut peer = Confused::new();
        peer.ep.try_put(&[1], &peer.key, 0).unwrap();
        let mut get = peer.ep.start_get(vec![0; 600], &peer.key, 0).unwrap();
        assert_eq!(peer.reply(replies), Some(ErrorKind::Protocol), "{replies:?}");
        assert!(get.has_ended());
    }
}

#[test]
fn an_acknowledgement_does_not_stand_in_for_a_reply() {
    let mut peer = Confused::new();
    let get = peer.ep.start_get(vec![0; 600], &peer.key, 0).unwrap();
    let mut flush = peer.ep.start_flush(Default::default()).unwrap();
    assert_eq!(peer.reply(&[(ACK, 1, 0), (CREDIT, 0, 0), (DATA, 1, 599)]), None);
    assert_eq!(flush.test(), None);
    assert_eq!(peer.reply(&[(DATA, 1, 1)]), None);
    assert_eq!((flush.test(), &*get.wait(PATIENCE).unwrap()), (Some(Ok(())), &[1; 600][..]));
}

#[test]
fn a_refusal_acknowledges_the_messages_before_it_and_no_more() {
    let mut peer = Confused::new();
    let mut flushes = [0, 1].map(|offset| {
        let signal = ucp_core::Signal::set(1, &peer.key, FLAG);
        peer.ep.try_put_signal(&[], &peer.key, offset, signal).unwrap();
        peer.ep.start_flush(Default::default()).unwrap()
    });
    assert_eq!(
        peer.reply(&[(REFUSED | RIGHTS << SUBJECT, 2, 0)]),
        Some(ErrorKind::PermissionDenied)
    );
    assert_eq!(flushes.each_mut().map(|flush| flush.test().unwrap().is_ok()), [true, false]);
}
