//! The order in which receives end, where their messages were taken ahead of the program's progress.

use std::{
    cell::{Cell, RefCell},
    ffi::c_void,
    thread,
    time::Duration,
};

use rucx::ErrorKind;

use super::{datatypes, fixture::*};
use crate::worker::Worker;

tests! {
    served: [
        a_receive_with_no_callback_ends_no_sooner_than_earlier_ones,
        a_receive_doesnt_end_within_its_call_ahead_of_an_earlier_one,
        nor_does_one_that_a_callback_posts,
        a_poll_within_a_call_ends_no_receive,
        a_claimed_message_doesnt_overtake_a_receive,
        lent_bytes_dont_overtake_a_read,
        lent_bytes_wait_for_no_tagged_receive,
        destroying_a_worker_runs_no_callback_of_a_tagged_receive,
        a_cancel_ends_a_receive_that_has_its_message,
        a_forced_close_ends_a_read_that_has_its_bytes,
        so_does_one_within_a_callback,
        a_forced_close_ends_a_flush_that_has_succeeded,
        a_forced_close_finishes_a_datatype_before_its_operations_callback,
        forced_closes_leave_no_work_to_pile_up,
        a_callback_that_runs_ahead_of_its_turn_may_flush,
        another_threads_flush_waits_for_such_a_callback,
        messages_that_callbacks_send_to_their_worker_keep_their_order,
        a_truncated_rendezvous_doesnt_overtake_a_receive,
        a_read_fails_if_its_datatype_cant_unpack_what_has_come,
        a_random_program_hears_of_its_bytes_in_order,
    ],
}

/// The third argument differs from one kind of receive to the next.
unsafe extern "C" fn note_receive(request: Handle, status: Status, _: usize, data: Handle) {
    note_nbx(request, status, data);
}

