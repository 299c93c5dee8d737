//! Sockets and epoll, as this transport uses them. Nothing here blocks, or raises SIGPIPE.
#![expect(unsafe_code, reason = "system calls on views, and those that rustix lacks")]

use std::{
    io,
    mem::{self, MaybeUninit},
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use rustix::{
    event::{self, PollFd, PollFlags, Timespec},
    io::Errno,
    net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt},
};
use uct_core::{View, ViewMut, os::Private};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The most pieces of memory in one write.
pub(crate) const MAX_PIECES: usize = 128;

/// The most that [`Socket::discard`] takes in one call.
const DISCARD: usize = 1 << 20;

/// After this long without input, a reset may have waited behind the next.
const PAUSE: Duration = Duration::from_micros(100);

/// Where frames come from.
pub(crate) trait Source {
    /// Reads into `place`, and what doesn't fit there into `spill`. Zero is the stream's end.
    fn read(&mut self, place: ViewMut<'_>, spill: &mut [u8]) -> Result<usize, Errno>;
}

/// What the kernel knows of a connection's traffic.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Traffic {
    /// Counts every segment from the peer, probes included.
    pub(crate) segments_in: u32,
    /// The time since the last data or acknowledgement.
    pub(crate) silence: Duration,
    pub(crate) unacknowledged_segments: u32,
    pub(crate) unsent_bytes: u32,
}

#[derive(Debug)]
pub(crate) struct Socket(Private<OwnedFd>);

impl Socket {
    fn new(towards: SocketAddr) -> Result<Self, Errno> {
        let family = if towards.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket =
            Self(Private::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?);
        // Accepted sockets inherit both options.
        sockopt::set_tcp_nodelay(&socket, true)?;
        if towards.ip().is_loopback() {
            // Loopback has no congestion, and pacing only slows it. The system may forbid this.
            let _ = sockopt::set_tcp_congestion(&socket, "reno");
        }
        Ok(socket)
    }

    /// Listens, and says on which port.
    pub(crate) fn listen(on: SocketAddr) -> Result<(Self, SocketAddr), Errno> {
        let socket = Self::new(on)?;
        if on.port() != 0 {
            // Connections of an earlier process may still be in TIME_WAIT.
            sockopt::set_socket_reuseaddr(&socket, true)?;
        }
        if on.is_ipv6() {
            // A fresh address is refused for the second or so that it is checked for duplicates.
            let _ = sockopt::set_ipv6_freebind(&socket, true);
        }
        net::bind(&socket, &on)?;
        net::listen(&socket, i32::MAX)?;
        let bound = net::getsockname(&socket)?.try_into()?;
        Ok((socket, bound))
    }

    pub(crate) fn accept(&self) -> Result<(Self, SocketAddr), Errno> {
        let socket = Self(Private::open(|| net::accept_with(self, FLAGS))?);
        let peer = net::getpeername(&socket).ok().flatten().ok_or(Errno::CONNABORTED)?;
        Ok((socket, peer.try_into()?))
    }

