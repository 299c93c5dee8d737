//! An endpoint: its life, its queue, its paths to the peer, and its flushes.
//!
//! A connection that a peer made has an entry too. That becomes an endpoint when a handle to it is
//! made, to reply over the same connection.

mod flush;
mod life;
mod order;
mod paths;
mod queue;
mod reader;
mod room_polls;
mod route;
mod status;
mod sweeps;
mod worker_flushes;

use std::mem;

use uct_core::{ConnId, Route};

use self::{
    flush::Flushes, life::Life, queue::Queue, room_polls::RoomPolls, route::RouteCache, status::Age,
};
pub(crate) use self::{
    flush::Waiter,
    life::{FailureHook, Notice},
    paths::Paths,
    queue::{Keep, MAX_QUEUED, Posting},
    worker_flushes::WorkerFlushes,
};
pub use self::{
    flush::{CloseMode, FlushMode},
    order::Order,
    status::Status,
};
use crate::{
    error::{Error, Result},
    ids::{EndpointId, PeerId},
    link::Parting,
    protocol::Resources,
    sync::EndpointFlags,
};

/// What the endpoints of a worker share.
pub(crate) struct Env {
    pub(crate) res: Resources,
    pub(crate) flushes: WorkerFlushes,
    /// Counts worker fences. An endpoint that finds it changed has been fenced.
    pub(crate) fence_epoch: u64,
    /// What the engine has yet to enter in its tables.
    pub(crate) notices: Vec<Notice>,
    pub(crate) peers_met: u64,
}

impl Env {
    pub(crate) fn next_peer(&mut self) -> PeerId {
        self.peers_met += 1;
        PeerId(self.peers_met)
    }
}

pub(crate) struct Ep {
    route: RouteCache,
    pub(crate) paths: Paths,
    flags: EndpointFlags,
    life: Life,
    queue: Queue,
    pub(crate) room_polls: RoomPolls,
    flushes: Flushes,
    age: Age,
    /// `None` until it has had a handle.
    id: Option<EndpointId>,
    has_handles: bool,
    is_scheduled: bool,
    /// What its end does with messages that have left.
    parting: Parting,
    /// It doesn't report those as lost, though nothing has confirmed them.
    pub(crate) trusts_departures: bool,
    /// Why the connection that it began on has gone, while it may still make one of its own.
    departed: Option<Error>,
    on_failure: Option<FailureHook>,
}

impl Ep {
    pub(crate) fn new(paths: Paths, flags: EndpointFlags) -> Box<Self> {
        Box::new(Self {
            route: RouteCache::default(),
            paths,
            flags,
            life: Life::Open,
            queue: Queue::default(),
            room_polls: RoomPolls::default(),
            flushes: Flushes::default(),
            age: Age::default(),
            id: None,
            has_handles: false,
            is_scheduled: false,
            parting: Parting::Abandon,
            trusts_departures: false,
            departed: None,
            on_failure: None,
        })
    }

    pub(crate) fn id(&self) -> Option<EndpointId> {
        self.id
    }

    /// Counts a new handle. An endpoint that has no name yet takes `name()`.
    pub(crate) fn add_handle(
        &mut self,
        name: impl FnOnce() -> EndpointId,
    ) -> (EndpointId, EndpointFlags) {
        self.has_handles = true;
        self.flags.add_handle();
        if self.paths.keeps_program_order() {
            self.flags.keep_program_order();
        }
        (*self.id.get_or_insert_with(name), self.flags.clone())
    }

    /// Whether nothing is queued, unapplied or in flight.
    pub(crate) fn is_settled(&self) -> bool {
        self.queue.is_empty() && self.paths.is_settled()
    }

    /// Acts on what its link has just received, if that is to end flushes and no more. After `false`
    /// it needs to be advanced. `has_moved` if more has been acknowledged.
    #[inline(always)]
    pub(crate) fn take_acknowledgement(&mut self, has_moved: bool, env: &mut Env) -> bool {
        if !self.only_streams() {
            let is_waiting = !self.queue.is_empty() || !matches!(self.life, Life::Open);
            return !(has_moved || is_waiting || self.flushes.len() > 0);
        }
        if self.flushes.have_started() {
            self.finish_flushes(env);
        } else if has_moved {
            self.publish_records(env);
        }
        true
    }

    #[inline(never)]
    fn finish_flushes(&mut self, env: &mut Env) {
        self.flushes.finish(&self.paths, env);
        self.publish_records(env);
    }

    pub(crate) fn schedule(&mut self, runnable: &mut Vec<ConnId>) {
        if !mem::replace(&mut self.is_scheduled, true) {
            runnable.push(self.paths.conn());
        }
    }

    /// Does everything that the endpoint's state allows, and publishes the outcome.
    #[inline]
    pub(crate) fn advance(&mut self, env: &mut Env) {
        self.is_scheduled = false;
        if self.paths.has_news() {
            self.take_news(env);
        }
        if !self.queue.is_empty() && self.is_alive() {
            self.dispatch(env).unwrap_or_else(|error| self.fail(error));
        }
        self.paths.serve(&mut env.res).unwrap_or_else(|error| self.fail(error));
        // Before the teardown: a flush whose operations were applied succeeds, whatever came next.
        self.flushes.finish(&self.paths, env);
        if !matches!(self.life, Life::Open) || self.paths.has_news() {
            self.advance_life(env);
        }
        if let Some(conn) = self.paths.reads_to_advance() {
            env.notices.push(Notice::Reading(conn));
        }
        self.publish(env);
    }

    /// The interface to poll, if the peer is this worker and has yet to take something.
    #[inline]
    pub(crate) fn busy_loopback(&self, res: &Resources) -> Option<usize> {
        let iface = self.paths.association()?.link.iface();
        (res.ifaces.list()[iface].caps.loopback && self.is_alive() && !self.is_settled())
            .then_some(iface)
    }

    /// Connects, so that there is a failure to hear of.
    pub(crate) fn wire_up(&mut self, env: &mut Env) {
        self.connect_lanes(false, env);
    }

    #[inline]
    fn connect_lanes(&mut self, needs_device: bool, env: &mut Env) {
        if self.paths.needs_lanes(needs_device) && self.is_alive() {
            let outcome = self.paths.wire_up(env);
            self.note_wiring(outcome);
        }
    }

    fn note_wiring(&mut self, outcome: Result<()>) {
        match outcome {
            Err(error) => self.fail(self.departed.clone().unwrap_or(error)),
            Ok(()) if self.paths.association().is_some_and(|it| it.is_dialled()) => {
                self.departed = None
            }
            Ok(()) => {}
        }
    }

    /// The incoming connection that it has, if any.
    pub(crate) fn inbound(&self) -> Option<(usize, Route)> {
        let link = &self.paths.association().filter(|it| !it.is_dialled())?.link;
        Some((link.iface(), link.route()))
    }
}
