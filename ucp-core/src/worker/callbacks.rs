//! Runs user code: one piece at a time, in order, and with the engine unlocked.

use std::{fmt, mem, sync::Arc};

use super::{Shared, Worker, shared::State};
use crate::{
    Endpoint, Order, Result,
    biased::Guard,
    engine::{Arrival, Callback, Handler, RequestId},
};

/// A message that has arrived, as its [handler](Worker::on_message) sees it.
pub struct Message<'a> {
    arrival: &'a mut Arrival,
    worker: &'a Arc<Shared>,
}

impl Message<'_> {
    /// The id that it was sent with.
    pub fn id(&self) -> u16 {
        self.arrival.id
    }

    /// The header.
    pub fn header(&self) -> &[u8] {
        &self.arrival.header
    }

    /// The data.
    pub fn data(&self) -> &[u8] {
        &self.arrival.data
    }

    /// Takes the data, with no copy, and leaves none.
    pub fn take_data(&mut self) -> Vec<u8> {
        mem::take(&mut self.arrival.data)
    }

    /// The address of the worker that sent it, by that worker's own word.
    pub fn sender(&self) -> &[u8] {
        &self.arrival.sender.address
    }

    /// An endpoint to the sender, in program order. It is made on first use, and is the same for all
    /// messages from one endpoint of the sender's.
    pub fn reply_endpoint(&self) -> Result<&Endpoint> {
        let sender = &self.arrival.sender;
        if let Some(endpoint) = sender.endpoint.get() {
            return Ok(endpoint);
        }
        let endpoint = Endpoint::connect(self.worker, &sender.address, Order::Program)?;
        Ok(sender.endpoint.get_or_init(|| endpoint))
    }

    /// The worker that it arrived at. A handler that captured a handle instead would keep its worker
    /// alive for ever.
    pub fn worker(&self) -> Worker {
        Worker::new(self.worker)
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("id", &self.id())
            .field("header_len", &self.header().len())
            .field("data_len", &self.data().len())
            .finish()
    }
}

/// The right to run callbacks, given up also when one panics.
struct Turn<'a>(&'a Shared);

impl Turn<'_> {
    fn end(state: &mut State) {
        state.dispatching = false;
        // Callbacks change what sleepers wait for, and may have left more callbacks.
        state.work_done += 1;
        state.sleepers.wake_all();
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if let Ok(mut state) = self.0.lock() {
            Self::end(&mut state);
        }
    }
}

/// A message and its handler, given back to the engine also when the handler panics.
struct Delivery<'a> {
    worker: &'a Shared,
    arrival: Arrival,
    handler: Option<Handler>,
}

impl Drop for Delivery<'_> {
    fn drop(&mut self) {
        if let Ok(mut state) = self.worker.lock() {
            state.handled(&mut self.arrival, &mut self.handler);
        }
    }
}

impl Shared {
    /// Has `callback` run when a request has ended, or with no request on the next progress. Says
    /// whether it will.
    pub(crate) fn notify(&self, request: Option<RequestId>, callback: Callback) -> bool {
        let Ok(mut state) = self.lock() else { return false };
        if let (Callback::Wake(waker), true) = (&callback, state.has_shut_down()) {
            // Every request has ended, and no progress will follow.
            drop(state);
            waker.wake_by_ref();
            return true;
        }
        let replaced = match request {
            Some(request) => state.requests().notify(request, callback),
            None => {
                state.requests().defer(callback);
                None
            }
        };
        if state.has_callbacks() {
            state.sleepers.wake_all();
        }
        drop(state);
        drop(replaced);
        true
    }

    /// Runs the callbacks that are due now. Those that they cause wait for the next progress, unless
    /// the worker has shut down and there will be none.
    #[inline(never)]
    pub(super) fn run_callbacks(self: &Arc<Self>, mut state: Guard<'_, State>) -> usize {
        state.dispatching = true;
        // Counted apart, so that callbacks that cause callbacks can't take the messages' places.
        let (mut callbacks, mut arrivals) = state.callbacks_due();
        drop(state);
        let turn = Turn(self);
        let mut ran = 0;
        while let Ok(mut state) = self.lock() {
            if state.has_shut_down() {
                (callbacks, arrivals) = state.callbacks_due();
            }
            if callbacks > 0
                && let Some(callback) = state.requests().next_callback()
            {
                callbacks -= 1;
                drop(state);
                match callback {
                    Callback::Wake(waker) => waker.wake(),
                    Callback::Call(call) => call(),
                }
            } else if arrivals > 0
                && let Some((arrival, handler)) = state.next_arrival()
            {
                arrivals -= 1;
                drop(state);
                let delivery = &mut Delivery { worker: self, arrival, handler };
                if let Some(handler) = &mut delivery.handler {
                    handler(&mut Message { arrival: &mut delivery.arrival, worker: self });
                }
            } else {
                // Without unlocking, or a shutdown in between would leave its callbacks to this loop.
                Turn::end(&mut state);
                mem::forget(turn);
                break;
            }
            ran += 1;
        }
        ran
    }
}
