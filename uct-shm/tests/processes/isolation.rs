//! Peers that the kernel keeps apart. `.ci/shm` runs the tests that need root.
#![expect(unsafe_code, reason = "changes the user of a whole process")]

use rustix::process::{self, DumpableBehavior, Resource};
use uct_core::{ConnId, Connect, ErrorKind, Route, conformance::Event};

use crate::support::{CONN, Child, Line, Role, Worker, allocate, header, limit, map, wait_for};

/// Gives up root, which may open anything, and sets whether this user may look into the process.
fn become_ordinary(dumpable: DumpableBehavior) {
    const NOBODY: u32 = 65_534;
    if process::geteuid().is_root() {
        // SAFETY: these calls take no pointers.
        assert_eq!(unsafe { [libc::setgid(NOBODY), libc::setuid(NOBODY)] }, [0, 0]);
    }
    process::set_dumpable_behavior(dumpable).unwrap();
}

/// Tells its address and a key, then echoes.
fn serve(line: Line) {
    let mut worker = Worker::listening(&line);
    let region = allocate(&*worker.domain, 1).unwrap();
    line.tell(&region.pack());
    worker.echo();
}

#[track_caller]
fn assert_refused(peer: &Child, reason: &str) {
    let mut worker = Worker::new();
    let address = peer.line.hear();
    for error in [
        worker.transport.reaches(&address).unwrap_err(),
        worker.transport.connect(CONN, &address).unwrap_err(),
        map(&*worker.domain, &peer.line.hear(), 1).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Unreachable);
        assert!(error.to_string().contains(reason), "{error}");
    }
}

#[test]
fn when_only_one_side_can_open_the_other_both_are_refused_at_connect() {
    let try_connect = |dumpable, reason: &'static str| {
        move |line: Line| {
            become_ordinary(dumpable);
            let mut worker = Worker::listening(&line);
            let error = worker.transport.connect(CONN, &line.hear()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::PermissionDenied);
            assert!(error.to_string().contains(reason), "{error}");
            line.tell(b"refused");
            line.hear();
        }
    };
    let open = Role::new("open", try_connect(DumpableBehavior::Dumpable, "can't open /proc/"));
    let shut = Role::new("shut", try_connect(DumpableBehavior::NotDumpable, "not dumpable"));
    let (open, shut) = (open.spawn(), shut.spawn());
    open.line.tell(&shut.line.hear());
    shut.line.tell(&open.line.hear());
    assert_eq!([open.line.hear(), shut.line.hear()], [b"refused"; 2]);
    for child in [open, shut] {
        child.line.tell(b"done");
        child.finish();
    }
}

#[test]
#[ignore = "needs root"]
fn a_peer_in_another_network_namespace_is_reached() {
    let peer = Role::new("peer", serve).spawn_under(&["unshare", "--net"]);
    let mut worker = Worker::connected(&peer.line);
    assert!(map(&*worker.domain, &peer.line.hear(), 1).unwrap().is_live());
    worker.check_echo();
}

const PID_NAMESPACE: &[&str] = &["unshare", "--pid", "--kill-child", "--mount-proc"];
const USER_NAMESPACE: &[&str] = &["unshare", "--map-root-user"];

#[test]
#[ignore = "needs root"]
fn a_peer_in_another_pid_or_user_namespace_is_reached_and_its_crash_is_seen() {
    let role = Role::new("peer", serve);
    let under_our_proc = &["unshare", "--pid", "--kill-child"];
    let both = &["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"];
    for wrapper in [PID_NAMESPACE, USER_NAMESPACE, under_our_proc, both] {
        let (mut peer, mut worker) = (role.spawn_under(wrapper), Worker::new());
        worker.meet(CONN, &peer.line.hear());
        let mapping = map(&*worker.domain, &peer.line.hear(), 1).unwrap();
        worker.check_echo();
        assert!(mapping.is_live());
        peer.kill();
        assert!(matches!(worker.next(), Event::Failed(CONN, e) if e.kind() == ErrorKind::PeerLost));
        wait_for(|| !mapping.is_live());
    }
}

#[test]
#[ignore = "needs root"]
fn a_peer_that_shares_neither_way_is_refused() {
    let role = Role::new("peer", serve);
    for (wrapper, kind) in [(PID_NAMESPACE, "PID"), (USER_NAMESPACE, "user")] {
        let peer = role.spawn_under(&[wrapper, &["--net"]].concat());
        assert_refused(&peer, &format!("another {kind} namespace and another network namespace"));
    }
}

