//! A worker sleeps when it has nothing to do, and misses nothing that should wake it.

use std::{
    env, fs,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use rucx::{Armed, ErrorKind, FlushMode, Signal, Worker};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

use crate::{
    MOMENT, OVERFLOW,
    messages::{ECHO, Echoes},
    support::{PATIENCE, Pair, Path, Target, cpu_time, kind, on_paths},
};

on_paths! {
    every: [no_signal_is_lost_on_its_way_to_a_sleeper],
    remote: [
        no_message_is_lost_between_two_sleepers,
        no_message_is_lost_to_a_sleeper_while_another_thread_polls_now_and_then,
        a_sleeper_wakes_when_its_peer_dies,
        a_sleeper_wakes_when_its_messages_get_credit,
        a_sleeper_uses_under_a_hundredth_of_a_core_after_peers_have_gone,
        eight_ranks_on_two_cores_pass_a_token_around,
    ],
}

/// One turn of an application's own event loop, which fails if it is never woken.
#[track_caller]
fn turn(worker: &Worker) {
    turn_unless(worker, || false);
}

/// The same for a loop that also looks at its memory, which it does once it has armed.
#[track_caller]
pub(crate) fn turn_unless(worker: &Worker, is_over: impl Fn() -> bool) {
    if worker.progress() > 0 {
        return;
    }
    let limit = match worker.arm().unwrap() {
        _ if is_over() => return,
        Armed::Ready => PATIENCE,
        Armed::Briefly => Duration::from_millis(1),
        Armed::Busy => return,
    };
    let mut fds = [PollFd::from_borrowed_fd(worker.descriptor().unwrap(), PollFlags::IN)];
    let woken = poll(&mut fds, Some(&Timespec::try_from(limit).unwrap())) != Ok(0);
    assert!(woken || limit < PATIENCE, "a wake-up was lost");
}

/// Moves the next event to another point of the sleeper's way into its sleep.
pub(crate) fn dither(random: &mut fastrand::Rng) {
    let until = Instant::now() + Duration::from_nanos(random.u64(..40_000));
    while Instant::now() < until {}
}

fn no_signal_is_lost_on_its_way_to_a_sleeper(path: Path) {
    let worker = path.context().worker_builder().spin(Duration::ZERO).build().unwrap();
    let (raised, rounds) = (AtomicUsize::new(0), path.scale(600));
    let (seen, sightings) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        scope.spawn(|| {
            for round in 1..=rounds {
                while raised.load(SeqCst) < round {
                    if round < rounds / 2 { turn(&worker) } else { worker.wait(PATIENCE).unwrap() }
                }
                seen.send(()).unwrap();
            }
        });
        let mut random = fastrand::Rng::with_seed(1);
        for round in 1..=rounds {
            dither(&mut random);
            raised.store(round, SeqCst);
            worker.signal();
            sightings.recv_timeout(PATIENCE).unwrap();
        }
    });
}

fn no_message_is_lost_between_two_sleepers(path: Path) {
    let target = Target::spawn(path);
    let worker = path.context().worker_builder().spin(Duration::ZERO).build().unwrap();
    let (pair, mut random) = (Pair::join(&worker, target, 0), fastrand::Rng::with_seed(2));
    let echoes = Echoes::new(&pair);
    for round in 0..path.scale(600) {
        dither(&mut random);
        pair.endpoint.try_send(ECHO, &[], &round.to_ne_bytes()).unwrap();
        let mut reply = (round % 2 == 0).then(|| echoes.next(&worker));
        while reply.is_none() {
            turn(&worker);
            reply = echoes.poll();
        }
        assert_eq!(reply.unwrap().1, round.to_ne_bytes());
    }
}

fn no_message_is_lost_to_a_sleeper_while_another_thread_polls_now_and_then(path: Path) {
    let (pair, mut random) = (Pair::connected(path, 8), fastrand::Rng::with_seed(3));
    let (echoes, is_over) = (Echoes::new(&pair), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(SeqCst) {
                turn(&pair.worker);
            }
        });
        let are_all_answered = (0..path.scale(600)).all(|_| {
            pair.endpoint.try_send(ECHO, &[], &[]).unwrap();
            for _ in 0..random.u8(..8) {
                dither(&mut random);
                pair.worker.progress();
            }
            echoes.comes_with_no_poll()
        });
        is_over.store(true, SeqCst);
        pair.worker.signal();
        assert!(are_all_answered);
    });
}

fn a_sleeper_wakes_when_its_peer_dies(path: Path) {
    let Pair { endpoint, worker, mut target, .. } = Pair::connected(path, 8);
    let (sender, failure) = std::sync::mpsc::channel();
    endpoint.on_failure(move |error| sender.send(error).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(MOMENT);
            target.kill();
        });
        let error = std::iter::repeat_with(|| turn(&worker)).find_map(|()| failure.try_recv().ok());
        assert_eq!(error.unwrap().kind(), ErrorKind::PeerLost);
    });
}

