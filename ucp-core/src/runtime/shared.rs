//! What all handles of a worker share: the engine, its lock, and the ways in.

use std::{
    hint, mem,
    ops::{Deref, DerefMut},
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    task::Waker,
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use uct_core::{Alarm, Setup};

use super::{
    background::{self, AroundPolls, Thread},
    crowding::Crowding,
    dispatch::Dispatch,
    sleep::{Sleeper, Sleepers},
    spin::Spins,
};
use crate::{
    engine::{Armed, Engine, MAX_SLICES, Unread},
    error::Result,
    memory::Domains,
    protocol::Settings,
    sync::{Biased, Guard, WorkerFlags},
};

/// After this many polls with work in a row, a worker tries for a lookout.
const BUSY_POLLS: u32 = 32;

pub(crate) struct Shared {
    state: Biased<State>,
    pub(super) alarm: Alarm,
    pub(crate) flags: Arc<WorkerFlags>,
    pub(super) domains: Arc<Domains>,
    pub(crate) address: Arc<[u8]>,
    pub(super) spin: Duration,
    /// Its clock skips idle time.
    pub(super) is_virtual: bool,
    /// Counts the program's polls, roughly, for the background to see whether it is needed.
    polls: AtomicUsize,
    /// How many have promised to make progress.
    drivers: AtomicUsize,
    handles: AtomicUsize,
    pub(super) signalled: AtomicBool,
    /// Handlers were set while a thread had their table.
    pub(super) handlers_changed: AtomicBool,
    /// The sleeper behind `Worker::descriptor`.
    pub(super) external: OnceLock<Arc<Sleeper>>,
    pub(super) spare_sleepers: Mutex<Vec<Arc<Sleeper>>>,
    pub(super) threads: Mutex<Vec<Thread>>,
    pub(super) progress_thread: OnceLock<thread::Thread>,
    pub(super) around_polls: Mutex<AroundPolls>,
}

/// The engine, and what else its lock guards.
pub(crate) struct State {
    pub(super) engine: Engine,
    pub(super) sleepers: Sleepers,
    pub(super) dispatch: Dispatch,
    pub(super) spins: Spins,
    pub(super) crowding: Crowding,
    /// Everything that polls have done so far.
    pub(super) work_done: usize,
    /// How many polls of the transports in a row have had work.
    busy_polls: u32,
}

impl Deref for State {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for State {
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

/// A progress that has begun, and may find something.
pub(crate) struct BegunProgress<'a> {
    /// The engine, and the sign to go on from.
    state: Option<Guard<'a, State>>,
    sign: usize,
}

impl BegunProgress<'_> {
    /// One that has yet to enter the engine.
    const OUTSIDE: Self = Self { state: None, sign: 0 };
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
pub(crate) enum Sleeping {
    Wake,
    /// The caller arms the transports again, or wakes them, before it is done.
    Leave,
}

impl Shared {
    pub(crate) fn new(
        domains: Arc<Domains>,
        spin: Duration,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let setup = Setup::new(domains.clock.clone());
        let mut engine = Engine::new(domains.clone(), &setup, settings)?;
        let is_virtual = domains.clock.skip_idle_time(Some(domains.clock.now()));
        Ok(Arc::new_cyclic(|this| {
            if !is_virtual {
                engine.set_timer(background::timer_of(this.clone()));
            }
            let dispatch = Dispatch::new(engine.requests().callbacks.turn_queue());
            Self {
                alarm: setup.alarm,
                flags: engine.flags().clone(),
                address: engine.address().clone(),
                state: Biased::new(State {
                    engine,
                    sleepers: Sleepers::default(),
                    dispatch,
                    spins: Spins::default(),
                    crowding: Crowding::default(),
                    work_done: 0,
                    busy_polls: 0,
                }),
                domains,
                spin,
                is_virtual,
                polls: AtomicUsize::new(0),
                drivers: AtomicUsize::new(0),
                handles: AtomicUsize::new(0),
                signalled: AtomicBool::new(false),
                handlers_changed: AtomicBool::new(false),
                external: OnceLock::new(),
                spare_sleepers: Mutex::default(),
                threads: Mutex::default(),
                progress_thread: OnceLock::new(),
                around_polls: Mutex::new(Box::new(|poll| poll())),
            }
        }))
    }

    /// The engine, for a call that touches no transport and leaves nothing for a poll to do.
    #[inline]
    pub(crate) fn peek(&self) -> Result<Guard<'_, State>> {
        // A fork raises the alarm.
        if self.alarm.is_raised() {
            self.domains.check_process()?;
        }
        Ok(self.state.enter())
    }

    /// The engine, for a call that leaves nothing that a sleeper would have to see to.
    pub(crate) fn lock(&self) -> Result<Guard<'_, State>> {
        let mut state = self.peek()?;
        state.dismiss_lookout();
        Ok(state)
    }

    /// The engine, only to look at, once it has heard of dead peers.
    #[inline]
    pub(crate) fn inspect(&self) -> Result<Guard<'_, State>> {
        let mut state = self.lock()?;
        if self.alarm.is_raised() {
            hint::cold_path();
            state.serve(Sleeping::Wake);
        }
        Ok(state)
    }

    /// The engine, for any other call: it has heard of dead peers, and whoever sleeps will look again.
    pub(crate) fn enter(&self) -> Result<Guard<'_, State>> {
        let mut state = self.enter_to_post()?;
        state.dismiss_lookout();
        Ok(state)
    }

    /// The same for an operation, a flush or a receive. Those dismiss the lookout themselves, if they must.
    #[inline]
    pub(crate) fn enter_to_post(&self) -> Result<Guard<'_, State>> {
        self.enter_if_free().map_or_else(|| self.enter_the_long_way(), Ok)
    }

    /// As `enter_to_post`, if that takes no call.
    #[inline]
    pub(crate) fn enter_if_free(&self) -> Option<Guard<'_, State>> {
        self.peek_if_free().filter(|state| state.sleepers.is_empty())
    }

    /// As `peek`, if that takes no call.
    #[inline]
    pub(crate) fn peek_if_free(&self) -> Option<Guard<'_, State>> {
        if self.alarm.is_raised() { None } else { self.state.enter_if_owner() }
    }

    #[inline(never)]
    fn enter_the_long_way(&self) -> Result<Guard<'_, State>> {
        let mut state = self.inspect()?;
        state.sleepers.wake_all();
        Ok(state)
    }

    #[inline]
    pub(crate) fn is_alarmed(&self) -> bool {
        self.alarm.is_raised()
    }

    #[inline]
    pub(crate) fn note_poll(&self) {
        // Relaxed: only a hint, and a lost count still looks like a change.
        self.polls.store(self.polls().wrapping_add(1), Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn polls(&self) -> usize {
        self.polls.load(Ordering::Relaxed)
    }

    /// Whether a thread seems to be in the engine.
    pub(super) fn is_entered(&self) -> bool {
        self.state.is_entered()
    }

    /// Whether a poll would find nothing. If so, this counts as one.
    pub(crate) fn is_calm(&self) -> bool {
        self.peek_if_free().is_some_and(|mut state| state.look().is_none())
    }

    /// The start of a progress, which takes no call: `None` if that would find nothing.
    #[inline]
    pub(crate) fn begin_progress(&self) -> Option<BegunProgress<'_>> {
        self.note_poll();
        let Some(mut state) = self.peek_if_free() else {
            hint::cold_path();
            return Some(BegunProgress::OUTSIDE);
        };
        let sign = state.look()?;
        // So that an idle one is straight-line code.
        hint::cold_path();
        Some(BegunProgress { state: Some(state), sign })
    }

    #[inline]
    pub(crate) fn progress(self: &Arc<Self>) -> usize {
        self.begin_progress().map_or(0, |begun| self.finish_progress(begun))
    }

    #[inline]
    pub(crate) fn finish_progress<'a>(self: &'a Arc<Self>, begun: BegunProgress<'a>) -> usize {
        match begun.state {
            Some(state) => self.poll_from(state, begun.sign, Sleeping::Wake).work,
            None => self.poll(Sleeping::Wake).work,
        }
    }

    /// Polls the engine and runs the callbacks. In a forked child it does nothing.
    #[inline(never)]
    pub(super) fn poll(self: &Arc<Self>, sleeping: Sleeping) -> Polled {
        let Ok(mut state) = self.peek() else { return Polled::default() };
        self.look(&mut state)
            .map_or_else(Polled::default, |sign| self.poll_from(state, sign, sleeping))
    }

    /// The sign to poll from. With `None` a poll would find nothing, and this counts as one.
    #[inline]
    pub(super) fn look(&self, state: &mut State) -> Option<usize> {
        if self.alarm.is_raised() {
            state.dismiss_lookout();
        }
        state.look()
    }

    /// A poll, from the sign at which a look has stopped.
    #[inline]
    fn poll_from<'a>(
        self: &'a Arc<Self>,
        state: Guard<'a, State>,
        sign: usize,
        sleeping: Sleeping,
    ) -> Polled {
        match state.has_lookout() {
            true => self.poll_signs(state, sign, sleeping),
            false => self.poll_transports(state, 0, sleeping),
        }
    }

    #[inline(never)]
    pub(super) fn poll_signs<'a>(
        self: &'a Arc<Self>,
        mut state: Guard<'a, State>,
        mut sign: usize,
        sleeping: Sleeping,
    ) -> Polled {
        let mut total = 0;
        // While the lookout is on duty, nobody sleeps and nothing is retried.
        for _ in 0..MAX_SLICES {
            let (work, unread) = state.follow_signs(sign);
            if unread == Unread::Anything {
                let polled = self.poll_transports(state, work, sleeping);
                return Polled { work: total + polled.work, ..polled };
            }
            if work == 0 {
                break;
            }
            state.work_done += work;
            let (ran, relocked) = self.run_callbacks(state);
            total += work + ran;
            let Some(relocked) = relocked else { break };
            state = relocked;
            state.end_work(sign);
            match (unread == Unread::Records).then(|| self.look(&mut state)).flatten() {
                Some(next) => sign = next,
                None => break,
            }
        }
        Polled { work: total, retrying: false }
    }

    /// The rest of a poll that has done `work` so far.
    #[inline(never)]
    fn poll_transports<'a>(
        self: &'a Arc<Self>,
        state: Guard<'a, State>,
        work: usize,
        sleeping: Sleeping,
    ) -> Polled {
        self.poll_inside(state, work, sleeping).0
    }

    /// The same for a thread that stays inside, unless there are callbacks.
    #[inline(always)]
    pub(super) fn poll_inside<'a>(
        self: &'a Arc<Self>,
        mut state: Guard<'a, State>,
        mut work: usize,
        sleeping: Sleeping,
    ) -> (Polled, Option<Guard<'a, State>>) {
        work += state.poll() + usize::from(state.take_untold_work());
        if work > 0 {
            work += state.count_busy_poll();
            state.work_done += work;
            state.sleepers.wake_all();
        } else if sleeping == Sleeping::Wake {
            state.after_idle_poll();
        }
        let retrying = state.is_retrying();
        if state.has_callbacks_due() {
            return (Polled { work: work + self.run_callbacks_apart(state), retrying }, None);
        }
        if work == 0 {
            state.settle_down();
        }
        (Polled { work, retrying }, Some(state))
    }

    #[inline(never)]
    fn run_callbacks_apart<'a>(self: &'a Arc<Self>, state: Guard<'a, State>) -> usize {
        self.run_callbacks(state).0
    }

    /// Polls the engine, and runs none of the program's code. An alarm alone is no work.
    pub(crate) fn serve(&self, sleeping: Sleeping) -> usize {
        self.lock().map_or(0, |mut state| state.serve(sleeping))
    }

    /// Sends what links have held for too long.
    pub(super) fn send_off_late(&self) -> usize {
        self.lock().map_or(0, |mut state| state.work_in_background(Engine::send_off_late))
    }

    /// Sends what links have gathered, for a call that runs none of the program's code.
    pub(crate) fn send_off_now(&self) {
        if let Ok(mut state) = self.enter_to_post()
            && state.has_chores()
        {
            state.dismiss_lookout();
            state.work_in_background(Engine::send_off);
        }
    }

    /// Gives sleepers back the wake-up that an idle poll may have taken.
    pub(super) fn rearm(&self) {
        if let Ok(mut state) = self.lock()
            && !state.sleepers.is_empty()
            && state.arm() != Armed::Ready
        {
            state.sleepers.wake_all();
        }
    }

    #[inline]
    pub(super) fn wake_sleepers(&self) {
        if let Ok(mut state) = self.peek() {
            state.sleepers.wake_all();
        }
    }

    /// Whether something has promised to make progress.
    pub(crate) fn is_driven(&self) -> bool {
        // Relaxed: a future that misses a promise makes progress itself once more. It sets its waker,
        // and `withdraw_promise` takes the wakers, under the engine's lock.
        self.drivers.load(Ordering::Relaxed) > 0
    }

    /// A future sleeps, and won't poll. So a progress thread that is the only driver must not stand by for the program.
    pub(crate) fn rely_on_driver(&self) {
        // Relaxed: only a hint.
        if self.drivers.load(Ordering::Relaxed) == 1 {
            self.progress_thread.get().inspect(|thread| thread.unpark());
        }
    }

    pub(crate) fn promise_progress(&self) {
        self.drivers.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn withdraw_promise(&self) {
        if self.drivers.fetch_sub(1, Ordering::Relaxed) == 1 {
            let wakers = self.peek().map(|mut state| state.requests().wakers());
            wakers.into_iter().flatten().for_each(Waker::wake);
        }
    }

    pub(crate) fn add_handle(&self) {
        // Relaxed, as in `Arc`. A count that rises again from zero only repeats the shutdown.
        self.handles.fetch_add(1, Ordering::Relaxed);
    }

    /// The last one shuts the worker down.
    pub(crate) fn remove_handle(self: &Arc<Self>) {
        if self.domains.is_forked() {
            // The transports are the parent's, so they must never be dropped here.
            mem::forget(self.clone());
        // Pairs with the same in other handles: the last one comes after all their calls.
        } else if self.handles.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.shut_down();
        }
    }

    fn shut_down(self: &Arc<Self>) {
        let Ok(mut state) = self.enter() else { return };
        state.shut_down();
        drop(state);
        // Only now, because a callback on one of them may be waiting for a request that just ended.
        let threads = mem::take(&mut *self.threads.lock());
        threads.into_iter().for_each(|thread| thread.stop(self));
        // From inside a callback this runs none, and the loop that called it runs the rest.
        let mut first_panic = None;
        loop {
            match panic::catch_unwind(AssertUnwindSafe(|| self.poll(Sleeping::Wake).work)) {
                Ok(0) => break,
                Ok(_) => {}
                // No later poll would run those behind it.
                Err(thrown) => _ = first_panic.get_or_insert(thrown),
            }
        }
        self.forget_handlers();
        if let Some(thrown) = first_panic.filter(|_| !thread::panicking()) {
            panic::resume_unwind(thrown);
        }
    }
}

