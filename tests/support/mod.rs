//! Runs parts of a test in other processes, which share nothing with it but a [`Link`].
//!
//! A peer is this test binary, run again for the same test. So a test declares its roles before it
//! does anything else, and [`role`] takes over the process that was started for one.
//!
//! ```ignore
//! let target = role("target", |test| {
//!     let worker = context().worker().unwrap();
//!     test.send(worker.address());
//!     test.serve(&worker);
//! });
//! let mut target = target.spawn();
//! let endpoint = worker.connect(&target.recv()).unwrap();
//! ```
#![allow(dead_code, unused_imports, reason = "each test binary uses its own part")]

mod link;
mod peer;

use std::time::Duration;

pub(crate) use link::Link;
pub(crate) use peer::{Peer, Role, role};

/// The deadline of every wait that is expected to end.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
