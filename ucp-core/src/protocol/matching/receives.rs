//! Receives that wait for messages.

use std::{iter, mem};

use super::{Receive, chains::Chains};
use crate::{fifo::Fifo, idle_capacity::IdleCapacity, request::RequestId};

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
    /// By request, each with its place in the order of posting.
    receives: Vec<Option<(u64, Posted)>>,
    places: u64,
    room: IdleCapacity,
    /// The requests, by [`key`].
    index: Chains,
    /// Each mask, and how many have it.
    masks: Vec<(u64, usize)>,
}

/// Two masks may share a key, but seldom do.
fn key(tag: u64, mask: u64) -> u64 {
    (tag & mask) ^ mask.rotate_left(29)
}

impl Receives {
    pub(super) fn len(&self) -> usize {
        self.queue.len() + self.passed.masks.iter().map(|it| it.1).sum::<usize>()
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
            && let Some(request) = self.passed.find(tag)
        {
            return self.passed.remove(request);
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
        self.passed.remove(request.index()).or_else(|| {
            let posted = self.queue.remove(|it| it.receive.request == request)?;
            self.queue.give_back_room(&mut self.queue_room);
            Some(posted.receive)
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
        let request = posted.receive.request.index();
        if request >= self.receives.len() {
            self.receives.resize_with(request + 1, || None);
        }
        match self.masks.iter_mut().find(|it| it.0 == posted.mask) {
            Some((_, count)) => *count += 1,
            None => self.masks.push((posted.mask, 1)),
        }
        self.index.push(key(posted.tag, posted.mask), request);
        self.places += 1;
        self.receives[request] = Some((self.places, posted));
    }

    /// The request of the oldest that a message matches.
    #[inline(always)]
    fn find(&self, tag: u64) -> Option<usize> {
        let mut oldest: Option<(u64, usize)> = None;
        for &(mask, _) in &self.masks {
            for request in self.index.with_key(key(tag, mask)) {
                if let Some((place, posted)) = &self.receives[request]
                    && posted.matches(tag)
                {
                    oldest = oldest.filter(|it| it.0 < *place).or(Some((*place, request)));
                    break;
                }
            }
        }
        oldest.map(|it| it.1)
    }

    #[inline(always)]
    fn remove(&mut self, request: usize) -> Option<Receive> {
        let (_, Posted { mask, receive, .. }) = self.receives.get_mut(request)?.take()?;
        self.index.remove(request);
        let at = self.masks.iter().position(|it| it.0 == mask)?;
        self.masks[at].1 -= 1;
        if self.masks[at].1 == 0 {
            self.masks.swap_remove(at);
            if self.room.renews(self.receives.len(), || self.masks.is_empty()) {
                *self = Self { room: mem::take(&mut self.room), ..Self::default() };
            }
        }
        Some(receive)
    }
}
