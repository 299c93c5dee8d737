//! The structs of the C API. Fields keep their C names.

use std::ffi::{c_char, c_int, c_uint, c_void};

use super::{
    AcceptCallback, ConnCallback, ErrorCallback, MessageCallback, RequestHook, Status,
    UCP_ENTITY_NAME_MAX,
};
use crate::endpoint::Endpoint;

/// A struct's C name, its size, whether it is new, and its fields.
#[cfg(test)]
pub(crate) type Layout = (&'static str, usize, bool, &'static [FieldLayout]);
/// A field's name, offset and size, and whether it is new.
#[cfg(test)]
pub(crate) type FieldLayout = (&'static str, usize, usize, bool);

/// Declares structs. `[new]` marks what the oldest supported header, 1.13, lacks.
macro_rules! structs {
    ($($([$new:ident])? $name:ident = $c_name:ident {
        $($([$new_field:ident])? $field:ident: $type:ty,)*
    })*) => {
        $(
            #[doc = concat!("`", stringify!($c_name), "`.")]
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub(crate) struct $name {
                $(pub(crate) $field: $type,)*
            }
        )*

        #[cfg(test)]
        pub(crate) const LAYOUTS: &[Layout] = &[$((
            stringify!($c_name),
            size_of::<$name>(),
            !stringify!($($new)?).is_empty(),
            &[$((
                stringify!($field),
                std::mem::offset_of!($name, $field),
                size_of::<$type>(),
                !stringify!($($new_field)?).is_empty(),
            ),)*],
        ),)*];
    };
}

pub(crate) type Name = [c_char; UCP_ENTITY_NAME_MAX];

structs! {
    LibAttr = ucp_lib_attr_t {
        field_mask: u64,
        max_thread_level: c_uint,
    }
    Params = ucp_params_t {
        field_mask: u64,
        features: u64,
        request_size: usize,
        request_init: Option<RequestHook>,
        request_cleanup: Option<RequestHook>,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
        estimated_num_eps: usize,
        estimated_num_ppn: usize,
        name: *const c_char,
        [new] node_local_id: usize,
    }
    ContextAttr = ucp_context_attr_t {
        field_mask: u64,
        request_size: usize,
        thread_mode: c_uint,
        memory_types: u64,
        name: Name,
        [new] device_counter_size: usize,
    }

    WorkerParams = ucp_worker_params_t {
        field_mask: u64,
        thread_mode: c_uint,
        cpu_mask: [u64; 16],
        events: c_uint,
        user_data: *mut c_void,
        event_fd: c_int,
        flags: u64,
        name: *const c_char,
        am_alignment: usize,
        client_id: u64,
    }
    WorkerAttr = ucp_worker_attr_t {
        field_mask: u64,
        thread_mode: c_uint,
        address_flags: u32,
        address: *mut u8,
        address_length: usize,
        max_am_header: usize,
        name: Name,
        max_debug_string: usize,
    }
    WorkerAddressAttr = ucp_worker_address_attr_t {
        field_mask: u64,
        worker_uid: u64,
    }

    SockAddr = ucs_sock_addr_t {
        addr: *const libc::sockaddr,
        addrlen: libc::socklen_t,
    }
    ErrHandler = ucp_err_handler_t {
        cb: Option<ErrorCallback>,
        arg: *mut c_void,
    }
    EpParams = ucp_ep_params_t {
        field_mask: u64,
        address: *const u8,
        err_mode: c_uint,
        err_handler: ErrHandler,
        user_data: *mut c_void,
        flags: c_uint,
        sockaddr: SockAddr,
        conn_request: *mut rucx::Incoming,
        name: *const c_char,
        local_sockaddr: SockAddr,
    }
    [new] TransportEntry = ucp_transport_entry_t {
        transport_name: *const c_char,
        device_name: *const c_char,
    }
    [new] Transports = ucp_transports_t {
        entries: *mut TransportEntry,
        num_entries: c_uint,
        entry_size: usize,
    }
    EpAttr = ucp_ep_attr_t {
        field_mask: u64,
        name: Name,
        local_sockaddr: libc::sockaddr_storage,
        remote_sockaddr: libc::sockaddr_storage,
        [new] transports: Transports,
        [new] user_data: *mut c_void,
    }

    MemMapParams = ucp_mem_map_params_t {
        field_mask: u64,
        address: *mut u8,
        length: usize,
        flags: c_uint,
        prot: c_uint,
        memory_type: c_uint,
        [new] exported_memh_buffer: *const c_void,
    }
    MemAttr = ucp_mem_attr_t {
        field_mask: u64,
        address: *mut u8,
        length: usize,
        mem_type: c_uint,
    }
    MemAdviseParams = ucp_mem_advise_params_t {
        field_mask: u64,
        address: *mut u8,
        length: usize,
        advice: c_uint,
    }
    [new] MemhPackParams = ucp_memh_pack_params_t {
        field_mask: u64,
        flags: u64,
    }
    [new] RkeyCompareParams = ucp_rkey_compare_params_t {
        field_mask: u64,
    }

    RequestParam = ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32,
        request: *mut c_void,
        cb: *const c_void,
        datatype: u64,
        user_data: *mut c_void,
        reply_buffer: *mut c_void,
        memory_type: c_uint,
        recv_info: *mut usize,
        memh: *mut c_void,
        [new] remote_datatype: u64,
        [new] remote: *const RemoteSgl,
        [new] remote_count: usize,
    }
    RequestAttr = ucp_request_attr_t {
        field_mask: u64,
        debug_string: *mut c_char,
        debug_string_size: usize,
        status: Status,
        mem_type: c_uint,
    }

    Iov = ucp_dt_iov_t {
        buffer: *mut u8,
        length: usize,
    }
    [new] LocalSgl = ucp_dt_local_sgl_t {
        field_mask: u64,
        buffers: *const *mut u8,
        lengths: *const usize,
        memhs: *const *mut c_void,
        counts: *const usize,
        strides: *const usize,
    }
    [new] RemoteSgl = ucp_dt_remote_sgl_t {
        field_mask: u64,
        remote_addrs: *const u64,
        lengths: *const usize,
        rkeys: *const Option<rucx::raw::KeyHandle>,
    }
    GenericOps = ucp_generic_dt_ops_t {
        start_pack: Option<unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void>,
        start_unpack: Option<unsafe extern "C" fn(*mut c_void, *mut c_void, usize) -> *mut c_void>,
        packed_size: Option<unsafe extern "C" fn(*mut c_void) -> usize>,
        pack: Option<unsafe extern "C" fn(*mut c_void, usize, *mut c_void, usize) -> usize>,
        unpack: Option<unsafe extern "C" fn(*mut c_void, usize, *const c_void, usize) -> Status>,
        finish: Option<unsafe extern "C" fn(*mut c_void)>,
    }
    [new] DatatypeAttr = ucp_datatype_attr_t {
        field_mask: u64,
        packed_size: usize,
        buffer: *const c_void,
        count: usize,
    }

    TagInfo = ucp_tag_recv_info_t {
        sender_tag: u64,
        length: usize,
    }
    StreamPollEp = ucp_stream_poll_ep_t {
        ep: *const Endpoint,
        user_data: *mut c_void,
        flags: c_uint,
        reserved: [u8; 16],
    }
    AcceptHandler = ucp_listener_accept_handler_t {
        cb: Option<AcceptCallback>,
        arg: *mut c_void,
    }
    ConnHandler = ucp_listener_conn_handler_t {
        cb: Option<ConnCallback>,
        arg: *mut c_void,
    }
    ListenerParams = ucp_listener_params_t {
        field_mask: u64,
        sockaddr: SockAddr,
        accept_handler: AcceptHandler,
        conn_handler: ConnHandler,
    }
    ListenerAttr = ucp_listener_attr_t {
        field_mask: u64,
        sockaddr: libc::sockaddr_storage,
    }
    ConnRequestAttr = ucp_conn_request_attr_t {
        field_mask: u64,
        client_address: libc::sockaddr_storage,
        client_id: u64,
    }
    PerfParam = ucp_ep_evaluate_perf_param_t {
        field_mask: u64,
        message_size: usize,
    }
    PerfAttr = ucp_ep_evaluate_perf_attr_t {
        field_mask: u64,
        estimated_time: f64,
    }
    AmHandlerParam = ucp_am_handler_param_t {
        field_mask: u64,
        id: c_uint,
        flags: u32,
        cb: Option<MessageCallback>,
        arg: *mut c_void,
    }
    AmRecvParam = ucp_am_recv_param_t {
        recv_attr: u64,
        reply_ep: *const Endpoint,
    }
}

impl TagInfo {
    pub(crate) const NONE: Self = Self { sender_tag: 0, length: 0 };
}
