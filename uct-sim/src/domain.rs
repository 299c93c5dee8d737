//! A port's memory and keys.
#![expect(unsafe_code, reason = "implements `Domain`, and keeps views of registered memory")]

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use uct_core::{
    Allocation, DeviceKey, Domain, Error, ErrorKind, Mapping, Pages, Placement, Reach, Reader,
    Registration, Result, Rights, Setup, Transport, ViewMut,
};

use crate::{
    Fault,
    transport::SimTransport,
    world::{PortId, Shared, World},
};

/// The version of addresses and keys.
const VERSION: u8 = 1;

/// Packs the name of something in a world: an interface or a region.
pub(crate) fn pack_name(network: u64, name: u64) -> Vec<u8> {
    [&[VERSION][..], &network.to_le_bytes(), &name.to_le_bytes()].concat()
}

/// The inverse of [`pack_name`].
pub(crate) fn unpack_name(world: &World, bytes: &[u8], what: &'static str) -> Result<u64> {
    let mut reader = Reader::new(bytes, what);
    reader.version(VERSION)?;
    let (network, name) = (reader.u64()?, reader.u64()?);
    reader.finish()?;
    if network != world.id {
        return Err(Error::new(ErrorKind::Unreachable, format!("the {what} is another network's")));
    }
    Ok(name)
}

/// Memory that a port has registered or allocated.
pub(crate) struct Region {
    pub(crate) port: PortId,
    /// Valid while the region is in the world's table, and used only under the world's lock.
    pub(crate) memory: ViewMut<'static>,
    pub(crate) rights: Rights,
    /// How often the device has written to it.
    pub(crate) writes: u64,
    segment: Option<Arc<Segment>>,
}

impl Region {
    /// The device's address of the first byte: the same in every run, and aligned as the real one.
    pub(crate) fn address(&self) -> u64 {
        0x1000 + self.memory.as_ptr().addr() as u64 % 8
    }
}

/// Allocated memory. It lasts as long as its owner or any mapping does.
#[derive(Debug)]
struct Segment {
    pages: Pages,
    /// One while the owner has it. Relaxed throughout: see [`Mapping::is_live`].
    live: AtomicU64,
}

#[derive(Debug)]
struct SimRegistration {
    world: Shared,
    handle: u64,
}

impl Registration for SimRegistration {
    fn pack(&self) -> Vec<u8> {
        pack_name(self.world.lock().id, self.handle)
    }
}

impl Drop for SimRegistration {
    fn drop(&mut self) {
        let region = self.world.lock().regions.remove(&self.handle);
        if let Some(segment) = region.and_then(|region| region.segment) {
            segment.live.store(0, Ordering::Relaxed);
        }
    }
}

#[derive(Debug)]
pub(crate) struct SimDomain {
    world: Shared,
    port: PortId,
    name: String,
    device: String,
}

impl SimDomain {
    pub(crate) fn new(world: Shared, port: PortId) -> Self {
        let guard = world.lock();
        let name = guard.model(port).name.clone();
        let device = format!("sim{}", guard.ports[port].lane);
        drop(guard);
        Self { world, port, name, device }
    }

    fn add(
        &self,
        memory: ViewMut<'static>,
        rights: Rights,
        segment: Option<Arc<Segment>>,
    ) -> Box<dyn Registration> {
        let mut world = self.world.lock();
        let handle = world.agenda.fresh_id();
        world
            .regions
            .insert(handle, Region { port: self.port, memory, rights, writes: 0, segment });
        Box::new(SimRegistration { world: self.world.clone(), handle })
    }
}

// SAFETY: a device reaches memory only through the world's table, which checks the rights, and from
// which a registration removes its region when it is dropped.
unsafe impl Domain for SimDomain {
    fn name(&self) -> &str {
        &self.name
    }

    fn device(&self) -> &str {
        &self.device
    }

    fn open(&self, setup: &Setup) -> Result<Box<dyn Transport>> {
        let iface = self.world.lock().open(self.port, setup.alarm.clone());
        Ok(Box::new(SimTransport::new(self.world.clone(), iface)))
    }

    fn allocate(
        &self,
        len: usize,
        rights: Rights,
        placement: Placement,
    ) -> Result<Option<Allocation>> {
        // A mapping shares its owner's addresses here, which a caller who fixed them may reuse.
        if !self.world.lock().model(self.port).maps_memory || placement != Placement::ANYWHERE {
            return Ok(None);
        }
        let pages = Pages::anonymous(len, placement)?;
        // SAFETY: the region keeps the segment, and so does every mapping made from it.
        let memory = unsafe { ViewMut::from_raw(pages.memory().as_ptr(), len) };
        let segment = Arc::new(Segment { pages, live: AtomicU64::new(1) });
        // SAFETY: the registration owns the region, and clears the live word when it is dropped.
        Ok(Some(unsafe { Allocation::new(memory, self.add(memory, rights, Some(segment))) }))
    }

    unsafe fn register(
        &self,
        memory: ViewMut<'_>,
        rights: Rights,
    ) -> Result<Option<Box<dyn Registration>>> {
        let mut world = self.world.lock();
        if world.model(self.port).capabilities.max_buffered == 0 {
            return Ok(None);
        }
        if world.strikes(self.port, Fault::RegisterError) {
            let message = format!("{} can't pin {} bytes (injected)", self.device, memory.len());
            return Err(Error::new(ErrorKind::OutOfResources, message));
        }
        drop(world);
        // SAFETY: the caller keeps the memory valid until the registration removes the region.
        let memory = unsafe { ViewMut::from_raw(memory.as_ptr(), memory.len()) };
        Ok(Some(self.add(memory, rights, None)))
    }

    fn unpack(&self, packed: &[u8], len: usize, _rights: Rights) -> Result<Reach> {
        let mut world = self.world.lock();
        let handle = unpack_name(&world, packed, "simulated key")?;
        if world.strikes(self.port, Fault::UnpackError) {
            let message = format!("{} may not use this key (injected)", self.device);
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        let Some(region) = world.regions.get(&handle) else {
            if world.model(self.port).maps_memory {
                return Err(Error::new(ErrorKind::Revoked, "the region has been unregistered"));
            }
            // Like a real device, this one finds out that a key is stale only by using it.
            return Ok(Reach::Device(DeviceKey { address: 0x1000, handle }));
        };
        if region.memory.len() != len {
            return Err(Error::new(ErrorKind::Malformed, "the simulated key has the wrong length"));
        }
        let Some(segment) = region.segment.clone() else {
            return Ok(Reach::Device(DeviceKey { address: region.address(), handle }));
        };
        debug_assert_eq!(segment.pages.memory().as_ptr(), region.memory.as_ptr());
        // SAFETY: the segment owns both the memory and the live word.
        Ok(Reach::Mapped(unsafe {
            Mapping::new(region.memory, &raw const segment.live, 1, segment.clone())
        }))
    }
}
