//! An endpoint's operations that hold none of the caller's memory past their call, and what all
//! operations share. `lending` has the rest.

use uct_core::{Atomic, ErrorKind};

use super::Endpoint;
use crate::{
    AtomicOp, Deadline, Error, RemoteKey, Request, Result, Signal, TryError, Value, Word,
    atomic::Update,
    engine::{self, Action, Admission, Data, Op, Started},
    wire::{self, Label},
};

/// One or two operations that make one request.
pub(super) type Ops<'a> = (Op<'a>, Option<Op<'a>>);

#[inline]
pub(super) fn put<'a>(data: Data<'a>, key: &'a RemoteKey, offset: usize) -> Ops<'a> {
    (Op::on_region(Action::Put, data, key, offset), None)
}

#[inline]
fn atomic(atomic: Atomic, key: &RemoteKey, offset: usize) -> Ops<'_> {
    (Op::on_region(Action::Atomic { atomic, fetch: false }, Data::None, key, offset), None)
}

pub(super) fn put_signal<'a>(
    data: Data<'a>,
    key: &'a RemoteKey,
    offset: usize,
    signal: &'a Signal<'a>,
) -> Ops<'a> {
    let (flag, _) = match &signal.update {
        Update::Set(word) => put(Data::Transient(word[..].into()), signal.key, signal.offset),
        Update::Add(value) => atomic(AtomicOp::Add(*value).untyped(), signal.key, signal.offset),
    };
    (put(data, key, offset).0, Some(flag.into_signal()))
}

/// `data` has `len` bytes, and `header` has been checked.
pub(super) fn message<'a>(id: u16, header: &'a [u8], data: Data<'a>, len: usize) -> Ops<'a> {
    let label = Label {
        handler: Some(id),
        header_len: header.len() as u16,
        len: len.saturating_add(header.len()),
    };
    if header.is_empty() {
        return (Op::message(label, true, data), None);
    }
    (
        Op::message(label, true, Data::Transient(header.into())),
        (len > 0).then(|| Op::message(label, false, data)),
    )
}

#[inline]
pub(super) fn check_header(header: &[u8]) -> Result<()> {
    check_len(header.len(), Endpoint::MAX_HEADER_LEN, "a message's header")
}

#[inline(always)]
fn check_try_len(data: &[u8]) -> Result<()> {
    check_len(data.len(), Endpoint::MAX_TRY_LEN, "a `try_` call")
}

#[inline(always)]
fn check_len(len: usize, limit: usize, what: &str) -> Result<()> {
    #[cold]
    fn too_long(len: usize, limit: usize, what: &str) -> Error {
        Error::new(
            ErrorKind::LimitExceeded,
            format!("{what} takes at most {limit} bytes, and got {len}"),
        )
    }
    if len <= limit { Ok(()) } else { Err(too_long(len, limit, what)) }
}

impl Endpoint {
    /// The most bytes that a `try_` call takes.
    pub const MAX_TRY_LEN: usize = 8 << 10;
    /// A `try_` call answers [`TryError::Full`] while this many operations and flushes wait to go out.
    pub const MAX_QUEUED: usize = engine::MAX_QUEUED;
    /// The most bytes in a message's header.
    pub const MAX_HEADER_LEN: usize = wire::MAX_HEADER;

    /// Puts all of `data` at `offset` in the key's region, or nothing. It never waits: what can't go
    /// out now is copied, and goes with a later [`progress`](crate::Worker::progress).
    #[inline(always)]
    pub fn try_put(&self, data: &[u8], key: &RemoteKey, offset: usize) -> Result<(), TryError> {
        check_try_len(data)?;
        if self.put_directly(data.into(), key, offset) {
            Ok(())
        } else {
            self.try_put_indirectly(data, key, offset)
        }
    }

    #[inline(never)]
    fn try_put_indirectly(
        &self,
        data: &[u8],
        key: &RemoteKey,
        offset: usize,
    ) -> Result<(), TryError> {
        if self.put_word_in_burst(data.into(), key, offset) {
            Ok(())
        } else {
            self.try_put_on_lane(data, key, offset)
        }
    }

    #[inline(never)]
    fn try_put_on_lane(&self, data: &[u8], key: &RemoteKey, offset: usize) -> Result<(), TryError> {
        if self.put_express(data.into(), key, offset) || self.put_on_rail(data.into(), key, offset)
        {
            return Ok(());
        }
        self.try_post(put(Data::Transient(data.into()), key, offset))
    }

