//! How connections begin, come and go, break and end.

use std::collections::VecDeque;

use uct_core::{
    ConnId, Connect, Disconnect, Error, ErrorKind, Flush, FlushScope, InboundId, Result, Route,
};

use super::{
    IfaceId, LinkId, NodeId, Step, World,
    link::{End, Inbound, Link, Side, State, ToOrigin, ToTarget},
    rma::{Rma, Waiter},
};
use crate::{Fault, Lie, domain::unpack_name};

fn injected(kind: ErrorKind, fault: Fault) -> Error {
    Error::new(kind, format!("the simulated connection failed (injected {fault:?})"))
}

fn nobody_listens() -> Error {
    Error::new(ErrorKind::Unreachable, "the simulated peer has crashed or left")
}

impl World {
    /// The interface that an address names, if `iface` can reach it.
    pub(crate) fn reaches(&self, iface: IfaceId, address: &[u8]) -> Result<IfaceId> {
        let peer = unpack_name(self, address, "simulated address")? as IfaceId;
        let lane = |iface: IfaceId| Some(self.ports[self.ifaces.get(iface)?.port].lane);
        let problem = if lane(peer) != lane(iface) {
            "the simulated address is not on this lane"
        } else if self.iface_model(iface).capabilities.loopback && peer != iface {
            "loopback reaches only its own worker"
        } else {
            return Ok(peer);
        };
        Err(Error::new(ErrorKind::Unreachable, problem))
    }

    fn is_up(&self, iface: IfaceId) -> bool {
        let iface = &self.ifaces[iface];
        iface.alarm.is_some() && !self.ports[iface.port].crashed
    }

    fn excuse(&mut self, origin: IfaceId, target: IfaceId) {
        let node = |iface: IfaceId| self.ports[self.ifaces[iface].port].node;
        self.losses.insert((node(origin), node(target)));
    }

    fn excuse_link(&mut self, id: LinkId) {
        let link = self.links.live(id);
        let (origin, target) = (link.origin.iface, link.target.iface);
        self.excuse(origin, target);
    }

    pub(crate) fn connect(&mut self, iface: IfaceId, conn: ConnId, to: &[u8]) -> Result<Connect> {
        let free = !self.ifaces[iface].conns.contains_key(&conn);
        self.require(free, format_args!("{conn:?} is reused before it was released"));
        let (peer, port) = (self.reaches(iface, to)?, self.ifaces[iface].port);
        self.ports[port].counters.connects += 1;
        let time = self.model(port).connect_time;
        if self.strikes(port, Fault::ConnectError) {
            self.excuse(iface, peer);
            return Err(injected(ErrorKind::Unreachable, Fault::ConnectError));
        }
        if time == 0 && !self.is_up(peer) {
            self.excuse(iface, peer);
            return Err(nobody_listens());
        }

        let id = LinkId(self.agenda.fresh_id());
        let doomed = self.strikes(port, Fault::LateConnectError);
        let ready = time == 0 && !doomed;
        let link = Link {
            lane: self.ports[port].lane,
            conn,
            origin: End::new(iface, port),
            target: End::new(peer, self.ifaces[peer].port),
            state: if ready { State::Ready } else { State::Connecting },
            inbound: Inbound::Unseen,
            cut: doomed || !self.is_up(iface),
            closed_at: None,
            ended: false,
            to_origin: VecDeque::new(),
            to_target: VecDeque::new(),
            rma: Rma::default(),
            last_answer: 0,
            delivered: 0,
            acknowledged: 0,
            heard: 0,
            awaited: 0,
        };
        self.links.0.insert(id, Box::new(link));
        self.ifaces[iface].conns.insert(conn, id);
        self.ifaces[peer].incoming.insert(id);
        self.ports[port].counters.open_connections += 1;
        if ready {
            self.arrive_at_target(id, ToTarget::Accepted);
            return Ok(Connect::Ready);
        }
        let step = if doomed {
            self.excuse(iface, peer);
            let error = injected(ErrorKind::Unreachable, Fault::LateConnectError);
            Step::ToOrigin(ToOrigin::Failed(error))
        } else {
            Step::Establish
        };
        let jitter = self.model(port).jitter;
        let delay = time + self.agenda.rng.u64(..=jitter);
        self.agenda.after(delay, id, step);
        Ok(Connect::InProgress)
    }

    pub(super) fn establish(&mut self, id: LinkId) {
        let link = self.links.live(id);
        let (peer, cut) = (link.target.iface, link.cut);
        if !self.is_up(peer) {
            self.excuse_link(id);
            self.arrive_at_origin(id, ToOrigin::Failed(nobody_listens()));
        } else if !cut {
            self.arrive_at_target(id, ToTarget::Accepted);
            self.arrive_at_origin(id, ToOrigin::Connected);
        }
    }

