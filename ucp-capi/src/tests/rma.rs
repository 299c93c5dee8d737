//! Put, get, flush and order.

use super::fixture::*;

tests! {
    every: [
        every_form_of_put_and_get_moves_its_bytes,
        a_contiguous_datatype_counts_elements,
        an_iov_gathers_and_scatters,
        a_list_puts_each_element_where_it_says,
        a_strided_list_keeps_its_pattern_or_is_packed,
        nothing_needs_no_key_and_no_buffer,
        a_call_past_the_region_fails_and_changes_nothing,
        a_get_a_put_and_an_unlock_run_in_program_order,
        an_atomic_ends_after_an_earlier_get_has_delivered,
        a_forced_completion_ends_or_changes_nothing,
    ],
    served: [
        every_form_of_flush_waits_for_the_target,
        operations_outlive_their_key,
    ],
}

unsafe fn every_form_of_put_and_get_moves_its_bytes(path: Path) {
    let pair = Pair::unconnected(path, 2 << 20);
    let (ep, key, at) = (pair.ep, pair.key, pair.at(3));
    let wait = |pointer| wait(&[pair.origin.worker], pointer);
    let implicitly = |status| if status < UCS_OK { status } else { ucp_ep_flush(ep) };
    let hints = noted(UCP_OP_ATTR_FLAG_FAST_CMPL | UCP_OP_ATTR_FLAG_MULTI_SEND);
    pair.served(|| {
        for len in [1, 8, 100, 9000, (1 << 20) + 1] {
            for form in 0..5 {
                let (mut data, mut back) = (pattern(len, form), vec![0; len]);
                let (from, into) = (data.as_ptr(), back.as_mut_ptr());
                ok(match form {
                    0 => ucp_put(ep, from, len, at, key),
                    1 => implicitly(ucp_put_nbi(ep, from, len, at, key)),
                    2 => wait(ucp_put_nb(ep, from, len, at, key, Some(note))),
                    3 => wait(ucp_put_nbx(ep, from, len, at, key, PLAIN)),
                    _ => wait(ucp_put_nbx(ep, from, len, at, key, &hints)),
                });
                // The put has ended, so its buffer is free.
                data.fill(0);
                ok(ucp_worker_flush(pair.origin.worker));
                assert!(pair.memory.has(3, &pattern(len, form)), "put {form} of {len} bytes");
                ok(match form {
                    0 => ucp_get(ep, into, len, at, key),
                    1 => implicitly(ucp_get_nbi(ep, into, len, at, key)),
                    2 => wait(ucp_get_nb(ep, into, len, at, key, Some(note))),
                    3 => wait(ucp_get_nbx(ep, into, len, at, key, PLAIN)),
                    _ => wait(ucp_get_nbx(ep, into, len, at, key, &hints)),
                });
                assert!(back == pattern(len, form), "get {form} of {len} bytes");
            }
        }
    });
    assert!(pair.memory.has(0, &[0; 3]) && pair.memory.has((1 << 20) + 4, &[0; 64]));
}

unsafe fn a_contiguous_datatype_counts_elements(path: Path) {
    let pair = Pair::new(path, 64);
    let (data, mut back, param) = (pattern(64, 0), [0; 64], typed(contiguous(4)));
    ok(pair.wait(ucp_put_nbx(pair.ep, data.as_ptr(), 8, pair.at(0), pair.key, &param)));
    ok(pair.wait(ucp_get_nbx(pair.ep, back.as_mut_ptr(), 16, pair.at(0), pair.key, &param)));
    assert_eq!(back[..], [&data[..32], &[0; 32]].concat());
}

unsafe fn an_iov_gathers_and_scatters(path: Path) {
    const LEN: usize = 300_000;
    let pair = Pair::unconnected(path, LEN);
    // Out of order, and with an empty piece.
    let pieces = |bytes: *mut u8| {
        [(10, LEN - 10), (0, 0), (0, 10)]
            .map(|(offset, length)| Iov { buffer: bytes.add(offset), length })
    };
    let (mut data, mut back, iov) = (pattern(LEN, 0), vec![0; LEN], typed(UCP_DATATYPE_IOV));
    let (from, into) = (pieces(data.as_mut_ptr()), pieces(back.as_mut_ptr()));
    ok(pair.wait(ucp_put_nbx(pair.ep, bytes_of(&from), 3, pair.at(0), pair.key, &iov)));
    pair.flush();
    assert!(pair.memory.has(0, &data[10..]) && pair.memory.has(LEN - 10, &data[..10]));
    let into = bytes_of(&into).cast_mut();
    ok(pair.wait(ucp_get_nbx(pair.ep, into, 3, pair.at(0), pair.key, &iov)));
    assert!(back == data);

    // Only the last piece is out of range, and none is written.
    let past = ucp_put_nbx(pair.ep, bytes_of(&from), 3, pair.at(1), pair.key, &iov);
    assert_eq!(status_of(past), UCS_ERR_OUT_OF_RANGE);
    pair.flush();
    assert!(pair.memory.has(0, &data[10..]));
}

