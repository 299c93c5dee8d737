//! The promises of rucx, checked between real processes through its public interface.

#[path = "../support/mod.rs"]
mod support;

mod harness;
