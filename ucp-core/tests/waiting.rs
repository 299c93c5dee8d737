//! Waits, callbacks and shutdown, where threads and the order of events matter.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    task::{self, Wake, Waker},
    thread,
    time::{Duration, Instant},
};

use ucp_core::{Context, Endpoint, Error, ErrorKind, FlushMode, Order, Request, Rights, Worker};

const PATIENCE: Duration = Duration::from_secs(60);

fn context() -> Context {
    let domains = uct_shm::domains(&uct_shm::Config::default()).unwrap();
    Context::builder().domains(domains).build().unwrap()
}

fn with_progress_thread(context: &Context) -> Worker {
    context.worker_builder().progress_thread(true).build().unwrap()
}

/// Has the next progress run `callback`.
fn defer(worker: &Worker, callback: impl FnOnce() + Send + 'static) {
    worker.start_flush(FlushMode::Remote).unwrap().on_complete(worker, |_| callback());
}

#[test]
fn a_condition_that_holds_only_once_ends_the_wait() {
    let worker = context().worker_builder().spin(Duration::ZERO).build().unwrap();
    // Enough to reach the look that comes just before a sleep.
    for holds_at in 1..100 {
        let mut calls = 0;
        let waited = worker.wait_until(PATIENCE, || {
            calls += 1;
            assert!(calls <= holds_at, "it was asked again after call {holds_at}, where it held");
            calls == holds_at
        });
        assert_eq!(waited, Ok(()));
    }
}

