//! Nameless shared files: making one, checking a peer's, and giving it memory.
#![expect(unsafe_code, reason = "maps parts of files")]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::{
    fs::{self, FallocateFlags, FileType, MemfdFlags, Mode, OFlags, SealFlags},
    io::{self, Errno},
    process::{self, Resource},
};
use uct_core::{Error, ErrorKind, Pages, Placement, Reader, Result, os::Private};

use crate::{
    host::Credentials,
    layout::{INFO_BYTES, VERSION},
    locator::Locator,
    paging,
    pipe::PipeName,
    procfs,
};

/// What a file is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Worker = 1,
    Arena = 2,
}

/// What a file says about itself, in its first bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FileInfo {
    pub(crate) locator: Locator,
    pub(crate) purpose: Purpose,
    /// Whether the owner takes and runs heavy barriers.
    pub(crate) has_barriers: bool,
    pub(crate) credentials: Credentials,
    /// Hangs up when the owner's domain goes, however it goes.
    pub(crate) lifeline: PipeName,
    /// What a worker sleeps on.
    pub(crate) bell: PipeName,
}

impl FileInfo {
    pub(crate) fn to_bytes(self) -> Vec<u8> {
        let mut bytes = vec![VERSION, self.purpose as u8];
        self.locator.write(&mut bytes);
        bytes.push(self.has_barriers.into());
        bytes.extend(self.credentials.group.to_le_bytes());
        bytes.extend(self.credentials.capabilities.to_le_bytes());
        self.lifeline.write(&mut bytes);
        self.bell.write(&mut bytes);
        bytes
    }

    /// If `bytes` describe another file than `locator` names, that file has gone.
    pub(crate) fn parse(bytes: &[u8], locator: Locator, purpose: Purpose) -> Result<Self> {
        let reader = &mut Reader::new(bytes, "shm file");
        if reader.array()? != [VERSION, purpose as u8] || Locator::read(reader)? != locator {
            return Err(locator.gone());
        }
        Ok(Self {
            locator,
            purpose,
            has_barriers: reader.u8()? != 0,
            credentials: Credentials { group: reader.u32()?, capabilities: reader.u64()? },
            lifeline: PipeName::read(reader)?,
            bell: PipeName::read(reader)?,
        })
    }
}

/// A memory file that can never shrink, so that a mapping of what it covers never faults.
#[derive(Debug)]
pub(crate) struct Sealed(Private<OwnedFd>);

