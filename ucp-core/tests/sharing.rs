//! Threads that share a worker, and sleep at every chance, lose no wake-up.

use std::{sync::mpsc, thread, time::Duration};

use ucp_core::{AtomicOp, Context, Rights};

const PATIENCE: Duration = Duration::from_secs(60);
const THREADS: usize = 3;
const ROUNDS: u64 = 150;
/// More than a ring holds, so that senders wait for room.
const LEN: usize = 300 << 10;

#[test]
fn blocking_calls_on_a_shared_worker_all_end() {
    let domains = uct_shm::domains(&uct_shm::Config::default()).unwrap();
    let context = Context::builder().domains(domains).build().unwrap();
    let region = context.register(vec![0; 8 + THREADS * LEN], Rights::ALL).unwrap();
    let key = context.unpack_key(region.key()).unwrap();
    let worker = |threaded| {
        context.worker_builder().spin(Duration::ZERO).progress_thread(threaded).build().unwrap()
    };
    let target = worker(true);
    for origin in [worker(false), worker(true)] {
        let endpoint = origin.connect(target.address()).unwrap();
        let (origin, endpoint, key) = (&origin, &endpoint, &key);
        let run = move |offset| {
            let (called, calls) = mpsc::channel();
            for round in 0..ROUNDS {
                let data = vec![round as u8; if round % 8 == 0 { LEN } else { 8 }];
                endpoint.put(&data, key, offset, PATIENCE).unwrap();
                origin.flush(PATIENCE).unwrap();
                let get = endpoint.start_get(vec![0xff; data.len()], key, offset).unwrap();
                assert!(*get.wait(PATIENCE).unwrap() == *data);
                let called = called.clone();
                let add = endpoint.start_fetch(AtomicOp::Add(1u64), key, 0).unwrap();
                add.on_complete(origin, move |old| called.send(old.is_ok()).unwrap());
                origin.wait_until(PATIENCE, || calls.try_recv() == Ok(true)).unwrap();
            }
        };
        let began = std::time::Instant::now();
        thread::scope(|scope| {
            (0..THREADS).for_each(|index| _ = scope.spawn(move || run(8 + index * LEN)));
        });
        // A sleeper that nobody woke still succeeds, with the poll that follows its deadline.
        assert!(began.elapsed() < PATIENCE, "a thread slept until its deadline");
    }
    assert_eq!(region.load::<u64>(0), Ok(2 * THREADS as u64 * ROUNDS));
}
