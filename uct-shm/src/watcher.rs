//! The peers that a domain knows, and the thread that sleeps until one of them goes.
//!
//! Each shared file has a lifeline: a pipe whose only writer is the file's owner. The kernel hangs
//! it up when the owner drops it, exits, crashes or calls `exec`.

use std::{
    any::Any,
    collections::HashMap,
    fmt::Debug,
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, atomic::Ordering::Acquire},
    thread::JoinHandle,
};

use parking_lot::Mutex;
use rustix::{
    event::epoll::{self, EventData, EventFlags},
    io,
};
use uct_core::{
    Error, Result,
    os::{self, Bell, Lineage, Private},
};

use crate::{
    file::{Card, Locator, Purpose},
    layout::{Head, LEFT},
    procfs,
};

/// How a peer went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Closed,
    Crashed,
}

/// A peer's file, as this process has it mapped.
pub(crate) trait Watched: Any + Debug + Send + Sync {
    fn card(&self) -> &Card;

    fn head(&self) -> &Head;

    /// The owner has asked its peers to look at the file again.
    fn stirred(&self) {}

    /// The owner has gone, and will never touch shared memory for this file again.
    fn ended(&self, fate: Fate);
}

/// Keeps each peer that was opened, until it goes. All workers of a domain share them.
#[derive(Debug)]
pub(crate) struct Watcher {
    state: Arc<Mutex<State>>,
    lineage: Lineage,
}

#[derive(Debug, Default)]
struct State {
    /// By the id of the file.
    peers: HashMap<u64, Entry>,
    thread: Option<(Arc<Waiting>, JoinHandle<()>)>,
}

#[derive(Debug)]
struct Entry {
    peer: Arc<dyn Watched>,
    /// The domain's own files need none.
    lifeline: Option<Private<OwnedFd>>,
}

/// What the thread sleeps on.
#[derive(Debug)]
struct Waiting {
    epoll: Private<OwnedFd>,
    stop: Bell,
}

impl Watcher {
    pub(crate) fn new() -> Self {
        Self { state: Arc::default(), lineage: Lineage::current() }
    }

    /// A peer that is known already.
    pub(crate) fn find<T: Watched>(&self, locator: Locator) -> Option<Arc<T>> {
        self.state.lock().find(locator)
    }

    /// Adds one of the domain's own files.
    pub(crate) fn add_own(&self, peer: Arc<dyn Watched>) {
        self.state.lock().peers.insert(peer.card().locator.id, Entry { peer, lifeline: None });
    }

    /// Ends one of the domain's own files.
    pub(crate) fn end_own(&self, peer: &dyn Watched) {
        self.state.lock().peers.remove(&peer.card().locator.id);
        peer.ended(Fate::Closed);
    }

    /// Starts to watch a peer, unless another thread just did.
    pub(crate) fn watch<T: Watched>(&self, peer: T) -> Result<Arc<T>> {
        let Card { locator, lifeline, .. } = *peer.card();
        let lifeline = lifeline.open_to_watch(locator.pid)?;
        let mut state = self.state.lock();
        if state.peers.contains_key(&locator.id) {
            return state.find(locator).ok_or_else(|| procfs::gone(locator.pid));
        }
        let (waiting, _) = match &mut state.thread {
            Some(running) => running,
            none => none.insert(start(self.state.clone())?),
        };
        waiting.add(lifeline.as_fd(), locator.id)?;
        let peer = Arc::new(peer);
        state.peers.insert(locator.id, Entry { peer: peer.clone(), lifeline: Some(lifeline) });
        Ok(peer)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if self.lineage.is_forked() {
            // The thread stayed in the parent, and may have held the lock.
            std::mem::forget(self.state.clone());
            return;
        }
        let running = self.state.lock().thread.take();
        if let Some((waiting, thread)) = running {
            waiting.stop.ring();
            let _ = thread.join();
        }
    }
}

impl State {
    fn find<T: Watched>(&self, locator: Locator) -> Option<Arc<T>> {
        let peer = &self.peers.get(&locator.id)?.peer;
        let any: Arc<dyn Any + Send + Sync> = peer.clone();
        any.downcast().ok().filter(|_| peer.card().locator == locator)
    }

    /// Handles an event on a lifeline, and returns the peers that have gone.
    fn take_ended(&mut self, id: u64, hung_up: bool) -> Vec<Entry> {
        let Some(Entry { peer, .. }) = self.peers.get(&id) else { return Vec::new() };
        if departure(&**peer) == LEFT {
            return self.peers.remove(&id).into_iter().collect();
        }
        if !hung_up {
            peer.stirred();
            return Vec::new();
        }
        // The process has gone, and its other lifelines are about to follow. Workers go first, so
        // that an operation on a dead peer's region reports the death, and not a revoked key.
        let family = |peer: &dyn Watched| (peer.card().locator.pid, peer.card().owner.domain);
        let dead = family(&**peer);
        let mut ended: Vec<_> =
            self.peers.extract_if(|_, it| family(&*it.peer) == dead).map(|(_, it)| it).collect();
        ended.sort_by_key(|entry| entry.peer.card().purpose != Purpose::Worker);
        ended
    }
}

fn departure(peer: &dyn Watched) -> u64 {
    // Pairs with the owner's system call that wrote it.
    peer.head().departure.load(Acquire)
}

impl Waiting {
    fn add(&self, fd: BorrowedFd<'_>, id: u64) -> Result<()> {
        epoll::add(&self.epoll, fd, EventData::new_u64(id), EventFlags::IN | EventFlags::ET)
            .map_err(|cause| Error::os("watch a peer", cause))
    }

    fn run(&self, state: &Mutex<State>) {
        let mut buffer = [MaybeUninit::uninit(); 32];
        while !self.stop.silence() {
            let events = match epoll::wait(&self.epoll, &mut buffer, None) {
                Ok((events, _)) => events,
                Err(io::Errno::INTR) => continue,
                Err(cause) => return tracing::error!(%cause, "can't watch shared-memory peers"),
            };
            for epoll::Event { flags, data, .. } in events.iter().copied() {
                let ended = state.lock().take_ended(data.u64(), flags.contains(EventFlags::HUP));
                for Entry { peer, lifeline } in &ended {
                    let fate = if departure(&**peer) == 0 { Fate::Crashed } else { Fate::Closed };
                    tracing::debug!(pid = peer.card().locator.pid, ?fate, "a peer has gone");
                    peer.ended(fate);
                    if let Some(lifeline) = lifeline {
                        let _ = epoll::delete(&self.epoll, lifeline);
                    }
                }
            }
        }
    }
}

fn start(state: Arc<Mutex<State>>) -> Result<(Arc<Waiting>, JoinHandle<()>)> {
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)
        .map_err(|cause| Error::os("create an epoll descriptor", cause))?;
    let waiting = Arc::new(Waiting { epoll: Private::new(epoll), stop: Bell::new()? });
    waiting.add(waiting.stop.as_fd(), 0)?;
    let theirs = waiting.clone();
    let thread = os::spawn("rucx-shm-watch", move || theirs.run(&state))?;
    Ok((waiting, thread))
}
