//! Makes regions: finds their memory, and registers it with every device.
#![expect(unsafe_code, reason = "ties the lifetime of registered memory to its region")]

use std::{ops::Range, sync::Arc};

use uct_core::{Allocation, ErrorKind, Pages, Placement, Rights, ViewMut};

use super::{
    Context,
    region::{Backing, Region},
};
use crate::{
    error::{Error, Result},
    memory::{Pinned, RemoteKey},
    wire::{Entry, KeyInfo},
};

/// Settings for a [`Region`].
#[derive(Clone, Debug)]
#[must_use]
pub struct RegionBuilder {
    context: Context,
    rights: Rights,
    atomic_device: Option<String>,
    require_pinned: bool,
    is_lazy: bool,
    has_huge_pages: bool,
}

impl RegionBuilder {
    pub(crate) fn new(context: Context, rights: Rights) -> Self {
        Self {
            context,
            rights,
            atomic_device: None,
            require_pinned: false,
            is_lazy: false,
            has_huge_pages: false,
        }
    }

    /// Runs the region's atomics on this device, such as `mlx5_0:1`, instead of the CPU, so that they
    /// need no progress here. Every peer must then reach that device, and the owner too, through an
    /// endpoint to itself. The region's address and length must be multiples of 8.
    pub fn atomic_device(mut self, device: impl Into<String>) -> Self {
        self.atomic_device = Some(device.into());
        self
    }

    /// Fails if a device can't pin the memory. Otherwise that device's peers use software RMA, and
    /// [`Region::pin_errors`] says why.
    pub fn require_pinned(mut self, required: bool) -> Self {
        self.require_pinned = required;
        self
    }

    /// Leaves each page that is allocated to the first thread that touches it, which decides its NUMA
    /// node. Running out of memory is then the kernel's to deal with. An adapter still pins them all.
    pub fn lazy(mut self, is_lazy: bool) -> Self {
        self.is_lazy = is_lazy;
        self
    }

    /// Asks for transparent huge pages. Where the kernel has none to give, it uses small ones.
    pub fn huge_pages(mut self, wanted: bool) -> Self {
        self.has_huge_pages = wanted;
        self
    }

    /// Allocates a zeroed, page-aligned region.
    pub fn allocate(self, len: usize) -> Result<Region> {
        self.allocate_in(len, Placement::ANYWHERE)
    }

