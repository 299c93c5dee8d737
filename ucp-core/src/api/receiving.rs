//! Receives: of tagged messages, of claimed ones, and of a stream's bytes.
#![expect(unsafe_code, reason = "each form keeps its memory valid for the engine in its own way")]

use std::{
    fmt,
    mem::{self, ManuallyDrop},
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
};

use uct_core::{ConnId, ViewMut};

use super::{
    Request, Value, Worker,
    request::{finish_or_recall, sealed::FromBits},
};
use crate::{
    engine::Engine,
    error::Result,
    memory::{Buffer, Cursor, Local},
    protocol::{Contents, Unexpected},
    request::{RequestId, Started},
    runtime::{Deadline, Shared},
};

/// The tags that a receive matches. A `u64` converts to the set of just that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tags {
    pub(super) tag: u64,
    pub(super) mask: u64,
}

impl Tags {
    /// Every tag.
    pub const ANY: Self = Self::masked(0, 0);

    /// Those that equal `tag` in the bits that `mask` has set.
    #[inline]
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag, mask }
    }
}

impl From<u64> for Tags {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }
}

/// What a receive or a probe has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The tag of a tagged message, the id of an active one, and zero for a stream.
    pub tag: u64,
    /// The length in bytes.
    pub len: usize,
}

impl Value for Received {}

impl FromBits for Received {
    const AWAITS_ENDPOINTS: bool = false;

    #[inline]
    fn from_bits(len: u64) -> Self {
        Self::from_parts(len, 0)
    }

    #[inline]
    fn from_parts(len: u64, tag: u64) -> Self {
        Self { tag, len: len as usize }
    }
}

/// Tagged messages. A receive takes the oldest that it matches, from any peer, and a message goes to
/// the oldest receive that matches it.
///
/// A message longer than its receive's buffer is dropped, and the receive fails with
/// [`Truncated`](crate::ErrorKind::Truncated).
impl Worker {
    /// Waits for a [tagged message](crate::Endpoint::send_tagged).
    ///
    /// If the deadline passes before one has matched, none is taken, as [`Error::was_taken_back`] says.
    ///
    /// [`Error::was_taken_back`]: crate::Error::was_taken_back
    pub fn receive(
        &self,
        tags: impl Into<Tags>,
        into: &mut [u8],
        deadline: impl Into<Deadline>,
    ) -> Result<Received> {
        let Tags { tag, mask } = tags.into();
        receive_borrowing(self.shared(), into, deadline.into(), |engine, into| {
            engine.receive_tagged(tag, mask, into)
        })
    }

    /// Starts a [`receive`](Self::receive) of up to the buffer's length.
    pub fn start_receive(&self, tags: impl Into<Tags>, into: impl Into<Buffer>) -> Receiving {
        let Tags { tag, mask } = tags.into();
        Receiving::start(self.shared(), None, into.into(), |engine, into| {
            engine.receive_tagged(tag, mask, into)
        })
    }

    /// The message that a receive would take, if it has arrived. It makes no progress.
    pub fn probe(&self, tags: impl Into<Tags>) -> Option<Received> {
        let Tags { tag, mask } = tags.into();
        self.shared().peek().ok()?.probe(tag, mask).map(|(tag, len)| Received { tag, len })
    }

    /// As [`probe`](Self::probe), but no other receive can take the message afterwards.
    pub fn claim(&self, tags: impl Into<Tags>) -> Option<Claimed> {
        let Tags { tag, mask } = tags.into();
        let message = self.shared().enter_to_post().ok()?.claim(tag, mask)?;
        Some(Claimed::new(self.shared(), message))
    }
}

fn receive_borrowing(
    worker: &Arc<Shared>,
    into: &mut [u8],
    deadline: Deadline,
    post: impl FnOnce(&mut Engine, Cursor) -> RequestId,
) -> Result<Received> {
    // SAFETY: the borrow outlasts `finish_or_recall`.
    let into = unsafe { Local::borrowed(ViewMut::from(into).view()) };
    let request = post(&mut *worker.enter_to_post()?, into.into());
    let outcome =
        finish_or_recall(worker, request, deadline, &|engine| engine.recall_receive(request))?;
    outcome.error.map_or(Ok(Received::from_parts(outcome.value, outcome.tag)), Err)
}

/// The right to the data of one message, which may still be with their sender.
///
/// Dropping it drops the message, and its sender isn't told of any fault.
#[must_use = "dropping it drops the message"]
pub struct Claimed {
    worker: Arc<Shared>,
    message: Unexpected,
}

impl Claimed {
    pub(super) fn new(worker: &Arc<Shared>, message: Unexpected) -> Self {
        Self { worker: worker.clone(), message }
    }

