//! One connection of an endpoint, and the count of what its device has yet to finish.

use slab::Slab;
use uct_core::{ConnId, Disconnect, Flush, FlushScope, Route, Token, Transport};

use super::{
    Requests, Resources,
    iface::Waiting,
    requests::{Piece, RequestId},
};
use crate::{Error, LaneCounters, Result};

/// The most lanes of one endpoint.
pub(super) const MAX_LANES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LaneState {
    /// Reachable, and not needed so far.
    Standby,
    Connecting,
    Ready,
    /// Takes nothing until it is connected again.
    Withdrawn,
    /// Over, and the transport has yet to be told.
    Leaving,
    /// Disconnected, and its device may still touch lent buffers.
    Draining,
    Gone,
}

/// Where a lane stands with one flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LaneFlush {
    NotStarted,
    /// Not started, and waiting for room.
    Queued,
    InFlight,
    Settled,
}

/// What a token stands for.
pub(super) enum InFlight {
    Piece(Piece),
    /// One round of an atomic that is built from compare-swap.
    CompareSwap,
    /// A flush of the first `through` operations.
    Flush {
        scope: FlushScope,
        through: u64,
    },
}

/// How many of a lane's operations its flushes of one scope cover. Both only grow.
#[derive(Clone, Copy, Default)]
struct Coverage {
    started: u64,
    settled: u64,
}

pub(super) struct Lane {
    pub(super) iface: usize,
    conn: ConnId,
    /// The peer's domain at the other end.
    pub(super) remote_domain: u8,
    pub(super) state: LaneState,
    /// Why it is over.
    pub(super) end: Option<Error>,
    /// Whether puts and gets use its device.
    pub(super) is_rail: bool,
    pub(super) waiting: Waiting,
    /// Puts, gets and atomics posted on the device, which numbers them from 1.
    pub(super) posted: u64,
    /// The number of the latest that changes the target, and of the latest such with no result.
    last_write: u64,
    last_blind_write: u64,
    local: Coverage,
    remote: Coverage,
    /// How many operations stand before the endpoint's latest fence, and before the transport's.
    pub(super) barrier: u64,
    pub(super) fenced: u64,
    in_flight: Slab<InFlight>,
    flushes_in_flight: usize,
    pub(super) counters: LaneCounters,
}

/// What an operation does, as far as flush is concerned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Effect {
    Read,
    /// Its completion shows that it ran, though not that others see it.
    Fetch,
    Write,
}

impl Lane {
    pub(super) fn new(iface: usize, conn: ConnId, remote_domain: u8) -> Self {
        Self {
            iface,
            conn,
            remote_domain,
            state: LaneState::Standby,
            end: None,
            is_rail: false,
            waiting: Waiting::No,
            posted: 0,
            last_write: 0,
            last_blind_write: 0,
            local: Coverage::default(),
            remote: Coverage::default(),
            barrier: 0,
            fenced: 0,
            in_flight: Slab::new(),
            flushes_in_flight: 0,
            counters: LaneCounters::default(),
        }
    }

    /// Whether the transport has a connection whose reports count.
    #[inline]
    pub(super) fn is_connected(&self) -> bool {
        matches!(self.state, LaneState::Connecting | LaneState::Ready | LaneState::Withdrawn)
    }

    pub(super) fn is_usable(&self) -> bool {
        self.is_connected() || self.state == LaneState::Standby
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.state == LaneState::Ready && self.waiting == Waiting::No
    }

    /// Runs `post` if the lane has room. After `None` the endpoint is advanced when it has again.
    #[inline]
    pub(super) fn attempt<T>(
        &mut self,
        res: &mut Resources,
        mut post: impl FnMut(&mut dyn Transport, ConnId) -> uct_core::Result<Option<T>>,
    ) -> Result<Option<T>> {
        if !self.has_room() {
            return Ok(None);
        }
        let conn = self.conn;
        let iface = &mut res.ifaces[self.iface];
        let posted = iface
            .attempt(Route::Outgoing(conn), &mut self.waiting, |transport| post(transport, conn))?;
        if posted.is_some() {
            res.posts += 1;
        } else {
            self.counters.stalls += 1;
            res.retries.extend((self.waiting == Waiting::ForNextPoll).then_some(conn));
        }
        Ok(posted)
    }

    pub(super) fn push(&self, res: &mut Resources) {
        if self.state == LaneState::Ready {
            res.ifaces[self.iface].transport.push(Route::Outgoing(self.conn));
        }
    }

    #[inline]
    pub(super) fn await_acknowledgement(&self, res: &mut Resources) {
        if self.state == LaneState::Ready {
            res.ifaces[self.iface].transport.await_acknowledgement(self.conn);
        }
    }

    pub(super) fn stop_waiting(&mut self, res: &mut Resources) {
        if std::mem::take(&mut self.waiting) == Waiting::ForResume {
            res.ifaces[self.iface].transport.pending_purge(Route::Outgoing(self.conn));
        }
    }

    /// The token that the next entry will have.
    pub(super) fn next_token(&self) -> Token {
        Token(self.in_flight.vacant_key() as u64)
    }

