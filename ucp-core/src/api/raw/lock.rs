//! A lock for what a runtime keeps beside a worker.

use std::{
    fmt,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::sync::{Biased, Guard, this_thread};

/// A lock that its holder may take again. As a worker's own, it costs no locked instruction while one
/// thread uses it. Such an instruction waits until the last record has reached its peer's processor.
pub struct Lock {
    inner: Biased<()>,
    /// The thread that has it, or zero. Relaxed: a thread enters only if it finds itself.
    holder: AtomicUsize,
}

/// Holds a [`Lock`]. The first that a thread took releases it, so drop that one last.
#[must_use]
pub struct Locked<'a>(Option<(&'a AtomicUsize, Guard<'a, ()>)>);

impl Lock {
    /// Waits for it.
    #[inline]
    pub fn enter(&self) -> Locked<'_> {
        self.enter_if_free().unwrap_or_else(|| self.hold(self.inner.enter()))
    }

    /// Takes it, if this thread has it or owns its bias.
    #[inline]
    pub fn enter_if_free(&self) -> Option<Locked<'_>> {
        if self.holder.load(Relaxed) == this_thread() {
            return Some(Locked(None));
        }
        Some(self.hold(self.inner.enter_if_owner()?))
    }

    /// Whether some thread has it. In a forked child that one may be gone.
    pub fn is_held(&self) -> bool {
        self.holder.load(Relaxed) != 0
    }

    fn hold<'a>(&'a self, guard: Guard<'a, ()>) -> Locked<'a> {
        self.holder.store(this_thread(), Relaxed);
        Locked(Some((&self.holder, guard)))
    }
}

impl Default for Lock {
    fn default() -> Self {
        Self { inner: Biased::new(()), holder: AtomicUsize::new(0) }
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        if let Some((holder, _)) = self.0 {
            holder.store(0, Relaxed);
        }
    }
}

impl fmt::Debug for Lock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lock").finish_non_exhaustive()
    }
}

impl fmt::Debug for Locked<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Locked").finish_non_exhaustive()
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn only_the_outermost_holder_lets_other_threads_in() {
        const ROUNDS: usize = 20_000;
        let (lock, count) = (Lock::default(), AtomicUsize::new(0));
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for round in 0..ROUNDS {
                        let _outer = lock.enter();
                        let seen = count.load(Relaxed);
                        drop(lock.enter_if_free().expect("its holder takes it again"));
                        if round % 2000 == 0 {
                            thread::yield_now();
                        }
                        count.store(seen + 1, Relaxed);
                    }
                });
            }
        });
        assert_eq!(count.into_inner(), 3 * ROUNDS);
    }
}
