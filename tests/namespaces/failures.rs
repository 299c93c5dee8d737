//! Cut links, dead peers and slow ones.

use std::{
    thread,
    time::{Duration, Instant},
};

use rucx::{Endpoint, Error, ErrorKind, Worker};

use crate::{LEN, Origin, TIMEOUT, noise, support::PATIENCE, target, two_hosts};

/// What a loaded machine may add to a stated time.
const SLACK: Duration = Duration::from_secs(3);

/// Long enough for the kernel's probes of a closed window to come less often than the timeout asks.
const STALL: Duration = Duration::from_secs(13);

/// Sleeps on the worker until an endpoint has failed, which must be before `deadline`.
#[track_caller]
fn failure(worker: &Worker, endpoint: &Endpoint, deadline: Instant) -> Error {
    loop {
        if let Some(error) = endpoint.error() {
            return error;
        }
        worker.wait(deadline).expect("the endpoint fails in time");
    }
}

#[test]
#[ignore = "needs root"]
fn a_partition_fails_idle_busy_and_new_connections_in_time_and_no_others() {
    let target = target();
    let mut origin = Origin::new();
    let (far, other) = (origin.lan.host(), origin.lan.host());
    let mut remote = origin.meet(&far.cast(&target).env("RUCX_TIMEOUT", "4s"));
    let bystander = origin.meet(&other.cast(&target));
    let [idle, waiting, streaming, fresh] =
        [(); 4].map(|()| origin.worker.connect(&remote.address).unwrap());
    for endpoint in [&idle, &waiting, &streaming] {
        endpoint.put(b"hello", &remote.key, 0, PATIENCE).unwrap();
    }
    origin.worker.flush(PATIENCE).unwrap();
    bystander.exercise();

    origin.lan.cut(&far);
    let deadline = Instant::now() + TIMEOUT + SLACK;
    waiting.put(b"lost", &remote.key, 0, PATIENCE).unwrap();
    let transfer = streaming.start_put(vec![1; LEN], &remote.key, 0).unwrap();
    fresh.start_put(vec![1], &remote.key, 0).unwrap();
    bystander.exercise();

    let error = origin.worker.flush(deadline).unwrap_err();
    let mut lost: Vec<_> =
        error.losses().iter().map(|it| (it.endpoint().unwrap(), it.kind())).collect();
    lost.sort_by_key(|(id, _)| *id);
    let expected = [
        (waiting.id(), ErrorKind::PeerLost),
        (streaming.id(), ErrorKind::PeerLost),
        (fresh.id(), ErrorKind::Unreachable),
    ];
    assert_eq!(lost, expected, "{error}");
    assert_eq!(transfer.wait(deadline).unwrap_err().error().kind(), ErrorKind::PeerLost);
    let error = failure(&origin.worker, &idle, deadline);
    assert!(error.to_string().contains("link to it is cut"), "{error}");
    while !far.connections().is_empty() {
        assert!(Instant::now() < deadline, "the target keeps {:?}", far.connections());
        thread::sleep(Duration::from_millis(50));
    }
    bystander.exercise();

    origin.lan.mend(&far);
    origin.host.run("ip neighbour flush dev eth0");
    remote.endpoint = origin.worker.connect(&remote.address).unwrap();
    remote.exercise();
}

