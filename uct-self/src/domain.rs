//! The domain, which allocates memory and maps its own keys.
//!
//! A mapping shares ownership of its region's pages. So they stay mapped after the region is freed,
//! and a late store lands in nothing else.
#![expect(unsafe_code, reason = "hands out views of the pages that it owns")]

use std::{
    collections::HashMap,
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use rustix::{fs, mm};
use uct_core::{
    Allocation, Domain, Error, ErrorKind, Mapping, Pages, Placement, Reach, Reader, Registration,
    Result, Rights, Setup, Transport, ViewMut,
    os::{self, Lineage},
};

use crate::{Identity, VERSION, interface::Interface};

/// What a region's live word holds until the region is freed.
const LIVE: u64 = 1;

#[derive(Debug)]
pub(crate) struct SelfDomain(Arc<Registry>);

#[derive(Debug)]
struct Registry {
    identity: Identity,
    lineage: Lineage,
    /// The number of the next region. None is used twice.
    next: AtomicU64,
    regions: Mutex<HashMap<u64, Arc<Region>>>,
}

/// What an allocation and its mappings share.
#[derive(Debug)]
struct Region {
    pages: Pages,
    rights: Rights,
    live_word: AtomicU64,
}

/// The allocation's hold on a region.
#[derive(Debug)]
struct Owner {
    registry: Arc<Registry>,
    number: u64,
    region: Arc<Region>,
    /// The same memory again, if the caller asked for it at an address.
    placed: Option<Pages>,
}

impl SelfDomain {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(Arc::new(Registry {
            identity: os::random()?,
            lineage: Lineage::current(),
            next: AtomicU64::new(1),
            regions: Mutex::default(),
        })))
    }
}

// SAFETY: it registers nothing.
unsafe impl Domain for SelfDomain {
    fn name(&self) -> &str {
        "self"
    }

    fn device(&self) -> &str {
        "memory"
    }

    fn open(&self, _: &Setup) -> Result<Box<dyn Transport>> {
        Ok(Box::new(Interface::new()?))
    }

    fn allocate(
        &self,
        len: usize,
        rights: Rights,
        placement: Placement,
    ) -> Result<Option<Allocation>> {
        let (pages, placed) = match placement.address() {
            None => (Pages::anonymous(len, placement)?, None),
            Some(_) => map_twice(len, placement).map(|(pages, placed)| (pages, Some(placed)))?,
        };
        let region = Arc::new(Region { pages, rights, live_word: AtomicU64::new(LIVE) });
        // Relaxed: the number only has to be unique.
        let number = self.0.next.fetch_add(1, Ordering::Relaxed);
        self.0.regions.lock().insert(number, region.clone());
        let owner = Box::new(Owner { registry: self.0.clone(), number, region, placed });
        let start = owner.placed.as_ref().unwrap_or(&owner.region.pages).memory().as_ptr();
        // SAFETY: the owner holds these pages, and its drop clears the live word. A late store goes
        // through a mapping, which keeps its own pages from being reused.
        Ok(Some(unsafe { Allocation::new(ViewMut::from_raw(start, len), owner) }))
    }

    fn unpack(&self, packed: &[u8], len: usize, rights: Rights) -> Result<Reach> {
        let mut reader = Reader::new(packed, "self key");
        reader.version(VERSION)?;
        let (identity, number): (Identity, _) = (reader.array()?, reader.u64()?);
        reader.finish()?;
        if identity != self.0.identity {
            return Err(Error::new(ErrorKind::Unreachable, "the region is another context's"));
        }
        let Some(region) = self.0.regions.lock().get(&number).cloned() else {
            return Err(Error::new(ErrorKind::Revoked, "the region has been freed"));
        };
        let memory = region.pages.memory();
        if len != memory.len() || !region.rights.contains(rights) {
            let message = format!(
                "the key claims {len} bytes with rights {rights:?}, and its region has {} with {:?}",
                memory.len(),
                region.rights
            );
            return Err(Error::new(ErrorKind::Malformed, message));
        }
        let (start, live_word) = (memory.as_ptr(), &raw const region.live_word);
        // SAFETY: the region holds both the `len` bytes of pages and the word.
        let mapping =
            unsafe { Mapping::new(ViewMut::from_raw(start, len), live_word, LIVE, region) };
        Ok(Reach::Mapped(mapping))
    }
}

/// Maps fresh memory both anywhere and at `placement`. Once the region is freed that range is the
/// caller's to use again, so mappings need one of their own.
fn map_twice(len: usize, placement: Placement) -> Result<(Pages, Pages)> {
    let file = fs::memfd_create("rucx-self", fs::MemfdFlags::CLOEXEC)
        .map_err(|cause| Error::os("create a memory file", cause))?;
    // SAFETY: nothing is accessed unless the file has been made `len` bytes long, and nothing can
    // shrink it afterwards, because its only descriptor is closed.
    let map = |placement| unsafe { Pages::shared(file.as_fd(), 0, len, placement) };
    // First, so that a length beyond the address space is refused before any memory is taken.
    let anywhere = map(Placement::ANYWHERE)?;
    rustix::io::retry_on_intr(|| fs::fallocate(&file, fs::FallocateFlags::empty(), 0, len as u64))
        .map_err(|cause| Error::os(format_args!("reserve {len} bytes"), cause))?;
    Ok((anywhere, map(placement)?))
}

impl Registration for Owner {
    fn pack(&self) -> Vec<u8> {
        [&[VERSION][..], &self.registry.identity, &self.number.to_le_bytes()].concat()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // Relaxed: see `Mapping::is_live`.
        self.region.live_word.store(0, Ordering::Relaxed);
        // In a forked child the lock may be held by a thread that doesn't exist there.
        if self.registry.lineage.is_forked() {
            return;
        }
        self.registry.regions.lock().remove(&self.number);
        if Arc::strong_count(&self.region) > 1 {
            // Mappings keep the addresses, and need not keep the memory.
            let advice = match self.placed {
                Some(_) => mm::Advice::LinuxRemove,
                None => mm::Advice::LinuxDontNeed,
            };
            let memory = self.region.pages.memory();
            // SAFETY: the pages stay mapped and are reached only through views, which now read zeros.
            // After a failure they are merely freed later.
            let _ = unsafe { mm::madvise(memory.as_ptr().cast(), memory.len(), advice) };
        }
    }
}