/// Parameters for a receive that always has a request, and is heard of by its number.
unsafe fn numbered(number: usize) -> RequestParam {
    let param = noted(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    RequestParam { cb: note_receive as *const _, user_data: number as Handle, ..param }
}

fn numbers() -> Vec<usize> {
    heard().into_iter().inspect(|it| ok(it.1)).map(|it| it.2.addr()).collect()
}

/// At the origin, which makes no progress.
unsafe fn serve_until_a_callback_is_due(pair: &Pair) {
    let origin = &*pair.origin.worker.cast::<Worker>();
    progress_until(&[pair.target.worker], || {
        origin.serve();
        origin.core.snapshot().unwrap().callbacks_due > 0
    });
}

/// A pair with the partner of its endpoint, and a byte of room for each of a few receives.
struct Scene {
    pair: Pair,
    back: Handle,
    rooms: [Cell<u8>; 3],
}

impl Scene {
    unsafe fn new(path: Path) -> Self {
        let pair = Pair::new(path, 8);
        Self { back: pair.target.connect(&pair.origin.address()), pair, rooms: Default::default() }
    }

    unsafe fn receive(&self, is_stream: bool, number: usize, param: &RequestParam) -> StatusPtr {
        let into = self.rooms[number].as_ptr();
        match is_stream {
            true => ucp_stream_recv_nbx(self.back, into, 1, &mut 0, param),
            false => ucp_tag_recv_nbx(self.pair.target.worker, into, 1, 0, 0, param),
        }
    }

    /// Sends each byte, and has the target take them as its serving thread would.
    unsafe fn bring(&self, is_stream: bool, bytes: &[u8]) {
        let (ep, origin) = (self.pair.ep, [self.pair.origin.worker]);
        for byte in bytes {
            let send = match is_stream {
                true => ucp_stream_send_nbx(ep, byte, 1, PLAIN),
                false => ucp_tag_send_nbx(ep, byte, 1, 0, PLAIN),
            };
            ok(wait(&origin, send));
        }
        let flush = ucp_ep_flush_nbx(ep, PLAIN);
        progress_until(&origin, || {
            (*self.pair.target.worker.cast::<Worker>()).serve();
            flush.is_null() || ucp_request_check_status(flush) != UCS_INPROGRESS
        });
        ok(wait(&[], flush));
    }

    unsafe fn drain(&self) {
        while ucp_worker_progress(self.pair.target.worker) > 0 {}
    }

    fn take_rooms(&self) -> [u8; 3] {
        self.rooms.each_ref().map(Cell::take)
    }
}

unsafe fn a_receive_with_no_callback_ends_no_sooner_than_earlier_ones(path: Path) {
    let scene = Scene::new(path);
    for is_stream in [false, true] {
        pending(scene.receive(is_stream, 0, &numbered(0)));
        let last = scene.receive(is_stream, 1, PLAIN);
        scene.bring(is_stream, b"ab");
        ok(scene.pair.wait(last));
        assert_eq!((numbers(), scene.take_rooms()), (vec![0], *b"ab\0"));
    }
}

unsafe fn a_receive_doesnt_end_within_its_call_ahead_of_an_earlier_one(path: Path) {
    let scene = Scene::new(path);
    for is_stream in [false, true] {
        pending(scene.receive(is_stream, 0, &numbered(0)));
        scene.bring(is_stream, b"abc");
        pending(scene.receive(is_stream, 1, &numbered(1)));
        scene.drain();
        assert!(scene.receive(is_stream, 2, PLAIN).is_null());
        assert_eq!((numbers(), scene.take_rooms()), (vec![0, 1], *b"abc"));
    }
}

unsafe fn nor_does_one_that_a_callback_posts(path: Path) {
    unsafe extern "C" fn post_third(request: Handle, status: Status, _: usize, data: Handle) {
        let (scene, is_stream) = *data.cast::<(&Scene, bool)>();
        note(request, status);
        scene.receive(is_stream, 2, &numbered(2));
    }

    let scene = Scene::new(path);
    for is_stream in [false, true] {
        let data = (&scene, is_stream);
        let first = RequestParam {
            cb: post_third as *const _,
            ..numbered(bytes_of(&data).expose_provenance())
        };
        pending(scene.receive(is_stream, 0, &first));
        pending(scene.receive(is_stream, 1, &numbered(1)));
        scene.bring(is_stream, b"abc");
        scene.drain();
        assert_eq!((numbers(), scene.take_rooms()), (vec![0, 1, 2], *b"abc"));
    }
}

unsafe fn a_poll_within_a_call_ends_no_receive(path: Path) {
    let scene = Scene::new(path);
    pending(scene.receive(false, 0, &numbered(0)));
    let last = scene.receive(false, 1, PLAIN);
    scene.bring(false, b"ab");
    // The next call polls, in case a peer has died.
    ok(ucp_worker_signal(scene.pair.target.worker));
    pending(scene.receive(false, 2, PLAIN));
    ok(scene.pair.wait(pending(last)));
    assert_eq!(numbers(), [0]);
}

unsafe fn lent_bytes_dont_overtake_a_read(path: Path) {
    let (scene, mut ready) = (Scene::new(path), c!(StreamPollEp {}));
    let mut poll = || ucp_stream_worker_poll(scene.pair.target.worker, &mut ready, 1, 0);
    pending(scene.receive(true, 0, &numbered(0)));
    let other = pending(scene.receive(false, 1, PLAIN));
    scene.bring(true, b"ab");
    assert!(poll() == 0 && ucp_stream_recv_data_nb(scene.back, &mut 0).is_null());
    // After this the read has ended, but its callback has yet to run.
    ucp_request_cancel(scene.pair.target.worker, other);
    ucp_request_free(other);
    assert!(poll() == 0 && ucp_stream_recv_data_nb(scene.back, &mut 0).is_null());
    scene.drain();
    assert_eq!((numbers(), poll()), (vec![0], 1));
    assert_eq!(*ucp_stream_recv_data_nb(scene.back, &mut 0).cast::<u8>(), b'b');
}

unsafe fn lent_bytes_wait_for_no_tagged_receive(path: Path) {
    let (scene, mut ready) = (Scene::new(path), c!(StreamPollEp {}));
    pending(scene.receive(false, 0, &numbered(0)));
    scene.bring(false, b"a");
    scene.bring(true, b"b");
    assert_eq!(ucp_stream_worker_poll(scene.pair.target.worker, &mut ready, 1, 0), 1);
    assert_eq!(*ucp_stream_recv_data_nb(scene.back, &mut 0).cast::<u8>(), b'b');
    scene.drain();
    assert_eq!(numbers(), [0]);
}

unsafe fn a_claimed_message_doesnt_overtake_a_receive(path: Path) {
    let scene = Scene::new(path);
    let worker = scene.pair.target.worker;
    pending(scene.receive(false, 0, &numbered(0)));
    scene.bring(false, b"ab");
    let claimed = ucp_tag_probe_nb(worker, 0, 0, 1, null_mut());
    pending(ucp_tag_msg_recv_nbx(worker, scene.rooms[1].as_ptr(), 1, claimed, &numbered(1)));
    scene.drain();
    assert_eq!((numbers(), scene.take_rooms()), (vec![0, 1], *b"ab\0"));
}

unsafe fn destroying_a_worker_runs_no_callback_of_a_tagged_receive(path: Path) {
    let mut scene = Scene::new(path);
    pending(scene.receive(false, 0, &numbered(0)));
    scene.bring(false, b"a");
    scene.pair.target.destroy_worker();
    assert_eq!(numbers(), [0_usize; 0]);
}

unsafe fn a_cancel_ends_a_receive_that_has_its_message(path: Path) {
    let scene = Scene::new(path);
    for (param, expected) in [(PLAIN, &[][..]), (&numbered(0), &[0])] {
        let request = pending(scene.receive(false, 0, param));
        scene.bring(false, b"a");
        ucp_request_cancel(scene.pair.target.worker, request);
        ok(ucp_request_check_status(request));
        assert_eq!((&numbers()[..], scene.take_rooms()[0]), (expected, b'a'));
        scene.drain();
    }
}

unsafe fn a_forced_close_ends_a_read_that_has_its_bytes(path: Path) {
    let scene = Scene::new(path);
    pending(scene.receive(true, 0, &numbered(0)));
    scene.bring(true, b"a");
    assert!(ucp_ep_close_nbx(scene.back, FORCE).is_null());
    assert_eq!(numbers(), [0]);
}

unsafe fn a_forced_close_ends_a_flush_that_has_succeeded(path: Path) {
    let pair = Pair::new(path, 8);
    ok(ucp_put_nbi(pair.ep, &1, 1, pair.at(0), pair.key));
    let flush = pending(ucp_ep_flush_nbx(pair.ep, &noted(0)));
    serve_until_a_callback_is_due(&pair);
    assert!(ucp_ep_close_nbx(pair.ep, FORCE).is_null());
    assert_eq!(heard(), [(flush, UCS_OK, USER_DATA)]);
}

unsafe fn a_forced_close_finishes_a_datatype_before_its_operations_callback(path: Path) {
    let (pair, open, mut room) = (Pair::new(path, 8), Cell::new(0), [0_u16; 2]);
    pair.memory.write(0, &[3, 4]);
    let param =
        RequestParam { datatype: datatypes::low_bytes(&open), ..noted(UCP_OP_ATTR_FIELD_DATATYPE) };
    let get = pending(ucp_get_nbx(pair.ep, room_of(&mut room), 2, pair.at(0), pair.key, &param));
    serve_until_a_callback_is_due(&pair);
    assert!(ucp_ep_close_nbx(pair.ep, FORCE).is_null());
    assert_eq!((heard(), open.get(), room), (vec![(get, UCS_OK, USER_DATA)], 0, [3, 4]));
    ucp_dt_destroy(param.datatype);
}

/// Each later close would look through it.
unsafe fn forced_closes_leave_no_work_to_pile_up(path: Path) {
    let (node, peer) = (Node::new(path), Node::new(path));
    let address = peer.address();
    let params = with_handler(to(&address), note_failure, null_mut());
    let endpoints = [(); 20].map(|()| made(|out| ucp_ep_create(node.worker, &params, out)));
    assert!(endpoints.into_iter().all(|it| ucp_ep_close_nbx(it, FORCE).is_null()));
    assert_eq!((*node.worker.cast::<Worker>()).core.snapshot().unwrap().callbacks_due, 0);
}

unsafe fn so_does_one_within_a_callback(path: Path) {
    unsafe extern "C" fn close(_: Handle, _: Status, _: usize, endpoint: Handle) {
        assert!(ucp_ep_close_nbx(endpoint, FORCE).is_null());
        assert_eq!(numbers(), [1]);
    }

    let scene = Scene::new(path);
    let first = RequestParam { cb: close as *const _, user_data: scene.back, ..numbered(0) };
    pending(scene.receive(true, 0, &first));
    pending(scene.receive(false, 2, &numbered(2)));
    pending(scene.receive(true, 1, &numbered(1)));
    scene.bring(true, b"a");
    scene.bring(false, b"c");
    scene.bring(true, b"b");
    scene.drain();
    assert_eq!((numbers(), scene.take_rooms()), (vec![2], *b"abc"));
}

unsafe fn a_callback_that_runs_ahead_of_its_turn_may_flush(path: Path) {
    unsafe extern "C" fn flush(request: Handle, _: Status, _: usize, worker: Handle) {
        note(request, ucp_worker_flush(worker));
    }

    let scene = Scene::new(path);
    let worker = scene.pair.target.worker;
    let param = RequestParam { cb: flush as _, user_data: worker, ..noted(0) };
    let request = pending(scene.receive(false, 0, &param));
    scene.bring(false, b"a");
    ucp_request_cancel(worker, request);
    assert_eq!(numbers(), [0]);
}

unsafe fn another_threads_flush_waits_for_such_a_callback(path: Path) {
    unsafe extern "C" fn flush(request: Handle, status: Status, worker: Handle) {
        // Past the C layer, whose lock would keep the other thread out.
        let core = &*(*worker.cast::<Worker>()).core;
        let flushed = thread::scope(|it| it.spawn(|| core.flush(Duration::ZERO)).join().unwrap());
        assert_eq!(flushed.map_err(|it| it.kind()), Err(ErrorKind::TimedOut));
        note(request, status);
    }

    let (pair, mut byte) = (Pair::new(path, 8), 0);
    let param = RequestParam { cb: flush as _, user_data: pair.origin.worker, ..noted(0) };
    let get = pending(ucp_get_nbx(pair.ep, &mut byte, 1, pair.at(0), pair.key, &param));
    serve_until_a_callback_is_due(&pair);
    assert!(ucp_ep_close_nbx(pair.ep, FORCE).is_null());
    assert_eq!(heard(), [(get, UCS_OK, null_mut())]);
}

unsafe fn messages_that_callbacks_send_to_their_worker_keep_their_order(path: Path) {
    unsafe extern "C" fn forward(request: Handle, status: Status, _: usize, to_self: Handle) {
        note_nbx(request, status, 9 as Handle);
        ucp_tag_send_nbx(to_self, null(), 0, 0, PLAIN);
    }

    let scene = Scene::new(path);
    let target = &scene.pair.target;
    let to_self = target.connect(&target.address());
    let param = RequestParam { cb: forward as _, user_data: to_self, ..noted(0) };
    for param in [&param, &param, &numbered(0), &numbered(1)] {
        pending(scene.receive(false, 0, param));
    }
    scene.bring(false, b"ab");
    let mut heard = Vec::new();
    scene.pair.until(|| {
        heard.extend(numbers());
        heard.len() == 4
    });
    assert_eq!(heard, [9, 9, 0, 1]);
}

unsafe fn a_truncated_rendezvous_doesnt_overtake_a_receive(path: Path) {
    unsafe extern "C" fn post_third(_: Handle, _: Status, _: usize, scene: Handle) {
        pending((*scene.cast::<Scene>()).receive(false, 2, &numbered(2)));
    }

    let (scene, long) = (Scene::new(path), vec![0; 1 << 20]);
    let user_data = bytes_of(&scene).cast_mut().cast();
    pending(scene.receive(false, 0, &RequestParam { cb: post_third as _, user_data, ..noted(0) }));
    pending(scene.receive(false, 1, &numbered(1)));
    scene.bring(false, b"ab");
    let send = pending(ucp_tag_send_nbx(scene.pair.ep, long.as_ptr(), long.len(), 0, PLAIN));
    scene.bring(false, b"");
    scene.drain();
    let heard: Vec<_> = heard().into_iter().map(|it| (it.2.addr(), it.1)).collect();
    assert_eq!(heard, [(1, UCS_OK), (2, UCS_ERR_MESSAGE_TRUNCATED)]);
    ok(scene.pair.wait(send));
}

unsafe fn a_read_fails_if_its_datatype_cant_unpack_what_has_come(path: Path) {
    unsafe extern "C" fn unpack(_: Handle, _: usize, _: *const c_void, _: usize) -> Status {
        UCS_ERR_IO_ERROR
    }

    let (open, scene) = (Cell::new(0), Scene::new(path));
    let generic = typed(datatypes::generic(&open, c!(GenericOps { unpack: Some(unpack) })));
    let request = pending(scene.receive(true, 0, &generic));
    scene.bring(true, b"a");
    assert_eq!(scene.pair.wait(request), UCS_ERR_IO_ERROR);
    ucp_dt_destroy(generic.datatype);
}

/// A program that receives a byte at a time, of a stream and of tagged messages.
struct Reader {
    scene: Scene,
    /// What it has heard of each kind, by whether that is the stream.
    heard: [RefCell<Vec<u8>>; 2],
    open: Cell<usize>,
}

/// One of its receives. It is followed by `more`, each posted by the callback of the last. Some
/// callbacks take what has come instead.
struct Read<'a> {
    reader: &'a Reader,
    is_stream: bool,
    more: usize,
    room: u8,
}

