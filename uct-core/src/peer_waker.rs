//! Waking a peer after a store to its mapped memory.
#![expect(unsafe_code, reason = "keeps a pointer into a transport's memory")]

use std::{
    sync::atomic::{AtomicU64, Ordering, compiler_fence},
    task::Waker,
};

/// Wakes a peer's worker that has [asked](crate::Transport::await_signal) to be woken. It works from
/// any thread, and costs one load while the peer hasn't asked.
#[derive(Clone, Debug)]
pub struct PeerWaker {
    /// Valid only as long as `waker`, so it is never handed out.
    word: &'static AtomicU64,
    waker: Waker,
}

impl PeerWaker {
    /// One that uses `waker` whenever it finds `word` to be anything but zero.
    ///
    /// The processor may load the word ahead of the caller's stores. So whoever sets it must then
    /// make other threads pass a barrier, or the word must never be zero.
    ///
    /// # Safety
    ///
    /// `word` can be read as long as `waker`, or a clone of it, exists.
    pub unsafe fn new(word: *const AtomicU64, waker: Waker) -> Self {
        // SAFETY: the caller's promise, and `waker` lives as long as the reference.
        Self { word: unsafe { &*word }, waker }
    }

    /// Follows the store that the peer may be waiting for.
    #[inline]
    pub fn wake(&self) {
        // Pairs with the barrier that `new` asks of whoever sets the word.
        compiler_fence(Ordering::SeqCst);
        if self.word.load(Ordering::Relaxed) != 0 {
            self.waker.wake_by_ref();
        }
    }
}
