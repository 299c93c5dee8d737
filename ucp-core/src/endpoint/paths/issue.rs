//! The one place that picks a path for an operation, and takes it.

use std::ops::Range;

use uct_core::{ErrorKind, PeerWaker, View};

use super::Paths;
use crate::{
    endpoint::order::Path,
    error::{Error, Result},
    link::{Class, LaneState, Lanes},
    memory::Key,
    protocol::{self, Op, Resources, mapped},
    sync::EndpointFlags,
};

/// In program order the next operation waits a round trip for the other rails, which only a transfer
/// of this length earns back.
const ORDERED_STRIPING_FROM: usize = 1 << 20;

impl Paths {
    /// The way that an operation takes now. For a put or get on rails, it names the first rail.
    #[inline]
    pub(in crate::endpoint) fn pick(
        &self,
        op: &Op,
        key: Option<&Key>,
        res: &Resources,
    ) -> Result<Path> {
        let mut withdrawn_rail = None;
        if let (Some(key), Some(_)) = (key, &self.peer) {
            if let Some(device) = key.info.atomic_device.filter(|_| op.is_atomic()) {
                return protocol::atomic_lane(&self.lanes, device, key, res.ifaces.list())
                    .map(Path::Device);
            }
            if key.is_mapped() {
                return Ok(Path::Mapped);
            }
            if !op.is_atomic() && key.has_devices() {
                let rail = |state| {
                    self.lanes.iter().position(|it| it.state() == state && it.is_rail_to(key))
                };
                let later = || rail(LaneState::Connecting).or_else(|| rail(LaneState::Standby));
                if let Some(lane) = rail(LaneState::Ready).or_else(later) {
                    return Ok(Path::Device(lane));
                }
                withdrawn_rail = rail(LaneState::Withdrawn);
            }
        }
        if self.lanes.message_lane().is_some()
            || !self.lanes.needs_messages()
            || self.lanes.is_empty()
        {
            return Ok(Path::Records);
        }
        withdrawn_rail.map(Path::Device).ok_or_else(|| self.lacks_a_path(op, key, res))
    }

    /// Why an operation has no path: a lane that could have carried it has ended, or none could.
    #[cold]
    fn lacks_a_path(&self, op: &Op, key: Option<&Key>, res: &Resources) -> Error {
        let key = key.filter(|_| !op.is_atomic());
        let ended = self.lanes.iter().find_map(|lane| {
            let iface = &res.ifaces.list()[lane.iface()];
            let fits = iface.has_messages()
                || key.is_some_and(|key| key.at_device(lane.remote_domain()).is_some());
            Some(lane.end().filter(|_| fits)?.clone().about(iface.label()))
        });
        ended.unwrap_or_else(|| {
            let message = "the operation needs messages, and no lane to the peer has them";
            Error::new(ErrorKind::Unsupported, message)
        })
    }

    #[inline]
    fn lets_pass(&mut self, path: Path, op: &Op, res: &mut Resources) -> Result<bool> {
        self.fence.lets_pass((path, op), &mut self.lanes, self.association.as_deref_mut(), res)
    }

    /// Sends as much of an operation as can go now, and says whether that was all of it.
    pub(in crate::endpoint) fn issue(
        &mut self,
        op: &mut Op,
        key: Option<&Key>,
        flags: &EndpointFlags,
        res: &mut Resources,
    ) -> Result<bool> {
        if std::mem::take(&mut op.fenced) {
            self.fence.raise(&mut self.lanes, self.association.as_deref());
        }
        if op.is_void() {
            return Ok(true);
        }
        match (self.pick(op, key, res)?, key) {
            (Path::Mapped, Some(key)) => {
                let is_done = self.lets_pass(Path::Mapped, op, res)?
                    && mapped::run(op, key, flags, &mut res.requests)?;
                if is_done && op.signal {
                    self.peer_waker(res).flatten().inspect(PeerWaker::wake);
                }
                Ok(is_done)
            }
            (Path::Device(lane), Some(key)) => {
                let is_done = match op.is_atomic() {
                    true => self.issue_atomic(lane, op, key, res)?,
                    false => self.issue_transfer(lane, op, key, res)?,
                };
                if is_done && op.signal {
                    self.lanes[lane].push(&mut res.ifaces);
                }
                Ok(is_done)
            }
            _ => self.issue_records(op, key, res),
        }
    }

    /// The lengths of the puts to `key` that can go as a run of records.
    #[inline]
    pub(in crate::endpoint) fn run_lens(&self, key: &Key) -> Range<usize> {
        let association = self.association().filter(|_| !key.is_mapped() && !key.has_devices());
        association.map_or(0..0, |it| it.link.run_lens())
    }

