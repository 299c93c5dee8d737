//! One worker's interface: its connections in both directions, progress and sleep.
#![expect(unsafe_code, reason = "promises the contracts of `Transport` and `Lookout`")]

mod incoming;
mod links;
mod outgoing;
#[cfg(test)]
mod tests;

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

use uct_core::{
    Alarm, Arm, Capabilities, ConnId, Connect, Disconnect, Error, ErrorKind, Events, Feed, Flush,
    FlushScope, Header, InboundId, Lookout, PeerWaker, PendingAdd, Post, Result, Route, Token,
    Transport, View, ViewMut, Window,
    os::{self, SummonsWord},
};

use self::{
    incoming::Incoming,
    links::{Links, Sweep},
    outgoing::Outgoing,
};
use crate::{
    domain::Home,
    file::{self, FileInfo, Purpose},
    host::Way,
    layout::{Call, Inbox, MAX_SLOTS, Slot},
    link::Stage,
    locator::Locator,
    notifier::Notifier,
    peer::{Handshake, Peer, signal},
    pipe::Pipe,
    pool::Parts,
    published::Published,
    shared::{MAX_PAYLOAD, MAX_RECORD, Mapped},
    weak_map::WeakMap,
};

pub(crate) struct ShmTransport {
    outgoing: Outgoing,
    incoming: Incoming,
    links: Links,
    /// How often a route has asked for room.
    tickets: u64,
    /// The routes that found room in this `progress`, with their tickets.
    resuming: Vec<(u64, Route)>,
    /// Last, so that peers are told of the end when nothing is left that could touch their memory.
    local: Local,
}

/// This worker's own things, which both directions use.
struct Local {
    inbox: Mapped<Inbox>,
    notifier: Arc<Notifier>,
    /// By the id of the file, so that all connections with one peer share a request.
    handshakes: WeakMap<u64, Handshake>,
    published: Published,
}

/// The outcome of [`Local::meet`].
enum Found {
    Now(Arc<Peer>),
    /// A review follows when it has an outcome. While it is kept, meeting the worker again gives that.
    Later(Arc<Handshake>),
}

impl Local {
    fn home(&self) -> &Home {
        &self.published.home
    }

    fn info(&self) -> &FileInfo {
        &self.published.info
    }

    fn is_forked(&self) -> bool {
        self.home().is_forked()
    }

    /// Finds a worker, and has this one told when it goes. An error of kind `PeerLost` means that it
    /// has gone.
    fn meet(&mut self, locator: Locator, way: Way) -> Result<Found> {
        let peers = &self.published.home.peers;
        let peer = match (peers.find(locator), way) {
            (Some((_, known)), _) => known,
            (None, Way::Own | Way::Procfs) => {
                Peer::new(peers, peers.open(locator, way, Purpose::Worker)?)?
            }
            (None, Way::Socket) => {
                let handshake = match self.handshakes.get(&locator.id) {
                    Some(handshake) => handshake,
                    None => Handshake::start(peers.clone(), locator, self.notifier.clone())?,
                };
                self.handshakes.insert(locator.id, &handshake);
                let Some(outcome) = handshake.outcome() else { return Ok(Found::Later(handshake)) };
                outcome?
            }
        };
        peer.subscribe(&self.notifier);
        Ok(Found::Now(peer))
    }
}

impl ShmTransport {
    pub(crate) fn new(home: Arc<Home>, alarm: Alarm) -> Result<Self> {
        let (bell, bell_name, _) = Pipe::new()?;
        // The file is sparse, so its size costs nothing. `ulimit -f` may cut it short.
        let end_of = |slots| Slot::offset(InboundId(slots));
        let len = file::size_limit().clamp(end_of(1), end_of(MAX_SLOTS));
        let published = Published::new(home, Purpose::Worker, len, bell_name)?;
        Inbox::back(&published.file)?;
        let inbox = Mapped::new(&published.file, 0)?;
        let notifier = Arc::new(Notifier::new(Mapped::new(&published.file, 0)?, bell, alarm));
        published.set_worker(notifier.clone());
        Ok(Self {
            local: Local { inbox, notifier, handshakes: WeakMap::default(), published },
            outgoing: Outgoing::default(),
            incoming: Incoming::default(),
            links: Links::default(),
            tickets: 0,
            resuming: Vec::new(),
        })
    }

