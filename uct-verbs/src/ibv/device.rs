//! Finding and opening adapters, asking about them, and their asynchronous events.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    fmt, io,
    mem::ManuallyDrop,
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
    ptr::NonNull,
    sync::Arc,
};

use rustix::process::{Resource, getrlimit};
use uct_core::{
    Error, ErrorKind, Result,
    os::{Lineage, Private},
};

use super::{cause, fork};
use crate::sys::{self, Library, Plain};

/// The adapters of this host.
pub(crate) struct DeviceList {
    library: &'static Library,
    raw: NonNull<*mut sys::ibv_device>,
    len: usize,
}

/// An adapter that isn't open yet.
pub(crate) struct Listed<'a> {
    library: &'static Library,
    raw: &'a NonNull<sys::ibv_device>,
}

impl DeviceList {
    pub(crate) fn new() -> Result<Self> {
        let library = sys::library()?;
        let mut len = 0;
        // SAFETY: `len` is writable.
        let raw = NonNull::new(unsafe { (library.ibv_get_device_list)(&mut len) });
        let raw = raw.ok_or_else(|| match io::Error::last_os_error() {
            cause if cause.raw_os_error() == Some(libc::ENOSYS) => Error::new(
                ErrorKind::Unsupported,
                "this host has no RDMA device; if it has an adapter, run `modprobe ib_uverbs`",
            ),
            cause => Error::os("list the RDMA devices", cause),
        })?;
        Ok(Self { library, raw, len: usize::try_from(len).unwrap_or(0) })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Listed<'_>> {
        // SAFETY: the list holds `len` pointers, none of them null, until it is freed.
        let entries = unsafe { std::slice::from_raw_parts(self.raw.as_ptr().cast(), self.len) };
        entries.iter().map(|raw| Listed { library: self.library, raw })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: this value owns the list. Devices that were opened outlive it by themselves.
        unsafe { (self.library.ibv_free_device_list)(self.raw.as_ptr()) }
    }
}

impl Listed<'_> {
    fn description(&self) -> &sys::ibv_device {
        // SAFETY: it is valid, and doesn't change, while the list exists.
        unsafe { self.raw.as_ref() }
    }

    pub(crate) fn name(&self) -> String {
        text(&self.description().name)
    }

    /// The device's directory in sysfs.
    pub(crate) fn directory(&self) -> PathBuf {
        text(&self.description().ibdev_path).into()
    }

    /// Whether it speaks InfiniBand's transport, as RoCE does and iWARP and EFA don't.
    pub(crate) fn is_infiniband(&self) -> bool {
        self.description().transport_type == sys::IBV_TRANSPORT_IB
    }

    /// Opens the device. `label` names it in errors.
    pub(crate) fn open(&self, label: String) -> Result<Arc<Device>> {
        fork::unmap_devices_in_children();
        let library = self.library;
        let failure = || Error::os(format_args!("open {label}"), io::Error::last_os_error());
        // SAFETY: the description is valid while the list exists.
        let context = NonNull::new(unsafe { (library.ibv_open_device)(self.raw.as_ptr()) });
        let context = context.ok_or_else(failure)?.as_ptr();
        // SAFETY: the context is open. Its descriptors stay so until `Device::drop`, which drops
        // their wrappers first.
        unsafe {
            let domain = (library.ibv_alloc_pd)(context);
            if domain.is_null() {
                let error = failure();
                (library.ibv_close_device)(context);
                return Err(error);
            }
            let private = |fd| ManuallyDrop::new(Private::new(BorrowedFd::borrow_raw(fd)));
            let device = Device {
                library,
                label,
                context,
                domain,
                operations: (*context).ops,
                commands: private((*context).cmd_fd),
                events: private((*context).async_fd),
                lineage: Lineage::current(),
            };
            device.make_nonblocking(device.as_fd())?;
            Ok(Arc::new(device))
        }
    }
}

