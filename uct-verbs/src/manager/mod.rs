//! A domain's sleeping thread. It makes connections at both ends, so that neither worker has to
//! progress or block for one, and passes on the device's events and the time.

mod accept;
mod dial;
mod sessions;
mod socket;

use std::{
    collections::{HashMap, VecDeque},
    mem,
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
        mpsc::{self, Receiver, Sender},
    },
    time::Instant,
};

use uct_core::{
    Error, ErrorKind, Result,
    internal::Thread,
    os::{self, Bell},
};

pub(crate) use self::dial::Dial;
use self::{dial::Dials, sessions::Sessions, socket::Socket};
use crate::{
    adapter::Adapter,
    cache::Cache,
    ibv::DeviceEvent,
    queues::{DialId, InterfaceQueues, Notice},
    wire::{Contact, Datagram, HangupReason, PortAddress, Request, Role},
};

/// How many datagrams are handled before the thread looks at its other work.
const DATAGRAMS_PER_TURN: usize = 64;

/// What a worker asks of the thread.
pub(crate) enum Command {
    /// Take connections for this worker.
    Serve(Arc<InterfaceQueues>),
    /// The worker with this id is gone.
    Retire(u64),
    Dial(Dial),
    /// This worker no longer wants that connection.
    Cancel(u64, DialId),
    /// Tell the peer if there is a reason to give, and forget the queue pair unless it goes on.
    End {
        session: u64,
        role: Role,
        why: Option<HangupReason>,
    },
    Stop,
}

/// The handle of the thread, which stops when this is dropped.
pub(crate) struct ConnectionManager {
    address: PortAddress,
    /// That of the queue pair which takes handshakes.
    number: Arc<AtomicU32>,
    /// `None` only while a forked child drops it.
    commands: Option<Sender<Command>>,
    bell: Arc<Bell>,
    thread: Thread,
}

impl ConnectionManager {
    pub(crate) fn start(adapter: &Arc<Adapter>, cache: Arc<Cache>) -> Result<Self> {
        let socket = Socket::new(adapter)?;
        let (address, number, bell) =
            (adapter.port.address, socket.number.clone(), Arc::new(Bell::new()?));
        let (commands, receiver) = mpsc::channel();
        let event_loop = EventLoop {
            adapter: adapter.clone(),
            commands: receiver,
            bell: bell.clone(),
            socket,
            workers: HashMap::new(),
            sessions: Sessions::default(),
            dials: Dials::default(),
            backlog: VecDeque::new(),
            cache,
            health: Health::Up,
            stopping: false,
        };
        let thread = Thread::spawn("rucx-rc", || event_loop.run())?;
        Ok(Self { address, number, commands: Some(commands), bell, thread })
    }

    pub(crate) fn contact(&self) -> Contact {
        Contact { address: self.address, number: self.number.load(Ordering::Relaxed) }
    }

    pub(crate) fn send(&self, command: Command) {
        if self.commands.as_ref().is_some_and(|commands| commands.send(command).is_ok()) {
            self.bell.ring();
        }
    }
}

impl Drop for ConnectionManager {
    fn drop(&mut self) {
        if self.thread.is_forked() {
            // Dropping the sender takes the channel's lock.
            return mem::forget(self.commands.take());
        }
        self.send(Command::Stop);
        self.thread.join();
    }
}

enum Health {
    Up,
    /// The port went down, or elsewhere, at this time, and hasn't been seen back.
    Down(Instant),
    /// The device is gone, and its descriptors are readable for ever.
    Dead(Error),
}

struct EventLoop {
    adapter: Arc<Adapter>,
    commands: Receiver<Command>,
    bell: Arc<Bell>,
    socket: Socket,
    workers: HashMap<u64, Arc<InterfaceQueues>>,
    sessions: Sessions,
    dials: Dials,
    backlog: VecDeque<Request>,
    cache: Arc<Cache>,
    health: Health,
    stopping: bool,
}

impl EventLoop {
    fn run(mut self) {
        let period = self.adapter.port.config.tick();
        let mut next_tick = Instant::now() + period;
        loop {
            self.bell.silence();
            self.run_commands();
            if self.stopping {
                return;
            }
            let mut idle = true;
            if !matches!(self.health, Health::Dead(_)) {
                while let Some(event) = self.adapter.port.device.next_event() {
                    self.pass_on(event);
                }
                self.socket.arm();
                idle = self.receive();
                self.accept_one();
                idle &= self.backlog.is_empty();
            }
            let next_request = self.dial();

            let now = Instant::now();
            if now >= next_tick {
                next_tick = now + period;
                self.tick();
            }
            let ticks = !self.socket.is_working()
                || !self.cache.is_empty()
                || self.workers.values().any(|s| s.has_pairs());
            let wake = next_request.into_iter().chain(ticks.then_some(next_tick)).min();
            let timeout = wake.map(|wake| wake.saturating_duration_since(now));
            let (bell, device) = (self.bell.as_fd(), self.adapter.port.device.as_fd());
            if matches!(self.health, Health::Dead(_)) {
                os::sleep([bell], timeout);
            } else if idle && !self.stopping {
                os::sleep([bell, device, self.socket.as_fd()], timeout);
            }
        }
    }

