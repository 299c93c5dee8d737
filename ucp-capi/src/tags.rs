//! Tagged messages.

use std::{
    ffi::{c_int, c_void},
    ptr,
};

use rucx::{
    Claimed, Tags,
    raw::{Delivery, Receipt},
};

use crate::{
    abi::*,
    datatype::{self, Side},
    endpoint::Endpoint,
    request::{self, Kind, Options},
    status::{Failure, Out, Result, as_status, attempt, given, guard, not_null, pointer},
    worker::Worker,
};

/// What a probe returns for a message that it leaves in its place.
const SEEN: *mut Claimed = ptr::dangling_mut();

/// Whether it is the mask of MPICH's `MPI_ANY_SOURCE`, with one tag or any. Version 5.0.2 never hears of such a
/// receive if its callback runs inside the call.
fn is_mpichs_any_source(mask: u64) -> bool {
    mask | 0x1fff_ffff == 0xffff_0000_ffff_ffff
}

#[inline(always)]
unsafe fn send(
    endpoint: Option<&Endpoint>,
    (buffer, count): (*const c_void, usize),
    tag: u64,
    delivery: Delivery,
    param: *const RequestParam,
) -> Result<StatusPtr> {
    // SAFETY: the caller's promise.
    let (endpoint, options) = (given(endpoint, "the endpoint")?, unsafe { Options::read(param) }?);
    let delivery = match delivery {
        _ if !options.is_now_or_never() => delivery,
        Delivery::Offer => return Err(Failure::expected(UCS_ERR_NO_RESOURCE)),
        _ => Delivery::Copied,
    };
    let core = endpoint.core.raw();
    let posting = endpoint
        .posting_as(delivery == Delivery::Offer || options.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
    // SAFETY: the caller's promise.
    let ticket = unsafe {
        let send_now = |data, len| core.send_tagged_now(tag, data, len);
        match delivery == Delivery::Auto
            && datatype::send_short_list((buffer, count), options, send_now)
        {
            true => None,
            false => {
                let data = datatype::memory(buffer, count, options, Side::Send)?;
                endpoint.fail_by_request(core.send_tagged(tag, data, delivery), options)?
            }
        }
    };
    if endpoint.is_loop {
        request::deliver_to_self(endpoint, tag, ticket.is_none());
    }
    posting.hand_over(ticket, options)
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) unsafe extern "C" fn ucp_tag_send_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    tag: u64,
    param: *const RequestParam,
) -> StatusPtr {
    #[inline(never)]
    unsafe extern "C" fn rest(
        endpoint: Option<&Endpoint>,
        buffer: *const c_void,
        count: usize,
        tag: u64,
        param: *const RequestParam,
    ) -> StatusPtr {
        // SAFETY: the caller's promise.
        pointer("ucp_tag_send_nbx", move || unsafe {
            send(endpoint, (buffer, count), tag, Delivery::Auto, param)
        })
    }

    // SAFETY: the caller's promise.
    unsafe {
        if let Some(endpoint) = endpoint
            && let Some((_, len)) =
                datatype::plain(buffer, count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
            && let Some(result) = attempt(
                "ucp_tag_send_nbx",
                #[inline(always)]
                move || {
                    // Once the message has left, another thread may close the endpoint.
                    let is_loop = endpoint.is_loop;
                    if is_loop && endpoint.worker.get().serial.is_locked() {
                        return None;
                    }
                    let is_sent = endpoint.core.raw().send_tagged_now(tag, buffer.cast(), len);
                    if is_sent && is_loop {
                        request::deliver_to_self(endpoint, tag, true);
                    }
                    is_sent.then(ptr::null_mut)
                },
            )
        {
            return result;
        }
        rest(endpoint, buffer, count, tag, param)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) unsafe extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: Option<&Endpoint>,
    buffer: *const c_void,
    count: usize,
    tag: u64,
    param: *const RequestParam,
) -> StatusPtr {
    // SAFETY: the caller's promise.
    pointer("ucp_tag_send_sync_nbx", move || unsafe {
        send(endpoint, (buffer, count), tag, Delivery::Offer, param)
    })
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: Option<&Worker>,
    buffer: *mut c_void,
    count: usize,
    tag: u64,
    mask: u64,
    param: *const RequestParam,
) -> StatusPtr {
    #[inline(never)]
    unsafe extern "C" fn rest(
        worker: Option<&Worker>,
        buffer: *mut c_void,
        count: usize,
        tag: u64,
        mask: u64,
        param: *const RequestParam,
    ) -> StatusPtr {
        // SAFETY: the caller's promise.
        pointer("ucp_tag_recv_nbx", move || unsafe {
            let tags = Tags::masked(tag, mask);
            // A receive ends only after the callbacks that are owed, and no other thread runs those during the turn.
            let _turn = worker.filter(|_| is_mpichs_any_source(mask)).map(|worker| {
                let turn = worker.serial.turn();
                worker.core.raw().defer(|| ());
                turn
            });
            receive_now::<true>(worker, (buffer, count), tags, param)
                .map_or_else(|| receive(worker, (buffer, count), tags, param), Ok)
        })
    }

    // SAFETY: the caller's promise.
    unsafe {
        if is_mpichs_any_source(mask) {
            return rest(worker, buffer, count, tag, mask, param);
        }
        attempt(
            "ucp_tag_recv_nbx",
            #[inline(always)]
            move || receive_now::<false>(worker, (buffer, count), Tags::masked(tag, mask), param),
        )
        .unwrap_or_else(|| rest(worker, buffer, count, tag, mask, param))
    }
}

#[inline]
unsafe fn receive_now<const IS_SHARED: bool>(
    worker: Option<&Worker>,
    (buffer, count): (*mut c_void, usize),
    tags: Tags,
    param: *const RequestParam,
) -> Option<StatusPtr> {
    #[inline(never)]
    unsafe fn copied(worker: &Worker, info: TagInfo, param: *const RequestParam) -> StatusPtr {
        pointer("ucp_tag_recv_nbx", || {
            // SAFETY: the caller's promise.
            request::hand_over_ended(worker, (UCS_OK, info), Kind::Tagged, unsafe {
                Options::read(param)
            }?)
        })
    }

    let (worker, mut info) = (worker.filter(|it| it.serial.is_locked() == IS_SHARED)?, None);
    // SAFETY: the caller's promise.
    unsafe {
        let (options, len) = datatype::plain(buffer, count, param, 0)?;
        let running = request::start_with::<IS_SHARED>(
            worker,
            Kind::Tagged,
            options,
            #[inline(always)]
            |completion| match worker.core.raw().receive_now(
                tags,
                buffer.cast(),
                len,
                completion,
            )? {
                Receipt::Running(ticket) => Some(ticket),
                Receipt::Ended(it) => {
                    info = Some(TagInfo { sender_tag: it.tag, length: it.value as usize });
                    None
                }
            },
        );
        running.or_else(|| Some(copied(worker, info?, param)))
    }
}

#[inline]
unsafe fn receive(
    worker: Option<&Worker>,
    (buffer, count): (*mut c_void, usize),
    tags: Tags,
    param: *const RequestParam,
) -> Result<StatusPtr> {
    // SAFETY: the caller's promise.
    let (worker, options) = (given(worker, "the worker")?, unsafe { Options::read(param) }?);
    if options.is_now_or_never() && worker.core.probe(tags).is_none() {
        return Err(Failure::expected(UCS_ERR_NO_RESOURCE));
    }
    // SAFETY: the caller's promise.
    let into = unsafe { datatype::memory(buffer, count, options, Side::Receive) }?;
    request::stock(worker, options)?;
    request::hand_over_receive(worker, worker.core.raw().receive(tags, into), Kind::Tagged, options)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_tag_probe_nb(
    worker: Option<&Worker>,
    tag: u64,
    mask: u64,
    remove: c_int,
    out: Out<'_, TagInfo>,
) -> *mut Claimed {
    let probe = || {
        let (core, tags) = (&given(worker, "the worker")?.core, Tags::masked(tag, mask));
        Ok(match remove {
            0 => core.probe(tags).map(|info| (info, SEEN)),
            _ => core.claim(tags).map(|it| (it.info(), Box::into_raw(Box::new(it)))),
        })
    };
    let Ok(Some((info, message))) = guard("ucp_tag_probe_nb", probe) else {
        return ptr::null_mut();
    };
    out.map(|out| out.write(TagInfo { sender_tag: info.tag, length: info.len }));
    message
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: Option<&Worker>,
    buffer: *mut c_void,
    count: usize,
    message: *mut Claimed,
    param: *const RequestParam,
) -> StatusPtr {
    // SAFETY: the caller's promise. The message is a box that it gives up.
    pointer("ucp_tag_msg_recv_nbx", move || unsafe {
        let (worker, options) = (given(worker, "the worker")?, Options::read(param)?);
        not_null(message, "the message")?;
        if message == SEEN {
            return Err(Failure::invalid("the message is from a probe that didn't remove it"));
        }
        let into = datatype::memory(buffer, count, options, Side::Receive)?;
        let receipt = worker.core.raw().receive_claimed(*Box::from_raw(message), into);
        request::hand_over_receive(worker, receipt, Kind::Tagged, options)
    })
}

/// Exports older forms, each as a call of the newest with the parameters that it stands for.
macro_rules! older {
    ($($name:ident($($arg:ident: $type:ty),*) -> $result:ty { $body:expr })*) => {$(
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name($($arg: $type),*) -> $result {
            // SAFETY: the caller's promise.
            unsafe { $body }
        }
    )*};
}
pub(crate) use older;

/// The older receives always return a request.
fn with_request(callback: *const c_void, datatype: u64) -> RequestParam {
    RequestParam::older(callback, datatype).with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
}

/// Makes a call in a request of the caller's own, which is checked before anything starts.
#[inline]
fn in_request(
    request: *mut c_void,
    param: RequestParam,
    call: impl FnOnce(&RequestParam) -> StatusPtr,
) -> Status {
    match not_null(request, "the caller's request") {
        Ok(()) => {
            as_status(call(&RequestParam { request, ..param.with(UCP_OP_ATTR_FIELD_REQUEST) }))
        }
        Err(failure) => failure.report("ucp_tag_*_nbr"),
    }
}

type Function = *const c_void;

older! {
    ucp_tag_send_nb(ep: Option<&Endpoint>, buffer: *const c_void, count: usize, datatype: u64,
        tag: u64, callback: Function) -> StatusPtr {
        ucp_tag_send_nbx(ep, buffer, count, tag, &RequestParam::older(callback, datatype))
    }
    ucp_tag_send_nbr(ep: Option<&Endpoint>, buffer: *const c_void, count: usize, datatype: u64,
        tag: u64, request: *mut c_void) -> Status {{
        let param = RequestParam::older(ptr::null(), datatype);
        in_request(request, param, |param| ucp_tag_send_nbx(ep, buffer, count, tag, param))
    }}
    ucp_tag_send_sync_nb(ep: Option<&Endpoint>, buffer: *const c_void, count: usize, datatype: u64,
        tag: u64, callback: Function) -> StatusPtr {
        ucp_tag_send_sync_nbx(ep, buffer, count, tag, &RequestParam::older(callback, datatype))
    }
    ucp_tag_recv_nb(worker: Option<&Worker>, buffer: *mut c_void, count: usize, datatype: u64,
        tag: u64, mask: u64, callback: Function) -> StatusPtr {
        ucp_tag_recv_nbx(worker, buffer, count, tag, mask, &with_request(callback, datatype))
    }
    ucp_tag_recv_nbr(worker: Option<&Worker>, buffer: *mut c_void, count: usize, datatype: u64,
        tag: u64, mask: u64, request: *mut c_void) -> Status {{
        let receive = |param: &RequestParam| ucp_tag_recv_nbx(worker, buffer, count, tag, mask, param);
        in_request(request, with_request(ptr::null(), datatype), receive).min(UCS_OK)
    }}
    ucp_tag_msg_recv_nb(worker: Option<&Worker>, buffer: *mut c_void, count: usize, datatype: u64,
        message: *mut Claimed, callback: Function) -> StatusPtr {
        ucp_tag_msg_recv_nbx(worker, buffer, count, message, &with_request(callback, datatype))
    }
}
