//! An endpoint says which lanes it picked, why, and what they carried.

use rucx::{ErrorKind, LaneStatus};

use crate::support::{Pair, Path, Target, on_paths};

on_paths! {
    every: [an_endpoint_connects_on_first_use_and_counts_what_it_carries],
}

fn an_endpoint_connects_on_first_use_and_counts_what_it_carries(path: Path) {
    let pair = Pair::new(path, 100_000);
    let first = || pair.endpoint.lanes().unwrap().remove(0);
    assert_eq!((&*first().transport, first().status), (path.transport(), LaneStatus::Picked));
    for len in [8, 1000, 100_000] {
        pair.put(0, &vec![1; len]);
    }
    pair.endpoint.get(&mut [0; 500], &pair.area.key, 0, crate::support::PATIENCE).unwrap();
    pair.flush();
    assert_eq!(first().status, LaneStatus::Connected);
    let bytes: u64 = pair.endpoint.lanes().unwrap().iter().map(|lane| lane.counters.bytes).sum();
    assert_eq!(bytes, if path.is_mapped() { 0 } else { 101_508 });

    let before = first().counters;
    pair.flush();
    assert_eq!(first().counters, before, "an idle flush sends nothing");
}

fn statuses(pair: &Pair) -> Vec<(String, LaneStatus)> {
    let lanes = pair.endpoint.lanes().unwrap();
    assert!(lanes.iter().all(|lane| !lane.reason.is_empty()));
    lanes.into_iter().map(|lane| (lane.transport, lane.status)).collect()
}

#[test]
fn one_worker_reaches_each_peer_by_the_cheapest_transport_that_they_share() {
    use LaneStatus::{Connected, Refused, Standby};
    let role = Target::role();
    let worker = Path::Heap.context_with("self,shm,tcp").worker().unwrap();
    let cases = [
        (
            Target::local(Path::Heap, &worker),
            [("self", Connected), ("shm", Standby), ("tcp", Standby)],
        ),
        (
            Target::spawn_as(&role, Path::Heap, "self,shm,tcp"),
            [("shm", Connected), ("tcp", Standby), ("self", Refused)],
        ),
        (Target::spawn(Path::Tcp), [("tcp", Connected), ("shm", Refused), ("self", Refused)]),
    ];
    for (target, expected) in cases {
        let pair = Pair::join(&worker, target, 8);
        pair.assert_works();
        assert_eq!(statuses(&pair), expected.map(|(name, status)| (name.into(), status)));
    }
}

#[test]
fn a_peer_with_no_transport_in_common_is_refused_with_each_reason() {
    let target = Target::spawn(Path::Tcp);
    let worker = Path::Heap.context_with("self,shm").worker().unwrap();
    let error = worker.connect(&target.address()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(["self", "shm"].iter().all(|name| error.to_string().contains(name)), "{error}");
}

#[test]
fn a_flush_over_shared_memory_sends_nothing() {
    let pair = Pair::new(Path::Heap, 8);
    (0..10).for_each(|_| pair.assert_works());
    let counters = pair.endpoint.lanes().unwrap()[0].counters;
    assert_eq!((counters.messages, counters.ack_requests), (10, 0));
}
