//! The sending half of a connection that carries records: room, positions and acknowledgements.
//!
//! A transport with windows has each record as soon as it is written. For any other, records collect
//! in a buffer that goes as one message.

mod acknowledgements;
mod departure;
mod long;
mod run;
mod run_predictor;

use std::collections::VecDeque;

use uct_core::{ConnId, RECORD_ALIGN, Route, Transport, View};

pub(crate) use self::run::MAX_RUN;
use self::run_predictor::RunPredictor;
use super::{Ifaces, LaneCounters, accepted, iface::Waiting, room::Room};
use crate::{
    error::{Error, Result},
    request::RequestId,
    wire::{HEAD_LEN, Head, Kind, MAX_ARG, MAX_BATCH, MAX_RECORD, RegionId, record_size},
};

/// How many acknowledgements are asked for in advance, and not needed, before that stops.
const EAGER_ASKS: u8 = 8;
/// The peer starts on this much of a run. Later batches are longer, which saves system calls.
const FIRST_BATCH: usize = 63 << 10;
const MAX_SPARE_BUFFERS: usize = 128;
/// A transport may report acknowledgements late, so it is asked for one after this many messages.
const MAX_UNREPORTED: usize = 1024;

/// What waits for an operation's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Class {
    /// Only flushes do: a tagged message, or bytes of a stream.
    Unordered = 1,
    /// Fences do too.
    Ordered = 2,
}

/// Where a link without windows stands since the last poll or flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Hold {
    Idle,
    SentOne,
    Gathering,
}

pub(crate) struct Link {
    room: Room,
    /// The longest payload of a record, and the longest for which a shelf isn't tried first.
    max_payload: usize,
    max_short: usize,
    /// The region that the peer takes records to mean.
    region: RegionId,
    /// The position after the last operation of each class.
    last_ordered: u64,
    last_unordered: u64,
    acknowledged: u64,
    /// The highest position whose acknowledgement will come with no more asking.
    asked: u64,
    /// How many operations, or pieces of them, have been written.
    pieces: u64,
    counters: LaneCounters,

    iface: usize,
    route: Route,
    /// The endpoint that has this link.
    conn: ConnId,
    waiting: Waiting,
    /// Why it is over.
    error: Option<Error>,
    has_windows: bool,
    is_loopback: bool,
    is_bypassable: bool,
    /// The transport acknowledges what this end receives, or what it sends.
    gives_counts: bool,
    gets_counts: bool,
    max_message: usize,
    min_piece: usize,

    hold: Hold,
    run_predictor: RunPredictor,
    /// The next poll will advance the endpoint.
    is_deferred: bool,
    /// The transport may be holding messages back, or have some that a request waits to see leave.
    has_unpushed: bool,
    /// The transport has yet to be told that an acknowledgement is waited for.
    awaits_when_connected: bool,
    /// Requests that end when a position has left the process.
    departures: VecDeque<(u64, RequestId)>,
    /// Where acknowledgements count the transport's messages: how many have been, and the position
    /// after each of the others.
    messages_acknowledged: u64,
    message_ends: VecDeque<u64>,
    /// While above zero, a lone operation asks for its acknowledgement, as a flush is likely to
    /// follow. That saves the flush a message, and would cost a ping-pong one.
    eager_asks: u8,
    last_lone: u64,
}

impl Link {
    pub(crate) fn new(iface: usize, route: Route, conn: ConnId, ifaces: &Ifaces) -> Self {
        let caps = &ifaces.list()[iface].caps;
        let (has_windows, max_message) = (caps.max_record > 0, caps.max_message);
        let max_record = if has_windows { caps.max_record } else { max_message }.min(MAX_RECORD);
        // Room is left for the record that names its region.
        let max_payload = (max_record & !(RECORD_ALIGN - 1)) - record_size(8) - HEAD_LEN;
        Self {
            room: Room::closed(0),
            max_payload,
            max_short: if has_windows { max_payload.min(long::MAX_SHORT) } else { max_payload },
            region: RegionId::NONE,
            last_ordered: 0,
            last_unordered: 0,
            acknowledged: 0,
            asked: 0,
            pieces: 0,
            counters: LaneCounters::default(),
            iface,
            route,
            conn,
            waiting: Waiting::No,
            error: None,
            has_windows,
            is_loopback: caps.loopback,
            is_bypassable: caps.loopback && caps.bypassable,
            gives_counts: caps.carries_acknowledgements && matches!(route, Route::Incoming(_)),
            gets_counts: caps.carries_acknowledgements && matches!(route, Route::Outgoing(_)),
            max_message,
            min_piece: if caps.min_piece == 0 { max_message } else { caps.min_piece },
            hold: Hold::Idle,
            run_predictor: RunPredictor::new(),
            is_deferred: false,
            has_unpushed: false,
            awaits_when_connected: false,
            departures: VecDeque::new(),
            messages_acknowledged: 0,
            message_ends: VecDeque::new(),
            // One shows whether flushes follow. Many peers exchange only a few messages.
            eager_asks: 1,
            last_lone: 0,
        }
    }

