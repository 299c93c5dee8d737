//! Descriptors, mappings and memory.

use std::fs;

use rustix::process::Resource;
use uct_core::{ConnId, Connect, ErrorKind, Route, conformance::Event};

use crate::support::{
    CONN, Role, Worker, allocate, alone, backed_bytes, bytes_of, descriptors, domain, header,
    limit, map, wait_for,
};

fn mappings() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().filter(|it| it.contains("rucx-")).count()
}

#[test]
fn ten_thousand_regions_take_few_descriptors_and_mappings_on_both_sides() {
    const COUNT: u64 = 10_000;
    alone(|| {
        limit(Resource::Nofile, 32);
        let (owner, peer) = (domain(), domain());
        let regions: Vec<_> = (0..COUNT).map(|_| allocate(&*owner, 8).unwrap()).collect();
        let keys: Vec<_> = regions.iter().map(|it| map(&*peer, &it.pack(), 8).unwrap()).collect();
        for (value, key) in (0..COUNT).zip(&keys) {
            key.memory().copy_from(value.to_ne_bytes()[..].into());
        }
        for (value, region) in (0..COUNT).zip(&regions) {
            assert_eq!(region.memory().view().to_array(), Some(value.to_ne_bytes()));
        }
        assert!(mappings() < 100);
    });
}

#[test]
fn memory_and_mappings_stay_flat_while_regions_come_and_go() {
    alone(|| {
        let (owner, peer) = (domain(), domain());
        drop(allocate(&*owner, 1).unwrap());
        let before = backed_bytes();
        for round in 0..2000 {
            let len = if round % 500 == 0 { 17 << 20 } else { 1 + round * 200 };
            let region = allocate(&*owner, len).unwrap();
            let mapping = map(&*peer, &region.pack(), len).unwrap();
            mapping.memory().chunk(len - 1, 1).copy_from([1][..].into());
            assert_eq!(region.memory().view().chunk(len - 1, 1).to_vec(), [1]);
            drop(region);
            assert!(!mapping.is_live());
        }
        assert_eq!(backed_bytes(), before);
        assert!(mappings() <= 10);
    });
}

#[test]
fn absurd_sizes_are_refused_and_take_no_memory() {
    alone(|| {
        let domain = domain();
        drop(allocate(&*domain, 1).unwrap());
        let before = backed_bytes();
        for len in [1 << 46, 1 << 62, usize::MAX] {
            let error = allocate(&*domain, len).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfResources);
            assert!(error.to_string().contains(&len.to_string()), "{error}");
        }
        assert_eq!(backed_bytes(), before);
        allocate(&*domain, 1).unwrap();
    });
}

#[test]
fn a_file_size_limit_gives_errors_and_no_signal() {
    alone(|| {
        limit(Resource::Fsize, 20 << 20);
        let mut worker = Worker::new();
        allocate(&*worker.domain, 1 << 20).unwrap();
        let error = allocate(&*worker.domain, 8 << 20).unwrap_err();
        assert!(error.to_string().contains("ulimit -f"), "{error}");

        let address = worker.transport.address();
        let error = (0..200).map(ConnId).find_map(|conn| {
            assert_eq!(worker.transport.connect(conn, &address), Ok(Connect::Ready));
            worker.transport.send(conn, Default::default(), [][..].into()).err()
        });
        assert_eq!(error.unwrap().kind(), ErrorKind::LimitExceeded);
    });
}

#[test]
fn what_has_been_freed_does_not_count_against_the_file_size_limit() {
    alone(|| {
        limit(Resource::Fsize, 24 << 20);
        let (owner, peer) = (domain(), domain());
        let kept = allocate(&*owner, 4).unwrap();
        kept.memory().copy_from(b"kept"[..].into());
        for _ in 0..100 {
            let region = allocate(&*owner, 3 << 20).unwrap();
            assert!(map(&*peer, &region.pack(), 3 << 20).unwrap().is_live());
        }
        assert_eq!(map(&*peer, &kept.pack(), 4).unwrap().memory().view().to_vec(), b"kept");
        wait_for(|| descriptors().len() < 24 && mappings() < 16);
    });
}

#[test]
#[ignore = "needs `vm.max_map_count` below 131,072, and takes 300 MiB"]
fn running_out_of_mappings_is_an_error_that_names_the_limit() {
    alone(|| {
        let (mut origin, mut target) = (Worker::new(), Worker::new());
        let address = target.transport.address();
        let error = (0..1 << 16).map(ConnId).find_map(|conn| {
            assert_eq!(origin.transport.connect(conn, &address), Ok(Connect::Ready));
            target.progress();
            origin.transport.send(conn, Default::default(), [][..].into()).err()
        });
        let error = error.expect("the mappings ran out");
        assert_eq!(error.kind(), ErrorKind::OutOfResources);
        assert!(error.to_string().contains("vm.max_map_count"), "{error}");
    });
}

