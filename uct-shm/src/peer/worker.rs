//! A worker, as those who ring its doorbell see it.
#![expect(
    unsafe_code,
    reason = "maps a slot of a file that is no longer open, and reads a peer's memory"
)]

use std::sync::{
    Arc, OnceLock, Weak,
    atomic::{
        AtomicBool, AtomicU64,
        Ordering::{AcqRel, Acquire, Relaxed},
    },
};

use uct_core::{Error, ErrorKind, InboundId, Result, ViewMut};

use super::{Fate, Opened, PeerDomain, Peers, Watched};
use crate::{
    file::{FileInfo, Purpose, Sealed},
    host::Way,
    layout::{Call, Head, Inbox, Slot},
    lock::Lock,
    notifier::Notifier,
    pipe::Pipe,
    shared::Mapped,
    socket,
};

/// A worker of any process, this one included.
pub(crate) struct Peer {
    pub(crate) inbox: Mapped<Inbox>,
    pub(crate) info: FileInfo,
    pub(crate) way: Way,
    /// How many its file has.
    pub(crate) slots: u32,
    fate: OnceLock<Fate>,
    /// This domain's workers, to be told when it goes or turns a connection away.
    listeners: Lock<Vec<Weak<Notifier>>>,
    /// The inbox's count of refusals, as they were last told.
    refusals: AtomicU64,
    /// A timer is about to try again to wake it.
    is_wake_due: AtomicBool,
    peers: Arc<Peers>,
    _domain: Arc<PeerDomain>,
}

impl Peer {
    /// Maps a worker's file, unless that is mapped already. An error of kind `PeerLost` means that
    /// the worker has gone.
    pub(crate) fn new(peers: &Arc<Peers>, mut opened: Opened) -> Result<Arc<Self>> {
        let domain = peers.domain_of(&mut opened)?;
        let Opened { file, info, way, bell, .. } = opened;
        let inbox = Mapped::<Inbox>::new(&file, 0)?;
        let peer = domain.add(Self {
            // Relaxed: no connection of ours can have been refused yet.
            refusals: inbox.refusals.load(Relaxed).into(),
            inbox,
            info,
            way,
            slots: Slot::count(file.len()?),
            fate: OnceLock::new(),
            listeners: Lock::default(),
            is_wake_due: false.into(),
            peers: peers.clone(),
            _domain: domain.clone(),
        })?;
        bell.map(|bell| peers.bells.insert(info.locator.id, bell));
        Ok(peer)
    }

    pub(crate) fn pid(&self) -> u32 {
        self.info.locator.pid
    }

    /// Whether it is a worker of this process.
    pub(crate) fn is_in_process(&self) -> bool {
        self.way != Way::Socket && self.pid() == std::process::id()
    }

    /// Fills `into` from its process's memory, unless the system refuses. Yama and sandboxes often do.
    pub(crate) fn read(&self, from: u64, into: ViewMut<'_>) -> bool {
        // In another namespace, or after its end, the id may be a stranger's.
        if self.way == Way::Socket || self.fate().is_some() {
            return false;
        }
        let (thread, iov_len) = (self.info.locator.domain.thread().cast_signed(), into.len());
        let local = libc::iovec { iov_base: into.as_ptr().cast(), iov_len };
        let remote =
            libc::iovec { iov_base: std::ptr::without_provenance_mut(from as usize), iov_len };
        // SAFETY: the view is writable during the call, and the kernel checks the other address.
        let read = unsafe { libc::process_vm_readv(thread, &local, 1, &remote, 1, 0) };
        usize::try_from(read) == Ok(iov_len)
    }

    /// Maps one of its [`slots`](Self::slots), for the worker whose file is `own`. An error of kind
    /// `PeerLost` means that it has gone.
    pub(crate) fn map_slot(&self, id: InboundId, own: &Sealed) -> Result<Mapped<Slot>> {
        debug_assert!(id.0 < self.slots);
        // Opening the file again would wait for the peer's thread.
        if self.way == Way::Socket {
            // A file's mapping, so that it counts against the limit.
            let place = Mapped::new(own, Slot::offset(InboundId(0)))?;
            // SAFETY: the file had this slot when it was opened, and can't shrink.
            if let Some(slot) = unsafe { self.inbox.further(Slot::offset(id), place) } {
                return Ok(slot);
            }
        }
        let opened = self.peers.open(self.info.locator, self.way, Purpose::Worker)?;
        Mapped::new(&opened.file, Slot::offset(id))
    }

