//! A packed key: the part that no transport has a hand in, and the transports' entries.
//!
//! Those come in families: a whole entry, a count, and the domain and the last bytes of each one that is
//! otherwise the same. Programs keep keys in buffers of 128 or 256 bytes, also on a host with eight ports.

use uct_core::{ErrorKind, Reader, Rights, Width};

use super::{
    ContextId,
    envelope::{self, Entry, Kind},
};
use crate::error::{Error, Result};

/// How many bytes may differ within a family.
const TAIL_LEN: usize = 4;

/// The bytes that an entry has in common with its family.
fn stem_of(entry: Entry<'_>) -> Option<&[u8]> {
    entry.bytes.split_last_chunk::<TAIL_LEN>().map(|it| it.0)
}

/// A slot of its context's region table, and a serial number that tells the slot's regions apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RegionId(u64);

impl RegionId {
    pub(crate) const SLOTS: usize = 1 << 22;
    /// Equal to none that a key or a record can name.
    pub(crate) const NONE: Self = Self(u64::MAX);

    pub(crate) fn new(slot: usize, serial: u64) -> Self {
        Self((serial.wrapping_mul(Self::SLOTS as u64) | slot as u64) & u64::MAX >> 1)
    }

    pub(crate) fn from_bits(bits: u64) -> Option<Self> {
        Some(Self(bits)).filter(|&id| id != Self::NONE)
    }

    pub(crate) fn bits(self) -> u64 {
        self.0
    }

    pub(crate) fn slot(self) -> usize {
        self.0 as usize % Self::SLOTS
    }
}

/// What a key says about its region, whatever the transport.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeyInfo {
    pub(crate) owner: ContextId,
    pub(crate) region: RegionId,
    /// The region's address in its owner's process.
    pub(crate) base: usize,
    pub(crate) len: usize,
    pub(crate) rights: Rights,
    /// The owner's domain that runs the region's atomics; `None` for the CPU.
    pub(crate) atomic_device: Option<u8>,
}

impl KeyInfo {
    const CPU: u8 = u8::MAX;
    const PACKED_LEN: usize = 4 * 8 + 2;
    /// The length of a packed key that has no entries.
    pub(crate) const BARE_LEN: usize = envelope::FRAME_LEN + Self::PACKED_LEN + 1;

    /// A number that tells such keys apart, unchecked: its owner's id plus its region's.
    pub(crate) fn hint(bytes: &[u8; Self::BARE_LEN]) -> usize {
        let words = bytes[envelope::PACKED_PREFIX..].as_chunks().0;
        u64::from_le_bytes(words[0]).wrapping_add(u64::from_le_bytes(words[1])) as usize
    }

