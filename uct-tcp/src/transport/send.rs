//! Posting frames: which are held, which go at once, and what a full socket does.

use std::mem;

use rustix::{event::epoll::EventFlags, io::Errno};
use uct_core::{Error, ErrorKind, Header, PendingAdd, Post, Result, Route, View};

use super::{Tcp, receive::token};
use crate::{
    frame::MAX_MESSAGE,
    link::{Flow, Output},
    writer::{LARGE, MAX_FRAMES},
};

/// A push follows every batch of replies, so one below this size loses nothing by waiting for it.
const SHORT_REPLY: usize = 2 << 10;

/// Below this size, a payload is worth its copy if more are known to follow: they share a write.
const CORKED: usize = 96 << 10;

/// From this size on, asking whether the socket has room costs little beside the copy that it saves.
const CHECKED: usize = 128 << 10;

/// The most bytes of payloads in one write, which keeps the worker from its other links.
const MAX_WRITE: usize = 4 << 20;

impl Tcp {
    pub(super) fn post(&mut self, route: Route, header: Header, payload: View<'_>) -> Result<Post> {
        let Some(link) = self.links.get(route) else {
            return Err(Error::new(
                ErrorKind::Closed,
                format!("{route:?} is not connected by TCP"),
            ));
        };
        let len = payload.len();
        if len > MAX_MESSAGE {
            let problem = format!("a TCP message holds {MAX_MESSAGE} bytes at most, not {len}");
            return Err(Error::new(ErrorKind::LimitExceeded, problem));
        }
        let is_corked = mem::take(&mut link.is_corked);
        if !link.has_room() {
            return Ok(Post::Full);
        }
        let is_urgent = link.led_in_round != self.round
            && (matches!(route, Route::Outgoing(_)) || len >= SHORT_REPLY);
        let is_held = link.writer.can_hold(payload)
            && if is_corked { len < CORKED } else { !is_urgent && len < LARGE };
        // What the socket doesn't take would have to be copied, so it is better to wait.
        if len >= CHECKED && !link.socket.is_writable() {
            self.wait_for_socket(route);
            return Ok(Post::Full);
        }

        link.writer.prepare(&mut self.spares);
        if is_held {
            link.writer.hold(header, payload);
            link.flow = Flow::Holding;
            if !mem::replace(&mut link.is_listed, true) {
                self.to_push.push(route);
            }
        } else {
            link.led_in_round = self.round;
            let tail = link.writer.stage(header, payload);
            self.write(route, tail);
        }
        Ok(Post::Accepted)
    }

