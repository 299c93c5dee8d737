//! A worker's lock in `UCS_THREAD_MODE_MULTI`, which costs a branch in the other modes.
//!
//! The core is thread-safe by itself. This guards what the C layer keeps beside it, and is held
//! while C callbacks run, because programs count on those to exclude each other.

use std::cell::{RefCell, RefMut};

use rucx::{
    raw::{Lock, Locked},
    transport::os::Lineage,
};

use crate::{
    abi::UCS_ERR_IO_ERROR,
    status::{Failure, Result},
};

pub(crate) struct Serial<T> {
    lock: Option<Lock>,
    value: RefCell<T>,
    lineage: Lineage,
}

/// One thread's turn at the value. Turns nest, since callbacks call the library.
pub(crate) struct Turn<'a, T> {
    value: &'a RefCell<T>,
    _guard: Option<Locked<'a>>,
}

impl<T> Serial<T> {
    /// For threads that take turns by themselves.
    pub(crate) fn unlocked(value: T) -> Self {
        Self { lock: None, value: RefCell::new(value), lineage: Lineage::current() }
    }

    pub(crate) fn locked(value: T) -> Self {
        Self { lock: Some(Lock::default()), ..Self::unlocked(value) }
    }

    pub(crate) fn is_locked(&self) -> bool {
        self.lock.is_some()
    }

    pub(crate) fn turn(&self) -> Turn<'_, T> {
        let guard =
            self.lock.as_ref().and_then(|it| it.enter_if_free().or_else(|| self.wait_for(it)));
        Turn { value: &self.value, _guard: guard }
    }

    /// The same, if that takes no wait and no call, and `IS_SHARED` says whether there is a lock. So a
    /// short path is compiled for each kind of worker, and keeps no register for a lock that it lacks.
    #[inline]
    pub(crate) fn turn_if_free<const IS_SHARED: bool>(&self) -> Option<Turn<'_, T>> {
        let guard = match (&self.lock, IS_SHARED) {
            (Some(lock), true) => Some(lock.enter_if_free()?),
            (None, false) => None,
            _ => return None,
        };
        Some(Turn { value: &self.value, _guard: guard })
    }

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

    /// In a forked child the other threads are gone, and a holder may have left the value half changed.
    #[cold]
    fn wait_for<'a>(&self, lock: &'a Lock) -> Option<Locked<'a>> {
        if self.is_forked() && !lock.is_held() {
            return None;
        }
        self.check_process().unwrap_or_else(|failure| failure.throw());
        Some(lock.enter())
    }
}

impl<T> Turn<'_, T> {
    /// The value. Let go of it before any C code runs.
    pub(crate) fn state(&self) -> RefMut<'_, T> {
        self.value.borrow_mut()
    }
}
