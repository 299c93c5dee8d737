//! The queue pairs that are connected, and hanging up.
//!
//! A hangup is sent once: if it is lost, a probe finds the other end gone.

use std::{collections::HashMap, sync::Arc};

use super::{EventLoop, socket::Destination};
use crate::{
    queues::{Notice, Sharing},
    wire::{Datagram, HangupReason, PairInfo, Role},
};

/// A connected queue pair.
pub(super) struct Session {
    /// The ids of our worker and of the peer's.
    pub(super) workers: (u64, u64),
    /// Our end.
    pub(super) info: PairInfo,
    pub(super) peer: Arc<Destination>,
    pub(super) sharing: Sharing,
}

#[derive(Default)]
pub(super) struct Sessions {
    /// A worker can connect to one of its own domain, so a session can be here in both roles.
    open: HashMap<(u64, Role), Session>,
    /// By their workers: the sessions that a peer began, and no connection of ours has claimed.
    joinable: HashMap<(u64, u64), Vec<u64>>,
}

impl Sessions {
    pub(super) fn get(&self, session: u64, role: Role) -> Option<&Session> {
        self.open.get(&(session, role))
    }

    pub(super) fn insert(&mut self, session: u64, role: Role, new: Session) {
        if role == Role::Target && new.workers.0 != new.workers.1 {
            self.joinable.entry(new.workers).or_default().push(session);
        }
        self.open.insert((session, role), new);
    }

    /// Takes a session that a connection between these workers could join.
    pub(super) fn claim(&mut self, workers: (u64, u64)) -> Option<u64> {
        let session = *self.joinable.get(&workers)?.last()?;
        self.unlist(workers, session);
        Some(session)
    }

    fn unlist(&mut self, workers: (u64, u64), session: u64) {
        if let Some(sessions) = self.joinable.get_mut(&workers) {
            sessions.retain(|other| *other != session);
            if sessions.is_empty() {
                self.joinable.remove(&workers);
            }
        }
    }

    fn remove(&mut self, session: u64, role: Role) -> Option<Session> {
        self.open.remove(&(session, role)).inspect(|gone| self.unlist(gone.workers, session))
    }
}

impl EventLoop {
    /// Acts on the peer's hangup. `role` is ours.
    pub(super) fn hung_up(&mut self, session: u64, role: Role, why: HangupReason) {
        let Some(&Session { workers: (worker, _), info, .. }) = self.sessions.get(session, role)
        else {
            return match role {
                Role::Origin => self.refused(session, "it hung up"),
                Role::Target => self.backlog.retain(|request| request.session != session),
            };
        };
        if why != HangupReason::Cancelled {
            self.end(session, role, None);
        }
        let Some(worker) = self.workers.get(&worker) else { return };
        // A target that never progresses mustn't collect queue pairs. One that had messages stays
        // for the worker: destroying it would lose their buffers with their completions.
        if (role, why) != (Role::Target, HangupReason::Unused) || worker.recall(session).is_none() {
            worker.post(Notice::Hangup { number: info.number, session, why });
        }
    }

    /// Tells the peer why, if there is a reason, and forgets the session unless it goes on.
    pub(super) fn end(&mut self, session: u64, role: Role, why: Option<HangupReason>) {
        if let (Some(open), Some(why)) = (self.sessions.get(session, role), why) {
            self.socket.send(&open.peer, &Datagram::Hangup { session, to: role.other(), why });
        }
        if why != Some(HangupReason::Cancelled) && self.sessions.remove(session, role).is_some() {
            self.dials.restart(session, role);
        }
    }
}
