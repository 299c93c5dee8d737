//! Vectors for data that wait for the program, kept for reuse. Steady traffic then allocates nothing, and
//! the allocator doesn't give a burst's pages back only to fault them in again.

/// The most memory that is kept for later messages.
pub(super) const MAX_SPARE_BYTES: usize = 4 << 20;
/// No vector is made with less room.
const LEAST: usize = 64;
/// The most room that is made for a length alone, before its bytes have come.
const MOST_CLAIMED: usize = 1 << 20;

/// Empty vectors, by the logarithm of their room. So data get less than twice the room that they need.
#[derive(Default)]
pub(crate) struct Buffers {
    spare: [Vec<Vec<u8>>; MAX_SPARE_BYTES.ilog2() as usize + 1],
    bytes: usize,
}

impl Buffers {
    /// An empty vector for `len` bytes. It may have less room.
    #[inline(always)]
    pub(super) fn take(&mut self, len: usize) -> Vec<u8> {
        let len = len.max(LEAST);
        let spare = self.spare.get_mut(len.ilog2() as usize).and_then(Vec::pop);
        let spare = spare.inspect(|it| self.bytes -= it.capacity());
        spare.filter(|it| it.capacity() >= len).unwrap_or_else(|| new(len))
    }

    #[inline(always)]
    pub(crate) fn give(&mut self, mut bytes: Vec<u8>) {
        let room = bytes.capacity();
        if room >= LEAST && self.bytes + room <= MAX_SPARE_BYTES {
            bytes.clear();
            self.bytes += room;
            self.spare[room.ilog2() as usize].push(bytes);
        }
    }
}

#[inline(never)]
fn new(len: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    // Whoever fills it meets the same failure.
    let _ = bytes.try_reserve_exact(len.min(MOST_CLAIMED));
    bytes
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
}
