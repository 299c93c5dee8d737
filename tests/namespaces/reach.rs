//! Who reaches whom, and by what.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
};

use rucx::{AtomicOp, Config, Rights};

use crate::{
    Origin,
    lan::Lan,
    noise,
    support::{PATIENCE, role},
    target, transports, two_hosts,
};

#[test]
#[ignore = "needs root"]
fn one_worker_reaches_neighbours_by_shared_memory_and_other_hosts_by_tcp() {
    let target = target();
    let mut origin = Origin::new();
    let far = origin.lan.host();
    let near = target.env("UCX_NET_DEVICES", "eth0");
    let remotes =
        [&near, &far.cast(&target), &near.env("UCX_TLS", "tcp")].map(|it| origin.meet(it));

    for (value, remote) in (1u64..).zip(&remotes) {
        remote.endpoint.put(&value.to_ne_bytes(), &remote.key, 64, PATIENCE).unwrap();
    }
    origin.worker.flush(PATIENCE).unwrap();
    for ((value, remote), transport) in (1u64..).zip(&remotes).zip(["shm", "tcp", "tcp"]) {
        // A second endpoint is ordered behind nothing but the flush.
        let observer = origin.worker.connect(&remote.address).unwrap();
        assert_eq!(observer.fetch(AtomicOp::Add(0), &remote.key, 64, PATIENCE).unwrap(), value);
        remote.exercise();
        assert_eq!(transports(&remote.endpoint), [transport]);
    }
    let mut ips: Vec<_> = origin.host.connections();
    ips.iter_mut().for_each(|peer| peer.truncate(peer.rfind(':').unwrap()));
    ips.sort();
    ips.dedup();
    assert_eq!(ips, ["127.0.0.1".to_owned(), far.ipv4().to_string()]);
}

#[test]
#[ignore = "needs root"]
fn an_address_that_cannot_be_bound_yet_leaves_the_others_working() {
    let target = target();
    let mut origin = Origin::new();
    let far = origin.lan.host();
    far.run("echo 1000 > /proc/sys/net/ipv6/conf/eth0/dad_transmits; echo 1 > /proc/sys/net/ipv6/conf/eth0/accept_dad");
    far.run("ip address add fd99::1/64 dev eth0");
    assert!(far.run("ip address show tentative").contains("fd99::1"));
    origin.meet(&far.cast(&target)).exercise();
}

#[test]
#[ignore = "needs root"]
fn a_host_with_only_ipv6_is_reached_by_it() {
    let target = target();
    let mut origin = Origin::new();
    let far = origin.lan.host();
    far.run("ip -4 address flush dev eth0");
    let remote = origin.meet(&far.cast(&target));
    remote.exercise();
    let [peer] = &origin.host.connections()[..] else { panic!("not one connection") };
    assert!(peer.starts_with(&format!("[{}]", far.ipv6())), "{peer}");
}

#[test]
#[ignore = "needs root"]
fn an_address_that_leads_nowhere_gives_way_to_the_next() {
    let target = target();
    let mut origin = Origin::new();
    let far = origin.lan.host();
    origin.host.run(&format!("ip neighbour add {} lladdr 02:00:00:00:00:00 dev eth0", far.ipv4()));
    let remote = origin.meet(&far.cast(&target).env("UCX_NET_DEVICES", "all"));
    remote.exercise();
    let [peer] = &origin.host.connections()[..] else { panic!("not one connection") };
    assert!(peer.starts_with(&format!("[{}]", far.ipv6())), "{peer}");
}

#[test]
#[ignore = "needs root"]
fn by_default_no_port_is_open_to_other_hosts_and_the_error_says_what_to_set() {
    let target = role("target", |test| {
        let worker = Config::default().open().unwrap().worker().unwrap();
        test.send(worker.address());
        test.serve(&worker);
    });
    let mut origin = Origin::new();
    let far = origin.lan.host();
    let peer = far.cast(&target).spawn();
    let error = origin.worker.connect(&peer.recv()).unwrap_err();
    assert_eq!(error.kind(), rucx::ErrorKind::Unreachable);
    assert!(error.to_string().contains("UCX_NET_DEVICES"), "{error}");

    let listeners = far.run("ss -Hltn");
    assert_eq!(listeners.lines().count(), 2, "{listeners}");
    assert!(listeners.contains(" 127.0.0.1:") && listeners.contains(" [::1]:"), "{listeners}");
}

