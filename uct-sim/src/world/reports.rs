//! `progress`: turns what has arrived at an interface into reports.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use uct_core::{ConnId, Error, Header, InboundId, MIN_MESSAGE, Part, Route, Shelf, Token};

use super::{
    IfaceId, LinkId, World,
    link::{Inbound, Message, Side, State, ToOrigin, ToTarget},
};

/// After this many empty polls at one instant the caller is taken to be spinning, and time passes.
const SPINS: u32 = 256;
/// The most time that passes for one such spin, in nanoseconds.
const SPIN_TIME: u64 = 1_000_000;

/// A call to make on `Events`, once the lock has been released.
pub(crate) enum Report {
    Connected(ConnId),
    Withdrawn(ConnId),
    Closed(ConnId),
    Failed(ConnId, Error),
    Released(ConnId),
    Completed(ConnId, Token),
    Fetched(ConnId, Token, Vec<u8>),
    IfaceFlushed(Token),
    Acknowledged(ConnId, u64),
    Accepted(InboundId),
    Lost(InboundId),
    Whole(Route, Header, Vec<u8>),
    Part(Route, Header, Part, Vec<u8>),
    Records(LinkId, Route, Vec<u8>),
    Shelf(Route, Arc<dyn Shelf>),
}

impl World {
    /// Gathers the reports of one `progress`, and returns how many arrivals it handled.
    pub(crate) fn poll(&mut self, iface: IfaceId, reports: &mut Vec<Report>) -> usize {
        let port = self.ifaces[iface].port;
        self.ifaces[iface].bell.store(0, Relaxed);
        if self.ports[port].crashed {
            return 0;
        }
        for (id, side) in std::mem::take(&mut self.ifaces[iface].batching) {
            self.send_off(id, side);
        }
        self.run_due();

        let mut handled = 0;
        while handled < self.model(port).poll_limit
            && let Some((id, side)) = self.ifaces[iface].ready.pop_front()
        {
            let Some(link) = self.links.0.get_mut(&id) else { continue };
            link.end(side).listed = false;
            handled += usize::from(match side {
                Side::Origin => self.report_to_origin(id, reports),
                Side::Target => self.report_to_target(id, reports),
            });
            let has_more = self.links.0.get(&id).is_some_and(|link| match side {
                Side::Origin => !link.to_origin.is_empty(),
                Side::Target => !link.to_target.is_empty(),
            });
            if has_more {
                self.list(id, side);
            }
        }
        for (token, _) in self.ifaces[iface].flushes.extract_if(.., |flush| flush.1.is_empty()) {
            reports.push(Report::IfaceFlushed(token));
            handled += 1;
        }
        if handled > 0 {
            self.activity(iface, format_args!("progress handles {handled}"));
        }
        handled
    }

    /// Counts a `progress` that had nothing to do, so that a loop of them doesn't stop the clock.
    pub(crate) fn idle(&mut self, iface: IfaceId) {
        let (now, (since, polls)) = (self.agenda.now, &mut self.ifaces[iface].idle_polls);
        *polls = if *since == now { *polls + 1 } else { 0 };
        *since = now;
        if *polls >= SPINS && !self.run_next(now + SPIN_TIME) {
            self.advance_to(now + SPIN_TIME);
        }
    }

