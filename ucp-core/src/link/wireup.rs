//! Picks an endpoint's lanes and connects them, on first use and from this side alone.
//!
//! The cheapest lane with messages carries all records, which keeps them in order. The cheapest
//! transport with RMA gives the *rails*, one per device, unless messages are much the quicker way.
//! The other lanes stand by, for a connection that fails or a region whose atomics need them.

use std::{
    cmp::Reverse,
    mem,
    ops::{Deref, DerefMut},
    time::Duration,
};

use uct_core::{ConnId, Connect, Domain, ErrorKind};

use super::{Iface, Ifaces, Lane, LaneCounters, LaneInfo, LaneState, LaneStatus, MAX_LANES};
use crate::{
    error::{Error, Result},
    memory::label,
    request::Requests,
    trace,
    wire::{Address, Entry, WorkerId},
};

/// Rails are used up to this multiple of the message lane's latency, as they spare the target's CPU.
const RAIL_LATENCY_ALLOWANCE: u32 = 2;
/// A device that is this many times slower than its transport's best is no rail: it is there for
/// management, and would add less than it delays.
const SLOW_RAIL: u64 = 4;

/// What becomes of messages that have left when a lane is disconnected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Parting {
    Deliver,
    Abandon,
}

/// An endpoint's lanes, cheapest first. There are none until it is first used; after that none moves.
pub(crate) struct Lanes {
    list: Vec<Lane>,
    messages: Option<usize>,
    /// Not while the endpoint's records go over a connection that its peer made.
    needs_messages: bool,
    /// A lane has left, and the others may have to take over.
    needs_rewiring: bool,
    /// How many rails to connect, where connections are costly.
    wanted_rails: u8,
    /// They are a reader's, whose failure must end no other connection.
    pub(crate) are_apart: bool,
}

impl Deref for Lanes {
    type Target = [Lane];

    fn deref(&self) -> &[Lane] {
        &self.list
    }
}

impl DerefMut for Lanes {
    fn deref_mut(&mut self) -> &mut [Lane] {
        &mut self.list
    }
}

/// The peer's devices that an interface reaches, each with its distance, best first. There is one at
/// least. Among equals the k-th device here takes the k-th there, so that rails spread.
fn counterparts(ifaces: &Ifaces, index: usize, address: &Address<'_>) -> Result<Vec<(u8, u8)>> {
    let (iface, transport) = ifaces.each().nth(index).ok_or_else(Error::worker_dropped)?;
    let name = iface.domain.name();
    let rank = ifaces.list()[..index].iter().filter(|other| other.domain.name() == name).count();
    let theirs = || address.entries.iter().filter(|entry| entry.transport == name);
    let count = theirs().count();
    let (mut reached, mut refusal) = (Vec::new(), None);
    for entry in theirs().cycle().skip(rank % count.max(1)).take(count) {
        match transport.reaches(entry.bytes) {
            Ok(()) => reached.push((entry.domain, iface.domain.distance(entry.bytes))),
            Err(error) => refusal = refusal.or(Some(error.into())),
        }
    }
    if reached.is_empty() {
        let lacking = || Error::new(ErrorKind::Unreachable, "the peer doesn't have it");
        return Err(refusal.unwrap_or_else(lacking));
    }
    reached.sort_by_key(|&(_, distance)| distance);
    Ok(reached)
}

/// One error from the reasons of every device. A reason that says more than "unreachable" gives it its kind.
fn unreachable(reasons: &[Error]) -> Error {
    let telling = |kind: &ErrorKind| {
        use ErrorKind::*;
        matches!(kind, Malformed | VersionMismatch | PeerLost | PeerClosed | OutOfResources)
    };
    let kind = reasons.iter().map(Error::kind).find(telling).unwrap_or(ErrorKind::Unreachable);
    let reasons: Vec<_> = reasons.iter().map(Error::to_string).collect();
    Error::new(kind, format!("no transport reaches the peer ({})", reasons.join("; ")))
}

pub(crate) fn check_reachable(ifaces: &Ifaces, address: &Address<'_>) -> Result<()> {
    let mut reasons = Vec::new();
    for (index, iface) in ifaces.list().iter().enumerate() {
        let Err(reason) = counterparts(ifaces, index, address) else { return Ok(()) };
        reasons.push(reason.about(iface.label()));
    }
    let unopened = ifaces.unopened.iter();
    reasons.extend(unopened.map(|(domain, error)| error.clone().about(label(&**domain))));
    Err(unreachable(&reasons))
}

