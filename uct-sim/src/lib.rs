//! A seeded, single-threaded network on a virtual clock, with faults.
//!
//! A [`Network`] has up to [`MAX_LANES`] lanes, each with the behaviour of a [`Model`], and any
//! number of [`Node`]s. A node's [`domains`](Node::domains) and the network's
//! [`clock`](Network::clock) go into a context like any others, so what runs on top is the real
//! thing. The same seed and the same calls give the same run.
//!
//! Faults are random, by [`Model::fault`], or scripted, through a node's [`Port`] on a lane. The
//! models take every liberty that the [`Transport`](uct_core::Transport) contract allows, and panic
//! when their caller breaks it.
//!
//! ```
//! use std::time::Duration;
//! use uct_sim::{Fault, Model, Network};
//!
//! let slow = Model::rc().latency(Duration::from_micros(50)).fault(Fault::Full, 0.1);
//! let network = Network::new(7, [slow, Model::ugni_smsg()]);
//! let node = network.add_node();
//! assert_eq!(node.domains().len(), 2);
//!
//! node.port(0).inject(Fault::ConnectError, 1);
//! network.run_for(Duration::from_secs(3600));
//! assert_eq!(network.elapsed().as_secs(), 3600);
//! ```

mod domain;
mod fault;
mod model;
mod network;
mod node;
mod transport;
mod world;

pub use fault::{Fault, Hold, Lie};
pub use model::{Model, Order};
pub use network::{MAX_LANES, Network};
pub use node::{Counters, Node, Port};

/// Runs the manual's example.
#[cfg(doctest)]
#[doc = include_str!("../../docs/simulator.md")]
struct Manual;
