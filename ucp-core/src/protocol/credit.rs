//! Credit, by which a receiver bounds what one sender can make it hold.
//!
//! An active message is paid for when it has been handled. A tagged message or a stream's bytes are
//! paid for on arrival, as long as the worker is within its budget for storing them. Past that, a stream
//! is still paid for whenever all of it has been read. It has its own window, so that no other data stop it.
//! Within the budget, credit may [wait a moment](super::pacing) for the program.

use std::{collections::BTreeSet, time::Instant};

use uct_core::ConnId;

use super::{buffers::Buffers, pacing::Pacing};
use crate::{
    error::{Error, Result},
    link::{Ifaces, Link},
    wire::{Head, Kind, Refusal, flag},
};

/// A sender may start a message while less than this is unpaid.
const ACTIVE_WINDOW: u64 = 1 << 20;
const STORED_WINDOW: u64 = 4 << 20;

/// Whole active messages are charged for once they have cost this much, so a peer can overdraw by it.
pub(super) const BILL_FROM: u64 = ACTIVE_WINDOW / 16;

/// About what it takes to keep track of a message.
const OVERHEAD: u64 = 256;

/// What a message costs.
pub(crate) fn cost(len: usize) -> u64 {
    (len as u64).saturating_add(OVERHEAD)
}

/// The sender's side of one window.
#[derive(Default)]
pub(super) struct Credit<const STORED: bool> {
    /// What it has charged and hasn't been paid.
    unpaid: u64,
    paid: u64,
    /// The receiver has said that it stores no more for now.
    is_full: bool,
}

const fn window(is_stored: bool) -> u64 {
    if is_stored { STORED_WINDOW } else { ACTIVE_WINDOW }
}

impl<const STORED: bool> Credit<STORED> {
    pub(super) fn has_room(&self) -> bool {
        self.unpaid < window(STORED) && !(STORED && self.is_full)
    }

    pub(super) fn is_full(&self) -> bool {
        self.is_full
    }

    pub(super) fn charge(&mut self, len: usize) {
        self.unpaid += cost(len);
    }

    pub(super) fn on_record(&mut self, head: Head, paid: u64) -> Result<()> {
        let news = paid.saturating_sub(self.paid);
        if news > self.unpaid {
            return Err(Error::broken_protocol("it paid for more messages than were sent"));
        }
        (self.paid, self.unpaid) = (self.paid + news, self.unpaid - news);
        self.is_full = STORED && head.has(flag::FULL);
        Ok(())
    }
}

/// The receiver's side.
#[derive(Default)]
pub(super) struct Debt<const STORED: bool> {
    charged: u64,
    /// Messages may be held back before they have been paid for, so it can be negative.
    paid: i64,
    /// The cost of whole messages in the inbox, or handled, that haven't been charged yet.
    unbilled: u64,
    /// What the sender has been told.
    told: u64,
    awaits: Awaits,
}

/// What the next payment waits for, if not just for its amount.
#[derive(Clone, Copy, Default)]
enum Awaits {
    #[default]
    Nothing,
    /// The sender has been told that the store is full.
    Room,
    EndOfPause,
    /// Its pause is over, and it doesn't wait again.
    Turn,
}

impl<const STORED: bool> Debt<STORED> {
    pub(super) fn has_been_charged(&self) -> bool {
        self.charged > 0
    }

    /// Checks that the sender had credit for one more message.
    pub(super) fn admit(&self) -> Result<(), Refusal> {
        if self.charged < self.told + window(STORED) { Ok(()) } else { Err(Refusal::Malformed) }
    }

    pub(super) fn charge(&mut self, len: usize) {
        self.charged = self.charged.saturating_add(cost(len));
    }

    pub(super) fn pay(&mut self, cost: u64) {
        self.paid = self.paid.saturating_add_unsigned(cost);
    }

    /// Takes back what a repayment counts, or will count, for a message that is still kept.
    pub(super) fn hold_back(&mut self, cost: u64) {
        self.paid = self.paid.saturating_sub_unsigned(cost);
    }

    pub(super) fn unbilled(&self) -> u64 {
        self.unbilled
    }

    /// Takes a new `total` of that, and says whether it was enough to be charged.
    #[inline]
    pub(super) fn bill(&mut self, total: u64) -> bool {
        self.unbilled = total;
        if total >= BILL_FROM {
            (self.charged, self.unbilled) = (self.charged.saturating_add(total), 0);
        }
        total >= BILL_FROM
    }

