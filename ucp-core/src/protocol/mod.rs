//! How each kind of operation is carried out: on mapped memory, by a device, or as records.
//!
//! A protocol borrows a link or a lane, the worker's [`Resources`] and its operation.

mod arrivals;
mod association;
mod buffers;
mod calls;
mod credit;
mod direct;
mod in_place;
mod inbox;
pub(crate) mod mapped;
mod matching;
mod offload;
mod op;
mod pacing;
mod payload;
mod read;
mod receiver;
mod records;
mod rendezvous;
mod requester;
mod responder;
mod sender;
mod shelved;
mod streams;

use std::sync::Arc;

use foldhash::HashMap;
use uct_core::ConnId;

pub(crate) use self::{
    arrivals::{Arrivals, Body, MessageInfo, Run},
    association::{Association, Left, Peer},
    calls::{Exchange, IncomingCall, Response},
    credit::{Store, cost},
    in_place::Pins,
    inbox::{Inbox, Takes},
    matching::{Contents, Matcher, Posted, Stored, Unexpected},
    offload::{CompareSwap, atomic_lane, post_atomic, post_piece},
    op::{Action, Fetch, Op, Reducing, Spares},
    payload::{Payload, Receive},
    read::Reads,
    rendezvous::{IncomingOffer, offer_withdrawn},
    requester::Awaiter,
    sender::{Envelope, MAX_GATHERED, Outgoing},
    streams::{Pair, StreamReceive, Streams},
};
pub use self::{in_place::InPlace, sender::Delivery};
use crate::{link::Ifaces, memory::Regions, request::Requests, wire::Identity};

/// A worker's settings, as far as they choose between protocols.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) max_message: usize,
    pub(crate) unexpected_budget: usize,
    /// The least length of a rendezvous with a peer on this host, and on another.
    pub(crate) rendezvous_from: [Option<usize>; 2],
    pub(crate) max_rma_rails: usize,
    pub(crate) max_rendezvous_rails: usize,
}

/// What all connections of a worker share.
pub(crate) struct Resources {
    pub(crate) ifaces: Ifaces,
    pub(crate) requests: Requests,
    pub(crate) regions: Arc<Regions>,
    pub(crate) spares: Spares,
    pub(crate) inbox: Inbox,
    pub(crate) matcher: Matcher,
    pub(crate) streams: Streams,
    pub(crate) store: Store,
    /// By ticket: the endpoints that expect a connection.
    pub(crate) invitations: HashMap<u64, (ConnId, Pair)>,
    pub(crate) settings: Settings,
    pub(crate) identity: Identity,
}

impl Resources {
    /// Whether messages wait for their handlers, or the store holds more than it did.
    pub(crate) fn has_kept_since(&self, stored: u64) -> bool {
        self.store.used() > stored || !self.inbox.arrivals().is_empty()
    }
}
