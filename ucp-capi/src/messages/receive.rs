//! Handlers of active messages, and the data that they keep.

use std::{collections::BTreeMap, ffi::c_void, ptr, slice};

use rucx::Message;

use super::{CHANNEL, Frame, Trailer};
use crate::{
    abi::*,
    datatype::{BYTES, Data, room_for},
    endpoint::Endpoint,
    request::{self, Options},
    serial::Turn,
    status::{Failure, Result, given, not_null, pointer, status},
    worker::{State, Worker, WorkerRef},
};

pub(crate) struct Inbox {
    handlers: BTreeMap<u16, Handler>,
    /// Data that the program has, or may yet decide to keep, by its address.
    offered: BTreeMap<*mut u8, Offer>,
    alignment: usize,
}

#[derive(Clone, Copy)]
struct Handler {
    function: Function,
    arg: *mut c_void,
    wants_persistent_data: bool,
}

#[derive(Clone, Copy)]
enum Function {
    Current(MessageCallback),
    Old(OldMessageCallback),
}

struct Offer {
    len: usize,
    /// Empty while the handler runs, since `deliver` owns the bytes until then.
    _storage: Vec<u8>,
}

impl Inbox {
    pub(crate) fn new(alignment: usize) -> Result<Self> {
        if alignment != 0 && !alignment.is_power_of_two() {
            return Err(Failure::invalid(format!(
                "am_alignment is {alignment}, not a power of two"
            )));
        }
        Ok(Self {
            handlers: BTreeMap::new(),
            offered: BTreeMap::new(),
            alignment: alignment.max(1),
        })
    }

    pub(crate) fn forget_handlers(&mut self) {
        self.handlers.clear();
    }
}

/// Has the core give this worker's active messages to its handlers.
pub(crate) fn listen(worker: WorkerRef) {
    worker.get().core.on_message(CHANNEL, move |message| {
        status("an active message is dropped", || deliver(worker.get(), message));
    });
}

fn deliver(worker: &Worker, message: &mut Message<'_>) -> Result<()> {
    let turn = worker.serial.turn();
    let Frame { short_data, header, trailer } = Frame::parse(message.header())
        .ok_or_else(|| Failure::invalid("its sender isn't this version of rucx's libucp"))?;
    let (handler, alignment) = {
        let inbox = &turn.state().inbox;
        (inbox.handlers.get(&trailer.id).copied(), inbox.alignment)
    };
    let Some(handler) = handler else {
        tracing::warn!(target: "libucp", "an active message is dropped: id {} has no handler", trailer.id);
        return Ok(());
    };
    let reply_ep = match trailer.has(UCP_AM_SEND_FLAG_REPLY) {
        true => Endpoint::to_sender(worker, message.sender())?,
        false => ptr::null(),
    };

    // Long data has storage of its own, so keeping it costs nothing. Short data would need a copy.
    let is_long = !message.data().is_empty();
    let bytes = if is_long { message.data() } else { short_data };
    let may_keep = is_long || handler.wants_persistent_data || trailer.has(UCP_AM_SEND_FLAG_RNDV);
    let (mut data, len, mut copy) = (bytes.as_ptr().cast_mut(), bytes.len(), None);
    if (may_keep && !is_long) || !data.addr().is_multiple_of(alignment) {
        let storage;
        (storage, data) = aligned_copy(bytes, alignment)?;
        copy = Some(storage);
    }

    if may_keep {
        turn.state().inbox.offered.insert(data, Offer { len, _storage: Vec::new() });
    }
    let arrival = Arrival { trailer, header, data, len, reply_ep, may_keep };
    // SAFETY: the promise of the call that set the handler.
    let verdict = unsafe { handler.run(&arrival) };
    if may_keep {
        let offered = &mut turn.state().inbox.offered;
        // The handler may have received or released it already.
        if offered.remove(&data).is_some() && verdict == UCS_INPROGRESS {
            offered
                .insert(data, Offer { len, _storage: copy.unwrap_or_else(|| message.take_data()) });
        }
    } else if verdict == UCS_INPROGRESS {
        let reason =
            "its handler returned UCS_INPROGRESS, and wasn't told that it may keep the data";
        return Err(Failure::invalid(reason));
    }
    Ok(())
}

/// The storage, and where the copy starts in it. Even an empty copy has an address of its own.
fn aligned_copy(bytes: &[u8], alignment: usize) -> Result<(Vec<u8>, *mut u8)> {
    let mut storage = room_for(bytes.len().saturating_add(alignment))?;
    let padding = storage.as_ptr().align_offset(alignment);
    storage.resize(padding, 0);
    storage.extend_from_slice(bytes);
    let start = storage.as_mut_ptr().wrapping_add(padding);
    Ok((storage, start))
}

