//! Vectors for data that wait for the program, kept for reuse. Steady traffic then allocates nothing, and
//! the allocator doesn't give a burst's pages back only to fault them in again.

use std::{
    mem,
    time::{Duration, Instant},
};

/// The most memory that is kept for later messages, but for one long vector.
pub(super) const MAX_SPARE_BYTES: usize = 4 << 20;
/// No vector is made with less room.
const LEAST: usize = 64;
/// The most room that is made for a length alone, before its bytes have come.
const MOST_CLAIMED: usize = 1 << 20;
/// A vector with more room than that is kept for this long, if another had come as recently.
const LONG_KEPT_FOR: Duration = Duration::from_secs(1);

/// Empty vectors, by the logarithm of their room. So data get less than twice the room that they need.
#[derive(Default)]
pub(crate) struct Buffers {
    spare: [Vec<Vec<u8>>; MOST_CLAIMED.ilog2() as usize + 1],
    bytes: usize,
    /// It is there from the first of a row of long messages on.
    long: Option<Long>,
}

struct Long {
    spare: Vec<u8>,
    /// The worker sets it when it is next idle, so that no message has to read the clock.
    until: Option<Instant>,
}

impl Buffers {
    /// An empty vector for `len` bytes. It may have less room.
    #[inline]
    pub(super) fn take(&mut self, len: usize) -> Vec<u8> {
        let len = len.max(LEAST);
        let spare = self.spare.get_mut(len.ilog2() as usize).and_then(Vec::pop);
        let spare = spare.inspect(|it| self.bytes -= it.capacity());
        spare.filter(|it| it.capacity() >= len).unwrap_or_else(|| self.take_long_or_new(len))
    }

    #[inline(always)]
    pub(crate) fn give(&mut self, mut bytes: Vec<u8>) {
        let room = bytes.capacity();
        if room > MOST_CLAIMED {
            self.give_long(bytes);
        } else if room >= LEAST && self.bytes + room <= MAX_SPARE_BYTES {
            bytes.clear();
            self.bytes += room;
            self.spare[room.ilog2() as usize].push(bytes);
        }
    }

    #[inline(never)]
    fn take_long_or_new(&mut self, len: usize) -> Vec<u8> {
        let fits = |it: &&mut Long| (len..len.saturating_mul(2)).contains(&it.spare.capacity());
        if let Some(long) = self.long.as_mut().filter(fits) {
            return mem::take(&mut long.spare);
        }
        let mut bytes = Vec::new();
        // Whoever fills it meets the same failure.
        let _ = bytes.try_reserve_exact(len.min(MOST_CLAIMED));
        bytes
    }

    #[cold]
    fn give_long(&mut self, mut bytes: Vec<u8>) {
        bytes.clear();
        let spare = if self.long.is_some() { bytes } else { Vec::new() };
        self.long = Some(Long { spare, until: None });
    }

    /// For a worker that is idle: ends a row of long messages, if its time is up.
    pub(crate) fn expire(&mut self, now: impl Fn() -> Instant) {
        self.long.take_if(|long| *long.until.get_or_insert_with(|| now() + LONG_KEPT_FOR) <= now());
    }

    /// When that would free memory.
    pub(crate) fn expires_at(&self) -> Option<Instant> {
        self.long.as_ref().filter(|long| long.spare.capacity() > 0)?.until
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_fits_its_data_and_little_is_kept() {
        let (mut buffers, mut random) = (Buffers::default(), fastrand::Rng::with_seed(1));
        for _ in 0..50 {
            let lens = (0..40).map(|_| random.usize(..=MOST_CLAIMED) >> random.u8(..20));
            let taken: Vec<_> = lens.map(|len| (len, buffers.take(len))).collect();
            for (len, mut bytes) in taken {
                assert!(bytes.is_empty() && (len..2 * len.max(LEAST)).contains(&bytes.capacity()));
                bytes.push(1);
                buffers.give(bytes);
            }
            let kept: usize = buffers.spare.iter().flatten().map(Vec::capacity).sum();
            assert!(kept == buffers.bytes && (1..=MAX_SPARE_BYTES).contains(&kept));
        }
        assert_eq!(buffers.take(usize::MAX).capacity(), MOST_CLAIMED);
    }

    #[test]
    fn a_long_vector_is_kept_only_within_a_row_of_them() {
        const LEN: usize = 5 << 20;
        let (mut buffers, start) = (Buffers::default(), Instant::now());
        let mut reuses_at = |tenths: u32| {
            let now = start + tenths * LONG_KEPT_FOR / 10;
            buffers.expire(|| now);
            assert_eq!(
                [LEN / 2, LEN + 1].map(|len| buffers.take(len).capacity()),
                [MOST_CLAIMED; 2]
            );
            let is_reused = buffers.take(LEN).capacity() == LEN;
            buffers.give(Vec::with_capacity(LEN));
            buffers.expire(|| now);
            (is_reused, buffers.expires_at().map(|at| at - now))
        };
        let kept = Some(LONG_KEPT_FOR);
        assert_eq!(
            [0, 9, 18, 27, 37, 47].map(&mut reuses_at),
            [
                (false, None),
                (false, kept),
                (true, kept),
                (true, kept),
                (false, None),
                (false, None)
            ]
        );
    }
}
