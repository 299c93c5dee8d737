//! An operation, from its call until all of it has gone out.

use std::ops::Range;

use uct_core::{Atomic, Rights, View, Width};

use super::{Delivery, Envelope, MAX_GATHERED, Outgoing, Resources};
use crate::{
    error::Result,
    link::Class,
    memory::{Cursor, Key, Local, Reduction},
    request::{RequestId, Requests},
    wire::{ContextId, STREAM_FROM},
};

/// The most bytes of a put that its queue entry holds itself.
const SHORT_LEN: usize = 23;

/// What is left to do.
pub(crate) enum Action {
    Put(Cursor),
    ShortPut { bytes: [u8; SHORT_LEN], len: u8 },
    Get(Local),
    Atomic(Atomic),
    Fetch(Box<Fetch>),
    Reduce(Box<Reducing>),
    Send(Box<Outgoing>),
}

pub(crate) struct Fetch {
    pub(crate) atomic: Atomic,
    /// With `None`, the old value becomes the request's.
    pub(crate) into: Option<Local>,
}

pub(crate) struct Reducing {
    pub(crate) reduction: Reduction,
    /// Contiguous. With `fetch` it is one number, whose old value becomes the request's.
    pub(crate) values: Cursor,
    pub(crate) fetch: bool,
}

/// The boxes of the last operations that had one, so that steady traffic allocates nothing.
#[derive(Default)]
pub(crate) struct Spares {
    /// For a payload that is joined from parts.
    pub(crate) payload: Vec<u8>,
    /// For data that are gathered outside the engine.
    pub(crate) gathered: Option<Box<[u8; MAX_GATHERED]>>,
    fetch: Option<Box<Fetch>>,
    message: Option<Box<Outgoing>>,
}

impl Spares {
    pub(crate) fn fetch(&mut self, fetch: Fetch) -> Action {
        let Some(mut spare) = self.fetch.take() else { return Action::Fetch(Box::new(fetch)) };
        *spare = fetch;
        Action::Fetch(spare)
    }

    pub(crate) fn message(
        &mut self,
        envelope: Envelope,
        delivery: Delivery,
        header: &[u8],
        data: Cursor,
    ) -> Action {
        Action::Send(match self.message.take() {
            Some(spare) => spare.reuse(envelope, delivery, header, data),
            None => Outgoing::new(envelope, delivery, header, data),
        })
    }
}

pub(crate) struct Op {
    pub(crate) action: Action,
    /// Where in its region the rest begins.
    pub(crate) offset: usize,
    /// `None` once its call has reported it complete.
    pub(crate) request: Option<RequestId>,
    /// A fence stands before it, and hasn't become the endpoint's barrier yet.
    pub(crate) fenced: bool,
    /// The flag of a put-with-signal: someone is waiting for it, so nothing holds it back.
    pub(crate) signal: bool,
    /// Some of it has gone out.
    pub(crate) begun: bool,
    /// It is too large for the cache.
    pub(super) streaming: bool,
}

impl Op {
    #[inline]
    pub(crate) fn new(action: Action, offset: usize) -> Self {
        let streaming = matches!(&action, Action::Put(data) if data.len() >= STREAM_FROM);
        Self {
            action,
            offset,
            request: None,
            fenced: false,
            signal: false,
            begun: false,
            streaming,
        }
    }

    /// A put of a copy of `data`.
    pub(crate) fn put_copy(data: View<'_>, offset: usize) -> Self {
        Self::new(Self::copy_of(data), offset)
    }

    fn copy_of(data: View<'_>) -> Action {
        let mut bytes = [0; SHORT_LEN];
        let Some(into) = bytes.get_mut(..data.len()) else {
            return Action::Put(Cursor::owning(data.to_vec()));
        };
        data.copy_to(into);
        Action::ShortPut { bytes, len: data.len() as u8 }
    }

    pub(crate) fn into_signal(self) -> Self {
        Self { fenced: true, signal: true, ..self }
    }

