//! Payloads that are too long for a window, and lie beside the records that name them.
#![expect(unsafe_code, reason = "keeps a pointer into a transport's memory")]

use std::{fmt, sync::Arc};

use crate::View;

/// Where the payloads lie that the peer of one route has [shelved](crate::Transport::shelve). A *place*
/// is an offset into its memory.
///
/// # Safety
///
/// The memory stays valid for reads and writes as long as the shelf. No peer that keeps to the protocol
/// touches a payload before it has been released and unpinned.
pub unsafe trait Shelf: Send + Sync {
    /// All places.
    fn memory(&self) -> View<'_>;

    /// The core has read a payload. It says so of each, in their order among the route's records and
    /// messages, while it may call the transport or is being called by it.
    fn release(&self, place: u32, len: usize);

    /// Keeps a payload past its release, unless its place can't be spared.
    fn pin(&self, place: u32) -> bool;

    /// Undoes one pin, on any thread, and even after the transport has gone.
    fn unpin(&self, place: u32);
}

impl dyn Shelf {
    /// What every place is a multiple of.
    pub const ALIGN: usize = 64;
    /// The most memory that a shelf has.
    pub const MAX_LEN: usize = 16 << 20;
    /// The longest payload.
    pub const MAX_PAYLOAD: usize = 64 << 10;
}

/// A payload on a shelf, whose place isn't reused until this is dropped.
pub struct Pinned {
    start: *const u8,
    len: u32,
    place: u32,
    shelf: Arc<dyn Shelf>,
}

// SAFETY: the pointer stands for a view.
unsafe impl Send for Pinned {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// Pins the payload at `place`, which hasn't been released, for the sake of these of its bytes.
    #[inline]
    pub fn new(shelf: &Arc<dyn Shelf>, place: u32, bytes: std::ops::Range<usize>) -> Option<Self> {
        let view = shelf.memory().get(place as usize + bytes.start, bytes.len())?;
        let (start, len) = (view.as_ptr(), view.len() as u32);
        shelf.pin(place).then(|| Self { start, len, place, shelf: shelf.clone() })
    }

    /// The bytes.
    #[inline]
    pub fn view(&self) -> View<'_> {
        // SAFETY: they are part of the shelf's memory.
        unsafe { View::from_raw(self.start, self.len as usize) }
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
        f.debug_struct("Pinned").field("len", &self.len).finish_non_exhaustive()
    }
}
