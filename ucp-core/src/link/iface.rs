//! A worker's transports, and the protocol for waiting until one has room.

use std::{mem, sync::Arc};

use uct_core::{
    AtomicKind, Capabilities, ConnId, Domain, ErrorKind, MIN_MESSAGE, PendingAdd, RECORD_ALIGN,
    Route, Setup, Transport, View, ViewMut, Width, os::SummonsWord,
};

use super::{prefetch::Prefetcher, room::Gathered, timer::Timer, watch::Watched};
use crate::{
    error::{Error, Result},
    memory::{Domains, label},
};

/// How often in a row "retry now" is obeyed before the retry is left to the next poll.
const RETRIES_AT_ONCE: usize = 4;

/// What is known of one transport.
pub(crate) struct Iface {
    pub(crate) caps: Capabilities,
    pub(crate) domain: Arc<dyn Domain>,
    pub(crate) domain_index: u8,
}

/// What a route that takes nothing now is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Waiting {
    No,
    ForResume,
    ForNextPoll,
    ForConnection,
}

pub(crate) struct Ifaces {
    list: Vec<Iface>,
    pub(crate) watched: Watched,
    pub(crate) prefetcher: Prefetcher,
    /// Domains whose interface didn't open, and why.
    pub(super) unopened: Vec<(Arc<dyn Domain>, Error)>,
    /// Endpoints to advance on the next poll: a transport kept answering "retry now", or their link
    /// is gathering records until then.
    deferred: Vec<ConnId>,
    /// Some of those wait for a transport.
    is_retrying: bool,
    /// Counts what transports have accepted, so that a poll can tell whether a retry got anywhere.
    posts: usize,
    /// Counts the polls that called every transport, from 1.
    polls: u64,
    is_shutting_down: bool,
    pub(super) spare: Vec<Gathered>,
    pub(crate) timer: Timer,
}

impl Iface {
    fn new(domain_index: u8, domain: Arc<dyn Domain>, caps: Capabilities) -> Result<Self> {
        let iface = Self { caps, domain, domain_index };
        let Capabilities { max_message, max_record, .. } = iface.caps;
        let complaint = if (1..MIN_MESSAGE).contains(&max_message)
            || !(iface.has_messages() || iface.has_rma())
        {
            format!("it must offer RMA, or messages of {MIN_MESSAGE} bytes or more")
        } else if (1..=MIN_MESSAGE).contains(&max_record) || max_record % RECORD_ALIGN != 0 {
            format!("its max_record must be a multiple of {RECORD_ALIGN} above {MIN_MESSAGE}")
        } else {
            return Ok(iface);
        };
        Err(Error::new(ErrorKind::InvalidInput, complaint).about(iface.label()))
    }

    pub(crate) fn has_messages(&self) -> bool {
        self.caps.max_message > 0
    }

    pub(crate) fn has_rma(&self) -> bool {
        self.caps.max_buffered > 0
    }

    pub(crate) fn has_atomics(&self) -> bool {
        self.caps.atomics.contains(AtomicKind::CompareSwap, Width::U64)
    }

    pub(crate) fn label(&self) -> String {
        label(&*self.domain)
    }

    #[cold]
    fn blame(&self, error: uct_core::Error) -> Error {
        Error::from(error).about(self.label())
    }
}

impl Ifaces {
    /// Opens an interface on every domain that lets it, and fails if none does, or a shortage leaves only loopback.
    pub(crate) fn open(domains: &Domains, setup: &Setup) -> Result<Self> {
        let (mut list, mut transports, mut unopened) = (Vec::new(), Vec::new(), Vec::new());
        for (index, domain) in (0..).zip(&domains.list) {
            match domain.open(setup) {
                Ok(transport) => {
                    list.push(Iface::new(index, domain.clone(), transport.capabilities())?);
                    transports.push(transport);
                }
                Err(error) => {
                    crate::trace::event!(WARN, device = label(&**domain), %error, "a worker goes without a device");
                    unopened.push((domain.clone(), Error::from(error)));
                }
            }
        }
        let is_alone = list.iter().all(|it| it.caps.loopback);
        let is_fatal = |error: &Error| {
            list.is_empty() || (is_alone && error.kind() == ErrorKind::OutOfResources)
        };
        if let Some((domain, error)) = unopened.iter().find(|it| is_fatal(&it.1)) {
            return Err(error.clone().about(label(&**domain)));
        }
        let (deferred, spare) = (Vec::new(), Vec::new());
        Ok(Self {
            list,
            watched: Watched::new(transports),
            prefetcher: Prefetcher::default(),
            unopened,
            deferred,
            is_retrying: false,
            posts: 0,
            polls: 1,
            is_shutting_down: false,
            spare,
            timer: Timer::default(),
        })
    }

