//! An origin and a target: opening them, waiting for them, and connecting them.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{
    Event, Fixture,
    audit::Phase,
    side::{Rest, Side},
};
use crate::{
    Capabilities, Clock, ConnId, Connect, Disconnect, Domain, Error, InboundId, Pages, Result,
    Route, SystemClock,
};

/// How many idle turns pass between naps. A transport may look at slow things only now and then.
const TURNS_PER_NAP: usize = 64;
const NAP: Duration = Duration::from_micros(100);

/// Who takes turns during a wait. With loopback it is always the one interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Who {
    Both,
    Origin,
    Target,
}

impl Who {
    /// The side that has this end of a connection.
    pub(super) fn at(route: Route) -> Self {
        match route {
            Route::Outgoing(_) => Self::Origin,
            Route::Incoming(_) => Self::Target,
        }
    }
}

pub(super) struct Pair {
    pub(super) origin: Side,
    /// `None` if the origin is its own peer.
    target: Option<Side>,
    pub(super) offers: Capabilities,
    pub(super) fixture: Fixture,
    pub(super) address: Vec<u8>,
    clock: Arc<dyn Clock>,
    pub(super) serial: u64,
    /// After the sides, so that lent memory outlives them even when a test panics.
    pub(super) lent: Vec<Arc<Pages>>,
}

impl Pair {
    pub(super) fn new(fixture: &Fixture) -> Self {
        let mut pair = Self::looped(fixture);
        if !pair.offers.loopback {
            pair.fixture = fixture.clone();
            let target = pair.open(&*fixture.target);
            pair.address = target.transport().address();
            pair.target = Some(target);
        }
        pair
    }

    /// An interface that is its own peer.
    pub(super) fn looped(fixture: &Fixture) -> Self {
        let clock = fixture.clock.clone().unwrap_or_else(|| Arc::new(SystemClock));
        let origin = Side::open(&*fixture.origin, clock.clone());
        Self {
            offers: origin.transport().capabilities(),
            address: origin.transport().address(),
            origin,
            target: None,
            fixture: Fixture { target: fixture.origin.clone(), ..fixture.clone() },
            clock,
            serial: 0,
            lent: Vec::new(),
        }
    }

    /// A pair whose sides sleep whenever they can.
    pub(super) fn sleepy(fixture: &Fixture) -> Self {
        let mut pair = Self::new(fixture);
        pair.origin.rest = Rest::Drowsy;
        pair.target().rest = Rest::Drowsy;
        pair
    }

    /// Opens one more interface.
    pub(super) fn open(&self, domain: &dyn Domain) -> Side {
        Side::open(domain, self.clock.clone())
    }

    pub(super) fn target(&mut self) -> &mut Side {
        self.target.as_mut().unwrap_or(&mut self.origin)
    }

    /// The side that has this end of a connection.
    pub(super) fn side(&mut self, route: Route) -> &mut Side {
        if Who::at(route) == Who::Origin { &mut self.origin } else { self.target() }
    }

    /// The origin and the target, if they are two and in real time, so that each can have a thread.
    pub(super) fn split(&mut self) -> Option<(&mut Side, &mut Side)> {
        let target = self.target.as_mut().filter(|_| self.fixture.clock.is_none())?;
        Some((&mut self.origin, target))
    }

    /// Makes the origin the target, and the target the origin.
    pub(super) fn swap(&mut self) {
        if let Some(target) = &mut self.target {
            std::mem::swap(&mut self.origin, target);
            std::mem::swap(&mut self.fixture.origin, &mut self.fixture.target);
            self.address = target.transport().address();
        }
    }

    /// Gives turns until `poll`, which is asked after each, yields something.
    #[track_caller]
    pub(super) fn wait_for<R>(
        &mut self,
        who: Who,
        what: &str,
        poll: impl FnMut(&mut Self) -> Option<R>,
    ) -> R {
        let Some(found) = self.drive(who, self.fixture.patience, poll) else {
            let (origin, target) = (self.origin.summary(), self.target().summary());
            panic!("gave up waiting for {what}\norigin: {origin}\ntarget: {target}");
        };
        found
    }

    #[track_caller]
    pub(super) fn wait(&mut self, who: Who, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        self.wait_for(who, what, |pair| done(pair).then_some(()));
    }

    /// Gives turns for the quiet time, so that what must not be reported has its chance.
    pub(super) fn linger(&mut self, who: Who) {
        self.drive(who, self.fixture.quiet_time, |_| None::<()>);
    }