unsafe fn a_strided_list_keeps_its_pattern_or_is_packed(path: Path) {
    let (pair, mut bytes) = (Pair::new(path, 16), *b"ab.cd.ef");
    let buffer = bytes.as_mut_ptr();
    let local = c!(LocalSgl {
        field_mask: UCP_DT_LOCAL_SGL_FIELD_BUFFERS
            | UCP_DT_LOCAL_SGL_FIELD_LENGTHS
            | UCP_DT_LOCAL_SGL_FIELD_COUNTS
            | UCP_DT_LOCAL_SGL_FIELD_STRIDES,
        buffers: &buffer,
        lengths: &2,
        counts: &3,
        strides: &3,
    });
    let run = |is_put: bool, offset, remote_len| {
        let (addresses, lengths, keys) = ([pair.at(offset)], [remote_len], [pair.key]);
        let (remote, local) = (remote_list(&addresses, &lengths, &keys), bytes_of(&local));
        let param = listed(&remote, 1);
        pair.wait(match is_put {
            true => ucp_put_nbx(pair.ep, local, 1, u64::MAX, null_mut(), &param),
            false => ucp_get_nbx(pair.ep, local.cast_mut(), 1, u64::MAX, null_mut(), &param),
        })
    };
    assert_eq!([run(true, 0, 4), run(true, 9, 2)], [UCS_ERR_INVALID_PARAM, UCS_ERR_OUT_OF_RANGE]);
    assert_eq!([run(true, 0, 2), run(true, 9, 6)], [UCS_OK; 2]);
    pair.flush();
    assert!(pair.memory.has(0, b"ab\0cd\0ef\0abcdef\0"));
    ok(run(false, 10, 6));
    assert_eq!(&bytes, b"bc.de.f\0");
}

unsafe fn a_list_puts_each_element_where_it_says(path: Path) {
    let pair = Pair::new(path, 64);
    let other = Memory::new(&pair.target, Path::Heap, 64);
    let other_key = Key::new(pair.ep, &other.packed_key());
    let (buffers, lengths) = ([&b"first"[..], b"second"].map(|it| it.as_ptr().cast_mut()), [5, 6]);
    let (addresses, keys) = ([pair.at(7), other.at(9)], [pair.key, other_key.0]);
    let local = c!(LocalSgl {
        field_mask: UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS,
        buffers: buffers.as_ptr(),
        lengths: lengths.as_ptr(),
    });
    let remote = remote_list(&addresses, &lengths, &keys);
    let param = listed(&remote, 2);
    let put = |count| ucp_put_nbx(pair.ep, bytes_of(&local), count, u64::MAX, null_mut(), &param);
    assert_eq!(status_of(put(1)), UCS_ERR_INVALID_PARAM);
    ok(pair.wait(put(2)));
    pair.flush();
    assert!(pair.memory.has(6, b"\0first\0") && other.has(8, b"\0second\0"));
}

unsafe fn nothing_needs_no_key_and_no_buffer(path: Path) {
    let pair = Pair::unconnected(path, 8);
    ok(ucp_put_nbi(pair.ep, null(), 0, 0, null_mut()));
    ok(ucp_get(pair.ep, null_mut(), 0, 0, null_mut()));
    ok(status_of(ucp_put_nbx(pair.ep, null(), 0, 0, null_mut(), PLAIN)));
    ok(status_of(ucp_get_nb(pair.ep, null_mut(), 0, 0, null_mut(), Some(note))));
    ok(status_of(ucp_put_nbx(pair.ep, null(), 0, 0, null_mut(), &typed(UCP_DATATYPE_IOV))));
    pair.flush();
    assert_eq!(heard(), []);
}

unsafe fn a_call_past_the_region_fails_and_changes_nothing(path: Path) {
    let pair = Pair::new(path, 64);
    let (ep, key, mut word) = (pair.ep, pair.key, u64::MAX);
    for at in [pair.at(0) - 8, pair.at(64), pair.at(1 << 40), 0, u64::MAX - 7] {
        let statuses = [
            ucp_put(ep, bytes_of(&word), 8, at, key),
            ucp_get_nbi(ep, room_of(&mut word), 8, at, key),
            status_of(ucp_put_nbx(ep, bytes_of(&word), 8, at, key, PLAIN)),
            status_of(ucp_get_nbx(ep, room_of(&mut word), 8, at, key, PLAIN)),
            ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 1, 8, at, key),
        ];
        assert_eq!(statuses, [UCS_ERR_OUT_OF_RANGE; 5], "at {at:#x}");
    }
    assert_eq!(ucp_put_nbi(ep, bytes_of(&word), 8, pair.at(57), key), UCS_ERR_OUT_OF_RANGE);
    let overflow =
        ucp_put_nbx(ep, bytes_of(&word), 1 << 62, pair.at(0), key, &typed(contiguous(8)));
    assert_eq!(status_of(overflow), UCS_ERR_INVALID_PARAM);
    pair.flush();
    assert!(pair.memory.has(0, &[0; 64]) && word == u64::MAX);
}

