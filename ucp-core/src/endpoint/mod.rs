//! The handle to an endpoint: its flushes, its fence and its end. `rma` has its operations.

mod direct;
mod fast;
mod lending;
mod rma;

use std::{
    fmt,
    sync::{Arc, atomic::Ordering},
};

use uct_core::{ConnId, ErrorKind, FlushScope};

use crate::{
    Deadline, Error, LaneInfo, Request, Result,
    engine::Started,
    gate::{Gate, order_direct_path},
    worker::Shared,
};

/// Names an endpoint among all that its worker ever makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct EndpointId(pub(crate) u64);

impl fmt::Display for EndpointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "endpoint {}", self.0)
    }
}

/// The order in which an endpoint's operations take effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Any, between fences.
    #[default]
    Relaxed,
    /// That of the calls, as if each had a fence before it.
    Program,
}

/// How far a flush goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum FlushMode {
    /// Earlier operations are complete here, and visible at the target to any observer.
    #[default]
    Remote,
    /// Earlier operations are complete here: their buffers are free, and gets have their bytes.
    Local,
    /// Earlier operations are abandoned, and their buffers are free. The endpoint fails for good.
    Cancel,
}

impl FlushMode {
    pub(crate) fn scope(self) -> Option<FlushScope> {
        match self {
            Self::Remote => Some(FlushScope::Remote),
            Self::Local => Some(FlushScope::Local),
            Self::Cancel => None,
        }
    }
}

/// What closing does with operations that haven't finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CloseMode {
    /// Flushes them first.
    #[default]
    Flush,
    /// Cancels them.
    Force,
}

/// A one-sided connection from a worker to a peer's worker, which needn't know of it.
///
/// Clones are handles to the same endpoint. Dropping the last closes it in the background, with a
/// flush; if that loses an operation, the next [`Worker::flush`](crate::Worker::flush) says so.
///
/// A call that is refused at once changes nothing. Any later failure ends the endpoint for good, and
/// the first error is the one that every call then gets.
///
/// Most operations come in four forms:
///
/// | Form | Waits | Memory |
/// |---|---|---|
/// | `put` | until its memory is free again, or a deadline | borrowed |
/// | `try_put` | never; all or nothing | copied, up to [`MAX_TRY_LEN`](Self::MAX_TRY_LEN) |
/// | `start_put` | never; returns a request | owned, zero-copy |
/// | `put_raw` | never; returns a request | a pointer, zero-copy |
pub struct Endpoint {
    gate: Gate,
    worker: Arc<Shared>,
    conn: ConnId,
    id: EndpointId,
}

impl Endpoint {
    pub(crate) fn connect(worker: &Arc<Shared>, address: &[u8], order: Order) -> Result<Self> {
        let (conn, id, gate) = worker.enter()?.connect(address, order)?;
        Ok(Self { gate, worker: worker.clone(), conn, id })
    }

    /// The name that errors use for this endpoint.
    pub fn id(&self) -> EndpointId {
        self.id
    }

    /// Why the endpoint takes no more operations; `None` while it does.
    pub fn error(&self) -> Option<Error> {
        self.worker.inspect().map_or_else(Some, |engine| engine.endpoint_error(self.conn))
    }

    /// Each device of the worker, with why it was picked or refused and what it has carried. Those
    /// that reach the peer come first, cheapest first.
    pub fn lanes(&self) -> Result<Vec<LaneInfo>> {
        self.worker.inspect()?.lanes(self.conn)
    }

    /// Has [`Worker::progress`](crate::Worker::progress) run `hook` once, when the endpoint fails or
    /// its peer leaves, but not when it is closed or cancelled from this side. It replaces any
    /// earlier hook, and starts connecting, so that an idle endpoint hears of its peer's death too.
    pub fn on_failure(&self, hook: impl FnOnce(Error) + Send + 'static) {
        let hook = Box::new(hook);
        if let Ok(mut engine) = self.worker.enter() {
            engine.on_failure(self.conn, hook);
        }
    }

    /// Orders every earlier operation of this endpoint before every later one. It never blocks.
    #[inline]
    pub fn fence(&self) {
        order_direct_path();
        if !self.gate.is_quiet()
            && let Ok(mut engine) = self.worker.lock()
        {
            engine.fence_endpoint(self.conn);
        }
    }

    /// Waits until every earlier operation is complete here and visible at the target.
    ///
    /// If the deadline passes, the error is [`ErrorKind::TimedOut`] and the endpoint goes on.
    #[inline(always)]
    pub fn flush(&self, deadline: impl Into<Deadline>) -> Result<()> {
        if self.flush_if_quiet() {
            Ok(())
        } else {
            self.flush_and_wait(FlushMode::Remote, deadline.into())
        }
    }

    /// Waits until every earlier operation is complete here, though the target may not have it yet.
    #[inline]
    pub fn flush_local(&self, deadline: impl Into<Deadline>) -> Result<()> {
        if self.gate.is_quiet() {
            Ok(())
        } else {
            self.flush_and_wait(FlushMode::Local, deadline.into())
        }
    }

    /// Abandons every unfinished operation, and waits until their buffers are free, which needs no
    /// help from the peer. The endpoint fails for good, with [`ErrorKind::Cancelled`].
    pub fn flush_cancel(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.flush_and_wait(FlushMode::Cancel, deadline.into())
    }

    /// Starts a flush of the operations posted so far. Any number may be outstanding.
    #[inline(always)]
    pub fn start_flush(&self, mode: FlushMode) -> Result<Request> {
        if mode != FlushMode::Cancel && self.flush_if_quiet() {
            return Ok(Request::done(0));
        }
        self.post_flush(mode).map(|started| Request::new(&self.worker, started))
    }

    /// Flushes the endpoint and ends it, for all its handles. If the deadline passes first, what is
    /// left is cancelled.
    pub fn close(self, deadline: impl Into<Deadline>) -> Result<()> {
        let result = self.clone().start_close(CloseMode::Flush)?.wait(deadline);
        if result.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            self.start_close(CloseMode::Force)?;
        }
        result
    }

    /// Starts ending the endpoint, for all its handles. A forced close always succeeds.
    pub fn start_close(self, mode: CloseMode) -> Result<Request> {
        let started = self.worker.enter()?.close(self.conn, mode)?;
        Ok(Request::new(&self.worker, started))
    }

    /// Flushes, if that needs no more than a barrier. Public for `ucp-capi` only.
    #[doc(hidden)]
    #[inline(always)]
    pub fn flush_if_quiet(&self) -> bool {
        let quiet = self.gate.is_quiet();
        if quiet {
            self.gate.flush();
        }
        quiet
    }

    #[inline(never)]
    fn post_flush(&self, mode: FlushMode) -> Result<Started> {
        self.worker.enter()?.flush_endpoint(self.conn, mode)
    }

    #[inline(never)]
    fn flush_and_wait(&self, mode: FlushMode, deadline: Deadline) -> Result<()> {
        self.worker.finish(self.post_flush(mode)?, deadline)
    }
}

impl Clone for Endpoint {
    fn clone(&self) -> Self {
        // Relaxed, as in `Arc`: this handle keeps the count above zero.
        self.gate.handles().fetch_add(1, Ordering::Relaxed);
        Self { gate: self.gate.clone(), worker: self.worker.clone(), conn: self.conn, id: self.id }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // Pairs with the same in other handles: the last one comes after all their operations.
        if self.gate.handles().fetch_sub(1, Ordering::AcqRel) == 1
            && let Ok(mut engine) = self.worker.enter()
        {
            engine.orphan(self.conn);
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.id.0).finish()
    }
}