    /// As `admit` and `charge`, for a message that is too short to overflow a count.
    pub(super) fn take_record(&mut self, len: usize) -> Result<(), Refusal> {
        self.admit()?;
        self.charged += len as u64 + OVERHEAD;
        Ok(())
    }

    fn payable(&self) -> u64 {
        if STORED { self.charged } else { self.paid.max(self.told.cast_signed()).cast_unsigned() }
    }

    /// The store has had room. The sender is told again even if it has none by then, since only that
    /// puts it back among the starved.
    pub(super) fn on_store_room(&mut self) {
        let has_paused = matches!(self.awaits, Awaits::EndOfPause | Awaits::Turn);
        self.awaits = if has_paused { Awaits::Turn } else { Awaits::Nothing };
    }

    /// Whether there is enough to tell to be worth a record.
    #[inline]
    pub(super) fn is_due(&self, store: &Store) -> bool {
        let is_enough = self.payable() - self.told >= window(STORED) / 4;
        if STORED && !matches!(self.awaits, Awaits::Nothing) {
            self.has_waited(store, is_enough)
        } else {
            is_enough
        }
    }

    #[cold]
    fn has_waited(&self, store: &Store, is_enough: bool) -> bool {
        match self.awaits {
            Awaits::Room => store.has_room(),
            Awaits::EndOfPause => !store.pacing.is_behind(store.used),
            Awaits::Nothing | Awaits::Turn => is_enough,
        }
    }

    /// `window` is the flag that names this one.
    pub(super) fn tell(
        &mut self,
        (window, is_full): (u8, bool),
        link: &mut Link,
        store: &mut Store,
        ifaces: &mut Ifaces,
    ) -> Result<()> {
        let may_pause =
            STORED && store.has_room() && !matches!(self.awaits, Awaits::Room | Awaits::Turn);
        if may_pause && store.pacing.pause(link.conn(), store.used) {
            self.awaits = Awaits::EndOfPause;
            ifaces.watched.dismiss();
            return Ok(());
        }
        let paid = if is_full { self.told } else { self.payable() };
        let flags = window | if is_full { flag::FULL } else { 0 };
        if link.write_words(Head::new(Kind::Credit, flags, 0), [paid], ifaces)? {
            (self.told, self.awaits) = (paid, if is_full { Awaits::Room } else { Awaits::Nothing });
            store.starved.extend(is_full.then_some(link.conn()));
        }
        Ok(())
    }
}

/// What a worker holds of tagged messages and streams that nobody has received yet.
pub(crate) struct Store {
    used: u64,
    budget: u64,
    /// Connections whose senders have been told that it is full.
    starved: BTreeSet<ConnId>,
    /// Those of them whose streams have been read to the end since.
    drained: Vec<ConnId>,
    pacing: Pacing,
    /// For those, and for long active messages.
    pub(crate) buffers: Buffers,
}

impl Store {
    pub(crate) fn new(budget: usize) -> Self {
        let (starved, drained, pacing, buffers) = Default::default();
        Self { used: 0, budget: budget as u64, starved, drained, pacing, buffers }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.used <= self.budget
    }

    pub(crate) fn used(&self) -> u64 {
        self.used
    }

    pub(super) fn add(&mut self, bytes: u64) {
        self.used += bytes;
    }

    pub(super) fn remove(&mut self, bytes: u64) {
        self.used -= bytes;
    }

    #[cold]
    pub(super) fn resume(&mut self, conn: ConnId) {
        self.drained.extend(self.starved.contains(&conn).then_some(conn));
    }

    /// Whether credit waits for the program, and each poll has to [look](Self::look_at_pause) at that.
    pub(crate) fn has_paused(&self) -> bool {
        self.pacing.has_paused()
    }

    pub(crate) fn look_at_pause(&mut self, now: Instant) {
        self.pacing.look(self.used, now);
    }

    pub(crate) fn next_look(&self, now: impl FnOnce() -> Instant) -> Option<Instant> {
        self.pacing.next_look(now)
    }

    pub(crate) fn withholds_credit(&self) -> bool {
        self.has_paused() || !self.starved.is_empty()
    }

    /// A connection that can be given credit again.
    pub(crate) fn next_to_resume(&mut self) -> Option<ConnId> {
        if let conn @ Some(_) = self.pacing.next_to_resume(self.used) {
            return conn;
        }
        if self.starved.is_empty() {
            return None;
        }
        self.drained.pop().or_else(|| self.has_room().then(|| self.starved.pop_first())?)
    }
}
