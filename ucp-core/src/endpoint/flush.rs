//! Endpoint flush, from the call to its end; and cancel and close, which are flushes that end the
//! endpoint.
//!
//! 1. The flush joins the pending queue, so it reaches the head when exactly the earlier operations
//!    have gone out.
//! 2. There it issues the barrier for mapped stores, asks for an acknowledgement of the records, and
//!    starts a flush on each lane with unflushed work. A lane with no room keeps it at the head.
//! 3. It then leaves the queue with the counts of what it covers, so later traffic can't delay it.
//! 4. It ends when the records are acknowledged and every lane has settled.
//!
//! If the endpoint fails first, the flush ends with that error, once no device holds a buffer.

use std::{collections::VecDeque, mem};

use uct_core::{ErrorKind, FlushScope};

use super::{Env, Ep, Life, Paths, sweeps::Sweeps, worker_flushes::ParentId};
use crate::{
    error::{Error, Result},
    link::{Ifaces, LaneFlush, MAX_LANES},
    protocol::Resources,
    request::{RequestId, Requests},
    sync::EndpointFlags,
};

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
    #[inline]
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
    /// Cancels those that haven't left. The peer still gets the others, and hears of an orderly close.
    Leave,
}

/// Who is told when a flush ends.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Waiter {
    Request(RequestId),
    WorkerFlush(ParentId),
    /// A close, which then ends the endpoint. Dropping the last handle makes one with no request.
    Close(Option<RequestId>),
}

impl Waiter {
    /// Ends a request that nobody waits for, and says whether it was one.
    pub(super) fn end_if_detached(self, requests: &mut Requests) -> bool {
        matches!(self, Self::Request(request) if requests.settle_if_detached(request))
    }

    #[inline(always)]
    fn finish(self, outcome: Result<()>, env: &mut Env) {
        match self {
            Self::Request(request) | Self::Close(Some(request)) => {
                env.res.requests.settle(request, outcome)
            }
            // The parent learns of failures from the worker's list of losses.
            Self::WorkerFlush(parent) => env.flushes.child_ended(parent, &mut env.res.requests),
            Self::Close(None) => {}
        }
    }
}

/// A flush that has started on every lane.
struct Flush {
    waiter: Waiter,
    /// The position of the last record that it covers.
    records: u64,
    /// Whether it covers operations of lanes, and so has an entry of [`StartedFlushes::lanes`].
    has_lanes: bool,
}

/// The flushes of one scope, oldest first. Each covers all that those before it do, so they end in order.
#[derive(Default)]
struct StartedFlushes {
    flushes: VecDeque<Flush>,
    /// For each lane, the number of the last operation that a flush covers.
    lanes: VecDeque<[u64; MAX_LANES]>,
    sweeps: Sweeps,
}

#[derive(Default)]
pub(super) struct Flushes {
    remote: StartedFlushes,
    /// Few endpoints ever have a local one.
    local: Option<Box<StartedFlushes>>,
    /// Closes that have flushed, and flushes of an endpoint that has ended. They wait until it has,
    /// and its lanes have drained.
    last: Vec<(Waiter, Result<()>)>,
    /// The closes also wait until the other end of a listener's connection has heard of the close.
    pub(super) await_peer: bool,
}

impl Flushes {
    pub(super) fn len(&self) -> usize {
        self.count_started() + self.last.len()
    }

    fn count_started(&self) -> usize {
        self.remote.flushes.len() + self.local.as_ref().map_or(0, |it| it.flushes.len())
    }

    fn started(&mut self) -> impl Iterator<Item = &mut StartedFlushes> {
        self.local.as_deref_mut().into_iter().chain([&mut self.remote])
    }

    #[inline(always)]
    fn of_scope(&mut self, scope: FlushScope) -> &mut StartedFlushes {
        match scope {
            FlushScope::Local => self.local.get_or_insert_default(),
            FlushScope::Remote => &mut self.remote,
        }
    }

    pub(super) fn have_started(&self) -> bool {
        self.count_started() > 0
    }