    /// Starts to connect. A write answers `AGAIN` until that has succeeded or failed.
    pub(crate) fn connect(to: SocketAddr) -> Result<Self, Errno> {
        let socket = Self::new(to)?;
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(cause) => Err(cause),
        }
    }

    #[inline]
    pub(crate) fn receive(&self, into: &mut [u8]) -> Result<usize, Errno> {
        net::recv(self, into, RecvFlags::empty()).map(|(len, _)| len)
    }

    /// Writes the start of `bytes` followed by `tail`, and says how much that was.
    #[inline]
    pub(crate) fn write(&self, bytes: &[u8], tail: View<'_>) -> Result<usize, Errno> {
        if tail.is_empty() {
            return net::send(self, bytes, SendFlags::NOSIGNAL);
        }
        self.write_pieces(&[bytes.into(), tail])
    }

    /// The same for up to [`MAX_PIECES`] pieces.
    #[inline]
    pub(crate) fn write_pieces(&self, views: &[View<'_>]) -> Result<usize, Errno> {
        let mut room = [MaybeUninit::uninit(); MAX_PIECES];
        let pieces = &mut room[..views.len()];
        pieces.iter_mut().zip(views).for_each(|(slot, &view)| _ = slot.write(piece(view)));
        // SAFETY: every piece has been set, and is readable during the call. The kernel only reads.
        outcome(unsafe {
            let message = message(pieces.assume_init_mut());
            libc::sendmsg(self.0.as_raw_fd(), &message, libc::MSG_NOSIGNAL)
        })
    }

    /// Writes a few bytes to a socket that has carried none, so that they fit.
    pub(crate) fn write_all(&self, bytes: &[u8]) -> Result<(), Errno> {
        if self.write(bytes, View::EMPTY)? == bytes.len() { Ok(()) } else { Err(Errno::NOBUFS) }
    }

    /// Whether a good share of the send buffer is free, or a write would fail.
    pub(crate) fn is_writable(&self) -> bool {
        self.is_ready(PollFlags::OUT)
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.is_ready(PollFlags::IN)
    }

    fn is_ready(&self, to: PollFlags) -> bool {
        event::poll(&mut [PollFd::new(self, to)], Some(&Timespec::default())) != Ok(0)
    }

    /// Whether the peer reset the connection without ending its stream first. It says so once.
    pub(crate) fn was_reset(&self) -> bool {
        sockopt::socket_error(self) == Ok(Err(Errno::CONNRESET))
    }

    /// How many bytes have arrived and are still in the socket.
    pub(crate) fn unread(&self) -> usize {
        rustix::io::ioctl_fionread(self).map_or(0, |len| len as usize)
    }

    /// Whether the stream has ended, with nothing left to read.
    pub(crate) fn is_at_end(&self) -> bool {
        !matches!(net::recv(self, &mut [0], RecvFlags::PEEK), Ok((1.., _)) | Err(Errno::AGAIN))
    }

    /// Whether all that was written has gone out. The rest would be lost if the process exited and
    /// input came, or lay unread.
    pub(crate) fn has_sent_all(&self) -> bool {
        let mut unsent: libc::c_int = 0;
        // SAFETY: this request writes one `int`.
        let failed =
            unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SIOCOUTQNSD as _, &mut unsent) };
        // Where the request is unknown, the kernel's having the bytes is all that can be known.
        failed != 0 || unsent == 0
    }

    /// Makes the socket count as writable only when it has sent all, or else as usual again.
    pub(crate) fn set_writable_when_sent(&self, is_on: bool) {
        let (fd, mark) = (self.0.as_raw_fd(), libc::c_int::from(is_on));
        let (at, len) = ((&raw const mark).cast(), size_of_val(&mark) as libc::socklen_t);
        // SAFETY: the kernel reads one `int`. After a failure the core is merely resumed early.
        unsafe { libc::setsockopt(fd, libc::IPPROTO_TCP, libc::TCP_NOTSENT_LOWAT, at, len) };
    }

    /// Ends the peer's stream after what has been written.
    pub(crate) fn end_output(&self) {
        // It fails only if the connection is over.
        let _ = net::shutdown(self, net::Shutdown::Write);
    }

    /// Makes the socket readable, and its stream end after what has arrived.
    pub(crate) fn shut_down(&self) {
        // It fails only if the connection is over, which has the same effect.
        let _ = net::shutdown(self, net::Shutdown::Both);
    }

    /// Has the kernel fail the connection if anything stays unacknowledged, or unsent, for `limit`.
    pub(crate) fn limit_unacknowledged(&self, limit: Option<Duration>) -> Result<(), Errno> {
        sockopt::set_tcp_user_timeout(self, limit.unwrap_or_default().as_millis() as u32)
    }

    /// Throws away what has arrived, and says whether more may come.
    ///
    /// Closing a socket with unread input resets it, which loses what it has yet to send.
    pub(crate) fn discard_input(&self) -> bool {
        matches!(self.discard(DISCARD), Ok(1..) | Err(Errno::AGAIN))
    }

    /// Throws away up to `len` bytes of input.
    fn discard(&self, len: usize) -> Result<usize, Errno> {
        // With `MSG_TRUNC` TCP writes nothing, so this takes no memory. Valgrind reports a null buffer.
        static mut SINK: [u8; DISCARD] = [0; DISCARD];
        let (sink, len) = ((&raw mut SINK).cast(), len.min(DISCARD));
        // SAFETY: the sink has `len` bytes, and nothing reads it.
        outcome(unsafe { libc::recv(self.0.as_raw_fd(), sink, len, libc::MSG_TRUNC) })
    }

    /// Takes the bytes that [`Peeking`] has read out of the socket.
    #[inline]
    pub(crate) fn consume(&self, peeked: &mut usize) -> Result<(), Errno> {
        while *peeked > 0 {
            match self.discard(*peeked)? {
                0 => return Err(Errno::IO),
                len => *peeked -= len,
            }
        }
        Ok(())
    }

    /// Makes closing drop what is unsent, and reset the connection.
    pub(crate) fn reset_on_close(&self) {
        // Failing that, the peer sees an orderly end a little later.
        let _ = sockopt::set_socket_linger(self, Some(Duration::ZERO));
    }

    pub(crate) fn traffic(&self) -> Result<Traffic, Errno> {
        let mut info = MaybeUninit::<libc::tcp_info>::zeroed();
        let mut len = size_of_val(&info) as libc::socklen_t;
        let (fd, at) = (self.0.as_raw_fd(), info.as_mut_ptr().cast());
        // SAFETY: the kernel writes at most `len` bytes of a structure of integers, which is zeroed.
        let info = unsafe {
            outcome(libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, at, &mut len) as isize)?;
            info.assume_init()
        };
        let silence = info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv);
        Ok(Traffic {
            segments_in: info.tcpi_segs_in,
            silence: Duration::from_millis(silence.into()),
            unacknowledged_segments: info.tcpi_unacked,
            unsent_bytes: info.tcpi_notsent_bytes,
        })
    }
}

