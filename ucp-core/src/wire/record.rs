//! Records: everything that one worker's CPU asks of another's, and the answers.
//!
//! A record is a word and a payload, padded to [`RECORD_ALIGN`]. The word holds, from the lowest bit:
//! [`RECORD_MARK`], the kind (5 bits), flags (5 bits), the payload's length (13 bits) and an argument
//! (40 bits). A longer payload is [shelved](Shelved) where the transport can do that, and otherwise
//! travels *out of line*, as a message of the transport's with the same head.
//! Numbers in a payload are little-endian words.
//!
//! A *position* in one direction of a connection counts each byte of the records before it, and one for
//! each message out of line. Acknowledgements are positions.

use uct_core::{
    Atomic, AtomicKind, ErrorKind, Header, RECORD_ALIGN, RECORD_MARK, Shelf, View, Width,
};

use crate::error::Error;

/// The size of a record's first word.
pub(crate) const HEAD_LEN: usize = 8;
/// The largest record.
pub(crate) const MAX_RECORD: usize = 8 << 10;
/// The largest argument of a record that isn't shelved or out of line.
pub(crate) const MAX_ARG: u64 = u64::MAX >> ARG_SHIFT;
/// The most bytes of records in one [`Kind::Batch`]. With its framing it fills three of TCP's largest packets.
pub(crate) const MAX_BATCH: usize = 190 << 10;
/// A get of at most this many bytes is read when it arrives. A longer one, and any behind it, is
/// *open*: it is read as its reply goes out, so later writes can overtake it.
pub(crate) const SNAPSHOT_LEN: usize = 1 << 10;
/// The bytes of longer gets that may ask to be read at once as well, and await their replies.
pub(crate) const SNAPSHOT_QUOTA: usize = 1 << 20;
/// The gets and fetches that may await replies on one connection.
pub(crate) const REPLY_WINDOW: usize = 1 << 10;
/// The offers that may await an answer on one connection.
pub(crate) const MAX_OFFERS: usize = 1 << 22;
/// The longest header of an active message.
pub(crate) const MAX_HEADER: usize = 8 << 10;
/// From this size on, a transfer's pieces are copied past the cache.
pub(crate) const STREAM_FROM: usize = uct_core::ViewMut::STREAM_FROM;

const KIND_SHIFT: u32 = 1;
const FLAGS_SHIFT: u32 = 6;
const LEN_SHIFT: u32 = 11;
const ARG_SHIFT: u32 = 24;

