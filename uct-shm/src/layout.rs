//! What lies where in the two kinds of shared file. Any change here needs a new `VERSION`.
//!
//! A worker's file is an [`Inbox`], then a [`Slot`] for each connection that comes in. An arena's
//! file is a [`RegionTable`], then the regions.
#![expect(unsafe_code, reason = "declares which types can live in shared memory")]

use std::{
    mem::offset_of,
    sync::atomic::{
        AtomicU32, AtomicU64,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use uct_core::{ConnId, InboundId, Result};

use crate::{
    doorbell::{self, Doorbell},
    file::Sealed,
    poll_state::PollState,
    pool::{OwnLine, Pool, Space, Spare, Tag, Usage},
    ring::Ring,
    shared::{Bytes, CHANNEL_HEAD, Shareable},
};

/// The version of addresses, keys and shared files.
pub(crate) const VERSION: u8 = 8;

/// The most connections with rings that can come in to one worker.
pub(crate) const MAX_SLOTS: u32 = 1 << 16;
/// The most regions that one domain can have allocated at a time.
pub(crate) const MAX_REGIONS: usize = 500_000;

/// A multiple of every page size.
const LARGEST_PAGE: usize = 64 << 10;

/// The start of every file.
#[repr(C, align(128))]
pub(crate) struct Head {
    /// A `file::FileInfo`, which is read with a system call before the file is mapped.
    _info: [AtomicU64; INFO_BYTES / 8],
    /// Zero, [`EXITING`] or [`LEFT`].
    pub(crate) departure: AtomicU64,
}

pub(crate) const INFO_BYTES: usize = 120;
/// The owner has called `exit`, and may use the file until the process ends.
pub(crate) const EXITING: u64 = 1;
/// The owner is done with the file.
pub(crate) const LEFT: u64 = 2;

/// What a worker shares with all its peers.
#[repr(C)]
pub(crate) struct Inbox {
    pub(crate) head: Head,
    pub(crate) doorbell: Doorbell,
    /// How many connections the worker has turned away.
    pub(crate) refusals: AtomicU64,
    /// Not zero if the worker wants a call after the next put-with-signal to its mapped memory.
    pub(crate) awaits_signal: AtomicU64,
    /// What its serving thread sleeps on, while that leaves the worker to the program.
    pub(crate) summons: AtomicU32,
    pub(crate) pool: Pool,
    /// A word for each slot, which an origin sets and the owner clears. It names the origin's domain
    /// from the first moment, so that the slot of one that dies can always be taken back.
    claims: Bytes<{ MAX_SLOTS as usize }>,
}

impl Inbox {
    /// Backs what an idle worker touches.
    pub(crate) fn back(file: &Sealed) -> Result<()> {
        file.back(0, (offset_of!(Self, pool) + Pool::HEAD) as u64)?;
        file.back(offset_of!(Self, claims) as u64, 8)
    }

    /// Puts `claim` on the lowest free one of the first `slots` slots, which is all zeros.
    pub(crate) fn claim(&self, slots: u32, claim: u64) -> Option<InboundId> {
        (0..slots).map(InboundId).find(|&slot| {
            let word = self.claim_word(slot);
            // The exchange pairs with `release`.
            word.load(Relaxed) == 0 && word.compare_exchange(0, claim, Acquire, Relaxed).is_ok()
        })
    }

    pub(crate) fn claim_on(&self, slot: InboundId) -> Option<u64> {
        // Relaxed: the slot's own `stage` orders its contents.
        Some(self.claim_word(slot).load(Relaxed)).filter(|&claim| claim != 0)
    }

    pub(crate) fn release(&self, slot: InboundId) {
        // Pairs with `claim`.
        self.claim_word(slot).store(0, Release);
    }

    fn claim_word(&self, slot: InboundId) -> &AtomicU64 {
        self.claims.word(slot.0 as usize * 8)
    }
}

/// What a number on a worker's doorbell asks it to look at.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Call {
    Incoming(InboundId),
    /// Every connection whose id is this, modulo [`OUTGOING_CALLS`].
    Outgoing(ConnId),
    /// Every peer: one of them has gone, has been opened, or has turned a connection away.
    Review,
    /// Nothing: its program has a signal to look at.
    Signal,
}

const REVIEW: u32 = doorbell::NUMBERS - 1;
const SIGNAL: u32 = REVIEW - 1;
pub(crate) const OUTGOING_CALLS: u32 = SIGNAL - MAX_SLOTS;

impl Call {
    pub(crate) fn number(self) -> u32 {
        match self {
            Self::Incoming(slot) => slot.0,
            Self::Outgoing(conn) => MAX_SLOTS + conn.0 % OUTGOING_CALLS,
            Self::Review => REVIEW,
            Self::Signal => SIGNAL,
        }
    }

    pub(crate) fn from_number(number: u32) -> Self {
        match number {
            ..MAX_SLOTS => Self::Incoming(InboundId(number)),
            MAX_SLOTS..SIGNAL => Self::Outgoing(ConnId(number - MAX_SLOTS)),
            SIGNAL => Self::Signal,
            REVIEW.. => Self::Review,
        }
    }
}

/// One connection.
#[repr(C)]
pub(crate) struct Slot {
    pub(crate) messages: Channel,
    pub(crate) replies: Channel,
}

impl Slot {
    const FIRST: u64 = size_of::<Inbox>().next_multiple_of(LARGEST_PAGE) as u64;
    pub(crate) const STRIDE: u64 = size_of::<Self>().next_multiple_of(LARGEST_PAGE) as u64;

    /// Where a slot starts in its file.
    pub(crate) fn offset(slot: InboundId) -> u64 {
        Self::FIRST + u64::from(slot.0) * Self::STRIDE
    }

    /// How many slots a file of `len` bytes has.
    pub(crate) fn count(len: u64) -> u32 {
        (len.saturating_sub(Self::FIRST) / Self::STRIDE).min(MAX_SLOTS.into()) as u32
    }
}

/// The tag of a slot's messages in the target's pool.
pub(crate) fn message_tag(slot: InboundId) -> Tag {
    Tag(slot.0 + 1)
}

/// The tag, in an origin's pool, of the replies on the `serial`th link that it opened.
pub(crate) fn reply_tag(serial: u32) -> Tag {
    Tag(serial | 1 << 31)
}

/// One direction of a connection. What a quiet connection touches is all in its first page.
#[repr(C, align(4096))]
pub(crate) struct Channel {
    /// Whether the receiver polls for everything that the sender publishes, in either channel.
    pub(crate) poll_state: PollState,
    /// The sender's `link::Stage`.
    pub(crate) stage: AtomicU64,
    /// Not zero if the sender wants to be told of returned space.
    pub(crate) wants_room: AtomicU64,
    /// Not zero once the receiver has stopped reading for good.
    pub(crate) is_unread: AtomicU64,
    /// Who sends the messages: a `Locator` in the claim's domain, then the replies' tag and a `ConnId`.
    pub(crate) origin: [AtomicU64; 3],
    /// How many messages the sender of the replies has applied.
    pub(crate) applied: OwnLine,
    usage: Usage,
    pub(crate) ring: Ring,
    spare: Spare,
}

const _: () = assert!(offset_of!(Channel, ring.entries) == CHANNEL_HEAD);

impl Channel {
    /// Where its long payloads go, given the receiver's pool.
    pub(crate) fn space<'a>(&'a self, tag: Tag, pool: &'a Pool) -> Space<'a> {
        Space { tag, pool, usage: &self.usage, spare: &self.spare, returned: &self.ring.returned }
    }

    /// Backs the first page.
    pub(crate) fn back(&self) -> Result<()> {
        self.ring.entries.back(0..1)
    }
}

/// An arena's record of its regions.
#[repr(C)]
pub(crate) struct RegionTable {
    pub(crate) head: Head,
    pub(crate) entries: [Entry; MAX_REGIONS],
}

/// One region. Entries are reused, but serial numbers and the file's ranges never are.
#[repr(C)]
pub(crate) struct Entry {
    /// The live word: the region's serial number, or zero.
    pub(crate) serial: AtomicU64,
    pub(crate) offset: AtomicU64,
    pub(crate) len: AtomicU64,
    /// The bits of its `Rights`, [`HAS_HUGE_PAGES`] and [`IS_PART`].
    pub(crate) flags: AtomicU64,
}

pub(crate) const HAS_HUGE_PAGES: u64 = 1 << 32;
/// It lies anywhere within another region, whose pages outlive it.
pub(crate) const IS_PART: u64 = 1 << 33;

// SAFETY: all the way down, its fields are atomic words.
unsafe impl Shareable for Inbox {}
// SAFETY: as for `Inbox`.
unsafe impl Shareable for Head {}
// SAFETY: as for `Inbox`.
unsafe impl Shareable for Slot {}
// SAFETY: as for `Inbox`.
unsafe impl Shareable for RegionTable {}
