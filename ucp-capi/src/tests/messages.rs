//! Active messages, and the datatypes that only they take.

use std::{
    cell::{Cell, RefCell},
    ffi::c_void,
    slice,
};

use super::{datatypes::low_bytes, fixture::*};
use crate::{endpoint::Endpoint, worker::Worker};

tests! {
    once: [
        data_has_the_alignment_that_the_worker_asked_for,
        impossible_messages_are_refused,
        an_iov_is_gathered_and_scattered,
        a_generic_datatype_packs_and_unpacks,
        the_old_calls_send_reply_and_keep_data,
        the_old_send_is_never_a_rendezvous,
        a_receive_of_nothing_gives_a_rendezvous_up,
        a_receive_that_is_refused_leaves_its_message,
        an_old_handler_never_sees_a_rendezvous_that_came_before_it,
    ],
    served: [
        messages_arrive_whole_and_in_order,
        a_reply_endpoint_leads_back_to_the_sender,
        persistent_data_lasts_until_it_is_released,
        kept_data_outlast_their_senders_and_hold_up_no_later_message,
        a_rendezvous_is_received_later_or_dropped,
        a_handler_may_receive_a_rendezvous_or_long_data_itself,
        a_handler_may_release_the_data_that_it_keeps,
        a_message_with_no_handler_is_dropped_and_harms_nothing,
        a_sent_message_needs_no_more_progress_at_its_sender,
        messages_that_were_sent_survive_their_senders_worker,
    ],
}

const ID: u32 = 65_535;
const SIZES: [usize; 7] = [0, 1, 1024, 1025, 8192, 70_000, 3 << 20];

struct Arrival {
    header: Vec<u8>,
    /// Empty for a rendezvous, whose pointer is opaque.
    bytes: Vec<u8>,
    data: *mut u8,
    len: usize,
    attr: u64,
    reply_ep: Handle,
}

/// What a handler has seen, and what it answers.
#[derive(Default)]
struct Mailbox {
    arrivals: RefCell<Vec<Arrival>>,
    verdict: Cell<Status>,
}

unsafe extern "C" fn file(
    mailbox: Handle,
    header: *const c_void,
    header_len: usize,
    data: Handle,
    len: usize,
    param: *const AmRecvParam,
) -> Status {
    let (mailbox, attr, data) = (&*mailbox.cast::<Mailbox>(), (*param).recv_attr, data.cast());
    let readable = if attr & UCP_AM_RECV_ATTR_FLAG_RNDV == 0 { len } else { 0 };
    mailbox.arrivals.borrow_mut().push(Arrival {
        header: slice::from_raw_parts(header.cast(), header_len).to_vec(),
        bytes: slice::from_raw_parts(data, readable).to_vec(),
        data,
        len,
        attr,
        reply_ep: (*param).reply_ep as Handle,
    });
    mailbox.verdict.get()
}

pub(super) unsafe fn set_handler<T>(node: &Node, cb: Option<MessageCallback>, arg: &T, flags: u32) {
    let field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID
        | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
        | UCP_AM_HANDLER_PARAM_FIELD_CB
        | UCP_AM_HANDLER_PARAM_FIELD_ARG;
    let param = AmHandlerParam { field_mask, id: ID, flags, cb, arg: bytes_of(arg) as Handle };
    ok(ucp_worker_set_am_recv_handler(node.worker, &param));
}

impl Mailbox {
    unsafe fn at(node: &Node, flags: u32, verdict: Status) -> Box<Self> {
        let mailbox = Box::new(Self { verdict: verdict.into(), ..Self::default() });
        set_handler(node, Some(file), &*mailbox, flags);
        mailbox
    }

    unsafe fn next(&self, pair: &Pair) -> Arrival {
        pair.until(|| !self.arrivals.borrow().is_empty());
        self.arrivals.borrow_mut().remove(0)
    }
}

