//! A call that goes on after its operation has left. Where threads share a worker, the answer's callback may close
//! the endpoint on another thread meanwhile. UCX's lock rules that out, so programs allow no callback after it.

use std::{ptr, sync::Arc};

use rucx::raw::Ticket;

use super::Endpoint;
use crate::{
    abi::{StatusPtr, UCP_OP_ATTR_FLAG_NO_IMM_CMPL},
    request::{self, Options},
    serial::Turn,
    status::Result,
    worker::{State, Worker},
};

pub(crate) struct Posting<'a> {
    worker: &'a Worker,
    /// A call that returns a request in any case takes the turn first.
    _turn: Option<Turn<'a, State>>,
    /// Any other only keeps the endpoint, since it mustn't wait for a callback if it ends at once.
    kept: Option<Arc<Endpoint>>,
}

impl Endpoint {
    #[inline]
    pub(crate) fn posting<'a>(&self, options: Options) -> Posting<'a> {
        self.posting_as(options.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL))
    }

    #[inline]
    pub(crate) fn posting_as<'a>(&self, needs_request: bool) -> Posting<'a> {
        let worker = self.worker.get();
        let is_shared = worker.serial.is_locked();
        Posting {
            worker,
            _turn: (is_shared && needs_request).then(|| worker.serial.turn()),
            kept: (is_shared && !needs_request).then(|| self.this.upgrade()).flatten(),
        }
    }
}

impl Posting<'_> {
    /// What the call returns. An operation that a close has ended meanwhile counts as having ended at once.
    #[inline(always)]
    pub(crate) fn hand_over(self, ticket: Option<Ticket>, options: Options) -> Result<StatusPtr> {
        match (&self.kept, ticket) {
            (Some(endpoint), Some(ticket)) => self.hand_over_shared(endpoint, ticket, options),
            (_, ticket) => request::hand_over(self.worker, ticket, options),
        }
    }

    #[inline(never)]
    fn hand_over_shared(
        &self,
        endpoint: &Endpoint,
        ticket: Ticket,
        options: Options,
    ) -> Result<StatusPtr> {
        let turn = self.worker.serial.turn();
        let is_closed = turn.state().endpoints.get(endpoint.core.id()).is_none();
        // SAFETY: the ticket is this worker's, and new.
        match is_closed.then(|| unsafe { self.worker.core.raw().test(&ticket) }).flatten() {
            Some(ended) => ended.error.map_or(Ok(ptr::null_mut()), |error| Err(error.into())),
            None => request::hand_over(self.worker, Some(ticket), options),
        }
    }
}
