//! What a transport reports from `progress`.

use std::sync::Arc;

use crate::{ConnId, Consumed, Error, Header, InboundId, Route, Shelf, Token, View, ViewMut};

/// The piece of a message that is still to be delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    /// How many bytes of the payload earlier calls delivered.
    pub offset: usize,
    /// The length of the whole payload.
    pub total: usize,
}

/// The receiver of a transport's reports. No method calls back into the transport.
///
/// After `closed`, `failed` or `disconnect`, the only report that a connection still needs is
/// `released`; the core ignores the rest. Any method added to this trait will have a default.
pub trait Events {
    /// A connection that was in progress, or withdrawn, takes operations.
    fn connected(&mut self, conn: ConnId);

    /// A connection takes nothing more until it is `connected` again. Every put, get and atomic
    /// posted on it has been reported and is visible, so flush tokens are not reported any more and
    /// a `pending_add` is void. Posts that come before this report answer "full".
    fn withdrawn(&mut self, conn: ConnId);

    /// The peer shut down in an orderly way. Its last replies and acknowledgements were reported
    /// first.
    fn closed(&mut self, conn: ConnId);

    /// A connection broke. Replies and acknowledgements that had arrived were reported first. Tokens
    /// that are still out need no report.
    fn failed(&mut self, conn: ConnId, error: Error);

    /// A connection that was [`Draining`](crate::Disconnect::Draining) is gone.
    fn released(&mut self, conn: ConnId);

    /// A zero-copy operation or a flush succeeded.
    fn completed(&mut self, conn: ConnId, token: Token);

    /// A buffered get or a fetching atomic succeeded, and read `data`.
    fn fetched(&mut self, conn: ConnId, token: Token, data: View<'_>);

    /// A flush of the whole interface is done.
    fn iface_flushed(&mut self, token: Token);

    /// The target has applied the first `count` messages of this connection.
    fn acknowledged(&mut self, conn: ConnId, count: u64);

    /// A route that was queued by `pending_add` has room for the post that it refused.
    fn resumed(&mut self, route: Route);

    /// A peer connected. This comes before the connection's first message.
    fn accepted(&mut self, inbound: InboundId);

    /// An incoming connection ended, for whatever reason, and the transport has forgotten it.
    fn lost(&mut self, inbound: InboundId);

    /// A message arrived.
    fn message(&mut self, from: InboundId, header: Header, payload: View<'_>);

    /// As [`message`](Self::message), for a transport that can answer in the middle of `progress`,
    /// which is sooner.
    ///
    /// `reply` does what [`Transport::reply`](crate::Transport::reply) and a `push` would, and says
    /// whether the reply was accepted. A result other than zero stands for a call of
    /// [`acknowledge`](crate::Transport::acknowledge), which may wait until this batch ends.
    fn message_with_answer(
        &mut self,
        from: InboundId,
        header: Header,
        payload: View<'_>,
        reply: &mut dyn FnMut(Header, View<'_>) -> bool,
    ) -> u64 {
        let _ = reply;
        self.message(from, header, payload);
        0
    }

    /// Gives the shelf of a route, before any record that names a payload there.
    #[doc(hidden)]
    fn shelf(&mut self, route: Route, shelf: Arc<dyn Shelf>) {
        let _ = (route, shelf);
    }

    /// Records arrived that the peer wrote to a [`Window`](crate::Window), in their order among the
    /// route's messages or replies.
    ///
    /// `records` starts with a word that has [`RECORD_MARK`](crate::RECORD_MARK), at a multiple of
    /// [`RECORD_ALIGN`](crate::RECORD_ALIGN), and may reach into space that the peer has yet to
    /// write. The core runs records until it meets a word without the mark, or a record that the view
    /// doesn't hold in full. It may stop sooner behind one that names a payload which the transport keeps
    /// beside its window.
    fn records(&mut self, route: Route, records: View<'_>) -> Consumed {
        let _ = (route, records);
        Consumed::default()
    }

    /// Whether some of what this poll has brought waits for the program, which should then have its turn while
    /// that is in the cache.
    #[doc(hidden)]
    fn has_kept(&self) -> bool {
        true
    }

    /// A reply arrived.
    fn reply(&mut self, conn: ConnId, header: Header, payload: View<'_>);

    /// Delivers a message or reply of more than [`MIN_MESSAGE`](crate::MIN_MESSAGE) bytes piece by
    /// piece, straight to its final place, instead of through `message` or `reply`.
    ///
    /// `fill` is called once, with room for at least one and at most all of the remaining bytes,
    /// and returns how many it wrote from the start, which may be none. It must not block. The
    /// transport repeats the call, in this `progress` or a later one, until `part.offset` would reach
    /// `part.total`, and delivers nothing else from that route in between.
    fn part(
        &mut self,
        route: Route,
        header: Header,
        part: Part,
        fill: &mut dyn FnMut(ViewMut<'_>) -> usize,
    );
}
