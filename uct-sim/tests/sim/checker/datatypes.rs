//! Buffers that are lists of pieces or are packed by callbacks, and the raw calls that take them or a hook.
#![expect(unsafe_code, reason = "datatypes have only raw calls")]

use std::{ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use ucp_core::{
    Error, Receiving, Tags, Worker,
    raw::{Completion, Hook, Memory, Outcome, Packer, Receipt, Ticket},
};

use super::{
    layout::POISON,
    program::{Shape, Telling},
};

/// Copies whole elements, and holds the core to asking for them in order.
struct Elements {
    start: *mut u8,
    len: usize,
    element: usize,
    offset: usize,
}

// SAFETY: the simulator has one thread.
unsafe impl Send for Elements {}

impl Elements {
    fn next(&mut self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset == self.offset && offset + len <= self.len, "packed out of order");
        self.offset += len;
        self.start.wrapping_add(offset)
    }
}

impl Packer for Elements {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> usize {
        let len = Some(self.element.min(self.len - offset)).filter(|&len| len <= into.len());
        let len = len.unwrap_or(0);
        // SAFETY: the promise made to `Shape::memory`; `next` checks the bounds.
        unsafe { self.next(offset, len).copy_to(into.as_mut_ptr(), len) };
        len
    }

    fn unpack(&mut self, offset: usize, bytes: uct_core::View<'_>) -> Result<(), i32> {
        // SAFETY: as above.
        unsafe { self.next(offset, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}

impl Shape {
    /// Where each piece of the data lies in a buffer. They run backwards, so that none leads to the next.
    fn pieces(self, len: usize) -> impl Iterator<Item = Range<usize>> {
        let count = if let Self::Pieces(count) = self { count } else { 1 };
        (0..count).rev().map(move |nth| len * nth / count..len * (nth + 1) / count)
    }

    /// Lays data out in their buffer.
    pub(super) fn scatter(self, buffer: &mut [u8]) {
        let data = buffer.to_vec();
        self.pieces(data.len()).flatten().zip(data).for_each(|(at, byte)| buffer[at] = byte);
    }

    /// Puts them back in order.
    pub(super) fn gather(self, buffer: &mut [u8]) {
        let data: Vec<_> = self.pieces(buffer.len()).flatten().map(|at| buffer[at]).collect();
        buffer.copy_from_slice(&data);
    }

    /// # Safety
    ///
    /// The buffer stays where it is, unreferenced, until the operation has ended or its worker is gone.
    pub(super) unsafe fn memory(self, buffer: &mut Vec<u8>, is_source: bool) -> Memory {
        let (start, len) = (buffer.as_mut_ptr(), buffer.len());
        if let Self::Packed(element) = self {
            let packer = Box::new(Elements { start, len, element, offset: 0 });
            return if is_source { Memory::packing(packer) } else { Memory::unpacking(packer) };
        }
        let start = start.expose_provenance();
        let pieces = self.pieces(len).map(move |it| ((start + it.start) as *const u8, it.len()));
        // SAFETY: the caller's promise.
        unsafe { Memory::pieces(len, pieces) }
    }
}

type Then = Box<dyn FnOnce(Outcome) + Send>;

/// Where a hook leaves its outcome.
pub(super) type Slot = Arc<Mutex<Option<Outcome>>>;

/// The pointer is the hook's argument, which whoever takes the hook back frees.
fn new_hook(then: Then) -> (Hook, *mut Then) {
    unsafe fn run(then: *mut (), outcome: Outcome) -> bool {
        // SAFETY: it is the box that was leaked below, and a hook is called once.
        (unsafe { Box::from_raw(then.cast::<Then>()) })(outcome);
        true
    }
    let then = Box::into_raw(Box::new(then));
    // SAFETY: each hook has a box of its own.
    (unsafe { Hook::new(run, then.cast()) }, then)
}

/// Has `then` hear of the end of a new ticket of this worker's.
pub(super) fn hook(worker: &Worker, ticket: &Ticket, then: Then) -> (Hook, *mut Then) {
    let hooked = new_hook(then);
    // SAFETY: the ticket is new.
    unsafe { worker.raw().hook(ticket, hooked.0) };
    hooked
}

fn filling(slot: &Slot) -> Then {
    let slot = slot.clone();
    Box::new(move |outcome| *slot.lock() = Some(outcome))
}

/// An operation that runs with a hook, and that hook's argument.
pub(super) type Hooked = (Ticket, Hook, usize);

/// Gives `start` a hook that fills the slot. It keeps that only if it returns a ticket.
pub(super) fn start_hooked(
    (telling, slot): (Telling, &Slot),
    start: impl FnOnce(Completion) -> Option<Ticket>,
) -> Option<Hooked> {
    let (hook, then) = new_hook(filling(slot));
    let ticket = start(match telling {
        Telling::InOrder => Completion::InOrder(hook),
        Telling::AtOnce => Completion::AtOnce(hook),
    });
    if ticket.is_none() {
        // SAFETY: nobody has the hook.
        drop(unsafe { Box::from_raw(then) });
    }
    Some((ticket?, hook, then.expose_provenance()))
}

/// A receive, or a read of a stream.
pub(super) enum Running {
    Owned(Receiving),
    Typed { buffer: Vec<u8>, shape: Shape, outcome: Slot, hooked: Option<Hooked> },
}

/// How one has ended. The buffer is in order, and may have been cut.
pub(super) struct Filled {
    pub(super) error: Option<Error>,
    pub(super) tag: u64,
    pub(super) len: usize,
    pub(super) buffer: Vec<u8>,
}

impl Filled {
    pub(super) fn new(result: ucp_core::Result<(u64, usize)>, buffer: Vec<u8>) -> Self {
        let (tag, len) = result.clone().unwrap_or_default();
        Self { error: result.err(), tag, len, buffer }
    }
}

impl Running {
    /// Has `start` begin one on `room` bytes of poison.
    pub(super) fn typed(
        worker: &Worker,
        (shape, room): (Shape, usize),
        start: impl FnOnce(Memory) -> Receipt,
    ) -> Self {
        let (mut buffer, outcome) = (vec![POISON; room], Slot::default());
        let note = filling(&outcome);
        // SAFETY: the observer keeps this value until it has ended, or else longer than the worker.
        let hooked = match start(unsafe { shape.memory(&mut buffer, false) }) {
            Receipt::Ended(ended) => {
                note(ended);
                None
            }
            Receipt::Running(ticket) => {
                let (hook, then) = hook(worker, &ticket, note);
                Some((ticket, hook, then.expose_provenance()))
            }
        };
        Self::Typed { buffer, shape, outcome, hooked }
    }

    /// A receive by the call that C tries first, unless that declines.
    pub(super) fn now(worker: &Worker, tags: Tags, room: usize, telling: Telling) -> Option<Self> {
        let (mut buffer, outcome) = (vec![POISON; room], Slot::default());
        let hooked = start_hooked((telling, &outcome), |completion| {
            // SAFETY: as in `typed`.
            match unsafe { worker.raw().receive_now(tags, buffer.as_mut_ptr(), room, completion) }?
            {
                Receipt::Running(ticket) => return Some(ticket),
                Receipt::Ended(ended) => *outcome.lock() = Some(ended),
            }
            None
        });
        let has_begun = hooked.is_some() || outcome.lock().is_some();
        has_begun.then(|| Self::Typed { buffer, shape: Shape::Pieces(1), outcome, hooked })
    }

    pub(super) fn has_ended(&mut self) -> bool {
        match self {
            Self::Owned(receiving) => receiving.has_ended(),
            Self::Typed { outcome, .. } => outcome.lock().is_some(),
        }
    }

    /// Ends it, if it has taken nothing. `worker` is its own, unless that has been dropped.
    pub(super) fn cancel(&mut self, worker: Option<&Worker>) {
        match (self.has_ended(), self, worker) {
            (false, Self::Owned(receiving), _) => _ = receiving.cancel(),
            (false, Self::Typed { hooked: Some((ticket, hook, then)), .. }, Some(worker)) => {
                // SAFETY: its hook hasn't run. After a cancel that never does, so its box is free.
                unsafe {
                    if let Some(outcome) = worker.raw().cancel(ticket, Some(*hook)) {
                        Box::from_raw(*then as *mut Then)(outcome);
                    }
                }
            }
            _ => {}
        }
    }

    /// It has ended.
    pub(super) fn into_filled(self) -> Filled {
        match self {
            Self::Owned(mut receiving) => match receiving.wait(Duration::ZERO) {
                Ok((it, buffer)) => Filled::new(Ok((it.tag, it.len)), buffer.into_vec()),
                Err(error) => Filled::new(Err(error), receiving.into_buffer().unwrap().into_vec()),
            },
            Self::Typed { mut buffer, shape, outcome, .. } => {
                let Outcome { error, value, tag, .. } = outcome.lock().take().unwrap();
                shape.gather(&mut buffer);
                Filled { error, tag, len: value as usize, buffer }
            }
        }
    }
}
