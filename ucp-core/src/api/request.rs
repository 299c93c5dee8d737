//! Operations that are still running.

use std::{
    fmt,
    marker::PhantomData,
    mem::{self, ManuallyDrop},
    pin::Pin,
    sync::Arc,
    task::{self, Poll, Waker},
};

use uct_core::{ConnId, ErrorKind};

use super::Worker;
use crate::{
    engine::Engine,
    error::{Error, Result},
    memory::Buffer,
    request::{Callback, Kept, Outcome, RequestId, Started},
    runtime::{Deadline, Shared},
};

/// What a [`Request`] can yield: `()`, a [`Word`](crate::Word), or what a receive has
/// [`Received`](crate::Received).
pub trait Value: sealed::FromBits + Copy + Send + 'static {}

pub(crate) mod sealed {
    pub trait FromBits: Sized {
        /// Whether a request with no endpoint of its own waits for the worker's.
        const AWAITS_ENDPOINTS: bool = true;

        fn from_bits(bits: u64) -> Self;

        fn from_parts(bits: u64, _tag: u64) -> Self {
            Self::from_bits(bits)
        }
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
/// [promised to](Worker::promise_progress); then it sleeps until it has ended. With the feature `tokio`
/// it spends its task's budget as Tokio's own futures do, so a loop that is always ready still yields.
pub struct Request<T = ()> {
    slot: OwnedSlot,
    /// Meaningless while it runs.
    outcome: Outcome,
    value: PhantomData<fn() -> T>,
}

/// The ownership of a request's slot.
struct OwnedSlot {
    /// `None` once the slot has been given up.
    worker: Option<Arc<Shared>>,
    id: RequestId,
    /// The endpoint that it can be cancelled on, unless it is a flush or the receive of a message.
    conn: Option<ConnId>,
}

impl OwnedSlot {
    #[inline(never)]
    fn detach(&mut self, buffer: Option<Buffer>) {
        let Some(worker) = self.worker.take() else { return };
        // Locking panics inside a trace event, and the operation then still has the buffer.
        let buffer = ManuallyDrop::new(buffer);
        if let Ok(mut engine) = worker.peek() {
            let kept = ManuallyDrop::into_inner(buffer).map(|buffer| {
                Kept::Memory(Box::new(move || {
                    drop(buffer);
                    None
                }))
            });
            let callback = engine.requests().detach(self.id, kept);
            drop(engine);
            drop(callback);
        }
    }

    /// Gives up the slot for the outcome, if the request has ended.
    #[inline]
    fn redeem(
        &mut self,
        take: impl FnOnce(&mut Engine, RequestId) -> Option<Outcome>,
    ) -> Option<Outcome> {
        let outcome = match self.worker.as_ref()?.peek() {
            Ok(mut engine) => take(&mut engine, self.id)?,
            Err(error) => error.into(),
        };
        self.worker = None;
        Some(outcome)
    }
}

impl Drop for OwnedSlot {
    #[inline]
    fn drop(&mut self) {
        if self.worker.is_some() {
            self.detach(None);
        }
    }
}

impl<T: Value> Request<T> {
    pub(crate) fn done(value: u64) -> Self {
        let slot = OwnedSlot { worker: None, id: RequestId::UNUSED, conn: None };
        Self { slot, outcome: Outcome { value, ..Outcome::default() }, value: PhantomData }
    }

    pub(crate) fn failed(error: Error) -> Self {
        Self { outcome: error.into(), ..Self::done(0) }
    }

    #[inline]
    pub(crate) fn new(worker: &Arc<Shared>, conn: Option<ConnId>, started: Started) -> Self {
        match started {
            Started::Done(value) => Self::done(value),
            Started::Pending(id) => {
                Self { slot: OwnedSlot { worker: Some(worker.clone()), id, conn }, ..Self::done(0) }
            }
        }
    }

    #[inline]
    fn running(&self) -> Option<(&Arc<Shared>, RequestId)> {
        self.slot.worker.as_ref().map(|worker| (worker, self.slot.id))
    }

    /// The result, if the operation has ended; the same on every later call. It makes no progress.
    #[inline]
    pub fn test(&mut self) -> Option<Result<T>> {
        self.test_by(Engine::take_outcome)
    }

    #[inline]
    pub(super) fn test_by(
        &mut self,
        take: impl FnOnce(&mut Engine, RequestId) -> Option<Outcome>,
    ) -> Option<Result<T>> {
        if self.slot.worker.is_some() {
            self.outcome = self.slot.redeem(take)?;
        }
        Some(self.result())
    }

