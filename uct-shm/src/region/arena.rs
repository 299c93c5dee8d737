//! The owner's side of regions.

use std::{
    mem::offset_of,
    sync::{
        Arc,
        atomic::{
            Ordering::{Relaxed, Release, SeqCst},
            fence,
        },
    },
};

use parking_lot::Mutex;
use uct_core::{Allocation, Error, ErrorKind, Placement, Registration, Result, Rights};

use super::{
    headroom,
    key::Key,
    windows::{Span, WINDOW, Windows},
};
use crate::{
    domain::Home,
    file::{self, Published, Purpose},
    host::Host,
    layout::{Entry, Ledger, MAX_REGIONS},
    procfs::PipeName,
    shared::Mapped,
};

/// Where the first region starts.
const FIRST: u64 = (size_of::<Ledger>() as u64).next_multiple_of(WINDOW);
/// How many bytes are allocated between two looks at the free memory.
const CHECK_EVERY: u64 = 16 << 20;

/// Allocates a domain's regions. Its file is made with the first.
#[derive(Debug, Default)]
pub(crate) struct Allocator(Mutex<Option<Arc<Arena>>>);

impl Allocator {
    pub(crate) fn allocate(
        &self,
        home: &Home,
        len: usize,
        rights: Rights,
        placement: Placement,
    ) -> Result<Allocation> {
        let arena = match &mut *self.0.lock() {
            Some(arena) => arena.clone(),
            none => none.insert(Arc::new(Arena::new(home)?)).clone(),
        };
        arena.allocate(len, rights, placement)
    }
}

struct Arena {
    host: Host,
    published: Published,
    ledger: Mapped<Ledger>,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// Nothing before this offset is ever handed out again.
    end: u64,
    last_serial: u64,
    /// How many entries of the ledger have ever been used, and which of those are free.
    entries: u32,
    free_entries: Vec<u32>,
    /// The bytes allocated since the last look at the free memory.
    unchecked: u64,
    windows: Windows,
}

impl Arena {
    fn new(home: &Home) -> Result<Self> {
        let published = Published::new(Purpose::Arena, FIRST, home.owner, PipeName::default())?;
        let ledger = Mapped::new(&published.file, 0)?;
        let state = Mutex::new(State { end: FIRST, ..State::default() });
        Ok(Self { host: home.host, published, ledger, state })
    }

    fn allocate(
        self: Arc<Self>,
        len: usize,
        rights: Rights,
        placement: Placement,
    ) -> Result<Allocation> {
        if len == 0 {
            return Err(Error::new(ErrorKind::InvalidInput, "can't allocate an empty region"));
        }
        let mut region = self.clone().reserve(len)?;
        let (file, offset) = (&self.published.file, region.offset);
        file.back(offset, region.size)?;
        let span = match placement.address() {
            // SAFETY: `back` has made the file cover the region.
            Some(_) => unsafe { Span::alone(file, offset, len, placement) },
            None => self.state.lock().windows.map(file, offset, len),
        }?;
        // SAFETY: the region keeps the span.
        let memory = unsafe { region.span.insert(span).memory() };

        let entry = region.entry();
        // Pairs with the fence in `Foreign::look_up`: whoever sees one of the next three stores also
        // sees that the entry's last region has ended.
        fence(Release);
        entry.offset.store(offset, Relaxed);
        entry.len.store(len as u64, Relaxed);
        entry.rights.store(rights.bits().into(), Relaxed);
        // Pairs with the first load in `Foreign::look_up`.
        entry.serial.store(region.key.serial, Release);
        // SAFETY: the memory stays mapped until the region is dropped. That clears the live word, and
        // its range of the file is never used again.
        Ok(unsafe { Allocation::new(memory, Box::new(region)) })
    }

    /// Sets a range and an entry aside.
    fn reserve(self: Arc<Self>, len: usize) -> Result<Region> {
        let page = rustix::param::page_size() as u64;
        let size = (len as u64).checked_next_multiple_of(page).unwrap_or(u64::MAX);
        let mut state = self.state.lock();
        state.unchecked = state.unchecked.saturating_add(size);
        if state.unchecked >= CHECK_EVERY {
            // With room for page tables, and for what is allocated before the next look.
            let needed = size.saturating_add(size / 128 + CHECK_EVERY);
            if let Some(free) = headroom::available().filter(|&free| free < needed) {
                let message = format!(
                    "can't allocate {len} bytes of shared memory: the host, or this process's \
                     control group, has {free} left"
                );
                return Err(Error::new(ErrorKind::OutOfResources, message));
            }
            state.unchecked = 0;
        }
        let next_window = state.end.next_multiple_of(WINDOW);
        let offset = if size <= next_window - state.end { state.end } else { next_window };
        file::check_size(offset.saturating_add(size))?;

        let entry = match state.free_entries.pop() {
            Some(entry) => entry,
            None => self.add_entry(&mut state)?,
        };
        state.end = offset + size;
        state.last_serial += 1;
        let key = Key { arena: self.published.card.locator, entry, serial: state.last_serial };
        drop(state);
        Ok(Region { arena: self, key, offset, size, span: None })
    }

    fn add_entry(&self, state: &mut State) -> Result<u32> {
        let index = state.entries as usize;
        if index == MAX_REGIONS {
            let message = format!("a context can have {MAX_REGIONS} allocated regions at a time");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let at = offset_of!(Ledger, entries) + index * size_of::<Entry>();
        self.published.file.back(at as u64, size_of::<Entry>() as u64)?;
        state.entries += 1;
        Ok(index as u32)
    }
}

impl std::fmt::Debug for Arena {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Arena").field("card", &self.published.card).finish_non_exhaustive()
    }
}

#[derive(Debug)]
struct Region {
    arena: Arc<Arena>,
    key: Key,
    offset: u64,
    /// In whole pages.
    size: u64,
    span: Option<Span>,
}

impl Region {
    fn entry(&self) -> &Entry {
        &self.arena.ledger.entries[self.key.entry as usize]
    }
}

impl Registration for Region {
    fn pack(&self) -> Vec<u8> {
        self.key.pack(&self.arena.host)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.arena.published.lineage.is_forked() {
            return;
        }
        // Pairs with the loads of the live word: it is visible to all before the pages go.
        self.entry().serial.store(0, SeqCst);
        self.arena.published.file.punch(self.offset, self.size);
        self.arena.state.lock().free_entries.push(self.key.entry);
    }
}
