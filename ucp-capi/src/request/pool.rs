//! The memory of the requests that the library allocates.

use std::{
    alloc::{self, Layout},
    ffi::c_void,
};

use super::HEADER_LEN;
use crate::{
    abi::{RequestHook, UCS_ERR_NO_MEMORY},
    serial::Turn,
    status::{Failure, Result},
    worker::State,
};

/// What a context's requests look like: our header, then the caller's area.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    layout: Layout,
    init: Option<RequestHook>,
    cleanup: Option<RequestHook>,
}

impl Shape {
    /// A cache line, which is enough for anything that a caller keeps in its area.
    pub(super) const ALIGN: usize = 64;

    pub(crate) fn new(
        callers_len: usize,
        init: Option<RequestHook>,
        cleanup: Option<RequestHook>,
    ) -> Result<Self> {
        // UCX's requests have some slack, which programs write to without having asked for it.
        let len = HEADER_LEN.saturating_add(callers_len.max(Self::ALIGN));
        let layout = Layout::from_size_align(len, Self::ALIGN).map_err(|_| {
            Failure::invalid(format!("a request_size of {callers_len} is too large"))
        })?;
        Ok(Self { layout, init, cleanup })
    }

    /// A new request, with only the caller's area ready. It runs C code.
    #[cold]
    fn allocate(self) -> Result<*mut c_void> {
        // SAFETY: the header makes the size non-zero.
        let start = unsafe { alloc::alloc_zeroed(self.layout) };
        if start.is_null() {
            return Err(Failure::new(UCS_ERR_NO_MEMORY, "there is no memory for a request"));
        }
        let request = start.wrapping_add(HEADER_LEN).cast();
        if let Some(init) = self.init {
            // SAFETY: the promise of `ucp_init`.
            unsafe { init(request) };
        }
        Ok(request)
    }
}

/// A worker's requests, as the pointers that callers see. The caller's area survives reuse.
pub(crate) struct Pool {
    shape: Shape,
    all: Vec<*mut c_void>,
    free: Vec<*mut c_void>,
}

impl Pool {
    pub(crate) fn new(shape: Shape) -> Self {
        Self { shape, all: Vec::new(), free: Vec::new() }
    }

    #[inline(always)]
    pub(super) fn take(turn: &Turn<'_, State>) -> Result<*mut c_void> {
        if let Some(request) = turn.state().requests.take_if_free() {
            return Ok(request);
        }
        let shape = turn.state().requests.shape;
        let request = shape.allocate()?;
        turn.state().requests.all.push(request);
        Ok(request)
    }

    #[inline(always)]
    pub(super) fn take_if_free(&mut self) -> Option<*mut c_void> {
        self.free.pop()
    }

    #[inline(always)]
    pub(super) fn give_back(&mut self, request: *mut c_void) {
        self.free.push(request);
    }

    /// As `give_back`, if that takes no call.
    #[inline(always)]
    pub(super) fn give_back_if_room(&mut self, request: *mut c_void) -> bool {
        let Some(room) = self.free.spare_capacity_mut().first_mut() else { return false };
        room.write(request);
        // SAFETY: the element was just written.
        unsafe { self.free.set_len(self.free.len() + 1) };
        true
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for &request in &self.all {
            // SAFETY: it came from `allocate`, and its worker is gone, so nothing uses it.
            unsafe {
                if let Some(cleanup) = self.shape.cleanup {
                    cleanup(request);
                }
                alloc::dealloc(request.byte_sub(HEADER_LEN).cast(), self.shape.layout);
            }
        }
    }
}
