//! A server's view of its peers: who they are, evicting one, and that gone means gone.

use std::sync::{Arc, mpsc};

use rucx::{Endpoint, Error, ErrorKind, PeerInfo, Rights, Worker};

use crate::{
    MOMENT,
    support::{Host, PATIENCE, Pair, Path, on_paths},
};

on_paths! {
    unmapped: [
        a_message_names_its_peer_and_the_worker_lists_that,
        each_way_of_going_is_told_once_and_after_the_peers_messages,
    ],
    served: [
        nothing_of_a_peer_is_applied_once_it_is_gone,
        a_failure_hook_loses_no_message_of_a_peer_that_died_with_unread_input,
        a_failure_hook_follows_the_messages_of_connections_that_were_yet_to_be_seen,
        so_does_that_of_an_endpoint_that_was_made_too_late,
    ],
}

const HELLO: u16 = 1;

fn next<T>(worker: &Worker, events: &mpsc::Receiver<T>) -> T {
    let mut event = None;
    worker.wait_until(PATIENCE, || events.try_recv().map(|it| event = Some(it)).is_ok()).unwrap();
    event.unwrap()
}

fn departures(worker: &Worker) -> mpsc::Receiver<(PeerInfo, Error)> {
    let (sender, departures) = mpsc::channel();
    worker.on_peer_gone(move |peer, reason| drop(sender.send((peer, reason))));
    departures
}

fn say_hello(host: &mut Host, (): ()) {
    host.endpoint().send(HELLO, &[], &[], PATIENCE).unwrap();
    host.endpoint().flush(PATIENCE).unwrap();
}

fn a_message_names_its_peer_and_the_worker_lists_that(path: Path) {
    let first = Pair::both_ways(path, 8);
    let second = first.another(path, 8).connect_back();
    let (worker, mut queue) = (&first.worker, first.worker.message_queue(HELLO));
    assert_eq!(worker.peers(), []);
    for (index, pair) in [&first, &second].into_iter().enumerate() {
        pair.target.begin((), say_hello).end_serving(worker);
        let (message, peers) = (queue.receive(PATIENCE).unwrap(), worker.peers());
        assert_eq!((peers.len(), peers[index].id), (index + 1, message.peer()));
        assert_eq!(message.reply_endpoint().unwrap().peer(), Some(message.peer()));
        assert_eq!(peers[index].address, pair.address);
        assert!(peers[index].name.contains(&pair.target.peer().id().to_string()));
    }
}

fn each_way_of_going_is_told_once_and_after_the_peers_messages(path: Path) {
    use ErrorKind::*;
    for (way, expected) in [PeerClosed, PeerClosed, PeerLost, Refused].into_iter().enumerate() {
        let mut pair = Pair::both_ways(path, 8);
        let (worker, (sender, events)) = (pair.worker.clone(), mpsc::channel());
        let on_hello = sender.clone();
        worker.on_message(HELLO, move |message| on_hello.send((message.peer(), None)).unwrap());
        worker.on_peer_gone(move |peer, why| _ = sender.send((peer.id, Some(why.kind()))));
        pair.target.begin((), say_hello).end_serving(&worker);
        let (peer, _) = next(&worker, &events);
        if expected != Refused {
            pair.target
                .run((), |host, ()| host.endpoint().send(HELLO, &[], &[], PATIENCE).unwrap());
        }
        match way {
            0 => pair.target.run((), |host, ()| host.endpoint = None),
            1 => pair.target.leave(),
            2 => pair.target.kill(),
            _ => assert!(worker.evict(peer)),
        }
        if expected != Refused {
            assert_eq!(next(&worker, &events), (peer, None), "way {way}");
        }
        assert_eq!(next(&worker, &events), (peer, Some(expected)), "way {way}");
        assert!(worker.peers().is_empty() && !worker.evict(peer));
        worker.wait_until(MOMENT, || events.try_recv().is_ok()).unwrap_err();
    }
}

