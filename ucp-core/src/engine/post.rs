//! The general way in for an operation: admitted, and then sent or queued.

use std::mem;

use uct_core::{ConnId, ErrorKind};

use super::Engine;
use crate::{
    endpoint::{Keep, Posting},
    error::{Error, Result, TryError},
    request::{Kept, Outcome, RequestId, Started},
    trace,
};

/// A caller that never waits makes the transport's progress itself, once in this many stalled calls.
const POLL_EVERY: usize = 16;

impl Engine {
    /// Accepts operations as one request, or refuses them all. They use the memory of `kept`.
    #[inline]
    pub(crate) fn post<'a>(
        &mut self,
        conn: ConnId,
        postings: impl AsRef<[Posting<'a>]> + IntoIterator<Item = Posting<'a>>,
        keep: Keep,
        kept: Option<Kept>,
    ) -> Result<Started, TryError> {
        self.failing_on_panic(conn, |engine| {
            let admitted = engine.admit(conn, postings.as_ref(), keep);
            if !matches!(admitted, Ok(true)) {
                if let Some(Kept::Cursor(mut cursor)) = kept {
                    cursor.discard();
                }
                return admitted.map(|_| Started::Done(0));
            }
            let (ep, env) = (&mut *engine.endpoints[conn.into()], &mut engine.env);
            let request =
                matches!(keep, Keep::Memory | Keep::Least).then(|| env.res.requests.open());
            request
                .zip(kept)
                .into_iter()
                .for_each(|(request, kept)| env.res.requests.keep(request, kept));
            trace::event!(
                TRACE,
                endpoint = ep.id().map(tracing::field::display),
                request = request.map(tracing::field::debug),
                "request posted"
            );
            let (mut is_accepted, mut is_out, mut is_mapped) = (false, true, false);
            for (mut op, key) in postings {
                op.request = request;
                is_mapped |= key.is_some_and(|key| key.is_mapped());
                is_out &= ep.submit((op, key), keep, is_accepted, env);
                is_accepted |= ep.is_alive();
            }
            Ok(engine.finish_post(conn, request, is_out, is_mapped)?)
        })
    }

    fn admit(
        &mut self,
        conn: ConnId,
        postings: &[Posting<'_>],
        keep: Keep,
    ) -> Result<bool, TryError> {
        let ep = &mut self.endpoints[conn.into()];
        let has_windows = ep.paths.association().is_some_and(|it| it.link.has_windows());
        if (matches!(keep, Keep::Least | Keep::Copy) || (keep == Keep::Memory && has_windows))
            && ep.queued() % POLL_EVERY == 1
            && let Some(iface) =
                ep.paths.lanes.first().map(|lane| lane.iface()).or(ep.inbound().map(|it| it.0))
        {
            self.poll_unasked(iface);
        }
        // Asking for room may have failed the connection, which then takes no device's operation either.
        let association = self.endpoints[conn.into()].paths.association();
        if association.is_some_and(|it| it.link.error().is_some()) {
            self.advance(conn);
        }
        let admitted = self.endpoints[conn.into()].admit(postings, keep, &mut self.env);
        if let Err(TryError::Failed(_)) = admitted {
            self.advance(conn);
        }
        admitted
    }

    fn poll_unasked(&mut self, iface: usize) {
        self.in_background(|engine| engine.poll_one(iface));
    }

    fn finish_post(
        &mut self,
        conn: ConnId,
        request: Option<RequestId>,
        is_out: bool,
        is_mapped: bool,
    ) -> Result<Started> {
        self.env.res.requests.settle(request, Ok(()));
        self.endpoints[conn.into()].note_operation(&mut self.env);
        self.advance_after_call(conn);
        if is_mapped {
            self.look_for_acknowledgement(conn);
        }
        match request {
            Some(request) => self.conclude(request),
            None if is_out => Ok(Started::Done(0)),
            None => self.endpoints[conn.into()].check_open().map(|()| Started::Done(0)),
        }
    }

    /// After an operation on mapped memory found records ahead of it. Their acknowledgement opens the
    /// mapped route again, and a loop of such operations may never poll for it.
    fn look_for_acknowledgement(&mut self, conn: ConnId) {
        let (ep, res) = (&mut self.endpoints[conn.into()], &mut self.env.res);
        let is_alive = ep.is_alive();
        let Some(association) = ep.paths.association_mut() else { return };
        let position = association.link.last_ordered();
        if is_alive && !association.has_applied(position) {
            let iface = association.link.iface();
            // A failure is the link's news.
            let _ = association.link.ask(position, &mut res.ifaces, &mut res.requests);
            self.poll_unasked(iface);
            self.advance(conn);
        }
    }

    /// Runs a call that gives the endpoint memory of the caller's, or takes it back. If a transport
    /// panics in it, the endpoint fails, and so never touches that memory.
    #[inline(always)]
    pub(super) fn failing_on_panic<R>(
        &mut self,
        conn: ConnId,
        call: impl FnOnce(&mut Self) -> R,
    ) -> R {
        self.mending_on_panic(call, |engine| {
            let ep = &mut engine.endpoints[conn.into()];
            ep.abort(Error::new(ErrorKind::Cancelled, "a call on it panicked"));
            ep.schedule(&mut engine.runnable);
        })
    }

    /// Runs `mend` if `call` panics, and has the next poll look at everything.
    #[inline(always)]
    pub(super) fn mending_on_panic<R>(
        &mut self,
        call: impl FnOnce(&mut Self) -> R,
        mend: impl Fn(&mut Self),
    ) -> R {
        struct Unwinding<'a, F: Fn(&mut Engine)>(&'a mut Engine, F);

        impl<F: Fn(&mut Engine)> Drop for Unwinding<'_, F> {
            #[cold]
            fn drop(&mut self) {
                self.1(self.0);
                self.0.dismiss_lookout();
            }
        }

