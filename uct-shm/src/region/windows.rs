//! Maps an arena in large windows that regions share, since a process may have only so many mappings.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
};

use uct_core::{Pages, Placement, Result, ViewMut};

use crate::{file::Sealed, paging};

/// The size and alignment of a window. A region that crosses a boundary gets a larger one.
pub(super) const WINDOW: u64 = 16 << 20;
/// How many windows stay mapped although no region may be using them, and how many more can be earned.
const KEPT: usize = 4;
const MOST_EARNED: usize = 60;

/// The bytes of one region, which stay mapped as long as this does.
#[derive(Debug)]
pub(super) struct Span {
    pages: Arc<Pages>,
    start: usize,
    len: usize,
}

impl Span {
    /// A region of `len` bytes at the start of pages of its own.
    pub(super) fn alone(pages: Pages, len: usize) -> Self {
        Self { pages: Arc::new(pages), start: 0, len }
    }

    /// Frees the pages, for every process.
    pub(super) fn discard(&self) {
        let size = self.len.next_multiple_of(rustix::param::page_size());
        paging::discard(self.pages.memory().chunk(self.start, size));
    }

    /// The memory.
    ///
    /// # Safety
    ///
    /// The view is used only while this value exists.
    pub(super) unsafe fn memory(&self) -> ViewMut<'static> {
        let view = self.pages.memory().chunk(self.start, self.len);
        // SAFETY: the caller's promise.
        unsafe { ViewMut::from_raw(view.as_ptr(), view.len()) }
    }
}

/// The windows of one arena that this process has mapped.
#[derive(Debug, Default)]
pub(super) struct Windows {
    /// By their start and end in the file.
    mapped: HashMap<(u64, u64), Weak<Pages>>,
    newest: VecDeque<Arc<Pages>>,
    /// New regions lie ever higher in the file. So a window below the highest is of older ones that are used again, and earns a place.
    highest: u64,
    earned: usize,
    /// The size of `mapped` at which its dead entries are next removed.
    prune_at: usize,
    /// The file's size when it was last looked at. Windows reach past it, but spans don't.
    covered: u64,
}

impl Windows {
    /// The span of a region, if it takes no system call.
    pub(super) fn find(&self, offset: u64, len: usize) -> Option<Span> {
        let end = offset.checked_add(len as u64).filter(|&end| end <= self.covered)?;
        let bounds = bounds(offset, end);
        let pages = self.mapped.get(&bounds)?.upgrade()?;
        Some(Span { pages, start: (offset - bounds.0) as usize, len })
    }

    /// The span of any region that `file` covers.
    pub(super) fn map(&mut self, file: &Sealed, offset: u64, len: usize) -> Result<Span> {
        file.check_covers(offset, len)?;
        self.covered = file.len()?;
        if let Some(span) = self.find(offset, len) {
            return Ok(span);
        }
        let (start, end) = bounds(offset, offset + len as u64);
        // SAFETY: the file can't shrink, and a span gives access only to a part that it covers.
        let pages = Arc::new(unsafe {
            Pages::shared(file.fd(), start, (end - start) as usize, Placement::ANYWHERE)
        }?);
        if self.mapped.len() >= self.prune_at {
            self.mapped.retain(|_, window| window.strong_count() > 0);
            self.prune_at = 2 * self.mapped.len() + KEPT;
        }
        self.mapped.insert((start, end), Arc::downgrade(&pages));
        self.earned = MOST_EARNED.min(self.earned + usize::from(start < self.highest));
        self.highest = self.highest.max(start);
        self.newest.truncate(KEPT + self.earned - 1);
        self.newest.push_front(pages.clone());
        Ok(Span { pages, start: (offset - start) as usize, len })
    }
}

/// The window around a range of a file, whose size is below 2^63.
fn bounds(start: u64, end: u64) -> (u64, u64) {
    (start - start % WINDOW, end.next_multiple_of(WINDOW))
}
