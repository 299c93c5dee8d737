//! Makes endpoints: from an address, from a peer's connection, or ahead of either.

use uct_core::{ConnId, ErrorKind, InboundId, Route};

use super::Engine;
use crate::{
    endpoint::{Ep, FailureHook, Order, Paths},
    error::{Error, Result},
    ids::EndpointId,
    link::{self, LaneInfo, Link},
    protocol::{Association, Pair, Peer},
    sync::EndpointFlags,
    wire::{Identity, Pairing},
};

/// What a handle to an endpoint is made of. The endpoint counts it already.
pub(crate) struct Handle {
    pub(crate) conn: ConnId,
    pub(crate) id: EndpointId,
    pub(crate) flags: EndpointFlags,
}

/// How a new endpoint comes by its connection.
#[derive(Clone, Copy)]
pub(crate) enum Dial<'a> {
    /// It dials this address, and pairs with that worker's endpoint of the same rank.
    Paired(&'a [u8]),
    /// It dials its own worker, and pairs with the one that is made this way just before or after it.
    Crossed,
    /// It dials this address, and pairs with none.
    Unpaired(&'a [u8]),
    /// It waits to be given an address and a ticket.
    Later,
    /// It waits for the worker with this address to dial with this ticket.
    Expect(&'a [u8], u64),
}

impl Engine {
    pub(super) fn add_entry(
        &mut self,
        pairing: Option<Pairing>,
        pair: Pair,
        order: Order,
    ) -> (ConnId, &mut Ep) {
        let entry = self.endpoints.vacant_entry();
        let conn = ConnId(entry.key() as u32);
        let paths = Paths::new(conn, pairing, pair, order, self.env.res.settings.max_rma_rails);
        (
            conn,
            entry
                .insert(Ep::new(paths, EndpointFlags::new(self.alarm.clone(), self.flags.clone()))),
        )
    }

    fn new_handle(&mut self, conn: ConnId) -> Handle {
        let (id, flags) = self.endpoints[conn.into()].add_handle(|| {
            self.endpoints_made += 1;
            EndpointId(self.endpoints_made)
        });
        Handle { conn, id, flags }
    }

    fn reachable(&self, packed: &[u8]) -> Result<Identity> {
        let peer = Identity::new(packed)?;
        link::check_reachable(&self.env.res.ifaces, &peer.address()?)?;
        Ok(peer)
    }

    /// Makes an endpoint, if the peer looks reachable. Nothing is connected until it is used.
    pub(crate) fn connect(&mut self, dial: Dial<'_>, order: Order) -> Result<Handle> {
        if self.has_shut_down() {
            return Err(Error::worker_dropped());
        }
        let own = Pair::Endpoint(EndpointId(self.endpoints_made + 1));
        let (peer, pairing, pair) = match dial {
            Dial::Paired(address) => {
                let peer = self.reachable(address)?;
                let rank = self.env.res.streams.pairs.next_rank(peer.worker);
                (Some(peer.clone()), Some(Pairing::Nth(rank)), Pair::Nth(peer.worker, rank))
            }
            Dial::Crossed => {
                let (peer, rank) =
                    (self.env.res.identity.clone(), self.env.res.streams.pairs.next_crossed_rank());
                link::check_reachable(&self.env.res.ifaces, &peer.address()?)?;
                (Some(peer.clone()), Some(Pairing::Nth(rank ^ 1)), Pair::Nth(peer.worker, rank))
            }
            Dial::Unpaired(address) => (Some(self.reachable(address)?), Some(Pairing::None), own),
            Dial::Later => (None, Some(Pairing::None), own),
            Dial::Expect(address, _) => (Some(Identity::new(address)?), None, own),
        };
        let (conn, ep) = self.add_entry(pairing, pair, order);
        peer.into_iter().for_each(|peer| ep.paths.meet(peer, pair));
        if let Dial::Later | Dial::Expect(..) = dial {
            ep.close_routes();
        }
        if let Dial::Expect(_, ticket) = dial {
            self.env.res.invitations.insert(ticket, (conn, pair));
            self.peers.tickets.insert(conn, ticket);
        }
        self.env.res.streams.pairs.insert(pair, conn);
        self.env.res.streams.announce(pair);
        Ok(self.new_handle(conn))
    }

    /// The endpoint, unless it has been forgotten.
    fn find(&mut self, conn: ConnId, id: EndpointId) -> Option<&mut Ep> {
        self.endpoints.get_mut(conn.into()).map(|ep| &mut **ep).filter(|ep| ep.id() == Some(id))
    }

    /// Connects an endpoint that was made ahead of its address, and says hello at once.
    pub(crate) fn dial(
        &mut self,
        (conn, id): (ConnId, EndpointId),
        address: &[u8],
        ticket: u64,
    ) -> Result<()> {
        let peer = self.reachable(address)?;
        let ep = self
            .endpoints
            .get_mut(conn.into())
            .filter(|ep| ep.id() == Some(id) && ep.paths.peer().is_none());
        let ep = ep.ok_or_else(|| {
            Error::new(ErrorKind::Closed, "the endpoint isn't waiting for an address")
        })?;
        ep.paths.set_pairing(Pairing::Ticket(ticket));
        ep.paths.meet(peer, Pair::Endpoint(id));
        ep.check_queued();
        ep.wire_up(&mut self.env);
        let outcome = ep.failure().map_or(Ok(()), Err);
        self.advance_after_call(conn);
        outcome
    }

    /// Whether an endpoint that was made ahead of its connection has that, or has ended.
    pub(crate) fn is_linked(&mut self, (conn, id): (ConnId, EndpointId)) -> bool {
        let ep = self.find(conn, id).filter(|ep| ep.is_alive());
        ep.is_none_or(|ep| ep.paths.association().is_some_and(Association::is_introduced))
    }

    pub(crate) fn has_ended(&mut self, (conn, id): (ConnId, EndpointId)) -> bool {
        self.find(conn, id).is_none_or(|ep| !ep.is_alive())
    }

    pub(crate) fn fail_unlinked(&mut self, endpoint: (ConnId, EndpointId), error: Error) {
        if !self.is_linked(endpoint) {
            self.endpoints[endpoint.0.into()].fail(error);
            self.advance(endpoint.0);
        }
    }

    pub(super) fn on_accepted(&mut self, iface: usize, inbound: InboundId) {
        let id = self.env.next_peer();
        let (conn, _) = self.add_entry(None, Pair::Peer(id), Order::Program);
        let link = Link::new(iface, Route::Incoming(inbound), conn, &self.env.res.ifaces);
        self.endpoints[conn.into()].paths.attach(Association::accepted(id, link));
        self.incoming[iface].insert(inbound, conn);
    }

    /// The peer has said who it is. With a ticket, its connection moves to the endpoint that expects it.
    #[cold]
    pub(super) fn on_hello(&mut self, stranger: ConnId) {
        let ep = &mut self.endpoints[stranger.into()];
        let Some(peer) = ep.paths.association().and_then(Association::peer) else { return };
        let (id, conn, identity, pair) = (peer.id, peer.conn, peer.identity.clone(), peer.pair);
        self.peers.add(id, identity.worker, conn);
        if conn == stranger {
            ep.paths.meet(identity, pair);
            self.introduce_own_end(conn);
            return;
        }
        if let (Some((iface, Route::Incoming(inbound))), Some(association)) =
            (ep.inbound(), ep.paths.detach())
        {
            ep.fail(Error::new(ErrorKind::Closed, "its connection has moved"));
            ep.schedule(&mut self.runnable);
            self.incoming[iface].insert(inbound, conn);
            let ep = &mut self.endpoints[conn.into()];
            ep.paths.attach(association);
            ep.schedule(&mut self.runnable);
        }
    }

    /// A handle to the endpoint on a peer's own connection, if there is one that can be used. It also
    /// says whether that is one that the program made itself.
    pub(crate) fn endpoint_to(&mut self, peer: &Peer) -> Option<(Handle, bool)> {
        let ep = self.endpoints.get_mut(peer.conn.into())?;
        let association = ep.paths.association().filter(|it| it.id() == peer.id)?;
        let is_of_listener = matches!(peer.pairing, Pairing::Ticket(_));
        let is_own = association.is_dialled() || is_of_listener;
        ep.check_open().ok()?;
        if !is_of_listener {
            ep.paths.keep_program_order();
        }
        let handle = self.new_handle(peer.conn);
        self.advance(peer.conn);
        Some((handle, is_own))
    }

    /// The program's own endpoint that pairs with a peer's, if it has one that is open.
    pub(crate) fn paired_with(&self, pair: Pair) -> Option<EndpointId> {
        let ep = &self.endpoints[self.env.res.streams.pairs.endpoint_of(pair)?.into()];
        ep.id().filter(|_| ep.check_open().is_ok())
    }

    /// Why the endpoint takes no more operations, if it doesn't.
    #[inline]
    pub(crate) fn endpoint_error(&self, conn: ConnId) -> Option<Error> {
        self.endpoints[conn.into()].check_open().err()
    }

    /// What the endpoint makes of each device, or would if it were used now.
    pub(crate) fn lanes(&self, conn: ConnId) -> Result<Vec<LaneInfo>> {
        self.endpoints[conn.into()].paths.describe(&self.env.res)
    }

    /// Starts connecting, if that hasn't happened yet.
    pub(crate) fn wire_up(&mut self, conn: ConnId) {
        self.endpoints[conn.into()].wire_up(&mut self.env);
        self.advance(conn);
    }

    /// Sets the failure hook, and connects so that there is a failure to hear of.
    pub(crate) fn on_failure(&mut self, conn: ConnId, hook: FailureHook) {
        if let Some(replaced) = self.endpoints[conn.into()].set_failure_hook(hook) {
            self.env.res.requests.callbacks.discard(replaced);
        }
        self.report_end(conn);
        self.wire_up(conn);
    }
}