    /// Starts a flush that has reached the head of the queue, and says whether it started on every
    /// lane. If not, it is called again when there is room, and skips what has started.
    pub(super) fn start(
        &mut self,
        flush: (FlushScope, Waiter),
        paths: &mut Paths,
        flags: &EndpointFlags,
        res: &mut Resources,
    ) -> Result<bool> {
        // Programs flush a new endpoint to learn whether it connects.
        if matches!(flush, (FlushScope::Remote, Waiter::Request(_))) && paths.awaits_partner() {
            return Ok(false);
        }
        let records = Self::start_records(flush.0, paths, flags, res)?;
        let (has_started, counts) = match paths.lanes.are_settled() {
            true => (true, None),
            false => start_lanes(flush.0, paths, &mut res.ifaces).map(|it| (it.0, Some(it.1)))?,
        };
        let Some(records) = records.filter(|_| has_started) else { return Ok(false) };
        self.enter(flush, records, counts, &mut res.requests);
        Ok(true)
    }

    /// Starts it for records and mapped stores. It returns the position that it waits for, or zero; and
    /// `None` if there was no room to ask for that.
    #[inline(always)]
    fn start_records(
        scope: FlushScope,
        paths: &mut Paths,
        flags: &EndpointFlags,
        Resources { ifaces, requests, .. }: &mut Resources,
    ) -> Result<Option<u64>> {
        let mut records = Some(0);
        if let Some(association) = paths.association_mut().filter(|it| !it.is_settled()) {
            let (position, link) = (association.link.last_operation(), &mut association.link);
            records = match scope {
                FlushScope::Remote => link.ask(position, ifaces, requests)?.then_some(position),
                FlushScope::Local => link.push(ifaces, requests).map(|()| Some(position))?,
            };
        }
        if scope == FlushScope::Remote {
            flags.flush();
        }
        Ok(records)
    }

    #[inline(always)]
    fn enter(
        &mut self,
        (scope, waiter): (FlushScope, Waiter),
        records: u64,
        counts: Option<[u64; MAX_LANES]>,
        requests: &mut Requests,
    ) {
        let started = self.of_scope(scope);
        if started.sweeps.is_due(started.flushes.len(), requests) {
            started.sweep(requests);
        }
        started.flushes.push_back(Flush { waiter, records, has_lanes: counts.is_some() });
        counts.into_iter().for_each(|counts| started.lanes.push_back(counts));
    }

    /// Ends the flushes that have nothing left to wait for.
    #[inline(always)]
    pub(super) fn finish(&mut self, paths: &Paths, env: &mut Env) {
        if self.local.is_some() {
            self.finish_scope(FlushScope::Local, paths, env);
        }
        self.finish_scope(FlushScope::Remote, paths, env);
    }

    #[inline(always)]
    fn finish_scope(&mut self, scope: FlushScope, paths: &Paths, env: &mut Env) {
        while let Some(waiter) = self.of_scope(scope).take_settled(scope, paths) {
            match waiter {
                Waiter::Close(_) => self.last.push((waiter, Ok(()))),
                _ => waiter.finish(Ok(()), env),
            }
        }
    }

    /// The records that they cover have been applied, and their connection has gone.
    pub(super) fn forget_records(&mut self) {
        self.started().flat_map(|it| &mut it.flushes).for_each(|flush| flush.records = 0);
    }

    /// Whether a close has flushed; and if so, whether anybody waits for it.
    pub(super) fn flushed_close(&self) -> Option<bool> {
        let closes = self
            .last
            .iter()
            .filter_map(|it| if let Waiter::Close(request) = it.0 { Some(request) } else { None });
        closes.map(|request| request.is_some()).max()
    }

    /// Ends the requests of the closes that have flushed. The endpoint goes on as one that was dropped.
    pub(super) fn end_closes_early(&mut self, env: &mut Env) {
        for (waiter, outcome) in &mut self.last {
            mem::replace(waiter, Waiter::Close(None)).finish(outcome.clone(), env);
        }
    }

    pub(super) fn after_release(&mut self, waiter: Waiter, outcome: Result<()>) {
        self.last.push((waiter, outcome));
    }

    /// The endpoint has ended, so no flush will settle.
    pub(super) fn abandon(&mut self, outcome: &Result<()>) {
        let mut last = mem::take(&mut self.last);
        let started = self.started().flat_map(|it| mem::take(it).flushes);
        last.extend(started.map(|flush| (flush.waiter, outcome.clone())));
        self.last = last;
    }

    /// Closes stay while the peer `has_yet_to_hear`, if they are to wait for that.
    pub(super) fn finish_after_release(&mut self, has_yet_to_hear: bool, env: &mut Env) {
        let stays =
            |waiter| matches!(waiter, Waiter::Close(_)) && has_yet_to_hear && self.await_peer;
        let ended = self.last.extract_if(.., |it| !stays(it.0));
        ended.for_each(|(waiter, outcome)| waiter.finish(outcome, env));
    }
}

