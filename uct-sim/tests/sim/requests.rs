//! Requests, buffers and keys: what ends when, and what is refused.

use std::{mem, rc::Rc, time::Duration};

use ucp_core::{AtomicOp, CloseMode, Endpoint, ErrorKind, Rights, Signal, TryError};
use uct_sim::{Fault, Hold, Model, Network};

use crate::support::*;

const SOON: Duration = Duration::from_millis(1);

#[test]
fn a_get_fails_with_its_endpoint_and_a_late_reply_is_dropped() {
    on_slow_mixes(|pair| {
        let pair = pair.connected();
        pair.path.region.write(0, &[1; 100]).unwrap();
        pair.ports().for_each(|port| port.hold(Hold::Completions));
        let get = pair.path.ep.start_get(vec![0; 100], &pair.path.key, 0).unwrap();
        pair.network.run_until_idle();
        pair.port(0).break_connections();
        let failed = get.wait(PATIENCE).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::PeerLost);

        let mut buffer = failed.into_buffer().unwrap();
        buffer.fill(2);
        pair.ports().for_each(|port| port.release());
        pair.network.run_until_idle();
        assert_eq!(*buffer, [2; 100]);
    });
}

#[test]
fn a_buffer_comes_back_only_when_its_device_has_drained() {
    let pair = Pair::new([Model::rc().drain_time(Duration::from_secs(1))]);
    pair.port(0).hold(Hold::Everything);
    let mut put = pair.path.ep.start_put(vec![1; FLAG], &pair.path.key, 0).unwrap();
    let mut close = pair.path.ep.clone().start_close(CloseMode::Force).unwrap();
    let mut flush = pair.path.start_flush();
    pair.network.run_for(Duration::from_millis(999));
    assert!(!put.has_ended() && close.test().is_none() && flush.test().is_none());
    close.wait(PATIENCE).unwrap();
    assert_eq!(kind(put.wait(Duration::ZERO)), ErrorKind::Cancelled);
    assert_eq!(kind(flush.test().unwrap()), ErrorKind::Cancelled);
}

#[test]
fn an_operation_goes_on_whichever_of_its_handles_are_dropped_or_forgotten() {
    for forgets in [false, true] {
        on_every_mix(
            |Pair { path: Path { ep, key, region }, origin, target: _target, network }| {
                let put = ep.start_put(noise(FLAG), &key, 0).unwrap();
                let fetch = ep.start_fetch(AtomicOp::Add(1_u64), &key, FLAG).unwrap();
                match forgets {
                    true => mem::forget((put, fetch)),
                    false => drop((put, fetch)),
                }
                drop((ep, key));
                // Takes the place of a buffer that was freed too soon.
                let _reuse = vec![0xee_u8; FLAG];
                origin.worker.flush(PATIENCE).unwrap();
                assert!(contents(&region)[..FLAG] == noise(FLAG));
                assert_eq!(region.load(FLAG), Ok(1_u64));
                network.run_until_idle();
                assert_eq!(network.counters().open_connections, 0);
            },
        );
    }
}

#[test]
fn a_worker_that_is_dropped_at_any_step_ends_each_request_once() {
    for steps in [0, 1, 2, 4, 8, 16, 32] {
        on_slow_mixes(|Pair { path, origin, target: _target, network }| {
            let get = path.ep.start_get(vec![0; FLAG], &path.key, 0).unwrap();
            let (ends, node) = (Log::of(path.start_flush(), &origin.worker), origin.node.clone());
            (0..steps).for_each(|_| _ = network.step());
            drop(origin);
            assert!(matches!(ends.take()[..], [Ok(()) | Err(ErrorKind::Closed)]));
            let buffer = get.wait(Duration::ZERO).or_else(|failed| failed.into_buffer()).unwrap();
            assert!(!node.is_lent(&buffer));
            assert_eq!(kind(path.ep.try_put(&[1], &path.key, 0)), ErrorKind::Closed);
            network.run_until_idle();
            assert_eq!(ends.take(), []);
        });
    }
}

