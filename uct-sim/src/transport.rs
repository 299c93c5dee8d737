//! One worker's interface to a port: forwards calls to the world, and its reports to the caller.
#![expect(unsafe_code, reason = "implements `Transport`")]

use std::{
    collections::HashMap,
    fmt::{Arguments, Debug},
    sync::Arc,
};

use uct_core::{
    Atomic, Capabilities, ConnId, Connect, DeviceKey, Disconnect, Events, Feed, Flush, FlushScope,
    Header, InboundId, Lend, Loan, Lookout, Part, PendingAdd, PendingQueue, Post, Result, Route,
    Token, Transport, View, Window,
};

use crate::{
    domain::pack_name,
    world::{FeedBuffer, IfaceId, LinkId, Report, Request, Room, Shared, World, in_place},
};

pub(crate) struct SimTransport {
    world: Shared,
    iface: IfaceId,
    pending: PendingQueue,
    reports: Vec<Report>,
    windows: HashMap<Route, Arc<Room>>,
    /// Windows that are over, and how much had been written to each by then.
    former_windows: Vec<(Arc<Room>, usize)>,
    /// The feeds of the last `watch`.
    feeds: Vec<Arc<FeedBuffer>>,
}

impl SimTransport {
    pub(crate) fn new(world: Shared, iface: IfaceId) -> Self {
        let (pending, reports, windows, former_windows, feeds) = Default::default();
        Self { world, iface, pending, reports, windows, former_windows, feeds }
    }

    fn end_window(&mut self, route: Route) {
        if let Some(room) = self.windows.remove(&route) {
            let written = room.written(0);
            self.former_windows.push((room, written));
        }
    }

    fn end_route(&mut self, route: Route) {
        self.pending.purge(route);
        self.end_window(route);
    }

    fn check_former_windows(&mut self) {
        for (room, written) in self.former_windows.drain(..) {
            let is_untouched = room.written(written) == written;
            self.world.lock().require(is_untouched, format_args!("a window is over, and written"));
        }
    }

    /// Makes a call on the world, and notes it with its outcome.
    fn call<T: Debug>(
        &self,
        what: Arguments<'_>,
        call: impl FnOnce(&mut World, IfaceId) -> T,
    ) -> T {
        let mut world = self.world.lock();
        let outcome = call(&mut world, self.iface);
        world.activity(self.iface, format_args!("{what} -> {outcome:?}"));
        outcome
    }

    fn lend(
        &self,
        conn: ConnId,
        request: Request<'_>,
        key: DeviceKey,
        token: Option<Token>,
    ) -> Result<Lend> {
        let (name, len) = request.describe();
        let what = format_args!("{name} {conn:?}, {len} bytes at {:#x}, {token:?}", key.address);
        self.call(what, |world, iface| world.post(iface, conn, request, key, token))
    }

    fn post(
        &self,
        conn: ConnId,
        request: Request<'_>,
        key: DeviceKey,
        token: Option<Token>,
    ) -> Result<Post> {
        let accepted = self.lend(conn, request, key, token)? == Lend::Accepted;
        Ok(if accepted { Post::Accepted } else { Post::Full })
    }

    /// Reports a message as shared memory does, which takes the answer at once.
    fn answer(&mut self, from: InboundId, header: Header, payload: &[u8], events: &mut dyn Events) {
        let count =
            events.message_with_answer(from, header, payload.into(), &mut |header, data| {
                let post = self.reply(from, header, data);
                self.push(Route::Incoming(from));
                post == Ok(Post::Accepted)
            });
        let carried =
            self.world.lock().iface_model(self.iface).capabilities.carries_acknowledgements;
        if count > 0 && carried {
            self.acknowledge(from, count);
        }
    }

