//! A worker's address, and how it introduces itself on a connection.

use std::{iter, sync::Arc};

use uct_core::Reader;

use super::envelope::{self, Entry, Kind};
use crate::error::Result;

/// Tells one context from every other, anywhere. Neither zero nor [`Self::NO_ACCESS`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ContextId(u64);

impl ContextId {
    /// Equal to no id, and not to the zero of a closed route.
    pub(crate) const NO_ACCESS: u64 = u64::MAX;

    pub(crate) fn random() -> Result<Self> {
        Ok(Self(u64::from_ne_bytes(uct_core::os::random()?).clamp(1, Self::NO_ACCESS - 1)))
    }

    #[inline]
    pub(super) fn read(reader: &mut Reader<'_>) -> uct_core::Result<Self> {
        match reader.u64()? {
            0 | Self::NO_ACCESS => Err(reader.malformed("names an impossible context")),
            bits => Ok(Self(bits)),
        }
    }

    #[inline]
    pub(crate) fn bits(self) -> u64 {
        self.0
    }
}

/// Tells one worker from every other, anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct WorkerId(u64);

impl WorkerId {
    pub(crate) fn random() -> Result<Self> {
        Ok(Self(u64::from_ne_bytes(uct_core::os::random()?)))
    }
}

/// Linux's longest host name. Shorter ones are padded, since programs count on like hosts to have addresses
/// of one length.
const HOST_LEN: usize = 64;

pub(crate) struct Address<'a> {
    pub(crate) context: ContextId,
    pub(crate) worker: WorkerId,
    /// The longest message that the worker takes whole.
    pub(crate) max_message: usize,
    /// For people: where the worker runs, by its own word.
    pub(crate) process: u32,
    pub(crate) host: &'a [u8],
    pub(crate) entries: Vec<Entry<'a>>,
}

impl<'a> Address<'a> {
    pub(crate) fn pack(&self) -> Result<Vec<u8>> {
        let words = [self.context.bits(), self.worker.0, self.max_message as u64];
        let mut body = words.map(u64::to_le_bytes).concat();
        body.extend(self.process.to_le_bytes());
        body.extend(self.host.iter().chain(iter::repeat(&0)).take(HOST_LEN));
        Entry::write_all(&self.entries, &mut body);
        envelope::seal(Kind::Address, &body)
    }

    pub(crate) fn unpack(bytes: &'a [u8]) -> Result<Self> {
        let mut reader = envelope::open(Kind::Address, bytes)?;
        let (context, worker) = (ContextId::read(&mut reader)?, WorkerId(reader.u64()?));
        let (max_message, process) = (reader.u64()? as usize, reader.u32()?);
        let host = reader.bytes(HOST_LEN)?.split(|&byte| byte == 0).next().unwrap_or_default();
        Ok(Self { context, worker, max_message, process, host, entries: Entry::read_all(reader)? })
    }

    /// How errors and snapshots name the worker.
    pub(crate) fn name(&self) -> String {
        format!("process {} on {}", self.process, self.host.escape_ascii())
    }
}

/// A packed address that has been checked, with what is needed of it most.
#[derive(Clone)]
pub(crate) struct Identity {
    pub(crate) packed: Arc<[u8]>,
    pub(crate) context: ContextId,
    pub(crate) worker: WorkerId,
    pub(crate) max_message: usize,
}

impl Identity {
    pub(crate) fn new(packed: &[u8]) -> Result<Self> {
        let Address { context, worker, max_message, .. } = Address::unpack(packed)?;
        Ok(Self { packed: packed.into(), context, worker, max_message })
    }

    pub(crate) fn address(&self) -> Result<Address<'_>> {
        Address::unpack(&self.packed)
    }

    pub(crate) fn name(&self) -> String {
        self.address().map(|address| address.name()).unwrap_or_default()
    }
}

/// What makes two endpoints of two workers a pair. Both ends use the same value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pairing {
    /// Each is its worker's nth to the other.
    Nth(u64),
    /// One was made to expect the other, which was given this ticket.
    Ticket(u64),
    /// The endpoint is the core's own, and pairs with none.
    None,
}

/// The first thing that a connection carries from the side that dialled.
pub(crate) struct Hello {
    pub(crate) pairing: Pairing,
    pub(crate) identity: Identity,
}

impl Hello {
    const PREFIX: usize = 9;
    pub(crate) const MAX_LEN: usize = Self::PREFIX + u16::MAX as usize;

    pub(crate) fn pack(pairing: Pairing, address: &[u8]) -> Vec<u8> {
        let (kind, number) = match pairing {
            Pairing::Nth(number) => (0, number),
            Pairing::Ticket(number) => (1, number),
            Pairing::None => (2, 0),
        };
        [&[kind][..], &number.to_le_bytes(), address].concat()
    }

    pub(crate) fn unpack(bytes: &[u8]) -> Option<Self> {
        let ([kind, number @ ..], address) = bytes.split_first_chunk::<{ Self::PREFIX }>()?;
        let number = u64::from_le_bytes(*number);
        let pairings = [Pairing::Nth(number), Pairing::Ticket(number), Pairing::None];
        let pairing = *pairings.get(usize::from(*kind))?;
        Some(Self { pairing, identity: Identity::new(address).ok()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_one_length_whatever_its_host_is_called() {
        let lens = [&b""[..], b"node9", b"node10", &[b'n'; HOST_LEN]].map(|host| {
            let (context, worker) = (ContextId(1), WorkerId(2));
            let address =
                Address { context, worker, max_message: 3, process: 4, host, entries: Vec::new() };
            let packed = address.pack().unwrap();
            assert_eq!(Address::unpack(&packed).unwrap().host, host);
            packed.len()
        });
        assert_eq!(lens, [lens[0]; 4]);
    }
}
