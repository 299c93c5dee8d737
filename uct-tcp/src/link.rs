//! A worker's established connections.

use std::{collections::HashMap, net::SocketAddr};

use rustix::io::Errno;
use slab::Slab;
use uct_core::{ConnId, Error, ErrorKind, InboundId, Route, Table};

use crate::{
    frame::LastFrame,
    handshake::{Hello, LinkId, Purpose},
    liveness::Keepalive,
    manager::{Established, Linger},
    reader::{End, FrameReader},
    sys::Socket,
    writer::FrameWriter,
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
    /// It is refused until the socket has sent all, which the core waits to hear.
    Draining,
    /// It is refused for good. The link is read to its end before that is reported.
    Broken(Errno),
}

/// Whether what was posted on a link has left the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Output {
    /// Nothing has been written yet.
    Unused,
    Sent,
    /// The kernel hasn't been asked since the last write.
    Unchecked,
    /// It hadn't when the core asked, and the core waits for that.
    Awaited,
}

#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) socket: Socket,
    pub(crate) peer: SocketAddr,
    pub(crate) hello: Hello,
    pub(crate) reader: FrameReader,
    /// How many bytes in its socket have been delivered already.
    pub(crate) peeked: usize,
    pub(crate) writer: FrameWriter,
    pub(crate) flow: Flow,
    pub(crate) output: Output,
    /// The round in which a frame last went out at once. Later ones in that round are held.
    pub(crate) led_in_round: u64,
    /// Whether more follows the next frame at once.
    pub(crate) is_corked: bool,
    /// Whether the link is on the list of those to push.
    pub(crate) is_listed: bool,
    /// Its place among the links that wait to be resumed.
    pub(crate) pending: Option<u64>,
    /// Whether the origin has reset it, and been given time to cancel.
    pub(crate) has_had_grace: bool,
    /// Present while the link is among those to audit.
    pub(crate) keepalive: Option<Keepalive>,
}

impl Link {
    pub(crate) fn new(Established { socket, peer, hello }: Established) -> Self {
        Self {
            socket,
            peer,
            hello,
            reader: FrameReader::default(),
            peeked: 0,
            writer: FrameWriter::default(),
            flow: Flow::Clear,
            output: Output::Unused,
            led_in_round: 0,
            is_corked: false,
            is_listed: false,
            pending: None,
            has_had_grace: false,
            keepalive: None,
        }
    }

    /// Whether a frame can't be posted now, but can later.
    pub(crate) fn is_stalled(&self) -> bool {
        matches!(self.flow, Flow::Blocked | Flow::Draining)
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

    /// Closes in order, after what has been posted and a `last` frame.
    pub(crate) fn close(self, last: Option<LastFrame>) -> Linger {
        if self.flow == Flow::Draining {
            self.socket.set_writable_when_sent(false);
        }
        Linger { socket: self.socket, peer: self.peer, unwritten: self.writer.finish(last) }
    }

    /// Resets it. If it may have a backlog, `send` first gets a new connection that tells the target to run no more of that.
    pub(crate) fn cancel(self, send: impl FnOnce(Linger)) {
        let Self { socket: own, peer, hello, .. } = self;
        own.reset_on_close();
        if self.output == Output::Unused || matches!(self.flow, Flow::Broken(_)) {
            return;
        }
        let mut own = Some(own);
        let socket = Socket::connect(peer).or_else(|_| {
            // Its descriptor may be all that is lacking.
            own = None;
            Socket::connect(peer)
        });
        let unwritten = Hello { purpose: Purpose::Cancel, ..hello }.pack();
        if let Ok(socket) = socket {
            send(Linger { socket, peer, unwritten });
        }
    }

    /// What an `end` other than a goodbye means.
    pub(crate) fn failure(&self, end: End) -> Error {
        // A write takes the socket's error, and leaves reads only the end of the stream.
        let end = match (end, self.flow) {
            (End::Cut, Flow::Broken(cause)) => End::Broken(cause),
            _ => end,
        };
        let (kind, problem) = match end {
            End::LastFrame(_) => {
                (ErrorKind::PeerLost, "was dropped by the peer's worker".to_owned())
            }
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
    incoming_by_id: HashMap<LinkId, InboundId>,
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
            Route::Incoming(inbound) => {
                self.incoming_by_id.insert(link.hello.link, inbound);
                self.incoming.insert(link);
            }
        }
    }

    pub(crate) fn find_incoming(&self, id: LinkId) -> Option<Route> {
        self.incoming_by_id.get(&id).copied().map(Route::Incoming)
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
        if self.find_incoming(link.hello.link) == Some(route) {
            self.incoming_by_id.remove(&link.hello.link);
        }
        self.len -= 1;
        Some(link)
    }

    pub(crate) fn routes(&mut self) -> Vec<Route> {
        let outgoing = self.outgoing.iter_mut().map(|(id, _)| Route::Outgoing(ConnId(id)));
        let incoming = self.incoming.iter().map(|(id, _)| Route::Incoming(InboundId(id as u32)));
        outgoing.chain(incoming).collect()
    }
}
