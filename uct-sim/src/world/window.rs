//! Windows: room that the caller fills with records, and a peer that polls it for a while.
//!
//! A transport doesn't know where records end. So the room starts out full of a filler, and what has
//! been written is all before the first block that still holds that.
#![expect(unsafe_code, reason = "lends memory as a window")]

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use uct_core::{Header, Post, RECORD_ALIGN, Result, Route, View, ViewMut, Window};

use super::{
    IfaceId, LinkId, Step, World,
    link::{Message, Resource, Side},
    shelf::SimShelf,
    unsupported,
};

/// It lacks the mark of a record.
const FILLER: u64 = 0x6f1d_c3a7_95e2_4b08;
/// How often a peer that polls finds nothing before it stops.
const LOOKS: u8 = 3;
const POLLING: u64 = 1;

/// The words are atomics only so that they can be shared: one thread uses them, and all is `Relaxed`.
#[derive(Default)]
#[repr(C, align(16))]
pub(super) struct Block([AtomicU64; 2]);

impl Block {
    pub(super) fn bytes(blocks: &[Self]) -> ViewMut<'_> {
        // SAFETY: they may be written while they are shared.
        unsafe { ViewMut::from_raw(blocks.as_ptr().cast_mut().cast(), size_of_val(blocks)) }
    }

    fn filler() -> Self {
        Self([FILLER, FILLER].map(AtomicU64::new))
    }

    fn words(&self) -> [u64; 2] {
        self.0.each_ref().map(|word| word.load(Relaxed))
    }
}

/// The memory of one window. The transport keeps it, since the world may forget a link before its end
/// has been reported.
pub(crate) struct Room {
    blocks: Box<[Block]>,
    attention: AtomicU64,
}

impl Room {
    /// How many bytes have been written, given that the first `known` have.
    pub(crate) fn written(&self, known: usize) -> usize {
        let later = self.blocks[known / RECORD_ALIGN..].iter();
        known + RECORD_ALIGN * later.take_while(|block| block.words() != [FILLER; 2]).count()
    }

    /// # Safety
    ///
    /// The caller keeps the room until the window is over.
    pub(crate) unsafe fn lend(&self) -> Window {
        // SAFETY: blocks are aligned, and the caller keeps them.
        unsafe { Window::new(Block::bytes(&self.blocks), &self.attention, POLLING) }
    }
}

