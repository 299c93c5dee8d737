//! Active messages that wait to be taken, in place of a handler.

use std::{
    collections::VecDeque,
    fmt, mem,
    sync::{Arc, Weak},
};

use foldhash::HashMap;
use parking_lot::Mutex;
use uct_core::{ConnId, ErrorKind};

use super::{Message, OwnedMessage, Request, Worker};
use crate::{
    error::{Error, Result},
    ids::PeerId,
    request::{RequestId, Started},
    runtime::{Deadline, Shared},
    trace,
};

/// About what a sender's reply endpoint takes, which its messages keep.
const SENDER_WEIGHT: u64 = 4 << 10;

/// The messages and calls of one id, in the order that they arrived. [`Worker::message_queue`] makes it.
///
/// A message counts as unhandled while it waits here, so a sender that is 1 MiB ahead has to wait. It
/// may still be waiting when its peer is reported gone.
///
/// Of the messages of peers that have gone, a queue keeps up to the worker's
/// [`unexpected_budget`](crate::WorkerBuilder::unexpected_budget). When another peer's first message
/// comes, the newest of those past that are [dropped](Self::dropped).
///
/// The queue keeps its worker alive. Dropping it drops the messages that wait, and those that come later.
pub struct MessageQueue {
    worker: Worker,
    state: Arc<Mutex<State>>,
    /// It outlives a wait that is given up, so those leave nothing behind.
    news: Request,
}

#[derive(Default)]
struct State {
    messages: VecDeque<Queued>,
    /// The weight of them all, and the share of each sender that isn't known to have gone.
    weight: u64,
    senders: HashMap<PeerId, (ConnId, u64)>,
    dropped: u64,
    /// Ends at the next change.
    news: Option<RequestId>,
    /// The queue or its handler is gone.
    is_closed: bool,
}

/// A message, and the credit that its sender gets back when it is taken.
struct Queued {
    message: OwnedMessage,
    conn: ConnId,
    cost: u64,
    /// What it counts against the queue's limit.
    weight: u64,
}

impl Queued {
    fn repay(self) -> OwnedMessage {
        let Self { message, conn, cost, .. } = self;
        drop(
            message.worker.enter_to_post().map(|mut engine| engine.repay(conn, message.peer, cost)),
        );
        message
    }
}

impl State {
    fn push(&mut self, message: OwnedMessage, conn: ConnId, cost: u64) {
        let (_, share) = self.senders.entry(message.peer).or_insert((conn, 0));
        let weight = cost + if *share == 0 { SENDER_WEIGHT } else { 0 };
        *share += weight;
        self.weight += weight;
        self.messages.push_back(Queued { message, conn, cost, weight });
    }

    fn pop(&mut self) -> Option<Queued> {
        let oldest = self.messages.pop_front()?;
        self.weight -= oldest.weight;
        if let Some((_, share)) = self.senders.get_mut(&oldest.message.peer) {
            // A sender that had gone is entered again if more of its messages were still to be queued.
            *share = share.saturating_sub(oldest.weight);
            if *share == 0 {
                self.senders.remove(&oldest.message.peer);
            }
        }
        Some(oldest)
    }

    /// Takes out what peers that have gone have left past the limit. Credit bounds the others.
    fn shed(&mut self, worker: &Shared) -> Vec<Queued> {
        let (mut shed, mut spared) = (Vec::new(), Vec::new());
        let Ok(engine) = worker.peek() else { return shed };
        let budget = engine.unexpected_budget();
        if self.weight <= budget {
            return shed;
        }
        self.senders.retain(|&peer, &mut (conn, _)| engine.is_connected(conn, peer));
        let limit = self.senders.values().fold(budget, |sum, it| sum.saturating_add(it.1));
        while let Some(newest) = self.messages.pop_back_if(|_| self.weight > limit) {
            if self.senders.contains_key(&newest.message.peer) {
                spared.push(newest);
            } else {
                self.weight -= newest.weight;
                shed.push(newest);
            }
        }
        self.messages.extend(spared.into_iter().rev());
        self.dropped += shed.len() as u64;
        shed
    }
}

/// The handler's side.
struct Feeder {
    worker: Weak<Shared>,
    state: Arc<Mutex<State>>,
}

