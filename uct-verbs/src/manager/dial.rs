//! The origin's side of making a connection.
//!
//! A dial joins a queue pair that the peer made, if one has room for this direction, and otherwise
//! requests a new one. Either question is repeated until it is answered.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use uct_core::{Error, ErrorKind, Result, os};

use super::{EventLoop, sessions::Session, socket::Destination};
use crate::{
    queues::{DialId, Notice, ReliablePair},
    wire::{Address, Contact, Datagram, HangupReason, PairInfo, Request, Role},
};

/// The pause before a question is first repeated. It doubles, up to a tick.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// How long the thread dials before it looks at its other work.
const TURN: Duration = Duration::from_millis(20);
/// The most dials in flight to one port, and to all. Those that have reached their longest pause
/// don't count toward the second, so that dead peers hold up nobody else.
const IN_FLIGHT_TO_ONE: usize = 16;
const IN_FLIGHT: usize = 64;
/// How often the kernel may fail to find a host, each time holding the thread up for a second.
const LOOKUPS: u8 = 3;
/// How many connect timeouts a peer may stay busy for.
const BUSY_TIMEOUTS: u32 = 30;

/// A connection that a worker asked for.
#[derive(Clone, Copy)]
pub(crate) struct Dial {
    pub(crate) worker: u64,
    pub(crate) id: DialId,
    pub(crate) to: Address,
    /// It shares its queue pair with no connection of the peer's.
    pub(crate) is_apart: bool,
    /// It has begun anew once, because an acceptance had waited too long here.
    pub(crate) was_late: bool,
}

/// A dial whose question has had no answer yet.
struct Attempt {
    dial: Dial,
    /// The queue pair that is offered, unless this is a join.
    offer: Option<(Box<ReliablePair>, PairInfo)>,
    destination: Option<Arc<Destination>>,
    failed_lookups: u8,
    pause: Duration,
    due: Instant,
    /// What is left of the connect timeout. Only pauses count, so a backlog here fails nobody.
    patience: Duration,
    /// The sum of its pauses. Unlike a clock, that stands still while the job is stopped.
    waited: Duration,
    began: Instant,
}

#[derive(Default)]
pub(super) struct Dials {
    waiting: VecDeque<Dial>,
    /// By session, and our role in it.
    in_flight: HashMap<(u64, Role), Attempt>,
}

impl Dials {
    pub(super) fn add(&mut self, dial: Dial) {
        self.waiting.push_back(dial);
    }

    /// Has the dial that counted on a session start anew.
    pub(super) fn restart(&mut self, session: u64, role: Role) {
        if let Some(attempt) = self.in_flight.remove(&(session, role)) {
            self.waiting.push_front(attempt.dial);
        }
    }

    pub(super) fn is_requesting(&self, session: u64) -> bool {
        self.in_flight.contains_key(&(session, Role::Origin))
    }

    /// The session of a request in flight from our worker to the peer's.
    pub(super) fn request_between(&self, workers: (u64, u64)) -> Option<u64> {
        self.in_flight.iter().find_map(|(&(session, role), Attempt { dial, .. })| {
            (role == Role::Origin && (dial.worker, dial.to.worker) == workers).then_some(session)
        })
    }

    /// Takes the oldest dial that the limits let start.
    fn next(&mut self, longest_pause: Duration) -> Option<Dial> {
        let eager = self.in_flight.values().filter(|it| it.pause < longest_pause).count();
        if self.waiting.is_empty() || eager >= IN_FLIGHT {
            return None;
        }
        let mut counts = HashMap::<Contact, usize>::new();
        self.in_flight.values().for_each(|it| *counts.entry(it.dial.to.contact).or_default() += 1);
        let has_room = |it: &Dial| counts.get(&it.to.contact).is_none_or(|n| *n < IN_FLIGHT_TO_ONE);
        self.waiting.remove(self.waiting.iter().position(has_room)?)
    }

    fn in_flight_to(&mut self, contact: Contact) -> impl Iterator<Item = &mut Attempt> {
        self.in_flight.values_mut().filter(move |it| it.dial.to.contact == contact)
    }
}

