//! Messages, replies and acknowledgements.

use uct_core::{ConnId, Header, InboundId, Post, Result, Route, View};

use super::{
    IfaceId, LinkId, Step, World,
    link::{Inbound, Message, Packet, Resource, Side, ToOrigin, ToTarget},
    unsupported,
};
use crate::Lie;

impl World {
    pub(crate) fn send(
        &mut self,
        iface: IfaceId,
        conn: ConnId,
        header: Header,
        payload: View<'_>,
    ) -> Result<Post> {
        let id = self.usable(iface, conn)?;
        self.post_message(id, Side::Origin, header, payload)
    }

    pub(crate) fn reply(
        &mut self,
        iface: IfaceId,
        to: InboundId,
        header: Header,
        payload: View<'_>,
    ) -> Result<Post> {
        let (id, side) = self.resolve(iface, Route::Incoming(to))?;
        self.post_message(id, side, header, payload)
    }

    fn post_message(
        &mut self,
        id: LinkId,
        side: Side,
        header: Header,
        payload: View<'_>,
    ) -> Result<Post> {
        let (len, max) =
            (payload.len(), self.models[self.links.live(id).lane].capabilities.max_message);
        if max == 0 {
            return Err(unsupported("messages"));
        }
        self.require(len <= max, format_args!("a message of {len} bytes, past {max}"));
        self.replace_window(id, side);
        if self.admit(id, side, Resource::Credit)? == Post::Full {
            return Ok(Post::Full);
        }
        let message = Message::new(header, payload.to_vec());
        self.count_message(id, side, &message);
        self.submit(id, side, Packet::Message(message));
        Ok(Post::Accepted)
    }

    pub(super) fn count_message(&mut self, id: LinkId, side: Side, message: &Message) {
        let end = self.links.live(id).end(side);
        end.in_flight += 1;
        end.sent += message.count();
        let counters = &mut self.ports[end.port].counters;
        counters.bytes += message.payload.len() as u64;
        match side {
            Side::Origin => counters.messages += 1,
            Side::Target => counters.replies += 1,
        }
        if side == Side::Origin
            && self.models[self.ports[end.port].lane].lie == Some(Lie::EarlyAcknowledgement)
        {
            self.agenda.after(0, id, Step::ToOrigin(ToOrigin::Acknowledged(end.sent)));
        }
    }

    pub(super) fn transmit_message(&mut self, id: LinkId, side: Side, mut message: Message) {
        let port = self.links.live(id).end(side).port;
        let departure = self.depart(port, message.payload.len());
        let link = self.links.live(id);
        let fence = if side == Side::Origin { link.rma.fenced_until } else { 0 };
        let time = departure.max(fence) + self.agenda.trip(&self.models[link.lane]);
        let is_queued = self.models[link.lane].has_send_queue && !message.is_records;
        let end = link.end(side);
        end.leaves_at = if is_queued { departure } else { end.leaves_at };
        message.leaves_at = end.leaves_at;
        end.last_arrival = end.last_arrival.max(time);
        let time = end.last_arrival;
        match side {
            Side::Origin => self.agenda.at(time, id, Step::ToTarget(ToTarget::Message(message))),
            Side::Target => self.answer(id, time, ToOrigin::Reply(message)),
        }
    }

    /// Gives back the credit of a message or a reply that has been delivered to this side.
    pub(super) fn return_credit(&mut self, id: LinkId, from: Side) {
        let time = self.agenda.now + self.trip(id);
        match from {
            Side::Origin => self.agenda.at(time, id, Step::ToTarget(ToTarget::Credit)),
            Side::Target => self.answer(id, time, ToOrigin::Credit),
        }
    }

    /// Sends something from a target back to its origin, unless the target has crashed.
    pub(super) fn answer(&mut self, id: LinkId, time: u64, answer: ToOrigin) {
        let link = self.links.live(id);
        if !self.ports[link.target.port].crashed {
            link.last_answer = link.last_answer.max(time);
            self.agenda.at(time, id, Step::ToOrigin(answer));
        }
    }

    pub(crate) fn acknowledge(&mut self, iface: IfaceId, to: InboundId, count: u64) {
        let carried = self.iface_model(iface).capabilities.carries_acknowledgements;
        self.require(carried, format_args!("this transport doesn't carry acknowledgements"));
        if let Ok((id, _)) = self.resolve(iface, Route::Incoming(to)) {
            self.acknowledge_on(id, count);
        }
    }

    /// Does nothing if the link has ended meanwhile, or its lane doesn't carry acknowledgements.
    pub(crate) fn acknowledge_on(&mut self, id: LinkId, count: u64) {
        let Some(link) = self.links.0.get_mut(&id).filter(|link| {
            link.inbound != Inbound::Gone
                && self.models[link.lane].capabilities.carries_acknowledgements
        }) else {
            return;
        };
        let allowed = std::mem::replace(&mut link.acknowledged, count)..=link.delivered;
        self.ports[link.target.port].counters.acknowledgements += 1;
        let time = self.agenda.now + self.agenda.trip(&self.models[link.lane]);
        self.require(
            allowed.contains(&count),
            format_args!("{count} messages are acknowledged, and only {allowed:?} can be"),
        );
        self.answer(id, time, ToOrigin::Acknowledged(count));
    }
}
