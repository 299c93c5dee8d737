//! `ucp_ep_h`: making an endpoint, hearing of its failure, and closing it.

mod posting;
mod query;

use std::{
    cell::Cell,
    ffi::c_uint,
    net::SocketAddr,
    pin::Pin,
    ptr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicI8, Ordering},
    },
    task::{Context, Waker},
    thread,
    time::Instant,
};

use foldhash::HashMap;
use rucx::{
    CloseMode, Connecting, Connector, EndpointId, FlushMode, Incoming, Message, PeerId,
    raw::{Posted, Ticket, connection_endpoint, filter_address},
};

use crate::{
    abi::*,
    request::{self, Options},
    sockets,
    status::{Failure, Out, Result, given, not_null, pointer, status},
    text,
    wakeup::NAP,
    worker::{Ticker, Worker, WorkerRef},
};

/// The handle is an `Arc`'s pointer. The worker owns the `Arc` until the endpoint is closed.
pub(crate) struct Endpoint {
    pub(crate) core: rucx::Endpoint,
    pub(crate) worker: WorkerRef,
    pub(crate) calls: Ticker,
    /// Whether it leads to its own worker.
    pub(crate) is_loop: bool,
    pub(crate) name: String,
    /// Set once it is open.
    this: Weak<Self>,
    origin: Origin,
    /// The sender whose replies it takes, if it is one of the stand-ins.
    stands_in_for: Option<PeerId>,
    error_mode: c_uint,
    /// Used during the worker's turn. The argument doubles as the endpoint's user data.
    handler: Cell<ErrHandler>,
    /// What the handler has been told, if it has.
    failure: AtomicI8,
    /// Before that, a call has got a request that had failed. Relaxed: as for `failure`.
    has_failed_request: AtomicBool,
}

// SAFETY: only the cell isn't thread-safe, and threads reach it in turns.
unsafe impl Send for Endpoint {}
// SAFETY: as above.
unsafe impl Sync for Endpoint {}

enum Origin {
    Address,
    /// Dropping this withdraws a request that has no answer yet.
    Dialled(Connecting),
    /// The local and the remote socket address.
    Accepted(SocketAddr, SocketAddr),
}

#[derive(Default)]
pub(crate) struct Endpoints {
    open: HashMap<EndpointId, Arc<Endpoint>>,
    /// Where replies go, for senders whose reply endpoint the program has closed.
    stand_ins: HashMap<PeerId, EndpointId>,
    /// The requests of endpoints that were closed, with a flush, before their listener had answered.
    closing: Vec<Connecting>,
    /// The last sender that wanted a reply, and where that went; until an endpoint opens or closes.
    last_reply: Option<(PeerId, *const Endpoint)>,
}

impl Endpoints {
    pub(crate) fn count(&self) -> usize {
        self.open.len()
    }

    #[cfg(test)]
    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty() && self.stand_ins.is_empty()
    }

    pub(crate) fn get(&self, id: EndpointId) -> Option<&Endpoint> {
        self.open.get(&id).map(|it| &**it)
    }

    fn insert(&mut self, endpoint: Arc<Endpoint>) {
        self.last_reply = None;
        self.stand_ins.extend(endpoint.stands_in_for.map(|peer| (peer, endpoint.core.id())));
        self.open.insert(endpoint.core.id(), endpoint);
    }

    fn remove(&mut self, id: EndpointId) -> Option<Arc<Endpoint>> {
        self.last_reply = None;
        self.open
            .remove(&id)
            .inspect(|it| _ = it.stands_in_for.map(|it| self.stand_ins.remove(&it)))
    }

    fn keep_until_answered(&mut self, connecting: Connecting) {
        let context = &mut Context::from_waker(Waker::noop());
        // Only once it is full, so that each close costs the same.
        if self.closing.len() == self.closing.capacity() {
            self.closing.retain_mut(|it| Pin::new(it).poll(context).is_pending());
            self.closing.reserve(self.closing.len());
        }
        self.closing.push(connecting);
    }
}

impl Endpoint {
    fn new(worker: &Worker, core: rucx::Endpoint, origin: Origin) -> Self {
        Self {
            core,
            // SAFETY: the worker owns its endpoints.
            worker: unsafe { WorkerRef::new(worker) },
            calls: Ticker::default(),
            is_loop: false,
            // SAFETY: there is no string.
            name: unsafe { text::name_or_default(None, "ep") },
            origin,
            this: Weak::new(),
            stands_in_for: None,
            error_mode: 0,
            handler: Cell::new(ErrHandler { cb: None, arg: ptr::null_mut() }),
            failure: UCS_OK.into(),
            has_failed_request: false.into(),
        }
    }

