//! One end of a connection that has rings.
//!
//! The rings lie in a slot of the target's file. The origin claims the slot and sends at once; the
//! target finds it when its doorbell rings, and frees it once the origin has let go or gone.

use std::{
    mem::offset_of,
    sync::{
        Arc,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release, SeqCst},
            fence,
        },
    },
};

use uct_core::{ConnId, Error, ErrorKind, Events, Header, InboundId, Post, Result, View};

use crate::{
    attention::{Notifier, Parking},
    file::{Locator, Owner, Purpose, Sealed},
    layout::{Call, Channel, Slot},
    peer::Peer,
    ring::{Consumer, Producer, Ring},
    shared::Mapped,
};

/// How far the sender of a channel has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Of a target, this means that all is well: it need not have seen the connection yet.
    Blank = 0,
    /// The origin has said who it is.
    Open = 1,
    /// The origin will never touch the slot again, and wants nothing more run.
    Abandoned = 2,
    /// The target has dropped the connection.
    Evicted = 3,
    /// The target isn't allowed to open the origin's descriptors.
    Denied = 4,
    /// The target has run out of descriptors or memory.
    Exhausted = 5,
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

/// The origin's stage in a slot that isn't mapped. Unlike a load, this backs no page.
pub(crate) fn read_stage(file: &Sealed, slot: InboundId) -> Option<Stage> {
    let mut word = [0; 8];
    let at = Slot::offset(slot) + offset_of!(Slot, messages.stage) as u64;
    rustix::io::pread(file.fd(), &mut word, at).ok()?;
    [Stage::Open, Stage::Abandoned].into_iter().find(|&it| it as u64 == u64::from_ne_bytes(word))
}

/// Publishes the target's stage in a slot that isn't mapped.
pub(crate) fn write_stage(file: &Sealed, slot: InboundId, stage: Stage) {
    let at = Slot::offset(slot) + offset_of!(Slot, replies.stage) as u64;
    // The origin backed this page, so the write needs nothing that could run out.
    let _ = rustix::io::pwrite(file.fd(), &(stage as u64).to_ne_bytes(), at);
}

/// Who has opened a slot.
pub(crate) fn origin_of(slot: &Slot) -> (Locator, ConnId) {
    // Relaxed: the stage orders these loads.
    let [place, id, conn] = slot.messages.origin.each_ref().map(|word| word.load(Relaxed));
    (Locator::from_words([place, id]), ConnId(conn as u32))
}

/// The origin's end.
pub(crate) type OriginLink = Link<true>;
/// The target's end.
pub(crate) type TargetLink = Link<false>;

pub(crate) struct Link<const ORIGIN: bool> {
    slot: Mapped<Slot>,
    producer: Producer,
    consumer: Consumer,
    /// The last acknowledgement that the origin reported, or that the target gave.
    applied: u64,
    sent: u64,
    /// The origin polls for acknowledgements only up to this one. While it doesn't, the target keeps
    /// their cache line, and a ping-pong moves two lines rather than four.
    awaited: u64,
    /// The target's last answer was an acknowledgement, rather than a reply.
    was_acknowledged: bool,
    /// Both ends are in this process, so one thread may poll both.
    is_in_process: bool,
    notifier: Notifier,
    peer: Arc<Peer>,
    /// What the peer knows this connection by.
    call: Call,
    pub(crate) polling: Polling,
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

impl<const ORIGIN: bool> Link<ORIGIN> {
    fn new(slot: Mapped<Slot>, peer: Arc<Peer>, call: Call, us: Owner) -> Self {
        Self {
            slot,
            producer: Producer::default(),
            consumer: Consumer::default(),
            applied: 0,
            sent: 0,
            awaited: 0,
            was_acknowledged: false,
            is_in_process: peer.pid() == std::process::id(),
            notifier: Notifier::new(us.barriers && peer.card.owner.barriers),
            peer,
            call,
            polling: Polling::Parked,
        }
    }

    #[inline(always)]
    fn outward(slot: &Slot) -> &Channel {
        if ORIGIN { &slot.messages } else { &slot.replies }
    }

    #[inline(always)]
    fn inward(slot: &Slot) -> &Channel {
        if ORIGIN { &slot.replies } else { &slot.messages }
    }

    pub(crate) fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Sends the commonest kind of message. After `false`, use [`send`](Self::send).
    #[inline(always)]
    pub(crate) fn send_word(&mut self, header: Header, payload: View<'_>) -> bool {
        let is_sent = self.producer.send_word(&Self::outward(&self.slot).ring, header, payload);
        if is_sent {
            self.sent += u64::from(ORIGIN);
            self.notify();
        }
        is_sent
    }

