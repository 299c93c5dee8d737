//! A whole transport, built from `uct-core` alone: messages over channels within one process. The
//! core makes put, get and atomics out of them. `docs/writing-a-transport.md` walks through it.
//!
//! `cargo run --example channel_transport` plugs it into two workers, and
//! `cargo test --example channel_transport` runs the conformance kit on it.
#![expect(unsafe_code, reason = "the two traits are unsafe to implement")]

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use ucp_core::{AtomicOp, Context, Rights};
use uct_core::{
    Alarm, Arm, Capabilities, ConnId, Connect, Disconnect, Domain, Error, ErrorKind, Events, Flush,
    FlushScope, Header, InboundId, PendingAdd, PendingQueue, Post, Reader, Result, Route, Setup,
    Token, Transport, View,
};

const VERSION: u8 = 1;
const MAX_MESSAGE: usize = 16 << 10;
/// How many messages, or replies, may wait on one connection.
const DEPTH: usize = 64;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One direction of a connection.
#[derive(Debug, Default)]
struct Channel {
    queue: VecDeque<(Header, Vec<u8>)>,
    hung_up: bool,
    evicted: bool,
}

/// Our end of a connection. Dropping it hangs up.
#[derive(Debug)]
struct End {
    sending: Arc<Mutex<Channel>>,
    receiving: Arc<Mutex<Channel>>,
    peer: Alarm,
}

impl End {
    fn has_room(&self) -> bool {
        lock(&self.sending).queue.len() < DEPTH
    }

    /// Reports what has arrived. Returns how much that was, and whether the peer is still there.
    fn deliver(&self, route: Route, events: &mut dyn Events) -> (usize, bool) {
        // The queue and the flags are taken together, so a hang-up never overtakes a message.
        let Channel { queue, hung_up, evicted } = std::mem::take(&mut *lock(&self.receiving));
        if queue.len() == DEPTH {
            self.peer.raise();
        }
        for (header, payload) in &queue {
            match route {
                Route::Incoming(from) => events.message(from, *header, payload[..].into()),
                Route::Outgoing(conn) => events.reply(conn, *header, payload[..].into()),
            }
        }
        match route {
            _ if !hung_up => {}
            Route::Incoming(inbound) => events.lost(inbound),
            Route::Outgoing(conn) if evicted => events.failed(conn, gone()),
            Route::Outgoing(conn) => events.closed(conn),
        }
        (queue.len() + usize::from(hung_up), !hung_up)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        lock(&self.sending).hung_up = true;
        self.peer.raise();
    }
}

fn gone() -> Error {
    Error::new(ErrorKind::PeerLost, "the peer dropped this channel")
}

/// Where connections wait for an interface to accept them.
#[derive(Debug)]
struct Acceptor {
    arrivals: Mutex<Vec<End>>,
    alarm: Alarm,
}

/// The domain. Contexts that are given clones of one reach each other.
#[derive(Clone, Debug, Default)]
struct Channels {
    acceptors: Arc<Mutex<BTreeMap<u64, Weak<Acceptor>>>>,
}

// SAFETY: it registers no memory.
unsafe impl Domain for Channels {
    fn name(&self) -> &str {
        "channel"
    }

    fn device(&self) -> &str {
        "memory"
    }

    fn open(&self, setup: &Setup) -> Result<Box<dyn Transport>> {
        let id = u64::from_le_bytes(uct_core::os::random()?);
        let acceptor =
            Arc::new(Acceptor { arrivals: Mutex::default(), alarm: setup.alarm.clone() });
        let mut acceptors = lock(&self.acceptors);
        acceptors.retain(|_, acceptor| acceptor.strong_count() > 0);
        acceptors.insert(id, Arc::downgrade(&acceptor));
        let (ends, pending) = Default::default();
        Ok(Box::new(Interface { domain: self.clone(), id, acceptor, ends, pending }))
    }
}

/// One worker's interface.
struct Interface {
    domain: Channels,
    id: u64,
    acceptor: Arc<Acceptor>,
    ends: BTreeMap<Route, End>,
    pending: PendingQueue,
}

impl Interface {
    fn find(&self, address: &[u8]) -> Result<Arc<Acceptor>> {
        let mut reader = Reader::new(address, "channel address");
        reader.version(VERSION)?;
        let id = reader.u64()?;
        reader.finish()?;
        let acceptor = lock(&self.domain.acceptors).get(&id).and_then(Weak::upgrade);
        acceptor
            .ok_or_else(|| Error::new(ErrorKind::Unreachable, "the peer is not on these channels"))
    }

    fn post(&mut self, route: Route, header: Header, payload: View<'_>) -> Result<Post> {
        let end = self.ends.get(&route).ok_or_else(gone)?;
        if !end.has_room() {
            return Ok(Post::Full);
        }
        lock(&end.sending).queue.push_back((header, payload.to_vec()));
        end.peer.raise();
        Ok(Post::Accepted)
    }

    fn forget(&mut self, route: Route) -> Option<End> {
        self.pending.purge(route);
        self.ends.remove(&route)
    }
}

// SAFETY: it keeps the defaults that decline every loan.
unsafe impl Transport for Interface {
    fn capabilities(&self) -> Capabilities {
        let mut offers = Capabilities::default();
        offers.latency = Duration::from_micros(1);
        offers.bandwidth = 1_000_000_000;
        offers.max_message = MAX_MESSAGE;
        offers
    }

