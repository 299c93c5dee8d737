//! The flush of several workers.

use std::{thread, time::Duration};

use rustix::time::{ClockId, clock_gettime};
use ucp_core::{AtomicOp, Context, ErrorKind, Region, RemoteKey, Rights, Worker, flush_all};

const PATIENCE: Duration = Duration::from_secs(60);

fn workers<const N: usize>() -> ([Worker; N], Region, RemoteKey) {
    let domains = uct_shm::domains(&uct_shm::Config::default()).unwrap();
    let context = Context::builder().domains(domains).build().unwrap();
    let region = context.register(vec![0; 8], Rights::ALL).unwrap();
    let key = context.unpack_key(region.key()).unwrap();
    ([(); N].map(|()| context.worker().unwrap()), region, key)
}

#[test]
fn covers_workers_that_target_each_other_and_whose_threads_are_gone() {
    let (workers, region, key) = workers::<4>();
    thread::scope(|scope| {
        for (index, worker) in workers.iter().enumerate() {
            let (next, key) = (workers[(index + 1) % 4].address(), &key);
            scope.spawn(move || {
                let endpoint = worker.connect(next).unwrap();
                for _ in 0..100 {
                    endpoint.start_atomic(AtomicOp::Add(1u64), key, 0).unwrap();
                }
            });
        }
    });
    flush_all(&workers, PATIENCE).unwrap();
    assert_eq!(region.load::<u64>(0), Ok(400));
}

#[test]
fn ends_within_a_callback() {
    let (workers, _region, key) = workers::<2>();
    let (endpoint, (tell, told)) =
        (workers[0].connect(workers[1].address()).unwrap(), std::sync::mpsc::channel());
    let both = workers.clone();
    workers[0].raw().defer(move || {
        endpoint.try_atomic(AtomicOp::Add(1u64), &key, 0).unwrap();
        tell.send(flush_all(&both, PATIENCE)).unwrap();
    });
    workers[0].progress();
    assert_eq!(told.try_recv(), Ok(Ok(())));
}

#[test]
fn sleeps_while_it_waits() {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let ([late, idle, stalled], _region, key) = workers();
    late.connect(stalled.address()).unwrap().try_put(&[1], &key, 0).unwrap();
    let (span, before) = (Duration::from_secs(1), cpu_time());
    flush_all(&[late.clone(), idle, late], span).unwrap_err();
    let used = cpu_time() - before;
    assert!(used < span / 20, "{used:?} in {span:?}");
}

#[test]
fn names_each_worker_that_failed_or_was_late() {
    let ([idle, cancelled, late, stalled], _region, key) = workers();
    let endpoints = [&cancelled, &late].map(|it| it.connect(stalled.address()).unwrap());
    endpoints.iter().for_each(|endpoint| endpoint.try_put(&[1], &key, 0).unwrap());
    endpoints[0].flush_cancel(PATIENCE).unwrap();

    let error = flush_all(&[idle, cancelled, late], Duration::from_millis(50)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    let message = error.to_string();
    assert!(message.starts_with("worker 1: operations were lost"), "{message}");
    let (_, waits) =
        message.split_once("worker 2: the deadline passed before its flush ended").unwrap();
    assert!(waits.contains(&format!("process {}", std::process::id())), "{message}");
    assert_eq!(flush_all(&[], Duration::ZERO), Ok(()));
}

#[test]
fn names_every_endpoint_that_lost_an_operation() {
    let ([first, second, stalled], _region, key) = workers();
    let (workers, mut expected) = ([first, second], Vec::new());
    for (index, worker) in workers.iter().enumerate() {
        // More than a message spells out.
        for _ in 0..10 {
            let endpoint = worker.connect(stalled.address()).unwrap();
            endpoint.try_put(&[1], &key, 0).unwrap();
            endpoint.flush_cancel(PATIENCE).unwrap();
            let message = format!("worker {index}: {}: it has been cancelled", endpoint.id());
            expected.push((Some(endpoint.id()), message));
        }
    }
    let error = flush_all(&workers, PATIENCE).unwrap_err();
    let named: Vec<_> = error.losses().iter().map(|it| (it.endpoint(), it.to_string())).collect();
    assert_eq!(named, expected);
    assert_eq!(flush_all(&workers, PATIENCE), Ok(()));
}
