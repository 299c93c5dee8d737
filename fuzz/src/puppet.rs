//! A transport whose peer says whatever it is told to, and drops all that it is sent.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, atomic::AtomicU64},
};

use rucx::transport::{
    Capabilities, ConnId, Connect, Disconnect, Domain, Events, Flush, FlushScope, Header,
    InboundId, MIN_MESSAGE, Part, Post, Result, Route, Setup, Shelf, Token, Transport, View,
    ViewMut, Window,
};

pub const MAX_MESSAGE: usize = 1024;
const MAX_RECORD: usize = 512;

static ATTENTION: AtomicU64 = AtomicU64::new(0);

/// What the peer does next.
pub enum Report {
    Accepted(InboundId),
    Lost(InboundId),
    Closed(ConnId),
    Acknowledged(ConnId, u64),
    /// A message or reply: whole, or if it is long enough in parts of `step` bytes.
    Message {
        route: Route,
        header: Header,
        payload: Vec<u8>,
        step: usize,
    },
    Records(Route, Vec<u8>),
    /// A new shelf, which starts with these bytes.
    Shelf(Route, Vec<u8>),
}

/// A chunk that is freed with its last pin, so that a sanitizer sees a late read.
struct Chunk(Vec<u8>);

// SAFETY: nothing writes to it.
unsafe impl Shelf for Chunk {
    fn memory(&self) -> View<'_> {
        self.0[..].into()
    }

    fn release(&self, place: u32, len: usize) {
        assert!(place as usize + len <= self.0.len());
    }

    fn pin(&self, _: u32) -> bool {
        true
    }

    fn unpin(&self, _: u32) {}
}

#[derive(Clone)]
pub struct Puppet {
    capabilities: Capabilities,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    reports: VecDeque<Report>,
    is_full: bool,
    /// Each is freed as soon as it is over, so that a sanitizer sees a late write.
    windows: HashMap<Route, Vec<u128>>,
    dialled: Vec<ConnId>,
}

impl Puppet {
    pub fn new(has_windows: bool, carries_acknowledgements: bool) -> Self {
        let mut capabilities = Capabilities::default();
        capabilities.max_message = MAX_MESSAGE;
        capabilities.max_record = if has_windows { MAX_RECORD } else { 0 };
        capabilities.carries_acknowledgements = carries_acknowledgements;
        Self { capabilities, state: Arc::default() }
    }

    pub fn report(&self, report: Report) {
        self.state.lock().unwrap().reports.push_back(report);
    }

    pub fn toggle_full(&self) {
        self.state.lock().unwrap().is_full ^= true;
    }

    /// The connections that the worker has now.
    pub fn dialled(&self) -> Vec<ConnId> {
        self.state.lock().unwrap().dialled.clone()
    }

    fn end_window(&self, route: Route) {
        self.state.lock().unwrap().windows.remove(&route);
    }

    fn post(&self, route: Route, payload: View<'_>) -> Result<Post> {
        assert!(payload.to_vec().len() <= MAX_MESSAGE);
        self.end_window(route);
        Ok(if self.state.lock().unwrap().is_full { Post::Full } else { Post::Accepted })
    }

    fn deliver(&self, report: Report, events: &mut dyn Events) {
        match report {
            Report::Accepted(inbound) => events.accepted(inbound),
            Report::Lost(inbound) => {
                self.end_window(Route::Incoming(inbound));
                events.lost(inbound);
            }
            Report::Closed(conn) => {
                self.end_window(Route::Outgoing(conn));
                events.closed(conn);
            }
            Report::Acknowledged(conn, count) => events.acknowledged(conn, count),
            Report::Message { route, header, payload, step } => {
                deliver_message(events, route, header, &payload, step)
            }
            Report::Shelf(route, mut bytes) => {
                bytes.resize(<dyn Shelf>::CHUNK, 0);
                events.shelf(route, Arc::new(Chunk(bytes)));
            }
            Report::Records(route, bytes) => {
                let mut aligned = vec![0u128; bytes.len().div_ceil(16)];
                // SAFETY: the vector has that many bytes, and outlives the view.
                let view = unsafe { ViewMut::from_raw(aligned.as_mut_ptr().cast(), bytes.len()) };
                view.copy_from(bytes[..].into());
                let consumed = events.records(route, view.view()).len;
                assert!(consumed <= bytes.len() && consumed.is_multiple_of(16));
            }
        }
    }
}

