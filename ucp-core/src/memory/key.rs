//! Unpacked keys: how a peer's region can be reached from here.

use std::{cell::RefCell, fmt, sync::Arc};

use uct_core::{DeviceKey, Domain, ErrorKind, Mapping, Reach, Rights};

use crate::{
    error::{Error, Result},
    wire::{ContextId, Entry, KeyInfo, MAX_ARG},
};

/// How many keys a thread remembers: about 64 KiB of them.
const RECENT_KEYS: usize = 256;

/// A key that names no transport, and so is the same in every context; and what it was unpacked from.
type Recent = ([u8; KeyInfo::BARE_LEN], Arc<Key>);

thread_local! {
    /// By [`KeyInfo::hint`]. A runtime may get a key with each transfer, and most come again.
    static RECENT: RefCell<Vec<Option<Recent>>> = const { RefCell::new(Vec::new()) };
}

/// An unpacked key: the right to reach one region of a peer.
///
/// It works through any endpoint to any worker of the owner's context, and may outlive them all.
/// Clones share one mapping.
#[derive(Clone)]
pub struct RemoteKey(pub(crate) Arc<Key>);

/// For each kind of access, the owner's id if a route may serve it. So one comparison with what the
/// endpoint has cached checks the peer, the rights and the route.
#[derive(Clone, Copy)]
pub(crate) struct AccessIds {
    pub(crate) put: u64,
    pub(crate) get: u64,
    pub(crate) atomic: u64,
}

impl AccessIds {
    const NONE: Self =
        Self { put: ContextId::NO_ACCESS, get: ContextId::NO_ACCESS, atomic: ContextId::NO_ACCESS };

    /// The same as `of`, if a record can name each of the region's bytes.
    fn by_records(info: &KeyInfo) -> Self {
        if info.len as u64 <= MAX_ARG { Self::of(info) } else { Self::NONE }
    }

    /// For all that the region allows the CPU to do.
    #[inline]
    fn of(info: &KeyInfo) -> Self {
        let access_id =
            |is_allowed| if is_allowed { info.owner.bits() } else { ContextId::NO_ACCESS };
        Self {
            put: access_id(info.rights.contains(Rights::WRITE)),
            get: access_id(info.rights.contains(Rights::READ)),
            atomic: access_id(info.rights.contains(Rights::ATOMIC) && info.atomic_device.is_none()),
        }
    }
}

pub(crate) struct Key {
    pub(crate) info: KeyInfo,
    pub(crate) mapped: AccessIds,
    pub(crate) stream: AccessIds,
    /// A dead one if the region isn't mapped, so that the mapped route needn't ask.
    pub(crate) mapping: Mapping,
    is_mapped: bool,
    devices: Vec<(u8, DeviceKey)>,
    /// Why a transport couldn't map it.
    refusal: Option<Error>,
}

impl RemoteKey {
    #[inline(always)]
    pub(crate) fn unpack(bytes: &[u8], domains: &[Arc<dyn Domain>]) -> Result<Self> {
        let remembered = bytes.try_into().ok().and_then(|bare| {
            // It fails only while the thread ends.
            RECENT.try_with(|recent| Key::recall(bare, &mut recent.borrow_mut())).ok()?
        });
        remembered.map_or_else(|| Key::unpack(bytes, domains).map(Arc::new), Ok).map(Self)
    }

    /// The region's length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.info.len
    }

    /// Whether the region has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What peers may do to the region.
    pub fn rights(&self) -> Rights {
        self.0.info.rights
    }

    /// The region's address in its owner's process, to turn remote pointers into offsets.
    #[inline]
    pub fn base_address(&self) -> usize {
        self.0.info.base
    }

    /// Whether the region is mapped here, so that operations on it need nothing from its owner.
    #[inline]
    pub fn is_mapped(&self) -> bool {
        self.0.is_mapped()
    }

    /// Where the region is mapped here, for as long as this key exists; or why it isn't. Accesses
    /// through the pointer are outside every promise: unchecked, and not covered by flush or fence.
    pub fn as_ptr(&self) -> Result<*mut u8> {
        self.is_mapped().then(|| self.0.mapping.memory().as_ptr()).ok_or_else(|| {
            let message = "the region wasn't allocated by a transport that can map it here";
            self.0.refusal.clone().unwrap_or_else(|| Error::new(ErrorKind::Unreachable, message))
        })
    }

    /// Enters a mapped region in this process's page tables, so that the first pass over it is as fast
    /// as later ones. It does nothing to a key that isn't mapped.
    pub fn prefault(&self) -> Result<()> {
        Ok(self.0.mapping.prefault()?)
    }

    fn identity(&self) -> (u64, u64) {
        (self.0.info.owner.bits(), self.0.info.region.bits())
    }
}

impl Key {
    #[inline(never)]
    fn unpack(bytes: &[u8], domains: &[Arc<dyn Domain>]) -> Result<Self> {
        let (info, entries) = KeyInfo::unpack(bytes)?;
        let mut key = Self::bare(info);
        KeyInfo::read_entries(entries, |entry| key.add_path(entry, domains))?;
        Ok(key)
    }

    /// Finds a key that names no transport among the recent ones, or adds it. `None` if it is no such key.
    #[inline]
    fn recall(
        bytes: &[u8; KeyInfo::BARE_LEN],
        recent: &mut Vec<Option<Recent>>,
    ) -> Option<Arc<Self>> {
        let place = KeyInfo::hint(bytes) % RECENT_KEYS;
        match recent.get(place) {
            Some(Some((known, key))) if known == bytes => Some(key.clone()),
            _ => Self::remember(bytes, recent, place),
        }
    }

