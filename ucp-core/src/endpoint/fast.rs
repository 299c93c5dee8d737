//! The fast paths, as an endpoint's operations try them: direct, and then express. Each does nothing
//! unless it can do everything, and leaves errors to the queue.

use uct_core::{Atomic, Rights, View, ViewMut, Width};

use super::Endpoint;
use crate::{
    AtomicOp, RemoteKey, Result, Signal,
    atomic::Update,
    engine::{Action, Data, Op, Started},
    gate::order_direct_path,
    memory::Local,
    wire::{Command, Label},
};

impl Endpoint {
    #[inline(always)]
    pub(super) fn put_directly(&self, data: View<'_>, key: &RemoteKey, offset: usize) -> bool {
        self.gate.admits(key.direct.put) && self.gate.put(data, &key.mapping, offset).is_some()
    }

    /// After `false` the data may have been put, if the flag's region went just then.
    #[inline]
    pub(super) fn signal_directly(
        &self,
        data: View<'_>,
        key: &RemoteKey,
        offset: usize,
        signal: &Signal<'_>,
    ) -> bool {
        let Signal { key: flag, offset: at, update } = *signal;
        let pass = if let Update::Set(_) = update { flag.direct.put } else { flag.direct.atomic };
        if !(self.gate.admits(pass)
            && flag.mapping.is_live()
            && flag.facts.contains_word(at, Width::U64)
            && self.put_directly(data, key, offset))
        {
            return false;
        }
        order_direct_path();
        match update {
            Update::Set(word) => self.gate.put(word[..].into(), &flag.mapping, at),
            Update::Add(value) => {
                self.gate.atomic(AtomicOp::Add(value).untyped(), &flag.mapping, at)
            }
        }
        .is_some()
    }

    /// The commonest case of `put_express`, in a form that makes no call and so saves no registers.
    #[inline(always)]
    pub(super) fn put_word_in_burst(&self, data: View<'_>, key: &RemoteKey, offset: usize) -> bool {
        if data.len() != 8 || !key.facts.contains(offset, 8) {
            return false;
        }
        let Some(mut engine) = self.worker.enter_for_burst() else { return false };
        engine.hold_in_burst(self.conn, key.express.put, key.facts.region, offset, data)
    }

    #[inline(never)]
    pub(super) fn put_express(&self, data: View<'_>, key: &RemoteKey, offset: usize) -> bool {
        if data.is_empty() || !key.facts.contains(offset, data.len()) {
            return false;
        }
        let Some(mut engine) = self.worker.enter_if_free() else { return false };
        engine.put_express(self.conn, key.express.put, key.facts.region, offset, data)
    }

    /// The express path of a key that devices serve.
    #[inline(never)]
    pub(super) fn put_on_rail(&self, data: View<'_>, key: &RemoteKey, offset: usize) -> bool {
        key.key.has_devices()
            && !key.key.is_mapped()
            && key.facts.rights.contains(Rights::WRITE)
            && !data.is_empty()
            && key.facts.contains(offset, data.len())
            && self.worker.enter_if_free().is_some_and(|mut engine| {
                engine.put_on_busy_rail(self.conn, &key.key, offset, data)
            })
    }

    #[inline(always)]
    pub(super) fn atomic_at_once(&self, atomic: Atomic, key: &RemoteKey, offset: usize) -> bool {
        match self.gate.admits(key.direct.atomic) {
            true => self.gate.atomic(atomic, &key.mapping, offset).is_some(),
            false => self.atomic_express(atomic, key, offset),
        }
    }

    #[inline(never)]
    fn atomic_express(&self, atomic: Atomic, key: &RemoteKey, offset: usize) -> bool {
        let command = Command::Atomic { region: key.facts.region, offset, atomic, fetch: false };
        key.facts.contains_word(offset, atomic.width)
            && self.worker.enter_if_free().is_some_and(|mut engine| {
                engine.post_express(
                    self.conn,
                    key.express.atomic,
                    command,
                    command.operands().view(),
                )
            })
    }

    /// Sends a message that has a header or data, but not both.
    #[inline(never)]
    pub(super) fn send_express(&self, id: u16, header: &[u8], data: View<'_>) -> bool {
        let payload = if header.is_empty() { data } else { header.into() };
        let label =
            Label { handler: Some(id), header_len: header.len() as u16, len: payload.len() };
        (header.is_empty() || data.is_empty())
            && self
                .worker
                .enter_if_free()
                .is_some_and(|mut engine| engine.message_express(self.conn, label, payload))
    }

    /// Sends a message with no data, unless it would have to wait. With `push`, no transport holds it
    /// back. Public for `ucp-capi` only.
    #[doc(hidden)]
    #[inline(always)]
    pub fn send_header_if_express(&self, id: u16, header: &[u8], push: bool) -> bool {
        let label = Label { handler: Some(id), header_len: header.len() as u16, len: header.len() };
        header.len() <= Self::MAX_HEADER_LEN
            && self.worker.enter_if_free().is_some_and(|mut engine| {
                let sent = engine.message_express(self.conn, label, header.into());
                if sent && push {
                    engine.push_express(self.conn);
                }
                sent
            })
    }

    #[inline(always)]
    pub(super) fn get_directly(&self, into: ViewMut<'_>, key: &RemoteKey, offset: usize) -> bool {
        self.gate.admits(key.direct.get) && self.gate.get(into, &key.mapping, offset).is_some()
    }

    #[inline(always)]
    pub(super) fn fetch_directly(
        &self,
        atomic: Atomic,
        key: &RemoteKey,
        offset: usize,
    ) -> Option<u64> {
        if self.gate.admits(key.direct.atomic) {
            self.gate.fetch(atomic, &key.mapping, offset)
        } else {
            None
        }
    }

    /// Posts a get that couldn't go directly.
    #[inline(never)]
    pub(super) fn post_get(&self, into: Local, key: &RemoteKey, offset: usize) -> Result<Started> {
        let len = into.memory().len();
        let command = Command::Get { region: key.facts.region, offset, len };
        if len > 0
            && key.facts.contains(offset, len)
            && let Some(started) = self.request_express(key.express.get, command, Some(into))
        {
            return Ok(started);
        }
        self.post((Op::on_region(Action::Get, Data::Local(into), key, offset), None))
    }

    /// Posts a fetch that couldn't go directly.
    #[inline(never)]
    pub(super) fn post_fetch(
        &self,
        atomic: Atomic,
        into: Option<Local>,
        key: &RemoteKey,
        offset: usize,
    ) -> Result<Started> {
        let command = Command::Atomic { region: key.facts.region, offset, atomic, fetch: true };
        if key.facts.contains_word(offset, atomic.width)
            && let Some(started) = self.request_express(key.express.atomic, command, into)
        {
            return Ok(started);
        }
        let (action, into) =
            (Action::Atomic { atomic, fetch: true }, into.map_or(Data::None, Data::Local));
        self.post((Op::on_region(action, into, key, offset), None))
    }

    #[inline(always)]
    fn request_express(&self, pass: u64, command: Command, into: Option<Local>) -> Option<Started> {
        self.worker.enter_if_free()?.request_express(self.conn, pass, command, into)
    }
}
