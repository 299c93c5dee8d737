//! The calls that rucx doesn't have. They exist because programs bind every symbol at start.
//!
//! They declare no arguments: in C's calling convention a function may ignore those it is given.

use std::{ffi::c_void, ptr};

use crate::{
    abi::{Status, StatusPtr},
    status::{Failure, as_pointer},
};

fn refuse(call: &str, feature: &str) -> Status {
    Failure::unsupported(format!("this library is rucx, which has no {feature}")).report(call)
}

/// Exports functions that log why they fail, and turn the status into their kind of result.
macro_rules! refused {
    ($($feature:literal { $($result:ty = $convert:expr => $($name:ident)*;)* })*) => {$($($(
        #[unsafe(no_mangle)]
        pub(crate) extern "C" fn $name() -> $result {
            $convert(refuse(stringify!($name), $feature))
        }
    )*)*)*};
}

fn null(_: Status) -> *mut c_void {
    ptr::null_mut()
}

fn zero<T: Default>(_: Status) -> T {
    T::default()
}

refused! {
    "tag matching" {
        StatusPtr = as_pointer =>
            ucp_tag_send_nb ucp_tag_send_nbx ucp_tag_send_sync_nb ucp_tag_send_sync_nbx
            ucp_tag_recv_nb ucp_tag_recv_nbx ucp_tag_msg_recv_nb ucp_tag_msg_recv_nbx;
        Status = Status::from => ucp_tag_send_nbr ucp_tag_recv_nbr ucp_tag_recv_request_test;
        *mut c_void = null => ucp_tag_probe_nb;
    }
    "streams" {
        StatusPtr = as_pointer =>
            ucp_stream_send_nb ucp_stream_send_nbx ucp_stream_recv_nb ucp_stream_recv_nbx
            ucp_stream_recv_data_nb;
        Status = Status::from => ucp_stream_recv_request_test;
        isize = isize::from => ucp_stream_worker_poll;
        () = zero => ucp_stream_data_release;
    }
    "listeners" {
        Status = Status::from =>
            ucp_listener_create ucp_listener_query ucp_listener_reject ucp_conn_request_query;
        () = zero => ucp_listener_destroy;
    }
    "operations from GPUs" {
        Status = Status::from =>
            ucp_device_local_mem_list_create ucp_device_remote_mem_list_create
            ucp_device_counter_init;
        u32 = zero => ucp_device_get_mem_list_length;
        u64 = zero => ucp_device_counter_read;
        () = zero => ucp_device_mem_list_release;
    }
    "estimates of performance" {
        Status = Status::from => ucp_ep_evaluate_perf;
    }
}
