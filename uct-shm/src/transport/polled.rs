//! The links that `progress` looks at. All others are parked behind the doorbell, and cost nothing.

use std::sync::atomic::AtomicU64;

use uct_core::Table;

use crate::{
    attention::Parking,
    link::{Link, Polling},
};

/// Which links a sweep parks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sweep {
    /// Those that had no news since the last one.
    Idle,
    All,
}

/// The ids of the links that aren't [`Polling::Parked`].
#[derive(Debug)]
pub(super) struct Polled<K>(Vec<K>);

impl<K> Default for Polled<K> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: Copy + Eq + Into<usize>> Polled<K> {
    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// Starts to poll a link.
    pub(super) fn add<const ORIGIN: bool>(&mut self, id: K, link: &mut Link<ORIGIN>) {
        if std::mem::replace(&mut link.polling, Polling::Busy) == Polling::Parked {
            self.0.push(id);
        }
    }

    /// Forgets a link that is going away. Only those after it in the list change places.
    pub(super) fn remove<const ORIGIN: bool>(&mut self, id: K, link: &Link<ORIGIN>) {
        if link.polling != Polling::Parked
            && let Some(index) = self.0.iter().rposition(|&polled| polled == id)
        {
            self.0.swap_remove(index);
        }
    }

    /// The last link before `*index` that has news. Walking backwards lets the caller remove it.
    #[inline(always)]
    pub(super) fn next_with_news<const ORIGIN: bool>(
        &self,
        index: &mut usize,
        links: &Table<K, Link<ORIGIN>>,
    ) -> Option<K> {
        while *index > 0 {
            *index -= 1;
            let id = *self.0.get(*index)?;
            if links.get(id).is_some_and(Link::has_news) {
                return Some(id);
            }
        }
        None
    }

    #[inline(always)]
    pub(super) fn signs<const ORIGIN: bool>(
        &self,
        links: &Table<K, Link<ORIGIN>>,
        mut each: impl FnMut(&AtomicU64, u64),
    ) {
        self.0.iter().filter_map(|&id| links.get(id)).for_each(|link| link.signs(&mut each));
    }

    /// The first half of a sweep, before the barrier.
    pub(super) fn park<const ORIGIN: bool>(
        &self,
        links: &mut Table<K, Link<ORIGIN>>,
        which: Sweep,
        parking: &mut Parking,
    ) {
        for &id in &self.0 {
            let Some(link) = links.get_mut(id) else { continue };
            if (which == Sweep::All || link.polling == Polling::Idle) && !link.has_any_news() {
                link.park(parking);
                link.polling = Polling::Parked;
            } else {
                link.polling = Polling::Idle;
            }
        }
    }

    /// The second half: a link stays if news came in before the peer could know that it is parked.
    pub(super) fn settle<const ORIGIN: bool>(&mut self, links: &mut Table<K, Link<ORIGIN>>) {
        self.0.retain(|&id| {
            links.get_mut(id).is_some_and(|link| {
                if link.polling == Polling::Parked && link.has_any_news() {
                    link.polling = Polling::Busy;
                }
                link.polling != Polling::Parked
            })
        });
    }
}
