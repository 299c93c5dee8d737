//! One worker's interface: its connections in both directions, progress and sleep.
#![expect(unsafe_code, reason = "promises the contracts of `Transport` and `Lookout`")]

mod incoming;
mod outgoing;
mod polled;
#[cfg(test)]
mod tests;

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use uct_core::{
    Alarm, Arm, Capabilities, ConnId, Connect, Disconnect, Error, ErrorKind, Events, Flush,
    FlushScope, Header, InboundId, Lookout, PendingAdd, PendingQueue, Post, Result, Route, Token,
    Transport, View,
};

use self::{incoming::Incoming, outgoing::Outgoing, polled::Sweep};
use crate::{
    attention::Parking,
    domain::Home,
    file::{self, Locator, Published, Purpose},
    layout::{Call, Inbox, MAX_SLOTS, Slot},
    peer::{Listener, Peer},
    procfs::Pipe,
    shared::{MAX_PAYLOAD, Mapped},
};

/// How many looks at rings pass between two sweeps for idle ones: some 100 µs of spinning, which is
/// long beside the cost of parking a ring and taking it up again.
const POLLS_PER_SWEEP: usize = 1 << 16;

pub(crate) struct ShmTransport {
    local: Local,
    outgoing: Outgoing,
    incoming: Incoming,
    pending: PendingQueue,
    polls: usize,
    /// The connection of the last message, if it went out after the last news.
    last_sent: Option<ConnId>,
}

/// This worker's own things, which both directions use.
struct Local {
    inbox: Mapped<Inbox>,
    listener: Arc<Listener>,
    bell: Arc<Pipe>,
    published: Published,
    home: Arc<Home>,
}

impl Local {
    /// Finds a worker, and has this one told when it goes.
    fn meet(&self, locator: Locator) -> Result<Arc<Peer>> {
        let peer = Peer::open(&self.home.watcher, locator)?;
        peer.subscribe(&self.listener);
        Ok(peer)
    }

    /// In a forked child, shared memory is the parent's and must be left alone.
    fn is_forked(&self) -> bool {
        self.published.lineage.is_forked()
    }
}

impl ShmTransport {
    pub(crate) fn new(home: Arc<Home>, alarm: Alarm) -> Result<Self> {
        let (bell, bell_name) = Pipe::new()?;
        let bell = Arc::new(bell);
        // The file is sparse, so its size costs nothing. `ulimit -f` may cut it short.
        let end_of = |slots| Slot::offset(InboundId(slots));
        let len = file::size_limit().clamp(end_of(1), end_of(MAX_SLOTS));
        let published = Published::new(Purpose::Worker, len, home.owner, bell_name)?;
        published.file.back(0, size_of::<Inbox>() as u64)?;
        let inbox = Mapped::new(&published.file, 0)?;
        let worker = Arc::new(Peer::own(&published.file, published.card, bell.clone())?);
        home.watcher.add_own(worker.clone());
        let listener = Arc::new(Listener { worker, alarm });
        Ok(Self {
            local: Local { inbox, listener, bell, published, home },
            outgoing: Outgoing::default(),
            incoming: Incoming::default(),
            pending: PendingQueue::default(),
            polls: 0,
            last_sent: None,
        })
    }

    fn parse(&self, address: &[u8]) -> Result<Locator> {
        let (host, locator) = Locator::from_address(address)?;
        self.local.home.host.admit(&host).map(|()| locator)
    }

    /// Apart from `send`, so that the path for one word saves no registers.
    #[inline(never)]
    fn send_any(&mut self, conn: ConnId, header: Header, payload: View<'_>) -> Result<Post> {
        match self.outgoing.links.get_mut(conn) {
            Some(link) => link.send(header, payload),
            None => self.outgoing.send_first(conn, header, payload, &self.local),
        }
    }

    #[inline(never)]
    fn reply_any(&mut self, to: InboundId, header: Header, payload: View<'_>) -> Result<Post> {
        match self.incoming.links.get_mut(to) {
            Some(link) => link.send(header, payload),
            None => no_such(Route::Incoming(to)),
        }
    }

