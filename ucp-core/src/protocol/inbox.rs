//! Active messages that wait for their handlers.

use std::{collections::VecDeque, iter, mem, sync::Arc};

use uct_core::{ConnId, Table, View, ViewMut};

use super::{IncomingCall, IncomingOffer, Peer};
use crate::{ids::PeerId, wire::Refusal};

/// Data up to this length share one vector. Longer data have their own, which a handler can keep.
const MAX_SHARED: usize = 1 << 10;
const DATA_ALIGN: usize = 16;
const MAX_SPARE_BYTES: usize = 4 << 20;

/// What a handler can be given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Takes {
    WholeMessages,
    OffersToo,
}

pub(crate) struct Inbox {
    handlers: Table<u16, Takes>,
    /// For the ids that have no handler of their own.
    fallback: Option<Takes>,
    arrivals: Box<Arrivals>,
    /// Vectors kept for reuse, so that steady traffic allocates nothing.
    spare: Vec<Vec<u8>>,
    spare_bytes: usize,
}

/// Whole messages, oldest first, and what is to follow their handlers.
#[derive(Default)]
pub(crate) struct Arrivals {
    /// The first `used` are, for each, a [`MessageInfo`], its header and its short data, each padded.
    bytes: Vec<u8>,
    used: usize,
    /// Where the first is that hasn't been handled.
    handled: usize,
    /// The sender of each run of messages. A lone one stays for the next batch.
    senders: Vec<Arc<Peer>>,
    /// There is more to them than messages from one sender, or a peer has gone.
    is_unusual: bool,
    /// Of the messages that have one.
    bodies: VecDeque<Body>,
    /// That of the message which is being handled.
    body: Body,
    /// What handlers have left of those.
    spent: Vec<Body>,
    /// Credit for senders, once all have been handled.
    pub(crate) repayments: Vec<(ConnId, PeerId, u64)>,
    /// They run after the messages, as the news that a peer has gone must.
    pub(crate) callbacks: VecDeque<Box<dyn FnOnce() + Send>>,
}

/// What a message says of itself: from the lowest bit, 16 each for its id, its header's length and its
/// shared data's length; whether it wants a reply; whether it has a body.
#[derive(Clone, Copy)]
pub(crate) struct MessageInfo(u64);

/// A [`MessageInfo`], and the number of the sender.
const HEAD_LEN: usize = 16;

impl MessageInfo {
    const WANTS_REPLY: u64 = 1 << 48;
    const HAS_BODY: u64 = 1 << 49;

    #[inline(always)]
    pub(super) fn new(id: u16, wants_reply: bool) -> Self {
        Self(u64::from(id) | if wants_reply { Self::WANTS_REPLY } else { 0 })
    }

    #[inline(always)]
    fn with(self, header_len: usize, data_len: usize) -> Self {
        debug_assert!(header_len | data_len <= u16::MAX.into());
        Self(self.0 | (header_len as u64) << 16 | (data_len as u64) << 32)
    }

    #[inline(always)]
    pub(crate) fn id(self) -> u16 {
        self.0 as u16
    }

    #[inline(always)]
    pub(crate) fn wants_reply(self) -> bool {
        self.0 & Self::WANTS_REPLY != 0
    }

    /// The header, of a message's bytes.
    #[inline(always)]
    pub(crate) fn header(self, bytes: &[u8]) -> &[u8] {
        &bytes[..self.header_len()]
    }

    /// The shared data, of a message's bytes.
    #[inline(always)]
    pub(crate) fn data(self, bytes: &[u8]) -> &[u8] {
        bytes.get(padded(self.header_len())..).unwrap_or_default()
    }

    #[inline(always)]
    fn header_len(self) -> usize {
        (self.0 >> 16) as u16 as usize
    }

    /// The length of a message's bytes: its padded header, and its shared data.
    #[inline(always)]
    fn len(self) -> usize {
        padded(self.header_len()) + (self.0 >> 32) as u16 as usize
    }
}

/// A message, as its handler is given it.
pub(crate) struct Arrival<'a> {
    pub(crate) info: MessageInfo,
    pub(crate) bytes: &'a [u8],
    pub(crate) sender: &'a Peer,
    pub(crate) body: &'a mut Body,
}

#[derive(Default)]
#[repr(u8)]
pub(crate) enum Body {
    #[default]
    Shared,
    Own(Vec<u8>),
    Offer(Box<IncomingOffer>),
    /// A call that hasn't been answered, and its data.
    Call(Box<(IncomingCall, Vec<u8>)>),
    /// The message has moved to a queue, and its sender is repaid this much only when it leaves that.
    Unpaid(ConnId, PeerId, u64),
}

