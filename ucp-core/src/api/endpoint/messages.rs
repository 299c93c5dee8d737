//! An endpoint's messages: active, tagged, and the bytes of its stream.
#![expect(unsafe_code, reason = "each form keeps its memory valid for the engine in its own way")]

use uct_core::{ErrorKind, ViewMut};

use super::{Endpoint, lending::owning};
use crate::{
    api::{Receiving, Request, Transfer, TransferError},
    endpoint::Keep,
    error::{Result, TryError},
    memory::{Buffer, Local},
    protocol::{Delivery, Envelope},
    request::Started,
    runtime::Deadline,
};

const BYTES: Envelope = Envelope::Bytes { is_last: false };

pub(super) fn active(id: u16) -> Envelope {
    Envelope::Active { id, wants_reply: true }
}

/// Active messages, which a handler takes.
impl Endpoint {
    /// Sends a message to the handler that the peer [set](crate::Worker::on_message) for `id`. It
    /// returns once the message has left, and treats its deadline as [`put`](Self::put) does.
    ///
    /// The header has at most [`MAX_HEADER_LEN`](Self::MAX_HEADER_LEN) bytes, and the whole at most
    /// the peer's [`max_message`](crate::WorkerBuilder::max_message). An endpoint's messages are
    /// handled in order. A flush waits until they have arrived, not until they are handled. If the
    /// peer has no such handler, the endpoint fails.
    pub fn send(
        &self,
        id: u16,
        header: &[u8],
        data: &[u8],
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        self.send_borrowing(active(id), Delivery::Eager, header, data, deadline.into())
    }

    /// As [`send`](Self::send), in the manner of [`try_put`](Self::try_put).
    pub fn try_send(&self, id: u16, header: &[u8], data: &[u8]) -> Result<(), TryError> {
        // SAFETY: nothing keeps it past the call.
        let data = unsafe { Self::copied(data) }?.into();
        self.post_message(active(id), Delivery::Eager, header, data, Keep::CopyIfRoom).map(drop)
    }

    /// Starts a [`send`](Self::send) of the whole buffer. The header is copied.
    pub fn start_send(
        &self,
        id: u16,
        header: &[u8],
        data: impl Into<Buffer>,
    ) -> Result<Transfer, TransferError> {
        self.send_owning(active(id), Delivery::Eager, header, data.into())
    }

    /// Starts a [`send`](Self::send) of the `len` bytes at `data`. The header is copied.
    ///
    /// # Safety
    ///
    /// As for [`put_raw`](Self::put_raw).
    pub unsafe fn send_raw(
        &self,
        id: u16,
        header: &[u8],
        data: *const u8,
        len: usize,
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        let data = unsafe { Local::lent(data, len) }.into();
        self.request(self.post_message(active(id), Delivery::Eager, header, data, Keep::Memory))
    }

    /// Sends the header of a message, and offers its data, which may have any length. They move only
    /// if the peer's [handler](crate::Worker::on_message_or_offer) [claims](crate::Message::claim)
    /// them, straight to where it wants them.
    ///
    /// It ends once the peer has answered. If that [declined](crate::Claimed::decline) with a code,
    /// the error has it, and the endpoint goes on.
    pub fn start_offer(
        &self,
        id: u16,
        header: &[u8],
        data: impl Into<Buffer>,
    ) -> Result<Transfer, TransferError> {
        self.send_owning(active(id), Delivery::Offer, header, data.into())
    }
}

/// Tagged messages, which a [receive](crate::Worker::receive) takes. Those of one endpoint are matched
/// in the order that they were sent. One that no receive has matched holds up nothing.
impl Endpoint {
    /// Sends `data`, of any length, and returns once its memory is free. A short message leaves at once
    /// if the peer has room to store it; any other waits here for a receive that matches.
    ///
    /// It treats its deadline as [`put`](Self::put) does.
    pub fn send_tagged(&self, tag: u64, data: &[u8], deadline: impl Into<Deadline>) -> Result<()> {
        self.send_borrowing(Envelope::Tagged(tag), Delivery::Auto, &[], data, deadline.into())
    }

