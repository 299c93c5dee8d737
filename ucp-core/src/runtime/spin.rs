//! Polling for a moment before a sleep: on behalf of a program, or in a thread that serves peers.
//!
//! A sleep and its wake-up cost as much as a hundred exchanges over shared memory, and two peers that
//! sleep between messages keep each other doing so. But a spin that finds nothing delays whatever else the
//! program waits for, and a peer on the same processor. So after each of those, more sleeps go without one.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::{Shared, Sleeping};

pub(crate) const DEFAULT_SPIN: Duration = Duration::from_micros(200);
/// Long enough for a peer that was asleep to wake and answer.
pub(super) const LONGEST: Duration = Duration::from_micros(50);

/// A program that has raised its spin has processors to spare, and gets all that it asked for.
pub(super) fn is_raised(spin: Duration) -> bool {
    spin > DEFAULT_SPIN
}

/// So those that all fail add less than a microsecond to each sleep.
pub(super) type Spins = Tries<63>;

/// Something that is tried less often while it fails.
#[derive(Default)]
pub(super) struct Tries<const MOST_SKIPPED: u8> {
    /// How many chances go unused after the next try that fails, and how many still do.
    pause: u8,
    skips_left: u8,
}

impl<const MOST_SKIPPED: u8> Tries<MOST_SKIPPED> {
    pub(super) fn is_due(&mut self) -> bool {
        self.skips_left.checked_sub(1).inspect(|&left| self.skips_left = left).is_none()
    }

    pub(super) fn judge(&mut self, has_paid: bool) {
        if has_paid {
            self.pause /= 2;
        } else {
            (self.skips_left, self.pause) = (self.pause, MOST_SKIPPED.min(2 * self.pause + 1));
        }
    }
}

/// What a thread that serves peers does after their work. By default it never yields: to a program that computes on its
/// processor, that would lose it a whole time slice, while a thread that sleeps takes over when it is woken.
#[derive(Default)]
pub(super) struct Idling {
    spins: Spins,
    has_worked: bool,
    spinning_since: Option<Instant>,
}

impl Idling {
    pub(super) fn on_work(&mut self) {
        self.has_worked = true;
        if self.spinning_since.take().is_some() {
            self.spins.judge(true);
        }
    }

    /// After a poll that found nothing: whether to make another before a sleep.
    pub(super) fn spins(&mut self, limit: Duration) -> bool {
        let is_raised = is_raised(limit);
        if mem::take(&mut self.has_worked) && (is_raised || self.spins.is_due()) {
            self.spinning_since = Some(Instant::now());
        }
        let limit = if is_raised { limit } else { limit.min(LONGEST) };
        if self.spinning_since.take_if(|it| it.elapsed() >= limit).is_some() {
            self.spins.judge(false);
        } else if is_raised {
            std::thread::yield_now();
        }
        self.spinning_since.is_some()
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

    #[test]
    fn a_thread_spins_only_after_work_and_seldom_while_that_finds_none() {
        let mut idling = Idling::default();
        assert!(!idling.spins(LONGEST));
        let tries = (0..127).filter(|_| {
            idling.on_work();
            let is_due = idling.spins.skips_left == 0;
            assert!(!idling.spins(Duration::ZERO) && !idling.spins(LONGEST));
            is_due
        });
        assert_eq!(tries.count(), 7);

        idling.on_work();
        assert!(idling.spins(Duration::MAX));
        std::thread::sleep(DEFAULT_SPIN);
        assert!(idling.spins(Duration::MAX));
    }
}
