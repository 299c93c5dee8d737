//! Which processes can share memory with this one, and how they get at each other's files.
//!
//! Everything is read from `/proc/thread-self`: `/proc/self` is the main thread's, which may have
//! exited.
#![expect(unsafe_code, reason = "asks for this thread's capabilities")]

use std::{fs, os::unix::fs::MetadataExt};

use rustix::{
    process::{self, DumpableBehavior},
    thread::CapabilitySet,
};
use uct_core::{Error, ErrorKind, Reader, Result};

/// A namespace that equals no other.
const NONE: u32 = 0;

/// What two processes must have in common. It starts every address and key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Host {
    boot: u128,
    /// [`NONE`] if `/proc` is another namespace's.
    pid_namespace: u32,
    user_namespace: u32,
    /// [`NONE`] if the domain has no socket.
    network_namespace: u32,
    user: u32,
}

/// How two domains get each other's descriptors. It is the same in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    /// They are one domain.
    Own,
    /// By opening them in `/proc`, which needs no help from the owner.
    Procfs,
    /// By asking the owner's thread.
    Socket,
}

impl Host {
    pub(crate) fn current() -> Result<Self> {
        let unavailable = |problem: String| {
            Error::new(ErrorKind::Unsupported, format!("shared memory needs /proc: {problem}"))
        };
        let read = |path| {
            fs::read_to_string(path).map_err(|cause| {
                match Error::os(format_args!("read {path}"), cause) {
                    error if error.kind() == ErrorKind::OutOfResources => error,
                    error => unavailable(error.to_string()),
                }
            })
        };
        fs::read_link("/proc/thread-self").map_err(|cause| {
            unavailable(format!("can't read /proc/thread-self: {cause}; mount a fresh one"))
        })?;
        // It lists this thread's id in each namespace, from that of `/proc` inward.
        let status = match read("/proc/thread-self/status") {
            Err(error) if error.kind() == ErrorKind::OutOfResources => return Err(error),
            status => status.unwrap_or_default(),
        };
        let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
        let is_our_procfs = ids.is_none_or(|ids| ids.split_whitespace().count() == 1);
        const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";
        let boot = read(BOOT_ID)?;
        let boot = u128::from_str_radix(&boot.trim().replace('-', ""), 16)
            .map_err(|_| unavailable(format!("{BOOT_ID} holds no id")))?;
        // A kernel without a kind of namespace has no file for it. Their numbers have 32 bits.
        let namespace = |kind| {
            fs::metadata(format!("/proc/thread-self/ns/{kind}")).map_or(1, |file| file.ino() as u32)
        };
        Ok(Self {
            boot,
            pid_namespace: if is_our_procfs { namespace("pid") } else { NONE },
            user_namespace: namespace("user"),
            network_namespace: namespace("net"),
            user: process::geteuid().as_raw(),
        })
    }

    /// As if no other domain could be seen in `/proc`.
    #[cfg(test)]
    pub(crate) fn without_procfs(self) -> Self {
        Self { pid_namespace: NONE, ..self }
    }

    pub(crate) fn without_socket(self) -> Self {
        Self { network_namespace: NONE, ..self }
    }

    pub(crate) fn write(&self, bytes: &mut Vec<u8>) {
        bytes.extend(self.boot.to_le_bytes());
        let words = [self.pid_namespace, self.user_namespace, self.network_namespace, self.user];
        bytes.extend(words.into_iter().flat_map(u32::to_le_bytes));
    }

    pub(crate) fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            boot: u128::from_le_bytes(reader.array()?),
            pid_namespace: reader.u32()?,
            user_namespace: reader.u32()?,
            network_namespace: reader.u32()?,
            user: reader.u32()?,
        })
    }

    /// The way to another domain, or where it is.
    pub(crate) fn admit(&self, peer: &Self) -> Result<Way> {
        let shares = |of: fn(&Self) -> u32| of(self) == of(peer) && of(self) != NONE;
        let shares_users = shares(|it| it.user_namespace);
        let whereabouts = if peer.boot != self.boot {
            "is on another host".into()
        // Between namespaces only the kernel can compare users, and it does at the socket.
        } else if shares_users && peer.user != self.user {
            format!("runs as user {}, and this process as user {}", peer.user, self.user)
        } else if shares_users && shares(|it| it.pid_namespace) {
            return Ok(Way::Procfs);
        } else if shares(|it| it.network_namespace) {
            return Ok(Way::Socket);
        } else {
            let kind = if shares_users { "PID" } else { "user" };
            let socket = match [self, peer].map(|it| it.network_namespace).contains(&NONE) {
                true => "while one side may not use Unix sockets",
                false => "and another network namespace",
            };
            format!("is in another {kind} namespace {socket}")
        };
        let message = format!("no shared memory with a peer that {whereabouts}");
        Err(Error::new(ErrorKind::Unreachable, message))
    }
}