    #[inline(always)]
    pub(crate) fn send(&mut self, header: Header, payload: View<'_>) -> Result<Post> {
        let post = self.producer.send(&Self::outward(&self.slot).ring, header, payload)?;
        if post == Post::Accepted {
            self.sent += u64::from(ORIGIN);
            self.notify();
        }
        Ok(post)
    }

    /// Makes sure that the peer sees what was just published.
    #[inline(always)]
    fn notify(&mut self) {
        let channel = Self::outward(&self.slot);
        if !channel.attention.is_held() {
            notify_fenced(&mut self.notifier, channel, &self.peer, self.call);
        }
    }

    /// The address where the next message or reply goes.
    #[inline(always)]
    pub(crate) fn next_address(&self) -> usize {
        self.producer.next_address(&Self::outward(&self.slot).ring)
    }

    pub(crate) fn has_room(&mut self) -> bool {
        self.producer.has_room(&Self::outward(&self.slot).ring)
    }

    /// Whether a poll would find anything.
    #[inline(always)]
    pub(crate) fn has_news(&self) -> bool {
        let channel = Self::inward(&self.slot);
        self.consumer.has_message(&channel.ring)
            || (self.awaits_acknowledgement() && self.has_acknowledgement())
            || !if ORIGIN { Stage::Blank } else { Stage::Open }.is_on(channel)
    }

    /// Makes news of an acknowledgement that has come, though nobody awaited it.
    pub(crate) fn notice_acknowledgement(&mut self) {
        if ORIGIN && self.has_acknowledgement() {
            self.awaited = self.awaited.max(self.applied.saturating_add(1));
        }
    }

    pub(crate) fn has_any_news(&mut self) -> bool {
        self.notice_acknowledgement();
        self.has_news()
    }

    #[inline(always)]
    fn awaits_acknowledgement(&self) -> bool {
        ORIGIN && self.awaited > self.applied
    }

    #[inline(always)]
    fn has_acknowledgement(&self) -> bool {
        // Relaxed: only a hint to poll.
        Self::inward(&self.slot).applied.0.load(Relaxed) > self.applied
    }

    /// The words that change when there is news, with their values until then. A change of stage
    /// comes with the doorbell.
    #[inline(always)]
    pub(crate) fn signs(&self, mut each: impl FnMut(&AtomicU64, u64)) {
        let channel = Self::inward(&self.slot);
        each(self.consumer.head(&channel.ring), 0);
        if self.awaits_acknowledgement() {
            each(&channel.applied.0, self.applied);
        }
    }

    pub(crate) fn park(&self, parking: &mut Parking) {
        parking.add(&Self::inward(&self.slot).attention);
    }
}

#[inline(never)]
fn notify_fenced(notifier: &mut Notifier, channel: &Channel, peer: &Peer, call: Call) {
    if notifier.must_ring(&channel.attention) {
        peer.ring(call);
    }
}

#[inline(never)]
fn send_reply(producer: &mut Producer, ring: &Ring, header: Header, payload: View<'_>) -> bool {
    producer.send(ring, header, payload) == Ok(Post::Accepted)
}

impl OriginLink {
    /// Claims a slot at `peer`. An error of kind `PeerLost` means that the peer has gone.
    pub(crate) fn open(peer: Arc<Peer>, us: &Peer, conn: ConnId) -> Result<Self> {
        peer.open_bell()?;
        let (file, _) = Sealed::open(peer.card.locator, Purpose::Worker)?;
        let slots = Slot::count(file.len()?);
        let id = peer.inbox.claim(slots).ok_or_else(|| {
            let message = format!(
                "the worker in process {} has its limit of {slots} shared-memory connections; it \
                 frees closed ones when it makes progress",
                peer.pid()
            );
            Error::new(ErrorKind::LimitExceeded, message)
        })?;
        let offset = Slot::offset(id);
        let slot: Mapped<Slot> = [offset_of!(Slot, messages), offset_of!(Slot, replies)]
            .into_iter()
            .try_for_each(|channel| {
                file.back(offset + channel as u64, align_of::<Channel>() as u64)
            })
            .and_then(|()| Mapped::new(&file, offset))
            .inspect_err(|_| peer.inbox.release(id))?;

        let [place, file_id] = us.card.locator.to_words();
        for (word, value) in slot.messages.origin.iter().zip([place, file_id, conn.0.into()]) {
            // Relaxed: the stage orders these stores.
            word.store(value, Relaxed);
        }
        Stage::Open.publish(&slot.messages);
        Ok(Self::new(slot, peer, Call::Incoming(id), us.card.owner))
    }

