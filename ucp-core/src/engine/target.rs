//! The target's side of software RMA: runs each message as it arrives, and replies after the batch.
//!
//! Nothing here trusts the origin. Every access is checked against the region table, the first bad
//! message ends the connection's service, and what is owed to one connection is bounded.

use std::{
    collections::VecDeque,
    mem,
    sync::atomic::{Ordering, fence},
};

use uct_core::{Header, InboundId, Part, Rights, Route, Table, View, ViewMut};

use super::{
    Resources,
    iface::{Iface, Waiting, accepted},
    inbox::{Inbox, Mailbox},
};
use crate::{
    Result,
    memory::{Hold, RegionTable},
    wire::{Command, REPLY_WINDOW, Refusal, RegionId, Reply, SNAPSHOT_LEN},
};

/// The bytes of replies that one connection gets in one poll, before the others have their turn.
const TURN_BYTES: usize = 4 << 20;

/// An incoming connection, among those of all transports.
#[derive(Clone, Copy, Debug)]
pub(super) struct Origin {
    pub(super) iface: usize,
    pub(super) inbound: InboundId,
}

pub(super) struct Target {
    /// By interface.
    inbounds: Vec<Table<InboundId, Inbound>>,
    /// Connections that may be owed something.
    due: VecDeque<Origin>,
    /// Where long payloads go that nobody wants.
    scratch: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Inbound {
    /// How many messages have been run, and how many of those the origin has been told of.
    applied: u64,
    acknowledged: u64,
    wants_ack: bool,
    /// A message was refused, so no more are run.
    refusing: bool,
    /// Oldest first; at most the origin's window, and a refusal.
    owed: VecDeque<Owed>,
    waiting: Waiting,
    is_due: bool,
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
    },
    Refusal {
        number: u64,
        why: Refusal,
    },
}

impl Target {
    pub(super) fn new(ifaces: usize) -> Self {
        let inbounds = (0..ifaces).map(|_| Table::default()).collect();
        Self { inbounds, due: VecDeque::new(), scratch: Vec::new() }
    }

    pub(super) fn accept(&mut self, origin: Origin) {
        self.inbounds[origin.iface].insert(origin.inbound, Inbound::default());
    }

    pub(super) fn remove(&mut self, origin: Origin) -> Option<Inbound> {
        self.inbounds[origin.iface].remove(origin.inbound)
    }

    /// A connection that is about to be owed something.
    #[inline(always)]
    pub(super) fn touch(&mut self, origin: Origin) -> Option<&mut Inbound> {
        let inbound = self.inbounds.get_mut(origin.iface)?.get_mut(origin.inbound)?;
        if !inbound.is_due {
            inbound.is_due = true;
            self.due.push_back(origin);
        }
        Some(inbound)
    }

    pub(super) fn resume(&mut self, origin: Origin) {
        if let Some(inbound) = self.touch(origin) {
            inbound.waiting = Waiting::No;
        }
    }

    /// Notes that a public message has been handled, which may earn its sender credit.
    pub(super) fn credit(&mut self, origin: Origin, credit: impl FnOnce(&mut Mailbox) -> bool) {
        let inbound =
            self.inbounds.get_mut(origin.iface).and_then(|table| table.get_mut(origin.inbound));
        if inbound.is_some_and(|inbound| credit(&mut inbound.mailbox)) {
            self.touch(origin);
        }
    }

    #[inline]
    pub(super) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Has `fill` write up to `len` bytes that are then dropped.
    pub(super) fn discard(
        &mut self,
        len: usize,
        fill: &mut dyn FnMut(ViewMut<'_>) -> usize,
    ) -> usize {
        self.scratch.resize(64 << 10, 0);
        fill(ViewMut::from(&mut self.scratch[..]).chunk(0, len))
    }

    /// Owes every origin a last acknowledgement, so that leaving fails nothing that was applied.
    pub(super) fn acknowledge_all(&mut self) {
        for (iface, table) in self.inbounds.iter_mut().enumerate() {
            for (id, inbound) in table.iter_mut() {
                inbound.wants_ack = inbound.applied > inbound.acknowledged;
                inbound.waiting = Waiting::No;
                self.due.push_back(Origin { iface, inbound: InboundId(id) });
            }
        }
    }

    /// Gives each connection that is due one turn.
    pub(super) fn serve(&mut self, res: &mut Resources, regions: &RegionTable) {
        let mut regions = regions.hold();
        for _ in 0..self.due.len() {
            let Some(origin) = self.due.pop_front() else { break };
            let Some(inbound) = self.inbounds[origin.iface].get_mut(origin.inbound) else {
                continue;
            };
            let iface = &mut res.ifaces[origin.iface];
            let mut turn = Turn { iface, to: origin.inbound, replies: 0, bytes: 0 };
            let outcome = inbound.serve(&mut turn, &mut regions);
            res.posts += turn.replies;
            match outcome {
                Ok(true) => self.due.push_back(origin),
                Ok(false) => {}
                Err(error) => {
                    tracing::debug!(%error, "evicting an incoming connection");
                    iface.transport.evict(origin.inbound);
                    res.requests.discard(self.remove(origin));
                }
            }
        }
    }
}

impl Inbound {
    /// Runs one message.
    #[inline(always)]
    pub(super) fn on_message(
        &mut self,
        origin: Origin,
        header: Header,
        payload: View<'_>,
        regions: &mut Hold<'_>,
        inbox: &mut Inbox,
    ) {
        if self.refusing {
            return;
        }
        let outcome = match Command::decode(header, payload) {
            Some(Command::Put { region, offset, streaming: false }) => regions
                .find(region, Rights::WRITE, offset, payload.len())
                .map(|into| into.copy_from(payload)),
            Some(command) => self.run(origin, command, payload, regions, inbox),
            None => Err(Refusal::Nonsense),
        };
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
        tracing::debug!(number, ?why, "refusing a message, and all after it");
        self.refusing = true;
        self.owed.push_back(Owed::Refusal { number, why });
    }

