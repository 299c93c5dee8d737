//! When what has been written leaves the process.
//!
//! With no windows, the first operation after a poll or flush leaves at once, and later ones are
//! gathered until the next, until the buffer is full, or until the timer rings. Once one link has sent,
//! another that is [likely to begin a run](super::run_predictor) gathers its first operation too.

use std::mem;

use super::{Hold, Ifaces, Link, Waiting};
use crate::{
    error::{Error, Result},
    request::{RequestId, Requests},
};

impl Link {
    /// Whether what was just appended needs [`send_off`](Self::send_off).
    #[inline]
    pub(crate) fn needs_send_off(&self) -> bool {
        self.room.needs_call()
    }

    /// After a call has written: sends that off, or begins to gather.
    #[inline]
    pub(crate) fn send_off(&mut self, ifaces: &mut Ifaces, requests: &mut Requests) -> Result<()> {
        if !self.has_windows && self.has_output() {
            self.choose_hold(ifaces)?;
        }
        self.push_unless_gathering(ifaces, requests)
    }

    #[inline(never)]
    fn choose_hold(&mut self, ifaces: &mut Ifaces) -> Result<()> {
        let is_first = self.hold == Hold::Idle;
        let is_in_run = match is_first {
            true => {
                self.run_predictor.begin_run(self.pieces)
                    && ifaces.deferred() > self.is_deferred.into()
            }
            false => self.hold == Hold::SentOne,
        };
        if is_in_run && ifaces.timer.hold() {
            self.hold = Hold::Gathering;
            self.room.set_holding(true);
        } else if is_first {
            (self.hold, self.last_lone) = (Hold::SentOne, self.last_operation());
            let may_ask = self.eager_asks > 0 && self.asked <= self.acknowledged;
            if may_ask && !self.gets_counts() && self.reserve(0, ifaces)? {
                self.eager_asks -= 1;
                self.append_ask();
            }
        }
        if !mem::replace(&mut self.is_deferred, true) {
            ifaces.defer(self.conn);
        }
        Ok(())
    }

    pub(super) fn has_output(&self) -> bool {
        self.has_unpushed || !self.room.written().is_empty()
    }

    /// Whether the transport has to be called.
    pub(crate) fn needs_push(&self) -> bool {
        self.has_unpushed || (!self.room.written().is_empty() && self.needs_send_off())
    }

    /// Whether something that was written waits for room.
    pub(crate) fn has_backlog(&self) -> bool {
        self.is_stalled() && !self.has_windows && self.has_output()
    }

    #[inline]
    pub(crate) fn push_unless_gathering(
        &mut self,
        ifaces: &mut Ifaces,
        requests: &mut Requests,
    ) -> Result<()> {
        if self.hold == Hold::Gathering || !self.needs_push() {
            return Ok(());
        }
        self.push_now(ifaces, requests)
    }

    /// Sends off all that there is room for. The next operation begins another run.
    #[inline]
    pub(crate) fn push(&mut self, ifaces: &mut Ifaces, requests: &mut Requests) -> Result<()> {
        if self.end_run() == Hold::Gathering {
            ifaces.timer.release_one();
        }
        self.push_now(ifaces, requests)
    }

    /// Returns how far the run had got. A link with windows has none.
    #[inline]
    fn end_run(&mut self) -> Hold {
        let hold = self.hold;
        if hold != Hold::Idle {
            self.hold = Hold::Idle;
            self.run_predictor.end_run(self.pieces);
            self.room.set_holding(false);
        }
        hold
    }

    #[inline]
    fn push_now(&mut self, ifaces: &mut Ifaces, requests: &mut Requests) -> Result<()> {
        if self.has_windows {
            self.commit(ifaces);
            if !self.has_unpushed {
                return Ok(());
            }
        }
        self.push_messages(ifaces, requests)
    }