    /// Counts an operation that the device accepted, with `next_token` if it has an entry.
    #[inline]
    pub(super) fn record(&mut self, effect: Effect, entry: Option<InFlight>) {
        self.posted += 1;
        if effect != Effect::Read {
            self.last_write = self.posted;
        }
        if effect == Effect::Write {
            self.last_blind_write = self.posted;
        }
        if let Some(entry) = entry {
            self.in_flight.insert(entry);
        }
    }

    /// Takes the entry of a token that succeeded.
    pub(super) fn complete(&mut self, token: Token) -> Option<InFlight> {
        let entry = self.in_flight.try_remove(token.0 as usize)?;
        if let InFlight::Flush { scope, through } = entry {
            self.flushes_in_flight -= 1;
            self.settle(scope, through);
        }
        // Gets that have all come back need no flush.
        if !self.has_operations_in_flight() && self.remote.settled >= self.last_write {
            self.settle(FlushScope::Remote, self.posted);
        }
        Some(entry)
    }

    fn has_operations_in_flight(&self) -> bool {
        self.in_flight.len() > self.flushes_in_flight
    }

    /// Whether ending the lane now leaves the fate of an operation unknown.
    pub(super) fn would_lose_operations(&self) -> bool {
        self.has_operations_in_flight() || self.remote.settled < self.last_blind_write
    }

    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.remote.settled == self.posted
    }

    /// Where a flush of the first `through` operations stands. No state is stored per flush, so a
    /// lane can't settle twice, or be counted after it has gone.
    #[inline]
    pub(super) fn flush_state(&self, scope: FlushScope, through: u64) -> LaneFlush {
        let coverage = if scope == FlushScope::Local { self.local } else { self.remote };
        if coverage.settled >= through {
            LaneFlush::Settled
        } else if coverage.started >= through {
            LaneFlush::InFlight
        } else if self.waiting == Waiting::No {
            LaneFlush::NotStarted
        } else {
            LaneFlush::Queued
        }
    }

    /// Sees to it that a flush covers the first `through` operations, if there is room for one.
    #[inline]
    pub(super) fn flush(
        &mut self,
        scope: FlushScope,
        through: u64,
        res: &mut Resources,
    ) -> Result<LaneFlush> {
        if self.flush_state(scope, through) == LaneFlush::NotStarted {
            self.start_flush(scope, res)?;
        }
        Ok(self.flush_state(scope, through))
    }

    fn start_flush(&mut self, scope: FlushScope, res: &mut Resources) -> Result<()> {
        let (token, through) = (self.next_token(), self.posted);
        let started = self.attempt(res, |transport, conn| {
            Ok(Some(transport.flush(conn, scope, token)?).filter(|&outcome| outcome != Flush::Full))
        })?;
        self.counters.flushes += u64::from(started.is_some());
        match started {
            None => {}
            Some(Flush::Done) => self.settle(scope, through),
            Some(_) => {
                self.in_flight.insert(InFlight::Flush { scope, through });
                self.flushes_in_flight += 1;
                let coverage =
                    if scope == FlushScope::Local { &mut self.local } else { &mut self.remote };
                coverage.started = through;
            }
        }
        Ok(())
    }

    /// Notes that the first `through` operations are done in `scope`.
    pub(super) fn settle(&mut self, scope: FlushScope, through: u64) {
        self.local.settled = self.local.settled.max(through);
        if scope == FlushScope::Remote {
            self.remote.settled = self.remote.settled.max(through);
        }
    }

    /// The transport has finished everything, and takes no more for now.
    pub(super) fn withdraw(&mut self) {
        self.state = LaneState::Withdrawn;
        self.waiting = Waiting::No;
        self.in_flight.retain(|_, entry| !matches!(entry, InFlight::Flush { .. }));
        self.flushes_in_flight = 0;
        self.settle(FlushScope::Remote, self.posted);
    }

    /// Stops using the lane, and stops listening to it. The first reason stands.
    pub(super) fn leave(&mut self, reason: &Error) {
        if self.is_usable() {
            self.state = if self.is_connected() { LaneState::Leaving } else { LaneState::Gone };
            self.end = Some(reason.clone());
        }
    }

    /// Tells the transport of a lane that is leaving. What is in flight will fail with `error`.
    pub(super) fn disconnect(&mut self, error: Option<&Error>, res: &mut Resources) {
        if self.state != LaneState::Leaving {
            return;
        }
        self.end = error.cloned().or(self.end.take());
        self.stop_waiting(res);
        self.state = LaneState::Draining;
        if res.ifaces[self.iface].transport.disconnect(self.conn) == Disconnect::Released {
            self.release(&mut res.requests);
        }
    }

    /// No device can touch this lane's buffers any more, so its requests may end.
    pub(super) fn release(&mut self, requests: &mut Requests) {
        let (LaneState::Draining, Some(error)) = (self.state, &self.end) else { return };
        self.state = LaneState::Gone;
        self.flushes_in_flight = 0;
        for entry in self.in_flight.drain() {
            if let InFlight::Piece(piece) = entry {
                piece.fail(error, requests);
            }
        }
    }

    pub(super) fn recall(&mut self, request: RequestId) {
        for (_, entry) in &mut self.in_flight {
            if let InFlight::Piece(piece) = entry {
                piece.recall(request);
            }
        }
    }
}
