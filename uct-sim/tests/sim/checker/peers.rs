//! How a program's endpoints are made, what may end each, and that gone means gone.

use std::sync::Arc;

use parking_lot::Mutex;
use ucp_core::{Endpoint, EndpointId, Error, ErrorKind, PeerId, Worker, raw::Invitation};
use uct_sim::Node;

use super::{
    layout::{Set, members},
    observer::Observer,
    program::{EndpointPlan, Making, Program},
    receiving::set_handler,
    runner::Runner,
};

/// What is known of one endpoint.
pub(super) struct Peering {
    /// `None` until it has been made.
    pub(super) id: Option<EndpointId>,
    pub(super) worker: usize,
    pub(super) plan: EndpointPlan,
    pub(super) origin: Node,
    pub(super) target: Node,
    /// The operations that were tried on it; those that its flushes cover; and those of them that are
    /// before its last fence.
    pub(super) tried: Set,
    pub(super) posted: Set,
    pub(super) fenced: Set,
    /// The regions that it has used, and those that it can reach only through the target's CPU, as bits.
    pub(super) regions: u32,
    pub(super) served: u32,
    /// The errors that the program has given it cause for.
    pub(super) provoked: Vec<ErrorKind>,
    /// One of those may end it abruptly, which loses what has left.
    pub(super) may_abort: bool,
    /// Its handle has been closed or dropped.
    pub(super) is_closed: bool,
    /// It was closed by a call, or its worker dropped, which withdraws its offers.
    pub(super) withdraws: bool,
    /// An eviction or a crash has ended its connections, or may have.
    pub(super) is_severed: bool,
    /// A failure of the connections that its target has made may end it.
    is_two_way: bool,
    pub(super) error: Option<Error>,
    /// A worker flush has named it.
    pub(super) reported: bool,
    /// What its target calls the connection that it has made, and whether that was said to be gone.
    peer: Option<PeerId>,
    pub(super) is_mourned: bool,
}

/// Makes a program's endpoints, but for those of replies, and sets every handler and hook.
pub(super) fn connect(
    program: &Program,
    (workers, nodes): (&[Worker], &[Node]),
    observer: &Arc<Mutex<Observer>>,
) -> (Vec<Option<Endpoint>>, Vec<(usize, Invitation)>) {
    let mut endpoints: Vec<_> = program.endpoints.iter().map(|_| None).collect();
    let mut invitations = Vec::new();
    for (ep, plan) in program.endpoints.iter().enumerate() {
        let (from, to) = (&workers[plan.from], &workers[plan.to]);
        match plan.making {
            Making::Dialled => {
                endpoints[ep] = Some(from.connect_ordered(to.address(), plan.order).unwrap())
            }
            Making::Client { server } => {
                let order = program.endpoints[server].order;
                let (accepted, expected) = to.raw().expect(from.address(), order).unwrap();
                let (client, dialler) = from.raw().connect_later(plan.order).unwrap();
                // A failure is also the endpoint's.
                let _ = dialler.dial(to.address(), expected.ticket());
                (endpoints[ep], endpoints[server]) = (Some(client), Some(accepted));
                invitations.push((server, expected));
            }
            Making::Server { .. } | Making::Reply { .. } => {}
        }
        let replier = program.endpoints.iter().position(|it| it.making == Making::Reply { to: ep });
        set_handler(to, (ep, plan), replier, observer.clone());
        let node = |worker: usize| nodes[program.workers[worker]].clone();
        observer.lock().inflows.push(Default::default());
        observer.lock().peerings.push(Peering {
            id: endpoints[ep].as_ref().map(Endpoint::id),
            worker: plan.from,
            plan: *plan,
            origin: node(plan.from),
            target: node(plan.to),
            tried: 0,
            posted: 0,
            fenced: 0,
            regions: 0,
            served: 0,
            provoked: Vec::new(),
            may_abort: false,
            is_closed: false,
            withdraws: false,
            is_severed: false,
            is_two_way: program.hooks_failures
                || program.has_streams()
                || plan.making.partner().is_some(),
            error: None,
            reported: false,
            peer: None,
            is_mourned: false,
        });
    }
    let addresses: Vec<_> = workers.iter().map(|worker| worker.address().to_vec()).collect();
    for (worker, handle) in workers.iter().enumerate() {
        let (observer, addresses) = (observer.clone(), addresses.clone());
        handle.on_peer_gone(move |peer, _| {
            let from = addresses.iter().position(|address| *address == peer.address).unwrap();
            let mut observer = observer.lock();
            let is_first = !observer.gone_peers.contains(&(worker, peer.id));
            observer.expect(is_first, || format!("worker {worker} hears twice of {}", peer.id));
            observer.gone_peers.push((worker, peer.id));
            observer.peer_is_gone(from, worker, peer.id);
        });
    }
    for (ep, endpoint) in endpoints.iter().enumerate().filter(|_| program.hooks_failures) {
        let (Some(endpoint), observer) = (endpoint, observer.clone()) else { continue };
        endpoint.on_failure(move |error| observer.lock().told_of_failure(ep, &error));
    }
    (endpoints, invitations)
}

