//! Endpoint flush: its lanes, its queue, and what it promises.

use std::{rc::Rc, time::Duration};

use ucp_core::{AtomicOp, ErrorKind, FlushMode, Rights, TryError};
use uct_sim::{Fault, Hold, Model, Network};

use crate::support::*;

#[test]
fn a_queued_flush_whose_retry_gives_a_hard_error_ends_once_with_it() {
    let pair = Pair::new([Model::rc()]);
    pair.path.put(0, 1);
    pair.port(0).choke();
    let ends = Log::of(pair.path.start_flush(), &pair.origin.worker);
    pair.network.run_until_idle();
    assert_eq!((ends.take(), pair.port(0).counters().pending_adds), (vec![], 1));

    pair.port(0).inject(Fault::PostError, 1);
    pair.port(0).unchoke();
    pair.network.run_until_idle();
    assert_eq!(ends.take(), [Err(ErrorKind::Io)]);
}

#[test]
fn a_flush_ends_when_a_queued_lane_dies_and_the_next_is_out_of_resources() {
    for dying in 0..2 {
        let pair = Pair::new(two_rails());
        pair.path.fill(1);
        (0..2).for_each(|lane| pair.port(lane).choke());
        let mut flush = pair.path.start_flush();
        assert!(pair.is_stuck(&mut flush));
        pair.port(dying).break_connections();
        assert_eq!(kind(flush.wait(PATIENCE)), ErrorKind::PeerLost);
        assert_eq!(pair.network.counters().open_connections, 0);
    }
}

#[test]
fn a_flush_is_retried_as_often_as_pending_add_says_so() {
    for lane in [Model::rc(), Model::ugni_smsg()] {
        for times in [1, 3, 4, 5, 50] {
            let pair = Pair::new([lane.clone()]);
            (0..2).for_each(|word| pair.path.put(8 * word, 1));
            pair.port(0).choke();
            pair.port(0).inject(Fault::RetryNow, times);
            let mut flush = pair.path.start_flush();
            while pair.port(0).injected(Fault::RetryNow) > 0 {
                let before = pair.port(0).counters().pending_adds;
                pair.origin.worker.progress();
                assert!(pair.port(0).counters().pending_adds > before);
            }
            assert_eq!(flush.test(), None);
            pair.port(0).unchoke();
            flush.wait(PATIENCE).unwrap();
            assert_eq!([pair.path.word(0), pair.path.word(8)], [1, 1]);
        }
    }
}

#[test]
fn a_flush_ends_on_a_transport_with_no_pending_queue() {
    for lane in [Model::rc(), Model::ugni_smsg()] {
        let pair = Pair::new([lane.queue_depth(1).pending_queue(false)]);
        pair.path.ep.put(&[1; FLAG], &pair.path.key, 0, PATIENCE).unwrap();
        pair.path.ep.flush(PATIENCE).unwrap();
        assert!(pair.path.is_filled(1));
    }
}

#[test]
fn a_lane_whose_pending_add_fails_settles_once() {
    let pair = Pair::new(two_rails());
    pair.path.fill(1);
    pair.port(1).choke();
    pair.port(1).inject(Fault::RetryNow, 2);
    pair.port(1).inject(Fault::PendingAddError, 1);
    let ends = Log::of(pair.path.start_flush(), &pair.origin.worker);
    pair.network.run_until_idle();
    assert_eq!(ends.take(), [Err(ErrorKind::Io)]);
    assert_eq!(pair.port(1).counters().pending_adds, 3);
}

#[test]
fn lanes_that_go_and_come_twice_mid_flush_settle_once_each() {
    for (moving, started) in [(0, true), (0, false), (1, true), (1, false)] {
        let pair = Pair::new(two_rails());
        let (mover, other) = (pair.port(moving), pair.port(1 - moving));
        other.hold(Hold::Everything);
        pair.path.fill(1);
        if !started {
            mover.choke();
        }
        let ends = Log::of(pair.path.start_flush(), &pair.origin.worker);
        for _ in 0..2 {
            mover.withdraw();
            pair.network.run_until_idle();
            mover.restore();
            pair.network.run_until_idle();
        }
        assert_eq!((ends.take(), mover.counters().withdrawals), (vec![], 2));

        other.release();
        pair.network.run_until_idle();
        assert_eq!(ends.take(), [Ok(())]);
        assert!(pair.path.is_filled(1));
        assert_eq!(mover.counters().flushes, u64::from(started));
    }
}

