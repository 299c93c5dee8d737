//! The context: transports and memory, shared between threads.

use std::{fmt, sync::Arc};

use uct_core::{Clock, Domain, ErrorKind, Reader, Rights, SystemClock, os::Lineage};

use crate::{
    Buffer, Error, Region, RegionBuilder, RemoteKey, Result, Worker, WorkerBuilder,
    memory::RegionTable,
};

/// Tells one context from every other, anywhere. Neither zero nor [`Self::NO_PASS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ContextId(u64);

impl ContextId {
    /// Equal to no id, and not to the zero of a closed gate.
    pub(crate) const NO_PASS: u64 = u64::MAX;

    fn random() -> Result<Self> {
        Ok(Self(u64::from_ne_bytes(uct_core::os::random()?).clamp(1, Self::NO_PASS - 1)))
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> uct_core::Result<Self> {
        match reader.u64()? {
            0 | Self::NO_PASS => Err(reader.malformed("names an impossible context")),
            bits => Ok(Self(bits)),
        }
    }

    #[inline]
    pub(crate) fn bits(self) -> u64 {
        self.0
    }
}

/// A set of transports and the memory registered with them. Clones are handles to the same context,
/// which lasts as long as anything made from it.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Inner>);

pub(crate) struct Inner {
    pub(crate) id: ContextId,
    pub(crate) domains: Vec<Arc<dyn Domain>>,
    pub(crate) clock: Arc<dyn Clock>,
    pub(crate) regions: RegionTable,
    pub(crate) lineage: Lineage,
    worker_defaults: WorkerDefaults,
}

type WorkerDefaults = Box<dyn Fn(WorkerBuilder) -> WorkerBuilder + Send + Sync>;

impl Context {
    /// The most domains in one context.
    pub const MAX_DOMAINS: usize = 64;

    /// Starts a context with no transports.
    pub fn builder() -> ContextBuilder {
        let worker_defaults = Box::new(|builder| builder);
        ContextBuilder { domains: Vec::new(), clock: Arc::new(SystemClock), worker_defaults }
    }

    /// The devices of this context's transports.
    pub fn domains(&self) -> &[Arc<dyn Domain>] {
        &self.0.domains
    }

    /// A worker with the default settings.
    pub fn worker(&self) -> Result<Worker> {
        self.worker_builder().build()
    }

    /// Starts a worker with settings of its own.
    pub fn worker_builder(&self) -> WorkerBuilder {
        (self.0.worker_defaults)(WorkerBuilder::new(self.clone()))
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
        Buffer::pinned(self, len)
    }

    /// Unpacks what a peer's [`Region::key`] gave, and maps the region if that is possible.
    pub fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        self.check_process()?;
        RemoteKey::unpack(packed, &self.0.domains)
    }

    pub(crate) fn check_process(&self) -> Result<()> {
        if self.0.lineage.is_forked() { Err(Error::forked()) } else { Ok(()) }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.lineage.is_forked() {
            std::mem::forget(std::mem::take(&mut self.domains));
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices: Vec<_> = self.0.domains.iter().map(|domain| label(&**domain)).collect();
        f.debug_struct("Context").field("domains", &devices).finish_non_exhaustive()
    }
}

/// How messages name a domain: `rc/mlx5_0:1`.
pub(crate) fn label(domain: &dyn Domain) -> String {
    format!("{}/{}", domain.name(), domain.device())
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
        self.worker_defaults = Box::new(defaults);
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
        let (id, regions) = (ContextId::random()?, RegionTable::default());
        let lineage = Lineage::current();
        Ok(Context(Arc::new(Inner { id, domains, clock, regions, lineage, worker_defaults })))
    }
}
