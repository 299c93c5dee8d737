//! Bursts: once a run of small puts to one region is long, they share messages.
//!
//! A message costs far more than the put in it. So past [`BURST_FROM`] puts in a row, with no other
//! call between them, puts gather here and leave when a message is full. Every call that could send
//! or poll ends the burst first, so its endpoint can't change while puts are held, and nothing
//! overtakes them. A fence needn't: they stay in order, and the next other operation takes the fence.

use uct_core::{ConnId, View, ViewMut};

use super::{Data, Engine, Op};
use crate::wire::{Command, PackedPut, RegionId};

/// How many puts in a row leave at once, each in its own message.
const BURST_FROM: usize = 32;
/// What every transport carries, and delivers whole.
const CAPACITY: usize = uct_core::MIN_MESSAGE;
/// The longest put that is worth sharing a message.
const MAX_LEN: usize = CAPACITY / 4 - PackedPut::HEADER;

pub(super) struct Burst {
    /// The run so far: how many puts, and where to.
    count: usize,
    conn: ConnId,
    region: RegionId,
    /// The key's pass once the run is long enough, and otherwise zero.
    open_to: u64,
    held: [u8; CAPACITY],
    held_len: usize,
    /// How many of the held bytes are the caller's.
    data_len: usize,
}

impl Default for Burst {
    fn default() -> Self {
        let (conn, region) = (ConnId(0), RegionId::new(0, 0));
        Self { count: 0, conn, region, open_to: 0, held: [0; CAPACITY], held_len: 0, data_len: 0 }
    }
}

impl Burst {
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
        if (self.open_to, self.conn, self.region) != (pass, conn, region) || data.len() > MAX_LEN {
            return None;
        }
        let put = PackedPut::new(offset, data.len())?;
        let record = self.held.get_mut(self.held_len..)?.get_mut(..put.size())?;
        let (header, rest) = record.split_first_chunk_mut()?;
        *header = put.header();
        self.held_len += put.size();
        self.data_len += data.len();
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
        if self.hold_in_burst(conn, pass, region, offset, data) {
            return true;
        }
        let continues =
            (self.burst.conn, self.burst.region) == (conn, region) && data.len() <= MAX_LEN;
        if continues
            && self.burst.held_len > 0
            && self.send_held()
            && self.hold_in_burst(conn, pass, region, offset, data)
        {
            return true;
        }
        let count = if continues { self.burst.count + 1 } else { 1 };
        let sent =
            self.post_express(conn, pass, Command::Put { region, offset, streaming: false }, data);
        if sent {
            (self.burst.count, self.burst.conn, self.burst.region) = (count, conn, region);
            self.burst.open_to = if count >= BURST_FROM { pass } else { 0 };
        }
        sent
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
            if self.burst.held_len > 0 {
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
        let held = View::from(&burst.held[..std::mem::take(&mut burst.held_len)]);
        ep.stream.count_bytes(std::mem::take(&mut burst.data_len));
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