    /// Reports replies, then the acknowledgement that followed them. An error ends the connection.
    #[inline(always)]
    pub(crate) fn poll(&mut self, conn: ConnId, events: &mut dyn Events) -> Result<usize> {
        // In the reverse of the order in which the target publishes them.
        let is_dropped = !Stage::Blank.is_on(&self.slot.replies);
        // Pairs with the store in `acknowledge`.
        let applied = (self.awaits_acknowledgement() || is_dropped)
            .then(|| self.slot.replies.applied.0.load(Acquire));
        self.polling = Polling::Busy;
        let mut work = 0;
        if self.consumer.has_message(&self.slot.replies.ring) {
            let deliver = |header, payload: View<'_>| events.reply(conn, header, payload);
            let drained = self.consumer.drain(&self.slot.replies.ring, || true, deliver)?;
            if drained.returned_space {
                self.notify();
            }
            work = drained.messages;
        }
        if let Some(applied) = applied.filter(|&applied| applied > self.applied) {
            if self.is_in_process {
                // A thread sees its own acknowledgement before others see the stores that it covers.
                fence(SeqCst);
            }
            self.applied = applied;
            events.acknowledged(conn, applied);
            work += 1;
        }
        if is_dropped { Err(self.why_dropped()) } else { Ok(work) }
    }

    /// Has `poll` report the acknowledgement of what has been sent as soon as it comes.
    #[inline]
    pub(crate) fn await_acknowledgement(&mut self) {
        self.awaited = self.sent;
    }

    #[cold]
    fn why_dropped(&self) -> Error {
        let is = |stage: Stage| stage.is_on(&self.slot.replies);
        let (kind, reason) = if is(Stage::Denied) {
            (ErrorKind::PermissionDenied, "it may not open this process's /proc/PID/fd")
        } else if is(Stage::Exhausted) {
            (ErrorKind::OutOfResources, "it is out of descriptors or memory; raise its `ulimit -n`")
        } else {
            (ErrorKind::Protocol, "it found the protocol broken")
        };
        let pid = self.peer.pid();
        Error::new(kind, format!("process {pid} dropped the shared-memory connection: {reason}"))
    }

    /// Gives the slot back to the target, which runs nothing more from it.
    pub(crate) fn abandon(self) {
        // The slot may be another connection's right after this, so its attention word is off limits.
        Stage::Abandoned.publish(&self.slot.messages);
        self.peer.ring(self.call);
    }
}

impl TargetLink {
    pub(crate) fn accept(slot: Mapped<Slot>, peer: Arc<Peer>, conn: ConnId, us: Owner) -> Self {
        Self::new(slot, peer, Call::Outgoing(conn), us)
    }

    /// Reports messages. After an error, evict the connection.
    #[inline(always)]
    pub(crate) fn poll(&mut self, id: InboundId, events: &mut dyn Events) -> Result<usize> {
        let Self { slot, producer, consumer, notifier, peer, call, .. } = self;
        let Slot { messages, replies } = &**slot;
        // Anything unusual is refused here, and comes back through `Transport::reply`.
        let mut reply = |header, payload: View<'_>| {
            let is_sent = producer.send_word(&replies.ring, header, payload)
                || send_reply(producer, &replies.ring, header, payload);
            if is_sent && !replies.attention.is_held() {
                notify_fenced(notifier, replies, peer, *call);
            }
            is_sent
        };
        let mut applied = 0;
        let drained = consumer.drain(
            &messages.ring,
            || Stage::Open.is_on(messages),
            |header, payload| {
                applied = applied.max(events.message_with_answer(id, header, payload, &mut reply));
            },
        );
        self.acknowledge(applied);
        self.was_acknowledged = applied > 0;
        let drained = drained?;
        if drained.returned_space {
            self.notify();
        }
        self.polling = Polling::Busy;
        Ok(drained.messages)
    }

    /// Where the next answer goes, if it is like the last.
    #[inline(always)]
    pub(crate) fn answer_address(&self) -> usize {
        if self.was_acknowledged {
            self.slot.replies.applied.0.as_ptr().addr()
        } else {
            self.next_address()
        }
    }

    /// Whether the origin still wants its messages run.
    #[inline(always)]
    pub(crate) fn is_open(&self) -> bool {
        Stage::Open.is_on(&self.slot.messages)
    }

    #[inline(always)]
    pub(crate) fn acknowledge(&mut self, count: u64) {
        if count > self.applied {
            self.applied = count;
            // Pairs with the load in `OriginLink::poll`.
            self.slot.replies.applied.0.store(count, Release);
            self.notify();
        }
    }

    /// Fails the origin's end. Returns the origin, if it may still write to the slot.
    pub(crate) fn evict(self) -> Option<Arc<Peer>> {
        if Stage::Abandoned.is_on(&self.slot.messages) || self.peer.fate().is_some() {
            return None;
        }
        Stage::Evicted.publish(&self.slot.replies);
        self.peer.ring(self.call);
        Some(self.peer)
    }
}
