//! Sees what a user could see: memory, results, buffers and messages. It judges the results, and
//! has the history judge the memory.

use std::collections::BTreeMap;

use ucp_core::{Endpoint, EndpointId, Error, ErrorKind, FlushMode, PeerId, Region, Result};

use super::{
    datatypes::Running,
    history::{History, Verdict},
    layout::{OpId, POISON, REGION_LEN, Set, members},
    letters::{Fates, Letters},
    peers::Peering,
    program::{Answer, Shape},
    receiving::DECLINED,
    streams::Inflow,
};

pub(super) enum Memory {
    Registered(Region),
    /// What unregistering gave back, or the last contents. Nothing may change it.
    Retired(Vec<u8>),
}

/// What a request stands for.
#[derive(Clone, Debug)]
pub(super) enum Purpose {
    /// A put or a message, with its signal if it has one.
    Write {
        ep: usize,
        op: OpId,
    },
    Get {
        ep: usize,
        op: OpId,
    },
    Fetch {
        ep: usize,
        op: OpId,
    },
    /// No flush waits for its end.
    Call {
        ep: usize,
        op: OpId,
    },
    /// `doomed` if the endpoint was known to have failed when it began.
    Flush {
        ep: usize,
        mode: FlushMode,
        covers: Set,
        doomed: bool,
    },
    /// With the operations of each endpoint that no worker flush had named when it began.
    WorkerFlush {
        worker: usize,
        mode: FlushMode,
        covers: Vec<Option<Set>>,
    },
}

impl Purpose {
    pub(super) fn op(&self) -> Option<OpId> {
        match *self {
            Self::Write { op, .. } | Self::Get { op, .. } | Self::Fetch { op, .. } => Some(op),
            _ => None,
        }
    }
}

pub(super) struct Observer {
    pub(super) history: History,
    pub(super) memories: Vec<Memory>,
    pub(super) peerings: Vec<Peering>,
    /// Endpoints that handlers have made, for the runner to take.
    pub(super) new_endpoints: Vec<(usize, Endpoint)>,
    pub(super) letters: Letters,
    /// The receives that are running, by their number among the letters' receives.
    pub(super) receiving: Vec<(usize, Running)>,
    /// The endpoints that have carried responses, each with its worker. One is none of the program's if
    /// its caller was a reply's endpoint that had dialled.
    pub(super) responders: Vec<(usize, EndpointId)>,
    /// By endpoint.
    pub(super) inflows: Vec<Inflow>,
    /// The writes to streams.
    pub(super) streamed: Set,
    /// The datatype of each operation that has one.
    pub(super) shapes: BTreeMap<OpId, Shape>,
    /// By worker: it has crashed or been dropped.
    pub(super) is_gone: Vec<bool>,
    /// The peers that each worker has been told are gone.
    pub(super) gone_peers: Vec<(usize, PeerId)>,
    /// Nothing impedes the network, and nothing is on its way.
    pub(super) is_at_rest: bool,
    /// The operations whose call succeeded; those that were copied by it; and the others that were
    /// reported complete, which for a message means that it has left.
    pub(super) accepted: Set,
    pub(super) copied: Set,
    pub(super) departed: Set,
    /// The memory of raw calls that may still be in use.
    pub(super) lent: BTreeMap<OpId, (Purpose, Vec<u8>)>,
    /// The operations whose requests must have ended by now.
    pub(super) must_have_ended: Set,
    /// The worker and the request of each callback that has been set; `None` once it has run.
    pub(super) callbacks: Vec<Option<(usize, Purpose)>>,
    /// Buffers that have come back, and were filled with poison that must stay.
    returned: Vec<Vec<u8>>,
    /// The operations whose requests failed, and those that a flush has vouched for.
    failed: Set,
    pub(super) vouched: Set,
    pub(super) verdict: Verdict,
}

impl Observer {
    pub(super) fn new(regions: usize, workers: usize) -> Self {
        Self {
            history: History::new(regions),
            memories: Vec::new(),
            peerings: Vec::new(),
            new_endpoints: Vec::new(),
            letters: Letters::default(),
            receiving: Vec::new(),
            responders: Vec::new(),
            inflows: Vec::new(),
            streamed: 0,
            shapes: BTreeMap::new(),
            is_gone: vec![false; workers],
            gone_peers: Vec::new(),
            is_at_rest: false,
            accepted: 0,
            copied: 0,
            departed: 0,
            lent: BTreeMap::new(),
            must_have_ended: 0,
            callbacks: Vec::new(),
            returned: Vec::new(),
            failed: 0,
            vouched: 0,
            verdict: Ok(()),
        }
    }

