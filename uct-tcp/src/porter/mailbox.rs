//! How the porter hands connections to a worker.

use std::{
    mem,
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use uct_core::{Alarm, ConnId, Result};

use super::Ticket;
use crate::sys::Socket;

/// A connection whose handshake is over, with its peer's address, or the reason there is none.
#[derive(Debug)]
pub(crate) enum Letter {
    Admitted(Socket, SocketAddr),
    Dialled(ConnId, Ticket, Result<(Socket, SocketAddr)>),
}

#[derive(Debug)]
pub(crate) struct Mailbox {
    letters: Mutex<Vec<Letter>>,
    /// Written under the lock, which also orders the letters. The alarm carries a store to a sleeper.
    has_mail: AtomicBool,
    alarm: Alarm,
}

impl Mailbox {
    pub(crate) fn new(alarm: Alarm) -> Self {
        Self { letters: Mutex::default(), has_mail: AtomicBool::new(false), alarm }
    }

    pub(super) fn post(&self, letter: Letter) {
        let mut letters = self.letters.lock();
        letters.push(letter);
        self.has_mail.store(true, Ordering::Relaxed);
        drop(letters);
        self.alarm.raise();
    }

    #[inline]
    pub(crate) fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Relaxed)
    }

    pub(crate) fn collect(&self) -> Vec<Letter> {
        let mut letters = self.letters.lock();
        self.has_mail.store(false, Ordering::Relaxed);
        mem::take(&mut letters)
    }
}
