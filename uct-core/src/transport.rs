//! The level of a transport that one worker owns: connections, operations and progress.
#![expect(unsafe_code, reason = "states the contract that lent buffers rest on")]

use std::{os::fd::BorrowedFd, time::Instant};

use crate::{
    Atomic, Capabilities, ConnId, DeviceKey, Error, ErrorKind, Events, Feed, InboundId, Loan,
    Lookout, PeerWaker, Result, Route, Token, View, ViewMut, Window, os::SummonsWord,
};

/// The fixed part of a message. Both words are the core's; a transport carries them unchanged.
///
/// In a stream of messages `tag` tends to repeat and `arg` to be small, which a transport may use
/// to pack them tighter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// What the message is, and what it is about.
    pub tag: u64,
    /// An offset, a length or a count.
    pub arg: u64,
}

/// The outcome of [`Transport::connect`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Connect {
    /// Operations may be posted now.
    Ready,
    /// [`Events::connected`] or [`Events::failed`] will follow.
    InProgress,
}

/// The outcome of [`Transport::disconnect`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Disconnect {
    /// The connection is gone: no more events, and its loans are over.
    Released,
    /// A device may still touch lent buffers. [`Events::released`] will follow, in bounded time and
    /// with no help from the peer.
    Draining,
}

/// The outcome of posting a message or an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Post {
    /// All of it was taken.
    Accepted,
    /// None of it was taken. [`Transport::pending_add`] says when to try again.
    Full,
}

/// The outcome of posting a zero-copy operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Lend {
    /// The loan has begun.
    Accepted,
    /// As [`Post::Full`].
    Full,
    /// The device can't reach this buffer, so the core should use the buffered call.
    Declined,
}

/// How far a flush goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlushScope {
    /// Every earlier operation that has a token has been reported.
    Local,
    /// Also, every earlier put and atomic is visible at the target, to any observer.
    Remote,
}

/// The outcome of starting a flush.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Flush {
    /// Nothing was left to wait for, as on an idle connection. The token is not reported.
    Done,
    /// The token is reported when the earlier operations are done, after their own tokens. Later
    /// operations don't hold it up.
    InFlight,
    /// As [`Post::Full`].
    Full,
}

/// The outcome of [`Transport::pending_add`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum PendingAdd {
    /// [`Events::resumed`] will follow, unless the route fails or is purged.
    Queued,
    /// There may be room already, so nothing was queued.
    RetryNow,
}

/// The outcome of [`Transport::arm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub enum Arm {
    /// As soon as `progress` has anything to do, the descriptor becomes readable, the alarm is
    /// raised, or the time that [`Transport::wake_at`] gives has come.
    Armed,
    /// `progress` has something to do now.
    Busy,
    /// The transport can't wake a sleeper, and has to be polled.
    Unsupported,
}

/// One worker's interface to one device.
///
/// Connections are one-sided: the origin connects from nothing but an address, sends messages and
/// posts RMA; the target is told of an incoming connection, and can only reply on it. Messages are
/// delivered reliably and in order, and so are replies. Replies have their own credits: a full
/// queue of messages never holds one up.
///
/// No call blocks. An `Err` from a call that names a connection fails that connection, as
/// [`Events::failed`] does: the core posts nothing more on it, and disconnects it. After a failure
/// the target has run a prefix of the messages, never a later one without an earlier one, and nothing
/// that was fenced behind the operation that failed. The core never passes a limit of the
/// [`Capabilities`], and a call that isn't offered keeps its default.
///
/// Dropping a transport is an orderly shutdown: replies and acknowledgements already accepted go
/// out if they can at once, and peers are told [`Events::closed`]. A message or reply that
/// [has left](Self::has_left) is delivered even then, or if the process exits.
///
/// # Safety
///
/// The core frees and reuses buffers on the word of this trait. The memory of a [`Loan`] is touched
/// only until the first of these: its token is reported, its connection is released, the transport's
/// drop returns. A loan for a put is never written.
pub unsafe trait Transport: Send {
    /// What this transport can do.
    fn capabilities(&self) -> Capabilities;

    /// What a peer needs to connect here, in at most 1,024 bytes. The first is its version.
    fn address(&self) -> Vec<u8>;

    /// Whether `address` looks reachable, judged quickly and with no traffic. The error says why
    /// not. The bytes come from outside: check everything.
    fn reaches(&self, address: &[u8]) -> Result<()>;

