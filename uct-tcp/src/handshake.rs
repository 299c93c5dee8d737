//! The first bytes of a connection: the origin's hello, and the target's verdict.
//!
//! Both start with the magic and the version, which every version keeps in that place.

use uct_core::{Reader, Result};

use crate::{VERSION, address::Secret};

const MAGIC: [u8; 4] = *b"rucx";

/// The length of a hello, and so the most that is ever read from a stranger.
pub(crate) const HELLO_LEN: usize = 27;
pub(crate) const VERDICT_LEN: usize = 24;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub(crate) worker: u32,
    pub(crate) password: Secret,
    /// How often the origin needs to hear from the target's host, in seconds.
    pub(crate) pulse: u16,
}

impl Hello {
    pub(crate) fn pack(&self) -> Vec<u8> {
        let (worker, pulse) = (self.worker.to_le_bytes(), self.pulse.to_le_bytes());
        [&MAGIC[..], &[VERSION], &worker, &self.password.0, &pulse].concat()
    }

    /// `None` while `bytes` are only the start of a hello.
    pub(crate) fn unpack(bytes: &[u8]) -> Result<Option<Self>> {
        let Some(mut reader) = body(bytes, HELLO_LEN)? else { return Ok(None) };
        let (worker, password) = (reader.u32()?, Secret(reader.array()?));
        Ok(Some(Self { worker, password, pulse: reader.u16()? }))
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Frames follow. `pulse` is as in [`Hello`].
    Welcome { countersign: Secret, pulse: u16 },
    /// No worker here has that number and password.
    Unknown,
    /// The target has run out of descriptors.
    Exhausted,
}

impl Verdict {
    pub(crate) fn pack(&self) -> Vec<u8> {
        let (code, countersign, pulse) = match self {
            Self::Welcome { countersign, pulse } => (0, countersign.0, *pulse),
            Self::Unknown => (1, [0; 16], 0),
            Self::Exhausted => (2, [0; 16], 0),
        };
        [&MAGIC[..], &[VERSION, code], &countersign, &pulse.to_le_bytes()].concat()
    }

    /// `None` while `bytes` are only the start of a verdict.
    pub(crate) fn unpack(bytes: &[u8]) -> Result<Option<Self>> {
        let Some(mut reader) = body(bytes, VERDICT_LEN)? else { return Ok(None) };
        Ok(Some(match reader.u8()? {
            0 => Self::Welcome { countersign: Secret(reader.array()?), pulse: reader.u16()? },
            1 => Self::Unknown,
            2 => Self::Exhausted,
            _ => return Err(reader.malformed("has an unknown verdict")),
        }))
    }
}

/// Checks as much of the magic and version as has arrived, and gives the rest once it is all there.
fn body(bytes: &[u8], len: usize) -> Result<Option<Reader<'_>>> {
    let mut reader = Reader::new(bytes, "tcp handshake");
    if !MAGIC.starts_with(reader.bytes(bytes.len().min(MAGIC.len()))?) {
        return Err(reader.malformed("comes from something other than rucx"));
    }
    if bytes.len() > MAGIC.len() {
        reader.version(VERSION)?;
    }
    Ok((bytes.len() >= len).then_some(reader))
}
