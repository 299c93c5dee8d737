//! An epoll set that a forked child doesn't share.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use rustix::{
    event::{
        Timespec,
        epoll::{self, Event, EventData, EventFlags},
    },
    io::Errno,
};

use crate::{Error, Result, os::Private};

/// A set of descriptors, each known by a token.
#[derive(Debug)]
pub struct Epoll(Private<OwnedFd>);

impl Epoll {
    /// An empty set.
    pub fn new() -> Result<Self> {
        Private::open(|| epoll::create(epoll::CreateFlags::CLOEXEC))
            .map(Self)
            .map_err(|cause| Error::os("create an epoll descriptor", cause))
    }

    /// Adds a member.
    pub fn add(&self, fd: impl AsFd, token: u64, on: EventFlags) -> Result<(), Errno> {
        epoll::add(self, fd, EventData::new_u64(token), on)
    }

    /// Changes a member's token and events.
    pub fn modify(&self, fd: impl AsFd, token: u64, on: EventFlags) {
        // This needs no memory, so it can't fail for a member.
        let _ = epoll::modify(self, fd, EventData::new_u64(token), on);
    }

    /// Closing isn't enough: another process, or a child that is about to `exec`, may hold the file.
    pub fn remove(&self, fd: impl AsFd) {
        let _ = epoll::delete(self, fd);
    }

    /// As many events as there is room for, which are none after a signal.
    #[inline]
    pub fn try_wait<'a>(
        &self,
        room: &'a mut [MaybeUninit<Event>],
        timeout: Option<Duration>,
    ) -> Result<&'a [Event], Errno> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match epoll::wait(self, room, timeout.as_ref()) {
            Ok((ready, _)) => Ok(ready),
            Err(Errno::INTR) => Ok(&[]),
            Err(cause) => Err(cause),
        }
    }

    /// The same, with no events after an error.
    #[inline]
    pub fn wait<'a>(
        &self,
        room: &'a mut [MaybeUninit<Event>],
        timeout: Option<Duration>,
    ) -> &'a [Event] {
        self.try_wait(room, timeout).unwrap_or_default()
    }
}

impl AsFd for Epoll {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
