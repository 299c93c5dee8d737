//! An endpoint's life: open, closing, failing, ended. Its connection's life is another.
//!
//! The side that dialled ends a connection, unless the other may be using it for replies. Then it says
//! goodbye and *lingers*, until the other has had its records acknowledged and drops the connection.
//! An endpoint that was using that one dials when it is next used.

use uct_core::{ConnId, ErrorKind, Route};

use super::{CloseMode, Env, Ep, FlushMode, Waiter};
use crate::{
    error::{Error, Result},
    ids::PeerId,
    link::{Lane, LaneState, Parting},
    protocol::{Association, Left, Resources},
    request::RequestId,
    trace,
    wire::{Identity, Pairing},
};

pub(crate) type FailureHook = Box<dyn FnOnce(Error) + Send>;

pub(super) enum Life {
    Open,
    /// Takes nothing new, and ends when what it has is flushed.
    Closing,
    /// Its first error is in, and it is torn down when next advanced.
    Failing(Error),
    /// `clean` if it was closed, from either side, with nothing lost.
    Ended {
        error: Error,
        clean: bool,
    },
}

pub(crate) enum Notice {
    Ended(ConnId),
    /// The offers that came to this entry may have more to be read, or nothing more.
    Reading(ConnId),
    /// This reader's association is over.
    ReaderUnused(ConnId),
    /// A connection that a peer made is over. `peer` is `None` if it never said hello.
    PeerGone {
        conn: ConnId,
        iface: usize,
        route: Route,
        peer: Option<(PeerId, Identity)>,
        reason: Error,
    },
}

fn is_by_ticket(association: &Association) -> bool {
    association.peer().is_some_and(|peer| matches!(peer.pairing, Pairing::Ticket(_)))
}

impl Ep {
    pub(crate) fn is_alive(&self) -> bool {
        matches!(self.life, Life::Open | Life::Closing)
    }

    /// Whether it takes new operations.
    #[inline]
    pub(crate) fn check_open(&self) -> Result<()> {
        match &self.life {
            Life::Open => Ok(()),
            Life::Closing => Err(self.named(Self::closed())),
            Life::Failing(error) | Life::Ended { error, .. } => Err(error.clone()),
        }
    }

    /// Why it has ended, or is about to.
    pub(crate) fn failure(&self) -> Option<Error> {
        self.check_open().err().filter(|_| !self.is_alive())
    }

    /// Why the connection that it began on has gone.
    pub(crate) fn departed(&self) -> Option<&Error> {
        self.departed.as_ref()
    }

    #[cold]
    pub(super) fn closed() -> Error {
        Error::new(ErrorKind::Closed, "it has been closed")
    }

    fn named(&self, error: Error) -> Error {
        match self.id.filter(|&id| error.endpoint() != Some(id)) {
            Some(id) => error.ending(id),
            None => error,
        }
    }

    /// Fails the endpoint for good, unless it has failed already.
    #[cold]
    pub(crate) fn fail(&mut self, error: Error) {
        let broken = self.paths.lanes.iter().position(Lane::is_broken);
        if let Some(link) = broken.and_then(|lane| self.paths.link_on(lane)) {
            link.fail(error.clone());
        }
        if self.is_alive() {
            self.life = Life::Failing(self.named(error));
            self.close_routes();
        }
    }

    /// Fails the endpoint, and stops listening to the lane that is to blame.
    #[cold]
    pub(crate) fn fail_on_lane(&mut self, lane: usize, error: Error) {
        self.paths.lanes[lane].leave(&error);
        if let Some(link) = self.paths.link_on(lane) {
            link.fail(error.clone());
        }
        self.fail(error);
    }

    /// Fails the endpoint and stops listening to its connections, so that no memory of a caller's is
    /// touched again.
    #[cold]
    pub(crate) fn abort(&mut self, error: Error) {
        let error = self.named(error);
        (0..self.paths.lanes.len()).for_each(|lane| self.fail_on_lane(lane, error.clone()));
        if let Some(association) = self.paths.association_mut() {
            association.link.fail(error.clone());
            association.break_seal();
        }
        self.fail(error);
    }