    fn address(&self) -> Vec<u8> {
        [&[VERSION][..], &self.id.to_le_bytes()].concat()
    }

    fn reaches(&self, address: &[u8]) -> Result<()> {
        self.find(address).map(drop)
    }

    fn connect(&mut self, conn: ConnId, address: &[u8]) -> Result<Connect> {
        let acceptor = self.find(address)?;
        let [messages, replies]: [Arc<Mutex<Channel>>; 2] = Default::default();
        let (sending, receiving, peer) =
            (messages.clone(), replies.clone(), acceptor.alarm.clone());
        self.ends.insert(Route::Outgoing(conn), End { sending, receiving, peer });
        let peer = self.acceptor.alarm.clone();
        lock(&acceptor.arrivals).push(End { sending: replies, receiving: messages, peer });
        acceptor.alarm.raise();
        Ok(Connect::Ready)
    }

    fn disconnect(&mut self, conn: ConnId) -> Disconnect {
        if let Some(end) = self.forget(Route::Outgoing(conn)) {
            lock(&end.sending).queue.clear();
        }
        Disconnect::Released
    }

    fn evict(&mut self, inbound: InboundId) {
        if let Some(end) = self.forget(Route::Incoming(inbound)) {
            lock(&end.sending).evicted = true;
        }
    }

    fn send(&mut self, conn: ConnId, header: Header, payload: View<'_>) -> Result<Post> {
        self.post(Route::Outgoing(conn), header, payload)
    }

    fn reply(&mut self, to: InboundId, header: Header, payload: View<'_>) -> Result<Post> {
        self.post(Route::Incoming(to), header, payload)
    }

    fn pending_add(&mut self, route: Route) -> Result<PendingAdd> {
        if self.ends.get(&route).ok_or_else(gone)?.has_room() {
            return Ok(PendingAdd::RetryNow);
        }
        self.pending.add(route);
        Ok(PendingAdd::Queued)
    }

    fn pending_purge(&mut self, route: Route) {
        self.pending.purge(route);
    }

    fn progress(&mut self, events: &mut dyn Events) -> usize {
        let arrivals = std::mem::take(&mut *lock(&self.acceptor.arrivals));
        let mut work = arrivals.len();
        for end in arrivals {
            let is_free = |id: &InboundId| !self.ends.contains_key(&Route::Incoming(*id));
            let inbound = (0..).map(InboundId).find(is_free).expect("memory ends before ids do");
            self.ends.insert(Route::Incoming(inbound), end);
            events.accepted(inbound);
        }
        self.ends.retain(|&route, end| {
            let (reports, is_open) = end.deliver(route, events);
            work += reports;
            if !is_open {
                self.pending.purge(route);
            }
            is_open
        });
        work + self.pending.dispatch(events, |route| self.ends[&route].has_room())
    }

    // A flush covers puts, gets and atomics, and this transport has none of its own.
    fn flush(&mut self, _: ConnId, _: FlushScope, _: Token) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn flush_iface(&mut self, _: FlushScope, _: Option<Token>) -> Result<Flush> {
        Ok(Flush::Done)
    }

    // Whoever makes work for this interface raises its alarm, which stays raised until a `progress`.
    fn arm(&mut self) -> Arm {
        if self.acceptor.alarm.is_raised() { Arm::Busy } else { Arm::Armed }
    }
}

#[cfg(test)]
uct_core::conformance_tests!(mod conformance = {
    let channels = Arc::new(Channels::default());
    uct_core::conformance::Fixture::new(channels.clone(), channels)
});

fn main() -> ucp_core::Result<()> {
    let patience = Duration::from_secs(60);
    let channels = Arc::new(Channels::default());
    let context = || Context::builder().domain(channels.clone()).build();
    let (here, there) = (context()?, context()?);

    // The target has to run each message, so it gets a thread that sleeps until one comes.
    let target = there.worker_builder().progress_thread(true).build()?;
    let region = there.allocate(8 + (4 << 20), Rights::ALL)?;

    let worker = here.worker()?;
    let endpoint = worker.connect(target.address())?;
    let key = here.unpack_key(region.key())?;

    let data: Vec<u8> = (0..4 << 20).map(|index| (index % 251) as u8).collect();
    let mut copy = vec![0; data.len()];
    endpoint.put(&data, &key, 8, patience)?;
    endpoint.flush(patience)?;
    region.read(8, &mut copy)?;
    assert!(copy == data, "the target lacks the data after a flush");

    copy.fill(0);
    endpoint.get(&mut copy, &key, 8, patience)?;
    assert!(copy == data, "the get read other data");

    for expected in 0..100u64 {
        assert_eq!(endpoint.fetch(AtomicOp::Add(1u64), &key, 0, patience)?, expected);
    }

    for lane in endpoint.lanes()? {
        let (name, messages) = (lane.transport, lane.counters.messages);
        println!(
            "A put, a get and 100 atomics came out right, in {messages} messages over {name}."
        );
    }
    endpoint.close(patience)
}

#[test]
fn workers_put_get_and_add_over_channels() {
    main().unwrap();
}