    #[inline(always)]
    fn polled(&self) -> usize {
        self.incoming.polled.len() + self.outgoing.polled.len()
    }

    #[inline(never)]
    fn work(&mut self, events: &mut dyn Events) -> usize {
        let mut work = 0;
        if self.local.inbox.doorbell.is_rung() {
            work += self.answer(events);
        }
        work += self.incoming.poll(&self.local, &mut self.pending, events);
        let answered = self.outgoing.poll(&mut self.pending, events);
        if answered > 0 && work == 0 {
            self.incoming.last_heard = None;
        }
        work += answered;
        if work > 0 {
            self.last_sent = None;
        }
        if !self.pending.is_empty() {
            work += self.resume(events);
        }
        self.polls += self.polled();
        if self.polls >= POLLS_PER_SWEEP {
            self.sweep(Sweep::Idle);
        }
        work
    }

    /// Takes up whatever the doorbell was rung for.
    #[cold]
    fn answer(&mut self, events: &mut dyn Events) -> usize {
        let Self { local, incoming, outgoing, pending, .. } = self;
        if local.is_forked() {
            return 0;
        }
        local.inbox.doorbell.answer(|number| match Call::from_number(number) {
            Call::Incoming(id) => incoming.answer(id, local, events),
            Call::Outgoing(conn) => outgoing.answer(conn),
            Call::Review => {
                incoming.review(local, pending, events);
                outgoing.review(pending, events);
            }
        });
        // Even if nothing comes of it, the worker is no longer armed.
        1
    }

    #[inline(never)]
    fn resume(&mut self, events: &mut dyn Events) -> usize {
        let Self { incoming, outgoing, pending, .. } = self;
        pending.dispatch(events, |route| has_room(route, outgoing, incoming))
    }

    /// Stops polling some rings, except those that turn out to have news.
    #[cold]
    fn sweep(&mut self, which: Sweep) {
        self.polls = 0;
        let mut parking = Parking::default();
        self.incoming.polled.park(&mut self.incoming.links, which, &mut parking);
        self.outgoing.polled.park(&mut self.outgoing.links, which, &mut parking);
        parking.finish();
        self.incoming.polled.settle(&mut self.incoming.links);
        self.outgoing.polled.settle(&mut self.outgoing.links);
    }
}

fn has_room(route: Route, outgoing: &mut Outgoing, incoming: &mut Incoming) -> bool {
    match route {
        Route::Outgoing(conn) => outgoing.has_room(conn),
        Route::Incoming(id) => incoming.links.get_mut(id).is_none_or(|link| link.has_room()),
    }
}

#[cold]
fn no_such(route: Route) -> Result<Post> {
    Err(Error::new(ErrorKind::Closed, format!("the shared-memory connection {route:?} has ended")))
}

