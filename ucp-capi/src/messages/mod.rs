//! Active messages.
//!
//! A C program may send to an id that has no handler, and says with each message how it is to be
//! handed over. So all go to one handler of the core's, in a frame that ends with a [`Trailer`].
//! The frame is the core's header. Short data rides at its start, which makes a message one piece.

mod receive;
mod send;

pub(crate) use self::receive::{Inbox, listen};
use crate::status::{Failure, Result};

/// The core's id for all of them.
const CHANNEL: u16 = 0;
pub(crate) const MAX_HEADER: usize = rucx::Endpoint::MAX_HEADER_LEN - Trailer::LEN;

fn checked_id(id: std::ffi::c_uint) -> Result<u16> {
    u16::try_from(id).map_err(|_| Failure::invalid(format!("the id {id} passes 65,535")))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Trailer {
    id: u16,
    header_len: u16,
    /// The sender's `UCP_AM_SEND_FLAG_*`.
    flags: u8,
}

/// A frame's parts.
#[derive(Debug, PartialEq, Eq)]
struct Frame<'a> {
    short_data: &'a [u8],
    header: &'a [u8],
    trailer: Trailer,
}

impl Trailer {
    const LEN: usize = 6;
    const VERSION: u8 = 1;

    fn to_bytes(self) -> [u8; Self::LEN] {
        let ([a, b], [c, d]) = (self.id.to_le_bytes(), self.header_len.to_le_bytes());
        [a, b, c, d, self.flags, Self::VERSION]
    }
}

impl<'a> Frame<'a> {
    /// `None` if it is of another version, or no frame at all.
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (rest, &[a, b, c, d, flags, Trailer::VERSION]) = bytes.split_last_chunk()? else {
            return None;
        };
        let [id, header_len] = [[a, b], [c, d]].map(u16::from_le_bytes);
        let (short_data, header) = rest.split_at(rest.len().checked_sub(header_len.into())?);
        Some(Self { short_data, header, trailer: Trailer { id, header_len, flags } })
    }
}

#[test]
fn a_frame_that_is_cut_or_of_another_version_is_refused() {
    let trailer = Trailer { id: 300, header_len: 4, flags: 1 };
    let mut bytes = [&b"datahead"[..], &trailer.to_bytes()].concat();
    assert_eq!(Frame::parse(&bytes), Some(Frame { short_data: b"data", header: b"head", trailer }));
    assert!((5..=bytes.len()).all(|cut| Frame::parse(&bytes[cut..]).is_none()));
    bytes[13] += 1;
    assert_eq!(Frame::parse(&bytes), None);
}
