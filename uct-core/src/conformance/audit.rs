//! The rules that hold for every report, whatever the test.

use std::collections::{BTreeMap, BTreeSet};

use super::Event;
use crate::{ConnId, Error, ErrorKind, InboundId, Route, Token};

/// Where an outgoing connection stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Connecting,
    Open,
    /// Closed, with the kind `PeerClosed`, or failed.
    Ended(Error),
    Draining,
}

/// What a token was given to, and so how it must be reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Work {
    ZeroCopy(ConnId),
    Fetch(ConnId),
    Flush(ConnId),
    IfaceFlush,
}

impl Work {
    fn conn(self) -> Option<ConnId> {
        match self {
            Self::ZeroCopy(conn) | Self::Fetch(conn) | Self::Flush(conn) => Some(conn),
            Self::IfaceFlush => None,
        }
    }
}

/// What one transport has been asked to do, and may therefore report.
#[derive(Debug, Default)]
pub(super) struct Audit {
    pub(super) conns: BTreeMap<ConnId, Phase>,
    pub(super) inbounds: BTreeSet<InboundId>,
    /// The connections that the test is breaking.
    pub(super) doomed: BTreeSet<ConnId>,
    pub(super) pending: BTreeSet<Route>,
    /// Tokens not yet reported. They rise in the order of posting.
    pub(super) tokens: BTreeMap<Token, Work>,
}

impl Audit {
    /// Panics if the contract forbids this report now.
    pub(super) fn check(&mut self, event: &Event) {
        match (event, event.route()) {
            (Event::Accepted(inbound), _) => {
                assert!(self.inbounds.insert(*inbound), "{inbound:?} was accepted while in use");
                assert!(inbound.0 < 1 << 20, "{inbound:?} is too large to index a table");
            }
            (_, Some(Route::Incoming(inbound))) => assert!(
                self.inbounds.contains(&inbound),
                "{} names a connection that was never accepted, or is gone",
                event.summary()
            ),
            (_, Some(Route::Outgoing(conn))) => match (self.conns.get(&conn), event) {
                (None, _) => panic!("{} names a connection that is gone", event.summary()),
                (Some(Phase::Draining), Event::Released(_)) => {}
                (_, Event::Released(_)) => panic!("{conn:?} was released, and was not draining"),
                (Some(Phase::Ended(_) | Phase::Draining), _) => return,
                (_, Event::Failed(..) | Event::Closed(_)) => {}
                (Some(phase), _) => assert_eq!(
                    *phase == Phase::Connecting,
                    matches!(event, Event::Connected(_)),
                    "{} came while the connection was {phase:?}",
                    event.summary()
                ),
            },
            (_, None) => {}
        }
        match *event {
            Event::Connected(conn) => _ = self.conns.insert(conn, Phase::Open),
            Event::Withdrawn(conn) => panic!("{conn:?} was withdrawn: run the kit with no faults"),
            Event::Closed(conn) => self.end(conn, Error::new(ErrorKind::PeerClosed, "closed")),
            Event::Failed(conn, ref error) => self.end(conn, error.clone()),
            Event::Released(conn) => _ = self.conns.remove(&conn),
            Event::Completed(conn, token) => {
                self.settle(token, &[Work::ZeroCopy(conn), Work::Flush(conn)]);
            }
            Event::Fetched(conn, token, _) => self.settle(token, &[Work::Fetch(conn)]),
            Event::IfaceFlushed(token) => self.settle(token, &[Work::IfaceFlush]),
            Event::Resumed(route) => {
                assert!(self.pending.remove(&route), "{route:?} resumed, and was not queued");
            }
            Event::Lost(inbound) => self.forget(Route::Incoming(inbound)),
            Event::Accepted(_)
            | Event::Acknowledged(..)
            | Event::Message(..)
            | Event::Reply(..) => {}
        }
    }

    /// Notes that a connection was closed or failed, which the test must have caused.
    pub(super) fn end(&mut self, conn: ConnId, error: Error) {
        assert!(self.doomed.contains(&conn), "{conn:?} ended for no reason: {error}");
        assert!(!error.to_string().is_empty(), "{conn:?} failed with no message");
        self.forget(Route::Outgoing(conn));
        self.conns.insert(conn, Phase::Ended(error));
    }

    /// Stops expecting anything of a route.
    pub(super) fn forget(&mut self, route: Route) {
        self.pending.remove(&route);
        match route {
            Route::Outgoing(conn) => {
                self.conns.remove(&conn);
                self.doomed.remove(&conn);
                self.tokens.retain(|_, work| work.conn() != Some(conn));
            }
            Route::Incoming(inbound) => _ = self.inbounds.remove(&inbound),
        }
    }

    /// Panics if a flush that has just finished left an earlier operation in its scope unreported.
    pub(super) fn flush_finished(&self, token: Token, flush: Work) {
        let overtaken = self.tokens.range(..token).find(|(_, work)| {
            matches!(work, Work::ZeroCopy(_) | Work::Fetch(_))
                && flush.conn().is_none_or(|conn| work.conn() == Some(conn))
        });
        assert_eq!(overtaken, None, "{flush:?} finished before an earlier operation was reported");
    }

    fn settle(&mut self, token: Token, fitting: &[Work]) {
        let Some(work) = self.tokens.remove(&token) else {
            panic!("{token:?} was reported twice, or without being in flight");
        };
        assert!(
            fitting.contains(&work),
            "the token of {work:?} was reported as one of {fitting:?}"
        );
        if matches!(work, Work::Flush(_) | Work::IfaceFlush) {
            self.flush_finished(token, work);
        }
    }
}
