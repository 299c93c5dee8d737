//! The target's side of software RMA, for one connection: runs each record as it arrives, and replies
//! at once or after the batch.
//!
//! Nothing here trusts the origin. Every access is checked against the region table, the first bad
//! record ends the connection's service, and what is owed to one connection is bounded.

use std::{
    collections::VecDeque,
    mem,
    sync::atomic::{Ordering, fence},
};

use uct_core::{Lookout, Rights, View};

use super::Payload;
use crate::{
    error::Result,
    link::{Ifaces, Link, MAX_RUN},
    memory::{Hold, Reduction},
    trace,
    wire::{
        Head, Kind, REPLY_WINDOW, Refusal, RegionId, SNAPSHOT_LEN, SNAPSHOT_QUOTA, flag,
        record_size, skip, word_at,
    },
};

/// A smaller one stays in the caches, where looking ahead only costs.
const LARGE_REGION: usize = 4 << 20;
/// How many records' lines are fetched at once.
const LOOK_AHEAD: usize = 32;

const DATA: Head = Head::bare(Kind::Data);

pub(super) struct Responder {
    /// The region that records mean. After a refusal it is none.
    region: RegionId,
    /// The position that has been reached. It stands still after a refusal.
    applied: u64,
    is_refusing: bool,
    /// A put has run since the last full barrier.
    has_written: bool,
    /// Oldest first; at most the origin's window, and a refusal.
    owed: VecDeque<Owed>,
    open_gets: usize,
    /// The bytes of the snapshots, from `snapshots_sent` on.
    snapshots: Vec<u8>,
    snapshots_sent: usize,
}

enum Owed {
    Snapshot {
        left: usize,
    },
    /// The part of an open get that is still to be read.
    OpenGet {
        position: u64,
        region: RegionId,
        offset: usize,
        left: usize,
        piece_len: usize,
    },
    Refusal {
        position: u64,
        why: Refusal,
    },
}

/// The origin counts on records taking effect in order, and doesn't say where its fences are. On
/// aarch64 another thread could otherwise see a flag before its data; on x86-64 this is free.
pub(super) fn order_records() {
    // Pairs with the store of a record's first word, and the fences in `Region::read` and `write`.
    fence(Ordering::AcqRel);
}

/// Fetches the lines that the first records of these kinds name, from a region at `start` on, and returns
/// the rest of the records.
#[inline]
fn fetch_lines<'a>(
    mut rest: View<'a>,
    kinds: u64,
    mut start: usize,
    hold: &mut Hold<'_>,
) -> View<'a> {
    for _ in 0..LOOK_AHEAD {
        let Some(word) = word_at(rest, 0).filter(|&word| Head::is_of(word, kinds)) else { break };
        let Some(after) = skip(rest, record_size(Head::len_of(word))) else { break };
        if Head::is(word, Kind::Region) {
            let region = word_at(rest, 1).and_then(RegionId::from_bits);
            start = region.map_or(0, |region| hold.addresses(region).start);
        } else {
            Lookout::fetch(start.wrapping_add(Head::arg_of(word) as usize));
        }
        rest = after;
    }
    rest
}

impl Responder {
    pub(super) fn new() -> Self {
        Self {
            region: RegionId::NONE,
            applied: 0,
            is_refusing: false,
            has_written: false,
            owed: VecDeque::new(),
            open_gets: 0,
            snapshots: Vec::new(),
            snapshots_sent: 0,
        }
    }

    pub(super) fn applied(&self) -> u64 {
        self.applied
    }

    pub(super) fn is_refusing(&self) -> bool {
        self.is_refusing
    }

    pub(super) fn owed(&self) -> usize {
        self.owed.len()
    }

    pub(super) fn advance(&mut self, size: usize) {
        self.applied += if self.is_refusing { 0 } else { size as u64 };
    }

    /// The same for a record that has run, so that nothing has been refused.
    pub(super) fn advance_past(&mut self, size: usize) {
        debug_assert!(!self.is_refusing);
        self.applied += size as u64;
    }

    /// Refuses the record that is being run, and every later operation.
    #[cold]
    pub(super) fn refuse(&mut self, why: Refusal) {
        if !self.is_refusing {
            self.refuse_at(self.applied, why);
        }
    }

    fn refuse_at(&mut self, position: u64, why: Refusal) {
        trace::event!(DEBUG, position, ?why, "refusing a record, and all after it");
        (self.is_refusing, self.region) = (true, RegionId::NONE);
        self.owed.push_back(Owed::Refusal { position, why });
    }

    pub(super) fn select(&mut self, payload: View<'_>) -> Result<(), Refusal> {
        self.region =
            word_at(payload, 0).and_then(RegionId::from_bits).ok_or(Refusal::Malformed)?;
        Ok(())
    }

