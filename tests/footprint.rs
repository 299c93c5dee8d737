//! What rucx costs in memory. It has a binary of its own, because it counts with the global allocator.
#![expect(unsafe_code, reason = "wraps the system's allocator")]

mod support;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    fs,
};

use rucx::{AtomicOp, FlushMode, Signal};
use support::{PATIENCE, Pair, Path, alone, on_paths};

on_paths! {
    every: [
        small_operations_allocate_nothing_on_either_side,
        an_idle_worker_takes_under_4_mib,
        an_unused_endpoint_takes_under_1_kib,
    ],
}

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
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
