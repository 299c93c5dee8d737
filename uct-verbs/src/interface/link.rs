//! One end of a queue pair, which carries up to one connection each way.

use std::time::Instant;

use uct_core::{ConnId, Error, InboundId, Route};

use super::send_queue::SendQueue;
use crate::{
    ibv::{MAX_INLINE, Remote},
    queues::ReliablePair,
    wire::{Direction, PairInfo, PortAddress, Role},
};

/// A link's key in its interface. Its incoming connection has the same number as its id.
pub(super) type LinkId = usize;

/// What a request needs besides a slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Needs {
    pub(super) buffer: bool,
    pub(super) credit: bool,
}

/// Our connection on a link. There is at most one in the link's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outgoing {
    Unused,
    Open(ConnId),
    /// It was disconnected, and its release is still to be reported. After this many more ticks the
    /// queue pair is stopped to get its loans back. Unlike a clock, they stand still while nobody polls.
    Draining(ConnId, u8),
    /// Both connections have ended in order. The queue pair stays for its last requests, at most until this time.
    Finishing(Instant),
    Done,
}

/// The peer's connection on a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Incoming {
    /// No message has come, so the core hasn't been told. There may be no such connection.
    Unannounced,
    Open,
    Done,
}

/// Why a link ends.
#[derive(Debug)]
pub(super) enum Cause {
    /// The peer shut down in an orderly way.
    Closed,
    Failed(Error),
    /// As `Failed`, but a completion that is still to come may say more.
    Suspected(Error),
}

/// A link whose queue pair is in the error state, and drains.
pub(super) struct Ending {
    pub(super) cause: Cause,
    /// Whether the frames that had arrived still count.
    pub(super) delivers: bool,
    /// The reading of `poll_position` at which everything that had arrived has been polled.
    pub(super) polled_at: u64,
    /// When to stop waiting for the device.
    pub(super) deadline: Instant,
    pub(super) overdue: bool,
}

/// What the route of one direction was refused, and so may wait for.
#[derive(Clone, Copy, Default)]
pub(super) struct Wait {
    pub(super) room: Option<Needs>,
    /// That its messages have left.
    pub(super) departure: bool,
    pub(super) is_queued: bool,
}

/// The messages and replies that we may send. The peer's `window` is for both directions together.
pub(super) struct Credits {
    window: u16,
    used: u16,
    /// A bit for each of those, the oldest lowest, that is set for a reply.
    replies: u64,
}

impl Credits {
    /// Whether one more may go. On a link that `is_shared`, each direction leaves the other a quarter.
    #[inline]
    pub(super) fn allow(&self, direction: Direction, is_shared: bool) -> bool {
        let own = || match direction {
            Direction::Outgoing => self.used - self.replies.count_ones() as u16,
            Direction::Incoming => self.replies.count_ones() as u16,
        };
        self.used < self.window && (!is_shared || own() < self.window - self.window / 4)
    }

    #[inline]
    pub(super) fn take(&mut self, direction: Direction) {
        self.replies |= u64::from(direction == Direction::Incoming) << self.used;
        self.used += 1;
    }

    /// Takes back the oldest, and returns whether that many were used.
    #[inline]
    pub(super) fn regain(&mut self, count: u16) -> bool {
        let were_used = count <= self.used;
        if were_used {
            (self.used, self.replies) = (self.used - count, self.replies >> count);
        }
        were_used
    }
}

/// One end of a queue pair.
pub(super) struct Link {
    pub(super) ending: Option<Box<Ending>>,
    pub(super) sends: SendQueue,
    pub(super) rc: ReliablePair,
    pub(super) outgoing: Outgoing,
    pub(super) incoming: Incoming,
    /// Whether the peer wants no more of its messages run.
    pub(super) is_cancelled: bool,
    pub(super) role: Role,
    pub(super) session: u64,
    pub(super) peer: PortAddress,
    pub(super) flush_word: Remote,
    pub(super) inline: usize,
    pub(super) credits: Credits,
    /// The messages that were received and not yet granted again.
    pub(super) owed: u16,
    pub(super) owes_end: bool,
    pub(super) owes_eviction: bool,
    pub(super) owes_probe: bool,
    /// By direction, as are the numbers of the last messages.
    pub(super) waits: [Wait; 2],
    pub(super) last_messages: [u64; 2],
    /// Whether it is in the interface's lists of these names.
    pub(super) in_dirty: bool,
    pub(super) in_owing: bool,
    pub(super) has_received: bool,
    /// Whether the peer has shown a sign of life since the last tick.
    pub(super) heard: bool,
    /// Whether the queue pair may still take a buffer from the shared receive queue.
    pub(super) takes_shared_buffers: bool,
}

