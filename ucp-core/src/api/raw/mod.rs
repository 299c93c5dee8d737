//! The layer for runtimes: pointers, function pointers and no allocation. `libucp.so` is built on it.
//!
//! It takes the same routes as the safe calls, and mixes freely with them. An operation that doesn't end
//! within its call yields a [`Ticket`], which costs less than a [`Request`](crate::Request) because it
//! doesn't keep its worker.
#![expect(unsafe_code, reason = "passes the caller's promises on to the engine")]

mod endpoint;
mod invitation;
mod key;
mod lock;
mod now;
mod worker;

use std::{fmt, num::NonZeroU32};

use uct_core::ConnId;

pub use self::{
    endpoint::Endpoint,
    invitation::Invitation,
    key::KeyHandle,
    lock::{Lock, Locked},
    worker::{Progress, Worker},
};
use crate::{
    api::Message,
    engine::Engine,
    error::Result,
    ids::EndpointId,
    memory::{Cursor, Local},
    request::{RequestId, Started},
    wire::Address,
};
pub use crate::{
    memory::Packer,
    protocol::{Delivery, InPlace},
    request::{Completion, Hook, Outcome},
};

/// A shorter address of the same worker, with only the transports whose names `keep` accepts.
pub fn filter_address(address: &[u8], keep: impl Fn(&str) -> bool) -> Result<Vec<u8>> {
    let mut address = Address::unpack(address)?;
    address.entries.retain(|entry| keep(entry.transport));
    address.pack()
}

impl InPlace {
    /// Takes a message's data, if they are in place, and leaves none.
    #[inline]
    pub fn take(message: &mut Message<'_>) -> Option<Self> {
        message.take_in_place()
    }
}

/// Whether a message's data stay at their address when they are [taken](Message::take_data), or
/// [taken in place](InPlace::take) if they can be.
#[inline]
pub fn has_lasting_data(message: &Message<'_>) -> bool {
    message.has_lasting_data()
}

/// This end of the listener's connection that a message came over, if it came over one. The endpoint may have
/// ended since.
pub fn connection_endpoint(message: &Message<'_>) -> Option<EndpointId> {
    message.connection_endpoint()
}

/// An operation that is running, or whose outcome nobody has taken. Only its own [`Worker`] may be
/// given it. If it is dropped, its slot stays taken for the worker's life.
///
/// One that comes with a [`Completion`] is hooked from the start. That of a get or fetch then has no slot,
/// and may be given to no call but [`unmark`](Worker::unmark).
#[derive(Debug)]
#[must_use = "its slot stays taken until it is tested to its end, hooked or detached"]
pub struct Ticket {
    /// Its request; or with [`Self::REPLY`], the number of the reply that it waits for.
    id: NonZeroU32,
    /// Its endpoint's place, or `u32::MAX`.
    conn: u32,
}

impl Ticket {
    const REPLY: NonZeroU32 = NonZeroU32::new(1 << 31).unwrap();

    fn of_reply(number: u32, conn: ConnId) -> Self {
        Self { id: Self::REPLY | number, conn: conn.0 }
    }

    fn request(&self) -> RequestId {
        RequestId::from_bits(self.id)
    }

    #[inline]
    fn unmark(&self, engine: &mut Engine, hook: Hook) {
        match self.id < Self::REPLY {
            true => engine.requests().unmark(self.request(), hook),
            false => engine.unmark_reply(ConnId(self.conn), self.id.get(), hook),
        }
    }

    #[inline]
    fn new(id: RequestId, conn: Option<ConnId>) -> Self {
        Self { id: id.bits(), conn: conn.map_or(u32::MAX, |conn| conn.0) }
    }

    #[inline]
    fn of(started: Started, conn: Option<ConnId>) -> Option<Self> {
        if let Started::Pending(id) = started { Some(Self::new(id, conn)) } else { None }
    }

    fn conn(&self) -> Option<ConnId> {
        (self.conn != u32::MAX).then_some(ConnId(self.conn))
    }
}

/// What a call that starts an operation returns. With `None` that has succeeded within the call.
pub type Posted = Result<Option<Ticket>>;

/// What a call that starts a receive returns.
#[derive(Debug)]
#[must_use]
pub enum Receipt {
    /// It ended within the call.
    Ended(Outcome),
    /// It runs.
    Running(Ticket),
}

/// The local side of an operation: the bytes to send, or the room to fill.
///
/// The memory needn't be registered. It is in use until the call returns no ticket, the operation ends,
/// a later flush that covers it ends, or the worker's drop returns.
pub struct Memory(Cursor);

impl Memory {
    /// The `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// They stay readable while they are in use. If they are to be filled they stay writable, and
    /// meanwhile no reference to them is used.
    #[inline]
    pub unsafe fn contiguous(start: *const u8, len: usize) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { Local::lent(start, len) }.into())
    }

    /// Pieces, each a start and a length, which come to `len` bytes. They are taken as they are needed,
    /// on any thread, inside the worker.
    ///
    /// # Safety
    ///
    /// As for [`contiguous`](Self::contiguous), for each piece.
    pub unsafe fn pieces(
        len: usize,
        pieces: impl Iterator<Item = (*const u8, usize)> + Send + 'static,
    ) -> Self {
        // SAFETY: the caller's promise.
        Self(Cursor::over(len, pieces.map(|(start, len)| unsafe { Local::lent(start, len) })))
    }

    /// Bytes to send, which `packer` makes.
    #[inline]
    pub fn packing(packer: Box<dyn Packer>) -> Self {
        Self(Cursor::packing(packer))
    }

    /// Room to fill, which `packer` empties.
    #[inline]
    pub fn unpacking(packer: Box<dyn Packer>) -> Self {
        Self(Cursor::unpacking(packer))
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Fills the start of this room with bytes that are here already.
    pub fn fill(mut self, bytes: &[u8]) -> Result<()> {
        self.0.check_room(bytes.len())?;
        self.0.write(bytes.into(), true)
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Memory").field("len", &self.len()).finish_non_exhaustive()
    }
}
