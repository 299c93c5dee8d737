//! Who is connected, and telling the program when a peer has gone.

use std::{collections::BTreeSet, mem, sync::Arc};

use foldhash::HashMap;
use uct_core::{ConnId, ErrorKind, Route};

use super::{Engine, reports};
use crate::{
    endpoint::Notice,
    error::Error,
    ids::{EndpointId, PeerId},
    link::Link,
    protocol::{Pair, Resources},
    request::Requests,
    wire::{Identity, WorkerId},
};

/// A connection that another worker has made to this one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerInfo {
    /// What [`Message::peer`](crate::Message::peer) and [`Worker::evict`](crate::Worker::evict) call it.
    pub id: PeerId,
    /// Its worker's address, by its own word.
    pub address: Vec<u8>,
    /// Its process and host, by its own word.
    pub name: String,
}

impl PeerInfo {
    fn new(id: PeerId, identity: &Identity) -> Self {
        Self { id, address: identity.packed.to_vec(), name: identity.name() }
    }
}

type PeerHook = Arc<dyn Fn(PeerInfo, Error) + Send + Sync>;

#[derive(Default)]
pub(super) struct Peers {
    by_id: HashMap<PeerId, ConnId>,
    by_worker: BTreeSet<(WorkerId, ConnId)>,
    /// The ticket of each endpoint that was made to expect a connection.
    pub(super) tickets: HashMap<ConnId, u64>,
    on_gone: Option<PeerHook>,
}

impl Peers {
    pub(super) fn add(&mut self, id: PeerId, worker: WorkerId, conn: ConnId) {
        self.by_id.insert(id, conn);
        self.by_worker.insert((worker, conn));
    }

    pub(super) fn of_worker(&self, worker: WorkerId) -> impl Iterator<Item = ConnId> {
        self.by_worker.range((worker, ConnId(0))..=(worker, ConnId(u32::MAX))).map(|it| it.1)
    }

    pub(super) fn stop_telling(&mut self, requests: &mut Requests) {
        self.on_gone.take().into_iter().for_each(|hook| requests.callbacks.discard(hook));
    }
}

impl Engine {
    /// Enters what has changed in the tables, and forgets an endpoint that nothing needs.
    #[cold]
    pub(super) fn after_change(&mut self, conn: ConnId) {
        for notice in mem::take(&mut self.env.notices) {
            match notice {
                Notice::Ended(conn) => self.report_end(conn),
                Notice::Reading(conn) => self.read_offers(conn),
                Notice::ReaderUnused(reader) => self.dismiss_reader(reader),
                Notice::PeerGone { conn, iface, route: Route::Incoming(inbound), peer, reason } => {
                    if self.incoming[iface].get(inbound) == Some(&conn) {
                        self.incoming[iface].remove(inbound);
                        self.env
                            .res
                            .ifaces
                            .transport(iface)
                            .into_iter()
                            .for_each(|it| it.evict(inbound));
                    }
                    peer.into_iter().for_each(|(id, identity)| {
                        self.report_gone(conn, id, &identity, reason.clone())
                    });
                }
                Notice::PeerGone { .. } => {}
            }
        }
        if self.endpoints.get(conn.into()).is_some_and(|ep| ep.is_forgettable()) {
            let ep = self.endpoints.remove(conn.into());
            self.env.flushes.forget(conn);
            let (pair, res) = (ep.paths.pair(), &mut self.env.res);
            let error = ep.check_open().err().unwrap_or_else(Error::worker_dropped);
            let owner = res.streams.pairs.endpoint_of(pair);
            let has_gone = reports::has_gone(&error);
            if let (Pair::Nth(worker, 0), true) = (pair, has_gone && owner == Some(conn))
                && !res.streams.exists(Pair::Nth(worker, 1))
            {
                res.streams.pairs.on_worker_gone(worker);
            }
            // Bytes wait for an endpoint that is yet to be made. A dead writer's need room.
            let has_died = ep.departed().unwrap_or(&error).kind() == ErrorKind::PeerLost;
            let is_awaited = res.streams.pairs.is_awaited(pair)
                && (ep.departed().is_some() || has_gone)
                && (!has_died || res.store.has_room());
            if owner == Some(conn) || (owner.is_none() && !is_awaited) {
                res.streams.close(pair, &error, &mut res.store, &mut res.requests);
                res.streams.pairs.remove(pair);
                self.resume_senders();
            }
        }
    }

    fn report_gone(&mut self, conn: ConnId, id: PeerId, identity: &Identity, reason: Error) {
        self.peers.by_id.remove(&id);
        self.peers.by_worker.remove(&(identity.worker, conn));
        if let Some(hook) = self.peers.on_gone.clone() {
            let peer = PeerInfo::new(id, identity);
            self.env.res.inbox.after_messages(move || hook(peer, reason));
        }
        self.resume_senders();
    }

    pub(super) fn drop_connection(&mut self, conn: ConnId, reason: Error) {
        let ep = &mut self.endpoints[conn.into()];
        ep.paths.association_mut().into_iter().for_each(|it| it.link.fail(reason.clone()));
        ep.fail(reason);
        self.advance(conn);
    }

    /// Drops a peer's connection, and says whether it had one.
    pub(crate) fn evict(&mut self, peer: PeerId) -> bool {
        let Some(conn) = self.peers.by_id.get(&peer).copied() else { return false };
        let link = self.endpoints[conn.into()].paths.association().map(|it| &it.link);
        let own = link.filter(|link| link.is_bypassable()).map(Link::iface);
        self.drop_connection(
            conn,
            Error::new(ErrorKind::Refused, "this worker has evicted the peer"),
        );
        // The other end sends nothing that could fail, so it has to hear now.
        own.into_iter().for_each(|iface| _ = self.poll_one(iface));
        true
    }

    /// Whether an entry still has this connection.
    pub(crate) fn is_connected(&self, conn: ConnId, peer: PeerId) -> bool {
        let association = self.endpoints.get(conn.into()).and_then(|ep| ep.paths.association());
        association.is_some_and(|it| it.id() == peer)
    }

    pub(crate) fn unexpected_budget(&self) -> u64 {
        self.env.res.settings.unexpected_budget as u64
    }

    pub(crate) fn peers(&self) -> Vec<PeerInfo> {
        let info = |(&id, &conn): (&PeerId, &ConnId)| {
            Some(PeerInfo::new(id, self.endpoints[conn.into()].paths.peer()?))
        };
        let mut peers: Vec<_> = self.peers.by_id.iter().filter_map(info).collect();
        peers.sort_by_key(|peer| peer.id);
        peers
    }

    /// The peer whose connection an endpoint uses, if it uses a peer's.
    pub(crate) fn peer_of(&self, conn: ConnId) -> Option<PeerId> {
        self.endpoints[conn.into()]
            .paths
            .association()
            .filter(|it| !it.is_dialled())
            .map(|it| it.id())
    }

    pub(crate) fn on_peer_gone(&mut self, hook: PeerHook) -> Option<PeerHook> {
        self.peers.on_gone.replace(hook)
    }

    /// Endpoints of the program's in whose streams bytes have come since they were last named.
    pub(crate) fn take_readable(&mut self, most: usize) -> Vec<EndpointId> {
        let Resources { streams, requests, .. } = &mut self.env.res;
        std::iter::from_fn(|| streams.next_ready(requests).map(|it| streams.pairs.endpoint_of(it)))
            .filter_map(|conn| self.endpoints[conn?.into()].id())
            .take(most)
            .collect()
    }
}
