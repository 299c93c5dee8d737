//! Whether the program answers a message at once, or first polls until it finds nothing.
//!
//! Taking peeked bytes out of a socket may send the kernel's acknowledgement, which takes half as long as a
//! message. That should follow the answer. But where none comes, leaving them costs each poll a system call.

use uct_core::Route;

/// A write after more polls than this is no answer.
const MOST_POLLS: u8 = 8;

#[derive(Debug, Default)]
pub(super) struct Answers {
    /// The link that had input last, if nothing has been written since, and the polls that have followed.
    unanswered: Option<(Route, u8)>,
    /// Polls came between the input before that and its answer.
    come_late: bool,
}

impl Answers {
    /// Returns the link whose input is likely to be answered after this poll.
    #[inline]
    pub(super) fn on_poll(&mut self) -> Option<Route> {
        let (route, polls) = self.unanswered?;
        self.unanswered = (polls < MOST_POLLS).then_some((route, polls + 1));
        self.come_late &= self.unanswered.is_some();
        self.come_late.then_some(route)
    }

    #[inline]
    pub(super) fn on_input(&mut self, route: Route) {
        self.come_late &= self.unanswered.replace((route, 0)).is_none();
    }

    #[inline]
    pub(super) fn on_write(&mut self) {
        if let Some((_, polls)) = self.unanswered.take() {
            self.come_late = polls > 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use uct_core::InboundId;

    use super::*;

    #[test]
    fn polls_wait_only_for_a_program_whose_last_answer_came_after_some() {
        let mut answers = Answers::default();
        // How many of the polls behind an input wait for its answer.
        let mut waits = |polls, is_answered: bool| {
            answers.on_input(Route::Incoming(InboundId(0)));
            let waits = (0..polls).filter_map(|_| answers.on_poll()).count();
            is_answered.then(|| answers.on_write());
            waits
        };
        assert_eq!([waits(3, true), waits(3, true), waits(8, true)], [0, 3, 8]);
        assert_eq!([waits(0, true), waits(3, true)], [0, 0], "after an answer at once");
        assert_eq!([waits(20, true), waits(3, true)], [8, 0], "after a write that was none");
        assert_eq!([waits(3, false), waits(3, false), waits(3, true)], [3, 0, 0], "in a stream");
    }
}
