//! Tagged messages.

use std::cell::{Cell, RefCell};

use super::{datatypes::low_bytes, fixture::*};

tests! {
    once: [a_message_to_the_own_worker_ends_its_receive_within_the_send],
    served: [
        every_form_of_send_meets_every_form_of_receive,
        a_message_that_has_arrived_ends_its_receive_within_the_call,
        mpichs_receive_from_any_source_ends_only_at_the_next_progress,
        masks_match_oldest_first_and_nothing_overtakes,
        every_length_near_a_records_keeps_its_bytes_and_its_whole_tag,
        a_probe_sees_the_whole_length_and_may_claim_the_message,
        a_synchronous_send_ends_only_on_a_receive,
        a_short_synchronous_message_is_received_within_the_call,
        a_truncated_message_writes_nothing_and_its_sender_succeeds,
        a_cancelled_receive_ends_within_the_call_and_takes_nothing,
        a_freed_receive_stays_posted,
        a_forced_completion_sends_and_receives_or_does_nothing,
        lists_and_generic_datatypes_mix,
        a_generic_datatype_finishes_once_after_a_cancel_or_a_truncation,
        an_unmatched_message_holds_up_no_flush,
        a_forced_close_cancels_what_is_unmatched_and_keeps_what_was_sent,
        a_receive_outlives_a_peer_but_not_its_own_worker,
        a_flushing_close_leaves_unmatched_sends_to_their_receives,
        a_withdrawn_message_stays_if_it_was_probed_or_has_all_its_data,
        a_forced_close_loses_no_message_that_has_left,
        a_send_below_256_kib_needs_no_receive,
    ],
}

const ALL: u64 = u64::MAX;
const BYTES: u64 = contiguous(1);
/// On both sides of a record's size, and of the rendezvous.
const SIZES: [usize; 5] = [0, 8, 8200, 60_000, LONG];
/// A message that waits for its receive.
const LONG: usize = 2 << 20;

thread_local! {
    static RECEIVED: RefCell<Vec<(Status, u64, usize)>> = const { RefCell::new(Vec::new()) };
}

unsafe extern "C" fn note_receive(_: Handle, status: Status, info: *mut TagInfo) {
    RECEIVED.with_borrow_mut(|all| all.push((status, (*info).sender_tag, (*info).length)));
}

unsafe extern "C" fn note_receive_nbx(
    it: Handle,
    status: Status,
    info: *mut TagInfo,
    data: Handle,
) {
    assert_eq!(data, USER_DATA);
    note_receive(it, status, info);
}

/// The status, tag and length of each receive's callback since the last look.
fn received() -> Vec<(Status, u64, usize)> {
    RECEIVED.take()
}

unsafe fn receiving(bits: u32) -> RequestParam {
    RequestParam { cb: note_receive_nbx as *const _, ..noted(bits) }
}

/// Room for a request of the caller's own, which starts as garbage.
struct Own(Vec<u8>);

impl Own {
    unsafe fn new(node: &Node) -> Self {
        let mut attr = c!(ContextAttr { field_mask: UCP_ATTR_FIELD_REQUEST_SIZE });
        ok(ucp_context_query(node.context, &mut attr));
        Self(vec![0xa5; attr.request_size])
    }

    fn request(&mut self) -> Handle {
        self.0.as_mut_ptr_range().end.cast()
    }
}

impl Pair {
    unsafe fn send(&self, tag: u64, data: &[u8]) -> StatusPtr {
        ucp_tag_send_nbx(self.ep, data.as_ptr(), data.len(), tag, PLAIN)
    }

    unsafe fn receive(&self, tag: u64, into: &mut [u8], param: &RequestParam) -> StatusPtr {
        ucp_tag_recv_nbx(self.target.worker, into.as_mut_ptr(), into.len(), tag, ALL, param)
    }

    /// The tag and length of the oldest message that matches.
    unsafe fn probe(&self, tag: u64, mask: u64) -> Option<(u64, usize)> {
        let mut info = TagInfo::NONE;
        let message = ucp_tag_probe_nb(self.target.worker, tag, mask, 0, &mut info);
        (!message.is_null()).then_some((info.sender_tag, info.length))
    }

