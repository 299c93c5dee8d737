//! The handle to a worker.

mod builder;
mod callbacks;
mod flush_all;
mod progress_thread;
mod shared;
mod shortcuts;
mod sleep;
mod wait;

use std::{
    fmt,
    os::fd::BorrowedFd,
    sync::{Arc, atomic::Ordering},
};

use uct_core::ErrorKind;

pub use self::{builder::WorkerBuilder, callbacks::Message, flush_all::flush_all, sleep::Armed};
pub(crate) use self::{shared::Shared, shortcuts::Look};
use self::{shared::Sleeping, wait::Wakeup};
use crate::{
    Context, Deadline, Endpoint, Error, FlushMode, Order, Request, Result, engine::Started,
    gate::order_direct_path,
};

/// One thread's share of a context: its endpoints, its requests, and the progress that moves them.
///
/// A worker and all that is made from it can be sent to and shared between threads. While one thread
/// alone uses it, no call takes a lock or runs a locked instruction for that. When threads take
/// turns it uses a mutex, so for speed give each thread a worker of its own.
///
/// Clones are handles to the same worker. Dropping the last cancels what hasn't been flushed, runs
/// the last callbacks, and tells peers that it left in order.
pub struct Worker(Arc<Shared>);

impl Worker {
    fn new(shared: &Arc<Shared>) -> Self {
        // Relaxed, as in `Arc`. A count that rises again from zero only repeats the shutdown.
        shared.handles.fetch_add(1, Ordering::Relaxed);
        Self(shared.clone())
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0
    }

    /// The context that it belongs to.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The packed address, for a peer's [`connect`](Self::connect). Whoever has it may connect.
    pub fn address(&self) -> &[u8] {
        &self.0.address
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
        Endpoint::connect(&self.0, address, order)
    }

    /// Moves operations on, serves peers, and runs the callbacks that are due. Returns zero if there
    /// was nothing to do. Every blocking call does this as it waits.
    #[inline]
    pub fn progress(&self) -> usize {
        self.0.progress()
    }

    /// Stands for a [`progress`](Self::progress) that returns zero, or does nothing and says `false`.
    /// Public for `ucp-capi` only.
    #[doc(hidden)]
    #[inline(always)]
    pub fn progress_if_calm(&self) -> bool {
        self.0.note_poll();
        self.0.is_calm()
    }

    /// The rest of [`progress`](Self::progress), after that. Public for `ucp-capi` only.
    #[doc(hidden)]
    #[inline(always)]
    pub fn progress_unless_calm(&self) -> usize {
        self.0.poll_transports(Sleeping::Wake).work
    }

    /// As [`progress`](Self::progress), but callbacks stay due. Public for `ucp-capi` only.
    #[doc(hidden)]
    pub fn progress_without_callbacks(&self) {
        if let Ok(mut state) = self.0.enter() {
            state.work_done += state.poll();
        }
    }

    /// Has progress wake `waker`, after the callbacks that are due, and says whether it will. Public
    /// for `ucp-capi` only.
    #[doc(hidden)]
    pub fn wake_after_callbacks(&self, waker: &std::task::Waker) -> bool {
        self.0.notify(None, crate::engine::Callback::Wake(waker.clone()))
    }

    /// A [`fence`](Endpoint::fence) on every endpoint, in constant time.
    #[inline]
    pub fn fence(&self) {
        order_direct_path();
        if !self.0.beacon.is_quiet()
            && let Ok(mut engine) = self.0.lock()
        {
            engine.fence_worker();
        }
    }

