//! The endpoints that a listener and its client get.

use std::{io::Write, sync::mpsc, time::Duration};

use rucx::{Connector, Endpoint, ErrorKind, FlushMode, LaneStatus, Rights, Worker};

use crate::{
    assert_reaches, idle_worker, join, knock, listener, request,
    requests::deaf_port,
    support::{PATIENCE, kind, role},
    worker,
};

fn failure(worker: &Worker, endpoint: &Endpoint) -> ErrorKind {
    worker.wait_until(PATIENCE, || endpoint.error().is_some()).unwrap();
    endpoint.error().unwrap().kind()
}

#[test]
fn both_ends_work_over_the_best_lane_and_outlive_the_listener() {
    for (transports, best) in [("tcp", "tcp"), ("sm,tcp", "shm")] {
        let (client, server) = (worker(transports), worker(transports));
        let (endpoint, accepted) = join(&listener(), &client, &server);
        assert_reaches(&server, &accepted, &client);
        assert_reaches(&client, &endpoint, &server);
        let lanes = endpoint.lanes().unwrap().into_iter();
        let used = lanes.filter(|it| it.status == LaneStatus::Connected).map(|it| it.transport);
        assert_eq!(Vec::from_iter(used), [best]);
    }
}

#[test]
fn operations_posted_before_the_answer_wait_for_it() {
    let (client, server, listener) = (worker("tcp"), worker("tcp"), listener());
    let region = server.context().register(vec![0; 4], Rights::ALL).unwrap();
    let key = client.context().unpack_key(region.key()).unwrap();
    let connecting = Connector::new().start(&client, listener.local_addr()).unwrap();
    connecting.endpoint().try_put(&[1; 4], &key, 0).unwrap();
    let mut flush = connecting.endpoint().start_flush(FlushMode::Remote).unwrap();
    let incoming = listener.wait(&server, PATIENCE).unwrap();
    assert_eq!(kind(flush.wait(Duration::from_millis(20))), ErrorKind::TimedOut);
    let _accepted = incoming.accept(&server, &[]).unwrap();
    flush.wait(PATIENCE).unwrap();
    assert_eq!(region.load::<u32>(0), Ok(0x0101_0101));
}

#[test]
fn they_fail_with_a_refusal_a_withdrawal_or_nobody_listening() {
    let (client, listener, (_port, nobody)) = (idle_worker("tcp"), listener(), deaf_port());
    for expected in [ErrorKind::Refused, ErrorKind::Cancelled, ErrorKind::NotListening] {
        let to = if expected == ErrorKind::NotListening { nobody } else { listener.local_addr() };
        let connecting = Connector::new().start(&client, to).unwrap();
        let endpoint = connecting.endpoint().clone();
        let send = endpoint.start_send(1, &[], vec![]);
        match expected {
            ErrorKind::Refused => listener.wait(&client, PATIENCE).unwrap().refuse(""),
            ErrorKind::Cancelled => drop(connecting),
            _ => {}
        }
        let sent = send.map_err(rucx::Error::from).and_then(|it| Ok(it.wait(PATIENCE)?));
        assert_eq!((kind(sent), failure(&client, &endpoint)), (expected, expected));
    }
}

#[test]
fn closing_either_end_tells_the_other() {
    for transports in ["tcp", "sm"] {
        let (client, server, listener) = (worker(transports), worker(transports), listener());
        let (endpoint, accepted) = join(&listener, &client, &server);
        endpoint.close(PATIENCE).unwrap();
        assert!(matches!(failure(&server, &accepted), ErrorKind::PeerClosed | ErrorKind::PeerLost));

        let (endpoint, accepted) = join(&listener, &client, &server);
        assert_reaches(&client, &endpoint, &server);
        accepted.close(PATIENCE).unwrap();
        assert_eq!(failure(&client, &endpoint), ErrorKind::PeerClosed);
    }
}

#[test]
fn an_endpoint_that_is_closed_before_its_client_has_come_fails_the_client() {
    for transports in ["tcp", "sm"] {
        // The server doesn't poll meanwhile, or the client might come first.
        let (client, server) = (worker(transports), idle_worker(transports));
        let listener = listener();
        let connecting = Connector::new().start(&client, listener.local_addr()).unwrap();
        drop(listener.wait(&server, PATIENCE).unwrap().accept(&server, &[]).unwrap());
        assert_eq!(failure(&server, connecting.endpoint()), ErrorKind::PeerLost);
    }
}

#[test]
fn an_accepted_endpoint_fails_if_its_client_goes_before_it_has_connected() {
    let (client, server, listener) = (idle_worker("tcp"), idle_worker("tcp"), listener());
    let mut stream = knock(listener.local_addr());
    stream.write_all(&request(1, client.address())).unwrap();
    let accepted = listener.wait(&server, PATIENCE).unwrap().accept(&server, &[]).unwrap();
    drop(stream);
    assert_eq!(failure(&server, &accepted), ErrorKind::PeerLost);
}

#[test]
fn a_client_that_shares_no_transport_with_the_server_fails_both_ends() {
    let (client, server, listener) = (idle_worker("sm"), idle_worker("tcp"), listener());
    let mut connecting = Connector::new().start(&client, listener.local_addr()).unwrap();
    let accepted = listener.wait(&server, PATIENCE).unwrap().accept(&server, &[]);
    let error = connecting.wait(&client, PATIENCE).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
    assert_eq!(failure(&server, &accepted.unwrap()), ErrorKind::PeerLost);
}

#[test]
fn a_message_is_delivered_though_its_client_exits_before_the_server_polls() {
    outlives_its_client("tcp");
}

#[test]
fn so_is_one_over_shared_memory() {
    outlives_its_client("sm");
}

fn outlives_its_client(transport: &str) {
    let client = role("client", |test| {
        let worker = rucx::init().unwrap().worker().unwrap();
        let address = String::from_utf8(test.recv()).unwrap();
        let (endpoint, _) = Connector::new().connect(&worker, address, PATIENCE).unwrap();
        endpoint.send(1, &[], b"result", PATIENCE).unwrap();
        std::mem::forget((endpoint, worker));
    });
    let (server, listener) = (idle_worker(transport), listener());
    let (sender, received) = mpsc::channel();
    server.on_message(1, move |message| sender.send(message.take_data()).unwrap());
    let mut client = client.env("UCX_TLS", transport).spawn();
    client.send(listener.local_addr().to_string().as_bytes());
    let accepted = listener.wait(&server, PATIENCE).unwrap().accept(&server, &[]).unwrap();
    client.finish();
    std::thread::sleep(Duration::from_millis(500));
    assert_eq!(failure(&server, &accepted), ErrorKind::PeerLost);
    server.progress();
    assert_eq!(received.try_recv().as_deref(), Ok(&b"result"[..]));
}
