//! Handles to one node and its ports, with the scripted faults.

use std::{iter::Sum, sync::Arc};

use uct_core::Domain;

use crate::{
    Fault, Hold,
    domain::SimDomain,
    world::{NodeId, PortId, Shared},
};

/// One process on a [`Network`](crate::Network). It usually carries one context.
#[derive(Clone, Debug)]
pub struct Node {
    world: Shared,
    id: NodeId,
}

/// A node's device on one lane.
#[derive(Clone, Debug)]
pub struct Port {
    world: Shared,
    id: PortId,
}

/// What a port has sent and been asked to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Connections started.
    pub connects: u64,
    /// Connections not yet released.
    pub open_connections: u64,
    /// Messages accepted.
    pub messages: u64,
    /// Replies accepted.
    pub replies: u64,
    /// Acknowledgements that the transport carried.
    pub acknowledgements: u64,
    /// Puts, gets and atomics accepted.
    pub rma: u64,
    /// Those of them that were zero-copy.
    pub zero_copy: u64,
    /// Payload bytes of messages, replies and RMA.
    pub bytes: u64,
    /// Flushes of a connection that were done or started.
    pub flushes: u64,
    /// Reads that a flush posted behind writes.
    pub flush_reads: u64,
    /// Fences that the device took.
    pub fences: u64,
    /// Answers of "full".
    pub full: u64,
    /// Calls of `pending_add`.
    pub pending_adds: u64,
    /// Connections reported as withdrawn.
    pub withdrawals: u64,
}

impl Sum for Counters {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            connects: a.connects + b.connects,
            open_connections: a.open_connections + b.open_connections,
            messages: a.messages + b.messages,
            replies: a.replies + b.replies,
            acknowledgements: a.acknowledgements + b.acknowledgements,
            rma: a.rma + b.rma,
            zero_copy: a.zero_copy + b.zero_copy,
            bytes: a.bytes + b.bytes,
            flushes: a.flushes + b.flushes,
            flush_reads: a.flush_reads + b.flush_reads,
            fences: a.fences + b.fences,
            full: a.full + b.full,
            pending_adds: a.pending_adds + b.pending_adds,
            withdrawals: a.withdrawals + b.withdrawals,
        })
    }
}

impl Node {
    pub(crate) fn new(world: Shared, id: NodeId) -> Self {
        Self { world, id }
    }

    pub(crate) fn id_in(&self, world: &Shared) -> NodeId {
        assert!(Arc::ptr_eq(&self.world, world), "the node belongs to another network");
        self.id
    }

    /// A domain for each lane, in their order.
    pub fn domains(&self) -> Vec<Arc<dyn Domain>> {
        let lanes = self.world.lock().models.len();
        (0..lanes).map(|lane| self.port(lane).domain()).collect()
    }

    /// The node's port on a lane.
    ///
    /// # Panics
    ///
    /// If the network has no such lane.
    pub fn port(&self, lane: usize) -> Port {
        let lanes = self.world.lock().models.len();
        assert!(lane < lanes, "there is no lane {lane}: the network has {lanes}");
        Port { world: self.world.clone(), id: self.id * lanes + lane }
    }

    /// Kills the node. Nothing more leaves it or reaches it, and its peers find out after each
    /// lane's [detection time](crate::Model::detection_time). Its workers should only be dropped.
    ///
    /// For an orderly departure, just drop them.
    pub fn crash(&self) {
        self.world.lock().crash(self.id);
    }

    /// Whether one of its devices may still touch any of these bytes, for a zero-copy operation.
    pub fn is_lent(&self, buffer: &[u8]) -> bool {
        let range = buffer.as_ptr_range();
        self.world.lock().is_lent(self.id, range.start.addr()..range.end.addr())
    }

    /// Whether a fault, a crash or a departure has ended a connection from this node to `target`, so
    /// that an error there has an excuse. An eviction or an access that a device refused is none.
    pub fn has_lost(&self, target: &Node) -> bool {
        let target = target.id_in(&self.world);
        self.world.lock().losses.contains(&(self.id, target))
    }
}

impl Port {
    /// The port's domain.
    pub fn domain(&self) -> Arc<dyn Domain> {
        Arc::new(SimDomain::new(self.world.clone(), self.id))
    }

    /// Makes a fault strike at its next `times` chances, in place of any that were still to come.
    pub fn inject(&self, fault: Fault, times: u32) {
        self.world.lock().ports[self.id].scripted[fault as usize] = times;
    }

    /// How many of the injected strikes are still to come.
    pub fn injected(&self, fault: Fault) -> u32 {
        self.world.lock().ports[self.id].scripted[fault as usize]
    }

    /// Keeps traffic back until [`release`](Self::release). Failures are still reported.
    pub fn hold(&self, what: Hold) {
        self.world.lock().set_hold(self.id, Some(what));
    }

    /// Lets everything that was held arrive now, in its order.
    pub fn release(&self) {
        self.world.lock().set_hold(self.id, None);
    }

    /// Answers "full" to every post and reply until [`unchoke`](Self::unchoke).
    pub fn choke(&self) {
        self.world.lock().ports[self.id].choked = true;
    }

    /// Ends a [`choke`](Self::choke).
    pub fn unchoke(&self) {
        let mut world = self.world.lock();
        world.ports[self.id].choked = false;
        world.wake_port(self.id);
    }

    /// Withdraws the port's ready connections, each once its RMA has finished.
    pub fn withdraw(&self) {
        self.world.lock().for_each_link_from(self.id, |world, link| world.withdraw(link));
    }

    /// Brings the port's withdrawn connections back.
    pub fn restore(&self) {
        self.world.lock().for_each_link_from(self.id, |world, link| world.restore(link));
    }

    /// Breaks the connections that the port has made. What is on the wire is lost.
    pub fn break_connections(&self) {
        self.world.lock().for_each_link_from(self.id, |world, link| world.break_by_fault(link));
    }

    /// What the port has counted.
    pub fn counters(&self) -> Counters {
        self.world.lock().ports[self.id].counters
    }
}
