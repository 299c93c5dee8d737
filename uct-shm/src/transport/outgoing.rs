//! The connections that this worker made.

use std::sync::Arc;

use uct_core::{
    ConnId, Error, ErrorKind, Events, Header, PendingQueue, Post, Result, Route, Table, View,
};

use super::{Local, no_such, polled::Polled};
use crate::{layout::OUTGOING_CALLS, link::OriginLink, peer::Peer, watcher::Fate};

#[derive(Default)]
pub(super) struct Outgoing {
    targets: Table<ConnId, Target>,
    /// Only for the connections that have sent something.
    pub(super) links: Table<ConnId, OriginLink>,
    pub(super) polled: Polled<ConnId>,
    highest: u32,
}

struct Target {
    peer: Arc<Peer>,
    /// A send found the peer gone. The watcher is about to say how it went.
    is_missing: bool,
}

impl Outgoing {
    pub(super) fn add(&mut self, conn: ConnId, peer: Arc<Peer>) {
        self.targets.insert(conn, Target { peer, is_missing: false });
        self.highest = self.highest.max(conn.0);
    }

    pub(super) fn remove(&mut self, conn: ConnId, pending: &mut PendingQueue) {
        self.targets.remove(conn);
        pending.purge(Route::Outgoing(conn));
        if let Some(link) = self.links.remove(conn) {
            self.polled.remove(conn, &link);
            link.abandon();
        }
    }

    /// Makes a connection's rings, and sends.
    #[cold]
    pub(super) fn send_first(
        &mut self,
        conn: ConnId,
        header: Header,
        payload: View<'_>,
        local: &Local,
    ) -> Result<Post> {
        local.home.check_not_forked()?;
        let Some(target) = self.targets.get_mut(conn) else {
            return no_such(Route::Outgoing(conn));
        };
        match OriginLink::open(target.peer.clone(), &local.listener.worker, conn) {
            Ok(link) => self.links.insert(conn, link).send(header, payload),
            Err(error) if error.kind() == ErrorKind::PeerLost => {
                target.is_missing = true;
                Ok(Post::Full)
            }
            Err(error) => Err(error),
        }
    }

    pub(super) fn has_room(&mut self, conn: ConnId) -> bool {
        match self.links.get_mut(conn) {
            Some(link) => link.has_room(),
            None => self.targets.get(conn).is_none_or(|target| !target.is_missing),
        }
    }

    /// Starts to poll the connections that share a number on the doorbell.
    pub(super) fn answer(&mut self, first: ConnId) {
        for conn in (first.0..=self.highest).step_by(OUTGOING_CALLS as usize).map(ConnId) {
            if let Some(link) = self.links.get_mut(conn) {
                link.notice_acknowledgement();
                self.polled.add(conn, link);
            }
        }
    }

    #[inline(always)]
    pub(super) fn poll(&mut self, pending: &mut PendingQueue, events: &mut dyn Events) -> usize {
        let (mut index, mut work) = (self.polled.len(), 0);
        while let Some(conn) = self.polled.next_with_news(&mut index, &self.links) {
            work += self.poll_one(conn, pending, events);
        }
        work
    }

    #[inline(never)]
    fn poll_one(
        &mut self,
        conn: ConnId,
        pending: &mut PendingQueue,
        events: &mut dyn Events,
    ) -> usize {
        let Some(link) = self.links.get_mut(conn) else { return 0 };
        link.poll(conn, events).unwrap_or_else(|error| {
            self.remove(conn, pending);
            events.failed(conn, error);
            1
        })
    }

    /// Ends the connections whose peers have gone, and finds those that a target turned away: it
    /// couldn't reach this worker's doorbell.
    pub(super) fn review(&mut self, pending: &mut PendingQueue, events: &mut dyn Events) {
        for conn in (0..=self.highest).map(ConnId) {
            let Some(Target { peer, .. }) = self.targets.get(conn) else { continue };
            let (pid, fate) = (peer.pid(), peer.fate());
            if let Some(link) = self.links.get_mut(conn)
                && link.has_any_news()
            {
                self.polled.add(conn, link);
                self.poll_one(conn, pending, events);
            }
            let Some(fate) = fate.filter(|_| self.targets.get(conn).is_some()) else { continue };
            self.remove(conn, pending);
            match fate {
                Fate::Closed => events.closed(conn),
                Fate::Crashed => {
                    let message = format!("process {pid} crashed, was killed or called exec");
                    events.failed(conn, Error::new(ErrorKind::PeerLost, message));
                }
            }
        }
    }
}
