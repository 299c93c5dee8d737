//! The timer behind "what has returned, leaves": it rings if the program leaves records unsent.
//!
//! The program's own calls keep moving it, so it doesn't ring while they fill batches or poll.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{AcqRel, Relaxed},
        },
    },
    time::{Duration, Instant},
};

use super::Countdown;
use crate::error::Result;

/// How long after a failure to start it is tried again.
const RETRY: Duration = Duration::from_millis(10);

/// What the worker shares with the thread that waits for the timer. The flags are hints, and the
/// timer's own system calls order them.
pub(crate) struct HoldTimer {
    descriptor: Countdown,
    is_holding: AtomicBool,
    has_backlog: AtomicBool,
    /// It has been set since the thread last woke, so that has yet to look at the others.
    is_set: AtomicBool,
}

impl HoldTimer {
    /// The longest that records are gathered. The rest of the promised 2 ms is for waking a thread.
    pub(crate) const LIMIT: Duration = Duration::from_micros(1200);

    fn new() -> Result<Self> {
        Ok(Self {
            descriptor: Countdown::new()?,
            is_holding: false.into(),
            has_backlog: false.into(),
            is_set: false.into(),
        })
    }

    pub(crate) fn ring_after(&self, delay: Duration) {
        self.descriptor.set(Some(delay));
    }

    pub(crate) fn silence(&self) {
        let _ = rustix::io::read(&self.descriptor, &mut [0; 8]);
        // Pairs with the swap in `Timer::rearm`.
        self.is_set.swap(false, AcqRel);
    }

    /// Whether a link is gathering records.
    pub(crate) fn is_holding(&self) -> bool {
        self.is_holding.load(Relaxed)
    }

    /// Whether operations that were reported complete wait for room.
    pub(crate) fn has_backlog(&self) -> bool {
        self.has_backlog.load(Relaxed)
    }
}

impl AsFd for HoldTimer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// Starts the thread that waits for the timer.
pub(crate) type StartTimer = Box<dyn Fn(Arc<HoldTimer>) -> Result<()> + Send>;

#[derive(Default)]
enum State {
    /// Time is virtual, so it passes only in the worker's own calls.
    #[default]
    Needless,
    /// With the time of the last try, if that failed.
    NotStarted(StartTimer, Option<Instant>),
    Running {
        timer: Arc<HoldTimer>,
        rings_at: Instant,
    },
}

/// The engine's side.
#[derive(Default)]
pub(crate) struct Timer {
    state: State,
    /// How many links have begun to gather since the last poll, and how many endpoints have a backlog.
    holders: usize,
    backlogs: usize,
}

impl Timer {
    pub(crate) fn enable(&mut self, start: StartTimer) {
        self.state = State::NotStarted(start, None);
    }

    fn running(&mut self) -> Option<&HoldTimer> {
        if let State::NotStarted(..) = self.state {
            self.start();
        }
        if let State::Running { timer, .. } = &self.state { Some(timer) } else { None }
    }

    #[cold]
    fn start(&mut self) {
        let State::NotStarted(start, failed_at) = &mut self.state else { return };
        if failed_at.is_some_and(|it| it.elapsed() < RETRY) {
            return;
        }
        let begin = |timer: Arc<HoldTimer>| {
            timer.has_backlog.store(self.backlogs > 0, Relaxed);
            start(timer.clone()).map(|()| timer)
        };
        match HoldTimer::new().map(Arc::new).and_then(begin) {
            Ok(timer) => self.state = State::Running { timer, rings_at: Instant::now() },
            Err(error) if failed_at.replace(Instant::now()).is_none() => {
                crate::trace::event!(WARN, %error, "with no timer, records are sent one by one, and a backlog only by calls");
            }
            Err(_) => {}
        }
    }

    /// Has it ring within the limit, and not so soon that the program can't get there first. Only a ring
    /// tells the thread of a backlog, so then none is put off.
    fn rearm(&mut self) {
        let State::Running { timer, rings_at } = &mut self.state else { return };
        let now = Instant::now();
        // The swap pairs with that in `HoldTimer::silence`.
        if *rings_at < now + HoldTimer::LIMIT / 3
            && !(timer.is_set.swap(true, AcqRel) && self.backlogs > 0)
        {
            *rings_at = now + HoldTimer::LIMIT;
            timer.ring_after(HoldTimer::LIMIT);
        }
    }

    /// Says whether a link may gather records until the next poll.
    pub(super) fn hold(&mut self) -> bool {
        self.running().inspect(|timer| timer.is_holding.store(true, Relaxed));
        if let State::NotStarted(..) = self.state {
            return false;
        }
        self.holders += 1;
        self.postpone();
        true
    }

    /// A link that is gathering has sent all that it had.
    pub(super) fn postpone(&mut self) {
        if self.holders == 1 {
            self.rearm();
        }
    }

    /// A link has stopped gathering before the poll.
    pub(super) fn release_one(&mut self) {
        match self.holders {
            0 | 1 => self.release(),
            _ => self.holders -= 1,
        }
    }

    pub(super) fn release(&mut self) {
        if let (1.., State::Running { timer, .. }) =
            (std::mem::take(&mut self.holders), &self.state)
        {
            timer.is_holding.store(false, Relaxed);
        }
    }

    /// An endpoint has begun, or ceased, to have a backlog.
    #[cold]
    pub(crate) fn count_backlog(&mut self, has_one: bool) {
        let backlogs = if has_one { self.backlogs + 1 } else { self.backlogs - 1 };
        self.running().inspect(|timer| timer.has_backlog.store(backlogs > 0, Relaxed));
        // Before the new count stands, since `rearm` leaves a ring for an older backlog as it is.
        if has_one && self.holders == 0 {
            self.rearm();
        }
        self.backlogs = backlogs;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn one_that_could_not_start_is_tried_again_and_told_of_the_backlog() {
        let (mut timer, (give, given)) = (Timer::default(), mpsc::channel());
        let has_failed = AtomicBool::new(false);
        timer.enable(Box::new(move |it| match has_failed.swap(true, Relaxed) {
            true => give.send(it).map_err(|_| unreachable!()),
            false => Err(crate::error::Error::worker_dropped()),
        }));
        timer.count_backlog(true);
        assert!(given.try_recv().is_err());
        assert!((0..3).any(|_| timer.hold() || (std::thread::sleep(RETRY), false).1));
        let (shared, patience) = (given.try_recv().unwrap(), Some(Duration::from_secs(60)));
        assert!(shared.has_backlog() && uct_core::os::sleep([shared.as_fd()], patience));
    }

    #[test]
    fn a_link_that_keeps_sending_never_puts_off_the_ring_for_a_backlog() {
        let (mut timer, (give, given)) = (Timer::default(), mpsc::channel());
        timer.enable(Box::new(move |it| give.send(it).map_err(|_| unreachable!())));
        timer.count_backlog(true);
        let (shared, patience) = (given.try_recv().unwrap(), Some(Duration::from_secs(60)));
        assert!(timer.hold() && uct_core::os::sleep([shared.as_fd()], patience));
        timer.postpone();
        assert!(uct_core::os::sleep([shared.as_fd()], Some(Duration::ZERO)));

        shared.silence();
        timer.postpone();
        assert!(uct_core::os::sleep([shared.as_fd()], patience), "the link still holds records");
    }
}
