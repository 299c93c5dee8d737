//! An endpoint's ways to its peer, and the one place that picks among them.

use std::ops::Range;

use uct_core::{ConnId, ErrorKind, PeerWaker, Route, Token, View};

use super::{
    Env, Order,
    order::{Fence, Path},
    reader::Reading,
};
use crate::{
    error::{Error, Result},
    link::{Class, InFlight, LaneInfo, LaneState, Lanes, Link},
    memory::Key,
    protocol::{self, Association, CompareSwap, Op, Pair, Resources, mapped},
    request::{RequestId, Requests},
    sync::EndpointFlags,
    wire::{Hello, Identity, Pairing},
};

/// In program order the next operation waits a round trip for the other rails, which only a transfer
/// of this length earns back.
const ORDERED_STRIPING_FROM: usize = 1 << 20;

pub(crate) struct Paths {
    association: Option<Box<Association>>,
    pub(crate) lanes: Lanes,
    conn: ConnId,
    /// `None` until it is known.
    peer: Option<Identity>,
    /// What it says when it dials.
    pairing: Pairing,
    pair: Pair,
    fence: Fence,
    rounds: CompareSwap,
    max_rails: usize,
    pub(super) reading: Reading,
}

impl Paths {
    /// With a `pairing` the endpoint makes its own connection, and with none it takes its peer's.
    pub(crate) fn new(
        conn: ConnId,
        pairing: Option<Pairing>,
        pair: Pair,
        order: Order,
        max_rails: usize,
    ) -> Self {
        Self {
            association: None,
            lanes: Lanes::new(pairing.is_some()),
            conn,
            peer: None,
            pairing: pairing.unwrap_or(Pairing::None),
            pair,
            fence: Fence::new(order),
            rounds: CompareSwap::Idle,
            max_rails,
            reading: Reading::None,
        }
    }

    pub(crate) fn conn(&self) -> ConnId {
        self.conn
    }

    pub(crate) fn peer(&self) -> Option<&Identity> {
        self.peer.as_ref()
    }

    pub(crate) fn pair(&self) -> Pair {
        self.pair
    }

    pub(crate) fn meet(&mut self, peer: Identity, pair: Pair) {
        (self.peer, self.pair) = (Some(peer), pair);
    }

    /// Whether a listener's endpoint waits to hear from this one.
    pub(super) fn has_ticket(&self) -> bool {
        matches!(self.pairing, Pairing::Ticket(_))
    }

    /// Whether it waits for a listener's answer and the connection that follows, or for the client that was accepted.
    #[inline]
    pub(super) fn awaits_partner(&self) -> bool {
        match self.lanes.needs_messages() {
            true if self.has_ticket() => {
                self.association.is_none()
                    && self.lanes.iter().any(|it| it.state() == LaneState::Connecting)
            }
            true => self.peer.is_none(),
            false => self.association.is_none() && !self.is_reader(),
        }
    }

    pub(crate) fn set_pairing(&mut self, pairing: Pairing) {
        self.pairing = pairing;
    }

    pub(super) fn keeps_program_order(&self) -> bool {
        self.fence.order() == Order::Program
    }

    pub(crate) fn request_fence(&mut self) {
        self.fence.request();
    }

    pub(super) fn take_fence(&mut self, worker_epoch: u64) -> bool {
        self.fence.take(worker_epoch)
    }

    pub(crate) fn association(&self) -> Option<&Association> {
        self.association.as_deref()
    }

    pub(crate) fn association_mut(&mut self) -> Option<&mut Association> {
        self.association.as_deref_mut()
    }

    pub(crate) fn attach(&mut self, association: Box<Association>) {
        debug_assert!(self.association.is_none());
        self.association = Some(association);
    }

    pub(crate) fn detach(&mut self) -> Option<Box<Association>> {
        self.fence.forget_records();
        self.association.take()
    }

    pub(super) fn is_settled(&self) -> bool {
        self.association().is_none_or(Association::is_settled) && self.lanes.are_settled()
    }

