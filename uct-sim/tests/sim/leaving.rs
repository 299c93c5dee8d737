//! What has returned, leaves: with no further call, and whatever its sender does next.

use std::{
    collections::VecDeque,
    rc::Rc,
    time::{Duration, Instant},
};

use ucp_core::{AtomicOp, CloseMode, Context, Rights};
use uct_sim::{Hold, Model, Network};

use crate::support::*;

#[test]
fn puts_and_atomics_arrive_while_their_origin_computes() {
    let device = Model::rc().connect_time(Duration::ZERO).batches(true);
    for lane in [windows(), rings(), Model::stream().connect_time(Duration::ZERO), device] {
        let network = Rc::new(Network::new(0, [lane]));
        let target = Rank::new(&network);
        let region = target.context.register(vec![0; 256], Rights::ALL).unwrap();
        // On the system's clock a worker has its timer. Nobody polls this one.
        let context = Context::builder().domains(network.add_node().domains()).build().unwrap();
        let (origin, key) = (context.worker().unwrap(), context.unpack_key(region.key()).unwrap());
        let ep = origin.connect(target.worker.address()).unwrap();
        let arrives = |offset: usize, value: u64| {
            let deadline = Instant::now() + Duration::from_secs(60);
            while region.load::<u64>(offset) != Ok(value) {
                assert!(Instant::now() < deadline, "{value} never came to {offset}");
                network.run_until_idle();
                std::thread::sleep(Duration::from_micros(200));
            }
        };
        (0..16).for_each(|word| ep.try_put(&7_u64.to_ne_bytes(), &key, 8 * word).unwrap());
        (0..16).for_each(|word| arrives(8 * word, 7));
        (0..16).for_each(|_| ep.try_atomic(AtomicOp::Add(1_u64), &key, 128).unwrap());
        arrives(128, 16);
    }
}

#[test]
fn a_message_is_complete_only_once_it_has_left() {
    let pair = Pair::new([Model::stream().send_queue(true)]);
    pair.target.worker.on_message(0, |_| ());
    let mut sends = [(); 3].map(|()| pair.path.ep.start_send(0, &[], vec![1; 100]).unwrap());
    pair.origin.worker.progress();
    assert!(!sends.iter_mut().any(|send| send.has_ended()));
    pair.target.stall();
    pair.network.run_until_idle();
    assert!(sends.into_iter().all(|send| send.wait(Duration::ZERO).is_ok()));
}

#[test]
fn a_record_has_not_left_before_the_message_ahead_of_it() {
    // More than the shelf holds, so each put ends with a message and then a record.
    for len in (9..16).map(|pieces| pieces * 8192 + 8) {
        let Pair { path, origin, target, network } = Pair::new([windows().send_queue(true)]);
        let region = target.context.register(vec![0; len], Rights::ALL).unwrap();
        let key = origin.key_to(&region);
        path.ep.put(&[1], &key, 0, PATIENCE).unwrap();
        path.ep.flush(PATIENCE).unwrap();
        target.stall();
        drop(path.ep.start_put(vec![1; len], &key, 0).unwrap());
        path.ep.start_send_tagged(5, vec![1; 8]).unwrap().wait(PATIENCE).unwrap();
        drop((origin, path));
        network.run_until_idle();
        target.resume();
        assert_eq!(target.worker.receive(5, &mut [0; 8], PATIENCE).map(|it| it.len), Ok(8));
    }
}

