//! An association: one connection between two workers, which carries records both ways.
//!
//! The side that dialled says hello first, and either says goodbye when its endpoint ends. `records`
//! has the loop that runs what arrives.

mod serving;
mod writing;

use std::{
    any::Any,
    sync::{Arc, OnceLock},
};

use uct_core::{ConnId, ErrorKind, Route, Shelf};

use self::serving::Goodbye;
use super::{
    Envelope, IncomingOffer, Pair, Reads, Receive, Resources, receiver::Receiver,
    requester::Requester, responder::Responder, sender::Sender,
};
use crate::{
    error::Error,
    ids::PeerId,
    link::{Lane, Link},
    request::{RequestId, Requests},
    wire::{Hello, Identity, Pairing},
};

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
    /// Where a connection that this worker has dialled to itself comes in, if that is known.
    pub(crate) other_end: Option<(ConnId, PeerId)>,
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
            other_end: None,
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

/// The receiver's answers, and the end.
impl Association {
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

    /// For a call of the program's.
    pub(crate) fn take_offer(
        &mut self,
        offer: &IncomingOffer,
        tag: u64,
        receive: Receive,
        res: &mut Resources,
    ) {
        self.receiver.offers.take(offer, tag, receive, &mut res.requests);
        self.receiver.offers.copy_after_poll = res.ifaces.polls();
    }

    pub(crate) fn decline_offer(&mut self, offer: &IncomingOffer, code: i32) {
        self.receiver.offers.decline(offer, code);
    }

    pub(crate) fn refuse_call(&mut self, number: u64) {
        self.receiver.offers.refuse_call(number);
    }

    /// The buffers of this side's offers may be reused before those are withdrawn.
    pub(crate) fn break_seal(&mut self) {
        self.sender.offers.break_seal();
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

    /// Whether the peer's bytes come this way.
    pub(super) fn carries_stream(&self, peer: &Peer) -> bool {
        !self.is_dialled()
            || matches!(peer.pairing, Pairing::Ticket(_))
            || self.receiver.stream.has_been_charged()
    }

    /// The connection is over.
    pub(crate) fn end(mut self: Box<Self>, error: &Error, res: &mut Resources) {
        self.link.fail(error.clone());
        self.abandon(error, &mut res.requests);
        if let Some(peer) = self.peer.take() {
            if self.carries_stream(&peer) {
                res.streams.on_disconnect(peer.pair, self.peer_left.is_some());
            }
            self.receiver.void(error, &peer, res);
            // Whoever else has it may make its endpoint yet, but drops it outside the engine too.
            match Arc::into_inner(peer) {
                Some(peer) if peer.reply_endpoint.get().is_some() => {
                    res.requests.callbacks.discard(peer)
                }
                Some(_) => {}
                None => res.inbox.call_for_turn(),
            }
        }
    }
}
