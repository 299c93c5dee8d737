//! Sleeping until a worker has something to do.

use std::{
    ffi::{c_int, c_void},
    os::fd::{AsRawFd, BorrowedFd},
    time::Duration,
};

use rucx::{Armed, transport::os};
use rustix::event::epoll::{self, EventData, EventFlags};

use crate::{
    abi::*,
    status::{Failure, Out, Result, given, status},
    worker::Worker,
};

/// The longest sleep while a transport can't wake the sleeper.
pub(crate) const NAP: Duration = Duration::from_millis(1);

/// The caller's epoll set, which a worker reports its events to.
pub(crate) struct UserPoller(BorrowedFd<'static>);

impl UserPoller {
    /// Adds the worker to the set that its parameters name, if they name one.
    ///
    /// # Safety
    ///
    /// The promise of `ucp_worker_create`.
    pub(crate) unsafe fn join(
        params: *const WorkerParams,
        core: &rucx::Worker,
    ) -> Result<Option<Self>> {
        let Some(fd) = field!(params.event_fd if UCP_WORKER_PARAM_FIELD_EVENT_FD) else {
            return Ok(None);
        };
        if fd < 0 {
            return Err(Failure::invalid(format!("event_fd is {fd}")));
        }
        // SAFETY: the caller keeps it open as long as the worker.
        let poller = unsafe { BorrowedFd::borrow_raw(fd) };
        let data = field!(params.user_data if UCP_WORKER_PARAM_FIELD_USER_DATA).unwrap_or_default();
        let events = field!(params.events if UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
        let mut flags = EventFlags::IN;
        flags.set(EventFlags::ET, events & UCP_WAKEUP_EDGE != 0);
        epoll::add(poller, core.descriptor()?, EventData::new_ptr(data), flags).map_err(
            |cause| Failure::invalid(format!("can't use event_fd {fd} as an epoll set: {cause}")),
        )?;
        Ok(Some(Self(poller)))
    }

    pub(crate) fn leave(&self, core: &rucx::Worker) {
        // It fails only if the caller has closed the set, which leaves nothing to do.
        let _ = core.descriptor().map(|ours| epoll::delete(self.0, ours));
    }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_get_efd(
    worker: Option<&Worker>,
    out: Out<'_, c_int>,
) -> Status {
    status("ucp_worker_get_efd", || {
        let worker = given(worker, "the worker")?;
        if worker.user_poller.is_some() {
            return Err(Failure::unsupported(
                "the worker reports to the event_fd it was made with",
            ));
        }
        given(out, "the place for the descriptor")?.write(worker.core.descriptor()?.as_raw_fd());
        Ok(())
    })
}

fn arm(core: &rucx::Worker) -> rucx::Result<Armed> {
    if core.raw().spin_for_work() { Ok(Armed::Busy) } else { core.arm() }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_arm(worker: Option<&Worker>) -> Status {
    status("ucp_worker_arm", || match arm(&given(worker, "the worker")?.core)? {
        Armed::Ready => Ok(()),
        // C has no way to say "sleep briefly".
        Armed::Briefly | Armed::Busy => Err(Failure::expected(UCS_ERR_BUSY)),
    })
}

/// Unlike the core's `wait`, this runs no callback.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_wait(worker: Option<&Worker>) -> Status {
    status("ucp_worker_wait", || {
        let core = &given(worker, "the worker")?.core;
        let limit = match arm(core)? {
            Armed::Ready => None,
            Armed::Briefly => Some(NAP),
            Armed::Busy => return Ok(()),
        };
        os::sleep([core.descriptor()?], limit);
        Ok(())
    })
}

/// The caller doesn't say which value it saw, so any sleep could miss the change that it waits for.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_wait_mem(_: *const Worker, _address: *mut c_void) {
    std::hint::spin_loop();
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_signal(worker: Option<&Worker>) -> Status {
    status("ucp_worker_signal", || given(worker, "the worker").map(|worker| worker.core.signal()))
}
