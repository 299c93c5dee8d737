//! An endpoint's pending queue: operations are admitted, wait in order, and go out by their path.

use std::mem;

use uct_core::{ConnId, ErrorKind, FlushScope};

use super::{
    Action, Data, Engine, Op, RequestId, Resources, Started,
    endpoint::{Ep, Life},
    fence::Path,
    flush::Waiter,
    lane::LaneState,
    requests::Piece,
    trace,
};
use crate::{Error, Result, TryError, key, wire::Label};

/// A `try_` call is refused when this many entries wait, which bounds the copies that are kept.
pub(crate) const MAX_QUEUED: usize = 256;

pub(super) enum Entry {
    Operation { op: Op<'static>, request: RequestId },
    Flush { scope: FlushScope, waiter: Waiter },
}

impl Entry {
    pub(super) fn is_operation(&self) -> bool {
        matches!(self, Self::Operation { .. })
    }
}

/// Whether a call may be refused for lack of room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Admission {
    Always,
    IfRoom,
}

impl Engine {
    /// Accepts one or two operations as one request, or refuses them all.
    pub(crate) fn post(
        &mut self,
        conn: ConnId,
        mut first: Op<'_>,
        second: Option<Op<'_>>,
        admission: Admission,
    ) -> Result<Started, TryError> {
        let (ep, res) = (&mut *self.endpoints[conn.into()], &mut self.res);
        ep.check_open()?;
        first.check(ep.peer)?;
        second.as_ref().map_or(Ok(()), |op| op.check(ep.peer))?;
        if first.is_void() && second.is_none() {
            return Ok(Started::Done(0));
        }
        ep.wire_up(res);
        if let Err(error) = ep.check_open() {
            self.advance(conn);
            return Err(error.into());
        }
        ep.check_path(&first, res)?;
        second.as_ref().map_or(Ok(()), |op| ep.check_path(op, res))?;
        if admission == Admission::IfRoom && ep.queue.len() >= MAX_QUEUED {
            return Err(TryError::Full);
        }

        let request = res.requests.open();
        trace::event!(TRACE, endpoint = %ep.id, ?request, action = ?first.action, len = first.bytes().len(), "request posted");
        if matches!(first.action, Action::Message { .. }) && ep.stream.introduce() {
            let label = Label { handler: None, header_len: 0, len: self.address.len() };
            ep.submit_detached(
                Op::message(label, false, Data::Transient((*self.address).into())),
                res,
            );
        }
        first.fenced |= ep.fence.take(self.fence_epoch);
        let is_mapped = first.key().is_some_and(|key| key.is_mapped());
        ep.submit(first, request, res);
        if let Some(op) = second {
            ep.submit(op, request, res);
        }
        res.requests.settle(request, Ok(()));
        if !ep.is_settled() {
            res.worker_flushes.mark_dirty(conn);
        }
        self.advance_after_call(conn);
        if is_mapped {
            self.look_for_acknowledgement(conn);
        }
        Ok(self.conclude(request)?)
    }

    /// The result of a request that ended within its call, or else the request.
    #[inline]
    pub(super) fn conclude(&mut self, request: RequestId) -> Result<Started> {
        self.take_result(request)
            .map_or(Ok(Started::Pending(request)), |result| result.map(Started::Done))
    }

