//! Whether the atomics on one word ran one at a time, once each, in an order that was allowed.

use std::collections::BTreeSet;

use super::{
    history::{Op, Sighting},
    layout::{OpId, Set},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Add,
    And,
    Or,
    Xor,
    Swap,
    CompareSwap { expected: u64 },
}

/// The bits of a 64-bit word that an atomic works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Span {
    Whole,
    Low,
    High,
}

/// A read-modify-write, worked out here again so that it owes nothing to the code under test.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rmw {
    pub(super) kind: Kind,
    pub(super) span: Span,
    pub(super) operand: u64,
}

impl Rmw {
    /// What it fetches from a word, and what it leaves there.
    fn run(self, word: u64) -> (u64, u64) {
        let (shift, mask) = match self.span {
            Span::Whole => (0, u64::MAX),
            Span::Low => (0, u64::from(u32::MAX)),
            Span::High => (32, u64::from(u32::MAX)),
        };
        let old = word >> shift & mask;
        let new = match self.kind {
            Kind::Add => old.wrapping_add(self.operand),
            Kind::And => old & self.operand,
            Kind::Or => old | self.operand,
            Kind::Xor => old ^ self.operand,
            Kind::CompareSwap { expected } if expected & mask != old => old,
            Kind::Swap | Kind::CompareSwap { .. } => self.operand,
        };
        (old, word & !(mask << shift) | (new & mask) << shift)
    }
}

/// Searches for an order that gives every fetched value and every sighting. An atomic that was never
/// known to be done may be left out.
pub(super) fn can_be_ordered(atomics: &[(OpId, Rmw, &Op)], sightings: &[Sighting]) -> bool {
    let all: Set = atomics.iter().fold(0, |all, atomic| all | 1 << atomic.0);
    // What has run, the word's value, and how many sightings that explains.
    let mut open: Vec<(Set, u64, usize)> = vec![(0, 0, 0)];
    let mut visited = BTreeSet::new();
    while let Some((ran, value, explained)) = open.pop() {
        let Some(next) = sightings.get(explained) else { return true };
        if !visited.insert((ran, value, explained)) {
            continue;
        }
        for &(id, rmw, op) in atomics {
            let may_run = next.posted & !ran & 1 << id != 0 && op.after & all & !ran == 0;
            let (old, new) = rmw.run(value);
            if may_run && op.fetched.is_none_or(|fetched| fetched == old) {
                open.push((ran | 1 << id, new, explained));
            }
        }
        if value == next.value && next.done & all & !ran == 0 {
            open.push((ran, value, explained + 1));
        }
    }
    false
}
