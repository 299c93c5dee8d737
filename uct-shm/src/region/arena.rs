//! The owner's side of regions.

use std::{
    mem::offset_of,
    ops::Range,
    sync::{
        Arc,
        atomic::{
            Ordering::{Relaxed, Release, SeqCst},
            fence,
        },
    },
};

use uct_core::{Allocation, Error, ErrorKind, Placement, Registration, Result, Rights};

use super::{
    extent, headroom,
    key::Key,
    page_size,
    retired::Retired,
    windows::{Span, WINDOW, Windows},
};
use crate::{
    domain::Home,
    file::{self, Purpose},
    layout::{Entry, HAS_HUGE_PAGES, IS_PART, MAX_REGIONS, RegionTable},
    lock::Lock,
    paging,
    pipe::PipeName,
    published::Published,
    shared::Mapped,
};

/// Where the first region starts.
const FIRST: u64 = (size_of::<RegionTable>() as u64).next_multiple_of(WINDOW);
/// How many bytes are allocated between two looks at the free memory.
const CHECK_EVERY: u64 = 16 << 20;

/// Allocates a domain's regions.
#[derive(Default)]
pub(crate) struct Allocator(Lock<Supply>);

#[derive(Default)]
struct Supply {
    /// Made for the first region, and again when `ulimit -f` lets it grow no further. An old one ends
    /// with its last region.
    arena: Option<Arc<Arena>>,
    /// The bytes backed since the last look at the free memory.
    unchecked: u64,
}

impl Allocator {
    pub(crate) fn allocate(
        &self,
        home: &Arc<Home>,
        len: usize,
        rights: Rights,
        placement: Placement,
    ) -> Result<Allocation> {
        if len == 0 {
            return Err(Error::new(ErrorKind::InvalidInput, "can't allocate an empty region"));
        }
        let region = self.0.lock().reserve(home, len, placement)?;
        region.publish(len, rights, placement)
    }
}

impl Supply {
    fn reserve(&mut self, home: &Arc<Home>, len: usize, placement: Placement) -> Result<Region> {
        let size = extent(len, placement);
        if !placement.is_lazy() {
            self.check_headroom(len, size)?;
        }
        loop {
            if let Some(arena) = &self.arena
                && let Some(region) = arena.reserve(size, page_size(placement))?
            {
                return Ok(region);
            }
            file::check_size(FIRST.saturating_add(size))?;
            self.arena = Some(Arc::new(Arena::new(home)?));
        }
    }

    fn check_headroom(&mut self, len: usize, size: u64) -> Result<()> {
        self.unchecked = self.unchecked.saturating_add(size);
        if self.unchecked >= CHECK_EVERY {
            // With room for page tables, and for what is allocated before the next look.
            let needed = size.saturating_add(size / 128 + CHECK_EVERY);
            if let Some(free) = headroom::available().filter(|&free| free < needed) {
                let message = format!(
                    "can't allocate {len} bytes of shared memory: the host, or this process's \
                     control group, has {free} left"
                );
                return Err(Error::new(ErrorKind::OutOfResources, message));
            }
            self.unchecked = 0;
        }
        Ok(())
    }
}

struct Arena {
    published: Published,
    retired: Arc<Retired>,
    table: Mapped<RegionTable>,
    state: Lock<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Nothing before this offset is ever handed out again.
    end: u64,
    last_serial: u64,
    /// How many entries of the table have ever been used, and which of those are free.
    entries: u32,
    free_entries: Vec<u32>,
    windows: Windows,
}

impl Arena {
    fn new(home: &Arc<Home>) -> Result<Self> {
        let published = Published::new(home.clone(), Purpose::Arena, FIRST, PipeName::default())?;
        let table = Mapped::new(&published.file, 0)?;
        let retired = Retired::new(published.file.clone(), home.peers.reactor.clone());
        let state = Lock::<State>::default();
        state.lock().end = FIRST;
        Ok(Self { published, retired, table, state })
    }

    /// Sets a range and an entry aside, unless the file may not grow that far.
    fn reserve(self: &Arc<Self>, size: u64, alignment: u64) -> Result<Option<Region>> {
        let mut state = self.state.lock();
        let [near, next_window] = [alignment, WINDOW].map(|it| state.end.next_multiple_of(it));
        let offset = if size <= next_window - near { near } else { next_window };
        if offset.saturating_add(size) > file::size_limit() {
            return Ok(None);
        }
        let entry = self.list(&mut state, offset)?;
        let padding = offset - std::mem::replace(&mut state.end, offset + size);
        Ok(Some(Region { entry, padding, size, span: None }))
    }

    fn list(self: &Arc<Self>, state: &mut State, offset: u64) -> Result<OwnedEntry> {
        let entry = match state.free_entries.pop() {
            Some(entry) => entry,
            None => self.add_entry(state)?,
        };
        state.last_serial += 1;
        let key = Key { arena: self.published.info.locator, entry, serial: state.last_serial };
        Ok(OwnedEntry { arena: self.clone(), key, offset })
    }

