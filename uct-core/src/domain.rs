//! The level of a transport that a whole context shares: memory and keys.
#![expect(unsafe_code, reason = "states the contracts that registered memory rests on")]

use std::{fmt::Debug, ops::Range, sync::Arc};

use crate::{Alarm, Clock, Error, ErrorKind, Mapping, Result, Rights, Transport, View, ViewMut};

/// One device of one transport, shared by all workers of a context.
///
/// # Safety
///
/// Once a [`Registration`] has been dropped, nothing that this domain set up may touch the memory
/// of that [`register`](Self::register) call again. Peers get no more than the rights asked for.
pub unsafe trait Domain: Debug + Send + Sync {
    /// The transport's name, such as `shm`, in at most 255 bytes. Domains with the same name
    /// understand each other's addresses and keys, or refuse them by a version of their own.
    fn name(&self) -> &str;

    /// The device's name, such as `mlx5_0:1`.
    fn device(&self) -> &str;

    /// Opens the interface of one worker.
    fn open(&self, setup: &Setup) -> Result<Box<dyn Transport>>;

    /// How poor a partner the peer's device at `address` is for this one. Among those that it
    /// [reaches](Transport::reaches), the core tries the least distant first. Both ends should give the
    /// same answer. The bytes come from outside: check everything.
    fn distance(&self, address: &[u8]) -> u8 {
        let _ = address;
        0
    }

    /// Allocates exactly `len` zeroed bytes, page-aligned, that peers can map. `len` is not zero.
    ///
    /// `None`, the default, leaves it to the next domain. Unless the placement is
    /// [lazy](Placement::lazy) the memory must be backed, so that using it can't raise a bus error.
    fn allocate(
        &self,
        len: usize,
        rights: Rights,
        placement: Placement,
    ) -> Result<Option<Allocation>> {
        let _ = (len, rights, placement);
        Ok(None)
    }

    /// Makes `memory`, which isn't empty, reachable by this device, for peers with `rights` and as
    /// the local buffer of zero-copy operations.
    ///
    /// `None`, the default, says that the transport has no use for it. After an error the memory
    /// stays reachable through messages. Memory whose rights are only [`Rights::READ`] may be
    /// mapped read-only.
    ///
    /// # Safety
    ///
    /// `memory` stays valid until the registration is dropped, and while peers may write, the
    /// caller makes no reference to it.
    unsafe fn register(
        &self,
        memory: ViewMut<'_>,
        rights: Rights,
    ) -> Result<Option<Box<dyn Registration>>> {
        let _ = (memory, rights);
        Ok(None)
    }

    /// Makes `memory`, which isn't empty, readable by peers for one rendezvous. The key unpacks as
    /// one for exactly these bytes, with [`Rights::READ`]. `None` and errors mean what they do for
    /// [`register`](Self::register), which is the default.
    ///
    /// A domain may keep the pages registered for the next call. So dropping the result need not
    /// revoke the key: whoever has it may still read those pages, whatever they hold by then, until
    /// they are unmapped or the domain evicts them. Nobody can write through it. A caller that takes
    /// its buffer back early must therefore disconnect the reader, or have it confirm its read.
    ///
    /// # Safety
    ///
    /// `memory` stays valid until the registration is dropped.
    unsafe fn expose(&self, memory: View<'_>) -> Result<Option<Box<dyn Registration>>> {
        // SAFETY: the caller's promise, and with these rights nothing writes to the memory.
        unsafe {
            let memory = ViewMut::from_raw(memory.as_ptr().cast_mut(), memory.len());
            self.register(memory, Rights::READ)
        }
    }

    /// Unpacks what a peer's domain of the same name [packed](Registration::pack) for a region of
    /// `len` bytes. The bytes come from outside: check everything.
    ///
    /// An error of kind `Malformed` or `VersionMismatch` fails the whole key. Any other says why
    /// this path is closed, and the core takes the next.
    fn unpack(&self, packed: &[u8], len: usize, rights: Rights) -> Result<Reach> {
        let _ = (packed, len, rights);
        Err(Error::new(ErrorKind::Unsupported, format!("{} has no keys", self.name())))
    }
}

/// What a worker gives each of its transports.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// Alerts the worker from any thread.
    pub alarm: Alarm,
    /// The context's clock.
    pub clock: Arc<dyn Clock>,
}

