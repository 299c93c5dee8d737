//! The state machine of one worker: its tables, and the poll.
//!
//! An operation is appended to its endpoint's link if the route cache allows, and is otherwise
//! admitted and queued (`post`). Transports report to `events`, which runs the records of peers and
//! notes the rest; then each endpoint that heard something is advanced. The engine is entered by one
//! thread at a time. It runs none of the program's code but packers: callbacks are queued for later.

mod append;
mod connect;
mod events;
mod feeds;
mod flush;
mod loopback;
mod peers;
mod post;
mod readers;
mod receive;
mod reports;
mod signals;
mod snapshot;
mod summons;

use std::{
    mem,
    os::fd::BorrowedFd,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashSet;
use slab::Slab;
use uct_core::{Alarm, Arm, ConnId, InboundId, Setup, Table};

pub(crate) use self::{
    append::{Appended, Departure},
    connect::{Dial, Handle},
    feeds::{MAX_SLICES, Unread},
    signals::nap_after,
};
pub use self::{
    peers::PeerInfo,
    snapshot::{EndpointSnapshot, Snapshot},
};
use self::{peers::Peers, reports::Reports, signals::SignalWait, summons::Stalls};
use crate::{
    endpoint::{Env, Ep, WorkerFlushes},
    error::{Error, Result},
    link::{Ifaces, StartTimer},
    memory::{Domains, Regions},
    protocol::{Inbox, Left, Matcher, Resources, Settings, Spares, Store, Streams},
    request::{Outcome, RequestId, Requests, Started},
    sync::WorkerFlags,
    wire::{Address, Entry, Identity, WorkerId},
};

/// The outcome of [`Worker::arm`](crate::Worker::arm).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Armed {
    /// Sleep: the descriptor becomes readable when there is something to do.
    Ready,
    /// Sleep for about a millisecond at most, because a transport can't wake you.
    Briefly,
    /// Don't sleep: there is progress to make, or a signal came.
    Busy,
}

pub(crate) struct Engine {
    endpoints: Slab<Box<Ep>>,
    /// Endpoints that have heard something since they were last advanced.
    runnable: Vec<ConnId>,
    /// Endpoints with a packer that a background thread couldn't call.
    postponed: HashSet<ConnId>,
    /// There are such endpoints, or receives or the bytes behind them are held.
    has_postponed: bool,
    /// A poll that the program didn't ask for has done something.
    has_untold_work: bool,
    /// Empty between calls.
    scratch: Vec<ConnId>,
    env: Env,
    regions: Arc<Regions>,
    /// By interface: the entry of each connection that a peer made.
    incoming: Vec<Table<InboundId, ConnId>>,
    peers: Peers,
    reports: Reports,
    /// Oldest first.
    signal_waits: Vec<SignalWait>,
    stalls: Stalls,
    endpoints_made: u64,
    /// Connections whose counts the interface that is reporting is owed.
    counts_owed: Vec<InboundId>,
    alarm: Alarm,
    flags: Arc<WorkerFlags>,
    domains: Arc<Domains>,
}

impl Engine {
    pub(crate) fn new(domains: Arc<Domains>, setup: &Setup, settings: Settings) -> Result<Self> {
        let ifaces = Ifaces::open(&domains, setup)?;
        let addresses: Vec<_> = ifaces.each().map(|(iface, it)| (iface, it.address())).collect();
        let entries = addresses.iter().map(|(iface, bytes)| Entry {
            domain: iface.domain_index,
            transport: iface.domain.name(),
            bytes,
        });
        let system = rustix::system::uname();
        let address = Address {
            context: domains.id,
            worker: WorkerId::random()?,
            max_message: settings.max_message,
            process: std::process::id(),
            host: system.nodename().to_bytes(),
            entries: entries.collect(),
        };
        let identity = Identity::new(&address.pack()?)?;
        let (flags, regions) =
            (Arc::new(WorkerFlags::new()), Arc::new(Regions::new(domains.clone())));
        let incoming = ifaces.list().iter().map(|_| Table::default()).collect();
        let stalls = Stalls::new(&ifaces);
        let res = Resources {
            ifaces,
            requests: Requests::new(flags.clone()),
            regions: regions.clone(),
            spares: Spares::default(),
            inbox: Inbox::new(),
            matcher: Matcher::default(),
            streams: Streams::default(),
            store: Store::new(settings.unexpected_budget),
            invitations: Default::default(),
            settings,
            identity,
        };
        let flushes = WorkerFlushes::new(flags.clone());
        Ok(Self {
            endpoints: Slab::new(),
            runnable: Vec::new(),
            postponed: HashSet::default(),
            has_postponed: false,
            has_untold_work: false,
            scratch: Vec::new(),
            env: Env { res, flushes, fence_epoch: 0, notices: Vec::new(), peers_met: 0 },
            regions,
            incoming,
            peers: Peers::default(),
            reports: Reports::default(),
            signal_waits: Vec::new(),
            stalls,
            endpoints_made: 0,
            counts_owed: Vec::new(),
            alarm: setup.alarm.clone(),
            flags,
            domains,
        })
    }

