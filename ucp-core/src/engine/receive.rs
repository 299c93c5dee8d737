//! The receiver's calls: receives of tagged messages, answers to offers, and reads of streams.

use std::sync::Arc;

use uct_core::{ConnId, ErrorKind};

use super::Engine;
use crate::{
    error::Error,
    ids::PeerId,
    memory::{Cursor, Local},
    protocol::{
        Arrivals, Association, Body, IncomingCall, IncomingOffer, Posted, Receive, Resources,
        Stored, StreamReceive, Unexpected, offer_withdrawn,
    },
    request::{Completion, Outcome, RequestId},
};

impl Engine {
    fn new_receive(&mut self, cursor: Cursor) -> Receive {
        Receive { request: self.env.res.requests.open(), cursor }
    }

    /// The request may have ended.
    #[inline]
    pub(crate) fn receive_tagged(&mut self, tag: u64, mask: u64, into: Cursor) -> RequestId {
        if !self.would_post() {
            return self.receive_or_post(tag, mask, into);
        }
        self.post_receive(tag, mask, into)
    }

    #[inline]
    fn post_receive(&mut self, tag: u64, mask: u64, into: Cursor) -> RequestId {
        let receive = self.new_receive(into);
        let request = receive.request;
        self.env.res.matcher.post(Posted { tag, mask, receive });
        request
    }

    /// Posts a receive that no stored message matches, with its hook.
    #[inline(always)]
    pub(crate) fn post_hooked_receive(
        &mut self,
        tag: u64,
        mask: u64,
        into: Local,
        completion: Completion,
    ) -> RequestId {
        let request = self.env.res.requests.open_for(completion);
        let receive = Receive { request, cursor: into.into() };
        self.env.res.matcher.post(Posted { tag, mask, receive });
        request
    }

    /// Receives a stored message with no request, if one copy does that.
    #[inline]
    pub(crate) fn receive_stored(&mut self, tag: u64, mask: u64, into: Local) -> Stored {
        if self.would_post() { Stored::Nothing } else { self.copy_stored(tag, mask, into) }
    }

    #[inline(never)]
    fn copy_stored(&mut self, tag: u64, mask: u64, into: Local) -> Stored {
        if self.has_shut_down() || self.env.res.requests.is_behind() {
            return Stored::NeedsRequest;
        }
        let Resources { matcher, store, .. } = &mut self.env.res;
        let stored = matcher.copy_message(tag, mask, into.memory(), store);
        self.resume_senders();
        stored
    }

    /// Whether any receive would wait for a message.
    fn would_post(&self) -> bool {
        !(self.env.res.matcher.has_messages() || self.has_shut_down())
    }

    #[inline(never)]
    fn receive_or_post(&mut self, tag: u64, mask: u64, into: Cursor) -> RequestId {
        if let Some(message) = self.claim(tag, mask) {
            return self.receive_claimed(message, into);
        }
        if !self.has_shut_down() {
            return self.post_receive(tag, mask, into);
        }
        let receive = self.new_receive(into);
        let request = receive.request;
        receive.finish(Err(Error::worker_dropped()), &mut self.env.res.requests);
        request
    }

    /// The tag and length of the oldest message that matches.
    pub(crate) fn probe(&mut self, tag: u64, mask: u64) -> Option<(u64, usize)> {
        self.env.res.matcher.probe(tag, mask).map(|message| (message.tag, message.contents.len()))
    }

    #[inline]
    pub(crate) fn claim(&mut self, tag: u64, mask: u64) -> Option<Unexpected> {
        let res = &mut self.env.res;
        res.matcher.take_message(tag, mask, &mut res.store).inspect(|_| self.resume_senders())
    }

    #[inline]
    pub(crate) fn receive_claimed(&mut self, message: Unexpected, into: Cursor) -> RequestId {
        let receive = self.new_receive(into);
        let request = receive.request;
        self.keep_receives_in_order();
        match message.contents.data() {
            Ok(data) => receive.deliver(data, message.tag, &mut self.env.res.requests),
            Err(offer) if offer.has_all_data() => {
                receive.deliver(offer.brought[..].into(), message.tag, &mut self.env.res.requests);
                self.decline_offer(offer, 0);
            }
            Err(offer) => self.take_offer(offer, message.tag, receive),
        }
        self.recycle_message(message);
        request
    }

    #[inline(always)]
    pub(crate) fn recycle_message(&mut self, message: Unexpected) {
        message.contents.recycle(&mut self.env.res.store);
    }

    #[inline]
    pub(crate) fn recycle(&mut self, data: Vec<u8>) {
        self.env.res.store.buffers.give(data);
    }

    /// Runs `act` on a peer's association, if that still exists, and sends what comes of it.
    fn with_association(
        &mut self,
        conn: ConnId,
        peer: PeerId,
        act: impl FnOnce(&mut Association, &mut Resources),
    ) {
        let ep = self.endpoints.get_mut(conn.into());
        if let Some(association) =
            ep.and_then(|ep| ep.paths.association_mut()).filter(|it| it.id() == peer)
        {
            act(association, &mut self.env.res);
            if association.owes(&self.env.res.store) {
                // A receive that was just taken may borrow its memory.
                self.failing_on_panic(conn, |engine| engine.advance(conn));
            }
        }
    }

    fn take_offer(&mut self, offer: &IncomingOffer, tag: u64, receive: Receive) {
        let mut receive = Some(receive);
        self.with_association(offer.conn, offer.peer, |association, res| {
            receive.take().into_iter().for_each(|it| association.take_offer(offer, tag, it, res));
        });
        let requests = &mut self.env.res.requests;
        if let Some(receive) = receive.and_then(|it| it.matched(offer.len, tag, requests)) {
            receive.finish(Err(offer_withdrawn()), requests);
        }
    }

