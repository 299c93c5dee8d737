//! How each end of a connection tells the other that it has come, or gone.

use std::sync::atomic::Ordering::{Acquire, Release};

use crate::layout::Channel;

/// How far the sender of a channel has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Of a target, this means that all is well: it need not have seen the connection yet.
    Blank = 0,
    /// The origin has said who it is.
    Open = 1,
    /// The origin will never touch the slot again, and wants nothing more run.
    Abandoned = 2,
    /// The origin will never touch the slot again, and wants the rest run.
    Closed = 3,
    /// The target has dropped the connection.
    Evicted = 4,
    /// The target isn't allowed to open the origin's descriptors.
    Denied = 5,
    /// The target has run out of descriptors or memory.
    Exhausted = 6,
}

impl Stage {
    /// Tells the receiver of a channel, after all else that was published.
    pub(crate) fn publish(self, channel: &Channel) {
        // Pairs with the load in `is_on`.
        channel.stage.store(self as u64, Release);
    }

    pub(crate) fn is_on(self, channel: &Channel) -> bool {
        // Pairs with the store in `publish`.
        channel.stage.load(Acquire) == self as u64
    }
}
