//! Connecting, to workers and to things that only have their address.

use std::{io::Write, time::Duration};

use uct_core::{ConnId, Disconnect, ErrorKind, conformance::Event};

use crate::side::{CONN, Side, StandIn, config, domain, last_words};

#[test]
fn neither_worker_needs_to_poll_for_a_connection_to_be_made() {
    let (mut origin, mut target) = (Side::new(), Side::new());
    origin.dial(CONN, &target.transport.address());
    let inbound = target.accepted();
    assert_eq!(origin.report(), Event::Connected(CONN));
    origin.tell(CONN, &mut target, inbound, 1);

    origin.dial(ConnId(1), &target.transport.address());
    assert_eq!(origin.report(), Event::Connected(ConnId(1)));
}

#[test]
fn a_target_that_is_stopped_is_waited_for_past_the_timeout() {
    let (mut origin, stand_in) = (Side::new(), StandIn::new());
    origin.dial(CONN, &origin.address_at(&[stand_in.port()]));
    assert!(!origin.sleep(Duration::from_secs(4)));
    stand_in.greeted(&origin).write_all(&origin.welcome()).unwrap();
    assert!(origin.sleep(crate::side::PATIENCE));
    origin.progress();
    assert_eq!(origin.recorder.events()[0], Event::Connected(CONN));
}

#[test]
fn addresses_that_refuse_or_keep_silent_do_not_hide_the_right_one() {
    let (mut origin, mut target) = (Side::new(), Side::new());
    let (other, silent) = (Side::new(), StandIn::new());
    origin.dial(CONN, &target.address_at(&[other.port(), silent.port(), target.port()]));
    assert_eq!(origin.report(), Event::Connected(CONN));
    let inbound = target.accepted();
    origin.tell(CONN, &mut target, inbound, 1);
    assert_eq!(last_words(&mut silent.greeted(&target)), []);
}

/// A slow target may welcome both, and must not take the loser's end for the winner's.
#[test]
fn attempts_at_two_addresses_have_different_ids() {
    let (mut origin, slow) = (Side::new(), [StandIn::new(), StandIn::new()]);
    origin.dial(CONN, &origin.address_at(&slow.each_ref().map(StandIn::port)));
    let [first, second] = slow.each_ref().map(|it| it.greeted_with_id(&origin));
    assert_ne!(first.1, second.1);
}

#[test]
fn each_wrong_answer_fails_the_connection_with_its_cause() {
    let impostor = [&b"rucx\x02\x00"[..], &[7; 18]].concat();
    let exhausted = [&b"rucx\x02\x02"[..], &[0; 18]].concat();
    for (answer, kind, cause) in [
        (&b"rucx\x03"[..], ErrorKind::VersionMismatch, "has version 3"),
        (b"SSH-2.0\r\n", ErrorKind::Unreachable, "other than rucx"),
        (&impostor, ErrorKind::Unreachable, "impostor"),
        (&exhausted, ErrorKind::OutOfResources, "ulimit -n"),
    ] {
        let (mut origin, stand_in) = (Side::new(), StandIn::new());
        origin.dial(CONN, &origin.address_at(&[stand_in.port()]));
        stand_in.greeted(&origin).write_all(answer).unwrap();
        let error = origin.failure();
        assert_eq!(error.kind(), kind, "{error}");
        let text = error.to_string();
        assert!(text.contains(cause) && text.contains(&stand_in.port().to_string()), "{text}");
    }
}

#[test]
fn an_address_does_not_lead_to_a_later_worker_with_the_same_number() {
    let domain = domain(&config());
    let mut origin = Side::of(&*domain);
    let stale = Side::of(&*domain).transport.address();
    let mut successor = Side::of(&*domain);
    origin.dial(CONN, &stale);
    assert!(origin.failure().to_string().contains("no longer there"));
    assert_eq!(successor.progress(), 0);
}

#[test]
fn being_hung_up_on_is_retried_but_not_for_ever() {
    let (mut origin, stand_in) = (Side::new(), StandIn::new());
    origin.dial(CONN, &origin.address_at(&[stand_in.port()]));
    (0..9).for_each(|_| drop(stand_in.greeted(&origin)));
    assert!(origin.failure().to_string().contains("hangs up"));

    origin.dial(CONN, &origin.address_at(&[stand_in.port()]));
    (0..8).for_each(|_| drop(stand_in.greeted(&origin)));
    let mut last = stand_in.greeted(&origin);
    last.write_all(&origin.welcome()).unwrap();
    assert_eq!(origin.report(), Event::Connected(CONN));
}

#[test]
fn giving_up_a_connection_closes_its_socket() {
    let (mut origin, stand_in) = (Side::new(), StandIn::new());
    origin.dial(CONN, &origin.address_at(&[stand_in.port()]));
    let mut stream = stand_in.greeted(&origin);
    assert_eq!(origin.transport.disconnect(CONN), Disconnect::Released);
    assert_eq!(last_words(&mut stream), []);
}