    fn parse(&self, address: &[u8]) -> Result<(Locator, Way)> {
        let (host, locator) = Locator::from_address(address)?;
        self.local.home().admit(&host, locator).map(|way| (locator, way))
    }

    #[inline]
    fn post(&mut self, route: Route, header: Header, payload: View<'_>) -> Result<Post> {
        match self.links.all.get_mut(route) {
            Some(link) => link.send(header, payload),
            None => self.open_link(route)?.map_or(Ok(Post::Full), |it| it.send(header, payload)),
        }
    }

    #[inline(never)]
    fn work(&mut self, events: &mut dyn Events) -> usize {
        let mut work = 0;
        if self.local.inbox.doorbell.is_rung() {
            work += self.answer(events);
        }
        // Backwards, since a link that ends takes only later ones out of their places.
        for index in (0..self.links.polled()).rev() {
            if let Some(route) = self.links.polled_at(index) {
                work += self.poll(route, events);
            }
        }
        if !self.resuming.is_empty() {
            work += self.resume(events);
        }
        self.links.count_polls(1);
        if self.links.is_sweep_due(0) {
            self.sweep(Sweep::Idle);
        }
        if self.links.has_spares() {
            self.links.trim(Sweep::Idle);
        }
        work
    }

    /// Reports the news of a link that isn't parked.
    #[inline(always)]
    fn poll(&mut self, route: Route, events: &mut dyn Events) -> usize {
        let Some(link) = self.links.all.get_mut(route).filter(|link| link.has_news()) else {
            return 0;
        };
        let had_spare = link.spare_mark().is_some();
        let error = match link.poll(events) {
            Ok(polled) if !polled.has_ended => {
                if let Some(ticket) = link.take_room() {
                    self.resuming.push((ticket, route));
                }
                if !had_spare && link.spare_mark().is_some() {
                    self.links.note_spare(route);
                }
                return polled.work;
            }
            Ok(_) => matches!(route, Route::Outgoing(_)).then(|| link.why_dropped()),
            Err(error) => Some(error),
        };
        self.report_end(route, error, events);
        1
    }

    #[cold]
    fn report_end(&mut self, route: Route, error: Option<Error>, events: &mut dyn Events) {
        match route {
            Route::Outgoing(conn) => {
                self.end_outgoing(conn, Stage::Abandoned);
                events.failed(conn, error.unwrap_or_else(|| no_such(route)));
            }
            Route::Incoming(id) => {
                error.inspect(|error| tracing::warn!(%error, "evicted a connection"));
                self.end_incoming(id);
                events.lost(id);
            }
        }
    }

    /// Takes up whatever the doorbell was rung for.
    #[cold]
    fn answer(&mut self, events: &mut dyn Events) -> usize {
        if self.local.is_forked() {
            return 0;
        }
        let mut is_review_due = self.take_calls(events);
        while is_review_due {
            // A peer's last calls come before its end. So they are taken after that is known, and before it is reported.
            let gone = self.gone_targets();
            is_review_due = !gone.is_empty() && self.take_calls(events);
            if !gone.is_empty() {
                // One may be such a peer's, and must not run after that news.
                self.incoming.end_patience();
            }
            self.review_incoming(events);
            self.review_outgoing(gone, events);
        }
        self.remember_unwatched();
        // Even if nothing comes of it, the worker is no longer armed.
        1
    }

    /// Says whether one of them was for a review.
    fn take_calls(&mut self, events: &mut dyn Events) -> bool {
        let (us, mut is_review_due) = (self.local.notifier.clone(), false);
        us.inbox.doorbell.answer(|number| match Call::from_number(number) {
            Call::Incoming(id) => self.answer_incoming(id, events),
            Call::Outgoing(conn) => self.answer_outgoing(conn),
            Call::Review => is_review_due = true,
            Call::Signal => {}
        });
        is_review_due
    }

