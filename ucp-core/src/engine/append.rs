//! The short way in for an operation: one record, appended to its endpoint's link.
//!
//! An `append_` call does all of an operation or, with `None`, nothing. It calls no transport to make
//! room, and leaves every error to [`Engine::post`].

use uct_core::{Atomic, ConnId, View};

use super::Engine;
use crate::{
    error::Result,
    link::Class,
    memory::{Key, Local},
    protocol::{Awaiter, Envelope, Resources},
    request::{Hook, RequestId, Requests, Started},
    wire::SNAPSHOT_LEN,
};

/// An operation that has been written.
#[derive(Clone, Copy)]
#[must_use]
pub(crate) struct Appended {
    pub(crate) request: Option<RequestId>,
    /// Its class, if the caller has to call [`Engine::finish_append`].
    pub(crate) note: Option<Class>,
}

/// When a message has to leave the process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Departure {
    AtOnce,
    /// At once, or it has a request until then.
    Awaited,
    Anytime,
}

impl Engine {
    /// Opens room for a record of `len` bytes, if one with this access id may be appended. A failure
    /// is the link's news.
    #[inline]
    pub(crate) fn make_room(&mut self, conn: ConnId, access_id: Option<u64>, len: usize) {
        if let Some(to) = self.endpoints[conn.into()].appendable(access_id, false)
            && len <= to.association.link.max_payload()
        {
            let _ = to.association.link.reserve(len, &mut self.env.res.ifaces);
        }
    }

    /// Whether an operation that couldn't be written should be tried again after a poll.
    pub(crate) fn should_poll_for_room(&mut self, conn: ConnId) -> bool {
        self.endpoints[conn.into()].should_poll_for_room()
    }

    /// One has been written, after a call for room.
    pub(crate) fn note_room(&mut self, conn: ConnId) {
        self.endpoints[conn.into()].room_polls.reset();
    }

    #[inline(always)]
    pub(crate) fn append_put(
        &mut self,
        conn: ConnId,
        data: View<'_>,
        key: &Key,
        offset: usize,
    ) -> Option<Appended> {
        let to = self.endpoints.get_mut(conn.into())?.appendable(Some(key.stream.put), true)?;
        let len = data.len();
        if !(key.info.contains_some(offset, len) && to.association.prepare(key, len)) {
            return None;
        }
        to.association.append_put(data, offset);
        self.env.res.ifaces.prefetcher.note_record(to.association.link.next_address());
        Some(Appended { request: None, note: to.note(Class::Ordered) })
    }

    #[inline(always)]
    pub(crate) fn append_atomic(
        &mut self,
        conn: ConnId,
        atomic: Atomic,
        key: &Key,
        offset: usize,
    ) -> Option<Appended> {
        let to = self.endpoints.get_mut(conn.into())?.appendable(Some(key.stream.atomic), true)?;
        if !(key.info.contains_word(offset, atomic.width) && to.association.prepare(key, 16)) {
            return None;
        }
        to.association.append_atomic(atomic, false, offset);
        Some(Appended { request: None, note: to.note(Class::Ordered) })
    }

    /// `waiter` is given the reply's number, once the record has been written. With an empty `into`,
    /// the old value is the request's.
    #[inline(always)]
    pub(crate) fn append_fetch(
        &mut self,
        conn: ConnId,
        (atomic, into): (Atomic, Local),
        key: &Key,
        offset: usize,
        waiter: impl FnOnce(&mut Requests, u32) -> Awaiter,
    ) -> Option<Appended> {
        let to = self.endpoints.get_mut(conn.into())?.appendable(Some(key.stream.atomic), true)?;
        let it = &mut *to.association;
        if !(key.info.contains_word(offset, atomic.width)
            && it.requester.has_room()
            && it.prepare(key, 16))
        {
            return None;
        }
        it.append_atomic(atomic, true, offset);
        self.env.res.ifaces.prefetcher.note_record(it.link.next_address());
        let waiter = waiter(&mut self.env.res.requests, it.requester.next_number());
        it.requester.await_reply(&mut it.link, atomic.width.bytes(), into, waiter);
        Some(Appended { request: waiter.request(), note: to.note(Class::Ordered) })
    }

    /// `waiter` is as for a fetch.
    #[inline(always)]
    pub(crate) fn append_get(
        &mut self,
        conn: ConnId,
        into: Local,
        key: &Key,
        offset: usize,
        waiter: impl FnOnce(&mut Requests, u32) -> Awaiter,
    ) -> Option<Appended> {
        let to = self.endpoints.get_mut(conn.into())?.appendable(Some(key.stream.get), false)?;
        let (it, len) = (&mut *to.association, into.len());
        if !(key.info.contains_some(offset, len) && it.requester.has_room() && it.prepare(key, 8)) {
            return None;
        }
        it.append_get(len, offset);
        self.env.res.ifaces.prefetcher.note_record(it.link.next_address());
        let waiter = waiter(&mut self.env.res.requests, it.requester.next_number());
        it.requester.await_get(&mut it.link, into, waiter);
        // An open get closes the route for writes.
        let note = if len > SNAPSHOT_LEN { Some(Class::Ordered) } else { to.note(Class::Ordered) };
        Some(Appended { request: waiter.request(), note })
    }

