//! Descriptors to sleep on.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec, epoll};

use super::Private;
use crate::{Error, Result, internal::Epoll};

/// A descriptor that is readable from when it is rung until it is silenced.
#[derive(Debug)]
pub struct Bell(Private<OwnedFd>);

impl Bell {
    /// A silent bell.
    pub fn new() -> Result<Self> {
        event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map(|fd| Self(Private::new(fd)))
            .map_err(|cause| Error::os("create an eventfd", cause))
    }

    /// Makes the descriptor readable.
    pub fn ring(&self) {
        // The only failure is a full counter, which is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Makes the descriptor unreadable, and says whether it had been rung.
    pub fn silence(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that is readable while any of its members is.
#[derive(Debug)]
pub struct Poller(Epoll);

impl Poller {
    /// A poller with no members.
    pub fn new() -> Result<Self> {
        Epoll::new().map(Self)
    }

    /// Adds a member, which stays one until it is closed.
    pub fn add(&self, member: BorrowedFd<'_>) -> Result<()> {
        self.0
            .add(member, 0, epoll::EventFlags::IN)
            .map_err(|cause| Error::os("watch a descriptor", cause))
    }

    /// Sets whether a member also makes the poller readable while it can be written to. Turn that on
    /// only while there is something to write, or no sleep lasts.
    pub fn set_wants_to_write(&self, member: BorrowedFd<'_>, wants: bool) -> Result<()> {
        let mut events = epoll::EventFlags::IN;
        events.set(epoll::EventFlags::OUT, wants);
        epoll::modify(&self.0, member, epoll::EventData::new_u64(0), events)
            .map_err(|cause| Error::os("watch a descriptor for room to write", cause))
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until a descriptor is readable, the timeout passes or a signal arrives, and says whether
/// one is readable.
pub fn sleep<const N: usize>(on: [BorrowedFd<'_>; N], timeout: Option<Duration>) -> bool {
    let mut polled = on.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    event::poll(&mut polled, timeout.as_ref()).is_ok_and(|ready| ready > 0)
}
