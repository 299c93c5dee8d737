//! One batch of active messages, on its way to their handlers.
//!
//! Short messages stay the records that they came as, so a run of them is copied at once. A peer that
//! rewrites such a run while it is copied garbles its own messages, and no others. A message that stays
//! in place is a [`Kind::Shelved`] record here, whose payload is its name among the [`Pins`].

use std::{collections::VecDeque, iter, mem, sync::Arc};

use uct_core::{ConnId, Pinned, View};

use super::{IncomingCall, IncomingOffer, Peer, Pins, buffers::MAX_SPARE_BYTES};
use crate::{
    fifo::Fifo,
    ids::PeerId,
    wire::{HEAD_LEN, Head, Kind, MessageHeader, flag, record_size},
};

/// Where the first record starts, so that each payload is aligned as its vector is.
const FIRST: usize = HEAD_LEN;

/// Whole messages, oldest first, and what is to follow their handlers.
pub(crate) struct Arrivals {
    /// Records, from [`FIRST`] up to `used`.
    bytes: Vec<u8>,
    used: usize,
    /// Where the first is that hasn't been handled.
    handled: usize,
    /// What the records don't say, with the place of the one that it comes before.
    marks: Fifo<(usize, Mark)>,
    pins: Pins,
    /// The sender of each run of messages. A lone one stays for the next batch.
    senders: Vec<Arc<Peer>>,
    /// Whose turn it is to be handled.
    sender: usize,
    /// There is more to them than messages from one sender, or a turn has been called for.
    is_unusual: bool,
    /// That of the message which is being handled.
    body: Body,
    /// What handlers have left of those.
    spent: Vec<Body>,
    /// Credit for senders, once all have been handled.
    pub(crate) repayments: Vec<(ConnId, PeerId, u64)>,
    /// They run after the messages, as the news that a peer has gone must.
    pub(crate) callbacks: VecDeque<Box<dyn FnOnce() + Send>>,
}

enum Mark {
    NextSender,
    /// A message with a body. Its header lies where the next record's payload would.
    Message(MessageInfo, Body),
}

/// What a message says of itself: the first word of its record.
#[derive(Clone, Copy)]
pub(crate) struct MessageInfo(u64);

impl MessageInfo {
    pub(super) fn of(head: Head) -> Self {
        Self(Head { arg: MessageHeader::from_arg(head.arg).arg(), ..head }.word(0))
    }

    fn fields(self) -> MessageHeader {
        MessageHeader::from_arg(Head::arg_of(self.0))
    }

    pub(crate) fn id(self) -> u16 {
        self.fields().id
    }

    pub(crate) fn wants_reply(self) -> bool {
        Head::flags_of(self.0) & flag::REPLY != 0
    }

    pub(crate) fn is_in_place(self) -> bool {
        Head::is(self.0, Kind::Shelved)
    }

    /// The header, of a message's bytes.
    pub(crate) fn header(self, bytes: &[u8]) -> &[u8] {
        bytes.get(..self.fields().header_len.into()).unwrap_or(bytes)
    }

    /// The shared data, of a message's bytes.
    pub(crate) fn data(self, bytes: &[u8]) -> &[u8] {
        bytes.get(MessageHeader::room_for(self.fields().header_len.into())..).unwrap_or_default()
    }
}

/// Messages from one sender, of which a handler takes the first and those behind it that have its id.
pub(crate) struct Run<'a> {
    pub(crate) sender: &'a Peer,
    pub(crate) pins: &'a Pins,
    first: (MessageInfo, &'a [u8]),
    /// The records behind that.
    rest: &'a [u8],
    /// Where those end.
    end: usize,
    handled: &'a mut usize,
    body: &'a mut Body,
    spent: &'a mut Vec<Body>,
}

impl Run<'_> {
    pub(crate) fn id(&self) -> u16 {
        self.first.0.id()
    }

    /// An offer is a run by itself.
    pub(crate) fn is_offer(&self) -> bool {
        matches!(self.body, Body::Offer(_))
    }

    /// Gives `handle` each message's info, bytes and body, while it says to go on. Returns how many.
    #[inline]
    pub(crate) fn handle(
        &mut self,
        mut handle: impl FnMut(MessageInfo, &[u8], &mut Body) -> bool,
    ) -> usize {
        let Self { first: (mut info, mut bytes), mut rest, end, .. } = *self;
        let mut count = 1;
        loop {
            *self.handled = end - rest.len();
            if info.is_in_place() {
                bytes = self.pins.get(bytes.first_chunk().map_or(0, |it| u64::from_le_bytes(*it)));
            }
            let goes_on = handle(info, bytes, self.body);
            spend(self.body, self.spent);
            match split_first(rest).filter(|next| goes_on && next.0.id() == info.id()) {
                Some(next) => ((info, bytes, rest), count) = (next, count + 1),
                None => return count,
            }
        }
    }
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

