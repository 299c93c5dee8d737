//! The calls on a request: checking, cancelling and freeing it.

use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::atomic::Ordering,
};

use super::{Callback, Calling, Header, Kind, Owner, Way, end};
use crate::{
    abi::*,
    status::{self, Failure, Out, Result, given, guard, not_null},
    text,
    worker::Worker,
};

/// Until a marked request has ended another thread may write to it, so no reference is made to a header.
///
/// # Safety
///
/// For each function, the header is live.
impl Header {
    /// The status, if no thread can be in a callback that has to end first. As the functions below, it
    /// makes no call, and leaves anything unusual to `check` and `give_back`.
    #[inline]
    unsafe fn check_if_plain(this: *mut Self) -> Option<Status> {
        // SAFETY: the caller's promise. While one of the pool's runs, its worker is there and its ticket isn't spent.
        unsafe {
            match Self::status(this) {
                _ if (*this).is_shared && (*this).way != Way::Marked => None,
                UCS_INPROGRESS if (*this).way == Way::Tested => None,
                // Another thread may be destroying the worker of one that is the caller's own.
                UCS_INPROGRESS
                    if (*this).owner != Owner::Caller
                        && (*this).worker.get().serial.is_forked() =>
                {
                    None
                }
                status => Some(status),
            }
        }
    }

    /// The same for one that the core has to be asked about.
    #[inline]
    unsafe fn test_if_plain<const IS_SHARED: bool>(this: *mut Self) -> Option<Status> {
        // SAFETY: as in `check_if_plain`. Such a request is the pool's, so it doesn't outlive its worker.
        unsafe {
            let worker = ((*this).way == Way::Tested).then(|| (*this).worker.get())?;
            let _turn = worker.serial.turn_if_free::<IS_SHARED>()?;
            if let (UCS_INPROGRESS, Some(ticket)) = (Self::status(this), &(*this).ticket)
                && let Some(outcome) = worker.core.raw().test_if_plain(ticket)?
            {
                (*this).info = TagInfo { sender_tag: outcome.tag, length: outcome.value as usize };
                // Pairs with the load in `Header::status`.
                (*this).status.store(UCS_OK, Ordering::Release);
            }
            Some(Self::status(this))
        }
    }

    /// `is_over` says whether the core has nothing more to do with it.
    #[inline]
    unsafe fn give_back_if<const IS_SHARED: bool>(
        this: *mut Self,
        request: *mut c_void,
        is_over: impl FnOnce() -> bool,
    ) -> bool {
        // SAFETY: the caller's promise. A request of the pool's doesn't outlive its worker.
        unsafe {
            let worker = ((*this).owner == Owner::Lent).then(|| (*this).worker.get());
            let Some(_turn) = worker.and_then(|it| it.serial.turn_if_free::<IS_SHARED>()) else {
                return false;
            };
            let is_back = is_over();
            if is_back {
                (*this).owner = Owner::Returned;
                (*this).worker.get().requests.give_back(request);
            }
            is_back
        }
    }

    /// Takes the mark off one that has one.
    #[inline]
    unsafe fn unmark_if_plain(this: *mut Self, request: *mut c_void) -> bool {
        // SAFETY: as in `give_back_if`.
        unsafe {
            let (Way::Marked, Some(ticket)) = ((*this).way, &(*this).ticket) else { return false };
            let core = (*this).worker.get().core.raw();
            Way::Marked.hook(request).is_some_and(|hook| core.unmark_if_free(ticket, hook))
        }
    }

    /// If so, its worker may have been destroyed.
    unsafe fn is_callers_and_ended(this: *const Self) -> bool {
        // SAFETY: the caller's promise, and only whoever has the request changes its owner.
        unsafe { (*this).owner == Owner::Caller && Self::status(this) != UCS_INPROGRESS }
    }
}

/// # Safety
///
/// `request` is null or live.
#[inline(always)]
unsafe fn check(request: *mut c_void) -> Result<Status> {
    not_null(request, "the request")?;
    let header = Header::of(request);
    // SAFETY: the caller's promise. A request of the pool's doesn't outlive its worker.
    unsafe {
        match (Header::status(header), (*header).way) {
            (UCS_INPROGRESS, Way::Marked | Way::Hooked) => {
                if (*header).owner != Owner::Caller {
                    (*header).worker.get().serial.check_process()?;
                }
                return Ok(UCS_INPROGRESS);
            }
            (status, Way::Marked) => return Ok(status),
            // Other threads see a request complete only once its callback has run.
            (status, _) if (*header).owner == Owner::Caller => {
                let is_calling = (*header).callback.is_some() && Calling::is_elsewhere(request);
                return Ok(if is_calling { UCS_INPROGRESS } else { status });
            }
            _ => {}
        }
        let _turn = (*header).is_shared.then(|| (*header).worker.get().serial.turn());
        if let (UCS_INPROGRESS, Some(ticket)) = (Header::status(header), &(*header).ticket)
            && let Some(outcome) = (*header).worker.get().core.raw().test(ticket)
        {
            end(request.cast(), outcome, false);
        }
        Ok(Header::status(header))
    }
}

