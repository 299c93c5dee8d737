//! What a thread that only serves peers leaves for the program's next poll.
//!
//! It may call no packer. And it ends no receive: the program would see that one end, or the next end within
//! its call, before it had heard of earlier messages.

use std::cell::Cell;

use uct_core::View;

use super::{Callback, RequestId, Requests};
use crate::{error::Result, fifo::Fifo, idle_capacity::IdleCapacity, memory::Cursor};

#[derive(Default)]
pub(super) struct Background {
    /// The thread that is inside only serves peers, and may run none of the program's code.
    is_on: bool,
    /// For that reason a packer wasn't asked.
    has_missed_call: Cell<bool>,
    /// Receives that have all their bytes, oldest first. Their packers have yet to take some.
    held: Fifo<(RequestId, Cursor, Result<()>)>,
    room: IdleCapacity,
    /// The next to have its bytes joins those.
    holds: bool,
    /// How many times some have been released, and the number of the last callback that was owed then.
    releases: u64,
    last_released: u64,
}

/// When the program hears that a receive has ended.
#[derive(Clone, Copy, Default)]
pub(crate) struct Ending {
    /// The release that it waits for, or zero.
    release: u64,
    callback: u64,
}

impl Requests {
    pub(crate) fn may_call(&self) -> bool {
        !self.background.is_on
    }

    /// The next bytes to send, up to `most`. They are empty at the end, and if they need a packer that may
    /// not be called now.
    #[inline]
    pub(crate) fn next_bytes<'a>(&self, data: &'a mut Cursor, most: usize) -> Result<View<'a>> {
        if self.background.is_on && data.has_packer() {
            self.background.has_missed_call.set(true);
        }
        data.peek(most, self.may_call())
    }

    pub(crate) fn take_missed_call(&mut self) -> bool {
        self.background.is_on && self.background.has_missed_call.take()
    }

    pub(crate) fn set_background(&mut self, is_on: bool) {
        (self.background.is_on, self.background.holds) = (is_on, is_on || self.has_held_receives());
    }

    /// Drops the cursor of a request, before that is seen to end.
    pub(crate) fn retire(&mut self, id: Option<RequestId>, cursor: Cursor) {
        if self.background.is_on && cursor.has_packer() {
            self.retire_later(id, cursor);
        }
    }

    #[cold]
    fn retire_later(&mut self, id: Option<RequestId>, cursor: Cursor) {
        self.callbacks.owe(Callback::Drop(Box::new(move || drop(cursor))));
        id.inspect(|&id| self.slot(id).ends_last = true);
    }

    /// Whether a receive that has all its bytes stays open.
    pub(crate) fn holds_receives(&self) -> bool {
        self.background.holds
    }

    /// Whether one that ended within its call could overtake another.
    pub(crate) fn is_behind(&mut self) -> bool {
        self.holds_receives() || !self.callbacks.have_begun(self.callbacks.last_owed())
    }

    /// That of the receive that was given to [`end_receive`](Self::end_receive) last.
    pub(crate) fn last_ending(&self) -> Ending {
        let release = if self.holds_receives() { self.background.releases + 1 } else { 0 };
        Ending { release, callback: self.callbacks.last_owed() }
    }

    pub(crate) fn has_told_of(&mut self, Ending { release, callback }: Ending) -> bool {
        let callback = if release == 0 { callback } else { self.background.last_released };
        release <= self.background.releases && self.callbacks.have_begun(callback)
    }

    /// Has receives stay open until they are [released](Self::release_receives).
    pub(crate) fn hold_receives(&mut self) {
        self.background.holds = true;
    }

    #[inline(always)]
    pub(crate) fn end_receive(&mut self, id: RequestId, cursor: Cursor, outcome: Result<()>) {
        if self.holds_receives() {
            self.mark_begun(Some(id));
            return self.background.held.push((id, cursor, outcome));
        }
        drop(cursor);
        self.settle(id, outcome);
    }

    pub(crate) fn has_held_receives(&self) -> bool {
        !self.background.held.is_empty()
    }

    /// Ends those that have stayed open: in the program's poll, or for a call that can't leave them to that.
    #[inline]
    pub(crate) fn release_receives(&mut self) {
        if !self.holds_receives() {
            return;
        }
        while let Some((id, mut cursor, outcome)) = self.background.held.pop() {
            let unpacked = cursor.unpack_rest();
            drop(cursor);
            self.settle(id, outcome.and(unpacked));
        }
        self.background.holds = self.background.is_on;
        self.background.releases += 1;
        self.background.last_released = self.callbacks.last_owed();
        self.background.held.give_back_room(&mut self.background.room);
    }
}
