//! The transport's own requests: flush reads, grants, end frames and probes.
//!
//! They bypass every quota. One that can't go at once stays owed until a completion makes room.

use super::{
    Interface,
    link::{Link, LinkId},
    send_queue::Class,
};
use crate::{
    ibv::{Operation, Payload},
    wire::Frame,
};
use uct_core::View;

/// The most links that one tick probes. The others have their turn at the next.
pub(super) const PROBES_PER_TICK: usize = 128;

/// A request that a link owes.
#[derive(Clone, Copy)]
enum Owed {
    FlushRead,
    Probe,
    Frame(Frame<'static>),
}

impl Interface {
    fn owed_by(&self, link: &Link) -> Option<Owed> {
        if link.sends.owes_flush_read() {
            Some(Owed::FlushRead)
        } else if !link.is_ready() {
            // Its completion accounts for the unsignalled requests that had succeeded.
            (link.sends.tail().requests > 0).then_some(Owed::Probe)
        } else if link.owes_end {
            Some(Owed::Frame(Frame::End))
        } else if link.owes_eviction {
            Some(Owed::Frame(Frame::Evicted))
        } else if link.owed >= self.queues.window / 2 {
            Some(Owed::Frame(Frame::Grant))
        } else {
            link.owes_probe.then_some(Owed::Probe)
        }
    }

    /// What a link owes, if that can go now. A queue keeps a slot for the first two kinds.
    fn payable_by(&self, link: &Link) -> Option<Owed> {
        let has_slot = link.sends.owes_flush_read() || !link.is_ready() || link.sends.has_slots(1);
        self.owed_by(link).filter(|_| has_slot && self.resources.entries > 0)
    }

    /// Has `progress` post what a link owes.
    #[inline]
    pub(super) fn note_owing(&mut self, id: LinkId) {
        if !std::mem::replace(&mut self.links[id].in_owing, true) {
            self.owing.push(id);
        }
    }

    /// Posts what a link owes, as far as there is room, and returns how many requests those were.
    pub(super) fn pay(&mut self, id: LinkId) -> usize {
        let mut count = 0;
        while let Some(owed) = self.payable_by(&self.links[id]) {
            count += 1;
            match owed {
                Owed::FlushRead => self.flush_read(id),
                Owed::Probe => self.probe(id),
                Owed::Frame(frame) => {
                    let link = &mut self.links[id];
                    link.owes_end &= !matches!(frame, Frame::End);
                    link.owes_eviction &= !matches!(frame, Frame::Evicted);
                    self.signal(id, frame);
                }
            }
        }
        if self.owed_by(&self.links[id]).is_some() {
            self.note_owing(id);
        }
        count
    }

    pub(super) fn pay_all(&mut self) -> usize {
        let (listed, mut count) = (self.owing.len(), 0);
        for index in 0..listed {
            let id = self.owing[index];
            self.links[id].in_owing = false;
            count += self.pay(id);
        }
        self.owing.drain(..listed);
        count
    }

    pub(super) fn can_pay(&self) -> bool {
        self.owing.iter().any(|&id| self.payable_by(&self.links[id]).is_some())
    }

    /// Posts a signalled read of the peer's flush word.
    pub(super) fn flush_read(&mut self, id: LinkId) {
        let (from, sink) = (self.links[id].flush_word, self.queues.adapter.sink());
        self.enqueue(id, Class::FlushRead, Operation::Read(from), Payload::Registered(sink), None);
    }

    /// Posts a signalled write of no bytes, which the peer's adapter answers without touching memory.
    pub(super) fn probe(&mut self, id: LinkId) {
        self.links[id].owes_probe = false;
        let write = Operation::Write(self.links[id].flush_word);
        self.enqueue(id, Class::Signalled, write, Payload::Inline(&[], View::EMPTY), None);
    }

    /// Posts a frame that takes no credit, on a link that has a slot.
    pub(super) fn signal(&mut self, id: LinkId, frame: Frame<'_>) {
        let immediate = frame.immediate(std::mem::take(&mut self.links[id].owed));
        let class = if matches!(frame, Frame::Grant) { Class::Grant } else { Class::Signalled };
        self.enqueue(
            id,
            class,
            Operation::Send { immediate },
            Payload::Inline(&[], View::EMPTY),
            None,
        );
    }

    /// A dead peer shows only when something is sent to it, so silent links are probed. So are those
    /// whose unsignalled tail has stayed, to get back what it holds.
    pub(super) fn schedule_probes(&mut self) {
        let (ids, mut allowed) = (self.links.capacity(), PROBES_PER_TICK);
        let next = self.last_probed + 1;
        for id in (next..next + ids).map(|id| id % ids) {
            let Some(link) = self.links.get_mut(id) else { continue };
            let is_silent = !std::mem::take(&mut link.heard);
            let awaits_answer = link.sends.in_flight() > link.sends.tail().requests;
            let is_due = is_silent || link.sends.in_flight() > 0;
            if allowed > 0 && link.is_ready() && !awaits_answer && is_due {
                (link.owes_probe, self.last_probed, allowed) = (true, id, allowed - 1);
                self.note_owing(id);
            }
        }
    }
}
