//! An endpoint's pending queue: operations are admitted, wait in order, and go out by their path.

use std::{collections::VecDeque, mem, ops::Range, sync::Arc};

use uct_core::{ErrorKind, FlushScope};

use super::{Env, Ep, Waiter, sweeps::Sweeps};
use crate::{
    error::{Error, Result, TryError},
    fifo::from_both_ends,
    link::Class,
    memory::Key,
    protocol::{Action, Op},
    request::{RequestId, Requests},
    trace,
    wire::Identity,
};

/// A `try_` call is refused when this many entries wait, which bounds the copies that are kept.
pub(crate) const MAX_QUEUED: usize = 256;

/// An operation, with its key unless it is a message.
pub(crate) type Posting<'a> = (Op, Option<&'a Arc<Key>>);

/// What an operation that has to wait keeps of its caller's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keep {
    /// The memory, and a request.
    Memory,
    /// The same; but only a copy if it is short and the queue is long, since that costs less.
    Least,
    /// A copy, and no request.
    Copy,
    /// The same, and it is refused if it might wait for long.
    CopyIfRoom,
}

enum Entry {
    Operation(Op, Option<Arc<Key>>),
    Flush(FlushScope, Waiter),
}

const _: () = assert!(size_of::<Entry>() < 64);

#[derive(Default)]
pub(super) struct Queue {
    entries: VecDeque<Entry>,
    /// How many of the operations were reported complete.
    copies: usize,
    /// Requests that end when it is short.
    awaiting_room: Vec<RequestId>,
    sweeps: Sweeps,
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn has_copies(&self) -> bool {
        self.copies > 0
    }

    pub(super) fn operations(&self) -> impl Iterator<Item = (&Op, Option<&Key>)> {
        self.operations_in(0..self.len())
    }

    fn operations_in(&self, positions: Range<usize>) -> impl Iterator<Item = (&Op, Option<&Key>)> {
        self.entries.range(positions).filter_map(|entry| match entry {
            Entry::Operation(op, key) => Some((op, key.as_deref())),
            Entry::Flush(..) => None,
        })
    }

    pub(super) fn push_flush(
        &mut self,
        scope: FlushScope,
        waiter: Waiter,
        requests: &mut Requests,
    ) {
        let is_due = self.sweeps.is_due(self.len(), requests);
        let mut is_given_up =
            |it: &Entry| matches!(*it, Entry::Flush(_, waiter) if waiter.end_if_detached(requests));
        // Behind many operations, sweeps are far apart.
        self.entries.pop_back_if(|last| is_given_up(last));
        if is_due {
            self.entries.retain(|it| !is_given_up(it));
        }
        self.entries.push_back(Entry::Flush(scope, waiter));
    }

    /// All of the oldest entry has gone out.
    #[inline]
    fn retire_front(&mut self, env: &mut Env) {
        if let Some(Entry::Operation(op, _)) = self.entries.pop_front() {
            self.copies -= usize::from(op.request.is_none());
            op.succeed(&mut env.res);
        }
    }

    fn after_shrinking(&mut self, requests: &mut Requests) {
        if self.len() < MAX_QUEUED {
            self.awaiting_room.drain(..).for_each(|request| requests.settle(request, Ok(())));
        }
        if self.entries.capacity() > 4 * self.len().max(MAX_QUEUED) {
            self.entries.shrink_to(2 * self.len().max(MAX_QUEUED));
        }
    }

    /// Fails the operations, and gives up the flushes.
    pub(super) fn abandon(
        &mut self,
        error: &Error,
        requests: &mut Requests,
        mut flush: impl FnMut(Waiter),
    ) {
        let Self { entries, awaiting_room, .. } = mem::take(self);
        for entry in entries {
            match entry {
                Entry::Operation(op, _) => op.finish(Err(error.clone()), requests),
                Entry::Flush(_, waiter) => flush(waiter),
            }
        }
        awaiting_room.into_iter().for_each(|request| requests.settle(request, Err(error.clone())));
    }

    fn is_of(&self, at: usize, request: RequestId) -> bool {
        matches!(self.entries.get(at), Some(Entry::Operation(op, _)) if op.request == Some(request))
    }

    /// Where the operations of a request are. They are never apart.
    fn positions_of(&self, request: RequestId) -> Range<usize> {
        let is_it = |at: &usize| self.is_of(*at, request);
        let Some(one) = from_both_ends(self.len()).find(is_it) else { return 0..0 };
        one - (0..one).rev().take_while(is_it).count()..one + (one..).take_while(is_it).count()
    }
}

