//! What a domain has open to its peers: its files, its workers' bells, and its lifeline.
//!
//! The lifeline is a pipe whose only writer is the domain. The kernel hangs it up when the domain is
//! dropped, and when its process exits, crashes or calls `exec`.

use std::{
    collections::HashMap,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use uct_core::{Result, os::Private};

use crate::{
    file::Sealed,
    locator::DomainId,
    lock::Lock,
    notifier::Notifier,
    pipe::{Pipe, PipeName},
};

pub(crate) struct Directory {
    pub(crate) domain: DomainId,
    pub(crate) lifeline_name: PipeName,
    lifeline: Pipe,
    /// What peers are handed.
    lifeline_reader: Private<OwnedFd>,
    /// By the id of the file.
    listings: Lock<HashMap<u64, Listing>>,
}

#[derive(Clone)]
pub(crate) struct Listing {
    pub(crate) file: Arc<Sealed>,
    pub(crate) worker: Option<Arc<Notifier>>,
}

impl Directory {
    pub(crate) fn new(domain: DomainId) -> Result<Self> {
        let (lifeline, lifeline_name, lifeline_reader) = Pipe::new()?;
        Ok(Self { domain, lifeline_name, lifeline, lifeline_reader, listings: Lock::default() })
    }

    pub(crate) fn insert(&self, id: u64, listing: Listing) {
        self.listings.lock().insert(id, listing);
    }

    pub(crate) fn remove(&self, id: u64) {
        self.listings.lock().remove(&id);
    }

    pub(crate) fn get(&self, id: u64) -> Option<Listing> {
        self.listings.lock().get(&id).cloned()
    }

    /// Lends the descriptors that a peer needs for a file, or none if there is no such file.
    pub(crate) fn lend(&self, id: u64, borrower: impl FnOnce(&[BorrowedFd<'_>])) {
        let Some(Listing { file, worker }) = self.get(id) else { return borrower(&[]) };
        let mut all = vec![file.fd(), self.lifeline_reader.as_fd()];
        all.extend(worker.as_ref().map(|worker| worker.bell.as_fd()));
        borrower(&all);
    }

    /// Wakes the workers whose doorbells have been rung, for peers that couldn't.
    pub(crate) fn wake_rung(&self) {
        let listings = self.listings.lock();
        let workers = listings.values().filter_map(|listing| listing.worker.as_ref());
        workers.filter(|it| it.inbox.doorbell.is_rung()).for_each(|it| it.bell.ring());
    }

    /// Makes every other domain that watches this one look at its files again.
    pub(crate) fn notify_watchers(&self) {
        // Watchers wait for the edge, and never read.
        self.lifeline.silence();
        self.lifeline.ring();
    }
}