#[test]
fn a_queued_operation_uses_the_values_at_its_call() {
    on_slow_mixes(|pair| {
        pair.ports().for_each(|port| port.choke());
        let mut word = [5; 8];
        pair.path.ep.try_put(&word, &pair.path.key, 0).unwrap();
        pair.path
            .ep
            .try_atomic(AtomicOp::Add(u64::from_ne_bytes(word)), &pair.path.key, 8)
            .unwrap();
        word.fill(6);
        pair.ports().for_each(|port| port.unchoke());
        pair.path.ep.flush(PATIENCE).unwrap();
        assert_eq!(contents(&pair.path.region)[..16], [5; 16]);
    });
}

#[test]
fn an_access_past_the_region_or_its_rights_is_refused_and_changes_nothing() {
    on_every_mix(|pair| {
        let Path { ep, key, .. } = &pair.path;
        let read_only = pair.target.context.allocate(8, Rights::READ).unwrap();
        let ours = pair.origin.context.allocate(8, Rights::ALL).unwrap();
        let put = |key, offset| kind(ep.try_put(&[1; 8], key, offset));
        assert_eq!(put(key, FLAG + 1), ErrorKind::OutOfBounds);
        assert_eq!(put(key, usize::MAX), ErrorKind::OutOfBounds);
        let keys = [&read_only, &ours].map(|region| pair.origin.key_to(region));
        assert_eq!(put(&keys[0], 0), ErrorKind::PermissionDenied);
        assert_eq!(put(&keys[1], 0), ErrorKind::InvalidInput);
        assert_eq!(kind(ep.try_atomic(AtomicOp::Add(1_u64), key, 4)), ErrorKind::Misaligned);
        let askew = Signal::set(1, key, 4);
        assert_eq!(kind(ep.try_put_signal(&[1], key, 0, askew)), ErrorKind::Misaligned);

        pair.origin.worker.flush(PATIENCE).unwrap();
        assert!(pair.path.is_filled(0) && ep.error().is_none());
        assert_eq!(pair.network.counters(), Default::default());
    });
}

#[test]
fn a_put_that_follows_unregistering_fails_and_harms_neither_memory_nor_other_endpoints() {
    on_every_mix(|pair| {
        let (region, stale) = pair.heap();
        let other = pair.origin.worker.connect(pair.target.worker.address()).unwrap();
        other.try_put(&[1; 100], &stale, 0).unwrap();
        let memory = region.unregister().unwrap();
        let (heir, _) = pair.heap();
        assert_eq!(kind(other.flush(PATIENCE)), ErrorKind::Revoked);
        assert!(memory == [0; LEN] && contents(&heir) == [0; LEN]);

        pair.path.fill(1);
        pair.path.ep.flush(PATIENCE).unwrap();
        assert!(pair.path.is_filled(1));
    });
}

#[test]
fn a_long_get_fails_when_its_region_is_unregistered_halfway() {
    let pair = Pair::new([Model::ugni_smsg()]);
    let (region, key) = pair.heap();
    let get = pair.path.ep.start_get(vec![0; LEN], &key, 0).unwrap();
    assert!(pair.network.run_until(|| pair.network.counters().replies > 0));
    drop(region);
    assert_eq!(kind(get.wait(PATIENCE)), ErrorKind::Revoked);
}

#[test]
fn every_truncated_or_damaged_key_and_address_is_refused() {
    let pair = Pair::new([Model::mm(), Model::rc()]);
    let check = |packed: &[u8], unpack: &dyn Fn(&[u8]) -> ErrorKind| {
        for at in 0..packed.len() {
            let mut damaged = packed.to_vec();
            damaged[at] ^= 0x10;
            assert_eq!(unpack(&packed[..at]), ErrorKind::Malformed);
            assert!(matches!(unpack(&damaged), ErrorKind::Malformed | ErrorKind::VersionMismatch));
        }
    };
    check(pair.path.region.key(), &|bytes| kind(pair.origin.context.unpack_key(bytes)));
    check(pair.target.worker.address(), &|bytes| kind(pair.origin.worker.connect(bytes)));
}

