//! What messages and replies carry, and when they leave.

use crate::{
    Arm, Header, MIN_MESSAGE,
    conformance::{
        Event, Fixture,
        pair::{Pair, Who},
        traffic::{LONGEST, Letter, Link, Way, letter, noise, scramble},
    },
};

/// Every length up to `dense`, those around each power of two, and the longest.
pub(super) fn lengths(dense: usize, longest: usize) -> Vec<usize> {
    let edges =
        (0..=longest.max(1).ilog2()).flat_map(|bit| [(1 << bit) - 1, 1 << bit, (1 << bit) + 1]);
    let mut all: Vec<usize> =
        (0..=dense).chain(edges).chain([longest.max(1) - 1, longest]).collect();
    all.retain(|&len| len <= longest);
    all.sort_unstable();
    all.dedup();
    all
}

fn carries_every_length(fixture: &Fixture, way: fn(Link) -> Way) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    let longest = pair.offers.max_message.min(LONGEST);
    let mut all = lengths(MIN_MESSAGE + 40, longest.min(1 << 18));
    all.push(longest);
    // A short one follows each, to show that a payload ends where it should.
    let letters: Vec<_> =
        all.iter().flat_map(|&len| [letter(len, len), letter(len + 1, 3)]).collect();
    pair.carry(way(link), &letters);
}

pub fn messages_of_every_length_arrive_intact(fixture: &Fixture) {
    carries_every_length(fixture, Link::messages);
}

pub fn replies_of_every_length_arrive_intact(fixture: &Fixture) {
    carries_every_length(fixture, Link::replies);
}

pub fn header_words_arrive_unchanged(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    let edges = (0..64).flat_map(|bit| [(1 << bit) - 1, 1 << bit]);
    let words: Vec<u64> = edges.chain([u64::MAX]).chain((0..16).map(scramble)).collect();
    let args = words.iter().map(|&arg| (0, arg));
    let runs = words.iter().flat_map(|&tag| [(tag, 0), (tag, 8), (tag, !tag), (!tag, 1), (tag, 1)]);
    let with_payload = |(number, (tag, arg))| -> Letter {
        (Header { tag, arg }, noise(number, [8, 0, 8, 8, 1, 16, 100][number % 7]))
    };
    let letters: Vec<_> = args.chain(runs).enumerate().map(with_payload).collect();
    pair.carry(link.messages(), &letters);
    pair.carry(link.replies(), &letters);
}

pub fn streams_in_both_directions_stay_in_order(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    let longest = pair.offers.max_message.min(20_000);
    let letters: Vec<_> = (0..4000)
        .map(|number| {
            let dice = scramble(number as u64) as usize;
            letter(number, (dice >> 8) % (1 + if dice.is_multiple_of(16) { longest } else { 40 }))
        })
        .collect();
    for (round, batch) in letters.chunks(37).enumerate() {
        pair.post(link.messages().from, batch);
        pair.post(link.replies().from, batch);
        if round % 3 == 0 {
            pair.target().progress();
        }
    }
    pair.expect(Who::Both, link.messages(), &letters);
    pair.expect(Who::Both, link.replies(), &letters);
    pair.linger(Who::Both);
    pair.expect_prefix(link.messages(), &[]);
    pair.expect_prefix(link.replies(), &[]);
}

pub fn many_at_once_arrive_in_order_whatever_is_refused(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    let longest = pair.offers.max_message.min(100_000);
    let letters = Vec::from_iter((0..300).map(|number| {
        let dice = scramble(number as u64);
        (Header { tag: dice % 3, arg: dice >> 40 }, noise(number, (dice >> 8) as usize % longest))
    }));
    let messages = Vec::from_iter(letters.iter().map(|&(header, it)| (header, it.into())));
    for way in [link.messages(), link.replies()] {
        let mut rest = &messages[..];
        // The receiver gets its turns only when the route is full.
        while !rest.is_empty() {
            let offered = &rest[..rest.len().min(40)];
            let taken = pair.retry(way.from, |side| {
                Ok(Some(side.call().send_many(way.from, offered)?).filter(|&taken| taken > 0))
            });
            let taken = taken.expect("a sound route doesn't fail");
            assert!(taken <= offered.len(), "it took {taken} of {}", offered.len());
            rest = &rest[taken..];
        }
        pair.side(way.from).call().push(way.from);
        pair.expect(Who::Both, way, &letters);
    }
}

pub fn the_first_message_needs_no_push(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    for number in 0..3 {
        pair.linger(Who::Both);
        let sent = pair.burst(link.messages().from, [letter(number, 8)]);
        assert_eq!(sent.len(), 1, "an idle connection is full");
        pair.expect(Who::Target, link.messages(), &sent);
    }
}

pub fn push_progress_and_arm_each_send_what_was_held_back(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    for way in [link.messages(), link.replies()] {
        for call in ["push", "progress", "arm", "cork and push"] {
            pair.linger(Who::Both);
            let is_corked = call == "cork and push";
            if is_corked {
                pair.side(way.from).call().cork(way.from);
            }
            let count = if is_corked { 1 } else { 4 };
            let sent = pair.burst(way.from, (0..count).map(|number| letter(number, 8)));
            assert!(!sent.is_empty(), "an idle connection is full");
            let sender = pair.side(way.from);
            match call {
                "push" | "cork and push" => sender.call().push(way.from),
                // A worker that is not allowed to sleep progresses instead.
                "arm" if sender.call().arm() == Arm::Armed => {}
                _ => _ = sender.progress(),
            }
            pair.wait(Who::at(way.to), &format!("what `{call}` should have sent"), |pair| {
                pair.side(way.to).log.received(way.to).len() >= sent.len()
            });
            pair.expect_prefix(way, &sent);
        }
    }
}

pub fn the_latest_acknowledgement_arrives_if_they_are_carried(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    let bystander = pair.link().expect("it has messages");
    let letters: Vec<_> = (0..300).map(|number| letter(number, 8)).collect();
    pair.carry(link.messages(), &letters);
    let mut given = vec![0];
    if pair.offers.carries_acknowledgements {
        for counts in [&[1][..], &[2, 3, 200], &[301]] {
            for &count in counts {
                pair.target().call().acknowledge(link.inbound, count);
                given.push(count);
            }
            let latest = Event::Acknowledged(link.conn, counts[counts.len() - 1]);
            pair.wait(Who::Both, "an acknowledgement", |pair| pair.origin_heard(&latest));
        }
    }
    pair.linger(Who::Both);
    let mut previous = 0;
    for event in pair.origin.log.events() {
        if let Event::Acknowledged(conn, count) = *event {
            assert!(pair.offers.carries_acknowledgements, "{event:?} was not offered");
            if conn == bystander.conn {
                assert_eq!(count, 0, "the target acknowledged nothing on {conn:?}");
            } else {
                assert!(given.contains(&count) && count >= previous, "{event:?} after {previous}");
                previous = count;
            }
        }
    }
}