    /// Finds out, while an error can still be returned, whether the worker can be woken.
    pub(crate) fn check_bell(&self) -> Result<()> {
        if self.way == Way::Procfs { self.bell().map(drop) } else { Ok(()) }
    }

    /// Its bell, unless that came through a socket and has been closed since.
    fn bell(&self) -> Result<Option<Arc<Pipe>>> {
        let (FileInfo { locator, bell, .. }, bells) = (self.info, &self.peers.bells);
        if let kept @ Some(_) = bells.get(locator.id) {
            return Ok(kept);
        }
        let open = || bell.open_to_ring(locator).map(|bell| bells.insert(locator.id, bell));
        (self.way == Way::Procfs).then(open).transpose()
    }

    /// Rings the worker's doorbell, and wakes it if it sleeps.
    pub(crate) fn ring(self: &Arc<Self>, call: Call) {
        if self.inbox.doorbell.ring(call.number()) {
            self.wake();
        }
    }

    #[cold]
    fn wake(self: &Arc<Self>) {
        let Err(error) = self.try_wake() else { return };
        if self.fate().is_some() || error.kind() == ErrorKind::PeerLost {
            return;
        }
        if error.kind() != ErrorKind::OutOfResources {
            return tracing::warn!(%error, "a peer sleeps on");
        }
        if self.peers.bells.close_one() {
            return self.wake();
        }
        // Pairs with the swap below, so that the timer's try covers this ring too.
        if !self.is_wake_due.swap(true, AcqRel) {
            // The timer keeps the peer, whose last connection may be closing.
            let peer = self.clone();
            self.peers.reactor.after(socket::RETRY, &self.peers, move |_| {
                peer.is_wake_due.swap(false, AcqRel);
                peer.wake();
            });
        }
    }

    fn try_wake(&self) -> Result<()> {
        let (locator, own) = (self.info.locator, &self.peers.directory);
        if self.way == Way::Own {
            own.get(locator.id).and_then(|listing| listing.worker).inspect(|it| it.bell.ring());
            return Ok(());
        }
        let failure = match self.bell() {
            Ok(Some(bell)) => {
                bell.ring();
                return Ok(());
            }
            Ok(None) => None,
            Err(error) => Some(error),
        };
        socket::knock(locator.domain).map_err(|cause| match failure {
            Some(error) => error,
            None if socket::has_ended(locator.domain, own.domain) => locator.gone(),
            None => Error::os(format_args!("wake process {}", locator.pid), cause),
        })
    }

    /// How the worker went, if it has. All that it published is visible by then.
    pub(crate) fn fate(&self) -> Option<Fate> {
        self.fate.get().copied()
    }

    /// Has `notifier` review its peers when this one goes, or at once if it has.
    pub(crate) fn subscribe(&self, notifier: &Arc<Notifier>) {
        let weak = Arc::downgrade(notifier);
        let mut listeners = self.listeners.lock();
        if !listeners.iter().any(|known| known.ptr_eq(&weak)) {
            listeners.retain(|known| known.strong_count() > 0);
            listeners.push(weak);
        }
        if self.fate().is_some() {
            notifier.alert();
        }
    }

    fn alert_all(&self) {
        self.listeners.lock().iter().filter_map(Weak::upgrade).for_each(|it| it.alert());
    }
}

impl Watched for Peer {
    fn info(&self) -> &FileInfo {
        &self.info
    }

    fn head(&self) -> &Head {
        &self.inbox.head
    }

    fn on_change(&self) {
        // Pairs with the addition in `ShmTransport::refuse`.
        let refusals = self.inbox.refusals.load(Acquire);
        // Relaxed: the domain's lock orders these calls.
        if self.refusals.swap(refusals, Relaxed) != refusals {
            self.alert_all();
        }
    }

    fn ended(&self, fate: Fate) {
        let _ = self.fate.set(fate);
        self.alert_all();
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.peers.bells.remove(self.info.locator.id);
    }
}
