//! Worker flush: whom it waits for, and whom it names.

use ucp_core::{CloseMode, EndpointId, ErrorKind, FlushMode, Result};
use uct_sim::{Hold, Model};

use crate::support::*;

/// The endpoints that a worker flush names.
fn named(result: Result<()>) -> Vec<EndpointId> {
    let error = result.err();
    error.iter().flat_map(|error| error.losses()).map(|loss| loss.endpoint().unwrap()).collect()
}

/// More targets for a pair's origin, and connected paths to them.
fn more_paths(pair: &Pair, count: usize) -> (Vec<Rank>, Vec<Path>) {
    let targets: Vec<_> = (0..count).map(|_| Rank::new(&pair.network)).collect();
    let paths: Vec<_> = targets.iter().map(|target| pair.origin.path_to(target)).collect();
    paths.iter().for_each(|path| path.ep.on_failure(drop));
    pair.network.run_until_idle();
    (targets, paths)
}

#[test]
fn a_worker_flush_names_the_endpoint_whose_peer_dies_and_flushes_the_others() {
    for dying in 0..3 {
        on_slow_mixes(|pair| {
            let (targets, paths) = more_paths(&pair, 3);
            paths.iter().for_each(|path| path.fill(1));
            let mut flush = pair.origin.worker.start_flush(FlushMode::Remote).unwrap();
            targets[dying].crash();
            let error = flush.wait(PATIENCE).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PeerLost);
            assert!(error.to_string().contains(&paths[dying].ep.id().to_string()), "{error}");
            assert_eq!(named(Err(error)), [paths[dying].ep.id()]);
            assert!((0..3).all(|path| path == dying || paths[path].is_filled(1)));
            pair.origin.worker.flush(PATIENCE).unwrap();
        });
    }
}

#[test]
fn a_worker_flush_covers_every_other_endpoint_once_when_one_is_closed_and_the_first_is_idle() {
    for mode in [CloseMode::Flush, CloseMode::Force] {
        for closing in 0..3 {
            let pair = Pair::new([Model::rc()]);
            let (_targets, paths) = more_paths(&pair, 3);
            paths.iter().for_each(|path| path.fill(1));
            let mut flush = pair.origin.worker.start_flush(FlushMode::Remote).unwrap();
            paths[closing].ep.clone().start_close(mode).unwrap();

            let lost = (mode == CloseMode::Force).then(|| paths[closing].ep.id());
            assert_eq!(named(flush.wait(PATIENCE)), lost.as_slice());
            assert!(paths.iter().all(|path| Some(path.ep.id()) == lost || path.is_filled(1)));
            assert_eq!(pair.network.counters().flushes, 3);
        }
    }
}

#[test]
fn a_hundred_thousand_outstanding_worker_flushes_end_in_order_with_linear_work() {
    const FLUSHES: u64 = 100_000;
    let pair = Pair::new([Model::rc()]);
    let (worker, ends) = (&pair.origin.worker, Log::new());
    pair.port(0).hold(Hold::Completions);
    for number in 0..FLUSHES {
        if number % 100 == 0 {
            pair.path.ep.start_put(number.to_ne_bytes().to_vec(), &pair.path.key, 0).unwrap();
        }
        let write = ends.writer();
        let flush = worker.start_flush(FlushMode::Remote).unwrap();
        flush.on_complete(worker, move |result| write(result.map(|()| number)));
    }
    pair.network.run_until_idle();
    assert_eq!(ends.take(), []);
    pair.port(0).release();
    pair.network.run_until_idle();
    assert!(ends.take().into_iter().eq((0..FLUSHES).map(Ok)));
    assert_eq!(pair.network.counters().flushes, FLUSHES / 100);
}

#[test]
fn a_worker_flush_waits_for_what_an_earlier_one_took() {
    on_slow_mixes(|pair| {
        pair.path.fill(1);
        drop(pair.origin.worker.start_flush(FlushMode::Remote));
        pair.origin.worker.flush(PATIENCE).unwrap();
        assert!(pair.path.is_filled(1));
    });
}

