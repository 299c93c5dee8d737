//! The program's code, queued to run outside the engine, and how far that has got.
#![expect(
    unsafe_code,
    reason = "calls a runtime's function with its pointer, and shares a turn's queue"
)]

use std::{mem, sync::Arc, task::Waker};

use smallvec::SmallVec;

use super::turn::{Taken, TurnQueue};
use crate::{
    error::{Error, Result},
    fifo::Fifo,
    sync::{WorkerFlags, this_thread},
};

/// New hooks aren't looked for among more callbacks than this, or a loop of calls would take quadratic time.
const MOST_SEARCHED: usize = 64;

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
    /// It drops a value that runs the program's code then, or may enter the engine.
    Drop(Box<dyn FnOnce() + Send>),
}

impl Callback {
    /// Returns the error of a worker flush that somebody has heard of.
    #[inline]
    pub(crate) fn run(self) -> Option<Error> {
        match self {
            Self::Wake(waker) => waker.wake(),
            Self::Call(call) | Self::Drop(call) => call(),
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
    /// The last thread to have taken some ahead of their turn.
    early_runner: usize,
    turn: TurnQueue,
    /// How many had been queued as that began.
    turn_ends_at: u64,
    flags: Arc<WorkerFlags>,
}

impl Callbacks {
    pub(super) fn new(flags: Arc<WorkerFlags>) -> Self {
        let (due, turn) = Default::default();
        let (runner, early_runner) = (0, 0);
        Self {
            due,
            queued: 0,
            ran: 0,
            last_owed: 0,
            runner,
            early_runner,
            turn,
            turn_ends_at: 0,
            flags,
        }
    }

    /// From which a thread takes the callbacks of its turn.
    pub(crate) fn turn_queue(&self) -> TurnQueue {
        self.turn.share()
    }

    /// That queue and the one behind it, unless another thread has the turn.
    #[inline]
    fn queues(&mut self) -> (Option<&mut Taken>, &mut Fifo<Callback>) {
        let is_own = !self.are_running() || self.are_running_here();
        // SAFETY: this thread is inside the engine, where it takes no callback to run.
        (is_own.then(|| unsafe { self.turn.get() }), &mut self.due)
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

    /// Has `value` dropped outside the engine, because it may hold handles to it.
    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.push(Callback::Drop(Box::new(move || drop(value))));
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

    /// The same, but it counts those of its turn that this thread has begun.
    #[inline]
    pub(super) fn have_begun(&mut self, count: u64) -> bool {
        let ran = self.ran;
        ran >= count || self.queues().0.is_some_and(|turn| ran + turn.begun >= count)
    }

    pub(crate) fn are_running(&self) -> bool {
        self.runner != 0
    }

    pub(super) fn are_running_here(&self) -> bool {
        self.runner == this_thread()
    }

    /// Whether all that have yet to be counted are hooks that this thread has taken early.
    pub(super) fn are_early_here(&self) -> bool {
        !(self.are_running() || self.are_due()) && self.early_runner == this_thread()
    }

    pub(super) fn wakers(&self) -> impl Iterator<Item = &Waker> {
        self.due.iter().filter_map(|callback| match callback {
            Callback::Wake(waker) => Some(waker),
            _ => None,
        })
    }

    /// Takes hooks out ahead of their turn, oldest first; from this thread's running one too. With `are_new` it takes
    /// none if that has some, or if many callbacks wait. Without, it takes the values to drop too, since one may be a packer that has
    /// to finish first. [`count_taken`](Self::count_taken) follows once they have run.
    pub(crate) fn take_hooks(
        &mut self,
        are_new: bool,
        mut is_wanted: impl FnMut(*mut (), &Outcome) -> bool,
    ) -> SmallVec<[Callback; 1]> {
        let (mut found, (turn, due)) = (SmallVec::new(), self.queues());
        let is_older = |it: &Callback| match it {
            Callback::Ended(hook, outcome) => is_wanted(hook.argument, outcome),
            _ => false,
        };
        let left = turn.as_ref().map_or(&[][..], |it| &it.left);
        if are_new && (left.len() + due.len() > MOST_SEARCHED || left.iter().any(is_older)) {
            return found;
        }
        for queue in turn.filter(|_| !are_new).map(|it| &mut it.left).into_iter().chain([due]) {
            for _ in 0..queue.len() {
                match queue.pop() {
                    Some(Callback::Ended(hook, outcome)) if is_wanted(hook.argument, &outcome) => {
                        found.push(Callback::Ended(hook, outcome))
                    }
                    Some(value @ Callback::Drop(_)) if !are_new => found.push(value),
                    other => other.into_iter().for_each(|it| queue.push(it)),
                }
            }
        }
        if !found.is_empty() {
            self.early_runner = this_thread();
        }
        found
    }

    /// The same for one, at a cost that doesn't grow with the others while it is the first or the last.
    pub(crate) fn take_hook(&mut self, hook: Hook) -> Option<Callback> {
        let is_it = |it: &Callback| matches!(it, Callback::Ended(its, _) if its.is(hook));
        let (turn, due) = self.queues();
        due.remove(is_it)
            .or_else(|| turn?.left.remove(is_it))
            .inspect(|_| self.early_runner = this_thread())
    }

    /// Counts those as run, unless that is left to a turn.
    pub(crate) fn count_taken(&mut self) {
        if !self.are_running() {
            self.count_run(self.ran);
        }
    }

    /// Gives this thread the turn, and all that are due.
    #[inline]
    pub(crate) fn begin_turn(&mut self) {
        debug_assert!(!self.are_running());
        (self.runner, self.turn_ends_at) = (this_thread(), self.queued);
        if self.are_due() {
            // SAFETY: this thread has the turn, and is inside the engine.
            mem::swap(&mut self.due, &mut unsafe { self.turn.get() }.left);
        }
    }

    /// For the thread that has the turn. It takes back those that a panic has left.
    #[inline]
    pub(crate) fn end_turn(&mut self, has_panicked: bool) {
        debug_assert!(self.are_running_here());
        // SAFETY: as above.
        let turn = unsafe { self.turn.get() };
        let begun = mem::take(&mut turn.begun);
        if has_panicked {
            while let Some(later) = self.due.pop() {
                turn.left.push(later);
            }
            mem::swap(&mut self.due, &mut turn.left);
            self.turn_ends_at = self.ran + begun;
        }
        self.runner = 0;
        self.count_run(self.turn_ends_at);
    }

    #[inline]
    fn count_run(&mut self, at_least: u64) {
        self.ran = if self.are_due() { at_least } else { self.queued };
        self.flags.set_owes_callbacks(self.ran < self.last_owed);
    }
}
