//! Requests and their callbacks.

use std::cell::{Cell, RefCell};

use super::fixture::*;

tests! {
    once: [the_callers_area_is_initialised_once_and_survives_reuse],
    every: [denying_immediate_completion_always_gives_a_request],
    served: [
        a_callback_runs_once_from_progress,
        a_callback_may_free_its_request_and_post_another,
        freeing_a_pending_request_silences_it_and_a_flush_covers_it,
        a_freed_get_does_not_end_the_request_that_takes_its_memory,
        gets_and_fetches_that_are_freed_in_any_order_leave_the_others_their_ends,
        a_request_with_no_callback_ends_while_only_a_thread_serves,
        a_request_of_the_callers_own_stays_within_its_room,
        a_request_says_its_status_in_every_way,
        a_flush_ends_after_the_callbacks_of_what_it_covers,
        destroying_a_worker_cancels_its_requests,
        a_request_of_the_callers_own_outlives_a_worker_that_threads_share,
        another_thread_sees_the_callers_own_request_end_after_its_callback,
    ],
}

unsafe fn get(pair: &Pair, word: &mut u64, param: &RequestParam) -> StatusPtr {
    ucp_get_nbx(pair.ep, room_of(word), 8, pair.at(0), pair.key, param)
}

/// A pair whose target holds the word 7.
unsafe fn seven(setup: impl Into<Setup>) -> Pair {
    let pair = Pair::new(setup, 8);
    pair.memory.write(0, &7_u64.to_ne_bytes());
    pair
}

unsafe fn the_callers_area_is_initialised_once_and_survives_reuse() {
    type Area = [u64; 25];
    thread_local! {
        static LIVE: RefCell<Vec<Handle>> = const { RefCell::new(Vec::new()) };
    }
    unsafe extern "C" fn init(request: Handle) {
        request.cast::<Area>().write([100; _]);
        LIVE.with_borrow_mut(|live| live.push(request));
    }
    unsafe extern "C" fn cleanup(request: Handle) {
        LIVE.with_borrow_mut(|live| {
            live.remove(live.iter().position(|it| *it == request).unwrap())
        });
    }
    let mut setup = Setup::from(Path::Heap);
    let params = &mut setup.context;
    params.field_mask |= UCP_PARAM_FIELD_REQUEST_SIZE
        | UCP_PARAM_FIELD_REQUEST_INIT
        | UCP_PARAM_FIELD_REQUEST_CLEANUP;
    params.request_size = size_of::<Area>();
    params.request_init = Some(init);
    params.request_cleanup = Some(cleanup);
    let (pair, mut word) = (seven(setup), 0);
    for round in 100..110 {
        let requests = [(); 3].map(|()| pending(get(&pair, &mut word, &noted(0))));
        for request in requests {
            assert_eq!(request.cast::<Area>().replace([round + 1; _]), [round; _]);
            ok(pair.wait(request));
        }
    }
    assert_eq!(LIVE.with_borrow(Vec::len), 3);
    drop(pair);
    assert_eq!(LIVE.with_borrow(Vec::len), 0);
}

unsafe fn a_freed_get_does_not_end_the_request_that_takes_its_memory(path: Path) {
    let (pair, mut word, mut never) = (seven(path), 0, 0u64);
    let freed = pending(get(&pair, &mut word, PLAIN));
    ucp_request_free(freed);
    let receive = ucp_tag_recv_nbx(pair.origin.worker, room_of(&mut never), 8, 1, u64::MAX, PLAIN);
    assert_eq!(receive, freed);
    pair.flush();
    assert_eq!((word, ucp_request_check_status(receive)), (7, UCS_INPROGRESS));
    ucp_request_cancel(pair.origin.worker, receive);
    assert_eq!(pair.wait(receive), UCS_ERR_CANCELED);
}

