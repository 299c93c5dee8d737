//! The threads that work while the program computes: one sends what was gathered, and one serves peers.
//!
//! Both stay out of the way while the program polls, so that the worker's lock stays biased.

use std::{
    os::fd::AsFd,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use uct_core::os::{self, SummonsWord};

use super::{
    Shared,
    shared::Sleeping,
    sleep::{Duties, Woken},
    spin::Idling,
    standby::{Siblings, Standby},
};
use crate::{
    error::{Error, Result},
    link::{HoldTimer, StartTimer},
};

const FIRST_BACKOFF: Duration = Duration::from_micros(100);
/// The longest pause between two tries: at a backlog for which a peer has no room, or after a panic.
const LONGEST_BACKOFF: Duration = Duration::from_millis(20);
/// How long a serving thread watches for a poll of the program's before it makes its own.
const WATCH_FOR_POLL: Duration = Duration::from_micros(20);

/// Makes a poll of the progress thread's.
pub(super) type AroundPolls = Box<dyn Fn(&mut dyn FnMut()) + Send>;

/// A thread that serves peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Helper {
    /// It runs callbacks too.
    Progress,
    Serving,
}

/// A thread's pause after a panic, which grows while panics repeat with no work between them.
struct PanicBackoff {
    pause: Duration,
    work_done: Option<usize>,
}

impl PanicBackoff {
    fn new() -> Self {
        Self { pause: FIRST_BACKOFF, work_done: None }
    }

    fn next_pause(&mut self, work_done: Option<usize>) -> Duration {
        let is_stuck = std::mem::replace(&mut self.work_done, work_done) == work_done;
        self.pause = if is_stuck { LONGEST_BACKOFF.min(2 * self.pause) } else { FIRST_BACKOFF };
        self.pause
    }
}

/// What a thread may be waiting on, besides the worker's alarm and its own parking.
enum WaitsOn {
    Timer(Arc<HoldTimer>),
    Summons(SummonsWord),
}

pub(super) struct Thread {
    stop: Arc<AtomicBool>,
    waits_on: Option<WaitsOn>,
    handle: JoinHandle<()>,
}

impl Thread {
    fn start(
        worker: &Arc<Shared>,
        name: &str,
        waits_on: Option<WaitsOn>,
        run: impl Fn(&Arc<Shared>, &dyn Fn() -> bool) + Send + 'static,
    ) -> Result<thread::Thread> {
        let stop = Arc::new(AtomicBool::new(false));
        let (shared, stopped) = (worker.clone(), stop.clone());
        let body = move || {
            // Relaxed: `stop` publishes it by the ways that it wakes the thread.
            let is_stopped = || stopped.load(Ordering::Relaxed);
            // A panic has been printed by now, and peers still need serving. It may come back at once.
            let mut backoff = PanicBackoff::new();
            while panic::catch_unwind(AssertUnwindSafe(|| run(&shared, &is_stopped))).is_err() {
                let work_done = shared.peek().ok().map(|state| state.work_done);
                thread::park_timeout(backoff.next_pause(work_done));
            }
        };
        let handle = os::spawn(name, body)?;
        let thread = handle.thread().clone();
        worker.threads.lock().push(Self { stop, waits_on, handle });
        Ok(thread)
    }

    pub(super) fn stop(self, worker: &Shared) {
        self.stop.store(true, Ordering::SeqCst);
        worker.alarm.raise();
        self.handle.thread().unpark();
        match &self.waits_on {
            Some(WaitsOn::Timer(timer)) => timer.ring_after(Duration::from_nanos(1)),
            Some(WaitsOn::Summons(word)) => os::summon((**word).as_ref()),
            None => {}
        }
        // A callback on the thread itself may drop the last handle.
        if self.handle.thread().id() != thread::current().id() {
            let _ = self.handle.join();
        }
    }
}

pub(super) fn timer_of(worker: Weak<Shared>) -> StartTimer {
    Box::new(move |timer| {
        let worker = worker.upgrade().ok_or_else(Error::worker_dropped)?;
        Thread::start(
            &worker,
            "rucx-timer",
            Some(WaitsOn::Timer(timer.clone())),
            move |worker, is_stopped| {
                keep_time(worker, &timer, is_stopped);
            },
        )
        .map(drop)
    })
}

