//! The memory of the requests that the library allocates.

use std::{
    alloc::{self, Layout},
    cell::{Cell, RefCell},
    ffi::c_void,
    mem::MaybeUninit,
    ptr::NonNull,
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
///
/// It is used only during the worker's turn.
pub(crate) struct Pool {
    shape: Shape,
    all: RefCell<Vec<*mut c_void>>,
    /// The first of those that nobody has, which are linked through their headers.
    free: Cell<Option<NonNull<c_void>>>,
}

impl Pool {
    pub(crate) fn new(shape: Shape) -> Self {
        Self { shape, all: RefCell::default(), free: Cell::default() }
    }

    pub(super) fn take(&self) -> Result<*mut c_void> {
        let allocate = || self.shape.allocate().inspect(|&it| self.all.borrow_mut().push(it));
        self.take_if_free().map_or_else(allocate, Ok)
    }

    #[inline]
    pub(super) fn take_if_free(&self) -> Option<*mut c_void> {
        let request = self.free.get()?.as_ptr();
        // SAFETY: `give_back` has written that.
        self.free.set(unsafe { (*Header::of(request)).next.assume_init() });
        Some(request)
    }

    /// # Safety
    ///
    /// The request is this pool's, and nothing has it any more.
    #[inline]
    pub(super) unsafe fn give_back(&self, request: *mut c_void) {
        // SAFETY: the caller's promise.
        unsafe {
            let next = self.free.replace(Some(NonNull::new_unchecked(request)));
            (*Header::of(request)).next = MaybeUninit::new(next);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for &request in &*self.all.get_mut() {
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
