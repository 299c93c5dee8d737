//! An endpoint's operations that use the caller's memory while they run: borrowed for a blocking
//! call, owned by a [`Transfer`], or behind a raw pointer.
#![expect(unsafe_code, reason = "each form keeps its memory valid for the engine in its own way")]

use std::mem;

use uct_core::{View, ViewMut};

use super::{
    Endpoint,
    rma::{self, Ops},
};
use crate::{
    AtomicOp, Buffer, Deadline, RemoteKey, Request, Result, Signal, Transfer, TransferError, Word,
    engine::{Data, Engine, RequestId, Started},
    memory::Local,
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
        if self.put_directly(data.into(), key, offset) {
            Ok(())
        } else {
            self.put_indirectly(data, key, offset, &deadline.into())
        }
    }

    #[inline(never)]
    fn put_indirectly(
        &self,
        data: &[u8],
        key: &RemoteKey,
        offset: usize,
        deadline: &Deadline,
    ) -> Result<()> {
        if self.put_word_in_burst(data.into(), key, offset) {
            Ok(())
        } else {
            self.put_on_lane(data, key, offset, deadline)
        }
    }

    #[inline(never)]
    fn put_on_lane(
        &self,
        data: &[u8],
        key: &RemoteKey,
        offset: usize,
        deadline: &Deadline,
    ) -> Result<()> {
        if self.put_express(data.into(), key, offset) || self.put_on_rail(data.into(), key, offset)
        {
            return Ok(());
        }
        self.run_borrowing(data.into(), *deadline, |data| rma::put(data, key, offset))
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
        if self.get_directly(into.into(), key, offset) {
            Ok(())
        } else {
            self.get_by_queue(into, key, offset, deadline.into())
        }
    }

    #[inline(never)]
    fn get_by_queue(
        &self,
        into: &mut [u8],
        key: &RemoteKey,
        offset: usize,
        deadline: Deadline,
    ) -> Result<()> {
        // SAFETY: the borrow outlasts `finish`, which ends or recalls the request.
        let into = unsafe { Local::borrowed(ViewMut::from(into).view()) };
        self.finish(self.post_get(into, key, offset)?, deadline).map(drop)
    }

    /// A [`put`](Self::put), a [`fence`](Self::fence), and then the signal, which so implies the data.
    /// If the target refuses the data, the signal never appears.
    pub fn put_signal(
        &self,
        data: &[u8],
        key: &RemoteKey,
        offset: usize,
        signal: Signal<'_>,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        if self.signal_directly(data.into(), key, offset, &signal) {
            return Ok(());
        }
        self.run_borrowing(data.into(), deadline.into(), |data| {
            rma::put_signal(data, key, offset, &signal)
        })
    }

    /// Sends a message to the handler that the peer [set](crate::Worker::on_message) for `id`. It
    /// returns, and treats its deadline, as [`put`](Self::put) does.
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
        rma::check_header(header)?;
        if self.send_express(id, header, data.into()) {
            return Ok(());
        }
        self.run_borrowing(data.into(), deadline.into(), |local| {
            rma::message(id, header, local, data.len())
        })
    }

    #[inline]
    fn run_borrowing<'a>(
        &self,
        memory: View<'_>,
        deadline: Deadline,
        ops: impl FnOnce(Data<'a>) -> Ops<'a>,
    ) -> Result<()> {
        // SAFETY: the caller's borrow outlasts `finish`, which ends or recalls the request.
        self.finish(self.post(ops(Data::Local(unsafe { Local::borrowed(memory) })))?, deadline)
            .map(drop)
    }

    /// Returns only when the request has ended or been recalled, also by unwinding.
    #[inline(never)]
    pub(super) fn finish(&self, started: Started, deadline: Deadline) -> Result<u64> {
        struct Recall<'a>(&'a Endpoint, RequestId);

        impl Recall<'_> {
            fn now(&self, engine: &mut Engine) -> Result<u64> {
                let conn = self.0.conn;
                engine
                    .take_result(self.1)
                    .unwrap_or_else(|| engine.failing_on_panic(conn, |it| it.recall(conn, self.1)))
            }
        }

        impl Drop for Recall<'_> {
            fn drop(&mut self) {
                // Something panicked, so nobody is left to hear the result.
                let _ = self.0.worker.enter().map(|mut engine| self.now(&mut engine));
            }
        }

        let recall = match started {
            Started::Done(value) => return Ok(value),
            Started::Pending(request) => Recall(self, request),
        };
        self.worker.wait_for_request(recall.1, deadline)?;
        // Entering may poll, and so panic, which must still recall.
        let mut engine = self.worker.enter()?;
        mem::ManuallyDrop::new(recall).now(&mut engine)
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
        // SAFETY: see `owning`.
        owning(data.into(), |start, len| unsafe { self.put_raw(start, len, key, offset) })
    }

    /// Starts a [`get`](Self::get) that fills the whole buffer.
    pub fn start_get(
        &self,
        into: impl Into<Buffer>,
        key: &RemoteKey,
        offset: usize,
    ) -> Result<Transfer, TransferError> {
        // SAFETY: see `owning`.
        owning(into.into(), |start, len| unsafe { self.get_raw(start, len, key, offset) })
    }

    /// Starts a [`put_signal`](Self::put_signal) of the whole buffer.
    pub fn start_put_signal(
        &self,
        data: impl Into<Buffer>,
        key: &RemoteKey,
        offset: usize,
        signal: Signal<'_>,
    ) -> Result<Transfer, TransferError> {
        // SAFETY: see `owning`.
        owning(data.into(), |start, len| unsafe {
            self.put_signal_raw(start, len, key, offset, signal)
        })
    }

    /// Starts a [`send`](Self::send) of the whole buffer. The header is copied.
    pub fn start_send(
        &self,
        id: u16,
        header: &[u8],
        data: impl Into<Buffer>,
    ) -> Result<Transfer, TransferError> {
        // SAFETY: see `owning`.
        owning(data.into(), |start, len| unsafe { self.send_raw(id, header, start, len) })
    }
}

