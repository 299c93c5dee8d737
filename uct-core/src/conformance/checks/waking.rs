//! Sleeping. Here a side that has armed gets no `progress` until its descriptor is readable or its
//! alarm is raised, so a lost wake-up stalls the test. A transport that can't arm is polled.

use std::{os::fd::AsRawFd, thread};

use super::{back_pressure::resumes_once_drained, connections::with_separate_target};
use crate::{
    Arm, FlushScope, Lookout, Rights,
    conformance::{
        Event, Fixture,
        pair::{Pair, Who},
        side::{Rest, Side},
        traffic::{Letter, accepted, letter, noise},
    },
};

/// Waits until neither side has a reason to be awake.
#[track_caller]
fn doze_off(pair: &mut Pair) {
    if pair.origin.call().arm() == Arm::Unsupported {
        assert_eq!(pair.target().call().arm(), Arm::Unsupported);
        return;
    }
    let sleeps = |side: &Side| side.rest == Rest::Asleep && !side.is_woken();
    pair.wait(Who::Both, "both sides to sleep", |pair| {
        sleeps(&pair.origin) && sleeps(pair.target())
    });
}

pub fn an_idle_interface_sleeps_on_one_descriptor(fixture: &Fixture) {
    let mut pair = Pair::sleepy(fixture);
    let descriptor = |side: &Side| side.transport().descriptor().map(|fd| fd.as_raw_fd());
    let first = descriptor(&pair.origin);
    doze_off(&mut pair);
    if let Some(link) = pair.link() {
        pair.echo(link);
        doze_off(&mut pair);
        pair.disconnect(link.conn);
        pair.wait_until_lost(link.inbound);
    }
    doze_off(&mut pair);
    assert_eq!(descriptor(&pair.origin), first);
}

pub fn connecting_wakes_both_sides(fixture: &Fixture) {
    let mut pair = Pair::sleepy(fixture);
    for _ in 0..4 {
        doze_off(&mut pair);
        pair.link();
    }
}

pub fn messages_and_replies_wake_a_sleeper(fixture: &Fixture) {
    let mut pair = Pair::sleepy(fixture);
    let Some(link) = pair.link() else { return };
    let long = pair.offers.max_message.min(1 << 18);
    for way in [link.messages(), link.replies()] {
        for (count, len) in [(1, 8), (1, 0), (3, long), (500, 8)] {
            doze_off(&mut pair);
            pair.carry(way, &(0..count).map(|number| letter(number, len)).collect::<Vec<_>>());
        }
    }
}

pub fn arm_notices_what_came_before_it(fixture: &Fixture) {
    let mut pair = Pair::sleepy(fixture);
    let Some(link) = pair.link() else { return };
    for way in [link.messages(), link.replies()] {
        for number in 0..3 {
            // The receiver is awake when the letter comes, and its next call is `arm`.
            pair.side(way.to).progress();
            pair.post(way.from, &[letter(number, 8)]);
            pair.linger(Who::at(way.from));
            pair.expect(Who::Both, way, &[letter(number, 8)]);
        }
    }
}

pub fn a_long_rally_between_threads_loses_no_wake_up(fixture: &Fixture) {
    let mut pair = Pair::sleepy(fixture);
    let Some(link) = pair.link() else { return };
    let letters: Vec<_> = (0..1000).map(|number| letter(number, 8)).collect();
    let (messages, replies) = (link.messages(), link.replies());
    let send = |side: &mut Side, route, &(header, payload): &Letter| {
        let offer = |side: &mut Side| accepted(side.offer(route, header, payload));
        side.block_on(fixture.patience, |side| side.attempt(route, offer)).expect("it is accepted");
        side.call().push(route);
    };
    let receive = |side: &mut Side, route, number| {
        side.block_on(fixture.patience, |side| {
            (side.log.received(route).len() > number).then_some(())
        });
    };
    let Some((origin, target)) = pair.split() else {
        for letter in letters {
            pair.carry(messages, &[letter]);
            pair.carry(replies, &[letter]);
        }
        return;
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            for (number, letter) in letters.iter().enumerate() {
                receive(target, messages.to, number);
                send(target, replies.from, letter);
            }
        });
        for (number, letter) in letters.iter().enumerate() {
            send(origin, messages.from, letter);
            receive(origin, replies.to, number);
        }
    });
    pair.expect(Who::Both, messages, &letters);
    pair.expect(Who::Both, replies, &letters);
}

