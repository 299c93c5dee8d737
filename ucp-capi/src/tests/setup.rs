//! Versions, settings, what is refused, and null handles.

use std::{
    env,
    ffi::{CStr, CString},
    fs::{self, File},
    mem,
    os::fd::AsRawFd,
    process, thread,
};

use rustix::fs::{MemfdFlags, memfd_create};

use super::{fixture::*, peer::role};

tests! {
    once: [
        the_version_is_that_of_the_newest_header,
        open_mpi_can_parse_the_resources,
        queries_fill_only_what_their_mask_names,
        a_network_address_leaves_out_shared_memory_and_names_the_same_worker,
        structs_are_read_only_as_far_as_their_mask_names,
        settings_come_from_the_file_the_environment_and_the_prefix_in_turn,
        unknown_settings_are_ignored_and_logged_at_debug_level,
        wrong_settings_are_errors,
        the_named_signal_prints_each_living_worker,
        ucxx_can_parse_the_settings,
        only_unknown_features_are_refused,
        null_handles_are_errors,
    ],
}

/// Runs `body` in a process with these variables, and returns what it logged.
fn log_of(variables: &[(&str, &str)], body: impl FnOnce()) -> String {
    let mut child = role("child", |test| {
        let log = File::from(memfd_create("log", MemfdFlags::CLOEXEC).unwrap());
        let stderr = unsafe { libc::dup(2) };
        unsafe { libc::dup2(log.as_raw_fd(), 2) };
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        unsafe { libc::dup2(stderr, 2) };
        let log = fs::read_to_string(format!("/proc/self/fd/{}", log.as_raw_fd())).unwrap();
        // For the test to show, if `body` has panicked.
        eprint!("{log}");
        test.send(log.as_bytes());
        outcome.unwrap();
    });
    for (name, value) in variables {
        child = child.env(name, value);
    }
    let child = child.prefix(["env", "-u", "RUCX_LOG"]).spawn();
    String::from_utf8(child.recv()).unwrap()
}

unsafe fn the_version_is_that_of_the_newest_header() {
    let [mut major, mut minor, mut release] = [9; 3];
    ucp_get_version(&mut major, &mut minor, &mut release);
    assert_eq!([major, minor, release], [1, 22, 0]);
    assert_eq!(CStr::from_ptr(ucp_get_version_string()), c"1.22.0");
}

unsafe fn open_mpi_can_parse_the_resources() {
    let node = Node::new(Setup { settings: &[("TLS", "sm,tcp,self")], ..Path::Heap.into() });
    let page = printed(|stream| ucp_context_print_info(node.context, stream));
    let parse = |line: &str| {
        let format = c"# resource %*d : md %*d dev %*d flags -- %31[^/ \n\r]/%31[^/ \n\r]";
        let (line, [mut transport, mut device]) = (CString::new(line).unwrap(), [[0; 32]; 2]);
        let found = libc::sscanf(line.as_ptr(), format.as_ptr(), &mut transport, &mut device);
        (found == 2).then(|| format!("{}/{}", text(&transport), text(&device)))
    };
    let resources: Vec<_> = page.lines().filter_map(parse).collect();
    assert_eq!(resources, ["posix/memory", "tcp/lo", "self/memory"]);
    assert!(printed(|stream| ucp_worker_print_info(node.worker, stream)).contains("endpoints: 0"));
    let memory = printed(|stream| ucp_mem_print_info(c"64k".as_ptr(), node.context, stream));
    assert!(memory.contains("65536 bytes"));
}

unsafe fn queries_fill_only_what_their_mask_names() {
    let mut setup = Setup::from(Path::Heap);
    setup.context.field_mask |= UCP_PARAM_FIELD_NAME;
    setup.context.name = c"a name that is longer than the room for it".as_ptr();
    (setup.worker.field_mask, setup.worker.name) = (UCP_WORKER_PARAM_FIELD_NAME, c"first".as_ptr());
    let (node, other) = (Node::new(setup), Node::new(Path::Heap));

    let field_mask = UCP_ATTR_FIELD_NAME | UCP_ATTR_FIELD_MEMORY_TYPES;
    let mut context = c!(ContextAttr { field_mask, request_size: 1, device_counter_size: 1 });
    ok(ucp_context_query(node.context, &mut context));
    assert_eq!((text(&context.name), context.memory_types), ("a name that is longer than the ", 1));
    assert_eq!((context.request_size, context.device_counter_size), (1, 1));

    let field_mask = UCP_WORKER_ATTR_FIELD_NAME | UCP_WORKER_ATTR_FIELD_ADDRESS;
    let mut worker = c!(WorkerAttr { field_mask, max_am_header: 1 });
    ok(ucp_worker_query(node.worker, &mut worker));
    assert_eq!((text(&worker.name), worker.max_am_header), ("first", 1));
    assert_eq!(std::slice::from_raw_parts(worker.address, worker.address_length), node.address());
    assert_eq!(uid(worker.address), uid(node.address().as_ptr()));
    assert_ne!(uid(worker.address), uid(other.address().as_ptr()));
    ucp_worker_release_address(node.worker, worker.address);
}

