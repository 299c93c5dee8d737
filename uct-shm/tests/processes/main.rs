//! The transport between real processes.

mod death;
mod isolation;
mod limits;
mod order;
mod pages;
mod sandbox;
mod support;
mod traffic;
