//! The worker's pool, as the core sees the payloads that come over one link.
#![expect(unsafe_code, reason = "promises the contract of `Shelf`")]

use std::sync::Arc;

use uct_core::{Shelf, View, os::Lineage};

use crate::{
    layout::Channel,
    notifier::Notifier,
    pool::{Pool, Reader, Space, Tag},
    shared::{CHUNKS, LINE, MAX_PAYLOAD},
};

const _: () = assert!(LINE == <dyn Shelf>::ALIGN && MAX_PAYLOAD == <dyn Shelf>::CHUNK);
const _: () = assert!(CHUNKS * MAX_PAYLOAD <= <dyn Shelf>::MAX_LEN);

pub(super) struct PoolShelf {
    pub(super) reader: Reader,
    /// It keeps the pool mapped.
    us: Arc<Notifier>,
    lineage: Lineage,
}

impl PoolShelf {
    pub(super) fn new(tag: Tag, us: Arc<Notifier>) -> Arc<Self> {
        Arc::new(Self { reader: Reader::new(tag), us, lineage: Lineage::current() })
    }

    pub(super) fn pool(&self) -> &Pool {
        &self.us.inbox.pool
    }

    pub(super) fn space<'a>(&'a self, inward: &'a Channel) -> Space<'a> {
        inward.space(self.reader.tag(), self.pool())
    }
}

// SAFETY: a chunk is leased until its last payload has been released, and nobody keeps a new lease of one
// with a pin.
unsafe impl Shelf for PoolShelf {
    fn memory(&self) -> View<'_> {
        self.pool().memory()
    }

    fn release(&self, place: u32, len: usize) {
        self.reader.release(self.pool(), place, len);
    }

    fn pin(&self, place: u32) -> bool {
        !self.lineage.is_forked() && self.pool().pin(place)
    }

    fn unpin(&self, place: u32) {
        if !self.lineage.is_forked() {
            self.pool().unpin(place);
        }
    }
}