fn text(field: &[c_char]) -> String {
    let bytes: Vec<u8> =
        field.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// An open adapter, with one protection domain. Its descriptor is readable while it has events.
pub(crate) struct Device {
    pub(super) library: &'static Library,
    label: String,
    pub(super) context: *mut sys::ibv_context,
    pub(super) domain: *mut sys::ibv_pd,
    /// The provider's fast calls, which the header reaches through inline functions.
    pub(super) operations: sys::ibv_context_ops,
    commands: ManuallyDrop<Private<BorrowedFd<'static>>>,
    events: ManuallyDrop<Private<BorrowedFd<'static>>>,
    lineage: Lineage,
}

// SAFETY: every call of libibverbs is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as for `Send`.
unsafe impl Sync for Device {}

/// Something that happened outside any request. `owner` is the number its queue was created with.
#[derive(Debug)]
pub(crate) enum DeviceEvent {
    /// A port went down or up, or its addresses changed.
    PortChanged { port: u8 },
    /// The adapter stopped working.
    DeviceFailed,
    /// A completion queue or a shared receive queue stopped working.
    QueueFailed { owner: u64, what: String },
    /// A queue pair went to the error state.
    PairFailed { owner: u64, number: u32, what: String },
    /// A failed queue pair takes nothing more from its shared receive queue.
    PairDrained { owner: u64, number: u32 },
    /// Nothing that matters here.
    Other,
}

impl Device {
    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        self.lineage.is_forked()
    }

    pub(crate) fn attributes(&self) -> Result<sys::ibv_device_attr> {
        let mut attributes = Plain::ZERO;
        // SAFETY: the context is open, and the structure writable.
        let code = unsafe { (self.library.ibv_query_device)(self.context, &mut attributes) };
        self.check(code, "query the device").map(|()| attributes)
    }

    pub(crate) fn port(&self, port: u8) -> Result<sys::ibv_port_attr> {
        // The exported function fills in only the older fields, so the rest must be zero.
        let mut attributes = Plain::ZERO;
        // SAFETY: the context is open, and the structure writable.
        let code = unsafe { (self.library.ibv_query_port)(self.context, port, &mut attributes) };
        self.check(code, "query the port").map(|()| attributes)
    }

    /// An entry of a port's GID table, unless it is empty.
    pub(crate) fn gid(&self, port: u8, index: u8) -> Option<[u8; 16]> {
        let mut gid = sys::ibv_gid::ZERO;
        // SAFETY: the context is open, and any bytes are a valid GID.
        let (code, gid) = unsafe {
            ((self.library.ibv_query_gid)(self.context, port, index.into(), &mut gid), gid.raw)
        };
        (code == 0 && gid != [0; 16]).then_some(gid)
    }

    /// An entry of a port's partition table.
    pub(crate) fn partition_key(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the context is open, and `key` writable.
        let code =
            unsafe { (self.library.ibv_query_pkey)(self.context, port, index.into(), &mut key) };
        (code == 0).then_some(u16::from_be(key))
    }

    /// Takes the next event, if there is one. Destroying a queue blocks until its events are taken.
    pub(crate) fn next_event(&self) -> Option<DeviceEvent> {
        let mut event = sys::ibv_async_event::ZERO;
        let owner = |context: *mut c_void| context.addr() as u64;
        // SAFETY: the event's type says which member of the union is set, the object that it points
        // to can't be destroyed before the acknowledgement, and the names are static C strings.
        unsafe {
            if (self.library.ibv_get_async_event)(self.context, &mut event) != 0 {
                return None;
            }
            let (element, kind) = (event.element, event.event_type);
            let what = CStr::from_ptr((self.library.ibv_event_type_str)(kind));
            let what = what.to_string_lossy().into_owned();
            let taken = match kind {
                sys::IBV_EVENT_PORT_ACTIVE
                | sys::IBV_EVENT_PORT_ERR
                | sys::IBV_EVENT_LID_CHANGE
                | sys::IBV_EVENT_PKEY_CHANGE
                | sys::IBV_EVENT_GID_CHANGE => {
                    DeviceEvent::PortChanged { port: element.port_num as u8 }
                }
                sys::IBV_EVENT_DEVICE_FATAL => DeviceEvent::DeviceFailed,
                sys::IBV_EVENT_CQ_ERR => {
                    DeviceEvent::QueueFailed { owner: owner((*element.cq).cq_context), what }
                }
                sys::IBV_EVENT_SRQ_ERR => {
                    DeviceEvent::QueueFailed { owner: owner((*element.srq).srq_context), what }
                }
                sys::IBV_EVENT_QP_FATAL
                | sys::IBV_EVENT_QP_REQ_ERR
                | sys::IBV_EVENT_QP_ACCESS_ERR => DeviceEvent::PairFailed {
                    owner: owner((*element.qp).qp_context),
                    number: (*element.qp).qp_num,
                    what,
                },
                sys::IBV_EVENT_QP_LAST_WQE_REACHED => DeviceEvent::PairDrained {
                    owner: owner((*element.qp).qp_context),
                    number: (*element.qp).qp_num,
                },
                _ => DeviceEvent::Other,
            };
            (self.library.ibv_ack_async_event)(&mut event);
            Some(taken)
        }
    }

    pub(super) fn make_nonblocking(&self, descriptor: BorrowedFd<'_>) -> Result<()> {
        rustix::io::ioctl_fionbio(descriptor, true)
            .map_err(|cause| self.failure("make a descriptor non-blocking", cause.into()))
    }

    /// Turns the result of a call into an error. `action` completes "can't …".
    #[inline]
    pub(super) fn check(&self, code: c_int, action: &str) -> Result<()> {
        if code == 0 { Ok(()) } else { Err(self.failure(action, cause(code))) }
    }

    /// The error for a call that failed. Queues are pinned as registered memory is, so any call can
    /// run into the limit on locked memory.
    #[cold]
    pub(super) fn failure(&self, action: impl fmt::Display, cause: io::Error) -> Error {
        let action = format!("{action} on {self}");
        let limit = getrlimit(Resource::Memlock).current;
        match (cause.raw_os_error(), limit) {
            (Some(libc::ENOMEM | libc::EAGAIN), Some(limit))
            | (Some(libc::EPERM), Some(limit @ 0)) => Error::new(
                ErrorKind::OutOfResources,
                format!("can't {action}: {cause}; `ulimit -l` is {} KiB, raise it", limit / 1024),
            ),
            (Some(libc::ETIMEDOUT), _) => {
                Error::new(ErrorKind::TimedOut, format!("can't {action}: {cause}"))
            }
            (Some(libc::ENETUNREACH | libc::EHOSTUNREACH), _) => {
                Error::new(ErrorKind::Unreachable, format!("can't {action}: {cause}"))
            }
            _ => Error::os(action, cause),
        }
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.label)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: the wrappers aren't used again, and everything that was made from the context
        // held this value, so it is gone.
        unsafe {
            ManuallyDrop::drop(&mut self.commands);
            ManuallyDrop::drop(&mut self.events);
            if !self.is_forked() {
                (self.library.ibv_dealloc_pd)(self.domain);
                (self.library.ibv_close_device)(self.context);
            }
        }
    }
}
