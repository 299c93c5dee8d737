//! An endpoint's operations that use the caller's memory while they run: borrowed for a blocking
//! call, owned by a [`Transfer`], or behind a raw pointer.
#![expect(unsafe_code, reason = "each form keeps its memory valid for the engine in its own way")]

use std::mem;

use uct_core::ViewMut;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Endpoint, post::Posted};
use crate::{
    api::{
        AtomicOp, Number, Request, Signal, Transfer, TransferError, Word, request::finish_or_recall,
    },
    endpoint::Keep,
    engine::Engine,
    error::Result,
    memory::{Buffer, Local, Reduce, Reduction, RemoteKey},
    protocol::{Action, Reducing},
    request::{RequestId, Started},
    runtime::Deadline,
};

/// Blocking calls. Their memory is only ever copied by this thread or another that holds the engine,
/// never given to a device or a peer, so it can be taken back when the deadline passes.
impl Endpoint {
    /// Puts `data`, of any length, at `offset` in the key's region. It returns once all of it is on
    /// its way; a flush waits until it is visible.
    ///
    /// If the deadline passes with nothing sent, nothing is. With a part sent, the endpoint fails.
    #[inline(always)]
    pub fn put(
        &self,
        data: &[u8],
        key: &RemoteKey,
        offset: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        if self.put_mapped(data.into(), key, offset) {
            return Ok(());
        }
        // With its length a constant, a word's way has no call in it.
        match <&[u8; 8]>::try_from(data) {
            Ok(word) => self.put_unmapped(word, key, offset, deadline.into()),
            Err(_) => self.put_unmapped(data, key, offset, deadline.into()),
        }
    }

    #[inline(never)]
    fn put_unmapped(
        &self,
        data: &(impl AsRef<[u8]> + ?Sized),
        key: &RemoteKey,
        offset: usize,
        deadline: Deadline,
    ) -> Result<()> {
        // SAFETY: the borrow outlasts `finish`, which ends or recalls the request.
        let data = unsafe { Local::borrowed(data.as_ref().into()) };
        self.finish(self.post_put(data, key, offset, Keep::Memory), deadline).map(drop)
    }

    /// Fills `into` from `offset` in the key's region.
    ///
    /// If the deadline passes, any of the bytes may have changed, and the endpoint goes on.
    #[inline(always)]
    pub fn get(
        &self,
        into: &mut [u8],
        key: &RemoteKey,
        offset: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        if self.get_mapped(into.into(), key, offset) {
            return Ok(());
        }
        self.get_unmapped(into, key, offset, deadline.into())
    }

    #[inline(never)]
    fn get_unmapped(
        &self,
        into: &mut [u8],
        key: &RemoteKey,
        offset: usize,
        deadline: Deadline,
    ) -> Result<()> {
        // SAFETY: the borrow outlasts `finish`, which ends or recalls the request.
        let into = unsafe { Local::borrowed(ViewMut::from(into).view()) };
        self.finish(self.post_get(into, key, offset), deadline).map(drop)
    }

    /// A [`put`](Self::put) of plain data, such as a `[f64]`. The offset is in bytes.
    #[inline(always)]
    pub fn put_typed<T: IntoBytes + Immutable + ?Sized>(
        &self,
        data: &T,
        key: &RemoteKey,
        offset: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        self.put(data.as_bytes(), key, offset, deadline)
    }

    /// A [`get`](Self::get) of plain data. The offset is in bytes.
    #[inline(always)]
    pub fn get_typed<T: FromBytes + IntoBytes + ?Sized>(
        &self,
        into: &mut T,
        key: &RemoteKey,
        offset: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        self.get(into.as_mut_bytes(), key, offset, deadline)
    }

    /// A [`put`](Self::put), a [`fence`](Self::fence), and then the signal, which so implies the data.
    /// If the target refuses the data, the signal never appears.
    #[inline]
    pub fn put_signal(
        &self,
        data: &[u8],
        key: &RemoteKey,
        offset: usize,
        signal: Signal<'_>,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        if self.put_signal_mapped(data.into(), key, offset, &signal) {
            return Ok(());
        }
        // SAFETY: the borrow outlasts `finish`, which ends or recalls the request.
        let data = unsafe { Local::borrowed(data.into()) };
        self.finish(self.post_put_signal(data, key, offset, signal, Keep::Memory), deadline.into())
            .map(drop)
    }

    /// Combines each of `values` with the number at its place from `offset` on, where the region is.
    /// Each number changes atomically, the whole doesn't. It needs the right to run atomics. Where
    /// those run on a device, each number takes at least one round trip of compare-and-swap.
    ///
    /// It returns, and treats its deadline, as [`put`](Self::put) does.
    pub fn accumulate<T: Number>(
        &self,
        how: Reduce,
        values: &[T],
        key: &RemoteKey,
        offset: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        let reduction = Reduction(how, T::ELEMENT);
        self.reduce(reduction, values.as_bytes(), false, (key, offset), deadline.into()).map(drop)
    }

    /// An [`accumulate`](Self::accumulate) of one number, which waits for the old one.
    pub fn fetch_accumulate<T: Number>(
        &self,
        how: Reduce,
        value: T,
        key: &RemoteKey,
        offset: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<T> {
        let reduction = Reduction(how, T::ELEMENT);
        self.reduce(reduction, value.as_bytes(), true, (key, offset), deadline.into())
            .map(T::from_word)
    }

    fn reduce(
        &self,
        reduction: Reduction,
        values: &[u8],
        fetch: bool,
        (key, offset): (&RemoteKey, usize),
        deadline: Deadline,
    ) -> Result<u64> {
        // SAFETY: the borrow outlasts `finish`, which ends or recalls the request.
        let values = unsafe { Local::borrowed(values.into()) }.into();
        let action = Action::Reduce(Box::new(Reducing { reduction, values, fetch }));
        self.finish(self.post_one(action, key, offset, Keep::Memory), deadline)
    }

    /// Returns only when the request has ended or been recalled, also by unwinding.
    #[inline(always)]
    pub(super) fn finish(&self, posted: Posted, deadline: Deadline) -> Result<u64> {
        match posted? {
            Started::Done(value) => Ok(value),
            Started::Pending(request) => self.wait_or_recall(request, deadline),
        }
    }

    #[inline(never)]
    fn wait_or_recall(&self, request: RequestId, deadline: Deadline) -> Result<u64> {
        let recall = &|engine: &mut Engine| engine.recall(self.conn, request);
        finish_or_recall(&self.worker, request, deadline, recall)?.result()
    }
}

