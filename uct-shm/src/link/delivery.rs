//! What one end of a link takes from its ring, on the way to the core.

use std::sync::{Arc, atomic::Ordering::Release};

use uct_core::{Events, Header, Post, Result, Route, View};

use super::{Channels, Stage, sender::Sender, shelf::PoolShelf};
use crate::{
    layout::Channel,
    pool::{self, Reader},
    ring::{Payload, Sink},
    shared::MAX_PAYLOAD,
};

/// A poll stops after this many bytes of payloads if some wait for the program, so that it finds them still in the
/// cache. Otherwise it goes on, since the program may not poll again soon.
const BULK_PER_POLL: u64 = 64 << 10;

pub(super) struct Receiver {
    pub(super) shelf: Arc<PoolShelf>,
    changes: u64,
    /// How many bytes had come through the pool at the last announcement of room.
    announced: u64,
}

impl Receiver {
    pub(super) fn new(shelf: Arc<PoolShelf>) -> Self {
        Self { shelf, changes: 0, announced: 0 }
    }

    pub(super) fn bulk(&self) -> &Reader {
        &self.shelf.reader
    }

    /// Whether the core has released so much that a chunk is likely to have come free.
    pub(super) fn has_freed_chunk(&self) -> bool {
        self.bulk().received() - self.announced >= MAX_PAYLOAD as u64
    }

    /// Tells the peer of space that was just returned.
    #[inline]
    pub(super) fn announce_room(
        &mut self,
        sender: &mut Sender,
        outward: &Channel,
        inward: &Channel,
    ) {
        (self.changes, self.announced) = (self.changes + 1, self.bulk().received());
        // Pairs with the load in `Link::take_room`.
        inward.ring.returned.changes.store(self.changes, Release);
        sender.tell_of_room(outward, inward);
    }
}

/// One poll's way from a ring to the core.
pub(super) struct Delivery<'a> {
    pub(super) route: Route,
    pub(super) channels: &'a Channels,
    pub(super) sender: &'a mut Sender,
    pub(super) receiver: &'a mut Receiver,
    /// The count of bulk bytes at the start.
    pub(super) bulk_start: u64,
    /// The peer has left its end, so this poll delivers all that can have been there at its start.
    pub(super) is_last: bool,
    pub(super) events: &'a mut dyn Events,
    pub(super) applied: u64,
}

impl Sink for Delivery<'_> {
    #[inline]
    fn wants_more(&self) -> bool {
        let delivered = self.receiver.bulk().received() - self.bulk_start;
        let has_gone = || self.sender.peer.as_ref().is_none_or(|it| it.fate().is_some());
        let goes_on = || self.is_last || !self.events.has_kept() || has_gone();
        !Stage::Abandoned.is_on(self.channels.inward())
            && (delivered < BULK_PER_POLL || (delivered <= pool::MAX_IN_FLIGHT && goes_on()))
    }

    #[inline]
    fn records(&mut self, records: View<'_>) -> usize {
        let consumed = self.events.records(self.route, records);
        self.applied = self.applied.max(consumed.applied);
        if self.receiver.has_freed_chunk() {
            self.returned_space();
        }
        consumed.len
    }

    #[inline]
    fn message(&mut self, header: Header, payload: Payload<'_>) -> Result<()> {
        // By its parts, so that the loop over records needn't keep all of this in memory.
        let Self { route, channels, sender, receiver, events, .. } = self;
        let applied = deliver((*route, channels), (sender, receiver), *events, header, payload)?;
        self.applied = self.applied.max(applied);
        Ok(())
    }

    fn returned_space(&mut self) {
        let (outward, inward) = self.channels.both();
        self.receiver.announce_room(self.sender, outward, inward);
    }
}

/// Hands the core a message, and returns the count to acknowledge, or zero.
#[inline(never)]
fn deliver(
    (route, channels): (Route, &Channels),
    (sender, receiver): (&mut Sender, &mut Receiver),
    events: &mut dyn Events,
    header: Header,
    payload: Payload<'_>,
) -> Result<u64> {
    let ((outward, inward), mut applied) = (channels.both(), 0);
    let mut report = |payload: View<'_>| match route {
        Route::Outgoing(conn) => events.reply(conn, header, payload),
        // An error comes back through `Transport::reply`.
        Route::Incoming(id) => {
            applied = events.message_with_answer(id, header, payload, &mut |header, reply| {
                sender.send(outward, header, reply) == Ok(Post::Accepted)
            })
        }
    };
    match payload {
        Payload::Inline(bytes) => report(bytes),
        Payload::Bulk { place, len } => {
            receiver.bulk().read(receiver.shelf.space(inward), place, len, report)?;
            receiver.announce_room(sender, outward, inward);
        }
    }
    Ok(applied)
}
