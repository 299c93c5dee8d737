//! The one loop that runs whatever a peer has sent: records where they lie, and messages out of line.

use std::mem;

use uct_core::{AtomicKind, Header, Part, RECORD_MARK, View};

use super::{
    Association, Left, Pair, Payload, Resources, calls::CALL_MARK, rendezvous::Answer,
    responder::order_records,
};
use crate::{
    error::Error,
    link::Prefetcher,
    memory::{Hold, Regions},
    wire::{
        Head, Hello, Kind, MAX_BATCH, Pairing, Refusal, flag, record_size, split_record, word_at,
    },
};

/// The kinds that come in long runs, in the groups that come together.
const REQUESTS: u64 = Kind::Put.bit() | Kind::Atomic.bit() | Kind::Get.bit() | Kind::Region.bit();
const PUTS: u64 = Kind::Put.bit();
const REPLIES: u64 = Kind::Data.bit();
const MESSAGES: u64 = Kind::Message.bit();
const TAGS: u64 = Kind::Tag.bit();
const BYTES: u64 = Kind::Bytes.bit();
const SHELVED: u64 = Kind::Shelved.bit();
/// Those that are run one by one.
const COMMON: u64 = REQUESTS | TAGS;

/// Why a record wasn't run.
pub(super) enum Stop {
    /// The peer is told, and its later operations aren't run either.
    Refuse(Refusal),
    /// The connection is dropped.
    Fault(Error),
}

impl From<Refusal> for Stop {
    fn from(why: Refusal) -> Self {
        Self::Refuse(why)
    }
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Fault(error)
    }
}

#[cold]
fn malformed_record() -> Stop {
    Stop::Fault(Error::broken_protocol("it sent a record that makes no sense"))
}

impl Association {
    /// What the transport is to acknowledge, or zero.
    #[inline]
    pub(crate) fn count(&self) -> u64 {
        match (self.link.gives_counts(), self.link.has_windows()) {
            (false, _) => 0,
            (true, true) => self.responder.applied(),
            (true, false) => self.messages,
        }
    }

    /// Runs the records at the start of a view, and says how many bytes they were. After `false`
    /// they have left the endpoint nothing to do, and have acknowledged nothing.
    #[inline(always)]
    pub(crate) fn on_records(
        &mut self,
        records: View<'_>,
        regions: &Regions,
        res: &mut Resources,
    ) -> (usize, bool) {
        let (mut rest, mut has_changed) = (records, false);
        while let Some(word) = word_at(rest, 0).filter(|word| word & RECORD_MARK != 0) {
            let is_of = |kinds| Head::is_of(word, kinds);
            let is_served = !self.responder.is_refusing() && self.peer.is_some();
            let after;
            if is_served && is_of(TAGS) {
                after = self.run_while::<TAGS>(rest, regions, res);
                has_changed |= self.receiver.stored.is_due(&res.store);
            } else if is_served
                && is_of(MESSAGES)
                && let Some(left) = self.take_messages(rest, res)
            {
                after = left;
            } else if is_served && is_of(PUTS) {
                after = self.run_while::<PUTS>(rest, regions, res);
            } else if is_served && is_of(REQUESTS) {
                Prefetcher::on_request(word, self.link.next_address());
                after = self.run_while::<REQUESTS>(rest, regions, res);
                has_changed |= self.responder.owed() > 0 || self.link.needs_push();
            } else if is_served
                && is_of(REPLIES)
                && let () = res.ifaces.prefetcher.expect_after(word, self.link.next_address())
                && let Some(left) = self.take_replies(rest, res)
            {
                (after, has_changed) = (left, true);
            } else if is_served && is_of(BYTES) {
                after = self.run_while::<BYTES>(rest, regions, res);
                has_changed |= self.receiver.stream.is_due(&res.store);
            } else if is_of(SHELVED) {
                let (left, is_news) = self.run_shelved(rest, regions, res);
                (rest, has_changed) = (left, has_changed | is_news);
                break;
            } else {
                (after, has_changed) = (self.run_one(rest, regions, res), true);
            }
            if after.len() == rest.len() {
                break;
            }
            rest = after;
        }
        (records.len() - rest.len(), has_changed || self.responder.is_refusing())
    }

