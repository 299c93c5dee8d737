//! What has left is delivered, however the sender ends; and what shares a system call.

use std::{io::Write, time::Duration};

use uct_core::{ConnId, Disconnect, Header, PendingAdd, Post, Route, conformance::Event};

use crate::side::{CONN, PATIENCE, Side, frame, last_words, noise, take};

const OUT: Route = Route::Outgoing(CONN);

fn post(side: &mut Side, route: Route, arg: u64, payload: &[u8]) {
    let header = Header { tag: 0, arg };
    let post = match route {
        Route::Outgoing(conn) => side.transport.send(conn, header, payload.into()),
        Route::Incoming(to) => side.transport.reply(to, header, payload.into()),
    };
    assert_eq!(post, Ok(Post::Accepted));
}

/// Posts `payload` until one hasn't left, and says how many had.
pub(crate) fn post_while_leaving(side: &mut Side, route: Route, payload: &[u8]) -> u64 {
    let has_left = |arg: &u64| {
        post(side, route, *arg, payload);
        side.transport.push(route);
        side.transport.has_left(route)
    };
    let left = (0..1 << 20).take_while(has_left).count() as u64;
    assert!((1..1 << 20).contains(&left), "{left} messages left, though nobody reads");
    left
}

fn has_input(peer: &std::net::TcpStream) -> bool {
    uct_core::os::sleep([std::os::fd::AsFd::as_fd(peer)], Some(Duration::ZERO))
}

#[test]
fn what_waits_in_the_socket_has_not_left_and_the_route_resumes_when_it_has() {
    for replies in [false, true] {
        let (mut sender, mut receiver) = (Side::new(), Side::new());
        let route = if replies {
            Route::Incoming(receiver.join(CONN, &mut sender))
        } else {
            sender.join(CONN, &mut receiver);
            OUT
        };
        let left = post_while_leaving(&mut sender, route, &[1; 5000]);
        assert_eq!(sender.transport.pending_add(route), Ok(PendingAdd::Queued));
        receiver.reports(left as usize + 1);
        assert_eq!(sender.report(), Event::Resumed(route));
        assert!(sender.transport.has_left(route));
        post_while_leaving(&mut sender, route, &[1; 5000]);
    }
}

#[test]
fn a_close_or_a_drop_delivers_every_message_though_replies_lie_unread() {
    for closes in [false, true] {
        let (mut origin, mut target) = (Side::new(), Side::new());
        let inbound = origin.join(CONN, &mut target);
        post_while_leaving(&mut target, Route::Incoming(inbound), &[2; 5000]);
        let payload = noise(0, 5000);
        let posted = post_while_leaving(&mut origin, OUT, &payload) + 1;
        let _kept = closes.then_some(origin).map(|mut origin| {
            assert_eq!(origin.transport.close(CONN), Disconnect::Released);
            origin
        });
        let message = |arg| Event::Message(inbound, Header { tag: 0, arg }, payload.clone());
        let expected = (0..posted).map(message).chain([Event::Lost(inbound)]);
        assert!(target.reports(posted as usize + 1).into_iter().eq(expected));
    }
}

#[test]
fn a_reset_with_no_cancel_loses_nothing_that_had_arrived() {
    let mut target = Side::new();
    let (mut peer, inbound) = target.let_in();
    peer.write_all(&[frame(1, b"one"), frame(2, b"two")].concat()).unwrap();
    rustix::net::sockopt::set_socket_linger(&peer, Some(Duration::ZERO)).unwrap();
    drop(peer);
    let message = |arg, text: &[u8]| Event::Message(inbound, Header { tag: 0, arg }, text.into());
    assert_eq!(target.reports(3), [message(1, b"one"), message(2, b"two"), Event::Lost(inbound)]);
}

