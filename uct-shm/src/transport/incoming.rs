//! The connections that peers made to this worker. Each one's id is the number of its slot.

use std::{
    collections::{HashMap, HashSet},
    mem::offset_of,
    sync::{
        Arc,
        atomic::Ordering::{Relaxed, Release},
    },
    time::{Duration, Instant},
};

use uct_core::{ConnId, Error, ErrorKind, Events, InboundId, Route};

use super::{Found, ShmTransport};
use crate::{
    layout::{self, Call, Slot},
    link::{Ended, Link, Names, Stage},
    locator::Locator,
    peer::{Handshake, Peer},
    pool::Tag,
    shared::Mapped,
};

/// How long a connection may wait out a shortage here. Its origin counts what it has sent as delivered.
const PATIENCE: Duration = Duration::from_secs(1);

/// The slots that are claimed, and have no link.
#[derive(Default)]
pub(super) struct Incoming {
    /// Those whose origins are being opened.
    handshake: HashMap<InboundId, Arc<Handshake>>,
    /// Those that were evicted or turned away. They can't be reused while the origin may still write
    /// to them.
    dropped: HashMap<InboundId, Option<Arc<Peer>>>,
    /// Those whose origins' deaths no lifeline would report: they haven't said who they are, or
    /// couldn't be opened. So they are asked after from time to time.
    unwatched: HashSet<InboundId>,
    /// Those of them that wait for a descriptor or a mapping, and until when.
    starved: HashMap<InboundId, Instant>,
    /// An origin that dies right after its claim rings nothing. So each connection that is accepted
    /// pays for a look at one more slot, up to the highest.
    scan: u32,
    highest: u32,
}

impl Incoming {
    /// Makes the next try the last, for those that wait out a shortage.
    pub(super) fn end_patience(&mut self) {
        self.starved.values_mut().for_each(|until| *until = Instant::now());
    }
}

impl ShmTransport {
    /// Takes up a slot whose origin rang the doorbell.
    pub(super) fn answer_incoming(&mut self, id: InboundId, events: &mut dyn Events) {
        if self.links.unpark(Route::Incoming(id)) {
            return;
        }
        self.incoming.unwatched.remove(&id);
        let _handshake = self.incoming.handshake.remove(&id);
        // The last origin of a slot may ring after it was freed.
        if self.local.inbox.claim_on(id).is_none() {
            return;
        }
        // With no mapping, of which there may be none left.
        let stage = self.local.published.file.word(stage_offset(id, offset_of!(Slot, messages)));
        let is = |it: Stage| stage == Some(it as u64);
        match self.incoming.dropped.get(&id) {
            _ if is(Stage::Abandoned) => self.free(id),
            Some(_) if is(Stage::Closed) => self.free(id),
            Some(Some(_)) => {}
            None if is(Stage::Open) || is(Stage::Closed) => self.accept(id, events),
            _ => _ = self.incoming.unwatched.insert(id),
        }
    }

    fn accept(&mut self, id: InboundId, events: &mut dyn Events) {
        let slot = match Mapped::<Slot>::new(&self.local.published.file, Slot::offset(id)) {
            Ok(slot) => slot,
            Err(error) => return self.refuse(id, &error),
        };
        let is_open = Stage::Open.is_on(&slot.messages);
        // Relaxed: the stage orders these loads.
        let [place, file, names] = slot.messages.origin.each_ref().map(|word| word.load(Relaxed));
        let claim = self.local.inbox.claim_on(id).unwrap_or_default();
        let (domain, way) = self.local.info().locator.domain.read_claim(claim);
        let meet = || match self.local.meet(Locator::from_words(domain, [place, file]), way)? {
            Found::Now(peer) => peer.check_bell().map(|()| Found::Now(peer)),
            later => Ok(later),
        };
        let peer = match is_open.then(meet).transpose() {
            Ok(Some(Found::Now(peer))) => Some(peer),
            Ok(Some(Found::Later(handshake))) => {
                self.incoming.handshake.insert(id, handshake);
                return;
            }
            Err(error) if error.kind() != ErrorKind::PeerLost => return self.refuse(id, &error),
            Ok(None) | Err(_) => None,
        };
        self.incoming.starved.remove(&id);
        let (route, has_gone) = (Route::Incoming(id), peer.is_none());
        let names = Names {
            call: Call::Outgoing(ConnId(names as u32)),
            outward: Tag(((names >> 32) as u32).max(1)),
            inward: layout::message_tag(id),
        };
        let link = Link::new(slot, route, names, peer, (self.local.info(), &self.local.notifier));
        self.links.all.incoming.insert(id, link);
        self.links.unpark(route);
        events.accepted(id);
        if has_gone {
            self.finish_incoming(id, events);
        }
        self.scan(id);
    }

