//! `ucp_ep_h`: making an endpoint, hearing of its failure, and closing it.

use std::{
    cell::Cell,
    collections::BTreeMap,
    ffi::{c_char, c_uint},
    ptr,
    sync::{Arc, Weak},
};

use rucx::{CloseMode, LaneStatus, Order};

use crate::{
    abi::*,
    request::{self, Options},
    status::{Failure, Out, Result, given, not_null, pointer, status},
    text,
    worker::{Ticker, Worker, WorkerRef},
};

/// The handle is an `Arc`'s pointer. The worker owns the `Arc` until the endpoint is closed.
pub(crate) struct Endpoint {
    pub(crate) core: rucx::Endpoint,
    pub(crate) worker: WorkerRef,
    pub(crate) calls: Ticker,
    /// Whether threads share its worker.
    pub(crate) is_shared: bool,
    pub(crate) name: String,
    peer: Arc<[u8]>,
    error_mode: c_uint,
    /// Used during the worker's turn. The argument doubles as the endpoint's user data.
    handler: Cell<ErrHandler>,
}

// SAFETY: only `handler` isn't thread-safe, and threads reach it in turns.
unsafe impl Send for Endpoint {}
// SAFETY: as above.
unsafe impl Sync for Endpoint {}

/// A worker's open endpoints, by their peer's address.
#[derive(Default)]
pub(crate) struct Endpoints(BTreeMap<Arc<[u8]>, Vec<Arc<Endpoint>>>);

impl Endpoints {
    pub(crate) fn count(&self) -> usize {
        self.0.values().map(Vec::len).sum()
    }

    pub(crate) fn forget_handlers(&self) {
        for endpoint in self.0.values().flatten() {
            endpoint.handler.update(|handler| ErrHandler { cb: None, ..handler });
        }
    }

    fn remove(&mut self, endpoint: &Endpoint) -> Option<Arc<Endpoint>> {
        let to_peer = self.0.get_mut(&endpoint.peer)?;
        let removed = to_peer.remove(to_peer.iter().position(|it| ptr::eq(&**it, endpoint))?);
        if to_peer.is_empty() {
            self.0.remove(&endpoint.peer);
        }
        Some(removed)
    }

    fn owner_of(&self, endpoint: &Endpoint) -> Option<&Arc<Endpoint>> {
        self.0.get(&endpoint.peer)?.iter().rfind(|it| ptr::eq(&***it, endpoint))
    }
}

impl Endpoint {
    fn connect(
        worker: &Worker,
        peer: &[u8],
        name: String,
        error_mode: c_uint,
    ) -> Result<Arc<Self>> {
        let endpoint = Arc::new(Self {
            // Open MPI counts on this order with no fence.
            core: worker.core.connect_ordered(peer, Order::Program)?,
            // SAFETY: the worker owns its endpoints.
            worker: unsafe { WorkerRef::new(worker) },
            calls: Ticker::default(),
            is_shared: worker.serial.is_locked(),
            name,
            peer: peer.into(),
            error_mode,
            handler: Cell::new(ErrHandler { cb: None, arg: ptr::null_mut() }),
        });
        let turn = worker.serial.turn();
        turn.state().endpoints.0.entry(endpoint.peer.clone()).or_default().push(endpoint.clone());
        Ok(endpoint)
    }

    /// The oldest endpoint to a message's sender. If the program has none, the worker keeps one.
    pub(crate) fn to_sender(worker: &Worker, sender: &[u8]) -> Result<*const Self> {
        let turn = worker.serial.turn();
        if let Some(existing) = turn.state().endpoints.0.get(sender).and_then(|all| all.first()) {
            return Ok(Arc::as_ptr(existing));
        }
        // SAFETY: there is no string.
        let name = unsafe { text::name_or_default(None, "reply") };
        Self::connect(worker, sender, name, 0).map(|endpoint| Arc::as_ptr(&endpoint))
    }

