//! Puts, gets and atomics that a device runs: short, buffered or zero-copy, and striped over rails.

use uct_core::{Atomic, AtomicKind, ConnId, DeviceKey, ErrorKind, Lend, Post, View, Width};

use super::{
    Action, Engine, Op, RequestId, Resources,
    endpoint::{Ep, Life},
    fence::Path,
    iface::accepted,
    lane::{Effect, InFlight, Lane, LaneState},
    requests::Piece,
};
use crate::{Error, Result, key::Key};

/// An atomic that the device lacks, built from 64-bit compare-swap on the word that holds it. Its
/// operation stays at the head of the queue meanwhile, so flush and fence cover every round.
#[derive(Clone, Copy)]
pub(super) struct CompareSwapLoop {
    /// What the round in flight expects the word to hold.
    guess: u64,
    /// What it held, once the round is back.
    pub(super) found: Option<u64>,
}

impl Lane {
    #[inline]
    pub(super) fn is_rail_to(&self, key: &Key) -> bool {
        self.is_rail && key.at_device(self.remote_domain).is_some()
    }

    /// Where the unsent part of an operation begins, in this lane's device's terms.
    fn place_of(&self, op: &Op<'_>) -> Result<DeviceKey> {
        let region = op.key().and_then(|key| key.at_device(self.remote_domain));
        Ok(region.ok_or_else(no_device_key)?.at((op.offset + op.sent) as u64))
    }

    /// Posts the next piece of a put or get, of at most `share` bytes, if there is room.
    fn post_piece(
        &mut self,
        op: &mut Op<'_>,
        share: usize,
        request: RequestId,
        res: &mut Resources,
    ) -> Result<bool> {
        let caps = &res.ifaces[self.iface].caps;
        let (place, token, wanted) =
            (self.place_of(op)?, self.next_token(), op.unsent().min(share));
        let (max_short, len) = (caps.max_short, wanted.min(caps.max_buffered));
        let is_put = matches!(op.action, Action::Put);
        let lendable = op.local(wanted.min(caps.max_zero_copy)).filter(|local| {
            local.is_lendable() && local.memory().len() >= caps.min_zero_copy.max(1)
        });

        let (len, piece) = if let Some(local) = lendable {
            let lent = self.attempt(res, |transport, conn| {
                let Some(loan) = local.loan() else { return Ok(Some(Lend::Declined)) };
                let outcome = match is_put {
                    true => transport.put_zero_copy(conn, loan, place, token)?,
                    false => transport.get_zero_copy(conn, loan, place, token)?,
                };
                Ok(Some(outcome).filter(|&outcome| outcome != Lend::Full))
            })?;
            match lent {
                None => return Ok(false),
                Some(Lend::Accepted) => self.counters.zero_copy += 1,
                Some(_) => {
                    op.stop_lending();
                    return Ok(true);
                }
            }
            (local.memory().len(), Some(Piece { request, into: None }))
        } else {
            let data = op.bytes().chunk(op.sent, len);
            let short = is_put && len <= max_short;
            let posted = self.attempt(res, |transport, conn| {
                Ok(accepted(match (is_put, short) {
                    (true, true) => transport.put_short(conn, data, place)?,
                    (true, false) => transport.put_buffered(conn, data, place)?,
                    (false, _) => transport.get_buffered(conn, len, place, token)?,
                }))
            })?;
            if posted.is_none() {
                return Ok(false);
            }
            *(if short { &mut self.counters.short } else { &mut self.counters.buffered }) += 1;
            (len, (!is_put).then(|| Piece { request, into: op.local(len) }))
        };
        self.begin(request, if is_put { Effect::Write } else { Effect::Read }, piece, res);
        self.counters.bytes += len as u64;
        op.sent += len;
        Ok(true)
    }

    fn begin(
        &mut self,
        request: RequestId,
        effect: Effect,
        piece: Option<Piece>,
        res: &mut Resources,
    ) {
        res.requests.mark_begun(request);
        if piece.is_some() {
            res.requests.add_piece(request);
        }
        self.record(effect, piece.map(InFlight::Piece));
    }

    fn post_atomic(
        &mut self,
        atomic: Atomic,
        at: DeviceKey,
        fetch: bool,
        res: &mut Resources,
    ) -> Result<bool> {
        let token = fetch.then(|| self.next_token());
        let posted = self.attempt(res, |transport, conn| {
            transport.atomic(conn, atomic, at, token).map(accepted)
        })?;
        self.counters.atomics += u64::from(posted.is_some());
        Ok(posted.is_some())
    }
}

