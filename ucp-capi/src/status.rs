//! The border between Rust's errors and C's statuses. No panic passes it.

use std::{
    panic::{self, AssertUnwindSafe},
    ptr,
};

use rucx::ErrorKind;

use crate::abi::*;

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

/// Why a call failed. C gets the status, and the log gets the reason.
#[derive(Debug)]
pub(crate) struct Failure {
    status: Status,
    /// `None` for an answer that programs expect and act on, such as "busy".
    reason: Option<Box<str>>,
}

impl Failure {
    #[cold]
    pub(crate) fn new(status: Status, reason: impl Into<String>) -> Self {
        Self { status, reason: Some(reason.into().into()) }
    }

    pub(crate) fn expected(status: Status) -> Self {
        Self { status, reason: None }
    }

    #[cold]
    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::new(UCS_ERR_INVALID_PARAM, reason)
    }

    #[cold]
    pub(crate) fn unsupported(reason: impl Into<String>) -> Self {
        Self::new(UCS_ERR_UNSUPPORTED, reason)
    }

    /// Fails the exported function from a place that has no result to return.
    pub(crate) fn throw(self) -> ! {
        panic::resume_unwind(Box::new(self))
    }

    /// Logs the reason. What is part of many a correct program's life stays out of the default log.
    #[cold]
    pub(crate) fn report(self, call: &str) -> Status {
        match (self.reason, self.status) {
            (None, _) | (_, UCS_ERR_NO_RESOURCE) => {}
            (
                Some(reason),
                UCS_ERR_CONNECTION_RESET
                | UCS_ERR_CANCELED
                | UCS_ERR_MESSAGE_TRUNCATED
                | UCS_ERR_NOT_CONNECTED
                | UCS_ERR_BUSY,
            ) => {
                tracing::info!(target: "libucp", "{call}: {reason}");
            }
            (Some(reason), _) => tracing::error!(target: "libucp", "{call}: {reason}"),
        }
        self.status
    }
}

impl From<rucx::Error> for Failure {
    #[cold]
    fn from(error: rucx::Error) -> Self {
        // A code is the status of a C handler or unpacker.
        let code = error.code().and_then(|code| Status::try_from(code).ok());
        let code = code.filter(|code| (UCS_ERR_LAST..UCS_OK).contains(code));
        let status = code.unwrap_or_else(|| status_of(error.kind()));
        // A listener, a handler or the program has chosen this, so it is nobody's mistake.
        if error.kind() == ErrorKind::Refused
            || (status == UCS_ERR_CANCELED && error.was_taken_back())
        {
            tracing::info!(target: "libucp", "{error}");
            return Self::expected(status);
        }
        Self::new(status, error.to_string())
    }
}

impl From<rucx::TryError> for Failure {
    fn from(error: rucx::TryError) -> Self {
        match error {
            rucx::TryError::Full => Self::expected(UCS_ERR_NO_RESOURCE),
            rucx::TryError::Failed(error) => error.into(),
        }
    }
}

fn status_of(kind: ErrorKind) -> Status {
    match kind {
        ErrorKind::InvalidInput | ErrorKind::Misaligned | ErrorKind::Malformed => {
            UCS_ERR_INVALID_PARAM
        }
        ErrorKind::OutOfBounds => UCS_ERR_OUT_OF_RANGE,
        ErrorKind::PermissionDenied | ErrorKind::Refused => UCS_ERR_REJECTED,
        ErrorKind::Truncated => UCS_ERR_MESSAGE_TRUNCATED,
        ErrorKind::NotListening => UCS_ERR_NOT_CONNECTED,
        ErrorKind::AddressInUse => UCS_ERR_BUSY,
        ErrorKind::Revoked => UCS_ERR_INVALID_ADDR,
        ErrorKind::VersionMismatch | ErrorKind::Unsupported => UCS_ERR_UNSUPPORTED,
        ErrorKind::Unreachable => UCS_ERR_UNREACHABLE,
        ErrorKind::PeerLost | ErrorKind::PeerClosed => UCS_ERR_CONNECTION_RESET,
        ErrorKind::TimedOut => UCS_ERR_ENDPOINT_TIMEOUT,
        ErrorKind::Cancelled | ErrorKind::Closed => UCS_ERR_CANCELED,
        ErrorKind::OutOfResources => UCS_ERR_NO_MEMORY,
        ErrorKind::LimitExceeded => UCS_ERR_EXCEEDS_LIMIT,
        ErrorKind::WouldBlock => UCS_ERR_NO_RESOURCE,
        _ => UCS_ERR_IO_ERROR,
    }
}

/// Runs the body of the exported function `call`, and logs its failure.
#[inline]
pub(crate) fn guard<T>(call: &str, body: impl FnOnce() -> Result<T>) -> Result<T, Status> {
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(failure)) => Err(failure.report(call)),
        Err(thrown) => Err(caught(thrown).report(call)),
    }
}

#[cold]
fn caught(thrown: Box<dyn std::any::Any + Send>) -> Failure {
    let panicked = |_| Failure::new(UCS_ERR_IO_ERROR, "rucx panicked, which is a bug");
    thrown.downcast().map_or_else(panicked, |failure| *failure)
}

/// As [`guard`], for a function that returns a status.
pub(crate) fn status(call: &str, body: impl FnOnce() -> Result<()>) -> Status {
    guard(call, body).err().unwrap_or(UCS_OK)
}

/// As [`guard`], for a function that returns null, a request or a status.
pub(crate) fn pointer(call: &str, body: impl FnOnce() -> Result<StatusPtr>) -> StatusPtr {
    guard(call, body).unwrap_or_else(as_pointer)
}

/// As [`pointer()`], for a fast path that may decline.
pub(crate) fn attempt(call: &str, body: impl FnOnce() -> Option<StatusPtr>) -> Option<StatusPtr> {
    panic::catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|thrown| Some(as_pointer(caught(thrown).report(call))))
}

/// A request stands for `UCS_INPROGRESS`.
pub(crate) fn as_status(pointer: StatusPtr) -> Status {
    let status = Status::try_from(pointer.addr().cast_signed());
    status.ok().filter(|&status| status <= UCS_OK).unwrap_or(UCS_INPROGRESS)
}

pub(crate) fn as_pointer(status: Status) -> StatusPtr {
    ptr::without_provenance_mut(isize::from(status).cast_unsigned())
}

/// A pointer or handle that the caller had to give.
#[inline]
pub(crate) fn given<T>(argument: Option<T>, what: &str) -> Result<T> {
    #[cold]
    fn missing(what: &str) -> Failure {
        Failure::invalid(format!("the call lacks {what}, or has NULL there"))
    }
    argument.ok_or_else(|| missing(what))
}

pub(crate) fn not_null<T>(pointer: *const T, what: &str) -> Result<()> {
    given((!pointer.is_null()).then_some(()), what)
}

/// Where a call puts a result. It may be uninitialised, or null by mistake.
pub(crate) type Out<'a, T> = Option<&'a mut std::mem::MaybeUninit<T>>;
