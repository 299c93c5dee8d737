//! The way of each operation, whichever form its call has: on mapped memory with no lock, or else
//! into the engine, once, to be appended to the link or queued.

use uct_core::{Atomic, ConnId, ErrorKind, PeerWaker, View, ViewMut};

use super::Endpoint;
use crate::{
    api::{AtomicOp, Signal, atomic::Update},
    endpoint::{Keep, Posting},
    engine::{Appended, Departure, Engine},
    error::{Error, Result, TryError},
    memory::{Cursor, Local, RemoteKey},
    protocol::{Action, Awaiter, Delivery, Envelope, Fetch, MAX_GATHERED, Op, mapped},
    request::{Kept, Requests, Started},
    runtime::{Sleeping, State},
    sync::{Guard, order_mapped_accesses},
};

pub(in crate::api) type Posted = Result<Started, TryError>;

#[inline]
pub(in crate::api) fn check_len(len: usize, limit: usize, what: &str) -> Result<()> {
    #[cold]
    fn too_long(len: usize, limit: usize, what: &str) -> Error {
        let message = format!("{what} takes at most {limit} bytes, and got {len}");
        Error::new(ErrorKind::LimitExceeded, message)
    }
    if len <= limit { Ok(()) } else { Err(too_long(len, limit, what)) }
}

/// The mapped route. Each does all of its operation, or nothing.
impl Endpoint {
    #[inline]
    pub(in crate::api) fn put_mapped(
        &self,
        data: View<'_>,
        key: &RemoteKey,
        offset: usize,
    ) -> bool {
        self.flags.admits(key.0.mapped.put)
            && mapped::put(&self.flags, data, &key.0, offset).is_some()
    }

    #[inline]
    pub(in crate::api) fn get_mapped(
        &self,
        into: ViewMut<'_>,
        key: &RemoteKey,
        offset: usize,
    ) -> bool {
        self.flags.admits(key.0.mapped.get)
            && mapped::get(&self.flags, into, &key.0, offset).is_some()
    }

    #[inline]
    pub(in crate::api) fn atomic_mapped(
        &self,
        atomic: Atomic,
        key: &RemoteKey,
        offset: usize,
    ) -> bool {
        self.flags.admits(key.0.mapped.atomic)
            && mapped::atomic(&self.flags, atomic, &key.0, offset).is_some()
    }

    #[inline(always)]
    pub(in crate::api) fn fetch_mapped(
        &self,
        atomic: Atomic,
        key: &RemoteKey,
        offset: usize,
    ) -> Option<u64> {
        self.flags.admits(key.0.mapped.atomic).then(|| mapped::fetch(atomic, &key.0, offset))?
    }

    /// If it declines after the data, because the flag's region has just gone, the engine says so.
    #[inline]
    pub(in crate::api) fn put_signal_mapped(
        &self,
        data: View<'_>,
        key: &RemoteKey,
        offset: usize,
        signal: &Signal<'_>,
    ) -> bool {
        let flag = &signal.key.0;
        let access_id = if matches!(signal.update, Update::Set(_)) {
            flag.mapped.put
        } else {
            flag.mapped.atomic
        };
        let is_sound = self.flags.admits(access_id)
            && flag.info.contains_word(signal.offset, uct_core::Width::U64)
            && flag.is_live();
        if !(is_sound && self.put_mapped(data, key, offset)) {
            return false;
        }
        order_mapped_accesses();
        match signal.update {
            Update::Set(word) => mapped::put(&self.flags, word[..].into(), flag, signal.offset),
            Update::Add(value) => {
                mapped::atomic(&self.flags, AtomicOp::Add(value).untyped(), flag, signal.offset)
            }
        }
        .inspect(|()| self.wake_peer())
        .is_some()
    }

    fn wake_peer(&self) {
        if let Some(Some(waker)) = self.peer_waker.get().or_else(|| self.find_peer_waker()) {
            waker.wake();
        }
    }

    #[cold]
    fn find_peer_waker(&self) -> Option<&Option<PeerWaker>> {
        let found = self.worker.lock().ok()?.peer_waker(self.conn)?;
        Some(self.peer_waker.get_or_init(|| found))
    }
}

/// Tries an append that needs no wait for the lock and no call for room; then the second block, or an append
/// after both; and then the last. A function would build its closures before the first try.
macro_rules! append_or {
    (
        $endpoint:expr, $access_id:expr, $len:expr,
        |$engine:ident| $append:block or $write:block else $other:block
    ) => {{
        if let Some(mut $engine) = $endpoint.worker.enter_if_free()
            && let Some(appended) = $append
        {
            let started = appended.request.map_or(Started::Done(0), Started::Pending);
            if appended.note.is_none() {
                return Ok(started);
            }
            let finished = finish_and_leave($engine, $endpoint.conn, appended);
            if appended.request.is_some() {
                return Ok(finished?);
            }
            // With no request there is no other result, and so the caller keeps nothing for one.
            std::mem::forget(finished);
            return Ok(started);
        }
        // Taken apart and put together, so that the first try's result stays out of memory.
        let attempt = move |$engine: &mut Engine| {
            $write.or_else(|| {
                $engine.make_room($endpoint.conn, $access_id, $len);
                $append
            })
        };
        match $endpoint.enter_and_post(attempt, move |$engine| $other)? {
            Started::Done(value) => Ok(Started::Done(value)),
            Started::Pending(request) => Ok(Started::Pending(request)),
        }
    }};
}