    fn report(&mut self, report: Report, events: &mut dyn Events) {
        match report {
            Report::Withdrawn(conn) => self.pending.purge(Route::Outgoing(conn)),
            Report::Closed(conn) | Report::Failed(conn, _) => self.end_route(Route::Outgoing(conn)),
            Report::Lost(inbound) => self.end_route(Route::Incoming(inbound)),
            _ => {}
        }
        match report {
            Report::Connected(conn) => events.connected(conn),
            Report::Withdrawn(conn) => events.withdrawn(conn),
            Report::Closed(conn) => events.closed(conn),
            Report::Failed(conn, error) => events.failed(conn, error),
            Report::Released(conn) => events.released(conn),
            Report::Completed(conn, token) => events.completed(conn, token),
            Report::Fetched(conn, token, data) => events.fetched(conn, token, data[..].into()),
            Report::IfaceFlushed(token) => events.iface_flushed(token),
            Report::Acknowledged(conn, count) => events.acknowledged(conn, count),
            Report::Accepted(inbound) => events.accepted(inbound),
            Report::Lost(inbound) => events.lost(inbound),
            Report::Whole(Route::Incoming(from), header, payload) => {
                events.message(from, header, payload[..].into());
            }
            Report::Whole(Route::Outgoing(conn), header, payload) => {
                events.reply(conn, header, payload[..].into());
            }
            Report::Part(route, header, part, bytes) => {
                self.report_part(events, route, header, part, &bytes);
            }
            Report::Shelf(route, shelf) => events.shelf(route, shelf),
            Report::Records(link, route, bytes) => self.report_records(events, link, route, &bytes),
        }
    }

    /// A caller that takes none has given up on the connection, so the rest is dropped.
    fn report_records(&self, events: &mut dyn Events, link: LinkId, route: Route, bytes: &[u8]) {
        let (mut rest, mut applied) = (bytes, 0);
        // It may stop behind payloads on the shelf.
        while !rest.is_empty() {
            let consumed = in_place(rest, |records| events.records(route, records));
            (rest, applied) = (&rest[consumed.len..], applied.max(consumed.applied));
            if consumed.len == 0 {
                break;
            }
        }
        let (mut world, left, len) = (self.world.lock(), rest.len(), bytes.len());
        world.require(
            left == 0 || left == len,
            format_args!("{left} of {len} bytes of whole records were left"),
        );
        if let (Route::Incoming(_), 1..) = (route, applied) {
            world.acknowledge_on(link, applied);
        }
    }

    /// Hands over all of `bytes`, in as many calls as the room that the caller offers makes it.
    fn report_part(
        &self,
        events: &mut dyn Events,
        route: Route,
        header: Header,
        mut part: Part,
        mut bytes: &[u8],
    ) {
        loop {
            let (mut rooms, mut written) = (Vec::new(), 0);
            events.part(route, header, part, &mut |room| {
                rooms.push(room.len());
                written = room.len().min(bytes.len());
                room.chunk(0, written).copy_from(bytes[..written].into());
                written
            });
            let rest = part.total - part.offset;
            self.world.lock().require(
                matches!(rooms[..], [room] if (1..=rest).contains(&room)),
                format_args!("a part needs room once, for 1 to {rest} bytes, and got {rooms:?}"),
            );
            part.offset += written;
            bytes = &bytes[written..];
            if bytes.is_empty() || written == 0 {
                return;
            }
        }
    }
}

// SAFETY: a loan lives in its operation, the only way to its memory. It is taken from there before
// its token is reported, and dropped when its connection is released, as all are by `drop`. Only
// the loans of gets are written.
unsafe impl Transport for SimTransport {
    fn capabilities(&self) -> Capabilities {
        self.world.lock().iface_model(self.iface).capabilities.clone()
    }

    fn address(&self) -> Vec<u8> {
        pack_name(self.world.lock().id, self.iface as u64)
    }

    fn reaches(&self, address: &[u8]) -> Result<()> {
        self.world.lock().reaches(self.iface, address).map(drop)
    }

