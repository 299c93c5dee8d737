//! An association: one connection between two workers, which carries records both ways.
//!
//! The side that dialled says hello first, and either says goodbye when its endpoint ends. `records`
//! has the loop that runs what arrives.

use std::{
    any::Any,
    sync::{Arc, OnceLock},
};

use uct_core::{Atomic, ConnId, ErrorKind, Route, Shelf, View};

use super::{
    Action, Envelope, Exchange, IncomingOffer, Op, Pair, Reads, Receive, Resources, Store,
    read::READ_FROM, receiver::Receiver, requester::Requester, responder::Responder,
    sender::Sender,
};
use crate::{
    error::{Error, Result},
    ids::PeerId,
    link::{Class, Ifaces, Lane, Link},
    memory::Key,
    request::{RequestId, Requests},
    wire::{Head, Hello, Identity, Kind, Pairing, flag},
};

/// The bytes that one connection is sent in one turn, before the others have theirs.
const TURN_BYTES: usize = 4 << 20;

/// Who is at the other end of a connection.
pub(crate) struct Peer {
    pub(crate) id: PeerId,
    /// The endpoint that has the connection, for as long as that lasts.
    pub(crate) conn: ConnId,
    pub(crate) identity: Identity,
    pub(crate) pairing: Pairing,
    pub(crate) pair: Pair,
    /// The handle that replies use. So this is dropped outside the engine.
    pub(crate) reply_endpoint: OnceLock<Box<dyn Any + Send + Sync>>,
}

/// What a goodbye says has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Left {
    Endpoint,
    Worker,
}

