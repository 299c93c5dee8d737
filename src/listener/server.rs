//! The handle to a listening socket.

use std::{
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use rustix::io::Errno;
use uct_core::os::Lineage;

use super::{
    Incoming,
    acceptor::{Acceptor, WaiterId},
    block_on, executor, refuse_fork, resolve,
    socket::Socket,
};
use crate::{Deadline, Error, ErrorKind, Result, Worker};

/// A port on which clients ask for endpoints. Whoever reaches the port may ask.
///
/// A background thread reads each client's request, which then waits to be taken as an [`Incoming`].
/// Any worker can accept that. Dropping the listener frees the port and refuses the requests that
/// weren't taken; endpoints and `Incoming`s outlive it.
///
/// ```
/// use rucx::{Connector, Listener};
///
/// let (server, client) = (rucx::init()?.worker()?, rucx::init()?.worker()?);
/// let patience = std::time::Duration::from_secs(30);
///
/// let listener = Listener::bind("127.0.0.1:0")?;
/// let mut connecting = Connector::new().greeting("hello").start(&client, listener.local_addr())?;
///
/// let incoming = listener.wait(&server, patience)?;
/// assert_eq!(incoming.greeting(), b"hello");
/// let to_client = incoming.accept(&server, b"welcome")?;
///
/// let (to_server, greeting) = connecting.wait(&client, patience)?;
/// assert_eq!(greeting, b"welcome");
/// # Ok::<(), rucx::Error>(())
/// ```
pub struct Listener {
    acceptor: Arc<Acceptor>,
    local: SocketAddr,
    lineage: Lineage,
}

impl Listener {
    /// Listens on the first of `address`'s socket addresses that can be bound. With port 0 the system
    /// picks one. A port that is taken is [`ErrorKind::AddressInUse`].
    pub fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        executor::catch_up();
        let listen = |on| Socket::listen(on).and_then(|it| Ok((it.local_addr()?, it)));
        let mut failures = Vec::new();
        for on in resolve(address)? {
            let cause = match listen(on) {
                Ok((local, socket)) => {
                    let acceptor = Acceptor::start(socket)?;
                    return Ok(Self { acceptor, local, lineage: Lineage::current() });
                }
                Err(cause) => cause,
            };
            let error =
                |kind, problem| Error::new(kind, format!("can't listen on {on}: {problem}"));
            failures.push(match cause {
                // Going on would leave the clients of one name split between two servers.
                Errno::ADDRINUSE => {
                    return Err(error(ErrorKind::AddressInUse, "the port is taken"));
                }
                Errno::ADDRNOTAVAIL => {
                    error(ErrorKind::InvalidInput, "this host has no such address")
                }
                _ => uct_core::Error::os(format_args!("listen on {on}"), cause).into(),
            });
        }
        Err(failures.swap_remove(0))
    }

    /// Where it listens.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The oldest request, if one is waiting.
    pub fn try_incoming(&self) -> Result<Option<Incoming>> {
        refuse_fork(self.lineage)?;
        self.acceptor.take(None)
    }

    /// A future for the next request. Dropping it loses none.
    pub fn incoming(&self) -> NextIncoming {
        NextIncoming { acceptor: self.acceptor.clone(), waiter: None, lineage: self.lineage }
    }

    /// Waits for the next request. Meanwhile it makes progress on `worker`, so that the clients that
    /// have been accepted there are served.
    pub fn wait(&self, worker: &Worker, deadline: impl Into<Deadline>) -> Result<Incoming> {
        block_on(worker, deadline.into(), &mut self.incoming())?.ok_or_else(|| {
            let problem = format!("the deadline passed before a client came to {}", self.local);
            Error::new(ErrorKind::TimedOut, problem)
        })
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.lineage.is_forked() {
            self.acceptor.close();
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.local).finish()
    }
}

/// The future of [`Listener::incoming`]. It needs no particular executor, and makes no progress on
/// any worker. It fails with [`ErrorKind::Closed`] once the listener is dropped.
#[must_use = "a future does nothing unless it is polled"]
pub struct NextIncoming {
    acceptor: Arc<Acceptor>,
    waiter: Option<WaiterId>,
    lineage: Lineage,
}

impl NextIncoming {
    fn take(&mut self, waker: &Waker) -> Result<Option<Incoming>> {
        refuse_fork(self.lineage)?;
        let waiter = *self.waiter.get_or_insert_with(|| self.acceptor.new_waiter());
        self.acceptor.take(Some((waiter, waker)))
    }
}

impl Future for NextIncoming {
    type Output = Result<Incoming>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.take(context.waker()).transpose().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for NextIncoming {
    fn drop(&mut self) {
        if let Some(waiter) = self.waiter.filter(|_| !self.lineage.is_forked()) {
            self.acceptor.forget(waiter);
        }
    }
}

impl fmt::Debug for NextIncoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NextIncoming").finish_non_exhaustive()
    }
}
