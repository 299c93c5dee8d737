//! A receiver of reports that keeps them all.

use std::{
    collections::BTreeMap,
    sync::atomic::{Ordering, fence},
};

use crate::{
    ConnId, Consumed, Error, Events, Header, InboundId, MIN_MESSAGE, Part, RECORD_ALIGN,
    RECORD_MARK, Route, Token, View, ViewMut,
};

/// The room that successive calls of a `fill` get, so that pieces end at awkward places.
const ROOMS: [usize; 5] = [1, 4099, usize::MAX, 63, usize::MAX];

/// The tag under which a record is reported.
pub(super) const RECORD_TAG: u64 = u64::MAX;

/// The first word of one of the kit's records, which `len` bytes of payload follow.
pub(super) fn record_word(arg: u32, len: usize) -> u64 {
    u64::from(arg) << 32 | (len as u64) << 1 | RECORD_MARK
}

pub(super) fn record_size(len: usize) -> usize {
    (8 + len).next_multiple_of(RECORD_ALIGN)
}

/// One report: each variant is the call of [`Events`] with the same name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// [`Events::connected`].
    Connected(ConnId),
    /// [`Events::withdrawn`].
    Withdrawn(ConnId),
    /// [`Events::closed`].
    Closed(ConnId),
    /// [`Events::failed`].
    Failed(ConnId, Error),
    /// [`Events::released`].
    Released(ConnId),
    /// [`Events::completed`].
    Completed(ConnId, Token),
    /// [`Events::fetched`].
    Fetched(ConnId, Token, Vec<u8>),
    /// [`Events::iface_flushed`].
    IfaceFlushed(Token),
    /// [`Events::acknowledged`].
    Acknowledged(ConnId, u64),
    /// [`Events::resumed`].
    Resumed(Route),
    /// [`Events::accepted`].
    Accepted(InboundId),
    /// [`Events::lost`].
    Lost(InboundId),
    /// [`Events::message`], or the last [`Events::part`] of a message.
    Message(InboundId, Header, Vec<u8>),
    /// [`Events::reply`], or the last [`Events::part`] of a reply.
    Reply(ConnId, Header, Vec<u8>),
}

impl Event {
    /// The route that the report names, if any.
    pub fn route(&self) -> Option<Route> {
        match *self {
            Self::Connected(conn)
            | Self::Withdrawn(conn)
            | Self::Closed(conn)
            | Self::Failed(conn, _)
            | Self::Released(conn)
            | Self::Completed(conn, _)
            | Self::Fetched(conn, ..)
            | Self::Acknowledged(conn, _)
            | Self::Reply(conn, ..) => Some(Route::Outgoing(conn)),
            Self::Accepted(inbound) | Self::Lost(inbound) | Self::Message(inbound, ..) => {
                Some(Route::Incoming(inbound))
            }
            Self::Resumed(route) => Some(route),
            Self::IfaceFlushed(_) => None,
        }
    }

    /// As `Debug`, but with payloads cut short.
    pub(super) fn summary(&self) -> String {
        match self {
            Self::Message(from, header, data) => {
                format!("Message({from:?}, {header:?}, {} bytes)", data.len())
            }
            Self::Reply(conn, header, data) => {
                format!("Reply({conn:?}, {header:?}, {} bytes)", data.len())
            }
            Self::Fetched(conn, token, data) => {
                format!("Fetched({conn:?}, {token:?}, {} bytes)", data.len())
            }
            other => format!("{other:?}"),
        }
    }
}

/// An [`Events`] that keeps every report, for a transport's tests.
///
/// It puts the pieces of [`Events::part`] together, offers each `fill` a different amount of room,
/// and panics if the transport breaks that call's rules.
///
/// It takes a record's first word as `arg << 32 | len << 1 | RECORD_MARK`, with `len` bytes of
/// payload behind it, and keeps the record as a message or reply whose tag is `u64::MAX`.
#[derive(Debug, Default)]
pub struct Recorder {
    events: Vec<Event>,
    /// Where in `events` the messages or replies of each route are.
    deliveries: BTreeMap<Route, Vec<usize>>,
    unfinished: BTreeMap<Route, Unfinished>,
    fills: usize,
    /// What `records` says has been applied.
    pub(super) applied: u64,
}

#[derive(Debug)]
struct Unfinished {
    header: Header,
    payload: Vec<u8>,
    filled: usize,
}

impl Recorder {
    /// The reports so far, oldest first.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// Takes the reports so far out.
    pub fn take(&mut self) -> Vec<Event> {
        self.deliveries.clear();
        std::mem::take(&mut self.events)
    }

    /// The messages that came in on an incoming route, or the replies on an outgoing one.
    pub fn received(&self, route: Route) -> impl ExactSizeIterator<Item = (Header, &[u8])> {
        let indices = self.deliveries.get(&route).map_or(&[][..], Vec::as_slice);
        indices.iter().map(|&index| match &self.events[index] {
            Event::Message(_, header, data) | Event::Reply(_, header, data) => (*header, &data[..]),
            _ => unreachable!("only deliveries are indexed"),
        })
    }

