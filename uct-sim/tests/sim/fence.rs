//! Fence, program order and put-with-signal, across every pair of paths.

use std::time::Duration;

use ucp_core::{AtomicOp, ErrorKind, Rights, Signal};
use uct_sim::{Fault, Hold, Model};

use crate::support::*;

/// The three ways to order two operations.
#[derive(Clone, Copy, Debug)]
enum Fence {
    Endpoint,
    Worker,
    ProgramOrder,
}

impl Fence {
    /// Runs a test with each way on each mix, and where mapped memory sits beside a slower path.
    fn everywhere(test: impl Fn(&Pair, &dyn Fn())) {
        let mut mixes = slow_mixes();
        mixes.push(("rc that orders gets", vec![Model::rc().orders_gets(true)]));
        mixes.push(("mm", vec![Model::mm()]));
        mixes.push(("mm and rc", vec![Model::mm().latency(Duration::from_micros(1)), Model::rc()]));
        for (name, lanes) in mixes {
            for way in [Self::Endpoint, Self::Worker, Self::ProgramOrder] {
                println!("on {name}, by {way:?}");
                let pair = Pair::new(lanes.clone());
                let pair =
                    if let Self::ProgramOrder = way { pair.in_program_order() } else { pair };
                test(&pair, &|| match way {
                    Self::Endpoint => pair.path.ep.fence(),
                    Self::Worker => pair.origin.worker.fence(),
                    Self::ProgramOrder => {}
                });
            }
        }
    }
}

/// Regions that the origin reaches by each path it has: allocated, pinned, and by messages alone.
fn regions(pair: &Pair) -> [Path; 3] {
    let ports = || (0..pair.target.context.domains().len()).map(|lane| pair.target.node.port(lane));
    let allocated = pair.target.context.allocate(LEN, Rights::ALL).unwrap();
    let (pinned, _) = pair.heap();
    ports().for_each(|port| port.inject(Fault::RegisterError, 1));
    [allocated, pinned, pair.heap().0].map(|region| Path {
        ep: pair.path.ep.clone(),
        key: pair.origin.key_to(&region),
        region,
    })
}

#[test]
fn a_flag_behind_a_large_put_and_a_fence_implies_the_data_on_any_path() {
    Fence::everywhere(|pair, fence| {
        let (paths, mut round) = (regions(pair), 0);
        for (data, flag) in paths.iter().flat_map(|a| paths.iter().map(move |b| (a, b))) {
            for by_atomic in [false, true] {
                round += 1;
                let start = pair.network.elapsed();
                data.fill(round);
                fence();
                match by_atomic {
                    true => flag
                        .ep
                        .try_atomic(AtomicOp::Swap(u64::from(round)), &flag.key, FLAG)
                        .unwrap(),
                    false => flag.put(FLAG, round.into()),
                }
                assert_eq!(pair.network.elapsed(), start, "a fence never blocks");
                assert!(pair.network.run_until(|| flag.word(FLAG) == u64::from(round)));
                assert!(data.is_filled(round), "round {round}");
            }
        }
    });
}

#[test]
fn a_get_before_a_fence_and_a_put_returns_all_the_old_bytes() {
    Fence::everywhere(|pair, fence| {
        for path in regions(pair) {
            for len in [8, 64, 65, 3000, FLAG] {
                path.region.write(0, &noise(len)).unwrap();
                let get = path.ep.start_get(vec![0; len], &path.key, 0).unwrap();
                fence();
                path.put(len - 8, 0);
                path.put(0, 0);
                assert!(*get.wait(PATIENCE).unwrap() == noise(len), "{len} bytes");
                path.ep.flush(PATIENCE).unwrap();
            }
        }
    });
}

#[test]
fn a_get_behind_a_put_and_a_fence_returns_the_new_bytes() {
    Fence::everywhere(|pair, fence| {
        for path in regions(pair) {
            for (round, len) in (1..).zip([8, 3000]) {
                path.fill(round);
                fence();
                let get = path.ep.start_get(vec![0; len], &path.key, FLAG - len).unwrap();
                assert!(*get.wait(PATIENCE).unwrap() == vec![round; len]);
            }
        }
    });
}