// SAFETY: it takes no loans.
unsafe impl Transport for ShmTransport {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.latency = Duration::from_nanos(80);
        capabilities.bandwidth = 15_000_000_000;
        capabilities.max_message = MAX_PAYLOAD;
        capabilities.min_piece = 8 << 10;
        capabilities.carries_acknowledgements = true;
        capabilities
    }

    fn address(&self) -> Vec<u8> {
        self.local.published.card.locator.pack(&self.local.home.host)
    }

    fn reaches(&self, address: &[u8]) -> Result<()> {
        self.parse(address).map(drop)
    }

    fn connect(&mut self, conn: ConnId, address: &[u8]) -> Result<Connect> {
        self.local.home.check_not_forked()?;
        let peer = self.local.meet(self.parse(address)?).map_err(|error| match error.kind() {
            ErrorKind::PeerLost => Error::new(ErrorKind::Unreachable, error.to_string()),
            _ => error,
        })?;
        peer.card.credentials.check_reach_back(peer.pid())?;
        self.outgoing.add(conn, peer);
        Ok(Connect::Ready)
    }

    fn disconnect(&mut self, conn: ConnId) -> Disconnect {
        if !self.local.is_forked() {
            self.outgoing.remove(conn, &mut self.pending);
        }
        Disconnect::Released
    }

    fn progress(&mut self, events: &mut dyn Events) -> usize {
        if self.polled() == 0 && self.pending.is_empty() && !self.local.inbox.doorbell.is_rung() {
            return 0;
        }
        self.work(events)
    }

    fn watch(&mut self, lookout: &mut Lookout) -> bool {
        self.polls += lookout.spared() as usize * self.polled();
        // SAFETY: the inbox and the links are unmapped only by a call on the transport, or its drop.
        let mut add = |word: &AtomicU64, calm| unsafe { lookout.add(word, calm) };
        self.incoming.polled.signs(&self.incoming.links, &mut add);
        self.outgoing.polled.signs(&self.outgoing.links, &mut add);
        let (doorbell, calm) = self.local.inbox.doorbell.sign();
        add(doorbell, calm);
        // What followed the last news is likely to follow the next.
        if let Some(link) = self.incoming.last_heard.and_then(|id| self.incoming.links.get(id)) {
            lookout.expect_write(link.answer_address());
        }
        if let Some(link) = self.last_sent.and_then(|conn| self.outgoing.links.get(conn)) {
            lookout.expect_write(link.next_address());
        }
        self.pending.is_empty()
    }

    fn flush(&mut self, _: ConnId, _: FlushScope, _: Token) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn flush_iface(&mut self, _: FlushScope, _: Option<Token>) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn pending_add(&mut self, route: Route) -> Result<PendingAdd> {
        let is_queued = || self.pending.iter().any(|queued| queued == route);
        if has_room(route, &mut self.outgoing, &mut self.incoming) && !is_queued() {
            return Ok(PendingAdd::RetryNow);
        }
        self.pending.add(route);
        Ok(PendingAdd::Queued)
    }

    fn pending_purge(&mut self, route: Route) {
        self.pending.purge(route);
    }

    fn send(&mut self, conn: ConnId, header: Header, payload: View<'_>) -> Result<Post> {
        self.last_sent = Some(conn);
        if self.outgoing.links.get_mut(conn).is_some_and(|link| link.send_word(header, payload)) {
            return Ok(Post::Accepted);
        }
        self.send_any(conn, header, payload)
    }

    fn reply(&mut self, to: InboundId, header: Header, payload: View<'_>) -> Result<Post> {
        if self.incoming.links.get_mut(to).is_some_and(|link| link.send_word(header, payload)) {
            return Ok(Post::Accepted);
        }
        self.reply_any(to, header, payload)
    }

    fn await_acknowledgement(&mut self, conn: ConnId) {
        if let Some(link) = self.outgoing.links.get_mut(conn) {
            link.await_acknowledgement();
        }
    }

    fn acknowledge(&mut self, to: InboundId, count: u64) {
        if let Some(link) = self.incoming.links.get_mut(to) {
            link.acknowledge(count);
        }
    }

    fn evict(&mut self, inbound: InboundId) {
        if !self.local.is_forked() {
            self.incoming.evict(inbound, &self.local, &mut self.pending);
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.local.bell.as_fd())
    }

    fn arm(&mut self) -> Arm {
        self.local.bell.silence();
        self.sweep(Sweep::All);
        let Self { local, incoming, outgoing, pending, .. } = self;
        let is_idle = incoming.polled.len() + outgoing.polled.len() == 0
            && !pending.iter().any(|route| has_room(route, outgoing, incoming))
            && local.inbox.doorbell.fall_asleep();
        if is_idle { Arm::Armed } else { Arm::Busy }
    }
}

impl Drop for ShmTransport {
    fn drop(&mut self) {
        // Other domains see the lifeline hang up.
        if !self.local.is_forked() {
            self.local.home.watcher.end_own(&*self.local.listener.worker);
        }
    }
}