/// The origin puts, sends to a target that is busy, and then ends as `end` does.
fn a_completed_message_outlives(end: impl Fn(Path, Rank)) {
    let queues = [Model::stream(), Model::rc()].map(|lane| lane.send_queue(true));
    for lane in [windows(), rings(), Model::rc()].into_iter().chain(queues) {
        let Pair { path, origin, target, network } = Pair::new([lane]);
        let handled = Log::new();
        let write = handled.writer();
        target.worker.on_message(0, move |message| write(message.data().to_vec()));
        let region = target.context.allocate(8, Rights::ALL).unwrap();
        target.stall();
        path.ep.try_put(&[1; 8], &origin.key_to(&region), 0).unwrap();
        path.ep.send(0, &[], b"result", PATIENCE).unwrap();
        path.ep.send_tagged(5, b"tagged", PATIENCE).unwrap();
        end(path, origin);
        network.run_until_idle();

        target.resume();
        assert_eq!(target.worker.receive(5, &mut [0; 6], PATIENCE).map(|it| it.len), Ok(6));
        assert_eq!(handled.take(), [b"result"]);
    }
}

#[test]
fn a_long_reply_reaches_a_client_that_has_closed_meanwhile() {
    for lane in [windows(), Model::ugni_smsg(), Model::stream().send_queue(true)] {
        let (pair, endpoints) = (Pair::new([lane.queue_depth(1)]), Log::new());
        let write = endpoints.writer();
        pair.target.worker.on_message(0, move |it| write(it.reply_endpoint().unwrap().clone()));
        pair.path.ep.send(0, &[], &[], PATIENCE).unwrap();
        pair.network.run_until_idle();
        let reply = endpoints.take()[0].start_send_tagged_sync(1, noise(2500)).unwrap();
        pair.path.ep.clone().close(PATIENCE).unwrap();

        let mut into = vec![0; 2500];
        pair.origin.worker.receive(1, &mut into, PATIENCE).unwrap();
        assert_eq!(into, *reply.wait(PATIENCE).unwrap());
    }
}

#[test]
fn a_long_message_that_its_senders_goodbye_cuts_short_fails_at_both_ends() {
    // One turn sends 4 MiB.
    for len in [6 << 20, 10 << 20, 14 << 20] {
        let Pair { path, origin, target, network } =
            Pair::new([Model::stream().messages(1 << 20).queue_depth(64)]);
        let mut receive = target.worker.start_receive(5, vec![0; len]);
        let send = path.ep.start_send_tagged(5, vec![1; len]).unwrap();
        origin.stall();
        network.run_until_idle();
        origin.resume();
        origin.worker.progress();
        drop((origin, path));
        network.run_until_idle();
        let outcomes = (send.wait(PATIENCE).is_ok(), receive.wait(PATIENCE).is_ok());
        assert_eq!(outcomes, (len < 8 << 20, len < 8 << 20), "{len} bytes");
    }
}

#[test]
fn a_completed_message_outlives_its_worker() {
    a_completed_message_outlives(|path, origin| drop((origin, path)));
}

#[test]
fn a_completed_message_outlives_a_close_that_does_not_wait() {
    a_completed_message_outlives(|path, _origin| {
        path.ep.start_close(CloseMode::Leave).unwrap().wait(PATIENCE).unwrap();
    });
}

#[test]
fn a_client_that_has_closed_lets_go_of_a_connection_whose_hello_is_refused() {
    let pair = Pair::unconnected(0, [windows()]);
    let (endpoint, accepted) = pair.listener_ends();
    drop(accepted.start_close(CloseMode::Leave).unwrap());
    endpoint.close(PATIENCE).unwrap();
    pair.network.run_until_idle();
    assert_eq!(pair.port(0).counters().open_connections, 0);
}

#[test]
fn a_forced_close_of_a_reply_endpoint_leaves_the_client_its_connection() {
    let pair = Pair::new([Model::stream()]);
    pair.target.worker.on_message(0, |it| {
        drop(it.reply_endpoint().unwrap().clone().start_close(CloseMode::Force).unwrap())
    });
    pair.path.ep.send(0, &[], &[], PATIENCE).unwrap();
    pair.network.run_until_idle();
    pair.path.put(0, 1);
    pair.path.ep.flush(PATIENCE).unwrap();
    assert_eq!(pair.path.word(0), 1);
}

