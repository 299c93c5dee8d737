//! Public messages at their target: put together from pieces, queued for their handlers, and paid
//! for with credit, so that a sender can't fill a worker that is slow to handle them.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, OnceLock},
};

use uct_core::{Table, View, ViewMut};

use super::{Engine, op::SpareVecs, target::Origin};
use crate::{
    Endpoint, Message,
    wire::{self, Label, MAX_HEADER, MESSAGE_WINDOW, Refusal},
};

pub(crate) type Handler = Box<dyn FnMut(&mut Message<'_>) + Send>;

/// The most that a message's storage runs ahead of its bytes, so that a length alone claims little.
const GROWTH_STEP: usize = 256 << 10;

pub(super) struct Inbox {
    /// `None` inside while the handler is running.
    handlers: Table<u16, Option<Handler>>,
    arrived: VecDeque<Arrival>,
    spare: SpareVecs,
    max_message: usize,
}

/// A whole message.
pub(crate) struct Arrival {
    pub(crate) id: u16,
    pub(crate) header: Vec<u8>,
    pub(crate) data: Vec<u8>,
    pub(crate) sender: Arc<Sender>,
    cost: u64,
}

/// Who is at the other end of an incoming connection.
pub(crate) struct Sender {
    pub(crate) address: Vec<u8>,
    pub(crate) endpoint: OnceLock<Endpoint>,
    origin: Origin,
}

/// The public messages of one incoming connection.
#[derive(Default)]
pub(super) struct Mailbox {
    sender: Option<Arc<Sender>>,
    partial: Option<Partial>,
    /// The cost of the messages begun, of those handled, and of those the sender knows are.
    charged: u64,
    handled: u64,
    credited: u64,
}

struct Partial {
    label: Label,
    header: Vec<u8>,
    data: Vec<u8>,
    /// How much of `data` has arrived. Past that it may hold zeros, ready for the next part.
    received: usize,
}

impl Inbox {
    pub(super) fn new(max_message: usize) -> Self {
        Self {
            handlers: Table::default(),
            arrived: VecDeque::new(),
            spare: SpareVecs::default(),
            max_message,
        }
    }

    #[inline]
    pub(super) fn arrivals(&self) -> usize {
        self.arrived.len()
    }
}

impl Mailbox {
    pub(super) fn receive(
        &mut self,
        origin: Origin,
        label: Label,
        payload: View<'_>,
        inbox: &mut Inbox,
    ) -> Result<(), Refusal> {
        let is_header = label.len == label.header_len.into();
        if let (None, Some(id), Some(sender)) = (&self.partial, label.handler, &self.sender)
            && payload.len() == label.len
            && (is_header || label.header_len == 0)
        {
            // A message in one piece needs no putting together.
            self.admit(label, inbox)?;
            let (mut header, mut data) = (inbox.spare.take(), Vec::new());
            header.try_reserve(label.len).map_err(|_| Refusal::NoMemory)?;
            payload.append_to(&mut header);
            if !is_header {
                mem::swap(&mut header, &mut data);
            }
            let (sender, cost) = (sender.clone(), wire::message_cost(label.len));
            self.charged = self.charged.saturating_add(cost);
            inbox.arrived.push_back(Arrival { id, header, data, sender, cost });
            return Ok(());
        }
        let partial = self.partial(label, payload.len(), inbox)?;
        if partial.header.len() < label.header_len.into() {
            payload.append_to(&mut partial.header);
        } else {
            partial.data.truncate(partial.received);
            partial.data.try_reserve(payload.len()).map_err(|_| Refusal::NoMemory)?;
            payload.append_to(&mut partial.data);
            partial.received += payload.len();
        }
        self.deliver_if_whole(origin, inbox);
        Ok(())
    }

    /// As `receive`, for up to `len` bytes that `fill` writes. It isn't called after a refusal.
    pub(super) fn receive_part(
        &mut self,
        origin: Origin,
        label: Label,
        len: usize,
        fill: &mut dyn FnMut(ViewMut<'_>) -> usize,
        inbox: &mut Inbox,
    ) -> Result<(), Refusal> {
        let partial = self.partial(label, len, inbox)?;
        let in_header = partial.header.len() < label.header_len.into();
        let (start, bytes) = match in_header {
            true => (partial.header.len(), &mut partial.header),
            false => (partial.received, &mut partial.data),
        };
        let end = start + len.min(GROWTH_STEP);
        if let Some(more) = end.checked_sub(bytes.len()) {
            bytes.try_reserve(more).map_err(|_| Refusal::NoMemory)?;
            bytes.resize(end, 0);
        }
        let filled = fill((&mut bytes[start..end]).into());
        if in_header {
            bytes.truncate(start + filled);
        } else {
            partial.received += filled;
        }
        self.deliver_if_whole(origin, inbox);
        Ok(())
    }

    /// The message that `len` more bytes belong to. No piece holds both header and data.
    fn partial(
        &mut self,
        label: Label,
        len: usize,
        inbox: &mut Inbox,
    ) -> Result<&mut Partial, Refusal> {
        let header_len = usize::from(label.header_len);
        let partial = match self.partial.take() {
            Some(partial) => partial,
            None => self.begin(label, inbox)?,
        };
        let room = match header_len.checked_sub(partial.header.len()) {
            _ if partial.label != label => return Err(Refusal::Nonsense),
            Some(room @ 1..) => room,
            _ => label.len - header_len - partial.received,
        };
        if len <= room { Ok(self.partial.insert(partial)) } else { Err(Refusal::Nonsense) }
    }

    /// Checks the label of a message's first piece.
    #[inline(always)]
    fn admit(&self, label: Label, inbox: &Inbox) -> Result<(), Refusal> {
        let header_len = usize::from(label.header_len);
        let allowed = match (label.handler, &self.sender) {
            (None, None) => label.len <= u16::MAX.into(),
            (Some(id), Some(_)) if inbox.handlers.get(id).is_none() => {
                return Err(Refusal::NoHandler);
            }
            (Some(_), Some(_)) => {
                label.len <= inbox.max_message && self.charged - self.handled < MESSAGE_WINDOW
            }
            _ => false,
        };
        if !allowed || header_len > label.len.min(MAX_HEADER) {
            return Err(Refusal::Nonsense);
        }
        Ok(())
    }

    fn begin(&mut self, label: Label, inbox: &mut Inbox) -> Result<Partial, Refusal> {
        self.admit(label, inbox)?;
        let header_len = usize::from(label.header_len);
        if label.handler.is_some() {
            self.charged = self.charged.saturating_add(wire::message_cost(label.len));
        }
        let mut storage = |len: usize| if len == 0 { Vec::new() } else { inbox.spare.take() };
        Ok(Partial {
            label,
            header: storage(header_len),
            data: storage(label.len - header_len),
            received: 0,
        })
    }

    fn deliver_if_whole(&mut self, origin: Origin, inbox: &mut Inbox) {
        let is_whole =
            |partial: &mut Partial| partial.header.len() + partial.received == partial.label.len;
        let Some(Partial { label, header, data, .. }) = self.partial.take_if(is_whole) else {
            return;
        };
        match (label.handler, &self.sender) {
            (Some(id), Some(sender)) => {
                let (sender, cost) = (sender.clone(), wire::message_cost(label.len));
                inbox.arrived.push_back(Arrival { id, header, data, sender, cost });
            }
            _ => {
                self.sender =
                    Some(Arc::new(Sender { address: data, endpoint: OnceLock::new(), origin }))
            }
        }
    }

    /// The total to tell the sender, once that is worth a message.
    #[inline]
    pub(super) fn credit_due(&self) -> Option<u64> {
        (self.handled - self.credited >= MESSAGE_WINDOW / 4).then_some(self.handled)
    }

    pub(super) fn credit_sent(&mut self) {
        self.credited = self.handled;
    }

    pub(super) fn holds_handles(&self) -> bool {
        self.sender.is_some()
    }
}

impl Engine {
    /// Sets or removes a handler.
    pub(crate) fn set_handler(&mut self, id: u16, handler: Option<Handler>) -> Option<Handler> {
        let replaced = self.inbox.handlers.remove(id).flatten();
        if handler.is_some() {
            self.inbox.handlers.insert(id, handler);
        }
        replaced
    }

    /// The oldest message, and its handler unless that has been removed since.
    pub(crate) fn next_arrival(&mut self) -> Option<(Arrival, Option<Handler>)> {
        let arrival = self.inbox.arrived.pop_front()?;
        let handler = self.inbox.handlers.get_mut(arrival.id).and_then(Option::take);
        Some((arrival, handler))
    }

    /// Takes back what `next_arrival` gave, but for what must be dropped outside the engine.
    pub(crate) fn handled(&mut self, arrival: &mut Arrival, handler: &mut Option<Handler>) {
        if let Some(slot @ None) = self.inbox.handlers.get_mut(arrival.id) {
            *slot = handler.take();
        }
        self.inbox.spare.give(mem::take(&mut arrival.data));
        self.inbox.spare.give(mem::take(&mut arrival.header));
        self.target.credit(arrival.sender.origin, |mailbox| {
            // The connection may have been lost since, and its id given to another.
            if mailbox.sender.as_ref().is_some_and(|sender| Arc::ptr_eq(sender, &arrival.sender)) {
                mailbox.handled += arrival.cost;
            }
            mailbox.credit_due().is_some()
        });
    }
}
