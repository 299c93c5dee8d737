//! The frame around packed addresses and keys, by which they describe and check themselves.
//!
//! `rcx`, a kind, a version, the whole length in two bytes, a check on those seven bytes, the body,
//! and a CRC-32 of all that. The checksum catches damage; it doesn't authenticate.

use uct_core::{ErrorKind, Reader};

use crate::error::{Error, Result};

/// How many bytes [`packed_len`] needs.
pub const PACKED_PREFIX: usize = 8;

/// The version of addresses, keys and records. Nobody can send a record without first unpacking an
/// address, so that check covers the records too.
const VERSION: u8 = 9;
const MAGIC: &[u8; 3] = b"rcx";
const CHECKSUM_LEN: usize = 4;
/// The bytes around a body.
pub(super) const FRAME_LEN: usize = PACKED_PREFIX + CHECKSUM_LEN;

#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Kind {
    Address = b'A',
    Key = b'K',
}

impl Kind {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Address => "worker address",
            Self::Key => "region key",
        }
    }
}

/// The length of a packed address or key, from its first [`PACKED_PREFIX`] bytes. It is at most
/// 65,535.
#[inline]
pub fn packed_len(prefix: &[u8]) -> Result<usize> {
    Ok(read_prefix(prefix, "address or key")?.1)
}

/// The kind byte and the whole length.
#[inline]
fn read_prefix(bytes: &[u8], what: &'static str) -> uct_core::Result<(u8, usize)> {
    let prefix = Reader::new(bytes, what).u64()?;
    let (kind, len) = ((prefix >> 24) as u8, (prefix >> 40) as u16);
    if prefix != prefix_of(kind, len) || usize::from(len) < FRAME_LEN {
        return Err(fault_of(prefix, what));
    }
    Ok((kind, len.into()))
}

fn prefix_of(kind: u8, len: u16) -> u64 {
    let ([r, c, x], [low, high]) = (*MAGIC, len.to_le_bytes());
    let check = r ^ c ^ x ^ VERSION ^ kind ^ low ^ high;
    u64::from_le_bytes([r, c, x, kind, VERSION, low, high, check])
}

#[cold]
fn fault_of(prefix: u64, what: &'static str) -> uct_core::Error {
    let prefix = prefix.to_le_bytes();
    let mut reader = Reader::new(&prefix[MAGIC.len() + 1..], what);
    if !prefix.starts_with(MAGIC) {
        return reader.malformed("is damaged, or wasn't packed by rucx");
    }
    let version = reader.version(VERSION);
    version.err().unwrap_or_else(|| reader.malformed("is damaged: its length is wrong"))
}

pub(crate) fn seal(kind: Kind, body: &[u8]) -> Result<Vec<u8>> {
    let len = u16::try_from(FRAME_LEN + body.len()).map_err(|_| {
        let message = format!("the {} would pass 65,535 bytes; use fewer devices", kind.name());
        Error::new(ErrorKind::LimitExceeded, message)
    })?;
    let mut bytes = [&prefix_of(kind as u8, len).to_le_bytes(), body].concat();
    bytes.extend_from_slice(&crc32fast::hash(&bytes).to_le_bytes());
    Ok(bytes)
}

/// Checks the frame, and returns a reader of the body.
#[inline]
pub(crate) fn open(kind: Kind, bytes: &[u8]) -> uct_core::Result<Reader<'_>> {
    let (found, len) = read_prefix(bytes, kind.name())?;
    let mut reader = Reader::new(bytes, kind.name());
    let checked = reader.bytes(len - CHECKSUM_LEN)?;
    if reader.u32()? != crc32fast::hash(checked) {
        return Err(reader.malformed("is damaged: its checksum is wrong"));
    }
    if found != kind as u8 {
        return Err(reader.malformed("is something else: were an address and a key mixed up?"));
    }
    reader.finish()?;
    Ok(Reader::new(&checked[PACKED_PREFIX..], kind.name()))
}

/// What one domain contributes to an address or a key.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    /// The domain's place in its context, which ties a key's entry to an address's.
    pub(crate) domain: u8,
    pub(crate) transport: &'a str,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Entry<'a> {
    pub(crate) fn write_all(entries: &[Self], body: &mut Vec<u8>) {
        body.push(entries.len() as u8);
        entries.iter().for_each(|entry| entry.write(body));
    }

    /// A length that doesn't fit makes the body too long for `seal`, and names were checked when the
    /// context was built.
    pub(super) fn write(self, body: &mut Vec<u8>) {
        body.extend_from_slice(&[self.domain, self.transport.len() as u8]);
        body.extend_from_slice(self.transport.as_bytes());
        body.extend_from_slice(&(self.bytes.len() as u16).to_le_bytes());
        body.extend_from_slice(self.bytes);
    }

    /// Reads a count and that many entries, which end the body.
    pub(crate) fn read_all(mut reader: Reader<'a>) -> uct_core::Result<Vec<Self>> {
        let entries = (0..reader.u8()?).map(|_| Self::read(&mut reader));
        let entries = entries.collect::<uct_core::Result<_>>()?;
        reader.finish().map(|()| entries)
    }

    #[inline]
    pub(super) fn read(reader: &mut Reader<'a>) -> uct_core::Result<Self> {
        let [domain, name_len] = reader.array()?;
        let transport = str::from_utf8(reader.bytes(name_len.into())?)
            .map_err(|_| reader.malformed("names a transport in invalid UTF-8"))?;
        let len = reader.u16()?;
        Ok(Self { domain, transport, bytes: reader.bytes(len.into())? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_truncation_and_flipped_bit_is_refused() {
        let sealed = seal(Kind::Key, b"some body").unwrap();
        assert_eq!(packed_len(&sealed[..PACKED_PREFIX]).unwrap(), sealed.len());
        assert_eq!(open(Kind::Key, &sealed).unwrap().bytes(9).unwrap(), b"some body");
        for len in 0..sealed.len() {
            let error = open(Kind::Key, &sealed[..len]).unwrap_err();
            assert_eq!(error.to_string(), "the region key is truncated");
        }
        for bit in 0..8 * sealed.len() {
            let mut damaged = sealed.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            let expected =
                if bit / 8 == 4 { ErrorKind::VersionMismatch } else { ErrorKind::Malformed };
            assert_eq!(open(Kind::Key, &damaged).unwrap_err().kind(), expected);
        }
        assert!(open(Kind::Address, &sealed).unwrap_err().to_string().contains("mixed up"));
    }
}
