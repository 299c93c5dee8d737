//! One connection: its two ends, what waits at each, and the way a post gets onto the wire.

use std::{collections::VecDeque, fmt, sync::Arc};

use uct_core::{ConnId, Error, ErrorKind, Header, InboundId, PendingAdd, Post, Result, Route};

use super::{FeedBuffer, IfaceId, LinkId, PortId, Step, World, rma::Rma, window::Outlet};
use crate::{Fault, Lie};

pub(super) struct Link {
    pub(super) lane: usize,
    pub(super) conn: ConnId,
    pub(super) origin: End,
    pub(super) target: End,
    pub(super) state: State,
    pub(super) inbound: Inbound,
    /// Nothing more gets to the target.
    pub(super) cut: bool,
    /// Except the messages that had left by this time, when the origin closed.
    pub(super) closed_at: Option<u64>,
    /// Nothing more gets to the origin.
    pub(super) ended: bool,
    pub(super) to_origin: VecDeque<ToOrigin>,
    pub(super) to_target: VecDeque<ToTarget>,
    pub(super) rma: Rma,
    /// When the last of the replies and acknowledgements gets to the origin.
    pub(super) last_answer: u64,
    /// How many messages the target has been given, and how many it has acknowledged.
    pub(super) delivered: u64,
    pub(super) acknowledged: u64,
    /// The greatest acknowledgement that the origin has been given.
    pub(super) heard: u64,
    /// The greatest that it has said that it waits for.
    pub(super) awaited: u64,
}

/// A connection, as far as its origin has been told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Connecting,
    Ready,
    /// It answers "full" until its RMA has finished, and is then reported as withdrawn.
    Withdrawing {
        comes_back: bool,
    },
    Withdrawn,
    Failed,
    Draining,
    Released,
}

/// A connection, as far as its target has been told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Inbound {
    Unseen,
    Open(InboundId),
    Gone,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Origin,
    Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Resource {
    /// For a message or a reply.
    Credit,
    /// For an RMA operation, or the read behind writes.
    Slot,
    /// For a flush that posts nothing.
    Nothing,
    /// For `has_left`.
    Departure,
}

#[derive(Default)]
pub(super) struct End {
    pub(super) iface: IfaceId,
    pub(super) port: PortId,
    /// It is in its interface's `ready` queue.
    pub(super) listed: bool,
    pub(super) sent: u64,
    /// The messages or replies that it has sent and has no credit back for.
    pub(super) in_flight: usize,
    /// When the last of them arrives.
    pub(super) last_arrival: u64,
    /// When the last of them is out of its worker's hands.
    pub(super) leaves_at: u64,
    pub(super) outlet: Outlet,
    /// Its feed, while a lookout may watch that.
    pub(super) feed: Option<Arc<FeedBuffer>>,
    full_until: u64,
    /// What the posts lacked that were refused since it last had room.
    lacks: Vec<Resource>,
    /// The posts that it holds back; `None` if the next one leaves at once.
    batch: Option<Vec<Packet>>,
}

impl End {
    pub(super) fn new(iface: IfaceId, port: PortId) -> Self {
        Self { iface, port, ..Self::default() }
    }

    pub(super) fn is_lacking(&self) -> bool {
        !self.lacks.is_empty()
    }

    fn lack(&mut self, resource: Resource) {
        if !self.lacks.contains(&resource) {
            self.lacks.push(resource);
        }
    }
}

pub(crate) struct Message {
    pub(super) header: Header,
    pub(super) payload: Vec<u8>,
    /// How much of the payload has been delivered in parts.
    pub(super) delivered: usize,
    /// The payload is from a window, and there is no header.
    pub(super) is_records: bool,
    pub(super) leaves_at: u64,
}

impl Message {
    pub(super) fn new(header: Header, payload: Vec<u8>) -> Self {
        Self { header, payload, delivered: 0, is_records: false, leaves_at: 0 }
    }

    /// What it counts in an acknowledgement.
    pub(super) fn count(&self) -> u64 {
        if self.is_records { self.payload.len() as u64 } else { 1 }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_records {
            return write!(f, "{} bytes of records", self.payload.len());
        }
        write!(f, "{:#x}, {}, {} bytes", self.header.tag, self.header.arg, self.payload.len())
    }
}

