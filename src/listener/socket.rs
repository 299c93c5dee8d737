//! Sockets that carry a listener's messages. Nothing here blocks, or raises SIGPIPE.

use std::{
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::{Duration, Instant},
};

use rustix::{
    event::epoll::EventFlags,
    io::Errno,
    net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt},
};
use uct_core::{Error, ErrorKind, Result, os::Private};

use super::{executor::Task, wire};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The time within which a connection fails once the other host stops answering.
const HOST_TIMEOUT: Duration = Duration::from_secs(30);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

/// The most that a message's buffer grows ahead of what has come.
const CHUNK: usize = 4096;

#[derive(Debug)]
pub(super) struct Socket(Private<OwnedFd>);

impl Socket {
    fn new(like: SocketAddr) -> Result<Self, Errno> {
        let family = if like.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = Private::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?;
        // Accepted sockets inherit all of these.
        sockopt::set_tcp_nodelay(&socket, true)?;
        sockopt::set_tcp_user_timeout(&socket, HOST_TIMEOUT.as_millis() as u32)?;
        sockopt::set_tcp_keepidle(&socket, PROBE_INTERVAL)?;
        sockopt::set_tcp_keepintvl(&socket, PROBE_INTERVAL)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        Ok(Self(socket))
    }

    pub(super) fn listen(on: SocketAddr) -> Result<Self, Errno> {
        let socket = Self::new(on)?;
        // Connections of an earlier listener may still be there.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        net::bind(&socket, &on)?;
        net::listen(&socket, i32::MAX)?;
        Ok(socket)
    }

    pub(super) fn accept(&self) -> Result<(Self, SocketAddr), Errno> {
        let mut peer = None;
        let socket = Private::open(|| {
            net::acceptfrom_with(self, FLAGS).map(|(socket, from)| {
                peer = from;
                socket
            })
        })?;
        Ok((Self(socket), peer.ok_or(Errno::CONNABORTED)?.try_into()?))
    }

    /// Starts to connect. A write waits until that has succeeded or failed.
    pub(super) fn connect(from: Option<SocketAddr>, to: SocketAddr) -> Result<Self, Errno> {
        let socket = Self::new(to)?;
        if let Some(from) = from {
            sockopt::set_socket_reuseaddr(&socket, true)?;
            net::bind(&socket, &from)?;
        }
        match net::connect(&socket, &to) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(cause) => Err(cause),
        }
    }

    pub(super) fn local_addr(&self) -> Result<SocketAddr, Errno> {
        net::getsockname(self)?.try_into()
    }

    /// Ends both directions, or stops listening, though the descriptor is still open.
    pub(super) fn shut_down(&self) {
        // It fails only if that has happened.
        let _ = net::shutdown(self, net::Shutdown::Both);
    }

    /// Whether the other end has hung up, or has sent something when it had no more to say.
    pub(super) fn has_ended(&self) -> bool {
        net::recv(self, &mut [0], RecvFlags::PEEK) != Err(Errno::AGAIN)
    }

    /// Writes what the socket takes now, and removes that from `bytes`.
    pub(super) fn write_some(&self, bytes: &mut Vec<u8>) -> Result<(), Errno> {
        match net::send(self, bytes, SendFlags::NOSIGNAL) {
            Ok(len) => drop(bytes.drain(..len)),
            Err(Errno::AGAIN) => {}
            Err(cause) => return Err(cause),
        }
        Ok(())
    }

    pub(super) async fn write_all(
        &self,
        task: &Task,
        mut bytes: Vec<u8>,
        deadline: Option<Instant>,
    ) -> Result<()> {
        while !bytes.is_empty() {
            self.write_some(&mut bytes).map_err(broken)?;
            if !bytes.is_empty() {
                self.wait(task, EventFlags::OUT, deadline).await?;
            }
        }
        Ok(())
    }

    /// Reads one message and nothing past it, and returns its body.
    pub(super) async fn read_message(
        &self,
        task: &Task,
        deadline: Option<Instant>,
    ) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        loop {
            let (had, whole) = (bytes.len(), wire::message_len(&bytes)?);
            if had == whole {
                return Ok(bytes.split_off(wire::HEAD_LEN));
            }
            bytes.resize(whole.min(had + CHUNK), 0);
            let read = net::recv(self, &mut bytes[had..], RecvFlags::empty()).map(|(len, _)| len);
            bytes.truncate(had + read.unwrap_or(0));
            match read {
                Ok(0) => return Err(broken(Errno::CONNRESET)),
                Ok(_) => {}
                Err(Errno::AGAIN) => self.wait(task, EventFlags::IN, deadline).await?,
                Err(cause) => return Err(broken(cause)),
            }
        }
    }

    async fn wait(&self, task: &Task, on: EventFlags, deadline: Option<Instant>) -> Result<()> {
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Err(Error::new(ErrorKind::TimedOut, "it took too long"));
        }
        task.wait_for(self, on, deadline).await
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The kind is `PeerLost` if the other end hung up, and `Unreachable` if it wasn't there.
pub(super) fn broken(cause: Errno) -> Error {
    match cause {
        Errno::CONNRESET | Errno::PIPE => Error::new(ErrorKind::PeerLost, "it hung up"),
        Errno::CONNREFUSED => Error::new(ErrorKind::Unreachable, "nobody listens there"),
        Errno::ADDRNOTAVAIL => Error::new(
            ErrorKind::Unreachable,
            "this host has no such address to connect from, or no free port in net.ipv4.ip_local_port_range",
        ),
        Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS => {
            Error::os("use a socket", cause)
        }
        _ => Error::new(ErrorKind::Unreachable, cause.to_string()),
    }
}
