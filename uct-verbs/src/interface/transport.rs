//! The interface as the core sees it.
#![expect(unsafe_code, reason = "implements the transport's contract")]

use std::os::fd::{AsFd, BorrowedFd};

use uct_core::{
    Arm, Atomic, AtomicKind, AtomicSet, Capabilities, ConnId, Connect, DeviceKey, Disconnect,
    Events, Flush, FlushScope, Header, InboundId, Lend, Loan, Lookout, PendingAdd, Post, Result,
    Route, Token, Transport, View, Width,
};

use super::{Interface, post::MAX_MESSAGE};
use crate::{regions::Usage, sizing::BOUNCE_SIZE, wire::HangupReason};

/// From here on a copy costs more than the completion that a zero-copy operation needs.
const MIN_ZERO_COPY: usize = 2048;

// SAFETY: a loan is touched only by its request. Its token is reported after that request's
// completion; a connection is released only when its loans' requests have completed, or its queue
// pair has been reset; dropping destroys every queue pair that carried a request. Puts only read.
unsafe impl Transport for Interface {
    fn capabilities(&self) -> Capabilities {
        let adapter = &self.queues.adapter;
        let mut capabilities = Capabilities::default();
        capabilities.latency = adapter.port.latency();
        capabilities.bandwidth = adapter.port.bandwidth();
        capabilities.max_message = MAX_MESSAGE;
        capabilities.max_short = adapter.inline;
        capabilities.max_buffered = BOUNCE_SIZE;
        capabilities.min_zero_copy = MIN_ZERO_COPY;
        capabilities.max_zero_copy = self.max_zero_copy();
        capabilities.orders_gets = !adapter.may_reorder_writes;
        capabilities.costly_connections = true;
        if adapter.atomics.is_some() {
            capabilities.atomics = AtomicSet::NONE
                .with(AtomicKind::Add, Width::U64)
                .with(AtomicKind::CompareSwap, Width::U64);
        }
        capabilities
    }

    fn address(&self) -> Vec<u8> {
        self.queues.adapter.address(self.manager.contact(), self.queues.id).pack()
    }

    fn reaches(&self, address: &[u8]) -> Result<()> {
        self.reachable(address).map(drop)
    }

    fn connect(&mut self, conn: ConnId, address: &[u8]) -> Result<Connect> {
        self.dial(conn, address, false).map(|()| Connect::InProgress)
    }

    fn connect_apart(&mut self, conn: ConnId, address: &[u8]) -> Result<Connect> {
        self.dial(conn, address, true).map(|()| Connect::InProgress)
    }

    fn disconnect(&mut self, conn: ConnId) -> Disconnect {
        self.drop_connection(conn, HangupReason::Abandoned)
    }

    fn close(&mut self, conn: ConnId) -> Disconnect {
        self.drop_connection(conn, HangupReason::Finished)
    }

    fn progress(&mut self, events: &mut dyn Events) -> usize {
        self.run(events)
    }

    fn watch(&mut self, _: &mut Lookout) -> bool {
        self.is_unused()
    }

    fn flush(&mut self, conn: ConnId, scope: FlushScope, token: Token) -> Result<Flush> {
        self.flush_connection(conn, scope, token)
    }

    fn flush_iface(&mut self, scope: FlushScope, token: Option<Token>) -> Result<Flush> {
        Ok(self.flush_interface(scope, token))
    }

    fn pending_add(&mut self, route: Route) -> Result<PendingAdd> {
        self.queue(route)
    }

    fn pending_purge(&mut self, route: Route) {
        self.unqueue(route);
    }

    fn send(&mut self, conn: ConnId, header: Header, payload: View<'_>) -> Result<Post> {
        self.post_message(Route::Outgoing(conn), header, payload)
    }

    fn reply(&mut self, to: InboundId, header: Header, payload: View<'_>) -> Result<Post> {
        self.post_message(Route::Incoming(to), header, payload)
    }

    fn push(&mut self, route: Route) {
        if self.chained == self.find(route) {
            self.end_chain();
        }
    }

    fn cork(&mut self, route: Route) {
        self.corked = self.find(route);
    }

    fn has_left(&mut self, route: Route) -> bool {
        self.check_departure(route)
    }

    fn has_backlog(&mut self, route: Route) -> bool {
        // What is posted needs no more calls, and a close keeps the queue pair for it.
        !self.find(route).is_some_and(|id| self.links[id].is_ready()) && !self.has_left(route)
    }

    fn evict(&mut self, inbound: InboundId) {
        if let Some(id) = self.find(Route::Incoming(inbound)) {
            self.drop_peer(id);
        }
    }

    fn put_short(&mut self, conn: ConnId, data: View<'_>, to: DeviceKey) -> Result<Post> {
        self.post_put(conn, data, to)
    }

    fn put_buffered(&mut self, conn: ConnId, data: View<'_>, to: DeviceKey) -> Result<Post> {
        self.post_put(conn, data, to)
    }

    fn put_zero_copy(
        &mut self,
        conn: ConnId,
        data: Loan,
        to: DeviceKey,
        token: Token,
    ) -> Result<Lend> {
        self.post_loan(conn, &data, Usage::Source, to, token)
    }

    fn get_buffered(
        &mut self,
        conn: ConnId,
        len: usize,
        from: DeviceKey,
        token: Token,
    ) -> Result<Post> {
        self.post_get(conn, len, from, token)
    }

    fn get_zero_copy(
        &mut self,
        conn: ConnId,
        into: Loan,
        from: DeviceKey,
        token: Token,
    ) -> Result<Lend> {
        self.post_loan(conn, &into, Usage::Destination, from, token)
    }

    fn atomic(
        &mut self,
        conn: ConnId,
        atomic: Atomic,
        at: DeviceKey,
        token: Option<Token>,
    ) -> Result<Post> {
        self.post_atomic(conn, atomic, at, token)
    }

    fn fence(&mut self, conn: ConnId) -> bool {
        let Some(id) = self.find(Route::Outgoing(conn)) else { return true };
        let sends = &mut self.links[id].sends;
        let can_order = self.queues.adapter.has_fence || !sends.can_be_overtaken();
        if can_order {
            sends.fence();
        }
        can_order
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.queues.completions.as_fd())
    }

    fn arm(&mut self) -> Arm {
        self.prepare_to_sleep()
    }
}