pub fn an_acknowledgement_wakes_a_sleeper(fixture: &Fixture) {
    let mut pair = Pair::sleepy(fixture);
    let Some(link) = pair.link() else { return };
    for count in 2..5 {
        pair.carry(link.messages(), &[letter(0, 8)]);
        doze_off(&mut pair);
        let event = Event::Acknowledged(link.conn, count);
        assert!(!pair.origin_heard(&event), "the transport acknowledged by itself");
        if pair.offers.carries_acknowledgements {
            pair.target().call().acknowledge(link.inbound, count);
            pair.wait(Who::Both, "an acknowledgement", |pair| pair.origin_heard(&event));
        }
    }
}

pub fn room_for_a_queued_route_wakes_a_sleeper(fixture: &Fixture) {
    let mut pair = Pair::sleepy(fixture);
    let Some(link) = pair.link() else { return };
    resumes_once_drained(&mut pair, link.messages());
    resumes_once_drained(&mut pair, link.replies());
    doze_off(&mut pair);
}

pub fn a_completion_wakes_a_sleeper(fixture: &Fixture) {
    let mut pair = Pair::sleepy(fixture);
    let Some((mut region, key)) = pair.remote(8, Rights::ALL) else { return };
    let conn = pair.connect();
    for seed in 500..504 {
        doze_off(&mut pair);
        pair.put(conn, noise(seed, 8), key).expect("the put is posted");
        pair.flush(conn, FlushScope::Remote).expect("the flush succeeds");
        region.will_hold(0, noise(seed, 8));
        region.verify("the target's memory after a flush");
        let token = pair.get(conn, 8, key).expect("the get is posted");
        assert_eq!(pair.fetched(token), noise(seed, 8));
    }
}

pub fn messages_and_replies_alert_a_lookout(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    // The second time, the connection has just been busy.
    for way in [link.messages(), link.messages(), link.replies(), link.replies()] {
        pair.wait(Who::Both, "an idle poll", |pair| !pair.side(way.to).progress());
        pair.side(way.to).post_lookout();
        let letters = [letter(3, 8)];
        let sender = pair.side(way.from);
        assert_eq!(accepted(sender.offer(way.from, letters[0].0, letters[0].1)), Ok(Some(())));
        sender.call().push(way.from);
        // Fewer looks than it takes to make a lookout give up by itself.
        let is_alerted = (1..Lookout::MAX_SPARED).any(|_| {
            let is_calm = pair.side(way.to).is_calm();
            if is_calm {
                pair.linger(Who::at(way.from));
            }
            !is_calm
        });
        assert!(is_alerted, "no word that `watch` named changed for a delivery on {:?}", way.to);
        pair.expect(Who::Both, way, &letters);
    }
}

pub fn an_eviction_wakes_a_sleeper(fixture: &Fixture) {
    let mut pair = Pair::sleepy(fixture);
    let Some(link) = pair.link() else { return };
    doze_off(&mut pair);
    pair.doom(link.conn);
    pair.evict(link.inbound);
    pair.wait_until_ended(link.conn);
    pair.disconnect(link.conn);
    doze_off(&mut pair);
}

pub fn a_peer_that_leaves_wakes_a_sleeper_who_then_sleeps_again(fixture: &Fixture) {
    for leaver in [Who::Target, Who::Origin] {
        let Some(mut pair) = with_separate_target(Pair::sleepy(fixture)) else { return };
        let Some(link) = pair.link() else { return };
        doze_off(&mut pair);
        let stays = if leaver == Who::Target {
            pair.doom(link.conn);
            pair.target().shut_down();
            pair.wait_until_ended(link.conn);
            pair.disconnect(link.conn);
            link.messages().from
        } else {
            pair.origin.shut_down();
            pair.wait_until_lost(link.inbound);
            link.messages().to
        };
        if pair.side(stays).call().arm() != Arm::Unsupported {
            pair.wait(Who::Both, "sleep after the peer left", |pair| {
                pair.side(stays).rest == Rest::Asleep && !pair.side(stays).is_woken()
            });
        }
    }
}