impl Engine {
    /// Posts a short put, within its region, straight to a rail that has unflushed work. The endpoint
    /// is busy then, so the put changes nothing that the other fast paths were told.
    #[inline(always)]
    pub(crate) fn put_on_busy_rail(
        &mut self,
        conn: ConnId,
        key: &Key,
        offset: usize,
        data: View<'_>,
    ) -> bool {
        self.end_burst();
        let Some(ep) = self.endpoints.get_mut(conn.into()).map(|ep| &mut **ep) else {
            return false;
        };
        let is_first = |lane: &Lane| lane.state == LaneState::Ready && lane.is_rail_to(key);
        let Some(rail) = ep.lanes.iter().position(is_first) else { return false };
        let may_go = matches!(ep.life, Life::Open)
            && key.facts.owner == ep.peer
            && ep.queue.is_empty()
            && ep.is_clear_for(rail, self.fence_epoch)
            && self.res.worker_flushes.is_dirty(conn);
        let lane = &mut ep.lanes[rail];
        let iface = &mut self.res.ifaces[lane.iface];
        let fits = data.len() <= iface.caps.max_short && !iface.caps.loopback;
        let region = key.at_device(lane.remote_domain);
        let Some(region) =
            region.filter(|_| may_go && fits && lane.has_room() && !lane.is_settled())
        else {
            return false;
        };
        match iface.transport.put_short(conn, data, region.at(offset as u64)) {
            Ok(Post::Accepted) => {
                lane.record(Effect::Write, None);
                lane.counters.short += 1;
                lane.counters.bytes += data.len() as u64;
                true
            }
            Ok(_) => false,
            Err(error) => {
                ep.fail(iface.blame(error));
                self.advance(conn);
                false
            }
        }
    }
}

#[cold]
fn no_device_key() -> Error {
    let message =
        "the region's atomics run on a device of its owner that no lane of this endpoint reaches";
    Error::new(ErrorKind::Unreachable, message)
}

impl Ep {
    /// The lane to the peer's device that runs a region's atomics. No other path may run them.
    pub(super) fn atomic_lane(&self, device: u8, key: &Key, res: &Resources) -> Result<usize> {
        let fits = |lane: &Lane| {
            lane.remote_domain == device && lane.is_usable() && res.ifaces[lane.iface].has_atomics()
        };
        key.at_device(device).and(self.lanes.iter().position(fits)).ok_or_else(no_device_key)
    }

    pub(super) fn issue_on_device(
        &mut self,
        lane: usize,
        op: &mut Op<'_>,
        request: RequestId,
        res: &mut Resources,
    ) -> Result<bool> {
        let done = match op.action {
            Action::Atomic { atomic, fetch } => {
                self.issue_atomic(lane, op, atomic, fetch, request, res)?
            }
            _ => self.issue_transfer(lane, op, request, res)?,
        };
        if done && op.signal {
            self.lanes[lane].push(res);
        }
        Ok(done)
    }

    /// A small transfer keeps to the first rail. A large one takes turns on all that have room.
    fn issue_transfer(
        &mut self,
        first: usize,
        op: &mut Op<'_>,
        request: RequestId,
        res: &mut Resources,
    ) -> Result<bool> {
        let len = op.bytes().len();
        let mut rails = 1u32 << first;
        if let Some(key) =
            op.key().filter(|_| len / 2 > res.ifaces[self.lanes[first].iface].caps.max_buffered)
        {
            for (index, lane) in self.lanes.iter().enumerate() {
                rails |= u32::from(lane.state == LaneState::Ready && lane.is_rail_to(key)) << index;
            }
        }
        let share = len.div_ceil(rails.count_ones() as usize).next_multiple_of(8);
        while rails != 0 {
            for lane in 0..self.lanes.len() {
                if rails >> lane & 1 == 0 {
                    continue;
                }
                if !(self.may_pass(Path::Device(lane), op, res)?
                    && self.lanes[lane].post_piece(op, share, request, res)?)
                {
                    rails &= !(1 << lane);
                } else if op.unsent() == 0 {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn issue_atomic(
        &mut self,
        lane: usize,
        op: &Op<'_>,
        atomic: Atomic,
        fetch: bool,
        request: RequestId,
        res: &mut Resources,
    ) -> Result<bool> {
        self.connect_lane(lane, res)?;
        if let Some(error) = &self.lanes[lane].end {
            return Err(error.clone().about(res.ifaces[self.lanes[lane].iface].label()));
        }
        if !self.may_pass(Path::Device(lane), op, res)? {
            return Ok(false);
        }
        let lane = &mut self.lanes[lane];
        let (at, piece) =
            (lane.place_of(op)?, fetch.then(|| Piece { request, into: op.local(usize::MAX) }));
        if res.ifaces[lane.iface].caps.atomics.contains(atomic.kind, atomic.width) {
            let posted = lane.post_atomic(atomic, at, fetch, res)?;
            if posted {
                lane.begin(request, if fetch { Effect::Fetch } else { Effect::Write }, piece, res);
            }
            return Ok(posted);
        }

        // Both processors are little-endian, so the word at offset 4 is the high half.
        let (within, mask) = (at.address % 8, atomic.width.mask());
        let narrow = |word: u64| word >> (8 * within) & mask;
        let guess = match self.compare_swap {
            None => 0,
            Some(CompareSwapLoop { found: None, .. }) => return Ok(false),
            Some(CompareSwapLoop { guess, found: Some(found) }) if found != guess => found,
            Some(CompareSwapLoop { guess, .. }) => {
                piece.inspect(|piece| {
                    piece.deliver_word(narrow(guess), atomic.width.bytes(), &mut res.requests)
                });
                self.compare_swap = None;
                return Ok(true);
            }
        };
        let wanted = guess & !(mask << (8 * within)) | atomic.result(narrow(guess)) << (8 * within);
        let round = Atomic::new(AtomicKind::CompareSwap, Width::U64, wanted, guess);
        if lane.post_atomic(round, DeviceKey { address: at.address - within, ..at }, true, res)? {
            res.requests.mark_begun(request);
            lane.record(Effect::Fetch, Some(InFlight::CompareSwap));
            self.compare_swap = Some(CompareSwapLoop { guess, found: None });
        }
        Ok(false)
    }
}
