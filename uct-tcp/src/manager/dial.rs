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
use uct_core::{ConnId, Error, ErrorKind, Result, internal::Epoll};

use super::{Established, Mailbox, Notice, Topic};
use crate::{
    address::Secret,
    handshake::{Hello, LinkId, VERDICT_LEN, Verdict},
    liveness::Timeout,
    sys::Socket,
};

/// The head start of each address over the next.
const STAGGER: Duration = Duration::from_millis(250);

/// How often to dial again after being hung up on, which a crowded acceptor does to the slow.
const REDIALS: u32 = 8;

/// The wait before the first of those. Each is twice the last.
const BACKOFF: Duration = Duration::from_millis(2);

/// The longest wait before dialling a worker again that was too busy to take the connection. The wait grows by a
/// quarter each time, so it adds about as much to the time that the worker was away.
const MAX_BACKOFF: Duration = Duration::from_secs(4);

/// Names a dial. Unlike a [`ConnId`], it is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct DialId(pub(super) u64);

/// Whom to connect to, and for whom.
#[derive(Debug)]
pub(crate) struct DialRequest {
    pub(crate) candidates: VecDeque<SocketAddr>,
    pub(crate) hello: Hello,
    pub(crate) reply_secret: Secret,
    pub(crate) conn: ConnId,
    pub(crate) mailbox: Arc<Mailbox>,
}

/// Why an attempt failed.
enum AttemptError {
    HungUp,
    Busy,
    Failed(Error),
}

impl From<Error> for AttemptError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Errno> for AttemptError {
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
    /// The peer may welcome several attempts, so each has an id of its own.
    hello: Hello,
    stage: Stage,
}

