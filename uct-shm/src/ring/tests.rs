use std::collections::VecDeque;

use super::*;
use crate::{
    file::{Owner, Published, Purpose},
    layout::Slot,
    procfs::PipeName,
    shared::Mapped,
};

fn slot() -> Mapped<Slot> {
    let owner = Owner { domain: 0, barriers: false };
    let file = Published::new(Purpose::Worker, 2 * Slot::STRIDE, owner, PipeName::default());
    Mapped::new(&file.unwrap().file, Slot::STRIDE).unwrap()
}

/// Sends `count` random messages, draining in random amounts, and checks all that arrives.
fn exchange(ring: &Ring, producer: &mut Producer, consumer: &mut Consumer, seed: u64, count: u32) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let source: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(2 * MAX_PAYLOAD).collect();
    let mut expected = VecDeque::<(Header, &[u8])>::new();
    let mut drain = |expected: &mut VecDeque<(Header, &[u8])>, most: usize| {
        let left = std::cell::Cell::new(most);
        let wanted = || left.replace(left.get().saturating_sub(1)) > 0;
        let check = |header, payload: View<'_>| {
            assert!(expected.pop_front() == Some((header, &payload.to_vec())), "seed {seed}");
        };
        consumer.drain(ring, wanted, check).unwrap();
    };
    let longest = [8, MAX_INLINE, 2 * MAX_INLINE, MAX_PAYLOAD][seed as usize % 4];
    for _ in 0..count {
        let len = *rng.choice(&[8, 8, longest, rng.clone().usize(..=longest)]).unwrap();
        let header =
            Header { tag: rng.u64(..5) / 4 * u64::MAX, arg: rng.u64(..) >> rng.u32(20..28) };
        let payload = &source[rng.usize(..MAX_PAYLOAD)..][..len];
        while !producer.send_word(ring, header, payload.into())
            && producer.send(ring, header, payload.into()).unwrap() == Post::Full
        {
            assert!(!expected.is_empty(), "an empty ring is full, seed {seed}");
            assert!(!producer.has_room(ring));
            drain(&mut expected, 1 << rng.u32(..12));
        }
        expected.push_back((header, payload));
    }
    drain(&mut expected, usize::MAX);
    assert!(expected.is_empty(), "one drain takes all that the ring held, seed {seed}");
}

#[test]
fn messages_of_every_shape_arrive_whole_and_in_order_over_many_laps() {
    for seed in 0..8 {
        let (producer, consumer) = (&mut Producer::default(), &mut Consumer::default());
        exchange(&slot().messages.ring, producer, consumer, seed, 10_000);
    }
}

#[test]
fn the_bulk_position_wraps_with_no_false_full_and_no_false_empty() {
    let slot = slot();
    let start = Position { records: 0, bulk: (BULK_SPACE as u64).wrapping_neg() };
    slot.messages.ring.returned.bulk.store(start.bulk, Relaxed);
    let mut producer = Producer { next: start, limit: start, ..Producer::default() };
    let mut consumer = Consumer { next: start, returned: start, tag: 0 };
    exchange(&slot.messages.ring, &mut producer, &mut consumer, 3, 300);
    assert!(consumer.next.bulk < start.bulk);
}

#[test]
fn a_word_with_a_repeated_tag_takes_sixteen_bytes() {
    let (slot, mut producer) = (slot(), Producer::default());
    let mut send =
        |arg| producer.send(&slot.messages.ring, Header { tag: 0, arg }, [0; 8][..].into());
    let sent = (0..).take_while(|&arg| send(arg) == Ok(Post::Accepted)).count();
    assert_eq!(sent, RECORD_SPACE / 16);
}

#[test]
fn space_that_was_never_used_cannot_be_returned() {
    for pick in
        [|it: &Returned| it.records.store(16, Relaxed), |it: &Returned| it.bulk.store(1, Relaxed)]
    {
        let slot = slot();
        pick(&slot.messages.ring.returned);
        let sent = Producer::default().send(&slot.messages.ring, Header::default(), View::EMPTY);
        assert_eq!(sent.unwrap_err().kind(), ErrorKind::Protocol);
    }
}

#[test]
fn a_producer_that_never_stops_does_not_hold_the_consumer() {
    let slot = slot();
    let ring = &slot.messages.ring;
    let mut consumer = Consumer::default();
    let position = std::cell::Cell::new(0);
    ring.records.0.word(0).store(ONE_WORD, Relaxed);
    let refill = |_, _: View<'_>| {
        position.set(position.get() + 16);
        ring.records.0.word(record_offset(position.get())).store(ONE_WORD, Relaxed);
    };
    assert_eq!(consumer.drain(ring, || true, refill).unwrap().messages, RECORD_SPACE / 16);
}

#[test]
fn a_damaged_record_is_an_error() {
    for first in [NEW_TAG, (MAX_PAYLOAD as u64 + 1) << LEN_SHIFT | READY] {
        let slot = slot();
        slot.messages.ring.records.0.word(0).store(first, Relaxed);
        let drained = Consumer::default().drain(&slot.messages.ring, || true, |_, _| panic!());
        assert_eq!(drained.unwrap_err().kind(), ErrorKind::Protocol);
    }
}

#[test]
fn one_drain_takes_the_small_message_behind_a_full_bulk_space() {
    let (slot, payload) = (slot(), vec![0; MAX_PAYLOAD]);
    let (ring, header) = (&slot.messages.ring, Header::default());
    let (mut producer, mut consumer) = (Producer::default(), Consumer::default());
    for lap in 0..4 {
        let mut send = |len| producer.send(ring, header, payload[..len].into()).unwrap();
        let sent = (0..).take_while(|_| send(MAX_PAYLOAD) == Post::Accepted).count();
        assert_eq!(send(1), Post::Accepted);
        assert_eq!(consumer.drain(ring, || true, |_, _| {}).unwrap().messages, sent + 1, "{lap}");
    }
}
