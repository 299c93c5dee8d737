//! Flush and fence, of an endpoint or a worker.
//!
//! The `_nbx` entry points hold only the case with nothing to wait for, so that they need no stack
//! frame.

use std::{
    ffi::c_uint,
    ptr,
    sync::atomic::{self, Ordering},
};

use rucx::{FlushMode, Order, raw::Ticket};

use crate::{
    abi::*,
    datatype::BYTES,
    endpoint::Endpoint,
    request::{self, Options},
    status::{Failure, Result, given, pointer, status},
    worker::{Ticker, Worker},
};

/// What can be flushed.
trait Scope {
    const NAME: &str;

    fn worker(&self) -> &Worker;
    fn ticker(&self) -> &Ticker;
    fn start_flush(&self, options: Options) -> Result<Option<Ticket>>;
}

impl Scope for Endpoint {
    const NAME: &str = "the endpoint";

    fn worker(&self) -> &Worker {
        self.worker.get()
    }

    fn ticker(&self) -> &Ticker {
        &self.calls
    }

    fn start_flush(&self, options: Options) -> Result<Option<Ticket>> {
        Endpoint::start_flush(self, options)
    }
}

impl Scope for Worker {
    const NAME: &str = "the worker";

    fn worker(&self) -> &Worker {
        self
    }

    fn ticker(&self) -> &Ticker {
        &self.flushes
    }

    fn start_flush(&self, _: Options) -> Result<Option<Ticket>> {
        Ok(self.core.raw().flush(FlushMode::Remote)?)
    }
}

#[inline]
fn start(scope: &impl Scope, options: Options) -> Result<Option<Ticket>> {
    let flush = scope.start_flush(options)?;
    if scope.ticker().is_picked() {
        scope.worker().serve();
    }
    Ok(flush)
}

#[inline]
fn with_request<S: Scope>(scope: Option<&S>, options: Options) -> Result<StatusPtr> {
    let scope = given(scope, S::NAME)?;
    match start(scope, options)? {
        Some(flush) if options.is_now_or_never() => {
            // SAFETY: the ticket is this worker's, and new.
            unsafe { scope.worker().core.raw().detach(flush) };
            Err(Failure::expected(UCS_ERR_NO_RESOURCE))
        }
        flush => request::hand_over_flush(scope.worker(), flush, options),
    }
}

fn blocking<S: Scope>(scope: Option<&S>) -> Result<()> {
    let scope = given(scope, S::NAME)?;
    // SAFETY: the ticket is this worker's, and new.
    unsafe { scope.worker().wait(start(scope, Options::NONE)?) }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_flush_nbx(
    endpoint: Option<&Endpoint>,
    param: *const RequestParam,
) -> StatusPtr {
    #[inline(never)]
    unsafe extern "C" fn rest(
        endpoint: Option<&Endpoint>,
        param: *const RequestParam,
    ) -> StatusPtr {
        // SAFETY: the caller's promise.
        pointer("ucp_ep_flush_nbx", move || unsafe {
            with_request(endpoint, Options::read_without_buffer(param)?)
        })
    }

    // SAFETY: the caller's promise.
    unsafe {
        if Options::without(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL).is_some()
            && endpoint.is_some_and(|it| it.calls.passes() && it.core.raw().flush_mapped())
        {
            return ptr::null_mut();
        }
        rest(endpoint, param)
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_flush_nbx(
    worker: Option<&Worker>,
    param: *const RequestParam,
) -> StatusPtr {
    #[inline(never)]
    unsafe extern "C" fn rest(worker: Option<&Worker>, param: *const RequestParam) -> StatusPtr {
        // SAFETY: the caller's promise.
        pointer("ucp_worker_flush_nbx", move || unsafe {
            with_request(worker, Options::read_without_buffer(param)?)
        })
    }

    // SAFETY: the caller's promise.
    unsafe {
        if Options::without(param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL).is_some()
            && worker.is_some_and(|it| it.flushes.passes() && it.core.raw().flush_mapped())
        {
            return ptr::null_mut();
        }
        rest(worker, param)
    }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_ep_flush_nb(
    endpoint: Option<&Endpoint>,
    _reserved: c_uint,
    callback: Option<SendCallback>,
) -> StatusPtr {
    // SAFETY: the parameters outlast the call.
    unsafe { ucp_ep_flush_nbx(endpoint, &RequestParam::older(address_of!(callback), BYTES)) }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_flush_nb(
    worker: Option<&Worker>,
    _reserved: c_uint,
    callback: Option<SendCallback>,
) -> StatusPtr {
    // SAFETY: the parameters outlast the call.
    unsafe { ucp_worker_flush_nbx(worker, &RequestParam::older(address_of!(callback), BYTES)) }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_ep_flush(endpoint: Option<&Endpoint>) -> Status {
    status("ucp_ep_flush", move || blocking(endpoint))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_flush(worker: Option<&Worker>) -> Status {
    status("ucp_worker_flush", move || blocking(worker))
}

/// Program order is a fence before each operation already.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_fence(worker: Option<&Worker>) -> Status {
    #[cold]
    #[inline(never)]
    extern "C" fn rest(worker: Option<&Worker>) -> Status {
        status("ucp_worker_fence", || given(worker, "the worker").map(|it| it.core.fence()))
    }

    // For the program's own accesses through `ucp_rkey_ptr`. It pairs with the target's barriers.
    atomic::fence(Ordering::AcqRel);
    if worker.is_some_and(|it| it.order == Order::Program) { UCS_OK } else { rest(worker) }
}
