//! A worker's links, and which of them `progress` looks at. All others are parked behind the
//! doorbell and cost nothing, even if they wait for room.

use std::time::{Duration, Instant};

use uct_core::{ConnId, InboundId, Lookout, Route, Table};

use crate::{
    link::{Link, Polling},
    poll_state::Parking,
};

/// How many looks at rings pass between two sweeps for idle ones: some 100 µs of spinning, which is
/// long beside the cost of parking a ring and taking it up again.
pub(super) const LOOKS_PER_SWEEP: usize = 1 << 16;
/// A look at more rings than this takes longer than the doorbell, so then a few newcomers bring a sweep.
const CROWD: usize = 96;
const LOOKS_PER_NEWCOMER: usize = LOOKS_PER_SWEEP / 32;
/// How long a spare chunk keeps its memory after its last payload.
const SPARE_KEPT: Duration = Duration::from_millis(10);

/// Which links a sweep parks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sweep {
    /// Those that had no news since the last one.
    Idle,
    All,
}

/// The links of both directions.
#[derive(Default)]
pub(super) struct ByRoute {
    pub(super) outgoing: Table<ConnId, Link>,
    pub(super) incoming: Table<InboundId, Link>,
}

impl ByRoute {
    #[inline]
    pub(super) fn get(&self, route: Route) -> Option<&Link> {
        match route {
            Route::Outgoing(conn) => self.outgoing.get(conn),
            Route::Incoming(id) => self.incoming.get(id),
        }
    }

    #[inline]
    pub(super) fn get_mut(&mut self, route: Route) -> Option<&mut Link> {
        match route {
            Route::Outgoing(conn) => self.outgoing.get_mut(conn),
            Route::Incoming(id) => self.incoming.get_mut(id),
        }
    }
}

#[derive(Default)]
pub(super) struct Links {
    pub(super) all: ByRoute,
    /// Those that aren't [`Polling::Parked`].
    polled: Vec<Route>,
    /// The looks at those since the last sweep. In a crowd, each newcomer counts as many.
    looks: usize,
    /// Those whose spare chunks may have memory, each with its mark at the last look.
    spares: Vec<(Route, u64)>,
    next_trim: Option<Instant>,
}

impl Links {
    pub(super) fn polled(&self) -> usize {
        self.polled.len()
    }

    pub(super) fn count_polls(&mut self, polls: u32) {
        self.looks += polls as usize * self.polled();
    }

    /// `polls` more have yet to be counted.
    pub(super) fn is_sweep_due(&self, polls: u32) -> bool {
        self.looks + polls as usize * self.polled() >= LOOKS_PER_SWEEP
    }

    /// Starts to poll a link, and says whether there is one.
    pub(super) fn unpark(&mut self, route: Route) -> bool {
        let Some(link) = self.all.get_mut(route) else { return false };
        link.has_any_news();
        if std::mem::replace(&mut link.polling, Polling::Busy) == Polling::Parked {
            self.polled.push(route);
            self.looks += if self.polled() > CROWD { LOOKS_PER_NEWCOMER } else { 0 };
        }
        true
    }

    /// The same for a lookout that is on duty, if the link is parked and the lookout can tell all its news.
    pub(super) fn unpark_for(&mut self, route: Route, lookout: &mut Lookout) -> bool {
        let is_fit = |link: &Link| link.polling == Polling::Parked && link.is_open();
        self.all.get(route).is_some_and(is_fit)
            && self.unpark(route)
            && self.all.get(route).inspect(|link| link.watch(lookout)).is_some()
    }

    /// Takes a link out. Only the polled ones after it change places.
    pub(super) fn remove(&mut self, route: Route) -> Option<Link> {
        let link = match route {
            Route::Outgoing(conn) => self.all.outgoing.remove(conn),
            Route::Incoming(id) => self.all.incoming.remove(id),
        }?;
        if link.polling != Polling::Parked
            && let Some(index) = self.polled.iter().rposition(|&polled| polled == route)
        {
            self.polled.swap_remove(index);
        }
        Some(link)
    }

    /// The route at a place among the polled ones.
    pub(super) fn polled_at(&self, index: usize) -> Option<Route> {
        self.polled.get(index).copied()
    }

    pub(super) fn watch(&self, lookout: &mut Lookout) {
        let links = self.polled.iter().filter_map(|&route| self.all.get(route));
        links.for_each(|link| link.watch(lookout));
    }

    /// Stops polling some links, except those that turn out to have news.
    #[cold]
    pub(super) fn sweep(&mut self, which: Sweep) {
        self.looks = 0;
        let mut parking = Parking::default();
        for &route in &self.polled {
            let Some(link) = self.all.get_mut(route) else { continue };
            if (which == Sweep::All || link.polling == Polling::Idle) && !link.has_any_news() {
                link.park(&mut parking);
            } else {
                link.polling = Polling::Idle;
            }
        }
        parking.finish();
        // A link stays if news came in before the peer could know that it is parked.
        self.polled.retain(|&route| {
            self.all.get_mut(route).is_some_and(|link| {
                if link.polling == Polling::Parked && link.has_any_news() {
                    link.polling = Polling::Busy;
                }
                link.polling != Polling::Parked
            })
        });
    }

    /// Notes that a link's spare chunk has come into use.
    pub(super) fn note_spare(&mut self, route: Route) {
        self.spares.push((route, 0));
    }

    pub(super) fn has_spares(&self) -> bool {
        !self.spares.is_empty()
    }

    /// Gives the memory of spare chunks back.
    #[cold]
    pub(super) fn trim(&mut self, which: Sweep) {
        let now = Instant::now();
        if which == Sweep::Idle && self.next_trim.is_some_and(|due| now < due) {
            return;
        }
        self.next_trim = Some(now + SPARE_KEPT);
        self.spares.retain_mut(|(route, last)| {
            let Some(link) = self.all.get_mut(*route) else { return false };
            let Some(mark) = link.spare_mark() else { return false };
            let is_busy = which == Sweep::Idle && std::mem::replace(last, mark) != mark;
            if !is_busy {
                link.trim();
            }
            is_busy
        });
    }
}
