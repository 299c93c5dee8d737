//! Calls: active messages whose requests stay open until a response has come.
//!
//! Both a call and its response are messages that begin with an `Open` record, which has the call's
//! number where a tagged message has its tag. A call that gets no response is ended by a `Done` record.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use uct_core::{ConnId, ErrorKind};

use crate::{
    error::{Error, Result},
    ids::PeerId,
    request::{RequestId, Requests},
};

/// Tells a call's number from the id of an offer.
pub(super) const CALL_MARK: u64 = 1 << 63;

/// Where a response goes. It is filled before the call's request ends.
pub(crate) type Response = Arc<Mutex<Vec<u8>>>;

/// What an outgoing active message has to do with a call.
pub(crate) enum Exchange {
    Call(u64, Response),
    Response(u64),
}

impl Exchange {
    /// Numbers never repeat, so a late response can't end another call.
    pub(crate) fn call(response: Response) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        // Relaxed: it only has to be unique.
        Self::Call(MADE.fetch_add(1, Ordering::Relaxed) | CALL_MARK, response)
    }
}

/// A call, at its receiver. It is answered once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct IncomingCall {
    pub(crate) conn: ConnId,
    pub(crate) peer: PeerId,
    pub(crate) number: u64,
}

/// The calls that have gone out over one connection, by their numbers.
#[derive(Default)]
pub(super) struct Calls(HashMap<u64, (Option<RequestId>, Response)>);

impl Calls {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn insert(
        &mut self,
        number: u64,
        request: Option<RequestId>,
        response: Response,
        requests: &mut Requests,
    ) {
        requests.add_piece(request);
        self.0.insert(number, (request, response));
    }

    /// Ends a call, unless it has failed already.
    pub(super) fn end(&mut self, number: u64, outcome: Result<Vec<u8>>, requests: &mut Requests) {
        if let Some((request, response)) = self.0.remove(&number) {
            requests.settle(request, outcome.map(|data| *response.lock() = data));
        }
    }

    pub(super) fn on_refusal(&mut self, number: u64, requests: &mut Requests) {
        let error = Error::new(ErrorKind::Refused, "the peer dropped the call with no response");
        self.end(number, Err(error), requests);
    }

    pub(super) fn fail_all(&mut self, error: &Error, requests: &mut Requests) {
        self.0.drain().for_each(|(_, (request, _))| requests.settle(request, Err(error.clone())));
    }
}
