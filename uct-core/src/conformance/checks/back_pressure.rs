//! Full queues, and the way back from them.

use crate::{
    PendingAdd,
    conformance::{
        Fixture,
        pair::{Pair, Who},
        traffic::{Letter, Way, accepted, letter},
    },
};

/// Fills a route and asks for room. It is then queued, unless the transport prefers to be polled.
fn clog_and_queue(pair: &mut Pair, way: Way) -> (Vec<Letter>, PendingAdd) {
    let mut sent = pair.clog(way.from);
    assert!(!sent.is_empty(), "an idle connection is full");
    for _ in 0..8 {
        let outcome =
            pair.side(way.from).pending_add(way.from).expect("a sound route doesn't fail");
        if outcome == PendingAdd::Queued {
            return (sent, outcome);
        }
        let next = pair.filler(sent.len());
        sent.extend(pair.burst(way.from, [next]));
    }
    (sent, PendingAdd::RetryNow)
}

/// The audit sees to it that the route resumes no more than once.
pub(super) fn resumes_once_drained(pair: &mut Pair, way: Way) {
    let (mut sent, outcome) = clog_and_queue(pair, way);
    let next = pair.filler(sent.len());
    if outcome == PendingAdd::Queued {
        let _ = pair.side(way.from).pending_add(way.from).expect("a sound route doesn't fail");
        pair.wait(Who::Both, "`resumed`", |pair| {
            !pair.side(way.from).audit.pending.contains(&way.from)
        });
        assert_eq!(pair.burst(way.from, [next]).len(), 1, "the route resumed with no room");
        pair.side(way.from).call().push(way.from);
    } else {
        pair.post(way.from, &[next]);
    }
    sent.push(next);
    pair.expect(Who::Both, way, &sent);
    pair.linger(Who::Both);
}

pub fn blocked_messages_are_bounded_and_resume(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    resumes_once_drained(&mut pair, link.messages());
    resumes_once_drained(&mut pair, link.messages());
}

pub fn blocked_replies_are_bounded_and_resume(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    resumes_once_drained(&mut pair, link.replies());
}

pub fn a_purged_route_does_not_resume(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    for way in [link.messages(), link.replies()] {
        // With nothing to take back, it does nothing.
        pair.side(way.from).call().pending_purge(way.from);
        let (sent, _) = clog_and_queue(&mut pair, way);
        pair.side(way.from).call().pending_purge(way.from);
        pair.side(way.from).audit.pending.remove(&way.from);
        pair.expect(Who::Both, way, &sent);
        pair.linger(Who::Both);
    }
}

pub fn every_blocked_route_resumes(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let links = [pair.link(), pair.link(), pair.link()];
    let ways: Vec<_> = links.iter().flatten().map(|link| link.messages()).collect();
    let sent: Vec<_> = ways.iter().map(|way| pair.clog(way.from)).collect();
    for way in ways.iter().rev() {
        let _ = pair.origin.pending_add(way.from).expect("a sound route doesn't fail");
    }
    pair.wait(Who::Both, "`resumed` on every route", |pair| pair.origin.audit.pending.is_empty());
    for (way, sent) in ways.into_iter().zip(sent) {
        pair.expect(Who::Both, way, &sent);
    }
}

pub fn replies_pass_while_messages_are_blocked(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    let messages = pair.clog(link.messages().from);
    let replies = [pair.filler(0)];
    assert_eq!(pair.burst(link.replies().from, replies).len(), 1, "messages hold up a reply");
    pair.target().call().push(link.replies().from);
    pair.expect(Who::Origin, link.replies(), &replies);
    pair.expect(Who::Both, link.messages(), &messages);
}

pub fn a_busy_connection_does_not_starve_another(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let [Some(before), Some(quiet), Some(after)] = [pair.link(), pair.link(), pair.link()] else {
        return;
    };
    let (header, payload) = letter(0, 8);
    let flood = |pair: &mut Pair| {
        for route in [before, after].map(|link| link.messages().from) {
            for _ in 0..64 {
                pair.origin.attempt(route, |side| accepted(side.offer(route, header, payload)));
            }
        }
    };
    flood(&mut pair);
    let way = quiet.messages();
    pair.post(way.from, &[letter(1, 8)]);
    pair.wait(Who::Both, "a message beside a flood", |pair| {
        flood(pair);
        pair.target().log.received(way.to).len() > 0
    });
    pair.expect_prefix(way, &[letter(1, 8)]);
}
