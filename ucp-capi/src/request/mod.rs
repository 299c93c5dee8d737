//! Requests: a header of ours, just before the pointer that the caller gets.
//!
//! An operation that ends within its call has none. Any other learns of its end in one of three [`Way`]s.

mod calling;
mod calls;
mod ending;
mod options;
mod pool;

use std::{
    ffi::c_void,
    mem::MaybeUninit,
    ptr::{self, NonNull},
    sync::atomic::{AtomicI8, Ordering},
};

use rucx::raw::{Completion, Hook, Receipt, Ticket};

use self::{
    calling::Calling,
    ending::{end, end_in_turn, mark, translate},
    options::Callback,
};
pub(crate) use self::{
    ending::{deliver_to_self, was_started_on},
    options::{Kind, Options},
    pool::{Pool, Shape},
};
use crate::{
    abi::*,
    serial::Turn,
    status::{Failure, Result, not_null},
    worker::{State, Worker, WorkerRef},
};

/// The room that a request of the caller's own needs before its pointer, however that is aligned.
pub(crate) const PREFIX_LEN: usize =
    (size_of::<Header>() + align_of::<Header>()).next_multiple_of(16);
const HEADER_LEN: usize = size_of::<Header>().next_multiple_of(Shape::ALIGN);
/// The most that `ucp_request_query` says.
pub(crate) const MAX_INFO: usize = 64;

/// It owns nothing. What can change, but for `status` and `info`, is used only during the worker's turn.
struct Header {
    status: AtomicI8,
    owner: Owner,
    kind: Kind,
    way: Way,
    /// Whether threads share its worker. A request of the caller's own may outlive that.
    is_shared: bool,
    worker: WorkerRef,
    callback: Callback,
    /// It is spent once the status is final.
    ticket: Option<Ticket>,
    /// What a receive has matched, once the status is final.
    info: TagInfo,
    /// The next of the pool's free ones, while it is one.
    next: MaybeUninit<Option<NonNull<c_void>>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    /// The memory is the caller's own.
    Caller,
    /// It is the pool's, and the caller has it.
    Lent,
    /// The caller has given it back. It joins the pool once no hook is left to find it.
    Returned,
}

/// How a running request gets its status.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    /// The core stores it, on whichever thread ends the operation. This is for one with no callback,
    /// unless it may have to wait for the program's code: a flush, or one with a generic datatype.
    Marked,
    /// The core ends it from progress, in order. It has a callback, or is the caller's own and can't be marked.
    Hooked,
    /// The core is asked when the caller checks it.
    Tested,
}

impl Way {
    #[inline]
    fn of(kind: Kind, owner: Owner, options: Options) -> Self {
        match () {
            () if options.callback().is_some() => Self::Hooked,
            () if kind != Kind::Flush && !options.has_packer() => Self::Marked,
            () if owner == Owner::Caller => Self::Hooked,
            () => Self::Tested,
        }
    }

    #[inline]
    fn hook(self, request: *mut c_void) -> Option<Hook> {
        let function = match self {
            Self::Marked => mark,
            Self::Hooked => end_in_turn,
            Self::Tested => return None,
        };
        // SAFETY: the header lasts until it has ended, or has been unmarked.
        Some(unsafe { Hook::new(function, request.cast()) })
    }
}

impl Header {
    /// That of a request that runs.
    #[inline]
    fn new(worker: &Worker, owner: Owner, kind: Kind) -> Self {
        Self {
            status: AtomicI8::new(UCS_INPROGRESS),
            owner,
            kind,
            way: Way::Marked,
            is_shared: worker.serial.is_locked(),
            // SAFETY: every request has ended by the time its worker is freed.
            worker: unsafe { WorkerRef::new(worker) },
            callback: Callback::NONE,
            ticket: None,
            info: TagInfo::NONE,
            next: MaybeUninit::uninit(),
        }
    }

    /// # Safety
    ///
    /// The header is live.
    unsafe fn status(this: *const Self) -> Status {
        // SAFETY: the caller's promise. The load pairs with the stores in `mark` and `end`.
        unsafe { (*this).status.load(Ordering::Acquire) }
    }