    fn connect(worker: &Worker, peer: &[u8], flags: c_uint) -> Result<Self> {
        // An address may lack some of its worker's transports.
        let bare = |address| filter_address(address, |_| false);
        let is_loop = bare(peer).is_ok_and(|peer| bare(worker.core.address()) == Ok(peer));
        let core = match is_loop && flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0 {
            true => worker.core.raw().connect_crossed(worker.order)?,
            false => worker.core.connect_ordered(peer, worker.order)?,
        };
        Ok(Self { is_loop, ..Self::new(worker, core, Origin::Address) })
    }

    pub(crate) fn accept(worker: &Worker, request: Incoming) -> Result<Self> {
        let origin = Origin::Accepted(request.local_addr(), request.remote_addr());
        Ok(Self::new(worker, request.accept_ordered(&worker.core, &[], worker.order)?, origin))
    }

    /// # Safety
    ///
    /// `params` is valid for the fields that its mask names.
    unsafe fn dial(
        worker: &Worker,
        to: SockAddr,
        flags: c_uint,
        params: *const EpParams,
    ) -> Result<Self> {
        let mut connector = Connector::new().order(worker.order);
        if flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0 {
            connector = connector.client_id(worker.client_id.unwrap_or(0));
        }
        if let Some(local) = field!(params.local_sockaddr if UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR) {
            // SAFETY: the caller's promise.
            connector = connector.local_addr(unsafe { sockets::read(local) }?);
        }
        // SAFETY: the caller's promise.
        let connecting = connector.start(&worker.core, unsafe { sockets::read(to) }?)?;
        Ok(Self::new(worker, connecting.endpoint().clone(), Origin::Dialled(connecting)))
    }

    /// Gives it to its worker, and returns its handle.
    pub(crate) fn open(self) -> *const Self {
        let (turn, this) = (
            self.worker.get().serial.turn(),
            Arc::new_cyclic(|this| Self { this: this.clone(), ..self }),
        );
        let handle = Arc::as_ptr(&this);
        turn.state().endpoints.insert(this);
        handle
    }

    /// The endpoint that pairs with a message's sender. If the program has none, the worker keeps one;
    /// unless it has closed the sender's connection, and so expects no more of its messages.
    #[inline(never)]
    pub(crate) fn to_sender(worker: &Worker, message: &Message<'_>) -> Result<*const Self> {
        let (turn, peer) = (worker.serial.turn(), message.peer());
        let last = turn.state().endpoints.last_reply.filter(|it| it.0 == peer).map(|it| it.1);
        // SAFETY: it hasn't been closed since, so the worker still owns it.
        if let Some(last) = last.filter(|&it| unsafe { &*it }.core.error().is_none()) {
            return Ok(last);
        }
        Self::find_sender(worker, message)
            .inspect(|&it| turn.state().endpoints.last_reply = Some((peer, it)))
    }

    #[inline(never)]
    fn find_sender(worker: &Worker, message: &Message<'_>) -> Result<*const Self> {
        let turn = worker.serial.turn();
        let find = |id| turn.state().endpoints.get(id).map(ptr::from_ref);
        if let Some(id) = connection_endpoint(message) {
            return find(id)
                .ok_or_else(|| Failure::new(UCS_ERR_CANCELED, "its endpoint is closed"));
        }
        let stand_in = || turn.state().endpoints.stand_ins.get(&message.peer()).copied();
        if let Some(found) = message.paired_endpoint().or_else(stand_in).and_then(find) {
            return Ok(found);
        }
        let core = message.reply_endpoint()?;
        if let Some(found) = find(core.id()) {
            return Ok(found);
        }
        if core.error().is_none_or(|error| error.kind() != rucx::ErrorKind::Closed) {
            return Ok(Self::new(worker, core.clone(), Origin::Address).open());
        }
        let endpoint = Self::connect(worker, message.sender(), 0)?;
        Ok(Self { stands_in_for: Some(message.peer()), ..endpoint }.open())
    }

    pub(crate) fn user_data(&self) -> *mut std::ffi::c_void {
        self.handler.get().arg
    }

    /// Fails once the error handler has been told of a failure.
    fn check_handled(&self) -> Result<()> {
        // Relaxed: the program has heard of it from the handler, if it is to count.
        match self.failure.load(Ordering::Relaxed) {
            UCS_OK => Ok(()),
            status => Err(Failure::expected(status)),
        }
    }

    /// UCX learns of a failure only in a progress, which then calls the error handler. So until that has been
    /// called, programs expect a send or a flush to fail by its request, and not at once.
    #[inline]
    pub(crate) fn fail_by_request(&self, posted: Posted, options: Options) -> Posted {
        posted.or_else(|error| self.failed_ticket(error, options))
    }

