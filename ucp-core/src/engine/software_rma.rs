//! The origin's side of software RMA: operations go as numbered messages, and the target says how
//! many it has applied.
//!
//! A reply acknowledges its own message and all before it. Other acknowledgements come for free on a
//! transport that carries them, and are otherwise asked for: by a flag on a message, or by a nudge.

use std::{collections::VecDeque, mem};

use uct_core::{Capabilities, ErrorKind, Header, View};

use super::{
    Action, Op, RequestId, Requests, Resources, endpoint::Ep, iface::accepted, requests::Piece,
};
use crate::{
    Error, Result,
    memory::Local,
    wire::{self, Command, Label, MESSAGE_WINDOW, REPLY_WINDOW, Reply, SNAPSHOT_LEN, STREAM_FROM},
};

/// How many acknowledgements are asked for in advance, and not needed, before that stops.
const EAGER_ASKS: u8 = 8;

/// The messages of one endpoint.
pub(super) struct Stream {
    sent: u64,
    /// The number of the last message that isn't a nudge.
    last_operation: u64,
    acknowledged: u64,
    /// The highest number whose acknowledgement will come with no more asking.
    asked: u64,
    /// Messages whose replies are due, oldest first, which is the order they come in.
    awaited: VecDeque<Awaited>,
    last_open_get: u64,
    /// While above zero, a lone operation asks for its acknowledgement, as a flush is likely to
    /// follow. That saves the flush a message, and would cost a ping-pong one.
    eager_asks: u8,
    /// `sent` at the last flush.
    flushed_at: u64,
    /// The cost of the public messages sent, and of those handled.
    charged: u64,
    handled: u64,
    introduced: bool,
    bytes: u64,
}

struct Awaited {
    number: u64,
    piece: Piece,
    len: usize,
    received: usize,
}

impl Default for Stream {
    fn default() -> Self {
        Self {
            sent: 0,
            last_operation: 0,
            acknowledged: 0,
            asked: 0,
            awaited: VecDeque::new(),
            last_open_get: 0,
            eager_asks: EAGER_ASKS,
            flushed_at: 0,
            charged: 0,
            handled: 0,
            introduced: false,
            bytes: 0,
        }
    }
}

impl Stream {
    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    #[inline]
    pub(super) fn last_operation(&self) -> u64 {
        self.last_operation
    }

    #[inline]
    pub(super) fn last_open_get(&self) -> u64 {
        self.last_open_get
    }

    /// Whether every reply up to message `number` has been delivered.
    #[inline]
    pub(super) fn has_replies_through(&self, number: u64) -> bool {
        self.awaited.front().is_none_or(|oldest| oldest.number > number)
    }

