//! The thread that sets a domain's connections up, and closes them.
//!
//! With it, a handshake never waits for a worker to poll, a stranger never reaches one, and a worker
//! with no connections makes no system call. It sleeps whenever it has none of that to do.

mod acceptor;
mod dial;
mod linger;
mod mailbox;

use std::{
    collections::{HashSet, VecDeque},
    mem::{self, MaybeUninit},
    net::SocketAddr,
    ops::RangeInclusive,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustix::event::epoll::EventFlags;
use slab::Slab;
use uct_core::{
    Error, ErrorKind, Result,
    internal::{Epoll, Thread},
    os::Bell,
};

use self::{acceptor::Acceptor, dial::Dialer, linger::Lingering};
pub(crate) use self::{
    acceptor::PortsFreed,
    dial::{DialId, DialRequest},
    linger::Linger,
    mailbox::{Established, Mailbox, Notice},
};
use crate::{address::Credentials, handshake::LinkId, host::Host, liveness::Timeout};

/// How long a link that was reset waits for a cancel, before its backlog is run.
const GRACE: Duration = Duration::from_millis(20);

/// What a worker asks of the thread.
#[derive(Debug)]
enum Command {
    Dial(DialId, DialRequest),
    Cancel(DialId),
    Linger(Linger),
    TimeGrace(Arc<Mailbox>, LinkId),
    /// Stop listening, and end when no connection lingers.
    Stop,
}

/// What the thread shares with workers.
#[derive(Debug)]
struct Shared {
    commands: Mutex<Commands>,
    bell: Bell,
    workers: Mutex<Slab<(Credentials, Arc<Mailbox>)>>,
}

#[derive(Debug, Default)]
struct Commands {
    queue: Vec<Command>,
    dials: u64,
    /// How many connections linger, or are queued to.
    lingering: usize,
}

/// The handle that a domain's workers share. The thread ends with it.
#[derive(Debug)]
pub(crate) struct ConnectionManager {
    pub(crate) listeners: Vec<SocketAddr>,
    pub(crate) ports_freed: PortsFreed,
    shared: Arc<Shared>,
    thread: Thread,
}

impl ConnectionManager {
    pub(crate) fn start(
        host: &Host,
        ports: &RangeInclusive<u16>,
        timeout: Timeout,
    ) -> Result<Self> {
        let epoll = Epoll::new()?;
        let (commands, workers) = Default::default();
        let shared = Arc::new(Shared { commands, bell: Bell::new()?, workers });
        epoll
            .add(&shared.bell, Topic::Commands.token(0), EventFlags::IN)
            .map_err(|cause| Error::os("watch an eventfd", cause))?;
        let (acceptor, listeners) = Acceptor::open(host, ports, timeout, &epoll)?;
        let ports_freed = acceptor.ports_freed.clone();
        let event_loop = EventLoop {
            shared: shared.clone(),
            epoll,
            acceptor,
            dialer: Dialer::new(timeout),
            lingering: Lingering::new(timeout.0),
            graces: VecDeque::new(),
        };
        let thread = Thread::spawn("rucx-tcp", || event_loop.run())?;
        Ok(Self { listeners, ports_freed, shared, thread })
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.thread.is_forked()
    }

    /// Starts to let in peers that know the returned credentials.
    pub(crate) fn register(&self, mailbox: Arc<Mailbox>) -> Result<Credentials> {
        let mut workers = self.shared.workers.lock();
        let entry = workers.vacant_entry();
        let credentials = Credentials::random(entry.key() as u32)?;
        entry.insert((credentials, mailbox));
        Ok(credentials)
    }

    /// Once this returns, no more incoming connections reach the worker's mailbox.
    pub(crate) fn unregister(&self, credentials: Credentials) {
        self.shared.workers.lock().remove(credentials.worker as usize);
    }

    /// Starts a connection, whose outcome comes as a [`Notice::Dialled`].
    pub(crate) fn dial(&self, request: DialRequest) -> Result<DialId> {
        refuse_fork(self.is_forked())?;
        let mut commands = self.shared.commands.lock();
        commands.dials += 1;
        let dial_id = DialId(commands.dials);
        drop(commands);
        self.ask(Command::Dial(dial_id, request));
        Ok(dial_id)
    }

    /// Gives a connection up. Its notice may be on its way already.
    pub(crate) fn cancel(&self, dial_id: DialId) {
        if !self.is_forked() {
            self.ask(Command::Cancel(dial_id));
        }
    }

    /// Closes a connection once its last bytes are safe: now if they are, and else on the thread.
    pub(crate) fn linger(&self, mut linger: Linger) {
        if !self.is_forked() && !linger.finishes_at_once() {
            self.shared.commands.lock().lingering += 1;
            self.ask(Command::Linger(linger));
        }
    }

    /// Has a [`Notice::GraceOver`] posted once a cancel of this link has had the time to come.
    pub(crate) fn time_grace(&self, mailbox: Arc<Mailbox>, link: LinkId) {
        self.ask(Command::TimeGrace(mailbox, link));
    }

    fn ask(&self, command: Command) {
        self.shared.commands.lock().queue.push(command);
        self.shared.bell.ring();
    }
}

/// A forked child has no manager, and must not take its locks.
pub(crate) fn refuse_fork(is_forked: bool) -> Result<()> {
    if is_forked {
        let problem = "this TCP domain belongs to the parent process; make a new context";
        return Err(Error::new(ErrorKind::Forked, problem));
    }
    Ok(())
}

impl Drop for ConnectionManager {
    fn drop(&mut self) {
        if self.is_forked() {
            return;
        }
        self.ask(Command::Stop);
        self.ports_freed.wait();
        if self.shared.commands.lock().lingering == 0 {
            self.thread.join();
        }
    }
}

/// What an event is about: the low bits of its token.
#[derive(Clone, Copy)]
enum Topic {
    Commands,
    Listener,
    Stranger,
    Dial,
    Linger,
}

impl Topic {
    const ALL: [Self; 5] =
        [Self::Commands, Self::Listener, Self::Stranger, Self::Dial, Self::Linger];

    fn token(self, id: u64) -> u64 {
        id << 3 | self as u64
    }

    fn of(token: u64) -> (Self, u64) {
        (Self::ALL[token as usize & 7], token >> 3)
    }
}

/// The thread's own state.
struct EventLoop {
    shared: Arc<Shared>,
    epoll: Epoll,
    acceptor: Acceptor,
    dialer: Dialer,
    lingering: Lingering,
    /// By the time at which each is over.
    graces: VecDeque<(Instant, Arc<Mailbox>, LinkId)>,
}

impl EventLoop {
    fn run(mut self) {
        let mut room = [MaybeUninit::uninit(); 256];
        while self.acceptor.is_open() || !self.lingering.is_empty() {
            let now = Instant::now();
            let due = [
                self.acceptor.run_timers(now, &self.epoll, &self.shared),
                self.dialer.run_timers(now, &self.epoll),
                self.lingering.run_timers(now, &self.epoll),
                self.end_graces(now),
            ];
            self.shared.commands.lock().lingering -= self.lingering.take_finished();
            let wait = match due.into_iter().flatten().min() {
                Some(due) => Some(due.saturating_duration_since(now)),
                None if self.acceptor.is_open() => None,
                None => Some(Duration::ZERO),
            };
            for event in self.epoll.wait(&mut room, wait) {
                match Topic::of(event.data.u64()) {
                    (Topic::Commands, _) => self.run_commands(),
                    (Topic::Listener, id) => self.acceptor.accept(id, &self.epoll, &self.shared),
                    (Topic::Stranger, id) => self.acceptor.listen_to(id, &self.epoll, &self.shared),
                    (Topic::Dial, id) => self.dialer.advance(DialId(id), &self.epoll),
                    (Topic::Linger, id) => self.lingering.advance(id, &self.epoll),
                }
            }
        }
    }

    /// Ends those that are over, and says when the next will be.
    fn end_graces(&mut self, now: Instant) -> Option<Instant> {
        while let Some((_, mailbox, link)) = self.graces.pop_front_if(|(end, ..)| *end <= now) {
            mailbox.post(Notice::GraceOver(link));
        }
        self.graces.front().map(|(end, ..)| *end)
    }

    fn run_commands(&mut self) {
        self.shared.bell.silence();
        let commands = mem::take(&mut self.shared.commands.lock().queue);
        for command in without_cancelled_dials(commands) {
            match command {
                Command::Dial(dial_id, request) => self.dialer.start(dial_id, request, &self.epoll),
                Command::Cancel(dial_id) => self.dialer.cancel(dial_id, &self.epoll),
                Command::Linger(linger) => self.lingering.start(linger, &self.epoll),
                Command::TimeGrace(mailbox, link) => {
                    self.graces.push_back((Instant::now() + GRACE, mailbox, link));
                }
                Command::Stop => self.acceptor.close(&self.epoll),
            }
        }
    }
}

/// A worker gives connections up faster than the thread could make them, and others would wait behind those.
fn without_cancelled_dials(commands: Vec<Command>) -> impl Iterator<Item = Command> {
    let cancelled = |it: &Command| if let Command::Cancel(id) = *it { Some(id) } else { None };
    let cancelled: HashSet<_> = commands.iter().filter_map(cancelled).collect();
    commands
        .into_iter()
        .filter(move |it| !matches!(it, Command::Dial(id, _) if cancelled.contains(id)))
}

#[cfg(test)]
mod tests {
    use uct_core::{Alarm, ConnId};

    use super::*;
    use crate::handshake::{Hello, Purpose};

    #[test]
    fn a_dial_that_is_cancelled_before_the_thread_sees_it_is_never_made() {
        let Credentials { worker, password, reply_secret } = Credentials::random(0).unwrap();
        let dial = |id| {
            let (purpose, link) = (Purpose::Open, LinkId(id));
            let hello = Hello { worker, password, probe_interval: 1, purpose, link };
            let (candidates, mailbox) = (VecDeque::new(), Arc::new(Mailbox::new(Alarm::new())));
            let request = DialRequest { candidates, hello, reply_secret, conn: ConnId(0), mailbox };
            Command::Dial(DialId(id), request)
        };
        let cancel = |id| Command::Cancel(DialId(id));
        let left = without_cancelled_dials(vec![dial(2), cancel(1), dial(3), cancel(2)]);
        assert!(matches!(
            left.collect::<Vec<_>>()[..],
            [Command::Cancel(DialId(1)), Command::Dial(DialId(3), _), Command::Cancel(DialId(2))]
        ));
    }
}
