//! What a worker's work and memory grow with, and what they don't. Nothing here reads a clock.
#![cfg(target_arch = "x86_64")]

mod instructions;
#[path = "../stand_in/mod.rs"]
mod stand_in;

use std::{sync::Arc, time::Duration};

use ucp_core::{AtomicOp, CloseMode, Context, Endpoint, Order, Rights, Worker};

const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn a_thousand_stalled_endpoints_cost_a_healthy_one_no_work() {
    let domains = uct_shm::domains(&uct_shm::Config::default()).unwrap();
    let context = Context::builder().domains(domains).build().unwrap();
    let [origin, healthy, stalled] = [(); 3].map(|()| context.worker().unwrap());
    let region = context.register(vec![0; 8192], Rights::ALL).unwrap();
    let (key, ep) =
        (context.unpack_key(region.key()).unwrap(), origin.connect(healthy.address()).unwrap());
    let until = |done: &mut dyn FnMut() -> bool| {
        origin.wait_until(PATIENCE, || (healthy.progress(), done()).1).unwrap();
    };
    // The least of a few, since a transport has chores now and then.
    let cost_of_a_get = || {
        let get = || {
            let mut get = ep.start_get(vec![0; 8], &key, 0).unwrap();
            let posting = instructions::count(|| drop(ep.start_get(vec![0; 8], &key, 0)));
            while healthy.progress() > 0 {}
            let ending = instructions::count(|| _ = origin.progress());
            let has_ended = get.has_ended();
            until(&mut || get.has_ended());
            has_ended.then_some(posting + ending)
        };
        std::iter::repeat_with(get).take(100).flatten().take(5).min().unwrap()
    };
    let alone = cost_of_a_get();

    let endpoints: Vec<_> = (0..1000).map(|_| origin.connect(stalled.address()).unwrap()).collect();
    let mut fetches: Vec<_> =
        endpoints.iter().map(|ep| ep.start_fetch(AtomicOp::Add(0_u64), &key, 0).unwrap()).collect();
    until(&mut || (stalled.progress(), fetches.iter_mut().all(|it| it.test().is_some())).1);
    for ep in &endpoints {
        while ep.start_put(vec![0; 8192], &key, 0).unwrap().has_ended() {}
    }
    let waiting =
        origin.snapshot().unwrap().endpoints.into_iter().filter(|it| it.status.queued > 0);
    assert_eq!(waiting.count(), 1000);
    // A transport may watch a ring that has just stalled for some polls.
    (0..10_000).for_each(|_| _ = (origin.signal(), origin.progress()));

    let crowded = cost_of_a_get();
    assert!(crowded < alone + 1000, "{alone} instructions alone, and {crowded} in the crowd");
}

/// Makes endpoints that are each in every list of their worker's, and closes them oldest first. Returns
/// the instructions of one close at the start, and of one half way.
fn costs_of_a_close(count: usize, make: fn(&Worker) -> Endpoint) -> [u64; 2] {
    let context =
        Context::builder().domain(Arc::new(stand_in::StandIn::default())).build().unwrap();
    let worker = context.worker().unwrap();
    let mut endpoints: Vec<_> = (0..count).map(|_| make(&worker)).collect();
    for ep in &endpoints {
        ep.on_failure(drop);
        ep.start_send(0, &[], Vec::new()).unwrap();
    }
    worker.progress();
    endpoints.reverse();
    let mut close = || {
        endpoints.pop().unwrap().start_close(CloseMode::Force).unwrap().wait(PATIENCE).unwrap();
        worker.progress();
    };
    let costs = [(); 2].map(|()| {
        // The least of a few, since tables are rebuilt now and then.
        let cost = (0..3).map(|_| instructions::count(&mut close)).min().unwrap();
        (3..count / 2).for_each(|_| close());
        cost
    });
    assert_eq!(worker.snapshot().unwrap().endpoints, []);
    costs
}

fn closing_is_linear(count: usize, make: fn(&Worker) -> Endpoint) {
    let (few, many) = (costs_of_a_close(10, make), costs_of_a_close(count, make));
    let is_level = few.iter().zip(many).all(|(few, many)| many < few + few / 4);
    assert!(is_level, "a close takes {few:?} instructions among 10, and {many:?} among {count}");
}

#[test]
fn closing_one_of_a_hundred_thousand_endpoints_costs_what_one_of_ten_does() {
    closing_is_linear(100_000, |worker| worker.connect(worker.address()).unwrap());
}

#[test]
fn so_does_closing_one_of_many_that_wait_for_their_client() {
    closing_is_linear(5000, |worker| {
        worker.raw().expect(worker.address(), Order::Relaxed).unwrap().0
    });
}

/// Checks that the work that `prepare` returns costs about the same in a crowd of `many` as in one of 200.
#[track_caller]
fn is_level<F: FnMut()>(many: usize, prepare: impl Fn(Worker, usize) -> F) {
    let [few, crowded] = [200, many].map(|count| {
        let domains = uct_shm::domains(&uct_shm::Config::default()).unwrap();
        let mut work =
            prepare(Context::builder().domains(domains).build().unwrap().worker().unwrap(), count);
        (0..3).for_each(|_| work());
        (0..3).map(|_| instructions::count(&mut work)).min().unwrap()
    });
    assert!(crowded < 2 * few, "{few} instructions among 200, and {crowded} among {many}");
}

#[test]
fn a_cancel_in_the_middle_of_many_receives_costs_the_same() {
    is_level(20_000, |worker, count| {
        let mut receives: Vec<_> =
            (0..count as u64).map(|tag| worker.start_receive(tag, vec![])).collect();
        move || assert!(receives.swap_remove(receives.len() / 2).cancel() && worker.progress() == 0)
    });
}

#[test]
fn a_match_out_of_order_costs_the_same_beside_many_other_requests() {
    is_level(70_000, |worker, count| {
        let ep = worker.connect(worker.address()).unwrap();
        let reads: Vec<_> = (0..count).map(|_| ep.start_read_stream(vec![0])).collect();
        move || {
            let receives = [1, 2].map(|tag| worker.start_receive(tag, vec![]));
            [2, 1].into_iter().for_each(|tag| ep.send_tagged(tag, &[], PATIENCE).unwrap());
            receives.into_iter().for_each(|mut it| drop(it.wait(PATIENCE).unwrap()));
            assert_eq!(reads.len(), count);
        }
    });
}

#[test]
fn a_receives_wait_that_runs_out_costs_the_same_among_many_endpoints() {
    is_level(5000, |worker, count| {
        let endpoints: Vec<_> =
            (0..count).map(|_| worker.connect(worker.address()).unwrap()).collect();
        let mut receive = worker.start_receive(1, vec![]);
        move || assert!(receive.wait(Duration::ZERO).is_err() && endpoints.len() == count)
    });
}
