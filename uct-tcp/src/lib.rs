//! The TCP transport of rucx.
