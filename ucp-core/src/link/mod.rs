//! The transports, and the connections over them: lanes for a device's operations, and a link for
//! records.

mod countdown;
mod iface;
mod info;
mod lane;
mod prefetch;
mod prefetch_timing;
mod room;
mod timer;
mod tx;
mod watch;
mod wireup;

pub(crate) use countdown::Countdown;
pub(crate) use iface::{Iface, Ifaces, accepted};
pub use info::{LaneCounters, LaneInfo, LaneStatus};
pub(crate) use lane::{Effect, InFlight, Lane, LaneFlush, LaneState, MAX_LANES};
pub(crate) use prefetch::Prefetcher;
pub(crate) use timer::{HoldTimer, StartTimer};
pub(crate) use tx::{Class, Link, MAX_RUN};
pub(crate) use watch::{LongRead, News};
pub(crate) use wireup::{Lanes, Parting, check_reachable, rails_to};

/// The size of a cache line.
pub(crate) const LINE: usize = 64;
