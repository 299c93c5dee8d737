//! A peer's domain: the files of it that are in use here, and the lifeline that says when they go.

use std::{
    any::Any,
    os::fd::OwnedFd,
    sync::{Arc, OnceLock, atomic::Ordering::Acquire},
};

use rustix::event::epoll::EventFlags;
use uct_core::{Result, os::Private};

use crate::{
    file::{FileInfo, Purpose},
    layout::{Head, LEFT},
    locator::Locator,
    lock::Lock,
    reactor::{Handler, Reactor, Watch},
    weak_map::WeakMap,
};

/// How a peer went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Closed,
    Crashed,
}

/// A peer's file, as this process has it mapped.
pub(crate) trait Watched: Any + Send + Sync {
    fn info(&self) -> &FileInfo;

    fn head(&self) -> &Head;

    /// The owner has asked its peers to look at its files again.
    fn on_change(&self) {}

    /// The owner has gone, and will never touch shared memory for this file again.
    fn ended(&self, fate: Fate);
}

#[derive(Default)]
pub(crate) struct PeerDomain {
    /// A domain needs none to itself.
    lifeline: OnceLock<Watch>,
    files: Lock<Files>,
}

#[derive(Default)]
struct Files {
    /// By their ids.
    in_use: WeakMap<u64, dyn Watched>,
    /// These stay mapped between keys.
    arenas: Vec<Arc<dyn Watched>>,
    has_hung_up: bool,
}

impl PeerDomain {
    pub(super) fn watch(
        lifeline: Option<Private<OwnedFd>>,
        reactor: &Arc<Reactor>,
    ) -> Result<Arc<Self>> {
        let domain = Arc::<Self>::default();
        if let Some(lifeline) = lifeline {
            let handler = Arc::downgrade(&domain);
            let watch = reactor.watch(lifeline, EventFlags::IN | EventFlags::ET, handler)?;
            let _ = domain.lifeline.set(watch);
        }
        Ok(domain)
    }

    /// A file that is in use, unless its owner has left it. The thread may be a little behind.
    pub(super) fn find<T: Watched>(&self, locator: Locator) -> Option<Arc<T>> {
        self.files.lock().find(locator)
    }

    /// Starts to watch a file, unless another thread just did.
    pub(crate) fn add<T: Watched>(&self, file: T) -> Result<Arc<T>> {
        let (FileInfo { locator, purpose, .. }, mut files) = (*file.info(), self.files.lock());
        if let Some(known) = files.find(locator) {
            return Ok(known);
        }
        // The news of either may have come and gone.
        if files.has_hung_up || departure(&file) == LEFT {
            return Err(locator.gone());
        }
        let file = Arc::new(file);
        let watched: Arc<dyn Watched> = file.clone();
        files.in_use.insert(locator.id, &watched);
        files.arenas.extend((purpose == Purpose::Arena).then_some(watched));
        Ok(file)
    }

    /// Tells each file what has become of it.
    pub(super) fn review(&self, has_hung_up: bool) {
        let mut files = self.files.lock();
        files.has_hung_up |= has_hung_up;
        let mut all = files.in_use.values();
        // Workers go first, so that an operation on a dead peer's region reports the death, and not
        // a revoked key.
        all.sort_by_key(|file| file.info().purpose != Purpose::Worker);
        for file in all {
            let (FileInfo { locator, .. }, departure) = (file.info(), departure(&*file));
            if has_hung_up || departure == LEFT {
                let fate = if departure == 0 { Fate::Crashed } else { Fate::Closed };
                // This may run inside a worker's poll, which a subscriber's panic mustn't cut short.
                let log = || tracing::debug!(pid = locator.pid, ?fate, "a peer has gone");
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(log));
                files.in_use.remove(&locator.id);
                files.arenas.retain(|arena| !Arc::ptr_eq(arena, &file));
                file.ended(fate);
            } else {
                file.on_change();
            }
        }
    }
}

impl Handler for PeerDomain {
    fn ready(&self, has_hung_up: bool) {
        self.review(has_hung_up);
    }
}

impl Files {
    fn find<T: Watched>(&self, locator: Locator) -> Option<Arc<T>> {
        let file = self.in_use.get(&locator.id)?;
        let is_current = file.info().locator == locator && departure(&*file) != LEFT;
        let any: Arc<dyn Any + Send + Sync> = file;
        any.downcast().ok().filter(|_| is_current)
    }
}

fn departure(file: &dyn Watched) -> u64 {
    // Pairs with the store in the drop of `Published`, or with the system call at `exit`.
    file.head().departure.load(Acquire)
}