#[test]
#[ignore = "needs root"]
fn garbage_at_our_port_disturbs_no_peer_old_or_new() {
    let (origin, far, mut remote) = two_hosts(&[("UCX_TCP_PORT_RANGE", "7000-7000")]);

    let knock = || TcpStream::connect((far.ipv4(), 7000)).unwrap();
    let silent: Vec<_> = (0..200).map(|_| knock()).collect();
    for (len, start) in
        (0..18).flat_map(|power| [(32 << power, &b""[..]), (32 << power, b"rucx\x02")])
    {
        let mut stranger = knock();
        stranger.set_write_timeout(Some(PATIENCE)).unwrap();
        let _hung_up_on = stranger.write_all(&[start, &noise(len)].concat());
        assert_dropped(stranger);
    }
    remote.exercise();
    remote.endpoint = origin.worker.connect(&remote.address).unwrap();
    remote.exercise();
    silent.into_iter().for_each(assert_dropped);
}

fn assert_dropped(mut stranger: TcpStream) {
    stranger.set_read_timeout(Some(PATIENCE)).unwrap();
    if let Err(error) = stranger.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    }
}

#[test]
#[ignore = "needs root"]
fn sixty_four_processes_on_eight_hosts_exchange_all_to_all() {
    const RANKS: usize = 64;
    const PER_HOST: usize = 8;
    const BLOCK: usize = 20_000;
    const COUNTER: usize = RANKS * BLOCK;
    let block = |from: usize, to: usize| [from as u8, to as u8].repeat(BLOCK / 2);

    let rank = role("rank", |test| {
        let me = test.recv_u64() as usize;
        let context = rucx::init().unwrap();
        let worker = context.worker().unwrap();
        let region = context.register(vec![0; COUNTER + 8], Rights::ALL).unwrap();
        test.send(worker.address());
        test.send(region.key());
        let meet =
            |_| (worker.connect(&test.recv()).unwrap(), context.unpack_key(&test.recv()).unwrap());
        let peers: Vec<_> = (0..RANKS).map(meet).collect();

        for (to, (endpoint, key)) in peers.iter().enumerate() {
            endpoint.start_put(block(me, to), key, me * BLOCK).unwrap();
            endpoint.start_atomic(AtomicOp::Add(me as u64), key, COUNTER).unwrap();
        }
        worker.flush(PATIENCE).unwrap();
        for (to, (endpoint, _)) in peers.iter().enumerate().filter(|(to, _)| *to != me) {
            let expected = if to / PER_HOST == me / PER_HOST { "shm" } else { "tcp" };
            assert_eq!(transports(endpoint), [expected], "from {me} to {to}");
        }
        test.send(b"flushed");
        test.recv_serving(&worker);

        let mut received = vec![0; COUNTER];
        region.read(0, &mut received).unwrap();
        assert!(received.chunks(BLOCK).enumerate().all(|(from, got)| got == block(from, me)));
        assert_eq!(region.load::<u64>(COUNTER).unwrap(), (0..RANKS as u64).sum::<u64>());
    });

    let mut lan = Lan::new();
    let hosts: Vec<_> = (0..RANKS / PER_HOST).map(|_| lan.host()).collect();
    let ranks: Vec<_> = (0..RANKS).map(|me| hosts[me / PER_HOST].cast(&rank).spawn()).collect();
    (0..).zip(&ranks).for_each(|(me, peer)| peer.send_u64(me));
    let cards: Vec<_> = ranks.iter().flat_map(|peer| [peer.recv(), peer.recv()]).collect();
    ranks.iter().for_each(|peer| cards.iter().for_each(|card| peer.send(card)));
    ranks.iter().for_each(|peer| assert_eq!(peer.recv(), b"flushed"));
    ranks.iter().for_each(|peer| peer.send(b"check"));
}
