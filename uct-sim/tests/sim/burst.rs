//! Long runs of small puts, which share messages.

use ucp_core::{Armed, ErrorKind, FlushMode, Rights, TryError};
use uct_sim::{Fault, Model};

use crate::support::*;

/// Long enough to share messages, and to end with some puts still held.
const RUN: usize = 101;

/// Pairs with messages only, deep enough that a run isn't queued.
fn on_message_lanes(test: impl Fn(Pair)) {
    for model in [rings(), Model::stream()] {
        test(Pair::new([model.queue_depth(1024)]));
    }
}

fn put_run(path: &Path) {
    (0..RUN).for_each(|word| path.put(8 * word, word as u64 + 1));
}

fn has_run(path: &Path) -> bool {
    (0..RUN).all(|word| path.word(8 * word) == word as u64 + 1)
}

#[test]
fn a_run_takes_fewer_messages_and_a_flush_covers_all_of_it() {
    on_message_lanes(|pair| {
        put_run(&pair.path);
        pair.origin.worker.flush(PATIENCE).unwrap();
        assert!(has_run(&pair.path));
        let counters = pair.path.ep.lanes().unwrap()[0].counters;
        assert!(counters.messages < RUN as u64 / 2, "{counters:?}");
        assert_eq!(counters.bytes, 8 * RUN as u64);
    });
}

#[test]
fn a_run_of_every_length_arrives_whole_or_in_parts_and_is_counted() {
    for (max_message, in_parts) in [(256, false), (300, true), (4096, true), (4096, false)] {
        let model = Model::stream().messages(max_message).delivers_parts(in_parts);
        let pair = Pair::new([model.queue_depth(1024)]);
        let data = noise(256 * 255 / 2);
        let region = pair.target.context.register(vec![0; data.len()], Rights::ALL).unwrap();
        let key = pair.origin.key_to(&region);
        for len in 1..256 {
            let at = len * (len - 1) / 2;
            pair.path.ep.put(&data[at..at + len], &key, at, PATIENCE).unwrap();
        }
        pair.path.ep.flush(PATIENCE).unwrap();
        assert_eq!(contents(&region), data);
        assert_eq!(pair.path.ep.lanes().unwrap()[0].counters.bytes, data.len() as u64);
    }
}

#[test]
fn held_puts_leave_with_progress_or_arm_and_a_lone_one_needs_neither() {
    let sent = |pair: &Pair| pair.port(0).counters().messages;
    for end in [
        |pair: &Pair| _ = pair.origin.worker.progress(),
        |pair: &Pair| _ = pair.origin.worker.arm(),
    ] {
        on_message_lanes(|pair| {
            put_run(&pair.path);
            let before = sent(&pair);
            end(&pair);
            assert_eq!(sent(&pair), before + 1, "the rest of the run");
            pair.path.put(FLAG, 1);
            assert_eq!(sent(&pair), before + 2, "a lone put");
        });
    }
}

#[test]
fn after_a_row_of_bursts_to_many_peers_only_the_first_put_leaves_alone() {
    on_message_lanes(|pair| {
        let paths = [(); 5].map(|()| pair.origin.path_to(&pair.target));
        let mut word = 0;
        // How many messages leave within the calls, and how many with the next poll.
        let mut round = |puts_each| {
            let sent = || pair.port(0).counters().messages;
            let before = sent();
            for _ in 0..puts_each {
                word += 1;
                paths.iter().for_each(|path| path.put(0, word));
            }
            let at_once = sent() - before;
            pair.origin.worker.progress();
            let counts = (at_once, sent() - before - at_once);
            pair.origin.worker.flush(PATIENCE).unwrap();
            assert!(paths.iter().all(|path| path.word(0) == word));
            counts
        };
        round(1);
        round(1);
        let mut expect = |puts_each, times, counts| {
            (0..times).for_each(|_| assert_eq!(round(puts_each), counts));
        };
        // Data and then a flag, over and over.
        for _ in 0..5 {
            expect(9, 3, (5, 5));
            expect(1, 1, (5, 0));
        }
        // Each wrong guess doubles the row.
        for row in [4, 8, 16] {
            expect(2, row, (5, 5));
            expect(2, 3, (1, 5));
            expect(1, 1, (1, 4));
            expect(1, 1, (5, 0));
        }
    });
}

