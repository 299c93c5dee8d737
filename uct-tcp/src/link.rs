//! A worker's established connections.

use std::net::SocketAddr;

use rustix::io::Errno;
use slab::Slab;
use uct_core::{ConnId, Error, ErrorKind, InboundId, Route, Table};

use crate::{
    frame::Parting,
    inbox::{End, Inbox},
    liveness::Vigil,
    outbox::Outbox,
    porter::Farewell,
    sys::Socket,
};

/// What becomes of the next frame that is posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    /// Nothing is held.
    Clear,
    /// It joins those that are held, and the link is listed to be pushed.
    Holding,
    /// It is refused until the socket is writable.
    Blocked,
    /// It is refused for good. The link is read to its end before that is reported.
    Broken(Errno),
}

#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) socket: Socket,
    pub(crate) peer: SocketAddr,
    pub(crate) inbox: Inbox,
    pub(crate) outbox: Outbox,
    pub(crate) flow: Flow,
    /// The round in which a message last went out at once. Later ones in that round are held.
    pub(crate) led_in_round: u64,
    /// Whether the link is on the list of those to push.
    pub(crate) is_listed: bool,
    /// Present while the link is on the list of those to audit.
    pub(crate) vigil: Option<Vigil>,
}

impl Link {
    pub(crate) fn new(socket: Socket, peer: SocketAddr) -> Self {
        let (inbox, outbox) = Default::default();
        let flow = Flow::Clear;
        Self { socket, peer, inbox, outbox, flow, led_in_round: 0, is_listed: false, vigil: None }
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        matches!(self.flow, Flow::Clear | Flow::Holding)
    }

    /// Stops writing, and makes reading come to an end.
    #[cold]
    pub(crate) fn give_up(&mut self, cause: Errno) {
        self.flow = Flow::Broken(cause);
        self.socket.shut_down();
    }

    pub(crate) fn part(self, parting: Parting) -> Farewell {
        Farewell { socket: self.socket, peer: self.peer, unwritten: self.outbox.finish(parting) }
    }

    /// What an `end` other than a goodbye means.
    pub(crate) fn failure(&self, end: End) -> Error {
        // A write takes the socket's error, and leaves reads only the end of the stream.
        let end = match (end, self.flow) {
            (End::Cut, Flow::Broken(cause)) => End::Broken(cause),
            _ => end,
        };
        let (kind, problem) = match end {
            End::Parting(_) => (ErrorKind::PeerLost, "was dropped by the peer's worker".to_owned()),
            End::Garbled => (ErrorKind::Protocol, "carried something that is not a frame".into()),
            End::Cut => (ErrorKind::PeerLost, "ended with no goodbye; the peer has died".into()),
            End::Broken(Errno::TIMEDOUT) => (
                ErrorKind::PeerLost,
                "timed out: the peer's host is down, or the link to it is cut".into(),
            ),
            End::Broken(cause) => (ErrorKind::PeerLost, format!("broke: {cause}")),
        };
        Error::new(kind, format!("the TCP connection to {} {problem}", self.peer))
    }
}

#[derive(Debug, Default)]
pub(crate) struct Links {
    outgoing: Table<ConnId, Link>,
    incoming: Slab<Link>,
    len: usize,
}

impl Links {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The id that the next incoming link must be inserted under.
    pub(crate) fn vacant_inbound(&self) -> InboundId {
        InboundId(self.incoming.vacant_key() as u32)
    }

    pub(crate) fn insert(&mut self, route: Route, link: Link) {
        self.len += 1;
        match route {
            Route::Outgoing(conn) => _ = self.outgoing.insert(conn, link),
            Route::Incoming(_) => _ = self.incoming.insert(link),
        }
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, route: Route) -> Option<&mut Link> {
        match route {
            Route::Outgoing(conn) => self.outgoing.get_mut(conn),
            Route::Incoming(inbound) => self.incoming.get_mut(inbound.into()),
        }
    }

    pub(crate) fn remove(&mut self, route: Route) -> Option<Link> {
        let link = match route {
            Route::Outgoing(conn) => self.outgoing.remove(conn),
            Route::Incoming(inbound) => self.incoming.try_remove(inbound.into()),
        }?;
        self.len -= 1;
        Some(link)
    }

    pub(crate) fn routes(&mut self) -> Vec<Route> {
        let outgoing = self.outgoing.iter_mut().map(|(id, _)| Route::Outgoing(ConnId(id)));
        let incoming = self.incoming.iter().map(|(id, _)| Route::Incoming(InboundId(id as u32)));
        outgoing.chain(incoming).collect()
    }
}