    pub(crate) fn decline_offer(&mut self, offer: &IncomingOffer, code: i32) {
        self.with_association(offer.conn, offer.peer, |association, _| {
            association.decline_offer(offer, code)
        });
    }

    pub(crate) fn refuse_call(&mut self, call: IncomingCall) {
        self.with_association(call.conn, call.peer, |it, _| it.refuse_call(call.number));
    }

    /// Gives a sender the credit that a [`Body::Unpaid`] has held back.
    pub(crate) fn repay(&mut self, conn: ConnId, peer: PeerId, cost: u64) {
        self.with_association(conn, peer, |association, _| association.repay(cost));
    }

    /// Takes back what handlers have left of their messages, and repays the senders once none is left.
    #[inline(never)]
    pub(crate) fn after_handling(&mut self, arrivals: &mut Arrivals) {
        while let Some(body) = arrivals.take_spent() {
            match body {
                Body::Own(bytes) => self.recycle(bytes),
                Body::Offer(offer) => self.decline_offer(&offer, 0),
                Body::Call(call) => self.refuse_call(call.0),
                Body::Unpaid(conn, peer, cost) => {
                    self.with_association(conn, peer, |association, _| association.hold_back(cost))
                }
                Body::Shared => {}
            }
        }
        if arrivals.clear_if_plain() {
            return;
        }
        if arrivals.left() > 0 {
            // A panic has left them.
            return self.env.res.inbox.call_for_turn();
        }
        while let Some((conn, peer, cost)) = arrivals.repayments.pop() {
            self.repay(conn, peer, cost);
        }
        let Resources { inbox, requests, ifaces, .. } = &mut self.env.res;
        if ifaces.is_shutting_down() {
            // Or handles that outlive the worker would keep its pool mapped.
            arrivals.unpin();
            inbox.unpin();
        }
        let senders = arrivals.clear().chain(inbox.take_sender());
        senders.filter_map(Arc::into_inner).for_each(|peer| requests.callbacks.discard(peer));
    }

    /// Gives credit to the senders that were told to wait, if there is room to store more.
    #[inline]
    pub(super) fn resume_senders(&mut self) {
        if self.env.res.store.withholds_credit() {
            self.resume_those_due();
        }
    }

    #[inline(never)]
    fn resume_those_due(&mut self) {
        while let Some(conn) = self.env.res.store.next_to_resume() {
            self.dismiss_lookout();
            if let Some(ep) = self.endpoints.get_mut(conn.into()) {
                ep.paths.association_mut().into_iter().for_each(Association::on_store_room);
                ep.schedule(&mut self.runnable);
            }
        }
    }

    #[cold]
    pub(super) fn look_at_pause(&mut self) {
        let now = self.domains.clock.now();
        self.env.res.store.look_at_pause(now);
        self.resume_senders();
        self.advance_scheduled();
        self.env.res.store.next_look(|| now).inspect(|&time| self.domains.clock.stop_at(time));
    }

    /// Gives up on a blocking receive of a message. Afterwards the engine has no pointer to its memory.
    #[cold]
    pub(crate) fn recall_receive(&mut self, request: RequestId) -> Outcome {
        if !self.cancel(None, request, ErrorKind::TimedOut)
            && !self.env.res.requests.is_settled(request)
        {
            let message =
                "the deadline passed with the message partly received; the rest is dropped";
            let error = Error::new(ErrorKind::TimedOut, message);
            for association in
                self.endpoints.iter_mut().filter_map(|(_, ep)| ep.paths.association_mut())
            {
                association.recall_receive(request, &error, &mut self.env.res.requests);
            }
        }
        self.env.res.requests.take_settled(request)
    }

    /// The request may have ended. It ends with any multiple of `unit` bytes but zero.
    pub(crate) fn receive_bytes(&mut self, conn: ConnId, into: Cursor, unit: usize) -> RequestId {
        // So that it hears if the peer has gone. First, since a transport's panic must find no receive.
        let paths = &self.endpoints[conn.into()].paths;
        if paths.association().is_none() {
            self.env.res.streams.open(paths.pair());
            self.wire_up(conn);
        }
        self.keep_receives_in_order();
        let receive = self.new_receive(into);
        let (request, ep, res) = (receive.request, &self.endpoints[conn.into()], &mut self.env.res);
        let pair = ep.paths.pair();
        res.streams.receive(
            pair,
            StreamReceive::new(receive, unit),
            &mut res.store,
            &mut res.requests,
        );
        if let Some(error) = ep.failure().filter(|_| !self.reports.is_held_for(pair)) {
            res.streams.cancel(pair, request, &error, &mut res.requests);
        }
        self.resume_senders();
        request
    }

    /// The same with no request, if a whole unit is waiting. It says how many bytes it took.
    #[inline]
    pub(crate) fn copy_bytes(&mut self, conn: ConnId, into: Local, unit: usize) -> Option<usize> {
        let (paths, res) = (&self.endpoints[conn.into()].paths, &mut self.env.res);
        let pair =
            paths.association().filter(|_| !res.requests.is_behind()).map(|_| paths.pair())?;
        res.streams
            .copy_unread(pair, (into.memory(), unit), &mut res.store)
            .inspect(|_| self.resume_senders())
    }

    /// The oldest bytes that wait in an endpoint's stream.
    pub(crate) fn take_bytes(&mut self, conn: ConnId) -> Option<Vec<u8>> {
        let (pair, res) = (self.endpoints[conn.into()].paths.pair(), &mut self.env.res);
        res.streams
            .take_chunk(pair, &mut res.store, &mut res.requests)
            .inspect(|_| self.resume_senders())
    }
}