/// The interfaces that would be the rails from the worker `ours` to a peer, best first.
pub(crate) fn rails_to(ours: WorkerId, address: &Address<'_>, ifaces: &Ifaces) -> Vec<usize> {
    let mut lanes = Lanes::new(false);
    lanes.plan((ConnId(0), ours), address, ifaces);
    lanes.assign_roles(ifaces.list());
    lanes.iter().filter(|lane| lane.is_rail).map(Lane::iface).collect()
}

impl Lanes {
    pub(crate) fn new(needs_messages: bool) -> Self {
        Self {
            list: Vec::new(),
            messages: None,
            needs_messages,
            needs_rewiring: false,
            wanted_rails: 1,
            are_apart: false,
        }
    }

    /// The lane that carries records.
    pub(crate) fn message_lane(&self) -> Option<usize> {
        self.messages
    }

    pub(crate) fn needs_rewiring(&self) -> bool {
        self.needs_rewiring
    }

    pub(crate) fn needs_messages(&self) -> bool {
        self.needs_messages
    }

    /// The connection that carried the endpoint's records has gone, so a lane has to.
    pub(crate) fn take_over_messages(&mut self) {
        (self.needs_messages, self.needs_rewiring) = (true, !self.is_empty());
    }

    pub(crate) fn on(&self, iface: usize) -> Option<usize> {
        self.iter().position(|lane| lane.iface() == iface)
    }

    pub(crate) fn are_settled(&self) -> bool {
        self.iter().all(Lane::is_settled)
    }

    /// Whether no transport has a connection for them.
    pub(crate) fn are_released(&self) -> bool {
        self.iter().all(|lane| lane.state == LaneState::Gone)
    }

    pub(crate) fn on_next_poll(&mut self, ifaces: &mut Ifaces) {
        self.iter_mut().for_each(|lane| lane.on_next_poll(ifaces));
    }

    /// Gives up a lane that has nothing in flight, for others to take its place.
    pub(crate) fn replace(&mut self, lane: usize, reason: &Error) {
        self.list[lane].leave(reason);
        self.needs_rewiring = true;
    }

    /// The same for one that didn't connect. The other rails then all try at once, so that a dead peer
    /// doesn't take a timeout for each.
    pub(crate) fn replace_unconnected(&mut self, lane: usize, reason: &Error) {
        self.replace(lane, reason);
        self.wanted_rails = MAX_LANES as u8;
    }

    /// Finds the lanes by which the worker `ours` reaches a peer. [`rewire`](Self::rewire) connects them.
    pub(crate) fn plan(
        &mut self,
        (conn, ours): (ConnId, WorkerId),
        address: &Address<'_>,
        ifaces: &Ifaces,
    ) {
        let all = ifaces.list();
        let ranked = |index: usize| {
            let (Iface { caps, domain, .. }, theirs) =
                (&all[index], counterparts(ifaces, index, address).ok()?);
            let (remote, distance) = theirs[0];
            let mut lane = Lane::new(index, conn, remote);
            // Where there are siblings, they are the other tries.
            if all.iter().filter(|other| other.domain.name() == domain.name()).count() == 1 {
                lane.second_choice = theirs.get(1).map(|&(remote, _)| remote);
            }
            // Among equals both ends follow the order of one, so their connections can share a device.
            let turn = if caps.costly_connections && address.worker < ours { remote } else { 0 };
            Some(((caps.latency, Reverse(caps.bandwidth), distance, turn), lane))
        };
        let mut lanes: Vec<_> = (0..all.len()).filter_map(ranked).collect();
        lanes.sort_by_key(|(cost, _)| *cost);
        self.list = lanes.into_iter().map(|(_, lane)| lane).collect();
        self.list.truncate(MAX_LANES);
        self.list.shrink_to_fit();
        self.needs_rewiring = true;
    }

