//! Bad input gets a clear error, changes no memory, and leaves other endpoints working.

use rucx::{AtomicOp, Endpoint, ErrorKind, RemoteKey, Rights, Signal};

use crate::support::{PATIENCE, Pair, Path, kind, on_paths, pattern};

on_paths! {
    every: [
        an_access_past_the_region_is_refused_at_once,
        an_access_without_its_right_is_refused_at_once,
        a_misaligned_word_is_refused_at_once,
        a_bad_signal_stops_its_data_too,
        a_call_over_a_stated_limit_is_refused_at_once,
        another_contexts_key_is_refused_at_once,
        a_damaged_key_or_address_is_refused,
        an_access_after_unregistering_fails_and_reaches_no_later_region,
        a_key_that_claims_more_than_its_region_grants_is_stopped,
    ],
    remote: [unregistering_stops_a_stream_of_puts],
    served: [the_target_runs_nothing_behind_a_refused_operation],
}

/// The outcome of each form of put, get and atomic on 8 bytes, in that order.
fn every_form(endpoint: &Endpoint, key: &RemoteKey, at: usize) -> [Vec<rucx::Result<()>>; 3] {
    let (swap, wait) = (AtomicOp::Swap(0u64), |transfer: rucx::Transfer| transfer.wait(PATIENCE));
    let puts = vec![
        endpoint.put(&[0; 8], key, at, PATIENCE),
        endpoint.try_put(&[0; 8], key, at).map_err(Into::into),
        endpoint.start_put(vec![0; 8], key, at).and_then(wait).map(drop).map_err(Into::into),
    ];
    let gets = vec![
        endpoint.get(&mut [0; 8], key, at, PATIENCE),
        endpoint.start_get(vec![0; 8], key, at).and_then(wait).map(drop).map_err(Into::into),
    ];
    let atomics = vec![
        endpoint.atomic(swap, key, at, PATIENCE),
        endpoint.try_atomic(swap, key, at).map_err(Into::into),
        endpoint.start_atomic(swap, key, at).map(drop),
        endpoint.fetch(swap, key, at, PATIENCE).map(drop),
        endpoint.start_fetch(swap, key, at).map(drop),
    ];
    [puts, gets, atomics]
}

/// Runs `misuse` on an endpoint that is new and on one that is connected, which check in different
/// places, and sees that nothing came of it.
fn check_harmless(path: Path, misuse: impl Fn(&Pair)) {
    for pair in [Pair::new(path, 64), Pair::connected(path, 64)] {
        pair.target.write(&pair.area, 0, &pattern(1, 64));
        misuse(&pair);
        pair.worker.flush(PATIENCE).unwrap();
        pair.assert_holds(0, &pattern(1, 64));
        pair.assert_works();
    }
}

fn an_access_past_the_region_is_refused_at_once(path: Path) {
    check_harmless(path, |pair| {
        for offset in [57, 64, 1 << 40, usize::MAX - 7, usize::MAX] {
            for result in every_form(&pair.endpoint, &pair.area.key, offset).concat() {
                let error = result.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::OutOfBounds);
                assert!(error.to_string().contains(&offset.to_string()), "{error}");
            }
        }
        assert_eq!(kind(pair.endpoint.try_put(&[], &pair.area.key, 65)), ErrorKind::OutOfBounds);
    });
}

fn an_access_without_its_right_is_refused_at_once(path: Path) {
    let rights = [Rights::WRITE, Rights::READ, Rights::ATOMIC];
    check_harmless(path, |pair| {
        for granted in rights.into_iter().chain([Rights::NONE]) {
            let area = pair.target.area(&pair.context, 8, granted);
            pair.target.write(&area, 0, &[7; 8]);
            for (needed, results) in
                rights.into_iter().zip(every_form(&pair.endpoint, &area.key, 0))
            {
                let expected = (needed != granted).then_some(ErrorKind::PermissionDenied);
                for result in results {
                    assert_eq!(result.err().map(|error| error.kind()), expected, "{granted:?}");
                }
            }
            pair.flush();
            let is_writable = granted == Rights::WRITE || granted == Rights::ATOMIC;
            assert_eq!(pair.target.read(&area, 0, 8), [if is_writable { 0 } else { 7 }; 8]);
        }
    });
}

