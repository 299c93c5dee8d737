//! A shelf for the payloads that a window's records name. It spoils each as soon as that is released.
#![expect(unsafe_code, reason = "lends memory as a shelf")]

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use uct_core::{RECORD_ALIGN, Shelf, View, ViewMut};

const LEN: usize = <dyn Shelf>::CHUNK;

/// The words are atomics only so that they can be shared.
pub(crate) struct SimShelf {
    words: Box<[AtomicU64]>,
    /// The place and the length of each payload that hasn't been released, oldest first.
    unread: Mutex<VecDeque<(u32, usize)>>,
    is_known: AtomicBool,
}

impl SimShelf {
    pub(super) fn new() -> Self {
        let words = std::iter::repeat_with(AtomicU64::default).take(LEN / 8).collect();
        Self { words, unread: Mutex::default(), is_known: false.into() }
    }

    /// Says `true` once, for the report that gives it to its reader.
    pub(super) fn is_news(&self) -> bool {
        !self.is_known.swap(true, Relaxed)
    }

    /// It starts again from the front only once it is empty.
    pub(super) fn add(&self, first: View<'_>, second: View<'_>) -> Option<u32> {
        let mut bytes = first.to_vec();
        bytes.resize(first.len().next_multiple_of(RECORD_ALIGN), 0);
        second.append_to(&mut bytes);
        let mut unread = self.unread.lock();
        let end = unread.back().map_or(0, |&(place, len)| place as usize + len);
        let place = end.next_multiple_of(<dyn Shelf>::ALIGN);
        self.room().get(place, bytes.len())?.copy_from(bytes[..].into());
        unread.push_back((place as u32, bytes.len()));
        Some(place as u32)
    }

    fn room(&self) -> ViewMut<'_> {
        // SAFETY: the words may be written while they are shared.
        unsafe { ViewMut::from_raw(self.words.as_ptr().cast_mut().cast(), LEN) }
    }
}

// SAFETY: only `release` lets a payload be overwritten.
unsafe impl Shelf for SimShelf {
    fn memory(&self) -> View<'_> {
        self.room().view()
    }

    fn release(&self, place: u32, len: usize) {
        let oldest = self.unread.lock().pop_front();
        assert_eq!(oldest, Some((place, len)), "a payload is released out of turn");
        self.room().chunk(place as usize, len).copy_from(vec![0xdd; len][..].into());
    }

    fn pin(&self, _: u32) -> bool {
        false
    }

    fn unpin(&self, _: u32) {
        unreachable!("it gives no pin");
    }
}
