//! Keys: what a peer needs to reach a region.

use std::{fmt, sync::Arc};

use uct_core::{DeviceKey, Domain, ErrorKind, Mapping, Reach, Rights, Width};

use crate::{
    Error, Result,
    context::ContextId,
    envelope::{self, Entry, Kind},
    wire::RegionId,
};

/// What a key says about its region, whatever the transport.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Facts {
    pub(crate) owner: ContextId,
    pub(crate) region: RegionId,
    /// The region's address in its owner's process.
    pub(crate) base: usize,
    pub(crate) len: usize,
    pub(crate) rights: Rights,
    /// The owner's domain that runs the region's atomics; `None` for the CPU.
    pub(crate) atomic_device: Option<u8>,
}

impl Facts {
    const CPU: u8 = u8::MAX;

    pub(crate) fn pack(&self, entries: &[Entry<'_>]) -> Result<Vec<u8>> {
        let words = [self.owner.bits(), self.region.bits(), self.base as u64, self.len as u64];
        let mut body = words.map(u64::to_le_bytes).concat();
        body.extend([
            self.rights.bits(),
            self.atomic_device.unwrap_or(Self::CPU),
            entries.len() as u8,
        ]);
        entries.iter().for_each(|entry| entry.write(&mut body));
        envelope::seal(Kind::Key, &body)
    }

    fn unpack(bytes: &[u8]) -> uct_core::Result<(Self, Vec<Entry<'_>>)> {
        let mut reader = envelope::open(Kind::Key, bytes)?;
        let owner = ContextId::read(&mut reader)?;
        let region = RegionId::from_bits(reader.u64()?);
        let (base, len) = (reader.u64()? as usize, reader.u64()? as usize);
        let rights = Rights::from_bits(reader.u8()?);
        let atomic_device = Some(reader.u8()?).filter(|&domain| domain != Self::CPU);
        let whole_words = atomic_device.is_none() || (base | len).is_multiple_of(8);
        let (Some(region), Some(rights), Some(_), true) =
            (region, rights, base.checked_add(len), whole_words)
        else {
            return Err(reader.malformed("describes an impossible region"));
        };
        Ok((Self { owner, region, base, len, rights, atomic_device }, Entry::read_all(reader)?))
    }

    #[inline(always)]
    pub(crate) fn contains(&self, offset: usize, len: usize) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.len)
    }

    #[inline(always)]
    pub(crate) fn contains_word(&self, offset: usize, width: Width) -> bool {
        self.contains(offset, width.bytes()) && self.is_aligned(offset, width)
    }

    #[inline(always)]
    fn is_aligned(&self, offset: usize, width: Width) -> bool {
        self.base.wrapping_add(offset).is_multiple_of(width.bytes())
    }

    /// Checks that `len` bytes at `offset` are inside the region.
    #[inline]
    pub(crate) fn check_bounds(&self, offset: usize, len: usize) -> Result<()> {
        if self.contains(offset, len) {
            return Ok(());
        }
        let message =
            format!("{len} bytes at offset {offset} run past the region's {} bytes", self.len);
        Err(Error::new(ErrorKind::OutOfBounds, message))
    }

    /// Checks that the word at `offset` is aligned.
    #[inline]
    pub(crate) fn check_alignment(&self, offset: usize, width: Width) -> Result<()> {
        if self.is_aligned(offset, width) {
            return Ok(());
        }
        let (address, size) = (self.base.wrapping_add(offset), width.bytes());
        let message =
            format!("offset {offset} is address {address:#x}, which isn't {size}-byte aligned");
        Err(Error::new(ErrorKind::Misaligned, message))
    }
}

/// An unpacked key: the right to reach one region of a peer.
///
/// It works through any endpoint to any worker of the owner's context, and may outlive them all.
/// Clones share one mapping.
#[derive(Clone)]
pub struct RemoteKey {
    pub(crate) direct: Passes,
    pub(crate) express: Passes,
    /// Copies of what the fast paths need, one load nearer than `key`.
    pub(crate) mapping: Mapping,
    pub(crate) facts: Facts,
    pub(crate) key: Arc<Key>,
}

/// Passes for a fast path. Each is the owner's id where the path may serve this key, so one
/// comparison with the endpoint checks the peer, the rights and the path.
#[derive(Clone, Copy)]
pub(crate) struct Passes {
    pub(crate) put: u64,
    pub(crate) get: u64,
    pub(crate) atomic: u64,
}

/// What a queued operation keeps of its key.
pub(crate) struct Key {
    /// Dead unless `unmapped_because` is `None`.
    pub(crate) mapping: Mapping,
    pub(crate) facts: Facts,
    devices: Vec<(u8, DeviceKey)>,
    unmapped_because: Option<Error>,
}

