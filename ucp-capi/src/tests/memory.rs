//! Mapping memory, and its keys.

use std::slice;

use super::fixture::*;

tests! {
    once: [
        wrong_combinations_of_parameters_are_refused,
        a_fixed_allocation_replaces_what_is_mapped_there,
        advice_must_lie_within_its_region,
        advice_brings_in_the_pages_of_a_lazy_region,
        keys_compare_by_their_region,
        a_key_is_short_with_every_transport,
    ],
    every: [
        an_empty_region_has_a_key,
        a_buffer_that_is_said_to_be_a_gpus_is_refused_untouched,
        stack_and_static_memory_can_be_targets,
        only_allocated_memory_on_this_host_has_a_pointer,
        protection_limits_what_a_key_allows,
        keys_and_addresses_need_no_alignment_and_check_themselves,
    ],
    served: [a_stale_key_fails_the_flush_and_writes_nothing],
}

unsafe fn wrong_combinations_of_parameters_are_refused() {
    let (node, mut word, mut handle) = (Node::new(Path::Heap), 0_u64, null_mut());
    let (address, fixed) = (room_of(&mut word), UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED);
    let of_type = |memory_type| {
        let params = mapping(address, 8, 0);
        let field_mask = params.field_mask | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
        MemMapParams { field_mask, memory_type, ..params }
    };
    for (params, status) in [
        (mapping(null_mut(), 8, 0), UCS_ERR_INVALID_PARAM),
        (mapping(null_mut(), 8, UCP_MEM_MAP_FIXED), UCS_ERR_INVALID_PARAM),
        (mapping(address, 8, UCP_MEM_MAP_FIXED), UCS_ERR_INVALID_PARAM),
        (mapping(null_mut(), 8, fixed), UCS_ERR_INVALID_PARAM),
        (mapping(address.wrapping_add(1), 8, fixed), UCS_ERR_INVALID_PARAM),
        (c!(MemMapParams { field_mask: UCP_MEM_MAP_PARAM_FIELD_ADDRESS }), UCS_ERR_INVALID_PARAM),
        (mapping(null_mut(), 1 << 46, UCP_MEM_MAP_ALLOCATE), UCS_ERR_NO_MEMORY),
        (mapping(address, 8, UCP_MEM_MAP_NONBLOCK | UCP_MEM_MAP_LOCK), UCS_ERR_INVALID_PARAM),
        (of_type(UCS_MEMORY_TYPE_CUDA), UCS_ERR_UNSUPPORTED),
    ] {
        assert_eq!(ucp_mem_map(node.context, &params, &mut handle), status);
    }
    assert!(handle.is_null());
    for memory_type in [UCS_MEMORY_TYPE_HOST, UCS_MEMORY_TYPE_UNKNOWN] {
        assert_eq!(Memory::map(&node, &of_type(memory_type)).start, address);
    }
    // With this flag alone the address is a hint.
    assert_ne!(Memory::map(&node, &mapping(address, 8, UCP_MEM_MAP_ALLOCATE)).start, address);
}