fn nothing_of_a_peer_is_applied_once_it_is_gone(path: Path) {
    const LEN: usize = 8 << 20;
    for is_killed in [false, true] {
        let mut pair = Pair::both_ways(path, 8);
        let (worker, departures) = (pair.worker.clone(), departures(&pair.worker));
        let region = Arc::new(path.region(&pair.context, LEN, Rights::ALL));
        pair.target.run(region.key().to_vec(), |host, key| {
            let key = host.context.unpack_key(&key).unwrap();
            (0..4).for_each(|_| drop(host.endpoint().start_put(vec![1; LEN], &key, 0).unwrap()));
        });
        worker.wait_until(PATIENCE, || region.load(0) == Ok(1u8)).unwrap();
        if is_killed {
            pair.target.kill()
        } else {
            assert!(worker.evict(worker.peers()[0].id))
        }
        next(&worker, &departures);

        let (zeros, mut found) = (vec![0; LEN], vec![1; LEN]);
        region.write(0, &zeros).unwrap();
        if !is_killed {
            let noticing = pair.target.begin((), |host, ()| {
                host.worker().wait_until(PATIENCE, || host.endpoint().error().is_some()).unwrap();
            });
            noticing.end_serving(&worker);
        }
        worker.wait_until(MOMENT, || false).unwrap_err();
        region.read(0, &mut found).unwrap();
        assert!(found == zeros);
        assert!(worker.snapshot().unwrap().endpoints.iter().all(|it| it.peer.is_none()));
    }
}

#[test]
fn a_worker_that_has_evicted_itself_applies_no_more_of_its_puts() {
    let pair = Pair::connected(Path::Loopback, 8);
    assert!(pair.worker.evict(pair.worker.peers()[0].id));
    let put = pair.endpoint.put(&[1; 8], &pair.area.key, 0, PATIENCE);
    put.and_then(|()| pair.endpoint.flush(PATIENCE)).unwrap_err();
    pair.assert_holds(0, &[0; 8]);
    pair.endpoint.send_tagged(1, &[1; 8], PATIENCE).unwrap_err();
}

/// Over TCP that resets its connection, which is then set aside for a moment.
fn a_failure_hook_loses_no_message_of_a_peer_that_died_with_unread_input(path: Path) {
    for _ in 0..8 {
        let (mut pair, (sender, failures)) = (Pair::both_ways(path, 8), mpsc::channel());
        let mut queue = pair.worker.message_queue(HELLO);
        pair.endpoint.on_failure(move |error| drop(sender.send(error)));
        pair.target.begin((), say_hello).end_serving(&pair.worker);
        let back = queue.receive(PATIENCE).unwrap().reply_endpoint().unwrap().clone();
        pair.target.set_serving(false);
        pair.target.run((), |host, ()| host.endpoint().send_tagged(7, b"last", PATIENCE).unwrap());
        back.try_send(HELLO, &[], &[]).unwrap();
        pair.target.kill();
        next(&pair.worker, &failures);
        assert!(pair.worker.probe(7).is_some());
    }
}

/// Has the peer send one message on each of 100 new connections, and die. Then it counts those that came before the hook.
fn messages_before_the_hook(mut pair: Pair, endpoint: fn(&Pair) -> Endpoint) -> usize {
    let (sender, events) = mpsc::channel();
    let on_hello = sender.clone();
    pair.worker.on_message(HELLO, move |_| on_hello.send(true).unwrap());
    pair.target.run(pair.worker.address().to_vec(), |host, address| {
        for endpoint in (0..100).map(|_| host.worker().connect(&address).unwrap()) {
            endpoint.send(HELLO, &[], &[], PATIENCE).unwrap();
            std::mem::forget(endpoint);
        }
    });
    pair.target.kill();
    let endpoint = endpoint(&pair);
    endpoint.on_failure(move |_| sender.send(false).unwrap());
    endpoint.raw().connect();
    std::iter::repeat_with(|| next(&pair.worker, &events)).take_while(|&it| it).count()
}

fn a_failure_hook_follows_the_messages_of_connections_that_were_yet_to_be_seen(path: Path) {
    assert_eq!(
        messages_before_the_hook(Pair::connected(path, 8), |pair| pair.endpoint.clone()),
        100
    );
}

fn so_does_that_of_an_endpoint_that_was_made_too_late(path: Path) {
    assert_eq!(messages_before_the_hook(Pair::new(path, 8), Pair::connect), 100);
}
