//! Space for the payloads that are too long for a ring.
//!
//! Each worker has one pool of chunks, which all who send to it share. A sender leases a chunk and
//! fills it with one payload after another. Each chunk has a word that holds the lessee's tag and how
//! many bytes it had sent, in all, with its last payload there. The sender reserves more by changing
//! that word. The receiver knows the count at the end of each payload, so one compare-swap frees a
//! chunk exactly if nothing more is on its way through it. A stopped sender thus keeps one chunk at
//! most, and an idle one none.
//!
//! The receiver may pin a payload, to read it later. A chunk with a pin is freed as any other, but
//! nobody keeps a new lease of it. Pins take half of the chunks at most.
//!
//! When the pool is empty a sender uses the spare chunk of its connection, which has memory only
//! while it is in use. So nobody ever waits for another connection's traffic.

use std::sync::atomic::{
    self,
    Ordering::{AcqRel, Acquire, Relaxed, Release},
};

use uct_core::{RECORD_ALIGN, Result, View};

use crate::{
    ring::{Returned, corrupt},
    rotation,
    shared::{AtomicU64, BulkWriter, Bytes, CHUNKS, LINE, MAX_PAYLOAD},
};

const CHUNK: usize = MAX_PAYLOAD;
/// The number of a connection's spare chunk. A *place* is a chunk's number times its size, plus an offset.
const SPARE: usize = CHUNKS;
const FREE: u64 = 0;
/// The receiver is giving the spare chunk's memory back.
const TRIMMING: u64 = 1;
/// A sender keeps to the lowest chunks until it has sent this much. After that it takes them in
/// turn, where [that is quicker](rotation).
const ROTATE_AFTER: u64 = 2 * POOL_BYTES;
/// It goes back to the lowest once its thread has sought this many leases, of any pool. So a sender to
/// many peers doesn't spread over more memory than the shared cache holds.
const LAP: u64 = 2 * CHUNKS as u64;
/// The most that can be on its way through one connection.
pub(crate) const MAX_IN_FLIGHT: u64 = POOL_BYTES + CHUNK as u64;
const POOL_BYTES: u64 = (CHUNKS * CHUNK) as u64;

/// A word that changes often, away from all others.
#[repr(C, align(128))]
#[cfg_attr(all(test, loom), derive(Default))]
pub(crate) struct OwnLine(pub(crate) AtomicU64);

/// A worker's pool. All zeros is a free one.
#[repr(C)]
#[cfg_attr(all(test, loom), derive(Default))]
pub(crate) struct Pool {
    leases: [OwnLine; CHUNKS],
    /// How many pins each chunk has.
    pins: [AtomicU64; CHUNKS],
    /// A bit for each chunk that has had a pin since they were last counted.
    maybe_pinned: OwnLine,
    chunks: Bytes<{ CHUNKS * CHUNK / 8 }>,
}

/// One direction of a connection's shared state.
#[repr(C, align(128))]
#[cfg_attr(all(test, loom), derive(Default))]
pub(crate) struct Usage {
    /// How many bytes the sender has finished writing.
    written: AtomicU64,
    /// [`FREE`], [`TRIMMING`], or that count with the last payload in the spare chunk. It is the whole count, since
    /// any number of bytes may pass between two such payloads.
    spare_lease: AtomicU64,
}

/// The memory of a spare chunk.
pub(crate) type Spare = Bytes<{ CHUNK / 8 }>;

/// Names one direction of a connection within the receiver's pool. It is not zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tag(pub(crate) u32);

impl Tag {
    fn lease(self, count: u64) -> u64 {
        u64::from(self.0) << 32 | u64::from(count as u32)
    }

    fn holds(self, lease: u64) -> bool {
        lease >> 32 == u64::from(self.0)
    }
}

/// All that the payloads of one direction of a connection touch.
#[derive(Clone, Copy)]
pub(crate) struct Space<'a> {
    pub(crate) tag: Tag,
    pub(crate) pool: &'a Pool,
    pub(crate) usage: &'a Usage,
    pub(crate) spare: &'a Spare,
    pub(crate) returned: &'a Returned,
}

impl Pool {
    /// The bytes before the chunks.
    #[cfg(not(all(test, loom)))]
    pub(crate) const HEAD: usize = std::mem::offset_of!(Self, chunks);

