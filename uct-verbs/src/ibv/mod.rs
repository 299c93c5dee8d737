//! Owned, safe forms of the verbs objects, a file for each.
//!
//! An object holds those it was made from, so they are destroyed in the order that libibverbs
//! demands. In a forked child none is destroyed at all, since that would destroy the parent's.
//!
//! Posting is safe because a device touches only registered memory, and [`MemoryRegion::new`] is
//! where the caller promises that no reference to such memory exists.
#![expect(unsafe_code, reason = "calls libibverbs")]

mod chain;
mod completion;
mod device;
mod fork;
mod memory;
mod queue_pair;
mod receive;

use std::{ffi::c_int, fmt, io, ptr::NonNull, sync::Arc};

pub(crate) use chain::{Chain, MAX_INLINE, Operation, Payload, Remote, Request};
pub(crate) use completion::{Completion, CompletionQueue, Status};
pub(crate) use device::{Device, DeviceEvent, DeviceList};
pub(crate) use memory::{MemoryRegion, Pinned, Segment};
pub(crate) use queue_pair::{AddressHandle, Attachment, Connection, QueuePair, Receives, Shape};
pub(crate) use receive::{ReceiveQueue, SharedReceiveQueue};
use uct_core::Result;

/// A verbs object, destroyed on drop.
struct Object<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    device: Arc<Device>,
}

// SAFETY: every call of libibverbs is thread-safe, and the fields that we read never change.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// Takes the result of a call that has just returned. `action` completes "can't …".
    ///
    /// # Safety
    ///
    /// `raw` is null, or a new object of `device` that `destroy` destroys.
    unsafe fn new(
        device: &Arc<Device>,
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        action: impl fmt::Display,
    ) -> Result<Self> {
        match NonNull::new(raw) {
            Some(raw) => Ok(Self { raw, destroy, device: device.clone() }),
            None => Err(device.failure(action, io::Error::last_os_error())),
        }
    }

    #[inline]
    fn as_ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        if self.device.is_forked() {
            return;
        }
        // SAFETY: this value owns the object, and whatever was made from it holds this value.
        let code = unsafe { (self.destroy)(self.as_ptr()) };
        if code != 0 {
            let action = format_args!("destroy an {}", std::any::type_name::<T>());
            tracing::warn!("{}", self.device.failure(action, cause(code)));
        }
    }
}

/// The error behind a result that isn't zero. Providers return the number, its negative, or -1.
fn cause(code: c_int) -> io::Error {
    if code == -1 { io::Error::last_os_error() } else { io::Error::from_raw_os_error(code.abs()) }
}
