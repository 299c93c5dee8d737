//! The lookout that stands in for polls, and the feeds that it has the core read.
//!
//! Whatever hands out a transport dismisses it, and tells the feeds' transports how far the core has read.
#![expect(unsafe_code, reason = "reads the lookout's words, and its feeds")]

use std::{
    hint, mem,
    sync::atomic::{Ordering, compiler_fence},
    time::{Duration, Instant},
};

use uct_core::{ConnId, Consumed, Feed, Lookout, Meaning, Route, Sign, Transport, View};

use super::LINE;

/// The transport hears of this many bytes of a feed by the next poll, so that it can reuse their space.
/// Hearing at once would put that work between a message and its answer.
const TELL_AFTER: usize = Feed::MAX_UNTOLD;
/// A record says where the next one starts, so a reader that is behind would wait for each line in turn.
/// It asks for this many at once. More would take those that the sender is about to write.
const FETCHED_LINES: usize = 8;
/// A reader that keeps up with a stream takes each line while its sender still writes it, and so slows that
/// to a few records for each trip of a line. Having caught up with a run of this many bytes, it lets the sender get ahead.
const LONG_RUN: usize = 1536;
const HEAD_START: Duration = Duration::from_nanos(700);
/// No record starts with this word, so a sign that expects it has news.
const NEVER_CALM: u64 = u64::MAX;
/// Past this many signs, a flush has the lookout posted anew rather than adding one.
const MAX_SIGNS: usize = 1 << 10;

/// A worker's transports, and what watches them.
pub(crate) struct Watched {
    /// Empty while they are being polled, so that nothing calls one that is reporting, and after the
    /// worker has shut down.
    transports: Vec<Box<dyn Transport>>,
    lookout: Lookout,
    /// For how many polls it is posted.
    duty: u32,
    /// Some feed has been read further than its transport knows.
    has_taken: bool,
    /// What the records that are being run have taken from their shelf, if it was much.
    long_read: Option<LongRead>,
    /// A feed that is not to be read before then. This is about the processor, so a test's clock has no say.
    resting: Option<(usize, Instant)>,
}

/// Much from a shelf. Its sender, who may be waiting for the room, is told soon.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LongRead {
    /// All has gone straight to its place.
    Placed,
    /// Some waits for the program, which ends the feed's turn. By its next one, there may be more receives.
    Kept,
}

/// What a lookout has seen, at one of its signs.
pub(crate) enum News {
    /// Only its transport can tell.
    Work,
    /// A feed may have records. They are valid until a transport is next polled, or ends a connection.
    /// The endpoint is known once the feed has had some.
    Records(View<'static>, Option<ConnId>),
    Count {
        iface: usize,
        conn: ConnId,
        count: u64,
    },
}

impl Watched {
    pub(super) fn new(transports: Vec<Box<dyn Transport>>) -> Self {
        Self {
            transports,
            lookout: Lookout::default(),
            duty: Lookout::MAX_SPARED,
            has_taken: false,
            long_read: None,
            resting: None,
        }
    }

    pub(super) fn list(&self) -> &[Box<dyn Transport>] {
        &self.transports
    }

    #[inline]
    pub(super) fn transports(&mut self) -> &mut Vec<Box<dyn Transport>> {
        self.lookout.dismiss();
        if self.has_taken {
            self.tell_all();
        }
        &mut self.transports
    }

    /// Takes the transports away for a poll. That leaves the lookout as it is.
    #[inline]
    pub(crate) fn take_transports(&mut self) -> Vec<Box<dyn Transport>> {
        if self.has_taken {
            self.tell_all();
        }
        mem::take(&mut self.transports)
    }

    /// Takes them back. What it leaves in their place is empty, and has no memory.
    pub(crate) fn put_back(&mut self, transports: &mut Vec<Box<dyn Transport>>) {
        mem::swap(&mut self.transports, transports);
    }

    #[inline(never)]
    fn tell_all(&mut self) {
        self.has_taken = false;
        for sign in self.lookout.signs() {
            if matches!(&sign.meaning, Meaning::Records(feed, _) if taken(sign, feed) > 0) {
                tell(sign, &mut self.transports);
            }
        }
    }

