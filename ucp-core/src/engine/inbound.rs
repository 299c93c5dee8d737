//! The target's side of software RMA, for one connection: runs each message as it arrives, and replies
//! at once or after the batch.
//!
//! Nothing here trusts the origin. Every access is checked against the region table, the first bad
//! message ends the connection's service, and what is owed to one connection is bounded.

use std::{
    collections::VecDeque,
    mem,
    sync::atomic::{Ordering, fence},
};

use uct_core::{Header, InboundId, Part, Rights, Route, View, ViewMut};

use super::{
    iface::{Iface, Waiting, accepted},
    inbox::{Inbox, Mailbox},
    target::Origin,
    trace,
};
use crate::{
    Result,
    memory::Hold,
    wire::{Command, MAX_PACKED, PackedPut, REPLY_WINDOW, Refusal, RegionId, Reply, SNAPSHOT_LEN},
};

/// The bytes of replies that one connection gets in one poll, before the others have their turn.
const TURN_BYTES: usize = 4 << 20;

/// How many pieces a long reply goes in, as far as its transport's limits allow.
const PIECES: usize = 32;

#[derive(Default)]
pub(super) struct Inbound {
    /// How many messages have been run, and how many of those the origin has been told of.
    applied: u64,
    acknowledged: u64,
    /// The number of the last get that ran with only gets since a barrier.
    fenced: u64,
    wants_ack: bool,
    /// A message was refused, so no more are run.
    refusing: bool,
    /// Oldest first; at most the origin's window, and a refusal.
    owed: VecDeque<Owed>,
    waiting: Waiting,
    /// It is in the target's queue for a turn.
    pub(super) is_due: bool,
    /// The length of a reply's pieces, unless it is long.
    piece_len: usize,
    /// Packed puts that come piece by piece.
    packed: Vec<u8>,
    pub(super) mailbox: Mailbox,
}

enum Owed {
    Snapshot {
        number: u64,
        bytes: [u8; SNAPSHOT_LEN],
        len: usize,
    },
    /// The part of an open get that is still to be read.
    OpenGet {
        number: u64,
        region: RegionId,
        offset: usize,
        len: usize,
        piece_len: usize,
    },
    Refusal {
        number: u64,
        why: Refusal,
    },
}

/// The origin counts on messages taking effect in order, and doesn't say where its fences are. On
/// aarch64 another thread could otherwise see a flag before its data; on x86-64 this is free.
#[inline(always)]
fn order_messages() {
    // Pairs with the fences in `Region::read` and `Region::write`.
    fence(Ordering::AcqRel);
}

/// Runs the puts of a burst, in order, up to the first bad one.
#[inline(never)]
fn apply_packed(packed: View<'_>, region: ViewMut<'_>) -> Result<(), Refusal> {
    let mut at = 0;
    while at < packed.len() {
        // Words, which are most puts, have a loop of their own.
        while let Some(record) = packed.get(at, 2 * PackedPut::HEADER)
            && let Some(header) = record.chunk(0, 8).to_array()
            && let put @ PackedPut { len: 8, .. } = PackedPut::from_header(header)
            && let Some(into) = region.get(put.offset, 8)
        {
            order_messages();
            into.copy_from(record.chunk(8, 8));
            at += put.size();
        }
        if at == packed.len() {
            break;
        }
        let header = packed.get(at, PackedPut::HEADER).and_then(View::to_array);
        let put = PackedPut::from_header(header.ok_or(Refusal::Nonsense)?);
        let data = packed.get(at + PackedPut::HEADER, put.len).ok_or(Refusal::Nonsense)?;
        order_messages();
        region.get(put.offset, put.len).ok_or(Refusal::OutOfBounds)?.copy_from(data);
        at += put.size();
    }
    Ok(())
}

impl Inbound {
    pub(super) fn new(piece_len: usize) -> Self {
        Self { piece_len, ..Self::default() }
    }

