//! One end of a connection that has rings.
//!
//! The rings lie in a slot of the target's file. The origin claims the slot and sends at once; the
//! target finds it when its doorbell rings, and frees it once the origin has let go or gone. Apart
//! from that, and from acknowledgements, the two ends are alike.
#![expect(unsafe_code, reason = "lends the rings as a window and a feed")]

use std::{
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{
            Ordering::{Acquire, Relaxed, Release, SeqCst},
            fence,
        },
    },
};

use uct_core::{
    Counter, Error, ErrorKind, Events, Feed, Header, Lookout, Post, RECORD_ALIGN, Result, Route,
    View, Window,
};

use crate::{
    file::FileInfo,
    layout::{Call, Channel, Slot},
    peer::Peer,
    poll_state::{Notifier, Parking},
    pool::{self, Pool, Tag},
    ring::{self, Consumer, MAX_INLINE, Payload, Producer, Reserved, Sink},
    shared::{MAX_PAYLOAD, MAX_RECORD, Mapped, NARROW_RING, RETURN_EVERY},
};

// What the consumer and the core hold back never keeps an entry out of an empty ring.
const _: () =
    assert!(2 * (MAX_RECORD + RECORD_ALIGN) + RETURN_EVERY + Feed::MAX_UNTOLD <= NARROW_RING);

/// A poll stops after this many bytes of payloads, so that handlers find their copies still in the cache.
const BULK_PER_POLL: u64 = 64 << 10;

/// How far the sender of a channel has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Of a target, this means that all is well: it need not have seen the connection yet.
    Blank = 0,
    /// The origin has said who it is.
    Open = 1,
    /// The origin will never touch the slot again, and wants nothing more run.
    Abandoned = 2,
    /// The origin will never touch the slot again, and wants the rest run.
    Closed = 3,
    /// The target has dropped the connection.
    Evicted = 4,
    /// The target isn't allowed to open the origin's descriptors.
    Denied = 5,
    /// The target has run out of descriptors or memory.
    Exhausted = 6,
}

impl Stage {
    /// Tells the receiver of a channel, after all else that was published.
    pub(crate) fn publish(self, channel: &Channel) {
        // Pairs with the load in `is_on`.
        channel.stage.store(self as u64, Release);
    }

    #[inline(always)]
    pub(crate) fn is_on(self, channel: &Channel) -> bool {
        // Pairs with the store in `publish`.
        channel.stage.load(Acquire) == self as u64
    }
}

/// Whether `progress` looks at a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Polling {
    /// No: the doorbell tells.
    Parked,
    /// Yes, and it has found nothing since the last sweep.
    Idle,
    Busy,
}

/// What both ends know a connection by.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Names {
    /// On the peer's doorbell.
    pub(crate) call: Call,
    /// In the peer's pool.
    pub(crate) outward: Tag,
    /// In this worker's pool.
    pub(crate) inward: Tag,
}

pub(crate) struct Link {
    channels: Channels,
    route: Route,
    /// The peer's stage for as long as it is at its end.
    open_stage: Stage,
    sender: Sender,
    consumer: Consumer,
    receiver: Receiver,
    /// The last acknowledgement that the origin reported. A lookout may have taken a later one, which
    /// is then reported once more.
    acknowledged: u64,
    /// The origin polls for acknowledgements only up to this one. While it doesn't, the target keeps
    /// their cache line, and a ping-pong moves two lines rather than four.
    awaited: u64,
    /// Both ends are in this process, so one thread may poll both.
    is_in_process: bool,
    waiting: Option<Waiting>,
    pub(crate) polling: Polling,
}

/// A route's place in the queue for room.
#[derive(Clone, Copy, Debug)]
struct Waiting {
    ticket: u64,
    /// The ring's count of changes when it last had no room.
    seen: u64,
}

struct Sender {
    /// `None` if the origin had let go or gone when the target first looked.
    peer: Option<Arc<Peer>>,
    call: Call,
    tag: Tag,
    producer: Producer,
    bulk: pool::Writer,
    notifier: Notifier,
    /// In the counts of acknowledgements.
    sent: u64,
    /// The last acknowledgement that the target gave.
    applied: u64,
    /// What was last refused: the size of its entry, and of its payload in the pool.
    refused: (usize, usize),
    /// The core may have written records that `producer` doesn't know of.
    has_window: bool,
}

struct Receiver {
    tag: Tag,
    bulk: pool::Reader,
    changes: u64,
}

/// A slot, as one end of its connection sees it.
struct Channels {
    slot: Mapped<Slot>,
    outward: NonNull<Channel>,
    inward: NonNull<Channel>,
}

