//! One way through the caller's data, however that is laid out.
#![expect(unsafe_code, reason = "points into bytes that the same value owns")]

use std::{
    mem,
    panic::{self, AssertUnwindSafe},
};

use uct_core::{ErrorKind, View, ViewMut};

use super::{Local, fill_spare, local::Lending};
use crate::error::{Error, Result};

/// The most that a packer is asked for at once, unless a single element is longer.
const MOST_PACKED: usize = 64 << 10;
/// A shorter entry of a list costs less to copy than to send by itself.
const JOINED_BELOW: usize = 2 << 10;

#[cold]
fn stopped_packing(offset: usize, left: usize) -> Error {
    let message = format!("the datatype packed {offset} of its {} bytes", offset + left);
    Error::new(ErrorKind::InvalidInput, message)
}

/// Data that callbacks pack and unpack, in order. It is dropped when its operation is done with it.
///
/// The methods and the drop may run inside the worker, so they must not call it. A thread that
/// [only serves](crate::WorkerBuilder::serving_thread) runs none of them.
pub trait Packer: Send {
    /// The length of the data when packed; for a receive, the most that it takes.
    fn packed_len(&self) -> usize;

    /// Packs the bytes from `offset` on, and says how many it wrote: at least one, unless the next
    /// element needs more room.
    fn pack(&mut self, offset: usize, into: &mut [u8]) -> usize;

    /// Unpacks the bytes from `offset` on, which may lie in memory that is shared with a peer. Those of a
    /// message end where a `pack` of its sender's did, if its elements fit 8 KiB and a message of the transport's.
    ///
    /// An error ends the receive, with that [code](Error::code); and so does a panic, with none. That of a get
    /// whose last bytes came while the worker only served is logged instead.
    fn unpack(&mut self, offset: usize, bytes: View<'_>) -> Result<(), i32>;
}

/// What is left of the bytes to send, or of the room to fill.
pub(crate) struct Cursor {
    /// The next contiguous piece. It is empty only at the end, or before a packer has been asked.
    piece: ViewMut<'static>,
    lending: Lending,
    rest: Option<Box<Rest>>,
}

struct Rest {
    /// How many bytes follow the piece.
    len: usize,
    /// What the piece points to, while it is a copy or packed bytes. For a receive with a packer,
    /// bytes that have yet to be unpacked.
    bytes: Vec<u8>,
    /// What follows joined entries, and comes before the source's next.
    after_joined: Local,
    source: Source,
}

enum Source {
    Pieces(Box<dyn Iterator<Item = Local> + Send>),
    Packing { packer: Box<dyn Packer>, offset: usize },
    Unpacking { packer: Box<dyn Packer>, offset: usize },
}

impl From<Local> for Cursor {
    fn from(local: Local) -> Self {
        Self { piece: local.memory, lending: local.lending, rest: None }
    }
}

impl Cursor {
    /// In line, as its callers are: a cursor that passes through memory stalls the loads that follow.
    fn with(len: usize, source: Source) -> Self {
        let rest = Box::write(
            Box::new_uninit(),
            Rest { len, bytes: Vec::new(), after_joined: Local::EMPTY, source },
        );
        Self { rest: Some(rest), ..Local::EMPTY.into() }
    }

    /// `len` is the sum of the pieces.
    #[inline]
    pub(crate) fn over(len: usize, pieces: impl Iterator<Item = Local> + Send + 'static) -> Self {
        let mut cursor =
            Self::with(len, Source::Pieces(Box::new(pieces.filter(|it| it.len() > 0))));
        cursor.next_piece();
        cursor
    }

    pub(crate) fn packing(packer: Box<dyn Packer>) -> Self {
        Self::with(packer.packed_len(), Source::Packing { packer, offset: 0 })
    }

    pub(crate) fn unpacking(packer: Box<dyn Packer>) -> Self {
        Self::with(packer.packed_len(), Source::Unpacking { packer, offset: 0 })
    }

    /// Bytes to send that the cursor keeps itself.
    pub(crate) fn owning(bytes: Vec<u8>) -> Self {
        let source = Source::Pieces(Box::new(std::iter::empty()));
        let mut rest = Box::new(Rest { len: 0, bytes, after_joined: Local::EMPTY, source });
        Self { piece: rest.own_bytes(), lending: Lending::Never, rest: Some(rest) }
    }

    /// Whether all that is left is the next piece, and lies in the caller's memory.
    pub(crate) fn is_contiguous(&self) -> bool {
        self.rest.is_none()
    }

    pub(crate) fn len(&self) -> usize {
        self.piece.len() + self.rest.as_ref().map_or(0, |rest| rest.len)
    }

    /// Whether a message of `len` bytes fits a receive, and takes one copy.
    pub(crate) fn is_plain_for(&self, len: usize) -> bool {
        self.is_contiguous() && len <= self.piece.len()
    }

