//! Asking for acknowledgements, and taking them: as records, or as a transport's own counts.

use uct_core::{Route, View};

use super::{EAGER_ASKS, Ifaces, Link, Waiting};
use crate::{
    error::{Error, Result},
    request::Requests,
    wire::{Head, Kind},
};

impl Link {
    pub(super) fn append_ask(&mut self) {
        self.append(Head::bare(Kind::Ask), View::EMPTY);
        self.asked = self.position();
    }

    /// Sees to it that `position` will be acknowledged, and says whether there was room to.
    #[inline(always)]
    pub(crate) fn ask(
        &mut self,
        position: u64,
        ifaces: &mut Ifaces,
        requests: &mut Requests,
    ) -> Result<bool> {
        if self.last_lone == position {
            self.eager_asks = EAGER_ASKS;
        }
        if self.asked.max(self.acknowledged) < position && !self.gets_counts() {
            if !self.reserve(0, ifaces)? {
                return Ok(false);
            }
            self.counters.ack_requests += u64::from(self.has_windows || !self.has_output());
            self.append_ask();
        }
        self.push(ifaces, requests)?;
        let is_with_transport = self.has_windows || self.room.written().is_empty();
        self.await_count(ifaces);
        Ok(is_with_transport || !self.gets_counts())
    }

    #[inline]
    pub(super) fn await_count(&mut self, ifaces: &mut Ifaces) {
        match self.route {
            _ if self.waiting == Waiting::ForConnection => self.awaits_when_connected = true,
            Route::Outgoing(conn) if self.has_windows => {
                ifaces.watched.await_count(self.iface, conn, self.acknowledged)
            }
            Route::Outgoing(conn) => ifaces
                .transport(self.iface)
                .into_iter()
                .for_each(|it| it.await_acknowledgement(conn)),
            Route::Incoming(_) => {}
        }
    }

    #[inline(always)]
    pub(crate) fn acknowledge(&mut self, position: u64, requests: &mut Requests) -> Result<()> {
        if position > self.position() {
            return Err(Error::broken_protocol("it acknowledged more than was sent"));
        }
        self.note_applied(position, requests);
        Ok(())
    }

    /// The same for a position that is known to have been written.
    #[inline(always)]
    pub(crate) fn note_applied(&mut self, position: u64, requests: &mut Requests) {
        self.acknowledged = self.acknowledged.max(position);
        if !self.has_departed(position) {
            self.settle_departures(position, requests);
        }
    }

    /// Takes a count from the transport.
    #[inline]
    pub(crate) fn acknowledge_count(&mut self, count: u64, requests: &mut Requests) -> Result<()> {
        if self.has_windows {
            return self.acknowledge(count, requests);
        }
        let news = count.saturating_sub(self.messages_acknowledged) as usize;
        if news > self.message_ends.len() {
            return Err(Error::broken_protocol("it acknowledged more messages than were sent"));
        }
        self.messages_acknowledged += news as u64;
        let position = self.message_ends.drain(..news).next_back();
        self.acknowledge(position.unwrap_or(0), requests)
    }
}
