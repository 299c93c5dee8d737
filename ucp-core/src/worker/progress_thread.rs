//! The thread that serves peers while the application computes.
//!
//! It stays out of the way while the application polls, so that the worker's lock stays biased.

use std::{
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{Shared, shared::Sleeping, sleep::Woken};
use crate::Result;

/// How long the application may go without polling before this thread steps in.
const PATIENCE: Duration = Duration::from_millis(1);

pub(super) struct ProgressThread {
    stop: Arc<AtomicBool>,
    handle: JoinHandle<()>,
}

pub(super) fn start(worker: &Arc<Shared>) -> Result<()> {
    let stop = Arc::new(AtomicBool::new(false));
    let (shared, stopped) = (worker.clone(), stop.clone());
    let body = move || {
        // A callback's panic has been printed by now, and peers still need serving.
        while panic::catch_unwind(AssertUnwindSafe(|| run(&shared, &stopped))).is_err() {}
    };
    let handle = uct_core::os::spawn("rucx-progress", body)?;
    // Relaxed: see `Worker::promise_progress`.
    worker.drivers.fetch_add(1, Ordering::Relaxed);
    *worker.thread.lock() = Some(ProgressThread { stop, handle });
    Ok(())
}

impl ProgressThread {
    pub(super) fn stop(self, worker: &Shared) {
        // The alarm and the unpark publish it.
        self.stop.store(true, Ordering::Relaxed);
        worker.alarm.raise();
        self.handle.thread().unpark();
        // A callback on the thread itself may drop the last handle.
        if self.handle.thread().id() != thread::current().id() {
            let _ = self.handle.join();
        }
    }
}

fn run(worker: &Arc<Shared>, stop: &AtomicBool) -> Result<()> {
    // Relaxed: see `ProgressThread::stop` and `Shared::note_poll`.
    let (stopped, polls) =
        (|| stop.load(Ordering::Relaxed), || worker.polls.load(Ordering::Relaxed));
    let (mut seen, mut last_work) = (polls(), Instant::now());
    while !stopped() {
        if seen != polls() {
            seen = polls();
            thread::park_timeout(PATIENCE);
        } else if worker.poll(Sleeping::Leave).work > 0 {
            // The application may have looked just before this work, and be about to wait for it.
            // Pairs with the swap in `take_signal`.
            worker.signalled.store(true, Ordering::Release);
            worker.wake_sleepers();
            last_work = Instant::now();
        } else if last_work.elapsed() < worker.spin {
            thread::yield_now();
        } else if worker.sleep(None, PATIENCE, &mut &stopped)? == Woken::ByThread {
            thread::park_timeout(PATIENCE);
        }
    }
    Ok(())
}
