//! This side's operations, as records of the link.

use uct_core::{Atomic, View};

use super::Association;
use crate::{
    error::Result,
    link::{Class, Ifaces, Link},
    memory::Key,
    protocol::{
        Action, Envelope, Exchange, Op, Resources, read::READ_FROM, responder::order_records,
    },
    request::RequestId,
    wire::{Head, Kind},
};

/// Operations that are one record. The caller has checked them, and that they fit.
impl Association {
    /// Whether a record of `len` bytes fits now, which will mean the key's region.
    #[inline(always)]
    pub(crate) fn prepare(&mut self, key: &Key, len: usize) -> bool {
        self.link.select(key.info.region) && self.link.fits_alone(len)
    }

    #[inline]
    pub(crate) fn append_put(&mut self, data: View<'_>, offset: usize) {
        self.link.append(Head::new(Kind::Put, 0, offset as u64), data);
        self.link.mark(Class::Ordered, data.len());
    }

    /// The caller then has the requester await its reply, as for a fetch.
    #[inline(always)]
    pub(crate) fn append_get(&mut self, len: usize, offset: usize) {
        self.link.append_word(self.requester.get_head(len, offset), len as u64);
    }

    #[inline(always)]
    pub(crate) fn append_atomic(&mut self, atomic: Atomic, is_fetch: bool, offset: usize) {
        let head = Head::atomic(atomic, is_fetch, offset);
        match atomic.compare {
            0 => self.link.append_word(head, atomic.operand),
            compare => {
                let words = [atomic.operand, compare].map(u64::to_le_bytes);
                self.link.append(head, words.as_flattened().into());
            }
        }
        self.link.mark(Class::Ordered, 0);
    }

    /// Writes a put that is too long for a record, and says whether there was room. A failure is the link's news.
    #[inline]
    pub(crate) fn write_put(
        &mut self,
        data: View<'_>,
        key: &Key,
        offset: usize,
        ifaces: &mut Ifaces,
    ) -> bool {
        let (link, head) = (&mut self.link, Head::new(Kind::Put, 0, offset as u64));
        let is_written = link.try_select(key.info.region, ifaces) == Ok(true)
            && link.write_long(head, data, ifaces) == Ok(true);
        if is_written {
            self.link.mark(Class::Ordered, data.len());
        }
        is_written
    }

    /// The same for a run of puts, each with its offset. It says how many there was room for.
    pub(crate) fn write_puts<'a>(
        &mut self,
        puts: impl Iterator<Item = (usize, View<'a>)> + Clone,
        key: &Key,
        res: &mut Resources,
    ) -> Result<usize> {
        if !self.introduce(res)? || !self.link.try_select(key.info.region, &mut res.ifaces)? {
            return Ok(0);
        }
        let run = puts.clone().map(|(offset, data)| (Head::new(Kind::Put, 0, offset as u64), data));
        let count = self.link.write_run(run, &mut res.ifaces)?;
        puts.take(count).for_each(|(_, data)| self.link.mark(Class::Ordered, data.len()));
        Ok(count)
    }

    /// Has `write` send a message out of line and whole, if that is the best way for it.
    #[inline]
    pub(crate) fn write_message(
        &mut self,
        envelope: Envelope,
        lens: (usize, usize),
        write: impl FnOnce(&mut Link, Head) -> bool,
    ) -> bool {
        self.sender.write_whole(envelope, lens, &mut self.link, write)
    }

    /// Writes a synchronous send that brings its data, and returns its request; if that is possible now.
    pub(crate) fn write_synchronous(
        &mut self,
        tag: u64,
        data: View<'_>,
        res: &mut Resources,
    ) -> Option<RequestId> {
        let mut request = None;
        if self.sender.brings(data.len(), &self.link) {
            self.sender.write_synchronous((tag, data), &mut self.link, res, |requests| {
                request = Some(requests.open_begun());
                request
            });
        }
        request
    }

    /// Gives an active message to the [other end](Self::other_end), as its record would; if that would take it.
    pub(crate) fn hand_over(
        &mut self,
        envelope: Envelope,
        parts: (View<'_>, View<'_>),
        to: &mut Self,
        res: &mut Resources,
    ) -> Option<()> {
        let (head, len) = (envelope.head(parts.0.len()), parts.0.len() + parts.1.len());
        let from = to.peer.as_ref().filter(|_| self.admits(envelope, len))?;
        if to.responder.is_refusing() || to.has_news() {
            return None;
        }
        order_records();
        to.receiver.on_own_message(head, parts, from, res).ok()?;
        self.sender.charge(envelope, len);
        self.link.count_bytes(len);
        Some(())
    }

    /// Whether a message of `len` bytes may go whole, now.
    #[inline]
    pub(crate) fn admits(&self, envelope: Envelope, len: usize) -> bool {
        self.sender.admits(envelope, len)
    }

    #[inline]
    pub(crate) fn append_message(&mut self, envelope: Envelope, header: View<'_>, data: View<'_>) {
        self.sender.append(envelope, header, data, &mut self.link);
    }
}

impl Association {
    /// Says hello, if that is still to do, and says whether there was room to.
    pub(crate) fn introduce(&mut self, res: &mut Resources) -> Result<bool> {
        while self.is_dialled() && !self.hello.is_empty() {
            let (piece, rest) = self.hello.split_at(self.hello.len().min(self.link.max_payload()));
            let (head, len) = (Head::new(Kind::Hello, 0, rest.len() as u64), piece.len());
            if !self.link.write(head, piece.into(), &mut res.ifaces)? {
                return Ok(false);
            }
            self.hello = self.hello.split_off(len);
        }
        Ok(true)
    }

    /// Sends as much of any operation as can go now, and says whether that was all of it.
    pub(crate) fn send(
        &mut self,
        op: &mut Op,
        key: Option<&Key>,
        res: &mut Resources,
    ) -> Result<bool> {
        if !self.introduce(res)? {
            return Ok(false);
        }
        match (&mut op.action, key) {
            (Action::Send(message), _) => {
                if let Some(peer) = self.peer.as_ref().filter(|_| message.len() >= READ_FROM) {
                    self.sender.offers.exposer.find_rails(&peer.identity, res);
                }
                let (has_begun, is_whole) =
                    self.sender.send(message, op.request, &mut self.link, res)?;
                if has_begun {
                    if let Some(Exchange::Call(number, response)) = message.exchange.take() {
                        self.receiver.calls.insert(number, op.request, response, &mut res.requests);
                    }
                    op.advance(0, &mut res.requests);
                }
                Ok(is_whole)
            }
            (_, Some(key)) => self.requester.send(op, key, &mut self.link, res),
            (_, None) => Ok(true),
        }
    }
}
