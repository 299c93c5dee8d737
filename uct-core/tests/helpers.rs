//! The small types that transports are built from.

use std::{collections::BTreeMap, io};

use uct_core::{
    Atomic, AtomicKind, AtomicSet, ConnId, Error, ErrorKind, Events, Header, InboundId, Part,
    PendingQueue, Reader, Rights, Route, Table, View, Width,
    conformance::{Event, Recorder},
};

#[test]
fn a_reader_takes_little_endian_fields_in_order() {
    let bytes: Vec<u8> = (1..=20).collect();
    let mut reader = Reader::new(&bytes, "test key");
    assert_eq!(reader.version(1), Ok(()));
    assert_eq!(reader.u8(), Ok(2));
    assert_eq!(reader.u16(), Ok(0x0403));
    assert_eq!(reader.u32(), Ok(0x0807_0605));
    assert_eq!(reader.u64(), Ok(0x100f_0e0d_0c0b_0a09));
    assert_eq!(reader.array(), Ok([17, 18]));
    assert_eq!(reader.bytes(2), Ok(&[19, 20][..]));
    assert_eq!(reader.finish(), Ok(()));
}

#[test]
fn a_reader_says_what_is_wrong_with_what() {
    let reader = || Reader::new(&[3, 0, 0], "test key");
    let malformed = |message| Error::new(ErrorKind::Malformed, message);
    assert_eq!(reader().u32(), Err(malformed("the test key is truncated")));
    assert_eq!(reader().bytes(usize::MAX), Err(malformed("the test key is truncated")));
    assert_eq!(reader().finish(), Err(malformed("the test key has bytes past its end")));
    assert_eq!(
        Reader::new(&[], "test key").version(1),
        Err(malformed("the test key is truncated"))
    );
    let error = reader().version(4).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::VersionMismatch);
    assert!(
        error.to_string().starts_with("the test key has version 3, and this build reads version 4")
    );
}

const ROUTES: [Route; 3] =
    [Route::Outgoing(ConnId(5)), Route::Incoming(InboundId(5)), Route::Outgoing(ConnId(0))];

fn queue_of(routes: &[Route]) -> PendingQueue {
    let mut queue = PendingQueue::default();
    routes.iter().for_each(|&route| queue.add(route));
    queue
}

#[test]
fn pending_routes_resume_once_in_the_order_they_asked() {
    let (mut queue, mut log) = (queue_of(&ROUTES), Recorder::default());
    queue.add(ROUTES[0]);
    assert_eq!(queue.dispatch(&mut log, |_| true), 3);
    assert_eq!(log.take(), ROUTES.map(Event::Resumed));
    assert!(queue.is_empty());
    assert_eq!(queue.dispatch(&mut log, |_| true), 0);
}

#[test]
fn a_route_without_room_keeps_its_place_and_holds_up_no_other() {
    let (mut queue, mut log) = (queue_of(&ROUTES), Recorder::default());
    assert_eq!(queue.dispatch(&mut log, |route| route == ROUTES[1]), 1);
    assert_eq!(log.take(), [Event::Resumed(ROUTES[1])]);
    queue.add(ROUTES[1]);
    assert!(queue.iter().eq([ROUTES[0], ROUTES[2], ROUTES[1]]));
}

#[test]
fn a_purged_route_asks_again_from_the_back() {
    let mut queue = queue_of(&ROUTES);
    queue.purge(ROUTES[0]);
    queue.purge(ROUTES[0]);
    assert!(queue.iter().eq([ROUTES[1], ROUTES[2]]));
    queue.add(ROUTES[0]);
    assert!(queue.iter().eq([ROUTES[1], ROUTES[2], ROUTES[0]]));
}

