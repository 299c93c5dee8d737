//! A lock that costs the one thread that uses it no locked instruction.
//!
//! The thread that owns the bias enters by marking its slot with a plain store and checking that it
//! still owns it. Any other thread takes a mutex, revokes the bias, and puts a full barrier into every
//! running thread. After that the owner either has seen the revocation or is seen to be inside, as in
//! Dekker's algorithm. From then on everybody takes the mutex, until one thread has had it to itself
//! for long enough to own the bias again.
#![expect(unsafe_code, reason = "a lock, built from atomics")]

use std::{
    cell::UnsafeCell,
    hint,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    ptr,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use super::platform::{
    AtomicPtr, AtomicUsize, Mutex, back_off, barrier_in_every_thread, has_barrier, light_barrier,
    this_thread,
};

/// A thread wins the bias back once its entries in a row have cost as much as the last barrier did. That
/// depends on how many other threads are running.
const MUTEX_COST: Duration = Duration::from_nanos(32);
/// The least and the most entries that this takes.
const STREAKS_TO_OWN: [u32; 2] = if cfg!(loom) { [2, 2] } else { [16, 1024] };
/// Slots last as long as the lock, so their number is bounded. Later threads always take the mutex.
const MAX_SLOTS: usize = 1024;

pub(crate) struct Biased<T> {
    /// `nobody`, or one of the contenders' slots. Written only with the mutex locked.
    owner: AtomicPtr<ThreadSlot>,
    nobody: Arc<ThreadSlot>,
    contenders: Mutex<Contenders>,
    /// The thread that is inside by way of the mutex, or zero.
    holder: AtomicUsize,
    value: UnsafeCell<T>,
}

/// One thread's mark. It is the thread's own, so a thread that wrongly thinks itself the owner can't
/// erase the mark of the one that is.
struct ThreadSlot {
    thread: usize,
    /// The same while it is outside, and zero while it is inside. So one comparison admits it.
    outside: AtomicUsize,
}

impl ThreadSlot {
    fn new(thread: usize) -> Arc<Self> {
        Arc::new(Self { thread, outside: AtomicUsize::new(thread) })
    }
}

#[derive(Default)]
struct Contenders {
    slots: Vec<Arc<ThreadSlot>>,
    last_thread: usize,
    streak: u32,
    streak_to_own: u32,
}

// SAFETY: `enter` lets one thread at a time at the value.
unsafe impl<T: Send> Sync for Biased<T> {}

impl<T> Biased<T> {
    pub(crate) fn new(value: T) -> Self {
        let nobody = ThreadSlot::new(0);
        Self {
            owner: AtomicPtr::new(Arc::as_ptr(&nobody).cast_mut()),
            nobody,
            contenders: Mutex::new(Contenders::default()),
            holder: AtomicUsize::new(0),
            value: UnsafeCell::new(value),
        }
    }

    /// Waits for sole access. It panics if this thread is inside already.
    #[inline]
    pub(crate) fn enter(&self) -> Guard<'_, T> {
        self.enter_if_owner().unwrap_or_else(|| self.enter_by_mutex())
    }

    /// Sole access, if it is to be had for nothing.
    #[inline]
    pub(crate) fn enter_if_owner(&self) -> Option<Guard<'_, T>> {
        let slot = self.owners_slot();
        // Relaxed: only this thread writes its own slot.
        if slot.outside.load(Ordering::Relaxed) != this_thread() {
            hint::cold_path();
            return None;
        }
        slot.outside.store(0, Ordering::Relaxed);
        // Pairs with the barrier in `revoke_bias`.
        light_barrier();
        let guard = Guard { lock: self, slot: Some(slot), on_one_thread: PhantomData };
        if !ptr::eq(self.owners_slot(), slot) {
            hint::cold_path();
            return None;
        }
        Some(guard)
    }

    /// Whether a thread is inside, or just was.
    pub(crate) fn is_entered(&self) -> bool {
        let slot = self.owners_slot();
        // Relaxed: only a hint.
        self.holder.load(Ordering::Relaxed) != 0
            || slot.outside.load(Ordering::Relaxed) != slot.thread
    }

    fn owners_slot(&self) -> &ThreadSlot {
        // SAFETY: it points to a slot that is kept as long as `self`.
        // Acquire pairs with the store that grants the bias, which publishes the slot.
        unsafe { self.owner.load(Ordering::Acquire).as_ref().unwrap_unchecked() }
    }

    #[cold]
    #[inline(never)]
    fn enter_by_mutex(&self) -> Guard<'_, T> {
        let me = this_thread();
        let slot = self.owners_slot();
        // Relaxed: both loads matter only if they find what this thread itself wrote.
        let nested = self.holder.load(Ordering::Relaxed) == me
            || (slot.thread == me && slot.outside.load(Ordering::Relaxed) == 0);
        assert!(
            !nested,
            "a worker was called from inside one of its own transports or trace events"
        );

        let mut contenders = self.contenders.lock();
        self.revoke_bias(&mut contenders);
        if let Some(slot) = contenders.slot_if_deserved(me) {
            // SAFETY: as in `owners_slot`.
            let slot = unsafe { &*slot };
            // The mutex publishes this mark to whoever revokes the bias next.
            slot.outside.store(0, Ordering::Relaxed);
            // Pairs with the load in `owners_slot`.
            self.owner.store(ptr::from_ref(slot).cast_mut(), Ordering::Release);
            return Guard { lock: self, slot: Some(slot), on_one_thread: PhantomData };
        }
        self.holder.store(me, Ordering::Relaxed);
        std::mem::forget(contenders);
        Guard { lock: self, slot: None, on_one_thread: PhantomData }
    }

    /// With the mutex locked: returns once no thread is, or can get, inside by the bias.
    fn revoke_bias(&self, contenders: &mut Contenders) {
        let slot = self.owners_slot();
        if ptr::eq(slot, &*self.nobody) {
            return;
        }
        self.owner.store(Arc::as_ptr(&self.nobody).cast_mut(), Ordering::SeqCst);
        let (start, [least, most]) = (Instant::now(), STREAKS_TO_OWN);
        barrier_in_every_thread();
        let entries = start.elapsed().div_duration_f32(MUTEX_COST) as u32;
        contenders.streak_to_own = entries.clamp(least, most);
        // Pairs with the store in `Guard::drop`.
        for round in (0..).take_while(|_| slot.outside.load(Ordering::Acquire) == 0) {
            back_off(round);
        }
    }

    #[cold]
    #[inline(never)]
    fn leave_mutex(&self) {
        self.holder.store(0, Ordering::Relaxed);
        // SAFETY: `enter_by_mutex` leaked this thread's guard.
        unsafe { self.contenders.force_unlock() };
    }
}

