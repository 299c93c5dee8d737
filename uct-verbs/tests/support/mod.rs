//! Workers and memory on a real device, and peers in other processes.
#![allow(dead_code, reason = "each test program uses a part")]
#![expect(unsafe_code, reason = "registers and lends memory, as the core would")]

use std::{
    env,
    io::{BufRead, BufReader},
    os::fd::AsFd,
    process::{Child, Command, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use uct_core::{
    Alarm, Arm, ConnId, DeviceKey, Disconnect, Domain, Error, Flush, FlushScope, Lend, Loan, Pages,
    Placement, Post, Reach, Registration, Result, Rights, Setup, SystemClock, Token, Transport,
    conformance::{Event, Recorder},
    os,
};
use uct_verbs::Config;

/// How long to wait for what must happen.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const MIB: usize = 1 << 20;

/// The origin's domain and the target's, on the ports in `TEST_RC_PORTS` (one, or two with a comma
/// between them), or else both on the first port that works. With no device the test fails.
pub(crate) fn domains(config: &Config) -> [Arc<dyn Domain>; 2] {
    [0, 1].map(|side| domain(config, side))
}

pub(crate) fn domain(config: &Config, side: usize) -> Arc<dyn Domain> {
    let config = match env::var("TEST_RC_PORTS") {
        Ok(ports) => config.clone().devices(ports.split(',').cycle().nth(side)),
        Err(_) => config.clone(),
    };
    uct_verbs::domains(&config).expect("this test needs an RDMA device").remove(0)
}

/// Bytes that don't repeat at any power of two.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..4099u32).map(|index| (index * 7 + index / 251) as u8).collect();
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

/// Pages, registered or not.
pub(crate) struct Memory {
    pub(crate) registration: Option<Box<dyn Registration>>,
    pub(crate) pages: Pages,
}

impl Memory {
    pub(crate) fn unregistered(len: usize) -> Self {
        Self { registration: None, pages: Pages::anonymous(len, Placement::ANYWHERE).unwrap() }
    }

    pub(crate) fn new(domain: &dyn Domain, len: usize) -> Self {
        Self::unregistered(len).register(domain, Rights::ALL).unwrap()
    }

    pub(crate) fn register(mut self, domain: &dyn Domain, rights: Rights) -> Result<Self> {
        // SAFETY: the registration is dropped before the pages, which yield only views.
        self.registration = unsafe { domain.register(self.pages.memory(), rights)? };
        Ok(self)
    }

    pub(crate) fn filled(self, bytes: &[u8]) -> Self {
        self.pages.memory().copy_from(bytes.into());
        self
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        self.pages.memory().view().to_vec()
    }

    pub(crate) fn key(&self, at: &dyn Domain) -> DeviceKey {
        unpack(at, &self.registration.as_ref().unwrap().pack())
    }

    /// Lends a part. The test keeps the memory until the loan has ended.
    pub(crate) fn lend(&self, offset: usize, max_len: usize) -> Loan {
        // SAFETY: see above. The pages are writable, and yield only views.
        unsafe { Loan::new(self.pages.memory().chunk(offset, max_len).view()) }
    }
}

pub(crate) fn unpack(domain: &dyn Domain, packed: &[u8]) -> DeviceKey {
    match domain.unpack(packed, 0, Rights::NONE).unwrap() {
        Reach::Device(key) => key,
        other => panic!("{other:?}"),
    }
}

/// Which way a zero-copy operation goes.
#[derive(Clone, Copy)]
pub(crate) enum Way {
    Put,
    Get,
}

/// A transport, and what it has reported. It sleeps whenever it waits.
pub(crate) struct Worker {
    pub(crate) transport: Box<dyn Transport>,
    pub(crate) log: Recorder,
    alarm: Alarm,
    serial: u32,
}

impl Worker {
    pub(crate) fn open(domain: &dyn Domain) -> Self {
        Self::try_open(domain).unwrap()
    }

    pub(crate) fn try_open(domain: &dyn Domain) -> Result<Self> {
        let setup = Setup::new(Arc::new(SystemClock));
        let transport = domain.open(&setup)?;
        Ok(Self { transport, log: Recorder::default(), alarm: setup.alarm, serial: 0 })
    }

    pub(crate) fn address(&self) -> Vec<u8> {
        self.transport.address()
    }

    pub(crate) fn token(&mut self) -> Token {
        self.serial += 1;
        Token(self.serial.into())
    }

    pub(crate) fn progress(&mut self) -> usize {
        self.transport.progress(&mut self.log)
    }

    /// Progresses until `poll` yields something.
    #[track_caller]
    pub(crate) fn until<R>(&mut self, mut poll: impl FnMut(&mut Self) -> Option<R>) -> R {
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(found) = poll(self) {
                return found;
            }
            let left = deadline.saturating_duration_since(Instant::now());
            assert!(!left.is_zero(), "gave up after {:?}", self.log.events().last());
            if self.progress() == 0 && self.transport.arm() == Arm::Armed {
                let bell = self.alarm.bell().unwrap();
                bell.silence();
                if !self.alarm.take() {
                    os::sleep([bell.as_fd(), self.transport.descriptor().unwrap()], Some(left));
                }
            }
        }
    }

    pub(crate) fn heard(&self, event: &Event) -> bool {
        self.log.events().iter().rev().any(|heard| heard == event)
    }

    fn failure(&self, conn: ConnId) -> Option<Error> {
        self.log.events().iter().rev().find_map(|event| match event {
            Event::Failed(failed, error) if *failed == conn => Some(error.clone()),
            _ => None,
        })
    }

    /// Waits for an event of a connection, or for its failure.
    #[track_caller]
    pub(crate) fn outcome(&mut self, conn: ConnId, success: &Event) -> Result<()> {
        self.until(|this| this.heard(success).then_some(Ok(())).or(this.failure(conn).map(Err)))
    }

    #[track_caller]
    pub(crate) fn await_failure(&mut self, conn: ConnId) -> Error {
        self.until(|this| this.failure(conn))
    }

    pub(crate) fn dial(&mut self, address: &[u8]) -> Result<ConnId> {
        let conn = ConnId(self.token().0 as u32);
        self.transport.connect(conn, address).map(|_| conn)
    }

    #[track_caller]
    pub(crate) fn connect(&mut self, address: &[u8]) -> Result<ConnId> {
        let conn = self.dial(address)?;
        self.outcome(conn, &Event::Connected(conn)).map(|()| conn)
    }

    #[track_caller]
    pub(crate) fn disconnect(&mut self, conn: ConnId) {
        if self.transport.disconnect(conn) == Disconnect::Draining {
            self.until(|this| this.heard(&Event::Released(conn)).then_some(()));
        }
    }

    /// Repeats a post until it is accepted.
    #[track_caller]
    pub(crate) fn insist(&mut self, mut post: impl FnMut(&mut dyn Transport) -> Result<Post>) {
        self.until(|this| (post(&mut *this.transport).unwrap() == Post::Accepted).then_some(()));
    }

    #[track_caller]
    pub(crate) fn put(&mut self, conn: ConnId, bytes: &[u8], to: DeviceKey) {
        self.insist(|transport| transport.put_buffered(conn, bytes.into(), to));
    }

    /// Posts zero-copy operations for all of `local`, in the largest pieces there are.
    #[track_caller]
    pub(crate) fn transfer(&mut self, conn: ConnId, way: Way, local: &Memory, remote: DeviceKey) {
        let piece = self.transport.capabilities().max_zero_copy;
        for offset in (0..local.pages.memory().len()).step_by(piece) {
            let (token, place) = (self.token(), remote.at(offset as u64));
            self.insist(|transport| {
                let loan = local.lend(offset, piece);
                let lent = match way {
                    Way::Put => transport.put_zero_copy(conn, loan, place, token)?,
                    Way::Get => transport.get_zero_copy(conn, loan, place, token)?,
                };
                assert_ne!(lent, Lend::Declined);
                Ok(if lent == Lend::Full { Post::Full } else { Post::Accepted })
            });
        }
    }

    /// Starts a remote flush, and returns the event that ends it, unless it is done already.
    pub(crate) fn start_flush(&mut self, conn: ConnId) -> Result<Option<Event>> {
        let token = self.token();
        let started = self.transport.flush(conn, FlushScope::Remote, token)?;
        assert_ne!(started, Flush::Full);
        Ok((started == Flush::InFlight).then_some(Event::Completed(conn, token)))
    }

    #[track_caller]
    pub(crate) fn flush(&mut self, conn: ConnId) -> Result<()> {
        self.start_flush(conn)?.map_or(Ok(()), |done| self.outcome(conn, &done))
    }

    /// Has the transport order the connection, or else waits for a flush, as the core does.
    #[track_caller]
    pub(crate) fn fence(&mut self, conn: ConnId) {
        if !self.transport.fence(conn) {
            self.flush(conn).unwrap();
        }
    }

    /// Checks that a put arrives.
    #[track_caller]
    pub(crate) fn assert_works(&mut self, conn: ConnId, memory: &Memory, key: DeviceKey) {
        let word = self.token().0.to_le_bytes();
        self.put(conn, &word, key);
        self.flush(conn).unwrap();
        assert_eq!(memory.pages.memory().view().chunk(0, 8).to_array(), Some(word));
    }
}

/// Two workers, connected, and memory at the target.
pub(crate) struct Rig {
    pub(crate) origin: Worker,
    pub(crate) target: Worker,
    pub(crate) conn: ConnId,
    pub(crate) memory: Memory,
    pub(crate) key: DeviceKey,
    pub(crate) domains: [Arc<dyn Domain>; 2],
}

impl Rig {
    pub(crate) fn new(config: &Config, len: usize) -> Self {
        Self::on(domains(config), len)
    }

    pub(crate) fn on(domains: [Arc<dyn Domain>; 2], len: usize) -> Self {
        let (mut origin, target) = (Worker::open(&*domains[0]), Worker::open(&*domains[1]));
        let conn = origin.connect(&target.address()).unwrap();
        let memory = Memory::new(&*domains[1], len);
        Self { origin, target, conn, key: memory.key(&*domains[0]), memory, domains }
    }

    #[track_caller]
    pub(crate) fn assert_works(&mut self) {
        self.origin.assert_works(self.conn, &self.memory, self.key);
    }
}

/// Waits for something that another thread or process does.
#[track_caller]
pub(crate) fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting");
        thread::sleep(Duration::from_millis(5));
    }
}

