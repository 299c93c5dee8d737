//! Peers that die, stall, leave or crowd in, and lanes that don't connect.

use std::{rc::Rc, time::Duration};

use ucp_core::{AtomicOp, CloseMode, ErrorKind, LaneStatus, Order, Rights};
use uct_sim::{Fault, Hold, Model, Network};

use crate::support::*;

#[test]
fn every_request_ends_when_the_peer_is_killed_at_any_step() {
    for (name, lanes) in slow_mixes() {
        for steps in 0.. {
            let pair = Pair::unconnected(0, lanes.clone());
            let Path { ep, key, .. } = &pair.path;
            let mut put = ep.start_put(vec![1; 10_000], key, 0).unwrap();
            let mut get = ep.start_get(vec![0; 3000], key, 0).unwrap();
            let mut fetch = ep.start_fetch(AtomicOp::Add(1_u64), key, FLAG).unwrap();
            let mut flush = pair.path.start_flush();
            let mut close = ep.clone().start_close(CloseMode::Flush).unwrap();
            (0..steps).for_each(|_| _ = pair.network.step());
            if close.test().is_some() {
                assert!(steps > 4 && close.test() == Some(Ok(())), "{name}");
                break;
            }

            pair.target.crash();
            pair.network.run_for(Duration::from_millis(1));
            assert!(put.has_ended() && get.has_ended() && fetch.test().is_some());
            let outcome = flush.test().unwrap().map_err(|error| error.kind());
            assert_eq!(close.test().unwrap().map_err(|error| error.kind()), outcome);
            match outcome {
                Ok(()) => assert_eq!(pair.path.word(9992), u64::from_ne_bytes([1; 8])),
                Err(kind) => assert!(
                    matches!(kind, ErrorKind::PeerLost | ErrorKind::Unreachable),
                    "{name}: {:?}",
                    ep.error()
                ),
            }
            assert_eq!(pair.network.counters().open_connections, 0, "{name}, step {steps}");
        }
    }
}

#[test]
fn a_dead_peer_gives_an_error_as_soon_as_the_transport_has_noticed() {
    let pair = Pair::new([Model::stream().detection_time(Duration::from_secs(3))]);
    let (start, heard) = (pair.network.elapsed(), Log::new());
    pair.path.ep.on_failure(heard.writer());
    pair.target.crash();
    pair.path.put(0, 1);
    let error = pair.path.ep.flush(PATIENCE).unwrap_err();
    assert_eq!(pair.network.elapsed() - start, Duration::from_secs(3));
    assert_eq!(heard.take(), [error]);
}

#[test]
fn a_failure_hook_waits_for_the_peers_backlog_however_seldom_the_program_polls() {
    let Pair { path, origin, target, network } =
        Pair::new([Model::stream().poll_limit(1).queue_depth(200)]);
    let (back, heard) = (target.path_to(&origin), Log::new());
    back.put(0, 1);
    back.ep.flush(PATIENCE).unwrap();
    path.ep.on_failure(heard.writer());
    origin.stall();
    (0..100).for_each(|tag| back.ep.send_tagged(tag, &[0; 100], PATIENCE).unwrap());
    network.run_until_idle();
    drop(target);
    for _ in 0..300 {
        network.run_for(Duration::from_secs(2));
        origin.worker.progress();
    }
    assert_eq!(heard.take().len(), 1);
    assert_eq!(origin.worker.snapshot().unwrap().unexpected_messages, 100);
}

#[test]
fn a_cut_link_fails_every_request_on_it_and_spares_the_targets_other_peers() {
    on_slow_mixes(|pair| {
        let (pair, soon) = (pair.connected(), Duration::from_millis(1));
        let neighbour = Rank::new(&pair.network);
        let spared = neighbour.path_to(&pair.target);
        spared.fill(2);
        pair.ports().for_each(|port| port.hold(Hold::Completions));
        pair.path.fill(1);
        let get = pair.path.ep.start_get(vec![0; 8], &pair.path.key, FLAG).unwrap();
        let worker_flush = pair.origin.worker.start_flush(Default::default()).unwrap();
        let flushes = [pair.path.start_flush(), worker_flush];
        pair.ports().for_each(|port| port.break_connections());
        pair.ports().for_each(|port| port.release());

        assert_eq!(get.wait(soon).unwrap_err().error().kind(), ErrorKind::PeerLost);
        assert_eq!(flushes.map(|mut flush| kind(flush.wait(soon))), [ErrorKind::PeerLost; 2]);
        spared.ep.flush(PATIENCE).unwrap();
        assert!(spared.is_filled(2));
    });
}

