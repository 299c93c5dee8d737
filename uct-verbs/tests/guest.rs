//! Tests that damage the fabric. They run only in the guest of `scripts/rdma-vm`, one at a time.

mod support;

use std::{
    fs,
    net::{Ipv4Addr, Ipv6Addr},
    process::Command,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use support::{MIB, Memory, Rig, Way, Worker, eventually, pattern};
use uct_core::{
    Atomic, AtomicKind, Domain, ErrorKind, Header, Post, Route, Width, conformance::Event,
};
use uct_verbs::Config;

const TIMEOUT: Duration = Duration::from_secs(3);

/// The sole use of the guest's two links, which are repaired on drop.
struct Fabric {
    _turn: MutexGuard<'static, ()>,
}

impl Fabric {
    fn take() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        assert!(std::env::var_os("RDMA_VM").is_some(), "run this test under scripts/rdma-vm");
        Self { _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner) }
    }

    fn run(&self, line: &str) {
        assert!(Command::new("sh").args(["-ec", line]).status().unwrap().success(), "{line}");
    }

    /// Applies `netem` options to both directions.
    fn impair(&self, how: &str) {
        self.run(&format!("for n in 0 1; do tc qdisc replace dev roce$n root netem {how}; done"));
    }

    fn try_port(&self, number: usize) -> uct_core::Result<Arc<dyn Domain>> {
        let config = Config::default().devices([format!("rxe{number}")]).timeout(TIMEOUT);
        // Index 1 is the IPv4 address, which comes back a moment after the link does.
        uct_verbs::domains(&config.gid_index(1)).map(|mut domains| domains.remove(0))
    }

    fn rig(&self, len: usize) -> Rig {
        Rig::on([0, 1].map(|number| self.try_port(number).unwrap()), len)
    }

    /// Gives the second port one more address, and returns its GID index.
    fn add_address(&self, address: Ipv4Addr) -> u8 {
        self.run(&format!("ip addr add {address}/24 dev roce1"));
        let holds_it = |index: &u8| {
            let gid =
                fs::read_to_string(format!("/sys/class/infiniband/rxe1/ports/1/gids/{index}"));
            gid.is_ok_and(|gid| gid.trim().parse::<Ipv6Addr>() == Ok(address.to_ipv6_mapped()))
        };
        let find = || (0..16).find(holds_it);
        eventually(|| find().is_some());
        find().unwrap()
    }

    fn repair(&self) {
        self.run("ip -4 addr flush dev roce1 secondary");
        self.run("for n in 0 1; do tc qdisc del dev roce$n root 2>/dev/null || true; ip link set roce$n up; done");
        eventually(|| self.try_port(0).and(self.try_port(1)).is_ok());
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        self.repair();
    }
}

#[test]
#[ignore = "needs the guest of scripts/rdma-vm"]
fn with_loss_and_delay_everything_arrives_once_and_in_order() {
    let fabric = Fabric::take();
    let mut rig = fabric.rig(MIB / 2);
    fabric.impair("delay 2ms loss 2%");
    let conn = rig.origin.connect(&rig.target.address()).unwrap();

    let bytes = pattern(MIB / 2);
    let source = Memory::new(&*rig.domains[0], bytes.len()).filled(&bytes);
    let back = Memory::new(&*rig.domains[0], bytes.len());
    rig.origin.transfer(conn, Way::Put, &source, rig.key);
    rig.origin.transfer(conn, Way::Get, &back, rig.key);
    rig.origin.flush(conn).unwrap();
    assert!(rig.memory.bytes() == bytes && back.bytes() == bytes);

    rig.origin.put(conn, &[0; 8], rig.key);
    let add = Atomic::new(AtomicKind::Add, Width::U64, 1, 0);
    for _ in 0..200 {
        rig.origin.insist(|transport| transport.atomic(conn, add, rig.key, None));
    }
    rig.origin.flush(conn).unwrap();
    assert_eq!(rig.memory.bytes()[..8], 200u64.to_ne_bytes());

    let mut sent = 0;
    eventually(|| {
        let mut send =
            |arg| rig.origin.transport.send(conn, Header { tag: 0, arg }, bytes[..300].into());
        while sent < 300 && send(sent).unwrap() == Post::Accepted {
            sent += 1;
        }
        rig.origin.progress();
        rig.target.progress();
        rig.target.log.events().len() > 300
    });
    let Event::Accepted(inbound) = rig.target.log.events()[0] else { panic!("no connection") };
    let numbers = rig.target.log.received(Route::Incoming(inbound)).map(|(header, _)| header.arg);
    assert!(numbers.eq(0..300));
}

#[test]
#[ignore = "needs the guest of scripts/rdma-vm"]
fn a_put_between_fenced_gets_keeps_its_place_when_it_is_sent_again() {
    const LEN: usize = 32 << 10;
    let fabric = Fabric::take();
    let mut rig = fabric.rig(LEN);
    let [before, source, after] = [(); 3].map(|()| Memory::new(&*rig.domains[0], LEN));
    fabric.impair("loss 5%");
    for round in 1..=30 {
        source.pages.memory().copy_from([round; LEN][..].into());
        for (way, memory) in [(Way::Get, &before), (Way::Put, &source), (Way::Get, &after)] {
            rig.origin.fence(rig.conn);
            rig.origin.transfer(rig.conn, way, memory, rig.key);
        }
        rig.origin.flush(rig.conn).unwrap();
        assert!(before.bytes() == [round - 1; LEN] && after.bytes() == [round; LEN], "{round}");
    }
}

