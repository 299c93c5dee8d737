//! The queue behind `pending_add`.

use std::collections::{HashSet, VecDeque};

use crate::{Events, Route};

/// Routes that wait for room, first come first served.
#[derive(Debug, Default)]
pub struct PendingQueue {
    order: VecDeque<Route>,
    members: HashSet<Route>,
}

impl PendingQueue {
    /// Queues a route, unless it is queued already.
    pub fn add(&mut self, route: Route) {
        if self.members.insert(route) {
            self.order.push_back(route);
        }
    }

    /// Removes a route, if it is queued.
    pub fn purge(&mut self, route: Route) {
        if self.members.remove(&route) {
            self.order.retain(|queued| *queued != route);
        }
    }

    /// Whether no route waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    /// The waiting routes, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = Route> + '_ {
        self.order.iter().copied()
    }

    /// Resumes the routes that have room, oldest first, and returns how many those were.
    pub fn dispatch(
        &mut self,
        events: &mut dyn Events,
        mut has_room: impl FnMut(Route) -> bool,
    ) -> usize {
        let before = self.order.len();
        self.order.retain(|&route| {
            let resumes = has_room(route);
            if resumes {
                self.members.remove(&route);
                events.resumed(route);
            }
            !resumes
        });
        before - self.order.len()
    }
}
