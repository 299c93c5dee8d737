//! How connections begin and end.

use std::collections::BTreeSet;

use crate::{
    ConnId, ErrorKind, Route,
    conformance::{
        Event, Fixture,
        pair::{Pair, Who},
        traffic::{Letter, letter},
    },
};

fn few_letters() -> impl Iterator<Item = Letter> {
    (0..8).map(|number| letter(number, 30 * number))
}

/// A pair whose target can leave. `None` for loopback, once it is known to refuse other interfaces.
pub(super) fn with_separate_target(mut pair: Pair) -> Option<Pair> {
    if !pair.offers.loopback {
        return Some(pair);
    }
    let other = pair.open(&*pair.fixture.origin);
    let address = other.transport().address();
    let reached = pair.origin.transport().reaches(&address);
    assert_eq!(reached.map_err(|error| error.kind()), Err(ErrorKind::Unreachable));
    assert!(pair.origin.call().connect(ConnId(0), &address).is_err());
    None
}

/// Checks that a released id can be used again, and brings nothing of its last connection along.
#[track_caller]
fn reuse(pair: &mut Pair, conn: ConnId) {
    assert_eq!(pair.connect(), conn);
    if pair.offers.max_message > 0 {
        let link = pair.greet(conn);
        pair.echo(link);
    }
    pair.linger(Who::Both);
    assert_eq!(pair.origin.log.received(Route::Outgoing(conn)).len(), 0, "a stale reply came");
}

pub fn an_unused_connection_is_quiet(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let conn = pair.connect();
    pair.linger(Who::Both);
    let heard = pair.origin.log.events();
    let is_opening = |event: &Event| matches!(event, Event::Accepted(_) | Event::Connected(_));
    assert!(heard.iter().all(is_opening), "{heard:?}");
    pair.wait(Who::Both, "an idle `progress`", |pair| !pair.origin.progress());
    pair.disconnect(conn);
    pair.wait(Who::Both, "`lost`", |pair| pair.target().audit.inbounds.is_empty());
}

pub fn two_interfaces_connect_to_each_other(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(there) = pair.link() else { return };
    pair.swap();
    let back = pair.link().expect("both sides have messages");
    pair.echo(back);
    pair.swap();
    pair.echo(there);
}

pub fn an_interface_that_reaches_itself_is_its_own_peer(fixture: &Fixture) {
    let mut pair = Pair::looped(fixture);
    if let Err(error) = pair.origin.transport().reaches(&pair.address) {
        assert!(!pair.offers.loopback, "loopback doesn't reach itself: {error}");
        assert_eq!(error.kind(), ErrorKind::Unreachable);
    } else if let Some(link) = pair.link() {
        pair.echo(link);
    }
}

pub fn many_connections_made_at_once_stay_apart(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let conns: Vec<_> =
        (0..fixture.connections).map(|_| pair.start_connecting().expect("it connects")).collect();
    for &conn in &conns {
        pair.finish_connecting(conn);
    }
    if pair.link().is_none() {
        return;
    }
    let links: Vec<_> = conns.iter().map(|&conn| pair.greet(conn)).collect();
    assert_eq!(links.iter().map(|link| link.inbound).collect::<BTreeSet<_>>().len(), links.len());
    let ways: Vec<_> = links.iter().flat_map(|link| [link.messages(), link.replies()]).collect();
    for (number, way) in ways.iter().enumerate() {
        pair.post(way.from, &[letter(number, 100)]);
    }
    for (number, way) in ways.iter().enumerate() {
        pair.expect(Who::Both, *way, &[letter(number, 100)]);
    }
    for link in links {
        pair.disconnect(link.conn);
        pair.wait_until_lost(link.inbound);
    }
}

pub fn disconnect_while_connecting_frees_the_id(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    for turns in 0..6 {
        let conn = pair.start_connecting().expect("it connects");
        for _ in 0..turns {
            pair.origin.progress();
            pair.target().progress();
        }
        pair.disconnect(conn);
    }
    reuse(&mut pair, ConnId(0));
}

pub fn disconnect_of_an_idle_connection_tells_the_target(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    let bystander = pair.link().expect("it has messages");
    pair.disconnect(link.conn);
    pair.wait_until_lost(link.inbound);
    reuse(&mut pair, link.conn);
    pair.echo(bystander);
}

pub fn disconnect_of_a_blocked_connection_leaves_a_prefix(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    let way = link.messages();
    let sent = pair.clog(way.from);
    let _ = pair.origin.pending_add(way.from).expect("a sound route doesn't fail");
    pair.disconnect(link.conn);
    pair.wait_until_lost(link.inbound);
    pair.expect_prefix(way, &sent);
    reuse(&mut pair, link.conn);
}

