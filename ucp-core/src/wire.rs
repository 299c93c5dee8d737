//! The messages of software RMA, and their replies.
//!
//! A header's `tag` holds, from the lowest bit: the kind (3 bits), two flags, an atomic's operation
//! (7 bits), and the subject (52 bits). Messages are numbered from 1 by their place in the
//! connection, so the number never travels with them.

use uct_core::{Atomic, AtomicKind, ErrorKind, Header, View, Width};

use crate::Error;

/// A get of at most this many bytes is read when it arrives. A longer one is *open*: it is read as
/// its reply goes out, so later messages can overtake it.
pub(crate) const SNAPSHOT_LEN: usize = 64;
/// The gets and fetching atomics that may await replies on one connection.
pub(crate) const REPLY_WINDOW: usize = 256;
/// A public message may start while those not yet handled cost less than this.
pub(crate) const MESSAGE_WINDOW: u64 = 1 << 20;
/// The longest header of a public message.
pub(crate) const MAX_HEADER: usize = 8 << 10;
/// The longest run of [`PackedPut`]s in one message.
pub(crate) const MAX_PACKED: usize = 1 << 10;
/// From this size on, a transfer's pieces are copied past the cache.
pub(crate) const STREAM_FROM: usize = uct_core::ViewMut::STREAM_FROM;

/// What a public message of `len` bytes takes from [`MESSAGE_WINDOW`].
pub(crate) fn message_cost(len: usize) -> u64 {
    (len as u64).saturating_add(256)
}

const KIND_MASK: u64 = 7;
const WANTS_ACK: u64 = 1 << 3;
const STREAMING: u64 = 1 << 4;
const OPERATION_SHIFT: u32 = 5;
const WIDE: u64 = 1 << 10;
const FETCH: u64 = 1 << 11;
const SUBJECT_SHIFT: u32 = 12;

const PUT: u64 = 0;
const GET: u64 = 1;
const ATOMIC: u64 = 2;
const NUDGE: u64 = 3;
const PIECE: u64 = 4;
const PUTS: u64 = 5;

const DATA: u64 = 0;
const ACK: u64 = 1;
const REFUSED: u64 = 2;
const CREDIT: u64 = 3;

/// A slot of its context's region table, and a serial number that tells the slot's tenants apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RegionId(u64);

impl RegionId {
    pub(crate) const SLOTS: usize = 1 << 22;
    /// Equal to none that a key or a message can name.
    pub(crate) const NONE: Self = Self(u64::MAX);
    const MASK: u64 = u64::MAX >> SUBJECT_SHIFT;

    pub(crate) fn new(slot: usize, serial: u64) -> Self {
        Self((serial.wrapping_mul(Self::SLOTS as u64) | slot as u64) & Self::MASK)
    }

    pub(crate) fn from_bits(bits: u64) -> Option<Self> {
        (bits <= Self::MASK).then_some(Self(bits))
    }

    pub(crate) fn bits(self) -> u64 {
        self.0
    }

    #[inline]
    pub(crate) fn slot(self) -> usize {
        self.0 as usize % Self::SLOTS
    }
}

/// What every piece of a public message says about the whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Label {
    /// The handler's id; `None` for the sender's address, which precedes its first message.
    pub(crate) handler: Option<u16>,
    pub(crate) header_len: u16,
    /// The length of header and data together.
    pub(crate) len: usize,
}

/// A message from origin to target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Command {
    /// The payload is the data.
    Put {
        region: RegionId,
        offset: usize,
        streaming: bool,
    },
    Get {
        region: RegionId,
        offset: usize,
        len: usize,
    },
    Atomic {
        region: RegionId,
        offset: usize,
        atomic: Atomic,
        fetch: bool,
    },
    /// The payload is a run of [`PackedPut`]s.
    Puts {
        region: RegionId,
    },
    /// Does nothing but carry a request for an acknowledgement.
    Nudge,
    /// The payload is the next bytes of a public message.
    Piece(Label),
}

/// One of the puts that share a message: a word of offset and length, then the data, padded to words.
#[derive(Clone, Copy)]
pub(crate) struct PackedPut {
    pub(crate) offset: usize,
    pub(crate) len: usize,
}

impl PackedPut {
    pub(crate) const HEADER: usize = 8;

    #[inline(always)]
    pub(crate) fn new(offset: usize, len: usize) -> Option<Self> {
        (offset >> 56 == 0 && len >> 8 == 0).then_some(Self { offset, len })
    }

    #[inline(always)]
    pub(crate) fn from_header(header: [u8; Self::HEADER]) -> Self {
        let word = usize::from_le_bytes(header);
        Self { offset: word >> 8, len: word & 0xff }
    }