    /// A [`flush`](Endpoint::flush) of every endpoint, at a cost that follows those with work.
    ///
    /// It waits for all of them, and then fails if any has lost an operation, even one that is closed
    /// or dropped by now. [`Error::losses`] names each, unless a worker flush had returned it before
    /// this one began.
    #[inline(always)]
    pub fn flush(&self, deadline: impl Into<Deadline>) -> Result<()> {
        if self.flush_if_quiet() {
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
    #[inline(always)]
    pub fn start_flush(&self, mode: FlushMode) -> Result<Request> {
        if mode == FlushMode::Remote && self.flush_if_quiet() {
            return Ok(Request::done(0));
        }
        self.post_flush(mode).map(|started| Request::new(&self.0, started))
    }

    /// Flushes, if that needs no more than a barrier. Public for `ucp-capi` only.
    #[doc(hidden)]
    #[inline(always)]
    pub fn flush_if_quiet(&self) -> bool {
        let quiet = self.0.beacon.is_quiet() && !self.0.alarm.is_raised();
        if quiet {
            self.0.beacon.flush();
        }
        quiet
    }

    #[inline(never)]
    fn post_flush(&self, mode: FlushMode) -> Result<Started> {
        self.0.enter()?.flush_worker(mode)
    }

    #[inline(never)]
    fn flush_and_wait(&self, mode: FlushMode, deadline: Deadline) -> Result<()> {
        self.0.finish(self.post_flush(mode)?, deadline)
    }

    /// Has [`progress`](Self::progress) give `handler` each message [sent](Endpoint::send) with this
    /// id, in place of any earlier handler. Set it before peers learn the address.
    ///
    /// Callbacks of all kinds run one at a time, with nothing locked, and may post operations. If one
    /// blocks, operations move on, but other callbacks wait. So reply with
    /// [`start_send`](Endpoint::start_send): two handlers that block on each other's credit never end.
    pub fn on_message(&self, id: u16, handler: impl FnMut(&mut Message<'_>) + Send + 'static) {
        let handler = Box::new(handler);
        drop(self.0.lock().map(|mut engine| engine.set_handler(id, Some(handler))));
    }

    /// Removes a handler. Messages for it that have arrived are dropped, and later ones are refused.
    pub fn remove_handler(&self, id: u16) {
        drop(self.0.lock().map(|mut engine| engine.set_handler(id, None)));
    }

    /// Makes progress until `condition` holds: spins briefly, then sleeps.
    ///
    /// A peer's direct store or RDMA write wakes nobody, so the sleep is in naps, which grow with the
    /// wait: to 5 ms in its first 300 ms, and then to at most 20 ms.
    #[inline]
    pub fn wait_until(
        &self,
        deadline: impl Into<Deadline>,
        mut condition: impl FnMut() -> bool,
    ) -> Result<()> {
        let held =
            condition() || self.0.wait(deadline.into(), Wakeup::Unannounced, &mut condition)?;
        held.then_some(()).ok_or_else(|| timed_out("the condition held"))
    }

    /// Makes progress until there has been something to do, or a [`signal`](Self::signal): spins
    /// briefly, then sleeps.
    ///
    /// Work of the progress thread counts as a signal. What your other threads did before this call
    /// doesn't count, so with those use [`wait_until`](Self::wait_until).
    pub fn wait(&self, deadline: impl Into<Deadline>) -> Result<()> {
        let work = || self.0.lock().map_or(0, |engine| engine.work_done);
        let before = work();
        let happened = self.0.wait(deadline.into(), Wakeup::Announced, &mut || {
            self.0.take_signal() || work() != before
        })?;
        happened.then_some(()).ok_or_else(|| timed_out("anything happened"))
    }

    /// Ends one [`wait`](Self::wait) or one sleep on the [`descriptor`](Self::descriptor), now or
    /// when it next begins. It is cheap from any thread.
    pub fn signal(&self) {
        self.0.signal();
    }

    /// A descriptor for your own event loop, the same for the worker's life. Call
    /// [`progress`](Self::progress) until it returns zero, then [`arm`](Self::arm), then wait until
    /// this is readable. It is for one sleeper at a time.
    pub fn descriptor(&self) -> Result<BorrowedFd<'_>> {
        self.0.descriptor()
    }

    /// Prepares to sleep on the [`descriptor`](Self::descriptor), and says whether you may.
    pub fn arm(&self) -> Result<Armed> {
        self.0.arm_descriptor()
    }

    /// Promises that something keeps calling [`progress`](Self::progress) while the returned value
    /// lives, so that futures can sleep rather than do so themselves.
    pub fn promise_progress(&self) -> ProgressPromise {
        // Relaxed: a future that misses the promise makes progress itself once more.
        self.0.drivers.fetch_add(1, Ordering::Relaxed);
        ProgressPromise(self.0.clone())
    }
}

#[cold]
fn timed_out(before: &str) -> Error {
    Error::new(ErrorKind::TimedOut, format!("the deadline passed before {before}"))
}

impl Clone for Worker {
    fn clone(&self) -> Self {
        Self::new(&self.0)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.0.is_forked() {
            // The transports are the parent's, so they must never be dropped here.
            std::mem::forget(self.0.clone());
        // Pairs with the same in other handles: the last one comes after all their calls.
        } else if self.0.handles.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.0.shut_down();
        }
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
        // Relaxed: a future sets its waker, and this takes the wakers, under the engine's lock.
        if self.0.drivers.fetch_sub(1, Ordering::Relaxed) == 1 {
            let wakers = self.0.lock().map(|mut engine| engine.requests().wakers());
            wakers.into_iter().flatten().for_each(std::task::Waker::wake);
        }
    }
}

impl fmt::Debug for ProgressPromise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProgressPromise").finish_non_exhaustive()
    }
}
