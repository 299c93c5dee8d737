//! Requests: a header of ours, just before the pointer that the caller gets.
//!
//! An operation that ends within its call has none. One that nobody needs to be told about, and that
//! can overtake no callback, is asked when the caller checks it. Any other is *watched*: the core
//! wakes it from progress, through a waker that is the request's own address.

mod options;
mod pool;

use std::{
    ffi::{c_int, c_void},
    mem, ptr,
    sync::atomic::{AtomicI8, Ordering},
    task::{RawWaker, RawWakerVTable, Waker},
};

use self::options::Callback;
pub(crate) use self::{
    options::Options,
    pool::{Pool, Shape},
};
use crate::{
    abi::*,
    serial::Turn,
    status::{self, Failure, Result, given, guard, not_null},
    text,
    worker::{State, Worker, WorkerRef},
};

/// The room that a request of the caller's own needs before its pointer, however that is aligned.
pub(crate) const PREFIX_LEN: usize =
    (size_of::<Header>() + align_of::<Header>()).next_multiple_of(16);
const HEADER_LEN: usize = size_of::<Header>().next_multiple_of(Shape::ALIGN);
/// The most that `ucp_request_query` says.
pub(crate) const MAX_INFO: usize = 64;

/// But for `status` and `worker`, it is used only during the worker's turn.
struct Header {
    status: AtomicI8,
    owner: Owner,
    is_watched: bool,
    worker: WorkerRef,
    callback: Callback,
    /// `None` once the status is final.
    running: Option<rucx::Request>,
    /// Bytes that the operation reads, gathered from the caller's.
    staging: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    /// The memory is the caller's own.
    Caller,
    /// It is the pool's, and the caller has it.
    Lent,
    /// The caller has given it back. It joins the pool once it has ended.
    Returned,
}

impl Header {
    #[inline(always)]
    fn of(request: *mut c_void) -> *mut Self {
        let start = |end: usize| (end - size_of::<Self>()) & !(align_of::<Self>() - 1);
        request.map_addr(start).cast()
    }

    /// The header, if its worker needs no lock. For the two calls below, which make no call of their
    /// own, and leave anything unusual to `check` and `give_back`.
    ///
    /// # Safety
    ///
    /// `request` is null or live.
    #[inline(always)]
    unsafe fn if_unshared<'a>(request: *mut c_void) -> Option<&'a mut Self> {
        let header = Self::of(ptr::NonNull::new(request)?.as_ptr());
        // SAFETY: the caller's promise, and with no lock every call is the worker's turn.
        unsafe { (!(*header).worker.get().serial.is_locked()).then(|| &mut *header) }
    }

    #[inline(always)]
    fn check_if_free(&mut self) -> Option<Status> {
        let status = self.status.get_mut();
        if *status == UCS_INPROGRESS
            && !self.is_watched
            && self.running.as_mut()?.has_succeeded_if_free()?
        {
            // A request that has succeeded owns nothing.
            mem::forget(self.running.take());
            *status = UCS_OK;
        }
        Some(*status)
    }

    #[inline(always)]
    fn give_back_if_ended(&mut self, request: *mut c_void) -> bool {
        let has_ended = self.owner == Owner::Lent && *self.status.get_mut() != UCS_INPROGRESS;
        let Some(mut state) = self.worker.get().serial.state_if_free().filter(|_| has_ended) else {
            return false;
        };
        let free = &mut state.requests.free;
        let Some(room) = free.spare_capacity_mut().first_mut() else { return false };
        room.write(request);
        // SAFETY: the element was just written.
        unsafe { free.set_len(free.len() + 1) };
        self.owner = Owner::Returned;
        true
    }
}

/// What a call returns for an operation that the core has accepted.
#[inline(always)]
pub(crate) fn hand_over(
    worker: &Worker,
    mut operation: rucx::Request,
    options: Options,
) -> Result<StatusPtr> {
    match operation.test() {
        Some(outcome) => {
            outcome?;
            ended(worker, options, None)
        }
        None => running(worker, operation, Vec::new(), options),
    }
}

/// As [`hand_over`], for a flush or a close. Once that has ended the program frees what callbacks
/// use, so it mustn't end before the callbacks of operations that it has just cancelled.
#[inline(always)]
pub(crate) fn hand_over_last(
    worker: &Worker,
    operation: rucx::Request,
    options: Options,
) -> Result<StatusPtr> {
    let turn = worker.serial.turn();
    if turn.state().requests.owes_callbacks() && !options.is_now_or_never() {
        return running(worker, operation, Vec::new(), options);
    }
    hand_over(worker, operation, options)
}

/// What a call returns for an operation that has succeeded, with its length if it is a receive.
#[inline(always)]
pub(crate) fn ended(
    worker: &Worker,
    options: Options,
    received: Option<usize>,
) -> Result<StatusPtr> {
    if options.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
        ended_request(worker, options, received)
    } else {
        Ok(ptr::null_mut())
    }
}

