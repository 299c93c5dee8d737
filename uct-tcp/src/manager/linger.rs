//! Connections that a worker is done with, until the peer has their last bytes.
//!
//! A closed socket answers any input with a reset, and forgets what it had yet to send. So one that
//! still has something to send is kept open, with its input thrown away, until the peer hangs up.

use std::{
    collections::BTreeMap,
    mem,
    net::SocketAddr,
    time::{Duration, Instant},
};

use rustix::{event::epoll::EventFlags, io::Errno};
use uct_core::{View, internal::Epoll};

use super::Topic;
use crate::sys::Socket;

#[derive(Debug)]
pub(crate) struct Linger {
    pub(crate) socket: Socket,
    pub(crate) peer: SocketAddr,
    pub(crate) unwritten: Vec<u8>,
}

impl Linger {
    /// Writes and discards what it can, and says whether the peer is still there.
    pub(crate) fn advance(&mut self) -> bool {
        if !self.unwritten.is_empty() {
            match self.socket.write(&self.unwritten, View::EMPTY) {
                Ok(len) => drop(self.unwritten.drain(..len)),
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => return false,
            }
        }
        self.socket.discard_input()
    }

    /// Advances, and says whether closing now would lose nothing.
    pub(super) fn finishes_at_once(&mut self) -> bool {
        if !self.advance() {
            return true;
        }
        // What was sent on loopback has arrived, though its acknowledgement may be delayed.
        let lossless = self.peer.ip().is_loopback();
        self.unwritten.is_empty()
            && self.socket.traffic().is_ok_and(|traffic| {
                traffic.unsent_bytes == 0 && (lossless || traffic.unacknowledged_segments == 0)
            })
    }

    /// What to wait for. Once all is written, this ends the stream, so that the peer hangs up.
    fn prepare_wait(&self) -> EventFlags {
        if !self.unwritten.is_empty() {
            return EventFlags::IN | EventFlags::OUT;
        }
        self.socket.end_output();
        EventFlags::IN
    }
}

pub(super) struct Lingering {
    /// By order of arrival, each with its deadline.
    waiting: BTreeMap<u64, (Linger, Instant)>,
    arrivals: u64,
    finished: usize,
    patience: Duration,
}

impl Lingering {
    pub(super) fn new(patience: Duration) -> Self {
        Self { waiting: BTreeMap::new(), arrivals: 0, finished: 0, patience }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// How many have ended since the last call.
    pub(super) fn take_finished(&mut self) -> usize {
        mem::take(&mut self.finished)
    }

    pub(super) fn start(&mut self, linger: Linger, epoll: &Epoll) {
        self.arrivals += 1;
        match epoll.add(&linger.socket, Topic::Linger.token(self.arrivals), linger.prepare_wait()) {
            Ok(()) => {
                drop(self.waiting.insert(self.arrivals, (linger, Instant::now() + self.patience)))
            }
            Err(_) => self.finished += 1,
        }
    }

    pub(super) fn advance(&mut self, id: u64, epoll: &Epoll) {
        let Some((linger, _)) = self.waiting.get_mut(&id) else { return };
        if linger.advance() {
            epoll.modify(&linger.socket, Topic::Linger.token(id), linger.prepare_wait());
        } else {
            self.finish(id, epoll);
        }
    }

    /// Does what is due, and says when more will be.
    pub(super) fn run_timers(&mut self, now: Instant, epoll: &Epoll) -> Option<Instant> {
        loop {
            let (&id, (linger, deadline)) = self.waiting.iter_mut().next()?;
            if *deadline > now {
                return Some(*deadline);
            }
            if !linger.finishes_at_once() {
                tracing::warn!(peer = %linger.peer, "a peer has not read a closed connection's last bytes in time");
            }
            self.finish(id, epoll);
        }
    }

    fn finish(&mut self, id: u64, epoll: &Epoll) {
        if let Some((linger, _)) = self.waiting.remove(&id) {
            epoll.remove(linger.socket);
            self.finished += 1;
        }
    }
}
