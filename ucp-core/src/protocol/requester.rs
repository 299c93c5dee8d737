//! The origin's side of software RMA: each operation is a record, and a reply acknowledges its own
//! record and all before it.

use uct_core::{Atomic, View};

use super::{Action, Op, Payload, Resources, responder::order_records};
use crate::{
    error::{Error, Result},
    fifo::Fifo,
    link::{Class, Link},
    memory::{Key, Local},
    request::{Completion, Hook, Outcome, RequestId, Requests, value_of},
    wire::{
        Head, Kind, REPLY_WINDOW, SNAPSHOT_LEN, SNAPSHOT_QUOTA, STREAM_FROM, flag, split_record,
        word_at,
    },
};

/// Past this length, a copy at the target costs more than a write's wait for the reply.
const LONGEST_SNAPSHOT: usize = 64 << 10;

// So that the numbers of replies may wrap.
const _: () = assert!(REPLY_WINDOW.is_power_of_two());

#[derive(Default)]
pub(crate) struct Requester {
    /// Records whose replies are due, oldest first, which is the order they come in.
    awaited: Fifo<Awaited>,
    /// The position after the last get that the target may read late, until its reply has come.
    last_open_get: u64,
    /// How many bytes of long gets are still to be read at once, since a write has had to wait for one.
    snapshot_quota: usize,
    /// How many replies have been awaited, ever.
    numbered: u32,
    /// How much of the oldest reply has come.
    received: usize,
}

struct Awaited {
    position: u64,
    len: usize,
    /// Where the bytes go. If it is empty, a word becomes the request's value and the rest is dropped.
    into: Local,
    waiter: Awaiter,
}

/// Who hears that a reply has come.
#[derive(Clone, Copy)]
#[repr(usize)]
pub(crate) enum Awaiter {
    /// Nobody but flushes.
    Nobody,
    /// The reply is one piece of this.
    Request(RequestId),
    /// The reply is all that the operation waits for, so it needs no request.
    Completion(Completion),
}

impl Awaiter {
    pub(crate) fn request(self) -> Option<RequestId> {
        if let Self::Request(request) = self { Some(request) } else { None }
    }

    #[inline]
    fn succeed(self, value: u64, requests: &mut Requests) {
        match self {
            Self::Nobody => {}
            Self::Request(request) => requests.succeed(request, (value, 0)),
            Self::Completion(it) => requests.callbacks.complete(it, Outcome::default),
        }
    }

    fn fail(self, error: &Error, requests: &mut Requests) {
        match self {
            Self::Completion(it) => {
                // As a request, so that it counts among those that have ended.
                let request = requests.open_for(it);
                requests.settle(request, Err(error.clone()));
            }
            _ => requests.settle(self.request(), Err(error.clone())),
        }
    }
}

impl Requester {
    pub(crate) fn awaited(&self) -> usize {
        self.awaited.len()
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.awaited.len() < REPLY_WINDOW
    }

    /// How much of the oldest reply has come.
    pub(crate) fn received(&self) -> usize {
        self.received
    }

    pub(crate) fn last_open_get(&self) -> u64 {
        self.last_open_get
    }

    /// Whether every reply up to `position` has been delivered.
    pub(crate) fn has_replies_through(&self, position: u64) -> bool {
        self.awaited.front().is_none_or(|oldest| oldest.position > position)
    }

    pub(crate) fn has_open_get(&self) -> bool {
        self.last_open_get != 0
    }

    /// The record that was just written brings `len` bytes back. `into` takes as many, or is empty.
    #[inline(always)]
    pub(crate) fn await_reply(
        &mut self,
        link: &mut Link,
        len: usize,
        into: Local,
        waiter: Awaiter,
    ) {
        debug_assert!(len > 0 && [0, len].contains(&into.len()));
        link.expect_reply();
        self.numbered = self.numbered.wrapping_add(1);
        self.awaited.push(Awaited { position: link.position(), len, into, waiter });
    }

    /// Whether every open get up to `position` has been read. If not, a write waits a round trip, so the
    /// next long gets have their target make a copy instead.
    pub(crate) fn lets_write(&mut self, position: u64) -> bool {
        let is_read = self.has_replies_through(position);
        if !is_read {
            // None of it is spent until the open get has its reply, and so all that spent the last.
            self.snapshot_quota = SNAPSHOT_QUOTA;
        }
        is_read
    }

    /// The head of the next get's record.
    #[inline]
    pub(super) fn get_head(&self, len: usize, offset: usize) -> Head {
        Head::new(
            Kind::Get,
            if self.asks_for_snapshot(len) { flag::SNAPSHOT } else { 0 },
            offset as u64,
        )
    }

    #[inline]
    fn asks_for_snapshot(&self, len: usize) -> bool {
        len > SNAPSHOT_LEN
            && len <= self.snapshot_quota.min(LONGEST_SNAPSHOT)
            && !self.has_open_get()
    }

    /// As [`await_reply`](Self::await_reply), for that get.
    #[inline(always)]
    pub(crate) fn await_get(&mut self, link: &mut Link, into: Local, waiter: Awaiter) {
        link.mark(Class::Ordered, into.len());
        if self.asks_for_snapshot(into.len()) {
            self.snapshot_quota -= into.len();
        } else if into.len() > SNAPSHOT_LEN || self.has_open_get() {
            self.last_open_get = link.position();
        }
        self.await_reply(link, into.len(), into, waiter);
    }