    pub(crate) fn pack(&self, entries: &[Entry<'_>]) -> Result<Vec<u8>> {
        let words = [self.owner.bits(), self.region.bits(), self.base as u64, self.len as u64];
        let mut body = words.map(u64::to_le_bytes).concat();
        body.extend([self.rights.bits(), self.atomic_device.unwrap_or(Self::CPU)]);
        let families = entries.chunk_by(|&a, &b| {
            a.transport == b.transport && stem_of(a).is_some() && stem_of(a) == stem_of(b)
        });
        body.push(families.clone().count() as u8);
        for (first, others) in families.filter_map(<[_]>::split_first) {
            first.write(&mut body);
            body.push(others.len() as u8);
            for other in others {
                body.push(other.domain);
                body.extend(&other.bytes[other.bytes.len() - TAIL_LEN..]);
            }
        }
        envelope::seal(Kind::Key, &body)
    }

    /// Its [entries](Self::read_entries) are left to read.
    #[inline]
    pub(crate) fn unpack(bytes: &[u8]) -> uct_core::Result<(Self, Reader<'_>)> {
        let mut body = envelope::open(Kind::Key, bytes)?;
        // Its length is known, so that no field needs a check of its own.
        let mut reader = Reader::new(body.bytes(Self::PACKED_LEN)?, Kind::Key.name());
        let owner = ContextId::read(&mut reader)?;
        let region = RegionId::from_bits(reader.u64()?);
        let (base, len) = (reader.u64()? as usize, reader.u64()? as usize);
        let rights = Rights::from_bits(reader.u8()?);
        let atomic_device = Some(reader.u8()?).filter(|&domain| domain != Self::CPU);
        let whole_words = atomic_device.is_none() || (base | len).is_multiple_of(8);
        let (Some(region), Some(rights), Some(_), true) =
            (region, rights, base.checked_add(len), whole_words)
        else {
            return Err(reader.malformed("describes an impossible region"));
        };
        Ok((Self { owner, region, base, len, rights, atomic_device }, body))
    }

    #[inline]
    pub(crate) fn read_entries(
        mut reader: Reader<'_>,
        mut take: impl FnMut(Entry<'_>) -> uct_core::Result<()>,
    ) -> uct_core::Result<()> {
        for _ in 0..reader.u8()? {
            let first = Entry::read(&mut reader)?;
            take(first)?;
            for _ in 0..reader.u8()? {
                let (domain, tail) = (reader.u8()?, reader.bytes(TAIL_LEN)?);
                let stem =
                    stem_of(first).ok_or_else(|| reader.malformed("repeats too short an entry"))?;
                take(Entry { domain, bytes: &[stem, tail].concat(), ..first })?;
            }
        }
        reader.finish()
    }

    pub(crate) fn contains(&self, offset: usize, len: usize) -> bool {
        offset.checked_add(len).is_some_and(|end| end <= self.len)
    }

    /// The same, and `len` isn't zero.
    pub(crate) fn contains_some(&self, offset: usize, len: usize) -> bool {
        len > 0 && self.contains(offset, len)
    }

    pub(crate) fn contains_word(&self, offset: usize, width: Width) -> bool {
        self.contains_some(offset, width.bytes()) && self.is_aligned(offset, width)
    }

    fn is_aligned(&self, offset: usize, width: Width) -> bool {
        self.base.wrapping_add(offset).is_multiple_of(width.bytes())
    }

    /// Checks that `len` bytes at `offset` are inside the region.
    #[inline]
    pub(crate) fn check_bounds(&self, offset: usize, len: usize) -> Result<()> {
        if self.contains(offset, len) {
            return Ok(());
        }
        let message =
            format!("{len} bytes at offset {offset} run past the region's {} bytes", self.len);
        Err(Error::new(ErrorKind::OutOfBounds, message))
    }

    /// Checks that the word at `offset` is aligned.
    #[inline]
    pub(crate) fn check_alignment(&self, offset: usize, width: Width) -> Result<()> {
        if self.is_aligned(offset, width) {
            return Ok(());
        }
        let (address, size) = (self.base.wrapping_add(offset), width.bytes());
        let message =
            format!("offset {offset} is address {address:#x}, which isn't {size}-byte aligned");
        Err(Error::new(ErrorKind::Misaligned, message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pack(entries: &[Entry<'_>]) -> Vec<u8> {
        let (owner, region) = (ContextId::random().unwrap(), RegionId::new(1, 2));
        let info =
            KeyInfo { owner, region, base: 8, len: 8, rights: Rights::ALL, atomic_device: None };
        info.pack(entries).unwrap()
    }

    #[test]
    fn any_entries_are_read_as_they_were_given() {
        const BYTES: [&[u8]; 7] = [b"", b"abc", b"abcd", b"wxyz", b"1abcd", b"1wxyz", b"2abcd"];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let entry = |domain| {
                let transport = random.choice(["", "rc", "shm"]).unwrap();
                Entry { domain, transport, bytes: random.choice(BYTES).unwrap() }
            };
            let entries: Vec<_> = (0..9).map(entry).collect();
            let (packed, mut left) = (pack(&entries), entries.iter());
            let check = |it: Entry<'_>| {
                let given = left.next().unwrap();
                assert_eq!(
                    (it.domain, it.transport, it.bytes),
                    (given.domain, given.transport, given.bytes)
                );
                Ok(())
            };
            KeyInfo::read_entries(KeyInfo::unpack(&packed).unwrap().1, check).unwrap();
            assert_eq!(left.len(), 0);
        }
    }

    #[test]
    fn a_further_port_adds_five_bytes() {
        let keys = [0, 1, 2, 3, 4, 5, 6, 7].map(|port| [&[9; 18][..], &[port; 4]].concat());
        let entry = |(domain, bytes)| Entry { domain, transport: "rc", bytes };
        let entries: Vec<_> = (0..).zip(keys.iter().map(Vec::as_slice)).map(entry).collect();
        assert_eq!([0, 1, 2, 8].map(|ports| pack(&entries[..ports]).len()), [47, 76, 81, 111]);
    }
}