    fn connect(&mut self, conn: ConnId, address: &[u8]) -> Result<Connect> {
        self.call(format_args!("connect {conn:?}"), |world, me| world.connect(me, conn, address))
    }

    fn disconnect(&mut self, conn: ConnId) -> Disconnect {
        self.end_route(Route::Outgoing(conn));
        self.call(format_args!("disconnect {conn:?}"), |world, me| world.disconnect(me, conn))
    }

    fn close(&mut self, conn: ConnId) -> Disconnect {
        self.end_route(Route::Outgoing(conn));
        self.call(format_args!("close {conn:?}"), |world, me| world.close_connection(me, conn))
    }

    fn progress(&mut self, events: &mut dyn Events) -> usize {
        self.check_former_windows();
        let mut reports = std::mem::take(&mut self.reports);
        self.feeds.drain(..).for_each(|feed| self.world.lock().close_feed(&feed, &mut reports));
        let mut work = reports.len() + self.world.lock().poll(self.iface, &mut reports);
        // The world is ahead of the reports, so after a loss an id may name another connection.
        let answers = !reports.is_empty()
            && self.world.lock().iface_model(self.iface).answers_at_once
            && !reports.iter().any(|report| matches!(report, Report::Lost(_)));
        for report in reports.drain(..) {
            match report {
                Report::Whole(Route::Incoming(from), header, payload) if answers => {
                    self.answer(from, header, &payload, events);
                }
                report => self.report(report, events),
            }
        }
        self.reports = reports;
        work += self.pending.dispatch(events, |route| self.world.lock().resumes(self.iface, route));
        if work == 0 {
            self.world.lock().idle(self.iface);
        }
        work
    }

    fn watch(&mut self, lookout: &mut Lookout) -> bool {
        let mut world = self.world.lock();
        world.require(self.feeds.is_empty(), format_args!("a watch follows no progress"));
        // SAFETY: only `progress` drops them.
        unsafe { world.watch(self.iface, lookout) }.map(|feeds| self.feeds = feeds).is_some()
    }

    fn skip_records(&mut self, route: Route, len: usize) -> Option<Feed> {
        let feed = self.feeds.iter().find(|feed| feed.route == route);
        // SAFETY: as in `watch`.
        let rest = feed.and_then(|feed| unsafe { feed.skip(len) });
        let world = self.world.lock();
        world.require(rest.is_some(), format_args!("{route:?} has no feed with {len} bytes"));
        rest
    }

    fn await_acknowledgement(&mut self, conn: ConnId) {
        self.world.lock().await_acknowledgement(self.iface, conn);
    }

    fn watch_acknowledgement(&mut self, conn: ConnId, seen: u64, lookout: &mut Lookout) -> bool {
        self.await_acknowledgement(conn);
        // SAFETY: as in `watch`.
        unsafe { self.world.lock().watch_count(self.iface, conn, seen, lookout) }
    }

    fn flush(&mut self, conn: ConnId, scope: FlushScope, token: Token) -> Result<Flush> {
        let what = format_args!("flush {conn:?}, {scope:?}, {token:?}");
        self.call(what, |world, me| world.flush(me, conn, scope, token))
    }

    fn flush_iface(&mut self, scope: FlushScope, token: Option<Token>) -> Result<Flush> {
        let what = format_args!("flush_iface {scope:?}, {token:?}");
        Ok(self.call(what, |world, me| world.flush_iface(me, scope, token)))
    }

    fn pending_add(&mut self, route: Route) -> Result<PendingAdd> {
        let what = format_args!("pending_add {route:?}");
        let outcome = self.call(what, |world, me| world.pending_add(me, route))?;
        if outcome == PendingAdd::Queued {
            self.pending.add(route);
        }
        Ok(outcome)
    }

    fn pending_purge(&mut self, route: Route) {
        self.pending.purge(route);
    }