/// As Open MPI 4.1 ends an accumulate. The lock is on the mapped route wherever there is one.
unsafe fn a_get_a_put_and_an_unlock_run_in_program_order(path: Path) {
    const LEN: usize = 1 << 20;
    let pair = Pair::new(path, LEN);
    let lock = Memory::new(&pair.target, Path::Mapped, 8);
    let lock_key = Key::new(pair.ep, &lock.packed_key());
    let (old, new, mut back) = (pattern(LEN, 1), pattern(LEN, 2), vec![0; LEN]);
    pair.memory.write(0, &old);
    assert!(ucp_get_nbi(pair.ep, back.as_mut_ptr(), LEN, pair.at(0), pair.key) >= UCS_OK);
    assert!(ucp_put_nbi(pair.ep, new.as_ptr(), LEN, pair.at(0), pair.key) >= UCS_OK);
    ok(ucp_atomic_post(pair.ep, UCP_ATOMIC_POST_OP_ADD, 1, 8, lock.at(0), lock_key.0));
    pair.until(|| lock.word(0) == 1);
    assert!(pair.memory.has(0, &new));
    pair.flush();
    assert!(back == old);
}

/// As Open MPI completes `MPI_Rget`.
unsafe fn an_atomic_ends_after_an_earlier_get_has_delivered(path: Path) {
    const LEN: usize = 4 << 20;
    let pair = Pair::new(path, LEN);
    let state = Memory::new(&pair.target, Path::Mapped, 8);
    let key = Key::new(pair.ep, &state.packed_key());
    let (data, mut back, mut old) = (pattern(LEN, 0), vec![0; LEN], 1_u64);
    pair.memory.write(0, &data);
    assert!(ucp_get_nbi(pair.ep, back.as_mut_ptr(), LEN, pair.at(0), pair.key) >= UCS_OK);
    ok(ucp_worker_fence(pair.origin.worker));
    let (add, into) = (UCP_ATOMIC_FETCH_OP_FADD, room_of(&mut old));
    ok(pair.wait(ucp_atomic_fetch_nb(pair.ep, add, 0, into, 8, state.at(0), key.0, None)));
    assert!(back == data && old == 0);
}

unsafe fn a_forced_completion_ends_or_changes_nothing(path: Path) {
    let pair = Pair::new(path, HUGE);
    let (ep, key, forced) = (pair.ep, pair.key, noted(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL));
    let (data, mut word) = (pattern(HUGE, 0), 0_u64);
    ok(status_of(ucp_put_nbx(ep, data.as_ptr(), 8, pair.at(0), key, &forced)));
    let statuses = [
        ucp_get_nbx(ep, room_of(&mut word), 8, pair.at(0), key, &forced),
        ucp_put_nbx(ep, data.as_ptr(), HUGE, pair.at(0), key, &forced),
        ucp_ep_flush_nbx(ep, &forced),
    ];
    pair.flush();
    if path == Path::Mapped {
        assert_eq!(statuses.map(status_of), [UCS_OK; 3]);
        assert!(pair.memory.has(0, &data) && word == pair.memory.word(0));
    } else {
        assert_eq!(statuses.map(status_of), [UCS_ERR_NO_RESOURCE; 3]);
        assert!(pair.memory.has(0, &data[..8]) && pair.memory.word(8) == 0 && word == 0);
    }
    assert_eq!(heard(), []);
}

unsafe fn every_form_of_flush_waits_for_the_target(path: Path) {
    let pair = Pair::new(path, 8);
    let (ep, worker) = (pair.ep, pair.origin.worker);
    for form in 1..=4_u64 {
        let flush = || match form {
            1 => ucp_ep_flush_nb(ep, 0, Some(note)),
            2 => ucp_ep_flush_nbx(ep, &noted(0)),
            3 => ucp_worker_flush_nb(worker, 0, Some(note)),
            _ => ucp_worker_flush_nbx(worker, &noted(0)),
        };
        ok(ucp_put(ep, bytes_of(&form), 8, pair.at(0), pair.key));
        let request = flush();
        for _ in 0..100 {
            ucp_worker_progress(worker);
        }
        ok(pair.wait(pending(request)));
        assert_eq!(pair.memory.word(0), form);
        assert!(matches!(heard()[..], [(heard, UCS_OK, _)] if heard == request));
        ok(status_of(flush()));
    }
}

unsafe fn operations_outlive_their_key(path: Path) {
    let pair = Pair::unconnected(path, HUGE);
    let (data, mut word) = (pattern(HUGE, 0), 0_u64);
    let key = Key::new(pair.ep, &pair.memory.packed_key());
    assert_eq!(ucp_put_nbi(pair.ep, data.as_ptr(), HUGE, pair.at(0), key.0), UCS_INPROGRESS);
    assert_eq!(ucp_get_nbi(pair.ep, room_of(&mut word), 8, pair.at(8), key.0), UCS_INPROGRESS);
    drop(key);
    pair.flush();
    assert!(pair.memory.has(0, &data) && word == pair.memory.word(8));
}
