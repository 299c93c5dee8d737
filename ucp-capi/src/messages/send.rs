//! Sending active messages.

use std::{
    ffi::{c_uint, c_void},
    mem::MaybeUninit,
    slice,
};

use rucx::FlushMode;

use super::{CHANNEL, MAX_HEADER, Trailer};
use crate::{
    abi::*,
    datatype::{BYTES, Data, array},
    endpoint::Endpoint,
    request::{self, Options},
    status::{Failure, Result, given, pointer},
};

/// Up to here, copying the data into the frame costs less than sending it as a second piece.
const MAX_SHORT_DATA: usize = 1024;
/// A frame of up to this size is built in a small array, and tried on the express path.
const MAX_TINY_FRAME: usize = 256;
const MAX_FRAME: usize = rucx::Endpoint::MAX_HEADER_LEN;

#[inline(always)]
fn trailer(id: c_uint, header: &[u8], flags: u32) -> Result<Trailer> {
    const BOTH_PROTOCOLS: u32 = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV;
    let id = super::checked_id(id)?;
    if header.len() > MAX_HEADER {
        let reason = format!("a header has at most {MAX_HEADER} bytes, not {}", header.len());
        return Err(Failure::invalid(reason));
    }
    if flags & BOTH_PROTOCOLS == BOTH_PROTOCOLS {
        return Err(Failure::invalid("a message can't be both eager and a rendezvous"));
    }
    Ok(Trailer { id, header_len: header.len() as u16, flags: flags as u8 })
}

/// Joins a frame's parts, which fit the room.
#[inline(always)]
fn frame<'a>(room: &'a mut [MaybeUninit<u8>], parts: [&[u8]; 3]) -> &'a [u8] {
    let mut len = 0;
    for part in parts.into_iter().filter(|part| !part.is_empty()) {
        room[len..][..part.len()].write_copy_of_slice(part);
        len += part.len();
    }
    // SAFETY: the loop has written those bytes.
    unsafe { room[..len].assume_init_ref() }
}

#[inline(always)]
fn send(
    endpoint: &Endpoint,
    trailer: Trailer,
    header: &[u8],
    data: Data<'_>,
    options: Options,
) -> Result<StatusPtr> {
    if let Data::Contiguous(piece) = data
        && piece.length + header.len() <= MAX_TINY_FRAME - Trailer::LEN
    {
        // SAFETY: the promise made to `Data::new`.
        let bytes = unsafe { array(piece.buffer, piece.length, "the data") }?;
        let room = &mut [MaybeUninit::uninit(); MAX_TINY_FRAME];
        let frame = frame(room, [bytes, header, &trailer.to_bytes()]);
        let push = !options.has(UCP_OP_ATTR_FLAG_MULTI_SEND);
        if endpoint.core.send_header_if_express(CHANNEL, frame, push) {
            return request::ended(endpoint.worker.get(), options, None);
        }
    }
    send_any(endpoint, trailer, header, data, options)
}

#[inline(never)]
fn send_any(
    endpoint: &Endpoint,
    trailer: Trailer,
    header: &[u8],
    data: Data<'_>,
    options: Options,
) -> Result<StatusPtr> {
    let (staging, bytes);
    if let Data::Contiguous(piece) = data {
        // SAFETY: the promise made to `Data::new`.
        (staging, bytes) = (Vec::new(), unsafe { array(piece.buffer, piece.length, "the data") }?);
    } else {
        staging = data.gather()?;
        // SAFETY: the vector's bytes stay where they are until the request drops it.
        bytes = unsafe { slice::from_raw_parts(staging.as_ptr(), staging.len()) };
    }
    let is_short = bytes.len() <= MAX_SHORT_DATA.min(MAX_HEADER - header.len());
    let (short, long) = bytes.split_at(if is_short { bytes.len() } else { 0 });

    let room = &mut [MaybeUninit::uninit(); MAX_FRAME];
    let frame = frame(room, [short, header, &trailer.to_bytes()]);

    // A transport may hold a message back for company, and its sender may never call again. A local
    // flush sends it off. It can fail only with the endpoint, which later calls report.
    let send_off = || {
        if !options.has(UCP_OP_ATTR_FLAG_MULTI_SEND) {
            drop(endpoint.core.start_flush(FlushMode::Local));
        }
    };
    let worker = endpoint.worker.get();
    if options.is_now_or_never() {
        if long.len() > rucx::Endpoint::MAX_TRY_LEN {
            return Err(Failure::expected(UCS_ERR_NO_RESOURCE));
        }
        endpoint.core.try_send(CHANNEL, frame, long)?;
        send_off();
        return request::ended(worker, options, None);
    }
    // SAFETY: the caller's promise, or the request keeps the bytes.
    let mut operation =
        unsafe { endpoint.core.send_raw(CHANNEL, frame, long.as_ptr(), long.len()) }?;
    send_off();
    if !staging.is_empty() && operation.test().is_none() {
        return request::running(worker, operation, staging, options);
    }
    request::hand_over(worker, operation, options)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_am_send_nbx(
    endpoint: Option<&Endpoint>,
    id: c_uint,
    header: *const u8,
    header_len: usize,
    buffer: *const c_void,
    count: usize,
    param: *const RequestParam,
) -> StatusPtr {
    // SAFETY: the caller's promise.
    pointer("ucp_am_send_nbx", move || unsafe {
        let (options, header) = (Options::read(param)?, array(header, header_len, "the header")?);
        let data = Data::new(buffer, count, options.datatype().unwrap_or(BYTES))?;
        send(
            given(endpoint, "the endpoint")?,
            trailer(id, header, options.flags())?,
            header,
            data,
            options,
        )
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_am_send_nb(
    endpoint: Option<&Endpoint>,
    id: u16,
    buffer: *const c_void,
    count: usize,
    datatype: u64,
    callback: Option<SendCallback>,
    flags: c_uint,
) -> StatusPtr {
    pointer("ucp_am_send_nb", move || {
        // SAFETY: the caller's promise.
        let data = unsafe { Data::new(buffer, count, datatype) }?;
        let trailer = trailer(id.into(), &[], flags & UCP_AM_SEND_FLAG_REPLY)?;
        send(given(endpoint, "the endpoint")?, trailer, &[], data, Options::nb(callback))
    })
}
