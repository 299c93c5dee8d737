//! Runs the program's code: one piece at a time, in order, and with the engine unlocked.
//!
//! A thread takes all that is due, and the table of handlers, for one turn.

use std::{
    mem,
    sync::{Arc, atomic::Ordering},
};

use uct_core::Table;

use super::shared::{Shared, State};
use crate::{
    protocol::{Arrivals, Peer, Pins, Run, Takes},
    request::{Callback, RequestId, TurnQueue},
    sync::Guard,
};

/// It takes a run of messages, so that its loop over them is compiled with the program's code. It says how
/// many it has handled.
pub(crate) type Handler = Box<dyn FnMut(&Arc<Shared>, &mut Run<'_>) -> usize + Send>;

/// Where a message has arrived, and from whom.
pub(crate) struct Arrived<'a> {
    pub(crate) worker: &'a Arc<Shared>,
    pub(crate) sender: &'a Peer,
    pub(crate) pins: &'a Pins,
}

enum Change {
    /// With no id, for all that have no handler of their own.
    Set(Option<u16>, Option<Handler>),
    ForgetAll,
}

pub(super) struct Dispatch {
    /// `None` during a turn.
    batch: Option<Box<Batch>>,
    changes: Vec<Change>,
}

struct Batch {
    handlers: Handlers,
    callbacks: TurnQueue,
    /// Between turns it has only what a panic has left.
    arrivals: Box<Arrivals>,
}

#[derive(Default)]
struct Handlers {
    by_id: Table<u16, Handler>,
    fallback: Option<Handler>,
}

impl Dispatch {
    pub(super) fn new(callbacks: TurnQueue) -> Self {
        let batch = Batch { handlers: Handlers::default(), callbacks, arrivals: Box::default() };
        Self { batch: Some(Box::new(batch)), changes: Vec::new() }
    }
}

impl State {
    /// Whether a turn could begin now, and would have something to run.
    #[inline]
    pub(super) fn has_callbacks_due(&self) -> bool {
        self.has_callbacks() && self.dispatch.batch.is_some()
    }
}

impl Handlers {
    /// Returns what it replaces, to be dropped outside the engine.
    fn apply(&mut self, change: Change) -> (Option<Handler>, Table<u16, Handler>) {
        let replaced = match change {
            Change::Set(Some(id), Some(handler)) => {
                let replaced = self.by_id.remove(id);
                self.by_id.insert(id, handler);
                replaced
            }
            Change::Set(Some(id), None) => self.by_id.remove(id),
            Change::Set(None, handler) => mem::replace(&mut self.fallback, handler),
            Change::ForgetAll => return (self.fallback.take(), mem::take(&mut self.by_id)),
        };
        (replaced, Table::default())
    }

    #[cold]
    fn catch_up(&mut self, worker: &Shared) {
        let Ok(mut state) = worker.peek() else { return };
        worker.handlers_changed.store(false, Ordering::Relaxed);
        let changes = mem::take(&mut state.dispatch.changes);
        drop(state);
        changes.into_iter().for_each(|change| drop(self.apply(change)));
    }
}

impl Batch {
    /// Says how many pieces it ran.
    #[inline(always)]
    fn run(&mut self, worker: &Arc<Shared>) -> usize {
        let mut count = 0;
        while let Some(callback) = self.callbacks.next() {
            count += 1;
            if let Some(losses) = callback.run() {
                drop(worker.peek().map(|mut state| state.note_reported(&losses)));
            }
        }
        if self.arrivals.is_empty() { count } else { count + self.handle(worker) }
    }

    #[inline(always)]
    fn handle(&mut self, worker: &Arc<Shared>) -> usize {
        let Self { handlers, arrivals, .. } = self;
        let mut count = 0;
        while let Some(run) = &mut arrivals.next_run() {
            if worker.have_handlers_changed() {
                handlers.catch_up(worker);
            }
            count += match handlers.by_id.get_mut(run.id()).or(handlers.fallback.as_mut()) {
                Some(handler) => handler(worker, run),
                None => drop_first(run),
            };
        }
        while let Some(callback) = arrivals.callbacks.pop_front() {
            count += 1;
            callback();
        }
        count
    }
}

/// Its handler has been removed since it came.
#[cold]
fn drop_first(run: &mut Run<'_>) -> usize {
    run.handle(|_, _, _| false)
}

/// The right to run callbacks, given up also when one panics.
struct Turn<'a> {
    worker: &'a Shared,
    batch: Option<Box<Batch>>,
}

