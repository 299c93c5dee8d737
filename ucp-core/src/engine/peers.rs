//! Who is connected, and telling the program when a peer or an endpoint has gone.
//!
//! A worker may hear on its own connection that a peer has gone, while the peer's connection still
//! brings records. The news then waits until that one has ended too.

use std::{
    collections::BTreeSet,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use uct_core::{ConnId, ErrorKind, Route};

use super::Engine;
use crate::{
    endpoint::{FailureHook, Notice},
    error::Error,
    ids::{EndpointId, PeerId},
    link::Link,
    protocol::{Pair, Resources, Streams},
    request::Requests,
    wire::{Identity, WorkerId},
};

/// How long the connections of a peer that has gone may take to end. Then they are dropped.
const LONGEST_HOLD: Duration = Duration::from_secs(1);
/// How long a connection that has yet to be seen is waited for. It is also the most that the time between two polls
/// counts for, since a worker that computes or is stopped reads nothing.
const SILENCE: Duration = Duration::from_millis(20);
/// The most that it counts for if the second poll brought more.
const FLOWING: Duration = Duration::from_millis(1);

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

/// The end of an endpoint, which the program has yet to hear of.
struct Report {
    pair: Pair,
    error: Error,
    hook: Option<FailureHook>,
}

impl Report {
    /// Whether it would read as the clean end of a stream whose bytes may be yet to come.
    fn is_early_end(&self, streams: &mut Streams) -> bool {
        self.error.kind() == ErrorKind::PeerClosed && streams.awaits_writer(self.pair)
    }
}

/// A report that waits for the connections that its peer has made to end.
struct HeldReport {
    report: Report,
    worker: WorkerId,
    /// If not, it is only unreachable. The report then waits for connections yet to be seen too, and drops none.
    has_gone: bool,
    /// A hook or a stream waits for it, so nothing of the peer's may follow it.
    is_heard: bool,
    /// How much its connections had brought at the last look, if it had any.
    brought: Option<u64>,
    looked_at: Instant,
    /// The time that counts, since it last had a first connection or none.
    waited: Duration,
}

impl HeldReport {
    fn next_look(&self) -> Instant {
        self.looked_at + SILENCE.min(self.time_left())
    }

    fn time_left(&self) -> Duration {
        self.brought.map_or(SILENCE, |_| LONGEST_HOLD).saturating_sub(self.waited)
    }

    fn look(&mut self, now: Instant, brought: Option<u64>) {
        let passed = now - mem::replace(&mut self.looked_at, now);
        self.waited = match (mem::replace(&mut self.brought, brought), brought) {
            (before, now) if before == now => self.waited + passed.min(SILENCE),
            (Some(_), Some(_)) => self.waited + passed.min(FLOWING),
            _ => Duration::ZERO,
        };
    }
}

#[derive(Default)]
pub(super) struct Peers {
    by_id: HashMap<PeerId, ConnId>,
    by_worker: BTreeSet<(WorkerId, ConnId)>,
    /// The ticket of each endpoint that was made to expect a connection.
    pub(super) tickets: HashMap<ConnId, u64>,
    held_reports: Vec<HeldReport>,
    on_gone: Option<PeerHook>,
}

impl Peers {
    pub(super) fn holds_reports(&self) -> bool {
        !self.held_reports.is_empty()
    }

    pub(super) fn next_release(&self) -> Option<Instant> {
        self.held_reports.iter().map(HeldReport::next_look).min()
    }

    pub(super) fn holds_report_for(&self, pair: Pair) -> bool {
        self.held_reports.iter().any(|it| it.report.pair == pair)
    }

    pub(super) fn add(&mut self, id: PeerId, worker: WorkerId, conn: ConnId) {
        self.by_id.insert(id, conn);
        self.by_worker.insert((worker, conn));
    }

    fn of_worker(&self, worker: WorkerId) -> impl Iterator<Item = ConnId> {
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
            // Bytes wait for an endpoint that is yet to be made, unless their sender has died.
            let is_awaited = res.streams.pairs.is_awaited(pair)
                && ep.departed().is_some_and(|it| it.kind() != ErrorKind::PeerLost);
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

    /// Tells the hook and the stream of an endpoint that has ended.
    pub(super) fn report_end(&mut self, conn: ConnId) {
        let ep = &mut self.endpoints[conn.into()];
        let Some((error, hook, is_failure)) = ep.take_report() else { return };
        let (pair, worker) = (ep.paths.pair(), ep.paths.peer().map(|peer| peer.worker));
        let res = &mut self.env.res;
        self.peers.tickets.remove(&conn).and_then(|ticket| res.invitations.remove(&ticket));
        let mut report = Report { pair, error, hook };
        if !is_failure {
            report.hook.take().into_iter().for_each(|hook| res.requests.callbacks.discard(hook));
        }
        let is_owner = res.streams.pairs.endpoint_of(pair) == Some(conn);
        let has_stream = is_owner && res.streams.exists(pair);
        // It may have written and left, and its connection be yet to be polled.
        let may_have_written = has_stream
            && (report.error.kind() == ErrorKind::Unreachable
                || report.is_early_end(&mut res.streams));
        let has_gone = matches!(report.error.kind(), ErrorKind::PeerLost | ErrorKind::PeerClosed);
        let is_news_of_worker = ep.paths.lanes.needs_messages()
            && matches!(pair, Pair::Nth(..))
            && (has_gone || may_have_written);
        let Some(worker) = worker.filter(|_| is_news_of_worker) else {
            return self.deliver(report, is_owner);
        };
        if is_owner && has_gone {
            res.streams.pairs.on_worker_gone(worker);
        }
        let is_heard = has_stream || (is_owner && report.hook.is_some());
        // A first read may be yet to come, and must see no end ahead of the bytes.
        let may_be_read = is_owner && report.error.kind() == ErrorKind::PeerClosed;
        let is_connected = self.peers.of_worker(worker).next().is_some();
        if may_have_written || ((is_heard || may_be_read) && is_connected) {
            return self.peers.held_reports.push(HeldReport {
                report,
                worker,
                has_gone,
                is_heard,
                brought: None,
                looked_at: self.domains.clock.now(),
                waited: Duration::ZERO,
            });
        }
        self.deliver(report, is_owner);
    }

    fn deliver(&mut self, Report { pair, error, hook }: Report, is_owner: bool) {
        let res = &mut self.env.res;
        if is_owner || res.streams.pairs.endpoint_of(pair).is_none() {
            if is_owner {
                res.streams.open(pair);
            }
            res.streams.end(pair, &error, &mut res.store, &mut res.requests);
        }
        hook.into_iter().for_each(|hook| {
            res.inbox.after_messages({
                let error = error.clone();
                move || hook(error)
            })
        });
    }

    /// Says how many it released.
    #[cold]
    pub(super) fn release_reports(&mut self) -> usize {
        let (now, mut released) = (self.domains.clock.now(), 0);
        let mut by_worker = HashMap::default();
        for mut held in mem::take(&mut self.peers.held_reports) {
            let brought =
                *by_worker.entry(held.worker).or_insert_with(|| self.brought_by(held.worker));
            held.look(now, brought);
            let is_over = held.has_gone
                && brought.is_none()
                && !held.report.is_early_end(&mut self.env.res.streams);
            if !(self.has_shut_down() || is_over || held.time_left().is_zero()) {
                self.peers.held_reports.push(held);
                continue;
            }
            if held.has_gone && held.is_heard {
                for conn in Vec::from_iter(self.peers.of_worker(held.worker)) {
                    self.drop_connection(conn, held.report.error.clone());
                }
            }
            let has_owner = self.env.res.streams.pairs.endpoint_of(held.report.pair).is_some();
            self.deliver(held.report, has_owner);
            released += 1;
        }
        released
    }

    /// How much the connections that a worker has made have brought, if it has any.
    fn brought_by(&self, worker: WorkerId) -> Option<u64> {
        let association = |conn: ConnId| self.endpoints[conn.into()].paths.association();
        let each =
            self.peers.of_worker(worker).map(|it| association(it).map_or(0, |it| it.received()));
        each.reduce(u64::wrapping_add)
    }

    fn drop_connection(&mut self, conn: ConnId, reason: Error) {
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
