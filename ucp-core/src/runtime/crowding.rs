//! What a blocking call does between its first idle microseconds and its sleep.
//!
//! It yields, since the peer may be waiting for this very processor. But a thread that computes there keeps the
//! processor for a whole time slice, and nothing wakes a call that has only yielded. So for a while after a slow
//! yield, calls poll briefly if that has paid lately, and then sleep.

use std::{
    mem,
    time::{Duration, Instant},
};

use super::spin::{self, Spins};

const SLOW_YIELD: Duration = Duration::from_micros(750);
/// So finding out again costs less than 2%.
const CROWDED_FOR: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Crowding {
    crowded_until: Option<Instant>,
    spins: Spins,
    /// The last plan was to poll, and no sleep has followed.
    is_spinning: bool,
}

/// For one stretch of idle polls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Plan {
    Yield,
    SleepAfter(Duration),
}

impl Crowding {
    pub(super) fn plan(&mut self, now: Instant) -> Plan {
        if mem::take(&mut self.is_spinning) {
            self.spins.judge(true);
        }
        if self.crowded_until.is_none_or(|until| until <= now) {
            return Plan::Yield;
        }
        self.is_spinning = self.spins.is_due();
        Plan::SleepAfter(if self.is_spinning { spin::LONGEST } else { Duration::ZERO })
    }

    pub(super) fn on_yield(&mut self, began: Instant, ended: Instant) {
        if ended - began >= SLOW_YIELD {
            self.crowded_until = Some(ended + CROWDED_FOR);
        }
    }

    pub(super) fn on_sleep(&mut self) {
        if mem::take(&mut self.is_spinning) {
            self.spins.judge(false);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_slow_yield_calls_sleep_for_a_while_and_poll_first_only_if_that_pays() {
        let (mut crowding, start) = (Crowding::default(), Instant::now());
        crowding.on_yield(start, start + SLOW_YIELD / 2);
        assert_eq!(crowding.plan(start), Plan::Yield);
        let now = start + SLOW_YIELD;
        crowding.on_yield(start, now);
        let mut spins = |sleeps: bool| {
            let mut plan = || {
                let plan = crowding.plan(now);
                sleeps.then(|| crowding.on_sleep());
                assert_ne!(plan, Plan::Yield);
                plan
            };
            (0..127).filter(|_| plan() == Plan::SleepAfter(spin::LONGEST)).count()
        };
        assert_eq!([false, true].map(&mut spins), [127, 7]);
        assert_eq!(crowding.plan(now + CROWDED_FOR), Plan::Yield);
    }
}
