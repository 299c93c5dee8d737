//! Active messages, tagged messages and a stream's bytes, at their receiver: put together from their
//! pieces, and matched, stored or queued for a handler.

use std::{collections::VecDeque, mem, sync::Arc};

use uct_core::{Pinned, RECORD_ALIGN, View};

use super::{
    Body, Contents, IncomingCall, IncomingOffer, MessageInfo, Payload, Peer, Receive, Resources,
    Takes, Unexpected,
    calls::Calls,
    credit::{BILL_FROM, Debt, cost},
    inbox::{Inbox, MAX_SHARED},
    payload::PartialReceive,
    rendezvous::Inbound,
    responder::order_records,
};
use crate::{
    error::{Error, Result},
    link::Link,
    request::{RequestId, Requests},
    wire::{
        Head, Kind, MAX_HEADER, MAX_OFFERS, MessageHeader, Refusal, flag, record_size, skip,
        word_at,
    },
};

/// The code that refuses an offer that is longer than its handler's worker takes whole. It is UCX's for
/// a truncated message.
const TOO_LONG: i32 = -9;

#[derive(Default)]
pub(super) struct Receiver {
    pub(super) active: Debt<false>,
    pub(super) stored: Debt<true>,
    pub(super) stream: Debt<true>,
    pub(super) offers: Inbound,
    /// This end's own, whose responses come here.
    pub(super) calls: Calls,
    partial: Option<Partial>,
    /// Active messages from an offer on whose handler needs its data, oldest first.
    held: VecDeque<Held>,
    /// A piece of the stream is coming in parts.
    is_in_piece: bool,
}

struct Partial {
    head: Head,
    tag: u64,
    len: usize,
    into: Destination,
}

enum Destination {
    Receive(PartialReceive),
    Storage { header: Vec<u8>, data: Vec<u8> },
}

struct Held {
    head: Head,
    header: Vec<u8>,
    body: Body,
    /// The length that the body will have.
    len: usize,
}

/// Checks the id and the lengths of an active message of `len` bytes.
#[inline]
fn check_message(head: Head, len: usize, limit: usize, res: &Resources) -> Result<(), Refusal> {
    let MessageHeader { id, header_len } = MessageHeader::from_arg(head.arg);
    res.inbox.takes(id)?;
    if usize::from(header_len) > len.min(MAX_HEADER) || len > limit {
        return Err(Refusal::Malformed);
    }
    Ok(())
}

/// The same for one that is a payload of `len` bytes. It returns the lengths of its header and its data.
#[inline(always)]
fn check_record(head: Head, len: usize, res: &Resources) -> Result<(usize, usize), Refusal> {
    let header_len = MessageHeader::from_arg(head.arg).header_len.into();
    let data_len =
        len.checked_sub(MessageHeader::room_for(header_len)).ok_or(Refusal::Malformed)?;
    check_message(head, header_len + data_len, res.settings.max_message, res)?;
    Ok((header_len, data_len))
}

#[inline(never)]
fn match_or_keep(
    tag: u64,
    data: View<'_>,
    pin: impl FnOnce() -> Option<Pinned>,
    res: &mut Resources,
) {
    match res.matcher.take_receive(tag) {
        Some(receive) => receive.deliver(data, tag, &mut res.requests),
        None => res.matcher.keep_data((tag, data), pin, &mut res.store),
    }
}

impl Receiver {
    pub(super) fn is_idle(&self) -> bool {
        self.partial.is_none() && self.offers.pulls() == 0
    }

    /// Checks an active message of `len` bytes, and its credit.
    fn admit(&self, head: Head, len: usize, res: &Resources) -> Result<(), Refusal> {
        let limit = match head.has(flag::OFFER) {
            true => {
                usize::from(MessageHeader::from_arg(head.arg).header_len) + Inbound::MAX_DESCRIPTION
            }
            false => res.settings.max_message,
        };
        check_message(head, len, limit, res)?;
        self.active.admit()
    }

    /// Checks a call or a response, neither of which is ever tagged or offered.
    fn admit_exchange(&self, head: Head, len: usize, res: &Resources) -> Result<(), Refusal> {
        match head.flags & !flag::REPLY {
            flag::CALL if self.offers.open() < MAX_OFFERS => self.admit(head, len, res),
            flag::RESPONSE if head.arg == 0 && len <= res.settings.max_message => {
                self.active.admit()
            }
            _ => Err(Refusal::Malformed),
        }
    }

