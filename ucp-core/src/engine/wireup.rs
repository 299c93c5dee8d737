//! Picks an endpoint's lanes and connects them, on first use and from this side alone.
//!
//! The cheapest lane with messages carries all messages, which keeps them in order. The cheapest
//! transport with RMA gives the *rails*, one per device, unless messages are much the quicker way.
//! The other lanes stand by, for a connection that fails or a region whose atomics need them.

use std::{cmp::Reverse, mem};

use uct_core::{ConnId, Connect, ErrorKind};

use super::{
    Engine, Resources,
    endpoint::Ep,
    iface::Iface,
    lane::{Lane, LaneState, MAX_LANES},
    trace,
};
use crate::{
    Error, LaneCounters, LaneInfo, LaneStatus, Result, address::Address, context::label,
    envelope::Entry,
};

/// Rails are used up to this multiple of the message lane's latency, as they spare the target's CPU.
const RAIL_LATENCY_ALLOWANCE: u32 = 2;

/// The peer's device that an interface connects to. The k-th device of a transport here tries the
/// k-th there first, so that rails spread over the peer's devices.
fn counterpart<'a>(ifaces: &[Iface], index: usize, address: &Address<'a>) -> Result<Entry<'a>> {
    let (iface, name) = (&ifaces[index], ifaces[index].domain.name());
    let rank = ifaces[..index].iter().filter(|other| other.domain.name() == name).count();
    let theirs = || address.entries.iter().filter(|entry| entry.transport == name);
    let count = theirs().count();
    let mut refusal = None;
    for entry in theirs().cycle().skip(rank % count.max(1)).take(count) {
        match iface.transport.reaches(entry.bytes) {
            Ok(()) => return Ok(*entry),
            Err(error) => refusal = refusal.or(Some(error.into())),
        }
    }
    Err(refusal.unwrap_or_else(|| Error::new(ErrorKind::Unreachable, "the peer doesn't have it")))
}

/// One error from the reasons of every device. Damage or a version mismatch gives it its kind.
fn unreachable(reasons: &[Error]) -> Error {
    let telling = |kind: &ErrorKind| {
        use ErrorKind::*;
        matches!(kind, Malformed | VersionMismatch | PeerLost | PeerClosed)
    };
    let kind = reasons.iter().map(Error::kind).find(telling).unwrap_or(ErrorKind::Unreachable);
    let reasons: Vec<_> = reasons.iter().map(Error::to_string).collect();
    Error::new(kind, format!("no transport reaches the peer ({})", reasons.join("; ")))
}

/// The lanes that reach a peer, cheapest first.
fn candidates(ifaces: &[Iface], conn: ConnId, address: &Address<'_>) -> Vec<Lane> {
    let lane =
        |index| Some(Lane::new(index, conn, counterpart(ifaces, index, address).ok()?.domain));
    let mut lanes: Vec<_> = (0..ifaces.len()).filter_map(lane).collect();
    lanes.sort_by_key(|lane| {
        (ifaces[lane.iface].caps.latency, Reverse(ifaces[lane.iface].caps.bandwidth))
    });
    lanes.truncate(MAX_LANES);
    lanes.shrink_to_fit();
    lanes
}

/// Marks the rails, and returns the message lane.
fn assign_roles(lanes: &mut [Lane], ifaces: &[Iface]) -> Option<usize> {
    let cheapest = |offers: fn(&Iface) -> bool| {
        lanes.iter().position(|lane| lane.is_usable() && offers(&ifaces[lane.iface]))
    };
    let (messages, rma) = (cheapest(Iface::has_messages), cheapest(Iface::has_rma));
    let iface_of = |lane: usize| &ifaces[lanes[lane].iface];
    let rma = rma.map(iface_of).filter(|rma| {
        messages.is_none_or(|lane| {
            rma.caps.latency <= iface_of(lane).caps.latency * RAIL_LATENCY_ALLOWANCE
        })
    });
    for lane in lanes {
        let iface = &ifaces[lane.iface];
        let same_transport = rma.is_some_and(|rma| rma.domain.name() == iface.domain.name());
        // A rail stays one, because it may be the only path of an operation that was accepted.
        lane.is_rail = (lane.is_rail || same_transport && iface.has_rma()) && lane.is_usable();
    }
    messages
}

impl Ep {
    /// Starts connecting, if that hasn't happened yet. With no way to the peer, the endpoint fails.
    #[inline]
    pub(super) fn wire_up(&mut self, res: &mut Resources) {
        if self.lanes.is_empty() && self.is_alive() {
            self.wire_up_now(res).unwrap_or_else(|error| self.fail(error));
        }
    }

    #[cold]
    fn wire_up_now(&mut self, res: &mut Resources) -> Result<()> {
        self.lanes = candidates(&res.ifaces, self.conn, &Address::unpack(&self.address)?);
        self.needs_rewiring = true;
        self.rewire(res)
    }

