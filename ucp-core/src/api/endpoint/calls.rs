//! Calls: messages that are answered.
#![expect(unsafe_code, reason = "lends memory for no longer than a call")]

use std::{
    mem,
    pin::Pin,
    task::{self, Poll},
};

use uct_core::ErrorKind;

use super::{
    Endpoint,
    messages::active,
    post::{Posted, check_len},
};
use crate::{
    api::Request,
    endpoint::Keep,
    error::{Error, Result},
    memory::{Cursor, Local},
    protocol::{Action, Delivery, Exchange, IncomingCall, Op, Outgoing, Response},
    runtime::Deadline,
};

/// Calls, which a handler or a [`MessageQueue`](crate::MessageQueue) takes as it does any message.
impl Endpoint {
    /// [Sends](Self::send) a message, and waits for what the peer [responds](crate::Message::respond).
    /// If the peer drops the call instead, the error is [`ErrorKind::Refused`] and the endpoint goes on.
    ///
    /// It treats its deadline as [`put`](Self::put) does, and a response that comes later is dropped.
    /// A flush waits until the call has arrived, not for its response.
    pub fn call(
        &self,
        id: u16,
        header: &[u8],
        data: &[u8],
        deadline: impl Into<Deadline>,
    ) -> Result<Vec<u8>> {
        let response = Response::default();
        // SAFETY: the borrow outlasts `finish`, which ends or recalls the request.
        let data = unsafe { Local::borrowed(data.into()) }.into();
        let posted = self.post_exchange(id, header, data, Exchange::call(response.clone()));
        self.finish(posted, deadline.into()).map(|_| mem::take(&mut *response.lock()))
    }

    /// Starts a [`call`](Self::call). Any number may be outstanding, and they may end in any order.
    pub fn start_call(&self, id: u16, header: &[u8], data: impl Into<Vec<u8>>) -> Result<Call> {
        let (data, response) = (Cursor::owning(data.into()), Response::default());
        let posted = self.post_exchange(id, header, data, Exchange::call(response.clone()));
        let request = match self.request(posted) {
            // Its way back has ended. It may have gone out, so this is its outcome and no refusal.
            Err(error) if error.kind() == ErrorKind::PeerClosed && error.endpoint().is_none() => {
                Request::failed(error)
            }
            request => request?,
        };
        Ok(Call { request, response, _endpoint: self.clone() })
    }

    /// This is the reply endpoint of the call's message.
    pub(in crate::api) fn respond(&self, call: IncomingCall, data: Vec<u8>) -> Result<()> {
        if self.conn != call.conn {
            let message = "can't respond: the endpoint that the call came to has ended";
            return Err(Error::new(ErrorKind::Closed, message));
        }
        let response = Exchange::Response(call.number);
        self.request::<()>(self.post_exchange(0, &[], Cursor::owning(data), response)).map(drop)
    }

    fn post_exchange(&self, id: u16, header: &[u8], data: Cursor, exchange: Exchange) -> Posted {
        check_len(header.len(), Self::MAX_HEADER_LEN, "a message's header")?;
        let mut message = Outgoing::new(active(id), Delivery::Eager, header, data);
        message.exchange = Some(exchange);
        self.post([(Op::new(Action::Send(message), 0), None)], Keep::Memory, None)
    }
}

/// A [call](Endpoint::start_call) that ends with its response.
///
/// It is a future, as a [`Request`] is. Dropping it takes the call back if nothing of that has gone
/// out, and otherwise drops the response.
#[derive(Debug)]
#[must_use = "dropping it may take the call back"]
pub struct Call {
    request: Request,
    response: Response,
    /// Closing the endpoint would fail the call.
    _endpoint: Endpoint,
}

impl Call {
    /// Whether it has ended, so that [`wait`](Self::wait) returns at once. It makes no progress.
    pub fn has_ended(&mut self) -> bool {
        self.request.test().is_some()
    }

    /// Makes progress until it has ended. If the deadline passes first, the error is
    /// [`ErrorKind::TimedOut`] and the call goes on. Only the first success has the response.
    pub fn wait(&mut self, deadline: impl Into<Deadline>) -> Result<Vec<u8>> {
        self.request.wait(deadline).map(|()| mem::take(&mut *self.response.lock()))
    }
}

impl Future for Call {
    type Output = Result<Vec<u8>>;

    fn poll(mut self: Pin<&mut Self>, context: &mut task::Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.request).poll(context).map_ok(|()| mem::take(&mut *self.response.lock()))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.request.cancel();
    }
}
