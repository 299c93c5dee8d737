//! What concerns the whole process. Each test here runs in one of its own.
#![expect(unsafe_code, reason = "forks")]

use std::{
    fs::{self, File},
    io::Write,
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
    time::{Duration, Instant},
};

use rucx::{Connector, ErrorKind};
use rustix::{
    process::{self, Pid, Resource, Rlimit, WaitOptions},
    thread::{CpuSet, sched_getcpu, sched_setaffinity},
};

use crate::{
    assert_reaches, idle_worker, join, knock, listener, request,
    support::{PATIENCE, alone, cpu_time, kind},
    worker,
};

fn count(directory: &str) -> usize {
    fs::read_dir(directory).unwrap().count()
}

#[track_caller]
fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "it never came to that");
        thread::sleep(Duration::from_millis(5));
    }
}

#[track_caller]
fn assert_idle() {
    let before = cpu_time();
    thread::sleep(Duration::from_millis(500));
    assert!(cpu_time() - before < Duration::from_millis(25), "it used {:?}", cpu_time() - before);
}

#[test]
fn nothing_is_left_of_listeners_and_their_clients() {
    alone(|| {
        let held = || (count("/proc/self/fd"), count("/proc/self/task"));
        let before = held();
        let (client, server, listener) = (worker("tcp"), worker("tcp"), listener());
        let (endpoint, accepted) = join(&listener, &client, &server);
        assert_reaches(&client, &endpoint, &server);
        let unanswered = Connector::new().start(&client, listener.local_addr()).unwrap();
        let stranger = knock(listener.local_addr());
        drop((endpoint, accepted, unanswered, listener, client, server, stranger));
        eventually(|| held() == before);
    });
}

#[test]
fn a_loop_of_listeners_and_withdrawn_requests_holds_few_descriptors() {
    alone(|| {
        // On one processor, the thread that closes the sockets is furthest behind.
        let mut here = CpuSet::new();
        here.set(sched_getcpu());
        sched_setaffinity(None, &here).unwrap();
        let (worker, gone) = (idle_worker("self"), listener().local_addr());
        let limit = Rlimit { current: Some(150), ..process::getrlimit(Resource::Nofile) };
        process::setrlimit(Resource::Nofile, limit).unwrap();
        (0..5000).for_each(|_| drop(listener()));
        for _ in 0..5000 {
            drop(Connector::new().start(&worker, gone).unwrap());
            drop(File::open("/dev/null").unwrap());
        }
    });
}

#[test]
fn a_flood_of_requests_that_nobody_takes_holds_few_descriptors_and_loses_none() {
    const FLOOD: u64 = 400;
    alone(|| {
        let (worker, listener) = (idle_worker("self"), listener());
        let before = count("/proc/self/fd");
        let ask = |id| {
            let mut stream = knock(listener.local_addr());
            stream.write_all(&request(id, &[])).unwrap();
            stream
        };
        let flood: Vec<_> = (0..FLOOD).map(ask).collect();
        let held = || count("/proc/self/fd") - before - flood.len();
        eventually(|| held() >= 128);
        thread::sleep(Duration::from_millis(100));
        assert_idle();
        assert!(held() <= 256, "it holds {}", held());
        let take = |_| listener.wait(&worker, PATIENCE).unwrap().client_id().unwrap();
        let mut ids: Vec<_> = (0..FLOOD).map(take).collect();
        ids.sort_unstable();
        assert!(ids.into_iter().eq(0..FLOOD));
    });
}

#[test]
fn without_descriptors_a_client_names_the_limit_and_a_listener_waits_without_spinning() {
    alone(|| {
        let (worker, listener) = (idle_worker("self"), listener());
        // A thread that is starting holds a descriptor for a moment, which the hoard would miss.
        assert_idle();
        let limit = Rlimit { current: Some(100), ..process::getrlimit(Resource::Nofile) };
        process::setrlimit(Resource::Nofile, limit).unwrap();
        let mut hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        let error = Connector::new().connect(&worker, listener.local_addr(), PATIENCE).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::OutOfResources);
        assert!(error.to_string().contains("raise `ulimit -n`"), "{error}");

        hoard.pop();
        let mut client = knock(listener.local_addr());
        client.write_all(&request(1, &[])).unwrap();
        assert_idle();
        drop(hoard);
        assert_eq!(listener.wait(&worker, PATIENCE).unwrap().client_id(), Some(1));
    });
}

#[test]
fn a_forked_child_can_drop_its_parents_handles_and_make_its_own() {
    alone(|| {
        let (parent, listening) = (idle_worker("tcp"), listener());
        let connecting = Connector::new().start(&parent, listening.local_addr()).unwrap();
        let incoming = listening.wait(&parent, PATIENCE).unwrap();
        let next = listening.incoming();
        // SAFETY: the C library keeps its allocator usable, and the child never returns.
        let child = unsafe { libc::fork() };
        let mut connecting = connecting;
        if child == 0 {
            // SAFETY: it takes a number. The signal ends a child that hangs.
            unsafe { libc::alarm(PATIENCE.as_secs() as u32) };
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                let own = idle_worker("self");
                assert_eq!(kind(listening.try_incoming()), ErrorKind::Forked);
                assert_eq!(kind(connecting.wait(&own, PATIENCE)), ErrorKind::Forked);
                drop((listening, connecting, incoming, next));
                join(&listener(), &own, &own);
            }));
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(outcome.is_err().into()) };
        }
        let ended = process::waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap();
        assert_eq!(ended.unwrap().1.exit_status(), Some(0));
        let _endpoint = incoming.accept(&parent, b"still here").unwrap();
        assert_eq!(connecting.wait(&parent, PATIENCE).unwrap().1, b"still here");
        join(&listening, &parent, &parent);
    });
}
