//! Users' memory: registering it, and finding the registration that holds a buffer.
#![expect(unsafe_code, reason = "registers memory that the caller vouches for")]

use std::{
    collections::BTreeMap,
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
};

use parking_lot::RwLock;
use uct_core::{ErrorKind, Loan, Registration, Result, Rights, View, os::Lineage};

use crate::{
    adapter::Adapter,
    cache::{Access, Cache},
    ibv::{MemoryRegion, Remote, Segment},
    sys,
    wire::Key,
};

/// The size from which pinning a buffer for one operation is cheaper than copying it. Registering
/// and deregistering take around 100 µs together, in which a core copies about this much.
const PIN_FROM: usize = 1 << 20;
/// The size from which a buffer that comes again is kept pinned. Finding it there takes a system call.
const KEEP_FROM: usize = 16 << 10;
/// A worker remembers two to this power buffers that it declined. A program that cycles through far
/// more would only churn the cache, and keeps copying.
const SEEN_BITS: u32 = 8;
/// How many registrations that start below a buffer are tried. Only overlaps need more than one.
const CANDIDATES: usize = 8;

/// What the device does with a lent buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Usage {
    Source,
    Destination,
}

/// A registered range.
#[derive(Clone, Copy, Default)]
struct Span {
    start: usize,
    end: usize,
    key: u32,
    writable: bool,
}

impl Span {
    #[inline]
    fn holds(&self, buffer: View<'_>, usage: Usage) -> bool {
        let start = buffer.as_ptr().addr();
        self.start <= start
            && start + buffer.len() <= self.end
            && (self.writable || usage == Usage::Source)
    }
}

/// The registrations of one domain.
pub(crate) struct Regions {
    pub(crate) cache: Arc<Cache>,
    /// By start and local key. The cache has a table of its own: its entries never nest and are evicted,
    /// while these may nest and last as long as their regions.
    spans: RwLock<BTreeMap<(usize, u32), Span>>,
    /// How many have been removed, so that workers know when their caches are stale.
    removals: AtomicU64,
    /// The bytes of all [`Exposure`]s, and the most that several may have.
    exposed: AtomicUsize,
    most_exposed: usize,
}

impl Regions {
    pub(crate) fn new(cache: Arc<Cache>, most_exposed: usize) -> Arc<Self> {
        let (spans, removals, exposed) = Default::default();
        Arc::new(Self { cache, spans, removals, exposed, most_exposed })
    }

    /// `None` if too much is exposed already: offers may wait for long, and would use up `ulimit -l`.
    ///
    /// # Safety
    ///
    /// As for [`uct_core::Domain::expose`].
    pub(crate) unsafe fn expose(self: &Arc<Self>, memory: View<'_>) -> Result<Option<Exposure>> {
        // Relaxed, here and below: the count guards no other memory, and threads that race pass it only a little.
        let exposed = self.exposed.load(Ordering::Relaxed);
        if exposed > 0 && exposed.saturating_add(memory.len()) > self.most_exposed {
            return Ok(None);
        }
        let cache = &self.cache;
        // SAFETY: the caller's promise. A registration that isn't kept goes with the `Exposure`.
        let region = unsafe {
            match cache
                .find(memory, Access::Exposed)
                .or_else(|| cache.keep(memory, Access::Exposed))
            {
                Some(region) => region,
                None => Arc::new(cache.pin(memory, sys::IBV_ACCESS_REMOTE_READ)?),
            }
        };
        let start = Remote { address: memory.as_ptr().addr() as u64, key: region.remote.key };
        self.exposed.fetch_add(memory.len(), Ordering::Relaxed);
        let key = Key { start, len: memory.len() as u64, rights: Rights::READ };
        Ok(Some(Exposure { _region: region, key, regions: self.clone() }))
    }

    /// # Safety
    ///
    /// As for [`uct_core::Domain::register`].
    pub(crate) unsafe fn register(
        self: &Arc<Self>,
        adapter: &Adapter,
        memory: View<'_>,
        rights: Rights,
    ) -> Result<Region> {
        let flag = |right, flag| if rights.contains(right) { flag } else { 0 };
        let remote = flag(Rights::READ, sys::IBV_ACCESS_REMOTE_READ)
            | flag(Rights::WRITE, sys::IBV_ACCESS_REMOTE_WRITE)
            | flag(Rights::ATOMIC, adapter.atomic_access());
        // SAFETY: the caller's promise lasts until the `Region`, which owns this, is dropped.
        let pin = |access| unsafe { self.cache.pin(memory, access) };
        let (region, writable) = match pin(remote | sys::IBV_ACCESS_LOCAL_WRITE) {
            // The memory may be mapped read-only.
            Err(error) if Rights::READ.contains(rights) && error.kind() == ErrorKind::Io => {
                (pin(remote)?, false)
            }
            pinned => (pinned?, true),
        };
        let (start, key) = (memory.as_ptr().addr(), region.local_key);
        let span = Span { start, end: start + memory.len(), key, writable };
        self.spans.write().insert((start, key), span);
        Ok(Region { region, span, rights, regions: self.clone(), lineage: Lineage::current() })
    }

    fn find(&self, buffer: View<'_>, usage: Usage) -> Option<Span> {
        let spans = self.spans.read();
        let below = spans.range(..=(buffer.as_ptr().addr(), u32::MAX)).rev().take(CANDIDATES);
        below.map(|(_, span)| *span).find(|span| span.holds(buffer, usage))
    }
}

