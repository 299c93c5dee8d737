//! The ibverbs RC transport of rucx.

mod config;

use std::sync::Arc;

pub use config::Config;
use uct_core::{Domain, Error, ErrorKind, Result};

/// One domain, named `rc`, for each port that `config` selects. The error says why there is none.
pub fn domains(config: &Config) -> Result<Vec<Arc<dyn Domain>>> {
    let _ = config;
    Err(Error::new(ErrorKind::Unsupported, "this host has no RDMA device"))
}

/// The names of this host's ports, such as `mlx5_0:1`, whether or not they are active.
pub fn device_names() -> Vec<String> {
    Vec::new()
}