    #[inline(never)]
    fn run(
        &mut self,
        origin: Origin,
        command: Command,
        payload: View<'_>,
        regions: &mut Hold<'_>,
        inbox: &mut Inbox,
    ) -> Result<(), Refusal> {
        let number = self.applied + 1;
        if command.reply_len() > 0 && self.owed.len() >= REPLY_WINDOW {
            return Err(Refusal::Nonsense);
        }
        let mut snapshot = |data: View<'_>| {
            let mut bytes = [0; SNAPSHOT_LEN];
            data.copy_to(&mut bytes[..data.len()]);
            self.owed.push_back(Owed::Snapshot { number, bytes, len: data.len() });
        };
        match command {
            Command::Put { region, offset, .. } => {
                regions.find(region, Rights::WRITE, offset, payload.len())?.stream_from(payload);
            }
            Command::Get { len: 0, .. } => return Err(Refusal::Nonsense),
            Command::Get { region, offset, len } => {
                let source = regions.find(region, Rights::READ, offset, len)?;
                // A fenced get must not pass the puts before it, which this processor may still hold.
                // Pairs with the barrier of whoever else writes one place and reads the other.
                fence(Ordering::SeqCst);
                match len {
                    ..=SNAPSHOT_LEN => snapshot(source.view()),
                    _ => self.owed.push_back(Owed::OpenGet { number, region, offset, len }),
                }
            }
            Command::Atomic { region, offset, atomic, fetch } => {
                let size = atomic.width.bytes();
                let old = regions.find(region, Rights::ATOMIC, offset, size)?.atomic(0, atomic);
                let old = old.ok_or(Refusal::Misaligned)?.to_le_bytes();
                if fetch {
                    snapshot(old[..size].into());
                }
            }
            Command::Nudge => {}
            Command::Piece(label) => self.mailbox.receive(origin, label, payload, inbox)?,
        }
        Ok(())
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
        let remaining = part.total.saturating_sub(part.offset);
        let mut filled = None;
        let mut fill = |into: ViewMut<'_>| *filled.insert(fill(into).min(into.len()));
        let outcome = match Command::decode(header, View::EMPTY) {
            Some(Command::Put { region, offset, .. }) => regions
                .find(region, Rights::WRITE, offset, part.total)
                .map(|into| _ = fill(into.chunk(part.offset, remaining))),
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
    #[inline]
    fn serve(&mut self, turn: &mut Turn<'_>, regions: &mut Hold<'_>) -> Result<bool> {
        let carried = turn.iface.caps.carries_acknowledgements;
        self.wants_ack &= !carried;
        if self.waiting == Waiting::ForNextPoll {
            self.waiting = Waiting::No;
        }
        let owes = |inbound: &Self| {
            inbound.wants_ack || !inbound.owed.is_empty() || inbound.mailbox.credit_due().is_some()
        };
        while owes(self) && self.waiting == Waiting::No && turn.bytes < TURN_BYTES {
            self.send_next(turn, regions)?;
        }
        if carried && self.acknowledged != self.applied {
            self.acknowledged = self.applied;
            turn.iface.transport.acknowledge(turn.to, self.applied);
        }
        if turn.replies > 0 {
            turn.iface.transport.push(Route::Incoming(turn.to));
        }
        self.is_due = owes(self) && self.waiting != Waiting::ForResume;
        Ok(self.is_due)
    }

    /// Acknowledgements and credit go first, so that a long reply delays no earlier flush.
    fn send_next(&mut self, turn: &mut Turn<'_>, regions: &mut Hold<'_>) -> Result<()> {
        let max_message = turn.iface.caps.max_message;
        let mut send = |reply, payload: View<'_>| turn.reply(reply, payload, &mut self.waiting);
        if self.wants_ack {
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
            Some(Owed::OpenGet { number, region, offset, len }) => {
                let (number, chunk) = (*number, max_message.min(*len));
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
struct Turn<'a> {
    iface: &'a mut Iface,
    to: InboundId,
    replies: usize,
    bytes: usize,
}

impl Turn<'_> {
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
