//! The core's tests on the simulator, and the simulator's own.

mod checker;
mod fence;
mod flush;
mod network;
mod support;
mod worker_flush;
