//! A queue of messages from one producer to one consumer, neither of which trusts the other.
//!
//! A record starts with a word that is never zero and is stored last, so the ready flag shares a
//! cache line with the payload. Before that store the producer zeroes the word where the next record
//! will start. The consumer never writes to the records.
//!
//! ```text
//! first word: | arg: 40 | length: 21 | WIDE_ARG | NEW_TAG | READY |
//! then:       [tag, if NEW_TAG] [arg, if WIDE_ARG] [payload, up to MAX_INLINE], padded to 16 bytes
//! ```
//!
//! Longer payloads lie in the bulk space, in the order of their records. Positions count bytes from
//! the start of the connection. Nothing is split at the end of a space: it runs on into slack, and
//! the bytes that it would have had at the start stay unused for that lap.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use uct_core::{Error, ErrorKind, Header, Post, Result, View};

use crate::shared::{
    AtomicU64, BACKED_RECORDS, BULK_ALIGN, BULK_SPACE, Bytes, MAX_INLINE, MAX_PAYLOAD, RECORD_SPACE,
};

const READY: u64 = 1;
const NEW_TAG: u64 = 2;
const WIDE_ARG: u64 = 4;
const LEN_SHIFT: u32 = 3;
const ARG_SHIFT: u32 = 24;

const WORD: usize = 8;
const RECORD_ALIGN: usize = 16;
const MAX_RECORD: usize = (3 * WORD + MAX_INLINE).next_multiple_of(RECORD_ALIGN);

/// The consumer returns space once this much has gathered, so that a lone message costs the
/// producer no second cache line. A producer that finds the ring full is always owed more than this.
const RETURN_RECORDS: u64 = RECORD_SPACE as u64 / 4;
const RETURN_BULK: u64 = BULK_SPACE as u64 / 8;

const _: () = assert!(RECORD_SPACE.is_power_of_two() && BULK_SPACE.is_power_of_two());
const _: () = assert!(RETURN_RECORDS as usize + MAX_RECORD + WORD <= RECORD_SPACE);
const _: () = assert!(RETURN_BULK as usize + MAX_PAYLOAD <= BULK_SPACE);

/// The shared part of a ring. All zeros is an empty one.
#[repr(C)]
#[cfg_attr(loom, derive(Default))]
pub(crate) struct Ring {
    returned: Returned,
    records: Records,
    bulk: Bulk,
}

/// The positions up to which the consumer has given the two spaces back.
#[repr(C, align(128))]
#[cfg_attr(loom, derive(Default))]
struct Returned {
    records: AtomicU64,
    bulk: AtomicU64,
}

#[repr(C, align(128))]
#[cfg_attr(loom, derive(Default))]
struct Records(Bytes<{ (RECORD_SPACE + MAX_RECORD) / WORD }>);

#[repr(C, align(128))]
#[cfg_attr(loom, derive(Default))]
struct Bulk(Bytes<{ (BULK_SPACE + MAX_PAYLOAD) / WORD }>);

/// An amount of, or a position in, both spaces.
#[derive(Clone, Copy, Debug, Default)]
struct Extent {
    records: u64,
    bulk: u64,
}

/// Where the parts of a message go.
#[derive(Clone, Copy)]
struct Shape {
    /// The offset of an inline payload in its record.
    payload: usize,
    size: Extent,
}

impl Shape {
    #[inline(always)]
    fn of(first: u64, len: usize) -> Self {
        let extra_words = usize::from(first & NEW_TAG != 0) + usize::from(first & WIDE_ARG != 0);
        let payload = WORD + extra_words * WORD;
        let (inline, bulk) = if len <= MAX_INLINE { (len, 0) } else { (0, len) };
        let size = Extent {
            records: round_up(payload + inline, RECORD_ALIGN),
            bulk: round_up(bulk, BULK_ALIGN),
        };
        Self { payload, size }
    }
}

#[inline(always)]
fn round_up(len: usize, align: usize) -> u64 {
    ((len + align - 1) & !(align - 1)) as u64
}

#[inline(always)]
fn record_offset(position: u64) -> usize {
    position as usize & (RECORD_SPACE - RECORD_ALIGN)
}

#[inline(always)]
fn bulk_offset(position: u64) -> usize {
    position as usize % BULK_SPACE
}