impl Arrivals {
    /// Whether a turn has nothing to do for them.
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.used == 0 && !self.is_unusual
    }

    /// The info and the sender of the message at a place, and its bytes.
    #[inline(always)]
    fn read(bytes: &[u8], at: usize) -> Option<(MessageInfo, usize, &[u8])> {
        let (head, rest) = bytes.get(at..)?.split_first_chunk::<HEAD_LEN>()?;
        let head = u128::from_le_bytes(*head);
        let info = MessageInfo(head as u64);
        Some((info, (head >> 64) as usize, rest.get(..info.len())?))
    }

    /// How many messages and callbacks are left.
    pub(crate) fn left(&self) -> usize {
        let after =
            |&at: &usize| Some(at + HEAD_LEN + padded(Self::read(&self.bytes, at)?.2.len()));
        let places = iter::successors(Some(self.handled), after);
        places.take_while(|&at| at < self.used).count() + self.callbacks.len()
    }

    /// The next message. The body of the one before it is spent.
    #[inline(always)]
    pub(crate) fn next(&mut self) -> Option<Arrival<'_>> {
        if !matches!(self.body, Body::Shared) {
            self.spend_body();
        }
        if self.handled >= self.used {
            return None;
        }
        let (info, sender, bytes) = Self::read(&self.bytes, self.handled)?;
        self.handled += HEAD_LEN + padded(bytes.len());
        if info.0 & MessageInfo::HAS_BODY != 0 {
            take_front(&mut self.bodies, &mut self.body);
        }
        Some(Arrival { info, bytes, sender: &self.senders[sender], body: &mut self.body })
    }

    #[inline(never)]
    fn spend_body(&mut self) {
        self.spent.push(mem::take(&mut self.body));
    }

    /// What a handler has left of its message, even if it panicked.
    pub(crate) fn take_spent(&mut self) -> Option<Body> {
        self.spent
            .pop()
            .or_else(|| Some(mem::take(&mut self.body)).filter(|it| !matches!(it, Body::Shared)))
    }

    /// Empties them, if `next` has found the end and there is no more to do. Otherwise it says `false`.
    #[inline(always)]
    pub(crate) fn clear_if_plain(&mut self) -> bool {
        let is_plain = !self.is_unusual && self.spent.is_empty() && self.handled == self.used;
        if is_plain {
            self.rewind();
        }
        is_plain
    }

    #[inline(always)]
    fn rewind(&mut self) {
        (self.handled, self.used, self.is_unusual) = (0, 0, false);
    }

    /// Empties them after the last callback, and gives up the senders. What a burst took goes back.
    pub(crate) fn clear(&mut self) -> impl Iterator<Item = Arc<Peer>> {
        self.rewind();
        if self.bytes.capacity() + self.bodies.capacity() * size_of::<Body>() > MAX_SPARE_BYTES {
            (self.bytes, self.bodies, self.spent) = Default::default();
        }
        self.senders.drain(..)
    }

    #[cold]
    fn grow(&mut self) {
        self.bytes.resize(self.used.next_power_of_two(), 0);
        self.is_unusual = true;
    }

    #[inline(never)]
    fn add_sender(&mut self, sender: &Arc<Peer>) {
        if self.used == 0
            && let Some(gone) = self.senders.pop().and_then(Arc::into_inner)
        {
            self.add_callback(move || drop(gone));
        }
        self.is_unusual |= !self.senders.is_empty();
        self.senders.push(sender.clone());
    }

    fn add_callback(&mut self, callback: impl FnOnce() + Send + 'static) {
        self.callbacks.push_back(Box::new(callback));
        self.is_unusual = true;
    }

    #[inline(always)]
    fn push(&mut self, from: &Arc<Peer>, info: MessageInfo, (header, data): (View<'_>, View<'_>)) {
        if !self.senders.last().is_some_and(|last| Arc::ptr_eq(last, from)) {
            self.add_sender(from);
        }
        let info = info.with(header.len(), data.len());
        let (at, data_at) = (self.used, padded(header.len()));
        self.used += HEAD_LEN + data_at + padded(data.len());
        if self.bytes.len() < self.used {
            self.grow();
        }
        let (head, room) = self.bytes[at..].split_at_mut(HEAD_LEN);
        let sender = self.senders.len() as u128 - 1;
        head.copy_from_slice(&(u128::from(info.0) | sender << 64).to_le_bytes());
        if !header.is_empty() {
            header.copy_to(&mut room[..header.len()]);
        }
        ViewMut::from(&mut room[data_at..data_at + data.len()]).copy_from(data);
    }
}

