//! Atomic operations, described apart from where they run.

/// The size of an atomic's word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Width {
    /// Four bytes.
    U32,
    /// Eight bytes.
    U64,
}

impl Width {
    /// The size in bytes, which is also the alignment.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::U32 => 4,
            Self::U64 => 8,
        }
    }

    /// The bits of a `u64` that a word of this width uses.
    #[inline]
    pub const fn mask(self) -> u64 {
        u64::MAX >> (64 - 8 * self.bytes())
    }
}

/// What an atomic does to its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AtomicKind {
    /// Wrapping addition.
    Add,
    /// Bitwise and.
    And,
    /// Bitwise or.
    Or,
    /// Bitwise exclusive or.
    Xor,
    /// Replacement.
    Swap,
    /// Replacement, if the word equals [`Atomic::compare`].
    CompareSwap,
}

impl AtomicKind {
    /// Every kind, in the order of their discriminants.
    pub const ALL: &[Self] =
        &[Self::Add, Self::And, Self::Or, Self::Xor, Self::Swap, Self::CompareSwap];
}

/// One atomic operation. Narrow operands sit in the low bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Atomic {
    /// What to do.
    pub kind: AtomicKind,
    /// The size of the word.
    pub width: Width,
    /// The value to combine with the word, or to store in it.
    pub operand: u64,
    /// The value that a compare-swap expects; otherwise zero.
    pub compare: u64,
}

impl Atomic {
    /// An operation, with its operands cut to `width`.
    #[inline]
    pub const fn new(kind: AtomicKind, width: Width, operand: u64, compare: u64) -> Self {
        Self { kind, width, operand: operand & width.mask(), compare: compare & width.mask() }
    }

    /// The value that this operation leaves in a word that held `old`.
    #[inline]
    pub const fn result(&self, old: u64) -> u64 {
        match self.kind {
            AtomicKind::Add => old.wrapping_add(self.operand) & self.width.mask(),
            AtomicKind::And => old & self.operand,
            AtomicKind::Or => old | self.operand,
            AtomicKind::Xor => old ^ self.operand,
            AtomicKind::Swap => self.operand,
            AtomicKind::CompareSwap if old == self.compare => self.operand,
            AtomicKind::CompareSwap => old,
        }
    }
}

/// The atomics that a device runs itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AtomicSet(u32);

impl AtomicSet {
    /// No atomics.
    pub const NONE: Self = Self(0);

    /// This set and one more operation.
    #[must_use]
    pub const fn with(self, kind: AtomicKind, width: Width) -> Self {
        Self(self.0 | 1 << (2 * kind as u32 + width as u32))
    }

    /// Whether the device runs this operation.
    pub const fn contains(self, kind: AtomicKind, width: Width) -> bool {
        self.with(kind, width).0 == self.0
    }
}
