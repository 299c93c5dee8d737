//! A domain's thread: it sleeps on descriptors and timers, and runs none of the program's code.
//!
//! Peers take its end for the domain's, so nothing but dropping the domain ends it.

use std::{
    collections::HashMap,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    panic::{self, AssertUnwindSafe},
    sync::{Arc, OnceLock, Weak},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::epoll::{self, EventFlags},
    io::Errno,
};
use uct_core::{
    Error, Result,
    internal::{Epoll, Thread},
    os::{Bell, Private},
};

use crate::lock::Lock;

/// What waits for a descriptor. It is called with no lock held.
pub(crate) trait Handler: Send + Sync {
    fn ready(&self, has_hung_up: bool);
}

type Timer = (Instant, Box<dyn FnOnce() + Send>);

pub(crate) struct Reactor {
    epoll: Epoll,
    /// Rung when the thread has to look at `state` again.
    bell: Bell,
    state: Lock<State>,
}

#[derive(Default)]
struct State {
    /// By numbers that are never reused. Zero is the bell's.
    handlers: HashMap<u64, Weak<dyn Handler>>,
    last_number: u64,
    timers: Vec<Timer>,
    is_stopped: bool,
}

impl Reactor {
    /// Starts the thread, which runs until the result is dropped.
    pub(crate) fn start() -> Result<Running> {
        let reactor =
            Arc::new(Self { epoll: Epoll::new()?, bell: Bell::new()?, state: Lock::default() });
        reactor.add(reactor.bell.as_fd(), 0, EventFlags::IN)?;
        // Waiting on a channel would leave the main thread a handle that valgrind reports as lost.
        let id = Arc::new(OnceLock::new());
        let (theirs, their_id) = (reactor.clone(), id.clone());
        let thread = Thread::spawn("rucx-shm", move || {
            let _ = their_id.set(rustix::thread::gettid().as_raw_nonzero().get().cast_unsigned());
            // A panic has been reported by then.
            while panic::catch_unwind(AssertUnwindSafe(|| theirs.run_once())).unwrap_or(true) {}
        })?;
        Ok(Running { reactor, id: *id.wait(), thread })
    }

    /// Calls `handler` on the events of `fd`, until the result is dropped.
    pub(crate) fn watch(
        self: &Arc<Self>,
        fd: Private<OwnedFd>,
        events: EventFlags,
        handler: Weak<dyn Handler>,
    ) -> Result<Watch> {
        let mut state = self.state.lock();
        state.last_number += 1;
        let number = state.last_number;
        self.add(fd.as_fd(), number, events)?;
        state.handlers.insert(number, handler);
        Ok(Watch { reactor: self.clone(), fd, number })
    }

    /// Runs `task` on the thread after `delay`, unless `subject` or the thread has gone by then.
    pub(crate) fn after<T: Send + Sync + 'static>(
        &self,
        delay: Duration,
        subject: &Arc<T>,
        task: impl FnOnce(Arc<T>) + Send + 'static,
    ) {
        let subject = Arc::downgrade(subject);
        let task = move || subject.upgrade().map_or((), task);
        let (due, mut state) = (Instant::now() + delay, self.state.lock());
        if state.timers.iter().all(|(other, _)| due < *other) {
            self.bell.ring();
        }
        state.timers.push((due, Box::new(task)));
    }

    fn add(&self, fd: BorrowedFd<'_>, number: u64, events: EventFlags) -> Result<()> {
        self.epoll.add(fd, number, events).map_err(|cause| {
            let limit = if cause == Errno::NOSPC { " (`fs.epoll.max_user_watches`)" } else { "" };
            Error::os(format_args!("watch a shared-memory peer{limit}"), cause)
        })
    }

    /// Sleeps once, and says whether to go on.
    fn run_once(&self) -> bool {
        let due = self.state.lock().timers.iter().map(|(due, _)| *due).min();
        let wait = due.map(|due| due.saturating_duration_since(Instant::now()));
        let mut buffer = [MaybeUninit::uninit(); 32];
        let events = self.epoll.try_wait(&mut buffer, wait).unwrap_or_else(|cause| {
            tracing::error!(%cause, "can't watch shared-memory peers");
            thread::sleep(Duration::from_secs(1));
            &[]
        });
        for epoll::Event { flags, data, .. } in events.iter().copied() {
            let handler = self.state.lock().handlers.get(&data.u64()).and_then(Weak::upgrade);
            match handler {
                Some(handler) => handler.ready(flags.contains(EventFlags::HUP)),
                None => _ = self.bell.silence(),
            }
        }
        let now = Instant::now();
        let due: Vec<_> = self.state.lock().timers.extract_if(.., |(due, _)| *due <= now).collect();
        due.into_iter().for_each(|(_, task)| task());
        !self.state.lock().is_stopped
    }
}

/// A descriptor that the thread sleeps on.
pub(crate) struct Watch {
    reactor: Arc<Reactor>,
    fd: Private<OwnedFd>,
    number: u64,
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if !self.reactor.state.is_forked() {
            self.reactor.epoll.remove(&self.fd);
            self.reactor.state.lock().handlers.remove(&self.number);
        }
    }
}

/// Stops the thread when it is dropped. No handler or task may own it.
pub(crate) struct Running {
    pub(crate) reactor: Arc<Reactor>,
    /// The kernel's number for the thread.
    pub(crate) id: u32,
    thread: Thread,
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.thread.is_forked() {
            return;
        }
        self.reactor.state.lock().is_stopped = true;
        self.reactor.bell.ring();
        self.thread.join();
        // They may keep the reactor alive.
        let timers = std::mem::take(&mut self.reactor.state.lock().timers);
        drop(timers);
    }
}