/// It takes the guard, so that its caller keeps nothing in a register for afterwards.
#[inline(never)]
fn finish_and_leave(
    mut engine: Guard<'_, State>,
    conn: ConnId,
    appended: Appended,
) -> Result<Started> {
    engine.finish_append(conn, appended)
}

#[inline(never)]
fn finish(engine: &mut Engine, conn: ConnId, appended: Appended) -> Posted {
    engine.note_room(conn);
    Ok(engine.finish_append(conn, appended)?)
}

#[inline]
fn new_request(requests: &mut Requests, _: u32) -> Awaiter {
    Awaiter::Request(requests.open_begun())
}

/// Keeps the other routes out of a caller's own code, where they would crowd the mapped one.
#[inline(never)]
pub(in crate::api) fn out_of_line<R>(post: impl FnOnce() -> R) -> R {
    post()
}

/// The other routes.
impl Endpoint {
    /// Makes an append that needs no request, if it needs no wait for the lock and no call for room.
    #[inline(always)]
    pub(in crate::api) fn append_now(
        &self,
        append: impl FnOnce(&mut Engine, ConnId) -> Option<Appended>,
    ) -> bool {
        let Some(mut engine) = self.worker.enter_if_free() else { return false };
        let Some(appended) = append(&mut engine, self.conn) else { return false };
        debug_assert!(appended.request.is_none());
        if appended.note.is_some() {
            std::hint::cold_path();
            // With no request there is no error.
            std::mem::forget(finish_and_leave(engine, self.conn, appended));
        }
        true
    }

    #[inline(always)]
    pub(in crate::api) fn post_put(
        &self,
        data: Local,
        key: &RemoteKey,
        offset: usize,
        keep: Keep,
    ) -> Posted {
        append_or!(self, Some(key.0.stream.put), data.len(), |engine| {
            engine.append_put(self.conn, data.memory().view(), &key.0, offset)
        } or {
            engine.write_put(self.conn, data.memory().view(), &key.0, offset)
        } else {
            self.queue(engine, Action::Put(data.into()), Some((key, offset)), keep)
        })
    }

    #[inline(always)]
    pub(in crate::api) fn post_get(&self, into: Local, key: &RemoteKey, offset: usize) -> Posted {
        append_or!(self, Some(key.0.stream.get), 8, |engine| {
            engine.append_get(self.conn, into, &key.0, offset, new_request)
        } or {
            engine.get_own(self.conn, into, &key.0, offset)
        } else {
            self.queue(engine, Action::Get(into), Some((key, offset)), Keep::Memory)
        })
    }

    #[inline(always)]
    pub(in crate::api) fn post_atomic(
        &self,
        atomic: Atomic,
        key: &RemoteKey,
        offset: usize,
        keep: Keep,
    ) -> Posted {
        append_or!(self, Some(key.0.stream.atomic), 16, |engine| {
            engine.append_atomic(self.conn, atomic, &key.0, offset)
        } or {
            engine.atomic_own(self.conn, (atomic, None), &key.0, offset)
        } else {
            self.queue(engine, Action::Atomic(atomic), Some((key, offset)), keep)
        })
    }

    /// With no `into`, the old value is the request's.
    #[inline(always)]
    pub(in crate::api) fn post_fetch(
        &self,
        atomic: Atomic,
        into: Option<Local>,
        key: &RemoteKey,
        offset: usize,
    ) -> Posted {
        append_or!(self, Some(key.0.stream.atomic), 16, |engine| {
            let fetch = (atomic, into.unwrap_or(Local::EMPTY));
            engine.append_fetch(self.conn, fetch, &key.0, offset, new_request)
        } or {
            engine.atomic_own(self.conn, (atomic, Some(into)), &key.0, offset)
        } else {
            let fetch = engine.spares().fetch(Fetch { atomic, into });
            self.queue(engine, fetch, Some((key, offset)), Keep::Memory)
        })
    }

    #[inline(always)]
    pub(in crate::api) fn post_message(
        &self,
        envelope: Envelope,
        delivery: Delivery,
        header: &[u8],
        data: Cursor,
        keep: Keep,
    ) -> Posted {
        check_len(header.len(), Self::MAX_HEADER_LEN, "a message's header")?;
        if matches!(envelope, Envelope::Bytes { is_last: false })
            && self.flags.has_finished_stream()
        {
            return Err(Error::new(ErrorKind::Closed, "the stream has been finished").into());
        }
        if !data.is_contiguous() || delivery == Delivery::Offer {
            return self.post_unusual_message(envelope, delivery, header, data, keep);
        }
        let data = data.into_local();
        let departure =
            if keep == Keep::CopyIfRoom { Departure::Anytime } else { Departure::Awaited };
        append_or!(self, None, envelope.record_len(header.len(), data.len()), |engine| {
            let parts = (header.into(), data.memory().view());
            engine.append_message(self.conn, envelope, parts, departure)
        } or {
            let parts = (header.into(), data.memory().view());
            engine.write_message(self.conn, envelope, parts, departure)
        } else {
            let message = engine.spares().message(envelope, delivery, header, data.into());
            self.queue(engine, message, None, keep)
        })
    }

