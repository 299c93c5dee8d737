//! Opens a worker through its domain's socket, on this domain's thread, since the peer may be stopped.

use std::{
    os::fd::AsFd,
    sync::{Arc, OnceLock, Weak},
};

use rustix::event::epoll::EventFlags;
use uct_core::Result;

use super::{Opened, Peer, Peers};
use crate::{
    file::Purpose,
    locator::Locator,
    lock::Lock,
    notifier::Notifier,
    reactor::{Handler, Watch},
    socket,
};

/// Dropping it gives up.
pub(crate) struct Handshake {
    this: Weak<Self>,
    peers: Arc<Peers>,
    locator: Locator,
    notifier: Arc<Notifier>,
    connection: Lock<Option<Watch>>,
    outcome: OnceLock<Result<Arc<Peer>>>,
}

impl Handshake {
    /// Alerts `notifier` when there is an outcome.
    pub(crate) fn start(
        peers: Arc<Peers>,
        locator: Locator,
        notifier: Arc<Notifier>,
    ) -> Result<Arc<Self>> {
        let (connection, outcome) = Default::default();
        let handshake = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            peers,
            locator,
            notifier,
            connection,
            outcome,
        });
        handshake.ask().map(|()| handshake)
    }

    /// An error of kind `PeerLost` means that the worker has gone.
    pub(crate) fn outcome(&self) -> Option<Result<Arc<Peer>>> {
        self.outcome.get().cloned()
    }

    fn ask(&self) -> Result<()> {
        let Peers { directory, reactor, .. } = &*self.peers;
        // Held from before the thread can hear the answer.
        let mut connection = self.connection.lock();
        match socket::ask(self.locator, directory.domain)? {
            Some(it) => *connection = Some(reactor.watch(it, EventFlags::IN, self.this.clone())?),
            None => self.ask_later(),
        }
        Ok(())
    }

    fn ask_later(&self) {
        let Some(this) = self.this.upgrade() else { return };
        self.peers.reactor.after(socket::RETRY, &this, |handshake| {
            handshake.ask().unwrap_or_else(|error| handshake.finish(Err(error)));
        });
    }

    fn finish(&self, outcome: Result<Arc<Peer>>) {
        let _ = self.outcome.set(outcome);
        self.notifier.alert();
    }
}

impl Handler for Handshake {
    fn ready(&self, _: bool) {
        let Some(connection) = self.connection.lock().take() else { return };
        let answer = socket::read_answer(connection.as_fd(), self.locator).transpose();
        drop(connection);
        let Some(answer) = answer else { return self.ask_later() };
        let opened = answer.and_then(|all| Opened::received(all, self.locator, Purpose::Worker));
        self.finish(opened.and_then(|opened| Peer::new(&self.peers, opened)));
    }
}
