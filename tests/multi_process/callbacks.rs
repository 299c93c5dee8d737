//! Callbacks and futures: when they run, and what they may do.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc,
    },
    task::{Context, Poll, Wake, Waker},
    thread,
};

use rucx::{AtomicOp, Endpoint, ErrorKind, FlushMode, RemoteKey, Worker};

use crate::support::{PATIENCE, Pair, Path, kind, on_paths, pattern};

on_paths! {
    every: [
        a_callback_runs_only_from_progress,
        a_callback_may_post_the_next_operation,
        a_callback_may_block_on_its_own_worker,
        a_callback_that_panics_loses_no_other,
        a_handler_that_panics_gets_the_next_message,
        futures_run_on_a_bare_executor,
        futures_sleep_while_another_thread_makes_progress,
    ],
    remote: [a_callback_may_drop_the_worker],
    served: [
        a_panic_in_a_callback_takes_back_the_memory_of_a_blocking_call,
        a_dropped_future_is_never_woken_and_its_operation_goes_on,
        a_sleeping_future_is_woken_when_its_driver_or_peer_goes,
    ],
}

#[derive(Clone, Default)]
struct Count(Arc<AtomicUsize>);

impl Count {
    fn add(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    #[track_caller]
    fn reaches(&self, worker: &Worker, count: usize) {
        worker.wait_until(PATIENCE, || self.get() == count).unwrap();
    }
}

impl Wake for Count {
    fn wake(self: Arc<Self>) {
        self.add();
    }
}

fn add(pair: &Pair) -> rucx::Request<u64> {
    pair.endpoint.start_fetch(AtomicOp::Add(1), &pair.area.key, 0).unwrap()
}

fn a_callback_runs_only_from_progress(path: Path) {
    let (pair, (sender, results)) = (Pair::connected(path, 8), mpsc::channel());
    let (mut ended, also) = (add(&pair), sender.clone());
    ended.wait(PATIENCE).unwrap();
    ended.on_complete(&pair.worker, move |old| also.send(old).unwrap());
    add(&pair).on_complete(&pair.worker, move |old| sender.send(old).unwrap());
    pair.endpoint.try_put(&[], &pair.area.key, 0).unwrap();
    pair.endpoint.start_flush(FlushMode::Remote).unwrap().test();
    assert!(results.try_recv().is_err());
    pair.flush();
    pair.worker.progress();
    assert_eq!(results.try_iter().collect::<Vec<_>>(), [Ok(0), Ok(1)]);
}

fn a_callback_may_post_the_next_operation(path: Path) {
    fn chain(worker: Worker, endpoint: Endpoint, key: RemoteKey, count: Count) {
        let request = endpoint.start_fetch(AtomicOp::Add(1u64), &key, 0).unwrap();
        request.on_complete(&worker.clone(), move |old| {
            assert_eq!(old, Ok(count.get() as u64));
            count.add();
            if count.get() < 100 {
                chain(worker, endpoint, key, count);
            }
        });
    }
    let (pair, count) = (Pair::new(path, 8), Count::default());
    chain(pair.worker.clone(), pair.connect(), pair.area.key.clone(), count.clone());
    pair.worker.progress();
    assert!(count.get() <= 1, "one progress ran callbacks that it caused itself");
    count.reaches(&pair.worker, 100);
}

fn a_callback_may_block_on_its_own_worker(path: Path) {
    let (pair, count) = (Pair::new(path, 1 << 20), Count::default());
    let (endpoint, key, done) = (pair.endpoint.clone(), pair.area.key.clone(), count.clone());
    add(&pair).on_complete(&pair.worker, move |_| {
        endpoint.put(&pattern(1, 1 << 20), &key, 0, PATIENCE).unwrap();
        endpoint.close(PATIENCE).unwrap();
        done.add();
    });
    count.reaches(&pair.worker, 1);
    pair.assert_holds(0, &pattern(1, 1 << 20));
}

/// Panics with no message or backtrace, which the test doesn't need.
fn unwind() {
    std::panic::resume_unwind(Box::new("on purpose"));
}

#[track_caller]
fn assert_unwinds<T>(call: impl FnOnce() -> T) {
    let payload = catch_unwind(AssertUnwindSafe(call)).err().expect("the panic is passed on");
    assert_eq!(payload.downcast_ref(), Some(&"on purpose"));
}

fn a_callback_that_panics_loses_no_other(path: Path) {
    let (pair, count) = (Pair::new(path, 8), Count::default());
    let after = count.clone();
    add(&pair).on_complete(&pair.worker, |_| unwind());
    add(&pair).on_complete(&pair.worker, move |_| after.add());
    assert_unwinds(|| pair.worker.wait_until(PATIENCE, || false));
    count.reaches(&pair.worker, 1);
    pair.assert_works();
}

fn a_handler_that_panics_gets_the_next_message(path: Path) {
    let (worker, count) = (path.context().worker().unwrap(), Count::default());
    let handled = count.clone();
    worker.on_message(
        1,
        move |message| if message.data() == b"bad" { unwind() } else { handled.add() },
    );
    let endpoint = worker.connect(worker.address()).unwrap();
    for data in [b"bad", b"ok!"] {
        endpoint.try_send(1, &[], data).unwrap();
    }
    assert_unwinds(|| worker.wait_until(PATIENCE, || false));
    count.reaches(&worker, 1);
}

fn a_callback_may_drop_the_worker(path: Path) {
    let (pair, count) = (Pair::connected(path, 8), Count::default());
    let (last_handle, after) = (pair.worker.clone(), count.clone());
    let ended = pair.worker.start_flush(FlushMode::Remote).unwrap();
    ended.on_complete(&pair.worker, move |_| drop(last_handle));
    pair.target.peer().stop();
    pair.endpoint.try_send(1, &[], &[]).unwrap();
    let stuck = pair.endpoint.start_flush(FlushMode::Remote).unwrap();
    stuck.on_complete(&pair.worker, move |result| {
        assert_eq!(kind(result), ErrorKind::Closed);
        after.add();
    });
    drop(pair.worker);
    assert_eq!(kind(pair.endpoint.flush(PATIENCE)), ErrorKind::Closed);
    assert_eq!(count.get(), 1);
}

fn a_panic_in_a_callback_takes_back_the_memory_of_a_blocking_call(path: Path) {
    let pair = Pair::connected(path, 4096);
    pair.target.peer().stop();
    pair.worker.start_flush(FlushMode::Remote).unwrap().on_complete(&pair.worker, |_| unwind());
    let mut into = vec![9; 4096];
    assert_unwinds(|| pair.endpoint.get(&mut into, &pair.area.key, 0, PATIENCE));
    pair.target.peer().resume();
    pair.flush();
    assert!(into == [9; 4096]);
}

struct Signal(mpsc::Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        let _executor_is_done = self.0.send(());
    }
}