/// Has `take` see records as a ring would show them: aligned, and with unwritten room behind.
pub(crate) fn in_place<R>(records: &[u8], take: impl FnOnce(View<'_>) -> R) -> R {
    let blocks: Vec<_> = (0..=records.len() / RECORD_ALIGN).map(|_| Block::filler()).collect();
    let view = Block::bytes(&blocks);
    view.chunk(0, records.len()).copy_from(records.into());
    take(view.view())
}

/// One end's window, and its peer's interest in it.
#[derive(Default)]
pub(super) struct Outlet {
    room: Option<Arc<Room>>,
    /// How many of the room's bytes are on their way, and how many the caller has committed.
    sent: usize,
    committed: usize,
    /// Zero while the peer needs a `commit`.
    looks_left: u8,
    /// It is made for the first payload.
    pub(super) shelf: Option<Arc<SimShelf>>,
}

impl Outlet {
    fn set_looks(&mut self, looks: u8) {
        self.looks_left = looks;
        let word = if looks > 0 { POLLING } else { 0 };
        self.room.iter().for_each(|room| room.attention.store(word, Relaxed));
    }
}

impl World {
    pub(crate) fn window(
        &mut self,
        iface: IfaceId,
        route: Route,
        len: usize,
    ) -> Result<Option<Arc<Room>>> {
        if let Route::Outgoing(conn) = route {
            self.usable(iface, conn)?;
        }
        let (id, side) = self.resolve(iface, route)?;
        let max = self.iface_model(iface).capabilities.max_record;
        if max == 0 {
            return Err(unsupported("windows"));
        }
        self.require(len <= max, format_args!("a window of {len} bytes, past {max}"));
        self.replace_window(id, side);
        if self.admit(id, side, Resource::Credit)? == Post::Full {
            return Ok(None);
        }
        self.send_off(id, side);
        let blocks = self.agenda.rng.usize(len..=2 * max).div_ceil(RECORD_ALIGN);
        let blocks = std::iter::repeat_with(Block::filler).take(blocks).collect();
        let room = Arc::new(Room { blocks, attention: AtomicU64::new(0) });
        let outlet = &mut self.links.live(id).end(side).outlet;
        (outlet.room, outlet.sent, outlet.committed) = (Some(room.clone()), 0, 0);
        outlet.set_looks(outlet.looks_left);
        self.maybe_withdraw(id, side);
        Ok(Some(room))
    }

    /// It declines now and then, so that payloads take the other way as well.
    pub(crate) fn shelve(
        &mut self,
        iface: IfaceId,
        route: Route,
        (first, second): (View<'_>, View<'_>),
    ) -> Option<u32> {
        let (id, side) = self.resolve(iface, route).ok().filter(|_| self.agenda.rng.u8(..4) > 0)?;
        let outlet = &mut self.links.live(id).end(side).outlet;
        outlet.shelf.get_or_insert_with(|| SimShelf::new().into()).add(first, second)
    }

    pub(crate) fn commit(&mut self, iface: IfaceId, route: Route, len: usize) {
        let Ok((id, side)) = self.resolve(iface, route) else { return };
        self.send_records(id, side);
        let link = self.links.live(id);
        let latency = self.models[link.lane].latency;
        let outlet = &mut link.end(side).outlet;
        outlet.committed += len;
        let is_written = outlet.room.is_some() && outlet.committed <= outlet.sent;
        if outlet.looks_left == 0 && latency > 0 && self.agenda.rng.bool() {
            outlet.set_looks(LOOKS);
            self.agenda.after(latency, id, Step::Look(side));
        }
        self.require(is_written, format_args!("{len} bytes are committed that no window holds"));
    }

    /// The peer polls the window, with no call of its writer's.
    pub(super) fn look(&mut self, id: LinkId, side: Side) {
        let has_found = self.send_records(id, side);
        let link = self.links.live(id);
        let latency = self.models[link.lane].latency;
        let outlet = &mut link.end(side).outlet;
        outlet.set_looks(if has_found { LOOKS } else { outlet.looks_left - 1 });
        if outlet.looks_left > 0 {
            self.agenda.after(latency, id, Step::Look(side));
        }
    }

    /// Sends what has been written since this last did, and says whether there was anything.
    fn send_records(&mut self, id: LinkId, side: Side) -> bool {
        let Outlet { room: Some(room), sent, .. } = &mut self.links.live(id).end(side).outlet
        else {
            return false;
        };
        let (start, end) = (*sent, room.written(*sent));
        let blocks = &room.blocks[start / RECORD_ALIGN..end / RECORD_ALIGN];
        let payload = blocks.iter().flat_map(Block::words).flat_map(u64::to_ne_bytes).collect();
        *sent = end;
        if end > start {
            let message = Message { is_records: true, ..Message::new(Header::default(), payload) };
            self.count_message(id, side, &message);
            self.send_off(id, side);
            self.transmit_message(id, side, message);
        }
        end > start
    }

    /// The window is over, and what was written to it has been sent.
    pub(super) fn end_window(&mut self, id: LinkId, side: Side) {
        self.send_records(id, side);
        self.links.live(id).end(side).outlet.room = None;
    }

    /// The same at the route's next window or message, by when all of it must be committed.
    pub(super) fn replace_window(&mut self, id: LinkId, side: Side) {
        self.end_window(id, side);
        let Outlet { sent, committed, .. } = self.links.live(id).end(side).outlet;
        self.require(sent == committed, format_args!("{committed} of {sent} bytes are committed"));
    }
}
