//! The fast paths by themselves, for `ucp-capi`. These calls are hidden, and not part of the stable API.
//!
//! Each does all of an operation or nothing. The direct ones and the burst call no other function for
//! a word, so a C entry point that tries one first needs no stack frame.
#![expect(unsafe_code, reason = "takes the caller's pointers")]

use uct_core::{View, ViewMut};

use super::Endpoint;
use crate::{AtomicOp, RemoteKey, Word};

#[doc(hidden)]
impl Endpoint {
    /// # Safety
    ///
    /// The bytes are readable during the call.
    #[inline(always)]
    pub unsafe fn put_if_direct(
        &self,
        data: *const u8,
        len: usize,
        key: &RemoteKey,
        offset: usize,
    ) -> bool {
        // SAFETY: the caller's promise.
        self.put_directly(unsafe { View::from_raw(data, len) }, key, offset)
    }

    /// # Safety
    ///
    /// The 8 bytes are readable during the call.
    #[inline(always)]
    pub unsafe fn put_word_if_in_burst(
        &self,
        data: *const u8,
        key: &RemoteKey,
        offset: usize,
    ) -> bool {
        // SAFETY: the caller's promise.
        self.put_word_in_burst(unsafe { View::from_raw(data, 8) }, key, offset)
    }

    /// # Safety
    ///
    /// The bytes are readable during the call.
    #[inline(always)]
    pub unsafe fn put_if_express(
        &self,
        data: *const u8,
        len: usize,
        key: &RemoteKey,
        offset: usize,
    ) -> bool {
        // SAFETY: the caller's promise.
        self.put_express(unsafe { View::from_raw(data, len) }, key, offset)
    }

    /// # Safety
    ///
    /// The bytes are writable during the call, and no reference to them is in use.
    #[inline(always)]
    pub unsafe fn get_if_direct(
        &self,
        into: *mut u8,
        len: usize,
        key: &RemoteKey,
        offset: usize,
    ) -> bool {
        // SAFETY: the caller's promise.
        self.get_directly(unsafe { ViewMut::from_raw(into, len) }, key, offset)
    }

    #[inline(always)]
    pub fn atomic_if_direct<T: Word>(
        &self,
        op: AtomicOp<T>,
        key: &RemoteKey,
        offset: usize,
    ) -> bool {
        self.gate.admits(key.direct.atomic)
            && self.gate.atomic(op.untyped(), &key.mapping, offset).is_some()
    }

    #[inline(always)]
    pub fn fetch_if_direct<T: Word>(
        &self,
        op: AtomicOp<T>,
        key: &RemoteKey,
        offset: usize,
    ) -> Option<T> {
        self.fetch_directly(op.untyped(), key, offset).map(T::from_bits)
    }
}
