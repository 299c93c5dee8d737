//! The regions of a context, as its workers find them for incoming messages.

use parking_lot::{RwLock, RwLockReadGuard};
use slab::Slab;
use uct_core::{ErrorKind, Rights, ViewMut};

use crate::{
    Error, Result,
    wire::{Refusal, RegionId},
};

#[derive(Default)]
pub(crate) struct RegionTable(RwLock<Slots>);

#[derive(Default)]
struct Slots {
    entries: Slab<Entry>,
    serial: u64,
}

#[derive(Clone, Copy)]
struct Entry {
    id: RegionId,
    /// Valid while the entry is in the table.
    memory: ViewMut<'static>,
    rights: Rights,
    device_atomics: bool,
}

impl RegionTable {
    pub(super) fn insert(
        &self,
        memory: ViewMut<'static>,
        rights: Rights,
        device_atomics: bool,
    ) -> Result<RegionId> {
        let slots = &mut *self.0.write();
        let slot = slots.entries.vacant_key();
        if slot >= RegionId::SLOTS {
            let message = format!("a context has at most {} regions at once", RegionId::SLOTS);
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        slots.serial += 1;
        let id = RegionId::new(slot, slots.serial);
        slots.entries.insert(Entry { id, memory, rights, device_atomics });
        Ok(id)
    }

    /// Waits for the batches that workers are applying now. After it, none finds the region.
    pub(super) fn remove(&self, id: RegionId) {
        self.0.write().entries.remove(id.slot());
    }

    #[inline]
    pub(crate) fn hold(&self) -> Hold<'_> {
        Hold { table: self, guard: None }
    }
}

/// A worker's hold on every region, taken at first use and kept for one batch.
pub(crate) struct Hold<'a> {
    table: &'a RegionTable,
    guard: Option<RwLockReadGuard<'a, Slots>>,
}

impl Hold<'_> {
    /// The bytes that a message names, if it may touch them.
    #[inline(always)]
    pub(crate) fn find(
        &mut self,
        region: RegionId,
        right: Rights,
        offset: usize,
        len: usize,
    ) -> Result<ViewMut<'_>, Refusal> {
        self.whole(region, right)?.get(offset, len).ok_or(Refusal::OutOfBounds)
    }

    /// All of a region, if a message may touch it.
    #[inline(always)]
    pub(crate) fn whole(
        &mut self,
        region: RegionId,
        right: Rights,
    ) -> Result<ViewMut<'_>, Refusal> {
        self.guard.get_or_insert_with(|| self.table.0.read()).find(region, right)
    }

    /// As `find`, if this batch has used a region already.
    #[inline(always)]
    pub(crate) fn find_if_held(
        &self,
        region: RegionId,
        right: Rights,
        offset: usize,
        len: usize,
    ) -> Option<ViewMut<'_>> {
        self.guard.as_ref()?.find(region, right).ok()?.get(offset, len)
    }
}

impl Slots {
    #[inline(always)]
    fn find(&self, region: RegionId, right: Rights) -> Result<ViewMut<'_>, Refusal> {
        let entry = self.entries.get(region.slot()).filter(|entry| entry.id == region);
        let entry = entry.ok_or(Refusal::Revoked)?;
        if !entry.rights.contains(right) {
            return Err(Refusal::Rights);
        }
        if right == Rights::ATOMIC && entry.device_atomics {
            return Err(Refusal::AtomicDomain);
        }
        Ok(entry.memory)
    }
}
