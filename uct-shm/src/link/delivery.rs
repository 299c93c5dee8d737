//! What one end of a link takes from its ring, on the way to the core.
#![expect(unsafe_code, reason = "vouches for pinned payloads")]

use std::sync::{Arc, atomic::Ordering::Release};

use uct_core::{Events, Header, Pinned, Post, Result, Route, View};

use super::{Channels, Stage, sender::Sender};
use crate::{
    layout::Channel,
    notifier::Notifier,
    pool::{self, Tag},
    ring::{Payload, Sink},
};

/// A poll stops after this many bytes of payloads, so that handlers find their copies still in the cache.
const BULK_PER_POLL: u64 = 64 << 10;

pub(super) struct Receiver {
    pub(super) tag: Tag,
    pub(super) bulk: pool::Reader,
    pub(super) changes: u64,
}

impl Receiver {
    /// Tells the peer of space that was just returned.
    #[inline(always)]
    pub(super) fn announce_room(
        &mut self,
        sender: &mut Sender,
        outward: &Channel,
        inward: &Channel,
    ) {
        self.changes += 1;
        // Pairs with the load in `Link::take_room`.
        inward.ring.returned.changes.store(self.changes, Release);
        sender.tell_of_room(outward, inward);
    }
}

/// How much a poll delivers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// As for a turn, but no records.
    Messages,
    /// Its share, unless the peer has gone.
    Turn,
    /// All that can have been there at its start.
    Last,
}

/// One poll's way from a ring to the core.
pub(super) struct Delivery<'a> {
    pub(super) route: Route,
    pub(super) channels: &'a Channels,
    pub(super) us: &'a Arc<Notifier>,
    pub(super) sender: &'a mut Sender,
    pub(super) receiver: &'a mut Receiver,
    /// The count of bulk bytes at the start.
    pub(super) bulk_start: u64,
    pub(super) reach: Reach,
    pub(super) events: &'a mut dyn Events,
    pub(super) applied: u64,
}

impl Sink for Delivery<'_> {
    #[inline(always)]
    fn wants_more(&self, is_records: bool) -> bool {
        let delivered = self.receiver.bulk.received() - self.bulk_start;
        let has_gone = || self.sender.peer.as_ref().is_none_or(|it| it.fate().is_some());
        let is_last = || self.reach == Reach::Last || has_gone();
        (!is_records || self.reach != Reach::Messages)
            && !Stage::Abandoned.is_on(self.channels.inward())
            && (delivered < BULK_PER_POLL || (delivered <= pool::MAX_IN_FLIGHT && is_last()))
    }

    #[inline(always)]
    fn records(&mut self, records: View<'_>) -> usize {
        let consumed = self.events.records(self.route, records);
        self.applied = self.applied.max(consumed.applied);
        consumed.len
    }

    #[inline(always)]
    fn message(&mut self, header: Header, payload: Payload<'_>) -> Result<()> {
        // By its parts, so that the loop over records needn't keep all of this in memory.
        let Self { route, channels, us, sender, receiver, events, .. } = self;
        let applied =
            deliver((*route, channels, us), (sender, receiver), *events, header, payload)?;
        self.applied = self.applied.max(applied);
        Ok(())
    }

    #[inline(always)]
    fn returned_space(&mut self) {
        let (outward, inward) = self.channels.both();
        self.receiver.announce_room(self.sender, outward, inward);
    }
}

/// Hands the core a message, and returns the count to acknowledge, or zero.
#[inline(never)]
fn deliver(
    (route, channels, us): (Route, &Channels, &Arc<Notifier>),
    (sender, receiver): (&mut Sender, &mut Receiver),
    events: &mut dyn Events,
    header: Header,
    payload: Payload<'_>,
) -> Result<u64> {
    let (place, len) = match payload {
        Payload::Inline(bytes) => {
            return Ok(report((route, channels), sender, events, header, bytes));
        }
        Payload::Bulk { place, len } => (place, len),
    };
    let ((outward, inward), pool, mut applied) = (channels.both(), &us.inbox.pool, 0);
    receiver.bulk.read(inward.space(receiver.tag, pool), place, len, |bytes| {
        // SAFETY: the notifier keeps the pool mapped, and the pin keeps senders from the payload.
        let pinned = || unsafe { Pinned::new(bytes, place, us.clone()) };
        applied = events
            .pinnable(route, header, bytes, &mut || pool.pin(place).then(pinned))
            .unwrap_or_else(|| report((route, channels), sender, events, header, bytes));
    })?;
    receiver.announce_room(sender, outward, inward);
    Ok(applied)
}

#[inline(never)]
fn report(
    (route, channels): (Route, &Channels),
    sender: &mut Sender,
    events: &mut dyn Events,
    header: Header,
    payload: View<'_>,
) -> u64 {
    match route {
        Route::Outgoing(conn) => {
            events.reply(conn, header, payload);
            0
        }
        // An error comes back through `Transport::reply`.
        Route::Incoming(id) => {
            events.message_with_answer(id, header, payload, &mut |header, reply| {
                sender.send(channels.outward(), header, reply) == Ok(Post::Accepted)
            })
        }
    }
}