unsafe fn gets_and_fetches_that_are_freed_in_any_order_leave_the_others_their_ends(path: Path) {
    let (pair, mut words, mut never) = (seven(path), [0u64; 60], 0u64);
    // Later rounds find their requests in the pool, and so need none of the core's.
    for round in 0..40 {
        words.fill(0);
        let start = |(index, word): (usize, &mut u64)| match index % 2 {
            0 => pending(get(&pair, word, PLAIN)),
            _ => {
                let (param, zero) = (fetching(8, room_of(word)), bytes_of(&0u64));
                let add = UCP_ATOMIC_OP_ADD;
                pending(ucp_atomic_op_nbx(pair.ep, add, zero, 1, pair.at(0), pair.key, &param))
            }
        };
        let mut kept: Vec<_> = words.iter_mut().enumerate().map(start).collect();
        let mut replace = |index: usize| {
            ucp_request_free(kept.swap_remove((round + index * 7) % kept.len()));
            pending(ucp_tag_recv_nbx(pair.origin.worker, room_of(&mut never), 8, 1, !0, PLAIN))
        };
        let receives: Vec<_> = (0..30).map(&mut replace).collect();
        kept.into_iter().for_each(|request| ok(pair.wait(request)));
        pair.flush();
        assert_eq!(words, [7; _]);
        for receive in receives {
            assert_eq!(ucp_request_check_status(receive), UCS_INPROGRESS);
            ucp_request_cancel(pair.origin.worker, receive);
            assert_eq!(pair.wait(receive), UCS_ERR_CANCELED);
        }
    }
}

unsafe fn a_request_with_no_callback_ends_while_only_a_thread_serves(path: Path) {
    let (pair, mut word) = (seven(path.serving()), 0);
    let request = pending(get(&pair, &mut word, PLAIN));
    progress_until(&[], || ucp_request_check_status(request) != UCS_INPROGRESS);
    assert_eq!((pair.wait(request), word), (UCS_OK, 7));
}

unsafe fn denying_immediate_completion_always_gives_a_request(path: Path) {
    let (pair, mut word) = (seven(path), 0);
    let (ep, key, at) = (pair.ep, pair.key, pair.at(0));
    let param = noted(UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FLAG_MULTI_SEND);
    for call in 0..7 {
        let request = match call {
            0 => ucp_ep_flush_nbx(ep, &param),
            1 => ucp_worker_flush_nbx(pair.origin.worker, &param),
            2 => get(&pair, &mut word, &param),
            3 => ucp_put_nbx(ep, bytes_of(&word), 8, at, key, &param),
            4 => ucp_put_nbx(ep, null(), 0, at, key, &param),
            5 => ucp_am_send_nbx(ep, 0, null(), 0, null(), 0, &param),
            _ => ucp_ep_close_nbx(ep, &param),
        };
        ok(pair.wait(request));
        assert_eq!(heard(), [(request, UCS_OK, USER_DATA)], "call {call}");
    }
    assert_eq!(word, 7);
}

unsafe fn a_callback_runs_once_from_progress(path: Path) {
    let (pair, mut words) = (seven(path), [0; 2]);
    let old = ucp_get_nb(pair.ep, room_of(&mut words[0]), 8, pair.at(0), pair.key, Some(note));
    let new = get(&pair, &mut words[1], &noted(0));
    // The target answers, and calls that don't progress run no callback, however many there are.
    pair.served(|| {
        for _ in 0..1000 {
            ok(ucp_atomic_post(pair.ep, UCP_ATOMIC_POST_OP_OR, 0, 8, pair.at(0), pair.key));
            ucp_request_free(pending(ucp_ep_flush_nbx(pair.ep, PLAIN)));
        }
    });
    assert_eq!(heard(), []);
    ok(pair.wait(pending(new)));
    ok(pair.wait(old));
    pair.flush();
    assert_eq!(heard(), [(old, UCS_OK, null_mut()), (new, UCS_OK, USER_DATA)]);
    assert_eq!(words, [7; 2]);
}

