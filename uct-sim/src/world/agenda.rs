//! Virtual time, chance, and what is to happen when.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Arguments,
};

use super::{
    LinkId, NodeId,
    link::{Side, ToOrigin, ToTarget},
};
use crate::Model;

/// Something that happens to a link, with no help from either worker.
#[derive(Debug)]
pub(crate) enum Step {
    /// The handshake of a connection that is in progress ends.
    Establish,
    /// The device reads what an operation starts from: a lent source, or an atomic's word.
    Read(u64),
    /// An operation takes effect at the target.
    Apply(u64),
    /// A zero-copy get's bytes reach its buffer.
    Land(u64),
    ToOrigin(ToOrigin),
    ToTarget(ToTarget),
    /// The peer polls this end's window.
    Look(Side),
    /// A route that an injected fault made full has room again, or its messages have left.
    Unblock,
    Restore,
    Break,
    /// The device has finished draining.
    Release,
}

pub(crate) struct Agenda {
    pub(crate) seed: u64,
    /// Nanoseconds since the start.
    pub(crate) now: u64,
    pub(crate) trace: Option<Vec<String>>,
    pub(crate) rng: fastrand::Rng,
    last_id: u64,
    /// By time, and then in the order they were scheduled.
    steps: BTreeMap<(u64, u64), (LinkId, Step)>,
    /// Times at which a worker has work of its own.
    stops: BTreeSet<u64>,
}

impl Agenda {
    pub(crate) fn new(seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(seed);
        Self {
            seed,
            now: 0,
            trace: None,
            rng,
            last_id: 0,
            steps: BTreeMap::new(),
            stops: BTreeSet::new(),
        }
    }

    /// A number greater than all before it.
    pub(crate) fn fresh_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub(crate) fn at(&mut self, time: u64, link: LinkId, step: Step) {
        let key = (time.max(self.now), self.fresh_id());
        self.steps.insert(key, (link, step));
    }

    pub(crate) fn after(&mut self, delay: u64, link: LinkId, step: Step) {
        self.at(self.now + delay, link, step);
    }

    pub(crate) fn stop_at(&mut self, time: u64) {
        self.stops = self.stops.split_off(&self.now);
        self.stops.insert(time);
    }

    pub(crate) fn next_time(&self) -> Option<u64> {
        let step = self.steps.first_key_value().map(|(key, _)| key.0);
        step.into_iter().chain(self.stops.range(self.now + 1..).next().copied()).min()
    }

    /// Takes the next step, if its time has come.
    pub(crate) fn pop_due(&mut self) -> Option<(LinkId, Step)> {
        let first = self.steps.first_entry()?;
        (first.key().0 <= self.now).then(|| first.remove())
    }

    /// The time of one trip over a lane.
    pub(crate) fn trip(&mut self, model: &Model) -> u64 {
        model.latency + if model.jitter == 0 { 0 } else { self.rng.u64(..=model.jitter) }
    }

    pub(crate) fn note(&mut self, line: Arguments<'_>) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:>9} ns  {line}", self.now));
        }
    }
}

/// The nodes that may have work, so that the others cost nothing.
#[derive(Default)]
pub(crate) struct Awake {
    order: Vec<NodeId>,
    members: Vec<bool>,
}

impl Awake {
    pub(crate) fn wake(&mut self, node: NodeId) {
        if node >= self.members.len() {
            self.members.resize(node + 1, false);
        }
        if !std::mem::replace(&mut self.members[node], true) {
            self.order.push(node);
        }
    }

    pub(crate) fn take(&mut self) -> Vec<NodeId> {
        self.order.iter().for_each(|&node| self.members[node] = false);
        std::mem::take(&mut self.order)
    }
}
