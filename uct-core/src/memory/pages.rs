//! Whole pages, mapped from the kernel.

use std::{os::fd::BorrowedFd, ptr};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::ViewMut;
use crate::{Error, Placement, Result};

/// Readable and writable pages, unmapped on drop.
#[derive(Debug)]
pub struct Pages(ViewMut<'static>);

impl Pages {
    /// Maps `len` zeroed bytes, private to this process. `len` is not zero.
    pub fn anonymous(len: usize, placement: Placement) -> Result<Self> {
        // SAFETY: see `request`.
        Self::request(len, placement, |at, protection, flags| unsafe {
            mm::mmap_anonymous(at, len, protection, flags | MapFlags::PRIVATE)
        })
    }

    /// Maps `len` bytes of a file from `offset`, shared with every process that maps it.
    ///
    /// # Safety
    ///
    /// The file covers the part that is accessed and can't shrink, or an access raises a bus error.
    pub unsafe fn shared(
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        placement: Placement,
    ) -> Result<Self> {
        // SAFETY: see `request`.
        Self::request(len, placement, |at, protection, flags| unsafe {
            mm::mmap(at, len, protection, flags | MapFlags::SHARED, file, offset)
        })
    }

    /// Calls `map` with either no address, or a fixed one whose range `Placement::fixed` made the
    /// caller give up. So the mapping replaces nothing that is in use.
    fn request(
        len: usize,
        placement: Placement,
        map: impl FnOnce(
            *mut libc::c_void,
            ProtFlags,
            MapFlags,
        ) -> rustix::io::Result<*mut libc::c_void>,
    ) -> Result<Self> {
        let (at, flags) = match placement.address() {
            Some(address) => (ptr::with_exposed_provenance_mut(address), MapFlags::FIXED),
            None => (ptr::null_mut(), MapFlags::empty()),
        };
        let start = map(at, ProtFlags::READ | ProtFlags::WRITE, flags)
            .map_err(|cause| Error::os(format_args!("map {len} bytes"), cause))?;
        // SAFETY: the pages stay mapped until `drop`, and `memory` ties views to this value.
        Ok(Self(unsafe { ViewMut::from_raw(start.cast(), len) }))
    }

    /// The memory.
    #[inline]
    pub fn memory(&self) -> ViewMut<'_> {
        self.0
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: this value owns the mapping, and no view of it outlives this value. Unmapping
        // fails only when the kernel can't split a mapping, which leaves the pages mapped and unused.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}
