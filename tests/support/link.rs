//! The line between a test and one peer, apart from any transport under test.

use std::{
    io::{self, Read, Write},
    net::Shutdown,
    os::unix::net::UnixStream,
    time::{Duration, Instant},
};

use rucx::{Armed, Worker};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

const BARRIER: &[u8] = b"\0barrier";
/// Polls that find nothing before a serving worker sleeps.
const IDLE_POLLS: usize = 100;

/// Carries whole messages, in order. Each call panics if the other end has gone or is too slow.
pub(crate) struct Link {
    stream: UnixStream,
    other: String,
    patience: Duration,
}

impl Link {
    pub(super) fn new(stream: UnixStream, other: &str, patience: Duration) -> Self {
        stream.set_read_timeout(Some(patience)).unwrap();
        stream.set_write_timeout(Some(patience)).unwrap();
        Self { stream, other: other.into(), patience }
    }

    #[track_caller]
    pub(crate) fn send(&self, bytes: &[u8]) {
        let frame = [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
        if let Err(error) = (&self.stream).write_all(&frame) {
            panic!("can't send to {}: {error}", self.other);
        }
    }

    #[track_caller]
    pub(crate) fn recv(&self) -> Vec<u8> {
        match self.read_frame() {
            Ok(bytes) => bytes,
            Err(error) => panic!("nothing came from {}: {error}", self.other),
        }
    }

    #[track_caller]
    pub(crate) fn send_u64(&self, value: u64) {
        self.send(&value.to_le_bytes());
    }

    #[track_caller]
    pub(crate) fn recv_u64(&self) -> u64 {
        u64::from_le_bytes(self.recv().try_into().expect("the message isn't a number"))
    }

    /// Returns when both ends have called it.
    #[track_caller]
    pub(crate) fn barrier(&self) {
        self.send(BARRIER);
        assert_eq!(self.recv(), BARRIER, "{} isn't at a barrier", self.other);
    }

    /// As [`barrier`](Self::barrier), and `worker` makes progress meanwhile.
    #[track_caller]
    pub(crate) fn barrier_serving(&self, worker: &Worker) {
        self.send(BARRIER);
        assert_eq!(self.recv_serving(worker), BARRIER, "{} isn't at a barrier", self.other);
    }

    /// As [`recv`](Self::recv), and `worker` makes progress meanwhile.
    #[track_caller]
    pub(crate) fn recv_serving(&self, worker: &Worker) -> Vec<u8> {
        self.serve(worker);
        self.recv()
    }

    /// Makes progress until a message waits, or the other end has finished. It sleeps on the worker's
    /// descriptor with no naps, so a lost wake-up shows as a missed deadline.
    #[track_caller]
    pub(crate) fn serve(&self, worker: &Worker) {
        let deadline = Instant::now() + self.patience;
        loop {
            let left = deadline.saturating_duration_since(Instant::now());
            assert!(!left.is_zero(), "nothing came from {} in {:?}", self.other, self.patience);
            let work: usize = (0..IDLE_POLLS).map(|_| worker.progress()).sum();
            let sleep = match if work > 0 { Armed::Busy } else { worker.arm().unwrap() } {
                Armed::Ready => left,
                Armed::Briefly => Duration::from_millis(1),
                Armed::Busy => Duration::ZERO,
            };
            let mut fds = [
                PollFd::new(&self.stream, PollFlags::IN),
                PollFd::from_borrowed_fd(worker.descriptor().unwrap(), PollFlags::IN),
            ];
            let _interrupted = poll(&mut fds, Some(&Timespec::try_from(sleep).unwrap()));
            if !fds[0].revents().is_empty() {
                return;
            }
        }
    }

    /// Whether a message waits, or the other end has finished.
    pub(crate) fn is_readable(&self) -> bool {
        let mut fds = [PollFd::new(&self.stream, PollFlags::IN)];
        poll(&mut fds, Some(&Timespec::default())) == Ok(1)
    }

    /// The next message; `None` if the other end has finished instead.
    #[track_caller]
    pub(crate) fn next(&self) -> Option<Vec<u8>> {
        match self.read_frame() {
            Ok(bytes) => Some(bytes),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => None,
            Err(error) => panic!("nothing came from {}: {error}", self.other),
        }
    }

    pub(super) fn patience(&self) -> Duration {
        self.patience
    }

    pub(super) fn hang_up(&self) {
        let _already_gone = self.stream.shutdown(Shutdown::Write);
    }

    fn read_frame(&self) -> io::Result<Vec<u8>> {
        let mut len = [0; 8];
        (&self.stream).read_exact(&mut len)?;
        let mut bytes = vec![0; u64::from_le_bytes(len) as usize];
        (&self.stream).read_exact(&mut bytes)?;
        Ok(bytes)
    }
}
