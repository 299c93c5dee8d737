//! Memory shared with other processes, and the barriers that order accesses to it.
//!
//! The model checker replaces this module, so `ring`, `pool`, `poll_state` and `doorbell` take their
//! atomics and their sizes from here.
#![expect(unsafe_code, reason = "gives types to shared mappings")]

pub(crate) use std::sync::atomic::{AtomicU64, fence};
use std::{
    marker::PhantomData,
    ops::{Deref, Range},
    sync::atomic::{Ordering, compiler_fence},
    time::Duration,
};

use rustix::{
    mm::{self, MapFlags, MremapFlags, ProtFlags},
    thread::{MembarrierCommand, membarrier},
};
use uct_core::{Error, Pages, Placement, Result, View, ViewMut};

pub(crate) use crate::bulk::BulkWriter;
use crate::{file::Sealed, paging};

/// The size of a cache line.
pub(crate) const LINE: usize = 64;
/// The bytes of a channel before its ring's entries.
pub(crate) const CHANNEL_HEAD: usize = 512;
/// The bytes of a ring that are backed from the start.
pub(crate) const FIRST_PAGE: usize = (4 << 10) - CHANNEL_HEAD;
/// The bytes that all but a few rings keep to.
pub(crate) const NARROW_RING: usize = (8 << 10) - CHANNEL_HEAD;
/// The bytes that a ring keeps to unless it is both busy and full.
pub(crate) const MIDDLE_RING: usize = (32 << 10) - CHANNEL_HEAD;
/// The bytes that a ring can hold.
pub(crate) const WIDE_RING: usize = (256 << 10) - CHANNEL_HEAD;
/// The largest entry of a ring: 2 KiB, and room for a header.
pub(crate) const MAX_RECORD: usize = (2 << 10) + 128;
/// The most bytes of records that the core is handed at once.
pub(crate) const MAX_BATCH: usize = 4 << 10;
/// The consumer returns a ring's space once this much has gathered.
pub(crate) const RETURN_EVERY: usize = 1 << 10;
/// The largest payload, and the size of a pool's chunks.
pub(crate) const MAX_PAYLOAD: usize = 64 << 10;
/// How many chunks a pool has.
pub(crate) const CHUNKS: usize = 32;
/// How many fenced notifications in a row make a sender drop the fence.
pub(crate) const FENCED_STREAK: u32 = 64;
/// The words of a doorbell behind each bit of its summary.
pub(crate) const GROUP_WORDS: usize = 32;

/// A type that can live in memory which other processes write.
///
/// # Safety
///
/// It is made of nothing but atomic integers and padding, and aligned to at most 4,096 bytes.
pub(crate) unsafe trait Shareable: Sync {}

/// A `T` in a shared file.
#[derive(Debug)]
pub(crate) struct Mapped<T>(Pages, PhantomData<T>);

impl<T: Shareable> Mapped<T> {
    /// Maps the `T` at `offset`, which is page-aligned.
    pub(crate) fn new(file: &Sealed, offset: u64) -> Result<Self> {
        Ok(Self(file.map(offset, size_of::<T>(), Placement::ANYWHERE)?, PhantomData))
    }

    /// Maps the `U` that lies `distance` bytes further on in the file, with no descriptor, in place of
    /// another. `None` if that isn't possible: it takes address space for the whole distance, and
    /// valgrind refuses it.
    ///
    /// # Safety
    ///
    /// The file covers the `U`. `distance` is a multiple of the page size, and not zero.
    pub(crate) unsafe fn further<U>(&self, distance: u64, place: Mapped<U>) -> Option<Mapped<U>> {
        let [from, to] = [&self.0, &place.0].map(|pages| pages.memory().as_ptr().cast());
        let (distance, len, flags) = (distance as usize, size_of::<U>(), MremapFlags::MAYMOVE);
        // SAFETY: an old length of zero makes a second mapping, and leaves the first as it is. The
        // end of the second replaces `place`, which we own, and the rest is unmapped.
        unsafe {
            let whole = mm::mremap(from, 0, distance + len, flags).ok()?;
            if mm::mremap_fixed(whole.byte_add(distance), len, len, flags, to).is_err() {
                let _ = mm::munmap(whole, distance + len);
                // The call may have unmapped it, so its range may be another's by now.
                std::mem::forget(place);
                return None;
            }
            let _ = mm::munmap(whole, distance);
        }
        Some(place)
    }