unsafe fn a_buffer_that_is_said_to_be_a_gpus_is_refused_untouched(path: Path) {
    const CUDA_MANAGED: u32 = 2;
    let pair = Pair::new(path, 8);
    let (ep, key, at, worker) = (pair.ep, pair.key, pair.at(0), pair.target.worker);
    let of_type = |memory_type, param: RequestParam| RequestParam {
        memory_type,
        ..param.with(UCP_OP_ATTR_FIELD_MEMORY_TYPE)
    };
    let unmapped = std::ptr::without_provenance_mut::<u8>(8);
    for gpu in [UCS_MEMORY_TYPE_CUDA, UCS_MEMORY_TYPE_ROCM, UCS_MEMORY_TYPE_ZE_DEVICE] {
        let (param, word) = (&of_type(gpu, *PLAIN), &of_type(gpu, typed(8 << UCP_DATATYPE_SHIFT)));
        let statuses = [
            ucp_put_nbx(ep, unmapped, 8, at, key, param),
            ucp_get_nbx(ep, unmapped, 8, at, key, param),
            ucp_atomic_op_nbx(ep, UCP_ATOMIC_OP_ADD, unmapped, 1, at, key, word),
            ucp_am_send_nbx(ep, 1, null(), 0, unmapped, 8, param),
            ucp_tag_send_nbx(ep, unmapped, 8, 1, param),
            ucp_tag_send_sync_nbx(ep, unmapped, 8, 1, param),
            ucp_tag_recv_nbx(worker, unmapped, 8, 1, 0, param),
            ucp_stream_send_nbx(ep, unmapped, 8, param),
            ucp_stream_recv_nbx(ep, unmapped, 8, &mut 0, param),
        ];
        assert_eq!(statuses.map(status_of), [UCS_ERR_UNSUPPORTED; 9]);
        ok(pair.wait(ucp_ep_flush_nbx(ep, &param.with(UCP_OP_ATTR_FLAG_NO_IMM_CMPL))));
    }
    for reachable in [CUDA_MANAGED, UCS_MEMORY_TYPE_HOST, UCS_MEMORY_TYPE_UNKNOWN] {
        let (word, param) = (u64::from(reachable), &of_type(reachable, *PLAIN));
        ok(pair.wait(ucp_put_nbx(ep, bytes_of(&word), 8, at, key, param)));
        pair.flush();
        assert_eq!(pair.memory.word(0), word);
    }
}