fn a_misaligned_word_is_refused_at_once(path: Path) {
    check_harmless(path, |Pair { endpoint, area, .. }| {
        assert_eq!(
            kind(endpoint.try_atomic(AtomicOp::Add(1u64), &area.key, 4)),
            ErrorKind::Misaligned
        );
        assert_eq!(
            kind(endpoint.start_fetch(AtomicOp::Add(1u32), &area.key, 2)),
            ErrorKind::Misaligned
        );
    });
}

fn a_bad_signal_stops_its_data_too(path: Path) {
    check_harmless(path, |Pair { endpoint, area, .. }| {
        let put = |signal| kind(endpoint.put_signal(&[0; 8], &area.key, 0, signal, PATIENCE));
        assert_eq!(put(Signal::set(1, &area.key, 64)), ErrorKind::OutOfBounds);
        assert_eq!(put(Signal::set(1, &area.key, 12)), ErrorKind::Misaligned);
        assert_eq!(put(Signal::add(1, &area.key, 12)), ErrorKind::Misaligned);
    });
}

fn a_call_over_a_stated_limit_is_refused_at_once(path: Path) {
    check_harmless(path, |Pair { endpoint, area, context, .. }| {
        let (data, header) = ([0; Endpoint::MAX_TRY_LEN + 1], [0; Endpoint::MAX_HEADER_LEN + 1]);
        assert_eq!(kind(endpoint.try_put(&data, &area.key, 0)), ErrorKind::LimitExceeded);
        assert_eq!(kind(endpoint.try_send(1, &[], &data)), ErrorKind::LimitExceeded);
        assert_eq!(kind(endpoint.send(1, &header, &[], PATIENCE)), ErrorKind::LimitExceeded);
        for len in [1 << 50, usize::MAX] {
            let refusal = kind(context.allocate(len, Rights::ALL));
            assert!(matches!(refusal, ErrorKind::OutOfResources | ErrorKind::LimitExceeded));
        }
        assert_eq!(kind(context.buffer(usize::MAX)), ErrorKind::OutOfResources);
    });
}

fn another_contexts_key_is_refused_at_once(path: Path) {
    check_harmless(path, |pair| {
        let region = path.region(&path.context(), 64, Rights::ALL);
        let key = pair.context.unpack_key(region.key()).unwrap();
        for result in every_form(&pair.endpoint, &key, 0).concat() {
            assert_eq!(kind(result), ErrorKind::InvalidInput);
        }
    });
}

fn a_damaged_key_or_address_is_refused(path: Path) {
    const VERSION_BYTE: usize = 4;
    fn check(packed: &[u8], other: &[u8], unpack: impl Fn(&[u8]) -> ErrorKind) {
        assert_eq!(rucx::packed_len(&packed[..rucx::PACKED_PREFIX]), Ok(packed.len()));
        for at in 0..packed.len() {
            assert_eq!(unpack(&packed[..at]), ErrorKind::Malformed);
            let mut damaged = packed.to_vec();
            damaged[at] ^= 1 << (at % 8);
            let expected =
                if at == VERSION_BYTE { ErrorKind::VersionMismatch } else { ErrorKind::Malformed };
            assert_eq!(unpack(&damaged), expected);
        }
        assert_eq!(unpack(&[packed, &[0]].concat()), ErrorKind::Malformed);
        assert_eq!(unpack(other), ErrorKind::Malformed);
    }
    check_harmless(path, |pair| {
        check(&pair.area.packed, &pair.address, |key| kind(pair.context.unpack_key(key)));
        check(&pair.address, &pair.area.packed, |address| kind(pair.worker.connect(address)));
    });
}

/// Tries a put, a get and an atomic, each on an endpoint of its own, and returns how they failed.
fn failures(pair: &Pair, key: &RemoteKey, at: usize) -> [ErrorKind; 3] {
    type Attempt<'a> = &'a dyn Fn(&Endpoint) -> rucx::Result<()>;
    let attempts: [Attempt<'_>; 3] = [
        &|endpoint| endpoint.put(&[1; 8], key, at, PATIENCE),
        &|endpoint| endpoint.get(&mut [0; 8], key, at, PATIENCE),
        &|endpoint| endpoint.atomic(AtomicOp::Add(1u64), key, at, PATIENCE),
    ];
    attempts.map(|attempt| {
        let endpoint = pair.connect();
        kind(attempt(&endpoint).and_then(|()| endpoint.flush(PATIENCE)))
    })
}

