//! The core's tests on the simulator, and the simulator's own.

mod budget;
mod burst;
mod callbacks;
mod checker;
mod confused;
mod fence;
mod flush;
mod leaving;
mod messages;
mod network;
mod pacing;
mod peers;
mod rails;
mod reads;
mod requests;
mod streams;
mod support;
mod target;
mod worker_flush;
