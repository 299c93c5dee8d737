//! Everything that crosses between processes: addresses, keys, handshakes and message frames.
//!
//! Numbers are little-endian, and each format starts with [`VERSION`].

use std::{fmt, net::Ipv6Addr};

use uct_core::{Error, ErrorKind, Header, Reader, Result, Rights, View};

use crate::{ibv::Remote, sys};

const VERSION: u8 = 4;

/// The longest datagram: the smallest MTU there is.
pub(crate) const MAX_DATAGRAM: usize = 256;
/// The longest text in a refusal.
const MAX_REASON: usize = 200;
/// Queue pair and packet numbers have 24 bits.
pub(crate) const NUMBER_MASK: u32 = 0xff_ffff;
/// The largest window. A sender keeps a bit for each message in flight.
const MAX_WINDOW: u16 = 63;
/// The bytes in front of a message's payload.
pub(crate) const HEADER: usize = 16;

/// Appends numbers to a vector.
macro_rules! put {
    ($out:expr, $($number:expr),+) => {{ $($out.extend_from_slice(&$number.to_le_bytes());)+ }};
}

/// Reads a byte that indexes `all`, the variants of an enum in the order of their discriminants.
fn choice<T: Copy>(reader: &mut Reader<'_>, all: &[T], problem: &str) -> Result<T> {
    let index = usize::from(reader.u8()?);
    all.get(index).copied().ok_or_else(|| reader.malformed(problem))
}

fn flag(reader: &mut Reader<'_>) -> Result<bool> {
    choice(reader, &[false, true], "has a flag that is neither on nor off")
}

fn number(reader: &mut Reader<'_>) -> Result<u32> {
    let number = reader.u32()?;
    if number <= NUMBER_MASK {
        Ok(number)
    } else {
        Err(reader.malformed("has a number over 24 bits"))
    }
}

/// What a port's packets look like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fabric {
    InfiniBand,
    /// InfiniBand on a port, usually a virtual one, that needs global routing headers.
    InfiniBandGlobal,
    RoceV1,
    RoceV2,
}

/// Where a port is on its fabric.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PortAddress {
    pub(crate) fabric: Fabric,
    pub(crate) gid: Ipv6Addr,
    pub(crate) lid: u16,
    pub(crate) partition: u16,
}

impl PortAddress {
    /// The kind of network. Only ports of the same kind can talk.
    pub(crate) fn network(&self) -> &'static str {
        match self.fabric {
            Fabric::InfiniBand | Fabric::InfiniBandGlobal => "InfiniBand",
            Fabric::RoceV1 => "RoCE v1",
            Fabric::RoceV2 if self.gid.to_ipv4_mapped().is_some() => "RoCE v2 over IPv4",
            Fabric::RoceV2 if self.gid.is_unicast_link_local() => "RoCE v2 over link-local IPv6",
            Fabric::RoceV2 => "RoCE v2 over IPv6",
        }
    }

    pub(crate) fn is_infiniband(&self) -> bool {
        matches!(self.fabric, Fabric::InfiniBand | Fabric::InfiniBandGlobal)
    }
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_infiniband() {
            write!(f, "LID {}", self.lid)
        } else {
            self.gid.to_canonical().fmt(f)
        }
    }
}

/// A domain's datagram queue pair, where it takes handshakes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Contact {
    pub(crate) address: PortAddress,
    pub(crate) number: u32,
}

impl Contact {
    fn write(&self, out: &mut Vec<u8>) {
        let address = &self.address;
        put!(
            out,
            address.fabric as u8,
            address.gid.to_bits(),
            address.lid,
            address.partition,
            self.number
        );
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        use Fabric::*;
        let all = [InfiniBand, InfiniBandGlobal, RoceV1, RoceV2];
        let address = PortAddress {
            fabric: choice(reader, &all, "names an unknown fabric")?,
            gid: Ipv6Addr::from_bits(u128::from_le_bytes(reader.array()?)),
            lid: reader.u16()?,
            partition: reader.u16()?,
        };
        Ok(Self { address, number: number(reader)? })
    }
}

/// A worker's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) contact: Contact,
    /// Random, so that a later process that gets the same queue pair number isn't mistaken for it.
    pub(crate) worker: u64,
    /// A hash of the port's name, and its rate. They only guide the pairing of ports.
    pub(crate) name: u32,
    pub(crate) gigabits: u16,
}

impl Address {
    pub(crate) fn pack(&self) -> Vec<u8> {
        let mut out = vec![VERSION];
        self.contact.write(&mut out);
        put!(out, self.worker, self.name, self.gigabits);
        out
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes, "rc address");
        reader.version(VERSION)?;
        let address = Self {
            contact: Contact::read(&mut reader)?,
            worker: reader.u64()?,
            name: reader.u32()?,
            gigabits: reader.u16()?,
        };
        reader.finish().map(|()| address)
    }
}

