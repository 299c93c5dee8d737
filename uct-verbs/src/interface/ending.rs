//! How links end: by failure, by the peer's word, or by the core's.
//!
//! One of two connections on a link ends with a frame, and the other goes on. Any failure ends both.
//!
//! A link ends in three steps. Its queue pair goes to the error state, which cancels its requests.
//! When those have completed, and whatever had arrived has been delivered, the core is told. When the
//! queue pair is also known to hold no shared receive buffer, it is destroyed.

use std::time::{Duration, Instant};

use uct_core::{ConnId, Disconnect, Error, ErrorKind, Events, FlushScope, InboundId, Route};

use super::{
    Conn, Interface,
    link::{Cause, Ending, Incoming, LinkId, Outgoing},
    send_queue::{Tail, Waiter},
};
use crate::{
    config::TICKS_PER_TIMEOUT,
    ibv::Status,
    manager::Command,
    sys,
    wire::{Direction, HangupReason},
};

/// How long the device gets to cancel requests and to let go of shared buffers. Soft-RoCE never
/// says that it has done the latter.
const GRACE: Duration = Duration::from_secs(1);

impl Interface {
    pub(super) fn link_error(&self, id: LinkId, kind: ErrorKind, problem: &str) -> Error {
        let (port, peer) = (&self.queues.adapter.port, self.links[id].peer);
        Error::new(kind, format!("the connection from {port} to {peer} failed: {problem}"))
    }

    pub(super) fn hung_up(&mut self, id: LinkId, why: HangupReason) {
        use HangupReason::*;
        self.links[id].is_cancelled |= matches!(why, Abandoned | Cancelled);
        let problem = match why {
            Cancelled => return,
            Closed => return self.end(id, Cause::Closed),
            Unused | Abandoned | Finished => "the peer dropped it",
            Failed => "it broke at the peer's end",
        };
        self.end(id, Cause::Suspected(self.link_error(id, ErrorKind::PeerLost, problem)));
    }

    /// Ends a link for a request that failed.
    #[cold]
    pub(super) fn end_for(&mut self, id: LinkId, status: Status) {
        let (kind, problem) = match status.code {
            sys::IBV_WC_WR_FLUSH_ERR if !self.links[id].is_ready() => return,
            sys::IBV_WC_RETRY_EXC_ERR => {
                (ErrorKind::PeerLost, "the peer doesn't answer, so it died or the link is cut")
            }
            sys::IBV_WC_REM_ACCESS_ERR => (
                ErrorKind::PermissionDenied,
                "the peer's adapter refused a key, so its region was unregistered, or the access \
                 is beyond its bounds or rights",
            ),
            sys::IBV_WC_REM_INV_REQ_ERR => (
                ErrorKind::Unsupported,
                "the peer's adapter refused a request, such as an atomic that it doesn't offer",
            ),
            sys::IBV_WC_LOC_PROT_ERR => {
                (ErrorKind::Revoked, "a local buffer was unregistered while an operation used it")
            }
            _ => (ErrorKind::Io, "the adapter stopped it"),
        };
        let error = self.link_error(id, kind, &format!("{problem} ({status})"));
        let cause = match (kind, status.code) {
            (_, sys::IBV_WC_WR_FLUSH_ERR) => Cause::Suspected(error),
            // A request can notice that the port is down before the port's event comes.
            (ErrorKind::PeerLost | ErrorKind::Io, _) => {
                Cause::Failed(self.queues.adapter.port.check().err().unwrap_or(error))
            }
            _ => Cause::Failed(error),
        };
        self.end(id, cause);
    }

    pub(super) fn end_all(&mut self, error: &Error) {
        let all: Vec<_> = self.links.iter().map(|(id, _)| id).collect();
        for id in all {
            self.end(id, Cause::Failed(error.clone()));
        }
    }

    /// Begins to end a link, or gives one that is ending a better cause.
    #[cold]
    pub(super) fn end(&mut self, id: LinkId, cause: Cause) {
        let why = (!matches!(cause, Cause::Closed)).then_some(HangupReason::Failed);
        self.end_saying(id, cause, why);
    }

