//! Workers, endpoints, RMA, flush and fence of rucx, over any transport.
//!
//! Most programs use this through the `rucx` crate, which adds the default transports. Here a
//! [`Context`] is built from whatever [`Domain`](uct_core::Domain)s you give it.
//!
//! The public types are handles. The state machine behind them is the private `engine` module.

mod address;
mod atomic;
mod biased;
mod context;
mod deadline;
mod endpoint;
mod engine;
mod envelope;
mod error;
mod gate;
mod key;
mod lanes;
mod memory;
mod request;
mod transfer;
mod wire;
mod worker;

pub use atomic::{AtomicOp, Signal, Word};
pub use context::{Context, ContextBuilder};
pub use deadline::Deadline;
pub use endpoint::{CloseMode, Endpoint, EndpointId, FlushMode, Order};
pub use envelope::{PACKED_PREFIX, packed_len};
pub use error::{Error, Result, TryError};
pub use key::RemoteKey;
pub use lanes::{LaneCounters, LaneInfo, LaneStatus};
pub use memory::{Buffer, Region, RegionBuilder};
pub use request::{Request, Value};
pub use transfer::{Transfer, TransferError};
pub use uct_core::{ErrorKind, Rights};
pub use worker::{Armed, Message, ProgressPromise, Worker, WorkerBuilder, flush_all};
/// The version of `zerocopy` whose traits [`Region::load`] and [`Region::store`] ask for.
pub use zerocopy;
