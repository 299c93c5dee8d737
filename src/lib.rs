//! One-sided and two-sided communication over RDMA, shared memory and TCP.
//!
//! [`init`] opens a [`Context`] with every transport that this host has. From it come [`Region`]s,
//! memory that peers may reach, and [`Worker`]s, whose [`Endpoint`]s put, get, flush and send. Peers
//! learn of each other through two byte strings: a worker's address and a region's key.
//!
//! ```
#![doc = include_str!("../examples/hello.rs")]
//! ```
//!
//! The default feature `command` builds the `rucx` command, and a library needs none of it. The
//! feature `tokio` adds a driver and streams for that runtime, and with `serde` a [`Snapshot`] serialises.

// The command names this crate as any other program does.
#[cfg(feature = "embedded-command")]
extern crate self as rucx;

#[cfg(feature = "embedded-command")]
mod command;
mod config;
#[cfg(fuzzing)]
pub mod fuzz;
#[cfg(all(test, not(fuzzing)))]
#[expect(unreachable_pub, reason = "public when fuzzing")]
mod fuzz;
mod job;
mod listener;
mod log;
#[cfg(doctest)]
#[path = "../tests/misuse/mod.rs"]
mod misuse;
#[cfg(feature = "tokio")]
pub mod tokio;
mod units;

pub use config::Config;
#[doc(hidden)]
pub use config::{DeviceReport, Protocols, RUN_FILE, Setting, Source, TransportReport};
pub use job::Job;
pub use listener::{Connecting, Connector, Incoming, Listener, NextIncoming};
pub use ucp_core::*;
/// What a transport of your own implements. [`Config::domain`] adds one.
pub use uct_core as transport;

/// Opens a context with the settings of the environment: [`Config::from_env`], then
/// [`open`](Config::open).
pub fn init() -> Result<Context> {
    Config::from_env()?.open()
}

/// Is the `rucx` command, on this process's arguments, with these devices [added](Config::domain). So
/// `perf`, `report` and `info` work on a transport of your own.
///
/// Call it first in `main`, because `perf` starts this executable again as its target.
#[cfg(feature = "embedded-command")]
pub fn run_command(
    domains: impl IntoIterator<Item = std::sync::Arc<dyn transport::Domain>>,
) -> std::process::ExitCode {
    command::main(domains.into_iter().collect())
}

/// Compiles and runs the manual's examples.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/settings.md")]
    struct Settings;
    #[doc = include_str!("../docs/embedding.md")]
    struct Embedding;
    #[doc = include_str!("../docs/listeners.md")]
    struct Listeners;
    #[doc = include_str!("../docs/messages.md")]
    struct Messages;
    #[doc = include_str!("../docs/moving-data.md")]
    struct MovingData;
    #[doc = include_str!("../docs/troubleshooting.md")]
    struct Troubleshooting;
}