    /// Turns a connection away, unless it may still wait. Its origin's doorbell is out of reach, so all peers are told to look.
    fn refuse(&mut self, id: InboundId, error: &Error) {
        self.incoming.unwatched.insert(id);
        let now = Instant::now();
        if error.kind() == ErrorKind::OutOfResources
            && now < *self.incoming.starved.entry(id).or_insert(now + PATIENCE)
        {
            return;
        }
        self.incoming.starved.remove(&id);
        tracing::warn!(%error, "turned a shared-memory connection away");
        let is_denied = error.kind() == ErrorKind::PermissionDenied;
        let stage = if is_denied { Stage::Denied } else { Stage::Exhausted } as u64;
        let at = stage_offset(id, offset_of!(Slot, replies));
        let _ = self.local.published.file.write(at, &stage.to_ne_bytes());
        // Pairs with the load in `Peer::on_change`.
        self.local.inbox.refusals.fetch_add(1, Release);
        self.local.home().peers.notify_watchers();
        self.incoming.dropped.insert(id, None);
    }

    fn scan(&mut self, accepted: InboundId) {
        let Incoming { handshake, dropped, unwatched, scan, highest, .. } = &mut self.incoming;
        *highest = accepted.0.max(*highest);
        *scan = (*scan + 1) % (*highest + 1);
        let id = InboundId(*scan);
        let is_known = self.links.all.incoming.get(id).is_some()
            || handshake.contains_key(&id)
            || dropped.contains_key(&id);
        if !is_known && self.local.inbox.claim_on(id).is_some() {
            unwatched.insert(id);
        }
    }

    /// Sees to it that a review follows, if some origins have to be asked after.
    pub(super) fn remember_unwatched(&self) {
        let is_wanted = !self.incoming.unwatched.is_empty();
        self.local.notifier.set_reminder(is_wanted, &self.local.home().peers.reactor);
    }

    /// Runs the last messages of an origin that has gone, as they would have run a moment earlier.
    fn finish_incoming(&mut self, id: InboundId, events: &mut dyn Events) {
        self.links.unpark(Route::Incoming(id));
        self.poll(Route::Incoming(id), events);
        if self.end_incoming(id) {
            events.lost(id);
        }
    }

    /// Forgets a connection, and fails its origin's end if that is still there. Says whether there
    /// was one.
    pub(super) fn end_incoming(&mut self, id: InboundId) -> bool {
        let Some(link) = self.links.remove(Route::Incoming(id)) else { return false };
        let Ended { slot, peer, .. } = link.end(Stage::Evicted);
        let has_let_go =
            [Stage::Abandoned, Stage::Closed].iter().any(|it| it.is_on(&slot.messages));
        match peer.filter(|peer| !has_let_go && peer.fate().is_none()) {
            Some(origin) => _ = self.incoming.dropped.insert(id, Some(origin)),
            None => self.free(id),
        }
        true
    }

    /// Accepts the connections whose origins have been opened. Ends those whose origins have gone, and
    /// frees their slots.
    pub(super) fn review_incoming(&mut self, events: &mut dyn Events) {
        let met = self.incoming.handshake.iter().filter(|(_, it)| it.outcome().is_some());
        for id in met.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.answer_incoming(id, events);
        }
        for id in self.incoming.unwatched.clone() {
            self.ask_after(id, events);
        }
        let has_gone = |peer: &Arc<Peer>| peer.fate().is_some();
        let links = self.links.all.incoming.iter_mut();
        let orphans = links.filter(|(_, link)| link.peer().is_some_and(has_gone));
        for id in orphans.map(|(id, _)| InboundId(id)).collect::<Vec<_>>() {
            self.finish_incoming(id, events);
        }
        let dropped = self.incoming.dropped.iter();
        let orphans = dropped.filter(|(_, peer)| peer.as_ref().is_some_and(has_gone));
        for id in orphans.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.free(id);
        }
    }

    /// Frees an unwatched slot if its origin has ended.
    fn ask_after(&mut self, id: InboundId, events: &mut dyn Events) {
        let claim = self.local.inbox.claim_on(id);
        let has_ended = claim.is_some_and(|claim| {
            let (domain, way) = self.local.info().locator.domain.read_claim(claim);
            self.local.home().peers.has_ended(domain, way)
        });
        // Before it ended, the origin may have sent something, or left the slot to another.
        self.answer_incoming(id, events);
        if has_ended
            && self.incoming.unwatched.contains(&id)
            && !self.incoming.starved.contains_key(&id)
            && self.local.inbox.claim_on(id) == claim
        {
            self.free(id);
        }
    }

    fn free(&mut self, id: InboundId) {
        self.incoming.unwatched.remove(&id);
        self.incoming.starved.remove(&id);
        self.local.inbox.pool.free_all(layout::message_tag(id));
        let (file, at) = (&self.local.published.file, Slot::offset(id));
        if file.punch(at, Slot::STRIDE) || file.write(at, &vec![0; Slot::STRIDE as usize]).is_ok() {
            self.incoming.dropped.remove(&id);
            self.local.inbox.release(id);
        } else {
            self.incoming.dropped.insert(id, None);
        }
    }
}

/// Where in the file the stage is, of the channel at `channel` in a slot.
fn stage_offset(id: InboundId, channel: usize) -> u64 {
    Slot::offset(id) + (channel + offset_of!(layout::Channel, stage)) as u64
}
