//! Incoming connections, until they have presented the password.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    ops::RangeInclusive,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use rustix::{event::epoll::EventFlags, io::Errno};
use uct_core::{Error, ErrorKind, Result, View, internal::Epoll, os::Bell};

use super::{Established, Shared, Topic};
use crate::{
    handshake::{HELLO_LEN, Hello, Purpose, Verdict},
    host::{Host, Interface},
    liveness::Timeout,
    sys::Socket,
};

/// How many connections may owe their hello. One more drops the oldest, so strangers can't lock a
/// peer out; and a peer that is dropped dials again.
const MAX_STRANGERS: usize = 128;

/// How long a hello may take, unless the timeout is shorter.
const PATIENCE: Duration = Duration::from_secs(5);

/// How long to leave the listeners alone when nothing can be accepted.
const PAUSE: Duration = Duration::from_millis(100);

/// How many connections to accept before the rest of the work gets its turn.
const TURN: usize = 32;

struct Stranger {
    socket: Socket,
    peer: SocketAddr,
    hello: [u8; HELLO_LEN],
    received: usize,
    deadline: Instant,
}

impl Stranger {
    /// `None` while more may come.
    fn read_hello(&mut self) -> Option<Result<Hello>> {
        match self.socket.receive(&mut self.hello[self.received..]) {
            Ok(0) => return Some(Err(Error::new(ErrorKind::PeerLost, "it hung up"))),
            Ok(len) => self.received += len,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Err(cause) => return Some(Err(Error::os("read its hello", cause))),
        }
        Hello::unpack(&self.hello[..self.received]).transpose()
    }
}

/// Is set once an acceptor's ports are free for another.
pub(crate) type PortsFreed = Arc<OnceLock<()>>;

pub(super) struct Acceptor {
    listeners: Vec<Socket>,
    pub(super) ports_freed: PortsFreed,
    /// By order of arrival.
    strangers: BTreeMap<u64, Stranger>,
    arrivals: u64,
    /// A descriptor to give up when there are no others, so that a peer can cancel, or be told so.
    reserve: Option<Bell>,
    paused_until: Option<Instant>,
    timeout: Timeout,
}

impl Acceptor {
    /// Listens on the host's chosen addresses, and says on which ports.
    pub(super) fn open(
        host: &Host,
        ports: &RangeInclusive<u16>,
        timeout: Timeout,
        epoll: &Epoll,
    ) -> Result<(Self, Vec<SocketAddr>)> {
        let (mut listeners, mut addresses) = (Vec::new(), Vec::new());
        for interface in &host.chosen {
            let Some((listener, address)) = listen(interface, ports.clone())? else { continue };
            epoll
                .add(&listener, Topic::Listener.token(listeners.len() as u64), EventFlags::IN)
                .map_err(|cause| Error::os("watch a TCP listener", cause))?;
            listeners.push(listener);
            addresses.push(address);
        }
        if listeners.is_empty() {
            return Err(Error::new(ErrorKind::Unsupported, "no address is left to listen on"));
        }
        let (strangers, reserve) = (BTreeMap::new(), Some(Bell::new()?));
        let (ports_freed, paused_until) = Default::default();
        let acceptor =
            Self { listeners, ports_freed, strangers, arrivals: 0, reserve, paused_until, timeout };
        Ok((acceptor, addresses))
    }

    pub(super) fn is_open(&self) -> bool {
        !self.listeners.is_empty()
    }

    pub(super) fn close(&mut self, epoll: &Epoll) {
        self.listeners.iter().for_each(|listener| epoll.remove(listener));
        self.free_ports();
        while let Some((_, stranger)) = self.strangers.pop_first() {
            epoll.remove(stranger.socket);
        }
    }

    fn free_ports(&mut self) {
        // Closing isn't enough: a child that is about to `exec` may hold the same socket.
        self.listeners.drain(..).for_each(|listener| listener.shut_down());
        let _ = self.ports_freed.set(());
    }

    pub(super) fn accept(&mut self, listener: u64, epoll: &Epoll, shared: &Shared) {
        for _ in 0..TURN {
            let Some(listener) = self.listeners.get(listener as usize) else { return };
            match listener.accept() {
                Ok((socket, peer)) => self.greet(socket, peer, epoll, shared),
                Err(Errno::AGAIN) => return,
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                // With no descriptor free, `accept` fails even if nobody is waiting.
                Err(Errno::MFILE | Errno::NFILE) if !listener.is_readable() => return,
                Err(Errno::MFILE | Errno::NFILE) if !self.strangers.is_empty() => {
                    self.drop_oldest("descriptors ran out", epoll, shared);
                }
                Err(Errno::MFILE | Errno::NFILE) if self.reserve.is_some() => self.reserve = None,
                Err(cause) => {
                    tracing::debug!(%cause, "can't accept TCP connections for now");
                    self.paused_until = Some(Instant::now() + PAUSE);
                    return self.watch_listeners(EventFlags::empty(), epoll);
                }
            }
        }
    }

    fn watch_listeners(&self, on: EventFlags, epoll: &Epoll) {
        for (id, listener) in (0..).zip(&self.listeners) {
            epoll.modify(listener, Topic::Listener.token(id), on);
        }
    }

