//! Sees what a user could see: memory, results, buffers and messages. It judges the results, and
//! has the history judge the memory.

use std::collections::{BTreeMap, VecDeque};

use ucp_core::{EndpointId, Error, ErrorKind, FlushMode, Region, Result};
use uct_sim::Node;

use super::{
    history::{History, Verdict},
    layout::{self, OpId, POISON, REGION_LEN, Set, members},
};

pub(super) enum Memory {
    Registered(Region),
    /// What unregistering gave back, or the last contents. Nothing may change it.
    Retired(Vec<u8>),
}

/// What is known of one endpoint.
pub(super) struct Peering {
    pub(super) id: EndpointId,
    pub(super) worker: usize,
    pub(super) origin: Node,
    pub(super) target: Node,
    /// Its accepted operations, and those of them that are before its last fence.
    pub(super) posted: Set,
    pub(super) fenced: Set,
    /// The regions that it has used, as bits.
    pub(super) regions: u32,
    /// The errors that the program has given it cause for.
    pub(super) provoked: Vec<ErrorKind>,
    pub(super) error: Option<Error>,
    /// A worker flush has named it.
    pub(super) reported: bool,
    /// Its messages that are still to be handled: the operation, and the header's and data's lengths.
    pub(super) mail: VecDeque<(OpId, usize, usize)>,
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
    /// The memory of raw calls that may still be in use.
    pub(super) lent: BTreeMap<OpId, (Purpose, Vec<u8>)>,
    /// The operations whose requests must have ended by now.
    pub(super) must_have_ended: Set,
    /// The worker of each callback that has been set; `None` once it has run.
    pub(super) callbacks: Vec<Option<usize>>,
    /// Buffers that have come back, and were filled with poison that must stay.
    returned: Vec<Vec<u8>>,
    /// The operations whose requests failed, and those that a flush has vouched for.
    failed: Set,
    vouched: Set,
    pub(super) verdict: Verdict,
}

impl Observer {
    pub(super) fn new(regions: usize) -> Self {
        Self {
            history: History::new(regions),
            memories: Vec::new(),
            peerings: Vec::new(),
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
            ErrorKind::Revoked => {
                members(peering.regions.into()).any(|region| self.is_retired(region))
            }
            ErrorKind::PeerLost
            | ErrorKind::PeerClosed
            | ErrorKind::Io
            | ErrorKind::Unreachable => peering.origin.has_lost(&peering.target),
            kind => peering.provoked.contains(&kind),
        };
        let named = error.endpoint() == Some(peering.id);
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
                    (Err(error), _) => {
                        self.endpoint_failed(ep, error);
                        self.failed |= 1 << op & self.peerings[ep].posted;
                    }
                    (&Ok(value), Purpose::Fetch { .. }) if buffer.is_none() => {
                        self.history.fetched(op, value);
                    }
                    _ => {}
                }
                if let Some(buffer) = buffer {
                    self.came_back(purpose, buffer, result.is_ok());
                }
            }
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
                let mut known = 0;
                for (ep, &covers) in covers.iter().enumerate() {
                    let Peering { id, worker: owner, .. } = self.peerings[ep];
                    let loss =
                        losses.iter().find(|loss| owner == worker && loss.endpoint() == Some(id));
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

    /// A flush has ended, so these operations have, and their memory is free. With a mode, it found
    /// none of them lost. A cancelling one that loses nothing has found them all finished.
    pub(super) fn flushed(&mut self, ops: Set, succeeded: Option<FlushMode>) {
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
                let verdict = self.history.read(op, &buffer);
                self.note(verdict);
            }
            Purpose::Fetch { .. } if succeeded => {
                let value = buffer.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte));
                self.history.fetched(op, value);
            }
            _ => {}
        }
        buffer.fill(POISON);
        self.returned.push(buffer);
    }

    pub(super) fn handled(&mut self, ep: usize, header: &[u8], data: &[u8]) {
        let Some((op, header_len, len)) = self.peerings[ep].mail.pop_front() else {
            return self
                .note(Err(format!("endpoint {ep} delivered a message that it wasn't given")));
        };
        let intact =
            header == layout::pattern(op, 0..header_len) && data == layout::pattern(op, 1..1 + len);
        self.expect(intact, || format!("endpoint {ep} delivered something else for message {op}"));
        self.history.began(op);
        self.look();
    }

    /// Judges what can be judged only when everything has come to rest.
    pub(super) fn conclude(&mut self, target_crashed: impl Fn(usize) -> bool) {
        self.look();
        let scribbled = self.returned.iter().flatten().any(|&byte| byte != POISON);
        self.expect(!scribbled, || "a buffer was written after it came back".into());
        for ep in (0..self.peerings.len()).filter(|&ep| !target_crashed(ep)) {
            let missing =
                self.peerings[ep].mail.iter().map(|m| m.0).find(|&op| self.history.is_done(op));
            self.expect(missing.is_none(), || {
                format!("message {missing:?} arrived and wasn't handled")
            });
        }
        let verdict = self.history.judge_words();
        self.note(verdict);
    }
}
