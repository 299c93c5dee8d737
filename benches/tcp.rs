//! rucx over TCP on loopback, beside bare sockets: `cargo bench --bench tcp [FILTER]`.
//!
//! Two processes, pinned to two processors. Each case and its yardstick take turns, and the ratio is
//! the median over those pairs of rounds. The bare sockets are tuned as ours are: they are polled
//! rather than slept on, with `TCP_NODELAY` and Reno.

use std::{
    collections::VecDeque,
    env,
    error::Error,
    hint::black_box,
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream},
    process::{Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use rucx::{AtomicOp, Buffer, Config, Endpoint, Region, RemoteKey, Rights, Worker};
use rustix::{
    net::sockopt,
    process::{self, Resource, Rlimit, Signal},
    thread::{self, CpuSet},
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const MIB: usize = 1 << 20;
/// Where the counter and the flag lie in a region, past the data.
const COUNTER: usize = MIB;
const FLAG: usize = MIB + 64;
const PATIENCE: Duration = Duration::from_secs(30);
const ROUND: Duration = Duration::from_millis(15);
const ROUNDS: usize = 21;
/// The idle connections of each of a process's workers.
const IDLE: [usize; 3] = [0, 10, 1000];
/// The message that ends a round of serving.
const STOP: u16 = 0;
/// Holds the origin's port, in the target's environment.
const PORT: &str = "BENCH_TCP_PORT";

/// Something to time, `count` times over.
#[derive(Clone, Copy)]
enum Work {
    /// A socket's 8 bytes there, and this many back.
    Exchange(usize),
    /// One `send` of this many bytes.
    Send(usize),
    /// The target's `send` of this many bytes.
    Receive(usize),
    /// Through the workers with this index in [`IDLE`].
    Rucx(usize, Op),
}

#[derive(Clone, Copy)]
enum Op {
    /// Puts of `len` bytes, with a flush after every `window` and after the last.
    Put {
        len: usize,
        window: usize,
    },
    /// A blocking get.
    Get(usize),
    /// Gets of 1 MiB, two at a time.
    GetStream,
    FetchAdd,
    /// A put, and the put that answers it.
    PingPong,
    Progress,
}

/// What a case's time must be, as a multiple of its yardstick's.
#[derive(Clone, Copy)]
enum Target {
    None,
    TimeAtMost(f64),
    RateAtLeast(f64),
}

const fn put(len: usize, window: usize) -> Work {
    Work::Rucx(0, Op::Put { len, window })
}

const PUT_FLUSH: Op = Op::Put { len: 8, window: 1 };
const PUT_STREAM: Op = Op::Put { len: 8, window: usize::MAX };
const FLAT: Target = Target::TimeAtMost(1.1);

#[rustfmt::skip]
const CASES: [(&str, Work, &str, Work, Target); 13] = [
    ("put and flush", put(8, 1), "socket round trip", Work::Exchange(8), Target::TimeAtMost(1.15)),
    ("8-byte get", Work::Rucx(0, Op::Get(8)), "socket round trip", Work::Exchange(8), Target::None),
    ("fetch-add", Work::Rucx(0, Op::FetchAdd), "socket round trip", Work::Exchange(8), Target::None),
    ("put ping-pong", Work::Rucx(0, Op::PingPong), "socket round trip", Work::Exchange(8), Target::None),
    ("8-byte puts, streamed", put(8, usize::MAX), "a send each", Work::Send(8), Target::RateAtLeast(50.0)),
    ("8-byte puts, 256 a flush", put(8, 256), "a send each", Work::Send(8), Target::None),
    ("4 KiB puts, streamed", put(4096, usize::MAX), "a send each", Work::Send(4096), Target::None),
    ("1 MiB puts, streamed", put(MIB, usize::MAX), "socket stream", Work::Send(MIB), Target::RateAtLeast(0.9)),
    ("1 MiB gets, streamed", Work::Rucx(0, Op::GetStream), "socket stream", Work::Receive(MIB), Target::RateAtLeast(0.9)),
    ("1 MiB gets, one by one", Work::Rucx(0, Op::Get(MIB)), "socket exchange", Work::Exchange(MIB), Target::None),
    ("put and flush, 1,000 idle", Work::Rucx(2, PUT_FLUSH), "10 idle", Work::Rucx(1, PUT_FLUSH), FLAT),
    ("8-byte puts, 1,000 idle", Work::Rucx(2, PUT_STREAM), "10 idle", Work::Rucx(1, PUT_STREAM), FLAT),
    ("progress, 1,000 idle", Work::Rucx(2, Op::Progress), "10 idle", Work::Rucx(1, Op::Progress), FLAT),
];

/// A socket that is polled.
struct Bare(TcpStream);

impl Bare {
    fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        sockopt::set_tcp_congestion(&stream, "reno")?;
        Ok(Self(stream))
    }

    fn send(&self, mut bytes: &[u8]) -> Result {
        while !bytes.is_empty() {
            bytes = &bytes[polled(|| (&self.0).write(bytes))?..];
        }
        Ok(())
    }

    fn receive(&self, mut into: &mut [u8]) -> Result {
        while !into.is_empty() {
            let len = polled(|| (&self.0).read(into))?;
            into = &mut into[len..];
        }
        Ok(())
    }

    fn receive_number(&self) -> Result<usize> {
        let mut bytes = [0; 8];
        self.receive(&mut bytes)?;
        Ok(usize::from_le_bytes(bytes))
    }

    /// Gives the other process `ours`, and returns what it gave.
    fn swap(&self, ours: &[u8]) -> Result<Vec<u8>> {
        self.send(&[&ours.len().to_le_bytes(), ours].concat())?;
        let mut theirs = vec![0; self.receive_number()?];
        self.receive(&mut theirs)?;
        Ok(theirs)
    }
}

fn polled(mut call: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    loop {
        match call() {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            moved => return moved,
        }
    }
}

/// A worker, and its endpoints to its twin in the other process.
struct Twin {
    worker: Worker,
    endpoint: Endpoint,
    idle: Vec<Endpoint>,
    stopped: Arc<AtomicBool>,
}

impl Twin {
    fn serve(&self) {
        // Relaxed: the handler runs on this thread.
        while !self.stopped.load(Ordering::Relaxed) {
            self.worker.progress();
        }
        self.stopped.store(false, Ordering::Relaxed);
    }

    fn stop_the_other(&self) -> Result {
        self.endpoint.send(STOP, &[], &[], PATIENCE)?;
        // Not a flush, which the other might no longer serve.
        self.worker.progress();
        Ok(())
    }
}

/// What each process has.
struct Side {
    bare: Bare,
    twins: Vec<Twin>,
    region: Region,
    key: RemoteKey,
    memory: Vec<u8>,
    buffers: Vec<Buffer>,
    /// How many fetch-adds and ping-pongs there have been.
    added: u64,
    serial: u64,
}

impl Side {
    fn new(stream: TcpStream) -> Result<Self> {
        let bare = Bare::new(stream)?;
        let context = Config::default().transports("tcp").net_devices("lo").open()?;
        let region = context.register(vec![0; 2 * MIB], Rights::ALL)?;
        region.write(0, &vec![1; MIB])?;
        let key = context.unpack_key(&bare.swap(region.key())?)?;
        let mut twins = Vec::new();
        for idle in IDLE {
            let (worker, stopped) = (context.worker()?, Arc::new(AtomicBool::new(false)));
            let flag = stopped.clone();
            worker.on_message(STOP, move |_| flag.store(true, Ordering::Relaxed));
            let address = bare.swap(worker.address())?;
            let endpoint = worker.connect(&address)?;
            // Half of the idle connections go each way.
            let idle =
                (0..idle / 2).map(|_| Ok(worker.connect(&address)?)).collect::<Result<_>>()?;
            let twin = Twin { worker, endpoint, idle, stopped };
            for endpoint in &twin.idle {
                endpoint.put(&[1], &key, 0, PATIENCE)?;
                endpoint.flush(PATIENCE)?;
            }
            twin.stop_the_other()?;
            twin.serve();
            twins.push(twin);
        }
        let buffers = vec![vec![1; MIB].into(), vec![1; MIB].into()];
        Ok(Self { bare, twins, region, key, memory: vec![1; MIB], buffers, added: 0, serial: 0 })
    }

    /// The origin's part in work number `index`. Returns the nanoseconds that each took.
    fn time(&mut self, index: usize, count: usize) -> Result<f64> {
        self.bare.send([index, count].map(usize::to_le_bytes).as_flattened())?;
        self.bare.receive_number()?;
        let (bare, memory, start) = (&self.bare, &mut self.memory, Instant::now());
        match work(index) {
            Work::Exchange(len) => (0..count).try_for_each(|_| {
                bare.send(&[0; 8])?;
                bare.receive(&mut memory[..len])
            })?,
            Work::Send(len) => {
                (0..count).try_for_each(|_| bare.send(&memory[..len]))?;
                bare.receive_number()?;
            }
            Work::Receive(len) => (0..count).try_for_each(|_| bare.receive(&mut memory[..len]))?,
            Work::Rucx(twin, op) => self.run(twin, op, count)?,
        }
        let each = start.elapsed().as_secs_f64() * 1e9 / count as f64;
        if let Work::Rucx(twin, _) = work(index) {
            self.twins[twin].stop_the_other()?;
        }
        Ok(each)
    }

    fn run(&mut self, twin: usize, op: Op, count: usize) -> Result {
        let (Twin { worker, endpoint, .. }, key) = (&self.twins[twin], &self.key);
        match op {
            Op::Put { len, window } => {
                for first in (0..count).step_by(window) {
                    for _ in 0..window.min(count - first) {
                        endpoint.put(&self.memory[..len], key, 0, PATIENCE)?;
                    }
                    endpoint.flush(PATIENCE)?;
                }
            }
            Op::Get(len) => {
                self.memory[len - 1] = 0;
                for _ in 0..count {
                    endpoint.get(&mut self.memory[..len], key, 0, PATIENCE)?;
                }
                assert_eq!(self.memory[len - 1], 1);
            }
            Op::GetStream => {
                let mut running = VecDeque::new();
                for started in 1..=count {
                    running.extend(self.buffers.pop().map(|it| endpoint.start_get(it, key, 0)));
                    while (self.buffers.is_empty() || started == count)
                        && let Some(oldest) = running.pop_front()
                    {
                        self.buffers.push(oldest?.wait(PATIENCE)?);
                    }
                }
            }
            Op::FetchAdd => {
                for _ in 0..count {
                    let old = endpoint.fetch(AtomicOp::Add(1u64), key, COUNTER, PATIENCE)?;
                    assert_eq!(old, self.added);
                    self.added += 1;
                }
            }
            Op::PingPong => {
                (0..count).try_for_each(|_| self.ping_pong([Self::ping, Self::pong]))?
            }
            Op::Progress => (0..count).for_each(|_| _ = black_box(worker.progress())),
        }
        Ok(())
    }

    fn ping_pong(&mut self, steps: [fn(&Self) -> Result; 2]) -> Result {
        self.serial += 1;
        steps.into_iter().try_for_each(|step| step(self))
    }

    fn ping(&self) -> Result {
        Ok(self.twins[0].endpoint.put(&self.serial.to_ne_bytes(), &self.key, FLAG, PATIENCE)?)
    }

    fn pong(&self) -> Result {
        while self.region.load::<u64>(FLAG)? != self.serial {
            self.twins[0].worker.progress();
        }
        Ok(())
    }

    /// The target's part in whatever the origin asks for next.
    fn answer(&mut self) -> Result {
        let (index, count) = (self.bare.receive_number()?, self.bare.receive_number()?);
        self.bare.send(&[0; 8])?;
        let (bare, memory) = (&self.bare, &mut self.memory);
        match work(index) {
            Work::Exchange(len) => (0..count).try_for_each(|_| {
                bare.receive_number()?;
                bare.send(&memory[..len])
            }),
            Work::Send(len) => {
                for start in (0..len * count).step_by(MIB) {
                    bare.receive(&mut memory[..MIB.min(len * count - start)])?;
                }
                bare.send(&[0; 8])
            }
            Work::Receive(len) => (0..count).try_for_each(|_| bare.send(&memory[..len])),
            Work::Rucx(twin, op) => {
                if let Op::PingPong = op {
                    (0..count).try_for_each(|_| self.ping_pong([Self::pong, Self::ping]))?;
                }
                self.twins[twin].serve();
                Ok(())
            }
        }
    }
}

/// Each case has two numbers: its own work's, then its yardstick's.
fn work(index: usize) -> Work {
    let (_, ours, _, yardstick, _) = CASES[index / 2];
    [ours, yardstick][index % 2]
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The median times of a case and its yardstick, and the median of their ratios.
fn measure(side: &mut Side, case: usize) -> Result<[f64; 3]> {
    let mut counts = [1; 2];
    for (index, count) in (2 * case..).zip(&mut counts) {
        side.time(index, 1)?;
        while side.time(index, *count)? * (*count as f64) < ROUND.as_nanos() as f64 {
            *count *= 2;
        }
    }
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let (ours, yardstick) =
            (side.time(2 * case, counts[0])?, side.time(2 * case + 1, counts[1])?);
        rounds.push([ours, yardstick, ours / yardstick]);
    }
    Ok([0, 1, 2].map(|column| median(rounds.iter().map(|round| round[column]).collect())))
}

fn report(side: &mut Side, filter: &str) -> Result {
    println!("{:26} {:>10}   {:18} {:>10}   {:13} target", "case", "ns", "beside", "ns", "ratio");
    for (case, (name, _, beside, _, target)) in CASES.into_iter().enumerate() {
        if !name.contains(filter) {
            continue;
        }
        let [ours, yardstick, time] = measure(side, case)?;
        let verdict = |is_met| if is_met { "met" } else { "MISSED" };
        let (as_time, as_rate) = (format!("time x{time:.2}"), format!("rate x{:.2}", 1.0 / time));
        let (ratio, target) = match target {
            Target::None => (if time < 0.5 { as_rate } else { as_time }, String::new()),
            Target::TimeAtMost(most) => (as_time, format!("<= {most}, {}", verdict(time <= most))),
            Target::RateAtLeast(least) => {
                (as_rate, format!(">= {least}, {}", verdict(1.0 / time >= least)))
            }
        };
        println!("{name:26} {ours:10.1}   {beside:18} {yardstick:10.1}   {ratio:13} {target}");
    }
    Ok(())
}

/// Pins this process to the `nth` processor that it may use.
fn pin(nth: usize) -> Result {
    let allowed = thread::sched_getaffinity(None)?;
    let cpu = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).nth(nth);
    let mut only = CpuSet::new();
    only.set(cpu.ok_or("this benchmark needs two processors")?);
    Ok(thread::sched_setaffinity(None, &only)?)
}

fn main() -> Result {
    let descriptors = process::getrlimit(Resource::Nofile);
    process::setrlimit(Resource::Nofile, Rlimit { current: descriptors.maximum, ..descriptors })?;
    if let Ok(port) = env::var(PORT) {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port.parse()?))?;
        pin(1)?;
        let mut side = Side::new(stream)?;
        loop {
            side.answer()?;
        }
    }

    let filter = env::args().skip(1).find(|arg| !arg.starts_with('-')).unwrap_or_default();
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let port = listener.local_addr()?.port().to_string();
    let mut target =
        Command::new(env::current_exe()?).env(PORT, port).stdin(Stdio::null()).spawn()?;
    pin(0)?;
    let mut side = Side::new(listener.accept()?.0)?;
    report(&mut side, &filter)?;
    target.kill()?;
    target.wait()?;
    Ok(())
}