    #[inline(always)]
    pub(crate) fn header(self) -> [u8; Self::HEADER] {
        (self.offset << 8 | self.len).to_le_bytes()
    }

    /// The bytes that it takes in its message.
    #[inline(always)]
    pub(crate) fn size(self) -> usize {
        Self::HEADER + ((self.len + 7) & !7)
    }
}

/// The payload of a command that carries no data.
#[derive(Default)]
pub(crate) struct Operands {
    words: [[u8; 8]; 2],
    count: usize,
}

impl Operands {
    #[inline]
    pub(crate) fn view(&self) -> View<'_> {
        self.words[..self.count].as_flattened().into()
    }
}

impl Command {
    #[inline(always)]
    pub(crate) fn header(self, wants_ack: bool) -> Header {
        let flag = |set: bool, bit: u64| if set { bit } else { 0 };
        let (bits, subject, arg) = match self {
            Self::Put { region, offset, streaming } => {
                (PUT | flag(streaming, STREAMING), region.0, offset)
            }
            Self::Get { region, offset, .. } => (GET, region.0, offset),
            Self::Atomic { region, offset, atomic, fetch } => {
                let flags = flag(atomic.width == Width::U64, WIDE) | flag(fetch, FETCH);
                (ATOMIC | (atomic.kind as u64) << OPERATION_SHIFT | flags, region.0, offset)
            }
            Self::Puts { region } => (PUTS, region.0, 0),
            Self::Nudge => (NUDGE, 0, 0),
            Self::Piece(Label { handler, header_len, len }) => {
                let handler = handler.map_or(0, |id| u64::from(id) + 1);
                (PIECE, handler << 16 | u64::from(header_len), len)
            }
        };
        Header {
            tag: bits | flag(wants_ack, WANTS_ACK) | subject << SUBJECT_SHIFT,
            arg: arg as u64,
        }
    }

    /// Whether the payload is the caller's bytes, rather than [`operands`](Self::operands).
    #[inline]
    pub(crate) fn carries_data(self) -> bool {
        matches!(self, Self::Put { .. } | Self::Puts { .. } | Self::Piece(_))
    }

    /// How many of the caller's bytes it puts, gets or sends.
    #[inline]
    pub(crate) fn bytes_moved(self, payload: View<'_>) -> usize {
        match self {
            Self::Get { len, .. } => len,
            Self::Put { .. } | Self::Piece(_) => payload.len(),
            _ => 0,
        }
    }

    /// How many bytes come back.
    #[inline]
    pub(crate) fn reply_len(self) -> usize {
        match self {
            Self::Get { len, .. } => len,
            Self::Atomic { atomic, fetch: true, .. } => atomic.width.bytes(),
            _ => 0,
        }
    }

    #[inline]
    pub(crate) fn operands(self) -> Operands {
        let (words, count) = match self {
            Self::Get { len, .. } => ([len as u64, 0], 1),
            Self::Atomic { atomic, .. } => {
                ([atomic.operand, atomic.compare], if atomic.compare == 0 { 1 } else { 2 })
            }
            _ => return Operands::default(),
        };
        Operands { words: words.map(u64::to_le_bytes), count }
    }

    /// `None` if the message makes no sense.
    #[inline(always)]
    pub(crate) fn decode(header: Header, payload: View<'_>) -> Option<Self> {
        let (tag, offset) = (header.tag, header.arg as usize);
        let subject = tag >> SUBJECT_SHIFT;
        let region = RegionId(subject);
        let word = |index: usize| payload.get(8 * index, 8)?.to_array().map(u64::from_le_bytes);
        Some(match tag & KIND_MASK {
            PUT => Self::Put { region, offset, streaming: tag & STREAMING != 0 },
            GET if payload.len() == 8 => Self::Get { region, offset, len: word(0)? as usize },
            ATOMIC if matches!(payload.len(), 8 | 16) => {
                let kind = *AtomicKind::ALL.get((tag >> OPERATION_SHIFT) as usize % 32)?;
                let width = if tag & WIDE != 0 { Width::U64 } else { Width::U32 };
                let atomic = Atomic::new(kind, width, word(0)?, word(1).unwrap_or(0));
                Self::Atomic { region, offset, atomic, fetch: tag & FETCH != 0 }
            }
            PUTS => Self::Puts { region },
            NUDGE => Self::Nudge,
            PIECE => {
                let handler = (subject >> 16).checked_sub(1).map(u16::try_from).transpose().ok()?;
                Self::Piece(Label { handler, header_len: subject as u16, len: offset })
            }
            _ => return None,
        })
    }

