//! The level that a context shares: the chosen interfaces, and the manager that listens on them.
#![expect(unsafe_code, reason = "implements `Domain`, and registers no memory")]

use std::{
    ops::RangeInclusive,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use uct_core::{Domain, Result, Setup, Transport, os::Lineage};

use crate::{
    Config,
    host::Host,
    liveness::Timeout,
    manager::{self, ConnectionManager, PortsFreed},
    transport::Tcp,
};

/// The TCP domain of this host: one, which spans all the chosen interfaces.
///
/// It listens from when its first worker opens until its last one is dropped.
pub fn domains(config: &Config) -> Result<Vec<Arc<dyn Domain>>> {
    config.check()?;
    let host = Host::survey(config)?;
    Ok(vec![Arc::new(TcpDomain {
        device: host.device(),
        host: Arc::new(host),
        ports: config.ports.clone(),
        timeout: Timeout(config.timeout),
        manager: Mutex::default(),
        lineage: Lineage::current(),
    })])
}

#[derive(Debug)]
struct TcpDomain {
    device: String,
    host: Arc<Host>,
    ports: RangeInclusive<u16>,
    timeout: Timeout,
    manager: Mutex<Option<(Weak<ConnectionManager>, PortsFreed)>>,
    lineage: Lineage,
}

impl TcpDomain {
    fn manager(&self) -> Result<Arc<ConnectionManager>> {
        manager::refuse_fork(self.lineage.is_forked())?;
        let mut current = self.manager.lock();
        if let Some((manager, ports_freed)) = &*current {
            if let Some(manager) = manager.upgrade() {
                return Ok(manager);
            }
            // Another thread may still be dropping it.
            ports_freed.wait();
        }
        let manager = Arc::new(ConnectionManager::start(&self.host, &self.ports, self.timeout)?);
        *current = Some((Arc::downgrade(&manager), manager.ports_freed.clone()));
        Ok(manager)
    }
}

// SAFETY: no memory is ever registered.
unsafe impl Domain for TcpDomain {
    fn name(&self) -> &str {
        "tcp"
    }

    fn device(&self) -> &str {
        &self.device
    }

    fn open(&self, setup: &Setup) -> Result<Box<dyn Transport>> {
        Ok(Box::new(Tcp::open(self.host.clone(), self.manager()?, self.timeout, setup)?))
    }
}
