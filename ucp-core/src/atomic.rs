//! Atomics and signals, as callers write them.

use uct_core::{Atomic, AtomicKind, Width};

use crate::{Value, request::sealed::FromBits};

/// An integer that atomics work on: `u32`, `u64`, `i32` or `i64`.
pub trait Word: Value + sealed::ToBits {}

mod sealed {
    pub trait ToBits {
        const WIDTH: uct_core::Width;
        fn to_bits(self) -> u64;
    }
}

macro_rules! word {
    ($($int:ty: $width:ident),*) => {$(
        impl Word for $int {}
        impl Value for $int {}
        impl sealed::ToBits for $int {
            const WIDTH: Width = Width::$width;
            #[inline]
            fn to_bits(self) -> u64 {
                self as u64
            }
        }
        impl FromBits for $int {
            #[inline]
            fn from_bits(bits: u64) -> Self {
                bits as Self
            }
        }
    )*};
}

word!(u32: U32, u64: U64, i32: U32, i64: U64);

/// What an atomic does to a word. The word's address must be a multiple of its size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp<T> {
    /// Adds, wrapping around.
    Add(T),
    /// Bitwise and.
    And(T),
    /// Bitwise or.
    Or(T),
    /// Bitwise exclusive or.
    Xor(T),
    /// Replaces the word.
    Swap(T),
    /// Replaces the word if it holds `expected`.
    CompareSwap {
        /// The value that the word must hold.
        expected: T,
        /// The value to store.
        new: T,
    },
}

impl<T: Word> AtomicOp<T> {
    #[inline(always)]
    pub(crate) fn untyped(self) -> Atomic {
        let (kind, operand, compare) = match self {
            Self::Add(operand) => (AtomicKind::Add, operand, 0),
            Self::And(operand) => (AtomicKind::And, operand, 0),
            Self::Or(operand) => (AtomicKind::Or, operand, 0),
            Self::Xor(operand) => (AtomicKind::Xor, operand, 0),
            Self::Swap(operand) => (AtomicKind::Swap, operand, 0),
            Self::CompareSwap { expected, new } => {
                (AtomicKind::CompareSwap, new, expected.to_bits())
            }
        };
        Atomic::new(kind, T::WIDTH, operand.to_bits(), compare)
    }
}

/// The flag of a put-with-signal: an aligned 64-bit word that changes only after the data is visible.
#[derive(Clone, Copy, Debug)]
pub struct Signal<'a> {
    pub(crate) key: &'a crate::RemoteKey,
    pub(crate) offset: usize,
    pub(crate) update: Update,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Update {
    Set([u8; 8]),
    Add(u64),
}

impl<'a> Signal<'a> {
    /// Stores `value` in the word at `offset`. It needs the right to write.
    pub fn set(value: u64, key: &'a crate::RemoteKey, offset: usize) -> Self {
        Self { key, offset, update: Update::Set(value.to_ne_bytes()) }
    }

    /// Adds `value` atomically to the word at `offset`. It needs the right to run atomics.
    pub fn add(value: u64, key: &'a crate::RemoteKey, offset: usize) -> Self {
        Self { key, offset, update: Update::Add(value) }
    }
}