    pub(super) fn post_many(
        &mut self,
        route: Route,
        frames: &[(Header, View<'_>)],
    ) -> Result<usize> {
        let mut len = 0;
        let fit_one_write = frames.iter().take(MAX_FRAMES).take_while(|(_, payload)| {
            len += payload.len();
            len <= MAX_WRITE && payload.len() <= MAX_MESSAGE
        });
        let count = fit_one_write.count();
        let Some(link) = self.links.get(route).filter(|link| count > 1 && link.has_room()) else {
            let Some(&(header, payload)) = frames.first() else { return Ok(0) };
            return Ok(usize::from(self.post(route, header, payload)? == Post::Accepted));
        };
        link.is_corked = false;
        if frames[0].1.len() >= CHECKED && !link.socket.is_writable() {
            self.wait_for_socket(route);
            return Ok(0);
        }
        link.led_in_round = self.round;
        link.writer.prepare(&mut self.spares);
        let written = link.writer.write_many(&link.socket, &frames[..count], &mut self.spares);
        self.after_write(route, written.map(drop));
        Ok(written.unwrap_or(0))
    }

    fn wait_for_socket(&mut self, route: Route) {
        self.push_link(route);
        self.stall(route, Flow::Blocked);
    }

    pub(super) fn check_left(&mut self, route: Route) -> bool {
        let Some(link) = self.links.get(route) else { return true };
        if link.writer.is_empty() && matches!(link.output, Output::Unused | Output::Sent) {
            return true;
        }
        let has_left = link.writer.is_empty() && link.socket.has_sent_all();
        link.output = if has_left { Output::Sent } else { Output::Awaited };
        has_left
    }

    pub(super) fn await_room(&mut self, route: Route) -> PendingAdd {
        if self.links.get(route).is_some_and(|link| link.output == Output::Awaited) {
            self.push_link(route);
            self.stall(route, Flow::Draining);
        }
        let Some(link) = self.links.get(route).filter(|link| !link.has_room()) else {
            return PendingAdd::RetryNow;
        };
        self.waits += 1;
        link.pending.get_or_insert(self.waits);
        PendingAdd::Queued
    }

    pub(super) fn push_link(&mut self, route: Route) {
        if let Some(link) = self.links.get(route) {
            link.led_in_round = 0;
            if link.flow == Flow::Holding {
                self.write(route, View::EMPTY);
            }
        }
    }

    /// Sends off all that is held, lets each link's next message go at once, and says how many links
    /// held something.
    #[inline]
    pub(super) fn begin_round(&mut self) -> usize {
        self.round += 1;
        let mut pushed = 0;
        while let Some(route) = self.to_push.pop() {
            let Some(link) = self.links.get(route) else { continue };
            link.is_listed = false;
            if link.flow == Flow::Holding {
                self.write(route, View::EMPTY);
                pushed += 1;
            }
        }
        pushed
    }

    /// Writes a link's writer, and then `tail`.
    fn write(&mut self, route: Route, tail: View<'_>) {
        let Some(link) = self.links.get(route) else { return };
        let written = link.writer.write(&link.socket, tail, &mut self.spares);
        self.after_write(route, written);
    }

    #[inline]
    fn after_write(&mut self, route: Route, written: Result<(), Errno>) {
        self.answers.on_write();
        let Some(link) = self.links.get(route) else { return };
        let needs_keepalive = link.keepalive.is_none() && !link.peer.ip().is_loopback();
        if link.output != Output::Awaited {
            link.output = Output::Unchecked;
        }
        match written {
            Err(cause) => {
                link.give_up(cause);
                // The way through epoll is the one that heeds a reset that this write has taken.
                self.cool();
            }
            Ok(()) if !link.writer.is_empty() => self.stall(route, Flow::Blocked),
            Ok(()) if link.flow == Flow::Holding => link.flow = Flow::Clear,
            Ok(()) => {}
        }
        if needs_keepalive {
            self.begin_keepalive(route);
        }
    }

    /// Refuses frames, as `flow` says, unless they are refused already.
    fn stall(&mut self, route: Route, flow: Flow) {
        if self.heat.hot() == Some(route) {
            self.cool();
        }
        if let Some(link) = self.links.get(route).filter(|link| link.has_room()) {
            link.flow = flow;
            if flow == Flow::Draining {
                link.socket.set_writable_when_sent(true);
            }
            self.epoll.modify(&link.socket, token(route), EventFlags::IN | EventFlags::OUT);
        }
    }

    /// Goes on with a link whose socket is writable. If it is to be resumed, says in which place.
    pub(super) fn unblock(&mut self, route: Route) -> Option<u64> {
        let link = self.links.get(route).filter(|link| link.is_stalled())?;
        let had_backlog = !link.writer.is_empty();
        if had_backlog {
            self.write(route, View::EMPTY);
        }
        let link = self.links.get(route).filter(|it| it.is_stalled() && it.writer.is_empty())?;
        if had_backlog && !link.socket.is_writable() {
            return None;
        }
        if mem::replace(&mut link.flow, Flow::Clear) == Flow::Draining {
            link.socket.set_writable_when_sent(false);
        }
        if link.output == Output::Awaited {
            link.output = Output::Unchecked;
        }
        self.epoll.modify(&link.socket, token(route), EventFlags::IN);
        link.pending.take()
    }
}
