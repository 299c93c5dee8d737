//! Takes in what transports report. It only records, and calls no transport, so nothing is re-entered.

use slab::Slab;
use uct_core::{
    ConnId, ErrorKind, Events, FlushScope, Header, InboundId, Part, Route, Token, View, ViewMut,
};

use super::{
    Requests,
    endpoint::Ep,
    iface::Waiting,
    inbox::Inbox,
    lane::{InFlight, LaneState},
    target::{Origin, Target},
    worker_flush::WorkerFlushes,
};
use crate::{Error, Result, memory::Hold};

pub(super) struct Sink<'a> {
    /// The interface that is reporting.
    pub(super) iface: usize,
    pub(super) endpoints: &'a mut Slab<Box<Ep>>,
    pub(super) runnable: &'a mut Vec<ConnId>,
    pub(super) requests: &'a mut Requests,
    pub(super) worker_flushes: &'a mut WorkerFlushes,
    pub(super) target: &'a mut Target,
    pub(super) inbox: &'a mut Inbox,
    pub(super) regions: Hold<'a>,
}

impl Sink<'_> {
    /// Records a report on a lane that is still listened to. An error fails the endpoint.
    #[inline(always)]
    fn on_lane(
        &mut self,
        conn: ConnId,
        record: impl FnOnce(&mut Ep, usize, &mut Requests) -> Result<()>,
    ) {
        let Some(ep) = self.endpoints.get_mut(conn.into()) else { return };
        let Some(lane) = ep.lane_on(self.iface).filter(|&lane| ep.lanes[lane].is_connected())
        else {
            return;
        };
        ep.schedule(self.runnable);
        if let Err(error) = record(ep, lane, self.requests) {
            ep.fail_on_lane(lane, error);
        }
    }

    /// The same, for a report about messages, which only the message lane can truly make.
    #[inline(always)]
    fn on_message_lane(
        &mut self,
        conn: ConnId,
        record: impl FnOnce(&mut Ep, &mut Requests) -> Result<()>,
    ) {
        let Some(ep) = self.endpoints.get_mut(conn.into()).map(|ep| &mut **ep) else { return };
        let Some(lane) = ep.message_lane else { return };
        if ep.lanes[lane].iface != self.iface || !ep.lanes[lane].is_connected() {
            return;
        }
        match record(ep, self.requests) {
            // Nothing is queued, so ending flushes is all that advancing it would do.
            Ok(()) if ep.express.stable => {
                return ep.finish_flushes_of_messages(self.requests, self.worker_flushes);
            }
            Ok(()) => {}
            Err(error) => ep.fail_on_lane(lane, error),
        }
        ep.schedule(self.runnable);
    }

    #[inline(never)]
    fn any_message(&mut self, from: InboundId, header: Header, payload: View<'_>) {
        let origin = self.origin(from);
        if let Some(inbound) = self.target.touch(origin) {
            let later = |_, _: View<'_>| false;
            inbound.on_message(origin, (header, payload), later, &mut self.regions, self.inbox);
        }
    }

    #[inline(never)]
    fn answer_any_message(
        &mut self,
        from: InboundId,
        header: Header,
        payload: View<'_>,
        reply: &mut dyn FnMut(Header, View<'_>) -> bool,
    ) -> u64 {
        let origin = self.origin(from);
        self.target.answer(origin, (header, payload), reply, &mut self.regions, self.inbox)
    }

    fn on_token(&mut self, conn: ConnId, token: Token, data: Option<View<'_>>) {
        self.on_lane(conn, |ep, lane, requests| {
            match ep.lanes[lane].complete(token) {
                Some(InFlight::Piece(piece)) => {
                    data.inspect(|&data| piece.deliver(data, requests));
                    requests.settle(piece.request, Ok(()));
                }
                Some(InFlight::CompareSwap) => {
                    let found = data.and_then(View::to_array).ok_or_else(broken_contract)?;
                    ep.compare_swap
                        .iter_mut()
                        .for_each(|round| round.found = Some(u64::from_ne_bytes(found)));
                }
                Some(InFlight::Flush { .. }) => {}
                None => return Err(broken_contract()),
            }
            Ok(())
        });
    }

    #[inline(always)]
    fn origin(&self, inbound: InboundId) -> Origin {
        Origin { iface: self.iface, inbound }
    }
}

#[cold]
fn broken_contract() -> Error {
    Error::new(ErrorKind::Protocol, "its transport reported a completion that fits no operation")
}

