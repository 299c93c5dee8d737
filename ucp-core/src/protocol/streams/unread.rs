//! The bytes of a stream that nobody has received yet.

use std::collections::VecDeque;

use uct_core::ViewMut;

use super::{Payload, Store};
use crate::wire::Refusal;

/// Pieces of up to this length share a chunk with those behind them. A longer one is lent with no copy.
const MOST_JOINED: usize = 256;
const JOINED_ROOM: usize = 4 << 10;
/// What a piece counts for in the store, beside its bytes.
const PIECE_COST: u64 = size_of::<u64>() as u64;

#[derive(Default)]
pub(super) struct Unread {
    chunks: VecDeque<Vec<u8>>,
    /// How much of the first chunk has been received.
    skipped: usize,
    /// How many bytes have come, and have been received, in all.
    arrived: u64,
    received: u64,
    /// That count at the end of each piece. None spans two chunks, or two of the sender's writes.
    piece_ends: VecDeque<u64>,
}

impl Unread {
    pub(super) fn len(&self) -> usize {
        (self.arrived - self.received) as usize
    }

    /// What it counts for in the store.
    pub(super) fn cost(&self) -> u64 {
        self.len() as u64 + PIECE_COST * self.piece_ends.len() as u64
    }

    pub(super) fn front(&self) -> Option<&[u8]> {
        self.chunks.front().map(|chunk| &chunk[self.skipped..])
    }

    #[inline(always)]
    pub(super) fn append(
        &mut self,
        payload: &mut Payload<'_>,
        store: &mut Store,
    ) -> Result<(), Refusal> {
        // One that grew would keep what has been received of it, for as long as its reader stays behind.
        let wanted = payload.least_room();
        let len = match self.chunks.back_mut().filter(|it| it.capacity() - it.len() >= wanted) {
            Some(last) => payload.append_to(last)?,
            None => self.append_chunk(payload, store)?,
        };
        if len > 0 {
            self.arrived += len as u64;
            self.piece_ends.push_back(self.arrived);
            store.add(len as u64 + PIECE_COST);
        }
        Ok(())
    }

    #[inline(never)]
    fn append_chunk(
        &mut self,
        payload: &mut Payload<'_>,
        store: &mut Store,
    ) -> Result<usize, Refusal> {
        // A lone piece takes little room, since many streams may have one.
        let is_joined = payload.len() <= MOST_JOINED && self.len() > 0;
        let mut chunk = store.buffers.take(if is_joined { JOINED_ROOM } else { payload.len() });
        let len = payload.append_to(&mut chunk)?;
        if len > 0 {
            self.chunks.push_back(chunk);
        }
        Ok(len)
    }

    /// Moves past some of the [`front`](Self::front).
    pub(super) fn skip(&mut self, len: usize, store: &mut Store) {
        if let Some(chunk) = self.skip_to_chunk(len, store) {
            store.buffers.give(chunk);
        }
    }

    /// The same, but it returns the chunk if that was its end.
    #[inline]
    fn skip_to_chunk(&mut self, len: usize, store: &mut Store) -> Option<Vec<u8>> {
        store.remove(len as u64);
        (self.skipped, self.received) = (self.skipped + len, self.received + len as u64);
        while self.piece_ends.pop_front_if(|end| *end <= self.received).is_some() {
            store.remove(PIECE_COST);
        }
        self.chunks.pop_front_if(|chunk| chunk.len() == self.skipped).inspect(|_| self.skipped = 0)
    }

    /// Fills room that is no longer than all the bytes.
    #[inline]
    pub(super) fn copy_to(&mut self, mut into: ViewMut<'_>, store: &mut Store) {
        while let (1.., Some(bytes)) = (into.len(), self.front()) {
            let len = bytes.len().min(into.len());
            into.chunk(0, len).copy_from(bytes[..len].into());
            into = into.chunk(len, usize::MAX);
            self.skip(len, store);
        }
    }

    /// Programs count their messages by these, so pieces aren't joined.
    pub(super) fn take_piece(&mut self, store: &mut Store) -> Option<Vec<u8>> {
        let len = (self.piece_ends.front()? - self.received) as usize;
        if len == self.chunks.front()?.len() {
            return self.skip_to_chunk(len, store);
        }
        let mut copy = store.buffers.take(len);
        copy.extend_from_slice(&self.front()?[..len]);
        self.skip(len, store);
        Some(copy)
    }
}
