//! Entry points for fuzzing the parsers. Each panics if its parser misbehaves on the bytes.

use uct_core::View;

use crate::wire::{Address, Datagram, Frame, HEADER, Key, MAX_DATAGRAM};

/// A worker's address.
pub fn address(bytes: &[u8]) {
    if let Ok(address) = Address::parse(bytes) {
        assert_eq!(address.pack(), bytes);
    }
}

/// A region's key.
pub fn key(bytes: &[u8]) {
    if let Ok(key) = Key::parse(bytes) {
        assert_eq!(key.pack(), bytes);
    }
}

/// A handshake datagram.
pub fn handshake(bytes: &[u8]) {
    if let Ok(datagram) = Datagram::parse(bytes) {
        let packed = datagram.pack();
        assert!(packed.len() <= MAX_DATAGRAM);
        assert_eq!(Datagram::parse(&packed), Ok(datagram));
    }
}

/// A frame on a connection: its immediate word, big-endian, and then its bytes.
pub fn frame(bytes: &[u8]) {
    let Some((word, bytes)) = bytes.split_first_chunk() else { return };
    let word = u32::from_be_bytes(*word);
    if let Ok((frame, credits)) = Frame::parse(Some(word), View::from(bytes)) {
        assert_eq!(frame.immediate(credits), word);
        match frame {
            Frame::Message(_, header, payload) => {
                assert_eq!(Frame::pack_header(header), bytes[..HEADER]);
                assert_eq!(payload.to_vec(), bytes[HEADER..]);
            }
            Frame::Grant | Frame::End | Frame::Close | Frame::Evicted => assert!(bytes.is_empty()),
        }
    }
}
