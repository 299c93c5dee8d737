//! The interface, which holds both ends of each of its connections.
#![expect(unsafe_code, reason = "implements `Transport`, and takes no loans")]

use std::{
    sync::atomic::{Ordering, fence},
    time::Duration,
};

use slab::Slab;
use uct_core::{
    Arm, Capabilities, ConnId, Connect, Disconnect, Error, ErrorKind, Events, Flush, FlushScope,
    Header, InboundId, Lookout, PendingAdd, PendingQueue, Post, Reader, Result, Route, Table,
    Token, Transport, View, os,
};

use crate::{
    Identity, VERSION,
    queue::{MAX_PAYLOAD, Queue},
};

#[derive(Debug)]
pub(crate) struct Interface {
    identity: Identity,
    /// Whether `progress` may have something to report. An idle call looks at nothing else.
    has_work: bool,
    outgoing: Table<ConnId, Outgoing>,
    /// By `InboundId`: the other end, until it disconnects. The ids differ from those of `outgoing`
    /// because the core may reuse one of those before it has heard of the loss.
    incoming: Slab<Option<ConnId>>,
    messages: Queue<InboundId>,
    replies: Queue<ConnId>,
    notices: Vec<Notice>,
    /// The connections whose `acknowledged` is set.
    acknowledgements: Vec<ConnId>,
    pending: PendingQueue,
}

#[derive(Debug)]
struct Outgoing {
    /// The other end, until it is evicted.
    inbound: Option<InboundId>,
    /// The latest count, until it is reported.
    acknowledged: Option<u64>,
}

/// A change to a connection that is still to be reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Notice {
    Accepted(InboundId),
    Lost(InboundId),
    Evicted(ConnId),
}

impl Interface {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            identity: os::random()?,
            has_work: false,
            outgoing: Table::default(),
            incoming: Slab::new(),
            messages: Queue::new(),
            replies: Queue::new(),
            notices: Vec::new(),
            acknowledgements: Vec::new(),
            pending: PendingQueue::default(),
        })
    }

    fn origin_of(&self, inbound: InboundId) -> Option<ConnId> {
        *self.incoming.get(inbound.into())?
    }

    fn notify(&mut self, notice: Notice) {
        self.notices.push(notice);
        self.has_work = true;
    }

    /// Takes back a notice, and says whether it was still unreported.
    fn retract(&mut self, notice: Notice) -> bool {
        let position = self.notices.iter().rposition(|queued| *queued == notice);
        position.map(|position| self.notices.remove(position)).is_some()
    }

    #[inline(never)]
    fn report(&mut self, events: &mut dyn Events) -> usize {
        self.has_work = false;
        // A connection's last replies and acknowledgements come before its failure, and its
        // messages between `accepted` and `lost`.
        let mut work = self.replies.drain(|conn, header, data| events.reply(conn, header, data));
        work += self.acknowledgements.len();
        while let Some(conn) = self.acknowledgements.pop() {
            if let Some(count) = self.outgoing.get_mut(conn).and_then(|o| o.acknowledged.take()) {
                events.acknowledged(conn, count);
            }
        }
        for notice in &self.notices {
            if let Notice::Accepted(inbound) = *notice {
                events.accepted(inbound);
            }
        }
        work += self.messages.drain(|from, header, data| events.message(from, header, data));
        if !self.notices.is_empty() {
            work += self.report_endings(events);
        }
        if !self.pending.is_empty() {
            work += self.pending.dispatch(events, |_| true);
        }
        work
    }

    #[cold]
    fn report_endings(&mut self, events: &mut dyn Events) -> usize {
        let count = self.notices.len();
        for notice in self.notices.drain(..) {
            match notice {
                Notice::Accepted(_) => {}
                Notice::Lost(inbound) => {
                    self.incoming.remove(inbound.into());
                    self.pending.purge(Route::Incoming(inbound));
                    events.lost(inbound);
                }
                Notice::Evicted(conn) => {
                    self.pending.purge(Route::Outgoing(conn));
                    events.failed(conn, evicted());
                }
            }
        }
        count
    }
}

// SAFETY: it declines every loan.
unsafe impl Transport for Interface {
    fn capabilities(&self) -> Capabilities {
        let mut offers = Capabilities::default();
        // No other transport may beat it.
        offers.latency = Duration::ZERO;
        offers.bandwidth = 10_000_000_000;
        offers.max_message = MAX_PAYLOAD;
        offers.carries_acknowledgements = true;
        offers.loopback = true;
        offers.bypassable = true;
        offers
    }

    fn address(&self) -> Vec<u8> {
        [&[VERSION][..], &self.identity].concat()
    }

    fn reaches(&self, address: &[u8]) -> Result<()> {
        let mut reader = Reader::new(address, "self address");
        reader.version(VERSION)?;
        let identity: Identity = reader.array()?;
        reader.finish()?;
        if identity == self.identity {
            Ok(())
        } else {
            Err(Error::new(ErrorKind::Unreachable, "the peer is another worker"))
        }
    }

