//! Messages that wait for receives.

use std::mem;

use slab::Slab;

use super::{Unexpected, chains::Chains};
use crate::{fifo::Fifo, idle_capacity::IdleCapacity};

/// The masks by which the messages are indexed at one time.
const MAX_MASKS: usize = 8;

#[derive(Default)]
pub(super) struct Messages {
    /// Oldest first, and all younger than those that have been passed.
    queue: Fifo<Unexpected>,
    /// Those that a receive has passed over, each with its place in the order of arrival.
    passed: Slab<(u64, Unexpected)>,
    places: u64,
    /// For each of the last masks that receives had: all that have been passed, by masked tag.
    indexes: Vec<(u64, Chains)>,
    queue_room: IdleCapacity,
    passed_room: IdleCapacity,
}

/// Where a search has found a message.
#[derive(Clone, Copy)]
pub(super) enum Found {
    Passed(usize),
    InFront,
}

impl Messages {
    pub(super) fn len(&self) -> usize {
        self.queue.len() + self.passed.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.passed.is_empty()
    }

    pub(super) fn push(&mut self, message: Unexpected) {
        self.queue.push(message);
    }

    /// Finds the oldest that a receive matches.
    #[inline(always)]
    pub(super) fn find(&mut self, tag: u64, mask: u64) -> Option<Found> {
        if !self.passed.is_empty()
            && let Some(number) = self.index_by(mask).with_key(tag & mask).next()
        {
            return Some(Found::Passed(number));
        }
        while let Some(other) = self.queue.pop_if(|oldest| (oldest.tag ^ tag) & mask != 0) {
            let number = self.passed.vacant_key();
            for (mask, index) in &mut self.indexes {
                index.push(other.tag & *mask, number);
            }
            self.places += 1;
            self.passed.insert((self.places, other));
        }
        self.queue.give_back_room(&mut self.queue_room);
        (!self.queue.is_empty()).then_some(Found::InFront)
    }

    fn index_by(&mut self, mask: u64) -> &Chains {
        let at = self.indexes.iter().position(|it| it.0 == mask);
        let at = at.unwrap_or_else(|| self.add_index(mask));
        &self.indexes[at].1
    }

    #[cold]
    fn add_index(&mut self, mask: u64) -> usize {
        if self.indexes.len() == MAX_MASKS {
            self.indexes.remove(0);
        }
        let all = self.passed.iter().map(|(number, (place, it))| (*place, it.tag & mask, number));
        let (mut all, mut index) = (all.collect::<Vec<_>>(), Chains::default());
        all.sort_unstable();
        all.into_iter().for_each(|(_, key, number)| index.push(key, number));
        self.indexes.push((mask, index));
        self.indexes.len() - 1
    }

    #[inline]
    pub(super) fn get(&mut self, found: Found) -> &mut Unexpected {
        match found {
            Found::Passed(number) => &mut self.passed[number].1,
            Found::InFront => &mut self.queue[0],
        }
    }

    #[inline(always)]
    pub(super) fn take(&mut self, found: Found) -> Option<Unexpected> {
        match found {
            Found::Passed(number) => Some(self.remove_passed(number)),
            Found::InFront => {
                self.queue.pop().inspect(|_| self.queue.give_back_room(&mut self.queue_room))
            }
        }
    }

    #[inline(always)]
    fn remove_passed(&mut self, number: usize) -> Unexpected {
        for (_, index) in &mut self.indexes {
            index.remove(number);
        }
        let (_, message) = self.passed.remove(number);
        if self.passed_room.renews(self.passed.capacity(), || self.passed.is_empty()) {
            (self.passed, self.indexes) = Default::default();
        }
        message
    }

    /// Drops those that `is_void` says are.
    pub(super) fn remove_if(&mut self, mut is_void: impl FnMut(&Unexpected) -> bool) {
        let mut all = mem::take(&mut self.queue);
        while let Some(message) = all.pop() {
            if !is_void(&message) {
                self.queue.push(message);
            }
        }
        let void = self.passed.iter().filter(|(_, (_, message))| is_void(message));
        for number in void.map(|it| it.0).collect::<Vec<_>>() {
            self.remove_passed(number);
        }
    }
}