    fn end_saying(&mut self, id: LinkId, cause: Cause, why: Option<HangupReason>) {
        let polled_at = self.horizon();
        let link = &mut self.links[id];
        if let Some(ending) = &mut link.ending {
            let is_better = match (&ending.cause, &cause) {
                (Cause::Suspected(_), _) => !matches!(cause, Cause::Suspected(_)),
                (Cause::Failed(error), Cause::Closed) => error.kind() == ErrorKind::PeerLost,
                _ => false,
            };
            if is_better {
                ending.cause = cause;
            }
            return;
        }
        tracing::debug!("ending the {:?}'s link to {}: {cause:?}", link.role, link.peer);
        if let Err(error) = link.rc.pair.cancel() {
            tracing::debug!("{error}");
        }
        let deadline = Instant::now() + GRACE;
        let ending = Ending { cause, delivers: true, polled_at, deadline, overdue: false };
        link.ending = Some(Box::new(ending));
        self.send_hangup(id, why);
        self.pay(id);
        self.end_chain();
        self.endings.push(id);
    }

    /// Passes a hangup to the domain's thread.
    pub(super) fn send_hangup(&self, id: LinkId, why: Option<HangupReason>) {
        let link = &self.links[id];
        self.manager.send(Command::End { session: link.session, role: link.role, why });
    }

    pub(super) fn stop_delivering(&mut self, id: LinkId) {
        if let Some(ending) = &mut self.links[id].ending {
            ending.delivers = false;
        }
    }

    /// Ends a link for a reason that lies here.
    fn hang_up(&mut self, id: LinkId, problem: &str, why: HangupReason) {
        let cause = Cause::Failed(self.link_error(id, ErrorKind::PeerLost, problem));
        self.end_saying(id, cause, Some(why));
    }

    /// Stops reporting on one direction.
    fn stop_reporting(&mut self, id: LinkId, direction: Direction) {
        if let Some(route) = self.links[id].route(id, direction) {
            self.pending.purge(route);
        }
        self.links[id].waits[direction as usize] = Default::default();
        match direction {
            Direction::Incoming => self.links[id].incoming = Incoming::Done,
            Direction::Outgoing => {
                self.abandon_flushes(id);
                self.links[id].outgoing = Outgoing::Done;
            }
        }
    }

    /// Ends the peer's connection on a link, and the link unless we have one on it.
    pub(super) fn drop_peer(&mut self, id: LinkId) {
        self.stop_reporting(id, Direction::Incoming);
        let link = &mut self.links[id];
        if matches!(link.outgoing, Outgoing::Open(_)) && link.is_ready() {
            link.owes_eviction = true;
            self.pay(id);
            self.end_chain();
        } else {
            self.finish_if_unused(id, "the peer was evicted");
        }
    }

    /// Acts on the peer's frame that says so. The core then disconnects.
    pub(super) fn evicted(&mut self, id: LinkId, events: &mut dyn Events) {
        if let Outgoing::Open(conn) = self.links[id].outgoing {
            events.failed(conn, self.link_error(id, ErrorKind::PeerLost, "the peer dropped it"));
        }
    }

    /// Acts on the peer's end frame.
    pub(super) fn peer_left(&mut self, id: LinkId, events: &mut dyn Events) {
        if self.links[id].incoming == Incoming::Open {
            events.lost(InboundId(id as u32));
        }
        self.stop_reporting(id, Direction::Incoming);
        self.finish_if_unused(id, "both ends are done with it");
    }

    /// The peer's connection has ended. What ours had posted may still be on its way.
    fn finish_if_unused(&mut self, id: LinkId, problem: &str) {
        match self.links[id].outgoing {
            Outgoing::Open(_) | Outgoing::Finishing(_) => {}
            Outgoing::Done => self.retire(id),
            Outgoing::Unused | Outgoing::Draining(..) => {
                self.hang_up(id, problem, HangupReason::Finished)
            }
        }
    }