impl Reader {
    unsafe fn post(&self, is_stream: bool, more: usize, claimed: Handle) {
        unsafe extern "C" fn end(request: Handle, status: Status, _: usize, read: Handle) {
            let Read { reader, is_stream, more, room } = *Box::from_raw(read.cast::<Read<'_>>());
            ok(status);
            if !request.is_null() {
                ucp_request_free(request);
            }
            reader.heard[usize::from(is_stream)].borrow_mut().push(room);
            reader.open.update(|open| open - 1);
            match more.checked_sub(1) {
                Some(more) => reader.post(is_stream, more, null_mut()),
                None if room % 4 == 0 => reader.take(is_stream),
                None => {}
            }
        }

        self.open.update(|open| open + 1);
        let read = Box::into_raw(Box::new(Read { reader: self, is_stream, more, room: 0 }));
        let param = RequestParam { cb: end as *const _, user_data: read.cast(), ..noted(0) };
        let (worker, room) = (self.scene.pair.target.worker, &raw mut (*read).room);
        let request = match (is_stream, claimed.is_null()) {
            (true, _) => ucp_stream_recv_nbx(self.scene.back, room, 1, &mut 0, &param),
            (false, true) => ucp_tag_recv_nbx(worker, room, 1, 0, u64::MAX, &param),
            (false, false) => ucp_tag_msg_recv_nbx(worker, room, 1, claimed, &param),
        };
        match request.is_null() {
            true => end(request, UCS_OK, 0, read.cast()),
            false => _ = pending(request),
        }
    }

    /// Takes bytes that have come, with no receive posted ahead.
    unsafe fn take(&self, is_stream: bool) {
        if is_stream {
            let mut len = 0;
            let data = ucp_stream_recv_data_nb(self.scene.back, &mut len);
            if !data.is_null() {
                self.heard[1].borrow_mut().extend(std::slice::from_raw_parts(data.cast(), len));
                ucp_stream_data_release(self.scene.back, data);
            }
            return;
        }
        let claimed = ucp_tag_probe_nb(self.scene.pair.target.worker, 0, u64::MAX, 1, null_mut());
        if !claimed.is_null() {
            self.post(false, 0, claimed);
        }
    }
}

unsafe fn a_random_program_hears_of_its_bytes_in_order(path: Path) {
    let reader = Reader { scene: Scene::new(path), heard: Default::default(), open: Cell::new(0) };
    let (scene, worker) = (&reader.scene, reader.scene.pair.target.worker);
    let (mut random, mut sent) = (fastrand::Rng::with_seed(1), [Vec::new(), Vec::new()]);
    let mut bring = |is_stream: bool, count| {
        let sent = &mut sent[usize::from(is_stream)];
        let from = sent.len();
        sent.extend((from..from + count).map(|number| number as u8));
        scene.bring(is_stream, &sent[from..]);
    };
    for _ in 0..3000 {
        let is_stream = random.bool();
        match random.u8(..8) {
            0 | 1 => reader.post(is_stream, random.usize(..2), null_mut()),
            2 | 3 => bring(is_stream, random.usize(1..4)),
            4 | 5 => reader.take(is_stream),
            6 => _ = ucp_worker_progress(worker),
            _ => {
                let other = pending(ucp_tag_recv_nbx(worker, &mut 0_u8, 1, 1, u64::MAX, PLAIN));
                ucp_request_cancel(worker, other);
                ucp_request_free(other);
            }
        }
    }
    for is_stream in [false, true] {
        bring(is_stream, 2 * reader.open.get());
    }
    progress_until(&[worker], || {
        [false, true].into_iter().for_each(|is_stream| reader.take(is_stream));
        reader.heard.iter().zip(&sent).all(|(heard, sent)| heard.borrow().len() == sent.len())
    });
    assert_eq!(reader.heard.each_ref().map(RefCell::take), sent);
}
