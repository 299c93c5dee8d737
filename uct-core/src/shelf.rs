//! Payloads that are too long for a window, and lie beside the records that name them.
#![expect(unsafe_code, reason = "keeps a pointer into a transport's memory")]

use std::{fmt, sync::Arc};

use crate::View;

/// Where the payloads lie that the peer of one route has [shelved](crate::Transport::shelve). A *place*
/// is an offset into its memory, which is made of chunks. Each payload lies within one.
///
/// # Safety
///
/// The memory stays valid for reads and writes as long as the shelf. No peer that keeps to the protocol
/// touches a payload before it has been released, and the pins that its chunk had by then are gone.
pub unsafe trait Shelf: Send + Sync {
    /// All places.
    fn memory(&self) -> View<'_>;

    /// The core has read a payload. It says so of each, in their order among the route's records and
    /// messages, while it may call the transport or is being called by it.
    fn release(&self, place: u32, len: usize);

    /// Keeps the payloads in the chunk of one that hasn't been released, unless that can't be spared. A
    /// chunk that has a pin always takes another, on any thread.
    fn pin(&self, place: u32) -> bool;

    /// Undoes one pin, on any thread, and even after the transport has gone.
    fn unpin(&self, place: u32);
}

impl dyn Shelf {
    /// What every place is a multiple of.
    pub const ALIGN: usize = 64;
    /// The most memory that a shelf has.
    pub const MAX_LEN: usize = 16 << 20;
    /// The size of a chunk.
    pub const CHUNK: usize = 64 << 10;
}

/// A chunk of a shelf, whose payloads stay as they are until this is dropped.
pub struct Pinned {
    start: *const u8,
    place: u32,
    shelf: Arc<dyn Shelf>,
}

// SAFETY: the pointer stands for a view.
unsafe impl Send for Pinned {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// Pins the chunk of a payload that hasn't been released.
    #[inline]
    pub fn new(shelf: &Arc<dyn Shelf>, place: u32) -> Option<Self> {
        const CHUNK: usize = <dyn Shelf>::CHUNK;
        let start = shelf.memory().get(place as usize / CHUNK * CHUNK, CHUNK)?.as_ptr();
        shelf.pin(place).then(|| Self { start, place, shelf: shelf.clone() })
    }

    /// The chunk.
    #[inline]
    pub fn view(&self) -> View<'_> {
        // SAFETY: it is part of the shelf's memory.
        unsafe { View::from_raw(self.start, <dyn Shelf>::CHUNK) }
    }
}

impl Clone for Pinned {
    fn clone(&self) -> Self {
        self.shelf.pin(self.place);
        Self { shelf: self.shelf.clone(), ..*self }
    }
}

impl Drop for Pinned {
    #[inline]
    fn drop(&mut self) {
        self.shelf.unpin(self.place);
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pinned").field("place", &self.place).finish_non_exhaustive()
    }
}
