//! An endpoint's raw calls.

use uct_core::{ErrorKind, View, ViewMut};

use super::{Delivery, Memory, Outcome, Posted, Receipt, Ticket, worker::receipt};
use crate::{
    api::{self, AtomicOp, Word, endpoint::post},
    endpoint::{CloseMode, FlushMode, Keep},
    error::{Error, Result, TryError},
    memory::{Cursor, Local, RemoteKey},
    protocol::{Action, Envelope, Op},
    request::Kept,
};

/// The raw calls of an [`Endpoint`](api::Endpoint). None waits, and only [`Delivery::Copied`] is refused
/// for lack of room.
#[derive(Clone, Copy, Debug)]
pub struct Endpoint<'a>(pub(super) &'a api::Endpoint);

impl api::Endpoint {
    /// The calls for runtimes.
    #[inline]
    pub fn raw(&self) -> Endpoint<'_> {
        Endpoint(self)
    }
}

/// Operations on [mapped](RemoteKey::is_mapped) memory, which take no lock. Each completes or, if
/// anything stands in its way, declines; the full call then says why, or does it another way.
impl Endpoint<'_> {
    /// # Safety
    ///
    /// The `len` bytes at `data` are readable.
    #[inline(always)]
    pub unsafe fn put_mapped(
        self,
        data: *const u8,
        len: usize,
        key: &RemoteKey,
        offset: usize,
    ) -> bool {
        // SAFETY: the caller's promise.
        self.0.put_mapped(unsafe { View::from_raw(data, len) }, key, offset)
    }

    /// # Safety
    ///
    /// The `len` bytes at `into` are writable, and no reference to them is in use.
    #[inline(always)]
    pub unsafe fn get_mapped(
        self,
        into: *mut u8,
        len: usize,
        key: &RemoteKey,
        offset: usize,
    ) -> bool {
        // SAFETY: the caller's promise.
        self.0.get_mapped(unsafe { ViewMut::from_raw(into, len) }, key, offset)
    }

    /// An atomic with no result.
    #[inline(always)]
    pub fn atomic_mapped<T: Word>(self, op: AtomicOp<T>, key: &RemoteKey, offset: usize) -> bool {
        self.0.atomic_mapped(op.untyped(), key, offset)
    }

    /// An atomic that returns the word's old value.
    #[inline]
    pub fn fetch_mapped<T: Word>(
        self,
        op: AtomicOp<T>,
        key: &RemoteKey,
        offset: usize,
    ) -> Option<T> {
        self.0.fetch_mapped(op.untyped(), key, offset).map(T::from_bits)
    }

    /// A flush that has only such operations to cover.
    #[inline]
    pub fn flush_mapped(self) -> bool {
        self.0.flush_mapped()
    }
}

