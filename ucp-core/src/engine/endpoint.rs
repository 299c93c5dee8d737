//! An endpoint's state, and its life: open, closing, failing, ended.

use std::{collections::VecDeque, mem};

use uct_core::{ConnId, ErrorKind};

use super::{
    Callback, Engine, Requests, Resources,
    device_rma::CompareSwapLoop,
    express::Express,
    fence::Fence,
    flush::Flushes,
    iface::Waiting,
    lane::{Lane, LaneState},
    pending::Entry,
    software_rma::Stream,
    trace,
};
use crate::{EndpointId, Error, Order, Result, address::Address, context::ContextId, gate::Gate};

pub(crate) type FailureHook = Box<dyn FnOnce(Error) + Send>;

pub(super) enum Life {
    Open,
    /// Takes nothing new, and ends when what it has is flushed.
    Closing,
    /// Its first error is in, and it is torn down when next advanced.
    Failing(Error),
    /// `clean` if it was closed, from either side, with nothing lost.
    Ended {
        error: Error,
        clean: bool,
    },
}

pub(super) struct Ep {
    pub(super) id: EndpointId,
    pub(super) conn: ConnId,
    pub(super) peer: ContextId,
    pub(super) address: Box<[u8]>,
    pub(super) max_message: usize,
    pub(super) gate: Gate,
    pub(super) life: Life,
    /// Cheapest first. Empty until the endpoint is first used; after that none moves.
    pub(super) lanes: Vec<Lane>,
    pub(super) message_lane: Option<usize>,
    pub(super) stream: Stream,
    pub(super) queue: VecDeque<Entry>,
    pub(super) fence: Fence,
    pub(super) flushes: Flushes,
    pub(super) express: Express,
    pub(super) compare_swap: Option<CompareSwapLoop>,
    /// A lane has left, and the others may have to take over.
    pub(super) needs_rewiring: bool,
    scheduled: bool,
    pub(super) has_handles: bool,
    on_failure: Option<FailureHook>,
}

impl Ep {
    pub(super) fn new(
        id: EndpointId,
        conn: ConnId,
        packed: &[u8],
        address: &Address<'_>,
        order: Order,
        gate: Gate,
    ) -> Self {
        Self {
            id,
            conn,
            peer: address.context,
            address: packed.into(),
            max_message: address.max_message,
            gate,
            life: Life::Open,
            lanes: Vec::new(),
            message_lane: None,
            stream: Stream::default(),
            queue: VecDeque::new(),
            fence: Fence::new(order),
            flushes: Flushes::default(),
            express: Express::default(),
            compare_swap: None,
            needs_rewiring: false,
            scheduled: false,
            has_handles: true,
            on_failure: None,
        }
    }

    #[inline]
    pub(super) fn is_alive(&self) -> bool {
        matches!(self.life, Life::Open | Life::Closing)
    }

    /// Whether it takes new operations.
    #[inline]
    pub(super) fn check_open(&self) -> Result<()> {
        match &self.life {
            Life::Open => Ok(()),
            Life::Closing => Err(self.closed()),
            Life::Failing(error) | Life::Ended { error, .. } => Err(error.clone()),
        }
    }

    #[cold]
    pub(super) fn closed(&self) -> Error {
        Error::new(ErrorKind::Closed, "it has been closed").ending(self.id)
    }

