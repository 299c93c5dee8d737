//! When a list of flushes is rid of those that nobody waits for. A loop of flushes that time out would
//! otherwise fill it for as long as a peer is stalled.

use crate::request::Requests;

/// Once the program has given one up, sweeps come so often that such flushes are about a quarter of the list at most,
/// and cost each push four looks.
#[derive(Default)]
pub(super) struct Sweeps {
    pushes: usize,
}

impl Sweeps {
    /// Counts a flush that is about to join a list of `len` entries.
    #[inline]
    pub(super) fn is_due(&mut self, len: usize, requests: &Requests) -> bool {
        if len == 0 || !requests.has_detached_flush() {
            return false;
        }
        self.pushes = if self.pushes < len / 4 { self.pushes + 1 } else { 0 };
        self.pushes == 0
    }
}