    /// Connects the lanes that are needed now, falling back from each that refuses.
    pub(super) fn rewire(&mut self, res: &mut Resources) -> Result<()> {
        while mem::take(&mut self.needs_rewiring) {
            self.lanes.iter_mut().for_each(|lane| lane.disconnect(None, res));
            if !self.lanes.iter().any(Lane::is_usable) {
                let address = Address::unpack(&self.address)?;
                let reason = |(index, iface): (usize, &Iface)| {
                    let ended = self.lane_on(index).and_then(|lane| self.lanes[lane].end.clone());
                    Some(
                        ended
                            .or(counterpart(&res.ifaces, index, &address).err())?
                            .about(iface.label()),
                    )
                };
                return Err(unreachable(
                    &res.ifaces.iter().enumerate().filter_map(reason).collect::<Vec<_>>(),
                ));
            }
            self.message_lane = assign_roles(&mut self.lanes, &res.ifaces);
            for lane in 0..self.lanes.len() {
                if self.lanes[lane].is_rail || self.message_lane == Some(lane) {
                    self.connect_lane(lane, res)?;
                }
            }
        }
        Ok(())
    }

    /// Connects a lane that stands by. If the transport refuses, the lane is gone.
    pub(super) fn connect_lane(&mut self, lane: usize, res: &mut Resources) -> Result<()> {
        let lane = &mut self.lanes[lane];
        if lane.state != LaneState::Standby {
            return Ok(());
        }
        let address = Address::unpack(&self.address)?;
        let iface = &mut res.ifaces[lane.iface];
        let ours = |entry: &&Entry<'_>| {
            entry.domain == lane.remote_domain && entry.transport == iface.domain.name()
        };
        let bytes = address.entries.iter().find(ours).map_or(&[][..], |entry| entry.bytes);
        match iface.transport.connect(self.conn, bytes) {
            Ok(outcome) => {
                trace::event!(DEBUG, endpoint = %self.id, lane = iface.label(), rail = lane.is_rail, "lane picked");
                lane.state = if outcome == Connect::Ready {
                    LaneState::Ready
                } else {
                    LaneState::Connecting
                };
            }
            Err(error) => {
                trace::event!(DEBUG, endpoint = %self.id, lane = iface.label(), %error, "lane refused");
                lane.leave(&error.into());
                self.needs_rewiring = true;
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn lane_on(&self, iface: usize) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.iface == iface)
    }
}

impl Engine {
    pub(super) fn check_reachable(&self, address: &Address<'_>) -> Result<()> {
        let ifaces = &self.res.ifaces;
        if self.has_shut_down() {
            return Err(Error::worker_dropped());
        }
        let mut reasons = Vec::new();
        for (index, iface) in ifaces.iter().enumerate() {
            let Err(reason) = counterpart(ifaces, index, address) else { return Ok(()) };
            reasons.push(reason.about(iface.label()));
        }
        let domains = self.context.domains();
        let unopened = self.unopened.iter();
        reasons.extend(
            unopened
                .map(|(index, error)| error.clone().about(label(&*domains[usize::from(*index)]))),
        );
        Err(unreachable(&reasons))
    }

    /// What the endpoint makes of each device, or would if it were used now.
    pub(crate) fn lanes(&self, conn: ConnId) -> Result<Vec<LaneInfo>> {
        let (ep, ifaces) = (&self.endpoints[conn.into()], &self.res.ifaces);
        let address = Address::unpack(&ep.address)?;
        let mut planned;
        let (lanes, message_lane) = if ep.lanes.is_empty() {
            planned = candidates(ifaces, conn, &address);
            let message_lane = assign_roles(&mut planned, ifaces);
            (&planned, message_lane)
        } else {
            (&ep.lanes, ep.message_lane)
        };
        let info = |domain: u8, status, reason, counters| {
            let domain = &self.context.domains()[usize::from(domain)];
            LaneInfo {
                transport: domain.name().into(),
                device: domain.device().into(),
                status,
                reason,
                counters,
            }
        };
        let refused =
            |domain, reason| info(domain, LaneStatus::Refused, reason, LaneCounters::default());

        let mut report = Vec::new();
        for (index, lane) in lanes.iter().enumerate() {
            let Some(iface) = ifaces.get(lane.iface) else { return Err(Error::worker_dropped()) };
            let carries_messages = message_lane == Some(index);
            let (status, reason) = describe(lane, carries_messages);
            let messages = if carries_messages { ep.stream.sent() } else { 0 };
            let bytes = lane.counters.bytes + if carries_messages { ep.stream.bytes() } else { 0 };
            report.push(info(
                iface.domain_index,
                status,
                reason,
                LaneCounters { messages, bytes, ..lane.counters },
            ));
        }
        for index in (0..ifaces.len()).filter(|&index| lanes.iter().all(|lane| lane.iface != index))
        {
            let reason = match counterpart(ifaces, index, &address) {
                Ok(_) => format!("an endpoint has at most {MAX_LANES} lanes"),
                Err(error) => error.to_string(),
            };
            report.push(refused(ifaces[index].domain_index, reason));
        }
        report.extend(
            self.unopened.iter().map(|(domain, error)| refused(*domain, error.to_string())),
        );
        Ok(report)
    }
}

fn describe(lane: &Lane, carries_messages: bool) -> (LaneStatus, String) {
    if let Some(error) = &lane.end {
        return (LaneStatus::Refused, error.to_string());
    }
    let reason = match (carries_messages, lane.is_rail, lane.state) {
        (true, true, _) => "the cheapest for messages, and for puts and gets",
        (true, false, _) => "the cheapest for messages",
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