    /// Sends as many of a run of puts as can go now, and says how many. `first` is the oldest of them.
    pub(in crate::endpoint) fn issue_run<'a>(
        &mut self,
        first: &Op,
        puts: impl Iterator<Item = (usize, View<'a>)> + Clone,
        key: &Key,
        res: &mut Resources,
    ) -> Result<usize> {
        let may_go = self.pick(first, Some(key), res)? == Path::Records
            && !self.is_draining()
            && self.lets_pass(Path::Records, first, res)?;
        let association = self.association_mut().filter(|it| may_go && it.link.error().is_none());
        association.map_or(Ok(0), |it| it.write_puts(puts, key, res))
    }

    fn issue_records(
        &mut self,
        op: &mut Op,
        key: Option<&Key>,
        res: &mut Resources,
    ) -> Result<bool> {
        let may_go = (op.begun || !self.is_draining())
            && (op.class() == Class::Unordered || self.lets_pass(Path::Records, op, res)?);
        let Some(association) = self.association.as_mut().filter(|_| may_go) else {
            return Ok(false);
        };
        if let Some(error) = association.link.error() {
            return Err(error.clone());
        }
        let is_done = association.send(op, key, res)?;
        if is_done && op.signal {
            association.link.push(&mut res.ifaces, &mut res.requests)?;
        }
        Ok(is_done)
    }

    fn issue_atomic(
        &mut self,
        lane: usize,
        op: &mut Op,
        key: &Key,
        res: &mut Resources,
    ) -> Result<bool> {
        if let (LaneState::Standby, Some(peer)) = (self.lanes[lane].state(), &self.peer) {
            self.lanes.connect(lane, self.conn, &peer.address()?, &mut res.ifaces);
        }
        if let Some(error) = self.lanes[lane].end() {
            return Err(error.clone().about(res.ifaces.list()[self.lanes[lane].iface()].label()));
        }
        Ok(self.lets_pass(Path::Device(lane), op, res)?
            && protocol::post_atomic(op, key, &mut self.rounds, &mut self.lanes[lane], res)?)
    }

    /// Connects a rail that stood by, because a region isn't registered on those before it.
    #[cold]
    fn connect_rail(&mut self, lane: usize, res: &mut Resources) -> Result<()> {
        if let Some(peer) = &self.peer {
            self.lanes.connect(lane, self.conn, &peer.address()?, &mut res.ifaces);
            // It may be ready or refused at once, which no event reports.
            res.ifaces.retry(self.conn);
        }
        Ok(())
    }

    /// A small transfer keeps to the first rail. A large one takes turns on all that have room, and
    /// each has a share by its speed.
    fn issue_transfer(
        &mut self,
        first: usize,
        op: &mut Op,
        key: &Key,
        res: &mut Resources,
    ) -> Result<bool> {
        let caps_of = |lanes: &Lanes, lane: usize, res: &Resources| {
            let caps = &res.ifaces.list()[lanes[lane].iface()].caps;
            (caps.max_buffered, u128::from(caps.bandwidth.max(1)))
        };
        let (len, (max_buffered, mut total_speed)) = (op.len(), caps_of(&self.lanes, first, res));
        let least = if self.keeps_program_order() { ORDERED_STRIPING_FROM } else { 0 };
        let mut rails = 1u32 << first;
        if self.lanes[first].state() == LaneState::Standby {
            return self.connect_rail(first, res).map(|()| false);
        }
        if len / 2 > max_buffered && len >= least {
            if let Some(peer) =
                self.peer.as_ref().filter(|_| !self.lanes.wants_rails(self.max_rails))
            {
                self.lanes.widen(self.max_rails, self.conn, &peer.address()?, &mut res.ifaces);
            }
            let is_free = |&lane: &usize| {
                lane != first
                    && self.lanes[lane].state() == LaneState::Ready
                    && self.lanes[lane].is_rail_to(key)
            };
            for lane in (0..self.lanes.len()).filter(is_free).take(self.max_rails - 1) {
                rails |= 1 << lane;
                total_speed += caps_of(&self.lanes, lane, res).1;
            }
        }
        let is_striped = rails.count_ones() > 1;
        while rails != 0 {
            for lane in 0..self.lanes.len() {
                if rails >> lane & 1 == 0 {
                    continue;
                }
                let share = match is_striped {
                    true => (len as u128 * caps_of(&self.lanes, lane, res).1).div_ceil(total_speed)
                        as usize,
                    false => len,
                };
                if !(self.lets_pass(Path::Device(lane), op, res)?
                    && protocol::post_piece(
                        op,
                        key,
                        share.next_multiple_of(8),
                        &mut self.lanes[lane],
                        res,
                    )?)
                {
                    rails &= !(1 << lane);
                } else if op.len() == 0 {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
