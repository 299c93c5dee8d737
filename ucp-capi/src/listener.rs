//! `ucp_listener_h`, and the requests to connect that it hands to the program.

use std::{
    net::SocketAddr,
    pin::Pin,
    ptr,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use parking_lot::Mutex;
use rucx::{Incoming, NextIncoming};

use crate::{
    abi::*,
    endpoint::Endpoint,
    sockets,
    status::{Failure, Out, Result, given, not_null, status},
    worker::{Worker, WorkerRef},
};

/// The handle is an `Arc`'s pointer. The worker owns the `Arc` until the listener is destroyed.
pub(crate) struct Listener {
    /// `None` once it is closed. The thread that serves sockets reaches the worker through this.
    worker: Mutex<Option<WorkerRef>>,
    core: Mutex<Option<(NextIncoming, rucx::Listener)>>,
    address: SocketAddr,
    handler: Handler,
}

enum Handler {
    Asks(ConnHandler),
    AcceptsAll(AcceptHandler),
}

// SAFETY: it runs only during its worker's turn.
unsafe impl Send for Handler {}
// SAFETY: as above.
unsafe impl Sync for Handler {}

/// Has the worker's next progress hand over what has come.
impl Wake for Listener {
    fn wake(self: Arc<Self>) {
        if let Some(worker) = &*self.worker.lock() {
            let (this, worker) = (self.clone(), *worker);
            worker.get().core.raw().defer(move || this.deliver(worker.get()));
        }
    }
}

impl Listener {
    fn next(self: &Arc<Self>) -> Option<rucx::Result<Incoming>> {
        let mut core = self.core.lock();
        let ((next, listener), waker) = (core.as_mut()?, Waker::from(self.clone()));
        let Poll::Ready(request) = Pin::new(&mut *next).poll(&mut Context::from_waker(&waker))
        else {
            return None;
        };
        *next = listener.incoming();
        Some(request)
    }

    /// Hands over one request, so that a flood leaves progress time for other work.
    fn deliver(self: Arc<Self>, worker: &Worker) {
        let _turn = worker.serial.turn();
        let Some(request) = self.next() else { return };
        status("a request to connect is dropped", || self.hand_over(worker, request?));
        self.wake();
    }

    fn hand_over(&self, worker: &Worker, request: Incoming) -> Result<()> {
        // SAFETY: the promise of `ucp_listener_create`.
        unsafe {
            match self.handler {
                Handler::Asks(ConnHandler { cb: Some(ask), arg }) => {
                    ask(Box::into_raw(Box::new(request)), arg);
                }
                Handler::AcceptsAll(AcceptHandler { cb: Some(tell), arg }) => {
                    tell(Endpoint::accept(worker, request)?.open(), arg);
                }
                _ => return Err(Failure::invalid("the listener has no handler")),
            }
        }
        Ok(())
    }

    pub(crate) fn close(&self) {
        *self.worker.lock() = None;
        *self.core.lock() = None;
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_listener_create(
    worker: Option<&Worker>,
    params: *const ListenerParams,
    out: Out<'_, *const Listener>,
) -> Status {
    status("ucp_listener_create", || {
        let (worker, out) = (given(worker, "the worker")?, given(out, "the listener's place")?);
        not_null(params, "the parameters")?;
        let asks = field!(params.conn_handler if UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        let accepts = field!(params.accept_handler if UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
        let handler = match (asks, accepts) {
            (Some(handler), None) if handler.cb.is_some() => Handler::Asks(handler),
            (None, Some(handler)) if handler.cb.is_some() => Handler::AcceptsAll(handler),
            _ => return Err(Failure::invalid("a listener takes one of the two handlers")),
        };
        let address = field!(params.sockaddr if UCP_LISTENER_PARAM_FIELD_SOCK_ADDR);
        // SAFETY: the caller's promise.
        let address = unsafe { sockets::read(given(address, "the socket address")?) }?;
        let core = rucx::Listener::bind(address)?;
        let listener = Arc::new(Listener {
            // SAFETY: destroying the worker closes its listeners first.
            worker: Mutex::new(Some(unsafe { WorkerRef::new(worker) })),
            address: core.local_addr(),
            core: Mutex::new(Some((core.incoming(), core))),
            handler,
        });
        out.write(Arc::as_ptr(&listener));
        worker.serial.turn().state().listeners.push(listener.clone());
        listener.wake();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_listener_destroy(handle: *const Listener) {
    status("ucp_listener_destroy", || {
        // SAFETY: the caller's promise. The reference isn't used once the `Arc` is dropped.
        let listener = given(unsafe { handle.as_ref() }, "the listener")?;
        let worker = given(*listener.worker.lock(), "an open listener")?;
        let turn = worker.get().serial.turn();
        listener.close();
        turn.state().listeners.retain(|it| !ptr::eq(&**it, handle));
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_listener_query(
    listener: Option<&Listener>,
    attr: *mut ListenerAttr,
) -> Status {
    status("ucp_listener_query", || {
        let address = given(listener, "the listener")?.address;
        not_null(attr, "the attributes")?;
        fill!(attr.sockaddr if UCP_LISTENER_ATTR_FIELD_SOCKADDR => sockets::write(address));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_listener_reject(
    _: *const Listener,
    request: Option<Box<Incoming>>,
) -> Status {
    status("ucp_listener_reject", || {
        given(request, "the connection request").map(|it| it.refuse("the server rejected it"))
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_conn_request_query(
    request: Option<&Incoming>,
    attr: *mut ConnRequestAttr,
) -> Status {
    status("ucp_conn_request_query", || {
        let request = given(request, "the connection request")?;
        not_null(attr, "the attributes")?;
        let (address, id) = (request.remote_addr(), request.client_id());
        fill!(attr.client_address if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR => sockets::write(address));
        fill!(attr.client_id if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID => id.unwrap_or(0));
        Ok(())
    })
}
