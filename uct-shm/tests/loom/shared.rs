//! Stands in for the transport's `shared` module: loom's atomics, and a ring and a pool of a few words.

use std::{
    ops::Range,
    sync::atomic::Ordering::{AcqRel, Relaxed},
};

pub(crate) use loom::sync::atomic::{AtomicU64, fence};
use uct_core::{Result, View};

pub(crate) const LINE: usize = 16;
pub(crate) const FIRST_PAGE: usize = 48;
pub(crate) const NARROW_RING: usize = 112;
pub(crate) const MIDDLE_RING: usize = WIDE_RING;
pub(crate) const WIDE_RING: usize = 112;
pub(crate) const MAX_RECORD: usize = 32;
pub(crate) const MAX_BATCH: usize = 32;
pub(crate) const RETURN_EVERY: usize = 16;
pub(crate) const MAX_PAYLOAD: usize = 32;
pub(crate) const CHUNKS: usize = 1;
pub(crate) const FENCED_STREAK: u32 = 1;
pub(crate) const GROUP_WORDS: usize = 1;

/// Bytes that are copied a word at a time with no ordering, so a missing one shows as wrong data.
pub(crate) struct Bytes<const WORDS: usize>([AtomicU64; WORDS]);

impl<const WORDS: usize> Default for Bytes<WORDS> {
    fn default() -> Self {
        Self(std::array::from_fn(|_| AtomicU64::default()))
    }
}

impl<const WORDS: usize> Bytes<WORDS> {
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        &self.0[offset / 8]
    }

    pub(crate) fn write(&self, offset: usize, data: View<'_>) {
        for (at, chunk) in (offset..).step_by(8).zip(data.to_vec().chunks(8)) {
            let mut word = [0; 8];
            word[..chunk.len()].copy_from_slice(chunk);
            self.word(at).store(u64::from_ne_bytes(word), Relaxed);
        }
    }

    pub(crate) fn write_bulk(&self, offset: usize, data: View<'_>, _: &mut BulkWriter) {
        self.write(offset, data);
    }

    pub(crate) fn calibrate(&self, bytes: Range<usize>, _: &mut BulkWriter) {
        self.zero(bytes);
    }

    pub(crate) fn read<R>(
        &self,
        offset: usize,
        len: usize,
        reader: impl FnOnce(View<'_>) -> R,
    ) -> R {
        let words = (offset..offset + len).step_by(8).map(|at| self.word(at).load(Relaxed));
        reader(words.flat_map(u64::to_ne_bytes).collect::<Vec<_>>()[..len].into())
    }

    pub(crate) fn zero(&self, bytes: Range<usize>) {
        self.write(bytes.start, vec![0; bytes.len()][..].into());
    }

    pub(crate) fn discard(&self, bytes: Range<usize>) {
        self.zero(bytes);
    }

    pub(crate) fn back(&self, bytes: Range<usize>) -> Result<()> {
        assert!(bytes.start < bytes.end && bytes.end <= WORDS * 8);
        Ok(())
    }
}

#[derive(Debug, Default)]
pub(crate) struct BulkWriter(());

impl BulkWriter {
    pub(crate) fn is_streaming(&self) -> bool {
        false
    }
}

loom::lazy_static! {
    /// Orders a light barrier with a heavy one, and neither with a fence.
    static ref BARRIERS: AtomicU64 = AtomicU64::default();
}

/// Call before a model starts threads, since the first use of a static synchronises them.
pub(crate) fn prepare() {
    BARRIERS.load(Relaxed);
}

pub(crate) fn light_barrier() {
    BARRIERS.fetch_add(1, AcqRel);
}

pub(crate) fn heavy_barrier() {
    BARRIERS.fetch_add(1, AcqRel);
}
