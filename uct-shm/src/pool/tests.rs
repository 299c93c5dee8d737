use std::collections::VecDeque;

use super::*;
use crate::{
    file::{Purpose, Sealed},
    layout::{Inbox, Slot},
    shared::{Mapped, Shareable},
};

fn zeroed<T: Shareable>() -> Mapped<T> {
    Mapped::new(&Sealed::create(Purpose::Worker, size_of::<T>() as u64).unwrap(), 0).unwrap()
}

fn leased(pool: &Pool) -> usize {
    pool.leases.iter().filter(|lease| lease.0.load(Relaxed) != FREE).count()
}

#[test]
fn the_bulk_position_wraps_with_no_payload_overwritten_and_no_chunk_lost() {
    let (inbox, slot) = (zeroed::<Inbox>(), zeroed::<Slot>());
    let space = slot.messages.space(Tag(1), &inbox.pool);
    // A lease holds the low 32 bits of the count.
    let start = (1 << 32) - 3 * POOL_BYTES;
    let mut writer = Writer { sent: start, ..Writer::default() };
    let reader = Reader { received: start.into(), ..Reader::new(Tag(1)) };
    let (mut rng, mut unread) = (fastrand::Rng::with_seed(1), VecDeque::new());
    let read = |unread: &mut VecDeque<(u32, Vec<u8>)>, count| {
        for (place, payload) in unread.drain(..count) {
            reader.read(space, place, payload.len(), |it| assert!(it.to_vec() == payload)).unwrap();
        }
        reader.end_lease(space.pool);
    };
    while writer.sent < start + 6 * POOL_BYTES {
        let payload = vec![rng.u8(..); rng.usize(1..=CHUNK)];
        match writer.write(space, Parts::whole(&payload[..]), || true).unwrap() {
            Some(place) => unread.push_back((place, payload)),
            None => {
                assert!(!unread.is_empty(), "it is full with nothing in it");
                let count = rng.usize(1..=unread.len());
                read(&mut unread, count);
            }
        }
    }
    let count = unread.len();
    read(&mut unread, count);
    assert_eq!(leased(&inbox.pool), 0);
}

#[test]
fn a_sender_that_stops_within_a_payload_keeps_one_chunk() {
    let (inbox, slot) = (zeroed::<Inbox>(), zeroed::<Slot>());
    let (space, mut writer) = (slot.messages.space(Tag(1), &inbox.pool), Writer::default());
    let payload = vec![7; CHUNK];
    (0..5).for_each(|_| {
        _ = writer.write(space, Parts::whole(&payload[..]), || true).unwrap().unwrap()
    });
    let while_stopped = || {
        assert_eq!(leased(&inbox.pool), 6);
        space.free_written();
        assert_eq!(leased(&inbox.pool), 1);
        false
    };
    assert_eq!(writer.write(space, Parts::whole(&payload[..]), while_stopped), Ok(None));
    assert_eq!(leased(&inbox.pool), 0);
}

#[test]
fn pinned_payloads_stay_whole_and_leave_half_of_the_pool_to_senders() {
    let (inbox, slot) = (zeroed::<Inbox>(), zeroed::<Slot>());
    let (pool, space) = (&inbox.pool, slot.messages.space(Tag(1), &inbox.pool));
    let (mut writer, reader, mut pinned) = (Writer::default(), Reader::new(Tag(1)), Vec::new());
    for lap in 0..3 {
        for byte in 0..=255 {
            let payload = vec![byte; CHUNK / 3];
            let place = writer.write(space, Parts::whole(&payload[..]), || true).unwrap().unwrap();
            assert!((place as usize) < SPARE * CHUNK);
            let keep = |_: View<'_>| {
                pinned.extend(pool.pin(place).then_some((place, payload)));
            };
            reader.read(space, place, CHUNK / 3, keep).unwrap();
        }
        reader.end_lease(space.pool);
        assert_eq!((0..CHUNKS).filter(|&it| pool.is_free(it)).count(), CHUNKS / 2, "lap {lap}");
        for (place, payload) in pinned.drain(..) {
            assert!(pool.chunks.read(place as usize, payload.len(), |it| it.to_vec()) == payload);
            pool.unpin(place);
        }
        assert!((0..CHUNKS).all(|chunk| pool.is_free(chunk)));
    }
}

