//! The receiver's side of a program: its handlers, receives and claims.

use std::sync::Arc;

use parking_lot::Mutex;
use ucp_core::{Claimed, Error, ErrorKind, Message, Received, Result, Tags, Worker};

use super::{
    datatypes::{Filled, Running},
    layout::{self, OpId, POISON, Set},
    observer::Observer,
    program::{Answer, EndpointPlan, Filter, Taking},
    runner::Runner,
};

/// The code with which a handler declines an offer.
pub(super) const DECLINED: i32 = 7;

/// Sets the handler of an endpoint's messages. With the first, it makes the endpoint `replier`.
pub(super) fn set_handler(
    worker: &Worker,
    (ep, plan): (usize, &EndpointPlan),
    replier: Option<usize>,
    observer: Arc<Mutex<Observer>>,
) {
    let handler = move |message: &mut Message<'_>| {
        let mut observer = observer.lock();
        if let Some(replier) = replier.filter(|&it| observer.peerings[it].id.is_none())
            && let Ok(endpoint) = message.reply_endpoint()
        {
            observer.peerings[replier].id = Some(endpoint.id());
            observer.new_endpoints.push((replier, endpoint.clone()));
        }
        observer.heard_from(ep, message.peer());
        observer.handle(ep, message);
    };
    match plan.handles_offers {
        true => worker.on_message_or_offer(ep as u16, handler),
        false => worker.on_message(ep as u16, handler),
    }
}

impl Observer {
    /// A message is the oldest that its endpoint has sent, but for offers that were withdrawn.
    fn handle(&mut self, ep: usize, message: &mut Message<'_>) {
        let len = message.offered_len().unwrap_or(message.data().len());
        let active = self.letters.those(|it| it.ep == ep && it.class.is_none());
        let newest = (active & self.letters.handled).checked_ilog2().unwrap_or(0) as usize;
        let mut waiting =
            self.letters.sent.range(newest + 1..).filter(|it| active & 1 << it.0 != 0);
        let next = waiting.find_map(|(&op, it)| {
            let is_it =
                (message.header(), len) == (&layout::pattern(op, 0..it.header_len)[..], it.len);
            (is_it || it.offer.is_none()).then_some((op, is_it, it.to, it.offer, it.response))
        });
        let Some((op, true, worker, offer, response)) = next else {
            return self.note(Err(format!("endpoint {ep} delivered something else than {next:?}")));
        };
        self.letters.handled |= 1 << op;
        match message.offered_len().map(|_| offer) {
            None => {
                let is_intact = message.data() == layout::pattern(op, 1..1 + len);
                self.expect(is_intact, || format!("message {op} was damaged"));
            }
            Some(None) => self.note(Err(format!("message {op} came as an offer"))),
            Some(Some(Answer::Take)) => {
                let receive = self.letters.post(worker, None, len);
                self.letters.receives[receive].taken = Some(op);
                let receiving = message.claim().start_receive(vec![POISON; len]);
                self.receiving.push((receive, Running::Owned(receiving)));
            }
            Some(Some(Answer::Decline)) => message.claim().decline(DECLINED),
            Some(Some(Answer::Ignore)) => {}
        }
        if let Some(len) = response {
            let failure = message.respond(layout::pattern(op, 2..2 + len)).err();
            self.letters.responded |= Set::from(failure.is_none()) << op;
            self.letters.lost_responses |=
                Set::from(failure.is_some_and(|it| it.endpoint().is_some())) << op;
            self.responders.extend(message.reply_endpoint().map(|it| (worker, it.id())));
        }
        self.history.began(op);
        self.look();
    }

    /// Judges the end of a call.
    pub(super) fn call_ended(&mut self, ep: usize, op: OpId, result: Result<Vec<u8>>) {
        let [is_handled, has_response] =
            [self.letters.handled, self.letters.responded].map(|set| set & 1 << op != 0);
        let is_right = match &result {
            Ok(data) => {
                let len = self.letters.sent[&op]
                    .response
                    .filter(|_| has_response || self.letters.lost_responses & 1 << op != 0);
                len.is_some_and(|len| *data == layout::pattern(op, 2..2 + len))
            }
            Err(error) if error.endpoint().is_some() => return self.endpoint_failed(ep, error),
            Err(error) if error.kind() == ErrorKind::Refused => is_handled && !has_response,
            // The way back has ended, or the connection that this endpoint may outlive.
            Err(error) => {
                matches!(error.kind(), ErrorKind::PeerClosed | ErrorKind::PeerLost | ErrorKind::Io)
                    && (self.may_be_cut(ep) || self.way_back_may_end(ep))
            }
        };
        self.expect(is_right, || format!("call {op} ended with {result:?}"));
    }

    fn matched(&mut self, receive: usize, tag: u64, len: usize) {
        let verdict = self.letters.matched(receive, tag, len);
        self.note(verdict.map(drop));
    }

