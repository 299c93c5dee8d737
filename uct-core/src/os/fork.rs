//! Keeps a forked child from using, or keeping alive, what belongs to its parent.
#![expect(unsafe_code, reason = "fork handlers, and the lock that is held across them")]

use std::{
    cell::UnsafeCell,
    ops::Deref,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    sync::{
        Arc, Once,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
};

use slab::Slab;

/// How many forks lie between the first process and this one. It changes only in a new child, which
/// has one thread, so relaxed accesses suffice.
static FORKS: AtomicU32 = AtomicU32::new(0);

static REGISTRY: Registry =
    Registry { locked: AtomicBool::new(false), entries: UnsafeCell::new(Slab::new()) };

/// Remembers the process that made something. A drop that would affect other processes checks it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lineage(u32);

impl Lineage {
    /// This process.
    pub fn current() -> Self {
        install_handlers();
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// Whether this is a forked descendant of the remembered process.
    #[inline]
    pub fn is_forked(self) -> bool {
        self.0 != FORKS.load(Ordering::Relaxed)
    }
}

/// A descriptor that a forked child doesn't inherit: there its number names an inert one, so a child
/// never keeps its parent's connection open.
#[derive(Debug)]
pub struct Private<T> {
    /// First, so that it is dropped before the number is closed and reused.
    _watch: Watch,
    inner: T,
}

impl<T: AsFd + 'static> Private<T> {
    /// Wraps the sole owner of a descriptor.
    pub fn new(inner: T) -> Self {
        Self { _watch: Watch::new(Entry::Descriptor(inner.as_fd().as_raw_fd())), inner }
    }

    /// Opens a descriptor and wraps it, so that no other thread can fork in between.
    ///
    /// Forks wait for `open`, so it must not block, nor make or drop a `Private` or an alarm.
    pub fn open<E>(open: impl FnOnce() -> Result<T, E>) -> Result<Self, E> {
        install_handlers();
        REGISTRY.with(|entries| {
            let inner = open()?;
            let _watch = Watch(entries.insert(Entry::Descriptor(inner.as_fd().as_raw_fd())));
            Ok(Self { _watch, inner })
        })
    }
}

impl<T> Deref for Private<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.inner
    }
}

impl<T: AsFd> AsFd for Private<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

/// What to do in a child.
enum Entry {
    Descriptor(RawFd),
    Flag(Arc<AtomicBool>),
    /// An ancestor's descriptor. A daemon closes such numbers, and uses them for files of its own.
    Inherited,
}

/// An entry in the registry, removed on drop.
#[derive(Debug)]
pub(super) struct Watch(usize);

impl Watch {
    /// Sets `flag` in every forked child.
    pub(super) fn flag(flag: Arc<AtomicBool>) -> Self {
        Self::new(Entry::Flag(flag))
    }

    fn new(entry: Entry) -> Self {
        install_handlers();
        Self(REGISTRY.with(|entries| entries.insert(entry)))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        REGISTRY.with(|entries| entries.remove(self.0));
    }
}

/// A spin lock, because it is taken in one fork handler and released in another, and because a
/// child can't wake the threads that a real mutex would have queued.
struct Registry {
    locked: AtomicBool,
    entries: UnsafeCell<Slab<Entry>>,
}

// SAFETY: `entries` is only touched with `locked` held.
unsafe impl Sync for Registry {}

impl Registry {
    fn with<R>(&self, action: impl FnOnce(&mut Slab<Entry>) -> R) -> R {
        struct Locked;

        impl Drop for Locked {
            fn drop(&mut self) {
                unlock();
            }
        }

        lock();
        let _locked = Locked;
        // SAFETY: the lock is held.
        action(unsafe { &mut *self.entries.get() })
    }
}

extern "C" fn lock() {
    // Pairs with the store in `unlock`.
    while REGISTRY.locked.swap(true, Ordering::Acquire) {
        std::thread::yield_now();
    }
}

extern "C" fn unlock() {
    // Pairs with the swap in `lock`.
    REGISTRY.locked.store(false, Ordering::Release);
}

extern "C" fn in_child() {
    FORKS.fetch_add(1, Ordering::Relaxed);
    // SAFETY: the lock was taken before the fork, and this is the child's only thread.
    let entries = unsafe { &mut *REGISTRY.entries.get() };
    // SAFETY: these calls take no pointers and are safe after a fork. Each number that is replaced
    // belongs to a `Private`, and stays open.
    unsafe {
        let open = || libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        let spare = open();
        let mut inert = spare;
        for (_, entry) in entries {
            match entry {
                Entry::Descriptor(fd) => {
                    if inert < 0 {
                        // Every number is taken, so the new descriptor gets this one.
                        libc::close(*fd);
                        inert = open();
                    }
                    libc::dup3(inert, *fd, libc::O_CLOEXEC);
                    *entry = Entry::Inherited;
                }
                Entry::Inherited => {}
                Entry::Flag(flag) => flag.store(true, Ordering::Relaxed),
            }
        }
        libc::close(spare);
    }
    unlock();
}

fn install_handlers() {
    static INSTALL: Once = Once::new();
    // SAFETY: the handlers are plain functions that don't unwind.
    INSTALL.call_once(|| unsafe {
        libc::pthread_atfork(Some(lock), Some(unlock), Some(in_child));
    });
}