    pub(crate) fn iface(&self) -> usize {
        self.iface
    }

    pub(crate) fn route(&self) -> Route {
        self.route
    }

    pub(crate) fn conn(&self) -> ConnId {
        self.conn
    }

    pub(crate) fn move_to(&mut self, conn: ConnId) {
        self.conn = conn;
    }

    pub(crate) fn has_windows(&self) -> bool {
        self.has_windows
    }

    /// Whether the peer is this worker, and RMA and messages need no record.
    pub(crate) fn is_bypassable(&self) -> bool {
        self.is_bypassable
    }

    /// Whether what is written reaches the peer with nothing more for this worker to do.
    pub(crate) fn is_flowing(&self) -> bool {
        !self.is_stalled() && !self.is_loopback
    }

    pub(crate) fn gives_counts(&self) -> bool {
        self.gives_counts
    }

    pub(crate) fn gets_counts(&self) -> bool {
        self.gets_counts
    }

    pub(crate) fn max_payload(&self) -> usize {
        self.max_payload
    }

    pub(crate) fn max_message(&self) -> usize {
        self.max_message
    }

    pub(crate) fn counters(&self) -> LaneCounters {
        let messages = if self.has_windows { self.pieces } else { self.counters.messages };
        LaneCounters { messages, ..self.counters }
    }

    pub(crate) fn position(&self) -> u64 {
        self.room.position()
    }

    /// Where the next record will be written, or zero.
    pub(crate) fn next_address(&self) -> usize {
        self.room.next_address()
    }

    pub(crate) fn last_ordered(&self) -> u64 {
        self.last_ordered
    }

    pub(crate) fn last_operation(&self) -> u64 {
        self.last_ordered.max(self.last_unordered)
    }

    pub(crate) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Whether it is connected, and stalled.
    pub(crate) fn lacks_room(&self) -> bool {
        self.is_stalled() && self.waiting != Waiting::ForConnection
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.waiting != Waiting::No
    }
}

/// Writing.
impl Link {
    /// Whether there is room for a record with `len` bytes of payload, behind one that names a region.
    pub(crate) fn fits(&self, len: usize) -> bool {
        len <= self.max_payload && HEAD_LEN + len + record_size(8) <= self.room.left()
    }

    /// The same with no record before it, for a payload that a shelf wouldn't take better.
    pub(crate) fn fits_alone(&self, len: usize) -> bool {
        len <= self.max_short && record_size(len) <= self.room.left()
    }

    /// Sees to it that `len`, at most `max_payload`, fits; unless the transport is full.
    #[inline]
    pub(crate) fn reserve(&mut self, len: usize, ifaces: &mut Ifaces) -> Result<bool> {
        if self.fits(len) { Ok(true) } else { self.renew(len, ifaces) }
    }

    #[inline(never)]
    fn renew(&mut self, len: usize, ifaces: &mut Ifaces) -> Result<bool> {
        debug_assert!(len <= self.max_payload);
        let is_full = !self.room.written().is_empty();
        if self.error.is_some() || !self.vacate(ifaces)? {
            return Ok(false);
        }
        if self.has_windows {
            let (route, size) = (self.route, record_size(len) + record_size(8));
            let window = self.attempt(ifaces, |transport| transport.window(route, size))?;
            window.inspect(|window| self.room.open_window(window));
        } else {
            // Behind a payload out of line, the transport goes on gathering.
            if is_full && self.hold == Hold::Gathering && self.push_transport(ifaces)? {
                ifaces.timer.postpone();
                // Only the next push ends their requests, and nothing more may be written before it.
                self.has_unpushed = !self.departures.is_empty();
            }
            let most =
                if is_full && self.hold == Hold::Gathering { MAX_BATCH } else { FIRST_BATCH };
            self.room
                .open_buffer(ifaces.spare.pop().unwrap_or_default(), self.max_message.min(most));
            self.room.set_holding(self.hold == Hold::Gathering);
        }
        Ok(self.fits(len))
    }

    /// Gives the transport what has been written, and closes the room; unless the transport is full.
    fn vacate(&mut self, ifaces: &mut Ifaces) -> Result<bool> {
        if self.has_windows {
            if self.is_stalled() || ifaces.transport(self.iface).is_none() {
                return Ok(false);
            }
            self.commit(ifaces);
        } else if !self.room.written().is_empty() {
            let (place, route, batch) = (self.place(), self.route, self.room.written());
            let post = |it: &mut dyn Transport| send(it, route, Head::bare(Kind::Batch), batch);
            let posted = ifaces.attempt(place, &mut self.waiting, post);
            if self.note(posted)?.is_none() {
                return Ok(false);
            }
            self.count_message(ifaces);
        }
        if let Some(buffer) = self.room.close(0).filter(|_| ifaces.spare.len() < MAX_SPARE_BUFFERS)
        {
            ifaces.spare.push(buffer);
        }
        Ok(true)
    }