#[test]
fn a_remote_worker_flush_covers_what_a_local_one_has_covered() {
    on_slow_mixes(|pair| {
        for round in 1..20 {
            let mut put = pair.path.ep.start_put(vec![round; 3000], &pair.path.key, 0).unwrap();
            pair.origin.worker.flush_local(PATIENCE).unwrap();
            assert!(put.has_ended());
            pair.origin.worker.flush(PATIENCE).unwrap();
            assert_eq!(pair.path.word(2992), u64::from_ne_bytes([round; 8]));
        }
    });
}

#[test]
fn a_worker_flush_is_not_held_up_by_an_endpoint_that_gets_work_later() {
    let pair = Pair::new([Model::ugni_smsg()]);
    let (targets, paths) = more_paths(&pair, 1);
    targets[0].stall();
    pair.path.put(0, 1);
    let mut flush = pair.origin.worker.start_flush(FlushMode::Remote).unwrap();
    paths[0].put(0, 1);
    flush.wait(PATIENCE).unwrap();
    assert!(pair.is_stuck(&mut pair.origin.worker.start_flush(FlushMode::Remote).unwrap()));
}

#[test]
fn a_worker_flush_touches_no_idle_endpoint() {
    let pair = Pair::new([Model::rc()]);
    let (_targets, paths) = more_paths(&pair, 20);
    paths.iter().for_each(|path| path.put(0, 1));
    pair.origin.worker.flush(PATIENCE).unwrap();
    pair.path.put(0, 1);
    pair.origin.worker.flush(PATIENCE).unwrap();
    assert_eq!(pair.network.counters().flushes, 21);
}

#[test]
fn an_idle_interface_spares_each_endpoint_its_flush_but_not_its_messages() {
    let pair = Pair::new([Model::ugni_smsg(), Model::ugni_rdma()]);
    let (targets, paths) = more_paths(&pair, 3);
    paths.iter().for_each(|path| path.put(0, 1));
    pair.network.run_until_idle();
    targets[1].stall();
    paths[1].ep.try_atomic(ucp_core::AtomicOp::Add(1_u64), &paths[1].key, 8).unwrap();
    let mut flush = pair.origin.worker.start_flush(FlushMode::Remote).unwrap();
    assert!(pair.is_stuck(&mut flush));
    targets[1].resume();
    flush.wait(PATIENCE).unwrap();
    assert_eq!((paths[1].word(8), pair.network.counters().flushes), (1, 0));
}

#[test]
fn a_loss_on_a_dropped_endpoint_is_named_until_a_worker_flush_has_reported_it() {
    on_slow_mixes(|pair| {
        let (targets, mut paths) = more_paths(&pair, 1);
        let (worker, id) = (&pair.origin.worker, paths[0].ep.id());
        targets[0].crash();
        paths.remove(0).put(0, 1);
        pair.network.run_until_idle();

        pair.port(0).hold(Hold::Everything);
        pair.path.put(0, 1);
        drop(worker.start_flush(FlushMode::Remote));
        let mut flushes = [(); 2].map(|()| worker.start_flush(FlushMode::Remote).unwrap());
        pair.port(0).release();
        assert!(flushes.iter_mut().all(|flush| named(flush.wait(PATIENCE)) == [id]));
        worker.flush(PATIENCE).unwrap();
    });
}

#[test]
fn each_worker_flush_names_only_the_losses_that_were_unreported_when_it_began() {
    let pair = Pair::new([Model::rc()]);
    let (targets, paths) = more_paths(&pair, 4);
    for round in [0..1, 1..3, 3..4] {
        for path in round.clone() {
            paths[path].put(0, 1);
            targets[path].crash();
        }
        let ids: Vec<_> = paths[round].iter().map(|path| path.ep.id()).collect();
        assert_eq!(named(pair.origin.worker.flush(PATIENCE)), ids);
    }
}

