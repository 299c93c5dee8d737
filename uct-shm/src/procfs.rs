//! Opens other processes' descriptors through `/proc/PID/fd`, which needs no help from them.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::{
    fs::{self, FileType, Mode, OFlags, Stat},
    io::{self, Errno},
    pipe::{self, PipeFlags},
    process,
};
use uct_core::{Error, ErrorKind, Reader, Result, os::Private};

/// Opens descriptor `fd` of process `pid`, if it belongs to this user and `is_expected` agrees.
///
/// The number may name anything by now, and opening a device has effects, so it is only looked at
/// first. An error of kind `PeerLost` means that what was there has gone.
pub(crate) fn open(
    pid: u32,
    fd: u32,
    access: OFlags,
    is_expected: impl FnOnce(&Stat) -> bool,
) -> Result<Private<OwnedFd>> {
    let path = format!("/proc/{pid}/fd/{fd}");
    let failure = |cause| match cause {
        Errno::NOENT | Errno::SRCH => gone(pid),
        // The directory of a process that is ending belongs to root.
        Errno::ACCESS | Errno::PERM if has_ended(pid) => gone(pid),
        cause => Error::os(format_args!("open {path}"), cause),
    };
    let handle = fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map_err(failure)?;
    let stat = fs::fstat(&handle).map_err(failure)?;
    if !is_expected(&stat) {
        return Err(gone(pid));
    }
    if stat.st_uid != process::geteuid().as_raw() {
        let message = format!("{path} belongs to user {}, not to this one", stat.st_uid);
        return Err(Error::new(ErrorKind::PermissionDenied, message));
    }
    reopen(handle.as_fd(), access).map_err(|cause| Error::os(format_args!("open {path}"), cause))
}

pub(crate) fn gone(pid: u32) -> Error {
    Error::new(ErrorKind::PeerLost, format!("process {pid} has ended, or closed what it shared"))
}

/// Whether a process has given up its memory, or is gone altogether.
fn has_ended(pid: u32) -> bool {
    match std::fs::read_to_string(format!("/proc/{pid}/statm")) {
        Ok(sizes) => sizes.starts_with("0 "),
        Err(cause) => matches!(Errno::from_io_error(&cause), Some(Errno::NOENT | Errno::SRCH)),
    }
}

fn reopen(fd: BorrowedFd<'_>, access: OFlags) -> io::Result<Private<OwnedFd>> {
    let path = format!("/proc/self/fd/{}", fd.as_raw_fd());
    Private::open(|| fs::open(path, access | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty()))
}

/// A pipe, which unlike an eventfd or a socket can be opened through `/proc`. Whoever writes to it
/// also holds it open for reading, so a write never raises `SIGPIPE`.
#[derive(Debug)]
pub(crate) struct Pipe(Private<OwnedFd>);

/// How a peer finds a [`Pipe`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PipeName {
    fd: u32,
    inode: u64,
}

impl Pipe {
    /// An empty pipe, with both ends in one descriptor.
    pub(crate) fn new() -> Result<(Self, PipeName)> {
        let create = || {
            // A child that inherited the writing end would hide this process's death.
            let reader = Private::open(|| pipe::pipe_with(PipeFlags::CLOEXEC).map(|ends| ends.0))?;
            let both = reopen(reader.as_fd(), OFlags::RDWR)?;
            // The kernel charges each user for the capacity of their pipes, and we need one byte.
            let _ = pipe::fcntl_setpipe_size(&both, 1);
            let name = PipeName { fd: both.as_raw_fd() as u32, inode: fs::fstat(&both)?.st_ino };
            io::Result::Ok((Self(both), name))
        };
        create().map_err(|cause| Error::os("create a pipe", cause))
    }

    /// Makes the pipe readable.
    pub(crate) fn ring(&self) {
        // The only failure is a full pipe, which is readable already.
        let _ = io::write(&self.0, &[0]);
    }

    /// Empties the pipe, or nearly so if a peer has flooded it.
    pub(crate) fn silence(&self) {
        let _ = io::read(&self.0, &mut [std::mem::MaybeUninit::uninit(); 4096]);
    }
}

impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl PipeName {
    /// Opens the pipe to ring it.
    pub(crate) fn open_to_ring(self, pid: u32) -> Result<Pipe> {
        self.open(pid, OFlags::RDWR).map(Pipe)
    }

    /// Opens the pipe's reading end, which hangs up when its owner closes it.
    pub(crate) fn open_to_watch(self, pid: u32) -> Result<Private<OwnedFd>> {
        self.open(pid, OFlags::RDONLY)
    }

    fn open(self, pid: u32, access: OFlags) -> Result<Private<OwnedFd>> {
        open(pid, self.fd, access, |stat| {
            FileType::from_raw_mode(stat.st_mode) == FileType::Fifo && stat.st_ino == self.inode
        })
    }

    pub(crate) fn write(self, bytes: &mut Vec<u8>) {
        bytes.extend(self.fd.to_le_bytes());
        bytes.extend(self.inode.to_le_bytes());
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self { fd: reader.u32()?, inode: reader.u64()? })
    }
}