    /// Whether the messages up to `number` are complete on both sides.
    #[inline]
    pub(super) fn has_applied(&self, number: u64) -> bool {
        self.acknowledged >= number && self.has_replies_through(number)
    }

    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        self.has_applied(self.last_operation)
    }

    #[inline]
    pub(super) fn has_open_get(&self) -> bool {
        !self.has_replies_through(self.last_open_get)
    }

    #[inline]
    pub(super) fn would_ask_eagerly(&self, caps: &Capabilities) -> bool {
        !caps.carries_acknowledgements && self.eager_asks > 0 && self.asked <= self.acknowledged
    }

    /// Learns from a flush whether lone operations tend to be followed by one.
    #[inline]
    pub(super) fn note_flush(&mut self) {
        if self.last_operation == self.flushed_at + 1 {
            self.eager_asks = EAGER_ASKS;
        }
        self.flushed_at = self.sent;
    }

    /// Whether this worker's address has yet to be sent. After this call it hasn't.
    pub(super) fn introduce(&mut self) -> bool {
        !mem::replace(&mut self.introduced, true)
    }

    /// Whether the target knows this sender, and has given credit for one more public message.
    #[inline(always)]
    pub(super) fn can_open_message(&self) -> bool {
        self.introduced && self.charged - self.handled < MESSAGE_WINDOW
    }

    #[inline(always)]
    pub(super) fn charge(&mut self, label: Label) {
        self.charged += wire::message_cost(label.len);
    }

    #[inline(always)]
    pub(super) fn count_operation(&mut self, bytes: usize) {
        self.sent += 1;
        self.last_operation = self.sent;
        self.count_bytes(bytes);
    }

    #[inline(always)]
    pub(super) fn count_bytes(&mut self, bytes: usize) {
        self.bytes += bytes as u64;
    }

    #[inline]
    pub(super) fn can_await_reply(&self) -> bool {
        self.awaited.len() < REPLY_WINDOW
    }

    /// The message that was just counted brings `len` bytes back.
    #[inline]
    pub(super) fn await_reply(&mut self, piece: Piece, len: usize) {
        self.awaited.push_back(Awaited { number: self.sent, piece, len, received: 0 });
        self.asked = self.sent;
        if len > SNAPSHOT_LEN {
            self.last_open_get = self.sent;
        }
    }

    #[inline]
    pub(super) fn acknowledge(&mut self, count: u64) -> Result<()> {
        if count > self.sent {
            return Err(broken_protocol("it acknowledged more messages than were sent"));
        }
        self.acknowledged = self.acknowledged.max(count);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn on_reply(
        &mut self,
        header: Header,
        payload: View<'_>,
        requests: &mut Requests,
    ) -> Result<()> {
        // The commonest is all of one word.
        if let Some(&Awaited { number, piece, len: 8, received: 0 }) = self.awaited.front()
            && (header, payload.len()) == (Reply::Data { number }.header(), 8)
        {
            piece.deliver(payload, requests);
            self.acknowledged = self.acknowledged.max(number);
            self.awaited.pop_front();
            requests.settle(piece.request, Ok(()));
            return Ok(());
        }
        self.on_any_reply(header, payload, requests)
    }

    #[inline(never)]
    fn on_any_reply(
        &mut self,
        header: Header,
        payload: View<'_>,
        requests: &mut Requests,
    ) -> Result<()> {
        match Reply::decode(header) {
            Some(Reply::Data { number }) => {
                let awaited = self.expect(number, payload.len())?;
                match awaited.piece.into.map(|into| into.chunk(awaited.received, payload.len())) {
                    Some(into) if awaited.len >= STREAM_FROM => into.memory().stream_from(payload),
                    into => Piece { into, ..awaited.piece }.deliver(payload, requests),
                }
                self.received(payload.len(), requests);
                Ok(())
            }
            Some(Reply::Ack { count }) => self.acknowledge(count),
            Some(Reply::Refused { number, why }) => {
                self.acknowledged = self.acknowledged.max(number.saturating_sub(1).min(self.sent));
                Err(why.error())
            }
            Some(Reply::Credit { handled }) if handled <= self.charged => {
                self.handled = self.handled.max(handled);
                Ok(())
            }
            _ => Err(broken_protocol("it sent a reply that makes no sense")),
        }
    }

    /// Where the next `len` bytes of a long reply go; `None` if their get has been given up.
    pub(super) fn place_of_part(&self, header: Header, len: usize) -> Result<Option<Local>> {
        let Some(Reply::Data { number }) = Reply::decode(header) else {
            return Err(broken_protocol("it sent a long reply that isn't data"));
        };
        let awaited = self.expect(number, len)?;
        Ok(awaited.piece.into.map(|into| into.chunk(awaited.received, len)))
    }

    /// The oldest awaited message, if it is `number` and still lacks `len` bytes.
    #[inline]
    fn expect(&self, number: u64, len: usize) -> Result<&Awaited> {
        let fits =
            |oldest: &&Awaited| oldest.number == number && len <= oldest.len - oldest.received;
        self.awaited
            .front()
            .filter(fits)
            .ok_or_else(|| broken_protocol("it sent data that wasn't asked for"))
    }

    /// Counts bytes that have reached their place.
    #[inline]
    pub(super) fn received(&mut self, len: usize, requests: &mut Requests) {
        let Some(oldest) = self.awaited.front_mut() else { return };
        oldest.received += len;
        if oldest.received == oldest.len {
            self.acknowledged = self.acknowledged.max(oldest.number);
            requests.settle(oldest.piece.request, Ok(()));
            self.awaited.pop_front();
        }
    }

    pub(super) fn recall(&mut self, request: RequestId) {
        self.awaited.iter_mut().for_each(|awaited| awaited.piece.recall(request));
    }

    /// The endpoint has ended, so no reply will be taken.
    pub(super) fn abandon(&mut self, error: &Error, requests: &mut Requests) {
        self.awaited.drain(..).for_each(|awaited| awaited.piece.fail(error, requests));
    }
}

