//! The program's code, queued to run outside the engine, and how far that has got.
#![expect(unsafe_code, reason = "calls a runtime's function with its pointer")]

use std::{mem, sync::Arc, task::Waker};

use crate::{
    error::{Error, Result},
    fifo::Fifo,
    sync::{WorkerFlags, this_thread},
};

/// How an operation ended.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// Why it failed, if it did.
    pub error: Option<Error>,
    /// The word that a fetch returns, or the length of what a receive matched, even if truncated.
    pub value: u64,
    /// The tag of the message that a receive matched.
    pub tag: u64,
}

impl Outcome {
    pub(crate) fn result(self) -> Result<u64> {
        self.error.map_or(Ok(self.value), Err)
    }
}

impl From<Error> for Outcome {
    fn from(error: Error) -> Self {
        Self { error: Some(error), ..Self::default() }
    }
}

/// A function and its argument, which is called once with an operation's [`Outcome`]. Unlike a
/// closure it needs no allocation.
///
/// The function says whether anybody hears of the outcome. A worker flush has reported its losses only
/// if so.
#[derive(Clone, Copy, Debug)]
pub struct Hook {
    function: unsafe fn(*mut (), Outcome) -> bool,
    argument: *mut (),
}

// SAFETY: the promise made to `new`.
unsafe impl Send for Hook {}

impl Hook {
    /// # Safety
    ///
    /// `function` may be called with `argument` on any thread that enters the worker, until it has been
    /// called or its operation has been cancelled. No two hooks in use have the same argument.
    #[inline]
    pub unsafe fn new(function: unsafe fn(*mut (), Outcome) -> bool, argument: *mut ()) -> Self {
        Self { function, argument }
    }

    pub(super) fn call(self, outcome: Outcome) -> bool {
        // SAFETY: the promise made to `new`.
        unsafe { (self.function)(self.argument, outcome) }
    }

    pub(crate) fn is(self, other: Self) -> bool {
        self.argument == other.argument
    }
}

/// A [`Hook`], and when it is called.
#[derive(Clone, Copy, Debug)]
#[repr(usize)]
pub enum Completion {
    /// From `progress`, in order, as by [`hook`](crate::raw::Worker::hook).
    InOrder(Hook),
    /// As soon as the operation ends, as by [`mark`](crate::raw::Worker::mark), and on its terms.
    AtOnce(Hook),
}

#[repr(usize)]
pub(crate) enum Callback {
    Wake(Waker),
    Call(Box<dyn FnOnce() + Send>),
    Ended(Hook, Outcome),
    /// It stands in for a hook that was called ahead of its turn.
    Taken,
}

impl Callback {
    /// Returns the error of a worker flush that somebody has heard of.
    #[inline]
    pub(crate) fn run(self) -> Option<Error> {
        match self {
            Self::Wake(waker) => waker.wake(),
            Self::Call(call) => call(),
            Self::Taken => {}
            Self::Ended(hook, outcome) => {
                let losses = outcome.error.as_ref().filter(|it| it.losses_recorded() > 0).cloned();
                let is_heard = hook.call(outcome);
                return losses.filter(|_| is_heard);
            }
        }
        None
    }
}

pub(crate) struct Callbacks {
    due: Fifo<Callback>,
    /// How many have been queued and have run, ever, and the number of the last that a flush waits for.
    queued: u64,
    ran: u64,
    last_owed: u64,
    /// The thread that is running some, or zero.
    runner: usize,
    flags: Arc<WorkerFlags>,
}

impl Callbacks {
    pub(super) fn new(flags: Arc<WorkerFlags>) -> Self {
        Self { due: Fifo::default(), queued: 0, ran: 0, last_owed: 0, runner: 0, flags }
    }

    #[inline]
    pub(crate) fn push(&mut self, callback: Callback) {
        self.queued += 1;
        self.due.push(callback);
    }

    /// Queues the callback of an operation. No flush ends before it has run.
    #[inline(always)]
    pub(crate) fn owe(&mut self, callback: Callback) {
        self.push(callback);
        self.last_owed = self.queued;
        self.flags.set_owes_callbacks(true);
    }

    /// Tells of an operation that has ended. Its outcome is made where it is needed, and not copied.
    #[inline(always)]
    pub(crate) fn complete(&mut self, completion: Completion, outcome: impl FnOnce() -> Outcome) {
        match completion {
            Completion::InOrder(hook) => self.owe(Callback::Ended(hook, outcome())),
            Completion::AtOnce(hook) => _ = hook.call(outcome()),
        }
    }

    pub(crate) fn call(&mut self, call: impl FnOnce() + Send + 'static) {
        self.push(Callback::Call(Box::new(call)));
    }

    /// Has `value` dropped outside the engine, because it may hold handles to it.
    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.call(move || drop(value));
    }

    pub(crate) fn due(&self) -> usize {
        self.due.len()
    }

    pub(crate) fn are_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub(super) fn last_owed(&self) -> u64 {
        self.last_owed
    }

    pub(super) fn have_run(&self, count: u64) -> bool {
        self.ran >= count
    }

    /// Whether an operation's callback has yet to run, but for one that has its turn to itself.
    pub(super) fn are_others_owed(&self) -> bool {
        self.last_owed > self.ran && (self.last_owed > self.ran + 1 || self.are_due())
    }

    pub(crate) fn are_running(&self) -> bool {
        self.runner != 0
    }

    pub(super) fn are_running_here(&self) -> bool {
        self.runner == this_thread()
    }

    pub(super) fn wakers(&self) -> impl Iterator<Item = &Waker> {
        self.due.iter().filter_map(|callback| match callback {
            Callback::Wake(waker) => Some(waker),
            _ => None,
        })
    }

    /// Leaves a callback that does nothing in the place of each, so that the counts hold.
    pub(crate) fn take_hooks(
        &mut self,
        most: usize,
        mut is_wanted: impl FnMut(*mut (), &Outcome) -> bool,
    ) -> Vec<Callback> {
        let found = self.due.iter_mut().filter(|callback| match callback {
            Callback::Ended(hook, outcome) => is_wanted(hook.argument, outcome),
            _ => false,
        });
        found.take(most).map(|found| mem::replace(found, Callback::Taken)).collect()
    }

    /// Counts those stand-ins as run, as far as nothing else is ahead of them.
    pub(crate) fn skip_taken(&mut self) {
        if !self.are_running() {
            while self.due.pop_if(|it| matches!(it, Callback::Taken)).is_some() {}
            self.end_turn(&mut Fifo::default());
        }
    }

    /// Gives this thread the turn, and all that are due in exchange for an empty queue.
    #[inline]
    pub(crate) fn begin_turn(&mut self, empty: &mut Fifo<Callback>) {
        debug_assert!(empty.is_empty() && !self.are_running());
        self.runner = this_thread();
        if !self.due.is_empty() {
            mem::swap(&mut self.due, empty);
        }
    }

    /// Takes back those that a panic has left.
    #[inline]
    pub(crate) fn end_turn(&mut self, left: &mut Fifo<Callback>) {
        if !left.is_empty() {
            self.take_back(left);
        }
        (self.runner, self.ran) = (0, self.queued);
        if self.are_due() {
            std::hint::cold_path();
            self.ran -= self.due.len() as u64;
        }
        self.flags.set_owes_callbacks(self.ran < self.last_owed);
    }

    #[cold]
    fn take_back(&mut self, left: &mut Fifo<Callback>) {
        while let Some(later) = self.due.pop() {
            left.push(later);
        }
        mem::swap(&mut self.due, left);
    }
}
