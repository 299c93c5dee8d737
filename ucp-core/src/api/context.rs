//! The context: transports and memory, shared between threads.

use std::{fmt, sync::Arc};

use uct_core::{Clock, Domain, ErrorKind, Rights, SystemClock};

use super::{Region, RegionBuilder, Worker, WorkerBuilder};
use crate::{
    error::{Error, Result},
    memory::{Buffer, Domains, RemoteKey, label},
    runtime::Siblings,
};

/// A set of transports and the memory registered with them. Clones are handles to the same context,
/// which lasts as long as anything made from it.
#[derive(Clone)]
pub struct Context {
    pub(super) domains: Arc<Domains>,
    pub(super) siblings: Siblings,
    worker_defaults: WorkerDefaults,
}

type WorkerDefaults = Arc<dyn Fn(WorkerBuilder) -> WorkerBuilder + Send + Sync>;

impl Context {
    /// The most domains in one context.
    pub const MAX_DOMAINS: usize = 64;

    /// Starts a context with no transports.
    pub fn builder() -> ContextBuilder {
        let worker_defaults = Arc::new(|builder| builder);
        ContextBuilder { domains: Vec::new(), clock: Arc::new(SystemClock), worker_defaults }
    }

    /// The devices of this context's transports.
    #[inline]
    pub fn domains(&self) -> &[Arc<dyn Domain>] {
        &self.domains.list
    }

    /// A worker with the default settings.
    pub fn worker(&self) -> Result<Worker> {
        self.worker_builder().build()
    }

    /// Starts a worker with settings of its own.
    pub fn worker_builder(&self) -> WorkerBuilder {
        (self.worker_defaults)(WorkerBuilder::new(self.clone()))
    }

    /// Allocates a zeroed region. Peers on this host map it, which is the fastest path there is.
    pub fn allocate(&self, len: usize, rights: Rights) -> Result<Region> {
        self.region_builder(rights).allocate(len)
    }

    /// Makes a region of memory that you have. [`Region::unregister`] gives it back.
    pub fn register(&self, memory: Vec<u8>, rights: Rights) -> Result<Region> {
        self.region_builder(rights).register(memory)
    }

    /// Starts a region with settings of its own.
    pub fn region_builder(&self, rights: Rights) -> RegionBuilder {
        RegionBuilder::new(self.clone(), rights)
    }

    /// Allocates a zeroed local buffer that the devices know already, so zero-copy operations on it
    /// pin nothing. Peers can't reach it.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        Buffer::pinned(&self.domains, len)
    }

    /// Unpacks what a peer's [`Region::key`] gave, and maps the region if that is possible.
    #[inline(always)]
    pub fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        self.domains.check_process()?;
        RemoteKey::unpack(packed, self.domains())
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices: Vec<_> = self.domains().iter().map(|domain| label(&**domain)).collect();
        f.debug_struct("Context").field("domains", &devices).finish_non_exhaustive()
    }
}

/// Collects the transports of a [`Context`].
#[must_use]
pub struct ContextBuilder {
    domains: Vec<Arc<dyn Domain>>,
    clock: Arc<dyn Clock>,
    worker_defaults: WorkerDefaults,
}

impl fmt::Debug for ContextBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ContextBuilder").field("domains", &self.domains).finish_non_exhaustive()
    }
}

impl ContextBuilder {
    /// Adds one device of one transport. The first domain that can allocate regions does so.
    pub fn domain(mut self, domain: Arc<dyn Domain>) -> Self {
        self.domains.push(domain);
        self
    }

    /// Adds several, as [`domain`](Self::domain) does.
    pub fn domains(mut self, domains: impl IntoIterator<Item = Arc<dyn Domain>>) -> Self {
        self.domains.extend(domains);
        self
    }

    /// Replaces the system's clock, by which deadlines pass.
    pub fn clock(mut self, clock: Arc<dyn Clock>) -> Self {
        self.clock = clock;
        self
    }

    /// Sets what every [`Context::worker`] and [`Context::worker_builder`] starts from. Public for
    /// `rucx` only.
    #[doc(hidden)]
    pub fn worker_defaults(
        mut self,
        defaults: impl Fn(WorkerBuilder) -> WorkerBuilder + Send + Sync + 'static,
    ) -> Self {
        self.worker_defaults = Arc::new(defaults);
        self
    }

    /// Makes the context. It needs from one to [`Context::MAX_DOMAINS`] domains.
    pub fn build(self) -> Result<Context> {
        let Self { domains, clock, worker_defaults } = self;
        if domains.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a context needs at least one transport",
            ));
        }
        if domains.len() > Context::MAX_DOMAINS {
            let (count, limit) = (domains.len(), Context::MAX_DOMAINS);
            let message = format!("a context has at most {limit} devices, and {count} were given");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        if domains.iter().any(|domain| domain.name().len() > 255) {
            return Err(Error::new(
                ErrorKind::LimitExceeded,
                "a transport's name passes 255 bytes",
            ));
        }
        Ok(Context {
            domains: Arc::new(Domains::new(domains, clock)?),
            siblings: Siblings::default(),
            worker_defaults,
        })
    }
}
