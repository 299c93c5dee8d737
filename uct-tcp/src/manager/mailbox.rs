//! How the manager hands connections to a worker.

use std::{mem, net::SocketAddr};

use uct_core::{Alarm, ConnId, Result, internal};

use super::DialId;
use crate::{
    handshake::{Hello, LinkId},
    sys::Socket,
};

/// How many incoming connections may wait for a worker to poll. Further origins dial again.
const MAX_WAITING: usize = 128;

/// With this many notices unread, cancels are dropped, so that a peer can't make them pile up.
const MAX_NOTICES: usize = 1 << 16;

/// A connection whose handshake is over.
#[derive(Debug)]
pub(crate) struct Established {
    pub(crate) socket: Socket,
    pub(crate) peer: SocketAddr,
    /// What the origin opened it with.
    pub(crate) hello: Hello,
}

#[derive(Debug)]
pub(crate) enum Notice {
    Dialled(ConnId, DialId, Result<Established>),
    /// The origin has given this incoming link up.
    Cancelled(LinkId),
    /// This link's reset has had the time to be explained by a cancel.
    GraceOver(LinkId),
}

#[derive(Debug, Default)]
pub(crate) struct Mail {
    pub(crate) admitted: Vec<Established>,
    pub(crate) notices: Vec<Notice>,
}

#[derive(Debug)]
pub(crate) struct Mailbox(internal::Mailbox<Mail>);

impl Mailbox {
    pub(crate) fn new(alarm: Alarm) -> Self {
        Self(internal::Mailbox::new(Mail::default(), alarm))
    }

    /// Whether another connection may be admitted. Those that ended without a word make room.
    pub(super) fn make_room(&self) -> bool {
        let admitted = &mut self.0.lock().admitted;
        if admitted.len() >= MAX_WAITING {
            admitted.retain(|waiting| !waiting.socket.is_at_end());
        }
        admitted.len() < MAX_WAITING
    }

    /// Writes the welcome as it posts, so the worker can't hear that the origin has gone before it has this connection.
    pub(super) fn admit(&self, connection: Established, welcome: &[u8]) {
        self.0.post(|mail| {
            if connection.socket.write_all(welcome).is_ok() {
                mail.admitted.push(connection);
            }
        });
    }

    pub(super) fn cancel(&self, link: LinkId) {
        self.0.post(|mail| match mail.admitted.iter().position(|it| it.hello.link == link) {
            Some(index) => drop(mail.admitted.remove(index)),
            None if mail.notices.len() < MAX_NOTICES => mail.notices.push(Notice::Cancelled(link)),
            None => {}
        });
    }

    pub(super) fn post(&self, notice: Notice) {
        self.0.post(|mail| mail.notices.push(notice));
    }

    #[inline]
    pub(crate) fn has_mail(&self) -> bool {
        self.0.has_mail()
    }

    pub(crate) fn collect(&self) -> Mail {
        mem::take(&mut self.0.collect())
    }
}