    #[inline(never)]
    fn push_messages(&mut self, ifaces: &mut Ifaces, requests: &mut Requests) -> Result<()> {
        if !self.has_windows {
            self.vacate(ifaces)?;
        }
        if self.has_unpushed && self.push_transport(ifaces)? {
            let buffered = if self.has_windows { 0 } else { self.room.written().len() };
            self.settle_departures(self.position() - buffered as u64, requests);
        }
        Ok(())
    }

    /// Says whether all that the transport has accepted has left; or is on its way, if no request waits.
    pub(super) fn push_transport(&mut self, ifaces: &mut Ifaces) -> Result<bool> {
        let route = self.route;
        let is_connected = self.waiting != Waiting::ForConnection;
        let Some(transport) = ifaces.transport(self.iface).filter(|_| is_connected) else {
            return Ok(false);
        };
        transport.push(route);
        let has_left = match self.departures.is_empty() {
            true => !transport.has_backlog(route),
            false => transport.has_left(route),
        };
        let has_left =
            has_left || self.attempt(ifaces, |it| Ok(it.has_left(route).then_some(())))?.is_some();
        self.has_unpushed = !has_left;
        if mem::take(&mut self.awaits_when_connected) {
            self.await_count(ifaces);
        }
        Ok(has_left)
    }

    /// Whether a record has left once it is written: into a window, behind no message that hasn't.
    pub(crate) fn do_records_leave(&self) -> bool {
        self.has_windows && !self.has_unpushed
    }

    pub(crate) fn has_all_left(&self) -> bool {
        self.departures.is_empty() && !self.needs_push() && !self.has_backlog()
    }

    /// Keeps a request open until what was written last has left.
    #[inline]
    pub(crate) fn await_departure(&mut self, request: RequestId, requests: &mut Requests) {
        if !self.do_records_leave() {
            requests.add_piece(Some(request));
            self.departures.push_back((self.position(), request));
        }
    }

    /// A new request that ends then, which isn't yet.
    #[inline]
    pub(crate) fn open_departure(&mut self, requests: &mut Requests) -> RequestId {
        debug_assert!(!self.do_records_leave());
        let request = requests.open_begun();
        self.departures.push_back((self.position(), request));
        request
    }

    pub(crate) fn has_departed(&self, position: u64) -> bool {
        self.departures.front().is_none_or(|&(oldest, _)| oldest > position)
    }

    #[inline]
    pub(super) fn settle_departures(&mut self, through: u64, requests: &mut Requests) {
        while let Some((_, request)) = self.departures.pop_front_if(|it| it.0 <= through) {
            requests.settle(request, Ok(()));
        }
    }

    /// The poll that the link was waiting for has come.
    pub(crate) fn on_next_poll(&mut self) {
        self.is_deferred = false;
        self.end_run();
        if self.waiting == Waiting::ForNextPoll {
            self.waiting = Waiting::No;
        }
    }

    /// The transport may have room.
    pub(crate) fn resume(&mut self) {
        if self.waiting != Waiting::ForConnection {
            self.waiting = Waiting::No;
        }
    }

    pub(crate) fn on_connected(&mut self) {
        if self.error.is_none() {
            self.waiting = Waiting::No;
            self.has_unpushed |= self.awaits_when_connected;
        }
    }

    /// The connection takes nothing until it is connected again.
    pub(crate) fn pause(&mut self) {
        self.waiting = Waiting::ForConnection;
    }

    pub(crate) fn error(&self) -> Option<&Error> {
        self.error.as_ref()
    }

    /// The connection is over, and so is its window. Nothing more is written. The first reason stands.
    #[cold]
    pub(crate) fn fail(&mut self, error: Error) {
        self.error.get_or_insert(error);
        self.room.close(0);
        self.pause();
        self.has_unpushed = false;
    }

    pub(crate) fn fail_departures(&mut self, error: &Error, requests: &mut Requests) {
        self.departures.drain(..).for_each(|(_, it)| requests.settle(it, Err(error.clone())));
    }
}
