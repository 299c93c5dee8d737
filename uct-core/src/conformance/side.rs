//! One transport, driven as a worker would drive it.
#![expect(unsafe_code, reason = "reads the words that a transport names to a lookout")]

use std::{
    os::fd::AsFd,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::{
    Recorder,
    audit::{Audit, Phase},
};
use crate::{
    Alarm, Arm, Clock, Domain, Header, Lookout, PendingAdd, Post, Result, Route, Setup, Transport,
    os,
};

/// How a side spends its idle time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rest {
    /// It calls `progress` all the time.
    Polling,
    /// It will arm at its next turn.
    Drowsy,
    /// It has armed, and gets no `progress` until it is woken. So a lost wake-up stalls the test.
    Asleep,
}

pub(super) struct Side {
    /// `None` once the test has shut it down.
    transport: Option<Box<dyn Transport>>,
    alarm: Alarm,
    lookout: Lookout,
    pub(super) rest: Rest,
    pub(super) log: Recorder,
    pub(super) audit: Audit,
}

impl Side {
    pub(super) fn open(domain: &dyn Domain, clock: Arc<dyn Clock>) -> Self {
        let setup = Setup::new(clock);
        Self {
            transport: Some(domain.open(&setup).expect("the domain opens an interface")),
            alarm: setup.alarm,
            lookout: Lookout::default(),
            rest: Rest::Polling,
            log: Recorder::default(),
            audit: Audit::default(),
        }
    }

    /// The transport, to look at.
    pub(super) fn transport(&self) -> &dyn Transport {
        self.transport.as_deref().expect("the side has not been shut down")
    }

    /// The transport, to call. Whoever makes a call is awake.
    pub(super) fn call(&mut self) -> &mut dyn Transport {
        self.lookout.dismiss();
        if self.rest == Rest::Asleep {
            self.rest = Rest::Drowsy;
        }
        self.transport.as_deref_mut().expect("the side has not been shut down")
    }

    pub(super) fn shut_down(&mut self) {
        self.lookout.dismiss();
        self.transport = None;
    }

    /// For after a `progress` that found nothing.
    pub(super) fn post_lookout(&mut self) {
        let transport = self.transport.as_deref_mut().expect("the side has not been shut down");
        self.lookout.post(|lookout| transport.watch(lookout));
    }

    /// Whether a worker would leave `progress` out now.
    pub(super) fn is_calm(&mut self) -> bool {
        // SAFETY: `call` and `shut_down` dismiss it.
        !self.alarm.is_raised() && unsafe { self.lookout.look(0) }.is_none()
    }

    /// Takes a turn, and says whether there was work.
    pub(super) fn step(&mut self) -> bool {
        if self.transport.is_none() {
            return false;
        }
        if self.rest == Rest::Drowsy && self.call().arm() == Arm::Armed {
            self.rest = Rest::Asleep;
        }
        (self.rest != Rest::Asleep || self.is_woken()) && self.progress()
    }

    /// Calls `progress` once, and audits what it reports.
    pub(super) fn progress(&mut self) -> bool {
        self.alarm.take();
        let (seen, fills) = (self.log.events().len(), self.log.fills());
        let mut log = std::mem::take(&mut self.log);
        let work = self.call().progress(&mut log);
        self.log = log;
        let fresh = &self.log.events()[seen..];
        assert!(work > 0 || fresh.is_empty(), "`progress` reported something and returned zero");
        fresh.iter().for_each(|event| self.audit.check(event));
        work > 0 || self.log.fills() > fills
    }

    pub(super) fn is_woken(&self) -> bool {
        let readable = |descriptor| os::sleep([descriptor], Some(Duration::ZERO));
        self.alarm.is_raised() || self.transport().descriptor().is_some_and(readable)
    }

    /// Gives turns until `poll` yields something, and really sleeps whenever the transport has armed.
    pub(super) fn block_on<R>(
        &mut self,
        patience: Duration,
        mut poll: impl FnMut(&mut Self) -> Option<R>,
    ) -> R {
        let deadline = Instant::now() + patience;
        loop {
            if let Some(found) = poll(self) {
                return found;
            }
            let left = deadline.saturating_duration_since(Instant::now());
            if self.rest == Rest::Asleep {
                let bell = self.alarm.bell().expect("there is a descriptor to spare");
                bell.silence();
                if !self.alarm.is_raised() {
                    let descriptor = self.transport().descriptor().unwrap_or(bell.as_fd());
                    os::sleep([bell.as_fd(), descriptor], Some(left));
                }
            }
            assert!(Instant::now() < deadline, "gave up waiting in a thread: {}", self.summary());
            if !self.step() && self.rest != Rest::Asleep {
                thread::yield_now();
            }
        }
    }

    /// Tries once to send a message or a reply, whichever goes out on `route`.
    pub(super) fn offer(&mut self, route: Route, header: Header, payload: &[u8]) -> Result<Post> {
        match route {
            Route::Outgoing(conn) => self.call().send(conn, header, payload.into()),
            Route::Incoming(inbound) => self.call().reply(inbound, header, payload.into()),
        }
    }

    pub(super) fn pending_add(&mut self, route: Route) -> Result<PendingAdd> {
        let outcome = self.call().pending_add(route)?;
        if outcome == PendingAdd::Queued {
            self.audit.pending.insert(route);
        }
        Ok(outcome)
    }

    /// Runs `attempt`, which yields `None` for "full", unless the route is waiting to be resumed.
    pub(super) fn attempt<R>(
        &mut self,
        route: Route,
        attempt: impl FnOnce(&mut Self) -> Result<Option<R>>,
    ) -> Option<Result<R>> {
        if let Route::Outgoing(conn) = route
            && let Some(Phase::Ended(error)) = self.audit.conns.get(&conn)
        {
            return Some(Err(error.clone()));
        }
        if self.audit.pending.contains(&route) {
            return None;
        }
        let outcome = attempt(self).transpose().or_else(|| self.pending_add(route).err().map(Err));
        if let (Route::Outgoing(conn), Some(Err(error))) = (route, &outcome) {
            self.audit.end(conn, error.clone());
        }
        outcome
    }

    /// The last reports, to explain a stall.
    pub(super) fn summary(&self) -> String {
        let events = self.log.events();
        let last: Vec<_> =
            events[events.len().saturating_sub(6)..].iter().map(|e| e.summary()).collect();
        format!("{:?}, queued for room {:?}, last reports {last:#?}", self.rest, self.audit.pending)
    }
}
