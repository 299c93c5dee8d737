//! One port, as a context sees it.
#![expect(unsafe_code, reason = "implements the domain's contract")]

use std::{fmt, sync::Arc};

use uct_core::{
    Alarm, DeviceKey, Domain, Error, ErrorKind, Reach, Registration, Result, Rights, Setup,
    Transport, View, ViewMut,
};

use crate::{
    adapter::Adapter,
    cache::Cache,
    interface::Interface,
    manager::ConnectionManager,
    policy::{self, Distance},
    regions::{KeyFinder, Regions},
    wire::{Address, Key},
};

pub(crate) struct RcDomain {
    adapter: Arc<Adapter>,
    manager: Arc<ConnectionManager>,
    regions: Arc<Regions>,
    spare: usize,
}

impl RcDomain {
    /// `spare` is how many bytes the cache may pin, and offers, and each worker for an incast.
    pub(crate) fn new(adapter: Arc<Adapter>, spare: usize) -> Result<Self> {
        let port = &adapter.port;
        let budget = port.config.registration_cache.min(spare);
        let cache = Arc::new(Cache::new(port.device.clone(), budget));
        let manager = Arc::new(ConnectionManager::start(&adapter, cache.clone())?);
        Ok(Self { adapter, manager, regions: Regions::new(cache, spare), spare })
    }

    pub(crate) fn interface(&self, alarm: Alarm) -> Result<Interface> {
        self.regions.cache.making_room(|| {
            let finder = KeyFinder::new(self.regions.clone());
            Interface::new(&self.adapter, self.manager.clone(), finder, self.spare, alarm.clone())
        })
    }
}

// SAFETY: a `Region` deregisters when it is dropped, after which the adapter refuses its keys, and
// it is registered for no remote access beyond its rights.
unsafe impl Domain for RcDomain {
    fn name(&self) -> &str {
        "rc"
    }

    fn device(&self) -> &str {
        &self.adapter.port.name
    }

    fn open(&self, setup: &Setup) -> Result<Box<dyn Transport>> {
        Ok(Box::new(self.interface(setup.alarm.clone())?))
    }

    fn distance(&self, address: &[u8]) -> u8 {
        let here = self.adapter.address(self.manager.contact(), 0);
        let to = |there| policy::distance(&here, self.adapter.port.prefix, &there);
        Address::parse(address).map_or(Distance::Unequal, to) as u8
    }

    unsafe fn register(
        &self,
        memory: ViewMut<'_>,
        rights: Rights,
    ) -> Result<Option<Box<dyn Registration>>> {
        // SAFETY: the caller's promise.
        let region = unsafe { self.regions.register(&self.adapter, memory.view(), rights)? };
        Ok(Some(Box::new(region)))
    }

    unsafe fn expose(&self, memory: View<'_>) -> Result<Option<Box<dyn Registration>>> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.regions.expose(memory)? }.map(|it| Box::new(it) as _))
    }

    fn unpack(&self, packed: &[u8], len: usize, rights: Rights) -> Result<Reach> {
        let key = Key::parse(packed)?;
        if key.len < len as u64 || !key.rights.contains(rights) {
            let message = format!(
                "the rc key is for {} bytes with rights {:?}, not {len} with {rights:?}",
                key.len, key.rights
            );
            return Err(Error::new(ErrorKind::Malformed, message));
        }
        Ok(Reach::Device(DeviceKey { address: key.start.address, handle: key.start.key.into() }))
    }
}

impl fmt::Debug for RcDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let port = &self.adapter.port;
        write!(f, "rc on {port} ({}, {})", port.address, port.address.network())
    }
}
