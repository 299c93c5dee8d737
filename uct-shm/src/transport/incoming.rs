//! The connections that peers made to this worker. Each one's id is the number of its slot.

use std::{collections::HashMap, sync::Arc};

use uct_core::{Error, ErrorKind, Events, InboundId, PendingQueue, Route, Table};

use super::{Local, polled::Polled};
use crate::{
    layout::Slot,
    link::{self, Stage, TargetLink},
    peer::Peer,
    ring::Consumer,
    shared::Mapped,
};

#[derive(Default)]
pub(super) struct Incoming {
    pub(super) links: Table<InboundId, TargetLink>,
    pub(super) polled: Polled<InboundId>,
    pub(super) last_heard: Option<InboundId>,
    /// Connections that were evicted or turned away. Their slots can't be reused while the origin
    /// may still write to them.
    dropped: HashMap<InboundId, Option<Arc<Peer>>>,
}

impl Incoming {
    /// Takes up a slot whose origin rang the doorbell.
    pub(super) fn answer(&mut self, id: InboundId, local: &Local, events: &mut dyn Events) {
        if let Some(link) = self.links.get_mut(id) {
            return self.polled.add(id, link);
        }
        // The last origin of a slot may ring after it was freed.
        if !local.inbox.is_claimed(id) {
            return;
        }
        let is_dropped = self.dropped.contains_key(&id);
        match link::read_stage(&local.published.file, id) {
            Some(Stage::Abandoned) => self.free(id, local),
            Some(Stage::Open) if !is_dropped => self.accept(id, local, events),
            _ => {}
        }
    }

    fn accept(&mut self, id: InboundId, local: &Local, events: &mut dyn Events) {
        let slot = match Mapped::<Slot>::new(&local.published.file, Slot::offset(id)) {
            Ok(slot) => slot,
            Err(error) => return self.turn_away(id, &error, local),
        };
        if !Stage::Open.is_on(&slot.messages) {
            // It was abandoned just now, and the doorbell will say so.
            return;
        }
        let (origin, conn) = link::origin_of(&slot);
        match local.meet(origin).and_then(|peer| peer.open_bell().map(|()| peer)) {
            Ok(peer) => {
                let link = TargetLink::accept(slot, peer, conn, local.home.owner);
                self.polled.add(id, self.links.insert(id, link));
                events.accepted(id);
            }
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                // The origin sent and went. Its messages run, as they would have a moment earlier.
                events.accepted(id);
                let _ = Consumer::default().drain(
                    &slot.messages.ring,
                    || Stage::Open.is_on(&slot.messages),
                    |header, payload| events.message(id, header, payload),
                );
                events.lost(id);
                self.free(id, local);
            }
            Err(error) => self.turn_away(id, &error, local),
        }
    }

    /// Fails a connection whose origin's doorbell is out of reach.
    fn turn_away(&mut self, id: InboundId, error: &Error, local: &Local) {
        tracing::warn!(%error, "turned a shared-memory connection away");
        let is_denied = error.kind() == ErrorKind::PermissionDenied;
        let stage = if is_denied { Stage::Denied } else { Stage::Exhausted };
        link::write_stage(&local.published.file, id, stage);
        local.published.stir();
        self.dropped.insert(id, None);
    }

    #[inline(always)]
    pub(super) fn poll(
        &mut self,
        local: &Local,
        pending: &mut PendingQueue,
        events: &mut dyn Events,
    ) -> usize {
        let (mut index, mut work) = (self.polled.len(), 0);
        while let Some(id) = self.polled.next_with_news(&mut index, &self.links) {
            work += self.poll_one(id, local, pending, events);
        }
        work
    }

    #[inline(never)]
    fn poll_one(
        &mut self,
        id: InboundId,
        local: &Local,
        pending: &mut PendingQueue,
        events: &mut dyn Events,
    ) -> usize {
        let Some(link) = self.links.get_mut(id) else { return 0 };
        match link.poll(id, events) {
            Ok(messages) if link.is_open() => {
                self.last_heard = Some(id);
                return messages;
            }
            Ok(_) => {}
            Err(error) => tracing::warn!(pid = link.peer().pid(), %error, "evicted a connection"),
        }
        self.evict(id, local, pending);
        events.lost(id);
        1
    }

    /// Forgets a connection, and fails its origin's end if that is still there.
    pub(super) fn evict(&mut self, id: InboundId, local: &Local, pending: &mut PendingQueue) {
        let Some(link) = self.links.remove(id) else { return };
        self.polled.remove(id, &link);
        pending.purge(Route::Incoming(id));
        match link.evict() {
            Some(origin) => _ = self.dropped.insert(id, Some(origin)),
            None => self.free(id, local),
        }
    }

    /// Runs the last messages of the origins that have gone, and frees their slots.
    pub(super) fn review(
        &mut self,
        local: &Local,
        pending: &mut PendingQueue,
        events: &mut dyn Events,
    ) {
        let has_gone = |peer: &Peer| peer.fate().is_some();
        let orphans = self.links.iter_mut().filter(|(_, link)| has_gone(link.peer()));
        for id in orphans.map(|(id, _)| InboundId(id)).collect::<Vec<_>>() {
            if let Some(link) = self.links.get_mut(id) {
                self.polled.add(id, link);
                let _ = link.poll(id, events);
            }
            self.evict(id, local, pending);
            events.lost(id);
        }
        let orphans = self.dropped.iter().filter(|(_, peer)| peer.as_deref().is_some_and(has_gone));
        for id in orphans.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.free(id, local);
        }
    }

    fn free(&mut self, id: InboundId, local: &Local) {
        if local.published.file.punch(Slot::offset(id), Slot::STRIDE) {
            self.dropped.remove(&id);
            local.inbox.release(id);
        } else {
            self.dropped.insert(id, None);
        }
    }
}
