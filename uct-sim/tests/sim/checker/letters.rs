//! The messages that were sent and the receives that were posted, and the rules of matching.
//!
//! Nobody outside a worker sees when a message arrives, so the rules speak only of what was *passed
//! over*: a receive may leave a message that it matches only to a receive that was posted before it.

use std::collections::BTreeMap;

use ucp_core::ErrorKind;

use super::{
    history::Verdict,
    layout::{OpId, Set, members},
    program::{Answer, Filter},
};

/// A message of either kind.
#[derive(Debug)]
pub(super) struct Letter {
    pub(super) ep: usize,
    /// The worker that it goes to.
    pub(super) to: usize,
    /// What filters look at, if it is tagged.
    pub(super) class: Option<u64>,
    pub(super) header_len: usize,
    pub(super) len: usize,
    /// If it is an offer: what a handler that sees it as one does. A tagged one is taken.
    pub(super) offer: Option<Answer>,
    /// If it is a call that its handler answers: the length of that.
    pub(super) response: Option<usize>,
}

/// The tag of a message: its class, below the number of its operation.
pub(super) fn tag_of(op: OpId, class: u64) -> u64 {
    (op as u64) << 8 | class
}

/// A receive, or a claim.
#[derive(Debug)]
pub(super) struct Receive {
    pub(super) worker: usize,
    /// `None` for the claim of an active message.
    pub(super) filter: Option<Filter>,
    pub(super) room: usize,
    /// A receive that fails doesn't say what it had matched, but a claim has.
    pub(super) taken: Option<OpId>,
    pub(super) failure: Option<ErrorKind>,
    /// If it ended with nothing: the messages that had arrived, and the receives that had taken one.
    pub(super) gave_up: Option<(Set, Vec<usize>)>,
}

/// What the rest of the run says of the messages, once it is over.
pub(super) struct Fates {
    /// Those that must get to their receiver.
    pub(super) due: Set,
    /// The offers that their sender may have withdrawn.
    pub(super) revocable: Set,
}

#[derive(Default)]
pub(super) struct Letters {
    /// All that weren't refused.
    pub(super) sent: BTreeMap<OpId, Letter>,
    /// In the order that they were posted.
    pub(super) receives: Vec<Receive>,
    pub(super) handled: Set,
    /// The calls whose response was accepted; and those whose response may have gone out as its
    /// endpoint failed.
    pub(super) responded: Set,
    pub(super) lost_responses: Set,
    /// The offers whose send succeeded, each with the number of receives that had been posted.
    pub(super) answered: Vec<(OpId, usize)>,
}

impl Letters {
    pub(super) fn those(&self, holds: impl Fn(&Letter) -> bool) -> Set {
        self.sent.iter().filter(|it| holds(it.1)).fold(0, |set, (op, _)| set | 1 << op)
    }

    pub(super) fn post(&mut self, worker: usize, filter: Option<Filter>, room: usize) -> usize {
        let (taken, failure, gave_up) = (None, None, None);
        self.receives.push(Receive { worker, filter, room, taken, failure, gave_up });
        self.receives.len() - 1
    }

    /// The messages that a receive matches.
    fn matches(&self, receive: usize) -> Set {
        let Receive { worker, filter, .. } = self.receives[receive];
        let admits = |(filter, class): (Filter, u64)| (filter.class ^ class) & filter.mask == 0;
        self.those(|it| it.to == worker && filter.zip(it.class).is_some_and(admits))
    }

    fn taker(&self, op: OpId) -> Option<usize> {
        self.receives.iter().position(|it| it.taken == Some(op))
    }

    /// Records that a receive has the message with this tag and length.
    pub(super) fn matched(&mut self, receive: usize, tag: u64, len: usize) -> Result<OpId, String> {
        let op = (tag >> 8) as OpId;
        let is_it =
            |it: &&Letter| it.class.map(|class| tag_of(op, class)) == Some(tag) && it.len == len;
        if self.sent.get(&op).filter(is_it).is_none() || self.matches(receive) & 1 << op == 0 {
            return Err(format!(
                "receive {receive} got tag {tag:#x} and {len} bytes, unlike any it matches"
            ));
        }
        if let Some(other) = self.taker(op) {
            return Err(format!("message {op} went to receives {other} and {receive}"));
        }
        self.receives[receive].taken = Some(op);
        Ok(op)
    }

    /// Records that a receive was taken back, or a claim found nothing, when these had arrived.
    pub(super) fn give_up(&mut self, receive: usize, arrived: Set) {
        let takers = (0..self.receives.len()).filter(|&it| self.receives[it].taken.is_some());
        self.receives[receive].gave_up = Some((arrived, takers.collect()));
    }

    /// The messages whose match would explain a receive's failure.
    fn explanations(&self, receive: usize, fates: &Fates) -> Set {
        let Receive { taken, room, failure, .. } = self.receives[receive];
        let candidates = match taken {
            Some(op) => 1 << op,
            None => {
                let unclaimed =
                    members(self.matches(receive)).filter(|&op| self.taker(op).is_none());
                unclaimed.fold(0, |set, op| set | 1 << op)
            }
        };
        let too_long = self.those(|it| it.len > room);
        candidates
            & match failure {
                None => 0,
                Some(ErrorKind::Truncated) => too_long,
                Some(ErrorKind::TimedOut | ErrorKind::Closed) => Set::MAX,
                Some(_) => !fates.due,
            }
    }

    /// Judges the workers that are `alive`, when all their receives have ended.
    pub(super) fn judge(&self, fates: &Fates, alive: impl Fn(usize) -> bool) -> Verdict {
        // What the first `n` receives have taken, or may have.
        let mut gone: Vec<Set> = vec![0];
        for (number, receive) in self.receives.iter().enumerate() {
            let taken =
                receive.taken.map_or_else(|| self.explanations(number, fates), |op| 1 << op);
            gone.push(gone[number] | taken);
        }
        for (number, receive) in self.receives.iter().enumerate().filter(|it| alive(it.1.worker)) {
            let is_explained = matches!(receive.failure, None | Some(ErrorKind::Closed))
                || self.explanations(number, fates) != 0;
            if !is_explained {
                return Err(format!("receive {number} failed for no reason: {receive:?}"));
            }
            let (matches, gave_up) = (self.matches(number), receive.gave_up.as_ref());
            let older = |op: OpId| self.those(|it| it.ep == self.sent[&op].ep) & ((1 << op) - 1);
            let passed = receive.taken.map_or(0, older) | gave_up.map_or(0, |it| it.0);
            if let Some(op) = members(passed & matches & !gone[number] & !fates.revocable).next() {
                return Err(format!("receive {number} passed over message {op}"));
            }
            let overtook = |&later: &usize| {
                later > number
                    && self.receives[later].taken.is_some_and(|op| matches & 1 << op != 0)
            };
            if let Some(later) = gave_up.and_then(|it| it.1.iter().copied().find(overtook)) {
                return Err(format!("receive {later} overtook receive {number}"));
            }
        }
        let judged = self.those(|it| alive(it.to));
        for &(op, receives) in &self.answered {
            if (judged & !(gone[receives] | self.handled)) & 1 << op != 0 {
                return Err(format!("offer {op} succeeded, and nothing had taken it"));
            }
        }
        match members(fates.due & judged & !(gone[self.receives.len()] | self.handled)).next() {
            Some(op) => Err(format!("message {op} was due, and never came")),
            None => Ok(()),
        }
    }
}