    /// The bytes that are still to be moved.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match &self.action {
            Action::Put(data) => data.len(),
            Action::ShortPut { len, .. } => usize::from(*len),
            Action::Get(into) => into.len(),
            Action::Atomic(atomic) => atomic.width.bytes(),
            Action::Fetch(fetch) => fetch.atomic.width.bytes(),
            Action::Reduce(reducing) => reducing.values.len(),
            Action::Send(message) => message.len(),
        }
    }

    pub(crate) fn is_put(&self) -> bool {
        matches!(self.action, Action::Put(_) | Action::ShortPut { .. })
    }

    pub(crate) fn is_get(&self) -> bool {
        matches!(self.action, Action::Get(_))
    }

    pub(crate) fn is_atomic(&self) -> bool {
        matches!(self.action, Action::Atomic(_) | Action::Fetch(_) | Action::Reduce(_))
    }

    pub(crate) fn has_stream_bytes(&self) -> bool {
        let Action::Send(message) = &self.action else { return false };
        matches!(message.envelope, Envelope::Bytes { .. }) && message.len() > 0
    }

    /// Whether it has no bytes to move, and nothing else to do.
    pub(crate) fn is_void(&self) -> bool {
        let is_news = |it: &Outgoing| !matches!(it.envelope, Envelope::Bytes { is_last: false });
        !matches!(&self.action, Action::Send(message) if is_news(message)) && self.len() == 0
    }

    #[inline]
    pub(crate) fn class(&self) -> Class {
        match &self.action {
            Action::Send(message) => message.envelope.class(),
            _ => Class::Ordered,
        }
    }

    /// The next bytes of a put. They are empty at its end, and if its packer may not be called now.
    #[inline]
    pub(super) fn peek(&mut self, requests: &Requests) -> Result<View<'_>> {
        match &mut self.action {
            Action::Put(data) => requests.next_bytes(data, usize::MAX),
            Action::ShortPut { bytes, len } => Ok(bytes[..usize::from(*len)].into()),
            _ => Ok(View::EMPTY),
        }
    }

    /// Its bytes, if it is a put that can be part of a run: one message, with no fence before it.
    #[inline]
    pub(crate) fn as_run_part(&self, lens: &Range<usize>) -> Option<View<'_>> {
        let Action::Put(data) = &self.action else { return None };
        let is_plain = !(self.fenced | self.signal | self.streaming);
        data.whole().filter(|bytes| is_plain && lens.contains(&bytes.len()))
    }

    /// The next contiguous piece of the caller's own memory, for a put or get.
    #[inline]
    pub(super) fn local(&self) -> Local {
        match &self.action {
            Action::Put(data) => data.local(),
            Action::Get(into) => *into,
            _ => Local::EMPTY,
        }
    }

    /// Has the rest of this piece go through the transport's buffers.
    pub(super) fn stop_lending(&mut self) {
        match &mut self.action {
            Action::Put(data) => data.stop_lending(),
            Action::Get(into) => into.stop_lending(),
            _ => {}
        }
    }

    /// `sent` more bytes have gone out.
    #[inline(always)]
    pub(super) fn advance(&mut self, sent: usize, requests: &mut Requests) {
        match &mut self.action {
            Action::Put(data) => data.advance(sent),
            Action::ShortPut { bytes, len } => {
                bytes.copy_within(sent.., 0);
                *len -= sent as u8;
            }
            Action::Get(into) => *into = into.chunk(sent, usize::MAX),
            Action::Reduce(reducing) => reducing.values.advance(sent),
            Action::Atomic(_) | Action::Fetch(_) | Action::Send(_) => {}
        }
        self.offset += sent;
        self.begun = true;
        requests.mark_begun(self.request);
    }

    /// Checks it against its key, for an endpoint to `peer`.
    #[inline]
    pub(crate) fn check(&self, key: &Key, peer: ContextId) -> Result<()> {
        let (right, word) = match &self.action {
            Action::Get(_) => (Rights::READ, None),
            Action::Atomic(atomic) => (Rights::ATOMIC, Some(atomic.width)),
            Action::Fetch(fetch) => (Rights::ATOMIC, Some(fetch.atomic.width)),
            Action::Reduce(reducing) => (Rights::ATOMIC, Some(reducing.reduction.width())),
            _ => (Rights::WRITE, self.signal.then_some(Width::U64)),
        };
        key.check(peer, right, self.offset, self.len())?;
        word.map_or(Ok(()), |width| key.info.check_alignment(self.offset, width))
    }

    /// Whether it needs no more than its queue entry once it has copied what it sends.
    pub(crate) fn is_short(&self) -> bool {
        match &self.action {
            Action::Put(data) => data.is_contiguous() && data.len() <= SHORT_LEN,
            action => matches!(action, Action::ShortPut { .. } | Action::Atomic(_)),
        }
    }

    /// Copies what is left to send, which is contiguous, so that the caller's memory is free.
    pub(crate) fn copy_data(&mut self) {
        let copy = |data: &mut Cursor| {
            if data.is_contiguous() {
                *data = Cursor::owning(data.local().memory().view().to_vec());
            }
        };
        match &mut self.action {
            Action::Put(data) if data.is_contiguous() => {
                self.action = Self::copy_of(data.local().memory().view());
            }
            Action::Reduce(reducing) => copy(&mut reducing.values),
            Action::Send(message) => copy(&mut message.data),
            _ => {}
        }
    }

    /// As [`finish`](Self::finish), once all of it has gone out.
    #[inline(always)]
    pub(crate) fn succeed(self, Resources { requests, spares, .. }: &mut Resources) {
        match self.action {
            Action::Fetch(fetch) => spares.fetch = Some(fetch),
            Action::Send(mut message) => {
                requests.retire(
                    self.request,
                    std::mem::replace(&mut message.data, Local::EMPTY.into()),
                );
                spares.message = Some(message);
            }
            action => return Self { action, ..self }.finish(Ok(()), requests),
        }
        requests.settle(self.request, Ok(()));
    }

    /// Settles the piece of its request that stood for the rest of it.
    #[inline(always)]
    pub(crate) fn finish(self, outcome: Result<()>, requests: &mut Requests) {
        match self.action {
            Action::Put(data) => requests.retire(self.request, data),
            Action::Send(message) => requests.retire(self.request, message.data),
            _ => {}
        }
        requests.settle(self.request, outcome);
    }
}