#[test]
fn a_loop_of_puts_and_flushes_on_mapped_memory_notices_a_crash() {
    let pair = Pair::new([Model::mm()]);
    pair.origin.stall();
    pair.target.crash();
    let Path { ep, key, .. } = &pair.path;
    let failed = (0..1000).find_map(|_| {
        pair.network.run_for(Duration::from_micros(1));
        ep.put(&[1], key, 0, PATIENCE).and_then(|()| ep.flush(PATIENCE)).err()
    });
    assert_eq!(failed.unwrap().kind(), ErrorKind::PeerLost);
}

#[test]
fn a_stalled_peer_does_not_slow_the_others() {
    for lane in [rings(), Model::ugni_smsg()] {
        let pair = Pair::new([lane.queue_depth(2)]);
        let time = || {
            let start = pair.network.elapsed();
            pair.path.fill(1);
            pair.path.ep.flush(PATIENCE).unwrap();
            pair.network.run_until_idle();
            pair.network.elapsed() - start
        };
        // The first round also names the region.
        time();
        let (alone, sleeper) = (time(), Rank::new(&pair.network));
        sleeper.stall();
        let stuck = pair.origin.path_to(&sleeper);
        stuck.fill(1);
        assert!(pair.is_stuck(&mut stuck.start_flush()));
        assert_eq!(time(), alone);
    }
}

#[test]
fn the_deadline_ends_a_flush_to_a_target_that_never_polls_and_the_endpoint_goes_on() {
    let pair = Pair::new([Model::stream()]);
    pair.target.stall();
    pair.path.put(0, 1);
    let start = pair.network.elapsed();
    assert_eq!(kind(pair.path.ep.flush(PATIENCE)), ErrorKind::TimedOut);
    assert_eq!(pair.network.elapsed() - start, PATIENCE);
    pair.target.resume();
    pair.path.ep.flush(PATIENCE).unwrap();
    assert_eq!(pair.path.word(0), 1);
}

#[test]
fn a_close_whose_deadline_passes_cancels_what_is_left() {
    let pair = Pair::new([Model::stream()]);
    pair.target.stall();
    pair.path.put(0, 1);
    assert_eq!(kind(pair.path.ep.clone().close(PATIENCE)), ErrorKind::TimedOut);
    assert_eq!(pair.network.counters().open_connections, 0);
    assert_eq!(kind(pair.origin.worker.flush(PATIENCE)), ErrorKind::Cancelled);
}

#[test]
fn both_sides_close_at_once_and_leak_no_connection() {
    on_every_mix(|pair| {
        let paths = [&pair.path, &pair.target.path_to(&pair.origin)];
        paths.iter().for_each(|path| path.fill(1));
        let closes = paths.map(|path| path.ep.clone().start_close(CloseMode::Flush).unwrap());
        assert_eq!(kind(pair.path.ep.try_put(&[1], &pair.path.key, 0)), ErrorKind::Closed);
        closes.into_iter().for_each(|mut close| close.wait(PATIENCE).unwrap());
        assert!(paths.iter().all(|path| path.is_filled(1)));
        assert_eq!(pair.network.counters().open_connections, 0);
    });
}

#[test]
fn a_peer_that_leaves_in_order_fails_nothing_that_it_had_applied() {
    for lane in [rings(), Model::ugni_smsg(), Model::stream()] {
        let Pair { path, origin, target, network } = Pair::new([lane]);
        (0..3).for_each(|word| path.put(8 * word, 1));
        assert!(network.run_until(|| path.word(16) == 1));
        drop(target);
        network.run_until_idle();
        assert_eq!(path.ep.error().unwrap().kind(), ErrorKind::PeerClosed);
        origin.worker.flush(PATIENCE).unwrap();
        path.ep.close(PATIENCE).unwrap();
        assert_eq!(network.counters().open_connections, 0);
    }
}

#[test]
fn a_peer_that_leaves_in_order_fails_what_it_had_not_applied() {
    on_slow_mixes(|pair| {
        let Pair { path, origin, target, .. } = pair.connected();
        path.put(0, 1);
        drop(target);
        assert_eq!(kind(path.ep.close(PATIENCE)), ErrorKind::PeerClosed);
        assert_eq!(kind(origin.worker.flush(PATIENCE)), ErrorKind::PeerClosed);
    });
}