#[test]
#[ignore = "needs root"]
fn another_user_is_kept_out_from_behind_a_user_namespace_in_which_both_are_root() {
    let try_peer = |line: &Line| {
        let mut worker = Worker::listening(line);
        let region = allocate(&*worker.domain, 1).unwrap();
        line.tell(&region.pack());
        let connecting = worker.transport.connect(CONN, &line.hear()).unwrap_err();
        for error in [connecting, map(&*worker.domain, &line.hear(), 1).unwrap_err()] {
            assert_eq!(error.kind(), ErrorKind::PermissionDenied);
            assert!(error.to_string().contains("another user"), "{error}");
        }
        line.tell(b"refused");
        line.hear();
    };
    let other = Role::new("other", |line| {
        // Only a process with one thread can make a user namespace.
        // SAFETY: the other thread is asleep, and holds no lock.
        if unsafe { libc::fork() } != 0 {
            let (_, status) = process::wait(process::WaitOptions::empty()).unwrap().unwrap();
            return assert_eq!(status.exit_status(), Some(0));
        }
        become_ordinary(DumpableBehavior::Dumpable);
        // SAFETY: the call takes no pointers.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWUSER) }, 0);
        std::fs::write("/proc/self/uid_map", "0 65534 1").unwrap();
        assert!(process::geteuid().is_root());
        try_peer(&line);
    });
    let other = other.spawn();
    try_peer(&other.line);
    other.finish();
}

#[test]
#[ignore = "needs root"]
fn a_stopped_peer_in_another_namespace_holds_up_only_its_own_connections() {
    let peer = Role::new("peer", serve).spawn_under(USER_NAMESPACE);
    let (address, key, mut worker) = (peer.line.hear(), peer.line.hear(), Worker::new());
    peer.stop();
    assert_eq!(worker.transport.connect(CONN, &address), Ok(Connect::InProgress));
    assert_eq!(map(&*worker.domain, &key, 1).unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(worker.progress(), []);
    peer.resume();
    assert_eq!(worker.next(), Event::Connected(CONN));

    peer.stop();
    worker.send(1, b"ping");
    peer.resume();
    assert_eq!(worker.next(), Event::Reply(CONN, header(1), b"ping".into()));
}

#[test]
#[ignore = "needs root"]
fn a_target_waits_for_a_stopped_origin_in_another_namespace_and_runs_its_message_if_it_dies() {
    let origin = Role::new("origin", |line| {
        let mut worker = Worker::new();
        worker.meet(CONN, &line.hear());
        worker.send(1, b"sent");
        line.tell(b"sent");
        line.hear();
    });
    let (origin, mut target) = (origin.spawn_under(USER_NAMESPACE), Worker::new());
    origin.line.tell(&target.transport.address());
    origin.line.hear();
    origin.stop();
    assert_eq!(target.progress(), []);
    drop(origin);
    let id = target.accept();
    assert_eq!(target.next(), Event::Message(id, header(1), b"sent".into()));
    assert_eq!(target.next(), Event::Lost(id));
}

#[test]
#[ignore = "needs root"]
fn more_sleepers_than_there_are_open_bells_are_woken_across_any_namespace() {
    let role = Role::new("peer", |line| Worker::listening(&line).echo());
    for (wrapper, is_apart) in [(USER_NAMESPACE, true), (&["unshare", "--net"], false)] {
        let peers: Vec<_> = (0..20).map(|it| (ConnId(it), role.spawn_under(wrapper))).collect();
        let mut worker = Worker::new();
        for (conn, peer) in &peers {
            match is_apart {
                true => worker.meet(*conn, &peer.line.hear()),
                false => assert_eq!(
                    worker.transport.connect(*conn, &peer.line.hear()),
                    Ok(Connect::Ready)
                ),
            }
        }
        for (conn, _) in peers.iter().cycle().take(60) {
            worker.post(Route::Outgoing(*conn), 1, b"ping");
            assert_eq!(worker.next(), Event::Reply(*conn, header(1), b"ping".into()));
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_peer_in_another_namespace_that_is_out_of_descriptors_says_so() {
    let peer = Role::new("peer", |line| {
        let mut worker = Worker::new();
        limit(Resource::Nofile, 64);
        let _all: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        line.tell(&worker.transport.address());
        line.hear();
        worker.find_nothing_until(&line);
    });
    let (peer, mut worker) = (peer.spawn_under(USER_NAMESPACE), Worker::new());
    worker.meet(CONN, &peer.line.hear());
    worker.send(0, b"");
    peer.line.tell(b"go");
    let Event::Failed(CONN, error) = worker.next() else { panic!() };
    assert!(error.to_string().contains("ulimit -n"), "{error}");
}

#[test]
#[ignore = "needs root"]
fn a_peer_of_another_user_is_refused_even_by_root() {
    let peer = Role::new("peer", |line| {
        become_ordinary(DumpableBehavior::Dumpable);
        serve(line);
    });
    assert_refused(&peer.spawn(), "runs as user 65534");
}