/// Operations by any route. They don't try the mapped calls first, though they serve mapped memory too.
impl Endpoint<'_> {
    #[inline]
    fn ticket(self, posted: post::Posted) -> Posted {
        Ok(Ticket::of(posted?, Some(self.0.conn())))
    }

    /// Starts a put. A short one is copied, and has no ticket, if the queue is long.
    #[inline(always)]
    pub fn put(self, Memory(data): Memory, key: &RemoteKey, offset: usize) -> Posted {
        self.ticket(match data.is_contiguous() {
            true => self.0.post_put(data.local(), key, offset, Keep::Least),
            false => self.0.post_one(Action::Put(data), key, offset, Keep::Memory),
        })
    }

    /// Starts a get.
    #[inline(always)]
    pub fn get(self, into: Memory, key: &RemoteKey, offset: usize) -> Posted {
        match into.0.is_contiguous() {
            true => self.ticket(self.0.post_get(into.0.local(), key, offset)),
            false => self.get_scattered(into, key, offset),
        }
    }

    fn get_scattered(self, Memory(mut into): Memory, key: &RemoteKey, mut offset: usize) -> Posted {
        if into.len() == 0 {
            return self.ticket(self.0.post_get(Local::EMPTY, key, offset));
        }
        if let Some(staged) = into.stage() {
            let get = (Op::new(Action::Get(staged), offset), Some(&key.0));
            return self.ticket(self.0.post([get], Keep::Memory, Some(Kept::Cursor(into))));
        }
        let mut gets = Vec::new();
        while let piece = into.local()
            && piece.len() > 0
        {
            gets.push((Op::new(Action::Get(piece), offset), Some(&key.0)));
            into.advance(piece.len());
            offset = offset.saturating_add(piece.len());
        }
        self.ticket(self.0.post(gets, Keep::Memory, None))
    }

    /// Starts puts, each of some memory to an offset in a key's region, as one operation.
    pub fn put_list<'a>(
        self,
        puts: impl Iterator<Item = (Memory, &'a RemoteKey, usize)>,
    ) -> Posted {
        let puts =
            puts.map(|(data, key, offset)| (Op::new(Action::Put(data.0), offset), Some(&key.0)));
        self.ticket(self.0.post(puts.collect::<Vec<_>>(), Keep::Memory, None))
    }

    /// As [`put_list`](Self::put_list), for gets. Each one's memory is contiguous.
    pub fn get_list<'a>(
        self,
        gets: impl Iterator<Item = (Memory, &'a RemoteKey, usize)>,
    ) -> Posted {
        let get = |(Memory(into), key, offset): (Memory, &'a RemoteKey, usize)| {
            let get = || (Op::new(Action::Get(into.local()), offset), Some(&key.0));
            into.is_contiguous().then(get).ok_or_else(|| {
                Error::new(ErrorKind::InvalidInput, "each get of a list takes contiguous memory")
            })
        };
        self.ticket(self.0.post(gets.map(get).collect::<Result<Vec<_>>>()?, Keep::Memory, None))
    }

    /// Runs an atomic with no result. It needs no ticket, and a flush waits for its effect.
    #[inline(always)]
    pub fn atomic<T: Word>(self, op: AtomicOp<T>, key: &RemoteKey, offset: usize) -> Result<()> {
        self.0.post_atomic(op.untyped(), key, offset, Keep::Copy)?;
        Ok(())
    }

    /// Starts an atomic that writes the word's old value to `old`, which needn't be aligned.
    ///
    /// # Safety
    ///
    /// As for [`Memory::contiguous`], for the `T` at `old`.
    #[inline(always)]
    pub unsafe fn fetch<T: Word>(
        self,
        op: AtomicOp<T>,
        old: *mut T,
        key: &RemoteKey,
        offset: usize,
    ) -> Posted {
        // SAFETY: the caller's promise.
        let into = unsafe { Local::lent(old.cast(), size_of::<T>()) };
        self.ticket(self.0.post_fetch(op.untyped(), Some(into), key, offset))
    }

    /// Starts an [active message](api::Endpoint::send). The header is copied.
    #[inline]
    pub fn send(
        self,
        id: u16,
        header: &[u8],
        data: Memory,
        delivery: Delivery,
        wants_reply: bool,
    ) -> Posted {
        self.message(Envelope::Active { id, wants_reply }, delivery, header, data)
    }

    /// Starts a [tagged message](api::Endpoint::send_tagged). An offer makes it synchronous, and then it has a
    /// ticket even if it has ended.
    #[inline]
    pub fn send_tagged(self, tag: u64, data: Memory, delivery: Delivery) -> Posted {
        match self.message(Envelope::Tagged(tag), delivery, &[], data)? {
            None if delivery == Delivery::Offer => self.ticket_of(Ok(())),
            ticket => Ok(ticket),
        }
    }

    /// The ticket of an operation that has ended so, for a caller that has to have one.
    #[cold]
    pub fn ticket_of(self, outcome: Result<()>) -> Posted {
        let mut engine = self.0.shared().peek()?;
        let request = engine.requests().open_begun();
        engine.requests().settle(request, outcome);
        Ok(Some(Ticket::new(request, Some(self.0.conn()))))
    }

    /// Starts a write to the [stream](api::Endpoint::write_stream), which is never an offer.
    #[inline]
    pub fn write_stream(self, data: Memory, delivery: Delivery) -> Posted {
        let delivery = if delivery == Delivery::Copied { delivery } else { Delivery::Eager };
        self.message(Envelope::Bytes { is_last: false }, delivery, &[], data)
    }

    #[inline(always)]
    fn message(
        self,
        envelope: Envelope,
        delivery: Delivery,
        header: &[u8],
        Memory(data): Memory,
    ) -> Posted {
        if delivery == Delivery::Copied {
            return self.copied_message(envelope, header, data);
        }
        self.ticket(self.0.post_message(envelope, delivery, header, data, Keep::Memory))
    }

    /// It has no ticket to wait for, so it is sent off at once.
    #[inline(never)]
    fn copied_message(self, envelope: Envelope, header: &[u8], data: Cursor) -> Posted {
        if !data.is_contiguous() || data.len() > api::Endpoint::MAX_TRY_LEN {
            return Err(TryError::Full.into());
        }
        let posted = self.0.post_message(envelope, Delivery::Eager, header, data, Keep::CopyIfRoom);
        self.0.shared().send_off_now();
        self.ticket(posted)
    }

    /// Starts a read of the stream, which ends with any multiple of `unit` bytes but zero.
    #[inline]
    pub fn read_stream(self, Memory(into): Memory, unit: usize) -> Receipt {
        let (worker, conn, unit) = (self.0.shared(), self.0.conn(), unit.max(1));
        if into.is_contiguous()
            && let Some(mut engine) = worker.enter_if_free()
            && let Some(len) = engine.copy_bytes(conn, into.local(), unit)
        {
            return Receipt::Ended(Outcome { value: len as u64, ..Outcome::default() });
        }
        receipt(worker, Some(conn), |engine| engine.receive_bytes(conn, into, unit))
    }

    /// Takes the oldest bytes that wait in the stream, all from one write.
    pub fn take_stream_bytes(self) -> Result<Option<Vec<u8>>> {
        Ok(self.0.shared().enter_to_post()?.take_bytes(self.0.conn()))
    }

    /// Starts a [flush](api::Endpoint::start_flush).
    #[inline]
    pub fn flush(self, mode: FlushMode) -> Posted {
        Ok(Ticket::of(self.0.post_flush(mode)?, Some(self.0.conn())))
    }

    /// Starts [ending the endpoint](api::Endpoint::start_close), for all its handles.
    pub fn close(self, mode: CloseMode) -> Posted {
        Ok(Ticket::of(self.0.shared().enter()?.close(self.0.conn(), mode)?, None))
    }

    /// The same with [`CloseMode::Leave`], but no worker flush reports the messages that have left, though
    /// nothing has confirmed that they arrived. It is UCX's forced close.
    pub fn walk_away(self) -> Posted {
        Ok(Ticket::of(self.0.shared().enter()?.walk_away(self.0.conn())?, None))
    }

    /// Whether a ticket of its worker's is that of an operation that was started here, other than a close.
    pub fn has_given(self, ticket: &Ticket) -> bool {
        ticket.conn() == Some(self.0.conn())
    }

    /// Starts connecting, as its first operation would. The mapped calls decline until then.
    pub fn connect(self) {
        drop(self.0.shared().enter().map(|mut engine| engine.wire_up(self.0.conn())));
    }
}
