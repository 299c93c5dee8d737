//! `platform.rs` for loom. The two halves of the asymmetric barrier are both full fences here.
#![expect(unsafe_code, reason = "a mutex that can be unlocked with no guard")]

use std::{
    cell::UnsafeCell,
    ops::{Deref, DerefMut},
    sync::atomic::Ordering,
};

use loom::sync::Condvar;
pub(super) use loom::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU8, AtomicU64, AtomicUsize, fence,
};

pub(super) fn back_off(_: u64) {
    loom::thread::yield_now();
}

pub(super) fn has_barrier() -> bool {
    true
}

pub(super) fn light_barrier() {
    fence(Ordering::SeqCst);
}

pub(super) fn barrier_in_every_thread() {
    fence(Ordering::SeqCst);
}

pub(crate) fn this_thread() -> usize {
    loom::thread_local!(static MARK: Box<u8> = Box::new(0));
    MARK.with(|mark| std::ptr::from_ref(&**mark).addr())
}

/// As much of `parking_lot`'s mutex as the lock uses.
pub(super) struct Mutex<T> {
    is_locked: loom::sync::Mutex<bool>,
    unlocked: Condvar,
    value: UnsafeCell<T>,
}

pub(super) struct MutexGuard<'a, T>(&'a Mutex<T>);

// SAFETY: `lock` lets one thread at a time at the value.
unsafe impl<T: Send> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    pub(super) fn new(value: T) -> Self {
        let is_locked = loom::sync::Mutex::new(false);
        Self { is_locked, unlocked: Condvar::new(), value: value.into() }
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, T> {
        let mut is_locked = self.is_locked.lock().unwrap();
        while *is_locked {
            is_locked = self.unlocked.wait(is_locked).unwrap();
        }
        *is_locked = true;
        MutexGuard(self)
    }

    /// # Safety
    ///
    /// This thread has locked it, and has given up its guard.
    pub(super) unsafe fn force_unlock(&self) {
        *self.is_locked.lock().unwrap() = false;
        self.unlocked.notify_one();
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: a guard stands for sole access.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for MutexGuard<'_, T> {
    fn drop(&mut self) {
        // SAFETY: this is the guard.
        unsafe { self.0.force_unlock() };
    }
}