    /// Sends as much of an operation as there is room for, and says whether that was all of it.
    pub(super) fn send(
        &mut self,
        op: &mut Op,
        key: &Key,
        link: &mut Link,
        res: &mut Resources,
    ) -> Result<bool> {
        let Resources { ifaces, requests, .. } = res;
        let has_reply = match &op.action {
            Action::Reduce(reducing) => reducing.fetch,
            action => matches!(action, Action::Get(_) | Action::Fetch(_)),
        };
        if (has_reply && !self.has_room()) || !link.try_select(key.info.region, ifaces)? {
            return Ok(false);
        }
        loop {
            let (offset, request, len) = (op.offset, op.request, op.len());
            let mut write_atomic = |atomic: Atomic| {
                let head = Head::atomic(atomic, has_reply, offset);
                link.write_words(head, [atomic.operand, atomic.compare], ifaces)
            };
            let (is_written, sent, into) = match &op.action {
                Action::Get(into) => {
                    let head = self.get_head(len, offset);
                    (link.write_words(head, [len as u64], ifaces)?, len, Some(*into))
                }
                Action::Atomic(atomic) => (write_atomic(*atomic)?, len, None),
                Action::Fetch(fetch) => (write_atomic(fetch.atomic)?, len, fetch.into),
                Action::Reduce(it) => {
                    let kind = if it.fetch { Kind::FetchReduce } else { Kind::Reduce };
                    let head = Head::new(kind, it.reduction.flags(), offset as u64);
                    let values = it.values.local().chunk(0, link.max_payload());
                    (link.write(head, values.memory().view(), ifaces)?, values.len(), None)
                }
                _ => {
                    let flags = if op.streaming { flag::STREAMING } else { 0 };
                    let head = Head::new(Kind::Put, flags, offset as u64);
                    let data = op.peek(requests)?.chunk(0, link.max_message());
                    (!data.is_empty() && link.write(head, data, ifaces)?, data.len(), None)
                }
            };
            if !is_written {
                return Ok(false);
            }
            let into = into.unwrap_or(Local::EMPTY);
            let waiter = request.map_or(Awaiter::Nobody, Awaiter::Request);
            if op.is_get() {
                self.await_get(link, into, waiter);
            } else {
                link.mark(Class::Ordered, if op.is_put() { sent } else { 0 });
                if has_reply {
                    self.await_reply(link, len, into, waiter);
                }
            }
            requests.add_piece(request.filter(|_| has_reply));
            op.advance(sent, requests);
            if sent == len {
                return Ok(true);
            }
        }
    }

    /// Takes the next bytes of the oldest reply.
    pub(super) fn on_data(
        &mut self,
        payload: &mut Payload<'_>,
        link: &mut Link,
        requests: &mut Requests,
    ) -> Result<()> {
        let oldest = self.awaited.front().filter(|it| payload.len() <= it.len - self.received);
        let &Awaited { position, len, into, waiter } =
            oldest.ok_or_else(|| Error::broken_protocol("it sent data that wasn't asked for"))?;
        let mut value = 0;
        self.received += if into.len() > 0 {
            payload.write_to(into.memory().chunk(self.received, usize::MAX), len >= STREAM_FROM)
        } else {
            value = payload.view().map_or(0, value_of);
            payload.discard()
        };
        if self.received == len {
            self.received = 0;
            self.awaited.pop();
            self.note_replies(position, link, requests);
            waiter.succeed(value, requests);
        }
        Ok(())
    }

    /// Takes the records at the start of a view that are each all of a reply, and returns the rest. It
    /// leaves every error to [`on_data`](Self::on_data).
    #[inline]
    pub(super) fn on_whole_replies<'a>(
        &mut self,
        mut records: View<'a>,
        link: &mut Link,
        requests: &mut Requests,
    ) -> View<'a> {
        let mut last = 0;
        if self.received > 0 {
            return records;
        }
        while let Some(word) = word_at(records, 0).filter(|&word| Head::is(word, Kind::Data))
            && let Some((data, rest)) = split_record(word, records)
            && let Some(oldest) = self.awaited.pop_if(|it| it.len == data.len())
        {
            order_records();
            (records, last) = (rest, oldest.position);
            let mut value = 0;
            match oldest.into.len() == data.len() {
                true => oldest.into.memory().copy_from(data),
                false => value = value_of(data),
            }
            oldest.waiter.succeed(value, requests);
        }
        self.note_replies(last, link, requests);
        records
    }

    /// Every reply up to `position` has come.
    #[inline]
    fn note_replies(&mut self, position: u64, link: &mut Link, requests: &mut Requests) {
        if position >= self.last_open_get {
            self.last_open_get = 0;
        }
        link.note_applied(position, requests);
    }

    /// Names the reply that will be awaited next. Only its low bits matter.
    pub(crate) fn next_number(&self) -> u32 {
        self.numbered.wrapping_add(1)
    }

    /// Has nobody hear of a reply, if that is still awaited with this mark.
    #[inline]
    pub(crate) fn unmark(&mut self, number: u32, hook: Hook) {
        let later = self.numbered.wrapping_sub(number) as usize % REPLY_WINDOW;
        if let Some(Awaited { waiter, .. }) = self.awaited.iter_mut().nth_back(later)
            && matches!(waiter, Awaiter::Completion(Completion::AtOnce(its)) if its.is(hook))
        {
            *waiter = Awaiter::Nobody;
        }
    }

    pub(super) fn recall(&mut self, request: RequestId) {
        let its = self.awaited.iter_mut().filter(|it| it.waiter.request() == Some(request));
        its.for_each(|awaited| awaited.into = Local::EMPTY);
    }

    /// The endpoint has ended. Replies that still come go nowhere.
    pub(super) fn abandon(&mut self, error: &Error, requests: &mut Requests) {
        for Awaited { into, waiter, .. } in self.awaited.iter_mut() {
            *into = Local::EMPTY;
            std::mem::replace(waiter, Awaiter::Nobody).fail(error, requests);
        }
    }
}