    /// Counts a call that may have needed no progress, and now and then serves peers.
    #[inline(always)]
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
        self.watch();
        if direct() { Ok(()) } else { Err(Failure::expected(UCS_ERR_NO_RESOURCE)) }
    }

    /// Starts connecting, and has a failure reach the error handler.
    fn watch(&self) {
        let turn = self.worker.get().serial.turn();
        let this = turn.state().endpoints.owner_of(self).map(Arc::downgrade).unwrap_or_default();
        let worker = self.worker;
        self.core.on_failure(move |error| Self::report_failure(worker, &this, error));
    }

    fn report_failure(worker: WorkerRef, this: &Weak<Self>, error: rucx::Error) {
        let _turn = worker.get().serial.turn();
        // The program may have closed it since the core queued this.
        let Some(this) = this.upgrade() else { return };
        let status = Failure::from(error).report(&this.name);
        if let ErrHandler { cb: Some(callback), arg } = this.handler.get() {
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
            self.watch();
        }
    }

    /// The context's resources that the endpoint uses, by their index.
    pub(crate) fn resources(&self) -> Result<Vec<usize>> {
        let domains = self.worker.get().context.core.domains();
        let lanes = self.core.lanes()?;
        let used = lanes
            .iter()
            .filter(|lane| matches!(lane.status, LaneStatus::Picked | LaneStatus::Connected));
        let index = |lane: &rucx::LaneInfo| {
            domains.iter().position(|it| it.name() == lane.transport && it.device() == lane.device)
        };
        Ok(used.filter_map(index).collect())
    }

    /// Frees the handle, and starts closing.
    ///
    /// # Safety
    ///
    /// `handle` is null or live, and the caller gives it up.
    unsafe fn close<'a>(
        handle: *const Self,
        mode: CloseMode,
    ) -> Result<(&'a Worker, rucx::Request)> {
        // SAFETY: the caller's promise. The reference isn't used once the `Arc` is dropped.
        let endpoint = given(unsafe { handle.as_ref() }, "the endpoint")?;
        let worker = endpoint.worker.get();
        let turn = worker.serial.turn();
        let endpoint = turn.state().endpoints.remove(endpoint);
        let endpoint =
            endpoint.ok_or_else(|| Failure::invalid("the endpoint is closed already"))?;
        Ok((worker, endpoint.core.clone().start_close(mode)?))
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
        if field!(params.field_mask if UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_CONN_REQUEST)
            .is_some()
        {
            let reason = "rucx connects to worker addresses, not to socket addresses or listeners";
            return Err(Failure::unsupported(reason));
        }
        let address =
            field!(params.address if UCP_EP_PARAM_FIELD_REMOTE_ADDRESS).unwrap_or_default();
        let name = field!(params.name if UCP_EP_PARAM_FIELD_NAME);
        let error_mode = field!(params.err_mode if UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
        // SAFETY: the caller's promise.
        unsafe {
            let peer = text::packed(address, "the remote address")?;
            let name = text::name_or_default(name, "ep");
            let endpoint = Endpoint::connect(worker, peer, name, error_mode.unwrap_or(0))?;
            out.write(Arc::as_ptr(&endpoint));
            endpoint.set_handler(params);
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
pub(crate) unsafe extern "C" fn ucp_ep_query(
    endpoint: Option<&Endpoint>,
    attr: *mut EpAttr,
) -> Status {
    status("ucp_ep_query", || {
        let endpoint = given(endpoint, "the endpoint")?;
        not_null(attr, "the attributes")?;
        let _turn = endpoint.worker.get().serial.turn();
        fill!(attr.name if UCP_EP_ATTR_FIELD_NAME => text::to_name(&endpoint.name));
        fill!(attr.user_data if UCP_EP_ATTR_FIELD_USER_DATA => endpoint.handler.get().arg);
        if let Some(table) = field!(attr.transports if UCP_EP_ATTR_FIELD_TRANSPORTS) {
            // SAFETY: the caller's promise.
            unsafe { (*attr).transports.num_entries = list_transports(endpoint, table)? };
        }
        let sockets = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
        match field!(attr.field_mask if sockets) {
            Some(_) => Err(Failure::expected(UCS_ERR_NOT_CONNECTED)),
            None => Ok(()),
        }
    })
}

/// Fills the caller's table, and says how many entries that took.
///
/// # Safety
///
/// The table has the room that it states.
unsafe fn list_transports(endpoint: &Endpoint, table: Transports) -> Result<c_uint> {
    let mut filled = 0;
    for index in endpoint.resources()?.into_iter().take(table.num_entries as usize) {
        not_null(table.entries, "the table of transports")?;
        let names = &endpoint.worker.get().context.resources[index];
        let entry =
            table.entries.wrapping_byte_add(filled * table.entry_size).cast::<*const c_char>();
        for (at, name) in
            names.iter().enumerate().take(table.entry_size / size_of::<*const c_char>())
        {
            // SAFETY: the caller's promise; the field ends within the entry's size.
            unsafe { entry.add(at).write_unaligned(name.as_ptr()) };
        }
        filled += 1;
    }
    Ok(filled as c_uint)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_close_nbx(
    endpoint: *const Endpoint,
    param: *const RequestParam,
) -> StatusPtr {
    // SAFETY: the caller's promise.
    pointer("ucp_ep_close_nbx", || unsafe {
        let options = Options::read(param)?;
        let force = options.flags() & UCP_EP_CLOSE_FLAG_FORCE != 0;
        let mode = if force { CloseMode::Force } else { CloseMode::Flush };
        let (worker, closing) = Endpoint::close(endpoint, mode)?;
        request::hand_over_last(worker, closing, options)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_close_nb(
    endpoint: *const Endpoint,
    mode: c_uint,
) -> StatusPtr {
    let mode = if mode == UCP_EP_CLOSE_MODE_FORCE { CloseMode::Force } else { CloseMode::Flush };
    pointer("ucp_ep_close_nb", || {
        // SAFETY: the caller's promise.
        let (worker, closing) = unsafe { Endpoint::close(endpoint, mode) }?;
        request::hand_over_last(worker, closing, Options::nb(None))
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
        // SAFETY: the caller's promise.
        let (worker, closing) = unsafe { Endpoint::close(endpoint, CloseMode::Flush) }?;
        worker.wait(closing)
    });
}