pub(super) enum Packet {
    Message(Message),
    Operation(u64),
    Fence,
}

#[derive(Debug)]
pub(crate) enum ToOrigin {
    Connected,
    Withdrawn,
    Closed,
    Failed(Error),
    Released,
    Reply(Message),
    Acknowledged(u64),
    Credit,
    /// An RMA operation is complete, as far as the origin's device can tell.
    Retired(u64),
}

#[derive(Debug)]
pub(crate) enum ToTarget {
    Accepted,
    Lost,
    /// As `Lost`, but behind the messages.
    Closed,
    Message(Message),
    Credit,
}

impl Link {
    pub(super) fn end(&mut self, side: Side) -> &mut End {
        match side {
            Side::Origin => &mut self.origin,
            Side::Target => &mut self.target,
        }
    }
}

impl World {
    /// The link behind a route that the caller named.
    pub(super) fn resolve(&self, iface: IfaceId, route: Route) -> Result<(LinkId, Side)> {
        let iface = &self.ifaces[iface];
        let found = match route {
            Route::Outgoing(conn) => iface.conns.get(&conn).map(|&id| (id, Side::Origin)),
            Route::Incoming(inbound) => {
                let id = iface.inbounds.get(usize::from(inbound)).copied().flatten();
                id.map(|id| (id, Side::Target))
            }
        };
        self.require(found.is_some(), format_args!("{route:?} doesn't exist, or no longer"));
        found.ok_or_else(|| Error::new(ErrorKind::InvalidInput, "no such connection"))
    }

    /// The link behind a connection that the caller may post on.
    pub(super) fn usable(&mut self, iface: IfaceId, conn: ConnId) -> Result<LinkId> {
        let (id, _) = self.resolve(iface, Route::Outgoing(conn))?;
        let state = self.links.live(id).state;
        let usable = matches!(state, State::Ready | State::Withdrawing { .. });
        self.require(usable, format_args!("{conn:?} takes nothing: it is {state:?}"));
        Ok(id)
    }

    fn has(&mut self, id: LinkId, side: Side, resource: Resource) -> bool {
        let link = self.links.live(id);
        let depth = self.models[link.lane].queue_depth;
        let (open, slots) = (side == Side::Target || link.state == State::Ready, link.rma.slots);
        let end = link.end(side);
        let used = match resource {
            Resource::Credit => end.in_flight,
            Resource::Slot => slots,
            Resource::Departure if end.leaves_at > self.agenda.now => depth,
            Resource::Departure | Resource::Nothing => 0,
        };
        open && used < depth && end.full_until <= self.agenda.now && !self.ports[end.port].choked
    }

    /// Decides whether a post or a reply is taken, with the faults that may strike it.
    pub(super) fn admit(&mut self, id: LinkId, side: Side, needs: Resource) -> Result<Post> {
        let link = self.links.live(id);
        let (port, latency) = (link.end(side).port, self.models[link.lane].latency);
        if self.has(id, side, needs) && self.strikes(port, Fault::Full) {
            self.links.live(id).end(side).full_until = self.agenda.now + latency + 1;
            self.agenda.after(latency + 1, id, Step::Unblock);
        }
        if !self.has(id, side, needs) {
            self.links.live(id).end(side).lack(needs);
            self.ports[port].counters.full += 1;
            return Ok(Post::Full);
        }
        let fault = if side == Side::Origin { Fault::PostError } else { Fault::ReplyError };
        if self.strikes(port, fault) {
            return Err(self.fail_call(id, side, fault));
        }
        if side == Side::Origin && self.strikes(port, Fault::LateError) {
            let delay = self.agenda.rng.u64(..=2 * latency);
            self.agenda.after(delay, id, Step::Break);
        }
        Ok(Post::Accepted)
    }

