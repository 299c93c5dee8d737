//! Progress: completions, and the work that they leave.

use uct_core::{Arm, Error, ErrorKind, Events, InboundId, Result, View};

use super::{
    Interface,
    link::{Cause, Incoming, Link, LinkId, Outgoing},
    send_queue::{Held, Report},
};
use crate::{
    adapter::AtomicReplies,
    counts,
    ibv::Completion,
    pool::ReceiveBuffers,
    queues::Notice,
    sizing,
    wire::{Direction, Frame},
};

/// How many completions one `progress` takes.
pub(super) const BATCH: usize = 32;

impl Interface {
    #[inline]
    pub(super) fn run(&mut self, events: &mut dyn Events) -> usize {
        self.end_chain();
        if self.queues.has_notices() || self.fetch() || self.has_deferred_work() {
            self.work(events)
        } else {
            0
        }
    }

    /// Polls the completion queue, unless a batch is waiting, and returns whether one is now.
    #[inline]
    pub(super) fn fetch(&mut self) -> bool {
        if self.fetched == 0 {
            match self.queues.completions.poll(&mut self.batch[..]) {
                Ok(count) => self.fetched = count,
                Err(error) if self.broken.is_none() => _ = self.queues.post(Notice::Broken(error)),
                Err(_) => {}
            }
            let emptied = self.fetched < BATCH;
            self.poll_position += if emptied { self.queues.entries.into() } else { BATCH as u64 };
        }
        self.fetched > 0
    }

    /// Whether only a notice can bring work. That comes with the alarm.
    pub(super) fn is_unused(&self) -> bool {
        self.links.is_empty() && self.fetched == 0 && !self.has_deferred_work()
    }

    #[inline]
    fn has_deferred_work(&self) -> bool {
        !(self.pending.is_empty()
            && self.owing.is_empty()
            && self.endings.is_empty()
            && self.refusals.is_empty()
            && self.finished_flushes.is_empty())
    }

    fn work(&mut self, events: &mut dyn Events) -> usize {
        let mut work = if self.queues.has_notices() { self.read_notices(events) } else { 0 };
        if work > 0 {
            self.fetch();
        }
        if self.fetched > 0 {
            counts::polled(self.fetched);
            for index in 0..self.fetched {
                let completion = self.batch[index];
                self.complete(&completion, events);
            }
            if let Some(shared) = &mut self.receives {
                // So that credits stand for real buffers, as far as they have been seen to be used.
                shared.reserve(sizing::shared_buffers(self.senders, self.burst));
                if let Err(error) = shared.restock() {
                    self.queues.post(Notice::Broken(error));
                }
            }
            if self.fetched < BATCH {
                self.burst = 0;
            }
            work += std::mem::take(&mut self.fetched);
        }
        if self.has_deferred_work() {
            work += self.do_deferred_work(events);
        }
        work
    }

    fn complete(&mut self, completion: &Completion, events: &mut dyn Events) {
        let number = completion.queue_pair();
        let mut id = self.numbers.get(&number).copied();
        if id.is_none() {
            // The notice that brings a queue pair can be younger than the last look, or on its way.
            drop(self.queues.connecting.lock());
            self.read_notices(events);
            id = self.numbers.get(&number).copied();
        }
        match (id, ReceiveBuffers::is_receive(completion)) {
            (Some(id), true) => self.received(id, completion, events),
            (Some(id), false) => self.sent(id, completion, events),
            (None, true) => _ = self.receives.as_mut().map(|receives| receives.open(completion)),
            (None, false) => {}
        }
        if let (Some(id), Err(status)) = (id, completion.result()) {
            self.end_for(id, status);
        }
    }

    fn sent(&mut self, id: LinkId, completion: &Completion, events: &mut dyn Events) {
        let link = &mut self.links[id];
        if !link.sends.expects(completion.id()) {
            return;
        }
        link.heard = true;
        self.resources.entries += link.sends.settle(completion.id(), completion.result().is_ok());
        while let Some(Held { buffer, pin, report }) = link.sends.release() {
            drop(pin);
            let bytes =
                |len| buffer.map_or(View::EMPTY, |b| self.resources.bounce.memory(b, len).view());
            match (report, link.outgoing) {
                (Report::LoanEnded(token), Outgoing::Open(conn)) => events.completed(conn, token),
                (Report::Fetched(token, len), Outgoing::Open(conn)) => {
                    events.fetched(conn, token, bytes(len as usize));
                }
                (Report::OldValue(token), Outgoing::Open(conn)) => {
                    let mut word = [0; 8];
                    bytes(8).copy_to(&mut word);
                    if self.queues.adapter.atomics == Some(AtomicReplies::Swapped) {
                        word.reverse();
                    }
                    events.fetched(conn, token, View::from(&word[..]));
                }
                _ => {}
            }
            if let Some(buffer) = buffer {
                self.resources.bounce.give(buffer);
            }
        }
        if let Outgoing::Draining(conn, _) = link.outgoing
            && !link.sends.has_loans()
        {
            link.outgoing = Outgoing::Done;
            events.released(conn);
        }
        if matches!(link.outgoing, Outgoing::Finishing(_)) && link.sends.in_flight() == 0 {
            self.retire(id);
        }
        self.report_flushes(id, events);
    }