    /// Gives up on a blocking call. Afterwards the engine has no pointer to its memory.
    ///
    /// What hasn't begun is taken back. A write that has can't be finished without the memory, and
    /// can't be undone, so it fails the endpoint.
    #[cold]
    pub(crate) fn recall(&mut self, conn: ConnId, request: RequestId) -> Result<u64> {
        if let Some(result) = self.take_result(request) {
            return result;
        }
        let (ep, res) = (&mut self.endpoints[conn.into()], &mut self.res);
        let begun = res.requests.has_begun(request);
        let timed_out =
            |outcome| Error::new(ErrorKind::TimedOut, format!("the deadline passed {outcome}"));
        let mut error = match begun {
            true => timed_out(
                "before the reply came; the operation still runs, and its result is dropped",
            ),
            false => Error::taken_back(),
        };
        ep.stream.recall(request);
        ep.lanes.iter_mut().for_each(|lane| lane.recall(request));

        let ours =
            |entry: &Entry| matches!(entry, Entry::Operation { request: id, .. } if *id == request);
        while let Some(position) = ep.queue.iter().position(ours) {
            let Entry::Operation { op, .. } = &ep.queue[position] else { break };
            match op.action {
                Action::Atomic { .. } if begun && !op.signal => break,
                Action::Put | Action::Message { .. } | Action::Atomic { .. } if begun => {
                    error = timed_out("with the operation partly sent").ending(ep.id);
                    ep.fail(error.clone());
                    break;
                }
                _ => ep.take_back(position, res),
            }
        }
        drop(res.requests.detach(request, None));
        self.advance(conn);
        Err(error)
    }
}

impl Ep {
    /// Refuses an operation that no lane can carry.
    #[inline]
    fn check_path(&self, op: &Op<'_>, res: &Resources) -> Result<()> {
        if let Action::Message { label, .. } = op.action
            && label.len > self.max_message
        {
            let (len, limit) = (label.len, self.max_message);
            let message =
                format!("the message has {len} bytes, and the peer's worker takes at most {limit}");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        if op.is_void() { Ok(()) } else { self.path_of(op, res).map(drop) }
    }

    /// Issues an operation at once if nothing is ahead of it, and queues what is left.
    #[inline]
    fn submit(&mut self, mut op: Op<'_>, request: RequestId, res: &mut Resources) {
        if self.queue.is_empty() && self.is_alive() {
            match self.issue(&mut op, request, res) {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) => self.fail(error),
            }
        }
        res.requests.add_piece(request);
        if let (Life::Failing(error), false) = (&self.life, res.requests.has_begun(request)) {
            // The call returns the error, so the operation is refused rather than lost.
            return res.requests.settle(request, Err(error.clone()));
        }
        trace::event!(TRACE, endpoint = %self.id, ?request, ahead = self.queue.len(), "request queued");
        self.queue.push_back(Entry::Operation { op: op.into_queued(&mut res.spare), request });
    }

    /// Submits an operation that no call is waiting for.
    pub(super) fn submit_detached(&mut self, op: Op<'_>, res: &mut Resources) {
        let request = res.requests.open();
        self.submit(op, request, res);
        res.requests.settle(request, Ok(()));
        drop(res.requests.detach(request, None));
    }

    /// Works through the queue until an entry has to wait.
    pub(super) fn dispatch(&mut self, res: &mut Resources) -> Result<()> {
        while let Some(mut entry) = self.queue.pop_front() {
            let outcome = match &mut entry {
                Entry::Operation { op, request } => self.issue(op, *request, res),
                Entry::Flush { scope, waiter } => self.start_flush(*scope, *waiter, res),
            };
            if !matches!(outcome, Ok(true)) {
                self.queue.push_front(entry);
                return outcome.map(drop);
            }
            if let Entry::Operation { op, request } = entry {
                res.requests.settle(request, Ok(()));
                if let Data::Copied(bytes) = op.data {
                    res.spare.give(bytes);
                }
            }
        }
        Ok(())
    }

    /// Removes a queued operation, and leaves its fence to whatever follows.
    fn take_back(&mut self, position: usize, res: &mut Resources) {
        let Some(Entry::Operation { op, request }) = self.queue.remove(position) else { return };
        res.requests.settle(request, Ok(()));
        if op.fenced && !op.signal {
            let next = self.queue.range_mut(position..).find_map(|entry| match entry {
                Entry::Operation { op, request: other } if *other != request => Some(op),
                _ => None,
            });
            match next {
                Some(next) => next.fenced = true,
                None => self.fence.request(),
            }
        }
        if position == 0 {
            self.lanes.iter_mut().for_each(|lane| lane.stop_waiting(res));
        }
    }

