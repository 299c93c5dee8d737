//! What only shows from inside: parking, slots and their memory, and peers that scribble on them.

use std::{mem::offset_of, time::Instant};

use uct_core::{
    conformance::{Event, Recorder},
    os,
};

use super::*;
use crate::{
    Config,
    layout::{OUTGOING_CALLS, message_tag},
    shared::CHUNKS,
};

/// Two workers of one domain, and the target's end of each of `conns`.
fn pair(conns: &[ConnId]) -> (ShmTransport, ShmTransport, Vec<InboundId>) {
    let home = Home::new(&Config::default()).unwrap();
    let [mut origin, mut target] =
        [(); 2].map(|()| ShmTransport::new(home.clone(), Alarm::new()).unwrap());
    let inbound = conns.iter().map(|&conn| open(&mut origin, &mut target, conn)).collect();
    (origin, target, inbound)
}

fn open(origin: &mut ShmTransport, target: &mut ShmTransport, conn: ConnId) -> InboundId {
    assert_eq!(origin.connect(conn, &target.address()), Ok(Connect::Ready));
    send(origin, conn, 8);
    match events(target)[..] {
        [Event::Accepted(id), Event::Message(..)] => id,
        ref other => panic!("{other:?}"),
    }
}

fn send(origin: &mut ShmTransport, conn: ConnId, len: usize) {
    assert_eq!(origin.send(conn, Header::default(), vec![7; len][..].into()), Ok(Post::Accepted));
}

fn events(transport: &mut ShmTransport) -> Vec<Event> {
    let mut recorder = Recorder::default();
    while transport.progress(&mut recorder) > 0 {}
    recorder.take()
}

fn backed_bytes(transport: &ShmTransport) -> usize {
    rustix::fs::fstat(transport.local.published.file.fd()).unwrap().st_blocks as usize * 512
}

#[test]
fn idle_connections_are_parked_and_a_message_brings_one_back() {
    let conns: Vec<_> = (0..100).map(ConnId).collect();
    let (mut origin, mut target, inbound) = pair(&conns);
    // Enough for this sender to drop its fence.
    (0..200).for_each(|_| send(&mut origin, conns[42], 8));
    for _ in 0..3 * links::LOOKS_PER_SWEEP {
        target.progress(&mut Recorder::default());
    }
    assert_eq!(target.links.polled(), 0);

    send(&mut origin, conns[42], 8);
    assert_eq!(events(&mut target), [Event::Message(inbound[42], Header::default(), vec![7; 8])]);
    assert_eq!(target.links.polled(), 1);
}

#[test]
fn a_connection_takes_memory_only_as_it_is_used_and_gives_it_all_back() {
    let (mut origin, mut target, _) = pair(&[]);
    let (page, idle) = (rustix::param::page_size(), backed_bytes(&target));
    assert!(idle <= (40 << 10).max(page));
    assert_eq!(origin.connect(ConnId(1), &target.address()), Ok(Connect::Ready));
    assert_eq!(backed_bytes(&target), idle);

    for _ in 0..100 {
        assert_eq!(open(&mut origin, &mut target, ConnId(0)), InboundId(0));
        assert_eq!(backed_bytes(&target), idle + 2 * page);
        (0..200).for_each(|_| send(&mut origin, ConnId(0), 8));
        assert_eq!(backed_bytes(&target), idle + (8 << 10).max(page) + page);
        events(&mut target);
        assert_eq!(origin.disconnect(ConnId(0)), Disconnect::Released);
        assert_eq!(events(&mut target), [Event::Lost(InboundId(0))]);
        assert_eq!(backed_bytes(&target), idle);
    }
}

#[test]
fn an_empty_pool_blocks_nobody_and_only_the_pool_keeps_its_memory() {
    let conns: Vec<_> = (0..3 * CHUNKS as u32).map(ConnId).collect();
    let (mut origin, mut target, _) = pair(&conns);
    let (page, before) = (rustix::param::page_size(), backed_bytes(&target));
    for _ in 0..3 {
        conns.iter().for_each(|&conn| send(&mut origin, conn, MAX_PAYLOAD));
        let whole = |it: &Event| matches!(it, Event::Message(.., it) if *it == [7; MAX_PAYLOAD]);
        assert_eq!(events(&mut target).into_iter().filter(whole).count(), conns.len());
        assert_eq!(target.arm(), Arm::Armed);
        // Where pages are larger than 4 KiB, a spare chunk shares one with a ring.
        let shared = if page > 4096 { conns.len() * page } else { 0 };
        assert!(backed_bytes(&target) <= before + CHUNKS * MAX_PAYLOAD + 2 * page + shared);
    }
}

#[test]
fn the_chunks_of_unread_payloads_come_back_when_a_connection_ends() {
    for is_evicted in [false, true] {
        let (mut origin, mut target, inbound) = pair(&[ConnId(0)]);
        (0..CHUNKS).for_each(|_| send(&mut origin, ConnId(0), MAX_PAYLOAD));
        let is_used = |it: &ShmTransport| it.local.inbox.pool.is_used_by(message_tag(inbound[0]));
        assert!(is_used(&target));
        if is_evicted {
            target.evict(inbound[0]);
        } else {
            assert_eq!(origin.disconnect(ConnId(0)), Disconnect::Released);
            assert_eq!(events(&mut target), [Event::Lost(inbound[0])]);
        }
        assert!(!is_used(&target));
    }
}

