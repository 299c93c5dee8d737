//! Thread modes.

use std::{
    ffi::c_void,
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use super::{
    fixture::*,
    messages::{post, set_handler},
};
use crate::worker::Worker;

tests! {
    once: [a_worker_has_the_thread_mode_that_was_asked_for],
    every: [
        threads_share_a_worker_in_multi_mode,
        threads_take_turns_in_serialized_mode,
        each_thread_may_have_a_worker_that_the_target_never_connects_to,
    ],
    served: [
        callbacks_exclude_each_other_in_multi_mode,
        a_send_that_ends_at_once_waits_for_no_callback,
        an_endpoint_may_be_closed_as_soon_as_another_threads_message_has_arrived,
        requests_and_handlers_stay_apart_as_a_worker_passes_between_threads,
        a_progress_thread_serves_a_target_that_never_calls_progress,
        a_progress_thread_runs_no_handler_that_has_been_replaced,
        by_default_a_thread_serves_peers_and_runs_no_callback,
    ],
}

const THREADS: u64 = 4;
const ROUNDS: u64 = 300;

/// Runs `body` on each of the threads, with its number, while the target is served.
unsafe fn on_threads(pair: &Pair, body: impl Fn(&Pair, u64)) {
    let shared = &Shared((pair, body));
    pair.served(|| {
        thread::scope(|scope| {
            for number in 0..THREADS {
                scope.spawn(move || shared.get().1(shared.get().0, number));
            }
        });
    });
}

unsafe fn increment(pair: &Pair, ep: Handle, param: &RequestParam) -> StatusPtr {
    ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, bytes_of(&1_u64), 1, pair.at(0), pair.key, param)
}

unsafe fn a_worker_has_the_thread_mode_that_was_asked_for() {
    let mut library = c!(LibAttr { field_mask: UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL });
    ok(ucp_lib_query(&mut library));
    assert_eq!(library.max_thread_level, UCS_THREAD_MODE_MULTI);
    for mode in [UCS_THREAD_MODE_SINGLE, UCS_THREAD_MODE_SERIALIZED, UCS_THREAD_MODE_MULTI] {
        let node = Node::new(Setup::from(Path::Heap).thread_mode(mode));
        let mut attr =
            c!(WorkerAttr { field_mask: UCP_WORKER_ATTR_FIELD_THREAD_MODE, thread_mode: 9 });
        ok(ucp_worker_query(node.worker, &mut attr));
        assert_eq!(attr.thread_mode, mode);
        let wrong = Setup::from(Path::Heap).thread_mode(3).worker;
        assert_eq!(ucp_worker_create(node.context, &wrong, &mut null_mut()), UCS_ERR_INVALID_PARAM);
    }
}

unsafe fn threads_share_a_worker_in_multi_mode(path: Path) {
    let pair = Pair::unconnected(Setup::from(path).thread_mode(UCS_THREAD_MODE_MULTI), 64);
    let (tickets, address) = (AtomicU64::new(0), pair.target.address());
    on_threads(&pair, |pair, number| {
        let (worker, slot) = (pair.origin.worker, 8 + 8 * number as usize);
        for round in 0..ROUNDS {
            let ep = if round % 30 == 0 { pair.origin.connect(&address) } else { pair.ep };
            let mut ticket = 0_u64;
            let fetch = increment(pair, ep, &fetching(8, room_of(&mut ticket)));
            let put = ucp_put_nb(ep, bytes_of(&round), 8, pair.at(slot), pair.key, Some(note));
            ok(match round % 3 {
                _ if ep != pair.ep => wait(&[worker], ucp_ep_close_nbx(ep, PLAIN)),
                0 => ucp_worker_flush(worker),
                1 => ucp_ep_flush(ep),
                _ => wait(&[worker], ucp_worker_flush_nbx(worker, PLAIN)),
            });
            assert_eq!(pair.memory.word(slot), round);
            assert_eq!([fetch, put].map(|request| wait(&[worker], request)), [UCS_OK; 2]);
            tickets.fetch_add(ticket, SeqCst);
        }
    });
    let drawn = THREADS * ROUNDS;
    assert_eq!((pair.memory.word(0), tickets.into_inner()), (drawn, drawn * (drawn - 1) / 2));
}