    /// Starts a connection. After an `Err` it doesn't exist, and the core tries the next transport;
    /// so it does after a failure that is reported before [`Events::connected`].
    ///
    /// The core also connects just to learn of the death of a peer whose memory it has mapped, so
    /// costly resources should wait for the first message.
    fn connect(&mut self, conn: ConnId, address: &[u8]) -> Result<Connect>;

    /// The same for one that may be broken on purpose, and so must share its fate with no other.
    #[doc(hidden)]
    fn connect_apart(&mut self, conn: ConnId, address: &[u8]) -> Result<Connect> {
        self.connect(conn, address)
    }

    /// Ends a connection in any state, abandoning what is in flight: the target stops running its
    /// messages as soon as it can, and tokens need not be reported.
    fn disconnect(&mut self, conn: ConnId) -> Disconnect;

    /// As [`disconnect`](Self::disconnect), except that the target still gets every message that
    /// [has left](Self::has_left), before [`Events::lost`].
    fn close(&mut self, conn: ConnId) -> Disconnect {
        self.disconnect(conn)
    }

    /// Does the work that is due, reports it, and returns zero only if there was none.
    ///
    /// The work of one call is bounded, and shared fairly between connections.
    fn progress(&mut self, events: &mut dyn Events) -> usize;

    /// Makes idle polls cheap. It is called after a `progress` that returned zero. `true` says that
    /// `progress` will have no work until a word added to `lookout` changes, the
    /// [`Alarm`](crate::Alarm) is raised, or the transport is called again. For one with windows,
    /// `commit` and `acknowledge` don't count as such a call.
    fn watch(&mut self, lookout: &mut Lookout) -> bool {
        let _ = lookout;
        false
    }

    /// Flushes the puts, gets and atomics posted on a connection. Messages are out of its scope:
    /// the core has them acknowledged.
    fn flush(&mut self, conn: ConnId, scope: FlushScope, token: Token) -> Result<Flush>;

    /// Flushes every connection, and reports to [`Events::iface_flushed`]. A connection that fails
    /// meanwhile is reported first, and no longer waited for.
    ///
    /// With no token this is only a check, which starts nothing. It answers [`Flush::Done`] only if
    /// every operation posted so far on a connection not yet disconnected has succeeded in `scope`.
    fn flush_iface(&mut self, scope: FlushScope, token: Option<Token>) -> Result<Flush>;

    /// Asks for one [`Events::resumed`] when a route that answered "full" has room. Routes resume in
    /// the order they asked; asking again while queued changes nothing.
    ///
    /// The default has the core retry on every `progress`, and keeps it from sleeping meanwhile.
    fn pending_add(&mut self, route: Route) -> Result<PendingAdd> {
        let _ = route;
        Ok(PendingAdd::RetryNow)
    }

    /// Takes back a [`pending_add`](Self::pending_add), if there is one.
    fn pending_purge(&mut self, route: Route) {
        let _ = route;
    }

    /// Sends a message. The payload is free again when the call returns.
    ///
    /// The transport may hold a message back to share a system call with later ones, but only until
    /// the next `push`, `progress` or `arm`, and never the first message after one of those.
    fn send(&mut self, conn: ConnId, header: Header, payload: View<'_>) -> Result<Post> {
        let _ = (conn, header, payload);
        unsupported("messages")
    }

    /// Sends a reply, as [`send`](Self::send) does, except that any reply may be held back: the
    /// core pushes after each batch. After an `Err` the core evicts the connection.
    fn reply(&mut self, to: InboundId, header: Header, payload: View<'_>) -> Result<Post> {
        let _ = (to, header, payload);
        unsupported("messages")
    }

