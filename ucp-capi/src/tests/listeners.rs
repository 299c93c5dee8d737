//! Listeners, and endpoints that were made by socket address.

use std::{
    cell::RefCell,
    ffi::c_void,
    net::{Ipv4Addr, SocketAddr},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
};

use super::{
    fixture::*,
    messages::{post, set_handler},
    streams::read,
};
use crate::{endpoint::Endpoint, sockets, worker::Worker};

tests! {
    once: [
        wrong_listeners_and_addresses_are_refused,
        a_rejected_client_hears_of_it_and_its_sends_fail,
        connections_outlive_their_listener_and_later_clients_fail,
        an_accept_handler_gets_an_endpoint,
        a_request_wakes_a_sleeping_worker,
        a_client_may_leave_before_it_is_answered,
        a_first_message_is_handled_though_another_thread_accepts_its_sender,
        a_flush_of_a_new_endpoint_tells_the_listeners_answer,
    ],
    served: [
        a_request_tells_of_its_client_and_earlier_sends_wait_for_it,
        a_flushing_close_before_the_answer_still_delivers,
        no_answer_runs_a_datatypes_functions_on_another_thread,
        either_close_tells_the_peer_and_keeps_what_has_arrived,
        a_flushing_close_ends_only_once_the_peer_has_heard,
        a_last_message_arrives_though_both_ends_close_at_once,
        a_flushing_close_doesnt_wait_for_the_peers_later_gets,
        replies_go_to_the_accepted_endpoint_until_the_program_closes_that,
    ],
}

const RESET: Status = UCS_ERR_CONNECTION_RESET;

type Queue = RefCell<Vec<Handle>>;

unsafe extern "C" fn ask(request: *mut rucx::Incoming, queue: Handle) {
    (*queue.cast::<Queue>()).borrow_mut().push(request.cast());
}

unsafe extern "C" fn tell(endpoint: *const Endpoint, queue: Handle) {
    (*queue.cast::<Queue>()).borrow_mut().push(endpoint as Handle);
}

fn described(address: &libc::sockaddr_storage) -> SockAddr {
    SockAddr { addr: bytes_of(address).cast(), addrlen: size_of_val(address) as u32 }
}

unsafe fn parsed(address: &libc::sockaddr_storage) -> SocketAddr {
    sockets::read(described(address)).unwrap()
}

unsafe fn listening(
    address: &libc::sockaddr_storage,
    handlers: u64,
    arg: &Queue,
) -> ListenerParams {
    let arg = bytes_of(arg) as Handle;
    ListenerParams {
        field_mask: UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | handlers,
        sockaddr: described(address),
        accept_handler: AcceptHandler { cb: Some(tell), arg },
        conn_handler: ConnHandler { cb: Some(ask), arg },
    }
}

/// A client, and a server that listens on loopback.
struct Site {
    client: Node,
    server: Node,
    listener: Handle,
    address: libc::sockaddr_storage,
    /// What the listener's handler was given.
    queue: Box<Queue>,
}

impl Site {
    unsafe fn new(path: Path) -> Self {
        Self::with(path.serving(), UCP_LISTENER_PARAM_FIELD_CONN_HANDLER)
    }

    unsafe fn with(server: Setup, handler: u64) -> Self {
        let mut setup = server;
        setup.worker.field_mask |= UCP_WORKER_PARAM_FIELD_CLIENT_ID;
        setup.worker.client_id = 42;
        let (client, server, queue) = (Node::new(setup), Node::new(server), Box::default());
        let any_port = sockets::write((Ipv4Addr::LOCALHOST, 0).into());
        let params = listening(&any_port, handler, &queue);
        let listener = made(|out| ucp_listener_create(server.worker, &params, out));
        let mut attr = c!(ListenerAttr { field_mask: UCP_LISTENER_ATTR_FIELD_SOCKADDR });
        ok(ucp_listener_query(listener, &mut attr));
        Self { client, server, listener, address: attr.sockaddr, queue }
    }

    fn workers(&self) -> [Handle; 2] {
        [self.client.worker, self.server.worker]
    }

    unsafe fn wait(&self, pointer: StatusPtr) -> Status {
        wait(&self.workers(), pointer)
    }

