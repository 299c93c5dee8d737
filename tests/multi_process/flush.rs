//! A flush means visible, tells the truth, and waits only for the past.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use rucx::{AtomicOp, CloseMode, Endpoint, ErrorKind, FlushMode, RemoteKey, Rights, Worker};

use crate::{
    MOMENT, OVERFLOW,
    support::{Host, PATIENCE, Pair, Path, Target, kind, on_paths, pattern},
};

on_paths! {
    every: [
        an_idle_flush_ends_at_once,
        operations_posted_before_connecting_run_in_order_under_the_flush,
        a_flush_completes_earlier_gets_and_fetches,
        a_worker_flush_covers_every_endpoint,
        a_hundred_thousand_worker_flushes_end_in_order,
        a_flush_ends_though_new_operations_never_stop,
        a_cancelled_endpoint_fails_every_later_call,
    ],
    remote: [
        of_two_that_put_flush_and_read_one_sees_the_other,
        the_target_has_the_data_when_the_origin_is_killed_after_its_flush,
        a_third_process_sees_flushed_data,
        two_workers_on_one_thread_flush_toward_each_other,
    ],
    unmapped: [
        a_worker_flush_names_a_dead_peer_once_and_flushes_the_others,
        a_worker_flush_outlives_an_endpoint_that_is_closed_under_it,
    ],
    served: [
        a_flush_waits_for_a_stalled_target_and_a_local_flush_does_not,
        a_cancelling_flush_frees_buffers_with_no_help_from_the_peer,
        a_cancelling_worker_flush_names_only_what_it_cancelled,
        a_worker_flush_names_an_endpoint_whose_handle_is_gone,
        a_stalled_peer_delays_no_other,
        a_worker_flush_is_not_delayed_by_a_later_put_to_a_stalled_peer,
    ],
}

fn an_idle_flush_ends_at_once(path: Path) {
    for pair in [Pair::new(path, 8), Pair::connected(path, 8)] {
        pair.target.set_serving(false);
        for mode in [FlushMode::Remote, FlushMode::Local] {
            assert_eq!(pair.endpoint.start_flush(mode).unwrap().test(), Some(Ok(())));
            assert_eq!(pair.worker.start_flush(mode).unwrap().test(), Some(Ok(())));
        }
    }
}

fn operations_posted_before_connecting_run_in_order_under_the_flush(path: Path) {
    let pair = Pair::new(path, 800);
    for round in 1..=100 {
        pair.endpoint
            .try_put(&[round; 800][8 * usize::from(round - 1)..], &pair.area.key, 0)
            .unwrap();
        pair.endpoint.fence();
    }
    pair.endpoint.start_flush(FlushMode::Remote).unwrap().wait(PATIENCE).unwrap();
    pair.assert_holds(0, &(1..=100).rev().flat_map(|round| [round; 8]).collect::<Vec<_>>());
}

fn a_flush_completes_earlier_gets_and_fetches(path: Path) {
    let pair = Pair::new(path, 300_000);
    let (endpoint, key) = (&pair.endpoint, &pair.area.key);
    for (scope, mode) in (0..2).flat_map(|it| [(it, FlushMode::Remote), (it, FlushMode::Local)]) {
        let mut get = endpoint.start_get(vec![1; 300_000], key, 0).unwrap();
        let mut fetch = endpoint.start_fetch(AtomicOp::Or(0u32), key, 0).unwrap();
        let flush = [endpoint.start_flush(mode), pair.worker.start_flush(mode)];
        flush.into_iter().nth(scope).unwrap().unwrap().wait(PATIENCE).unwrap();
        assert!(get.has_ended());
        assert_eq!(fetch.test(), Some(Ok(0)));
    }
}

fn a_worker_flush_covers_every_endpoint(path: Path) {
    let (pair, data) = (Pair::new(path, 80_000), pattern(1, 80_000));
    let endpoints: Vec<_> = (0..8).map(|_| pair.connect()).collect();
    for (index, (endpoint, part)) in endpoints.iter().zip(data.chunks(10_000)).enumerate() {
        endpoint.start_put(part.to_vec(), &pair.area.key, index * 10_000).unwrap();
    }
    pair.worker.flush(PATIENCE).unwrap();
    pair.assert_holds(0, &data);
}