    /// The chunks.
    #[cfg(not(all(test, loom)))]
    #[inline]
    pub(crate) fn memory(&self) -> View<'_> {
        self.chunks.view(0, CHUNKS * CHUNK).view()
    }

    /// Keeps a payload that hasn't been released from being overwritten, unless its place can't be spared.
    #[inline]
    pub(crate) fn pin(&self, place: u32) -> bool {
        let chunk = place as usize / CHUNK;
        let may_pin = chunk < SPARE && (self.is_pinned(chunk) || self.admit_pin(chunk));
        if may_pin {
            // Relaxed: only the receiver adds a first pin, and whatever frees the chunk comes later, and releases.
            self.pins[chunk].fetch_add(1, Relaxed);
        }
        may_pin
    }

    /// Whether one more chunk may have a pin.
    #[inline]
    fn admit_pin(&self, chunk: usize) -> bool {
        let has_room = |chunks: u64| 2 * (chunks & !(1 << chunk)).count_ones() < CHUNKS as u32;
        // Relaxed: only the receiver uses it.
        let mut chunks = self.maybe_pinned.0.load(Relaxed);
        if !has_room(chunks) {
            chunks = (0..CHUNKS).filter(|&it| self.is_pinned(it)).map(|it| 1 << it).sum();
        }
        self.maybe_pinned.0.store(chunks | u64::from(has_room(chunks)) << chunk, Relaxed);
        has_room(chunks)
    }

    #[inline]
    pub(crate) fn unpin(&self, place: u32) {
        // Pairs with the load in `is_pinned`.
        self.pins[place as usize / CHUNK].fetch_sub(1, Release);
    }

    fn is_pinned(&self, chunk: usize) -> bool {
        // Pairs with the subtraction in `unpin`.
        self.pins[chunk].load(Acquire) != 0
    }

    fn is_free(&self, chunk: usize) -> bool {
        // Relaxed: only a hint to try.
        self.leases[chunk].0.load(Relaxed) == FREE && !self.is_pinned(chunk)
    }

    fn try_lease(&self, chunk: usize, lease: u64) -> bool {
        let word = &self.leases[chunk].0;
        if !(self.is_free(chunk) && exchange(word, FREE, lease)) {
            return false;
        }
        // Another sender may have had it since that look.
        let is_pinned = self.is_pinned(chunk);
        if is_pinned {
            exchange(word, lease, FREE);
        }
        !is_pinned
    }

    /// Frees every chunk of a sender that has stopped writing, and whose receiver has stopped reading.
    pub(crate) fn free_all(&self, tag: Tag) {
        self.free_where(tag, |_| true);
    }

    pub(crate) fn is_used_by(&self, tag: Tag) -> bool {
        // Relaxed: it leads to no access.
        self.leases.iter().any(|lease| tag.holds(lease.0.load(Relaxed)))
    }

    fn free_where(&self, tag: Tag, is_over: impl Fn(u64) -> bool) {
        for OwnLine(lease) in &self.leases {
            // Pairs with the exchange in `exchange`.
            let _ = lease
                .try_update(Release, Relaxed, |it| (tag.holds(it) && is_over(it)).then_some(FREE));
        }
    }
}

impl Space<'_> {
    /// For a receiver that has stopped reading: frees all but a chunk that is being written.
    pub(crate) fn free_written(self) {
        // Pairs with the store in `Writer::count`.
        let written = self.usage.written.load(Acquire) as u32;
        self.pool
            .free_where(self.tag, |lease| written.wrapping_sub(lease as u32).cast_signed() >= 0);
    }
}

fn exchange(lease: &AtomicU64, from: u64, to: u64) -> bool {
    // Pairs with itself: the accesses of a chunk's last user come before those of its next.
    lease.compare_exchange(from, to, AcqRel, Relaxed).is_ok()
}

/// A payload of two parts, of which the first is padded to [`RECORD_ALIGN`].
#[derive(Clone, Copy)]
pub(crate) struct Parts<'a>(pub(crate) View<'a>, pub(crate) View<'a>);

impl<'a> Parts<'a> {
    pub(crate) fn whole(payload: impl Into<View<'a>>) -> Self {
        Self(View::EMPTY, payload.into())
    }

    pub(crate) fn len(self) -> usize {
        self.0.len().next_multiple_of(RECORD_ALIGN) + self.1.len()
    }

    #[inline(always)]
    fn write<const WORDS: usize>(self, to: &Bytes<WORDS>, at: usize, copier: &mut BulkWriter) {
        let second = at + self.len() - self.1.len();
        if !self.0.is_empty() {
            to.zero(second - RECORD_ALIGN..second);
            to.write(at, self.0);
        }
        to.write_bulk(second, self.1, copier);
    }
}

/// The sender's side.
#[derive(Debug, Default)]
pub(crate) struct Writer {
    /// The bytes of all payloads so far, each rounded up to whole lines.
    sent: u64,
    /// The pool's chunk that was leased last, and the bytes left in it.
    chunk: usize,
    left: usize,
    /// How many leases its thread had sought when it last went back to the lowest chunks.
    lap_began: u64,
    /// A bit for each of the pool's chunks that is known to be backed.
    backed: u64,
    spare: SpareUse,
    copier: BulkWriter,
}

