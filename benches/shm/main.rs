//! Shared memory between two processes, each case in turns with its floor: the same work with no
//! library. `cargo bench --bench shm [-- PREFIX]`.
#![expect(unsafe_code, reason = "the floors work on raw shared memory")]

mod footprint;
mod pair;

use std::{
    hint::black_box,
    sync::atomic::{Ordering::SeqCst, fence},
    time::Instant,
};

use pair::{FLAG, Memory, NEVER, Order, Pair, REGION_LEN, Result};
use rucx::AtomicOp;

const ROUNDS: usize = 15;
const ROUND_SECONDS: f64 = 0.01;
/// Streamed puts are flushed this often, so that the time is that of applied ones.
const WINDOW: u64 = 1024;

/// Runs `n` operations.
type Run<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

fn nanoseconds_each(run: Run<'_>, n: u64) -> Result<f64> {
    let start = Instant::now();
    run(n)?;
    Ok(start.elapsed().as_secs_f64() * 1e9 / n as f64)
}

fn operations_per_round(run: Run<'_>) -> Result<u64> {
    run(1)?;
    let mut n = 1;
    while nanoseconds_each(run, n)? * (n as f64) < ROUND_SECONDS * 1e9 {
        n *= 2;
    }
    Ok(n)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

struct Report {
    only: String,
}

impl Report {
    fn wants(&self, name: &str) -> bool {
        name.starts_with(&self.only)
    }

    /// Prints both medians, and the median of the ratios of neighbouring rounds.
    fn compare(&self, name: &str, goal: f64, ours: Run<'_>, floor: Run<'_>) -> Result<()> {
        if !self.wants(name) {
            return Ok(());
        }
        let (n, floor_n) = (operations_per_round(ours)?, operations_per_round(floor)?);
        let round = |_| Ok((nanoseconds_each(ours, n)?, nanoseconds_each(floor, floor_n)?));
        let rounds = (0..ROUNDS).map(round).collect::<Result<Vec<_>>>()?;
        let ratio = median(rounds.iter().map(|(ours, floor)| ours / floor));
        let (ours, floor) =
            (median(rounds.iter().map(|r| r.0)), median(rounds.iter().map(|r| r.1)));
        let verdict = if ratio <= goal { "" } else { "  missed" };
        println!("{name:34}{ours:13.1}{floor:13.1}{ratio:8.2}{goal:7.2}{verdict}");
        Ok(())
    }
}

fn small_mapped(report: &Report, pair: &Pair) -> Result<()> {
    let (ep, key, word) = (&pair.endpoint, pair.key(Memory::Mapped), pair.bare_word(0)?);
    let mut put_flush = |n| {
        for i in 0..n {
            ep.put(&u64::to_ne_bytes(i), key, 0, NEVER)?;
            ep.flush(NEVER)?;
        }
        Ok(())
    };
    report.compare("mapped.put_8_flush", 1.5, &mut put_flush, &mut |n| {
        for i in 0..n {
            word.store(i, std::sync::atomic::Ordering::Relaxed);
            fence(SeqCst);
        }
        Ok(())
    })?;
    let mut fetch_add = |n| {
        for _ in 0..n {
            black_box(ep.fetch(AtomicOp::Add(1u64), key, 0, NEVER)?);
        }
        Ok(())
    };
    report.compare("mapped.fetch_add", 1.5, &mut fetch_add, &mut |n| {
        (0..n).for_each(|_| _ = black_box(word.fetch_add(1, SeqCst)));
        Ok(())
    })?;
    let mut round_trip = |n| pair.together(Order::Echo, n);
    report.compare("mapped.round_trip", 1.1, &mut round_trip, &mut |n| {
        pair.together(Order::BareEcho, n)
    })
}

fn copies(report: &Report, pair: &Pair) -> Result<()> {
    let (ep, key) = (&pair.endpoint, pair.key(Memory::Mapped));
    let (theirs, mut local) = (key.as_ptr()?, vec![7u8; REGION_LEN + 4096]);
    let start = local.as_ptr().align_offset(4096);
    let ours = local[start..].as_mut_ptr();
    for (label, len) in [
        ("4k", 4 << 10),
        ("64k", 64 << 10),
        ("1m", 1 << 20),
        ("8m", 8 << 20),
        ("16m", 16 << 20),
        ("64m", REGION_LEN),
    ] {
        let memcpy = |from: *mut u8, to: *mut u8| {
            move |n| {
                // SAFETY: both hold `REGION_LEN` bytes, and the peer is idle.
                (0..n).for_each(|_| unsafe {
                    black_box(to).copy_from_nonoverlapping(from, black_box(len))
                });
                Ok(())
            }
        };
        // SAFETY: `local` outlives the slice, and only one of the two closures runs at a time.
        let bytes = || unsafe { std::slice::from_raw_parts_mut(ours, black_box(len)) };
        let mut put = |n| (0..n).try_for_each(|_| Ok(ep.put(bytes(), key, 0, NEVER)?));
        report.compare(&format!("mapped.put_{label}"), 1.1, &mut put, &mut memcpy(ours, theirs))?;
        let mut get = |n| (0..n).try_for_each(|_| Ok(ep.get(bytes(), key, 0, NEVER)?));
        report.compare(&format!("mapped.get_{label}"), 1.1, &mut get, &mut memcpy(theirs, ours))?;
    }
    Ok(())
}

fn stream(pair: &Pair, n: u64) -> Result<()> {
    let (ep, key) = (&pair.endpoint, pair.key(Memory::Heap));
    for i in 1..=n {
        ep.put(&i.to_ne_bytes(), key, 0, NEVER)?;
        if i % WINDOW == 0 {
            ep.flush(NEVER)?;
        }
    }
    ep.flush(NEVER)?;
    let mut last = [0; 8];
    ep.get(&mut last, key, 0, NEVER)?;
    assert_eq!(u64::from_ne_bytes(last), n, "the last put is missing");
    Ok(())
}

fn heap(report: &Report, pair: &Pair) -> Result<()> {
    let mut round_trip = |n| pair.together(Order::BareEcho, n);
    report.compare("heap.put_8", 0.1, &mut |n| stream(pair, n), &mut round_trip)?;

    if !report.wants("heap.worker_flush") {
        return Ok(());
    }
    let workers = [pair.context.worker()?, pair.context.worker()?];
    let key = pair.key(Memory::Heap);
    let connect = |worker: usize, count: usize| {
        let used = |_| {
            let endpoint = workers[worker].connect(&pair.address)?;
            endpoint.put(&[1], pair.key(Memory::Mapped), FLAG + 256, NEVER)?;
            Ok(endpoint)
        };
        (0..count).map(used).collect::<Result<Vec<_>>>()
    };
    let endpoints = [connect(0, 10_000)?, connect(1, 1)?];
    let put_and_flush = |worker: usize| {
        let (worker, endpoint) =
            (&workers[worker], endpoints[worker].last().expect("there is one"));
        move |n| {
            for i in 0..n {
                endpoint.put(&u64::to_ne_bytes(i), key, 0, NEVER)?;
                worker.flush(NEVER)?;
            }
            Ok(())
        }
    };
    report.compare(
        "heap.worker_flush_10000_endpoints",
        1.1,
        &mut put_and_flush(0),
        &mut put_and_flush(1),
    )
}

fn main() -> Result<()> {
    if pair::serve_if_asked()? {
        return Ok(());
    }
    let report = Report {
        only: std::env::args().skip(1).find(|arg| !arg.starts_with("--")).unwrap_or_default(),
    };
    let pair = Pair::start()?;
    // First, while the heap has no freed memory to use again.
    if report.wants("memory") {
        footprint::print(&pair)?;
    }
    println!("{:34}{:>13}{:>13}{:>8}{:>7}", "case", "rucx ns", "floor ns", "ratio", "goal");
    small_mapped(&report, &pair)?;
    copies(&report, &pair)?;
    heap(&report, &pair)?;
    pair.finish()
}