impl State {
    /// After a poll that found nothing.
    #[inline]
    fn settle_down(&mut self) {
        self.busy_polls = 0;
        self.expire_buffers();
        if !self.has_chores() && self.sleepers.is_empty() {
            self.count_idle_poll();
            self.post_lookout();
        }
    }

    /// A worker whose every poll has work would never get a lookout, and would ask all its connections each time.
    /// So now and then it polls once more. Returns the work that this found.
    #[inline]
    fn count_busy_poll(&mut self) -> usize {
        #[cold]
        fn poll_again(state: &mut State) -> usize {
            state.busy_polls = 0;
            let work = state.poll();
            if work == 0 {
                state.settle_down();
            }
            work
        }

        self.busy_polls += 1;
        if self.busy_polls < BUSY_POLLS { 0 } else { poll_again(self) }
    }

    #[inline(never)]
    fn serve(&mut self, sleeping: Sleeping) -> usize {
        let mut was_alarmed = false;
        let work = self.work_in_background(|engine| {
            let work;
            (work, was_alarmed) = engine.poll_apart_from_alarm();
            work
        });
        if was_alarmed || (sleeping == Sleeping::Wake && work > 0) {
            self.sleepers.wake_all();
        } else if sleeping == Sleeping::Wake {
            self.after_idle_poll();
        }
        work
    }

    fn work_in_background(&mut self, poll: impl FnOnce(&mut Engine) -> usize) -> usize {
        let work = self.engine.in_background(poll);
        self.work_done += work;
        work
    }

    /// Whether the next progress has work that no transport knows of.
    pub(super) fn owes_progress(&self) -> bool {
        self.has_callbacks_due() || self.has_postponed() || self.has_untold_work()
    }

    pub(crate) fn work_done(&self) -> usize {
        self.work_done
    }
}
