//! The ibverbs RC transport of rucx.
