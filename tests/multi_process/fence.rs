//! Fences, program order and signals keep operations in order, across paths too.
#![expect(unsafe_code, reason = "tests the raw calls")]

use rucx::{AtomicOp, ErrorKind, Order, Rights, Signal};

use crate::{
    MOMENT,
    support::{Area, Host, PATIENCE, Pair, Path, kind, on_paths, pattern},
};

on_paths! {
    every: [
        a_fence_with_nothing_before_it_does_nothing,
        a_get_before_a_fence_has_all_the_old_bytes,
        a_get_behind_a_fence_has_all_the_new_bytes,
        program_order_runs_random_operations_as_written,
        a_signal_follows_its_data_in_every_form,
        a_signal_never_appears_when_its_put_is_refused,
    ],
    remote: [
        a_flag_behind_a_fence_implies_the_data,
        a_flag_behind_a_worker_fence_implies_the_data,
        a_signal_implies_the_data,
    ],
}

/// A region that is reached by the other way of the same transport, where there are two.
fn other_kind(pair: &Pair, len: usize) -> Area {
    let made = pair.target.run(len, |host, len| {
        let kind = if host.path.is_mapped() { Path::Heap } else { Path::Mapped };
        host.keep(kind.region(&host.context, len, Rights::ALL))
    });
    Area::new(&pair.context, made)
}

fn a_fence_with_nothing_before_it_does_nothing(path: Path) {
    let pair = Pair::new(path, 8);
    let lanes = pair.endpoint.lanes().unwrap();
    pair.endpoint.fence();
    pair.worker.fence();
    assert_eq!(pair.endpoint.lanes().unwrap(), lanes);
    pair.assert_works();
}

fn a_get_before_a_fence_has_all_the_old_bytes(path: Path) {
    let pair = Pair::new(path, path.scale(8 << 20));
    for len in [8, 64, 65, 100_000, pair.area.key.len()] {
        pair.target.write(&pair.area, 0, &pattern(len, len));
        let get = pair.endpoint.start_get(vec![0; len], &pair.area.key, 0).unwrap();
        pair.endpoint.fence();
        pair.put(len - 8, &[0; 8]);
        assert!(*get.wait(PATIENCE).unwrap() == pattern(len, len), "a get of {len} bytes");
        pair.flush();
    }
}

fn a_get_behind_a_fence_has_all_the_new_bytes(path: Path) {
    let pair = Pair::new(path, path.scale(8 << 20));
    for len in [8, 100_000, pair.area.key.len()] {
        pair.endpoint.start_put(pattern(len, len), &pair.area.key, 0).unwrap();
        pair.endpoint.fence();
        let mut tail = [0; 8];
        pair.endpoint.get(&mut tail, &pair.area.key, len - 8, PATIENCE).unwrap();
        assert_eq!(tail, pattern(len, len)[len - 8..]);
    }
}

fn program_order_runs_random_operations_as_written(path: Path) {
    const LEN: usize = 1 << 17;
    let pair = Pair::new(path, LEN);
    // The same bytes under a second key, which is never mapped, so operations change paths.
    let made = pair.target.run((), |host, ()| {
        let (builder, start) = (host.context.region_builder(Rights::ALL), host.region(0).as_ptr());
        // SAFETY: the bytes are a region's, which is kept until this one has been dropped.
        host.keep(unsafe { builder.register_raw(start, LEN) }.unwrap())
    });
    let alias = Area::new(&pair.context, made);
    let endpoint = pair.worker.connect_ordered(&pair.address, Order::Program).unwrap();
    let (mut random, mut model) = (fastrand::Rng::with_seed(5), vec![0; LEN]);
    let (mut gets, mut fetches) = (Vec::new(), Vec::new());
    for step in 0..path.scale(3000) {
        let key = if random.u8(..4) == 0 { &alias.key } else { &pair.area.key };
        let (offset, longest) =
            (8 * random.usize(..16), [8, 64, 300, LEN - 128][random.usize(..4)]);
        let bytes = &mut model[offset..][..random.usize(8..=longest)];
        match random.u8(..6) {
            0 | 1 => {
                bytes.copy_from_slice(&pattern(step, bytes.len()));
                endpoint.start_put(bytes.to_vec(), key, offset).unwrap();
            }
            2 | 3 => {
                let get = endpoint.start_get(vec![0; bytes.len()], key, offset).unwrap();
                gets.push((step, get, bytes.to_vec()));
            }
            4 => {
                let old = u64::from_ne_bytes(bytes[..8].try_into().unwrap());
                bytes[..8].copy_from_slice(&old.wrapping_add(3).to_ne_bytes());
                let fetch = endpoint.start_fetch(AtomicOp::Add(3u64), key, offset).unwrap();
                fetches.push((step, fetch, old));
            }
            _ if random.u8(..4) == 0 => endpoint.flush_local(PATIENCE).unwrap(),
            _ => _ = pair.worker.progress(),
        }
    }
    endpoint.flush(PATIENCE).unwrap();
    for (step, get, expected) in gets {
        assert!(*get.wait(PATIENCE).unwrap() == expected, "the get of step {step}");
    }
    for (step, mut fetch, expected) in fetches {
        assert_eq!(fetch.wait(PATIENCE), Ok(expected), "the fetch of step {step}");
    }
    pair.assert_holds(0, &model);
    pair.target.unregister(&alias);
}

