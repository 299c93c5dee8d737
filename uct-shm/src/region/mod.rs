//! Regions that peers map: never-reused ranges of one sparse file for each domain.
#![expect(unsafe_code, reason = "hands out views of mapped files")]

mod arena;
mod headroom;
mod key;
mod windows;

pub(crate) use arena::Allocator;
pub(crate) use key::unpack;