/// The caller wants a request regardless. Its callback runs at once, as the header allows: a flush
/// right after would have nothing to wait for, and so mustn't find it owed.
#[inline(never)]
fn ended_request(worker: &Worker, options: Options, received: Option<usize>) -> Result<StatusPtr> {
    let turn = worker.serial.turn();
    let request = make(worker, &turn, options, UCS_OK)?;
    // SAFETY: the promise of the call that is returning.
    unsafe { options.callback(received).run(request, UCS_OK) };
    Ok(request)
}

/// A request that isn't complete yet. Its operation may read `staging` until it has ended.
#[inline(never)]
pub(crate) fn running(
    worker: &Worker,
    mut operation: rucx::Request,
    staging: Vec<u8>,
    options: Options,
) -> Result<StatusPtr> {
    let turn = worker.serial.turn();
    let request = match make(worker, &turn, options, UCS_INPROGRESS) {
        Ok(request) => request,
        Err(failure) => {
            // A call that fails leaves no buffer in use.
            let _ = operation.wait(rucx::Deadline::NEVER);
            return Err(failure);
        }
    };
    // SAFETY: `make` wrote it, and this is the worker's turn.
    let header = unsafe { &mut *Header::of(request) };
    header.callback = options.callback(None);
    let owes_callbacks = turn.state().requests.owes_callbacks();
    if header.callback.is_some()
        || header.owner == Owner::Caller
        || !staging.is_empty()
        || owes_callbacks
    {
        // SAFETY: the header lasts until the wake that finds the operation ended, which is the last.
        let waker = unsafe { Waker::new(request.cast(), &WAKER) };
        header.is_watched = operation.set_waker(&waker) || worker.core.wake_after_callbacks(&waker);
        turn.state().requests.callbacks_owed +=
            usize::from(header.is_watched && header.callback.is_some());
    }
    (header.running, header.staging) = (Some(operation), staging);
    Ok(request)
}

fn make(
    worker: &Worker,
    turn: &Turn<'_, State>,
    options: Options,
    status: Status,
) -> Result<StatusPtr> {
    let (request, owner) = match options.callers_request() {
        Some(request) => {
            (not_null(request, "the caller's request").map(|()| request)?, Owner::Caller)
        }
        None => (take_from_pool(turn)?, Owner::Lent),
    };
    let header = Header {
        status: AtomicI8::new(status),
        owner,
        is_watched: false,
        // SAFETY: every request has ended by the time its worker is freed.
        worker: unsafe { WorkerRef::new(worker) },
        callback: Callback::None,
        running: None,
        staging: Vec::new(),
    };
    // SAFETY: the pool, or the caller, has left room for it; what was there owns nothing.
    unsafe { Header::of(request).write(header) };
    Ok(request)
}

fn take_from_pool(turn: &Turn<'_, State>) -> Result<*mut c_void> {
    if let Some(request) = turn.state().requests.free.pop() {
        return Ok(request);
    }
    let shape = turn.state().requests.shape;
    let request = shape.allocate()?;
    turn.state().requests.all.push(request);
    Ok(request)
}

static WAKER: RawWakerVTable =
    RawWakerVTable::new(|it| RawWaker::new(it, &WAKER), wake, wake, drop);

/// Ends a watched request.
unsafe fn wake(request: *const ()) {
    let request = request.cast_mut().cast::<c_void>();
    // SAFETY: see `running`. The callback may free or reuse the header, so it isn't used after that.
    unsafe {
        let turn = (*Header::of(request)).worker.get().serial.turn();
        let header = Header::of(request);
        let (callback, owner) = ((*header).callback, (*header).owner);
        // A worker flush has reported a loss only if somebody hears of it.
        let is_heard = callback.is_some() || owner != Owner::Returned;
        let status = if is_heard { outcome(header) } else { UCS_OK };
        if status == UCS_INPROGRESS {
            return;
        }
        ((*header).running, (*header).staging) = (None, Vec::new());
        turn.state().requests.callbacks_owed -= usize::from(callback.is_some());
        // Pairs with the load in `check`. From here on a request of the caller's own may be gone.
        (*header).status.store(status, Ordering::Release);
        callback.run(request, status);
        if owner == Owner::Returned {
            turn.state().requests.free.push(request);
        }
    }
}

/// What the core says of a request that was running.
///
/// # Safety
///
/// The header is live, and this is its worker's turn.
#[inline(always)]
unsafe fn outcome(header: *mut Header) -> Status {
    // SAFETY: the caller's promise.
    match unsafe { &mut (*header).running }.as_mut().and_then(rucx::Request::test) {
        None => UCS_INPROGRESS,
        Some(Ok(())) => UCS_OK,
        Some(Err(error)) => Failure::from(error).report("a request failed"),
    }
}

