//! The thread that sets a domain's connections up, and takes leave of them.
//!
//! With it, a handshake never waits for a worker to poll, a stranger never reaches one, and a worker
//! with no connections makes no system call. It sleeps whenever it has none of that to do.

mod dial;
mod door;
mod farewell;
mod mailbox;

use std::{
    mem::{self, MaybeUninit},
    net::SocketAddr,
    ops::RangeInclusive,
    sync::Arc,
    thread::JoinHandle,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::event::epoll::EventFlags;
use slab::Slab;
use uct_core::{
    Error, ErrorKind, Result,
    os::{self, Bell, Lineage},
};

use self::{dial::Dialer, door::Door, farewell::Farewells};
pub(crate) use self::{
    dial::{Order, Ticket},
    door::Vacancy,
    farewell::Farewell,
    mailbox::{Letter, Mailbox},
};
use crate::{address::Credentials, host::Host, liveness::Timeout, sys::Epoll};

/// What a worker asks of the thread.
#[derive(Debug)]
enum Errand {
    Dial(Ticket, Order),
    Cancel(Ticket),
    SeeOff(Farewell),
    /// Stop listening, and end after the last farewell.
    Retire,
}

/// What the thread shares with workers.
#[derive(Debug)]
struct Desk {
    errands: Mutex<Errands>,
    bell: Bell,
    workers: Mutex<Slab<(Credentials, Arc<Mailbox>)>>,
}

#[derive(Debug, Default)]
struct Errands {
    queue: Vec<Errand>,
    tickets: u64,
    /// How many farewells are queued or under way.
    farewells: usize,
}

/// The handle that a domain's workers share. The thread ends with it.
#[derive(Debug)]
pub(crate) struct Porter {
    pub(crate) listeners: Vec<SocketAddr>,
    pub(crate) vacancy: Vacancy,
    pub(crate) lineage: Lineage,
    desk: Arc<Desk>,
    thread: Option<JoinHandle<()>>,
}

impl Porter {
    pub(crate) fn start(
        host: &Host,
        ports: &RangeInclusive<u16>,
        timeout: Timeout,
    ) -> Result<Self> {
        let epoll = Epoll::new()?;
        let (errands, workers) = Default::default();
        let desk = Arc::new(Desk { errands, bell: Bell::new()?, workers });
        epoll
            .add(&desk.bell, Topic::Errands.token(0), EventFlags::IN)
            .map_err(|cause| Error::os("watch an eventfd", cause))?;
        let (door, listeners) = Door::open(host, ports, timeout, &epoll)?;
        let vacancy = door.vacancy.clone();
        let rounds = Rounds {
            desk: desk.clone(),
            epoll,
            door,
            dialer: Dialer::new(timeout),
            farewells: Farewells::new(timeout.0),
        };
        let thread = os::spawn("rucx-tcp", || rounds.run())?;
        Ok(Self { listeners, vacancy, lineage: Lineage::current(), desk, thread: Some(thread) })
    }

    /// Starts to let in peers that know the returned credentials.
    pub(crate) fn enrol(&self, mailbox: Arc<Mailbox>) -> Result<Credentials> {
        let mut workers = self.desk.workers.lock();
        let entry = workers.vacant_entry();
        let credentials = Credentials::random(entry.key() as u32)?;
        entry.insert((credentials, mailbox));
        Ok(credentials)
    }

    /// Once this returns, no more incoming connections reach the worker's mailbox.
    pub(crate) fn dismiss(&self, credentials: Credentials) {
        self.desk.workers.lock().remove(credentials.worker as usize);
    }

    /// Starts a connection, whose outcome comes as a [`Letter::Dialled`].
    pub(crate) fn dial(&self, order: Order) -> Result<Ticket> {
        refuse_fork(self.lineage)?;
        let mut errands = self.desk.errands.lock();
        errands.tickets += 1;
        let ticket = Ticket(errands.tickets);
        drop(errands);
        self.ask(Errand::Dial(ticket, order));
        Ok(ticket)
    }

    /// Gives a connection up. Its letter may be on its way already.
    pub(crate) fn cancel(&self, ticket: Ticket) {
        if !self.lineage.is_forked() {
            self.ask(Errand::Cancel(ticket));
        }
    }

    /// Closes a connection once its last bytes are safe: now if they are, and else on the thread.
    pub(crate) fn see_off(&self, mut farewell: Farewell) {
        if !farewell.finishes_at_once() {
            self.desk.errands.lock().farewells += 1;
            self.ask(Errand::SeeOff(farewell));
        }
    }

    fn ask(&self, errand: Errand) {
        self.desk.errands.lock().queue.push(errand);
        self.desk.bell.ring();
    }
}

/// A forked child has no porter, and must not take its locks.
pub(crate) fn refuse_fork(lineage: Lineage) -> Result<()> {
    if lineage.is_forked() {
        let problem = "this TCP domain belongs to the parent process; make a new context";
        return Err(Error::new(ErrorKind::Forked, problem));
    }
    Ok(())
}

impl Drop for Porter {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.lineage.is_forked() {
            // The thread is the parent's, and may have held a lock at the fork.
            return mem::forget(thread);
        }
        self.ask(Errand::Retire);
        self.vacancy.wait();
        if self.desk.errands.lock().farewells == 0 {
            let _ = thread.join();
        }
    }
}

