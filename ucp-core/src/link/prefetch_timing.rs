//! When to ask for the cache lines of a message's answer.
//!
//! That depends on how far away the peer's core is, and on how long the program takes to answer. Neither is
//! known, and both change. So exchanges are timed in rounds, and now and then a round tries another moment.

use std::time::{Duration, Instant};

/// The exchanges of a round.
const ROUND: u32 = 64;
/// The rounds between trials: after a change, and once many have lost.
const LEAST_PAUSE: u32 = 2;
const MOST_PAUSE: u32 = 64;

/// A moment in the poll that finds a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Moment {
    Start,
    #[default]
    End,
    Never,
}

#[derive(Default)]
pub(super) struct PrefetchTiming {
    /// That of this round.
    moment: Moment,
    exchanges: u32,
    since: Option<Instant>,
    best: Moment,
    /// How long its rounds take. It rises slowly, since an interrupt can spoil one.
    usual: Option<Duration>,
    /// The rounds since the last trial, and the trials that have lost since `best` won.
    rounds: u32,
    losses: u32,
}

impl PrefetchTiming {
    pub(super) fn moment(&self) -> Moment {
        self.moment
    }

    #[inline]
    pub(super) fn count_exchange(&mut self) {
        self.exchanges += 1;
        if self.exchanges == ROUND {
            self.end_round();
        }
    }

    /// This is about the processor, so a test's clock has no say.
    #[cold]
    fn end_round(&mut self) {
        let now = Instant::now();
        self.exchanges = 0;
        if let Some(since) = self.since.replace(now) {
            self.judge(now - since);
        }
    }

    fn judge(&mut self, took: Duration) {
        let usual = self.usual.unwrap_or(took);
        if self.moment == self.best {
            (self.usual, self.rounds) = (Some(took.min(usual + usual / 8)), self.rounds + 1);
            if self.rounds >= (LEAST_PAUSE << (self.losses / 2).min(8)).min(MOST_PAUSE) {
                self.moment = self.challenger();
            }
        } else if took + took / 32 < usual {
            (self.best, self.usual, self.rounds, self.losses) = (self.moment, Some(took), 0, 0);
        } else {
            (self.moment, self.rounds, self.losses) = (self.best, 0, self.losses.wrapping_add(1));
        }
    }

    /// The two others take turns.
    fn challenger(&self) -> Moment {
        const ALL: [Moment; 3] = [Moment::Start, Moment::End, Moment::Never];
        ALL[(self.best as usize + 1 + self.losses as usize % 2) % ALL.len()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nearly_all_rounds_take_the_quickest_moment_as_that_changes_and_interrupts_come() {
        let (mut timing, mut random) = (PrefetchTiming::default(), fastrand::Rng::with_seed(1));
        for (costs, quickest) in [
            ([230, 180, 205], Moment::End),
            ([440, 600, 650], Moment::Start),
            ([620, 600, 510], Moment::Never),
            ([230, 180, 205], Moment::End),
        ] {
            let mut right = 0;
            for _ in 0..4000 {
                right += usize::from(timing.moment() == quickest);
                let cost = costs[timing.moment() as usize] * random.u64(62..=66);
                let interrupt = if random.u8(..50) == 0 { 50_000 } else { 0 };
                timing.judge(Duration::from_nanos(cost + interrupt));
            }
            assert!(right > 3700, "{right} rounds took {quickest:?}");
        }
    }
}
