//! Established connections: full sockets, bad frames, hot links and endings.

use std::{io::Write, time::Duration};

use uct_core::{
    ConnId, Disconnect, ErrorKind, Header, PendingAdd, Post, Route, View, conformance::Event,
};

use crate::side::{CONN, PATIENCE, Side, config, domain, frame, last_words, noise, take};

/// Posts numbered slices of `source` until the route is full, and returns them.
fn fill<'a>(
    side: &mut Side,
    route: Route,
    source: &'a [u8],
    len: usize,
) -> Vec<(Header, &'a [u8])> {
    let mut posted = Vec::new();
    loop {
        let header = Header { tag: 1, arg: posted.len() as u64 };
        let payload = &source[posted.len() % 100..][..len];
        let post = match route {
            Route::Outgoing(conn) => side.transport.send(conn, header, payload.into()),
            Route::Incoming(to) => side.transport.reply(to, header, payload.into()),
        };
        if post.unwrap() == Post::Full {
            return posted;
        }
        posted.push((header, payload));
        assert!(posted.len() * len < 1 << 30, "there is no back-pressure");
    }
}

/// Frames that no worker sends.
fn bad_frames() -> [Vec<u8>; 5] {
    let word = |word: u64| word.to_le_bytes().to_vec();
    let too_long = ((1 << 20) + 1) << 8;
    [vec![0; 8], noise(1, 500), word(too_long | 0xf1), word(64 << 8 | 0xf5), word(0x1f3)]
}

#[test]
fn writes_that_the_socket_takes_in_part_arrive_whole() {
    let source = noise(0, (1 << 20) + 100);
    for len in [1000, 16_383, 16_384, 700_001, 1 << 20] {
        let (mut origin, mut target) = (Side::new(), Side::new());
        let inbound = origin.join(CONN, &mut target);
        let posted = fill(&mut origin, Route::Outgoing(CONN), &source, len);
        assert_eq!(origin.transport.pending_add(Route::Outgoing(CONN)), Ok(PendingAdd::Queued));
        std::thread::scope(|scope| {
            scope.spawn(|| assert_eq!(origin.report(), Event::Resumed(Route::Outgoing(CONN))));
            let expected =
                posted.iter().map(|&(head, data)| Event::Message(inbound, head, data.into()));
            assert!(target.reports(posted.len()).into_iter().eq(expected), "{len} bytes each");
        });
    }
}

#[test]
fn a_target_that_does_not_poll_is_slow_and_not_dead() {
    let (mut origin, mut target) = (Side::new(), Side::new());
    origin.join(CONN, &mut target);
    let source = noise(0, 2000);
    let mut posted = 0;
    // Until the kernel's buffers have stopped growing, and then for longer than the timeout.
    loop {
        posted += fill(&mut origin, Route::Outgoing(CONN), &source, 1000).len();
        if !origin.sleep(Duration::from_secs(4)) {
            break;
        }
        origin.progress();
    }
    assert_eq!(origin.transport.pending_add(Route::Outgoing(CONN)), Ok(PendingAdd::Queued));
    std::thread::scope(|scope| {
        scope.spawn(|| assert_eq!(origin.report(), Event::Resumed(Route::Outgoing(CONN))));
        target.reports(posted);
    });
}

#[test]
fn an_oversized_message_is_refused_with_the_limit() {
    let (mut origin, mut target) = (Side::new(), Side::new());
    origin.join(CONN, &mut target);
    let payload = vec![0; origin.transport.capabilities().max_message + 1];
    let error = origin.transport.send(CONN, Header::default(), payload[..].into()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LimitExceeded);
}

#[test]
fn a_bad_frame_from_an_origin_ends_only_its_connection() {
    let (mut origin, mut target) = (Side::new(), Side::new());
    let sound = origin.join(CONN, &mut target);
    for bad in bad_frames().into_iter().chain([0xf3u64.to_le_bytes().into()]) {
        let (mut peer, inbound) = target.let_in();
        peer.write_all(&[frame(1, b"before"), bad, frame(2, b"after")].concat()).unwrap();
        let before = Event::Message(inbound, Header { tag: 0, arg: 1 }, b"before".into());
        assert_eq!(target.reports(2), [before, Event::Lost(inbound)]);
        assert_eq!(last_words(&mut peer), []);
        origin.tell(CONN, &mut target, sound, 1);
    }
}