    pub(crate) fn list(&self) -> &[Iface] {
        &self.list
    }

    /// The transports, in the order of [`list`](Self::list), or none.
    pub(crate) fn transports(&mut self) -> &mut Vec<Box<dyn Transport>> {
        self.watched.transports()
    }

    pub(crate) fn each(&self) -> impl Iterator<Item = (&Iface, &dyn Transport)> {
        self.list.iter().zip(self.watched.list().iter().map(|transport| &**transport))
    }

    pub(crate) fn summons_word(&self) -> Option<SummonsWord> {
        self.watched.list().iter().find_map(|transport| transport.summons_word())
    }

    pub(crate) fn summon(&self, (iface, route): (usize, Route)) {
        self.watched.list().get(iface).inspect(|transport| transport.summon(route));
    }

    pub(crate) fn transport(&mut self, iface: usize) -> Option<&mut (dyn Transport + 'static)> {
        self.transports().get_mut(iface).map(|transport| &mut **transport)
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.is_shutting_down
    }

    pub(crate) fn begin_shutdown(&mut self) {
        self.is_shutting_down = true;
    }

    pub(crate) fn posts(&self) -> usize {
        self.posts
    }

    pub(crate) fn polls(&self) -> u64 {
        self.polls
    }

    pub(crate) fn count_poll(&mut self) {
        self.polls += 1;
    }

    pub(crate) fn deferred(&self) -> usize {
        self.deferred.len()
    }

    pub(crate) fn is_retrying(&self) -> bool {
        self.is_retrying
    }

    /// Has the next poll advance an endpoint.
    #[inline]
    pub(super) fn defer(&mut self, conn: ConnId) {
        self.watched.dismiss();
        self.deferred.push(conn);
    }

    /// The same, for one that has more to do, so the worker mustn't sleep for long.
    pub(crate) fn retry(&mut self, conn: ConnId) {
        self.is_retrying = true;
        self.defer(conn);
    }

    /// Takes the endpoints that waited for this poll, in exchange for an empty vector.
    pub(crate) fn take_deferred(&mut self, empty: &mut Vec<ConnId>) {
        self.is_retrying = false;
        self.timer.release();
        mem::swap(&mut self.deferred, empty);
    }

    #[inline]
    pub(super) fn shelve(
        &mut self,
        to: (usize, Route),
        parts: (View<'_>, View<'_>),
    ) -> Option<u32> {
        self.watched.shelve(to, parts).inspect(|_| self.posts += 1)
    }

    /// As [`Transport::read_peer`]. It counts as a post, so a poll that has made one has worked.
    pub(crate) fn read_peer(
        &mut self,
        (iface, route): (usize, Route),
        from: u64,
        into: ViewMut<'_>,
    ) -> bool {
        self.posts += 1;
        self.transport(iface).is_some_and(|it| it.read_peer(route, from, into))
    }

    /// Runs `post`, which answers `None` when the route is full. If that is the result, `waiting` says
    /// until when, and `conn` is advanced then. During a poll nothing is tried.
    #[inline]
    pub(super) fn attempt<T>(
        &mut self,
        (iface, route, conn): (usize, Route, ConnId),
        waiting: &mut Waiting,
        mut post: impl FnMut(&mut dyn Transport) -> uct_core::Result<Option<T>>,
    ) -> Result<Option<T>> {
        if *waiting != Waiting::No {
            return Ok(None);
        }
        let Some(transport) = self.watched.transports().get_mut(iface) else { return Ok(None) };
        let blame = |error| self.list[iface].blame(error);
        for _ in 0..RETRIES_AT_ONCE {
            if let Some(posted) = post(&mut **transport).map_err(blame)? {
                self.posts += 1;
                return Ok(Some(posted));
            }
            if transport.pending_add(route).map_err(blame)? == PendingAdd::Queued {
                *waiting = Waiting::ForResume;
                return Ok(None);
            }
        }
        *waiting = Waiting::ForNextPoll;
        self.retry(conn);
        Ok(None)
    }
}

/// A post's outcome, in the form that `attempt` takes.
#[inline]
pub(crate) fn accepted(post: uct_core::Post) -> Option<()> {
    (post == uct_core::Post::Accepted).then_some(())
}
