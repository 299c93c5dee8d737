//! Asking a listener for an endpoint.

use std::{
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use rustix::event::epoll::EventFlags;
use uct_core::os::Lineage;

use super::{
    block_on, check_greeting,
    executor::{self, Task, lock},
    refuse_fork, resolve,
    socket::{Socket, broken},
    wire::{Answer, Request},
};
use crate::{Deadline, Endpoint, Error, ErrorKind, Order, Result, Worker, raw::Invitation};

/// How long one of a name's addresses may take to connect, if there is another to try.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// The waits before dialling again after being hung up on, which a crowded listener does to the slow.
const REDIALS: [Duration; 3] =
    [Duration::ZERO, Duration::from_millis(10), Duration::from_millis(100)];

/// The pause between looks at whether an endpoint that has been accepted is still there.
const LOOK: Duration = Duration::from_millis(100);

/// What a client tells a [`Listener`](crate::Listener), and how it connects.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Connector {
    greeting: Vec<u8>,
    client_id: Option<u64>,
    order: Order,
    local: Option<SocketAddr>,
}

impl Connector {
    /// No greeting, no id, and [`Order::Relaxed`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Up to 16 KiB that the server sees before it accepts or refuses.
    pub fn greeting(mut self, greeting: impl Into<Vec<u8>>) -> Self {
        self.greeting = greeting.into();
        self
    }

    /// A number that the server sees before it accepts or refuses, in C too.
    pub fn client_id(mut self, id: u64) -> Self {
        self.client_id = Some(id);
        self
    }

    /// The order that the endpoint's operations keep.
    pub fn order(mut self, order: Order) -> Self {
        self.order = order;
        self
    }

    /// The socket address to ask from. It has no bearing on the endpoint's lanes.
    pub fn local_addr(mut self, address: SocketAddr) -> Self {
        self.local = Some(address);
        self
    }

    /// Asks the listener at `address` for an endpoint, and makes progress on `worker` until it has
    /// accepted. Returns the endpoint and the server's greeting. If the deadline passes first, the
    /// request is withdrawn.
    ///
    /// The error is [`ErrorKind::NotListening`] if nobody listens, and [`ErrorKind::Refused`] if the
    /// server says no.
    pub fn connect(
        &self,
        worker: &Worker,
        address: impl ToSocketAddrs,
        deadline: impl Into<Deadline>,
    ) -> Result<(Endpoint, Vec<u8>)> {
        self.start(worker, address)?.wait(worker, deadline)
    }

    /// Starts a [`connect`](Self::connect). It blocks only to look a host's name up, and for at most 100 ms
    /// if many earlier requests have yet to be sent or withdrawn. It tries the name's addresses in turn.
    pub fn start(&self, worker: &Worker, address: impl ToSocketAddrs) -> Result<Connecting> {
        check_greeting(&self.greeting)?;
        let addresses = resolve(address)?;
        let (endpoint, invitation) = worker.raw().connect_later(self.order)?;
        let (client_id, greeting) = (self.client_id, self.greeting.clone());
        let request = Request { client_id, address: worker.address().into(), greeting }.pack();
        let status = Status { local: None, remote: addresses[0], outcome: None, waker: None };
        let status = Arc::new(Mutex::new(status));
        let dial = Dial { request, local: self.local, invitation, status: status.clone() };
        executor::catch_up();
        // Here, so that the local address is known at once.
        let first = dial.open(addresses[0]);
        let task = executor::spawn(|task| dial.run(task, addresses, first))?;
        Ok(Connecting { endpoint, status, task, lineage: Lineage::current() })
    }
}

/// A request that a listener has yet to answer. It ends as [`Connector::connect`] does.
///
/// [`wait`](Self::wait) for it or `.await` it. As a future it needs no particular executor, and makes
/// no progress on the worker. Dropping it before the answer withdraws the request. It is a handle to the
/// endpoint too, so dropping the others doesn't close that.
#[must_use = "dropping it withdraws the request"]
pub struct Connecting {
    endpoint: Endpoint,
    status: Arc<Mutex<Status>>,
    task: Task,
    lineage: Lineage,
}

struct Status {
    local: Option<SocketAddr>,
    remote: SocketAddr,
    /// With the server's greeting.
    outcome: Option<Result<Vec<u8>>>,
    waker: Option<Waker>,
}

impl Connecting {
    /// The endpoint, which takes operations already. They wait in order for the answer, and fail with
    /// the endpoint if that is not an acceptance.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The local and the remote socket address of the latest attempt, if it had a socket.
    pub fn addrs(&self) -> Option<(SocketAddr, SocketAddr)> {
        refuse_fork(self.lineage).ok()?;
        let status = lock(&self.status);
        Some((status.local?, status.remote))
    }

    /// Makes progress on `worker` until the answer has come. If the deadline passes first, the error
    /// is [`ErrorKind::TimedOut`], the request stands, and it can be waited for again.
    pub fn wait(
        &mut self,
        worker: &Worker,
        deadline: impl Into<Deadline>,
    ) -> Result<(Endpoint, Vec<u8>)> {
        block_on(worker, deadline.into(), self)?.ok_or_else(|| {
            let server = lock(&self.status).remote;
            let problem = format!("the deadline passed before the listener at {server} answered");
            Error::new(ErrorKind::TimedOut, problem)
        })
    }
}