    /// Lets links gather records for no longer than a timer allows. Without it, time is virtual.
    pub(crate) fn set_timer(&mut self, start: StartTimer) {
        self.env.res.ifaces.timer.enable(start);
    }

    pub(crate) fn address(&self) -> &Arc<[u8]> {
        &self.env.res.identity.packed
    }

    pub(crate) fn flags(&self) -> &Arc<WorkerFlags> {
        &self.flags
    }

    pub(crate) fn requests(&mut self) -> &mut Requests {
        &mut self.env.res.requests
    }

    pub(crate) fn spares(&mut self) -> &mut Spares {
        &mut self.env.res.spares
    }

    pub(crate) fn inbox(&mut self) -> &mut Inbox {
        &mut self.env.res.inbox
    }

    /// Takes the outcome of a request that has ended.
    #[inline(always)]
    pub(crate) fn take_outcome(&mut self, request: RequestId) -> Option<Outcome> {
        if self.env.res.requests.has_ended(request) { Some(self.take_ended(request)) } else { None }
    }

    /// The same for a call that blocks.
    #[inline(always)]
    pub(crate) fn take_awaited(&mut self, request: RequestId) -> Option<Outcome> {
        if self.env.res.requests.ends_wait(request) { Some(self.take_ended(request)) } else { None }
    }

    #[inline]
    fn take_ended(&mut self, request: RequestId) -> Outcome {
        let Outcome { error, value, tag } = self.env.res.requests.free(request);
        Outcome { error: error.map(|error| self.report(error)), value, tag }
    }

    #[cold]
    fn report(&mut self, error: Error) -> Error {
        self.note_reported(&error);
        error
    }

    pub(crate) fn note_reported(&mut self, error: &Error) {
        self.env.flushes.note_reported(error);
    }

    /// The result of a request that ended within its call, or else the request.
    #[inline(always)]
    fn conclude(&mut self, request: RequestId) -> Result<Started> {
        self.take_outcome(request)
            .map_or(Ok(Started::Pending(request)), |it| it.result().map(Started::Done))
    }