    /// Runs records for as long as they are of these kinds, and returns the rest. It is compiled for
    /// each group, since a loop that knows few kinds keeps its state in registers.
    #[inline(never)]
    fn run_while<'a, const KINDS: u64>(
        &mut self,
        records: View<'a>,
        regions: &Regions,
        res: &mut Resources,
    ) -> View<'a> {
        let hold = &mut regions.hold();
        if KINDS != REQUESTS {
            return self.run_each::<KINDS>(records, hold, res);
        }
        let len = self.responder.look_ahead(records, KINDS, hold);
        let rest = self.run_each::<KINDS>(records.chunk(0, len), hold, res);
        records.chunk(len - rest.len(), usize::MAX)
    }

    #[inline]
    fn run_each<'a, const KINDS: u64>(
        &mut self,
        mut rest: View<'a>,
        hold: &mut Hold<'_>,
        res: &mut Resources,
    ) -> View<'a> {
        while let Some(word) = word_at(rest, 0).filter(|&word| Head::is_of(word, KINDS))
            && let Some((payload, after)) = split_record(word, rest)
        {
            order_records();
            rest = after;
            if let Err(stop) =
                self.run_common::<KINDS>(word, Head::arg_of(word), payload, hold, res)
            {
                self.stop(stop);
                break;
            }
            self.responder.advance_past(record_size(payload.len()));
        }
        rest
    }

    /// Takes a run of short active messages, if the records start with one, and returns the rest.
    #[inline(always)]
    fn take_messages<'a>(&mut self, records: View<'a>, res: &mut Resources) -> Option<View<'a>> {
        let rest = self.receiver.on_short_messages(records, self.peer.as_ref()?, res);
        self.advance_to(rest, records)
    }

    /// The same for replies that are each one record.
    #[inline(never)]
    fn take_replies<'a>(&mut self, records: View<'a>, res: &mut Resources) -> Option<View<'a>> {
        let rest = self.requester.on_whole_replies(records, &mut self.link, &mut res.requests);
        self.advance_to(rest, records)
    }

    /// Counts the `records` before `rest` as run, and returns that if there were any.
    fn advance_to<'a>(&mut self, rest: View<'a>, records: View<'a>) -> Option<View<'a>> {
        self.responder.advance_past(records.len() - rest.len());
        (rest.len() != records.len()).then_some(rest)
    }

    #[inline(never)]
    fn run_one<'a>(&mut self, rest: View<'a>, regions: &Regions, res: &mut Resources) -> View<'a> {
        let Some(word) = word_at(rest, 0) else { return rest };
        let Some((payload, after)) = split_record(word, rest) else { return rest };
        order_records();
        self.run(Head::from_word(word), payload, regions, res);
        self.responder.advance(record_size(payload.len()));
        after
    }

    /// Takes all of one of the transport's messages, or a part of it.
    pub(crate) fn on_message(
        &mut self,
        header: Header,
        part: Part,
        payload: &mut Payload<'_>,
        regions: &Regions,
        res: &mut Resources,
    ) {
        order_records();
        let head = Head::from_header(header);
        match (head, payload.view()) {
            (Some(head), _) if head.kind.is_splittable() => {
                let arg = head.arg.saturating_add(part.offset as u64);
                if self.heeds(head.kind) {
                    let outcome = self.run_splittable(Head { arg, ..head }, payload, regions, res);
                    outcome.unwrap_or_else(|stop| self.stop(stop));
                }
            }
            (_, Some(whole)) => self.run_whole(head, whole, regions, res),
            _ if part.total > MAX_BATCH => self.stop(Refusal::Malformed.into()),
            _ => {
                if self.assembled.capacity() == 0 {
                    self.assembled = res.store.buffers.take(part.total.next_power_of_two());
                }
                match payload.append_to(&mut self.assembled) {
                    Ok(_) if payload.len() > 0 => {}
                    Ok(_) => {
                        let whole = mem::take(&mut self.assembled);
                        self.run_whole(head, whole[..].into(), regions, res);
                        res.store.buffers.give(whole);
                    }
                    Err(why) => self.stop(Stop::Fault(why.error())),
                }
            }
        }
        payload.discard();
        if payload.len() == 0 && !self.responder.is_refusing() {
            self.responder.advance_past(head.is_none_or(|head| head.kind != Kind::Batch).into());
            self.messages += 1;
        }
    }

    #[inline(never)]
    fn run_whole(
        &mut self,
        head: Option<Head>,
        payload: View<'_>,
        regions: &Regions,
        res: &mut Resources,
    ) {
        if head.is_none_or(|head| head.kind != Kind::Batch) {
            self.run(head, payload, regions, res);
        } else if self.on_records(payload, regions, res).0 != payload.len() {
            self.stop(Refusal::Malformed.into());
        }
    }

    fn heeds(&self, kind: Kind) -> bool {
        !self.responder.is_refusing() || (!kind.is_operation() && self.link.error().is_none())
    }

    #[cold]
    pub(super) fn stop(&mut self, stop: Stop) {
        match stop {
            // A reply can't be refused.
            Stop::Refuse(Refusal::Malformed) if self.is_dialled() && !self.is_two_way() => {
                self.stop(malformed_record())
            }
            Stop::Refuse(why) => self.responder.refuse(why),
            Stop::Fault(error) => {
                self.responder.refuse(Refusal::Malformed);
                self.link.fail(error);
            }
        }
    }

    /// Runs any record, in line or not.
    #[inline(never)]
    pub(super) fn run(
        &mut self,
        head: Option<Head>,
        payload: View<'_>,
        regions: &Regions,
        res: &mut Resources,
    ) {
        let Some(head) = head else { return self.stop(Refusal::Malformed.into()) };
        let Header { tag, arg } = head.header();
        let outcome = match () {
            () if !self.heeds(head.kind) => return,
            () if self.peer.is_none() => self.on_hello(head, payload, res),
            () if Head::is_of(tag, COMMON) => {
                self.run_common::<COMMON>(tag, arg, payload, &mut regions.hold(), res)
            }
            () => self.run_rare(head, payload, regions, res),
        };
        outcome.unwrap_or_else(|stop| self.stop(stop));
    }

    /// Runs a record whose first word says that it is of one of these kinds.
    #[inline]
    fn run_common<const KINDS: u64>(
        &mut self,
        word: u64,
        arg: u64,
        payload: View<'_>,
        hold: &mut Hold<'_>,
        res: &mut Resources,
    ) -> Result<(), Stop> {
        let is =
            |kind: Kind| KINDS & kind.bit() != 0 && (KINDS == kind.bit() || Head::is(word, kind));
        let head = |kind| Head::new(kind, Head::flags_of(word), arg);
        let link = (&mut self.link, &mut res.ifaces);
        if is(Kind::Put) {
            // No record is long enough to be worth writing past the cache.
            self.responder.put(
                Head::new(Kind::Put, 0, arg),
                &mut Payload::arrived(payload),
                hold,
            )?;
        } else if is(Kind::Atomic) {
            // With its flags constants, the commonest are straight-line code.
            const ADD: u8 = AtomicKind::Add as u8 | flag::WIDE;
            const FETCH_ADD: u8 = ADD | flag::FETCH;
            match Head::flags_of(word) {
                ADD => {
                    self.responder.atomic(Head::new(Kind::Atomic, ADD, arg), payload, hold, link)?
                }
                FETCH_ADD => self.responder.atomic(
                    Head::new(Kind::Atomic, FETCH_ADD, arg),
                    payload,
                    hold,
                    link,
                )?,
                _ => self.responder.atomic(head(Kind::Atomic), payload, hold, link)?,
            }
        } else if is(Kind::Get) {
            self.responder.get(head(Kind::Get), payload, hold, link)?;
        } else if is(Kind::Region) {
            self.responder.select(payload)?;
        } else if is(Kind::Tag) {
            self.receiver.on_tag(head(Kind::Tag), payload, || None, res)?;
        } else if is(Kind::Bytes) {
            let (bytes, peer) = (&mut Payload::arrived(payload), self.peer.as_ref());
            self.receiver.on_bytes(
                head(Kind::Bytes),
                bytes,
                peer.ok_or(Refusal::Malformed)?,
                res,
            )?;
        }
        Ok(())
    }

    fn run_splittable(
        &mut self,
        head: Head,
        payload: &mut Payload<'_>,
        regions: &Regions,
        res: &mut Resources,
    ) -> Result<(), Stop> {
        let peer = self.peer.as_ref().ok_or(Refusal::Malformed)?;
        match head.kind {
            Kind::Put => self.responder.put(head, payload, &mut regions.hold())?,
            Kind::More => self.receiver.on_more(payload, peer, res)?,
            Kind::Bytes => self.receiver.on_bytes(head, payload, peer, res)?,
            Kind::Bulk => self.receiver.on_bulk(payload, peer, res)?,
            _ => self.requester.on_data(payload, &mut self.link, &mut res.requests)?,
        }
        Ok(())
    }

    #[inline(never)]
    fn run_rare(
        &mut self,
        head: Head,
        payload: View<'_>,
        regions: &Regions,
        res: &mut Resources,
    ) -> Result<(), Stop> {
        if head.kind.is_splittable() {
            return self.run_splittable(head, &mut Payload::arrived(payload), regions, res);
        }
        let peer = self.peer.as_ref().ok_or(Refusal::Malformed)?;
        let word = |index| word_at(payload, index).ok_or_else(malformed_record);
        let Resources { ifaces, requests, .. } = res;
        match head.kind {
            Kind::Reduce | Kind::FetchReduce => {
                self.responder.reduce(
                    head,
                    payload,
                    &mut regions.hold(),
                    (&mut self.link, ifaces),
                )?;
            }
            Kind::Message => self.receiver.on_message(head, payload, || None, peer, res)?,
            Kind::Synchronous => {
                self.receiver.on_synchronous(head, payload, (peer, &mut self.link), res)?
            }
            Kind::Open => self.receiver.on_open(head, payload, peer, res)?,
            Kind::Ask => self.owes_ack = true,
            Kind::Ack => self.link.acknowledge(word(0)?, requests)?,
            Kind::Refused => {
                self.link.acknowledge(word(0)?, requests)?;
                self.refusal.get_or_insert(Refusal::from_flags(head.flags).error());
            }
            Kind::Credit if head.has(flag::STORED) => {
                self.sender.stored.on_record(head, word(0)?)?
            }
            Kind::Credit if head.has(flag::STREAM) => {
                self.sender.stream.on_record(head, word(0)?)?
            }
            Kind::Credit => self.sender.active.on_record(head, word(0)?)?,
            Kind::Done if word(0)? & CALL_MARK != 0 => {
                self.receiver.calls.on_refusal(word(0)?, requests)
            }
            Kind::Pull | Kind::Done => {
                let answer = match head.kind {
                    Kind::Done => Answer::Done(word(1)? as i32),
                    _ if head.has(flag::READING) => Answer::Reading,
                    _ => Answer::Pull(word(1)?),
                };
                self.sender.offers.on_answer(word(0)?, answer, &self.link, requests)?;
            }
            Kind::Goodbye => {
                let left = if head.has(flag::LEAVING) { Left::Worker } else { Left::Endpoint };
                // Bytes behind a refusal have been dropped here.
                let may_have_dropped = self.responder.is_refusing()
                    && self.carries_stream(peer)
                    && res.streams.may_be_read(peer.pair);
                if head.has(flag::CUT) || may_have_dropped {
                    res.streams.on_cut(peer.pair, &mut res.store, &mut res.requests);
                }
                self.receiver.void(&left.error(), peer, res);
                self.peer_left = Some(left);
            }
            _ => return Err(Refusal::Malformed.into()),
        }
        Ok(())
    }

    /// Nothing else may come before all of the hello, but an `Ask` between its pieces.
    fn on_hello(&mut self, head: Head, payload: View<'_>, res: &mut Resources) -> Result<(), Stop> {
        if head.kind == Kind::Ask && !self.hello.is_empty() {
            self.owes_ack = true;
            return Ok(());
        }
        if head.kind != Kind::Hello || self.hello.len() + payload.len() > Hello::MAX_LEN {
            return Err(Refusal::Malformed.into());
        }
        payload.append_to(&mut self.hello);
        if head.arg > 0 {
            return Ok(());
        }
        let hello = Hello::unpack(&mem::take(&mut self.hello)).ok_or(Refusal::Malformed)?;
        let pair = match hello.pairing {
            Pairing::Nth(number) => Pair::Nth(hello.identity.worker, number),
            Pairing::None => Pair::Peer(self.id),
            Pairing::Ticket(ticket) => {
                let (conn, pair) = res.invitations.remove(&ticket).ok_or(Refusal::Uninvited)?;
                self.link.move_to(conn);
                pair
            }
        };
        self.meet(hello, pair, res);
        Ok(())
    }
}
