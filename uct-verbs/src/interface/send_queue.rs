//! The account of one send queue: what is in flight, what to signal, and what a flush waits for.
//!
//! Requests are numbered from 1, and complete in that order, so one completion settles every
//! request before it. The *tail* is the requests behind the last signalled one. A *flush read* is a
//! signalled read that makes earlier writes visible. Every other request leaves it a slot, so a flush
//! is never refused.

use std::{collections::VecDeque, sync::Arc};

use uct_core::{FlushScope, Token};

use crate::{ibv::MemoryRegion, pool::Buffer, sys};

/// How many buffers may wait for one signalled request to free them.
const BUFFERS_PER_SIGNAL: u32 = 16;
/// The number of a request that hasn't been posted, and may never be.
const NEVER: u64 = u64::MAX;

/// What a request means to flushes and fences.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// A grant of credits, which nobody waits for.
    Grant,
    /// A message, a probe or a last frame, whose completion is waited for.
    Signalled,
    Put,
    Get,
    Atomic,
    /// A read of the peer's flush word.
    FlushRead,
}

/// What to tell the core when a request succeeds.
#[derive(Clone, Copy)]
pub(super) enum Report {
    Nothing,
    LoanEnded(Token),
    Fetched(Token, u32),
    OldValue(Token),
}

/// What a request keeps until it ends.
pub(super) struct Held {
    pub(super) buffer: Option<Buffer>,
    pub(super) pin: Option<Arc<MemoryRegion>>,
    pub(super) report: Report,
}

/// Who waits for a flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Waiter {
    Connection(Token),
    /// A flush of the interface, by its key.
    Interface(usize),
}

/// What the requests behind the last signalled one hold. It comes back only with a later completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tail {
    pub(super) requests: u32,
    pub(super) buffers: u32,
}

/// The account of one send queue.
#[derive(Default)]
pub(super) struct SendQueue {
    depth: u64,
    posted: u64,
    settled: u64,
    tail: Tail,
    /// The last get or atomic.
    last_fetch: u64,
    /// The last put or atomic.
    last_store: u64,
    /// The first read after `last_store`.
    visible_at: u64,
    /// The last request that a token waits for.
    last_token: u64,
    /// The last get or atomic that a fence followed.
    last_fenced: u64,
    /// The next request is held back until this one has completed.
    fence_at: u64,
    first_failure: Option<u64>,
    may_reorder_writes: bool,
    has_fence: bool,
    holds_next_put: bool,
    owes_flush_read: bool,
    buffers: u32,
    loans: u32,
    held: VecDeque<(u64, Held)>,
    waiters: VecDeque<(u64, Waiter)>,
}

impl SendQueue {
    pub(super) fn new(depth: u32, may_reorder_writes: bool, has_fence: bool) -> Self {
        Self { depth: depth.into(), may_reorder_writes, has_fence, ..Self::default() }
    }

    #[inline]
    pub(super) fn in_flight(&self) -> u32 {
        (self.posted - self.settled) as u32
    }

    pub(super) fn last_posted(&self) -> u64 {
        self.posted
    }

    /// Whether there are slots for `count` more requests, and for the reads that they may need.
    #[inline]
    pub(super) fn has_slots(&self, count: u32) -> bool {
        u64::from(self.in_flight() + count + u32::from(self.may_reorder_writes)) < self.depth
    }

    #[inline]
    pub(super) fn tail(&self) -> Tail {
        self.tail
    }

    #[inline]
    pub(super) fn buffers(&self) -> u32 {
        self.buffers
    }

    pub(super) fn has_loans(&self) -> bool {
        self.loans > 0
    }

