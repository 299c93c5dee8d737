//! A queue from one producer to one consumer, neither of which trusts the other.
//!
//! An entry starts with a word that is never zero and is stored last, so the ready flag shares a
//! cache line with the payload. The consumer zeroes entries before it gives their space back. That
//! also takes the lines out of the producer's cache, which then fetches them several at a time; lines
//! that both cores still held, it would have to claim one by one.
//!
//! ```text
//! a record:  | the core's: 63 | RECORD_MARK |, and the rest is the core's too
//! a message: | place: 32 | length: 24 | INLINE or BULK: 8 |, tag, arg, [payload, if INLINE]
//! a wrap:    | WRAP |: the next entry is at the start
//! ```
//!
//! Only the producer decides where a lap ends, so a ring can grow with no word to the consumer. A
//! position is the number of the lap times [`LAP_STRIDE`], plus the offset.

use std::{
    ops::Range,
    sync::atomic::{
        AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use uct_core::{Error, ErrorKind, Header, RECORD_ALIGN, RECORD_MARK, Result, View};

use crate::shared::{
    AtomicU64, Bytes, FIRST_PAGE, LINE, MAX_BATCH, MAX_PAYLOAD, MAX_RECORD, MIDDLE_RING,
    NARROW_RING, RETURN_EVERY, WIDE_RING,
};

const INLINE: u64 = 2;
const BULK: u64 = 4;
const WRAP: u64 = 6;
const LEN_SHIFT: u32 = 8;
const PLACE_SHIFT: u32 = 32;

const WORD: usize = 8;
const MESSAGE_HEAD: usize = 3 * WORD;
/// The largest payload that travels inside its entry.
pub(crate) const MAX_INLINE: usize = MAX_RECORD - MESSAGE_HEAD;
const LAP_STRIDE: u64 = WIDE_RING.next_power_of_two() as u64;
/// After this many laps a ring counts as busy.
const BUSY_LAPS: u64 = 16;

// What the consumer holds back never keeps an entry out of an empty ring.
const _: () = assert!(2 * (MAX_RECORD + RECORD_ALIGN) + RETURN_EVERY <= NARROW_RING);
const _: () = assert!(LINE <= RETURN_EVERY && MAX_RECORD <= MAX_BATCH);

/// The shared part of a ring. All zeros is an empty one.
#[repr(C)]
#[cfg_attr(all(test, loom), derive(Default))]
pub(crate) struct Ring {
    pub(crate) returned: Returned,
    pub(crate) entries: Bytes<{ WIDE_RING / WORD }>,
}

/// What the consumer has given back.
#[repr(C, align(128))]
#[cfg_attr(all(test, loom), derive(Default))]
pub(crate) struct Returned {
    /// The position up to which the ring is zeroed.
    position: AtomicU64,
    /// How many bytes of bulk payloads had been read after the last message that had one.
    pub(crate) bulk: AtomicU64,
    /// Grows after any space was given back, so that a producer has one word to watch.
    pub(crate) changes: AtomicU64,
}

/// Where a message's payload is.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Payload<'a> {
    /// At most [`MAX_INLINE`] bytes.
    Inline(View<'a>),
    /// At most [`MAX_PAYLOAD`] bytes, at a place that the `pool` module understands.
    Bulk { place: u32, len: usize },
}

/// The size of the entry for a payload of `len` bytes.
#[inline]
pub(crate) fn message_size(len: usize) -> usize {
    (MESSAGE_HEAD + if len <= MAX_INLINE { len } else { 0 }).next_multiple_of(RECORD_ALIGN)
}

fn offset(position: u64) -> usize {
    (position % LAP_STRIDE) as usize & !(RECORD_ALIGN - 1)
}

fn lap_start(position: u64) -> u64 {
    position - position % LAP_STRIDE
}

/// Why a ring may grow. Each reason has its own few permits in a process, so that rings to stalled
/// peers can't take those of busy ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Need {
    Full,
    Busy,
    /// As with a window of messages of a KiB or two.
    BusyAndFull,
}

impl Need {
    fn permits(self) -> usize {
        if self == Self::BusyAndFull { 4 } else { 16 }
    }

    fn ring_size(self) -> usize {
        if self == Self::BusyAndFull { WIDE_RING } else { MIDDLE_RING }
    }
}

#[derive(Debug)]
struct WidePermit(Need);

/// How many permits of each [`Need`] are out. Relaxed, since it guards no data.
static PERMITS: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];

impl WidePermit {
    fn take(need: Need) -> Option<Self> {
        let add = |out| (out < need.permits()).then_some(out + 1);
        PERMITS[need as usize].try_update(Relaxed, Relaxed, add).ok().map(|_| Self(need))
    }
}

impl Drop for WidePermit {
    fn drop(&mut self) {
        PERMITS[self.0 as usize].fetch_sub(1, Relaxed);
    }
}

/// The outcome of [`Producer::reserve`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reserved {
    Here,
    /// At the start of the ring. The consumer has to be told of the wrap, as of any entry.
    Wrapped,
    Full,
}

