//! Pinned buffers of one size, for sending and for receiving.

use std::sync::Arc;

use uct_core::{Result, View, ViewMut};

use crate::{
    ibv::{Completion, Device, Pinned, ReceiveQueue, Segment},
    sys,
};

/// One buffer of a [`Pool`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    chunk: u16,
    index: u16,
}

/// Buffers of one size, pinned a chunk at a time as they are needed.
pub(crate) struct Pool {
    device: Arc<Device>,
    chunks: Vec<Pinned>,
    size: usize,
    per_chunk: u32,
    /// How many buffers there may be. It drops to how many there are when pinning fails, until a [`retry`](Self::retry).
    limit: u32,
    most: u32,
    /// The most recently used comes last, and is taken first, while it is still in the cache.
    free: Vec<Buffer>,
    in_use: u32,
}

impl Pool {
    /// A pool with one chunk, that can grow to `limit` buffers.
    pub(crate) fn new(
        device: &Arc<Device>,
        size: usize,
        per_chunk: u32,
        limit: u32,
    ) -> Result<Self> {
        let (device, chunks) = (device.clone(), Vec::with_capacity((limit / per_chunk) as usize));
        let free = Vec::with_capacity(limit as usize);
        let mut pool =
            Self { device, chunks, size, per_chunk, limit, most: limit, free, in_use: 0 };
        pool.grow().map(|()| pool)
    }

    fn len(&self) -> u32 {
        self.chunks.len() as u32 * self.per_chunk
    }

    #[cold]
    fn grow(&mut self) -> Result<()> {
        let bytes = self.size * self.per_chunk as usize;
        let pinned = Pinned::new(&self.device, bytes, sys::IBV_ACCESS_LOCAL_WRITE);
        let (chunk, count) =
            (self.chunks.len() as u16, self.per_chunk.min(self.limit - self.len()));
        let pinned = pinned.inspect_err(|_| self.limit = self.len())?;
        self.chunks.push(pinned);
        self.free.extend((0..count as u16).map(|index| Buffer { chunk, index }));
        Ok(())
    }

    /// Lets it try to grow again.
    pub(crate) fn retry(&mut self) {
        self.limit = self.most;
    }

    /// Takes a buffer, pinning more if that is needed and possible.
    #[inline]
    pub(crate) fn take(&mut self) -> Option<Buffer> {
        if self.free.is_empty()
            && self.len() < self.limit
            && let Err(error) = self.grow()
        {
            tracing::info!("making do with {} buffers: {error}", self.limit);
        }
        self.free.pop().inspect(|_| self.in_use += 1)
    }

    #[inline]
    pub(crate) fn give(&mut self, buffer: Buffer) {
        self.in_use -= 1;
        self.free.push(buffer);
    }

    #[inline]
    pub(crate) fn is_exhausted(&self) -> bool {
        self.in_use == self.limit
    }

    /// How many buffers there may be.
    #[inline]
    pub(crate) fn limit(&self) -> u32 {
        self.limit
    }

    /// Whether more than half of what there may be is in use.
    #[inline]
    pub(crate) fn is_low(&self) -> bool {
        self.in_use > self.limit / 2
    }

    /// The first `len` bytes of a buffer, for the processor.
    #[inline]
    pub(crate) fn memory(&self, buffer: Buffer, len: usize) -> ViewMut<'_> {
        let offset = usize::from(buffer.index) * self.size;
        self.chunks[usize::from(buffer.chunk)].memory(offset, len.min(self.size))
    }

    /// The first `len` bytes of a buffer, for the device.
    #[inline]
    pub(crate) fn segment(&self, buffer: Buffer, len: usize) -> Segment {
        let offset = usize::from(buffer.index) * self.size;
        self.chunks[usize::from(buffer.chunk)].segment(offset, len.min(self.size))
    }
}

/// Buffers that are kept posted to a receive queue.
pub(crate) struct ReceiveBuffers {
    // In the order of their destruction.
    queue: ReceiveQueue,
    pool: Pool,
    /// Buffers that are to be posted.
    idle: Vec<Buffer>,
}

impl ReceiveBuffers {
    /// The bit that tells a receive's id from a send's.
    const RECEIVE: u64 = 1 << 63;

    /// Posts the first `count` buffers of `pool`.
    pub(crate) fn new(queue: ReceiveQueue, pool: Pool, count: u32) -> Result<Self> {
        let mut receives = Self { queue, idle: Vec::with_capacity(pool.limit as usize), pool };
        receives.reserve(count);
        receives.restock().map(|()| receives)
    }

    /// Brings the number of buffers up to `count`, or as near as limits allow.
    pub(crate) fn reserve(&mut self, count: u32) {
        while self.pool.in_use < count
            && let Some(buffer) = self.pool.take()
        {
            self.idle.push(buffer);
        }
    }

    /// As [`Pool::retry`].
    pub(crate) fn retry(&mut self) {
        self.pool.retry();
    }

    #[inline]
    pub(crate) fn is_receive(completion: &Completion) -> bool {
        completion.id() & Self::RECEIVE != 0
    }

    /// Takes back the buffer of a receive, and returns what it holds if the receive succeeded.
    #[inline]
    pub(crate) fn open(&mut self, completion: &Completion) -> View<'_> {
        let buffer =
            Buffer { chunk: (completion.id() >> 16) as u16, index: completion.id() as u16 };
        self.idle.push(buffer);
        self.pool.memory(buffer, completion.len()).view()
    }

    /// Posts the buffers that were taken back.
    #[inline]
    pub(crate) fn restock(&mut self) -> Result<()> {
        if self.idle.is_empty() {
            return Ok(());
        }
        self.queue.post(self.idle.drain(..).map(|buffer| {
            let id = Self::RECEIVE | u64::from(buffer.chunk) << 16 | u64::from(buffer.index);
            (id, self.pool.segment(buffer, usize::MAX))
        }))
    }
}