    fn connect(&mut self, conn: ConnId, address: &[u8]) -> Result<Connect> {
        self.reaches(address)?;
        let inbound = InboundId(self.incoming.insert(Some(conn)) as u32);
        self.outgoing.insert(conn, Outgoing { inbound: Some(inbound), acknowledged: None });
        self.notify(Notice::Accepted(inbound));
        Ok(Connect::Ready)
    }

    fn disconnect(&mut self, conn: ConnId) -> Disconnect {
        let Some(outgoing) = self.outgoing.remove(conn) else { return Disconnect::Released };
        self.replies.discard(conn);
        self.acknowledgements.retain(|queued| *queued != conn);
        self.pending.purge(Route::Outgoing(conn));
        if let Some(inbound) = outgoing.inbound {
            self.messages.discard(inbound);
            if self.retract(Notice::Accepted(inbound)) {
                self.incoming.remove(inbound.into());
            } else {
                self.incoming[inbound.into()] = None;
                self.notify(Notice::Lost(inbound));
            }
        } else {
            self.retract(Notice::Evicted(conn));
        }
        Disconnect::Released
    }

    fn close(&mut self, conn: ConnId) -> Disconnect {
        if let Some(inbound) = self.outgoing.get_mut(conn).and_then(|it| it.inbound.take()) {
            self.incoming[inbound.into()] = None;
            self.notify(Notice::Lost(inbound));
        }
        self.disconnect(conn)
    }

    #[inline]
    fn progress(&mut self, events: &mut dyn Events) -> usize {
        if self.has_work { self.report(events) } else { 0 }
    }

    fn watch(&mut self, _: &mut Lookout) -> bool {
        !self.has_work
    }

    fn flush(&mut self, _: ConnId, _: FlushScope, _: Token) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn flush_iface(&mut self, _: FlushScope, _: Option<Token>) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn pending_add(&mut self, route: Route) -> Result<PendingAdd> {
        let has_room = match route {
            Route::Outgoing(_) => self.messages.has_room(),
            Route::Incoming(_) => self.replies.has_room(),
        };
        if has_room {
            return Ok(PendingAdd::RetryNow);
        }
        // Whatever filled the queue also set `has_work`.
        self.pending.add(route);
        Ok(PendingAdd::Queued)
    }

    fn pending_purge(&mut self, route: Route) {
        self.pending.purge(route);
    }

    fn send(&mut self, conn: ConnId, header: Header, payload: View<'_>) -> Result<Post> {
        let Some(outgoing) = self.outgoing.get(conn) else { return Err(disconnected()) };
        let inbound = outgoing.inbound.ok_or_else(evicted)?;
        check_length(payload)?;
        self.has_work = true;
        Ok(self.messages.push(inbound, header, payload))
    }

    fn reply(&mut self, to: InboundId, header: Header, payload: View<'_>) -> Result<Post> {
        let conn = self.origin_of(to).ok_or_else(disconnected)?;
        check_length(payload)?;
        self.has_work = true;
        Ok(self.replies.push(conn, header, payload))
    }

    fn acknowledge(&mut self, to: InboundId, count: u64) {
        // The origin is this thread, which would learn of its stores before any other could see them.
        fence(Ordering::SeqCst);
        if let Some(conn) = self.origin_of(to)
            && let Some(outgoing) = self.outgoing.get_mut(conn)
            && outgoing.acknowledged.replace(count).is_none()
        {
            self.acknowledgements.push(conn);
            self.has_work = true;
        }
    }

    fn evict(&mut self, inbound: InboundId) {
        let Some(origin) = self.incoming.try_remove(inbound.into()) else { return };
        self.messages.discard(inbound);
        self.pending.purge(Route::Incoming(inbound));
        self.retract(Notice::Lost(inbound));
        if let Some(conn) = origin
            && let Some(outgoing) = self.outgoing.get_mut(conn)
        {
            outgoing.inbound = None;
            self.notify(Notice::Evicted(conn));
        }
    }

    /// Only this worker's own calls make work, so nothing can happen while it sleeps.
    fn arm(&mut self) -> Arm {
        if self.has_work { Arm::Busy } else { Arm::Armed }
    }
}

#[inline]
fn check_length(payload: View<'_>) -> Result<()> {
    if payload.len() <= MAX_PAYLOAD { Ok(()) } else { Err(too_long(payload.len())) }
}

#[cold]
fn too_long(len: usize) -> Error {
    let message = format!("a loopback message holds at most {MAX_PAYLOAD} bytes, not {len}");
    Error::new(ErrorKind::LimitExceeded, message)
}

#[cold]
fn evicted() -> Error {
    Error::new(ErrorKind::PeerLost, "this worker dropped its loopback connection as misbehaving")
}

#[cold]
fn disconnected() -> Error {
    Error::new(ErrorKind::Closed, "the loopback connection has been closed")
}