#[test]
fn a_flush_that_starts_while_its_lane_is_withdrawn_has_the_acknowledgement_watched() {
    for seed in 0..32 {
        let pair = Pair::unconnected(seed, [Model::shm().maps_memory(false)]).connected();
        pair.target.stall();
        pair.path.put(FLAG, 1);
        pair.port(0).withdraw();
        pair.network.run_until_idle();
        let ends = Log::of(pair.path.start_flush(), &pair.origin.worker);
        pair.port(0).restore();
        pair.network.run_until_idle();

        pair.target.resume();
        pair.network.run_until_idle();
        assert_eq!(ends.take(), [Ok(())], "seed {seed}");
    }
}

#[test]
fn a_lane_that_is_added_mid_flush_is_not_waited_for() {
    let pair = Pair::unconnected(0, two_rails());
    pair.port(1).hold(Hold::Everything);
    let pair = pair.connected();
    pair.port(0).hold(Hold::Completions);
    pair.path.put(FLAG, 1);
    let mut first = pair.path.start_flush();

    pair.port(1).release();
    assert!(pair.is_stuck(&mut first));
    pair.port(1).hold(Hold::Everything);
    pair.path.fill(1);
    let mut second = pair.path.start_flush();
    pair.port(0).release();
    first.wait(PATIENCE).unwrap();
    assert!(pair.is_stuck(&mut second));
    pair.port(1).release();
    second.wait(PATIENCE).unwrap();
    assert!(pair.path.is_filled(1));
}

#[test]
fn the_error_stands_when_one_lane_fails_at_once_and_the_other_succeeds_later() {
    for failing in 0..2 {
        let pair = Pair::new(two_rails());
        pair.path.fill(1);
        pair.port(failing).inject(Fault::PostError, 1);
        let ends = Log::of(pair.path.start_flush(), &pair.origin.worker);
        pair.network.run_until_idle();
        assert_eq!(ends.take(), [Err(ErrorKind::Io)]);
        assert_eq!(kind(pair.path.ep.flush(PATIENCE)), ErrorKind::Io);
    }
}

#[test]
fn counters_stay_right_when_loopback_acknowledges_before_the_send_returns() {
    for carried in [true, false] {
        let lane = Model::loopback().carries_acknowledgements(carried);
        let rank = Rank::new(&Rc::new(Network::new(0, [lane])));
        rank.stall();
        let path = rank.path_to(&rank);
        for round in 1..=100 {
            path.put(0, round);
            assert_eq!(path.word(0), round);
            let mut fetch = path.ep.start_fetch(AtomicOp::Add(1), &path.key, 8).unwrap();
            assert_eq!(fetch.test(), Some(Ok(round - 1)));
            path.put(16, round);
            assert_eq!(path.start_flush().test(), Some(Ok(())));
        }
        let counters = path.ep.lanes().unwrap()[0].counters;
        assert_eq!(counters.messages - counters.ack_requests, 300);
        assert_eq!(counters.messages, rank.node.port(0).counters().messages);
    }
}

#[test]
fn operations_posted_before_the_connection_is_ready_run_in_order_and_are_flushed() {
    for lane in [Model::rc(), Model::ugni_smsg(), Model::stream()] {
        let Pair { path, network, origin: _origin, target: _target } =
            &Pair::unconnected(0, [lane]);
        path.put(0, 10);
        path.ep.fence();
        let mut fetch = path.ep.start_fetch(AtomicOp::Add(5_u64), &path.key, 0).unwrap();
        path.ep.fence();
        let mut get = path.ep.start_get(vec![0; 8], &path.key, 0).unwrap();
        let mut flush = path.start_flush();
        assert_eq!((network.counters().messages, network.counters().rma), (0, 0));

        flush.wait(PATIENCE).unwrap();
        assert_eq!((path.word(0), fetch.test(), get.has_ended()), (15, Some(Ok(10)), true));
        assert_eq!(*get.wait(PATIENCE).unwrap(), 15_u64.to_ne_bytes());
    }
}

