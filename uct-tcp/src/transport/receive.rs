//! The work of `progress`: new connections, input, room to write, and audits.

use std::{
    mem::{self, MaybeUninit},
    time::{Duration, Instant},
};

use rustix::{event::epoll::EventFlags, io::Errno};
use uct_core::{ConnId, Error, Events, InboundId, Result, Route};

use super::Tcp;
use crate::{
    frame::LastFrame,
    link::{Flow, Link},
    liveness::{Finding, Keepalive, Timer},
    manager::{Established, Notice},
    reader::{End, SCRATCH},
    sys::Peeking,
    writer::LARGE,
};

/// How many links one `progress` serves. Epoll gives the rest their turn next.
const EVENTS: usize = 64;

/// The timer's token in the epoll set.
const TIMER: u64 = u64::MAX;

/// How many small reads in a row, with no sleep between them, make a link hot.
const STREAK: u32 = 16;

/// The longest that those may take. A slower link gains less than its empty reads cost, where a thread
/// polls several workers.
const STREAK_TIME: Duration = Duration::from_micros(100 * STREAK as u64);

/// How many empty reads in a row make it cold again, so that an idle `progress` is one system call.
const LULL: u32 = 1024;

pub(super) fn token(route: Route) -> u64 {
    match route {
        Route::Outgoing(ConnId(id)) => u64::from(id) << 1,
        Route::Incoming(InboundId(id)) => u64::from(id) << 1 | 1,
    }
}

fn route(token: u64) -> Route {
    let id = (token >> 1) as u32;
    if token & 1 == 0 { Route::Outgoing(ConnId(id)) } else { Route::Incoming(InboundId(id)) }
}

/// Finds the link that most input comes from.
///
/// That link leaves the epoll set and is read by every `progress`, which saves a system call here
/// and a wake-up where the segment arrives.
#[derive(Debug, Default)]
pub(super) struct HotLink {
    hot: Option<Route>,
    /// When it last had input, if it is an incoming link.
    last_input: Option<Instant>,
    /// The link that was read last, how many times in a row, and since when.
    streak: Option<(Route, u32, Instant)>,
    /// How many times in a row the hot link had nothing.
    lull: u32,
    /// Whether the last `progress` read the hot link and looked at no other.
    skipped_poll: bool,
}

impl HotLink {
    #[inline]
    pub(super) fn hot(&self) -> Option<Route> {
        self.hot
    }

    /// Counts a read, and says whether its link has become the one to be hot.
    #[inline]
    fn count(&mut self, route: Route) -> bool {
        if self.hot == Some(route) {
            self.streak = None;
            return false;
        }
        let (reads, since) = match self.streak.take() {
            Some((last, reads, since)) if last == route => (reads + 1, since),
            _ => (1, Instant::now()),
        };
        self.streak = (reads < STREAK).then_some((route, reads, since));
        reads == STREAK && since.elapsed() < STREAK_TIME
    }

    pub(super) fn forget(&mut self, route: Route) {
        if self.hot == Some(route) {
            *self = Self::default();
        }
    }
}

impl Tcp {
    #[inline(never)]
    pub(super) fn serve(&mut self, events: &mut dyn Events) -> usize {
        let mut work = self.begin_round();
        let unanswered = self.awaits_answer();
        if self.peeked_link != unanswered {
            self.consume_peeked();
        }
        if self.mailbox.has_mail() {
            work += self.open_mail(events);
        }
        if let Some(hot) = self.heat.hot {
            let had_input = unanswered != Some(hot) && self.read(hot, events);
            work += usize::from(had_input);
            self.heat.lull = if had_input { 0 } else { self.heat.lull + 1 };
            if self.heat.lull == LULL {
                self.cool();
            }
            // What it brought shouldn't wait for a poll, but other links get every second call.
            self.heat.skipped_poll = had_input && !self.heat.skipped_poll;
            if self.heat.skipped_poll || (self.links.len() == 1 && self.to_audit.is_empty()) {
                return work;
            }
        }

        let mut room = [MaybeUninit::uninit(); EVENTS];
        let ready = self.epoll.wait(&mut room, Some(Duration::ZERO));
        let (mut resumed, mut stale) = (Vec::new(), 0);
        for event in ready {
            let (token, flags) = (event.data.u64(), event.flags);
            if token == TIMER {
                self.audit();
                continue;
            }
            let route = route(token);
            if unanswered == Some(route) && flags == EventFlags::IN {
                stale += 1;
                continue;
            }
            if self.peeked_link == Some(route) {
                self.consume_peeked();
            }
            if flags.contains(EventFlags::OUT) {
                resumed.extend(self.unblock(route).map(|place| (place, route)));
            }
            if flags.contains(EventFlags::HUP) && self.was_reset(route) && self.begin_grace(route) {
                continue;
            }
            if flags == EventFlags::IN && ready.len() == 1 {
                // The worker isn't busy, so its answer matters more than a system call.
                self.peeked_link = Some(route);
            }
            if flags != EventFlags::OUT {
                self.read(route, events);
            }
        }
        resumed.sort_unstable();
        for (_, route) in resumed {
            if self.links.get(route).is_some() {
                events.resumed(route);
            }
        }
        work + ready.len() - stale
    }

