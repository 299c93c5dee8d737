//! Turns a stream of bytes into messages.
//!
//! Reads go to one buffer that all of a worker's connections share. Between reads a connection keeps
//! at most a head and [`MIN_MESSAGE`] bytes: the rest of a longer payload goes straight to its place.

use rustix::io::Errno;
use uct_core::{Events, Header, MIN_MESSAGE, Part, Route, View, ViewMut};

use crate::{
    frame::{self, Head, LONG_HEAD, LastFrame},
    sys::Source,
    writer::LARGE,
};

/// The size of the shared buffer.
pub(crate) const SCRATCH: usize = 256 << 10;

/// How much to read where a large payload is likely, so that little of it is copied twice.
const PEEK: usize = 1024;

/// After a large payload another is likely, until this many smaller frames have come.
const BULK_GAP: u8 = 4;

/// After this many bytes, other connections get their turn.
const TURN: usize = 1 << 20;

const _: () = assert!(PEEK > LONG_HEAD + MIN_MESSAGE);

/// Why a stream ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    LastFrame(LastFrame),
    /// It stopped with no last frame.
    Cut,
    /// It holds something that is not a frame.
    Garbled,
    Broken(Errno),
}

#[derive(Debug, Default)]
pub(crate) struct FrameReader {
    last_tag: u64,
    /// The start of a frame that is delivered whole.
    carried: Vec<u8>,
    /// A payload that is being delivered piece by piece.
    unfinished: Option<(Header, Part)>,
    /// Counts down from [`BULK_GAP`]. A large payload tends to have a small frame to announce it.
    bulk: u8,
}

impl FrameReader {
    /// Whether a large payload is under way, or likely.
    #[inline]
    pub(crate) fn is_bulk(&self) -> bool {
        self.bulk > 0
    }

    /// Reads and delivers one turn's worth, and says how many bytes that was.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        mut source: impl Source,
        scratch: &mut [u8],
        route: Route,
        events: &mut dyn Events,
    ) -> Result<usize, End> {
        let mut received = 0;
        loop {
            let window = if self.bulk > 0 { &mut scratch[..PEEK] } else { &mut *scratch };
            let read = match self.unfinished {
                None => self.read_frames(&mut source, window),
                Some((header, part)) => {
                    self.read_payload(&mut source, window, (route, header, part), events)
                }
            };
            let Read { len, buffered, filled } = match read {
                Ok(Read { len: 0, .. }) => return Err(End::Cut),
                Ok(read) => read,
                Err(Errno::AGAIN | Errno::INTR) => return Ok(received),
                Err(cause) => return Err(End::Broken(cause)),
            };
            received += len;
            self.deliver(&window[..buffered], route, events)?;
            // A buffer full of small messages is a turn's work too.
            if !filled || received >= if self.bulk > 0 { TURN } else { SCRATCH / 2 } {
                return Ok(received);
            }
        }
    }

    #[inline]
    fn read_frames(&mut self, source: &mut impl Source, window: &mut [u8]) -> Result<Read, Errno> {
        let (front, room) = window.split_at_mut(self.carried.len());
        let len = source.read(ViewMut::EMPTY, room)?;
        if !front.is_empty() {
            front.copy_from_slice(&self.carried);
            self.carried.clear();
        }
        Ok(Read { len, buffered: front.len() + len, filled: len == room.len() })
    }

    /// Reads the rest of a payload to its place, and with the same call what follows it to `window`.
    fn read_payload(
        &mut self,
        source: &mut impl Source,
        window: &mut [u8],
        (route, header, part): (Route, Header, Part),
        events: &mut dyn Events,
    ) -> Result<Read, Errno> {
        let mut read = Err(Errno::AGAIN);
        events.part(route, header, part, &mut |place| {
            let is_last = place.len() == part.total - part.offset;
            let spill = if is_last { &mut *window } else { &mut [] };
            read = source.read(place, spill).map(|len| Read {
                len,
                buffered: len.saturating_sub(place.len()),
                filled: len == place.len() + spill.len(),
            });
            read.map_or(0, |read| read.len - read.buffered)
        });
        let Read { len, buffered, .. } = read?;
        let offset = part.offset + len - buffered;
        self.unfinished = (offset < part.total).then_some((header, Part { offset, ..part }));
        read
    }

    /// Delivers `bytes`, which start at a head, and remembers where they stop.
    fn deliver(
        &mut self,
        mut bytes: &[u8],
        route: Route,
        events: &mut dyn Events,
    ) -> Result<(), End> {
        while !bytes.is_empty() {
            let (header, len, rest) = match frame::unpack(bytes, self.last_tag) {
                Head::Message { header, len, rest } => (header, len, rest),
                Head::Padding(rest) => {
                    bytes = rest;
                    continue;
                }
                Head::Incomplete => break,
                Head::LastFrame(last) => return Err(End::LastFrame(last)),
                Head::Invalid => return Err(End::Garbled),
            };
            // If the frame is carried over, it has the same tag when it is unpacked again.
            self.last_tag = header.tag;
            self.bulk = if len >= LARGE { BULK_GAP } else { self.bulk.saturating_sub(1) };
            let Some((payload, after)) = rest.split_at_checked(len) else {
                if len <= MIN_MESSAGE {
                    break;
                }
                self.begin_payload(rest.into(), (route, header, len), events);
                return Ok(());
            };
            match route {
                Route::Incoming(from) => events.message(from, header, payload.into()),
                Route::Outgoing(conn) => events.reply(conn, header, payload.into()),
            }
            bytes = after;
        }
        if !bytes.is_empty() {
            self.carried.extend_from_slice(bytes);
        }
        Ok(())
    }

    /// Delivers the `start` of a payload, which came with its head.
    fn begin_payload(
        &mut self,
        start: View<'_>,
        (route, header, total): (Route, Header, usize),
        events: &mut dyn Events,
    ) {
        let mut part = Part { offset: 0, total };
        while part.offset < start.len() {
            events.part(route, header, part, &mut |place| {
                let piece = start.chunk(part.offset, place.len());
                place.chunk(0, piece.len()).copy_from(piece);
                part.offset += piece.len();
                piece.len()
            });
        }
        self.unfinished = Some((header, part));
    }
}

/// What one system call read.
#[derive(Clone, Copy)]
struct Read {
    len: usize,
    /// How many bytes are now at the front of the shared buffer.
    buffered: usize,
    /// Whether it used all its room, so that more is likely to be waiting.
    filled: bool,
}
