//! A worker's lock in `UCS_THREAD_MODE_MULTI`, which costs a branch in the other modes.
//!
//! The core is thread-safe by itself. This guards what the C layer keeps beside it, and is held
//! while C callbacks run, because programs count on those to exclude each other.

use std::cell::{RefCell, RefMut};

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};
use rucx::transport::os::Lineage;

use crate::{
    abi::UCS_ERR_IO_ERROR,
    status::{Failure, Result},
};

pub(crate) struct Serial<T> {
    lock: Option<ReentrantMutex<()>>,
    value: RefCell<T>,
    lineage: Lineage,
}

/// One thread's turn at the value. Turns nest, since callbacks call the library.
pub(crate) struct Turn<'a, T> {
    value: &'a RefCell<T>,
    _guard: Option<ReentrantMutexGuard<'a, ()>>,
}

impl<T> Serial<T> {
    /// For threads that take turns by themselves.
    pub(crate) fn unlocked(value: T) -> Self {
        Self { lock: None, value: RefCell::new(value), lineage: Lineage::current() }
    }

    pub(crate) fn locked(value: T) -> Self {
        Self { lock: Some(ReentrantMutex::new(())), ..Self::unlocked(value) }
    }

    #[inline(always)]
    pub(crate) fn is_locked(&self) -> bool {
        self.lock.is_some()
    }

    /// The value, if there is no lock to take.
    #[inline(always)]
    pub(crate) fn state_if_free(&self) -> Option<RefMut<'_, T>> {
        if self.is_locked() { None } else { self.value.try_borrow_mut().ok() }
    }

    #[inline(always)]
    pub(crate) fn turn(&self) -> Turn<'_, T> {
        let guard = self.lock.as_ref().map(|it| it.try_lock().unwrap_or_else(|| self.wait_for(it)));
        Turn { value: &self.value, _guard: guard }
    }

    #[inline(always)]
    pub(crate) fn is_forked(&self) -> bool {
        self.lineage.is_forked()
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        match self.is_forked() {
            true => {
                Err(Failure::new(UCS_ERR_IO_ERROR, "the worker belongs to this process's parent"))
            }
            false => Ok(()),
        }
    }

    /// In a forked child the holder is gone, and may have left the value half changed.
    #[cold]
    fn wait_for<'a>(&self, lock: &'a ReentrantMutex<()>) -> ReentrantMutexGuard<'a, ()> {
        self.check_process().unwrap_or_else(|failure| failure.throw());
        lock.lock()
    }
}

impl<T> Turn<'_, T> {
    /// The value. Let go of it before any C code runs.
    #[inline(always)]
    pub(crate) fn state(&self) -> RefMut<'_, T> {
        self.value.borrow_mut()
    }
}
