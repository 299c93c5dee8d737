//! A queue of messages from one producer to one consumer, neither of which trusts the other.
//!
//! A record starts with a word that is never zero and is stored last, so the ready flag shares a
//! cache line with the payload. The consumer zeroes records before it gives their space back. That
//! also takes the lines out of the producer's cache, which then fetches them several at a time; lines
//! that both cores still held, it would have to claim one by one.
//!
//! ```text
//! first word: | arg: 40 | length: 20 | REWIND | WIDE_ARG | NEW_TAG | READY |
//! then:       [tag, if NEW_TAG] [arg, if WIDE_ARG] [payload, up to MAX_INLINE], padded to 16 bytes
//! ```
//!
//! Longer payloads lie in the bulk space, in the order of their records. Positions count bytes from
//! the start of the connection. Nothing is split at the end of a space: it runs on into slack, and
//! the bytes that it would have had at the start stay unused.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use uct_core::{Error, ErrorKind, Header, Post, Result, View};

use crate::shared::{
    AtomicU64, BACKED_RECORDS, BULK_ALIGN, BULK_SPACE, BulkWriter, Bytes, MAX_INLINE, MAX_PAYLOAD,
    NARROW_BULK, RECORD_PIECE, RECORD_SPACE,
};

const READY: u64 = 1;
const NEW_TAG: u64 = 2;
const WIDE_ARG: u64 = 4;
/// The payload skips the rest of the bulk space.
const REWIND: u64 = 8;
const LEN_SHIFT: u32 = 4;
const ARG_SHIFT: u32 = 24;
/// All but the arg of a first word, for a payload of one word.
const ONE_WORD: u64 = (WORD as u64) << LEN_SHIFT | READY;

const WORD: usize = 8;
const LINE: usize = 64;
const RECORD_ALIGN: usize = 16;
const MAX_RECORD: usize = (3 * WORD + MAX_INLINE).next_multiple_of(RECORD_ALIGN);
/// The consumer returns bulk space once this much has gathered.
const BULK_PIECE: usize = MAX_PAYLOAD / 2;

const _: () = assert!(RECORD_SPACE.is_power_of_two() && BULK_SPACE.is_power_of_two());
const _: () = assert!(RECORD_SPACE.is_multiple_of(RECORD_PIECE));
// What the consumer holds back never keeps a message out of an empty ring.
const _: () = assert!(RECORD_PIECE + MAX_RECORD <= RECORD_SPACE);
const _: () = assert!(BULK_PIECE + MAX_PAYLOAD <= NARROW_BULK);

/// The shared part of a ring. All zeros is an empty one.
#[repr(C)]
#[cfg_attr(all(test, loom), derive(Default))]
pub(crate) struct Ring {
    returned: Returned,
    records: Records,
    bulk: Bulk,
}

/// The positions up to which the consumer has given the two spaces back.
#[repr(C, align(128))]
#[cfg_attr(all(test, loom), derive(Default))]
struct Returned {
    records: AtomicU64,
    bulk: AtomicU64,
}

#[repr(C, align(128))]
#[cfg_attr(all(test, loom), derive(Default))]
struct Records(Bytes<{ (RECORD_SPACE + MAX_RECORD) / WORD }>);

#[repr(C, align(128))]
#[cfg_attr(all(test, loom), derive(Default))]
struct Bulk(Bytes<{ (BULK_SPACE + MAX_PAYLOAD) / WORD }>);

/// A position in each of the two spaces.
#[derive(Clone, Copy, Debug, Default)]
struct Position {
    /// It would take a century to overflow.
    records: u64,
    /// It skips ahead, so it may wrap. Compare with [`is_past`].
    bulk: u64,
}

#[inline(always)]
fn is_past(position: u64, mark: u64) -> bool {
    position.wrapping_sub(mark).cast_signed() > 0
}

/// Where the parts of a message go.
#[derive(Clone, Copy)]
struct Shape {
    /// The offset of the payload in its space.
    payload: usize,
    /// The offset of a wide arg.
    arg: usize,
    end: Position,
}