/// The key of a registered region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub(crate) start: Remote,
    pub(crate) len: u64,
    pub(crate) rights: Rights,
}

impl Key {
    pub(crate) fn pack(&self) -> Vec<u8> {
        let mut out = vec![VERSION];
        // What differs between ports comes last, so that a packed key has the rest only once.
        put!(out, self.start.address, self.len, self.rights.bits(), self.start.key);
        out
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes, "rc key");
        reader.version(VERSION)?;
        let (address, len, rights) =
            (reader.u64()?, reader.u64()?, Rights::from_bits(reader.u8()?));
        let start = Remote { address, key: reader.u32()? };
        let rights = rights.ok_or_else(|| reader.malformed("has unknown rights"))?;
        if start.address.checked_add(len).is_none() {
            return Err(reader.malformed("names memory past the end of the address space"));
        }
        reader.finish().map(|()| Self { start, len, rights })
    }
}

/// What one end of a connection tells the other about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PairInfo {
    /// Its queue pair.
    pub(crate) number: u32,
    pub(crate) first_packet: u32,
    /// One of the `IBV_MTU_` codes.
    pub(crate) mtu: u8,
    /// How many reads and atomics it serves at once.
    pub(crate) reads: u8,
    /// How many messages it takes before it must grant more.
    pub(crate) window: u16,
    pub(crate) may_reorder_writes: bool,
    /// Bytes that can always be read, for flushes and probes.
    pub(crate) flush_word: Remote,
}

impl PairInfo {
    fn write(&self, out: &mut Vec<u8>) {
        put!(out, self.number, self.first_packet, self.mtu, self.reads, self.window);
        put!(out, u8::from(self.may_reorder_writes), self.flush_word.address, self.flush_word.key);
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let info = Self {
            number: number(reader)?,
            first_packet: number(reader)?,
            mtu: reader.u8()?,
            reads: reader.u8()?,
            window: reader.u16()?,
            may_reorder_writes: flag(reader)?,
            flush_word: Remote { address: reader.u64()?, key: reader.u32()? },
        };
        let known_mtu = (sys::IBV_MTU_256..=sys::IBV_MTU_4096).contains(&info.mtu.into());
        if known_mtu && info.reads > 0 && (1..=MAX_WINDOW).contains(&info.window) {
            Ok(info)
        } else {
            Err(reader.malformed("has impossible terms"))
        }
    }
}

/// The end of a queue pair that one has: the origin asked for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Origin,
    Target,
}

impl Role {
    pub(crate) fn other(self) -> Self {
        if self == Self::Origin { Self::Target } else { Self::Origin }
    }
}

/// Why a peer hung up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HangupReason {
    /// It let go of a connection on which it never sent a message, so none waits at the other end.
    Unused,
    /// It let go of the connection, and wants no more of its messages run.
    Abandoned,
    /// Its queue pair failed.
    Failed,
    /// Its worker shut down.
    Closed,
    /// It let go of the connection, and the messages that have arrived are still to be run.
    Finished,
    /// As `Abandoned`, but the queue pair goes on for the other direction, and an end frame follows.
    Cancelled,
}

/// A request for a new queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request {
    pub(crate) session: u64,
    pub(crate) from: Contact,
    /// The ids of the two workers.
    pub(crate) origin: u64,
    pub(crate) target: u64,
    pub(crate) info: PairInfo,
}

/// A step of the handshake. `session` is a random number that names the queue pair.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Datagram {
    Request(Request),
    /// The request has been heard, and waits its turn.
    Busy {
        session: u64,
    },
    /// The target asks to use the queue pair for a connection of its own, the other way.
    Join {
        session: u64,
        from: Contact,
    },
    Joined {
        session: u64,
        allowed: bool,
    },
    Accept {
        session: u64,
        info: PairInfo,
    },
    Refuse {
        session: u64,
        reason: String,
    },
    Hangup {
        session: u64,
        to: Role,
        why: HangupReason,
    },
}

