//! What rucx costs in memory. It has a binary of its own, because it counts with the global allocator.
#![expect(unsafe_code, reason = "wraps the system's allocator, and makes raw calls")]

mod support;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    fs,
    sync::atomic::{AtomicIsize, Ordering::Relaxed},
};

use rucx::{AtomicOp, FlushMode, Signal, raw::Memory};
use support::{PATIENCE, Pair, Path, alone, on_paths};

on_paths! {
    every: [
        small_operations_allocate_nothing_on_either_side,
        an_idle_worker_takes_under_4_mib,
        an_unused_endpoint_takes_under_1_kib,
    ],
    native: [
        a_queued_small_operation_takes_at_most_64_bytes_and_gives_them_back,
        a_stream_whose_reader_stays_behind_keeps_little_but_its_unread_bytes,
    ],
}

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

/// The same over all threads, since a worker's timer may free what the program allocated.
static ALL_LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        ALL_LIVE_BYTES.fetch_add(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        ALL_LIVE_BYTES.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

const ROUNDS: usize = 50;

/// Whether `batch` comes to allocate nothing. Queues grow once to whatever depth timing gives them, so
/// it gets a few tries; what allocates per operation fails them all.
fn settles(mut batch: impl FnMut()) -> bool {
    let counts = (0..8).map(|_| {
        let before = ALLOCATIONS.get();
        batch();
        ALLOCATIONS.get() - before
    });
    counts.min() == Some(0)
}

fn small_operations_allocate_nothing_on_either_side(path: Path) {
    let pair = Pair::connected(path, 128);
    let (endpoint, key) = (&pair.endpoint, &pair.area.key);
    pair.target.run((), |host, ()| host.worker().on_message(1, |_| ()));
    // The last word counts the origin's rounds.
    let target = (!path.is_loopback()).then(|| {
        pair.target.begin((), |host, ()| {
            let mut rounds = 0;
            assert!(settles(|| {
                rounds += ROUNDS;
                let has_run = || host.region(0).load::<usize>(120).unwrap() >= rounds;
                host.worker().wait_until(PATIENCE, has_run).unwrap();
            }));
        })
    });
    let mut buffer = Some(rucx::Buffer::from(vec![0; 8]));
    let mut round = || -> rucx::Result<()> {
        endpoint.put(&[1; 8], key, 0, PATIENCE)?;
        endpoint.try_put(&[1; 64], key, 0)?;
        endpoint.fence();
        endpoint.get(&mut [0; 100], key, 0, PATIENCE)?;
        buffer = Some(endpoint.start_get(buffer.take().unwrap(), key, 0)?.wait(PATIENCE)?);
        endpoint.put_signal(&[1; 8], key, 0, Signal::set(1, key, 64), PATIENCE)?;
        endpoint.send(1, b"header", b"data", PATIENCE)?;
        endpoint.start_flush(FlushMode::Remote)?.wait(PATIENCE)?;
        endpoint.fetch(AtomicOp::Xor(1u32), key, 72, PATIENCE)?;
        endpoint.atomic(AtomicOp::Add(1u64), key, 120, PATIENCE)?;
        pair.worker.progress();
        pair.worker.flush(PATIENCE)
    };
    assert!(settles(|| (0..ROUNDS).for_each(|_| round().unwrap())));
    if let Some(target) = target {
        target.end();
    }
}

fn resident_bytes() -> usize {
    let sizes = fs::read_to_string("/proc/self/statm").unwrap();
    sizes.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

fn an_idle_worker_takes_under_4_mib(path: Path) {
    alone(|| {
        let (context, before) = (path.context(), resident_bytes());
        let workers = [(); 16].map(|()| context.worker().unwrap());
        workers.iter().for_each(|worker| _ = worker.progress());
        // Memory that is allocated and not touched yet counts too.
        let each = (resident_bytes() - before).max(LIVE_BYTES.get() as usize) / workers.len();
        assert!(each < 4 << 20, "{each} bytes");
    });
}

fn an_unused_endpoint_takes_under_1_kib(path: Path) {
    let (pair, before) = (Pair::new(path, 8), LIVE_BYTES.get());
    let endpoints: Vec<_> = (0..1000).map(|_| pair.connect()).collect();
    let each = (LIVE_BYTES.get() - before) as usize / endpoints.len();
    assert!(each < 1 << 10, "{each} bytes");
}

fn a_queued_small_operation_takes_at_most_64_bytes_and_gives_them_back(path: Path) {
    // Just past a power of two, where a vector has the most room to spare.
    const QUEUED: usize = (1 << 19) + 1000;
    alone(|| {
        let pair = Pair::connected(path, 16);
        let (raw, key) = (pair.endpoint.raw(), &pair.area.key);
        // A message that is stuck at the head keeps all that follows in the queue, on any path.
        pair.target.run((), |host, ()| host.worker().on_message(1, |_| ()));
        pair.target.set_serving(false);
        let sends = [(); 2].map(|()| pair.endpoint.start_send(1, &[], vec![1; 1 << 20]).unwrap());
        let (resident, live) = (resident_bytes(), ALL_LIVE_BYTES.load(Relaxed));
        for _ in 0..QUEUED / 2 {
            raw.atomic(AtomicOp::Add(1_u64), key, 0).unwrap();
            // SAFETY: the bytes are static.
            let ticket = raw.put(unsafe { Memory::contiguous(b"8 bytes.".as_ptr(), 8) }, key, 8);
            // SAFETY: the ticket is this worker's, and new.
            ticket.unwrap().into_iter().for_each(|it| unsafe { pair.worker.raw().detach(it) });
        }
        let queued = pair.worker.snapshot().unwrap().endpoints[0].status.queued;
        let each = (resident_bytes() - resident) / QUEUED;
        assert!(queued >= QUEUED && each <= 64, "{queued} operations take {each} bytes each");

        pair.target.set_serving(true);
        pair.flush();
        assert_eq!(pair.target.word(&pair.area, 0), QUEUED as u64 / 2);
        let kept = ALL_LIVE_BYTES.load(Relaxed) - live;
        assert!(kept < 256 << 10, "{kept} bytes are kept");
        drop(sends);
    });
}

fn a_stream_whose_reader_stays_behind_keeps_little_but_its_unread_bytes(path: Path) {
    const BEHIND: usize = 1 << 20;
    let workers = [(); 2].map(|()| path.context().worker().unwrap());
    let [writer, reader] = [0, 1].map(|at| workers[at].connect(workers[1 - at].address()).unwrap());
    let (mut random, mut into) = (fastrand::Rng::with_seed(1), vec![0; BEHIND]);
    let (before, mut unread) = (LIVE_BYTES.get(), 0);
    for _ in 0..1000 {
        let len = random.usize(70_000..300_000);
        drop(writer.start_write_stream(vec![1; len]).unwrap());
        let mut flush = writer.start_flush(FlushMode::Remote).unwrap();
        let has_arrived = || {
            workers[1].progress();
            flush.test().is_some()
        };
        workers[0].wait_until(PATIENCE, has_arrived).unwrap();
        unread += len;
        while unread > BEHIND {
            unread -= reader.read_stream(&mut into[..unread - BEHIND], PATIENCE).unwrap();
        }
        let kept = LIVE_BYTES.get() - before;
        assert!(kept < 16 << 20, "{kept} bytes are kept");
    }
}