impl Shape {
    /// Every offset is within its space or slack, if `len` is at most [`MAX_PAYLOAD`].
    #[inline(always)]
    fn of(start: Position, first: u64, len: usize) -> Self {
        let at = record_offset(start.records);
        let words = 1 + usize::from(first & NEW_TAG != 0) + usize::from(first & WIDE_ARG != 0);
        let (payload, inline, bulk) = if len <= MAX_INLINE {
            (at + words * WORD, len, start.bulk)
        } else {
            let from =
                if first & REWIND == 0 { start.bulk } else { round_up(start.bulk, BULK_SPACE) };
            (bulk_offset(from), 0, from.wrapping_add(round_up(len as u64, BULK_ALIGN)))
        };
        let records = start.records + round_up((words * WORD + inline) as u64, RECORD_ALIGN);
        Self { payload, arg: at + (words - 1) * WORD, end: Position { records, bulk } }
    }
}

#[inline(always)]
fn round_up(position: u64, align: usize) -> u64 {
    position.wrapping_add(align as u64 - 1) & !(align as u64 - 1)
}

#[inline(always)]
fn record_offset(position: u64) -> usize {
    position as usize & (RECORD_SPACE - RECORD_ALIGN)
}

#[inline(always)]
fn bulk_offset(position: u64) -> usize {
    position as usize % BULK_SPACE
}

/// The writing end of a ring.
#[derive(Debug, Default)]
pub(crate) struct Producer {
    next: Position,
    /// How far it may write without another look at the ring.
    limit: Position,
    tag: u64,
    /// How many bytes of each space are backed by memory. An untouched page costs nothing.
    backed_records: usize,
    backed_bulk: usize,
    /// Where the last message that was refused would have ended.
    wanted: Position,
    writer: BulkWriter,
}

impl Producer {
    /// Sends the commonest kind of message, with no call and no loop. After `false`, use `send`.
    #[inline(always)]
    pub(crate) fn send_word(&mut self, ring: &Ring, header: Header, payload: View<'_>) -> bool {
        let (at, end) = (record_offset(self.next.records), self.next.records + 2 * WORD as u64);
        let fits = payload.len() == WORD
            && header.tag == self.tag
            && header.arg >> (64 - ARG_SHIFT) == 0
            && end <= self.limit.records;
        if fits {
            self.next.records = end;
            ring.records.0.write(at + WORD, payload);
            // Pairs with the load in `Consumer::peek`.
            ring.records.0.word(at).store(header.arg << ARG_SHIFT | ONE_WORD, Release);
        }
        fits
    }

    /// Sends any message.
    #[inline(always)]
    pub(crate) fn send(&mut self, ring: &Ring, header: Header, payload: View<'_>) -> Result<Post> {
        let len = payload.len();
        if len > MAX_PAYLOAD {
            return Err(too_long(len));
        }
        let rewinds = len > MAX_INLINE && bulk_offset(self.next.bulk) >= self.writer.lap();
        let first = READY
            | if header.tag == self.tag { 0 } else { NEW_TAG }
            | if header.arg >> (64 - ARG_SHIFT) == 0 { header.arg << ARG_SHIFT } else { WIDE_ARG }
            | if rewinds { REWIND } else { 0 }
            | (len as u64) << LEN_SHIFT;
        let shape = Shape::of(self.next, first, len);
        if !self.may_reach(shape.end) && !self.make_room(ring, shape.end)? {
            return Ok(Post::Full);
        }

        let (records, at) = (&ring.records.0, record_offset(self.next.records));
        if len <= MAX_INLINE {
            // The consumer polls the first line, so that is taken from it once, and last.
            let near = LINE - shape.payload % LINE;
            if len > near {
                records.write(shape.payload + near, payload.chunk(near, len));
            }
            records.write(shape.payload, payload.chunk(0, near));
        } else {
            if shape.payload + len > self.backed_bulk {
                back(&ring.bulk.0, &mut self.backed_bulk, shape.payload + len)?;
            }
            ring.bulk.0.write_bulk(shape.payload, payload, &mut self.writer);
        }
        // Relaxed: the last store orders these.
        if first & NEW_TAG != 0 {
            records.word(at + WORD).store(header.tag, Relaxed);
            self.tag = header.tag;
        }
        if first & WIDE_ARG != 0 {
            records.word(shape.arg).store(header.arg, Relaxed);
        }
        self.next = shape.end;
        // Pairs with the load in `Consumer::peek`.
        records.word(at).store(first, Release);
        Ok(Post::Accepted)
    }