#[test]
fn a_table_behaves_as_a_map() {
    let mut random = fastrand::Rng::with_seed(1);
    let (mut table, mut model) = (Table::default(), BTreeMap::new());
    for value in 0..5000 {
        let id = random.u32(..40);
        match random.u8(..3) {
            0 => {
                assert_eq!(*table.insert(ConnId(id), value), value);
                model.insert(id, value);
            }
            1 => assert_eq!(table.remove(ConnId(id)), model.remove(&id)),
            _ => assert_eq!(table.get_mut(ConnId(id)), model.get_mut(&id)),
        }
        assert_eq!(table.get(ConnId(id)), model.get(&id));
    }
    assert!(table.iter_mut().eq(model.iter_mut().map(|(id, value)| (*id, value))));
    assert_eq!(table.get(ConnId(u32::MAX)), None);
    assert_eq!(table.remove(ConnId(u32::MAX)), None);
}

#[test]
fn rights_survive_a_byte_and_unknown_bits_do_not() {
    for bits in 0..=u8::MAX {
        assert_eq!(Rights::from_bits(bits).map(Rights::bits), (bits < 8).then_some(bits));
    }
    let both = Rights::READ | Rights::ATOMIC;
    assert!(both.contains(Rights::READ) && both.contains(Rights::NONE));
    assert!(!both.contains(Rights::READ | Rights::WRITE));
    assert_eq!(format!("{both:?}, {:?}", Rights::NONE), "READ | ATOMIC, NONE");
}

#[test]
fn an_atomic_set_holds_only_what_was_put_in() {
    let all = || AtomicKind::ALL.iter().flat_map(|&kind| [(kind, Width::U32), (kind, Width::U64)]);
    for member in all() {
        let set = AtomicSet::NONE.with(member.0, member.1);
        assert!(all().filter(|other| set.contains(other.0, other.1)).eq([member]));
    }
}

#[test]
fn a_narrow_atomic_wraps_and_ignores_high_bits() {
    assert_eq!(Atomic::new(AtomicKind::Add, Width::U32, 2, 0).result(0xffff_ffff), 1);
    let swap = Atomic::new(AtomicKind::CompareSwap, Width::U32, 1 << 40 | 9, 1 << 40 | 7);
    assert_eq!((swap.result(7), swap.result(8)), (9, 8));
}

#[test]
fn a_system_error_gets_its_kind_and_advice() {
    let error = |code| Error::os("open a socket", io::Error::from_raw_os_error(code));
    assert_eq!(error(libc::ENOMEM).kind(), ErrorKind::OutOfResources);
    assert_eq!(error(libc::EPERM).kind(), ErrorKind::PermissionDenied);
    assert_eq!(error(libc::EIO).kind(), ErrorKind::Io);
    let message = error(libc::EMFILE).to_string();
    assert!(message.starts_with("can't open a socket: ") && message.ends_with("`ulimit -n`"));
}

/// Delivers the next piece of `payload`, and returns where it ends.
fn deliver_part(log: &mut Recorder, payload: &[u8], offset: usize, most: usize) -> usize {
    let mut written = 0;
    log.part(ROUTES[0], Header::default(), Part { offset, total: payload.len() }, &mut |room| {
        written = room.len().min(most);
        room.chunk(0, written).copy_from(View::from(payload).chunk(offset, written));
        written
    });
    offset + written
}

#[test]
fn a_recorder_puts_parts_together() {
    let payload: Vec<u8> = (0..20_000).map(|i| (i % 251) as u8).collect();
    let mut log = Recorder::default();
    let mut offset = deliver_part(&mut log, &payload, 0, 0);
    while offset < payload.len() {
        assert_eq!(log.events(), []);
        offset = deliver_part(&mut log, &payload, offset, 5000);
    }
    assert!(log.received(ROUTES[0]).eq([(Header::default(), &payload[..])]));
}

#[test]
#[should_panic = "doesn't continue the one before"]
fn a_recorder_objects_to_a_gap_between_parts() {
    let mut log = Recorder::default();
    let offset = deliver_part(&mut log, &[0; 1000], 0, 1);
    deliver_part(&mut log, &[0; 1000], offset + 1, 1);
}

#[test]
#[should_panic = "between the parts of one payload"]
fn a_recorder_objects_to_a_reply_between_parts() {
    let mut log = Recorder::default();
    deliver_part(&mut log, &[0; 1000], 0, 1);
    log.reply(ConnId(5), Header::default(), View::EMPTY);
}
