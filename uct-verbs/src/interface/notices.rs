//! What the domain's thread tells a worker.

use uct_core::{ConnId, Error, ErrorKind, Events, Route};

use super::{
    Conn, Interface,
    link::{Cause, Link, LinkId, Outgoing},
};
use crate::{
    manager::Command,
    pool::ReceiveBuffers,
    queues::Notice,
    wire::{HangupReason, Role},
};

impl Interface {
    pub(super) fn read_notices(&mut self, events: &mut dyn Events) -> usize {
        let notices = self.queues.collect();
        let count = notices.len();
        for notice in notices {
            match self.apply_notice(notice) {
                Some((conn, None)) => events.connected(conn),
                Some((conn, Some(error))) => events.failed(conn, error),
                None => {}
            }
        }
        count
    }

    /// Acts on one notice. If that ends a dial, returns its connection, and its error if it failed.
    pub(super) fn apply_notice(&mut self, notice: Notice) -> Option<(ConnId, Option<Error>)> {
        // Queue pair numbers are reused, so a notice from a handshake must match the session too.
        let find = |number, session| {
            self.numbers.get(&number).copied().filter(|&id| self.links[id].session == session)
        };
        match notice {
            Notice::Opened { dial, rc, session, peer, mut info } => {
                let (number, role) = (rc.pair.number, dial.map_or(Role::Target, |_| Role::Origin));
                info.may_reorder_writes |= self.queues.adapter.may_reorder_writes;
                let has_fence = self.queues.adapter.has_fence;
                let id = self.links.insert(Link::new(*rc, role, session, peer, &info, has_fence));
                self.numbers.insert(number, id);
                if let Some(error) = self.broken.clone() {
                    self.end(id, Cause::Failed(error));
                }
                let dial = dial?;
                if self.awaits(dial) {
                    return Some(self.open(dial.0, id));
                }
                self.leave(id, HangupReason::Unused);
            }
            Notice::Joined { dial, number, session } if self.awaits(dial.id) => {
                match find(number, session).filter(|&id| self.links[id].is_ready()) {
                    Some(id) => return Some(self.open(dial.id.0, id)),
                    None => self.manager.send(Command::Dial(dial)),
                }
            }
            Notice::Unconnected { dial, error } if self.awaits(dial) => {
                self.pending.purge(Route::Outgoing(dial.0));
                self.conns[usize::from(dial.0)] =
                    Conn::Ended { error: error.clone(), lossy: false };
                return Some((dial.0, Some(error)));
            }
            Notice::Joined { .. } | Notice::Unconnected { .. } => {}
            Notice::Hangup { number, session, why } => self.hung_up(find(number, session)?, why),
            Notice::PairFailed { number, what } => {
                let id = *self.numbers.get(&number)?;
                self.end(id, Cause::Suspected(self.link_error(id, ErrorKind::Io, &what)));
            }
            Notice::PairDrained { number } => self.pair_drained(*self.numbers.get(&number)?),
            Notice::Broken(error) => {
                self.end_all(&error);
                self.broken = Some(error);
            }
            Notice::Tick => {
                self.finder.tick();
                self.resources.bounce.retry();
                self.receives.iter_mut().for_each(ReceiveBuffers::retry);
                self.expire_endings();
                self.schedule_probes();
            }
        }
        None
    }

    fn open(&mut self, conn: ConnId, id: LinkId) -> (ConnId, Option<Error>) {
        debug_assert_eq!(self.links[id].outgoing, Outgoing::Unused);
        self.links[id].outgoing = Outgoing::Open(conn);
        self.conns[usize::from(conn)] = Conn::Open(id);
        (conn, None)
    }
}
