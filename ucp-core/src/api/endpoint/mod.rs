//! The handle to an endpoint: its flushes, its fence and its end. Its operations are beside it.

mod calls;
mod lending;
mod lists;
mod messages;
pub(super) mod post;
mod rma;

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use uct_core::{ConnId, ErrorKind, PeerWaker};

pub use self::{calls::Call, lists::Block};
use super::{Request, Value, request::finish};
use crate::{
    endpoint::{CloseMode, FlushMode},
    engine::Handle,
    error::{Error, Result},
    ids::{EndpointId, PeerId},
    link::LaneInfo,
    request::Started,
    runtime::{Deadline, Shared},
    sync::{EndpointFlags, order_mapped_accesses},
};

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
    flags: EndpointFlags,
    worker: Arc<Shared>,
    conn: ConnId,
    id: EndpointId,
    /// Set by the first signal to mapped memory that finds the endpoint connected.
    peer_waker: OnceLock<Option<PeerWaker>>,
}

impl Endpoint {
    pub(super) fn new(worker: &Arc<Shared>, Handle { conn, id, flags }: Handle) -> Self {
        Self { flags, worker: worker.clone(), conn, id, peer_waker: OnceLock::new() }
    }

    pub(super) fn shared(&self) -> &Shared {
        &self.worker
    }

    pub(super) fn conn(&self) -> ConnId {
        self.conn
    }

    #[inline]
    fn request<T: Value>(&self, posted: post::Posted) -> Result<Request<T>> {
        Ok(Request::new(&self.worker, Some(self.conn), posted?))
    }

    /// The name that errors use for this endpoint.
    pub fn id(&self) -> EndpointId {
        self.id
    }

    /// The peer whose connection it uses, if it is a [reply endpoint](crate::Message::reply_endpoint)
    /// or one that a listener accepted.
    pub fn peer(&self) -> Option<PeerId> {
        self.worker.peek().ok()?.peer_of(self.conn)
    }

    /// Why the endpoint takes no more operations; `None` while it does.
    #[inline]
    pub fn error(&self) -> Option<Error> {
        let engine = self.worker.peek_if_free().map_or_else(|| self.worker.inspect(), Ok);
        engine.map_or_else(Some, |engine| engine.endpoint_error(self.conn))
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
        // After the worker's drop no turn would drop the hook, which may hold this endpoint.
        if let Ok(mut engine) = self.worker.enter()
            && !engine.has_shut_down()
        {
            engine.on_failure(self.conn, hook);
        }
    }

    /// Orders every earlier operation of this endpoint before every later one. It never blocks.
    #[inline]
    pub fn fence(&self) {
        order_mapped_accesses();
        if !self.flags.is_quiet()
            && let Ok(mut engine) = self.worker.lock()
        {
            engine.fence_endpoint(self.conn);
        }
    }

    /// Waits until every earlier operation is complete here and visible at the target.
    ///
    /// If the deadline passes, the error is [`ErrorKind::TimedOut`] and the endpoint goes on.
    #[inline]
    pub fn flush(&self, deadline: impl Into<Deadline>) -> Result<()> {
        if self.flush_mapped() {
            Ok(())
        } else {
            self.flush_and_wait(FlushMode::Remote, deadline.into())
        }
    }

    /// Waits until every earlier operation is complete here, though the target may not have it yet.
    #[inline]
    pub fn flush_local(&self, deadline: impl Into<Deadline>) -> Result<()> {
        if self.flags.is_quiet() {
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
    #[inline]
    pub fn start_flush(&self, mode: FlushMode) -> Result<Request> {
        if mode != FlushMode::Cancel && self.flush_mapped() {
            return Ok(Request::done(0));
        }
        self.post_flush(mode).map(|started| Request::new(&self.worker, None, started))
    }

    /// A request that ends when a `try_` call would be taken, though another thread's may come first.
    pub fn room(&self) -> Result<Request> {
        let started = self.worker.enter()?.await_room(self.conn)?;
        Ok(Request::new(&self.worker, Some(self.conn), started))
    }

    /// Flushes the endpoint and ends it, for all its handles. If the deadline passes first, what is
    /// left is cancelled.
    ///
    /// Messages whose data wait for a receive go on waiting. But on a listener's connection they are cancelled,
    /// and it returns only once the other end has heard.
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
        Ok(Request::new(&self.worker, None, started))
    }

    /// Flushes, if that needs no more than a barrier.
    #[inline]
    pub(super) fn flush_mapped(&self) -> bool {
        self.flags.flush_if_quiet()
    }

    #[inline(never)]
    pub(super) fn post_flush(&self, mode: FlushMode) -> Result<Started> {
        self.worker.enter_to_post()?.flush_endpoint(self.conn, mode)
    }

    #[inline(never)]
    fn flush_and_wait(&self, mode: FlushMode, deadline: Deadline) -> Result<()> {
        finish(&self.worker, Some(self.conn), self.post_flush(mode)?, deadline)
    }
}

impl Clone for Endpoint {
    fn clone(&self) -> Self {
        self.flags.add_handle();
        Self {
            flags: self.flags.clone(),
            worker: self.worker.clone(),
            conn: self.conn,
            id: self.id,
            peer_waker: self.peer_waker.clone(),
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.flags.remove_handle()
            && let Ok(mut engine) = self.worker.enter()
        {
            engine.orphan(self.conn, self.id);
        }
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.id.0).finish()
    }
}