unsafe fn a_callback_may_free_its_request_and_post_another(path: Path) {
    struct Chain(Pair, Cell<u64>, Cell<u64>);
    unsafe fn post(chain: &Chain) {
        let Chain(pair, old, _) = chain;
        let mut param = fetching(8, old.as_ptr().cast());
        param.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
        (param.cb, param.user_data) = (next as *const _, bytes_of(chain) as Handle);
        let (add, one) = (UCP_ATOMIC_OP_ADD, bytes_of(&1_u64));
        pending(ucp_atomic_op_nbx(pair.ep, add, one, 1, pair.at(0), pair.key, &param));
    }
    unsafe extern "C" fn next(request: Handle, status: Status, chain: Handle) {
        let chain @ Chain(_, old, count) = &*chain.cast::<Chain>();
        assert_eq!((status, ucp_request_check_status(request)), (UCS_OK, UCS_OK));
        assert_eq!(old.get(), count.replace(count.get() + 1));
        ucp_request_free(request);
        if count.get() < 600 {
            post(chain);
        }
    }
    let chain = Chain(Pair::new(path, 8), Cell::new(0), Cell::new(0));
    post(&chain);
    chain.0.until(|| chain.2.get() == 600);
    assert_eq!(chain.0.memory.word(0), 600);
}

/// `ucp_request_release` differs: its callback still runs.
unsafe fn freeing_a_pending_request_silences_it_and_a_flush_covers_it(path: Path) {
    let (pair, mut words) = (seven(path), [0; 3]);
    ucp_request_free(pending(get(&pair, &mut words[0], &noted(0))));
    ucp_request_free(pending(get(&pair, &mut words[1], PLAIN)));
    let released = pending(get(&pair, &mut words[2], &noted(0)));
    ucp_request_release(released);
    pair.flush();
    assert_eq!((words, heard()), ([7; 3], vec![(released, UCS_OK, USER_DATA)]));
}

unsafe fn a_request_of_the_callers_own_stays_within_its_room(path: Path) {
    const GUARD: usize = 64;
    let pair = seven(path);
    let mut attr = c!(ContextAttr { field_mask: UCP_ATTR_FIELD_REQUEST_SIZE });
    ok(ucp_context_query(pair.origin.context, &mut attr));
    for skew in 0..16 {
        let (mut word, end) = (0, GUARD + skew + attr.request_size);
        let mut room = vec![0xa5_u8; end + GUARD];
        let request = room.as_mut_ptr().add(end).cast();
        let mut param = RequestParam { request, ..noted(UCP_OP_ATTR_FIELD_REQUEST) };
        assert_eq!(pending(get(&pair, &mut word, &param)), request);
        pair.until(|| ucp_request_check_status(request) == UCS_OK);
        assert_eq!((word, heard()), (7, vec![(request, UCS_OK, USER_DATA)]));

        // It is used again with no callback, and never freed.
        param.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST;
        assert_eq!(pending(get(&pair, &mut word, &param)), request);
        pair.flush();
        ok(ucp_request_check_status(request));
        assert!(room[..GUARD + skew].iter().chain(&room[end..]).all(|&byte| byte == 0xa5));
    }
}

unsafe fn a_request_says_its_status_in_every_way(path: Path) {
    let (pair, mut word) = (seven(path), 0);
    let request = get(&pair, &mut word, PLAIN);
    let ask = || {
        let mut info = [1; 9];
        let mut attr = RequestAttr {
            field_mask: UCP_REQUEST_ATTR_FIELD_INFO_STRING
                | UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE
                | UCP_REQUEST_ATTR_FIELD_STATUS
                | UCP_REQUEST_ATTR_FIELD_MEM_TYPE,
            debug_string: info.as_mut_ptr(),
            debug_string_size: 8,
            status: -1,
            mem_type: 9,
        };
        ok(ucp_request_query(request, &mut attr));
        assert_eq!((text(&info), info[8], attr.mem_type), ("rucx re", 1, UCS_MEMORY_TYPE_HOST));
        (attr.status, ucp_request_test(request, null_mut()), ucp_request_is_completed(request))
    };
    assert_eq!(ask(), (UCS_INPROGRESS, UCS_INPROGRESS, 0));
    // A get can't be taken back, so it completes.
    ucp_request_cancel(pair.origin.worker, request);
    pair.flush();
    assert_eq!((ask(), word), ((UCS_OK, UCS_OK, 1), 7));
    ucp_request_free(request);
}

