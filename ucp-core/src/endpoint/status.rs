//! What an endpoint is doing, and what it waits for.

use std::time::Duration;

use rustix::time::{ClockId, Timespec, clock_gettime};

use super::{Ep, Life, order::Path};
use crate::{
    link::{Lane, LaneState, Link},
    protocol::Resources,
};

/// The work of one endpoint.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Status {
    /// Operations and flushes that haven't gone out in full.
    pub queued: usize,
    /// The bytes of those.
    pub queued_bytes: usize,
    /// Bytes of records that the peer hasn't acknowledged. Only a flush asks it to.
    pub unacknowledged_bytes: u64,
    /// Gets, fetches, calls and zero-copy transfers that are in flight.
    pub in_flight: usize,
    /// Offers that haven't been sent in full.
    pub offers: usize,
    /// Flushes and closes that have started.
    pub flushes: usize,
    /// What the oldest of all these waits for, if there are any.
    pub waits_for: Option<&'static str>,
}

/// Since when an endpoint has been busy with nothing acknowledged.
#[derive(Default)]
pub(super) struct Age {
    /// What the peer had acknowledged by then, or `None` while it is idle.
    acknowledged: Option<u64>,
    since: Timespec,
}

impl Age {
    /// A few nanoseconds to read, and good to a tick of the scheduler.
    #[inline]
    fn now() -> Timespec {
        clock_gettime(ClockId::MonotonicCoarse)
    }

    #[inline]
    pub(super) fn update(&mut self, acknowledged: Option<u64>) {
        if std::mem::replace(&mut self.acknowledged, acknowledged) != acknowledged
            && acknowledged.is_some()
        {
            self.since = Self::now();
        }
    }
}

impl Ep {
    pub(crate) fn waited(&self) -> Duration {
        self.age.acknowledged.map_or(Duration::ZERO, |_| {
            (Age::now() - self.age.since).try_into().unwrap_or_default()
        })
    }

    /// Whether an operation that a flush would wait for has memory of its caller's.
    pub(crate) fn borrows(&self) -> bool {
        self.queue.operations().any(|(op, _)| op.request.is_some())
            || self.paths.association().is_some_and(|it| it.requester.awaited() > 0)
            || self.paths.lanes.iter().any(|lane| lane.in_flight() > 0)
    }

    /// Its link, if that waits for work of the peer's that needs none of its program: a reply, a flush, or room for
    /// RMA. With it comes a count that changes whenever the link moves.
    pub(crate) fn awaited_link(&self) -> Option<(&Link, u64)> {
        let association = self.paths.association()?;
        let (link, requester) = (&association.link, &association.requester);
        let is_awaited = requester.awaited() > 0
            || (self.flushes.have_started() && link.last_ordered() > link.acknowledged())
            || (link.lacks_room() && link.has_selected());
        is_awaited
            .then(|| (link, link.position() + link.acknowledged() + requester.received() as u64))
    }

    pub(crate) fn status(&self, res: &Resources) -> Status {
        let queued_bytes = self.queue.operations().map(|(op, _)| op.len()).sum();
        Status { queued_bytes, ..self.quick_status(res) }
    }

    /// All of that but the queued bytes, so it takes constant time.
    pub(crate) fn quick_status(&self, res: &Resources) -> Status {
        let association = self.paths.association().filter(|_| self.is_alive());
        let (unanswered, pulled) = association.map_or((0, 0), |it| it.offers());
        let replies = association.map_or(0, |it| it.requester.awaited());
        let calls = association.map_or(0, |it| it.calls());
        let on_devices: usize = self.paths.lanes.iter().map(Lane::in_flight).sum();
        let unacknowledged_bytes = association
            .map_or(0, |it| it.link.last_operation().saturating_sub(it.link.acknowledged()));
        let head = self.queue.operations().next();
        let path = head.and_then(|(op, key)| self.paths.pick(op, key, res).ok());
        let is_connecting = match path {
            Some(Path::Device(lane)) => self.paths.lanes[lane].state() != LaneState::Ready,
            path => path == Some(Path::Records) && association.is_none(),
        };
        let is_stalled = association.is_some_and(|it| it.link.is_stalled())
            || self.paths.lanes.iter().any(Lane::is_stalled);
        let lacks_credit = head.is_some_and(|it| it.1.is_none())
            && association.is_some_and(|it| it.lacks_credit());
        let reasons = [
            (
                matches!(self.life, Life::Ended { .. }) && self.flushes.len() > 0,
                "its device to let go of buffers",
            ),
            (!self.is_alive(), ""),
            (replies > 0, "a reply, which needs progress at the peer"),
            (is_connecting, "the connection"),
            (lacks_credit, "credit, which the peer gives as it takes messages"),
            (is_stalled, "room in the transport, which needs progress at the peer"),
            (
                unacknowledged_bytes > 0 && self.flushes.len() + self.queue.len() > 0,
                "an acknowledgement, which needs progress at the peer",
            ),
            (
                on_devices + self.flushes.len() + self.queue.len() > 0 && !self.paths.is_settled(),
                "its device",
            ),
            (calls > 0, "the response to a call"),
            (unanswered > 0, "a receive at the peer that matches an offer"),
            (pulled + self.queue.len() > 0, "progress here"),
        ];
        Status {
            queued: self.queue.len(),
            queued_bytes: 0,
            unacknowledged_bytes,
            in_flight: replies + calls + on_devices,
            offers: unanswered + pulled,
            flushes: self.flushes.len(),
            waits_for: reasons
                .into_iter()
                .find(|it| it.0)
                .map(|it| it.1)
                .filter(|it| !it.is_empty()),
        }
    }
}
