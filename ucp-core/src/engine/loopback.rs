//! Puts, gets, atomics and messages of an endpoint to its own worker, which need no record.
//!
//! As with an append, each does all of its operation or nothing, and leaves every error to the general way.

use std::sync::atomic::{Ordering, fence};

use uct_core::{Atomic, ConnId, Rights, View, ViewMut};

use super::{Appended, Engine};
use crate::{
    link::Class,
    memory::{Key, Local},
    protocol::{Association, Envelope, Resources},
    request::Fragment,
};

/// Longer data go in pieces, between which other threads may enter, and a lack of memory is an error.
const LONGEST: usize = 4 << 20;
const DONE: Appended = Appended { request: None, note: None };

/// Whether the peer is this worker, and `len` bytes that skip the link would pass nothing on it.
#[inline]
fn may_bypass(it: &Association, len: usize) -> bool {
    it.link.is_bypassable() && len <= LONGEST && it.is_settled()
}

impl Engine {
    /// Runs `access` on the bytes that a record would name, if no earlier operation is unapplied.
    #[inline(always)]
    fn access_own<R>(
        &mut self,
        conn: ConnId,
        (key, access_id, right): (&Key, u64, Rights),
        (offset, len): (usize, usize),
        access: impl FnOnce(ViewMut<'_>) -> Option<R>,
    ) -> Option<R> {
        let it = self.endpoints[conn.into()].appendable(Some(access_id), true)?.association;
        let is_own = may_bypass(it, len) && key.info.owner == self.domains.id;
        if !(is_own && key.info.contains_some(offset, len)) {
            return None;
        }
        // Earlier accesses may have been to mapped memory, which no barrier has followed.
        fence(Ordering::SeqCst);
        let result = access(self.regions.hold().find(key.info.region, right, offset, len).ok()?)?;
        it.link.count_bytes(if right == Rights::ATOMIC { 0 } else { len });
        // It leaves a flush or a fence nothing to do.
        fence(Ordering::SeqCst);
        Some(result)
    }

    #[inline]
    pub(crate) fn put_own(
        &mut self,
        conn: ConnId,
        data: View<'_>,
        key: &Key,
        offset: usize,
    ) -> Option<Appended> {
        self.access_own(conn, (key, key.stream.put, Rights::WRITE), (offset, data.len()), |into| {
            into.copy_from(data);
            Some(DONE)
        })
    }

    #[inline]
    pub(crate) fn get_own(
        &mut self,
        conn: ConnId,
        into: Local,
        key: &Key,
        offset: usize,
    ) -> Option<Appended> {
        self.access_own(conn, (key, key.stream.get, Rights::READ), (offset, into.len()), |from| {
            into.memory().copy_from(from.view());
            Some(DONE)
        })
    }

    /// The old value, if it is wanted, goes to the memory that `fetch` names, or else is the request's.
    #[inline]
    pub(crate) fn atomic_own(
        &mut self,
        conn: ConnId,
        (atomic, fetch): (Atomic, Option<Option<Local>>),
        key: &Key,
        offset: usize,
    ) -> Option<Appended> {
        let (right, size) = ((key, key.stream.atomic, Rights::ATOMIC), atomic.width.bytes());
        let old = self.access_own(conn, right, (offset, size), |word| word.atomic(0, atomic))?;
        let Some(into) = fetch else { return Some(DONE) };
        let requests = &mut self.env.res.requests;
        let request = Some(requests.open_begun());
        Fragment { request, into }.deliver_word(old, size, requests);
        requests.settle(request, Ok(()));
        Some(Appended { request, note: None })
    }

    /// Takes a message to where its record would have left it.
    #[inline]
    pub(super) fn message_own(
        &mut self,
        conn: ConnId,
        envelope: Envelope,
        parts: (View<'_>, View<'_>),
    ) -> Option<Appended> {
        let is_ordered = envelope.class() == Class::Ordered;
        let it = self.endpoints[conn.into()].appendable(None, is_ordered)?.association;
        let len = parts.0.len().saturating_add(parts.1.len());
        if !may_bypass(it, len) {
            return None;
        }
        match envelope {
            Envelope::Tagged(tag) => tagged_own(it, tag, parts.1, &mut self.env.res)?,
            Envelope::Active { .. } => {
                let (end, id) = it.other_end?;
                let (ep, end) = self.endpoints.get2_mut(conn.into(), end.into())?;
                let end = end.paths.association_mut().filter(|it| it.id() == id)?;
                ep.paths.association_mut()?.hand_over(envelope, parts, end, &mut self.env.res)?;
            }
            Envelope::Bytes { .. } => return None,
        }
        if self.has_callbacks() {
            self.dismiss_lookout();
        }
        Some(DONE)
    }

    /// After its hello: tells the endpoint that has dialled this connection where that ends, if it is this
    /// worker's own and pairs with itself.
    pub(super) fn introduce_own_end(&mut self, end: ConnId) -> Option<()> {
        let it =
            self.endpoints[end.into()].paths.association().filter(|it| it.link.is_bypassable())?;
        let (iface, peer) = (it.link.iface(), it.peer()?);
        let (id, pairing) = (peer.id, peer.pairing);
        let dialler = self.env.res.streams.pairs.endpoint_of(peer.pair)?;
        let it = self.endpoints[dialler.into()].paths.association_mut()?;
        (it.is_dialled() && it.link.iface() == iface && it.peer()?.pairing == pairing)
            .then(|| it.other_end = Some((end, id)))
    }
}

/// Copies a message to its receive; or stores it, if a record would be.
#[inline]
fn tagged_own(it: &mut Association, tag: u64, data: View<'_>, res: &mut Resources) -> Option<()> {
    let Resources { matcher, store, requests, .. } = res;
    match matcher.take_receive(tag) {
        Some(receive) => receive.deliver(data, tag, requests),
        None if it.admits(Envelope::Tagged(tag), data.len()) && store.has_room() => {
            matcher.keep_data((tag, data), || None, store)
        }
        None => return None,
    }
    it.link.count_bytes(data.len());
    Some(())
}