unsafe fn a_flush_ends_after_the_callbacks_of_what_it_covers(path: Path) {
    let (pair, mut words) = (seven(path), [0; 300]);
    let (ep, worker) = (pair.ep, pair.origin.worker);
    pair.served(|| {
        for form in 0..40 {
            let requests = words.each_mut().map(|word| get(&pair, word, &noted(0)));
            ok(match form % 4 {
                0 => ucp_ep_flush(ep),
                1 => ucp_worker_flush(worker),
                2 => wait(&[worker], ucp_ep_flush_nbx(ep, PLAIN)),
                _ => wait(&[worker], ucp_worker_flush_nbx(worker, PLAIN)),
            });
            assert_eq!(heard(), requests.map(|request| (request, UCS_OK, USER_DATA)));
            requests.into_iter().for_each(|request| ucp_request_free(request));
        }
    });
}

unsafe fn destroying_a_worker_cancels_its_requests(path: Path) {
    unsafe extern "C" fn note_and_free(request: Handle, status: Status) {
        note(request, status);
        ucp_request_free(request);
    }
    let (mut pair, mut word) = (seven(path), 0);
    let into = room_of(&mut word);
    let request = ucp_get_nb(pair.ep, into, 8, pair.at(0), pair.key, Some(note_and_free));
    pending(get(&pair, &mut word, PLAIN));
    pair.origin.destroy_worker();
    assert_eq!((word, heard()), (0, vec![(request, UCS_ERR_CANCELED, null_mut())]));
}

unsafe fn a_request_of_the_callers_own_outlives_a_worker_that_threads_share(path: Path) {
    let mut pair = seven(Setup::from(path).thread_mode(UCS_THREAD_MODE_MULTI));
    let (mut word, mut room) = (0, [0_u8; 256]);
    let request = room.as_mut_ptr_range().end.cast();
    pending(get(&pair, &mut word, &RequestParam { request, ..noted(UCP_OP_ATTR_FIELD_REQUEST) }));
    pair.origin.destroy_worker();
    // One of these is where the worker was, and looks like a lock that is held.
    let _reused = [(); 16].map(|()| vec![1_u8; size_of::<crate::worker::Worker>()]);
    assert_eq!(ucp_request_check_status(request), UCS_ERR_CANCELED);
    ucp_request_free(request);
    assert_eq!(heard(), [(request, UCS_ERR_CANCELED, USER_DATA)]);
}

unsafe fn another_thread_sees_the_callers_own_request_end_after_its_callback(path: Path) {
    unsafe extern "C" fn ask_both(request: Handle, _: Status, seen: Handle) {
        let address = request.expose_provenance();
        let ask = move || ucp_request_check_status(std::ptr::with_exposed_provenance_mut(address));
        seen.cast::<[Status; 2]>().write([ask(), std::thread::spawn(ask).join().unwrap()]);
    }
    let pair = seven(Setup::from(path).thread_mode(UCS_THREAD_MODE_MULTI));
    let (mut word, mut room, mut seen) = (0, [0_u8; 256], [UCS_ERR_CANCELED; 2]);
    let (request, user_data) = (room.as_mut_ptr_range().end.cast(), room_of(&mut seen).cast());
    let cb = ask_both as *const _;
    pending(get(
        &pair,
        &mut word,
        &RequestParam { request, cb, user_data, ..noted(UCP_OP_ATTR_FIELD_REQUEST) },
    ));
    pair.until(|| ucp_request_check_status(request) == UCS_OK);
    assert_eq!(seen, [UCS_OK, UCS_INPROGRESS]);
}