fn a_signal_follows_its_data_in_every_form(path: Path) {
    let pair = Pair::new(path, 4000);
    let (endpoint, key, flags) = (&pair.endpoint, &pair.area.key, other_kind(&pair, 16));
    let data = pattern(6, 4000);
    let (set, add) = (Signal::set(9, &flags.key, 0), Signal::add(5, &flags.key, 8));
    endpoint.put_signal(&data[..1000], key, 0, set, PATIENCE).unwrap();
    endpoint.try_put_signal(&data[1000..2000], key, 1000, add).unwrap();
    endpoint.start_put_signal(data[2000..3000].to_vec(), key, 2000, add).unwrap();
    // SAFETY: the data outlives the flush.
    unsafe { endpoint.put_signal_raw(data[3000..].as_ptr(), 1000, key, 3000, add) }.unwrap();
    pair.flush();
    pair.assert_holds(0, &data);
    assert_eq!([0, 8].map(|offset| pair.target.word(&flags, offset)), [9, 15]);
}

fn a_signal_never_appears_when_its_put_is_refused(path: Path) {
    let pair = Pair::new(path, 16);
    let (gone, other) = (pair.target.area(&pair.context, 8, Rights::ALL), other_kind(&pair, 16));
    pair.target.unregister(&gone);
    for flags in [&pair.area, &other] {
        for signal in [Signal::set(1, &flags.key, 0), Signal::add(1, &flags.key, 8)] {
            let endpoint = pair.connect();
            let put = endpoint.put_signal(&[1; 8], &gone.key, 0, signal, PATIENCE);
            let refusal = kind(put.and_then(|()| endpoint.flush(PATIENCE)));
            assert!(refusal == ErrorKind::Revoked || path == Path::Rc, "{refusal:?}");
        }
        assert_eq!(pair.target.read(flags, 0, 16), [0; 16]);
    }
}

/// The target watches the flag of each round, and checks that round's data the moment it appears.
/// `publish` is given the data, its offset, the flags and the flag's offset.
fn check_flags(path: Path, publish: impl Fn(&Pair, Vec<u8>, usize, &Area, usize)) {
    const ROUNDS: usize = 16;
    fn watch(host: &mut Host, len: usize) {
        let (data, flags, mut bytes) = (host.region(0), host.region(1), vec![0; len]);
        for round in 0..ROUNDS {
            let is_raised = || flags.load::<u64>(8 * round).unwrap() == 1;
            host.worker().wait_until(PATIENCE, is_raised).unwrap();
            data.read(round * len, &mut bytes).unwrap();
            assert!(bytes == pattern(round, len), "the flag of round {round} came early");
        }
    }
    let len = path.scale(600_000);
    let pair = Pair::new(path, ROUNDS * len);
    let flags = other_kind(&pair, 8 * ROUNDS);
    let watching = pair.target.begin(len, watch);
    for round in 0..ROUNDS {
        publish(&pair, pattern(round, len), round * len, &flags, 8 * round);
    }
    watching.end_serving(&pair.worker);
}

fn a_flag_behind_a_fence_implies_the_data(path: Path) {
    check_flags(path, |pair, data, offset, flags, flag| {
        pair.endpoint.start_put(data, &pair.area.key, offset).unwrap();
        pair.endpoint.fence();
        pair.endpoint.try_put(&1u64.to_ne_bytes(), &flags.key, flag).unwrap();
    });
}

fn a_flag_behind_a_worker_fence_implies_the_data(path: Path) {
    check_flags(path, |pair, data, offset, flags, flag| {
        pair.put(offset, &data);
        pair.worker.fence();
        pair.endpoint.try_atomic(AtomicOp::Add(1u64), &flags.key, flag).unwrap();
    });
}

fn a_signal_implies_the_data(path: Path) {
    check_flags(path, |pair, data, offset, flags, flag| {
        let signal = Signal::set(1, &flags.key, flag);
        pair.endpoint.start_put_signal(data, &pair.area.key, offset, signal).unwrap();
    });
}

#[test]
fn a_mapped_store_waits_behind_a_fence_until_the_target_has_run_the_message() {
    let pair = Pair::connected(Path::Heap, 8);
    let flags = other_kind(&pair, 8);
    pair.target.set_serving(false);
    pair.put(0, &[1]);
    pair.endpoint.fence();
    pair.endpoint.try_put(&[1], &flags.key, 0).unwrap();
    assert_eq!(kind(pair.endpoint.flush_local(MOMENT)), ErrorKind::TimedOut);
    assert_eq!(pair.target.word(&flags, 0), 0);
    pair.target.set_serving(true);
    pair.flush();
    assert_eq!(pair.target.word(&flags, 0), 1);
}
