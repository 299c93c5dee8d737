//! Sizes and durations as people write them. The library and the command both compile this file.

use std::time::Duration;

/// Splits `1.5 MiB` into billionths of its number, and its unit in lower case.
fn number_and_unit(text: &str) -> Option<(u128, String)> {
    let text = text.trim();
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.len() > 9 || (whole.is_empty() && fraction.is_empty()) {
        return None;
    }
    Some((format!("{whole}{fraction:0<9}").parse().ok()?, unit.trim().to_ascii_lowercase()))
}

const BILLION: u128 = 1_000_000_000;

/// A count of bytes. As in UCX, `K`, `KB` and `KiB` all mean 1,024. The error says what is right.
pub(crate) fn parse_size(text: &str) -> Result<usize, &'static str> {
    let bytes = number_and_unit(text).and_then(|(billionths, unit)| {
        let shift = match unit.as_str() {
            "" | "b" => 0,
            "k" | "kb" | "kib" => 10,
            "m" | "mb" | "mib" => 20,
            "g" | "gb" | "gib" => 30,
            "t" | "tb" | "tib" => 40,
            _ => return None,
        };
        let scaled = billionths.checked_mul(1 << shift).filter(|it| it % BILLION == 0)?;
        usize::try_from(scaled / BILLION).ok()
    });
    bytes
        .ok_or("a whole number of bytes, with an optional unit K, M, G or T, such as 8, 4K or 1MiB")
}

/// A length of time. A bare number counts seconds. The error says what is right.
pub(crate) fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let nanos = number_and_unit(text).and_then(|(billionths, unit)| {
        let nanos_per_unit = match unit.as_str() {
            "ns" => 1,
            "us" | "µs" => 1_000,
            "ms" => 1_000_000,
            "" | "s" => BILLION,
            "m" | "min" => 60 * BILLION,
            "h" => 3600 * BILLION,
            _ => return None,
        };
        u64::try_from(billionths.checked_mul(nanos_per_unit)? / BILLION).ok()
    });
    nanos.map(Duration::from_nanos).ok_or("a time in ns, us, ms, s, m or h, such as 500ms or 1.5s")
}
