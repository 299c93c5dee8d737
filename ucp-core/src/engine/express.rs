//! The express path: an operation that is one message skips the queue, while nothing else could be in
//! its way. It sends first and keeps the books afterwards, when the message is already travelling.

use uct_core::{ConnId, Header, Post, Route, View};

use super::{
    Engine, RequestId, Resources, Started,
    endpoint::{Ep, Life},
    lane::Lane,
    requests::Piece,
    trace,
};
use crate::{
    memory::Local,
    wire::{Command, Label, SNAPSHOT_LEN},
};

/// An endpoint's terms for the express path, worked out whenever it is advanced.
#[derive(Clone, Copy, Default)]
pub(super) struct Express {
    /// The peer's id while the path is open, to compare with a key's pass; and otherwise zero.
    open_to: u64,
    pub(super) max_len: usize,
    iface: usize,
    /// The gate is closed and the endpoint is dirty, so one more operation changes neither.
    announced: bool,
    /// Replies and acknowledgements can't change these terms, so they needn't advance the endpoint.
    pub(super) stable: bool,
}

impl Express {
    /// A worker flush has taken the endpoint out of the dirty set.
    #[inline(always)]
    pub(super) fn note_cleaned(&mut self) {
        self.announced = false;
    }
}

impl Ep {
    /// The path is open while a message would pass any fence, and needs no flag.
    #[inline]
    pub(super) fn express_terms(&self, quiet: bool, res: &Resources) -> Express {
        let (Life::Open, Some(lane)) = (&self.life, self.message_lane) else {
            return Express::default();
        };
        let lane = &self.lanes[lane];
        let caps = &res.ifaces[lane.iface].caps;
        let open = self.queue.is_empty()
            && lane.has_room()
            && !caps.loopback
            && !self.stream.has_open_get()
            && !self.stream.would_ask_eagerly(caps)
            && self.lanes.iter().all(Lane::is_settled);
        Express {
            open_to: if open { self.peer.bits() } else { 0 },
            max_len: caps.max_message,
            iface: lane.iface,
            announced: !quiet && res.worker_flushes.is_dirty(self.conn),
            stable: open && caps.carries_acknowledgements,
        }
    }
}

impl Engine {
    /// Sends a checked command that has no reply, if the key's `pass` admits it.
    #[inline(always)]
    pub(crate) fn post_express(
        &mut self,
        conn: ConnId,
        pass: u64,
        command: Command,
        payload: View<'_>,
    ) -> bool {
        self.end_burst();
        let Some(ep) = self.endpoints.get_mut(conn.into()).map(|ep| &mut **ep) else {
            return false;
        };
        if ep.express.open_to != pass || payload.len() > ep.express.max_len {
            return false;
        }
        if !ep.send_express(command.header(false), payload, &mut self.res) {
            self.advance(conn);
            return false;
        }
        ep.fence_express(self.fence_epoch);
        ep.stream.count_operation(command.bytes_moved(payload));
        if !ep.express.announced {
            ep.announce(&mut self.res);
        }
        true
    }

    /// The same for a get or a fetch, whose result goes `into` memory or becomes the request's value.
    #[inline(always)]
    pub(crate) fn request_express(
        &mut self,
        conn: ConnId,
        pass: u64,
        command: Command,
        into: Option<Local>,
    ) -> Option<Started> {
        let (operands, len) = (command.operands(), command.reply_len());
        if !self.endpoints.get(conn.into())?.stream.can_await_reply()
            || !self.post_express(conn, pass, command, operands.view())
        {
            return None;
        }
        Some(Started::Pending(self.await_express(conn, len, into)))
    }

    /// Sends a public message whose header or data is all of `payload`, if it has credit.
    #[inline(always)]
    pub(crate) fn message_express(
        &mut self,
        conn: ConnId,
        label: Label,
        payload: View<'_>,
    ) -> bool {
        let Some(ep) = self.endpoints.get(conn.into()) else { return false };
        let sent = ep.stream.can_open_message()
            && label.len <= ep.max_message
            && self.post_express(conn, ep.peer.bits(), Command::Piece(label), payload);
        if sent {
            self.endpoints[conn.into()].stream.charge(label);
        }
        sent
    }

    /// Has the transport send off the express messages that it holds.
    #[inline(always)]
    pub(crate) fn push_express(&mut self, conn: ConnId) {
        let iface = self.endpoints[conn.into()].express.iface;
        self.res.ifaces[iface].transport.push(Route::Outgoing(conn));
    }

    #[inline(never)]
    fn await_express(&mut self, conn: ConnId, len: usize, into: Option<Local>) -> RequestId {
        let (ep, request) = (&mut self.endpoints[conn.into()], self.res.requests.open());
        trace::event!(TRACE, endpoint = %ep.id, ?request, len, "request posted");
        self.res.requests.mark_begun(request);
        ep.stream.await_reply(Piece { request, into }, len);
        if len > SNAPSHOT_LEN {
            ep.express = Express::default();
        }
        request
    }
}

impl Ep {
    /// Sends a message on the open express path. If that fails, the caller advances the endpoint.
    #[inline(always)]
    pub(super) fn send_express(
        &mut self,
        header: Header,
        payload: View<'_>,
        res: &mut Resources,
    ) -> bool {
        let iface = &mut res.ifaces[self.express.iface];
        match iface.transport.send(self.conn, header, payload) {
            Ok(post) => post == Post::Accepted,
            Err(error) => {
                self.fail(iface.blame(error));
                false
            }
        }
    }

    #[cold]
    fn announce(&mut self, res: &mut Resources) {
        self.gate.publish(false, None);
        res.worker_flushes.mark_dirty(self.conn);
        self.express.announced = true;
    }
}