    /// The region of a put with no flags, which is most messages.
    #[inline(always)]
    pub(crate) fn plain_put(header: Header) -> Option<RegionId> {
        (header.tag % (1 << SUBJECT_SHIFT) == PUT).then_some(RegionId(header.tag >> SUBJECT_SHIFT))
    }

    #[inline(always)]
    pub(crate) fn wants_ack(header: Header) -> bool {
        header.tag & WANTS_ACK != 0
    }
}

/// A message from target to origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reply {
    /// The payload is the next bytes that message `number` fetched.
    Data { number: u64 },
    /// The first `count` messages have been applied.
    Ack { count: u64 },
    /// Message `number` was not run, and nothing more will be.
    Refused { number: u64, why: Refusal },
    /// Public messages of this total cost have been handled.
    Credit { handled: u64 },
}

impl Reply {
    #[inline]
    pub(crate) fn header(self) -> Header {
        let (tag, arg) = match self {
            Self::Data { number } => (DATA, number),
            Self::Ack { count } => (ACK, count),
            Self::Refused { number, why } => (REFUSED | (why as u64) << SUBJECT_SHIFT, number),
            Self::Credit { handled } => (CREDIT, handled),
        };
        Header { tag, arg }
    }

    #[inline]
    pub(crate) fn decode(Header { tag, arg }: Header) -> Option<Self> {
        Some(match tag {
            DATA => Self::Data { number: arg },
            ACK => Self::Ack { count: arg },
            CREDIT => Self::Credit { handled: arg },
            _ if tag & KIND_MASK == REFUSED => Self::Refused {
                number: arg,
                why: *Refusal::ALL.get((tag >> SUBJECT_SHIFT) as usize)?,
            },
            _ => return None,
        })
    }
}

/// Why a target refused a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    Revoked,
    OutOfBounds,
    Rights,
    Misaligned,
    AtomicDomain,
    NoHandler,
    NoMemory,
    Nonsense,
}

impl Refusal {
    const ALL: [Self; 8] = [
        Self::Revoked,
        Self::OutOfBounds,
        Self::Rights,
        Self::Misaligned,
        Self::AtomicDomain,
        Self::NoHandler,
        Self::NoMemory,
        Self::Nonsense,
    ];

    pub(crate) fn error(self) -> Error {
        let (kind, reason) = match self {
            Self::Revoked => (ErrorKind::Revoked, "its region has been unregistered"),
            Self::OutOfBounds => (ErrorKind::OutOfBounds, "it runs past its region"),
            Self::Rights => (ErrorKind::PermissionDenied, "its region's rights forbid it"),
            Self::Misaligned => (ErrorKind::Misaligned, "its word isn't aligned"),
            Self::AtomicDomain => (ErrorKind::Unsupported, "its region's atomics run on a device"),
            Self::NoHandler => (ErrorKind::Unsupported, "no handler is set for its message id"),
            Self::NoMemory => (ErrorKind::OutOfResources, "there is no memory to receive it"),
            Self::Nonsense => (ErrorKind::Protocol, "it was damaged, or broke the protocol"),
        };
        Error::new(kind, format!("the target refused an operation: {reason}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_and_replies_survive_the_wire() {
        let (region, offset) = (RegionId::new(RegionId::SLOTS - 1, u64::MAX), usize::MAX - 1);
        let mut commands = vec![
            Command::Put { region, offset, streaming: true },
            Command::Get { region, offset, len: 5 << 30 },
            Command::Nudge,
            Command::Puts { region },
            Command::Piece(Label { handler: None, header_len: 0, len: 70 }),
            Command::Piece(Label { handler: Some(u16::MAX), header_len: 8192, len: 5 << 30 }),
        ];
        for &kind in AtomicKind::ALL {
            for (width, compare, fetch) in [(Width::U32, 0, true), (Width::U64, u64::MAX, false)] {
                let atomic = Atomic::new(kind, width, u64::MAX, compare);
                commands.push(Command::Atomic { region, offset, atomic, fetch });
            }
        }
        for (command, wants_ack) in commands.iter().flat_map(|&c| [(c, false), (c, true)]) {
            let header = command.header(wants_ack);
            assert_eq!(Command::decode(header, command.operands().view()), Some(command));
            assert_eq!(Command::wants_ack(header), wants_ack);
        }
        let refusals = Refusal::ALL.map(|why| Reply::Refused { number: 3, why });
        let others =
            [Reply::Data { number: 1 }, Reply::Ack { count: 2 }, Reply::Credit { handled: 9 }];
        for reply in refusals.into_iter().chain(others) {
            assert_eq!(Reply::decode(reply.header()), Some(reply));
        }
    }
}
