//! Time, in a form that tests and simulators can replace.

use std::{fmt::Debug, time::Instant};

/// The source of time for a context.
pub trait Clock: Debug + Send + Sync {
    /// The present. It never goes back.
    fn now(&self) -> Instant;

    /// Called, with no lock held, when a blocking call finds nothing to do.
    ///
    /// A virtual clock moves to its next event, or to `deadline` if that comes first, and returns
    /// `true`. The default returns `false`: the caller spins, then sleeps in real time.
    fn skip_idle_time(&self, deadline: Option<Instant>) -> bool {
        let _ = deadline;
        false
    }

    /// A worker has work at `time` that no transport will announce. So a virtual clock stops there, even if it
    /// is another worker that waits.
    fn stop_at(&self, time: Instant) {
        let _ = time;
    }
}

/// The system's monotonic clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemClock;

impl Clock for SystemClock {
    fn now(&self) -> Instant {
        Instant::now()
    }
}
