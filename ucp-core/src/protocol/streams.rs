//! Byte streams between paired endpoints, at the receiving end.

use std::collections::{BTreeSet, VecDeque};

use foldhash::HashMap;
use uct_core::ErrorKind;

use super::{Payload, Receive, Store};
use crate::{
    error::{Error, Result},
    ids::{EndpointId, PeerId},
    request::{RequestId, Requests},
    wire::{Refusal, WorkerId},
};

/// Short pieces that wait are joined into chunks of about this length.
const CHUNK_LEN: usize = 4 << 10;
/// A chunk with this much room is filled before another is begun, however slowly its bytes come.
const MUCH_ROOM: usize = 64 << 10;

/// Names a pair of endpoints at one of its workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Pair {
    /// This worker's nth endpoint to that worker, whether or not it exists yet.
    Nth(WorkerId, u64),
    /// An endpoint whose partner uses the same connection.
    Endpoint(EndpointId),
    /// A connection that pairs with no endpoint of the program's.
    Peer(PeerId),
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
        (if total < self.unit { total } else { total - total % self.unit }) - self.received
    }

    fn take(&mut self, payload: &mut Payload<'_>, requests: &mut Requests) -> Result<()> {
        let (taken, outcome) = payload.write_at(&mut self.receive.cursor, requests.may_call());
        self.received += taken;
        requests.mark_begun(Some(self.receive.request).filter(|_| taken > 0));
        outcome
    }

    fn is_satisfied(&self) -> bool {
        self.receive.cursor.len() == 0
            || (self.received > 0 && self.received.is_multiple_of(self.unit))
    }

    fn finish(self, outcome: Result<()>, requests: &mut Requests) {
        let Receive { request, cursor } = self.receive;
        requests.set_value(request, self.received as u64, 0);
        // Even a failed one has its bytes, so a packer still gets those that came in the background.
        requests.end_receive(request, cursor, outcome);
    }
}

/// The bytes that nobody has received yet.
#[derive(Default)]
struct Unread {
    chunks: VecDeque<Vec<u8>>,
    /// How much of the first chunk has been received, and how many bytes wait in all.
    skipped: usize,
    len: usize,
    /// The lengths in which those bytes came. None spans two chunks, or two of the sender's writes.
    pieces: VecDeque<usize>,
}

impl Unread {
    fn front(&self) -> Option<&[u8]> {
        self.chunks.front().map(|chunk| &chunk[self.skipped..])
    }

    fn append(&mut self, payload: &mut Payload<'_>, store: &mut Store) -> Result<(), Refusal> {
        let wanted = payload.len().min(MUCH_ROOM);
        let last = self
            .chunks
            .pop_back_if(|it| it.len() < CHUNK_LEN || it.capacity() - it.len() >= wanted);
        let mut chunk = last.unwrap_or_else(|| store.buffers.take(payload.len()));
        let appended = payload.append_to(&mut chunk);
        self.chunks.extend(Some(chunk).filter(|chunk| !chunk.is_empty()));
        let len = appended?;
        self.pieces.extend(Some(len).filter(|&len| len > 0));
        self.len += len;
        store.add(len as u64);
        Ok(())
    }

    /// Moves past some of the [`front`](Self::front), and returns the chunk if that was its end.
    fn skip(&mut self, mut len: usize, store: &mut Store) -> Option<Vec<u8>> {
        store.remove(len as u64);
        (self.skipped, self.len) = (self.skipped + len, self.len - len);
        while let Some(piece) = self.pieces.pop_front_if(|piece| *piece <= len) {
            len -= piece;
        }
        self.pieces.front_mut().into_iter().for_each(|piece| *piece -= len);
        self.chunks.pop_front_if(|chunk| chunk.len() == self.skipped).inspect(|_| self.skipped = 0)
    }

    /// Programs count their messages by these, so pieces aren't joined.
    fn take_piece(&mut self, store: &mut Store) -> Option<Vec<u8>> {
        let len = *self.pieces.front()?;
        let copy = (len < self.chunks.front()?.len()).then(|| {
            let mut copy = store.buffers.take(len);
            copy.extend_from_slice(&self.chunks[0][self.skipped..][..len]);
            copy
        });
        let chunk = self.skip(len, store);
        match (copy, chunk) {
            (Some(copy), Some(chunk)) => {
                store.buffers.give(chunk);
                Some(copy)
            }
            (copy, chunk) => copy.or(chunk),
        }
    }
}

#[derive(Default)]
struct Stream {
    unread: Unread,
    receives: VecDeque<StreamReceive>,
    /// What receives get once the bytes have run out.
    end: Option<Error>,
}