impl EventLoop {
    /// Starts dials and repeats questions, and returns when to call again.
    pub(super) fn dial(&mut self) -> Option<Instant> {
        let now = Instant::now();
        while now.elapsed() < TURN {
            let attempts = self.dials.in_flight.iter();
            let first = attempts.map(|(key, it)| (it.due, *key)).min_by_key(|(due, _)| *due);
            if let Some((_, key)) = first.filter(|(due, _)| *due <= now) {
                self.ask(key);
            } else if let Some(dial) = self.dials.next(self.adapter.port.config.tick()) {
                match self.start(dial) {
                    Ok(key) => self.ask(key),
                    Err(error) => self.fail(dial, error),
                }
            } else {
                return first.map(|(due, _)| due);
            }
        }
        Some(now)
    }

    fn start(&mut self, dial: Dial) -> Result<(u64, Role)> {
        let joined = (!dial.is_apart).then(|| self.sessions.claim((dial.worker, dial.to.worker)));
        let (key, offer) = match joined.flatten() {
            Some(session) => ((session, Role::Target), None),
            None => {
                let gone = || Error::new(ErrorKind::Closed, "this worker has shut down");
                let worker = self.workers.get(&dial.worker).ok_or_else(gone)?;
                let rc = worker.new_pair()?;
                if dial.is_apart {
                    rc.sharing.close();
                }
                let info = self.adapter.info(&rc.pair, worker.window)?;
                ((u64::from_ne_bytes(os::random()?), Role::Origin), Some((rc, info)))
            }
        };
        let (waited, patience) = (Duration::ZERO, self.adapter.port.config.patience());
        let (destination, failed_lookups, pause, due) = (None, 0, FIRST_PAUSE, Instant::now());
        let new = Attempt {
            dial,
            offer,
            destination,
            failed_lookups,
            pause,
            due,
            patience,
            waited,
            began: due,
        };
        self.dials.in_flight.insert(key, new);
        Ok(key)
    }

    fn ask(&mut self, key: (u64, Role)) {
        let Some(mut attempt) = self.dials.in_flight.remove(&key) else { return };
        match self.send_question(key.0, &mut attempt) {
            Ok(()) => _ = self.dials.in_flight.insert(key, attempt),
            Err(error) => {
                // The dials behind it would only wait as long again for the same end.
                let waiting = std::mem::take(&mut self.dials.waiting).into_iter();
                let (same, others) =
                    waiting.partition(|it| it.to.contact == attempt.dial.to.contact);
                self.dials.waiting = others;
                for dial in [attempt.dial].into_iter().chain::<VecDeque<_>>(same) {
                    self.fail(dial, error.clone());
                }
            }
        }
    }