    /// Sends as much of an operation as can go now, and says whether that was all of it.
    #[inline]
    fn issue(&mut self, op: &mut Op<'_>, request: RequestId, res: &mut Resources) -> Result<bool> {
        if mem::take(&mut op.fenced) {
            self.raise_barrier();
        }
        if op.is_void() {
            return Ok(true);
        }
        match self.path_of(op, res)? {
            Path::Direct => {
                Ok(self.may_pass(Path::Direct, op, res)? && self.run_directly(op, request, res)?)
            }
            path @ Path::Messages(lane) => {
                Ok(self.may_pass(path, op, res)? && self.send(lane, op, request, res)?)
            }
            Path::Device(lane) => self.issue_on_device(lane, op, request, res),
        }
    }

    /// The way that an operation takes now. For a put or get on rails, it names the first rail.
    #[inline]
    fn path_of(&self, op: &Op<'_>, res: &Resources) -> Result<Path> {
        let mut withdrawn_rail = None;
        if let Some(key) = op.key() {
            let is_atomic = matches!(op.action, Action::Atomic { .. });
            if let Some(device) = key.facts.atomic_device.filter(|_| is_atomic) {
                return self.atomic_lane(device, key, res).map(Path::Device);
            }
            if key.is_mapped() {
                return Ok(Path::Direct);
            }
            if !is_atomic && key.has_devices() {
                let rail = |state| {
                    self.lanes.iter().position(|lane| lane.state == state && lane.is_rail_to(key))
                };
                if let Some(lane) = rail(LaneState::Ready).or_else(|| rail(LaneState::Connecting)) {
                    return Ok(Path::Device(lane));
                }
                withdrawn_rail = rail(LaneState::Withdrawn);
            }
        }
        let path = self.message_lane.map(Path::Messages).or(withdrawn_rail.map(Path::Device));
        path.ok_or_else(|| self.lacks_a_path(op, res))
    }

    /// Why an operation has no path: a lane that could have carried it has ended, or none could.
    #[cold]
    fn lacks_a_path(&self, op: &Op<'_>, res: &Resources) -> Error {
        let key = op.key().filter(|_| !matches!(op.action, Action::Atomic { .. }));
        let ended = self.lanes.iter().find_map(|lane| {
            let iface = &res.ifaces[lane.iface];
            let fits = iface.has_messages()
                || key.is_some_and(|key| key.at_device(lane.remote_domain).is_some());
            Some(lane.end.clone().filter(|_| fits)?.about(iface.label()))
        });
        ended.unwrap_or_else(|| {
            let message = "the operation needs messages, and no lane to the peer has them";
            Error::new(ErrorKind::Unsupported, message)
        })
    }

    fn run_directly(&self, op: &Op<'_>, request: RequestId, res: &mut Resources) -> Result<bool> {
        let Some(key) = op.key() else { return Ok(true) };
        let into = op.local(usize::MAX);
        let done = match (op.action, into) {
            (Action::Get, Some(into)) => self.gate.get(into.memory(), &key.mapping, op.offset),
            (Action::Atomic { atomic, fetch: false }, _) => {
                self.gate.atomic(atomic, &key.mapping, op.offset)
            }
            (Action::Atomic { atomic, fetch: true }, _) => {
                self.gate.fetch(atomic, &key.mapping, op.offset).map(|old| {
                    Piece { request, into }.deliver_word(
                        old,
                        atomic.width.bytes(),
                        &mut res.requests,
                    );
                })
            }
            _ => self.gate.put(op.bytes(), &key.mapping, op.offset),
        };
        done.ok_or_else(key::revoked)?;
        res.requests.mark_begun(request);
        Ok(true)
    }
}
