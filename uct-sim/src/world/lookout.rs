//! What a worker watches in place of polling: a bell for each interface, and for a route with windows
//! a feed, to which records and acknowledgements come with no ring.
//!
//! The words are atomics only so that they can be shared: one thread uses them, and all is `Relaxed`.
#![expect(unsafe_code, reason = "lends words to a lookout, and memory as a feed")]

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use uct_core::{ConnId, Counter, Feed, Lookout, RECORD_ALIGN, Route, View};

use super::{
    IfaceId, LinkId, Report, World,
    link::{Inbound, Message, Side, State, ToOrigin, ToTarget},
    window::Block,
};

/// What the core finds where it reads records again that it has given up.
const SPOILT: u8 = 0xdd;
/// After this many at one instant there is no lookout, since only polls let time pass for a caller that spins.
const MAX_IDLE_POLLS: u32 = 8;
/// A state that is never "polling", so that the core tells of each count by a call.
static NOT_POLLING: AtomicU64 = AtomicU64::new(0);

/// The memory of one feed, which lasts from one `watch` to the next `progress`. The transport keeps it, as
/// it does a window's.
pub(crate) struct FeedBuffer {
    pub(crate) route: Route,
    link: LinkId,
    /// The last one stays empty.
    blocks: Box<[Block]>,
    /// How many bytes have come, and how many of them the core has said that it has run.
    written: AtomicUsize,
    taken: AtomicUsize,
    /// The connection's acknowledgements.
    count: AtomicU64,
    /// The core stores those.
    is_counted: bool,
}

impl FeedBuffer {
    fn room(&self) -> View<'_> {
        Block::bytes(&self.blocks[..self.blocks.len() - 1]).view()
    }

    fn write(&self, at: usize, bytes: &[u8]) {
        Block::bytes(&self.blocks).chunk(at, bytes.len()).copy_from(bytes.into());
    }

    fn add(&self, records: &[u8]) -> bool {
        let at = self.written.load(Relaxed);
        let fits = at + records.len() <= self.room().len();
        if fits {
            self.write(at, records);
            self.written.store(at + records.len(), Relaxed);
        }
        fits
    }

    fn unread(&self) -> View<'_> {
        let taken = self.taken.load(Relaxed);
        self.room().chunk(taken, self.written.load(Relaxed) - taken)
    }

    /// The core has run `len` more bytes. It is `None` if there weren't as many.
    ///
    /// # Safety
    ///
    /// The caller keeps the feed until its next `progress`.
    pub(crate) unsafe fn skip(&self, len: usize) -> Option<Feed> {
        self.unread().get(0, len)?;
        self.write(self.taken.fetch_add(len, Relaxed), &vec![SPOILT; len]);
        let (word, poll_state) = ((&self.count).into(), (&NOT_POLLING).into());
        let counter = self.is_counted.then_some(Counter { word, poll_state, polling: 1 });
        let rest = self.room().chunk(self.taken.load(Relaxed), usize::MAX);
        // SAFETY: blocks are aligned, one follows the room, and the caller keeps them.
        Some(unsafe { Feed::new(self.route, rest, counter) })
    }

    fn side(&self) -> Side {
        if let Route::Outgoing(_) = self.route { Side::Origin } else { Side::Target }
    }
}

impl World {
    /// Has the next look at an interface find that it needs a `progress`.
    pub(super) fn ring(&mut self, iface: IfaceId) {
        self.ifaces[iface].bell.store(1, Relaxed);
        self.awake.wake(self.ports[self.ifaces[iface].port].node);
    }

    /// Names the bell, and feeds for most routes that can have one. It declines now and then, so that
    /// polls take the other way as well.
    ///
    /// # Safety
    ///
    /// The caller keeps the feeds until its next `progress`.
    pub(crate) unsafe fn watch(
        &mut self,
        iface: IfaceId,
        lookout: &mut Lookout,
    ) -> Option<Vec<Arc<FeedBuffer>>> {
        let it = &self.ifaces[iface];
        let is_idle = it.batching.is_empty() && it.flushes.is_empty();
        let is_spinning = it.idle_polls.1 >= MAX_IDLE_POLLS;
        if !(self.iface_model(iface).has_lookouts && is_idle)
            || is_spinning
            || self.agenda.rng.u8(..8) == 0
        {
            return None;
        }
        // SAFETY: the world never drops an interface, and the transport keeps the world.
        unsafe { lookout.add(&it.bell, 0) };
        let outgoing = it.conns.values().map(|&id| (id, Side::Origin));
        let ends: Vec<_> =
            outgoing.chain(it.incoming.iter().map(|&id| (id, Side::Target))).collect();
        let feeds: Vec<_> =
            ends.into_iter().filter_map(|(id, side)| self.open_feed(id, side)).collect();
        for feed in &feeds {
            // SAFETY: the caller's promise.
            unsafe { feed.skip(0) }.into_iter().for_each(|it| lookout.add_feed(it));
            if let Route::Outgoing(conn) = feed.route {
                let heard = self.links.live(feed.link).heard;
                // SAFETY: as above.
                unsafe { self.watch_count(iface, conn, heard, lookout) };
            }
        }
        Some(feeds)
    }

