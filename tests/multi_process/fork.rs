//! A forked child can neither use its parent's handles nor harm them.
#![expect(unsafe_code, reason = "forks")]

use std::panic::{AssertUnwindSafe, catch_unwind};

use rucx::{ErrorKind, Rights};

use crate::support::{PATIENCE, Pair, Path, alone, kind, on_paths, pattern};

on_paths! {
    every: [a_child_that_uses_and_drops_its_parents_handles_harms_nothing],
    remote: [
        a_child_can_open_a_context_of_its_own,
        a_child_does_not_keep_its_dead_parents_connections_alive,
    ],
}

/// Runs `child` in a fork that then exits, and returns its id in the parent.
fn fork(child: impl FnOnce()) -> libc::pid_t {
    // SAFETY: each caller has a process to itself, so no other test holds a lock that the child needs.
    match unsafe { libc::fork() } {
        -1 => panic!("can't fork"),
        0 => {
            // SAFETY: it takes a number. The signal ends a child that hangs.
            unsafe { libc::alarm(PATIENCE.as_secs() as u32) };
            let failed = catch_unwind(AssertUnwindSafe(child)).is_err();
            // SAFETY: it never returns.
            unsafe { libc::_exit(failed.into()) }
        }
        child => child,
    }
}

#[track_caller]
fn assert_succeeds(child: libc::pid_t) {
    let mut status = -1;
    // SAFETY: `status` is a valid place.
    unsafe { libc::waitpid(child, &raw mut status, 0) };
    assert_eq!(status, 0);
}

fn a_child_that_uses_and_drops_its_parents_handles_harms_nothing(path: Path) {
    alone(|| {
        let pair = Pair::connected(path, 8 + (1 << 20));
        let region = path.region(&pair.context, 8, Rights::ALL);
        let put = pair.endpoint.start_put(pattern(1, 1 << 20), &pair.area.key, 8).unwrap();
        let mut handles = Some((pair, region, put));
        assert_succeeds(fork(|| {
            let (pair, region, _put) = handles.take().unwrap();
            let Pair { endpoint, area, worker, context, address, target } = pair;
            std::mem::forget(target);
            let refusals = [
                kind(endpoint.try_put(&[1], &area.key, 0)),
                kind(endpoint.get(&mut [0], &area.key, 0, PATIENCE)),
                kind(endpoint.flush(PATIENCE)),
                kind(worker.flush(PATIENCE)),
                kind(worker.connect(&address)),
                kind(worker.arm()),
                kind(context.worker()),
                kind(context.allocate(8, Rights::ALL)),
                kind(context.unpack_key(&area.packed)),
                kind(region.write(0, &[1])),
            ];
            assert_eq!((refusals, worker.progress()), ([ErrorKind::Forked; 10], 0));
        }));
        let (pair, region, put) = handles.unwrap();
        put.wait(PATIENCE).unwrap();
        pair.flush();
        pair.assert_holds(0, &[vec![0; 8], pattern(1, 1 << 20)].concat());

        let endpoint = pair.worker.connect(pair.worker.address()).unwrap();
        let key = pair.context.unpack_key(region.key()).unwrap();
        assert_eq!(endpoint.fetch(rucx::AtomicOp::Add(1u64), &key, 0, PATIENCE), Ok(0));
    });
}

fn a_child_can_open_a_context_of_its_own(path: Path) {
    alone(|| {
        let pair = Pair::connected(path, 8);
        assert_succeeds(fork(|| {
            let worker = path.context().worker().unwrap();
            let key = worker.context().unpack_key(&pair.area.packed).unwrap();
            let endpoint = worker.connect(&pair.address).unwrap();
            endpoint.put(b"child", &key, 0, PATIENCE).unwrap();
            endpoint.close(PATIENCE).unwrap();
        }));
        pair.assert_holds(0, b"child");
        pair.assert_works();
    });
}

fn a_child_does_not_keep_its_dead_parents_connections_alive(path: Path) {
    let pair = Pair::connected(path, 8);
    // The child lasts until the target's whole process group is killed, below.
    pair.target.run((), |_, ()| _ = fork(|| std::thread::sleep(PATIENCE)));
    let parent = rustix::process::Pid::from_raw(pair.target.peer().id() as i32).unwrap();
    rustix::process::kill_process(parent, rustix::process::Signal::KILL).unwrap();
    pair.worker.wait_until(path.death_limit(), || pair.endpoint.error().is_some()).unwrap();
    assert_eq!(pair.endpoint.error().unwrap().kind(), ErrorKind::PeerLost);
    { pair.target }.kill();
}
