//! Streams between endpoints that were made by address.

use std::{slice, thread};

use super::fixture::*;
use crate::{endpoint::Endpoint, worker::Worker};

tests! {
    once: [an_endpoint_to_its_own_worker_pairs_with_itself_or_with_the_next],
    served: [
        bytes_arrive_in_order_however_they_are_cut,
        a_receive_takes_what_is_there_in_whole_elements_unless_it_waits_for_all,
        the_nth_endpoints_pair_even_if_one_is_made_late,
        polling_names_the_endpoints_that_have_bytes_to_lend,
        polling_names_them_in_turn_however_busy_one_is,
        a_poll_names_no_endpoint_twice_though_a_thread_takes_its_bytes_meanwhile,
        lent_bytes_are_never_from_two_writes,
        a_receive_ends_with_its_endpoint_and_not_on_a_cancel,
        a_chain_of_receives_takes_all_bytes_before_the_error_handler_runs,
    ],
}

const ALL: &RequestParam = &RequestParam {
    op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
    flags: UCP_STREAM_RECV_FLAG_WAITALL,
    ..*PLAIN
};

/// The length goes in the place of the user's data.
unsafe extern "C" fn note_len(request: Handle, status: Status, len: usize) {
    note_nbx(request, status, len as Handle);
}

unsafe fn write(ep: Handle, data: &[u8]) -> StatusPtr {
    ucp_stream_send_nbx(ep, data.as_ptr(), data.len(), PLAIN)
}

/// Waits for one receive of up to `count` elements.
pub(super) unsafe fn read(
    workers: &[Handle],
    ep: Handle,
    count: usize,
    param: &RequestParam,
) -> Vec<u8> {
    let (mut bytes, mut len) =
        (vec![0; count * (param.datatype >> UCP_DATATYPE_SHIFT).max(1) as usize], 0);
    let request = ucp_stream_recv_nbx(ep, bytes.as_mut_ptr(), count, &mut len, param);
    if status_of(request) == UCS_INPROGRESS {
        progress_until(workers, || {
            ucp_stream_recv_request_test(request, &mut len) != UCS_INPROGRESS
        });
    }
    ok(wait(workers, request));
    bytes.truncate(len);
    bytes
}

/// A pair, the partner of its endpoint, and both workers.
unsafe fn paired(path: Path) -> (Pair, Handle, [Handle; 2]) {
    let pair = Pair::new(path.serving(), 8);
    let (back, workers) =
        (pair.target.connect(&pair.origin.address()), [pair.origin.worker, pair.target.worker]);
    (pair, back, workers)
}

unsafe fn bytes_arrive_in_order_however_they_are_cut(path: Path) {
    let ((pair, back, workers), data) = (paired(path), pattern(HUGE, 0));
    let (first, rest) = data.split_at(100_000);
    let pieces =
        [&rest[..5], &rest[5..]].map(|it| Iov { buffer: it.as_ptr().cast_mut(), length: it.len() });
    for (from, to) in [(pair.ep, back), (back, pair.ep)] {
        let writes = [
            write(from, &first[..4]),
            write(from, &[]),
            ucp_stream_send_nb(from, first[4..].as_ptr(), 24_999, contiguous(4), Some(note), 0),
            ucp_stream_send_nbx(from, bytes_of(&pieces), 2, &typed(UCP_DATATYPE_IOV)),
        ];
        let cuts = [1, 7, 300_000, HUGE - 300_008].map(|len| read(&workers, to, len, ALL));
        assert!(cuts.concat() == data);
        writes.into_iter().for_each(|request| ok(pair.wait(request)));
        assert_eq!(heard().len(), usize::from(!writes[2].is_null()));
    }
}

unsafe fn a_receive_takes_what_is_there_in_whole_elements_unless_it_waits_for_all(path: Path) {
    let (pair, back, workers) = paired(path);
    let send = |data| {
        ok(pair.wait(write(pair.ep, data)));
        pair.flush();
    };
    send(b"abcdefg");
    assert_eq!(read(&workers, back, 4, &typed(contiguous(3))), b"abcdef");
    assert_eq!(read(&workers, back, 100, PLAIN), b"g");

    let (mut room, flags) = ([0; 6], UCP_STREAM_RECV_FLAG_WAITALL);
    let into = room.as_mut_ptr();
    let request = ucp_stream_recv_nb(back, into, 6, contiguous(1), Some(note_len), &mut 0, flags);
    send(b"hijk");
    pending(request);
    send(b"lmn");
    ok(pair.wait(request));
    assert_eq!((&room, heard()), (b"hijklm", vec![(request, UCS_OK, 6 as Handle)]));

    let later = RequestParam { cb: note_len as *const _, ..noted(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) };
    let mut for_other_calls = 77;
    let later = RequestParam {
        recv_info: &raw mut for_other_calls,
        ..later.with(UCP_OP_ATTR_FIELD_RECV_INFO)
    };
    let request = ucp_stream_recv_nbx(back, into, 6, &mut 0, &later);
    assert_eq!(for_other_calls, 77);
    assert_eq!(heard(), [(request, UCS_OK, std::ptr::without_provenance_mut(1))]);
    let now = c!(RequestParam { op_attr_mask: UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL });
    assert_eq!(status_of(ucp_stream_recv_nbx(back, into, 6, &mut 0, &now)), UCS_ERR_NO_RESOURCE);
}