/// The least that an executor can be. It also says how often it polled.
fn block_on<T>(future: impl Future<Output = T>) -> (T, usize) {
    let (sender, wakes) = mpsc::channel();
    let (waker, mut future) = (Waker::from(Arc::new(Signal(sender))), pin!(future));
    let deadline = std::time::Instant::now() + PATIENCE;
    for polls in 1.. {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return (value, polls);
        }
        assert!(std::time::Instant::now() < deadline, "the future never ended");
        wakes.recv_timeout(PATIENCE).expect("the future was never woken");
        thread::yield_now();
    }
    unreachable!()
}

/// Awaits five requests.
async fn one_of_each(pair: &Pair) -> rucx::Result<()> {
    let (endpoint, key) = (&pair.endpoint, &pair.area.key);
    let mut buffer = endpoint.start_put(pattern(2, 1 << 18), key, 8)?.await?;
    pair.worker.start_flush(FlushMode::Remote)?.await?;
    buffer[0] ^= 1;
    assert!(*endpoint.start_get(buffer, key, 8)?.await? == pattern(2, 1 << 18));
    assert_eq!(add(pair).await?, 0);
    endpoint.clone().start_close(rucx::CloseMode::Flush)?.await
}

fn futures_run_on_a_bare_executor(path: Path) {
    block_on(one_of_each(&Pair::new(path, 8 + (1 << 18)))).0.unwrap();
}

fn futures_sleep_while_another_thread_makes_progress(path: Path) {
    let (pair, done) = (Pair::new(path, 8 + (1 << 18)), Count::default());
    let _promise = pair.worker.promise_progress();
    thread::scope(|scope| {
        scope.spawn(|| {
            while done.get() == 0 {
                pair.worker.wait(PATIENCE).unwrap();
            }
        });
        let (result, polls) = block_on(one_of_each(&pair));
        done.add();
        pair.worker.signal();
        result.unwrap();
        assert!(polls <= 1 + 5, "five requests took {polls} polls");
    });
}

fn poll_once<F: Future + Unpin>(future: &mut F, wakes: &Count) -> Poll<F::Output> {
    let waker = Waker::from(Arc::new(wakes.clone()));
    pin!(future).poll(&mut Context::from_waker(&waker))
}

fn a_dropped_future_is_never_woken_and_its_operation_goes_on(path: Path) {
    let (pair, wakes) = (Pair::connected(path, 8), Count::default());
    let _promise = pair.worker.promise_progress();
    let mut future = add(&pair);
    assert!(poll_once(&mut future, &wakes).is_pending());
    drop(future);
    pair.flush();
    assert_eq!((wakes.get(), Arc::strong_count(&wakes.0)), (0, 1));
    assert_eq!(pair.target.word(&pair.area, 0), 1);
}

fn a_sleeping_future_is_woken_when_its_driver_or_peer_goes(path: Path) {
    let (mut pair, wakes) = (Pair::connected(path, 8), Count::default());
    pair.target.peer().stop();
    let (mut future, promise) = (add(&pair), pair.worker.promise_progress());
    assert!(poll_once(&mut future, &wakes).is_pending());
    drop(promise);
    assert_eq!(wakes.get(), 1);

    let _promise = pair.worker.promise_progress();
    assert!(poll_once(&mut future, &wakes).is_pending());
    pair.target.kill();
    wakes.reaches(&pair.worker, 2);
    assert_eq!(poll_once(&mut future, &wakes).map(kind), Poll::Ready(ErrorKind::PeerLost));
}