impl Stream {
    /// Gives the receives what has arrived for them.
    fn drain(&mut self, store: &mut Store, requests: &mut Requests) {
        while let Some(receive) = self.receives.front_mut() {
            let (mut wanted, mut outcome) = (receive.wants(self.unread.len), Ok(()));
            while let (1.., Some(bytes), Ok(())) = (wanted, self.unread.front(), &outcome) {
                let len = wanted.min(bytes.len());
                outcome = receive.take(&mut Payload::arrived(bytes[..len].into()), requests);
                self.unread.skip(len, store).into_iter().for_each(|it| store.buffers.give(it));
                wanted -= len;
            }
            if outcome.is_ok() && !receive.is_satisfied() {
                let Some(end) = &self.end else { return };
                outcome = Err(end.clone());
            }
            self.receives
                .pop_front()
                .into_iter()
                .for_each(|it| it.finish(outcome.clone(), requests));
        }
    }
}

#[derive(Default)]
pub(crate) struct Streams {
    all: HashMap<Pair, Stream>,
    /// Those that have had bytes left over since they were last polled.
    ready: BTreeSet<Pair>,
}

impl Streams {
    pub(super) fn on_bytes(
        &mut self,
        pair: Pair,
        payload: &mut Payload<'_>,
        store: &mut Store,
        requests: &mut Requests,
    ) -> Result<(), Refusal> {
        let stream = self.all.entry(pair).or_default();
        // Straight into a receive, unless the bytes might end in the middle of a unit.
        while let Some(receive) = stream.receives.front_mut().filter(|_| payload.is_open())
            && (receive.unit == 1
                || receive.unit == receive.received + receive.receive.cursor.len())
        {
            let outcome = receive.take(payload, requests);
            if outcome.is_err() || receive.is_satisfied() {
                stream
                    .receives
                    .pop_front()
                    .into_iter()
                    .for_each(|it| it.finish(outcome.clone(), requests));
            }
        }
        if !payload.is_open() {
            return Ok(());
        }
        stream.unread.append(payload, store)?;
        stream.drain(store, requests);
        self.announce(pair);
        Ok(())
    }

    /// Has [`next_ready`](Self::next_ready) name the stream, if bytes wait in it.
    pub(crate) fn announce(&mut self, pair: Pair) {
        if self.all.get(&pair).is_some_and(|stream| stream.unread.len > 0) {
            self.ready.insert(pair);
        }
    }

    pub(crate) fn next_ready(&mut self) -> Option<Pair> {
        let has_bytes =
            |pair: &Pair| self.all.get(pair).is_some_and(|stream| stream.unread.len > 0);
        std::iter::from_fn(|| self.ready.pop_first()).find(has_bytes)
    }

    /// Its sender has said that no more will come.
    pub(super) fn on_end(&mut self, pair: Pair, store: &mut Store, requests: &mut Requests) {
        self.open(pair);
        let error = Error::new(ErrorKind::PeerClosed, "the peer has finished the stream");
        self.end(pair, &error, store, requests);
    }

    pub(crate) fn exists(&self, pair: Pair) -> bool {
        self.all.contains_key(&pair)
    }

    pub(crate) fn open(&mut self, pair: Pair) {
        self.all.entry(pair).or_default();
    }

    /// No more will come, if there is such a stream. The first reason stands.
    pub(crate) fn end(
        &mut self,
        pair: Pair,
        error: &Error,
        store: &mut Store,
        requests: &mut Requests,
    ) {
        if let Some(stream) = self.all.get_mut(&pair) {
            stream.end.get_or_insert_with(|| error.clone());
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
        let stream = self.all.entry(pair).or_default();
        stream.receives.push_back(receive);
        stream.drain(store, requests);
    }

    /// Takes the oldest bytes that wait, up to the end of the write that they are from.
    pub(crate) fn take_chunk(&mut self, pair: Pair, store: &mut Store) -> Option<Vec<u8>> {
        self.all.get_mut(&pair)?.unread.take_piece(store)
    }

    /// Ends a receive that is still waiting, and says whether there was one.
    pub(crate) fn cancel(
        &mut self,
        pair: Pair,
        request: RequestId,
        error: &Error,
        requests: &mut Requests,
    ) -> bool {
        let Some(stream) = self.all.get_mut(&pair) else { return false };
        let at = stream.receives.iter().position(|it| it.receive.request == request);
        let receive = at.and_then(|at| stream.receives.remove(at));
        receive.map(|receive| receive.finish(Err(error.clone()), requests)).is_some()
    }

    /// Nobody will receive from it any more.
    pub(crate) fn remove(
        &mut self,
        pair: Pair,
        error: &Error,
        store: &mut Store,
        requests: &mut Requests,
    ) {
        self.end(pair, error, store, requests);
        if let Some(stream) = self.all.remove(&pair) {
            store.remove(stream.unread.len as u64);
            self.ready.remove(&pair);
        }
    }
}
