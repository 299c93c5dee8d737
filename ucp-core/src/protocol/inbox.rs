//! Where active messages go: which ids have handlers, and the messages that wait for those.

use std::{mem, sync::Arc};

use uct_core::{Pinned, Table, View};

use super::{Arrivals, Body, MessageInfo, Peer};
use crate::wire::{Head, Refusal};

/// Data up to this length share one vector. Longer data have their own, which a handler can keep.
pub(super) const MAX_SHARED: usize = 1 << 10;

/// What a handler can be given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Takes {
    WholeMessages,
    OffersToo,
}

pub(crate) struct Inbox {
    handlers: Table<u16, Takes>,
    /// For the ids that have no handler of their own.
    fallback: Option<Takes>,
    arrivals: Box<Arrivals>,
    /// Handlers may be shown data in memory that peers can write.
    pub(crate) leaves_in_place: bool,
}

impl Inbox {
    pub(crate) fn new() -> Self {
        let (handlers, arrivals) = Default::default();
        Self { handlers, fallback: None, arrivals, leaves_in_place: false }
    }

    /// With no id, for all that have no handler of their own.
    pub(crate) fn set_handler(&mut self, id: Option<u16>, takes: Option<Takes>) {
        match (id, takes) {
            (Some(id), Some(takes)) => _ = self.handlers.insert(id, takes),
            (Some(id), None) => _ = self.handlers.remove(id),
            (None, _) => self.fallback = takes,
        }
    }

    pub(super) fn takes(&self, id: u16) -> Result<Takes, Refusal> {
        self.handlers.get(id).copied().or(self.fallback).ok_or(Refusal::NoHandler)
    }

    pub(crate) fn arrivals(&self) -> &Arrivals {
        &self.arrivals
    }

    pub(crate) fn unpin(&mut self) {
        self.arrivals.unpin();
    }

    pub(crate) fn after_messages(&mut self, callback: impl FnOnce() + Send + 'static) {
        self.arrivals.add_callback(callback);
    }

    /// Has a sender get this much credit once all that has arrived has been handled.
    pub(super) fn repay_later(&mut self, to: &Peer, cost: u64) {
        self.arrivals.add_repayment(to, cost);
    }

    /// Sees to it that there is another turn, which also gives up the senders that are kept.
    pub(crate) fn call_for_turn(&mut self) {
        self.arrivals.call_for_turn();
    }

    /// Gives up the sender that is kept, unless messages have come.
    pub(crate) fn take_sender(&mut self) -> Option<Arc<Peer>> {
        self.arrivals.take_idle_sender()
    }

    /// Takes all that have arrived, in exchange for an empty batch.
    pub(crate) fn swap(&mut self, empty: &mut Box<Arrivals>) {
        mem::swap(&mut self.arrivals, empty);
    }

    /// Copies the records of messages whose data are no longer than [`MAX_SHARED`].
    #[inline]
    pub(super) fn push_records(&mut self, from: &Arc<Peer>, records: View<'_>) {
        self.arrivals.push_records(from, records);
    }

    /// The same for one that is no record yet, if its header and data together are that short.
    #[inline]
    pub(super) fn push_if_short(
        &mut self,
        from: &Arc<Peer>,
        head: Head,
        (header, data): (View<'_>, View<'_>),
    ) -> bool {
        let is_short = header.len() + data.len() <= MAX_SHARED;
        if is_short {
            self.arrivals.push_record(from, head, header, data);
        }
        is_short
    }

    /// Leaves a message's payload where it is, if that is allowed and `pin` can keep it there.
    #[inline]
    pub(super) fn push_in_place(
        &mut self,
        from: &Arc<Peer>,
        head: Head,
        payload: View<'_>,
        pin: impl FnOnce() -> Option<Pinned>,
    ) -> bool {
        self.leaves_in_place && self.arrivals.push_in_place(from, head, payload, pin)
    }

    /// Takes any other message.
    #[inline]
    pub(super) fn push(
        &mut self,
        from: &Arc<Peer>,
        info: MessageInfo,
        header: View<'_>,
        body: Body,
    ) {
        self.arrivals.push(from, info, header, body);
    }
}
