//! A lock that costs the one thread that uses it no locked instruction.
//!
//! The favoured thread enters by marking its seat with a plain store and checking that it is still
//! favoured. Any other thread takes a mutex, withdraws the favour, and runs `membarrier`, which puts
//! a full barrier into every running thread. After that the favoured thread either has seen the
//! withdrawal or is seen to be inside, as in Dekker's algorithm. From then on everybody takes the
//! mutex, until one thread has had it to itself for long enough to be favoured again.
#![expect(unsafe_code, reason = "a lock, built from atomics")]

use std::{
    arch::asm,
    cell::UnsafeCell,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    ptr,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering, compiler_fence},
    },
};

use parking_lot::{Mutex, MutexGuard};
use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};

/// The entries in a row that win the favour back: about where the mutex has cost one `membarrier`.
const STREAK_TO_FAVOUR: u32 = 1024;
/// Seats last as long as the lock, so their number is bounded. Later threads always take the mutex.
const MAX_SEATS: usize = 1024;

pub(crate) struct Biased<T> {
    /// `NOBODY`, or a seat in the ledger. Written only with the ledger locked.
    favoured: AtomicPtr<Seat>,
    ledger: Mutex<Ledger>,
    /// The thread that is inside by way of the mutex, or zero.
    holder: AtomicUsize,
    value: UnsafeCell<T>,
}

/// One thread's mark. It is the thread's own, so a thread that wrongly thinks itself favoured can't
/// erase the mark of the one that is.
struct Seat {
    thread: usize,
    inside: AtomicBool,
}

static NOBODY: Seat = Seat { thread: 0, inside: AtomicBool::new(false) };

#[derive(Default)]
struct Ledger {
    seats: Vec<Arc<Seat>>,
    last_thread: usize,
    streak: u32,
}

// SAFETY: `enter` lets one thread at a time at the value.
unsafe impl<T: Send> Sync for Biased<T> {}

impl<T> Biased<T> {
    pub(crate) fn new(value: T) -> Self {
        Self {
            favoured: AtomicPtr::new(ptr::from_ref(&NOBODY).cast_mut()),
            ledger: Mutex::default(),
            holder: AtomicUsize::new(0),
            value: UnsafeCell::new(value),
        }
    }

    /// Waits for sole access. It panics if this thread is inside already.
    #[inline(always)]
    pub(crate) fn enter(&self) -> Guard<'_, T> {
        self.enter_if_favoured().unwrap_or_else(|| self.enter_by_mutex())
    }

    /// Sole access, if it is to be had for nothing.
    #[inline(always)]
    pub(crate) fn enter_if_favoured(&self) -> Option<Guard<'_, T>> {
        let seat = self.favoured_seat();
        // Relaxed: only this thread writes its own seat.
        if seat.thread != this_thread() || seat.inside.load(Ordering::Relaxed) {
            return None;
        }
        seat.inside.store(true, Ordering::Relaxed);
        // Becomes a full barrier through the `membarrier` in `withdraw_favour`.
        compiler_fence(Ordering::SeqCst);
        let guard = Guard { lock: self, seat: Some(seat), on_one_thread: PhantomData };
        ptr::eq(self.favoured_seat(), seat).then_some(guard)
    }

    #[inline(always)]
    fn favoured_seat(&self) -> &Seat {
        // SAFETY: it points to a static, or to a seat that the ledger keeps as long as `self`.
        // Acquire pairs with the store that grants the favour, which publishes the seat.
        unsafe { &*self.favoured.load(Ordering::Acquire) }
    }

    #[cold]
    #[inline(never)]
    fn enter_by_mutex(&self) -> Guard<'_, T> {
        let me = this_thread();
        let seat = self.favoured_seat();
        // Relaxed: both loads matter only if they find what this thread itself wrote.
        let nested = self.holder.load(Ordering::Relaxed) == me
            || (seat.thread == me && seat.inside.load(Ordering::Relaxed));
        assert!(
            !nested,
            "a worker was called from inside one of its own transports or trace events"
        );

        let mut ledger = self.ledger.lock();
        self.withdraw_favour();
        if let Some(seat) = ledger.seat_if_deserved(me) {
            // SAFETY: as in `favoured_seat`.
            let seat = unsafe { &*seat };
            // The mutex publishes this mark to whoever withdraws the favour next.
            seat.inside.store(true, Ordering::Relaxed);
            // Pairs with the load in `favoured_seat`.
            self.favoured.store(ptr::from_ref(seat).cast_mut(), Ordering::Release);
            return Guard { lock: self, seat: Some(seat), on_one_thread: PhantomData };
        }
        self.holder.store(me, Ordering::Relaxed);
        MutexGuard::leak(ledger);
        Guard { lock: self, seat: None, on_one_thread: PhantomData }
    }

    /// With the ledger locked: returns once no thread is, or can get, inside by favour.
    fn withdraw_favour(&self) {
        let seat = self.favoured_seat();
        if ptr::eq(seat, &NOBODY) {
            return;
        }
        self.favoured.store(ptr::from_ref(&NOBODY).cast_mut(), Ordering::SeqCst);
        barrier_in_every_thread();
        // Pairs with the store in `Guard::drop`.
        while seat.inside.load(Ordering::Acquire) {
            std::thread::yield_now();
        }
    }

    #[cold]
    #[inline(never)]
    fn leave_mutex(&self) {
        self.holder.store(0, Ordering::Relaxed);
        // SAFETY: `enter_by_mutex` leaked this thread's guard.
        unsafe { self.ledger.force_unlock() };
    }
}