#[test]
fn empty_regions_puts_and_gets_are_valid_and_do_nothing() {
    on_every_mix(|pair| {
        let empty = pair.target.context.allocate(0, Rights::ALL).unwrap();
        for (key, offset) in [(&pair.origin.key_to(&empty), 0), (&pair.path.key, LEN)] {
            pair.path.ep.put(&[], key, offset, PATIENCE).unwrap();
            pair.path.ep.get(&mut [], key, offset, PATIENCE).unwrap();
        }
        pair.path.ep.flush(PATIENCE).unwrap();
        assert_eq!(pair.network.counters(), Default::default());
    });
}

#[test]
fn transfers_of_every_size_are_split_and_put_together_exactly() {
    on_every_mix(|Pair { path, origin: _origin, target: _target, .. }| {
        for len in [1, 8, 64, 65, 128, 129, 256, 257, 1024, 1025, 2047, 2048, 4097, 8200, FLAG] {
            let (data, offset) = (noise(len), len % 7);
            path.ep.put(&data, &path.key, offset, PATIENCE).unwrap();
            path.ep.fence();
            let got = path.ep.start_get(vec![0; len], &path.key, offset).unwrap();
            assert!(*got.wait(PATIENCE).unwrap() == data, "{len} bytes");

            path.ep.start_put(data.clone(), &path.key, 1).unwrap();
            path.ep.fence();
            let mut got = vec![0; len];
            path.ep.get(&mut got, &path.key, 1, PATIENCE).unwrap();
            assert!(got == data, "{len} bytes");
        }
    });
}

#[test]
fn a_transfer_too_large_for_the_cache_or_for_one_turn_is_exact() {
    let pair = Pair::new([Model::stream().delivers_parts(false)]);
    let data = noise(4096).repeat(2049);
    let region = pair.target.context.allocate(data.len(), Rights::ALL).unwrap();
    let (ep, key) = (&pair.path.ep, pair.origin.key_to(&region));
    ep.put(&data, &key, 0, PATIENCE).unwrap();
    ep.fence();
    let get = ep.start_get(vec![0; data.len()], &key, 0).unwrap();
    assert!(pair.network.run_until(|| pair.network.counters().replies > 1));
    assert!(pair.network.counters().replies <= 5, "other connections get their turns");
    assert!(*get.wait(PATIENCE).unwrap() == data);
}

#[test]
fn a_put_is_short_buffered_or_zero_copy_by_its_size_and_is_striped_when_large() {
    let pair = Pair::new(two_rails());
    for len in [128, 129, 2047, 2048, FLAG] {
        pair.path.ep.start_put(vec![1; len], &pair.path.key, 0).unwrap();
    }
    pair.port(0).inject(Fault::Declined, 1);
    pair.path.ep.start_put(vec![1; 8192], &pair.path.key, 0).unwrap();
    let lanes = pair.path.ep.lanes().unwrap();
    let counts = lanes.iter().map(|lane| lane.counters).map(|c| [c.short, c.buffered, c.zero_copy]);
    assert!(counts.eq([[1, 4, 2], [0, 0, 1]]), "{lanes:?}");
    assert_eq!(lanes[0].counters.bytes + lanes[1].counters.bytes, pair.network.counters().bytes);
}

