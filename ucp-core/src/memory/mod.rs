//! Regions that peers can reach, and buffers that operations borrow.

mod buffer;
mod builder;
mod local;
mod region;
mod table;

pub use buffer::Buffer;
pub use builder::RegionBuilder;
pub(crate) use local::Local;
pub use region::Region;
pub(crate) use table::{Hold, RegionTable, Regions};