    fn send(&mut self, conn: ConnId, header: Header, payload: View<'_>) -> Result<Post> {
        self.end_window(Route::Outgoing(conn));
        let what = format_args!("send {conn:?}, {header:x?}, {} bytes", payload.len());
        self.call(what, |world, me| world.send(me, conn, header, payload))
    }

    fn reply(&mut self, to: InboundId, header: Header, payload: View<'_>) -> Result<Post> {
        self.end_window(Route::Incoming(to));
        let what = format_args!("reply {to:?}, {header:x?}, {} bytes", payload.len());
        self.call(what, |world, me| world.reply(me, to, header, payload))
    }

    fn push(&mut self, route: Route) {
        self.world.lock().push(self.iface, route);
    }

    fn has_left(&mut self, route: Route) -> bool {
        self.world.lock().has_left(self.iface, route)
    }

    fn window(&mut self, route: Route, len: usize) -> Result<Option<Window>> {
        self.end_window(route);
        let mut room = None;
        self.call(format_args!("window {route:?}, {len} bytes"), |world, me| {
            room = world.window(me, route, len)?;
            Result::Ok(if room.is_some() { Post::Accepted } else { Post::Full })
        })
        .map(drop)?;
        // SAFETY: `windows` keeps the room until the window is over.
        Ok(room.map(|room| unsafe { self.windows.entry(route).or_insert(room).lend() }))
    }

    fn shelve(&mut self, route: Route, first: View<'_>, second: View<'_>) -> Option<u32> {
        let what = format_args!("shelve {route:?}, {} bytes", first.len() + second.len());
        self.call(what, |world, me| world.shelve(me, route, (first, second)))
    }

    fn commit(&mut self, route: Route, len: usize) {
        let what = format_args!("commit {route:?}, {len} bytes");
        self.call(what, |world, me| world.commit(me, route, len));
    }

    fn acknowledge(&mut self, to: InboundId, count: u64) {
        let what = format_args!("acknowledge {to:?}, {count}");
        self.call(what, |world, me| world.acknowledge(me, to, count));
    }

    fn evict(&mut self, inbound: InboundId) {
        self.end_route(Route::Incoming(inbound));
        self.call(format_args!("evict {inbound:?}"), |world, me| world.evict(me, inbound));
    }

    fn put_short(&mut self, conn: ConnId, data: View<'_>, to: DeviceKey) -> Result<Post> {
        self.post(conn, Request::PutShort(data), to, None)
    }

    fn put_buffered(&mut self, conn: ConnId, data: View<'_>, to: DeviceKey) -> Result<Post> {
        self.post(conn, Request::PutBuffered(data), to, None)
    }

    fn put_zero_copy(
        &mut self,
        conn: ConnId,
        data: Loan,
        to: DeviceKey,
        token: Token,
    ) -> Result<Lend> {
        self.lend(conn, Request::PutZeroCopy(data), to, Some(token))
    }

    fn get_buffered(
        &mut self,
        conn: ConnId,
        len: usize,
        from: DeviceKey,
        token: Token,
    ) -> Result<Post> {
        self.post(conn, Request::GetBuffered(len), from, Some(token))
    }

    fn get_zero_copy(
        &mut self,
        conn: ConnId,
        into: Loan,
        from: DeviceKey,
        token: Token,
    ) -> Result<Lend> {
        self.lend(conn, Request::GetZeroCopy(into), from, Some(token))
    }

    fn atomic(
        &mut self,
        conn: ConnId,
        atomic: Atomic,
        at: DeviceKey,
        token: Option<Token>,
    ) -> Result<Post> {
        self.post(conn, Request::Atomic(atomic), at, token)
    }

    fn fence(&mut self, conn: ConnId) -> bool {
        self.call(format_args!("fence {conn:?}"), |world, me| world.fence(me, conn))
    }
}

impl Drop for SimTransport {
    fn drop(&mut self) {
        self.check_former_windows();
        self.call(format_args!("drop"), World::close);
    }
}
