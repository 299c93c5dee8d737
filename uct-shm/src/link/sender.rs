//! What one end of a link publishes: messages, acknowledgements and calls on the doorbell.

use std::sync::{
    Arc,
    atomic::{
        Ordering::{Relaxed, Release, SeqCst},
        fence,
    },
};

use uct_core::{Header, Post, Result, View};

use super::too_long;
use crate::{
    layout::{Call, Channel},
    peer::Peer,
    poll_state::Ringer,
    pool::{self, Parts, Tag},
    ring::{self, MAX_INLINE, Payload, Producer, Reserved},
    shared::MAX_PAYLOAD,
};

/// A payload that fits the ring is quicker through the pool only while one chunk takes many, and the two cores share a
/// cache. So this many keep to the ring at first, after the pool was found empty, and after a payload that went past the cache.
const SHUNNED: u32 = 256;

pub(super) struct Sender {
    /// `None` if the origin had let go or gone when the target first looked.
    pub(super) peer: Option<Arc<Peer>>,
    pub(super) call: Call,
    pub(super) tag: Tag,
    pub(super) producer: Producer,
    bulk: pool::Writer,
    ringer: Ringer,
    /// In the counts of acknowledgements.
    pub(super) sent: u64,
    /// The last acknowledgement that the target gave.
    applied: u64,
    /// What was last refused: the size of its entry, and of its payload in the pool.
    refused: (usize, usize),
    /// How many more payloads that fit the ring are kept from the pool.
    shunned: u32,
}

impl Sender {
    pub(super) fn new(peer: Option<Arc<Peer>>, call: Call, tag: Tag, has_barriers: bool) -> Self {
        Self {
            peer,
            call,
            tag,
            producer: Producer::default(),
            bulk: pool::Writer::default(),
            ringer: Ringer::new(has_barriers),
            sent: 0,
            applied: 0,
            refused: (0, 0),
            shunned: SHUNNED,
        }
    }

    #[inline]
    pub(super) fn reserve(&mut self, channel: &Channel, size: usize) -> Result<bool> {
        let reserved = self.producer.reserve(&channel.ring, size)?;
        match reserved {
            Reserved::Here => {}
            Reserved::Wrapped => self.notify(channel),
            Reserved::Full => self.refused = (size, 0),
        }
        Ok(reserved != Reserved::Full)
    }

    #[inline]
    pub(super) fn send(
        &mut self,
        channel: &Channel,
        header: Header,
        payload: View<'_>,
    ) -> Result<Post> {
        let len = payload.len();
        if len > MAX_PAYLOAD {
            return Err(too_long("message", MAX_PAYLOAD, len));
        }
        let size = ring::message_size(len);
        let entry = if !self.reserve(channel, size)? {
            None
        } else if len <= MAX_INLINE {
            Some(Payload::Inline(payload))
        } else if let Some(peer) = &self.peer {
            let space = channel.space(self.tag, &peer.inbox.pool);
            let place = self.bulk.write(space, Parts::whole(payload), || is_read(channel))?;
            place.map(|place| Payload::Bulk { place, len })
        } else {
            None
        };
        let Some(entry) = entry else {
            self.refused = (size, if len <= MAX_INLINE { 0 } else { len });
            return Ok(Post::Full);
        };
        self.producer.write(&channel.ring, header, entry);
        self.sent += 1;
        self.notify(channel);
        Ok(Post::Accepted)
    }

    /// Copies a payload to the peer's pool. It leaves every error to [`send`](Self::send).
    #[inline]
    pub(super) fn shelve(&mut self, channel: &Channel, payload: Parts<'_>) -> Option<u32> {
        let peer = self.peer.as_ref().filter(|_| payload.len() <= MAX_PAYLOAD)?;
        if payload.len() <= MAX_INLINE && self.shunned > 0 {
            self.shunned -= 1;
            return None;
        }
        let space = channel.space(self.tag, &peer.inbox.pool);
        let place = self.bulk.write_to_pool(space, payload, || is_read(channel)).ok()?;
        if place.is_none() || self.bulk.is_streaming() {
            self.shunned = SHUNNED;
        }
        place
    }

    pub(super) fn has_room(&self, channel: &Channel) -> bool {
        let (size, bulk) = self.refused;
        let has_bulk_room = |peer: &Arc<Peer>| {
            let pool = &peer.inbox.pool;
            // Relaxed: only a hint to try.
            channel.is_unread.load(Relaxed) == 0
                && (self.bulk.has_room(channel.space(self.tag, pool), bulk)
                    || pool::Writer::may_lease(pool))
        };
        self.producer.has_room(&channel.ring, size)
            && (bulk == 0 || self.peer.as_ref().is_some_and(has_bulk_room))
    }

    #[inline]
    pub(super) fn acknowledge(&mut self, channel: &Channel, count: u64) {
        if count > self.applied {
            self.applied = count;
            // Pairs with the load in `Link::poll`.
            channel.applied.0.store(count, Release);
            self.notify(channel);
        }
    }

    /// Makes sure that the peer sees what was just published.
    pub(super) fn notify(&mut self, channel: &Channel) {
        if !channel.poll_state.is_unfenced() {
            self.notify_fenced(channel);
        }
    }

    #[inline(never)]
    fn notify_fenced(&mut self, channel: &Channel) {
        if let Some(peer) = &self.peer
            && self.ringer.must_ring(&channel.poll_state, || peer.info.has_barriers)
        {
            peer.ring(self.call);
        }
    }

    /// Makes sure that the peer sees the space that was just returned, if it waits for any.
    #[inline]
    pub(super) fn tell_of_room(&mut self, outward: &Channel, inward: &Channel) {
        if !outward.poll_state.is_unfenced() {
            // Pairs with the fence in `Link::wait_for_room`.
            fence(SeqCst);
            if inward.wants_room.load(Relaxed) != 0 {
                self.notify_fenced(outward);
            }
        }
    }
}

/// Asked after a chunk has been leased. Once the peer has stopped reading, a sender finds no room, and the
/// end of the link is reported soon.
fn is_read(channel: &Channel) -> bool {
    // Pairs with the fence in `Link::end`: either it sees the lease, or this sees the end.
    fence(SeqCst);
    channel.is_unread.load(Relaxed) == 0
}
