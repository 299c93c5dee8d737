//! The promises of rucx, checked between real processes through its public interface.
//!
//! A test is named `topic::path::behaviour`. Those under `rc::` need an RDMA device, and those under
//! `privileged::`, `huge::` and `valgrind::` need root, much memory or valgrind, so all four are
//! ignored unless asked for.

#[path = "../support/mod.rs"]
mod support;

mod accumulate;
mod atomics;
mod bad_input;
mod callbacks;
mod calls;
mod close;
mod deadlines;
mod death;
mod direct;
mod events;
mod fence;
mod flush;
mod fork;
mod harness;
mod huge;
mod lanes;
mod leaving;
mod lifetimes;
mod lists;
mod messages;
mod parts;
mod peers;
mod privileged;
mod resources;
mod rma;
mod serving;
mod signals;
mod sleeping;
mod stalls;
mod streams;
mod tags;
mod threads;
mod valgrind;

use std::time::Duration;

/// The deadline of a wait that can't end, and the time given for something wrong to happen.
const MOMENT: Duration = Duration::from_millis(30);
/// More than the rings or socket buffers to a stalled target hold.
const OVERFLOW: usize = 32 << 20;
