//! Printing that survives a closed pipe, and figures as people read them.

use std::io::{self, Write};

use super::{Result, Stop};

/// Writes a line to standard output.
pub(super) fn print(line: &str) -> Result<()> {
    writeln!(io::stdout(), "{line}").map_err(|cause| match cause.kind() {
        io::ErrorKind::BrokenPipe => Stop::OutputClosed,
        _ => Stop::cant("write the output", cause),
    })
}

/// Writes a line to standard error, in one piece, since two processes share it.
pub(super) fn note(line: &str) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// A size, exactly: `8 B`, `4 KiB`, `4097 B`.
pub(super) fn bytes(count: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    match units.into_iter().find(|(shift, _)| count > 0 && count.trailing_zeros() >= *shift) {
        Some((shift, unit)) => format!("{} {unit}", count >> shift),
        None => format!("{count} B"),
    }
}

pub(super) fn time(nanoseconds: f64) -> String {
    scaled(nanoseconds, &["ns", "us", "ms", "s"])
}

pub(super) fn bandwidth(bytes_per_second: f64) -> String {
    scaled(bytes_per_second, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"])
}

pub(super) fn rate(per_second: f64) -> String {
    scaled(per_second, &["/s", "k/s", "M/s", "G/s"])
}

/// Three digits, in the first of `units` that they fit. Each unit is 1,000 of the one before.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        (value, unit) = (value / 1000.0, unit + 1);
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {}", units[unit])
}

#[test]
fn figures_keep_three_digits_and_sizes_stay_exact() {
    let times = [1.234, 99.96, 999.6, 12_345.0, 5e12].map(time);
    assert_eq!(times, ["1.23 ns", "100 ns", "1.00 us", "12.3 us", "5000 s"]);
    assert_eq!([0, 4096, 4097, 3 << 20].map(bytes), ["0 B", "4 KiB", "4097 B", "3 MiB"]);
}
