//! Bytes that arrive, and the receives that they go to.

use std::{hint, mem};

use uct_core::{View, ViewMut};

use super::MAX_GATHERED;
use crate::{
    error::{Error, Result},
    memory::{Cursor, Local, fill_spare},
    request::{RequestId, Requests},
    wire::Refusal,
};

/// The most that a message's storage runs ahead of its bytes, so that a length alone claims little.
const GROWTH_STEP: usize = 256 << 10;
/// The most bytes that pass at once through the stack, on their way to a list or to nowhere.
const BOUNCE_LEN: usize = 32 << 10;

/// The rest of a record's payload. Each way of taking it says how many bytes that was.
pub(crate) struct Payload<'a> {
    len: usize,
    source: Source<'a>,
}

enum Source<'a> {
    Arrived(View<'a>),
    /// The transport writes what it has to a place that it is given once.
    Arriving(&'a mut dyn FnMut(ViewMut<'_>) -> usize),
    Spent,
}

impl<'a> Payload<'a> {
    pub(crate) fn arrived(bytes: View<'a>) -> Self {
        Self { len: bytes.len(), source: Source::Arrived(bytes) }
    }

    pub(crate) fn arriving(len: usize, fill: &'a mut dyn FnMut(ViewMut<'_>) -> usize) -> Self {
        Self { len, source: Source::Arriving(fill) }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The bytes, if they are all here.
    pub(super) fn view(&self) -> Option<View<'a>> {
        if let Source::Arrived(bytes) = self.source { Some(bytes) } else { None }
    }

    /// Whether any more can be taken now.
    pub(super) fn is_open(&self) -> bool {
        self.len > 0 && !matches!(self.source, Source::Spent)
    }

    /// Takes up to `len` bytes where they lie, if they have arrived.
    fn split(&mut self, len: usize) -> Option<View<'a>> {
        let bytes = self.view()?;
        *self = Self::arrived(bytes.chunk(len, usize::MAX));
        Some(bytes.chunk(0, len))
    }

    #[inline(always)]
    pub(super) fn write_to(&mut self, place: ViewMut<'_>, past_cache: bool) -> usize {
        let place = place.chunk(0, self.len);
        match self.split(place.len()) {
            Some(bytes) if past_cache => place.stream_from(bytes),
            Some(bytes) => place.copy_from(bytes),
            None => return self.fill(place),
        }
        place.len()
    }

    fn fill(&mut self, place: ViewMut<'_>) -> usize {
        let Source::Arriving(fill) = mem::replace(&mut self.source, Source::Spent) else {
            return 0;
        };
        let filled = fill(place).min(place.len());
        self.len -= filled;
        filled
    }

    #[inline(never)]
    fn bounce<R>(&mut self, len: usize, take: impl FnOnce(View<'_>) -> R) -> R {
        let mut bytes = [0; BOUNCE_LEN];
        let filled = self.fill(ViewMut::from(&mut bytes[..]).chunk(0, len.min(self.len)));
        take(bytes[..filled].into())
    }

    /// Takes what is there, and drops it.
    #[inline]
    pub(crate) fn discard(&mut self) -> usize {
        match self.split(usize::MAX) {
            Some(bytes) => bytes.len(),
            None if self.is_open() => self.bounce(usize::MAX, |bytes| bytes.len()),
            None => 0,
        }
    }

    /// The spare room with which [`append_to`](Self::append_to) doesn't grow a vector.
    #[inline]
    pub(super) fn least_room(&self) -> usize {
        if self.view().is_some() { self.len } else { self.len.min(GROWTH_STEP) }
    }

    #[inline]
    pub(super) fn append_to(&mut self, bytes: &mut Vec<u8>) -> Result<usize, Refusal> {
        let len = self.len.min(bytes.capacity() - bytes.len()).max(self.least_room());
        bytes.try_reserve(len).map_err(|_| Refusal::NoMemory)?;
        Ok(fill_spare(bytes, len, |place| self.write_to(place, false)))
    }

    /// Writes as much as the cursor has room for.
    #[inline(always)]
    pub(super) fn write_at(&mut self, cursor: &mut Cursor, may_call: bool) -> (usize, Result<()>) {
        if let Some(bytes) = self.split(cursor.len()) {
            return (bytes.len(), cursor.write(bytes, may_call));
        }
        if cursor.has_packer() {
            return cursor.write_part(self.len, |place| self.fill(place), may_call);
        }
        let (piece, room) = (cursor.local(), cursor.len());
        // A system call for each short piece of a list would cost more than the copy.
        if piece.len() < room.min(self.len).min(BOUNCE_LEN / 4) {
            return self.bounce(room, |bytes| (bytes.len(), cursor.write(bytes, may_call)));
        }
        let filled = self.write_to(piece.memory(), false);
        cursor.advance(filled);
        (filled, Ok(()))
    }
}

