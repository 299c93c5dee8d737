//! Lists, accumulate, prefaulting and signals, each beside a floor that is measured in the same run.
//!
//! The target is a thread with a context of its own. Run `cargo bench --bench plane` on idle cores.
//! An argument, such as `tcp_lists`, picks parts by name.

use std::{
    hint::black_box,
    io::{self, Read, Write},
    net::{TcpListener, TcpStream},
    os::fd::AsFd,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use rucx::{
    AtomicOp, Block, Config, Endpoint, Reduce, Region, RemoteKey, Rights, Signal, Worker,
    transport::os::{self, Bell},
};

use rustix::{
    net::sockopt,
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

const PATIENCE: Duration = Duration::from_secs(60);
const BLOCKS: usize = 300;
const BLOCK: usize = 40 << 10;
/// The blocks are a random half of each region.
const SPAN: usize = 2 * BLOCKS * BLOCK;

#[derive(Clone, Copy)]
enum Side {
    Origin,
    Target,
}

/// Gives this thread its side's processor.
fn pin(side: Side) {
    static ALLOWED: LazyLock<CpuSet> = LazyLock::new(|| sched_getaffinity(None).unwrap());
    let mut allowed = (0..CpuSet::MAX_CPU).filter(|&it| ALLOWED.is_set(it));
    let mut one = CpuSet::new();
    one.set(allowed.nth(side as usize).expect("it needs two processors"));
    sched_setaffinity(None, &one).unwrap();
}

struct Pair {
    endpoint: Endpoint,
    key: RemoteKey,
    region: Arc<Region>,
    origin: Worker,
    target: Worker,
}

impl Pair {
    fn new(transport: &str, is_allocated: bool, len: usize) -> Self {
        let config = Config::default().transports(transport).net_devices("lo");
        let [origin, target] = [(); 2].map(|()| config.open().unwrap().worker().unwrap());
        let region = match is_allocated {
            true => target.context().allocate(len, Rights::ALL),
            false => target.context().register(vec![1; len], Rights::ALL),
        };
        let region = Arc::new(region.unwrap());
        let key = origin.context().unpack_key(region.key()).unwrap();
        Self { endpoint: origin.connect(target.address()).unwrap(), key, region, origin, target }
    }

    /// Runs `body` while another thread serves the target.
    fn served<T>(&self, body: impl FnOnce() -> T) -> T {
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                pin(Side::Target);
                self.target.wait_until(PATIENCE, || is_over.load(Relaxed)).unwrap();
            });
            let result = body();
            is_over.store(true, Relaxed);
            result
        })
    }

    fn flush(&self) {
        self.endpoint.flush(PATIENCE).unwrap();
    }
}

fn time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

/// The median of each of several measurements, which take turns.
fn medians<const N: usize>(
    rounds: usize,
    mut round: impl FnMut() -> [Duration; N],
) -> [Duration; N] {
    let mut all = Vec::from_iter((0..rounds).map(|_| round()));
    std::array::from_fn(|index| {
        all.sort_by_key(|times| times[index]);
        all[rounds / 2][index]
    })
}

fn report(what: &str, floor: &str, [ours, theirs]: [Duration; 2]) {
    let ratio = theirs.div_duration_f64(ours);
    println!("{what:<44} {ours:>9.1?}   {floor:<24} {theirs:>9.1?}   {ratio:.2} times as fast");
}

fn scattered() -> Vec<Block> {
    let [local, remote] = [1, 2].map(|seed| {
        let mut places = Vec::from_iter((0..SPAN).step_by(BLOCK));
        fastrand::Rng::with_seed(seed).shuffle(&mut places);
        places
    });
    (0..BLOCKS).map(|at| Block { local: local[at], remote: remote[at], len: BLOCK }).collect()
}

/// `floor` moves the same blocks in its own way, for a "put" or a "get".
fn lists(pair: &Pair, path: &str, floor_name: &str, mut floor: impl FnMut(&'static str)) {
    let local = Arc::new(pair.origin.context().register(vec![1; SPAN], Rights::NONE).unwrap());
    let (endpoint, key, blocks) = (&pair.endpoint, &pair.key, scattered());
    for name in ["put", "get"] {
        let list = || {
            let blocks = blocks.iter().copied();
            let request = match name {
                "put" => endpoint.start_put_list(&local, blocks, key, None),
                _ => endpoint.start_get_list(&local, blocks, key, None),
            };
            request.unwrap().wait(PATIENCE).unwrap();
            pair.flush();
        };
        let times = medians(101, || [time(list), time(|| floor(name))]);
        report(&format!("{name} of 300 blocks of 40 KiB, {path}"), floor_name, times);
    }
}

fn mapped_lists() {
    let (from, mut to, blocks) = (vec![1u8; SPAN], vec![2u8; SPAN], scattered());
    lists(&Pair::new("shm", true, SPAN), "mapped", "memcpy", |_| {
        for block in &blocks {
            black_box(&mut to[block.remote..][..BLOCK])
                .copy_from_slice(&from[block.local..][..BLOCK]);
        }
    });
}

/// Calls `step` with how many bytes have moved, until that is `len`. It polls, as rucx does.
fn move_all(len: usize, mut step: impl FnMut(usize) -> io::Result<usize>) {
    let mut moved = 0;
    while moved < len {
        match step(moved) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            stepped => moved += stepped.unwrap(),
        }
    }
}