    /// The link that this call leaves alone: it has no new input, and a read might send the kernel's
    /// acknowledgement ahead of the worker's answer.
    #[inline]
    fn awaits_answer(&mut self) -> Option<Route> {
        let route = self.answers.on_poll()?;
        let link = self.links.get(route).filter(|link| link.peeked > 0 && link.has_room())?;
        (link.socket.unread() == link.peeked).then_some(route)
    }

    /// Takes what has been delivered out of a socket in the epoll set, which is ready until then.
    #[inline]
    pub(super) fn consume_peeked(&mut self) {
        if let Some(link) = self.peeked_link.take().and_then(|route| self.links.get(route))
            && let Err(cause) = link.socket.consume(&mut link.peeked)
        {
            link.give_up(cause);
        }
    }

    /// Whether anything in the epoll set is ready.
    pub(super) fn is_ready(&self) -> bool {
        !self.epoll.wait(&mut [MaybeUninit::uninit()], Some(Duration::ZERO)).is_empty()
    }

    /// Whether an origin has reset its link.
    fn was_reset(&mut self, route: Route) -> bool {
        matches!(route, Route::Incoming(_))
            && self.links.get(route).is_some_and(|link| {
                link.flow == Flow::Broken(Errno::CONNRESET) || link.socket.was_reset()
            })
    }

    /// Sets a link that was reset aside for a moment if it has a backlog, and says whether it did.
    ///
    /// If the origin cancelled, the news is on its way and the backlog must not run. If it exited, the
    /// backlog has to be delivered.
    #[cold]
    fn begin_grace(&mut self, route: Route) -> bool {
        if self.heat.hot == Some(route) {
            self.cool();
        }
        let Some(link) = self.links.get(route) else { return false };
        if matches!(route, Route::Outgoing(_)) || link.has_had_grace || link.socket.unread() == 0 {
            return false;
        }
        link.has_had_grace = true;
        link.flow = Flow::Broken(Errno::CONNRESET);
        self.epoll.remove(&link.socket);
        self.heat.forget(route);
        self.manager.time_grace(self.mailbox.clone(), link.hello.link);
        true
    }

    fn end_grace(&mut self, route: Route, events: &mut dyn Events) {
        if let Some(link) = self.links.get(route)
            && self.epoll.add(&link.socket, token(route), EventFlags::IN).is_err()
        {
            while self.read(route, events) {}
        }
    }

    /// Gives a link its turn, and says whether anything came.
    #[inline]
    fn read(&mut self, route: Route, events: &mut dyn Events) -> bool {
        let Some(link) = self.links.get(route) else { return false };
        let is_hot = self.heat.hot == Some(route);
        let received = if is_hot || (self.peeked_link == Some(route) && !link.reader.is_bulk()) {
            let last_input = self.heat.last_input.as_mut().filter(|_| is_hot);
            let source = Peeking { socket: &link.socket, peeked: &mut link.peeked, last_input };
            link.reader.receive(source, &mut self.scratch, route, events)
        } else {
            link.reader.receive(&link.socket, &mut self.scratch, route, events)
        };
        match received {
            Ok(0) => return false,
            Ok(..LARGE) => {
                self.answers.on_input(route);
                if link.has_room() && self.heat.count(route) {
                    self.warm(route);
                }
            }
            // Only epoll would show a reset that lies behind a backlog.
            Ok(_) if is_hot => self.cool(),
            Ok(_) => self.heat.streak = None,
            Err(End::Broken(Errno::CONNRESET)) if self.begin_grace(route) => {}
            Err(end) => self.end(route, end, events),
        }
        true
    }

    fn warm(&mut self, route: Route) {
        self.cool();
        if let (None, Some(link)) = (self.heat.hot, self.links.get(route)) {
            self.epoll.remove(&link.socket);
            self.heat.hot = Some(route);
            self.heat.last_input = matches!(route, Route::Incoming(_)).then(Instant::now);
        }
    }

