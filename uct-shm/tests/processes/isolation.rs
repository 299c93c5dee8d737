//! Peers that the kernel keeps apart. `.ci/shm` runs the tests that need root.
#![expect(unsafe_code, reason = "changes the user of a whole process")]

use rustix::process::{self, DumpableBehavior};
use uct_core::ErrorKind;

use crate::support::{CONN, Child, Line, Role, Worker, allocate, map};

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

#[test]
#[ignore = "needs root"]
fn a_peer_in_another_pid_namespace_is_refused() {
    let wrapper = ["unshare", "--pid", "--kill-child", "--mount-proc"];
    assert_refused(&Role::new("peer", serve).spawn_under(&wrapper), "another PID namespace");
}

#[test]
#[ignore = "needs root"]
fn a_peer_in_another_user_namespace_is_refused() {
    let wrapper = ["unshare", "--map-root-user"];
    assert_refused(&Role::new("peer", serve).spawn_under(&wrapper), "another user namespace");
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

#[test]
#[ignore = "needs root"]
fn the_transport_is_unavailable_under_another_namespaces_proc() {
    let peer = Role::new("peer", |_| {
        let error = uct_shm::domains(&uct_shm::Config::default()).unwrap_err();
        assert!(error.to_string().contains("mount a fresh one"), "{error}");
    });
    peer.spawn_under(&["unshare", "--pid", "--kill-child"]).finish();
}
