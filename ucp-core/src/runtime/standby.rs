//! The pause of a serving thread that leaves the worker to its program. A peer on this host that has been kept
//! waiting may end it.
//!
//! Such a summons is in vain if the program was only busy in a call, or was about to poll. After each of those, more
//! pauses can't be ended, so a program that polls is disturbed hardly more often than by the pauses alone.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use uct_core::os::{self, SummonsWord};

use super::{Shared, spin::Tries};

/// A summons has paid if the program stays away for this long after it.
const USEFUL_ABSENCE: Duration = Duration::from_micros(150);
/// After one that has, this many in vain are put down to chance.
const FORGIVEN: u8 = 4;

/// The workers of one context that have serving threads. A program that is in one of them will soon poll the next.
#[derive(Clone, Default)]
pub(crate) struct Siblings(Arc<Mutex<Vec<Arc<Shared>>>>);

pub(super) struct Standby {
    /// Without one, nothing ends a pause.
    word: Option<SummonsWord>,
    worker: Arc<Shared>,
    siblings: Siblings,
    record: Record,
    summoned_at: Option<Instant>,
}

/// What has come of earlier summonses.
#[derive(Default)]
struct Record {
    /// One in vain may wake the thread twice, and this keeps it below 100 times a second in all.
    listening: Tries<15>,
    forgiven: u8,
}

impl Standby {
    pub(super) fn new(worker: &Arc<Shared>, word: Option<SummonsWord>, siblings: Siblings) -> Self {
        siblings.0.lock().push(worker.clone());
        Self {
            word,
            worker: worker.clone(),
            siblings,
            record: Record::default(),
            summoned_at: None,
        }
    }

    /// Says whether a peer has ended the pause, and the program seems to be away.
    pub(super) fn pause(&mut self, length: Duration, is_stopped: &dyn Fn() -> bool) -> bool {
        let began = Instant::now();
        if let Some(summoned_at) = self.summoned_at.take() {
            self.record.judge(began - summoned_at >= USEFUL_ABSENCE);
        }
        if let Some(word) = self.word.as_deref().filter(|_| self.record.listening.is_due()) {
            if !os::await_summons(word.as_ref(), length, is_stopped) {
                return false;
            }
            if !self.siblings.0.lock().iter().any(|worker| worker.is_entered()) {
                self.summoned_at = Some(Instant::now());
                return true;
            }
            self.record.judge(false);
        }
        // A stop has unparked it.
        thread::park_timeout(length.saturating_sub(began.elapsed()));
        false
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        self.siblings.0.lock().retain(|it| !Arc::ptr_eq(it, &self.worker));
    }
}

impl Record {
    fn judge(&mut self, has_paid: bool) {
        if has_paid || self.forgiven == 0 {
            self.listening.judge(has_paid);
        }
        self.forgiven = if has_paid { FORGIVEN } else { self.forgiven.saturating_sub(1) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_listens_while_some_summonses_pay_and_seldom_when_none_does() {
        let mut record = Record::default();
        // Of 6,400 pauses, if one summons in `period` pays.
        let mut listened = |period: usize| {
            let mut count = 0;
            for _ in 0..6400 {
                if record.listening.is_due() {
                    record.judge(count % period == 0);
                    count += 1;
                }
            }
            count
        };
        assert_eq!([1, 5].map(&mut listened), [6400; 2]);
        assert!((400..420).contains(&listened(usize::MAX)));
    }
}