    /// Whether a connection has come, gone or said something about itself.
    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        self.lanes.needs_rewiring()
            || self
                .association()
                .map_or_else(|| self.ready_message_lane().is_some(), Association::has_news)
    }

    fn ready_message_lane(&self) -> Option<usize> {
        self.lanes.message_lane().filter(|&lane| self.lanes[lane].state() == LaneState::Ready)
    }

    /// Whether the peer is waiting for this end to finish with a connection that it made.
    pub(super) fn is_draining(&self) -> bool {
        self.association()
            .is_some_and(|it| it.peer_left().is_some() && !it.is_dialled() && it.offers() == (0, 0))
    }

    pub(super) fn needs_lanes(&self, needs_device: bool) -> bool {
        self.lanes.is_empty()
            && self.peer.is_some()
            && (needs_device || self.lanes.needs_messages())
    }

    #[cold]
    pub(super) fn wire_up(&mut self, env: &mut Env) -> Result<()> {
        if let Some(peer) = &self.peer {
            let ours = (self.conn, env.res.identity.worker);
            self.lanes.plan(ours, &peer.address()?, &env.res.ifaces);
        }
        self.rewire(env)
    }

    /// Connects the lanes that are needed now, and starts an association once one can carry it.
    pub(super) fn rewire(&mut self, env: &mut Env) -> Result<()> {
        let Some(peer) = &self.peer else { return Ok(()) };
        if self.lanes.needs_rewiring() {
            let Resources { ifaces, requests, .. } = &mut env.res;
            self.lanes.rewire(self.conn, &peer.address()?, ifaces, requests)?;
        }
        if let (None, Some(lane)) = (&self.association, self.ready_message_lane()) {
            let link = Link::new(
                self.lanes[lane].iface(),
                Route::Outgoing(self.conn),
                self.conn,
                &env.res.ifaces,
            );
            let hello = Hello { pairing: self.pairing, identity: peer.clone() };
            self.association =
                Some(Association::dialled(env.next_peer(), link, hello, self.pair, &env.res));
        }
        Ok(())
    }

    /// Sends what the peer is owed, and whatever has been written and isn't being gathered.
    #[inline(always)]
    pub(super) fn serve(&mut self, res: &mut Resources) -> Result<()> {
        let Some(association) = &mut self.association else { return Ok(()) };
        let served = if association.owes(&res.store) { association.serve(res) } else { Ok(()) };
        let outcome = served.and_then(|()| {
            association.link.push_unless_gathering(&mut res.ifaces, &mut res.requests)
        });
        // A connection's own failure is news, which an endpoint may outlive.
        outcome
            .or_else(|error| if association.link.error().is_some() { Ok(()) } else { Err(error) })
    }

    pub(crate) fn on_next_poll(&mut self, res: &mut Resources) {
        self.lanes.on_next_poll(&mut res.ifaces);
        self.association_mut().into_iter().for_each(|it| it.link.on_next_poll());
    }

    /// The link, if it is on this lane.
    pub(crate) fn link_on(&mut self, lane: usize) -> Option<&mut Link> {
        let association = self.association.as_mut().filter(|it| it.is_dialled());
        association.filter(|_| self.lanes.message_lane() == Some(lane)).map(|it| &mut it.link)
    }

    /// The link, if this end made it on that interface, and it hasn't failed.
    pub(crate) fn dialled_link(&mut self, iface: usize) -> Option<&mut Link> {
        let link = &mut self.association_mut().filter(|it| it.is_dialled())?.link;
        (link.iface() == iface && link.error().is_none()).then_some(link)
    }

    pub(crate) fn on_token(
        &mut self,
        lane: usize,
        token: Token,
        data: Option<View<'_>>,
        requests: &mut Requests,
    ) -> Result<()> {
        let misfit = || {
            Error::new(
                ErrorKind::Protocol,
                "its transport reported a completion that fits no operation",
            )
        };
        match self.lanes[lane].complete(token).ok_or_else(misfit)? {
            InFlight::Fragment(fragment) => {
                data.inspect(|&data| fragment.deliver(data, requests));
                requests.settle(fragment.request, Ok(()));
            }
            InFlight::CompareSwap => {
                self.rounds.on_round(u64::from_ne_bytes(
                    data.and_then(View::to_array).ok_or_else(misfit)?,
                ));
            }
            InFlight::Read(receive) => requests.settle(receive, Ok(())),
            InFlight::Flush { .. } => {}
        }
        Ok(())
    }

    /// Forgets the memory of a get or fetch, and says whether an offer still needs the request's.
    pub(super) fn recall(&mut self, request: RequestId) -> bool {
        self.lanes.iter_mut().for_each(|lane| lane.recall(request));
        self.association_mut().is_some_and(|it| it.recall(request))
    }

    /// How to wake the peer after a signal to its mapped memory, if there is a way; `None` until that
    /// is known.
    pub(crate) fn peer_waker(&self, res: &mut Resources) -> Option<Option<PeerWaker>> {
        let link = &self.association()?.link;
        Some(res.ifaces.transport(link.iface())?.peer_waker(link.route()))
    }

    pub(crate) fn describe(&self, res: &Resources) -> Result<Vec<LaneInfo>> {
        let Some(peer) = &self.peer else { return Ok(Vec::new()) };
        let records = self.association().map(|it| (it.link.iface(), it.link.counters()));
        self.lanes.describe(res.identity.worker, &peer.address()?, records, &res.ifaces)
    }
}

