//! Records that the core reads where they lie, with no call to their transport.
#![expect(unsafe_code, reason = "keeps pointers into a transport's memory")]

use std::{ptr::NonNull, sync::atomic::AtomicU64};

use crate::{Route, View};

/// The place where a route's next records will appear: the reader's counterpart of a
/// [`Window`](crate::Window). A transport gives it to a [`Lookout`](crate::Lookout).
///
/// The core runs the records as if they had come by [`Events::records`](crate::Events::records). Before
/// any call but those that keep a lookout on duty, it says how far it got, by
/// [`skip_records`](crate::Transport::skip_records). Any other word there has it call `progress`.
#[derive(Clone, Copy, Debug)]
pub struct Feed {
    route: Route,
    start: *const u8,
    end: *const u8,
    counter: Option<Counter>,
}

/// Where the core stores the counts that it acknowledges. After that, behind a compiler fence, it
/// calls [`acknowledge`](crate::Transport::acknowledge) as well, unless `poll_state` holds `polling`.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the type's own names each")]
pub struct Counter {
    pub word: NonNull<AtomicU64>,
    pub poll_state: NonNull<AtomicU64>,
    pub polling: u64,
}

impl Feed {
    /// A poll that finds nothing leaves fewer bytes than this that the transport hasn't been told of.
    pub const MAX_UNTOLD: usize = 1 << 10;

    /// # Safety
    ///
    /// `records` starts at a multiple of [`RECORD_ALIGN`](crate::RECORD_ALIGN). It, the word after it
    /// and the counter's words stay valid as long as [`Lookout::add`](crate::Lookout::add) asks. No call
    /// on the route's window panics meanwhile.
    #[inline]
    pub unsafe fn new(route: Route, records: View<'_>, counter: Option<Counter>) -> Self {
        let start = records.as_ptr();
        Self { route, start, end: start.wrapping_add(records.len()), counter }
    }

    /// Whose records they are.
    #[inline]
    pub fn route(&self) -> Route {
        self.route
    }

    /// Where the first record starts, and how far the last may reach.
    #[inline]
    pub fn bounds(&self) -> (*const u8, *const u8) {
        (self.start, self.end)
    }

    /// `None` if the transport acknowledges nothing on the route.
    #[inline]
    pub fn counter(&self) -> Option<&Counter> {
        self.counter.as_ref()
    }
}
