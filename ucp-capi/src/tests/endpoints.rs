//! Making, closing and losing endpoints.

use std::{cell::Cell, ffi::CStr, thread, time::Instant};

use super::{fixture::*, peer::role};
use crate::endpoint::Endpoint;

tests! {
    once: [only_the_handler_and_its_data_can_be_modified],
    every: [
        an_endpoint_tells_its_name_data_and_transport,
        an_endpoint_may_lead_to_its_own_worker,
        every_flushing_close_delivers_what_was_posted,
        both_sides_may_block_in_destroy_at_once,
        closing_succeeds_after_the_peer_has_left,
        sends_and_flushes_fail_by_their_requests_until_the_error_handler_has_been_called,
        an_idle_endpoint_hears_of_a_killed_peer_and_its_handler_may_close_it,
    ],
    served: [
        a_forced_close_cancels_without_the_peer,
        destroying_a_worker_waits_only_briefly_for_a_stalled_peer,
        destroying_a_worker_delivers_the_copies_that_it_has_queued,
        a_killed_peer_fails_requests_flushes_and_later_calls,
    ],
}

unsafe fn handled(address: &[u8], callback: ErrorCallback, arg: Handle) -> EpParams {
    with_handler(to(address), callback, arg)
}

unsafe fn only_the_handler_and_its_data_can_be_modified() {
    let mut pair = Pair::new(Path::Heap, 8);
    let mut params = handled(&[], note_failure, USER_DATA);
    for field in [UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE] {
        params.field_mask = field;
        assert_eq!(status_of(ucp_ep_modify_nb(pair.ep, &params)), UCS_ERR_INVALID_PARAM);
    }
    params.field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER;
    ok(status_of(ucp_ep_modify_nb(pair.ep, &params)));
    pair.target.destroy_worker();
    let mut calls = Vec::new();
    pair.until(|| {
        calls = heard();
        !calls.is_empty()
    });
    assert_eq!(calls, [(pair.ep, UCS_ERR_CONNECTION_RESET, USER_DATA)]);
}

unsafe fn sends_and_flushes_fail_by_their_requests_until_the_error_handler_has_been_called(
    path: Path,
) {
    let mut pair = Pair::new(path, 8);
    let (worker, address) = (pair.origin.worker, pair.target.address());
    let params = handled(&address, note_failure, null_mut());
    let ep = made(|out| ucp_ep_create(worker, &params, out));
    ok(pair.wait(ucp_tag_send_nbx(ep, null(), 0, 1, PLAIN)));
    ok(pair.wait(ucp_ep_flush_nbx(ep, PLAIN)));
    pair.target.destroy_worker();
    // As the serving thread does, while the program computes.
    let endpoint = &*ep.cast::<Endpoint>();
    while endpoint.core.error().is_none() {
        endpoint.worker.get().core.raw().serve();
    }
    let calls = |param: &RequestParam| {
        [
            ucp_tag_send_nbx(ep, &7, 1, 1, param),
            ucp_am_send_nbx(ep, 1, null(), 0, &7, 1, param),
            ucp_stream_send_nbx(ep, &7, 1, param),
            ucp_ep_flush_nbx(ep, param),
        ]
    };

    let requests = calls(&noted(0)).map(|it| pending(it));
    assert_eq!(heard(), []);
    ucp_worker_progress(worker);
    let mut expected = requests.map(|it| (it, UCS_ERR_CONNECTION_RESET, USER_DATA)).to_vec();
    expected.push((ep, UCS_ERR_CONNECTION_RESET, null_mut()));
    assert_eq!(heard(), expected);
    requests.into_iter().for_each(|it| ucp_request_free(it));
    assert_eq!(calls(&noted(0)).map(status_of), [UCS_ERR_CONNECTION_RESET; 4]);
}

unsafe fn an_endpoint_tells_its_name_data_and_transport(path: Path) {
    let pair = Pair::new(path, 8);
    let address = pair.target.address();
    let mut params = to(&address);
    params.field_mask |= UCP_EP_PARAM_FIELD_NAME | UCP_EP_PARAM_FIELD_USER_DATA;
    (params.name, params.user_data) = (c"east".as_ptr(), USER_DATA);
    let ep = made(|out| ucp_ep_create(pair.origin.worker, &params, out));
    let mut entries = [TransportEntry { transport_name: null(), device_name: null() }; 4];
    let mut attr = c!(EpAttr {
        field_mask: UCP_EP_ATTR_FIELD_NAME
            | UCP_EP_ATTR_FIELD_USER_DATA
            | UCP_EP_ATTR_FIELD_TRANSPORTS,
        transports: Transports {
            entries: entries.as_mut_ptr(),
            num_entries: 4,
            entry_size: size_of::<TransportEntry>(),
        },
    });
    ok(ucp_ep_query(ep, &mut attr));
    assert_eq!((text(&attr.name), attr.user_data), ("east", USER_DATA));
    assert_eq!(attr.transports.num_entries, 1);
    let names = [entries[0].transport_name, entries[0].device_name].map(|it| CStr::from_ptr(it));
    assert_eq!(names, if path == Path::Tcp { [c"tcp", c"lo"] } else { [c"posix", c"memory"] });
    assert!(printed(|stream| ucp_ep_print_info(ep, stream)).contains("UCP endpoint east"));
    attr.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
    assert_eq!(ucp_ep_query(ep, &mut attr), UCS_ERR_NOT_CONNECTED);
}

