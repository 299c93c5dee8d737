//! Requests: each counts its open pieces, keeps its first error, and ends once.

mod background;
mod callbacks;
mod fragment;
mod losses;
mod owner;
mod turn;

use std::{mem, num::NonZeroU32, sync::Arc};

pub use self::callbacks::{Completion, Hook, Outcome};
use self::{background::Background, owner::Owner};
pub(crate) use self::{
    background::Ending,
    callbacks::{Callback, Callbacks},
    fragment::{Fragment, value_of},
    losses::Losses,
    turn::TurnQueue,
};
use crate::{error::Result, idle_capacity::IdleCapacity, memory::Cursor, sync::WorkerFlags, trace};

/// A request's slot. It is reused only after the request has ended and its owner has let go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RequestId(NonZeroU32);

impl RequestId {
    /// For a handle whose request has ended.
    pub(crate) const UNUSED: Self = Self(NonZeroU32::MAX);

    pub(crate) fn bits(self) -> NonZeroU32 {
        self.0
    }

    pub(crate) fn from_bits(bits: NonZeroU32) -> Self {
        Self(bits)
    }

    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// How a call left its request.
#[derive(Clone, Copy)]
pub(crate) enum Started {
    /// It succeeded within the call, with this value if it fetched one.
    Done(u64),
    Pending(RequestId),
}

pub(crate) struct Requests {
    slots: Vec<Slot>,
    room: IdleCapacity,
    /// The first of a chain of free slots, which are as new but for `next_free`.
    free: Option<RequestId>,
    taken: usize,
    /// Counts those that [`settle`](Self::settle) has ended.
    ended: usize,
    /// The program has at some time given a flush up.
    has_detached_flush: bool,
    pub(crate) callbacks: Callbacks,
    background: Background,
}

#[derive(Default)]
struct Slot {
    /// Operations still queued, and pieces still in flight. At zero the request has ended.
    open: u32,
    /// Whether any of it has gone out.
    begun: bool,
    /// It is a flush, which is seen to end only after the callbacks that are owed by then.
    ends_last: bool,
    /// How many callbacks must have run before it is seen to have ended.
    after: u64,
    outcome: Outcome,
    owner: Owner,
    /// Memory that its operations use, unknown to its owner.
    kept: Option<Box<Kept>>,
    next_free: Option<RequestId>,
}

/// What a request keeps until no operation or device uses it.
pub(crate) enum Kept {
    Cursor(Cursor),
    /// It lets go of memory, and returns what must be dropped outside the engine.
    Memory(Box<dyn FnOnce() -> Option<Box<dyn Send>> + Send>),
}

impl Requests {
    pub(crate) fn new(flags: Arc<WorkerFlags>) -> Self {
        Self {
            slots: Vec::new(),
            room: IdleCapacity::default(),
            free: None,
            taken: 0,
            ended: 0,
            has_detached_flush: false,
            callbacks: Callbacks::new(flags),
            background: Background::default(),
        }
    }

    /// A request with one open piece, which its maker settles.
    pub(crate) fn open(&mut self) -> RequestId {
        self.open_as(false, false).0
    }

    /// The same, with its hook.
    #[inline]
    pub(crate) fn open_for(&mut self, completion: Completion) -> RequestId {
        let (id, slot) = self.open_as(false, false);
        // A free slot's has nothing to drop.
        mem::forget(mem::replace(&mut slot.owner, completion.into()));
        id
    }

    /// A request whose one piece has gone out.
    #[inline]
    pub(crate) fn open_begun(&mut self) -> RequestId {
        self.open_as(true, false).0
    }

    pub(crate) fn open_flush(&mut self) -> RequestId {
        self.open_as(false, true).0
    }

