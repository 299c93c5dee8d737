//! Closing an endpoint, and a peer that leaves in order.

use rucx::{CloseMode, ErrorKind, Rights};

use crate::{
    MOMENT, OVERFLOW,
    support::{PATIENCE, Pair, Path, kind, on_paths, pattern},
};

on_paths! {
    every: [
        closing_flushes_and_ends_every_handle,
        an_unused_endpoint_closes_in_either_mode,
        dropping_the_last_handle_still_delivers,
    ],
    remote: [
        closing_ends_when_the_peer_has_left,
        both_sides_close_at_once,
        a_peer_that_leaves_fails_nothing_that_it_applied,
        a_put_to_a_peer_that_has_left_fails,
    ],
    unmapped: [a_forced_close_as_in_c_leaves_no_loss_for_a_message_that_was_complete],
    served: [
        a_forced_close_cancels_what_waits,
        a_close_that_misses_its_deadline_cancels_the_rest,
        a_peer_that_leaves_fails_what_it_never_applied,
    ],
}

fn closing_flushes_and_ends_every_handle(path: Path) {
    let pair = Pair::new(path, 1 << 20);
    pair.endpoint.start_put(pattern(1, 1 << 20), &pair.area.key, 0).unwrap();
    pair.endpoint.clone().close(PATIENCE).unwrap();
    pair.assert_holds(0, &pattern(1, 1 << 20));
    assert_eq!(kind(pair.endpoint.try_put(&[1], &pair.area.key, 0)), ErrorKind::Closed);
    pair.endpoint.clone().close(PATIENCE).expect("closing twice is harmless");
    pair.worker.flush(PATIENCE).unwrap();
}

fn an_unused_endpoint_closes_in_either_mode(path: Path) {
    let pair = Pair::new(path, 8);
    for mode in [CloseMode::Flush, CloseMode::Force] {
        assert_eq!(pair.connect().start_close(mode).unwrap().test(), Some(Ok(())));
    }
    pair.worker.flush(PATIENCE).unwrap();
}

fn dropping_the_last_handle_still_delivers(path: Path) {
    let pair = Pair::new(path, 1 << 20);
    pair.connect().start_put(pattern(2, 1 << 20), &pair.area.key, 0).unwrap();
    pair.worker.flush(PATIENCE).unwrap();
    pair.assert_holds(0, &pattern(2, 1 << 20));
}

fn closing_ends_when_the_peer_has_left(path: Path) {
    let pair = Pair::connected(path, 8);
    pair.target.leave();
    pair.endpoint.close(PATIENCE).unwrap();
}

fn both_sides_close_at_once(path: Path) {
    fn put_and_close(worker: &rucx::Worker, address: &[u8], key: &[u8]) {
        let key = worker.context().unpack_key(key).unwrap();
        for offset in 0..key.len() {
            let endpoint = worker.connect(address).unwrap();
            endpoint.try_put(&[1], &key, offset).unwrap();
            endpoint.close(PATIENCE).unwrap();
        }
    }
    let pair = Pair::new(path, 16);
    let ours = path.region(&pair.context, 16, Rights::ALL);
    let us = (pair.worker.address().to_vec(), ours.key().to_vec());
    let theirs =
        pair.target.begin(us, |host, (address, key)| put_and_close(host.worker(), &address, &key));
    put_and_close(&pair.worker, &pair.address, &pair.area.packed);
    theirs.end_serving(&pair.worker);
    pair.assert_holds(0, &[1; 16]);
    assert_eq!(ours.load::<[u8; 16]>(0), Ok([1; 16]));
}

fn a_peer_that_leaves_fails_nothing_that_it_applied(path: Path) {
    let pair = Pair::connected(path, 808);
    let leaving = pair.target.begin((), |host, ()| {
        host.worker().wait_until(PATIENCE, || host.region(0).load::<u64>(800) == Ok(1)).unwrap();
        host.worker = None;
    });
    (0..100).for_each(|word| pair.put(8 * word, &[1; 8]));
    pair.endpoint.fence();
    // On RC only the target's CPU can vouch for what it has seen, and atomics go through it.
    pair.endpoint.atomic(rucx::AtomicOp::Add(1u64), &pair.area.key, 800, PATIENCE).unwrap();
    leaving.end_serving(&pair.worker);
    pair.flush();
    pair.worker.flush(PATIENCE).unwrap();
}

fn a_put_to_a_peer_that_has_left_fails(path: Path) {
    let pair = Pair::connected(path, 8);
    pair.target.leave();
    pair.worker.wait_until(path.death_limit(), || pair.endpoint.error().is_some()).unwrap();
    assert_eq!(kind(pair.endpoint.try_put(&[1], &pair.area.key, 0)), ErrorKind::PeerClosed);
    pair.assert_holds(0, &[0]);
}

fn a_forced_close_cancels_what_waits(path: Path) {
    let pair = Pair::connected(path, OVERFLOW);
    pair.target.peer().stop();
    let put = pair.endpoint.start_put(vec![0; OVERFLOW], &pair.area.key, 0).unwrap();
    pair.endpoint.start_close(CloseMode::Force).unwrap().wait(PATIENCE).unwrap();
    assert_eq!(kind(put.wait(PATIENCE)), ErrorKind::Cancelled);
    assert_eq!(kind(pair.worker.flush(PATIENCE)), ErrorKind::Cancelled);
}

fn a_close_that_misses_its_deadline_cancels_the_rest(path: Path) {
    let pair = Pair::connected(path, 8);
    pair.target.peer().stop();
    let get = pair.endpoint.start_get(vec![0; 8], &pair.area.key, 0).unwrap();
    assert_eq!(kind(pair.endpoint.close(MOMENT)), ErrorKind::TimedOut);
    assert_eq!(kind(get.wait(PATIENCE)), ErrorKind::Cancelled);
}

fn a_peer_that_leaves_fails_what_it_never_applied(path: Path) {
    let pair = Pair::connected(path, 8);
    pair.target.set_serving(false);
    pair.put(0, &[1]);
    pair.endpoint.flush_local(PATIENCE).unwrap();
    pair.target.leave();
    pair.assert_holds(0, &[0]);
    assert_eq!(kind(pair.endpoint.flush(PATIENCE)), ErrorKind::PeerClosed);
    assert_eq!(kind(pair.worker.flush(PATIENCE)), ErrorKind::PeerClosed);
}

fn a_forced_close_as_in_c_leaves_no_loss_for_a_message_that_was_complete(path: Path) {
    let pair = Pair::new(path, 8);
    for endpoint in (0..5).map(|_| pair.connect()) {
        endpoint.send_tagged(0, b"complete", PATIENCE).unwrap();
        endpoint.raw().walk_away().unwrap();
        pair.worker.flush(PATIENCE).unwrap();
    }
}
