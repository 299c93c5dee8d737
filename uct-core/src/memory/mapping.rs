//! A peer's region, mapped into this process.

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use rustix::{
    io::Errno,
    mm::{self, Advice},
};

use super::ViewMut;
use crate::{Error, Result};

/// A peer's region, mapped into this process, with the word that says whether it still exists.
#[derive(Clone, Debug)]
pub struct Mapping {
    memory: ViewMut<'static>,
    /// Valid only as long as `_owner`, so it is never handed out.
    live_word: &'static AtomicU64,
    live_value: u64,
    _owner: Option<Arc<dyn Any + Send + Sync>>,
}

impl Mapping {
    /// A mapping that is live while `live_word` holds `live_value`.
    ///
    /// # Safety
    ///
    /// As long as `owner` exists, `memory` can be read and written and `live_word` read with no
    /// fault, whatever the peer does.
    pub unsafe fn new(
        memory: ViewMut<'static>,
        live_word: *const AtomicU64,
        live_value: u64,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        // SAFETY: the caller's promise, and `owner` lives as long as the reference.
        Self { memory, live_word: unsafe { &*live_word }, live_value, _owner: Some(owner) }
    }

    /// A mapping of no bytes that is never live, to stand in where there is none.
    #[inline]
    pub fn dead() -> Self {
        static NEVER: AtomicU64 = AtomicU64::new(0);
        Self { memory: ViewMut::EMPTY, live_word: &NEVER, live_value: 1, _owner: None }
    }

    /// Whether the owner still has the region registered.
    #[inline]
    pub fn is_live(&self) -> bool {
        // Relaxed: an access that races with unregistering lands in retired pages, and a caller who
        // has heard of the unregistering is ordered after it by whatever told them.
        self.live_word.load(Ordering::Relaxed) == self.live_value
    }

    /// Enters every page in this process's page tables, so that no access takes a fault. That backs
    /// the pages that nobody has touched yet.
    pub fn prefault(&self) -> Result<()> {
        let (memory, page) = (self.memory, rustix::param::page_size());
        if memory.is_empty() || !self.is_live() {
            return Ok(());
        }
        let lead = memory.as_ptr().addr() % page;
        let (start, len) = (memory.as_ptr().wrapping_sub(lead).cast(), lead + memory.len());
        // SAFETY: the pages are mapped, and populating them changes no contents.
        match unsafe { mm::madvise(start, len, Advice::LinuxPopulateWrite) } {
            Ok(()) => Ok(()),
            Err(Errno::NOMEM | Errno::FAULT) => {
                Err(Error::os(format_args!("back {} mapped bytes", memory.len()), Errno::NOMEM))
            }
            // The call is denied, or Linux is older than 5.14.
            Err(_) => {
                for at in (0..memory.len()).step_by(page).chain([memory.len() - 1]) {
                    std::hint::black_box(memory.view().chunk(at, 1).to_array::<1>());
                }
                Ok(())
            }
        }
    }

    /// The memory.
    #[inline]
    pub fn memory(&self) -> ViewMut<'_> {
        self.memory
    }
}