    pub(crate) fn withdraw(&mut self, id: LinkId) {
        let link = self.links.live(id);
        if link.state == State::Ready {
            link.state = State::Withdrawing { comes_back: false };
            if self.start_flush(id, FlushScope::Remote, Waiter::Withdrawal) == Flush::Done {
                self.arrive_at_origin(id, ToOrigin::Withdrawn);
            }
        }
    }

    pub(crate) fn restore(&mut self, id: LinkId) {
        match &mut self.links.live(id).state {
            State::Withdrawing { comes_back } => *comes_back = true,
            State::Withdrawn => self.arrive_at_origin(id, ToOrigin::Connected),
            _ => {}
        }
    }

    /// Stops all traffic toward the target, which hears of it after `delay`.
    fn cut(&mut self, id: LinkId, delay: u64) {
        self.links.live(id).cut = true;
        self.agenda.after(delay, id, Step::ToTarget(ToTarget::Lost));
    }

    pub(super) fn trip(&mut self, id: LinkId) -> u64 {
        self.agenda.trip(&self.models[self.links.live(id).lane])
    }

    /// Breaks a connection. Both ends hear of it after one trip.
    pub(super) fn break_link(&mut self, id: LinkId, error: Error) {
        let link = self.links.live(id);
        if link.cut {
            return;
        }
        let silent = self.models[link.lane].lie == Some(Lie::SilentFailure);
        let delay = self.trip(id);
        self.cut(id, delay);
        if !silent {
            self.agenda.after(delay, id, Step::ToOrigin(ToOrigin::Failed(error)));
        }
    }

    pub(crate) fn break_by_fault(&mut self, id: LinkId) {
        self.excuse_link(id);
        self.break_link(id, injected(ErrorKind::PeerLost, Fault::LateError));
    }

    /// Breaks a connection under a call at one of its ends, and returns that call's error.
    pub(super) fn fail_call(&mut self, id: LinkId, side: Side, fault: Fault) -> Error {
        let error = injected(ErrorKind::Io, fault);
        self.excuse_link(id);
        self.break_link(id, error.clone());
        if side == Side::Origin {
            self.stop_origin(id, State::Failed);
        }
        error
    }

    /// Ends the reports to a connection's origin.
    pub(super) fn stop_origin(&mut self, id: LinkId, state: State) {
        let link = self.links.live(id);
        link.state = state;
        link.ended = true;
        link.to_origin.clear();
        link.origin.feed = None;
        for (_, links) in &mut self.ifaces[link.origin.iface].flushes {
            links.remove(&id);
        }
    }

    /// Sees to it that the messages that have left arrive, before the origin lets go.
    fn spare_messages(&mut self, id: LinkId) {
        self.end_window(id, Side::Origin);
        let link = self.links.live(id);
        let is_up =
            matches!(link.state, State::Ready | State::Withdrawing { .. } | State::Withdrawn);
        if link.cut || !is_up || self.models[link.lane].lie == Some(Lie::AbruptClose) {
            return;
        }
        if link.rma.is_fencing() {
            // The operation is abandoned, so nothing behind its fence may run.
            return self.excuse_link(id);
        }
        link.closed_at = Some(self.agenda.now);
        let time = self.agenda.now + self.agenda.trip(&self.models[link.lane]);
        self.agenda.at(time.max(link.origin.last_arrival), id, Step::ToTarget(ToTarget::Closed));
    }

    pub(crate) fn close_connection(&mut self, iface: IfaceId, conn: ConnId) -> Disconnect {
        if let Ok((id, _)) = self.resolve(iface, Route::Outgoing(conn)) {
            self.spare_messages(id);
        }
        self.disconnect(iface, conn)
    }

    pub(crate) fn disconnect(&mut self, iface: IfaceId, conn: ConnId) -> Disconnect {
        let Ok((id, _)) = self.resolve(iface, Route::Outgoing(conn)) else {
            return Disconnect::Released;
        };
        let link = self.links.live(id);
        let (state, busy) = (link.state, link.rma.slots > 0);
        self.require(state != State::Draining, format_args!("{conn:?} is disconnected twice"));
        self.ifaces[iface].unflushed.remove(&id);
        self.stop_origin(id, State::Draining);
        let time = self.iface_model(iface).drain_time;
        if time > 0 && busy && self.is_up(iface) {
            self.agenda.after(time, id, Step::Release);
            return Disconnect::Draining;
        }
        self.release(id);
        Disconnect::Released
    }

