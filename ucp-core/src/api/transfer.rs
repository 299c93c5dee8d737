//! Operations that own a buffer, and give it back.

use std::{
    fmt, mem,
    pin::Pin,
    task::{self, Poll},
};

use super::{Request, Worker};
use crate::{
    error::{Error, Result},
    memory::Buffer,
    runtime::Deadline,
};

/// A [`Request`] that owns a buffer, and gives it back when no device or peer can touch it.
///
/// If it is dropped, the worker frees the buffer when the operation has ended. If it is forgotten,
/// the buffer is too.
#[derive(Debug)]
pub struct Transfer {
    request: Request,
    /// Not referenced while the request runs.
    buffer: Buffer,
}

impl Transfer {
    pub(crate) fn start(posted: Result<Request>, buffer: Buffer) -> Result<Self, TransferError> {
        match posted {
            Ok(request) => Ok(Self { request, buffer }),
            Err(error) => {
                Err(TransferError { error, transfer: Self { request: Request::done(0), buffer } })
            }
        }
    }

    /// Whether the operation has ended, so that [`wait`](Self::wait) returns at once. It makes no
    /// progress.
    pub fn has_ended(&mut self) -> bool {
        self.request.test().is_some()
    }

    /// Makes progress until the operation has ended, and gives the buffer back. If the deadline
    /// passes first, the operation goes on, and the error holds this transfer.
    pub fn wait(mut self, deadline: impl Into<Deadline>) -> Result<Buffer, TransferError> {
        let result = self.request.wait(deadline);
        self.conclude(result)
    }

    /// As [`Request::cancel`].
    pub fn cancel(&mut self) -> bool {
        self.request.cancel()
    }

    /// As [`Request::on_complete`].
    pub fn on_complete(
        mut self,
        worker: &Worker,
        callback: impl FnOnce(Result<Buffer, TransferError>) + Send + 'static,
    ) {
        mem::replace(&mut self.request, Request::done(0)).when_ended(worker, move |request| {
            self.request = request;
            callback(self.wait(Deadline::NEVER));
        });
    }

    /// `result` is a success only if the request has ended.
    fn conclude(mut self, result: Result<()>) -> Result<Buffer, TransferError> {
        match result {
            Ok(()) => Ok(mem::take(&mut self.buffer)),
            Err(error) => Err(TransferError { error, transfer: self }),
        }
    }
}

impl Future for Transfer {
    type Output = Result<Buffer, TransferError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        let result = task::ready!(Pin::new(&mut self.request).poll(context));
        let spent = Self { request: Request::done(0), buffer: Buffer::default() };
        Poll::Ready(mem::replace(&mut *self, spent).conclude(result))
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.request.detach(mem::take(&mut self.buffer));
    }
}

/// An error, with the buffer of the operation that had it.
#[derive(Debug)]
pub struct TransferError {
    error: Error,
    transfer: Transfer,
}

impl TransferError {
    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The buffer; or the transfer, if only the wait timed out and the operation is still running.
    /// One that has ended since then may have succeeded. After a get that failed, any of the bytes may have changed.
    pub fn into_buffer(mut self) -> Result<Buffer, Transfer> {
        if self.transfer.has_ended() {
            Ok(mem::take(&mut self.transfer.buffer))
        } else {
            Err(self.transfer)
        }
    }
}

impl From<TransferError> for Error {
    fn from(failed: TransferError) -> Self {
        failed.error
    }
}

impl fmt::Display for TransferError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for TransferError {}
