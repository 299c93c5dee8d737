//! An endpoint's raw calls that write an operation with no wait, or decline.

use uct_core::View;

use super::{Completion, Endpoint, Ticket};
use crate::{
    api::{AtomicOp, Word, endpoint::post::out_of_line},
    engine::Departure,
    memory::{Local, RemoteKey},
    protocol::{Awaiter, Envelope},
    request::Requests,
    wire::MAX_HEADER,
};

/// A put of this length has no second try, so that its caller keeps nothing in a register for one.
const ALWAYS_A_RECORD: usize = 8;

/// Has `completion` hear of a reply, and notes the number of that.
#[inline]
fn awaiting(completion: Completion, reply: &mut u32) -> impl FnOnce(&mut Requests, u32) -> Awaiter {
    #[inline(always)]
    move |_, number| {
        *reply = number;
        Awaiter::Completion(completion)
    }
}

/// Operations that are one record, or for a put or a send one message, on memory that isn't mapped. Each
/// writes that within the call, with no wait, or declines as a mapped one does.
impl Endpoint<'_> {
    /// A put, which is complete here.
    ///
    /// # Safety
    ///
    /// As for [`put_mapped`](Self::put_mapped).
    #[inline(always)]
    pub unsafe fn put_now(
        self,
        data: *const u8,
        len: usize,
        key: &RemoteKey,
        offset: usize,
    ) -> bool {
        // SAFETY: the caller's promise.
        let data = unsafe { View::from_raw(data, len) };
        self.0.append_now(
            #[inline(always)]
            |engine, conn| engine.append_put(conn, data, &key.0, offset),
        ) || (len > ALWAYS_A_RECORD
            && out_of_line(move || {
                self.0.append_now(|engine, conn| engine.write_put(conn, data, &key.0, offset))
            }))
    }

    /// An atomic with no result.
    #[inline]
    pub fn atomic_now<T: Word>(self, op: AtomicOp<T>, key: &RemoteKey, offset: usize) -> bool {
        self.0.append_now(
            #[inline(always)]
            |engine, conn| engine.append_atomic(conn, op.untyped(), &key.0, offset),
        )
    }

    /// Starts a get. It has no request, so its ticket serves only to [`unmark`](super::Worker::unmark).
    ///
    /// # Safety
    ///
    /// As for [`Memory::contiguous`](super::Memory::contiguous).
    #[inline(always)]
    pub unsafe fn get_now(
        self,
        into: *mut u8,
        len: usize,
        key: &RemoteKey,
        offset: usize,
        completion: Completion,
    ) -> Option<Ticket> {
        // SAFETY: the caller's promise.
        let (into, mut reply) = (unsafe { Local::lent(into, len) }, 0);
        let waiter = awaiting(completion, &mut reply);
        self.0
            .append_now(
                #[inline(always)]
                |engine, conn| engine.append_get(conn, into, &key.0, offset, waiter),
            )
            .then(|| Ticket::of_reply(reply, self.0.conn()))
    }

    /// The same for a [`fetch`](Self::fetch).
    ///
    /// # Safety
    ///
    /// As for `fetch`.
    #[inline(always)]
    pub unsafe fn fetch_now<T: Word>(
        self,
        op: AtomicOp<T>,
        old: *mut T,
        key: &RemoteKey,
        offset: usize,
        completion: Completion,
    ) -> Option<Ticket> {
        // SAFETY: the caller's promise.
        let (into, mut reply) = (unsafe { Local::lent(old.cast(), size_of::<T>()) }, 0);
        let (fetch, waiter) = ((op.untyped(), into), awaiting(completion, &mut reply));
        self.0
            .append_now(
                #[inline(always)]
                |engine, conn| engine.append_fetch(conn, fetch, &key.0, offset, waiter),
            )
            .then(|| Ticket::of_reply(reply, self.0.conn()))
    }

    /// An [active message](Self::send), which has left the process.
    ///
    /// # Safety
    ///
    /// As for [`put_mapped`](Self::put_mapped).
    #[inline]
    pub unsafe fn send_now(
        self,
        id: u16,
        header: &[u8],
        data: *const u8,
        len: usize,
        wants_reply: bool,
    ) -> bool {
        // SAFETY: the caller's promise.
        let data = unsafe { View::from_raw(data, len) };
        header.len() <= MAX_HEADER
            && self.message_now(Envelope::Active { id, wants_reply }, (header.into(), data))
    }

    /// The same for a [tagged message](Self::send_tagged).
    ///
    /// # Safety
    ///
    /// As for [`put_mapped`](Self::put_mapped).
    #[inline]
    pub unsafe fn send_tagged_now(self, tag: u64, data: *const u8, len: usize) -> bool {
        // SAFETY: the caller's promise.
        self.message_now(Envelope::Tagged(tag), (View::EMPTY, unsafe { View::from_raw(data, len) }))
    }

    #[inline]
    fn message_now(self, envelope: Envelope, parts: (View<'_>, View<'_>)) -> bool {
        self.0.append_now(
            #[inline(always)]
            |engine, conn| engine.append_message(conn, envelope, parts, Departure::AtOnce),
        ) || out_of_line(move || {
            self.0.append_now(|engine, conn| {
                engine.write_message(conn, envelope, parts, Departure::AtOnce)
            })
        })
    }
}