#[test]
fn the_owner_and_peers_on_different_transports_add_up_exactly() {
    for on_device in [false, true] {
        let lanes = [Model::mm(), Model::rc().jitter(Duration::from_micros(2)), Model::stream()];
        let network = Rc::new(Network::new(0, lanes));
        let owner = Rank::new(&network);
        let builder = owner.context.region_builder(Rights::ALL);
        let builder = if on_device { builder.atomic_device("sim1") } else { builder };
        let region = builder.allocate(16).unwrap();
        let peers = [&[0, 1][..], &[1], &[2]].map(|lanes| Rank::on_lanes(&network, lanes));
        let paths = [&owner].into_iter().chain(&peers).map(|rank| {
            (rank.worker.connect(owner.worker.address()).unwrap(), rank.key_to(&region))
        });
        let paths: Vec<_> = paths.collect();

        let mut sum = 0;
        for _ in 0..50 {
            for (index, (ep, key)) in paths.iter().enumerate() {
                let added = ep.try_atomic(AtomicOp::Add(1_u64), key, 0);
                if on_device && index == 3 {
                    assert_eq!(kind(added), ErrorKind::Unreachable);
                } else {
                    added.and(ep.try_atomic(AtomicOp::Add(1_u32), key, 12)).unwrap();
                    sum += 1;
                }
            }
            assert_eq!(region.fetch(0, AtomicOp::Add(0_u64)).is_err(), on_device);
            network.run_for(Duration::from_micros(1));
        }
        paths.iter().for_each(|(ep, _)| ep.flush(PATIENCE).unwrap());
        assert_eq!(region.load(0), Ok([sum, sum << 32_u64]));
        assert_eq!(sum, if on_device { 150_u64 } else { 200 });
    }
}

#[test]
fn a_target_that_does_not_poll_pushes_back_and_loses_nothing() {
    for lane in [rings(), Model::ugni_smsg(), Model::stream()] {
        let pair = Pair::new([lane.clone().queue_depth(4)]);
        pair.target.stall();
        let add = || pair.path.ep.try_atomic(AtomicOp::Add(1_u64), &pair.path.key, 0);
        let taken = (0..1 << 20).take_while(|_| add().is_ok()).count();
        pair.network.run_until_idle();
        assert_eq!(add(), Err(TryError::Full));
        // The transport has four messages, and a fifth is gathered. Each record takes 16 bytes.
        let most = 5 * lane.capabilities().max_message / 16 + Endpoint::MAX_QUEUED;
        assert!((Endpoint::MAX_QUEUED..=most).contains(&taken), "{taken}");

        pair.target.resume();
        pair.path.ep.flush(PATIENCE).unwrap();
        assert_eq!(pair.path.word(0), taken as u64);
    }
}

#[test]
fn two_ranks_that_flood_each_other_with_gets_both_finish() {
    for depth in [1, 1000] {
        let pair = Pair::new([Model::ugni_smsg().queue_depth(depth)]);
        let paths = [&pair.path, &pair.target.path_to(&pair.origin)];
        paths.iter().for_each(|path| path.region.write(0, &noise(2000)).unwrap());
        let get = |n: usize| {
            let Path { ep, key, .. } = paths[n % 2];
            ep.start_get(vec![0; if n.is_multiple_of(3) { 2000 } else { 8 }], key, 0).unwrap()
        };
        let (gets, expected): (Vec<_>, _) = ((0..1200).map(get).collect(), noise(2000));
        assert!(gets.into_iter().all(|get| expected.starts_with(&get.wait(PATIENCE).unwrap())));
    }
}

#[test]
fn a_target_whose_replies_are_blocked_is_sent_a_bounded_number_of_gets() {
    let pair = Pair::new([Model::ugni_smsg().queue_depth(1000)]);
    pair.target.node.port(0).choke();
    (0..1500).for_each(|_| _ = pair.path.ep.start_get(vec![0; 8], &pair.path.key, 0).unwrap());
    pair.network.run_until_idle();
    assert_eq!(pair.origin.worker.snapshot().unwrap().endpoints[0].status.queued, 1500 - 1024);
    pair.target.node.port(0).unchoke();
    pair.path.ep.flush(PATIENCE).unwrap();
}