/// A buffer that waits for a message, and its request.
pub(crate) struct Receive {
    pub(crate) request: RequestId,
    pub(crate) cursor: Cursor,
}

impl Receive {
    /// Gives it a message of `len` bytes. If that is too long, it ends with nothing written.
    #[inline(always)]
    pub(crate) fn matched(self, len: usize, tag: u64, requests: &mut Requests) -> Option<Self> {
        let Err(error) = self.begin(len, tag, requests) else { return Some(self) };
        self.finish(Err(error), requests);
        None
    }

    fn begin(&self, len: usize, tag: u64, requests: &mut Requests) -> Result<()> {
        requests.set_value(self.request, len as u64, tag);
        requests.mark_begun(Some(self.request));
        self.cursor.check_room(len)
    }

    /// Ends one whose cursor is plain for a whole message.
    #[inline(always)]
    pub(super) fn deliver_plain(
        (request, into): (RequestId, Local),
        data: View<'_>,
        tag: u64,
        requests: &mut Requests,
    ) {
        into.memory().chunk(0, data.len()).copy_from(data);
        if requests.holds_receives() {
            hint::cold_path();
            requests.set_value(request, data.len() as u64, tag);
            return requests.end_receive(request, Local::EMPTY.into(), Ok(()));
        }
        requests.succeed(request, (data.len() as u64, tag));
    }

    /// Ends it with a whole message.
    #[inline(always)]
    pub(crate) fn deliver(self, data: View<'_>, tag: u64, requests: &mut Requests) {
        if !self.cursor.is_plain_for(data.len()) {
            return self.deliver_by_cursor(data, tag, requests);
        }
        Self::deliver_plain((self.request, self.cursor.into_local()), data, tag, requests);
    }

    #[cold]
    #[inline(never)]
    fn deliver_by_cursor(mut self, data: View<'_>, tag: u64, requests: &mut Requests) {
        let outcome = self.begin(data.len(), tag, requests);
        let outcome = outcome.and_then(|()| self.cursor.write(data, requests.may_call()));
        self.finish(outcome, requests);
    }

    #[inline(always)]
    pub(crate) fn finish(mut self, outcome: Result<()>, requests: &mut Requests) {
        if outcome.is_err() {
            self.cursor.discard();
        }
        requests.end_receive(self.request, self.cursor, outcome);
    }
}

/// A message that comes in pieces, to a receive or to nowhere.
pub(super) struct PartialReceive {
    receive: Option<Receive>,
    left: usize,
    /// Its sender may have packed it whole, and then cut it anywhere.
    is_short: bool,
}

impl PartialReceive {
    pub(super) fn new(receive: Option<Receive>, len: usize) -> Self {
        Self { receive, left: len, is_short: len <= MAX_GATHERED }
    }

    pub(super) fn left(&self) -> usize {
        self.left
    }

    /// Takes a payload of at most what is left, and says whether the message is whole now.
    pub(super) fn take(&mut self, payload: &mut Payload<'_>, requests: &mut Requests) -> bool {
        let may_unpack = requests.may_call() && (!self.is_short || payload.len() == self.left);
        let (taken, outcome) = match &mut self.receive {
            Some(receive) => payload.write_at(&mut receive.cursor, may_unpack),
            None => (payload.discard(), Ok(())),
        };
        self.left -= taken;
        if self.left == 0 || outcome.is_err() {
            self.end(outcome, requests);
        }
        self.left == 0
    }

    /// Ends the receive. The rest of the message goes nowhere.
    pub(super) fn end(&mut self, outcome: Result<()>, requests: &mut Requests) {
        if let Some(receive) = self.receive.take() {
            receive.finish(outcome, requests);
        }
    }

    pub(super) fn recall(&mut self, request: RequestId, error: &Error, requests: &mut Requests) {
        if self.receive.as_ref().is_some_and(|receive| receive.request == request) {
            self.end(Err(error.clone()), requests);
        }
    }
}