/// Each callback frees its request, perhaps before the call that made it has returned.
unsafe fn callbacks_exclude_each_other_in_multi_mode(path: Path) {
    #[derive(Default)]
    struct Count(AtomicBool, AtomicU64);
    unsafe extern "C" fn count(request: Handle, status: Status, count: Handle) {
        let Count(is_inside, count) = &*count.cast();
        assert!(status == UCS_OK && !is_inside.swap(true, SeqCst));
        ucp_request_free(request);
        is_inside.store(false, SeqCst);
        count.fetch_add(1, SeqCst);
    }
    let pair = Pair::new(Setup::from(path).thread_mode(UCS_THREAD_MODE_MULTI), 8);
    let total = Count::default();
    on_threads(&pair, |pair, number| {
        let param = RequestParam {
            cb: count as *const _,
            user_data: bytes_of(&total) as Handle,
            datatype: contiguous(8),
            ..noted(UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
        };
        let mut word = 0_u64;
        for _ in 0..ROUNDS {
            let bytes = RequestParam { datatype: contiguous(1), ..param };
            let get = ucp_get_nbx(pair.ep, room_of(&mut word), 8, pair.at(0), pair.key, &bytes);
            assert_eq!([get, increment(pair, pair.ep, &param)].map(status_of), [UCS_INPROGRESS; 2]);
            ok(match number % 2 {
                0 => ucp_ep_flush(pair.ep),
                _ => wait(&[pair.origin.worker], ucp_ep_flush_nbx(pair.ep, PLAIN)),
            });
        }
    });
    assert_eq!(
        (pair.memory.word(0), total.1.into_inner()),
        (THREADS * ROUNDS, 2 * THREADS * ROUNDS)
    );
}

/// Each burst is long enough for its thread to win the locks' bias, and the next takes that from it.
unsafe fn requests_and_handlers_stay_apart_as_a_worker_passes_between_threads(path: Path) {
    const BURSTS: u64 = 3;
    const BURST: u64 = 500;
    /// It would lose counts if two ran at once.
    unsafe extern "C" fn count(
        count: Handle,
        _: *const c_void,
        _: usize,
        _: Handle,
        _: usize,
        _: *const AmRecvParam,
    ) -> Status {
        let count = &*count.cast::<AtomicU64>();
        count.store(count.load(SeqCst) + 1, SeqCst);
        UCS_OK
    }
    let pair = Pair::new(Setup::from(path).thread_mode(UCS_THREAD_MODE_MULTI), 8);
    let (back, handled) = (Shared(pair.target.connect(&pair.origin.address())), AtomicU64::new(0));
    let field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID
        | UCP_AM_HANDLER_PARAM_FIELD_CB
        | UCP_AM_HANDLER_PARAM_FIELD_ARG;
    let handler =
        c!(AmHandlerParam { field_mask, cb: Some(count), arg: bytes_of(&handled) as Handle });
    ok(ucp_worker_set_am_recv_handler(pair.origin.worker, &handler));
    on_threads(&pair, |pair, tag| {
        let (workers, back) = ([pair.origin.worker, pair.target.worker], *back.get());
        let mut unheeded = 0_u64;
        for serial in 0..BURSTS * BURST {
            let (mut word, mut old) = (0_u64, 0_u64);
            let requests = [
                ucp_tag_recv_nbx(workers[0], room_of(&mut word), 8, tag, u64::MAX, PLAIN),
                increment(pair, pair.ep, &fetching(8, room_of(&mut old))),
                ucp_tag_send_nbx(back, bytes_of(&serial), 8, tag, PLAIN),
                ucp_am_send_nbx(back, 0, null(), 0, bytes_of(&serial), 8, PLAIN),
            ];
            let get = ucp_get_nbx(pair.ep, room_of(&mut unheeded), 8, pair.at(0), pair.key, PLAIN);
            if !get.is_null() {
                ucp_request_free(get);
            }
            assert_eq!(requests.map(|request| wait(&workers, request)), [UCS_OK; 4]);
            assert!(word == serial && old >= serial);
            if serial % BURST == 0 {
                thread::sleep(Duration::from_millis(5 * tag));
            }
        }
        ok(ucp_ep_flush(pair.ep));
    });
    let total = THREADS * BURSTS * BURST;
    pair.until(|| handled.load(SeqCst) == total);
    assert_eq!(pair.memory.word(0), total);
}

unsafe fn threads_take_turns_in_serialized_mode(path: Path) {
    let pair = Pair::unconnected(Setup::from(path).thread_mode(UCS_THREAD_MODE_SERIALIZED), 8);
    let turn = Mutex::new(());
    on_threads(&pair, |pair, _| {
        for _ in 0..ROUNDS {
            let mut old = 0_u64;
            let fetch = {
                let _turn = turn.lock();
                increment(pair, pair.ep, &fetching(8, room_of(&mut old)))
            };
            let _turn = turn.lock();
            ok(wait(&[pair.origin.worker], fetch));
        }
    });
    assert_eq!(pair.memory.word(0), THREADS * ROUNDS);
}

unsafe fn each_thread_may_have_a_worker_that_the_target_never_connects_to(path: Path) {
    let pair = Pair::unconnected(path, 8);
    let (address, packed) = (pair.target.address(), pair.memory.packed_key());
    on_threads(&pair, |pair, _| {
        let params = Setup::from(path).worker;
        let worker = made(|out| ucp_worker_create(pair.origin.context, &params, out));
        let ep = made(|out| ucp_ep_create(worker, &to(&address), out));
        let key = Key::new(ep, &packed);
        (0..ROUNDS).for_each(|_| ok(ucp_atomic_add64(ep, 1, pair.at(0), key.0)));
        ok(ucp_worker_flush(worker));
        ucp_worker_destroy(worker);
    });
    assert_eq!(pair.memory.word(0), THREADS * ROUNDS);
}

unsafe fn a_progress_thread_serves_a_target_that_never_calls_progress(path: Path) {
    let setup = Setup { settings: &[("RUCX_PROGRESS_THREAD", "on")], ..path.into() };
    let pair = Pair::unconnected(setup, 8);
    for round in 0..100 {
        let mut old = u64::MAX;
        let fetch = increment(&pair, pair.ep, &fetching(8, room_of(&mut old)));
        ok(wait(&[pair.origin.worker], fetch));
        assert_eq!(old, round);
    }
}

unsafe fn a_progress_thread_runs_no_handler_that_has_been_replaced(path: Path) {
    unsafe extern "C" fn count(
        calls: Handle,
        _: *const c_void,
        _: usize,
        _: Handle,
        _: usize,
        _: *const AmRecvParam,
    ) -> Status {
        (*calls.cast::<AtomicU64>()).fetch_add(1, SeqCst);
        UCS_OK
    }
    let (calls, mut last_seen) = ([const { AtomicU64::new(0) }; 100], Vec::new());
    let setup = Setup { settings: &[("RUCX_PROGRESS_THREAD", "on")], ..path.into() };
    let pair = Pair::unconnected(setup, 8);
    let origin = &[pair.origin.worker];
    set_handler(&pair.target, Some(count), &calls[0], 0);
    for (old, new) in calls.iter().zip(&calls[1..]) {
        let sends: Vec<_> = (0..200).map(|_| post(pair.ep, &[], b"", 0)).collect();
        progress_until(origin, || old.load(SeqCst) > 0);
        set_handler(&pair.target, Some(count), new, 0);
        last_seen.push(old.load(SeqCst));
        sends.into_iter().for_each(|it| ok(wait(origin, it)));
    }
    assert!(last_seen.iter().zip(&calls).all(|(seen, now)| *seen == now.load(SeqCst)));
}

unsafe fn by_default_a_thread_serves_peers_and_runs_no_callback(path: Path) {
    let (pair, mut byte) = (Pair::unconnected(path.serving(), 8), 0);
    let (origin, target) = ([pair.origin.worker], pair.target.worker);
    let receive = pending(ucp_tag_recv_nbx(target, &mut byte, 1, 0, 0, &noted(0)));
    ok(wait(&origin, ucp_tag_send_sync_nbx(pair.ep, &7, 1, 0, PLAIN)));
    ok(wait(&origin, increment(&pair, pair.ep, &fetching(8, room_of(&mut 0_u64)))));
    assert_eq!((pair.memory.word(0), ucp_request_check_status(receive)), (1, UCS_INPROGRESS));
    ok(wait(&[target], receive));
    assert_eq!((byte, heard().len()), (7, 1));
}

unsafe fn an_endpoint_may_be_closed_as_soon_as_another_threads_message_has_arrived(path: Path) {
    unsafe extern "C" fn count(request: Handle, _: Status, calls: *const AtomicU64) {
        (*calls).fetch_add(1, SeqCst);
        ucp_request_free(request);
    }

    let (origin, target) =
        (Node::new(Setup::from(path).thread_mode(UCS_THREAD_MODE_MULTI)), Node::new(path));
    let calls = AtomicU64::new(0);
    let user_data = (&raw const calls).cast_mut().cast();
    let param = RequestParam { cb: count as _, user_data, ..noted(0) };
    for round in 0..ROUNDS {
        let ep = origin.connect(&target.address());
        ok(wait(&[origin.worker, target.worker], ucp_tag_send_nbx(ep, null(), 0, !0, PLAIN)));
        let shared = &Shared((ep, &param));
        thread::scope(|scope| {
            scope.spawn(|| {
                // Its callback may have freed the request by the time it is returned.
                ucp_tag_send_sync_nbx(shared.get().0, null(), 0, round, shared.get().1);
            });
            progress_until(&[target.worker], || {
                !ucp_tag_probe_nb(target.worker, round, !0, 0, null_mut()).is_null()
            });
            assert!(ucp_ep_close_nbx(ep, FORCE).is_null());
            assert_eq!(calls.load(SeqCst), round + 1);
        });
    }
}

unsafe fn a_send_that_ends_at_once_waits_for_no_callback(path: Path) {
    let (origin, target) =
        (Node::new(Setup::from(path).thread_mode(UCS_THREAD_MODE_MULTI)), Node::new(path));
    let (ep, workers) = (origin.connect(&target.address()), [origin.worker, target.worker]);
    ok(wait(&workers, ucp_tag_send_nbx(ep, null(), 0, 1, PLAIN)));
    ok(wait(&workers, ucp_ep_flush_nbx(ep, PLAIN)));
    ucp_worker_progress(origin.worker);
    // As a callback has it.
    let _turn = (*origin.worker.cast::<Worker>()).serial.turn();
    let shared = &Shared(ep);
    thread::scope(|scope| {
        scope.spawn(|| assert!(ucp_tag_send_nbx(*shared.get(), null(), 0, 1, PLAIN).is_null()));
    });
}
