//! Which of the program's endpoints pairs with which of a peer's.

use std::mem;

use foldhash::HashMap;
use uct_core::ConnId;

use crate::{
    ids::{EndpointId, PeerId},
    wire::WorkerId,
};

/// Names a pair of endpoints at one of its workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pair {
    /// This worker's nth endpoint to that worker, whether or not it exists yet.
    Nth(WorkerId, u64),
    /// An endpoint whose partner uses the same connection.
    Endpoint(EndpointId),
    /// A connection that pairs with no endpoint of the program's.
    Peer(PeerId),
}

#[derive(Default)]
pub(crate) struct Pairs {
    /// Each with whether the program has closed it.
    owners: HashMap<Pair, (ConnId, bool)>,
    /// How many endpoints the program has made to each worker that isn't known to be gone.
    ranks: HashMap<WorkerId, u64>,
    crossed: u64,
}

impl Pairs {
    pub(crate) fn next_rank(&mut self, worker: WorkerId) -> u64 {
        let made = self.ranks.entry(worker).or_default();
        mem::replace(made, *made + 1)
    }

    /// These count down from the top, so they never meet the others.
    pub(crate) fn next_crossed_rank(&mut self) -> u64 {
        self.crossed = self.crossed.wrapping_sub(1);
        self.crossed
    }

    /// An endpoint that had found its peer's worker gone is forgotten. Any other may have yet to find that.
    pub(crate) fn on_worker_gone(&mut self, worker: WorkerId) {
        if self.ranks.get(&worker) == Some(&1) {
            self.ranks.remove(&worker);
        }
    }

    pub(crate) fn insert(&mut self, pair: Pair, conn: ConnId) {
        self.owners.insert(pair, (conn, false));
    }

    pub(super) fn close(&mut self, pair: Pair) {
        self.owners.entry(pair).and_modify(|(_, is_closed)| *is_closed = true);
    }

    pub(crate) fn remove(&mut self, pair: Pair) {
        self.owners.remove(&pair);
    }

    pub(crate) fn endpoint_of(&self, pair: Pair) -> Option<ConnId> {
        self.owners.get(&pair).map(|&(conn, _)| conn)
    }

    /// Whether the program has yet to make its end of the pair.
    pub(crate) fn is_awaited(&self, pair: Pair) -> bool {
        let Pair::Nth(worker, rank) = pair else { return false };
        let made = self.ranks.get(&worker).copied().unwrap_or(0);
        // Crossed ranks count down from the top.
        (made..=self.crossed.wrapping_sub(1)).contains(&rank)
    }

    /// Whether it has made its end, and closed that.
    pub(super) fn is_closed(&self, pair: Pair) -> bool {
        match self.owners.get(&pair) {
            Some(&(_, is_closed)) => is_closed,
            None => !(matches!(pair, Pair::Peer(_)) || self.is_awaited(pair)),
        }
    }
}
