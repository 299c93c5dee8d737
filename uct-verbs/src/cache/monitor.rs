//! Learns from the kernel when watched pages stop being the ones that were pinned.
//!
//! A `userfaultfd` reports `munmap`, `mremap`, `brk` and `madvise`, whoever calls them and however.
//! Ranges are registered for write protection, which is never turned on, so no access ever faults.
//!
//! The caller of `munmap` sleeps until its event is read, and may hold any lock meanwhile, such as
//! the allocator's. So the reading thread never allocates, and shares only the log's lock, under which
//! nobody allocates or frees.
#![expect(unsafe_code, reason = "calls userfaultfd")]

use std::{
    ffi::c_void,
    fs::File,
    io,
    ops::Range,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::FileExt,
    },
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use linux_raw_sys::{general as kernel, ioctl};
use rustix::{mm::UserfaultfdFlags, param::page_size};
use slab::Slab;
use uct_core::{
    Error, ErrorKind, Pages, Placement, Result,
    internal::Thread,
    os::{self, Bell, Private},
};

/// How many changes are remembered. A reader that falls further behind must assume the worst.
const LOG: usize = 256;
const BRIEFLY: Duration = Duration::from_micros(100);

/// The ranges that changed last, and how many ever have.
struct Log {
    ranges: [(usize, usize); LOG],
    count: u64,
}

/// What the thread shares.
struct Events {
    descriptor: Private<OwnedFd>,
    /// The standard library's lock, because `parking_lot`'s allocates when it first waits.
    log: Mutex<Log>,
    is_reading: AtomicBool,
    stop: Bell,
}

/// The process's one `userfaultfd`, since a page can belong to only one, and its thread.
pub(super) struct Monitor {
    events: Arc<Events>,
    thread: Thread,
    /// A watched page that is never touched, to ask the kernel about.
    sentinel: Pages,
    pagemap: File,
    watched: Mutex<Slab<Range<usize>>>,
}

/// Keeps some pages watched.
pub(super) struct Watch {
    monitor: Arc<Monitor>,
    key: usize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn kernel_range(range: &Range<usize>) -> kernel::uffdio_range {
    kernel::uffdio_range { start: range.start as u64, len: range.len() as u64 }
}

/// The whole pages that hold `bytes`.
pub(super) fn pages_of(bytes: &Range<usize>) -> Range<usize> {
    bytes.start / page_size() * page_size()..bytes.end.next_multiple_of(page_size())
}

/// Whether the kernel counts the unmaps under way. Before Linux 5.15 two at once could hide one.
fn counts_changes(features: u64) -> bool {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let version: Vec<u32> = release.split('.').take(2).map_while(|it| it.parse().ok()).collect();
    // The feature is younger, and tells a distribution's backport.
    version >= vec![5, 15] || features & u64::from(kernel::UFFD_FEATURE_EXACT_ADDRESS) != 0
}

impl Events {
    /// # Safety
    ///
    /// `T` is the structure that `request` takes.
    unsafe fn control<T>(&self, request: u32, argument: &mut T) -> io::Result<()> {
        let argument = std::ptr::from_mut(argument).cast::<c_void>();
        // SAFETY: the caller's promise. None of the requests made here changes what memory holds.
        let code = unsafe { libc::ioctl(self.descriptor.as_raw_fd(), request as _, argument) };
        if code == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    fn register(&self, pages: &Range<usize>) -> io::Result<()> {
        let (range, mode) = (kernel_range(pages), kernel::UFFDIO_REGISTER_MODE_WP.into());
        let mut request = kernel::uffdio_register { range, mode, ioctls: 0 };
        // SAFETY: this is the request's structure.
        unsafe { self.control(ioctl::UFFDIO_REGISTER, &mut request) }
    }

    fn unregister(&self, pages: &Range<usize>) {
        // SAFETY: this is the request's structure. It fails only if the pages are gone.
        let _ = unsafe { self.control(ioctl::UFFDIO_UNREGISTER, &mut kernel_range(pages)) };
    }

    fn read_until_stopped(&self) {
        // Pairs with the load in `Monitor::start`, which waits until this thread is done allocating.
        self.is_reading.store(true, Ordering::Release);
        while !self.stop.silence() {
            os::sleep([self.descriptor.as_fd(), self.stop.as_fd()], None);
            // Reading wakes the thread that unmapped, so the log is locked from before.
            let mut log = lock(&self.log);
            let mut message = [0; size_of::<kernel::uffd_msg>()];
            while rustix::io::read(&self.descriptor, &mut message).is_ok() {
                let word = |at: usize| usize::from_ne_bytes(message.as_chunks().0[at]);
                let range = match message[0].into() {
                    kernel::UFFD_EVENT_REMAP => (word(1), word(1) + word(3)),
                    _ => (word(1), word(2)),
                };
                let index = log.count as usize % LOG;
                (log.ranges[index], log.count) = (range, log.count + 1);
            }
        }
        // A mapping that moved or grew took its registration along, and unmapping it would now wait
        // for ever, even as this thread exits. Closing the file ends every registration.
        // SAFETY: both descriptors are ours, and nothing uses the second any more but to close it.
        unsafe {
            libc::dup3(self.stop.as_fd().as_raw_fd(), self.descriptor.as_raw_fd(), libc::O_CLOEXEC)
        };
    }
}

impl Monitor {
    /// The process's monitor, which is started if nobody has it.
    pub(super) fn get() -> Result<Arc<Self>> {
        static CURRENT: Mutex<Weak<Monitor>> = Mutex::new(Weak::new());
        // A forked child may have inherited the lock taken, and must not wait for it.
        let busy = || Error::new(ErrorKind::OutOfResources, "another thread is starting to watch");
        let attempt = |_| CURRENT.try_lock().inspect_err(|_| thread::sleep(BRIEFLY)).ok();
        let mut current = (0..1000).find_map(attempt).ok_or_else(busy)?;
        if let Some(monitor) = current.upgrade().filter(|it| !it.thread.is_forked()) {
            return Ok(monitor);
        }
        Self::start().map(Arc::new).inspect(|new| *current = Arc::downgrade(new))
    }