impl Source for &Socket {
    #[inline]
    fn read(&mut self, place: ViewMut<'_>, spill: &mut [u8]) -> Result<usize, Errno> {
        if place.is_empty() {
            return self.receive(spill);
        }
        let mut pieces = [piece(place.view()), piece(ViewMut::from(spill).view())];
        // SAFETY: both pieces are writable during the call, and no reference to `place` is made.
        outcome(unsafe { libc::recvmsg(self.0.as_raw_fd(), &mut message(&mut pieces), 0) })
    }
}

/// Reads frames but leaves them in the socket until the next read.
///
/// Taking the last bytes out is when the kernel frees them, and may send an acknowledgement. This
/// way the worker's answer leaves before that, not after it.
pub(crate) struct Peeking<'a> {
    pub(crate) socket: &'a Socket,
    pub(crate) peeked: &'a mut usize,
    /// When input last came, on a connection whose reset may mean a cancel.
    pub(crate) last_input: Option<&'a mut Instant>,
}

impl Peeking<'_> {
    /// A read shows a reset only after the input before it. Asking each time would cost a call.
    #[inline]
    fn heed_reset(&mut self) -> Result<(), Errno> {
        let Some(last) = &mut self.last_input else { return Ok(()) };
        let before = mem::replace(*last, Instant::now());
        if **last - before >= PAUSE && self.socket.was_reset() {
            Err(Errno::CONNRESET)
        } else {
            Ok(())
        }
    }
}

impl Source for Peeking<'_> {
    #[inline]
    fn read(&mut self, place: ViewMut<'_>, spill: &mut [u8]) -> Result<usize, Errno> {
        self.socket.consume(self.peeked)?;
        if !place.is_empty() {
            self.heed_reset()?;
            return self.socket.read(place, spill);
        }
        (*self.peeked, _) = net::recv(self.socket, spill, RecvFlags::PEEK)?;
        self.heed_reset().inspect_err(|_| *self.peeked = 0)?;
        Ok(*self.peeked)
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn piece(view: View<'_>) -> libc::iovec {
    libc::iovec { iov_base: view.as_ptr().cast_mut().cast(), iov_len: view.len() }
}

fn message(pieces: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeroes are a message with no name, pieces or control data.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    message.msg_iov = pieces.as_mut_ptr();
    message.msg_iovlen = pieces.len() as _;
    message
}

fn outcome(returned: isize) -> Result<usize, Errno> {
    usize::try_from(returned)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}
