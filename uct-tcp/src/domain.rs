//! The level that a context shares: the chosen interfaces, and the porter who listens on them.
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
    porter::{self, Porter, Vacancy},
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
        porter: Mutex::default(),
        lineage: Lineage::current(),
    })])
}

#[derive(Debug)]
struct TcpDomain {
    device: String,
    host: Arc<Host>,
    ports: RangeInclusive<u16>,
    timeout: Timeout,
    porter: Mutex<Option<(Weak<Porter>, Vacancy)>>,
    lineage: Lineage,
}

impl TcpDomain {
    fn porter(&self) -> Result<Arc<Porter>> {
        porter::refuse_fork(self.lineage)?;
        let mut current = self.porter.lock();
        if let Some((porter, vacancy)) = &*current {
            if let Some(porter) = porter.upgrade() {
                return Ok(porter);
            }
            // Another thread may still be dropping it.
            vacancy.wait();
        }
        let porter = Arc::new(Porter::start(&self.host, &self.ports, self.timeout)?);
        *current = Some((Arc::downgrade(&porter), porter.vacancy.clone()));
        Ok(porter)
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
        Ok(Box::new(Tcp::open(self.host.clone(), self.porter()?, self.timeout, setup)?))
    }
}
