//! An active message, as its handler sees it.

use std::{fmt, mem, sync::OnceLock};

use uct_core::ConnId;

use super::{Claimed, Context, Endpoint, OwnedMessage, Worker, owned_message::not_a_call};
use crate::{
    endpoint::Order,
    engine::Dial,
    error::Result,
    ids::{EndpointId, PeerId},
    protocol::{self, Body, Contents, InPlace, MessageInfo, Pair, Unexpected},
    runtime::Arrived,
    wire::Pairing,
};

/// A message that has arrived, as its [handler](Worker::on_message) sees it.
pub struct Message<'a> {
    arrived: &'a Arrived<'a>,
    info: MessageInfo,
    /// Its header and, until they are taken, its shared data.
    bytes: &'a [u8],
    body: &'a mut Body,
    context: &'a Context,
    /// A handle to the program's own endpoint, if the message came over that one's connection. The
    /// sender doesn't keep it, since that would keep the endpoint open.
    own_endpoint: OnceLock<Endpoint>,
}

impl<'a> Message<'a> {
    #[inline]
    pub(super) fn new(
        arrived: &'a Arrived<'a>,
        (info, bytes, body): (MessageInfo, &'a [u8], &'a mut Body),
        context: &'a Context,
    ) -> Self {
        Self { arrived, info, bytes, body, context, own_endpoint: OnceLock::new() }
    }

    /// The id that it was sent with.
    #[inline]
    pub fn id(&self) -> u16 {
        self.info.id()
    }

    /// The header.
    #[inline]
    pub fn header(&self) -> &[u8] {
        self.info.header(self.bytes)
    }

    /// The data. An offer has none here.
    #[inline]
    pub fn data(&self) -> &[u8] {
        match (self.info.data(self.bytes), &*self.body) {
            ([], Body::Own(bytes)) => bytes,
            ([], Body::Call(call)) => &call.1,
            (shared, _) => shared,
        }
    }

    /// Takes the data, and leaves none. Those of more than 1 KiB need no copy, unless they were
    /// [left in place](crate::raw::Worker::leave_data_in_place).
    #[inline]
    pub fn take_data(&mut self) -> Vec<u8> {
        match self.body {
            Body::Shared => {
                let header = self.info.header(self.bytes);
                self.info.data(mem::replace(&mut self.bytes, header)).to_vec()
            }
            Body::Own(bytes) => {
                let bytes = mem::take(bytes);
                *self.body = Body::Shared;
                bytes
            }
            Body::Call(call) => mem::take(&mut call.1),
            Body::Offer(_) | Body::Unpaid(..) => Vec::new(),
        }
    }

    #[inline]
    pub(super) fn has_lasting_data(&self) -> bool {
        self.info.is_in_place() || !matches!(self.body, Body::Shared)
    }

    #[inline]
    pub(super) fn take_in_place(&mut self) -> Option<InPlace> {
        let data = self.arrived.pins.keep(self.data())?;
        self.bytes = self.info.header(self.bytes);
        Some(data)
    }

    /// The length of the data, if they are still with the sender. Only a handler that
    /// [takes offers](Worker::on_message_or_offer) sees such a message.
    #[inline]
    pub fn offered_len(&self) -> Option<usize> {
        if let Body::Offer(offer) = &*self.body { Some(offer.len) } else { None }
    }

    /// Takes the right to the data, whether they are here or on offer, and leaves none. An offer that
    /// its handler doesn't claim is declined with no code.
    pub fn claim(&mut self) -> Claimed {
        let contents = match mem::take(self.body) {
            Body::Offer(offer) => Contents::Offered(offer),
            here => {
                *self.body = here;
                Contents::Copied(self.take_data())
            }
        };
        Claimed::new(self.arrived.worker, Unexpected { tag: self.id().into(), contents })
    }

    /// Answers a [call](Endpoint::call), over the [reply endpoint](Self::reply_endpoint). It never
    /// waits. A call that its handler neither answers nor [keeps](Self::keep) is refused.
    ///
    /// It fails if the message is no call, or has been answered, or if the response is longer than the
    /// caller's [`max_message`](crate::WorkerBuilder::max_message).
    pub fn respond(&mut self, data: impl Into<Vec<u8>>) -> Result<()> {
        let Body::Call(call) = &*self.body else { return Err(not_a_call()) };
        self.reply_endpoint()?.respond(call.0, data.into())?;
        *self.body = Body::Own(self.take_data());
        Ok(())
    }