// SAFETY: the pointers stand for shared references into `slot`.
unsafe impl Send for Channels {}

impl Channels {
    fn new(slot: Mapped<Slot>, route: Route) -> Self {
        let (outward, inward) = match route {
            Route::Outgoing(_) => (NonNull::from(&slot.messages), NonNull::from(&slot.replies)),
            Route::Incoming(_) => (NonNull::from(&slot.replies), NonNull::from(&slot.messages)),
        };
        Self { slot, outward, inward }
    }

    #[inline(always)]
    fn outward(&self) -> &Channel {
        // SAFETY: it points into the mapping, which lasts as long as `self` and never moves.
        unsafe { self.outward.as_ref() }
    }

    #[inline(always)]
    fn inward(&self) -> &Channel {
        // SAFETY: as in `outward`.
        unsafe { self.inward.as_ref() }
    }

    #[inline(always)]
    fn both(&self) -> (&Channel, &Channel) {
        (self.outward(), self.inward())
    }
}

impl Link {
    pub(crate) fn new(
        slot: Mapped<Slot>,
        route: Route,
        names: Names,
        peer: Option<Arc<Peer>>,
        us: &FileInfo,
    ) -> Self {
        Self {
            channels: Channels::new(slot, route),
            route,
            open_stage: if let Route::Outgoing(_) = route { Stage::Blank } else { Stage::Open },
            acknowledged: 0,
            awaited: 0,
            is_in_process: peer.as_ref().is_some_and(|peer| peer.is_in_process()),
            waiting: None,
            polling: Polling::Parked,
            consumer: Consumer::default(),
            receiver: Receiver { tag: names.inward, bulk: pool::Reader::default(), changes: 0 },
            sender: Sender {
                notifier: Notifier::new(us.has_barriers),
                peer,
                call: names.call,
                tag: names.outward,
                producer: Producer::default(),
                bulk: pool::Writer::default(),
                sent: 0,
                applied: 0,
                refused: (0, 0),
                has_window: false,
            },
        }
    }

    pub(crate) fn peer(&self) -> Option<&Arc<Peer>> {
        self.sender.peer.as_ref()
    }

    #[inline]
    pub(crate) fn send(&mut self, header: Header, payload: View<'_>) -> Result<Post> {
        self.sender.send(self.channels.outward(), header, payload)
    }

    /// Lends the ring's room, which stays mapped as long as this link exists.
    #[inline]
    pub(crate) fn window(&mut self, len: usize) -> Result<Option<Window>> {
        if len > MAX_RECORD {
            return Err(too_long("record", MAX_RECORD, len));
        }
        let (channel, sender) = (self.channels.outward(), &mut self.sender);
        sender.has_window = sender.reserve(channel, len.max(1))?;
        Ok(sender.has_window.then(|| {
            let room = sender.producer.room();
            let (word, polling) = channel.poll_state.unfenced();
            // SAFETY: entries are aligned. The transport drops a link only when its window is over.
            unsafe { Window::new(channel.ring.entries.view(room.start, room.len()), word, polling) }
        }))
    }

    #[inline]
    pub(crate) fn commit(&mut self, len: usize) {
        self.sender.producer.advance(len);
        self.sender.sent += len as u64;
        self.sender.notify(self.channels.outward());
    }

    #[inline]
    pub(crate) fn acknowledge(&mut self, count: u64) {
        self.sender.acknowledge(self.channels.outward(), count);
    }

    /// Has `poll` report the acknowledgement of what has been sent as soon as it comes.
    #[inline]
    pub(crate) fn await_acknowledgement(&mut self) {
        self.awaited = self.sender.sent;
    }

    /// Has a lookout take the acknowledgements that are awaited, of which the core has `seen` some.
    #[inline]
    pub(crate) fn watch_acknowledgement(&self, seen: u64, lookout: &mut Lookout) {
        if let (Route::Outgoing(conn), true) = (self.route, self.awaited > seen) {
            let word = &self.channels.inward().applied.0;
            // SAFETY: as in `feed`.
            unsafe { lookout.add_count(conn, word, seen, self.awaited) };
        }
    }

    /// Tells a lookout of all that `has_news` looks at.
    #[inline]
    pub(crate) fn watch(&self, lookout: &mut Lookout) {
        lookout.add_feed(self.feed());
        self.watch_acknowledgement(self.acknowledged, lookout);
        if let Some(Waiting { seen, .. }) = self.waiting {
            // SAFETY: as in `feed`.
            unsafe { lookout.add(&self.channels.outward().ring.returned.changes, seen) };
        }
    }

