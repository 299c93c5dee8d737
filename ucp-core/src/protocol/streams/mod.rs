//! Byte streams between paired endpoints, at the receiving end.

mod pairs;
mod unread;

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use slab::Slab;
use uct_core::{ConnId, ErrorKind, ViewMut};

pub(crate) use self::pairs::Pair;
use self::{pairs::Pairs, unread::Unread};
use super::{Payload, Receive, Store};
use crate::{
    error::{Error, Result},
    request::{Ending, RequestId, Requests},
    wire::Refusal,
};

/// The largest multiple of `unit` in `len`. Most need no division.
fn whole_units(len: usize, unit: usize) -> usize {
    if unit == 1 || unit == len { len } else { len - len % unit }
}

fn cut_short() -> Error {
    Error::new(ErrorKind::PeerLost, "the peer left with its stream unfinished")
}

pub(crate) struct StreamReceive {
    receive: Receive,
    /// It ends with any multiple of this many bytes but zero.
    unit: usize,
    received: usize,
}

impl StreamReceive {
    pub(crate) fn new(receive: Receive, unit: usize) -> Self {
        let unit = unit.min(receive.cursor.len()).max(1);
        Self { receive, unit, received: 0 }
    }

    /// How many of `available` bytes it takes: whole units, or all that there is of one.
    fn wants(&self, available: usize) -> usize {
        let total = self.received + available.min(self.receive.cursor.len());
        (if total < self.unit { total } else { whole_units(total, self.unit) }) - self.received
    }

    #[inline(always)]
    fn take(&mut self, payload: &mut Payload<'_>, requests: &mut Requests) -> Result<()> {
        let (taken, outcome) = payload.write_at(&mut self.receive.cursor, requests.may_call());
        self.received += taken;
        requests.mark_begun(Some(self.receive.request).filter(|_| taken > 0));
        outcome
    }

    fn is_satisfied(&self) -> bool {
        self.receive.cursor.len() == 0
            || (self.received > 0 && whole_units(self.received, self.unit) == self.received)
    }

    #[inline(always)]
    fn finish(self, outcome: Result<()>, requests: &mut Requests) {
        let Receive { request, mut cursor } = self.receive;
        requests.set_value(request, self.received as u64, 0);
        // Even a failed one has its bytes, and a packer may have yet to take some.
        let unpacked = if requests.may_call() { cursor.unpack_rest() } else { Ok(()) };
        requests.end_receive(request, cursor, outcome.and(unpacked));
    }
}

#[derive(Default)]
struct Stream {
    unread: Unread,
    receives: VecDeque<StreamReceive>,
    /// What receives get once the bytes have run out.
    end: Option<Error>,
    /// How its writer's connection has ended, if it has.
    had_goodbye: Option<bool>,
    /// Its number among those that are ready, if it is one.
    announced: Option<u64>,
    /// Its bytes aren't lent until the program has heard of its last receive, which has earlier ones.
    last_receive: Ending,
    /// The connection whose writer gets no credit while bytes are unread here, and the store is full.
    starved: Option<ConnId>,
}

impl Stream {
    #[inline(always)]
    fn finish_first(&mut self, outcome: Result<()>, requests: &mut Requests) {
        if let Some(receive) = self.receives.pop_front() {
            receive.finish(outcome, requests);
            self.last_receive = requests.last_ending();
        }
    }

    /// After bytes have been taken from `unread`.
    #[inline]
    fn resume_writer(&mut self, store: &mut Store) {
        if let Some(conn) = self.starved.take_if(|_| self.unread.len() == 0) {
            store.resume(conn);
        }
    }

    /// Gives the receives what has arrived for them.
    fn drain(&mut self, store: &mut Store, requests: &mut Requests) {
        while let Some(receive) = self.receives.front_mut() {
            let (mut wanted, mut outcome) = (receive.wants(self.unread.len()), Ok(()));
            while let (1.., Some(bytes), Ok(())) = (wanted, self.unread.front(), &outcome) {
                let len = wanted.min(bytes.len());
                outcome = receive.take(&mut Payload::arrived(bytes[..len].into()), requests);
                self.unread.skip(len, store);
                wanted -= len;
            }
            if outcome.is_ok() && !receive.is_satisfied() {
                let Some(end) = &self.end else { break };
                outcome = Err(end.clone());
            }
            self.finish_first(outcome, requests);
        }
        self.resume_writer(store);
    }
}