    /// Marks the rails, and picks the message lane.
    fn assign_roles(&mut self, ifaces: &[Iface]) {
        let iface_of = |lane: &Lane| &ifaces[lane.iface()];
        let cheapest = |offers: fn(&Iface) -> bool| {
            self.list.iter().position(|lane| lane.is_usable() && offers(iface_of(lane)))
        };
        let (messages, rma) = (cheapest(Iface::has_messages), cheapest(Iface::has_rma));
        let rma = rma.map(|lane| iface_of(&self.list[lane])).filter(|rma| {
            messages.map(|lane| iface_of(&self.list[lane])).is_none_or(|messages| {
                rma.caps.latency <= messages.caps.latency * RAIL_LATENCY_ALLOWANCE
            })
        });
        let speed = |lane: &Lane| {
            let (iface, name) = (iface_of(lane), rma?.domain.name());
            (lane.is_usable() && iface.has_rma() && iface.domain.name() == name)
                .then_some(iface.caps.bandwidth)
        };
        let fastest = self.list.iter().filter_map(speed).max().unwrap_or(0);
        for lane in &mut self.list {
            // A rail stays one, because it may be the only path of an operation that was accepted.
            let is_fit = speed(lane).is_some_and(|it| fastest == 0 || it > fastest / SLOW_RAIL);
            lane.is_rail = (lane.is_rail && lane.is_usable()) || is_fit;
        }
        self.messages = messages.filter(|_| self.needs_messages);
    }

    /// Connects the lanes that are needed now, falling back from each that refuses.
    #[cold]
    pub(crate) fn rewire(
        &mut self,
        conn: ConnId,
        address: &Address<'_>,
        ifaces: &mut Ifaces,
        requests: &mut Requests,
    ) -> Result<()> {
        while mem::take(&mut self.needs_rewiring) {
            for lane in &mut self.list {
                lane.disconnect((None, Parting::Abandon), ifaces, requests);
                if lane.state == LaneState::Gone
                    && lane.end.as_ref().is_some_and(|it| it.kind() == ErrorKind::Unreachable)
                    && let Some(remote) = lane.second_choice
                {
                    *lane = Lane::new(lane.iface(), conn, remote);
                }
            }
            if self.needs_messages && !self.iter().any(Lane::is_usable) {
                let reason = |(index, iface): (usize, &Iface)| {
                    let ended = self.on(index).and_then(|lane| self.list[lane].end.clone());
                    Some(ended.or(counterparts(ifaces, index, address).err())?.about(iface.label()))
                };
                let reasons: Vec<_> = ifaces.list().iter().enumerate().filter_map(reason).collect();
                return Err(unreachable(&reasons));
            }
            self.assign_roles(ifaces.list());
            self.connect_wanted(conn, address, ifaces);
        }
        Ok(())
    }

    fn connect_wanted(&mut self, conn: ConnId, address: &Address<'_>, ifaces: &mut Ifaces) {
        let mut rails = 0;
        for index in 0..self.len() {
            let lane = &self.list[index];
            let is_cheap = !ifaces.list()[lane.iface()].caps.costly_connections;
            let is_wanted = lane.is_rail && (is_cheap || rails < self.wanted_rails);
            rails += u8::from(lane.is_rail);
            if is_wanted || self.messages == Some(index) {
                self.connect(index, conn, address, ifaces);
            }
        }
    }

    /// Whether [`widen`](Self::widen) has been called for as many.
    pub(crate) fn wants_rails(&self, count: usize) -> bool {
        usize::from(self.wanted_rails) >= count.min(MAX_LANES)
    }

    /// Connects up to `count` rails, for a long transfer.
    #[cold]
    pub(crate) fn widen(
        &mut self,
        count: usize,
        conn: ConnId,
        address: &Address<'_>,
        ifaces: &mut Ifaces,
    ) {
        self.wanted_rails = self.wanted_rails.max(count.min(MAX_LANES) as u8);
        self.connect_wanted(conn, address, ifaces);
    }