#[test]
fn the_padding_between_a_payloads_parts_shows_nothing_of_earlier_ones() {
    let (inbox, slot) = (zeroed::<Inbox>(), zeroed::<Slot>());
    let space = slot.messages.space(Tag(1), &inbox.pool);
    for len in 0..40 {
        inbox.pool.chunks.write(0, [0xff; 100][..].into());
        let parts = Parts([1; 40][..len].into(), [2; 9][..].into());
        let place = Writer::default().write(space, parts, || true).unwrap().unwrap();
        let expected = [vec![1; len], vec![0; len.next_multiple_of(16) - len], vec![2; 9]].concat();
        assert_eq!(inbox.pool.chunks.read(place as usize, parts.len(), |it| it.to_vec()), expected);
        inbox.pool.free_all(Tag(1));
    }
}

#[test]
fn many_senders_pin_half_of_the_pool_however_their_pins_come_and_go() {
    let inbox = zeroed::<Inbox>();
    let pool = &inbox.pool;
    let mut links: Vec<_> = (1..=CHUNKS as u32)
        .map(|tag| (zeroed::<Slot>(), Writer::default(), Reader::new(Tag(tag))))
        .collect();
    for keeps in [false, true] {
        for (slot, writer, reader) in &mut links {
            let space = slot.messages.space(reader.tag(), pool);
            let place =
                writer.write(space, Parts::whole(&[7; 3000][..]), || true).unwrap().unwrap();
            let handle = |_: View<'_>| {
                if pool.pin(place) && !keeps {
                    pool.unpin(place);
                }
            };
            reader.read(space, place, 3000, handle).unwrap();
        }
    }
    assert_eq!((0..CHUNKS).filter(|&chunk| pool.is_pinned(chunk)).count(), CHUNKS / 2);
}

#[test]
fn a_sender_that_rotates_takes_all_chunks_in_turn_unless_it_has_many_peers() {
    for (rotates, peers, chunks_each) in
        [(true, 1, CHUNKS), (true, 8, 8), (true, 2 * CHUNKS, 1), (false, 1, 1)]
    {
        rotation::settle(rotates);
        let new = |_| {
            let writer = Writer { sent: ROTATE_AFTER, ..Writer::default() };
            let reader = Reader { received: ROTATE_AFTER.into(), ..Reader::new(Tag(1)) };
            (zeroed::<Inbox>(), zeroed::<Slot>(), writer, reader, 0u64)
        };
        let mut links: Vec<_> = (0..peers).map(new).collect();
        for turn in 0..6 * LAP as usize {
            let (inbox, slot, writer, reader, used) = &mut links[turn % peers];
            let space = slot.messages.space(Tag(1), &inbox.pool);
            let place = writer.write(space, Parts::whole(&[7; CHUNK][..]), || true);
            let place = place.unwrap().unwrap();
            reader.release(space.pool, place, CHUNK);
            // The first lap may have begun anywhere.
            *used |= u64::from(turn >= 2 * LAP as usize) << (place as usize / CHUNK);
        }
        assert!(links.iter().all(|it| it.4.count_ones() as usize == chunks_each), "{peers} peers");
    }
}

#[test]
fn a_trim_spares_an_unread_payload_that_ends_4_gib_after_the_last() {
    let (inbox, slot) = (zeroed::<Inbox>(), zeroed::<Slot>());
    let space = slot.messages.space(Tag(1), &inbox.pool);
    (0..CHUNKS).for_each(|chunk| assert!(inbox.pool.try_lease(chunk, Tag(2).lease(0))));
    let (mut writer, reader) = (Writer::default(), Reader::new(Tag(1)));
    for byte in [1, 2] {
        let payload = [byte; 4096];
        let place = writer.write(space, Parts::whole(&payload[..]), || true).unwrap().unwrap();
        assert!(!reader.trim(space));
        reader.read(space, place, payload.len(), |it| assert!(it.to_vec() == payload)).unwrap();
        // As if the rest had gone through the pool.
        writer.sent += (1 << 32) - payload.len() as u64;
        reader.received.store(writer.sent, Relaxed);
    }
    assert!(reader.trim(space));
}