pub(super) unsafe fn post(ep: Handle, header: &[u8], data: &[u8], flags: u32) -> StatusPtr {
    let param = c!(RequestParam { op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS, flags });
    ucp_am_send_nbx(ep, ID, header.as_ptr(), header.len(), data.as_ptr(), data.len(), &param)
}

unsafe fn max_header(node: &Node) -> usize {
    let mut attr = c!(WorkerAttr { field_mask: UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER });
    ok(ucp_worker_query(node.worker, &mut attr));
    attr.max_am_header
}

unsafe fn messages_arrive_whole_and_in_order(path: Path) {
    let pair = Pair::unconnected(path, 8);
    let mailbox = Mailbox::at(&pair.target, 0, UCS_OK);
    let messages: Vec<_> = [0, 5, max_header(&pair.origin)]
        .into_iter()
        .flat_map(|header| SIZES.map(|len| (pattern(header, 1), pattern(len, 2))))
        .collect();
    let send =
        |(header, data): &(Vec<u8>, Vec<u8>)| post(pair.ep, header, data, UCP_AM_SEND_FLAG_EAGER);
    let requests: Vec<_> = messages.iter().map(send).collect();
    requests.into_iter().for_each(|request| ok(pair.wait(request)));
    for (header, data) in &messages {
        let arrival = mailbox.next(&pair);
        assert!(arrival.header == *header && arrival.bytes == *data, "{} bytes", data.len());
        assert_eq!(arrival.attr & !UCP_AM_RECV_ATTR_FLAG_DATA, 0);
    }
}

unsafe fn a_reply_endpoint_leads_back_to_the_sender(path: Path) {
    let pair = Pair::new(path, 8);
    let [origin, target] = [&pair.origin, &pair.target].map(|node| Mailbox::at(node, 0, UCS_OK));
    let exchange = || {
        ok(pair.wait(post(pair.ep, b"ping", &[], UCP_AM_SEND_FLAG_REPLY)));
        let ping = target.next(&pair);
        assert_eq!(ping.attr, UCP_AM_RECV_ATTR_FIELD_REPLY_EP);
        ok(pair.wait(post(ping.reply_ep, b"pong", &[], UCP_AM_SEND_FLAG_REPLY)));
        let pong = origin.next(&pair);
        assert_eq!((&pong.header[..], pong.reply_ep), (&b"pong"[..], pair.ep));
        ping.reply_ep
    };
    let reply_ep = exchange();
    assert_eq!(exchange(), reply_ep);
    // The program may close it, and then its own endpoint serves.
    ok(pair.wait(ucp_ep_close_nbx(reply_ep, PLAIN)));
    let own = pair.target.connect(&pair.origin.address());
    assert_eq!(exchange(), own);
    // With that closed too, another stands in, and leaves nothing behind.
    ok(pair.wait(ucp_ep_close_nbx(own, PLAIN)));
    let [stand_in, again] = [(); 2].map(|()| {
        ok(pair.wait(post(pair.ep, b"ping", &[], UCP_AM_SEND_FLAG_REPLY)));
        target.next(&pair).reply_ep
    });
    assert_eq!(stand_in, again);
    ok(pair.wait(ucp_ep_close_nbx(stand_in, PLAIN)));
    assert!((*pair.target.worker.cast::<Worker>()).serial.turn().state().endpoints.is_empty());
}

unsafe fn persistent_data_lasts_until_it_is_released(path: Path) {
    let pair = Pair::new(path, 8);
    let mailbox = Mailbox::at(&pair.target, UCP_AM_FLAG_PERSISTENT_DATA, UCS_INPROGRESS);
    let kept = [1, 2].map(|salt| {
        SIZES.map(|len| {
            ok(pair.wait(post(pair.ep, b"header", &pattern(len, salt), 0)));
            (mailbox.next(&pair), pattern(len, salt))
        })
    });
    for (arrival, data) in &kept[0] {
        assert_eq!(arrival.attr, UCP_AM_RECV_ATTR_FLAG_DATA);
        assert!(slice::from_raw_parts(arrival.data, arrival.len) == *data);
        ucp_am_data_release(pair.target.worker, arrival.data);
    }
    for (arrival, data) in &kept[1] {
        let (mut bytes, len) = (vec![0; arrival.len], arrival.len);
        let into = bytes.as_mut_ptr();
        ok(pair.wait(ucp_am_recv_data_nbx(pair.target.worker, arrival.data, into, len, PLAIN)));
        assert!(bytes == *data);
    }
}

