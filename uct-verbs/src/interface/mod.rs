//! One worker's interface to one port.

mod ending;
mod flush;
mod link;
mod notices;
mod pending;
mod post;
mod progress;
mod send_queue;
mod shutdown;
#[cfg(test)]
mod tests;
mod transport;
mod upkeep;

use std::{collections::BTreeMap, sync::Arc};

use slab::Slab;
use uct_core::{Alarm, ConnId, Error, ErrorKind, PendingQueue, Result, Route, Token};

use self::{
    flush::InterfaceFlush,
    link::{Cause, Incoming, Link, LinkId},
    post::SendResources,
    progress::BATCH,
};
use crate::{
    adapter::Adapter,
    ibv::{Chain, Completion},
    manager::{Command, ConnectionManager, Dial},
    pool::ReceiveBuffers,
    queues::{DialId, InterfaceQueues},
    regions::KeyFinder,
    wire::{Address, Direction},
};

/// What an id of the core's stands for.
#[derive(Default)]
enum Conn {
    #[default]
    Unused,
    Dialing(DialId),
    Open(LinkId),
    /// Its end was reported. `lossy` says whether a put, get or atomic may have gone with it.
    Ended {
        error: Error,
        lossy: bool,
    },
}

/// One worker's interface to one port.
pub(crate) struct Interface {
    /// First, so that the queue pairs are destroyed before the memory that their requests use.
    links: Slab<Link>,
    /// By [`ConnId`].
    conns: Vec<Conn>,
    /// How many there have been.
    dials: u64,
    /// By the number of the queue pair, which is all that a completion is sure to name.
    numbers: BTreeMap<u32, LinkId>,

    resources: SendResources,
    finder: KeyFinder,
    /// Requests that are held back, all for one link: the last that was posted on, if it has been
    /// since the last `progress`.
    chain: Chain,
    chained: Option<LinkId>,
    batching: bool,
    /// The link whose next request may be held back, even if it is the first.
    corked: Option<LinkId>,

    /// The buffers of the shared receive queue, and how many links have used them for messages.
    receives: Option<ReceiveBuffers>,
    senders: u32,
    /// The messages that were taken since the completion queue was last found empty.
    burst: u32,
    /// The first `fetched` completions have been polled and not yet handled.
    batch: Box<[Completion; BATCH]>,
    fetched: usize,
    /// Advances by the completions polled, and by the whole queue's size when it is found empty.
    poll_position: u64,

    /// Every link with unflushed puts, gets or atomics, and some that no longer have any.
    dirty: Vec<LinkId>,
    /// How many connections ended with a loss, and aren't disconnected yet.
    lossy: u32,
    interface_flushes: Slab<InterfaceFlush>,

    // What is left for `progress`.
    /// Flushes of the interface that are done.
    finished_flushes: Vec<Token>,
    pending: PendingQueue,
    /// Every link that owes a request of the transport's own, and some that no longer do.
    owing: Vec<LinkId>,
    last_probed: LinkId,
    /// Links on which the provider refused a request.
    refusals: Vec<(LinkId, Cause)>,
    endings: Vec<LinkId>,

    /// Why no connection will work again.
    broken: Option<Error>,
    queues: Arc<InterfaceQueues>,
    manager: Arc<ConnectionManager>,
}

impl Interface {
    pub(crate) fn new(
        adapter: &Arc<Adapter>,
        manager: Arc<ConnectionManager>,
        finder: KeyFinder,
        spare: usize,
        alarm: Alarm,
    ) -> Result<Self> {
        let (queues, receives) = InterfaceQueues::new(adapter, spare, alarm)?;
        let resources = SendResources::new(&adapter.port.device)?;
        manager.send(Command::Serve(queues.clone()));
        Ok(Self {
            links: Slab::new(),
            conns: Vec::new(),
            numbers: BTreeMap::new(),
            dials: 0,
            resources,
            finder,
            chain: Chain::new(),
            chained: None,
            batching: adapter.port.config.batching,
            receives,
            corked: None,
            senders: 0,
            burst: 0,
            batch: Box::new([Completion::EMPTY; BATCH]),
            fetched: 0,
            poll_position: 0,
            dirty: Vec::new(),
            lossy: 0,
            interface_flushes: Slab::new(),
            finished_flushes: Vec::new(),
            pending: PendingQueue::default(),
            owing: Vec::new(),
            last_probed: 0,
            refusals: Vec::new(),
            endings: Vec::new(),
            broken: None,
            queues,
            manager,
        })
    }

    /// Parses a peer's address, and checks that it is on our network.
    fn reachable(&self, address: &[u8]) -> Result<Address> {
        let address = Address::parse(address)?;
        self.queues.adapter.port.reaches(&address.contact.address).map(|()| address)
    }

    /// Leaves a new connection to the domain's thread.
    fn dial(&mut self, conn: ConnId, address: &[u8], is_apart: bool) -> Result<()> {
        let to = self.reachable(address)?;
        self.broken.clone().map_or(Ok(()), Err)?;
        self.dials += 1;
        let (index, id) = (usize::from(conn), DialId(conn, self.dials));
        self.conns.resize_with(self.conns.len().max(index + 1), Conn::default);
        self.conns[index] = Conn::Dialing(id);
        let worker = self.queues.id;
        self.manager.send(Command::Dial(Dial { worker, id, to, is_apart, was_late: false }));
        Ok(())
    }

    /// Whether the core still wants what a dial brings.
    fn awaits(&self, dial: DialId) -> bool {
        matches!(self.conns.get(usize::from(dial.0)), Some(Conn::Dialing(id)) if *id == dial)
    }

    /// The link of a route, or `None` while it is connecting.
    #[inline]
    fn link_of(&self, route: Route) -> Result<Option<LinkId>> {
        match route {
            Route::Outgoing(conn) => match self.conns.get(usize::from(conn)) {
                Some(Conn::Open(id)) => return Ok(Some(*id)),
                Some(Conn::Dialing(_)) => return Ok(None),
                _ => {}
            },
            Route::Incoming(inbound) => {
                if self.links.get(inbound.into()).is_some_and(|it| it.incoming == Incoming::Open) {
                    return Ok(Some(inbound.into()));
                }
            }
        }
        Err(self.gone(route))
    }

    #[inline]
    fn outgoing(&self, conn: ConnId) -> Result<Option<LinkId>> {
        self.link_of(Route::Outgoing(conn))
    }

    #[inline]
    fn find(&self, route: Route) -> Option<LinkId> {
        self.link_of(route).ok()?
    }

    /// The error for a route that has no link.
    #[cold]
    fn gone(&self, route: Route) -> Error {
        if let Route::Outgoing(conn) = route
            && let Some(Conn::Ended { error, .. }) = self.conns.get(usize::from(conn))
        {
            return error.clone();
        }
        let port = &self.queues.adapter.port;
        Error::new(ErrorKind::Closed, format!("{port} has no connection {route:?}"))
    }
}

#[inline]
fn direction(route: Route) -> Direction {
    match route {
        Route::Outgoing(_) => Direction::Outgoing,
        Route::Incoming(_) => Direction::Incoming,
    }
}
