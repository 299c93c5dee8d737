//! Active messages, tagged messages and a stream's bytes, at their sender.
//!
//! A short message is one record, and over a transport with windows a somewhat longer one goes whole,
//! shelved or out of line. Any other is an `Open` record and pieces: its header, and then its data, or the
//! description of an offer in their place.

use std::mem;

use uct_core::{ErrorKind, RECORD_ALIGN, View};

use super::{Exchange, Resources, credit::Credit, rendezvous::Outbound};
use crate::{
    error::{Error, Result},
    link::{Class, Link},
    memory::{Cursor, Local},
    request::{RequestId, Requests},
    wire::{Head, Identity, Kind, MAX_BATCH, MessageHeader, flag},
};

/// Up to this length, a copy that joins a message's parts costs less than sending them one by one.
pub(crate) const MAX_GATHERED: usize = 16 << 10;

/// Up to this length a synchronous send brings its data. A receiver can put such a message together.
const MAX_BROUGHT: usize = 32 << 10;
const _: () = assert!(MAX_BROUGHT < MAX_BATCH);

#[derive(Clone, Copy)]
pub(crate) enum Envelope {
    Active { id: u16, wants_reply: bool },
    Tagged(u64),
    Bytes { is_last: bool },
}

impl Envelope {
    pub(crate) fn class(self) -> Class {
        if let Self::Active { .. } = self { Class::Ordered } else { Class::Unordered }
    }

    /// The head of the one record that carries a message.
    #[inline]
    pub(super) fn head(self, header_len: usize) -> Head {
        match self {
            Self::Active { id, wants_reply } => {
                let arg = MessageHeader { id, header_len: header_len as u16 }.arg();
                Head::new(Kind::Message, if wants_reply { flag::REPLY } else { 0 }, arg)
            }
            Self::Tagged(_) => Head::bare(Kind::Tag),
            Self::Bytes { is_last } => {
                Head::new(Kind::Bytes, if is_last { flag::END } else { 0 }, 0)
            }
        }
    }

    /// The payload of the one record that carries a message with this much header and data.
    #[inline]
    pub(crate) fn record_len(self, header_len: usize, data_len: usize) -> usize {
        data_len.saturating_add(match self {
            Self::Active { .. } => MessageHeader::room_for(header_len),
            Self::Tagged(_) => 8,
            Self::Bytes { .. } => 0,
        })
    }
}

/// Whether a message's data go with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery {
    /// They do, unless the worker's threshold or the receiver's limits say otherwise.
    #[default]
    Auto,
    /// They do, unless it is tagged and the receiver's store is full.
    Eager,
    /// They do, and are copied within the call. If there is no room for that, or they aren't contiguous
    /// or pass [`MAX_TRY_LEN`](crate::Endpoint::MAX_TRY_LEN), the error is
    /// [`WouldBlock`](crate::ErrorKind::WouldBlock).
    Copied,
    /// They stay with the sender until the receiver has answered, and the send ends only then.
    Offer,
}

pub(crate) struct Outgoing {
    pub(crate) envelope: Envelope,
    delivery: Delivery,
    /// What is left of each.
    header: Vec<u8>,
    pub(super) data: Cursor,
    /// Zero until it has been opened.
    piece_len: usize,
    /// Taken when it has been opened.
    pub(crate) exchange: Option<Exchange>,
}

impl Outgoing {
    pub(crate) fn new(
        envelope: Envelope,
        delivery: Delivery,
        header: &[u8],
        data: Cursor,
    ) -> Box<Self> {
        let header = header.to_vec();
        Box::new(Self { envelope, delivery, header, data, piece_len: 0, exchange: None })
    }

    /// The same, in the memory of one that has gone out.
    pub(super) fn reuse(
        mut self: Box<Self>,
        envelope: Envelope,
        delivery: Delivery,
        header: &[u8],
        data: Cursor,
    ) -> Box<Self> {
        let mut room = mem::take(&mut self.header);
        header.clone_into(&mut room);
        *self = Self { envelope, delivery, header: room, data, piece_len: 0, exchange: None };
        self
    }

