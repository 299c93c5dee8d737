//! The cache lines that the next exchange with a peer is likely to use: those of the last one, moved on.
//!
//! The peer polls the line of this worker's next record, so a store has to fetch it first. Asked for in
//! time, it comes during the work that leads to the store. Asked for too early, the peer takes it back, and
//! it travels twice. So it is asked for at the last chance, unless the peer is slow enough to leave it.

use std::{
    mem,
    time::{Duration, Instant},
};

use uct_core::Lookout;

use super::LINE;
use crate::wire::{Head, Kind, record_size};

/// The lines of a longer record would hold each other up.
const LONGEST: usize = 9 * LINE;
/// An exchange of short messages takes less with a core that shares a cache, and more with any other.
const QUICK: Duration = Duration::from_nanos(360);
/// How many exchanges are timed together.
const TIMED: u32 = 64;

#[derive(Default)]
pub(crate) struct Forecast {
    /// The address behind the last record that was written, or zero if none was since the last poll began.
    next: usize,
    /// The same as the running poll began.
    expected: usize,
    /// The first word of the records that it began with, or zero.
    word: u64,
    last: Exchange,
    pace: Pace,
}

/// Records that this worker wrote, and the message that came next.
#[derive(Default)]
struct Exchange {
    end: usize,
    written: usize,
    arrived: usize,
}

#[derive(Default)]
struct Pace {
    exchanges: u32,
    since: Option<Instant>,
    is_quick: bool,
}

impl Pace {
    #[inline(always)]
    fn count(&mut self) {
        self.exchanges += 1;
        if self.exchanges == TIMED {
            self.measure();
        }
    }

    /// This is about the processor, so a test's clock has no say.
    #[cold]
    fn measure(&mut self) {
        let now = Instant::now();
        self.is_quick = self.since.replace(now).is_some_and(|since| now - since < QUICK * TIMED);
        self.exchanges = 0;
    }
}

#[inline(always)]
fn is_message(word: u64) -> bool {
    Head::is_of(word, Kind::Message.bit() | Kind::Tag.bit())
}

impl Forecast {
    #[inline(always)]
    pub(crate) fn note_record(&mut self, next: usize) {
        self.next = next;
    }

    /// `word` is the first of the records that have come, or zero.
    #[inline(always)]
    pub(crate) fn begin_poll(&mut self, word: u64) {
        (self.expected, self.word) = (mem::take(&mut self.next), word);
        if self.expected != 0 && self.is_write_near(word) {
            Lookout::claim(self.expected);
        }
    }

    /// Whether the next record will be written before the peer could take its line back.
    #[inline(always)]
    fn is_write_near(&self, word: u64) -> bool {
        let is_brief = Head::len_of(word) < LINE && !Head::is(word, Kind::Shelved);
        let is_one_line = || self.expected % LINE + self.last.written.min(LONGEST) <= LINE;
        is_brief && (!is_message(word) || (!self.pace.is_quick && is_one_line()))
    }

    /// After its callbacks. Returns the size that the peer's next record is likely to have, or zero.
    #[inline(always)]
    pub(crate) fn end_poll(&mut self) -> usize {
        let (start, is_written) = (self.expected, self.next != 0);
        if start == 0 {
            return 0;
        }
        let (len, awaited) = if is_message(self.word) { self.foresee() } else { (1, 0) };
        if !is_written {
            Lookout::lines(start..start + len).for_each(Lookout::claim);
        }
        awaited
    }

    /// How many bytes to ask for of the next record in each direction, after a message.
    #[inline(always)]
    fn foresee(&mut self) -> (usize, usize) {
        self.pace.count();
        let (end, arrived) = (self.expected, record_size(Head::len_of(self.word)));
        let written = end.wrapping_sub(self.last.end);
        let last = mem::replace(&mut self.last, Exchange { end, written, arrived });
        let if_repeated = |len, last| if len == last && len <= LONGEST { len } else { 0 };
        // The first line alone of a longer record would be gone again before the others are there.
        let is_short = written.max(last.written) <= LINE;
        let len = if is_short { written } else { if_repeated(written, last.written) };
        (len, if_repeated(arrived, last.arrived))
    }
}
