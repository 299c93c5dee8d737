//! Peers that die, forks, and a process's limits.
#![expect(unsafe_code, reason = "forks")]

use std::{fs, io::Read, time::Duration};

use rustix::{
    process::{Resource, Rlimit, setrlimit},
    thread::{CapabilitySet, capabilities, set_capabilities},
};
use uct_core::{ErrorKind, Header, Lend, Post, Rights, Token, conformance::Event};
use uct_verbs::Config;

use crate::support::{
    MIB, Memory, Rig, Twin, Way, Worker, domain, domains, eventually, pattern, pinned_bytes, unpack,
};

fn impatient() -> Config {
    Config::default().timeout(Duration::from_secs(3))
}

/// Returns when the test that started this process has ended.
fn wait_for_the_end() {
    let _ = std::io::stdin().read(&mut [0]);
}

/// The twin's part: offers a worker and memory, runs `then`, and waits to be killed.
fn serve(then: impl FnOnce()) {
    let domain = domain(&impatient(), 1);
    let (worker, memory) = (Worker::open(&*domain), Memory::new(&*domain, MIB));
    then();
    Twin::say(&[&worker.address(), &memory.registration.as_ref().unwrap().pack()]);
    wait_for_the_end();
}

/// Gives up the capability with which root ignores `ulimit -l`. Devices that are open by then refuse
/// further commands.
fn obey_limits() {
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
}

fn limit_locked_memory(bytes: usize) {
    let limit = Some(bytes as u64);
    setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
}

