//! A peer that is killed fails its own endpoint, soon, and nothing else.

use std::{sync::mpsc, time::Instant};

use rucx::{AtomicOp, CloseMode, ErrorKind, FlushMode, Rights};

use crate::{
    MOMENT, OVERFLOW,
    support::{PATIENCE, Pair, Path, Target, kind, on_paths},
};

on_paths! {
    remote: [
        connecting_to_a_dead_peer_fails,
        a_peer_killed_while_connecting_fails_what_waits,
        a_loop_of_put_and_flush_notices_death,
        every_request_ends_wherever_the_peer_is_killed,
        the_first_error_is_the_one_that_every_call_gets,
        the_failure_hook_of_an_idle_endpoint_runs_once,
        the_failure_hook_hears_of_an_orderly_exit_but_not_of_a_close,
        a_target_outlives_an_origin_that_is_killed_in_mid_transfer,
    ],
    served: [a_peer_killed_with_everything_outstanding_fails_all_of_it],
}

#[track_caller]
fn assert_is_death(kind: ErrorKind) {
    assert!(matches!(kind, ErrorKind::PeerLost | ErrorKind::Unreachable), "{kind:?}");
}

fn connecting_to_a_dead_peer_fails(path: Path) {
    let mut pair = Pair::new(path, 8);
    pair.target.kill();
    let use_it = |endpoint: rucx::Endpoint| {
        endpoint.put(&[1], &pair.area.key, 0, path.death_limit())?;
        endpoint.flush(path.death_limit())
    };
    for result in
        [use_it(pair.endpoint.clone()), pair.worker.connect(&pair.address).and_then(use_it)]
    {
        let error = result.unwrap_err();
        // A mapped key is checked before anything is connected, and knows of the death by itself.
        if !(path.is_mapped() && error.to_string().contains("its owner is gone")) {
            assert_is_death(error.kind());
        }
    }
}

fn a_peer_killed_while_connecting_fails_what_waits(path: Path) {
    let mut pair = Pair::new(path, 8);
    pair.target.peer().stop();
    pair.endpoint.try_send(1, &[], &[]).unwrap();
    let mut flush = pair.endpoint.start_flush(FlushMode::Remote).unwrap();
    assert_eq!(kind(flush.wait(MOMENT)), ErrorKind::TimedOut);
    pair.target.kill();
    assert_is_death(kind(flush.wait(path.death_limit())));
}

fn a_loop_of_put_and_flush_notices_death(path: Path) {
    let flushes: [fn(&Pair, Instant) -> rucx::Result<()>; 2] = [
        |pair, deadline| pair.endpoint.flush(deadline),
        |pair, deadline| pair.worker.flush(deadline),
    ];
    for flush in flushes {
        let mut pair = Pair::connected(path, 8);
        pair.target.kill();
        let deadline = Instant::now() + path.death_limit();
        let step = || {
            pair.endpoint.put(&[1], &pair.area.key, 0, deadline)?;
            flush(&pair, deadline)
        };
        let mut result = step();
        while result.is_ok() && Instant::now() < deadline {
            result = step();
        }
        assert_eq!(kind(result), ErrorKind::PeerLost);
    }
}

fn every_request_ends_wherever_the_peer_is_killed(path: Path) {
    let len = path.scale(1 << 20);
    for steps in [0, 1, 2, 3, 5, 8, 13, 21, 34] {
        let mut pair = Pair::new(path, len);
        let (endpoint, key) = (&pair.endpoint, &pair.area.key);
        let transfers =
            [endpoint.start_put(vec![0; len], key, 0), endpoint.start_get(vec![0; len], key, 0)];
        let mut fetch = endpoint.start_fetch(AtomicOp::Add(0u64), key, 0).unwrap();
        let requests = [
            endpoint.start_flush(FlushMode::Remote),
            pair.worker.start_flush(FlushMode::Remote),
            endpoint.clone().start_close(CloseMode::Flush),
        ];
        // Each step is one poll on either side.
        pair.target.set_serving(false);
        for _ in 0..steps {
            pair.worker.progress();
            pair.target.run((), |host, ()| host.worker().progress());
        }
        pair.target.kill();

        let deadline = Instant::now() + path.death_limit();
        let mut results = vec![fetch.wait(deadline).map(drop)];
        results
            .extend(transfers.map(|it| it.unwrap().wait(deadline).map(drop).map_err(Into::into)));
        let operations_succeeded = results.iter().all(Result::is_ok);
        let flushes = requests.map(|request| request.unwrap().wait(deadline));
        assert!(operations_succeeded || flushes.iter().all(Result::is_err), "{flushes:?}");
        for error in results.into_iter().chain(flushes).filter_map(Result::err) {
            assert_is_death(error.kind());
        }
    }
}

