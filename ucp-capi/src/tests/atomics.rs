//! Atomics.

use std::thread;

use super::fixture::*;

tests! {
    once: [spinning_on_its_own_memory_still_serves_peers],
    every: [
        every_opcode_and_width_follows_the_headers_table,
        the_blocking_forms_return_the_old_value,
        an_atomic_that_fetches_nothing_copies_its_operand_and_needs_no_request,
        odd_sizes_addresses_and_opcodes_are_refused,
    ],
}

const BEFORE: u64 = 0x1234_5678_f0f0_ff00;
const OPERAND: u64 = 0x0f0f_0f0f_3c3c_3c3c;
const NEW: u64 = 0x7777_6666_5555_4444;

unsafe fn every_opcode_and_width_follows_the_headers_table(path: Path) {
    let pair = Pair::new(path, 8);
    let (ep, key, at) = (pair.ep, pair.key, pair.at(0));
    let cases = [
        (UCP_ATOMIC_OP_ADD, Some(UCP_ATOMIC_POST_OP_ADD), OPERAND, BEFORE + OPERAND),
        (UCP_ATOMIC_OP_AND, Some(UCP_ATOMIC_POST_OP_AND), OPERAND, BEFORE & OPERAND),
        (UCP_ATOMIC_OP_OR, Some(UCP_ATOMIC_POST_OP_OR), OPERAND, BEFORE | OPERAND),
        (UCP_ATOMIC_OP_XOR, Some(UCP_ATOMIC_POST_OP_XOR), OPERAND, BEFORE ^ OPERAND),
        (UCP_ATOMIC_OP_SWAP, None, OPERAND, OPERAND),
        (UCP_ATOMIC_OP_CSWAP, None, BEFORE, NEW),
        (UCP_ATOMIC_OP_CSWAP, None, OPERAND, BEFORE),
    ];
    for (size, mask) in [(4, u32::MAX.into()), (8, u64::MAX)] {
        let merge = |new: u64, old: u64| new & mask | old & !mask;
        for (opcode, post_opcode, operand, after) in cases {
            for form in 0..if post_opcode.is_some() { 4 } else { 2 } {
                pair.memory.write(0, &BEFORE.to_ne_bytes());
                let mut result = NEW;
                let into = room_of(&mut result);
                let nbx =
                    |param| ucp_atomic_op_nbx(ep, opcode, bytes_of(&operand), 1, at, key, &param);
                ok(match form {
                    0 => pair.wait(nbx(fetching(size, into))),
                    1 => pair
                        .wait(ucp_atomic_fetch_nb(ep, opcode, operand, into, size, at, key, None)),
                    2 => status_of(nbx(typed(contiguous(size)))),
                    _ => ucp_atomic_post(ep, post_opcode.unwrap(), operand, size, at, key),
                });
                let case = format!("opcode {opcode} of {size} bytes in form {form}");
                assert_eq!(result, if form < 2 { merge(BEFORE, NEW) } else { NEW }, "{case}");
                pair.flush();
                assert_eq!(pair.memory.word(0), merge(after, BEFORE), "{case}");
            }
        }
    }
}

unsafe fn the_blocking_forms_return_the_old_value(path: Path) {
    let pair = Pair::unconnected(path, 16);
    let (ep, key, wide, narrow) = (pair.ep, pair.key, pair.at(0), pair.at(12));
    pair.served(|| {
        ok(ucp_atomic_add64(ep, 1 << 40, wide, key));
        assert_eq!(made(|out| ucp_atomic_fadd64(ep, 2, wide, key, out)), 1 << 40);
        assert_eq!(made(|out| ucp_atomic_swap64(ep, 7, wide, key, out)), (1 << 40) + 2);
        assert_eq!(made(|out| ucp_atomic_cswap64(ep, 6, 8, wide, key, out)), 7);
        assert_eq!(made(|out| ucp_atomic_cswap64(ep, 7, 9, wide, key, out)), 7);
        ok(ucp_atomic_add32(ep, u32::MAX, narrow, key));
        assert_eq!(made(|out| ucp_atomic_fadd32(ep, 2, narrow, key, out)), u32::MAX);
        assert_eq!(made(|out| ucp_atomic_swap32(ep, 7, narrow, key, out)), 1);
        assert_eq!(made(|out| ucp_atomic_cswap32(ep, 6, 8, narrow, key, out)), 7);
        assert_eq!(made(|out| ucp_atomic_cswap32(ep, 7, 9, narrow, key, out)), 7);
    });
    assert_eq!([pair.memory.word(0), pair.memory.word(8)], [9, 9 << 32]);
}

