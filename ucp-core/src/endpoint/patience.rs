//! When a call that finds no room polls for some, before it queues its operation.
//!
//! A queued operation costs several times one that is appended, and all later ones queue behind it. So a
//! program that posts a long stream and polls only afterwards would fall behind for good, though its peer
//! had made room, paid or replied a moment later.

use std::mem;

use super::Ep;

/// The polls that are spent on a peer before it counts as stalled: a few microseconds.
const POLLS: u8 = 32;
/// From then on, one poll is spent on this many operations.
const QUEUED_PER_POLL: u8 = 32;

#[derive(Default)]
pub(crate) struct Patience {
    polls: u8,
    queued: u8,
}

impl Patience {
    /// The peer has had room.
    #[inline(always)]
    pub(crate) fn renew(&mut self) {
        self.polls = 0;
    }
}

impl Ep {
    /// Only a link with windows is polled for, since that takes no system call.
    pub(crate) fn should_poll_for_room(&mut self) -> bool {
        let association = self.paths.association().filter(|it| it.link.has_windows());
        if !association.is_some_and(|it| it.is_congested()) {
            return false;
        }
        let Patience { polls, queued } = &mut self.patience;
        if *polls < POLLS && self.queue.is_empty() {
            *polls += 1;
            return true;
        }
        mem::replace(queued, (*queued + 1) % QUEUED_PER_POLL) == QUEUED_PER_POLL - 1
    }
}