    fn send_question(&mut self, session: u64, attempt: &mut Attempt) -> Result<()> {
        if !self.is_up()? {
            attempt.due = Instant::now() + 5 * FIRST_PAUSE;
            return Ok(());
        }
        let (port, Dial { worker, to, .. }) = (&self.adapter.port, attempt.dial);
        let timeout = port.config.patience();
        let problem = if attempt.failed_lookups >= LOOKUPS {
            Some("that address isn't on the network".to_owned())
        } else if attempt.patience.is_zero() {
            Some(format!(
                "no answer in {timeout:?}; its process is gone or stopped, or the fabric drops packets"
            ))
        } else if attempt.waited > BUSY_TIMEOUTS * timeout {
            Some(format!(
                "it was busy for {:?}; raise the connect timeout",
                BUSY_TIMEOUTS * timeout
            ))
        } else {
            None
        };
        if let Some(problem) = problem {
            let message = format!("can't connect from {port} to {}: {problem}", to.contact.address);
            return Err(Error::new(ErrorKind::Unreachable, message));
        }

        let destination = match self.socket.resolve(&to.contact) {
            Ok(destination) => attempt.destination.insert(destination),
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                // One lookup answers for every dial to that port.
                for attempt in self.dials.in_flight_to(to.contact).chain([attempt]) {
                    attempt.failed_lookups += 1;
                    attempt.due = Instant::now() + FIRST_PAUSE;
                }
                return Ok(());
            }
            Err(error) => return Err(error),
        };
        let from = self.socket.contact();
        let question = match attempt.offer {
            Some((_, info)) => Datagram::Request(Request {
                session,
                from,
                origin: worker,
                target: to.worker,
                info,
            }),
            None => Datagram::Join { session, from },
        };
        self.socket.send(destination, &question);
        let pause = attempt.pause.min(attempt.patience);
        (attempt.due, attempt.patience) = (Instant::now() + pause, attempt.patience - pause);
        attempt.waited += pause;
        attempt.pause = (2 * attempt.pause).min(port.config.tick());
        Ok(())
    }

    fn fail(&self, dial: Dial, error: Error) {
        self.tell(dial.worker, Notice::Unconnected { dial: dial.id, error });
    }

    /// A peer that answers is alive, and the dials to it are only waiting their turn there.
    pub(super) fn heard_from(&mut self, session: u64, role: Role) {
        if let Some(contact) =
            self.dials.in_flight.get(&(session, role)).map(|it| it.dial.to.contact)
        {
            let patience = self.adapter.port.config.patience();
            self.dials.in_flight_to(contact).for_each(|attempt| attempt.patience = patience);
        }
    }

    pub(super) fn accepted(&mut self, session: u64, theirs: PairInfo) {
        self.heard_from(session, Role::Origin);
        let Some(Attempt {
            dial,
            offer: Some((rc, info)),
            destination: Some(peer),
            began,
            waited,
            ..
        }) = self.dials.in_flight.remove(&(session, Role::Origin))
        else {
            return;
        };
        let Some(worker) = self.workers.get(&dial.worker).cloned() else { return };
        let (workers, sharing) = ((dial.worker, dial.to.worker), rc.sharing.clone());
        self.sessions.insert(session, Role::Origin, Session { workers, info, peer, sharing });

        let (connecting, peer) = (worker.connecting.lock(), dial.to.contact.address);
        let opened = self.adapter.connect(&rc.pair, &peer, &info, &theirs).map(|()| {
            // Until now the target's probes went unanswered. If this process was stopped, it has given up.
            if !dial.was_late && began.elapsed() > waited + self.adapter.port.config.timeout / 8 {
                self.dials.waiting.push_front(Dial { was_late: true, ..dial });
                return false;
            }
            worker.post(Notice::Opened { dial: Some(dial.id), rc, session, peer, info: theirs })
        });
        drop(connecting);
        if opened != Ok(true) {
            self.end(session, Role::Origin, Some(HangupReason::Unused));
        }
        if let Err(error) = opened {
            self.fail(dial, error);
        }
    }

    pub(super) fn joined(&mut self, session: u64, allowed: bool) {
        self.heard_from(session, Role::Target);
        match self.sessions.get(session, Role::Target).filter(|_| allowed) {
            Some(&Session { info: PairInfo { number, .. }, .. }) => {
                if let Some(Attempt { dial, .. }) =
                    self.dials.in_flight.remove(&(session, Role::Target))
                {
                    self.tell(dial.worker, Notice::Joined { dial, number, session });
                }
            }
            None => self.dials.restart(session, Role::Target),
        }
    }

    pub(super) fn refused(&mut self, session: u64, reason: &str) {
        self.heard_from(session, Role::Origin);
        if let Some(Attempt { dial, .. }) = self.dials.in_flight.remove(&(session, Role::Origin)) {
            let (port, peer) = (&self.adapter.port, dial.to.contact.address);
            let message = format!("{peer} refused a connection from {port}: {reason}");
            self.fail(dial, Error::new(ErrorKind::Unreachable, message));
        }
    }

    fn withdraw(&mut self, session: u64, attempt: &Attempt) {
        if let (Some(_), Some(peer)) = (&attempt.offer, &attempt.destination) {
            let (to, why) = (Role::Target, HangupReason::Unused);
            self.socket.send(peer, &Datagram::Hangup { session, to, why });
        }
    }

    /// Withdraws a request, and has its dial start anew.
    pub(super) fn take_back_request(&mut self, session: u64) {
        if let Some(attempt) = self.dials.in_flight.remove(&(session, Role::Origin)) {
            self.withdraw(session, &attempt);
            self.dials.waiting.push_front(attempt.dial);
        }
    }

    /// Gives up one of a worker's dials, or all.
    pub(super) fn cancel(&mut self, worker: u64, id: Option<DialId>) {
        let is_meant = |dial: &Dial| dial.worker == worker && id.is_none_or(|id| id == dial.id);
        self.dials.waiting.retain(|dial| !is_meant(dial));
        let cancelled: Vec<_> =
            self.dials.in_flight.extract_if(|_, it| is_meant(&it.dial)).collect();
        for ((session, _), attempt) in cancelled {
            self.withdraw(session, &attempt);
        }
    }
}
