//! When a call that finds no room polls for some, before it queues its operation.
//!
//! A queued operation costs several times one that is appended, and all later ones queue behind it. So a
//! program that posts a long stream and polls only afterwards would fall behind for good, though its peer
//! had made room, paid or replied a moment later.

use super::Ep;

/// The polls that are spent on a peer before it counts as stalled: a few microseconds with windows, and
/// otherwise the time for a batch to go out and be answered.
const fn polls(has_windows: bool) -> u8 {
    if has_windows { 32 } else { 128 }
}

/// How many have been spent since the peer last had room.
#[derive(Default)]
pub(crate) struct RoomPolls(u8);

impl RoomPolls {
    pub(crate) fn reset(&mut self) {
        self.0 = 0;
    }
}

impl Ep {
    pub(crate) fn should_poll_for_room(&mut self) -> bool {
        let should = self.queue.is_empty()
            && self.paths.association().is_some_and(|it| {
                self.room_polls.0 < polls(it.link.has_windows()) && it.is_congested()
            });
        self.room_polls.0 += u8::from(should);
        should
    }
}
