//! The shared-memory transport of rucx.
