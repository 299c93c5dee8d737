//! Child processes, and a worker that records its events.

use std::{
    env, fs,
    io::{Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::MetadataExt, net::UnixStream},
    },
    path::PathBuf,
    process::{self, Command, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Resource, Rlimit, Signal, WaitOptions};
use uct_core::{
    Alarm, Allocation, Arm, ConnId, Connect, Domain, Header, InboundId, Mapping, PendingAdd,
    Placement, Post, Reach, Result, Rights, Route, Setup, SystemClock, Transport,
    conformance::{Event, Recorder},
    os,
};

pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const CONN: ConnId = ConnId(0);
const ROLE: &str = "UCT_SHM_TEST_ROLE";

/// A line between a test and its child, outside the transport.
pub(crate) struct Line(UnixStream);

impl Line {
    pub(crate) fn tell(&self, bytes: &[u8]) {
        (&self.0).write_all(&[&bytes.len().to_ne_bytes(), bytes].concat()).unwrap();
    }

    pub(crate) fn hear(&self) -> Vec<u8> {
        self.0.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut len = [0; 8];
        (&self.0).read_exact(&mut len).expect("the other process speaks");
        let mut bytes = vec![0; usize::from_ne_bytes(len)];
        (&self.0).read_exact(&mut bytes).unwrap();
        bytes
    }
}

/// Another process, which is killed on drop.
pub(crate) struct Child {
    process: process::Child,
    pub(crate) line: Line,
}

