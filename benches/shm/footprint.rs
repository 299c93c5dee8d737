//! Resident memory: of a worker, of an endpoint, and over a long run.

use crate::pair::{Pair, Result};

fn resident_bytes(process: &str) -> Result<f64> {
    let rollup = std::fs::read_to_string(format!("/proc/{process}/smaps_rollup"))?;
    let line = rollup.lines().find_map(|line| line.strip_prefix("Rss:")).ok_or("no Rss line")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}

/// What making `count` of something adds, for each. They are returned so that nothing is reused.
fn bytes_each<T>(count: usize, make: impl Fn() -> rucx::Result<T>) -> Result<(f64, Vec<T>)> {
    let before = resident_bytes("self")?;
    let made = (0..count).map(|_| make()).collect::<rucx::Result<Vec<_>>>()?;
    Ok(((resident_bytes("self")? - before) / count as f64, made))
}

pub(crate) fn print(pair: &Pair) -> Result<()> {
    let (bytes, workers) = bytes_each(32, || pair.context.worker())?;
    println!("memory.idle_worker {bytes:.0} bytes (goal: under 4 MiB)");
    let (bytes, _endpoints) = bytes_each(100_000, || workers[0].connect(&pair.address))?;
    println!("memory.unused_endpoint {bytes:.0} bytes (goal: under 1 KiB)");

    let both = || {
        Ok::<_, Box<dyn std::error::Error>>(
            resident_bytes("self")? + resident_bytes(&pair.peer_id().to_string())?,
        )
    };
    crate::stream(pair, 1_000_000)?;
    let before = both()?;
    crate::stream(pair, 100_000_000)?;
    println!(
        "memory.growth_over_100_million_puts {:.0} bytes, in both processes (goal: none)",
        both()? - before
    );
    Ok(())
}
