//! Keeps callers' buffers pinned for their next use.
//!
//! An entry is served only while the kernel vouches that its pages are still the ones mapped there.
//! Where it can't, nothing is kept.
#![expect(unsafe_code, reason = "pins the pages of buffers that the caller vouches for")]

mod monitor;
mod table;

use std::{
    ops::Range,
    sync::{Arc, OnceLock},
};

use parking_lot::{Mutex, MutexGuard};
use uct_core::{ErrorKind, Result, View};

use self::{
    monitor::{Monitor, Watch, pages_of},
    table::Table,
};
use crate::{
    ibv::{Device, MemoryRegion},
    sys,
};

/// The most entries. Each splits a mapping, of which a process can have about 65,000.
const MAX_ENTRIES: usize = 1024;

/// Who may reach an entry's pages. The device may write them for our own requests in either case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Local,
    /// Peers may read them too.
    Exposed,
}

/// The pinned buffers of one port.
pub(crate) struct Cache {
    device: Arc<Device>,
    /// The most bytes to keep.
    budget: usize,
    /// Started at the first use, and `None` if this kernel can't watch memory.
    monitor: OnceLock<Option<Arc<Monitor>>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    table: Table<(Arc<MemoryRegion>, Watch)>,
    /// How far the monitor's log has been applied.
    position: u64,
}

fn pages_under(buffer: View<'_>) -> Range<usize> {
    let start = buffer.as_ptr().addr();
    pages_of(&(start..start + buffer.len()))
}

/// Why this process can keep nothing pinned, if it can't.
pub(crate) fn check() -> Result<()> {
    Monitor::get().map(drop)
}

impl Cache {
    pub(crate) fn new(device: Arc<Device>, budget: usize) -> Self {
        Self { device, budget, monitor: OnceLock::new(), state: Mutex::default() }
    }

    fn started_monitor(&self) -> Option<&Arc<Monitor>> {
        self.monitor.get()?.as_ref()
    }

    /// The entries, less those whose pages have changed.
    fn current(&self, monitor: &Monitor) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        while let Some(changed) = monitor.next_change(&mut state.position) {
            state.table.remove_overlapping(&changed);
        }
        state
    }

    /// The registration that holds a buffer, if one was kept.
    pub(crate) fn find(&self, buffer: View<'_>, access: Access) -> Option<Arc<MemoryRegion>> {
        let (monitor, pages) = (self.started_monitor()?, pages_under(buffer));
        // A miss needs no system call.
        self.state.lock().table.find(&pages, access)?;
        if !monitor.is_settled() {
            return None;
        }
        self.current(monitor).table.find(&pages, access).map(|(region, _)| region.clone())
    }

    /// Pins a buffer's pages and keeps them. `None` says that they are too many, or of a kind that
    /// can't be kept, or couldn't be pinned.
    ///
    /// # Safety
    ///
    /// The buffer is valid during this call, and the result is used for no other memory.
    pub(crate) unsafe fn keep(
        &self,
        buffer: View<'_>,
        access: Access,
    ) -> Option<Arc<MemoryRegion>> {
        let pages = pages_under(buffer);
        if pages.len() > self.budget {
            return None;
        }
        if self.monitor.get().is_none() {
            match Monitor::get().inspect_err(|why| tracing::info!("no registration cache: {why}")) {
                // A shortage may pass.
                Err(why) if why.kind() == ErrorKind::OutOfResources => return None,
                started => _ = self.monitor.set(started.ok()),
            }
        }
        let monitor = self.started_monitor()?;
        // Watched before they are pinned, so that no change falls in between.
        let watch = monitor.watch(pages.clone())?;
        self.current(monitor).table.shrink(MAX_ENTRIES - 1, self.budget - pages.len());

        // Always for writing: a page that was pinned to be read may be shared, such as the page of
        // zeros, and the first write would replace it with no event.
        let flags = match access {
            Access::Local => sys::IBV_ACCESS_LOCAL_WRITE,
            Access::Exposed => sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_REMOTE_READ,
        };
        // SAFETY: the pages of a valid buffer are mapped. No peer can write them, and a request does
        // only within a loan. Once they are unmapped the device still reaches only the old pages.
        let region = unsafe {
            let memory = View::from_raw(buffer.as_ptr().with_addr(pages.start), pages.len());
            Arc::new(self.pin(memory, flags).ok()?)
        };
        if monitor.are_private(&pages) {
            let table = &mut self.current(monitor).table;
            table.insert(pages, access, (region.clone(), watch));
            table.shrink(MAX_ENTRIES, self.budget);
        }
        Some(region)
    }

    /// Pins memory without keeping it.
    ///
    /// # Safety
    ///
    /// As for [`MemoryRegion::new`].
    pub(crate) unsafe fn pin(&self, memory: View<'_>, flags: u32) -> Result<MemoryRegion> {
        // SAFETY: the caller's promise.
        self.making_room(|| unsafe { MemoryRegion::new(&self.device, memory, flags) })
    }

    /// Runs `pin`, and again with nothing kept if `ulimit -l` was in its way.
    pub(crate) fn making_room<T>(&self, pin: impl Fn() -> Result<T>) -> Result<T> {
        pin().or_else(|error| {
            if error.kind() != ErrorKind::OutOfResources || self.is_empty() {
                return Err(error);
            }
            self.state.lock().table.shrink(0, 0);
            pin()
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.state.lock().table.is_empty()
    }

    /// Unpins what has been unmapped, so that its memory is free again.
    pub(crate) fn tick(&self) {
        if let Some(monitor) = self.started_monitor() {
            drop(self.current(monitor));
        }
    }
}
