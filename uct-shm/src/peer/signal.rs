//! Waking a worker that sleeps while it waits for a store to its mapped memory.
//!
//! The sleeper sets a word of its inbox, passes a heavy barrier, and looks at its flag once more. A
//! peer stores the flag and then loads that word. So one of the two sees what the other wrote.
#![expect(unsafe_code, reason = "lends a word of a peer's inbox")]

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Relaxed, SeqCst},
            fence,
        },
    },
    task::Wake,
};

use uct_core::PeerWaker;

use super::Peer;
use crate::{
    layout::{Call, Inbox},
    shared,
};

/// The sleeper's side. The word stays set until a peer has acted on it.
pub(crate) fn await_signal(inbox: &Inbox, has_barriers: bool) {
    // Pairs with the fence in `wake_by_ref`.
    if inbox.awaits_signal.swap(1, SeqCst) == 0 && has_barriers {
        shared::heavy_barrier();
    }
}

/// The other side. `has_barriers` is about this process.
pub(crate) fn waker(peer: &Arc<Peer>, has_barriers: bool) -> PeerWaker {
    /// Sends every signal the long way, which has a fence of its own.
    static ALWAYS: AtomicU64 = AtomicU64::new(1);
    let is_covered = has_barriers && peer.info.has_barriers;
    let word = if is_covered { &peer.inbox.awaits_signal } else { &ALWAYS };
    // SAFETY: the waker keeps the peer, and that its inbox mapped.
    unsafe { PeerWaker::new(word, Arc::new(Signalled(peer.clone())).into()) }
}

struct Signalled(Arc<Peer>);

impl Wake for Signalled {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let word = &self.0.inbox.awaits_signal;
        // Pairs with the swap in `await_signal`.
        fence(SeqCst);
        if word.load(Relaxed) != 0 && word.swap(0, SeqCst) != 0 {
            self.0.ring(Call::Signal);
        }
    }
}
