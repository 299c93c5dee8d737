//! Workers, endpoints, RMA, messages, flush and fence of rucx, over any transport.
//!
//! Most programs use this through the `rucx` crate, which adds the default transports. Here a
//! [`Context`] is built from whatever [`Domain`](uct_core::Domain)s you give it.
//!
//! Inside, each of these layers imports only from those after it: `api`, `runtime`, `engine`,
//! `endpoint`, `protocol`, `link`, `request`, `memory`, `wire`, `sync`.

mod api;
mod endpoint;
mod engine;
mod error;
mod fifo;
mod idle_capacity;
mod ids;
mod link;
mod memory;
mod protocol;
mod request;
mod runtime;
mod sync;
mod trace;
mod wire;

pub use api::*;
pub use endpoint::{CloseMode, FlushMode, Order, Status};
pub use engine::{Armed, EndpointSnapshot, PeerInfo, Snapshot};
pub use error::{Error, Result, TryError};
pub use ids::{EndpointId, PeerId};
pub use link::{LaneCounters, LaneInfo, LaneStatus};
pub use memory::{Buffer, Reduce, RemoteKey};
pub use runtime::Deadline;
pub use uct_core::{ErrorKind, Rights};
pub use wire::{PACKED_PREFIX, packed_len};
/// The version of `zerocopy` whose traits [`Region::load`] and [`Region::store`] ask for.
pub use zerocopy;