    /// Commits records of a window, unless the transports are being polled. The lookout stays on duty.
    pub(super) fn commit(&mut self, iface: usize, route: Route, len: usize) -> bool {
        self.transports.get_mut(iface).map(|transport| transport.commit(route, len)).is_some()
    }

    /// The same for [`Transport::shelve`].
    #[inline]
    pub(super) fn shelve(
        &mut self,
        (iface, route): (usize, Route),
        (first, second): (View<'_>, View<'_>),
    ) -> Option<u32> {
        self.transports.get_mut(iface)?.shelve(route, first, second)
    }

    /// Has a transport with windows report the acknowledgement of all that it has sent.
    #[inline]
    pub(super) fn await_count(&mut self, iface: usize, conn: ConnId, seen: u64) {
        if !self.lookout.is_on_duty() || self.lookout.signs().len() >= MAX_SIGNS {
            self.transports()
                .get_mut(iface)
                .into_iter()
                .for_each(|it| it.await_acknowledgement(conn));
        } else if let Some(transport) = self.transports.get_mut(iface)
            && !transport.watch_acknowledgement(conn, seen, self.lookout.of(iface))
        {
            self.lookout.dismiss();
        }
    }

    /// After a poll that found nothing and left no chores: has the transports say what to watch.
    #[inline(never)]
    pub(crate) fn post(&mut self) {
        let mut transports = self.transports.iter_mut().enumerate();
        debug_assert!(!self.has_taken);
        // Of records that a transport handed over itself.
        self.long_read = None;
        self.lookout.post(|lookout| transports.all(|(iface, it)| it.watch(lookout.of(iface))));
        self.lookout.limit(self.duty);
    }

    pub(crate) fn limit_duty(&mut self, polls: u32) {
        self.duty = polls;
    }

    /// The next poll has work that no sign announces.
    pub(crate) fn dismiss(&mut self) {
        self.lookout.dismiss();
    }

    pub(crate) fn is_on_duty(&self) -> bool {
        self.lookout.is_on_duty()
    }

    pub(crate) fn spared(&self) -> u32 {
        self.lookout.spared()
    }

    /// The first sign from `from` on that has news; any, if the lookout is off duty. With none, this
    /// counts as a poll.
    #[inline]
    pub(crate) fn look(&mut self, from: usize) -> Option<usize> {
        // SAFETY: only `transports` leads to a call that ends the words' validity, or to a drop.
        unsafe { self.lookout.look(from) }
    }

    /// Takes the news of a sign, after telling a feed's transport what is due. A count's leaves `at` at
    /// the next sign to look at.
    #[inline]
    pub(crate) fn news(&mut self, at: &mut usize) -> News {
        if !self.lookout.is_on_duty() {
            return News::Work;
        }
        let signs = self.lookout.signs();
        let Some(sign) = signs.get_mut(*at) else { return News::Work };
        if sign.calm == NEVER_CALM {
            tell(sign, &mut self.transports);
            self.resting.take_if(|it| it.0 == *at).into_iter().for_each(|it| spin_until(it.1));
        }
        match sign.meaning {
            Meaning::Records(ref feed, conn) => {
                let (next, end) = (sign.word.cast::<u8>(), feed.bounds().1);
                // SAFETY: on duty, the promise made to `Feed::new`; and `advance` keeps within it.
                News::Records(unsafe { View::from_raw(next, end.addr() - next.addr()) }, conn)
            }
            Meaning::Count { conn, awaited } => {
                // SAFETY: as in `look`. The load pairs with the peer's store of the count.
                let (iface, count) = (sign.source, unsafe { &*sign.word }.load(Ordering::Acquire));
                if count >= awaited {
                    // So that the peer keeps its cache line while nobody waits.
                    signs.swap_remove(*at);
                } else {
                    (sign.calm, *at) = (count, *at + 1);
                }
                News::Count { iface, conn, count }
            }
            Meaning::Work => News::Work,
        }
    }

