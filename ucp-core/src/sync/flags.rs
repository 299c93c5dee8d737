//! What the engine publishes, so that an operation on mapped memory, and a flush or fence with nothing
//! to wait for, need no lock; and what those tell the engine in return.

use std::{
    hint::cold_path,
    sync::{
        Arc,
        atomic::{Ordering::*, compiler_fence},
    },
};

use uct_core::Alarm;

use super::platform::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize, fence};

/// x86-64 reorders nothing but a store with a later load, so there a fence between mapped accesses is
/// free, and the one barrier that it may need is left to the get that follows.
const STORES_KEEP_ORDER: bool = cfg!(all(target_arch = "x86_64", not(loom)));

/// The values of [`Flags::stored`]: no store since the last flush; a full barrier has followed the
/// last store; none has.
const CLEAN: u8 = 0;
const FENCED: u8 = 1;
const UNFENCED: u8 = 2;

/// Orders mapped accesses before this point before those after it.
pub(crate) fn order_mapped_accesses() {
    if STORES_KEEP_ORDER { compiler_fence(SeqCst) } else { fence(SeqCst) }
}

#[derive(Debug)]
pub(crate) struct WorkerFlags {
    /// Counts worker flushes. Threads that race on it set it back at worst, which only makes a flushed
    /// store count as lost when its peer crashes.
    epoch: AtomicU64,
    /// Some endpoint has a store that no barrier has followed. It is used as [`Flags::stored`].
    unfenced: AtomicBool,
    /// No endpoint has unflushed work on a lane, and no loss is unreported.
    quiet: AtomicBool,
    /// The callback of a request that has ended is still to run, so no flush may end.
    owes_callbacks: AtomicBool,
}

impl WorkerFlags {
    pub(crate) fn new() -> Self {
        Self {
            epoch: AtomicU64::new(1),
            unfenced: AtomicBool::new(false),
            quiet: AtomicBool::new(true),
            owes_callbacks: AtomicBool::new(false),
        }
    }

    /// Whether a worker's flush or fence has only mapped accesses to deal with.
    #[inline]
    pub(crate) fn is_quiet(&self) -> bool {
        // Pairs with the store in `set_quiet`.
        self.quiet.load(Acquire) && !self.owes_callbacks()
    }

    #[inline]
    pub(crate) fn set_quiet(&self, quiet: bool) {
        // Pairs with the load in `is_quiet`: whoever sees it comes after the acknowledgements, and sees
        // that their callbacks are owed.
        self.quiet.store(quiet, Release);
    }

    #[inline]
    fn owes_callbacks(&self) -> bool {
        // Pairs with the store in `set_owes_callbacks`.
        self.owes_callbacks.load(Acquire)
    }

    pub(crate) fn set_owes_callbacks(&self, owes: bool) {
        // Pairs with the load in `owes_callbacks`: whoever sees `false` comes after the callbacks.
        self.owes_callbacks.store(owes, Release);
    }

    /// Flushes the mapped stores of every endpoint.
    #[inline]
    pub(crate) fn flush(&self) {
        self.epoch.store(self.epoch.load(Relaxed) + 1, Relaxed);
        if !STORES_KEEP_ORDER {
            fence(SeqCst);
        } else if self.unfenced.load(Relaxed) {
            // The exchange is the full barrier.
            self.unfenced.swap(false, SeqCst);
        }
    }
}

/// What an endpoint's handles share with its engine. Each has its own copy of the pointers, so that
/// no word is more than one load away.
#[derive(Clone, Debug)]
pub(crate) struct EndpointFlags {
    own: Arc<Flags>,
    alarm: Alarm,
    worker: Arc<WorkerFlags>,
}

#[derive(Debug)]
struct Flags {
    /// The peer's id while the mapped route is open, and otherwise zero.
    open_to: AtomicU64,
    /// The worker's epoch at the latest mapped store. It only grows, so a thread that was preempted
    /// with an old one in hand hides nothing.
    epoch: AtomicU64,
    /// Relaxed, and cleared by whichever thread flushes. Where stores keep their order, a thread that
    /// finds its own mark overwritten knows that the mark, and so its data, had become visible.
    /// Elsewhere the barrier doesn't depend on it.
    stored: AtomicU8,
    /// The endpoint is healthy, and nothing is queued or unapplied.
    quiet: AtomicBool,
    /// Relaxed: it is set before the handle that counts on it is made.
    program_order: AtomicBool,
    /// Relaxed: a write that races with the finish may come before it.
    has_finished_stream: AtomicBool,
    handles: AtomicUsize,
}

impl Flags {
    #[inline]
    fn flush(&self) {
        if self.stored.load(Relaxed) != CLEAN {
            // On x86-64 the exchange is the full barrier.
            self.stored.swap(CLEAN, SeqCst);
        }
        if !STORES_KEEP_ORDER {
            fence(SeqCst);
        }
    }
}

impl EndpointFlags {
    pub(crate) fn new(alarm: Alarm, worker: Arc<WorkerFlags>) -> Self {
        let own = Flags {
            open_to: AtomicU64::new(0),
            epoch: AtomicU64::new(0),
            stored: AtomicU8::new(CLEAN),
            quiet: AtomicBool::new(true),
            program_order: AtomicBool::new(false),
            has_finished_stream: AtomicBool::new(false),
            handles: AtomicUsize::new(0),
        };
        Self { own: Arc::new(own), alarm, worker }
    }

