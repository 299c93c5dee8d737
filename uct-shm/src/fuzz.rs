//! Entry points for fuzzers: all that this transport reads from a peer. None may panic or hang.
#![cfg_attr(not(fuzzing), expect(unreachable_pub, reason = "only fuzzers see this module"))]

use std::{hint::black_box, mem::offset_of};

use uct_core::{
    Alarm, ConnId, Domain, Error, Events, Header, InboundId, Part, Placement, Reach, Reader,
    Rights, Route, Token, Transport, View, ViewMut,
};

use crate::{
    Config,
    domain::{Home, ShmDomain},
    file::{FileInfo, Purpose, Sealed},
    layout::{RegionTable, Slot},
    locator::{DomainId, Locator},
    transport::ShmTransport,
};

/// Parses an address, and the `FileInfo` at the start of a file.
pub fn address(bytes: &[u8]) {
    let _ = black_box(Locator::from_address(bytes));
    let _ = black_box(FileInfo::parse(
        bytes,
        Locator::from_words(DomainId(0), [0, 0]),
        Purpose::Worker,
    ));
}

/// Damages a real key and its region's record with `bytes`, then unpacks it and reads the memory.
pub fn key(bytes: &[u8]) {
    const LEN: usize = 5000;
    let domain = ShmDomain::new(&Config::default()).expect("a domain");
    let region = domain.allocate(LEN, Rights::ALL, Placement::ANYWHERE).expect("memory");
    let mut key = region.as_ref().expect("a region").pack();
    let locator = |key: &[u8]| Locator::unpack(&mut Reader::new(key, "key")).map(|(_, it)| it);
    let real = locator(&key).expect("a key");
    let file = Sealed::open(real).expect("the arena");

    let mut len = LEN;
    for &[what, at, value] in bytes.as_chunks().0 {
        let at = usize::from(at);
        match what % 8 {
            0 => key.resize(at, value),
            1 => len = usize::from(value) << (at % 64),
            2..5 => key.get_mut(at % 80).into_iter().for_each(|byte| *byte ^= value),
            _ => scribble(&file, (offset_of!(RegionTable, entries) + at % 64) as u64, value),
        }
    }
    // Other processes are none of the fuzzer's business.
    if locator(&key).is_ok_and(|it| it.domain != real.domain) {
        return;
    }
    if let Ok(Reach::Mapped(mapping)) = domain.unpack(&key, len, Rights::ALL) {
        assert_eq!(mapping.memory().len(), len);
        black_box((mapping.is_live(), mapping.memory().view().chunk(len - 1, 1).to_vec()));
    }
}

/// Scribbles on a live connection's shared memory, while both ends use it.
pub fn ring(bytes: &[u8]) {
    let home = Home::new(&Config::default()).expect("a domain");
    let open = || ShmTransport::new(home.clone(), Alarm::new()).expect("a worker");
    let (mut origin, mut target, conn, inbound) = (open(), open(), ConnId(0), InboundId(0));
    let (_, locator) = Locator::from_address(&target.address()).expect("an address");
    let file = Sealed::open(locator).expect("the worker's file");
    let _ = origin.connect(conn, &target.address()).expect("a connection");
    let _ = origin.send(conn, Header::default(), View::EMPTY).expect("rings");

    let payload = vec![1; usize::from(u16::MAX)];
    for &[what, low, high, value] in bytes.as_chunks().0 {
        let number = usize::from(u16::from_le_bytes([low, high]));
        let header = Header { tag: value.into(), arg: u64::from(low) << (high % 64) };
        let payload = payload[..number >> (value % 16)].into();
        let in_slot = |channel: usize| Slot::offset(inbound) + (channel + number % 1024) as u64;
        match what % 12 {
            0 => _ = origin.send(conn, header, payload),
            1 => _ = target.reply(inbound, header, payload),
            2 | 3 => _ = origin.progress(&mut Sink),
            4 | 5 => _ = target.progress(&mut Sink),
            6 => _ = (origin.arm(), target.arm(), origin.pending_add(Route::Outgoing(conn))),
            7 => target.acknowledge(inbound, header.arg),
            // The inbox, between the `FileInfo` and the claims, which name other processes.
            8 => scribble(&file, (128 + number % (24 << 10)) as u64, value),
            9 => scribble(&file, in_slot(offset_of!(Slot, replies)), value),
            _ => scribble(&file, in_slot(offset_of!(Slot, messages)), value),
        }
    }
    target.progress(&mut Sink);
    origin.progress(&mut Sink);
}

fn scribble(file: &Sealed, at: u64, value: u8) {
    rustix::io::pwrite(file.fd(), &[value], at).expect("a writable file");
}

/// Reads every payload, and ignores the rest.
struct Sink;

impl Events for Sink {
    fn connected(&mut self, _: ConnId) {}
    fn withdrawn(&mut self, _: ConnId) {}
    fn closed(&mut self, _: ConnId) {}
    fn failed(&mut self, _: ConnId, _: Error) {}
    fn released(&mut self, _: ConnId) {}
    fn completed(&mut self, _: ConnId, _: Token) {}
    fn fetched(&mut self, _: ConnId, _: Token, _: View<'_>) {}
    fn iface_flushed(&mut self, _: Token) {}
    fn acknowledged(&mut self, _: ConnId, _: u64) {}
    fn resumed(&mut self, _: Route) {}
    fn accepted(&mut self, _: InboundId) {}
    fn lost(&mut self, _: InboundId) {}
    fn part(&mut self, _: Route, _: Header, _: Part, _: &mut dyn FnMut(ViewMut<'_>) -> usize) {}

    fn message(&mut self, _: InboundId, _: Header, payload: View<'_>) {
        black_box(payload.to_vec());
    }

    fn reply(&mut self, _: ConnId, _: Header, payload: View<'_>) {
        black_box(payload.to_vec());
    }
}

#[test]
fn random_input_from_a_peer_never_panics() {
    let mut rng = fastrand::Rng::with_seed(1);
    for round in 0..500 {
        let bytes: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(round * 2).collect();
        address(&bytes[..round % 70]);
        key(&bytes[..round % 13]);
        ring(&bytes);
    }
}