fn a_hundred_thousand_worker_flushes_end_in_order(path: Path) {
    let (pair, count) = (Pair::connected(path, 8), path.scale(100_000));
    let ended = Arc::new(Mutex::new(0));
    pair.target.set_serving(false);
    for number in 0..count {
        if number % 100 == 0 {
            pair.endpoint.start_atomic(AtomicOp::Add(1u64), &pair.area.key, 0).unwrap();
        }
        let ended = ended.clone();
        pair.worker.start_flush(FlushMode::Remote).unwrap().on_complete(
            &pair.worker,
            move |result| {
                let mut ended = ended.lock().unwrap();
                assert_eq!((result, *ended), (Ok(()), number));
                *ended += 1;
            },
        );
    }
    pair.target.set_serving(true);
    pair.worker.wait_until(PATIENCE, || *ended.lock().unwrap() == count).unwrap();
    assert_eq!(pair.target.word(&pair.area, 0), count.div_ceil(100) as u64);
}

fn a_flush_ends_though_new_operations_never_stop(path: Path) {
    let (pair, deadline) = (Pair::new(path, 4096), Instant::now() + PATIENCE);
    let fill =
        || (0..300).take_while(|_| pair.endpoint.try_put(&[1; 4096], &pair.area.key, 0).is_ok());
    assert!(fill().count() > 0);
    let mut flushes =
        [pair.endpoint.start_flush(FlushMode::Remote), pair.worker.start_flush(FlushMode::Remote)]
            .map(Result::unwrap);
    while flushes.iter_mut().any(|flush| flush.test().is_none()) {
        assert!(Instant::now() < deadline);
        fill().for_each(drop);
        pair.worker.progress();
    }
    assert_eq!(flushes.map(|mut flush| flush.test()), [Some(Ok(())), Some(Ok(()))]);
}

fn a_cancelled_endpoint_fails_every_later_call(path: Path) {
    let mut pair = Pair::connected(path, 8);
    let (endpoint, key) = (&pair.endpoint, &pair.area.key);
    endpoint.flush_cancel(PATIENCE).unwrap();
    let error = endpoint.error().unwrap();
    assert_eq!((error.kind(), error.endpoint()), (ErrorKind::Cancelled, Some(endpoint.id())));
    assert_eq!(endpoint.put(&[1], key, 0, PATIENCE), Err(error.clone()));
    assert_eq!(endpoint.get(&mut [0], key, 0, PATIENCE), Err(error.clone()));
    assert_eq!(endpoint.fetch(AtomicOp::Add(1u64), key, 0, PATIENCE), Err(error.clone()));
    assert_eq!(endpoint.flush(PATIENCE), Err(error.clone()));
    assert_eq!(endpoint.flush_local(PATIENCE), Err(error));
    pair.worker.flush(PATIENCE).expect("nothing was lost");
    pair.assert_holds(0, &[0; 8]);
    pair.endpoint = pair.connect();
    pair.assert_works();
}

/// The store-buffering pattern. Word 0 of each side holds the round that the other has reached, and
/// word `round` the other's flag. Returns, for each round, whether this side saw the flag.
fn put_flush_and_read(worker: &Worker, ours: &rucx::Region, address: &[u8], key: &[u8]) -> Vec<u8> {
    let (endpoint, key) =
        (worker.connect(address).unwrap(), worker.context().unpack_key(key).unwrap());
    let round = |round: usize| {
        endpoint.put(&round.to_ne_bytes(), &key, 0, PATIENCE).unwrap();
        worker.wait_until(PATIENCE, || ours.load::<usize>(0).unwrap() >= round).unwrap();
        endpoint.put(&[1], &key, 64 * round, PATIENCE).unwrap();
        if round.is_multiple_of(2) { endpoint.flush(PATIENCE) } else { worker.flush(PATIENCE) }
            .unwrap();
        ours.load::<u8>(64 * round).unwrap()
    };
    (1..ours.len() / 64).map(round).collect()
}

fn of_two_that_put_flush_and_read_one_sees_the_other(path: Path) {
    let len = 64 * path.scale(if path.is_mapped() { 5000 } else { 500 });
    let pair = Pair::new(path, len);
    let ours = path.region(&pair.context, len, Rights::ALL);
    let us = (pair.worker.address().to_vec(), ours.key().to_vec());
    let theirs = pair.target.begin(us, |host, (address, key)| {
        put_flush_and_read(host.worker(), host.region(0), &address, &key)
    });
    let we_saw = put_flush_and_read(&pair.worker, &ours, &pair.address, &pair.area.packed);
    let they_saw = theirs.end_serving(&pair.worker);
    assert_eq!(we_saw.iter().zip(they_saw).position(|(we, they)| we + they == 0), None);
}

fn reach(host: &Host, (address, key): (Vec<u8>, Vec<u8>)) -> (Endpoint, RemoteKey) {
    (host.worker().connect(&address).unwrap(), host.context.unpack_key(&key).unwrap())
}