    /// Connects a lane that stands by. If the transport refuses, the lane is gone.
    pub(crate) fn connect(
        &mut self,
        index: usize,
        conn: ConnId,
        address: &Address<'_>,
        ifaces: &mut Ifaces,
    ) {
        let lane = &mut self.list[index];
        let domain = ifaces.list()[lane.iface()].domain.clone();
        let Some(transport) =
            ifaces.transport(lane.iface()).filter(|_| lane.state == LaneState::Standby)
        else {
            return;
        };
        let ours = |entry: &&Entry<'_>| {
            entry.domain == lane.remote_domain() && entry.transport == domain.name()
        };
        let bytes = address.entries.iter().find(ours).map_or(&[][..], |entry| entry.bytes);
        let connected = match self.are_apart {
            true => transport.connect_apart(conn, bytes),
            false => transport.connect(conn, bytes),
        };
        match connected {
            Ok(outcome) => {
                trace::event!(
                    DEBUG,
                    peer = address.name(),
                    lane = label(&*domain),
                    rail = lane.is_rail,
                    "lane picked"
                );
                lane.state = LaneState::Connecting;
                if outcome == Connect::Ready {
                    lane.on_connected();
                }
            }
            Err(error) => {
                trace::event!(DEBUG, peer = address.name(), lane = label(&*domain), %error, "lane refused");
                self.replace_unconnected(index, &error.into());
            }
        }
    }

    /// Ends every lane but `kept`. What is in flight will fail with `error`.
    pub(crate) fn disconnect(
        &mut self,
        (error, parting): (&Error, Parting),
        kept: Option<usize>,
        ifaces: &mut Ifaces,
        requests: &mut Requests,
    ) {
        self.needs_rewiring = false;
        for (_, lane) in self.list.iter_mut().enumerate().filter(|&(index, _)| Some(index) != kept)
        {
            lane.leave(error);
            lane.disconnect((Some(error), parting), ifaces, requests);
        }
    }

    /// What the endpoint makes of each device, or would if it were used now. `records` is the
    /// interface that carries its records, and what that has carried.
    pub(crate) fn describe(
        &self,
        ours: WorkerId,
        address: &Address<'_>,
        records: Option<(usize, LaneCounters)>,
        ifaces: &Ifaces,
    ) -> Result<Vec<LaneInfo>> {
        ifaces.each().next().ok_or_else(Error::worker_dropped)?;
        // Until a peer's connection has come, that is taken to choose as this end would.
        let mut planned = Self::new(self.needs_messages || records.is_none());
        if self.is_empty() {
            planned.plan((ConnId(0), ours), address, ifaces);
            planned.assign_roles(ifaces.list());
        }
        let lanes = if self.is_empty() { &planned } else { self };
        let info = |domain: &dyn Domain, (status, reason), counters| LaneInfo {
            transport: domain.name().into(),
            device: domain.device().into(),
            status,
            reason,
            latency: Duration::ZERO,
            bandwidth: 0,
            counters,
        };
        let unused = (0..ifaces.list().len()).filter(|&iface| lanes.on(iface).is_none());
        let mut report = Vec::new();
        for iface in lanes.iter().map(Lane::iface).chain(unused) {
            let carried = records.filter(|it| it.0 == iface).map(|it| it.1);
            let lane = lanes.on(iface);
            let verdict = match lane {
                _ if carried.is_some() && !self.needs_messages => {
                    (LaneStatus::Connected, "the peer connected over it".into())
                }
                Some(lane) => {
                    let is_spare = ifaces.list()[iface].caps.costly_connections
                        && lanes[..lane].iter().any(|it| it.is_rail);
                    describe(&lanes[lane], lanes.messages == Some(lane), is_spare)
                }
                None => match counterparts(ifaces, iface, address) {
                    Ok(_) => {
                        (LaneStatus::Refused, format!("an endpoint has at most {MAX_LANES} lanes"))
                    }
                    Err(error) => (LaneStatus::Refused, error.to_string()),
                },
            };
            let counters = lane.map(|lane| lanes[lane].counters).unwrap_or_default();
            let (domain, caps) = (&*ifaces.list()[iface].domain, &ifaces.list()[iface].caps);
            let info = info(domain, verdict, counters.and(carried.unwrap_or_default()));
            report.push(LaneInfo { latency: caps.latency, bandwidth: caps.bandwidth, ..info });
        }
        report.extend(ifaces.unopened.iter().map(|(domain, error)| {
            info(&**domain, (LaneStatus::Refused, error.to_string()), LaneCounters::default())
        }));
        Ok(report)
    }
}

fn describe(lane: &Lane, carries_messages: bool, is_spare: bool) -> (LaneStatus, String) {
    if let Some(error) = &lane.end {
        return (LaneStatus::Refused, error.to_string());
    }
    let reason = match (carries_messages, lane.is_rail, lane.state) {
        (true, true, _) => "the cheapest for messages, and for puts and gets",
        (true, false, _) => "the cheapest for messages",
        (false, true, LaneState::Standby) if is_spare => {
            return (LaneStatus::Standby, "it may join at the first long transfer".into());
        }
        (false, true, _) => "a device of the cheapest transport for puts and gets",
        (false, false, LaneState::Standby) => {
            return (LaneStatus::Standby, "another lane is cheaper".into());
        }
        (false, false, _) => "it runs a region's atomics",
    };
    let status =
        if lane.state == LaneState::Ready { LaneStatus::Connected } else { LaneStatus::Picked };
    (status, reason.into())
}
