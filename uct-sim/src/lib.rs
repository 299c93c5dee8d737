//! A seeded, simulated network with faults for rucx.