    #[inline(always)]
    fn open_as(&mut self, begun: bool, ends_last: bool) -> (RequestId, &mut Slot) {
        let id = self.free.unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[id.index()];
        (slot.open, slot.begun, slot.ends_last, slot.after) = (1, begun, ends_last, 0);
        (self.free, self.taken) = (slot.next_free, self.taken + 1);
        (id, slot)
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) -> RequestId {
        self.slots.push(Slot::default());
        RequestId(NonZeroU32::MIN.saturating_add(self.slots.len() as u32 - 1))
    }

    fn slot(&mut self, id: RequestId) -> &mut Slot {
        &mut self.slots[id.index()]
    }

    pub(crate) fn len(&self) -> usize {
        self.taken
    }

    pub(crate) fn ended(&self) -> usize {
        self.ended
    }

    pub(crate) fn add_piece(&mut self, id: Option<RequestId>) {
        if let Some(id) = id {
            self.slot(id).open += 1;
        }
    }

    pub(crate) fn mark_begun(&mut self, id: Option<RequestId>) {
        id.inspect(|&id| self.slot(id).begun = true);
    }

    pub(crate) fn has_begun(&self, id: RequestId) -> bool {
        self.slots[id.index()].begun
    }

    /// Whether nobody will take its result.
    pub(crate) fn is_detached(&self, id: RequestId) -> bool {
        matches!(self.slots[id.index()].owner, Owner::Gone)
    }

    pub(crate) fn has_detached_flush(&self) -> bool {
        self.has_detached_flush
    }

    /// Settles a piece, if nobody will take the result, and says whether it did.
    pub(crate) fn settle_if_detached(&mut self, id: RequestId) -> bool {
        let is_detached = self.is_detached(id);
        self.settle(Some(id).filter(|_| is_detached), Ok(()));
        is_detached
    }

    /// A fetched word, or the length and tag of a message.
    pub(crate) fn set_value(&mut self, id: RequestId, value: u64, tag: u64) {
        let outcome = &mut self.slot(id).outcome;
        (outcome.value, outcome.tag) = (value, tag);
    }

    pub(crate) fn keep(&mut self, id: RequestId, kept: Kept) {
        debug_assert!(self.slot(id).kept.is_none());
        self.slot(id).kept = Some(Box::new(kept));
    }

    /// Settles one piece, and with the last one ends the request.
    #[inline(always)]
    pub(crate) fn settle(&mut self, id: impl Into<Option<RequestId>>, outcome: Result<()>) {
        let Some(id) = id.into() else { return };
        let mut slot = &mut self.slots[id.index()];
        if let Err(error) = outcome {
            slot.outcome.error.get_or_insert(error);
        }
        slot.open -= 1;
        if slot.open > 0 {
            return;
        }
        self.ended = self.ended.wrapping_add(1);
        if slot.kept.is_some() || trace::is_on!(TRACE) {
            self.let_go(id);
            slot = &mut self.slots[id.index()];
        }
        if slot.ends_last {
            slot.after = self.callbacks.last_owed();
        }
        if !matches!(slot.owner, Owner::Present) {
            self.tell_owner(id);
        }
    }

    /// Settles a piece with success, and [sets the value](Self::set_value) of a request that has none yet.
    /// This is for the loops over records, so it is straight-line code for a request of one piece
    /// whose slot is then free.
    #[inline(always)]
    pub(crate) fn succeed(&mut self, id: RequestId, (value, tag): (u64, u64)) {
        let slot = &mut self.slots[id.index()];
        let is_plain = slot.open == 1
            && slot.kept.is_none()
            && slot.outcome.error.is_none()
            && !trace::is_on!(TRACE);
        let completion = match slot.owner {
            Owner::Hooked(hook) if is_plain => Some(Completion::InOrder(hook)),
            Owner::Marked(hook) if is_plain => Some(Completion::AtOnce(hook)),
            Owner::Gone if is_plain => None,
            _ => return self.succeed_anyhow(id, value, tag),
        };
        slot.open = 0;
        // It has nothing to drop.
        mem::forget(mem::take(&mut slot.owner));
        slot.next_free = self.free.replace(id);
        self.count_free();
        if let Some(completion) = completion {
            self.callbacks.complete(completion, || Outcome { error: None, value, tag });
        }
    }