    unsafe fn dialling(&self) -> EpParams {
        let params = c!(EpParams {
            field_mask: UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
            sockaddr: described(&self.address),
            flags: UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID,
        });
        with_handler(params, note_failure, null_mut())
    }

    unsafe fn dial(&self) -> Handle {
        made(|out| ucp_ep_create(self.client.worker, &self.dialling(), out))
    }

    unsafe fn next(&self) -> Handle {
        progress_until(&self.workers(), || !self.queue.borrow().is_empty());
        self.queue.borrow_mut().remove(0)
    }

    unsafe fn accept(&self, request: Handle) -> Handle {
        let params = c!(EpParams {
            field_mask: UCP_EP_PARAM_FIELD_CONN_REQUEST,
            conn_request: request.cast()
        });
        let params = with_handler(params, note_failure, null_mut());
        made(|out| ucp_ep_create(self.server.worker, &params, out))
    }

    /// The next call of an error handler.
    unsafe fn failure(&self) -> (Handle, Status) {
        let mut calls = Vec::new();
        progress_until(&self.workers(), || {
            calls = heard();
            !calls.is_empty()
        });
        assert_eq!(calls.len(), 1);
        (calls[0].0, calls[0].1)
    }

    unsafe fn assert_paired(&self, client: Handle, accepted: Handle) {
        for (from, to) in [(client, accepted), (accepted, client)] {
            ok(self.wait(ucp_stream_send_nbx(from, &7, 1, PLAIN)));
            assert_eq!(read(&self.workers(), to, 8, PLAIN), [7]);
        }
    }
}

unsafe fn wrong_listeners_and_addresses_are_refused() {
    const ASKS: u64 = UCP_LISTENER_PARAM_FIELD_CONN_HANDLER;
    let (site, mut handle) = (Site::new(Path::Heap), null_mut());
    let taken = |handlers| listening(&site.address, handlers, &site.queue);
    let short = SockAddr { addrlen: 4, ..described(&site.address) };
    for (params, status) in [
        (taken(ASKS), UCS_ERR_BUSY),
        (ListenerParams { conn_handler: c!(ConnHandler {}), ..taken(ASKS) }, UCS_ERR_INVALID_PARAM),
        (taken(0), UCS_ERR_INVALID_PARAM),
        (taken(ASKS | UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER), UCS_ERR_INVALID_PARAM),
        (ListenerParams { field_mask: ASKS, ..taken(ASKS) }, UCS_ERR_INVALID_PARAM),
        (ListenerParams { sockaddr: short, ..taken(ASKS) }, UCS_ERR_INVALID_PARAM),
    ] {
        assert_eq!(ucp_listener_create(site.server.worker, &params, &mut handle), status);
    }
    for params in
        [EpParams { flags: 0, ..site.dialling() }, EpParams { sockaddr: short, ..site.dialling() }]
    {
        assert_eq!(ucp_ep_create(site.client.worker, &params, &mut handle), UCS_ERR_INVALID_PARAM);
    }
    assert!(handle.is_null());
}

unsafe fn a_request_tells_of_its_client_and_earlier_sends_wait_for_it(path: Path) {
    let site = Site::new(path);
    let client = site.dial();
    let early = pending(ucp_stream_send_nbx(client, b"early".as_ptr(), 5, PLAIN));
    let field_mask =
        UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR | UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID;
    let (request, mut asker) = (site.next(), c!(ConnRequestAttr { field_mask }));
    ok(ucp_conn_request_query(request, &mut asker));
    assert_eq!(asker.client_id, 42);
    pending(early);

    let accepted = site.accept(request);
    let [short, long] = [8, 1 << 20].map(|message_size| {
        let param = PerfParam { field_mask: UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, message_size };
        let mut attr = c!(PerfAttr { field_mask: UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME });
        ok(ucp_ep_evaluate_perf(accepted, &param, &mut attr));
        attr.estimated_time
    });
    assert!(0.0 < short && short < long && long < 1.0);

    assert_eq!(read(&site.workers(), accepted, 8, PLAIN), b"early");
    ok(site.wait(early));
    site.assert_paired(client, accepted);
    let ends = [client, accepted].map(|ep| {
        let field_mask = UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
        let mut attr = c!(EpAttr { field_mask });
        ok(ucp_ep_query(ep, &mut attr));
        (parsed(&attr.local_sockaddr), parsed(&attr.remote_sockaddr))
    });
    let (near, far) = (parsed(&asker.client_address), parsed(&site.address));
    assert_eq!(ends, [(near, far), (far, near)]);
}

