//! Takes in what transports report. While one does the engine doesn't have them, so none is re-entered.
//! Records and counts also come by way of `feeds`, and then it has them.

use std::{mem::ManuallyDrop, ops::Range, sync::Arc};

use uct_core::{
    ConnId, Consumed, ErrorKind, Events, FlushScope, Header, InboundId, Part, Route, Shelf, Token,
    Transport, View, ViewMut,
};

use super::Engine;
use crate::{
    endpoint::Ep,
    error::{Error, Result},
    link::LaneState,
    memory::Regions,
    protocol::{Association, Left, Payload, Resources},
    request::Requests,
};

struct Sink<'a> {
    engine: &'a mut Engine,
    /// The interface that is reporting.
    iface: usize,
    /// What the store held before the poll.
    stored: u64,
}

/// The transports, given back also when one panics.
struct Polling<'a>(Sink<'a>, ManuallyDrop<Vec<Box<dyn Transport>>>);

impl Drop for Polling<'_> {
    fn drop(&mut self) {
        self.0.engine.env.res.ifaces.watched.put_back(&mut self.1);
    }
}

impl Engine {
    /// Has transports report, and says how much work they did.
    #[inline]
    pub(super) fn gather(&mut self, ifaces: Range<usize>) -> usize {
        self.dismiss_lookout();
        let transports = ManuallyDrop::new(self.env.res.ifaces.watched.take_transports());
        let stored = self.env.res.store.used();
        let Polling(sink, transports) =
            &mut Polling(Sink { engine: self, iface: 0, stored }, transports);
        let mut work = 0;
        for iface in ifaces {
            let Some(transport) = transports.get_mut(iface) else { break };
            sink.iface = iface;
            work += transport.progress(sink);
            if !sink.engine.counts_owed.is_empty() {
                sink.give_counts(&mut **transport);
            }
        }
        work
    }

    #[inline]
    fn conn_of(&self, iface: usize, route: Route) -> Option<ConnId> {
        match route {
            Route::Outgoing(conn) => Some(conn),
            Route::Incoming(inbound) => self.incoming[iface].get(inbound).copied(),
        }
    }

    /// The endpoint of a connection that carries records, and is still listened to.
    pub(super) fn link_owner(&self, iface: usize, route: Route) -> Option<ConnId> {
        let conn = self.conn_of(iface, route)?;
        let link = &self.endpoints.get(conn.into())?.paths.association()?.link;
        ((link.iface(), link.route()) == (iface, route) && link.error().is_none()).then_some(conn)
    }

    /// Takes a report on a lane that is still listened to. An error fails the endpoint.
    #[inline]
    fn on_lane(
        &mut self,
        iface: usize,
        conn: ConnId,
        take: impl FnOnce(&mut Ep, usize, &mut Requests) -> Result<()>,
    ) {
        let Some(ep) = self.endpoints.get_mut(conn.into()) else { return };
        let lanes = &ep.paths.lanes;
        let Some(lane) = lanes.on(iface).filter(|&lane| lanes[lane].is_connected()) else {
            return;
        };
        ep.schedule(&mut self.runnable);
        if let Err(error) = take(ep, lane, &mut self.env.res.requests) {
            ep.fail_on_lane(lane, error);
        }
    }

    /// Takes what came for a [link's owner](Self::link_owner). `take` also says whether that may have
    /// changed anything for the endpoint.
    #[inline(always)]
    fn on_link<R>(
        &mut self,
        conn: ConnId,
        take: impl FnOnce(&mut Association, &Regions, &mut Resources) -> (R, bool),
    ) -> Option<R> {
        let Self { endpoints, runnable, env, regions, .. } = self;
        let ep = &mut **endpoints.get_mut(conn.into())?;
        let association = ep.paths.association_mut()?;
        let acknowledged = association.link.acknowledged();
        let (result, has_changed) = take(association, regions, &mut env.res);
        if !has_changed {
            return Some(result);
        }
        let has_moved = association.link.acknowledged() != acknowledged;
        let has_peer = association.peer().is_some();
        let has_work = association.link.needs_push()
            || association.has_news()
            || association.owes(&env.res.store);
        if has_work || !ep.take_acknowledgement(has_moved, env) {
            ep.schedule(runnable);
        }
        if has_peer && ep.paths.peer().is_none() {
            self.on_hello(conn);
        }
        Some(result)
    }