impl Observer {
    /// Whether the network or the target may have ended an endpoint's connection.
    fn is_cut(&self, ep: usize) -> bool {
        let Peering { origin, target, plan, is_severed, is_two_way, .. } = &self.peerings[ep];
        *is_severed
            || self.is_gone[plan.to]
            || origin.has_lost(target)
            || (*is_two_way && target.has_lost(origin))
    }

    pub(super) fn uses_retired(&self, ep: usize) -> bool {
        members(self.peerings[ep].regions.into()).any(|region| self.is_retired(region))
    }

    /// The same, or the endpoint whose connection it shares may have.
    pub(super) fn may_be_cut(&self, ep: usize) -> bool {
        let making = self.peerings[ep].plan.making;
        self.is_cut(ep)
            || making.partner().is_some_and(|partner| {
                // A reply's endpoint outlives an orderly close, and a listener's pair doesn't.
                let is_ended =
                    self.peerings[partner].is_closed && !matches!(making, Making::Reply { .. });
                is_ended
                    || self.is_cut(partner)
                    || self.uses_retired(partner)
                    || !self.peerings[partner].provoked.is_empty()
            })
    }

    /// Whether the endpoint that carries the responses to this one's calls may have ended.
    pub(super) fn way_back_may_end(&self, ep: usize) -> bool {
        let partner = self.peerings[ep].plan.making.partner();
        let is_it = |&back: &usize| {
            Some(back) == partner || self.peerings[back].plan.making.partner() == Some(ep)
        };
        (0..self.peerings.len()).filter(is_it).any(|back| {
            self.peerings[back].is_closed
                || !self.peerings[back].provoked.is_empty()
                || !self.delivers(back)
        })
    }

    /// Whether all that has left an endpoint must arrive.
    pub(super) fn delivers(&self, ep: usize) -> bool {
        !(self.may_be_cut(ep) || self.uses_retired(ep) || self.peerings[ep].may_abort)
    }

    /// A handler has a message of an endpoint's.
    pub(super) fn heard_from(&mut self, ep: usize, peer: PeerId) {
        let plan = self.peerings[ep].plan;
        // An eviction leaves the messages that have arrived to be handled before its hook.
        let is_mourned = self.peerings[ep].is_mourned && !self.peerings[ep].is_severed;
        let is_late = is_mourned || self.gone_peers.contains(&(plan.to, peer));
        self.expect(!is_late, || format!("a message of endpoint {ep} came after it had gone"));
        if matches!(plan.making, Making::Dialled | Making::Client { .. }) {
            self.peerings[ep].peer = Some(peer);
        }
    }