unsafe fn kept_data_outlast_their_senders_and_hold_up_no_later_message(path: Path) {
    let pair = Pair::new(path, 8);
    let mailbox = Mailbox::at(&pair.target, 0, UCS_INPROGRESS);
    let len_of = |number: usize| 3000 + number * 7919 % 60_000;
    for first in [0, 100, 200] {
        let mut sender = Node::new(path);
        let ep = sender.connect(&pair.target.address());
        for number in first..first + 100 {
            let data = pattern(len_of(number), number as u8);
            ok(wait(&[sender.worker, pair.target.worker], post(ep, b"header", &data, 0)));
        }
        sender.destroy_worker();
        pair.until(|| mailbox.arrivals.borrow().len() == first + 100);
    }
    for (number, arrival) in mailbox.arrivals.take().into_iter().enumerate() {
        let data = slice::from_raw_parts_mut(arrival.data, arrival.len);
        assert!(*data == pattern(len_of(number), number as u8), "message {number}");
        // They are the program's to change.
        data.fill(0);
        ucp_am_data_release(pair.target.worker, arrival.data);
    }
}

unsafe fn a_rendezvous_is_received_later_or_dropped(path: Path) {
    let pair = Pair::new(path, 8);
    let mailbox = Mailbox::at(&pair.target, 0, UCS_INPROGRESS);
    let sends = std::cell::RefCell::new(Vec::new());
    let announce = |len| {
        let data = pattern(len, 0);
        let send = pending(post(pair.ep, b"header", &data, UCP_AM_SEND_FLAG_RNDV));
        sends.borrow_mut().push((send, data));
        let arrival = mailbox.next(&pair);
        assert_eq!((arrival.attr, arrival.len), (UCP_AM_RECV_ATTR_FLAG_RNDV, len));
        arrival.data
    };
    let receive = |data, room: &mut [u8], param: &RequestParam| {
        pair.wait(ucp_am_recv_data_nbx(
            pair.target.worker,
            data,
            room.as_mut_ptr(),
            room.len(),
            param,
        ))
    };
    for len in SIZES {
        let (mut room, mut received) = (vec![0; len + 1], usize::MAX);
        let param = c!(RequestParam {
            op_attr_mask: UCP_OP_ATTR_FIELD_RECV_INFO,
            recv_info: &mut received
        });
        ok(receive(announce(len), &mut room, &param));
        assert!(received == len && room == [pattern(len, 0), vec![0]].concat());
    }

    // A receive that fails has used the descriptor up too.
    let data = announce(100);
    assert_eq!(receive(data, &mut [0; 99], PLAIN), UCS_ERR_MESSAGE_TRUNCATED);
    assert_eq!(receive(data, &mut [0; 100], PLAIN), UCS_ERR_INVALID_PARAM);
    let data = announce(100);
    ucp_am_data_release(pair.target.worker, data);
    assert_eq!(receive(data, &mut [0; 100], PLAIN), UCS_ERR_INVALID_PARAM);
    mailbox.verdict.set(UCS_OK);
    assert_eq!(receive(announce(100), &mut [0; 100], PLAIN), UCS_ERR_INVALID_PARAM);
    sends.take().into_iter().for_each(|(send, _data)| ok(pair.wait(send)));

    // The status of a handler that turns an offer down is that of the send.
    mailbox.verdict.set(UCS_ERR_NO_MEMORY);
    announce(100);
    assert_eq!(pair.wait(sends.borrow()[0].0), UCS_ERR_NO_MEMORY);
    pair.flush();
}

