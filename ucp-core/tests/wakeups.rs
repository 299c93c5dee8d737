//! What ends a sleep: a time that a transport asks for, real or virtual, and other threads that may have taken a wake-up.

mod stand_in;

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use ucp_core::{Armed, Context, Deadline, Worker};
use uct_core::{Clock, SystemClock, os};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct VirtualClock(Mutex<Instant>);

impl Clock for VirtualClock {
    fn now(&self) -> Instant {
        *self.0.lock().unwrap()
    }

    fn skip_idle_time(&self, deadline: Option<Instant>) -> bool {
        let mut now = self.0.lock().unwrap();
        *now = deadline.map_or(*now, |deadline| deadline.max(*now));
        true
    }
}

fn worker_with_work_in(delay: Duration, clock: Arc<dyn Clock>) -> Worker {
    let domain = stand_in::StandIn { work_due: Some(clock.now() + delay), busy_for: None };
    Context::builder().domain(Arc::new(domain)).clock(clock).build().unwrap().worker().unwrap()
}

#[test]
fn a_blocking_call_wakes_at_the_time() {
    let worker = worker_with_work_in(Duration::from_millis(20), Arc::new(SystemClock));
    // With no deadline of its own to wake it. The signal ends a wait that has overslept.
    let (awake, is_awake) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        scope.spawn(|| awake.send(worker.wait(Deadline::NEVER)).unwrap());
        let woken = is_awake.recv_timeout(PATIENCE);
        worker.signal();
        assert_eq!(woken, Ok(Ok(())));
    });
}

#[test]
fn the_descriptor_is_readable_from_the_time_until_the_work_is_done() {
    let worker = worker_with_work_in(Duration::from_millis(20), Arc::new(SystemClock));
    let is_readable = |within| os::sleep([worker.descriptor().unwrap()], Some(within));
    assert_eq!(worker.arm(), Ok(Armed::Ready));
    assert!(is_readable(PATIENCE));
    assert_eq!((worker.progress(), worker.arm()), (1, Ok(Armed::Ready)));
    assert!(!is_readable(Duration::ZERO));
}

/// Each polls before it arms, so several would otherwise keep each other awake.
#[test]
fn an_event_loop_sleeps_through_the_idle_polls_of_others_but_not_through_a_thread_that_keeps_polling()
 {
    let worker = worker_with_work_in(60 * PATIENCE, Arc::new(SystemClock));
    let is_woken_by = |polls| {
        assert_eq!(worker.arm(), Ok(Armed::Ready));
        std::thread::scope(|scope| {
            scope.spawn(|| assert!((0..polls).all(|_| worker.progress() == 0)));
        });
        os::sleep([worker.descriptor().unwrap()], Some(Duration::ZERO))
    };
    assert_eq!([1, 16, 1000, 16].map(is_woken_by), [false, false, true, false]);
}

#[test]
fn an_event_loop_is_woken_for_work_that_another_thread_finds_as_it_arms() {
    let worker_busy_for = |name| {
        let domain = stand_in::StandIn { work_due: None, busy_for: Some(name) };
        Context::builder().domain(Arc::new(domain)).build().unwrap().worker_builder()
    };
    let is_woken = |worker: &Worker| os::sleep([worker.descriptor().unwrap()], Some(PATIENCE));

    let worker = worker_busy_for("rucx-serve").serving_thread(true).build().unwrap();
    assert_eq!(worker.arm(), Ok(Armed::Ready));
    assert!(is_woken(&worker));

    let worker = worker_busy_for("another loop").build().unwrap();
    assert_eq!(worker.arm(), Ok(Armed::Ready));
    std::thread::scope(|scope| {
        let other = std::thread::Builder::new().name("another loop".into());
        other.spawn_scoped(scope, || assert_eq!(worker.progress(), 0)).unwrap();
    });
    assert!(is_woken(&worker));
}

#[test]
fn a_virtual_clock_stops_at_the_time() {
    let (start, hour) = (Instant::now(), Duration::from_secs(3600));
    let clock = Arc::new(VirtualClock(Mutex::new(start)));
    worker_with_work_in(hour, clock.clone()).wait(2 * hour).unwrap();
    assert_eq!(clock.now(), start + hour);
}
