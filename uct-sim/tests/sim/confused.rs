//! A confused peer, played by a bare transport, fails its own connection and nothing else.
//!
//! These tests know the wire format: a mark, then five bits each of kind and flags.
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
// Kinds, as a header's tag has them.
const PUT: u64 = kind(0);
const GET: u64 = kind(1);
const ATOMIC: u64 = kind(2);
const WIDE_ATOMIC: u64 = ATOMIC | flags(8);
const REGION: u64 = kind(3);
const MESSAGE: u64 = kind(6);
const SYNCHRONOUS: u64 = kind(8);
const OPEN: u64 = kind(9);
const MORE: u64 = kind(10);
const HELLO: u64 = kind(12);
const DATA: u64 = kind(14);
const ACK: u64 = kind(15);
const REFUSED: u64 = kind(16);
const CREDIT: u64 = kind(17);
const PULL: u64 = kind(18);
const BULK: u64 = kind(19);
const BATCH: u64 = kind(22);
const UNKNOWN: u64 = kind(31);
// Reasons for a refusal.
const REVOKED: u64 = 0;
const OUT_OF_BOUNDS: u64 = 1;
const RIGHTS: u64 = 2;
const MISALIGNED: u64 = 3;
const ATOMIC_DOMAIN: u64 = 4;
const NONSENSE: u64 = 7;

const fn kind(number: u64) -> u64 {
    1 | number << 1
}

const fn flags(bits: u64) -> u64 {
    bits << 6
}

/// A tag, an argument and a payload. Sent by itself, it counts as one position.
type Record = (u64, u64, Vec<u8>);

/// The same, as it stands in a batch.
fn packed((tag, arg, payload): Record) -> Vec<u8> {
    let mut bytes = [word(tag | (payload.len() as u64) << 11 | arg << 24), payload].concat();
    bytes.resize(bytes.len().next_multiple_of(16), 0);
    bytes
}