unsafe fn uid(address: *const u8) -> u64 {
    let mut attr = c!(WorkerAddressAttr { field_mask: UCP_WORKER_ADDRESS_ATTR_FIELD_UID });
    ok(ucp_worker_address_query(address, &mut attr));
    attr.worker_uid
}

unsafe fn a_network_address_leaves_out_shared_memory_and_names_the_same_worker() {
    let setup = Setup { settings: &[("TLS", "shm,self,tcp")], ..Path::Heap.into() };
    let (node, peer) = (Node::new(setup), Node::new(setup));
    let mut attr = c!(WorkerAttr {
        field_mask: UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
        address_flags: UCP_WORKER_ADDRESS_FLAG_NET_ONLY,
    });
    ok(ucp_worker_query(node.worker, &mut attr));
    assert_eq!(uid(attr.address), uid(node.address().as_ptr()));
    let ep = peer.connect(std::slice::from_raw_parts(attr.address, attr.address_length));
    ucp_worker_release_address(node.worker, attr.address);
    let workers = [node.worker, peer.worker];
    ok(wait(&workers, ucp_tag_send_nbx(ep, &7, 1, 1, PLAIN)));
    ok(wait(&workers, ucp_tag_recv_nbx(node.worker, &mut 0, 1, 1, !0, PLAIN)));
    let lanes = printed(|stream| ucp_ep_print_info(ep, stream));
    assert!(lanes.contains("tcp/lo: Connected"), "{lanes}");
}