unsafe fn a_handler_may_receive_a_rendezvous_or_long_data_itself(path: Path) {
    type Room = (Handle, RefCell<Vec<u8>>);
    unsafe extern "C" fn received(request: Handle, status: Status, len: usize, data: Handle) {
        note_nbx(data.wrapping_byte_add(len), status, null_mut());
        ucp_request_free(request);
    }
    unsafe extern "C" fn receive(
        room: Handle,
        _: *const c_void,
        _: usize,
        data: Handle,
        len: usize,
        _: *const AmRecvParam,
    ) -> Status {
        let (worker, bytes) = &*room.cast::<Room>();
        bytes.replace(vec![0; len]);
        let param =
            RequestParam { cb: received as *const _, ..noted(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) };
        let into = bytes.borrow_mut().as_mut_ptr();
        status_of(ucp_am_recv_data_nbx(*worker, data.cast(), into, len, &param))
    }
    let pair = Pair::new(path, 8);
    let room: Room = (pair.target.worker, RefCell::default());
    set_handler(&pair.target, Some(receive), &room, 0);
    let offers = [100, 100_000].map(|len| (len, UCP_AM_SEND_FLAG_RNDV));
    for (len, flags) in offers.into_iter().chain([1500, 5000, 100_001].map(|len| (len, 0))) {
        ok(pair.wait(post(pair.ep, &[], &pattern(len, 0), flags)));
        pair.until(|| *room.1.borrow() == pattern(len, 0));
        assert_eq!(heard(), [(USER_DATA.wrapping_byte_add(len), UCS_OK, null_mut())]);
    }
}

unsafe fn a_handler_may_release_the_data_that_it_keeps(path: Path) {
    type Seen = (Handle, Cell<*mut u8>);
    unsafe extern "C" fn release(
        seen: Handle,
        _: *const c_void,
        _: usize,
        data: Handle,
        _: usize,
        _: *const AmRecvParam,
    ) -> Status {
        let (worker, address) = &*seen.cast::<Seen>();
        address.set(data.cast());
        ucp_am_data_release(*worker, data.cast());
        UCS_INPROGRESS
    }
    let pair = Pair::new(path, 8);
    let seen: Seen = (pair.target.worker, Cell::default());
    set_handler(&pair.target, Some(release), &seen, 0);
    for len in [1500, 5000, 100_000] {
        ok(pair.wait(post(pair.ep, &[], &pattern(len, 0), 0)));
        pair.until(|| !seen.1.get().is_null());
        let (mut room, param) = (vec![0u8; len], c!(RequestParam { op_attr_mask: 0 }));
        let again =
            ucp_am_recv_data_nbx(seen.0, seen.1.take(), room.as_mut_ptr().cast(), len, &param);
        assert_eq!(status_of(again), UCS_ERR_INVALID_PARAM, "{len} bytes are still kept");
    }
}

unsafe fn a_message_with_no_handler_is_dropped_and_harms_nothing(path: Path) {
    let pair = Pair::new(path, 8);
    let removed = Mailbox::at(&pair.target, 0, UCS_OK);
    set_handler(&pair.target, None, &(), 0);
    ok(pair.wait(post(pair.ep, b"lost", &[], 0)));
    let offer = post(pair.ep, &[], b"refused", UCP_AM_SEND_FLAG_RNDV);
    assert_eq!(pair.wait(offer), UCS_ERR_INVALID_PARAM);
    pair.flush();
    let mailbox = Mailbox::at(&pair.target, 0, UCS_OK);
    ok(pair.wait(post(pair.ep, b"found", &[], 0)));
    assert_eq!(mailbox.next(&pair).header, b"found");
    assert!(removed.arrivals.borrow().is_empty());
}

