//! An endpoint's stream of bytes, behind Tokio's I/O traits.

use std::{
    collections::VecDeque,
    io, mem,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{Buffer, Endpoint, Error, ErrorKind, Receiving, Request, Transfer};

/// The most bytes that one read or write takes from the endpoint, or gives it.
const PIECE: usize = 256 << 10;
/// A write waits while this many bytes, or this many writes, have yet to leave.
const MAX_UNSENT: usize = 2 * PIECE;
const MAX_WRITES: usize = 256;

/// The [stream](Endpoint::write_stream) between an endpoint and its pair, as an [`AsyncRead`] and an
/// [`AsyncWrite`]. Run a [driver](super::drive) beside it.
///
/// Bytes that a write has taken go out with no flush, even if the stream is then dropped. A flush waits
/// until they have left this process, so flush or shut down before the worker is dropped. A shutdown ends this
/// direction only. Dropping it does that too, and drops what it has read ahead.
///
/// A read gives no bytes once the pair has shut down, and fails with `ConnectionReset` if it has died or left abruptly.
/// On a listener's connection, a write to a pair that has closed is `BrokenPipe`. A pair that was made by address
/// says nothing of its close, and drops what comes.
///
/// ```
/// use rucx::tokio::{Stream, drive};
/// use tokio::io::{AsyncReadExt, AsyncWriteExt};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> std::io::Result<()> {
/// let (one, other) = (rucx::init()?.worker()?, rucx::init()?.worker()?);
/// let mut writer = Stream::new(one.connect(other.address())?);
/// let mut reader = Stream::new(other.connect(one.address())?);
/// tokio::spawn(drive(one));
/// tokio::spawn(drive(other));
///
/// writer.write_all(b"hello").await?;
/// writer.shutdown().await?;
/// let mut text = String::new();
/// reader.read_to_string(&mut text).await?;
/// assert_eq!(text, "hello");
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Stream {
    reading: Option<Receiving>,
    /// What has been read ahead, and how much of it has been passed on.
    received: Buffer,
    taken: usize,
    /// Oldest first, each with its length.
    writes: VecDeque<(Transfer, usize)>,
    unsent: usize,
    shutdown: Option<Result<Request, Error>>,
    /// Last, so that a read is cancelled before the endpoint closes.
    endpoint: Endpoint,
}

impl Stream {
    /// Nothing else should read the endpoint's stream meanwhile.
    pub fn new(endpoint: Endpoint) -> Self {
        let (received, writes) = Default::default();
        Self { reading: None, received, taken: 0, writes, unsent: 0, shutdown: None, endpoint }
    }

    /// The endpoint, for its other operations.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Reads up to `wanted` bytes, or more if the last buffer is larger.
    fn poll_fill(&mut self, context: &mut Context<'_>, wanted: usize) -> Poll<Result<(), Error>> {
        let reading = self.reading.get_or_insert_with(|| {
            let mut bytes = mem::take(&mut self.received);
            if bytes.set_len(bytes.capacity().max(wanted.min(PIECE))).is_err() {
                bytes = vec![0; wanted.min(PIECE).next_power_of_two().max(4 << 10)].into();
            }
            self.taken = 0;
            self.endpoint.start_read_stream(bytes)
        });
        let outcome = ready!(Pin::new(reading).poll(context));
        self.reading = None;
        Poll::Ready(outcome.map(|(_, bytes)| self.received = bytes))
    }

    fn poll_oldest_write(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Some((write, len)) = self.writes.front_mut() else { return Poll::Ready(Ok(())) };
        let outcome = ready!(Pin::new(write).poll(context));
        self.unsent -= *len;
        self.writes.pop_front();
        Poll::Ready(outcome.map(drop).map_err(as_of_socket))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.shutdown.is_none() {
            // It fails only if the endpoint has ended.
            drop(self.endpoint.finish_stream());
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.taken == self.received.len() && into.remaining() > 0 {
            unless_closed(ready!(self.poll_fill(context, into.remaining())))?;
        }
        let len = into.remaining().min(self.received.len() - self.taken);
        into.put_slice(&self.received[self.taken..][..len]);
        self.taken += len;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.shutdown.is_some() {
            let error = io::Error::new(io::ErrorKind::BrokenPipe, "the stream has been shut down");
            return Poll::Ready(Err(error));
        }
        while self.unsent >= MAX_UNSENT
            || self.writes.len() >= MAX_WRITES
            || self.writes.front_mut().is_some_and(|(write, _)| write.has_ended())
        {
            ready!(self.poll_oldest_write(context))?;
        }
        let len = data.len().min(PIECE);
        if len > 0 {
            let write = self.endpoint.start_write_stream(data[..len].to_vec());
            self.writes.push_back((write.map_err(as_of_socket)?, len));
            self.unsent += len;
        }
        Poll::Ready(Ok(len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.writes.is_empty() {
            ready!(self.poll_oldest_write(context))?;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(context))?;
        let Self { shutdown, endpoint, .. } = &mut *self;
        let outcome = match shutdown.get_or_insert_with(|| endpoint.finish_stream()) {
            Ok(request) => ready!(Pin::new(request).poll(context)),
            Err(error) => Err(error.clone()),
        };
        Poll::Ready(unless_closed(outcome))
    }
}

/// A pair that has closed has no more to give, and needn't hear that no more will come.
fn unless_closed(outcome: Result<(), Error>) -> io::Result<()> {
    match outcome {
        Err(error) if error.kind() != ErrorKind::PeerClosed => Err(as_of_socket(error)),
        _ => Ok(()),
    }
}

fn as_of_socket(error: impl Into<Error>) -> io::Error {
    let error = error.into();
    match error.kind() {
        ErrorKind::PeerClosed => io::Error::new(io::ErrorKind::BrokenPipe, error),
        ErrorKind::PeerLost => io::Error::new(io::ErrorKind::ConnectionReset, error),
        _ => error.into(),
    }
}
