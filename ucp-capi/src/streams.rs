//! Streams of bytes between paired endpoints.

use std::{
    ffi::{c_uint, c_void},
    ptr,
};

use rucx::raw::{Delivery, Outcome, Receipt};

use crate::{
    abi::*,
    datatype::{self, Side},
    endpoint::Endpoint,
    request::{self, Kind, Options},
    status::{Failure, Out, given, guard, not_null, pointer},
    tags::older,
    worker::Worker,
};

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_stream_send_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    param: *const RequestParam,
) -> StatusPtr {
    // SAFETY: the caller's promise.
    pointer("ucp_stream_send_nbx", move || unsafe {
        let (endpoint, options) = (given(endpoint, "the endpoint")?, Options::read(param)?);
        let data = datatype::memory(buffer, count, options, Side::Send)?;
        let delivery = if options.is_now_or_never() { Delivery::Copied } else { Delivery::Eager };
        let posting = endpoint.posting(options);
        let ticket =
            endpoint.fail_by_request(endpoint.core.raw().write_stream(data, delivery), options)?;
        posting.hand_over(ticket, options)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_stream_recv_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *mut c_void,
    count: usize,
    len: Out<'_, usize>,
    param: *const RequestParam,
) -> StatusPtr {
    // SAFETY: the caller's promise. A ticket is this worker's, and new.
    pointer("ucp_stream_recv_nbx", move || unsafe {
        let (endpoint, options) = (given(endpoint, "the endpoint")?, Options::read(param)?);
        let (worker, into) =
            (endpoint.worker.get(), datatype::memory(buffer, count, options, Side::Receive)?);
        let unit = match options.flags() & UCP_STREAM_RECV_FLAG_WAITALL {
            0 => datatype::element_len(options.datatype_or_bytes()),
            _ => into.len(),
        };
        let receipt = match into.is_empty() {
            true => Receipt::Ended(Outcome::default()),
            false => endpoint.core.raw().read_stream(into, unit),
        };
        match &receipt {
            Receipt::Ended(outcome) => _ = len.map(|len| len.write(outcome.value as usize)),
            Receipt::Running(ticket) => {
                if options.is_now_or_never() && worker.core.raw().cancel(ticket, None).is_some() {
                    return Err(Failure::expected(UCS_ERR_NO_RESOURCE));
                }
            }
        }
        request::hand_over_receive(
            worker,
            receipt,
            Kind::Bytes,
            options.ignoring(UCP_OP_ATTR_FIELD_RECV_INFO),
        )
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_stream_recv_data_nb(
    endpoint: Option<&Endpoint>,
    len: Out<'_, usize>,
) -> StatusPtr {
    pointer("ucp_stream_recv_data_nb", || {
        let (endpoint, len) = (given(endpoint, "the endpoint")?, given(len, "the length's place")?);
        let Some(bytes) = endpoint.core.raw().take_stream_bytes()? else {
            return Ok(ptr::null_mut());
        };
        len.write(bytes.len());
        Ok(endpoint.worker.get().serial.turn().state().kept.keep_bytes(bytes).cast())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_stream_worker_poll(
    worker: Option<&Worker>,
    entries: *mut StreamPollEp,
    room: usize,
    _reserved: c_uint,
) -> isize {
    let poll = || {
        let worker = given(worker, "the worker")?;
        let (turn, mut count) = (worker.serial.turn(), 0);
        if room > 0 {
            not_null(entries, "the array")?;
        }
        for id in worker.core.raw().take_readable(room) {
            if let Some(ep) = turn.state().endpoints.get(id) {
                let entry =
                    StreamPollEp { ep, user_data: ep.user_data(), flags: 0, reserved: [0; 16] };
                // SAFETY: the caller's promise.
                unsafe { entries.add(count).write(entry) };
                count += 1;
            }
        }
        Ok(count.cast_signed())
    };
    guard("ucp_stream_worker_poll", poll).unwrap_or_else(isize::from)
}

older! {
    ucp_stream_send_nb(ep: Option<&Endpoint>, buffer: *const c_void, count: usize, datatype: u64,
        callback: *const c_void, _reserved: c_uint) -> StatusPtr {
        ucp_stream_send_nbx(ep, buffer, count, &RequestParam::older(callback, datatype))
    }
    ucp_stream_recv_nb(ep: Option<&Endpoint>, buffer: *mut c_void, count: usize, datatype: u64,
        callback: *const c_void, len: Out<'_, usize>, flags: c_uint) -> StatusPtr {{
        let param = RequestParam::older(callback, datatype).with(UCP_OP_ATTR_FIELD_FLAGS);
        ucp_stream_recv_nbx(ep, buffer, count, len, &RequestParam { flags, ..param })
    }}
}