    #[cold]
    fn failed_ticket(&self, error: rucx::Error, options: Options) -> Posted {
        let _turn = self.worker.get().serial.turn();
        let is_untold = self.handler.get().cb.is_some() && self.check_handled().is_ok();
        if !is_untold || error.endpoint().is_none() || options.is_now_or_never() {
            return Err(error);
        }
        self.has_failed_request.store(true, Ordering::Relaxed);
        self.core.raw().ticket_of(Err(error))
    }

    /// A flush covers such a request, which the core knows nothing of.
    pub(crate) fn start_flush(&self, options: Options) -> Result<Option<Ticket>> {
        self.check_handled()?;
        let error = self.has_failed_request.load(Ordering::Relaxed).then(|| self.core.error());
        let flush = error.flatten().map_or_else(|| self.core.raw().flush(FlushMode::Remote), Err);
        Ok(self.fail_by_request(flush, options)?)
    }

    /// Counts a call that may have needed no progress, and now and then serves peers.
    pub(crate) fn tick(&self) {
        if self.calls.is_picked() {
            self.worker.get().serve();
        }
    }

    /// For a caller that forces immediate completion. `direct` tries the path of loads and stores.
    #[cold]
    pub(crate) fn run_now_or_never(&self, direct: impl Fn() -> bool) -> Result<()> {
        if direct() {
            return Ok(());
        }
        if let Some(error) = self.core.error() {
            return Err(error.into());
        }
        // That path is closed until the endpoint has begun to connect.
        self.core.raw().connect();
        if direct() { Ok(()) } else { Err(Failure::expected(UCS_ERR_NO_RESOURCE)) }
    }

    fn report_failure(worker: &Worker, id: EndpointId, error: rucx::Error) {
        let turn = worker.serial.turn();
        // The program may have closed it since the core queued this.
        let Some(this) = turn.state().endpoints.open.get(&id).cloned() else { return };
        let (status, is_leaving) =
            (Failure::from(error).report(&this.name), this.worker.get().is_leaving());
        if let (ErrHandler { cb: Some(callback), arg }, false) = (this.handler.get(), is_leaving) {
            this.failure.store(status, Ordering::Relaxed);
            // SAFETY: the caller's promise, when it gave the handler.
            unsafe { callback(arg, Arc::as_ptr(&this), status) };
        }
    }