/// What an event is about: the low bits of its token.
#[derive(Clone, Copy)]
enum Topic {
    Errands,
    Listener,
    Stranger,
    Dial,
    Farewell,
}

impl Topic {
    const ALL: [Self; 5] =
        [Self::Errands, Self::Listener, Self::Stranger, Self::Dial, Self::Farewell];

    fn token(self, id: u64) -> u64 {
        id << 3 | self as u64
    }

    fn of(token: u64) -> (Self, u64) {
        (Self::ALL[token as usize & 7], token >> 3)
    }
}

/// The thread's own state.
struct Rounds {
    desk: Arc<Desk>,
    epoll: Epoll,
    door: Door,
    dialer: Dialer,
    farewells: Farewells,
}

impl Rounds {
    fn run(mut self) {
        let mut room = [MaybeUninit::uninit(); 256];
        while self.door.is_open() || !self.farewells.is_empty() {
            let now = Instant::now();
            let due = [
                self.door.keep_time(now, &self.epoll, &self.desk),
                self.dialer.keep_time(now, &self.epoll),
                self.farewells.keep_time(now, &self.epoll),
            ];
            self.desk.errands.lock().farewells -= self.farewells.take_finished();
            let wait = match due.into_iter().flatten().min() {
                Some(due) => Some(due.saturating_duration_since(now)),
                None if self.door.is_open() => None,
                None => Some(Duration::ZERO),
            };
            for event in self.epoll.wait(&mut room, wait) {
                match Topic::of(event.data.u64()) {
                    (Topic::Errands, _) => self.run_errands(),
                    (Topic::Listener, id) => self.door.accept(id, &self.epoll, &self.desk),
                    (Topic::Stranger, id) => self.door.listen_to(id, &self.epoll, &self.desk),
                    (Topic::Dial, id) => self.dialer.advance(Ticket(id), &self.epoll),
                    (Topic::Farewell, id) => self.farewells.advance(id, &self.epoll),
                }
            }
        }
    }

    fn run_errands(&mut self) {
        self.desk.bell.silence();
        let errands = mem::take(&mut self.desk.errands.lock().queue);
        for errand in errands {
            match errand {
                Errand::Dial(ticket, order) => self.dialer.start(ticket, order, &self.epoll),
                Errand::Cancel(ticket) => self.dialer.cancel(ticket, &self.epoll),
                Errand::SeeOff(farewell) => self.farewells.start(farewell, &self.epoll),
                Errand::Retire => self.door.close(&self.epoll),
            }
        }
    }
}
