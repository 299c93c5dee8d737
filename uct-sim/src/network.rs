//! The network as a whole: its clock, and the loop that runs it.

use std::{
    cell::RefCell,
    fmt,
    rc::{Rc, Weak},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use uct_core::Clock;

use crate::{
    Counters, Model, Node,
    model::nanos,
    world::{NodeId, Shared, World},
};

/// The most lanes of a network.
pub const MAX_LANES: usize = 8;

type Poller = Rc<RefCell<dyn FnMut() -> usize>>;

/// Each node's poller. They hold workers, so they stay on their thread, apart from the world.
#[derive(Default)]
struct Pollers(RefCell<Vec<Option<Poller>>>);

thread_local! {
    /// Where a clock, which may go to any thread, finds the pollers of its network, by its id.
    static POLLERS: RefCell<Vec<(u64, Weak<Pollers>)>> = const { RefCell::new(Vec::new()) };
}

/// A simulated network.
///
/// Time stands still until someone waits: in [`step`](Self::step) and the calls built on it, in a
/// worker's blocking call, or by spinning on `progress`. The first two also run the
/// [pollers](Self::set_poller), so that other workers progress while one blocks.
pub struct Network {
    world: Shared,
    clock: Arc<VirtualClock>,
    pollers: Rc<Pollers>,
}

impl Network {
    /// A network with these lanes, and no nodes yet.
    ///
    /// # Panics
    ///
    /// Unless there are between one and [`MAX_LANES`] lanes.
    pub fn new(seed: u64, lanes: impl IntoIterator<Item = Model>) -> Self {
        let models: Vec<_> = lanes.into_iter().take(MAX_LANES + 1).collect();
        assert!((1..=MAX_LANES).contains(&models.len()), "a network has 1 to {MAX_LANES} lanes");
        let world = World::new(seed, models);
        let pollers = Rc::default();
        POLLERS.with_borrow_mut(|all| {
            all.retain(|(_, pollers)| pollers.strong_count() > 0);
            all.push((world.id, Rc::downgrade(&pollers)));
        });
        let world = Arc::new(Mutex::new(world));
        let clock = Arc::new(VirtualClock { world: world.clone(), start: Instant::now() });
        Self { world, clock, pollers }
    }

    /// Adds a node, with a port on every lane.
    pub fn add_node(&self) -> Node {
        self.pollers.0.borrow_mut().push(None);
        let id = self.world.lock().add_node();
        Node::new(self.world.clone(), id)
    }

    /// The virtual clock, for every context on this network.
    ///
    /// Waiting on it with no deadline panics if nothing can ever happen again.
    pub fn clock(&self) -> Arc<dyn Clock> {
        self.clock.clone()
    }

    /// The virtual time since the network was made.
    pub fn elapsed(&self) -> Duration {
        Duration::from_nanos(self.world.lock().agenda.now)
    }

    /// Has `poller` called whenever the node may have work. It progresses the node's workers, and
    /// returns zero only if they had nothing to do.
    ///
    /// It is also called from inside their own blocking calls, which a worker allows.
    pub fn set_poller(&self, node: &Node, poller: impl FnMut() -> usize + 'static) {
        let id = node.id_in(&self.world);
        let _old = self.pollers.0.borrow_mut()[id].replace(Rc::new(RefCell::new(poller)));
        self.world.lock().awake.wake(id);
    }

    /// Drops a node's poller, so that the node stalls. Its devices still serve RMA.
    pub fn remove_poller(&self, node: &Node) {
        let _old = self.pollers.0.borrow_mut()[node.id_in(&self.world)].take();
    }

    /// Polls the nodes that may have work or, if none had any, moves to the next event. Returns
    /// `false` if there was nothing left to do.
    pub fn step(&self) -> bool {
        step(&self.world, &self.pollers, u64::MAX)
    }

    /// Steps until `done`, and returns `false` if nothing was left to do before that.
    pub fn run_until(&self, mut done: impl FnMut() -> bool) -> bool {
        while !done() {
            if !self.step() {
                return done();
            }
        }
        true
    }

    /// Steps until nothing is left to do.
    pub fn run_until_idle(&self) {
        while self.step() {}
    }

    /// Steps for exactly this much virtual time.
    pub fn run_for(&self, time: Duration) {
        let end = self.world.lock().agenda.now + nanos(time);
        while step(&self.world, &self.pollers, end) {}
        self.world.lock().advance_to(end);
    }

    /// What all ports have counted.
    pub fn counters(&self) -> Counters {
        self.world.lock().ports.iter().map(|port| port.counters).sum()
    }

    /// Starts to record every call, event and report.
    pub fn record_trace(&self) {
        self.world.lock().agenda.trace.get_or_insert_default();
    }

    /// The lines recorded since the last call.
    pub fn take_trace(&self) -> Vec<String> {
        self.world.lock().agenda.trace.as_mut().map(std::mem::take).unwrap_or_default()
    }
}

impl fmt::Debug for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Network").field(&self.world).finish()
    }
}

impl Pollers {
    /// Polls some nodes, and says whether any had work.
    fn poll(&self, world: &Shared, nodes: impl IntoIterator<Item = NodeId>) -> bool {
        let mut worked = false;
        for node in nodes {
            let Some(poller) = self.0.borrow().get(node).cloned().flatten() else { continue };
            // A poller that is borrowed is itself waiting, further up the stack.
            let Ok(mut poller) = poller.try_borrow_mut() else { continue };
            if poller() > 0 {
                world.lock().awake.wake(node);
                worked = true;
            }
        }
        worked
    }
}

/// Does the next thing that is due by `limit`, if there is one.
fn step(world: &Shared, pollers: &Pollers, limit: u64) -> bool {
    let awake = world.lock().awake.take();
    if pollers.poll(world, awake) || world.lock().run_next(limit) {
        return true;
    }
    // A worker can have work that its transports never heard of, such as a callback to run.
    let nodes = pollers.0.borrow().len();
    pollers.poll(world, 0..nodes) || world.lock().run_next(limit)
}

#[derive(Debug)]
struct VirtualClock {
    world: Shared,
    start: Instant,
}

impl Clock for VirtualClock {
    fn now(&self) -> Instant {
        self.start + Duration::from_nanos(self.world.lock().agenda.now)
    }

    fn skip_idle_time(&self, deadline: Option<Instant>) -> bool {
        let limit = deadline.map(|deadline| nanos(deadline.saturating_duration_since(self.start)));
        let id = self.world.lock().id;
        let pollers =
            POLLERS.with_borrow(|all| all.iter().find(|entry| entry.0 == id)?.1.upgrade());
        if !step(&self.world, &pollers.unwrap_or_default(), limit.unwrap_or(u64::MAX)) {
            self.world.lock().wait_in_vain(limit);
        }
        true
    }

    fn stop_at(&self, time: Instant) {
        self.world.lock().agenda.stop_at(nanos(time.saturating_duration_since(self.start)));
    }
}