impl Contenders {
    fn slot_if_deserved(&mut self, thread: usize) -> Option<*const ThreadSlot> {
        self.streak = if self.last_thread == thread { self.streak.saturating_add(1) } else { 1 };
        self.last_thread = thread;
        if !(self.slots.is_empty() || self.streak == self.streak_to_own) || !has_barrier() {
            return None;
        }
        if self.slots.len() < MAX_SLOTS && !self.slots.iter().any(|slot| slot.thread == thread) {
            self.slots.push(ThreadSlot::new(thread));
        }
        self.slots.iter().find(|slot| slot.thread == thread).map(Arc::as_ptr)
    }
}

pub(crate) struct Guard<'a, T> {
    lock: &'a Biased<T>,
    /// `None` if the mutex is held instead.
    slot: Option<&'a ThreadSlot>,
    on_one_thread: PhantomData<*mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: a guard that has been handed out stands for sole access.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        match self.slot {
            // Pairs with the load in `revoke_bias`.
            Some(slot) => slot.outside.store(slot.thread, Ordering::Release),
            None => self.lock.leave_mutex(),
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn threads_that_win_and_lose_the_bias_exclude_each_other() {
        const BURSTS: u64 = 100;
        const BURST: u64 = 3 * STREAKS_TO_OWN[1] as u64;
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
    fn a_lock_that_moved_is_biased_to_its_new_thread_in_the_end() {
        let lock = Biased::new(());
        drop(lock.enter());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                assert!(lock.enter_if_owner().is_none());
                (0..STREAKS_TO_OWN[1]).for_each(|_| drop(lock.enter()));
                assert!(lock.enter_if_owner().is_some());
            });
        });
        assert!(lock.enter_if_owner().is_none());
    }

    #[test]
    #[should_panic = "from inside"]
    fn entering_twice_panics() {
        let lock = Biased::new(());
        let _outer = lock.enter();
        drop(lock.enter());
    }
}
