//! A queue for the paths that each small operation takes.
//!
//! It is a slice that is emptied from the front, and moved back now and then. `VecDeque` takes about
//! four times the instructions, and builds each entry on the stack before it copies it with wider
//! loads. Those wait until every earlier store is done, and one to a ring waits for its cache line.
#![expect(unsafe_code, reason = "a queue, built from raw memory")]

use std::{
    mem::{ManuallyDrop, MaybeUninit},
    ops::{Deref, DerefMut},
    ptr, slice,
};

use crate::idle_capacity::IdleCapacity;

/// A queue that stays in use grows to this, however few entries it holds, so that it seldom moves back.
const BUSY_ROOM: usize = 32;

pub(crate) struct Fifo<T> {
    /// `head..tail` are the entries, and `tail..end` is free. All point into `memory`.
    head: *mut T,
    tail: *mut T,
    end: *mut T,
    /// Only its capacity is used.
    memory: Vec<MaybeUninit<T>>,
}

// SAFETY: it owns its entries, as a vector does.
unsafe impl<T: Send> Send for Fifo<T> {}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        const { assert!(size_of::<T>() > 0) };
        let mut memory = Vec::<MaybeUninit<T>>::new();
        let start = memory.as_mut_ptr().cast();
        Self { head: start, tail: start, end: start, memory }
    }
}

impl<T> Fifo<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    pub(crate) fn capacity(&self) -> usize {
        self.memory.capacity()
    }

    #[inline]
    pub(crate) fn push(&mut self, value: T) {
        // With nothing to drop on a panic, the entry is made in its place.
        let value = ManuallyDrop::new(value);
        if self.tail == self.end {
            self.make_room();
        }
        // SAFETY: `tail` is free.
        unsafe {
            let place = self.tail;
            self.tail = place.add(1);
            place.write(ManuallyDrop::into_inner(value));
        }
    }

    /// Leaves at least as much room as it moves entries, so each push pays for one move.
    #[cold]
    #[inline(never)]
    fn make_room(&mut self) {
        let len = self.len();
        let is_cramped = len >= self.capacity() / 2 || self.capacity() < BUSY_ROOM;
        let mut larger = is_cramped.then(|| Vec::with_capacity((2 * self.capacity()).max(4)));
        let start = larger.as_mut().unwrap_or(&mut self.memory).as_mut_ptr().cast::<T>();
        // SAFETY: there is room for more than `len` at `start`, and the entries only move.
        unsafe {
            ptr::copy(self.head, start, len);
            if let Some(larger) = larger {
                self.memory = larger;
            }
            (self.head, self.tail, self.end) = (start, start.add(len), start.add(self.capacity()));
        }
    }

    pub(crate) fn front(&self) -> Option<&T> {
        // SAFETY: if it isn't empty, `head` is an entry.
        (!self.is_empty()).then(|| unsafe { self.head.as_ref().unwrap_unchecked() })
    }

    pub(crate) fn pop(&mut self) -> Option<T> {
        self.pop_if(|_| true)
    }

    #[inline]
    pub(crate) fn pop_if(&mut self, is_wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        self.front().filter(|oldest| is_wanted(oldest))?;
        // SAFETY: `head` is an entry, and ceases to be one.
        unsafe {
            let oldest = self.head;
            self.head = oldest.add(1);
            Some(oldest.read())
        }
    }

    /// Frees its memory, if it is empty and has more than it may keep.
    #[inline]
    pub(crate) fn give_back_room(&mut self, idle_capacity: &mut IdleCapacity) {
        #[cold]
        fn renew<T>(queue: &mut Fifo<T>) {
            *queue = Fifo::default();
        }

        if idle_capacity.renews(self.capacity(), || self.is_empty()) {
            renew(self);
        }
    }

    /// Takes out one that `is_wanted`. That costs as much as it is far from the nearer end.
    pub(crate) fn remove(&mut self, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        let at = from_both_ends(self.len()).find(|&at| is_wanted(&self[at]))?;
        if at < self.len() / 2 {
            self[..=at].rotate_right(1);
            return self.pop();
        }
        self[at..].rotate_left(1);
        // SAFETY: there is a last entry, which ceases to be one.
        unsafe {
            self.tail = self.tail.sub(1);
            Some(self.tail.read())
        }
    }
}

/// The entries, oldest first.
impl<T> Deref for Fifo<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: they are `head..tail`.
        unsafe { slice::from_raw_parts(self.head, self.tail.offset_from_unsigned(self.head)) }
    }
}

impl<T> DerefMut for Fifo<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { slice::from_raw_parts_mut(self.head, self.len()) }
    }
}

impl<T> Drop for Fifo<T> {
    fn drop(&mut self) {
        // SAFETY: the entries are used no more.
        unsafe { ptr::drop_in_place::<[T]>(&mut **self) };
    }
}

/// The numbers below `len`, by their distance from the nearer end: programs cancel their oldest or
/// their newest operations.
pub(crate) fn from_both_ends(len: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(2)).flat_map(move |at| [at, len - 1 - at])
}

#[cfg(test)]
mod tests {
    use std::{collections::VecDeque, rc::Rc};

    use super::*;

    #[test]
    fn it_keeps_the_order_of_a_deque_and_drops_each_entry_once() {
        for seed in 0..50 {
            let (mut random, owner) = (fastrand::Rng::with_seed(seed), Rc::new(()));
            let (mut fifo, mut model, mut longest) = (Fifo::default(), VecDeque::new(), 0);
            for number in 0..2000 {
                let number_of = |it: (u32, Rc<()>)| it.0;
                match random.u8(..8) + 2 * u8::from(number / 250 % 2 == 0) {
                    0..4 => assert_eq!(fifo.pop().map(number_of), model.pop_front()),
                    4 if !model.is_empty() => {
                        let wanted = model.remove(random.usize(..model.len()));
                        assert_eq!(fifo.remove(|it| Some(it.0) == wanted).map(number_of), wanted);
                    }
                    _ => {
                        fifo.push((number, owner.clone()));
                        model.push_back(number);
                    }
                }
                longest = model.len().max(longest);
                assert!(fifo.iter().map(|it| &it.0).eq(&model), "seed {seed}");
                assert_eq!(Rc::strong_count(&owner), 1 + model.len());
                assert!(fifo.capacity() <= BUSY_ROOM.max(4 * longest));
            }
            drop(fifo);
            assert_eq!(Rc::strong_count(&owner), 1);
        }
    }
}
