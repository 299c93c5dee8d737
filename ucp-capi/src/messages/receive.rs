//! Handlers of active messages.

use std::{ffi::c_void, ptr};

use rucx::{
    Message,
    raw::{InPlace, has_lasting_data},
};

use super::kept::Item;
use crate::{
    abi::*,
    endpoint::Endpoint,
    serial::Turn,
    status::{Failure, Result, given, not_null, status},
    worker::{State, Worker, WorkerRef},
};

/// A handler may keep longer data.
const MAX_SHORT_DATA: usize = 1024;

#[derive(Clone, Copy)]
struct Handler {
    worker: WorkerRef,
    function: Function,
    arg: *mut c_void,
    wants_persistent_data: bool,
    /// Short data are lent with no more ado if their address has none of these bits.
    unfit_bits: usize,
}

// SAFETY: it runs only during its worker's turn.
unsafe impl Send for Handler {}

#[derive(Clone, Copy)]
enum Function {
    Current(MessageCallback),
    Old(OldMessageCallback),
}

/// A C program may send to an id that has no handler, at no cost to its endpoint.
pub(crate) fn drop_unhandled(worker: &Worker) {
    worker.core.raw().on_other_messages(|message| {
        let id = message.id();
        tracing::warn!(target: "libucp", "an active message is dropped: id {id} has no handler");
        message.claim().decline(UCS_ERR_INVALID_PARAM.into());
    });
}

impl Handler {
    fn install<const IS_SHARED: bool>(self, id: u16) {
        let (worker, function) = (self.worker, self.function);
        let deliver = move |message: &mut Message<'_>| {
            let _turn = IS_SHARED.then(|| self.worker.get().serial.turn());
            if let Err(failure) = self.deliver(message) {
                failure.report("an active message is dropped");
            }
        };
        match function {
            Function::Current(_) => worker.get().core.on_message_or_offer(id, deliver),
            Function::Old(_) => worker.get().core.on_message(id, deliver),
        }
    }

    /// Short data are lent where they lie. That is apart from the rest, so that it needs few registers.
    #[inline(always)]
    fn deliver(&self, message: &mut Message<'_>) -> Result<()> {
        let (data, len) = (message.data().as_ptr().cast_mut(), message.data().len());
        let is_lent = (1..=MAX_SHORT_DATA).contains(&len)
            && data.addr() & self.unfit_bits == 0
            && !self.worker.get().is_leaving();
        if is_lent { self.lend(message, data, len) } else { self.deliver_other(message) }
    }

    /// Long data stay with the message, unless the handler keeps them.
    #[inline(never)]
    fn deliver_other(&self, message: &mut Message<'_>) -> Result<()> {
        let turn = self.worker.get().serial.turn();
        let (data, len) = (message.data().as_ptr().cast_mut(), message.data().len());
        let is_aligned = data.addr() & (turn.state().kept.alignment - 1) == 0;
        if self.worker.get().is_leaving() {
            return Ok(());
        }
        if len <= MAX_SHORT_DATA || !is_aligned || !has_lasting_data(message) {
            return self.deliver_item(message, &turn, is_aligned);
        }
        turn.state().kept.shown = Some(ptr::slice_from_raw_parts_mut(data, len));
        let verdict = self.run(message, data, len, UCP_AM_RECV_ATTR_FLAG_DATA);
        // The handler may have received or released them already.
        let is_left = turn.state().kept.shown.take().is_some();
        if is_left && matches!(verdict, Ok(UCS_INPROGRESS)) {
            let item = InPlace::take(message).map(Item::InPlace);
            turn.state().kept.keep(item.unwrap_or_else(|| Item::Bytes(message.take_data(), 0)));
        }
        verdict.map(drop)
    }

    /// An offer, data that need a copy, or none at all.
    #[inline(never)]
    fn deliver_item(
        &self,
        message: &mut Message<'_>,
        turn: &Turn<'_, State>,
        is_aligned: bool,
    ) -> Result<()> {
        let (bytes, offered) = (message.data(), message.offered_len());
        let len = bytes.len();
        let is_lent = offered.is_none() && len <= MAX_SHORT_DATA && !self.wants_persistent_data;
        if is_lent && is_aligned {
            return self.lend(message, bytes.as_ptr().cast_mut(), len);
        }
        let alignment = turn.state().kept.alignment;
        let (mut item, flag) = match offered {
            Some(_) => (Item::Offer(Box::new(message.claim())), UCP_AM_RECV_ATTR_FLAG_RNDV),
            None => (Item::aligned_copy(bytes, alignment)?, UCP_AM_RECV_ATTR_FLAG_DATA),
        };
        if is_lent {
            return self.lend(message, item.address(), len);
        }
        let data = turn.state().kept.keep(item);
        let verdict = self.run(message, data, offered.unwrap_or(len), flag);
        if !matches!(verdict, Ok(UCS_INPROGRESS)) {
            let left = turn.state().kept.take(data);
            if let Some(Item::Offer(offer)) = left {
                offer.decline(verdict.as_ref().map_or(UCS_ERR_IO_ERROR, |&it| it).into());
            }
        }
        verdict.map(drop)
    }

    /// Runs it on data that it may not keep.
    #[inline]
    fn lend(&self, message: &Message<'_>, data: *mut u8, len: usize) -> Result<()> {
        match self.run(message, data, len, 0)? {
            UCS_INPROGRESS => Err(Failure::invalid(
                "its handler returned UCS_INPROGRESS, and wasn't told that it may keep the data",
            )),
            _ => Ok(()),
        }
    }

    #[inline]
    fn run(&self, message: &Message<'_>, data: *mut u8, len: usize, flag: u64) -> Result<Status> {
        let (reply_ep, recv_attr) = match message.wants_reply() {
            true => (
                Endpoint::to_sender(self.worker.get(), message)?,
                flag | UCP_AM_RECV_ATTR_FIELD_REPLY_EP,
            ),
            false => (ptr::null(), flag),
        };
        let (header, data) = (message.header(), data.cast());
        // SAFETY: the promise of the call that set the handler.
        Ok(unsafe {
            match self.function {
                Function::Current(function) => {
                    let param = AmRecvParam { recv_attr, reply_ep };
                    function(self.arg, header.as_ptr().cast(), header.len(), data, len, &param)
                }
                Function::Old(function) => {
                    let flags = if flag == 0 { 0 } else { UCP_CB_PARAM_FLAG_DATA };
                    function(self.arg, data, len, reply_ep, flags)
                }
            }
        })
    }
}

fn set_handler(
    worker: Option<&Worker>,
    id: u16,
    function: Option<Function>,
    arg: *mut c_void,
    flags: u32,
) -> Result<()> {
    let worker = given(worker, "the worker")?;
    let (core, turn) = (&worker.core, worker.serial.turn());
    let Some(function) = function else {
        core.remove_handler(id);
        return Ok(());
    };
    let wants_persistent_data = flags & UCP_AM_FLAG_PERSISTENT_DATA != 0;
    let handler = Handler {
        // SAFETY: the worker is freed only after its core, which holds the handler.
        worker: unsafe { WorkerRef::new(worker) },
        function,
        arg,
        wants_persistent_data,
        unfit_bits: if wants_persistent_data {
            usize::MAX
        } else {
            turn.state().kept.alignment - 1
        },
    };
    match worker.serial.is_locked() {
        true => handler.install::<true>(id),
        false => handler.install::<false>(id),
    }
    Ok(())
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