/// The writing end of a ring. Its positions would take centuries to overflow.
#[derive(Debug)]
pub(crate) struct Producer {
    next: Extent,
    /// How far it may write without another look at the ring.
    limit: Extent,
    tag: u64,
    /// How much of each space is backed by memory. An untouched page costs nothing.
    backed: Extent,
    /// The size of the last message that didn't fit.
    wanted: Extent,
}

impl Producer {
    pub(crate) fn new() -> Self {
        let (zero, backed) =
            (Extent::default(), Extent { records: BACKED_RECORDS as u64, bulk: 0 });
        Self { next: zero, limit: zero, tag: 0, backed, wanted: zero }
    }

    /// Sends the commonest kind of message, with no call and no loop. After `false`, use `send`.
    #[inline(always)]
    pub(crate) fn send_word(&mut self, ring: &Ring, header: Header, payload: View<'_>) -> bool {
        let end = self.next.records + 2 * WORD as u64;
        let fits = payload.len() == WORD
            && header.tag == self.tag
            && header.arg >> (64 - ARG_SHIFT) == 0
            && end <= self.limit.records;
        if fits {
            ring.records.0.write(record_offset(self.next.records) + WORD, payload);
            self.publish(ring, header.arg << ARG_SHIFT | (WORD as u64) << LEN_SHIFT | READY, end);
        }
        fits
    }

    /// Sends any message.
    #[inline]
    pub(crate) fn send(&mut self, ring: &Ring, header: Header, payload: View<'_>) -> Result<Post> {
        let len = payload.len();
        if len > MAX_PAYLOAD {
            return Err(too_long(len));
        }
        let wide = header.arg >> (64 - ARG_SHIFT) != 0;
        let first = READY
            | if header.tag == self.tag { 0 } else { NEW_TAG }
            | if wide { WIDE_ARG } else { header.arg << ARG_SHIFT }
            | (len as u64) << LEN_SHIFT;
        let shape = Shape::of(first, len);
        if !self.fits(shape.size) && !self.make_room(ring, shape.size)? {
            return Ok(Post::Full);
        }

        // Relaxed: `publish` orders these stores.
        let (records, at) = (&ring.records.0, record_offset(self.next.records));
        if first & NEW_TAG != 0 {
            records.word(at + WORD).store(header.tag, Relaxed);
            self.tag = header.tag;
        }
        if wide {
            records.word(at + shape.payload - WORD).store(header.arg, Relaxed);
        }
        if len <= MAX_INLINE {
            records.write(at + shape.payload, payload);
        } else {
            ring.bulk.0.write(bulk_offset(self.next.bulk), payload);
            self.next.bulk += shape.size.bulk;
        }
        self.publish(ring, first, self.next.records + shape.size.records);
        Ok(Post::Accepted)
    }

    /// Whether the message that was last refused is worth another try.
    pub(crate) fn has_room(&mut self, ring: &Ring) -> bool {
        // The next `send` meets the same error, and returns it.
        self.make_room(ring, self.wanted).unwrap_or(true)
    }

    #[inline(always)]
    fn publish(&mut self, ring: &Ring, first: u64, end: u64) {
        let at = record_offset(self.next.records);
        self.next.records = end;
        ring.records.0.word(record_offset(end)).store(0, Relaxed);
        // Pairs with the load in `Consumer::peek`.
        ring.records.0.word(at).store(first, Release);
    }

    #[inline(always)]
    fn fits(&self, size: Extent) -> bool {
        self.next.records + size.records <= self.limit.records
            && self.next.bulk + size.bulk <= self.limit.bulk
    }

    /// Takes the space that the consumer returned, and says whether `size` fits now.
    #[inline(never)]
    fn make_room(&mut self, ring: &Ring, size: Extent) -> Result<bool> {
        // Pair with the stores in `Consumer::return_space`.
        let records = ring.returned.records.load(Acquire);
        let bulk = ring.returned.bulk.load(Acquire);
        if records > self.next.records || bulk > self.next.bulk {
            return Err(corrupt("it gave back more space than was used"));
        }
        // The word after a record must be free too, to be zeroed.
        let backed_records = back(&ring.records.0, &mut self.backed.records, {
            self.next.records + size.records + WORD as u64
        })?;
        let backed_bulk = back(&ring.bulk.0, &mut self.backed.bulk, self.next.bulk + size.bulk)?;
        self.limit = Extent {
            records: (records + RECORD_SPACE as u64).min(backed_records) - WORD as u64,
            bulk: (bulk + BULK_SPACE as u64).min(backed_bulk),
        };
        let fits = self.fits(size);
        self.wanted = if fits { Extent::default() } else { size };
        Ok(fits)
    }
}

