//! The memory of the requests that the library allocates.

use std::{
    alloc::{self, Layout},
    ffi::c_void,
    ptr,
};

use super::{HEADER_LEN, Header};
use crate::{
    abi::{RequestHook, UCS_ERR_NO_MEMORY},
    status::{Failure, Result},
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
        let layout = Layout::from_size_align(HEADER_LEN.saturating_add(callers_len), Self::ALIGN)
            .map_err(|_| {
            Failure::invalid(format!("a request_size of {callers_len} is too large"))
        })?;
        Ok(Self { layout, init, cleanup })
    }

    /// A new request, with only the caller's area ready. It runs C code.
    #[cold]
    pub(super) fn allocate(self) -> Result<*mut c_void> {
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
    pub(super) shape: Shape,
    /// Each has a header, whether or not it is in use.
    pub(super) all: Vec<*mut c_void>,
    /// The headers of these own nothing.
    pub(super) free: Vec<*mut c_void>,
    /// The requests, the caller's own too, whose callback is still to run.
    pub(super) callbacks_owed: usize,
}

impl Pool {
    pub(crate) fn new(shape: Shape) -> Self {
        Self { shape, all: Vec::new(), free: Vec::new(), callbacks_owed: 0 }
    }

    pub(crate) fn owes_callbacks(&self) -> bool {
        self.callbacks_owed > 0
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for &request in &self.all {
            // SAFETY: it came from `allocate`, and its worker is gone, so nothing uses it.
            unsafe {
                ptr::drop_in_place(Header::of(request));
                if let Some(cleanup) = self.shape.cleanup {
                    cleanup(request);
                }
                alloc::dealloc(request.byte_sub(HEADER_LEN).cast(), self.shape.layout);
            }
        }
    }
}
