//! The origin's side of software RMA: each operation is a record, and a reply acknowledges its own
//! record and all before it.

use std::collections::VecDeque;

use uct_core::{Atomic, View};

use super::{Action, Op, Payload, Resources};
use crate::{
    error::{Error, Result},
    link::{Class, Link},
    memory::Key,
    request::{Fragment, RequestId, Requests},
    wire::{Head, Kind, REPLY_WINDOW, SNAPSHOT_LEN, STREAM_FROM, flag},
};

#[derive(Default)]
pub(crate) struct Requester {
    /// Records whose replies are due, oldest first, which is the order they come in.
    awaited: VecDeque<Awaited>,
    /// The position after the last get that the target may read late, until its reply has come.
    last_open_get: u64,
    /// How much of the oldest reply has come.
    received: usize,
}

struct Awaited {
    position: u64,
    fragment: Fragment,
    len: usize,
}

impl Requester {
    pub(crate) fn awaited(&self) -> usize {
        self.awaited.len()
    }

    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        self.awaited.len() < REPLY_WINDOW
    }

    #[inline(always)]
    pub(crate) fn last_open_get(&self) -> u64 {
        self.last_open_get
    }

    /// Whether every reply up to `position` has been delivered.
    #[inline(always)]
    pub(crate) fn has_replies_through(&self, position: u64) -> bool {
        self.awaited.front().is_none_or(|oldest| oldest.position > position)
    }

    #[inline(always)]
    pub(crate) fn has_open_get(&self) -> bool {
        self.last_open_get != 0
    }

    /// The record that was just written brings `len` bytes back.
    #[inline(always)]
    pub(crate) fn await_reply(&mut self, link: &mut Link, fragment: Fragment, len: usize) {
        link.expect_reply();
        self.awaited.push_back(Awaited { position: link.position(), fragment, len });
    }

    /// The same for a get.
    #[inline(always)]
    pub(crate) fn await_get(&mut self, link: &mut Link, fragment: Fragment, len: usize) {
        link.mark(Class::Ordered, len);
        if len > SNAPSHOT_LEN || self.has_open_get() {
            self.last_open_get = link.position();
        }
        self.await_reply(link, fragment, len);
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
                    let head = Head::new(Kind::Get, 0, offset as u64);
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
            let fragment = Fragment { request, into };
            if op.is_get() {
                self.await_get(link, fragment, len);
            } else {
                link.mark(Class::Ordered, if op.is_put() { sent } else { 0 });
                if has_reply {
                    self.await_reply(link, fragment, len);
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
    #[inline(always)]
    pub(super) fn on_data(
        &mut self,
        payload: &mut Payload<'_>,
        link: &mut Link,
        requests: &mut Requests,
    ) -> Result<()> {
        let oldest = self.awaited.front().filter(|it| payload.len() <= it.len - self.received);
        let &Awaited { fragment, len, .. } =
            oldest.ok_or_else(|| Error::broken_protocol("it sent data that wasn't asked for"))?;
        let received = self.received
            + match &fragment.into {
                Some(into) => payload
                    .write_to(into.memory().chunk(self.received, usize::MAX), len >= STREAM_FROM),
                None => {
                    if let Some(word) = payload.view() {
                        fragment.deliver(word, requests);
                    }
                    payload.discard()
                }
            };
        if received < len {
            self.received = received;
            return Ok(());
        }
        self.received = 0;
        self.finish(link, requests)?;
        requests.settle(fragment.request, Ok(()));
        Ok(())
    }

    /// As `on_data`, for a record.
    #[inline(always)]
    pub(super) fn on_record(
        &mut self,
        data: View<'_>,
        link: &mut Link,
        requests: &mut Requests,
    ) -> Result<()> {
        match self.awaited.front() {
            Some(&Awaited {
                fragment: Fragment { request: Some(request), into: Some(into) },
                ..
            }) if into.len() == data.len() && self.received == 0 => {
                self.finish(link, requests)?;
                into.memory().copy_from(data);
                requests.succeed(request, (0, 0));
                Ok(())
            }
            _ => self.on_piece(data, link, requests),
        }
    }

    #[inline(never)]
    fn on_piece(&mut self, data: View<'_>, link: &mut Link, requests: &mut Requests) -> Result<()> {
        self.on_data(&mut Payload::arrived(data), link, requests)
    }

    /// All of the oldest reply has come.
    #[inline(always)]
    fn finish(&mut self, link: &mut Link, requests: &mut Requests) -> Result<()> {
        let Some(Awaited { position, .. }) = self.awaited.pop_front() else { return Ok(()) };
        if position == self.last_open_get {
            self.last_open_get = 0;
        }
        link.acknowledge(position, requests)
    }

    pub(super) fn recall(&mut self, request: RequestId) {
        self.awaited.iter_mut().for_each(|awaited| awaited.fragment.recall(request));
    }

    /// The endpoint has ended. Replies that still come go nowhere.
    pub(super) fn abandon(&mut self, error: &Error, requests: &mut Requests) {
        for Awaited { fragment, .. } in &mut self.awaited {
            std::mem::replace(fragment, Fragment { request: None, into: None })
                .fail(error, requests);
        }
    }
}
