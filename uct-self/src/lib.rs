//! The loopback transport of rucx.