#[derive(Debug, Default)]
struct SpareUse {
    /// The value of `sent` after the last payload in it, and where that ended.
    sent: u64,
    end: usize,
    backed: usize,
}

impl Writer {
    /// Copies a payload in, and returns its place. `None` if there is no room.
    ///
    /// `is_wanted` is asked after a chunk is leased. `false` gives the chunk back.
    pub(crate) fn write(
        &mut self,
        space: Space<'_>,
        payload: Parts<'_>,
        is_wanted: impl FnOnce() -> bool,
    ) -> Result<Option<u32>> {
        let mut is_refused = false;
        let is_wanted = || {
            is_refused = !is_wanted();
            !is_refused
        };
        let place = self.write_to_pool(space, payload, is_wanted)?;
        if place.is_some() || is_refused {
            return Ok(place);
        }
        let size = payload.len().next_multiple_of(LINE);
        let Some(at) = self.reserve_spare(space, size)? else { return Ok(None) };
        payload.write(space.spare, at, &mut self.copier);
        self.count(space, size);
        Ok(Some((SPARE * CHUNK + at) as u32))
    }

    /// The same, but never to the spare chunk.
    #[inline]
    pub(crate) fn write_to_pool(
        &mut self,
        space: Space<'_>,
        payload: Parts<'_>,
        is_wanted: impl FnOnce() -> bool,
    ) -> Result<Option<u32>> {
        let size = payload.len().next_multiple_of(LINE);
        let (old, new) = (space.tag.lease(self.sent), space.tag.lease(self.sent + size as u64));
        let is_reserved = size <= self.left && exchange(&space.pool.leases[self.chunk].0, old, new);
        if !(is_reserved || self.change_chunk(space.pool, new, is_wanted)?) {
            return Ok(None);
        }
        let place = (self.chunk + 1) * CHUNK - self.left;
        self.left -= size;
        payload.write(&space.pool.chunks, place, &mut self.copier);
        self.count(space, size);
        Ok(Some(place as u32))
    }

    fn count(&mut self, space: Space<'_>, size: usize) {
        self.sent += size as u64;
        // Pairs with the load in `Space::free_written`.
        space.usage.written.store(self.sent, Release);
    }

    /// The chunk from which to look for a free one.
    fn first_choice(&mut self) -> usize {
        let Some(leases) = rotation::count_lease() else { return 0 };
        if self.sent >= ROTATE_AFTER && leases.wrapping_sub(self.lap_began) < LAP {
            return self.chunk + 1;
        }
        self.lap_began = leases;
        0
    }

    #[inline(never)]
    fn change_chunk(
        &mut self,
        pool: &Pool,
        lease: u64,
        is_wanted: impl FnOnce() -> bool,
    ) -> Result<bool> {
        self.left = 0;
        let first = self.first_choice();
        let mut chunks = (first..first + CHUNKS).map(|chunk| chunk % CHUNKS);
        let Some(chunk) = chunks.find(|&it| pool.try_lease(it, lease)) else { return Ok(false) };
        let give_back = || _ = exchange(&pool.leases[chunk].0, lease, FREE);
        if !is_wanted() {
            give_back();
            return Ok(false);
        }
        let bytes = chunk * CHUNK..(chunk + 1) * CHUNK;
        if self.backed & 1 << chunk == 0 {
            pool.chunks.back(bytes).inspect_err(|_| give_back())?;
            self.backed |= 1 << chunk;
        } else {
            pool.chunks.calibrate(bytes, &mut self.copier);
        }
        (self.chunk, self.left) = (chunk, CHUNK);
        Ok(true)
    }

    /// Whether a payload of `len` bytes is sure to fit. If not, the receiver has some still to read
    /// or is trimming, and says when that changes.
    pub(crate) fn has_room(&self, space: Space<'_>, len: usize) -> bool {
        self.find_spare(space, len.next_multiple_of(LINE)).is_some()
    }

    pub(crate) fn is_streaming(&self) -> bool {
        self.copier.is_streaming()
    }

    /// Whether the pool has a free chunk, for the moment.
    pub(crate) fn may_lease(pool: &Pool) -> bool {
        (0..CHUNKS).any(|chunk| pool.is_free(chunk))
    }