impl Attempt {
    /// Goes as far as it can, and says whether that was to a welcome.
    fn advance(&mut self, request: &DialRequest, timeout: Timeout) -> Result<bool, AttemptError> {
        match &mut self.stage {
            Stage::Connecting { deadline } => {
                match self.socket.write_all(&self.hello.pack()) {
                    Err(Errno::AGAIN) if Instant::now() < *deadline => return Ok(false),
                    // A process that has gone would have refused, so it is stopped and its queue is full.
                    Err(Errno::AGAIN | Errno::TIMEDOUT) if self.to.ip().is_loopback() => {
                        return Err(AttemptError::Busy);
                    }
                    Err(Errno::AGAIN) => return Err(Errno::TIMEDOUT.into()),
                    written => written?,
                }
                self.socket.limit_unacknowledged(Some(timeout.silence()))?;
                timeout.keep_alive(&self.socket, self.to, timeout.probe_interval())?;
                self.stage = Stage::AwaitingVerdict { verdict: [0; VERDICT_LEN], received: 0 };
                Ok(false)
            }
            Stage::AwaitingVerdict { verdict, received } => loop {
                match self.socket.receive(&mut verdict[*received..]) {
                    Ok(0) => return Err(AttemptError::HungUp),
                    Err(Errno::AGAIN) => return Ok(false),
                    read => *received += read?,
                }
                let refusal = match Verdict::unpack(&verdict[..*received])? {
                    None => continue,
                    Some(Verdict::Welcome { reply_secret, probe_interval })
                        if reply_secret == request.reply_secret =>
                    {
                        self.socket.limit_unacknowledged(None)?;
                        timeout.keep_alive(&self.socket, self.to, probe_interval)?;
                        return Ok(true);
                    }
                    Some(Verdict::Welcome { .. }) => unreachable("an impostor answered"),
                    Some(Verdict::Busy) => return Err(AttemptError::Busy),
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
    request: DialRequest,
    attempts: Vec<Attempt>,
    /// When the next candidate is tried.
    next_start: Instant,
    redials: u32,
    /// The wait after the next answer that the worker is busy.
    backoff: Duration,
    failures: Vec<(SocketAddr, Error)>,
}

impl Dial {
    /// `None` while the outcome is open.
    fn advance(
        &mut self,
        token: u64,
        timeout: Timeout,
        epoll: &Epoll,
    ) -> Option<Result<Established>> {
        let mut index = 0;
        loop {
            while let Some(attempt) = self.attempts.get_mut(index) {
                let outcome = attempt.advance(&self.request, timeout);
                if let Ok(false) = outcome {
                    index += 1;
                    continue;
                }
                let Attempt { socket, to, hello, .. } = self.attempts.remove(index);
                epoll.remove(&socket);
                match outcome {
                    Ok(_) => {
                        return Some(Ok(Established { socket, peer: to, hello }));
                    }
                    Err(error) => self.note(to, error),
                }
            }
            let now = Instant::now();
            let Some(to) = self.request.candidates.pop_front_if(|_| self.next_start <= now) else {
                let hopeless = self.attempts.is_empty() && self.request.candidates.is_empty();
                return hopeless.then(|| Err(self.failure()));
            };
            self.next_start = now + STAGGER;
            let interest = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
            match Socket::connect(to).and_then(|it| epoll.add(&it, token, interest).map(|()| it)) {
                Ok(socket) => {
                    let stage = Stage::Connecting { deadline: now + timeout.silence() };
                    let hello = self.request.hello;
                    self.request.hello.link = LinkId(hello.link.0.wrapping_add(1));
                    self.attempts.push(Attempt { socket, to, hello, stage });
                }
                Err(cause) => self.note(to, cause.into()),
            }
        }
    }

    fn note(&mut self, to: SocketAddr, error: AttemptError) {
        self.next_start = Instant::now();
        match error {
            AttemptError::HungUp if self.redials < REDIALS => {
                self.next_start += BACKOFF * (1 << self.redials);
                self.redials += 1;
                self.request.candidates.push_back(to);
            }
            AttemptError::HungUp => {
                self.failures.push((to, unreachable("it hangs up with no answer")))
            }
            AttemptError::Busy => {
                self.next_start += self.backoff;
                self.backoff = MAX_BACKOFF.min(self.backoff + self.backoff / 4);
                self.request.candidates.push_front(to);
            }
            AttemptError::Failed(error) => self.failures.push((to, error)),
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
        deadlines.chain(self.request.candidates.front().map(|_| self.next_start)).min()
    }
}

pub(super) struct Dialer {
    dials: HashMap<DialId, Dial>,
    /// Every dial that is [`due`](Dial::due) at some time.
    timers: BTreeSet<(Instant, DialId)>,
    timeout: Timeout,
}

impl Dialer {
    pub(super) fn new(timeout: Timeout) -> Self {
        Self { dials: HashMap::new(), timers: BTreeSet::new(), timeout }
    }

    pub(super) fn start(&mut self, dial_id: DialId, request: DialRequest, epoll: &Epoll) {
        let (attempts, failures) = Default::default();
        let dial = Dial {
            request,
            attempts,
            next_start: Instant::now(),
            redials: 0,
            backoff: BACKOFF,
            failures,
        };
        self.drive(dial_id, dial, epoll);
    }

    pub(super) fn advance(&mut self, dial_id: DialId, epoll: &Epoll) {
        if let Some(dial) = self.take(dial_id) {
            self.drive(dial_id, dial, epoll);
        }
    }

    pub(super) fn cancel(&mut self, dial_id: DialId, epoll: &Epoll) {
        if let Some(dial) = self.take(dial_id) {
            dial.attempts.into_iter().for_each(|attempt| epoll.remove(attempt.socket));
        }
    }

    /// Does what is due, and says when more will be.
    pub(super) fn run_timers(&mut self, now: Instant, epoll: &Epoll) -> Option<Instant> {
        loop {
            let &(due, dial_id) = self.timers.first()?;
            if due > now {
                return Some(due);
            }
            self.advance(dial_id, epoll);
        }
    }

    fn take(&mut self, dial_id: DialId) -> Option<Dial> {
        let dial = self.dials.remove(&dial_id)?;
        if let Some(due) = dial.due() {
            self.timers.remove(&(due, dial_id));
        }
        Some(dial)
    }

    fn drive(&mut self, dial_id: DialId, mut dial: Dial, epoll: &Epoll) {
        let Some(outcome) = dial.advance(Topic::Dial.token(dial_id.0), self.timeout, epoll) else {
            self.timers.extend(dial.due().map(|due| (due, dial_id)));
            self.dials.insert(dial_id, dial);
            return;
        };
        dial.attempts.into_iter().for_each(|attempt| epoll.remove(attempt.socket));
        dial.request.mailbox.post(Notice::Dialled(dial.request.conn, dial_id, outcome));
    }
}