unsafe fn an_accept_handler_gets_an_endpoint() {
    let site = Site::with(Path::Heap.serving(), UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
    site.assert_paired(site.dial(), site.next());
}

unsafe fn a_request_wakes_a_sleeping_worker() {
    let site = Site::new(Path::Heap);
    site.dial();
    while site.queue.borrow().is_empty() {
        if ucp_worker_progress(site.server.worker) == 0 {
            ok(ucp_worker_wait(site.server.worker));
        }
    }
    ok(ucp_listener_reject(site.listener, site.next()));
}

unsafe fn a_rejected_client_hears_of_it_and_its_sends_fail() {
    let site = Site::new(Path::Heap);
    let client = site.dial();
    let early = pending(ucp_tag_send_nbx(client, &7, 1, 0, PLAIN));
    ok(ucp_listener_reject(site.listener, site.next()));
    assert_eq!((site.failure(), site.wait(early)), ((client, UCS_ERR_REJECTED), UCS_ERR_REJECTED));
}

unsafe fn connections_outlive_their_listener_and_later_clients_fail() {
    let site = Site::new(Path::Heap);
    let (client, accepted) = (site.dial(), site.accept(site.next()));
    ucp_listener_destroy(site.listener);
    site.assert_paired(client, accepted);
    // Port 0 can't have been given to another test meanwhile.
    let nowhere = sockets::write((Ipv4Addr::LOCALHOST, 0).into());
    let params = EpParams { sockaddr: described(&nowhere), ..site.dialling() };
    let late = made(|out| ucp_ep_create(site.client.worker, &params, out));
    assert_eq!(site.failure(), (late, UCS_ERR_NOT_CONNECTED));
}

unsafe fn a_client_may_leave_before_it_is_answered() {
    let site = Site::new(Path::Heap);
    let (client, request) = (site.dial(), site.next());
    assert!(ucp_ep_close_nbx(client, FORCE).is_null());
    let accepted = site.accept(request);
    assert_eq!(site.failure(), (accepted, RESET));
}

unsafe fn a_flushing_close_before_the_answer_still_delivers(path: Path) {
    let site = Site::new(path);
    let client = site.dial();
    let requests = [ucp_stream_send_nbx(client, &7, 1, PLAIN), ucp_ep_close_nbx(client, PLAIN)];
    let accepted = site.accept(site.next());
    assert_eq!(site.failure(), (accepted, RESET));
    assert_eq!(requests.map(|it| site.wait(it)), [UCS_OK; 2]);
    assert_eq!(read(&site.workers(), accepted, 8, PLAIN), [7]);
}

unsafe fn either_close_tells_the_peer_and_keeps_what_has_arrived(path: Path) {
    let (site, long, mut byte) = (Site::new(path), pattern(HUGE, 0), 0);
    for (close, is_client) in [(PLAIN, true), (PLAIN, false), (FORCE, true), (FORCE, false)] {
        let ends = (site.dial(), site.accept(site.next()));
        let (closing, left) = if is_client { ends } else { (ends.1, ends.0) };
        let worker = site.workers()[usize::from(is_client)];
        site.assert_paired(closing, left);
        let stream = pending(ucp_stream_recv_nbx(left, &mut byte, 1, &mut 0, PLAIN));
        let unmatched = pending(ucp_tag_send_nbx(left, long.as_ptr(), HUGE, 1, PLAIN));
        ok(site.wait(ucp_tag_send_nbx(closing, &9, 1, 2, PLAIN)));
        ok(site.wait(ucp_ep_close_nbx(closing, close)));

        assert_eq!(site.failure(), (left, RESET));
        let late = ucp_tag_send_nbx(left, &9, 1, 3, PLAIN);
        assert_eq!([stream, unmatched, late].map(|it| site.wait(it)), [RESET; 3]);
        assert!(ucp_ep_flush(left) == RESET && ucp_stream_recv_data_nb(left, &mut 0).is_null());
        assert_eq!(site.wait(ucp_ep_close_nbx(left, PLAIN)), RESET);
        assert!(ucp_tag_recv_nbx(worker, &mut byte, 1, 2, u64::MAX, PLAIN).is_null());
        assert_eq!(std::mem::take(&mut byte), 9);
    }
}

unsafe fn replies_go_to_the_accepted_endpoint_until_the_program_closes_that(path: Path) {
    /// A message with data asks it to close.
    unsafe extern "C" fn handle(
        _: Handle,
        _: *const c_void,
        _: usize,
        _: Handle,
        len: usize,
        param: *const AmRecvParam,
    ) -> Status {
        note((*param).reply_ep as Handle, UCS_OK);
        if len > 0 {
            assert!(ucp_ep_close_nbx((*param).reply_ep as Handle, FORCE).is_null());
        }
        UCS_OK
    }

    let site = Site::new(path);
    set_handler(&site.server, Some(handle), &(), 0);
    let (client, accepted) = (site.dial(), site.accept(site.next()));
    site.assert_paired(client, accepted);
    for data in [&b""[..], b"close", b"", b""] {
        ok(wait(&[site.client.worker], post(client, &[], data, UCP_AM_SEND_FLAG_REPLY)));
    }
    // So the connection has ended by the time that any is handled.
    assert!(ucp_ep_close_nbx(client, FORCE).is_null());
    let server = &*site.server.worker.cast::<Worker>();
    while !server.core.peers().is_empty() {
        server.serve();
    }
    while ucp_worker_progress(site.server.worker) > 0 {}
    assert_eq!(heard(), [(accepted, UCS_OK, null_mut()); 2]);
}

unsafe fn a_first_message_is_handled_though_another_thread_accepts_its_sender() {
    unsafe extern "C" fn count(
        handled: Handle,
        _: *const c_void,
        _: usize,
        _: Handle,
        _: usize,
        _: *const AmRecvParam,
    ) -> Status {
        (*handled.cast::<AtomicUsize>()).fetch_add(1, Relaxed);
        UCS_OK
    }

    let (site, handled) = (Shared(Site::new(Path::Locked)), AtomicUsize::new(0));
    set_handler(&site.0.server, Some(count), &handled, 0);
    for round in 1..=200 {
        let client = site.0.dial();
        let send = post(client, &[], &[], UCP_AM_SEND_FLAG_REPLY);
        let request = Shared(site.0.next());
        thread::scope(|scope| {
            scope.spawn(|| _ = site.get().accept(*request.get()));
            progress_until(&site.0.workers(), || handled.load(Relaxed) == round);
        });
        ok(site.0.wait(send));
    }
}

unsafe fn a_flush_of_a_new_endpoint_tells_the_listeners_answer() {
    let site = Site::new(Path::Heap);
    let (accepted, request) = (ucp_ep_flush_nbx(site.dial(), PLAIN), site.next());
    pending(accepted);
    let endpoint = site.accept(request);
    ok(site.wait(ucp_ep_flush_nbx(endpoint, PLAIN)));
    assert!((*endpoint.cast::<Endpoint>()).core.peer().is_some());
    ok(site.wait(accepted));

    let rejected = ucp_ep_flush_nbx(site.dial(), PLAIN);
    ok(ucp_listener_reject(site.listener, site.next()));
    assert_eq!(site.wait(rejected), UCS_ERR_REJECTED);
}

unsafe fn a_flushing_close_ends_only_once_the_peer_has_heard(path: Path) {
    let site = Site::with(path.into(), UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    for is_client in [false, true] {
        let ends = (site.dial(), site.accept(site.next()));
        let (closing, left) = if is_client { ends } else { (ends.1, ends.0) };
        site.assert_paired(closing, left);
        ok(site.wait(ucp_ep_flush_nbx(closing, PLAIN)));
        let (close, worker) =
            (ucp_ep_close_nbx(closing, PLAIN), site.workers()[usize::from(!is_client)]);
        ok(wait(&[worker], ucp_worker_flush_nbx(worker, PLAIN)));
        ok(site.wait(pending(close)));
        assert_eq!(heard(), [(left, RESET, null_mut())]);
    }
    let ends = [site.dial(), site.accept(site.next())];
    site.assert_paired(ends[0], ends[1]);
    assert_eq!(ends.map(|end| ucp_ep_close_nbx(end, PLAIN)).map(|it| site.wait(it)), [UCS_OK; 2]);
}

unsafe fn a_last_message_arrives_though_both_ends_close_at_once(path: Path) {
    let site = Site::with(path.into(), UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    for sender in [0, 1] {
        let (ends, workers) = ([site.dial(), site.accept(site.next())], site.workers());
        site.assert_paired(ends[0], ends[1]);
        ends.into_iter().for_each(|end| ok(site.wait(ucp_ep_flush_nbx(end, PLAIN))));
        let send = ucp_tag_send_nbx(ends[sender], &9, 1, 1, PLAIN);
        let closes = [sender, 1 - sender].map(|side| ucp_ep_close_nbx(ends[side], PLAIN));
        (0..100).for_each(|_| _ = ucp_worker_progress(workers[sender]));
        assert_eq!([send, closes[0], closes[1]].map(|it| site.wait(it)), [UCS_OK; 3]);
        let mut byte = 0;
        ok(site.wait(ucp_tag_recv_nbx(workers[1 - sender], &mut byte, 1, 1, !0, PLAIN)));
        assert_eq!(byte, 9);
    }
}

unsafe fn a_flushing_close_doesnt_wait_for_the_peers_later_gets(path: Path) {
    const LEN: usize = 256 << 10;
    let site = Site::with(path.into(), UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    let (client, accepted) = (site.dial(), site.accept(site.next()));
    site.assert_paired(client, accepted);
    let (memory, mut room) = (Memory::new(&site.server, path, LEN), vec![0; LEN]);
    let key = Key::new(client, &memory.packed_key());
    let mut get = || ucp_get_nbx(client, room.as_mut_ptr(), LEN, memory.at(0), key.0, PLAIN);
    let mut gets: std::collections::VecDeque<_> = (0..64).map(|_| get()).collect();
    ok(site.wait(gets.pop_front().unwrap()));
    let close = ucp_ep_close_nbx(accepted, PLAIN);
    let served = (0..1000).take_while(|_| {
        gets.push_back(get());
        site.wait(gets.pop_front().unwrap()) == UCS_OK
    });
    assert!(served.count() < 200);
    ok(site.wait(close));
    gets.into_iter().for_each(|it| _ = site.wait(it));
    assert_eq!(heard(), [(client, RESET, null_mut())]);
}

unsafe fn no_answer_runs_a_datatypes_functions_on_another_thread(path: Path) {
    thread_local!(static CALLS_HERE: RefCell<Vec<&'static str>> = RefCell::default());
    unsafe extern "C" fn start(_: Handle, buffer: *const c_void, _: usize) -> Handle {
        buffer.cast_mut()
    }
    unsafe extern "C" fn size(_: Handle) -> usize {
        LEN
    }
    unsafe extern "C" fn pack(_: Handle, offset: usize, into: Handle, room: usize) -> usize {
        CALLS_HERE.with_borrow_mut(|calls| calls.extend((offset == 0).then_some("pack")));
        into.cast::<u8>().write_bytes(0, room.min(LEN - offset));
        room.min(LEN - offset)
    }
    unsafe extern "C" fn finish(_: Handle) {
        CALLS_HERE.with_borrow_mut(|calls| calls.push("finish"));
    }
    const LEN: usize = 100_000;

    let ops = c!(GenericOps {
        start_pack: Some(start),
        packed_size: Some(size),
        pack: Some(pack),
        finish: Some(finish)
    });
    let generic = typed(made(|out| ucp_dt_create_generic(&ops, null_mut(), out)));
    let site = Site::new(path);
    let send = pending(ucp_tag_send_nbx(site.dial(), &0_u8, 1, 0, &generic));
    site.accept(site.next());
    assert_eq!((site.wait(send), CALLS_HERE.take()), (UCS_OK, vec!["pack", "finish"]));

    let send = pending(ucp_tag_send_nbx(site.dial(), &0_u8, 1, 0, &generic));
    ok(ucp_listener_reject(site.listener, site.next().cast()));
    assert_eq!((site.wait(send), CALLS_HERE.take()), (UCS_ERR_REJECTED, vec!["finish"]));
    ucp_dt_destroy(generic.datatype);
}