/// The running test, run once more in a process of its own, which is killed on drop.
pub(crate) struct Twin(pub(crate) Child);

impl Twin {
    /// Starts the twin, or returns `None` if this process is the twin.
    pub(crate) fn start() -> Option<Self> {
        env::var_os("TEST_TWIN").is_none().then(|| {
            let mut command = Command::new(env::current_exe().unwrap());
            command.args([
                "--ignored",
                "--exact",
                "--nocapture",
                thread::current().name().unwrap(),
            ]);
            command.env("TEST_TWIN", "1").stdin(Stdio::piped()).stdout(Stdio::piped());
            Self(command.spawn().unwrap())
        })
    }

    /// Runs a test that changes or measures the whole process in its twin.
    pub(crate) fn run(test: impl FnOnce()) {
        if let Some(mut twin) = Self::start() {
            assert_eq!(twin.listen(), [b"passed"]);
        } else {
            test();
            Self::say(&[b"passed"]);
        }
    }

    /// Sends byte strings from the twin to the test.
    pub(crate) fn say(parts: &[&[u8]]) {
        let hex = |part: &&[u8]| part.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        println!("\ntwin: {}", parts.iter().map(hex).collect::<Vec<_>>().join(" "));
    }

    pub(crate) fn listen(&mut self) -> Vec<Vec<u8>> {
        let mut lines = BufReader::new(self.0.stdout.as_mut().unwrap()).lines();
        let said = lines.find_map(|line| Some(line.ok()?.strip_prefix("twin: ")?.to_owned()));
        let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
        let bytes = |hex: &str| hex.as_bytes().chunks(2).map(byte).collect();
        said.expect("the twin failed").split(' ').map(bytes).collect()
    }
}

impl Drop for Twin {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// What this process has pinned.
pub(crate) fn pinned_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() * 1024
}
