//! The state machine of one worker. It has no `unsafe`, takes no lock and runs no user code.
//!
//! An operation is admitted and queued (`pending`), waits for its fence (`fence`), and goes out on
//! mapped memory (`gate`), a device (`device_rma`) or messages (`software_rma`). Transports report
//! to `events`, which only records; then each endpoint that heard something is advanced. `target`,
//! `inbound` and `inbox` serve what peers send. Callbacks are queued here and run by the worker.

mod burst;
mod device_rma;
mod endpoint;
mod events;
mod express;
mod fence;
mod flush;
mod iface;
mod inbound;
mod inbox;
mod lane;
mod op;
mod pending;
mod requests;
mod software_rma;
mod target;
mod trace;
mod wireup;
mod worker_flush;

use std::{mem, sync::Arc};

use slab::Slab;
use uct_core::{Alarm, Arm, ConnId, Lookout, Setup};

use self::{
    burst::Burst, endpoint::Ep, events::Sink, iface::Iface, inbox::Inbox, op::SpareVecs,
    target::Target, worker_flush::WorkerFlushes,
};
pub(crate) use self::{
    inbox::{Arrival, Handler},
    op::{Action, Data, Op},
    pending::{Admission, MAX_QUEUED},
    requests::{Callback, RequestId, Requests, Started},
};
use crate::{
    Armed, Context, EndpointId, Error, Order, Result,
    address::Address,
    context::label,
    envelope::Entry,
    gate::{Beacon, Gate},
    memory::Regions,
};

pub(crate) struct Engine {
    endpoints: Slab<Box<Ep>>,
    /// Endpoints that have heard something since they were last advanced.
    runnable: Vec<ConnId>,
    res: Resources,
    target: Target,
    regions: Regions,
    inbox: Inbox,
    burst: Burst,
    /// Counts worker fences. An endpoint that finds it changed has been fenced.
    fence_epoch: u64,
    endpoints_made: u64,
    /// Domains whose interface didn't open, and why.
    unopened: Vec<(u8, Error)>,
    address: Arc<[u8]>,
    alarm: Alarm,
    beacon: Arc<Beacon>,
    context: Context,
}

/// What the endpoints of a worker share.
struct Resources {
    /// Empty once the worker has shut down.
    ifaces: Vec<Iface>,
    requests: Requests,
    worker_flushes: WorkerFlushes,
    /// Endpoints to advance on the next poll, because a transport kept answering "retry now".
    retries: Vec<ConnId>,
    /// Counts what transports have accepted, so that a poll can tell whether a retry got anywhere.
    posts: usize,
    spare: SpareVecs,
}

impl Engine {
    /// Opens an interface on every domain that lets it, and fails if none does.
    pub(crate) fn new(context: Context, setup: &Setup, max_message: usize) -> Result<Self> {
        let (mut ifaces, mut unopened) = (Vec::new(), Vec::new());
        for (index, domain) in (0..).zip(context.domains()) {
            match domain.open(setup) {
                Ok(transport) => ifaces.push(Iface::new(index, domain.clone(), transport)?),
                Err(error) => {
                    tracing::warn!(device = label(&**domain), %error, "a worker goes without a device");
                    unopened.push((index, Error::from(error)));
                }
            }
        }
        if let (true, Some((index, error))) = (ifaces.is_empty(), unopened.first()) {
            return Err(error.clone().about(label(&*context.domains()[usize::from(*index)])));
        }
        let addresses: Vec<_> = ifaces.iter().map(|iface| iface.transport.address()).collect();
        let entries = ifaces.iter().zip(&addresses).map(|(iface, bytes)| Entry {
            domain: iface.domain_index,
            transport: iface.domain.name(),
            bytes,
        });
        let address =
            Address { context: context.0.id, max_message, entries: entries.collect() }.pack()?;
        let beacon = Arc::new(Beacon::new());
        Ok(Self {
            endpoints: Slab::new(),
            runnable: Vec::new(),
            target: Target::new(&ifaces),
            regions: Regions::new(context.clone()),
            res: Resources {
                ifaces,
                requests: Requests::default(),
                worker_flushes: WorkerFlushes::new(beacon.clone()),
                retries: Vec::new(),
                posts: 0,
                spare: SpareVecs::default(),
            },
            inbox: Inbox::new(max_message),
            burst: Burst::default(),
            fence_epoch: 0,
            endpoints_made: 0,
            unopened,
            address: address.into(),
            alarm: setup.alarm.clone(),
            beacon,
            context,
        })
    }

