//! Idleness, and sleeping until there is work.

use std::{
    cell::Cell,
    os::fd::{AsRawFd, BorrowedFd},
    thread,
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, epoll, poll},
    thread::{CpuSet, sched_getcpu, sched_setaffinity},
};

use super::{PATIENCE, datatypes::low_bytes, fixture::*};

tests! {
    once: [
        a_send_that_ends_as_it_is_sent_off_is_never_slept_on,
        what_a_call_finds_as_it_polls_for_room_is_never_slept_on,
        arming_takes_what_has_come_and_runs_no_callback,
        what_arming_has_taken_counts_for_the_next_progress,
        a_backlog_for_a_stalled_peer_lets_the_program_sleep,
        a_sleeper_may_destroy_its_worker_before_the_signal_has_returned,
    ],
    every: [
        an_idle_worker_reports_no_progress_and_its_descriptor_is_quiet,
        a_signal_ends_a_sleep_or_forbids_the_next,
        arming_takes_a_signal_with_no_progress,
        a_signal_reaches_a_descriptor_that_was_never_armed,
    ],
    served: [
        both_sides_may_sleep_between_their_polls,
        a_worker_reports_to_the_callers_epoll_set,
    ],
}

unsafe fn drain(worker: Handle) {
    while ucp_worker_progress(worker) != 0 {}
}

/// The loop of the header's example, up to its sleep.
unsafe fn arm(worker: Handle) {
    loop {
        drain(worker);
        match ucp_worker_arm(worker) {
            UCS_ERR_BUSY => {}
            status => return ok(status),
        }
    }
}

unsafe fn wakes_within(worker: Handle, limit: Duration) -> bool {
    let fd = BorrowedFd::borrow_raw(made(|out| ucp_worker_get_efd(worker, out)));
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&limit.try_into().unwrap())) == Ok(1)
}

/// Open MPI loops until progress returns zero.
unsafe fn an_idle_worker_reports_no_progress_and_its_descriptor_is_quiet(path: Path) {
    let pair = Pair::new(path, 8);
    for worker in [pair.origin.worker, pair.target.worker] {
        arm(worker);
        // What connecting left behind may wake it once.
        wakes_within(worker, Duration::from_millis(20));
        arm(worker);
        assert!(!wakes_within(worker, Duration::from_millis(20)));
        assert!((0..1000).all(|_| ucp_worker_progress(worker) == 0));
    }
}

unsafe fn a_backlog_for_a_stalled_peer_lets_the_program_sleep() {
    let (pair, data) = (Pair::new(Path::Tcp, 1000), [0; 1000]);
    let put = || ucp_put_nbx(pair.ep, data.as_ptr(), data.len(), pair.at(0), pair.key, PLAIN);
    let queued = pending(std::iter::repeat_with(put).find(|it| !it.is_null()).unwrap());
    (0..20_000).map(|_| put()).filter(|it| !it.is_null()).for_each(|it| ucp_request_free(it));
    // The socket may take more at first.
    let sleeps = (0..200).any(|_| {
        arm(pair.origin.worker);
        !wakes_within(pair.origin.worker, Duration::from_millis(100))
    });
    assert!(sleeps);
    ok(pair.wait(queued));
    pair.flush();
}

/// Whoever sends it off, the program must hear of it before it may sleep.
unsafe fn a_send_that_ends_as_it_is_sent_off_is_never_slept_on() {
    let pair = Pair::new(Path::Tcp, 8);
    let worker = pair.origin.worker;
    let by_progress = || ucp_worker_progress(worker) > 0 || ucp_worker_arm(worker) == UCS_ERR_BUSY;
    let by_arming = || ucp_worker_arm(worker) == UCS_ERR_BUSY;
    for (waits_for_timer, is_told) in
        [(false, &by_progress as &dyn Fn() -> bool), (false, &by_arming), (true, &by_progress)]
    {
        pair.flush();
        arm(worker);
        drain(worker);
        let send = || ucp_tag_send_nbx(pair.ep, bytes_of(&1u64), 8, 1, PLAIN);
        let request = pending(std::iter::repeat_with(send).find(|it| !it.is_null()).unwrap());
        if waits_for_timer {
            progress_until(&[], || ucp_request_check_status(request) != UCS_INPROGRESS);
        }
        assert!(is_told() || wakes_within(worker, Duration::from_secs(10)));
        ok(pair.wait(request));
    }
}