    /// Whether the news of [`News::Work`] at a sign was only that there are more signs, which have been added.
    #[inline(never)]
    pub(crate) fn watch_more(&mut self, at: usize) -> bool {
        let is_on_duty = self.lookout.is_on_duty();
        let source = self.lookout.signs().get(at).filter(|_| is_on_duty).map(|sign| sign.source);
        source.is_some_and(|iface| self.transports[iface].watch_more(self.lookout.of(iface)))
    }

    /// The interface and the route of the feed at a sign.
    pub(crate) fn route_at(&mut self, at: usize) -> Option<(usize, Route)> {
        let sign = &self.lookout.signs()[at];
        let Meaning::Records(feed, _) = &sign.meaning else { return None };
        Some((sign.source, feed.route()))
    }

    pub(crate) fn await_record(&mut self, at: usize, len: usize) {
        self.lookout.await_record(at, len);
    }

    pub(crate) fn note_long_read(&mut self, long_read: LongRead) {
        self.long_read = Some(long_read);
    }

    /// Moves a feed past records of its last news, which an endpoint has run. It says whether there
    /// is more to read in this turn. It doesn't look behind a first record that `is_alone`, which would take
    /// the line that the peer is about to write.
    #[inline]
    pub(crate) fn advance(
        &mut self,
        at: usize,
        conn: ConnId,
        consumed: Consumed,
        (first_size, is_alone): (usize, bool),
    ) -> bool {
        let sign = &mut self.lookout.signs()[at];
        let Meaning::Records(feed, known) = &mut sign.meaning else { return false };
        let next = sign.word.wrapping_byte_add(consumed.len);
        debug_assert!(next.addr() <= feed.bounds().1.addr());
        (sign.word, *known, self.has_taken) = (next, Some(conn), true);
        let long_read = self.long_read.take();
        if long_read.is_some() || next.addr() - feed.bounds().0.addr() >= TELL_AFTER {
            sign.calm = NEVER_CALM;
        }
        // SAFETY: since the news, no transport has been polled or has ended a connection.
        unsafe {
            if let Some(counter) = feed.counter() {
                // Pairs with the origin's load.
                counter.word.as_ref().store(consumed.applied, Ordering::Release);
                // Pairs with the barrier that the origin puts into this thread before it stops polling.
                compiler_fence(Ordering::SeqCst);
                if counter.poll_state.as_ref().load(Ordering::Relaxed) != counter.polling {
                    acknowledge(&mut *self.transports[sign.source], feed, consumed.applied);
                }
            }
        }
        // SAFETY: as above. Relaxed: only a hint to look.
        let has_more = !is_alone && unsafe { &*next }.load(Ordering::Relaxed) != 0;
        if has_more {
            (1..FETCHED_LINES).for_each(|line| Lookout::fetch(next.addr() + line * LINE));
        } else if consumed.len <= LINE {
            // The sender has claimed it, and the look behind its next record would wait for it.
            Lookout::fetch(next.addr() + LINE);
        } else if consumed.len > LONG_RUN.max(first_size) {
            // So the next look stops here.
            const { assert!(LONG_RUN >= TELL_AFTER) };
            self.resting = Some((at, Instant::now() + HEAD_START));
        }
        has_more && long_read != Some(LongRead::Kept)
    }
}

#[cold]
fn spin_until(end: Instant) {
    while Instant::now() < end {
        hint::spin_loop();
    }
}

fn taken(sign: &Sign, feed: &Feed) -> usize {
    sign.word.addr() - feed.bounds().0.addr()
}

#[cold]
fn acknowledge(transport: &mut dyn Transport, feed: &Feed, count: u64) {
    if let Route::Incoming(inbound) = feed.route() {
        transport.acknowledge(inbound, count);
    }
}

/// Tells a feed's transport how far it has been read, and takes the rest.
#[inline(never)]
fn tell(sign: &mut Sign, transports: &mut [Box<dyn Transport>]) {
    let Meaning::Records(feed, conn) = sign.meaning else { return };
    let rest = transports[sign.source].skip_records(feed.route(), taken(sign, &feed));
    let rest = rest.filter(|rest| rest.bounds().0 == sign.word.cast());
    let rest = rest.expect("a feed goes on where the core has stopped");
    (sign.meaning, sign.calm) = (Meaning::Records(rest, conn), 0);
}
