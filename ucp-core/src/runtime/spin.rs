//! Polling for a moment on behalf of a program that is about to sleep.
//!
//! A sleep and its wake-up cost as much as a hundred exchanges over shared memory, and two peers that
//! sleep between messages keep each other doing so. But a spin that finds nothing delays whatever else the
//! program waits for, and a peer on the same processor. So after each of those, more sleeps go without one.

use std::time::{Duration, Instant};

use super::{Shared, Sleeping};

/// Long enough for a peer that was asleep to wake and answer.
const LONGEST: Duration = Duration::from_micros(50);
/// So spins that all fail add less than a microsecond to each sleep.
const MOST_SKIPPED: u8 = 63;

#[derive(Default)]
pub(super) struct Spins {
    /// How many sleeps go without one after the next that fails, and how many still do.
    pause: u8,
    skips_left: u8,
}

impl Spins {
    fn is_due(&mut self) -> bool {
        self.skips_left.checked_sub(1).inspect(|&left| self.skips_left = left).is_none()
    }

    fn judge(&mut self, has_found_work: bool) {
        if has_found_work {
            self.pause /= 2;
        } else {
            (self.skips_left, self.pause) = (self.pause, MOST_SKIPPED.min(2 * self.pause + 1));
        }
    }
}

impl Shared {
    /// Says whether there is progress to make, or a signal has come.
    pub(crate) fn spin_for_work(&self) -> bool {
        let is_due = !(self.is_virtual || self.spin.is_zero())
            && self.peek().is_ok_and(|mut state| !state.owes_progress() && state.spins.is_due());
        if !is_due {
            return false;
        }
        // What was there already says nothing of whether spins pay.
        if self.finds_work() {
            return true;
        }
        let (began, mut has_found_work) = (Instant::now(), false);
        while !has_found_work && began.elapsed() < self.spin.min(LONGEST) {
            has_found_work = self.finds_work();
        }
        drop(self.peek().map(|mut state| state.spins.judge(has_found_work)));
        has_found_work
    }

    fn finds_work(&self) -> bool {
        self.note_poll();
        (self.serve(Sleeping::Wake) > 0) | self.take_signal()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spins_grow_rare_while_they_fail_and_come_back_once_they_pay() {
        let mut spins = Spins::default();
        let mut count = |sleeps, has_found_work| {
            (0..sleeps)
                .filter(|_| spins.is_due().then(|| spins.judge(has_found_work)).is_some())
                .count()
        };
        assert_eq!(count(100, true), 100);
        assert_eq!(count(127, false), 7);
        assert_eq!(count(6400, false), 100);
        assert_eq!(count(100, true), 100);
        assert_eq!(count(2, false), 2);
    }
}
