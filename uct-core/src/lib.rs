//! The transport interface of rucx, and what transports share.
//!
//! A transport has two levels. Its [`Domain`], shared by a context, allocates and registers memory
//! and unpacks keys. Its [`Transport`], one per worker, moves bytes and reports what happened to
//! [`Events`]. A transport that offers only messages gets put, get and atomics from the core.
//!
//! This crate is all that a transport needs: it never sees a request, an endpoint or a worker.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("rucx runs on Linux, on x86-64 and aarch64");

mod atomic;
mod capabilities;
mod clock;
#[cfg(feature = "conformance")]
pub mod conformance;
mod domain;
mod error;
mod events;
mod feed;
mod flush_groups;
mod ids;
#[doc(hidden)]
pub mod internal;
mod lookout;
mod memory;
pub mod os;
mod peer_waker;
mod pending;
mod reader;
mod rights;
mod shelf;
mod table;
mod transport;
mod window;

pub use atomic::{Atomic, AtomicKind, AtomicSet, Width};
pub use capabilities::{Capabilities, MIN_MESSAGE};
pub use clock::{Clock, SystemClock};
pub use domain::{Allocation, DeviceKey, Domain, Placement, Reach, Registration, Setup};
pub use error::{Error, ErrorKind, Result};
pub use events::{Events, Part};
pub use flush_groups::{FlushGroups, Membership};
pub use ids::{ConnId, InboundId, Route, Token};
pub use lookout::Lookout;
pub use memory::{Loan, Mapping, Pages, View, ViewMut};
pub use os::Alarm;
pub use peer_waker::PeerWaker;
pub use pending::PendingQueue;
pub use reader::Reader;
pub use rights::Rights;
pub use table::Table;
pub use transport::{
    Arm, Connect, Disconnect, Flush, FlushScope, Header, Lend, PendingAdd, Post, Transport,
};
pub use window::{Consumed, RECORD_ALIGN, RECORD_MARK, Window};
#[doc(hidden)]
pub use {
    feed::{Counter, Feed},
    lookout::{Meaning, Sign},
    shelf::{Pinned, Shelf},
};
