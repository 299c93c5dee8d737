//! A worker's incoming connections: finds the one that a message is for, and gives a turn to each that
//! is owed something. `inbound` has what happens on one of them.

use std::collections::VecDeque;

use uct_core::{Header, InboundId, Table, View, ViewMut};

use super::{
    Resources,
    iface::Iface,
    inbound::{Inbound, Turn},
    inbox::{Inbox, Mailbox},
    trace,
};
use crate::memory::{Hold, Regions};

/// An incoming connection, among those of all transports.
#[derive(Clone, Copy, Debug)]
pub(super) struct Origin {
    pub(super) iface: usize,
    pub(super) inbound: InboundId,
}

pub(super) struct Target {
    /// By interface.
    inbounds: Vec<Table<InboundId, Inbound>>,
    piece_lens: Vec<usize>,
    /// Connections that may be owed something.
    due: VecDeque<Origin>,
    /// Where long payloads go that nobody wants.
    scratch: Vec<u8>,
}

impl Target {
    pub(super) fn new(ifaces: &[Iface]) -> Self {
        let inbounds = ifaces.iter().map(|_| Table::default()).collect();
        let piece_lens = ifaces.iter().map(Iface::shortest_piece).collect();
        Self { inbounds, piece_lens, due: VecDeque::new(), scratch: Vec::new() }
    }

    pub(super) fn accept(&mut self, origin: Origin) {
        let inbound = Inbound::new(self.piece_lens[origin.iface]);
        self.inbounds[origin.iface].insert(origin.inbound, inbound);
    }

    pub(super) fn remove(&mut self, origin: Origin) -> Option<Inbound> {
        self.inbounds[origin.iface].remove(origin.inbound)
    }

    #[inline(always)]
    fn get(&mut self, origin: Origin) -> Option<&mut Inbound> {
        self.inbounds.get_mut(origin.iface)?.get_mut(origin.inbound)
    }

    /// A connection that is about to be owed something.
    #[inline(always)]
    pub(super) fn touch(&mut self, origin: Origin) -> Option<&mut Inbound> {
        let inbound = self.inbounds.get_mut(origin.iface)?.get_mut(origin.inbound)?;
        if !inbound.is_due {
            inbound.is_due = true;
            self.due.push_back(origin);
        }
        Some(inbound)
    }

    /// The place of a plain put in the middle of a batch, which then counts as applied. This is the
    /// short way for a stream of them; after `None`, nothing has changed.
    #[inline(always)]
    pub(super) fn next_put<'a>(
        &mut self,
        origin: Origin,
        header: Header,
        len: usize,
        regions: &'a mut Hold<'_>,
    ) -> Option<ViewMut<'a>> {
        let inbound = self.get(origin)?;
        if inbound.is_due { inbound.plain_put(header, len, regions) } else { None }
    }

    /// The same for a transport that takes answers at once, with the count that it is to acknowledge.
    #[inline(always)]
    pub(super) fn answer_put<'a>(
        &mut self,
        origin: Origin,
        header: Header,
        len: usize,
        regions: &'a mut Hold<'_>,
    ) -> Option<(ViewMut<'a>, u64)> {
        let inbound = self.get(origin)?;
        Some((inbound.plain_put(header, len, regions)?, inbound.applied()))
    }

    /// Runs any message from such a transport, and returns the count that it is to acknowledge.
    #[inline(always)]
    pub(super) fn answer(
        &mut self,
        origin: Origin,
        (header, payload): (Header, View<'_>),
        reply: &mut dyn FnMut(Header, View<'_>) -> bool,
        regions: &mut Hold<'_>,
        inbox: &mut Inbox,
    ) -> u64 {
        let Some(inbound) = self.get(origin) else { return 0 };
        inbound.on_message(origin, (header, payload), reply, regions, inbox);
        let count = inbound.count_unless_told();
        if inbound.needs_turn_after(header) {
            self.touch(origin);
        }
        count
    }

    pub(super) fn resume(&mut self, origin: Origin) {
        if let Some(inbound) = self.touch(origin) {
            inbound.resume();
        }
    }

    /// Notes that a public message has been handled, which may earn its sender credit.
    pub(super) fn credit(&mut self, origin: Origin, credit: impl FnOnce(&mut Mailbox) -> bool) {
        if self.get(origin).is_some_and(|inbound| credit(&mut inbound.mailbox)) {
            self.touch(origin);
        }
    }

    #[inline(always)]
    pub(super) fn due(&self) -> usize {
        self.due.len()
    }

    /// Has `fill` write up to `len` bytes that are then dropped.
    pub(super) fn discard(
        &mut self,
        len: usize,
        fill: &mut dyn FnMut(ViewMut<'_>) -> usize,
    ) -> usize {
        self.scratch.resize(64 << 10, 0);
        fill(ViewMut::from(&mut self.scratch[..]).chunk(0, len))
    }

    /// Owes every origin a last acknowledgement, so that leaving fails nothing that was applied.
    pub(super) fn acknowledge_all(&mut self) {
        for (iface, table) in self.inbounds.iter_mut().enumerate() {
            for (id, inbound) in table.iter_mut() {
                inbound.owe_last_acknowledgement();
                self.due.push_back(Origin { iface, inbound: InboundId(id) });
            }
        }
    }

    /// Gives each connection that is due one turn.
    #[inline]
    pub(super) fn serve(&mut self, res: &mut Resources, regions: &Regions) {
        let mut regions = regions.hold();
        for _ in 0..self.due.len() {
            let Some(origin) = self.due.pop_front() else { break };
            let Some(inbound) = self.inbounds[origin.iface].get_mut(origin.inbound) else {
                continue;
            };
            let iface = &mut res.ifaces[origin.iface];
            if !inbound.owes_replies(iface) {
                inbound.is_due = false;
                inbound.publish_count(iface, origin.inbound);
                continue;
            }
            let mut turn = Turn::new(iface, origin.inbound);
            let outcome = inbound.serve(&mut turn, &mut regions);
            res.posts += turn.replies;
            match outcome {
                Ok(true) => self.due.push_back(origin),
                Ok(false) => {}
                Err(error) => {
                    trace::event!(DEBUG, %error, "evicting an incoming connection");
                    iface.transport.evict(origin.inbound);
                    res.requests.discard(self.remove(origin));
                }
            }
        }
    }
}