/// Defines an enum that travels as its variant's number.
macro_rules! wire_enum {
    ($(#[$enum_doc:meta])* enum $enum:ident { $($(#[$doc:meta])* $name:ident,)* }) => {
        $(#[$enum_doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum $enum {
            $($(#[$doc])* $name,)*
        }

        impl $enum {
            #[inline(always)]
            fn from_bits(bits: u64) -> Option<Self> {
                $(if bits == Self::$name as u64 { return Some(Self::$name) })*
                None
            }
        }
    };
}

wire_enum! {
    enum Kind {
        /// Writes the payload at offset `arg`.
        Put,
        /// Reads at offset `arg`. Payload: the length.
        Get,
        /// At offset `arg`. Payload: the operand, and the value to compare with unless that is zero.
        Atomic,
        /// Payload: the id of the region that later records mean.
        Region,
        /// Combines the payload's numbers with those at offset `arg`. The flags say how.
        Reduce,
        /// The same for one number, whose old value comes back.
        FetchReduce,
        /// A whole active message. `arg`: its id and its header's length. Payload: the header, padded, then
        /// the data.
        Message,
        /// A whole tagged message. Payload: the tag, then the data.
        Tag,
        /// The same, which is answered as an offer once it is matched. `arg`: that offer's id. The tag is padded.
        Synchronous,
        /// Starts a message in pieces. Payload: the length and the tag.
        Open,
        /// The next bytes of the message that is open.
        More,
        /// The next bytes of the pair's byte stream.
        Bytes,
        /// A piece of a [`Hello`](super::Hello), of which `arg` more bytes follow.
        Hello,
        /// Asks for an `Ack`. This and the kinds below count even after a refusal.
        Ask,
        /// The next bytes that the oldest get or fetch brings back.
        Data,
        /// Payload: the position that has been applied.
        Ack,
        /// Payload: the position of a record that was not run. No later operation will be. Flags: why.
        Refused,
        /// Payload: the total cost that the sender may count as paid.
        Credit,
        /// Takes an offer by copy. Payload: its id, and how many of its first bytes a device has read.
        Pull,
        /// The next bytes of the oldest offer that was pulled.
        Bulk,
        /// Ends an offer with no copy. Payload: its id, and a code that is zero for success.
        /// With a call's number for the id, it refuses that call.
        Done,
        /// The sender's endpoint has ended, and its offers are void.
        Goodbye,
        /// Out of line only: the payload is records.
        Batch,
        /// Stands for a record whose payload lies on the transport's shelf. See [`Shelved`].
        Shelved,
    }
}

impl Kind {
    /// Its place in a set of kinds.
    pub(crate) const fn bit(self) -> u64 {
        1 << (RECORD_MARK | (self as u64) << KIND_SHIFT)
    }

    /// Whether a refusal stops it.
    #[inline(always)]
    pub(crate) fn is_operation(self) -> bool {
        (self as u8) < Self::Ask as u8
    }

    /// Whether its payload can be taken piece by piece.
    #[inline(always)]
    pub(crate) fn is_splittable(self) -> bool {
        matches!(self, Self::Put | Self::More | Self::Bytes | Self::Data | Self::Bulk)
    }
}

/// The flags of each kind.
pub(crate) mod flag {
    /// `Put`: a piece of a transfer that is too large for the cache.
    pub(crate) const STREAMING: u8 = 1;
    /// `Get`: it is read when it arrives, though it is long.
    pub(crate) const SNAPSHOT: u8 = 1;
    /// `Atomic`, above its kind.
    pub(crate) const WIDE: u8 = 1 << 3;
    pub(crate) const FETCH: u8 = 1 << 4;
    /// `Open`: the data describe an offer.
    pub(crate) const OFFER: u8 = 1;
    /// `Message` and `Open`: the sender may expect a reply.
    pub(crate) const REPLY: u8 = 1 << 1;
    /// `Open`: the message is tagged.
    pub(crate) const TAGGED: u8 = 1 << 2;
    /// `Open`: the active message is a call, or the response to one, whose number is the tag.
    pub(crate) const CALL: u8 = 1 << 3;
    pub(crate) const RESPONSE: u8 = 1 << 4;
    /// `Pull`: a device is reading the offer, and another pull will follow.
    pub(crate) const READING: u8 = 1;
    /// `Tag`: the payload is only the data.
    pub(crate) const TAG_IN_ARG: u8 = 1;
    /// `Bytes`: the stream ends here.
    pub(crate) const END: u8 = 1;
    /// `Credit`: for tagged messages, or for the stream. With neither, it is for active messages.
    pub(crate) const STORED: u8 = 1;
    pub(crate) const STREAM: u8 = 1 << 2;
    /// `Credit`: no more will come until the receiver has room.
    pub(crate) const FULL: u8 = 1 << 1;
    /// `Goodbye`: the whole worker is leaving.
    pub(crate) const LEAVING: u8 = 1;
    /// `Goodbye`: bytes of the stream stay behind.
    pub(crate) const CUT: u8 = 1 << 1;
}

/// All of a record but its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Head {
    pub(crate) kind: Kind,
    pub(crate) flags: u8,
    pub(crate) arg: u64,
}

/// The bytes that a record with this much payload takes.
#[inline(always)]
pub(crate) const fn record_size(len: usize) -> usize {
    (HEAD_LEN + len + RECORD_ALIGN - 1) & !(RECORD_ALIGN - 1)
}

/// The word at `index` of a payload.
#[inline(always)]
pub(crate) fn word_at(payload: View<'_>, index: usize) -> Option<u64> {
    payload.get(8 * index, 8)?.to_array().map(u64::from_le_bytes)
}

/// What follows the first `size` bytes, if those are all there.
#[inline(always)]
pub(crate) fn skip(records: View<'_>, size: usize) -> Option<View<'_>> {
    records.get(size, records.len().checked_sub(size)?)
}

/// The payload of the record that starts with `word`, and what follows that; if it is all there.
#[inline(always)]
pub(crate) fn split_record(word: u64, records: View<'_>) -> Option<(View<'_>, View<'_>)> {
    let len = Head::len_of(word);
    let rest = skip(records, record_size(len))?;
    Some((records.get(HEAD_LEN, len)?, rest))
}

impl Head {
    #[inline(always)]
    pub(crate) const fn new(kind: Kind, flags: u8, arg: u64) -> Self {
        Self { kind, flags, arg }
    }

    #[inline(always)]
    pub(crate) const fn bare(kind: Kind) -> Self {
        Self::new(kind, 0, 0)
    }

    #[inline(always)]
    pub(crate) fn has(self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    fn low_bits(self) -> u64 {
        RECORD_MARK | (self.kind as u64) << KIND_SHIFT | u64::from(self.flags) << FLAGS_SHIFT
    }

    /// A record's first word.
    #[inline(always)]
    pub(crate) fn word(self, len: usize) -> u64 {
        debug_assert!(self.arg <= MAX_ARG && record_size(len) <= MAX_RECORD);
        self.low_bits() | (len as u64) << LEN_SHIFT | self.arg << ARG_SHIFT
    }

    /// The payload's length, by a record's first word.
    #[inline(always)]
    pub(crate) fn len_of(word: u64) -> usize {
        (word >> LEN_SHIFT) as usize % (1 << (ARG_SHIFT - LEN_SHIFT))
    }

    #[inline(always)]
    pub(crate) fn from_word(word: u64) -> Option<Self> {
        Self::from_header(Header { tag: word, arg: Self::arg_of(word) })
    }

    /// Whether a record starts with the word, and is of that kind.
    #[inline(always)]
    pub(crate) fn is(word: u64, kind: Kind) -> bool {
        word % (1 << FLAGS_SHIFT) == Self::bare(kind).low_bits()
    }

    /// The same for any of a set of [bits](Kind::bit).
    #[inline(always)]
    pub(crate) fn is_of(word: u64, kinds: u64) -> bool {
        let low = word % (1 << FLAGS_SHIFT);
        if kinds.is_power_of_two() { low == kinds.ilog2().into() } else { kinds >> low & 1 != 0 }
    }

    #[inline(always)]
    pub(crate) fn flags_of(word: u64) -> u8 {
        (word >> FLAGS_SHIFT) as u8 % 32
    }

    #[inline(always)]
    pub(crate) fn arg_of(word: u64) -> u64 {
        word >> ARG_SHIFT
    }

    /// The head of a message out of line.
    #[inline]
    pub(crate) fn header(self) -> Header {
        Header { tag: self.low_bits(), arg: self.arg }
    }

    #[inline(always)]
    pub(crate) fn from_header(Header { tag, arg }: Header) -> Option<Self> {
        let kind = Kind::from_bits((tag >> KIND_SHIFT) % 32).filter(|_| tag & RECORD_MARK != 0)?;
        Some(Self { kind, flags: Self::flags_of(tag), arg })
    }

    #[inline(always)]
    pub(crate) fn atomic(atomic: Atomic, fetch: bool, offset: usize) -> Self {
        let wide = if atomic.width == Width::U64 { flag::WIDE } else { 0 };
        let flags = atomic.kind as u8 | wide | if fetch { flag::FETCH } else { 0 };
        Self::new(Kind::Atomic, flags, offset as u64)
    }

    #[inline(always)]
    pub(crate) fn to_atomic(self, payload: View<'_>) -> Option<Atomic> {
        let kind = *AtomicKind::ALL.get(usize::from(self.flags % flag::WIDE))?;
        let width = if self.has(flag::WIDE) { Width::U64 } else { Width::U32 };
        Some(Atomic::new(kind, width, word_at(payload, 0)?, word_at(payload, 1).unwrap_or(0)))
    }
}

/// A payload on a [`Shelf`], and its head. Its record has that one's flags, and its argument for a payload.
/// The record's own argument holds, from the lowest bit: the kind (5 bits), the length (17) and the place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shelved {
    pub(crate) head: Head,
    pub(crate) place: u32,
    pub(crate) len: usize,
}

impl Shelved {
    pub(crate) const SIZE: usize = record_size(8);
    const LEN_SHIFT: u32 = 5;
    const PLACE_SHIFT: u32 = 22;
    const UNIT: u64 = <dyn Shelf>::ALIGN as u64;

    /// The head and the payload of its record.
    #[inline(always)]
    pub(crate) fn record(self) -> (Head, u64) {
        const { assert!(<dyn Shelf>::CHUNK < 1 << (Self::PLACE_SHIFT - Self::LEN_SHIFT)) };
        const { assert!((<dyn Shelf>::MAX_LEN as u64 - 1) / Self::UNIT <= MAX_ARG >> Self::PLACE_SHIFT) };
        let Self { head, place, len } = self;
        let arg = head.kind as u64
            | (len as u64) << Self::LEN_SHIFT
            | (u64::from(place) / Self::UNIT) << Self::PLACE_SHIFT;
        (Head::new(Kind::Shelved, head.flags, arg), head.arg)
    }

    /// By the two words of its record, if they name a payload within one chunk.
    #[inline(always)]
    pub(crate) fn from_record(first: u64, second: u64) -> Option<Self> {
        let arg = Head::arg_of(first);
        let kind = Kind::from_bits(arg % (1 << Self::LEN_SHIFT))?;
        let place = (arg >> Self::PLACE_SHIFT) * Self::UNIT;
        let len = (arg % (1 << Self::PLACE_SHIFT)) as usize >> Self::LEN_SHIFT;
        let head = Head::new(kind, Head::flags_of(first), second);
        (place as usize % <dyn Shelf>::CHUNK + len <= <dyn Shelf>::CHUNK).then_some(Self {
            head,
            place: place as u32,
            len,
        })
    }
}

/// What an active message says of itself, as the argument of its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MessageHeader {
    pub(crate) id: u16,
    pub(crate) header_len: u16,
}

impl MessageHeader {
    /// The bytes that a header takes in a record. The data behind it are as aligned as it is.
    #[inline(always)]
    pub(crate) fn room_for(header_len: usize) -> usize {
        (header_len + RECORD_ALIGN - 1) & !(RECORD_ALIGN - 1)
    }

    #[inline(always)]
    pub(crate) fn arg(self) -> u64 {
        u64::from(self.id) | u64::from(self.header_len) << 16
    }

    #[inline(always)]
    pub(crate) fn from_arg(arg: u64) -> Self {
        Self { id: arg as u16, header_len: (arg >> 16) as u16 }
    }
}

wire_enum! {
    /// Why a target refused a record.
    enum Refusal {
        Revoked,
        OutOfBounds,
        Rights,
        Misaligned,
        AtomicDomain,
        NoHandler,
        NoMemory,
        Malformed,
        /// A hello's ticket is that of no endpoint.
        Uninvited,
    }
}

impl Refusal {
    pub(crate) fn from_flags(flags: u8) -> Self {
        Self::from_bits(flags.into()).unwrap_or(Self::Malformed)
    }

    pub(crate) fn error(self) -> Error {
        let (kind, reason) = match self {
            Self::Revoked => (ErrorKind::Revoked, "its region has been unregistered"),
            Self::OutOfBounds => (ErrorKind::OutOfBounds, "it runs past its region"),
            Self::Rights => (ErrorKind::PermissionDenied, "its region's rights forbid it"),
            Self::Misaligned => (ErrorKind::Misaligned, "its word isn't aligned"),
            Self::AtomicDomain => (ErrorKind::Unsupported, "its region's atomics run on a device"),
            Self::NoHandler => (ErrorKind::Unsupported, "no handler is set for its message id"),
            Self::NoMemory => (ErrorKind::OutOfResources, "there is no memory to receive it"),
            Self::Uninvited => {
                (ErrorKind::PeerLost, "the endpoint that was accepted for it has gone")
            }
            Self::Malformed => (ErrorKind::Protocol, "it was damaged, or broke the protocol"),
        };
        Error::new(kind, format!("the target refused an operation: {reason}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_head_survives_the_wire_in_line_out_of_it_and_shelved() {
        let kinds: Vec<_> = (0..32).filter_map(Kind::from_bits).collect();
        assert_eq!(kinds.last(), Some(&Kind::Shelved));
        for (kind, flags) in kinds.into_iter().flat_map(|kind| [(kind, 0), (kind, 31)]) {
            let (head, len) = (Head::new(kind, flags, MAX_ARG), MAX_RECORD - HEAD_LEN);
            let word = head.word(len);
            assert_eq!((Head::from_word(word), Head::len_of(word)), (Some(head), len));
            assert!(Head::is(word, kind) && !Head::is(word - RECORD_MARK, kind));
            assert!(Head::is_of(word, kind.bit()) && !Head::is_of(word, !kind.bit()));
            let wide = Head { arg: u64::MAX, ..head };
            assert_eq!(Head::from_header(wide.header()), Some(wide));

            for len in [<dyn Shelf>::ALIGN, <dyn Shelf>::CHUNK] {
                let place = (<dyn Shelf>::MAX_LEN - len) as u32;
                let parsed =
                    |(head, second): (Head, u64)| Shelved::from_record(head.word(8), second);
                let last = Shelved { head: wide, place, len };
                assert_eq!(parsed(last.record()), Some(last));
                assert_eq!(parsed(Shelved { len: len + 1, ..last }.record()), None);
            }
        }
    }

    #[test]
    fn every_atomic_and_refusal_survives_the_wire() {
        for &kind in AtomicKind::ALL {
            for (width, fetch) in [(Width::U32, true), (Width::U64, false)] {
                let atomic = Atomic::new(kind, width, u64::MAX, u64::MAX - 1);
                let payload = [atomic.operand, atomic.compare].map(u64::to_le_bytes);
                let head = Head::atomic(atomic, fetch, 8);
                assert_eq!(head.to_atomic(payload.as_flattened().into()), Some(atomic));
                assert_eq!(head.has(flag::FETCH), fetch);
            }
        }
        assert!((0..9).all(|flags| Refusal::from_flags(flags) as u8 == flags));
    }
}
