//! An endpoint's puts and atomics that hold none of the caller's memory past their call.
#![expect(unsafe_code, reason = "lends memory for no longer than a call")]

use super::{Endpoint, post::check_len, post::out_of_line};
use crate::{
    api::{AtomicOp, Request, Signal, Word},
    endpoint::{self, Keep},
    error::{Result, TryError},
    memory::{Local, RemoteKey},
    runtime::Deadline,
    wire,
};

impl Endpoint {
    /// The most bytes that a `try_` call takes.
    pub const MAX_TRY_LEN: usize = 8 << 10;
    /// A `try_` call answers [`TryError::Full`] while this many operations and flushes wait to go out.
    pub const MAX_QUEUED: usize = endpoint::MAX_QUEUED;
    /// The most bytes in a message's header.
    pub const MAX_HEADER_LEN: usize = wire::MAX_HEADER;

    /// Puts all of `data` at `offset` in the key's region, or nothing. It never waits: what can't go
    /// out now is copied, and goes with a later [`progress`](crate::Worker::progress).
    #[inline]
    pub fn try_put(&self, data: &[u8], key: &RemoteKey, offset: usize) -> Result<(), TryError> {
        // SAFETY: nothing keeps it past the call.
        let local = unsafe { Self::copied(data) }?;
        if self.put_mapped(data.into(), key, offset) {
            return Ok(());
        }
        out_of_line(move || self.post_put(local, key, offset, Keep::CopyIfRoom).map(drop))
    }

    /// As [`put_signal`](Self::put_signal), in the manner of [`try_put`](Self::try_put).
    pub fn try_put_signal(
        &self,
        data: &[u8],
        key: &RemoteKey,
        offset: usize,
        signal: Signal<'_>,
    ) -> Result<(), TryError> {
        // SAFETY: nothing keeps it past the call.
        let data = unsafe { Self::copied(data) }?;
        self.post_put_signal(data, key, offset, signal, Keep::CopyIfRoom).map(drop)
    }

    /// Runs an atomic on the word at `offset`, with no result. It returns once the operation is on
    /// its way; a flush waits for its effect.
    #[inline]
    pub fn atomic<T: Word>(
        &self,
        op: AtomicOp<T>,
        key: &RemoteKey,
        offset: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<()> {
        if self.atomic_mapped(op.untyped(), key, offset) {
            return Ok(());
        }
        let (atomic, deadline) = (op.untyped(), deadline.into());
        out_of_line(move || {
            self.finish(self.post_atomic(atomic, key, offset, Keep::Memory), deadline).map(drop)
        })
    }

    /// As [`atomic`](Self::atomic), in the manner of [`try_put`](Self::try_put).
    #[inline]
    pub fn try_atomic<T: Word>(
        &self,
        op: AtomicOp<T>,
        key: &RemoteKey,
        offset: usize,
    ) -> Result<(), TryError> {
        if self.atomic_mapped(op.untyped(), key, offset) {
            Ok(())
        } else {
            out_of_line(move || {
                self.post_atomic(op.untyped(), key, offset, Keep::CopyIfRoom).map(drop)
            })
        }
    }

    /// Starts an [`atomic`](Self::atomic). It is never refused for lack of room.
    #[inline]
    pub fn start_atomic<T: Word>(
        &self,
        op: AtomicOp<T>,
        key: &RemoteKey,
        offset: usize,
    ) -> Result<Request> {
        if self.atomic_mapped(op.untyped(), key, offset) {
            return Ok(Request::done(0));
        }
        out_of_line(move || self.request(self.post_atomic(op.untyped(), key, offset, Keep::Memory)))
    }

    /// Runs an atomic on the word at `offset`, and waits for the word's old value.
    ///
    /// If the deadline passes after the operation went out, it still takes effect;
    /// [`was_taken_back`](crate::Error::was_taken_back) says which it was.
    /// [`start_fetch`](Self::start_fetch) never loses the value.
    #[inline]
    pub fn fetch<T: Word>(
        &self,
        op: AtomicOp<T>,
        key: &RemoteKey,
        offset: usize,
        deadline: impl Into<Deadline>,
    ) -> Result<T> {
        match self.fetch_mapped(op.untyped(), key, offset) {
            Some(old) => Ok(T::from_bits(old)),
            None => {
                let deadline = deadline.into();
                out_of_line(move || {
                    self.finish(self.post_fetch(op.untyped(), None, key, offset), deadline)
                })
                .map(T::from_bits)
            }
        }
    }

    /// Starts a [`fetch`](Self::fetch). It is never refused for lack of room.
    #[inline]
    pub fn start_fetch<T: Word>(
        &self,
        op: AtomicOp<T>,
        key: &RemoteKey,
        offset: usize,
    ) -> Result<Request<T>> {
        match self.fetch_mapped(op.untyped(), key, offset) {
            Some(old) => Ok(Request::done(old)),
            None => {
                out_of_line(move || self.request(self.post_fetch(op.untyped(), None, key, offset)))
            }
        }
    }

    /// The data of a `try_` call.
    ///
    /// # Safety
    ///
    /// They are posted within the borrow, to be copied if they have to wait.
    pub(super) unsafe fn copied(data: &[u8]) -> Result<Local> {
        check_len(data.len(), Self::MAX_TRY_LEN, "a `try_` call")?;
        // SAFETY: the caller's promise.
        Ok(unsafe { Local::borrowed(data.into()) })
    }
}
