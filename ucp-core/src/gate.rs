//! The direct path: loads and stores on mapped memory, with no request, lane or lock.
//!
//! The engine publishes, per endpoint, whether anything is unapplied. While nothing is, no fence can
//! be in the way, and an operation is its checks and a copy.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*, compiler_fence, fence},
};

use uct_core::{Alarm, Atomic, Mapping, View, ViewMut};

use crate::context::ContextId;

/// x86-64 reorders nothing but a store with a later load, so there a fence on the direct path is
/// free, and the one barrier it may need is left to the get that follows.
const STORES_KEEP_ORDER: bool = cfg!(target_arch = "x86_64");
/// The bit of [`Flags::stored`] that says no full barrier has followed the store.
const UNFENCED: u64 = 1;

/// Orders direct operations before this point before those after it.
#[inline(always)]
pub(crate) fn order_direct_path() {
    if STORES_KEEP_ORDER { compiler_fence(SeqCst) } else { fence(SeqCst) }
}

/// What a worker's engine publishes for worker flush and fence.
#[derive(Debug)]
pub(crate) struct Beacon {
    /// Counts worker flushes in steps of two, with [`UNFENCED`] set. Threads that race on it lose a
    /// step at worst, which only makes a flushed store count as lost when its peer crashes.
    epoch: AtomicU64,
    /// Some endpoint has stored directly since the last worker flush. It is used as [`Flags::stored`].
    stored: AtomicBool,
    /// No endpoint has unflushed work on a lane, and no loss is unreported.
    quiet: AtomicBool,
}

impl Beacon {
    pub(crate) fn new() -> Self {
        Self {
            epoch: AtomicU64::new(2 | UNFENCED),
            stored: AtomicBool::new(false),
            quiet: AtomicBool::new(true),
        }
    }

    #[inline(always)]
    pub(crate) fn is_quiet(&self) -> bool {
        // Pairs with the store in `set_quiet`.
        self.quiet.load(Acquire)
    }

    #[inline]
    pub(crate) fn set_quiet(&self, quiet: bool) {
        // Pairs with the load in `is_quiet`: whoever sees it comes after the acknowledgements.
        self.quiet.store(quiet, Release);
    }

    /// Flushes the direct stores of every endpoint.
    #[inline(always)]
    pub(crate) fn flush(&self) {
        if self.stored.load(Relaxed) {
            self.epoch.store(self.epoch.load(Relaxed) + 2, Relaxed);
            // On x86-64 the exchange is the full barrier.
            self.stored.swap(false, SeqCst);
        }
        if !STORES_KEEP_ORDER {
            fence(SeqCst);
        }
    }

    /// Notes a direct store, and returns its epoch.
    #[inline(always)]
    fn note_store(&self) -> u64 {
        self.stored.store(true, Relaxed);
        self.epoch.load(Relaxed)
    }
}

/// What an endpoint's handles share with its engine. Each has its own copy of the pointers, so that
/// no word is more than one load away.
#[derive(Clone, Debug)]
pub(crate) struct Gate {
    flags: Arc<Flags>,
    alarm: Alarm,
    beacon: Arc<Beacon>,
    program_order: bool,
}

#[derive(Debug)]
struct Flags {
    /// The peer's id while the direct path is open, and otherwise zero.
    open_to: AtomicU64,
    /// The epoch of the latest direct store since this endpoint was flushed, or zero.
    ///
    /// Relaxed, and cleared by whichever thread flushes. Where stores keep their order, a thread that
    /// finds its own mark overwritten knows that the mark, and so its data, had become visible.
    /// Elsewhere the barrier doesn't depend on it.
    stored: AtomicU64,
    /// The endpoint is healthy, and nothing is queued or unapplied.
    quiet: AtomicBool,
    handles: AtomicUsize,
}

impl Gate {
    pub(crate) fn new(program_order: bool, alarm: Alarm, beacon: Arc<Beacon>) -> Self {
        let flags = Flags {
            open_to: AtomicU64::new(0),
            stored: AtomicU64::new(0),
            quiet: AtomicBool::new(true),
            handles: AtomicUsize::new(1),
        };
        Self { flags: Arc::new(flags), alarm, beacon, program_order }
    }

    /// The count of the endpoint's handles.
    pub(crate) fn handles(&self) -> &AtomicUsize {
        &self.flags.handles
    }

    #[inline(always)]
    pub(crate) fn publish(&self, quiet: bool, open_to: Option<ContextId>) {
        // Pair with the loads in `is_quiet` and `admits`: whoever sees these comes after the
        // acknowledgements that led to them.
        self.flags.quiet.store(quiet, Release);
        self.flags.open_to.store(open_to.map_or(0, ContextId::bits), Release);
    }

    /// Whether a flush or fence has only the direct path to deal with.
    #[inline(always)]
    pub(crate) fn is_quiet(&self) -> bool {
        // Pairs with the store in `publish`.
        self.flags.quiet.load(Acquire) && !self.alarm.is_raised()
    }

    /// Whether a key with this pass may skip the engine.
    #[inline(always)]
    pub(crate) fn admits(&self, pass: u64) -> bool {
        // Pairs with the store in `publish`.
        self.flags.open_to.load(Acquire) == pass && !self.alarm.is_raised()
    }

    #[inline(always)]
    fn live_memory<'k>(&self, mapping: &'k Mapping) -> Option<ViewMut<'k>> {
        if !STORES_KEEP_ORDER && self.program_order {
            order_direct_path();
        }
        mapping.is_live().then(|| mapping.memory())
    }

    /// `None`, here and below, if the region is gone or the access is out of bounds.
    #[inline(always)]
    pub(crate) fn put(&self, data: View<'_>, mapping: &Mapping, offset: usize) -> Option<()> {
        self.live_memory(mapping)?.get(offset, data.len())?.copy_from(data);
        self.flags.stored.store(self.beacon.note_store(), Relaxed);
        Some(())
    }

    #[inline(always)]
    pub(crate) fn get(&self, into: ViewMut<'_>, mapping: &Mapping, offset: usize) -> Option<()> {
        let source = self.live_memory(mapping)?.get(offset, into.len())?;
        let stored = self.flags.stored.load(Relaxed);
        if STORES_KEEP_ORDER && stored & UNFENCED != 0 {
            self.flags.stored.store(stored & !UNFENCED, Relaxed);
            fence(SeqCst);
        }
        into.copy_from(source.view());
        Some(())
    }

    /// Runs an atomic whose caller learns the result, so it is complete.
    #[inline(always)]
    pub(crate) fn fetch(&self, atomic: Atomic, mapping: &Mapping, offset: usize) -> Option<u64> {
        self.live_memory(mapping)?.atomic(offset, atomic)
    }

    #[inline(always)]
    pub(crate) fn atomic(&self, atomic: Atomic, mapping: &Mapping, offset: usize) -> Option<()> {
        self.fetch(atomic, mapping, offset)?;
        self.flags.stored.store(self.beacon.note_store() & !UNFENCED, Relaxed);
        Some(())
    }

    /// Makes this endpoint's direct stores visible to every observer.
    #[inline(always)]
    pub(crate) fn flush(&self) {
        if self.flags.stored.load(Relaxed) != 0 {
            // On x86-64 the exchange is the full barrier.
            self.flags.stored.swap(0, SeqCst);
        }
        if !STORES_KEEP_ORDER {
            fence(SeqCst);
        }
    }

    /// Whether there are direct stores that no flush has covered.
    pub(crate) fn has_unflushed_stores(&self) -> bool {
        self.flags.stored.load(Relaxed) | UNFENCED == self.beacon.epoch.load(Relaxed)
    }
}