    fn start() -> Result<Self> {
        let failure = |cause: io::Error| Error::os("watch memory with userfaultfd", cause);
        let flags = UserfaultfdFlags::CLOEXEC
            | UserfaultfdFlags::NONBLOCK
            | UserfaultfdFlags::from_bits_retain(kernel::UFFD_USER_MODE_ONLY);
        // SAFETY: the descriptor is never used to change memory.
        let descriptor = Private::open(|| unsafe { rustix::mm::userfaultfd(flags) });
        let events = Arc::new(Events {
            descriptor: descriptor.map_err(|cause| failure(cause.into()))?,
            log: Mutex::new(Log { ranges: [(0, 0); LOG], count: 0 }),
            is_reading: AtomicBool::new(false),
            stop: Bell::new()?,
        });
        let wanted = kernel::UFFD_FEATURE_EVENT_UNMAP
            | kernel::UFFD_FEATURE_EVENT_REMOVE
            | kernel::UFFD_FEATURE_EVENT_REMAP;
        let mut api =
            kernel::uffdio_api { api: kernel::UFFD_API.into(), features: wanted.into(), ioctls: 0 };
        // SAFETY: this is the request's structure.
        unsafe { events.control(ioctl::UFFDIO_API, &mut api) }.map_err(failure)?;
        if !counts_changes(api.features) {
            return Err(Error::new(ErrorKind::Unsupported, "watching memory needs Linux 5.15"));
        }
        let pagemap = File::open("/proc/self/pagemap")
            .map_err(|cause| Error::os("open /proc/self/pagemap", cause))?;
        let sentinel = Pages::anonymous(page_size(), Placement::ANYWHERE)?;

        let shared = events.clone();
        let thread = Thread::spawn("rucx-unmaps", move || shared.read_until_stopped())?;
        // Pairs with the store in `read_until_stopped`.
        while !events.is_reading.load(Ordering::Acquire) {
            thread::yield_now();
        }
        let monitor = Self { events, thread, sentinel, pagemap, watched: Mutex::default() };
        monitor.events.register(&monitor.sentinel()).map_err(failure)?;
        Ok(monitor)
    }

    fn sentinel(&self) -> Range<usize> {
        let start = self.sentinel.memory().as_ptr().addr();
        start..start + page_size()
    }

    /// Whether every change to watched pages so far is in the log. The kernel sends an event only after
    /// the unmap, when another thread may have mapped that address anew. Until it is read, the kernel
    /// refuses to change protections.
    pub(super) fn is_settled(&self) -> bool {
        let mut nothing =
            kernel::uffdio_writeprotect { range: kernel_range(&self.sentinel()), mode: 0 };
        // SAFETY: this is the request's structure.
        unsafe { self.events.control(ioctl::UFFDIO_WRITEPROTECT, &mut nothing) }.is_ok()
    }

    /// The first change that the reader at `position` hasn't seen, which moves on.
    pub(super) fn next_change(&self, position: &mut u64) -> Option<Range<usize>> {
        let log = lock(&self.events.log);
        match log.count - *position {
            0 => None,
            behind if behind > LOG as u64 => {
                *position = log.count;
                Some(0..usize::MAX)
            }
            _ => {
                let (start, end) = log.ranges[*position as usize % LOG];
                *position += 1;
                Some(start..end)
            }
        }
    }

    /// Starts to watch whole pages, if they are of a kind that can be.
    pub(super) fn watch(self: &Arc<Self>, pages: Range<usize>) -> Option<Watch> {
        let key = lock(&self.watched).insert(pages.clone());
        let watch = Watch { monitor: self.clone(), key };
        self.events.register(&pages).ok().map(|()| watch)
    }

    /// Whether pinned pages are all this process's alone. A file's can be dropped with no event here.
    pub(super) fn are_private(&self, pages: &Range<usize>) -> bool {
        const PRESENT: u64 = 1 << 63;
        const FILE_OR_SHARED: u64 = 1 << 61;
        let mut entries = vec![0; pages.len() / page_size() * 8];
        let is_private =
            |entry: &[u8; 8]| u64::from_ne_bytes(*entry) & (PRESENT | FILE_OR_SHARED) == PRESENT;
        self.pagemap.read_exact_at(&mut entries, (pages.start / page_size() * 8) as u64).is_ok()
            && entries.as_chunks().0.iter().all(is_private)
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        if !self.thread.is_forked() {
            self.events.stop.ring();
            self.thread.join();
        }
    }
}

impl Drop for Watch {
    /// Unregisters what no other watch covers, so that the kernel can merge its mappings again.
    fn drop(&mut self) {
        if self.monitor.thread.is_forked() {
            return;
        }
        let mut watched = lock(&self.monitor.watched);
        let mut rest = watched.remove(self.key);
        let overlaps = |other: &&Range<usize>| other.start < rest.end && rest.start < other.end;
        let mut others: Vec<_> = watched.iter().map(|(_, other)| other).filter(overlaps).collect();
        others.sort_by_key(|other| other.start);
        for other in others.into_iter().chain([&(rest.end..rest.end)]) {
            if rest.start < other.start {
                self.monitor.events.unregister(&(rest.start..other.start));
            }
            rest.start = rest.start.max(other.end);
        }
    }
}