/// Choosing and taking a path.
impl Paths {
    /// The way that an operation takes now. For a put or get on rails, it names the first rail.
    #[inline]
    pub(super) fn pick(&self, op: &Op, key: Option<&Key>, res: &Resources) -> Result<Path> {
        let mut withdrawn_rail = None;
        if let (Some(key), Some(_)) = (key, &self.peer) {
            if let Some(device) = key.info.atomic_device.filter(|_| op.is_atomic()) {
                return protocol::atomic_lane(&self.lanes, device, key, res.ifaces.list())
                    .map(Path::Device);
            }
            if key.is_mapped() {
                return Ok(Path::Mapped);
            }
            if !op.is_atomic() && key.has_devices() {
                let rail = |state| {
                    self.lanes.iter().position(|it| it.state() == state && it.is_rail_to(key))
                };
                let later = || rail(LaneState::Connecting).or_else(|| rail(LaneState::Standby));
                if let Some(lane) = rail(LaneState::Ready).or_else(later) {
                    return Ok(Path::Device(lane));
                }
                withdrawn_rail = rail(LaneState::Withdrawn);
            }
        }
        if self.lanes.message_lane().is_some()
            || !self.lanes.needs_messages()
            || self.lanes.is_empty()
        {
            return Ok(Path::Records);
        }
        withdrawn_rail.map(Path::Device).ok_or_else(|| self.lacks_a_path(op, key, res))
    }

    /// Why an operation has no path: a lane that could have carried it has ended, or none could.
    #[cold]
    fn lacks_a_path(&self, op: &Op, key: Option<&Key>, res: &Resources) -> Error {
        let key = key.filter(|_| !op.is_atomic());
        let ended = self.lanes.iter().find_map(|lane| {
            let iface = &res.ifaces.list()[lane.iface()];
            let fits = iface.has_messages()
                || key.is_some_and(|key| key.at_device(lane.remote_domain()).is_some());
            Some(lane.end().filter(|_| fits)?.clone().about(iface.label()))
        });
        ended.unwrap_or_else(|| {
            let message = "the operation needs messages, and no lane to the peer has them";
            Error::new(ErrorKind::Unsupported, message)
        })
    }

    #[inline]
    fn lets_pass(&mut self, path: Path, op: &Op, res: &mut Resources) -> Result<bool> {
        self.fence.lets_pass((path, op), &mut self.lanes, self.association.as_deref_mut(), res)
    }

    /// Sends as much of an operation as can go now, and says whether that was all of it.
    pub(super) fn issue(
        &mut self,
        op: &mut Op,
        key: Option<&Key>,
        flags: &EndpointFlags,
        res: &mut Resources,
    ) -> Result<bool> {
        if std::mem::take(&mut op.fenced) {
            self.fence.raise(&mut self.lanes, self.association.as_deref());
        }
        if op.is_void() {
            return Ok(true);
        }
        match (self.pick(op, key, res)?, key) {
            (Path::Mapped, Some(key)) => {
                let is_done = self.lets_pass(Path::Mapped, op, res)?
                    && mapped::run(op, key, flags, &mut res.requests)?;
                if is_done && op.signal {
                    self.peer_waker(res).flatten().inspect(PeerWaker::wake);
                }
                Ok(is_done)
            }
            (Path::Device(lane), Some(key)) => {
                let is_done = match op.is_atomic() {
                    true => self.issue_atomic(lane, op, key, res)?,
                    false => self.issue_transfer(lane, op, key, res)?,
                };
                if is_done && op.signal {
                    self.lanes[lane].push(&mut res.ifaces);
                }
                Ok(is_done)
            }
            _ => self.issue_records(op, key, res),
        }
    }

    /// The lengths of the puts to `key` that can go as a run of records.
    #[inline]
    pub(super) fn run_lens(&self, key: &Key) -> Range<usize> {
        let association = self.association().filter(|_| !key.is_mapped() && !key.has_devices());
        association.map_or(0..0, |it| it.link.run_lens())
    }

    /// Sends as many of a run of puts as can go now, and says how many. `first` is the oldest of them.
    pub(super) fn issue_run<'a>(
        &mut self,
        first: &Op,
        puts: impl Iterator<Item = (usize, View<'a>)> + Clone,
        key: &Key,
        res: &mut Resources,
    ) -> Result<usize> {
        let may_go = self.pick(first, Some(key), res)? == Path::Records
            && !self.is_draining()
            && self.lets_pass(Path::Records, first, res)?;
        let association = self.association_mut().filter(|it| may_go && it.link.error().is_none());
        association.map_or(Ok(0), |it| it.write_puts(puts, key, res))
    }