    /// Keeps the first broken promise.
    pub(super) fn note(&mut self, verdict: Verdict) {
        if self.verdict.is_ok() {
            self.verdict = verdict;
        }
    }

    pub(super) fn expect(&mut self, holds: bool, otherwise: impl FnOnce() -> String) {
        self.note(if holds { Ok(()) } else { Err(otherwise()) });
    }

    /// Looks at all memory at this instant.
    pub(super) fn look(&mut self) {
        let mut bytes = [0; REGION_LEN];
        let looked =
            self.memories.iter().enumerate().try_for_each(|(index, memory)| match memory {
                Memory::Retired(bytes) => self.history.look(index, bytes),
                Memory::Registered(region) => {
                    region.read(0, &mut bytes).unwrap();
                    self.history.look(index, &bytes)
                }
            });
        let verdict = looked.and_then(|()| self.history.judge());
        self.note(verdict);
    }

    pub(super) fn is_retired(&self, region: usize) -> bool {
        matches!(self.memories[region], Memory::Retired(_))
    }

    /// Judges an error that has ended an endpoint.
    pub(super) fn endpoint_failed(&mut self, ep: usize, error: &Error) {
        let peering = &self.peerings[ep];
        let excused = match error.kind() {
            ErrorKind::Revoked => self.uses_retired(ep),
            ErrorKind::Closed if peering.withdraws => true,
            ErrorKind::PeerLost
            | ErrorKind::PeerClosed
            | ErrorKind::Io
            | ErrorKind::Unreachable => self.may_be_cut(ep),
            kind => peering.provoked.contains(&kind),
        };
        let named = error.endpoint() == peering.id;
        let first = self.peerings[ep].error.get_or_insert_with(|| error.clone()).clone();
        self.expect(excused, || format!("endpoint {ep} failed for no reason: {error:?}"));
        self.expect(named, || format!("an error of endpoint {ep} doesn't name it: {error:?}"));
        self.expect(first == *error, || {
            format!("endpoint {ep} gave {first:?}, and then {error:?}")
        });
    }

    /// Judges the end of a request: its value or its error, and the buffer that it gave back.
    pub(super) fn ended(
        &mut self,
        purpose: &Purpose,
        result: Result<u64>,
        buffer: Option<Vec<u8>>,
    ) {
        match *purpose {
            Purpose::Write { ep, op } | Purpose::Get { ep, op } | Purpose::Fetch { ep, op } => {
                match (&result, purpose) {
                    (Err(error), _) if error.code().is_some() => self.answered(op, error.code()),
                    (Err(error), _) => {
                        self.endpoint_failed(ep, error);
                        self.failed |= 1 << op & self.peerings[ep].posted;
                    }
                    (&Ok(value), Purpose::Fetch { .. }) if buffer.is_none() => {
                        self.history.fetched(op, value);
                    }
                    _ => {
                        self.departed |= 1 << op & !self.copied;
                        self.answered(op, None);
                    }
                }
                if let Some(buffer) = buffer {
                    self.came_back(purpose, buffer, result.is_ok());
                }
            }
            Purpose::Call { .. } => unreachable!("it ends with a response"),
            Purpose::Flush { ep, mode, covers, doomed } => {
                let (cancels, ok) = (mode == FlushMode::Cancel, result.is_ok());
                self.expect(ok || !cancels, || format!("cancelling endpoint {ep} failed"));
                self.expect(!ok || cancels || !doomed, || format!("failed endpoint {ep} flushed"));
                if let Err(error) = &result {
                    self.endpoint_failed(ep, error);
                }
                self.flushed(covers, (ok && !cancels).then_some(mode));
            }
            Purpose::WorkerFlush { worker, mode, ref covers } => {
                let losses = result.as_ref().err().map_or(&[][..], Error::losses);
                let is_responder = |loss: &&Error| {
                    let id = loss.endpoint();
                    id.is_some_and(|id| self.responders.contains(&(worker, id)))
                        && !self.peerings.iter().any(|it| (it.worker, it.id) == (worker, id))
                };
                let mut known = losses.iter().filter(is_responder).count();
                for (ep, &covers) in covers.iter().enumerate() {
                    let Peering { id, worker: owner, .. } = self.peerings[ep];
                    let loss = losses.iter().find(|loss| owner == worker && loss.endpoint() == id);
                    if let Some(loss) = loss {
                        self.endpoint_failed(ep, loss);
                        self.expect(covers.is_some(), || format!("endpoint {ep} is named again"));
                        self.peerings[ep].reported = true;
                        known += 1;
                    }
                    self.flushed(covers.unwrap_or(0), loss.is_none().then_some(mode));
                }
                let sensible = known == losses.len() && result.is_ok() == losses.is_empty();
                self.expect(sensible, || format!("worker {worker} flushed with {result:?}"));
            }
        }
        let lie = members(self.failed & self.vouched).next();
        self.expect(lie.is_none(), || {
            format!("operation {lie:?} failed, and a flush of it didn't")
        });
        self.look();
    }