    #[inline(never)]
    fn remember(
        bytes: &[u8; KeyInfo::BARE_LEN],
        recent: &mut Vec<Option<Recent>>,
        place: usize,
    ) -> Option<Arc<Self>> {
        let (info, mut entries) = KeyInfo::unpack(bytes).ok()?;
        entries.u8().ok().filter(|&count| count == 0)?;
        if recent.is_empty() {
            recent.resize(RECENT_KEYS, None);
        }
        // The allocator would take as long as all else.
        if let Some((known, key)) = &mut recent[place]
            && let Some(unused) = Arc::get_mut(key)
        {
            (*known, unused.info, unused.stream) = (*bytes, info, AccessIds::by_records(&info));
            return Some(key.clone());
        }
        Some(recent[place].insert((*bytes, Arc::new(Self::bare(info)))).1.clone())
    }

    /// A key that no transport has added a path to.
    #[inline]
    fn bare(info: KeyInfo) -> Self {
        Self {
            info,
            mapped: AccessIds::NONE,
            stream: AccessIds::by_records(&info),
            mapping: Mapping::dead(),
            is_mapped: false,
            devices: Vec::new(),
            refusal: None,
        }
    }

    #[inline(never)]
    fn add_path(&mut self, entry: Entry<'_>, domains: &[Arc<dyn Domain>]) -> uct_core::Result<()> {
        let Some(domain) = domains.iter().find(|domain| domain.name() == entry.transport) else {
            return Ok(());
        };
        match domain.unpack(entry.bytes, self.info.len, self.info.rights) {
            Ok(Reach::Mapped(mapping)) if mapping.memory().len() == self.info.len => {
                (self.mapping, self.is_mapped) = (mapping, true);
                (self.mapped, self.stream) = (AccessIds::of(&self.info), AccessIds::NONE);
            }
            Ok(Reach::Device(key)) => {
                self.devices.push((entry.domain, key));
                self.stream = AccessIds { atomic: self.stream.atomic, ..AccessIds::NONE };
            }
            Ok(_) => {}
            Err(error) => {
                if matches!(error.kind(), ErrorKind::Malformed | ErrorKind::VersionMismatch) {
                    return Err(error);
                }
                if error.kind() == ErrorKind::OutOfResources {
                    crate::trace::event!(WARN, transport = entry.transport, %error, "a key takes a slower path");
                } else {
                    crate::trace::event!(DEBUG, transport = entry.transport, %error, "a key's path is closed");
                }
                self.refusal = Some(Error::from(error).about(entry.transport));
            }
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_mapped(&self) -> bool {
        self.is_mapped
    }

    /// Whether the region exists, as far as a mapping tells.
    #[inline]
    pub(crate) fn is_live(&self) -> bool {
        !self.is_mapped || self.mapping.is_live()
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
        let KeyInfo { owner, rights, .. } = self.info;
        if owner != peer {
            let message = "the key's region belongs to another context than the endpoint's peer";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        if !rights.contains(right) {
            let message =
                format!("the operation needs {right:?}, and the region grants {rights:?}");
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        self.info.check_bounds(offset, len)?;
        if !self.is_live() {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::RegionId;

    /// Keys of one owner and slot, which take the same place among the recent ones.
    fn packer() -> impl Fn(usize, Rights) -> Vec<u8> {
        let (owner, region) = (ContextId::random().unwrap(), RegionId::new(1, 1));
        move |len, rights| {
            KeyInfo { owner, region, base: 64, len, rights, atomic_device: None }.pack(&[]).unwrap()
        }
    }

    fn unpacked(bytes: &[u8]) -> Arc<Key> {
        RemoteKey::unpack(bytes, &[]).unwrap().0
    }

    #[test]
    fn a_key_in_the_memory_of_another_has_nothing_of_it() {
        let pack = packer();
        let memory = Arc::as_ptr(&unpacked(&pack(64, Rights::ALL)));
        let second = unpacked(&pack(8, Rights::READ));
        assert_eq!(Arc::as_ptr(&second), memory);
        assert_eq!((second.info.len, second.stream.get), (8, second.info.owner.bits()));
        assert_eq!([second.stream.put, second.stream.atomic], [ContextId::NO_ACCESS; 2]);
    }

    #[test]
    fn a_key_that_is_still_in_use_is_not_recycled() {
        let pack = packer();
        let in_use = unpacked(&pack(64, Rights::ALL));
        assert_eq!((unpacked(&pack(8, Rights::READ)).info.len, in_use.info.len), (8, 64));
    }

    #[test]
    fn a_key_that_comes_again_is_shared_unless_any_bit_differs() {
        let bytes = packer()(64, Rights::ALL);
        let first = unpacked(&bytes);
        for bit in 0..8 * bytes.len() {
            let mut damaged = bytes.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(RemoteKey::unpack(&damaged, &[]).is_err());
            assert!(Arc::ptr_eq(&unpacked(&bytes), &first));
        }
    }

    #[test]
    fn a_thread_keeps_the_memory_of_a_bounded_number_of_keys() {
        let weak = |_| Arc::downgrade(&unpacked(&packer()(8, Rights::ALL)));
        let keys: Vec<_> = (0..16 * RECENT_KEYS).map(weak).collect();
        let kept = keys.iter().filter(|key| key.strong_count() > 0).count();
        assert!((1..=RECENT_KEYS).contains(&kept));
    }
}
