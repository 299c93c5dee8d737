//! A domain's own files, from when peers can open them until they are told of the end.

use std::{
    os::fd::AsRawFd,
    sync::{Arc, atomic::Ordering::Release},
};

use uct_core::{Result, os};

use crate::{
    directory::Listing,
    domain::Home,
    exit::MarkAtExit,
    file::{FileInfo, Purpose, Sealed},
    host::Credentials,
    layout::{Head, LEFT},
    locator::Locator,
    notifier::Notifier,
    pipe::PipeName,
    shared::Mapped,
};

/// A file of this process, open to peers until it is dropped.
pub(crate) struct Published {
    /// First, so that it is dropped before the file is closed.
    _mark: MarkAtExit,
    head: Mapped<Head>,
    pub(crate) file: Arc<Sealed>,
    pub(crate) info: FileInfo,
    pub(crate) home: Arc<Home>,
}

impl Published {
    /// A file of `len` zeros, not yet backed, behind its [`FileInfo`].
    pub(crate) fn new(home: Arc<Home>, purpose: Purpose, len: u64, bell: PipeName) -> Result<Self> {
        let (file, directory) = (Arc::new(Sealed::create(purpose, len)?), &home.peers.directory);
        let locator = Locator {
            domain: directory.domain,
            pid: std::process::id(),
            fd: file.fd().as_raw_fd() as u32,
            id: u64::from_ne_bytes(os::random()?),
        };
        let info = FileInfo {
            locator,
            purpose,
            has_barriers: home.has_barriers,
            credentials: Credentials::current(),
            lifeline: directory.lifeline_name,
            bell,
        };
        file.write(0, &info.to_bytes())?;
        let head = Mapped::new(&file, 0)?;
        directory.insert(locator.id, Listing { file: file.clone(), worker: None });
        Ok(Self { _mark: MarkAtExit::new(file.fd()), head, file, info, home })
    }

    /// Says whose file it is.
    pub(crate) fn set_worker(&self, worker: Arc<Notifier>) {
        let listing = Listing { file: self.file.clone(), worker: Some(worker) };
        self.home.peers.directory.insert(self.info.locator.id, listing);
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        if !self.home.is_forked() {
            // Pairs with the load in `departure`, at the peers.
            self.head.departure.store(LEFT, Release);
            self.home.peers.directory.remove(self.info.locator.id);
            self.home.peers.notify_watchers();
        }
    }
}