    fn report_to_origin(&mut self, id: LinkId, reports: &mut Vec<Report>) -> bool {
        let link = self.links.live(id);
        let conn = link.conn;
        let Some(arrival) = link.to_origin.pop_front() else { return false };
        match arrival {
            ToOrigin::Connected => {
                if let State::Connecting | State::Withdrawn = link.state {
                    link.state = State::Ready;
                    reports.push(Report::Connected(conn));
                }
            }
            ToOrigin::Withdrawn => {
                let before = std::mem::replace(&mut link.state, State::Withdrawn);
                self.ports[link.origin.port].counters.withdrawals += 1;
                reports.push(Report::Withdrawn(conn));
                if before == (State::Withdrawing { comes_back: true }) {
                    self.restore(id);
                }
            }
            ToOrigin::Closed => {
                self.stop_origin(id, State::Failed);
                reports.push(Report::Closed(conn));
            }
            ToOrigin::Failed(error) => {
                self.stop_origin(id, State::Failed);
                reports.push(Report::Failed(conn, error));
            }
            ToOrigin::Released => {
                self.release(id);
                reports.push(Report::Released(conn));
            }
            ToOrigin::Reply(mut reply) => {
                let breaks = matches!(link.to_origin.back(), Some(ToOrigin::Failed(_)));
                if breaks && reply.delivered > 0 {
                    // The rest of it never comes, nor does anything behind it.
                    link.to_origin.drain(..link.to_origin.len() - 1);
                } else if self.deliver(id, Route::Outgoing(conn), &mut reply, reports) {
                    self.return_credit(id, Side::Origin);
                } else {
                    self.links.live(id).to_origin.push_front(ToOrigin::Reply(reply));
                }
            }
            ToOrigin::Acknowledged(count) => {
                if count > link.heard {
                    link.heard = count;
                    reports.push(Report::Acknowledged(conn, count));
                }
            }
            ToOrigin::Credit => link.origin.in_flight -= 1,
            ToOrigin::Retired(number) => self.retire(id, number, reports),
        }
        true
    }

    fn report_to_target(&mut self, id: LinkId, reports: &mut Vec<Report>) -> bool {
        let link = self.links.live(id);
        let Some(arrival) = link.to_target.pop_front() else { return false };
        let Inbound::Open(inbound) = link.inbound else {
            let inbounds = &mut self.ifaces[link.target.iface].inbounds;
            let index = inbounds.iter().position(Option::is_none).unwrap_or_else(|| {
                inbounds.push(None);
                inbounds.len() - 1
            });
            inbounds[index] = Some(id);
            link.inbound = Inbound::Open(InboundId(index as u32));
            reports.push(Report::Accepted(InboundId(index as u32)));
            return true;
        };
        match arrival {
            ToTarget::Accepted => {
                unreachable!("it is the first arrival, and the only one until then")
            }
            ToTarget::Lost | ToTarget::Closed => {
                self.stop_target(id);
                reports.push(Report::Lost(inbound));
            }
            ToTarget::Message(mut message) => {
                let count = message.count();
                if self.deliver(id, Route::Incoming(inbound), &mut message, reports) {
                    self.links.live(id).delivered += count;
                    self.return_credit(id, Side::Target);
                } else {
                    self.links.live(id).to_target.push_front(ToTarget::Message(message));
                }
            }
            ToTarget::Credit => link.target.in_flight -= 1,
        }
        true
    }

    /// Delivers a message or a reply, or its next part, and says whether that was the last of it.
    fn deliver(
        &mut self,
        id: LinkId,
        route: Route,
        message: &mut Message,
        reports: &mut Vec<Report>,
    ) -> bool {
        if message.is_records {
            let sender = if let Route::Incoming(_) = route { Side::Origin } else { Side::Target };
            let shelf = self.links.live(id).end(sender).outlet.shelf.clone();
            reports.extend(shelf.filter(|it| it.is_news()).map(|it| Report::Shelf(route, it)));
            reports.push(Report::Records(id, route, std::mem::take(&mut message.payload)));
            return true;
        }
        let (offset, total) = (message.delivered, message.payload.len());
        if !self.models[self.links.live(id).lane].delivers_parts || total <= MIN_MESSAGE {
            reports.push(Report::Whole(
                route,
                message.header,
                std::mem::take(&mut message.payload),
            ));
            return true;
        }
        let len = if self.agenda.rng.u8(..8) == 0 { 0 } else { self.agenda.rng.usize(1..=total) };
        message.delivered = total.min(offset + len);
        let bytes = message.payload[offset..message.delivered].to_vec();
        reports.push(Report::Part(route, message.header, Part { offset, total }, bytes));
        message.delivered == total
    }
}
