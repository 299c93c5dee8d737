//! How a sender writes large payloads: through the cache or past it.
//!
//! Taking a line back from another core's private cache is slow. Between cores that share a cache,
//! the cure is a pool so large that its lines have left the private ones when they are reused. Between
//! cores that don't, it is non-temporal stores, which go through memory. Each is several times faster
//! than the other in its place, and threads move, so the sender times both now and then.

use std::{
    sync::atomic::{Ordering::SeqCst, fence},
    time::{Duration, Instant},
};

use uct_core::{View, ViewMut};

/// The bytes that a trial writes in each way, whatever the size of the payloads. With fewer, the wait
/// for the first line hides the difference.
const TRIAL: usize = 8 << 10;
/// The bytes between trials, when the last one confirmed the choice and when it didn't.
const SETTLED: u64 = 2 << 20;
const IN_DOUBT: u64 = 256 << 10;
/// How many trials in a row it takes to change the choice, since an interrupt can spoil one.
const TRIALS_TO_CHANGE: u8 = 3;

#[derive(Debug, Default)]
pub(crate) struct BulkWriter {
    written: u64,
    next_trial: u64,
    streams: bool,
    doubts: u8,
}

impl BulkWriter {
    #[inline]
    pub(crate) fn copy(&mut self, to: ViewMut<'_>, from: View<'_>) {
        self.written += from.len() as u64;
        if self.streams { to.stream_from(from) } else { to.copy_from(from) }
    }

    pub(crate) fn is_streaming(&self) -> bool {
        self.streams
    }

    /// Runs a trial, if one is due, on a chunk that holds nothing and was last read by the consumer.
    #[inline]
    pub(crate) fn calibrate(&mut self, chunk: ViewMut<'_>) {
        if self.written >= self.next_trial.max(IN_DOUBT) {
            self.judge(does_streaming_win(chunk));
        }
    }

    fn judge(&mut self, streaming_won: bool) {
        self.doubts = if streaming_won == self.streams { 0 } else { self.doubts + 1 };
        if self.doubts == TRIALS_TO_CHANGE {
            (self.streams, self.doubts) = (streaming_won, 0);
        }
        self.next_trial = self.written + if self.doubts == 0 { SETTLED } else { IN_DOUBT };
    }
}

#[cold]
fn does_streaming_win(chunk: ViewMut<'_>) -> bool {
    // On the stack, so that neither way waits for its source.
    let zeros = [0; TRIAL];
    let cached = time(|| chunk.chunk(0, TRIAL).copy_from(zeros[..].into()));
    let streamed = time(|| chunk.chunk(TRIAL, TRIAL).stream_from(zeros[..].into()));
    // Streaming has to win clearly, since it also slows the consumer.
    streamed * 5 < cached * 4
}

/// How long it takes until the stores of `copy` are done. The fences order nothing else.
fn time(copy: impl FnOnce()) -> Duration {
    fence(SeqCst);
    let start = Instant::now();
    copy();
    fence(SeqCst);
    start.elapsed()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_choice_changes_only_after_several_trials_in_a_row() {
        let mut writer = BulkWriter::default();
        let choices = [true, true, false, true, true, true, false].map(|streaming_won| {
            writer.judge(streaming_won);
            writer.streams
        });
        assert_eq!(choices, [false, false, false, false, false, true, true]);
    }

    #[test]
    fn both_ways_copy_every_byte() {
        for len in [2047, 2048, 5001, 2 * TRIAL, 65_535] {
            for streams in [false, true] {
                let from: Vec<u8> = (0..len).map(|i| (i % 251 + 1) as u8).collect();
                let mut to = vec![0; len];
                let mut writer = BulkWriter { streams, ..BulkWriter::default() };
                writer.copy(to.as_mut_slice().into(), from.as_slice().into());
                assert_eq!(to, from);
            }
        }
    }

    #[test]
    fn a_trial_runs_only_when_it_is_due() {
        let mut writer = BulkWriter::default();
        let has_trial = |writer: &mut BulkWriter| {
            let mut chunk = vec![1; 2 * TRIAL];
            writer.calibrate(chunk.as_mut_slice().into());
            chunk.contains(&0)
        };
        assert!(!has_trial(&mut writer), "a connection that has sent little pays for none");
        let mut payload = vec![0; SETTLED as usize];
        let source = payload.clone();
        writer.copy(payload.as_mut_slice().into(), source.as_slice().into());
        assert!(has_trial(&mut writer));
        assert!(!has_trial(&mut writer));
    }
}
