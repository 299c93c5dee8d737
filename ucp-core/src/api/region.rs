//! Memory that peers can reach.

use std::{
    fmt, mem,
    ops::Range,
    sync::{Arc, atomic},
};

use uct_core::{Allocation, ErrorKind, Pages, Registration, Rights, ViewMut};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{AtomicOp, Context, RegionBuilder, Word};
use crate::{
    error::{Error, Result},
    memory::{Pinned, RemoteKey},
    request::Kept,
    wire::KeyInfo,
};

/// Memory that peers can reach with its [`key`](Self::key). Dropping it unregisters it.
///
/// Peers change it at any time, so it yields no references: copy in, copy out, or use atomics.
pub struct Region {
    pub(super) context: Context,
    pub(super) info: KeyInfo,
    /// Valid as long as `backing`.
    pub(super) memory: ViewMut<'static>,
    pub(super) key: Vec<u8>,
    pub(super) pinned: Pinned,
    pub(super) backing: Backing,
}

/// What owns a region's bytes.
pub(super) enum Backing {
    /// With the index of the domain that made it.
    Allocation(u8, Allocation),
    Part {
        /// First, so that it is dropped before the memory can go.
        mapping: Option<(u8, Box<dyn Registration>)>,
        _whole: Arc<Region>,
    },
    Pages {
        _owner: Pages,
    },
    Vec(Vec<u8>),
    Import {
        mapping: RemoteKey,
    },
    /// The caller does, or there are none.
    Foreign,
}

impl Backing {
    /// What lets peers map the bytes, and the index of its domain.
    pub(super) fn mapping(&self) -> Option<(u8, &dyn Registration)> {
        match self {
            Self::Allocation(domain, allocation) => Some((*domain, allocation.registration())),
            Self::Part { mapping: Some((domain, part)), .. } => Some((*domain, &**part)),
            _ => None,
        }
    }
}

impl Region {
    /// The packed key, for a peer's [`Context::unpack_key`]. Whoever has it has the region's rights.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.info.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What peers may do.
    pub fn rights(&self) -> Rights {
        self.info.rights
    }

    /// The first byte's address. A reference made from it is undefined behaviour if a peer writes
    /// while it is in use.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.as_ptr()
    }

    /// Why devices couldn't pin the memory. Their peers still reach it, by software RMA, as long as
    /// a worker here makes progress.
    pub fn pin_errors(&self) -> impl Iterator<Item = &Error> {
        self.pinned.errors.iter().map(|failed| &failed.1)
    }

    /// Copies bytes out. Later reads come after it, so a flag read here implies the data behind it.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.bytes(offset, into.len())?.view().copy_to(into);
        // Pairs with the order in which a peer's fence made its stores visible.
        atomic::fence(atomic::Ordering::Acquire);
        Ok(())
    }

    /// Copies bytes in. Earlier writes come before it, so a flag written here implies them.
    #[inline]
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let memory = self.bytes(offset, data.len())?;
        // Pairs with the order in which a peer's fence makes its gets read.
        atomic::fence(atomic::Ordering::Release);
        memory.copy_from(data.into());
        Ok(())
    }

    /// Reads plain data, as [`read`](Self::read) does. An aligned integer is never torn.
    #[inline]
    pub fn load<T: FromBytes + IntoBytes>(&self, offset: usize) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read(offset, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Writes plain data, as [`write`](Self::write) does. An aligned integer is never torn.
    #[inline]
    pub fn store<T: IntoBytes + Immutable>(&self, offset: usize, value: T) -> Result<()> {
        self.write(offset, value.as_bytes())
    }

    /// Runs an atomic here, atomically with those of peers, and returns the word's old value. It
    /// fails if the region's atomics run on a device.
    #[inline]
    pub fn fetch<T: Word>(&self, offset: usize, op: AtomicOp<T>) -> Result<T> {
        let atomic = op.untyped();
        let word = self.bytes(offset, atomic.width.bytes())?;
        self.info.check_alignment(offset, atomic.width)?;
        let on_cpu = self.info.atomic_device.is_none();
        on_cpu.then(|| word.atomic(0, atomic)).flatten().map(T::from_bits).ok_or_else(|| {
            let message = "the region's atomics run on a device; use an endpoint to this worker";
            Error::new(ErrorKind::Unsupported, message)
        })
    }

    /// A region that is these bytes of this one, with a key of its own and no more than this one's
    /// rights. Offsets in it count from the range's start, and it keeps this region registered.
    ///
    /// Dropping it revokes its key alone. When that returns, no peer touches the bytes through the key
    /// again, on any path. For that, peers never map a part: they use messages or an adapter.
    pub fn part(self: &Arc<Self>, range: Range<usize>, rights: Rights) -> Result<Self> {
        RegionBuilder::new(self.context.clone(), rights).part_of(self, range, false)
    }

    /// As [`part`](Self::part), but if this region was allocated in shared memory, peers map it.
    ///
    /// Dropping it then stops only the operations that haven't begun. A put that a peer is in the
    /// middle of still lands, however long that peer is held up. So reuse the bytes only once each
    /// holder of the key has said that it is done, or has died.
    pub fn mapped_part(self: &Arc<Self>, range: Range<usize>, rights: Rights) -> Result<Self> {
        RegionBuilder::new(self.context.clone(), rights).part_of(self, range, true)
    }

    /// Unregisters the region, as dropping it does: no peer changes this memory afterwards. Returns
    /// the vector that [`Context::register`] took, if this region came from one.
    pub fn unregister(mut self) -> Option<Vec<u8>> {
        let memory = match &mut self.backing {
            Backing::Vec(memory) => Some(mem::take(memory)),
            _ => None,
        };
        drop(self);
        memory
    }

    /// Keeps the region for a request.
    pub(super) fn kept(self: &Arc<Self>) -> Kept {
        let region = self.clone();
        Kept::Memory(Box::new(move || Arc::into_inner(region).map(|last| Box::new(last) as _)))
    }

    #[inline]
    pub(super) fn bytes(&self, offset: usize, len: usize) -> Result<ViewMut<'_>> {
        self.context.domains.check_process()?;
        self.info.check_bounds(offset, len)?;
        Ok(self.memory.chunk(offset, len))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let pinned = mem::take(&mut self.pinned);
        if self.context.domains.is_forked() {
            mem::forget((pinned, mem::replace(&mut self.backing, Backing::Foreign)));
            return;
        }
        self.context.domains.regions.remove(self.info.region);
        drop(pinned);
        // Before the context, whose domains may go with it.
        self.backing = Backing::Foreign;
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("address", &self.as_ptr())
            .field("len", &self.len())
            .field("rights", &self.rights())
            .finish_non_exhaustive()
    }
}