    pub(super) fn len(&self) -> usize {
        self.data.len().saturating_add(self.header.len())
    }

    fn record_len(&self) -> usize {
        self.envelope.record_len(self.header.len(), self.data.len())
    }

    /// Refuses a message that must go whole, and is too long for its receiver.
    pub(crate) fn check(&self, peer: &Identity) -> Result<()> {
        let (len, limit) = (self.len(), peer.max_message);
        if self.delivery != Delivery::Eager
            || len <= limit
            || matches!(self.envelope, Envelope::Bytes { .. })
        {
            return Ok(());
        }
        let message =
            format!("the message has {len} bytes, and the peer's worker takes at most {limit}");
        Err(Error::new(ErrorKind::LimitExceeded, message))
    }
}

#[derive(Default)]
pub(super) struct Sender {
    pub(super) active: Credit<false>,
    pub(super) stored: Credit<true>,
    pub(super) stream: Credit<true>,
    pub(super) offers: Outbound,
    /// The least length at which a message is offered, if the choice is left to the lane.
    offer_active_from: usize,
    offer_tagged_from: usize,
    /// The receiver has been told that it may answer over this connection.
    pub(super) wants_replies: bool,
}

impl Sender {
    /// Picks the thresholds, once the peer is known.
    pub(super) fn meet(&mut self, peer: &Identity, link: &Link, res: &Resources) {
        let host = |identity: &Identity| identity.address().map(|it| it.host.to_vec()).ok();
        let chosen = res.settings.rendezvous_from[usize::from(host(peer) != host(&res.identity))];
        // From here on, the round trip of an offer is a small part of the transfer. Programs that were
        // written for UCX count on a shorter blocking send to end with no receive.
        let caps = &res.ifaces.list()[link.iface()].caps;
        let in_flight = (caps.bandwidth as f64 * caps.latency.as_secs_f64()) as usize;
        let by_lane = in_flight.saturating_mul(16).clamp(256 << 10, 512 << 10);
        let too_long = peer.max_message.saturating_add(1);
        self.offer_active_from = chosen.unwrap_or(usize::MAX).min(too_long);
        self.offer_tagged_from = chosen.unwrap_or(by_lane).min(too_long);
    }

    #[inline]
    pub(super) fn has_credit(&self, envelope: Envelope) -> bool {
        match envelope {
            Envelope::Active { .. } => self.active.has_room(),
            Envelope::Tagged(_) => self.stored.has_room(),
            Envelope::Bytes { .. } => self.stream.has_room(),
        }
    }

    /// Whether a message of `len` bytes may go whole, now.
    #[inline]
    pub(super) fn admits(&self, envelope: Envelope, len: usize) -> bool {
        let goes_whole = match envelope {
            Envelope::Active { .. } => len < self.offer_active_from,
            Envelope::Tagged(_) => len < self.offer_tagged_from,
            Envelope::Bytes { .. } => true,
        };
        goes_whole && self.has_credit(envelope)
    }

    /// Writes a message that is admitted, and whose record fits.
    #[inline(always)]
    pub(super) fn append(
        &mut self,
        envelope: Envelope,
        header: View<'_>,
        data: View<'_>,
        link: &mut Link,
    ) {
        let head = envelope.head(header.len());
        match envelope {
            Envelope::Tagged(tag) => {
                link.append_behind(head, tag.to_le_bytes()[..].into(), 8, data)
            }
            _ => link.append_behind(head, header, envelope.record_len(header.len(), 0), data),
        }
        self.count(envelope, header.len() + data.len(), link);
    }

