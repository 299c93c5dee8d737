use std::collections::VecDeque;

use super::*;
use crate::{
    file::{Purpose, Sealed},
    layout::Slot,
    shared::Mapped,
};

fn slot() -> Mapped<Slot> {
    let file = Sealed::create(Purpose::Worker, 2 * Slot::STRIDE).unwrap();
    Mapped::new(&file, Slot::STRIDE).unwrap()
}

#[derive(Debug, PartialEq)]
enum Entry {
    /// Its first word holds its length.
    Record(Vec<u8>),
    Inline(Header, Vec<u8>),
    Bulk(Header, u32, usize),
}

/// Takes up to `wanted` deliveries, and calls `after` behind each.
struct Collector<F> {
    entries: VecDeque<Entry>,
    wanted: usize,
    after: F,
}

fn collect(consumer: &mut Consumer, ring: &Ring, wanted: usize) -> Result<VecDeque<Entry>> {
    let mut collector = Collector { entries: VecDeque::new(), wanted, after: || {} };
    consumer.drain(ring, &mut collector).map(|_| collector.entries)
}

impl<F: FnMut()> Sink for Collector<F> {
    fn wants_more(&self) -> bool {
        self.entries.len() < self.wanted
    }

    fn records(&mut self, records: View<'_>) -> usize {
        let len = u64::from_ne_bytes(records.chunk(0, WORD).to_array().unwrap()) as usize - 1;
        let Some(record) = records.get(0, len) else { return 0 };
        self.entries.push_back(Entry::Record(record.to_vec()));
        (self.after)();
        len
    }

    fn message(&mut self, header: Header, payload: Payload<'_>) -> Result<()> {
        self.entries.push_back(match payload {
            Payload::Inline(bytes) => Entry::Inline(header, bytes.to_vec()),
            Payload::Bulk { place, len } => Entry::Bulk(header, place, len),
        });
        Ok(())
    }

    fn returned_space(&mut self) {}
}

/// Writes an entry, or returns the size that there is no room for.
fn write(producer: &mut Producer, ring: &Ring, entry: &Entry) -> Result<(), usize> {
    let size = match entry {
        Entry::Record(bytes) => bytes.len(),
        Entry::Inline(_, bytes) => message_size(bytes.len()),
        Entry::Bulk(.., len) => message_size(*len),
    };
    let had_room = producer.has_room(ring, size);
    if producer.reserve(ring, size).unwrap() == Reserved::Full {
        assert!(!had_room);
        return Err(size);
    }
    let room = producer.room();
    assert!(ring.entries.view(room.start, size).view().to_vec().iter().all(|&byte| byte == 0));
    match *entry {
        Entry::Record(ref bytes) => {
            ring.entries.write(room.start, bytes[..].into());
            producer.advance(size);
        }
        Entry::Inline(header, ref it) => {
            producer.write(ring, header, Payload::Inline(it[..].into()))
        }
        Entry::Bulk(header, place, len) => {
            producer.write(ring, header, Payload::Bulk { place, len })
        }
    }
    Ok(())
}

fn record(len: usize) -> Entry {
    Entry::Record([&(len as u64 | RECORD_MARK).to_ne_bytes()[..], &vec![0xff; len - WORD]].concat())
}

