//! Worker flush: a parent with one child flush for each dirty endpoint.
//!
//! A flush takes the dirty set when it is called, so it visits no idle endpoint and no later
//! operation. What an earlier flush took is covered by ending after that one. Failures don't travel
//! through the children: an endpoint that loses an operation enters the list of losses, where it
//! outlives its handles until a flush has reported it.

use std::{collections::VecDeque, mem, sync::Arc};

use uct_core::{ConnId, Flush};

use super::{Engine, RequestId, Requests, Started, flush::Waiter, trace};
use crate::{Error, FlushMode, Result, gate::Beacon};

#[derive(Clone, Copy, Debug)]
pub(super) struct ParentId {
    mode: FlushMode,
    number: u64,
}

struct Parent {
    request: RequestId,
    children: usize,
    /// How many losses had been reported when it began.
    reported_before: usize,
}

/// The flushes of one mode. Modes are apart, because a local flush leaves work for a remote one.
#[derive(Default)]
struct Chain {
    dirty: DirtySet,
    /// Oldest first.
    parents: VecDeque<Parent>,
    /// How many have ended, which is the number of the oldest.
    ended: u64,
}

pub(super) struct WorkerFlushes {
    /// By mode.
    chains: [Chain; 3],
    losses: Losses,
    beacon: Arc<Beacon>,
}

impl WorkerFlushes {
    pub(super) fn new(beacon: Arc<Beacon>) -> Self {
        Self { chains: Default::default(), losses: Losses::default(), beacon }
    }

    #[inline]
    pub(super) fn mark_dirty(&mut self, conn: ConnId) {
        if !self.is_dirty(conn) {
            self.chains.iter_mut().for_each(|chain| chain.dirty.insert(conn));
            self.beacon.set_quiet(false);
        }
    }

    /// Whether the next flush of every mode visits the endpoint.
    #[inline]
    pub(super) fn is_dirty(&self, conn: ConnId) -> bool {
        self.chains.iter().all(|chain| chain.dirty.contains(conn))
    }

    pub(super) fn forget(&mut self, conn: ConnId) {
        self.chains.iter_mut().for_each(|chain| chain.dirty.remove(conn));
    }

    pub(super) fn record_loss(&mut self, error: Error) {
        self.losses.record(error);
        self.beacon.set_quiet(false);
    }

    pub(super) fn child_ended(&mut self, id: ParentId, requests: &mut Requests) {
        let chain = &mut self.chains[id.mode as usize];
        chain.parents[(id.number - chain.ended) as usize].children -= 1;
        while let Some(parent) = chain.parents.pop_front_if(|parent| parent.children == 0) {
            chain.ended += 1;
            requests.settle(parent.request, self.losses.since(parent.reported_before));
        }
        self.tidy();
    }

    /// Forgets the losses that no flush will name again, and publishes whether a flush has work.
    fn tidy(&mut self) {
        if !self.losses.list.is_empty() && self.chains.iter().all(|chain| chain.parents.is_empty())
        {
            self.losses.forget_reported();
        }
        let remote = &self.chains[FlushMode::Remote as usize];
        let idle = remote.dirty.members.is_empty() && remote.parents.is_empty();
        self.beacon.set_quiet(idle && self.losses.reported == self.losses.recorded());
    }
}

impl Engine {
    pub(crate) fn flush_worker(&mut self, mode: FlushMode) -> Result<Started> {
        if mode == FlushMode::Remote {
            self.beacon.flush();
        }
        let request = self.res.requests.open();
        let flushes = &mut self.res.worker_flushes;
        let chain = &mut flushes.chains[mode as usize];
        let id = ParentId { mode, number: chain.ended + chain.parents.len() as u64 };
        let mut dirty = chain.dirty.take();
        trace::event!(TRACE, ?request, ?mode, endpoints = dirty.len(), "worker flush posted");
        // One child more than there are endpoints, so that the parent outlives this loop.
        let children = dirty.len() + 1;
        chain.parents.push_back(Parent {
            request,
            children,
            reported_before: flushes.losses.reported,
        });

        let idle_ifaces = if dirty.len() > 1 { self.idle_ifaces(mode) } else { 0 };
        for conn in dirty.drain(..) {
            self.flush_child(conn, id, idle_ifaces);
        }
        let flushes = &mut self.res.worker_flushes;
        flushes.chains[mode as usize].dirty.reuse(dirty);
        flushes.child_ended(id, &mut self.res.requests);
        self.conclude(request)
    }

    /// The interfaces, as bits, that say they have nothing left to flush. That spares each of their
    /// lanes a flush of its own; queued work, messages and errors are still each endpoint's matter.
    fn idle_ifaces(&mut self, mode: FlushMode) -> u64 {
        let Some(scope) = mode.scope() else { return 0 };
        let ifaces = self.res.ifaces.iter_mut().enumerate().filter(|(_, iface)| iface.has_rma());
        ifaces.fold(0, |idle, (index, iface)| {
            idle | u64::from(iface.transport.flush_iface(scope, None) == Ok(Flush::Done)) << index
        })
    }

