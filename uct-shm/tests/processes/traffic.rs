//! Messages and mapped memory between live processes.

use uct_core::{Atomic, AtomicKind, ConnId, Connect, Route, Width, conformance::Event};

use crate::support::{CONN, Role, Worker, allocate, domain, header, map};

#[test]
fn a_long_stream_of_every_size_arrives_intact() {
    const COUNT: u64 = 30_000;
    let mut rng = fastrand::Rng::with_seed(7);
    let source: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(128 << 10).collect();
    let mut next_payload = || {
        let longest = 1 << rng.u32(3..=16);
        &source[rng.usize(..64 << 10)..][..rng.usize(..=longest)]
    };
    let target = Role::new("target", |line| {
        let mut worker = Worker::listening(&line);
        let id = worker.accept();
        for arg in 0..COUNT {
            assert!(worker.next() == Event::Message(id, header(arg), next_payload().into()));
        }
        worker.transport.acknowledge(id, COUNT);
    })
    .spawn();

    let mut origin = Worker::connected(&target.line);
    (0..COUNT).for_each(|arg| origin.send(arg, next_payload()));
    assert_eq!(origin.next(), Event::Acknowledged(CONN, COUNT));
    target.finish();
}

#[test]
fn no_wake_up_is_lost_between_bursts_of_any_length() {
    let target = Role::new("target", |line| Worker::listening(&line).echo()).spawn();
    let mut origin = Worker::connected(&target.line);
    let mut rng = fastrand::Rng::with_seed(1);
    // On both sides of the streak after which a sender drops its fence.
    for burst in std::iter::repeat_with(|| if rng.bool() { 1 } else { rng.u64(1..200) }).take(2000)
    {
        (0..burst).for_each(|arg| origin.send(arg, &[0; 8]));
        for arg in 0..burst {
            assert_eq!(origin.next(), Event::Reply(CONN, header(arg), vec![0; 8]));
        }
    }
    drop(origin);
    target.finish();
}

#[test]
fn a_stopped_process_can_be_connected_to_and_its_region_mapped() {
    let owner = Role::new("owner", |line| {
        let worker = Worker::listening(&line);
        let region = allocate(&*worker.domain, 5).unwrap();
        region.memory().copy_from(b"still"[..].into());
        line.tell(&region.pack());
        line.hear();
    })
    .spawn();
    let (address, key) = (owner.line.hear(), owner.line.hear());
    owner.stop();

    let mut origin = Worker::new();
    assert_eq!(origin.transport.connect(CONN, &address), Ok(Connect::Ready));
    origin.send(0, b"waits in the ring");
    assert_eq!(map(&*origin.domain, &key, 5).unwrap().memory().view().to_vec(), b"still");
}

#[test]
fn processes_add_to_one_mapped_word_exactly() {
    const EACH: u64 = 50_000;
    let add = Atomic::new(AtomicKind::Add, Width::U64, 1, 0);
    let adder = Role::new("adder", |line| {
        let mapping = map(&*domain(), &line.hear(), 8).unwrap();
        (0..EACH).for_each(|_| _ = mapping.memory().atomic(0, add).unwrap());
    });
    let region = allocate(&*domain(), 8).unwrap();
    let adders = [adder.spawn(), adder.spawn()];
    adders.iter().for_each(|child| child.line.tell(&region.pack()));
    adders.into_iter().for_each(|child| child.finish());
    assert_eq!(region.memory().atomic(0, add), Some(2 * EACH));
}

#[test]
fn sixty_four_processes_all_reach_each_other() {
    const RANKS: u32 = 64;
    let rank = Role::new("rank", |line| {
        let mut worker = Worker::listening(&line);
        for conn in (0..RANKS).map(ConnId) {
            assert_eq!(worker.transport.connect(conn, &line.hear()), Ok(Connect::Ready));
            worker.post(Route::Outgoing(conn), conn.0.into(), b"hello");
        }
        let (mut messages, mut replies) = (0, 0);
        while messages < RANKS || replies < RANKS {
            match worker.next() {
                Event::Message(id, header, payload) => {
                    worker.post(Route::Incoming(id), header.arg, &payload);
                    messages += 1;
                }
                Event::Reply(conn, echoed, payload) => {
                    assert_eq!((echoed, &payload[..]), (header(conn.0.into()), &b"hello"[..]));
                    replies += 1;
                }
                Event::Accepted(_) | Event::Lost(_) | Event::Closed(_) => {}
                other => panic!("{other:?}"),
            }
        }
    });
    let ranks: Vec<_> = (0..RANKS).map(|_| rank.spawn()).collect();
    let addresses: Vec<_> = ranks.iter().map(|child| child.line.hear()).collect();
    for address in &addresses {
        ranks.iter().for_each(|child| child.line.tell(address));
    }
    ranks.into_iter().for_each(|child| child.finish());
}
