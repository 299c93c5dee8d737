//! The state of a network, behind one lock that is never held across a call to its user.
//!
//! A post works out at once when each of its steps will happen, and puts them on the agenda. A step
//! that a worker must hear of ends in one of its link's two queues, which `progress` turns into
//! reports.

mod agenda;
mod connection;
mod link;
mod lookout;
mod messages;
mod reports;
mod rma;
mod shelf;
mod window;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fmt::{self, Arguments},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use parking_lot::Mutex;
use uct_core::{Alarm, ConnId, Error, ErrorKind, Token};

use self::{
    agenda::{Agenda, Awake, Step},
    link::{Link, Side, State, ToOrigin, ToTarget},
};
pub(crate) use self::{
    lookout::FeedBuffer,
    reports::Report,
    rma::Request,
    window::{Room, in_place},
};
use crate::{Counters, Fault, Hold, Model, domain::Region};

pub(crate) type Shared = Arc<Mutex<World>>;
pub(crate) type NodeId = usize;
/// The node's number times the number of lanes, plus the lane's.
pub(crate) type PortId = usize;
pub(crate) type IfaceId = usize;

/// A connection, for both its ends. It is never reused, so a step may outlive its link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LinkId(u64);

pub(crate) struct World {
    /// Tells this network's addresses and keys from another's. It has no effect on a run.
    pub(crate) id: u64,
    pub(crate) agenda: Agenda,
    pub(crate) awake: Awake,
    pub(crate) models: Vec<Model>,
    pub(crate) ports: Vec<PortState>,
    pub(crate) regions: BTreeMap<u64, Region>,
    /// The origins and targets of connections that ended with an excuse.
    pub(crate) losses: BTreeSet<(NodeId, NodeId)>,
    ifaces: Vec<Iface>,
    links: Links,
}

#[derive(Default)]
pub(crate) struct PortState {
    pub(crate) lane: usize,
    pub(crate) counters: Counters,
    pub(crate) scripted: [u32; Fault::COUNT],
    pub(crate) choked: bool,
    node: NodeId,
    crashed: bool,
    ifaces: Vec<IfaceId>,
    busy_until: u64,
    hold: Option<Hold>,
    held: Vec<(LinkId, Step)>,
}

/// One worker's transport on one port.
struct Iface {
    port: PortId,
    /// `None` once the transport has been dropped.
    alarm: Option<Alarm>,
    conns: BTreeMap<ConnId, LinkId>,
    /// The links that lead here, accepted or not.
    incoming: BTreeSet<LinkId>,
    /// The accepted ones, by `InboundId`.
    inbounds: Vec<Option<LinkId>>,
    /// The ends that have arrivals, in the order of their next turns.
    ready: VecDeque<(LinkId, Side)>,
    /// The ends that hold posts back.
    batching: Vec<(LinkId, Side)>,
    /// The flushes of the whole interface, and the links that each still waits for.
    flushes: Vec<(Token, BTreeSet<LinkId>)>,
    /// The links with RMA that isn't known to be visible.
    unflushed: BTreeSet<LinkId>,
    /// A time, and how often `progress` found nothing to do at it.
    idle_polls: (u64, u32),
    /// Since the last poll began, something has happened that no feed shows.
    bell: Box<AtomicU64>,
}

#[derive(Default)]
struct Links(BTreeMap<LinkId, Box<Link>>);

impl Links {
    /// A link that a table of an interface names, or that was just looked up.
    fn live(&mut self, id: LinkId) -> &mut Link {
        self.0.get_mut(&id).expect("a link outlives the tables that name it")
    }
}

impl World {
    pub(crate) fn new(seed: u64, mut models: Vec<Model>) -> Self {
        static NETWORKS: AtomicU64 = AtomicU64::new(0);
        models.iter_mut().for_each(|model| model.capabilities = model.capabilities());
        Self {
            // Relaxed: only a source of different numbers.
            id: NETWORKS.fetch_add(1, Ordering::Relaxed),
            agenda: Agenda::new(seed),
            awake: Awake::default(),
            models,
            ports: Vec::new(),
            regions: BTreeMap::new(),
            losses: BTreeSet::new(),
            ifaces: Vec::new(),
            links: Links::default(),
        }
    }

