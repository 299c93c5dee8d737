//! A rendezvous in which the receiver copies the data from its sender's process, with no help from that.
//!
//! A pull is quicker, since both ends copy at once, but only while both poll. So the receiver times its pulls,
//! and after one that was answered late it copies the next offers itself.
//!
//! Nothing tells a sender that its buffer is being read. So it keeps a *seal*, a random word that it clears
//! before it takes a buffer back, and the receiver reads that after the data.

use std::{
    sync::atomic::{AtomicU64, Ordering, fence},
    time::{Duration, Instant},
};

use uct_core::{View, ViewMut, os};

use super::Receive;
use crate::link::{Ifaces, Link};

/// A pull is late if its first data take longer than this and a copy of all that has been pulled.
const LATE: Duration = Duration::from_micros(20);
const BYTES_PER_NANOSECOND: u64 = 8;
/// A connection's first pulls get longer: a sender that answers at once still has to fault in the memory that
/// they go through.
const FIRST_BYTES: usize = 8 << 20;
const LATE_AT_FIRST: Duration = Duration::from_micros(150);
/// How many offers are copied after a late pull: at least, and once many have been late.
const SHORTEST_RUN: u32 = 4;
const LONGEST_RUN: u32 = 128;
/// The most that is copied in one turn of a connection.
const TURN_BYTES: usize = 4 << 20;

/// Vouches for all offers of one connection, until it is dropped.
pub(super) struct Seal(Box<AtomicU64>);

impl Seal {
    pub(super) fn new() -> Option<Self> {
        Some(Self(Box::new(AtomicU64::new(u64::from_ne_bytes(os::random().ok()?) & !2 | 1))))
    }

    pub(super) fn source_of(&self, data: View<'_>) -> Source {
        let [data, seal_at] = [data.as_ptr(), self.0.as_ptr().cast_const().cast()]
            .map(|it| it.expose_provenance() as u64);
        // Relaxed: only its drop changes it.
        Source { data, seal_at, seal: !self.0.load(Ordering::Relaxed) }
    }
}

impl Drop for Seal {
    fn drop(&mut self) {
        self.0.store(0, Ordering::SeqCst);
        // Pairs with the fence in `Copying::go_on`: whoever has read a later byte of a buffer finds the zero.
        fence(Ordering::SeqCst);
    }
}

/// Where an offer's data lie in their sender's process. It is all zeros if they can't be copied from there.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Source {
    pub(super) data: u64,
    pub(super) seal_at: u64,
    /// Inverted, so that no copy of it can pass for the seal by landing where that was. Neither is zero.
    pub(super) seal: u64,
}

/// An offer that has been taken, and is being copied.
pub(super) struct Copying {
    pub(super) id: u64,
    pub(super) len: usize,
    /// Its cursor is contiguous, and stays at the start.
    pub(super) receive: Receive,
    source: Source,
    copied: usize,
}

/// What has come of a copy's turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Copied {
    All,
    Some,
    /// The system has refused, or the seal is broken. What was copied counts for nothing.
    Failed,
}

impl Copying {
    pub(super) fn new(id: u64, len: usize, source: Source, receive: Receive) -> Self {
        Self { id, len, receive, source, copied: 0 }
    }

    /// Copies as much as the turn has left, of which `spent` counts the bytes.
    pub(super) fn go_on(&mut self, spent: &mut usize, link: &Link, ifaces: &mut Ifaces) -> Copied {
        let mut read =
            |from, into: ViewMut<'_>| ifaces.read_peer((link.iface(), link.route()), from, into);
        let local = self.receive.cursor.local();
        let into = local.memory().chunk(0, self.len);
        let into = into.chunk(self.copied, TURN_BYTES - *spent);
        if !into.is_empty() && !read(self.source.data.wrapping_add(self.copied as u64), into) {
            return Copied::Failed;
        }
        (self.copied, *spent) = (self.copied + into.len(), *spent + into.len());
        if self.copied < self.len {
            return Copied::Some;
        }
        // Pairs with the fence in the drop of the seal.
        fence(Ordering::SeqCst);
        let mut seal = [0; 8];
        let is_sealed = read(self.source.seal_at, seal.as_mut_slice().into())
            && !u64::from_ne_bytes(seal) == self.source.seal;
        if is_sealed { Copied::All } else { Copied::Failed }
    }
}

/// Whether one connection's offers are copied or pulled. It is about processors, so a test's clock has no say.
#[derive(Default)]
pub(super) struct Choice {
    /// How many more are copied, and how many were after the last late pull.
    left: u32,
    run: u32,
    /// When pulls that have brought nothing yet will be late.
    late_at: Option<Instant>,
    pulled: usize,
    has_failed: bool,
}

impl Choice {
    /// For an offer whose receive could be given a copy. If it says no, the caller pulls it. That is timed only if
    /// it `is_first`: no earlier pull is still open.
    pub(super) fn copies(&mut self, source: Source, len: usize, is_first: bool) -> bool {
        if source.seal == 0 || self.has_failed {
            return false;
        }
        if let Some(left) = self.left.checked_sub(1) {
            self.left = left;
            return true;
        }
        let patience = if self.pulled < FIRST_BYTES { LATE_AT_FIRST } else { LATE };
        self.pulled = self.pulled.saturating_add(len);
        let since = if is_first { Some(Instant::now() + patience) } else { self.late_at };
        self.late_at = since.map(|it| it + Duration::from_nanos(len as u64 / BYTES_PER_NANOSECOND));
        false
    }

    pub(super) fn on_pulled_data(&mut self) {
        if let Some(late_at) = self.late_at.take() {
            self.judge(Instant::now() > late_at);
        }
    }

    fn judge(&mut self, is_late: bool) {
        if is_late {
            self.run = (4 * self.run).clamp(SHORTEST_RUN, LONGEST_RUN);
            self.left = self.run;
        } else {
            self.run /= 2;
        }
    }

    pub(super) fn on_failure(&mut self) {
        self.has_failed = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_connections_first_pulls_get_time_for_page_faults() {
        let (mut choice, source) = (Choice::default(), Source { seal: 1, ..Source::default() });
        let len = FIRST_BYTES / 2;
        for patience in [LATE_AT_FIRST, LATE_AT_FIRST, LATE] {
            let before = Instant::now();
            assert!(!choice.copies(source, len, true));
            let copy = Duration::from_nanos(len as u64 / BYTES_PER_NANOSECOND);
            let began = choice.late_at.unwrap() - copy - patience;
            assert!((before..=Instant::now()).contains(&began));
        }
    }

    #[test]
    fn offers_are_copied_nearly_always_while_pulls_are_late_and_seldom_otherwise() {
        let (mut choice, source) = (Choice::default(), Source { seal: 1, ..Source::default() });
        // Of a thousand offers, if one pull in `period` is late.
        let mut copied = |period: u32| {
            let mut pulls = 0;
            let mut is_copied = || {
                let is_copied = choice.copies(source, 1, false);
                if !is_copied {
                    pulls += 1;
                    choice.judge(pulls % period == 0);
                }
                is_copied
            };
            (0..1000).filter(|_| is_copied()).count()
        };
        assert_eq!(copied(u32::MAX), 0);
        assert!(copied(1) > 980 && copied(2) > 980);
        assert!(copied(100) <= LONGEST_RUN as usize + 40);
    }
}