/// Whether a user, as the kernel shows it in this namespace, is this process's own.
pub(crate) fn is_this_user(user: u32) -> bool {
    if user != process::geteuid().as_raw() {
        return false;
    }
    // Every user that this namespace doesn't map shows as this one.
    let unmapped = fs::read_to_string("/proc/sys/kernel/overflowuid");
    let unmapped = unmapped.ok().and_then(|it| it.trim().parse().ok()).unwrap_or(65_534);
    let maps_all = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    user != unmapped || fs::read_to_string("/proc/thread-self/uid_map").is_ok_and(maps_all)
}

/// Whether other processes of this user may look into this one.
pub(crate) fn is_dumpable() -> bool {
    !process::dumpable_behavior().is_ok_and(|is| is != DumpableBehavior::Dumpable)
}

/// In the order of `capget`.
#[derive(Clone, Copy)]
enum Set {
    Effective,
    Permitted,
}

/// A set of this thread's capabilities, or none if the call is denied.
fn capabilities(set: Set) -> u64 {
    const VERSION_3: u32 = 0x2008_0522;
    // Not through rustix, whose buffer starts undefined: valgrind sees only its first half written.
    let (mut header, mut halves) = ([VERSION_3, 0], [[0_u32; 3]; 2]);
    // SAFETY: the arrays have the layouts of this version's header and data.
    unsafe { libc::syscall(libc::SYS_capget, &raw mut header, &raw mut halves) };
    let [low, high] = halves.map(|half| u64::from(half[set as usize]));
    high << 32 | low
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
        Self { group: process::getegid().as_raw(), capabilities: capabilities(Set::Effective) }
    }

    /// Checks that process `pid`, which has these credentials, can get this process's descriptors.
    /// That we could get its own doesn't imply it.
    pub(crate) fn check_reach_back(self, pid: u32, way: Way) -> Result<()> {
        let theirs = CapabilitySet::from_bits_retain(self.capabilities);
        let ours = || CapabilitySet::from_bits_retain(capabilities(Set::Permitted));
        let sees_all = theirs.contains(CapabilitySet::SYS_PTRACE) || pid == std::process::id();
        let obstacle = if way == Way::Own || way == Way::Procfs && sees_all {
            return Ok(());
        } else if !is_dumpable() {
            "is not dumpable (it changed its user, or cleared PR_SET_DUMPABLE)"
        } else if way == Way::Socket {
            return Ok(());
        } else if !theirs.contains(ours()) {
            "has capabilities that the peer lacks"
        } else if self.group != process::getegid().as_raw() {
            "runs in another group"
        } else {
            return Ok(());
        };
        let message = format!(
            "process {pid} couldn't open this one's shared memory to answer: this process {obstacle}"
        );
        Err(Error::new(ErrorKind::PermissionDenied, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capabilities_are_those_that_the_kernel_reports() {
        let sets = rustix::thread::capabilities(None).unwrap();
        let expected = [sets.effective.bits(), sets.permitted.bits()];
        assert_eq!([Set::Effective, Set::Permitted].map(capabilities), expected);
    }

    #[test]
    fn a_peer_is_reached_in_the_way_that_its_namespaces_leave() {
        let here = Host::current().unwrap();
        for (peer, way) in [
            (here, Way::Procfs),
            (Host { network_namespace: 7, ..here }, Way::Procfs),
            (Host { network_namespace: NONE, ..here }, Way::Procfs),
            (Host { pid_namespace: 7, ..here }, Way::Socket),
            (Host { user_namespace: 7, user: !here.user, ..here }, Way::Socket),
        ] {
            assert_eq!([here.admit(&peer), peer.admit(&here)], [Ok(way), Ok(way)]);
        }
    }

    #[test]
    fn a_peer_that_is_elsewhere_is_refused_with_the_reason() {
        let here = Host::current().unwrap();
        let apart = Host { network_namespace: 7, ..here };
        for (peer, reason) in [
            (Host { boot: !here.boot, user: !here.user, ..here }, "another host"),
            (Host { pid_namespace: 7, ..apart }, "another PID namespace and another network"),
            (Host { user_namespace: 7, ..apart }, "another user namespace and another network"),
            (Host { pid_namespace: 7, network_namespace: NONE, ..here }, "Unix sockets"),
            (Host { user: here.user + 1, ..here }, &format!("as user {}", here.user + 1)),
        ] {
            let error = here.admit(&peer).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unreachable);
            assert!(error.to_string().contains(reason), "{error}");
        }
    }
}