    /// Takes the short active messages at the start of some records, and returns the rest.
    /// It leaves every error to [`on_message`](Self::on_message).
    #[inline(always)]
    pub(super) fn on_short_messages<'a>(
        &mut self,
        records: View<'a>,
        from: &Arc<Peer>,
        res: &mut Resources,
    ) -> View<'a> {
        if !self.held.is_empty() || self.active.admit().is_err() {
            return records;
        }
        let (mut rest, mut unbilled) = (records, self.active.unbilled());
        let mut word = word_at(rest, 0).unwrap_or(0);
        'run: while Head::is(word, Kind::Message)
            && let (head, len) =
                (Head::new(Kind::Message, 0, Head::arg_of(word)), Head::len_of(word))
            && let Ok((header_len, data_len @ ..=MAX_SHARED)) = check_record(head, len, res)
        {
            // Messages that start alike need no checks of their own.
            let checked = word;
            while word == checked {
                let Some(after) = skip(rest, record_size(len)) else { break 'run };
                (rest, unbilled) = (after, unbilled + cost(header_len + data_len));
                word = word_at(rest, 0).filter(|_| unbilled < BILL_FROM).unwrap_or(0);
            }
        }
        let taken = records.chunk(0, records.len() - rest.len());
        if !taken.is_empty() {
            order_records();
            res.inbox.push_records(from, taken);
            self.note_unbilled(unbilled, from, res);
        }
        rest
    }

    /// Takes any active message that has come whole.
    pub(super) fn on_message(
        &mut self,
        head: Head,
        payload: View<'_>,
        pin: impl FnOnce() -> Option<Pinned>,
        from: &Arc<Peer>,
        res: &mut Resources,
    ) -> Result<(), Refusal> {
        let (header_len, len) = check_record(head, payload.len(), res)?;
        let parts = (payload.chunk(0, header_len), payload.chunk(payload.len() - len, len));
        let push = |inbox: &mut Inbox| inbox.push_in_place(from, head, payload, pin);
        self.take_whole(head, parts, push, from, res)
    }

    /// The same from this worker's own endpoint, as its header and data. An error changes nothing.
    pub(super) fn on_own_message(
        &mut self,
        head: Head,
        parts: (View<'_>, View<'_>),
        from: &Arc<Peer>,
        res: &mut Resources,
    ) -> Result<(), Refusal> {
        check_message(head, parts.0.len() + parts.1.len(), res.settings.max_message, res)?;
        self.take_whole(head, parts, |inbox| inbox.push_if_short(from, head, parts), from, res)
    }

    /// Its data get storage of their own, unless `push` can take it without.
    #[inline]
    fn take_whole(
        &mut self,
        head: Head,
        (header, data): (View<'_>, View<'_>),
        push: impl FnOnce(&mut Inbox) -> bool,
        from: &Arc<Peer>,
        res: &mut Resources,
    ) -> Result<(), Refusal> {
        self.active.admit()?;
        let (header_len, len) = (header.len(), data.len());
        if !self.held.is_empty() {
            self.active.charge(header_len + len);
            let (header, body) = (header.to_vec(), Body::Own(data.to_vec()));
            self.held.push_back(Held { head, header, body, len });
            return Ok(());
        }
        if !push(&mut res.inbox) {
            let mut bytes = res.store.buffers.take(len);
            data.append_to(&mut bytes);
            res.inbox.push(from, MessageInfo::of(head), header, Body::Own(bytes));
        }
        self.note_unbilled(self.active.unbilled() + cost(header_len + len), from, res);
        Ok(())
    }

    fn note_unbilled(&mut self, total: u64, from: &Peer, res: &mut Resources) {
        if self.active.bill(total) {
            res.inbox.repay_later(from, total);
        }
    }

    fn release(
        &mut self,
        Held { head, header, body, len }: Held,
        from: &Arc<Peer>,
        res: &mut Resources,
    ) {
        let kept = if let Body::Offer(_) = body { 0 } else { len };
        res.inbox.repay_later(from, cost(header.len().saturating_add(kept)));
        res.inbox.push(from, MessageInfo::of(head), header[..].into(), body);
    }

    #[inline]
    pub(super) fn on_tag(
        &mut self,
        head: Head,
        payload: View<'_>,
        pin: impl FnOnce() -> Option<Pinned>,
        res: &mut Resources,
    ) -> Result<(), Refusal> {
        let (tag, data) = match head.has(flag::TAG_IN_ARG) {
            true => (head.arg, payload),
            false => (word_at(payload, 0).ok_or(Refusal::Malformed)?, payload.chunk(8, usize::MAX)),
        };
        self.stored.take_record(data.len())?;
        match res.matcher.take_plain_receive(tag, data.len()) {
            Some(receive) => Receive::deliver_plain(receive, data, tag, &mut res.requests),
            None => match_or_keep(tag, data, pin, res),
        }
        Ok(())
    }

    pub(super) fn on_synchronous(
        &mut self,
        head: Head,
        payload: View<'_>,
        (from, link): (&Peer, &mut Link),
        res: &mut Resources,
    ) -> Result<(), Refusal> {
        let (tag, data) =
            word_at(payload, 0).zip(skip(payload, RECORD_ALIGN)).ok_or(Refusal::Malformed)?;
        self.stored.take_record(data.len())?;
        let mut offer = self.offers.admit(head.arg, data.len(), from)?;
        if let Some(receive) = res.matcher.take_receive(tag) {
            self.offers.decline(&offer, 0);
            // First, so that the sender goes on during the copy. A failure is the link's news.
            let _ = self.offers.send_answers(link, &mut res.ifaces);
            receive.deliver(data, tag, &mut res.requests);
        } else {
            offer.brought = res.store.buffers.take(data.len());
            data.append_to(&mut offer.brought);
            res.matcher.keep(
                Unexpected { tag, contents: Contents::Offered(Box::new(offer)) },
                &mut res.store,
            );
        }
        Ok(())
    }

    pub(super) fn on_open(
        &mut self,
        head: Head,
        payload: View<'_>,
        from: &Arc<Peer>,
        res: &mut Resources,
    ) -> Result<(), Refusal> {
        let (None, Some(len), Some(tag)) =
            (&self.partial, word_at(payload, 0), word_at(payload, 1))
        else {
            return Err(Refusal::Malformed);
        };
        let (len, mut receive) = (len as usize, None);
        let is_eager = !head.has(flag::OFFER);
        let longest = if is_eager { res.settings.max_message } else { Inbound::MAX_DESCRIPTION };
        if head.has(flag::CALL) || head.has(flag::RESPONSE) {
            self.admit_exchange(head, len, res)?;
        } else if !head.has(flag::TAGGED) {
            self.admit(head, len, res)?;
        } else if head.arg != 0 || len > longest {
            return Err(Refusal::Malformed);
        } else if is_eager {
            self.stored.admit()?;
            self.stored.charge(len);
            receive = res.matcher.take_receive(tag);
        }
        let into = match receive {
            Some(receive) => Destination::Receive(PartialReceive::new(
                receive.matched(len, tag, &mut res.requests),
                len,
            )),
            None => {
                let header_len = MessageHeader::from_arg(head.arg).header_len.into();
                let data = res.store.buffers.take(len.saturating_sub(header_len));
                Destination::Storage { header: Vec::new(), data }
            }
        };
        self.partial = Some(Partial { head, tag, len, into });
        if len == 0 { self.on_more(&mut Payload::arrived(View::EMPTY), from, res) } else { Ok(()) }
    }

    /// No piece holds both header and data.
    pub(super) fn on_more(
        &mut self,
        payload: &mut Payload<'_>,
        from: &Arc<Peer>,
        res: &mut Resources,
    ) -> Result<(), Refusal> {
        let partial = self.partial.as_mut().ok_or(Refusal::Malformed)?;
        let is_whole = match &mut partial.into {
            Destination::Receive(receive) if payload.len() > receive.left() => {
                return Err(Refusal::Malformed);
            }
            Destination::Receive(receive) => receive.take(payload, &mut res.requests),
            Destination::Storage { header, data } => {
                let header_len = usize::from(MessageHeader::from_arg(partial.head.arg).header_len);
                let (bytes, len) = match header.len() < header_len {
                    true => (&mut *header, header_len),
                    false => (&mut *data, partial.len - header_len),
                };
                if payload.len() > len - bytes.len() {
                    return Err(Refusal::Malformed);
                }
                payload.append_to(bytes)?;
                header.len() + data.len() == partial.len
            }
        };
        match self.partial.take_if(|_| is_whole) {
            Some(Partial { head, tag, len, into: Destination::Storage { data, .. } })
                if head.has(flag::RESPONSE) =>
            {
                self.active.charge(len);
                self.active.pay(cost(len));
                self.calls.end(tag, Ok(data), &mut res.requests);
                Ok(())
            }
            Some(Partial { head, tag, into: Destination::Storage { header, data }, .. }) => {
                let body = match head.has(flag::OFFER) {
                    true => {
                        let offer = self.offers.admit_described(&data, from, res.ifaces.list())?;
                        res.store.buffers.give(data);
                        Err(Box::new(offer))
                    }
                    false => Ok(data),
                };
                if head.has(flag::TAGGED) {
                    let contents = body.map_or_else(Contents::Offered, Contents::Copied);
                    self.match_whole(Unexpected { tag, contents }, res);
                    return Ok(());
                }
                self.queue_whole((head, tag), header, body, from, res)
            }
            _ => Ok(()),
        }
    }

    fn match_whole(&mut self, message: Unexpected, res: &mut Resources) {
        let Some(receive) = res.matcher.take_receive(message.tag) else {
            return res.matcher.keep(message, &mut res.store);
        };
        match message.contents.data() {
            Ok(data) => receive.deliver(data, message.tag, &mut res.requests),
            Err(offer) => self.offers.take(offer, message.tag, receive, &mut res.requests),
        }
        message.contents.recycle(&mut res.store);
    }

    fn queue_whole(
        &mut self,
        (head, number): (Head, u64),
        header: Vec<u8>,
        body: Result<Vec<u8>, Box<IncomingOffer>>,
        from: &Arc<Peer>,
        res: &mut Resources,
    ) -> Result<(), Refusal> {
        let len = body.as_ref().map_or_else(|offer| offer.len, Vec::len);
        self.active.charge(header.len() + len);
        let body = match body {
            Ok(data) if head.has(flag::CALL) => Body::Call(Box::new((
                IncomingCall { conn: from.conn, peer: from.id, number },
                data,
            ))),
            Ok(data) => Body::Own(data),
            Err(offer) if res.inbox.takes(MessageInfo::of(head).id())? == Takes::OffersToo => {
                // Its data take no room here.
                self.active.pay(len as u64);
                Body::Offer(offer)
            }
            Err(offer) if header.len() + len > res.settings.max_message => {
                self.offers.decline(&offer, TOO_LONG);
                self.active.pay(cost(header.len() + len));
                return Ok(());
            }
            Err(offer) => {
                if len == 0 {
                    self.offers.decline(&offer, 0)
                } else {
                    self.offers.take_for_held(&offer)
                }
                Body::Own(Vec::new())
            }
        };
        let message = Held { head, header, body, len };
        if self.held.is_empty() && message.body.len() == len {
            self.release(message, from, res);
        } else {
            self.held.push_back(message);
        }
        Ok(())
    }

    pub(super) fn on_bulk(
        &mut self,
        payload: &mut Payload<'_>,
        from: &Arc<Peer>,
        res: &mut Resources,
    ) -> Result<()> {
        let lacking = match self.held.front_mut() {
            Some(Held { body: Body::Own(bytes), .. }) => Some(bytes),
            _ => None,
        };
        self.offers.on_bulk(payload, lacking, &mut res.requests)?;
        while let Some(held) = self.held.pop_front_if(|held| held.body.len() == held.len) {
            self.release(held, from, res);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn on_bytes(
        &mut self,
        head: Head,
        payload: &mut Payload<'_>,
        from: &Peer,
        res: &mut Resources,
    ) -> Result<(), Refusal> {
        if !self.is_in_piece {
            self.stream.admit()?;
            self.stream.charge(payload.len());
        }
        res.streams.on_bytes(from.pair, payload, &mut res.store, &mut res.requests)?;
        self.is_in_piece = payload.len() > 0;
        if head.has(flag::END) && !self.is_in_piece {
            res.streams.on_end(from.pair, &mut res.store, &mut res.requests);
        }
        Ok(())
    }

    /// Ends a receive that a message is coming to, and drops the rest of that.
    pub(super) fn recall(&mut self, request: RequestId, error: &Error, requests: &mut Requests) {
        if let Some(Partial { into: Destination::Receive(receive), .. }) = &mut self.partial {
            receive.recall(request, error, requests);
        }
        self.offers.recall(request, error, requests);
    }

    /// The sender's endpoint has ended: what is unfinished stays so, and its offers are void.
    pub(super) fn void(&mut self, error: &Error, from: &Arc<Peer>, res: &mut Resources) {
        if let Some(Partial { into: Destination::Receive(mut receive), .. }) = self.partial.take() {
            receive.end(Err(error.clone()), &mut res.requests);
        }
        if self.offers.open() > 0 {
            res.matcher.forget_offers(from.id, &mut res.store);
        }
        self.offers.void(error, &mut res.requests);
        self.calls.fail_all(error, &mut res.requests);
        for held in mem::take(&mut self.held).into_iter().filter(|it| it.body.len() == it.len) {
            self.release(held, from, res);
        }
    }
}