    fn received(&mut self, id: LinkId, completion: &Completion, events: &mut dyn Events) {
        let link = &mut self.links[id];
        // Taken out, so that the link can change while one of its own buffers is read.
        let mut own = link.rc.receives.take();
        let Some(receives) = own.as_mut().or(self.receives.as_mut()) else { return };
        let bytes = receives.open(completion);
        let delivers = link.ending.as_ref().is_none_or(|ending| ending.delivers);
        let (window, had_received) = (self.queues.window, link.has_received);
        let mut outcome = Ok(Frame::Grant);
        if delivers && completion.result().is_ok() {
            outcome = Frame::parse(completion.immediate(), bytes)
                .and_then(|(frame, credits)| link.take_frame(id, frame, credits, window, events));
        }
        self.senders += u32::from(link.has_received && !had_received);
        self.burst = self.burst.saturating_add(1);
        let restocked = own.as_mut().filter(|_| link.is_ready()).map(ReceiveBuffers::restock);
        link.rc.receives = own;
        if link.owed == window / 2 {
            self.note_owing(id);
        }
        match outcome {
            Err(problem) => {
                let (port, peer) = (&self.queues.adapter.port, self.links[id].peer);
                let message = format!("{peer} sent {port} {problem}");
                self.end(id, Cause::Failed(Error::new(ErrorKind::Protocol, message)));
                self.stop_delivering(id);
            }
            Ok(Frame::Close) => self.end(id, Cause::Closed),
            Ok(Frame::End) => self.peer_left(id, events),
            Ok(Frame::Evicted) => self.evicted(id, events),
            Ok(_) => {}
        }
        if let Some(Err(error)) = restocked {
            self.end(id, Cause::Failed(error));
        }
    }

    fn do_deferred_work(&mut self, events: &mut dyn Events) -> usize {
        let mut work = self.refusals.len();
        while let Some((id, cause)) = self.refusals.pop() {
            self.end(id, cause);
        }
        work += self.finish_endings(events) + self.pay_all();
        self.end_chain();

        work += self.finished_flushes.len();
        self.finished_flushes.drain(..).for_each(|token| events.iface_flushed(token));
        work + self.resume(events)
    }

    pub(super) fn prepare_to_sleep(&mut self) -> Arm {
        self.end_chain();
        if self.queues.completions.arm().is_err() && self.broken.is_none() {
            return Arm::Unsupported;
        }
        // Deferred work that can't be done now all waits for a completion.
        let is_busy = self.queues.has_notices()
            || self.fetch()
            || !(self.refusals.is_empty() && self.finished_flushes.is_empty())
            || self.can_pay()
            || self.endings.iter().any(|&id| self.has_drained(id))
            || self.pending.iter().any(|route| self.can_resume(route));
        if is_busy { Arm::Busy } else { Arm::Armed }
    }
}

impl Link {
    /// Takes a frame's credits and delivers its message. Returns what is left to act on: the frame
    /// itself if it ends something, and otherwise a grant. `window` is ours.
    #[inline]
    fn take_frame(
        &mut self,
        id: LinkId,
        frame: Frame<'_>,
        credits: u16,
        window: u16,
        events: &mut dyn Events,
    ) -> Result<Frame<'static>> {
        let violation = |what| Err(Error::new(ErrorKind::Protocol, what));
        if !self.credits.regain(credits) {
            return violation("credits for messages that were never sent");
        }
        self.heard = true;
        let (sent_on, header, payload) = match frame {
            Frame::Message(sent_on, header, payload) => (sent_on, header, payload),
            Frame::Grant => return Ok(Frame::Grant),
            Frame::End => return Ok(Frame::End),
            Frame::Close => return Ok(Frame::Close),
            Frame::Evicted => return Ok(Frame::Evicted),
        };
        if self.owed == window {
            return violation("a message for which it had no credit");
        }
        (self.owed, self.has_received) = (self.owed + 1, true);
        if sent_on == Direction::Incoming {
            if let Outgoing::Open(conn) = self.outgoing {
                events.reply(conn, header, payload);
            }
        } else if self.incoming != Incoming::Done && !self.is_cancelled {
            let inbound = InboundId(id as u32);
            if std::mem::replace(&mut self.incoming, Incoming::Open) == Incoming::Unannounced {
                events.accepted(inbound);
            }
            events.message(inbound, header, payload);
        }
        Ok(Frame::Grant)
    }
}
