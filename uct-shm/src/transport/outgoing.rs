//! The connections that this worker made.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use uct_core::{ConnId, Connect, Error, ErrorKind, Events, Result, Route, Table};

use super::{Found, Local, ShmTransport, no_such};
use crate::{
    host::Way,
    layout::{self, Call, Channel, OUTGOING_CALLS},
    link::{Ended, Link, Names, Stage},
    locator::Locator,
    peer::{Fate, Handshake, Peer},
    pool::Tag,
};

#[derive(Default)]
pub(super) struct Outgoing {
    /// Those that have sent something have a link as well.
    targets: Table<ConnId, Target>,
    /// Those that are in progress.
    handshake: HashMap<ConnId, Arc<Handshake>>,
    highest: u32,
    /// How many links there have been.
    pub(super) opened: u32,
    /// Those of the links and of the writers. That count may wrap while one lasts.
    pub(super) tags: HashSet<Tag>,
    /// Peers that were writing to a chunk of this worker's pool when their link ended.
    writers: Vec<(Tag, Arc<Peer>)>,
}

struct Target {
    peer: Arc<Peer>,
    /// A send found the peer gone. The thread is about to say how it went.
    is_missing: bool,
}

impl Outgoing {
    /// The route of a number on the doorbell, unless several may share that.
    pub(super) fn sole_route(&self, first: ConnId) -> Option<Route> {
        (self.highest < first.0 + OUTGOING_CALLS).then_some(Route::Outgoing(first))
    }

    pub(super) fn peer(&self, conn: ConnId) -> Option<&Arc<Peer>> {
        self.targets.get(conn).map(|target| &target.peer)
    }

    /// Whether a connection without a link has to wait.
    pub(super) fn is_blocked(&self, conn: ConnId) -> bool {
        self.targets.get(conn).is_some_and(|target| target.is_missing)
    }
}

impl ShmTransport {
    pub(super) fn start_outgoing(
        &mut self,
        conn: ConnId,
        to: Locator,
        way: Way,
    ) -> Result<Connect> {
        match self.local.meet(to, way) {
            Ok(Found::Later(handshake)) => {
                self.outgoing.handshake.insert(conn, handshake);
                Ok(Connect::InProgress)
            }
            Ok(Found::Now(peer)) => self.add_target(conn, Ok(peer)),
            Err(error) => self.add_target(conn, Err(error)),
        }
    }

    fn add_target(&mut self, conn: ConnId, met: Result<Arc<Peer>>) -> Result<Connect> {
        let peer = met.map_err(|error| match error.kind() {
            ErrorKind::PeerLost => Error::new(ErrorKind::Unreachable, error.to_string()),
            _ => error,
        })?;
        peer.info.credentials.check_reach_back(peer.pid(), peer.way)?;
        self.outgoing.targets.insert(conn, Target { peer, is_missing: false });
        self.outgoing.highest = self.outgoing.highest.max(conn.0);
        Ok(Connect::Ready)
    }

    /// Reports the connections that are no longer in progress.
    fn review_handshakes(&mut self, events: &mut dyn Events) {
        let all = self.outgoing.handshake.iter();
        let over: Vec<_> = all.filter_map(|(&conn, it)| Some((conn, it.outcome()?))).collect();
        for (conn, outcome) in over {
            self.outgoing.handshake.remove(&conn);
            match self.add_target(conn, outcome.inspect(|it| it.subscribe(&self.local.notifier))) {
                Ok(_) => events.connected(conn),
                Err(error) => events.failed(conn, error),
            }
        }
    }

