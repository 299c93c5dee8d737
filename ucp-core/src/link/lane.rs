//! One connection of an endpoint, and the count of what its device has yet to finish.

use slab::Slab;
use uct_core::{ConnId, Disconnect, Flush, FlushScope, Route, Token, Transport};

use super::{Ifaces, LaneCounters, iface::Waiting, wireup::Parting};
use crate::{
    error::{Error, Result},
    memory::Key,
    request::{Fragment, RequestId, Requests},
};

/// The most lanes of one endpoint.
pub(crate) const MAX_LANES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LaneState {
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
pub(crate) enum LaneFlush {
    NotStarted,
    /// Not started, and waiting for room.
    Queued,
    InFlight,
    Settled,
}

/// What a token stands for.
pub(crate) enum InFlight {
    Fragment(Fragment),
    /// One round of an atomic that is built from compare-swap.
    CompareSwap,
    /// A piece of a rendezvous, for this receive. It is no operation of the endpoint's, so no flush or
    /// fence waits for it, and losing it loses nothing.
    Read(RequestId),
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

pub(crate) struct Lane {
    iface: usize,
    conn: ConnId,
    /// The peer's domain at the other end.
    remote_domain: u8,
    /// The one to try if that doesn't answer.
    pub(super) second_choice: Option<u8>,
    pub(super) state: LaneState,
    /// Why it is over.
    pub(super) end: Option<Error>,
    /// Whether puts and gets use its device.
    pub(super) is_rail: bool,
    waiting: Waiting,
    /// A post has failed, so the connection takes no records either.
    is_broken: bool,
    /// The count of polls at each of the last two posts.
    posted_at: [u64; 2],
    /// The transport may be holding operations back, and the timer knows.
    is_holding: bool,
    /// Puts, gets and atomics posted on the device, which numbers them from 1.
    posted: u64,
    /// The number of the latest that changes the target, and of the latest such with no result.
    last_write: u64,
    last_blind_write: u64,
    local: Coverage,
    remote: Coverage,
    /// The last operation, and the last write, before the endpoint's latest fence; and the last
    /// operation before the transport's.
    barrier: u64,
    write_barrier: u64,
    fenced: u64,
    in_flight: Slab<InFlight>,
    flushes_in_flight: usize,
    reads_in_flight: usize,
    pub(crate) counters: LaneCounters,
}

/// What an operation does, as far as flush is concerned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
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
            second_choice: None,
            state: LaneState::Standby,
            end: None,
            is_rail: false,
            waiting: Waiting::No,
            is_broken: false,
            posted_at: [0; 2],
            is_holding: false,
            posted: 0,
            last_write: 0,
            last_blind_write: 0,
            local: Coverage::default(),
            remote: Coverage::default(),
            barrier: 0,
            write_barrier: 0,
            fenced: 0,
            in_flight: Slab::new(),
            flushes_in_flight: 0,
            reads_in_flight: 0,
            counters: LaneCounters::default(),
        }
    }

    pub(crate) fn iface(&self) -> usize {
        self.iface
    }

    pub(crate) fn remote_domain(&self) -> u8 {
        self.remote_domain
    }

    pub(crate) fn state(&self) -> LaneState {
        self.state
    }

    pub(crate) fn end(&self) -> Option<&Error> {
        self.end.as_ref()
    }

    pub(crate) fn posted(&self) -> u64 {
        self.posted
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight.len() - self.flushes_in_flight - self.reads_in_flight
    }

    pub(crate) fn is_reading_for(&self, receive: RequestId) -> bool {
        self.in_flight
            .iter()
            .any(|(_, entry)| matches!(entry, InFlight::Read(it) if *it == receive))
    }

    pub(crate) fn is_rail(&self) -> bool {
        self.is_rail
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.waiting != Waiting::No
    }

    #[inline]
    pub(crate) fn is_rail_to(&self, key: &Key) -> bool {
        self.is_rail && key.at_device(self.remote_domain).is_some()
    }

    /// Whether the transport has a connection whose reports count.
    #[inline]
    pub(crate) fn is_connected(&self) -> bool {
        matches!(self.state, LaneState::Connecting | LaneState::Ready | LaneState::Withdrawn)
    }

    pub(crate) fn is_usable(&self) -> bool {
        self.is_connected() || self.state == LaneState::Standby
    }

    /// Runs `post` if the lane has room. After `None` the endpoint is advanced when it has again.
    #[inline]
    pub(crate) fn attempt<T>(
        &mut self,
        ifaces: &mut Ifaces,
        mut post: impl FnMut(&mut dyn Transport, ConnId) -> uct_core::Result<Option<T>>,
    ) -> Result<Option<T>> {
        if self.state != LaneState::Ready || self.is_stalled() {
            return Ok(None);
        }
        let (conn, place) = (self.conn, (self.iface, Route::Outgoing(self.conn), self.conn));
        let posted = ifaces.attempt(place, &mut self.waiting, |transport| post(transport, conn));
        let posted = posted.inspect_err(|_| self.is_broken = true)?;
        self.counters.stalls += u64::from(posted.is_none());
        self.posted_at = [self.posted_at[1], ifaces.polls()];
        Ok(posted)
    }

    /// After a post. The transport may hold back any but the first since a poll, so this sees to it
    /// that it is pushed by the next poll, or by the timer.
    #[inline]
    pub(crate) fn limit_hold(&mut self, ifaces: &mut Ifaces) {
        if self.posted_at[0] == self.posted_at[1] && !self.is_holding {
            self.is_holding = ifaces.timer.hold();
            if self.is_holding { ifaces.defer(self.conn) } else { self.push(ifaces) }
        }
    }

    pub(crate) fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub(crate) fn push(&self, ifaces: &mut Ifaces) {
        if let (LaneState::Ready, Some(transport)) = (self.state, ifaces.transport(self.iface)) {
            transport.push(Route::Outgoing(self.conn));
        }
    }

    pub(crate) fn on_connected(&mut self) {
        (self.state, self.second_choice) = (LaneState::Ready, None);
    }

    pub(crate) fn resume(&mut self) {
        self.waiting = Waiting::No;
    }

    pub(super) fn on_next_poll(&mut self, ifaces: &mut Ifaces) {
        if std::mem::take(&mut self.is_holding) {
            self.push(ifaces);
        }
        if self.waiting == Waiting::ForNextPoll {
            self.resume();
        }
    }

    /// Everything that has been posted stands before everything that hasn't.
    #[inline]
    pub(crate) fn raise_barrier(&mut self) {
        (self.barrier, self.write_barrier) = (self.posted, self.last_write);
    }

    /// Whether what stands before the barrier holds back an operation. `here` is the operation's
    /// effect, if it goes out on this lane. If so, this has asked for whatever it waits for.
    #[inline]
    pub(crate) fn holds_back(&mut self, here: Option<Effect>, ifaces: &mut Ifaces) -> Result<bool> {
        let follows_gets = here == Some(Effect::Read) && ifaces.list()[self.iface].caps.orders_gets;
        let barrier = if follows_gets { self.write_barrier } else { self.barrier };
        if self.remote.settled >= barrier {
            return Ok(false);
        }
        if here.is_some() {
            let conn = self.conn;
            if self.fenced < barrier
                && ifaces.transport(self.iface).is_some_and(|it| it.fence(conn))
            {
                self.fenced = self.posted;
            }
            if self.fenced >= barrier {
                return Ok(false);
            }
        }
        Ok(self.flush(FlushScope::Remote, barrier, ifaces)? != LaneFlush::Settled)
    }

    /// The token that the next entry will have.
    pub(crate) fn next_token(&self) -> Token {
        Token(self.in_flight.vacant_key() as u64)
    }

    /// Counts an operation that the device accepted, with `next_token` if it has an entry.
    #[inline]
    pub(crate) fn record(&mut self, effect: Effect, entry: Option<InFlight>) {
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

    /// Counts a piece of a rendezvous that the device accepted, with `next_token`.
    pub(crate) fn record_read(&mut self, receive: RequestId, len: usize) {
        self.in_flight.insert(InFlight::Read(receive));
        self.reads_in_flight += 1;
        self.counters.zero_copy += 1;
        self.counters.bytes += len as u64;
    }

    /// Takes the entry of a token that succeeded.
    pub(crate) fn complete(&mut self, token: Token) -> Option<InFlight> {
        let entry = self.in_flight.try_remove(token.0 as usize)?;
        if let InFlight::Flush { scope, through } = entry {
            self.flushes_in_flight -= 1;
            self.settle(scope, through);
        }
        self.reads_in_flight -= usize::from(matches!(entry, InFlight::Read(_)));
        // Gets that have all come back need no flush.
        if !self.has_operations_in_flight() && self.remote.settled >= self.last_write {
            self.settle(FlushScope::Remote, self.posted);
        }
        Some(entry)
    }

    fn has_operations_in_flight(&self) -> bool {
        self.in_flight() > 0
    }

    /// Whether ending the lane now leaves the fate of an operation unknown.
    pub(crate) fn would_lose_operations(&self) -> bool {
        self.has_operations_in_flight() || self.remote.settled < self.last_blind_write
    }

    #[inline]
    pub(crate) fn is_settled(&self) -> bool {
        self.remote.settled == self.posted
    }

    /// Where a flush of the first `through` operations stands. No state is stored per flush, so a
    /// lane can't settle twice, or be counted after it has gone.
    #[inline]
    pub(crate) fn flush_state(&self, scope: FlushScope, through: u64) -> LaneFlush {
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
    pub(crate) fn flush(
        &mut self,
        scope: FlushScope,
        through: u64,
        ifaces: &mut Ifaces,
    ) -> Result<LaneFlush> {
        if self.flush_state(scope, through) == LaneFlush::NotStarted {
            self.start_flush(scope, ifaces)?;
        }
        Ok(self.flush_state(scope, through))
    }

    fn start_flush(&mut self, scope: FlushScope, ifaces: &mut Ifaces) -> Result<()> {
        let (token, through) = (self.next_token(), self.posted);
        let started = self.attempt(ifaces, |transport, conn| {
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
    pub(crate) fn settle(&mut self, scope: FlushScope, through: u64) {
        self.local.settled = self.local.settled.max(through);
        if scope == FlushScope::Remote {
            self.remote.settled = self.remote.settled.max(through);
        }
    }

    /// The transport has finished everything, and takes no more for now.
    pub(crate) fn withdraw(&mut self) {
        self.state = LaneState::Withdrawn;
        self.waiting = Waiting::No;
        self.in_flight.retain(|_, entry| !matches!(entry, InFlight::Flush { .. }));
        self.flushes_in_flight = 0;
        self.settle(FlushScope::Remote, self.posted);
    }

    /// Stops using the lane, and stops listening to it. The first reason stands.
    pub(crate) fn leave(&mut self, reason: &Error) {
        if self.is_usable() {
            self.state = if self.is_connected() { LaneState::Leaving } else { LaneState::Gone };
            self.end = Some(reason.clone());
        }
    }

    /// Tells the transport of a lane that is leaving. What is in flight will fail with `error`.
    pub(super) fn disconnect(
        &mut self,
        (error, parting): (Option<&Error>, Parting),
        ifaces: &mut Ifaces,
        requests: &mut Requests,
    ) {
        let Some(transport) =
            ifaces.transport(self.iface).filter(|_| self.state == LaneState::Leaving)
        else {
            return;
        };
        self.end = error.cloned().or(self.end.take());
        (self.state, self.waiting) = (LaneState::Draining, Waiting::No);
        transport.pending_purge(Route::Outgoing(self.conn));
        let outcome = match parting {
            Parting::Deliver => transport.close(self.conn),
            Parting::Abandon => transport.disconnect(self.conn),
        };
        if outcome == Disconnect::Released {
            self.release(requests);
        }
    }

    /// No device can touch this lane's buffers any more, so its requests may end.
    pub(crate) fn release(&mut self, requests: &mut Requests) {
        let (LaneState::Draining, Some(error)) = (self.state, &self.end) else { return };
        self.state = LaneState::Gone;
        (self.flushes_in_flight, self.reads_in_flight) = (0, 0);
        for entry in self.in_flight.drain() {
            match entry {
                InFlight::Fragment(fragment) => fragment.fail(error, requests),
                // Its bytes are pulled instead.
                InFlight::Read(receive) => requests.settle(receive, Ok(())),
                InFlight::CompareSwap | InFlight::Flush { .. } => {}
            }
        }
    }

    pub(crate) fn recall(&mut self, request: RequestId) {
        for (_, entry) in &mut self.in_flight {
            if let InFlight::Fragment(fragment) = entry {
                fragment.recall(request);
            }
        }
    }
}