    /// An operation has succeeded, or has been declined with a code.
    fn answered(&mut self, op: OpId, code: Option<i32>) {
        let offer = self.letters.sent.get(&op).and_then(|it| Some((it.ep, it.offer?)));
        let declines = offer.is_some_and(|(ep, answer)| {
            answer == Answer::Decline && self.peerings[ep].plan.handles_offers
        });
        self.expect(code == declines.then_some(DECLINED), || format!("{op} ended with {code:?}"));
        self.letters.answered.extend(offer.map(|_| (op, self.letters.receives.len())));
    }

    /// A flush has ended, so these operations have, and their memory is free. With a mode, it found
    /// none of them lost. A cancelling one that loses nothing has found them all finished.
    pub(super) fn flushed(&mut self, ops: Set, succeeded: Option<FlushMode>) {
        let mut owed = self.callbacks.iter().flatten().filter_map(|it| it.1.op());
        let owed = owed.find(|op| ops & 1 << op != 0);
        self.expect(owed.is_none(), || format!("a flush ended before the callback of {owed:?}"));
        self.must_have_ended |= ops;
        self.vouched |= if succeeded.is_some() { ops } else { 0 };
        if succeeded.is_some_and(|mode| mode != FlushMode::Local) {
            self.history.complete(ops);
        }
        for op in members(ops) {
            if let Some((purpose, buffer)) = self.lent.remove(&op) {
                self.came_back(&purpose, buffer, succeeded.is_some());
            }
        }
    }

    /// Takes back an operation's memory, and judges what a read that succeeded left in it.
    pub(super) fn came_back(&mut self, purpose: &Purpose, mut buffer: Vec<u8>, succeeded: bool) {
        let (Purpose::Write { ep, op } | Purpose::Get { ep, op } | Purpose::Fetch { ep, op }) =
            *purpose
        else {
            return;
        };
        let lent = self.peerings[ep].origin.is_lent(&buffer);
        self.expect(!lent, || format!("the buffer of {op} came back while a device has it"));
        match purpose {
            Purpose::Get { .. } if succeeded => {
                self.shapes.get(&op).inspect(|shape| shape.gather(&mut buffer));
                let verdict = self.history.read(op, &buffer);
                self.note(verdict);
            }
            Purpose::Fetch { .. } if succeeded => {
                let value = buffer.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
                self.history.fetched(op, value);
            }
            _ => {}
        }
        self.watch(buffer);
    }

    /// Keeps a buffer that has come back, to see that nothing writes to it.
    pub(super) fn watch(&mut self, mut buffer: Vec<u8>) {
        buffer.fill(POISON);
        self.returned.push(buffer);
    }

    /// The messages that are known to be with their receiver.
    pub(super) fn arrived(&self) -> Set {
        self.history.done() | if self.is_at_rest { self.fates().due } else { 0 }
    }

    fn fates(&self) -> Fates {
        let those = |holds: &dyn Fn(usize) -> bool| self.letters.those(|it| holds(it.ep));
        let offers = self.letters.those(|it| it.offer.is_some());
        let delivered = those(&|ep| self.delivers(ep));
        let unhurried = delivered & those(&|ep| !self.peerings[ep].withdraws);
        let flushed = self.history.done() & !offers & self.letters.those(|it| !self.is_gone[it.to]);
        let due = flushed | self.accepted & unhurried | self.departed & delivered;
        Fates { due, revocable: offers & !due }
    }

    /// Judges what can be judged only when everything has come to rest.
    pub(super) fn conclude(&mut self, has_crashed: impl Fn(usize) -> bool) {
        self.look();
        let scribbled = self.returned.iter().flatten().any(|&byte| byte != POISON);
        self.expect(!scribbled, || "a buffer was written after it came back".into());
        let mut fates = self.fates();
        // A worker that is dropped still handles the active messages that have arrived.
        fates.due |=
            self.history.done() & self.letters.those(|it| it.class.is_none() && it.offer.is_none());
        // An offer that was pulled for its handler can be lost on the way.
        self.letters
            .answered
            .retain(|&(op, _)| self.letters.sent[&op].class.is_some() || fates.due & 1 << op != 0);
        let verdict = self.letters.judge(&fates, |worker| !has_crashed(worker));
        self.note(verdict.and_then(|()| self.history.judge_words()));
    }
}