/// The sender may go on to block in a barrier of its own.
unsafe fn a_sent_message_needs_no_more_progress_at_its_sender(path: Path) {
    let pair = Pair::unconnected(path, 8);
    let mailbox = Mailbox::at(&pair.target, 0, UCS_OK);
    for count in [1, 2, 50] {
        (0..count).for_each(|_| ok(pair.wait(post(pair.ep, b"word", &[], 0))));
        progress_until(&[pair.target.worker], || mailbox.arrivals.borrow().len() == count);
        mailbox.arrivals.take();
    }
}

/// A program's last word is often a message, with no flush or close after it.
unsafe fn messages_that_were_sent_survive_their_senders_worker(path: Path) {
    let pair = Pair::new(path, 8);
    let (mailbox, mut sender) = (Mailbox::at(&pair.target, 0, UCS_OK), Node::new(path));
    let (ep, workers) =
        (sender.connect(&pair.target.address()), [sender.worker, pair.target.worker]);
    let param = c!(RequestParam { op_attr_mask: UCP_OP_ATTR_FLAG_MULTI_SEND });
    for number in 0..100 {
        ok(wait(&workers, ucp_am_send_nbx(ep, ID, &number, 1, null(), 0, &param)));
    }
    sender.destroy_worker();
    pair.until(|| mailbox.arrivals.borrow().len() >= 100);
    let headers: Vec<_> = mailbox.arrivals.take().iter().map(|arrival| arrival.header[0]).collect();
    assert_eq!(headers, Vec::from_iter(0..100));
}

unsafe fn data_has_the_alignment_that_the_worker_asked_for() {
    let mut setup = Setup::from(Path::Heap);
    (setup.worker.field_mask, setup.worker.am_alignment) =
        (UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, 512);
    let pair = Pair::new(setup, 8);
    let mailbox = Mailbox::at(&pair.target, 0, UCS_OK);
    for len in SIZES {
        ok(pair.wait(post(pair.ep, b"odd", &pattern(len, 0), 0)));
        let arrival = mailbox.next(&pair);
        assert!(arrival.data.addr().is_multiple_of(512) && arrival.bytes == pattern(len, 0));
    }
    setup.worker.am_alignment = 24;
    let status = ucp_worker_create(pair.origin.context, &setup.worker, &mut null_mut());
    assert_eq!(status, UCS_ERR_INVALID_PARAM);
}

unsafe fn impossible_messages_are_refused() {
    let setup = Setup { settings: &[("RUCX_MAX_MESSAGE", "1M")], ..Path::Heap.into() };
    let pair = Pair::new(setup, 8);
    let refused = [
        post(pair.ep, &vec![0; max_header(&pair.origin) + 1], &[], 0),
        post(pair.ep, &[], &[1], UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV),
        ucp_am_send_nbx(pair.ep, ID + 1, null(), 0, null(), 0, PLAIN),
        ucp_am_send_nbx(pair.ep, ID, null(), 1, null(), 0, PLAIN),
        ucp_am_send_nbx(pair.ep, ID, null(), 0, null(), 1, PLAIN),
    ];
    assert_eq!(refused.map(status_of), [UCS_ERR_INVALID_PARAM; 5]);
    assert_eq!(
        status_of(post(pair.ep, &[], &vec![0; 2 << 20], UCP_AM_SEND_FLAG_EAGER)),
        UCS_ERR_EXCEEDS_LIMIT
    );
    pair.flush();
}

unsafe fn packed_size(datatype: u64, buffer: *const u8, count: usize) -> usize {
    let field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE
        | UCP_DATATYPE_ATTR_FIELD_BUFFER
        | UCP_DATATYPE_ATTR_FIELD_COUNT;
    let mut attr = c!(DatatypeAttr { field_mask, buffer: buffer.cast(), count });
    ok(ucp_dt_query(datatype, &mut attr));
    attr.packed_size
}

