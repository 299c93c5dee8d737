//! The handle to a worker.

mod builder;
mod flush_all;
mod signals;

use std::{fmt, os::fd::BorrowedFd, sync::Arc};

use uct_core::ErrorKind;

pub use self::{builder::WorkerBuilder, flush_all::flush_all};
use super::{Context, Endpoint, Message, Request, request::finish};
use crate::{
    endpoint::{FlushMode, Order},
    engine::{Armed, Dial, PeerInfo, Snapshot},
    error::{Error, Result},
    ids::PeerId,
    protocol::{Run, Takes},
    request::Started,
    runtime::{Arrived, Deadline, Handler, Shared, Wakeup},
    sync::order_mapped_accesses,
};

/// One thread's share of a context: its endpoints, its requests, and the progress that moves them.
///
/// A worker and all that is made from it can be sent to and shared between threads. While one thread
/// alone uses it, no call takes a lock or runs a locked instruction for that. When threads take
/// turns it uses a mutex, so for speed give each thread a worker of its own.
///
/// Clones are handles to the same worker. Dropping the last cancels what hasn't been flushed, runs
/// the last callbacks, and tells peers that it left in order.
pub struct Worker {
    shared: Arc<Shared>,
    context: Context,
}

impl Worker {
    pub(super) fn new(shared: &Arc<Shared>, context: &Context) -> Self {
        shared.add_handle();
        Self { shared: shared.clone(), context: context.clone() }
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The packed address, for a peer's [`connect`](Self::connect). Whoever has it may connect.
    pub fn address(&self) -> &[u8] {
        &self.shared.address
    }

    /// Makes an endpoint to the worker with this address, which may be this one.
    ///
    /// It fails at once if the address is damaged or no transport can reach it. The connection itself
    /// is made on first use, and operations wait for it in order.
    pub fn connect(&self, address: &[u8]) -> Result<Endpoint> {
        self.connect_ordered(address, Order::Relaxed)
    }

    /// As [`connect`](Self::connect), for an endpoint whose operations keep this order.
    pub fn connect_ordered(&self, address: &[u8], order: Order) -> Result<Endpoint> {
        let handle = self.shared.enter()?.connect(Dial::Paired(address), order)?;
        Ok(Endpoint::new(&self.shared, handle))
    }

    /// Moves operations on, serves peers, and runs the callbacks that are due. Returns zero if there
    /// was nothing to do. Every blocking call does this as it waits.
    #[inline]
    pub fn progress(&self) -> usize {
        self.shared.progress()
    }

    /// A [`fence`](Endpoint::fence) on every endpoint, in constant time.
    #[inline]
    pub fn fence(&self) {
        order_mapped_accesses();
        if !self.shared.flags.is_quiet()
            && let Ok(mut engine) = self.shared.lock()
        {
            engine.fence_worker();
        }
    }

    /// A [`flush`](Endpoint::flush) of every endpoint, at a cost that follows those with work.
    ///
    /// It waits for all of them, and then fails if any has lost an operation, even one that is closed
    /// or dropped by now. [`Error::losses`] names each, unless a worker flush had returned it before
    /// this one began.
    #[inline]
    pub fn flush(&self, deadline: impl Into<Deadline>) -> Result<()> {
        if self.flush_mapped() {
            Ok(())
        } else {
            self.flush_and_wait(FlushMode::Remote, deadline.into())
        }
    }

    /// A [`flush_local`](Endpoint::flush_local) of every endpoint. It fails as [`flush`](Self::flush)
    /// does.
    pub fn flush_local(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.flush_and_wait(FlushMode::Local, deadline.into())
    }

    /// A [`flush_cancel`](Endpoint::flush_cancel) of every endpoint with unfinished operations. It
    /// fails as [`flush`](Self::flush) does, so its error names those that lost one by it.
    pub fn flush_cancel(&self, deadline: impl Into<Deadline>) -> Result<()> {
        self.flush_and_wait(FlushMode::Cancel, deadline.into())
    }

    /// Starts a flush of the operations posted so far. Any number may be outstanding, and those of one
    /// mode end in order.
    #[inline]
    pub fn start_flush(&self, mode: FlushMode) -> Result<Request> {
        if mode == FlushMode::Remote && self.flush_mapped() {
            return Ok(Request::done(0));
        }
        self.post_flush(mode).map(|started| Request::new(&self.shared, None, started))
    }

    /// Flushes, if that needs no more than a barrier.
    #[inline]
    pub(super) fn flush_mapped(&self) -> bool {
        let quiet = self.shared.flags.is_quiet() && !self.shared.is_alarmed();
        if quiet {
            self.shared.flags.flush();
        }
        quiet
    }

    #[inline(never)]
    pub(super) fn post_flush(&self, mode: FlushMode) -> Result<Started> {
        self.shared.enter_to_post()?.flush_worker(mode)
    }

    #[inline(never)]
    fn flush_and_wait(&self, mode: FlushMode, deadline: Deadline) -> Result<()> {
        finish(&self.shared, None, self.post_flush(mode)?, deadline)
    }

    /// Has [`progress`](Self::progress) give `handler` each message [sent](Endpoint::send) with this
    /// id, in place of any earlier handler. Set it before peers learn the address.
    ///
    /// Callbacks of all kinds run one at a time, with nothing locked, and may post operations. If one
    /// blocks, operations move on, but other callbacks wait. So reply with
    /// [`start_send`](Endpoint::start_send): two handlers that block on each other's credit never end.
    pub fn on_message(&self, id: u16, handler: impl FnMut(&mut Message<'_>) + Send + 'static) {
        self.set_handler(Some(id), Takes::WholeMessages, handler);
    }

    /// As [`on_message`](Self::on_message), but the handler is also given [offers](Endpoint::start_offer)
    /// as they are, to [claim](Message::claim). Any other handler is given one when its data have come;
    /// but one that had arrived for this handler is refused, if such a handler has replaced it since.
    pub fn on_message_or_offer(
        &self,
        id: u16,
        handler: impl FnMut(&mut Message<'_>) + Send + 'static,
    ) {
        self.set_handler(Some(id), Takes::OffersToo, handler);
    }

    pub(super) fn set_handler(
        &self,
        id: Option<u16>,
        takes: Takes,
        mut handler: impl FnMut(&mut Message<'_>) + Send + 'static,
    ) {
        let context = self.context.clone();
        let handler: Handler = Box::new(move |worker, run| {
            let arrived = &Arrived { worker, sender: run.sender, pins: run.pins };
            if takes == Takes::WholeMessages && run.is_offer() {
                return refuse_offer(run, arrived, &context);
            }
            run.handle(
                #[inline(always)]
                |info, bytes, body| {
                    handler(&mut Message::new(arrived, (info, bytes, body), &context));
                    !worker.have_handlers_changed()
                },
            )
        });
        self.shared.set_handler(id, Some((takes, handler)));
    }

    /// Removes a handler. Messages for it that have arrived are dropped, and later ones are refused.
    pub fn remove_handler(&self, id: u16) {
        self.shared.set_handler(Some(id), None);
    }

    /// The connections that other workers have made to this one and used, oldest first. A peer that only
    /// reaches mapped memory, or memory behind an adapter, may have none.
    pub fn peers(&self) -> Vec<PeerInfo> {
        self.shared.inspect().map(|engine| engine.peers()).unwrap_or_default()
    }

    /// Drops a peer's connection, and says whether it had one. From then on nothing that came over it
    /// is applied, and the peer's endpoint fails. The peer may connect again, and keys still serve it.
    pub fn evict(&self, peer: PeerId) -> bool {
        self.shared.enter().is_ok_and(|mut engine| engine.evict(peer))
    }

    /// Has [`progress`](Self::progress) run `hook` once for each of the [`peers`](Self::peers) that has
    /// left, died or been evicted, with the reason. It replaces any earlier hook.
    ///
    /// By then the peer's messages have been handled, and nothing more of its is applied. To be sure
    /// of that for mapped memory and an adapter's writes, revoke its keys too.
    pub fn on_peer_gone(&self, hook: impl Fn(PeerInfo, Error) + Send + Sync + 'static) {
        let hook = Arc::new(hook);
        drop(self.shared.peek().map(|mut engine| engine.on_peer_gone(hook)));
    }

    /// What each endpoint and peer is doing, and what it waits for. Any thread may ask, while another
    /// is stuck in a call.
    pub fn snapshot(&self) -> Result<Snapshot> {
        Ok(self.shared.peek()?.snapshot())
    }

    /// Makes progress until `condition` holds: spins briefly, then sleeps.
    ///
    /// A peer's RDMA write wakes nobody, nor does its direct store unless that is a put-with-signal. So
    /// the sleep is in naps, which grow with the wait: to 5 ms in its first 300 ms, and then to at most
    /// 20 ms.
    #[inline]
    pub fn wait_until(
        &self,
        deadline: impl Into<Deadline>,
        mut condition: impl FnMut() -> bool,
    ) -> Result<()> {
        let held = condition()
            || self.shared.wait(deadline.into(), Wakeup::Unannounced, &mut condition)?;
        held.then_some(()).ok_or_else(|| timed_out("the condition held"))
    }

    /// Makes progress until there has been something to do, or a [`signal`](Self::signal): spins
    /// briefly, then sleeps.
    ///
    /// Work of the progress thread counts as a signal. What your other threads did before this call
    /// doesn't count, so with those use [`wait_until`](Self::wait_until).
    pub fn wait(&self, deadline: impl Into<Deadline>) -> Result<()> {
        let work = || self.shared.peek().map_or(0, |engine| engine.work_done());
        let before = work();
        let happened = self.shared.wait(deadline.into(), Wakeup::Announced, &mut || {
            self.shared.take_signal() || work() != before
        })?;
        happened.then_some(()).ok_or_else(|| timed_out("anything happened"))
    }

    /// Ends one [`wait`](Self::wait) or one sleep on the [`descriptor`](Self::descriptor), now or
    /// when it next begins. It is cheap from any thread.
    pub fn signal(&self) {
        // A C program may destroy the worker as soon as its sleeper wakes.
        self.shared.clone().signal();
    }

    /// A descriptor for your own event loop, the same for the worker's life. Call
    /// [`progress`](Self::progress) until it returns zero, then [`arm`](Self::arm), then wait until
    /// this is readable. If several threads wait for it, an event may wake only one.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.shared.descriptor()
    }

    /// Prepares to sleep on the [`descriptor`](Self::descriptor), and says whether you may.
    pub fn arm(&self) -> Result<Armed> {
        self.shared.arm_descriptor()
    }

    /// Promises that something keeps calling [`progress`](Self::progress) while the returned value
    /// lives, so that futures can sleep rather than do so themselves.
    pub fn promise_progress(&self) -> ProgressPromise {
        self.shared.promise_progress();
        ProgressPromise(self.shared.clone())
    }
}

#[cold]
fn timed_out(before: &str) -> Error {
    Error::new(ErrorKind::TimedOut, format!("the deadline passed before {before}"))
}

impl Clone for Worker {
    fn clone(&self) -> Self {
        Self::new(&self.shared, &self.context)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.shared.remove_handle();
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("context", self.context()).finish_non_exhaustive()
    }
}

/// See [`Worker::promise_progress`]. Dropping it withdraws the promise.
#[must_use = "the promise lasts only as long as this value"]
pub struct ProgressPromise(Arc<Shared>);

impl Drop for ProgressPromise {
    fn drop(&mut self) {
        self.0.withdraw_promise();
    }
}

impl fmt::Debug for ProgressPromise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProgressPromise").finish_non_exhaustive()
    }
}

/// It arrived for an earlier handler. Later messages haven't waited for its data, so those can't come in order.
#[cold]
fn refuse_offer(run: &mut Run<'_>, arrived: &Arrived<'_>, context: &Context) -> usize {
    /// As in UCX.
    const UNSUPPORTED: i32 = -22;
    tracing::warn!(id = run.id(), "an offer is refused: its handler takes only whole messages");
    run.handle(|info, bytes, body| {
        Message::new(arrived, (info, bytes, body), context).claim().decline(UNSUPPORTED);
        false
    })
}