    fn issue_records(
        &mut self,
        op: &mut Op,
        key: Option<&Key>,
        res: &mut Resources,
    ) -> Result<bool> {
        let may_go = (op.begun || !self.is_draining())
            && (op.class() == Class::Unordered || self.lets_pass(Path::Records, op, res)?);
        let Some(association) = self.association.as_mut().filter(|_| may_go) else {
            return Ok(false);
        };
        if let Some(error) = association.link.error() {
            return Err(error.clone());
        }
        let is_done = association.send(op, key, res)?;
        if is_done && op.signal {
            association.link.push(&mut res.ifaces, &mut res.requests)?;
        }
        Ok(is_done)
    }

    fn issue_atomic(
        &mut self,
        lane: usize,
        op: &mut Op,
        key: &Key,
        res: &mut Resources,
    ) -> Result<bool> {
        if let (LaneState::Standby, Some(peer)) = (self.lanes[lane].state(), &self.peer) {
            self.lanes.connect(lane, self.conn, &peer.address()?, &mut res.ifaces);
        }
        if let Some(error) = self.lanes[lane].end() {
            return Err(error.clone().about(res.ifaces.list()[self.lanes[lane].iface()].label()));
        }
        Ok(self.lets_pass(Path::Device(lane), op, res)?
            && protocol::post_atomic(op, key, &mut self.rounds, &mut self.lanes[lane], res)?)
    }

    /// Connects a rail that stood by, because a region isn't registered on those before it.
    #[cold]
    fn connect_rail(&mut self, lane: usize, res: &mut Resources) -> Result<()> {
        if let Some(peer) = &self.peer {
            self.lanes.connect(lane, self.conn, &peer.address()?, &mut res.ifaces);
            // It may be ready or refused at once, which no event reports.
            res.ifaces.retry(self.conn);
        }
        Ok(())
    }

    /// Takes the failure of a lane. The endpoint outlives one that never connected, and an optional
    /// one with which nothing can have been lost. A reader outlives any.
    #[cold]
    pub(crate) fn on_lane_failure(
        &mut self,
        lane: usize,
        is_optional: bool,
        error: Error,
    ) -> Result<()> {
        let is_cut = matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::PeerLost);
        let is_idle = self.lanes[lane].is_settled() && self.lanes[lane].in_flight() == 0;
        // Their connection is still watching for the peer's death.
        let has_records_elsewhere = self.association.is_some() && self.link_on(lane).is_none();
        if self.lanes[lane].state() == LaneState::Connecting {
            self.lanes.replace_unconnected(lane, &error);
        } else if self.is_reader() || (is_optional && is_cut && is_idle && has_records_elsewhere) {
            self.lanes.replace(lane, &error);
        } else {
            return Err(error);
        }
        Ok(())
    }

    /// A small transfer keeps to the first rail. A large one takes turns on all that have room, and
    /// each has a share by its speed.
    fn issue_transfer(
        &mut self,
        first: usize,
        op: &mut Op,
        key: &Key,
        res: &mut Resources,
    ) -> Result<bool> {
        let caps_of = |lanes: &Lanes, lane: usize, res: &Resources| {
            let caps = &res.ifaces.list()[lanes[lane].iface()].caps;
            (caps.max_buffered, u128::from(caps.bandwidth.max(1)))
        };
        let (len, (max_buffered, mut total_speed)) = (op.len(), caps_of(&self.lanes, first, res));
        let least = if self.keeps_program_order() { ORDERED_STRIPING_FROM } else { 0 };
        let mut rails = 1u32 << first;
        if self.lanes[first].state() == LaneState::Standby {
            return self.connect_rail(first, res).map(|()| false);
        }
        if len / 2 > max_buffered && len >= least {
            if let Some(peer) =
                self.peer.as_ref().filter(|_| !self.lanes.wants_rails(self.max_rails))
            {
                self.lanes.widen(self.max_rails, self.conn, &peer.address()?, &mut res.ifaces);
            }
            let is_free = |&lane: &usize| {
                lane != first
                    && self.lanes[lane].state() == LaneState::Ready
                    && self.lanes[lane].is_rail_to(key)
            };
            for lane in (0..self.lanes.len()).filter(is_free).take(self.max_rails - 1) {
                rails |= 1 << lane;
                total_speed += caps_of(&self.lanes, lane, res).1;
            }
        }
        let is_striped = rails.count_ones() > 1;
        while rails != 0 {
            for lane in 0..self.lanes.len() {
                if rails >> lane & 1 == 0 {
                    continue;
                }
                let share = match is_striped {
                    true => (len as u128 * caps_of(&self.lanes, lane, res).1).div_ceil(total_speed)
                        as usize,
                    false => len,
                };
                if !(self.lets_pass(Path::Device(lane), op, res)?
                    && protocol::post_piece(
                        op,
                        key,
                        share.next_multiple_of(8),
                        &mut self.lanes[lane],
                        res,
                    )?)
                {
                    rails &= !(1 << lane);
                } else if op.len() == 0 {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