#[derive(Default)]
pub(crate) struct Streams {
    pub(crate) pairs: Pairs,
    all: Slab<Stream>,
    places: HashMap<Pair, usize>,
    /// The one that was last opened, which spares a run of calls their searches.
    last: Option<(Pair, usize)>,
    /// Those that have had bytes left over since they were last polled, numbered as they did. So a busy one
    /// starves no other.
    ready: BTreeMap<u64, Pair>,
}

impl Streams {
    #[inline(always)]
    fn place(&self, pair: Pair) -> Option<usize> {
        match self.last {
            Some((last, place)) if last == pair => Some(place),
            _ => self.places.get(&pair).copied(),
        }
    }

    #[inline]
    fn get(&mut self, pair: Pair) -> Option<&mut Stream> {
        self.place(pair).map(|place| &mut self.all[place])
    }

    /// An endpoint that has been closed has none.
    #[inline]
    fn get_or_open(&mut self, pair: Pair) -> Option<&mut Stream> {
        let place = self.place(pair).or_else(|| self.insert(pair))?;
        self.last = Some((pair, place));
        Some(&mut self.all[place])
    }

    #[cold]
    fn insert(&mut self, pair: Pair) -> Option<usize> {
        let place = (!self.pairs.is_closed(pair)).then(|| self.all.insert(Stream::default()))?;
        self.places.insert(pair, place);
        Some(place)
    }

    #[inline(always)]
    pub(super) fn on_bytes(
        &mut self,
        pair: Pair,
        payload: &mut Payload<'_>,
        store: &mut Store,
        requests: &mut Requests,
    ) -> Result<(), Refusal> {
        let Some(stream) = self.get_or_open(pair) else {
            payload.discard();
            return Ok(());
        };
        // Straight into a receive, unless the bytes might end in the middle of a unit.
        while let Some(receive) = stream.receives.front_mut().filter(|_| payload.is_open())
            && (receive.unit == 1
                || receive.unit == receive.received + receive.receive.cursor.len())
        {
            let outcome = receive.take(payload, requests);
            if outcome.is_err() || receive.is_satisfied() {
                stream.finish_first(outcome, requests);
            }
        }
        if !payload.is_open() {
            return Ok(());
        }
        stream.unread.append(payload, store)?;
        if !stream.receives.is_empty() {
            stream.drain(store, requests);
        }
        if stream.announced.is_none() {
            self.announce(pair);
        }
        Ok(())
    }

    /// Has [`next_ready`](Self::next_ready) name the stream, if bytes wait in it.
    #[inline(never)]
    pub(crate) fn announce(&mut self, pair: Pair) {
        let number = self.ready.last_key_value().map_or(0, |(last, _)| last + 1);
        let is_due = |it: &&mut Stream| it.unread.len() > 0 && it.announced.is_none();
        if let Some(stream) = self.get(pair).filter(is_due) {
            stream.announced = Some(number);
            self.ready.insert(number, pair);
        }
    }

    pub(crate) fn next_ready(&mut self, requests: &mut Requests) -> Option<Pair> {
        for _ in 0..self.ready.len() {
            let (_, pair) = self.ready.pop_first()?;
            let stream = self.get_or_open(pair)?;
            stream.announced = None;
            if stream.unread.len() > 0 && requests.has_told_of(stream.last_receive) {
                return Some(pair);
            }
            self.announce(pair);
        }
        None
    }

    /// While the store is full: whether a writer has to wait, since its bytes are unread. If so, reading the last
    /// of them resumes its connection.
    pub(super) fn starves(&mut self, pair: Pair, conn: ConnId) -> bool {
        let stream = self.get(pair).filter(|it| it.unread.len() > 0);
        stream.map(|it| it.starved = Some(conn)).is_some()
    }

    /// Its sender has said that no more will come.
    pub(super) fn on_end(&mut self, pair: Pair, store: &mut Store, requests: &mut Requests) {
        self.open(pair);
        let error = Error::new(ErrorKind::PeerClosed, "the peer has finished the stream");
        self.end(pair, &error, store, requests);
    }

    /// Its sender has left, with bytes unsent.
    pub(super) fn on_cut(&mut self, pair: Pair, store: &mut Store, requests: &mut Requests) {
        self.open(pair);
        self.end(pair, &cut_short(), store, requests);
    }

    /// Its writer's connection has ended. With no goodbye, a later close of that writer's is no clean end.
    pub(super) fn on_disconnect(&mut self, pair: Pair, had_goodbye: bool) {
        if !had_goodbye && self.may_be_read(pair) {
            self.open(pair);
        }
        self.get(pair).into_iter().for_each(|stream| stream.had_goodbye = Some(had_goodbye));
    }

