//! Outgoing connections, until they are welcomed.
//!
//! A peer's addresses are tried in order, and one that is slow to answer doesn't hold up the next.
//! The first welcome wins. An address that took the connection is waited for as long as its host
//! lives, because the peer may only be stopped.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::{event::epoll::EventFlags, io::Errno};
use uct_core::{ConnId, Error, ErrorKind, Result};

use super::{Letter, Mailbox, Topic};
use crate::{
    address::Credentials,
    handshake::{Hello, VERDICT_LEN, Verdict},
    liveness::Timeout,
    sys::{Epoll, Socket},
};

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(250);

/// How often to dial again after being hung up on, which a crowded door does to the slow.
const REDIALS: u32 = 8;

/// The wait before the first of those. Each is twice the last.
const BACKOFF: Duration = Duration::from_millis(2);

/// Names a dial. Unlike a [`ConnId`], it is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Ticket(pub(super) u64);

/// Whom to connect to, and for whom.
#[derive(Debug)]
pub(crate) struct Order {
    pub(crate) candidates: VecDeque<SocketAddr>,
    pub(crate) credentials: Credentials,
    pub(crate) conn: ConnId,
    pub(crate) mailbox: Arc<Mailbox>,
}

/// Why an attempt failed.
enum Setback {
    HungUp,
    Failed(Error),
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Errno> for Setback {
    fn from(cause: Errno) -> Self {
        match cause {
            Errno::CONNRESET | Errno::PIPE => Self::HungUp,
            Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS => {
                Error::os("open a socket", cause).into()
            }
            _ => unreachable(cause.to_string()).into(),
        }
    }
}

fn unreachable(problem: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unreachable, problem)
}

enum Stage {
    Connecting { deadline: Instant },
    AwaitingVerdict { verdict: [u8; VERDICT_LEN], received: usize },
}

/// A connection to one of the peer's addresses.
struct Attempt {
    socket: Socket,
    to: SocketAddr,
    stage: Stage,
}

impl Attempt {
    /// Goes as far as it can, and says whether that was to a welcome.
    fn advance(&mut self, peer: &Credentials, timeout: Timeout) -> Result<bool, Setback> {
        match &mut self.stage {
            Stage::Connecting { deadline } => {
                let hello =
                    Hello { worker: peer.worker, password: peer.password, pulse: timeout.pulse() };
                match self.socket.write_all(&hello.pack()) {
                    Err(Errno::AGAIN) if Instant::now() < *deadline => return Ok(false),
                    Err(Errno::AGAIN) => return Err(Errno::TIMEDOUT.into()),
                    written => written?,
                }
                self.socket.limit_unacknowledged(Some(timeout.silence()))?;
                timeout.keep_alive(&self.socket, self.to, timeout.pulse())?;
                self.stage = Stage::AwaitingVerdict { verdict: [0; VERDICT_LEN], received: 0 };
                Ok(false)
            }
            Stage::AwaitingVerdict { verdict, received } => loop {
                match self.socket.receive(&mut verdict[*received..]) {
                    Ok(0) => return Err(Setback::HungUp),
                    Err(Errno::AGAIN) => return Ok(false),
                    read => *received += read?,
                }
                let refusal = match Verdict::unpack(&verdict[..*received])? {
                    None => continue,
                    Some(Verdict::Welcome { countersign, pulse })
                        if countersign == peer.countersign =>
                    {
                        self.socket.limit_unacknowledged(None)?;
                        timeout.keep_alive(&self.socket, self.to, pulse)?;
                        return Ok(true);
                    }
                    Some(Verdict::Welcome { .. }) => unreachable("an impostor answered"),
                    Some(Verdict::Unknown) => unreachable("the worker is no longer there"),
                    Some(Verdict::Exhausted) => Error::new(
                        ErrorKind::OutOfResources,
                        "the peer has run out of descriptors; raise its `ulimit -n`",
                    ),
                };
                return Err(refusal.into());
            },
        }
    }
}

struct Dial {
    order: Order,
    attempts: Vec<Attempt>,
    /// When the next candidate is tried.
    next_start: Instant,
    redials: u32,
    failures: Vec<(SocketAddr, Error)>,
}