    /// Empties [`received`](Self::received) for a route, and drops a payload that has come in part.
    /// Call it before a [`ConnId`] is reused; `accepted` does it for an [`InboundId`].
    pub fn forget(&mut self, route: Route) {
        self.deliveries.remove(&route);
        self.unfinished.remove(&route);
    }

    /// How often a `fill` has been called.
    pub(super) fn fills(&self) -> usize {
        self.fills
    }

    fn deliver(&mut self, route: Route, header: Header, payload: Vec<u8>) {
        assert!(
            !self.unfinished.contains_key(&route),
            "{route:?} delivered something else between the parts of one payload"
        );
        self.deliveries.entry(route).or_default().push(self.events.len());
        self.events.push(match route {
            Route::Incoming(from) => Event::Message(from, header, payload),
            Route::Outgoing(conn) => Event::Reply(conn, header, payload),
        });
    }
}

impl Events for Recorder {
    fn connected(&mut self, conn: ConnId) {
        self.events.push(Event::Connected(conn));
    }

    fn withdrawn(&mut self, conn: ConnId) {
        self.events.push(Event::Withdrawn(conn));
    }

    fn closed(&mut self, conn: ConnId) {
        self.events.push(Event::Closed(conn));
    }

    fn failed(&mut self, conn: ConnId, error: Error) {
        self.events.push(Event::Failed(conn, error));
    }

    fn released(&mut self, conn: ConnId) {
        self.events.push(Event::Released(conn));
    }

    fn completed(&mut self, conn: ConnId, token: Token) {
        self.events.push(Event::Completed(conn, token));
    }

    fn fetched(&mut self, conn: ConnId, token: Token, data: View<'_>) {
        self.events.push(Event::Fetched(conn, token, data.to_vec()));
    }

    fn iface_flushed(&mut self, token: Token) {
        self.events.push(Event::IfaceFlushed(token));
    }

    fn acknowledged(&mut self, conn: ConnId, count: u64) {
        self.events.push(Event::Acknowledged(conn, count));
    }

    fn resumed(&mut self, route: Route) {
        self.events.push(Event::Resumed(route));
    }

    fn accepted(&mut self, inbound: InboundId) {
        self.forget(Route::Incoming(inbound));
        self.events.push(Event::Accepted(inbound));
    }

    fn lost(&mut self, inbound: InboundId) {
        self.events.push(Event::Lost(inbound));
    }

    fn message(&mut self, from: InboundId, header: Header, payload: View<'_>) {
        self.deliver(Route::Incoming(from), header, payload.to_vec());
    }

    fn reply(&mut self, conn: ConnId, header: Header, payload: View<'_>) {
        self.deliver(Route::Outgoing(conn), header, payload.to_vec());
    }

    fn records(&mut self, route: Route, records: View<'_>) -> Consumed {
        assert!(records.as_ptr().addr().is_multiple_of(RECORD_ALIGN), "records are misaligned");
        let mut done = 0;
        while let Some(first) = records.chunk(done, 8).to_array().map(u64::from_ne_bytes)
            && first & RECORD_MARK != 0
        {
            // Pairs with the sender's store of that word.
            fence(Ordering::Acquire);
            let len = (first as u32 >> 1) as usize;
            let Some(record) = records.get(done, record_size(len)) else { break };
            let header = Header { tag: RECORD_TAG, arg: first >> 32 };
            self.deliver(route, header, record.chunk(8, len).to_vec());
            done += record.len();
        }
        Consumed { len: done, applied: self.applied }
    }

    fn part(
        &mut self,
        route: Route,
        header: Header,
        part: Part,
        fill: &mut dyn FnMut(ViewMut<'_>) -> usize,
    ) {
        assert!(part.total > MIN_MESSAGE, "a payload of {} bytes came in parts", part.total);
        let mut so_far = self.unfinished.remove(&route).unwrap_or_else(|| Unfinished {
            header,
            payload: vec![0; part.total],
            filled: 0,
        });
        assert_eq!(
            (header, part),
            (so_far.header, Part { offset: so_far.filled, total: so_far.payload.len() }),
            "a part on {route:?} doesn't continue the one before"
        );
        let room = ROOMS[self.fills % ROOMS.len()];
        let room = ViewMut::from(&mut so_far.payload[..]).chunk(part.offset, room);
        self.fills += 1;
        let written = fill(room);
        assert!(written <= room.len(), "`fill` claims {written} bytes in room for {}", room.len());
        so_far.filled += written;
        if so_far.filled == part.total {
            self.deliver(route, header, so_far.payload);
        } else {
            self.unfinished.insert(route, so_far);
        }
    }
}
