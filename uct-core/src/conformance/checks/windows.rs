//! Records that are written to a window, and what is delivered after the sender has gone.
#![expect(unsafe_code, reason = "writes to windows, as the core does")]

use std::sync::atomic::{AtomicU64, Ordering, compiler_fence};

use super::connections::with_separate_target;
use crate::{
    Disconnect, ErrorKind, Header, MIN_MESSAGE, PendingAdd, RECORD_ALIGN, Result, Route, ViewMut,
    Window,
    conformance::{
        Event, Fixture,
        audit::Phase,
        pair::{Pair, Who},
        recorder::{RECORD_TAG, record_size, record_word},
        side::Side,
        traffic::{Letter, Link, letter, noise},
    },
};

/// The `number`th record of a stream, as it is reported. It takes at most `size` bytes.
fn record(number: usize, size: usize) -> Letter {
    (Header { tag: RECORD_TAG, arg: number as u64 }, noise(number, size - 8))
}

/// Writes records as the core does: with no call while they fit and the peer polls.
struct Writer {
    route: Route,
    window: Option<Window>,
    written: usize,
    committed: usize,
}

impl Writer {
    fn new(route: Route) -> Self {
        Self { route, window: None, written: 0, committed: 0 }
    }

    /// `None` stands for "full".
    fn offer(&mut self, side: &mut Side, (header, payload): Letter) -> Result<Option<()>> {
        let size = record_size(payload.len());
        if self.window.as_ref().is_none_or(|window| window.room().len() - self.written < size) {
            self.finish(side);
            self.window = side.call().window(self.route, size)?;
        }
        let Some(window) = &self.window else { return Ok(None) };
        let (room, (poll_state, polling)) = (window.room(), window.poll_state());
        assert!(room.len() >= self.written + size, "the window is shorter than was asked");
        // SAFETY: the window is open and holds the record, whose first word is aligned.
        let is_polling = unsafe {
            let at = room.cast::<u8>().add(self.written);
            ViewMut::from_raw(at.add(8), payload.len()).copy_from(payload.into());
            let first = record_word(header.arg as u32, payload.len());
            // Pairs with the transport's load of a record's first word.
            AtomicU64::from_ptr(at.cast()).store(first, Ordering::Release);
            compiler_fence(Ordering::SeqCst);
            (*poll_state).load(Ordering::Relaxed) == polling
        };
        self.written += size;
        if !is_polling {
            self.commit(side);
        }
        Ok(Some(()))
    }

    fn commit(&mut self, side: &mut Side) {
        if self.written > self.committed {
            side.call().commit(self.route, self.written - self.committed);
            self.committed = self.written;
        }
    }

    /// For before a call that ends the window.
    fn finish(&mut self, side: &mut Side) {
        self.commit(side);
        *self = Self::new(self.route);
    }

    #[track_caller]
    fn post(&mut self, pair: &mut Pair, records: &[Letter]) {
        for &record in records {
            pair.retry(self.route, |side| self.offer(side, record)).expect("there is a window");
        }
    }
}

/// A link with windows. `None`, once the refusal has been checked, if the transport has none.
fn windowed(pair: &mut Pair) -> Option<Link> {
    let (link, most) = (pair.link()?, pair.offers.max_record);
    if most == 0 {
        let refusal = pair.origin.call().window(link.messages().from, RECORD_ALIGN).err();
        assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::Unsupported));
        return None;
    }
    assert!(most > MIN_MESSAGE && most.is_multiple_of(RECORD_ALIGN), "`max_record` is {most}");
    Some(link)
}

pub fn records_of_every_size_keep_their_place_among_messages_and_replies(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = windowed(&mut pair) else { return };
    let (sizes, longest) = (pair.offers.max_record / RECORD_ALIGN, pair.offers.max_message);
    for way in [link.messages(), link.replies()] {
        let (mut writer, mut sent) = (Writer::new(way.from), Vec::new());
        for number in 0..sizes.max(1500) {
            sent.push(record(number, (1 + number % sizes) * RECORD_ALIGN - number % 8));
            writer.post(&mut pair, &sent[sent.len() - 1..]);
            if number % 7 == 0 {
                writer.finish(pair.side(way.from));
                sent.push(letter(number, (number * 31).min(longest)));
                pair.post(way.from, &sent[sent.len() - 1..]);
            }
        }
        pair.expect(Who::Both, way, &sent);
    }
}

pub fn a_window_can_be_the_first_use_of_a_connection(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(_) = windowed(&mut pair) else { return };
    let (conn, (header, payload)) = (pair.connect(), record(77, 32));
    Writer::new(Route::Outgoing(conn)).post(&mut pair, &[(header, payload)]);
    pair.wait(Who::Both, "the first record", |pair| {
        matches!(pair.target().log.events(), [.., Event::Message(_, got, _)] if *got == header)
    });
}

