//! Messages that wait for a handler or a receive where they arrived: on a shelf, whose chunks are pinned.
#![expect(unsafe_code, reason = "makes a slice of memory that is shared with a peer")]

use std::{ops::Range, slice};

use uct_core::{Pinned, View};

/// A message's data, [left in a transport's memory](crate::raw::Worker::leave_data_in_place). That is
/// reused once this is dropped, which may be on any thread, and after the worker.
#[derive(Debug)]
pub struct InPlace {
    chunk: Pinned,
    bytes: Range<usize>,
}

impl InPlace {
    /// Keeps some bytes, if they lie in the chunk.
    #[inline]
    pub(super) fn new(chunk: Pinned, bytes: View<'_>) -> Option<Self> {
        offset_in(&chunk, bytes).map(|start| Self { chunk, bytes: start..start + bytes.len() })
    }

    #[inline]
    pub(super) fn view(&self) -> View<'_> {
        self.chunk.view().chunk(self.bytes.start, self.bytes.len())
    }

    /// The bytes.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        slice_of(self.view())
    }

    /// Their address. They may be written through it, while no reference to them is in use.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.chunk.view().as_ptr().wrapping_add(self.bytes.start).cast_mut()
    }
}

fn slice_of(pinned: View<'_>) -> &[u8] {
    // SAFETY: they are pinned, and whoever asked for them in place has vouched for the peers.
    unsafe { slice::from_raw_parts(pinned.as_ptr(), pinned.len()) }
}

/// Where some bytes start in a chunk, if they lie within it.
fn offset_in(chunk: &Pinned, bytes: View<'_>) -> Option<usize> {
    let offset = bytes.as_ptr().addr().checked_sub(chunk.view().as_ptr().addr())?;
    chunk.view().get(offset, bytes.len()).map(|_| offset)
}

/// The chunks that a batch of messages lies in. A word names a payload: its chunk's number here, its
/// offset and its length.
#[derive(Default)]
pub(crate) struct Pins(Vec<Pinned>);

impl Pins {
    const BITS: u32 = 20;

    /// Keeps a payload, with a new pin if the last one doesn't cover it.
    #[inline]
    pub(super) fn add(
        &mut self,
        payload: View<'_>,
        pin: impl FnOnce() -> Option<Pinned>,
    ) -> Option<u64> {
        let offset_in_last = |pins: &Self| offset_in(pins.0.last()?, payload);
        let offset = offset_in_last(self).or_else(|| {
            self.0.push(pin()?);
            offset_in_last(self)
        })?;
        Some((((self.0.len() - 1) << Self::BITS | offset) << Self::BITS | payload.len()) as u64)
    }

    /// The payload that a word names. A garbled one names none, or other bytes of a chunk.
    pub(super) fn get(&self, word: u64) -> &[u8] {
        let field = |index: u32| (word >> (index * Self::BITS)) as usize % (1 << Self::BITS);
        let payload = self.0.get(field(2)).and_then(|it| it.view().get(field(1), field(0)));
        payload.map_or(&[], slice_of)
    }

    /// Pins some bytes for longer, if there are any and they are in place.
    pub(crate) fn keep(&self, bytes: &[u8]) -> Option<InPlace> {
        let mut chunks = self.0.iter().filter(|_| !bytes.is_empty());
        let (chunk, start) = chunks.find_map(|it| Some((it, offset_in(it, bytes.into())?)))?;
        Some(InPlace { chunk: chunk.clone(), bytes: start..start + bytes.len() })
    }

    /// Ends a batch. The last pin stays, since the next message is likely to lie in its chunk, and a new
    /// one takes four locked instructions.
    #[inline]
    pub(super) fn clear(&mut self) {
        #[inline(never)]
        fn unpin(pins: &mut Vec<Pinned>) {
            pins.drain(..pins.len() - 1);
        }

        if self.0.len() > 1 {
            unpin(&mut self.0);
        }
    }
}
