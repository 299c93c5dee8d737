//! How a region is divided, and how bytes tell which operation wrote them.

use std::ops::Range;

/// A set of operations, a bit for each. Bit zero stands for a region's first contents.
pub(super) type Set = u128;
/// An operation's number in its run, from one.
pub(super) type OpId = usize;

/// Where the cells begin. Puts and gets cover whole cells, whose sizes straddle the limits of every
/// protocol. After them come the flags, which are cells that one operation at most writes.
const STARTS: [usize; CELLS + 1] = [0, 8, 9, 32, 97, 400, 1000, 1008, 1016, 1024, 1032];
pub(super) const DATA_CELLS: usize = 6;
pub(super) const CELLS: usize = DATA_CELLS + 4;
/// The 64-bit words for atomics, after the cells.
pub(super) const WORDS: usize = 2;
pub(super) const REGION_LEN: usize = STARTS[CELLS] + 8 * WORDS;

/// A byte that no operation writes.
pub(super) const POISON: u8 = 0xff;

pub(super) fn bytes_of(cells: &Range<usize>) -> Range<usize> {
    STARTS[cells.start]..STARTS[cells.end]
}

pub(super) fn word_offset(word: usize) -> usize {
    STARTS[CELLS] + 8 * word
}

pub(super) fn members(mut set: Set) -> impl Iterator<Item = OpId> {
    std::iter::from_fn(move || {
        let id = (set != 0).then(|| set.trailing_zeros() as OpId)?;
        set &= set - 1;
        Some(id)
    })
}

/// Differs from place to place, so that bytes which land in the wrong one name the wrong writer.
fn salt(offset: usize) -> u8 {
    ((offset as u32).wrapping_mul(0x9e37_79b1) >> 25) as u8
}

/// What operation `id` writes to these bytes of a region. It holds neither zero nor [`POISON`].
pub(super) fn pattern(id: OpId, bytes: Range<usize>) -> Vec<u8> {
    bytes.map(|offset| 1 + (id as u8 ^ salt(offset))).collect()
}

/// The operations whose bytes are in `found`, which was read at `offset`; `None` for garbage.
pub(super) fn writers(found: &[u8], offset: usize) -> Option<Set> {
    found.iter().zip(offset..).try_fold(0, |set: Set, (&byte, offset)| match byte {
        0 => Some(set | 1),
        1..=128 if byte - 1 != salt(offset) => Some(set | 1 << ((byte - 1) ^ salt(offset))),
        _ => None,
    })
}