    #[inline(always)]
    pub(super) fn on_records(&mut self, conn: ConnId, records: View<'_>) -> Consumed {
        let consumed = self.on_link(
            conn,
            #[inline(always)]
            |association, regions, res| {
                let (len, has_changed) = association.on_records(records, regions, res);
                (Consumed { len, applied: association.count() }, has_changed)
            },
        );
        consumed.unwrap_or_default()
    }

    #[inline]
    pub(super) fn on_count(&mut self, iface: usize, conn: ConnId, count: u64) {
        let Some(ep) = self.endpoints.get_mut(conn.into()) else { return };
        let Some(link) = ep.paths.dialled_link(iface) else { return };
        match link.acknowledge_count(count, &mut self.env.res.requests) {
            Ok(()) if ep.take_acknowledgement(true, &mut self.env) => {}
            Ok(()) => ep.schedule(&mut self.runnable),
            Err(error) => self.on_lane(iface, conn, |_, _, _| Err(error)),
        }
    }
}

impl Sink<'_> {
    #[inline(never)]
    fn give_counts(&mut self, transport: &mut dyn Transport) {
        while let Some(inbound) = self.engine.counts_owed.pop() {
            let ep = self
                .engine
                .conn_of(self.iface, Route::Incoming(inbound))
                .map(|conn| &self.engine.endpoints[conn.into()]);
            if let Some(association) = ep.and_then(|ep| ep.paths.association()) {
                transport.acknowledge(inbound, association.count());
            }
        }
    }

    #[inline]
    fn on_lane(
        &mut self,
        conn: ConnId,
        take: impl FnOnce(&mut Ep, usize, &mut Requests) -> Result<()>,
    ) {
        self.engine.on_lane(self.iface, conn, take);
    }

    #[inline(always)]
    fn on_link<R>(
        &mut self,
        route: Route,
        take: impl FnOnce(&mut Association, &Regions, &mut Resources) -> R,
    ) -> Option<R> {
        let conn = self.engine.link_owner(self.iface, route)?;
        self.engine
            .on_link(conn, |association, regions, res| (take(association, regions, res), true))
    }

    /// Returns the count to acknowledge, or zero.
    #[inline(never)]
    fn on_message(
        &mut self,
        route: Route,
        header: Header,
        part: Part,
        mut payload: Payload<'_>,
    ) -> u64 {
        let count = self.on_link(route, |association, regions, res| {
            association.on_message(header, part, &mut payload, regions, res);
            association.count()
        });
        payload.discard();
        count.unwrap_or(0)
    }

    fn on_whole(&mut self, route: Route, header: Header, payload: View<'_>) -> u64 {
        self.on_message(
            route,
            header,
            Part { offset: 0, total: payload.len() },
            Payload::arrived(payload),
        )
    }

    fn owe_count(&mut self, route: Route, count: u64) {
        if let (Route::Incoming(inbound), 1..) = (route, count)
            && self.engine.counts_owed.last() != Some(&inbound)
        {
            self.engine.counts_owed.push(inbound);
        }
    }
}