unsafe fn an_endpoint_may_lead_to_its_own_worker(path: Path) {
    let node = Node::new(path);
    let (memory, ep) = (Memory::new(&node, path, HUGE), node.connect(&node.address()));
    let (key, data) = (Key::new(ep, &memory.packed_key()), pattern(HUGE, 0));
    ok(ucp_put(ep, data.as_ptr(), HUGE, memory.at(0), key.0));
    ucp_ep_destroy(ep);
    assert!(memory.has(0, &data));
}

/// Each endpoint closes before it has connected, and before its key is destroyed.
unsafe fn every_flushing_close_delivers_what_was_posted(path: Path) {
    const LEN: usize = 1 << 20;
    let pair = Pair::unconnected(path, LEN);
    let address = pair.target.address();
    for form in 0..4 {
        let params = handled(&address, note_failure, null_mut());
        let ep = made(|out| ucp_ep_create(pair.origin.worker, &params, out));
        let (key, data) = (Key::new(ep, &pair.memory.packed_key()), pattern(LEN, form));
        assert!(ucp_put_nbi(ep, data.as_ptr(), LEN, pair.at(0), key.0) >= UCS_OK);
        match form {
            0 => ok(pair.wait(ucp_ep_close_nbx(ep, PLAIN))),
            1 => ok(pair.wait(ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FLUSH))),
            2 => ok(pair.wait(ucp_disconnect_nb(ep))),
            _ => pair.served(|| ucp_ep_destroy(ep)),
        }
        assert!(pair.memory.has(0, &data), "form {form}");
    }
    assert_eq!(heard(), []);
}

/// Whichever side returns first destroys its worker, and serves the other no more.
unsafe fn both_sides_may_block_in_destroy_at_once(path: Path) {
    for _ in 0..10 {
        let nodes = [(); 2].map(|()| Node::new(path));
        let sides = Shared([0, 1].map(|side| {
            let memory = Memory::new(&nodes[1 - side], path, 8);
            let ep = nodes[side].connect(&nodes[1 - side].address());
            let key = Key::new(ep, &memory.packed_key());
            let workers = [nodes[0].worker, nodes[1].worker];
            ok(wait(&workers, ucp_put_nbx(ep, bytes_of(&7_u64), 8, memory.at(0), key.0, PLAIN)));
            (ep, key, memory)
        }));
        let nodes = Shared(nodes.map(std::cell::RefCell::new));
        thread::scope(|scope| {
            for side in 0..2 {
                let (nodes, sides) = (&nodes, &sides);
                scope.spawn(move || {
                    ucp_ep_destroy(sides.get()[side].0);
                    nodes.get()[side].borrow_mut().destroy_worker();
                });
            }
        });
        assert!(sides.0.iter().any(|(.., memory)| memory.word(0) == 7));
        drop(sides);
    }
}

unsafe fn closing_succeeds_after_the_peer_has_left(path: Path) {
    let mut pair = Pair::new(path, 8);
    let unused = [(); 2].map(|()| pair.origin.connect(&pair.target.address()));
    pair.target.destroy_worker();
    ok(pair.wait(ucp_ep_close_nbx(pair.ep, PLAIN)));
    ok(pair.wait(ucp_disconnect_nb(unused[0])));
    ucp_ep_destroy(unused[1]);
    ok(ucp_worker_flush(pair.origin.worker));
}

unsafe fn a_forced_close_cancels_without_the_peer(path: Path) {
    let (pair, data) = (Pair::new(path, HUGE), pattern(HUGE, 0));
    for form in 0..2 {
        let ep = if form == 0 { pair.ep } else { pair.origin.connect(&pair.target.address()) };
        let put = pending(ucp_put_nbx(ep, data.as_ptr(), HUGE, pair.at(0), pair.key, &noted(0)));
        let flush = pending(ucp_ep_flush_nbx(ep, PLAIN));
        let close = match form {
            0 => ucp_ep_close_nbx(ep, FORCE),
            _ => ucp_ep_close_nb(ep, UCP_EP_CLOSE_MODE_FORCE),
        };
        assert!(close.is_null());
        // The close has ended, so the program may free what the callback uses.
        assert_eq!(heard(), [(put, UCS_ERR_CANCELED, USER_DATA)]);
        assert_eq!([put, flush].map(|it| ucp_request_check_status(it)), [UCS_ERR_CANCELED; 2]);
    }
}

