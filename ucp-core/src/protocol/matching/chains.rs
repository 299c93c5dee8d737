//! An index of small numbers by key, which keeps those of one key in their order.
//!
//! Each bucket is a ring that is linked both ways, so any number is taken out in constant time. A key's
//! bucket is its remainder by a prime. Tags mostly count up in some field of their bits, so unlike with a
//! hash they seldom share a bucket. The prime is random, so no choice of tags keeps doing that.

use std::{
    hash::{BuildHasher, RandomState},
    iter, mem,
};

const NONE: u32 = u32::MAX;
const FEWEST_BUCKETS: usize = 64;

#[derive(Default)]
pub(super) struct Chains {
    /// The oldest of each bucket. Their count is a prime, and more than twice `len`; or zero.
    oldest: Vec<u32>,
    /// By number.
    nodes: Vec<Node>,
    len: usize,
}

#[derive(Clone, Copy, Default)]
struct Node {
    key: u64,
    bucket: u32,
    previous: u32,
    next: u32,
}

/// A prime that is at least `least`, and less than about twice that.
fn random_prime(least: usize) -> usize {
    let mut number = least + RandomState::new().hash_one(least) as usize % least;
    while (2..=number.isqrt()).any(|factor| number.is_multiple_of(factor)) {
        number += 1;
    }
    number
}

impl Chains {
    fn bucket(&self, key: u64) -> usize {
        key.checked_rem(self.oldest.len() as u64).unwrap_or(0) as usize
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

    #[inline]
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
        self.nodes[number as usize] = Node { key, bucket: bucket as u32, previous, next };
    }

    #[cold]
    fn grow(&mut self, number: usize) {
        if number >= self.nodes.len() {
            self.nodes.resize((number + 1).next_power_of_two(), Node::default());
        }
        if 2 * self.len >= self.oldest.len() {
            let all: Vec<_> = self.oldest.iter().flat_map(|&oldest| self.ring(oldest)).collect();
            self.oldest = vec![NONE; random_prime(FEWEST_BUCKETS.max(3 * self.len))];
            all.into_iter().for_each(|(key, number)| self.link(key, number as u32));
        }
    }

    /// The keys and numbers of a bucket.
    #[inline]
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
    pub(super) fn with_key(&self, key: u64) -> impl Iterator<Item = usize> {
        let oldest = self.oldest.get(self.bucket(key)).copied().unwrap_or(NONE);
        self.ring(oldest).filter(move |it| it.0 == key).map(|it| it.1)
    }

    /// Takes out a number that it has.
    #[inline(always)]
    pub(super) fn remove(&mut self, number: usize) {
        let Node { bucket, previous, next, .. } = self.nodes[number];
        let bucket = bucket as usize;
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_that_count_up_in_any_field_share_no_bucket() {
        for step in [1, 1000, 1 << 20, 1 << 40] {
            let (mut chains, keys) = (Chains::default(), (0..5000).map(|it| 7 << 60 | (it * step)));
            keys.enumerate().for_each(|(number, key)| chains.push(key, number));
            assert_eq!(chains.oldest.iter().filter(|&&it| it != NONE).count(), 5000);
        }
    }
}
