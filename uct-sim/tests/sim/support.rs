//! Workers on a simulated network, and the mixes of lanes that tests run on.

use std::{
    fmt::Debug,
    rc::Rc,
    sync::{Arc, Mutex},
    time::Duration,
};

use ucp_core::{
    Context, Endpoint, Error, ErrorKind, FlushMode, Order, Region, RemoteKey, Request, Result,
    Rights, Value, Worker,
};
use uct_core::Domain;
use uct_sim::{Model, Network, Node, Port};

/// The deadline of every wait that must end, in virtual time.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
pub(crate) const LEN: usize = 64 << 10;
/// Where tests keep a flag, and how many bytes of data fit before it.
pub(crate) const FLAG: usize = LEN - 8;

/// A node with a context and a worker, which the network progresses until it is dropped or stalled.
pub(crate) struct Rank {
    pub(crate) worker: Worker,
    pub(crate) context: Context,
    pub(crate) node: Node,
    network: Rc<Network>,
}

impl Rank {
    pub(crate) fn new(network: &Rc<Network>) -> Self {
        let node = network.add_node();
        Self::with_domains(network, node.domains(), node)
    }

    /// A rank that has only some of the lanes.
    pub(crate) fn on_lanes(network: &Rc<Network>, lanes: &[usize]) -> Self {
        let node = network.add_node();
        Self::with_domains(
            network,
            lanes.iter().map(|&lane| node.port(lane).domain()).collect(),
            node,
        )
    }

    pub(crate) fn with_domains(
        network: &Rc<Network>,
        domains: Vec<Arc<dyn Domain>>,
        node: Node,
    ) -> Self {
        let context = Context::builder().domains(domains).clock(network.clock()).build().unwrap();
        let worker = context.worker().unwrap();
        let rank = Self { worker, context, node, network: network.clone() };
        rank.resume();
        rank
    }

    pub(crate) fn stall(&self) {
        self.network.remove_poller(&self.node);
    }

    pub(crate) fn resume(&self) {
        let worker = self.worker.clone();
        self.network.set_poller(&self.node, move || worker.progress());
    }

    pub(crate) fn crash(&self) {
        self.stall();
        self.node.crash();
    }

    /// A new endpoint to `target`, and a new region there.
    pub(crate) fn path_to(&self, target: &Rank) -> Path {
        let ep = self.worker.connect(target.worker.address()).unwrap();
        let region = target.context.allocate(LEN, Rights::ALL).unwrap();
        Path { ep, key: self.key_to(&region), region }
    }

    pub(crate) fn key_to(&self, region: &Region) -> RemoteKey {
        self.context.unpack_key(region.key()).unwrap()
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        self.stall();
    }
}

pub(crate) struct Path {
    pub(crate) ep: Endpoint,
    pub(crate) key: RemoteKey,
    pub(crate) region: Region,
}

impl Path {
    /// Puts a word, without waiting.
    pub(crate) fn put(&self, offset: usize, value: u64) {
        self.ep.try_put(&value.to_ne_bytes(), &self.key, offset).unwrap();
    }

    /// Starts to fill all before the flag with `byte`. It is large enough to use every rail.
    pub(crate) fn fill(&self, byte: u8) {
        self.ep.start_put(vec![byte; FLAG], &self.key, 0).unwrap();
    }

    pub(crate) fn is_filled(&self, byte: u8) -> bool {
        contents(&self.region)[..FLAG] == vec![byte; FLAG]
    }

    pub(crate) fn word(&self, offset: usize) -> u64 {
        self.region.load(offset).unwrap()
    }

    pub(crate) fn start_flush(&self) -> Request {
        self.ep.start_flush(FlushMode::Remote).unwrap()
    }
}

/// Two ranks, and a path from one to the other.
pub(crate) struct Pair {
    pub(crate) path: Path,
    pub(crate) origin: Rank,
    pub(crate) target: Rank,
    pub(crate) network: Rc<Network>,
}

impl Pair {
    /// A pair whose endpoint hasn't been used.
    pub(crate) fn unconnected(seed: u64, lanes: impl IntoIterator<Item = Model>) -> Self {
        let network = Rc::new(Network::new(seed, lanes));
        let (origin, target) = (Rank::new(&network), Rank::new(&network));
        Self { path: origin.path_to(&target), origin, target, network }
    }