/// Loses a put on each of `count` new endpoints.
fn lose(pair: &Pair, count: usize) -> Vec<EndpointId> {
    let lose_one = |_| {
        let ep = pair.origin.worker.connect(pair.target.worker.address()).unwrap();
        ep.try_put(&[1], &pair.path.key, 0).unwrap();
        ep.flush_cancel(PATIENCE).unwrap();
        ep.id()
    };
    (0..count).map(lose_one).collect()
}

#[test]
fn a_worker_flush_spells_out_eight_losses_lists_the_latest_and_counts_them_all() {
    const LISTED: usize = 1 << 16;
    let pair = Pair::new([Model::stream()]);
    for count in [1, 8, 11, LISTED + 3, 9] {
        let ids = lose(&pair, count);
        let result = pair.origin.worker.flush(PATIENCE);
        let text = result.clone().unwrap_err().to_string();
        let more = text.strip_suffix(" more").and_then(|text| text.rsplit_once("; and "));
        assert_eq!(more.map_or(0, |(_, more)| more.parse().unwrap()), count.saturating_sub(8));
        assert!(named(result) == ids[count.saturating_sub(LISTED)..], "{count} losses");
    }
    pair.origin.worker.flush(PATIENCE).unwrap();
}

#[test]
fn a_peer_that_dies_or_leaves_after_its_flush_has_lost_nothing() {
    on_every_mix(|pair| {
        let (mut targets, paths) = more_paths(&pair, 2);
        paths.iter().for_each(|path| path.fill(1));
        pair.origin.worker.flush(PATIENCE).unwrap();
        targets[0].crash();
        targets.clear();
        pair.network.run_until_idle();
        assert!(paths.iter().all(|path| path.ep.error().is_some()));
        pair.origin.worker.flush(PATIENCE).unwrap();
    });
}

#[test]
fn unflushed_stores_to_a_peer_that_has_crashed_are_a_loss() {
    let pair = Pair::new([Model::mm()]);
    pair.origin.stall();
    pair.path.put(0, 1);
    pair.target.crash();
    pair.network.run_until_idle();
    assert_eq!(named(pair.origin.worker.flush(PATIENCE)), [pair.path.ep.id()]);
}

#[test]
fn a_cancelling_worker_flush_names_the_busy_endpoints_and_spares_the_rest() {
    on_slow_mixes(|pair| {
        let (_targets, paths) = more_paths(&pair, 1);
        paths[0].put(0, 1);
        paths[0].ep.flush(PATIENCE).unwrap();
        pair.path.fill(1);
        assert_eq!(named(pair.origin.worker.flush_cancel(PATIENCE)), [pair.path.ep.id()]);
        assert_eq!(pair.path.ep.error().unwrap().kind(), ErrorKind::Cancelled);
        assert_eq!(paths[0].ep.error(), None);
    });
}

#[test]
fn a_loss_outlasts_a_worker_flush_whose_result_nobody_took() {
    let pair = Pair::new([Model::rc()]);
    pair.path.put(0, 1);
    pair.target.crash();
    drop(pair.origin.worker.start_flush(FlushMode::Remote));
    pair.network.run_until_idle();
    pair.origin.worker.progress();
    assert_eq!(named(pair.origin.worker.flush(PATIENCE)), [pair.path.ep.id()]);
}

#[test]
fn only_a_remote_worker_flush_saves_direct_stores_from_counting_as_lost() {
    for (mode, losses) in [(FlushMode::Remote, 0), (FlushMode::Local, 1)] {
        let pair = Pair::new([Model::mm()]);
        let (_heap, key) = pair.heap();
        pair.path.ep.try_put(&[1], &key, 0).unwrap();
        pair.network.run_until_idle();
        pair.path.put(0, 1);
        pair.origin.worker.start_flush(mode).unwrap().wait(PATIENCE).unwrap();
        pair.target.crash();
        pair.network.run_until_idle();
        assert_eq!(named(pair.origin.worker.flush(PATIENCE)).len(), losses, "{mode:?}");
    }
}
