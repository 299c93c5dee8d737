//! Posting frames: which are held, which go at once, and what a full socket does.

use std::mem;

use rustix::event::epoll::EventFlags;
use uct_core::{Error, ErrorKind, Header, Post, Result, Route, View};

use super::{Tcp, receive::token};
use crate::{frame::MAX_MESSAGE, link::Flow, outbox::LARGE};

impl Tcp {
    #[inline(always)]
    pub(super) fn post(&mut self, route: Route, header: Header, payload: View<'_>) -> Result<Post> {
        if let Some(link) = self.links.get(route)
            && link.flow == Flow::Holding
            && link.outbox.hold_word(header, payload)
        {
            return Ok(Post::Accepted);
        }
        self.post_any(route, header, payload)
    }

    #[inline(never)]
    fn post_any(&mut self, route: Route, header: Header, payload: View<'_>) -> Result<Post> {
        let Some(link) = self.links.get(route) else {
            return Err(Error::new(
                ErrorKind::Closed,
                format!("{route:?} is not connected by TCP"),
            ));
        };
        if payload.len() > MAX_MESSAGE {
            let problem =
                format!("a TCP message holds {MAX_MESSAGE} bytes at most, not {}", payload.len());
            return Err(Error::new(ErrorKind::LimitExceeded, problem));
        }
        if !link.has_room() {
            return Ok(Post::Full);
        }
        let (is_message, is_large) = (matches!(route, Route::Outgoing(_)), payload.len() >= LARGE);
        let leads = is_message && link.led_in_round != self.round;
        // A copy costs less than a system call, but a large reply is mostly alone in its batch.
        let is_held = !leads && link.outbox.can_hold(payload) && (is_message || !is_large);
        // What the socket doesn't take would have to be copied, so it is better to wait.
        if is_large && !is_held && !link.socket.is_writable() {
            self.push_link(route);
            self.block(route);
            return Ok(Post::Full);
        }

        link.outbox.prepare(&mut self.spares);
        link.led_in_round = self.round;
        if !is_held {
            let tail = link.outbox.stage(header, payload);
            self.write(route, tail);
        } else {
            link.outbox.hold(header, payload);
            link.flow = Flow::Holding;
            if !mem::replace(&mut link.is_listed, true) {
                self.to_push.push(route);
            }
        }
        Ok(Post::Accepted)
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

    /// Writes a link's outbox, and then `tail`.
    fn write(&mut self, route: Route, tail: View<'_>) {
        let Some(link) = self.links.get(route) else { return };
        let needs_vigil = link.vigil.is_none() && !link.peer.ip().is_loopback();
        match link.outbox.write(&link.socket, tail, &mut self.spares) {
            Err(cause) => {
                link.give_up(cause);
                // The way through epoll is the one that heeds a reset that this write has taken.
                self.cool();
            }
            Ok(()) if !link.outbox.is_empty() => self.block(route),
            Ok(()) if link.flow == Flow::Holding => link.flow = Flow::Clear,
            Ok(()) => {}
        }
        if needs_vigil {
            self.begin_vigil(route);
        }
    }

    /// Refuses frames until the socket is writable.
    fn block(&mut self, route: Route) {
        if self.heat.hot() == Some(route) {
            self.cool();
        }
        if let Some(link) = self.links.get(route).filter(|link| link.has_room()) {
            link.flow = Flow::Blocked;
            self.epoll.modify(&link.socket, token(route), EventFlags::IN | EventFlags::OUT);
        }
    }

    /// Goes on with a link whose socket is writable, and says whether it takes frames again.
    pub(super) fn unblock(&mut self, route: Route) -> bool {
        let has_backlog = self
            .links
            .get(route)
            .is_some_and(|link| link.flow == Flow::Blocked && !link.outbox.is_empty());
        if has_backlog {
            self.write(route, View::EMPTY);
        }
        let Some(link) = self.links.get(route) else { return false };
        let has_room = link.flow == Flow::Blocked
            && link.outbox.is_empty()
            && (!has_backlog || link.socket.is_writable());
        if has_room {
            link.flow = Flow::Clear;
            self.epoll.modify(&link.socket, token(route), EventFlags::IN);
        }
        has_room
    }
}
