//! Counts the instructions of the hot paths with callgrind, and fails past their budgets. Counts
//! repeat exactly where times don't, so CI runs this. `cargo bench --bench instructions`.
//!
//! Each operation is a call that isn't inlined into its loop, so no check is hoisted out of the count.
//! The count of the same call to an empty function is taken off.

use std::{env, error::Error, fs, hint::black_box, process::Command};

use rucx::{AtomicOp, Config, Deadline, Endpoint, RemoteKey, Result, Rights, Worker, raw::Memory};

const NEVER: Deadline = Deadline::NEVER;
const OPERATIONS: u32 = 10_000;
/// The operations that a target applies in one poll.
const BATCH: u32 = 100;
const CASE: &str = "BENCH_CASE";
const MESSAGE: u16 = 1;
/// Too long for a record.
const LONG: usize = 3000;

struct Setup {
    origin: Worker,
    target: Worker,
    endpoint: Endpoint,
    mapped: RemoteKey,
    heap: RemoteKey,
    /// Read from memory, so that the bounds check can't be folded away.
    offset: usize,
    landing: *mut u64,
}

type Step = fn(&Setup, &mut [u8; 8]) -> Result<()>;

/// A name, a budget for each operation, the counted step, and one that follows each `BATCH` uncounted.
struct Case(&'static str, f64, Step, Step);

fn nothing(_: &Setup, _: &mut [u8; 8]) -> Result<()> {
    Ok(())
}

fn settle(s: &Setup, _: &mut [u8; 8]) -> Result<()> {
    while s.target.progress() + s.origin.progress() > 0 {}
    Ok(())
}

fn heap_put(s: &Setup, word: &mut [u8; 8]) -> Result<()> {
    s.endpoint.put(word, &s.heap, s.offset, NEVER)
}

/// Most of its count is the C library's two copies.
fn long_put(s: &Setup, _: &mut [u8; 8]) -> Result<()> {
    s.endpoint.put(&[0; LONG], &s.heap, s.offset, NEVER)
}

fn heap_add(s: &Setup, _: &mut [u8; 8]) -> Result<()> {
    s.endpoint.atomic(AtomicOp::Add(1u64), &s.heap, s.offset, NEVER)
}

fn message(s: &Setup, word: &mut [u8; 8]) -> Result<()> {
    s.endpoint.send(MESSAGE, &[], word, NEVER)
}

/// Runs a step, and the target's side of each whole batch.
fn both_sides(step: Step, s: &Setup, word: &mut [u8; 8]) -> Result<()> {
    step(s, word)?;
    word[0] = (word[0] + 1) % BATCH as u8;
    if word[0] == 0 { settle(s, word) } else { Ok(()) }
}

/// A get that only a flush would wait for, as a runtime posts it.
#[expect(unsafe_code, reason = "the safe gets block or take a buffer, which would be counted")]
fn heap_get(s: &Setup, _: &mut [u8; 8]) -> Result<()> {
    // SAFETY: the word outlives the workers, and no reference to it is ever made.
    let into = unsafe { Memory::contiguous(s.landing.cast(), 8) };
    if let Some(ticket) = s.endpoint.raw().get(into, &s.heap, s.offset)? {
        // SAFETY: the ticket is new, and this worker's.
        unsafe { s.origin.raw().detach(ticket) };
    }
    Ok(())
}

fn round_trip<T: rucx::Value>(s: &Setup, mut request: rucx::Request<T>) -> Result<()> {
    s.target.progress();
    request.wait(NEVER).map(drop)
}

fn put_and_flush(s: &Setup, word: &mut [u8; 8]) -> Result<()> {
    heap_put(s, word)?;
    round_trip(s, s.endpoint.start_flush(rucx::FlushMode::Remote)?)
}

fn fetch_add(s: &Setup, _: &mut [u8; 8]) -> Result<()> {
    round_trip(s, s.endpoint.start_fetch(AtomicOp::Add(1u64), &s.heap, 8)?)
}

const CASES: &[Case] = &[
    Case("an empty call", 0.0, nothing, nothing),
    Case(
        "mapped put, 8 bytes",
        35.0,
        |s, word| s.endpoint.put(word, &s.mapped, s.offset, NEVER),
        nothing,
    ),
    Case(
        "mapped get, 8 bytes",
        34.0,
        |s, word| s.endpoint.get(word, &s.mapped, s.offset, NEVER),
        nothing,
    ),
    Case(
        "mapped fetch-add",
        29.0,
        |s, _| s.endpoint.fetch(AtomicOp::Add(1u64), &s.mapped, s.offset, NEVER).map(drop),
        nothing,
    ),
    Case("idle endpoint flush", 17.0, |s, _| s.endpoint.flush(NEVER), nothing),
    Case("idle worker flush", 19.0, |s, _| s.origin.flush(NEVER), nothing),
    Case("idle progress", 50.0, |s, _| Ok(_ = s.origin.progress()), nothing),
    Case("heap put, 8 bytes: origin", 105.0, heap_put, settle),
    Case("heap put, 8 bytes: both sides", 185.0, |s, it| both_sides(heap_put, s, it), nothing),
    Case("heap put, 3,000 bytes: both sides", 1500.0, |s, it| both_sides(long_put, s, it), nothing),
    Case("heap add: origin", 150.0, heap_add, settle),
    Case("heap add: both sides", 265.0, |s, it| both_sides(heap_add, s, it), nothing),
    Case("heap get, 8 bytes: origin", 215.0, heap_get, settle),
    Case("heap get, 8 bytes: both sides", 530.0, |s, it| both_sides(heap_get, s, it), nothing),
    Case("message, 8 bytes: origin", 230.0, message, settle),
    Case("message, 8 bytes: both sides", 380.0, |s, it| both_sides(message, s, it), nothing),
    Case("heap put and flush: both sides", 1650.0, put_and_flush, nothing),
    Case("the same, after idle polls", 1650.0, put_and_flush, settle),
    Case("heap fetch-add: both sides", 1750.0, fetch_add, nothing),
    Case("the same, after idle polls", 1750.0, fetch_add, settle),
];

/// What callgrind counts, by this name.
#[inline(never)]
fn counted(step: Step, setup: &Setup, word: &mut [u8; 8]) -> Result<()> {
    black_box(step(setup, word))
}

fn run(Case(_, _, step, between): &Case) -> Result<()> {
    let context = Config::default().transports("shm").open()?;
    let (origin, target) = (context.worker()?, context.worker()?);
    let regions =
        [context.allocate(64, Rights::ALL)?, context.register(vec![0; 2 * LONG], Rights::ALL)?];
    let (mapped, heap) =
        (context.unpack_key(regions[0].key())?, context.unpack_key(regions[1].key())?);
    let setup = Setup {
        endpoint: origin.connect(target.address())?,
        origin,
        target,
        mapped,
        heap,
        offset: black_box(8),
        landing: Box::into_raw(Box::new(0)),
    };
    setup.target.on_message(MESSAGE, |message| _ = black_box(message.data()));
    let word = &mut [0; 8];
    for measuring in [false, true] {
        for _ in 0..OPERATIONS / BATCH {
            for _ in 0..BATCH {
                if measuring { counted(*step, &setup, word) } else { step(&setup, word) }?;
            }
            between(&setup, word)?;
        }
    }
    Ok(())
}

fn count(case: usize) -> Result<f64, Box<dyn Error>> {
    let profile = format!("{}/callgrind.{case}", env!("CARGO_TARGET_TMPDIR"));
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--toggle-collect=*::counted*"])
        .arg(format!("--callgrind-out-file={profile}"))
        .arg(env::current_exe()?)
        .env(CASE, case.to_string())
        .status()
        .map_err(|error| format!("can't run valgrind: {error}"))?;
    let profile = fs::read_to_string(profile)?;
    let total = profile.lines().find_map(|line| line.strip_prefix("totals:")).ok_or("no totals")?;
    match total.trim().parse::<f64>()? {
        total if status.success() && total > 0.0 => Ok(total / f64::from(OPERATIONS)),
        _ => Err(format!("callgrind counted nothing, and ended with {status}").into()),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    if let Ok(case) = env::var(CASE) {
        return Ok(run(&CASES[case.parse::<usize>()?])?);
    }
    println!("{:34}{:>13}{:>8}", "case", "instructions", "budget");
    let (empty_call, mut over) = (count(0)?, 0);
    for (index, Case(name, budget, ..)) in CASES.iter().enumerate().skip(1) {
        let each = count(index)? - empty_call;
        println!("{name:34}{each:13.1}{budget:8}{}", if each > *budget { "  over" } else { "" });
        over += usize::from(each > *budget);
    }
    if over == 0 { Ok(()) } else { Err(format!("{over} hot paths are over their budgets").into()) }
}
