//! `libucp.so.0`: UCX's C API, on top of `rucx`.
//!
//! Each module exports the calls of one topic, and `abi` has the structs and constants that they
//! share with C. `docs/coming-from-ucx.md` says what is refused and what differs.
//!
//! # Safety
//!
//! Every exported function has the contract that UCX's header gives it, which the comments here call
//! *the caller's promise*: a handle is live, a pointer is valid for the fields that its mask names,
//! a buffer lasts until its operation completes, and threads keep to their worker's thread mode.
//! A null handle or pointer is always an error rather than a crash.
#![expect(unsafe_code, reason = "the crate is a C interface")]

mod abi;
mod atomics;
mod config;
mod context;
mod datatype;
mod endpoint;
mod flush;
mod import;
mod info;
mod key;
mod libucs;
mod listener;
mod memory;
mod messages;
mod refused;
mod request;
mod rma;
mod serial;
mod snapshots;
mod sockets;
mod status;
mod streams;
mod tags;
#[cfg(test)]
mod tests;
mod text;
mod wakeup;
mod worker;

// Starts the shortest entry points on a cache line, which is worth a cycle of their eight. Each
// function has a section of its own, whose alignment this raises.
#[cfg(all(target_arch = "x86_64", not(debug_assertions)))]
std::arch::global_asm!(
    ".irp name, put_nbx, get_nbx, atomic_op_nbx, ep_flush_nbx, worker_flush_nbx, worker_progress",
    ".pushsection .text.ucp_\\name, \"ax\", @progbits",
    ".p2align 6",
    ".popsection",
    ".endr",
);
