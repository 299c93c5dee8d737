//! Frames on their way to a socket.

use rustix::io::Errno;
use uct_core::{Header, View};

use crate::{
    frame::{self, LastFrame},
    sys::{MAX_PIECES, Socket},
};

/// From this size on, a payload that isn't held goes from the caller's memory straight to the socket.
const GATHERED: usize = 8 << 10;

/// From this size on, a copy costs more than a system call, at either end.
pub(crate) const LARGE: usize = 32 << 10;

/// Held frames go out once they fill this much.
const BATCH: usize = 240 << 10;

/// The most frames whose payloads share a write.
pub(crate) const MAX_FRAMES: usize = MAX_PIECES / 2;

/// The most bytes of empty buffers that a worker keeps. A buffer that has to be made again costs more in
/// page faults than its shared writes save.
const SPARE_BYTES: usize = 8 << 20;

/// Empty buffers. An idle connection has none of its own.
#[derive(Debug, Default)]
pub(crate) struct Spares {
    buffers: Vec<Vec<u8>>,
    capacity: usize,
}

impl Spares {
    #[inline]
    fn take(&mut self) -> Vec<u8> {
        let buffer = self.buffers.pop().unwrap_or_default();
        self.capacity -= buffer.capacity();
        buffer
    }

    #[inline]
    fn give(&mut self, buffer: Vec<u8>) {
        if (1..=SPARE_BYTES - self.capacity).contains(&buffer.capacity()) {
            self.capacity += buffer.capacity();
            self.buffers.push(buffer);
        }
    }
}

/// It holds at most a batch and one message, or two if the first was corked.
#[derive(Debug, Default)]
pub(crate) struct FrameWriter {
    last_tag: u64,
    bytes: Vec<u8>,
    /// How many of `bytes` the socket has taken.
    written: usize,
}

impl FrameWriter {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// Whether a payload can join the batch and leave it unfilled.
    #[inline]
    pub(crate) fn can_hold(&self, payload: View<'_>) -> bool {
        self.bytes.len() + payload.len() < BATCH
    }

    /// Makes sure that there is a buffer, if one is to be had without allocating.
    #[inline]
    pub(crate) fn prepare(&mut self, spares: &mut Spares) {
        if self.bytes.capacity() == 0 {
            self.bytes = spares.take();
        }
    }

    /// Adds a frame.
    #[inline(always)]
    pub(crate) fn hold(&mut self, header: Header, payload: View<'_>) {
        frame::pack(&mut self.bytes, &mut self.last_tag, header, payload.len());
        payload.append_to(&mut self.bytes);
    }

    /// Adds a frame, and returns the payload if it is too large to copy. That must be the `tail` of
    /// the next [`write`](Self::write).
    #[inline]
    pub(crate) fn stage<'a>(&mut self, header: Header, payload: View<'a>) -> View<'a> {
        if payload.len() < GATHERED {
            self.hold(header, payload);
            return View::EMPTY;
        }
        frame::pack_aligned(&mut self.bytes, &mut self.last_tag, header, payload, 0);
        payload
    }

    /// Writes what is held and then `tail`, and keeps what the socket didn't take.
    #[inline]
    pub(crate) fn write(
        &mut self,
        socket: &Socket,
        tail: View<'_>,
        spares: &mut Spares,
    ) -> Result<(), Errno> {
        self.written += taken(socket.write(&self.bytes[self.written..], tail))?;
        self.keep_rest(tail, spares);
        Ok(())
    }

    /// Writes what is held and then up to [`MAX_FRAMES`] more frames, with no copy of their payloads,
    /// and says how many it took. The last is the one in which the socket stopped.
    pub(crate) fn write_many(
        &mut self,
        socket: &Socket,
        frames: &[(Header, View<'_>)],
        spares: &mut Spares,
    ) -> Result<usize, Errno> {
        // Where the bytes before each payload start and end.
        let (mut bounds, mut skipped) = ([self.written; MAX_FRAMES + 1], 0);
        for (end, &(header, payload)) in bounds[1..].iter_mut().zip(frames) {
            frame::pack_aligned(&mut self.bytes, &mut self.last_tag, header, payload, skipped);
            (*end, skipped) = (self.bytes.len(), skipped + payload.len());
        }
        let mut pieces = [[View::EMPTY; 2]; MAX_FRAMES];
        for (at, &(_, payload)) in frames.iter().enumerate() {
            pieces[at] = [self.bytes[bounds[at]..bounds[at + 1]].into(), payload];
        }
        let mut left = taken(socket.write_pieces(pieces[..frames.len()].as_flattened()))?;
        let mut last = 0;
        while let Some(beyond @ 1..) =
            left.checked_sub(pieces[last].iter().map(|it| it.len()).sum())
        {
            (left, last) = (beyond, last + 1);
        }
        let (header, tail) = frames[last];
        self.bytes.truncate(bounds[last + 1]);
        (self.last_tag, self.written) = (header.tag, bounds[last] + left);
        self.keep_rest(tail, spares);
        Ok(last + 1)
    }

    /// After a write of the bytes and `tail`, which `written` counts too.
    #[inline]
    fn keep_rest(&mut self, tail: View<'_>, spares: &mut Spares) {
        let of_tail = self.written.checked_sub(self.bytes.len());
        if of_tail.is_some() {
            self.bytes.clear();
            self.written = 0;
        }
        if of_tail != Some(tail.len()) {
            return tail.chunk(of_tail.unwrap_or(0), usize::MAX).append_to(&mut self.bytes);
        }
        spares.give(std::mem::take(&mut self.bytes));
    }

    /// What is still to be written, with the `last` frame after it.
    pub(crate) fn finish(mut self, last: Option<LastFrame>) -> Vec<u8> {
        self.bytes.drain(..self.written);
        self.bytes.extend(last.into_iter().flat_map(LastFrame::pack));
        self.bytes
    }
}

/// How many bytes a write took, which are none if the socket is full.
#[inline]
fn taken(written: Result<usize, Errno>) -> Result<usize, Errno> {
    if let Err(Errno::AGAIN | Errno::INTR) = written { Ok(0) } else { written }
}