    /// Worker `to` has been told that a connection from worker `from` is gone.
    fn peer_is_gone(&mut self, from: usize, to: usize, peer: PeerId) {
        let between =
            |ep: &usize| (self.peerings[*ep].plan.from, self.peerings[*ep].plan.to) == (from, to);
        let candidates: Vec<_> = (0..self.peerings.len()).filter(between).collect();
        let is_it = |ep: &&usize| match self.peerings[**ep].plan.making {
            Making::Reply { .. } | Making::Server { .. } => false,
            _ => candidates.len() == 1 || self.peerings[**ep].peer == Some(peer),
        };
        if let Some(&ep) = candidates.iter().find(is_it) {
            self.mourn(ep);
        }
    }

    /// The failure hook has run. If the peer is gone, so are the connections that it was heard on.
    fn told_of_failure(&mut self, ep: usize, error: &Error) {
        self.endpoint_failed(ep, error);
        let EndpointPlan { from, to, making, .. } = self.peerings[ep].plan;
        let is_gone = matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::PeerClosed);
        for other in (0..self.peerings.len()).filter(|_| is_gone && making == Making::Dialled) {
            let Peering { plan, peer, .. } = self.peerings[other];
            if (plan.from, plan.to) == (to, from) && peer.is_some() && self.is_gone[to] {
                self.mourn(other);
            }
        }
    }

    /// From now on the target's CPU must apply nothing of this endpoint's.
    pub(super) fn mourn(&mut self, ep: usize) {
        self.look();
        let peering = &mut self.peerings[ep];
        peering.is_mourned = true;
        members(peering.served.into()).for_each(|region| self.history.ban(region, peering.tried));
    }
}

impl Runner<'_> {
    pub(super) fn evict(&self, worker: usize, nth: usize) {
        let Some(handle) = self.worker(worker) else { return };
        let peers = handle.peers();
        let Some(peer) = peers.get(nth % peers.len().max(1)) else { return };
        let from = self.addresses.iter().position(|address| *address == peer.address).unwrap();
        for it in &mut self.observer.lock().peerings {
            let ends = [it.plan.from, it.plan.to];
            it.is_severed |= ends == [from, worker] || ends == [worker, from];
            it.provoked.extend((ends == [worker, from]).then_some(ErrorKind::Refused));
        }
        let (had_one, has_one) = (handle.evict(peer.id), handle.evict(peer.id));
        let mut observer = self.observer.lock();
        observer.expect(had_one && !has_one, || format!("{} wasn't evicted at once", peer.id));
        observer.peer_is_gone(from, worker, peer.id);
    }

    /// Fails the endpoints whose client hasn't come, as a listener's deadline does.
    pub(super) fn give_up_on_clients(&self) {
        for (ep, invitation) in self.invitations.iter().filter(|it| !it.1.is_linked()) {
            if self.can_act(self.program.endpoints[*ep].from) {
                self.observer.lock().peerings[*ep].provoked.push(ErrorKind::TimedOut);
                self.observer.lock().peerings[*ep].may_abort = true;
                invitation.fail(Error::new(ErrorKind::TimedOut, "no client came"));
            }
        }
    }

    /// Once every endpoint and peer is gone, so is all that they cost.
    pub(super) fn check_for_leaks(&self) -> Result<(), String> {
        for (rank, node) in self.nodes.iter().enumerate().filter(|node| !self.crashed[node.0]) {
            let mut ports = (0..self.program.lanes.len()).map(|lane| node.port(lane));
            if ports.any(|port| port.counters().open_connections > 0) {
                return Err(format!("rank {rank} has leaked a connection"));
            }
        }
        for (index, worker) in (0..self.workers.len()).filter_map(|it| Some((it, self.worker(it)?)))
        {
            // Each byte may have come as a piece of its own, whose end counts for a word.
            let may_wait = (1 + 8) * self.observer.lock().bytes_that_may_wait(index) as u64;
            let it = worker.snapshot().unwrap();
            let counts =
                [it.endpoints.len(), it.requests, it.posted_receives, it.unexpected_messages];
            if (counts, worker.peers().len()) != ([0; 4], 0) || it.stored_bytes > may_wait {
                return Err(format!(
                    "a worker still keeps something: {:?}",
                    (counts, it.stored_bytes)
                ));
            }
        }
        Ok(())
    }
}