#[test]
fn a_blocking_put_that_times_out_sends_nothing_or_fails_its_endpoint() {
    let pair = Pair::new([Model::ugni_smsg()]);
    let Path { ep, key, .. } = &pair.path;
    pair.port(0).choke();
    assert_eq!(kind(ep.put(&[1; FLAG], key, 0, SOON)), ErrorKind::TimedOut);
    pair.port(0).unchoke();
    ep.flush(PATIENCE).unwrap();
    assert!(pair.path.is_filled(0));

    pair.target.stall();
    assert_eq!(kind(ep.put(&[1; FLAG], key, 0, SOON)), ErrorKind::TimedOut);
    assert_eq!(ep.error().unwrap().kind(), ErrorKind::TimedOut);
    assert_eq!(pair.origin.worker.flush(PATIENCE).unwrap_err().losses().len(), 1);
}

#[test]
fn a_blocking_get_that_times_out_never_touches_its_memory_again() {
    on_slow_mixes(|pair| {
        let pair = pair.connected();
        pair.path.region.write(0, &[1; FLAG]).unwrap();
        pair.ports().for_each(|port| port.hold(Hold::Completions));
        let earlier = pair.path.ep.start_get(vec![0; 8], &pair.path.key, 0).unwrap();
        let mut into = vec![0; FLAG];
        assert_eq!(kind(pair.path.ep.get(&mut into, &pair.path.key, 0, SOON)), ErrorKind::TimedOut);
        pair.ports().for_each(|port| port.release());
        pair.path.ep.flush(PATIENCE).unwrap();
        assert!(into == [0; FLAG] && *earlier.wait(PATIENCE).unwrap() == [1; 8]);
    });
}

#[test]
fn a_fetch_that_times_out_after_it_went_out_still_takes_effect() {
    let pair = Pair::new([Model::rc()]);
    let builder = pair.target.context.region_builder(Rights::ALL);
    for builder in [builder.clone(), builder.atomic_device("sim0")] {
        let region = builder.register(vec![1; 8]).unwrap();
        pair.port(0).hold(Hold::Everything);
        let late = pair.path.ep.fetch(AtomicOp::Xor(3_u32), &pair.origin.key_to(&region), 0, SOON);
        assert!(late.unwrap_err().to_string().contains("still runs"));
        pair.port(0).release();
        pair.path.ep.flush(PATIENCE).unwrap();
        assert_eq!(contents(&region), [2, 1, 1, 1, 1, 1, 1, 1]);
    }
}

#[test]
#[expect(unsafe_code, reason = "a raw call is under test")]
fn a_short_raw_put_behind_a_long_queue_is_copied_and_has_no_ticket() {
    let pair = Pair::new([Model::rc()]);
    pair.port(0).choke();
    (0..256).for_each(|_| pair.path.put(0, 1));
    let mut word = 7_u64.to_ne_bytes();
    // SAFETY: with no ticket the word is free again, and with one the test ends before any progress.
    let memory = unsafe { ucp_core::raw::Memory::contiguous(word.as_ptr(), 8) };
    assert!(pair.path.ep.raw().put(memory, &pair.path.key, 8).unwrap().is_none());
    word.fill(0);
    pair.port(0).unchoke();
    pair.path.ep.flush(PATIENCE).unwrap();
    assert_eq!(pair.path.word(8), 7);
}

#[test]
fn accumulate_gives_the_same_on_the_cpu_and_on_a_device() {
    let pair = Pair::new([Model::rc()]);
    let builder = pair.target.context.region_builder(Rights::ALL);
    for builder in [builder.clone(), builder.atomic_device("sim0")] {
        let region = builder.register([1u32, 2, 3, 4].map(u32::to_ne_bytes).concat()).unwrap();
        let (ep, key) = (&pair.path.ep, pair.origin.key_to(&region));
        ep.accumulate(ucp_core::Reduce::Sum, &[10u32, 20, 30], &key, 4, PATIENCE).unwrap();
        ep.flush(PATIENCE).unwrap();
        assert_eq!(ep.fetch_accumulate(ucp_core::Reduce::Max, 15u32, &key, 4, PATIENCE), Ok(12));
        assert_eq!(contents(&region), [1u32, 15, 23, 34].map(u32::to_ne_bytes).concat());
    }
}
