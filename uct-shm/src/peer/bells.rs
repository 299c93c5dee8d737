//! The bells of the few peers that were woken last. One for each peer would double its cost.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use crate::{lock::Lock, pipe::Pipe};

const KEPT: usize = 16;
const PROMOTE_EVERY: usize = 16;

#[derive(Default)]
pub(super) struct Bells {
    /// By the id of the worker's file. The last is the next to be closed.
    kept: Lock<VecDeque<(u64, Arc<Pipe>)>>,
    /// Only a hint.
    opened: AtomicUsize,
}

impl Bells {
    pub(super) fn get(&self, worker: u64) -> Option<Arc<Pipe>> {
        let mut bells = self.kept.lock();
        let index = bells.iter().position(|(id, _)| *id == worker)?;
        let bell = bells.remove(index)?;
        bells.push_front(bell.clone());
        Some(bell.1)
    }

    pub(super) fn insert(&self, worker: u64, bell: Pipe) -> Arc<Pipe> {
        let (bell, mut bells) = (Arc::new(bell), self.kept.lock());
        bells.truncate(KEPT - 1);
        // Most start as the next to go, or a round of more peers than are kept would find none of them.
        let is_promoted = self.opened.fetch_add(1, Relaxed).is_multiple_of(PROMOTE_EVERY);
        let place = if is_promoted { 0 } else { bells.len() };
        bells.insert(place, (worker, bell.clone()));
        bell
    }

    pub(super) fn remove(&self, worker: u64) {
        if !self.kept.is_forked() {
            self.kept.lock().retain(|(id, _)| *id != worker);
        }
    }

    /// Closes a bell, and says whether there was one.
    pub(super) fn close_one(&self) -> bool {
        self.kept.lock().pop_back().is_some()
    }
}
