//! `ucp_worker_h`: its life, its address and its progress.

use std::{
    ffi::c_uint,
    hash::{DefaultHasher, Hasher},
    mem::{self, ManuallyDrop},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread,
    time::Duration,
};

use rucx::{
    Order,
    raw::{Progress, Ticket, filter_address},
};

use crate::{
    abi::*,
    context::Context,
    endpoint::Endpoints,
    listener::Listener,
    messages::{self, Kept},
    request::{self, Pool},
    serial::Serial,
    snapshots,
    status::{Failure, Out, Result, given, guard, not_null, status},
    text,
    wakeup::UserPoller,
};

/// The longest that destroying a worker waits for its peers.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) struct Worker {
    /// Dropped first and in place, since the last callbacks run meanwhile and use the rest.
    pub(crate) core: ManuallyDrop<rucx::Worker>,
    pub(crate) serial: Serial<State>,
    pub(crate) requests: Pool,
    pub(crate) flushes: Ticker,
    pub(crate) context: Arc<Context>,
    /// It is being destroyed, and runs none of the program's handlers. The turn orders this.
    pub(crate) is_leaving: AtomicBool,
    pub(crate) order: Order,
    pub(crate) thread_mode: c_uint,
    pub(crate) client_id: Option<u64>,
    pub(crate) name: String,
    pub(crate) user_poller: Option<UserPoller>,
}

/// What the C layer keeps for a worker.
pub(crate) struct State {
    pub(crate) endpoints: Endpoints,
    pub(crate) listeners: Vec<Arc<Listener>>,
    pub(crate) kept: Kept,
}

/// A worker, for the closures that its core runs and for what it owns.
#[derive(Clone, Copy)]
pub(crate) struct WorkerRef(*const Worker);

// SAFETY: threads reach a worker's state only in turns, by its lock or by the caller's promise.
unsafe impl Send for WorkerRef {}

impl WorkerRef {
    /// # Safety
    ///
    /// The worker outlives every use of the value.
    pub(crate) unsafe fn new(worker: &Worker) -> Self {
        Self(worker)
    }

    pub(crate) fn get<'a>(self) -> &'a Worker {
        // SAFETY: the promise made to `new`.
        unsafe { &*self.0 }
    }
}

/// Counts calls that needed no progress, to pick one in 256.
///
/// A program may spin on an atomic or a flush and never call progress, while the peer that it waits
/// for needs this process to serve it first. The picked calls do that, with [`Worker::serve`].
pub(crate) struct Ticker {
    /// A whole word, which a processor passes from one call's store to the next one's load for free.
    left: AtomicUsize,
}

impl Ticker {
    const PASSES: usize = 255;

    /// Counts a call, unless it is the one to pick; then the caller goes on to `is_picked`.
    #[inline]
    pub(crate) fn passes(&self) -> bool {
        // Relaxed, here and below: threads that race lose a count.
        let left = self.left.load(Ordering::Relaxed).wrapping_sub(1);
        self.left.store(left, Ordering::Relaxed);
        left.cast_signed() >= 0
    }

    #[inline]
    pub(crate) fn is_picked(&self) -> bool {
        let is_picked = !self.passes();
        if is_picked {
            self.left.store(Self::PASSES, Ordering::Relaxed);
        }
        is_picked
    }
}

impl Default for Ticker {
    fn default() -> Self {
        Self { left: AtomicUsize::new(Self::PASSES) }
    }
}

impl Worker {
    pub(crate) fn is_leaving(&self) -> bool {
        self.is_leaving.load(Ordering::Relaxed)
    }

    /// Serves peers from inside a call where the program expects no callback.
    #[cold]
    pub(crate) fn serve(&self) {
        self.core.raw().serve();
    }

