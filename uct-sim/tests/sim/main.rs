//! The core's tests on the simulator, and the simulator's own.

mod network;
