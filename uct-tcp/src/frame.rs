//! How messages and replies lie in the stream.
//!
//! A frame is a head and a payload. Every head starts with a little-endian word: 8 bits of kind, 24
//! of payload length, and the low 32 of `arg`. That is all of a short head, which repeats the last
//! `tag`. A long one goes on with `tag` and the whole `arg`. Padding may come before a head.

use uct_core::{Header, View};

/// The largest payload.
pub(crate) const MAX_MESSAGE: usize = 1 << 20;

const SHORT_HEAD: usize = 8;
pub(crate) const LONG_HEAD: usize = 24;

// No kind is zero, nor a letter, so that noise is unlikely to pass for a frame.
const SHORT: u8 = 0xf1;
const LONG: u8 = 0xf2;
const PADDING: u8 = 0xf5;

/// What padding aligns a payload to: a cache line.
const LINE: usize = 64;

/// The last frame from a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum LastFrame {
    /// Its worker shut down.
    Goodbye = 0xf3,
    /// It refuses to go on with this origin.
    Evicted = 0xf4,
}

impl LastFrame {
    pub(crate) fn pack(self) -> [u8; SHORT_HEAD] {
        (self as u64).to_le_bytes()
    }
}

/// What the bytes at the front of a stream are.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Head<'a> {
    /// The head of a payload of `len` bytes, and what follows it.
    Message {
        header: Header,
        len: usize,
        rest: &'a [u8],
    },
    /// Padding, and what follows it.
    Padding(&'a [u8]),
    LastFrame(LastFrame),
    /// Only the start of a head.
    Incomplete,
    Invalid,
}

#[inline(always)]
fn first_word(kind: u8, arg: u64, len: usize) -> u64 {
    arg << 32 | (len as u64) << 8 | u64::from(kind)
}

/// The head of a frame, if a short one will do.
#[inline(always)]
fn short_head(last_tag: u64, header: Header, len: usize) -> Option<[u8; SHORT_HEAD]> {
    (header.tag == last_tag && header.arg >> 32 == 0)
        .then(|| first_word(SHORT, header.arg, len).to_le_bytes())
}

/// Appends a head. `last_tag` is that of the stream's last frame, and zero at its start.
#[inline(always)]
pub(crate) fn pack(bytes: &mut Vec<u8>, last_tag: &mut u64, header: Header, len: usize) {
    if let Some(head) = short_head(*last_tag, header, len) {
        View::from(&head[..]).append_to(bytes);
    } else {
        *last_tag = header.tag;
        let words = [first_word(LONG, header.arg, len), header.tag, header.arg];
        bytes.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
    }
}

/// Appends a head, after so much padding that `payload` would be aligned behind it as it is in memory.
/// The same write has `skipped` bytes of earlier payloads, which aren't among `bytes`.
///
/// The kernel tends to copy a write to the start of a page. Some processors copy at less than half
/// speed when the destination lies a few bytes further into its page than the source, as it would
/// for a page-aligned payload behind a bare head.
pub(crate) fn pack_aligned(
    bytes: &mut Vec<u8>,
    last_tag: &mut u64,
    header: Header,
    payload: View<'_>,
    skipped: usize,
) {
    let start = bytes.len();
    pack(bytes, last_tag, header, payload.len());
    let len = payload.as_ptr().addr().wrapping_sub(skipped + bytes.len() + SHORT_HEAD) % LINE;
    bytes.extend_from_slice(&first_word(PADDING, 0, len).to_le_bytes());
    bytes.resize(bytes.len() + len, 0);
    bytes[start..].rotate_right(SHORT_HEAD + len);
}

#[inline(always)]
pub(crate) fn unpack(bytes: &[u8], last_tag: u64) -> Head<'_> {
    let Some((word, rest)) = next_word(bytes) else { return Head::Incomplete };
    let len = (word as u32 >> 8) as usize;
    match word as u8 {
        _ if len > MAX_MESSAGE => Head::Invalid,
        SHORT => Head::Message { header: Header { tag: last_tag, arg: word >> 32 }, len, rest },
        LONG => {
            let Some((tag, rest)) = next_word(rest) else { return Head::Incomplete };
            let Some((arg, rest)) = next_word(rest) else { return Head::Incomplete };
            Head::Message { header: Header { tag, arg }, len, rest }
        }
        PADDING if len < LINE => rest.get(len..).map_or(Head::Incomplete, Head::Padding),
        _ if word == LastFrame::Goodbye as u64 => Head::LastFrame(LastFrame::Goodbye),
        _ if word == LastFrame::Evicted as u64 => Head::LastFrame(LastFrame::Evicted),
        _ => Head::Invalid,
    }
}

#[inline(always)]
fn next_word(bytes: &[u8]) -> Option<(u64, &[u8])> {
    bytes.split_first_chunk().map(|(word, rest)| (u64::from_le_bytes(*word), rest))
}