    /// Enters a request, and returns its number and its `IBV_SEND_` flags. `signal` forces a completion.
    #[inline(always)]
    pub(super) fn enter(
        &mut self,
        class: Class,
        held: Option<Held>,
        mut signal: bool,
    ) -> (u64, u32) {
        self.posted += 1;
        let number = self.posted;
        self.tail.requests += 1;
        signal |=
            u64::from(self.tail.requests) >= self.depth.div_ceil(4) || class == Class::Signalled;
        if let Some(held) = held {
            self.buffers += u32::from(held.buffer.is_some());
            self.tail.buffers += u32::from(held.buffer.is_some());
            self.loans += u32::from(matches!(held.report, Report::LoanEnded(_)));
            if !matches!(held.report, Report::Nothing) {
                self.last_token = number;
            }
            signal |= self.last_token == number || self.tail.buffers >= BUFFERS_PER_SIGNAL;
            self.held.push_back((number, held));
        }
        if matches!(class, Class::Put | Class::Atomic) {
            (self.last_store, self.visible_at) = (number, NEVER);
        }
        if matches!(class, Class::Get | Class::Atomic) {
            self.last_fetch = number;
        }
        let mut flags = 0;
        if matches!(class, Class::Get | Class::FlushRead) {
            // Such adapters keep a read behind earlier writes only for a fence.
            if self.may_reorder_writes && self.has_fence && self.lacks_read() {
                flags |= sys::IBV_SEND_FENCE;
            }
            (signal, self.visible_at) = (true, self.visible_at.min(number));
            if std::mem::take(&mut self.owes_flush_read) {
                self.last_token = self.last_token.min(number);
                self.waiters.iter_mut().for_each(|(awaited, _)| *awaited = number.min(*awaited));
            }
        }

        if signal {
            self.tail = Tail::default();
            flags |= sys::IBV_SEND_SIGNALED;
        }
        if self.fence_at > self.settled {
            self.fence_at = 0;
            flags |= sys::IBV_SEND_FENCE;
        }
        (number, flags)
    }

    /// Orders what was entered before what will be. Only reads and atomics can be overtaken, unless
    /// writes may be placed out of order.
    #[inline]
    pub(super) fn fence(&mut self) {
        if self.last_fetch > self.last_fenced {
            (self.fence_at, self.last_fenced) =
                (self.fence_at.max(self.last_fetch), self.last_fetch);
        }
        self.holds_next_put = self.has_unordered_stores();
    }

    /// Whether a fence would have anything to do.
    #[inline]
    pub(super) fn can_be_overtaken(&self) -> bool {
        self.last_fetch > self.settled || self.has_unordered_stores()
    }

    #[inline]
    fn has_unordered_stores(&self) -> bool {
        self.may_reorder_writes && self.visible_at > self.settled
    }

    /// Whether the next put has to wait for a read behind the earlier ones.
    #[inline]
    pub(super) fn holds_next_put(&self) -> bool {
        self.holds_next_put
    }

    /// Holds the next request back until the stores are visible. A read must have followed them.
    pub(super) fn fence_behind_stores(&mut self) {
        debug_assert!(!self.lacks_read());
        (self.fence_at, self.holds_next_put) = (self.fence_at.max(self.visible_at), false);
    }

    /// Whether no read has followed the last store.
    pub(super) fn lacks_read(&self) -> bool {
        self.visible_at == NEVER
    }

    /// Whether a flush waits for a read that is still to be posted.
    pub(super) fn owes_flush_read(&self) -> bool {
        self.owes_flush_read
    }

    /// The request whose success ends a flush that begins now.
    fn horizon(&self, scope: FlushScope) -> u64 {
        match scope {
            FlushScope::Local => self.last_token,
            FlushScope::Remote => self.last_token.max(self.visible_at),
        }
    }

    pub(super) fn is_flushed(&self, scope: FlushScope) -> bool {
        self.has_succeeded(self.horizon(scope))
    }

    pub(super) fn has_succeeded(&self, number: u64) -> bool {
        number <= self.last_success()
    }

    fn last_success(&self) -> u64 {
        self.first_failure.map_or(self.settled, |failure| self.settled.min(failure - 1))
    }

    /// Counts a request as failed, and all that follow it, whatever completions say later.
    pub(super) fn fail_from(&mut self, number: u64) {
        self.first_failure = Some(self.first_failure.map_or(number, |first| first.min(number)));
    }

    /// Has a flush that isn't done yet wait.
    pub(super) fn wait(&mut self, scope: FlushScope, waiter: Waiter) {
        self.last_token = self.horizon(scope);
        self.owes_flush_read |= self.last_token == NEVER;
        self.waiters.push_back((self.last_token, waiter));
    }

    /// Whether a completion for this request could come.
    #[inline]
    pub(super) fn expects(&self, number: u64) -> bool {
        self.settled < number && number <= self.posted
    }

