//! Telling an endpoint's hook and its stream that it has ended, after all that its peer had sent.
//!
//! A worker may hear on its own connection that a peer has gone, while the peer's connection still
//! brings records. The news then waits until that one has ended too.

use std::{
    mem,
    time::{Duration, Instant},
};

use uct_core::{ConnId, ErrorKind};

use super::Engine;
use crate::{endpoint::FailureHook, error::Error, protocol::Pair, wire::WorkerId};

/// How long the connections of a peer that has gone may take to end. Then they are dropped.
const LONGEST_HOLD: Duration = Duration::from_secs(1);
/// The same for a peer that is only unreachable. It may well be alive, so its connections stay.
const UNREACHABLE_HOLD: Duration = Duration::from_millis(100);
/// How long a stream waits for a connection that has yet to be seen. It is also the most that the time between two
/// polls counts for, since a worker that computes or is stopped reads nothing.
const SILENCE: Duration = Duration::from_millis(20);
/// The most that it counts for if the second poll had work, and so may not have come to that peer's.
const BUSY: Duration = Duration::from_millis(1);
/// How often a poll asks the transports again, for a connection that is behind other work.
const MOST_ROUNDS: usize = 32;

/// The end of an endpoint, which the program has yet to hear of.
struct Report {
    pair: Pair,
    error: Error,
    hook: Option<FailureHook>,
    /// The peer whose own connections come first, if it may have some.
    worker: Option<WorkerId>,
    /// A hook or a stream waits for it, so nothing of the peer's may follow it.
    is_heard: bool,
    /// Whether that peer had a connection at the last look.
    is_connected: bool,
    looked_at: Instant,
    /// The time that counts. For a peer that has gone, it starts anew when `is_connected` changes.
    waited: Duration,
}

/// Whether an endpoint's error says that its peer has died or left, and isn't only unreachable.
pub(super) fn has_gone(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::PeerLost | ErrorKind::PeerClosed)
}

impl Report {
    /// Counts at most so much time, and says whether it has any left.
    fn is_patient(&mut self, now: Instant, most: Duration, is_connected: bool) -> bool {
        let passed = now - mem::replace(&mut self.looked_at, now);
        if !has_gone(&self.error) {
            self.waited += SILENCE.min(passed);
            return self.waited < if is_connected { UNREACHABLE_HOLD } else { SILENCE };
        }
        self.waited += most.min(passed);
        if mem::replace(&mut self.is_connected, is_connected) != is_connected {
            self.waited = Duration::ZERO;
        }
        self.waited < if is_connected { LONGEST_HOLD } else { SILENCE }
    }
}

#[derive(Default)]
pub(super) struct Reports {
    held: Vec<Report>,
    /// Some have come since the last look.
    are_new: bool,
}

impl Reports {
    pub(super) fn are_held(&self) -> bool {
        !self.held.is_empty()
    }

    pub(super) fn is_held_for(&self, pair: Pair) -> bool {
        self.held.iter().any(|it| it.pair == pair)
    }

    pub(super) fn next_look(&self) -> Option<Instant> {
        self.held.first().map(|it| if self.are_new { it.looked_at } else { it.looked_at + SILENCE })
    }
}

impl Engine {
    pub(super) fn report_end(&mut self, conn: ConnId) {
        let ep = &mut self.endpoints[conn.into()];
        let Some((error, mut hook, is_failure)) = ep.take_report() else { return };
        let (pair, res) = (ep.paths.pair(), &mut self.env.res);
        self.peers.tickets.remove(&conn).and_then(|ticket| res.invitations.remove(&ticket));
        if !is_failure {
            hook.take().into_iter().for_each(|hook| res.requests.callbacks.discard(hook));
        }
        let is_owner = res.streams.pairs.endpoint_of(pair) == Some(conn);
        let is_news_of_worker = is_owner
            && ep.paths.lanes.needs_messages()
            && matches!(pair, Pair::Nth(..))
            && (has_gone(&error) || error.kind() == ErrorKind::Unreachable);
        let report = Report {
            pair,
            worker: ep.paths.peer().map(|peer| peer.worker).filter(|_| is_news_of_worker),
            is_heard: res.streams.exists(pair) || hook.is_some(),
            error,
            hook,
            is_connected: false,
            looked_at: self.domains.clock.now(),
            waited: Duration::ZERO,
        };
        // A first read may be yet to come, and must see no end ahead of the bytes.
        let may_be_read = report.error.kind() == ErrorKind::PeerClosed;
        if (report.worker.is_some() && (report.is_heard || may_be_read))
            || (is_owner && self.is_behind_reads(&report))
        {
            self.reports.held.push(report);
            self.reports.are_new = true;
        } else {
            self.deliver(report, is_owner);
        }
    }

    /// Whether its hook would overtake a program that reads on from each read's callback.
    fn is_behind_reads(&mut self, report: &Report) -> bool {
        let res = &mut self.env.res;
        report.hook.is_some() && res.streams.is_being_read(report.pair, &mut res.requests)
    }

    /// Whether the peer may have written to its stream, on a connection that has yet to be seen.
    fn awaits_writer(&mut self, report: &Report) -> bool {
        let streams = &mut self.env.res.streams;
        report.worker.is_some()
            && match report.error.kind() {
                ErrorKind::Unreachable => streams.exists(report.pair),
                kind => kind == ErrorKind::PeerClosed && streams.awaits_writer(report.pair),
            }
    }

    fn deliver(&mut self, Report { pair, error, hook, .. }: Report, is_owner: bool) {
        let res = &mut self.env.res;
        if is_owner || res.streams.pairs.endpoint_of(pair).is_none() {
            if is_owner {
                res.streams.open(pair);
            }
            res.streams.end(pair, &error, &mut res.store, &mut res.requests);
        }
        if let Some(hook) = hook {
            res.inbox.after_messages(move || hook(error));
        }
    }

    /// Ends a poll that has had `work`, and says how much more there was.
    #[cold]
    pub(super) fn look_at_reports(&mut self, work: usize) -> usize {
        let more = if self.reports.are_new { self.gather_until_idle() } else { 0 };
        more + self.release_reports(if work + more > 0 { BUSY } else { SILENCE })
    }

    fn gather_until_idle(&mut self) -> usize {
        let mut work = 0;
        for _ in 0..MOST_ROUNDS {
            let found = self.gather(0..usize::MAX);
            self.advance_scheduled();
            work += found;
            if found == 0 {
                break;
            }
        }
        work
    }

    /// The time since the last look counts for at most `most`. It says how many it released.
    pub(super) fn release_reports(&mut self, most: Duration) -> usize {
        let (now, mut released) = (self.domains.clock.now(), 0);
        for mut report in mem::take(&mut self.reports).held {
            let worker = report.worker;
            let is_connected = worker.is_some_and(|it| self.peers.of_worker(it).next().is_some());
            let waits = report.is_patient(now, most, is_connected)
                && (is_connected || self.awaits_writer(&report));
            if !self.has_shut_down() && (waits || self.is_behind_reads(&report)) {
                self.reports.held.push(report);
                continue;
            }
            if let Some(worker) = worker.filter(|_| has_gone(&report.error) && report.is_heard) {
                for conn in Vec::from_iter(self.peers.of_worker(worker)) {
                    self.drop_connection(conn, report.error.clone());
                }
            }
            let has_owner = self.env.res.streams.pairs.endpoint_of(report.pair).is_some();
            self.deliver(report, has_owner);
            released += 1;
        }
        released
    }
}