fn check(op: &Op, key: Option<&Key>, peer: Option<&Identity>) -> Result<()> {
    match (&op.action, key) {
        (_, Some(key)) => op.check(key, peer.map_or(key.info.owner, |peer| peer.context)),
        (Action::Send(message), _) => peer.map_or(Ok(()), |peer| message.check(peer)),
        _ => Ok(()),
    }
}

impl Ep {
    pub(crate) fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Checks operations that are to be one request, and says whether there is anything to them. After
    /// an error the endpoint is advanced.
    pub(crate) fn admit(
        &mut self,
        postings: &[Posting<'_>],
        keep: Keep,
        env: &mut Env,
    ) -> Result<bool, TryError> {
        self.check_open()?;
        let (mut is_void, mut needs_device) = (true, false);
        for (op, key) in postings {
            check(op, key.map(|key| &**key), self.paths.peer())?;
            is_void &= op.is_void();
            needs_device |= key.is_some_and(|key| key.has_devices());
        }
        if is_void {
            return Ok(false);
        }
        self.connect_lanes(needs_device, env);
        self.check_open()?;
        for (op, key) in postings.iter().filter(|it| !it.0.is_void()) {
            self.paths.pick(op, key.map(|key| &**key), &env.res)?;
        }
        if keep == Keep::CopyIfRoom && !postings.iter().all(|(op, _)| self.may_keep_copy(op)) {
            return Err(TryError::Full);
        }
        Ok(true)
    }

    /// A message for the peer's store must be sure of its credit, or it could hold up all that follows.
    fn may_keep_copy(&self, op: &Op) -> bool {
        match &op.action {
            Action::Send(message) if op.class() == Class::Unordered => {
                self.queue.is_empty()
                    && self.paths.association().is_none_or(|it| it.has_credit(message.envelope))
            }
            _ => self.queue.len() < MAX_QUEUED,
        }
    }

    /// Checks what was queued before the peer was known.
    pub(crate) fn check_queued(&mut self) {
        let outcome =
            self.queue.operations().try_for_each(|(op, key)| check(op, key, self.paths.peer()));
        outcome.unwrap_or_else(|error| self.fail(error));
    }

    /// Issues an operation at once if nothing is ahead of it, and queues what is left. It says whether
    /// all of it has gone out. `is_accepted` says that part of its call can't be refused any more.
    pub(crate) fn submit(
        &mut self,
        (mut op, key): Posting<'_>,
        keep: Keep,
        is_accepted: bool,
        env: &mut Env,
    ) -> bool {
        let requests = &mut env.res.requests;
        requests.add_piece(op.request);
        if op.class() == Class::Ordered {
            op.fenced |= self.paths.take_fence(env.fence_epoch);
        }
        // The later blocks of a list wait for each other, until the call advances the endpoint.
        let awaits_run = is_accepted
            && key.is_some_and(|key| op.as_run_part(&self.paths.run_lens(key)).is_some());
        if self.queue.is_empty() && self.is_alive() && !awaits_run {
            match self.paths.issue(&mut op, key.map(|key| &**key), &self.flags, &mut env.res) {
                Ok(true) => {
                    op.succeed(&mut env.res);
                    return true;
                }
                Ok(false) => {}
                Err(error) => self.fail(error),
            }
        }
        let requests = &mut env.res.requests;
        if let (Err(error), false) = (self.check_open(), is_accepted || op.begun) {
            // The call returns the error, so the operation is refused rather than lost.
            op.finish(Err(error), requests);
            return false;
        }
        if keep == Keep::Least && self.queue.len() >= MAX_QUEUED && op.is_short() {
            requests.settle(op.request.take(), Ok(()));
        }
        if op.request.is_none() {
            op.copy_data();
            self.queue.copies += 1;
        }
        trace::event!(
            TRACE,
            request = op.request.map(tracing::field::debug),
            ahead = self.queue.len(),
            "request queued"
        );
        self.queue.entries.push_back(Entry::Operation(op, key.cloned()));
        false
    }

    /// Works through the queue until an entry has to wait.
    pub(super) fn dispatch(&mut self, env: &mut Env) -> Result<()> {
        loop {
            while self.queue.len() > 1 && self.dispatch_run(env)? {}
            let Some(entry) = self.queue.entries.front_mut() else { break };
            let is_done = match entry {
                Entry::Operation(op, key) => {
                    self.paths.issue(op, key.as_deref(), &self.flags, &mut env.res)?
                }
                Entry::Flush(scope, waiter) => self.flushes.start(
                    (*scope, *waiter),
                    &mut self.paths,
                    &self.flags,
                    &mut env.res,
                )?,
            };
            if !is_done {
                break;
            }
            self.queue.retire_front(env);
        }
        self.queue.after_shrinking(&mut env.res.requests);
        Ok(())
    }

    /// Sends the puts at the head of the queue as a run, and says whether any went that way.
    fn dispatch_run(&mut self, env: &mut Env) -> Result<bool> {
        let entries = &self.queue.entries;
        let Some(Entry::Operation(first, Some(key))) = entries.front() else { return Ok(false) };
        let lens = self.paths.run_lens(key);
        let puts = entries.iter().map_while(|entry| match entry {
            Entry::Operation(op, Some(its_key)) if Arc::ptr_eq(its_key, key) => {
                Some((op.offset, op.as_run_part(&lens)?))
            }
            _ => None,
        });
        if puts.clone().nth(1).is_none() {
            return Ok(false);
        }
        let count = self.paths.issue_run(first, puts, key, &mut env.res)?;
        for _ in 0..count {
            if let Some(Entry::Operation(op, _)) = self.queue.entries.front() {
                env.res.requests.mark_begun(op.request);
            }
            self.queue.retire_front(env);
        }
        Ok(count > 0)
    }

    /// Keeps a request open until the queue is short.
    pub(crate) fn await_room(&mut self, request: RequestId, requests: &mut Requests) {
        if self.queue.len() >= MAX_QUEUED {
            // Those that were dropped would pile up as long as the peer is stalled.
            let waiting = &mut self.queue.awaiting_room;
            if waiting.len() == waiting.capacity() {
                waiting.retain(|&it| !requests.settle_if_detached(it));
                waiting.reserve(waiting.len());
            }
            requests.add_piece(Some(request));
            self.queue.awaiting_room.push(request);
        }
    }

    /// Removes queued operations, and leaves their fence to whatever follows.
    fn take_back(&mut self, positions: Range<usize>, error: &Error, requests: &mut Requests) {
        let (start, mut is_fenced) = (positions.start, false);
        for entry in self.queue.entries.drain(positions) {
            if let Entry::Operation(op, _) = entry {
                is_fenced |= op.fenced && !op.signal;
                op.finish(Err(error.clone()), requests);
            }
        }
        if is_fenced {
            let next = self.queue.entries.range_mut(start..).find_map(|entry| match entry {
                Entry::Operation(next, _) if next.class() == Class::Ordered => Some(next),
                _ => None,
            });
            match next {
                Some(next) => next.fenced = true,
                None => self.paths.request_fence(),
            }
        }
        self.queue.after_shrinking(requests);
    }

    /// Takes back a request of which nothing has gone out, and says whether it was queued here.
    pub(crate) fn cancel(
        &mut self,
        request: RequestId,
        error: &Error,
        requests: &mut Requests,
    ) -> bool {
        if self.queue.awaiting_room.extract_if(.., |it| *it == request).next().is_some() {
            requests.settle(request, Err(error.clone()));
            return true;
        }
        let positions = self.queue.positions_of(request);
        self.take_back(positions.clone(), error, requests);
        !positions.is_empty()
    }

    /// Gives up on a blocking call that has begun. Once the endpoint has been advanced, the engine has
    /// no pointer to its memory.
    ///
    /// A write can't be finished without the memory, and can't be undone, so it fails the endpoint.
    #[cold]
    pub(crate) fn recall(
        &mut self,
        request: RequestId,
        note: &str,
        requests: &mut Requests,
    ) -> Error {
        let cause =
            if std::thread::panicking() { "a panic ended the wait" } else { "the deadline passed" };
        let timed_out =
            |outcome| Error::new(ErrorKind::TimedOut, format!("{cause} {outcome}")).with_note(note);
        let error =
            timed_out("before the operation ended; it still runs, and its result is dropped");
        let positions = self.queue.positions_of(request);
        let queued = || self.queue.operations_in(positions.clone()).map(|it| it.0);
        let are_gets = queued().all(Op::is_get);
        let is_word =
            |op: &Op| matches!(op.action, Action::Atomic(_) | Action::Fetch(_)) && !op.signal;
        let is_torn =
            self.paths.recall(request) || queued().any(|op| !(op.is_get() || is_word(op)));
        if !is_torn {
            if are_gets {
                self.take_back(positions, &error, requests);
            }
            return error;
        }
        self.fail(timed_out("with the operation partly sent"));
        self.check_open().err().unwrap_or(error)
    }
}
