//! Endpoint flush, from the call to its end; and cancel and close, which are flushes that end the
//! endpoint.
//!
//! 1. The flush joins the pending queue, so it reaches the head when exactly the earlier operations
//!    have gone out.
//! 2. There it issues the barrier for direct stores, asks for an acknowledgement of the messages, and
//!    starts a flush on each lane with unflushed work. A lane with no room keeps it at the head.
//! 3. It then leaves the queue with the numbers of what it covers, so later traffic can't delay it.
//! 4. It ends when the messages are acknowledged and every lane has settled.
//!
//! If the endpoint fails first, the flush ends with that error, once no device holds a buffer.

use std::{array, collections::VecDeque};

use uct_core::{ConnId, ErrorKind, FlushScope};

use super::{
    Engine, RequestId, Requests, Resources, Started,
    endpoint::{Ep, Life},
    lane::{LaneFlush, MAX_LANES},
    pending::Entry,
    trace,
    worker_flush::{ParentId, WorkerFlushes},
};
use crate::{CloseMode, Error, FlushMode, Result};

/// Who is told when a flush ends.
#[derive(Clone, Copy, Debug)]
pub(super) enum Waiter {
    Request(RequestId),
    WorkerFlush(ParentId),
    /// A close, which then ends the endpoint. Dropping the last handle makes one with no request.
    Close(Option<RequestId>),
}

impl Waiter {
    #[inline(always)]
    fn finish(self, outcome: Result<()>, requests: &mut Requests, parents: &mut WorkerFlushes) {
        match self {
            Self::Request(request) | Self::Close(Some(request)) => {
                requests.settle(request, outcome)
            }
            // The parent learns of failures from the worker's list of losses.
            Self::WorkerFlush(parent) => parents.child_ended(parent, requests),
            Self::Close(None) => {}
        }
    }
}

/// A flush that has started on every lane.
struct Flush {
    waiter: Waiter,
    /// The number of the last message that it covers.
    messages: u64,
    /// For each lane, the number of the last operation that it covers.
    lanes: [u64; MAX_LANES],
}

#[derive(Default)]
pub(super) struct Flushes {
    /// Oldest first. Each covers all that those before it do, so they end in order.
    local: VecDeque<Flush>,
    remote: VecDeque<Flush>,
    /// Flushes of an endpoint that has ended, which wait until its lanes have drained.
    after_release: Vec<(Waiter, Result<()>)>,
}

impl Flushes {
    fn of(&mut self, scope: FlushScope) -> &mut VecDeque<Flush> {
        if scope == FlushScope::Local { &mut self.local } else { &mut self.remote }
    }

    pub(super) fn after_release(&mut self, waiter: Waiter, outcome: Result<()>) {
        self.after_release.push((waiter, outcome));
    }

    /// The endpoint has ended, so no flush will settle.
    pub(super) fn abandon(&mut self, outcome: &Result<()>) {
        let started = self.local.drain(..).chain(self.remote.drain(..));
        self.after_release.extend(started.map(|flush| (flush.waiter, outcome.clone())));
    }

    pub(super) fn finish_after_release(&mut self, res: &mut Resources) {
        self.after_release.drain(..).for_each(|(waiter, outcome)| {
            waiter.finish(outcome, &mut res.requests, &mut res.worker_flushes)
        });
    }
}

impl Engine {
    #[inline(always)]
    pub(crate) fn flush_endpoint(&mut self, conn: ConnId, mode: FlushMode) -> Result<Started> {
        let request = self.res.requests.open();
        let ep = &mut self.endpoints[conn.into()];
        trace::event!(TRACE, endpoint = %ep.id, ?request, ?mode, "flush posted");
        if ep.flush_express(mode, Waiter::Request(request), &mut self.res) {
            return Ok(Started::Pending(request));
        }
        ep.flush(mode, Waiter::Request(request), &mut self.res);
        self.advance_after_call(conn);
        self.conclude(request)
    }

    pub(crate) fn close(&mut self, conn: ConnId, mode: CloseMode) -> Result<Started> {
        let request = self.res.requests.open();
        self.endpoints[conn.into()].close(mode, Some(request), &mut self.res);
        self.advance_after_call(conn);
        self.conclude(request)
    }

    /// The last handle is gone. The endpoint finishes what it has, and is then forgotten.
    pub(crate) fn orphan(&mut self, conn: ConnId) {
        let ep = &mut self.endpoints[conn.into()];
        ep.has_handles = false;
        ep.close(CloseMode::Flush, None, &mut self.res);
        self.advance_after_call(conn);
    }
}