pub fn a_reused_id_gets_no_replies_of_its_last_connection(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(old) = pair.link() else { return };
    let replies = old.replies().from;
    pair.burst(replies, few_letters());
    pair.target().call().push(replies);
    pair.disconnect(old.conn);
    let conn = pair.start_connecting().expect("it connects");
    assert_eq!(conn, old.conn);
    // The target may not know yet, and then its reply goes nowhere.
    if pair.target().audit.inbounds.contains(&old.inbound) {
        let (header, payload) = letter(9, 9);
        match pair.target().offer(replies, header, payload) {
            Ok(_) => pair.target().call().push(replies),
            Err(_) => pair.evict(old.inbound),
        }
    }
    pair.finish_connecting(conn);
    let link = pair.greet(conn);
    pair.linger(Who::Both);
    pair.echo(link);
}

pub fn evict_fails_only_that_connection(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    let bystander = pair.link().expect("it has messages");
    let way = link.messages();
    pair.burst(way.from, few_letters());
    pair.origin.call().push(way.from);
    pair.doom(link.conn);
    pair.evict(link.inbound);
    pair.wait_until_ended(link.conn);
    assert!(!pair.origin_heard(&Event::Closed(link.conn)), "an eviction is no orderly shutdown");
    pair.echo(bystander);
    pair.disconnect(link.conn);
    reuse(&mut pair, link.conn);
}

pub fn a_dropped_target_is_closed_after_its_last_replies(fixture: &Fixture) {
    for unread in [0, 8] {
        let Some(mut pair) = with_separate_target(Pair::new(fixture)) else { return };
        let Some(link) = pair.link() else { return };
        pair.linger(Who::Both);
        pair.burst(link.messages().from, few_letters().take(unread));
        pair.origin.call().push(link.messages().from);
        let replies = pair.burst(link.replies().from, few_letters());
        if pair.offers.carries_acknowledgements {
            pair.target().call().acknowledge(link.inbound, 1);
        }
        pair.doom(link.conn);
        pair.target().shut_down();
        let error = pair.wait_until_ended(link.conn);
        let mut heard = pair.origin.log.events().iter();
        let before: Vec<_> =
            heard.by_ref().take_while(|e| **e != Event::Closed(link.conn)).collect();
        assert!(pair.origin_heard(&Event::Closed(link.conn)), "with {unread} unread: {error}");
        let arrived = before.iter().filter(|event| matches!(event, Event::Reply(..))).count();
        assert_eq!(arrived, replies.len(), "replies before `closed`");
        let acknowledged = before.contains(&&Event::Acknowledged(link.conn, 1));
        assert_eq!(acknowledged, pair.offers.carries_acknowledgements, "the last acknowledgement");
        pair.expect_prefix(link.replies(), &replies);
        pair.disconnect(link.conn);
    }
}

pub fn a_dropped_target_closes_a_connection_that_was_never_used(fixture: &Fixture) {
    let Some(mut pair) = with_separate_target(Pair::new(fixture)) else { return };
    let conn = pair.connect();
    pair.linger(Who::Both);
    pair.doom(conn);
    pair.target().shut_down();
    let error = pair.wait_until_ended(conn);
    assert!(pair.origin_heard(&Event::Closed(conn)), "it failed instead: {error}");
    pair.disconnect(conn);
}

pub fn a_dropped_origin_is_lost(fixture: &Fixture) {
    let Some(mut pair) = with_separate_target(Pair::new(fixture)) else { return };
    let Some(link) = pair.link() else { return };
    let sent = pair.burst(link.messages().from, few_letters());
    pair.origin.shut_down();
    pair.wait_until_lost(link.inbound);
    pair.expect_prefix(link.messages(), &sent);
}

pub fn a_connection_to_an_interface_that_is_gone_ends(fixture: &Fixture) {
    let Some(mut pair) = with_separate_target(Pair::new(fixture)) else { return };
    pair.target().shut_down();
    let error = pair.start_connecting().map_or_else(
        |error| error,
        |conn| {
            pair.doom(conn);
            let error = pair.wait_until_ended(conn);
            pair.disconnect(conn);
            error
        },
    );
    let blames_the_address =
        matches!(error.kind(), ErrorKind::Malformed | ErrorKind::VersionMismatch);
    assert!(!blames_the_address, "{error}");
}
