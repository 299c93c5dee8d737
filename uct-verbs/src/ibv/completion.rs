//! Completion queues, and what they report.

use std::{
    ffi::{CStr, c_int},
    fmt,
    os::fd::{AsFd, BorrowedFd},
    ptr,
    sync::Arc,
};

use uct_core::{Error, ErrorKind, Result, os::Private};

use super::{Device, Object};
use crate::sys::{self, Plain};

/// The end of one request. After a failure only its id, status and queue pair mean anything.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Completion(sys::ibv_wc);

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Status {
    /// One of the `IBV_WC_` statuses.
    pub(crate) code: sys::ibv_wc_status,
    vendor_code: u32,
}

impl Completion {
    pub(crate) const EMPTY: Self = Self(Plain::ZERO);

    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.0.wr_id
    }

    #[inline]
    pub(crate) fn queue_pair(&self) -> u32 {
        self.0.qp_num
    }

    #[inline]
    pub(crate) fn result(&self) -> Result<(), Status> {
        match self.0.status {
            sys::IBV_WC_SUCCESS => Ok(()),
            code => Err(Status { code, vendor_code: self.0.vendor_err }),
        }
    }

    /// How many bytes a receive took.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.byte_len as usize
    }

    /// The word that came with a received message.
    #[inline]
    pub(crate) fn immediate(&self) -> Option<u32> {
        // SAFETY: both members of the union are plain 32-bit numbers.
        let word = unsafe { self.0.__bindgen_anon_1.imm_data };
        (self.0.wc_flags & sys::IBV_WC_WITH_IMM != 0).then_some(u32::from_be(word))
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Ok(library) = sys::library() {
            // SAFETY: it returns a static C string for any number.
            let name = unsafe { CStr::from_ptr((library.ibv_wc_status_str)(self.code)) };
            write!(f, "{}, ", name.to_string_lossy())?;
        }
        write!(f, "vendor code {:#x}", self.vendor_code)
    }
}

/// A completion queue. Its descriptor becomes readable at the first completion after [`arm`].
///
/// [`arm`]: Self::arm
pub(crate) struct CompletionQueue {
    // In the order of their destruction.
    pub(super) object: Object<sys::ibv_cq>,
    descriptor: Private<BorrowedFd<'static>>,
    channel: Object<sys::ibv_comp_channel>,
    poll: unsafe extern "C" fn(*mut sys::ibv_cq, c_int, *mut sys::ibv_wc) -> c_int,
    notify: unsafe extern "C" fn(*mut sys::ibv_cq, c_int) -> c_int,
}

impl CompletionQueue {
    /// A queue with room for `entries`. `owner` comes back in its events.
    pub(crate) fn new(device: &Arc<Device>, entries: u32, owner: u64) -> Result<Arc<Self>> {
        let library = device.library;
        let (Some(poll), Some(notify)) =
            (device.operations.poll_cq, device.operations.req_notify_cq)
        else {
            return Err(Error::new(ErrorKind::Unsupported, format!("{device} has no completions")));
        };
        let action = "create a completion queue";
        // SAFETY: the objects are new, and the channel outlives both its descriptor and the queue.
        unsafe {
            let raw = (library.ibv_create_comp_channel)(device.context);
            let channel = Object::new(device, raw, library.ibv_destroy_comp_channel, action)?;
            let descriptor = Private::new(BorrowedFd::borrow_raw((*raw).fd));
            device.make_nonblocking(descriptor.as_fd())?;
            let owner = ptr::without_provenance_mut(owner as usize);
            let raw = (library.ibv_create_cq)(device.context, entries as c_int, owner, raw, 0);
            let object = Object::new(device, raw, library.ibv_destroy_cq, action)?;
            Ok(Arc::new(Self { object, descriptor, channel, poll, notify }))
        }
    }

    /// Takes completions into the front of `batch`, and returns how many.
    #[inline]
    pub(crate) fn poll(&self, batch: &mut [Completion]) -> Result<usize> {
        // SAFETY: `batch` has room for that many entries, which have the layout of `ibv_wc`.
        let count = unsafe {
            (self.poll)(self.object.as_ptr(), batch.len() as c_int, batch.as_mut_ptr().cast())
        };
        usize::try_from(count).map_err(|_| self.broken())
    }

    #[cold]
    fn broken(&self) -> Error {
        Error::new(ErrorKind::Io, format!("a completion queue of {} failed", self.object.device))
    }

    /// Clears earlier wake-ups, and asks for one more. What is queued already causes none, so the
    /// caller polls once more before it sleeps.
    pub(crate) fn arm(&self) -> Result<()> {
        let device = &self.object.device;
        let (mut queue, mut owner) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel serves this queue alone, and never blocks.
        let code = unsafe {
            while (device.library.ibv_get_cq_event)(self.channel.as_ptr(), &mut queue, &mut owner)
                == 0
            {
                (device.library.ibv_ack_cq_events)(queue, 1);
            }
            (self.notify)(self.object.as_ptr(), 0)
        };
        device.check(code, "ask for completion events")
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
