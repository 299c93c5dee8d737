//! The loopback transport of rucx, `self`: a worker's path to itself.
//!
//! An interface reaches only its own address. Messages and replies wait in a bounded queue each
//! until the next `progress`. The domain allocates memory that every worker of the same context can
//! map, so puts, gets and atomics on it are plain loads and stores.
//!
//! ```
//! use std::sync::Arc;
//! use uct_core::{Setup, SystemClock};
//!
//! let domain = uct_self::domains(&uct_self::Config::default())?.remove(0);
//! let setup = Setup::new(Arc::new(SystemClock));
//! let (ours, other) = (domain.open(&setup)?, domain.open(&setup)?);
//! assert!(ours.reaches(&ours.address()).is_ok());
//! assert!(ours.reaches(&other.address()).is_err());
//! # Ok::<(), uct_core::Error>(())
//! ```

mod domain;
mod interface;
mod queue;

use std::sync::Arc;

use uct_core::{Domain, Result};

/// The version of addresses and keys.
const VERSION: u8 = 1;

/// Tells an interface or a domain from all others, in any process.
type Identity = [u8; 16];

/// The settings of the loopback transport. It has none so far.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Config {}

/// The one loopback domain of a context.
pub fn domains(config: &Config) -> Result<Vec<Arc<dyn Domain>>> {
    let Config {} = config;
    Ok(vec![Arc::new(domain::SelfDomain::new()?)])
}
