//! The callbacks that one thread has taken to run. It runs them outside the engine, and one of them may call
//! the worker, which then has to find the rest.
#![expect(unsafe_code, reason = "a queue that only the thread with the turn uses")]

use std::{cell::UnsafeCell, sync::Arc};

use super::Callback;
use crate::fifo::Fifo;

#[derive(Default)]
pub(super) struct Taken {
    pub(super) left: Fifo<Callback>,
    pub(super) begun: u64,
}

/// A worker has two handles to one: the engine's, and that of whoever has the turn.
#[derive(Default)]
pub(crate) struct TurnQueue(Arc<Inner>);

#[derive(Default)]
struct Inner(UnsafeCell<Taken>);

// SAFETY: only the thread that has the turn uses it, and turns begin and end under the engine's lock.
unsafe impl Sync for Inner {}

impl TurnQueue {
    pub(super) fn share(&self) -> Self {
        Self(self.0.clone())
    }

    /// The next callback. It is for the handle that is outside the engine, during a turn.
    #[inline]
    pub(crate) fn next(&mut self) -> Option<Callback> {
        // SAFETY: this thread has the turn, and isn't inside the engine.
        let taken = unsafe { self.get() };
        taken.left.pop().inspect(|_| taken.begun += 1)
    }

    /// # Safety
    ///
    /// No other thread has the turn, and the other handle isn't used while the result lives.
    pub(super) unsafe fn get(&mut self) -> &mut Taken {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.0.0.get() }
    }
}
