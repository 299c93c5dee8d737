//! What peers may do to a region.

use std::{fmt, ops::BitOr};

/// What peers may do to a region. Combine with `|`. The owner may always read and write.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Rights(u8);

impl Rights {
    /// No remote access.
    pub const NONE: Self = Self(0);
    /// Peers may get.
    pub const READ: Self = Self(1);
    /// Peers may put.
    pub const WRITE: Self = Self(2);
    /// Peers may run atomics, which both read and write.
    pub const ATOMIC: Self = Self(4);
    /// Peers may get, put and run atomics.
    pub const ALL: Self = Self(7);

    /// Whether every right in `other` is granted.
    #[inline]
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// The rights as a byte, for keys.
    pub const fn bits(self) -> u8 {
        self.0
    }

    /// The inverse of [`bits`](Self::bits); `None` if an unknown bit is set.
    pub const fn from_bits(bits: u8) -> Option<Self> {
        if bits & !Self::ALL.0 == 0 { Some(Self(bits)) } else { None }
    }
}

impl BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl fmt::Debug for Rights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = [(Self::READ, "READ"), (Self::WRITE, "WRITE"), (Self::ATOMIC, "ATOMIC")];
        let granted: Vec<_> = named.iter().filter(|n| self.contains(n.0)).map(|n| n.1).collect();
        if granted.is_empty() { f.write_str("NONE") } else { f.write_str(&granted.join(" | ")) }
    }
}