    /// Checks that a receive has room for a message of `len` bytes.
    #[inline]
    pub(crate) fn check_room(&self, len: usize) -> Result<()> {
        #[cold]
        fn truncated(len: usize, room: usize) -> Error {
            let message = format!("the message has {len} bytes, and the buffer {room}");
            Error::new(ErrorKind::Truncated, message)
        }
        if len <= self.len() { Ok(()) } else { Err(truncated(len, self.len())) }
    }

    /// The next contiguous piece of the caller's memory.
    pub(crate) fn local(&self) -> Local {
        Local { memory: self.piece, lending: self.lending }
    }

    /// All the bytes to send, if they are contiguous.
    pub(crate) fn whole(&self) -> Option<View<'_>> {
        self.is_contiguous().then(|| self.piece.view())
    }

    /// All of it, if it is contiguous.
    pub(crate) fn into_local(self) -> Local {
        debug_assert!(self.is_contiguous());
        mem::ManuallyDrop::new(self).local()
    }

    /// Moves all the bytes to send, of which none has been taken, to the start of a buffer that has room.
    /// Nothing that was there before shows in them.
    pub(crate) fn gather<'a>(&mut self, into: &'a mut [u8]) -> Result<&'a [u8]> {
        let mut filled = 0;
        if let Some(Rest { len, source: Source::Packing { packer, .. }, .. }) =
            self.rest.as_deref_mut()
        {
            let into = &mut into[..mem::take(len)];
            into.fill(0);
            while let left @ 1.. = into.len() - filled {
                match packer.pack(filled, &mut into[filled..]) {
                    0 => return Err(stopped_packing(filled, left)),
                    packed => filled += packed.min(left),
                }
            }
        }
        while let len @ 1.. = self.piece.len() {
            self.piece.view().copy_to(&mut into[filled..][..len]);
            self.advance(len);
            filled += len;
        }
        Ok(&into[..filled])
    }

    pub(crate) fn stop_lending(&mut self) {
        self.lending = Lending::Never;
    }

    /// Whether moving it, or dropping it, may run the caller's code.
    pub(crate) fn has_packer(&self) -> bool {
        self.rest.as_ref().is_some_and(|rest| !matches!(rest.source, Source::Pieces(_)))
    }

    /// The next bytes to send, up to `most`. They are empty at the end, and if packing them isn't allowed now.
    #[inline]
    pub(crate) fn peek(&mut self, most: usize, may_call: bool) -> Result<View<'_>> {
        if self.piece.is_empty() && self.len() > 0 && may_call {
            self.pack(most)?;
        }
        Ok(self.piece.view().chunk(0, most))
    }

    /// Makes one piece of the short entries that come next in a list to send, up to `most` bytes.
    #[inline]
    pub(crate) fn join(&mut self, most: usize) {
        if self.rest.is_some() && self.piece.len() < JOINED_BELOW.min(most) {
            self.join_entries(most);
        }
    }

    #[inline(never)]
    fn join_entries(&mut self, most: usize) {
        // With bytes, the piece is a copy already.
        let is_list = |it: &&mut Rest| {
            matches!(it.source, Source::Pieces(_)) && it.len > 0 && it.bytes.is_empty()
        };
        let Some(rest) = self.rest.as_deref_mut().filter(is_list) else { return };
        let mut joined = mem::take(&mut rest.bytes);
        joined.reserve(most.min(self.len()));
        while joined.len() < most && (1..JOINED_BELOW).contains(&self.piece.len()) {
            let taken = self.piece.view().chunk(0, most - joined.len());
            taken.append_to(&mut joined);
            self.advance(taken.len());
        }
        let after = self.local();
        if let Some(rest) = self.rest.as_deref_mut() {
            (rest.bytes, rest.after_joined, rest.len) = (joined, after, rest.len + after.len());
            (self.piece, self.lending) = (rest.own_bytes(), Lending::Never);
        }
    }

    /// Packs no more than is wanted, so that a piece ends with an element, and the peer unpacks it while this
    /// packs the next.
    #[inline(never)]
    fn pack(&mut self, wanted: usize) -> Result<()> {
        let Some(rest) = self.rest.as_deref_mut() else { return Ok(()) };
        let Source::Packing { packer, offset } = &mut rest.source else { return Ok(()) };
        let mut room = wanted.clamp(1, MOST_PACKED).min(rest.len);
        let mut len = 0;
        // A packer that gives little at a time is asked again, so that each piece is worth a record.
        while len < room.div_ceil(2) {
            rest.bytes.resize(room, 0);
            match packer.pack(*offset + len, &mut rest.bytes[len..]) {
                0 if len == 0 && room < rest.len => room = room.saturating_mul(2).min(rest.len),
                0 => break,
                packed => len += packed.min(room - len),
            }
        }
        if len == 0 {
            return Err(stopped_packing(*offset, rest.len));
        }
        rest.bytes.truncate(len);
        (*offset, rest.len) = (*offset + len, rest.len - len);
        (self.piece, self.lending) = (rest.own_bytes(), Lending::Never);
        Ok(())
    }

    /// Moves past `len` bytes of the next piece.
    #[inline]
    pub(crate) fn advance(&mut self, len: usize) {
        debug_assert!(len <= self.piece.len());
        self.piece = self.piece.chunk(len, usize::MAX);
        if self.rest.is_some() && self.piece.is_empty() {
            self.next_piece();
        }
    }

    #[inline(never)]
    fn next_piece(&mut self) {
        if let Some(Rest { len, bytes, after_joined, source: Source::Pieces(pieces) }) =
            self.rest.as_deref_mut()
        {
            bytes.clear();
            let next = Some(mem::replace(after_joined, Local::EMPTY)).filter(|it| it.len() > 0);
            let next = next.or_else(|| pieces.next()).unwrap_or(Local::EMPTY).chunk(0, *len);
            *len = if next.len() == 0 { 0 } else { *len - next.len() };
            (self.piece, self.lending) = (next.memory, next.lending);
        }
    }

    /// Takes the next bytes of a receive, which has room for them. Without `may_call`, a packer gets
    /// them later.
    #[inline]
    pub(crate) fn write(&mut self, data: View<'_>, may_call: bool) -> Result<()> {
        if self.rest.is_some() {
            return self.write_scattered(data, may_call);
        }
        self.write_piece(data);
        Ok(())
    }

    #[inline(always)]
    fn write_piece(&mut self, data: View<'_>) -> usize {
        let into = self.piece.chunk(0, data.len());
        into.copy_from(data.chunk(0, into.len()));
        self.advance(into.len());
        into.len()
    }

    #[inline(never)]
    fn write_scattered(&mut self, mut data: View<'_>, may_call: bool) -> Result<()> {
        while !data.is_empty() && !self.piece.is_empty() {
            data = data.chunk(self.write_piece(data), usize::MAX);
        }
        let Some(rest) = self.rest.as_deref_mut().filter(|_| !data.is_empty()) else {
            return Ok(());
        };
        rest.len = rest.len.saturating_sub(data.len());
        if may_call && rest.bytes.is_empty() {
            return rest.source.unpack(data);
        }
        data.append_to(&mut rest.bytes);
        if may_call { rest.unpack() } else { Ok(()) }
    }

    /// The same for a packer, where `fill` writes what has come of a piece's last `left` bytes. It says how many
    /// that was. A part may end within an element, so the packer gets a piece only when that is whole.
    pub(crate) fn write_part(
        &mut self,
        left: usize,
        fill: impl FnOnce(ViewMut<'_>) -> usize,
        may_call: bool,
    ) -> (usize, Result<()>) {
        let Some(rest) = self.rest.as_deref_mut() else { return (0, Ok(())) };
        // A longer piece wasn't packed, so it can be cut anywhere.
        let wanted = (left.saturating_sub(1) % MOST_PACKED + 1).min(rest.len);
        rest.bytes.reserve(wanted);
        let filled = fill_spare(&mut rest.bytes, wanted, fill);
        rest.len -= filled;
        (filled, if may_call && filled == wanted { rest.unpack() } else { Ok(()) })
    }

    /// Room for all of a get, which a packer is given when the cursor is dropped. The memory lasts as
    /// long as the cursor.
    pub(crate) fn stage(&mut self) -> Option<Local> {
        let rest =
            self.rest.as_deref_mut().filter(|it| matches!(it.source, Source::Unpacking { .. }))?;
        rest.bytes = vec![0; mem::take(&mut rest.len)];
        Some(Local { memory: rest.own_bytes(), lending: Lending::Allowed })
    }

    /// Gives a packer the bytes that it has yet to take.
    pub(crate) fn unpack_rest(&mut self) -> Result<()> {
        self.piece = ViewMut::EMPTY;
        self.rest.as_deref_mut().map_or(Ok(()), Rest::unpack)
    }

    /// Drops the bytes that a packer has yet to take, so that it never sees them.
    pub(crate) fn discard(&mut self) {
        self.rest.iter_mut().for_each(|rest| rest.bytes.clear());
        self.piece = ViewMut::EMPTY;
    }
}