unsafe fn what_a_call_finds_as_it_polls_for_room_is_never_slept_on() {
    for is_get in [true, false] {
        let (pair, data, mut byte) = (Pair::new(Path::Heap, 512), pattern(512, 0), 0);
        let (worker, back) = (pair.origin.worker, pair.target.connect(&pair.origin.address()));
        arm(worker);
        let request = pending(match is_get {
            true => ucp_get_nbx(pair.ep, &mut byte, 1, pair.at(0), pair.key, PLAIN),
            false => ucp_tag_recv_nbx(worker, &mut byte, 1, 1, 0, PLAIN),
        });
        pair.memory.write(0, &[7]);
        ok(wait(&[pair.target.worker], ucp_tag_send_nbx(back, &7, 1, 1, PLAIN)));
        drain(pair.target.worker);
        while (&raw const byte).read_volatile() == 0 {
            ucp_put_nbi(pair.ep, data.as_ptr(), data.len(), pair.at(0), pair.key);
        }
        assert!(ucp_worker_arm(worker) == UCS_ERR_BUSY && ucp_worker_progress(worker) > 0);
        ok(ucp_request_check_status(request));
        pair.flush();
    }
}

unsafe fn arming_takes_what_has_come_and_runs_no_callback() {
    let (pair, mut byte) = (Pair::new(Path::Heap, 8), 0);
    let get = pending(ucp_get_nbx(pair.ep, &mut byte, 1, pair.at(0), pair.key, &noted(0)));
    assert_eq!(ucp_worker_arm(pair.target.worker), UCS_ERR_BUSY);
    assert_eq!((ucp_worker_arm(pair.origin.worker), heard()), (UCS_ERR_BUSY, vec![]));
    drain(pair.origin.worker);
    assert_eq!(heard(), [(get, UCS_OK, USER_DATA)]);
}

/// A program may look at its requests only after a progress that has had work.
unsafe fn what_arming_has_taken_counts_for_the_next_progress() {
    let (pair, open, mut word) = (Pair::new(Path::Heap, 8), Cell::new(0), 0_u16);
    let (worker, generic) = (pair.target.worker, typed(low_bytes(&open)));
    for param in [PLAIN, &generic] {
        drain(worker);
        let request = pending(ucp_tag_recv_nbx(worker, room_of(&mut word), 1, 1, 0, param));
        ok(wait(&[pair.origin.worker], ucp_tag_send_nbx(pair.ep, &7, 1, 1, PLAIN)));
        assert_eq!([ucp_worker_arm(worker), ucp_worker_arm(worker)], [UCS_ERR_BUSY; 2]);
        assert!(ucp_worker_progress(worker) > 0);
        ok(ucp_request_check_status(request));
        ucp_request_free(request);
    }
    ucp_dt_destroy(generic.datatype);
}

unsafe fn a_signal_ends_a_sleep_or_forbids_the_next(path: Path) {
    let node = Shared(Node::new(path));
    let worker = node.0.worker;
    ok(ucp_worker_signal(worker));
    assert_eq!(ucp_worker_arm(worker), UCS_ERR_BUSY);
    drain(worker);
    ok(ucp_worker_arm(worker));
    ok(ucp_worker_signal(worker));
    assert!(wakes_within(worker, Duration::ZERO));
    arm(worker);
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(20));
            ok(ucp_worker_signal(node.get().worker));
        });
        ok(ucp_worker_wait(worker));
    });
}

unsafe fn a_signal_reaches_a_descriptor_that_was_never_armed(path: Path) {
    let node = Node::new(path.serving());
    wakes_within(node.worker, Duration::ZERO);
    ok(ucp_worker_signal(node.worker));
    // The serving thread has the time to take what it wakes for.
    thread::sleep(Duration::from_millis(30));
    assert!(wakes_within(node.worker, Duration::ZERO));
}