    /// An offer, or data that aren't contiguous. Few of those are gathered first, and so go whole.
    #[inline(never)]
    fn post_unusual_message(
        &self,
        envelope: Envelope,
        delivery: Delivery,
        header: &[u8],
        data: Cursor,
        keep: Keep,
    ) -> Posted {
        let queue = |engine: &mut Engine, data| {
            let message = engine.spares().message(envelope, delivery, header, data);
            self.queue(engine, message, None, keep)
        };
        if let (Envelope::Tagged(tag), true) = (envelope, data.is_contiguous()) {
            let data = data.into_local();
            let write = |engine: &mut Engine| {
                engine.write_synchronous(self.conn, tag, data.memory().view())
            };
            return self.enter_and_post(write, |engine| queue(engine, data.into()));
        }
        if delivery == Delivery::Offer || keep != Keep::Memory || data.len() > MAX_GATHERED {
            return queue(&mut *self.worker.enter_to_post()?, data);
        }
        let (mut data, spare) = (data, self.worker.peek()?.spares().gathered.take());
        let mut spare = spare.unwrap_or_else(|| Box::new([0; MAX_GATHERED]));
        let bytes = data.gather(&mut *spare)?;
        let posted = self.post_gathered(envelope, header, bytes, queue);
        drop(self.worker.peek().map(|mut engine| engine.spares().gathered = Some(spare)));
        // Only now is the cursor dropped, so the message doesn't wait for that.
        posted
    }

    #[inline]
    fn post_gathered(
        &self,
        envelope: Envelope,
        header: &[u8],
        bytes: &[u8],
        queue: impl FnOnce(&mut Engine, Cursor) -> Posted,
    ) -> Posted {
        let parts = (header.into(), bytes.into());
        append_or!(self, None, envelope.record_len(header.len(), bytes.len()), |engine| {
            engine.append_message(self.conn, envelope, parts, Departure::Awaited)
        } or {
            engine.write_message(self.conn, envelope, parts, Departure::Awaited)
        } else {
            queue(engine, Cursor::owning(bytes.to_vec()))
        })
    }

    /// Enters the engine however long that takes, and tries to write the operation before it is queued.
    #[cold]
    #[inline(never)]
    fn enter_and_post(
        &self,
        attempt: impl Fn(&mut Engine) -> Option<Appended>,
        queue: impl FnOnce(&mut Engine) -> Posted,
    ) -> Posted {
        loop {
            let mut engine = self.worker.enter_to_post()?;
            if let Some(appended) = attempt(&mut engine) {
                return finish(&mut engine, self.conn, appended);
            }
            if !engine.should_poll_for_room(self.conn) {
                return queue(&mut engine);
            }
            drop(engine);
            self.worker.serve(Sleeping::Wake);
        }
    }

    pub(in crate::api) fn post_put_signal(
        &self,
        data: Local,
        key: &RemoteKey,
        offset: usize,
        signal: Signal<'_>,
        keep: Keep,
    ) -> Posted {
        if self.put_signal_mapped(data.memory().view(), key, offset, &signal) {
            return Ok(Started::Done(0));
        }
        let flag = match signal.update {
            Update::Set(word) => Op::put_copy(word[..].into(), signal.offset),
            Update::Add(value) => {
                Op::new(Action::Atomic(AtomicOp::Add(value).untyped()), signal.offset)
            }
        };
        let data = Op::new(Action::Put(data.into()), offset);
        self.post([(data, Some(&key.0)), (flag.into_signal(), Some(&signal.key.0))], keep, None)
    }

    /// Any operations, as one request.
    pub(in crate::api) fn post<'a>(
        &self,
        postings: impl AsRef<[Posting<'a>]> + IntoIterator<Item = Posting<'a>>,
        keep: Keep,
        kept: Option<Kept>,
    ) -> Posted {
        self.worker.enter_to_post()?.post(self.conn, postings, keep, kept)
    }

    pub(in crate::api) fn post_one(
        &self,
        action: Action,
        key: &RemoteKey,
        offset: usize,
        keep: Keep,
    ) -> Posted {
        self.queue(&mut *self.worker.enter_to_post()?, action, Some((key, offset)), keep)
    }

    #[inline(never)]
    fn queue(
        &self,
        engine: &mut Engine,
        action: Action,
        at: Option<(&RemoteKey, usize)>,
        keep: Keep,
    ) -> Posted {
        let op = Op::new(action, at.map_or(0, |at| at.1));
        engine.post(self.conn, [(op, at.map(|at| &at.0.0))], keep, None)
    }
}