impl Rest {
    fn own_bytes(&mut self) -> ViewMut<'static> {
        // SAFETY: the view goes to the cursor that owns the vector, which replaces it before it next
        // touches the vector.
        unsafe { ViewMut::from_raw(self.bytes.as_mut_ptr(), self.bytes.len()) }
    }

    fn unpack(&mut self) -> Result<()> {
        let outcome = self.source.unpack(self.bytes[..].into());
        self.bytes.clear();
        outcome
    }
}

impl Source {
    fn unpack(&mut self, bytes: View<'_>) -> Result<()> {
        let (Self::Unpacking { packer, offset }, false) = (self, bytes.is_empty()) else {
            return Ok(());
        };
        // A panic that left the loop over records would have those before it run again.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| packer.unpack(*offset, bytes)));
        *offset += bytes.len();
        let panicked = |_| Error::new(ErrorKind::InvalidInput, "the datatype's unpack panicked");
        outcome.map_err(panicked)?.map_err(|code| {
            Error::with_code(ErrorKind::InvalidInput, "the datatype's unpack failed", code)
        })
    }
}

impl Drop for Rest {
    fn drop(&mut self) {
        if let Err(error) = self.unpack() {
            tracing::error!(%error, "an operation that had ended is incomplete");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes 7 to the first byte of each element, skips the rest, and stops at `end`.
    struct Sparse {
        len: usize,
        element: usize,
        end: usize,
    }

    impl Packer for Sparse {
        fn packed_len(&self) -> usize {
            self.len
        }

        fn pack(&mut self, offset: usize, into: &mut [u8]) -> usize {
            let fits = offset < self.end && into.len() >= self.element;
            into.first_mut().filter(|_| fits).map_or(0, |first| {
                *first = 7;
                self.element
            })
        }

        fn unpack(&mut self, _: usize, _: View<'_>) -> Result<(), i32> {
            Err(-1)
        }
    }

    fn gathered(mut cursor: Cursor) -> Result<Vec<u8>> {
        cursor.gather(&mut [0xff; 16]).map(<[u8]>::to_vec)
    }

    #[test]
    fn gathered_bytes_show_nothing_of_an_earlier_message() {
        let sparse = |end| Box::new(Sparse { len: 6, element: 3, end });
        assert_eq!(gathered(Cursor::packing(sparse(6))), Ok(vec![7, 0, 0, 7, 0, 0]));
        assert_eq!(gathered(Cursor::unpacking(sparse(6))), Ok(vec![]));
        let error = gathered(Cursor::packing(sparse(3))).unwrap_err();
        assert_eq!(error.to_string(), "the datatype packed 3 of its 6 bytes");

        // SAFETY: the bytes are constants.
        let piece = |bytes: &'static [u8]| unsafe { Local::lent(bytes.as_ptr(), bytes.len()) };
        let too_few = [piece(b"ab"), piece(b""), piece(b"c")];
        assert_eq!(gathered(Cursor::over(6, too_few.into_iter())), Ok(b"abc".to_vec()));
    }

    #[test]
    fn short_entries_are_joined_and_long_ones_stay_where_they_are() {
        const MOST: usize = 8 << 10;
        let mut random = fastrand::Rng::with_seed(1);
        let data: Vec<_> = (0..1 << 20).map(|_| random.u8(..)).collect();
        for longest in [1, 100, JOINED_BELOW - 1, 3 * MOST] {
            let (mut entries, mut rest) = (Vec::new(), &data[..]);
            while let Some(entry) = rest.split_off(..random.usize(..=longest)) {
                // SAFETY: the data outlive the cursor.
                entries.push(unsafe { Local::lent(entry.as_ptr(), entry.len()) });
            }
            let len = data.len() - rest.len();
            let (mut cursor, mut sent) = (Cursor::over(len, entries.into_iter()), Vec::new());
            while cursor.len() > 0 {
                // A piece that found no room is asked for again.
                (0..2).for_each(|_| cursor.join(MOST));
                let left = cursor.len();
                let piece = cursor.peek(MOST, true).unwrap();
                let is_copy = !data.as_ptr_range().contains(&piece.as_ptr());
                match longest < JOINED_BELOW {
                    true => assert_eq!(piece.len(), MOST.min(left)),
                    false => assert!(!is_copy || piece.len() < MOST),
                }
                let taken = piece.len();
                piece.append_to(&mut sent);
                cursor.advance(taken);
                assert_eq!(cursor.len(), len - sent.len());
            }
            assert!(sent == data[..len]);
        }
    }

    #[test]
    fn a_long_message_is_packed_a_piece_ahead_at_most_unless_an_element_is_longer() {
        for (element, ahead) in [(1 << 10, 16 << 10), (128 << 10, 128 << 10)] {
            let len = 1 << 20;
            let (mut cursor, mut sent) =
                (Cursor::packing(Box::new(Sparse { len, element, end: len })), 0);
            while let piece @ 1.. = cursor.peek(16 << 10, true).unwrap().len() {
                assert!(piece <= 16 << 10 && cursor.local().len() <= ahead);
                cursor.advance(piece);
                sent += piece;
            }
            assert_eq!(sent, len);
        }
    }
}