    /// The address of the next record.
    #[cfg(not(all(test, loom)))]
    #[inline(always)]
    pub(crate) fn next_address(&self, ring: &Ring) -> usize {
        ring.records.0.word(record_offset(self.next.records)).as_ptr().addr()
    }

    /// Whether the message that was last refused is worth another try.
    pub(crate) fn has_room(&mut self, ring: &Ring) -> bool {
        // The next `send` meets the same error, and returns it.
        self.wanted.records <= self.next.records
            || self.make_room(ring, self.wanted).unwrap_or(true)
    }

    #[inline(always)]
    fn may_reach(&self, end: Position) -> bool {
        end.records <= self.limit.records && !is_past(end.bulk, self.limit.bulk)
    }

    /// Takes the space that the consumer returned, and says whether it reaches to `end`.
    #[inline(never)]
    fn make_room(&mut self, ring: &Ring, end: Position) -> Result<bool> {
        self.wanted = end;
        // Pair with the stores in `Consumer::return_space`.
        let records = ring.returned.records.load(Acquire);
        let bulk = ring.returned.bulk.load(Acquire);
        if records > self.next.records || is_past(bulk, self.next.bulk) {
            return Err(corrupt("it gave back more space than was used"));
        }
        self.limit.bulk = bulk.wrapping_add(BULK_SPACE as u64);
        self.limit.records =
            self.back_records(ring, end.records)?.min(records + RECORD_SPACE as u64);
        Ok(self.may_reach(end))
    }

    /// Backs the records up to `end`, and returns the position that they are backed to.
    fn back_records(&mut self, ring: &Ring, end: u64) -> Result<u64> {
        const WHOLE: usize = RECORD_SPACE + MAX_RECORD;
        if self.backed_records < WHOLE {
            if end <= BACKED_RECORDS as u64 {
                return Ok(BACKED_RECORDS as u64);
            }
            back(&ring.records.0, &mut self.backed_records, WHOLE)?;
        }
        Ok(u64::MAX)
    }
}

/// Backs at least the first `needed` bytes of a space, in steps that grow with it.
#[cold]
fn back<const WORDS: usize>(space: &Bytes<WORDS>, backed: &mut usize, needed: usize) -> Result<()> {
    let target = (needed + needed.min(MAX_PAYLOAD)).min(WORDS * WORD);
    space.back(*backed..target)?;
    *backed = target;
    Ok(())
}

/// The reading end of a ring.
#[derive(Debug, Default)]
pub(crate) struct Consumer {
    next: Position,
    returned: Position,
    tag: u64,
}

/// What [`Consumer::drain`] did.
#[derive(Debug, Default)]
pub(crate) struct Drained {
    pub(crate) messages: usize,
    /// The producer has more room, and may be waiting for it.
    pub(crate) returned_space: bool,
}

impl Consumer {
    #[inline(always)]
    pub(crate) fn has_message(&self, ring: &Ring) -> bool {
        self.peek(ring) != 0
    }