    /// How many bytes of records to run now. In a large region it starts to fetch the lines that those name,
    /// since atomics and gets would miss the cache one by one.
    #[inline]
    pub(super) fn look_ahead(&self, records: View<'_>, kinds: u64, hold: &mut Hold<'_>) -> usize {
        match hold.addresses(self.region) {
            region if region.len() < LARGE_REGION => records.len(),
            region => records.len() - fetch_lines(records, kinds, region.start, hold).len(),
        }
    }

    #[inline(always)]
    pub(super) fn put(
        &mut self,
        head: Head,
        payload: &mut Payload<'_>,
        hold: &mut Hold<'_>,
    ) -> Result<(), Refusal> {
        let into = hold.find(self.region, Rights::WRITE, head.arg as usize, payload.len())?;
        payload.write_to(into, head.has(flag::STREAMING));
        self.has_written = true;
        Ok(())
    }

    #[inline(always)]
    pub(super) fn get(
        &mut self,
        head: Head,
        payload: View<'_>,
        hold: &mut Hold<'_>,
        (link, ifaces): (&mut Link, &mut Ifaces),
    ) -> Result<(), Refusal> {
        let len = word_at(payload, 0).filter(|&len| len > 0).ok_or(Refusal::Malformed)? as usize;
        let source = hold.find(self.region, Rights::READ, head.arg as usize, len)?;
        if self.has_written {
            self.has_written = false;
            // A fenced get must not pass the puts before it, which this processor may still hold.
            // Pairs with the barrier of whoever else writes one place and reads the other.
            fence(Ordering::SeqCst);
        }
        match self.reply_now(source.view(), link, ifaces) {
            true => Ok(()),
            false => self.reply_to_long_get(head, source.view(), link, ifaces),
        }
    }

    /// It is also for one whose reply has to wait.
    #[inline(never)]
    fn reply_to_long_get(
        &mut self,
        head: Head,
        data: View<'_>,
        link: &mut Link,
        ifaces: &mut Ifaces,
    ) -> Result<(), Refusal> {
        let (region, offset, len) = (self.region, head.arg as usize, data.len());
        // Behind another reply, the origin has that to copy meanwhile.
        let piece_len = if self.open_gets == 0 { link.piece_len(len) } else { link.max_message() };
        let is_one_piece =
            link.is_one_message(len) && (len <= piece_len || head.has(flag::SNAPSHOT));
        if is_one_piece && self.owed.is_empty() && link.shelve(DATA, (View::EMPTY, data), ifaces) {
            return Ok(());
        }
        if (len <= SNAPSHOT_LEN || head.has(flag::SNAPSHOT)) && self.open_gets == 0 {
            return self.owe_snapshot(data);
        }
        let position = self.applied;
        self.owe(Owed::OpenGet { position, region, offset, left: len, piece_len })?;
        self.open_gets += 1;
        Ok(())
    }

    #[inline(always)]
    pub(super) fn atomic(
        &mut self,
        head: Head,
        payload: View<'_>,
        hold: &mut Hold<'_>,
        (link, ifaces): (&mut Link, &mut Ifaces),
    ) -> Result<(), Refusal> {
        let atomic = head.to_atomic(payload).ok_or(Refusal::Malformed)?;
        let size = atomic.width.bytes();
        let word = hold.find(self.region, Rights::ATOMIC, head.arg as usize, size)?;
        let old = word.atomic(0, atomic).ok_or(Refusal::Misaligned)?;
        if head.has(flag::FETCH) { self.reply_word(old, size, link, ifaces) } else { Ok(()) }
    }