impl Sealed {
    /// A file of `len` zeros, not yet backed.
    pub(crate) fn create(purpose: Purpose, len: u64) -> Result<Self> {
        check_size(len)?;
        let failure = |cause| Error::os("create a shared-memory file", cause);
        let name = if purpose == Purpose::Worker { "rucx-rings" } else { "rucx-regions" };
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        // Newer kernels may insist on a flag that older ones don't know.
        let create = || match fs::memfd_create(name, flags | MemfdFlags::NOEXEC_SEAL) {
            Err(Errno::INVAL) => fs::memfd_create(name, flags),
            created => created,
        };
        let file = Private::open(create).map_err(|cause| match is_denial(cause) {
            true => {
                let message = format!("shared memory needs `memfd_create`: {cause}");
                Error::new(ErrorKind::Unsupported, message)
            }
            false => failure(cause),
        })?;
        fs::fchmod(&file, Mode::RUSR | Mode::WUSR).map_err(failure)?;
        fs::ftruncate(&file, len).map_err(failure)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL).map_err(failure)?;
        Ok(Self(file))
    }

    /// Opens a peer's file through `/proc`. An error of kind `PeerLost` means that it has gone.
    pub(crate) fn open(locator: Locator) -> Result<Self> {
        let file = procfs::open(locator, locator.fd, OFlags::RDWR, |stat| {
            FileType::from_raw_mode(stat.st_mode) == FileType::RegularFile && stat.st_nlink == 0
        })?;
        Self::adopt(file, locator)
    }

    /// Checks what was found where a peer's file should be.
    pub(crate) fn adopt(file: Private<OwnedFd>, locator: Locator) -> Result<Self> {
        // Only memory files have seals. Those of huge pages can fault whatever their size.
        let is_sound = || -> io::Result<bool> {
            Ok(fs::fstatfs(&file)?.f_type == libc::TMPFS_MAGIC
                && fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK))
        };
        match is_sound() {
            Ok(true) => Ok(Self(file)),
            Err(cause) if is_denial(cause) => Err(Error::os("check a shared file", cause)),
            _ => Err(locator.gone()),
        }
    }

    /// What the file says about itself, if it is the file that `locator` names.
    pub(crate) fn info(&self, locator: Locator, purpose: Purpose) -> Result<FileInfo> {
        let mut bytes = [0; INFO_BYTES];
        io::pread(&self.0, &mut bytes, 0)
            .map_err(|cause| Error::os("read a shared file", cause))?;
        FileInfo::parse(&bytes, locator, purpose)
    }

    /// The word at `offset`. It orders nothing.
    pub(crate) fn word(&self, offset: u64) -> Option<u64> {
        let mut bytes = [0; 8];
        (io::pread(&self.0, &mut bytes, offset) == Ok(8)).then(|| u64::from_ne_bytes(bytes))
    }

    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        // The limit holds even within the file.
        check_size(offset + bytes.len() as u64)?;
        match io::pwrite(&self.0, bytes, offset) {
            Ok(len) if len == bytes.len() => Ok(()),
            short => Err(Error::os("write a shared file", short.err().unwrap_or(Errno::NOSPC))),
        }
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub(crate) fn len(&self) -> Result<u64> {
        let stat = fs::fstat(&self.0).map_err(|cause| Error::os("size a shared file", cause))?;
        Ok(stat.st_size as u64)
    }

    pub(crate) fn check_covers(&self, offset: u64, len: usize) -> Result<()> {
        let size = self.len()?;
        if offset.checked_add(len as u64).is_some_and(|end| end <= size) {
            return Ok(());
        }
        let message = format!("{len} bytes at {offset} lie outside a shared file of {size} bytes");
        Err(Error::new(ErrorKind::Malformed, message))
    }

    /// Maps a range, whose `offset` is page-aligned.
    pub(crate) fn map(&self, offset: u64, len: usize, placement: Placement) -> Result<Pages> {
        self.check_covers(offset, len)?;
        // SAFETY: the file covers the range, and can't shrink.
        unsafe { Pages::shared(self.fd(), offset, len, placement) }
    }

    /// Makes the file at least `len` bytes long, with no memory behind what is new.
    pub(crate) fn grow(&self, len: u64) -> Result<()> {
        match fs::ftruncate(&self.0, len) {
            // The seal refuses it if the file is longer already.
            Err(cause) if self.len()? < len => Err(Error::os("grow a shared-memory file", cause)),
            _ => Ok(()),
        }
    }

    /// Backs a range with memory, growing the file if need be. After an error, `punch` it.
    pub(crate) fn back(&self, offset: u64, len: u64) -> Result<()> {
        // A signal undoes a whole call, so a long one might never finish under a profiler.
        const STEP: u64 = 2 << 20;
        let backed = (0..len).step_by(STEP as usize).try_for_each(|done| {
            let (at, step) = (offset + done, STEP.min(len - done));
            io::retry_on_intr(|| fs::fallocate(&self.0, FallocateFlags::empty(), at, step))
        });
        if backed.is_err_and(is_denial) {
            let start = offset - offset % rustix::param::page_size() as u64;
            self.grow(offset + len)?;
            let pages = self.map(start, (offset + len - start) as usize, Placement::ANYWHERE)?;
            return paging::back(pages.memory());
        }
        backed.map_err(|cause| Error::os(format_args!("reserve {len} shared bytes"), cause))
    }

    /// Gives the memory of whole pages back. They read as zeros afterwards, if this succeeds.
    pub(crate) fn punch(&self, offset: u64, len: u64) -> bool {
        let by_mapping = || {
            let pages = self.map(offset, len as usize, Placement::ANYWHERE);
            pages.is_ok_and(|pages| paging::discard(pages.memory()))
        };
        match self.punch_hole(offset, len) {
            Err(cause) if !by_mapping() => {
                tracing::warn!(%cause, "can't free shared memory");
                false
            }
            _ => true,
        }
    }

    /// As [`punch`](Self::punch), by `fallocate` alone.
    pub(crate) fn punch_hole(&self, offset: u64, len: u64) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        io::retry_on_intr(|| fs::fallocate(&self.0, flags, offset, len))
    }
}

/// Whether a system call was refused as such, as by a sandbox.
fn is_denial(cause: Errno) -> bool {
    [Errno::PERM, Errno::ACCESS, Errno::NOSYS, Errno::OPNOTSUPP].contains(&cause)
}

/// The size that `ulimit -f` allows. Growing a file past it raises `SIGXFSZ`.
pub(crate) fn size_limit() -> u64 {
    process::getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX).min(i64::MAX as u64)
}

/// Checks that a file may have `len` bytes.
pub(crate) fn check_size(len: u64) -> Result<()> {
    let limit = size_limit();
    if len <= limit {
        return Ok(());
    }
    let message = format!(
        "a shared-memory file would grow to {len} bytes, and the limit is {limit}; raise `ulimit -f`"
    );
    Err(Error::new(ErrorKind::OutOfResources, message))
}
