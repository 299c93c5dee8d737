//! Credit that waits while the program catches up with what the worker has stored.
//!
//! A poll stores all that has come. So a program that takes fewer messages than its polls bring would fill its whole
//! budget, and slow down as those leave the cache and fault pages in. But a program may also wait for a later
//! message before it takes any. So a pause lasts only while the store changes, and ends in any case.

use std::time::{Duration, Instant};

use uct_core::ConnId;

/// The least growth that starts a pause.
const SLACK: u64 = 1 << 20;
/// A pause goes on if the store has changed by this much from one look to the next.
const LEAST_CHANGE: u64 = 32 << 10;
const BETWEEN_LOOKS: Duration = Duration::from_micros(500);
const LONGEST: Duration = Duration::from_millis(20);

/// Each call is given what the store holds.
#[derive(Default)]
pub(super) struct Pacing {
    /// What the program seems to leave there for now.
    settled: u64,
    /// Connections whose credit waits. Some may have ended.
    paused: Vec<ConnId>,
    last_look: Option<Look>,
}

#[derive(Clone, Copy)]
struct Look {
    used: u64,
    next_at: Instant,
    last_at: Instant,
}

impl Pacing {
    /// The slack doubles with each pause that was in vain, so there are few of those.
    pub(super) fn is_behind(&self, used: u64) -> bool {
        used > self.settled + self.settled.max(SLACK)
    }

    pub(super) fn has_paused(&self) -> bool {
        !self.paused.is_empty()
    }

    /// Says whether a connection's credit is to wait.
    pub(super) fn pause(&mut self, conn: ConnId, used: u64) -> bool {
        self.settled = self.settled.min(used);
        self.paused.extend(self.is_behind(used).then_some(conn));
        self.is_behind(used)
    }

    /// For each poll during a pause.
    pub(super) fn look(&mut self, used: u64, now: Instant) {
        let last_at = match self.last_look {
            None => now + LONGEST,
            Some(last) if now < last.next_at => return,
            Some(last) if now < last.last_at && used.abs_diff(last.used) >= LEAST_CHANGE => {
                last.last_at
            }
            Some(_) => return (self.settled, self.last_look) = (used, None),
        };
        self.last_look = Some(Look { used, next_at: now + BETWEEN_LOOKS, last_at });
    }

    /// When a pause next needs a look.
    pub(super) fn next_look(&self, now: impl FnOnce() -> Instant) -> Option<Instant> {
        self.has_paused().then(|| self.last_look.map_or_else(now, |last| last.next_at))
    }

    /// A connection whose pause is over.
    #[inline]
    pub(super) fn next_to_resume(&mut self, used: u64) -> Option<ConnId> {
        if !self.has_paused() || self.is_behind(used) {
            return None;
        }
        if self.paused.len() == 1 && self.last_look.take().is_some() {
            // The program has caught up, so it may take more than it had seemed to.
            self.settled = self.settled.saturating_sub(SLACK / 2);
        }
        self.paused.pop()
    }
}