unsafe fn an_iov_is_gathered_and_scattered() {
    let pair = Pair::new(Path::Heap, 8);
    let mailbox = Mailbox::at(&pair.target, UCP_AM_FLAG_PERSISTENT_DATA, UCS_INPROGRESS);
    let iov = typed(UCP_DATATYPE_IOV);
    // The first makes the connection. The next are joined on the stack, or by the core.
    for len in [100, 100, 1024, 1025, 5000, 20_000, HUGE] {
        let pieces = |bytes: *mut u8| {
            [(10, len - 10), (0, 0), (0, 10)]
                .map(|(at, length)| Iov { buffer: bytes.add(at), length })
        };
        let (mut data, mut back) = (pattern(len, 0), vec![0; len]);
        let (from, mut into) = (pieces(data.as_mut_ptr()), pieces(back.as_mut_ptr()));
        assert_eq!(packed_size(UCP_DATATYPE_IOV, bytes_of(&from), 3), len);
        // Freed while the library's copy is still being sent.
        let request = ucp_am_send_nbx(pair.ep, ID, null(), 0, bytes_of(&from), 3, &iov);
        if len == HUGE {
            ucp_request_free(pending(request));
        }
        let arrival = mailbox.next(&pair);
        assert!(arrival.bytes == [&data[10..], &data[..10]].concat());
        let into = room_of(&mut into);
        ok(pair.wait(ucp_am_recv_data_nbx(pair.target.worker, arrival.data, into, 3, &iov)));
        assert!(back == data);
    }
}

unsafe fn a_generic_datatype_packs_and_unpacks() {
    let (pair, open) = (Pair::new(Path::Heap, 8), Cell::new(0));
    let mailbox = Mailbox::at(&pair.target, UCP_AM_FLAG_PERSISTENT_DATA, UCS_INPROGRESS);
    let datatype = low_bytes(&open);
    let (data, mut back, param) = ([0x101_u16, 0x102, 0x103, 0x104], [0_u16; 4], typed(datatype));
    assert_eq!(
        (packed_size(datatype, bytes_of(&data), 4), packed_size(contiguous(2), null(), 4)),
        (4, 8)
    );
    ok(pair.wait(ucp_am_send_nbx(pair.ep, ID, null(), 0, bytes_of(&data), 4, &param)));
    let (arrival, into) = (mailbox.next(&pair), room_of(&mut back));
    ok(pair.wait(ucp_am_recv_data_nbx(pair.target.worker, arrival.data, into, 4, &param)));
    assert_eq!((arrival.bytes, back, open.get()), (vec![1, 2, 3, 4], [1, 2, 3, 4], 0));
    let put = ucp_put_nbx(pair.ep, bytes_of(&data), 4, pair.at(0), pair.key, &param);
    ok(pair.wait(put));
    pair.flush();
    back = [0; 4];
    ok(pair.wait(ucp_get_nbx(pair.ep, room_of(&mut back), 4, pair.at(0), pair.key, &param)));
    assert_eq!((back, open.get()), ([1, 2, 3, 4], 0));
    ucp_dt_destroy(datatype);
}

unsafe fn the_old_calls_send_reply_and_keep_data() {
    unsafe extern "C" fn old(
        mailbox: Handle,
        data: Handle,
        len: usize,
        reply_ep: *const Endpoint,
        flags: u32,
    ) -> Status {
        let may_keep = flags & UCP_CB_PARAM_FLAG_DATA != 0;
        let recv_attr = if may_keep { UCP_AM_RECV_ATTR_FLAG_DATA } else { 0 };
        file(mailbox, data, 0, data, len, &AmRecvParam { recv_attr, reply_ep });
        if may_keep { UCS_INPROGRESS } else { UCS_OK }
    }
    let (pair, mailbox) = (Pair::new(Path::Heap, 8), Mailbox::default());
    let back = pair.target.connect(&pair.origin.address());
    ok(ucp_worker_set_am_handler(
        pair.target.worker,
        3,
        Some(old),
        bytes_of(&mailbox) as Handle,
        0,
    ));
    for (len, flags, reply_ep) in [(8, 0, null_mut()), (HUGE, UCP_AM_SEND_FLAG_REPLY, back)] {
        let data = pattern(len, 0);
        let request =
            ucp_am_send_nb(pair.ep, 3, data.as_ptr(), len / 4, contiguous(4), Some(note), flags);
        ok(pair.wait(request));
        let arrival = mailbox.next(&pair);
        assert!(arrival.bytes == data && arrival.reply_ep == reply_ep);
        if len == HUGE {
            assert_eq!(heard(), [(request, UCS_OK, null_mut())]);
            assert!(arrival.attr != 0 && slice::from_raw_parts(arrival.data, len) == data);
            ucp_am_data_release(pair.target.worker, arrival.data);
        }
    }
}