impl Datagram {
    pub(crate) fn pack(&self) -> Vec<u8> {
        let mut out = vec![VERSION];
        match self {
            Self::Request(Request { session, from, origin, target, info }) => {
                put!(out, 0u8, session, origin, target);
                from.write(&mut out);
                info.write(&mut out);
            }
            Self::Accept { session, info } => {
                put!(out, 1u8, session);
                info.write(&mut out);
            }
            Self::Refuse { session, reason } => {
                let reason = &reason[..reason.floor_char_boundary(MAX_REASON)];
                put!(out, 2u8, session, reason.len() as u8);
                out.extend_from_slice(reason.as_bytes());
            }
            Self::Hangup { session, to, why } => put!(out, 3u8, session, *to as u8, *why as u8),
            Self::Busy { session } => put!(out, 4u8, session),
            Self::Join { session, from } => {
                put!(out, 5u8, session);
                from.write(&mut out);
            }
            Self::Joined { session, allowed } => put!(out, 6u8, session, u8::from(*allowed)),
        }
        out
    }

    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let mut outer = Reader::new(bytes, "rc handshake");
        let reader = &mut outer;
        reader.version(VERSION)?;
        let (kind, session) = (reader.u8()?, reader.u64()?);
        let datagram = match kind {
            0 => {
                let (origin, target, from) = (reader.u64()?, reader.u64()?, Contact::read(reader)?);
                Self::Request(Request {
                    session,
                    from,
                    origin,
                    target,
                    info: PairInfo::read(reader)?,
                })
            }
            1 => Self::Accept { session, info: PairInfo::read(reader)? },
            2 => {
                let len = usize::from(reader.u8()?);
                let text = str::from_utf8(reader.bytes(len)?).ok().filter(|_| len <= MAX_REASON);
                let text = text.ok_or_else(|| reader.malformed("has a damaged text"))?;
                Self::Refuse { session, reason: text.replace(char::is_control, " ") }
            }
            3 => {
                use HangupReason::*;
                let to = choice(reader, &[Role::Origin, Role::Target], "names an unknown role")?;
                let why = choice(
                    reader,
                    &[Unused, Abandoned, Failed, Closed, Finished, Cancelled],
                    "has no reason",
                )?;
                Self::Hangup { session, to, why }
            }
            4 => Self::Busy { session },
            5 => Self::Join { session, from: Contact::read(reader)? },
            6 => Self::Joined { session, allowed: flag(reader)? },
            _ => return Err(reader.malformed("is of an unknown kind")),
        };
        outer.finish().map(|()| datagram)
    }
}

/// One of the two connections that a queue pair can carry, as one end sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Outgoing,
    Incoming,
}

/// What a send on a queue pair carries. Its kind and a grant of credits are its immediate word.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Frame<'a> {
    /// A message on the sender's outgoing connection, or a reply on its incoming one. Only this kind
    /// takes a credit.
    Message(Direction, Header, View<'a>),
    /// Nothing but the credits.
    Grant,
    /// The sender is done with its outgoing connection.
    End,
    /// The worker is shutting down, and this is its last frame.
    Close,
    /// The sender has dropped the receiver's connection, and keeps its own.
    Evicted,
}

impl<'a> Frame<'a> {
    #[inline]
    pub(crate) fn immediate(&self, credits: u16) -> u32 {
        let kind = match self {
            Self::Message(direction, ..) => *direction as u32,
            Self::Grant => 2,
            Self::End => 3,
            Self::Close => 4,
            Self::Evicted => 5,
        };
        u32::from(VERSION) << 24 | kind << 16 | u32::from(credits)
    }

    #[inline]
    pub(crate) fn pack_header(header: Header) -> [u8; HEADER] {
        (u128::from(header.arg) << 64 | u128::from(header.tag)).to_le_bytes()
    }

    /// The frame, and the credits that it grants.
    #[inline]
    pub(crate) fn parse(immediate: Option<u32>, bytes: View<'a>) -> Result<(Self, u16)> {
        let word = immediate.unwrap_or(0);
        let [version, kind, ..] = word.to_be_bytes();
        let frame = match (version, kind, bytes.chunk(0, HEADER).to_array()) {
            (VERSION, 0 | 1, Some(header)) => {
                let direction = if kind == 0 { Direction::Outgoing } else { Direction::Incoming };
                let both = u128::from_le_bytes(header);
                let header = Header { tag: both as u64, arg: (both >> 64) as u64 };
                Self::Message(direction, header, bytes.chunk(HEADER, usize::MAX))
            }
            (VERSION, 2, _) if bytes.is_empty() => Self::Grant,
            (VERSION, 3, _) if bytes.is_empty() => Self::End,
            (VERSION, 4, _) if bytes.is_empty() => Self::Close,
            (VERSION, 5, _) if bytes.is_empty() => Self::Evicted,
            _ => {
                let len = bytes.len();
                let problem = format!("a frame of version {version}, kind {kind} and {len} bytes");
                return Err(Error::new(ErrorKind::Protocol, problem));
            }
        };
        Ok((frame, word as u16))
    }
}

#[cfg(test)]
mod tests;
