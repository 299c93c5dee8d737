//! Several hosts on one machine, as network namespaces. `.ci/namespaces` runs these as root.
//!
//! The test's thread is the origin, on the first host.

mod failures;
mod lan;
#[cfg(feature = "command")]
mod perf;
mod reach;
#[path = "../support/mod.rs"]
mod support;

use std::time::Duration;

use rucx::{AtomicOp, Config, Endpoint, LaneStatus, RemoteKey, Rights, Worker};

use crate::{
    lan::{Host, Lan},
    support::{Link, PATIENCE, Peer, Role, role},
};

/// The size of a target's region, which is more than the sockets of a connection hold.
const LEN: usize = 48 << 20;

/// The origin's timeout for a cut link.
const TIMEOUT: Duration = Duration::from_secs(4);

/// Exposes a region, and serves until the test has finished.
fn target() -> Role {
    role("target", |test: &Link| {
        let context = rucx::init().unwrap();
        let worker = context.worker().unwrap();
        let region = context.register(vec![0; LEN], Rights::ALL).unwrap();
        test.send(worker.address());
        test.send(region.key());
        test.serve(&worker);
    })
}

struct Origin {
    worker: Worker,
    host: Host,
    lan: Lan,
}

impl Origin {
    fn new() -> Self {
        let config = Config::default().net_devices("eth0").timeout(TIMEOUT);
        let mut lan = Lan::new();
        let host = lan.host();
        host.enter();
        Self { worker: config.open().unwrap().worker().unwrap(), host, lan }
    }

    /// Starts a target, and makes an endpoint to it.
    fn meet(&self, target: &Role) -> Remote {
        let process = target.spawn();
        let address = process.recv();
        let key = self.worker.context().unpack_key(&process.recv()).unwrap();
        Remote { endpoint: self.worker.connect(&address).unwrap(), address, key, process }
    }
}

/// An origin, and a target on a second host with these settings. They have been seen to work.
fn two_hosts(settings: &[(&str, &str)]) -> (Origin, Host, Remote) {
    let target = target();
    let mut origin = Origin::new();
    let far = origin.lan.host();
    let target =
        settings.iter().fold(far.cast(&target), |role, (name, value)| role.env(name, value));
    let remote = origin.meet(&target);
    remote.exercise();
    (origin, far, remote)
}

struct Remote {
    endpoint: Endpoint,
    address: Vec<u8>,
    key: RemoteKey,
    process: Peer,
}

impl Remote {
    /// Checks puts, gets and atomics, short and long.
    fn exercise(&self) {
        let (endpoint, key) = (&self.endpoint, &self.key);
        for (offset, len) in [(3, 1), (8, 8), (1, 5000), (77, 3 << 20)] {
            let (data, mut back) = (noise(len), vec![0; len]);
            endpoint.put(&data, key, offset, PATIENCE).unwrap();
            endpoint.flush(PATIENCE).unwrap();
            endpoint.get(&mut back, key, offset, PATIENCE).unwrap();
            assert!(back == data, "{len} bytes came back changed");
        }
        let before = endpoint.fetch(AtomicOp::Add(5u64), key, 0, PATIENCE).unwrap();
        assert_eq!(
            endpoint.fetch(AtomicOp::Add(0u64), key, 0, PATIENCE).unwrap(),
            before.wrapping_add(5)
        );
    }
}

/// The transports that an endpoint is connected by.
fn transports(endpoint: &Endpoint) -> Vec<String> {
    let lanes = endpoint.lanes().unwrap().into_iter();
    lanes.filter(|lane| lane.status == LaneStatus::Connected).map(|lane| lane.transport).collect()
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}