    #[inline]
    fn feed(&self) -> Feed {
        let ((outward, inward), ahead) = (self.channels.both(), self.consumer.ahead());
        let records = inward.ring.entries.view(ahead.start, ahead.len()).view();
        let (word, (poll_state, polling)) = (&outward.applied.0, outward.poll_state.unfenced());
        let counter = Counter { word: word.into(), poll_state: poll_state.into(), polling };
        let counter = matches!(self.route, Route::Incoming(_)).then_some(counter);
        // SAFETY: entries are aligned, and a word follows the last. A link is dropped only by a call that
        // ends a lookout's duty.
        unsafe { Feed::new(self.route, records, counter) }
    }

    /// The core has run `len` bytes of the feed.
    #[inline]
    pub(crate) fn skip_records(&mut self, len: usize) -> Feed {
        assert!(len <= self.consumer.ahead().len() && len.is_multiple_of(RECORD_ALIGN));
        let (outward, inward) = self.channels.both();
        self.polling = Polling::Busy;
        if self.consumer.advance(&inward.ring, len) {
            self.receiver.announce_room(&mut self.sender, outward, inward);
        }
        self.feed()
    }

    /// The address of the count of acknowledgements that a target gives.
    pub(crate) fn acknowledgement_address(&self) -> usize {
        self.channels.outward().applied.0.as_ptr().addr()
    }

    /// The address of the next message or reply, unless only the core knows it.
    pub(crate) fn next_address(&self) -> Option<usize> {
        let word = self.channels.outward().ring.entries.word(self.sender.producer.room().start);
        (!self.sender.has_window).then(|| word.as_ptr().addr())
    }

    /// Has the peer say when it returns space. After `false` there is room already.
    pub(crate) fn wait_for_room(&mut self, ticket: u64) -> bool {
        if self.waiting.is_some() {
            return true;
        }
        let wants_room = &self.channels.outward().wants_room;
        // Relaxed: the fence orders the store. It stays set, so that its line stays shared.
        if wants_room.load(Relaxed) == 0 {
            wants_room.store(1, Relaxed);
        }
        // Pairs with the fence in `Sender::tell_of_room`.
        fence(SeqCst);
        self.waiting = Some(Waiting { ticket, seen: 0 });
        self.take_room().is_none()
    }

    pub(crate) fn stop_waiting(&mut self) {
        self.waiting = None;
    }

    /// The ticket of a route that was waiting for room, and now has some.
    #[inline(always)]
    pub(crate) fn take_room(&mut self) -> Option<u64> {
        let (waiting, channel) = (self.waiting.as_mut()?, self.channels.outward());
        // Pairs with the store in `Receiver::announce_room`.
        waiting.seen = channel.ring.returned.changes.load(Acquire);
        self.sender.has_room(channel).then(|| self.waiting.take())?.map(|it| it.ticket)
    }

    /// Whether a poll would find anything. A change of stage also comes with the doorbell.
    #[inline(always)]
    pub(crate) fn has_news(&self) -> bool {
        let (outward, inward) = self.channels.both();
        // Relaxed: only hints to poll.
        self.consumer.head(&inward.ring).load(Relaxed) != 0
            || (self.awaited > self.acknowledged
                && inward.applied.0.load(Relaxed) != self.acknowledged)
            || self.waiting.is_some_and(|it| outward.ring.returned.changes.load(Relaxed) != it.seen)
            || !self.is_open()
    }

    /// As [`has_news`](Self::has_news), and makes news of an acknowledgement that nobody awaited.
    pub(crate) fn has_any_news(&mut self) -> bool {
        // Relaxed: only a hint to poll.
        if matches!(self.route, Route::Outgoing(_))
            && self.channels.inward().applied.0.load(Relaxed) > self.acknowledged
        {
            self.awaited = self.awaited.max(self.acknowledged.saturating_add(1));
        }
        self.has_news()
    }

    /// Whether the peer is still at its end.
    #[inline(always)]
    fn is_open(&self) -> bool {
        self.open_stage.is_on(self.channels.inward())
    }

