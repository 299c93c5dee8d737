//! Which processes can share memory with this one.

use std::{fs, os::unix::fs::MetadataExt};

use rustix::{
    process::{self, DumpableBehavior},
    thread::{self, CapabilitySet},
};
use uct_core::{Error, ErrorKind, Reader, Result};

/// What two processes must have in common. It starts every address and key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Host {
    boot: u128,
    pid_namespace: u64,
    user_namespace: u64,
    user: u32,
}

impl Host {
    pub(crate) fn current() -> Result<Self> {
        let unavailable = |problem: String| {
            let message = format!("shared memory needs this PID namespace's /proc: {problem}");
            Error::new(ErrorKind::Unsupported, message)
        };
        let own = fs::read_link("/proc/self")
            .map_err(|cause| unavailable(format!("can't read /proc/self: {cause}; mount it")))?;
        if own.as_os_str() != std::process::id().to_string().as_str() {
            return Err(unavailable("the one mounted is another's; mount a fresh one".into()));
        }
        const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
        let boot = fs::read_to_string(BOOT_ID)
            .map_err(|cause| unavailable(format!("can't read {BOOT_ID}: {cause}")))?;
        let boot = u128::from_str_radix(&boot.trim().replace('-', ""), 16)
            .map_err(|_| unavailable(format!("{BOOT_ID} holds no id")))?;
        // A kernel without a kind of namespace has no file for it.
        let namespace = |path| fs::metadata(path).map_or(0, |file| file.ino());
        Ok(Self {
            boot,
            pid_namespace: namespace("/proc/self/ns/pid"),
            user_namespace: namespace("/proc/self/ns/user"),
            user: process::geteuid().as_raw(),
        })
    }

    pub(crate) fn write(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.boot.to_le_bytes());
        bytes.extend(self.pid_namespace.to_le_bytes());
        bytes.extend(self.user_namespace.to_le_bytes());
        bytes.extend(self.user.to_le_bytes());
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            boot: u128::from_le_bytes(reader.array()?),
            pid_namespace: reader.u64()?,
            user_namespace: reader.u64()?,
            user: reader.u32()?,
        })
    }

    /// Checks that a peer is near enough, or says where it is.
    pub(crate) fn admit(&self, peer: &Self) -> Result<()> {
        let whereabouts = if peer.boot != self.boot {
            "is on another host".into()
        } else if peer.user_namespace != self.user_namespace {
            "is in another user namespace".into()
        } else if peer.pid_namespace != self.pid_namespace {
            "is in another PID namespace".into()
        } else if peer.user != self.user {
            format!("runs as user {}, and this process as user {}", peer.user, self.user)
        } else {
            return Ok(());
        };
        let message = format!("no shared memory with a peer that {whereabouts}");
        Err(Error::new(ErrorKind::Unreachable, message))
    }
}

/// What the kernel goes by when a process of this user opens another's descriptors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Credentials {
    pub(crate) group: u32,
    /// The effective ones.
    pub(crate) capabilities: u64,
}

impl Credentials {
    pub(crate) fn current() -> Self {
        let capabilities = thread::capabilities(None).map_or(0, |sets| sets.effective.bits());
        Self { group: process::getegid().as_raw(), capabilities }
    }

    /// Checks that process `pid`, which has these credentials, can open this process's descriptors.
    /// That we could open its own doesn't imply it.
    pub(crate) fn check_reach_back(self, pid: u32) -> Result<()> {
        let theirs = CapabilitySet::from_bits_retain(self.capabilities);
        let ours = thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.permitted);
        let sees_all = theirs.contains(CapabilitySet::SYS_PTRACE);
        let obstacle = if sees_all || pid == std::process::id() {
            return Ok(());
        } else if process::dumpable_behavior().is_ok_and(|is| is != DumpableBehavior::Dumpable) {
            "is not dumpable (it changed its user, or cleared PR_SET_DUMPABLE)"
        } else if !theirs.contains(ours) {
            "has capabilities that the peer lacks"
        } else if self.group != process::getegid().as_raw() {
            "runs in another group"
        } else {
            return Ok(());
        };
        let message = format!(
            "process {pid} can't open /proc/{}/fd to answer, because this process {obstacle}",
            std::process::id()
        );
        Err(Error::new(ErrorKind::PermissionDenied, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_is_elsewhere_is_refused_with_the_reason() {
        let here = Host::current().unwrap();
        assert_eq!(here.admit(&here), Ok(()));
        for (peer, reason) in [
            (Host { boot: !here.boot, user: !here.user, ..here }, "another host"),
            (Host { pid_namespace: !here.pid_namespace, ..here }, "another PID namespace"),
            (Host { user_namespace: !here.user_namespace, ..here }, "another user namespace"),
            (Host { user: here.user + 1, ..here }, &format!("as user {}", here.user + 1)),
        ] {
            let error = here.admit(&peer).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unreachable);
            assert!(error.to_string().contains(reason), "{error}");
        }
    }
}