    /// Settles the requests up to `number`, and returns how many those were.
    #[inline]
    pub(super) fn settle(&mut self, number: u64, succeeded: bool) -> u32 {
        if !succeeded {
            self.fail_from(number);
        }
        (number - std::mem::replace(&mut self.settled, number)) as u32
    }

    /// Settles everything as failed, when the queue pair has been destroyed.
    pub(super) fn write_off(&mut self) -> u32 {
        self.fail_from(self.settled + 1);
        (self.tail, self.owes_flush_read) = (Tail::default(), false);
        (self.posted - std::mem::replace(&mut self.settled, self.posted)) as u32
    }

    /// Takes what a settled request held, with no report if it failed.
    #[inline]
    pub(super) fn release(&mut self) -> Option<Held> {
        let (number, mut held) = self.held.pop_front_if(|(number, _)| *number <= self.settled)?;
        self.buffers -= u32::from(held.buffer.is_some());
        self.loans -= u32::from(matches!(held.report, Report::LoanEnded(_)));
        if number > self.last_success() {
            held.report = Report::Nothing;
        }
        Some(held)
    }

    /// Takes a flush that has succeeded.
    #[inline]
    pub(super) fn finished_flush(&mut self) -> Option<Waiter> {
        let last_success = self.last_success();
        self.waiters.pop_front_if(|(number, _)| *number <= last_success).map(|(_, waiter)| waiter)
    }

    /// Takes a flush that is still waiting.
    pub(super) fn unfinished_flush(&mut self) -> Option<Waiter> {
        self.waiters.pop_front().map(|(_, waiter)| waiter)
    }