impl Ep {
    /// Posts a flush. The caller advances the endpoint next.
    pub(super) fn flush(&mut self, mode: FlushMode, waiter: Waiter, res: &mut Resources) {
        let Some(scope) = mode.scope() else {
            self.fail(Error::new(ErrorKind::Cancelled, "it has been cancelled"));
            return self.flushes.after_release(waiter, Ok(()));
        };
        if let Life::Ended { .. } = self.life {
            if scope == FlushScope::Remote {
                self.gate.flush();
            }
            return self.flushes.after_release(waiter, self.outcome());
        }
        if self.queue.is_empty() {
            match self.start_flush(scope, waiter, res) {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) => self.fail(error),
            }
        }
        self.queue.push_back(Entry::Flush { scope, waiter });
    }

    /// The same, if there is only an acknowledgement to wait for, and it comes by itself. Then the
    /// endpoint needn't be advanced.
    #[inline(always)]
    pub(super) fn flush_express(
        &mut self,
        mode: FlushMode,
        waiter: Waiter,
        res: &mut Resources,
    ) -> bool {
        let is_simple =
            mode == FlushMode::Remote && self.express.stable && !self.stream.is_settled();
        let Some(lane) = self.message_lane.filter(|_| is_simple) else { return false };
        self.gate.flush();
        self.lanes[lane].await_acknowledgement(res);
        let (messages, lanes) = (self.stream.last_operation(), [0; MAX_LANES]);
        self.flushes.remote.push_back(Flush { waiter, messages, lanes });
        true
    }

    fn close(&mut self, mode: CloseMode, request: Option<RequestId>, res: &mut Resources) {
        if let Life::Open = self.life {
            self.life = Life::Closing;
        }
        let mode = if mode == CloseMode::Flush { FlushMode::Remote } else { FlushMode::Cancel };
        self.flush(mode, Waiter::Close(request), res);
    }

    /// Starts a flush that has reached the head of the queue, and says whether it started on every
    /// lane. If not, it is called again when there is room, and skips what has started.
    pub(super) fn start_flush(
        &mut self,
        scope: FlushScope,
        waiter: Waiter,
        res: &mut Resources,
    ) -> Result<bool> {
        let messages = self.stream.last_operation();
        let mut started = true;
        if scope == FlushScope::Remote {
            self.gate.flush();
            self.stream.note_flush();
            started = self.ask_for_acknowledgement(messages, res)?;
        } else if let Some(lane) = self.message_lane.filter(|_| !self.stream.is_settled()) {
            self.lanes[lane].push(res);
        }
        for lane in &mut self.lanes {
            let state = lane.flush(scope, lane.posted, res)?;
            started &= matches!(state, LaneFlush::InFlight | LaneFlush::Settled);
        }
        if started {
            let lanes = array::from_fn(|index| self.lanes.get(index).map_or(0, |lane| lane.posted));
            self.flushes.of(scope).push_back(Flush { waiter, messages, lanes });
        }
        Ok(started)
    }

    /// As `finish_flushes`, while the express path is stable: every lane has settled, and no close
    /// is under way.
    #[inline(always)]
    pub(super) fn finish_flushes_of_messages(
        &mut self,
        requests: &mut Requests,
        parents: &mut WorkerFlushes,
    ) {
        if !self.flushes.local.is_empty() {
            return self.finish_flushes(requests, parents);
        }
        while let Some(&Flush { waiter, messages, .. }) = self.flushes.remote.front()
            && self.stream.has_applied(messages)
        {
            self.flushes.remote.pop_front();
            waiter.finish(Ok(()), requests, parents);
        }
    }

    /// Ends the flushes that have nothing left to wait for.
    #[inline]
    pub(super) fn finish_flushes(&mut self, requests: &mut Requests, parents: &mut WorkerFlushes) {
        while self
            .flushes
            .local
            .front()
            .is_some_and(|flush| self.has_settled(FlushScope::Local, flush))
        {
            self.finish_oldest(FlushScope::Local, requests, parents);
        }
        while self
            .flushes
            .remote
            .front()
            .is_some_and(|flush| self.has_settled(FlushScope::Remote, flush))
        {
            self.finish_oldest(FlushScope::Remote, requests, parents);
        }
    }

    #[inline]
    fn has_settled(&self, scope: FlushScope, flush: &Flush) -> bool {
        let messages_done = match scope {
            FlushScope::Local => self.stream.has_replies_through(flush.messages),
            FlushScope::Remote => self.stream.has_applied(flush.messages),
        };
        let mut lanes = self.lanes.iter().zip(&flush.lanes);
        messages_done
            && lanes.all(|(lane, &through)| lane.flush_state(scope, through) == LaneFlush::Settled)
    }

    #[inline]
    fn finish_oldest(
        &mut self,
        scope: FlushScope,
        requests: &mut Requests,
        parents: &mut WorkerFlushes,
    ) {
        let Some(Flush { waiter, .. }) = self.flushes.of(scope).pop_front() else { return };
        if let Waiter::Close(_) = waiter {
            self.fail(self.closed());
            self.flushes.after_release(waiter, Ok(()));
        } else {
            waiter.finish(Ok(()), requests, parents);
        }
    }
}