    /// Ends a link that has no connection any more, once its requests have been taken: a goodbye, or puts
    /// that were reported complete.
    pub(super) fn retire(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        if link.is_ready() && link.sends.in_flight() > 0 && !link.sends.has_loans() {
            let deadline = Instant::now() + self.queues.adapter.port.config.timeout;
            (link.outgoing, link.owes_probe) =
                (Outgoing::Finishing(deadline), link.sends.tail().requests > 0);
            self.pay(id);
            self.end_chain();
        } else {
            self.drop_link(id, HangupReason::Finished);
        }
    }

    fn drop_link(&mut self, id: LinkId, why: HangupReason) {
        let link = &self.links[id];
        let is_used = link.has_sent() || link.has_received;
        self.hang_up(id, "it was dropped here", if is_used { why } else { HangupReason::Unused });
    }

    /// Ends our connection on a link, and the link unless the peer has one on it.
    pub(super) fn leave(&mut self, id: LinkId, why: HangupReason) {
        self.stop_reporting(id, Direction::Outgoing);
        let link = &mut self.links[id];
        match link.exclude_peer() {
            true if why == HangupReason::Finished => self.retire(id),
            true => self.drop_link(id, why),
            false if link.is_ready() => {
                link.owes_end = true;
                if why == HangupReason::Abandoned {
                    self.send_hangup(id, Some(HangupReason::Cancelled));
                }
                self.pay(id);
                self.end_chain();
            }
            false => {}
        }
    }

    pub(super) fn drop_connection(&mut self, conn: ConnId, why: HangupReason) -> Disconnect {
        match self.conns.get_mut(usize::from(conn)).map(std::mem::take) {
            Some(Conn::Open(id)) => {
                self.leave(id, why);
                if self.links[id].sends.has_loans() {
                    self.links[id].outgoing = Outgoing::Draining(conn, TICKS_PER_TIMEOUT);
                    return Disconnect::Draining;
                }
            }
            Some(Conn::Dialing(dial)) => {
                self.pending.purge(Route::Outgoing(conn));
                self.manager.send(Command::Cancel(self.queues.id, dial));
            }
            Some(Conn::Ended { lossy, .. }) => self.lossy -= u32::from(lossy),
            Some(Conn::Unused) | None => {}
        }
        Disconnect::Released
    }

    /// The reading of `poll_position` by which every completion that exists now will have been polled.
    fn horizon(&self) -> u64 {
        self.poll_position + u64::from(self.queues.entries)
    }

    /// Has an ending link looked at again, once the completions that exist now have been polled.
    fn revisit(&mut self, id: LinkId) {
        let polled_at = self.horizon();
        if let Some(ending) = &mut self.links[id].ending {
            ending.polled_at = polled_at;
            self.endings.push(id);
        }
    }

    pub(super) fn pair_drained(&mut self, id: LinkId) {
        // The event may be for an earlier queue pair that had the same number.
        if !self.links[id].is_ready() {
            self.links[id].takes_shared_buffers = false;
            self.revisit(id);
        }
    }

    /// Stops waiting for the device on the links whose grace has run out, and for the peer on those
    /// that still have requests of a connection that has ended.
    pub(super) fn expire_endings(&mut self) {
        let (now, mut expired, mut stalled) = (Instant::now(), Vec::new(), Vec::new());
        for (id, link) in &mut self.links {
            if let Some(ending) = &mut link.ending
                && !ending.overdue
                && ending.deadline <= now
            {
                (ending.overdue, link.takes_shared_buffers) = (true, false);
                expired.push(id);
            }
            match &mut link.outgoing {
                Outgoing::Draining(_, 0) => stalled.push(id),
                Outgoing::Draining(_, ticks) => *ticks -= 1,
                Outgoing::Finishing(deadline) if *deadline <= now => stalled.push(id),
                _ => {}
            }
        }
        for id in stalled {
            self.hang_up(id, "its last requests didn't end", HangupReason::Failed);
        }
        expired.into_iter().for_each(|id| self.revisit(id));
    }

