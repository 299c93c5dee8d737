//! One worker's interface: its connections' life cycle, and the calls of the core.
#![expect(unsafe_code, reason = "implements `Transport`, and takes no loans")]

mod receive;
mod send;

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

use uct_core::{
    Arm, Capabilities, ConnId, Connect, Disconnect, Events, Flush, FlushScope, Header, InboundId,
    Lookout, PendingAdd, PendingQueue, Post, Result, Route, Setup, Table, Token, Transport, View,
};

use self::receive::Heat;
use crate::{
    address::{Address, Credentials},
    frame::{MAX_MESSAGE, Parting},
    host::Host,
    link::{Link, Links},
    liveness::{Timeout, Timer},
    outbox::Spares,
    porter::{Letter, Mailbox, Order, Porter, Ticket},
    sys::Epoll,
};

#[derive(Debug)]
pub(crate) struct Tcp {
    links: Links,
    /// Connections that the porter is still setting up.
    dialling: Table<ConnId, Ticket>,
    mailbox: Arc<Mailbox>,

    /// Holds the timer, and every link but the hot one.
    epoll: Epoll,
    heat: Heat,
    /// The read buffer of all links. It is empty until there is one.
    scratch: Box<[u8]>,

    /// Counts calls of `progress` and `arm`, from one.
    round: u64,
    /// Links that may hold frames back.
    to_push: Vec<Route>,
    spares: Spares,
    pending: PendingQueue,

    /// Links with a vigil. The timer runs while there are any.
    to_audit: Vec<Route>,
    /// Made with the first link that can be cut.
    timer: Option<Timer>,
    timeout: Timeout,

    credentials: Credentials,
    host: Arc<Host>,
    porter: Arc<Porter>,
}

impl Tcp {
    pub(crate) fn open(
        host: Arc<Host>,
        porter: Arc<Porter>,
        timeout: Timeout,
        setup: &Setup,
    ) -> Result<Self> {
        let epoll = Epoll::new()?;
        let mailbox = Arc::new(Mailbox::new(setup.alarm.clone()));
        Ok(Self {
            credentials: porter.enrol(mailbox.clone())?,
            links: Links::default(),
            dialling: Table::default(),
            mailbox,
            epoll,
            heat: Heat::default(),
            scratch: Box::default(),
            round: 1,
            to_push: Vec::new(),
            spares: Spares::default(),
            pending: PendingQueue::default(),
            to_audit: Vec::new(),
            timer: None,
            timeout,
            host,
            porter,
        })
    }

    /// Takes a link off every list.
    fn forget(&mut self, route: Route) -> Option<Link> {
        let link = self.links.remove(route)?;
        self.epoll.remove(&link.socket);
        self.heat.forget(route);
        self.pending.purge(route);
        if link.is_listed {
            self.to_push.retain(|listed| *listed != route);
        }
        if link.vigil.is_some() {
            self.to_audit.retain(|listed| *listed != route);
            self.wind_timer_down();
        }
        Some(link)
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
        let (namespace, listeners) = (self.host.namespace, self.porter.listeners.clone());
        Address { namespace, credentials: self.credentials, listeners }.pack()
    }

    fn reaches(&self, address: &[u8]) -> Result<()> {
        self.host.candidates(&Address::unpack(address)?).map(drop)
    }

    fn connect(&mut self, conn: ConnId, address: &[u8]) -> Result<Connect> {
        let peer = Address::unpack(address)?;
        let candidates = self.host.candidates(&peer)?.into();
        let mailbox = self.mailbox.clone();
        let order = Order { candidates, credentials: peer.credentials, conn, mailbox };
        self.dialling.insert(conn, self.porter.dial(order)?);
        Ok(Connect::InProgress)
    }

    fn disconnect(&mut self, conn: ConnId) -> Disconnect {
        if let Some(ticket) = self.dialling.remove(conn) {
            self.porter.cancel(ticket);
        }
        if let Some(link) = self.forget(Route::Outgoing(conn)) {
            link.socket.reset_on_close();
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
        if self.links.get(route).is_none_or(|link| link.has_room()) {
            return Ok(PendingAdd::RetryNow);
        }
        self.pending.add(route);
        Ok(PendingAdd::Queued)
    }

    fn pending_purge(&mut self, route: Route) {
        self.pending.purge(route);
    }

    fn send(&mut self, conn: ConnId, header: Header, payload: View<'_>) -> Result<Post> {
        self.post(Route::Outgoing(conn), header, payload)
    }

    fn reply(&mut self, to: InboundId, header: Header, payload: View<'_>) -> Result<Post> {
        self.post(Route::Incoming(to), header, payload)
    }

    fn push(&mut self, route: Route) {
        self.push_link(route);
    }

    fn evict(&mut self, inbound: InboundId) {
        if let Some(link) = self.forget(Route::Incoming(inbound)) {
            // One try: a peer that misbehaves is not waited for.
            link.part(Parting::Evicted).advance();
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn arm(&mut self) -> Arm {
        self.begin_round();
        self.cool();
        let is_busy = self.heat.hot().is_some() || (self.links.len() > 0 && self.is_ready());
        if is_busy || self.mailbox.has_mail() { Arm::Busy } else { Arm::Armed }
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        if self.porter.lineage.is_forked() {
            return;
        }
        self.porter.dismiss(self.credentials);
        self.dialling.iter_mut().for_each(|(_, ticket)| self.porter.cancel(*ticket));
        self.begin_round();
        for letter in self.mailbox.collect() {
            if let Letter::Admitted(socket, peer) = letter {
                self.porter.see_off(Link::new(socket, peer).part(Parting::Goodbye));
            }
        }
        for route in self.links.routes() {
            match (route, self.links.remove(route)) {
                (Route::Incoming(_), Some(link)) => {
                    self.porter.see_off(link.part(Parting::Goodbye))
                }
                (Route::Outgoing(_), Some(link)) => _ = link.socket.discard_input(),
                (_, None) => {}
            }
        }
    }
}