    fn drive<R>(
        &mut self,
        who: Who,
        limit: Duration,
        mut poll: impl FnMut(&mut Self) -> Option<R>,
    ) -> Option<R> {
        let deadline = self.clock.now() + limit;
        // A virtual clock stands still while a transport spins.
        let real_deadline = Instant::now() + limit.max(self.fixture.patience);
        let (mut idle_turns, mut late_turns) = (0, 0);
        if let found @ Some(_) = poll(self) {
            return found;
        }
        // Some turns come after the deadline, in case this thread was not running until then.
        while late_turns < TURNS_PER_NAP {
            for turn in [Who::Origin, Who::Target] {
                if who == Who::Both || who == turn {
                    let side = if turn == Who::Origin { &mut self.origin } else { self.target() };
                    idle_turns = if side.step() { 0 } else { idle_turns + 1 };
                    if let found @ Some(_) = poll(self) {
                        return found;
                    }
                }
            }
            if self.clock.now() >= deadline || Instant::now() >= real_deadline {
                late_turns += 1;
            } else if idle_turns >= 4 && self.clock.skip_idle_time(Some(deadline)) {
                idle_turns = 0;
            } else if idle_turns >= TURNS_PER_NAP {
                thread::sleep(NAP);
                idle_turns = 0;
            }
        }
        None
    }

    /// Starts a connection to the target, under the lowest id that is free.
    pub(super) fn start_connecting(&mut self) -> Result<ConnId> {
        let in_use = &self.origin.audit.conns;
        let conn = (0..).map(ConnId).find(|conn| !in_use.contains_key(conn)).expect("a free id");
        let phase = match self.origin.call().connect(conn, &self.address)? {
            Connect::Ready => Phase::Open,
            Connect::InProgress => Phase::Connecting,
        };
        self.origin.audit.conns.insert(conn, phase);
        self.origin.log.forget(Route::Outgoing(conn));
        Ok(conn)
    }

    #[track_caller]
    pub(super) fn finish_connecting(&mut self, conn: ConnId) {
        self.wait(Who::Both, "`connected`", |pair| pair.origin.audit.conns[&conn] == Phase::Open);
    }

    #[track_caller]
    pub(super) fn connect(&mut self) -> ConnId {
        let conn = self.start_connecting().expect("the origin connects to the target");
        self.finish_connecting(conn);
        conn
    }

    /// Disconnects, and waits for the release with no help from the target.
    #[track_caller]
    pub(super) fn disconnect(&mut self, conn: ConnId) {
        self.origin.audit.forget(Route::Outgoing(conn));
        if self.origin.call().disconnect(conn) == Disconnect::Draining {
            self.origin.audit.conns.insert(conn, Phase::Draining);
            self.wait(Who::Origin, "`released`", |pair| {
                !pair.origin.audit.conns.contains_key(&conn)
            });
        }
    }

    pub(super) fn evict(&mut self, inbound: InboundId) {
        self.target().call().evict(inbound);
        self.target().audit.forget(Route::Incoming(inbound));
    }

    /// Allows a connection to close or fail.
    pub(super) fn doom(&mut self, conn: ConnId) {
        self.origin.audit.doomed.insert(conn);
    }

    #[track_caller]
    pub(super) fn wait_until_ended(&mut self, conn: ConnId) -> Error {
        self.wait_for(Who::Both, "`closed` or `failed`", |pair| {
            match &pair.origin.audit.conns[&conn] {
                Phase::Ended(error) => Some(error.clone()),
                _ => None,
            }
        })
    }

    #[track_caller]
    pub(super) fn wait_until_lost(&mut self, inbound: InboundId) {
        self.wait(Who::Both, "`lost`", |pair| !pair.target().audit.inbounds.contains(&inbound));
    }

    /// Whether the origin has been told this.
    pub(super) fn origin_heard(&self, event: &Event) -> bool {
        self.origin.log.events().contains(event)
    }

    /// Repeats `attempt`, which yields `None` for "full", whenever `pending_add` says to.
    #[track_caller]
    pub(super) fn retry<R>(
        &mut self,
        route: Route,
        mut attempt: impl FnMut(&mut Side) -> Result<Option<R>>,
    ) -> Result<R> {
        self.wait_for(Who::Both, "room", |pair| pair.side(route).attempt(route, &mut attempt))
    }
}