impl Ledger {
    fn seat_if_deserved(&mut self, thread: usize) -> Option<*const Seat> {
        static SUPPORTED: LazyLock<bool> = LazyLock::new(|| {
            membarrier_query().contains_command(MembarrierCommand::PrivateExpedited)
        });

        self.streak = if self.last_thread == thread { self.streak.saturating_add(1) } else { 1 };
        self.last_thread = thread;
        if !(self.seats.is_empty() || self.streak == STREAK_TO_FAVOUR) || !*SUPPORTED {
            return None;
        }
        if self.seats.len() < MAX_SEATS && !self.seats.iter().any(|seat| seat.thread == thread) {
            self.seats.push(Arc::new(Seat { thread, inside: AtomicBool::new(false) }));
        }
        self.seats.iter().find(|seat| seat.thread == thread).map(Arc::as_ptr)
    }
}

fn barrier_in_every_thread() {
    // Registering can take milliseconds, so a process that never shares a worker doesn't.
    let done = membarrier(MembarrierCommand::PrivateExpedited)
        .or_else(|_| {
            membarrier(MembarrierCommand::RegisterPrivateExpedited)?;
            membarrier(MembarrierCommand::PrivateExpedited)
        })
        .or_else(|_| membarrier(MembarrierCommand::Global));
    if let Err(cause) = done {
        // The favour is withdrawn, so unwinding would let the next caller in unchecked.
        eprintln!(
            "rucx: can't move a worker between threads: membarrier was allowed, and now: {cause}"
        );
        std::process::abort();
    }
}

/// A non-zero number that no other living thread has. Unlike a `thread_local!`, it is one instruction
/// in a shared library too.
#[inline(always)]
fn this_thread() -> usize {
    let pointer: usize;
    // SAFETY: this reads the thread pointer, which the ELF ABI sets up for every thread.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags));
    }
    pointer
}

pub(crate) struct Guard<'a, T> {
    lock: &'a Biased<T>,
    /// `None` if the mutex is held instead.
    seat: Option<&'a Seat>,
    on_one_thread: PhantomData<*mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: a guard that has been handed out stands for sole access.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.seat {
            // Pairs with the load in `withdraw_favour`.
            Some(seat) => seat.inside.store(false, Ordering::Release),
            None => self.lock.leave_mutex(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_win_and_lose_the_favour_exclude_each_other() {
        const BURSTS: u64 = 100;
        const BURST: u64 = 3 * STREAK_TO_FAVOUR as u64;
        let counter = Biased::new(0u64);
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    for _ in 0..BURSTS {
                        for _ in 0..BURST {
                            let mut count = counter.enter();
                            *count = std::hint::black_box(*count) + 1;
                        }
                        std::thread::sleep(std::time::Duration::from_micros(200));
                    }
                });
            }
        });
        assert_eq!(*counter.enter(), 3 * BURSTS * BURST);
    }

    #[test]
    fn a_lock_that_moved_favours_its_new_thread_in_the_end() {
        let lock = Biased::new(());
        drop(lock.enter());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                assert!(lock.enter_if_favoured().is_none());
                (0..STREAK_TO_FAVOUR).for_each(|_| drop(lock.enter()));
                assert!(lock.enter_if_favoured().is_some());
            });
        });
        assert!(lock.enter_if_favoured().is_none());
    }

    #[test]
    #[should_panic = "from inside"]
    fn entering_twice_panics() {
        let lock = Biased::new(());
        let _outer = lock.enter();
        drop(lock.enter());
    }
}