    /// Takes the data and the right to respond, for use after the handler has returned. An offer stays
    /// here, to be [claimed](Self::claim).
    pub fn keep(&mut self) -> OwnedMessage {
        let (data, mut call) = (self.take_data(), None);
        if let Body::Call(unanswered) = &*self.body {
            call = Some(unanswered.0);
            *self.body = Body::Shared;
        }
        OwnedMessage {
            id: self.id(),
            header: self.header().to_vec(),
            data,
            peer: self.peer(),
            reply_endpoint: self.reply_endpoint().cloned(),
            call,
            worker: self.arrived.worker.clone(),
        }
    }

    /// Keeps a message that is no offer, and says where how much credit is now the caller's to repay.
    pub(super) fn keep_unpaid(&mut self) -> (OwnedMessage, ConnId, u64) {
        let kept = self.keep();
        let cost = protocol::cost(kept.header.len() + kept.data.len());
        *self.body = Body::Unpaid(self.arrived.sender.conn, self.arrived.sender.id, cost);
        (kept, self.arrived.sender.conn, cost)
    }

    /// The address of the worker that sent it, by that worker's own word.
    pub fn sender(&self) -> &[u8] {
        &self.arrived.sender.identity.packed
    }

    /// The connection that it came over. Unless this worker made that itself, it is one of its
    /// [`peers`](Worker::peers) until the [hook](Worker::on_peer_gone) has said otherwise.
    #[inline]
    pub fn peer(&self) -> PeerId {
        self.arrived.sender.id
    }

    /// An endpoint to the sender. It is the same for all messages from one endpoint of the sender's,
    /// and uses that one's connection.
    ///
    /// If the connection was made by this worker, or accepted by its listener, it is the endpoint that
    /// the program has of it. Any other is made on first use. From then on it keeps program order, unless it is a listener's.
    pub fn reply_endpoint(&self) -> Result<&Endpoint> {
        let Arrived { worker, sender, .. } = *self.arrived;
        let kept = || sender.reply_endpoint.get().and_then(|it| it.downcast_ref());
        if let Some(endpoint) = kept().or(self.own_endpoint.get()) {
            return Ok(endpoint);
        }
        let mut engine = worker.enter()?;
        let (handle, is_own) = match engine.endpoint_to(sender) {
            Some(found) => found,
            None => (engine.connect(Dial::Unpaired(self.sender()), Order::Program)?, false),
        };
        drop(engine);
        let endpoint = Endpoint::new(worker, handle);
        if !is_own {
            sender.reply_endpoint.get_or_init(|| Box::new(endpoint.clone()));
        }
        Ok(self.own_endpoint.get_or_init(|| endpoint))
    }

    /// The program's endpoint that [pairs](Endpoint::write_stream) with the sender's, if it has one
    /// that is open.
    pub fn paired_endpoint(&self) -> Option<EndpointId> {
        self.arrived.worker.peek().ok()?.paired_with(self.arrived.sender.pair)
    }

    /// The same for a message that came over a listener's connection, even if that endpoint has ended.
    pub(super) fn connection_endpoint(&self) -> Option<EndpointId> {
        match (self.arrived.sender.pairing, self.arrived.sender.pair) {
            (Pairing::Ticket(_), Pair::Endpoint(id)) => Some(id),
            _ => None,
        }
    }

    /// Whether the sender expects a reply. Only a [raw](crate::raw::Endpoint::send) one can say no.
    #[inline]
    pub fn wants_reply(&self) -> bool {
        self.info.wants_reply()
    }

    /// The worker that it arrived at. A handler that captured a handle instead would keep its worker
    /// alive for ever.
    pub fn worker(&self) -> Worker {
        Worker::new(self.arrived.worker, self.context)
    }
}

impl fmt::Debug for Message<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("id", &self.id())
            .field("header_len", &self.header().len())
            .field("data_len", &self.offered_len().unwrap_or(self.data().len()))
            .finish()
    }
}
