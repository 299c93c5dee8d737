//! libibverbs as C sees it: its types, and its functions, found at run time.
//!
//! `scripts/bind-verbs` generates `bindings.rs` from rdma-core's `verbs.h`, which is used here
//! under its OpenIB.org BSD licence.
#![expect(unsafe_code, reason = "loads libibverbs and gives its symbols their types")]

#[allow(dead_code, non_camel_case_types, unreachable_pub, reason = "generated")]
mod bindings;
#[cfg(test)]
mod layout;

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    mem,
    sync::OnceLock,
};

pub(crate) use bindings::*;
use uct_core::{Error, ErrorKind, Result};

/// The bit of `ibv_port_attr::flags` that says every packet needs a global routing header. It is a
/// macro for a value from the kernel's headers, so bindgen doesn't see it.
pub(crate) const IBV_QPF_GRH_REQUIRED: u8 = 1;

/// Declares [`Library`], with one field for each function and the symbol version it is taken from.
macro_rules! functions {
    ($($version:literal $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions of libibverbs. It is never unloaded: providers keep threads and handlers.
        pub(crate) struct Library {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            fn bind(handle: *mut c_void) -> Result<Self> {
                Ok(Self {$(
                    // SAFETY: this is the function's prototype in that version of the interface.
                    $name: unsafe {
                        mem::transmute::<*mut c_void, unsafe extern "C" fn($($argument),*) $(-> $result)?>(
                            symbol(handle, concat!(stringify!($name), "\0"), $version)?,
                        )
                    },
                )*})
            }
        }
    };
}

// Most of these also exist in version 1.0, for other structures, and `dlsym` may pick that one.
functions! {
    c"IBVERBS_1.1" ibv_fork_init() -> c_int;
    c"IBVERBS_1.1" ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    c"IBVERBS_1.1" ibv_free_device_list(*mut *mut ibv_device);
    c"IBVERBS_1.1" ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    c"IBVERBS_1.1" ibv_close_device(*mut ibv_context) -> c_int;
    c"IBVERBS_1.1" ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    c"IBVERBS_1.1" ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    c"IBVERBS_1.1" ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    c"IBVERBS_1.1" ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    c"IBVERBS_1.1" ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    c"IBVERBS_1.1" ibv_ack_async_event(*mut ibv_async_event);
    c"IBVERBS_1.1" ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    c"IBVERBS_1.1" ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    c"IBVERBS_1.1" ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_uint) -> *mut ibv_mr;
    c"IBVERBS_1.1" ibv_dereg_mr(*mut ibv_mr) -> c_int;
    c"IBVERBS_1.0" ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    c"IBVERBS_1.0" ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    c"IBVERBS_1.1" ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    c"IBVERBS_1.1" ibv_destroy_cq(*mut ibv_cq) -> c_int;
    c"IBVERBS_1.1" ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    c"IBVERBS_1.1" ibv_ack_cq_events(*mut ibv_cq, c_uint);
    c"IBVERBS_1.1" ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    c"IBVERBS_1.1" ibv_destroy_srq(*mut ibv_srq) -> c_int;
    c"IBVERBS_1.1" ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    c"IBVERBS_1.1" ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_uint) -> c_int;
    c"IBVERBS_1.1" ibv_destroy_qp(*mut ibv_qp) -> c_int;
    c"IBVERBS_1.1" ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    c"IBVERBS_1.1" ibv_destroy_ah(*mut ibv_ah) -> c_int;
    c"IBVERBS_1.1" ibv_wc_status_str(ibv_wc_status) -> *const c_char;
    c"IBVERBS_1.1" ibv_event_type_str(ibv_event_type) -> *const c_char;
}

/// The library, loaded on first use. A failure isn't kept, since it may be for want of a descriptor.
pub(crate) fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    match LIBRARY.get() {
        Some(library) => Ok(library),
        None => load(c"libibverbs.so.1").map(|library| LIBRARY.get_or_init(|| library)),
    }
}

fn load(file: &CStr) -> Result<Library> {
    let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
    // SAFETY: `file` is a C string, and the library's constructors are harmless.
    let handle = unsafe { libc::dlopen(file.as_ptr(), flags) };
    if handle.is_null() {
        // SAFETY: `dlopen` has just failed on this thread, so there is a message.
        let cause = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
        let advice = "for RDMA, install rdma-core (Debian: libibverbs1 and ibverbs-providers)";
        return Err(Error::new(ErrorKind::Unsupported, format!("can't load {cause}; {advice}")));
    }
    let library = Library::bind(handle)?;
    library.protect_from_forks(handle);
    Ok(library)
}

/// Looks up `name`, which ends in a zero byte.
fn symbol(handle: *mut c_void, name: &str, version: &CStr) -> Result<*mut c_void> {
    // SAFETY: the handle is open, and both names are C strings.
    let address = unsafe { libc::dlvsym(handle, name.as_ptr().cast(), version.as_ptr()) };
    if address.is_null() {
        let (name, version) = (name.trim_end_matches('\0'), version.to_string_lossy());
        let message = format!("libibverbs lacks {name}@{version}; install rdma-core's");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    Ok(address)
}

impl Library {
    /// Before Linux 5.12 a fork makes pinned pages copy-on-write, and the device then writes to the
    /// child's copy, unless libibverbs is told before anything is registered.
    fn protect_from_forks(&self, handle: *mut c_void) {
        type Query = unsafe extern "C" fn() -> ibv_fork_status;
        let status = symbol(handle, "ibv_is_fork_initialized\0", c"IBVERBS_1.13")
            // SAFETY: this is the function's prototype, and it takes nothing.
            .map(|address| unsafe { mem::transmute::<*mut c_void, Query>(address)() });
        // SAFETY: it takes nothing, and may be called at any time.
        if status != Ok(IBV_FORK_UNNEEDED) && unsafe { (self.ibv_fork_init)() } != 0 {
            tracing::warn!(
                "another library registered memory first, so a fork can corrupt RDMA transfers; \
                 set RDMAV_FORK_SAFE=1"
            );
        }
    }
}

/// A C structure for which all zeros is a valid value, and the one that libibverbs expects in
/// fields that aren't set.
///
/// # Safety
///
/// The type holds only numbers, raw pointers and unions of those.
pub(crate) unsafe trait Plain: Sized {
    /// All zeros.
    const ZERO: Self = {
        // SAFETY: the trait's contract.
        unsafe { mem::zeroed() }
    };
}

macro_rules! plain {
    ($($name:ty),*) => {$(
        // SAFETY: it holds only numbers, raw pointers and unions of those.
        unsafe impl Plain for $name {}
    )*};
}

plain!(ibv_ah_attr, ibv_async_event, ibv_device_attr, ibv_gid, ibv_port_attr, ibv_qp_attr);
plain!(ibv_qp_init_attr, ibv_recv_wr, ibv_send_wr, ibv_sge, ibv_srq_init_attr, ibv_wc);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_an_error_that_says_what_to_install() {
        let error = load(c"libibverbs.so.absent").err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
        assert!(error.to_string().contains("libibverbs.so.absent"), "{error}");
        assert!(error.to_string().contains("install rdma-core"), "{error}");
    }

    #[test]
    fn a_library_without_the_symbols_is_an_error_that_names_one() {
        let error = load(c"libc.so.6").err().unwrap();
        assert!(error.to_string().contains("lacks ibv_fork_init@IBVERBS_1.1"), "{error}");
    }
}