impl Link {
    /// A link on the peer's terms, with no connection yet.
    pub(super) fn new(
        rc: ReliablePair,
        role: Role,
        session: u64,
        peer: PortAddress,
        info: &PairInfo,
        has_fence: bool,
    ) -> Self {
        Self {
            ending: None,
            sends: SendQueue::new(rc.depth, info.may_reorder_writes, has_fence),
            inline: rc.pair.inline.min(MAX_INLINE),
            takes_shared_buffers: rc.receives.is_none(),
            rc,
            outgoing: Outgoing::Unused,
            incoming: Incoming::Unannounced,
            is_cancelled: false,
            role,
            session,
            peer,
            flush_word: info.flush_word,
            credits: Credits { window: info.window, used: 0, replies: 0 },
            owed: 0,
            owes_end: false,
            owes_eviction: false,
            owes_probe: false,
            waits: Default::default(),
            last_messages: [0; 2],
            in_dirty: false,
            in_owing: false,
            has_received: false,
            heard: true,
        }
    }

    #[inline]
    pub(super) fn is_ready(&self) -> bool {
        self.ending.is_none()
    }

    /// Whether the core may post in both directions.
    #[inline]
    pub(super) fn is_shared(&self) -> bool {
        self.incoming == Incoming::Open && matches!(self.outgoing, Outgoing::Open(_))
    }

    /// Whether the peer has no connection here any more. It can't begin one afterwards.
    pub(super) fn exclude_peer(&self) -> bool {
        self.incoming == Incoming::Done || self.role == Role::Origin && self.rc.sharing.close()
    }

    pub(super) fn has_sent(&self) -> bool {
        self.last_messages != [0; 2]
    }

    /// Whether the peer's adapter has taken every message of a direction.
    pub(super) fn has_left(&self, direction: Direction) -> bool {
        self.sends.has_succeeded(self.last_messages[direction as usize])
    }

    pub(super) fn route(&self, id: LinkId, direction: Direction) -> Option<Route> {
        match (direction, self.outgoing, self.incoming) {
            (Direction::Outgoing, Outgoing::Open(conn), _) => Some(Route::Outgoing(conn)),
            (Direction::Incoming, _, Incoming::Open) => Some(Route::Incoming(InboundId(id as u32))),
            _ => None,
        }
    }

    /// Notes a refusal. A route that waits already resumes for whichever request can go first.
    #[cold]
    pub(super) fn refuse(&mut self, direction: Direction, needs: Needs) {
        let wait = &mut self.waits[direction as usize];
        let awaited = wait.room.filter(|_| wait.is_queued).unwrap_or(needs);
        let (buffer, credit) = (awaited.buffer && needs.buffer, awaited.credit && needs.credit);
        wait.room = Some(Needs { buffer, credit });
    }
}

#[cfg(test)]
mod tests {
    use super::{Direction::*, *};

    #[test]
    fn neither_direction_takes_all_the_credits_of_a_shared_link() {
        let fill = |credits: &mut Credits, direction, is_shared| {
            let before = credits.used;
            while credits.allow(direction, is_shared) {
                credits.take(direction);
            }
            credits.used - before
        };
        let mut credits = Credits { window: 32, used: 0, replies: 0 };
        assert_eq!([Incoming, Outgoing].map(|it| fill(&mut credits, it, true)), [24, 8]);
        assert!(credits.regain(28));
        assert_eq!([Outgoing, Incoming].map(|it| fill(&mut credits, it, true)), [20, 8]);
        assert!(!credits.regain(33) && credits.regain(32));
        assert_eq!(fill(&mut credits, Incoming, false), 32);
    }
}