#[test]
fn a_signal_ends_one_wait() {
    let worker = context().worker().unwrap();
    worker.signal();
    assert_eq!(worker.wait(PATIENCE), Ok(()));
    assert_eq!(worker.wait(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_wait_hears_of_what_the_progress_thread_did_just_before_it() {
    let worker = with_progress_thread(&context());
    let (ran, has_run) = mpsc::channel();
    defer(&worker, move || ran.send(()).unwrap());
    has_run.recv_timeout(PATIENCE).unwrap();
    // As if this thread had looked at its flag, and was then held up.
    thread::sleep(Duration::from_millis(50));
    assert_eq!(worker.wait(PATIENCE / 6), Ok(()));
}

#[test]
fn callbacks_that_cause_callbacks_do_not_starve_messages() {
    fn chain(worker: Worker, stop: Arc<AtomicBool>) {
        if !stop.load(SeqCst) {
            defer(&worker.clone(), move || chain(worker, stop));
        }
    }

    let context = context();
    let (sender, receiver) = (context.worker().unwrap(), context.worker().unwrap());
    let handled = Arc::new(AtomicBool::new(false));
    let flag = handled.clone();
    receiver.on_message(1, move |_| flag.store(true, SeqCst));
    chain(receiver.clone(), handled.clone());
    let endpoint = sender.connect(receiver.address()).unwrap();
    endpoint.send(1, b"", b"hello", PATIENCE).unwrap();
    (0..100).for_each(|_| _ = receiver.progress());
    assert!(handled.load(SeqCst));
}

#[test]
fn dropping_a_worker_ends_a_call_that_blocks_its_progress_thread() {
    let context = context();
    let (worker, stalled) = (with_progress_thread(&context), context.worker().unwrap());
    let endpoint = worker.connect(stalled.address()).unwrap();
    let (report, reports) = mpsc::channel();
    defer(&worker, move || {
        report.send(endpoint.send(1, b"", b"hello", PATIENCE)).unwrap();
        report.send(endpoint.flush(PATIENCE / 6)).unwrap();
    });
    assert_eq!(reports.recv_timeout(PATIENCE).unwrap(), Ok(()));
    drop(worker);
    assert_eq!(reports.try_recv().unwrap().unwrap_err().kind(), ErrorKind::Closed);
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

/// A flush that waits for `stalled`, and its endpoint.
fn stuck_flush(worker: &Worker, stalled: &Worker) -> (Request, Endpoint) {
    let endpoint = worker.connect(stalled.address()).unwrap();
    endpoint.try_send(1, b"", b"hello").unwrap();
    (endpoint.start_flush(FlushMode::Remote).unwrap(), endpoint)
}

#[test]
fn a_future_that_ended_after_the_last_progress_is_woken_when_its_driver_leaves() {
    let context = context();
    let (worker, stalled) = (context.worker().unwrap(), context.worker().unwrap());
    let (mut flush, endpoint) = stuck_flush(&worker, &stalled);
    let (promise, woken) = (worker.promise_progress(), Arc::new(Woken::default()));
    let waker = Waker::from(woken.clone());
    assert!(Pin::new(&mut flush).poll(&mut task::Context::from_waker(&waker)).is_pending());

    endpoint.start_flush(FlushMode::Cancel).unwrap();
    assert!(!woken.0.load(SeqCst));
    drop(promise);
    assert!(woken.0.load(SeqCst));
    assert_eq!(flush.test().unwrap().unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn a_waker_that_is_set_after_the_worker_was_dropped_is_woken() {
    let context = context();
    let (worker, stalled) = (with_progress_thread(&context), context.worker().unwrap());
    let (mut flush, _endpoint) = stuck_flush(&worker, &stalled);
    // As in a future that has just looked, when another thread drops the worker.
    assert_eq!(flush.test(), None);
    drop(worker);
    let woken = Arc::new(Woken::default());
    assert!(flush.set_waker(&woken.clone().into()));
    assert!(woken.0.load(SeqCst));
}

#[test]
fn a_long_wait_for_a_flag_takes_long_naps() {
    let (worker, start) = (context().worker().unwrap(), Instant::now());
    let (mut late_looks, end) = (0, Duration::from_secs(2));
    let waited = worker.wait_until(end, || {
        late_looks += usize::from(start.elapsed() > end * 3 / 4);
        false
    });
    assert_eq!(waited.unwrap_err().kind(), ErrorKind::TimedOut);
    // Two for each nap. At 5 ms they would be 200, and take about a hundredth of a core.
    assert!((1..100).contains(&late_looks), "{late_looks} looks in the last half second");
}

#[test]
fn a_serving_thread_serves_peers_and_leaves_handlers_to_the_program() {
    let context = context();
    let target = context.worker_builder().serving_thread(true).build().unwrap();
    let (sender, handled) = mpsc::channel();
    target.on_message(0, move |_| sender.send(thread::current().id()).unwrap());
    let region = context.register(vec![0; 8], Rights::ALL).unwrap();
    let origin = context.worker().unwrap();
    let endpoint = origin.connect(target.address()).unwrap();
    endpoint.send(0, &[], &[], PATIENCE).unwrap();
    endpoint.put(&[1; 8], &context.unpack_key(region.key()).unwrap(), 0, PATIENCE).unwrap();
    endpoint.flush(PATIENCE).unwrap();
    assert_eq!((region.load(0), handled.try_recv().ok()), (Ok([1_u8; 8]), None));
    target.progress();
    assert_eq!(handled.try_recv(), Ok(thread::current().id()));
}

/// A listener's thread does that, perhaps just after the program has looked at its requests.
#[test]
fn the_next_progress_counts_an_invitation_that_has_failed() {
    let worker = context().worker().unwrap();
    let (endpoint, invitation) = worker.raw().connect_later(Order::Relaxed).unwrap();
    let mut send = endpoint.start_send_tagged(0, vec![0]).unwrap();
    while worker.progress() > 0 {}
    invitation.fail(Error::new(ErrorKind::Refused, "no room"));
    assert!(send.has_ended() && worker.progress() > 0);
}

#[test]
fn a_deadline_is_heeded_within_a_few_callbacks_or_looks_at_a_condition() {
    fn keep_busy(worker: Worker, left: Arc<AtomicUsize>) {
        if left.fetch_sub(1, SeqCst) > 1 {
            worker.clone().raw().defer(move || keep_busy(worker, left));
        }
    }

    let (worker, left) = (context().worker().unwrap(), Arc::new(AtomicUsize::new(1000)));
    keep_busy(worker.clone(), left.clone());
    assert_eq!(worker.receive(1, &mut [], Instant::now()).unwrap_err().kind(), ErrorKind::TimedOut);
    assert!(left.swap(1, SeqCst) > 990);

    let mut looks = 0;
    let slow = || {
        looks += 1;
        thread::sleep(Duration::from_millis(1));
        false
    };
    assert!(worker.wait_until(Duration::from_millis(10), slow).is_err());
    assert!(looks < 30, "{looks} looks");
}

#[test]
fn a_panic_in_one_of_the_last_callbacks_spares_the_others() {
    let (worker, (tell, told)) = (context().worker().unwrap(), mpsc::channel());
    worker.raw().defer(|| panic!("as planned"));
    worker.raw().defer(move || tell.send(()).unwrap());
    assert!(catch_unwind(AssertUnwindSafe(|| drop(worker))).is_err());
    assert_eq!(told.try_recv(), Ok(()));
}

#[test]
fn a_loss_outlasts_a_worker_flush_that_a_callbacks_panic_cuts_short() {
    let context = context();
    let (worker, stalled) = (context.worker().unwrap(), context.worker().unwrap());
    let (_flush, endpoint) = stuck_flush(&worker, &stalled);
    endpoint.on_failure(|_| panic!("as planned"));
    worker.raw().defer(move || drop(stalled));
    assert!(catch_unwind(AssertUnwindSafe(|| worker.flush(PATIENCE))).is_err());
    assert_eq!(worker.flush(PATIENCE).unwrap_err().losses().len(), 1);
}

#[test]
fn waits_that_were_given_up_dont_pile_up_behind_a_stalled_peer() {
    let context = context();
    let (worker, stalled) = (context.worker().unwrap(), context.worker().unwrap());
    let endpoint = worker.connect(stalled.address()).unwrap();
    while endpoint.try_send(1, b"", &[0; 500]).is_ok() {}
    let mut room = endpoint.room().unwrap();
    for _ in 0..1000 {
        drop(std::mem::replace(&mut room, endpoint.room().unwrap()));
        assert!(endpoint.flush(Duration::ZERO).is_err());
    }
    assert!(worker.snapshot().unwrap().requests < 10);
}

#[test]
fn a_receive_keeps_its_buffer_while_it_has_a_message_to_give() {
    let worker = context().worker().unwrap();
    let mut receive = worker.start_receive(1, vec![0; 8]);
    worker.connect(worker.address()).unwrap().send_tagged(1, b"late", PATIENCE).unwrap();
    worker.wait_until(PATIENCE, || receive.has_ended()).unwrap();
    assert_eq!(*receive.into_buffer().unwrap_err().wait(PATIENCE).unwrap().1, *b"late");
}

#[test]
fn a_failure_hook_that_is_set_after_the_workers_drop_is_dropped() {
    let (worker, held) = (context().worker().unwrap(), Arc::new(()));
    let (endpoint, captured) = (worker.connect(worker.address()).unwrap(), held.clone());
    drop(worker);
    endpoint.on_failure(move |_| drop(captured));
    assert_eq!(Arc::strong_count(&held), 1);
}