    pub(crate) fn keep_program_order(&self) {
        self.own.program_order.store(true, Relaxed);
    }

    pub(crate) fn finish_stream(&self) {
        self.own.has_finished_stream.store(true, Relaxed);
    }

    #[inline]
    pub(crate) fn has_finished_stream(&self) -> bool {
        self.own.has_finished_stream.load(Relaxed)
    }

    pub(crate) fn add_handle(&self) {
        // Relaxed, as in `Arc`: another handle, or the engine's lock, keeps the endpoint.
        self.own.handles.fetch_add(1, Relaxed);
    }

    /// Says whether that was the last.
    pub(crate) fn remove_handle(&self) -> bool {
        // Pairs with the same in other handles: the last one comes after all their operations.
        self.own.handles.fetch_sub(1, AcqRel) == 1
    }

    pub(crate) fn handles(&self) -> usize {
        // Pairs with `remove_handle`.
        self.own.handles.load(Acquire)
    }

    #[inline]
    pub(crate) fn publish(&self, quiet: bool, open_to: u64) {
        // Pair with the loads in `is_quiet` and `admits`: whoever sees these comes after the
        // acknowledgements that led to them.
        self.own.quiet.store(quiet, Release);
        self.own.open_to.store(open_to, Release);
    }

    /// A record is unapplied. If it `is_ordered`, mapped accesses have to wait for it.
    #[inline]
    pub(crate) fn note_record(&self, is_ordered: bool) {
        // Relaxed: these only send callers to the engine.
        self.own.quiet.store(false, Relaxed);
        if is_ordered {
            self.own.open_to.store(0, Relaxed);
        }
    }

    /// What was last published. Only the engine asks.
    pub(crate) fn was_left_quiet(&self) -> bool {
        self.own.quiet.load(Relaxed)
    }

    /// Whether a flush or fence has only mapped accesses to deal with.
    #[inline]
    pub(crate) fn is_quiet(&self) -> bool {
        // Pairs with the store in `publish`.
        self.own.quiet.load(Acquire) && self.is_calm() && !self.worker.owes_callbacks()
    }

    /// Whether a key with this access id may skip the engine.
    #[inline]
    pub(crate) fn admits(&self, access_id: u64) -> bool {
        // Pairs with the store in `publish`.
        self.own.open_to.load(Acquire) == access_id && self.is_calm()
    }

    #[inline]
    fn is_calm(&self) -> bool {
        let is_raised = self.alarm.is_raised();
        if is_raised {
            cold_path();
        }
        !is_raised
    }

    /// Keeps a mapped store behind the endpoint's earlier accesses, if it is in program order.
    #[inline]
    pub(crate) fn before_store(&self) {
        if !STORES_KEEP_ORDER && self.own.program_order.load(Relaxed) {
            // Pairs with the fence in `Region::read`, and with `before_load` at other origins.
            #[cfg(all(target_arch = "aarch64", not(loom)))]
            super::platform::store_barrier();
            #[cfg(any(not(target_arch = "aarch64"), loom))]
            fence(Release);
        }
    }

    /// The same for a load. Where stores keep their order, it needs a barrier only behind one.
    #[inline]
    pub(crate) fn before_load(&self) {
        if STORES_KEEP_ORDER {
            if self.own.stored.load(Relaxed) == UNFENCED {
                cold_path();
                // The exchange is the full barrier.
                self.own.stored.swap(FENCED, SeqCst);
            }
        } else if self.own.program_order.load(Relaxed) {
            // Pairs with `before_store` at other origins, and with the fence in `Region::write`.
            // Always a full one: another thread's flush clears the mark, and fences no store of ours.
            fence(SeqCst);
        }
    }

    /// Notes a mapped store. An atomic `is_barrier` itself.
    #[inline]
    pub(crate) fn after_store(&self, is_barrier: bool) {
        let (own, worker) = (&*self.own, &*self.worker);
        let epoch = worker.epoch.load(Relaxed);
        let seen = own.epoch.load(Relaxed);
        let is_first = seen < epoch;
        if is_first {
            cold_path();
            // A full barrier, which spares the flush of a lone store its own.
            if own.epoch.compare_exchange(seen, epoch, SeqCst, Relaxed).is_err() {
                own.epoch.fetch_max(epoch, SeqCst);
            }
        }
        if is_first || is_barrier {
            own.stored.store(FENCED, Relaxed);
        } else {
            own.stored.store(UNFENCED, Relaxed);
            worker.unfenced.store(true, Relaxed);
        }
    }

    /// Makes this endpoint's mapped stores visible to every observer.
    pub(crate) fn flush(&self) {
        self.own.flush();
    }

    /// Flushes, if there are only mapped accesses to deal with.
    #[inline]
    pub(crate) fn flush_if_quiet(&self) -> bool {
        let own = &*self.own;
        let is_quiet = self.is_quiet();
        if is_quiet {
            own.flush();
        }
        is_quiet
    }

    /// Whether there are mapped stores that no flush has covered.
    pub(crate) fn has_unflushed_stores(&self) -> bool {
        self.own.stored.load(Relaxed) != CLEAN
            && self.own.epoch.load(Relaxed) >= self.worker.epoch.load(Relaxed)
    }
}