impl Future for Connecting {
    type Output = Result<(Endpoint, Vec<u8>)>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        refuse_fork(self.lineage)?;
        let mut status = lock(&self.status);
        if let Some(outcome) = status.outcome.clone() {
            return Poll::Ready(outcome.map(|greeting| (self.endpoint.clone(), greeting)));
        }
        let replaced = status.waker.replace(context.waker().clone());
        drop(status);
        drop(replaced);
        Poll::Pending
    }
}

impl Drop for Connecting {
    fn drop(&mut self) {
        if !self.lineage.is_forked() && lock(&self.status).outcome.is_none() {
            self.task.cancel();
        }
    }
}

impl fmt::Debug for Connecting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connecting").field("addrs", &self.addrs()).finish_non_exhaustive()
    }
}

/// The task's side of a [`Connecting`].
struct Dial {
    request: Vec<u8>,
    local: Option<SocketAddr>,
    invitation: Invitation,
    status: Arc<Mutex<Status>>,
}

impl Dial {
    fn open(&self, to: SocketAddr) -> Result<Socket> {
        let socket = Socket::connect(self.local, to);
        let mut status = lock(&self.status);
        status.local = socket.as_ref().ok().and_then(|socket| socket.local_addr().ok());
        status.remote = to;
        Ok(socket.map_err(broken)?)
    }

    async fn run(self, task: Task, addresses: Vec<SocketAddr>, first: Result<Socket>) {
        let (mut first, mut failures) = (Some(first), Vec::new());
        let mut kind = ErrorKind::NotListening;
        for (tried, &to) in addresses.iter().enumerate() {
            let has_next = tried + 1 < addresses.len();
            let socket = first.take().unwrap_or_else(|| self.open(to));
            match self.ask_until_heard(&task, socket, to, has_next).await {
                Ok((socket, answer)) => return self.act_on(&task, socket, to, answer).await,
                Err(error) => {
                    if matches!(
                        error.kind(),
                        ErrorKind::VersionMismatch | ErrorKind::OutOfResources
                    ) {
                        kind = error.kind();
                    }
                    failures.push(format!("{to}: {error}"));
                }
            }
        }
        let problem = format!("can't connect to a listener at {}", failures.join("; nor at "));
        self.end(Err(Error::new(kind, problem)));
    }

    async fn ask_until_heard(
        &self,
        task: &Task,
        mut socket: Result<Socket>,
        to: SocketAddr,
        has_next: bool,
    ) -> Result<(Socket, Answer)> {
        let mut redials = REDIALS.into_iter();
        loop {
            match (self.ask(task, socket?, has_next).await, redials.next()) {
                (Err(error), Some(wait)) if error.kind() == ErrorKind::PeerLost => {
                    task.suspend(Some(Instant::now() + wait)).await;
                    socket = self.open(to);
                }
                (outcome, _) => return outcome,
            }
        }
    }

    async fn ask(&self, task: &Task, socket: Socket, has_next: bool) -> Result<(Socket, Answer)> {
        let deadline = has_next.then(|| Instant::now() + CONNECT_TIMEOUT);
        socket.write_all(task, self.request.clone(), deadline).await?;
        // A server may take any time to decide. The kernel notices if its host dies.
        let answer = Answer::unpack(&socket.read_message(task, None).await?)?;
        Ok((socket, answer))
    }

    async fn act_on(self, task: &Task, socket: Socket, server: SocketAddr, answer: Answer) {
        match answer {
            Answer::Accepted { ticket, address, greeting } => {
                let dialled = self.invitation.dial(&address, ticket);
                let is_dialled = dialled.is_ok();
                self.end(dialled.map(|()| greeting));
                // The open socket tells the server that this client lives, until it has arrived.
                while is_dialled && !socket.has_ended() && !self.invitation.has_ended() {
                    let look = Some(Instant::now() + LOOK);
                    let Ok(_) = task.wait_for(&socket, EventFlags::IN, look).await else { break };
                }
            }
            Answer::Refused(reason) => {
                let reason = if reason.is_empty() { reason } else { format!(": {reason:?}") };
                let problem = format!("the listener at {server} refused the connection{reason}");
                self.end(Err(Error::new(ErrorKind::Refused, problem)));
            }
        }
    }

    /// Only the first outcome counts.
    fn end(&self, outcome: Result<Vec<u8>>) {
        if lock(&self.status).outcome.is_some() {
            return;
        }
        if let Err(error) = &outcome {
            self.invitation.fail(error.clone());
        }
        let mut status = lock(&self.status);
        status.outcome = Some(outcome);
        let waker = status.waker.take();
        drop(status);
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Drop for Dial {
    fn drop(&mut self) {
        self.end(Err(Error::new(
            ErrorKind::Cancelled,
            "the request to the listener was withdrawn",
        )));
    }
}