unsafe fn the_old_send_is_never_a_rendezvous() {
    let settings = &[("RNDV_THRESH", "1k"), ("RUCX_PROGRESS_THREAD", "off")];
    let (pair, data) = (Pair::new(Setup { settings, ..Path::Heap.into() }, 8), pattern(20_000, 0));
    let (mailbox, id) = (Mailbox::at(&pair.target, 0, UCS_OK), ID as u16);
    ok(pair.wait(ucp_am_send_nb(pair.ep, id, data.as_ptr(), data.len(), contiguous(1), None, 0)));
    assert!(mailbox.next(&pair).bytes == data);
}

unsafe fn a_receive_of_nothing_gives_a_rendezvous_up() {
    let pair = Pair::new(Path::Heap, 8);
    let mailbox = Mailbox::at(&pair.target, 0, UCS_INPROGRESS);
    let send = pending(post(pair.ep, &[], b"unwanted", UCP_AM_SEND_FLAG_RNDV));
    let offer = mailbox.next(&pair).data;
    assert!(ucp_am_recv_data_nbx(pair.target.worker, offer, null_mut(), 0, PLAIN).is_null());
    ok(pair.wait(send));
}

unsafe fn a_receive_that_is_refused_leaves_its_message() {
    let (pair, mut room) = (Pair::new(Path::Heap, 8), [0; 6]);
    let mailbox = Mailbox::at(&pair.target, UCP_AM_FLAG_PERSISTENT_DATA, UCS_INPROGRESS);
    for flags in [UCP_AM_SEND_FLAG_RNDV, UCP_AM_SEND_FLAG_EAGER] {
        let (send, data) = (post(pair.ep, &[], b"wanted", flags), mailbox.next(&pair).data);
        let receive = |into| ucp_am_recv_data_nbx(pair.target.worker, data, into, 6, PLAIN);
        assert_eq!(status_of(receive(null_mut())), UCS_ERR_INVALID_PARAM);
        [receive(room.as_mut_ptr()), send].into_iter().for_each(|it| ok(pair.wait(it)));
        assert_eq!(&std::mem::take(&mut room), b"wanted");
    }
}

unsafe fn an_old_handler_never_sees_a_rendezvous_that_came_before_it() {
    unsafe extern "C" fn count(
        calls: Handle,
        _: Handle,
        _: usize,
        _: *const Endpoint,
        _: u32,
    ) -> Status {
        (*calls.cast::<Cell<u32>>()).update(|it| it + 1);
        UCS_OK
    }
    let (pair, calls) = (Pair::new(Path::Heap.serving(), 8), Cell::new(0_u32));
    let send = pending(post(pair.ep, &[], b"early", UCP_AM_SEND_FLAG_RNDV));
    ok(wait(&[pair.origin.worker], ucp_ep_flush_nbx(pair.ep, PLAIN)));
    ok(ucp_worker_set_am_handler(
        pair.target.worker,
        ID as u16,
        Some(count),
        bytes_of(&calls) as Handle,
        0,
    ));
    assert_eq!((pair.wait(send), calls.get()), (UCS_ERR_UNSUPPORTED, 0));
}
