//! An index of small numbers by key, which keeps those of one key in their order.
//!
//! Each bucket is a ring that is linked both ways, so any number is taken out in constant time.

use std::{hash::BuildHasher, iter, mem};

use foldhash::fast::RandomState;

const NONE: u32 = u32::MAX;
const FIRST_BUCKETS: usize = 16;

#[derive(Default)]
pub(super) struct Chains {
    /// The oldest of each bucket. Their count is a power of two, and at least twice `len`.
    oldest: Vec<u32>,
    /// By number.
    nodes: Vec<Node>,
    len: usize,
    hasher: RandomState,
}

#[derive(Clone, Copy, Default)]
struct Node {
    key: u64,
    previous: u32,
    next: u32,
}

impl Chains {
    #[inline(always)]
    fn bucket(&self, key: u64) -> usize {
        self.hasher.hash_one(key) as usize & self.oldest.len().wrapping_sub(1)
    }

    /// Adds a number that it doesn't have.
    #[inline(always)]
    pub(super) fn push(&mut self, key: u64, number: usize) {
        if 2 * self.len >= self.oldest.len() || number >= self.nodes.len() {
            self.grow(number);
        }
        self.len += 1;
        self.link(key, number as u32);
    }

    #[inline(always)]
    fn link(&mut self, key: u64, number: u32) {
        let bucket = self.bucket(key);
        let (previous, next) = match self.oldest[bucket] {
            NONE => {
                self.oldest[bucket] = number;
                (number, number)
            }
            oldest => {
                let newest = mem::replace(&mut self.nodes[oldest as usize].previous, number);
                self.nodes[newest as usize].next = number;
                (newest, oldest)
            }
        };
        self.nodes[number as usize] = Node { key, previous, next };
    }

    #[cold]
    fn grow(&mut self, number: usize) {
        if number >= self.nodes.len() {
            self.nodes.resize((number + 1).next_power_of_two(), Node::default());
        }
        if 2 * self.len >= self.oldest.len() {
            let all: Vec<_> = self.oldest.iter().flat_map(|&oldest| self.ring(oldest)).collect();
            self.oldest = vec![NONE; FIRST_BUCKETS.max(2 * self.oldest.len())];
            all.into_iter().for_each(|(key, number)| self.link(key, number as u32));
        }
    }

    /// The keys and numbers of a bucket.
    #[inline(always)]
    fn ring(&self, oldest: u32) -> impl Iterator<Item = (u64, usize)> {
        let mut number = oldest;
        iter::from_fn(move || {
            let Node { key, next, .. } = *self.nodes.get(number as usize)?;
            Some((
                key,
                mem::replace(&mut number, if next == oldest { NONE } else { next }) as usize,
            ))
        })
    }

    /// The numbers with a key, oldest first.
    #[inline(always)]
    pub(super) fn with_key(&self, key: u64) -> impl Iterator<Item = usize> {
        let oldest = self.oldest.get(self.bucket(key)).copied().unwrap_or(NONE);
        self.ring(oldest).filter(move |it| it.0 == key).map(|it| it.1)
    }

    /// Takes out a number that it has.
    #[inline(always)]
    pub(super) fn remove(&mut self, number: usize) {
        let Node { key, previous, next } = self.nodes[number];
        let bucket = self.bucket(key);
        self.len -= 1;
        if next as usize == number {
            self.oldest[bucket] = NONE;
            return;
        }
        (self.nodes[previous as usize].next, self.nodes[next as usize].previous) = (next, previous);
        if self.oldest[bucket] as usize == number {
            self.oldest[bucket] = next;
        }
    }
}