#[test]
fn a_flush_of_an_endpoint_that_has_failed_gives_its_first_error() {
    on_every_mix(|pair| {
        let pair = pair.connected();
        pair.port(0).break_connections();
        pair.network.run_until_idle();
        let (ep, first) = (&pair.path.ep, pair.path.ep.error().unwrap());
        assert_eq!((first.kind(), first.endpoint()), (ErrorKind::PeerLost, Some(ep.id())));
        pair.target.crash();
        ep.flush_cancel(PATIENCE).unwrap();
        assert_eq!(ep.flush(PATIENCE), Err(first.clone()));
        assert_eq!(ep.flush_local(PATIENCE), Err(first.clone()));
        assert_eq!(ep.try_put(&[1], &pair.path.key, 0), Err(TryError::Failed(first)));
    });
}

#[test]
fn a_flush_ends_though_new_operations_never_stop_coming() {
    for whole_worker in [false, true] {
        on_slow_mixes(|pair| {
            let (path, worker) = (&pair.path, &pair.origin.worker);
            path.fill(1);
            let mut flush = match whole_worker {
                true => worker.start_flush(FlushMode::Remote).unwrap(),
                false => path.start_flush(),
            };
            let ended = (0..20_000).any(|_| {
                path.ep.start_put(vec![2; 8], &path.key, FLAG).unwrap();
                pair.network.run_for(Duration::from_nanos(250));
                flush.test().is_some()
            });
            assert!(ended && flush.test() == Some(Ok(())) && path.is_filled(1));
        });
    }
}

#[test]
fn a_flush_is_not_held_up_by_a_later_operation_that_never_ends() {
    on_slow_mixes(|pair| {
        let pair = pair.connected();
        pair.path.put(0, 1);
        let mut flush = pair.path.start_flush();
        pair.port(0).choke();
        let mut later = pair.path.ep.start_get(vec![0; 8], &pair.path.key, 0).unwrap();
        flush.wait(PATIENCE).unwrap();
        assert!(pair.path.word(0) == 1 && !later.has_ended());
    });
}

#[test]
fn of_two_ranks_that_put_flush_and_read_at_least_one_sees_the_other() {
    for (name, lanes) in slow_mixes() {
        for seed in 0..10 {
            let jittery = lanes.iter().map(|lane| lane.clone().jitter(Duration::from_micros(3)));
            let pair = Pair::unconnected(seed, jittery);
            let paths = [&pair.path, &pair.target.path_to(&pair.origin)];
            paths.iter().for_each(|path| path.put(0, 1));
            let mut flushes = paths.map(Path::start_flush);
            let mut seen = [None; 2];
            assert!(pair.network.run_until(|| {
                for side in 0..2 {
                    let read =
                        flushes[side].test().map(|result| result.map(|()| paths[1 - side].word(0)));
                    seen[side] = seen[side].or(read.transpose().unwrap());
                }
                !seen.contains(&None)
            }));
            assert!(seen.contains(&Some(1)), "{name}, seed {seed}");
        }
    }
}

#[test]
fn the_target_has_the_data_when_the_origin_exits_right_after_its_flush() {
    for crashes in [false, true] {
        on_every_mix(|Pair { path, origin, target: _target, network }| {
            path.fill(7);
            path.ep.flush(PATIENCE).unwrap();
            if crashes {
                origin.crash();
            }
            drop(origin);
            assert!(path.is_filled(7));
            network.run_until_idle();
            assert!(path.is_filled(7));
        });
    }
}