impl RemoteKey {
    pub(crate) fn unpack(bytes: &[u8], domains: &[Arc<dyn Domain>]) -> Result<Self> {
        let (facts, entries) = Facts::unpack(bytes)?;
        let (mut mapping, mut refusal, mut devices) = (None, None, Vec::new());
        for entry in entries {
            let Some(domain) = domains.iter().find(|domain| domain.name() == entry.transport)
            else {
                continue;
            };
            match domain.unpack(entry.bytes, facts.len, facts.rights) {
                Ok(Reach::Mapped(found)) if found.memory().len() == facts.len => {
                    mapping = Some(found)
                }
                Ok(Reach::Device(key)) => devices.push((entry.domain, key)),
                Ok(_) => {}
                Err(error) => {
                    if matches!(error.kind(), ErrorKind::Malformed | ErrorKind::VersionMismatch) {
                        return Err(error.into());
                    }
                    tracing::debug!(transport = entry.transport, %error, "a key's path is closed");
                    refusal = Some(Error::from(error).about(entry.transport));
                }
            }
        }
        let mapped = mapping.is_some();
        let unmapped_because = (!mapped).then(|| {
            let message = "the region wasn't allocated by a transport that can map it here";
            refusal.unwrap_or_else(|| Error::new(ErrorKind::Unreachable, message))
        });
        let passes = |transfers: bool, atomics: bool| {
            let pass = |open: bool, right| {
                if open && facts.rights.contains(right) {
                    facts.owner.bits()
                } else {
                    ContextId::NO_PASS
                }
            };
            Passes {
                put: pass(transfers, Rights::WRITE),
                get: pass(transfers, Rights::READ),
                atomic: pass(atomics && facts.atomic_device.is_none(), Rights::ATOMIC),
            }
        };
        let mapping = mapping.unwrap_or_else(Mapping::dead);
        Ok(Self {
            direct: passes(mapped, mapped),
            express: passes(!mapped && devices.is_empty(), !mapped),
            mapping: mapping.clone(),
            facts,
            key: Arc::new(Key { mapping, facts, devices, unmapped_because }),
        })
    }

    /// The region's length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.facts.len
    }

    /// Whether the region has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What peers may do to the region.
    pub fn rights(&self) -> Rights {
        self.facts.rights
    }

    /// The region's address in its owner's process, to turn remote pointers into offsets.
    #[inline]
    pub fn base_address(&self) -> usize {
        self.facts.base
    }

    /// Whether the region is mapped here, so that operations on it need nothing from its owner.
    #[inline]
    pub fn is_mapped(&self) -> bool {
        self.key.is_mapped()
    }

    /// Where the region is mapped here, for as long as this key exists; or why it isn't. Accesses
    /// through the pointer are outside every promise: unchecked, and not covered by flush or fence.
    pub fn as_ptr(&self) -> Result<*mut u8> {
        match &self.key.unmapped_because {
            None => Ok(self.mapping.memory().as_ptr()),
            Some(reason) => Err(reason.clone()),
        }
    }

    fn identity(&self) -> (u64, u64) {
        (self.facts.owner.bits(), self.facts.region.bits())
    }
}

impl Key {
    #[inline]
    pub(crate) fn is_mapped(&self) -> bool {
        self.unmapped_because.is_none()
    }

    #[inline]
    pub(crate) fn has_devices(&self) -> bool {
        !self.devices.is_empty()
    }

    /// The region as the owner's domain `domain` registered it.
    pub(crate) fn at_device(&self, domain: u8) -> Option<DeviceKey> {
        self.devices.iter().find(|entry| entry.0 == domain).map(|entry| entry.1)
    }

    /// Checks an access through an endpoint to `peer`.
    #[inline]
    pub(crate) fn check(
        &self,
        peer: ContextId,
        right: Rights,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        let Facts { owner, rights, .. } = self.facts;
        if owner != peer {
            let message = "the key's region belongs to another context than the endpoint's peer";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        if !rights.contains(right) {
            let message =
                format!("the operation needs {right:?}, and the region grants {rights:?}");
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        self.facts.check_bounds(offset, len)?;
        if self.is_mapped() && !self.mapping.is_live() {
            return Err(revoked());
        }
        Ok(())
    }
}

#[cold]
pub(crate) fn revoked() -> Error {
    Error::new(ErrorKind::Revoked, "the region has been unregistered, or its owner is gone")
}

/// Keys are equal when they name the same region. Their order is arbitrary, and the same everywhere.
impl PartialEq for RemoteKey {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for RemoteKey {}

impl PartialOrd for RemoteKey {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for RemoteKey {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        self.identity().cmp(&other.identity())
    }
}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteKey")
            .field("len", &self.len())
            .field("rights", &self.rights())
            .field("mapped", &self.is_mapped())
            .finish_non_exhaustive()
    }
}
