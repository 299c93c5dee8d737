//! The C API as UCX's headers specify it, called through the exported symbols.
//!
//! These are unit tests because a `cdylib` can have no others. Most have two contexts in this process
//! and progress each by hand, so they know what is still pending.
#![expect(
    unsafe_op_in_unsafe_fn,
    clippy::undocumented_unsafe_blocks,
    reason = "each test is a C program, and keeps the header's contract"
)]

mod api;
mod atomics;
mod datatypes;
mod endpoints;
mod fixture;
mod fork;
mod imports;
mod listeners;
mod memory;
mod messages;
mod order;
mod requests;
mod rma;
mod setup;
mod streams;
mod tags;
mod threads;
mod wakeup;

#[expect(dead_code, reason = "the root package's tests use the rest")]
#[path = "../../../tests/support/link.rs"]
mod link;
#[allow(dead_code, reason = "the root package's tests may use more")]
#[path = "../../../tests/support/peer.rs"]
mod peer;

use std::time::Duration;

use self::link::Link;

/// The deadline of each test.
const PATIENCE: Duration = Duration::from_secs(60);
