//! What a transport can do, and at what cost.

use std::time::Duration;

use crate::AtomicSet;

/// The least [`Capabilities::max_message`] of a transport with messages. Payloads up to this size
/// are always delivered whole.
pub const MIN_MESSAGE: usize = 256;

/// What a transport can do, and at what cost. It never changes once the transport is open.
///
/// Start from [`Default`], which offers nothing, and set the fields that apply. A limit of zero
/// means that the call is not offered.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Estimated one-way time of a small operation. The reachable transport with the least wins.
    pub latency: Duration,
    /// Estimated bytes per second. It breaks ties in latency.
    pub bandwidth: u64,
    /// The largest payload of a message or reply: zero, or at least [`MIN_MESSAGE`].
    pub max_message: usize,
    /// Replies are split into pieces as short as this, so that the origin copies one while the target
    /// copies the next. With zero they are split only at `max_message`.
    pub min_piece: usize,
    /// The largest record that a [`window`](crate::Transport::window) takes: zero, or a multiple of
    /// [`RECORD_ALIGN`](crate::RECORD_ALIGN) above [`MIN_MESSAGE`]. With zero the core gathers records
    /// in a buffer of its own, and sends them as messages.
    pub max_record: usize,
    /// The largest [`put_short`](crate::Transport::put_short).
    pub max_short: usize,
    /// The largest [`put_buffered`](crate::Transport::put_buffered) and
    /// [`get_buffered`](crate::Transport::get_buffered). Every transport with RMA offers these, for
    /// at least 8 bytes.
    pub max_buffered: usize,
    /// The size from which zero-copy beats buffering.
    pub min_zero_copy: usize,
    /// The largest [`put_zero_copy`](crate::Transport::put_zero_copy) and
    /// [`get_zero_copy`](crate::Transport::get_zero_copy).
    pub max_zero_copy: usize,
    /// The atomics that the device runs. The core builds the rest from 64-bit compare-swap, so a
    /// set that isn't empty must hold that.
    pub atomics: AtomicSet,
    /// The transport carries [`acknowledge`](crate::Transport::acknowledge) counts for next to
    /// nothing, so the core needs no messages to ask for and give acknowledgements.
    pub carries_acknowledgements: bool,
    /// The gets of one connection read the target's memory, and are reported, in the order that they
    /// were posted, so that a get needs no [`fence`](crate::Transport::fence) behind another.
    pub orders_gets: bool,
    /// A connection holds much memory, so the core makes one for small traffic, and those of further
    /// devices at the first long transfer. It does without one of those that is cut while idle.
    pub costly_connections: bool,
    /// The peer is this very worker, so the core delivers each message before its call returns.
    pub loopback: bool,
    /// With `loopback`: the core may run a put, get, atomic or send itself, and not call the transport.
    pub bypassable: bool,
    /// It may be able to [`read_peer`](crate::Transport::read_peer).
    #[doc(hidden)]
    pub reads_peers: bool,
}