#[track_caller]
fn assert_names_the_limit(error: &uct_core::Error) {
    assert_eq!(error.kind(), ErrorKind::OutOfResources, "{error}");
    assert!(error.to_string().contains("`ulimit -l` is "), "{error}");
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_killed_target_fails_its_busy_and_idle_connections_and_no_others() {
    let Some(mut twin) = Twin::start() else { return serve(|| ()) };
    let said = twin.listen();
    let mut rig = Rig::new(&impatient(), 8);
    let [busy, idle] = [(); 2].map(|()| rig.origin.connect(&said[0]).unwrap());
    let (key, local) = (unpack(&*rig.domains[0], &said[1]), Memory::new(&*rig.domains[0], MIB));
    drop(twin);
    rig.origin.transfer(busy, Way::Get, &local, key);
    let flush = rig.origin.start_flush(busy).unwrap().unwrap();
    rig.assert_works();
    for error in [rig.origin.outcome(busy, &flush).unwrap_err(), rig.origin.await_failure(idle)] {
        assert_eq!(error.kind(), ErrorKind::PeerLost, "{error}");
        assert!(error.to_string().contains("died or the link is cut"), "{error}");
    }
    rig.origin.disconnect(busy);
    rig.assert_works();
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_killed_origin_is_lost() {
    let Some(mut twin) = Twin::start() else {
        let mut address = [0; 1024];
        let len = std::io::stdin().read(&mut address).unwrap();
        let mut origin = Worker::open(&*domain(&impatient(), 0));
        let conn = origin.connect(&address[..len]).unwrap();
        origin.insist(|transport| transport.send(conn, Header::default(), [1][..].into()));
        return wait_for_the_end();
    };
    let mut target = Worker::open(&*domain(&impatient(), 1));
    std::io::Write::write_all(twin.0.stdin.as_mut().unwrap(), &target.address()).unwrap();
    let inbound = target.until(|target| match target.log.events().last() {
        Some(Event::Message(inbound, ..)) => Some(*inbound),
        _ => None,
    });
    drop(twin);
    target.until(|target| target.heard(&Event::Lost(inbound)).then_some(()));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_forked_child_does_not_keep_its_dead_parent_answering() {
    let Some(mut twin) = Twin::start() else {
        // SAFETY: the child only reads a pipe, and exits.
        return serve(|| unsafe {
            if libc::fork() == 0 {
                libc::read(0, [0u8].as_mut_ptr().cast(), 1);
                libc::_exit(0);
            }
        });
    };
    let said = twin.listen();
    let mut origin = Worker::open(&*domain(&impatient(), 0));
    let conn = origin.connect(&said[0]).unwrap();
    let _keeps_the_child = twin.0.stdin.take();
    drop(twin);
    assert_eq!(origin.await_failure(conn).kind(), ErrorKind::PeerLost);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_forked_child_that_drops_everything_harms_nothing() {
    Twin::run(|| {
        let mut rig = Rig::new(&Config::default(), 8);
        let mut status = -1;
        // SAFETY: this process runs one test, and the child only drops values and exits.
        unsafe {
            match libc::fork() {
                0 => {
                    drop(rig);
                    libc::_exit(0);
                }
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        assert_eq!(status, 0);
        rig.assert_works();
        rig.conn = rig.origin.connect(&rig.target.address()).unwrap();
        rig.assert_works();
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_idle_worker_pins_under_two_mebibytes_and_leaves_nothing_behind() {
    Twin::run(|| {
        let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
        let before = descriptors();
        let worker = Worker::open(&*domain(&Config::default(), 0));
        assert!((1..2 * MIB).contains(&pinned_bytes()), "{}", pinned_bytes());
        drop(worker);
        Rig::new(&Config::default(), MIB).assert_works();
        assert_eq!((pinned_bytes(), descriptors()), (0, before));
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_target_that_never_progresses_keeps_nothing_of_origins_that_have_left() {
    Twin::run(|| {
        // Each connection then pins buffers, by which it can be seen.
        let [here, there] = domains(&Config::default().without_shared_receives());
        let (target, memory) = (Worker::open(&*there), Memory::new(&*there, 4096));
        let before = pinned_bytes();
        for (puts, disconnects) in [(false, true), (false, false), (true, false)] {
            let mut origin = Worker::open(&*here);
            let conn = origin.connect(&target.address()).unwrap();
            if puts {
                origin.put(conn, b"in flight", memory.key(&*here));
            }
            if disconnects {
                origin.disconnect(conn);
            }
        }
        eventually(|| pinned_bytes() == before);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_usual_limit_on_locked_memory_is_enough_and_running_into_it_is_named() {
    Twin::run(|| {
        obey_limits();
        limit_locked_memory(8 * MIB);
        let mut rig = Rig::new(&Config::default(), MIB);
        let large = Memory::unregistered(8 * MIB);
        let lent =
            rig.origin.transport.put_zero_copy(rig.conn, large.lend(0, 8 * MIB), rig.key, Token(0));
        assert_eq!(lent, Ok(Lend::Declined));
        let error = large.register(&*rig.domains[0], Rights::ALL).err().unwrap();
        assert_names_the_limit(&error);
        assert!(error.to_string().starts_with("can't pin 8192 KiB on "), "{error}");

        // With nothing more to pin, the first bounce buffers have to do.
        limit_locked_memory(pinned_bytes());
        for round in 0..200 {
            rig.origin.put(rig.conn, &[round; 8192], rig.key);
        }
        rig.origin.flush(rig.conn).unwrap();
        assert_eq!(rig.memory.bytes()[..8192], [199; 8192]);
        assert_names_the_limit(&Worker::try_open(&*rig.domains[0]).err().unwrap());
        limit_locked_memory(0);
        assert_names_the_limit(&uct_verbs::domains(&Config::default()).unwrap_err());
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_bounce_buffers_grow_again_once_memory_can_be_pinned() {
    Twin::run(|| {
        obey_limits();
        let mut rig = Rig::new(&Config::default(), MIB);
        let (ballast, bytes) = (Memory::new(&*rig.domains[0], MIB), pattern(MIB));
        // No buffer comes back without progress, so each of these puts has its own.
        let mut burst = || {
            let mut sent = 0;
            for piece in bytes.chunks(8192) {
                let to = rig.key.at(sent as u64);
                match rig.origin.transport.put_buffered(rig.conn, piece.into(), to).unwrap() {
                    Post::Accepted => sent += piece.len(),
                    Post::Full => break,
                }
            }
            rig.origin.flush(rig.conn).unwrap();
            assert!(rig.memory.bytes()[..sent] == bytes[..sent]);
            sent
        };
        limit_locked_memory(pinned_bytes());
        let starved = burst();
        drop(ballast);
        eventually(|| burst() > starved);
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn the_receive_buffers_grow_again_once_memory_can_be_pinned() {
    Twin::run(|| {
        obey_limits();
        let mut rig = Rig::new(&Config::default(), 8);
        let (ballast, address) = (Memory::new(&*rig.domains[0], MIB), rig.target.address());
        // So many senders are worth half a MiB more.
        let conns = [(); 8].map(|()| rig.origin.connect(&address).unwrap());
        let mut send_on = |conn| {
            let before = rig.target.log.events().len();
            let sent = rig.origin.transport.send(conn, Header::default(), [][..].into());
            assert_eq!(sent, Ok(Post::Accepted));
            eventually(|| {
                rig.origin.progress();
                rig.target.progress();
                rig.target.log.events()[before..].iter().any(|it| matches!(it, Event::Message(..)))
            });
        };
        limit_locked_memory(pinned_bytes());
        conns.into_iter().for_each(&mut send_on);
        drop(ballast);
        let starved = pinned_bytes();
        eventually(|| {
            send_on(conns[0]);
            pinned_bytes() >= starved + MIB / 2
        });
    });
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_incast_grows_the_receive_buffers_and_loses_nothing() {
    const CONNS: usize = 40;
    Twin::run(|| {
        let mut rig = Rig::new(&Config::default(), 8);
        let address = rig.target.address();
        let conns = [(); CONNS].map(|()| rig.origin.connect(&address).unwrap());
        let before = pinned_bytes();
        for _ in 0..4 {
            for &conn in conns.iter().cycle().take(16 * CONNS) {
                let (header, body) = (Header::default(), [][..].into());
                eventually(|| {
                    let is_sent =
                        rig.origin.transport.send(conn, header, body) == Ok(Post::Accepted);
                    while !is_sent && rig.origin.progress() + rig.target.progress() > 0 {}
                    is_sent
                });
            }
        }
        let messages = |it: &Worker| {
            it.log.events().iter().filter(|it| matches!(it, Event::Message(..))).count()
        };
        rig.target.until(|target| (messages(target) == 64 * CONNS).then_some(()));
        assert!(
            (MIB..16 * MIB).contains(&(pinned_bytes() - before)),
            "{}",
            pinned_bytes() - before
        );
    });
}

/// The bytes of the queues that the kernel's driver holds. An adapter's provider pins its own instead.
fn mapped_queue_bytes() -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let length = |line: &str| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        Some(usize::from_str_radix(end, 16).ok()? - usize::from_str_radix(start, 16).ok()?)
    };
    maps.lines().filter(|line| line.contains("/uverbs")).filter_map(length).sum()
}

#[test]
#[ignore = "needs an RDMA device"]
fn small_traffic_on_hundreds_of_connections_holds_at_most_48_kib_for_each_end() {
    const CONNS: usize = 300;
    Twin::run(|| {
        let mut rig = Rig::new(&Config::default(), 256);
        let (address, before) = (rig.target.address(), pinned_bytes() + mapped_queue_bytes());
        for conn in [(); CONNS].map(|()| rig.origin.dial(&address).unwrap()) {
            rig.origin.outcome(conn, &Event::Connected(conn)).unwrap();
            rig.origin.put(conn, &[1; 256], rig.key);
            rig.origin.insist(|transport| transport.send(conn, Header::default(), [][..].into()));
            rig.origin.flush(conn).unwrap();
            rig.target.progress();
        }
        let each = (pinned_bytes() + mapped_queue_bytes() - before) / (2 * CONNS);
        println!("counts: {each} bytes for each end");
        assert!((4 << 10..=48 << 10).contains(&each), "{each}");
    });
}