    /// The spare chunk's lease, and the offset at which it takes `size` bytes.
    fn find_spare(&self, space: Space<'_>, size: usize) -> Option<(u64, usize)> {
        // Relaxed: an exchange decides.
        let lease = space.usage.spare_lease.load(Relaxed);
        if lease == TRIMMING {
            None
        // Pairs with the store in `Reader::read`.
        } else if lease == FREE || space.returned.bulk.load(Acquire) >= self.spare.sent {
            Some((lease, 0))
        } else {
            (self.spare.end + size <= CHUNK).then_some((lease, self.spare.end))
        }
    }

    #[cold]
    fn reserve_spare(&mut self, space: Space<'_>, size: usize) -> Result<Option<usize>> {
        let sent = self.sent + size as u64;
        let Some((lease, at)) = self.find_spare(space, size) else { return Ok(None) };
        if !exchange(&space.usage.spare_lease, lease, sent) {
            return Ok(None);
        }
        if lease == FREE {
            // It was trimmed, and stays so if backing fails.
            self.spare.backed = 0;
        }
        let (backed, end) = (self.spare.backed, at + size);
        if end > backed {
            space.spare.back(backed..end)?;
        }
        self.spare = SpareUse { sent, end, backed: backed.max(end) };
        Ok(Some(at))
    }
}

/// The receiver's side. The transport and the core share it, and take turns: so its own words are `Relaxed`.
#[derive(Debug)]
pub(crate) struct Reader {
    tag: Tag,
    /// As `Writer::sent`.
    received: atomic::AtomicU64,
    /// The pool's chunk of the last payload if that may still be leased, and otherwise [`SPARE`].
    chunk: atomic::AtomicUsize,
    /// The spare chunk's lease after its last payload, or [`FREE`] once it is trimmed.
    spare: atomic::AtomicU64,
}

impl Reader {
    pub(crate) fn new(tag: Tag) -> Self {
        Self { tag, received: 0.into(), chunk: SPARE.into(), spare: FREE.into() }
    }

    #[inline]
    pub(crate) fn tag(&self) -> Tag {
        self.tag
    }

    #[inline]
    pub(crate) fn received(&self) -> u64 {
        self.received.load(Relaxed)
    }

    /// Lends the next payload, whose `len` is at most a chunk, to `deliver`.
    pub(crate) fn read(
        &self,
        space: Space<'_>,
        place: u32,
        len: usize,
        deliver: impl FnOnce(View<'_>),
    ) -> Result<()> {
        let (chunk, at) = (place as usize / CHUNK, place as usize % CHUNK);
        if chunk > SPARE || at + len > CHUNK {
            return Err(corrupt("a payload lies outside the pool"));
        }
        match chunk {
            SPARE => space.spare.read(at, len, deliver),
            _ => space.pool.chunks.read(place as usize, len, deliver),
        }
        self.release(space.pool, place, len);
        if chunk == SPARE {
            self.spare.store(self.received(), Relaxed);
        }
        // Pairs with the load in `Writer::find_spare`.
        space.returned.bulk.store(self.received(), Release);
        Ok(())
    }

    /// Counts the next payload as read, and frees the chunks that its sender has left or is about to.
    #[inline]
    pub(crate) fn release(&self, pool: &Pool, place: u32, len: usize) {
        let (chunk, size) = (place as usize / CHUNK, len.next_multiple_of(LINE));
        if self.chunk.load(Relaxed) != chunk {
            self.end_lease(pool);
            self.chunk.store(chunk, Relaxed);
        }
        self.received.store(self.received() + size as u64, Relaxed);
        if place as usize % CHUNK + 2 * size > CHUNK {
            self.end_lease(pool);
        }
    }

    /// Frees the chunk of the last payload, unless another is on its way through it.
    #[inline]
    pub(crate) fn end_lease(&self, pool: &Pool) {
        if let Some(OwnLine(lease)) = pool.leases.get(self.chunk.load(Relaxed)) {
            self.chunk.store(SPARE, Relaxed);
            exchange(lease, self.tag.lease(self.received()), FREE);
        }
    }

    /// Whether the spare chunk may have memory.
    #[inline]
    pub(crate) fn holds_spare(&self) -> bool {
        self.spare.load(Relaxed) != FREE
    }

    /// Gives the spare chunk's memory back, unless a payload is on its way through it. After `true`
    /// the sender may have been refused meanwhile.
    pub(crate) fn trim(&self, space: Space<'_>) -> bool {
        let (lease, last) = (&space.usage.spare_lease, self.spare.swap(FREE, Relaxed));
        let is_idle = last != FREE && exchange(lease, last, TRIMMING);
        if is_idle {
            space.spare.discard(0..CHUNK);
            // Pairs with the exchange in `Writer::reserve_spare`.
            lease.store(FREE, Release);
        }
        is_idle
    }
}

#[cfg(all(test, not(loom)))]
#[path = "pool/tests.rs"]
mod tests;
