//! What one end of a link takes from its ring, on the way to the core.

use std::sync::atomic::Ordering::Release;

use uct_core::{Events, Header, Post, Result, Route, View};

use super::{Channels, Stage, sender::Sender};
use crate::{
    layout::Channel,
    pool::{self, Pool, Tag},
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

/// One poll's way from a ring to the core.
pub(super) struct Delivery<'a> {
    pub(super) route: Route,
    pub(super) channels: &'a Channels,
    pub(super) pool: &'a Pool,
    pub(super) sender: &'a mut Sender,
    pub(super) receiver: &'a mut Receiver,
    /// The count of bulk bytes at the start.
    pub(super) bulk_start: u64,
    pub(super) has_ended: bool,
    pub(super) events: &'a mut dyn Events,
    pub(super) applied: u64,
}

impl Sink for Delivery<'_> {
    #[inline(always)]
    fn wants_more(&self) -> bool {
        let delivered = self.receiver.bulk.received() - self.bulk_start;
        // A last poll delivers all that can have been there at its start.
        let is_last =
            || self.has_ended || self.sender.peer.as_ref().is_none_or(|it| it.fate().is_some());
        !Stage::Abandoned.is_on(self.channels.inward())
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
        let Self { route, channels, pool, sender, receiver, events, .. } = self;
        let applied =
            deliver((*route, channels, pool), (sender, receiver), *events, header, payload)?;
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
    (route, channels, pool): (Route, &Channels, &Pool),
    (sender, receiver): (&mut Sender, &mut Receiver),
    events: &mut dyn Events,
    header: Header,
    payload: Payload<'_>,
) -> Result<u64> {
    let ((outward, inward), mut applied) = (channels.both(), 0);
    let mut report = |payload: View<'_>| match route {
        Route::Outgoing(conn) => events.reply(conn, header, payload),
        Route::Incoming(id) => {
            // An error comes back through `Transport::reply`.
            let reply = &mut |header, payload: View<'_>| {
                sender.send(outward, header, payload) == Ok(Post::Accepted)
            };
            applied = events.message_with_answer(id, header, payload, reply);
        }
    };
    match payload {
        Payload::Inline(bytes) => report(bytes),
        Payload::Bulk { place, len } => {
            receiver.bulk.read(inward.space(receiver.tag, pool), place, len, report)?;
            receiver.announce_room(sender, outward, inward);
        }
    }
    Ok(applied)
}
