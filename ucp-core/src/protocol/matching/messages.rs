//! Messages that wait for receives.

use std::mem;

use slab::Slab;

use super::{Unexpected, chains::Chains};
use crate::{fifo::Fifo, idle_capacity::IdleCapacity};

/// The masks by which the messages are indexed at one time.
const MAX_MASKS: usize = 8;
/// Other masks search all messages, until that has cost about as much as to replace an index.
const SEARCHES_PER_INDEX: u32 = 64;

#[derive(Default)]
pub(super) struct Messages {
    /// Oldest first, and all younger than those that have been passed.
    queue: Fifo<Unexpected>,
    /// Those that a receive has passed over, each with its place in the order of arrival.
    passed: Slab<(u64, Unexpected)>,
    places: u64,
    /// For each of the last masks that receives had: all that have been passed, by masked tag.
    indexes: Vec<(u64, Chains)>,
    searches: u32,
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
            && let Some(number) = self.find_passed(tag, mask)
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

    #[inline]
    fn find_passed(&mut self, tag: u64, mask: u64) -> Option<usize> {
        match self.indexes.iter().find(|it| it.0 == mask) {
            Some((_, index)) => index.with_key(tag & mask).next(),
            None => self.find_by_new_mask(tag, mask),
        }
    }

    #[cold]
    fn find_by_new_mask(&mut self, tag: u64, mask: u64) -> Option<usize> {
        if self.indexes.len() == MAX_MASKS {
            self.searches = (self.searches + 1) % SEARCHES_PER_INDEX;
            if self.searches > 0 {
                let matching = self.passed.iter().filter(|(_, (_, it))| (it.tag ^ tag) & mask == 0);
                return matching.min_by_key(|(_, (place, _))| *place).map(|it| it.0);
            }
            self.indexes.remove(0);
        }
        let all = self.passed.iter().map(|(number, (place, it))| (*place, it.tag & mask, number));
        let (mut all, mut index) = (all.collect::<Vec<_>>(), Chains::default());
        all.sort_unstable();
        all.into_iter().for_each(|(_, key, number)| index.push(key, number));
        let found = index.with_key(tag & mask).next();
        self.indexes.push((mask, index));
        found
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