#[test]
fn a_third_rank_sees_what_was_flushed() {
    on_every_mix(|pair| {
        let third = Rank::new(&pair.network);
        let ep = third.worker.connect(pair.target.worker.address()).unwrap();
        let key = third.key_to(&pair.path.region);
        for round in 1..4 {
            pair.path.fill(round);
            pair.path.ep.flush(PATIENCE).unwrap();
            let mut last = [0; 8];
            ep.get(&mut last, &key, FLAG - 8, PATIENCE).unwrap();
            assert_eq!(last, [round; 8]);
        }
    });
}

#[test]
fn two_workers_on_one_thread_connect_and_flush_toward_each_other() {
    on_every_mix(|pair| {
        let ranks = [&pair.origin, &pair.target];
        ranks.iter().for_each(|rank| rank.stall());
        let paths = [&pair.path, &pair.target.path_to(&pair.origin)];
        paths.iter().for_each(|path| path.fill(1));
        let mut flushes = paths.map(Path::start_flush);
        assert!(pair.network.run_until(|| {
            while ranks.iter().map(|rank| rank.worker.progress()).sum::<usize>() > 0 {}
            flushes.iter_mut().all(|flush| flush.test() == Some(Ok(())))
        }));
        assert!(paths.iter().all(|path| path.is_filled(1)));
    });
}

#[test]
fn a_flush_covers_gets_and_atomics() {
    for mode in [FlushMode::Remote, FlushMode::Local] {
        on_every_mix(|Pair { path, origin: _origin, target: _target, .. }| {
            path.region.write(0, &noise(FLAG)).unwrap();
            let mut get = path.ep.start_get(vec![0; FLAG], &path.key, 0).unwrap();
            let mut fetch = path.ep.start_fetch(AtomicOp::Add(1_u64), &path.key, FLAG).unwrap();
            path.ep.start_flush(mode).unwrap().wait(PATIENCE).unwrap();
            assert!(get.has_ended() && fetch.test() == Some(Ok(0)));
            assert_eq!(*get.wait(PATIENCE).unwrap(), noise(FLAG));
        });
    }
}

#[test]
fn a_local_flush_frees_buffers_and_waits_for_no_target() {
    for lane in [Model::rc().visibility_delay(Duration::from_secs(1)), Model::stream(), rings()] {
        let pair = Pair::new([lane]);
        pair.target.stall();
        let mut put = pair.path.ep.start_put(vec![1; FLAG], &pair.path.key, 0).unwrap();
        pair.path.ep.flush_local(PATIENCE).unwrap();
        assert!(put.has_ended() && pair.path.is_filled(0));
        assert!(!pair.origin.node.is_lent(&put.wait(PATIENCE).unwrap()));

        pair.target.resume();
        pair.path.ep.flush(PATIENCE).unwrap();
        assert!(pair.path.is_filled(1));
    }
}

#[test]
fn a_local_flush_sends_off_what_the_transport_holds_back() {
    let pair = Pair::new([Model::stream()]);
    pair.origin.stall();
    (0..3).for_each(|word| pair.path.put(8 * word, 1));
    assert_eq!(pair.path.ep.start_flush(FlushMode::Local).unwrap().test(), Some(Ok(())));
    pair.network.run_until_idle();
    assert_eq!(pair.path.word(16), 1);
}

#[test]
fn a_cancelling_flush_needs_no_peer_and_the_target_runs_nothing_further() {
    on_slow_mixes(|pair| {
        let pair = pair.connected();
        pair.ports().for_each(|port| port.hold(Hold::Everything));
        pair.path.fill(1);
        let get = pair.path.ep.start_get(vec![0; FLAG], &pair.path.key, 0).unwrap();
        let mut flush = pair.path.start_flush();
        pair.path.ep.flush_cancel(PATIENCE).unwrap();

        assert_eq!(kind(flush.test().unwrap()), ErrorKind::Cancelled);
        let failed = get.wait(Duration::ZERO).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Cancelled);
        assert!(!pair.origin.node.is_lent(&failed.into_buffer().unwrap()));
        pair.ports().for_each(|port| port.release());
        pair.network.run_until_idle();
        assert!(pair.path.is_filled(0));
        assert_eq!(kind(pair.path.ep.flush(PATIENCE)), ErrorKind::Cancelled);
    });
}