    /// Reports what came in, then the acknowledgement that followed it.
    #[inline(always)]
    pub(crate) fn poll(&mut self, pool: &Pool, events: &mut dyn Events) -> Result<Polled> {
        // In the reverse of the order in which the peer publishes them.
        let has_ended = !self.is_open();
        let acknowledged = match self.route {
            Route::Outgoing(conn) if self.awaited > self.acknowledged || has_ended => {
                // Pairs with the store in `Sender::acknowledge`.
                Some((conn, self.channels.inward().applied.0.load(Acquire)))
            }
            _ => None,
        };
        self.polling = Polling::Busy;

        // Relaxed: `drain` loads it again.
        let is_only_news = acknowledged.is_some()
            && self.consumer.head(&self.channels.inward().ring).load(Relaxed) == 0;
        let (mut work, applied) =
            if is_only_news { (0, 0) } else { self.drain(pool, has_ended, events)? };
        if let Some((conn, count)) = acknowledged {
            if count < self.acknowledged {
                return Err(ring::corrupt("it took an acknowledgement back"));
            }
            if count > self.acknowledged {
                if self.is_in_process {
                    // A thread sees its own acknowledgement before others see the stores it covers.
                    fence(SeqCst);
                }
                self.acknowledged = count;
                events.acknowledged(conn, count);
                work += 1;
            }
        }
        Ok(Polled { work, has_ended, has_acknowledged: applied > 0 })
    }

    /// Returns how many deliveries it made, and the count that it acknowledged.
    #[inline(always)]
    fn drain(
        &mut self,
        pool: &Pool,
        has_ended: bool,
        events: &mut dyn Events,
    ) -> Result<(usize, u64)> {
        let Self { channels, route, sender, consumer, receiver, .. } = self;
        let (channels, route) = (&*channels, *route);
        let bulk_start = receiver.bulk.received();
        let mut delivery = Delivery {
            route,
            channels,
            pool,
            sender,
            receiver,
            bulk_start,
            has_ended,
            events,
            applied: 0,
        };
        let drained = consumer.drain(&channels.inward().ring, &mut delivery);
        let applied = delivery.applied;
        if let Route::Incoming(_) = route {
            sender.acknowledge(channels.outward(), applied);
        }
        Ok((drained?, applied))
    }

    /// The first half of parking. See [`Parking`].
    pub(crate) fn park(&mut self, parking: &mut Parking, pool: &Pool) {
        let (outward, inward) = self.channels.both();
        self.receiver.bulk.end_lease(inward.space(self.receiver.tag, pool));
        // Relaxed: a peer that misses the store only rings once more.
        if self.waiting.is_none() && outward.wants_room.load(Relaxed) != 0 {
            outward.wants_room.store(0, Relaxed);
        }
        parking.add(&inward.poll_state);
        self.polling = Polling::Parked;
    }

    /// How many bytes have come through the pool, if the spare chunk may have memory.
    #[inline]
    pub(crate) fn spare_mark(&self) -> Option<u64> {
        self.receiver.bulk.holds_spare().then(|| self.receiver.bulk.received())
    }

    /// Gives the memory of the spare chunk back.
    pub(crate) fn trim(&mut self, pool: &Pool) {
        let (outward, inward) = self.channels.both();
        if self.receiver.bulk.trim(inward.space(self.receiver.tag, pool)) {
            self.receiver.announce_room(&mut self.sender, outward, inward);
        }
    }

    /// Why a target ended the connection.
    #[cold]
    pub(crate) fn why_dropped(&self) -> Error {
        let is = |stage: Stage| stage.is_on(self.channels.inward());
        let (kind, reason) = if is(Stage::Denied) {
            (ErrorKind::PermissionDenied, "it may not open this process's shared memory")
        } else if is(Stage::Exhausted) {
            let reason = "it is out of descriptors, mappings or memory; see its `ulimit -n`, and `vm.max_map_count`";
            (ErrorKind::OutOfResources, reason)
        } else {
            (ErrorKind::Protocol, "it evicted this peer, or found the protocol broken")
        };
        let pid = self.peer().map_or(0, |peer| peer.pid());
        Error::new(kind, format!("process {pid} dropped the shared-memory connection: {reason}"))
    }

    /// Ends the link with `stage`, and frees the chunks that it can in both pools. What is left of
    /// this worker's, the peer frees when it ends its own link.
    pub(crate) fn end(self, stage: Stage, pool: &Pool) -> Ended {
        let Self { channels, route, sender, receiver, .. } = self;
        let (outward, inward) = channels.both();
        // Relaxed: the fence orders these accesses.
        inward.is_unread.store(1, Relaxed);
        // Pairs with this fence at the peer, and with the one in `Sender::send_bulk`.
        fence(SeqCst);
        inward.space(receiver.tag, pool).free_written();
        if let Some(peer) = &sender.peer {
            if outward.is_unread.load(Acquire) != 0 {
                peer.inbox.pool.free_all(sender.tag);
            }
            // An origin's slot may be another connection's right after this.
            stage.publish(outward);
            if matches!(route, Route::Outgoing(_)) || Stage::Open.is_on(inward) {
                peer.ring(sender.call);
            }
        }
        Ended { slot: channels.slot, tag: receiver.tag, peer: sender.peer }
    }
}

