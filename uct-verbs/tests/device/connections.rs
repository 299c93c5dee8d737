//! Many connections, stalled ones, and ones that end.

use std::time::Duration;

use uct_core::{
    ConnId, ErrorKind, Flush, FlushScope, Header, Post, Route, Token, conformance::Event,
};
use uct_verbs::Config;

use crate::support::{Rig, Worker, eventually};

fn connect_many(rig: &mut Rig, count: usize) -> Vec<ConnId> {
    let address = rig.target.address();
    let conns: Vec<_> = (0..count).map(|_| rig.origin.dial(&address).unwrap()).collect();
    conns.iter().for_each(|&conn| rig.origin.outcome(conn, &Event::Connected(conn)).unwrap());
    conns
}

#[test]
#[ignore = "needs an RDMA device"]
fn three_hundred_connections_at_once_need_no_progress_at_the_target() {
    let mut rig = Rig::new(&Config::default(), 300);
    for (index, conn) in connect_many(&mut rig, 300).into_iter().enumerate() {
        rig.origin.put(conn, &[1], rig.key.at(index as u64));
    }
    let started = rig.origin.transport.flush_iface(FlushScope::Remote, Some(Token(0)));
    assert_eq!(started, Ok(Flush::InFlight));
    rig.origin.until(|origin| origin.heard(&Event::IfaceFlushed(Token(0))).then_some(()));
    assert_eq!(rig.memory.bytes(), [1; 300]);
}

/// Their send queues together are deeper than the completion queue, and nothing is polled meanwhile.
#[test]
#[ignore = "needs an RDMA device"]
fn failing_every_request_of_many_full_queues_does_not_overrun_the_completions() {
    let mut rig = Rig::new(&Config::default().batching(true), 8);
    let bad_key = uct_core::DeviceKey { handle: !rig.key.handle, ..rig.key };
    let conns = connect_many(&mut rig, 64);
    for &conn in &conns {
        let transport = &mut rig.origin.transport;
        while transport.put_short(conn, [0][..].into(), bad_key) == Ok(Post::Accepted) {}
        transport.push(Route::Outgoing(conn));
    }
    for conn in conns {
        assert_eq!(rig.origin.await_failure(conn).kind(), ErrorKind::PermissionDenied);
    }
    rig.assert_works();
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_stalled_peer_with_every_receive_buffer_full_holds_up_nobody_else_and_loses_nothing() {
    let mut rig = Rig::new(&Config::default(), 4096);
    let mut stalled = Worker::open(&*rig.domains[1]);
    let mut sent = 0;
    for _ in 0..10 {
        let conn = rig.origin.connect(&stalled.address()).unwrap();
        let transport = &mut rig.origin.transport;
        while transport.send(conn, Header::default(), [7; 1000][..].into()) == Ok(Post::Accepted) {
            sent += 1;
        }
    }
    assert!(sent > 128, "only {sent} messages, which all found buffers");
    for round in 0..100 {
        rig.origin.put(rig.conn, &[round; 4096], rig.key);
    }
    rig.origin.flush(rig.conn).unwrap();
    assert_eq!(rig.memory.bytes(), [99; 4096]);

    let is_message = |event: &&Event| matches!(event, Event::Message(..));
    stalled
        .until(|this| (this.log.events().iter().filter(is_message).count() == sent).then_some(()));
}

#[test]
#[ignore = "needs an RDMA device"]
fn probes_keep_an_idle_connection_for_longer_than_the_timeout() {
    let timeout = Duration::from_secs(2);
    let mut rig = Rig::new(&Config::default().timeout(timeout), 8);
    let (start, before) = (std::time::Instant::now(), uct_verbs::counts().posts);
    rig.origin.until(|_| (start.elapsed() > timeout).then_some(()));
    assert!((1..=9).contains(&(uct_verbs::counts().posts - before)));
    rig.assert_works();
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_target_that_leaves_after_seeing_a_put_fails_nothing() {
    let Rig { mut origin, target, conn, memory, key, domains: _domains } =
        Rig::new(&Config::default(), 8);
    origin.put(conn, &[9; 8], key);
    eventually(|| memory.bytes() == [9; 8]);
    drop(target);
    let flushed = origin.start_flush(conn).unwrap().unwrap();
    origin.outcome(conn, &flushed).unwrap();
    origin.outcome(conn, &Event::Closed(conn)).unwrap();
    assert_eq!(origin.transport.flush_iface(FlushScope::Remote, None), Ok(Flush::Done));
}

#[test]
#[ignore = "needs an RDMA device"]
fn connecting_says_whether_the_worker_is_gone_or_nobody_answers() {
    let config = Config::default().timeout(Duration::from_secs(2));
    let Rig { mut origin, target, memory, domains: [_here, there], .. } = Rig::new(&config, 8);
    let address = target.address();
    drop((target, memory));
    let error = origin.connect(&address).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(error.to_string().contains("that worker has shut down"), "{error}");
    drop(there);
    let error = origin.connect(&address).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(error.to_string().contains("no answer in 2s"), "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn ports_are_listed_and_unknown_ones_refused_by_name() {
    let [domain, _] = crate::support::domains(&Config::default());
    assert!(uct_verbs::device_names().iter().any(|name| name == domain.device()));
    let error = uct_verbs::domains(&Config::default().devices(["none_0:1"])).unwrap_err();
    assert!(error.to_string().contains(domain.device()), "{error}");
    let config = Config::default().devices([domain.device()]).gid_index(255);
    assert!(uct_verbs::domains(&config).unwrap_err().to_string().contains("no GID at index 255"));
}

/// The requests of `work`, on a rig whose long timeout keeps probes out of the count.
fn posts(config: Config, conns: usize, work: impl Fn(&mut Rig, &[ConnId])) -> u64 {
    let mut rig = Rig::new(&config.timeout(Duration::from_secs(3600)), 1024);
    let conns = connect_many(&mut rig, conns);
    let before = uct_verbs::counts().posts;
    work(&mut rig, &conns);
    uct_verbs::counts().posts - before
}

#[test]
#[ignore = "needs an RDMA device"]
fn scattered_puts_that_outnumber_the_bounce_buffers_draw_no_reads() {
    let scatter = |rig: &mut Rig, conns: &[ConnId]| {
        for &conn in conns.iter().cycle().take(1000) {
            rig.origin.put(conn, &[1; 1024], rig.key);
        }
    };
    assert_eq!(posts(Config::default(), 200, scatter), 1000);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_fence_between_puts_takes_a_read_only_where_writes_may_be_reordered() {
    let fenced = |rig: &mut Rig, conns: &[ConnId]| {
        for byte in 1..=10 {
            rig.origin.put(conns[0], &[byte], rig.key);
            rig.origin.fence(conns[0]);
        }
        rig.origin.flush(conns[0]).unwrap();
        assert_eq!(rig.memory.bytes()[0], 10);
    };
    assert_eq!(posts(Config::default().read_at_fence(false), 1, fenced), 10 + 1);
    assert_eq!(posts(Config::default().read_at_fence(true), 1, fenced), 10 + 9 + 1);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_partition_that_the_port_is_not_in_is_refused_by_name() {
    let [domain, _] = crate::support::domains(&Config::default());
    let config = Config::default().devices([domain.device()]).partition(0x7abc);
    let error = uct_verbs::domains(&config).unwrap_err();
    assert!(error.to_string().contains("isn't in partition 0x7abc; it has 0x"), "{error}");
}
