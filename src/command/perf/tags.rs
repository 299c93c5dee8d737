//! Tagged messages: the origin's workload, and the receives that the target keeps posted.

use std::{collections::VecDeque, mem};

use rucx::{Buffer, Endpoint, Receiving, Tags, Transfer, Worker};

use super::{
    PATIENCE, Result,
    measure::Workload,
    origin::Origin,
    protocol::{self, Pattern, Request},
};

/// The target answers `ECHOED` with the same bytes, `LAST` with none, and `STREAMED` not at all.
const STREAMED: u64 = 0;
const LAST: u64 = 1;
const ECHOED: u64 = 2;
const TO_TARGET: Tags = Tags::masked(0, !3);
const ANSWER: u64 = 4;

/// How many sends are under way in a stream, and how many receives are posted.
fn depth(len: usize) -> usize {
    ((4 << 20) / len.max(1)).clamp(1, 64)
}

pub(super) struct Tagged {
    is_stream: bool,
    payload: Vec<u8>,
    /// Copies of the payload that no send has.
    spare: Vec<Buffer>,
    sends: VecDeque<Transfer>,
    answer: Buffer,
    sent: u64,
}

impl Tagged {
    pub(super) fn new(origin: &mut Origin, len: usize, is_stream: bool) -> Result<Self> {
        let pattern = Pattern { seed: 1, len };
        origin.ask(Request::Receive(pattern), &[])?;
        let (payload, sends) = (pattern.bytes()?, VecDeque::new());
        let copies = if is_stream { depth(len) } else { 1 };
        let spare = (0..copies).map(|_| payload.clone().into()).collect();
        let answer = vec![0; if is_stream { 0 } else { len }].into();
        Ok(Self { is_stream, payload, spare, sends, answer, sent: 0 })
    }

    fn send(&mut self, origin: &mut Origin, tag: u64) -> Result<()> {
        if self.spare.is_empty()
            && let Some(mut oldest) = self.sends.pop_front()
        {
            // This way a target on the same worker gets to post its receives.
            origin.wait_until(|| oldest.has_ended())?;
            self.spare.push(oldest.wait(PATIENCE)?);
        }
        let data = self.spare.pop().unwrap_or_default();
        self.sends.push_back(origin.endpoint.start_send_tagged(tag, data)?);
        self.sent += 1;
        Ok(())
    }

    fn send_and_await_answer(&mut self, origin: &mut Origin, tag: u64) -> Result<()> {
        let mut answer = origin.worker.start_receive(ANSWER, mem::take(&mut self.answer));
        self.send(origin, tag)?;
        origin.wait_until(|| answer.has_ended())?;
        self.answer = answer.wait(PATIENCE)?.1;
        Ok(())
    }
}

impl Workload for Tagged {
    fn is_stream(&self) -> bool {
        self.is_stream
    }

    fn run(&mut self, origin: &mut Origin, count: u64) -> Result<()> {
        if !self.is_stream {
            return (0..count).try_for_each(|_| self.send_and_await_answer(origin, ECHOED));
        }
        (1..count).try_for_each(|_| self.send(origin, STREAMED))?;
        self.send_and_await_answer(origin, LAST)
    }

    fn check_batch(&mut self, _: u64) -> Result<()> {
        if !self.is_stream {
            protocol::compare("an answer", &self.answer, &self.payload)?;
            self.answer.fill(0);
        }
        Ok(())
    }

    fn check_round(&mut self, origin: &mut Origin) -> Result<()> {
        origin.expect(Request::Received, self.sent)
    }
}

/// The target's side. It compares each message with the payload.
pub(super) struct Receives {
    origin: Endpoint,
    posted: VecDeque<Receiving>,
    expected: Vec<u8>,
    /// Those that held the payload.
    pub(super) count: u64,
}

impl Receives {
    pub(super) fn post(worker: &Worker, origin: Endpoint, pattern: Pattern) -> Result<Self> {
        let post = |_| worker.start_receive(TO_TARGET, vec![0; pattern.len]);
        let posted = (0..depth(pattern.len)).map(post).collect();
        Ok(Self { origin, posted, expected: pattern.bytes()?, count: 0 })
    }

    /// Takes the messages that have come, and says whether there were any.
    pub(super) fn step(&mut self, worker: &Worker) -> Result<bool> {
        let mut has_worked = false;
        while let Some(mut oldest) = self.posted.pop_front_if(Receiving::has_ended) {
            let (received, mut data) = oldest.wait(PATIENCE)?;
            match received.tag {
                STREAMED => {}
                LAST => self.origin.send_tagged(ANSWER, &[], PATIENCE)?,
                _ => self.origin.send_tagged(ANSWER, &data, PATIENCE)?,
            }
            self.count += u64::from(*data == self.expected);
            data.set_len(data.capacity())?;
            // So that a message which didn't land can't pass for the one before it.
            data.first_mut().into_iter().for_each(|first| *first = !*first);
            self.posted.push_back(worker.start_receive(TO_TARGET, data));
            has_worked = true;
        }
        Ok(has_worked)
    }
}