    /// Polls every transport once, does what follows from that, and says how much there was.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> usize {
        let (work, was_alarmed) = self.poll_apart_from_alarm();
        work + usize::from(was_alarmed)
    }

    /// The same, but it doesn't count the alarm, and says whether that was raised.
    #[inline(always)]
    pub(crate) fn poll_apart_from_alarm(&mut self) -> (usize, bool) {
        let was_alarmed = self.alarm.is_raised() && self.alarm.take();
        self.env.res.ifaces.count_poll();
        (self.poll_some(0..usize::MAX), was_alarmed)
    }

    #[inline(always)]
    fn poll_some(&mut self, ifaces: std::ops::Range<usize>) -> usize {
        let (posts, is_whole) = (self.env.res.ifaces.posts(), ifaces.len() > 1);
        let mut reported = self.send_off() + self.gather(ifaces);
        if self.has_postponed() {
            self.resume_postponed();
        }
        self.advance_scheduled();
        if self.is_watching() {
            reported += self.check_signals();
            if is_whole && self.reports.are_held() {
                reported += self.look_at_reports(reported);
            }
            if self.env.res.store.has_paused() {
                self.look_at_pause();
            }
        }
        reported + (self.env.res.ifaces.posts() - posts)
    }

    /// Sends what links have gathered, and retries what a transport couldn't take. It says how many
    /// requests that ended: no transport reports those, and the program must not sleep on them.
    #[inline]
    pub(crate) fn send_off(&mut self) -> usize {
        if self.env.res.ifaces.deferred() > 0 { self.advance_deferred() } else { 0 }
    }

    /// As `send_off`, for the timer. It counts as work only if the program may be waiting for it.
    pub(crate) fn send_off_late(&mut self) -> usize {
        let has_ended = self.send_off() > 0;
        let is_awaited = self.env.res.requests.len() > 0 || self.has_callbacks();
        usize::from(has_ended || is_awaited || self.is_retrying())
    }

    #[inline(never)]
    fn advance_deferred(&mut self) -> usize {
        let ended = self.env.res.requests.ended();
        self.env.res.ifaces.take_deferred(&mut self.scratch);
        for conn in self.scratch.drain(..) {
            if let Some(ep) = self.endpoints.get_mut(conn.into()) {
                ep.paths.on_next_poll(&mut self.env.res);
                ep.schedule(&mut self.runnable);
            }
        }
        self.advance_runnable();
        self.env.res.requests.ended().wrapping_sub(ended)
    }

    #[inline]
    fn advance_scheduled(&mut self) {
        if !self.runnable.is_empty() {
            self.advance_runnable();
        }
    }

    #[inline(never)]
    fn advance_runnable(&mut self) {
        // In the order that they were resumed, which is what shares a transport's room fairly.
        let mut index = 0;
        while let Some(&conn) = self.runnable.get(index) {
            self.mending_on_panic(|engine| engine.advance_in_poll(conn), |_| {});
            index += 1;
        }
        self.runnable.clear();
    }

    /// Takes an endpoint as far as it can go, and forgets it once nothing needs it.
    fn advance(&mut self, conn: ConnId) {
        self.advance_in_poll(conn);
        if self.has_callbacks() {
            self.dismiss_lookout();
        }
    }

    /// The same where callbacks are run next. Whatever else it leaves for a poll dismisses the lookout.
    fn advance_in_poll(&mut self, conn: ConnId) {
        let Some(ep) = self.endpoints.get_mut(conn.into()) else { return };
        ep.advance(&mut self.env);
        if self.env.res.requests.take_missed_call() {
            self.env.res.ifaces.watched.dismiss();
            self.postponed.insert(conn);
        }
        if !ep.is_alive() || !self.env.notices.is_empty() || ep.paths.has_news() {
            self.dismiss_lookout();
            self.after_change(conn);
        }
    }

    /// Advances an endpoint after a call on it. On loopback that also delivers what the call sent.
    #[inline(never)]
    fn advance_after_call(&mut self, conn: ConnId) {
        self.advance(conn);
        while let Some(iface) =
            self.endpoints.get(conn.into()).and_then(|ep| ep.busy_loopback(&self.env.res))
            && self.poll_one(iface) > 0
        {}
    }

    #[inline(never)]
    fn poll_one(&mut self, iface: usize) -> usize {
        self.poll_some(iface..iface + 1)
    }

    pub(crate) fn has_untold_work(&self) -> bool {
        self.has_untold_work
    }

    pub(crate) fn take_untold_work(&mut self) -> bool {
        mem::take(&mut self.has_untold_work)
    }

    /// Whether the next poll has work that no transport will announce.
    pub(crate) fn has_chores(&self) -> bool {
        self.runnable.len() | self.env.res.ifaces.deferred() > 0
            || self.is_watching()
            || self.has_postponed()
    }

    /// Whether each poll has to look at peers that are going, at signals, or at credit that waits.
    fn is_watching(&self) -> bool {
        self.reports.are_held() | !self.signal_waits.is_empty() | self.env.res.store.has_paused()
    }

    /// After a poll that found nothing and left no chores: has the transports say what to watch.
    pub(crate) fn post_lookout(&mut self) {
        self.env.res.ifaces.watched.post();
    }

    pub(crate) fn expire_buffers(&mut self) {
        self.env.res.store.buffers.expire(|| self.domains.clock.now());
    }

    pub(crate) fn has_lookout(&self) -> bool {
        self.env.res.ifaces.watched.is_on_duty()
    }

    /// For a call that may leave chores or callbacks.
    pub(crate) fn dismiss_lookout(&mut self) {
        self.env.res.ifaces.watched.dismiss();
    }

    /// Where [`follow_signs`](Self::follow_signs) has work. With `None` a poll would find nothing, and
    /// this counts as one.
    #[inline]
    pub(crate) fn look(&mut self) -> Option<usize> {
        let is_running = self.env.res.requests.callbacks.are_running();
        let is_missing_work = || self.has_chores() || (self.has_callbacks() && !is_running);
        debug_assert!(!(self.has_lookout() && is_missing_work()));
        self.env.res.ifaces.watched.look(0)
    }

    pub(crate) fn has_shut_down(&self) -> bool {
        self.env.res.ifaces.is_shutting_down()
    }

    /// Whether callbacks or messages are waiting for their turn.
    pub(crate) fn has_callbacks(&self) -> bool {
        self.env.res.requests.callbacks.are_due() || !self.env.res.inbox.arrivals().is_empty()
    }

    /// Whether something waits for a time that nothing will announce.
    pub(crate) fn is_retrying(&self) -> bool {
        self.env.res.ifaces.is_retrying()
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.env.res.ifaces.each().filter_map(|(_, transport)| transport.descriptor())
    }

    /// The caller has called [`send_off`](Self::send_off).
    pub(crate) fn arm(&mut self) -> Armed {
        if !self.signal_waits.is_empty() {
            self.await_signal();
        }
        self.expire_buffers();
        let mut armed = if self.is_retrying() { Armed::Briefly } else { Armed::Ready };
        for transport in self.env.res.ifaces.transports() {
            match transport.arm() {
                Arm::Armed => {}
                Arm::Busy => return Armed::Busy,
                _ => armed = Armed::Briefly,
            }
        }
        let is_busy = self.alarm.is_raised() || !self.runnable.is_empty() || self.is_signal_due();
        if is_busy { Armed::Busy } else { armed }
    }

    /// When a poll is next needed for what only time brings.
    pub(crate) fn wake_at(&self) -> Option<Instant> {
        let timers = self.env.res.ifaces.each().filter_map(|(_, transport)| transport.wake_at());
        timers
            .chain(self.next_look_at_signals())
            .chain(self.reports.next_look())
            .chain(self.env.res.store.buffers.expires_at())
            .chain(self.env.res.store.next_look(|| self.domains.clock.now()))
            .min()
    }

    pub(crate) fn has_postponed(&self) -> bool {
        self.has_postponed
    }

    /// Does what the program didn't ask for, and so runs none of its code. `act` says how much work it did.
    ///
    /// The next progress counts that, and no sleep comes before it: the program may have looked just before, and
    /// be about to wait for it.
    pub(crate) fn in_background(&mut self, act: impl FnOnce(&mut Self) -> usize) -> usize {
        self.set_background(true);
        let work = self.mending_on_panic(act, |engine| engine.set_background(false));
        self.set_background(false);
        self.has_untold_work |= work > 0;
        work
    }

    fn set_background(&mut self, in_background: bool) {
        let requests = &mut self.env.res.requests;
        requests.set_background(in_background);
        self.has_postponed = !self.postponed.is_empty() || requests.has_held_receives();
    }

    /// Before a call that may end a receive: has that wait for the next poll, if it would overtake another.
    #[inline]
    fn keep_receives_in_order(&mut self) {
        if self.env.res.requests.is_behind() && !self.has_shut_down() {
            self.env.res.requests.hold_receives();
            self.has_postponed = true;
            self.dismiss_lookout();
        }
    }

    #[cold]
    fn resume_postponed(&mut self) {
        if self.env.res.requests.may_call() {
            self.env.res.requests.release_receives();
            (self.has_postponed, self.has_untold_work) = (false, true);
            for conn in self.postponed.drain() {
                self.endpoints
                    .get_mut(conn.into())
                    .into_iter()
                    .for_each(|ep| ep.schedule(&mut self.runnable));
            }
        }
    }

    /// Says goodbye to peers, drops the transports, and ends every request.
    pub(crate) fn shut_down(&mut self) {
        self.env.res.requests.release_receives();
        self.env.res.ifaces.begin_shutdown();
        self.peers.stop_telling(&mut self.env.res.requests);
        let all: Vec<_> = self.endpoints.iter().map(|(index, _)| ConnId(index as u32)).collect();
        for &conn in &all {
            self.endpoints[conn.into()].leave(Left::Worker, &mut self.env.res);
        }
        for &conn in &all {
            let ep = self.endpoints.get_mut(conn.into());
            if let Some(ep) = ep.filter(|ep| ep.id().is_some() || !ep.paths.lanes.is_empty()) {
                ep.fail(Error::worker_dropped());
                self.advance(conn);
            }
        }
        for (_, ep) in &mut self.endpoints {
            ep.abort(Error::worker_dropped());
        }
        // From here on no device touches a lent buffer, so lanes that were draining are released.
        drop(mem::take(self.env.res.ifaces.transports()));
        for conn in all {
            if let Some(ep) = self.endpoints.get_mut(conn.into()) {
                ep.paths.lanes.iter_mut().for_each(|lane| lane.release(&mut self.env.res.requests));
                self.advance(conn);
            }
        }
        self.release_reports(Duration::ZERO);
        self.end_signal_waits(None, &Error::worker_dropped());
        let Resources { matcher, requests, inbox, .. } = &mut self.env.res;
        // So that there is a last turn, which gives up the pins.
        inbox.after_messages(|| ());
        matcher.shut_down().for_each(|it| it.finish(Err(Error::worker_dropped()), requests));
    }
}