#[test]
#[ignore = "needs the guest of scripts/rdma-vm"]
fn handshakes_survive_lost_and_repeated_datagrams() {
    let fabric = Fabric::take();
    let mut rig = fabric.rig(8);
    fabric.impair("loss 20% duplicate 30%");
    let conns: Vec<_> = (0..20).map(|_| rig.origin.dial(&rig.target.address()).unwrap()).collect();
    conns.iter().for_each(|&conn| rig.origin.outcome(conn, &Event::Connected(conn)).unwrap());
    fabric.impair("loss 0%");
    conns.iter().for_each(|&conn| rig.origin.assert_works(conn, &rig.memory, rig.key));
}

#[test]
#[ignore = "needs the guest of scripts/rdma-vm"]
fn a_link_cut_mid_flush_fails_it_within_the_timeout_and_spares_other_peers() {
    let fabric = Fabric::take();
    let mut rig = fabric.rig(MIB);
    let idle = rig.origin.connect(&rig.target.address()).unwrap();
    let (neighbour, near) = (Worker::open(&*rig.domains[0]), Memory::new(&*rig.domains[0], 8));
    let other = rig.origin.connect(&neighbour.address()).unwrap();
    let source = Memory::new(&*rig.domains[0], MIB).filled(&[1; MIB]);

    // So slow that the cut comes after the first bytes, and long before the last.
    fabric.impair("rate 1mbit");
    rig.origin.transfer(rig.conn, Way::Put, &source, rig.key);
    let flush = rig.origin.start_flush(rig.conn).unwrap().unwrap();
    eventually(|| rig.memory.bytes()[0] == 1);
    fabric.run("for n in 0 1; do tc qdisc replace dev roce$n root handle 2: netem loss 100%; done");
    let cut = Instant::now();

    rig.origin.assert_works(other, &near, near.key(&*rig.domains[0]));
    for error in [rig.origin.outcome(rig.conn, &flush).unwrap_err(), rig.origin.await_failure(idle)]
    {
        assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
        assert!(error.to_string().contains("from rxe0:1 to 192.0.2.2"), "{error}");
        assert!(error.to_string().contains("link is cut"), "{error}");
    }
    assert!(cut.elapsed() < 3 * TIMEOUT, "{:?}, even allowing for a slow guest", cut.elapsed());
    rig.origin.disconnect(rig.conn);
    rig.origin.assert_works(other, &near, near.key(&*rig.domains[0]));
}

#[test]
#[ignore = "needs the guest of scripts/rdma-vm"]
fn a_port_that_goes_down_is_named_and_takes_connections_again_when_it_is_back() {
    let fabric = Fabric::take();
    let mut rig = fabric.rig(8);
    fabric.run("ip link set roce0 down");
    let address = rig.target.address();
    let errors = [
        rig.origin.await_failure(rig.conn),
        rig.origin.connect(&address).unwrap_err(),
        fabric.try_port(0).unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
        assert!(error.to_string().starts_with("port rxe0:1 "), "{error}");
    }
    fabric.repair();
    rig.conn = rig.origin.connect(&address).unwrap();
    rig.assert_works();
}

#[test]
#[ignore = "needs the guest of scripts/rdma-vm"]
fn a_port_that_loses_its_address_says_so_and_accepts_again_when_it_is_back_at_another_index() {
    let fabric = Fabric::take();
    let [ours, other] = [3, 4].map(|host| Ipv4Addr::new(192, 0, 2, host));
    let index = fabric.add_address(ours);
    let config = Config::default().devices(["rxe1"]).timeout(TIMEOUT).gid_index(index);
    let there = uct_verbs::domains(&config).unwrap().remove(0);
    let mut rig = Rig::on([fabric.try_port(0).unwrap(), there], 8);

    fabric.run(&format!("ip addr del {ours}/24 dev roce1"));
    // The kernel updates the GID table a moment later.
    eventually(|| {
        let error = rig.target.connect(&rig.origin.address()).unwrap_err();
        error.kind() == ErrorKind::Unreachable
            && error.to_string().starts_with("port rxe1:1 lost its address, 192.0.2.3")
    });

    // The target dials no more, so only the port's event can have it look again.
    fabric.add_address(other);
    assert_ne!(fabric.add_address(ours), index);
    rig.conn = rig.origin.connect(&rig.target.address()).unwrap();
    rig.assert_works();
}

#[test]
#[ignore = "needs the guest of scripts/rdma-vm"]
fn a_short_flap_of_either_port_fails_nothing() {
    let fabric = Fabric::take();
    let open = |name| uct_verbs::domains(&Config::default().devices([name])).unwrap().remove(0);
    let mut rig = Rig::on(["rxe0", "rxe1"].map(open), 8);
    for link in ["roce0", "roce1"] {
        fabric.run(&format!("ip link set {link} down; sleep 0.3; ip link set {link} up"));
        let back = Instant::now();
        rig.origin.until(|_| (back.elapsed() > Duration::from_secs(2)).then_some(()));
        rig.assert_works();
    }
}

#[test]
#[ignore = "needs the guest of scripts/rdma-vm"]
fn the_ipv4_address_is_picked_and_does_not_reach_an_ipv6_one() {
    let _fabric = Fabric::take();
    let open = |config: Config| uct_verbs::domains(&config.devices(["rxe0"])).unwrap().remove(0);
    let (picked, link_local) = (open(Config::default()), open(Config::default().gid_index(0)));
    assert_eq!(format!("{picked:?}"), "rc on rxe0:1 (192.0.2.1, RoCE v2 over IPv4)");
    let address = Worker::open(&*link_local).address();
    let error = Worker::open(&*picked).transport.reaches(&address).unwrap_err();
    assert!(error.to_string().contains("the peer on RoCE v2 over link-local IPv6"), "{error}");
}