impl Dial {
    /// `None` while the outcome is open.
    fn advance(
        &mut self,
        token: u64,
        timeout: Timeout,
        epoll: &Epoll,
    ) -> Option<Result<(Socket, SocketAddr)>> {
        let mut index = 0;
        loop {
            while let Some(attempt) = self.attempts.get_mut(index) {
                let outcome = attempt.advance(&self.order.credentials, timeout);
                if let Ok(false) = outcome {
                    index += 1;
                    continue;
                }
                let Attempt { socket, to, .. } = self.attempts.remove(index);
                epoll.remove(&socket);
                match outcome {
                    Ok(_) => return Some(Ok((socket, to))),
                    Err(setback) => self.note(to, setback),
                }
            }
            let now = Instant::now();
            let Some(to) = self.order.candidates.pop_front_if(|_| self.next_start <= now) else {
                let hopeless = self.attempts.is_empty() && self.order.candidates.is_empty();
                return hopeless.then(|| Err(self.failure()));
            };
            self.next_start = now + STAGGER;
            let interest = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            match Socket::connect(to).and_then(|it| epoll.add(&it, token, interest).map(|()| it)) {
                Ok(socket) => {
                    let stage = Stage::Connecting { deadline: now + timeout.silence() };
                    self.attempts.push(Attempt { socket, to, stage });
                }
                Err(cause) => self.note(to, cause.into()),
            }
        }
    }

    fn note(&mut self, to: SocketAddr, setback: Setback) {
        self.next_start = Instant::now();
        match setback {
            Setback::HungUp if self.redials < REDIALS => {
                self.next_start += BACKOFF * (1 << self.redials);
                self.redials += 1;
                self.order.candidates.push_back(to);
            }
            Setback::HungUp => self.failures.push((to, unreachable("it hangs up with no answer"))),
            Setback::Failed(error) => self.failures.push((to, error)),
        }
    }

    /// Names every address, and has the kind of the most telling failure.
    fn failure(&self) -> Error {
        let telling =
            |kind: &_| matches!(kind, ErrorKind::VersionMismatch | ErrorKind::OutOfResources);
        let kind = self.failures.iter().map(|(_, error)| error.kind()).find(telling);
        let each: Vec<_> =
            self.failures.iter().map(|(to, error)| format!("{to}: {error}")).collect();
        let problem = format!("can't connect by TCP to {}", each.join("; nor to "));
        Error::new(kind.unwrap_or(ErrorKind::Unreachable), problem)
    }

    /// When it must be advanced even if nothing happens.
    fn due(&self) -> Option<Instant> {
        let deadlines = self.attempts.iter().filter_map(|attempt| match attempt.stage {
            Stage::Connecting { deadline } => Some(deadline),
            Stage::AwaitingVerdict { .. } => None,
        });
        deadlines.chain(self.order.candidates.front().map(|_| self.next_start)).min()
    }
}

pub(super) struct Dialer {
    dials: HashMap<Ticket, Dial>,
    /// Every dial that is [`due`](Dial::due) at some time.
    agenda: BTreeSet<(Instant, Ticket)>,
    timeout: Timeout,
}

impl Dialer {
    pub(super) fn new(timeout: Timeout) -> Self {
        Self { dials: HashMap::new(), agenda: BTreeSet::new(), timeout }
    }

    pub(super) fn start(&mut self, ticket: Ticket, order: Order, epoll: &Epoll) {
        let (attempts, failures) = Default::default();
        let dial = Dial { order, attempts, next_start: Instant::now(), redials: 0, failures };
        self.drive(ticket, dial, epoll);
    }

    pub(super) fn advance(&mut self, ticket: Ticket, epoll: &Epoll) {
        if let Some(dial) = self.take(ticket) {
            self.drive(ticket, dial, epoll);
        }
    }

    pub(super) fn cancel(&mut self, ticket: Ticket, epoll: &Epoll) {
        if let Some(dial) = self.take(ticket) {
            dial.attempts.into_iter().for_each(|attempt| epoll.remove(attempt.socket));
        }
    }

    /// Does what is due, and says when more will be.
    pub(super) fn keep_time(&mut self, now: Instant, epoll: &Epoll) -> Option<Instant> {
        loop {
            let &(due, ticket) = self.agenda.first()?;
            if due > now {
                return Some(due);
            }
            self.advance(ticket, epoll);
        }
    }

    fn take(&mut self, ticket: Ticket) -> Option<Dial> {
        let dial = self.dials.remove(&ticket)?;
        if let Some(due) = dial.due() {
            self.agenda.remove(&(due, ticket));
        }
        Some(dial)
    }

    fn drive(&mut self, ticket: Ticket, mut dial: Dial, epoll: &Epoll) {
        let Some(outcome) = dial.advance(Topic::Dial.token(ticket.0), self.timeout, epoll) else {
            self.agenda.extend(dial.due().map(|due| (due, ticket)));
            self.dials.insert(ticket, dial);
            return;
        };
        dial.attempts.into_iter().for_each(|attempt| epoll.remove(attempt.socket));
        dial.order.mailbox.post(Letter::Dialled(dial.order.conn, ticket, outcome));
    }
}
