//! A worker's raw calls.

use std::{fmt, sync::Arc};

use uct_core::{ConnId, ErrorKind};

use super::{Completion, Hook, Memory, Outcome, Posted, Receipt, Ticket};
use crate::{
    api::{self, Claimed, Message, Tags},
    endpoint::FlushMode,
    engine::Engine,
    ids::EndpointId,
    memory::Local,
    protocol::{Stored, Takes},
    request::{Callback, Callbacks, RequestId},
    runtime::{BegunProgress, Deadline, Shared, Sleeping},
};

/// The raw calls of a [`Worker`](api::Worker).
#[derive(Clone, Copy)]
pub struct Worker<'a>(pub(super) &'a api::Worker);

/// The rest of a progress. Until it is finished or dropped, no other call may be made on its worker by
/// this thread, and other threads wait.
#[must_use]
pub struct Progress<'a>(&'a Arc<Shared>, BegunProgress<'a>);

impl Progress<'_> {
    /// Does it, and returns what `progress` would.
    #[inline]
    pub fn finish(self) -> usize {
        self.0.finish_progress(self.1)
    }
}

impl fmt::Debug for Progress<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}

impl api::Worker {
    /// The calls for runtimes.
    #[inline]
    pub fn raw(&self) -> Worker<'_> {
        Worker(self)
    }
}

#[inline]
pub(super) fn receipt(
    worker: &Shared,
    conn: Option<ConnId>,
    post: impl FnOnce(&mut Engine) -> RequestId,
) -> Receipt {
    let mut engine = match worker.enter_to_post() {
        Ok(engine) => engine,
        Err(error) => return Receipt::Ended(error.into()),
    };
    let request = post(&mut engine);
    engine
        .take_outcome(request)
        .map_or(Receipt::Running(Ticket::new(request, conn)), Receipt::Ended)
}

impl<'a> Worker<'a> {
    fn shared(self) -> &'a Arc<Shared> {
        self.0.shared()
    }

    /// Begins a [`progress`](api::Worker::progress), with no call and no lock. With `None` that is over,
    /// and has found nothing.
    #[inline]
    pub fn begin_progress(self) -> Option<Progress<'a>> {
        self.shared().begin_progress().map(|begun| Progress(self.shared(), begun))
    }

    /// As `progress`, but it runs no callback and no packer, and ends no receive. If it has work, the next `progress` counts that.
    pub fn serve(self) -> usize {
        self.shared().serve(Sleeping::Wake)
    }

    /// For a program that is about to [`arm`](api::Worker::arm) and sleep: [serves](Self::serve) until there is
    /// work or a signal, and then says `true`, which stands for [`Armed::Busy`](crate::Armed::Busy).
    ///
    /// It gives up after 50 µs, or the worker's [spin](crate::WorkerBuilder::spin) if that is less. While that
    /// keeps happening, all but one call in 64 return at once.
    pub fn spin_for_work(self) -> bool {
        self.shared().spin_for_work()
    }

    /// Has the [progress thread](crate::WorkerBuilder::progress_thread) leave each poll to `around`. So a runtime
    /// can take a lock of its own before any callback is picked. No callback may call this.
    pub fn wrap_thread_polls(self, around: impl Fn(&mut dyn FnMut()) + Send + 'static) {
        self.shared().wrap_thread_polls(Box::new(around));
    }

    /// Has the next `progress` run `callback`, after those that are due.
    pub fn defer(self, callback: impl FnOnce() + Send + 'static) {
        self.shared().notify(None, Callback::Call(Box::new(callback)));
    }

    /// A flush that has only operations on mapped memory to cover. It takes no lock, or declines.
    #[inline]
    pub fn flush_mapped(self) -> bool {
        self.0.flush_mapped()
    }

    /// Starts a [flush](api::Worker::start_flush).
    #[inline]
    pub fn flush(self, mode: FlushMode) -> Posted {
        Ok(Ticket::of(self.0.post_flush(mode)?, None))
    }

    /// Starts a [receive](api::Worker::receive) of a tagged message.
    #[inline]
    pub fn receive(self, tags: Tags, into: Memory) -> Receipt {
        receipt(
            self.shared(),
            None,
            #[inline(always)]
            |engine| engine.receive_tagged(tags.tag, tags.mask, into.0),
        )
    }

    /// The same with its hook, which isn't called if it ends here: that is a success. It declines if it would have to wait
    /// for the lock, or if the message that it matches takes more than a copy.
    ///
    /// # Safety
    ///
    /// As for [`Memory::contiguous`].
    #[inline(always)]
    pub unsafe fn receive_now(
        self,
        Tags { tag, mask }: Tags,
        into: *mut u8,
        len: usize,
        completion: Completion,
    ) -> Option<Receipt> {
        // SAFETY: the caller's promise.
        let (mut engine, into) =
            (self.shared().enter_if_free()?, unsafe { Local::lent(into, len) });
        Some(match engine.receive_stored(tag, mask, into) {
            Stored::Nothing => Receipt::Running(Ticket::new(
                engine.post_hooked_receive(tag, mask, into, completion),
                None,
            )),
            Stored::Copied { tag, len } => {
                Receipt::Ended(Outcome { error: None, value: len as u64, tag })
            }
            Stored::NeedsRequest => return None,
        })
    }

    /// Starts a receive of a claimed message.
    ///
    /// # Panics
    ///
    /// If another worker claimed it.
    #[inline]
    pub fn receive_claimed(self, mut claimed: Claimed, Memory(into): Memory) -> Receipt {
        assert!(Arc::ptr_eq(claimed.worker(), self.shared()), "the message is another worker's");
        let message = claimed.take();
        if let (Ok(data), Some(mut engine)) =
            (message.contents.data(), self.shared().enter_if_free())
            && into.is_plain_for(data.len())
            && !engine.requests().is_behind()
        {
            into.local().memory().chunk(0, data.len()).copy_from(data);
            let outcome = Outcome { error: None, value: data.len() as u64, tag: message.tag };
            engine.recycle_message(message);
            return Receipt::Ended(outcome);
        }
        receipt(self.shared(), None, |engine| engine.receive_claimed(message, into))
    }

    /// As [`on_message_or_offer`](api::Worker::on_message_or_offer), for every id that has no handler
    /// of its own. No message is then refused.
    pub fn on_other_messages(self, handler: impl FnMut(&mut Message<'_>) + Send + 'static) {
        self.0.set_handler(None, Takes::OffersToo, handler);
    }

    /// Spares long active messages a copy: from now on, a handler may see their data where a process on
    /// this host has put them. It can keep those as an [`InPlace`](super::InPlace). While handlers keep
    /// much, later data are copied.
    ///
    /// # Safety
    ///
    /// No peer on this host writes to the memory that it shares with this worker, but through rucx.
    pub unsafe fn leave_data_in_place(self) {
        drop(self.shared().peek().map(|mut engine| engine.inbox().leaves_in_place = true));
    }

    /// Takes back the data of a message or a stream, so that a later message needs no allocation.
    #[inline]
    pub fn recycle(self, data: Vec<u8>) {
        drop(self.shared().enter_to_post().map(|mut engine| engine.recycle(data)));
    }

    /// Up to `most` endpoints whose streams have received bytes since they were last named here, and still
    /// have some. None is named twice.
    pub fn take_readable(self, most: usize) -> Vec<EndpointId> {
        self.shared().peek().map(|mut engine| engine.take_readable(most)).unwrap_or_default()
    }
}

