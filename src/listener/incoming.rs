//! A client's request, and the server's answer to it.

use std::{
    fmt,
    net::SocketAddr,
    time::{Duration, Instant},
};

use rustix::event::epoll::EventFlags;
use uct_core::os::Lineage;

use super::{
    check_greeting,
    executor::{self, Task},
    refuse_fork,
    socket::Socket,
    wire::{Answer, Request},
};
use crate::{Endpoint, Error, ErrorKind, Order, Result, Worker, raw::Invitation};

/// The shortest and longest pause between looks at whether an accepted client has connected to the worker.
const LOOKS: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(250)];

/// How many there are once it has gone. The pauses double, and come to a quarter of a second.
const LAST_LOOKS: u32 = 8;

/// A client's request for an endpoint, which waits for as long as this lives. Dropping it refuses.
///
/// All that it says, apart from the socket addresses, is the client's own word.
pub struct Incoming {
    /// `None` once it has been answered.
    socket: Option<Socket>,
    request: Request,
    local: SocketAddr,
    remote: SocketAddr,
    lineage: Lineage,
}

impl Incoming {
    pub(super) fn new(
        socket: Socket,
        request: Request,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> Self {
        Self { socket: Some(socket), request, local, remote, lineage: Lineage::current() }
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.socket.as_ref().is_none_or(Socket::has_ended)
    }

    /// The socket address that it came from.
    pub fn remote_addr(&self) -> SocketAddr {
        self.remote
    }

    /// The socket address that it came to.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// What the client gave [`Connector::client_id`](crate::Connector::client_id).
    pub fn client_id(&self) -> Option<u64> {
        self.request.client_id
    }

    /// What the client gave [`Connector::greeting`](crate::Connector::greeting).
    pub fn greeting(&self) -> &[u8] {
        &self.request.greeting
    }

    /// Makes an endpoint to the client on `worker`, and answers with `greeting`, of at most 16 KiB.
    /// The client learns the worker's address. After an error it has been refused.
    ///
    /// It doesn't wait. The endpoint runs over the connection that the client makes, and operations
    /// wait for that in order. It fails if the client goes, and waits for one that computes or is stopped.
    pub fn accept(self, worker: &Worker, greeting: &[u8]) -> Result<Endpoint> {
        self.accept_ordered(worker, greeting, Order::Relaxed)
    }

    /// As [`accept`](Self::accept), for an endpoint whose operations keep this order.
    pub fn accept_ordered(
        mut self,
        worker: &Worker,
        greeting: &[u8],
        order: Order,
    ) -> Result<Endpoint> {
        refuse_fork(self.lineage)?;
        let (endpoint, invitation) = check_greeting(greeting)
            .and_then(|()| worker.raw().expect(&self.request.address, order))
            .inspect_err(|error| self.send_refusal(&format!("accepting failed: {error}")))?;
        let (ticket, address) = (invitation.ticket(), worker.address().into());
        let mut answer = Answer::Accepted { ticket, address, greeting: greeting.into() }.pack();
        if let Some(socket) = self.socket.take() {
            // The task writes the rest, and meets an error again.
            let _ = socket.write_some(&mut answer);
            executor::spawn(|task| await_client(task, socket, answer, invitation, self.remote))?;
        }
        Ok(endpoint)
    }

    /// Says no. The client's error is [`ErrorKind::Refused`], with the first 1,024 bytes of `reason`.
    pub fn refuse(mut self, reason: &str) {
        self.send_refusal(reason);
    }

    fn send_refusal(&mut self, reason: &str) {
        if let Some(socket) = self.socket.take() {
            // A client that can't be told has gone.
            let _ = socket.write_some(&mut Answer::refusal(reason).pack());
        }
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.send_refusal("");
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming")
            .field("remote_addr", &self.remote)
            .field("client_id", &self.request.client_id)
            .field("greeting_len", &self.request.greeting.len())
            .finish_non_exhaustive()
    }
}

/// Keeps the socket until the client's connection has reached the worker, since until then nothing
/// else would tell of the client's death.
async fn await_client(
    task: Task,
    socket: Socket,
    answer: Vec<u8>,
    invitation: Invitation,
    client: SocketAddr,
) {
    let mut is_there = socket.write_all(&task, answer, None).await.is_ok();
    let mut pause = LOOKS[0];
    while is_there && !invitation.is_linked() {
        let waited = task.wait_for(&socket, EventFlags::IN, Some(Instant::now() + pause)).await;
        is_there = waited.is_ok() && !socket.has_ended();
        pause = LOOKS[1].min(2 * pause);
    }
    // It may have come and sent something, unseen by a program that computes. That may also be slower than
    // the end of the socket.
    for pause in (0..LAST_LOOKS).map(|look| LOOKS[0] * (1 << look)) {
        if invitation.find_link() {
            return;
        }
        task.suspend(Some(Instant::now() + pause)).await;
    }
    let problem = format!("the client at {client} went away before it had connected");
    invitation.fail(Error::new(ErrorKind::PeerLost, problem));
}