impl<'a> Turn<'a> {
    #[inline]
    fn begin(worker: &'a Shared, mut state: Guard<'_, State>) -> Self {
        let mut batch = state.dispatch.batch.take();
        if let Some(Batch { arrivals, .. }) = batch.as_deref_mut() {
            state.requests().callbacks.begin_turn();
            if !state.inbox().arrivals().is_empty() && arrivals.is_empty() {
                state.inbox().swap(arrivals);
            }
        }
        Self { worker, batch }
    }

    #[inline(always)]
    fn end(&mut self, has_panicked: bool) -> Option<Guard<'a, State>> {
        let (mut batch, mut state) = (self.batch.take()?, self.worker.peek().ok()?);
        state.requests().callbacks.end_turn(has_panicked);
        if has_panicked || !batch.arrivals.clear_if_plain() {
            state.after_handling(&mut batch.arrivals);
        }
        if !state.dispatch.changes.is_empty() {
            self.worker.handlers_changed.store(false, Ordering::Relaxed);
            for change in mem::take(&mut state.dispatch.changes) {
                state.requests().callbacks.discard(batch.handlers.apply(change));
            }
        }
        state.dispatch.batch = Some(batch);
        // Callbacks change what sleepers wait for, and may have left more callbacks.
        state.work_done += 1;
        state.sleepers.wake_all();
        Some(state)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.batch.is_some() {
            self.end_by_panic();
        }
    }
}

impl Turn<'_> {
    #[cold]
    fn end_by_panic(&mut self) {
        self.end(true).into_iter().for_each(|mut state| state.dismiss_lookout());
    }
}

impl Shared {
    /// Whether handlers were set during this turn, so that its table of them is out of date.
    #[inline]
    pub(crate) fn have_handlers_changed(&self) -> bool {
        // Relaxed: the changes themselves are taken under the lock.
        self.handlers_changed.load(Ordering::Relaxed)
    }

    /// Has `callback` run when a request has ended; or with no request on the next progress, and before
    /// any later flush ends. Says whether it will.
    #[inline]
    pub(crate) fn notify(&self, request: Option<RequestId>, callback: Callback) -> bool {
        let Ok(mut state) = self.lock() else { return false };
        if let (Callback::Wake(waker), true) = (&callback, state.has_shut_down()) {
            // Every request has ended, and no progress will follow.
            drop(state);
            waker.wake_by_ref();
            return true;
        }
        let replaced = match request {
            Some(request) => state.requests().notify(request, callback),
            None => {
                state.requests().callbacks.owe(callback);
                None
            }
        };
        if !state.sleepers.is_empty() && state.has_callbacks() {
            state.sleepers.wake_all();
        }
        drop(state);
        drop(replaced);
        true
    }

    /// With no id, it is for all messages that have no handler of their own.
    pub(crate) fn set_handler(&self, id: Option<u16>, handler: Option<(Takes, Handler)>) {
        let (takes, handler) = handler.unzip();
        let Ok(mut state) = self.peek() else { return };
        state.inbox().set_handler(id, takes);
        self.change_handlers(state, Change::Set(id, handler));
    }

    /// Handlers may hold endpoints, which keep their worker's memory.
    pub(super) fn forget_handlers(&self) {
        self.peek().into_iter().for_each(|state| self.change_handlers(state, Change::ForgetAll));
    }

    fn change_handlers(&self, mut state: Guard<'_, State>, change: Change) {
        let Some(batch) = &mut state.dispatch.batch else {
            state.dispatch.changes.push(change);
            return self.handlers_changed.store(true, Ordering::Relaxed);
        };
        let replaced = batch.handlers.apply(change);
        drop(state);
        drop(replaced);
    }

    /// Runs the callbacks that are due now. Those that they cause wait for the next turn, unless
    /// the worker has shut down and there will be none. It gives the engine back, unless the process has
    /// forked meanwhile.
    #[inline(always)]
    pub(super) fn run_callbacks<'a>(
        self: &'a Arc<Self>,
        mut state: Guard<'a, State>,
    ) -> (usize, Option<Guard<'a, State>>) {
        let mut ran = 0;
        while state.has_callbacks_due() {
            let mut turn = Turn::begin(self, state);
            if let Some(batch) = &mut turn.batch {
                ran += batch.run(self);
            }
            // It stays locked, or a shutdown in between would leave its callbacks to this loop.
            let Some(relocked) = turn.end(false) else { return (ran, None) };
            state = relocked;
            ran += state.send_off();
            if !state.has_callbacks() {
                break;
            }
            // No sign tells of those that have become due meanwhile.
            state.dismiss_lookout();
            if !state.has_shut_down() {
                break;
            }
        }
        (ran, Some(state))
    }
}