    /// What a flush of an endpoint that has ended comes to.
    pub(super) fn outcome(&self) -> Result<()> {
        match &self.life {
            Life::Ended { error, clean: false } => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// The caller advances the endpoint next.
    pub(crate) fn close(
        &mut self,
        mode: CloseMode,
        request: Option<RequestId>,
        res: &mut Resources,
    ) {
        if let Life::Open = self.life {
            self.life = Life::Closing;
            self.close_routes();
        }
        if mode == CloseMode::Leave && self.is_alive() {
            self.leave(Left::Endpoint, res);
        }
        let mode = if mode == CloseMode::Flush { FlushMode::Remote } else { FlushMode::Cancel };
        self.flush(mode, Waiter::Close(request), res);
    }

    /// Sends off what has been written, and a goodbye, ahead of an end that doesn't wait.
    pub(crate) fn leave(&mut self, left: Left, res: &mut Resources) {
        self.parting = Parting::Deliver;
        self.note_cut_stream();
        let Some(association) = self.paths.association_mut() else { return };
        match (association.is_dialled(), left) {
            (false, Left::Worker) if !is_by_ticket(association) => {
                association.owe_acknowledgement()
            }
            _ => association.owe_goodbye(left),
        }
        association.link.resume();
        // A failure is the link's news.
        let _ = association
            .serve(res)
            .and_then(|()| association.link.push(&mut res.ifaces, &mut res.requests));
    }

    /// So that a goodbye doesn't pass for the end of a stream whose last bytes are still here.
    fn note_cut_stream(&mut self) {
        if let Some(association) = self.paths.association_mut() {
            association.cuts_stream |= self.queue.operations().any(|(op, _)| op.has_stream_bytes());
        }
    }

    /// Says whether the last handle has gone. If so, the endpoint finishes what it has, and is then forgotten.
    pub(crate) fn orphan(&mut self, res: &mut Resources) -> bool {
        let is_orphan = self.has_handles && self.flags.handles() == 0;
        if is_orphan {
            self.has_handles = false;
            self.close(CloseMode::Flush, None, res);
        }
        is_orphan
    }

    #[inline]
    pub(crate) fn is_forgettable(&self) -> bool {
        !self.has_handles
            && self.paths.association().is_none()
            && !self.is_alive()
            && self.paths.lanes.are_released()
    }

    pub(crate) fn set_failure_hook(&mut self, hook: FailureHook) -> Option<FailureHook> {
        self.on_failure.replace(hook)
    }

    /// Of an endpoint that has ended: why, its hook, and whether that is to be run.
    pub(crate) fn take_report(&mut self) -> Option<(Error, Option<FailureHook>, bool)> {
        let Life::Ended { error, .. } = &self.life else { return None };
        // Only the worker had a handle to it, for replies, and has dropped that because the peer left.
        let departed = self.departed.clone().filter(|_| !self.has_handles).map(|it| self.named(it));
        let error = departed.unwrap_or_else(|| error.clone());
        let is_failure = !matches!(error.kind(), ErrorKind::Closed | ErrorKind::Cancelled);
        Some((error, self.on_failure.take(), is_failure))
    }

    /// Acts on what has happened to the connections.
    #[cold]
    pub(super) fn take_news(&mut self, env: &mut Env) {
        let is_begun = self.queue.operations().next().is_some_and(|(op, _)| op.begun);
        let awaits_peer =
            matches!(self.life, Life::Closing) && self.queue.is_empty() && !self.paths.is_settled();
        let has_closed = matches!(self.life, Life::Ended { clean: true, .. });
        if let Some(association) = self.paths.association_mut() {
            let refusal = association.take_refusal();
            // What was refused is then its hello, so the peer will never hear its goodbye.
            if let Some(error) = refusal.as_ref().filter(|_| has_closed && association.is_dialled())
            {
                association.link.fail(error.clone());
            }
            let (left, error) = (association.peer_left(), association.link.error().cloned());
            // Both ends are closing, and the other serves this one until it has said goodbye too.
            if awaits_peer
                && is_by_ticket(association)
                && left == Some(Left::Endpoint)
                && refusal.is_none()
                && error.is_none()
            {
                return;
            }
            let ends_pair = is_by_ticket(association)
                || (left == Some(Left::Worker) && !association.is_dialled());
            let reason = left.map(Left::error).filter(|_| ends_pair || !association.is_dialled());
            let has_unfinished = is_begun
                || !association.is_settled()
                || association.offers() != (0, 0)
                || !association.link.has_departed(u64::MAX);
            let is_fatal = match error {
                Some(_) => ends_pair || association.is_dialled() || has_unfinished,
                None => ends_pair,
            };
            if let Some(error) = refusal.or(reason.or(error).filter(|_| is_fatal)) {
                self.fail(error);
            }
        }
        if self.is_alive() {
            self.finish_incoming(is_begun, env);
            let outcome = self.paths.rewire(env);
            self.note_wiring(outcome);
        }
    }

    /// Lets go of a connection that the peer made, once that has gone or is to go.
    fn finish_incoming(&mut self, is_begun: bool, env: &mut Env) {
        let is_draining = self.paths.is_draining();
        let Some(association) = self.paths.association_mut().filter(|it| !it.is_dialled()) else {
            return;
        };
        if association.link.error().is_none()
            && (!is_draining
                || is_begun
                || association.owes(&env.res.store)
                || !association.has_delivered(&mut env.res))
        {
            return;
        }
        self.departed = self.end_association(env);
        if self.id.is_none() {
            return self.fail(Self::closed());
        }
        self.flushes.forget_records();
        self.paths.lanes.take_over_messages();
        // Only a connection of its own would tell a hook or a read that the peer has gone.
        let has_hook = self.on_failure.is_some() && self.flags.handles() > 1;
        if !self.queue.is_empty() || has_hook || env.res.streams.has_receives(self.paths.pair()) {
            self.wire_up(env);
        }
    }

    /// Ends the association, and returns why. The engine has the transport drop an incoming connection.
    fn end_association(&mut self, env: &mut Env) -> Option<Error> {
        let association = self.paths.detach()?;
        let link = &association.link;
        let reason = association.peer_left().map(Left::error).or(link.error().cloned());
        let reason = reason.or(self.check_open().err()).unwrap_or_else(Self::closed);
        if !association.is_dialled() {
            let peer = association.peer().map(|peer| (peer.id, peer.identity.clone()));
            let (conn, iface, route) = (link.conn(), link.iface(), link.route());
            env.notices.push(Notice::PeerGone { conn, iface, route, peer, reason: reason.clone() });
        }
        association.end(&reason, &mut env.res);
        env.notices.extend(self.paths.take_reader().map(Notice::ReaderUnused));
        Some(reason)
    }

    /// Takes an endpoint that is closing or has failed towards its end.
    #[cold]
    pub(super) fn advance_life(&mut self, env: &mut Env) {
        if self.paths.has_news() {
            self.take_news(env);
            if self.is_alive() {
                self.dispatch(env).unwrap_or_else(|error| self.fail(error));
                self.paths.serve(&mut env.res).unwrap_or_else(|error| self.fail(error));
            }
            self.flushes.finish(&self.paths, env);
        }
        if let (Life::Closing, Some(is_awaited)) = (&self.life, self.flushes.flushed_close()) {
            self.finish_close(is_awaited, env);
        }
        if let Life::Failing(error) = &self.life {
            self.tear_down(error.clone(), env);
        }
        if let Life::Ended { error, clean } = &self.life {
            self.release_connections(&error.clone(), *clean, env);
        }
    }

    /// Ends an endpoint whose close has flushed, once all that it sent has left.
    ///
    /// The endpoint outlasts the close while it has offers that nobody has taken. But a close that somebody
    /// waits for withdraws those on a listener's connection, whose other end is to hear of it. Receives
    /// that have matched an offer from that end get their data first.
    fn finish_close(&mut self, is_awaited: bool, env: &mut Env) {
        let has_ticket = self.paths.has_ticket();
        if let Some(association) = self.paths.association_mut() {
            let (unanswered, pulled) = association.offers();
            if pulled > 0
                || !association.link.has_departed(u64::MAX)
                || (has_ticket && !association.is_introduced())
                || (is_by_ticket(association) && association.awaits_pulls_taken_so_far())
            {
                return;
            }
            self.flushes.await_peer = is_awaited && is_by_ticket(association);
            if unanswered > 0 && !self.flushes.await_peer {
                return self.flushes.end_closes_early(env);
            }
            // A connection that the peer made is dropped with what is on its way.
            if !association.is_dialled() && !association.has_delivered(&mut env.res) {
                return;
            }
        }
        self.fail(Self::closed());
        self.leave(Left::Endpoint, &mut env.res);
    }

    fn tear_down(&mut self, error: Error, env: &mut Env) {
        let kind = error.kind();
        let is_leaving = kind == ErrorKind::Cancelled && self.trusts_departures;
        let lost = self.queue.operations().next().is_some()
            || self.paths.association().is_some_and(|it| it.would_lose_operations(is_leaving))
            || self.paths.lanes.iter().any(Lane::would_lose_operations)
            || (kind == ErrorKind::PeerLost && self.flags.has_unflushed_stores());
        let clean = !lost && matches!(kind, ErrorKind::Closed | ErrorKind::PeerClosed);
        if self.id.is_some() {
            trace::event!(DEBUG, %error, lost, "endpoint ended");
        }
        if lost {
            env.flushes.record_loss(error.clone());
        }
        self.life = Life::Ended { error: error.clone(), clean };
        env.notices.push(Notice::Ended(self.paths.conn()));

        self.note_cut_stream();
        let (outcome, requests) = (self.outcome(), &mut env.res.requests);
        self.flushes.abandon(&outcome);
        self.queue.abandon(&error, requests, |waiter| {
            self.flushes.after_release(waiter, outcome.clone())
        });
        let Some(association) = self.paths.association_mut() else { return };
        association.abandon(&error, requests);
        if association.is_dialled() {
            return;
        }
        if is_by_ticket(association)
            && self.parting == Parting::Abandon
            && association.peer_left().is_none()
        {
            association.link.fail(error);
        } else if association.link.error().is_none() && self.id.is_some() {
            self.leave(Left::Endpoint, &mut env.res);
        }
    }

    /// Lets go of the connections of an endpoint that has ended, each as soon as it may.
    fn release_connections(&mut self, error: &Error, clean: bool, env: &mut Env) {
        let is_up = |it: &&Association| it.link.error().is_none() && it.peer_left().is_none();
        let may_linger =
            clean && self.parting == Parting::Deliver && !env.res.ifaces.is_shutting_down();
        let kept = self
            .paths
            .association()
            .filter(is_up)
            .filter(|it| !it.is_dialled() || (may_linger && it.is_two_way()));
        let kept_lane = kept.filter(|it| it.is_dialled()).and(self.paths.lanes.message_lane());
        let has_yet_to_hear = kept.is_some() && clean;
        if kept.is_none() {
            self.end_association(env);
        }
        let Resources { ifaces, requests, .. } = &mut env.res;
        self.paths.lanes.disconnect((error, self.parting), kept_lane, ifaces, requests);
        let mut lanes = self.paths.lanes.iter().enumerate();
        if lanes.all(|(index, lane)| lane.state() == LaneState::Gone || Some(index) == kept_lane) {
            self.flushes.finish_after_release(has_yet_to_hear, env);
        }
    }
}