    fn of(request: *mut c_void) -> *mut Self {
        let start = |end: usize| (end - size_of::<Self>()) & !(align_of::<Self>() - 1);
        request.map_addr(start).cast()
    }
}

/// What a call returns for an operation that the core has accepted.
#[inline(always)]
pub(crate) fn hand_over(
    worker: &Worker,
    ticket: Option<Ticket>,
    options: Options,
) -> Result<StatusPtr> {
    hand_over_as(worker, ticket, Kind::Send, options)
}

/// The same for a flush or a close.
#[inline]
pub(crate) fn hand_over_flush(
    worker: &Worker,
    ticket: Option<Ticket>,
    options: Options,
) -> Result<StatusPtr> {
    hand_over_as(worker, ticket, Kind::Flush, options)
}

#[inline(always)]
fn hand_over_as(
    worker: &Worker,
    ticket: Option<Ticket>,
    kind: Kind,
    options: Options,
) -> Result<StatusPtr> {
    match ticket {
        Some(ticket) => running(worker, ticket, kind, options),
        None if options.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) => {
            ended(worker, (UCS_OK, TagInfo::NONE), kind, options)
        }
        None => Ok(ptr::null_mut()),
    }
}

/// What a call returns for a receive.
#[inline]
pub(crate) fn hand_over_receive(
    worker: &Worker,
    receipt: Receipt,
    kind: Kind,
    options: Options,
) -> Result<StatusPtr> {
    match receipt {
        Receipt::Running(ticket) => running(worker, ticket, kind, options),
        Receipt::Ended(outcome) => hand_over_ended(worker, translate(outcome), kind, options),
    }
}

/// The same for one that has ended within its call.
#[inline(always)]
pub(crate) fn hand_over_ended(
    worker: &Worker,
    (status, info): (Status, TagInfo),
    kind: Kind,
    options: Options,
) -> Result<StatusPtr> {
    options.tell_received(kind, info);
    if options.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
        return ended(worker, (status, info), kind, options);
    }
    // `MPI_Recv` ignores what the call returns, and asks its own request.
    if options.callers_request().is_some() {
        make(worker, &worker.serial.turn(), (status, info), kind, options)?;
    }
    if status == UCS_OK { Ok(ptr::null_mut()) } else { Err(Failure::expected(status)) }
}

/// The caller wants a request regardless. Its callback runs at once, as in UCX.
#[inline(never)]
fn ended(
    worker: &Worker,
    (status, info): (Status, TagInfo),
    kind: Kind,
    options: Options,
) -> Result<StatusPtr> {
    let turn = worker.serial.turn();
    let request = make(worker, &turn, (status, info), kind, options)?;
    // SAFETY: the promise of the call that is returning.
    unsafe { options.callback().run(kind, request, status, info) };
    Ok(request)
}

/// The memory for a request, if that takes no call.
#[inline]
fn place_if_free(
    worker: &Worker,
    _: &Turn<'_, State>,
    options: Options,
) -> Option<(StatusPtr, Owner)> {
    match options.callers_request() {
        Some(request) => (!request.is_null()).then_some((request, Owner::Caller)),
        None => Some((worker.requests.take_if_free()?, Owner::Lent)),
    }
}

/// Sees to it that [`start_with`] finds memory for the next such call, even if this one needs none.
#[inline]
pub(crate) fn stock(worker: &Worker, options: Options) -> Result<()> {
    if options.callers_request().is_none() {
        let (_turn, request) = (worker.serial.turn(), worker.requests.take()?);
        // SAFETY: it was just taken.
        unsafe { worker.requests.give_back(request) };
    }
    Ok(())
}

/// Makes the request of an operation on contiguous memory before that starts, so that the call enters
/// the worker only once. It declines as [`turn_if_free`](crate::serial::Serial::turn_if_free) does, if it
/// would take a call, or if `start` declines.
#[inline(always)]
pub(crate) fn start_with<const IS_SHARED: bool>(
    worker: &Worker,
    kind: Kind,
    options: Options,
    start: impl FnOnce(Completion) -> Option<Ticket>,
) -> Option<StatusPtr> {
    let turn = worker.serial.turn_if_free::<IS_SHARED>()?;
    match options.are_none() {
        // With no options, most of it is constant.
        true => make_and_start(worker, &turn, kind, Options::NONE, start),
        false => make_and_start(worker, &turn, kind, options, start),
    }
}

