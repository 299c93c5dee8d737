//! Whether a sending thread takes a pool's chunks in turn, or keeps to the lowest.
//!
//! In turn, a chunk's lines have left the receiver's private cache when they are written again, which is up to
//! a third quicker. But data that don't fit the shared cache push them out of that too, and then it takes up to
//! twice as long. So now and then a thread times its leases in both ways.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

/// How many leases are timed in each way. Their median leaves out pauses and interrupts.
const TIMED: usize = 15;
/// The leases at the start of a trial that aren't timed. The first laps of a pool are slower than later ones.
const SETTLING_IN_TURN: u32 = 104;
const SETTLING_AT_LOWEST: u32 = 8;
/// The leases before a trial: the first, one after a change, and one after many have lost.
const FIRST_PAUSE: u32 = 256;
const LEAST_PAUSE: u32 = 64;
const MOST_PAUSE: u32 = 2048;

thread_local!(static ROTATION: RefCell<Rotation> = const { RefCell::new(Rotation::NEW) });

/// Counts a lease of any pool. Returns its number in this thread, if chunks are taken in turn.
pub(crate) fn count_lease() -> Option<u64> {
    ROTATION.with_borrow_mut(|it| it.count_lease(Instant::now))
}

/// Keeps this thread to one way.
#[cfg(test)]
pub(crate) fn settle(is_on: bool) {
    ROTATION.set(Rotation { is_on, untimed: u32::MAX, ..Rotation::NEW });
}

struct Rotation {
    is_on: bool,
    leases: u64,
    /// How many more pass before some are timed.
    untimed: u32,
    pause: u32,
    /// When the last of those began, and how long the `timed` before it took.
    since: Option<Instant>,
    times: [Duration; TIMED],
    timed: usize,
    /// During a trial, the time of the usual way.
    to_beat: Option<Duration>,
}

impl Rotation {
    const NEW: Self = Self {
        is_on: true,
        leases: 0,
        untimed: FIRST_PAUSE,
        pause: LEAST_PAUSE,
        since: None,
        times: [Duration::ZERO; TIMED],
        timed: 0,
        to_beat: None,
    };

    fn count_lease(&mut self, now: impl FnOnce() -> Instant) -> Option<u64> {
        self.leases += 1;
        match self.untimed.checked_sub(1) {
            Some(untimed) => self.untimed = untimed,
            None => self.time(now()),
        }
        self.is_on.then_some(self.leases)
    }

    #[cold]
    fn time(&mut self, now: Instant) {
        let Some(since) = self.since.replace(now) else { return };
        self.times[self.timed] = now - since;
        self.timed += 1;
        if self.timed == TIMED {
            (self.since, self.timed) = (None, 0);
            let median = *self.times.select_nth_unstable(TIMED / 2).1;
            self.judge(median);
        }
    }

    fn judge(&mut self, took: Duration) {
        match self.to_beat.take() {
            None => {
                (self.is_on, self.to_beat) = (!self.is_on, Some(took));
                self.untimed = if self.is_on { SETTLING_IN_TURN } else { SETTLING_AT_LOWEST };
            }
            Some(usual) if took + took / 32 < usual => {
                (self.pause, self.untimed) = (LEAST_PAUSE, LEAST_PAUSE)
            }
            Some(_) => {
                self.pause = (4 * self.pause).min(MOST_PAUSE);
                (self.is_on, self.untimed) = (!self.is_on, self.pause);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nearly_all_leases_take_the_quicker_way_as_that_changes_and_the_program_pauses() {
        let (mut rotation, mut random) = (Rotation::NEW, fastrand::Rng::with_seed(1));
        let (mut now, mut run_in_turn) = (Instant::now(), 0);
        for (lowest, in_turn) in [(1800, 1250), (2600, 4400), (1400, 1300), (1300, 1400)] {
            let mut right = 0;
            for _ in 0..50_000 {
                let is_on = rotation.count_lease(|| now).is_some();
                right += usize::from(is_on == (in_turn < lowest));
                run_in_turn = if is_on { run_in_turn + 1 } else { 0 };
                let in_turn = if run_in_turn <= 64 { in_turn * 3 / 2 } else { in_turn };
                let cost = if is_on { in_turn } else { lowest } * random.u64(97..=103) / 100;
                now += Duration::from_nanos(cost + if random.u8(..8) == 0 { 1_000_000 } else { 0 });
            }
            assert!(right > 45_000, "{right} were right, at {lowest} and {in_turn} ns");
        }
    }
}