#[test]
#[ignore = "needs root"]
fn a_killed_peer_fails_its_endpoints_and_no_others() {
    let target = target();
    let mut origin = Origin::new();
    let far = origin.lan.host();
    let [mut victim, bystander] = [(); 2].map(|()| origin.meet(&far.cast(&target)));
    victim.exercise();
    let idle = origin.worker.connect(&victim.address).unwrap();
    idle.get(&mut [0], &victim.key, 0, PATIENCE).unwrap();

    victim.process.stop();
    let get = victim.endpoint.start_get(vec![0; 1000], &victim.key, 0).unwrap();
    let put = victim.endpoint.start_put(vec![1; LEN], &victim.key, 0).unwrap();
    victim.process.kill();
    // Sooner than any timeout could tell.
    let deadline = Instant::now() + TIMEOUT / 2;
    for transfer in [get, put] {
        assert_eq!(transfer.wait(deadline).unwrap_err().error().kind(), ErrorKind::PeerLost);
    }
    assert_eq!(failure(&origin.worker, &idle, deadline).kind(), ErrorKind::PeerLost);
    let late = origin.worker.connect(&victim.address).unwrap();
    assert_eq!(
        late.get(&mut [0], &victim.key, 0, PATIENCE).unwrap_err().kind(),
        ErrorKind::Unreachable
    );
    bystander.exercise();
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_leaves_in_order_is_closed_and_not_lost() {
    let (origin, _far, mut remote) = two_hosts(&[]);
    remote.process.finish();
    let error = failure(&origin.worker, &remote.endpoint, Instant::now() + PATIENCE);
    assert_eq!(error.kind(), ErrorKind::PeerClosed);
    origin.worker.flush(PATIENCE).unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_stalled_peer_is_waited_for_past_the_timeout_and_holds_up_no_other() {
    let target = target();
    let mut origin = Origin::new();
    let far = origin.lan.host();
    // Left to itself, its host would probe far too seldom for the origin.
    let target = far.cast(&target).env("RUCX_TIMEOUT", "3600s");
    let [stalled, bystander] = [(); 2].map(|()| origin.meet(&target));
    stalled.exercise();

    stalled.process.stop();
    let data = noise(LEN - 8);
    let put = stalled.endpoint.start_put(data.clone(), &stalled.key, 8).unwrap();
    let fresh = origin.worker.connect(&stalled.address).unwrap();
    fresh.start_put(vec![7; 8], &stalled.key, 0).unwrap();
    bystander.exercise();
    assert_eq!(origin.worker.flush(STALL).unwrap_err().kind(), ErrorKind::TimedOut);
    bystander.exercise();

    stalled.process.resume();
    origin.worker.flush(PATIENCE).unwrap();
    put.wait(PATIENCE).unwrap();
    let mut back = vec![0; LEN];
    stalled.endpoint.get(&mut back, &stalled.key, 0, PATIENCE).unwrap();
    assert!(back[..8] == [7; 8] && back[8..] == data);
}

#[test]
#[ignore = "needs root"]
fn a_partition_from_a_peer_that_has_long_been_stalled_is_noticed_in_time() {
    let (origin, far, stalled) = two_hosts(&[]);
    stalled.process.stop();
    stalled.endpoint.start_put(vec![1; LEN], &stalled.key, 0).unwrap();
    assert_eq!(stalled.endpoint.flush(STALL).unwrap_err().kind(), ErrorKind::TimedOut);

    origin.lan.cut(&far);
    assert_eq!(stalled.endpoint.flush(TIMEOUT + SLACK).unwrap_err().kind(), ErrorKind::PeerLost);
}

#[test]
#[ignore = "needs root"]
fn two_ends_that_both_stop_with_full_sockets_go_on_afterwards() {
    let (_origin, _far, remote) = two_hosts(&[("RUCX_TIMEOUT", "4s")]);

    // The origin doesn't poll, so the reply fills one direction; then the put fills the other.
    let get = remote.endpoint.start_get(vec![0; LEN], &remote.key, 0).unwrap();
    thread::sleep(Duration::from_millis(500));
    remote.process.stop();
    let put = remote.endpoint.start_put(vec![1; LEN], &remote.key, 0).unwrap();
    thread::sleep(STALL);

    assert_eq!(remote.endpoint.flush(TIMEOUT).unwrap_err().kind(), ErrorKind::TimedOut);
    remote.process.resume();
    remote.endpoint.flush(PATIENCE).unwrap();
    get.wait(PATIENCE).unwrap();
    put.wait(PATIENCE).unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_target_with_replies_to_send_waits_for_an_origin_that_computes() {
    let (_origin, _far, remote) = two_hosts(&[("RUCX_TIMEOUT", "4s")]);
    let get = remote.endpoint.start_get(vec![0; LEN], &remote.key, 0).unwrap();
    thread::sleep(STALL);
    get.wait(PATIENCE).unwrap();
    remote.exercise();
}
