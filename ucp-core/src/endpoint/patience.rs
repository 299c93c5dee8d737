//! When a call that finds no room polls for some, before it queues its operation.
//!
//! A queued operation costs several times one that is appended, and all later ones queue behind it. So a
//! program that posts a long stream and polls only afterwards would fall behind for good, though its peer
//! had made room, paid or replied a moment later.

use super::Ep;

/// The polls that are spent on a peer before it counts as stalled: a few microseconds.
const POLLS: u8 = 32;

/// How many have been spent since the peer last had room.
#[derive(Default)]
pub(crate) struct Patience(u8);

impl Patience {
    #[inline(always)]
    pub(crate) fn renew(&mut self) {
        self.0 = 0;
    }
}

impl Ep {
    /// Only a link with windows is polled for, since that takes no system call.
    pub(crate) fn should_poll_for_room(&mut self) -> bool {
        let association = self.paths.association().filter(|it| it.link.has_windows());
        let should = self.patience.0 < POLLS
            && self.queue.is_empty()
            && association.is_some_and(|it| it.is_congested());
        self.patience.0 += u8::from(should);
        should
    }
}
