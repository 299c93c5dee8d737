//! Entry points for fuzzers. Each takes any bytes, and panics only if it has found a fault.
#![cfg_attr(not(fuzzing), expect(unreachable_pub, reason = "public only for fuzzers"))]

use rustix::io::Errno;
use uct_core::{
    InboundId, Route, ViewMut,
    conformance::{Event, Recorder},
};

use crate::{
    address::Address,
    handshake::{HELLO_LEN, Hello, Verdict},
    reader::{End, FrameReader, SCRATCH},
    sys::Source,
};

/// An address that is accepted packs to the same bytes.
pub fn address(bytes: &[u8]) {
    if let Ok(address) = Address::unpack(bytes) {
        assert_eq!(address.pack(), bytes);
    }
}

/// A hello or verdict that is accepted survives packing, and no start of it is refused.
pub fn handshake(bytes: &[u8]) {
    if let Ok(Some(hello)) = Hello::unpack(bytes) {
        assert_eq!(hello.pack(), bytes[..HELLO_LEN]);
        assert!((0..HELLO_LEN).all(|len| Hello::unpack(&bytes[..len]) == Ok(None)));
    }
    if let Ok(Some(verdict)) = Verdict::unpack(bytes) {
        assert_eq!(Verdict::unpack(&verdict.pack()), Ok(Some(verdict)));
    }
}

/// A stream delivers the same however it is cut into reads. The first four bytes say how.
pub fn frames(bytes: &[u8]) {
    if let Some((cuts, stream)) = bytes.split_first_chunk::<4>() {
        let cuts = cuts.map(|cut| 1 + usize::from(cut).pow(2));
        assert_eq!(replay(stream, &cuts), replay(stream, &[usize::MAX]));
    }
}

/// Gives a stream in reads of at most these lengths, in turn, with a pause after each.
struct Chopped<'a> {
    rest: &'a [u8],
    cuts: &'a [usize],
    calls: usize,
}

impl Source for &mut Chopped<'_> {
    fn read(&mut self, place: ViewMut<'_>, spill: &mut [u8]) -> Result<usize, Errno> {
        assert!(place.len() + spill.len() > 0, "a read with no room looks like the stream's end");
        self.calls += 1;
        if self.calls.is_multiple_of(2) {
            return Err(Errno::AGAIN);
        }
        let cut = self.cuts[self.calls / 2 % self.cuts.len()];
        let (given, rest) =
            self.rest.split_at(cut.min(self.rest.len()).min(place.len() + spill.len()));
        let (placed, spilled) = given.split_at(given.len().min(place.len()));
        place.chunk(0, placed.len()).copy_from(placed.into());
        spill[..spilled.len()].copy_from_slice(spilled);
        self.rest = rest;
        Ok(given.len())
    }
}

fn replay(stream: &[u8], cuts: &[usize]) -> (Vec<Event>, End) {
    let mut source = Chopped { rest: stream, cuts, calls: 0 };
    let (mut reader, mut recorder) = (FrameReader::default(), Recorder::default());
    let (mut scratch, route) = (vec![0; SCRATCH], Route::Incoming(InboundId(0)));
    loop {
        if let Err(end) = reader.receive(&mut source, &mut scratch, route, &mut recorder) {
            return (recorder.take(), end);
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use uct_core::{Header, MIN_MESSAGE};

    use super::*;
    use crate::{
        address::{Credentials, Namespace, Secret},
        frame::{self, LastFrame},
        handshake::{LinkId, Purpose},
        writer::LARGE,
    };

    /// A sound stream that ends with a goodbye, and what it holds.
    fn stream(rng: &mut Rng) -> (Vec<u8>, Vec<Event>) {
        let (mut bytes, mut events, mut last_tag) = (Vec::new(), Vec::new(), 0);
        for _ in 0..rng.usize(..20) {
            let header = Header { tag: rng.u64(..3), arg: rng.u64(..) >> rng.u32(..64) };
            let near = rng.choice([0, 0, 8, MIN_MESSAGE - 2, 1000, LARGE - 2]).unwrap();
            let mut payload = vec![0; near + rng.usize(..5)];
            rng.fill(&mut payload);
            if rng.bool() {
                frame::pack(&mut bytes, &mut last_tag, header, payload.len());
            } else {
                frame::pack_aligned(&mut bytes, &mut last_tag, header, payload[..].into(), 0);
                assert_eq!(bytes.len() % 64, payload.as_ptr().addr() % 64);
            }
            bytes.extend(&payload);
            events.push(Event::Message(InboundId(0), header, payload));
        }
        bytes.extend(LastFrame::Goodbye.pack());
        (bytes, events)
    }

    fn damage(rng: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
        for _ in 0..rng.usize(..4) {
            let at = rng.usize(..bytes.len()) >> rng.u32(..8);
            bytes[at] = rng.u8(..);
        }
        bytes.truncate(rng.usize(..bytes.len() * 4));
        bytes
    }

    #[test]
    fn a_stream_delivers_its_messages_however_it_is_cut() {
        for seed in 0..150 {
            let rng = &mut Rng::with_seed(seed);
            let (bytes, events) = stream(rng);
            let cuts = [rng.usize(1..10), rng.usize(1..300), 1 << rng.u32(..18)];
            let expected = (events, End::LastFrame(LastFrame::Goodbye));
            assert!(replay(&bytes, &cuts) == expected, "seed {seed}");
        }
    }

    #[test]
    fn a_repeated_tag_and_a_small_arg_take_one_word() {
        let (mut bytes, mut last_tag) = (Vec::new(), 0);
        let lengths = [(7, 0), (7, u32::MAX.into()), (7, 1 << 32), (8, 0)].map(|(tag, arg)| {
            frame::pack(&mut bytes, &mut last_tag, Header { tag, arg }, 0);
            std::mem::take(&mut bytes).len()
        });
        assert_eq!(lengths, [24, 8, 24, 24]);
    }

    #[test]
    fn damaged_input_finds_no_fault() {
        let (password, reply_secret) = (Secret([1; 16]), Secret([2; 16]));
        let sound = Address {
            namespace: Namespace { boot: [3; 16], inode: 4 },
            credentials: Credentials { worker: 5, password, reply_secret },
            listeners: ["127.0.0.1:6", "[::1]:7"].map(|at| at.parse().unwrap()).into(),
        };
        assert_eq!(Address::unpack(&sound.pack()).as_ref(), Ok(&sound));
        for seed in 0..150 {
            let rng = &mut Rng::with_seed(seed);
            address(&damage(rng, sound.pack()));
            let (purpose, link) = (Purpose::Cancel, LinkId(6));
            let hello = Hello { worker: 5, password, probe_interval: 1, purpose, link };
            handshake(&damage(rng, hello.pack()));
            handshake(&damage(rng, Verdict::Welcome { reply_secret, probe_interval: 1 }.pack()));
            let (bytes, _) = stream(rng);
            frames(&[&rng.u32(..).to_le_bytes()[..], &damage(rng, bytes)].concat());
        }
    }
}