    /// Has `write` send a message out of line, if it is best sent whole. A transport with no windows
    /// may deliver it in parts, which only an `Open` record lets the receiver place.
    #[inline]
    pub(super) fn write_whole(
        &mut self,
        envelope: Envelope,
        (header_len, data_len): (usize, usize),
        link: &mut Link,
        write: impl FnOnce(&mut Link, Head) -> bool,
    ) -> bool {
        let (len, size) = (
            header_len.saturating_add(data_len),
            MessageHeader::room_for(header_len).saturating_add(data_len),
        );
        let (head, goes_whole) = match envelope {
            Envelope::Tagged(tag) => {
                (Head::new(Kind::Tag, flag::TAG_IN_ARG, tag), link.goes_whole(size))
            }
            // Its pieces would have to be copied together for the handler.
            Envelope::Active { .. } => (envelope.head(header_len), link.is_one_message(size)),
            Envelope::Bytes { .. } => (envelope.head(0), link.goes_whole(size)),
        };
        let is_written =
            link.has_windows() && goes_whole && self.admits(envelope, len) && write(link, head);
        if is_written {
            self.count(envelope, len, link);
        }
        is_written
    }

    /// Whether a synchronous send of `len` bytes brings its data, so that its receive needn't wait for them.
    pub(super) fn brings(&self, len: usize, link: &Link) -> bool {
        len <= MAX_BROUGHT.min(link.max_message() - RECORD_ALIGN)
            && self.admits(Envelope::Tagged(0), len)
            && self.offers.has_room()
    }