/// It takes AddressSanitizer to see a signal that touches freed memory.
unsafe fn a_sleeper_may_destroy_its_worker_before_the_signal_has_returned() {
    let (mut node, mut one) = (Node::new(Path::Heap), CpuSet::new());
    let worker = Shared(node.worker);
    // On one processor and against an idle thread, the sleeper runs as soon as it is woken.
    one.set(sched_getcpu());
    sched_setaffinity(None, &one).unwrap();
    arm(node.worker);
    thread::scope(|scope| {
        scope.spawn(|| {
            libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed());
            thread::sleep(Duration::from_millis(5));
            ok(ucp_worker_signal(*worker.get()));
        });
        assert!(wakes_within(node.worker, PATIENCE));
        assert_eq!(ucp_worker_arm(node.worker), UCS_ERR_BUSY);
        node.destroy_worker();
    });
}

unsafe fn arming_takes_a_signal_with_no_progress(path: Path) {
    let node = Node::new(path.serving());
    arm(node.worker);
    // Some of these spin first, and some don't.
    for _ in 0..10 {
        ok(ucp_worker_signal(node.worker));
        assert!(wakes_within(node.worker, Duration::ZERO));
        assert_eq!([(); 2].map(|()| ucp_worker_arm(node.worker)), [UCS_ERR_BUSY, UCS_OK]);
        assert!(!wakes_within(node.worker, Duration::ZERO));
    }
}

/// A lost wake-up hangs this. The huge put and get have to wait for room too.
unsafe fn both_sides_may_sleep_between_their_polls(path: Path) {
    unsafe fn sleep_until(worker: Handle, condition: impl Fn() -> bool) {
        while !condition() {
            if ucp_worker_progress(worker) == 0 {
                ok(ucp_worker_wait(worker));
            }
        }
    }
    let shared = Shared(Pair::unconnected(path, HUGE + 8));
    let (data, mut back) = (pattern(HUGE, 0), vec![0; HUGE]);
    thread::scope(|scope| {
        scope
            .spawn(|| sleep_until(shared.get().target.worker, || shared.get().memory.word(0) == 1));
        let pair = shared.get();
        let finish = |request: StatusPtr| {
            let has_ended = || request.is_null() || ucp_request_is_completed(request) != 0;
            sleep_until(pair.origin.worker, has_ended);
            ok(wait(&[], request));
        };
        for len in [8; 100].into_iter().chain([HUGE]) {
            finish(ucp_put_nbx(pair.ep, data.as_ptr(), len, pair.at(8), pair.key, PLAIN));
            finish(ucp_worker_flush_nbx(pair.origin.worker, &noted(0)));
            finish(ucp_get_nbx(pair.ep, back.as_mut_ptr(), len, pair.at(8), pair.key, PLAIN));
        }
        // Arming sends what has been held back.
        finish(ucp_put_nbx(pair.ep, bytes_of(&1_u64), 8, pair.at(0), pair.key, PLAIN));
        arm(pair.origin.worker);
    });
    assert!(back == data);
}

unsafe fn a_worker_reports_to_the_callers_epoll_set(path: Path) {
    let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
    let events = |limit: Option<Timespec>| {
        let mut events = Vec::with_capacity(4);
        epoll::wait(&set, rustix::buffer::spare_capacity(&mut events), limit.as_ref()).unwrap();
        events.iter().map(|event| event.data.ptr()).collect::<Vec<_>>()
    };
    for events_wanted in [0, UCP_WAKEUP_EDGE] {
        let worker = c!(WorkerParams {
            field_mask: UCP_WORKER_PARAM_FIELD_EVENT_FD
                | UCP_WORKER_PARAM_FIELD_USER_DATA
                | UCP_WORKER_PARAM_FIELD_EVENTS,
            event_fd: set.as_raw_fd(),
            user_data: USER_DATA,
            events: events_wanted,
        });
        let (origin, target) = (Node::new(path), Node::new(Setup { worker, ..path.into() }));
        assert_eq!(ucp_worker_get_efd(target.worker, &mut 0), UCS_ERR_UNSUPPORTED);
        let (memory, ep) = (Memory::new(&target, path, 8), origin.connect(&target.address()));
        let key = Key::new(ep, &memory.packed_key());
        for round in 1..=5_u64 {
            arm(target.worker);
            ok(ucp_put(ep, bytes_of(&round), 8, memory.at(0), key.0));
            drain(origin.worker);
            while memory.word(0) != round {
                assert_eq!(events(None), [USER_DATA]);
                arm(target.worker);
            }
        }
        ok(ucp_worker_signal(target.worker));
        drop((memory, target));
        assert_eq!(events(Some(Timespec::default())), []);
    }
}
