//! Requests whose data need the program's code, which a thread that only serves peers may not run.

use std::cell::Cell;

use uct_core::View;

use super::{Callback, RequestId, Requests};
use crate::{error::Result, fifo::Fifo, memory::Cursor};

#[derive(Default)]
pub(super) struct Packers {
    /// The thread that is inside only serves peers, and may run none of the program's code.
    in_background: bool,
    /// For that reason a packer wasn't asked.
    has_missed_call: Cell<bool>,
    /// Receives that have all their bytes, but whose packers have yet to take some.
    unpacking: Fifo<(RequestId, Cursor, Result<()>)>,
}

impl Requests {
    #[inline(always)]
    pub(crate) fn may_call(&self) -> bool {
        !self.packers.in_background
    }

    /// The next bytes to send, up to `most`. They are empty at the end, and if they need a packer that may
    /// not be called now.
    #[inline(always)]
    pub(crate) fn next_bytes<'a>(&self, data: &'a mut Cursor, most: usize) -> Result<View<'a>> {
        if self.packers.in_background && data.has_packer() {
            self.packers.has_missed_call.set(true);
        }
        data.peek(most, self.may_call())
    }

    #[inline(always)]
    pub(crate) fn take_missed_call(&mut self) -> bool {
        self.packers.in_background && self.packers.has_missed_call.take()
    }

    pub(crate) fn set_background(&mut self, in_background: bool) {
        self.packers.in_background = in_background;
    }

    /// Drops the cursor of a request, before that is seen to end.
    #[inline(always)]
    pub(crate) fn retire(&mut self, id: Option<RequestId>, cursor: Cursor) {
        if self.packers.in_background && cursor.has_packer() {
            self.retire_later(id, cursor);
        }
    }

    #[cold]
    fn retire_later(&mut self, id: Option<RequestId>, cursor: Cursor) {
        self.callbacks.owe(Callback::Call(Box::new(move || drop(cursor))));
        id.inspect(|&id| self.slot(id).ends_last = true);
    }

    /// Ends a receive of a message. In the background one with a packer stays open, since unpacking may still fail.
    #[inline(always)]
    pub(crate) fn end_receive(&mut self, id: RequestId, cursor: Cursor, outcome: Result<()>) {
        if self.packers.in_background && cursor.has_packer() {
            return self.packers.unpacking.push((id, cursor, outcome));
        }
        drop(cursor);
        self.settle(id, outcome);
    }

    pub(crate) fn has_receives_to_unpack(&self) -> bool {
        !self.packers.unpacking.is_empty()
    }

    /// Ends those that have stayed open.
    pub(crate) fn unpack_receives(&mut self) {
        while let Some((id, mut cursor, outcome)) = self.packers.unpacking.pop() {
            let unpacked = cursor.unpack_rest();
            self.end_receive(id, cursor, outcome.and(unpacked));
        }
    }
}