    #[inline(always)]
    pub(crate) fn append_message(
        &mut self,
        conn: ConnId,
        envelope: Envelope,
        (header, data): (View<'_>, View<'_>),
        departure: Departure,
    ) -> Option<Appended> {
        let class = envelope.class();
        let to = self.endpoints.get_mut(conn.into())?.appendable(None, class == Class::Ordered)?;
        let (it, len) = (&mut *to.association, header.len().saturating_add(data.len()));
        if !((departure != Departure::AtOnce || it.link.do_records_leave())
            && it.link.fits_alone(envelope.record_len(header.len(), data.len()))
            && it.admits(envelope, len))
        {
            return None;
        }
        it.append_message(envelope, header, data);
        self.env.res.ifaces.prefetcher.note_record(it.link.next_address());
        let note = to.note(class);
        let (link, requests) = (&mut to.association.link, &mut self.env.res.requests);
        let request = (departure == Departure::Awaited && !link.do_records_leave())
            .then(|| link.open_departure(requests));
        Some(Appended { request, note })
    }

    /// Takes the mark off a reply, if that is still awaited.
    #[inline]
    pub(crate) fn unmark_reply(&mut self, conn: ConnId, number: u32, hook: Hook) {
        if let Some(it) =
            self.endpoints.get_mut(conn.into()).and_then(|ep| ep.paths.association_mut())
        {
            it.requester.unmark(number, hook);
        }
    }

    /// A put that is not appended: to the worker's own memory, to the shelf, or as one message of the
    /// transport's.
    #[inline(always)]
    pub(crate) fn write_put(
        &mut self,
        conn: ConnId,
        data: View<'_>,
        key: &Key,
        offset: usize,
    ) -> Option<Appended> {
        if let done @ Some(_) = self.put_own(conn, data, key, offset) {
            return done;
        }
        self.failing_on_panic(conn, |engine| {
            let to = engine.endpoints[conn.into()].appendable(Some(key.stream.put), true)?;
            let is_fit = key.info.contains(offset, data.len())
                && to.association.link.is_one_message(data.len());
            let ifaces = &mut engine.env.res.ifaces;
            if !(is_fit && to.association.write_put(data, key, offset, ifaces)) {
                return None;
            }
            Some(Appended { request: None, note: to.note(Class::Ordered) })
        })
    }

    /// The same for a message, which leaves at once unless it may be awaited.
    #[inline]
    pub(crate) fn write_message(
        &mut self,
        conn: ConnId,
        envelope: Envelope,
        parts: (View<'_>, View<'_>),
        departure: Departure,
    ) -> Option<Appended> {
        self.failing_on_panic(conn, |engine| {
            if let done @ Some(_) = engine.message_own(conn, envelope, parts) {
                return done;
            }
            let (class, lens) = (envelope.class(), (parts.0.len(), parts.1.len()));
            let to = engine.endpoints[conn.into()].appendable(None, class == Class::Ordered)?;
            let Resources { ifaces, requests, spares, .. } = &mut engine.env.res;
            let (it, len) = (&mut *to.association, envelope.record_len(lens.0, lens.1));
            let fits_record = len <= it.link.max_payload();
            let mut is_written = it.write_message(envelope, lens, |link, head| match departure {
                Departure::Awaited if !fits_record => {
                    link.write_parts(head, parts, &mut spares.payload, ifaces)
                }
                _ => link.do_records_leave() && link.shelve(head, parts, ifaces),
            });
            // The shelf has declined one that an append had left to it.
            if !is_written && fits_record && it.link.is_one_message(len) {
                is_written = it.link.do_records_leave()
                    && it.admits(envelope, lens.0 + lens.1)
                    && it.link.reserve(len, ifaces) == Ok(true);
                is_written.then(|| it.append_message(envelope, parts.0, parts.1));
            }
            if !is_written {
                return None;
            }
            let link = &mut to.association.link;
            let is_held = departure == Departure::Awaited && !link.do_records_leave();
            let request = is_held.then(|| link.open_departure(requests));
            Some(Appended { request, note: to.note(class) })
        })
    }

    /// A synchronous send that brings its data. It makes room for itself.
    pub(crate) fn write_synchronous(
        &mut self,
        conn: ConnId,
        tag: u64,
        data: View<'_>,
    ) -> Option<Appended> {
        self.failing_on_panic(conn, |engine| {
            let to = engine.endpoints[conn.into()].appendable(None, false)?;
            let request = to.association.write_synchronous(tag, data, &mut engine.env.res)?;
            Some(Appended { request: Some(request), note: Some(Class::Unordered) })
        })
    }

    /// Finishes any of the calls above.
    #[inline(always)]
    pub(crate) fn finish_append(
        &mut self,
        conn: ConnId,
        Appended { request, note }: Appended,
    ) -> Result<Started> {
        if let Some(class) = note {
            self.failing_on_panic(
                conn,
                #[inline(always)]
                |engine| {
                    if !engine.endpoints[conn.into()].note_append(class, &mut engine.env) {
                        engine.advance_after_call(conn);
                    }
                },
            );
        }
        match request {
            Some(request) if self.env.res.requests.is_settled(request) => {
                self.conclude_apart(request)
            }
            _ => Ok(request.map_or(Started::Done(0), Started::Pending)),
        }
    }

    #[inline(never)]
    fn conclude_apart(&mut self, request: RequestId) -> Result<Started> {
        self.conclude(request)
    }
}