    pub(crate) fn address(&self) -> &Arc<[u8]> {
        &self.address
    }

    pub(crate) fn beacon(&self) -> &Arc<Beacon> {
        &self.beacon
    }

    #[inline]
    pub(crate) fn requests(&mut self) -> &mut Requests {
        &mut self.res.requests
    }

    /// Makes an endpoint, if the peer looks reachable. Nothing is connected until it is used.
    pub(crate) fn connect(
        &mut self,
        packed: &[u8],
        order: Order,
    ) -> Result<(ConnId, EndpointId, Gate)> {
        let address = Address::unpack(packed)?;
        self.check_reachable(&address)?;
        let conn = ConnId(self.endpoints.vacant_key() as u32);
        self.endpoints_made += 1;
        let id = EndpointId(self.endpoints_made);
        let gate = Gate::new(order == Order::Program, self.alarm.clone(), self.beacon.clone());
        self.endpoints.insert(Box::new(Ep::new(id, conn, packed, &address, order, gate.clone())));
        Ok((conn, id, gate))
    }

    /// Polls every transport once, does what follows from that, and says how much there was.
    pub(crate) fn poll(&mut self) -> usize {
        let alarmed = self.alarm.is_raised() && self.alarm.take();
        usize::from(alarmed) + self.gather() + self.follow_up()
    }

    /// The first half of a poll with no alarm: records what the transports report.
    #[inline(always)]
    pub(crate) fn gather(&mut self) -> usize {
        self.end_burst();
        let (ifaces, mut sink) = self.sink(0);
        ifaces.iter_mut().fold(0, |work, iface| {
            let reported = iface.transport.progress(&mut sink);
            sink.iface += 1;
            work + reported
        })
    }

    /// After a poll that found nothing and left no chores: has the transports say what to watch.
    #[inline(never)]
    pub(crate) fn post_lookout(&mut self, lookout: &mut Lookout) {
        let ifaces = &mut self.res.ifaces;
        lookout.post(|lookout| ifaces.iter_mut().all(|iface| iface.transport.watch(lookout)));
    }

    #[inline(always)]
    fn sink(&mut self, iface: usize) -> (&mut [Iface], Sink<'_>) {
        let sink = Sink {
            iface,
            endpoints: &mut self.endpoints,
            runnable: &mut self.runnable,
            requests: &mut self.res.requests,
            worker_flushes: &mut self.res.worker_flushes,
            target: &mut self.target,
            inbox: &mut self.inbox,
            regions: self.regions.hold(),
        };
        (&mut self.res.ifaces, sink)
    }

    /// Zero if there is nothing to follow up and no callback to run.
    #[inline(always)]
    pub(crate) fn chores(&self) -> usize {
        let (callbacks, arrivals) = self.callbacks_due();
        self.target.due() | self.runnable.len() | self.res.retries.len() | callbacks | arrivals
    }

    /// The second half of a poll: replies to peers and advances endpoints. Returns how many posts
    /// that made.
    #[inline(always)]
    pub(crate) fn follow_up(&mut self) -> usize {
        let posts = self.res.posts;
        if self.target.due() > 0 {
            self.target.serve(&mut self.res, &self.regions);
        }
        if self.runnable.len() | self.res.retries.len() > 0 {
            self.advance_runnable();
        }
        self.res.posts - posts
    }

    #[inline(never)]
    fn advance_runnable(&mut self) {
        while let Some(conn) = self.res.retries.pop() {
            if let Some(ep) = self.endpoints.get_mut(conn.into()) {
                ep.allow_retry();
                ep.schedule(&mut self.runnable);
            }
        }
        // In the order that they were resumed, which is what shares a transport's room fairly.
        for index in 0..self.runnable.len() {
            self.advance(self.runnable[index]);
        }
        self.runnable.clear();
    }