unsafe fn the_nth_endpoints_pair_even_if_one_is_made_late(path: Path) {
    let pair = Pair::new(path.serving(), 8);
    let second = pair.origin.connect(&pair.target.address());
    for (ep, data) in [(second, b"2"), (pair.ep, b"1")] {
        ok(pair.wait(write(ep, data)));
        ok(pair.wait(ucp_ep_close_nbx(ep, PLAIN)));
    }
    for data in [b"1", b"2"] {
        let back = pair.target.connect(&pair.origin.address());
        assert_eq!(read(&[pair.origin.worker, pair.target.worker], back, 8, PLAIN), data);
    }
}

unsafe fn an_endpoint_to_its_own_worker_pairs_with_itself_or_with_the_next() {
    const CROSSED: u32 = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK;
    let node = Node::new(Path::Heap);
    let (whole, workers) = (node.address(), [node.worker]);
    let shorter = rucx::raw::filter_address(&whole, |it| it == "shm").unwrap();
    let eps = [
        (CROSSED, &whole),
        (0, &whole),
        (CROSSED, &whole),
        (CROSSED, &shorter),
        (CROSSED, &shorter),
    ]
    .map(|(flags, address)| {
        let field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_FLAGS;
        made(|out| ucp_ep_create(node.worker, &EpParams { field_mask, flags, ..to(address) }, out))
    });
    (0..).zip(eps).for_each(|(index, ep)| ok(wait(&workers, write(ep, &[index]))));
    assert_eq!(eps.map(|ep| read(&workers, ep, 8, PLAIN)), [[2], [1], [0], [4], [3]]);
}

unsafe fn polling_names_the_endpoints_that_have_bytes_to_lend(path: Path) {
    let (pair, idle, _) = paired(path);
    let (busy, address) = (pair.origin.connect(&pair.target.address()), pair.origin.address());
    let field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_USER_DATA;
    let params = EpParams { field_mask, user_data: USER_DATA, ..to(&address) };
    let back = made(|out| ucp_ep_create(pair.target.worker, &params, out));
    let mut ready = [c!(StreamPollEp {}); 2];
    let entries = ready.as_mut_ptr();
    let poll = || ucp_stream_worker_poll(pair.target.worker, entries, 2, 0);
    assert_eq!(poll(), 0);

    let (data, mut bytes, mut len) = (pattern(200_000, 0), Vec::new(), 0);
    ok(pair.wait(write(busy, &data)));
    pair.until(|| poll() == 1);
    assert_eq!((ready[0].ep as Handle, ready[0].user_data), (back, USER_DATA));
    pair.until(|| {
        let lent = ucp_stream_recv_data_nb(back, &mut len);
        if !lent.is_null() {
            assert_eq!(status_of(lent), UCS_INPROGRESS);
            bytes.extend_from_slice(slice::from_raw_parts(lent.cast::<u8>(), len));
            ucp_stream_data_release(back, lent);
        }
        bytes.len() >= data.len()
    });
    assert!(bytes == data && poll() == 0 && ucp_stream_recv_data_nb(idle, &mut len).is_null());
}

/// `ucx_perftest` counts its messages by that.
unsafe fn lent_bytes_are_never_from_two_writes(path: Path) {
    let (pair, back, workers) = paired(path);
    for data in ["a", "bcd", "ef", "g"] {
        ok(pair.wait(write(pair.ep, data.as_bytes())));
    }
    pair.flush();
    assert_eq!(read(&workers, back, 2, PLAIN), b"ab");
    for data in ["cd", "ef", "g"] {
        let mut len = 0;
        let lent = ucp_stream_recv_data_nb(back, &mut len);
        assert_eq!(status_of(lent), UCS_INPROGRESS);
        assert_eq!(slice::from_raw_parts(lent.cast::<u8>(), len), data.as_bytes());
        ucp_stream_data_release(back, lent);
    }
}

