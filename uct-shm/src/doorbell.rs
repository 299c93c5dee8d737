//! A set of numbers that any peer can add to, and that its owner polls with one load.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::shared::{AtomicU64, GROUP_WORDS};

const GROUPS: usize = 63;
/// The bit of the summary that says that the owner wants to be woken.
const ASLEEP: u64 = 1 << GROUPS;

/// How many numbers a doorbell has.
pub(crate) const NUMBERS: u32 = (GROUPS * GROUP_WORDS * 64) as u32;

/// A bit for each number, and a summary with a bit for each group of them. A ringer that stalls or
/// dies half way holds up nobody else.
#[repr(C, align(128))]
pub(crate) struct Doorbell {
    summary: AtomicU64,
    words: [AtomicU64; GROUPS * GROUP_WORDS],
}

#[cfg(all(test, loom))]
impl Default for Doorbell {
    fn default() -> Self {
        Self { summary: AtomicU64::default(), words: std::array::from_fn(|_| AtomicU64::default()) }
    }
}

impl Doorbell {
    /// Adds a number below [`NUMBERS`], and says whether the owner has to be woken.
    #[must_use]
    pub(crate) fn ring(&self, number: u32) -> bool {
        let word = number as usize / 64;
        // Both pair with the swaps in `answer`.
        self.words[word].fetch_or(1 << (number % 64), Release);
        self.summary.fetch_or(1 << (word / GROUP_WORDS), Release) & ASLEEP != 0
    }

    pub(crate) fn is_rung(&self) -> bool {
        // Relaxed: only a hint to call `answer`.
        self.summary.load(Relaxed) & !ASLEEP != 0
    }

    /// The word that changes when it is rung, and its value until then.
    #[cfg(not(all(test, loom)))]
    #[inline]
    pub(crate) fn sign(&self) -> (&AtomicU64, u64) {
        // Relaxed: as in `is_rung`.
        (&self.summary, self.summary.load(Relaxed) & ASLEEP)
    }

    /// Takes the numbers out, and stops asking to be woken.
    pub(crate) fn answer(&self, mut each: impl FnMut(u32)) {
        // Both swaps pair with `ring`.
        for group in bits(self.summary.swap(0, Acquire) & !ASLEEP) {
            for word in group * GROUP_WORDS..(group + 1) * GROUP_WORDS {
                if self.words[word].load(Relaxed) != 0 {
                    bits(self.words[word].swap(0, Acquire))
                        .for_each(|bit| each((word * 64 + bit) as u32));
                }
            }
        }
    }

    /// Asks every later ringer to wake the owner. After `false` it has been rung already.
    #[must_use]
    pub(crate) fn fall_asleep(&self) -> bool {
        // One word holds both facts, so either this sees a ring or the ringer sees this.
        self.summary.fetch_or(ASLEEP, AcqRel) & !ASLEEP == 0
    }
}

/// The positions of the bits that are set.
fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(lowest)
    })
}