/// A user's registration.
pub(crate) struct Region {
    region: MemoryRegion,
    span: Span,
    rights: Rights,
    regions: Arc<Regions>,
    lineage: Lineage,
}

impl Region {
    fn key(&self) -> Key {
        let len = (self.span.end - self.span.start) as u64;
        Key { start: self.region.remote, len, rights: self.rights }
    }
}

impl Registration for Region {
    fn pack(&self) -> Vec<u8> {
        self.key().pack()
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Key { len, rights, .. } = self.key();
        f.debug_struct("Region").field("len", &len).field("rights", &rights).finish()
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.lineage.is_forked() {
            self.regions.spans.write().remove(&(self.span.start, self.span.key));
            // Pairs with the load in `KeyFinder::registered`, whose next search then misses this span.
            self.regions.removals.fetch_add(1, Ordering::Release);
        }
    }
}

/// A buffer that peers may read for one rendezvous.
pub(crate) struct Exposure {
    _region: Arc<MemoryRegion>,
    key: Key,
    regions: Arc<Regions>,
}

impl Drop for Exposure {
    fn drop(&mut self) {
        self.regions.exposed.fetch_sub(self.key.len as usize, Ordering::Relaxed);
    }
}

impl Registration for Exposure {
    fn pack(&self) -> Vec<u8> {
        self.key.pack()
    }
}

impl fmt::Debug for Exposure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exposure").field("len", &self.key.len).finish()
    }
}

/// One worker's way from a lent buffer to a local key. Buffers used lately are found with no lock.
pub(crate) struct KeyFinder {
    regions: Arc<Regions>,
    recent: [Span; 4],
    removals: u64,
    /// Hashes of the buffers that were declined lately.
    seen: Box<[u64; 1 << SEEN_BITS]>,
    /// Pinning failed not long ago, so it isn't tried for every piece of the same transfer.
    pinning_fails: bool,
}

impl KeyFinder {
    pub(crate) fn new(regions: Arc<Regions>) -> Self {
        let seen = Box::new([0; 1 << SEEN_BITS]);
        Self { regions, recent: Default::default(), removals: 0, seen, pinning_fails: false }
    }

    /// The buffer as the device knows it. Outside the user's regions it comes with its registration,
    /// which must be held while a request uses it, and dropped before the loan ends.
    #[inline]
    pub(crate) fn reach(
        &mut self,
        loan: &Loan,
        usage: Usage,
    ) -> Option<(Segment, Option<Arc<MemoryRegion>>)> {
        // SAFETY: only the address and length are used.
        let buffer = unsafe { loan.memory() }.view();
        if let Some(key) = self.registered(buffer, usage) {
            return Some((Segment::new(buffer, key), None));
        }
        if buffer.len() < KEEP_FROM {
            return None;
        }
        let kept = self.regions.cache.find(buffer, Access::Local);
        // SAFETY: the loan keeps the buffer valid, and free of references if it is a destination.
        let region = kept.or_else(|| unsafe { self.pin(buffer, usage) })?;
        Some((Segment::new(buffer, region.local_key), Some(region)))
    }

    /// Pins a buffer if that is likely to pay: it is large, or has come before and can be kept.
    ///
    /// # Safety
    ///
    /// As for [`MemoryRegion::new`].
    unsafe fn pin(&mut self, buffer: View<'_>, usage: Usage) -> Option<Arc<MemoryRegion>> {
        // Odd, so that an even number can mark a buffer that can't be kept.
        let hash = ((buffer.as_ptr().addr() ^ buffer.len() << 40) as u64)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            | 1;
        let (seen, is_large) =
            (&mut self.seen[(hash >> (64 - SEEN_BITS)) as usize], buffer.len() >= PIN_FROM);
        let pays = is_large || *seen != hash - 1 && std::mem::replace(seen, hash) == hash;
        if self.pinning_fails || !pays {
            return None;
        }
        let cache = &self.regions.cache;
        // SAFETY: the caller's promise.
        let kept = unsafe { cache.keep(buffer, Access::Local) };
        // The cache holds a reference to whatever it has kept.
        if kept.as_ref().is_none_or(|region| Arc::strong_count(region) == 1) {
            *seen = hash - 1;
        }
        if kept.is_some() || !is_large {
            return kept;
        }
        let flags = if usage == Usage::Source { 0 } else { sys::IBV_ACCESS_LOCAL_WRITE };
        // SAFETY: the caller's promise.
        let pinned = unsafe { cache.pin(buffer, flags) };
        self.pinning_fails = pinned.is_err();
        pinned.inspect_err(|error| tracing::debug!("copying instead: {error}")).ok().map(Arc::new)
    }

    #[inline]
    fn registered(&mut self, buffer: View<'_>, usage: Usage) -> Option<u32> {
        // Pairs with the addition in `Region::drop`.
        let removals = self.regions.removals.load(Ordering::Acquire);
        if removals != self.removals {
            (self.recent, self.removals) = (Default::default(), removals);
        }
        if let Some(span) = self.recent.iter().find(|span| span.holds(buffer, usage)) {
            return Some(span.key);
        }
        let span = self.regions.find(buffer, usage)?;
        self.recent.rotate_right(1);
        self.recent[0] = span;
        Some(span.key)
    }

    /// Lets pinning be tried again.
    pub(crate) fn tick(&mut self) {
        self.pinning_fails = false;
    }
}