fn a_sleeper_wakes_when_its_messages_get_credit(path: Path) {
    let pair = Pair::connected(path, 8);
    pair.target.run((), |host, ()| host.worker().on_message(1, |_| ()));
    pair.target.peer().stop();
    for _ in 0..path.scale(OVERFLOW >> 19) {
        pair.endpoint.start_send(1, &[], vec![0; 1 << 19]).unwrap();
    }
    let mut flush = pair.endpoint.start_flush(FlushMode::Remote).unwrap();
    assert_eq!(kind(flush.wait(MOMENT)), ErrorKind::TimedOut);
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(MOMENT);
            pair.target.peer().resume();
        });
        while flush.test().is_none() {
            turn(&pair.worker);
        }
    });
    assert_eq!(flush.test(), Some(Ok(())));
}

/// How often this process's threads have gone to sleep.
fn sleeps() -> u64 {
    let of_thread = |task: fs::DirEntry| {
        let status = fs::read_to_string(task.path().join("status")).unwrap();
        let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        count.unwrap().trim().parse::<u64>().unwrap()
    };
    fs::read_dir("/proc/self/task").unwrap().flatten().map(of_thread).sum()
}

fn a_sleeper_uses_under_a_hundredth_of_a_core_after_peers_have_gone(path: Path) {
    let pair = Pair::connected(path, 8);
    // An echo leaves the sleeper with a connection to each, as well as one from it.
    let _echoes = Echoes::new(&pair);
    let mut others = [(); 2].map(|()| Target::spawn(path));
    for other in &others {
        other.run(pair.address.clone(), |host, address| {
            let (endpoint, echoes) =
                (host.worker().connect(&address).unwrap(), Echoes::listen(host.worker()));
            endpoint.send(ECHO, &[], &[], PATIENCE).unwrap();
            echoes.next(host.worker());
            host.worker().on_message(ECHO, move |_| _ = endpoint.id());
        });
    }
    others[0].kill();
    others[1].leave();
    pair.target.run((), |host, ()| {
        let _with_its_thread = host.context.worker_builder().progress_thread(true).build().unwrap();
        let sleep_for = |span| {
            let (until, before) = (Instant::now() + span, cpu_time());
            while host.worker().wait(until).is_ok() && Instant::now() < until {}
            cpu_time() - before
        };
        let span = Duration::from_millis(if host.path == Path::Rc { 8000 } else { 500 });
        sleep_for(span / 4);
        let before = sleeps();
        let (used, woke) = (sleep_for(span), sleeps() - before);
        // RC wakes to probe its peers. The guest's emulated processor takes milliseconds over each
        // wake-up, so there the time only rules out spinning, and the count is the measure.
        let share = if env::var_os("RDMA_VM").is_some() { 8 } else { 100 };
        assert!(used < span / share, "{used:?} in {span:?}");
        let ports = host.context.domains().len() as u64;
        assert!(host.path != Path::Rc || woke < 80 * ports, "{woke} wake-ups in {span:?}");
    });
}

fn eight_ranks_on_two_cores_pass_a_token_around(path: Path) {
    let (ranks, context) = ([(); 8].map(|()| Target::spawn(path)), path.context());
    let cards = ranks
        .each_ref()
        .map(|rank| (rank.address(), rank.area(&context, 16, rucx::Rights::ALL).packed));
    let running = (0..8).map(|rank| {
        ranks[rank].begin((rank, cards[(rank + 1) % 8].clone()), |host, (rank, (address, key))| {
            let (allowed, mut two) = (sched_getaffinity(None).unwrap(), CpuSet::new());
            (0..CpuSet::MAX_CPU)
                .filter(|&cpu| allowed.is_set(cpu))
                .take(2)
                .for_each(|cpu| two.set(cpu));
            sched_setaffinity(None, &two).unwrap();
            let (next, key) =
                (host.worker().connect(&address).unwrap(), host.context.unpack_key(&key).unwrap());
            let word = |offset| host.region(0).load::<usize>(offset).unwrap();
            for lap in 0..host.path.scale(20) {
                host.worker()
                    .wait_until(PATIENCE, || word(8) == lap + usize::from(rank > 0))
                    .unwrap();
                assert_eq!(word(0), 8 * lap + rank);
                let token = (word(0) + 1).to_ne_bytes();
                next.put_signal(&token, &key, 0, Signal::add(1, &key, 8), PATIENCE).unwrap();
            }
            next.flush(PATIENCE).unwrap();
        })
    });
    running.collect::<Vec<_>>().into_iter().for_each(|rank| rank.end());
}
