//! Payloads that are long: they go to the transport's shelf, or else as a record or out of line.

use uct_core::View;

use super::{Hold, Ifaces, Link, send};
use crate::{
    error::Result,
    wire::{Head, MAX_ARG, MessageHeader, Shelved},
};

/// 1 KiB and a header. More are quicker by a shelf, which nobody has to zero, and where a handler may see them.
pub(super) const MAX_SHORT: usize = (1 << 10) + 96;

impl Link {
    /// Whether `len` bytes are too many for a short record, and fit one message of the transport's.
    pub(crate) fn is_one_message(&self, len: usize) -> bool {
        len > self.max_short && len <= self.max_message
    }

    /// The length of a transfer's pieces, so that the peer copies one while this end copies the next.
    /// Each has a fixed cost, and one's copy overlaps with nothing, so the best grows as a square root.
    /// A power of two leaves no room unused on a shelf.
    #[inline]
    pub(crate) fn piece_len(&self, total: usize) -> usize {
        let square = total.saturating_mul(self.min_piece / 2).max(1);
        (1 << (square.ilog2() / 2)).max(self.min_piece).min(self.max_message)
    }

    /// Whether a message of `len` bytes gains less from pieces than announcing them costs.
    pub(crate) fn goes_whole(&self, len: usize) -> bool {
        self.is_one_message(len) && len / 4 <= self.min_piece
    }

    /// Writes a record for a payload on the transport's shelf, if both have room. The payload's first part
    /// is padded, and it has at most `max_message` bytes. A failure is the link's news.
    #[inline(always)]
    pub(crate) fn shelve(
        &mut self,
        head: Head,
        parts: (View<'_>, View<'_>),
        ifaces: &mut Ifaces,
    ) -> bool {
        if !(self.has_windows && (self.fits_alone(8) || self.renew(8, ifaces) == Ok(true))) {
            return false;
        }
        let Some(place) = ifaces.shelve((self.iface, self.route), parts) else { return false };
        let len = MessageHeader::room_for(parts.0.len()) + parts.1.len();
        let (head, word) = Shelved { head, place, len }.record();
        self.append_word(head, word);
        // At once, so that the peer reads one piece while the next is written.
        if self.needs_send_off() {
            self.commit(ifaces);
        }
        true
    }

    /// As [`write`](Self::write), for such a payload. If it must, it joins the parts in `scratch`. A failure
    /// is the link's news.
    #[inline(never)]
    pub(crate) fn write_parts(
        &mut self,
        head: Head,
        (first, second): (View<'_>, View<'_>),
        scratch: &mut Vec<u8>,
        ifaces: &mut Ifaces,
    ) -> bool {
        let at = MessageHeader::room_for(first.len());
        if self.is_one_message(at + second.len()) && self.shelve(head, (first, second), ifaces) {
            return true;
        }
        if self.may_be_record(head, at + second.len()) {
            let has_room = self.reserve(at + second.len(), ifaces) == Ok(true);
            if has_room {
                self.append_behind(head, first, at, second);
            }
            return has_room;
        }
        if self.is_stalled() {
            return false;
        }
        let mut payload = second;
        if at > 0 {
            scratch.clear();
            first.append_to(scratch);
            scratch.resize(at, 0);
            second.append_to(scratch);
            payload = scratch[..].into();
        }
        self.send_out_of_line(head, payload, ifaces) == Ok(true)
    }

    fn may_be_record(&self, head: Head, len: usize) -> bool {
        len <= self.max_payload && head.arg <= MAX_ARG
    }

    /// Shelves a payload, or else writes it as a record or out of line; if there is room.
    #[inline]
    pub(crate) fn write_long(
        &mut self,
        head: Head,
        payload: View<'_>,
        ifaces: &mut Ifaces,
    ) -> Result<bool> {
        Ok(self.shelve(head, (View::EMPTY, payload), ifaces)
            || self.write_unshelved(head, payload, ifaces)?)
    }

    fn write_unshelved(
        &mut self,
        head: Head,
        payload: View<'_>,
        ifaces: &mut Ifaces,
    ) -> Result<bool> {
        match self.may_be_record(head, payload.len()) {
            true => self.write_record(head, payload, ifaces),
            false => self.send_out_of_line(head, payload, ifaces),
        }
    }

    fn send_out_of_line(
        &mut self,
        head: Head,
        payload: View<'_>,
        ifaces: &mut Ifaces,
    ) -> Result<bool> {
        let route = self.route;
        let is_sent = self.make_way(ifaces)?
            && self.attempt(ifaces, |transport| send(transport, route, head, payload))?.is_some();
        if is_sent {
            self.room.close(1);
            self.count_message(ifaces);
        }
        Ok(is_sent)
    }

    /// As [`vacate`](Self::vacate), before a payload that goes out of line.
    #[inline]
    pub(super) fn make_way(&mut self, ifaces: &mut Ifaces) -> Result<bool> {
        if !self.room.written().is_empty() {
            self.cork(ifaces);
        }
        let has_way = self.vacate(ifaces)?;
        if has_way && self.hold == Hold::Gathering {
            self.cork(ifaces);
        }
        Ok(has_way)
    }

    #[inline]
    fn cork(&self, ifaces: &mut Ifaces) {
        if !self.has_windows && !self.is_stalled() {
            ifaces.transport(self.iface).into_iter().for_each(|it| it.cork(self.route));
        }
    }
}