#[test]
fn a_bad_frame_from_a_target_is_a_protocol_error() {
    for bad in bad_frames() {
        let mut origin = Side::new();
        let mut peer = origin.join_by_hand();
        peer.write_all(&bad).unwrap();
        assert_eq!(origin.failure().kind(), ErrorKind::Protocol);
    }
}

#[test]
fn a_target_that_ends_with_no_goodbye_has_failed_after_its_whole_replies() {
    for cut in [0, 3, 8, 100, 600] {
        let mut origin = Side::new();
        let mut peer = origin.join_by_hand();
        peer.write_all(&[&frame(1, b"whole"), &frame(2, &[0; 1000])[..cut]].concat()).unwrap();
        drop(peer);
        let reports = origin.reports(2);
        assert_eq!(reports[0], Event::Reply(CONN, Header { tag: 0, arg: 1 }, b"whole".into()));
        assert!(matches!(&reports[1], Event::Failed(CONN, it) if it.kind() == ErrorKind::PeerLost));
    }
}

#[test]
fn replies_that_fill_the_socket_and_a_goodbye_outlive_the_target() {
    let mut origin = Side::new();
    let mut target = Side::of(&*domain(&config().timeout(PATIENCE)));
    let inbound = origin.join(CONN, &mut target);
    let source = noise(0, 2000);
    // Unread messages, and more of them later, are what would make the kernel reset it.
    fill(&mut origin, Route::Outgoing(CONN), &source, 1000);
    let posted = fill(&mut target, Route::Incoming(inbound), &source, 1000);
    drop(target);

    let replies = posted.iter().map(|&(header, data)| Event::Reply(CONN, header, data.into()));
    assert!(origin.reports(posted.len() + 1).into_iter().eq(replies.chain([Event::Closed(CONN)])));
}

#[test]
fn sending_to_a_target_that_has_left_does_not_turn_closed_into_failed() {
    let (mut origin, mut target) = (Side::new(), Side::new());
    let inbound = origin.join(CONN, &mut target);
    let header = Header::default();
    assert_eq!(target.transport.reply(inbound, header, View::EMPTY), Ok(Post::Accepted));
    drop(target);
    fill(&mut origin, Route::Outgoing(CONN), &[0; 200], 100);
    assert_eq!(origin.reports(2), [Event::Reply(CONN, header, vec![]), Event::Closed(CONN)]);
}

#[test]
fn the_target_runs_no_backlog_of_a_connection_that_was_given_up() {
    let (mut origin, mut target) = (Side::new(), Side::new());
    let inbound = origin.join(CONN, &mut target);
    fill(&mut origin, Route::Outgoing(CONN), &[0; 1100], 1000);
    assert_eq!(origin.transport.disconnect(CONN), Disconnect::Released);
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!(target.report(), Event::Lost(inbound));
}

#[test]
fn nor_does_it_if_that_connection_was_hot_when_it_stopped_polling() {
    // A reply that fails takes the socket's error, so that a read no longer finds it.
    for replies_first in [false, true] {
        let (mut origin, mut target) = (Side::new(), Side::new());
        let inbound = origin.join(CONN, &mut target);
        let mut send = || {
            origin.progress();
            let sent = origin.transport.send(CONN, Header::default(), View::EMPTY);
            assert_eq!(sent, Ok(Post::Accepted));
        };
        let deadline = std::time::Instant::now() + PATIENCE;
        for _ in 0..40 {
            send();
            while target.recorder.take().is_empty() {
                target.progress();
                assert!(std::time::Instant::now() < deadline, "the message didn't come");
            }
        }
        send();
        assert_eq!(origin.transport.disconnect(CONN), Disconnect::Released);
        std::thread::sleep(Duration::from_millis(200));
        if replies_first {
            let _ = target.transport.reply(inbound, Header::default(), View::EMPTY);
        }
        assert_eq!(target.report(), Event::Lost(inbound));
    }
}

