//! One-sided communication over RDMA, shared memory and TCP.
//!
//! [`init`] opens a [`Context`] with every transport that this host has. From it come [`Region`]s,
//! memory that peers may reach, and [`Worker`]s, whose [`Endpoint`]s put, get and flush. Peers learn
//! of each other through two byte strings: a worker's address and a region's key.

mod config;
mod job;
mod log;
#[cfg(doctest)]
#[path = "../tests/misuse/mod.rs"]
mod misuse;
mod units;

pub use config::{Config, DeviceReport, TransportReport};
pub use job::Job;
pub use ucp_core::*;
/// What a transport of your own implements. [`Config::domain`] adds one.
pub use uct_core as transport;

/// Opens a context with the settings of the environment: [`Config::from_env`], then
/// [`open`](Config::open).
pub fn init() -> Result<Context> {
    Config::from_env()?.open()
}