/// What [`Link::poll`] did.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Polled {
    pub(crate) work: usize,
    /// The peer has left its end, and all that it wanted delivered has been.
    pub(crate) has_ended: bool,
    pub(crate) has_acknowledged: bool,
}

/// What is left of a link.
pub(crate) struct Ended {
    pub(crate) slot: Mapped<Slot>,
    /// The peer's, in this worker's pool.
    pub(crate) tag: Tag,
    pub(crate) peer: Option<Arc<Peer>>,
}

impl Sender {
    #[inline]
    fn reserve(&mut self, channel: &Channel, size: usize) -> Result<bool> {
        let reserved = self.producer.reserve(&channel.ring, size)?;
        match reserved {
            Reserved::Here => {}
            Reserved::Wrapped => self.notify(channel),
            Reserved::Full => self.refused = (size, 0),
        }
        Ok(reserved != Reserved::Full)
    }

    #[inline]
    fn send(&mut self, channel: &Channel, header: Header, payload: View<'_>) -> Result<Post> {
        let len = payload.len();
        if len > MAX_PAYLOAD {
            return Err(too_long("message", MAX_PAYLOAD, len));
        }
        self.has_window = false;
        let size = ring::message_size(len);
        let entry = if !self.reserve(channel, size)? {
            None
        } else if len <= MAX_INLINE {
            Some(Payload::Inline(payload))
        } else {
            self.send_bulk(channel, payload)?.map(|place| Payload::Bulk { place, len })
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

    /// Once the peer has stopped reading this finds no room, and the end of the link is reported soon.
    fn send_bulk(&mut self, channel: &Channel, payload: View<'_>) -> Result<Option<u32>> {
        let Some(peer) = &self.peer else { return Ok(None) };
        self.bulk.write(channel.space(self.tag, &peer.inbox.pool), payload, || {
            // Pairs with the fence in `Link::end`: either it sees the lease, or this sees the end.
            fence(SeqCst);
            channel.is_unread.load(Relaxed) == 0
        })
    }

    fn has_room(&self, channel: &Channel) -> bool {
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

    #[inline(always)]
    fn acknowledge(&mut self, channel: &Channel, count: u64) {
        if count > self.applied {
            self.applied = count;
            // Pairs with the load in `Link::poll`.
            channel.applied.0.store(count, Release);
            self.notify(channel);
        }
    }

    /// Makes sure that the peer sees what was just published.
    #[inline(always)]
    fn notify(&mut self, channel: &Channel) {
        if !channel.poll_state.is_unfenced() {
            self.notify_fenced(channel);
        }
    }

    #[inline(never)]
    fn notify_fenced(&mut self, channel: &Channel) {
        if let Some(peer) = &self.peer
            && self.notifier.must_ring(&channel.poll_state, || peer.info.has_barriers)
        {
            peer.ring(self.call);
        }
    }

    /// Makes sure that the peer sees the space that was just returned, if it waits for any.
    #[inline]
    fn tell_of_room(&mut self, outward: &Channel, inward: &Channel) {
        if !outward.poll_state.is_unfenced() {
            // Pairs with the fence in `Link::wait_for_room`.
            fence(SeqCst);
            if inward.wants_room.load(Relaxed) != 0 {
                self.notify_fenced(outward);
            }
        }
    }
}

impl Receiver {
    /// Tells the peer of space that was just returned.
    #[inline(always)]
    fn announce_room(&mut self, sender: &mut Sender, outward: &Channel, inward: &Channel) {
        self.changes += 1;
        // Pairs with the load in `Link::take_room`.
        inward.ring.returned.changes.store(self.changes, Release);
        sender.tell_of_room(outward, inward);
    }
}

/// One poll's way from a ring to the core.
struct Delivery<'a> {
    route: Route,
    channels: &'a Channels,
    pool: &'a Pool,
    sender: &'a mut Sender,
    receiver: &'a mut Receiver,
    /// The count of bulk bytes at the start.
    bulk_start: u64,
    has_ended: bool,
    events: &'a mut dyn Events,
    applied: u64,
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

#[cold]
fn too_long(what: &str, most: usize, len: usize) -> Error {
    let message = format!("a shared-memory {what} holds {most} bytes, and this has {len}");
    Error::new(ErrorKind::LimitExceeded, message)
}