    fn run_commands(&mut self) {
        while let Ok(command) = self.commands.try_recv() {
            match command {
                Command::Serve(worker) => drop(self.workers.insert(worker.id, worker)),
                Command::Retire(id) => {
                    self.cancel(id, None);
                    self.workers.remove(&id);
                }
                Command::Dial(dial) => self.dials.add(dial),
                Command::Cancel(worker, id) => self.cancel(worker, Some(id)),
                Command::End { session, role, why } => self.end(session, role, why),
                Command::Stop => self.stopping = true,
            }
        }
    }

    /// Handles the datagrams that have arrived, and returns whether that was all of them.
    fn receive(&mut self) -> bool {
        for _ in 0..DATAGRAMS_PER_TURN {
            let Some(datagram) = self.socket.receive() else { return true };
            // The datagram may be for a worker that opened a moment ago.
            self.run_commands();
            match datagram {
                Ok(datagram) => self.handle(datagram),
                Err(error) => tracing::debug!("ignoring a datagram: {error}"),
            }
        }
        false
    }

    fn handle(&mut self, datagram: Datagram) {
        match datagram {
            Datagram::Request(request) => self.requested(request),
            Datagram::Join { session, from } => self.asked_to_share(session, &from),
            Datagram::Busy { session } => self.heard_from(session, Role::Origin),
            Datagram::Accept { session, info } => self.accepted(session, info),
            Datagram::Joined { session, allowed } => self.joined(session, allowed),
            Datagram::Refuse { session, reason } => self.refused(session, &reason),
            Datagram::Hangup { session, to, why } => self.hung_up(session, to, why),
        }
    }

    fn tick(&mut self) {
        self.cache.tick();
        if !self.socket.is_working() && !matches!(self.health, Health::Dead(_)) {
            self.socket.restart();
        }
        for worker in self.workers.values().filter(|worker| worker.has_pairs()) {
            worker.post(Notice::Tick);
        }
    }

    fn pass_on(&mut self, event: DeviceEvent) {
        let port = &self.adapter.port;
        tracing::debug!("{port}: {event:?}");
        match event {
            DeviceEvent::PortChanged { port: number } if number == port.attachment.port => {
                // Connections are left to the adapter's retries, which outlast a short flap.
                self.socket.forget_destinations();
                // The check also finds an address that has come back, which accepting needs.
                match (&self.health, port.check()) {
                    (Health::Up, Err(_)) => self.health = Health::Down(Instant::now()),
                    (Health::Down(_), Ok(())) => self.health = Health::Up,
                    _ => {}
                }
            }
            DeviceEvent::DeviceFailed => {
                let error = Error::new(ErrorKind::Io, format!("the adapter of {port} failed"));
                for worker in self.workers.values() {
                    worker.post(Notice::Broken(error.clone()));
                }
                self.health = Health::Dead(error);
            }
            DeviceEvent::QueueFailed { owner, what } => {
                let error = Error::new(ErrorKind::Io, format!("{port} reported: {what}"));
                self.tell(owner, Notice::Broken(error));
            }
            DeviceEvent::PairFailed { number, .. } if number == self.socket.contact().number => {
                self.socket.restart();
            }
            DeviceEvent::PairFailed { owner, number, what } => {
                self.tell(owner, Notice::PairFailed { number, what });
            }
            DeviceEvent::PairDrained { owner, number } => {
                self.tell(owner, Notice::PairDrained { number });
            }
            DeviceEvent::PortChanged { .. } | DeviceEvent::Other => {}
        }
    }

    /// Whether the port works. One that has been down for longer than a flap is an error.
    fn is_up(&mut self) -> Result<bool> {
        let port = &self.adapter.port;
        match &self.health {
            Health::Up => Ok(true),
            Health::Down(since) => match port.check() {
                Ok(()) => {
                    self.health = Health::Up;
                    Ok(true)
                }
                Err(_) if since.elapsed() < port.config.timeout / 4 => Ok(false),
                Err(error) => Err(error),
            },
            Health::Dead(error) => Err(error.clone()),
        }
    }

    fn tell(&self, worker: u64, notice: Notice) {
        if let Some(worker) = self.workers.get(&worker) {
            worker.post(notice);
        }
    }
}