#[test]
fn a_rail_that_closes_first_does_not_lose_the_last_acknowledgements() {
    let pair = Pair::new([Model::ugni_rdma(), Model::stream()]);
    let Pair { path, origin, target, network } = pair;
    (0..2).for_each(|_| path.ep.try_atomic(AtomicOp::Add(1_u64), &path.key, 0).unwrap());
    assert!(network.run_until(|| path.word(0) == 2));
    drop(target);
    network.run_until_idle();
    origin.worker.flush(PATIENCE).unwrap();
}

#[test]
fn the_next_lane_takes_over_from_one_that_does_not_connect_and_says_why() {
    for fault in [Fault::ConnectError, Fault::LateConnectError] {
        let pair = Pair::unconnected(0, [Model::rc(), Model::stream()]);
        pair.port(0).inject(fault, 1);
        pair.path.fill(1);
        pair.path.ep.flush(PATIENCE).unwrap();
        assert!(pair.path.is_filled(1));
        let [rc, stream] = &pair.path.ep.lanes().unwrap()[..] else { panic!("two lanes") };
        assert_eq!((rc.status, stream.status), (LaneStatus::Refused, LaneStatus::Connected));
        assert!(rc.reason.contains(&format!("{fault:?}")), "{rc:?}");
    }
}

#[test]
fn an_endpoint_whose_every_lane_fails_to_connect_names_them_all() {
    let pair = Pair::unconnected(0, [Model::rc(), Model::stream()]);
    pair.ports().for_each(|port| port.inject(Fault::LateConnectError, 1));
    pair.path.put(0, 1);
    let error = pair.path.ep.flush(PATIENCE).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(["rc/sim0", "stream/sim1"].iter().all(|lane| error.to_string().contains(lane)));
}

#[test]
fn an_operation_whose_only_lane_does_not_connect_gets_that_lanes_error() {
    let pair = Pair::unconnected(0, [Model::ugni_rdma(), Model::ugni_smsg()]);
    pair.port(1).inject(Fault::LateConnectError, 1);
    pair.path.ep.try_atomic(AtomicOp::Add(1_u64), &pair.path.key, 0).unwrap();
    let error = pair.path.ep.flush(PATIENCE).unwrap_err();
    assert!(error.kind() == ErrorKind::Unreachable && error.to_string().contains("ugni_smsg/sim1"));

    let pair = Pair::unconnected(0, [Model::ugni_rdma(), Model::cuda_copy()]);
    pair.target.node.port(1).inject(Fault::RegisterError, 1);
    pair.port(0).inject(Fault::ConnectError, 1);
    let (_region, key) = pair.heap();
    assert_eq!(kind(pair.path.ep.try_put(&[1], &key, 0)), ErrorKind::Unreachable);
}

#[test]
fn a_rail_keeps_its_operations_when_its_sibling_fails_and_another_transport_is_cheapest() {
    let slow = Model::ugni_rdma().latency(Duration::from_micros(9));
    let pair = Pair::unconnected(0, [Model::ugni_rdma(), Model::cuda_copy(), slow.queue_depth(1)]);
    pair.port(0).inject(Fault::LateConnectError, 1);
    pair.target.node.port(0).inject(Fault::RegisterError, 1);
    pair.target.node.port(1).inject(Fault::RegisterError, 1);
    let path = pair.origin.path_to(&pair.target);
    path.put(FLAG, 1);
    path.fill(1);
    path.ep.flush(PATIENCE).unwrap();
    assert!(path.is_filled(1));
}

#[test]
fn memory_that_can_not_be_mapped_or_pinned_is_reached_by_messages() {
    let pair = Pair::new([Model::mm()]);
    pair.port(0).inject(Fault::UnpackError, 1);
    let unmapped = pair.origin.path_to(&pair.target);
    assert_eq!(kind(unmapped.key.as_ptr()), ErrorKind::PermissionDenied);

    let other = Pair::new([Model::rc()]);
    other.target.node.port(0).inject(Fault::RegisterError, 1);
    let unpinned = other.origin.path_to(&other.target);
    assert_eq!(unpinned.region.pin_errors().count(), 1);

    for (path, network) in [(unmapped, &pair.network), (unpinned, &other.network)] {
        path.fill(1);
        path.ep.flush(PATIENCE).unwrap();
        assert!(
            path.is_filled(1) && network.counters().rma == 0 && network.counters().messages > 0
        );
    }
}

