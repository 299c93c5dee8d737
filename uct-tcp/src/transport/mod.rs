//! One worker's interface: its connections' life cycle, and the calls of the core.
#![expect(unsafe_code, reason = "implements `Transport`, and takes no loans")]

mod answers;
mod receive;
mod send;

use std::{
    collections::HashSet,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

use uct_core::{
    Arm, Capabilities, ConnId, Connect, Disconnect, Events, Flush, FlushScope, Header, InboundId,
    Lookout, PendingAdd, Post, Result, Route, Setup, Table, Token, Transport, View,
    internal::Epoll, os,
};

use self::{answers::Answers, receive::HotLink};
use crate::{
    address::{Address, Credentials},
    frame::{LastFrame, MAX_MESSAGE},
    handshake::{Hello, LinkId, Purpose},
    host::Host,
    link::{Link, Links},
    liveness::{Timeout, Timer},
    manager::{ConnectionManager, DialId, DialRequest, Mailbox},
    writer::Spares,
};

#[derive(Debug)]
pub(crate) struct Tcp {
    links: Links,
    /// Connections that the manager is still setting up.
    dialling: Table<ConnId, DialId>,
    mailbox: Arc<Mailbox>,

    /// Holds the timer, and every link but the hot one.
    epoll: Epoll,
    heat: HotLink,
    /// The link in the epoll set that a recent `progress` may have only peeked at.
    peeked_link: Option<Route>,
    answers: Answers,
    /// The read buffer of all links. It is empty until there is one.
    scratch: Box<[u8]>,

    /// Counts calls of `progress` and `arm`, from one.
    round: u64,
    /// Links that may hold frames back. Some may be gone.
    to_push: Vec<Route>,
    spares: Spares,
    /// Counts the calls of `pending_add`, to resume links in that order.
    waits: u64,

    /// Links with something to send to another host. The timer runs while there are any.
    to_audit: HashSet<Route>,
    /// Made with the first link that can be cut.
    timer: Option<Timer>,
    timeout: Timeout,

    credentials: Credentials,
    host: Arc<Host>,
    manager: Arc<ConnectionManager>,
}

impl Tcp {
    pub(crate) fn open(
        host: Arc<Host>,
        manager: Arc<ConnectionManager>,
        timeout: Timeout,
        setup: &Setup,
    ) -> Result<Self> {
        let epoll = Epoll::new()?;
        let mailbox = Arc::new(Mailbox::new(setup.alarm.clone()));
        Ok(Self {
            credentials: manager.register(mailbox.clone())?,
            links: Links::default(),
            dialling: Table::default(),
            mailbox,
            epoll,
            heat: HotLink::default(),
            peeked_link: None,
            answers: Answers::default(),
            scratch: Box::default(),
            round: 1,
            to_push: Vec::new(),
            spares: Spares::default(),
            waits: 0,
            to_audit: HashSet::new(),
            timer: None,
            timeout,
            host,
            manager,
        })
    }

    /// Takes a link off every list.
    fn forget(&mut self, route: Route) -> Option<Link> {
        let link = self.links.remove(route)?;
        self.epoll.remove(&link.socket);
        self.heat.forget(route);
        if self.to_audit.remove(&route) {
            self.wind_timer_down();
        }
        Some(link)
    }

    /// Stops dialling a connection, or takes its link. A forked child gets none to act on.
    fn take_outgoing(&mut self, conn: ConnId) -> Option<Link> {
        if let Some(dial_id) = self.dialling.remove(conn) {
            self.manager.cancel(dial_id);
        }
        self.forget(Route::Outgoing(conn)).filter(|_| !self.manager.is_forked())
    }
}

// SAFETY: no loan is ever accepted.
unsafe impl Transport for Tcp {
    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.latency = Duration::from_micros(20);
        capabilities.bandwidth = 1_250_000_000;
        capabilities.max_message = MAX_MESSAGE;
        capabilities
    }

    fn address(&self) -> Vec<u8> {
        let (namespace, listeners) = (self.host.namespace, self.manager.listeners.clone());
        Address { namespace, credentials: self.credentials, listeners }.pack()
    }

    fn reaches(&self, address: &[u8]) -> Result<()> {
        self.host.candidates(&Address::unpack(address)?).map(drop)
    }

    fn connect(&mut self, conn: ConnId, address: &[u8]) -> Result<Connect> {
        let peer = Address::unpack(address)?;
        let candidates = self.host.candidates(&peer)?.into();
        let mailbox = self.mailbox.clone();
        let Credentials { worker, password, reply_secret } = peer.credentials;
        let (probe_interval, purpose) = (self.timeout.probe_interval(), Purpose::Open);
        let link = LinkId(u64::from_ne_bytes(os::random()?));
        let hello = Hello { worker, password, probe_interval, purpose, link };
        let request = DialRequest { candidates, hello, reply_secret, conn, mailbox };
        self.dialling.insert(conn, self.manager.dial(request)?);
        Ok(Connect::InProgress)
    }

    fn disconnect(&mut self, conn: ConnId) -> Disconnect {
        if let Some(link) = self.take_outgoing(conn) {
            link.cancel(|news| self.manager.linger(news));
        }
        Disconnect::Released
    }

    fn close(&mut self, conn: ConnId) -> Disconnect {
        if let Some(link) = self.take_outgoing(conn) {
            self.manager.linger(link.close(None));
        }
        Disconnect::Released
    }

    fn progress(&mut self, events: &mut dyn Events) -> usize {
        if self.links.len() == 0 && !self.mailbox.has_mail() {
            return 0;
        }
        self.serve(events)
    }

    /// Mail comes with the alarm.
    fn watch(&mut self, _: &mut Lookout) -> bool {
        self.links.len() == 0
    }

    fn flush(&mut self, _: ConnId, _: FlushScope, _: Token) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn flush_iface(&mut self, _: FlushScope, _: Option<Token>) -> Result<Flush> {
        Ok(Flush::Done)
    }

    fn pending_add(&mut self, route: Route) -> Result<PendingAdd> {
        Ok(self.await_room(route))
    }

    fn pending_purge(&mut self, route: Route) {
        if let Some(link) = self.links.get(route) {
            link.pending = None;
        }
    }

    fn send(&mut self, conn: ConnId, header: Header, payload: View<'_>) -> Result<Post> {
        self.post(Route::Outgoing(conn), header, payload)
    }

    fn reply(&mut self, to: InboundId, header: Header, payload: View<'_>) -> Result<Post> {
        self.post(Route::Incoming(to), header, payload)
    }

    fn send_many(&mut self, route: Route, messages: &[(Header, View<'_>)]) -> Result<usize> {
        self.post_many(route, messages)
    }

    fn push(&mut self, route: Route) {
        self.push_link(route);
    }

    fn cork(&mut self, route: Route) {
        if let Some(link) = self.links.get(route) {
            link.is_corked = true;
        }
    }

    fn has_backlog(&mut self, route: Route) -> bool {
        self.links.get(route).is_some_and(|link| !link.writer.is_empty())
    }

    fn has_left(&mut self, route: Route) -> bool {
        self.check_left(route)
    }

    fn evict(&mut self, inbound: InboundId) {
        if let Some(link) = self.forget(Route::Incoming(inbound)) {
            // One try: a peer that misbehaves is not waited for.
            link.close(Some(LastFrame::Evicted)).advance();
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn arm(&mut self) -> Arm {
        self.begin_round();
        self.consume_peeked();
        self.cool();
        let is_busy = self.heat.hot().is_some() || (self.links.len() > 0 && self.is_ready());
        if is_busy || self.mailbox.has_mail() { Arm::Busy } else { Arm::Armed }
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        if self.manager.is_forked() {
            return;
        }
        self.manager.unregister(self.credentials);
        self.dialling.iter_mut().for_each(|(_, dial_id)| self.manager.cancel(*dial_id));
        for waiting in self.mailbox.collect().admitted {
            self.manager.linger(Link::new(waiting).close(Some(LastFrame::Goodbye)));
        }
        for route in self.links.routes() {
            if let Some(link) = self.links.remove(route) {
                let last = matches!(route, Route::Incoming(_)).then_some(LastFrame::Goodbye);
                self.manager.linger(link.close(last));
            }
        }
    }
}
