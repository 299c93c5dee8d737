//! Sending active messages.

use std::{
    ffi::{c_uint, c_void},
    ptr, slice,
};

use rucx::raw::Delivery;

use crate::{
    abi::*,
    datatype::{self, Side, array},
    endpoint::Endpoint,
    request::Options,
    status::{Failure, attempt, given, pointer},
};

const MAX_HEADER: usize = rucx::Endpoint::MAX_HEADER_LEN;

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
    unsafe {
        if header_len != 0 {
            return with_header(endpoint, id, header, header_len, buffer, count, param);
        }
        send_now(endpoint, id, &[0; 0], (buffer, count), param)
            .unwrap_or_else(|| any_message(endpoint, id, ptr::null(), 0, buffer, count, param))
    }
}

/// Apart, so that a message with none needs few registers.
#[inline(never)]
unsafe extern "C" fn with_header(
    endpoint: Option<&Endpoint>,
    id: c_uint,
    header: *const u8,
    header_len: usize,
    buffer: *const c_void,
    count: usize,
    param: *const RequestParam,
) -> StatusPtr {
    // SAFETY: the caller's promise.
    unsafe {
        if !header.is_null()
            && header_len <= MAX_HEADER
            && let header = slice::from_raw_parts(header, header_len)
            && let Some(result) = send_now(endpoint, id, header, (buffer, count), param)
        {
            return result;
        }
        any_message(endpoint, id, header, header_len, buffer, count, param)
    }
}

/// Sends a message whole, if that is possible now. It is compiled for each type of header.
#[inline]
unsafe fn send_now(
    endpoint: Option<&Endpoint>,
    id: c_uint,
    header: &(impl AsRef<[u8]> + ?Sized),
    (buffer, count): (*const c_void, usize),
    param: *const RequestParam,
) -> Option<StatusPtr> {
    // SAFETY: the caller's promise.
    unsafe {
        let (options, len) = datatype::plain(buffer, count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL)?;
        let (core, id, flags) = (endpoint?.core.raw(), u16::try_from(id).ok()?, options.flags());
        if flags & UCP_AM_SEND_FLAG_RNDV != 0 {
            return None;
        }
        let wants_reply = flags & UCP_AM_SEND_FLAG_REPLY != 0;
        attempt(
            "ucp_am_send_nbx",
            #[inline(always)]
            move || {
                core.send_now(id, header.as_ref(), buffer.cast(), len, wants_reply)
                    .then(ptr::null_mut)
            },
        )
    }
}

#[inline(never)]
unsafe extern "C" fn any_message(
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
        let (endpoint, options) = (given(endpoint, "the endpoint")?, Options::read(param)?);
        if header_len > MAX_HEADER {
            let reason = format!("a header has at most {MAX_HEADER} bytes, not {header_len}");
            return Err(Failure::invalid(reason));
        }
        let (id, header) = (super::checked_id(id)?, array(header, header_len, "the header")?);
        let flags = options.flags();
        let delivery = match flags & (UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV) {
            0 | UCP_AM_SEND_FLAG_EAGER if options.is_now_or_never() => Delivery::Copied,
            0 => Delivery::Auto,
            UCP_AM_SEND_FLAG_EAGER => Delivery::Eager,
            UCP_AM_SEND_FLAG_RNDV if options.is_now_or_never() => {
                return Err(Failure::expected(UCS_ERR_NO_RESOURCE));
            }
            UCP_AM_SEND_FLAG_RNDV => Delivery::Offer,
            _ => return Err(Failure::invalid("a message can't be both eager and a rendezvous")),
        };
        let posting = endpoint.posting(options);
        let (core, wants_reply) = (endpoint.core.raw(), flags & UCP_AM_SEND_FLAG_REPLY != 0);
        let send_now = |data, len| core.send_now(id, header, data, len, wants_reply);
        let may_go_now = matches!(delivery, Delivery::Auto | Delivery::Eager);
        let ticket = match may_go_now
            && datatype::send_short_list((buffer, count), options, send_now)
        {
            true => None,
            false => {
                let data = datatype::memory(buffer, count, options, Side::Send)?;
                endpoint
                    .fail_by_request(core.send(id, header, data, delivery, wants_reply), options)?
            }
        };
        posting.hand_over(ticket, options)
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
    let param = RequestParam::older(address_of!(callback), datatype).with(UCP_OP_ATTR_FIELD_FLAGS);
    let param =
        RequestParam { flags: flags & UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER, ..param };
    // SAFETY: the caller's promise.
    unsafe { ucp_am_send_nbx(endpoint, id.into(), ptr::null(), 0, buffer, count, &param) }
}