    /// Whether the peer's adapter took every put, get and atomic, flush reads aside.
    pub(super) fn all_arrived(&self) -> bool {
        self.last_store.max(self.last_fetch) <= self.last_success()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEPTH: u32 = 128;

    /// Enters a request as the interface would, and returns its number and flags.
    fn enter(sends: &mut SendQueue, class: Class) -> (u64, u32) {
        let report = Report::Fetched(Token(0), 8);
        sends.enter(
            class,
            (class == Class::Get).then(|| Held { buffer: None, pin: None, report }),
            false,
        )
    }

    fn is_fenced(sends: &mut SendQueue, class: Class) -> bool {
        enter(sends, class).1 & sys::IBV_SEND_FENCE != 0
    }

    #[test]
    fn a_fence_costs_one_flag_and_only_behind_a_get_or_atomic_in_flight() {
        let mut sends = SendQueue::new(DEPTH, false, true);
        for first in [Class::Put, Class::Grant, Class::FlushRead] {
            enter(&mut sends, first);
            sends.fence();
            assert!(!is_fenced(&mut sends, Class::Put));
        }
        for first in [Class::Get, Class::Atomic] {
            enter(&mut sends, first);
            assert!(!is_fenced(&mut sends, Class::Put));
            sends.fence();
            sends.fence();
            assert!(is_fenced(&mut sends, Class::Grant));
            sends.fence();
            assert!(!is_fenced(&mut sends, Class::Put));
        }
        let (get, _) = enter(&mut sends, Class::Get);
        sends.settle(get, true);
        sends.fence();
        assert!(!is_fenced(&mut sends, Class::Put));
    }

    #[test]
    fn an_adapter_that_has_no_fence_gets_no_fenced_read() {
        let mut sends = SendQueue::new(DEPTH, true, false);
        enter(&mut sends, Class::Put);
        assert!(!is_fenced(&mut sends, Class::FlushRead));
    }

    #[test]
    fn where_writes_may_be_reordered_a_fenced_put_waits_for_a_read_behind_the_earlier_ones() {
        let mut sends = SendQueue::new(DEPTH, true, true);
        sends.fence();
        assert!(!sends.holds_next_put());
        enter(&mut sends, Class::Put);
        assert!(!sends.holds_next_put());
        sends.fence();
        assert!(!is_fenced(&mut sends, Class::Signalled));
        assert!(sends.holds_next_put() && sends.lacks_read());
        assert!(is_fenced(&mut sends, Class::FlushRead) && !is_fenced(&mut sends, Class::Get));
        sends.fence_behind_stores();
        assert!(is_fenced(&mut sends, Class::Put) && !sends.holds_next_put());

        let (read, _) = enter(&mut sends, Class::FlushRead);
        sends.settle(read, true);
        sends.fence();
        assert!(!sends.holds_next_put());
    }

    #[test]
    fn a_failure_spares_the_requests_before_it_and_no_flush_after_it() {
        let mut sends = SendQueue::new(DEPTH, false, true);
        enter(&mut sends, Class::Put);
        let (read, _) = enter(&mut sends, Class::FlushRead);
        sends.wait(FlushScope::Remote, Waiter::Interface(0));
        sends.settle(read, false);
        assert!(sends.all_arrived());
        assert!(!sends.is_flushed(FlushScope::Remote));
        assert_eq!(sends.finished_flush(), None);

        let (get, _) = enter(&mut sends, Class::Get);
        sends.settle(get, false);
        assert!(matches!(sends.release().unwrap().report, Report::Nothing));
        assert!(!sends.all_arrived());
    }

    #[test]
    fn a_queue_that_never_had_a_request_is_written_off_with_no_loss() {
        let mut sends = SendQueue::new(DEPTH, false, true);
        assert_eq!(sends.write_off(), 0);
        assert!(sends.is_flushed(FlushScope::Remote) && sends.all_arrived());
    }

    #[test]
    fn a_later_completion_does_not_vouch_for_a_request_that_was_never_posted() {
        let mut sends = SendQueue::new(DEPTH, false, true);
        let (get, _) = enter(&mut sends, Class::Get);
        sends.wait(FlushScope::Remote, Waiter::Interface(0));
        let (refused, _) = enter(&mut sends, Class::Put);
        sends.fail_from(refused);
        let (read, _) = enter(&mut sends, Class::FlushRead);
        sends.wait(FlushScope::Remote, Waiter::Interface(1));
        assert_eq!(sends.finished_flush(), None);

        sends.settle(get, true);
        sends.settle(read, true);
        assert_eq!(sends.finished_flush(), Some(Waiter::Interface(0)));
        assert_eq!(sends.finished_flush(), None);
        assert!(!sends.all_arrived());
    }

    /// Plays an adapter that is stricter than Soft-RoCE: it frees slots only at signalled requests,
    /// and makes a write visible only when a read follows it.
    #[test]
    fn the_queue_never_overflows_or_sticks_and_a_flush_waits_for_a_read_behind_its_writes() {
        for seed in 0..50 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut sends = SendQueue::new(DEPTH, false, true);
            let mut queue = VecDeque::new();
            let (mut stores, mut applied, mut visible) = (0, 0, 0);
            let (mut flushes, mut finished) = (0, 0);
            let mostly = random.choice([Class::Put, Class::Grant, Class::Atomic]).unwrap();
            for _ in 0..3000 {
                let mut post = |sends: &mut SendQueue, class| {
                    queue.push_back((class, enter(sends, class)));
                    assert!(queue.len() <= DEPTH as usize);
                };
                match random.u8(..200) {
                    0 if sends.is_flushed(FlushScope::Remote) => assert_eq!(visible, stores),
                    0 => {
                        sends.wait(FlushScope::Remote, Waiter::Interface(stores));
                        flushes += 1;
                    }
                    roll @ 4.. if sends.has_slots(1) => {
                        let class = if roll == 4 { Class::Get } else { mostly };
                        stores += usize::from(matches!(class, Class::Put | Class::Atomic));
                        post(&mut sends, class);
                    }
                    // It can be late, for want of a completion entry.
                    _ if sends.owes_flush_read() => post(&mut sends, Class::FlushRead),
                    _ => {
                        let is_signalled =
                            |(_, (_, flags)): &(_, (_, u32))| flags & sys::IBV_SEND_SIGNALED != 0;
                        let Some(last) = queue.iter().position(is_signalled) else {
                            assert!(sends.has_slots(1) && finished == flushes, "stuck");
                            continue;
                        };
                        let (_, (number, _)) = queue[last];
                        for (class, _) in queue.drain(..=last) {
                            match class {
                                Class::Put | Class::Atomic => applied += 1,
                                Class::Get | Class::FlushRead => visible = applied,
                                Class::Grant | Class::Signalled => {}
                            }
                        }
                        sends.settle(number, true);
                        while let Some(Waiter::Interface(covered)) = sends.finished_flush() {
                            assert!(visible >= covered);
                            finished += 1;
                        }
                    }
                }
            }
        }
    }
}
