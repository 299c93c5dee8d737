//! A rendezvous by a device's reads, from the sender's buffer straight to the receiver's.
//!
//! The sender exposes its buffer and puts the keys in its offer. The receiver says that it has taken the
//! offer, reads what its rails will, and pulls the rest. That is the last byte at least: a sender that
//! has taken its buffer back answers no pull, so that byte vouches for all that were read.

use std::collections::VecDeque;

use uct_core::{DeviceKey, Lend, Reach, Reader, Registration, Rights};

use super::{Receive, Resources};
use crate::{
    error::Result,
    link::{self, Iface, Ifaces, Lane, LaneState, MAX_LANES},
    memory::Cursor,
    wire::{Entry, Identity},
};

/// Below this a copy costs less than finding two registrations. It is also the least share of a rail.
pub(super) const READ_FROM: usize = 16 << 10;
/// The most offers of one connection that pin their buffers, or are being read.
pub(super) const MAX_READS: usize = 256;
/// The most bytes of keys in an offer.
pub(super) const MAX_KEYS_LEN: usize = 496;
/// Once this many exposures in a row have gone unread, only one offer in as many has one.
const MAX_UNREAD: u32 = 16;

/// The registrations of one offer's buffer. They are dropped before its request ends.
pub(super) type Exposure = Vec<Box<dyn Registration>>;

/// Where one connection's offers are exposed.
#[derive(Default)]
pub(super) struct Exposer {
    /// The interfaces, from the first long message on.
    rails: Option<Box<[usize]>>,
    /// Exposures that went unread, and offers that had none, since the last read.
    unread: u32,
}

impl Exposer {
    pub(super) fn find_rails(&mut self, peer: &Identity, res: &Resources) {
        self.rails.get_or_insert_with(|| {
            let Ok(address) = peer.address() else { return Box::default() };
            let rails = link::rails_to(res.identity.worker, &address, &res.ifaces).into_iter();
            let lends = |&iface: &usize| res.ifaces.list()[iface].caps.max_zero_copy > 0;
            rails.filter(lends).take(res.settings.max_rendezvous_rails).collect()
        });
    }

    pub(super) fn note_pull(&mut self, was_read: bool) {
        self.unread = if was_read { 0 } else { self.unread.wrapping_add(1) };
    }

    /// Exposes `data` if that may pay, and appends the keys to the offer's description.
    pub(super) fn expose(
        &mut self,
        data: &Cursor,
        description: &mut Vec<u8>,
        ifaces: &[Iface],
    ) -> Exposure {
        if data.len() < READ_FROM || !data.is_contiguous() {
            return Exposure::new();
        }
        if self.unread >= MAX_UNREAD && !self.unread.is_multiple_of(MAX_UNREAD) {
            self.note_pull(false);
            return Exposure::new();
        }
        let rails = self.rails.iter().flatten().map(|&iface| &ifaces[iface]);
        let expose = |iface: &Iface| data.local().expose(&*iface.domain);
        let exposed: Vec<_> = rails.filter_map(|iface| Some((iface, expose(iface)?))).collect();
        let keys: Vec<_> = exposed.iter().map(|it| it.1.pack()).collect();
        let entries = exposed.iter().zip(&keys).map(|((iface, _), bytes)| Entry {
            domain: iface.domain_index,
            transport: iface.domain.name(),
            bytes,
        });
        let mut packed = Vec::new();
        Entry::write_all(&entries.collect::<Vec<_>>(), &mut packed);
        if exposed.is_empty() || packed.len() > MAX_KEYS_LEN {
            return Exposure::new();
        }
        description.extend(packed);
        exposed.into_iter().map(|it| it.1).collect()
    }
}

/// An offer's buffer, as each of the sender's domains has it.
pub(super) type Keys = Box<[(u8, DeviceKey)]>;

/// The keys that end a description, as far as a device here can use them.
pub(super) fn unpack_keys(packed: &[u8], len: usize, ifaces: &[Iface]) -> uct_core::Result<Keys> {
    if packed.is_empty() {
        return Ok(Keys::default());
    }
    let unpack = |entry: Entry<'_>| {
        let iface = ifaces.iter().find(|iface| iface.domain.name() == entry.transport)?;
        match iface.domain.unpack(entry.bytes, len, Rights::READ) {
            Ok(Reach::Device(key)) => Some((entry.domain, key)),
            _ => None,
        }
    };
    let entries = Entry::read_all(Reader::new(packed, "offer"))?;
    Ok(entries.into_iter().take(MAX_LANES).filter_map(unpack).collect())
}

/// An offer that has been taken, and not yet pulled.
pub(super) struct Read {
    pub(super) id: u64,
    pub(super) len: usize,
    /// Its request stays open for each piece in flight, whatever becomes of the rest.
    pub(super) receive: Receive,
    keys: Keys,
    /// How many bytes, from the start, have been asked for.
    pub(super) posted: usize,
    /// No more will be.
    has_stopped: bool,
    /// How many pieces have been posted, and which lanes have had one.
    pieces: usize,
    has_used: [bool; MAX_LANES],
}

