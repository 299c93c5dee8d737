//! Sleeping with no lost wake-up.
//!
//! A sleeper arms the transports, enters itself in the list, looks once more at what it waits for,
//! and only then sleeps. The transports and the alarm wake it for what happens outside. Any thread
//! that gives the engine work, or does work in it, wakes the whole list. So does an idle poll, which may have
//! taken a wake-up; or it arms the transports again.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use uct_core::os::{self, Bell, Poller};

use super::{Shared, Sleeping, State};
use crate::{engine::Armed, error::Result, link::Countdown, sync::this_thread};

/// After so many idle polls with no arm between them, a thread is taken to keep polling.
const MAX_REARMS: u8 = 64;

/// What a thread will do when it wakes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Duties {
    /// It is the program's own, which may also look at its memory.
    Program,
    Callbacks,
    /// It runs none of the program's code.
    Serving,
}

/// What one thread sleeps on. Each has its own bell, so none can silence another's.
pub(super) struct Sleeper {
    poller: Poller,
    bell: Bell,
    /// Another thread has taken it off the list.
    was_rung: AtomicBool,
    /// Made for the first sleep that has to end at a time.
    countdown: OnceLock<Countdown>,
}

impl Sleeper {
    /// Makes the poller readable after `delay`, in place of any earlier time.
    fn wake_after(&self, delay: Option<Duration>) -> Result<()> {
        if delay.is_some() && self.countdown.get().is_none() {
            let countdown = Countdown::new()?;
            self.poller.add(countdown.as_fd())?;
            self.countdown.get_or_init(|| countdown);
        }
        self.countdown.get().inspect(|countdown| countdown.set(delay));
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Sleepers {
    asleep: Vec<Arc<Sleeper>>,
    event_loop: Option<EventLoop>,
}

/// The last to have armed the worker's descriptor, unless it has been woken since.
struct EventLoop {
    thread: usize,
    wakes_at: Option<Instant>,
    rearms_left: u8,
}

impl Sleepers {
    pub(super) fn is_empty(&self) -> bool {
        self.asleep.is_empty()
    }

    #[inline]
    pub(super) fn wake_all(&mut self) {
        if !self.is_empty() {
            self.ring_all();
        }
    }

    #[cold]
    fn ring_all(&mut self) {
        self.event_loop = None;
        for sleeper in self.asleep.drain(..) {
            // Relaxed: a sleeper that misses it asks the list. It is next used with the engine's lock.
            sleeper.was_rung.store(true, Ordering::Relaxed);
            sleeper.bell.ring();
        }
    }

    /// Takes a sleeper off the list, and says whether it was on it.
    fn remove(&mut self, sleeper: &Arc<Sleeper>) -> bool {
        let before = self.asleep.len();
        self.asleep.retain(|other| !Arc::ptr_eq(other, sleeper));
        self.asleep.len() < before
    }
}

impl State {
    /// Makes up for a wake-up that an idle poll may have taken.
    #[inline]
    pub(super) fn after_idle_poll(&mut self) {
        if !self.sleepers.is_empty() && !self.rearm_event_loop() {
            self.sleepers.ring_all();
        }
    }

    /// Says whether another thread's event loop can sleep on. Each loop polls before it arms, so several that
    /// were woken by that would never all sleep.
    #[cold]
    fn rearm_event_loop(&mut self) -> bool {
        let is_anothers = |it: &&mut EventLoop| it.thread != this_thread() && it.rearms_left > 0;
        let Some(it) = self.sleepers.event_loop.as_mut().filter(is_anothers) else { return false };
        it.rearms_left -= 1;
        let wakes_at = it.wakes_at;
        !self.owes_progress()
            && self.arm() == Armed::Ready
            && self.wake_at().is_none_or(|due| wakes_at.is_some_and(|at| at <= due))
    }
}

/// Why a sleep ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Woken {
    /// Another thread used the engine, or the program was asleep too and will see to it.
    ForAnother,
    /// It didn't begin, since there is work.
    Busy,
    Otherwise,
}

impl Woken {
    /// Notes how the next sleep has ended, with no work since this one. What has kept a thread awake twice
    /// is none of its own, and may need this processor.
    pub(super) fn follow_with(&mut self, next: Self) {
        if (*self, next) == (Self::Busy, Self::Busy) {
            std::thread::yield_now();
        }
        *self = next;
    }
}

impl Shared {
    fn new_sleeper(&self, state: &State) -> Result<Arc<Sleeper>> {
        let (was_rung, countdown) = Default::default();
        let sleeper = Sleeper { poller: Poller::new()?, bell: Bell::new()?, was_rung, countdown };
        for fd in [sleeper.bell.as_fd(), self.alarm.bell()?.as_fd()]
            .into_iter()
            .chain(state.descriptors())
        {
            sleeper.poller.add(fd)?;
        }
        Ok(Arc::new(sleeper))
    }