/// The info and the payload of the first of some records, and the rest of those.
#[inline]
fn split_first(records: &[u8]) -> Option<(MessageInfo, &[u8], &[u8])> {
    let word = u64::from_le_bytes(*records.first_chunk()?);
    let len = Head::len_of(word);
    let (record, rest) = records.split_at_checked(record_size(len))?;
    Some((MessageInfo(word), record.get(HEAD_LEN..HEAD_LEN + len)?, rest))
}

impl Default for Arrivals {
    fn default() -> Self {
        Self {
            bytes: Vec::new(),
            used: FIRST,
            handled: FIRST,
            marks: Fifo::default(),
            pins: Pins::default(),
            senders: Vec::new(),
            sender: 0,
            is_unusual: false,
            body: Body::Shared,
            spent: Vec::new(),
            repayments: Vec::new(),
            callbacks: VecDeque::new(),
        }
    }
}

/// Filling, inside the engine.
impl Arrivals {
    /// Whether a turn has nothing to do for them.
    pub(crate) fn is_empty(&self) -> bool {
        self.used == FIRST && !self.is_unusual
    }

    #[inline]
    pub(super) fn push_records(&mut self, from: &Arc<Peer>, records: View<'_>) {
        records.copy_to(self.extend(from, records.len()));
    }

    #[inline]
    pub(super) fn push_record(
        &mut self,
        from: &Arc<Peer>,
        head: Head,
        header: View<'_>,
        data: View<'_>,
    ) {
        let at = MessageHeader::room_for(header.len());
        let (word, payload) =
            self.extend(from, record_size(at + data.len())).split_at_mut(HEAD_LEN);
        word.copy_from_slice(&head.word(at + data.len()).to_le_bytes());
        header.copy_to(&mut payload[..header.len()]);
        data.copy_to(&mut payload[at..][..data.len()]);
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        from: &Arc<Peer>,
        info: MessageInfo,
        header: View<'_>,
        body: Body,
    ) {
        let size = record_size(header.len());
        header.copy_to(&mut self.extend(from, size)[HEAD_LEN..][..header.len()]);
        self.marks.push((self.used - size, Mark::Message(info, body)));
    }

    /// Leaves a message's payload in place, if a pin covers it or `pin` gives one.
    #[inline]
    pub(super) fn push_in_place(
        &mut self,
        from: &Arc<Peer>,
        head: Head,
        payload: View<'_>,
        pin: impl FnOnce() -> Option<Pinned>,
    ) -> bool {
        let Some(name) = self.pins.add(payload, pin) else { return false };
        let arg = MessageHeader::from_arg(head.arg).arg();
        let record =
            [Head::new(Kind::Shelved, head.flags, arg).word(8), name].map(u64::to_le_bytes);
        self.extend(from, record_size(8)).copy_from_slice(record.as_flattened());
        true
    }

    /// Makes room for `size` bytes of a sender's records.
    #[inline(always)]
    fn extend(&mut self, from: &Arc<Peer>, size: usize) -> &mut [u8] {
        if !self.senders.last().is_some_and(|last| Arc::ptr_eq(last, from)) {
            self.add_sender(from);
        }
        let at = self.used;
        self.used += size;
        if self.bytes.len() < self.used {
            self.grow();
        }
        &mut self.bytes[at..][..size]
    }

    #[cold]
    fn grow(&mut self) {
        self.bytes.resize(self.used.next_power_of_two(), 0);
        self.is_unusual = true;
    }

    #[inline(never)]
    fn add_sender(&mut self, sender: &Arc<Peer>) {
        if let Some(gone) = self.take_idle_sender().and_then(Arc::into_inner) {
            self.add_callback(move || drop(gone));
        }
        if !self.senders.is_empty() {
            self.marks.push((self.used, Mark::NextSender));
            self.is_unusual = true;
        }
        self.senders.push(sender.clone());
    }

