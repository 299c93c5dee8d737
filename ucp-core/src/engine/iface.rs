//! One transport of a worker, and the protocol for waiting until it has room.

use std::sync::Arc;

use uct_core::{
    AtomicKind, Capabilities, Domain, ErrorKind, MIN_MESSAGE, PendingAdd, Route, Transport, Width,
};

use crate::{Error, Result, context::label};

/// How often in a row "retry now" is obeyed before the retry is left to the next poll.
const RETRIES_AT_ONCE: usize = 4;

pub(super) struct Iface {
    pub(super) transport: Box<dyn Transport>,
    pub(super) caps: Capabilities,
    pub(super) domain: Arc<dyn Domain>,
    pub(super) domain_index: u8,
}

/// What a route that found no room is waiting for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Waiting {
    #[default]
    No,
    ForResume,
    ForNextPoll,
}

impl Iface {
    pub(super) fn new(
        domain_index: u8,
        domain: Arc<dyn Domain>,
        transport: Box<dyn Transport>,
    ) -> Result<Self> {
        let caps = transport.capabilities();
        let iface = Self { transport, caps, domain, domain_index };
        if (1..MIN_MESSAGE).contains(&iface.caps.max_message)
            || !(iface.has_messages() || iface.has_rma())
        {
            let message = format!("it must offer RMA, or messages of {MIN_MESSAGE} bytes or more");
            return Err(Error::new(ErrorKind::InvalidInput, message).about(iface.label()));
        }
        Ok(iface)
    }

    pub(super) fn has_messages(&self) -> bool {
        self.caps.max_message > 0
    }

    pub(super) fn has_rma(&self) -> bool {
        self.caps.max_buffered > 0
    }

    pub(super) fn has_atomics(&self) -> bool {
        self.caps.atomics.contains(AtomicKind::CompareSwap, Width::U64)
    }

    /// The length below which a reply isn't split.
    pub(super) fn shortest_piece(&self) -> usize {
        let Capabilities { min_piece, max_message, .. } = self.caps;
        if min_piece == 0 { max_message } else { min_piece.min(max_message) }
    }

    pub(super) fn label(&self) -> String {
        label(&*self.domain)
    }

    #[cold]
    pub(super) fn blame(&self, error: uct_core::Error) -> Error {
        Error::from(error).about(self.label())
    }

    /// Runs `post`, which answers `None` when the transport is full. If that is the result, `waiting`
    /// says until when.
    #[inline]
    pub(super) fn attempt<T>(
        &mut self,
        route: Route,
        waiting: &mut Waiting,
        mut post: impl FnMut(&mut dyn Transport) -> uct_core::Result<Option<T>>,
    ) -> Result<Option<T>> {
        for _ in 0..RETRIES_AT_ONCE {
            if let Some(posted) = post(&mut *self.transport).map_err(|error| self.blame(error))? {
                return Ok(Some(posted));
            }
            if self.transport.pending_add(route).map_err(|error| self.blame(error))?
                == PendingAdd::Queued
            {
                *waiting = Waiting::ForResume;
                return Ok(None);
            }
        }
        *waiting = Waiting::ForNextPoll;
        Ok(None)
    }
}

/// A post's outcome, in the form that [`Iface::attempt`] takes.
#[inline]
pub(super) fn accepted(post: uct_core::Post) -> Option<()> {
    (post == uct_core::Post::Accepted).then_some(())
}
