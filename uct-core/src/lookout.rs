//! Polling without a call: a list of words that change when there is work.
#![expect(unsafe_code, reason = "keeps pointers into a transport's memory")]

use std::{
    arch::asm,
    iter,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering},
};

use crate::{ConnId, Feed};

const LINE: usize = 64;

/// Words that a worker loads in place of calling [`progress`](crate::Transport::progress), which
/// [`Transport::watch`](crate::Transport::watch) names.
#[derive(Debug, Default)]
pub struct Lookout {
    signs: Vec<Sign>,
    /// The number of the transport that is being asked.
    source: usize,
    /// The addresses that each idle look fetches. There are none while the end is zero.
    awaited: Range<usize>,
    spared: u32,
    /// Zero while it is off duty.
    limit: u32,
}

/// One word of a lookout's.
#[derive(Debug)]
pub struct Sign {
    /// It is valid while the lookout is on duty. That of a feed is the start of the next record.
    pub word: *const AtomicU64,
    /// The value that is no news.
    pub calm: u64,
    /// The number of the transport that it is from.
    pub source: usize,
    /// What a change of it means.
    pub meaning: Meaning,
}

/// What a change of a [`Sign`] means.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub enum Meaning {
    /// Only the transport's `progress` can tell.
    Work,
    /// A record has come. The core notes which endpoint it has found the route to be.
    Records(Feed, Option<ConnId>),
    /// The word is a connection's count of acknowledgements, which matters until it reaches `awaited`.
    Count {
        /// Whose it is.
        conn: ConnId,
        /// The count that is waited for.
        awaited: u64,
    },
}

// SAFETY: the pointers stand for shared references to atomics.
unsafe impl Send for Lookout {}

impl Lookout {
    /// The most polls in a row that it stands in for, so that a transport still gets to do chores.
    pub const MAX_SPARED: u32 = 1024;

    /// Asks for `progress` once `word` holds anything but `calm`.
    ///
    /// # Safety
    ///
    /// The word stays valid until the transport is next called through `&mut self`, or dropped.
    #[inline]
    pub unsafe fn add(&mut self, word: &AtomicU64, calm: u64) {
        self.push(word, calm, Meaning::Work);
    }

    #[inline]
    fn push(&mut self, word: *const AtomicU64, calm: u64, meaning: Meaning) {
        self.signs.push(Sign { word, calm, source: self.source, meaning });
    }

    /// Names an address that is likely to be written soon after a word changes, while another core
    /// polls it. The hint is ignored: fetching that line early has measured no faster.
    #[inline]
    pub fn expect_write(&mut self, address: usize) {
        let _ = address;
    }

    /// How many polls it has stood in for since the transports were last asked.
    #[inline]
    pub fn spared(&self) -> u32 {
        self.spared
    }
}

/// For transports with windows, whose words stay valid across `commit`, `acknowledge` and the hidden
/// methods of `Transport`. Those calls give `progress` no work that no word announces.
#[doc(hidden)]
impl Lookout {
    /// Has the core run the records of a route itself. They are looked at after earlier words.
    #[inline]
    pub fn add_feed(&mut self, feed: Feed) {
        self.push(feed.bounds().0.cast(), 0, Meaning::Records(feed, None));
    }

    /// Has the core take a connection's acknowledgements from `word`, until they reach `awaited`.
    ///
    /// # Safety
    ///
    /// As for [`add`](Self::add). The peer stores the word with release ordering.
    #[inline]
    pub unsafe fn add_count(&mut self, conn: ConnId, word: &AtomicU64, seen: u64, awaited: u64) {
        self.push(word, seen, Meaning::Count { conn, awaited });
    }
}

/// The worker's side.
#[doc(hidden)]
impl Lookout {
    /// Goes on duty if `ask`, which asks the transports, answers `true`.
    #[inline]
    pub fn post(&mut self, ask: impl FnOnce(&mut Self) -> bool) {
        self.dismiss();
        self.signs.clear();
        self.awaited.end = 0;
        self.limit = if ask(self) { Self::MAX_SPARED } else { 0 };
        self.spared = 0;
    }

    /// Goes off duty after this many polls at the latest.
    #[inline]
    pub fn limit(&mut self, polls: u32) {
        self.limit = self.limit.min(polls);
    }

    /// Says whose the next words are.
    #[inline]
    pub fn of(&mut self, source: usize) -> &mut Self {
        self.source = source;
        self
    }

    #[inline]
    pub fn dismiss(&mut self) {
        self.limit = 0;
    }

    #[inline]
    pub fn is_on_duty(&self) -> bool {
        self.spared < self.limit
    }

    #[inline]
    pub fn signs(&mut self) -> &mut Vec<Sign> {
        &mut self.signs
    }

    /// The first sign from `from` on whose word has changed; any, if it is off duty. With none, this
    /// counts as a poll.
    ///
    /// # Safety
    ///
    /// It has been dismissed before each call through `&mut` that ends the validity of a transport's
    /// words, and before the drop of one. No sign's word has been changed to one that isn't valid.
    #[inline]
    pub unsafe fn look(&mut self, from: usize) -> Option<usize> {
        if !self.is_on_duty() {
            return Some(from);
        }
        for sign in self.signs.get(from..).unwrap_or_default() {
            // SAFETY: on duty, the promises made here and to `add` keep the word valid. The sign is
            // one of the vector's. Relaxed: only a hint to look closer.
            unsafe {
                if (*sign.word).load(Ordering::Relaxed) != sign.calm {
                    // The assembly is empty. It keeps the loop from counting, which costs a register.
                    let mut found = std::ptr::from_ref(sign);
                    asm!("/* {0} */", inout(reg) found, options(nostack, preserves_flags));
                    return Some(found.offset_from_unsigned(self.signs.as_ptr()));
                }
            }
        }
        self.spared += 1;
        if self.awaited.end != 0 {
            std::hint::cold_path();
            Self::lines(self.awaited.clone()).for_each(Self::fetch);
        }
        None
    }

    /// Has looks keep fetching the later cache lines of a sign's next record, if that has `len` bytes. They
    /// then come at the same time as its first, and not after it.
    #[inline]
    pub fn await_record(&mut self, at: usize, len: usize) {
        self.awaited.end = 0;
        if let (1.., Some(sign)) = (len, self.signs.get(at)) {
            let (second, end) = ((sign.word.addr() | (LINE - 1)) + 1, sign.word.addr() + len);
            self.awaited = second..if end > second { end } else { 0 };
        }
    }

    /// The start of each cache line that some addresses lie in.
    #[inline]
    pub fn lines(addresses: Range<usize>) -> impl Iterator<Item = usize> {
        let mut next =
            if addresses.is_empty() { addresses.end } else { addresses.start & !(LINE - 1) };
        iter::from_fn(move || {
            let line = next;
            next += LINE;
            (line < addresses.end).then_some(line)
        })
    }

    /// Starts to fetch an address's cache line for reading.
    #[inline]
    pub fn fetch(address: usize) {
        // SAFETY: a prefetch changes nothing, and never faults.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("prefetcht0 [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
        }
    }

    /// The same for writing.
    #[inline]
    pub fn claim(address: usize) {
        // SAFETY: a prefetch changes nothing, and never faults.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!("prefetchw [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, nomem, preserves_flags));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_those_that_hold_a_byte_of_the_range() {
        for (start, end) in (0..200).flat_map(|start| (0..300).map(move |end| (start, end))) {
            let mut lines: Vec<_> = (start..end).map(|address| address - address % LINE).collect();
            lines.dedup();
            assert!(Lookout::lines(start..end).eq(lines), "{start}..{end}");
        }
    }
}
