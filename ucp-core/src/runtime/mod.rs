//! Threads and time around the engine: its lock, waiting and sleeping, running the program's
//! callbacks, and the threads that work while the program doesn't.

mod background;
mod crowding;
mod deadline;
mod dispatch;
mod shared;
mod sleep;
mod spin;
mod standby;
mod wait;

pub use deadline::Deadline;
pub(crate) use {
    background::Helper,
    dispatch::{Arrived, Handler},
    shared::{BegunProgress, Shared, Sleeping, State},
    spin::DEFAULT_SPIN,
    standby::Siblings,
    wait::Wakeup,
};
