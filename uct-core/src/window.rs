//! Records: small messages that the core writes and reads where they lie in a transport's memory.
#![expect(unsafe_code, reason = "keeps pointers into a transport's memory")]

use std::sync::atomic::AtomicU64;

use crate::ViewMut;

/// Records start at multiples of this, and take a multiple of it.
pub const RECORD_ALIGN: usize = 16;

/// The bit that is set in the first word of every record. A transport may put words without it
/// between records, for its own use.
pub const RECORD_MARK: u64 = 1;

/// Room for records in memory that the peer reads, from [`Transport::window`](crate::Transport::window).
///
/// The core fills it from the start, with no call. It stores each record's first word last, with
/// release ordering, so a record has been sent once it is written. Then, behind a compiler fence, it
/// loads the window's *poll state*, and calls [`commit`](crate::Transport::commit) soon unless
/// that says that the peer is polling.
#[derive(Debug)]
pub struct Window {
    start: *mut u8,
    len: usize,
    poll_state: *const AtomicU64,
    polling: u64,
}

// SAFETY: the pointers stand for a view and a shared reference to an atomic, which are `Send`.
unsafe impl Send for Window {}

impl Window {
    /// A window over `room`, whose peer needs no `commit` while `poll_state` holds `polling`.
    ///
    /// # Safety
    ///
    /// `room` starts at a multiple of [`RECORD_ALIGN`]. It and `poll_state` stay valid until the
    /// window is over, as [`Transport::window`](crate::Transport::window) defines that.
    #[inline]
    pub unsafe fn new(room: ViewMut<'_>, poll_state: &AtomicU64, polling: u64) -> Self {
        debug_assert!(room.as_ptr().addr().is_multiple_of(RECORD_ALIGN));
        Self { start: room.as_ptr(), len: room.len(), poll_state, polling }
    }

    /// The room for records, which may be written until the window is over.
    #[inline]
    pub fn room(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start, self.len)
    }

    /// The poll state, and its value while the peer needs no `commit`.
    #[inline]
    pub fn poll_state(&self) -> (*const AtomicU64, u64) {
        (self.poll_state, self.polling)
    }
}

/// What [`Events::records`](crate::Events::records) did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Consumed {
    /// How many bytes of records it ran: a multiple of [`RECORD_ALIGN`]. Zero says that the first
    /// record doesn't lie within the view, so the peer has broken the protocol.
    pub len: usize,
    /// A count other than zero stands for a call of [`acknowledge`](crate::Transport::acknowledge).
    pub applied: u64,
}