/// Code that a child runs. The child runs its test from the top, until it meets its role.
pub(crate) struct Role(&'static str);

impl Role {
    pub(crate) fn new(name: &'static str, play: impl FnOnce(Line)) -> Self {
        if env::var(ROLE).is_ok_and(|role| role == name) {
            play(Line(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into()));
            process::exit(0);
        }
        Self(name)
    }

    pub(crate) fn spawn(&self) -> Child {
        self.spawn_under(&["env"])
    }

    pub(crate) fn spawn_under(&self, wrapper: &[&str]) -> Child {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let process = Command::new(wrapper[0])
            .args(&wrapper[1..])
            .arg(env::current_exe().unwrap())
            .args([
                "--exact",
                thread::current().name().unwrap(),
                "--include-ignored",
                "--nocapture",
            ])
            .env(ROLE, self.0)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        Child { process, line: Line(ours) }
    }
}

/// Runs a test in a process of its own.
pub(crate) fn alone(test: impl FnOnce()) {
    Role::new("alone", |_| test()).spawn().finish();
}

impl Child {
    pub(crate) fn pid(&self) -> u32 {
        self.process.id()
    }

    pub(crate) fn stop(&self) {
        let pid = Pid::from_child(&self.process);
        rustix::process::kill_process(pid, Signal::STOP).unwrap();
        rustix::process::waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
    }

    pub(crate) fn resume(&self) {
        rustix::process::kill_process(Pid::from_child(&self.process), Signal::CONT).unwrap();
    }

    /// Kills the child, and leaves it a zombie.
    pub(crate) fn kill(&mut self) {
        self.process.kill().unwrap();
    }

    pub(crate) fn finish(mut self) {
        wait_for(|| self.process.try_wait().unwrap().is_some());
        assert!(self.process.wait().unwrap().success(), "the child failed");
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

#[track_caller]
pub(crate) fn wait_for(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Sets a soft limit of this process.
pub(crate) fn limit(resource: Resource, to: u64) {
    let maximum = rustix::process::getrlimit(resource).maximum;
    rustix::process::setrlimit(resource, Rlimit { current: Some(to), maximum }).unwrap();
}

pub(crate) fn descriptors() -> Vec<PathBuf> {
    fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The memory behind this process's regions.
pub(crate) fn backed_bytes() -> u64 {
    bytes_of("rucx-regions")
}

/// The memory behind this process's memory file with a name.
pub(crate) fn bytes_of(name: &str) -> u64 {
    let is_named = |link: PathBuf| link.to_string_lossy().contains(name);
    let file = descriptors().into_iter().find(|fd| fs::read_link(fd).is_ok_and(is_named));
    fs::metadata(file.unwrap()).unwrap().blocks() * 512
}

pub(crate) fn domain() -> Arc<dyn Domain> {
    uct_shm::domains(&uct_shm::Config::default()).unwrap().remove(0)
}

pub(crate) fn allocate(domain: &dyn Domain, len: usize) -> Result<Allocation> {
    domain.allocate(len, Rights::ALL, Placement::ANYWHERE).map(Option::unwrap)
}

pub(crate) fn map(domain: &dyn Domain, key: &[u8], len: usize) -> Result<Mapping> {
    domain.unpack(key, len, Rights::ALL).map(|reach| match reach {
        Reach::Mapped(mapping) => mapping,
        other => panic!("{other:?}"),
    })
}

pub(crate) fn header(arg: u64) -> Header {
    Header { tag: 1, arg }
}

/// A worker in a domain of its own. It never spins, so every wait also tests waking.
pub(crate) struct Worker {
    pub(crate) domain: Arc<dyn Domain>,
    pub(crate) transport: Box<dyn Transport>,
    pub(crate) alarm: Alarm,
    events: std::collections::VecDeque<Event>,
}

impl Worker {
    pub(crate) fn new() -> Self {
        let (domain, setup) = (domain(), Setup::new(Arc::new(SystemClock)));
        let transport = domain.open(&setup).unwrap();
        Self { domain, transport, alarm: setup.alarm, events: Default::default() }
    }

    /// A worker that has told the other process its address.
    pub(crate) fn listening(line: &Line) -> Self {
        let worker = Self::new();
        line.tell(&worker.transport.address());
        worker
    }

    /// A worker that is connected to the address that the other process tells.
    pub(crate) fn connected(line: &Line) -> Self {
        let mut worker = Self::new();
        assert_eq!(worker.transport.connect(CONN, &line.hear()), Ok(Connect::Ready));
        worker
    }

    /// Connects to a worker of another namespace.
    #[track_caller]
    pub(crate) fn meet(&mut self, conn: ConnId, address: &[u8]) {
        assert_eq!(self.transport.connect(conn, address), Ok(Connect::InProgress));
        assert_eq!(self.next(), Event::Connected(conn));
    }

    /// The events of one call of `progress`.
    pub(crate) fn progress(&mut self) -> Vec<Event> {
        let mut recorder = Recorder::default();
        self.transport.progress(&mut recorder);
        recorder.take()
    }

    /// Polls until the other process speaks.
    pub(crate) fn find_nothing_until(&mut self, line: &Line) {
        wait_for(|| {
            assert_eq!(self.progress(), []);
            rustix::io::ioctl_fionread(&line.0).unwrap() > 0
        });
    }

    /// Sleeps until there are events.
    #[track_caller]
    fn gather(&mut self) -> Vec<Event> {
        loop {
            let events = self.progress();
            if !events.is_empty() {
                return events;
            }
            if self.transport.arm() == Arm::Armed {
                let descriptor = self.transport.descriptor().unwrap();
                assert!(os::sleep([descriptor], Some(PATIENCE)), "nothing woke the worker");
            }
        }
    }

    #[track_caller]
    pub(crate) fn next(&mut self) -> Event {
        if self.events.is_empty() {
            self.events = self.gather().into();
        }
        self.events.pop_front().unwrap()
    }

    #[track_caller]
    pub(crate) fn accept(&mut self) -> InboundId {
        match self.next() {
            Event::Accepted(id) => id,
            other => panic!("{other:?}"),
        }
    }

    /// Sends or replies, and waits for room if need be.
    #[track_caller]
    pub(crate) fn post(&mut self, route: Route, arg: u64, payload: &[u8]) {
        loop {
            let post = match route {
                Route::Outgoing(conn) => self.transport.send(conn, header(arg), payload.into()),
                Route::Incoming(id) => self.transport.reply(id, header(arg), payload.into()),
            };
            if post.unwrap() == Post::Accepted {
                return;
            }
            let mut is_queued = self.transport.pending_add(route) == Ok(PendingAdd::Queued);
            while is_queued {
                let mut events = self.gather();
                is_queued = events.extract_if(.., |it| *it == Event::Resumed(route)).count() == 0;
                self.events.extend(events);
            }
        }
    }

    #[track_caller]
    pub(crate) fn send(&mut self, arg: u64, payload: &[u8]) {
        self.post(Route::Outgoing(CONN), arg, payload);
    }

    /// Answers one connection's messages with their own bytes, until it ends.
    pub(crate) fn echo(&mut self) {
        let id = self.accept();
        while let Event::Message(_, header, payload) = self.next() {
            self.post(Route::Incoming(id), header.arg, &payload);
        }
    }

    #[track_caller]
    pub(crate) fn check_echo(&mut self) {
        self.send(1, b"ping");
        assert_eq!(self.next(), Event::Reply(CONN, header(1), b"ping".into()));
    }
}