impl Left {
    pub(crate) fn error(self) -> Error {
        Error::new(
            ErrorKind::PeerClosed,
            match self {
                Self::Endpoint => "the peer has closed its endpoint",
                Self::Worker => "the peer's worker has shut down",
            },
        )
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Goodbye {
    NotDue,
    Owed(Left),
    /// It found no room behind the replies, and so goes ahead of those that are left.
    Overdue(Left),
    Said,
}

pub(crate) struct Association {
    pub(crate) link: Link,
    pub(super) responder: Responder,
    pub(crate) requester: Requester,
    pub(super) sender: Sender,
    pub(super) receiver: Receiver,
    /// Where the peer's long payloads lie, once the transport has said.
    pub(super) shelf: Option<Arc<dyn Shelf>>,
    pub(super) id: PeerId,
    /// `None` until the side that dialled has said hello.
    pub(super) peer: Option<Arc<Peer>>,
    /// What is left to send of this side's hello, or has come of the other's.
    pub(super) hello: Vec<u8>,
    /// A message that can't be run in parts, as far as it has come.
    pub(super) assembled: Vec<u8>,
    /// How many of the transport's messages have been applied.
    pub(super) messages: u64,
    pub(super) owes_ack: bool,
    /// The peer waits for the hello, so that doesn't wait for a first operation.
    owes_hello: bool,
    /// The position in the last acknowledgement.
    told: u64,
    goodbye: Goodbye,
    /// Bytes of the stream will never follow.
    pub(crate) cuts_stream: bool,
    pub(super) peer_left: Option<Left>,
    /// Why the peer runs no more of this side's operations.
    pub(super) refusal: Option<Error>,
}

impl Association {
    pub(crate) fn accepted(id: PeerId, link: Link) -> Box<Self> {
        Box::new(Self {
            link,
            responder: Responder::new(),
            requester: Requester::default(),
            sender: Sender::default(),
            receiver: Receiver::default(),
            shelf: None,
            id,
            peer: None,
            hello: Vec::new(),
            assembled: Vec::new(),
            messages: 0,
            owes_ack: false,
            owes_hello: false,
            told: 0,
            goodbye: Goodbye::NotDue,
            cuts_stream: false,
            peer_left: None,
            refusal: None,
        })
    }

    pub(crate) fn dialled(
        id: PeerId,
        link: Link,
        hello: Hello,
        pair: Pair,
        res: &Resources,
    ) -> Box<Self> {
        let mut this = Self::accepted(id, link);
        this.hello = Hello::pack(hello.pairing, &res.identity.packed);
        this.owes_hello = matches!(hello.pairing, Pairing::Ticket(_));
        this.meet(hello, pair, res);
        this
    }

    pub(super) fn meet(&mut self, Hello { pairing, identity }: Hello, pair: Pair, res: &Resources) {
        self.sender.meet(&identity, &self.link, res);
        let (id, conn, reply_endpoint) = (self.id, self.link.conn(), OnceLock::new());
        self.peer = Some(Arc::new(Peer { id, conn, identity, pairing, pair, reply_endpoint }));
    }

    pub(crate) fn set_shelf(&mut self, shelf: Arc<dyn Shelf>) {
        self.shelf = Some(shelf);
    }

    pub(crate) fn id(&self) -> PeerId {
        self.id
    }

    pub(crate) fn peer(&self) -> Option<&Arc<Peer>> {
        self.peer.as_ref()
    }

    pub(crate) fn is_dialled(&self) -> bool {
        matches!(self.link.route(), Route::Outgoing(_))
    }

    pub(crate) fn is_introduced(&self) -> bool {
        self.hello.is_empty()
    }

    /// Whether the peer may send operations of its own over it.
    pub(crate) fn is_two_way(&self) -> bool {
        self.sender.wants_replies
            || self.peer.as_ref().is_some_and(|it| matches!(it.pairing, Pairing::Ticket(_)))
    }

    pub(crate) fn peer_left(&self) -> Option<Left> {
        self.peer_left
    }

    /// Whether the endpoint has to look at [`peer_left`](Self::peer_left) or the errors.
    pub(crate) fn has_news(&self) -> bool {
        self.peer_left.is_some() | self.refusal.is_some() | self.link.error().is_some()
    }

    pub(crate) fn take_refusal(&mut self) -> Option<Error> {
        self.refusal.take()
    }

    /// The position that the peer's records have reached.
    pub(crate) fn received(&self) -> u64 {
        self.responder.applied()
    }

    /// Whether the operations up to `position` are complete on both sides.
    pub(crate) fn has_applied(&self, position: u64) -> bool {
        self.link.acknowledged() >= position && self.requester.has_replies_through(position)
    }

    /// Whether they need nothing more of the caller's.
    pub(crate) fn has_completed(&self, position: u64) -> bool {
        self.link.has_departed(position) && self.requester.has_replies_through(position)
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.has_applied(self.link.last_operation())
    }

    /// Whether its end would leave the fate of an operation unknown. If this end `is_leaving`, the messages that
    /// have left are delivered, and no flush has to make those visible.
    pub(crate) fn would_lose_operations(&self, is_leaving: bool) -> bool {
        let has_rma = self.link.has_selected() && !self.has_applied(self.link.last_ordered());
        let has_left = self.link.error().is_none() && self.link.has_all_left();
        !self.is_settled() && (has_rma || !(is_leaving && has_left))
    }

    /// Whether every operation, and the last data of an offer, have been applied. If not, it asks.
    pub(crate) fn has_delivered(&mut self, res: &mut Resources) -> bool {
        let last_sent = self.link.last_operation().max(self.sender.offers.last_piece);
        let has_applied = self.has_applied(last_sent);
        if !has_applied {
            // A failure is the link's news.
            let _ = self.link.ask(last_sent, &mut res.ifaces, &mut res.requests);
        }
        has_applied
    }

    /// How many offers of this side's wait for an answer, and how many are being sent.
    pub(crate) fn offers(&self) -> (usize, usize) {
        self.sender.offers.counts()
    }

    /// For a close: whether data have yet to come for offers of the peer's. Later ones can't starve it.
    pub(crate) fn awaits_pulls_taken_so_far(&mut self) -> bool {
        self.receiver.offers.holds_up_close()
    }

    /// Whether offers of the peer's wait for a device here.
    pub(crate) fn is_reading(&self) -> bool {
        self.receiver.offers.reads() > 0
    }

    pub(crate) fn reads(&mut self) -> &mut Reads {
        &mut self.receiver.offers.reads
    }

    pub(crate) fn pull_after_reads(&mut self, lanes: &[Lane]) -> bool {
        self.receiver.offers.pull_after_reads(lanes)
    }

    /// How many calls of this side's wait for their responses.
    pub(crate) fn calls(&self) -> usize {
        self.receiver.calls.len()
    }

    /// Whether a message of the peer's is on its way in.
    pub(crate) fn is_receiving(&self) -> bool {
        !self.receiver.is_idle()
    }

    /// Whether some operations wait for the peer to reply, to pay, or to make room in a window. Any other
    /// room, and that in a full store, comes back too slowly to wait for.
    pub(crate) fn is_congested(&self) -> bool {
        match self.link.lacks_room() {
            true => self.link.has_windows(),
            false => {
                let Sender { active, stored, stream, .. } = &self.sender;
                !(self.requester.has_room()
                    && active.has_room()
                    && [stored, stream].iter().all(|it| it.has_room() || it.is_full()))
            }
        }
    }

    pub(crate) fn has_credit(&self, envelope: Envelope) -> bool {
        self.sender.has_credit(envelope)
    }

    pub(crate) fn lacks_credit(&self) -> bool {
        let Sender { active, stored, stream, .. } = &self.sender;
        !(active.has_room() && stored.has_room() && stream.has_room())
    }
}

/// Operations that are one record. The caller has checked them, and that they fit.
impl Association {
    /// Whether a record of `len` bytes fits now, which will mean the key's region.
    #[inline(always)]
    pub(crate) fn prepare(&mut self, key: &Key, len: usize) -> bool {
        self.link.select(key.info.region) && self.link.fits_alone(len)
    }

    #[inline]
    pub(crate) fn append_put(&mut self, data: View<'_>, offset: usize) {
        self.link.append(Head::new(Kind::Put, 0, offset as u64), data);
        self.link.mark(Class::Ordered, data.len());
    }

    /// The caller then has the requester await its reply, as for a fetch.
    #[inline(always)]
    pub(crate) fn append_get(&mut self, len: usize, offset: usize) {
        self.link.append_word(self.requester.get_head(len, offset), len as u64);
    }

    #[inline(always)]
    pub(crate) fn append_atomic(&mut self, atomic: Atomic, is_fetch: bool, offset: usize) {
        let head = Head::atomic(atomic, is_fetch, offset);
        match atomic.compare {
            0 => self.link.append_word(head, atomic.operand),
            compare => {
                let words = [atomic.operand, compare].map(u64::to_le_bytes);
                self.link.append(head, words.as_flattened().into());
            }
        }
        self.link.mark(Class::Ordered, 0);
    }

    /// Writes a put that is too long for a record, and says whether there was room. A failure is the link's news.
    #[inline]
    pub(crate) fn write_put(
        &mut self,
        data: View<'_>,
        key: &Key,
        offset: usize,
        ifaces: &mut Ifaces,
    ) -> bool {
        let (link, head) = (&mut self.link, Head::new(Kind::Put, 0, offset as u64));
        let is_written = link.try_select(key.info.region, ifaces) == Ok(true)
            && link.write_long(head, data, ifaces) == Ok(true);
        if is_written {
            self.link.mark(Class::Ordered, data.len());
        }
        is_written
    }

    /// The same for a run of puts, each with its offset. It says how many there was room for.
    pub(crate) fn write_puts<'a>(
        &mut self,
        puts: impl Iterator<Item = (usize, View<'a>)> + Clone,
        key: &Key,
        res: &mut Resources,
    ) -> Result<usize> {
        if !self.introduce(res)? || !self.link.try_select(key.info.region, &mut res.ifaces)? {
            return Ok(0);
        }
        let run = puts.clone().map(|(offset, data)| (Head::new(Kind::Put, 0, offset as u64), data));
        let count = self.link.write_run(run, &mut res.ifaces)?;
        puts.take(count).for_each(|(_, data)| self.link.mark(Class::Ordered, data.len()));
        Ok(count)
    }

    /// Has `write` send a message out of line and whole, if that is the best way for it.
    #[inline]
    pub(crate) fn write_message(
        &mut self,
        envelope: Envelope,
        lens: (usize, usize),
        write: impl FnOnce(&mut Link, Head) -> bool,
    ) -> bool {
        self.sender.write_whole(envelope, lens, &mut self.link, write)
    }

    /// Writes a synchronous send that brings its data, and returns its request; if that is possible now.
    pub(crate) fn write_synchronous(
        &mut self,
        tag: u64,
        data: View<'_>,
        res: &mut Resources,
    ) -> Option<RequestId> {
        let mut request = None;
        if self.sender.brings(data.len(), &self.link) {
            self.sender.write_synchronous((tag, data), &mut self.link, res, |requests| {
                request = Some(requests.open_begun());
                request
            });
        }
        request
    }

    /// Whether a message of `len` bytes may go whole, now.
    #[inline]
    pub(crate) fn admits(&self, envelope: Envelope, len: usize) -> bool {
        self.sender.admits(envelope, len)
    }

    #[inline]
    pub(crate) fn append_message(&mut self, envelope: Envelope, header: View<'_>, data: View<'_>) {
        self.sender.append(envelope, header, data, &mut self.link);
    }
}

impl Association {
    /// Says hello, if that is still to do, and says whether there was room to.
    pub(crate) fn introduce(&mut self, res: &mut Resources) -> Result<bool> {
        while self.is_dialled() && !self.hello.is_empty() {
            let (piece, rest) = self.hello.split_at(self.hello.len().min(self.link.max_payload()));
            let (head, len) = (Head::new(Kind::Hello, 0, rest.len() as u64), piece.len());
            if !self.link.write(head, piece.into(), &mut res.ifaces)? {
                return Ok(false);
            }
            self.hello = self.hello.split_off(len);
        }
        Ok(true)
    }

    /// Sends as much of any operation as can go now, and says whether that was all of it.
    pub(crate) fn send(
        &mut self,
        op: &mut Op,
        key: Option<&Key>,
        res: &mut Resources,
    ) -> Result<bool> {
        if !self.introduce(res)? {
            return Ok(false);
        }
        match (&mut op.action, key) {
            (Action::Send(message), _) => {
                if let Some(peer) = self.peer.as_ref().filter(|_| message.len() >= READ_FROM) {
                    self.sender.offers.exposer.find_rails(&peer.identity, res);
                }
                let (has_begun, is_whole) =
                    self.sender.send(message, op.request, &mut self.link, res)?;
                if has_begun {
                    if let Some(Exchange::Call(number, response)) = message.exchange.take() {
                        self.receiver.calls.insert(number, op.request, response, &mut res.requests);
                    }
                    op.advance(0, &mut res.requests);
                }
                Ok(is_whole)
            }
            (_, Some(key)) => self.requester.send(op, key, &mut self.link, res),
            (_, None) => Ok(true),
        }
    }

    /// Whether [`serve`](Self::serve) has anything to send.
    #[inline(always)]
    pub(crate) fn owes(&self, store: &Store) -> bool {
        self.responder.owed() | self.receiver.offers.answers() | self.sender.offers.pulled() > 0
            || self.owes_ack | self.owes_hello
            || self.receiver.active.is_due(store)
            || self.receiver.stored.is_due(store)
            || self.receiver.stream.is_due(store)
            || matches!(self.goodbye, Goodbye::Owed(_) | Goodbye::Overdue(_))
    }

    /// Sends what the peer is owed. Short records go first, so that a long reply delays no flush.
    #[inline(never)]
    pub(crate) fn serve(&mut self, res: &mut Resources) -> Result<()> {
        if self.owes_hello {
            self.owes_hello = !self.introduce(res)?;
        }
        let (Resources { ifaces, requests, store, regions, streams, .. }, link) =
            (res, &mut self.link);
        if self.owes_ack {
            let applied = self.responder.applied();
            if link.write_words(Head::bare(Kind::Ack), [applied], ifaces)? {
                (self.owes_ack, self.told) = (false, applied);
            }
        }
        if self.receiver.active.is_due(store) {
            self.receiver.active.tell((0, false), link, store, ifaces)?;
        }
        if self.receiver.stored.is_due(store) {
            self.receiver.stored.tell((flag::STORED, !store.has_room()), link, store, ifaces)?;
        }
        if self.receiver.stream.is_due(store) {
            let is_full = !store.has_room()
                && self.peer.as_ref().is_some_and(|peer| streams.starves(peer.pair, link.conn()));
            self.receiver.stream.tell((flag::STREAM, is_full), link, store, ifaces)?;
        }
        self.receiver.offers.send_answers(link, ifaces)?;
        if let Goodbye::Overdue(left) = self.goodbye {
            self.say_goodbye(left, ifaces)?;
        }

        let (link, mut turn) = (&mut self.link, 0);
        loop {
            let replied = self.responder.send_next(&mut regions.hold(), link, ifaces)?;
            // The goodbye has voided the peer's pulls.
            let pulled = match self.goodbye {
                Goodbye::Said => None,
                _ => self.sender.offers.send_next(link, ifaces, requests)?,
            };
            if replied.or(pulled).is_none() {
                break;
            }
            turn += replied.unwrap_or(0) + pulled.unwrap_or(0);
            if turn >= TURN_BYTES {
                ifaces.retry(link.conn());
                break;
            }
        }
        if let Goodbye::Owed(left) = self.goodbye { self.say_goodbye(left, ifaces) } else { Ok(()) }
    }

    fn say_goodbye(&mut self, left: Left, ifaces: &mut Ifaces) -> Result<()> {
        let flags = if left == Left::Worker { flag::LEAVING } else { 0 };
        let head =
            Head::new(Kind::Goodbye, flags | if self.cuts_stream { flag::CUT } else { 0 }, 0);
        let is_said = !self.owes_ack && self.link.write(head, View::EMPTY, ifaces)?;
        self.goodbye = if is_said { Goodbye::Said } else { Goodbye::Overdue(left) };
        Ok(())
    }

    /// Has [`serve`](Self::serve) acknowledge what has been applied, and say goodbye.
    pub(crate) fn owe_goodbye(&mut self, left: Left) {
        if self.is_introduced() && (self.goodbye == Goodbye::NotDue || left == Left::Worker) {
            self.goodbye = Goodbye::Owed(left);
            self.owes_ack |= !self.is_dialled() || self.is_two_way();
        }
    }

    /// Has [`serve`](Self::serve) acknowledge what has been applied, unless the transport has.
    pub(crate) fn owe_acknowledgement(&mut self) {
        self.owes_ack |= !self.link.gives_counts() && self.responder.applied() > self.told;
    }

    pub(crate) fn on_store_room(&mut self) {
        self.receiver.stored.on_store_room();
        self.receiver.stream.on_store_room();
    }

    /// Active messages that cost this much have been handled.
    pub(crate) fn repay(&mut self, cost: u64) {
        self.receiver.active.pay(cost);
    }

    /// One of those is kept in a queue.
    pub(crate) fn hold_back(&mut self, cost: u64) {
        self.receiver.active.hold_back(cost);
    }

    pub(crate) fn take_offer(
        &mut self,
        offer: &IncomingOffer,
        tag: u64,
        receive: Receive,
        requests: &mut Requests,
    ) {
        self.receiver.offers.take(offer, tag, receive, requests);
    }

    pub(crate) fn decline_offer(&mut self, offer: &IncomingOffer, code: i32) {
        self.receiver.offers.decline(offer, code);
    }

    pub(crate) fn refuse_call(&mut self, number: u64) {
        self.receiver.offers.refuse_call(number);
    }

    /// Forgets the memory of a get or fetch, and says whether an offer still needs the request's.
    pub(crate) fn recall(&mut self, request: RequestId) -> bool {
        self.requester.recall(request);
        self.sender.offers.holds(request)
    }

    pub(crate) fn recall_receive(
        &mut self,
        request: RequestId,
        error: &Error,
        requests: &mut Requests,
    ) {
        self.receiver.recall(request, error, requests);
    }

    /// This side's endpoint has ended, and so do its requests.
    pub(crate) fn abandon(&mut self, error: &Error, requests: &mut Requests) {
        self.requester.abandon(error, requests);
        self.sender.offers.withdraw(error, requests);
        self.receiver.calls.fail_all(error, requests);
        self.link.fail_departures(error, requests);
    }

    /// The connection is over.
    pub(crate) fn end(mut self: Box<Self>, error: &Error, res: &mut Resources) {
        self.link.fail(error.clone());
        self.abandon(error, &mut res.requests);
        if let Some(peer) = self.peer.take() {
            self.receiver.void(error, &peer, res);
            // Whoever else has it may make its endpoint yet, but drops it outside the engine too.
            match Arc::into_inner(peer) {
                Some(peer) if peer.reply_endpoint.get().is_some() => {
                    res.requests.callbacks.discard(peer)
                }
                Some(_) => {}
                None => res.inbox.review_senders(),
            }
        }
    }
}