pub fn a_record_wakes_a_sleeper_after_a_burst_of_any_length(fixture: &Fixture) {
    let mut pair = Pair::sleepy(fixture);
    let Some(link) = windowed(&mut pair) else { return };
    for way in [link.messages(), link.replies()] {
        let mut writer = Writer::new(way.from);
        for burst in [1, 300, 1, 1, 5000, 1] {
            pair.linger(Who::Both);
            let records: Vec<_> = (0..burst).map(|number| record(number, RECORD_ALIGN)).collect();
            writer.post(&mut pair, &records);
            pair.expect(Who::Both, way, &records);
        }
    }
}

pub fn a_full_window_resumes_with_room(fixture: &Fixture) {
    let mut pair = Pair::sleepy(fixture);
    let Some(link) = windowed(&mut pair) else { return };
    let most = pair.offers.max_record;
    for (way, size) in [(link.messages(), RECORD_ALIGN), (link.replies(), most)] {
        let (mut writer, side) = (Writer::new(way.from), pair.side(way.from));
        let mut fits = |side: &mut Side, record| writer.offer(side, record).unwrap().is_some();
        let records = (0..(256 << 20) / size).map(|number| record(number, size));
        let mut sent: Vec<_> = records.take_while(|&record| fits(side, record)).collect();
        assert!((1..(256 << 20) / size).contains(&sent.len()), "it took {} records", sent.len());
        if side.pending_add(way.from) == Ok(PendingAdd::Queued) {
            pair.wait(Who::Both, "`resumed`", |pair| pair.side(way.from).audit.pending.is_empty());
            sent.push(record(sent.len(), size));
            assert!(fits(pair.side(way.from), sent[sent.len() - 1]), "it resumed with no room");
        }
        pair.expect(Who::Both, way, &sent);
    }
}

pub fn each_byte_of_records_counts_in_an_acknowledgement(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = windowed(&mut pair) else { return };
    let mut writer = Writer::new(link.messages().from);
    // The greeting was one message.
    let mut count = 1;
    for burst in [1, 200, 1] {
        let records: Vec<_> = (0..burst).map(|number| record(number, 32)).collect();
        writer.post(&mut pair, &records[1..]);
        pair.expect(Who::Both, link.messages(), &records[1..]);
        count += 32 * burst as u64;
        pair.target().log.applied = count;
        writer.post(&mut pair, &records[..1]);
        pair.expect(Who::Both, link.messages(), &records[..1]);
        if pair.offers.carries_acknowledgements {
            writer.commit(&mut pair.origin);
            pair.origin.call().await_acknowledgement(link.conn);
            let event = Event::Acknowledged(link.conn, count);
            pair.wait(Who::Both, "the acknowledgement", |pair| pair.origin_heard(&event));
        }
    }
}

/// Sends as much as goes without the target's help, and returns it once it has left.
fn send_until_left(pair: &mut Pair, route: Route) -> Vec<Letter> {
    let longest = pair.offers.max_message.min(10_000);
    let mut sent = pair.burst(route, [letter(0, 8), letter(1, longest), letter(2, 0)]);
    if pair.offers.max_record > 0 {
        let (mut writer, side) = (Writer::new(route), pair.side(route));
        // Enough that the last are never committed.
        let records = (0..150).map(|number| record(number, RECORD_ALIGN));
        sent.extend(records.take_while(|&it| writer.offer(side, it).unwrap().is_some()));
    }
    pair.side(route).call().push(route);
    pair.retry(route, |side| Ok(side.call().has_left(route).then_some(()))).expect("it leaves");
    sent
}

pub fn what_has_left_is_delivered_after_a_close(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some(link) = pair.link() else { return };
    let sent = send_until_left(&mut pair, link.messages().from);
    pair.origin.audit.forget(link.messages().from);
    if pair.origin.call().close(link.conn) == Disconnect::Draining {
        pair.origin.audit.conns.insert(link.conn, Phase::Draining);
    }
    // The audit lets nothing be delivered after this.
    pair.wait_until_lost(link.inbound);
    if fixture.delivers_what_has_left {
        pair.expect(Who::Both, link.messages(), &sent);
    } else {
        pair.expect_prefix(link.messages(), &sent);
    }
    pair.wait(Who::Both, "`released`", |pair| pair.origin.audit.conns.is_empty());
    let link = pair.link().expect("it has messages");
    pair.echo(link);
}

pub fn what_has_left_is_delivered_after_the_sender_is_dropped(fixture: &Fixture) {
    for leaver in [Who::Origin, Who::Target] {
        let Some(mut pair) = with_separate_target(Pair::new(fixture)) else { return };
        let Some(link) = pair.link() else { return };
        let way = if leaver == Who::Origin { link.messages() } else { link.replies() };
        let sent = send_until_left(&mut pair, way.from);
        pair.doom(link.conn);
        pair.side(way.from).shut_down();
        if leaver == Who::Origin {
            pair.wait_until_lost(link.inbound);
        } else {
            pair.wait_until_ended(link.conn);
        }
        if fixture.delivers_what_has_left {
            pair.expect(Who::Both, way, &sent);
        } else {
            pair.expect_prefix(way, &sent);
        }
    }
}
