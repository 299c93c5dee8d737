//! The names that the core and a transport use for connections and operations.

/// An outgoing connection. The core picks it: small, so fit to index a [`Table`](crate::Table), and
/// reused only after the connection was released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnId(pub u32);

/// An incoming connection, and the handle to reply on. The transport picks it. It must be small,
/// because it indexes a table, and may be reused once the connection is lost or evicted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct InboundId(pub u32);

/// Our end of a connection of either direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Route {
    /// We connected: messages and RMA go out, replies come in.
    Outgoing(ConnId),
    /// The peer connected: messages come in, replies go out.
    Incoming(InboundId),
}

/// Names an operation in flight. The core picks it, and the transport hands it back unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Token(pub u64);

impl From<ConnId> for usize {
    #[inline]
    fn from(id: ConnId) -> usize {
        id.0 as usize
    }
}

impl From<InboundId> for usize {
    #[inline]
    fn from(id: InboundId) -> usize {
        id.0 as usize
    }
}