/// Calls that take an owned buffer. They never wait, and are never refused for lack of room.
impl Endpoint {
    /// Starts a [`put`](Self::put) of the whole buffer.
    pub fn start_put(
        &self,
        data: impl Into<Buffer>,
        key: &RemoteKey,
        offset: usize,
    ) -> Result<Transfer, TransferError> {
        owning(data.into(), |data| self.put_lent(data, key, offset))
    }

    /// Starts a [`get`](Self::get) that fills the whole buffer.
    pub fn start_get(
        &self,
        into: impl Into<Buffer>,
        key: &RemoteKey,
        offset: usize,
    ) -> Result<Transfer, TransferError> {
        owning(into.into(), |into| self.get_lent(into, key, offset))
    }

    /// Starts a [`put_signal`](Self::put_signal) of the whole buffer.
    pub fn start_put_signal(
        &self,
        data: impl Into<Buffer>,
        key: &RemoteKey,
        offset: usize,
        signal: Signal<'_>,
    ) -> Result<Transfer, TransferError> {
        owning(data.into(), |data| {
            self.request(self.post_put_signal(data, key, offset, signal, Keep::Memory))
        })
    }

    #[inline(always)]
    fn put_lent(&self, data: Local, key: &RemoteKey, offset: usize) -> Result<Request> {
        if self.put_mapped(data.memory().view(), key, offset) {
            return Ok(Request::done(0));
        }
        self.request(self.post_put(data, key, offset, Keep::Memory))
    }

    #[inline(always)]
    fn get_lent(&self, into: Local, key: &RemoteKey, offset: usize) -> Result<Request> {
        if self.get_mapped(into.memory(), key, offset) {
            return Ok(Request::done(0));
        }
        self.request(self.post_get(into, key, offset))
    }
}

/// Gives `post` bytes that stay valid and unreferenced until its request has ended: the transfer
/// holds the buffer until then, or hands it to the engine. If a transport panics, it is leaked.
#[inline(always)]
pub(super) fn owning(
    buffer: Buffer,
    post: impl FnOnce(Local) -> Result<Request>,
) -> Result<Transfer, TransferError> {
    let mut buffer = mem::ManuallyDrop::new(buffer);
    let (start, len) = buffer.raw_parts();
    // SAFETY: as above.
    let posted = post(unsafe { Local::lent(start, len) });
    Transfer::start(posted, mem::ManuallyDrop::into_inner(buffer))
}

/// Calls on raw memory, for runtimes. They never wait, and are never refused for lack of room.
///
/// The memory needn't be registered. It is in use until the call returns an error, the request ends,
/// a later flush ends, or the worker's drop returns; dropping the request changes nothing.
impl Endpoint {
    /// Starts a [`put`](Self::put) of the `len` bytes at `data`.
    ///
    /// # Safety
    ///
    /// The bytes stay readable while they are in use.
    #[inline(always)]
    pub unsafe fn put_raw(
        &self,
        data: *const u8,
        len: usize,
        key: &RemoteKey,
        offset: usize,
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        self.put_lent(unsafe { Local::lent(data, len) }, key, offset)
    }

    /// Starts a [`get`](Self::get) into the `len` bytes at `into`.
    ///
    /// # Safety
    ///
    /// The bytes stay writable while they are in use, and meanwhile no reference to them is used.
    #[inline(always)]
    pub unsafe fn get_raw(
        &self,
        into: *mut u8,
        len: usize,
        key: &RemoteKey,
        offset: usize,
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        self.get_lent(unsafe { Local::lent(into, len) }, key, offset)
    }

    /// Starts a [`fetch`](Self::fetch) whose result is written to `old`, which needn't be aligned.
    ///
    /// # Safety
    ///
    /// As for [`get_raw`](Self::get_raw), for the `T` at `old`.
    #[inline(always)]
    pub unsafe fn fetch_raw<T: Word>(
        &self,
        op: AtomicOp<T>,
        old: *mut T,
        key: &RemoteKey,
        offset: usize,
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        let into = unsafe { Local::lent(old.cast(), size_of::<T>()) };
        if let Some(bits) = self.fetch_mapped(op.untyped(), key, offset) {
            // SAFETY: the caller's promise.
            unsafe { old.write_unaligned(T::from_bits(bits)) };
            return Ok(Request::done(0));
        }
        self.request(self.post_fetch(op.untyped(), Some(into), key, offset))
    }

    /// Starts a [`put_signal`](Self::put_signal) of the `len` bytes at `data`.
    ///
    /// # Safety
    ///
    /// As for [`put_raw`](Self::put_raw).
    pub unsafe fn put_signal_raw(
        &self,
        data: *const u8,
        len: usize,
        key: &RemoteKey,
        offset: usize,
        signal: Signal<'_>,
    ) -> Result<Request> {
        // SAFETY: the caller's promise.
        let data = unsafe { Local::lent(data, len) };
        self.request(self.post_put_signal(data, key, offset, signal, Keep::Memory))
    }
}