    unsafe fn until_arrived(&self, tag: u64) {
        self.until(|| self.probe(tag, ALL).is_some());
    }

    unsafe fn claim(&self, tag: u64) -> Handle {
        self.until_arrived(tag);
        ucp_tag_probe_nb(self.target.worker, tag, ALL, 1, &mut { TagInfo::NONE })
    }

    /// Waits for a receive's request, and keeps it.
    unsafe fn outcome(&self, request: Handle) -> (Status, u64, usize) {
        assert_eq!(status_of(request), UCS_INPROGRESS);
        let mut info = TagInfo::NONE;
        self.until(|| ucp_tag_recv_request_test(request, &mut info) != UCS_INPROGRESS);
        (ucp_request_check_status(request), info.sender_tag, info.length)
    }
}

unsafe fn every_form_of_send_meets_every_form_of_receive(path: Path) {
    let pair = Pair::unconnected(path.serving(), 8);
    let (ep, worker, mut tag) = (pair.ep, pair.target.worker, 0);
    let (mut sender, mut receiver) = (Own::new(&pair.origin), Own::new(&pair.target));
    let (sender, receiver) = (sender.request(), receiver.request());
    let later = receiving(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    for (len, send_form) in SIZES.into_iter().flat_map(|len| (0..5).map(move |form| (len, form))) {
        for (receive_form, is_posted) in
            (0..5).map(|it| (it, false)).chain((0..3).map(|it| (it, true)))
        {
            tag += 1;
            let (data, mut room) = (pattern(len, tag as u8), vec![0; len + 1]);
            let (from, into, most) = (data.as_ptr(), room.as_mut_ptr(), len + 1);
            let receive = || match receive_form {
                0 => ucp_tag_recv_nbx(worker, into, most, tag, ALL, &later),
                1 => ucp_tag_recv_nb(worker, into, most, BYTES, tag, ALL, Some(note_receive)),
                2 => {
                    ok(ucp_tag_recv_nbr(worker, into, most, BYTES, tag, ALL, receiver));
                    receiver
                }
                3 => ucp_tag_msg_recv_nbx(worker, into, most, pair.claim(tag), &later),
                _ => ucp_tag_msg_recv_nb(
                    worker,
                    into,
                    most,
                    BYTES,
                    pair.claim(tag),
                    Some(note_receive),
                ),
            };
            let posted = is_posted.then(receive);
            let send = match send_form {
                0 => ucp_tag_send_nbx(ep, from, len, tag, &noted(0)),
                1 => ucp_tag_send_nb(ep, from, len, BYTES, tag, Some(note)),
                2 => pending(ucp_tag_send_sync_nbx(ep, from, len, tag, &noted(0))),
                3 => pending(ucp_tag_send_sync_nb(ep, from, len, BYTES, tag, Some(note))),
                _ => match ucp_tag_send_nbr(ep, from, len, BYTES, tag, sender) {
                    UCS_INPROGRESS => sender,
                    status => crate::status::as_pointer(status),
                },
            };
            let request = posted.unwrap_or_else(|| {
                pair.until_arrived(tag);
                receive()
            });
            let case = format!("{len} bytes, forms {send_form} and {receive_form}, {is_posted}");
            assert_eq!(pair.outcome(request), (UCS_OK, tag, len), "{case}");
            ucp_request_free(request);
            ok(pair.wait(send));
            assert!(room[..len] == data && room[len] == 0, "{case}");
            assert_eq!(
                received(),
                [(UCS_OK, tag, len)][..usize::from(receive_form != 2)],
                "{case}"
            );
            assert_eq!(heard().len(), usize::from(!send.is_null() && send_form != 4), "{case}");
        }
    }
}

unsafe fn a_message_that_has_arrived_ends_its_receive_within_the_call(path: Path) {
    let (pair, mut room, mut info) = (Pair::new(path.serving(), 8), [0; 9], TagInfo::NONE);
    (1..=3).for_each(|tag| ok(pair.wait(pair.send(tag, b"early"))));
    pair.until_arrived(3);

    let mut param = receiving(UCP_OP_ATTR_FIELD_RECV_INFO);
    param.recv_info = (&raw mut info).cast();
    assert!(pair.receive(1, &mut room, &param).is_null());
    assert_eq!((info.sender_tag, info.length, received()), (1, 5, vec![]));

    let request = pair.receive(2, &mut room, &receiving(UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
    assert_eq!(received(), [(UCS_OK, 2, 5)]);
    assert_eq!(pair.outcome(request), (UCS_OK, 2, 5));

    // As `MPI_Recv`, which asks its own request whatever the call has returned.
    let mut own = Own::new(&pair.target);
    let param =
        c!(RequestParam { op_attr_mask: UCP_OP_ATTR_FIELD_REQUEST, request: own.request() });
    assert!(pair.receive(3, &mut room, &param).is_null());
    assert_eq!(pair.outcome(own.request()), (UCS_OK, 3, 5));
}

unsafe fn mpichs_receive_from_any_source_ends_only_at_the_next_progress(path: Path) {
    let (pair, param) = (Pair::new(path.serving(), 8), receiving(UCP_OP_ATTR_FLAG_NO_IMM_CMPL));
    for (mask, len) in [(0xffff_0000_ffff_ffff, 5), (0xffff_0000_e000_0000, 9)] {
        let mut room = [0; 5];
        ok(pair.wait(pair.send(1, &pattern(len, 0))));
        pair.until_arrived(1);
        let request = ucp_tag_recv_nbx(pair.target.worker, room.as_mut_ptr(), 5, 1, mask, &param);
        assert_eq!((ucp_request_check_status(request), received()), (UCS_INPROGRESS, vec![]));
        assert!(ucp_worker_progress(pair.target.worker) > 0);
        let status = if len == room.len() { UCS_OK } else { UCS_ERR_MESSAGE_TRUNCATED };
        assert_eq!(received(), [(status, 1, len)]);
        assert_eq!(room[..] == pattern(len, 0), status == UCS_OK);
        ucp_request_free(request);
    }
}

unsafe fn a_message_to_the_own_worker_ends_its_receive_within_the_send() {
    let (node, mut word) = (Node::new(Path::Heap), 0_u64);
    let ep = node.connect(&node.address());
    ok(wait(&[node.worker], ucp_tag_send_nbx(ep, null(), 0, 1, PLAIN)));
    pending(ucp_tag_recv_nbx(node.worker, room_of(&mut word), 8, 2, ALL, &receiving(0)));
    assert!(ucp_tag_send_nbx(ep, bytes_of(&7_u64), 8, 2, PLAIN).is_null());
    assert_eq!((received(), word), (vec![(UCS_OK, 2, 8)], 7));

    pending(ucp_tag_recv_nbx(node.worker, room_of(&mut word), 8, 3, ALL, PLAIN));
    let send = ucp_tag_send_sync_nb(ep, bytes_of(&9_u64), 8, BYTES, 3, Some(note));
    assert_eq!(status_of(send), UCS_INPROGRESS, "the header promises a request");
    assert_eq!(heard(), [], "the caller has yet to fill in its part of that");
    ok(wait(&[node.worker], send));
    assert_eq!((heard(), word), (vec![(send, UCS_OK, null_mut())], 9));

    pending(ucp_tag_recv_nbx(node.worker, room_of(&mut word), 8, 4, ALL, PLAIN));
    let send = pending(ucp_tag_send_sync_nbx(ep, null(), 0, 4, &noted(0)));
    assert!(ucp_ep_close_nbx(ep, FORCE).is_null());
    assert_eq!(heard(), [(send, UCS_OK, USER_DATA)]);
}

unsafe fn masks_match_oldest_first_and_nothing_overtakes(path: Path) {
    let (pair, data, mut room) = (Pair::new(path.serving(), 8), pattern(LONG, 0), vec![0; LONG]);
    let into = room.as_mut_ptr();
    let receive =
        |tag, mask| ucp_tag_recv_nb(pair.target.worker, into, LONG, BYTES, tag, mask, None);
    let messages = [(0x11, LONG), (0x21, 1), (0x12, 2), (0x11, 3)];
    // Each receive, and the message that it gets.
    let receives = [(0xf2, 0x0f, 2), (0x11, ALL, 0), (0x10, 0xf0, 3), (0xff, 0, 1)];
    for is_posted in [true, false] {
        let posted = is_posted.then(|| receives.map(|(tag, mask, _)| receive(tag, mask)));
        let sends = messages.map(|(tag, len)| pair.send(tag, &data[..len]));
        pair.flush();
        let requests = posted.unwrap_or_else(|| receives.map(|(tag, mask, _)| receive(tag, mask)));
        for (request, (.., index)) in requests.into_iter().zip(receives) {
            assert_eq!(pair.outcome(request), (UCS_OK, messages[index].0, messages[index].1));
        }
        sends.into_iter().for_each(|send| ok(pair.wait(send)));
    }
}

unsafe fn a_probe_sees_the_whole_length_and_may_claim_the_message(path: Path) {
    let (pair, data, mut room) = (Pair::new(path.serving(), 8), pattern(LONG, 0), vec![0; LONG]);
    let worker = pair.target.worker;
    assert_eq!(pair.probe(0, 0), None);
    let sends = [pending(pair.send(0x31, &data)), pair.send(0x32, b"next")];
    pair.until_arrived(0x32);
    assert_eq!([pair.probe(0x30, 0xf0), pair.probe(0x33, ALL)], [Some((0x31, LONG)), None]);
    let seen = ucp_tag_probe_nb(worker, 0x31, ALL, 0, null_mut());
    let misuse = ucp_tag_msg_recv_nbx(worker, room.as_mut_ptr(), LONG, seen, PLAIN);
    assert_eq!(status_of(misuse), UCS_ERR_INVALID_PARAM);

    let claimed = pair.claim(0x31);
    assert_eq!(pair.probe(0x30, 0xf0), Some((0x32, 4)));
    ok(pair.wait(ucp_tag_msg_recv_nbx(worker, room.as_mut_ptr(), LONG, claimed, PLAIN)));
    sends.into_iter().for_each(|send| ok(pair.wait(send)));
    assert!(room == data);
}

unsafe fn a_synchronous_send_ends_only_on_a_receive(path: Path) {
    let pair = Pair::new(path.serving(), 8);
    let send = pending(ucp_tag_send_sync_nbx(pair.ep, null(), 0, 1, PLAIN));
    ucp_request_cancel(pair.origin.worker, send);
    let claimed = pair.claim(1);
    pair.flush();
    pending(send);
    ok(pair.wait(ucp_tag_msg_recv_nbx(pair.target.worker, null_mut(), 0, claimed, PLAIN)));
    ok(pair.wait(send));
}

/// mpi4py's tests free such a receive's buffer with no wait.
unsafe fn a_short_synchronous_message_is_received_within_the_call(path: Path) {
    let pair = Pair::new(path.serving(), 8);
    for len in [1, 8192] {
        let (data, mut room) = (pattern(len, 0), vec![0; len]);
        let sends =
            [1, 2].map(|tag| ucp_tag_send_sync_nbx(pair.ep, data.as_ptr(), len, tag, PLAIN));
        pair.flush();
        let sends = sends.map(|send| pending(send));
        assert!(pair.receive(1, &mut room, PLAIN).is_null() && room == data);
        assert_eq!(status_of(pair.receive(2, &mut [], PLAIN)), UCS_ERR_MESSAGE_TRUNCATED);
        assert_eq!(sends.map(|send| pair.wait(send)), [UCS_OK; 2]);
    }
}

unsafe fn a_truncated_message_writes_nothing_and_its_sender_succeeds(path: Path) {
    let (pair, mut room) = (Pair::new(path.serving(), 8), [0; 7]);
    let later = receiving(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    for (&len, is_posted) in SIZES[1..].iter().flat_map(|len| [(len, true), (len, false)]) {
        let (data, posted) =
            (pattern(len, 0), is_posted.then(|| pair.receive(5, &mut room, &later)));
        let send = pair.send(5, &data);
        let request = posted.unwrap_or_else(|| {
            pair.until_arrived(5);
            pair.receive(5, &mut room, &later)
        });
        assert_eq!(pair.outcome(request), (UCS_ERR_MESSAGE_TRUNCATED, 5, len));
        ok(pair.wait(send));
        pair.flush();
        assert_eq!(received(), [(UCS_ERR_MESSAGE_TRUNCATED, 5, len)]);
        assert_eq!((room, pair.probe(0, 0)), ([0; 7], None));
    }
    ok(pair.wait(pair.send(5, b"too long")));
    pair.until_arrived(5);
    assert_eq!(status_of(pair.receive(5, &mut room, PLAIN)), UCS_ERR_MESSAGE_TRUNCATED);
}

unsafe fn a_cancelled_receive_ends_within_the_call_and_takes_nothing(path: Path) {
    let (pair, mut rooms) = (Pair::new(path.serving(), 8), [[0; 4]; 3]);
    let [noted, silent, kept] = rooms.each_mut();
    let requests = [(noted, &receiving(0)), (silent, PLAIN), (kept, &receiving(0))]
        .map(|(room, param)| pending(pair.receive(1, room, param)));
    for request in &requests[..2] {
        ucp_request_cancel(pair.target.worker, *request);
        assert_eq!(ucp_request_check_status(*request), UCS_ERR_CANCELED);
    }
    assert_eq!(received(), [(UCS_ERR_CANCELED, 0, 0)]);
    ok(pair.wait(pair.send(1, b"late")));
    assert_eq!(pair.outcome(requests[2]), (UCS_OK, 1, 4));
    // Once a request has ended, there is nothing to cancel.
    requests.iter().for_each(|request| ucp_request_cancel(pair.target.worker, *request));
    let statuses = requests.map(|it| ucp_request_check_status(it));
    assert_eq!(statuses, [UCS_ERR_CANCELED, UCS_ERR_CANCELED, UCS_OK]);
    assert_eq!((received(), rooms), (vec![(UCS_OK, 1, 4)], [[0; 4], [0; 4], *b"late"]));
}

unsafe fn a_freed_receive_stays_posted(path: Path) {
    let (pair, mut room) = (Pair::new(path.serving(), 8), [0; 4]);
    for (param, data) in [(&receiving(0), b"one!"), (PLAIN, b"two!")] {
        ucp_request_free(pending(pair.receive(1, &mut room, param)));
        ok(pair.wait(ucp_tag_send_sync_nbx(pair.ep, data.as_ptr(), 4, 1, PLAIN)));
        pair.flush();
        assert_eq!((&room, received()), (data, vec![]));
    }
}

unsafe fn a_forced_completion_sends_and_receives_or_does_nothing(path: Path) {
    let (pair, data, mut room) = (Pair::new(path.serving(), 8), pattern(LONG, 0), vec![0; LONG]);
    let now = &c!(RequestParam { op_attr_mask: UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL });
    let refused = [
        ucp_tag_send_nbx(pair.ep, data.as_ptr(), LONG, 1, now),
        ucp_tag_send_sync_nbx(pair.ep, data.as_ptr(), 8, 1, now),
        pair.receive(1, &mut room, now),
    ];
    assert_eq!(refused.map(status_of), [UCS_ERR_NO_RESOURCE; 3]);
    pair.until(|| ucp_tag_send_nbx(pair.ep, data.as_ptr(), 8, 1, now).is_null());
    pair.until(|| pair.receive(1, &mut room, now).is_null());
    assert_eq!((&room[..8], room[8], pair.probe(0, 0)), (&data[..8], 0, None));
}

/// There are enough of them for shared memory to try its pool.
unsafe fn every_length_near_a_records_keeps_its_bytes_and_its_whole_tag(path: Path) {
    let pair = Pair::new(path.serving(), 8);
    for len in (1090..1150).chain(2120..2180).cycle().take(600) {
        let (data, mut room, tag) = (pattern(len, 3), vec![0; len], ALL - len as u64);
        let receive = pair.receive(tag, &mut room, PLAIN);
        [pair.send(tag, &data), receive].into_iter().for_each(|it| ok(pair.wait(it)));
        assert!(room == data, "{len} bytes");
    }
}

unsafe fn lists_and_generic_datatypes_mix(path: Path) {
    let (pair, open) = (Pair::new(path.serving(), 8), Cell::new(0));
    let (generic, list) = (typed(low_bytes(&open)), typed(UCP_DATATYPE_IOV));
    let worker = pair.target.worker;
    for len in [7, 70_000, 600_000] {
        let (mut bytes, mut words) = (pattern(len, 0), vec![0xffff_u16; len]);
        let start = bytes.as_mut_ptr();
        let pieces = [(0, 3), (3, 0), (3, len - 3)]
            .map(|(at, length)| Iov { buffer: start.add(at), length });
        let (pieces, elements) = (bytes_of(&pieces).cast_mut(), words.as_mut_ptr().cast());

        let send = ucp_tag_send_nbx(pair.ep, pieces, 3, 1, &list);
        ok(pair.wait(ucp_tag_recv_nbx(worker, elements, len, 1, ALL, &generic)));
        ok(pair.wait(send));
        assert!(words.iter().copied().eq(pattern(len, 0).into_iter().map(u16::from)));

        start.write_bytes(0, len);
        let send = ucp_tag_send_nbx(pair.ep, elements, len, 2, &generic);
        pair.until_arrived(2);
        ok(pair.wait(ucp_tag_recv_nbx(worker, pieces, 3, 2, ALL, &list)));
        ok(pair.wait(send));
        assert!(bytes == pattern(len, 0) && open.get() == 0, "{len} bytes");
    }
    ucp_dt_destroy(generic.datatype);
}

unsafe fn a_generic_datatype_finishes_once_after_a_cancel_or_a_truncation(path: Path) {
    let (pair, open, mut words) = (Pair::new(path.serving(), 8), Cell::new(0), [0_u16; 2]);
    let (generic, into) = (typed(low_bytes(&open)), room_of(&mut words));
    let requests =
        [1, 2].map(|tag| ucp_tag_recv_nbx(pair.target.worker, into, 2, tag, ALL, &generic));
    // As MPICH may.
    ucp_dt_destroy(generic.datatype);
    assert_eq!(open.get(), 2);
    ucp_request_cancel(pair.target.worker, requests[0]);
    assert_eq!(open.get(), 1);
    ok(pair.wait(pair.send(2, b"abc")));
    assert_eq!(requests.map(|it| pair.wait(it)), [UCS_ERR_CANCELED, UCS_ERR_MESSAGE_TRUNCATED]);
    assert_eq!((open.get(), words), (0, [0, 0]));
}

unsafe fn an_unmatched_message_holds_up_no_flush(path: Path) {
    let (pair, data, mut room) = (Pair::new(path.serving(), 8), pattern(LONG, 0), vec![0; LONG]);
    let send = pending(pair.send(1, &data));
    ok(pair.wait(ucp_put_nbx(pair.ep, bytes_of(&7_u64), 8, pair.at(0), pair.key, PLAIN)));
    pair.flush();
    ok(pair.wait(ucp_worker_flush_nbx(pair.origin.worker, PLAIN)));
    assert_eq!((pair.memory.word(0), ucp_request_check_status(send)), (7, UCS_INPROGRESS));
    ok(pair.wait(pair.receive(1, &mut room, PLAIN)));
    ok(pair.wait(send));
}

unsafe fn a_forced_close_cancels_what_is_unmatched_and_keeps_what_was_sent(path: Path) {
    let (pair, data, mut room) = (Pair::new(path.serving(), 8), pattern(LONG, 0), vec![0; LONG]);
    let unmatched = pending(ucp_tag_send_nbx(pair.ep, data.as_ptr(), LONG, 1, &noted(0)));
    let claimed = pair.claim(1);
    ok(wait(&[pair.origin.worker], pair.send(2, b"last")));
    assert!(ucp_ep_close_nbx(pair.ep, FORCE).is_null());
    assert_eq!(heard(), [(unmatched, UCS_ERR_CANCELED, USER_DATA)]);
    drop(data);

    let late = ucp_tag_msg_recv_nbx(pair.target.worker, room.as_mut_ptr(), LONG, claimed, PLAIN);
    assert_eq!(pair.wait(late), UCS_ERR_CONNECTION_RESET);
    ok(pair.wait(pair.receive(2, &mut room, PLAIN)));
    assert_eq!(&room[..5], b"last\0");
}

unsafe fn a_receive_outlives_a_peer_but_not_its_own_worker(path: Path) {
    let (mut pair, mut room) = (Pair::new(path.serving(), 8), [0; 4]);
    let (address, worker) = (pair.origin.address(), pair.target.worker);
    let params = with_handler(to(&address), note_failure, null_mut());
    let back = made(|out| ucp_ep_create(worker, &params, out));
    ok(pair.wait(ucp_tag_send_nbx(back, null(), 0, 0, PLAIN)));
    let request = pending(pair.receive(1, &mut room, &receiving(0)));
    pair.origin.destroy_worker();
    pair.until(|| !heard().is_empty());
    pending(request);
    pair.target.destroy_worker();
    assert_eq!(received(), [], "what its callback uses may have been freed");
}

unsafe fn a_flushing_close_leaves_unmatched_sends_to_their_receives(path: Path) {
    let (pair, data, mut room) = (Pair::new(path.serving(), 8), pattern(LONG, 0), vec![0; LONG]);
    let sends = [pair.send(1, &data), ucp_tag_send_sync_nbx(pair.ep, data.as_ptr(), 8, 2, PLAIN)];
    ok(pair.wait(ucp_ep_close_nbx(pair.ep, PLAIN)));
    for (tag, send) in (1..).zip(sends.map(|send| pending(send))) {
        ok(pair.wait(pair.receive(tag, &mut room, PLAIN)));
        ok(pair.wait(send));
    }
    assert!(room == data);
}

unsafe fn a_withdrawn_message_stays_if_it_was_probed_or_has_all_its_data(path: Path) {
    let (pair, data, mut room) = (Pair::new(path.serving(), 8), pattern(LONG, 0), vec![0; LONG]);
    let synchronous = ucp_tag_send_sync_nbx(pair.ep, data.as_ptr(), 8, 3, PLAIN);
    let sends = [pair.send(1, &data), pair.send(2, &data), synchronous].map(|send| pending(send));
    pair.flush();
    assert_eq!(pair.probe(1, ALL), Some((1, LONG)));
    assert!(ucp_ep_close_nbx(pair.ep, FORCE).is_null());
    assert_eq!(sends.map(|send| pair.wait(send)), [UCS_ERR_CANCELED; 3]);
    let target = &*pair.target.worker.cast::<crate::worker::Worker>();
    pair.until(|| target.core.peers().is_empty());
    assert_eq!(pair.probe(2, ALL), None);
    assert_eq!(pair.wait(pair.receive(1, &mut room, PLAIN)), UCS_ERR_CONNECTION_RESET);
    assert!(pair.receive(3, &mut room, PLAIN).is_null() && room[..8] == data[..8]);
}

unsafe fn a_forced_close_loses_no_message_that_has_left(path: Path) {
    let (pair, mut room) = (Pair::unconnected(path, 8), [0; 4]);
    (0..20).for_each(|_| ok(pair.wait(pair.send(1, b"sent"))));
    assert!(ucp_ep_close_nbx(pair.ep, FORCE).is_null());
    ok(pair.wait(ucp_worker_flush_nbx(pair.origin.worker, PLAIN)));
    (0..20).for_each(|_| ok(pair.wait(pair.receive(1, &mut room, PLAIN))));
}

unsafe fn a_send_below_256_kib_needs_no_receive(path: Path) {
    let pair = Pair::new(path.serving(), 8);
    ok(pair.wait(pair.send(1, &pattern((256 << 10) - 1, 0))));
}