fn the_target_has_the_data_when_the_origin_is_killed_after_its_flush(path: Path) {
    let (pair, origin) = (Pair::new(path, 1 << 20), &mut Target::spawn(path));
    origin.run((pair.address.clone(), pair.area.packed.clone()), |host, target| {
        let (endpoint, key) = reach(host, target);
        endpoint.put(&pattern(2, 1 << 20), &key, 0, PATIENCE).unwrap();
        endpoint.flush(PATIENCE).unwrap();
        std::mem::forget(endpoint);
        host.serving = false;
    });
    origin.kill();
    pair.assert_holds(0, &pattern(2, 1 << 20));
}

fn a_third_process_sees_flushed_data(path: Path) {
    let (pair, third) = (Pair::new(path, 1 << 18), Target::spawn(path));
    for round in 0..path.scale(20) {
        pair.put(0, &pattern(round, 1 << 18));
        pair.flush();
        let seen = third.run((pair.address.clone(), pair.area.packed.clone()), |host, target| {
            let (endpoint, key) = reach(host, target);
            endpoint
                .start_get(vec![0; key.len()], &key, 0)
                .unwrap()
                .wait(PATIENCE)
                .unwrap()
                .into_vec()
        });
        assert!(seen == pattern(round, 1 << 18));
    }
}

fn two_workers_on_one_thread_flush_toward_each_other(path: Path) {
    let workers = [(); 2].map(|()| path.context().worker().unwrap());
    let regions = workers.each_ref().map(|it| path.region(it.context(), 1 << 20, Rights::ALL));
    let mut flushes = [(0, 1), (1, 0)].map(|(from, to)| {
        let endpoint = workers[from].connect(workers[to].address()).unwrap();
        let key = workers[from].context().unpack_key(regions[to].key()).unwrap();
        endpoint.start_put(vec![7; 1 << 20], &key, 0).unwrap();
        endpoint.start_flush(FlushMode::Remote).unwrap()
    });
    let both_ended = || {
        workers[1].progress();
        flushes.iter_mut().all(|flush| flush.test().map(Result::unwrap).is_some())
    };
    workers[0].wait_until(PATIENCE, both_ended).unwrap();
    assert_eq!(regions.map(|region| region.load::<u8>((1 << 20) - 1).unwrap()), [7, 7]);
}

fn a_flush_waits_for_a_stalled_target_and_a_local_flush_does_not(path: Path) {
    let pair = Pair::connected(path, 8);
    pair.target.set_serving(false);
    pair.put(0, b"patience");
    pair.endpoint.flush_local(PATIENCE).unwrap();
    pair.worker.flush_local(PATIENCE).unwrap();
    assert_eq!(kind(pair.endpoint.flush(MOMENT)), ErrorKind::TimedOut);
    assert_eq!(kind(pair.worker.flush(MOMENT)), ErrorKind::TimedOut);
    assert_eq!(kind(pair.worker.flush(MOMENT)), ErrorKind::TimedOut);
    pair.assert_holds(0, &[0; 8]);
    pair.target.set_serving(true);
    pair.worker.flush(PATIENCE).unwrap();
    pair.assert_holds(0, b"patience");
}

fn a_cancelling_flush_frees_buffers_with_no_help_from_the_peer(path: Path) {
    let mut pair = Pair::connected(path, 8 + OVERFLOW);
    let (endpoint, key) = (&pair.endpoint, &pair.area.key);
    pair.target.peer().stop();
    let mut transfers = [
        endpoint.start_get(vec![9; 4096], key, 8).unwrap(),
        endpoint.start_put(vec![0; OVERFLOW], key, 8).unwrap(),
        endpoint.start_put(vec![1; 8], key, 0).unwrap(),
    ];
    let mut flush = endpoint.start_flush(FlushMode::Remote).unwrap();
    endpoint.flush_cancel(PATIENCE).unwrap();
    assert_eq!(kind(flush.test().unwrap()), ErrorKind::Cancelled);
    assert!(transfers.iter_mut().all(|transfer| transfer.has_ended()));
    let [got, ..] = transfers.map(|transfer| {
        let failed = transfer.wait(PATIENCE).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Cancelled);
        failed.into_buffer().unwrap()
    });
    pair.target.peer().resume();
    assert_eq!(pair.target.word(&pair.area, 0), 0);
    pair.endpoint = pair.connect();
    pair.assert_works();
    assert!(*got == [9; 4096], "a late reply was delivered");
}

fn named(flush: rucx::Result<()>) -> Vec<rucx::EndpointId> {
    flush.unwrap_err().losses().iter().map(|loss| loss.endpoint().unwrap()).collect()
}