#[cold]
fn broken_protocol(how: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("the peer broke the protocol: {how}"))
}

impl Ep {
    /// Sends as much of an operation as there is room for, and says whether that was all of it.
    #[inline]
    pub(super) fn send(
        &mut self,
        lane: usize,
        op: &mut Op<'_>,
        request: RequestId,
        res: &mut Resources,
    ) -> Result<bool> {
        loop {
            let caps = &res.ifaces[self.lanes[lane].iface].caps;
            let data = op.bytes().chunk(op.sent, caps.max_message);
            let Some(command) = self.next_command(op) else { return Ok(false) };
            let reply_len = command.reply_len();
            let is_last = !command.carries_data() || data.len() == op.unsent();
            let eager = is_last && reply_len == 0 && self.stream.would_ask_eagerly(caps);
            let wants_ack = eager || (op.signal && !caps.carries_acknowledgements);
            let operands = command.operands();
            let payload = if command.carries_data() { data } else { operands.view() };

            let header = command.header(wants_ack);
            let sent = self.lanes[lane].attempt(res, |transport, conn| {
                transport.send(conn, header, payload).map(accepted)
            })?;
            if sent.is_none() {
                return Ok(false);
            }
            let stream = &mut self.stream;
            stream.count_operation(command.bytes_moved(payload));
            stream.eager_asks -= u8::from(eager);
            res.requests.mark_begun(request);
            if wants_ack {
                stream.asked = stream.sent;
            }
            if reply_len > 0 {
                stream.await_reply(Piece { request, into: op.local(reply_len) }, reply_len);
                res.requests.add_piece(request);
            }
            if let (Action::Message { label, opens: true }, 0) = (op.action, op.sent) {
                stream.charge(label);
            }
            op.sent += data.len();
            if is_last {
                if op.signal {
                    self.lanes[lane].push(res);
                }
                return Ok(true);
            }
        }
    }

    /// The next message of an operation; `None` while the target owes a reply or credit first.
    #[inline]
    fn next_command(&self, op: &Op<'_>) -> Option<Command> {
        let stream = &self.stream;
        if let Action::Message { label, opens } = op.action {
            let has_credit = !opens || op.sent > 0 || stream.can_open_message();
            return has_credit.then_some(Command::Piece(label));
        }
        if let Action::Puts { region } = op.action {
            return Some(Command::Puts { region });
        }
        let (region, offset) = (op.key()?.facts.region, op.offset + op.sent);
        let command = match op.action {
            Action::Get => Command::Get { region, offset, len: op.unsent() },
            Action::Atomic { atomic, fetch } => Command::Atomic { region, offset, atomic, fetch },
            _ => Command::Put { region, offset, streaming: op.bytes().len() >= STREAM_FROM },
        };
        (command.reply_len() == 0 || stream.can_await_reply()).then_some(command)
    }

    /// Sees to it that message `number` will be acknowledged, and says whether there was room to.
    #[inline]
    pub(super) fn ask_for_acknowledgement(
        &mut self,
        number: u64,
        res: &mut Resources,
    ) -> Result<bool> {
        let stream = &mut self.stream;
        let Some(lane) = self.message_lane.filter(|_| !stream.has_applied(number)) else {
            return Ok(true);
        };
        let lane = &mut self.lanes[lane];
        if stream.asked.max(stream.acknowledged) < number
            && !res.ifaces[lane.iface].caps.carries_acknowledgements
        {
            let header = Command::Nudge.header(true);
            if lane
                .attempt(res, |transport, conn| {
                    transport.send(conn, header, View::EMPTY).map(accepted)
                })?
                .is_none()
            {
                return Ok(false);
            }
            lane.counters.ack_requests += 1;
            stream.flushed_at += u64::from(stream.flushed_at == stream.sent);
            stream.sent += 1;
            stream.asked = stream.sent;
        }
        lane.await_acknowledgement(res);
        Ok(true)
    }
}