unsafe fn destroying_a_worker_waits_only_briefly_for_a_stalled_peer(path: Path) {
    let mut pair = Pair::new(path, 8);
    ok(ucp_put_nbi(pair.ep, &1, 1, pair.at(0), pair.key));
    let start = Instant::now();
    pair.origin.destroy_worker();
    assert!((1..10).contains(&start.elapsed().as_secs()));
}

unsafe fn destroying_a_worker_delivers_the_copies_that_it_has_queued(path: Path) {
    let mut pair = Pair::new(path, 8);
    let counter = Memory::new(&pair.target, Path::Mapped, 8);
    let key = Key::new(pair.ep, &counter.packed_key());
    ok(ucp_put_nbi(pair.ep, &1, 1, pair.at(0), pair.key));
    ok(ucp_worker_fence(pair.origin.worker));
    ok(ucp_atomic_add64(pair.ep, 5, counter.at(0), key.0));
    let worker = std::mem::replace(&mut pair.origin.worker, null_mut());
    pair.served(|| ucp_worker_destroy(worker));
    pair.until(|| counter.word(0) == 5);
}

/// A process that serves a word until it is told to stop, with its address, key and the word's place.
unsafe fn spawn_target(path: Path) -> (super::peer::Peer, [Vec<u8>; 2], u64) {
    let target = role("target", |test| {
        let node = Node::new(path);
        let memory = Memory::new(&node, path, 8);
        test.send(&node.address());
        test.send(&memory.packed_key());
        test.send_u64(memory.at(0));
        progress_until(&[node.worker], || test.is_readable());
    });
    let target = target.spawn();
    let (packed, at) = ([target.recv(), target.recv()], target.recv_u64());
    (target, packed, at)
}

unsafe fn a_killed_peer_fails_requests_flushes_and_later_calls(path: Path) {
    const LOST: Status = UCS_ERR_CONNECTION_RESET;
    let (mut target, [address, key], at) = spawn_target(path);
    let (node, mut word) = (Node::new(path), 0_u64);
    let params = handled(&address, note_failure, USER_DATA);
    let ep = made(|out| ucp_ep_create(node.worker, &params, out));
    let (key, wait) = (Key::new(ep, &key), |pointer| wait(&[node.worker], pointer));
    ok(ucp_get(ep, room_of(&mut word), 8, at, key.0));

    target.stop();
    ok(ucp_put(ep, bytes_of(&7_u64), 8, at, key.0));
    let get = pending(ucp_get_nb(ep, room_of(&mut word), 8, at, key.0, Some(note)));
    let flushes = [ucp_ep_flush_nbx(ep, PLAIN), ucp_worker_flush_nbx(node.worker, PLAIN)];
    target.kill();
    assert_eq!([get, flushes[0], flushes[1]].map(wait), [LOST; 3]);
    assert_eq!([ucp_put_nbi(ep, &1, 1, at, key.0), ucp_ep_flush(ep)], [LOST; 2]);
    assert_eq!(wait(ucp_ep_close_nbx(ep, PLAIN)), LOST);
    let calls = heard();
    assert_eq!(calls.len(), 2);
    assert!(calls.contains(&(get, LOST, null_mut())) && calls.contains(&(ep, LOST, USER_DATA)));
    // The loss has been reported, and the worker goes on.
    ok(ucp_worker_flush(node.worker));
}

unsafe fn an_idle_endpoint_hears_of_a_killed_peer_and_its_handler_may_close_it(path: Path) {
    unsafe extern "C" fn close(closing: Handle, endpoint: *const Endpoint, status: Status) {
        note(endpoint as Handle, status);
        (*closing.cast::<Cell<_>>()).set(Some(ucp_ep_close_nbx(endpoint as Handle, FORCE)));
    }
    let (mut target, [address, key], at) = spawn_target(path);
    let (node, closing) = (Node::new(path), Cell::new(None::<StatusPtr>));
    let params = handled(&address, close, bytes_of(&closing) as Handle);
    let ep = made(|out| ucp_ep_create(node.worker, &params, out));
    ok(ucp_get(ep, &mut 0, 1, at, Key::new(ep, &key).0));
    target.kill();
    progress_until(&[node.worker], || closing.get().is_some());
    ok(wait(&[node.worker], closing.get().unwrap()));
    assert_eq!(heard(), [(ep, UCS_ERR_CONNECTION_RESET, null_mut())]);
}