    /// Makes the value read as zeros from now on, in this process only.
    pub(crate) fn detach(&self) -> Result<()> {
        let (start, access) = (self.0.memory().as_ptr().cast(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the range is this value's, and the kernel swaps its pages in one step. To a reader
        // that looks like a peer's stores.
        unsafe {
            mm::mmap_anonymous(start, size_of::<T>(), access, MapFlags::PRIVATE | MapFlags::FIXED)
        }
        .map(drop)
        .map_err(|cause| Error::os("replace a shared mapping", cause))
    }
}

impl<T: Shareable> Deref for Mapped<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the pages hold a `T`, are aligned for it, and any bytes are a valid one.
        unsafe { &*self.0.memory().as_ptr().cast() }
    }
}

/// Shared bytes, of which any aligned eight can be used as an atomic word.
#[repr(transparent)]
pub(crate) struct Bytes<const WORDS: usize>([AtomicU64; WORDS]);

impl<const WORDS: usize> Bytes<WORDS> {
    /// The word that holds byte `offset`.
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        &self.0[offset / 8]
    }

    /// Copies `data` in.
    #[inline(always)]
    pub(crate) fn write(&self, offset: usize, data: View<'_>) {
        self.view(offset, data.len()).copy_from(data);
    }

    /// Copies `data` in, in the way that `writer` finds fastest.
    #[inline(always)]
    pub(crate) fn write_bulk(&self, offset: usize, data: View<'_>, writer: &mut BulkWriter) {
        writer.copy(self.view(offset, data.len()), data);
    }

    /// Lets `writer` time its ways on a range whose contents don't matter.
    #[inline]
    pub(crate) fn calibrate(&self, bytes: Range<usize>, writer: &mut BulkWriter) {
        writer.calibrate(self.view(bytes.start, bytes.len()));
    }

    /// Lends `len` bytes to `reader`.
    #[inline]
    pub(crate) fn read<R>(
        &self,
        offset: usize,
        len: usize,
        reader: impl FnOnce(View<'_>) -> R,
    ) -> R {
        reader(self.view(offset, len).view())
    }

    /// Zeroes a range.
    #[inline]
    pub(crate) fn zero(&self, bytes: Range<usize>) {
        static ZEROS: [u8; RETURN_EVERY] = [0; RETURN_EVERY];
        for at in bytes.clone().step_by(RETURN_EVERY) {
            self.write(at, ZEROS[..RETURN_EVERY.min(bytes.end - at)].into());
        }
    }

    /// Gives back the memory of the whole pages in a range, whose contents no longer matter.
    pub(crate) fn discard(&self, bytes: Range<usize>) {
        paging::discard(self.view(bytes.start, bytes.len()));
    }

    /// Backs a range with memory, so that running out is an error here and not a signal later.
    pub(crate) fn back(&self, bytes: Range<usize>) -> Result<()> {
        paging::back(self.view(bytes.start, bytes.len()))
    }

    /// The `len` bytes at `offset`.
    #[inline]
    pub(crate) fn view(&self, offset: usize, len: usize) -> ViewMut<'_> {
        assert!(offset <= WORDS * 8 && len <= WORDS * 8 - offset);
        let start = self.0.as_ptr().cast::<u8>().cast_mut().wrapping_add(offset);
        // SAFETY: the range is inside `self`, whose only references are to atomics.
        unsafe { ViewMut::from_raw(start, len) }
    }
}

/// Signs this process up for other processes' heavy barriers, and says whether it can both take and
/// run them.
pub(crate) fn enable_barriers() -> bool {
    membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok()
}

/// Costs nothing, and acts as a full fence toward a thread that runs [`heavy_barrier`].
pub(crate) fn light_barrier() {
    compiler_fence(Ordering::SeqCst);
}

/// Makes every running thread of every process that signed up pass a full fence.
pub(crate) fn heavy_barrier() {
    if let Err(cause) = membarrier(MembarrierCommand::GlobalExpedited) {
        // Only a sandbox that closed after we signed up gets here. Stores leave a core's buffer
        // within microseconds, and at the latest with the next timer interrupt.
        tracing::warn!(%cause, "membarrier failed; set `always_fence` for shared memory");
        std::thread::sleep(Duration::from_millis(10));
    }
}