/// The writing end of a ring.
#[derive(Debug, Default)]
pub(crate) struct Producer {
    /// A lap takes 256 KiB of it, so even the smallest ring would need years at 3 GB/s to overflow it.
    next: u64,
    /// How far it may write without another look at the ring. A wrap always fits there.
    limit: u64,
    /// How many bytes are backed by memory. An untouched page costs nothing.
    backed: usize,
    wide: Option<WidePermit>,
}

impl Producer {
    /// Makes [`room`](Self::room) at least `len` bytes long, which is at most [`MAX_RECORD`].
    #[inline]
    pub(crate) fn reserve(&mut self, ring: &Ring, len: usize) -> Result<Reserved> {
        if self.next + len as u64 <= self.limit { Ok(Reserved::Here) } else { self.seek(ring, len) }
    }

    /// The offsets that may be written. They hold zeros.
    #[inline]
    pub(crate) fn room(&self) -> Range<usize> {
        let start = offset(self.next);
        start..start + (self.limit - self.next) as usize
    }

    /// Moves past entries that were written to the start of the room.
    #[inline]
    pub(crate) fn advance(&mut self, len: usize) {
        debug_assert!(len.is_multiple_of(RECORD_ALIGN) && len <= self.room().len());
        self.next = self.limit.min(self.next + len as u64);
    }

    /// Writes a message, for whose [`message_size`] there is room.
    #[inline]
    pub(crate) fn write(&mut self, ring: &Ring, header: Header, payload: Payload<'_>) {
        let (entries, at) = (&ring.entries, offset(self.next));
        let (kind, len) = match payload {
            Payload::Inline(bytes) => {
                // The consumer polls the first line, so that is taken from it once, and last.
                let (start, len) = (at + MESSAGE_HEAD, bytes.len());
                let near = LINE - start % LINE;
                if len > near {
                    entries.write(start + near, bytes.chunk(near, len));
                }
                entries.write(start, bytes.chunk(0, near));
                (INLINE, len)
            }
            Payload::Bulk { place, len } => (BULK | u64::from(place) << PLACE_SHIFT, len),
        };
        // Relaxed: the last store orders these.
        entries.word(at + WORD).store(header.tag, Relaxed);
        entries.word(at + 2 * WORD).store(header.arg, Relaxed);
        // Pairs with the load in `Consumer::peek`.
        entries.word(at).store(kind | (len as u64) << LEN_SHIFT, Release);
        self.advance(message_size(len));
    }

    /// Whether `len` bytes are worth another try.
    pub(crate) fn has_room(&self, ring: &Ring, len: usize) -> bool {
        // Relaxed: `seek` loads it again.
        let returned = ring.returned.position.load(Relaxed);
        returned > self.next || self.find(returned, len).is_some()
    }

    /// The free positions that take `len` bytes, here or at the start of the next lap.
    fn find(&self, returned: u64, len: usize) -> Option<Range<u64>> {
        let lap = lap_start(self.next);
        let fitting = |start: u64, end: u64| {
            (start + (len + RECORD_ALIGN) as u64 <= end).then(|| start..end - RECORD_ALIGN as u64)
        };
        if returned < lap {
            return fitting(self.next, returned + LAP_STRIDE);
        }
        let size = self.need().map_or(NARROW_RING, Need::ring_size);
        fitting(self.next, lap + size as u64)
            .or_else(|| fitting(lap + LAP_STRIDE, returned + LAP_STRIDE))
    }

    #[inline(never)]
    fn seek(&mut self, ring: &Ring, len: usize) -> Result<Reserved> {
        // Pairs with the store in `Consumer::give_back`.
        let returned = ring.returned.position.load(Acquire);
        if returned > self.next || returned % LAP_STRIDE > WIDE_RING as u64 {
            return Err(corrupt("it gave back more space than was used"));
        }
        let mut found = self.find(returned, len);
        if found.is_none() {
            match self.need() {
                None => self.widen(Need::Full),
                Some(Need::Busy) => self.widen(Need::BusyAndFull),
                Some(_) => {}
            }
            found = self.find(returned, len);
        }
        let Some(Range { start, end }) = found else { return Ok(Reserved::Full) };

        let needed = offset(start) + len + RECORD_ALIGN;
        if needed > self.backed {
            let steps = [FIRST_PAGE, NARROW_RING, MIDDLE_RING];
            let backed = steps.into_iter().find(|&step| needed <= step).unwrap_or(WIDE_RING);
            ring.entries.back(self.backed..backed)?;
            self.backed = backed;
        }
        let end = end.min(lap_start(start) + (self.backed - RECORD_ALIGN) as u64);
        self.limit = end - end % RECORD_ALIGN as u64;
        if start == self.next {
            return Ok(Reserved::Here);
        }
        // Pairs with the load in `Consumer::peek`.
        ring.entries.word(offset(self.next)).store(WRAP, Release);
        self.next = start;
        if start >= BUSY_LAPS * LAP_STRIDE && matches!(self.need(), None | Some(Need::Full)) {
            self.widen(Need::Busy);
        }
        Ok(Reserved::Wrapped)
    }