/// # Safety
///
/// `request` is null or live.
#[inline(always)]
unsafe fn check(request: *mut c_void) -> Result<Status> {
    not_null(request, "the request")?;
    let header = Header::of(request);
    // SAFETY: the caller's promise. The loads pair with the stores here and in `wake`.
    unsafe {
        let _turn = (*header).worker.get().serial.turn();
        let mut status = (*header).status.load(Ordering::Acquire);
        if status == UCS_INPROGRESS && !(*header).is_watched {
            status = outcome(header);
            if status != UCS_INPROGRESS {
                (*header).running = None;
                (*header).status.store(status, Ordering::Release);
            }
        }
        Ok(status)
    }
}

#[derive(PartialEq, Eq)]
enum Notice {
    Keep,
    Suppress,
}

/// # Safety
///
/// `request` is null or live, and the caller gives it up.
#[inline(always)]
unsafe fn give_back(request: *mut c_void, notice: Notice) -> Result<()> {
    not_null(request, "the request")?;
    // SAFETY: the caller's promise.
    let turn = unsafe { (*Header::of(request)).worker }.get().serial.turn();
    // SAFETY: the caller's promise, and this is the worker's turn.
    let header = unsafe { &mut *Header::of(request) };
    if header.owner == Owner::Returned {
        return Err(Failure::invalid("the request has been freed already"));
    }
    let pool = &mut turn.state().requests;
    let will_wake = header.is_watched && header.running.is_some();
    if will_wake && notice == Notice::Suppress {
        pool.callbacks_owed -=
            usize::from(mem::replace(&mut header.callback, Callback::None).is_some());
    }
    if header.owner == Owner::Lent {
        header.owner = Owner::Returned;
        if !will_wake {
            (header.running, header.staging) = (None, Vec::new());
            pool.free.push(request);
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> Status {
    #[inline(never)]
    unsafe extern "C" fn rest(request: *mut c_void) -> Status {
        // SAFETY: the caller's promise.
        guard("ucp_request_check_status", || unsafe { check(request) })
            .unwrap_or_else(|error| error)
    }

    // SAFETY: the caller's promise.
    unsafe {
        Header::if_unshared(request)
            .and_then(Header::check_if_free)
            .unwrap_or_else(|| rest(request))
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_test(
    request: *mut c_void,
    _tag: *mut c_void,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { ucp_request_check_status(request) }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_is_completed(request: *mut c_void) -> c_int {
    // SAFETY: the caller's promise.
    c_int::from(unsafe { ucp_request_check_status(request) } != UCS_INPROGRESS)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_query(
    request: *mut c_void,
    attr: *mut RequestAttr,
) -> Status {
    status::status("ucp_request_query", || {
        not_null(attr, "the attributes")?;
        // SAFETY: the caller's promise.
        let status = unsafe { check(request) }?;
        if let Some(into) = field!(attr.debug_string if UCP_REQUEST_ATTR_FIELD_INFO_STRING) {
            let size = field!(attr.debug_string_size if UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE);
            let size = given(size.filter(|_| !into.is_null()), "the string or its size")?;
            let state = match status {
                UCS_INPROGRESS => "running".to_owned(),
                UCS_OK => "complete".to_owned(),
                _ => format!("failed with status {status}"),
            };
            // SAFETY: the caller's promise.
            unsafe { text::write(&format!("rucx request, {state}"), into, size) };
        }
        fill!(attr.status if UCP_REQUEST_ATTR_FIELD_STATUS => status);
        fill!(attr.mem_type if UCP_REQUEST_ATTR_FIELD_MEM_TYPE => UCS_MEMORY_TYPE_HOST);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_free(request: *mut c_void) {
    #[inline(never)]
    unsafe extern "C" fn rest(request: *mut c_void) {
        // SAFETY: the caller's promise.
        status::status("ucp_request_free", || unsafe { give_back(request, Notice::Suppress) });
    }

    // SAFETY: the caller's promise.
    unsafe {
        if !Header::if_unshared(request).is_some_and(|header| header.give_back_if_ended(request)) {
            rest(request);
        }
    }
}

/// Unlike `ucp_request_free`, this leaves the callback to run, and old programs count on that.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_release(request: *mut c_void) {
    // SAFETY: the caller's promise.
    status::status("ucp_request_release", || unsafe { give_back(request, Notice::Keep) });
}

/// Only tag receives can be cancelled one by one. Any other request ends as it would have.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_request_cancel(_: *const Worker, _request: *mut c_void) {}

/// The header specifies this result.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_request_alloc(_: *const Worker) -> *mut c_void {
    ptr::null_mut()
}
