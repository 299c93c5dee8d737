//! What threads share with no lock held: the worker's lock itself, and the flags of the mapped route.

mod biased;
mod flags;
#[cfg_attr(all(test, loom), path = "model.rs")]
mod platform;

pub(crate) use biased::{Biased, Guard};
pub(crate) use flags::{EndpointFlags, WorkerFlags, order_mapped_accesses};
pub(crate) use platform::this_thread;