    /// Delivers what the ring held at the call, and about one ring's worth at most, for as long as
    /// `wanted` agrees.
    #[inline(always)]
    pub(crate) fn drain(
        &mut self,
        ring: &Ring,
        wanted: impl Fn() -> bool,
        mut deliver: impl FnMut(Header, View<'_>),
    ) -> Result<Drained> {
        let start = self.next;
        let mut drained = Drained::default();
        loop {
            let first = self.peek(ring);
            if first == 0 || !wanted() {
                return Ok(drained);
            }
            drained.messages += 1;
            let mut is_due = false;
            if first % (1 << ARG_SHIFT) == ONE_WORD {
                let header = Header { tag: self.tag, arg: first >> ARG_SHIFT };
                let at = record_offset(self.next.records);
                self.next.records += 2 * WORD as u64;
                ring.records.0.read(at + WORD, WORD, |payload| deliver(header, payload));
            } else {
                self.take_any(ring, first, &mut deliver)?;
                is_due = self.next.bulk.wrapping_sub(self.returned.bulk) >= BULK_PIECE as u64;
            }
            // At once, so that the producer can fill one part while the next is read.
            if is_due || self.next.records - self.returned.records >= RECORD_PIECE as u64 {
                self.return_space(ring);
                drained.returned_space = true;
                // Small messages can lie behind a bulk space that is exactly full.
                if self.next.records - start.records >= RECORD_SPACE as u64
                    || self.next.bulk.wrapping_sub(start.bulk) > BULK_SPACE as u64
                {
                    return Ok(drained);
                }
            }
        }
    }

    #[inline(always)]
    fn take_any(
        &mut self,
        ring: &Ring,
        first: u64,
        deliver: &mut impl FnMut(Header, View<'_>),
    ) -> Result<()> {
        let len = (first % (1 << ARG_SHIFT)) as usize >> LEN_SHIFT;
        if first & READY == 0 || len > MAX_PAYLOAD {
            return Err(corrupt("a record is damaged"));
        }
        let (records, shape) = (&ring.records.0, Shape::of(self.next, first, len));
        // Relaxed: `peek` orders these loads.
        if first & NEW_TAG != 0 {
            self.tag = records.word(record_offset(self.next.records) + WORD).load(Relaxed);
        }
        let is_wide = first & WIDE_ARG != 0;
        let arg = if is_wide { records.word(shape.arg).load(Relaxed) } else { first >> ARG_SHIFT };
        let header = Header { tag: self.tag, arg };
        self.next = shape.end;
        if len <= MAX_INLINE {
            records.read(shape.payload, len, |payload| deliver(header, payload));
        } else {
            ring.bulk.0.read(shape.payload, len, |payload| deliver(header, payload));
        }
        Ok(())
    }

    #[inline(always)]
    fn peek(&self, ring: &Ring) -> u64 {
        // Pairs with the stores in `Producer::send_word` and `Producer::send`.
        self.head(ring).load(Acquire)
    }

    /// The word that is zero until there is a message.
    #[inline(always)]
    pub(crate) fn head<'a>(&self, ring: &'a Ring) -> &'a AtomicU64 {
        ring.records.0.word(record_offset(self.next.records))
    }

    #[inline(never)]
    fn return_space(&mut self, ring: &Ring) {
        static ZEROS: [u8; RECORD_PIECE] = [0; RECORD_PIECE];
        while self.next.records - self.returned.records >= RECORD_PIECE as u64 {
            ring.records.0.write(record_offset(self.returned.records), ZEROS[..].into());
            self.returned.records += RECORD_PIECE as u64;
        }
        self.returned.bulk = self.next.bulk;
        // Pair with the loads in `Producer::make_room`.
        ring.returned.records.store(self.returned.records, Release);
        ring.returned.bulk.store(self.returned.bulk, Release);
    }
}

#[cold]
fn corrupt(problem: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer corrupted a shared-memory ring: {problem}"))
}

#[cold]
fn too_long(len: usize) -> Error {
    let message = format!("a shared-memory message holds {MAX_PAYLOAD} bytes, and this has {len}");
    Error::new(ErrorKind::LimitExceeded, message)
}

#[cfg(all(test, not(loom)))]
#[path = "ring/tests.rs"]
mod tests;