    #[inline]
    fn commit(&mut self, ifaces: &mut Ifaces) {
        let len = self.room.written().len();
        if len > 0 && ifaces.watched.commit(self.iface, self.route, len) {
            self.room.mark_committed();
        }
    }

    fn count_message(&mut self, ifaces: &mut Ifaces) {
        self.has_unpushed = true;
        if self.has_windows {
            return;
        }
        self.counters.messages += 1;
        if self.gets_counts() {
            self.message_ends.push_back(self.position());
            if self.message_ends.len().is_multiple_of(MAX_UNREPORTED) {
                self.await_count(ifaces);
            }
        }
    }

    fn place(&self) -> (usize, Route, ConnId) {
        (self.iface, self.route, self.conn)
    }

    #[inline]
    fn attempt<T>(
        &mut self,
        ifaces: &mut Ifaces,
        post: impl FnMut(&mut dyn Transport) -> uct_core::Result<Option<T>>,
    ) -> Result<Option<T>> {
        let posted = ifaces.attempt(self.place(), &mut self.waiting, post);
        self.note(posted)
    }

    #[inline]
    fn note<T>(&mut self, posted: Result<Option<T>>) -> Result<Option<T>> {
        match &posted {
            Ok(None) => self.counters.stalls += u64::from(self.is_stalled()),
            Ok(Some(_)) => {}
            Err(error) => self.fail(error.clone()),
        }
        posted
    }

    /// Writes a record that fits.
    #[inline]
    pub(crate) fn append(&mut self, head: Head, payload: View<'_>) {
        self.room.append(head, View::EMPTY, 0, payload);
    }

    /// The same for a payload of two parts, of which the first is padded to `at` bytes.
    #[inline]
    pub(crate) fn append_behind(
        &mut self,
        head: Head,
        first: View<'_>,
        at: usize,
        second: View<'_>,
    ) {
        self.room.append(head, first, at, second);
    }

    /// The same for a payload of one word.
    #[inline]
    pub(crate) fn append_word(&mut self, head: Head, word: u64) {
        self.room.append_word(head, word);
    }

    /// Has the next records mean `region`, unless that needs more room than is open.
    #[inline]
    pub(crate) fn select(&mut self, region: RegionId) -> bool {
        if self.region != region {
            if self.room.left() < record_size(8) {
                return false;
            }
            self.region = region;
            self.room.append_word(Head::bare(Kind::Region), region.bits());
        }
        true
    }

    /// Whether it has carried any RMA.
    pub(crate) fn has_selected(&self) -> bool {
        self.region != RegionId::NONE
    }

    /// As [`select`](Self::select), unless the transport is full.
    #[inline]
    pub(crate) fn try_select(&mut self, region: RegionId, ifaces: &mut Ifaces) -> Result<bool> {
        Ok(self.select(region) || (self.reserve(0, ifaces)? && self.select(region)))
    }

    /// Writes up to `max_message` bytes as a record, to the shelf or out of line; if there is room.
    #[inline]
    pub(crate) fn write(
        &mut self,
        head: Head,
        payload: View<'_>,
        ifaces: &mut Ifaces,
    ) -> Result<bool> {
        match payload.len() > self.max_short || head.arg > MAX_ARG {
            true => self.write_long(head, payload, ifaces),
            false => self.write_record(head, payload, ifaces),
        }
    }

    #[inline]
    fn write_record(&mut self, head: Head, payload: View<'_>, ifaces: &mut Ifaces) -> Result<bool> {
        let has_room = self.reserve(payload.len(), ifaces)?;
        if has_room {
            self.append(head, payload);
        }
        Ok(has_room)
    }

    pub(crate) fn write_words<const N: usize>(
        &mut self,
        head: Head,
        words: [u64; N],
        ifaces: &mut Ifaces,
    ) -> Result<bool> {
        self.write(head, words.map(u64::to_le_bytes).as_flattened().into(), ifaces)
    }

    /// What was written last is an operation, or a piece of one, that moves `bytes`.
    #[inline]
    pub(crate) fn mark(&mut self, class: Class, bytes: usize) {
        match class {
            Class::Ordered => self.last_ordered = self.position(),
            Class::Unordered => self.last_unordered = self.position(),
        }
        self.pieces += 1;
        self.count_bytes(bytes);
    }

    pub(crate) fn count_bytes(&mut self, bytes: usize) {
        self.counters.bytes += bytes as u64;
    }

    /// What was written last will be answered, which acknowledges it.
    pub(crate) fn expect_reply(&mut self) {
        self.asked = self.position();
    }
}

#[inline]
fn send(
    transport: &mut dyn Transport,
    route: Route,
    head: Head,
    payload: View<'_>,
) -> uct_core::Result<Option<()>> {
    Ok(accepted(match route {
        Route::Outgoing(conn) => transport.send(conn, head.header(), payload)?,
        Route::Incoming(inbound) => transport.reply(inbound, head.header(), payload)?,
    }))
}