    /// The wait of a blocking call.
    ///
    /// # Safety
    ///
    /// The ticket is this worker's, and new.
    pub(crate) unsafe fn wait(&self, ticket: Option<Ticket>) -> Result<()> {
        let (Some(ticket), core) = (ticket, self.core.raw()) else { return Ok(()) };
        let outcome = loop {
            // SAFETY: the caller's promise.
            match unsafe { core.test(&ticket) } {
                Some(outcome) => break outcome,
                // SAFETY: the caller's promise.
                None if !self.serial.is_locked() => break unsafe { core.wait(ticket) },
                // Callbacks run only during a turn, and a sleep would keep the turn from others.
                None if ucp_worker_progress(Some(self)) == 0 => thread::yield_now(),
                None => {}
            }
        };
        outcome.error.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Gives peers a moment to take what the program was told had been sent, which dropping the core
    /// would cancel. It doesn't while an operation has a buffer, since that may have been freed.
    fn linger(&self) {
        // So may the arguments of the handlers.
        let listeners = {
            let turn = self.serial.turn();
            self.is_leaving.store(true, Ordering::Relaxed);
            mem::take(&mut turn.state().listeners)
        };
        listeners.iter().for_each(|listener| listener.close());
        if !self.core.raw().borrows()
            && let Err(error) = self.core.flush(LINGER)
        {
            tracing::info!(target: "libucp", "ucp_worker_destroy: {error}");
        }
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_create(
    context: *const Context,
    params: *const WorkerParams,
    out: Out<'_, *mut Worker>,
) -> Status {
    status("ucp_worker_create", || {
        not_null(context, "the context")?;
        not_null(params, "the parameters")?;
        let out = given(out, "the place for the worker")?;
        // SAFETY: the handle is a live `Arc`'s pointer.
        let context = Arc::clone(&ManuallyDrop::new(unsafe { Arc::from_raw(context) }));
        let thread_mode = field!(params.thread_mode if UCP_WORKER_PARAM_FIELD_THREAD_MODE)
            .unwrap_or(UCS_THREAD_MODE_SINGLE);
        if thread_mode > UCS_THREAD_MODE_MULTI {
            return Err(Failure::invalid(format!("{thread_mode} is not a thread mode")));
        }
        let alignment = field!(params.am_alignment if UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT);
        let state = State {
            endpoints: Endpoints::default(),
            listeners: Vec::new(),
            kept: Kept::new(alignment.unwrap_or(1))?,
        };
        let name = field!(params.name if UCP_WORKER_PARAM_FIELD_NAME);
        // C programs count on peers being served while they compute, as an adapter would.
        let builder = context.core.worker_builder();
        let core = builder.serving_thread(context.progress_thread.is_none()).build()?;
        if context.may_sleep {
            // Programs expect no failure from a wait, and would spin.
            core.descriptor()?;
        }
        // SAFETY: C programs trust their peers on a host as far, since UCX does the same.
        unsafe { core.raw().leave_data_in_place() };
        // SAFETY: the caller's promise.
        let user_poller = unsafe { UserPoller::join(params, &core) }?;
        let is_shared =
            thread_mode == UCS_THREAD_MODE_MULTI || context.progress_thread == Some(true);
        let worker = Box::into_raw(Box::new(Worker {
            core: ManuallyDrop::new(core),
            serial: if is_shared { Serial::locked(state) } else { Serial::unlocked(state) },
            requests: Pool::new(context.requests),
            flushes: Ticker::default(),
            is_leaving: false.into(),
            order: context.order,
            client_id: field!(params.client_id if UCP_WORKER_PARAM_FIELD_CLIENT_ID),
            context,
            thread_mode,
            // SAFETY: the caller's promise.
            name: unsafe { text::name_or_default(name, "worker") },
            user_poller,
        }));
        // SAFETY: it was just made. Destroying it takes it off the list, and stops its threads.
        let this = unsafe { WorkerRef::new(&*worker) };
        snapshots::add(this);
        messages::drop_unhandled(this.get());
        // As in `ucp_worker_progress`, or a callback could run after the call that has ended it.
        this.get().core.raw().wrap_thread_polls(move |poll| {
            let _turn = this.get().serial.turn();
            poll();
        });
        out.write(worker);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_destroy(handle: *mut Worker) {
    status("ucp_worker_destroy", || {
        // SAFETY: the caller's promise.
        let worker = given(unsafe { handle.as_ref() }, "the worker")?;
        // All that it has is the parent's.
        if worker.serial.is_forked() {
            return Ok(());
        }
        if let Some(poller) = &worker.user_poller {
            poller.leave(&worker.core);
        }
        worker.linger();
        snapshots::remove(worker);
        // SAFETY: the original is never dropped. The core is kept alive by this copy while the
        // callbacks of cancelled requests run, and nothing uses the original after them.
        drop(unsafe { ptr::read(&*worker.core) });
        // SAFETY: the handle came from `Box::into_raw`, and the caller gives it up.
        drop(unsafe { Box::from_raw(handle) });
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_progress(worker: Option<&Worker>) -> c_uint {
    fn counted(progress: impl FnOnce() -> Result<usize>) -> c_uint {
        guard("ucp_worker_progress", progress)
            .map_or(0, |it| it.min(c_uint::MAX as usize) as c_uint)
    }

    #[inline(never)]
    extern "C" fn in_turn(worker: Option<&Worker>) -> c_uint {
        counted(|| {
            let worker = given(worker, "the worker")?;
            // Other threads see an operation complete only once its callback has run.
            let _turn = worker.serial.turn();
            Ok(worker.core.progress())
        })
    }

    /// Apart, so that an idle call saves few registers.
    #[inline(never)]
    fn finish(worker: &Worker, rest: Progress<'_>) -> c_uint {
        if worker.serial.is_locked() {
            // The turn comes before the core's lock.
            drop(rest);
            return in_turn(Some(worker));
        }
        counted(|| Ok(rest.finish()))
    }

    let Some(this) = worker else { return in_turn(worker) };
    this.core.raw().begin_progress().map_or(0, |rest| finish(this, rest))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_query(
    worker: Option<&Worker>,
    attr: *mut WorkerAttr,
) -> Status {
    status("ucp_worker_query", || {
        let worker = given(worker, "the worker")?;
        not_null(attr, "the attributes")?;
        let flags = field!(attr.address_flags if UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS).unwrap_or(0);
        let is_wanted = |transport: &str| {
            flags & UCP_WORKER_ADDRESS_FLAG_NET_ONLY == 0 || !matches!(transport, "shm" | "self")
        };
        fill!(attr.thread_mode if UCP_WORKER_ATTR_FIELD_THREAD_MODE => worker.thread_mode);
        if field!(attr.field_mask if UCP_WORKER_ATTR_FIELD_ADDRESS).is_some() {
            let address = &filter_address(worker.core.address(), is_wanted)?;
            fill!(attr.address if UCP_WORKER_ATTR_FIELD_ADDRESS => text::copy_for_caller(address)?);
            fill!(attr.address_length if UCP_WORKER_ATTR_FIELD_ADDRESS => address.len());
        }
        fill!(attr.max_am_header if UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER => rucx::Endpoint::MAX_HEADER_LEN);
        fill!(attr.name if UCP_WORKER_ATTR_FIELD_NAME => text::to_name(&worker.name));
        fill!(attr.max_debug_string if UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING => request::MAX_INFO);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_get_address(
    worker: Option<&Worker>,
    out: Out<'_, *mut u8>,
    out_len: Out<'_, usize>,
) -> Status {
    status("ucp_worker_get_address", || {
        let address = given(worker, "the worker")?.core.address();
        given(out_len, "the place for the length")?.write(address.len());
        given(out, "the place for the address")?.write(text::copy_for_caller(address)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_release_address(_: *const Worker, address: *mut u8) {
    // SAFETY: it came from `copy_for_caller`, or is null.
    unsafe { libc::free(address.cast()) };
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_worker_address_query(
    address: *const u8,
    attr: *mut WorkerAddressAttr,
) -> Status {
    status("ucp_worker_address_query", || {
        not_null(attr, "the attributes")?;
        // All of a worker's addresses are the same but for their transports, and like no other's.
        let mut hasher = DefaultHasher::new();
        // SAFETY: the caller's promise.
        hasher.write(&filter_address(unsafe { text::packed(address, "the address") }?, |_| false)?);
        fill!(attr.worker_uid if UCP_WORKER_ADDRESS_ATTR_FIELD_UID => hasher.finish());
        Ok(())
    })
}