#[test]
fn thousands_of_connections_to_one_peer_share_a_few_descriptors() {
    const COUNT: u32 = 3000;
    alone(|| {
        limit(Resource::Nofile, 32);
        let (mut origin, mut target) = (Worker::new(), Worker::new());
        for conn in (0..COUNT).map(ConnId) {
            let connected = origin.transport.connect(conn, &target.transport.address());
            assert_eq!(connected, Ok(Connect::Ready));
            origin.post(Route::Outgoing(conn), conn.0.into(), b"");
        }
        for _ in 0..2 * COUNT {
            if let Event::Message(id, header, _) = target.next() {
                target.transport.acknowledge(id, header.arg + 1);
            }
        }
        for _ in 0..COUNT {
            let Event::Acknowledged(conn, count) = origin.next() else { panic!() };
            assert_eq!(count, u64::from(conn.0) + 1);
        }
    });
}

#[test]
fn a_target_that_is_out_of_descriptors_fails_the_connection_and_says_why() {
    let target = Role::new("target", |line| {
        let mut worker = Worker::listening(&line);
        line.hear();
        limit(Resource::Nofile, 0);
        worker.find_nothing_until(&line);
    })
    .spawn();
    let mut origin = Worker::connected(&target.line);
    origin.send(0, b"");
    target.line.tell(b"go");
    let Event::Failed(CONN, error) = origin.next() else { panic!() };
    assert_eq!(error.kind(), ErrorKind::OutOfResources);
    assert!(error.to_string().contains("ulimit -n"), "{error}");
    target.line.tell(b"done");
    target.finish();
}

#[test]
fn a_brief_shortage_of_descriptors_at_a_target_loses_no_message() {
    let target = Role::new("target", |line| {
        let mut worker = Worker::listening(&line);
        line.hear();
        limit(Resource::Nofile, 0);
        assert_eq!(worker.progress(), []);
        limit(Resource::Nofile, 100);
        worker.echo();
    })
    .spawn();
    let mut origin = Worker::connected(&target.line);
    origin.send(1, b"early");
    target.line.tell(b"go");
    assert_eq!(origin.next(), Event::Reply(CONN, header(1), b"early".into()));
    drop(origin);
    target.finish();
}

#[test]
fn nothing_is_left_once_everything_is_dropped() {
    alone(|| {
        let before = descriptors();
        let (mut origin, mut target) = (Worker::new(), Worker::new());
        let region = allocate(&*target.domain, 8).unwrap();
        let mapping = map(&*origin.domain, &region.pack(), 8).unwrap();
        assert_eq!(origin.transport.connect(CONN, &target.transport.address()), Ok(Connect::Ready));
        origin.send(0, b"");
        target.accept();
        drop((origin, target, region, mapping));
        assert_eq!((descriptors(), mappings()), (before, 0));
    });
}

#[test]
fn a_peer_costs_one_descriptor_and_none_once_its_connection_and_key_are_gone() {
    const PEERS: u32 = 60;
    let peer = Role::new("peer", |line| {
        let mut worker = Worker::listening(&line);
        let region = allocate(&*worker.domain, 1).unwrap();
        line.tell(&region.pack());
        worker.echo();
        line.hear();
    });
    alone(|| {
        let peers: Vec<_> = (0..PEERS).map(|conn| (ConnId(conn), peer.spawn())).collect();
        let mut worker = Worker::new();
        let before = (descriptors().len(), mappings());
        let mut keys = Vec::new();
        for (conn, peer) in &peers {
            assert_eq!(worker.transport.connect(*conn, &peer.line.hear()), Ok(Connect::Ready));
            keys.push(map(&*worker.domain, &peer.line.hear(), 1).unwrap());
        }
        for (conn, _) in peers.iter().chain(&peers) {
            worker.post(Route::Outgoing(*conn), 1, b"ping");
            assert_eq!(worker.next(), Event::Reply(*conn, header(1), b"ping".into()));
        }
        // Each one's lifeline, and the bells of 16.
        assert_eq!(descriptors().len(), before.0 + PEERS as usize + 16);
        drop(keys);
        peers.iter().for_each(|(conn, _)| _ = worker.transport.close(*conn));
        wait_for(|| (descriptors().len(), mappings()) == before);
    });
}

#[test]
fn clients_that_are_killed_at_any_moment_leave_nothing_at_a_server() {
    let client = Role::new("client", |line| {
        let (mut worker, address) = (Worker::new(), line.hear());
        line.tell(b"running");
        for _ in 0..1000 {
            assert_eq!(worker.transport.connect(CONN, &address), Ok(Connect::Ready));
            worker.send(0, b"hello");
            let _ = worker.transport.close(CONN);
        }
        line.hear();
    });
    alone(|| {
        let mut server = Worker::new();
        let held = || (descriptors().len(), mappings(), bytes_of("rucx-rings"));
        let before = held();
        for round in 0..100 {
            let client = client.spawn();
            client.line.tell(&server.transport.address());
            client.line.hear();
            (0..round).for_each(|_| _ = server.progress());
            drop(client);
            server.progress();
        }
        // The claims of a thousand slots take two pages more.
        let slack = 2 * rustix::param::page_size() as u64;
        wait_for(|| {
            server.progress();
            let now = held();
            (now.0, now.1) == (before.0, before.1) && now.2 <= before.2 + slack
        });
    });
}