    /// Puts the hot link back in the epoll set. If that fails it stays hot, to be read to its end.
    pub(super) fn cool(&mut self) {
        (self.heat.streak, self.heat.lull) = (None, 0);
        if let Some(route) = self.heat.hot
            && let Some(link) = self.links.get(route)
        {
            let consumed = link.socket.consume(&mut link.peeked);
            match consumed.and_then(|()| self.epoll.add(&link.socket, token(route), EventFlags::IN))
            {
                Ok(()) => self.heat.hot = None,
                Err(cause) => link.give_up(cause),
            }
        }
    }

    #[cold]
    fn end(&mut self, route: Route, end: End, events: &mut dyn Events) {
        let Some(link) = self.forget(route) else { return };
        link.socket.reset_on_close();
        match (route, end) {
            (Route::Outgoing(conn), End::LastFrame(LastFrame::Goodbye)) => events.closed(conn),
            (Route::Outgoing(conn), _) => events.failed(conn, link.failure(end)),
            (Route::Incoming(inbound), _) => {
                tracing::debug!(peer = %link.peer, ?end, "an incoming TCP connection ended");
                events.lost(inbound);
            }
        }
    }

    #[cold]
    fn open_mail(&mut self, events: &mut dyn Events) -> usize {
        // A forked child must not take the lock, which the parent's thread may have held.
        if self.manager.is_forked() {
            return 0;
        }
        let mail = self.mailbox.collect();
        for connection in mail.admitted {
            let (inbound, peer) = (self.links.vacant_inbound(), connection.peer);
            match self.adopt(Route::Incoming(inbound), connection) {
                Ok(()) => events.accepted(inbound),
                Err(error) => tracing::warn!(%peer, %error, "dropped a TCP connection"),
            }
        }
        for notice in mail.notices {
            match notice {
                Notice::Dialled(conn, id, _) if self.dialling.get(conn) != Some(&id) => {}
                Notice::Dialled(conn, _, outcome) => {
                    self.dialling.remove(conn);
                    match outcome.and_then(|it| self.adopt(Route::Outgoing(conn), it)) {
                        Ok(()) => events.connected(conn),
                        Err(error) => events.failed(conn, error),
                    }
                }
                Notice::Cancelled(id) => {
                    if let Some(route) = self.links.find_incoming(id) {
                        self.end(route, End::Broken(Errno::CANCELED), events);
                    }
                }
                Notice::GraceOver(id) => {
                    if let Some(route) = self.links.find_incoming(id) {
                        self.end_grace(route, events);
                    }
                }
            }
        }
        1
    }

    fn adopt(&mut self, route: Route, connection: Established) -> Result<()> {
        let Established { ref socket, peer, .. } = connection;
        let refused = |cause| Error::os(format_args!("watch the TCP connection to {peer}"), cause);
        if self.timer.is_none() && !peer.ip().is_loopback() {
            let timer = Timer::new()?;
            self.epoll.add(&timer, TIMER, EventFlags::IN).map_err(refused)?;
            self.timer = Some(timer);
        }
        self.epoll.add(socket, token(route), EventFlags::IN).map_err(refused)?;
        if self.scratch.is_empty() {
            self.scratch = vec![0; SCRATCH].into();
        }
        self.links.insert(route, Link::new(connection));
        Ok(())
    }

    /// Starts to audit a link that has just been written to.
    #[cold]
    pub(super) fn begin_keepalive(&mut self, route: Route) {
        let (Some(link), Some(timer)) = (self.links.get(route), &self.timer) else { return };
        let Ok(traffic) = link.socket.traffic() else { return };
        link.keepalive = Some(Keepalive::new(traffic, Instant::now()));
        self.to_audit.insert(route);
        if self.to_audit.len() == 1 {
            timer.set(Some(self.timeout));
        }
    }

    #[cold]
    fn audit(&mut self) {
        let now = Instant::now();
        for route in mem::take(&mut self.to_audit) {
            let Some(link) = self.links.get(route) else { continue };
            let (Some(mut keepalive), Ok(traffic)) = (link.keepalive.take(), link.socket.traffic())
            else {
                continue;
            };
            match keepalive.audit(traffic, now, self.timeout) {
                Finding::Idle => {}
                Finding::Waiting => {
                    link.keepalive = Some(keepalive);
                    self.to_audit.insert(route);
                }
                // What has arrived is read first.
                Finding::Cut => link.give_up(Errno::TIMEDOUT),
            }
        }
        if let Some(timer) = &self.timer {
            timer.set((!self.to_audit.is_empty()).then_some(self.timeout));
        }
    }

    /// Stops the timer if no link is left to audit.
    pub(super) fn wind_timer_down(&self) {
        if let Some(timer) = self.timer.as_ref().filter(|_| self.to_audit.is_empty()) {
            timer.set(None);
        }
    }
}