fn deliver_message(
    events: &mut dyn Events,
    route: Route,
    header: Header,
    payload: &[u8],
    step: usize,
) {
    let mut part = Part { offset: 0, total: payload.len() };
    match route {
        _ if step > 0 && part.total > MIN_MESSAGE => {
            while part.offset < part.total {
                let before = part;
                events.part(route, header, before, &mut |into| {
                    assert!((1..=part.total - part.offset).contains(&into.len()));
                    let len = step.min(into.len());
                    into.chunk(0, len).copy_from(payload[part.offset..][..len].into());
                    part.offset += len;
                    len
                });
                assert!(part.offset > before.offset, "`fill` wasn't called");
            }
        }
        Route::Incoming(inbound) => events.message(inbound, header, payload.into()),
        Route::Outgoing(conn) => events.reply(conn, header, payload.into()),
    }
}

impl std::fmt::Debug for Puppet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Puppet")
    }
}

// SAFETY: it registers nothing.
unsafe impl Domain for Puppet {
    fn name(&self) -> &str {
        "puppet"
    }

    fn device(&self) -> &str {
        "input"
    }

    fn open(&self, _: &Setup) -> Result<Box<dyn Transport>> {
        Ok(Box::new(self.clone()))
    }
}

// SAFETY: it takes no loans.
unsafe impl Transport for Puppet {
    fn capabilities(&self) -> Capabilities {
        self.capabilities.clone()
    }

    fn address(&self) -> Vec<u8> {
        vec![1]
    }

    fn reaches(&self, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn connect(&mut self, conn: ConnId, _: &[u8]) -> Result<Connect> {
        self.state.lock().unwrap().dialled.push(conn);
        Ok(Connect::Ready)
    }

    fn disconnect(&mut self, conn: ConnId) -> Disconnect {
        self.end_window(Route::Outgoing(conn));
        self.state.lock().unwrap().dialled.retain(|&other| other != conn);
        Disconnect::Released
    }

    fn evict(&mut self, inbound: InboundId) {
        self.end_window(Route::Incoming(inbound));
    }

    fn progress(&mut self, events: &mut dyn Events) -> usize {
        let reports = std::mem::take(&mut self.state.lock().unwrap().reports);
        reports.into_iter().map(|report| self.deliver(report, events)).count()
    }

    fn flush(&mut self, _: ConnId, _: FlushScope, _: Token) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn flush_iface(&mut self, _: FlushScope, _: Option<Token>) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn send(&mut self, conn: ConnId, _: Header, payload: View<'_>) -> Result<Post> {
        self.post(Route::Outgoing(conn), payload)
    }

    fn reply(&mut self, to: InboundId, _: Header, payload: View<'_>) -> Result<Post> {
        self.post(Route::Incoming(to), payload)
    }

    fn window(&mut self, route: Route, len: usize) -> Result<Option<Window>> {
        assert!(len <= MAX_RECORD);
        if self.post(route, View::EMPTY)? == Post::Full {
            return Ok(None);
        }
        let windows = &mut self.state.lock().unwrap().windows;
        let room = windows.entry(route).or_insert(vec![0; len.div_ceil(16) + 4]);
        // SAFETY: the room is aligned as a `u128` is, and is kept until the window is over.
        Ok(Some(unsafe {
            Window::new(ViewMut::from_raw(room.as_mut_ptr().cast(), 16 * room.len()), &ATTENTION, 1)
        }))
    }
}