    pub(super) fn has_drained(&self, id: LinkId) -> bool {
        let Some(link) = self.links.get(id) else { return true };
        link.ending.as_ref().is_none_or(|ending| {
            ending.polled_at <= self.poll_position
                && (ending.overdue || link.sends.in_flight() == 0)
                && !link.has_departure_to_report()
        })
    }

    /// Reports and destroys the links that have drained, and returns how many those were.
    pub(super) fn finish_endings(&mut self, events: &mut dyn Events) -> usize {
        let mut endings = std::mem::take(&mut self.endings);
        let before = endings.len();
        endings.retain(|&id| {
            let has_drained = self.has_drained(id);
            // A link can be listed twice, and its id is free after the first.
            if has_drained && self.links.get(id).is_some_and(|l| !l.is_ready()) {
                self.finish(id, events);
            }
            !has_drained
        });
        self.endings = endings;
        before - self.endings.len()
    }

    fn finish(&mut self, id: LinkId, events: &mut dyn Events) {
        let link = &mut self.links[id];
        self.resources.exchange_tail(link.sends.tail(), Tail::default());
        let is_stuck = link.sends.in_flight() > 0;
        self.resources.entries += link.sends.write_off();
        if is_stuck {
            // The device didn't cancel them. Resetting stops it, and loses the completions.
            if let Err(error) = link.rc.pair.reset() {
                tracing::warn!("{error}");
            }
            while let Some(held) = link.sends.release() {
                held.buffer.into_iter().for_each(|buffer| self.resources.bounce.give(buffer));
            }
        }
        match link.outgoing {
            Outgoing::Open(conn) => self.report_end(id, conn, events),
            Outgoing::Draining(conn, _) => events.released(conn),
            Outgoing::Unused | Outgoing::Finishing(_) | Outgoing::Done => {}
        }
        if self.links[id].incoming == Incoming::Open {
            events.lost(InboundId(id as u32));
        }
        self.stop_reporting(id, Direction::Outgoing);
        self.stop_reporting(id, Direction::Incoming);
        if !self.links[id].takes_shared_buffers {
            let link = self.links.remove(id);
            self.numbers.remove(&link.rc.pair.number);
            self.senders -= u32::from(link.has_received);
            self.refusals.retain(|(other, _)| *other != id);
            if link.in_dirty {
                self.dirty.retain(|other| *other != id);
            }
            if link.in_owing {
                self.owing.retain(|other| *other != id);
            }
        }
    }

    fn report_end(&mut self, id: LinkId, conn: ConnId, events: &mut dyn Events) {
        let link = &self.links[id];
        let Some(ending) = &link.ending else { return };
        let mut lossy = !link.sends.is_flushed(FlushScope::Remote);
        let error = match &ending.cause {
            Cause::Closed => {
                let error = self.link_error(id, ErrorKind::PeerClosed, "the peer shut down");
                // A peer that destroys its queue pair thereby completes the writes that it took.
                if lossy && link.sends.all_arrived() {
                    lossy = false;
                    self.settle_arrived(id, conn, events);
                }
                events.closed(conn);
                error
            }
            Cause::Failed(error) | Cause::Suspected(error) => {
                events.failed(conn, error.clone());
                error.clone()
            }
        };
        self.lossy += u32::from(lossy);
        self.conns[usize::from(conn)] = Conn::Ended { error, lossy };
    }

    /// Tells the core that nothing was lost, though no read confirmed it.
    fn settle_arrived(&mut self, id: LinkId, conn: ConnId, events: &mut dyn Events) {
        while let Some(waiter) = self.links[id].sends.unfinished_flush() {
            match waiter {
                Waiter::Connection(token) => events.completed(conn, token),
                Waiter::Interface(key) => self.leave_interface_flush(key),
            }
        }
        events.withdrawn(conn);
    }
}