impl Feeder {
    fn feed(&self, message: &mut Message<'_>) {
        let mut state = self.state.lock();
        if state.is_closed {
            return;
        }
        let (message, conn, cost) = message.keep_unpaid();
        let is_new = !state.senders.contains_key(&message.peer);
        let shed = if is_new { state.shed(&message.worker) } else { Vec::new() };
        state.push(message, conn, cost);
        self.tell(&mut state);
        drop(state);
        if !shed.is_empty() {
            trace::event!(
                WARN,
                count = shed.len(),
                "a full queue dropped messages of peers that have gone"
            );
        }
    }

    fn tell(&self, state: &mut State) {
        if let Some((news, worker)) = state.news.take().zip(self.worker.upgrade()) {
            drop(worker.enter().map(|mut engine| engine.requests().settle(news, Ok(()))));
        }
    }
}

impl Drop for Feeder {
    fn drop(&mut self) {
        let mut state = self.state.lock();
        state.is_closed = true;
        self.tell(&mut state);
    }
}

impl Worker {
    /// Queues the messages with this id, in place of any earlier handler or queue. Make it before peers
    /// learn the address.
    pub fn message_queue(&self, id: u16) -> MessageQueue {
        let state = Arc::<Mutex<State>>::default();
        let feeder = Feeder { worker: Arc::downgrade(self.shared()), state: state.clone() };
        self.on_message(id, move |message| feeder.feed(message));
        MessageQueue { worker: self.clone(), state, news: Request::done(0) }
    }
}

impl MessageQueue {
    /// The oldest message, if one waits. It makes no progress.
    pub fn try_receive(&mut self) -> Option<OwnedMessage> {
        let oldest = self.state.lock().pop();
        oldest.map(Queued::repay)
    }

    /// Makes progress until there is a message. It fails with [`ErrorKind::Closed`] once the queue is
    /// empty and its handler has been replaced or removed.
    pub fn receive(&mut self, deadline: impl Into<Deadline>) -> Result<OwnedMessage> {
        let until = deadline.into().instant(|| self.worker.context().domains.clock.now());
        loop {
            if let Some(message) = self.take_or_ask_for_news()? {
                return Ok(message);
            }
            self.news.wait(until).map_err(|error| match error.kind() {
                ErrorKind::TimedOut => {
                    Error::new(ErrorKind::TimedOut, "the deadline passed before a message came")
                }
                _ => error,
            })?;
        }
    }

    /// As [`receive`](Self::receive), for any executor, in the manner of a [`Request`]. Dropping the
    /// future loses no message.
    pub async fn next(&mut self) -> Result<OwnedMessage> {
        // So that a queue that is never empty yields as other futures do.
        Request::<()>::done(0).await?;
        loop {
            if let Some(message) = self.take_or_ask_for_news()? {
                return Ok(message);
            }
            (&mut self.news).await?;
        }
    }

    /// How many messages it has dropped, because peers that have gone had left too many.
    pub fn dropped(&self) -> u64 {
        self.state.lock().dropped
    }

    fn take_or_ask_for_news(&mut self) -> Result<Option<OwnedMessage>> {
        let mut state = self.state.lock();
        if let Some(oldest) = state.pop() {
            drop(state);
            return Ok(Some(oldest.repay()));
        }
        if state.is_closed {
            let message = "the queue's handler has been replaced or removed";
            return Err(Error::new(ErrorKind::Closed, message));
        }
        if state.news.is_none() {
            let worker = self.worker.shared();
            let news = *state.news.insert(worker.peek()?.requests().open());
            self.news = Request::new(worker, None, Started::Pending(news));
        }
        Ok(None)
    }
}

impl Drop for MessageQueue {
    fn drop(&mut self) {
        let closed = State { is_closed: true, ..State::default() };
        let State { messages, news, .. } = mem::replace(&mut *self.state.lock(), closed);
        drop(self.worker.shared().lock().map(|mut engine| engine.requests().settle(news, Ok(()))));
        messages.into_iter().for_each(|queued| drop(queued.repay()));
    }
}

impl fmt::Debug for MessageQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MessageQueue").field("len", &self.state.lock().messages.len()).finish()
    }
}