    /// Takes an endpoint as far as it can go, and forgets it once nothing needs it.
    fn advance(&mut self, conn: ConnId) {
        let Some(ep) = self.endpoints.get_mut(conn.into()) else { return };
        ep.advance(&mut self.res);
        if ep.is_forgettable() {
            self.res.worker_flushes.forget(conn);
            self.endpoints.remove(conn.into());
        }
    }

    /// Advances an endpoint after a call on it. On loopback that also delivers what the call sent.
    fn advance_after_call(&mut self, conn: ConnId) {
        self.advance(conn);
        while let Some(iface) =
            self.endpoints.get(conn.into()).and_then(|ep| ep.busy_loopback(&self.res))
        {
            if self.poll_one(iface) == 0 {
                break;
            }
        }
    }

    /// After an operation on mapped memory found messages ahead of it. Their acknowledgement opens the
    /// gate again, and a loop of such operations may never poll for it.
    fn look_for_acknowledgement(&mut self, conn: ConnId) {
        let ep = &self.endpoints[conn.into()];
        let Some(lane) = ep.message_lane.filter(|_| ep.is_alive() && !ep.stream.is_settled())
        else {
            return;
        };
        let (lane, res) = (&ep.lanes[lane], &mut self.res);
        if res.ifaces[lane.iface].caps.carries_acknowledgements {
            lane.await_acknowledgement(res);
            self.poll_one(lane.iface);
            self.advance(conn);
        }
    }

    fn poll_one(&mut self, iface: usize) -> usize {
        let (ifaces, mut sink) = self.sink(iface);
        let reported = ifaces[iface].transport.progress(&mut sink);
        drop(sink);
        reported + self.follow_up()
    }

    pub(crate) fn has_shut_down(&self) -> bool {
        self.res.ifaces.is_empty()
    }

    #[inline]
    pub(crate) fn has_callbacks(&self) -> bool {
        self.callbacks_due() != (0, 0)
    }

    /// How many callbacks of requests, and how many messages, are waiting for their turn.
    #[inline]
    pub(crate) fn callbacks_due(&self) -> (usize, usize) {
        (self.res.requests.callbacks_due(), self.inbox.arrivals())
    }

    /// Whether something waits for a transport that can't say when it has room.
    #[inline]
    pub(crate) fn is_retrying(&self) -> bool {
        !self.res.retries.is_empty() || self.target.due() > 0
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = std::os::fd::BorrowedFd<'_>> {
        self.res.ifaces.iter().filter_map(|iface| iface.transport.descriptor())
    }

    /// The caller has ended the burst.
    pub(crate) fn arm(&mut self) -> Armed {
        let mut armed = if self.res.retries.is_empty() { Armed::Ready } else { Armed::Briefly };
        if self.target.due() > 0 {
            return Armed::Busy;
        }
        for iface in &mut self.res.ifaces {
            match iface.transport.arm() {
                Arm::Armed => {}
                Arm::Busy => return Armed::Busy,
                _ => armed = Armed::Briefly,
            }
        }
        if self.alarm.is_raised() { Armed::Busy } else { armed }
    }

    /// Says goodbye to peers, drops the transports, and ends every request.
    pub(crate) fn shut_down(&mut self) {
        self.target.acknowledge_all();
        self.target.serve(&mut self.res, &self.regions);
        let all: Vec<_> = self.endpoints.iter().map(|(index, _)| ConnId(index as u32)).collect();
        for &conn in &all {
            self.endpoints[conn.into()].fail(Error::worker_dropped());
            self.advance(conn);
        }
        // From here on no device touches a lent buffer, so lanes that were draining are released.
        self.res.ifaces.clear();
        for conn in all {
            if let Some(ep) = self.endpoints.get_mut(conn.into()) {
                ep.release_lanes(&mut self.res.requests);
                self.advance(conn);
            }
        }
        let target = mem::replace(&mut self.target, Target::new(&[]));
        self.res.requests.discard(target);
    }

    /// Drops the handlers, and with them the handles that they hold. For after the last callbacks.
    pub(crate) fn take_inbox(&mut self) -> impl Sized + use<> {
        mem::replace(&mut self.inbox, Inbox::new(0))
    }
}
