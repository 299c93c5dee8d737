//! What a worker flush has to report.

use std::collections::VecDeque;

use crate::error::{Error, Result};

/// The errors of endpoints that lost an operation, numbered in the order they did.
#[derive(Default)]
pub(crate) struct Losses {
    list: VecDeque<Error>,
    /// The number of the first in `list`. It passes `reported` only when the list overflows.
    forgotten: usize,
    reported: usize,
    /// The last error made, with its first loss, so that a run of flushes shares one.
    latest: Option<(usize, Error)>,
}

impl Losses {
    /// A server that never flushes its worker would otherwise keep one for every client that died.
    const MAX_KEPT: usize = 1 << 16;

    pub(crate) fn record(&mut self, error: Error) {
        if self.list.len() == Self::MAX_KEPT {
            self.list.pop_front();
            self.forgotten += 1;
        }
        self.list.push_back(error);
    }

    fn recorded(&self) -> usize {
        self.forgotten + self.list.len()
    }

    pub(crate) fn since(&mut self, first: usize) -> Result<()> {
        if first == self.recorded() { Ok(()) } else { self.error_since(first) }
    }

    #[cold]
    fn error_since(&mut self, first: usize) -> Result<()> {
        let recorded = self.recorded();
        let span = |(from, error): &(usize, Error)| (*from, error.losses_recorded());
        if self.latest.as_ref().map(span) != Some((first, recorded)) {
            let kept = self.list.range(first.saturating_sub(self.forgotten)..).cloned().collect();
            self.latest =
                Error::from_losses(kept, recorded - first, recorded).map(|error| (first, error));
        }
        self.latest.as_ref().map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    /// How many have been reported, which is the number of the first that hasn't.
    pub(crate) fn reported(&self) -> usize {
        self.reported
    }

    pub(crate) fn are_all_reported(&self) -> bool {
        self.reported == self.recorded()
    }

    /// Somebody has seen this error, which may be a worker flush's.
    pub(crate) fn note_reported(&mut self, error: &Error) {
        self.reported = self.reported.max(error.losses_recorded());
    }

    #[inline]
    pub(crate) fn forget_reported(&mut self) {
        if self.reported > self.forgotten {
            self.list.drain(..self.reported - self.forgotten);
            self.forgotten = self.reported;
        }
    }
}

#[cfg(test)]
mod tests {
    use uct_core::ErrorKind;

    use super::*;

    #[test]
    fn losses_past_the_limit_are_counted_and_the_latest_are_named() {
        let mut losses = Losses::default();
        for number in 0..Losses::MAX_KEPT + 3 {
            losses.record(Error::new(ErrorKind::PeerLost, format!("peer {number}")));
        }
        let error = losses.since(0).unwrap_err();
        assert_eq!(error.losses().len(), Losses::MAX_KEPT);
        assert_eq!(error.losses()[0].to_string(), "peer 3");
        assert!(error.to_string().ends_with(&format!("and {} more", Losses::MAX_KEPT + 3 - 8)));

        losses.note_reported(&error);
        losses.forget_reported();
        assert_eq!((losses.since(losses.reported), losses.list.len()), (Ok(()), 0));
    }
}