    /// Judges the end of a receive. All of `buffer` was poison, and it may have been cut.
    fn received(&mut self, receive: usize, Filled { error, tag, len, buffer }: Filled) {
        let is_lent = self.peerings.iter().any(|it| it.target.is_lent(&buffer));
        self.expect(!is_lent, || format!("receive {receive} ended while a device has its buffer"));
        match error {
            None => {
                if self.letters.receives[receive].taken.is_none() {
                    self.matched(receive, tag, len);
                }
                let op = self.letters.receives[receive].taken.unwrap_or(0);
                let (data, rest) = buffer.split_at(len.min(buffer.len()));
                let len = self.letters.sent.get(&op).map_or(0, |it| it.len);
                let is_intact = data == layout::pattern(op, 1..1 + len) && is_poison(rest);
                self.expect(is_intact, || format!("receive {receive} got a damaged message {op}"));
            }
            Some(error) if error.was_taken_back() => {
                self.expect(is_poison(&buffer), || {
                    format!("receive {receive} was taken back, and written")
                });
                self.letters.give_up(receive, self.arrived());
            }
            Some(error) => self.receive_failed(receive, &error, &buffer),
        }
        self.watch(buffer);
    }

    fn receive_failed(&mut self, receive: usize, error: &Error, buffer: &[u8]) {
        let worker = self.letters.receives[receive].worker;
        let is_sensible = match error.kind() {
            ErrorKind::Truncated => is_poison(buffer),
            // Its worker was dropped, or the endpoint whose connection brought the message.
            ErrorKind::Closed => {
                self.is_gone[worker]
                    || self.peerings.iter().any(|it| it.worker == worker && it.is_closed)
            }
            _ => true,
        };
        self.expect(is_sensible, || format!("receive {receive} gave {error:?}"));
        self.letters.receives[receive].failure = Some(error.kind());
    }

    /// Takes in the receives that have ended.
    pub(super) fn collect_receives(&mut self) {
        let ended: Vec<_> = self.receiving.extract_if(.., |it| it.1.has_ended()).collect();
        ended.into_iter().for_each(|(receive, it)| self.received(receive, it.into_filled()));
    }

    /// Says whether there was a message.
    fn claimed(&mut self, receive: usize, claimed: Option<Claimed>) -> bool {
        let Some(claimed) = claimed else {
            self.letters.give_up(receive, self.arrived());
            return false;
        };
        let Received { tag, len, .. } = claimed.info();
        self.matched(receive, tag, len);
        let room = self.letters.receives[receive].room;
        self.receiving.push((receive, Running::Owned(claimed.start_receive(vec![POISON; room]))));
        true
    }
}

fn is_poison(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == POISON)
}

impl Runner<'_> {
    /// Says whether a claim found a message.
    pub(super) fn receive(&self, worker: usize, filter: Filter, room: usize, how: Taking) -> bool {
        let Some(handle) = self.worker(worker) else { return false };
        let receive = self.observer.lock().letters.post(worker, Some(filter), room);
        let (tags, mut buffer) = (Tags::masked(filter.class, filter.mask), vec![POISON; room]);
        match how {
            Taking::Blocking => {
                let result = handle.receive(tags, &mut buffer, self.deadline_for_a_match());
                let filled = Filled::new(result.map(|it| (it.tag, it.len)), buffer);
                self.observer.lock().received(receive, filled);
            }
            Taking::Started | Taking::Now(_) => {
                let now = match how {
                    Taking::Now(telling) => Running::now(&handle, tags, room, telling),
                    _ => None,
                };
                let receiving =
                    now.unwrap_or_else(|| Running::Owned(handle.start_receive(tags, buffer)));
                self.observer.lock().receiving.push((receive, receiving));
            }
            Taking::Typed(shape) => {
                let start = |into| handle.raw().receive(tags, into);
                let receiving = Running::typed(&handle, (shape, room), start);
                self.observer.lock().receiving.push((receive, receiving));
            }
            Taking::Claim => {
                // This hears of any death, which the claim would otherwise do after the probe.
                handle.peers();
                let (probed, claimed) = (handle.probe(tags), handle.claim(tags));
                let agrees = probed == claimed.as_ref().map(Claimed::info);
                let mut observer = self.observer.lock();
                observer.expect(agrees, || {
                    format!("a probe found {probed:?}, and a claim {claimed:?}")
                });
                return observer.claimed(receive, claimed);
            }
        }
        false
    }

    /// Cancels a running receive, unless it has matched.
    pub(super) fn cancel_receive(&self, nth: usize) {
        let Observer { receiving, letters, .. } = &mut *self.observer.lock();
        let count = receiving.len().max(1);
        let chosen = receiving.get_mut(nth % count);
        let chosen = chosen.filter(|it| self.can_act(letters.receives[it.0].worker));
        if let Some((receive, running)) = chosen {
            running.cancel(self.workers[letters.receives[*receive].worker].as_ref());
        }
    }

    /// With the network at rest: cancels the receives, and claims each message that is left.
    pub(super) fn take_all_messages(&self) {
        let count = self.observer.lock().receiving.len();
        (0..count).for_each(|nth| self.cancel_receive(nth));
        self.observer.lock().collect_receives();
        for worker in 0..self.workers.len() {
            while self.receive(
                worker,
                Filter { class: 0, mask: 0 },
                self.program.longest_message,
                Taking::Claim,
            ) {}
        }
    }
}