    pub(super) fn take(&mut self) -> Unexpected {
        Unexpected {
            tag: self.message.tag,
            contents: mem::replace(&mut self.message.contents, Contents::Copied(Vec::new())),
        }
    }

    pub(super) fn worker(&self) -> &Arc<Shared> {
        &self.worker
    }

    /// Its tag and length.
    pub fn info(&self) -> Received {
        Received { tag: self.message.tag, len: self.message.contents.len() }
    }

    /// Waits for the data. If the deadline passes, the rest of them is dropped.
    pub fn receive(mut self, into: &mut [u8], deadline: impl Into<Deadline>) -> Result<Received> {
        let message = self.take();
        receive_borrowing(&self.worker, into, deadline.into(), |engine, into| {
            engine.receive_claimed(message, into)
        })
    }

    /// Starts a [`receive`](Self::receive) of up to the buffer's length.
    pub fn start_receive(mut self, into: impl Into<Buffer>) -> Receiving {
        let message = self.take();
        Receiving::start(&self.worker, None, into.into(), |engine, into| {
            engine.receive_claimed(message, into)
        })
    }

    /// Drops the message. If it is an offer and `code` isn't zero, its send fails with
    /// [`Refused`](crate::ErrorKind::Refused) and that [code](crate::Error::code).
    pub fn decline(mut self, code: i32) {
        self.answer(code);
    }

    #[inline]
    fn answer(&mut self, code: i32) {
        if let Contents::Offered(offer) = self.take().contents {
            drop(self.worker.enter().map(|mut engine| engine.decline_offer(&offer, code)));
        }
    }
}

impl Drop for Claimed {
    #[inline]
    fn drop(&mut self) {
        self.answer(0);
    }
}

impl fmt::Debug for Claimed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claimed").field(&self.info()).finish()
    }
}

/// A receive that owns its buffer, and gives it back cut to the length that it received.
///
/// It is a future, as a [`Request`] is. Dropping it cancels it, unless it has matched a message or taken
/// bytes: those are then lost.
#[derive(Debug)]
#[must_use = "dropping it cancels the receive"]
pub struct Receiving {
    request: Request<Received>,
    /// Not referenced while the request runs.
    buffer: Buffer,
}

impl Receiving {
    pub(super) fn start(
        worker: &Arc<Shared>,
        conn: Option<ConnId>,
        buffer: Buffer,
        post: impl FnOnce(&mut Engine, Cursor) -> RequestId,
    ) -> Self {
        // If a transport panics, it is leaked.
        let mut buffer = ManuallyDrop::new(buffer);
        let (start, len) = buffer.raw_parts();
        // SAFETY: this holds the buffer until the request has ended, or hands it to the engine.
        let into = unsafe { Local::lent(start, len) };
        let request = match worker.enter_to_post().map(|mut engine| post(&mut engine, into.into()))
        {
            Ok(request) => Request::new(worker, conn, Started::Pending(request)),
            Err(error) => Request::failed(error),
        };
        Self { request, buffer: ManuallyDrop::into_inner(buffer) }
    }

    /// Whether it has ended, so that [`wait`](Self::wait) returns at once. It makes no progress.
    pub fn has_ended(&mut self) -> bool {
        self.request.test().is_some()
    }

    /// Makes progress until it has ended. If the deadline passes first, the error is
    /// [`TimedOut`](crate::ErrorKind::TimedOut) and the receive goes on. Only the first success has the buffer.
    pub fn wait(&mut self, deadline: impl Into<Deadline>) -> Result<(Received, Buffer)> {
        let received = self.request.wait(deadline)?;
        Ok(self.conclude(received))
    }

    /// Ends it with [`Cancelled`](crate::ErrorKind::Cancelled) if it has taken nothing yet, and says whether it did.
    pub fn cancel(&mut self) -> bool {
        self.request.cancel()
    }

    /// The buffer, after a failure; or the receive, if it is still running or has a message to [give](Self::wait).
    pub fn into_buffer(mut self) -> Result<Buffer, Self> {
        if let Some(Err(_)) = self.request.test() {
            Ok(mem::take(&mut self.buffer))
        } else {
            Err(self)
        }
    }

    fn conclude(&mut self, received: Received) -> (Received, Buffer) {
        let mut buffer = mem::take(&mut self.buffer);
        // It fails only for the empty buffer that a second success has.
        let _ = buffer.set_len(received.len);
        (received, buffer)
    }
}

impl Future for Receiving {
    type Output = Result<(Received, Buffer)>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        let received = task::ready!(Pin::new(&mut self.request).poll(context))?;
        Poll::Ready(Ok(self.conclude(received)))
    }
}

impl Drop for Receiving {
    fn drop(&mut self) {
        let buffer = ManuallyDrop::new(mem::take(&mut self.buffer));
        self.request.cancel();
        self.request.detach(ManuallyDrop::into_inner(buffer));
    }
}