    pub(super) fn reduce(
        &mut self,
        head: Head,
        values: View<'_>,
        hold: &mut Hold<'_>,
        (link, ifaces): (&mut Link, &mut Ifaces),
    ) -> Result<(), Refusal> {
        let reduction = Reduction::from_flags(head.flags).ok_or(Refusal::Malformed)?;
        let into = hold.find(self.region, Rights::ATOMIC, head.arg as usize, values.len())?;
        let old = reduction.apply(values, into).ok_or(Refusal::Misaligned)?;
        match head.kind {
            Kind::FetchReduce => self.reply_word(old, reduction.width().bytes(), link, ifaces),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn reply_word(
        &mut self,
        word: u64,
        size: usize,
        link: &mut Link,
        ifaces: &mut Ifaces,
    ) -> Result<(), Refusal> {
        if size == 8 && self.owed.is_empty() && link.fits_alone(8) {
            link.append_word(DATA, word);
            return Ok(());
        }
        let bytes = word.to_le_bytes();
        let data = View::from(&bytes[..]).chunk(0, size);
        if self.reply_now(data, link, ifaces) { Ok(()) } else { self.owe_snapshot(data) }
    }

    /// With no room, or a failure that is the link's news, the reply is owed.
    #[inline(always)]
    fn reply_now(&mut self, data: View<'_>, link: &mut Link, ifaces: &mut Ifaces) -> bool {
        #[inline(never)]
        fn write(data: View<'_>, link: &mut Link, ifaces: &mut Ifaces) -> bool {
            data.len() <= link.max_payload() && link.write(DATA, data, ifaces) == Ok(true)
        }

        let fits = self.owed.is_empty() && link.fits_alone(data.len());
        if fits {
            link.append(DATA, data);
        }
        fits || (self.owed.is_empty() && write(data, link, ifaces))
    }

    #[inline(never)]
    fn owe_snapshot(&mut self, data: View<'_>) -> Result<(), Refusal> {
        let kept = self.snapshots.len() - self.snapshots_sent;
        if kept + data.len() > REPLY_WINDOW * SNAPSHOT_LEN + SNAPSHOT_QUOTA {
            return Err(Refusal::Malformed);
        }
        self.owe(Owed::Snapshot { left: data.len() })?;
        data.append_to(&mut self.snapshots);
        Ok(())
    }

    fn owe(&mut self, owed: Owed) -> Result<(), Refusal> {
        if self.owed.len() >= REPLY_WINDOW {
            return Err(Refusal::Malformed);
        }
        self.owed.push_back(owed);
        Ok(())
    }

    /// Answers the oldest gets as a run, and says how many bytes that was; `None` if they are no run.
    fn send_run(
        &mut self,
        hold: &mut Hold<'_>,
        link: &mut Link,
        ifaces: &mut Ifaces,
    ) -> Result<Option<usize>> {
        let Some(&Owed::OpenGet { region: first, .. }) = self.owed.front() else { return Ok(None) };
        let lens = link.run_lens();
        let gets = self.owed.iter().take(MAX_RUN).map_while(|owed| match *owed {
            Owed::OpenGet { region, offset, left, .. } => {
                (region == first && lens.contains(&left)).then_some((offset, left))
            }
            _ => None,
        });
        let end = gets.clone().map(|(offset, len)| offset + len).max();
        let Some(end) = end.filter(|_| gets.clone().nth(1).is_some()) else { return Ok(None) };
        order_records();
        // The oldest is refused when it is sent alone.
        let Ok(source) = hold.find(first, Rights::READ, 0, end) else { return Ok(None) };
        let replies = gets.clone().map(|(offset, len)| (DATA, source.view().chunk(offset, len)));
        let count = link.write_run(replies, ifaces)?;
        let sent = gets.take(count).map(|(_, len)| len).sum();
        self.owed.drain(..count);
        self.open_gets -= count;
        Ok(Some(sent))
    }

    /// Sends the next piece of what is owed, and says how many bytes that was; `None` if it can't.
    pub(super) fn send_next(
        &mut self,
        hold: &mut Hold<'_>,
        link: &mut Link,
        ifaces: &mut Ifaces,
    ) -> Result<Option<usize>> {
        if self.open_gets > 1
            && let Some(sent) = self.send_run(hold, link, ifaces)?
        {
            return Ok((sent > 0).then_some(sent));
        }
        let (sent, left) = match self.owed.front_mut() {
            None => return Ok(None),
            Some(Owed::Snapshot { left }) => {
                let bytes = &self.snapshots[self.snapshots_sent..][..link.max_payload().min(*left)];
                if !link.write(DATA, bytes.into(), ifaces)? {
                    return Ok(None);
                }
                let sent = bytes.len();
                (*left, self.snapshots_sent) = (*left - sent, self.snapshots_sent + sent);
                if 2 * self.snapshots_sent >= self.snapshots.len() {
                    self.snapshots.drain(..mem::take(&mut self.snapshots_sent));
                }
                (sent, *left)
            }
            Some(&mut Owed::Refusal { position, why }) => {
                if !link.write_words(Head::new(Kind::Refused, why as u8, 0), [position], ifaces)? {
                    return Ok(None);
                }
                (0, 0)
            }
            Some(Owed::OpenGet { position, region, offset, left, piece_len }) => {
                order_records();
                let len = (*piece_len).min(*left);
                match hold.find(*region, Rights::READ, *offset, len) {
                    Ok(source) if link.write(DATA, source.view(), ifaces)? => {}
                    Ok(_) => return Ok(None),
                    Err(why) => {
                        let position = *position;
                        (self.owed, self.snapshots) = Default::default();
                        (self.open_gets, self.snapshots_sent) = (0, 0);
                        self.refuse_at(position, why);
                        return Ok(Some(0));
                    }
                }
                (*offset, *left) = (*offset + len, *left - len);
                self.open_gets -= usize::from(*left == 0);
                (len, *left)
            }
        };
        if left == 0 {
            self.owed.pop_front();
        }
        Ok(Some(sent))
    }
}