    fn flush_child(&mut self, conn: ConnId, parent: ParentId, idle_ifaces: u64) {
        let ep = &mut self.endpoints[conn.into()];
        if ep.flush_express(parent.mode, Waiter::WorkerFlush(parent), &mut self.res) {
            return ep.express.note_cleaned();
        }
        if let Some(scope) = parent.mode.scope() {
            let idle = ep
                .lanes
                .iter_mut()
                .filter(|lane| lane.is_connected() && idle_ifaces >> lane.iface & 1 == 1);
            idle.for_each(|lane| lane.settle(scope, lane.posted));
        }
        if ep.is_settled() && ep.is_alive() {
            self.res.worker_flushes.child_ended(parent, &mut self.res.requests);
        } else {
            ep.flush(parent.mode, Waiter::WorkerFlush(parent), &mut self.res);
        }
        self.advance(conn);
    }

    /// Takes the result of a request that has ended. Only now does a loss count as reported: a flush
    /// whose result nobody looks at has reported nothing.
    #[inline]
    pub(crate) fn take_result(&mut self, request: RequestId) -> Option<Result<u64>> {
        let result = self.res.requests.take(request)?;
        if let Err(error) = &result {
            let flushes = &mut self.res.worker_flushes;
            flushes.losses.reported = flushes.losses.reported.max(error.losses_recorded());
            flushes.tidy();
        }
        Some(result)
    }
}

/// The errors of endpoints that lost an operation, numbered in the order they did.
#[derive(Default)]
struct Losses {
    list: VecDeque<Error>,
    /// The number of the first in `list`. It passes `reported` only when the list overflows.
    forgotten: usize,
    reported: usize,
    /// The last error made, with its first loss, so that a run of flushes shares one.
    latest: Option<(usize, Error)>,
}

impl Losses {
    /// A server that never flushes its worker would otherwise keep one for every client that died.
    const MAX_KEPT: usize = 1 << 16;

    fn record(&mut self, error: Error) {
        if self.list.len() == Self::MAX_KEPT {
            self.list.pop_front();
            self.forgotten += 1;
        }
        self.list.push_back(error);
    }

    fn recorded(&self) -> usize {
        self.forgotten + self.list.len()
    }

    #[inline(always)]
    fn since(&mut self, first: usize) -> Result<()> {
        if first == self.recorded() { Ok(()) } else { self.error_since(first) }
    }

    #[cold]
    fn error_since(&mut self, first: usize) -> Result<()> {
        let recorded = self.recorded();
        let span = |(from, error): &(usize, Error)| (*from, error.losses_recorded());
        if self.latest.as_ref().map(span) != Some((first, recorded)) {
            let kept = self.list.range(first.saturating_sub(self.forgotten)..).cloned().collect();
            self.latest =
                Error::from_losses(kept, recorded - first, recorded).map(|error| (first, error));
        }
        self.latest.as_ref().map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    #[cold]
    fn forget_reported(&mut self) {
        if self.reported > self.forgotten {
            self.list.drain(..self.reported - self.forgotten);
            self.forgotten = self.reported;
        }
    }
}

/// A set of endpoints, with every operation in constant time for each member.
#[derive(Default)]
struct DirtySet {
    members: Vec<ConnId>,
    /// By endpoint: its place in `members` plus one, or zero.
    places: Vec<u32>,
}

impl DirtySet {
    #[inline]
    fn contains(&self, conn: ConnId) -> bool {
        self.places.get(usize::from(conn)).is_some_and(|&place| place != 0)
    }

    fn insert(&mut self, conn: ConnId) {
        if !self.contains(conn) {
            self.places.resize(self.places.len().max(usize::from(conn) + 1), 0);
            self.members.push(conn);
            self.places[usize::from(conn)] = self.members.len() as u32;
        }
    }

    fn remove(&mut self, conn: ConnId) {
        let Some(place) =
            self.places.get_mut(usize::from(conn)).map(mem::take).filter(|&place| place != 0)
        else {
            return;
        };
        self.members.swap_remove(place as usize - 1);
        if let Some(&moved) = self.members.get(place as usize - 1) {
            self.places[usize::from(moved)] = place;
        }
    }

    fn take(&mut self) -> Vec<ConnId> {
        self.members.iter().for_each(|&conn| self.places[usize::from(conn)] = 0);
        mem::take(&mut self.members)
    }

    /// Takes back the emptied vector from `take`, so that the next insert needn't allocate.
    fn reuse(&mut self, emptied: Vec<ConnId>) {
        if self.members.is_empty() {
            self.members = emptied;
        }
    }
}

#[cfg(test)]
mod tests {
    use uct_core::ErrorKind;

    use super::*;

    #[test]
    fn losses_past_the_limit_are_counted_and_the_latest_are_named() {
        let mut losses = Losses::default();
        for number in 0..Losses::MAX_KEPT + 3 {
            losses.record(Error::new(ErrorKind::PeerLost, format!("peer {number}")));
        }
        let error = losses.since(0).unwrap_err();
        assert_eq!(error.losses().len(), Losses::MAX_KEPT);
        assert_eq!(error.losses()[0].to_string(), "peer 3");
        assert!(error.to_string().ends_with(&format!("and {} more", Losses::MAX_KEPT + 3 - 8)));

        losses.reported = error.losses_recorded();
        losses.forget_reported();
        assert_eq!((losses.since(losses.reported), losses.list.len()), (Ok(()), 0));
    }
}
