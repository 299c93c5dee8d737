//! The two processes: this one on the first CPU, and a copy that serves it on the second.

use std::{
    cell::Cell,
    env,
    io::{self, Read, Write},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU64, Ordering::*},
};

use rucx::{Config, Context, Deadline, Endpoint, Region, RemoteKey, Rights, Worker};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub(crate) type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub(crate) const NEVER: Deadline = Deadline::NEVER;
pub(crate) const REGION_LEN: usize = 64 << 20;
/// Past the data, each on a pair of cache lines: the word that echoes bounce through, and orders.
pub(crate) const FLAG: usize = REGION_LEN;
const ORDER: usize = FLAG + 128;
const PEER_CPU: &str = "BENCH_PEER_CPU";

#[derive(Clone, Copy)]
pub(crate) enum Memory {
    Mapped,
    Heap,
}

/// What the peer does between bouts of progress.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    /// Ping-pong with puts.
    Echo = 1,
    /// Ping-pong through the same two words, with bare loads and stores.
    BareEcho = 2,
    Quit = 3,
}

pub(crate) struct Pair {
    pub(crate) context: Context,
    worker: Worker,
    pub(crate) endpoint: Endpoint,
    /// The other process's.
    pub(crate) address: Vec<u8>,
    keys: [RemoteKey; 2],
    regions: [Region; 2],
    serial: Cell<u64>,
    peer: Option<Child>,
}

impl Pair {
    pub(crate) fn start() -> Result<Self> {
        let allowed = sched_getaffinity(None)?;
        let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
        let [ours, theirs, ..] = cpus[..] else {
            return Err("the benchmark needs two CPUs".into());
        };
        let mut command = Command::new(env::current_exe()?);
        let mut peer = command
            .env(PEER_CPU, theirs.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (to, from) = peer.stdin.take().zip(peer.stdout.take()).ok_or("no pipes")?;
        Ok(Self { peer: Some(peer), ..Self::meet(ours, to, from)? })
    }

    fn meet(cpu: usize, mut to: impl Write, mut from: impl Read) -> Result<Self> {
        let mut cpus = CpuSet::new();
        cpus.set(cpu);
        sched_setaffinity(None, &cpus)?;
        let context = Config::default().transports("shm").open()?;
        let worker = context.worker()?;
        let len = REGION_LEN + 4096;
        let regions =
            [context.allocate(len, Rights::ALL)?, context.register(vec![0; len], Rights::ALL)?];
        to.write_all(&[worker.address(), regions[0].key(), regions[1].key()].concat())?;
        to.flush()?;
        let mut receive = || -> Result<Vec<u8>> {
            let mut packed = vec![0; rucx::PACKED_PREFIX];
            from.read_exact(&mut packed)?;
            packed.resize(rucx::packed_len(&packed)?, 0);
            from.read_exact(&mut packed[rucx::PACKED_PREFIX..])?;
            Ok(packed)
        };
        let address = receive()?;
        let keys = [context.unpack_key(&receive()?)?, context.unpack_key(&receive()?)?];
        let endpoint = worker.connect(&address)?;
        Ok(Self {
            context,
            worker,
            endpoint,
            address,
            keys,
            regions,
            serial: Cell::new(0),
            peer: None,
        })
    }

    pub(crate) fn key(&self, memory: Memory) -> &RemoteKey {
        &self.keys[memory as usize]
    }

    pub(crate) fn peer_id(&self) -> u32 {
        self.peer.as_ref().map_or(0, Child::id)
    }

    /// A word of the other process's mapped region.
    pub(crate) fn bare_word(&self, offset: usize) -> Result<&AtomicU64> {
        // SAFETY: the offsets in use are aligned and in bounds, and the key keeps the mapping.
        Ok(unsafe { AtomicU64::from_ptr(self.keys[0].as_ptr()?.add(offset).cast()) })
    }

    fn own_word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: as in `bare_word`.
        unsafe { AtomicU64::from_ptr(self.regions[0].as_ptr().add(offset).cast()) }
    }

    /// Has the peer carry out an order `n` times, and plays this side's part.
    pub(crate) fn together(&self, order: Order, n: u64) -> Result<()> {
        let word = self.bare_word(ORDER)?;
        // Acquire and release, here and below, pair with the same in the other process.
        while word.load(Acquire) != 0 {}
        word.store(n << 8 | order as u64, Release);
        self.echo(order, n)
    }

    fn echo(&self, order: Order, n: u64) -> Result<()> {
        let (first, leads) = (self.serial.replace(self.serial.get() + n) + 1, self.peer.is_some());
        fn bounce(
            serials: std::ops::Range<u64>,
            leads: bool,
            read: impl Fn() -> Result<u64>,
            write: impl Fn(u64) -> Result<()>,
        ) -> Result<()> {
            for serial in serials {
                while !leads && read()? != serial {}
                write(serial)?;
                while leads && read()? != serial {}
            }
            Ok(())
        }
        if let Order::Echo = order {
            let put = |serial: u64| {
                Ok(self.endpoint.put(&serial.to_ne_bytes(), &self.keys[0], FLAG, NEVER)?)
            };
            return bounce(first..first + n, leads, || Ok(self.regions[0].load(FLAG)?), put);
        }
        let (ours, theirs) = (self.own_word(FLAG), self.bare_word(FLAG)?);
        bounce(
            first..first + n,
            leads,
            || Ok(ours.load(Acquire)),
            |serial| {
                theirs.store(serial, Release);
                Ok(())
            },
        )
    }

    pub(crate) fn finish(mut self) -> Result<()> {
        self.together(Order::Quit, 0)?;
        let status = self.peer.take().ok_or("no peer")?.wait()?;
        if status.success() { Ok(()) } else { Err(format!("the peer ended with {status}").into()) }
    }
}

/// If this is the second process, serves the first until told to quit.
pub(crate) fn serve_if_asked() -> Result<bool> {
    let Ok(cpu) = env::var(PEER_CPU) else { return Ok(false) };
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    let pair = Pair::meet(cpu.parse()?, io::stdout(), io::stdin())?;
    let orders = pair.own_word(ORDER);
    loop {
        pair.worker.progress();
        let word = orders.load(Acquire);
        let order = match word & 0xff {
            0 => continue,
            1 => Order::Echo,
            2 => Order::BareEcho,
            _ => return Ok(true),
        };
        pair.echo(order, word >> 8)?;
        orders.store(0, Release);
    }
}
