//! Tag matching: receives that wait for messages, and messages that wait for receives.
//!
//! Each is a queue in order of arrival, and most programs match its oldest entry. Entries that a search
//! passes over move to an index, so a match costs the same at any depth, while receives use at most
//! 8 masks. So does a cancel.

mod chains;
mod messages;
mod receives;
mod unexpected;

use uct_core::{Pinned, View, ViewMut};

use self::{messages::Messages, receives::Receives};
pub(crate) use self::{
    receives::Posted,
    unexpected::{Contents, Unexpected},
};
use super::{InPlace, Receive, Store, credit::cost};
use crate::{ids::PeerId, memory::Local, request::RequestId};

/// What a receive has found among the stored messages.
#[derive(Clone, Copy)]
pub(crate) enum Stored {
    Nothing,
    Copied {
        tag: u64,
        len: usize,
    },
    /// One that it has left in its place.
    NeedsRequest,
}

#[derive(Default)]
pub(crate) struct Matcher {
    posted: Receives,
    unexpected: Messages,
}

impl Matcher {
    /// How many receives, and how many messages, are waiting.
    pub(crate) fn depths(&self) -> (usize, usize) {
        (self.posted.len(), self.unexpected.len())
    }

    pub(crate) fn post(&mut self, posted: Posted) {
        self.posted.push(posted);
    }

    /// Takes the oldest receive that a message matches.
    #[inline]
    pub(crate) fn take_receive(&mut self, tag: u64) -> Option<Receive> {
        self.posted.take(tag)
    }

    /// The same, if that is the first in its queue and takes `len` bytes with one copy. It may decline.
    #[inline]
    pub(super) fn take_plain_receive(
        &mut self,
        tag: u64,
        len: usize,
    ) -> Option<(RequestId, Local)> {
        let first = self.posted.take_first(tag, |it| it.cursor.is_plain_for(len))?;
        Some((first.request, first.cursor.into_local()))
    }

    /// Takes back a receive that hasn't been matched.
    pub(crate) fn cancel(&mut self, request: RequestId) -> Option<Receive> {
        self.posted.cancel(request)
    }

    /// Drops the messages, whose pins would keep a transport's memory mapped, and gives up the receives.
    pub(crate) fn shut_down(&mut self) -> impl Iterator<Item = Receive> + use<> {
        self.unexpected = Messages::default();
        self.posted.take_all()
    }

    pub(super) fn keep(&mut self, message: Unexpected, store: &mut Store) {
        store.add(message.contents.cost());
        self.unexpected.push(message);
    }

