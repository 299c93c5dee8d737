//! The launcher's store of short strings, and byte strings of any length on top of it.
//!
//! A rank's bytes are written as `LENGTH-HEX`, cut into as many values as that takes.

use std::fmt::Write;

use super::pmi::{Answer, Line, Wait};
use crate::{Error, ErrorKind, Result};

/// With the longest store name and key, a request then fits the 1,024 bytes that some launchers read.
const MAX_VALUE: usize = 640;
/// The least room for keys and values that will do, and that a length always fits in.
const MIN_ROOM: usize = 32;

#[derive(Debug)]
pub(super) struct Store {
    line: Line,
    name: String,
    max_value: usize,
    /// Keys can't be written twice, so each exchange has its own.
    exchanges: u64,
}

impl Store {
    pub(super) fn open(mut line: Line, wait: Wait<'_>) -> Result<Self> {
        line.ask("init pmi_version=1 pmi_subversion=1", "response_to_init", wait)?;
        let limits = line.ask("get_maxes", "maxes", wait)?;
        let room = limits.number("vallen_max")?;
        if room.min(limits.number("keylen_max")?) < MIN_ROOM {
            return Err(limits.complain(&format!("and keys and values need {MIN_ROOM} bytes")));
        }
        let name = line.ask("get_my_kvsname", "my_kvsname", wait)?.field("kvsname")?.to_owned();
        // The launcher's limit counts a closing NUL.
        Ok(Self { line, name, max_value: MAX_VALUE.min(room - 1), exchanges: 0 })
    }

    pub(super) fn barrier(&mut self, wait: Wait<'_>) -> Result<()> {
        self.line.ask("barrier_in", "barrier_out", wait).map(drop)
    }

    pub(super) fn finish(&mut self, wait: Wait<'_>) -> Result<()> {
        self.barrier(wait)?;
        self.line.ask("finalize", "finalize_ack", wait).map(drop)
    }

    pub(super) fn abort(&mut self, status: u8, wait: Wait<'_>) {
        // No answer comes. Waiting for one lets the launcher take this status and not that of a kill.
        let _ = self.line.ask(&format!("abort exitcode={status}"), "", wait);
    }

    pub(super) fn exchange(
        &mut self,
        rank: usize,
        size: usize,
        bytes: &[u8],
        wait: Wait<'_>,
    ) -> Result<Vec<Vec<u8>>> {
        self.exchanges += 1;
        let text = encode(bytes);
        for (piece, start) in (0..text.len()).step_by(self.max_value).enumerate() {
            let value = &text[start..text.len().min(start + self.max_value)];
            let request = format!("put {} value={value}", self.place(rank, piece));
            self.line.ask(&request, "put_result", wait)?;
        }
        self.barrier(wait)?;
        let mut all = Vec::new();
        for other in 0..size {
            all.push(if other == rank { bytes.to_vec() } else { self.read(other, wait)? });
        }
        Ok(all)
    }

    fn read(&mut self, rank: usize, wait: Wait<'_>) -> Result<Vec<u8>> {
        let next =
            |piece| self.line.ask(&format!("get {}", self.place(rank, piece)), "get_result", wait);
        decode(next).map_err(|error| match error.kind() {
            ErrorKind::Protocol => Error::new(
                ErrorKind::Protocol,
                format!("can't read what rank {rank} gave; did it call `exchange` too? {error}"),
            ),
            _ => error,
        })
    }

    fn place(&self, rank: usize, piece: usize) -> String {
        format!("kvsname={} key=rucx1-{:x}-{rank:x}-{piece:x}", self.name, self.exchanges)
    }
}

fn encode(bytes: &[u8]) -> String {
    let mut text = format!("{}-", bytes.len());
    for byte in bytes {
        let _ = write!(text, "{byte:02x}");
    }
    text
}

/// Memory follows the pieces that have come, not the length that the first one claims.
fn decode(mut get_piece: impl FnMut(usize) -> Result<Answer>) -> Result<Vec<u8>> {
    let mut answer = get_piece(0)?;
    let (digits, mut hex) = (answer.field("value")?.split_once('-'))
        .and_then(|(len, hex)| Some((len.parse::<usize>().ok()?.checked_mul(2)?, hex.to_owned())))
        .ok_or_else(|| answer.complain("whose value starts with no length"))?;
    for piece in 1.. {
        if hex.len() >= digits {
            break;
        }
        answer = get_piece(piece)?;
        match answer.field("value")? {
            "" => return Err(answer.complain("whose value is empty")),
            more => hex.push_str(more),
        }
    }
    let digit = |byte: u8| char::from(byte).to_digit(16).map(|digit| digit as u8);
    let pairs = hex.as_bytes().as_chunks().0.iter();
    let bytes: Option<Vec<u8>> =
        pairs.map(|&[hi, lo]| Some(digit(hi)? << 4 | digit(lo)?)).collect();
    bytes.filter(|_| hex.len() == digits).ok_or_else(|| answer.complain("whose value is damaged"))
}

/// Reads `input` as the answers to a rank that fetches another's bytes.
#[cfg(any(test, fuzzing))]
pub(crate) fn fuzz(input: &[u8]) {
    let mut lines = input.split(|byte| *byte == b'\n');
    let decoded = decode(|_| Answer::parse(lines.next().unwrap_or_default(), "get_result"));
    assert!(decoded.map_or(0, |bytes| bytes.len()) <= input.len());

    let line = format!("cmd=get_result value={}", encode(input));
    assert_eq!(decode(|_| Answer::parse(line.as_bytes(), "get_result")).as_deref(), Ok(input));
}