    /// Makes the link of a route that has none. `None` stands for "full".
    #[cold]
    pub(super) fn open_link(&mut self, route: Route) -> Result<Option<&mut Link>> {
        self.local.home().check_not_forked()?;
        let Route::Outgoing(conn) = route else { return Err(no_such(route)) };
        let target = self.outgoing.targets.get_mut(conn).ok_or_else(|| no_such(route))?;
        let tag = loop {
            self.outgoing.opened = self.outgoing.opened.wrapping_add(1);
            let tag = layout::reply_tag(self.outgoing.opened);
            if !self.outgoing.tags.contains(&tag) {
                break tag;
            }
        };
        match claim_slot(&target.peer, &self.local, conn, tag) {
            Ok(link) => {
                self.outgoing.tags.insert(tag);
                Ok(Some(self.links.all.outgoing.insert(conn, link)))
            }
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                target.is_missing = true;
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Forgets a connection, and tells its target `stage`.
    pub(super) fn end_outgoing(&mut self, conn: ConnId, stage: Stage) {
        self.outgoing.handshake.remove(&conn);
        self.outgoing.targets.remove(conn);
        if let Some(link) = self.links.remove(Route::Outgoing(conn))
            && let Ended { tag, peer: Some(peer), .. } = link.end(stage)
        {
            self.outgoing.writers.push((tag, peer));
            self.review_writers();
        }
    }

    pub(super) fn review_writers(&mut self) {
        let pool = &self.local.inbox.pool;
        self.outgoing.writers.retain(|(tag, peer)| {
            if peer.fate().is_some() {
                pool.free_all(*tag);
            }
            let is_writing = pool.is_used_by(*tag);
            if !is_writing {
                self.outgoing.tags.remove(tag);
            }
            is_writing
        });
    }

    /// Starts to poll the connections that share a number on the doorbell.
    pub(super) fn answer_outgoing(&mut self, first: ConnId) {
        for conn in (first.0..=self.outgoing.highest).step_by(OUTGOING_CALLS as usize) {
            self.links.unpark(Route::Outgoing(ConnId(conn)));
        }
    }

    /// The connections whose peers have gone.
    pub(super) fn gone_targets(&self) -> Vec<(ConnId, Fate)> {
        let with_fate = |conn| Some((conn, self.outgoing.targets.get(conn)?.peer.fate()?));
        (0..=self.outgoing.highest).map(ConnId).filter_map(with_fate).collect()
    }

    /// Ends those, and finds the connections that a target turned away: it couldn't reach this worker's doorbell.
    pub(super) fn review_outgoing(&mut self, gone: Vec<(ConnId, Fate)>, events: &mut dyn Events) {
        self.review_handshakes(events);
        for route in (0..=self.outgoing.highest).map(|conn| Route::Outgoing(ConnId(conn))) {
            if self.links.all.get_mut(route).is_some_and(Link::has_any_news) {
                self.links.unpark(route);
                self.poll(route, events);
            }
        }
        for (conn, fate) in gone {
            let Some(pid) = self.outgoing.targets.get(conn).map(|it| it.peer.pid()) else {
                continue;
            };
            self.end_outgoing(conn, Stage::Abandoned);
            match fate {
                Fate::Closed => events.closed(conn),
                Fate::Crashed => {
                    let message = format!("process {pid} crashed, was killed or called exec");
                    events.failed(conn, Error::new(ErrorKind::PeerLost, message));
                }
            }
        }
        self.review_writers();
    }
}

/// Claims a slot at `peer`. An error of kind `PeerLost` means that the peer has gone.
fn claim_slot(peer: &Arc<Peer>, local: &Local, conn: ConnId, tag: Tag) -> Result<Link> {
    let Local { published: us, notifier, .. } = local;
    peer.check_bell()?;
    let slots = peer.slots;
    let id =
        peer.inbox.claim(slots, us.info.locator.domain.to_claim(peer.way)).ok_or_else(|| {
            let message = format!(
                "the worker in process {} has its limit of {slots} shared-memory connections; it \
             frees closed ones when it makes progress",
                peer.pid()
            );
            Error::new(ErrorKind::LimitExceeded, message)
        })?;
    // Before the slot has any memory, so that the peer takes it back if this process dies.
    peer.ring(Call::Incoming(id));
    let slot = peer
        .map_slot(id, &us.file)
        .and_then(|slot| {
            [&slot.messages, &slot.replies].into_iter().try_for_each(Channel::back)?;
            Ok(slot)
        })
        .inspect_err(|_| peer.inbox.release(id))?;

    let [place, file_id] = us.info.locator.to_words();
    let names = u64::from(tag.0) << 32 | u64::from(conn.0);
    for (word, value) in slot.messages.origin.iter().zip([place, file_id, names]) {
        // Relaxed: the stage orders these stores.
        word.store(value, Relaxed);
    }
    Stage::Open.publish(&slot.messages);
    let names = Names { call: Call::Incoming(id), outward: layout::message_tag(id), inward: tag };
    Ok(Link::new(slot, Route::Outgoing(conn), names, Some(peer.clone()), (&us.info, notifier)))
}
