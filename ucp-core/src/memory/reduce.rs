//! Sums, minima and maxima of numbers in a region, each element atomically.

use uct_core::{Atomic, AtomicKind, View, ViewMut, Width};

/// How [`accumulate`](crate::Endpoint::accumulate) combines a number with the one in the region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduce {
    /// Adds it. Integers wrap around.
    Sum,
    /// Keeps the lesser. A NaN loses to any number.
    Min,
    /// Keeps the greater. A NaN loses to any number.
    Max,
}

/// The type of the numbers. Public only for the sealed part of `Number`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    U32,
    I32,
    F32,
    U64,
    I64,
    F64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reduction(pub(crate) Reduce, pub(crate) Element);

impl Reduction {
    pub(crate) fn flags(self) -> u8 {
        4 * self.1 as u8 + self.0 as u8
    }

    pub(crate) fn from_flags(flags: u8) -> Option<Self> {
        use Element::*;
        let reduce = *[Reduce::Sum, Reduce::Min, Reduce::Max].get(usize::from(flags % 4))?;
        Some(Self(reduce, *[U32, I32, F32, U64, I64, F64].get(usize::from(flags / 4))?))
    }

    pub(crate) fn width(self) -> Width {
        if (self.1 as u8) < Element::U64 as u8 { Width::U32 } else { Width::U64 }
    }

    #[inline]
    fn combine(self, old: u64, value: u64) -> u64 {
        macro_rules! combine {
            ($from:expr, $sum:expr, $to:expr) => {{
                let (old, value) = ($from(old as _), $from(value as _));
                $to(match self.0 {
                    Reduce::Sum => $sum(old, value),
                    Reduce::Min => old.min(value),
                    Reduce::Max => old.max(value),
                }) as u64
            }};
        }
        match self.1 {
            Element::U32 => combine!(u32::to_le, u32::wrapping_add, u32::from_le),
            Element::U64 => combine!(u64::to_le, u64::wrapping_add, u64::from_le),
            Element::I32 => combine!(u32::cast_signed, i32::wrapping_add, i32::cast_unsigned),
            Element::I64 => combine!(u64::cast_signed, i64::wrapping_add, i64::cast_unsigned),
            Element::F32 => combine!(f32::from_bits, std::ops::Add::add, f32::to_bits),
            Element::F64 => combine!(f64::from_bits, std::ops::Add::add, f64::to_bits),
        }
    }

    fn first(self, values: View<'_>) -> u64 {
        let narrow = || values.chunk(0, 4).to_array().map(u32::from_le_bytes).map(u64::from);
        let wide = || values.chunk(0, 8).to_array().map(u64::from_le_bytes);
        if self.width() == Width::U32 { narrow() } else { wide() }.unwrap_or(0)
    }

    /// What the first of `values` leaves in an element that held `old`.
    pub(crate) fn result(self, old: u64, values: View<'_>) -> u64 {
        self.combine(old, self.first(values))
    }

    /// Combines `values` with as many bytes of `into`, and returns the old value of the last element.
    /// `None`, with nothing changed, if the elements aren't whole and aligned.
    pub(crate) fn apply(self, values: View<'_>, into: ViewMut<'_>) -> Option<u64> {
        // A loop for each type, so that nothing in it depends on the width.
        macro_rules! by_element {
            ($($name:ident),*) => {
                match self.1 { $(Element::$name => Self(self.0, Element::$name).run(values, into),)* }
            };
        }
        by_element!(U32, I32, F32, U64, I64, F64)
    }

    #[inline]
    fn run(self, values: View<'_>, into: ViewMut<'_>) -> Option<u64> {
        let (width, size) = (self.width(), self.width().bytes());
        if into.len() != values.len() || !(into.len() | into.as_ptr().addr()).is_multiple_of(size) {
            return None;
        }
        let mut old = 0;
        for at in (0..into.len()).step_by(size) {
            let word = into.get(at, size)?;
            let (value, mut guess) = (self.first(values.get(at, size)?), self.first(word.view()));
            loop {
                let new = self.combine(guess, value);
                old = word.atomic(0, Atomic::new(AtomicKind::CompareSwap, width, new, guess))?;
                if old == guess {
                    break;
                }
                guess = old;
            }
        }
        Some(old)
    }
}