impl Events for Sink<'_> {
    fn connected(&mut self, conn: ConnId) {
        self.on_lane(conn, |ep, lane, _| {
            ep.paths.lanes[lane].on_connected();
            ep.paths.link_on(lane).into_iter().for_each(|link| link.on_connected());
            Ok(())
        });
    }

    fn withdrawn(&mut self, conn: ConnId) {
        self.on_lane(conn, |ep, lane, _| {
            ep.paths.lanes[lane].withdraw();
            ep.paths.link_on(lane).into_iter().for_each(|link| link.pause());
            Ok(())
        });
    }

    fn closed(&mut self, conn: ConnId) {
        self.on_lane(conn, |ep, index, _| {
            let has_other_link = ep.inbound().is_some();
            let (error, lanes) = (Left::Worker.error(), &mut ep.paths.lanes);
            // The last acknowledgements come on the link, so its report is the one to end on.
            let is_last =
                lanes.message_lane().map_or(!has_other_link, |messages| messages == index);
            let lane = &mut lanes[index];
            if is_last || lane.would_lose_operations() {
                return Err(error);
            }
            lane.settle(FlushScope::Remote, lane.posted());
            lanes.replace(index, &error);
            Ok(())
        });
    }

    fn failed(&mut self, conn: ConnId, error: uct_core::Error) {
        let is_optional = self.engine.env.res.ifaces.list()[self.iface].caps.costly_connections;
        self.on_lane(conn, |ep, lane, _| ep.paths.on_lane_failure(lane, is_optional, error.into()));
    }

    fn released(&mut self, conn: ConnId) {
        let Engine { endpoints, runnable, env, .. } = &mut *self.engine;
        if let Some(ep) = endpoints.get_mut(conn.into())
            && let Some(lane) = ep.paths.lanes.on(self.iface)
        {
            ep.paths.lanes[lane].release(&mut env.res.requests);
            ep.schedule(runnable);
        }
    }

    fn completed(&mut self, conn: ConnId, token: Token) {
        self.on_lane(conn, |ep, lane, requests| ep.paths.on_token(lane, token, None, requests));
    }

    fn fetched(&mut self, conn: ConnId, token: Token, data: View<'_>) {
        self.on_lane(conn, |ep, lane, requests| {
            ep.paths.on_token(lane, token, Some(data), requests)
        });
    }

    /// The core flushes interfaces only as a check, with no token.
    fn iface_flushed(&mut self, _: Token) {}

    fn acknowledged(&mut self, conn: ConnId, count: u64) {
        self.engine.on_count(self.iface, conn, count);
    }

    fn resumed(&mut self, route: Route) {
        match route {
            Route::Outgoing(conn) => self.on_lane(conn, |ep, lane, _| {
                if ep.paths.lanes[lane].state() == LaneState::Ready {
                    ep.paths.lanes[lane].resume();
                    ep.paths.link_on(lane).into_iter().for_each(|link| link.resume());
                }
                Ok(())
            }),
            Route::Incoming(_) => {
                _ = self.on_link(route, |association, _, _| association.link.resume())
            }
        }
    }

    fn accepted(&mut self, inbound: InboundId) {
        self.lost(inbound);
        if self.engine.env.res.ifaces.list()[self.iface].has_messages() {
            self.engine.on_accepted(self.iface, inbound);
        }
    }

    fn lost(&mut self, inbound: InboundId) {
        let Engine { endpoints, runnable, incoming, .. } = &mut *self.engine;
        let Some(conn) = incoming[self.iface].remove(inbound) else { return };
        let ep = &mut endpoints[conn.into()];
        if let Some(association) = ep.paths.association_mut() {
            let message =
                "the peer's connection ended with no goodbye: it died, or cancelled its endpoint";
            association.link.fail(Error::new(ErrorKind::PeerLost, message));
        }
        ep.schedule(runnable);
    }

    fn message(&mut self, from: InboundId, header: Header, payload: View<'_>) {
        let count = self.on_whole(Route::Incoming(from), header, payload);
        self.owe_count(Route::Incoming(from), count);
    }

    fn message_with_answer(
        &mut self,
        from: InboundId,
        header: Header,
        payload: View<'_>,
        _: &mut dyn FnMut(Header, View<'_>) -> bool,
    ) -> u64 {
        self.on_whole(Route::Incoming(from), header, payload)
    }

    fn shelf(&mut self, route: Route, shelf: Arc<dyn Shelf>) {
        self.on_link(route, |association, _, _| association.set_shelf(shelf));
    }

    fn records(&mut self, route: Route, records: View<'_>) -> Consumed {
        let conn = self.engine.link_owner(self.iface, route);
        conn.map_or_else(Consumed::default, |conn| self.engine.on_records(conn, records))
    }

    fn has_kept(&self) -> bool {
        self.engine.env.res.has_kept_since(self.stored)
    }

    fn reply(&mut self, conn: ConnId, header: Header, payload: View<'_>) {
        self.on_whole(Route::Outgoing(conn), header, payload);
    }

    fn part(
        &mut self,
        route: Route,
        header: Header,
        part: Part,
        fill: &mut dyn FnMut(ViewMut<'_>) -> usize,
    ) {
        let payload = Payload::arriving(part.total.saturating_sub(part.offset), fill);
        let count = self.on_message(route, header, part, payload);
        self.owe_count(route, count);
    }
}