impl Events for Sink<'_> {
    fn connected(&mut self, conn: ConnId) {
        self.on_lane(conn, |ep, lane, _| {
            ep.lanes[lane].state = LaneState::Ready;
            Ok(())
        });
    }

    fn withdrawn(&mut self, conn: ConnId) {
        self.on_lane(conn, |ep, lane, _| {
            ep.lanes[lane].withdraw();
            Ok(())
        });
    }

    fn closed(&mut self, conn: ConnId) {
        self.on_lane(conn, |ep, index, _| {
            let error = Error::new(ErrorKind::PeerClosed, "the peer's worker has shut down");
            let lane = &mut ep.lanes[index];
            // The last acknowledgements come on the message lane, so its report is the one to end on.
            if ep.message_lane.is_none_or(|messages| messages == index)
                || lane.would_lose_operations()
            {
                return Err(error);
            }
            lane.settle(FlushScope::Remote, lane.posted);
            lane.leave(&error);
            ep.needs_rewiring = true;
            Ok(())
        });
    }

    fn failed(&mut self, conn: ConnId, error: uct_core::Error) {
        self.on_lane(conn, |ep, lane, _| {
            if ep.lanes[lane].state != LaneState::Connecting {
                return Err(error.into());
            }
            // Nothing went out on it, so another lane can take its place.
            ep.lanes[lane].leave(&error.into());
            ep.needs_rewiring = true;
            Ok(())
        });
    }

    fn released(&mut self, conn: ConnId) {
        let Some(ep) = self.endpoints.get_mut(conn.into()) else { return };
        if let Some(lane) = ep.lane_on(self.iface) {
            ep.lanes[lane].release(self.requests);
            ep.schedule(self.runnable);
        }
    }

    fn completed(&mut self, conn: ConnId, token: Token) {
        self.on_token(conn, token, None);
    }

    fn fetched(&mut self, conn: ConnId, token: Token, data: View<'_>) {
        self.on_token(conn, token, Some(data));
    }

    /// The core flushes interfaces only as a check, with no token.
    fn iface_flushed(&mut self, _: Token) {}

    fn acknowledged(&mut self, conn: ConnId, count: u64) {
        self.on_message_lane(conn, |ep, _| ep.stream.acknowledge(count));
    }

    fn resumed(&mut self, route: Route) {
        match route {
            Route::Outgoing(conn) => self.on_lane(conn, |ep, lane, _| {
                ep.lanes[lane].waiting = Waiting::No;
                Ok(())
            }),
            Route::Incoming(inbound) => self.target.resume(self.origin(inbound)),
        }
    }

    fn accepted(&mut self, inbound: InboundId) {
        self.lost(inbound);
        self.target.accept(self.origin(inbound));
    }

    fn lost(&mut self, inbound: InboundId) {
        if let Some(inbound) =
            self.target.remove(self.origin(inbound)).filter(|lost| lost.mailbox.holds_handles())
        {
            self.requests.discard(inbound);
        }
    }

    fn message(&mut self, from: InboundId, header: Header, payload: View<'_>) {
        match self.target.next_put(self.origin(from), header, payload.len(), &mut self.regions) {
            Some(into) => into.copy_from(payload),
            None => self.any_message(from, header, payload),
        }
    }

    fn message_with_answer(
        &mut self,
        from: InboundId,
        header: Header,
        payload: View<'_>,
        reply: &mut dyn FnMut(Header, View<'_>) -> bool,
    ) -> u64 {
        match self.target.answer_put(self.origin(from), header, payload.len(), &mut self.regions) {
            Some((into, count)) => {
                into.copy_from(payload);
                count
            }
            None => self.answer_any_message(from, header, payload, reply),
        }
    }

    fn reply(&mut self, conn: ConnId, header: Header, payload: View<'_>) {
        self.on_message_lane(conn, |ep, requests| ep.stream.on_reply(header, payload, requests));
    }

    fn part(
        &mut self,
        route: Route,
        header: Header,
        part: Part,
        fill: &mut dyn FnMut(ViewMut<'_>) -> usize,
    ) {
        let remaining = part.total.saturating_sub(part.offset);
        match route {
            Route::Incoming(inbound) => {
                let origin = self.origin(inbound);
                let (regions, inbox) = (&mut self.regions, &mut *self.inbox);
                let inbound = self.target.touch(origin);
                if !inbound.is_some_and(|inbound| {
                    inbound.on_part(origin, header, part, fill, regions, inbox)
                }) {
                    self.target.discard(remaining, fill);
                }
            }
            Route::Outgoing(conn) => {
                let mut place = None;
                self.on_message_lane(conn, |ep, _| {
                    ep.stream.place_of_part(header, remaining).map(|found| place = found)
                });
                let filled = match place {
                    Some(into) => fill(into.memory()),
                    None => self.target.discard(remaining, fill),
                };
                self.on_message_lane(conn, |ep, requests| {
                    ep.stream.received(filled.min(remaining), requests);
                    Ok(())
                });
            }
        }
    }
}
