//! Requests of any type, and telling the observer how they have ended.

use std::time::Duration;

use ucp_core::{
    Error, Request, Result, Transfer, TransferError, Worker,
    raw::{self, Ticket},
};

use super::{
    datatypes::{self, Slot},
    observer::{Observer, Purpose},
};

/// A request of any type.
pub(super) enum Pending {
    Plain(Request),
    /// Its memory is with the observer.
    Raw(Request),
    Narrow(Request<u32>),
    Wide(Request<u64>),
    Transfer(Transfer),
    /// As `Raw`. It only ever gets a hook.
    Ticket(Ticket),
    /// As `Raw`, with the hook that it began with. It is only ever tested.
    Hooked(Slot),
    /// It is only ever tested.
    Call(ucp_core::Call),
}

impl Pending {
    pub(super) fn has_ended(&mut self) -> bool {
        match self {
            Self::Plain(request) | Self::Raw(request) => request.test().is_some(),
            Self::Narrow(request) => request.test().is_some(),
            Self::Wide(request) => request.test().is_some(),
            Self::Transfer(transfer) => transfer.has_ended(),
            Self::Call(call) => call.has_ended(),
            Self::Hooked(slot) => slot.lock().is_some(),
            Self::Ticket(_) => unreachable!(),
        }
    }

    /// Tells the observer how it has ended.
    pub(super) fn report(self, purpose: &Purpose, observer: &mut Observer) {
        let end = match self {
            Self::Plain(mut request) => End::Value(request.test().unwrap().map(|()| 0)),
            Self::Raw(mut request) => End::Raw(request.test().unwrap()),
            Self::Narrow(mut request) => End::Value(request.test().unwrap().map(u64::from)),
            Self::Wide(mut request) => End::Value(request.test().unwrap()),
            Self::Transfer(transfer) => End::from(transfer.wait(Duration::ZERO)),
            Self::Hooked(slot) => slot.lock().take().unwrap().into(),
            Self::Call(mut call) => End::Response(call.wait(Duration::ZERO)),
            Self::Ticket(_) => unreachable!(),
        };
        end.report(purpose, observer);
    }

    pub(super) fn on_complete(self, worker: &Worker, then: impl FnOnce(End) + Send + 'static) {
        match self {
            Self::Plain(request) => {
                request.on_complete(worker, |r| then(End::Value(r.map(|()| 0))))
            }
            Self::Raw(request) => request.on_complete(worker, |r| then(End::Raw(r))),
            Self::Narrow(request) => {
                request.on_complete(worker, |r| then(End::Value(r.map(u64::from))))
            }
            Self::Wide(request) => request.on_complete(worker, |r| then(End::Value(r))),
            Self::Transfer(transfer) => transfer.on_complete(worker, |r| then(r.into())),
            Self::Ticket(ticket) => {
                datatypes::hook(worker, &ticket, Box::new(|it| then(it.into())));
            }
            Self::Call(_) | Self::Hooked(_) => unreachable!(),
        }
    }
}

/// How a call or a request ended.
pub(super) enum End {
    Value(Result<u64>),
    Raw(Result<()>),
    Buffer(Result<()>, Vec<u8>),
    Response(Result<Vec<u8>>),
}

impl From<Result<ucp_core::Buffer, TransferError>> for End {
    fn from(result: Result<ucp_core::Buffer, TransferError>) -> Self {
        match result {
            Ok(buffer) => Self::Buffer(Ok(()), buffer.into_vec()),
            Err(failed) => {
                Self::Buffer(Err(failed.error().clone()), failed.into_buffer().unwrap().into_vec())
            }
        }
    }
}

impl From<raw::Outcome> for End {
    fn from(outcome: raw::Outcome) -> Self {
        Self::Raw(outcome.error.map_or(Ok(()), Err))
    }
}

impl End {
    pub(super) fn error(&self) -> Option<Error> {
        match self {
            Self::Value(result) => result.clone().err(),
            Self::Response(result) => result.clone().err(),
            Self::Raw(result) | Self::Buffer(result, _) => result.clone().err(),
        }
    }

    pub(super) fn report(self, purpose: &Purpose, observer: &mut Observer) {
        match self {
            Self::Value(result) => observer.ended(purpose, result, None),
            Self::Response(result) => {
                let &Purpose::Call { ep, op } = purpose else { unreachable!() };
                observer.call_ended(ep, op, result);
            }
            Self::Buffer(result, buffer) => {
                observer.ended(purpose, result.map(|()| 0), Some(buffer))
            }
            Self::Raw(result) => match purpose.op().and_then(|op| observer.lent.remove(&op)) {
                Some((_, buffer)) => observer.ended(purpose, result.map(|()| 0), Some(buffer)),
                // A flush has taken the memory back, and judged the bytes.
                None => observer.ended(&purpose.as_write(), result.map(|()| 0), None),
            },
        }
    }
}

impl Purpose {
    fn as_write(&self) -> Self {
        match *self {
            Self::Get { ep, op } | Self::Fetch { ep, op } => Self::Write { ep, op },
            _ => self.clone(),
        }
    }
}