impl Setup {
    /// A setup with a fresh alarm.
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        Self { alarm: Alarm::new(), clock }
    }
}

/// Memory that peers can reach through a domain. Dropping it revokes their access.
pub trait Registration: Debug + Send + Sync {
    /// What a peer needs to reach the memory, in at most 255 bytes. The first is its version. If only
    /// the last four differ between a transport's devices, a key has the rest once.
    fn pack(&self) -> Vec<u8>;

    /// Of an [`Allocation`]: lets peers map the bytes of `range`, which isn't empty, with no more than
    /// its own rights. `None`, the default, leaves them to messages.
    ///
    /// The result is dropped before this is. That makes its mappings report that they are not live,
    /// and leaves the memory as it is.
    fn part(&self, range: Range<usize>, rights: Rights) -> Result<Option<Box<dyn Registration>>> {
        let _ = (range, rights);
        Ok(None)
    }
}

/// Where an allocation goes in this process's address space, and how it should be backed. A domain
/// may ignore the latter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    address: Option<usize>,
    is_lazy: bool,
    has_huge_pages: bool,
}

impl Placement {
    /// Wherever there is room.
    pub const ANYWHERE: Self = Self { address: None, is_lazy: false, has_huge_pages: false };

    /// Exactly at `address`, which is page-aligned, replacing what is mapped there.
    ///
    /// # Safety
    ///
    /// Whatever is mapped in the range of each allocation made with this value is the caller's to
    /// give up.
    pub const unsafe fn fixed(address: usize) -> Self {
        Self { address: Some(address), ..Self::ANYWHERE }
    }

    /// Leaves each page to the first thread that touches it, which decides its NUMA node. Running
    /// out of memory is then no error of the allocation, but the kernel's to deal with.
    #[must_use]
    pub const fn lazy(self, is_lazy: bool) -> Self {
        Self { is_lazy, ..self }
    }

    /// Asks for transparent huge pages. Where the kernel has none to give, it uses small ones.
    #[must_use]
    pub const fn huge_pages(self, has_huge_pages: bool) -> Self {
        Self { has_huge_pages, ..self }
    }

    /// The address that was asked for, if any.
    pub const fn address(self) -> Option<usize> {
        self.address
    }

    /// Whether pages are left to their [first touch](Self::lazy).
    pub const fn is_lazy(self) -> bool {
        self.is_lazy
    }

    /// Whether [huge pages](Self::huge_pages) were asked for.
    pub const fn has_huge_pages(self) -> bool {
        self.has_huge_pages
    }
}

/// Memory that a domain allocated.
#[derive(Debug)]
pub struct Allocation {
    memory: ViewMut<'static>,
    registration: Box<dyn Registration>,
}

impl Allocation {
    /// Pairs memory with the registration that owns it.
    ///
    /// # Safety
    ///
    /// `memory` stays valid until `registration` is dropped. That drop makes every [`Mapping`] of
    /// it report that it is not live, and what a late peer still writes lands in memory that is
    /// never used for anything else.
    pub unsafe fn new(memory: ViewMut<'static>, registration: Box<dyn Registration>) -> Self {
        Self { memory, registration }
    }

    /// The memory.
    pub fn memory(&self) -> ViewMut<'_> {
        self.memory
    }

    /// What a peer needs to map the memory.
    pub fn pack(&self) -> Vec<u8> {
        self.registration.pack()
    }

    /// What keeps the memory, and lets peers map it.
    pub fn registration(&self) -> &dyn Registration {
        &*self.registration
    }
}

/// How a peer's region can be reached from here.
#[derive(Debug)]
#[non_exhaustive]
pub enum Reach {
    /// By loads and stores. The mapping is exactly as long as the region, and is never the owner's own
    /// [fixed](Placement::fixed) range, which may be mapped anew.
    Mapped(Mapping),
    /// By the RMA calls of any connection to the device that packed the key.
    Device(DeviceKey),
}

/// A place in a peer's memory, in a device's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceKey {
    /// The address at the device. It is aligned as the owner's address is, modulo 8.
    pub address: u64,
    /// What grants access, such as an `rkey`.
    pub handle: u64,
}

impl DeviceKey {
    /// The place `offset` bytes further on.
    #[inline]
    #[must_use]
    pub const fn at(self, offset: u64) -> Self {
        Self { address: self.address.wrapping_add(offset), handle: self.handle }
    }
}
