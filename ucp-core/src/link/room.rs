//! Where records are written: a transport's window, or a buffer of the core's.
#![expect(unsafe_code, reason = "writes through pointers into a transport's memory")]

use std::{
    mem::MaybeUninit,
    ptr,
    sync::atomic::{AtomicU64, Ordering, compiler_fence},
};

use uct_core::{Lookout, RECORD_ALIGN, View, ViewMut, Window};

use super::LINE;
use crate::wire::{HEAD_LEN, Head, record_size};

/// A window's lines were last written by its reader. Each is asked for this far ahead, or a stream would
/// wait for them one by one. Further ahead, a reader that is close behind takes them back.
const CLAIM_AHEAD: usize = 128;
/// After a longer record, lines for another are asked for; but more than this would delay its own.
const MOST_CLAIMED: usize = 512;
/// The poll state of a buffer.
static ZERO: AtomicU64 = AtomicU64::new(0);

/// Memory for one batch of records.
#[derive(Default)]
pub(super) struct Gathered(Vec<MaybeUninit<u128>>);

pub(super) struct Room {
    /// `start..next` holds records that the transport hasn't been told of, and `next..end` is free.
    start: *mut u8,
    next: *mut u8,
    end: *mut u8,
    /// What makes the address `next` a position.
    shift: u64,
    /// The transport needs no call while the word holds `expected`.
    poll_state: *const AtomicU64,
    expected: u64,
    /// The memory, if it isn't a window.
    buffer: Option<Gathered>,
}

// SAFETY: the pointers stand for a `Window`, which is `Send`, or point into the buffer.
unsafe impl Send for Room {}

impl Room {
    pub(super) fn closed(position: u64) -> Self {
        let null = ptr::null_mut();
        let (poll_state, buffer) = (&raw const ZERO, None);
        Self {
            start: null,
            next: null,
            end: null,
            shift: position,
            poll_state,
            expected: 1,
            buffer,
        }
    }

    fn open(&mut self, start: *mut u8, len: usize) {
        self.shift = self.position().wrapping_sub(start.addr() as u64);
        (self.start, self.next, self.end) = (start, start, start.wrapping_add(len));
    }

    /// The room must be closed before the window is over.
    #[inline]
    pub(super) fn open_window(&mut self, window: &Window) {
        debug_assert!(self.buffer.is_none());
        let room = window.room();
        self.open(room.cast(), room.len());
        (self.poll_state, self.expected) = window.poll_state();
    }

    /// Opens the first `len` bytes of a buffer, which grows to that.
    pub(super) fn open_buffer(&mut self, mut buffer: Gathered, len: usize) {
        buffer.0.reserve_exact(len.div_ceil(size_of::<u128>()));
        self.open(buffer.0.as_mut_ptr().cast(), len);
        (self.poll_state, self.buffer) = (&raw const ZERO, Some(buffer));
    }

    /// Says whether a buffer's records may stay where they are for now.
    pub(super) fn set_holding(&mut self, is_holding: bool) {
        self.expected = u64::from(!is_holding);
    }

    /// Forgets the memory, and skips `skip` positions.
    #[inline]
    pub(super) fn close(&mut self, skip: u64) -> Option<Gathered> {
        std::mem::replace(self, Self::closed(self.position() + skip)).buffer
    }

    pub(super) fn position(&self) -> u64 {
        self.shift.wrapping_add(self.next.addr() as u64)
    }

    pub(super) fn next_address(&self) -> usize {
        self.next.addr()
    }

    pub(super) fn left(&self) -> usize {
        self.end.addr() - self.next.addr()
    }

    /// The records that the transport hasn't been told of.
    pub(super) fn written(&self) -> View<'_> {
        // SAFETY: the room is open, or the view is empty.
        unsafe { View::from_raw(self.start, self.next.addr() - self.start.addr()) }
    }

    pub(super) fn mark_committed(&mut self) {
        self.start = self.next;
    }

    #[inline]
    pub(super) fn needs_call(&self) -> bool {
        // Pairs with the barrier that a peer puts into this thread before it stops polling.
        compiler_fence(Ordering::SeqCst);
        // SAFETY: the word is that of an open window, or `ZERO`.
        unsafe { &*self.poll_state }.load(Ordering::Relaxed) != self.expected
    }

    /// Writes a record whose payload is one word. It panics if that doesn't fit.
    #[inline(always)]
    pub(super) fn append_word(&mut self, head: Head, word: u64) {
        const { assert!(record_size(8) == HEAD_LEN + 8) };
        assert!(record_size(8) <= self.left());
        let record = self.next;
        // SAFETY: as in `append`.
        unsafe {
            AtomicU64::from_ptr(record.add(HEAD_LEN).cast()).store(word.to_le(), Ordering::Relaxed);
            self.publish(record, head.word(8), record_size(8));
        }
    }

    /// # Safety
    ///
    /// `record` is `next`, and its `size` bytes fit.
    #[inline]
    unsafe fn publish(&mut self, record: *mut u8, word: u64, size: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            // Pairs with the fence in the target's loop over records.
            AtomicU64::from_ptr(record.cast()).store(word.to_le(), Ordering::Release);
            self.next = record.add(size);
        }
        Lookout::claim(self.next.addr() + CLAIM_AHEAD);
    }

    /// Writes one record, whose payload is `first`, padded to `at` bytes, and `second`. It panics if
    /// that doesn't fit.
    #[inline(always)]
    pub(super) fn append(&mut self, head: Head, first: View<'_>, at: usize, second: View<'_>) {
        let len = at + second.len();
        let (record, size) = (self.next, record_size(len));
        assert!(size <= self.left() && first.len() <= at);
        // SAFETY: the record's `size` bytes are free room, which is aligned and never referenced.
        unsafe {
            // Padding shows nothing that was there before.
            let clear = |end: *mut u8| end.cast::<u128>().sub(1).write_unaligned(0);
            let payload = record.add(HEAD_LEN);
            if len != 8 {
                clear(record.add(size));
            }
            if at >= RECORD_ALIGN {
                clear(payload.add(at));
            }
            if !first.is_empty() {
                ViewMut::from_raw(payload, first.len()).copy_from(first);
            }
            ViewMut::from_raw(payload.add(at), second.len()).copy_from(second);
            self.publish(record, head.word(len), size);
        }
        if size > LINE {
            // The next is likely to be as long. Its first line is being polled.
            let lines = 1..=size.min(MOST_CLAIMED) / LINE;
            lines.for_each(|line| Lookout::claim(self.next.addr() + line * LINE));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Kind;

    #[test]
    fn padding_shows_nothing_of_earlier_records() {
        for (first, second) in (0..40).flat_map(|first| (0..40).map(move |second| (first, second)))
        {
            let (mut room, head) = (Room::closed(0), Head::bare(Kind::Message));
            room.open_buffer(Gathered::default(), 1024);
            room.append(head, View::EMPTY, 0, [0xff; 200][..].into());
            let used = room.close(0).unwrap();
            room.open_buffer(used, 1024);

            let at = usize::next_multiple_of(first, RECORD_ALIGN);
            room.append(head, [1; 40][..first].into(), at, [2; 40][..second].into());
            let mut expected = [vec![1; first], vec![0; at - first], vec![2; second]].concat();
            expected.resize(record_size(at + second) - HEAD_LEN, 0);
            assert_eq!(room.written().to_vec()[HEAD_LEN..], expected);
        }
    }
}
