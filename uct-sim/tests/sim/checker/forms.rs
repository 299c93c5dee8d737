//! Makes each form of each call.
#![expect(unsafe_code, reason = "the raw calls are under test too")]

use std::time::Duration;

use ucp_core::{
    AtomicOp, Endpoint, Error, RemoteKey, Request, Result, Signal, Transfer, TransferError, Word,
    raw::{self, Completion, Delivery, Ticket},
};

use super::{
    datatypes::{self, Slot},
    layout::POISON,
    pending::{End, Pending},
    program::{Ending, Form, Shape},
};

/// What a call gave.
pub(super) type Called = std::result::Result<Pending, End>;

impl Form {
    pub(super) fn ending(self) -> Ending {
        match self {
            Self::Owned(ending) | Self::Raw(ending) => ending,
            Self::Try | Self::Blocking { .. } | Self::Now(_) => Ending::Tested,
            Self::Typed(_) => Ending::Callback,
        }
    }
}

/// What all forms of a call have in common. `buffer` is left here only by a raw call.
pub(super) struct Call<'a> {
    pub(super) endpoint: &'a Endpoint,
    pub(super) form: Form,
    pub(super) deadline: Duration,
    pub(super) buffer: Vec<u8>,
}

impl Call<'_> {
    fn returned(&mut self, result: Result<(), impl Into<Error>>) -> Called {
        Err(End::Buffer(result.map_err(Into::into), std::mem::take(&mut self.buffer)))
    }

    fn owned(&mut self, start: impl FnOnce(Vec<u8>) -> Result<Transfer, TransferError>) -> Called {
        start(std::mem::take(&mut self.buffer))
            .map(Pending::Transfer)
            .map_err(|failed| Err(failed).into())
    }

    /// `start` gets memory that the observer keeps until the request or a later flush has ended, or
    /// the worker is gone.
    fn raw(&mut self, start: impl FnOnce(*mut u8, usize) -> Result<Request>) -> Called {
        match start(self.buffer.as_mut_ptr(), self.buffer.len()) {
            Ok(request) => Ok(Pending::Raw(request)),
            Err(error) => self.returned(Err(error)),
        }
    }

    /// The same with a datatype. `start` also gets the endpoint's raw calls.
    fn typed(
        &mut self,
        shape: Shape,
        is_source: bool,
        start: impl FnOnce(raw::Endpoint<'_>, raw::Memory) -> raw::Posted,
    ) -> Called {
        shape.scatter(&mut self.buffer);
        // SAFETY: see `raw`.
        match start(self.endpoint.raw(), unsafe { shape.memory(&mut self.buffer, is_source) }) {
            Ok(Some(ticket)) => Ok(Pending::Ticket(ticket)),
            ended => self.returned(ended.map(drop)),
        }
    }

    /// For [`Form::Now`]: has `write` try the operation, which is then complete here.
    fn now(
        &mut self,
        write: impl FnOnce(raw::Endpoint<'_>, *const u8, usize) -> bool,
    ) -> Option<Called> {
        let is_written = matches!(self.form, Form::Now(_))
            && write(self.endpoint.raw(), self.buffer.as_ptr(), self.buffer.len());
        is_written.then(|| self.returned(Result::<()>::Ok(())))
    }

    /// The same for one with a reply. Its memory is as for `raw`.
    fn now_with_reply(
        &mut self,
        start: impl FnOnce(raw::Endpoint<'_>, &mut [u8], Completion) -> Option<Ticket>,
    ) -> Option<Called> {
        let (Form::Now(telling), slot) = (self.form, Slot::default()) else { return None };
        let start = |completion| start(self.endpoint.raw(), &mut self.buffer, completion);
        datatypes::start_hooked((telling, &slot), start).map(|_| Ok(Pending::Hooked(slot)))
    }

    pub(super) fn bytes(&mut self, is_last: bool) -> Called {
        let ep = self.endpoint;
        match self.form {
            _ if is_last => {
                ep.finish_stream().map(Pending::Plain).map_err(|it| End::Value(Err(it)))
            }
            Form::Blocking { .. } => self.returned(ep.write_stream(&self.buffer, self.deadline)),
            Form::Typed(shape) => {
                self.typed(shape, true, |ep, data| ep.write_stream(data, Delivery::Eager))
            }
            _ => self.owned(|data| ep.start_write_stream(data)),
        }
    }

    pub(super) fn put(&mut self, key: &RemoteKey, at: usize, signal: Option<Signal<'_>>) -> Called {
        // SAFETY: here and in the other calls of `now`, the bytes are the buffer's.
        let put = |ep: raw::Endpoint<'_>, data, len| unsafe {
            signal.is_none() && ep.put_now(data, len, key, at)
        };
        if let Some(called) = self.now(put) {
            return called;
        }
        let (ep, data, deadline) = (self.endpoint, &self.buffer[..], self.deadline);
        match (self.form, signal) {
            (Form::Typed(shape), _) => self.typed(shape, true, |ep, data| ep.put(data, key, at)),
            (Form::Try, None) => self.returned(ep.try_put(data, key, at)),
            (Form::Try, Some(signal)) => self.returned(ep.try_put_signal(data, key, at, signal)),
            (Form::Blocking { .. }, None) => self.returned(ep.put(data, key, at, deadline)),
            (Form::Blocking { .. }, Some(signal)) => {
                self.returned(ep.put_signal(data, key, at, signal, deadline))
            }
            (Form::Owned(_), None) => self.owned(|data| ep.start_put(data, key, at)),
            (Form::Owned(_), Some(signal)) => {
                self.owned(|data| ep.start_put_signal(data, key, at, signal))
            }
            // SAFETY: see `raw`.
            (Form::Raw(_) | Form::Now(_), signal) => self.raw(|data, len| unsafe {
                match signal {
                    None => ep.put_raw(data, len, key, at),
                    Some(signal) => ep.put_signal_raw(data, len, key, at, signal),
                }
            }),
        }
    }

    pub(super) fn get(&mut self, key: &RemoteKey, at: usize) -> Called {
        let ep = self.endpoint;
        match self.form {
            Form::Blocking { .. } => {
                let result = ep.get(&mut self.buffer, key, at, self.deadline);
                self.returned(result)
            }
            Form::Typed(shape) => self.typed(shape, false, |ep, into| ep.get(into, key, at)),
            Form::Try | Form::Owned(_) => self.owned(|into| ep.start_get(into, key, at)),
            // SAFETY: see `raw`.
            Form::Raw(_) | Form::Now(_) => unsafe {
                self.now_with_reply(|ep, into, hook| {
                    ep.get_now(into.as_mut_ptr(), into.len(), key, at, hook)
                })
                .unwrap_or_else(|| self.raw(|into, len| ep.get_raw(into, len, key, at)))
            },
        }
    }

    pub(super) fn tagged(&mut self, tag: u64, sync: bool) -> Called {
        // SAFETY: see `put`.
        let send = |ep: raw::Endpoint<'_>, data, len| unsafe {
            !sync && ep.send_tagged_now(tag, data, len)
        };
        if let Some(called) = self.now(send) {
            return called;
        }
        let (ep, data, deadline) = (self.endpoint, &self.buffer[..], self.deadline);
        match (self.form, sync) {
            (Form::Typed(shape), _) => {
                let delivery = if sync { Delivery::Offer } else { Delivery::Auto };
                self.typed(shape, true, |ep, data| ep.send_tagged(tag, data, delivery))
            }
            (Form::Blocking { .. }, false) => self.returned(ep.send_tagged(tag, data, deadline)),
            (Form::Blocking { .. }, true) => {
                self.returned(ep.send_tagged_sync(tag, data, deadline))
            }
            (_, false) => self.owned(|data| ep.start_send_tagged(tag, data)),
            (_, true) => self.owned(|data| ep.start_send_tagged_sync(tag, data)),
        }
    }

    pub(super) fn send(&mut self, id: u16, header: &[u8], is_offer: bool) -> Called {
        let ep = self.endpoint;
        match self.form {
            Form::Typed(shape) => {
                let delivery = if is_offer { Delivery::Offer } else { Delivery::Eager };
                self.typed(shape, true, |ep, data| ep.send(id, header, data, delivery, true))
            }
            _ if is_offer => self.owned(|data| ep.start_offer(id, header, data)),
            Form::Try => self.returned(ep.try_send(id, header, &self.buffer)),
            Form::Blocking { .. } => {
                self.returned(ep.send(id, header, &self.buffer, self.deadline))
            }
            Form::Owned(_) => self.owned(|data| ep.start_send(id, header, data)),
            // SAFETY: see `raw`.
            Form::Raw(_) | Form::Now(_) => unsafe {
                self.now(|ep, data, len| ep.send_now(id, header, data, len, true))
                    .unwrap_or_else(|| self.raw(|data, len| ep.send_raw(id, header, data, len)))
            },
        }
    }

    pub(super) fn atomic<T: Word + Into<u64>>(
        &mut self,
        (op, fetch): (AtomicOp<T>, bool),
        (key, at): (&RemoteKey, usize),
        pending: fn(Request<T>) -> Pending,
    ) -> Called {
        let (ep, refused) = (self.endpoint, |error| End::Value(Err(error)));
        match (self.form, fetch) {
            (Form::Try, false) => self.returned(ep.try_atomic(op, key, at)),
            (Form::Blocking { .. }, false) => self.returned(ep.atomic(op, key, at, self.deadline)),
            (_, false) => self.now(|ep, _, _| ep.atomic_now(op, key, at)).unwrap_or_else(|| {
                ep.start_atomic(op, key, at).map(Pending::Plain).map_err(refused)
            }),
            (Form::Blocking { .. }, true) => {
                Err(End::Value(ep.fetch(op, key, at, self.deadline).map(T::into)))
            }
            (Form::Raw(_) | Form::Now(_), true) => {
                self.buffer = vec![POISON; size_of::<T>()];
                // SAFETY: see `raw`.
                unsafe {
                    self.now_with_reply(|ep, old, hook| {
                        ep.fetch_now(op, old.as_mut_ptr().cast(), key, at, hook)
                    })
                    .unwrap_or_else(|| self.raw(|old, _| ep.fetch_raw(op, old.cast(), key, at)))
                }
            }
            (_, true) => ep.start_fetch(op, key, at).map(pending).map_err(refused),
        }
    }
}
