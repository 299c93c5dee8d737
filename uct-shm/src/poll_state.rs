//! How a sender learns that the receiver has stopped polling a connection.
//!
//! The sender publishes and then reads a word; the receiver writes that word and then looks once
//! more for what was published. Each needs a full fence in between, or both can miss the other. A
//! fence stalls the sender until its stores have reached the receiver's core, which costs many times
//! what a message does. So a busy sender announces that it leaves the fence out, and the receiver
//! that parks such a connection runs the fence for it, with a system call.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::shared::{AtomicU64, FENCED_STREAK, fence, heavy_barrier, light_barrier};

/// The receiver isn't looking, so the sender has to ring its doorbell.
const PARKED: u64 = 0;
/// The receiver is polling, or its doorbell is being rung.
const POLLED: u64 = 1;
/// As `POLLED`, and the sender leaves its fence out.
const UNFENCED: u64 = 2;

/// The shared word, which starts out parked. Its accesses are relaxed: fences do all the ordering.
#[repr(transparent)]
#[cfg_attr(all(test, loom), derive(Default))]
pub(crate) struct PollState(AtomicU64);

impl PollState {
    /// Whether the receiver is sure to see what was just published. If not, ask a [`Ringer`].
    pub(crate) fn is_unfenced(&self) -> bool {
        // Pairs with the heavy barrier in `Parking::finish`.
        light_barrier();
        self.0.load(Relaxed) == UNFENCED
    }

    /// The word, and its value while [`is_unfenced`](Self::is_unfenced) holds.
    #[cfg(not(all(test, loom)))]
    #[inline]
    pub(crate) fn unfenced(&self) -> (&AtomicU64, u64) {
        (&self.0, UNFENCED)
    }
}

/// The sender's side.
#[derive(Debug)]
pub(crate) struct Ringer {
    /// Whether heavy barriers reach this process.
    may_unfence: bool,
    streak: u32,
}

impl Ringer {
    pub(crate) fn new(may_unfence: bool) -> Self {
        Self { may_unfence, streak: 0 }
    }

    /// Whether the doorbell has to be rung for the receiver to see what was just published.
    /// `runs_barriers` says whether the receiver can run heavy ones.
    pub(crate) fn must_ring(
        &mut self,
        state: &PollState,
        runs_barriers: impl Fn() -> bool,
    ) -> bool {
        // Pairs with the fence in `Parking::finish`.
        fence(SeqCst);
        if state.0.load(Relaxed) != POLLED {
            state.0.swap(POLLED, Relaxed);
            self.streak = 0;
            return true;
        }
        self.streak = self.streak.saturating_add(1);
        if self.may_unfence && self.streak >= FENCED_STREAK && runs_barriers() {
            // If the receiver parks first, it sees what was published, and the next call rings.
            let _ = state.0.compare_exchange(POLLED, UNFENCED, Relaxed, Relaxed);
        }
        false
    }
}

/// The receiver's side: parks any number of connections for the price of one barrier.
#[derive(Debug, Default)]
#[must_use]
pub(crate) struct Parking {
    any_unfenced: bool,
}

impl Parking {
    pub(crate) fn add(&mut self, state: &PollState) {
        self.any_unfenced |= state.0.swap(PARKED, Relaxed) == UNFENCED;
    }

    /// After this, whatever a look at the connections misses comes with a ring of the doorbell.
    pub(crate) fn finish(self) {
        // Pairs with the fence in `Ringer::must_ring`.
        fence(SeqCst);
        if self.any_unfenced {
            // Pairs with the light barrier in `PollState::is_unfenced`.
            heavy_barrier();
        }
    }
}