    /// Whether it is open, and its writer's connection may still bring bytes.
    pub(crate) fn awaits_writer(&mut self, pair: Pair) -> bool {
        self.get(pair).is_some_and(|stream| stream.end.is_none() && stream.had_goodbye.is_none())
    }

    pub(crate) fn has_receives(&mut self, pair: Pair) -> bool {
        self.get(pair).is_some_and(|stream| !stream.receives.is_empty())
    }

    /// Whether bytes wait behind a receive whose end the program has yet to hear of.
    pub(crate) fn is_being_read(&mut self, pair: Pair, requests: &mut Requests) -> bool {
        self.get(pair)
            .is_some_and(|it| it.unread.len() > 0 && !requests.has_told_of(it.last_receive))
    }

    pub(crate) fn exists(&self, pair: Pair) -> bool {
        self.place(pair).is_some()
    }

    /// Whether it has had bytes, or has an endpoint that could read it.
    pub(super) fn may_be_read(&self, pair: Pair) -> bool {
        self.exists(pair) || self.pairs.endpoint_of(pair).is_some()
    }

    pub(crate) fn open(&mut self, pair: Pair) {
        self.get_or_open(pair);
    }

    /// No more will come, if there is such a stream. The first reason stands.
    pub(crate) fn end(
        &mut self,
        pair: Pair,
        error: &Error,
        store: &mut Store,
        requests: &mut Requests,
    ) {
        if let Some(stream) = self.get(pair) {
            let is_cut = stream.had_goodbye == Some(false) && error.kind() == ErrorKind::PeerClosed;
            stream.end.get_or_insert_with(|| if is_cut { cut_short() } else { error.clone() });
            stream.drain(store, requests);
        }
    }

    pub(crate) fn receive(
        &mut self,
        pair: Pair,
        receive: StreamReceive,
        store: &mut Store,
        requests: &mut Requests,
    ) {
        // One with no room never waits: a transport must be given room for a byte at least.
        if receive.is_satisfied() {
            return receive.finish(Ok(()), requests);
        }
        let Some(stream) = self.get_or_open(pair) else {
            let error = Error::new(ErrorKind::Closed, "the stream's endpoint has been closed");
            return receive.finish(Err(error), requests);
        };
        stream.receives.push_back(receive);
        if stream.unread.len() > 0 || stream.end.is_some() {
            stream.drain(store, requests);
        }
    }

    /// Does all of a receive, and says how many bytes it took; if a whole `unit` waits for it.
    #[inline]
    pub(crate) fn copy_unread(
        &mut self,
        pair: Pair,
        (into, unit): (ViewMut<'_>, usize),
        store: &mut Store,
    ) -> Option<usize> {
        let stream = self.get(pair).filter(|it| it.receives.is_empty())?;
        let len = whole_units(stream.unread.len().min(into.len()), unit);
        stream.unread.copy_to(into.chunk(0, len), store);
        stream.resume_writer(store);
        (len > 0).then_some(len)
    }

    /// Takes the oldest bytes that wait, up to the end of the write that they are from.
    pub(crate) fn take_chunk(
        &mut self,
        pair: Pair,
        store: &mut Store,
        requests: &mut Requests,
    ) -> Option<Vec<u8>> {
        let stream = self.get(pair).filter(|it| requests.has_told_of(it.last_receive))?;
        stream.unread.take_piece(store).inspect(|_| stream.resume_writer(store))
    }

    /// Ends a receive that is still waiting, and says whether there was one.
    pub(crate) fn cancel(
        &mut self,
        pair: Pair,
        request: RequestId,
        error: &Error,
        requests: &mut Requests,
    ) -> bool {
        let Some(stream) = self.get(pair) else { return false };
        let at = stream.receives.iter().position(|it| it.receive.request == request);
        let receive = at.and_then(|at| stream.receives.remove(at));
        receive.map(|receive| receive.finish(Err(error.clone()), requests)).is_some()
    }

    /// Nobody will receive from it any more.
    pub(crate) fn close(
        &mut self,
        pair: Pair,
        error: &Error,
        store: &mut Store,
        requests: &mut Requests,
    ) {
        self.end(pair, error, store, requests);
        self.pairs.close(pair);
        if let Some(place) = self.places.remove(&pair) {
            let stream = self.all.remove(place);
            stream.starved.inspect(|&conn| store.resume(conn));
            store.remove(stream.unread.cost());
            self.last = None;
            stream.announced.and_then(|number| self.ready.remove(&number));
        }
    }
}