    /// Whether nothing is queued, unapplied or in flight.
    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.queue.is_empty() && self.stream.is_settled() && self.lanes.iter().all(Lane::is_settled)
    }

    /// Fails the endpoint for good, unless it has failed already.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        if self.is_alive() {
            let error =
                if error.endpoint() == Some(self.id) { error } else { error.ending(self.id) };
            self.life = Life::Failing(error);
        }
    }

    /// Fails the endpoint, and stops listening to the lane that is to blame.
    #[cold]
    pub(super) fn fail_on_lane(&mut self, lane: usize, error: Error) {
        self.lanes[lane].leave(&error);
        self.fail(error);
    }

    #[inline]
    pub(super) fn schedule(&mut self, runnable: &mut Vec<ConnId>) {
        if !mem::replace(&mut self.scheduled, true) {
            runnable.push(self.conn);
        }
    }

    pub(super) fn allow_retry(&mut self) {
        for lane in self.lanes.iter_mut().filter(|lane| lane.waiting == Waiting::ForNextPoll) {
            lane.waiting = Waiting::No;
        }
    }

    /// Does everything that the endpoint's state allows, and publishes the outcome.
    pub(super) fn advance(&mut self, res: &mut Resources) {
        self.scheduled = false;
        if self.is_alive() && (self.needs_rewiring || !self.queue.is_empty()) {
            let outcome = self.rewire(res).and_then(|()| self.dispatch(res));
            outcome.unwrap_or_else(|error| self.fail(error));
        }
        // Before the teardown: a flush whose operations were applied succeeds, whatever came next.
        self.finish_flushes(&mut res.requests, &mut res.worker_flushes);
        if let Life::Failing(error) = &self.life {
            self.tear_down(error.clone(), res);
        }
        if !self.is_alive() && self.is_released() {
            self.flushes.finish_after_release(res);
        }
        self.publish(res);
    }

    /// Tells the fast paths what they may do.
    #[inline]
    pub(super) fn publish(&mut self, res: &Resources) {
        let quiet = matches!(self.life, Life::Open) && self.is_settled();
        // Until it is wired up, nobody is watching for the peer's death.
        self.gate.publish(quiet, (quiet && !self.lanes.is_empty()).then_some(self.peer));
        self.express = self.express_terms(quiet, res);
    }

    #[cold]
    fn tear_down(&mut self, error: Error, res: &mut Resources) {
        let kind = error.kind();
        let lost = self.queue.iter().any(Entry::is_operation)
            || !self.stream.is_settled()
            || self.lanes.iter().any(Lane::would_lose_operations)
            || (kind == ErrorKind::PeerLost && self.gate.has_unflushed_stores());
        let clean = !lost && matches!(kind, ErrorKind::Closed | ErrorKind::PeerClosed);
        trace::event!(DEBUG, %error, lost, "endpoint ended");
        if lost {
            res.worker_flushes.record_loss(error.clone());
        }
        self.life = Life::Ended { error: error.clone(), clean };
        self.compare_swap = None;

        let outcome = self.outcome();
        self.flushes.abandon(&outcome);
        for entry in mem::take(&mut self.queue) {
            match entry {
                Entry::Operation { request, .. } => {
                    res.requests.settle(request, Err(error.clone()))
                }
                Entry::Flush { waiter, .. } => self.flushes.after_release(waiter, outcome.clone()),
            }
        }
        self.stream.abandon(&error, &mut res.requests);
        for lane in &mut self.lanes {
            lane.leave(&error);
            lane.disconnect(Some(&error), res);
        }
        self.report_failure(&mut res.requests);
    }

    /// What a flush of an endpoint that has ended comes to.
    pub(super) fn outcome(&self) -> Result<()> {
        match &self.life {
            Life::Ended { error, clean: false } => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn report_failure(&mut self, requests: &mut Requests) {
        let Life::Ended { error, .. } = &self.life else { return };
        let Some(hook) = self.on_failure.take() else { return };
        if matches!(error.kind(), ErrorKind::Closed | ErrorKind::Cancelled) {
            requests.discard(hook);
        } else {
            let error = error.clone();
            requests.defer(Callback::Call(Box::new(move || hook(error))));
        }
    }

    /// Whether no transport has a connection for it.
    pub(super) fn is_released(&self) -> bool {
        self.lanes.iter().all(|lane| lane.state == LaneState::Gone)
    }

    pub(super) fn release_lanes(&mut self, requests: &mut Requests) {
        self.lanes.iter_mut().for_each(|lane| lane.release(requests));
    }

    #[inline]
    pub(super) fn is_forgettable(&self) -> bool {
        !self.has_handles && !self.is_alive() && self.is_released()
    }

    /// The interface to poll, if the peer is this worker and has yet to apply something.
    #[inline]
    pub(super) fn busy_loopback(&self, res: &Resources) -> Option<usize> {
        let iface = self.lanes[self.message_lane?].iface;
        (self.is_alive() && res.ifaces[iface].caps.loopback && !self.is_settled()).then_some(iface)
    }
}

impl Engine {
    /// Why the endpoint takes no more operations, if it doesn't.
    pub(crate) fn endpoint_error(&self, conn: ConnId) -> Option<Error> {
        self.endpoints[conn.into()].check_open().err()
    }

    /// Runs a call that gives the endpoint memory of the caller's, or takes it back. If a transport
    /// panics in it, the endpoint fails, and so never touches that memory.
    #[inline(always)]
    pub(crate) fn failing_on_panic<R>(
        &mut self,
        conn: ConnId,
        call: impl FnOnce(&mut Self) -> R,
    ) -> R {
        struct Unwinding<'a>(&'a mut Engine, ConnId);

        impl Drop for Unwinding<'_> {
            #[cold]
            fn drop(&mut self) {
                let ep = &mut self.0.endpoints[self.1.into()];
                let error = Error::new(ErrorKind::Cancelled, "a call on it panicked").ending(ep.id);
                ep.lanes.iter_mut().for_each(|lane| lane.leave(&error));
                ep.fail(error);
                ep.gate.publish(false, None);
                ep.express = Express::default();
                ep.schedule(&mut self.0.runnable);
            }
        }

        let unwinding = Unwinding(self, conn);
        let result = call(unwinding.0);
        mem::forget(unwinding);
        result
    }

    /// Sets the failure hook, and connects so that there is a failure to hear of.
    pub(crate) fn on_failure(&mut self, conn: ConnId, hook: FailureHook) {
        let ep = &mut self.endpoints[conn.into()];
        if let Some(replaced) = ep.on_failure.replace(hook) {
            self.res.requests.discard(replaced);
        }
        ep.report_failure(&mut self.res.requests);
        ep.wire_up(&mut self.res);
        self.advance(conn);
    }
}