#[inline(never)]
fn take_front(bodies: &mut VecDeque<Body>, into: &mut Body) {
    *into = bodies.pop_front().unwrap_or_default();
}

#[inline(always)]
fn padded(len: usize) -> usize {
    (len + DATA_ALIGN - 1) & !(DATA_ALIGN - 1)
}

impl Body {
    /// The length of its data, unless those are shared.
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Own(bytes) => bytes.len(),
            Self::Offer(offer) => offer.len,
            Self::Call(call) => call.1.len(),
            Self::Shared | Self::Unpaid(..) => 0,
        }
    }
}

impl Inbox {
    pub(crate) fn new() -> Self {
        let (handlers, arrivals) = Default::default();
        Self { handlers, fallback: None, arrivals, spare: Vec::new(), spare_bytes: 0 }
    }

    /// With no id, for all that have no handler of their own.
    pub(crate) fn set_handler(&mut self, id: Option<u16>, takes: Option<Takes>) {
        match (id, takes) {
            (Some(id), Some(takes)) => _ = self.handlers.insert(id, takes),
            (Some(id), None) => _ = self.handlers.remove(id),
            (None, _) => self.fallback = takes,
        }
    }

    #[inline(always)]
    pub(super) fn takes(&self, id: u16) -> Result<Takes, Refusal> {
        self.handlers.get(id).copied().or(self.fallback).ok_or(Refusal::NoHandler)
    }

    #[inline(always)]
    pub(crate) fn arrivals(&self) -> &Arrivals {
        &self.arrivals
    }

    pub(crate) fn after_messages(&mut self, callback: impl FnOnce() + Send + 'static) {
        self.arrivals.add_callback(callback);
    }

    /// Has a sender get this much credit once all that has arrived has been handled.
    #[inline(never)]
    pub(super) fn repay_later(&mut self, to: &Peer, cost: u64) {
        match self.arrivals.repayments.last_mut() {
            Some((_, last, sum)) if *last == to.id => *sum = sum.saturating_add(cost),
            _ => self.arrivals.repayments.push((to.conn, to.id, cost)),
        }
        self.arrivals.is_unusual = true;
    }

    /// Has the next turn give up the senders that are kept, one of which has gone.
    pub(super) fn review_senders(&mut self) {
        self.arrivals.is_unusual = true;
    }

    /// Gives up the sender that is kept, unless messages have come.
    pub(crate) fn take_sender(&mut self) -> Option<Arc<Peer>> {
        self.arrivals.senders.pop_if(|_| self.arrivals.used == 0)
    }

    /// Takes all that have arrived, in exchange for an empty batch.
    #[inline(always)]
    pub(crate) fn swap(&mut self, empty: &mut Box<Arrivals>) {
        mem::swap(&mut self.arrivals, empty);
    }

    /// Copies a message to where it waits. Its header is no longer than `MAX_HEADER`.
    #[inline(always)]
    pub(super) fn push_copy(
        &mut self,
        from: &Arc<Peer>,
        info: MessageInfo,
        header: View<'_>,
        data: View<'_>,
    ) {
        match data.len() <= MAX_SHARED {
            true => self.arrivals.push(from, info, (header, data)),
            false => self.push_long(from, info, header, data),
        }
    }

    #[inline(never)]
    fn push_long(&mut self, from: &Arc<Peer>, info: MessageInfo, header: View<'_>, data: View<'_>) {
        let mut bytes = self.take_spare();
        data.append_to(&mut bytes);
        self.push(from, info, header, Body::Own(bytes));
    }

    pub(super) fn push(
        &mut self,
        from: &Arc<Peer>,
        info: MessageInfo,
        header: View<'_>,
        body: Body,
    ) {
        self.arrivals.push(
            from,
            MessageInfo(info.0 | MessageInfo::HAS_BODY),
            (header, View::EMPTY),
        );
        self.arrivals.bodies.push_back(body);
    }

    #[inline]
    pub(super) fn take_spare(&mut self) -> Vec<u8> {
        let bytes = self.spare.pop().unwrap_or_default();
        self.spare_bytes -= bytes.capacity();
        bytes
    }

    #[inline]
    pub(crate) fn give_spare(&mut self, mut bytes: Vec<u8>) {
        let total = self.spare_bytes + bytes.capacity();
        if bytes.capacity() >= MAX_SHARED && total <= MAX_SPARE_BYTES {
            bytes.clear();
            self.spare.push(bytes);
            self.spare_bytes = total;
        }
    }
}