    /// The data stay where they are, if `pin` can keep them there.
    #[inline]
    pub(crate) fn keep_data(
        &mut self,
        (tag, data): (u64, View<'_>),
        pin: impl FnOnce() -> Option<Pinned>,
        store: &mut Store,
    ) {
        let contents = match pin().and_then(|chunk| InPlace::new(chunk, data)) {
            Some(data) => Contents::InPlace(Box::new(data)),
            None => {
                let mut bytes = store.buffers.take(data.len());
                data.append_to(&mut bytes);
                Contents::Copied(bytes)
            }
        };
        self.keep(Unexpected { tag, contents }, store);
    }

    pub(crate) fn has_messages(&self) -> bool {
        !self.unexpected.is_empty()
    }

    /// The oldest message that a receive matches.
    pub(crate) fn probe(&mut self, tag: u64, mask: u64) -> Option<&Unexpected> {
        let found = self.unexpected.find(tag, mask)?;
        let message = self.unexpected.get(found);
        if let Contents::Offered(offer) = &mut message.contents {
            offer.is_probed = true;
        }
        Some(message)
    }

    #[inline]
    pub(crate) fn take_message(
        &mut self,
        tag: u64,
        mask: u64,
        store: &mut Store,
    ) -> Option<Unexpected> {
        let found = self.unexpected.find(tag, mask)?;
        self.unexpected.take(found).inspect(|message| store.remove(message.contents.cost()))
    }

    /// Receives that message, if its data are here and fit.
    #[inline]
    pub(crate) fn copy_message(
        &mut self,
        tag: u64,
        mask: u64,
        into: ViewMut<'_>,
        store: &mut Store,
    ) -> Stored {
        let Some(found) = self.unexpected.find(tag, mask) else { return Stored::Nothing };
        let Unexpected { tag, ref contents } = *self.unexpected.get(found);
        let Some(data) = contents.data().ok().filter(|it| it.len() <= into.len()) else {
            return Stored::NeedsRequest;
        };
        let len = data.len();
        into.chunk(0, len).copy_from(data);
        store.remove(cost(len));
        self.unexpected.take(found).into_iter().for_each(|it| it.contents.recycle(store));
        Stored::Copied { tag, len }
    }

    /// Forgets the offers of a peer that has withdrawn them, unless their data are here. One that a probe has seen
    /// stays too, to fail the receive that would otherwise wait for it for ever.
    pub(super) fn forget_offers(&mut self, peer: PeerId, store: &mut Store) {
        self.unexpected.remove_if(|message| {
            let is_void = message
                .contents
                .data()
                .is_err_and(|it| it.peer == peer && !it.has_all_data() && !it.is_probed);
            store.remove(if is_void { message.contents.cost() } else { 0 });
            is_void
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{request::Requests, sync::WorkerFlags};

    /// Both queues give what a search from their oldest entry gives, at depths that use the index.
    #[test]
    fn matching_is_oldest_first_at_every_depth() {
        const MASKS: [u64; 11] = [!0, !0, 0, 1, 3, 6, 12, 15, 24, 0x30, 0x3c];
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut matcher, mut store) = (Matcher::default(), Store::new(0));
            let mut requests = Requests::new(Arc::new(WorkerFlags::new()));
            let (mut receives, mut messages) = (Vec::new(), Vec::<(u64, usize)>::new());
            let masks = &MASKS[..random.usize(1..=MASKS.len())];
            for step in 0..2000 {
                let (tag, mask) = (random.u64(..64), masks[random.usize(..masks.len())]);
                let is_growing = step / 250 % 2 == 0;
                let adds = random.u8(..10) < if is_growing { 8 } else { 2 };
                match (random.bool(), adds) {
                    (true, true) => {
                        let receive =
                            Receive { request: requests.open(), cursor: Local::EMPTY.into() };
                        receives.push((tag, mask, receive.request));
                        matcher.post(Posted { tag, mask, receive });
                    }
                    (true, false) if step % 16 == 0 && !receives.is_empty() => {
                        let (.., request) = receives.remove(random.usize(..receives.len()));
                        assert!(
                            matcher.cancel(request).is_some() && matcher.cancel(request).is_none()
                        );
                    }
                    (true, false) => {
                        let oldest = receives.iter().position(|it| (it.0 ^ tag) & it.1 == 0);
                        let found = matcher.take_receive(tag).map(|it| it.request);
                        assert_eq!(found, oldest.map(|at| receives.remove(at).2), "seed {seed}");
                    }
                    (false, true) => {
                        messages.push((tag, step));
                        matcher.keep(
                            Unexpected { tag, contents: Contents::Copied(vec![0; step]) },
                            &mut store,
                        );
                    }
                    (false, false) => {
                        let oldest = messages.iter().position(|it| (it.0 ^ tag) & mask == 0);
                        let oldest = oldest.map(|at| messages.remove(at).1);
                        assert_eq!(matcher.probe(tag, mask).map(|it| it.contents.len()), oldest);
                        let found = matcher.take_message(tag, mask, &mut store);
                        assert_eq!(found.map(|it| it.contents.len()), oldest, "seed {seed}");
                    }
                }
                assert_eq!(matcher.depths(), (receives.len(), messages.len()));
            }
            assert_eq!(store.used(), messages.iter().map(|it| cost(it.1)).sum());
        }
    }
}
