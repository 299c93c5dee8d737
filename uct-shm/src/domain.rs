//! The domain: what all workers of a context share.
#![expect(unsafe_code, reason = "promises the contract of `Domain`")]

use std::sync::Arc;

use uct_core::{
    Allocation, Domain, Error, ErrorKind, Placement, Reach, Result, Rights, Setup, Transport,
    os::Lineage,
};

use crate::{
    Config,
    directory::Directory,
    host::{Host, Way},
    locator::{DomainId, Locator},
    peer::Peers,
    reactor::{Reactor, Running},
    region::{self, Allocator},
    server::Server,
    shared,
    transport::ShmTransport,
};

/// The part of a domain that its workers, regions and keys keep alive.
pub(crate) struct Home {
    /// First, so that the thread has let go of all else when that is dropped.
    _thread: Running,
    _server: Option<Arc<Server>>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) host: Host,
    /// Whether it takes and runs heavy barriers.
    pub(crate) has_barriers: bool,
    pub(crate) reads_peers: bool,
    lineage: Lineage,
}

impl Home {
    pub(crate) fn new(config: &Config) -> Result<Arc<Self>> {
        let host = Host::current()?;
        // First, since it takes milliseconds in a process that has threads.
        let has_barriers = !config.always_fence && shared::enable_barriers();
        let thread = Reactor::start()?;
        let directory = Arc::new(Directory::new(DomainId::new(thread.id)?)?);
        let server = match Server::start(directory.clone(), thread.reactor.clone()) {
            Err(error) if error.kind() == ErrorKind::OutOfResources => return Err(error),
            started => started
                .inspect_err(
                    |error| tracing::info!(%error, "no shared memory with other namespaces"),
                )
                .ok(),
        };
        Ok(Arc::new(Self {
            host: if server.is_some() { host } else { host.without_socket() },
            peers: Arc::new(Peers::new(directory, thread.reactor.clone())),
            has_barriers,
            reads_peers: !config.never_reads_peers,
            lineage: Lineage::current(),
            _thread: thread,
            _server: server,
        }))
    }

    /// The way to a file that an address or a key names, or why there is none.
    pub(crate) fn admit(&self, host: &Host, file: Locator) -> Result<Way> {
        let is_own = *host == self.host && file.domain == self.peers.directory.domain;
        if is_own { Ok(Way::Own) } else { self.host.admit(host) }
    }

    /// In a forked child, shared memory is the parent's and must be left alone.
    pub(crate) fn is_forked(&self) -> bool {
        self.lineage.is_forked()
    }

    pub(crate) fn check_not_forked(&self) -> Result<()> {
        if self.is_forked() {
            let message = "this shared-memory domain belongs to the parent process; open a new one";
            return Err(Error::new(ErrorKind::Forked, message));
        }
        Ok(())
    }
}

pub(crate) struct ShmDomain {
    home: Arc<Home>,
    allocator: Allocator,
}

impl ShmDomain {
    pub(crate) fn new(config: &Config) -> Result<Self> {
        Ok(Self { home: Home::new(config)?, allocator: Allocator::default() })
    }
}

impl std::fmt::Debug for ShmDomain {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("ShmDomain").field("host", &self.home.host).finish_non_exhaustive()
    }
}

// SAFETY: it registers no memory of the caller's, and `unpack` holds a key to its region's rights.
unsafe impl Domain for ShmDomain {
    fn name(&self) -> &str {
        "shm"
    }

    fn device(&self) -> &str {
        "memory"
    }

    fn open(&self, setup: &Setup) -> Result<Box<dyn Transport>> {
        self.home.check_not_forked()?;
        Ok(Box::new(ShmTransport::new(self.home.clone(), setup.alarm.clone())?))
    }

    fn allocate(
        &self,
        len: usize,
        rights: Rights,
        placement: Placement,
    ) -> Result<Option<Allocation>> {
        self.home.check_not_forked()?;
        match self.allocator.allocate(&self.home, len, rights, placement) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                tracing::warn!(%error, "peers can't map this region");
                Ok(None)
            }
            allocated => allocated.map(Some),
        }
    }

    fn unpack(&self, packed: &[u8], len: usize, rights: Rights) -> Result<Reach> {
        self.home.check_not_forked()?;
        region::unpack(&self.home, packed, len, rights).map(Reach::Mapped)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use uct_core::conformance::Fixture;

    use super::*;

    /// A domain that others can reach only through its socket.
    fn apart() -> Arc<dyn Domain> {
        let mut domain = ShmDomain::new(&Config::default()).unwrap();
        let home = Arc::get_mut(&mut domain.home).unwrap();
        home.host = home.host.without_procfs();
        Arc::new(domain)
    }

    uct_core::conformance_tests!(mod through_sockets = Fixture::new(apart(), apart()).delivers_what_has_left());
}