/// Sends what links have held for too long, and what was reported complete and had found no room.
fn keep_time(worker: &Arc<Shared>, timer: &HoldTimer, is_stopped: &dyn Fn() -> bool) {
    let (mut seen, mut backoff) = (worker.polls(), HoldTimer::LIMIT);
    while !is_stopped() {
        os::sleep([timer.as_fd()], timer.has_backlog().then_some(backoff));
        timer.silence();
        let is_polled = std::mem::replace(&mut seen, worker.polls()) != seen;
        if is_polled || !timer.has_backlog() {
            backoff = HoldTimer::LIMIT;
        }
        // The last poll may have come before the backlog did.
        if timer.has_backlog() && !(is_polled && is_polling(worker)) {
            backoff = match Helper::Serving.poll(worker) {
                0 => {
                    worker.rearm();
                    LONGEST_BACKOFF.min(2 * backoff)
                }
                _ => HoldTimer::LIMIT / 8,
            };
        } else if timer.is_holding() {
            worker.signal_work(worker.send_off_late());
        }
    }
}

impl Helper {
    pub(crate) fn start(self, worker: &Arc<Shared>, siblings: Siblings) -> Result<()> {
        let name = if self == Self::Progress { "rucx-progress" } else { "rucx-serve" };
        let word = worker.peek()?.summons_word().filter(|_| self == Self::Serving);
        let thread = Thread::start(
            worker,
            name,
            word.clone().map(WaitsOn::Summons),
            move |worker, is_stopped| {
                _ = self.run(
                    worker,
                    Standby::new(worker, word.clone(), siblings.clone()),
                    is_stopped,
                )
            },
        )?;
        if self == Self::Progress {
            worker.progress_thread.get_or_init(|| thread);
            worker.promise_progress();
        }
        Ok(())
    }

    /// How long it leaves a program that polls alone.
    fn pause(self) -> Duration {
        Duration::from_millis(if self == Self::Progress { 1 } else { 12 })
    }

    fn poll(self, worker: &Arc<Shared>) -> usize {
        if self == Self::Progress {
            let mut work = 0;
            worker.around_polls.lock()(&mut || work = worker.poll(Sleeping::Leave).work);
            return worker.signal_work(work);
        }
        worker.signal_work(worker.serve(Sleeping::Leave))
    }

    fn run(
        self,
        worker: &Arc<Shared>,
        mut standby: Standby,
        is_stopped: &dyn Fn() -> bool,
    ) -> Result<()> {
        let duties = if self == Self::Progress { Duties::Callbacks } else { Duties::Serving };
        let (mut seen, mut idling, mut woken) =
            (worker.polls(), Idling::default(), Woken::Otherwise);
        let mut stand_by = |seen: &mut usize| {
            if standby.pause(self.pause(), is_stopped) {
                *seen = worker.polls();
            }
        };
        while !is_stopped() {
            if seen != worker.polls() {
                // It may have stopped just after the last look, and peers can't wait for two more.
                if self == Self::Serving && !is_polling(worker) {
                    seen = worker.polls();
                    if self.poll(worker) > 0 {
                        idling.on_work();
                        continue;
                    }
                    worker.rearm();
                }
                seen = worker.polls();
                stand_by(&mut seen);
            } else if self.poll(worker) > 0 {
                idling.on_work();
                woken = Woken::Otherwise;
            } else if !idling.spins(worker.spin) {
                woken.follow_with(worker.sleep(None, self.pause(), duties, &mut &is_stopped)?);
                if woken == Woken::ForAnother {
                    stand_by(&mut seen);
                }
            }
        }
        Ok(())
    }
}

fn is_polling(worker: &Shared) -> bool {
    let (seen, began) = (worker.polls(), Instant::now());
    while seen == worker.polls() && began.elapsed() < WATCH_FOR_POLL {
        // The program may be waiting for this very processor.
        thread::yield_now();
    }
    seen != worker.polls()
}

impl Shared {
    pub(crate) fn wrap_thread_polls(&self, around: AroundPolls) {
        *self.around_polls.lock() = around;
    }

    /// The program may have looked just before a thread did this work, and be about to wait for it.
    fn signal_work(&self, work: usize) -> usize {
        if work > 0 {
            // Pairs with the swap in `take_signal`.
            self.signalled.store(true, Ordering::Release);
            self.wake_sleepers();
        }
        work
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_grows_only_while_a_panic_repeats_with_no_work() {
        let mut backoff = PanicBackoff::new();
        let mut after = |work_done| backoff.next_pause(Some(work_done));
        assert_eq!([1, 2, 2, 2, 3].map(&mut after), [1, 1, 2, 4, 1].map(|it| it * FIRST_BACKOFF));
        assert_eq!([3; 20].map(&mut after)[19], LONGEST_BACKOFF);
        assert_eq!(after(4), FIRST_BACKOFF);
    }
}