    /// Writes such a message, if there is room. `request` then gives the one that its answer settles a
    /// piece of. A failure is the link's news.
    pub(super) fn write_synchronous(
        &mut self,
        (tag, data): (u64, View<'_>),
        link: &mut Link,
        res: &mut Resources,
        request: impl FnOnce(&mut Requests) -> Option<RequestId>,
    ) -> bool {
        let (head, word) =
            (Head::new(Kind::Synchronous, 0, self.offers.next_id()), tag.to_le_bytes());
        let parts = (word[..].into(), data);
        let is_written = link.write_parts(head, parts, &mut res.spares.payload, &mut res.ifaces);
        if is_written {
            self.offers.await_answer(request(&mut res.requests));
            self.count(Envelope::Tagged(tag), data.len(), link);
        }
        is_written
    }

    #[inline]
    fn count(&mut self, envelope: Envelope, len: usize, link: &mut Link) {
        link.mark(envelope.class(), len);
        self.charge(envelope, len);
    }

    #[inline]
    pub(super) fn charge(&mut self, envelope: Envelope, len: usize) {
        match envelope {
            Envelope::Active { wants_reply, .. } => {
                self.wants_replies |= wants_reply;
                self.active.charge(len);
            }
            Envelope::Tagged(_) => self.stored.charge(len),
            Envelope::Bytes { .. } => self.stream.charge(len),
        }
    }

    /// Sends as much of a message as can go now. It says whether any did, and whether all has.
    pub(super) fn send(
        &mut self,
        message: &mut Outgoing,
        request: Option<RequestId>,
        link: &mut Link,
        res: &mut Resources,
    ) -> Result<(bool, bool)> {
        let (class, is_stream) =
            (message.envelope.class(), matches!(message.envelope, Envelope::Bytes { .. }));
        let before = link.position();
        if self.takes_one_record(message, link) {
            let len = message.record_len();
            let has_room = link.reserve(len, &mut res.ifaces)?;
            if has_room {
                let data = message.data.local();
                self.append(
                    message.envelope,
                    message.header[..].into(),
                    data.memory().view(),
                    link,
                );
                request.into_iter().for_each(|it| link.await_departure(it, &mut res.requests));
            }
            return Ok((has_room, has_room));
        }
        if message.piece_len == 0 {
            if let (Envelope::Tagged(tag), Delivery::Offer) = (message.envelope, message.delivery)
                && message.data.is_contiguous()
                && self.brings(message.len(), link)
            {
                let data = message.data.local();
                let is_written =
                    self.write_synchronous((tag, data.memory().view()), link, res, |it| {
                        it.add_piece(request);
                        request
                    });
                return link.error().cloned().map_or(Ok((is_written, is_written)), Err);
            }
            if !is_stream && !self.open(message, request, link, res)? {
                return Ok((false, false));
            }
            message.piece_len = link.piece_len(message.data.len());
        }
        let Resources { ifaces, requests, .. } = res;
        let head = Head::bare(if is_stream { Kind::Bytes } else { Kind::More });
        while message.len() > 0 && (!is_stream || self.stream.has_room()) {
            message.data.join(message.piece_len);
            let piece = match message.header.len() {
                0 => requests.next_bytes(&mut message.data, message.piece_len)?,
                _ => View::from(&message.header[..]).chunk(0, link.max_payload()),
            };
            let len = piece.len();
            if len == 0 || !link.write(head, piece, ifaces)? {
                break;
            }
            link.mark(class, len);
            match message.header.len() {
                0 => message.data.advance(len),
                _ => drop(message.header.drain(..len)),
            }
            if is_stream {
                self.stream.charge(len);
            }
        }
        let mut is_whole = message.len() == 0;
        if let (true, envelope @ Envelope::Bytes { is_last: true }) = (is_whole, message.envelope) {
            is_whole = self.stream.has_room() && link.reserve(0, ifaces)?;
            if is_whole {
                self.append(envelope, View::EMPTY, View::EMPTY, link);
            }
        }
        if let (true, Some(request)) = (is_whole, request) {
            link.await_departure(request, requests);
        }
        Ok((link.position() != before, is_whole))
    }

    fn takes_one_record(&self, message: &Outgoing, link: &Link) -> bool {
        let is_plain = message.piece_len == 0
            && message.exchange.is_none()
            && message.delivery != Delivery::Offer
            && message.data.is_contiguous();
        is_plain
            && message.record_len() <= link.max_payload()
            && self.admits(message.envelope, message.len())
    }

    /// Decides how a message goes, and writes its first record, if there is credit and room.
    fn open(
        &mut self,
        message: &mut Outgoing,
        request: Option<RequestId>,
        link: &mut Link,
        res: &mut Resources,
    ) -> Result<bool> {
        let len = message.len();
        let (mut head, tag, offer_from) = match message.envelope {
            envelope @ Envelope::Active { .. } => {
                let head = Head { kind: Kind::Open, ..envelope.head(message.header.len()) };
                (head, None, self.offer_active_from)
            }
            Envelope::Tagged(tag) => {
                (Head::new(Kind::Open, flag::TAGGED, 0), Some(tag), self.offer_tagged_from)
            }
            Envelope::Bytes { .. } => return Ok(true),
        };
        let is_offer = match message.delivery {
            // An offer can be withdrawn, so a message that was reported complete is never one.
            _ if tag.is_some() && request.is_some() && self.stored.is_full() => true,
            Delivery::Auto => len >= offer_from,
            delivery => delivery == Delivery::Offer,
        };
        let has_credit = match tag {
            None => self.active.has_room(),
            // One with no request had credit when it was accepted, and nothing has been sent since.
            Some(_) => is_offer || request.is_none() || self.stored.has_room(),
        };
        // A short message goes whole or not at all, so that a deadline can take it back.
        let room = len.saturating_add(96).min(link.max_payload());
        if !has_credit
            || (is_offer && !self.offers.has_room())
            || !link.reserve(room, &mut res.ifaces)?
        {
            return Ok(false);
        }
        if is_offer {
            head.flags |= flag::OFFER;
            let data = mem::replace(&mut message.data, Local::EMPTY.into());
            let description =
                self.offers.insert(request, data, (link, res.ifaces.list()), &mut res.requests);
            message.data = Cursor::owning(description);
        }
        let (flags, word) = match message.exchange {
            Some(Exchange::Call(number, _)) => (flag::CALL, number),
            Some(Exchange::Response(number)) => (flag::RESPONSE, number),
            None => (0, tag.unwrap_or(0)),
        };
        head.flags |= flags;
        let words = [message.len() as u64, word].map(u64::to_le_bytes);
        link.append(head, words.as_flattened().into());
        link.mark(message.envelope.class(), 0);
        self.wants_replies |= head.has(flag::REPLY);
        match tag {
            None => self.active.charge(len),
            Some(_) if !is_offer => self.stored.charge(len),
            Some(_) => {}
        }
        Ok(true)
    }
}