fn the_first_error_is_the_one_that_every_call_gets(path: Path) {
    let mut pair = Pair::connected(path, 8);
    let healthy = pair.another(path, 8);
    pair.target.kill();
    let (endpoint, key) = (&pair.endpoint, &pair.area.key);
    pair.worker.wait_until(path.death_limit(), || endpoint.error().is_some()).unwrap();
    let error = endpoint.error().unwrap();
    assert_eq!((error.kind(), error.endpoint()), (ErrorKind::PeerLost, Some(endpoint.id())));
    endpoint.flush_cancel(PATIENCE).unwrap();
    assert_eq!(endpoint.put(&[1], key, 0, PATIENCE), Err(error.clone()));
    assert_eq!(endpoint.send(1, &[], &[], PATIENCE), Err(error.clone()));
    assert_eq!(endpoint.flush(PATIENCE), Err(error.clone()));
    assert_eq!(endpoint.clone().close(PATIENCE), Err(error));
    pair.worker.flush(PATIENCE).expect("nothing was lost");
    healthy.assert_works();
}

fn failures_of(endpoint: &rucx::Endpoint) -> mpsc::Receiver<ErrorKind> {
    let (sender, receiver) = mpsc::channel();
    endpoint.on_failure(move |error| sender.send(error.kind()).unwrap());
    receiver
}

/// What the hook was given; `None` if it was dropped instead.
fn outcome(path: Path, pair: &Pair, hook: &mpsc::Receiver<ErrorKind>) -> Option<ErrorKind> {
    let mut heard = Err(mpsc::TryRecvError::Empty);
    let is_over = || {
        heard = heard.or_else(|_| hook.try_recv());
        heard != Err(mpsc::TryRecvError::Empty)
    };
    pair.worker.wait_until(path.death_limit(), is_over).unwrap();
    heard.ok()
}

fn the_failure_hook_of_an_idle_endpoint_runs_once(path: Path) {
    let mut pair = Pair::new(path, 8);
    let (replaced, hook) = (failures_of(&pair.endpoint), failures_of(&pair.endpoint));
    pair.target.kill();
    assert_is_death(outcome(path, &pair, &hook).unwrap());
    assert_eq!((outcome(path, &pair, &hook), outcome(path, &pair, &replaced)), (None, None));
    assert_is_death(outcome(path, &pair, &failures_of(&pair.endpoint)).unwrap());
}

fn the_failure_hook_hears_of_an_orderly_exit_but_not_of_a_close(path: Path) {
    let pair = Pair::connected(path, 8);
    let closed = pair.connect();
    let hooks = [failures_of(&closed), failures_of(&pair.endpoint)];
    closed.close(PATIENCE).unwrap();
    pair.target.leave();
    assert_eq!(hooks.map(|hook| outcome(path, &pair, &hook)), [None, Some(ErrorKind::PeerClosed)]);
}

fn a_target_outlives_an_origin_that_is_killed_in_mid_transfer(path: Path) {
    let pair = Pair::connected(path, 8);
    let area = pair.target.area(&pair.context, path.scale(8 << 20), Rights::ALL);
    let mut origin = Target::spawn(path);
    origin.run((pair.address.clone(), area.packed.clone()), |host, (address, key)| {
        let endpoint = host.worker().connect(&address).unwrap();
        let key = host.context.unpack_key(&key).unwrap();
        endpoint.fetch(AtomicOp::Add(0u64), &key, 0, PATIENCE).unwrap();
        endpoint.start_get(vec![0; key.len()], &key, 0).unwrap();
        endpoint.start_put(vec![0; key.len()], &key, 0).unwrap();
        host.serving = false;
    });
    pair.assert_works();
    origin.kill();
    pair.target.unregister(&area);
    pair.assert_works();
}

fn a_peer_killed_with_everything_outstanding_fails_all_of_it(path: Path) {
    let mut pair = Pair::connected(path, OVERFLOW);
    let (endpoint, key) = (&pair.endpoint, &pair.area.key);
    pair.target.peer().stop();
    let transfers = [
        endpoint.start_get(vec![0; 8], key, 0),
        endpoint.start_put(vec![0; OVERFLOW], key, 0),
        endpoint.start_send(1, b"queued", vec![0; 8]),
    ];
    let requests = [
        endpoint.start_atomic(AtomicOp::Add(1u64), key, 0),
        endpoint.start_flush(FlushMode::Local),
        endpoint.start_flush(FlushMode::Remote),
        pair.worker.start_flush(FlushMode::Remote),
        endpoint.clone().start_close(CloseMode::Flush),
    ];
    pair.target.kill();
    let deadline = Instant::now() + path.death_limit();
    for transfer in transfers {
        let failed = transfer.unwrap().wait(deadline).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::PeerLost);
        failed.into_buffer().expect("the buffer is free");
    }
    for request in requests {
        assert_eq!(kind(request.unwrap().wait(deadline)), ErrorKind::PeerLost);
    }
}
