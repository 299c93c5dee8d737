//! The cache lines that the next exchange with a peer is likely to use: those of the last one, moved on.
//!
//! The peer polls the line of this worker's next record, so a store has to fetch it first. Asked for in
//! time, it comes during the work that leads to the store. Asked for too early, the peer takes it back, and
//! it travels twice.

use std::mem;

use uct_core::Lookout;

use super::{
    LINE,
    prefetch_timing::{Moment, PrefetchTiming},
};
use crate::wire::{Head, Kind, flag, record_size};

/// The lines of a longer record would hold each other up.
const LONGEST: usize = 9 * LINE;
const WRITES: u64 = Kind::Put.bit() | Kind::Atomic.bit() | Kind::Region.bit();

#[derive(Default)]
pub(crate) struct Prefetcher {
    /// The address behind the last record that was written, or zero if none was since the last poll began.
    next: usize,
    /// Where the record that follows the running poll is likely to go, or zero.
    expected: usize,
    /// The first word of the records that it began with, or zero.
    word: u64,
    /// How many polls the lookout had stood in for as the last one with work ended.
    spared: u32,
    last: Exchange,
    timing: PrefetchTiming,
}

/// Records that this worker wrote, and the message that came next.
#[derive(Default)]
struct Exchange {
    end: usize,
    written: usize,
    arrived: usize,
}

fn is_message(word: u64) -> bool {
    Head::is_of(word, Kind::Message.bit() | Kind::Tag.bit() | Kind::Bytes.bit())
}

fn asks_for_reply(word: u64) -> bool {
    Head::is(word, Kind::Get)
        || (Head::is(word, Kind::Atomic) && Head::flags_of(word) & flag::FETCH != 0)
}

impl Prefetcher {
    pub(crate) fn note_record(&mut self, next: usize) {
        self.next = next;
    }

    /// For a poll that begins with an acknowledgement, which the next operation follows at once.
    pub(crate) fn begin_with_count(&mut self) {
        (self.expected, self.word) = (mem::take(&mut self.next), 0);
        self.claim_first();
    }

    /// For one that begins with records, of which `word` is the first. It says whether that is likely to be
    /// alone: a message that this worker has waited for, after records of its own.
    #[inline]
    pub(crate) fn begin_with_record(&mut self, word: u64, spared: u32, has_requests: bool) -> bool {
        (self.expected, self.word) = (0, word);
        if self.next == 0 || Head::is(word, Kind::Data) {
            return false;
        }
        if is_message(word) {
            self.expected = mem::take(&mut self.next);
            if self.timing.moment() == Moment::Start {
                self.claim(self.last.written);
            }
            return spared != self.spared;
        }
        // A write may be answered by another, unless this worker waits for something else.
        if !(asks_for_reply(word) || (has_requests && Head::is_of(word, WRITES))) {
            self.expect_after(word, self.next);
        }
        false
    }

    /// RMA has come over a link whose next record goes to `next`. That is where a reply would go.
    pub(crate) fn on_request(word: u64, next: usize) {
        if asks_for_reply(word) {
            Lookout::claim(next);
        }
    }

    /// The next record is likely to go to `next`; and to follow the one that has come at once, if that is short.
    #[inline]
    pub(crate) fn expect_after(&mut self, word: u64, next: usize) {
        (self.expected, self.next) = (next, 0);
        if Head::len_of(word) < LINE && !Head::is(word, Kind::Shelved) {
            self.claim_first();
        }
    }

    /// After its callbacks. Returns the size that the peer's next record is likely to have, or zero.
    #[inline]
    pub(crate) fn end_poll(&mut self, spared: u32) -> usize {
        self.spared = spared;
        let is_unanswered = self.next == 0;
        if self.expected == 0 {
            return 0;
        }
        if !is_message(self.word) {
            if is_unanswered {
                self.claim_first();
            }
            return 0;
        }
        let (end, arrived) = (self.expected, record_size(Head::len_of(self.word)));
        // It is any number if the record before was in another ring, or another lap.
        let written =
            Some(end.wrapping_sub(self.last.end)).filter(|&it| it <= LONGEST).unwrap_or(0);
        let last = mem::replace(&mut self.last, Exchange { end, written, arrived });
        if is_unanswered && self.timing.moment() == Moment::End {
            self.claim(written);
        }
        self.timing.count_exchange();
        let is_repeated = arrived == last.arrived && arrived <= LONGEST;
        if is_repeated && self.timing.moment() != Moment::Never { arrived } else { 0 }
    }

    fn claim_first(&self) {
        if self.expected != 0 {
            Lookout::claim(self.expected);
        }
    }

    fn claim(&self, len: usize) {
        Lookout::lines(self.expected..self.expected + len).for_each(Lookout::claim);
    }
}