    #[inline(always)]
    pub(super) fn applied(&self) -> u64 {
        self.applied
    }

    /// The same, or zero if the origin has been told, as a reply does by itself.
    #[inline(always)]
    pub(super) fn count_unless_told(&self) -> u64 {
        if self.acknowledged == self.applied { 0 } else { self.applied }
    }

    /// Whether anything is left to send after a message that was answered at once.
    #[inline(always)]
    pub(super) fn needs_turn_after(&self, header: Header) -> bool {
        !self.owed.is_empty() || Command::wants_ack(header) || self.mailbox.credit_due().is_some()
    }

    #[inline(always)]
    pub(super) fn resume(&mut self) {
        self.waiting = Waiting::No;
    }

    pub(super) fn owe_last_acknowledgement(&mut self) {
        self.wants_ack = self.applied > self.acknowledged;
        self.resume();
    }

    /// The place of a plain put, which then counts as applied. After `None`, nothing has changed.
    #[inline(always)]
    pub(super) fn plain_put<'a>(
        &mut self,
        header: Header,
        len: usize,
        regions: &'a mut Hold<'_>,
    ) -> Option<ViewMut<'a>> {
        let region = Command::plain_put(header).filter(|_| !self.refusing)?;
        let into = regions.whole_if_cached(region, Rights::WRITE)?.get(header.arg as usize, len)?;
        order_messages();
        self.applied += 1;
        Some(into)
    }

    /// Runs one message. A reply that `reply` doesn't take now is owed.
    #[inline(always)]
    pub(super) fn on_message(
        &mut self,
        origin: Origin,
        (header, payload): (Header, View<'_>),
        reply: impl FnOnce(Header, View<'_>) -> bool,
        regions: &mut Hold<'_>,
        inbox: &mut Inbox,
    ) {
        if self.refusing {
            return;
        }
        order_messages();
        let command = Command::decode(header, payload).ok_or(Refusal::Nonsense);
        let outcome =
            command.and_then(|command| self.run(origin, command, payload, reply, regions, inbox));
        self.conclude(header, outcome);
    }

    #[inline(always)]
    fn conclude(&mut self, header: Header, outcome: Result<(), Refusal>) {
        match outcome {
            Ok(()) => {
                self.applied += 1;
                self.wants_ack |= Command::wants_ack(header);
            }
            Err(why) => self.refuse(self.applied + 1, why),
        }
    }

    #[cold]
    fn refuse(&mut self, number: u64, why: Refusal) {
        trace::event!(DEBUG, number, ?why, "refusing a message, and all after it");
        self.refusing = true;
        self.owed.push_back(Owed::Refusal { number, why });
    }

    #[inline(always)]
    fn run(
        &mut self,
        origin: Origin,
        command: Command,
        payload: View<'_>,
        reply: impl FnOnce(Header, View<'_>) -> bool,
        regions: &mut Hold<'_>,
        inbox: &mut Inbox,
    ) -> Result<(), Refusal> {
        let number = self.applied + 1;
        if command.reply_len() > 0 && self.owed.len() >= REPLY_WINDOW {
            return Err(Refusal::Nonsense);
        }
        match command {
            Command::Put { region, offset, streaming } => {
                let into = regions.find(region, Rights::WRITE, offset, payload.len())?;
                if streaming { into.stream_from(payload) } else { into.copy_from(payload) }
            }
            Command::Puts { region } => {
                apply_packed(payload, regions.whole(region, Rights::WRITE)?)?
            }
            Command::Get { len: 0, .. } => return Err(Refusal::Nonsense),
            Command::Get { region, offset, len } => {
                let source = regions.find(region, Rights::READ, offset, len)?;
                // A fenced get must not pass the puts before it, which this processor may still hold.
                // Pairs with the barrier of whoever else writes one place and reads the other.
                if mem::replace(&mut self.fenced, number) != self.applied {
                    fence(Ordering::SeqCst);
                }
                if len <= SNAPSHOT_LEN {
                    self.reply_or_owe(number, source.view(), reply);
                } else if len > self.piece_len || !self.reply_now(number, source.view(), reply) {
                    let piece_len = (len / PIECES).next_multiple_of(4096).max(self.piece_len);
                    self.owed.push_back(Owed::OpenGet { number, region, offset, len, piece_len });
                }
            }
            Command::Atomic { region, offset, atomic, fetch } => {
                let size = atomic.width.bytes();
                let old = regions.find(region, Rights::ATOMIC, offset, size)?.atomic(0, atomic);
                let old = old.ok_or(Refusal::Misaligned)?.to_le_bytes();
                if fetch {
                    self.reply_or_owe(number, old[..size].into(), reply);
                }
            }
            Command::Nudge => {}
            Command::Piece(label) => self.mailbox.receive(origin, label, payload, inbox)?,
        }
        Ok(())
    }

    #[inline(always)]
    fn reply_or_owe(
        &mut self,
        number: u64,
        data: View<'_>,
        reply: impl FnOnce(Header, View<'_>) -> bool,
    ) {
        if !self.reply_now(number, data, reply) {
            self.owe_snapshot(number, data);
        }
    }

    #[inline(always)]
    fn reply_now(
        &mut self,
        number: u64,
        data: View<'_>,
        reply: impl FnOnce(Header, View<'_>) -> bool,
    ) -> bool {
        let is_sent = self.owed.is_empty() && reply(Reply::Data { number }.header(), data);
        if is_sent {
            self.acknowledged = number;
        }
        is_sent
    }

    #[inline(never)]
    fn owe_snapshot(&mut self, number: u64, data: View<'_>) {
        let owed = self.owed.push_back_mut(Owed::Snapshot {
            number,
            bytes: [0; SNAPSHOT_LEN],
            len: data.len(),
        });
        if let Owed::Snapshot { bytes, len, .. } = owed {
            data.copy_to(&mut bytes[..*len]);
        }
    }

    /// Has a piece of a long message written to its place. `false` if `fill` is still to be called.
    pub(super) fn on_part(
        &mut self,
        origin: Origin,
        header: Header,
        part: Part,
        fill: &mut dyn FnMut(ViewMut<'_>) -> usize,
        regions: &mut Hold<'_>,
        inbox: &mut Inbox,
    ) -> bool {
        if self.refusing {
            return false;
        }
        order_messages();
        let remaining = part.total.saturating_sub(part.offset);
        let mut filled = None;
        let mut fill = |into: ViewMut<'_>| *filled.insert(fill(into).min(into.len()));
        let outcome = match Command::decode(header, View::EMPTY) {
            Some(Command::Put { region, offset, .. }) => regions
                .find(region, Rights::WRITE, offset, part.total)
                .map(|into| _ = fill(into.chunk(part.offset, remaining))),
            Some(Command::Puts { region }) if part.total <= MAX_PACKED => {
                self.packed.resize(part.total, 0);
                let packed = ViewMut::from(&mut self.packed[..]);
                match fill(packed.chunk(part.offset, remaining)) == remaining {
                    true => regions
                        .whole(region, Rights::WRITE)
                        .and_then(|into| apply_packed(packed.view(), into)),
                    false => Ok(()),
                }
            }
            Some(Command::Piece(label)) => {
                self.mailbox.receive_part(origin, label, remaining, &mut fill, inbox)
            }
            _ => Err(Refusal::Nonsense),
        };
        if outcome.is_err() || filled == Some(remaining) {
            self.conclude(header, outcome);
        }
        filled.is_some()
    }

    /// Sends what is owed, and says whether the connection needs another turn with no event to
    /// prompt it.
    #[inline(never)]
    pub(super) fn serve(&mut self, turn: &mut Turn<'_>, regions: &mut Hold<'_>) -> Result<bool> {
        if self.waiting == Waiting::ForNextPoll {
            self.waiting = Waiting::No;
        }
        while self.owes_replies(turn.iface)
            && self.waiting == Waiting::No
            && turn.bytes < TURN_BYTES
        {
            self.send_next(turn, regions)?;
        }
        self.publish_count(turn.iface, turn.to);
        if turn.replies > 0 {
            turn.iface.transport.push(Route::Incoming(turn.to));
        }
        self.is_due = self.owes_replies(turn.iface) && self.waiting != Waiting::ForResume;
        Ok(self.is_due)
    }

    #[inline(always)]
    pub(super) fn owes_replies(&self, iface: &Iface) -> bool {
        self.owes_ack(iface) || !self.owed.is_empty() || self.mailbox.credit_due().is_some()
    }

    #[inline(always)]
    fn owes_ack(&self, iface: &Iface) -> bool {
        self.wants_ack && !iface.caps.carries_acknowledgements
    }

    /// Acknowledges, where that is free.
    #[inline(always)]
    pub(super) fn publish_count(&mut self, iface: &mut Iface, to: InboundId) {
        if iface.caps.carries_acknowledgements && self.acknowledged != self.applied {
            self.acknowledged = self.applied;
            iface.transport.acknowledge(to, self.applied);
        }
    }

    /// Acknowledgements and credit go first, so that a long reply delays no earlier flush.
    fn send_next(&mut self, turn: &mut Turn<'_>, regions: &mut Hold<'_>) -> Result<()> {
        let (max_message, owes_ack) = (turn.iface.caps.max_message, self.owes_ack(turn.iface));
        let mut send = |reply, payload: View<'_>| turn.reply(reply, payload, &mut self.waiting);
        if owes_ack {
            if send(Reply::Ack { count: self.applied }, View::EMPTY)? {
                (self.wants_ack, self.acknowledged) = (false, self.applied);
            }
            return Ok(());
        }
        if let Some(handled) = self.mailbox.credit_due() {
            if send(Reply::Credit { handled }, View::EMPTY)? {
                self.mailbox.credit_sent();
            }
            return Ok(());
        }
        let finished = match self.owed.front_mut() {
            None => false,
            Some(Owed::Snapshot { number, bytes, len }) => {
                send(Reply::Data { number: *number }, bytes[..*len].into())?
            }
            Some(&mut Owed::Refusal { number, why }) => {
                send(Reply::Refused { number, why }, View::EMPTY)?
            }
            Some(Owed::OpenGet { number, region, offset, len, piece_len }) => {
                order_messages();
                let (number, chunk) = (*number, max_message.min(*piece_len).min(*len));
                match regions.find(*region, Rights::READ, *offset, chunk) {
                    Ok(source) if send(Reply::Data { number }, source.view())? => {
                        *offset += chunk;
                        *len -= chunk;
                        *len == 0
                    }
                    Ok(_) => false,
                    Err(why) => {
                        mem::take(&mut self.owed);
                        self.refuse(number, why);
                        false
                    }
                }
            }
        };
        if finished {
            self.owed.pop_front();
        }
        Ok(())
    }
}

/// One connection's turn at its transport.
pub(super) struct Turn<'a> {
    iface: &'a mut Iface,
    to: InboundId,
    pub(super) replies: usize,
    bytes: usize,
}

impl<'a> Turn<'a> {
    #[inline(always)]
    pub(super) fn new(iface: &'a mut Iface, to: InboundId) -> Self {
        Self { iface, to, replies: 0, bytes: 0 }
    }

    #[inline]
    fn reply(&mut self, reply: Reply, payload: View<'_>, waiting: &mut Waiting) -> Result<bool> {
        let (to, header) = (self.to, reply.header());
        let post = |transport: &mut dyn uct_core::Transport| {
            transport.reply(to, header, payload).map(accepted)
        };
        let sent = self.iface.attempt(Route::Incoming(to), waiting, post)?.is_some();
        if sent {
            self.replies += 1;
            self.bytes += payload.len();
        }
        Ok(sent)
    }
}
