//! The small results that a device brings back for a request.

use uct_core::{View, ViewMut};

use super::{RequestId, Requests};
use crate::{error::Error, memory::Local};

/// One piece of a request that awaits bytes, or the end of a loan.
#[derive(Clone, Copy)]
pub(crate) struct Fragment {
    /// `None` if nobody waits for it but a flush.
    pub(crate) request: Option<RequestId>,
    /// Where the bytes go. With `None`, a word becomes the request's value and the rest is dropped.
    pub(crate) into: Option<Local>,
}

/// A fetched word of either width, in this host's byte order.
pub(crate) fn value_of(data: View<'_>) -> u64 {
    let narrow = || data.to_array().map(u32::from_ne_bytes).map(u64::from);
    data.to_array().map(u64::from_ne_bytes).or_else(narrow).unwrap_or(0)
}

#[cold]
fn deliver_unequal(into: ViewMut<'_>, data: View<'_>) {
    into.chunk(0, data.len()).copy_from(data.chunk(0, into.len()));
}

impl Fragment {
    /// Delivers all of a small result, in this host's byte order.
    #[inline]
    pub(crate) fn deliver(&self, data: View<'_>, requests: &mut Requests) {
        match (&self.into, self.request) {
            (Some(into), _) if into.len() == data.len() => into.memory().copy_from(data),
            (Some(into), _) => deliver_unequal(into.memory(), data),
            (None, Some(request)) => requests.set_value(request, value_of(data), 0),
            (None, None) => {}
        }
    }

    /// Delivers an atomic's old value, `size` bytes wide.
    #[inline]
    pub(crate) fn deliver_word(&self, word: u64, size: usize, requests: &mut Requests) {
        self.deliver(word.to_le_bytes()[..size].into(), requests);
    }

    /// Forgets the caller's memory, if this fragment is of that request.
    pub(crate) fn recall(&mut self, request: RequestId) {
        if self.request == Some(request) {
            self.into = None;
        }
    }

    pub(crate) fn fail(self, error: &Error, requests: &mut Requests) {
        requests.settle(self.request, Err(error.clone()));
    }
}
