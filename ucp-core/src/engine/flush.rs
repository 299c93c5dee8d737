//! Starts the flushes of an endpoint and of the worker, and closes endpoints.

use std::mem;

use uct_core::{ConnId, Flush};

use super::Engine;
use crate::{
    endpoint::{CloseMode, FlushMode, Waiter},
    error::Result,
    ids::EndpointId,
    request::Started,
    trace,
};

impl Engine {
    #[inline]
    pub(crate) fn flush_endpoint(&mut self, conn: ConnId, mode: FlushMode) -> Result<Started> {
        let (ep, res) = (&mut self.endpoints[conn.into()], &mut self.env.res);
        let request = res.requests.open_flush();
        trace::event!(
            TRACE,
            endpoint = ep.id().map(tracing::field::display),
            ?request,
            ?mode,
            "flush posted"
        );
        if ep.flush(mode, Waiter::Request(request), res) {
            return Ok(Started::Pending(request));
        }
        self.advance_after_call(conn);
        self.conclude(request)
    }

    pub(crate) fn close(&mut self, conn: ConnId, mode: CloseMode) -> Result<Started> {
        self.env.res.requests.release_receives();
        let request = self.env.res.requests.open_flush();
        let (ep, res) = (&mut self.endpoints[conn.into()], &mut self.env.res);
        ep.close(mode, Some(request), res);
        // Reads end first, so that the close ends last.
        self.close_stream(conn);
        self.advance_after_call(conn);
        self.conclude(request)
    }

    pub(crate) fn walk_away(&mut self, conn: ConnId) -> Result<Started> {
        self.endpoints[conn.into()].trusts_departures = true;
        self.close(conn, CloseMode::Leave)
    }

    /// Nobody will read what comes to an endpoint that takes no more operations.
    fn close_stream(&mut self, conn: ConnId) {
        let (ep, res) = (&self.endpoints[conn.into()], &mut self.env.res);
        if let (pair, Err(error)) = (ep.paths.pair(), ep.check_open())
            && res.streams.pairs.endpoint_of(pair) == Some(conn)
        {
            res.streams.close(pair, &error, &mut res.store, &mut res.requests);
            self.resume_senders();
        }
    }

    /// A handle that was the last is gone. Another may have been made, and have gone too, since.
    pub(crate) fn orphan(&mut self, conn: ConnId, id: EndpointId) {
        if let Some(ep) = self.endpoints.get_mut(conn.into()).filter(|ep| ep.id() == Some(id)) {
            if ep.orphan(&mut self.env.res) {
                self.close_stream(conn);
            }
            self.advance_after_call(conn);
        }
    }

    pub(crate) fn flush_worker(&mut self, mode: FlushMode) -> Result<Started> {
        if mode == FlushMode::Remote {
            self.flags.flush();
        }
        let (request, mut dirty) =
            (self.env.res.requests.open_flush(), mem::take(&mut self.scratch));
        let parent = self.env.flushes.begin(mode, request, &mut dirty, &mut self.env.res.requests);
        trace::event!(TRACE, ?request, ?mode, endpoints = dirty.len(), "worker flush posted");
        let idle_ifaces = if dirty.len() > 1 { self.idle_ifaces(mode) } else { 0 };
        for conn in dirty.drain(..) {
            let ep = &mut self.endpoints[conn.into()];
            if let (Some(scope), 1..) = (mode.scope(), idle_ifaces) {
                let idle = ep
                    .paths
                    .lanes
                    .iter_mut()
                    .filter(|it| it.is_connected() && idle_ifaces >> it.iface() & 1 == 1);
                idle.for_each(|lane| lane.settle(scope, lane.posted()));
            }
            if ep.is_settled() && ep.is_alive() {
                self.env.flushes.child_ended(parent, &mut self.env.res.requests);
            } else if ep.flush(mode, Waiter::WorkerFlush(parent), &mut self.env.res) {
                ep.note_flushed();
                continue;
            }
            self.advance(conn);
        }
        self.scratch = dirty;
        self.env.flushes.child_ended(parent, &mut self.env.res.requests);
        self.conclude(request)
    }

    /// The interfaces, as bits, that say they have nothing left to flush. That spares each of their
    /// lanes a flush of its own; queued work, records and errors are still each endpoint's matter.
    fn idle_ifaces(&mut self, mode: FlushMode) -> u64 {
        let (Some(scope), ifaces) = (mode.scope(), &mut self.env.res.ifaces) else { return 0 };
        (0..ifaces.list().len()).fold(0, |idle, index| {
            let transport =
                ifaces.list()[index].has_rma().then(|| ifaces.transport(index)).flatten();
            idle | u64::from(
                transport.is_some_and(|it| it.flush_iface(scope, None) == Ok(Flush::Done)),
            ) << index
        })
    }
}
