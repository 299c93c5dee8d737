//! How a request hears that its operation has ended: the hooks that the core calls.

use std::{ffi::c_void, ptr, sync::atomic::Ordering};

use rucx::raw::Outcome;

use super::{Callback, Calling, Header, Kind, Owner};
use crate::{abi::*, endpoint::Endpoint, status::Failure};

/// The status and the details that C is given for an outcome.
#[inline]
pub(super) fn translate(outcome: Outcome) -> (Status, TagInfo) {
    // SAFETY: both are fields. They were just stored one by one, and one wide load would wait for that.
    let [tag, len] = [&outcome.tag, &outcome.value].map(|it| unsafe { ptr::read_volatile(it) });
    let info = TagInfo { sender_tag: tag, length: len as usize };
    (outcome.error.map_or(UCS_OK, |error| Failure::from(error).report("a request failed")), info)
}

/// Stores the outcome of a marked request.
///
/// # Safety
///
/// The request is live.
pub(super) unsafe fn mark(request: *mut (), outcome: Outcome) -> bool {
    #[inline]
    unsafe fn store(request: *mut (), outcome: Outcome) -> bool {
        let (header, (status, info)) = (Header::of(request.cast()), translate(outcome));
        // SAFETY: the caller's promise. Nobody reads `info` before the status is final.
        unsafe {
            (*header).info = info;
            // Pairs with the load in `Header::status`. From here on the request may be gone.
            (*header).status.store(status, Ordering::Release);
        }
        true
    }

    #[cold]
    #[inline(never)]
    unsafe fn store_failure(request: *mut (), outcome: Outcome) -> bool {
        // SAFETY: the caller's promise.
        unsafe { store(request, outcome) }
    }

    // SAFETY: the caller's promise.
    unsafe {
        if outcome.error.is_none() {
            store(request, outcome)
        } else {
            store_failure(request, outcome)
        }
    }
}

/// As [`end`], with a copy for the commonest case that keeps nothing across the callback.
pub(super) unsafe fn end_in_turn(request: *mut (), outcome: Outcome) -> bool {
    #[inline(never)]
    unsafe fn end_any(request: *mut (), outcome: Outcome) -> bool {
        // SAFETY: the caller's promise. No other thread uses a worker that is being destroyed.
        unsafe {
            let header = Header::of(request.cast());
            // Programs leave receives posted, and free what their callbacks use first.
            if (*header).kind == Kind::Tagged && (*header).worker.get().is_leaving() {
                (*header).callback = Callback::NONE;
            }
            end(request, outcome, true)
        }
    }

    // SAFETY: the caller's promise.
    unsafe {
        let header = Header::of(request.cast());
        let is_usual = !(*header).is_shared && !(*header).worker.get().is_leaving();
        match outcome.error.is_none() && is_usual && (*header).owner != Owner::Returned {
            true => end(request, outcome, false),
            false => end_any(request, outcome),
        }
    }
}

/// Ends a running request, and says whether anybody hears of that.
///
/// # Safety
///
/// The request is live, and its ticket is spent. With no `needs_turn`, this is its worker's turn.
#[inline(always)]
pub(super) unsafe fn end(request: *mut (), outcome: Outcome, needs_turn: bool) -> bool {
    let request = request.cast::<c_void>();
    // SAFETY: the caller's promise. The callback may free or reuse the header, so it isn't used after.
    unsafe {
        let header = Header::of(request);
        let worker = (*header).worker;
        let _turn = needs_turn.then(|| worker.get().serial.turn());
        let Header { callback, owner, kind, .. } = *header;
        let is_watched = owner == Owner::Caller && (*header).is_shared && callback.is_some();
        let _calling = is_watched.then(|| Calling::new(request));
        let is_heard = callback.is_some() || owner != Owner::Returned;
        let (status, info) = translate(if is_heard { outcome } else { Outcome::default() });
        (*header).info = info;
        // Pairs with the load in `Header::status`. From here on a request of the caller's own may be gone.
        (*header).status.store(status, Ordering::Release);
        callback.run(kind, request, status, info);
        if owner == Owner::Returned {
            let _turn = worker.get().serial.turn();
            worker.get().requests.give_back(request);
        }
        is_heard
    }
}

/// Ends the receive that a message from the worker to itself has matched, within the send, as UCX does.
#[cold]
#[inline(never)]
pub(crate) fn deliver_to_self(endpoint: &Endpoint, tag: u64, is_sent: bool) {
    // If that flush succeeds, the message has been delivered and no callback is owed.
    if is_sent && endpoint.core.raw().flush_mapped() {
        return;
    }
    let worker = endpoint.worker.get();
    let _turn = worker.serial.turn();
    let end_receive = || {
        worker.core.raw().call_new_hooks(|request, outcome| {
            // SAFETY: every hook of this worker is a request's, which lasts until it is called.
            outcome.tag == tag && unsafe { (*Header::of(request.cast())).kind } == Kind::Tagged
        })
    };
    if !end_receive() {
        worker.core.raw().serve();
        end_receive();
    }
}

/// Whether a request whose hook is due is that of an operation on an endpoint.
///
/// # Safety
///
/// The request is live, and this is its worker's turn.
pub(crate) unsafe fn was_started_on(request: *mut (), endpoint: &Endpoint) -> bool {
    // SAFETY: the caller's promise.
    let ticket = unsafe { &(*Header::of(request.cast())).ticket };
    ticket.as_ref().is_some_and(|ticket| endpoint.core.raw().has_given(ticket))
}