/// Backs a space up to position `needed`, doubling, and returns the position it is good for.
fn back<const WORDS: usize>(space: &Bytes<WORDS>, backed: &mut u64, needed: u64) -> Result<u64> {
    let whole = (WORDS * WORD) as u64;
    if needed > *backed {
        // Past half way, a position may have wrapped, so it takes all of the space and its slack.
        let target = if needed > whole / 2 { whole } else { needed.next_power_of_two() };
        space.back(*backed as usize..target as usize)?;
        *backed = if target == whole { u64::MAX } else { target };
    }
    Ok(*backed)
}

/// The reading end of a ring.
#[derive(Debug, Default)]
pub(crate) struct Consumer {
    next: Extent,
    returned: Extent,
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

    /// Delivers what the ring held at the call, and at most one ring's worth, for as long as
    /// `wanted` agrees.
    #[inline(always)]
    pub(crate) fn drain(
        &mut self,
        ring: &Ring,
        wanted: impl Fn() -> bool,
        mut deliver: impl FnMut(Header, View<'_>),
    ) -> Result<Drained> {
        let records = &ring.records.0;
        let mut stop = self.next.records + RECORD_SPACE as u64;
        let bulk_stop = self.next.bulk + BULK_SPACE as u64;
        let mut drained = Drained::default();
        while self.next.records < stop {
            let first = self.peek(ring);
            if first == 0 || !wanted() {
                break;
            }
            let at = record_offset(self.next.records);
            let mut header = Header { tag: self.tag, arg: first >> ARG_SHIFT };
            drained.messages += 1;
            let low = first & ((1 << ARG_SHIFT) - 1);
            if low == (WORD as u64) << LEN_SHIFT | READY {
                self.next.records += 2 * WORD as u64;
                records.read(at + WORD, WORD, |payload| deliver(header, payload));
                continue;
            }

            let len = (low >> LEN_SHIFT) as usize;
            if first & READY == 0 || len > MAX_PAYLOAD {
                return Err(corrupt("a record is damaged"));
            }
            let shape = Shape::of(first, len);
            // Relaxed: `peek` orders these loads.
            if first & NEW_TAG != 0 {
                self.tag = records.word(at + WORD).load(Relaxed);
                header.tag = self.tag;
            }
            if first & WIDE_ARG != 0 {
                header.arg = records.word(at + shape.payload - WORD).load(Relaxed);
            }
            self.next.records += shape.size.records;
            if len <= MAX_INLINE {
                records.read(at + shape.payload, len, |payload| deliver(header, payload));
            } else {
                let at = bulk_offset(self.next.bulk);
                ring.bulk.0.read(at, len, |payload| deliver(header, payload));
                self.next.bulk += shape.size.bulk;
                // At once, so that the producer fills one chunk while the next is read.
                drained.returned_space |= self.return_space(ring);
                if self.next.bulk >= bulk_stop {
                    stop = 0;
                }
            }
        }
        drained.returned_space |= self.return_space(ring);
        Ok(drained)
    }

    #[inline(always)]
    fn peek(&self, ring: &Ring) -> u64 {
        // Pairs with the store in `Producer::publish`.
        ring.records.0.word(record_offset(self.next.records)).load(Acquire)
    }

    #[inline(always)]
    fn return_space(&mut self, ring: &Ring) -> bool {
        let due = self.next.records - self.returned.records >= RETURN_RECORDS
            || self.next.bulk - self.returned.bulk >= RETURN_BULK;
        if due {
            self.returned = self.next;
            // Pair with the loads in `Producer::make_room`.
            ring.returned.records.store(self.next.records, Release);
            ring.returned.bulk.store(self.next.bulk, Release);
        }
        due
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