/// An older header's struct is shorter. These end at a page that can't be read.
unsafe fn structs_are_read_only_as_far_as_their_mask_names() {
    let page = rustix::param::page_size();
    let (prot, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    let start = libc::mmap(null_mut(), 2 * page, prot, flags, -1, 0);
    assert_eq!(libc::mprotect(start.byte_add(page), page, libc::PROT_NONE), 0);
    let cut = |words: &[u64]| {
        let at = start.byte_add(page).cast::<u64>().sub(words.len());
        at.copy_from(words.as_ptr(), words.len());
        at
    };
    let (pair, mut word) = (Pair::new(Path::Heap, 8), 0_u64);
    let params = cut(&[UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_RMA]).cast();
    let config = made(|out| ucp_config_read(null(), null(), out));
    ok(ucp_config_modify(config, c"TLS".as_ptr(), c"self".as_ptr()));
    ucp_cleanup(made(|out| ucp_init_version(1, 13, params, config, out)));
    ucp_config_release(config);
    ucp_worker_destroy(made(|out| ucp_worker_create(pair.origin.context, cut(&[0]).cast(), out)));
    let address = pair.target.address();
    let params = cut(&[UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, address.as_ptr() as u64]).cast();
    let ep = made(|out| ucp_ep_create(pair.origin.worker, params, out));
    let fields = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    let params = cut(&[fields, room_of(&mut word) as u64, 8]).cast();
    let memory = made(|out| ucp_mem_map(pair.origin.context, params, out));
    ok(ucp_mem_unmap(pair.origin.context, memory));
    ok(pair.wait(ucp_get_nbx(ep, room_of(&mut word), 8, pair.at(0), pair.key, cut(&[0]).cast())));
    ok(pair.wait(ucp_ep_close_nbx(ep, cut(&[0]).cast())));
    libc::munmap(start, 2 * page);
}

unsafe fn settings_come_from_the_file_the_environment_and_the_prefix_in_turn() {
    let variables = [("UCX_IB_SL", "2"), ("UCX_TLS", "tcp"), ("APP_UCX_TLS", "self")];
    log_of(&variables, || {
        let path = env::temp_dir().join(format!("rucx-settings-{}", process::id()));
        fs::write(&path, "# UCX_TLS=ib\nUCX_IB_SL=1\nUCX_IB_GID_INDEX = 3\n").unwrap();
        let file = CString::new(path.to_str().unwrap()).unwrap();
        let config = made(|out| ucp_config_read(c"APP".as_ptr(), file.as_ptr(), out));
        fs::remove_file(&path).unwrap();
        ok(ucp_config_modify(config, c"RUCX_SPIN".as_ptr(), c"1ms".as_ptr()));
        let flags = UCS_CONFIG_PRINT_HEADER | UCS_CONFIG_PRINT_CONFIG;
        let page = printed(|stream| ucp_config_print(config, stream, c"Title".as_ptr(), flags));
        for line in
            ["# Title", "UCX_IB_GID_INDEX=3", "UCX_IB_SL=2", "UCX_TLS=self", "RUCX_SPIN=1ms"]
        {
            assert!(page.lines().any(|it| it == line), "{line} isn't in {page}");
        }
        ucp_config_release(config);
        // A file that doesn't exist is no error.
        ucp_config_release(made(|out| ucp_config_read(null(), file.as_ptr(), out)));
    });
}

unsafe fn unknown_settings_are_ignored_and_logged_at_debug_level() {
    let open = || {
        let settings = &[("ADAPTIVE_PROGRESS", "n")];
        drop(Node::new(Setup { settings, ..Path::Heap.into() }));
    };
    let log = log_of(&[("UCX_ZCOPY_THRESH", "8k"), ("UCX_LOG_LEVEL", "debug")], open);
    for name in ["UCX_ZCOPY_THRESH=\"8k\"", "UCX_ADAPTIVE_PROGRESS=\"n\""] {
        assert!(log.contains(&format!("DEBUG libucp: {name} has no meaning here")), "{log}");
    }
    assert!(log.contains("INFO libucp: rucx "), "{log}");
    assert_eq!(log_of(&[("UCX_ZCOPY_THRESH", "8k"), ("UCX_LOG_LEVEL", "warn")], open), "");
}

unsafe fn wrong_settings_are_errors() {
    let log = log_of(&[("RUCX_SPIN", "many")], || {
        assert_eq!(ucp_config_read(null(), null(), &mut null_mut()), UCS_ERR_INVALID_PARAM);
    });
    assert!(log.contains("RUCX_SPIN") && log.contains("many"), "{log}");
    let config = made(|out| ucp_config_read(null(), null(), out));
    for (name, value) in [(c"IB_SL", c"16"), (c"RUCX_SPINN", c"1ms"), (c"SEG_SIZE", c"large")] {
        assert_eq!(ucp_config_modify(config, name.as_ptr(), value.as_ptr()), UCS_ERR_INVALID_PARAM);
    }
    ucp_config_release(config);
    let setup = Setup { settings: &[("TLS", "abcd")], ..Path::Heap.into() };
    assert_eq!(setup.init(&mut null_mut()), UCS_ERR_NO_DEVICE);
}

unsafe fn the_named_signal_prints_each_living_worker() {
    let log = log_of(&[("RUCX_SNAPSHOT_SIGNAL", "USR2")], || {
        drop(Node::new(Path::Heap));
        let nodes = [Node::new(Path::Heap), Node::new(Path::Heap)];
        libc::raise(libc::SIGUSR2);
        while !fs::read_to_string("/proc/self/fd/2").unwrap().contains("rucx process ") {
            thread::yield_now();
        }
        // This waits until all have been printed.
        drop(nodes);
    });
    assert_eq!(log.matches("rucx process ").count(), 2, "{log}");
    assert_eq!(log.matches("waits for").count(), 2, "{log}");
}

unsafe fn ucxx_can_parse_the_settings() {
    log_of(&[("UCX_TLS", ""), ("UCX_NET_DEVICES", ""), ("UCX_SEG_SIZE", "2M")], || {
        let config = made(|out| ucp_config_read(null(), null(), out));
        ok(ucp_config_modify(config, c"MEMTYPE_CACHE".as_ptr(), c"n\nm".as_ptr()));
        let page = printed(|out| ucp_config_print(config, out, null(), UCS_CONFIG_PRINT_CONFIG));
        assert!(page.lines().all(|line| line.starts_with("UCX_") && line.contains('=')), "{page}");
        for line in ["TLS=all", "NET_DEVICES=all", "SEG_SIZE=2M", "MEMTYPE_CACHE=n m"] {
            assert!(page.lines().any(|it| &it[4..] == line), "{line} isn't in {page}");
        }
        ucp_config_release(config);
    });
}

unsafe fn only_unknown_features_are_refused() {
    let log = log_of(&[], || {
        let (mut setup, mut context) = (Setup::from(Path::Heap), null_mut());
        setup.context.features = FEATURES | UCP_FEATURE_EXPORTED_MEMH | UCP_FEATURE_DEVICE;
        ucp_cleanup(made(|context| setup.init(&mut *context)));
        setup.context.features = FEATURES | 1 << 40;
        assert_eq!(setup.init(&mut context), UCS_ERR_UNSUPPORTED);
        setup.context.field_mask = 0;
        assert_eq!((setup.init(&mut context), context), (UCS_ERR_INVALID_PARAM, null_mut()));
    });
    assert!(log.contains("doesn't know the features 0x10000000000\n"), "{log}");
}

unsafe fn null_handles_are_errors() {
    /// Makes each call with null for `_`, and has `$status` turn its result into the status to expect.
    macro_rules! refuse {
        ($status:expr; $($name:ident($($argument:tt),*))*) => {$(
            let result = $name($(refuse!($argument)),*);
            assert_eq!($status(result), UCS_ERR_INVALID_PARAM, stringify!($name($($argument),*)));
        )*};
        (_) => { mem::zeroed() };
        ($argument:expr) => { $argument };
    }
    let (pair, mut word) = (Pair::new(Path::Mapped, 8), 0_u64);
    let (ep, key, at, bytes) = (pair.ep, pair.key, pair.at(0), room_of(&mut word));
    let Node { context, worker } = pair.origin;
    let (memory, wide) = (pair.memory.handle, &typed(contiguous(8)));
    refuse! { Status::from;
        ucp_config_read(_, _, _) ucp_config_modify(_, _, _) ucp_lib_query(_)
        ucp_init_version(1, 22, _, _, _) ucp_context_query(_, _) ucp_context_query(context, _)
        ucp_worker_create(_, _, _) ucp_worker_create(context, _, _) ucp_worker_query(_, _)
        ucp_worker_get_address(_, _, _) ucp_worker_get_address(worker, _, _)
        ucp_worker_address_query(_, _) ucp_worker_get_efd(_, _) ucp_worker_get_efd(worker, _)
        ucp_worker_arm(_) ucp_worker_wait(_) ucp_worker_signal(_)
        ucp_worker_flush(_) ucp_worker_fence(_) ucp_ep_flush(_)
        ucp_ep_create(_, _, _) ucp_ep_create(worker, _, _) ucp_ep_query(_, _) ucp_ep_query(ep, _)
        ucp_mem_map(_, _, _) ucp_mem_map(context, _, _) ucp_mem_query(_, _) ucp_mem_query(memory, _)
        ucp_mem_advise(_, _, _) ucp_mem_unmap(context, _) ucp_memh_pack(_, _, _, _)
        ucp_rkey_pack(context, _, _, _) ucp_rkey_pack(context, memory, _, _)
        ucp_ep_rkey_unpack(_, _, _) ucp_ep_rkey_unpack(ep, _, _)
        ucp_rkey_ptr(_, at, _) ucp_rkey_ptr(key, at, _) ucp_rkey_compare(_, _, _, _, _)
        ucp_put(_, bytes, 8, at, key) ucp_put_nbi(ep, _, 8, at, key) ucp_put_nbi(ep, bytes, 8, at, _)
        ucp_get(_, bytes, 8, at, key) ucp_get_nbi(ep, _, 8, at, key) ucp_get_nbi(ep, bytes, 8, at, _)
        ucp_atomic_post(_, 0, 1, 8, at, key) ucp_atomic_post(ep, 0, 1, 8, at, _)
        ucp_atomic_fadd64(ep, 1, at, key, _) ucp_request_check_status(_) ucp_request_query(_, _)
        ucp_worker_set_am_recv_handler(_, _) ucp_worker_set_am_handler(_, 0, _, _, 0)
        ucp_dt_create_generic(_, _, _) ucp_dt_query(0, _)
        ucp_tag_send_nbr(_, bytes, 1, 8, 0, _) ucp_tag_recv_nbr(_, bytes, 1, 8, 0, 0, _)
        ucp_tag_send_nbr(ep, bytes, 1, 8, 0, _) ucp_tag_recv_nbr(worker, bytes, 1, 8, 0, 0, _)
        ucp_tag_recv_request_test(_, _) ucp_stream_recv_request_test(_, _)
        ucp_listener_create(_, _, _) ucp_listener_create(worker, _, _) ucp_listener_query(_, _)
        ucp_listener_reject(_, _) ucp_conn_request_query(_, _)
        ucp_ep_evaluate_perf(_, _, _) ucp_ep_evaluate_perf(ep, _, _)
    }
    refuse! { status_of;
        ucp_put_nbx(_, bytes, 8, at, key, PLAIN) ucp_put_nbx(ep, _, 8, at, key, PLAIN)
        ucp_put_nbx(ep, bytes, 8, at, _, PLAIN) ucp_put_nbx(ep, bytes, 8, at, key, _)
        ucp_get_nbx(_, bytes, 8, at, key, PLAIN) ucp_get_nbx(ep, _, 8, at, key, PLAIN)
        ucp_put_nb(_, bytes, 8, at, key, _) ucp_get_nb(ep, bytes, 8, at, _, _)
        ucp_atomic_op_nbx(_, 0, bytes, 1, at, key, wide) ucp_atomic_op_nbx(ep, 0, _, 1, at, key, wide)
        ucp_atomic_op_nbx(ep, 0, bytes, 1, at, _, wide) ucp_atomic_op_nbx(ep, 0, bytes, 1, at, key, _)
        ucp_atomic_fetch_nb(ep, 0, 1, _, 8, at, key, _) ucp_atomic_fetch_nb(_, 0, 1, bytes, 8, at, _, _)
        ucp_ep_flush_nb(_, 0, _) ucp_ep_flush_nbx(_, PLAIN) ucp_ep_flush_nbx(ep, _)
        ucp_worker_flush_nb(_, 0, _) ucp_worker_flush_nbx(_, PLAIN) ucp_worker_flush_nbx(worker, _)
        ucp_ep_close_nbx(_, PLAIN) ucp_ep_close_nb(_, 0) ucp_disconnect_nb(_) ucp_ep_modify_nb(_, _)
        ucp_am_send_nbx(_, 0, _, 0, _, 0, PLAIN) ucp_am_send_nb(_, 0, _, 0, 8, _, 0)
        ucp_am_recv_data_nbx(_, _, _, 0, PLAIN) ucp_am_recv_data_nbx(worker, _, _, 0, PLAIN)
        ucp_tag_send_nbx(_, bytes, 8, 0, PLAIN) ucp_tag_send_nbx(ep, _, 8, 0, PLAIN)
        ucp_tag_send_nbx(ep, bytes, 8, 0, _) ucp_tag_send_sync_nbx(_, bytes, 8, 0, PLAIN)
        ucp_tag_recv_nbx(_, bytes, 8, 0, 0, PLAIN) ucp_tag_recv_nbx(worker, _, 8, 0, 0, PLAIN)
        ucp_tag_recv_nbx(worker, bytes, 8, 0, 0, _) ucp_tag_msg_recv_nbx(worker, bytes, 8, _, PLAIN)
        ucp_stream_send_nbx(_, bytes, 8, PLAIN) ucp_stream_send_nbx(ep, _, 8, PLAIN)
        ucp_stream_recv_nbx(_, bytes, 8, _, PLAIN) ucp_stream_recv_nbx(ep, _, 8, _, PLAIN)
        ucp_stream_recv_data_nb(_, _) ucp_stream_recv_data_nb(ep, _)
    }
    // These have no way to say so.
    refuse! { |()| UCS_ERR_INVALID_PARAM;
        ucp_config_release(_) ucp_config_print(_, _, _, 3) ucp_get_version(_, _, _) ucp_cleanup(_)
        ucp_context_print_info(_, _) ucp_context_print_info(context, _) ucp_worker_print_info(_, _)
        ucp_ep_print_info(_, _) ucp_mem_print_info(_, _, _) ucp_worker_release_address(_, _)
        ucp_worker_destroy(_) ucp_ep_destroy(_) ucp_rkey_buffer_release(_) ucp_rkey_destroy(_)
        ucp_request_free(_) ucp_request_release(_) ucp_request_cancel(_, _)
        ucp_am_data_release(_, _) ucp_am_data_release(worker, _)
        ucp_stream_data_release(_, _) ucp_stream_data_release(ep, _) ucp_listener_destroy(_)
    }
    assert!(ucp_tag_probe_nb(null_mut(), 0, 0, 0, null_mut()).is_null());
    assert_eq!(
        ucp_stream_worker_poll(worker, null_mut(), 1, 0),
        isize::from(UCS_ERR_INVALID_PARAM)
    );
    assert_eq!(ucp_worker_progress(null_mut()), 0);
    pair.flush();
    assert_eq!(pair.memory.word(0), 0);
}
