//! A peer's side of regions: checking a key against its owner's region table, and mapping the memory.

use std::sync::{
    Arc,
    atomic::{
        AtomicBool,
        Ordering::{Acquire, Relaxed, SeqCst},
        fence,
    },
};

use uct_core::{Error, ErrorKind, Mapping, Placement, Reader, Result, Rights};

use super::{
    extent,
    windows::{Span, Windows},
};
use crate::{
    domain::Home,
    file::{FileInfo, Purpose, Sealed},
    host::{Host, Way},
    layout::{HAS_HUGE_PAGES, Head, IS_PART, MAX_REGIONS, RegionTable},
    locator::Locator,
    lock::Lock,
    peer::{Fate, PeerDomain, Watched},
    shared::Mapped,
};

/// Names a region. Where it lies is in the owner's region table, so a key can't lie about it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Key {
    pub(super) arena: Locator,
    /// Below [`MAX_REGIONS`].
    pub(super) entry: u32,
    /// Not zero.
    pub(super) serial: u64,
}

impl Key {
    pub(super) fn pack(self, host: &Host) -> Vec<u8> {
        let mut bytes = self.arena.pack(host);
        bytes.extend(self.entry.to_le_bytes());
        bytes.extend(self.serial.to_le_bytes());
        bytes
    }

    fn parse(packed: &[u8], home: &Home) -> Result<(Self, Way)> {
        let mut reader = Reader::new(packed, "shm key");
        let (host, arena) = Locator::unpack(&mut reader)?;
        let key = Self { arena, entry: reader.u32()?, serial: reader.u64()? };
        if key.entry as usize >= MAX_REGIONS || key.serial == 0 {
            return Err(reader.malformed("names no region"));
        }
        reader.finish()?;
        home.admit(&host, arena).map(|way| (key, way))
    }
}

/// Maps the region of a packed key.
pub(crate) fn unpack(
    home: &Arc<Home>,
    packed: &[u8],
    len: usize,
    rights: Rights,
) -> Result<Mapping> {
    let (key, way) = Key::parse(packed, home)?;
    let open = || home.peers.open(key.arena, way, Purpose::Arena);
    let (domain, arena, file) = match home.peers.find::<PeerArena>(key.arena) {
        Some((domain, arena)) => (domain, arena, None),
        None => {
            let mut opened = open()?;
            let domain = home.peers.domain_of(&mut opened)?;
            let table = Mapped::new(&opened.file, 0)?;
            let (windows, has_ended) = Default::default();
            let arena = domain.add(PeerArena { info: opened.info, table, windows, has_ended })?;
            (domain, arena, Some(opened.file))
        }
    };
    // The file isn't kept open, to spare a descriptor for each peer.
    let file = || file.map_or_else(|| open().map(|opened| opened.file), Ok);
    let (offset, flags) = arena.look_up(key, len, rights)?;
    let span = if flags == HAS_HUGE_PAGES {
        let placement = Placement::ANYWHERE.huge_pages(true);
        Span::alone(file()?.map(offset, extent(len, placement) as usize, placement)?, len)
    } else {
        arena.map(offset, len, file)?
    };
    let live_word = &raw const arena.table.entries[key.entry as usize].serial;
    let held = Arc::new(Held {
        key,
        span,
        is_part: flags & IS_PART != 0,
        arena,
        _domain: domain,
        home: home.clone(),
    });
    // SAFETY: the mapping's owner keeps the span and the table mapped, from a file that covers them
    // and can't shrink.
    Ok(unsafe { Mapping::new(held.span.memory(), live_word, key.serial, held) })
}

/// What a mapping keeps alive.
struct Held {
    key: Key,
    span: Span,
    /// Its pages may still be in use when it has ended.
    is_part: bool,
    arena: Arc<PeerArena>,
    /// With these, the thread sees the region's owner go.
    _domain: Arc<PeerDomain>,
    home: Arc<Home>,
}

impl Drop for Held {
    /// An access that raced with unregistering has brought freed pages back.
    fn drop(&mut self) {
        let Self { key, span, is_part, arena, home, .. } = self;
        // Pairs with the store in `PeerArena::ended`, after which every serial number reads as zero.
        // The pages of an owner that has gone may still serve its forked children.
        if !*is_part
            && !home.is_forked()
            && arena.table.entries[key.entry as usize].serial.load(SeqCst) != key.serial
            && !arena.has_ended.load(SeqCst)
        {
            span.discard();
        }
    }
}

/// An arena that keys have led to.
struct PeerArena {
    info: FileInfo,
    table: Mapped<RegionTable>,
    windows: Lock<Windows>,
    has_ended: AtomicBool,
}

impl PeerArena {
    /// The offset of a live region that is as its key describes it, and its flags other than rights.
    fn look_up(&self, key: Key, len: usize, rights: Rights) -> Result<(u64, u64)> {
        let entry = &self.table.entries[key.entry as usize];
        // Pairs with the store in `OwnedEntry::publish`.
        let serial = entry.serial.load(Acquire);
        let [offset, real_len, flags] =
            [&entry.offset, &entry.len, &entry.flags].map(|word| word.load(Relaxed));
        // Pairs with the fence in `OwnedEntry::publish`, in case the entry is being reused.
        fence(Acquire);
        if serial != key.serial || entry.serial.load(Relaxed) != serial {
            let message = format!("process {} has unregistered the region", key.arena.pid);
            return Err(Error::new(ErrorKind::Revoked, message));
        }
        let kind = flags & (HAS_HUGE_PAGES | IS_PART);
        let is_aligned = offset.is_multiple_of(rustix::param::page_size() as u64);
        let problem = if real_len != len as u64 {
            format!("claims {len} bytes, and its region has {real_len}")
        } else if flags ^ kind != u64::from(rights.bits()) {
            format!("claims the rights {rights:?}, which are not its region's")
        } else if len == 0 || !(is_aligned || kind == IS_PART) {
            "leads to a damaged record".into()
        } else {
            return Ok((offset, kind));
        };
        Err(Error::new(ErrorKind::Malformed, format!("the shm key {problem}")))
    }

    fn map(
        &self,
        offset: u64,
        len: usize,
        file: impl FnOnce() -> Result<Arc<Sealed>>,
    ) -> Result<Span> {
        if let Some(span) = self.windows.lock().find(offset, len) {
            return Ok(span);
        }
        // With no lock held, since it may wait for the owner.
        let file = file()?;
        self.windows.lock().map(&file, offset, len)
    }
}

impl Watched for PeerArena {
    fn info(&self) -> &FileInfo {
        &self.info
    }

    fn head(&self) -> &Head {
        &self.table.head
    }

    fn ended(&self, _: Fate) {
        // Pairs with the load in the drop of `Held`.
        self.has_ended.store(true, SeqCst);
        // Clears every live word at once.
        if let Err(error) = self.table.detach() {
            tracing::warn!(%error, "the keys of a peer that has gone stay live");
        }
        *self.windows.lock() = Windows::default();
    }
}