/// Says whether the flush has now started on every lane, and what it covers of each.
fn start_lanes(
    scope: FlushScope,
    paths: &mut Paths,
    ifaces: &mut Ifaces,
) -> Result<(bool, [u64; MAX_LANES])> {
    let (mut has_started, mut counts) = (true, [0; MAX_LANES]);
    for (lane, count) in paths.lanes.iter_mut().zip(&mut counts).filter(|it| !it.0.is_settled()) {
        let state = lane.flush(scope, lane.posted(), ifaces)?;
        has_started &= matches!(state, LaneFlush::InFlight | LaneFlush::Settled);
        *count = lane.posted();
    }
    Ok((has_started, counts))
}

impl StartedFlushes {
    #[inline(never)]
    fn sweep(&mut self, requests: &mut Requests) {
        self.flushes.retain(|flush| {
            let counts = self.lanes.pop_front_if(|_| flush.has_lanes);
            let stays = !flush.waiter.end_if_detached(requests);
            self.lanes.extend(counts.filter(|_| stays));
            stays
        });
    }

    #[inline]
    fn take_settled(&mut self, scope: FlushScope, paths: &Paths) -> Option<Waiter> {
        let &Flush { waiter, records, has_lanes } = self.flushes.front()?;
        let has_records = paths.association().is_none_or(|it| match scope {
            FlushScope::Local => it.has_completed(records),
            FlushScope::Remote => it.has_applied(records),
        });
        if !has_records || (has_lanes && !take_settled_lanes(&mut self.lanes, scope, paths)) {
            return None;
        }
        self.flushes.pop_front();
        Some(waiter)
    }
}

#[inline(never)]
fn take_settled_lanes(
    counts: &mut VecDeque<[u64; MAX_LANES]>,
    scope: FlushScope,
    paths: &Paths,
) -> bool {
    let have_settled = |counts: &mut [u64; MAX_LANES]| {
        let mut lanes = paths.lanes.iter().zip(counts);
        lanes.all(|(lane, through)| lane.flush_state(scope, *through) == LaneFlush::Settled)
    };
    counts.pop_front_if(have_settled).is_some()
}

impl Ep {
    /// Posts a flush, and says whether it has only to wait for an acknowledgement. If not, the caller
    /// advances the endpoint next.
    #[inline(always)]
    pub(crate) fn flush(&mut self, mode: FlushMode, waiter: Waiter, res: &mut Resources) -> bool {
        if mode != FlushMode::Remote || !self.only_streams() {
            self.flush_anyhow(mode, waiter, res);
            return false;
        }
        let flush = (FlushScope::Remote, waiter);
        match Flushes::start_records(flush.0, &mut self.paths, &self.flags, res) {
            Ok(Some(records)) => {
                self.flushes.enter(flush, records, None, &mut res.requests);
                records > 0 && self.paths.association().is_some_and(|it| it.link.is_flowing())
            }
            outcome => {
                self.defer_flush(flush, outcome.err(), res);
                false
            }
        }
    }

    #[inline(never)]
    fn flush_anyhow(&mut self, mode: FlushMode, waiter: Waiter, res: &mut Resources) {
        let Some(scope) = mode.scope() else {
            self.fail(Error::new(ErrorKind::Cancelled, "it has been cancelled"));
            self.flushes.await_peer = false;
            return self.flushes.after_release(waiter, Ok(()));
        };
        if let Life::Ended { .. } = self.life {
            if scope == FlushScope::Remote {
                self.flags.flush();
            }
            return self.flushes.after_release(waiter, self.outcome());
        }
        let started = match self.queue.is_empty() {
            true => self.flushes.start((scope, waiter), &mut self.paths, &self.flags, res),
            false => Ok(false),
        };
        if started != Ok(true) {
            self.defer_flush((scope, waiter), started.err(), res);
        }
    }

    #[cold]
    fn defer_flush(
        &mut self,
        (scope, waiter): (FlushScope, Waiter),
        error: Option<Error>,
        res: &mut Resources,
    ) {
        error.into_iter().for_each(|error| self.fail(error));
        self.queue.push_flush(scope, waiter, &mut res.requests);
    }
}
