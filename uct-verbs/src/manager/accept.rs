//! The target's side of making a connection.
//!
//! Making a queue pair takes milliseconds, so requests wait in a backlog. A repeat gets the answer
//! "busy" while its request is there, and the same acceptance afterwards.

use std::sync::Arc;

use uct_core::{Error, ErrorKind, Result};

use super::{EventLoop, sessions::Session, socket::Destination};
use crate::{
    queues::Notice,
    wire::{Contact, Datagram, PairInfo, Request, Role},
};

/// The most requests that wait. Others are told "busy" too, and get in when they are repeated.
const BACKLOG: usize = 4096;

impl EventLoop {
    fn way_back(&mut self, to: &Contact) -> Option<Arc<Destination>> {
        let way = self.adapter.port.reaches(&to.address).and_then(|()| self.socket.resolve(to));
        way.inspect_err(|error| tracing::debug!("can't answer {}: {error}", to.address)).ok()
    }

    pub(super) fn requested(&mut self, request: Request) {
        let session = request.session;
        if let Some(known) = self.sessions.get(session, Role::Target) {
            return self.socket.send(&known.peer, &Datagram::Accept { session, info: known.info });
        }
        if self.backlog.len() < BACKLOG && self.backlog.iter().all(|it| it.session != session) {
            self.backlog.push_back(request);
        } else if let Some(peer) = self.way_back(&request.from) {
            self.socket.send(&peer, &Datagram::Busy { session });
        }
    }

    /// Answers the oldest request.
    pub(super) fn accept_one(&mut self) {
        let Some(request) = self.backlog.pop_front() else { return };
        let Some(peer) = self.way_back(&request.from) else { return };
        let (session, workers) = (request.session, (request.target, request.origin));
        // When two workers dial each other, the lower id's request stands, and the other joins it.
        if workers.0 != workers.1
            && let Some(ours) = self.dials.request_between(workers)
        {
            if workers.0 < workers.1 {
                return self.socket.send(&peer, &Datagram::Busy { session });
            }
            self.take_back_request(ours);
        }
        let answer = match self.admit(&request, &peer) {
            Ok(info) => Datagram::Accept { session, info },
            Err(error) => Datagram::Refuse { session, reason: error.to_string() },
        };
        self.socket.send(&peer, &answer);
    }

    /// Makes the target's end of a queue pair, and leaves it for the worker. That comes before the
    /// acceptance, so the worker can find the queue pair of any message it receives.
    fn admit(&mut self, request: &Request, peer: &Arc<Destination>) -> Result<PairInfo> {
        #[cfg(test)]
        std::thread::sleep(self.adapter.port.config.accept_delay);
        let &Request { session, from, origin, target, info: theirs } = request;
        let gone = || Error::new(ErrorKind::PeerClosed, "that worker has shut down");
        let worker = self.workers.get(&target).ok_or_else(gone)?;
        let rc = worker.new_pair()?;
        let (info, sharing) = (self.adapter.info(&rc.pair, worker.window)?, rc.sharing.clone());
        self.adapter.connect(&rc.pair, &from.address, &info, &theirs)?;
        if !worker.post(Notice::Opened {
            dial: None,
            rc,
            session,
            peer: from.address,
            info: theirs,
        }) {
            return Err(gone());
        }
        let new = Session { workers: (target, origin), info, peer: peer.clone(), sharing };
        self.sessions.insert(session, Role::Target, new);
        Ok(info)
    }

    /// Answers a target that wants to use our queue pair too.
    pub(super) fn asked_to_share(&mut self, session: u64, from: &Contact) {
        // Its acceptance is lost or late. It will ask again.
        if self.dials.is_requesting(session) {
            return;
        }
        let allowed = self.sessions.get(session, Role::Origin).is_some_and(|it| it.sharing.join());
        if let Some(peer) = self.way_back(from) {
            self.socket.send(&peer, &Datagram::Joined { session, allowed });
        }
    }
}
