//! One end of a connection that has rings.
//!
//! The rings lie in a slot of the target's file. The origin claims the slot and sends at once; the
//! target finds it when its doorbell rings, and frees it once the origin has let go or gone. Apart
//! from that, and from acknowledgements, the two ends are alike.
#![expect(unsafe_code, reason = "lends the rings as a window and a feed")]

mod delivery;
mod sender;
mod shelf;
mod stage;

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

pub(crate) use self::stage::Stage;
use self::{
    delivery::{Delivery, Receiver},
    sender::Sender,
    shelf::PoolShelf,
};
use crate::{
    file::FileInfo,
    layout::{Call, Channel, Slot},
    notifier::Notifier,
    peer::Peer,
    poll_state::Parking,
    pool::{Parts, Tag},
    ring::{self, Consumer},
    shared::{MAX_RECORD, Mapped, NARROW_RING, RETURN_EVERY},
};

// What the consumer and the core hold back never keeps an entry out of an empty ring.
const _: () =
    assert!(2 * (MAX_RECORD + RECORD_ALIGN) + RETURN_EVERY + Feed::MAX_UNTOLD <= NARROW_RING);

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
    has_shown_shelf: bool,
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

    fn outward(&self) -> &Channel {
        // SAFETY: it points into the mapping, which lasts as long as `self` and never moves.
        unsafe { self.outward.as_ref() }
    }

    fn inward(&self) -> &Channel {
        // SAFETY: as in `outward`.
        unsafe { self.inward.as_ref() }
    }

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
        (us, notifier): (&FileInfo, &Arc<Notifier>),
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
            receiver: Receiver::new(PoolShelf::new(names.inward, notifier.clone())),
            has_shown_shelf: false,
            sender: Sender::new(peer, names.call, names.outward, us.has_barriers),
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
        Ok(self.sender.reserve(self.channels.outward(), len.max(1))?.then(|| self.room()))
    }

    #[inline]
    fn room(&self) -> Window {
        let (channel, room) = (self.channels.outward(), self.sender.producer.room());
        let (word, polling) = channel.poll_state.unfenced();
        // SAFETY: entries are aligned. The transport drops a link only when its window is over.
        unsafe { Window::new(channel.ring.entries.view(room.start, room.len()), word, polling) }
    }

    #[inline]
    pub(crate) fn shelve(&mut self, payload: Parts<'_>) -> Option<u32> {
        self.sender.shelve(self.channels.outward(), payload)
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
        if self.consumer.advance(&inward.ring, len) || self.receiver.has_freed_chunk() {
            self.receiver.announce_room(&mut self.sender, outward, inward);
        }
        self.feed()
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
    #[inline]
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
    pub(crate) fn is_open(&self) -> bool {
        self.open_stage.is_on(self.channels.inward())
    }

    /// Reports what came in, then the acknowledgement that followed it.
    #[inline(always)]
    pub(crate) fn poll(&mut self, events: &mut dyn Events) -> Result<Polled> {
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
        let mut work = if is_only_news { 0 } else { self.drain(has_ended, events)? };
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
        Ok(Polled { work, has_ended })
    }

    /// Returns how many deliveries it made.
    #[inline(always)]
    fn drain(&mut self, is_last: bool, events: &mut dyn Events) -> Result<usize> {
        let Self { channels, route, sender, consumer, receiver, has_shown_shelf, .. } = self;
        let (channels, route) = (&*channels, *route);
        if !*has_shown_shelf {
            events.shelf(route, receiver.shelf.clone());
            *has_shown_shelf = true;
        }
        let bulk_start = receiver.bulk().received();
        let mut delivery =
            Delivery { route, channels, sender, receiver, bulk_start, is_last, events, applied: 0 };
        let drained = consumer.drain(&channels.inward().ring, &mut delivery);
        let applied = delivery.applied;
        if let Route::Incoming(_) = route {
            sender.acknowledge(channels.outward(), applied);
        }
        drained
    }

    /// The first half of parking. See [`Parking`].
    pub(crate) fn park(&mut self, parking: &mut Parking) {
        let (outward, inward) = self.channels.both();
        self.receiver.bulk().end_lease(self.receiver.shelf.pool());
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
        self.receiver.bulk().holds_spare().then(|| self.receiver.bulk().received())
    }

    /// Gives the memory of the spare chunk back.
    pub(crate) fn trim(&mut self) {
        let (outward, inward) = self.channels.both();
        if self.receiver.bulk().trim(self.receiver.shelf.space(inward)) {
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
            (
                ErrorKind::Protocol,
                "it evicted this peer, forced a close, or found the protocol broken",
            )
        };
        let pid = self.peer().map_or(0, |peer| peer.pid());
        Error::new(kind, format!("process {pid} dropped the shared-memory connection: {reason}"))
    }

    /// Ends the link with `stage`, and frees the chunks that it can in both pools. What is left of
    /// this worker's, the peer frees when it ends its own link.
    pub(crate) fn end(self, stage: Stage) -> Ended {
        let Self { channels, route, sender, receiver, .. } = self;
        let (outward, inward) = channels.both();
        // Pairs with the peer's load below, after which it frees the chunks that were read or pinned.
        inward.is_unread.store(1, Release);
        // Pairs with this fence at the peer, and with the one in `sender::is_read`.
        fence(SeqCst);
        receiver.shelf.space(inward).free_written();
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
        Ended { slot: channels.slot, tag: receiver.bulk().tag(), peer: sender.peer }
    }
}

/// What [`Link::poll`] did.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Polled {
    pub(crate) work: usize,
    /// The peer has left its end, and all that it wanted delivered has been.
    pub(crate) has_ended: bool,
}

/// What is left of a link.
pub(crate) struct Ended {
    pub(crate) slot: Mapped<Slot>,
    /// The peer's, in this worker's pool.
    pub(crate) tag: Tag,
    pub(crate) peer: Option<Arc<Peer>>,
}

#[cold]
fn too_long(what: &str, most: usize, len: usize) -> Error {
    let message = format!("a shared-memory {what} holds {most} bytes, and this has {len}");
    Error::new(ErrorKind::LimitExceeded, message)
}
