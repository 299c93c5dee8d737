//! Requests: each counts its open pieces, keeps its first error, and ends once.

use std::{collections::VecDeque, mem, task::Waker};

use slab::Slab;
use uct_core::{View, ViewMut};

use super::trace;
use crate::{Buffer, Error, Result, memory::Local};

/// A request's slot. It is reused only after the request has ended and its owner has let go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RequestId(usize);

/// How a call left its request.
pub(crate) enum Started {
    /// It succeeded within the call, with this value if it fetched one.
    Done(u64),
    Pending(RequestId),
}

/// User code, to be run or dropped outside the engine.
pub(crate) enum Callback {
    Wake(Waker),
    Call(Box<dyn FnOnce() + Send>),
}

#[derive(Default)]
pub(crate) struct Requests {
    slots: Slab<Slot>,
    callbacks: VecDeque<Callback>,
}

struct Slot {
    /// Operations still queued, and pieces still in flight. At zero the request has ended.
    open: usize,
    result: Result<u64>,
    /// Whether any of it has gone out.
    begun: bool,
    owner: Owner,
}

enum Owner {
    /// Someone will take the result, and may want to be told when.
    Present(Option<Callback>),
    /// Nobody will. The buffer is kept until no device can touch it.
    Gone { _buffer: Option<Buffer> },
}

impl Requests {
    /// A request with one open piece, which its maker settles.
    #[inline(always)]
    pub(super) fn open(&mut self) -> RequestId {
        let id = self.slots.insert(Slot {
            open: 1,
            result: Ok(0),
            begun: false,
            owner: Owner::Present(None),
        });
        RequestId(id)
    }

    #[inline]
    pub(super) fn add_piece(&mut self, id: RequestId) {
        self.slots[id.0].open += 1;
    }

    #[inline]
    pub(super) fn mark_begun(&mut self, id: RequestId) {
        self.slots[id.0].begun = true;
    }

    pub(super) fn has_begun(&self, id: RequestId) -> bool {
        self.slots[id.0].begun
    }

    #[inline]
    pub(super) fn set_value(&mut self, id: RequestId, value: u64) {
        if let Ok(slot) = &mut self.slots[id.0].result {
            *slot = value;
        }
    }

    /// Settles one piece, and with the last one ends the request.
    #[inline(always)]
    pub(super) fn settle(&mut self, id: RequestId, outcome: Result<()>) {
        let slot = &mut self.slots[id.0];
        if let (Err(error), Ok(_)) = (outcome, &slot.result) {
            slot.result = Err(error);
        }
        slot.open -= 1;
        if slot.open > 0 {
            return;
        }
        if !matches!(slot.owner, Owner::Present(None)) || trace::is_on!(TRACE) {
            self.tell_owner(id);
        }
    }

    #[inline(never)]
    fn tell_owner(&mut self, id: RequestId) {
        let slot = &mut self.slots[id.0];
        trace::event!(TRACE, request = ?id, result = ?slot.result, "request ended");
        match &mut slot.owner {
            Owner::Present(callback) => self.callbacks.extend(callback.take()),
            Owner::Gone { .. } => drop(self.slots.remove(id.0)),
        }
    }

    #[inline]
    pub(crate) fn has_ended(&self, id: RequestId) -> bool {
        self.slots[id.0].open == 0
    }

    /// Frees an ended request's slot.
    #[inline]
    pub(super) fn take(&mut self, id: RequestId) -> Option<Result<u64>> {
        self.has_ended(id).then(|| self.slots.remove(id.0).result)
    }

    /// Frees the slot of a request that has ended, if it has succeeded.
    #[inline(always)]
    pub(crate) fn take_success(&mut self, id: RequestId) -> Option<u64> {
        let &Slot { open: 0, result: Ok(value), owner: Owner::Present(None), .. } =
            self.slots.get(id.0)?
        else {
            return None;
        };
        // It owns nothing.
        mem::forget(self.slots.try_remove(id.0));
        Some(value)
    }

    /// Has `callback` run when the request has ended. Returns the one that it replaces.
    #[must_use = "user code must be dropped outside the engine"]
    pub(crate) fn notify(&mut self, id: RequestId, callback: Callback) -> Option<Callback> {
        if self.has_ended(id) {
            self.defer(callback);
            return None;
        }
        mem::replace(&mut self.slots[id.0].owner, Owner::Present(Some(callback))).into_callback()
    }

    /// Lets a request run on with nobody waiting. Returns the callback that it had.
    #[must_use = "user code must be dropped outside the engine"]
    pub(crate) fn detach(&mut self, id: RequestId, buffer: Option<Buffer>) -> Option<Callback> {
        if self.take(id).is_some() {
            return None;
        }
        mem::replace(&mut self.slots[id.0].owner, Owner::Gone { _buffer: buffer }).into_callback()
    }

    /// Every waker that hasn't been woken, whether its request has ended or not.
    pub(crate) fn wakers(&self) -> Vec<Waker> {
        let running = self.slots.iter().filter_map(|(_, slot)| match &slot.owner {
            Owner::Present(callback) => callback.as_ref(),
            Owner::Gone { .. } => None,
        });
        let waker = |callback: &Callback| match callback {
            Callback::Wake(waker) => Some(waker.clone()),
            Callback::Call(_) => None,
        };
        running.chain(&self.callbacks).filter_map(waker).collect()
    }

    pub(crate) fn defer(&mut self, callback: Callback) {
        self.callbacks.push_back(callback);
    }

    /// Has `value` dropped outside the engine, because it may hold handles to it.
    pub(super) fn discard(&mut self, value: impl Send + 'static) {
        self.defer(Callback::Call(Box::new(move || drop(value))));
    }

    #[inline]
    pub(super) fn callbacks_due(&self) -> usize {
        self.callbacks.len()
    }

    pub(crate) fn next_callback(&mut self) -> Option<Callback> {
        self.callbacks.pop_front()
    }
}

impl Owner {
    fn into_callback(self) -> Option<Callback> {
        match self {
            Self::Present(callback) => callback,
            Self::Gone { .. } => None,
        }
    }
}

/// One piece of a request that awaits bytes, or the end of a loan.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub(super) request: RequestId,
    /// Where the bytes go. With `None`, a word becomes the request's value and the rest is dropped.
    pub(super) into: Option<Local>,
}

#[cold]
fn deliver_unequal(into: ViewMut<'_>, data: View<'_>) {
    into.chunk(0, data.len()).copy_from(data.chunk(0, into.len()));
}

impl Piece {
    /// Delivers all of a small result, in this host's byte order.
    #[inline(always)]
    pub(super) fn deliver(&self, data: View<'_>, requests: &mut Requests) {
        if let Some(into) = &self.into {
            match into.memory() {
                into if into.len() == data.len() => into.copy_from(data),
                into => deliver_unequal(into, data),
            }
        } else if let Some(word) = data.to_array() {
            requests.set_value(self.request, u64::from_ne_bytes(word));
        } else if let Some(word) = data.to_array() {
            requests.set_value(self.request, u32::from_ne_bytes(word).into());
        }
    }

    /// Delivers an atomic's old value, `size` bytes wide.
    #[inline]
    pub(super) fn deliver_word(&self, word: u64, size: usize, requests: &mut Requests) {
        self.deliver(word.to_le_bytes()[..size].into(), requests);
    }

    /// Forgets the caller's memory, if this piece is of that request.
    pub(super) fn recall(&mut self, request: RequestId) {
        if self.request == request {
            self.into = None;
        }
    }

    pub(super) fn fail(self, error: &Error, requests: &mut Requests) {
        requests.settle(self.request, Err(error.clone()));
    }
}
