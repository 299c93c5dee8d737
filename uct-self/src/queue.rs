//! Messages or replies that wait for the next `progress`.

use uct_core::{Header, Post, View};

/// The largest payload.
pub(crate) const MAX_PAYLOAD: usize = 64 << 10;

/// A queue is full from this many bytes or entries on. Until then it takes a payload of any size.
const FULL_BYTES: usize = 128 << 10;
const FULL_ENTRIES: usize = 1024;

/// A bounded queue, shared by all connections. It keeps its memory when it is drained.
#[derive(Debug)]
pub(crate) struct Queue<Id> {
    entries: Vec<Entry<Id>>,
    payloads: Vec<u8>,
}

#[derive(Debug)]
struct Entry<Id> {
    receiver: Id,
    header: Header,
    start: usize,
    len: usize,
}

impl<Id: Copy + PartialEq> Queue<Id> {
    pub(crate) const fn new() -> Self {
        Self { entries: Vec::new(), payloads: Vec::new() }
    }

    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.entries.len() < FULL_ENTRIES && self.payloads.len() < FULL_BYTES
    }

    #[inline]
    pub(crate) fn push(&mut self, receiver: Id, header: Header, payload: View<'_>) -> Post {
        if !self.has_room() {
            return Post::Full;
        }
        let (start, len) = (self.payloads.len(), payload.len());
        self.entries.push(Entry { receiver, header, start, len });
        payload.append_to(&mut self.payloads);
        Post::Accepted
    }

    /// Drops what waits for one receiver. Its bytes are free after the next `drain`.
    pub(crate) fn discard(&mut self, receiver: Id) {
        self.entries.retain(|entry| entry.receiver != receiver);
    }

    /// Delivers everything, oldest first, and returns how many entries that was.
    #[inline]
    pub(crate) fn drain(&mut self, mut deliver: impl FnMut(Id, Header, View<'_>)) -> usize {
        let count = self.entries.len();
        let payloads = View::from(&self.payloads[..]);
        for entry in &self.entries {
            deliver(entry.receiver, entry.header, payloads.chunk(entry.start, entry.len));
        }
        self.entries.clear();
        self.payloads.clear();
        count
    }
}