    fn need(&self) -> Option<Need> {
        self.wide.as_ref().map(|permit| permit.0)
    }

    /// Changes its permit for another, if one is to be had.
    fn widen(&mut self, need: Need) {
        self.wide = WidePermit::take(need).or(self.wide.take());
    }
}

/// What a [`Consumer`] hands its entries to.
pub(crate) trait Sink {
    /// Whether to go on to the next entry.
    fn wants_more(&self) -> bool;

    /// Runs the records at the start of the view, and returns how many bytes those took.
    fn records(&mut self, records: View<'_>) -> usize;

    fn message(&mut self, header: Header, payload: Payload<'_>) -> Result<()>;

    /// The producer has more room, and may be waiting for it.
    fn returned_space(&mut self);
}

/// The reading end of a ring.
#[derive(Debug, Default)]
pub(crate) struct Consumer {
    /// Its offset is below [`WIDE_RING`].
    next: u64,
    /// In the same lap.
    returned: u64,
}

impl Consumer {
    /// The word that is zero until there is an entry.
    pub(crate) fn head<'a>(&self, ring: &'a Ring) -> &'a AtomicU64 {
        ring.entries.word(offset(self.next))
    }

    /// The offsets at which the next records lie, as far as they are run at once.
    pub(crate) fn ahead(&self) -> Range<usize> {
        let at = offset(self.next);
        // The word behind the last entry is in the ring too.
        at..(at + MAX_BATCH).min(WIDE_RING - RECORD_ALIGN)
    }

    /// Moves past `size` bytes of entries, and says whether that gave space back.
    #[inline]
    pub(crate) fn advance(&mut self, ring: &Ring, size: usize) -> bool {
        self.next += size as u64;
        // At once, so that the producer can fill one part while the next is read.
        let is_due = self.next - self.returned >= RETURN_EVERY as u64;
        if is_due {
            let whole_lines = self.next - self.next % LINE as u64;
            self.give_back(ring, offset(whole_lines), whole_lines);
        }
        is_due
    }

    /// Delivers what the ring held at the call, and about one ring's worth at most. Returns the
    /// number of deliveries.
    #[inline(always)]
    pub(crate) fn drain(&mut self, ring: &Ring, sink: &mut impl Sink) -> Result<usize> {
        let (end, mut count) = (self.next + LAP_STRIDE, 0);
        loop {
            let first = self.peek(ring);
            if first == 0 || self.next >= end || !sink.wants_more() {
                return Ok(count);
            }
            count += 1;
            let Range { start: at, end: reach } = self.ahead();
            let left = reach - at;
            let size = if first & RECORD_MARK != 0 {
                ring.entries.read(at, left, |records| sink.records(records))
            } else if first == WRAP {
                // All of it, so that the next lap meets nothing of this one.
                self.give_back(ring, at + RECORD_ALIGN, lap_start(self.next) + LAP_STRIDE);
                self.next = self.returned;
                sink.returned_space();
                continue;
            } else {
                take_message(ring, at, left, first, sink)?
            };
            if size == 0 || size > left || !size.is_multiple_of(RECORD_ALIGN) {
                return Err(corrupt("a record is damaged"));
            }
            if self.advance(ring, size) {
                sink.returned_space();
            }
        }
    }

    fn peek(&self, ring: &Ring) -> u64 {
        // Pairs with the producer's store of an entry's first word.
        self.head(ring).load(Acquire)
    }

    /// Zeroes the ring up to offset `end`, and returns it up to `position`.
    #[inline(never)]
    fn give_back(&mut self, ring: &Ring, end: usize, position: u64) {
        ring.entries.zero(offset(self.returned)..end);
        self.returned = position;
        // Pairs with the load in `Producer::seek`.
        ring.returned.position.store(position, Release);
    }
}

/// Delivers the message at `at`, which may take `left` bytes, and returns its size.
#[inline(always)]
fn take_message(
    ring: &Ring,
    at: usize,
    left: usize,
    first: u64,
    sink: &mut impl Sink,
) -> Result<usize> {
    let len = (first as u32 >> LEN_SHIFT) as usize;
    let (kind, size) = (if len <= MAX_INLINE { INLINE } else { BULK }, message_size(len));
    if first % (1 << LEN_SHIFT) != kind || len > MAX_PAYLOAD || size > left {
        return Err(corrupt("a message is damaged"));
    }
    // Relaxed: `peek` orders these loads.
    let [tag, arg] = [1, 2].map(|word| ring.entries.word(at + word * WORD).load(Relaxed));
    let mut deliver = |payload: Payload<'_>| sink.message(Header { tag, arg }, payload);
    if kind == INLINE {
        ring.entries.read(at + MESSAGE_HEAD, len, |bytes| deliver(Payload::Inline(bytes)))?;
    } else {
        deliver(Payload::Bulk { place: (first >> PLACE_SHIFT) as u32, len })?;
    }
    Ok(size)
}

#[cold]
pub(crate) fn corrupt(problem: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer corrupted a shared-memory ring: {problem}"))
}

#[cfg(all(test, not(loom)))]
#[path = "ring/tests.rs"]
mod tests;