#[test]
fn a_message_behind_a_fence_finds_the_data() {
    Fence::everywhere(|pair, fence| {
        let heard = Log::new();
        let write = heard.writer();
        pair.target.worker.on_message(1, move |_| write(()));
        for path in regions(pair) {
            path.fill(1);
            fence();
            path.ep.try_send(1, &[], &[]).unwrap();
            assert!(pair.network.run_until(|| !heard.take().is_empty()));
            assert!(path.is_filled(1));
        }
    });
}

#[test]
fn a_fence_between_streamed_puts_holds_back_a_later_direct_store() {
    let pair = Pair::new([Model::mm()]);
    let (heap, key) = pair.heap();
    pair.target.stall();
    pair.path.ep.try_put(&[1], &key, 0).unwrap();
    pair.path.ep.try_put(&[2], &key, 1).unwrap();
    pair.path.ep.fence();
    pair.path.ep.try_put(&[3], &key, 2).unwrap();
    pair.path.put(FLAG, 1);
    pair.network.run_until_idle();
    assert_eq!(pair.path.word(FLAG), 0);
    pair.target.resume();
    assert!(pair.network.run_until(|| pair.path.word(FLAG) == 1));
    assert_eq!(contents(&heap)[..2], [1, 2]);
}

#[test]
fn a_signal_implies_its_data() {
    on_every_mix(|pair| {
        let (paths, mut round) = (regions(&pair), 0);
        for (data, flag) in paths.iter().flat_map(|a| paths.iter().map(move |b| (a, b))) {
            for adds in [false, true] {
                round += 1;
                let value = flag.word(FLAG) + 1;
                let signal = match adds {
                    true => Signal::add(1, &flag.key, FLAG),
                    false => Signal::set(value, &flag.key, FLAG),
                };
                data.ep.start_put_signal(vec![round; FLAG], &data.key, 0, signal).unwrap();
                assert!(pair.network.run_until(|| flag.word(FLAG) == value));
                assert!(data.is_filled(round), "round {round}");
            }
        }
    });
}

#[test]
fn a_signal_leaves_with_no_further_call_on_a_transport_that_batches() {
    for lane in [Model::stream(), Model::rc().batches(true)] {
        let pair = Pair::new([lane]);
        pair.origin.stall();
        let signal = Signal::set(1, &pair.path.key, FLAG);
        pair.path.ep.try_put_signal(&[1; 8], &pair.path.key, 0, signal).unwrap();
        assert!(pair.network.run_until(|| pair.path.word(FLAG) == 1));
    }
}

#[test]
fn the_signal_never_appears_when_the_target_rejects_its_put() {
    for (data, flag) in [(1, 0), (1, 1), (1, 2), (2, 0), (2, 1), (2, 2)] {
        on_every_mix(|pair| {
            let (stale, flags) = (regions(&pair)[data].key.clone(), regions(&pair));
            let signal = Signal::set(1, &flags[flag].key, FLAG);
            pair.path.ep.try_put_signal(&[1; 100], &stale, 0, signal).unwrap();
            assert_eq!(kind(pair.path.ep.flush(PATIENCE)), ErrorKind::Revoked);
            pair.network.run_until_idle();
            assert_eq!(flags[flag].word(FLAG), 0);
        });
    }
}

#[test]
fn a_fence_with_nothing_before_it_does_nothing() {
    on_every_mix(|pair| {
        pair.path.ep.fence();
        pair.origin.worker.fence();
        pair.network.run_until_idle();
        assert_eq!(pair.network.counters(), Default::default());

        pair.path.put(0, 1);
        pair.network.run_until_idle();
        let counters = pair.network.counters();
        assert_eq!((pair.path.word(0), counters.fences, counters.flushes), (1, 0, 0));
        assert!(counters.messages + counters.rma <= 1);
    });
}

#[test]
fn a_fence_on_one_path_waits_for_no_answer() {
    for lane in [Model::rc(), Model::cuda_copy(), Model::ugni_smsg(), rings()] {
        let pair = Pair::new([lane]);
        pair.port(0).hold(Hold::Completions);
        for round in 1..=3 {
            pair.path.put(0, round);
            pair.path.put(8, round);
            pair.path.ep.fence();
        }
        pair.network.run_until_idle();
        let counters = pair.network.counters();
        assert_eq!((pair.path.word(8), counters.flushes), (3, 0));
        assert_eq!(counters.fences, counters.rma / 3);
    }
}