#[test]
fn an_evicted_slot_is_reused_only_after_its_origin_lets_go() {
    let (mut origin, mut target, inbound) = pair(&[ConnId(0)]);
    target.evict(inbound[0]);
    send(&mut origin, ConnId(0), 8);
    assert_ne!(open(&mut origin, &mut target, ConnId(1)), inbound[0]);

    assert!(matches!(events(&mut origin)[..], [Event::Failed(ConnId(0), _)]));
    assert_eq!(events(&mut target), []);
    assert_eq!(open(&mut origin, &mut target, ConnId(2)), inbound[0]);
}

#[test]
fn connections_that_share_a_doorbell_number_each_get_their_replies() {
    let conns = [ConnId(5), ConnId(5 + OUTGOING_CALLS)];
    let (mut origin, mut target, inbound) = pair(&conns);
    for (conn, id) in conns.into_iter().zip(inbound) {
        assert_eq!(origin.arm(), Arm::Armed);
        target.acknowledge(id, 1);
        assert_eq!(events(&mut origin), [Event::Acknowledged(conn, 1)]);
    }
}

#[test]
fn a_corrupt_ring_fails_its_own_connection_only() {
    for channel in [offset_of!(Slot, messages), offset_of!(Slot, replies)] {
        let (mut origin, mut target, inbound) = pair(&[ConnId(0), ConnId(1)]);
        target.acknowledge(inbound[0], 1);
        let at = Slot::offset(inbound[0]) + channel as u64 + 512;
        rustix::io::pwrite(target.local.published.file.fd(), &[0xfe; 2048], at).unwrap();

        let seen = [events(&mut origin), events(&mut target), events(&mut origin)].concat();
        assert!(seen.contains(&Event::Lost(inbound[0])), "{seen:?}");
        let is_failure = |it: &Event| matches!(it, Event::Failed(ConnId(0), e) if e.kind() == ErrorKind::Protocol);
        assert!(seen.iter().any(is_failure), "{seen:?}");

        send(&mut origin, ConnId(1), 8);
        assert_eq!(
            events(&mut target),
            [Event::Message(inbound[1], Header::default(), vec![7; 8])]
        );
    }
}

/// The claim of an origin that has ended.
fn dead_claim() -> u64 {
    Home::new(&Config::default()).unwrap().peers.directory.domain.to_claim(Way::Procfs)
}

#[track_caller]
fn sleep_until_free(target: &mut ShmTransport, slot: InboundId) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while events(target).is_empty() && target.local.inbox.claim_on(slot).is_some() {
        let left = deadline.checked_duration_since(Instant::now()).expect("the slot is freed");
        if target.arm() == Arm::Armed {
            assert!(os::sleep([target.descriptor().unwrap()], Some(left)), "the worker is woken");
        }
    }
    assert_eq!(target.local.inbox.claim_on(slot), None);
}

#[test]
fn a_slot_is_kept_while_its_silent_origin_lives_and_freed_when_that_ends() {
    for way in [Way::Procfs, Way::Socket] {
        let (_, mut target, _) = pair(&[]);
        let origin = Home::new(&Config::default()).unwrap();
        let claim = origin.peers.directory.domain.to_claim(way);
        let slot = target.local.inbox.claim(1, claim).unwrap();
        for call in [Call::Incoming(slot), Call::Review] {
            let _ = target.local.inbox.doorbell.ring(call.number());
            assert_eq!(events(&mut target), []);
            assert_eq!(target.local.inbox.claim_on(slot), Some(claim));
        }
        drop(origin);
        sleep_until_free(&mut target, slot);
    }
}

#[test]
fn later_connections_find_the_slot_of_an_origin_that_died_before_it_rang() {
    let (mut origin, mut target, _) = pair(&[]);
    let slot = target.local.inbox.claim(1, dead_claim()).unwrap();
    for _ in 0..2 {
        let id = open(&mut origin, &mut target, ConnId(0));
        assert_eq!(origin.disconnect(ConnId(0)), Disconnect::Released);
        assert_eq!(events(&mut target), [Event::Lost(id)]);
    }
    sleep_until_free(&mut target, slot);
}

#[test]
fn a_connection_keeps_its_replies_when_the_count_of_links_has_wrapped() {
    let (mut origin, mut target, inbound) = pair(&[ConnId(0)]);
    origin.outgoing.opened += (1 << 31) - 1;
    open(&mut origin, &mut target, ConnId(1));
    let reply = |target: &mut ShmTransport, byte| {
        let sent = target.reply(inbound[0], Header::default(), vec![byte; MAX_PAYLOAD][..].into());
        assert_eq!(sent, Ok(Post::Accepted));
    };
    reply(&mut target, 1);
    assert_eq!(origin.disconnect(ConnId(1)), Disconnect::Released);
    events(&mut target);
    reply(&mut target, 2);
    let first_byte = |it| if let Event::Reply(.., bytes) = it { Some(bytes[0]) } else { None };
    assert_eq!(events(&mut origin).into_iter().filter_map(first_byte).collect::<Vec<_>>(), [1, 2]);
    assert_eq!(origin.outgoing.tags.len(), 1);
}