#[test]
fn a_flush_of_what_was_applied_succeeds_whatever_fails_behind_it() {
    let pair = Pair::new([Model::ugni_smsg()]);
    let (region, stale) = pair.heap();
    drop(region);
    pair.origin.stall();
    (0..2).for_each(|word| pair.path.put(8 * word, 1));
    let mut before = pair.path.start_flush();
    pair.path.ep.try_put(&[1], &stale, 0).unwrap();
    let mut after = pair.path.start_flush();
    pair.network.run_until_idle();
    assert_eq!(kind(after.wait(PATIENCE)), ErrorKind::Revoked);
    assert_eq!(before.test(), Some(Ok(())));
}

#[test]
fn a_flush_with_nothing_new_costs_the_network_nothing() {
    on_every_mix(|pair| {
        pair.path.fill(1);
        let mut first = pair.path.start_flush();
        let mut others: Vec<_> = (0..50).map(|_| pair.path.start_flush()).collect();
        first.wait(PATIENCE).unwrap();
        assert!(others.iter_mut().all(|flush| flush.test() == Some(Ok(()))));
        let counters = pair.network.counters();
        assert!(counters.flushes <= 2 && counters.replies <= 1, "{counters:?}");

        assert_eq!(pair.path.start_flush().test(), Some(Ok(())));
        assert_eq!(pair.network.counters(), counters);
    });
}

#[test]
fn gets_that_have_come_back_need_no_flush() {
    let pair = Pair::new([Model::rc()]);
    pair.path.ep.get(&mut [0; 10_000], &pair.path.key, 0, PATIENCE).unwrap();
    assert_eq!(pair.path.start_flush().test(), Some(Ok(())));
    assert_eq!(pair.network.counters().flushes, 0);
}

#[test]
fn a_flush_on_mapped_memory_needs_nothing_from_the_target() {
    let pair = Pair::unconnected(0, [Model::mm()]);
    pair.target.stall();
    let region = pair.target.context.allocate(8, Rights::WRITE).unwrap();
    pair.path.ep.try_put(&[1; 8], &pair.origin.key_to(&region), 0).unwrap();
    assert_eq!(pair.path.start_flush().test(), Some(Ok(())));
    assert_eq!((contents(&region), pair.network.counters().messages), (vec![1; 8], 0));
}

#[test]
fn flushes_that_are_given_up_leave_nothing_behind_while_a_peer_is_stalled() {
    for (lane, is_queued) in
        [Model::rc(), Model::stream(), windows()].iter().flat_map(|it| [(it, false), (it, true)])
    {
        let pair = Pair::new([lane.clone()]);
        let (ep, worker) = (&pair.path.ep, &pair.origin.worker);
        pair.target.stall();
        if is_queued {
            pair.port(0).choke();
        }
        let _fill = ep.start_put(vec![1; FLAG], &pair.path.key, 0).unwrap();
        let start = |turn: usize| {
            let mode = [FlushMode::Remote, FlushMode::Local][turn % 2];
            if turn % 4 < 2 { ep.start_flush(mode) } else { worker.start_flush(mode) }.unwrap()
        };
        // As of several threads, each of which gives up while the others wait.
        let mut awaited: Vec<_> = (0..13).map(start).collect();
        for turn in 0..5000 {
            awaited[turn % 13] = start(turn);
            let requests = worker.snapshot().unwrap().requests;
            assert!(requests < 100, "{requests} requests in turn {turn}, on {lane:?}");
        }
        pair.port(0).unchoke();
        pair.target.resume();
        awaited[4996 % 13].wait(PATIENCE).unwrap();
        assert!(pair.path.is_filled(1));
        awaited.iter_mut().for_each(|flush| flush.wait(PATIENCE).unwrap());
    }
}
