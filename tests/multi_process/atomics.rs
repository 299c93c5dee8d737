//! Atomics compute the right value, on the right bytes, atomically.
#![expect(unsafe_code, reason = "tests the raw calls")]

use std::{fmt::Debug, thread};

use rucx::{AtomicOp, Rights, Word};

use crate::support::{PATIENCE, Pair, Path, Target, on_paths};

on_paths! {
    every: [
        every_atomic_works_in_every_form_on_64_bits,
        every_atomic_works_in_every_form_on_32_bits,
        signed_words_keep_their_sign,
        outstanding_fetches_each_get_a_value_of_their_own,
    ],
    remote: [the_owner_and_peers_on_different_transports_reach_the_exact_sum],
    served: [a_queued_atomic_uses_its_operand_as_it_was_at_the_call],
}

/// Runs `op` on the word at `offset`, and returns its old value if the form has one.
fn run<T: Word + Default>(pair: &Pair, form: usize, op: AtomicOp<T>, offset: usize) -> Option<T> {
    let (endpoint, key) = (&pair.endpoint, &pair.area.key);
    match form {
        0 => return Some(endpoint.fetch(op, key, offset, PATIENCE).unwrap()),
        1 => return Some(endpoint.start_fetch(op, key, offset).unwrap().wait(PATIENCE).unwrap()),
        2 => {
            let mut old = T::default();
            // SAFETY: `old` is left alone until the request has ended.
            let request = unsafe { endpoint.fetch_raw(op, &raw mut old, key, offset) };
            request.unwrap().wait(PATIENCE).unwrap();
            return Some(old);
        }
        3 => endpoint.atomic(op, key, offset, PATIENCE).unwrap(),
        4 => endpoint.try_atomic(op, key, offset).unwrap(),
        _ => endpoint.start_atomic(op, key, offset).unwrap().wait(PATIENCE).unwrap(),
    }
    None
}

fn check_every_atomic<T: Word + Default + Debug + PartialEq>(path: Path, narrow: fn(u64) -> T) {
    const OLD: u64 = 0xF0F0_1234_FF00_ABCD;
    const OPERAND: u64 = 0x9999_0F0F_C3C3_7777;
    let (size, operand) = (size_of::<T>(), narrow(OPERAND));
    let cases = [
        (AtomicOp::Add(operand), OLD.wrapping_add(OPERAND)),
        (AtomicOp::And(operand), OLD & OPERAND),
        (AtomicOp::Or(operand), OLD | OPERAND),
        (AtomicOp::Xor(operand), OLD ^ OPERAND),
        (AtomicOp::Swap(operand), OPERAND),
        (AtomicOp::CompareSwap { expected: narrow(OLD), new: operand }, OPERAND),
        (AtomicOp::CompareSwap { expected: narrow(OLD ^ 1 << (8 * size - 1)), new: operand }, OLD),
    ];
    let pair = Pair::new(path, 32);
    for (form, offset) in (0..6).flat_map(|form| [(form, 8), (form, 8 + size)]) {
        let around = |word: u64| {
            let mut bytes = [0x5A; 32];
            bytes[offset..][..size].copy_from_slice(&word.to_le_bytes()[..size]);
            bytes
        };
        for (op, new) in cases {
            pair.target.write(&pair.area, 0, &around(OLD));
            if let Some(old) = run(&pair, form, op, offset) {
                assert_eq!(old, narrow(OLD), "{op:?} in form {form}");
            }
            pair.flush();
            assert_eq!(pair.target.read(&pair.area, 0, 32), around(new), "{op:?} in form {form}");
        }
    }
}

fn every_atomic_works_in_every_form_on_64_bits(path: Path) {
    check_every_atomic(path, |bits| bits);
}

fn every_atomic_works_in_every_form_on_32_bits(path: Path) {
    check_every_atomic(path, |bits| bits as u32);
}

fn signed_words_keep_their_sign(path: Path) {
    let pair = Pair::new(path, 16);
    assert_eq!(run(&pair, 0, AtomicOp::Add(-5i32), 0), Some(0));
    assert_eq!(run(&pair, 0, AtomicOp::CompareSwap { expected: -5i32, new: -6 }, 0), Some(-5));
    assert_eq!(run(&pair, 0, AtomicOp::Add(-5i64), 8), Some(0));
    assert_eq!(run(&pair, 0, AtomicOp::Swap(0i64), 8), Some(-5));
    pair.assert_holds(0, &[(-6i32).to_ne_bytes(), [0; 4]].concat());
}

fn outstanding_fetches_each_get_a_value_of_their_own(path: Path) {
    let pair = Pair::new(path, 8);
    let fetch = |_| pair.endpoint.start_fetch(AtomicOp::Add(1u64), &pair.area.key, 0).unwrap();
    let mut requests: Vec<_> = (0..1000).map(fetch).collect();
    let mut olds: Vec<_> = requests.iter_mut().map(|it| it.wait(PATIENCE).unwrap()).collect();
    olds.sort_unstable();
    assert!(olds.into_iter().eq(0..1000));
}

fn the_owner_and_peers_on_different_transports_reach_the_exact_sum(path: Path) {
    let transports = format!("shm,tcp,{}", path.transport());
    let target = Target::spawn_as(&Target::role(), path, &transports);
    let (address, area) = (target.address(), target.area(&path.context(), 16, Rights::ALL));
    let (peers, each) = ([path, Path::Mapped, Path::Tcp], path.scale(20_000));
    // The second word counts the peers that have finished.
    let owner = target.begin(peers.len(), |host, peers| {
        let (region, mut added) = (host.region(0), 0);
        let add_until_all_finish = || {
            region.fetch(0, AtomicOp::Add(1u64)).unwrap();
            added += 1;
            region.load::<usize>(8).unwrap() == peers
        };
        host.worker().wait_until(PATIENCE, add_until_all_finish).unwrap();
        added
    });
    thread::scope(|scope| {
        for path in peers {
            let (address, packed) = (&address, &area.packed);
            scope.spawn(move || {
                let worker = path.context().worker().unwrap();
                let endpoint = worker.connect(address).unwrap();
                let key = worker.context().unpack_key(packed).unwrap();
                for _ in 0..each {
                    endpoint.atomic(AtomicOp::Add(1u64), &key, 0, PATIENCE).unwrap();
                }
                endpoint.fence();
                endpoint.fetch(AtomicOp::Add(1u64), &key, 8, PATIENCE).unwrap();
            });
        }
    });
    let sum: usize = owner.end() + peers.len() * each;
    assert_eq!(target.word(&area, 0), sum as u64);
}

fn a_queued_atomic_uses_its_operand_as_it_was_at_the_call(path: Path) {
    let pair = Pair::connected(path, 8 + crate::OVERFLOW);
    pair.target.peer().stop();
    pair.endpoint.start_put(vec![0; crate::OVERFLOW], &pair.area.key, 8).unwrap();
    for operand in 1..=100u64 {
        pair.endpoint.try_atomic(AtomicOp::Add(operand), &pair.area.key, 0).unwrap();
    }
    pair.target.peer().resume();
    pair.flush();
    assert_eq!(pair.target.word(&pair.area, 0), 5050);
}