#[test]
fn a_worker_does_not_sleep_on_a_failure_that_arming_caused() {
    on_message_lanes(|pair| {
        let failures = Log::new();
        let write = failures.writer();
        pair.path.ep.on_failure(move |error| write(error.endpoint()));
        while pair.origin.worker.progress() > 0 {}
        put_run(&pair.path);
        pair.port(0).inject(Fault::PostError, 1);
        assert_eq!(pair.origin.worker.arm(), Ok(Armed::Busy));
        pair.origin.worker.progress();
        assert_eq!(failures.take(), [Some(pair.path.ep.id())]);
    });
}

#[test]
fn puts_of_mixed_sizes_and_regions_land_in_program_order() {
    for (name, lanes) in slow_mixes() {
        let pair = Pair::new(lanes).in_program_order();
        let (regions, random) = ([pair.heap(), pair.heap()], &mut fastrand::Rng::with_seed(7));
        let (mut expected, mut which) = ([vec![0; LEN], vec![0; LEN]], 0);
        for _ in 0..3000 {
            which ^= usize::from(random.u8(..) < 2);
            let len = if random.u8(..) < 2 { 300 } else { random.usize(1..=56) };
            let (offset, data) = (random.usize(..500), vec![random.u8(1..); len]);
            while pair.path.ep.try_put(&data, &regions[which].1, offset) == Err(TryError::Full) {
                pair.path.ep.flush(PATIENCE).unwrap();
            }
            expected[which][offset..][..len].copy_from_slice(&data);
        }
        pair.path.ep.flush(PATIENCE).unwrap();
        assert!(
            regions.iter().zip(expected).all(|((region, _), bytes)| contents(region) == bytes),
            "on {name}"
        );
    }
}

#[test]
fn a_direct_flag_behind_a_fence_waits_for_the_puts_that_were_held() {
    let pair = Pair::new([Model::mm().queue_depth(1024)]);
    let (region, key) = pair.heap();
    let heap = Path { ep: pair.path.ep.clone(), key, region };
    put_run(&heap);
    // Everything that has gone out is applied and acknowledged, unknown to the origin.
    pair.origin.stall();
    pair.network.run_until_idle();
    pair.target.stall();
    assert!(!has_run(&heap));
    pair.path.ep.fence();
    pair.path.put(FLAG, 1);
    pair.origin.resume();
    pair.network.run_until_idle();
    assert_eq!(pair.path.word(FLAG), 0);

    pair.target.resume();
    pair.path.ep.flush(PATIENCE).unwrap();
    assert!(has_run(&heap) && pair.path.word(FLAG) == 1);
}

#[test]
fn held_puts_that_find_no_room_are_queued() {
    for depth in 32..40 {
        let pair = Pair::new([rings().queue_depth(depth)]);
        put_run(&pair.path);
        pair.path.ep.flush(PATIENCE).unwrap();
        assert!(has_run(&pair.path), "at depth {depth}");
    }
}

#[test]
fn a_run_into_an_unregistered_region_fails_the_flush() {
    on_message_lanes(|pair| {
        let region = pair.target.context.register(vec![0; LEN], Rights::ALL).unwrap();
        let path = Path { ep: pair.path.ep.clone(), key: pair.origin.key_to(&region), region };
        put_run(&path);
        pair.origin.stall();
        pair.network.run_until_idle();
        let memory = path.region.unregister().unwrap();
        pair.origin.resume();
        assert_eq!(kind(pair.origin.worker.flush(PATIENCE)), ErrorKind::Revoked);
        assert_eq!(memory[8 * (RUN - 1)], 0);
    });
}

#[test]
fn a_cancel_reports_held_puts_as_lost() {
    on_message_lanes(|pair| {
        put_run(&pair.path);
        pair.path.ep.start_flush(FlushMode::Cancel).unwrap();
        assert_eq!(kind(pair.origin.worker.flush(PATIENCE)), ErrorKind::Cancelled);
    });
}

#[test]
fn a_get_past_the_reply_window_takes_the_replies_that_have_come_and_queues_only_if_none_has() {
    for (is_answered, queued) in [(true, 0), (false, 2)] {
        on_message_lanes(|pair| {
            let get = |_| pair.path.ep.start_get(vec![0; 8], &pair.path.key, 0).unwrap();
            pair.origin.stall();
            let mut gets: Vec<_> = (0..1024).map(get).collect();
            pair.origin.worker.progress();
            if is_answered {
                pair.network.run_until_idle();
            }
            gets.extend((0..2).map(get));
            assert_eq!(pair.origin.worker.snapshot().unwrap().endpoints[0].status.queued, queued);
            gets.into_iter().for_each(|get| drop(get.wait(PATIENCE).unwrap()));
        });
    }
}
