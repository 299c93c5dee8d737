//! What all handles of a worker share: the engine, its lock, and the ways in.

use std::{
    ops::{Deref, DerefMut},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use uct_core::{Alarm, Lookout, Setup};

use super::{
    progress_thread::ProgressThread,
    shortcuts,
    sleep::{Sleeper, Sleepers},
};
use crate::{
    Context, Error, Result,
    biased::{Biased, Guard},
    engine::Engine,
    gate::Beacon,
};

pub(crate) struct Shared {
    state: Biased<State>,
    pub(super) alarm: Alarm,
    pub(super) beacon: Arc<Beacon>,
    pub(super) context: Context,
    pub(super) address: Arc<[u8]>,
    pub(super) spin: Duration,
    /// Counts the application's polls, roughly, for the progress thread to see whether it is needed.
    pub(super) polls: AtomicUsize,
    /// How many have promised to make progress.
    pub(super) drivers: AtomicUsize,
    pub(super) signalled: AtomicBool,
    pub(super) handles: AtomicUsize,
    /// The sleeper behind `Worker::descriptor`.
    pub(super) external: OnceLock<Arc<Sleeper>>,
    pub(super) thread: Mutex<Option<ProgressThread>>,
}

/// The engine, and what else its lock guards.
pub(crate) struct State {
    pub(super) engine: Engine,
    pub(super) sleepers: Sleepers,
    /// Some thread is running callbacks.
    pub(super) dispatching: bool,
    /// Everything that polls have done so far.
    pub(super) work_done: usize,
    /// On duty from a poll that found nothing until the engine is next entered.
    pub(super) lookout: Lookout,
    pub(super) spare_handles: Vec<Arc<Shared>>,
}

impl Deref for State {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for State {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

/// What one poll found.
#[derive(Clone, Copy, Default)]
pub(super) struct Polled {
    pub(super) work: usize,
    /// Something waits for a transport that can't say when it has room.
    pub(super) retrying: bool,
}

/// What a poll that found no work does about other threads that sleep. It may still have taken a
/// wake-up of theirs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sleeping {
    Wake,
    /// The caller arms the transports again, or wakes them, before it is done.
    Leave,
}

impl Shared {
    pub(super) fn new(context: Context, spin: Duration, max_message: usize) -> Result<Self> {
        let setup = Setup::new(context.0.clock.clone());
        let engine = Engine::new(context.clone(), &setup, max_message)?;
        Ok(Self {
            alarm: setup.alarm,
            beacon: engine.beacon().clone(),
            address: engine.address().clone(),
            state: Biased::new(State {
                engine,
                sleepers: Sleepers::default(),
                dispatching: false,
                work_done: 0,
                lookout: Lookout::default(),
                spare_handles: shortcuts::room_for_handles(),
            }),
            context,
            spin,
            polls: AtomicUsize::new(0),
            drivers: AtomicUsize::new(0),
            signalled: AtomicBool::new(false),
            handles: AtomicUsize::new(0),
            external: OnceLock::new(),
            thread: Mutex::new(None),
        })
    }

    #[inline]
    pub(super) fn is_forked(&self) -> bool {
        self.context.0.lineage.is_forked()
    }

    /// The engine, for a call that gives it no new work.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Result<Guard<'_, State>> {
        if self.alarm.is_raised() && self.is_forked() {
            return Err(Error::forked());
        }
        let mut state = self.state.enter();
        state.lookout.dismiss();
        Ok(state)
    }

    /// The engine, for any other call: it has heard of dead peers, and whoever sleeps will look again.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Guard<'_, State>> {
        let mut state = self.inspect()?;
        state.end_burst();
        state.sleepers.wake_all();
        Ok(state)
    }

    /// The engine, only to look at, once it has heard of dead peers.
    #[inline]
    pub(crate) fn inspect(&self) -> Result<Guard<'_, State>> {
        let mut state = self.lock()?;
        if self.alarm.is_raised() {
            state.work_done += state.poll();
            state.sleepers.wake_all();
        }
        Ok(state)
    }

    /// As `enter`, if that would have nothing to do and nobody to wait for.
    #[inline(always)]
    pub(crate) fn enter_if_free(&self) -> Option<Guard<'_, State>> {
        let mut state = self.enter_unannounced().filter(|state| state.sleepers.is_empty())?;
        state.lookout.dismiss();
        Some(state)
    }

    /// The same, only to add to a burst that is under way. Whatever posts the lookout or a sleeper
    /// ends the burst first.
    #[inline(always)]
    pub(crate) fn enter_for_burst(&self) -> Option<Guard<'_, State>> {
        self.enter_unannounced()
    }

    /// The engine, if it is to be had for nothing and there is no alarm. The lookout stays on duty, so
    /// the caller dismisses it before it calls a transport or makes work.
    #[inline(always)]
    pub(super) fn enter_unannounced(&self) -> Option<Guard<'_, State>> {
        self.state.enter_if_favoured().filter(|_| !self.alarm.is_raised())
    }

    #[inline(always)]
    pub(crate) fn progress(self: &Arc<Self>) -> usize {
        self.note_poll();
        self.poll(Sleeping::Wake).work
    }

    #[inline(always)]
    pub(super) fn note_poll(&self) {
        // Relaxed: only a hint, and a lost count still looks like a change.
        self.polls.store(self.polls.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
    }

    /// Polls the engine and runs the callbacks. In a forked child it does nothing.
    #[inline(always)]
    pub(super) fn poll(self: &Arc<Self>, sleeping: Sleeping) -> Polled {
        if self.is_calm() { Polled::default() } else { self.poll_out_of_line(sleeping) }
    }

    #[inline(never)]
    pub(super) fn poll_out_of_line(self: &Arc<Self>, sleeping: Sleeping) -> Polled {
        self.poll_transports(sleeping)
    }

    #[inline(always)]
    pub(super) fn poll_transports(self: &Arc<Self>, sleeping: Sleeping) -> Polled {
        let Some(mut state) = self.enter_unannounced() else {
            return self.poll_the_long_way(sleeping);
        };
        state.lookout.dismiss();
        let work = state.gather();
        if state.chores() | state.sleepers.len() != 0 {
            return self.follow_up(state, work, sleeping);
        }
        state.work_done += work;
        if work == 0 {
            let State { engine, lookout, .. } = &mut *state;
            engine.post_lookout(lookout);
        }
        Polled { work, retrying: false }
    }

    #[cold]
    #[inline(never)]
    fn poll_the_long_way(self: &Arc<Self>, sleeping: Sleeping) -> Polled {
        let Ok(mut state) = self.lock() else { return Polled::default() };
        let work = state.poll();
        self.follow_up(state, work, sleeping)
    }

    #[inline(never)]
    fn follow_up(
        self: &Arc<Self>,
        mut state: Guard<'_, State>,
        gathered: usize,
        sleeping: Sleeping,
    ) -> Polled {
        let mut work = gathered + state.follow_up();
        state.work_done += work;
        if work > 0 || sleeping == Sleeping::Wake {
            state.sleepers.wake_all();
        }
        let retrying = state.is_retrying();
        if state.has_callbacks() && !state.dispatching {
            work += self.run_callbacks(state);
        }
        Polled { work, retrying }
    }

    #[inline]
    pub(super) fn wake_sleepers(&self) {
        if let Ok(mut state) = self.lock() {
            state.sleepers.wake_all();
        }
    }

    pub(crate) fn is_driven(&self) -> bool {
        // Relaxed: see `ProgressPromise`.
        self.drivers.load(Ordering::Relaxed) > 0
    }

    pub(super) fn shut_down(self: &Arc<Self>) {
        let thread = self.thread.lock().take();
        let Ok(mut state) = self.enter() else { return };
        // None is the last, since `self` is one.
        state.spare_handles = Vec::new();
        state.shut_down();
        state.sleepers.wake_all();
        drop(state);
        // Only now, because a callback on it may be waiting for a request that just ended.
        if let Some(thread) = thread {
            thread.stop(self);
        }
        // From inside a callback this runs none, and the loop that called it runs the rest.
        while self.poll(Sleeping::Wake).work > 0 {}
        drop(self.lock().map(|mut state| state.take_inbox()));
    }
}