    fn arm(&self, state: &mut State, sleeper: &Arc<Sleeper>, duties: Duties) -> Result<Armed> {
        state.sleepers.remove(sleeper);
        sleeper.was_rung.store(false, Ordering::Relaxed);
        // First, because sending what is held can end requests, and make callbacks due.
        if duties != Duties::Serving && (state.send_off() > 0 || state.owes_progress()) {
            return Ok(Armed::Busy);
        }
        sleeper.bell.silence();
        // If this takes another sleeper's wake-up, the alarm is still raised, and the poll that
        // lowers it wakes them.
        self.alarm.bell()?.silence();
        if duties == Duties::Program {
            state.await_signal();
        }
        let mut armed = state.arm();
        if armed != Armed::Busy {
            let from_now = |at: Instant| at.saturating_duration_since(self.domains.clock.now());
            let wakes_at = state.wake_at();
            if sleeper.wake_after(wakes_at.map(from_now)).is_err() {
                armed = Armed::Briefly;
            }
            if self.external.get().is_some_and(|it| Arc::ptr_eq(it, sleeper)) {
                let it = EventLoop { thread: this_thread(), wakes_at, rearms_left: MAX_REARMS };
                state.sleepers.event_loop = Some(it);
            }
            state.sleepers.asleep.push(sleeper.clone());
        }
        Ok(armed)
    }

    /// Sleeps until something happens, unless `is_over` says that it has. It sleeps at most `limit`,
    /// and at most `nap` where it might not be woken.
    pub(super) fn sleep(
        &self,
        limit: Option<Duration>,
        nap: Duration,
        duties: Duties,
        is_over: &mut dyn FnMut() -> bool,
    ) -> Result<Woken> {
        let brief = limit.map_or(nap, |limit| limit.min(nap));
        let mut state = self.lock()?;
        let spare = self.spare_sleepers.lock().pop();
        let sleeper = match spare.map_or_else(|| self.new_sleeper(&state), Ok) {
            Ok(sleeper) => sleeper,
            Err(error) => {
                drop(state);
                crate::trace::event!(DEBUG, %error, "napping, with nothing to sleep on");
                std::thread::sleep(brief);
                return Ok(Woken::Otherwise);
            }
        };
        let is_second = duties == Duties::Serving && !state.sleepers.is_empty();
        let armed = self.arm(&mut state, &sleeper, duties)?;
        if is_second && armed == Armed::Busy {
            // It may have taken their wake-up, and leaves the work to them.
            state.sleepers.wake_all();
        }
        drop(state);
        if armed != Armed::Busy && !is_over() {
            os::sleep(
                [sleeper.poller.as_fd()],
                if armed == Armed::Ready { limit } else { Some(brief) },
            );
        }
        // Whoever has rung it is still in the engine, and may have just lost its processor to this thread.
        let undisturbed =
            !sleeper.was_rung.load(Ordering::Relaxed) && self.lock()?.sleepers.remove(&sleeper);
        self.spare_sleepers.lock().push(sleeper);
        Ok(match armed {
            Armed::Busy if !is_second => Woken::Busy,
            _ if undisturbed && !is_second => Woken::Otherwise,
            _ => Woken::ForAnother,
        })
    }

    fn external_sleeper(&self) -> Result<&Arc<Sleeper>> {
        let state = self.lock()?;
        if let Some(sleeper) = self.external.get() {
            return Ok(sleeper);
        }
        let sleeper = self.new_sleeper(&state)?;
        let sleeper = self.external.get_or_init(|| sleeper);
        // Relaxed: a signal that races with this call needn't be seen before an arm.
        if self.signalled.load(Ordering::Relaxed) {
            sleeper.bell.ring();
        }
        Ok(sleeper)
    }

    pub(crate) fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.external_sleeper()?.poller.as_fd())
    }

    pub(crate) fn arm_descriptor(&self) -> Result<Armed> {
        let sleeper = self.external_sleeper()?;
        // A signal raises it, and the program needn't make progress before it arms again.
        if self.is_alarmed() {
            self.serve(Sleeping::Wake);
        }
        let armed = self.arm(&mut *self.lock()?, sleeper, Duties::Program)?;
        Ok(if self.take_signal() { Armed::Busy } else { armed })
    }

    pub(crate) fn signal(&self) {
        // Pairs with the swap in `take_signal`.
        self.signalled.store(true, Ordering::Release);
        self.alarm.raise();
        // It may not be armed, and then another sleeper silences the alarm's bell with no word to it.
        self.external.get().inspect(|sleeper| sleeper.bell.ring());
    }

    pub(crate) fn take_signal(&self) -> bool {
        // Pairs with the store in `signal`.
        self.signalled.load(Ordering::Relaxed) && self.signalled.swap(false, Ordering::Acquire)
    }
}