    /// Allocates a zeroed region at `address`, which is page-aligned, replacing what is mapped there.
    ///
    /// # Safety
    ///
    /// Whatever is mapped in those pages is the caller's to give up.
    pub unsafe fn allocate_at(self, address: *mut u8, len: usize) -> Result<Region> {
        if address.is_null() || !address.addr().is_multiple_of(rustix::param::page_size()) {
            let message = format!("can't allocate at {address:p}: it isn't the start of a page");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        // SAFETY: the caller's promise.
        self.allocate_in(len, unsafe { Placement::fixed(address.expose_provenance()) })
    }

    /// Makes a region of memory that you have. [`Region::unregister`] gives it back.
    pub fn register(self, mut memory: Vec<u8>) -> Result<Region> {
        let (start, len) = (memory.as_mut_ptr(), memory.len());
        // SAFETY: the backing keeps the vector, and makes no reference to its bytes.
        unsafe { self.finish(start, len, Backing::Vec(memory)) }
    }

    /// Makes a region of the `len` bytes at `start`, which stay the caller's.
    ///
    /// # Safety
    ///
    /// Until the region is dropped, the bytes stay mapped and readable. If peers may write or run
    /// atomics, or the region's own methods do, they also stay writable, and no reference to them is
    /// used while that can happen. Forgetting the region extends this for ever.
    pub unsafe fn register_raw(self, start: *mut u8, len: usize) -> Result<Region> {
        if len > 0 && (start.is_null() || start.addr().checked_add(len).is_none()) {
            let message = format!("can't register {len} bytes at {start:p}: no such memory");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        // SAFETY: the caller's promise.
        unsafe { self.finish(start, len, Backing::Foreign) }
    }

    /// Makes a region of a peer's memory, which must be [mapped](RemoteKey::is_mapped) here with the
    /// rights to read and write. So this process can move that one's data for it.
    ///
    /// The new key has the same [`base_address`](RemoteKey::base_address), and no right that `key`
    /// lacks. It allows no atomics if the owner's run on a device. Once the owner unregisters the
    /// memory, the bytes here mean nothing.
    pub fn import(mut self, key: &RemoteKey) -> Result<Region> {
        let (theirs, transfers) = (key.0.info, Rights::READ | Rights::WRITE);
        if key.is_empty() {
            return self.allocate(0);
        }
        if !theirs.rights.contains(transfers) {
            let message =
                format!("an import needs {transfers:?}, and the region grants {:?}", theirs.rights);
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        let start = key.as_ptr()?;
        key.0.check(theirs.owner, transfers, 0, theirs.len)?;
        if theirs.atomic_device.is_some() || !theirs.rights.contains(Rights::ATOMIC) {
            self.rights = Rights::from_bits(self.rights.bits() & transfers.bits())
                .expect("a subset of rights is valid");
        }
        self.atomic_device = None;
        // SAFETY: the backing keeps the mapping, which is writable, and yields no references.
        let mut region =
            unsafe { self.finish(start, theirs.len, Backing::Import { mapping: key.clone() }) }?;
        // As for a part, this keeps its own atomics off the CPU.
        region.info.atomic_device = theirs.atomic_device;
        Ok(region)
    }

    pub(super) fn part_of(
        mut self,
        whole: &Arc<Region>,
        range: Range<usize>,
        is_mapped: bool,
    ) -> Result<Region> {
        if range.start > range.end {
            let message = format!("the range {range:?} ends before it starts");
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let memory = whole.bytes(range.start, range.len())?;
        let (wanted, granted) = (self.rights, whole.rights());
        if !granted.contains(wanted) {
            let message = format!("a part can't have {wanted:?}: its region grants {granted:?}");
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        let device = whole.info.atomic_device.filter(|_| wanted.contains(Rights::ATOMIC));
        self.atomic_device =
            device.map(|it| self.context.domains()[usize::from(it)].device().into());
        let mapping = match whole.backing.mapping().filter(|_| is_mapped && !range.is_empty()) {
            Some((domain, mapping)) => mapping.part(range, wanted)?.map(|part| (domain, part)),
            None => None,
        };
        let backing = Backing::Part { mapping, _whole: whole.clone() };
        // SAFETY: the backing keeps the whole region, which yields no references to its bytes.
        let mut part = unsafe { self.finish(memory.as_ptr(), memory.len(), backing) }?;
        // The owner's own atomics on it must follow the whole region's, whatever peers may do.
        part.info.atomic_device = whole.info.atomic_device;
        Ok(part)
    }

    fn allocate_in(self, len: usize, placement: Placement) -> Result<Region> {
        self.context.domains.check_process()?;
        if len == 0 {
            // SAFETY: there are no bytes.
            return unsafe {
                self.finish(std::ptr::dangling_mut::<u64>().cast(), 0, Backing::Foreign)
            };
        }
        let placement = placement.lazy(self.is_lazy).huge_pages(self.has_huge_pages);
        let (start, backing) = match self.allocate_from_a_domain(len, placement)? {
            Some((domain, allocation)) => {
                (allocation.memory().as_ptr(), Backing::Allocation(domain, allocation))
            }
            None => {
                let pages = Pages::anonymous(len, placement)?;
                (pages.memory().as_ptr(), Backing::Pages { _owner: pages })
            }
        };
        // SAFETY: the backing owns `len` bytes at `start`, and makes no reference to them.
        unsafe { self.finish(start, len, backing) }
    }

    fn allocate_from_a_domain(
        &self,
        len: usize,
        at: Placement,
    ) -> Result<Option<(u8, Allocation)>> {
        for (index, domain) in (0..).zip(self.context.domains()) {
            if let Some(allocation) = domain.allocate(len, self.rights, at)? {
                assert!(allocation.memory().len() >= len, "{} allocated too little", domain.name());
                return Ok(Some((index, allocation)));
            }
        }
        Ok(None)
    }

    /// # Safety
    ///
    /// The bytes are valid, and free of references, as long as `backing` and the region are.
    unsafe fn finish(self, start: *mut u8, len: usize, backing: Backing) -> Result<Region> {
        self.context.domains.check_process()?;
        // SAFETY: the caller's promise. The region revokes every copy before it drops its backing.
        let memory = unsafe { ViewMut::from_raw(start, len) };
        // SAFETY: as above; on an early return, locals are dropped before the argument `backing`.
        let pinned = unsafe { Pinned::new(&self.context.domains, memory, self.rights) };
        if let Some((_, error)) = pinned.errors.first().filter(|_| self.require_pinned) {
            return Err(error.clone());
        }
        let atomic_device = self.find_atomic_device(memory, &pinned)?;

        let inner = &self.context.domains;
        let region = inner.regions.insert(memory, self.rights, atomic_device.is_some())?;
        let base = match &backing {
            Backing::Import { mapping } => mapping.base_address(),
            _ => start.addr(),
        };
        let (owner, rights) = (inner.id, self.rights);
        let info = KeyInfo { owner, region, base, len, rights, atomic_device };
        let devices = pinned.registrations.iter().map(|(domain, pin)| (*domain, pin.pack()));
        let allocator = backing.mapping().map(|(domain, it)| (domain, it.pack()));
        let packed: Vec<_> = allocator.into_iter().chain(devices).collect();
        let entries = packed.iter().map(|(domain, bytes)| Entry {
            domain: *domain,
            transport: inner.list[usize::from(*domain)].name(),
            bytes,
        });
        let key = info
            .pack(&entries.collect::<Vec<_>>())
            .inspect_err(|_| inner.regions.remove(region))?;
        Ok(Region { context: self.context, info, memory, key, pinned, backing })
    }

    fn find_atomic_device(&self, memory: ViewMut<'_>, pinned: &Pinned) -> Result<Option<u8>> {
        let Some(wanted) = &self.atomic_device else { return Ok(None) };
        let refuse =
            |kind, why: String| Error::new(kind, why).about(format_args!("atomics on {wanted:?}"));
        let domains = self.context.domains();
        let Some((index, _)) = (0..).zip(domains).find(|(_, domain)| domain.device() == wanted)
        else {
            let known: Vec<_> = domains.iter().map(|domain| domain.device()).collect();
            return Err(refuse(
                ErrorKind::InvalidInput,
                format!("the devices are {}", known.join(", ")),
            ));
        };
        if !(memory.as_ptr().addr() | memory.len()).is_multiple_of(8) {
            let why = "the region's address and length must be multiples of 8";
            return Err(refuse(ErrorKind::Misaligned, why.into()));
        }
        if let Some((_, error)) = pinned.errors.iter().find(|failed| failed.0 == index) {
            return Err(error.clone());
        }
        if !memory.is_empty() && !pinned.registrations.iter().any(|pin| pin.0 == index) {
            return Err(refuse(ErrorKind::Unsupported, "the device runs no atomics".into()));
        }
        Ok(Some(index))
    }
}