    /// As [`put_signal`](Self::put_signal), in the manner of [`try_put`](Self::try_put).
    pub fn try_put_signal(
        &self,
        data: &[u8],
        key: &RemoteKey,
        offset: usize,
        signal: Signal<'_>,
    ) -> Result<(), TryError> {
        check_try_len(data)?;
        if self.signal_directly(data.into(), key, offset, &signal) {
            return Ok(());
        }
        self.try_post(put_signal(Data::Transient(data.into()), key, offset, &signal))
    }

    /// As [`send`](Self::send), in the manner of [`try_put`](Self::try_put).
    pub fn try_send(&self, id: u16, header: &[u8], data: &[u8]) -> Result<(), TryError> {
        check_header(header)?;
        check_try_len(data)?;
        if self.send_express(id, header, data.into()) {
            return Ok(());
        }
        self.try_post(message(id, header, Data::Transient(data.into()), data.len()))
    }

    /// Runs an atomic on the word at `offset`, with no result. It returns once the operation is on
    /// its way; a flush waits for its effect.
    #[inline(always)]
    pub fn atomic<T: Word>(
        &self,
        op: AtomicOp<T>,
        key: &RemoteKey,
        offset: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        if self.atomic_at_once(op.untyped(), key, offset) {
            return Ok(());
        }
        self.finish(self.post(atomic(op.untyped(), key, offset))?, deadline.into()).map(drop)
    }

    /// As [`atomic`](Self::atomic), in the manner of [`try_put`](Self::try_put).
    #[inline(always)]
    pub fn try_atomic<T: Word>(
        &self,
        op: AtomicOp<T>,
        key: &RemoteKey,
        offset: usize,
    ) -> Result<(), TryError> {
        if self.atomic_at_once(op.untyped(), key, offset) {
            Ok(())
        } else {
            self.try_post(atomic(op.untyped(), key, offset))
        }
    }

    /// Starts an [`atomic`](Self::atomic). It is never refused for lack of room.
    #[inline(always)]
    pub fn start_atomic<T: Word>(
        &self,
        op: AtomicOp<T>,
        key: &RemoteKey,
        offset: usize,
    ) -> Result<Request> {
        if self.atomic_at_once(op.untyped(), key, offset) {
            return Ok(Request::done(0));
        }
        self.start(atomic(op.untyped(), key, offset))
    }

    /// Runs an atomic on the word at `offset`, and waits for the word's old value.
    ///
    /// If the deadline passes after the operation went out, it still takes effect;
    /// [`Error::was_taken_back`] says which it was. [`start_fetch`](Self::start_fetch) never loses the value.
    #[inline(always)]
    pub fn fetch<T: Word>(
        &self,
        op: AtomicOp<T>,
        key: &RemoteKey,
        offset: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<T> {
        match self.fetch_directly(op.untyped(), key, offset) {
            Some(old) => Ok(T::from_bits(old)),
            None => self
                .finish(self.post_fetch(op.untyped(), None, key, offset)?, deadline.into())
                .map(T::from_bits),
        }
    }

    /// Starts a [`fetch`](Self::fetch). It is never refused for lack of room.
    #[inline(always)]
    pub fn start_fetch<T: Word>(
        &self,
        op: AtomicOp<T>,
        key: &RemoteKey,
        offset: usize,
    ) -> Result<Request<T>> {
        match self.fetch_directly(op.untyped(), key, offset) {
            Some(old) => Ok(Request::done(old)),
            None => {
                Ok(Request::new(&self.worker, self.post_fetch(op.untyped(), None, key, offset)?))
            }
        }
    }

    #[inline(never)]
    pub(super) fn post(&self, (first, second): Ops<'_>) -> Result<Started> {
        Ok(self.worker.enter()?.failing_on_panic(self.conn, |engine| {
            engine.post(self.conn, first, second, Admission::Always)
        })?)
    }

    #[inline]
    pub(super) fn start<T: Value>(&self, ops: Ops<'_>) -> Result<Request<T>> {
        self.post(ops).map(|started| Request::new(&self.worker, started))
    }

    #[inline(never)]
    fn try_post(&self, (first, second): Ops<'_>) -> Result<(), TryError> {
        let mut engine = self.worker.enter()?;
        if let Started::Pending(request) =
            engine.post(self.conn, first, second, Admission::IfRoom)?
        {
            drop(engine.requests().detach(request, None));
        }
        Ok(())
    }
}