#[test]
fn messages_of_an_origin_that_left_in_order_are_all_delivered() {
    let (mut origin, mut target) = (Side::new(), Side::new());
    let inbound = origin.join(CONN, &mut target);
    assert_eq!(target.transport.reply(inbound, Header::default(), View::EMPTY), Ok(Post::Accepted));
    target.progress();
    assert!(origin.sleep(PATIENCE), "the reply, which stays unread, didn't come");
    for _ in 0..100 {
        assert_eq!(origin.transport.send(CONN, Header::default(), View::EMPTY), Ok(Post::Accepted));
    }
    drop(origin);
    assert_eq!(target.reports(101)[100], Event::Lost(inbound));
}

#[test]
fn a_lone_message_goes_at_once_and_later_ones_share_a_write() {
    let mut origin = Side::new();
    let mut peer = origin.join_by_hand();
    for arg in 0..3 {
        let sent = origin.transport.send(CONN, Header { tag: 0, arg }, b"12345678"[..].into());
        assert_eq!(sent, Ok(Post::Accepted));
    }
    assert_eq!(take(&mut peer, 16), frame(0, b"12345678"));
    peer.set_nonblocking(true).unwrap();
    assert_eq!(peer.peek(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    peer.set_nonblocking(false).unwrap();
    origin.transport.push(Route::Outgoing(CONN));
    assert_eq!(take(&mut peer, 32), [frame(1, b"12345678"), frame(2, b"12345678")].concat());
}

#[test]
fn heat_passes_between_connections_and_nothing_is_lost_or_repeated() {
    let (mut origin, mut target) = (Side::new(), Side::new());
    let links = [0, 1, 2].map(|id| (ConnId(id), origin.join(ConnId(id), &mut target)));
    let (rng, source) = (&mut fastrand::Rng::with_seed(1), noise(0, 40_000));
    for arg in 0..60 {
        let (conn, inbound) = rng.choice(links).unwrap();
        let header = Header { tag: 2, arg };
        for _ in 0..rng.usize(1..60) {
            let payload = &source[..if rng.u8(..) < 3 { 40_000 } else { rng.usize(..600) }];
            origin.progress();
            assert_eq!(origin.transport.send(conn, header, payload.into()), Ok(Post::Accepted));
            let deadline = std::time::Instant::now() + PATIENCE;
            while target.recorder.events().is_empty() {
                target.progress();
                assert!(std::time::Instant::now() < deadline, "the message didn't come");
            }
            assert!(target.recorder.take() == [Event::Message(inbound, header, payload.into())]);
        }
        if rng.bool() {
            while target.sleep(Duration::ZERO) {
                assert_eq!(target.progress(), 0, "what was delivered is still in a socket");
            }
            origin.progress();
            assert_eq!(origin.transport.send(conn, header, View::EMPTY), Ok(Post::Accepted));
            assert!(target.sleep(PATIENCE), "a link that was hot doesn't wake its worker");
            assert_eq!(target.report(), Event::Message(inbound, header, vec![]));
        }
    }
}

#[test]
fn input_is_delivered_once_however_many_polls_come_before_its_answer() {
    let (mut origin, mut target) = (Side::new(), Side::new());
    let links = [0, 1].map(|id| (ConnId(id), origin.join(ConnId(id), &mut target)));
    let (rng, source) = (&mut fastrand::Rng::with_seed(2), noise(0, 40_000));
    let (mut link, deadline) = (links[0], std::time::Instant::now() + PATIENCE);
    for arg in 0..3000 {
        // Seldom, so that links become hot.
        if rng.u8(..) < 8 {
            link = rng.choice(links).unwrap();
        }
        let ((conn, inbound), header) = (link, Header { tag: 2, arg });
        let payload = &source[..if rng.u8(..) < 3 { 40_000 } else { rng.usize(..600) }];
        assert_eq!(origin.transport.send(conn, header, payload.into()), Ok(Post::Accepted));
        origin.transport.push(Route::Outgoing(conn));
        while target.recorder.events().is_empty() {
            target.progress();
            assert!(std::time::Instant::now() < deadline, "the message didn't come");
        }
        for _ in 0..rng.u8(..10) {
            assert_eq!(target.progress(), 0, "bytes that were delivered count as work");
        }
        assert!(target.recorder.take() == [Event::Message(inbound, header, payload.into())]);
        if rng.u8(..4) > 0 {
            assert_eq!(target.transport.reply(inbound, header, View::EMPTY), Ok(Post::Accepted));
            target.transport.push(Route::Incoming(inbound));
            assert_eq!(origin.report(), Event::Reply(conn, header, vec![]));
        }
    }
}
