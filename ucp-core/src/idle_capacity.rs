//! How much room a table keeps once it is empty.

const LEAST: usize = 4 << 10;
const MOST: usize = 64 << 10;

/// A lone burst's room goes back. Bursts that recur earn theirs, since growing a table afresh for each
/// costs more than their work.
pub(crate) struct IdleCapacity(usize);

impl Default for IdleCapacity {
    fn default() -> Self {
        Self(LEAST)
    }
}

impl IdleCapacity {
    /// Whether a table with room for so many entries is to be renewed now.
    #[inline]
    pub(crate) fn renews(&mut self, room: usize, is_empty: impl FnOnce() -> bool) -> bool {
        if room <= self.0 {
            return false;
        }
        std::hint::cold_path();
        let renews = is_empty();
        if renews {
            self.0 = MOST.min(2 * self.0);
        }
        renews
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bursts_that_recur_keep_their_room_and_never_the_largest() {
        for (room, expected) in [(LEAST, 0), (LEAST + 1, 1), (MOST, 4), (MOST + 1, 20)] {
            let mut idle_capacity = IdleCapacity::default();
            assert!(!idle_capacity.renews(room, || false));
            assert_eq!((0..20).filter(|_| idle_capacity.renews(room, || true)).count(), expected);
        }
    }
}