/// Gives `post` bytes that stay valid and unreferenced until its request has ended: the transfer
/// holds the buffer until then, or hands it to the engine. If a transport panics, it is leaked.
fn owning(
    buffer: Buffer,
    post: impl FnOnce(*mut u8, usize) -> Result<Request>,
) -> Result<Transfer, TransferError> {
    let mut buffer = mem::ManuallyDrop::new(buffer);
    let (start, len) = buffer.raw_parts();
    let posted = post(start, len);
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
        let data = unsafe { Local::lent(data, len) };
        let bytes = data.memory().view();
        if self.put_directly(bytes, key, offset) || self.put_word_in_burst(bytes, key, offset) {
            return Ok(Request::done(0));
        }
        self.start_put_on_lane(data, key, offset)
    }

    #[inline(never)]
    fn start_put_on_lane(&self, data: Local, key: &RemoteKey, offset: usize) -> Result<Request> {
        let bytes = data.memory().view();
        if self.put_express(bytes, key, offset) || self.put_on_rail(bytes, key, offset) {
            return Ok(Request::done(0));
        }
        self.start(rma::put(Data::Local(data), key, offset))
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
        let into = unsafe { Local::lent(into, len) };
        if self.get_directly(into.memory(), key, offset) {
            return Ok(Request::done(0));
        }
        Ok(Request::new(&self.worker, self.post_get(into, key, offset)?))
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
        if let Some(bits) = self.fetch_directly(op.untyped(), key, offset) {
            // SAFETY: the caller's promise.
            unsafe { old.write_unaligned(T::from_bits(bits)) };
            return Ok(Request::done(0));
        }
        Ok(Request::new(&self.worker, self.post_fetch(op.untyped(), Some(into), key, offset)?))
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
        if self.signal_directly(data.memory().view(), key, offset, &signal) {
            return Ok(Request::done(0));
        }
        self.start(rma::put_signal(Data::Local(data), key, offset, &signal))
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
        rma::check_header(header)?;
        // SAFETY: the caller's promise.
        let data = unsafe { Local::lent(data, len) };
        if self.send_express(id, header, data.memory().view()) {
            return Ok(Request::done(0));
        }
        self.start(rma::message(id, header, Data::Local(data), len))
    }
}