/// Calls on tickets.
impl Worker<'_> {
    /// Takes the outcome, if the operation has ended. That spends the ticket. It makes no progress.
    ///
    /// # Safety
    ///
    /// The ticket is this worker's, and isn't spent or hooked.
    #[inline(always)]
    pub unsafe fn test(self, ticket: &Ticket) -> Option<Outcome> {
        match self.shared().peek() {
            Ok(mut engine) => engine.take_awaited(ticket.request()),
            Err(error) => Some(error.into()),
        }
    }

    /// As [`test`](Self::test), with no call and no lock: whether the operation has succeeded, or
    /// `None` if that is for `test` to say.
    ///
    /// # Safety
    ///
    /// As for `test`.
    #[inline(always)]
    pub unsafe fn test_if_plain(self, ticket: &Ticket) -> Option<Option<Outcome>> {
        self.shared().peek_if_free()?.requests().take_if_plain(ticket.request())
    }

    /// Makes progress until the operation has ended.
    ///
    /// # Safety
    ///
    /// As for [`test`](Self::test).
    pub unsafe fn wait(self, ticket: Ticket) -> Outcome {
        loop {
            match self.shared().wait_for_request(ticket.request(), Deadline::NEVER) {
                Ok(Some(outcome)) => return outcome,
                Ok(None) => {}
                Err(error) => return error.into(),
            }
        }
    }

    /// Has `progress` call `hook` when the operation has ended, never before this call returns. The
    /// ticket then serves only to [`cancel`](Self::cancel), until the hook is called.
    ///
    /// # Safety
    ///
    /// As for [`test`](Self::test).
    #[inline(always)]
    pub unsafe fn hook(self, ticket: &Ticket, hook: Hook) {
        #[cold]
        #[inline(never)]
        fn notify(worker: &Shared, request: RequestId, hook: Hook) {
            worker.notify(Some(request), Callback::Ended(hook, Outcome::default()));
        }

        let engine = self.shared().peek_if_free();
        if !engine.is_some_and(|mut engine| {
            engine.requests().hook_if_running(ticket.request(), Completion::InOrder(hook))
        }) {
            notify(self.shared(), ticket.request(), hook);
        }
    }

    /// As [`hook`](Self::hook), but `hook` is called as soon as the operation ends: inside the worker,
    /// on any thread, and perhaps within this call. So it should only store the outcome.
    ///
    /// # Safety
    ///
    /// As for [`test`](Self::test). The operation is no flush or close, and has no [`Packer`](super::Packer).
    /// The hook doesn't panic.
    #[inline(always)]
    pub unsafe fn mark(self, ticket: &Ticket, hook: Hook) {
        #[cold]
        #[inline(never)]
        fn mark(worker: &Shared, request: RequestId, hook: Hook) {
            drop(worker.peek().map(|mut engine| engine.requests().mark(request, hook)));
        }

        let engine = self.shared().peek_if_free();
        if !engine.is_some_and(|mut engine| {
            engine.requests().hook_if_running(ticket.request(), Completion::AtOnce(hook))
        }) {
            mark(self.shared(), ticket.request(), hook);
        }
    }

    /// [Detaches](Self::detach) an operation that was [marked](Self::mark) with `hook`, unless that has
    /// been called. Either way it won't be.
    #[inline]
    pub fn unmark(self, ticket: Ticket, hook: Hook) {
        if let Ok(mut engine) = self.shared().peek() {
            ticket.unmark(&mut engine, hook);
        }
    }

    /// The same with no call and no lock, or nothing after `false`.
    #[inline]
    pub fn unmark_if_free(self, ticket: &Ticket, hook: Hook) -> bool {
        let Some(mut engine) = self.shared().peek_if_free() else { return false };
        ticket.unmark(&mut engine, hook);
        true
    }

    /// Lets the operation run on, with nobody to hear of its end. Flushes still cover it.
    ///
    /// # Safety
    ///
    /// As for [`test`](Self::test).
    #[inline]
    pub unsafe fn detach(self, ticket: Ticket) {
        drop(
            self.shared().peek().map(|mut engine| engine.requests().detach(ticket.request(), None)),
        );
    }

    /// Ends the operation with [`ErrorKind::Cancelled`] if nothing of it has gone out or come in. Then
    /// the outcome comes here and not to the hook, which spends the ticket.
    ///
    /// # Safety
    ///
    /// The ticket is this worker's, and isn't spent or one with no slot. `hook` is the one that it was
    /// given, if any.
    pub unsafe fn cancel(self, ticket: &Ticket, hook: Option<Hook>) -> Option<Outcome> {
        let mut engine = self.shared().enter().ok()?;
        // Before the hook is taken off, so that it still hears of a receive that has its message.
        engine.requests().release_receives();
        // Once its hook is due, the slot may be another operation's.
        let is_mark =
            hook.map_or(Some(false), |hook| engine.requests().unhook(ticket.request(), hook))?;
        if engine.cancel(ticket.conn(), ticket.request(), ErrorKind::Cancelled) {
            return engine.take_outcome(ticket.request());
        }
        match is_mark {
            true => engine.requests().mark(ticket.request(), hook?),
            false => drop(
                engine
                    .requests()
                    .notify(ticket.request(), Callback::Ended(hook?, Outcome::default())),
            ),
        }
        None
    }

    /// Whether the operation has ended, though [`test`](Self::test) may still wait for hooks to run.
    ///
    /// # Safety
    ///
    /// As for `test`.
    pub unsafe fn has_ended(self, ticket: &Ticket) -> bool {
        self.shared()
            .peek()
            .map_or(true, |mut engine| engine.requests().is_settled(ticket.request()))
    }

    /// Whether an operation that a flush would wait for still uses its [`Memory`]. It looks at every endpoint.
    pub fn borrows(self) -> bool {
        self.shared().peek().is_ok_and(|engine| engine.borrows())
    }

    /// Calls the hooks that are due and that `is_wanted`, by their argument and outcome, ahead of their turn.
    /// Packers that are done are dropped too. It leaves those that another thread is about to call. `is_wanted` runs inside the worker.
    pub fn call_due_hooks(self, is_wanted: impl FnMut(*mut (), &Outcome) -> bool) {
        self.call_early(|callbacks| callbacks.take_hooks(false, is_wanted));
    }

    /// The same, but it calls none if this thread's running progress has yet to call one that `is_wanted`,
    /// or if more than 64 callbacks are due. It says whether it called any.
    pub fn call_new_hooks(self, is_wanted: impl FnMut(*mut (), &Outcome) -> bool) -> bool {
        self.call_early(|callbacks| callbacks.take_hooks(true, is_wanted))
    }

    /// As `call_due_hooks`, for one.
    pub fn call_if_due(self, hook: Hook) {
        self.call_early(|callbacks| callbacks.take_hook(hook));
    }

    fn call_early<T: IntoIterator<Item = Callback>>(
        self,
        take: impl FnOnce(&mut Callbacks) -> T,
    ) -> bool {
        let Ok(mut engine) = self.shared().peek() else { return false };
        engine.requests().release_receives();
        let due = take(&mut engine.requests().callbacks);
        drop(engine);
        let has_called = due.into_iter().map(Callback::run).count() > 0;
        if has_called && let Ok(mut engine) = self.shared().peek() {
            engine.requests().callbacks.count_taken();
        }
        has_called
    }
}

impl fmt::Debug for Worker<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
