//! Where this worker is likely to write next, once a peer's records have come.
//!
//! The peer polls that cache line, so a store has to fetch it first. Asked for in time, it comes during
//! the work that leads to the store. A peer that is near takes it back before then, so it is asked for
//! twice: as a poll begins, and as it ends.

use std::mem;

use uct_core::Lookout;

/// What followed the last records is likely to follow the next.
#[derive(Default)]
pub(crate) struct Forecast {
    /// The address behind the last record that was written, or zero if none was since the last came.
    next: usize,
    /// The same before the poll that is running.
    expected: usize,
}

impl Forecast {
    #[inline(always)]
    pub(crate) fn note_record(&mut self, next: usize) {
        self.next = next;
    }

    #[inline(always)]
    pub(crate) fn begin_poll(&mut self) {
        self.expected = mem::take(&mut self.next);
        self.claim();
    }

    /// After its callbacks, unless one of them has written the record.
    #[inline(always)]
    pub(crate) fn end_poll(&mut self) {
        if self.next == 0 {
            self.claim();
        }
    }

    #[inline(always)]
    fn claim(&self) {
        if self.expected != 0 {
            Lookout::claim(self.expected);
        }
    }
}