/// The status, and if that is final, what a receive has matched.
///
/// # Safety
///
/// `request` is null or live.
#[inline]
unsafe fn check_receive(request: *mut c_void, tell: impl FnOnce(&Header)) -> Status {
    // SAFETY: the caller's promise. A header doesn't change once its status is final.
    unsafe {
        let status = ucp_request_check_status(request);
        if status != UCS_INPROGRESS && !request.is_null() {
            tell(&*Header::of(request));
        }
        status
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
#[inline]
unsafe fn give_back(request: *mut c_void, notice: Notice) -> Result<()> {
    not_null(request, "the request")?;
    let header = Header::of(request);
    // SAFETY: the caller's promise, and past the first check this is the worker's turn.
    unsafe {
        if Header::is_callers_and_ended(header) {
            return Ok(());
        }
        let worker = (*header).worker.get();
        let _turn = worker.serial.turn();
        if notice == Notice::Suppress && (*header).owner != Owner::Returned {
            (*header).callback = Callback::NONE;
        }
        match (*header).owner {
            Owner::Returned => return Err(Failure::invalid("the request has been freed already")),
            Owner::Caller => return Ok(()),
            Owner::Lent => (*header).owner = Owner::Returned,
        }
        if Header::status(header) == UCS_INPROGRESS {
            if (*header).way == Way::Hooked {
                return Ok(());
            }
            match ((*header).ticket.take(), (*header).way.hook(request)) {
                (Some(ticket), Some(hook)) => worker.core.raw().unmark(ticket, hook),
                (Some(ticket), None) => worker.core.raw().detach(ticket),
                (None, _) => {}
            }
        }
        worker.requests.give_back(request);
    }
    Ok(())
}

#[unsafe(no_mangle)]
#[inline(never)]
pub(crate) unsafe extern "C" fn ucp_request_check_status(request: *mut c_void) -> Status {
    #[inline(never)]
    unsafe extern "C" fn rest(request: *mut c_void) -> Status {
        // SAFETY: the caller's promise.
        guard("ucp_request_check_status", || unsafe { check(request) })
            .unwrap_or_else(|error| error)
    }

    #[inline(never)]
    unsafe extern "C" fn test<const IS_SHARED: bool>(request: *mut c_void) -> Status {
        // SAFETY: the caller's promise.
        unsafe {
            Header::test_if_plain::<IS_SHARED>(Header::of(request)).unwrap_or_else(|| rest(request))
        }
    }

    // SAFETY: the caller's promise.
    unsafe {
        if request.is_null() {
            return rest(request);
        }
        let header = Header::of(request);
        Header::check_if_plain(header).unwrap_or_else(|| match (*header).is_shared {
            true => test::<true>(request),
            false => test::<false>(request),
        })
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_request_test(
    request: *mut c_void,
    info: Out<'_, TagInfo>,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        check_receive(request, |header| {
            if let (Some(info), Kind::Tagged) = (info, header.kind) {
                info.write(header.info);
            }
        })
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_tag_recv_request_test(
    request: *mut c_void,
    info: Out<'_, TagInfo>,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { ucp_request_test(request, info) }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_stream_recv_request_test(
    request: *mut c_void,
    len: Out<'_, usize>,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { check_receive(request, |header| _ = len.map(|len| len.write(header.info.length))) }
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
            unsafe {
                let kind = match (*Header::of(request)).kind {
                    Kind::Send => "a send, put or get of host memory",
                    Kind::Flush => "a flush",
                    Kind::Tagged | Kind::Bytes => "a recv to host memory",
                };
                text::write(&format!("rucx request, {state}: {kind}"), into, size);
            }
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

    #[inline(never)]
    unsafe extern "C" fn maybe_running<const IS_SHARED: bool>(request: *mut c_void) {
        let header = Header::of(request);
        // SAFETY: the caller's promise.
        unsafe {
            let is_over = || {
                Header::status(header) != UCS_INPROGRESS || Header::unmark_if_plain(header, request)
            };
            if !Header::give_back_if::<IS_SHARED>(header, request, is_over) {
                rest(request);
            }
        }
    }

    // SAFETY: the caller's promise.
    unsafe {
        match (!request.is_null()).then(|| Header::of(request)) {
            Some(header) if (*header).is_shared => maybe_running::<true>(request),
            Some(header) if Header::status(header) == UCS_INPROGRESS => {
                maybe_running::<false>(request)
            }
            Some(header) if Header::give_back_if::<false>(header, request, || true) => {}
            _ => rest(request),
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
pub(crate) unsafe extern "C" fn ucp_request_cancel(_: *const Worker, request: *mut c_void) {
    // SAFETY: the caller's promise. A ticket is spent only if its status is final, or its mark is gone.
    status::status("ucp_request_cancel", || unsafe {
        not_null(request, "the request")?;
        let header = Header::of(request);
        if (*header).kind != Kind::Tagged {
            return Ok(());
        }
        let worker = (*header).worker.get();
        let _turn = worker.serial.turn();
        let hook = (*header).way.hook(request);
        if let (UCS_INPROGRESS, Some(ticket)) = (Header::status(header), &(*header).ticket) {
            match worker.core.raw().cancel(ticket, hook) {
                Some(outcome) => _ = end(request.cast(), outcome, false),
                // It may have its message, and wait only for its turn.
                None => hook.into_iter().for_each(|hook| worker.core.raw().call_if_due(hook)),
            }
        }
        Ok(())
    });
}

/// The header specifies this result.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_request_alloc(_: *const Worker) -> *mut c_void {
    ptr::null_mut()
}