    fn add_entry(&self, state: &mut State) -> Result<u32> {
        let index = state.entries as usize;
        if index == MAX_REGIONS {
            let message = format!("a context can have {MAX_REGIONS} allocated regions at a time");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let at = offset_of!(RegionTable, entries) + index * size_of::<Entry>();
        self.published.file.back(at as u64, size_of::<Entry>() as u64)?;
        state.entries += 1;
        Ok(index as u32)
    }
}

impl std::fmt::Debug for Arena {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Arena").field("info", &self.published.info).finish_non_exhaustive()
    }
}

/// An entry of the table, for a region or a part of one.
#[derive(Debug)]
struct OwnedEntry {
    arena: Arc<Arena>,
    key: Key,
    offset: u64,
}

impl OwnedEntry {
    /// Makes it live.
    fn publish(&self, len: usize, flags: u64) {
        let entry = self.entry();
        // Pairs with the fence in `PeerArena::look_up`: whoever sees one of the next three stores also
        // sees that the entry's last region has ended.
        fence(Release);
        entry.offset.store(self.offset, Relaxed);
        entry.len.store(len as u64, Relaxed);
        entry.flags.store(flags, Relaxed);
        // Pairs with the first load in `PeerArena::look_up`.
        entry.serial.store(self.key.serial, Release);
    }

    fn withdraw(&self) {
        // Pairs with the loads of the live word: it is visible to all before the pages go.
        self.entry().serial.store(0, SeqCst);
    }

    fn entry(&self) -> &Entry {
        &self.arena.table.entries[self.key.entry as usize]
    }

    fn is_forked(&self) -> bool {
        self.arena.published.home.is_forked()
    }
}

impl Registration for OwnedEntry {
    fn pack(&self) -> Vec<u8> {
        self.key.pack(&self.arena.published.home.host)
    }

    fn part(&self, range: Range<usize>, rights: Rights) -> Result<Option<Box<dyn Registration>>> {
        self.arena.published.home.check_not_forked()?;
        let offset = self.offset + range.start as u64;
        let part = self.arena.list(&mut self.arena.state.lock(), offset)?;
        part.publish(range.len(), u64::from(rights.bits()) | IS_PART);
        Ok(Some(Box::new(part)))
    }
}

impl Drop for OwnedEntry {
    fn drop(&mut self) {
        if !self.is_forked() {
            self.withdraw();
            self.arena.state.lock().free_entries.push(self.key.entry);
        }
    }
}

#[derive(Debug)]
struct Region {
    entry: OwnedEntry,
    /// The unused bytes before it, which are retired with it so that retired ranges merge.
    padding: u64,
    /// In whole pages.
    size: u64,
    span: Option<Span>,
}

impl Region {
    /// Gives the region its memory, and makes it live.
    fn publish(mut self, len: usize, rights: Rights, placement: Placement) -> Result<Allocation> {
        let span = self.map(len, placement)?;
        // SAFETY: the region keeps the span.
        let memory = unsafe { self.span.insert(span).memory() };
        let huge = if placement.has_huge_pages() { HAS_HUGE_PAGES } else { 0 };
        self.entry.publish(len, u64::from(rights.bits()) | huge);
        // SAFETY: the memory stays mapped until the region is dropped. That clears the live word, and
        // its range of the file is never used again.
        Ok(unsafe { Allocation::new(memory, Box::new(self)) })
    }

    fn map(&self, len: usize, placement: Placement) -> Result<Span> {
        let OwnedEntry { arena, offset, .. } = &self.entry;
        let (file, offset, size) = (&arena.published.file, *offset, self.size);
        if placement.is_lazy() { file.grow(offset + size) } else { file.back(offset, size) }?;
        let pages = match placement.address() {
            // What lies past `len` isn't ours to replace.
            Some(_) => file.map(offset, len, placement)?,
            None if placement.has_huge_pages() => file.map(offset, size as usize, placement)?,
            None => return arena.state.lock().windows.map(file, offset, len),
        };
        if placement.has_huge_pages() && !placement.is_lazy() {
            paging::make_huge(pages.memory());
        }
        Ok(Span::alone(pages, len))
    }
}

impl Registration for Region {
    fn pack(&self) -> Vec<u8> {
        self.entry.pack()
    }

    fn part(&self, range: Range<usize>, rights: Rights) -> Result<Option<Box<dyn Registration>>> {
        self.entry.part(range, rights)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let Self { entry, padding, size, .. } = self;
        if !entry.is_forked() {
            entry.withdraw();
            entry.arena.retired.add(entry.offset - *padding..entry.offset + *size);
        }
    }
}