impl Trailer {
    fn has(self, flag: u32) -> bool {
        u32::from(self.flags) & flag != 0
    }
}

/// A message, as its handler gets it.
struct Arrival<'a> {
    trailer: Trailer,
    header: &'a [u8],
    data: *mut u8,
    len: usize,
    reply_ep: *const Endpoint,
    may_keep: bool,
}

impl Handler {
    unsafe fn run(self, arrival: &Arrival<'_>) -> Status {
        let &Arrival { trailer, header, data, len, reply_ep, may_keep } = arrival;
        match self.function {
            Function::Current(function) => {
                let mut recv_attr = match (trailer.has(UCP_AM_SEND_FLAG_RNDV), may_keep) {
                    (true, _) => UCP_AM_RECV_ATTR_FLAG_RNDV,
                    (false, true) => UCP_AM_RECV_ATTR_FLAG_DATA,
                    (false, false) => 0,
                };
                if !reply_ep.is_null() {
                    recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
                }
                let param = AmRecvParam { recv_attr, reply_ep };
                // SAFETY: the caller's promise.
                unsafe {
                    function(
                        self.arg,
                        header.as_ptr().cast(),
                        header.len(),
                        data.cast(),
                        len,
                        &param,
                    )
                }
            }
            Function::Old(function) => {
                let flags = if may_keep { UCP_CB_PARAM_FLAG_DATA } else { 0 };
                // SAFETY: the caller's promise.
                unsafe { function(self.arg, data.cast(), len, reply_ep, flags) }
            }
        }
    }
}

fn set_handler(
    worker: Option<&Worker>,
    id: u16,
    function: Option<Function>,
    arg: *mut c_void,
    flags: u32,
) -> Result<()> {
    let turn = given(worker, "the worker")?.serial.turn();
    let handlers = &mut turn.state().inbox.handlers;
    let wants_persistent_data = flags & UCP_AM_FLAG_PERSISTENT_DATA != 0;
    match function {
        Some(function) => handlers.insert(id, Handler { function, arg, wants_persistent_data }),
        None => handlers.remove(&id),
    };
    Ok(())
}

fn take_offer(turn: &Turn<'_, State>, data: *mut u8) -> Result<Offer> {
    let offer = turn.state().inbox.offered.remove(&data);
    offer
        .ok_or_else(|| Failure::invalid(format!("{data:p} isn't data that this worker is keeping")))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_set_am_recv_handler(
    worker: Option<&Worker>,
    param: *const AmHandlerParam,
) -> Status {
    status("ucp_worker_set_am_recv_handler", || {
        not_null(param, "the parameters")?;
        let id = given(field!(param.id if UCP_AM_HANDLER_PARAM_FIELD_ID), "the id")?;
        set_handler(
            worker,
            super::checked_id(id)?,
            given(field!(param.cb if UCP_AM_HANDLER_PARAM_FIELD_CB), "the callback")?
                .map(Function::Current),
            field!(param.arg if UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or_default(),
            field!(param.flags if UCP_AM_HANDLER_PARAM_FIELD_FLAGS).unwrap_or(0),
        )
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_set_am_handler(
    worker: Option<&Worker>,
    id: u16,
    function: Option<OldMessageCallback>,
    arg: *mut c_void,
    flags: u32,
) -> Status {
    status("ucp_worker_set_am_handler", || {
        set_handler(worker, id, function.map(Function::Old), arg, flags)
    })
}

/// The bytes of a rendezvous have arrived too, so this always completes at once.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_am_recv_data_nbx(
    worker: Option<&Worker>,
    data: *mut u8,
    buffer: *mut c_void,
    count: usize,
    param: *const RequestParam,
) -> StatusPtr {
    // SAFETY: the caller's promise. An offer's bytes are its own, or those of a handler that is
    // running further up this thread's stack.
    pointer("ucp_am_recv_data_nbx", || unsafe {
        let worker = given(worker, "the worker")?;
        let turn = worker.serial.turn();
        let (offer, options) = (take_offer(&turn, data)?, Options::read(param)?);
        let into = Data::new(buffer, count, options.datatype().unwrap_or(BYTES))?;
        into.scatter(slice::from_raw_parts(data, offer.len))?;
        if let Some(length) = options.received_length() {
            length.write(offer.len);
        }
        request::ended(worker, options, Some(offer.len))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_am_data_release(worker: Option<&Worker>, data: *mut u8) {
    status("ucp_am_data_release", || {
        take_offer(&given(worker, "the worker")?.serial.turn(), data).map(drop)
    });
}