#[test]
fn puts_take_the_message_lane_while_their_rail_is_withdrawn() {
    let pair = Pair::new([Model::ugni_rdma(), Model::ugni_smsg()]);
    pair.port(0).withdraw();
    pair.path.fill(1);
    pair.path.ep.flush(PATIENCE).unwrap();
    assert!(pair.path.is_filled(1) && pair.network.counters().rma == 0);
}

#[test]
fn a_lane_with_no_messages_waits_out_its_withdrawal_and_refuses_cpu_atomics() {
    let pair = Pair::new([Model::cuda_copy()]);
    let add = pair.path.ep.try_atomic(AtomicOp::Add(1_u64), &pair.path.key, 0);
    assert_eq!(kind(add), ErrorKind::Unsupported);
    pair.port(0).withdraw();
    pair.network.run_until_idle();
    pair.path.fill(1);
    let mut flush = pair.path.start_flush();
    assert!(pair.is_stuck(&mut flush));
    pair.port(0).restore();
    flush.wait(PATIENCE).unwrap();
    assert!(pair.path.is_filled(1));
}

#[test]
fn a_target_whose_reply_fails_drops_only_that_connection() {
    let pair = Pair::new([Model::ugni_smsg()]);
    let other = pair.origin.path_to(&pair.target);
    pair.target.node.port(0).inject(Fault::ReplyError, 1);
    assert_eq!(kind(pair.path.ep.get(&mut [0], &pair.path.key, 0, PATIENCE)), ErrorKind::Io);
    other.ep.get(&mut [0], &other.key, 0, PATIENCE).unwrap();
}

#[test]
fn hundreds_of_connections_arrive_at_once() {
    let network = Rc::new(Network::new(0, [Model::rc().poll_limit(4)]));
    let target = Rank::new(&network);
    let path = target.path_to(&target);
    let ranks: Vec<_> = (0..300).map(|_| Rank::new(&network)).collect();
    for rank in &ranks {
        rank.node.port(0).hold(Hold::Everything);
        let ep = rank.worker.connect(target.worker.address()).unwrap();
        ep.try_atomic(AtomicOp::Add(1_u64), &rank.key_to(&path.region), 0).unwrap();
    }
    network.run_until_idle();
    ranks.iter().for_each(|rank| rank.node.port(0).release());
    ranks.iter().for_each(|rank| rank.worker.flush(PATIENCE).unwrap());
    assert_eq!(path.word(0), 300);
}

#[test]
fn a_connection_that_failed_to_give_a_window_is_given_no_atomic() {
    let pair = Pair::new([Model::rc().windows(512).carries_acknowledgements(true)]);
    let builder = pair.target.context.region_builder(Rights::ALL).atomic_device("sim0");
    let region = builder.allocate(8).unwrap();
    // A message that is too long for a record leaves no window open.
    pair.path.ep.send_tagged(0, &[0; 1000], PATIENCE).unwrap();
    pair.path.ep.flush(PATIENCE).unwrap();
    pair.port(0).inject(Fault::PostError, 1);
    let fetch = pair.path.ep.fetch(AtomicOp::Add(1_u64), &pair.origin.key_to(&region), 0, PATIENCE);
    assert_eq!((kind(fetch), pair.port(0).counters().rma), (ErrorKind::Io, 0));
}

#[test]
fn the_flush_of_a_client_waits_until_it_has_connected() {
    let delay = Duration::from_secs(1);
    let pair = Pair::unconnected(0, [Model::stream().connect_time(delay)]);
    let (client, server) = (&pair.origin.worker, &pair.target.worker);
    let (_accepted, invitation) = server.raw().expect(client.address(), Order::Relaxed).unwrap();
    let (endpoint, dialler) = client.raw().connect_later(Order::Relaxed).unwrap();
    dialler.dial(server.address(), invitation.ticket()).unwrap();
    assert_eq!(kind(endpoint.flush(delay / 4)), ErrorKind::TimedOut);
    endpoint.flush(PATIENCE).unwrap();
}

#[test]
fn a_worker_that_is_dropped_reports_none_of_its_peers_as_gone() {
    let (pair, gone) = (Pair::new([Model::stream()]), Log::new());
    let note = gone.writer();
    pair.target.worker.on_peer_gone(move |peer, _| note(peer.id));
    pair.path.put(0, 1);
    pair.network.run_until_idle();
    assert_eq!(pair.target.worker.peers().len(), 1);
    drop(pair.target);
    assert_eq!(gone.take(), []);
}
