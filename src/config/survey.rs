//! What this host offers, and why not the rest.

use std::sync::Arc;

use uct_core::{Capabilities, Domain, Setup, SystemClock};

use super::{Config, devices::Devices};
use crate::{Error, ErrorKind, Result};

/// What [`Config::survey`] found of one transport.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TransportReport {
    /// Its name, such as `rc`.
    pub name: String,
    /// Its devices, or why it is unavailable and what to do.
    pub devices: Result<Vec<DeviceReport>>,
}

/// What [`Config::survey`] found of one device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceReport {
    /// Its name, such as `mlx5_0:1`.
    pub name: String,
    /// What it can do, or why a worker couldn't open it.
    pub capabilities: Result<Capabilities>,
}

impl Config {
    /// Tries every transport with these settings, as a worker would, and reports on each. It fails
    /// only if `UCX_TLS` leaves none, or one has a wrong value. Public for the command only.
    #[doc(hidden)]
    pub fn survey(&self) -> Result<Vec<TransportReport>> {
        let attempts = self.attempts()?;
        let mut errors = attempts.iter().filter_map(|attempt| attempt.domains.as_ref().err());
        if let Some(error) = errors.find(|error| error.kind() == ErrorKind::InvalidInput) {
            return Err(error.clone());
        }
        let builtin = attempts.into_iter().map(|attempt| TransportReport {
            name: attempt.transport.name().to_owned(),
            devices: attempt.domains.map(|domains| domains.iter().map(try_device).collect()),
        });
        let added = self.added.chunk_by(|a, b| a.name() == b.name()).map(|domains| {
            let devices = Ok(domains.iter().map(try_device).collect());
            TransportReport { name: domains[0].name().to_owned(), devices }
        });
        Ok(builtin.chain(added).collect())
    }

    /// The RDMA ports in the order that this process would prefer them, a line each with the reason.
    /// Public for the command only.
    #[doc(hidden)]
    pub fn rdma_order(&self) -> Vec<String> {
        let devices = Devices::on_this_host(&self.net_devices, self.families.as_deref());
        uct_verbs::explain(&self.rc_on(&devices))
    }
}

fn try_device(domain: &Arc<dyn Domain>) -> DeviceReport {
    let opened = domain.open(&Setup::new(Arc::new(SystemClock)));
    let capabilities = opened.map(|it| it.capabilities().clone()).map_err(Error::from);
    DeviceReport { name: domain.device().to_owned(), capabilities }
}
