//! What concerns the whole process. Each test here runs in one of its own.
#![expect(unsafe_code, reason = "forks, and restores the default action for SIGPIPE")]

use std::{
    env,
    fs::{self, File},
    io::{Read, Write},
    os::fd::AsFd,
    process::Command,
    thread,
    time::Duration,
};

use rustix::{
    process::{self, Pid, Resource, Rlimit, WaitOptions},
    time::{ClockId, clock_gettime},
};
use uct_core::{ConnId, Disconnect, ErrorKind, Header, Post, Route, conformance::Event, os};

use crate::{
    leaving::post_while_leaving,
    side::{CONN, PATIENCE, Side, StandIn, last_words, take},
};

/// Runs the calling test again, alone in a process, and there runs `test`.
fn alone(test: impl FnOnce()) {
    const MARK: &str = "UCT_TCP_TEST_IS_ALONE";
    if env::var_os(MARK).is_some() {
        return test();
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]).env(MARK, "1");
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && said.contains("1 passed"), "{}\n{said}", output.status);
}

fn count(directory: &str) -> usize {
    fs::read_dir(directory).unwrap().count()
}

/// Takes every free descriptor.
fn hoard() -> Vec<File> {
    let limit = Rlimit { current: Some(100), ..process::getrlimit(Resource::Nofile) };
    process::setrlimit(Resource::Nofile, limit).unwrap();
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

fn assert_idle() {
    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    let before = cpu();
    thread::sleep(Duration::from_millis(500));
    assert!(cpu() - before < Duration::from_millis(25), "it used {:?}", cpu() - before);
}

#[test]
fn workers_leave_no_descriptor_behind() {
    alone(|| {
        let before = count("/proc/self/fd");
        let (mut first, mut second, silent) = (Side::new(), Side::new(), StandIn::new());
        first.join(CONN, &mut second);
        second.join(CONN, &mut first);
        first.dial(ConnId(1), &first.address_at(&[silent.port()]));
        let others = (second.knock(), silent.greeted(&first));
        drop((first, second, silent, others));
        assert_eq!(count("/proc/self/fd"), before);
    });
}

#[test]
fn without_descriptors_both_ends_say_so_nothing_spins_and_later_peers_get_in() {
    alone(|| {
        let (mut origin, mut target) = (Side::new(), Side::new());
        let mut hoard = hoard();
        origin.dial(CONN, &target.transport.address());
        let error = origin.failure();
        assert_eq!(error.kind(), ErrorKind::OutOfResources);
        assert!(error.to_string().contains("raise `ulimit -n`"), "{error}");

        hoard.pop();
        origin.dial(CONN, &target.transport.address());
        let error = origin.failure();
        assert_eq!(error.kind(), ErrorKind::OutOfResources);
        assert!(error.to_string().contains("the peer has run out"), "{error}");
        assert_idle();

        hoard.pop();
        origin.join(CONN, &mut target);
    });
}

#[test]
fn a_cancel_needs_no_free_descriptor_at_either_end() {
    alone(|| {
        let (mut origin, mut target) = (Side::new(), Side::new());
        let inbound = origin.join(CONN, &mut target);
        post_while_leaving(&mut origin, Route::Outgoing(CONN), &[0; 5000]);
        let _hoard = hoard();
        assert_eq!(origin.transport.disconnect(CONN), Disconnect::Released);
        assert_idle();
        assert_eq!(target.report(), Event::Lost(inbound));
    });
}

#[test]
fn a_stranger_gives_up_its_descriptor_to_a_peer() {
    alone(|| {
        let mut target = Side::new();
        let mut stranger = target.knock();
        let _earlier = target.let_in();
        let mut hoard = hoard();
        hoard.pop();
        let _peer = target.let_in();
        assert_eq!(last_words(&mut stranger), []);
    });
}

#[test]
fn a_listener_that_can_accept_nothing_waits_without_spinning() {
    alone(|| {
        let mut target = Side::new();
        let flags = (rustix::net::AddressFamily::INET, rustix::net::SocketType::STREAM);
        let socket = rustix::net::socket(flags.0, flags.1, None).unwrap();
        let limit = process::getrlimit(Resource::Nofile);
        // Below the number of the descriptor that is kept in reserve.
        process::setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
        let port = std::net::SocketAddr::from(([127, 0, 0, 1], target.port()));
        rustix::net::connect(&socket, &port).unwrap();
        let mut peer = std::net::TcpStream::from(socket);
        peer.write_all(&target.hello()).unwrap();
        assert_idle();
        assert_eq!(target.progress(), 0);

        process::setrlimit(Resource::Nofile, limit).unwrap();
        target.accepted();
        assert_eq!(take(&mut peer, 24), target.welcome());
    });
}

#[test]
fn a_sleeping_worker_costs_nothing_before_or_after_its_peer_leaves() {
    alone(|| {
        let (mut origin, mut target) = (Side::new(), Side::new());
        origin.join(CONN, &mut target);
        assert_idle();
        drop(target);
        assert_eq!(origin.report(), Event::Closed(CONN));
        origin.sleep(Duration::ZERO);
        assert!(!origin.sleep(Duration::from_millis(100)));
        assert_idle();
    });
}

#[test]
fn writing_to_a_dead_peer_raises_no_sigpipe() {
    alone(|| {
        // SAFETY: the default action is no code of ours.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        for len in [8, 100_000] {
            let mut origin = Side::new();
            drop(origin.join_by_hand());
            let payload = vec![0; len];
            while origin.transport.send(CONN, Header::default(), payload[..].into())
                != Ok(Post::Full)
            {
                origin.transport.push(Route::Outgoing(CONN));
            }
            assert_eq!(origin.failure().kind(), ErrorKind::PeerLost);
        }
    });
}