    /// As [`send_tagged`](Self::send_tagged), but it always waits for a receive that matches.
    pub fn send_tagged_sync(
        &self,
        tag: u64,
        data: &[u8],
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        self.send_borrowing(Envelope::Tagged(tag), Delivery::Offer, &[], data, deadline.into())
    }

    /// Starts a [`send_tagged`](Self::send_tagged) of the whole buffer.
    pub fn start_send_tagged(
        &self,
        tag: u64,
        data: impl Into<Buffer>,
    ) -> Result<Transfer, TransferError> {
        self.send_owning(Envelope::Tagged(tag), Delivery::Auto, &[], data.into())
    }

    /// Starts a [`send_tagged_sync`](Self::send_tagged_sync) of the whole buffer.
    pub fn start_send_tagged_sync(
        &self,
        tag: u64,
        data: impl Into<Buffer>,
    ) -> Result<Transfer, TransferError> {
        self.send_owning(Envelope::Tagged(tag), Delivery::Offer, &[], data.into())
    }
}

/// A stream of bytes each way, between this endpoint and its pair.
///
/// The *n*th endpoint that one worker makes to another's address pairs with the *n*th that the other
/// makes back. So do the two ends of a listener's connection.
impl Endpoint {
    /// Writes all of `data`, and returns once it has left. It treats its deadline as
    /// [`put`](Self::put) does.
    pub fn write_stream(&self, data: &[u8], deadline: impl Into<Deadline>) -> Result<()> {
        self.send_borrowing(BYTES, Delivery::Eager, &[], data, deadline.into())
    }

    /// Starts a [`write_stream`](Self::write_stream) of the whole buffer.
    pub fn start_write_stream(&self, data: impl Into<Buffer>) -> Result<Transfer, TransferError> {
        self.send_owning(BYTES, Delivery::Eager, &[], data.into())
    }

    /// Starts telling the pair that no bytes follow those written so far. Later writes fail with `Closed`.
    pub fn finish_stream(&self) -> Result<Request> {
        let (last, data) = (Envelope::Bytes { is_last: true }, Local::EMPTY.into());
        let posted = self.post_message(last, Delivery::Eager, &[], data, Keep::Memory);
        self.request(posted).inspect(|_| self.flags.finish_stream())
    }

    /// Waits for bytes, and says how many it read. That is zero once the pair has finished its stream,
    /// or closed a listener's connection, and all that it wrote has been read. If the deadline passes, no byte is lost.
    pub fn read_stream(&self, into: &mut [u8], deadline: impl Into<Deadline>) -> Result<usize> {
        // SAFETY: the borrow outlasts `finish`, which ends or recalls the request.
        let into = unsafe { Local::borrowed(ViewMut::from(into).view()) };
        let started = self.worker.enter_to_post()?.receive_bytes(self.conn, into.into(), 1);
        match self.finish(Ok(Started::Pending(started)), deadline.into()) {
            Err(error) if error.kind() == ErrorKind::PeerClosed => Ok(0),
            read => read.map(|len| len as usize),
        }
    }

    /// Starts a read of up to the buffer's length. At the end of the stream it fails with
    /// [`ErrorKind::PeerClosed`].
    pub fn start_read_stream(&self, into: impl Into<Buffer>) -> Receiving {
        Receiving::start(&self.worker, Some(self.conn), into.into(), |engine, into| {
            engine.receive_bytes(self.conn, into, 1)
        })
    }
}

impl Endpoint {
    #[inline(never)]
    fn send_borrowing(
        &self,
        envelope: Envelope,
        delivery: Delivery,
        header: &[u8],
        data: &[u8],
        deadline: Deadline,
    ) -> Result<()> {
        // SAFETY: the borrow outlasts `finish`, which ends or recalls the request.
        let data = unsafe { Local::borrowed(data.into()) }.into();
        self.finish(self.post_message(envelope, delivery, header, data, Keep::Memory), deadline)
            .map(drop)
    }

    #[inline(never)]
    fn send_owning(
        &self,
        envelope: Envelope,
        delivery: Delivery,
        header: &[u8],
        data: Buffer,
    ) -> Result<Transfer, TransferError> {
        owning(data, |data| {
            self.request(self.post_message(envelope, delivery, header, data.into(), Keep::Memory))
        })
    }
}