/// The records of a message, with no arguments.
fn unpacked(header: Header, bytes: &[u8]) -> Vec<(u64, &[u8])> {
    let (mut records, mut rest) = (Vec::new(), bytes);
    while let Some((&first, after)) = rest.split_first_chunk().filter(|_| header.tag == BATCH) {
        let first = u64::from_le_bytes(first);
        let len = (first >> 11) as usize % (1 << 13);
        records.push((first % (1 << 11), &after[..len]));
        rest = &rest[(8 + len).next_multiple_of(16)..];
    }
    if header.tag == BATCH { records } else { vec![(header.tag, bytes)] }
}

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

    /// Takes the origin's messages, and counts their positions.
    fn take_positions(&mut self) -> u64 {
        let positions = |event| match event {
            Event::Message(_, Header { tag: BATCH, .. }, records) => records.len() as u64,
            Event::Message(..) => 1,
            _ => 0,
        };
        self.settle().into_iter().map(positions).sum()
    }

    /// Takes the origin's messages, gives these replies, and says what became of the endpoint.
    fn reply(&mut self, replies: &[(u64, Vec<u8>)]) -> Option<ErrorKind> {
        self.settle();
        for (tag, payload) in replies {
            let posted =
                self.bare.reply(InboundId(0), Header { tag: *tag, arg: 0 }, payload[..].into());
            assert_eq!(posted, Ok(Post::Accepted));
        }
        self.settle();
        self.others_are_unharmed();
        self.ep.error().map(|error| error.kind())
    }

    /// Sends the target a hello, these messages and a good put, and gives the refusal: its position
    /// after the hello, and the reason.
    fn send(&mut self, messages: &[Record]) -> Option<(u64, u64)> {
        let packed = self.pair.target.worker.address();
        let len = self.bare.address().len();
        let address = packed.windows(len).find(|bytes| self.bare.reaches(bytes).is_ok()).unwrap();
        assert_eq!(self.bare.connect(CONN, address), Ok(Connect::Ready));
        let (region, _) = self.pair.heap();
        let hello = (HELLO, 0, [&[2][..], &[0; 8], self.pair.origin.worker.address()].concat());
        let last = [select(&region), (PUT, 0, vec![1])];
        for (tag, arg, payload) in [&hello].into_iter().chain(messages).chain(&last) {
            let posted = self.bare.send(CONN, Header { tag: *tag, arg: *arg }, payload[..].into());
            assert_eq!(posted, Ok(Post::Accepted));
        }
        self.pair.network.run_until_idle();
        self.pair.target.node.port(0).unchoke();
        let refusal = self.settle().into_iter().find_map(|event| match event {
            Event::Reply(_, header, bytes) => {
                let is_refusal = |&(tag, _): &(u64, _)| tag % flags(1) == REFUSED;
                let (tag, position) = unpacked(header, &bytes).into_iter().find(is_refusal)?;
                Some((u64::from_le_bytes(position.try_into().unwrap()) - 1, tag / flags(1)))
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

/// The record that names a region. In its key, the name is the word before its address.
fn select(region: &Region) -> Record {
    let (key, address) = (region.key(), region.as_ptr().addr().to_le_bytes());
    let end = key.windows(8).position(|word| word == address).unwrap();
    (REGION, 0, key[end - 8..end].into())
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
    let [open, shut, on_device] = &regions.each_ref().map(select);
    let cases = [
        (open, PUT, 1000, vec![1], OUT_OF_BOUNDS),
        (open, PUT, u64::MAX, vec![1; 2], OUT_OF_BOUNDS),
        (open, PUT, 1, vec![1; 1000], OUT_OF_BOUNDS),
        (open, GET, 1, word(1000), OUT_OF_BOUNDS),
        (open, GET, 1, word(u64::MAX), OUT_OF_BOUNDS),
        (open, WIDE_ATOMIC, 1000, word(1), OUT_OF_BOUNDS),
        (open, WIDE_ATOMIC, 4, word(1), MISALIGNED),
        (on_device, ATOMIC, 0, word(1), ATOMIC_DOMAIN),
        (shut, PUT, 0, vec![1], RIGHTS),
        (shut, PUT, 0, vec![1; 1000], RIGHTS),
        (shut, GET, 0, word(1), RIGHTS),
        (shut, ATOMIC, 0, word(1), RIGHTS),
        (&(REGION, 0, word(999)), PUT, 0, vec![1], REVOKED),
    ];
    for (region, tag, arg, payload, why) in cases {
        let messages = [open.clone(), (GET, 0, word(8)), region.clone(), (tag, arg, payload)];
        assert_eq!(peer.send(&messages), Some((3, why)), "{tag:#x}, {arg}");
    }
    assert!(regions.iter().all(|region| contents(region).iter().all(|&byte| byte == 0)));
    assert_eq!(peer.send(&[open.clone(), (PUT, 0, vec![1; 1000])]), None);
}

#[test]
fn the_target_refuses_a_message_that_makes_no_sense() {
    let mut peer = Confused::new();
    let (region, _) = peer.pair.heap();
    peer.pair.target.worker.on_message(0, |_| ());
    let cases = [
        (UNKNOWN, 0, vec![]),
        (GET, 0, vec![1; 7]),
        (GET, 0, word(0)),
        (ATOMIC, 0, vec![1; 7]),
        (ATOMIC | flags(7), 0, word(1)),
        (MESSAGE, 9 << 16, vec![1; 8]),
        (SYNCHRONOUS, 0, vec![1; 15]),
        (OPEN, 0, vec![1; 7]),
        (MORE, 0, vec![1; 2]),
        (HELLO, 0, vec![1; 30]),
    ];
    for case in cases {
        assert_eq!(peer.send(&[select(&region), case.clone()]), Some((1, NONSENSE)), "{case:x?}");
    }
}

#[test]
fn a_batch_that_comes_in_parts_is_checked_and_its_length_is_bounded() {
    let mut peer = Confused::new();
    let (region, _) = peer.pair.heap();
    let put = |offset: usize| packed((PUT, offset as u64, vec![1; 8]));
    let run = |count: usize| (0..count).flat_map(|index| put(8 * (index % 64))).collect::<Vec<_>>();
    let mut send = |batch| peer.send(&[select(&region), (BATCH, 0, batch)]);

    assert_eq!(send(run((190 << 10) / 16 + 1)), Some((1, NONSENSE)));
    assert_eq!(contents(&region), [0; LEN]);
    assert_eq!(send([run(40), put(LEN - 7)].concat()), Some((1 + 640, OUT_OF_BOUNDS)));
    assert_eq!(send(run(40)[..639].into()), Some((1 + 624, NONSENSE)));
    assert_eq!(send(run(64)), None);
    assert_eq!(contents(&region), [vec![1; 512], vec![0; LEN - 512]].concat());
}

#[test]
fn the_target_owes_one_connection_a_bounded_number_of_replies() {
    let mut peer = Confused::new();
    let (region, _) = peer.pair.heap();
    let gets = packed((GET, 0, word(2000))).repeat(1100);
    peer.pair.target.node.port(0).choke();
    // The first 32 replies are written, into a batch that can't leave.
    assert_eq!(
        peer.send(&[select(&region), (BATCH, 0, gets)]),
        Some((1 + 16 * (32 + 1024), NONSENSE))
    );
}

#[test]
fn a_reply_that_fits_no_message_fails_its_endpoint() {
    let data = |len| (DATA, vec![1; len]);
    let cases: [&[_]; 11] = [
        &[(ACK, word(1 << 20))],
        &[(ACK, vec![1; 7])],
        &[(CREDIT, word(1 << 40))],
        &[(UNKNOWN, vec![])],
        &[(REFUSED | flags(31), word(0))],
        &[(PULL, vec![1; 7])],
        &[(BULK, vec![1])],
        &[data(601)],
        &[data(500), data(101)],
        &[data(100), data(501)],
        &[data(600), data(1)],
    ];
    for replies in cases {
        let mut peer = Confused::new();
        peer.ep.try_put(&[1], &peer.key, 0).unwrap();
        let mut get = peer.ep.start_get(vec![0; 600], &peer.key, 0).unwrap();
        assert_eq!(peer.reply(replies), Some(ErrorKind::Protocol), "{:x}", replies[0].0);
        assert!(get.has_ended());
    }
}

#[test]
fn an_acknowledgement_does_not_stand_in_for_a_reply() {
    let mut peer = Confused::new();
    let get = peer.ep.start_get(vec![0; 600], &peer.key, 0).unwrap();
    let mut flush = peer.ep.start_flush(Default::default()).unwrap();
    let everything = word(peer.take_positions());
    assert_eq!(peer.reply(&[(ACK, everything), (CREDIT, word(0)), (DATA, vec![1; 599])]), None);
    assert_eq!(flush.test(), None);
    assert_eq!(peer.reply(&[(DATA, vec![1])]), None);
    assert_eq!((flush.test(), &*get.wait(PATIENCE).unwrap()), (Some(Ok(())), &[1; 600][..]));
}

#[test]
fn a_refusal_acknowledges_the_messages_before_it_and_no_more() {
    let mut peer = Confused::new();
    let put_and_flush = |peer: &Confused| {
        peer.ep.try_put(&[1], &peer.key, 0).unwrap();
        peer.ep.start_flush(Default::default()).unwrap()
    };
    let first = put_and_flush(&peer);
    let refusal = (REFUSED | flags(RIGHTS), word(peer.take_positions()));
    let mut flushes = [first, put_and_flush(&peer)];
    assert_eq!(peer.reply(&[refusal]), Some(ErrorKind::PermissionDenied));
    assert_eq!(flushes.each_mut().map(|flush| flush.test().unwrap().is_ok()), [true, false]);
}
