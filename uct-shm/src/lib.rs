//! The shared-memory transport of rucx, between processes of one user on one host.
//!
//! Its domain allocates regions that peers map and reach by loads and stores, with no help from the
//! owner. Its transport carries messages and replies through rings. All memory is nameless, so a
//! killed process leaves nothing behind.
//!
//! ```
//! use uct_core::{Placement, Reach, Rights};
//!
//! let domain = uct_shm::domains(&uct_shm::Config::default())?.remove(0);
//! let region = domain.allocate(5, Rights::ALL, Placement::ANYWHERE)?.expect("shm allocates");
//!
//! // Any process of this user can do the same with the packed bytes.
//! if let Reach::Mapped(mapping) = domain.unpack(&region.pack(), 5, Rights::ALL)? {
//!     mapping.memory().copy_from(b"hello"[..].into());
//! }
//! assert_eq!(region.memory().view().to_vec(), b"hello");
//! # Ok::<(), uct_core::Error>(())
//! ```

mod bulk;
mod directory;
mod domain;
mod doorbell;
mod exit;
mod file;
#[cfg(fuzzing)]
pub mod fuzz;
#[cfg(all(test, not(fuzzing)))]
mod fuzz;
mod host;
mod layout;
mod link;
mod locator;
mod lock;
mod notifier;
mod paging;
mod peer;
mod pipe;
mod poll_state;
mod pool;
mod procfs;
mod published;
mod reactor;
mod region;
mod ring;
mod rotation;
mod server;
mod shared;
mod socket;
mod transport;
mod weak_map;

use std::sync::Arc;

use uct_core::{Domain, Result};

/// The settings of the shared-memory transport.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Config {
    always_fence: bool,
    never_reads_peers: bool,
}

impl Config {
    /// Runs a memory barrier after every message, and never calls `membarrier`.
    ///
    /// By default a busy sender leaves the barrier out, and a receiver that stops polling it makes
    /// up for that by briefly interrupting the cores that run rucx processes. Turn this on where
    /// cores must never be interrupted; streams of small messages then run several times slower.
    #[must_use]
    pub fn always_fence(mut self, always: bool) -> Self {
        self.always_fence = always;
        self
    }

    /// Whether a long message may be copied from its sender's process, by `process_vm_readv`. It is on by
    /// default, and does no harm where that call fails. Turn it off where the call would kill the process.
    #[must_use]
    pub fn read_peers(mut self, may: bool) -> Self {
        self.never_reads_peers = !may;
        self
    }
}

/// Opens the one domain of this transport.
///
/// # Errors
///
/// If `/proc` is missing, or the process has no descriptors or threads left.
pub fn domains(config: &Config) -> Result<Vec<Arc<dyn Domain>>> {
    Ok(vec![Arc::new(domain::ShmDomain::new(config)?)])
}