/// OpenSHMEM passes an operand on its stack, and never frees a request. These queue behind a put.
unsafe fn an_atomic_that_fetches_nothing_copies_its_operand_and_needs_no_request(path: Path) {
    let pair = Pair::unconnected(path, HUGE + 8);
    let data = pattern(HUGE, 0);
    assert!(ucp_put_nbi(pair.ep, data.as_ptr(), HUGE, pair.at(8), pair.key) >= UCS_OK);
    let add = |operand: u64, bits| {
        let param =
            RequestParam { datatype: contiguous(8), ..noted(UCP_OP_ATTR_FIELD_DATATYPE | bits) };
        let operand = bytes_of(&operand);
        ucp_atomic_op_nbx(pair.ep, UCP_ATOMIC_OP_ADD, operand, 1, pair.at(0), pair.key, &param)
    };
    (1..1000).for_each(|operand| assert!(add(operand, 0).is_null()));
    let request = add(1000, UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
    ok(pair.wait(request));
    pair.flush();
    assert_eq!((pair.memory.word(0), heard()), (500_500, vec![(request, UCS_OK, USER_DATA)]));
}

unsafe fn odd_sizes_addresses_and_opcodes_are_refused(path: Path) {
    let pair = Pair::new(path, 32);
    let (ep, key, add, mut result) = (pair.ep, pair.key, UCP_ATOMIC_OP_ADD, 0_u64);
    let into = room_of(&mut result);
    let nbx = |opcode, count, at, param| {
        status_of(ucp_atomic_op_nbx(ep, opcode, bytes_of(&OPERAND), count, at, key, &param))
    };
    for (size, offset) in [(0, 0), (1, 0), (2, 0), (16, 0), (8, 4), (8, 1), (4, 2)] {
        let at = pair.at(offset);
        let statuses = [
            ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 1, size, at, key),
            status_of(ucp_atomic_fetch_nb(ep, add, 1, into, size, at, key, None)),
            nbx(add, 1, at, typed(contiguous(size))),
            nbx(add, 1, at, fetching(size, into)),
        ];
        assert_eq!(statuses, [UCS_ERR_INVALID_PARAM; 4], "{size} bytes at {offset}");
    }
    let statuses = [
        nbx(add, 2, pair.at(0), typed(contiguous(8))),
        nbx(add, 1, pair.at(0), *PLAIN),
        nbx(UCP_ATOMIC_OP_SWAP, 1, pair.at(0), typed(contiguous(8))),
        nbx(UCP_ATOMIC_OP_CSWAP, 1, pair.at(0), typed(contiguous(8))),
        nbx(99, 1, pair.at(0), fetching(8, into)),
        ucp_atomic_post(ep, 99, 1, 8, pair.at(0), key),
    ];
    assert_eq!(statuses, [UCS_ERR_INVALID_PARAM; 6]);
    pair.flush();
    assert!(pair.memory.has(0, &[0; 32]));
}

/// The target never calls progress, and the flag that it waits for comes behind a get from its heap.
unsafe fn spinning_on_its_own_memory_still_serves_peers() {
    let pair = Shared(Pair::unconnected(Path::Heap, 8));
    let flag = Shared(Memory::new(&pair.0.target, Path::Mapped, 8));
    thread::scope(|scope| {
        scope.spawn(|| {
            let (pair, flag, mut word) = (pair.get(), flag.get(), 0_u64);
            let key = Key::new(pair.ep, &flag.packed_key());
            ok(ucp_get(pair.ep, room_of(&mut word), 8, pair.at(0), pair.key));
            ok(ucp_atomic_add64(pair.ep, 1, flag.at(0), key.0));
            ok(ucp_ep_flush(pair.ep));
        });
        let (target, flag, mut seen) = (&pair.0.target, &flag.0, 0_u64);
        let own = target.connect(&target.address());
        let key = Key::new(own, &flag.packed_key());
        while seen == 0 {
            let (zero, param) = (bytes_of(&0_u64), fetching(8, room_of(&mut seen)));
            let add = UCP_ATOMIC_OP_ADD;
            ok(status_of(ucp_atomic_op_nbx(own, add, zero, 1, flag.at(0), key.0, &param)));
        }
    });
}