    fn open_feed(&mut self, id: LinkId, side: Side) -> Option<Arc<FeedBuffer>> {
        let link = self.links.live(id);
        let route = match (side, link.inbound) {
            (Side::Origin, _) if link.state == State::Ready => Route::Outgoing(link.conn),
            (Side::Target, Inbound::Open(inbound)) => Route::Incoming(inbound),
            _ => return None,
        };
        let offers = &self.models[link.lane].capabilities;
        if offers.max_record == 0 || self.agenda.rng.u8(..8) == 0 {
            return None;
        }
        let blocks = self.agenda.rng.usize(..8 * offers.max_record) / RECORD_ALIGN + 1;
        let blocks = std::iter::repeat_with(Block::default).take(blocks).collect();
        let (written, taken, count) = (0.into(), 0.into(), link.heard.into());
        let is_counted = side == Side::Target && offers.carries_acknowledgements;
        let feed =
            Arc::new(FeedBuffer { route, link: id, blocks, written, taken, count, is_counted });
        Some(link.end(side).feed.insert(feed).clone())
    }

    /// Has a lookout take the acknowledgements that are awaited, and says whether it can.
    ///
    /// # Safety
    ///
    /// As for [`watch`](Self::watch).
    pub(crate) unsafe fn watch_count(
        &mut self,
        iface: IfaceId,
        conn: ConnId,
        seen: u64,
        lookout: &mut Lookout,
    ) -> bool {
        let Ok((id, _)) = self.resolve(iface, Route::Outgoing(conn)) else { return false };
        let link = self.links.live(id);
        let Some(feed) = &link.origin.feed else { return false };
        if link.awaited > seen {
            // SAFETY: the caller's promise.
            unsafe { lookout.add_count(conn, &feed.count, seen, link.awaited) };
        }
        true
    }

    pub(crate) fn await_acknowledgement(&mut self, iface: IfaceId, conn: ConnId) {
        if let Ok((id, side)) = self.resolve(iface, Route::Outgoing(conn)) {
            self.send_off(id, side);
            let link = self.links.live(id);
            link.awaited = link.origin.sent;
        }
    }

    /// Gives an origin's feed what has come, if it can take that in its turn.
    pub(super) fn feed_origin(&mut self, id: LinkId, arrival: &ToOrigin) -> bool {
        let link = self.links.live(id);
        let Some(feed) = link.origin.feed.as_ref().filter(|_| link.to_origin.is_empty()) else {
            return false;
        };
        match arrival {
            ToOrigin::Acknowledged(count) => _ = feed.count.fetch_max(*count, Relaxed),
            ToOrigin::Reply(reply) if link.target.outlet.add_to_feed(reply, feed) => {
                self.return_credit(id, Side::Origin);
            }
            ToOrigin::Credit if !link.origin.is_lacking() => link.origin.in_flight -= 1,
            _ => return false,
        }
        true
    }

    /// The same for a target's.
    pub(super) fn feed_target(&mut self, id: LinkId, arrival: &ToTarget) -> bool {
        let link = self.links.live(id);
        let Some(feed) = link.target.feed.as_ref().filter(|_| link.to_target.is_empty()) else {
            return false;
        };
        match arrival {
            ToTarget::Message(message) if link.origin.outlet.add_to_feed(message, feed) => {
                link.delivered += message.count();
                self.return_credit(id, Side::Target);
            }
            ToTarget::Credit if !link.target.is_lacking() => link.target.in_flight -= 1,
            _ => return false,
        }
        true
    }

    /// Ends a feed, and reports what the core may have missed of it.
    pub(crate) fn close_feed(&mut self, feed: &FeedBuffer, reports: &mut Vec<Report>) {
        let Some(link) = self.links.0.get_mut(&feed.link) else { return };
        if link.end(feed.side()).feed.take().is_none() {
            return;
        }
        if !feed.unread().is_empty() {
            reports.push(Report::Records(feed.link, feed.route, feed.unread().to_vec()));
        }
        if let (Route::Outgoing(conn), count) = (feed.route, feed.count.load(Relaxed))
            && count > link.heard
        {
            link.heard = count;
            reports.push(Report::Acknowledged(conn, count));
        }
    }
}

impl super::window::Outlet {
    /// Adds its records to the peer's feed, unless that has no room or has yet to be given the shelf.
    fn add_to_feed(&self, message: &Message, feed: &FeedBuffer) -> bool {
        message.is_records
            && self.shelf.as_ref().is_none_or(|shelf| shelf.is_known())
            && feed.add(&message.payload)
    }
}