/// As OpenSHMEM makes its heap.
unsafe fn a_fixed_allocation_replaces_what_is_mapped_there() {
    const LEN: usize = 130 << 20;
    let pair = Pair::new(Path::Mapped, 8);
    let (prot, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    let start = libc::mmap(null_mut(), LEN, prot, flags, -1, 0).cast::<u8>();
    start.write(1);
    let params = mapping(start, LEN, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED);
    let heap = Memory::map(&pair.target, &params);
    assert_eq!((heap.start, heap.len, heap.word(0)), (start, LEN, 0));
    let key = Key::new(pair.ep, &heap.packed_key());
    // The target makes no progress, so this is the mapped route.
    ok(ucp_put(pair.ep, bytes_of(&7_u64), 8, heap.at(LEN - 8), key.0));
    ok(ucp_ep_flush(pair.ep));
    assert_eq!(heap.word(LEN - 8), 7);
}

unsafe fn advice_must_lie_within_its_region() {
    let node = Node::new(Path::Mapped);
    let memory = Memory::new(&node, Path::Mapped, 4096);
    let advise = |offset, length| {
        let field_mask = UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS
            | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH
            | UCP_MEM_ADVISE_PARAM_FIELD_ADVICE;
        let address = memory.start.wrapping_offset(offset);
        let params = MemAdviseParams { field_mask, address, length, advice: 1 };
        ucp_mem_advise(node.context, memory.handle, &params)
    };
    assert_eq!([advise(0, 4096), advise(96, 4000)], [UCS_OK; 2]);
    assert_eq!([advise(-1, 8), advise(1, 4096), advise(1, usize::MAX)], [UCS_ERR_INVALID_PARAM; 3]);
}

unsafe fn advice_brings_in_the_pages_of_a_lazy_region() {
    const LEN: usize = 1 << 20;
    let node = Node::new(Path::Mapped);
    let lazy = mapping(null_mut(), LEN, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_NONBLOCK);
    let memory = Memory::map(&node, &lazy);
    let (address, mut page) = (memory.start.add(LEN / 2), 0_u8);
    for (advice, status, is_resident) in [
        (9, UCS_ERR_INVALID_PARAM, 0),
        (UCP_MADV_NORMAL, UCS_OK, 0),
        (UCP_MADV_WILLNEED, UCS_OK, 1),
    ] {
        let params = MemAdviseParams { field_mask: 7, address: address.add(9), length: 1, advice };
        assert_eq!(ucp_mem_advise(node.context, memory.handle, &params), status);
        assert_eq!((libc::mincore(address.cast(), 1, &mut page), page & 1), (0, is_resident));
    }
}

unsafe fn keys_compare_by_their_region() {
    let pair = Pair::new(Path::Heap, 8);
    let other = Memory::new(&pair.target, Path::Heap, 8);
    let [same, other] = [&pair.memory, &other].map(|it| Key::new(pair.ep, &it.packed_key()));
    let compare = |first, second| {
        let params = RkeyCompareParams { field_mask: 0 };
        made(|out| ucp_rkey_compare(pair.origin.worker, first, second, &params, out))
    };
    assert_eq!(compare(pair.key, same.0), 0);
    assert_eq!(compare(pair.key, other.0) * compare(other.0, pair.key), -1);
}

/// Open MPI has 1,024 bytes for it.
unsafe fn a_key_is_short_with_every_transport() {
    let node = Node::new(Setup { settings: &[("TLS", "all")], ..Path::Mapped.into() });
    let memory = Memory::new(&node, Path::Mapped, 1 << 20);
    let (params, mut start) = (MemhPackParams { field_mask: 0, flags: 0 }, null_mut());
    let len = made(|out| ucp_memh_pack(memory.handle, &params, &mut start, out));
    assert!(len < 256, "{len}");
    assert_eq!(slice::from_raw_parts(start, len), memory.packed_key());
    ucp_memh_buffer_release(start, null_mut());
}

unsafe fn an_empty_region_has_a_key(path: Path) {
    let (pair, mut word) = (Pair::new(path, 8), 0_u64);
    for (address, flags) in
        [(null_mut(), 0), (null_mut(), UCP_MEM_MAP_ALLOCATE), (room_of(&mut word), 0)]
    {
        let empty = Memory::map(&pair.target, &mapping(address, 0, flags));
        assert_eq!((empty.start, empty.len), (address, 0));
        let key = Key::new(pair.ep, &empty.packed_key());
        ok(ucp_put_nbi(pair.ep, &1, 0, empty.at(0), key.0));
        assert_eq!(ucp_put_nbi(pair.ep, &1, 1, empty.at(0), key.0), UCS_ERR_OUT_OF_RANGE);
    }
}

unsafe fn stack_and_static_memory_can_be_targets(path: Path) {
    static mut STATIC: [[u64; 2]; 4] = [[0; 2]; 4];
    let (pair, mut stack) = (Pair::new(path, 8), [0_u64; 2]);
    for start in [room_of(&mut stack), (&raw mut STATIC[path as usize]).cast()] {
        // Neither end is at a word's edge, and the word inside is aligned all the same.
        let memory = Memory::map(&pair.target, &mapping(start.add(5), 11, 0));
        let key = Key::new(pair.ep, &memory.packed_key());
        ok(ucp_put(pair.ep, b"abc".as_ptr(), 3, memory.at(0), key.0));
        ok(ucp_atomic_add64(pair.ep, 7, memory.at(3), key.0));
        pair.flush();
        assert!(memory.has(0, b"abc") && memory.word(3) == 7);
    }
}

/// Neither side has made any progress, or even connected.
unsafe fn only_allocated_memory_on_this_host_has_a_pointer(path: Path) {
    let (pair, mut pointer) = (Pair::unconnected(path, 64), null_mut());
    if path != Path::Mapped {
        return assert_eq!(ucp_rkey_ptr(pair.key, pair.at(8), &mut pointer), UCS_ERR_UNREACHABLE);
    }
    made(|out| ucp_rkey_ptr(pair.key, pair.at(8), out)).cast::<u64>().write_volatile(7);
    assert_eq!(pair.memory.word(8), 7);
    for outside in [pair.at(0) - 1, pair.at(65)] {
        assert_eq!(ucp_rkey_ptr(pair.key, outside, &mut pointer), UCS_ERR_INVALID_ADDR);
    }
}

unsafe fn protection_limits_what_a_key_allows(path: Path) {
    let (pair, mut heap) = (Pair::new(path, 8), 0_u64);
    let (read, write) = (UCP_MEM_MAP_PROT_REMOTE_READ, UCP_MEM_MAP_PROT_REMOTE_WRITE);
    for prot in [0, read, write, read | write] {
        let mut params = match path {
            Path::Mapped => mapping(null_mut(), 8, UCP_MEM_MAP_ALLOCATE),
            _ => mapping(room_of(&mut heap), 8, 0),
        };
        params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
        params.prot = prot;
        let memory = Memory::map(&pair.target, &params);
        let (key, at, mut word) = (Key::new(pair.ep, &memory.packed_key()), memory.at(0), 0_u64);
        let statuses = [
            pair.wait(ucp_get_nbx(pair.ep, room_of(&mut word), 8, at, key.0, PLAIN)),
            pair.wait(ucp_put_nbx(pair.ep, bytes_of(&word), 8, at, key.0, PLAIN)),
            ucp_atomic_add64(pair.ep, 1, at, key.0),
        ];
        let expect = |needed| if prot & needed == needed { UCS_OK } else { UCS_ERR_REJECTED };
        assert_eq!(statuses, [read, write, read | write].map(expect), "prot {prot:#x}");
        pair.flush();
    }
}

unsafe fn keys_and_addresses_need_no_alignment_and_check_themselves(path: Path) {
    let pair = Pair::new(path, 8);
    let (address, key) = (pair.target.address(), pair.memory.packed_key());
    // A damaged length may reach this far.
    let shifted = |bytes: &[u8]| [&[0], bytes, &[0; 1 << 16]].concat();
    let ep = pair.origin.connect(&shifted(&address)[1..]);
    let unpacked = Key::new(ep, &shifted(&key)[1..]);
    ok(pair.wait(ucp_put_nbx(ep, bytes_of(&7_u64), 8, pair.at(0), unpacked.0, PLAIN)));
    ok(pair.wait(ucp_ep_close_nbx(ep, PLAIN)));
    assert_eq!(pair.memory.word(0), 7);

    let mut handle = null_mut();
    let damaged = |bytes: &[u8], index: usize| {
        let mut bytes = shifted(bytes).split_off(1);
        bytes[index] ^= 0x10;
        bytes
    };
    for bytes in (0..key.len()).map(|index| damaged(&key, index)).chain([address.clone()]) {
        assert!(ucp_ep_rkey_unpack(pair.ep, bytes.as_ptr(), &mut handle) < UCS_OK);
    }
    for bytes in (0..address.len()).map(|index| damaged(&address, index)).chain([key]) {
        assert!(ucp_ep_create(pair.origin.worker, &to(&bytes), &mut handle) < UCS_OK);
    }
    assert!(handle.is_null());
}

unsafe fn a_stale_key_fails_the_flush_and_writes_nothing(path: Path) {
    let (pair, mut word) = (Pair::new(path, 8), 0_u64);
    let memory = Memory::map(&pair.target, &mapping(room_of(&mut word), 8, 0));
    let (key, at) = (Key::new(pair.ep, &memory.packed_key()), memory.at(0));
    drop(memory);
    ok(ucp_put_nbi(pair.ep, bytes_of(&7_u64), 8, at, key.0));
    assert_eq!(pair.wait(ucp_ep_flush_nbx(pair.ep, PLAIN)), UCS_ERR_INVALID_ADDR);
    assert_eq!(pair.wait(ucp_worker_flush_nbx(pair.origin.worker, PLAIN)), UCS_ERR_INVALID_ADDR);
    assert_eq!((&raw const word).read_volatile(), 0);
}
