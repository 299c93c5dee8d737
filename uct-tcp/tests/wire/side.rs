//! A worker's transport with its reports, and the other end's part by hand.

use std::{
    io::{ErrorKind, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

use uct_core::{
    Alarm, Arm, ConnId, Connect, Domain, Error, Header, InboundId, Post, Setup, SystemClock,
    Transport,
    conformance::{Event, Recorder},
    os,
};
use uct_tcp::{Config, Family};

pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
pub(crate) const CONN: ConnId = ConnId(0);

/// Where the fields of an address lie.
const WORKER_AND_PASSWORD: std::ops::Range<usize> = 25..45;
const REPLY_SECRET: std::ops::Range<usize> = 45..61;
const LISTENERS: usize = 61;

/// IPv4 only, and with the shortest timeout.
pub(crate) fn config() -> Config {
    Config::default().families([Family::V4]).timeout(Duration::from_secs(3))
}

pub(crate) fn domain(config: &Config) -> Arc<dyn Domain> {
    uct_tcp::domains(config).unwrap().remove(0)
}

pub(crate) struct Side {
    pub(crate) transport: Box<dyn Transport>,
    pub(crate) recorder: Recorder,
    alarm: Alarm,
}

impl Side {
    pub(crate) fn new() -> Self {
        Self::of(&*domain(&config()))
    }

    pub(crate) fn of(domain: &dyn Domain) -> Self {
        let setup = Setup::new(Arc::new(SystemClock));
        setup.alarm.bell().unwrap();
        let transport = domain.open(&setup).unwrap();
        Self { transport, recorder: Recorder::default(), alarm: setup.alarm }
    }

    pub(crate) fn progress(&mut self) -> usize {
        self.transport.progress(&mut self.recorder)
    }

    /// Sleeps as a worker does, and says whether there is something to do.
    pub(crate) fn sleep(&mut self, limit: Duration) -> bool {
        let bell = self.alarm.bell().unwrap();
        bell.silence();
        self.alarm.take()
            || self.transport.arm() == Arm::Busy
            || os::sleep([self.transport.descriptor().unwrap(), bell.as_fd()], Some(limit))
    }

    /// The next `count` reports, which must be all there are. A lost wake-up fails the test.
    pub(crate) fn reports(&mut self, count: usize) -> Vec<Event> {
        let deadline = Instant::now() + PATIENCE;
        while self.recorder.events().len() < count {
            if self.progress() == 0 {
                let woke = self.sleep(PATIENCE);
                assert!(woke && Instant::now() < deadline, "no report came");
            }
        }
        assert_eq!(self.recorder.events().len(), count, "{:?}", self.recorder.events().last());
        self.recorder.take()
    }

    pub(crate) fn report(&mut self) -> Event {
        self.reports(1).remove(0)
    }

    pub(crate) fn failure(&mut self) -> Error {
        match self.report() {
            Event::Failed(_, error) => error,
            other => panic!("{other:?} is not a failure"),
        }
    }

    pub(crate) fn accepted(&mut self) -> InboundId {
        match self.report() {
            Event::Accepted(inbound) => inbound,
            other => panic!("{other:?} is not a new connection"),
        }
    }

    pub(crate) fn dial(&mut self, conn: ConnId, address: &[u8]) {
        assert_eq!(self.transport.connect(conn, address), Ok(Connect::InProgress));
    }

    /// Connects, and checks that a message arrives.
    pub(crate) fn join(&mut self, conn: ConnId, target: &mut Self) -> InboundId {
        self.dial(conn, &target.transport.address());
        assert_eq!(self.report(), Event::Connected(conn));
        let inbound = target.accepted();
        self.tell(conn, target, inbound, 0);
        inbound
    }

    /// Sends a message, and checks that it is the next thing that the target reports.
    pub(crate) fn tell(&mut self, conn: ConnId, target: &mut Self, inbound: InboundId, arg: u64) {
        let header = Header { tag: 1, arg };
        self.progress();
        assert_eq!(self.transport.send(conn, header, b"hello"[..].into()), Ok(Post::Accepted));
        assert_eq!(target.report(), Event::Message(inbound, header, b"hello".into()));
    }

    pub(crate) fn port(&self) -> u16 {
        u16::from_le_bytes(*self.transport.address().last_chunk().unwrap())
    }

    /// A plain connection to this worker's port.
    pub(crate) fn knock(&self) -> TcpStream {
        patient(TcpStream::connect((Ipv4Addr::LOCALHOST, self.port())).unwrap())
    }

    pub(crate) fn hello(&self) -> Vec<u8> {
        [b"rucx\x02", &self.transport.address()[WORKER_AND_PASSWORD], &[1, 0, 0], &[7; 8]].concat()
    }

    pub(crate) fn welcome(&self) -> Vec<u8> {
        [b"rucx\x02\x00", &self.transport.address()[REPLY_SECRET], &[1, 0]].concat()
    }

    /// A plain connection that has been let in.
    pub(crate) fn let_in(&mut self) -> (TcpStream, InboundId) {
        let mut stream = self.knock();
        stream.write_all(&self.hello()).unwrap();
        assert_eq!(take(&mut stream, 24), self.welcome());
        (stream, self.accepted())
    }

    /// This worker's address, with other ports of 127.0.0.1 in it.
    pub(crate) fn address_at(&self, ports: &[u16]) -> Vec<u8> {
        let mut address = self.transport.address()[..LISTENERS].to_vec();
        address.push(ports.len() as u8);
        for port in ports {
            address.extend([4, 127, 0, 0, 1].into_iter().chain(port.to_le_bytes()));
        }
        address
    }

    /// Connects to a plain socket that plays the target.
    pub(crate) fn join_by_hand(&mut self) -> TcpStream {
        let stand_in = StandIn::new();
        self.dial(CONN, &self.address_at(&[stand_in.port()]));
        let mut stream = stand_in.greeted(self);
        stream.write_all(&self.welcome()).unwrap();
        assert_eq!(self.report(), Event::Connected(CONN));
        stream
    }
}

/// A plain listener where a worker is expected.
pub(crate) struct StandIn(TcpListener);

impl StandIn {
    pub(crate) fn new() -> Self {
        Self(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap())
    }

    pub(crate) fn port(&self) -> u16 {
        self.0.local_addr().unwrap().port()
    }

    /// The next connection, after a hello that is meant for `worker`.
    pub(crate) fn greeted(&self, worker: &Side) -> TcpStream {
        self.greeted_with_id(worker).0
    }

    pub(crate) fn greeted_with_id(&self, worker: &Side) -> (TcpStream, Vec<u8>) {
        assert!(os::sleep([self.0.as_fd()], Some(PATIENCE)), "nobody connected");
        let mut stream = patient(self.0.accept().unwrap().0);
        assert_eq!(take(&mut stream, 28), worker.hello()[..28]);
        let id = take(&mut stream, 8);
        (stream, id)
    }
}

fn patient(stream: TcpStream) -> TcpStream {
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_write_timeout(Some(PATIENCE)).unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

pub(crate) fn take(stream: &mut TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

/// Waits to be hung up on, and returns what came before that.
pub(crate) fn last_words(stream: &mut TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset, "it was not hung up on");
    }
    bytes
}

/// A frame with a short head.
pub(crate) fn frame(arg: u32, payload: &[u8]) -> Vec<u8> {
    let kind_and_len = 0xf1 | (payload.len() as u32) << 8;
    [&kind_and_len.to_le_bytes(), &arg.to_le_bytes(), payload].concat()
}

pub(crate) fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