#[inline(always)]
fn make_and_start(
    worker: &Worker,
    turn: &Turn<'_, State>,
    kind: Kind,
    options: Options,
    start: impl FnOnce(Completion) -> Option<Ticket>,
) -> Option<StatusPtr> {
    let ((request, owner), callback) = (place_if_free(worker, turn, options)?, options.callback());
    let (way, header) =
        (if callback.is_some() { Way::Hooked } else { Way::Marked }, Header::of(request));
    // SAFETY: the pool, or the caller, has left room for it. A mark doesn't touch the ticket.
    unsafe {
        header.write(Header { way, callback, ..Header::new(worker, owner, kind) });
        let completion = match way {
            Way::Marked => Completion::AtOnce(way.hook(request)?),
            _ => Completion::InOrder(way.hook(request)?),
        };
        let Some(ticket) = start(completion) else {
            if (*header).owner == Owner::Lent {
                (*header).owner = Owner::Returned;
                (*header).worker.get().requests.give_back(request);
            }
            return None;
        };
        (*header).ticket = Some(ticket);
    }
    Some(request)
}

#[inline(always)]
fn running(worker: &Worker, ticket: Ticket, kind: Kind, options: Options) -> Result<StatusPtr> {
    if let Some(turn) = worker.serial.turn_if_free::<false>()
        && let Some(place) = place_if_free(worker, &turn, options)
    {
        return Ok(start(worker, place, ticket, kind, options));
    }
    running_in_turn(worker, ticket, kind, options)
}

#[inline(never)]
fn running_in_turn(
    worker: &Worker,
    ticket: Ticket,
    kind: Kind,
    options: Options,
) -> Result<StatusPtr> {
    let (turn, core) = (worker.serial.turn(), worker.core.raw());
    match place(worker, &turn, options) {
        Ok(place) => Ok(start(worker, place, ticket, kind, options)),
        // SAFETY: the ticket is this worker's, and new.
        Err(failure) => unsafe {
            // A call that fails leaves no buffer in use.
            if core.cancel(&ticket, None).is_none() {
                core.wait(ticket);
            }
            Err(failure)
        },
    }
}

/// Makes the request of an operation that runs, during the worker's turn.
#[inline(always)]
fn start(
    worker: &Worker,
    (request, owner): (StatusPtr, Owner),
    ticket: Ticket,
    kind: Kind,
    options: Options,
) -> StatusPtr {
    let (way, callback) = (Way::of(kind, owner, options), options.callback());
    let header = Header { way, callback, ..Header::new(worker, owner, kind) };
    // SAFETY: the pool, or the caller, has left room for it. The ticket is this worker's, and new.
    unsafe {
        Header::of(request).write(header);
        match way.hook(request) {
            Some(hook) if way == Way::Marked => worker.core.raw().mark(&ticket, hook),
            Some(hook) => worker.core.raw().hook(&ticket, hook),
            None => {}
        }
        (*Header::of(request)).ticket = Some(ticket);
    }
    request
}

#[inline]
fn place(worker: &Worker, _: &Turn<'_, State>, options: Options) -> Result<(StatusPtr, Owner)> {
    match options.callers_request() {
        Some(request) => {
            not_null(request, "the caller's request").map(|()| (request, Owner::Caller))
        }
        None => Ok((worker.requests.take()?, Owner::Lent)),
    }
}

/// Makes the request of an operation that has ended.
#[inline]
fn make(
    worker: &Worker,
    turn: &Turn<'_, State>,
    (status, info): (Status, TagInfo),
    kind: Kind,
    options: Options,
) -> Result<StatusPtr> {
    let (request, owner) = place(worker, turn, options)?;
    let header = Header { status: status.into(), info, ..Header::new(worker, owner, kind) };
    // SAFETY: the pool, or the caller, has left room for it.
    unsafe { Header::of(request).write(header) };
    Ok(request)
}