    /// # Safety
    ///
    /// `params` is valid for the fields that its mask names.
    unsafe fn set_handler(&self, params: *const EpParams) {
        let _turn = self.worker.get().serial.turn();
        let new = field!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER);
        let mut handler = new.unwrap_or(self.handler.get());
        handler.arg =
            field!(params.user_data if UCP_EP_PARAM_FIELD_USER_DATA).unwrap_or(handler.arg);
        self.handler.set(handler);
        if new.is_some_and(|handler| handler.cb.is_some()) {
            let (worker, id) = (self.worker, self.core.id());
            self.core.on_failure(move |error| Self::report_failure(worker.get(), id, error));
        }
    }

    /// A forced close returns no request, and the program then frees what the callbacks of the endpoint's
    /// operations use. So those run here, and no other operation's. A datatype that is done may finish.
    ///
    /// # Safety
    ///
    /// The ticket is the worker's, and new.
    unsafe fn finish_at_once(&self, closing: Option<Ticket>) {
        let core = self.worker.get().core.raw();
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(closing) = closing {
                // A device has to give back what it was lent. Where the peer's connection shares its queue, that
                // can take until the timeout.
                let began = Instant::now();
                while !core.has_ended(&closing) {
                    if core.serve() == 0 && began.elapsed() > NAP {
                        thread::sleep(NAP);
                    }
                }
                core.detach(closing);
            }
        }
        core.call_due_hooks(|request, ended| {
            ended.error.as_ref().is_some_and(|it| it.endpoint() == Some(self.core.id()))
                // SAFETY: every hook of this worker is a request's, which lasts until it is called.
                || unsafe { request::was_started_on(request, self) }
        });
    }

    /// Frees the handle, and starts closing.
    ///
    /// # Safety
    ///
    /// `handle` is null or live, and the caller gives it up.
    unsafe fn close<'a>(
        handle: *const Self,
        mode: CloseMode,
    ) -> Result<(&'a Worker, Option<Ticket>)> {
        // SAFETY: the caller's promise. The reference isn't used once the `Arc` is dropped.
        let endpoint = given(unsafe { handle.as_ref() }, "the endpoint")?;
        let worker = endpoint.worker.get();
        let turn = worker.serial.turn();
        let endpoint = turn.state().endpoints.remove(endpoint.core.id());
        let endpoint =
            endpoint.ok_or_else(|| Failure::invalid("the endpoint is closed already"))?;
        let core = endpoint.core.raw();
        let mut closing =
            if mode == CloseMode::Leave { core.walk_away() } else { core.close(mode) }?;
        if mode == CloseMode::Leave {
            // SAFETY: the ticket is this worker's, and new.
            unsafe { endpoint.finish_at_once(closing.take()) };
        }
        // As in UCX, a connection that the program knows to have ended can't be flushed.
        if let (Err(failure), CloseMode::Flush) = (endpoint.check_handled(), mode)
            && !matches!(endpoint.origin, Origin::Address)
        {
            // SAFETY: the ticket is this worker's, and new.
            unsafe { endpoint.finish_at_once(closing) };
            return Err(failure);
        }
        if let Some(Self { origin: Origin::Dialled(connecting), .. }) = Arc::into_inner(endpoint)
            && mode == CloseMode::Flush
        {
            turn.state().endpoints.keep_until_answered(connecting);
        }
        Ok((worker, closing))
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_create(
    worker: Option<&Worker>,
    params: *const EpParams,
    out: Out<'_, *const Endpoint>,
) -> Status {
    status("ucp_ep_create", || {
        let (worker, out) =
            (given(worker, "the worker")?, given(out, "the place for the endpoint")?);
        not_null(params, "the parameters")?;
        let request = field!(params.conn_request if UCP_EP_PARAM_FIELD_CONN_REQUEST);
        let socket = field!(params.sockaddr if UCP_EP_PARAM_FIELD_SOCK_ADDR);
        let address = field!(params.address if UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
        let name = field!(params.name if UCP_EP_PARAM_FIELD_NAME);
        let flags = field!(params.flags if UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let error_mode = field!(params.err_mode if UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
        // No handler may get a message of its peer's before the worker has it.
        let _turn = worker.serial.turn();
        // SAFETY: the caller's promise. A connection request is a box that it gives up.
        unsafe {
            let is_client = flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0;
            let mut endpoint = if let (Some(socket), true) = (socket, is_client) {
                Endpoint::dial(worker, socket, flags, params)?
            } else if let Some(request) = request {
                not_null(request, "the connection request")?;
                Endpoint::accept(worker, *Box::from_raw(request))?
            } else if socket.is_some() && address.is_none() {
                return Err(Failure::invalid(
                    "a socket address needs UCP_EP_PARAMS_FLAGS_CLIENT_SERVER",
                ));
            } else {
                let peer = text::packed(address.unwrap_or_default(), "the remote address")?;
                Endpoint::connect(worker, peer, flags)?
            };
            endpoint.error_mode = error_mode.unwrap_or(0);
            if name.is_some() {
                endpoint.name = text::name_or_default(name, "ep");
            }
            (**out.write(endpoint.open())).set_handler(params);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_modify_nb(
    endpoint: Option<&Endpoint>,
    params: *const EpParams,
) -> StatusPtr {
    pointer("ucp_ep_modify_nb", || {
        let endpoint = given(endpoint, "the endpoint")?;
        not_null(params, "the parameters")?;
        let fixed = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_SOCK_ADDR;
        let mode = field!(params.err_mode if UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
        if field!(params.field_mask if fixed).is_some()
            || mode.is_some_and(|mode| mode != endpoint.error_mode)
        {
            return Err(Failure::invalid("only the error handler and the user data can change"));
        }
        // SAFETY: the caller's promise.
        unsafe { endpoint.set_handler(params) };
        Ok(ptr::null_mut())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_close_nbx(
    endpoint: *const Endpoint,
    param: *const RequestParam,
) -> StatusPtr {
    // SAFETY: the caller's promise.
    pointer("ucp_ep_close_nbx", || unsafe {
        let options = Options::read_without_buffer(param)?;
        let force = options.flags() & UCP_EP_CLOSE_FLAG_FORCE != 0;
        let mode = if force { CloseMode::Leave } else { CloseMode::Flush };
        let (worker, closing) = Endpoint::close(endpoint, mode)?;
        request::hand_over_flush(worker, closing, options)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_close_nb(
    endpoint: *const Endpoint,
    mode: c_uint,
) -> StatusPtr {
    let mode = if mode == UCP_EP_CLOSE_MODE_FORCE { CloseMode::Leave } else { CloseMode::Flush };
    pointer("ucp_ep_close_nb", || {
        // SAFETY: the caller's promise.
        let (worker, closing) = unsafe { Endpoint::close(endpoint, mode) }?;
        request::hand_over_flush(worker, closing, Options::NONE)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_disconnect_nb(endpoint: *const Endpoint) -> StatusPtr {
    // SAFETY: the caller's promise.
    unsafe { ucp_ep_close_nb(endpoint, UCP_EP_CLOSE_MODE_FLUSH) }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_destroy(endpoint: *const Endpoint) {
    status("ucp_ep_destroy", || {
        // SAFETY: the caller's promise, and the ticket is new.
        unsafe {
            let (worker, closing) = Endpoint::close(endpoint, CloseMode::Flush)?;
            worker.wait(closing)
        }
    });
}
