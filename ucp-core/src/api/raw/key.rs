//! A key as one pointer.

use std::{ffi::c_void, mem::ManuallyDrop, ops::Deref, ptr::NonNull, sync::Arc};

use crate::memory::RemoteKey;

/// A [`RemoteKey`] as a pointer that foreign code can hold, and that leads straight to its fields.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct KeyHandle(NonNull<c_void>);

impl KeyHandle {
    /// Keeps a key until [`destroy`](Self::destroy). The handles of equal keys may be the same pointer.
    #[inline]
    pub fn new(key: RemoteKey) -> Self {
        // SAFETY: an `Arc`'s pointer isn't null.
        Self(unsafe { NonNull::new_unchecked(Arc::into_raw(key.0).cast_mut().cast()) })
    }

    /// Lends the key.
    #[inline]
    pub fn get(self) -> impl Deref<Target = RemoteKey> + use<> {
        // SAFETY: it hasn't been destroyed, and nobody can take the key out of the result.
        ManuallyDrop::new(unsafe { self.take() })
    }

    /// Drops the key.
    ///
    /// # Safety
    ///
    /// No copy of the handle, and nothing that one has lent, is used again.
    #[inline]
    pub unsafe fn destroy(self) {
        // SAFETY: the caller's promise.
        drop(unsafe { self.take() });
    }

    /// # Safety
    ///
    /// Of all the results for one handle, only the last in use is dropped.
    unsafe fn take(self) -> RemoteKey {
        // SAFETY: the pointer came from `into_raw`, and the caller keeps the count right.
        RemoteKey(unsafe { Arc::from_raw(self.0.as_ptr().cast()) })
    }
}
