//! Atomics and signals, as callers write them.

use uct_core::{Atomic, AtomicKind, Width};

use super::{Value, request::sealed::FromBits};
use crate::memory::{Element, RemoteKey};

/// An integer that atomics work on: `u32`, `u64`, `i32` or `i64`.
pub trait Word: Value + sealed::ToBits {}

/// A number that can be [accumulated](crate::Endpoint::accumulate): a [`Word`], `f32` or `f64`.
pub trait Number: sealed::Numeric + Copy {}

mod sealed {
    pub trait Numeric: zerocopy::IntoBytes + zerocopy::Immutable {
        const ELEMENT: super::Element;
        fn from_word(word: u64) -> Self;
    }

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

macro_rules! number {
    ($($number:ty: $element:ident from $bits:ty),*) => {$(
        impl Number for $number {}
        impl sealed::Numeric for $number {
            const ELEMENT: Element = Element::$element;
            fn from_word(word: u64) -> Self {
                Self::from_ne_bytes((word as $bits).to_ne_bytes())
            }
        }
    )*};
}

number!(u32: U32 from u32, i32: I32 from u32, f32: F32 from u32);
number!(u64: U64 from u64, i64: I64 from u64, f64: F64 from u64);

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
    #[inline]
    pub(crate) fn untyped(self) -> Atomic {
        // Apart, these take no branch.
        let kind = match self {
            Self::Add(_) => AtomicKind::Add,
            Self::And(_) => AtomicKind::And,
            Self::Or(_) => AtomicKind::Or,
            Self::Xor(_) => AtomicKind::Xor,
            Self::Swap(_) => AtomicKind::Swap,
            Self::CompareSwap { .. } => AtomicKind::CompareSwap,
        };
        let (operand, compare) = match self {
            Self::Add(it) | Self::And(it) | Self::Or(it) | Self::Xor(it) | Self::Swap(it) => {
                (it, 0)
            }
            Self::CompareSwap { expected, new } => (new, expected.to_bits()),
        };
        Atomic::new(kind, T::WIDTH, operand.to_bits(), compare)
    }
}

/// The flag of a put-with-signal: an aligned 64-bit word that changes only after the data is visible.
#[derive(Clone, Copy, Debug)]
pub struct Signal<'a> {
    pub(crate) key: &'a RemoteKey,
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
    pub fn set(value: u64, key: &'a RemoteKey, offset: usize) -> Self {
        Self { key, offset, update: Update::Set(value.to_ne_bytes()) }
    }

    /// Adds `value` atomically to the word at `offset`. It needs the right to run atomics.
    pub fn add(value: u64, key: &'a RemoteKey, offset: usize) -> Self {
        Self { key, offset, update: Update::Add(value) }
    }
}