#[test]
fn a_flushing_close_waits_for_the_data_of_a_receive_that_has_matched() {
    for (lane, client_closes) in [windows(), Model::stream(), Model::rc()]
        .into_iter()
        .flat_map(|lane| [(lane.clone(), false), (lane, true)])
    {
        let pair = Pair::unconnected(0, [lane]);
        let (client, server) = (&pair.origin.worker, &pair.target.worker);
        let (dialled, accepted) = pair.listener_ends();
        let (receiver, closing, sending) =
            if client_closes { (client, dialled, accepted) } else { (server, accepted, dialled) };
        let send = sending.start_send_tagged(0, noise(1 << 20)).unwrap();
        pair.network.run_until_idle();
        let mut receiving = receiver.start_receive(0, vec![0; 1 << 20]);
        closing.close(PATIENCE).unwrap();
        assert!(*receiving.wait(PATIENCE).unwrap().1 == *send.wait(PATIENCE).unwrap());
    }
}

#[test]
fn a_flushing_close_is_not_starved_by_receives_that_match_later() {
    const AT_ONCE: usize = 8;
    // Over the last, a device reads the messages.
    for lane in [windows(), Model::stream(), Model::rc()] {
        let pair = Pair::unconnected(0, [lane]);
        let (client, accepted) = pair.listener_ends();
        let start = || {
            let receive = pair.target.worker.start_receive(0, vec![0; 1 << 20]);
            Some((client.start_send_tagged(0, vec![1; 1 << 20]).ok()?, receive))
        };
        let mut running: VecDeque<_> = (0..AT_ONCE).map_while(|_| start()).collect();
        let mut replace_oldest = || {
            running.extend(start());
            running.pop_front().is_some_and(|(send, _receive)| send.wait(PATIENCE).is_ok())
        };
        assert!(replace_oldest());
        let mut close = accepted.start_close(CloseMode::Flush).unwrap();
        let sent = (0..8 * AT_ONCE).take_while(|_| replace_oldest()).count();
        assert!(sent < 4 * AT_ONCE, "{sent} messages came after the close");
        close.wait(PATIENCE).unwrap();
    }
}

#[test]
fn a_flushing_close_waits_for_a_devices_read_though_a_later_receive_ends_first() {
    let pair = Pair::unconnected(0, [Model::rc()]);
    let ((client, accepted), server) = (pair.listener_ends(), &pair.target.worker);
    let start = |tag| {
        let send = client.start_send_tagged(tag, noise(1 << 20)).unwrap();
        (send, server.start_receive(tag, vec![0; 1 << 20]))
    };
    let (first, _receive) = start(0);
    first.wait(PATIENCE).unwrap();
    pair.target.node.port(0).hold(Hold::Everything);
    let (send, mut read) = start(1);
    pair.network.run_until_idle();
    let mut close = accepted.start_close(CloseMode::Flush).unwrap();
    start(2).1.wait(PATIENCE).unwrap();
    assert!(pair.is_stuck(&mut close) && !read.has_ended());

    pair.target.node.port(0).release();
    assert!(*read.wait(PATIENCE).unwrap().1 == *send.wait(PATIENCE).unwrap());
    close.wait(PATIENCE).unwrap();
}

#[test]
fn a_devices_put_lands_though_both_ends_close_at_once() {
    let pair = Pair::unconnected(0, [Model::rc()]);
    let (client, ep) = pair.listener_ends();
    let path = Path { ep, ..pair.target.path_to(&pair.origin) };
    path.fill(1);
    path.ep.flush(PATIENCE).unwrap();
    pair.target.node.port(0).hold(Hold::Everything);
    path.fill(2);
    let mut closes = [path.ep.clone(), client].map(|it| it.start_close(CloseMode::Flush).unwrap());
    assert!(pair.is_stuck(&mut closes[0]) && path.is_filled(1));

    pair.target.node.port(0).release();
    assert_eq!(closes.map(|mut close| close.wait(PATIENCE)), [Ok(()), Ok(())]);
    assert!(path.is_filled(2));
}