#[test]
fn entries_of_every_shape_arrive_whole_and_in_order_over_many_laps() {
    for seed in 0..12 {
        let (slot, mut rng) = (slot(), fastrand::Rng::with_seed(seed));
        let ring = &slot.messages.ring;
        let (mut producer, mut consumer) = (Producer::default(), Consumer::default());
        let mut expected = VecDeque::new();
        let longest = [16, 256, MAX_RECORD][seed as usize % 3];
        for _ in 0..5000 {
            let header = Header { tag: rng.u64(..), arg: rng.u64(..) };
            let len = rng.usize(1..=longest);
            let entry = match rng.u8(..4) {
                0 => Entry::Inline(header, vec![rng.u8(..); (len - 1).min(MAX_INLINE)]),
                1 => Entry::Bulk(header, rng.u32(..), rng.usize(MAX_INLINE + 1..=MAX_PAYLOAD)),
                _ => record(len.next_multiple_of(RECORD_ALIGN)),
            };
            // With some seeds the consumer keeps up, so that the ring stays narrow at first.
            let mut is_due = seed >= 6 && rng.u8(..4) == 0;
            while std::mem::take(&mut is_due) || write(&mut producer, ring, &entry).is_err() {
                for got in collect(&mut consumer, ring, 1 << rng.u32(..12)).unwrap() {
                    assert!(Some(got) == expected.pop_front(), "seed {seed}");
                }
                let is_stuck = expected.is_empty() && !producer.has_room(ring, MAX_RECORD);
                assert!(!is_stuck, "an empty ring is full, seed {seed}");
            }
            expected.push_back(entry);
        }
        let rest = collect(&mut consumer, ring, usize::MAX).unwrap();
        assert!(rest == expected, "one drain takes all that the ring held, seed {seed}");
    }
}

#[test]
fn space_that_was_never_used_cannot_be_returned() {
    let slot = slot();
    slot.messages.ring.returned.position.store(16, Relaxed);
    let reserved = Producer::default().reserve(&slot.messages.ring, 16);
    assert_eq!(reserved.unwrap_err().kind(), ErrorKind::Protocol);
}

#[test]
fn a_producer_that_never_stops_does_not_hold_the_consumer() {
    let (slot, mut producer) = (slot(), Producer::default());
    let ring = &slot.messages.ring;
    let mut after = || write(&mut producer, ring, &record(16)).unwrap();
    after();
    let mut collector = Collector { entries: VecDeque::new(), wanted: usize::MAX, after };
    let count = Consumer::default().drain(ring, &mut collector).unwrap();
    assert!((NARROW_RING / 32..=MIDDLE_RING / 16).contains(&count), "{count}");
}

#[test]
fn a_damaged_entry_is_an_error() {
    let too_long = (MAX_PAYLOAD as u64 + 1) << LEN_SHIFT | BULK;
    let too_short = 8 << LEN_SHIFT | BULK;
    for first in [8, too_long, too_short, RECORD_MARK, 24 | RECORD_MARK, 1 << 20 | RECORD_MARK] {
        let slot = slot();
        slot.messages.ring.entries.word(0).store(first, Relaxed);
        let drained = collect(&mut Consumer::default(), &slot.messages.ring, usize::MAX);
        assert_eq!(drained.unwrap_err().kind(), ErrorKind::Protocol, "{first:#x}");
    }
}

#[test]
fn only_a_ring_that_is_busy_and_full_grows_to_the_largest_size() {
    let (slot, header) = (slot(), Header::default());
    let (ring, size) = (&slot.messages.ring, message_size(MAX_INLINE));
    let (mut producer, mut consumer) = (Producer::default(), Consumer::default());
    let write = |producer: &mut Producer| {
        let has_room = producer.reserve(ring, size).unwrap() != Reserved::Full;
        has_room.then(|| producer.write(ring, header, Payload::Inline([7; MAX_INLINE][..].into())))
    };
    let mut fill_and_empty = |producer: &mut Producer| {
        let count = std::iter::from_fn(|| write(producer)).count();
        assert_eq!(collect(&mut consumer, ring, usize::MAX).unwrap().len(), count);
        count * size
    };
    assert!(fill_and_empty(&mut producer) <= MIDDLE_RING);
    // Other tests may hold the permits that lead there.
    PERMITS[Need::Busy as usize].fetch_add(1, Relaxed);
    producer.wide = Some(WidePermit(Need::Busy));
    let most = (0..4).map(|_| fill_and_empty(&mut producer)).max().unwrap();
    assert!((WIDE_RING - 3 * size..=WIDE_RING).contains(&most), "{most}");
}