    pub(crate) fn new(lanes: impl IntoIterator<Item = Model>) -> Self {
        Self::unconnected(0, lanes).connected()
    }

    pub(crate) fn connected(self) -> Self {
        self.path.ep.on_failure(drop);
        self.network.run_until_idle();
        self
    }

    pub(crate) fn in_program_order(mut self) -> Self {
        let address = self.target.worker.address();
        self.path.ep = self.origin.worker.connect_ordered(address, Order::Program).unwrap();
        self.connected()
    }

    /// The endpoints that a listener would pair: the origin's as the client, and the target's.
    pub(crate) fn listener_ends(&self) -> (Endpoint, Endpoint) {
        let (client, server) = (&self.origin.worker, &self.target.worker);
        let (accepted, invitation) = server.raw().expect(client.address(), Order::Relaxed).unwrap();
        let (dialled, dialler) = client.raw().connect_later(Order::Relaxed).unwrap();
        dialler.dial(server.address(), invitation.ticket()).unwrap();
        (dialled, accepted)
    }

    /// The origin's port on a lane.
    pub(crate) fn port(&self, lane: usize) -> Port {
        self.origin.node.port(lane)
    }

    pub(crate) fn ports(&self) -> impl Iterator<Item = Port> {
        (0..self.origin.context.domains().len()).map(|lane| self.port(lane))
    }

    /// Whether a request is still running once the network can do no more.
    pub(crate) fn is_stuck<T: Value>(&self, request: &mut Request<T>) -> bool {
        self.network.run_until_idle();
        request.test().is_none()
    }

    /// A region of the target's own memory, which is never mapped, and its key.
    pub(crate) fn heap(&self) -> (Region, RemoteKey) {
        let region = self.target.context.register(vec![0; LEN], Rights::ALL).unwrap();
        let key = self.origin.key_to(&region);
        (region, key)
    }
}

/// Messages only, with acknowledgements that the transport carries.
pub(crate) fn rings() -> Model {
    Model::mm().maps_memory(false)
}

/// The same, with windows.
pub(crate) fn windows() -> Model {
    Model::shm().maps_memory(false)
}

pub(crate) fn two_rails() -> [Model; 2] {
    [Model::rc(), Model::rc()]
}

/// The mixes of lanes on which operations take time.
pub(crate) fn slow_mixes() -> Vec<(&'static str, Vec<Model>)> {
    vec![
        ("rings", vec![rings()]),
        ("windows", vec![windows()]),
        ("smsg", vec![Model::ugni_smsg()]),
        ("stream", vec![Model::stream()]),
        ("ugni", vec![Model::ugni_rdma(), Model::ugni_smsg()]),
        ("cuda", vec![Model::cuda_copy(), Model::stream()]),
        ("rc", vec![Model::rc()]),
        ("two rails", two_rails().into()),
    ]
}

fn run_on(mixes: Vec<(&str, Vec<Model>)>, mut test: impl FnMut(Pair)) {
    for (name, lanes) in mixes {
        println!("on {name}");
        test(Pair::unconnected(0, lanes));
    }
}

/// Runs a test on an unconnected pair for each mix on which operations take time.
pub(crate) fn on_slow_mixes(test: impl FnMut(Pair)) {
    run_on(slow_mixes(), test);
}

/// The same, and on mapped memory too.
pub(crate) fn on_every_mix(mut test: impl FnMut(Pair)) {
    run_on(vec![("mm", vec![Model::mm()])], &mut test);
    on_slow_mixes(test);
}

pub(crate) fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// Bytes in which no run repeats at any offset that a transfer is split at.
pub(crate) fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

#[track_caller]
pub(crate) fn kind<T: Debug>(result: Result<T, impl Into<Error> + Debug>) -> ErrorKind {
    result.unwrap_err().into().kind()
}

/// What callbacks have recorded, in their order.
pub(crate) struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T: Send + 'static> Log<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    pub(crate) fn writer(&self) -> impl Fn(T) + Send + use<T> {
        let log = self.0.clone();
        move |entry| log.lock().unwrap().push(entry)
    }

    pub(crate) fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

impl Log<Result<(), ErrorKind>> {
    /// Records each time that a request ends.
    pub(crate) fn of(request: Request, worker: &Worker) -> Self {
        let log = Self::new();
        let write = log.writer();
        request.on_complete(worker, move |result| write(result.map_err(|error| error.kind())));
        log
    }
}
