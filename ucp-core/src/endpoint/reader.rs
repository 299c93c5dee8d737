//! A reader: an entry whose lanes only read the offers that came to another entry's association.
//!
//! A sender may take an offer back at any time. Its device then refuses a read, which ends the
//! connection that made it. So reads share no connection with an endpoint's operations or records.

use uct_core::ConnId;

use super::{Env, Ep, Paths};
use crate::{error::Result, wire::Identity};

#[derive(Clone, Copy)]
pub(super) enum Reading {
    None,
    /// This reader serves its association.
    By(ConnId),
    /// It is the reader of this entry.
    For(ConnId),
}

impl Paths {
    pub(crate) fn is_reader(&self) -> bool {
        matches!(self.reading, Reading::For(_))
    }

    pub(crate) fn reader(&self) -> Option<ConnId> {
        if let Reading::By(reader) = self.reading { Some(reader) } else { None }
    }

    pub(crate) fn set_reader(&mut self, reader: ConnId) {
        self.reading = Reading::By(reader);
    }

    pub(super) fn take_reader(&mut self) -> Option<ConnId> {
        self.reader().inspect(|_| self.reading = Reading::None)
    }

    /// The entry whose reads may have moved, now that this one has been advanced.
    #[inline]
    pub(super) fn reads_to_advance(&self) -> Option<ConnId> {
        match (self.association(), self.reading) {
            (Some(association), _) => association.is_reading().then(|| self.conn()),
            (None, Reading::For(owner)) => Some(owner),
            (None, _) => None,
        }
    }
}

impl Ep {
    /// Makes a new entry the reader of `owner`, which keeps it as a handle would.
    pub(crate) fn become_reader(&mut self, owner: ConnId, peer: Identity) {
        (self.paths.reading, self.has_handles) = (Reading::For(owner), true);
        self.paths.lanes.are_apart = true;
        self.paths.meet(peer, self.paths.pair());
    }

    /// The caller advances it next.
    pub(crate) fn stop_reading(&mut self) {
        (self.paths.reading, self.has_handles) = (Reading::None, false);
        self.fail(Self::closed());
    }

    /// Has its rails read the offers that `owner` has taken. After an error the caller fails it.
    pub(crate) fn read_for(&mut self, owner: &mut Paths, env: &mut Env) -> Result<()> {
        let (Some(association), Some(peer)) = (owner.association_mut(), self.paths.peer().cloned())
        else {
            return Ok(());
        };
        self.connect_lanes(true, env);
        let (reads, conn) = (association.reads(), self.paths.conn());
        for _ in 0..self.paths.lanes.len() {
            let Some(lane) = reads.unconnected_rail(&self.paths.lanes, &env.res) else { break };
            self.paths.lanes.connect(lane, conn, &peer.address()?, &mut env.res.ifaces);
            self.paths.rewire(env)?;
        }
        reads.post(&mut self.paths.lanes, &mut env.res)
    }
}
