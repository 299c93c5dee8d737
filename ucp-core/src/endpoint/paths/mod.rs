//! An endpoint's ways to its peer: its lanes, and the association on one of them.

mod issue;

use uct_core::{ConnId, ErrorKind, PeerWaker, Route, Token, View};

use super::{Env, Order, order::Fence, reader::Reading};
use crate::{
    error::{Error, Result},
    link::{InFlight, LaneInfo, LaneState, Lanes, Link},
    protocol::{Association, CompareSwap, Pair, Resources},
    request::{RequestId, Requests},
    wire::{Hello, Identity, Pairing},
};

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

    /// From its next handle on.
    pub(crate) fn keep_program_order(&mut self) {
        self.fence.keep_program_order();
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
        let served = match association.owes(&res.store) {
            true => association.serve(res).and_then(|()| association.copy(res)),
            false => Ok(()),
        };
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
}