    pub(crate) fn add_node(&mut self) -> NodeId {
        let node = self.ports.len() / self.models.len();
        let port = |lane| PortState { node, lane, ..PortState::default() };
        self.ports.extend((0..self.models.len()).map(port));
        node
    }

    pub(crate) fn open(&mut self, port: PortId, alarm: Alarm) -> IfaceId {
        self.ports[port].ifaces.push(self.ifaces.len());
        self.ifaces.push(Iface {
            port,
            alarm: Some(alarm),
            conns: BTreeMap::new(),
            incoming: BTreeSet::new(),
            inbounds: Vec::new(),
            ready: VecDeque::new(),
            batching: Vec::new(),
            flushes: Vec::new(),
            unflushed: BTreeSet::new(),
            idle_polls: (0, 0),
            bell: Box::default(),
        });
        self.ifaces.len() - 1
    }

    pub(crate) fn model(&self, port: PortId) -> &Model {
        &self.models[self.ports[port].lane]
    }

    pub(crate) fn iface_model(&self, iface: IfaceId) -> &Model {
        self.model(self.ifaces[iface].port)
    }

    /// Whether a fault strikes at this chance.
    pub(crate) fn strikes(&mut self, port: PortId, fault: Fault) -> bool {
        let odds = self.model(port).odds[fault as usize];
        let scripted = &mut self.ports[port].scripted[fault as usize];
        let strikes = *scripted > 0 || (odds > 0.0 && self.agenda.rng.f64() < odds);
        *scripted = scripted.saturating_sub(1);
        if strikes {
            self.agenda.note(format_args!("  fault {fault:?}"));
        }
        strikes
    }

    pub(crate) fn wake_port(&mut self, port: PortId) {
        self.awake.wake(self.ports[port].node);
        self.ports[port].ifaces.clone().into_iter().for_each(|iface| self.ring(iface));
    }

    /// Notes a call or a report at an interface, whose worker may then have more to do.
    pub(crate) fn activity(&mut self, iface: IfaceId, what: Arguments<'_>) {
        let PortState { node, lane, .. } = self.ports[self.ifaces[iface].port];
        self.awake.wake(node);
        self.agenda.note(format_args!("node {node} lane {lane}: {what}"));
    }

    /// Panics if the caller of a transport didn't do as it `must`. A second panic would abort, so
    /// during one this is left to the error paths.
    #[track_caller]
    pub(crate) fn require(&self, holds: bool, must: Arguments<'_>) {
        assert!(
            holds || std::thread::panicking(),
            "breach of the Transport contract ({self:?}): {must}"
        );
    }

    pub(crate) fn advance_to(&mut self, time: u64) {
        self.agenda.now = self.agenda.now.max(time);
    }

    /// Moves to the next steps and runs them, unless they come after `limit`.
    pub(crate) fn run_next(&mut self, limit: u64) -> bool {
        let Some(time) = self.agenda.next_time().filter(|&time| time <= limit) else {
            return false;
        };
        self.advance_to(time);
        self.run_due();
        true
    }

    /// Lets a blocking call's deadline pass, when nothing happens before it.
    pub(crate) fn wait_in_vain(&mut self, deadline: Option<u64>) {
        let Some(deadline) = deadline else {
            panic!("deadlock ({self:?}): a call waits with no deadline, and nothing can happen");
        };
        self.advance_to(deadline);
    }

    fn run_due(&mut self) {
        while let Some((id, step)) = self.agenda.pop_due() {
            self.run(id, step);
        }
    }

    pub(crate) fn set_hold(&mut self, port: PortId, hold: Option<Hold>) {
        self.ports[port].hold = hold;
        for (id, step) in std::mem::take(&mut self.ports[port].held) {
            self.run(id, step);
        }
    }