    /// Whether what a route was refused would be taken now. It forgets the refusals if so.
    pub(crate) fn resumes(&mut self, iface: IfaceId, route: Route) -> bool {
        let Ok((id, side)) = self.resolve(iface, route) else { return false };
        let lacks = std::mem::take(&mut self.links.live(id).end(side).lacks);
        let wanted = if lacks.is_empty() { &[Resource::Credit][..] } else { &lacks };
        let has_room = wanted.iter().any(|&resource| self.has(id, side, resource));
        if has_room {
            self.activity(iface, format_args!("{route:?} resumes"));
        } else {
            self.links.live(id).end(side).lacks = lacks;
        }
        has_room
    }

    pub(crate) fn pending_add(&mut self, iface: IfaceId, route: Route) -> Result<PendingAdd> {
        if let Route::Outgoing(conn) = route {
            self.usable(iface, conn)?;
        }
        let (id, side) = self.resolve(iface, route)?;
        let port = self.ifaces[iface].port;
        self.ports[port].counters.pending_adds += 1;
        if self.strikes(port, Fault::RetryNow) || !self.model(port).has_pending_queue {
            return Ok(PendingAdd::RetryNow);
        }
        if self.strikes(port, Fault::PendingAddError) {
            return Err(self.fail_call(id, side, Fault::PendingAddError));
        }
        Ok(PendingAdd::Queued)
    }

    /// Sends a post that was admitted.
    pub(super) fn submit(&mut self, id: LinkId, side: Side, packet: Packet) {
        self.enqueue(id, side, packet);
        self.maybe_withdraw(id, side);
    }

    pub(super) fn maybe_withdraw(&mut self, id: LinkId, side: Side) {
        let port = self.links.live(id).origin.port;
        if side == Side::Origin && self.strikes(port, Fault::Withdrawal) {
            self.withdraw(id);
            let latency = self.model(port).latency;
            let delay = self.agenda.rng.u64(..=8 * latency);
            self.agenda.after(delay, id, Step::Restore);
        }
    }

    /// Transmits a packet, or holds it back.
    pub(super) fn enqueue(&mut self, id: LinkId, side: Side, packet: Packet) {
        let link = self.links.live(id);
        let batches = self.models[link.lane].batches;
        let end = link.end(side);
        if batches && end.batch.is_none() {
            self.ifaces[end.iface].batching.push((id, side));
        }
        match &mut end.batch {
            Some(batch) => batch.push(packet),
            None if batches && side == Side::Target => end.batch = Some(vec![packet]),
            None => {
                end.batch = (batches && !matches!(packet, Packet::Fence)).then(Vec::new);
                self.transmit(id, side, packet);
            }
        }
    }

    pub(crate) fn push(&mut self, iface: IfaceId, route: Route) {
        if let Ok((id, side)) = self.resolve(iface, route) {
            self.send_off(id, side);
        }
    }

    pub(crate) fn has_left(&mut self, iface: IfaceId, route: Route) -> bool {
        let Ok((id, side)) = self.resolve(iface, route) else { return true };
        let end = self.links.live(id).end(side);
        let has_left = end.leaves_at <= self.agenda.now;
        if !has_left {
            end.lack(Resource::Departure);
            self.agenda.at(end.leaves_at, id, Step::Unblock);
        }
        has_left
    }

    pub(super) fn send_off(&mut self, id: LinkId, side: Side) {
        let batch = self.links.0.get_mut(&id).and_then(|link| link.end(side).batch.take());
        batch.into_iter().flatten().for_each(|packet| self.transmit(id, side, packet));
    }

    fn transmit(&mut self, id: LinkId, side: Side, packet: Packet) {
        let link = self.links.live(id);
        match packet {
            Packet::Message(message) => self.transmit_message(id, side, message),
            Packet::Operation(number) => self.transmit_operation(id, number),
            Packet::Fence if self.models[link.lane].lie == Some(Lie::IgnoredFence) => {}
            Packet::Fence => link.rma.fence(),
        }
    }

    /// Has a port send `len` bytes after what it is sending already, and says when they have left.
    pub(super) fn depart(&mut self, port: PortId, len: usize) -> u64 {
        let model = self.model(port);
        let duration = model.gap + model.transfer_time(len);
        let busy_until = &mut self.ports[port].busy_until;
        *busy_until = self.agenda.now.max(*busy_until) + duration;
        *busy_until
    }
}
