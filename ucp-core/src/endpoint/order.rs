//! Fence: it never blocks, and costs something only where two paths could overtake each other.
//!
//! A fence marks the next operation. When that reaches the head of the queue, the counts of what has
//! gone out become the endpoint's *barrier*. From then on an operation passes only if its own path
//! keeps it behind everything before the barrier, or that has been applied.

use std::mem;

use crate::{
    error::Result,
    link::{Effect, Lanes},
    protocol::{Association, Op, Resources},
    sync::order_mapped_accesses,
};

/// The order in which an endpoint's operations take effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Any, between fences.
    #[default]
    Relaxed,
    /// That of the calls, as if each had a fence before it.
    Program,
}

/// The way that an operation goes out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    /// By loads and stores.
    Mapped,
    /// As records, for the target's CPU to run.
    Records,
    /// To this lane's device.
    Device(usize),
}

pub(super) struct Fence {
    order: Order,
    /// The count of worker fences when one was last taken, or [`Self::REQUESTED`].
    epoch: u64,
    /// The position of the last ordered record before the barrier, and of the last open get.
    records: u64,
    open_get: u64,
}

impl Fence {
    /// Equal to no count, so an endpoint's own fence looks like a worker's.
    const REQUESTED: u64 = u64::MAX;

    pub(super) fn new(order: Order) -> Self {
        Self { order, epoch: 0, records: 0, open_get: 0 }
    }

    pub(super) fn order(&self) -> Order {
        self.order
    }

    pub(super) fn keep_program_order(&mut self) {
        self.order = Order::Program;
    }

    pub(super) fn request(&mut self) {
        self.epoch = Self::REQUESTED;
    }

    /// Whether a fence stands before the operation that is being posted. One that takes a cached route
    /// can pass nothing, and leaves the fence to the next.
    pub(super) fn take(&mut self, worker_epoch: u64) -> bool {
        mem::replace(&mut self.epoch, worker_epoch) != worker_epoch || self.order == Order::Program
    }

    /// Everything that has gone out stands before everything that hasn't.
    #[inline]
    pub(super) fn raise(&mut self, lanes: &mut Lanes, association: Option<&Association>) {
        order_mapped_accesses();
        (self.records, self.open_get) =
            association.map_or((0, 0), |it| (it.link.last_ordered(), it.requester.last_open_get()));
        lanes.iter_mut().for_each(|lane| lane.raise_barrier());
    }

    /// The records before the barrier have been applied, and their connection has gone.
    pub(super) fn forget_records(&mut self) {
        (self.records, self.open_get) = (0, 0);
    }

    /// Whether `op` may go out on `path`. If not, this has asked for whatever it waits for.
    #[inline]
    pub(super) fn lets_pass(
        &self,
        (path, op): (Path, &Op),
        lanes: &mut Lanes,
        association: Option<&mut Association>,
        res: &mut Resources,
    ) -> Result<bool> {
        let mut is_clear = match association.filter(|it| !it.has_applied(self.records)) {
            None => true,
            // The target runs records in order, but reads an open get late, in turn with other gets.
            Some(it) if path == Path::Records => {
                op.is_get() || it.requester.lets_write(self.open_get)
            }
            // Sent is not applied: a store or a device would overtake the target's CPU.
            Some(it) => {
                it.link.ask(self.records, &mut res.ifaces, &mut res.requests).map(|_| false)?
            }
        };
        let (own, effect) = match path {
            Path::Mapped => (None, Effect::Write),
            Path::Records => (lanes.message_lane(), Effect::Write),
            Path::Device(lane) => {
                (Some(lane), if op.is_get() { Effect::Read } else { Effect::Write })
            }
        };
        for (index, lane) in lanes.iter_mut().enumerate() {
            is_clear &=
                !lane.holds_back((own == Some(index)).then_some(effect), &mut res.ifaces)?;
        }
        Ok(is_clear)
    }
}
