//! Receives that wait for messages.

use std::{iter, mem};

use foldhash::HashMap;

use super::{Receive, chains::Chains};
use crate::{fifo::Fifo, idle_capacity::IdleCapacity, request::RequestId};

/// A cancel searches this many of the newest. Otherwise it passes over the older ones, as a message would.
const NEWEST: usize = 32;

pub(crate) struct Posted {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    pub(crate) receive: Receive,
}

impl Posted {
    fn matches(&self, tag: u64) -> bool {
        (self.tag ^ tag) & self.mask == 0
    }
}

#[derive(Default)]
pub(super) struct Receives {
    /// Oldest first, and all younger than those that have been passed.
    queue: Fifo<Posted>,
    queue_room: IdleCapacity,
    passed: Passed,
}

/// The receives that a message has passed over.
#[derive(Default)]
struct Passed {
    /// By number, each with its place in the order of posting. A `Slab` makes such a match a fifth slower.
    receives: Vec<Option<(u64, Posted)>>,
    vacant: Vec<usize>,
    places: u64,
    room: IdleCapacity,
    /// Their numbers, by [`key`].
    index: Chains,
    /// The same by request, from a cancel until none is left.
    by_request: HashMap<RequestId, usize>,
    /// Each mask, and how many have it.
    masks: Vec<(u64, usize)>,
}

/// Two masks may share a key, but seldom do.
fn key(tag: u64, mask: u64) -> u64 {
    (tag & mask) ^ mask.rotate_left(29)
}

impl Receives {
    pub(super) fn len(&self) -> usize {
        self.queue.len() + self.passed.receives.len() - self.passed.vacant.len()
    }

    pub(super) fn push(&mut self, posted: Posted) {
        self.queue.push(posted);
    }

    /// Takes the oldest of all, if a message matches it and it is `is_wanted`. It may decline anyway.
    #[inline]
    pub(super) fn take_first(
        &mut self,
        tag: u64,
        is_wanted: impl FnOnce(&Receive) -> bool,
    ) -> Option<Receive> {
        if !self.passed.masks.is_empty() {
            return None;
        }
        let first = self.queue.pop_if(|first| first.matches(tag) && is_wanted(&first.receive))?;
        self.queue.give_back_room(&mut self.queue_room);
        Some(first.receive)
    }

    /// Takes the oldest that a message matches.
    #[inline(always)]
    pub(super) fn take(&mut self, tag: u64) -> Option<Receive> {
        if !self.passed.masks.is_empty()
            && let Some(number) = self.passed.find(tag)
        {
            return self.passed.remove(number);
        }
        loop {
            let oldest = self.queue.pop()?;
            self.queue.give_back_room(&mut self.queue_room);
            if oldest.matches(tag) {
                return Some(oldest.receive);
            }
            self.passed.insert(oldest);
        }
    }

    pub(super) fn cancel(&mut self, request: RequestId) -> Option<Receive> {
        self.passed.cancel(request).or_else(|| {
            let is_it = |it: &Posted| it.receive.request == request;
            if !self.queue.iter().rev().take(NEWEST).any(is_it) {
                while let Some(older) = self.queue.pop_if(|it| !is_it(it)) {
                    self.passed.insert(older);
                }
            }
            let posted = self.queue.remove(is_it);
            self.queue.give_back_room(&mut self.queue_room);
            posted.map(|it| it.receive)
        })
    }

    /// Oldest first.
    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Receive> + use<> {
        let Self { mut queue, passed, .. } = mem::take(self);
        let mut passed: Vec<_> = passed.receives.into_iter().flatten().collect();
        passed.sort_unstable_by_key(|it| it.0);
        passed
            .into_iter()
            .map(|it| it.1)
            .chain(iter::from_fn(move || queue.pop()))
            .map(|posted| posted.receive)
    }
}

impl Passed {
    #[inline(always)]
    fn insert(&mut self, posted: Posted) {
        let number = self.vacant.pop().unwrap_or_else(|| {
            self.receives.push(None);
            self.receives.len() - 1
        });
        match self.masks.iter_mut().find(|it| it.0 == posted.mask) {
            Some((_, count)) => *count += 1,
            None => self.masks.push((posted.mask, 1)),
        }
        self.index.push(key(posted.tag, posted.mask), number);
        if !self.by_request.is_empty() {
            self.by_request.insert(posted.receive.request, number);
        }
        self.places += 1;
        self.receives[number] = Some((self.places, posted));
    }

    /// The number of the oldest that a message matches.
    #[inline(always)]
    fn find(&self, tag: u64) -> Option<usize> {
        let mut oldest: Option<(u64, usize)> = None;
        for &(mask, _) in &self.masks {
            for number in self.index.with_key(key(tag, mask)) {
                if let Some((place, posted)) = &self.receives[number]
                    && posted.matches(tag)
                {
                    oldest = oldest.filter(|it| it.0 < *place).or(Some((*place, number)));
                    break;
                }
            }
        }
        oldest.map(|it| it.1)
    }

    fn cancel(&mut self, request: RequestId) -> Option<Receive> {
        if self.by_request.is_empty() {
            let all = self.receives.iter().zip(0..);
            self.by_request.extend(
                all.filter_map(|(it, number)| Some((it.as_ref()?.1.receive.request, number))),
            );
        }
        self.remove(*self.by_request.get(&request)?)
    }

    #[inline(always)]
    fn remove(&mut self, number: usize) -> Option<Receive> {
        let (_, Posted { mask, receive, .. }) = self.receives.get_mut(number)?.take()?;
        self.vacant.push(number);
        self.index.remove(number);
        if !self.by_request.is_empty() {
            self.by_request.remove(&receive.request);
        }
        let at = self.masks.iter().position(|it| it.0 == mask)?;
        self.masks[at].1 -= 1;
        if self.masks[at].1 == 0 {
            self.masks.swap_remove(at);
            if self.masks.is_empty() {
                // So that the next ones have low numbers, and a walk over them is short.
                self.receives.clear();
                self.vacant.clear();
            }
            if self.room.renews(self.receives.capacity(), || self.masks.is_empty()) {
                *self = Self { room: mem::take(&mut self.room), ..Self::default() };
            }
        }
        Some(receive)
    }
}