    fn run(&mut self, id: LinkId, step: Step) {
        let Some(link) = self.links.0.get_mut(&id) else { return };
        let port = &mut self.ports[link.origin.port];
        if port.hold.is_some_and(|hold| step.is_kept_by(hold)) {
            return port.held.push((id, step));
        }
        let (from, to, lane) = (port.node, link.target.port / self.models.len(), link.lane);
        self.agenda.note(format_args!("  {from} to {to} lane {lane}: {step:?}"));
        match step {
            Step::Establish => self.establish(id),
            Step::Read(number) => self.read_operand(id, number),
            Step::Apply(number) => self.apply(id, number),
            Step::Land(number) => link.rma.land(number),
            Step::ToOrigin(arrival) => self.arrive_at_origin(id, arrival),
            Step::ToTarget(arrival) => self.arrive_at_target(id, arrival),
            Step::Look(side) => self.look(id, side),
            Step::Unblock => {
                [link.origin.iface, link.target.iface].into_iter().for_each(|it| self.ring(it))
            }
            Step::Restore => self.restore(id),
            Step::Break => self.break_by_fault(id),
            Step::Release => self.finish_draining(id),
        }
    }

    fn arrive_at_origin(&mut self, id: LinkId, arrival: ToOrigin) {
        let link = self.links.live(id);
        let lost = matches!(arrival, ToOrigin::Retired(n) if link.cut && !link.rma.is_applied(n));
        if link.ended || lost {
            return;
        }
        if let ToOrigin::Failed(_) | ToOrigin::Closed = arrival {
            link.ended = true;
            self.ifaces[link.origin.iface].alarm.iter().for_each(Alarm::raise);
        }
        let node = self.ports[link.origin.port].node;
        if self.feed_origin(id, &arrival) {
            return self.awake.wake(node);
        }
        self.links.live(id).to_origin.push_back(arrival);
        self.list(id, Side::Origin);
    }

    fn arrive_at_target(&mut self, id: LinkId, arrival: ToTarget) {
        let link = self.links.live(id);
        if let ToTarget::Lost = arrival {
            return self.lose(id);
        }
        let is_spared = match (link.closed_at, &arrival) {
            (Some(time), ToTarget::Message(message)) => message.leaves_at <= time,
            (Some(_), ToTarget::Closed) => link.closed_at.take().is_some(),
            _ => false,
        };
        if !is_spared && (link.cut || link.state == State::Draining) {
            return;
        }
        let node = self.ports[link.target.port].node;
        if self.feed_target(id, &arrival) {
            return self.awake.wake(node);
        }
        self.links.live(id).to_target.push_back(arrival);
        self.list(id, Side::Target);
    }

    /// Gives an end that has arrivals a turn in its interface's next `progress`.
    fn list(&mut self, id: LinkId, side: Side) {
        let end = self.links.live(id).end(side);
        if !std::mem::replace(&mut end.listed, true) {
            self.ifaces[end.iface].ready.push_back((id, side));
        }
        let iface = end.iface;
        self.ring(iface);
    }

    pub(crate) fn for_each_link_from(&mut self, port: PortId, action: impl Fn(&mut Self, LinkId)) {
        let ifaces = self.ports[port].ifaces.iter();
        let links: Vec<_> = ifaces.flat_map(|&i| self.ifaces[i].conns.values().copied()).collect();
        links.into_iter().for_each(|id| action(self, id));
    }
}

/// The answer to a call that the model doesn't offer at all.
fn unsupported(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("this simulated lane doesn't offer {what}"))
}

impl Step {
    fn is_kept_by(&self, hold: Hold) -> bool {
        match self {
            Self::Look(_) | Self::Unblock | Self::Restore | Self::Break | Self::Release => false,
            Self::ToOrigin(ToOrigin::Failed(_)) | Self::ToTarget(ToTarget::Lost) => false,
            Self::ToOrigin(_) => true,
            _ => hold == Hold::Everything,
        }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {} at {} ns", self.agenda.seed, self.agenda.now)
    }
}
