//! The peers that a domain uses, and how it opens their files.
//!
//! A peer's domain costs one descriptor, its lifeline, for as long as an endpoint or a key leads to it.
//! A file is closed as soon as it is mapped.

mod bells;
mod domain;
mod handshake;
pub(crate) mod signal;
mod worker;

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use uct_core::{
    Error, ErrorKind, Result,
    os::{self, Private},
};

use self::bells::Bells;
pub(crate) use self::{
    domain::{Fate, PeerDomain, Watched},
    handshake::Handshake,
    worker::Peer,
};
use crate::{
    directory::Directory,
    file::{FileInfo, Purpose, Sealed},
    host::Way,
    locator::{DomainId, Locator},
    lock::Lock,
    pipe::Pipe,
    procfs,
    reactor::Reactor,
    socket,
    weak_map::WeakMap,
};

/// How long [`Peers::open`] waits for a peer's thread, and how long one that didn't answer is then not
/// waited for.
const PATIENCE: Duration = Duration::from_secs(2);
const NOT_WAITED_FOR: Duration = Duration::from_secs(10);

/// All workers of a domain share this.
pub(crate) struct Peers {
    pub(crate) directory: Arc<Directory>,
    pub(crate) reactor: Arc<Reactor>,
    domains: Lock<WeakMap<DomainId, PeerDomain>>,
    bells: Bells,
    /// Those that didn't answer, and when.
    silent: Lock<Vec<(DomainId, Instant)>>,
}

/// A peer's file, with the pipes that came with it if it came through a socket.
pub(crate) struct Opened {
    pub(crate) file: Arc<Sealed>,
    pub(crate) info: FileInfo,
    way: Way,
    lifeline: Option<Private<OwnedFd>>,
    bell: Option<Pipe>,
}

impl Opened {
    fn new(file: Arc<Sealed>, locator: Locator, purpose: Purpose, way: Way) -> Result<Self> {
        Ok(Self { info: file.info(locator, purpose)?, file, way, lifeline: None, bell: None })
    }

    fn received(all: Vec<Private<OwnedFd>>, locator: Locator, purpose: Purpose) -> Result<Self> {
        let mut all = all.into_iter();
        let (file, lifeline) = all.next().zip(all.next()).ok_or_else(|| locator.gone())?;
        let opened =
            Self::new(Sealed::adopt(file, locator)?.into(), locator, purpose, Way::Socket)?;
        Ok(Self { lifeline: Some(lifeline), bell: all.next().map(Pipe), ..opened })
    }
}

impl Peers {
    pub(crate) fn new(directory: Arc<Directory>, reactor: Arc<Reactor>) -> Self {
        let (domains, bells, silent) = Default::default();
        Self { directory, reactor, domains, bells, silent }
    }

    /// Opens a peer's file. An error of kind `PeerLost` means that it has gone.
    ///
    /// Through a socket it waits for the peer's thread, so a worker uses a [`Handshake`] instead.
    pub(crate) fn open(&self, locator: Locator, way: Way, purpose: Purpose) -> Result<Opened> {
        let file = match way {
            Way::Own => self.directory.get(locator.id).ok_or_else(|| locator.gone())?.file,
            Way::Procfs => Sealed::open(locator)?.into(),
            Way::Socket => return Opened::received(self.wait_for(locator)?, locator, purpose),
        };
        Opened::new(file, locator, purpose, way)
    }

    fn wait_for(&self, file: Locator) -> Result<Vec<Private<OwnedFd>>> {
        let start = Instant::now();
        let left = || PATIENCE.checked_sub(start.elapsed());
        let mut silent = self.silent.lock();
        silent.retain(|(_, since)| since.elapsed() < NOT_WAITED_FOR);
        let was_silent = silent.iter().any(|(domain, _)| *domain == file.domain);
        drop(silent);
        if !was_silent {
            while left().is_some() {
                if let Some(connection) = socket::ask(file, self.directory.domain)? {
                    // A signal ends a sleep early.
                    while left().is_some_and(|left| !os::sleep([connection.as_fd()], Some(left))) {}
                    if let Some(descriptors) = socket::read_answer(connection.as_fd(), file)? {
                        return Ok(descriptors);
                    }
                }
                std::thread::sleep(socket::RETRY);
            }
            self.silent.lock().push((file.domain, Instant::now()));
        }
        let message = format!(
            "process {} of another namespace didn't hand over its shared memory within {PATIENCE:?}; \
             it may be stopped",
            file.pid
        );
        Err(Error::new(ErrorKind::TimedOut, message))
    }

    /// A file that is in use already, with its domain.
    pub(crate) fn find<T: Watched>(&self, locator: Locator) -> Option<(Arc<PeerDomain>, Arc<T>)> {
        let domain = self.domains.lock().get(&locator.domain)?;
        domain.find(locator).map(|file| (domain, file))
    }

    /// The domain of a file, which is watched for as long as anybody keeps the result.
    pub(crate) fn domain_of(&self, opened: &mut Opened) -> Result<Arc<PeerDomain>> {
        let FileInfo { locator, lifeline, .. } = opened.info;
        let mut domains = self.domains.lock();
        if let Some(known) = domains.get(&locator.domain) {
            return Ok(known);
        }
        let lifeline = match opened.way {
            Way::Procfs => Some(lifeline.open_to_watch(locator)?),
            Way::Own | Way::Socket => opened.lifeline.take(),
        };
        let domain = PeerDomain::watch(lifeline, &self.reactor)?;
        domains.insert(locator.domain, &domain);
        Ok(domain)
    }

    /// Whether a domain that isn't watched is known to have ended.
    pub(crate) fn has_ended(&self, domain: DomainId, way: Way) -> bool {
        match way {
            Way::Own => false,
            Way::Procfs => procfs::has_ended(domain),
            Way::Socket => socket::has_ended(domain, self.directory.domain),
        }
    }

    /// Makes all who use this domain's files look at them again, itself included.
    pub(crate) fn notify_watchers(&self) {
        self.directory.notify_watchers();
        let own = self.domains.lock().get(&self.directory.domain);
        own.inspect(|own| own.review(false));
    }
}