    #[inline(never)]
    fn succeed_anyhow(&mut self, id: RequestId, value: u64, tag: u64) {
        self.set_value(id, value, tag);
        self.settle(id, Ok(()));
    }

    #[cold]
    #[inline(never)]
    fn let_go(&mut self, id: RequestId) {
        let slot = self.slot(id);
        trace::event!(TRACE, request = ?id, outcome = ?slot.outcome, "request ended");
        if let Some(kept) = slot.kept.take() {
            self.release(id, *kept);
        }
    }

    #[cold]
    fn release(&mut self, id: RequestId, kept: Kept) {
        match kept {
            Kept::Cursor(mut cursor) => {
                let (may_call, error) = (self.may_call(), &mut self.slot(id).outcome.error);
                match error {
                    Some(_) => cursor.discard(),
                    None if may_call => *error = cursor.unpack_rest().err(),
                    None => {}
                }
                self.retire(Some(id), cursor);
            }
            Kept::Memory(release) => {
                release().into_iter().for_each(|it| self.callbacks.discard(it))
            }
        }
    }

    /// Frees the slot of a request that has ended and has no owner to tell.
    #[inline]
    pub(crate) fn free(&mut self, id: RequestId) -> Outcome {
        let slot = &mut self.slots[id.index()];
        debug_assert!(matches!((slot.open, &slot.owner, &slot.kept), (0, Owner::Present, None)));
        // Word by word, as they were stored.
        let Outcome { error, value, tag } = &mut slot.outcome;
        let outcome = Outcome { error: error.take(), value: mem::take(value), tag: mem::take(tag) };
        slot.next_free = self.free.replace(id);
        self.count_free();
        outcome
    }

    #[inline(always)]
    fn count_free(&mut self) {
        self.taken -= 1;
        if self.room.renews(self.slots.len(), || self.taken == 0) {
            self.shrink();
        }
    }

    #[cold]
    #[inline(never)]
    fn shrink(&mut self) {
        (self.slots, self.free) = (Vec::new(), None);
    }

    /// Whether every piece has been settled, whatever callbacks are owed.
    pub(crate) fn is_settled(&self, id: RequestId) -> bool {
        self.slots[id.index()].open == 0
    }

    pub(crate) fn has_ended(&self, id: RequestId) -> bool {
        let slot = &self.slots[id.index()];
        slot.open == 0 && self.callbacks.have_run(slot.after)
    }

    /// The same for a call that blocks. Inside a callback it can't wait for other callbacks.
    #[inline]
    pub(crate) fn ends_wait(&mut self, id: RequestId) -> bool {
        let slot = &mut self.slots[id.index()];
        if slot.open > 0 || self.callbacks.have_run(slot.after) {
            return slot.open == 0;
        }
        let is_inside = self.callbacks.are_running_here() || self.callbacks.are_early_here();
        if is_inside {
            slot.after = 0;
        }
        is_inside
    }

    /// Frees the slot of one that is settled, whatever callbacks are owed.
    pub(crate) fn take_settled(&mut self, id: RequestId) -> Outcome {
        assert!(self.is_settled(id), "a request that was recalled still runs");
        self.free(id)
    }

    /// Frees the slot of one that has ended, unless that is for a call to do: the request has failed, or
    /// waits for callbacks.
    #[inline]
    pub(crate) fn take_if_plain(&mut self, id: RequestId) -> Option<Option<Outcome>> {
        if !self.is_settled(id) {
            return Some(None);
        }
        let is_plain = self.has_ended(id) && self.slot(id).outcome.error.is_none();
        if is_plain { Some(Some(self.free(id))) } else { None }
    }
}