/// The floor is the fastest stream that we know, in the list's direction: Reno, ends that never sleep,
/// and one buffer. That starts at a page, or the kernel's copy can take twice as long.
fn tcp_lists() {
    const LEN: usize = BLOCKS * BLOCK;
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut origin = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (mut target, _) = listener.accept().unwrap();
    for socket in [&origin, &target] {
        socket.set_nodelay(true).and_then(|()| socket.set_nonblocking(true)).unwrap();
        sockopt::set_tcp_congestion(socket, "reno").unwrap();
    }
    let mut buffers = [1, 2].map(|byte| vec![byte; LEN + 4096]);
    let [ours, theirs] = buffers.each_mut().map(|buffer| {
        let start = buffer.as_ptr().align_offset(4096);
        &mut buffer[start..][..LEN]
    });
    let (pair, (ask, asked)) = (Pair::new("tcp", false, SPAN), mpsc::channel());
    thread::scope(|scope| {
        // One thread serves both, so that neither takes the other's processor.
        let worker = &pair.target;
        scope.spawn(move || {
            pin(Side::Target);
            loop {
                match asked.try_recv() {
                    Ok("put") => {
                        move_all(LEN, |at| target.read(&mut theirs[at..]));
                        move_all(1, |_| target.write(&[1]));
                    }
                    Ok(_) => move_all(LEN, |at| target.write(&theirs[at..])),
                    Err(mpsc::TryRecvError::Empty) => _ = worker.progress(),
                    Err(mpsc::TryRecvError::Disconnected) => return,
                }
            }
        });
        lists(&pair, "TCP", "a bare stream", move |name| {
            ask.send(name).unwrap();
            if name == "put" {
                move_all(LEN, |at| origin.write(&ours[at..]));
                move_all(1, |_| origin.read(&mut [0]));
            } else {
                move_all(LEN, |at| origin.read(&mut ours[at..]));
            }
        });
    });
}

fn accumulate(transport: &str) {
    let (pair, values) = (Pair::new(transport, false, 8 << 10), [1f64; 1024]);
    let (endpoint, key) = (&pair.endpoint, &pair.key);
    let at_once = || {
        endpoint.accumulate(Reduce::Sum, &values, key, 0, PATIENCE).unwrap();
        pair.flush();
    };
    // The best case: one get for all the old values, and no swap that fails.
    let one_by_one = || {
        let mut old = [0u64; 1024];
        endpoint.get_typed(&mut old, key, 0, PATIENCE).unwrap();
        for (index, expected) in old.into_iter().enumerate() {
            let new = (f64::from_bits(expected) + values[index]).to_bits();
            let swap = AtomicOp::CompareSwap { expected, new };
            assert_eq!(endpoint.fetch(swap, key, 8 * index, PATIENCE), Ok(expected));
        }
    };
    let times = pair.served(|| medians(51, || [time(at_once), time(one_by_one)]));
    report(&format!("accumulate of 1,024 f64, heap over {transport}"), "compare-swaps", times);
}

fn prefault() {
    const LEN: usize = 64 << 20;
    let data = vec![1; 1 << 20];
    let [cold, prefaulted, second, call] = medians(7, || {
        let [cold, warm] = [(); 2].map(|()| Pair::new("shm", true, LEN));
        let pass = |pair: &Pair| {
            let put = |at| pair.endpoint.put(&data, &pair.key, at, PATIENCE).unwrap();
            time(|| (0..LEN).step_by(data.len()).for_each(put))
        };
        let (cold, call) = (pass(&cold), time(|| warm.key.prefault().unwrap()));
        [cold, pass(&warm), pass(&warm), call]
    });
    report("first pass over 64 MiB", "second pass", [cold, second]);
    report(
        &format!("the same after a prefault of {call:.1?}"),
        "second pass",
        [prefaulted, second],
    );
}

fn signals() {
    const ROUNDS: usize = 201;
    let (pair, bell) = (Pair::new("shm", true, 64), Bell::new().unwrap());
    let (endpoint, key) = (&pair.endpoint, &pair.key);
    let signal = |value: u64| {
        endpoint.put_signal(&[0; 8], key, 8, Signal::set(value, key, 0), PATIENCE).unwrap();
    };
    let by_hand = || {
        endpoint.put(&[0; 8], key, 8, PATIENCE).unwrap();
        endpoint.fence();
        endpoint.put(&[0; 8], key, 0, PATIENCE).unwrap();
    };
    let thousand = |work: &dyn Fn()| time(|| (0..1000).for_each(|_| work()));
    let times = medians(1001, || [thousand(&|| signal(0)), thousand(&by_hand)]);
    report("1,000 put-with-signals, nobody asleep", "put, fence and put", times);

    let (report_waking, wakings) = mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            pin(Side::Target);
            for round in 1..=ROUNDS as u64 {
                pair.target.wait_for_signal(&pair.region, 0, round, PATIENCE).unwrap();
                report_waking.send(Instant::now()).unwrap();
                assert!(os::sleep([bell.as_fd()], Some(PATIENCE)));
                report_waking.send(Instant::now()).unwrap();
                bell.silence();
            }
        });
        let until_awake = |wake: &dyn Fn()| {
            thread::sleep(Duration::from_millis(10));
            let start = Instant::now();
            wake();
            wakings.recv_timeout(PATIENCE).unwrap() - start
        };
        let mut round = 0;
        let times = medians(ROUNDS, || {
            round += 1;
            [until_awake(&|| signal(round)), until_awake(&|| bell.ring())]
        });
        report("a signal to a worker asleep for 10 ms", "an eventfd", times);
    });
}

fn main() {
    pin(Side::Origin);
    let parts: [(&str, fn()); 5] = [
        ("mapped_lists", mapped_lists),
        ("tcp_lists", tcp_lists),
        ("accumulate", || ["shm", "tcp"].into_iter().for_each(accumulate)),
        ("prefault", prefault),
        ("signals", signals),
    ];
    let wanted = std::env::args().skip(1).find(|it| !it.starts_with('-')).unwrap_or_default();
    parts.into_iter().filter(|(name, _)| name.contains(&wanted)).for_each(|(_, run)| run());
}
