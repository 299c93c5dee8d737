//! The data of an active message that a handler sees where they arrived.
#![expect(unsafe_code, reason = "makes a slice of memory that is shared with a peer")]

use std::slice;

use uct_core::Pinned;

/// A message's data, [left in a transport's memory](crate::raw::Worker::leave_data_in_place). That is
/// reused once this is dropped, which may be on any thread, and after the worker.
#[derive(Debug)]
pub struct InPlace(pub(super) Pinned);

impl InPlace {
    /// The bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: they are pinned, and whoever asked for them in place has vouched for the peers.
        unsafe { slice::from_raw_parts(self.0.view().as_ptr(), self.0.view().len()) }
    }

    /// Their address. They may be written through it, while no reference to them is in use.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.0.view().as_ptr().cast_mut()
    }
}