fn a_cancelling_worker_flush_names_only_what_it_cancelled(path: Path) {
    let stalled = Pair::connected(path, 8);
    let idle = stalled.another(path, 8);
    idle.assert_works();
    stalled.target.peer().stop();
    stalled.put(0, &[1]);
    assert_eq!(named(stalled.worker.flush_cancel(PATIENCE)), [stalled.endpoint.id()]);
    idle.assert_works();
}

fn a_worker_flush_names_a_dead_peer_once_and_flushes_the_others(path: Path) {
    let mut dying = Pair::connected(path, 8);
    let data = pattern(3, path.scale(1 << 22));
    let healthy = dying.another(path, data.len());
    dying.target.peer().stop();
    dying.endpoint.try_atomic(AtomicOp::Add(1u64), &dying.area.key, 0).unwrap();
    healthy.endpoint.start_put(data.clone(), &healthy.area.key, 0).unwrap();
    let flushes = [(); 2].map(|()| dying.worker.start_flush(FlushMode::Remote).unwrap());
    dying.target.kill();
    for mut flush in flushes {
        let result = flush.wait(PATIENCE);
        assert!(result.clone().unwrap_err().to_string().contains(&dying.endpoint.id().to_string()));
        assert_eq!(named(result), [dying.endpoint.id()]);
    }
    healthy.assert_holds(0, &data);
    dying.worker.flush(PATIENCE).expect("the loss has been reported");
}

#[test]
fn a_worker_flush_names_a_peer_that_died_with_stores_to_its_mapping_unflushed() {
    let mut dying = Pair::connected(Path::Mapped, 8);
    let healthy = dying.another(Path::Mapped, 8);
    dying.put(0, &[1]);
    healthy.put(0, &[2]);
    dying.target.kill();
    dying.worker.wait_until(PATIENCE, || dying.endpoint.error().is_some()).unwrap();
    assert_eq!(named(dying.worker.flush(PATIENCE)), [dying.endpoint.id()]);
    healthy.assert_holds(0, &[2]);
    dying.worker.flush(PATIENCE).expect("the loss has been reported");
}

fn a_worker_flush_names_an_endpoint_whose_handle_is_gone(path: Path) {
    let Pair { endpoint, area, worker, mut target, .. } = Pair::connected(path, 8);
    target.peer().stop();
    endpoint.put(&[1], &area.key, 0, PATIENCE).unwrap();
    let id = endpoint.id();
    drop(endpoint);
    // A flush whose result nobody sees has reported nothing.
    drop(worker.start_flush(FlushMode::Remote).unwrap());
    target.kill();
    assert_eq!(named(worker.flush(PATIENCE)), [id]);
}

fn a_worker_flush_outlives_an_endpoint_that_is_closed_under_it(path: Path) {
    let pair = Pair::connected(path, 24);
    let [flushed, forced, kept] = [(); 3].map(|()| pair.connect());
    pair.target.set_serving(false);
    for (word, endpoint) in [&flushed, &kept, &forced].into_iter().enumerate() {
        endpoint.try_atomic(AtomicOp::Add(1u64), &pair.area.key, 8 * word).unwrap();
    }
    let (mut flush, lost) = (pair.worker.start_flush(FlushMode::Remote).unwrap(), forced.id());
    let mut close = flushed.start_close(CloseMode::Flush).unwrap();
    forced.start_close(CloseMode::Force).unwrap().wait(PATIENCE).unwrap();
    assert_eq!(kind(flush.wait(MOMENT)), ErrorKind::TimedOut);
    pair.target.set_serving(true);
    assert_eq!(named(flush.wait(PATIENCE)), [lost]);
    assert_eq!([0, 8].map(|offset| pair.target.word(&pair.area, offset)), [1, 1]);
    close.wait(PATIENCE).unwrap();
}

fn a_stalled_peer_delays_no_other(path: Path) {
    let stalled = Pair::connected(path, OVERFLOW);
    let healthy = stalled.another(path, 1 << 22);
    stalled.target.peer().stop();
    let mut stuck = stalled.endpoint.start_put(vec![0; OVERFLOW], &stalled.area.key, 0).unwrap();
    healthy.put(0, &pattern(4, 1 << 22));
    healthy.flush();
    healthy.assert_holds(0, &pattern(4, 1 << 22));
    assert!(!stuck.has_ended());
}

fn a_worker_flush_is_not_delayed_by_a_later_put_to_a_stalled_peer(path: Path) {
    let stalled = Pair::connected(path, 8);
    let healthy = stalled.another(path, 8);
    stalled.target.peer().stop();
    healthy.put(0, &[1]);
    let mut flush = healthy.worker.start_flush(FlushMode::Remote).unwrap();
    stalled.put(0, &[1]);
    flush.wait(PATIENCE).unwrap();
}