impl Read {
    pub(super) fn new(id: u64, len: usize, keys: Keys, receive: Receive) -> Self {
        let has_used = [false; MAX_LANES];
        Self { id, len, receive, keys, posted: 0, has_stopped: false, pieces: 0, has_used }
    }

    fn key_on(&self, lane: &Lane) -> Option<DeviceKey> {
        let key = self.keys.iter().find(|it| it.0 == lane.remote_domain());
        key.filter(|_| lane.is_usable() && lane.is_rail()).map(|it| it.1)
    }

    /// The lanes that are to share it, best first.
    pub(super) fn rails<'a>(
        &'a self,
        lanes: &'a [Lane],
        res: &Resources,
    ) -> impl Iterator<Item = usize> + use<'a> {
        let most = res.settings.max_rendezvous_rails.min(self.len / READ_FROM);
        (0..lanes.len()).filter(|&lane| self.key_on(&lanes[lane]).is_some()).take(most)
    }

    /// Posts pieces until it has stopped, or has to wait for a lane. Each rail that is ready has a share
    /// by its speed. What a device declines is left to the pull.
    fn post(&mut self, lanes: &mut [Lane], res: &mut Resources) -> Result<()> {
        let mut rails: Vec<_> = self.rails(lanes, res).collect();
        self.has_stopped |= rails.is_empty();
        rails.retain(|&lane| lanes[lane].state() == LaneState::Ready);
        let speed = |lane: &Lane, ifaces: &Ifaces| {
            u128::from(ifaces.list()[lane.iface()].caps.bandwidth.max(1))
        };
        let total_speed: u128 = rails.iter().map(|&lane| speed(&lanes[lane], &res.ifaces)).sum();
        while !self.has_stopped && !rails.is_empty() {
            let index = rails[self.pieces % rails.len()];
            let lane = &mut lanes[index];
            let caps = &res.ifaces.list()[lane.iface()].caps;
            let share = (self.len as u128 * speed(lane, &res.ifaces)).div_ceil(total_speed);
            let most = (share as usize).next_multiple_of(64).min(caps.max_zero_copy);
            let into = self.receive.cursor.local().chunk(0, self.len).chunk(self.posted, most);
            let is_worth_it = into.len() >= caps.min_zero_copy.max(1);
            let key = self.key_on(lane).filter(|_| is_worth_it);
            let (from, token) = (key.map(|key| key.at(self.posted as u64)), lane.next_token());
            let lent = lane.attempt(&mut res.ifaces, |transport, conn| {
                let Some((loan, from)) = into.loan().zip(from) else {
                    return Ok(Some(Lend::Declined));
                };
                Ok(Some(transport.get_zero_copy(conn, loan, from, token)?)
                    .filter(|&outcome| outcome != Lend::Full))
            })?;
            match lent {
                None => break,
                Some(Lend::Accepted) => {
                    res.requests.add_piece(Some(self.receive.request));
                    lane.record_read(self.receive.request, into.len());
                    lane.push(&mut res.ifaces);
                    (self.posted, self.pieces) = (self.posted + into.len(), self.pieces + 1);
                    self.has_used[index] = true;
                    self.has_stopped = self.posted == self.len;
                }
                Some(_) => self.has_stopped = true,
            }
        }
        Ok(())
    }

    /// Whether no device will write to its buffer any more. A lane that has gone may have lost a piece,
    /// which voids them all.
    fn has_ended(&mut self, lanes: &[Lane]) -> bool {
        let used = || lanes.iter().zip(self.has_used).filter(|it| it.1).map(|it| it.0);
        if used().any(|lane| lane.state() == LaneState::Gone) {
            (self.posted, self.has_stopped) = (0, true);
        }
        self.has_stopped && !used().any(|lane| lane.is_reading_for(self.receive.request))
    }
}

/// The reads of one connection, oldest first.
#[derive(Default)]
pub(crate) struct Reads(pub(super) VecDeque<Read>);

impl Reads {
    /// A lane that one of them wants, and that stands by.
    pub(crate) fn unconnected_rail(&self, lanes: &[Lane], res: &Resources) -> Option<usize> {
        let open = self.0.iter().filter(|read| !read.has_stopped);
        let mut rails = open.flat_map(|read| read.rails(lanes, res));
        rails.find(|&lane| lanes[lane].state() == LaneState::Standby)
    }

    pub(crate) fn post(&mut self, lanes: &mut [Lane], res: &mut Resources) -> Result<()> {
        for read in self.0.iter_mut().filter(|read| !read.has_stopped) {
            read.post(lanes, res)?;
            if !read.has_stopped {
                break;
            }
        }
        Ok(())
    }

    pub(super) fn pop_ended(&mut self, lanes: &[Lane]) -> Option<Read> {
        self.0.pop_front_if(|read| read.has_ended(lanes))
    }
}