    pub(super) fn take_idle_sender(&mut self) -> Option<Arc<Peer>> {
        self.senders.pop_if(|_| self.used == FIRST)
    }

    pub(super) fn add_callback(&mut self, callback: impl FnOnce() + Send + 'static) {
        self.callbacks.push_back(Box::new(callback));
        self.is_unusual = true;
    }

    #[inline(never)]
    pub(super) fn add_repayment(&mut self, to: &Peer, cost: u64) {
        match self.repayments.last_mut() {
            Some((_, last, sum)) if *last == to.id => *sum = sum.saturating_add(cost),
            _ => self.repayments.push((to.conn, to.id, cost)),
        }
        self.is_unusual = true;
    }

    pub(super) fn call_for_turn(&mut self) {
        self.is_unusual = true;
    }
}

/// Emptying.
impl Arrivals {
    /// How many messages and callbacks are left.
    pub(crate) fn left(&self) -> usize {
        let count_in = |start, end| {
            let first = self.bytes.get(start..end).and_then(split_first);
            iter::successors(first, |it| split_first(it.2)).count()
        };
        let (mut at, mut count) = (self.handled, self.callbacks.len());
        for (place, mark) in self.marks.iter() {
            count += count_in(mem::replace(&mut at, *place), *place);
            if let Mark::Message(info, _) = mark {
                (at, count) = (at + record_size(info.fields().header_len.into()), count + 1);
            }
        }
        count + count_in(at, self.used)
    }

    /// The next messages to handle. After a panic in a handler, they start behind its message.
    #[inline]
    pub(crate) fn next_run(&mut self) -> Option<Run<'_>> {
        let Self { bytes, used, handled, marks, pins, senders, sender, body, spent, .. } = self;
        if handled == used {
            return None;
        }
        let (first, rest, end) = loop {
            let end = marks.front().map_or(*used, |mark| mark.0);
            if let Some((info, bytes, rest)) = bytes.get(*handled..end).and_then(split_first) {
                break ((info, bytes), rest, end);
            }
            *handled = end;
            match marks.pop()?.1 {
                Mark::NextSender => *sender += 1,
                Mark::Message(info, own) => {
                    let len = info.fields().header_len.into();
                    (*body, *handled) = (own, end + record_size(len));
                    break ((info, &bytes[end + HEAD_LEN..][..len]), &[][..], *handled);
                }
            }
        };
        Some(Run { sender: &senders[*sender], pins, first, rest, end, handled, body, spent })
    }

    /// What a handler has left of its message, even if it panicked.
    pub(crate) fn take_spent(&mut self) -> Option<Body> {
        spend(&mut self.body, &mut self.spent);
        self.spent.pop()
    }

    /// Empties them, if all have been handled and there is no more to do. Otherwise it says `false`.
    #[inline]
    pub(crate) fn clear_if_plain(&mut self) -> bool {
        let is_plain = !self.is_unusual && self.spent.is_empty() && self.handled == self.used;
        if is_plain {
            (self.handled, self.used) = (FIRST, FIRST);
            self.pins.clear();
        }
        is_plain
    }

    /// Gives up even the last pin, if all have been handled.
    pub(crate) fn unpin(&mut self) {
        if self.handled == self.used {
            self.pins = Pins::default();
        }
    }

    /// Empties them after the last callback, and gives up the senders. What a burst took goes back.
    pub(crate) fn clear(&mut self) -> impl Iterator<Item = Arc<Peer>> {
        (self.handled, self.used, self.sender, self.is_unusual) = (FIRST, FIRST, 0, false);
        while self.marks.pop().is_some() {}
        self.pins.clear();
        if self.bytes.capacity() + self.marks.capacity() * size_of::<Mark>() > MAX_SPARE_BYTES {
            (self.bytes, self.marks, self.spent) = Default::default();
        }
        self.senders.drain(..)
    }
}

/// Puts a body aside, if the message that was handled has one.
#[inline]
fn spend(body: &mut Body, spent: &mut Vec<Body>) {
    #[inline(never)]
    fn put_aside(body: &mut Body, spent: &mut Vec<Body>) {
        spent.push(mem::take(body));
    }

    if !matches!(body, Body::Shared) {
        put_aside(body, spent);
    }
}