    fn greet(&mut self, socket: Socket, peer: SocketAddr, epoll: &Epoll, shared: &Shared) {
        let deadline = Instant::now() + PATIENCE.min(self.timeout.0);
        let mut stranger = Stranger { socket, peer, hello: [0; HELLO_LEN], received: 0, deadline };
        if let Some(hello) = stranger.read_hello() {
            return self.judge(stranger, hello, shared);
        }
        if self.strangers.len() == MAX_STRANGERS {
            self.drop_oldest("too many others owe their hello", epoll, shared);
        }
        self.arrivals += 1;
        if epoll.add(&stranger.socket, Topic::Stranger.token(self.arrivals), EventFlags::IN).is_ok()
        {
            self.strangers.insert(self.arrivals, stranger);
        }
    }

    pub(super) fn listen_to(&mut self, id: u64, epoll: &Epoll, shared: &Shared) {
        if let Some(hello) = self.strangers.get_mut(&id).and_then(Stranger::read_hello)
            && let Some(stranger) = self.strangers.remove(&id)
        {
            epoll.remove(&stranger.socket);
            self.judge(stranger, hello, shared);
        }
    }

    /// Drops the stranger who has waited longest, unless its hello has just come.
    fn drop_oldest(&mut self, why: &str, epoll: &Epoll, shared: &Shared) {
        if let Some((_, mut stranger)) = self.strangers.pop_first() {
            epoll.remove(&stranger.socket);
            let late = || Err(Error::new(ErrorKind::LimitExceeded, why));
            let hello = stranger.read_hello().unwrap_or_else(late);
            self.judge(stranger, hello, shared);
        }
    }

    /// Takes the reserve back if it was given up, and says whether it has it.
    fn restore_reserve(&mut self) -> bool {
        self.reserve = self.reserve.take().or_else(|| Bell::new().ok());
        self.reserve.is_some()
    }

    fn judge(
        &mut self,
        Stranger { socket, peer, .. }: Stranger,
        hello: Result<Hello>,
        shared: &Shared,
    ) {
        let hello = match hello {
            Ok(hello) => hello,
            Err(error) => {
                if error.kind() == ErrorKind::VersionMismatch {
                    // Any verdict shows our version.
                    refuse(&socket, &Verdict::Unknown);
                } else if !self.restore_reserve() {
                    refuse(&socket, &Verdict::Exhausted);
                }
                return tracing::debug!(%peer, %error, "dropped a TCP stranger");
            }
        };
        // Held until the connection is posted, so that a worker that leaves finds all it has welcomed.
        let workers = shared.workers.lock();
        let worker = workers.get(hello.worker as usize);
        let Some((credentials, mailbox)) = worker.filter(|(it, _)| it.password == hello.password)
        else {
            refuse(&socket, &Verdict::Unknown);
            return tracing::debug!(%peer, "dropped a TCP stranger with a wrong secret");
        };
        if hello.purpose == Purpose::Cancel {
            return mailbox.cancel(hello.link);
        }
        if !self.restore_reserve() {
            tracing::warn!(%peer, "no descriptor for a connection; raise `ulimit -n`");
            return refuse(&socket, &Verdict::Exhausted);
        }
        if !mailbox.make_room() {
            return refuse(&socket, &Verdict::Busy);
        }
        let welcome = Verdict::Welcome {
            reply_secret: credentials.reply_secret,
            probe_interval: self.timeout.probe_interval(),
        };
        if self.timeout.keep_alive(&socket, peer, hello.probe_interval).is_ok() {
            mailbox.admit(Established { socket, peer, hello }, &welcome.pack());
        }
    }

    /// Does what is due, and says when more will be.
    pub(super) fn run_timers(
        &mut self,
        now: Instant,
        epoll: &Epoll,
        shared: &Shared,
    ) -> Option<Instant> {
        self.restore_reserve();
        if self.paused_until.take_if(|until| *until <= now).is_some() {
            self.watch_listeners(EventFlags::IN, epoll);
        }
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            self.drop_oldest("its hello is overdue", epoll, shared);
        }
        self.next_deadline().into_iter().chain(self.paused_until).min()
    }

    fn next_deadline(&self) -> Option<Instant> {
        self.strangers.first_key_value().map(|(_, oldest)| oldest.deadline)
    }
}

/// If the thread panics, nobody is left waiting for the ports.
impl Drop for Acceptor {
    fn drop(&mut self) {
        self.free_ports();
    }
}

fn refuse(socket: &Socket, verdict: &Verdict) {
    socket.discard_input();
    // It is dropped whether it hears why or not.
    let _ = socket.write(&verdict.pack(), View::EMPTY);
}

/// Listens on the first free one of `ports`, unless the address has gone or is still being checked for duplicates.
fn listen(
    interface: &Interface,
    ports: RangeInclusive<u16>,
) -> Result<Option<(Socket, SocketAddr)>> {
    let Interface { name, ip, .. } = interface;
    let (first, last) = (*ports.start(), *ports.end());
    let mut outcomes = ports.map(|port| Socket::listen(SocketAddr::new(*ip, port)));
    match outcomes.find(|outcome| !matches!(outcome, Err(Errno::ADDRINUSE))) {
        Some(Ok(listening)) => Ok(Some(listening)),
        Some(Err(Errno::ADDRNOTAVAIL)) => {
            tracing::warn!(%ip, name, "TCP goes without an address that is not available");
            Ok(None)
        }
        Some(Err(cause)) => Err(Error::os(format_args!("listen on {ip} ({name})"), cause)),
        None => {
            let problem = format!("no TCP port in {first}-{last} is free on {ip} ({name})");
            Err(Error::new(ErrorKind::OutOfResources, problem))
        }
    }
}