unsafe fn a_receive_ends_with_its_endpoint_and_not_on_a_cancel(path: Path) {
    let (pair, mut room) = (Pair::new(path.serving(), 8), [0; 8]);
    for close in [PLAIN, FORCE] {
        let (back, into) = (pair.target.connect(&pair.origin.address()), room.as_mut_ptr());
        let request = ucp_stream_recv_nb(back, into, 8, contiguous(1), Some(note_len), &mut 0, 0);
        ucp_request_cancel(pair.target.worker, request);
        pending(request);
        ok(pair.wait(ucp_ep_close_nbx(back, close)));
        assert_eq!(heard(), [(request, UCS_ERR_CANCELED, null_mut())]);
    }
}

unsafe fn polling_names_them_in_turn_however_busy_one_is(path: Path) {
    let (pair, _, workers) = paired(path);
    let connect = |_| {
        (pair.origin.connect(&pair.target.address()), pair.target.connect(&pair.origin.address()))
    };
    let pairs = [(); 3].map(connect);
    let send = |ep| {
        ok(pair.wait(write(ep, b"x")));
        ok(pair.wait(ucp_ep_flush_nbx(ep, PLAIN)));
    };
    pairs.iter().rev().for_each(|it| send(it.0));
    for &(ep, back) in pairs.iter().rev().cycle().take(7) {
        let mut ready = c!(StreamPollEp {});
        assert_eq!(ucp_stream_worker_poll(workers[1], &mut ready, 1, 0), 1);
        assert_eq!(ready.ep as Handle, back);
        ucp_stream_data_release(back, ucp_stream_recv_data_nb(back, &mut 0).cast());
        send(ep);
    }
}

unsafe fn a_poll_names_no_endpoint_twice_though_a_thread_takes_its_bytes_meanwhile(path: Path) {
    const WRITES: usize = 2000;
    let (pair, back, workers) = paired(path);
    let shared = Shared((pair.ep, workers));
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let &(ep, [origin, target]) = shared.get();
            for _ in 0..WRITES {
                ok(wait(&[origin], write(ep, b"x")));
                (*target.cast::<Worker>()).serve();
            }
        });
        let mut ready = [c!(StreamPollEp {}); 2];
        while !writer.is_finished() {
            assert!(matches!(ucp_stream_worker_poll(workers[1], ready.as_mut_ptr(), 2, 0), 0 | 1));
        }
    });
    assert!(read(&workers, back, WRITES, ALL) == [b'x'; WRITES]);
}

unsafe fn a_chain_of_receives_takes_all_bytes_before_the_error_handler_runs(path: Path) {
    struct Chain {
        ep: Handle,
        room: u8,
        taken: usize,
        at_failure: Option<usize>,
    }

    unsafe fn read_on(chain: *mut Chain) {
        let param = RequestParam { user_data: chain.cast(), cb: on_read as _, ..noted(0) };
        while ucp_stream_recv_nbx((*chain).ep, &raw mut (*chain).room, 1, &mut 0, &param).is_null()
        {
            (*chain).taken += 1;
        }
    }

    unsafe extern "C" fn on_read(request: Handle, status: Status, _: usize, chain: *mut Chain) {
        ucp_request_free(request);
        if status == UCS_OK {
            (*chain).taken += 1;
            read_on(chain);
        }
    }

    unsafe extern "C" fn on_failure(chain: Handle, _: *const Endpoint, _: Status) {
        let chain = chain.cast::<Chain>();
        (*chain).at_failure = Some((*chain).taken);
    }

    let (mut pair, mut chain) = (
        Pair::new(path.serving(), 8),
        Chain { ep: null_mut(), room: 0, taken: 0, at_failure: None },
    );
    let (worker, chain) = (pair.target.worker, &raw mut chain);
    let address = pair.origin.address();
    let params = with_handler(to(&address), on_failure, chain.cast());
    (*chain).ep = made(|out| ucp_ep_create(worker, &params, out));
    read_on(chain);
    ok(pair.wait(ucp_ep_flush_nbx((*chain).ep, PLAIN)));
    // Its callback is due behind the first read's, so the next reads have to wait for their turn.
    pending(ucp_tag_recv_nbx(worker, null_mut(), 0, 1, !0, &noted(0)));
    ok(wait(&[pair.origin.worker], write(pair.ep, &[0; 50])));
    ok(wait(&[pair.origin.worker], ucp_tag_send_nbx(pair.ep, null(), 0, 1, PLAIN)));
    pair.origin.destroy_worker();
    progress_until(&[worker], || (*chain).at_failure.is_some());
    assert_eq!((*chain).at_failure, Some(50));
}
