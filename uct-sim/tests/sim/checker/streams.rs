//! Byte streams: what each endpoint has written, and what its pair has read of that.

use std::collections::VecDeque;

use ucp_core::ErrorKind;

use super::{
    datatypes::{Filled, Running},
    layout::{self, OpId, POISON, Set},
    observer::Observer,
    peers::Peering,
    program::{Making, Reading},
    runner::Runner,
};

/// The stream that comes to one endpoint.
#[derive(Default)]
pub(super) struct Inflow {
    /// The writes that weren't refused, each with its length; and the one that finishes the stream.
    pub(super) writes: Vec<(OpId, usize)>,
    pub(super) finish: Option<OpId>,
    /// In the order that they were posted, which is that of their bytes.
    reads: VecDeque<Running>,
    /// How many bytes those before them took, and how many they all must in the end.
    taken: usize,
    due: usize,
}

impl Inflow {
    fn bytes(&self) -> impl Iterator<Item = u8> {
        self.writes.iter().flat_map(|&(op, len)| layout::pattern(op, 1..1 + len))
    }

    /// The length of the stream up to the end of the last of these writes.
    fn len_through(&self, ops: Set) -> usize {
        let count = self.writes.iter().rposition(|it| ops & 1 << it.0 != 0).map_or(0, |at| at + 1);
        self.writes[..count].iter().map(|it| it.1).sum()
    }

    pub(super) fn refuse(&mut self, op: OpId) {
        self.writes.retain(|it| it.0 != op);
        self.finish.take_if(|finish| *finish == op);
    }
}

impl Observer {
    /// Takes in the reads that have ended.
    pub(super) fn collect_reads(&mut self) {
        for ep in 0..self.inflows.len() {
            while let Some(read) = self.inflows[ep].reads.pop_front_if(Running::has_ended) {
                self.was_read(ep, read.into_filled());
            }
        }
    }

    fn was_read(&mut self, ep: usize, Filled { error, len, buffer, .. }: Filled) {
        let inflow = &mut self.inflows[ep];
        let (data, rest) = buffer.split_at(len.min(buffer.len()));
        let is_intact = inflow.bytes().skip(inflow.taken).take(len).eq(data.iter().copied())
            && rest.iter().all(|&byte| byte == POISON);
        inflow.taken += len;
        let has_all = inflow.taken == inflow.len_through(Set::MAX);
        let is_finished = inflow.finish.is_some() && has_all;
        let writes = inflow.writes.iter().fold(0, |set: Set, it| set | 1 << it.0);
        self.expect(is_intact, || format!("endpoint {ep} read other bytes than were written"));
        let is_clean_end = error.as_ref().is_some_and(|it| it.kind() == ErrorKind::PeerClosed);
        let (inflow, Peering { is_closed, worker, .. }) = (&self.inflows[ep], &self.peerings[ep]);
        let is_waiting = !(*is_closed || self.is_gone[*worker]);
        // Of a connection that was cut before its hello, the reader knows nothing.
        let is_heard = inflow.taken > 0
            || (0..self.peerings.len())
                .all(|it| self.peerings[it].tried & writes == 0 || self.delivers(it));
        let is_short = is_waiting && is_heard && inflow.taken < inflow.len_through(self.departed);
        self.expect(!(is_clean_end && is_short), || format!("endpoint {ep} saw a clean end early"));
        let peering = &self.peerings[ep];
        match error {
            None => self.expect(len > 0, || format!("a read of endpoint {ep} took nothing")),
            Some(error) if error.was_taken_back() && len == 0 => {}
            Some(error) if error.kind() == ErrorKind::Closed && peering.is_closed => {}
            Some(error) if error.endpoint().is_some() => self.endpoint_failed(ep, &error),
            Some(error) => {
                let is_excused = match error.kind() {
                    ErrorKind::PeerClosed => is_finished,
                    ErrorKind::PeerLost => (0..self.peerings.len()).any(|writer| {
                        let it = &self.peerings[writer];
                        let has_left_bytes = !has_all && it.tried & writes != 0 && it.withdraws;
                        let is_back =
                            (it.plan.from, it.plan.to) == (peering.plan.to, peering.worker);
                        // A goodbye is lost with its connection, or finds no room behind what is unflushed.
                        let is_hurried = it.withdraws && it.tried & !self.vouched != 0;
                        has_left_bytes || (is_back && (is_hurried || !self.delivers(writer)))
                    }),
                    ErrorKind::Closed => self.is_gone[peering.worker],
                    _ => false,
                };
                self.expect(is_excused, || format!("a read of endpoint {ep} gave {error:?}"));
            }
        }
        self.watch(buffer);
    }

    /// How many bytes may wait at a worker for an endpoint that is yet to be made. The next one takes
    /// the place of one that has lost its peer.
    pub(super) fn bytes_that_may_wait(&self, worker: usize) -> usize {
        let is_lost = |&ep: &usize| {
            let Peering { plan, .. } = self.peerings[ep];
            (plan.from, plan.making) == (worker, Making::Dialled) && self.may_be_cut(ep)
        };
        let lost = (0..self.inflows.len()).filter(is_lost).map(|ep| &self.inflows[ep]);
        lost.map(|it| it.len_through(Set::MAX) - it.taken).sum()
    }

    /// Once every endpoint is gone.
    pub(super) fn judge_streams(&mut self, has_crashed: impl Fn(usize) -> bool) {
        for ep in (0..self.inflows.len()).filter(|&ep| !has_crashed(ep)) {
            let Inflow { ref reads, taken, due, .. } = self.inflows[ep];
            self.expect(reads.is_empty(), || format!("a read of endpoint {ep} never ends"));
            self.expect(taken >= due, || format!("endpoint {ep} read {taken} of {due} bytes"));
        }
    }
}

impl Runner<'_> {
    pub(super) fn read(&self, ep: usize, room: usize, how: Reading) {
        let worker = self.worker(self.program.endpoints[ep].from);
        let (Some(endpoint), Some(worker)) = (self.endpoint(ep), worker) else { return };
        let read = match how {
            Reading::Owned => Running::Owned(endpoint.start_read_stream(vec![POISON; room])),
            Reading::Typed { shape, unit } => {
                let start = |into| endpoint.raw().read_stream(into, unit);
                Running::typed(&worker, (shape, room), start)
            }
        };
        self.observer.lock().inflows[ep].reads.push_back(read);
    }

    /// Cancels an endpoint's newest read, unless that has taken bytes.
    pub(super) fn cancel_read(&self, ep: usize) {
        let worker = self.worker(self.program.endpoints[ep].from);
        if let (Some(read), Some(_)) = (self.observer.lock().inflows[ep].reads.back_mut(), &worker)
        {
            read.cancel(worker.as_ref());
        }
    }

    /// With the network at rest: reads all that is left. What has left its writer is among that.
    pub(super) fn read_all_streams(&self) {
        for (ep, plan) in self.program.endpoints.iter().enumerate() {
            let Some(writer) = self.program.pair_of(ep) else { continue };
            let mut observer = self.observer.lock();
            let written = observer.inflows[ep].len_through(Set::MAX);
            if written == 0 || self.endpoint(ep).is_none() || self.worker(plan.from).is_none() {
                continue;
            }
            let mut due = observer.history.done();
            if observer.delivers(writer) {
                due |= observer.departed;
                due |= if observer.peerings[writer].withdraws { 0 } else { observer.accepted };
            }
            observer.inflows[ep].due = observer.inflows[ep].len_through(due);
            drop(observer);
            // The second finds the end of the stream, if that has come.
            (0..2).for_each(|_| self.read(ep, written, Reading::Owned));
        }
    }
}
