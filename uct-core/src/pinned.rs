//! Payloads that stay where they arrived after their report has returned.
#![expect(unsafe_code, reason = "keeps a pointer into a transport's memory")]

use std::{fmt, sync::Arc};

use crate::View;

/// What owns the memory of [`Pinned`] payloads.
pub trait Keeper: Send + Sync {
    /// One payload at this place is no longer needed.
    fn unpin(&self, place: u32);
}

/// A payload in a transport's memory, which isn't reused until this is dropped. It may outlive its
/// connection and its transport.
pub struct Pinned {
    start: *const u8,
    len: u32,
    place: u32,
    keeper: Arc<dyn Keeper>,
}

// SAFETY: the pointer stands for a view.
unsafe impl Send for Pinned {}
// SAFETY: as for `Send`.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// # Safety
    ///
    /// The payload is shorter than 4 GiB. Until `keeper` unpins `place` it stays valid for reads and
    /// writes, and no peer that keeps to the protocol touches it.
    #[inline]
    pub unsafe fn new(payload: View<'_>, place: u32, keeper: Arc<dyn Keeper>) -> Self {
        Self { start: payload.as_ptr(), len: payload.len() as u32, place, keeper }
    }

    /// The bytes.
    #[inline]
    pub fn view(&self) -> View<'_> {
        // SAFETY: the promise made to `new`.
        unsafe { View::from_raw(self.start, self.len as usize) }
    }

    /// Leaves out all but the last `len` bytes.
    #[inline]
    #[must_use]
    pub fn tail(mut self, len: usize) -> Self {
        let tail = self.view().chunk(self.view().len().saturating_sub(len), len);
        (self.start, self.len) = (tail.as_ptr(), tail.len() as u32);
        self
    }
}

impl Drop for Pinned {
    #[inline]
    fn drop(&mut self) {
        self.keeper.unpin(self.place);
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pinned").field("len", &self.len).finish_non_exhaustive()
    }
}