#[test]
fn long_gets_behind_a_fence_do_not_wait_for_each_other() {
    let pair = Pair::new([Model::ugni_smsg()]).in_program_order();
    pair.port(0).hold(Hold::Completions);
    for len in [8, 2000, 2000, 64] {
        pair.path.ep.start_get(vec![0; len], &pair.path.key, 0).unwrap();
    }
    pair.path.put(0, 1);
    pair.network.run_until_idle();
    let waiting = &pair.origin.worker.snapshot().unwrap().endpoints[0];
    assert_eq!(waiting.status.queued, 1, "only the put could overtake a long get");
}

#[test]
fn without_a_fence_a_direct_store_waits_for_no_message() {
    let pair = Pair::new([Model::mm()]);
    let (_heap, key) = pair.heap();
    pair.target.stall();
    pair.path.ep.try_put(&[1], &key, 0).unwrap();
    pair.path.put(FLAG, 1);
    assert_eq!(pair.path.word(FLAG), 1);
}

#[test]
fn an_endpoint_that_is_given_for_replies_keeps_program_order() {
    let pair = Pair::new([Model::mm()]);
    let (_heap, key) = pair.heap();
    for rank in [&pair.origin, &pair.target] {
        rank.worker.on_message(1, |it| it.reply_endpoint().unwrap().try_send(2, &[], &[]).unwrap());
        rank.worker.on_message(2, |it| assert!(it.reply_endpoint().is_ok()));
    }
    pair.path.ep.try_send(1, &[], &[]).unwrap();
    pair.network.run_until_idle();
    pair.target.stall();
    pair.path.ep.try_put(&[1], &key, 0).unwrap();
    pair.path.put(FLAG, 1);
    assert_eq!(pair.path.word(FLAG), 0);
}

#[test]
fn a_fence_outlasts_the_operation_behind_it_that_is_taken_back() {
    let pair = Pair::new([Model::mm()]);
    let (_heap, key) = pair.heap();
    pair.target.stall();
    pair.port(0).choke();
    pair.path.ep.try_put(&[1], &key, 0).unwrap();
    pair.path.ep.fence();
    let late = pair.path.ep.put(&[1], &pair.path.key, 0, Duration::from_millis(1));
    assert_eq!(kind(late), ErrorKind::TimedOut);
    pair.path.put(FLAG, 1);
    pair.port(0).unchoke();
    pair.network.run_until_idle();
    assert_eq!(pair.path.word(FLAG), 0);

    pair.target.resume();
    pair.path.ep.flush(PATIENCE).unwrap();
    assert_eq!([pair.path.word(0), pair.path.word(FLAG)], [0, 1]);
}

#[test]
fn a_direct_store_waits_for_no_message_on_its_own_side_of_the_fence() {
    let pair = Pair::new([Model::mm()]);
    let (_heap, key) = pair.heap();
    pair.path.ep.try_put(&[1], &key, 0).unwrap();
    pair.network.run_until_idle();
    pair.target.stall();
    pair.origin.worker.fence();
    pair.path.ep.try_put(&[2], &key, 0).unwrap();
    pair.path.put(FLAG, 1);
    assert_eq!(pair.path.word(FLAG), 1);
}

#[test]
fn a_fence_holds_a_short_put_back_from_a_busy_rail_after_the_put_behind_it_is_taken_back() {
    for lanes in [vec![Model::ugni_rdma()], two_rails().into()] {
        let pair = Pair::new(lanes);
        pair.ports().for_each(|port| port.hold(Hold::Completions));
        pair.path.fill(1);
        pair.path.ep.fence();
        let late = pair.path.ep.put(&[2], &pair.path.key, FLAG, Duration::from_millis(1));
        assert_eq!(kind(late), ErrorKind::TimedOut);
        pair.path.put(FLAG, 1);
        pair.network.run_until_idle();
        assert_eq!(pair.path.word(FLAG), 0);

        pair.ports().for_each(|port| port.release());
        pair.path.ep.flush(PATIENCE).unwrap();
        assert!(pair.path.is_filled(1) && pair.path.word(FLAG) == 1);
    }
}