        let unwinding = Unwinding(self, mend);
        let result = call(unwinding.0);
        mem::forget(unwinding);
        result
    }

    /// Takes back a request of which nothing has gone out or come in, and says whether it was one.
    /// `conn` is its endpoint, unless it is a receive of a tagged message or a wait for a signal.
    pub(crate) fn cancel(
        &mut self,
        conn: Option<ConnId>,
        request: RequestId,
        why: ErrorKind,
    ) -> bool {
        self.env.res.requests.release_receives();
        let res = &mut self.env.res;
        if res.requests.is_settled(request) || res.requests.has_begun(request) {
            return false;
        }
        let error = Error::taken_back(why);
        let Some(conn) = conn else {
            let receive = res.matcher.cancel(request);
            return receive.map(|it| it.finish(Err(error.clone()), &mut res.requests)).is_some()
                || self.end_signal_waits(Some(request), &error);
        };
        let is_cancelled = self.endpoints.get_mut(conn.into()).is_some_and(|ep| {
            res.streams.cancel(ep.paths.pair(), request, &error, &mut res.requests)
                || ep.cancel(request, &error, &mut res.requests)
        });
        self.advance(conn);
        is_cancelled
    }

    /// Gives up on a blocking call on an endpoint. Afterwards the engine has no pointer to its memory.
    #[cold]
    pub(crate) fn recall(&mut self, conn: ConnId, request: RequestId) -> Outcome {
        self.failing_on_panic(conn, |engine| {
            let waits_for = engine.describe_wait(Some(conn));
            engine.cancel(Some(conn), request, ErrorKind::TimedOut);
            let (ep, res) = (&mut engine.endpoints[conn.into()], &mut engine.env.res);
            if !res.requests.is_settled(request) {
                let error = ep.recall(request, &waits_for, &mut res.requests);
                res.streams.cancel(ep.paths.pair(), request, &error, &mut res.requests);
                if !res.requests.is_settled(request) {
                    drop(res.requests.detach(request, None));
                    engine.advance(conn);
                    return error.into();
                }
            }
            let mut outcome = res.requests.take_settled(request);
            outcome.error = outcome.error.map(|error| {
                if error.was_taken_back() { error.with_note(&waits_for) } else { error }
            });
            engine.advance(conn);
            outcome
        })
    }

    /// A request that ends when a `try_` call would be taken.
    pub(crate) fn await_room(&mut self, conn: ConnId) -> Result<Started> {
        let (ep, requests) = (&mut self.endpoints[conn.into()], &mut self.env.res.requests);
        ep.check_open()?;
        let request = requests.open();
        ep.await_room(request, requests);
        requests.settle(request, Ok(()));
        self.conclude(request)
    }

    #[inline]
    pub(crate) fn fence_endpoint(&mut self, conn: ConnId) {
        self.endpoints[conn.into()].paths.request_fence();
    }

    #[inline]
    pub(crate) fn fence_worker(&mut self) {
        self.env.fence_epoch += 1;
    }
}