#[test]
fn a_cancel_ends_only_the_link_that_it_names_and_needs_the_secret() {
    let mut target = Side::new();
    let (mut peer, inbound) = target.let_in();
    let mut cancel = target.hello();
    cancel[27] = 1;
    for wrong_byte in [10, 30] {
        let (mut wrong, mut stream) = (cancel.clone(), target.knock());
        wrong[wrong_byte] ^= 1;
        stream.write_all(&wrong).unwrap();
        last_words(&mut stream);
        peer.write_all(&frame(0, b"")).unwrap();
        assert_eq!(target.report(), Event::Message(inbound, Header::default(), vec![]));
    }
    target.knock().write_all(&cancel).unwrap();
    assert_eq!(target.report(), Event::Lost(inbound));
}

#[test]
fn an_evicted_origins_backlog_is_not_delivered() {
    let (mut origin, mut target) = (Side::new(), Side::new());
    let inbound = origin.join(CONN, &mut target);
    post_while_leaving(&mut origin, OUT, &[0; 5000]);
    target.transport.evict(inbound);
    origin.failure();
    assert_eq!((target.progress(), target.recorder.take()), (0, vec![]));
}

#[test]
fn a_corked_frame_waits_for_the_next_which_goes_at_once() {
    let mut side = Side::new();
    let outgoing = (side.join_by_hand(), OUT);
    let (peer, inbound) = side.let_in();
    for (mut peer, route) in [outgoing, (peer, Route::Incoming(inbound))] {
        side.transport.cork(route);
        post(&mut side, route, 1, &[1; 3000]);
        assert!(!has_input(&peer) && !side.transport.has_left(route));
        post(&mut side, route, 2, &[2; 3000]);
        assert_eq!(take(&mut peer, 3008), frame(1, &[1; 3000]));
        assert!(side.transport.has_left(route));
    }
}

#[test]
fn a_run_of_16_kib_frames_shares_a_write_in_either_direction() {
    let mut side = Side::new();
    let outgoing = (side.join_by_hand(), OUT);
    let (peer, inbound) = side.let_in();
    let payload = noise(0, 16 << 10);
    for (mut peer, route) in [outgoing, (peer, Route::Incoming(inbound))] {
        post(&mut side, route, 0, &payload);
        let padding = take(&mut peer, 8)[1];
        assert_eq!(
            take(&mut peer, 8 + payload.len() + usize::from(padding))[padding.into()..],
            frame(0, &payload)
        );
        (1..=12).for_each(|arg| post(&mut side, route, arg, &payload));
        assert!(!has_input(&peer));
        side.transport.push(route);
        assert_eq!(take(&mut peer, 8 + payload.len()), frame(1, &payload));
    }
}

#[test]
fn a_worker_that_does_not_poll_is_handed_128_connections_and_the_rest_later() {
    let (mut origin, mut target) = (Side::new(), Side::new());
    (0..140).for_each(|id| origin.dial(ConnId(id), &target.transport.address()));
    origin.reports(128);
    std::thread::sleep(Duration::from_millis(100));
    assert_eq!(origin.progress(), 0, "more than 128 were let in");
    target.reports(140);
    assert!(origin.reports(12).iter().all(|event| matches!(event, Event::Connected(_))));
}

#[test]
fn connections_that_ended_unused_or_cancelled_make_room_at_a_worker_that_does_not_poll() {
    let (mut origin, target) = (Side::new(), Side::new());
    let deadline = std::time::Instant::now() + PATIENCE;
    for round in 0..400 {
        origin.dial(CONN, &target.transport.address());
        assert_eq!(origin.report(), Event::Connected(CONN));
        if round % 2 == 0 {
            post(&mut origin, OUT, 0, b"given up");
        }
        assert_eq!(origin.transport.disconnect(CONN), Disconnect::Released);
        assert!(std::time::Instant::now() < deadline);
    }
}

#[test]
fn a_cork_holds_a_frame_only_if_its_copy_costs_less_than_its_write() {
    for (len, is_held) in [(64 << 10, true), (100 << 10, false)] {
        let mut side = Side::new();
        let peer = side.join_by_hand();
        side.transport.cork(OUT);
        post(&mut side, OUT, 1, &noise(0, len));
        assert_eq!(has_input(&peer), !is_held, "{len} bytes");
    }
}
