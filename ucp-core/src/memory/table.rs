//! The regions of a context, as its workers find them for incoming records.
//!
//! Each worker copies the entries that it uses into a cache behind a [`Biased`] lock, so that serving
//! a record takes no locked instruction. Unregistering takes that lock to strike the copy out.

use std::{
    ops::Range,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::{Mutex, RwLock};
use slab::Slab;
use uct_core::{ErrorKind, Rights, ViewMut};

use super::Domains;
use crate::{
    error::{Error, Result},
    sync::{Biased, Guard},
    wire::{Refusal, RegionId},
};

const CACHED: usize = 64;

/// By slot number, modulo its length.
type Entries = [Entry; CACHED];

#[derive(Default)]
pub(crate) struct RegionTable {
    slots: RwLock<Slots>,
    /// Of the workers that have served a record.
    caches: Mutex<Vec<Weak<Biased<Entries>>>>,
}

#[derive(Default)]
struct Slots {
    /// Each says whether a worker has ever copied it. The table's lock orders that flag.
    entries: Slab<(Entry, AtomicBool)>,
    serial: u64,
}

#[derive(Clone, Copy)]
struct Entry {
    id: RegionId,
    /// Valid until the entry has been removed from the table and the caches.
    memory: ViewMut<'static>,
    rights: Rights,
    device_atomics: bool,
}

impl Entry {
    const VACANT: Self = Self {
        id: RegionId::NONE,
        memory: ViewMut::EMPTY,
        rights: Rights::NONE,
        device_atomics: false,
    };

    #[inline]
    fn open(&self, right: Rights) -> Result<ViewMut<'_>, Refusal> {
        if !self.rights.contains(right) {
            return Err(Refusal::Rights);
        }
        if right == Rights::ATOMIC && self.device_atomics {
            return Err(Refusal::AtomicDomain);
        }
        Ok(self.memory)
    }
}

impl RegionTable {
    pub(crate) fn insert(
        &self,
        memory: ViewMut<'static>,
        rights: Rights,
        device_atomics: bool,
    ) -> Result<RegionId> {
        let slots = &mut *self.slots.write();
        let slot = slots.entries.vacant_key();
        if slot >= RegionId::SLOTS {
            let message = format!("a context has at most {} regions at once", RegionId::SLOTS);
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        slots.serial += 1;
        let id = RegionId::new(slot, slots.serial);
        slots.entries.insert((Entry { id, memory, rights, device_atomics }, false.into()));
        Ok(id)
    }

    /// Waits for the batches that workers are applying now. After it, none finds the region.
    pub(crate) fn remove(&self, id: RegionId) {
        let (_, was_copied) = self.slots.write().entries.remove(id.slot());
        if !was_copied.into_inner() {
            return;
        }
        // No lock of the table is held while a cache is waited for, since its worker may need one.
        let caches: Vec<_> = self.caches.lock().iter().filter_map(Weak::upgrade).collect();
        for cache in caches {
            let entry = &mut cache.enter()[id.slot() % CACHED];
            if entry.id == id {
                *entry = Entry::VACANT;
            }
        }
    }
}

/// One worker's way to its context's regions.
pub(crate) struct Regions {
    cache: Arc<Biased<Entries>>,
    /// The table knows of the cache. The cache's lock orders this.
    is_listed: AtomicBool,
    domains: Arc<Domains>,
}

impl Regions {
    pub(crate) fn new(domains: Arc<Domains>) -> Self {
        let cache = Arc::new(Biased::new([Entry::VACANT; CACHED]));
        Self { cache, is_listed: AtomicBool::new(false), domains }
    }

    pub(crate) fn hold(&self) -> Hold<'_> {
        Hold { regions: self, guard: None, last: Entry::VACANT }
    }

    /// Copies an entry into the cache, whose lock the caller holds.
    #[inline(never)]
    fn fetch(&self, id: RegionId, into: &mut Entry) -> Result<(), Refusal> {
        let table = &self.domains.regions;
        if !self.is_listed.load(Relaxed) {
            self.is_listed.store(true, Relaxed);
            let mut caches = table.caches.lock();
            caches.retain(|cache| cache.strong_count() > 0);
            caches.push(Arc::downgrade(&self.cache));
        }
        let slots = table.slots.read();
        let found = slots.entries.get(id.slot()).filter(|(entry, _)| entry.id == id);
        let (entry, was_copied) = found.ok_or(Refusal::Revoked)?;
        was_copied.store(true, Relaxed);
        *into = *entry;
        Ok(())
    }
}

/// A worker's hold on the regions that it uses, taken at first use and kept for one batch.
pub(crate) struct Hold<'a> {
    regions: &'a Regions,
    guard: Option<Guard<'a, Entries>>,
    /// The one that it found last. The guard keeps it valid.
    last: Entry,
}

impl Hold<'_> {
    /// The bytes that a record names, if it may touch them.
    #[inline]
    pub(crate) fn find(
        &mut self,
        region: RegionId,
        right: Rights,
        offset: usize,
        len: usize,
    ) -> Result<ViewMut<'_>, Refusal> {
        if self.last.id != region {
            // Once in a batch, for most.
            std::hint::cold_path();
            self.look_up(region)?;
        }
        self.last.open(right)?.get(offset, len).ok_or(Refusal::OutOfBounds)
    }

    /// The addresses of a region, or none if it doesn't exist. They give no right to its memory.
    #[inline]
    pub(crate) fn addresses(&mut self, region: RegionId) -> Range<usize> {
        if self.last.id != region && self.look_up(region).is_err() {
            return 0..0;
        }
        let start = self.last.memory.as_ptr().addr();
        start..start + self.last.memory.len()
    }

    #[inline(always)]
    fn look_up(&mut self, region: RegionId) -> Result<(), Refusal> {
        let entries = self.guard.get_or_insert_with(|| self.regions.cache.enter());
        let entry = &mut entries[region.slot() % CACHED];
        if entry.id != region {
            self.regions.fetch(region, entry)?;
        }
        self.last = *entry;
        Ok(())
    }
}
