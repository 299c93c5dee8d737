//! Messages and replies between the sides of a pair.

use std::sync::LazyLock;

use super::{
    Event,
    pair::{Pair, Who},
};
use crate::{ConnId, ErrorKind, Header, InboundId, Post, Result, Route};

/// The longest payload or transfer that the kit tries.
pub(super) const LONGEST: usize = 4 << 20;

/// More than this in the queues of one route counts as unbounded.
const QUEUE_LIMIT: usize = 256 << 20;

/// A message or a reply.
pub(super) type Letter = (Header, &'static [u8]);

/// Spreads a number over all 64 bits.
pub(super) fn scramble(seed: u64) -> u64 {
    let spread = seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (spread ^ spread >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).rotate_left(29)
}

/// Up to [`LONGEST`] bytes that differ from seed to seed.
pub(super) fn noise(seed: usize, len: usize) -> &'static [u8] {
    // A prime, so that bytes that are off by any power of two differ.
    const PERIOD: usize = 65521;
    static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let period: Vec<u8> = (0..PERIOD as u64).map(|i| scramble(i) as u8).collect();
        period.repeat(LONGEST / PERIOD + 2)
    });
    &BYTES[seed * 131 % PERIOD..][..len]
}

/// The `number`th letter of a stream.
pub(super) fn letter(number: usize, len: usize) -> Letter {
    (Header { tag: 0x51, arg: number as u64 }, noise(number, len))
}

/// Panics, without printing them all, unless the bytes are equal.
#[track_caller]
pub(super) fn assert_same_bytes(got: &[u8], expected: &[u8], what: &str) {
    assert_eq!(got.len(), expected.len(), "{what} has the wrong length");
    if got != expected {
        let at = got.iter().zip(expected).take_while(|(a, b)| a == b).count();
        panic!("{what} differs from byte {at} of {}", got.len());
    }
}

/// `Some` if the post was accepted, as [`Pair::retry`] wants it.
pub(super) fn accepted(post: Result<Post>) -> Result<Option<()>> {
    Ok((post? == Post::Accepted).then_some(()))
}

/// Both ends of a connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Link {
    pub(super) conn: ConnId,
    pub(super) inbound: InboundId,
}

/// One direction of a connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Way {
    pub(super) from: Route,
    pub(super) to: Route,
}

impl Link {
    pub(super) fn messages(self) -> Way {
        Way { from: Route::Outgoing(self.conn), to: Route::Incoming(self.inbound) }
    }

    pub(super) fn replies(self) -> Way {
        Way { from: Route::Incoming(self.inbound), to: Route::Outgoing(self.conn) }
    }
}

impl Pair {
    /// A connection that has carried one message. `None`, once the refusal has been checked, if the
    /// transport has no messages.
    #[track_caller]
    pub(super) fn link(&mut self) -> Option<Link> {
        let conn = self.connect();
        if self.offers.max_message == 0 {
            let outcome = self.origin.offer(Route::Outgoing(conn), Header::default(), &[]);
            assert_eq!(outcome.map_err(|error| error.kind()), Err(ErrorKind::Unsupported));
            self.disconnect(conn);
            return None;
        }
        Some(self.greet(conn))
    }

    /// Sends a connection's first message, which tells its id at the target.
    #[track_caller]
    pub(super) fn greet(&mut self, conn: ConnId) -> Link {
        self.serial += 1;
        let greeting = Header { tag: scramble(self.serial), arg: self.serial };
        let seen = self.target().log.events().len();
        self.post(Route::Outgoing(conn), &[(greeting, &[])]);
        let inbound = self.wait_for(Who::Both, "the first message", |pair| {
            pair.target().log.events()[seen..].iter().find_map(|event| match event {
                Event::Message(from, header, _) if *header == greeting => Some(*from),
                _ => None,
            })
        });
        let link = Link { conn, inbound };
        self.expect(Who::Both, link.messages(), &[(greeting, &[])]);
        link
    }

    /// Sends letters, waiting for room as needed, and pushes them.
    #[track_caller]
    pub(super) fn post(&mut self, route: Route, letters: &[Letter]) {
        let mut scratch = Vec::new();
        for &(header, payload) in letters {
            scratch.clear();
            scratch.extend_from_slice(payload);
            self.retry(route, |side| accepted(side.offer(route, header, &scratch)))
                .expect("the letter is accepted");
            // The payload is the caller's again.
            scratch.fill(0xee);
        }
        self.side(route).call().push(route);
    }

    /// Sends those of `letters` that there is room for now, and returns them.
    #[track_caller]
    pub(super) fn burst(
        &mut self,
        route: Route,
        letters: impl IntoIterator<Item = Letter>,
    ) -> Vec<Letter> {
        let side = self.side(route);
        let fits = |&(header, payload): &Letter| {
            side.offer(route, header, payload).expect("a sound route doesn't fail")
                == Post::Accepted
        };
        letters.into_iter().take_while(fits).collect()
    }

    /// Waits for exactly these letters, and forgets them.
    #[track_caller]
    pub(super) fn expect(&mut self, who: Who, way: Way, letters: &[Letter]) {
        let what = format!("{} deliveries on {:?}", letters.len(), way.to);
        self.wait(who, &what, |pair| pair.side(way.to).log.received(way.to).len() >= letters.len());
        self.expect_prefix(way, letters);
    }

    /// Checks that what has arrived is the start of `letters`, and forgets it.
    #[track_caller]
    pub(super) fn expect_prefix(&mut self, way: Way, letters: &[Letter]) {
        let log = &mut self.side(way.to).log;
        assert!(log.received(way.to).len() <= letters.len(), "more arrived than was sent");
        for (number, (got, sent)) in log.received(way.to).zip(letters).enumerate() {
            assert_eq!(got.0, sent.0, "delivery {number} is out of order, or its header changed");
            assert_same_bytes(got.1, sent.1, "a payload");
        }
        log.forget(way.to);
    }

    #[track_caller]
    pub(super) fn carry(&mut self, way: Way, letters: &[Letter]) {
        self.post(way.from, letters);
        self.expect(Who::Both, way, letters);
    }

    /// Checks that a connection works in both directions.
    #[track_caller]
    pub(super) fn echo(&mut self, link: Link) {
        self.carry(link.messages(), &[letter(1, 24)]);
        self.carry(link.replies(), &[letter(2, 40)]);
    }

    /// The letter that [`clog`](Self::clog) sends as its `number`th.
    pub(super) fn filler(&self, number: usize) -> Letter {
        letter(number, self.offers.max_message.min(8192))
    }

    /// Sends on a route whose receiver doesn't progress until it stays full, and returns what it took.
    #[track_caller]
    pub(super) fn clog(&mut self, route: Route) -> Vec<Letter> {
        let len = self.filler(0).1.len();
        let limit = QUEUE_LIMIT / len;
        let mut sent = Vec::new();
        loop {
            let more = self.burst(route, (sent.len()..limit).map(|number| letter(number, len)));
            sent.extend(&more);
            assert!(sent.len() < limit, "{route:?} took {QUEUE_LIMIT} bytes that nobody read");
            // With loopback, the sender's progress is the receiver's too.
            if more.is_empty() || self.offers.loopback {
                return sent;
            }
            self.side(route).call().push(route);
            self.linger(Who::at(route));
        }
    }
}
