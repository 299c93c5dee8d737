//! Workers moved between threads, shared by them, and served by a thread of their own.

use std::thread;

use rucx::{AtomicOp, ErrorKind};

use crate::{
    MOMENT,
    support::{PATIENCE, Pair, Path, kind, on_paths, pattern},
};

on_paths! {
    every: [
        a_worker_moves_between_threads_with_operations_in_flight,
        threads_that_share_a_worker_lose_nothing,
    ],
    remote: [
        a_flush_to_a_computing_target_ends_only_if_it_has_a_progress_thread,
        a_progress_thread_finishes_transfers_while_the_origin_computes,
    ],
}

fn a_worker_moves_between_threads_with_operations_in_flight(path: Path) {
    let pair = Pair::new(path, 1 << 18);
    let (mut worker, mut endpoint, key) = (pair.worker.clone(), pair.connect(), &pair.area.key);
    let mut put = endpoint.start_put(pattern(0, 1 << 18), key, 0).unwrap();
    for round in 1..=8 {
        let step = move || {
            put.wait(PATIENCE).unwrap();
            worker.fence();
            let put = endpoint.start_put(pattern(round, 1 << 18), key, 0).unwrap();
            (worker, endpoint, put)
        };
        (worker, endpoint, put) = thread::scope(|scope| scope.spawn(step).join().unwrap());
    }
    worker.flush(PATIENCE).unwrap();
    pair.assert_holds(0, &pattern(8, 1 << 18));
}

fn threads_that_share_a_worker_lose_nothing(path: Path) {
    const SHARE: usize = 3000;
    let (pair, rounds) = (Pair::new(path, 8 + 4 * SHARE), path.scale(100));
    let (worker, key) = (&pair.worker, &pair.area.key);
    thread::scope(|scope| {
        for index in 0..4 {
            let endpoint = if index < 3 { pair.endpoint.clone() } else { pair.connect() };
            scope.spawn(move || {
                for round in 0..rounds {
                    let (data, mut back) = (pattern(4 * round + index, SHARE), vec![0; SHARE]);
                    endpoint.put(&data, key, 8 + index * SHARE, PATIENCE).unwrap();
                    endpoint.atomic(AtomicOp::Add(1u64), key, 0, PATIENCE).unwrap();
                    match round % 3 {
                        0 => endpoint.flush(PATIENCE).unwrap(),
                        1 => worker.flush(PATIENCE).unwrap(),
                        _ => endpoint.fence(),
                    }
                    endpoint.get(&mut back, key, 8 + index * SHARE, PATIENCE).unwrap();
                    assert!(back == data, "thread {index}, round {round}");
                }
            });
        }
    });
    worker.flush(PATIENCE).unwrap();
    assert_eq!(pair.target.word(&pair.area, 0), 4 * rounds as u64);
}

fn a_flush_to_a_computing_target_ends_only_if_it_has_a_progress_thread(path: Path) {
    let mut pair = Pair::connected(path, 1 << 20);
    pair.target.set_serving(false);
    // A message needs the target's processor on every path.
    pair.endpoint.try_send(1, &[], &[]).unwrap();
    assert_eq!(kind(pair.endpoint.flush(MOMENT)), ErrorKind::TimedOut);

    let address = pair.target.run((), |host, ()| {
        let worker = host.context.worker_builder().progress_thread(true).build().unwrap();
        worker.on_message(1, |_| ());
        host.worker.insert(worker).address().to_vec()
    });
    pair.endpoint = pair.worker.connect(&address).unwrap();
    for round in 0..3 {
        pair.put(0, &pattern(round, 1 << 20));
        pair.endpoint.try_send(1, &[], &[]).unwrap();
        pair.flush();
        pair.assert_holds(0, &pattern(round, 1 << 20));
        // The thread has to take over again from an application that polled, and from its own sleep.
        pair.target.run((), |host, ()| host.worker().progress());
        thread::sleep(MOMENT * (round % 2) as u32);
    }
}

fn a_progress_thread_finishes_transfers_while_the_origin_computes(path: Path) {
    let target = crate::support::Target::spawn(path);
    let worker = path.context().worker_builder().progress_thread(true).build().unwrap();
    let (pair, len) = (Pair::join(&worker, target, path.scale(4 << 20)), path.scale(4 << 20));
    let (sender, flushed) = std::sync::mpsc::channel();
    for round in 0..3 {
        pair.endpoint.start_put(pattern(round, len), &pair.area.key, 0).unwrap();
        let (flush, sender) =
            (worker.start_flush(rucx::FlushMode::Remote).unwrap(), sender.clone());
        flush.on_complete(&worker, move |result| sender.send(result).unwrap());
        assert_eq!(flushed.recv_timeout(PATIENCE), Ok(Ok(())));
        pair.assert_holds(0, &pattern(round, len));
    }
}
