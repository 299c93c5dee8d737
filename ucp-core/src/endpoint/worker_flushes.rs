//! The state of worker flushes: each is a parent with one child flush for each dirty endpoint.
//!
//! A flush takes the dirty set when it is called, so it visits no idle endpoint and no later
//! operation. What an earlier flush took is covered by ending after that one. Failures don't travel
//! through the children: an endpoint that loses an operation enters the list of losses, where it
//! outlives its handles until a flush has reported it.

use std::{collections::VecDeque, mem, sync::Arc};

use uct_core::ConnId;

use super::{FlushMode, sweeps::Sweeps};
use crate::{
    error::Error,
    request::{Losses, RequestId, Requests},
    sync::WorkerFlags,
};

const MODES: usize = 3;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ParentId {
    mode: FlushMode,
    number: u64,
}

struct Parent {
    number: u64,
    request: RequestId,
    children: usize,
    /// How many losses had been reported when it began.
    reported_before: usize,
}

/// The flushes of one mode. Modes are apart, because a local flush leaves work for a remote one.
#[derive(Default)]
struct Chain {
    dirty: Vec<ConnId>,
    /// Oldest first.
    parents: VecDeque<Parent>,
    /// How many have begun.
    begun: u64,
    sweeps: Sweeps,
}

impl Chain {
    /// Those with children stay, since later ones count on them.
    #[inline(never)]
    fn sweep(&mut self, requests: &mut Requests) {
        self.parents.retain(|it| it.children > 0 || !requests.settle_if_detached(it.request));
    }
}

pub(crate) struct WorkerFlushes {
    chains: [Chain; MODES],
    /// By endpoint and mode: its place among the dirty plus one, or zero.
    places: Vec<[u32; MODES]>,
    losses: Losses,
    flags: Arc<WorkerFlags>,
}

impl WorkerFlushes {
    pub(crate) fn new(flags: Arc<WorkerFlags>) -> Self {
        Self { chains: Default::default(), places: Vec::new(), losses: Losses::default(), flags }
    }

    /// Whether the next flush of every mode visits the endpoint.
    pub(super) fn is_dirty(&self, conn: ConnId) -> bool {
        self.places.get(usize::from(conn)).is_some_and(|places| !places.contains(&0))
    }

    pub(super) fn mark_dirty(&mut self, conn: ConnId) {
        if !self.is_dirty(conn) {
            self.enlist(conn);
        }
    }

    #[inline(never)]
    fn enlist(&mut self, conn: ConnId) {
        if self.places.len() <= conn.into() {
            self.places.resize(usize::from(conn) + 1, [0; MODES]);
        }
        for (chain, place) in self.chains.iter_mut().zip(&mut self.places[usize::from(conn)]) {
            if *place == 0 {
                chain.dirty.push(conn);
                *place = chain.dirty.len() as u32;
                self.flags.set_quiet(false);
            }
        }
    }

    pub(crate) fn forget(&mut self, conn: ConnId) {
        let places = self.places.get_mut(usize::from(conn)).map(mem::take).unwrap_or_default();
        for (mode, place) in places.into_iter().enumerate().filter(|it| it.1 != 0) {
            let dirty = &mut self.chains[mode].dirty;
            dirty.swap_remove(place as usize - 1);
            if let Some(&moved) = dirty.get(place as usize - 1) {
                self.places[usize::from(moved)][mode] = place;
            }
        }
    }

    pub(super) fn record_loss(&mut self, error: Error) {
        self.losses.record(error);
        self.flags.set_quiet(false);
    }

    /// Begins a flush, and takes its endpoints in exchange for an empty vector. It has one child more
    /// than those, so that it outlives the loop that starts them.
    #[inline]
    pub(crate) fn begin(
        &mut self,
        mode: FlushMode,
        request: RequestId,
        dirty: &mut Vec<ConnId>,
        requests: &mut Requests,
    ) -> ParentId {
        let chain = &mut self.chains[mode as usize];
        if chain.sweeps.is_due(chain.parents.len(), requests) {
            chain.sweep(requests);
        }
        mem::swap(&mut chain.dirty, dirty);
        dirty.iter().for_each(|&conn| self.places[usize::from(conn)][mode as usize] = 0);
        let (children, reported_before) = (dirty.len() + 1, self.losses.reported());
        chain.begun += 1;
        chain.parents.push_back(Parent { number: chain.begun, request, children, reported_before });
        ParentId { mode, number: chain.begun }
    }

    #[inline]
    pub(crate) fn child_ended(&mut self, id: ParentId, requests: &mut Requests) {
        let chain = &mut self.chains[id.mode as usize];
        let mut at = (id.number - chain.parents[0].number) as usize;
        // A sweep may have moved it forward.
        if chain.parents.get(at).is_none_or(|it| it.number != id.number) {
            at = chain.parents.partition_point(|it| it.number < id.number);
        }
        chain.parents[at].children -= 1;
        while let Some(parent) = chain.parents.pop_front_if(|parent| parent.children == 0) {
            requests.settle(parent.request, self.losses.since(parent.reported_before));
        }
        self.tidy();
    }

    /// Somebody has seen this error. Only now does a loss count as reported: a flush whose result
    /// nobody looks at has reported nothing.
    #[cold]
    pub(crate) fn note_reported(&mut self, error: &Error) {
        self.losses.note_reported(error);
        self.tidy();
    }

    /// Forgets the losses that no flush will name again, and publishes whether a flush has work.
    #[inline]
    fn tidy(&mut self) {
        if self.chains.iter().all(|chain| chain.parents.is_empty()) {
            self.losses.forget_reported();
        }
        let remote = &self.chains[FlushMode::Remote as usize];
        let is_idle = remote.dirty.is_empty() && remote.parents.is_empty();
        self.flags.set_quiet(is_idle && self.losses.are_all_reported());
    }
}
