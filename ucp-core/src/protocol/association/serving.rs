//! What the peer is owed: acknowledgements, credit, answers, replies, pulled data and the goodbye.

use uct_core::View;

use super::{Association, Left};
use crate::{
    error::Result,
    link::Ifaces,
    protocol::{Resources, Store},
    wire::{Head, Kind, flag},
};

/// The bytes that one connection is sent in one turn, before the others have theirs.
const TURN_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goodbye {
    NotDue,
    Owed(Left),
    /// It found no room behind the replies, and so goes ahead of those that are left.
    Overdue(Left),
    Said,
}

impl Association {
    /// Whether [`serve`](Self::serve) has anything to send, or [`copy`](Self::copy) to do.
    #[inline(always)]
    pub(crate) fn owes(&self, store: &Store) -> bool {
        self.responder.owed() | self.receiver.offers.answers() | self.sender.offers.pulled() > 0
            || self.receiver.offers.copies() > 0
            || self.owes_ack | self.owes_hello
            || self.receiver.active.is_due(store)
            || self.receiver.stored.is_due(store)
            || self.receiver.stream.is_due(store)
            || matches!(self.goodbye, Goodbye::Owed(_) | Goodbye::Overdue(_))
    }

    /// Sends what the peer is owed. Short records go first, so that a long reply delays no flush.
    #[inline(never)]
    pub(crate) fn serve(&mut self, res: &mut Resources) -> Result<()> {
        if self.owes_hello {
            self.owes_hello = !self.introduce(res)?;
        }
        let (Resources { ifaces, requests, store, regions, streams, .. }, link) =
            (res, &mut self.link);
        if self.owes_ack {
            let applied = self.responder.applied();
            if link.write_words(Head::bare(Kind::Ack), [applied], ifaces)? {
                (self.owes_ack, self.told) = (false, applied);
            }
        }
        if self.receiver.active.is_due(store) {
            self.receiver.active.tell((0, false), link, store, ifaces)?;
        }
        if self.receiver.stored.is_due(store) {
            self.receiver.stored.tell((flag::STORED, !store.has_room()), link, store, ifaces)?;
        }
        if self.receiver.stream.is_due(store) {
            let is_full = !store.has_room()
                && self.peer.as_ref().is_some_and(|peer| streams.starves(peer.pair, link.conn()));
            self.receiver.stream.tell((flag::STREAM, is_full), link, store, ifaces)?;
        }
        self.receiver.offers.send_answers(link, ifaces)?;
        if let Goodbye::Overdue(left) = self.goodbye {
            self.say_goodbye(left, ifaces)?;
        }

        let (link, mut turn) = (&mut self.link, 0);
        loop {
            let replied = self.responder.send_next(&mut regions.hold(), link, ifaces)?;
            // The goodbye has voided the peer's pulls.
            let pulled = match self.goodbye {
                Goodbye::Said => None,
                _ => self.sender.offers.send_next(link, ifaces, requests)?,
            };
            if replied.or(pulled).is_none() {
                break;
            }
            turn += replied.unwrap_or(0) + pulled.unwrap_or(0);
            if turn >= TURN_BYTES {
                ifaces.retry(link.conn());
                break;
            }
        }
        if let Goodbye::Owed(left) = self.goodbye { self.say_goodbye(left, ifaces) } else { Ok(()) }
    }

    /// Gives the offers that are being copied a turn. It follows [`serve`](Self::serve), so that the peer has what
    /// it is owed meanwhile.
    #[inline]
    pub(crate) fn copy(&mut self, res: &mut Resources) -> Result<()> {
        // Once the link has failed, a blocking receive may have given up its memory.
        if self.receiver.offers.copies() == 0 || self.link.error().is_some() {
            return Ok(());
        }
        self.receiver.offers.copy(&mut self.link, &mut res.ifaces, &mut res.requests)
    }

    fn say_goodbye(&mut self, left: Left, ifaces: &mut Ifaces) -> Result<()> {
        let flags = if left == Left::Worker { flag::LEAVING } else { 0 };
        let head =
            Head::new(Kind::Goodbye, flags | if self.cuts_stream { flag::CUT } else { 0 }, 0);
        let is_said = !self.owes_ack && self.link.write(head, View::EMPTY, ifaces)?;
        self.goodbye = if is_said { Goodbye::Said } else { Goodbye::Overdue(left) };
        Ok(())
    }

    /// Has [`serve`](Self::serve) acknowledge what has been applied, and say goodbye.
    pub(crate) fn owe_goodbye(&mut self, left: Left) {
        if self.is_introduced() && (self.goodbye == Goodbye::NotDue || left == Left::Worker) {
            self.goodbye = Goodbye::Owed(left);
            self.owes_ack |= !self.is_dialled() || self.is_two_way();
        }
    }

    /// Has [`serve`](Self::serve) acknowledge what has been applied, unless the transport has.
    pub(crate) fn owe_acknowledgement(&mut self) {
        self.owes_ack |= !self.link.gives_counts() && self.responder.applied() > self.told;
    }
}