#[test]
fn a_forked_child_neither_harms_nor_keeps_its_parents_connections() {
    alone(|| {
        let (mut origin, mut target) = (Side::new(), Side::new());
        let inbound = origin.join(CONN, &mut target);
        let (mut kept, mut watcher) = (Side::new(), Side::new());
        let watched = kept.join(CONN, &mut watcher);
        let (mut near, mut far) = std::os::unix::net::UnixStream::pair().unwrap();

        // SAFETY: the C library keeps its allocator usable, and the child never returns.
        let child = unsafe { libc::fork() };
        if child == 0 {
            drop(near);
            let refused = origin.transport.connect(ConnId(1), &target.transport.address());
            let _ = origin.transport.send(CONN, Header::default(), b"child"[..].into());
            origin.progress();
            target.progress();
            drop((origin, target));
            let _ = far.write_all(b"!").and_then(|()| far.read(&mut [0]));
            let is_right = refused.is_err_and(|error| error.kind() == ErrorKind::Forked);
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(i32::from(!is_right)) };
        }
        assert!(os::sleep([near.as_fd()], Some(PATIENCE)), "the child is stuck");
        near.read_exact(&mut [0]).unwrap();
        origin.tell(CONN, &mut target, inbound, 1);
        origin.join(ConnId(1), &mut target);
        drop(kept);
        assert_eq!(watcher.report(), Event::Lost(watched));

        drop(near);
        let ended = process::waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap();
        assert_eq!(ended.unwrap().1.exit_status(), Some(0));
    });
}

#[test]
fn what_has_left_outlives_a_process_that_exits_with_input_unread() {
    alone(|| {
        let mut target = Side::new();
        let (mut near, mut far) = std::os::unix::net::UnixStream::pair().unwrap();
        near.set_read_timeout(Some(PATIENCE)).unwrap();
        // SAFETY: the C library keeps its allocator usable, and the child never returns.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let mut origin = Side::new();
            origin.dial(CONN, &target.transport.address());
            origin.report();
            far.write_all(b"!").and_then(|()| far.read_exact(&mut [0])).unwrap();
            let left = post_while_leaving(&mut origin, Route::Outgoing(CONN), &[1; 5000]);
            far.write_all(&left.to_ne_bytes()).unwrap();
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(0) };
        }
        let inbound = target.accepted();
        near.read_exact(&mut [0]).unwrap();
        post_while_leaving(&mut target, Route::Incoming(inbound), &[2; 5000]);
        let mut left = [0; 8];
        near.write_all(b"!").and_then(|()| near.read_exact(&mut left)).unwrap();
        process::waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap();

        let left = u64::from_ne_bytes(left);
        let message = |arg| Event::Message(inbound, Header { tag: 0, arg }, vec![1; 5000]);
        let expected = (0..left).map(message).chain([Event::Lost(inbound)]);
        assert!(target.reports(left as usize + 1).into_iter().eq(expected));
    });
}