/// A device says only that it refused, not why.
fn assert_refused_as(path: Path, failures: [ErrorKind; 3], expected: ErrorKind) {
    for failure in failures {
        let by_device =
            path == Path::Rc && matches!(failure, ErrorKind::PermissionDenied | ErrorKind::Revoked);
        assert!(failure == expected || by_device, "{failures:?}");
    }
}

fn an_access_after_unregistering_fails_and_reaches_no_later_region(path: Path) {
    let pair = Pair::connected(path, 8);
    let gone = pair.target.area(&pair.context, 4096, Rights::ALL);
    pair.target.unregister(&gone);
    let later = pair.target.area(&pair.context, 4096, Rights::ALL);
    for key in [&gone.key, &pair.context.unpack_key(&gone.packed).unwrap()] {
        assert_refused_as(path, failures(&pair, key, 0), ErrorKind::Revoked);
    }
    assert!(pair.target.read(&later, 0, 4096) == [0; 4096]);
    pair.assert_works();
}

/// The key with some bytes replaced, and its checksum made right again.
fn altered(key: &[u8], at: usize, bytes: &[u8]) -> Vec<u8> {
    let mut body = key[..key.len() - 4].to_vec();
    body[at..][..bytes.len()].copy_from_slice(bytes);
    [&body[..], &crc32fast::hash(&body).to_le_bytes()].concat()
}

fn a_key_that_claims_more_than_its_region_grants_is_stopped(path: Path) {
    const LEN_AT: usize = 32;
    const RIGHTS_AT: usize = 40;
    let pair = Pair::connected(path, 64);
    let closed = pair.target.area(&pair.context, 64, Rights::NONE);
    let claims = [
        (altered(&pair.area.packed, LEN_AT, &72u64.to_le_bytes()), 64, ErrorKind::OutOfBounds),
        (altered(&closed.packed, RIGHTS_AT, &[Rights::ALL.bits()]), 0, ErrorKind::PermissionDenied),
    ];
    for (packed, offset, expected) in claims {
        match pair.context.unpack_key(&packed) {
            Ok(key) => assert_refused_as(path, failures(&pair, &key, offset), expected),
            Err(error) => assert!(path.is_mapped() || path == Path::Rc, "{error}"),
        }
    }
    assert_eq!(pair.target.read(&closed, 0, 64), [0; 64]);
    pair.assert_works();
}

fn unregistering_stops_a_stream_of_puts(path: Path) {
    const LEN: usize = 200_000;
    let pair = Pair::connected(path, LEN);
    let unregistering = pair.target.begin((), |host, ()| {
        host.worker().wait_until(PATIENCE, || host.region(0).load::<u8>(0).unwrap() > 2).unwrap();
        let kept = host.regions[0].take().unwrap().unregister().unwrap_or_default();
        let (before, later) = (kept.clone(), host.path.region(&host.context, LEN, Rights::ALL));
        host.worker().wait_until(crate::MOMENT, || false).unwrap_err();
        assert!(kept == before && later.load::<[u8; LEN]>(0).unwrap() == [0; LEN]);
    });
    let deadline = std::time::Instant::now() + PATIENCE;
    let put =
        |round: usize| pair.endpoint.put(&[round.min(250) as u8; LEN], &pair.area.key, 0, deadline);
    let rounds = (1..).take_while(|_| std::time::Instant::now() < deadline);
    let error = rounds.map(put).find_map(Result::err).unwrap();
    assert_refused_as(path, [error.kind(); 3], ErrorKind::Revoked);
    unregistering.end();
}

fn the_target_runs_nothing_behind_a_refused_operation(path: Path) {
    let pair = Pair::connected(path, 2 * 8);
    let gone = pair.target.area(&pair.context, 8, Rights::ALL);
    pair.target.unregister(&gone);
    pair.target.set_serving(false);
    pair.put(0, &[1; 8]);
    let mut earlier = pair.endpoint.start_flush(rucx::FlushMode::Remote).unwrap();
    pair.endpoint.try_put(&[1], &gone.key, 0).unwrap();
    pair.put(8, &[1; 8]);
    pair.target.set_serving(true);
    assert_eq!(kind(pair.endpoint.flush(PATIENCE)), ErrorKind::Revoked);
    assert_eq!(earlier.test(), Some(Ok(())));
    pair.assert_holds(0, &[[1; 8], [0; 8]].concat());
}
