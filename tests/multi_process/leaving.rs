//! What has returned, leaves: with no further call, and whatever its sender does next.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rucx::{AtomicOp, CloseMode};

use crate::support::{PATIENCE, Pair, Path, on_paths};

on_paths! {
    remote: [
        puts_and_atomics_arrive_while_their_origin_computes,
        a_completed_message_outlives_its_worker,
        a_completed_message_outlives_a_close_that_does_not_wait,
    ],
    served: [puts_that_waited_for_room_arrive_while_their_origin_computes],
}

fn puts_and_atomics_arrive_while_their_origin_computes(path: Path) {
    let pair = Pair::connected(path, 256);
    (0..16).for_each(|word| pair.put(8 * word, &16_u64.to_ne_bytes()));
    pair.target.run((), |host, ()| {
        let have_come = || host.region(0).load::<[u64; 16]>(0) == Ok([16; 16]);
        host.worker().wait_until(PATIENCE, have_come).unwrap();
    });
    for _ in 0..16 {
        pair.endpoint.atomic(AtomicOp::Add(1_u64), &pair.area.key, 128, PATIENCE).unwrap();
    }
    pair.target.run((), |host, ()| {
        host.worker().wait_until(PATIENCE, || host.region(0).load(128) == Ok(16_u64)).unwrap();
    });
}

fn puts_that_waited_for_room_arrive_while_their_origin_computes(path: Path) {
    const LEN: usize = 4096;
    let pair = Pair::connected(path, LEN);
    pair.target.set_serving(false);
    let fits = |&count: &usize| {
        pair.endpoint.try_put(&count.to_ne_bytes().repeat(LEN / 8), &pair.area.key, 0).is_ok()
    };
    let last = (1..20_000).take_while(fits).last().unwrap();
    pair.target.run(last, |host, last| {
        host.worker().wait_until(PATIENCE, || host.region(0).load(0) == Ok(last)).unwrap();
    });
}

/// The origin puts, and sends to a target that is busy until `end` has run.
fn a_completed_message_outlives(path: Path, end: fn(rucx::Endpoint, rucx::Worker)) {
    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    let pair = Pair::connected(path, 8);
    pair.target.run((), |host, ()| {
        host.worker().on_message(1, |message| _ = HANDLED.fetch_add(message.data().len(), SeqCst));
    });
    pair.endpoint.send(1, &[], b"first", PATIENCE).unwrap();
    pair.flush();
    pair.target.set_serving(false);
    pair.put(0, &[1; 8]);
    pair.endpoint.send(1, &[], b"last", PATIENCE).unwrap();
    let Pair { endpoint, worker, target, .. } = pair;
    end(endpoint, worker);
    target.run((), |host, ()| {
        host.worker().wait_until(PATIENCE, || HANDLED.load(SeqCst) == 9).unwrap();
    });
}

fn a_completed_message_outlives_its_worker(path: Path) {
    a_completed_message_outlives(path, |endpoint, worker| drop((worker, endpoint)));
}

fn a_completed_message_outlives_a_close_that_does_not_wait(path: Path) {
    a_completed_message_outlives(path, |endpoint, _worker| {
        endpoint.start_close(CloseMode::Leave).unwrap().wait(PATIENCE).unwrap();
    });
}
