//! An operation, from its call until all of it has gone out.

use std::{borrow::Cow, sync::Arc};

use uct_core::{Atomic, Rights, View};

use crate::{
    RemoteKey, Result,
    context::ContextId,
    key::Key,
    memory::Local,
    wire::{Label, RegionId},
};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Put,
    /// The packed puts of a burst.
    Puts {
        region: RegionId,
    },
    Get,
    Atomic {
        atomic: Atomic,
        fetch: bool,
    },
    /// Bytes of a public message; `opens` for its first ones.
    Message {
        label: Label,
        opens: bool,
    },
}

/// The caller's side of an operation.
pub(crate) enum Data<'a> {
    /// An atomic with nothing to fetch, or whose result is its request's value.
    None,
    /// Valid during the call, so copied if the operation has to queue.
    Transient(View<'a>),
    Copied(Vec<u8>),
    Local(Local),
}

pub(crate) struct Op<'a> {
    pub(super) action: Action,
    pub(super) data: Data<'a>,
    /// `None` for a public message, and for a burst.
    key: Option<Cow<'a, Arc<Key>>>,
    pub(super) offset: usize,
    /// The bytes that have gone out.
    pub(super) sent: usize,
    /// A fence stands before it, and hasn't become the endpoint's barrier yet.
    pub(super) fenced: bool,
    /// The flag of a put-with-signal: someone is waiting for it, so nothing holds it back.
    pub(super) signal: bool,
}

impl<'a> Op<'a> {
    #[inline]
    pub(crate) fn on_region(
        action: Action,
        data: Data<'a>,
        key: &'a RemoteKey,
        offset: usize,
    ) -> Self {
        let key = Some(Cow::Borrowed(&key.key));
        Self { action, data, key, offset, sent: 0, fenced: false, signal: false }
    }

    #[inline]
    pub(crate) fn message(label: Label, opens: bool, data: Data<'a>) -> Self {
        Self::keyless(Action::Message { label, opens }, data)
    }

    pub(super) fn puts(region: RegionId, packed: Data<'a>) -> Self {
        Self::keyless(Action::Puts { region }, packed)
    }

    #[inline]
    fn keyless(action: Action, data: Data<'a>) -> Self {
        Self { action, data, key: None, offset: 0, sent: 0, fenced: false, signal: false }
    }

    pub(crate) fn into_signal(self) -> Self {
        Self { fenced: true, signal: true, ..self }
    }

    #[inline]
    pub(super) fn key(&self) -> Option<&Key> {
        self.key.as_ref().map(|key| &***key)
    }

    /// All the bytes to send, or to fill.
    #[inline]
    pub(super) fn bytes(&self) -> View<'_> {
        match &self.data {
            Data::None => View::EMPTY,
            Data::Transient(view) => *view,
            Data::Copied(bytes) => bytes.as_slice().into(),
            Data::Local(local) => local.memory().view(),
        }
    }

    #[inline]
    pub(super) fn unsent(&self) -> usize {
        self.bytes().len() - self.sent
    }

    /// The next `max_len` bytes of memory that the request keeps valid.
    #[inline]
    pub(super) fn local(&self, max_len: usize) -> Option<Local> {
        match self.data {
            Data::Local(local) => Some(local.chunk(self.sent, max_len)),
            _ => None,
        }
    }

    /// Has the rest go through the transport's buffers.
    pub(super) fn stop_lending(&mut self) {
        if let Data::Local(local) = &mut self.data {
            local.stop_lending();
        }
    }

    /// Whether it is a put or get of no bytes.
    #[inline]
    pub(super) fn is_void(&self) -> bool {
        matches!(self.action, Action::Put | Action::Get) && self.bytes().is_empty()
    }

    /// Checks it against its key, for an endpoint to `peer`.
    #[inline]
    pub(super) fn check(&self, peer: ContextId) -> Result<()> {
        let Some(key) = self.key() else { return Ok(()) };
        let (right, len) = match self.action {
            Action::Get => (Rights::READ, self.bytes().len()),
            Action::Atomic { atomic, .. } => (Rights::ATOMIC, atomic.width.bytes()),
            _ => (Rights::WRITE, self.bytes().len()),
        };
        key.check(peer, right, self.offset, len)?;
        match self.action {
            Action::Atomic { atomic, .. } => key.facts.check_alignment(self.offset, atomic.width),
            _ if self.signal => key.facts.check_alignment(self.offset, uct_core::Width::U64),
            _ => Ok(()),
        }
    }

    /// The same operation, borrowing nothing from its call.
    pub(super) fn into_queued(self, spare: &mut SpareVecs) -> Op<'static> {
        let Self { action, data, key, offset, sent, fenced, signal } = self;
        let data = match data {
            Data::None => Data::None,
            Data::Transient(view) => {
                let mut bytes = spare.take();
                view.append_to(&mut bytes);
                Data::Copied(bytes)
            }
            Data::Copied(bytes) => Data::Copied(bytes),
            Data::Local(local) => Data::Local(local),
        };
        let key = key.map(|key| Cow::Owned(key.into_owned()));
        Op { action, data, key, offset, sent, fenced, signal }
    }
}

/// Small vectors kept for reuse, so that steady traffic allocates nothing.
#[derive(Default)]
pub(super) struct SpareVecs {
    vecs: Vec<Vec<u8>>,
    bytes: usize,
}

impl SpareVecs {
    const MAX_BYTES: usize = 2 << 20;
    /// What an entry costs apart from its bytes.
    const OVERHEAD: usize = 64;

    pub(super) fn take(&mut self) -> Vec<u8> {
        let Some(bytes) = self.vecs.pop() else { return Vec::new() };
        self.bytes -= bytes.capacity() + Self::OVERHEAD;
        bytes
    }

    pub(super) fn give(&mut self, mut bytes: Vec<u8>) {
        let total = self.bytes + bytes.capacity() + Self::OVERHEAD;
        if bytes.capacity() > 0 && total <= Self::MAX_BYTES {
            bytes.clear();
            self.vecs.push(bytes);
            self.bytes = total;
        }
    }
}
