//! A word in shared memory, by which peers wake the thread that serves a worker while its program doesn't poll.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering, fence},
    },
    time::Duration,
};

use rustix::thread::futex::{self, Flags};

/// Keeps such a word mapped.
pub type SummonsWord = Arc<dyn AsRef<AtomicU32> + Send + Sync>;

const LISTENING: u32 = 1;

/// Sleeps until [`summon`] is called, unless `is_over`, or for at most `limit`. It says whether that was called.
pub fn await_summons(word: &AtomicU32, limit: Duration, is_over: &dyn Fn() -> bool) -> bool {
    word.store(LISTENING, Ordering::Relaxed);
    // Pairs with the fence in `summon`: this sees what was stored before that, or that sees this listening.
    fence(Ordering::SeqCst);
    if !is_over() {
        // Whatever ends it, the word tells why.
        let _ = futex::wait(word, Flags::empty(), LISTENING, limit.try_into().ok().as_ref());
    }
    word.swap(0, Ordering::Relaxed) != LISTENING
}

/// Wakes the thread, if it is listening. Otherwise it takes no system call, and has no later effect.
pub fn summon(word: &AtomicU32) {
    // Pairs with the fence in `await_summons`. The word itself publishes nothing.
    fence(Ordering::SeqCst);
    if word.load(Ordering::Relaxed) == LISTENING && word.swap(0, Ordering::Relaxed) == LISTENING {
        let _ = futex::wake(word, Flags::empty(), 1);
    }
}

#[cfg(test)]
mod tests {
    use std::{thread, time::Instant};

    use super::*;

    #[test]
    fn only_a_listener_is_summoned() {
        let (word, patience, start) = (AtomicU32::new(0), Duration::from_secs(60), Instant::now());
        summon(&word);
        assert!(!await_summons(&word, Duration::from_millis(1), &|| false));
        assert!(!await_summons(&word, patience, &|| true));
        thread::scope(|scope| {
            let listener = scope.spawn(|| await_summons(&word, patience, &|| false));
            while !listener.is_finished() {
                summon(&word);
            }
            assert!(listener.join().unwrap() && start.elapsed() < patience);
        });
    }
}
