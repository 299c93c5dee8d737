//! The transport between real processes.

mod death;
mod isolation;
mod limits;
mod support;
mod traffic;