    fn result(&self) -> Result<T> {
        let Outcome { error, value, tag } = &self.outcome;
        error.clone().map_or(Ok(T::from_parts(*value, *tag)), Err)
    }

    /// Takes the operation back if nothing of it has gone out, and says whether it did. It then ends
    /// with [`ErrorKind::Cancelled`], its memory is free, and its endpoint goes on.
    pub fn cancel(&mut self) -> bool {
        let engine = self.running().and_then(|(worker, _)| worker.enter().ok());
        engine.is_some_and(|mut engine| {
            engine.cancel(self.slot.conn, self.slot.id, ErrorKind::Cancelled)
        })
    }

    /// Makes progress until the operation has ended. If the deadline passes first, the error is
    /// [`ErrorKind::TimedOut`], the operation goes on, and the request can be waited for again.
    pub fn wait(&mut self, deadline: impl Into<Deadline>) -> Result<T> {
        if let Some((worker, id)) = self.running() {
            self.outcome =
                worker.wait_for_request(id, deadline.into())?.ok_or_else(|| self.timed_out())?;
            self.slot.worker = None;
        }
        self.result()
    }

    #[cold]
    fn timed_out(&self) -> Error {
        let running = self.running().filter(|_| T::AWAITS_ENDPOINTS || self.slot.conn.is_some());
        let engine = running.and_then(|(worker, _)| worker.peek().ok());
        still_running()
            .with_note(&engine.map(|it| it.describe_wait(self.slot.conn)).unwrap_or_default())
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
        self.slot.detach(Some(buffer));
    }
}

/// Waits for a request that borrows nothing, and lets it run on if the deadline passes.
#[inline]
pub(super) fn finish(
    worker: &Arc<Shared>,
    conn: Option<ConnId>,
    started: Started,
    deadline: Deadline,
) -> Result<()> {
    let Started::Pending(request) = started else { return Ok(()) };
    let give_up = |engine: &mut Engine| {
        drop(engine.requests().detach(request, None));
        still_running().with_note(&engine.describe_wait(conn)).into()
    };
    finish_or_recall(worker, request, deadline, &give_up)?.result().map(drop)
}

/// Waits for a request. If the deadline passes, or something panics, `recall` frees it and its memory.
pub(super) fn finish_or_recall(
    worker: &Arc<Shared>,
    request: RequestId,
    deadline: Deadline,
    recall: &dyn Fn(&mut Engine) -> Outcome,
) -> Result<Outcome> {
    struct Unwinding<'a, F: Fn(&mut Engine) -> Outcome>(&'a Shared, F);

    impl<F: Fn(&mut Engine) -> Outcome> Drop for Unwinding<'_, F> {
        fn drop(&mut self) {
            // Nobody is left to hear the result.
            drop(self.0.enter().map(|mut engine| self.1(&mut engine)));
        }
    }

    // The losses in an outcome that nobody sees stay for the next flush to report.
    let unwinding =
        Unwinding(worker, |engine: &mut Engine| match engine.requests().is_settled(request) {
            true => engine.requests().take_settled(request),
            false => recall(engine),
        });
    if let Some(outcome) = worker.wait_for_request(request, deadline)? {
        mem::forget(unwinding);
        return Ok(outcome);
    }
    // Entering may poll, and so panic, which must still recall.
    let mut engine = worker.enter()?;
    mem::forget(unwinding);
    Ok(engine.take_outcome(request).unwrap_or_else(|| recall(&mut engine)))
}

#[cold]
fn still_running() -> Error {
    let message =
        "the deadline passed, and the operation is still running; is the peer making progress?";
    Error::new(ErrorKind::TimedOut, message)
}

impl<T: Value> Future for Request<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Result<T>> {
        #[cfg(feature = "tokio")]
        let budget = task::ready!(tokio::task::coop::poll_proceed(context));
        if let Some((worker, _)) = self.running().filter(|(worker, _)| !worker.is_driven()) {
            worker.progress();
        }
        if let Some(result) = self.test() {
            #[cfg(feature = "tokio")]
            budget.made_progress();
            return Poll::Ready(result);
        }
        self.set_waker(context.waker());
        // Checked after the waker is set: whoever withdraws the last promise wakes those that are.
        match self.running().filter(|(worker, _)| worker.is_driven()) {
            Some((worker, _)) => worker.rely_on_driver(),
            None => context.waker().wake_by_ref(),
        }
        Poll::Pending
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.slot.worker {
            None => f.debug_tuple("Request").field(&self.outcome.clone().result()).finish(),
            Some(_) => f.write_str("Request(..)"),
        }
    }
}