    /// Sends messages or replies in order, as [`send`](Self::send) or [`reply`](Self::reply) would, and
    /// says how many it took. It may stop at any; zero stands for [`Post::Full`].
    ///
    /// The core calls this with several long payloads, so that they can share a system call.
    fn send_many(&mut self, route: Route, messages: &[(Header, View<'_>)]) -> Result<usize> {
        for (sent, &(header, payload)) in messages.iter().enumerate() {
            let post = match route {
                Route::Outgoing(conn) => self.send(conn, header, payload)?,
                Route::Incoming(inbound) => self.reply(inbound, header, payload)?,
            };
            if post == Post::Full {
                return Ok(sent);
            }
        }
        Ok(messages.len())
    }

    /// Sends off whatever is being held back on a route. A failure is reported by `progress`.
    fn push(&mut self, route: Route) {
        let _ = route;
    }

    /// Says that more follows the route's next message, so that one may be held back even if it is
    /// the first. If nothing does after all, a [`push`](Self::push) follows.
    fn cork(&mut self, route: Route) {
        let _ = route;
    }

    /// Whether every message or reply that was accepted on a route, and pushed, is out of this
    /// process's hands. After `false`, a [`pending_add`](Self::pending_add) says when to ask again.
    fn has_left(&mut self, route: Route) -> bool {
        let _ = route;
        true
    }

    /// Whether some of those need more calls to get on their way. The core asks this in place of
    /// [`has_left`](Self::has_left) while no request waits for them, since it may cost less.
    #[doc(hidden)]
    fn has_backlog(&mut self, route: Route) -> bool {
        !self.has_left(route)
    }

    /// Lends room for at least `len` bytes of records, right behind what the route has carried so far,
    /// or answers `None` where a post would answer [`Post::Full`]. Every word of the room at which a
    /// record can start lacks [`RECORD_MARK`](crate::RECORD_MARK) as far as the peer can tell.
    ///
    /// The window stays open across `progress` and `arm`. It is over at the route's next `window`,
    /// `send` or `reply`, before which the core commits all that it wrote; when the route is
    /// disconnected, closed or evicted; when its end is reported; or when the transport is dropped.
    ///
    /// Called only with [`Capabilities::max_record`], which `len` doesn't exceed.
    fn window(&mut self, route: Route, len: usize) -> Result<Option<Window>> {
        let _ = (route, len);
        unsupported("windows").map(|_| None)
    }

    /// Says that the next `len` bytes of the route's window hold records, and sees to it that the peer
    /// notices them. The peer may have run them already. The rest of the window stays open.
    ///
    /// In the counts of [`acknowledge`](Self::acknowledge), each of these bytes is one message.
    fn commit(&mut self, route: Route, len: usize) {
        let _ = (route, len);
    }

    /// Says that the core has run the next `len` bytes of a route's [`Feed`], and gives the rest of it.
    #[doc(hidden)]
    fn skip_records(&mut self, route: Route, len: usize) -> Option<Feed> {
        let _ = (route, len);
        None
    }

    /// Copies `first`, padded with zeros to a multiple of [`RECORD_ALIGN`](crate::RECORD_ALIGN), and `second`
    /// to the peer's [`Shelf`](crate::Shelf) as one payload, and gives its place; or does nothing. The window
    /// stays open, and the core's next record there names the payload.
    #[doc(hidden)]
    fn shelve(&mut self, route: Route, first: View<'_>, second: View<'_>) -> Option<u32> {
        let _ = (route, first, second);
        None
    }

    /// The word by which peers [`summon`](Self::summon) this worker's serving thread.
    #[doc(hidden)]
    fn summons_word(&self) -> Option<SummonsWord> {
        None
    }

    /// Wakes the serving thread of the worker at the other end of a route, if that listens.
    #[doc(hidden)]
    fn summon(&self, route: Route) {
        let _ = route;
    }

    /// Fills `into` from the address `from` in the process at the other end of a route, and says whether it has.
    /// After `false` any of the bytes may have changed.
    #[doc(hidden)]
    fn read_peer(&mut self, route: Route, from: u64, into: ViewMut<'_>) -> bool {
        let _ = (route, from, into);
        false
    }

    /// As [`await_acknowledgement`](Self::await_acknowledgement), in a transport with windows. It says
    /// whether it has added the count to a lookout that is on duty. The core knows of `seen`.
    #[doc(hidden)]
    fn watch_acknowledgement(&mut self, conn: ConnId, seen: u64, lookout: &mut Lookout) -> bool {
        let _ = (seen, lookout);
        self.await_acknowledgement(conn);
        false
    }

    /// One of the words that it has [named](Self::watch) has changed. It says whether that only meant more words
    /// to watch, which it has added to the lookout, so that no `progress` is needed.
    #[doc(hidden)]
    fn watch_more(&mut self, lookout: &mut Lookout) -> bool {
        let _ = lookout;
        false
    }

    /// Tells the origin, through [`Events::acknowledged`], that the first `count` messages of this
    /// connection have been applied. Only the latest count need arrive, and what this thread wrote
    /// before is visible by then. It may overtake replies.
    ///
    /// Called only with [`Capabilities::carries_acknowledgements`].
    fn acknowledge(&mut self, to: InboundId, count: u64) {
        let _ = (to, count);
    }

    /// Does a [`push`](Self::push), and says that something waits for the acknowledgement of the
    /// messages sent so far. A transport may report other acknowledgements late.
    fn await_acknowledgement(&mut self, conn: ConnId) {
        self.push(Route::Outgoing(conn));
    }

    /// Drops an incoming connection whose peer misbehaved. No more events name it, and the origin's
    /// end fails.
    fn evict(&mut self, inbound: InboundId) {
        let _ = inbound;
    }

    /// Writes up to [`Capabilities::max_short`] bytes that travel with the request itself.
    ///
    /// Puts, gets and atomics are never empty, and may be held back as messages are; a `flush` sends
    /// them off too.
    fn put_short(&mut self, conn: ConnId, data: View<'_>, to: DeviceKey) -> Result<Post> {
        self.put_buffered(conn, data, to)
    }

    /// Writes a copy of `data`, which is free again when the call returns.
    fn put_buffered(&mut self, conn: ConnId, data: View<'_>, to: DeviceKey) -> Result<Post> {
        let _ = (conn, data, to);
        unsupported("put")
    }

    /// Writes straight from `data`, and reports [`Events::completed`] when it is free again.
    fn put_zero_copy(
        &mut self,
        conn: ConnId,
        data: Loan,
        to: DeviceKey,
        token: Token,
    ) -> Result<Lend> {
        let _ = (conn, data, to, token);
        Ok(Lend::Declined)
    }

    /// Reads `len` bytes into the transport's own memory, and hands them to [`Events::fetched`].
    fn get_buffered(
        &mut self,
        conn: ConnId,
        len: usize,
        from: DeviceKey,
        token: Token,
    ) -> Result<Post> {
        let _ = (conn, len, from, token);
        unsupported("get")
    }

    /// Reads straight into `into`, and reports [`Events::completed`] when the bytes are there.
    fn get_zero_copy(
        &mut self,
        conn: ConnId,
        into: Loan,
        from: DeviceKey,
        token: Token,
    ) -> Result<Lend> {
        let _ = (conn, into, from, token);
        Ok(Lend::Declined)
    }

    /// Runs one of [`Capabilities::atomics`] at the device. With a token, the word's old value goes
    /// to [`Events::fetched`], as the bytes of an integer of its width in this host's byte order.
    fn atomic(
        &mut self,
        conn: ConnId,
        atomic: Atomic,
        at: DeviceKey,
        token: Option<Token>,
    ) -> Result<Post> {
        let _ = (conn, atomic, at, token);
        unsupported("atomics")
    }

    /// Orders the puts, gets and atomics posted on a connection so far before everything posted on
    /// it later, messages included. A get counts until its bytes are in this host's memory, and is
    /// reported before anything later is.
    ///
    /// Returns whether it did. After `false`, the default, the core waits for a flush instead.
    fn fence(&mut self, conn: ConnId) -> bool {
        let _ = conn;
        false
    }

    /// The descriptor to sleep on after [`arm`](Self::arm). It is the same for the transport's life.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Prepares to sleep: clears stale wake-ups, asks for one, and looks for work once more.
    fn arm(&mut self) -> Arm {
        Arm::Unsupported
    }

    /// When `progress` next has work that only time brings, by the [context's clock](crate::Setup).
    /// A sleep ends by then, and a virtual clock stops there. It is asked after [`arm`](Self::arm), and
    /// before such a clock moves.
    fn wake_at(&self) -> Option<Instant> {
        None
    }

    /// Says that the sleep which [`arm`](Self::arm) is about to prepare is to end when a peer uses its
    /// [`peer_waker`](Self::peer_waker). Either that, or this thread then sees what the peer stored.
    fn await_signal(&mut self) {}

    /// What wakes the worker at the other end of a route, after a put-with-signal to memory that is
    /// [mapped](crate::Mapping) here. It may outlive the route and the transport.
    fn peer_waker(&self, route: Route) -> Option<PeerWaker> {
        let _ = route;
        None
    }
}

fn unsupported(what: &str) -> Result<Post> {
    Err(Error::new(ErrorKind::Unsupported, format!("this transport doesn't offer {what}")))
}