    pub(super) fn finish_draining(&mut self, id: LinkId) {
        let link = self.links.live(id);
        if link.state == State::Draining {
            link.cut = true;
            link.to_origin.push_back(ToOrigin::Released);
            self.list(id, Side::Origin);
        }
    }

    /// Ends a connection at its origin, and its loans with it.
    pub(super) fn release(&mut self, id: LinkId) {
        self.stop_origin(id, State::Released);
        let link = self.links.live(id);
        link.rma = Rma::default();
        self.ifaces[link.origin.iface].conns.remove(&link.conn);
        self.ports[link.origin.port].counters.open_connections -= 1;
        link.cut = true;
        if link.closed_at.is_none() && !matches!(link.to_target.back(), Some(ToTarget::Closed)) {
            let delay = self.trip(id);
            self.cut(id, delay);
        }
        self.forget_if_over(id);
    }

    /// Tells the target that a connection is over. The messages it hasn't read are lost.
    pub(super) fn lose(&mut self, id: LinkId) {
        let link = self.links.live(id);
        link.to_target.clear();
        (link.closed_at, link.target.feed) = (None, None);
        if let Inbound::Open(_) = link.inbound {
            link.to_target.push_back(ToTarget::Lost);
            self.list(id, Side::Target);
        } else {
            self.stop_target(id);
        }
    }

    /// Ends the reports to a connection's target.
    pub(super) fn stop_target(&mut self, id: LinkId) {
        let link = self.links.live(id);
        let iface = &mut self.ifaces[link.target.iface];
        if let Inbound::Open(inbound) = std::mem::replace(&mut link.inbound, Inbound::Gone) {
            iface.inbounds[usize::from(inbound)] = None;
        }
        iface.incoming.remove(&id);
        (link.cut, link.closed_at, link.target.feed) = (true, None, None);
        link.to_target.clear();
        self.forget_if_over(id);
    }

    fn forget_if_over(&mut self, id: LinkId) {
        let link = self.links.live(id);
        if link.state == State::Released && link.inbound == Inbound::Gone {
            self.links.0.remove(&id);
        }
    }

    /// Ends a connection from its target's side. The origin gets the `news`, if there is any left
    /// to give, after `delay` and after the answers that are on their way.
    fn hang_up(&mut self, id: LinkId, delay: u64, news: ToOrigin) {
        self.end_window(id, Side::Target);
        let link = self.links.live(id);
        if !link.cut {
            let time = link.last_answer.max(self.agenda.now + delay);
            self.agenda.at(time, id, Step::ToOrigin(news));
        }
        self.stop_target(id);
    }

    pub(crate) fn evict(&mut self, iface: IfaceId, inbound: InboundId) {
        if let Ok((id, _)) = self.resolve(iface, Route::Incoming(inbound)) {
            let error =
                Error::new(ErrorKind::PeerLost, "the simulated peer dropped the connection");
            let delay = self.trip(id);
            self.hang_up(id, delay, ToOrigin::Failed(error));
        }
    }

    /// The orderly shutdown of an interface.
    pub(crate) fn close(&mut self, iface: IfaceId) {
        self.ifaces[iface].alarm = None;
        for id in std::mem::take(&mut self.ifaces[iface].conns).into_values() {
            self.spare_messages(id);
            self.release(id);
        }
        for id in std::mem::take(&mut self.ifaces[iface].incoming) {
            self.send_off(id, Side::Target);
            self.excuse_link(id);
            let news = match self.links.live(id).state {
                State::Connecting => ToOrigin::Failed(nobody_listens()),
                _ => ToOrigin::Closed,
            };
            let delay = self.trip(id);
            self.hang_up(id, delay, news);
        }
    }

    pub(crate) fn crash(&mut self, node: NodeId) {
        self.agenda.note(format_args!("node {node} crashes"));
        let lanes = self.models.len();
        for port in node * lanes..(node + 1) * lanes {
            self.ports[port].crashed = true;
            let delay = self.model(port).detection_time;
            self.for_each_link_from(port, |world, id| world.cut(id, delay));
            for iface in self.ports[port].ifaces.clone() {
                // The dead worker's own tables stay as they are, since it will still be dropped.
                for id in self.ifaces[iface].incoming.clone() {
                    self.excuse_link(id);
                    self.links.live(id).cut = true;
                    let error = Error::new(ErrorKind::PeerLost, format!("node {node} crashed"));
                    self.agenda.after(delay, id, Step::ToOrigin(ToOrigin::Failed(error)));
                }
            }
        }
    }
}
