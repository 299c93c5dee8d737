//! Operations that are still running.

use std::{
    fmt,
    marker::PhantomData,
    mem::{self, ManuallyDrop},
    pin::Pin,
    sync::Arc,
    task::{self, Poll, Waker},
};

use uct_core::ErrorKind;

use crate::{
    Buffer, Deadline, Error, Result, Worker,
    engine::{Callback, RequestId, Started},
    worker::{Look, Shared},
};

/// What a [`Request`] can yield: `()`, or a [`Word`](crate::Word).
pub trait Value: sealed::FromBits + Copy + Send + 'static {}

pub(crate) mod sealed {
    pub trait FromBits {
        fn from_bits(bits: u64) -> Self;
    }
}

impl Value for () {}

impl sealed::FromBits for () {
    #[inline]
    fn from_bits(_: u64) {}
}

/// An operation that was accepted, and ends once, with a `T` or an error.
///
/// [`wait`](Self::wait) for it, [`test`](Self::test) it, `.await` it, or give it a callback. If it is
/// dropped the operation goes on, and flushes still cover it.
///
/// As a future it needs no particular executor. It makes progress on its worker each time it is
/// polled, and asks to be polled again, unless something else has
/// [promised to](Worker::promise_progress); then it sleeps until it has ended.
pub struct Request<T = ()> {
    ticket: Ticket,
    /// Meaningless while it runs.
    result: Result<u64>,
    value: PhantomData<fn() -> T>,
}

/// The ownership of a request's slot.
struct Ticket {
    /// `None` once the slot has been given up.
    worker: Option<Arc<Shared>>,
    id: RequestId,
}

impl Ticket {
    #[inline(never)]
    fn detach(&mut self, buffer: Option<Buffer>) {
        let Some(worker) = self.worker.take() else { return };
        // Locking panics inside a trace event, and the operation then still has the buffer.
        let buffer = ManuallyDrop::new(buffer);
        if let Ok(mut engine) = worker.lock() {
            let callback = engine.requests().detach(self.id, ManuallyDrop::into_inner(buffer));
            drop(engine);
            drop(callback);
        }
    }

    /// Gives up the slot for the result, if the request has ended.
    #[inline(always)]
    fn redeem(&mut self) -> Option<Result<u64>> {
        match Shared::look_at(&mut self.worker, self.id) {
            Look::Running => None,
            Look::Succeeded(value) => Some(Ok(value)),
            Look::Declined => self.take_result(),
        }
    }

    #[inline(never)]
    fn take_result(&mut self) -> Option<Result<u64>> {
        let result = match self.worker.as_ref()?.lock() {
            Ok(mut engine) => engine.take_result(self.id)?,
            Err(error) => Err(error),
        };
        self.worker = None;
        Some(result)
    }
}

impl Drop for Ticket {
    #[inline(always)]
    fn drop(&mut self) {
        if self.worker.is_some() {
            self.detach(None);
        }
    }
}

impl<T: Value> Request<T> {
    #[inline(always)]
    pub(crate) fn done(bits: u64) -> Self {
        let ticket = Ticket { worker: None, id: RequestId::default() };
        Self { ticket, result: Ok(bits), value: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn new(worker: &Arc<Shared>, started: Started) -> Self {
        match started {
            Started::Done(bits) => Self::done(bits),
            Started::Pending(id) => {
                let ticket = Ticket { worker: Some(worker.handle()), id };
                Self { ticket, result: Ok(0), value: PhantomData }
            }
        }
    }

    #[inline]
    fn running(&self) -> Option<(&Arc<Shared>, RequestId)> {
        self.ticket.worker.as_ref().map(|worker| (worker, self.ticket.id))
    }

    /// The result, if the operation has ended; the same on every later call. It makes no progress.
    #[inline(always)]
    pub fn test(&mut self) -> Option<Result<T>> {
        if self.ticket.worker.is_some() {
            // What it replaces is an `Ok`.
            mem::forget(mem::replace(&mut self.result, self.ticket.redeem()?));
        }
        Some(self.result.clone().map(T::from_bits))
    }

    /// Whether it has succeeded, if that can be told with no call. Public for `ucp-capi` only.
    #[doc(hidden)]
    #[inline(always)]
    pub fn has_succeeded_if_free(&mut self) -> Option<bool> {
        match Shared::look_at(&mut self.ticket.worker, self.ticket.id) {
            Look::Running => Some(false),
            Look::Succeeded(value) => {
                mem::forget(mem::replace(&mut self.result, Ok(value)));
                Some(true)
            }
            Look::Declined => None,
        }
    }

    /// Makes progress until the operation has ended. If the deadline passes first, the error is
    /// [`ErrorKind::TimedOut`], the operation goes on, and the request can be waited for again.
    pub fn wait(&mut self, deadline: impl Into<Deadline>) -> Result<T> {
        if let Some(result) = self.test() {
            return result;
        }
        if let Some((worker, id)) = self.running() {
            worker.wait_for_request(id, deadline.into())?;
        }
        self.test().unwrap_or_else(|| Err(still_running()))
    }

    /// Has [`Worker::progress`] wake `waker` once the operation has ended, in place of any earlier
    /// one. It allocates nothing and makes no progress. Returns `false`, and does nothing, if the
    /// request is known to have ended: it did so within its call, or its result has been seen.
    pub fn set_waker(&mut self, waker: &Waker) -> bool {
        self.running()
            .is_some_and(|(worker, id)| worker.notify(Some(id), Callback::Wake(waker.clone())))
    }

    /// Has [`Worker::progress`] run `callback` with the result, never before this call returns.
    /// `worker` is the one that the operation was posted on.
    pub fn on_complete(self, worker: &Worker, callback: impl FnOnce(Result<T>) + Send + 'static) {
        self.when_ended(worker, |mut request| request.test().map_or((), callback));
    }

    /// Runs `callback` from `progress`, with this request ended.
    pub(crate) fn when_ended(self, worker: &Worker, callback: impl FnOnce(Self) + Send + 'static) {
        let (worker, id) =
            self.running().map_or((worker.shared(), None), |(worker, id)| (worker, Some(id)));
        worker.clone().notify(id, Callback::Call(Box::new(move || callback(self))));
    }

    /// Lets the operation run on, and keeps `buffer` until it has ended.
    pub(crate) fn detach(&mut self, buffer: Buffer) {
        self.ticket.detach(Some(buffer));
    }
}

#[cold]
pub(crate) fn still_running() -> Error {
    let message =
        "the deadline passed, and the operation is still running; is the peer making progress?";
    Error::new(ErrorKind::TimedOut, message)
}

impl<T: Value> Future for Request<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        if let Some((worker, _)) = self.running().filter(|(worker, _)| !worker.is_driven()) {
            worker.progress();
        }
        if let Some(result) = self.test() {
            return Poll::Ready(result);
        }
        self.set_waker(context.waker());
        // Checked after the waker is set: whoever withdraws the last promise wakes those that are.
        if !self.running().is_some_and(|(worker, _)| worker.is_driven()) {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ticket.worker {
            None => f.debug_tuple("Request").field(&self.result).finish(),
            Some(_) => f.write_str("Request(..)"),
        }
    }
}
