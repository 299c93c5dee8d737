//! Bursts: once a run of small puts to one region is long, they share messages.
//!
//! A message costs far more than the put in it. So past [`BURST_FROM`] puts in a row, with no other
//! call between them, puts gather here and leave when a message is full. Every call that could send
//! or poll ends the burst first, so its endpoint can't change while puts are held, and nothing
//! overtakes them. A fence needn't: they stay in order, and the next other operation takes the fence.

use std::mem;

use uct_core::{ConnId, View, ViewMut};

use super::{Data, Engine, Op};
use crate::wire::{Command, MAX_PACKED, PackedPut, RegionId};

/// How many puts in a row leave at once, each in its own message.
const BURST_FROM: usize = 8;
/// The longest put that is worth sharing a message. Any transport's message has room for it.
const MAX_LEN: usize = uct_core::MIN_MESSAGE - PackedPut::HEADER;

pub(super) struct Burst {
    /// The run so far: how many puts, and where to.
    count: usize,
    conn: ConnId,
    region: RegionId,
    /// The key's pass once the run is long enough, and otherwise zero.
    open_to: u64,
    /// The held puts are `held[start..end]`. What a message can't take is left unused at the start.
    held: [u8; MAX_PACKED],
    start: usize,
    end: usize,
    /// The held bytes less twice those that are the caller's, so that words needn't count themselves.
    excess: isize,
}

impl Default for Burst {
    fn default() -> Self {
        let (conn, region) = (ConnId(0), RegionId::new(0, 0));
        Self {
            count: 0,
            conn,
            region,
            open_to: 0,
            held: [0; MAX_PACKED],
            start: 0,
            end: 0,
            excess: 0,
        }
    }
}

impl Burst {
    /// Whether a put belongs to the run so far.
    #[inline(always)]
    fn continues(&self, conn: ConnId, region: RegionId, data: View<'_>) -> bool {
        (self.conn, self.region) == (conn, region) && data.len() <= MAX_LEN
    }

    /// Holds a put, if it continues the burst and there is room.
    #[inline(always)]
    fn hold(
        &mut self,
        conn: ConnId,
        pass: u64,
        region: RegionId,
        offset: usize,
        data: View<'_>,
    ) -> Option<()> {
        if self.open_to != pass || !self.continues(conn, region, data) {
            return None;
        }
        let put = PackedPut::new(offset, data.len())?;
        let record = self.held.get_mut(self.end..)?.get_mut(..put.size())?;
        let (header, rest) = record.split_first_chunk_mut()?;
        *header = put.header();
        if !data.len().is_multiple_of(8) {
            // The padding would otherwise show this peer what an earlier burst sent to another.
            *rest.last_chunk_mut()? = [0; 8];
        }
        self.end += put.size();
        self.excess += put.size() as isize - 2 * data.len() as isize;
        ViewMut::from(&mut rest[..data.len()]).copy_from(data);
        Some(())
    }
}

impl Engine {
    /// Takes a checked put that isn't empty, if the key's `pass` admits it to the express path.
    #[inline(always)]
    pub(crate) fn put_express(
        &mut self,
        conn: ConnId,
        pass: u64,
        region: RegionId,
        offset: usize,
        data: View<'_>,
    ) -> bool {
        if self.burst.open_to == pass && self.put_in_burst(conn, pass, region, offset, data) {
            return true;
        }
        let before = self.burst.count;
        let sent =
            self.post_express(conn, pass, Command::Put { region, offset, streaming: false }, data);
        if sent {
            let count = if self.burst.continues(conn, region, data) { before + 1 } else { 1 };
            (self.burst.count, self.burst.conn, self.burst.region) = (count, conn, region);
            if count >= BURST_FROM {
                let room = self.endpoints[conn.into()].express.max_len;
                self.burst.start = MAX_PACKED.saturating_sub(room);
                (self.burst.end, self.burst.open_to) = (self.burst.start, pass);
            }
        }
        sent
    }

    #[inline(never)]
    fn put_in_burst(
        &mut self,
        conn: ConnId,
        pass: u64,
        region: RegionId,
        offset: usize,
        data: View<'_>,
    ) -> bool {
        self.burst.continues(conn, region, data)
            && (self.hold_in_burst(conn, pass, region, offset, data)
                || (self.burst.end > self.burst.start
                    && self.send_held()
                    && self.hold_in_burst(conn, pass, region, offset, data)))
    }

    /// The same, but only into a burst that has room.
    #[inline(always)]
    pub(crate) fn hold_in_burst(
        &mut self,
        conn: ConnId,
        pass: u64,
        region: RegionId,
        offset: usize,
        data: View<'_>,
    ) -> bool {
        self.burst.hold(conn, pass, region, offset, data).is_some()
    }

    /// Sends off what is held. The next put leaves at once again.
    #[inline(always)]
    pub(crate) fn end_burst(&mut self) {
        if self.burst.count > 0 {
            (self.burst.count, self.burst.open_to) = (0, 0);
            if self.burst.end > self.burst.start {
                self.send_held();
            }
        }
    }

    /// Says whether the held puts went out. If not, they are queued or lost, and the burst is over.
    #[inline(never)]
    fn send_held(&mut self) -> bool {
        let (burst, res) = (&mut self.burst, &mut self.res);
        let (conn, region, ep) =
            (burst.conn, burst.region, &mut *self.endpoints[burst.conn.into()]);
        let held = View::from(&burst.held[burst.start..mem::replace(&mut burst.end, burst.start)]);
        ep.stream.count_bytes(held.len().wrapping_sub_signed(mem::take(&mut burst.excess)) / 2);
        if ep.send_express(Command::Puts { region }.header(false), held, res) {
            ep.stream.count_operation(0);
            return true;
        }
        // If the endpoint fails, the loss is recorded: the puts that began the burst are unacknowledged.
        ep.submit_detached(Op::puts(region, Data::Transient(held)), res);
        (burst.count, burst.open_to) = (0, 0);
        self.advance(conn);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_shows_nothing_of_an_earlier_burst() {
        for len in 1..=MAX_LEN {
            let mut burst = Burst { held: [0xee; MAX_PACKED], open_to: 1, ..Burst::default() };
            burst.hold(burst.conn, 1, burst.region, 0, vec![1; len][..].into()).unwrap();
            let (data, padding) = burst.held[PackedPut::HEADER..burst.end].split_at(len);
            assert!(data.iter().all(|&byte| byte == 1), "at length {len}");
            assert!(padding.iter().all(|&byte| byte == 0), "at length {len}");
        }
    }
}
