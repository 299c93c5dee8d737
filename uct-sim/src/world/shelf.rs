//! A shelf for the payloads that a window's records name. It spoils each as soon as that is released, and
//! no pin is left.
#![expect(unsafe_code, reason = "lends memory as a shelf")]

use std::{
    collections::VecDeque,
    mem,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use uct_core::{RECORD_ALIGN, Shelf, View, ViewMut};

const LEN: usize = <dyn Shelf>::CHUNK;

/// The words are atomics only so that they can be shared.
pub(crate) struct SimShelf {
    words: Box<[AtomicU64]>,
    payloads: Mutex<Payloads>,
    is_known: AtomicBool,
}

#[derive(Default)]
struct Payloads {
    /// The place and the length of each that hasn't been spoilt, oldest first.
    intact: VecDeque<(u32, usize)>,
    /// How many of those have been released.
    released: usize,
    pins: usize,
}

impl SimShelf {
    pub(super) fn new() -> Self {
        let words = std::iter::repeat_with(AtomicU64::default).take(LEN / 8).collect();
        Self { words, payloads: Mutex::default(), is_known: false.into() }
    }

    /// Says `true` once, for the report that gives it to its reader.
    pub(super) fn is_news(&self) -> bool {
        !self.is_known.swap(true, Relaxed)
    }

    pub(super) fn is_known(&self) -> bool {
        self.is_known.load(Relaxed)
    }

    /// It starts again from the front only once it is empty.
    pub(super) fn add(&self, first: View<'_>, second: View<'_>) -> Option<u32> {
        let mut bytes = first.to_vec();
        bytes.resize(first.len().next_multiple_of(RECORD_ALIGN), 0);
        second.append_to(&mut bytes);
        let intact = &mut self.payloads.lock().intact;
        let end = intact.back().map_or(0, |&(place, len)| place as usize + len);
        let place = end.next_multiple_of(<dyn Shelf>::ALIGN);
        self.room().get(place, bytes.len())?.copy_from(bytes[..].into());
        intact.push_back((place as u32, bytes.len()));
        Some(place as u32)
    }

    fn spoil(&self, payloads: &mut Payloads) {
        let spent = if payloads.pins == 0 { mem::take(&mut payloads.released) } else { 0 };
        for (place, len) in payloads.intact.drain(..spent) {
            self.room().chunk(place as usize, len).copy_from(vec![0xdd; len][..].into());
        }
    }

    fn room(&self) -> ViewMut<'_> {
        // SAFETY: the words may be written while they are shared.
        unsafe { ViewMut::from_raw(self.words.as_ptr().cast_mut().cast(), LEN) }
    }
}

// SAFETY: only `spoil` lets a payload be overwritten.
unsafe impl Shelf for SimShelf {
    fn memory(&self) -> View<'_> {
        self.room().view()
    }

    fn release(&self, place: u32, len: usize) {
        let payloads = &mut *self.payloads.lock();
        let oldest = payloads.intact.get(payloads.released);
        assert_eq!(oldest, Some(&(place, len)), "a payload is released out of turn");
        payloads.released += 1;
        self.spoil(payloads);
    }

    /// It refuses a first pin to a third of all lengths, so that payloads are copied as well.
    fn pin(&self, place: u32) -> bool {
        let payloads = &mut *self.payloads.lock();
        let unread = payloads.intact.iter().skip(payloads.released).find(|it| it.0 == place);
        let is_given = payloads.pins > 0 || unread.expect("a released payload is pinned").1 % 3 > 0;
        payloads.pins += usize::from(is_given);
        is_given
    }

    fn unpin(&self, _: u32) {
        let payloads = &mut *self.payloads.lock();
        payloads.pins = payloads.pins.checked_sub(1).expect("a pin is undone twice");
        self.spoil(payloads);
    }
}