    #[inline(never)]
    fn resume(&mut self, events: &mut dyn Events) -> usize {
        self.resuming.sort_unstable();
        let routes = self.resuming.drain(..).map(|(_, route)| route);
        let live = routes.filter(|&route| self.links.all.get(route).is_some());
        live.map(|route| events.resumed(route)).count()
    }

    #[cold]
    fn sweep(&mut self, which: Sweep) {
        self.links.sweep(which);
        self.review_writers();
    }
}

#[cold]
fn no_such(route: Route) -> Error {
    Error::new(ErrorKind::Closed, format!("the shared-memory connection {route:?} has ended"))
}

// SAFETY: it takes no loans.
unsafe impl Transport for ShmTransport {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.latency = Duration::from_nanos(80);
        capabilities.bandwidth = 15_000_000_000;
        capabilities.max_message = MAX_PAYLOAD;
        capabilities.max_record = MAX_RECORD;
        capabilities.min_piece = 8 << 10;
        capabilities.carries_acknowledgements = true;
        capabilities.reads_peers = self.local.home().reads_peers;
        capabilities
    }

    fn address(&self) -> Vec<u8> {
        self.local.info().locator.pack(&self.local.home().host)
    }

    fn reaches(&self, address: &[u8]) -> Result<()> {
        self.parse(address).map(drop)
    }

    fn connect(&mut self, conn: ConnId, address: &[u8]) -> Result<Connect> {
        self.local.home().check_not_forked()?;
        let (locator, way) = self.parse(address)?;
        self.start_outgoing(conn, locator, way)
    }

    fn disconnect(&mut self, conn: ConnId) -> Disconnect {
        if !self.local.is_forked() {
            self.end_outgoing(conn, Stage::Abandoned);
        }
        Disconnect::Released
    }

    fn close(&mut self, conn: ConnId) -> Disconnect {
        if !self.local.is_forked() {
            self.end_outgoing(conn, Stage::Closed);
        }
        Disconnect::Released
    }

    fn progress(&mut self, events: &mut dyn Events) -> usize {
        let is_idle = self.links.polled() == 0 && !self.links.has_spares();
        if is_idle && !self.local.inbox.doorbell.is_rung() { 0 } else { self.work(events) }
    }

    fn watch(&mut self, lookout: &mut Lookout) -> bool {
        self.links.count_polls(lookout.spared());
        // First, since it may say that an origin wants nothing more run.
        let (doorbell, calm) = self.local.inbox.doorbell.sign();
        // SAFETY: the inbox is unmapped only by the transport's drop.
        unsafe { lookout.add(doorbell, calm) };
        self.links.watch(lookout);
        !self.links.has_spares()
    }

    /// So the first message on a parked ring doesn't cost a poll of all the others.
    fn watch_more(&mut self, lookout: &mut Lookout) -> bool {
        let doorbell = &self.local.inbox.doorbell;
        let mut is_done = doorbell.is_rung() && !self.links.is_sweep_due(lookout.spared());
        if is_done {
            doorbell.answer(|number| {
                let route = match Call::from_number(number) {
                    Call::Incoming(id) => Some(Route::Incoming(id)),
                    Call::Outgoing(conn) => self.outgoing.sole_route(conn),
                    Call::Review | Call::Signal => None,
                };
                if !route.is_some_and(|route| self.links.unpark_for(route, lookout)) {
                    // It is for `answer`, and this thread is awake.
                    let _ = doorbell.ring(number);
                    is_done = false;
                }
            });
        }
        is_done
    }

    fn flush(&mut self, _: ConnId, _: FlushScope, _: Token) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn flush_iface(&mut self, _: FlushScope, _: Option<Token>) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn pending_add(&mut self, route: Route) -> Result<PendingAdd> {
        self.tickets += 1;
        let is_queued = match (self.links.all.get_mut(route), route) {
            (Some(link), _) => link.wait_for_room(self.tickets),
            (None, Route::Outgoing(conn)) => self.outgoing.is_blocked(conn),
            (None, Route::Incoming(_)) => false,
        };
        Ok(if is_queued { PendingAdd::Queued } else { PendingAdd::RetryNow })
    }

    fn pending_purge(&mut self, route: Route) {
        if let Some(link) = self.links.all.get_mut(route) {
            link.stop_waiting();
        }
    }

    fn send(&mut self, conn: ConnId, header: Header, payload: View<'_>) -> Result<Post> {
        self.post(Route::Outgoing(conn), header, payload)
    }

    fn reply(&mut self, to: InboundId, header: Header, payload: View<'_>) -> Result<Post> {
        self.post(Route::Incoming(to), header, payload)
    }

    fn window(&mut self, route: Route, len: usize) -> Result<Option<Window>> {
        match self.links.all.get_mut(route) {
            Some(link) => link.window(len),
            None => self.open_link(route)?.map_or(Ok(None), |link| link.window(len)),
        }
    }

    fn commit(&mut self, route: Route, len: usize) {
        if let Some(link) = self.links.all.get_mut(route) {
            link.commit(len);
        }
    }

    fn await_acknowledgement(&mut self, conn: ConnId) {
        if let Some(link) = self.links.all.outgoing.get_mut(conn) {
            link.await_acknowledgement();
        }
    }

    fn skip_records(&mut self, route: Route, len: usize) -> Option<Feed> {
        Some(self.links.all.get_mut(route)?.skip_records(len))
    }

    fn shelve(&mut self, route: Route, first: View<'_>, second: View<'_>) -> Option<u32> {
        self.links.all.get_mut(route)?.shelve(Parts(first, second))
    }

    fn summons_word(&self) -> Option<SummonsWord> {
        Some(self.local.notifier.clone())
    }

    fn summon(&self, route: Route) {
        let peer = self.links.all.get(route).and_then(|link| link.peer());
        peer.inspect(|peer| os::summon(&peer.inbox.summons));
    }

    fn read_peer(&mut self, route: Route, from: u64, into: ViewMut<'_>) -> bool {
        let peer = self.links.all.get(route).and_then(|link| link.peer());
        self.local.home().reads_peers && peer.is_some_and(|peer| peer.read(from, into))
    }

    fn watch_acknowledgement(&mut self, conn: ConnId, seen: u64, lookout: &mut Lookout) -> bool {
        if let Some(link) = self.links.all.outgoing.get_mut(conn) {
            link.await_acknowledgement();
            link.watch_acknowledgement(seen, lookout);
        }
        true
    }

    fn acknowledge(&mut self, to: InboundId, count: u64) {
        if let Some(link) = self.links.all.incoming.get_mut(to) {
            link.acknowledge(count);
        }
    }

    fn evict(&mut self, inbound: InboundId) {
        if !self.local.is_forked() {
            self.end_incoming(inbound);
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.local.notifier.bell.as_fd())
    }

    fn arm(&mut self) -> Arm {
        self.local.notifier.bell.silence();
        self.sweep(Sweep::All);
        if self.links.has_spares() {
            self.links.trim(Sweep::All);
        }
        let is_idle = self.links.polled() == 0 && self.local.inbox.doorbell.fall_asleep();
        if is_idle { Arm::Armed } else { Arm::Busy }
    }

    fn await_signal(&mut self) {
        signal::await_signal(&self.local.inbox, self.local.home().has_barriers);
    }

    fn peer_waker(&self, route: Route) -> Option<PeerWaker> {
        let peer = match route {
            Route::Outgoing(conn) => self.outgoing.peer(conn),
            Route::Incoming(_) => self.links.all.get(route)?.peer(),
        };
        Some(signal::waker(peer?, self.local.home().has_barriers))
    }
}
