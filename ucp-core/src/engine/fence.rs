//! Fence: it never blocks, and costs something only where two paths could overtake each other.
//!
//! A fence marks the next operation. When that reaches the head of the queue, the counts of what has
//! gone out become the endpoint's *barrier*. From then on an operation passes only if its own path
//! keeps it behind everything before the barrier, or that has been applied.

use std::mem;

use uct_core::{ConnId, FlushScope};

use super::{
    Action, Engine, Op, Resources,
    endpoint::Ep,
    lane::{Lane, LaneFlush},
};
use crate::{Order, Result, gate::order_direct_path, wire::SNAPSHOT_LEN};

/// The way that an operation goes out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    /// By loads and stores.
    Direct,
    /// As messages on this lane, for the target's CPU to run.
    Messages(usize),
    /// To this lane's device.
    Device(usize),
}

pub(super) struct Fence {
    order: Order,
    /// The count of worker fences when the last operation was posted, or [`Self::REQUESTED`].
    epoch: u64,
    /// The number of the last message before the barrier, and of the last open get among those.
    messages: u64,
    open_get: u64,
}

impl Fence {
    /// Equal to no count, so an endpoint's own fence looks like a worker's.
    const REQUESTED: u64 = u64::MAX;

    pub(super) fn new(order: Order) -> Self {
        Self { order, epoch: 0, messages: 0, open_get: 0 }
    }

    #[inline]
    pub(super) fn request(&mut self) {
        self.epoch = Self::REQUESTED;
    }

    /// Whether a fence stands before the operation that is being posted.
    #[inline]
    pub(super) fn take(&mut self, worker_epoch: u64) -> bool {
        mem::replace(&mut self.epoch, worker_epoch) != worker_epoch || self.order == Order::Program
    }
}

impl Engine {
    #[inline]
    pub(crate) fn fence_endpoint(&mut self, conn: ConnId) {
        self.endpoints[conn.into()].fence.request();
    }

    #[inline]
    pub(crate) fn fence_worker(&mut self) {
        self.fence_epoch += 1;
    }
}

impl Ep {
    /// Everything that has gone out stands before everything that hasn't.
    #[inline]
    pub(super) fn raise_barrier(&mut self) {
        order_direct_path();
        self.fence.messages = self.stream.last_operation();
        self.fence.open_get = self.stream.last_open_get();
        self.lanes.iter_mut().for_each(|lane| lane.barrier = lane.posted);
    }

    /// The same, before an express message is counted. Only messages can be unapplied then, and in
    /// program order the next operation on another path raises a barrier of its own.
    #[inline(always)]
    pub(super) fn fence_express(&mut self, worker_epoch: u64) {
        if self.fence.epoch != worker_epoch {
            self.fence.epoch = worker_epoch;
            self.fence.messages = self.stream.last_operation();
        }
    }

    /// Whether no fence is due, and none holds back what goes to the device of lane `rail`.
    #[inline(always)]
    pub(super) fn is_clear_for(&self, rail: usize, worker_epoch: u64) -> bool {
        let is_behind = |(index, lane): (usize, &Lane)| {
            lane.flush_state(FlushScope::Remote, lane.barrier) == LaneFlush::Settled
                || (index == rail && lane.fenced >= lane.barrier)
        };
        self.fence.epoch == worker_epoch
            && self.fence.order != Order::Program
            && self.stream.has_applied(self.fence.messages)
            && self.lanes.iter().enumerate().all(is_behind)
    }

    /// Whether `op` may go out on `path`. If not, this has asked for whatever it waits for.
    #[inline]
    pub(super) fn may_pass(
        &mut self,
        path: Path,
        op: &Op<'_>,
        res: &mut Resources,
    ) -> Result<bool> {
        let mut clear = self.may_pass_messages(path, op, res)?;
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            if lane.flush_state(FlushScope::Remote, lane.barrier) == LaneFlush::Settled {
                continue;
            }
            if path == Path::Device(index) || path == Path::Messages(index) {
                if lane.fenced < lane.barrier && res.ifaces[lane.iface].transport.fence(self.conn) {
                    lane.fenced = lane.posted;
                }
                if lane.fenced >= lane.barrier {
                    continue;
                }
            }
            clear &= lane.flush(FlushScope::Remote, lane.barrier, res)? == LaneFlush::Settled;
        }
        Ok(clear)
    }

    #[inline]
    fn may_pass_messages(&mut self, path: Path, op: &Op<'_>, res: &mut Resources) -> Result<bool> {
        if self.stream.has_applied(self.fence.messages) {
            return Ok(true);
        }
        if let Path::Messages(_) = path {
            // The target runs messages in order, but reads an open get late, in turn with its like.
            let is_open_get = matches!(op.action, Action::Get) && op.unsent() > SNAPSHOT_LEN;
            return Ok(is_open_get || self.stream.has_replies_through(self.fence.open_get));
        }
        // Sent is not applied: a store or a device would overtake the target's CPU.
        self.ask_for_acknowledgement(self.fence.messages, res)?;
        Ok(false)
    }
}
