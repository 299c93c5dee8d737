//! Puts and gets move exactly their bytes, in every form.
#![expect(unsafe_code, reason = "tests the raw calls")]

use rucx::{Buffer, Endpoint, Rights, Signal, TryError};

use crate::support::{Area, PATIENCE, Pair, Path, on_paths, pattern};

on_paths! {
    every: [
        blocking_calls_are_exact_at_every_size_and_alignment,
        try_put_is_exact_at_every_size_and_alignment,
        owned_buffers_are_exact_at_every_size_and_alignment,
        pinned_buffers_are_exact_at_every_size_and_alignment,
        raw_calls_are_exact_at_every_size_and_alignment,
        empty_regions_puts_and_gets_are_valid_and_do_nothing,
        a_transfer_gives_back_the_very_buffer_that_it_took,
        a_stream_of_small_puts_arrives_whole,
        a_thousand_gets_can_be_outstanding,
        a_key_works_through_any_worker_of_its_owner,
        registered_memory_is_given_back_with_what_peers_put,
        raw_memory_can_be_registered_at_any_alignment,
    ],
    remote: [both_sides_flood_each_other_with_gets],
    served: [a_target_that_does_not_poll_pushes_back_and_loses_nothing],
}

const MARGIN: usize = 64;

/// Each power of two, where protocols tend to change, and its neighbours.
fn sizes(largest: usize) -> impl Iterator<Item = usize> {
    let powers = (4..usize::BITS).map(|shift| 1 << shift);
    let around = powers.flat_map(|power: usize| [power - 1, power, power + 1]);
    (1..15).chain(around).take_while(move |&size| size <= largest)
}

/// `put` and `get` have their own memory misaligned by their last argument, where they can.
fn check_every_size(
    path: Path,
    largest: usize,
    put: impl Fn(&Pair, &[u8], usize),
    get: impl Fn(&Pair, usize, usize, usize) -> Vec<u8>,
) {
    let pair = Pair::new(path, largest + 2 * MARGIN);
    assert_eq!(pair.area.key.is_mapped(), path.is_mapped());
    let mut model = vec![0; pair.area.key.len()];
    for size in sizes(largest) {
        let skews: &[_] = match size {
            ..=1025 => &[(0, 0), (1, 0), (0, 3), (7, 5), (8, 8), (63, 1)],
            1026..=70_000 => &[(0, 0), (7, 5)],
            _ => &[(size % 8, size % 3)],
        };
        for &(offset, skew) in skews {
            let data = &pattern(size * 64 + offset + skew, skew + size)[skew..];
            put(&pair, data, offset);
            pair.flush();
            model[offset..][..size].copy_from_slice(data);
            pair.assert_holds(0, &model[..size + 2 * MARGIN]);
            assert!(get(&pair, offset, size, skew) == data, "{size} bytes from offset {offset}");
        }
    }
}

fn largest(path: Path) -> usize {
    path.scale(12 << 20) + 1
}

/// Has `fill` write into the middle of a vector, and checks that it wrote nothing else.
fn between_margins(len: usize, skew: usize, fill: impl FnOnce(&mut [u8])) -> Vec<u8> {
    let mut bytes = vec![0xEE; skew + len + MARGIN];
    fill(&mut bytes[skew..][..len]);
    assert!(bytes[..skew].iter().chain(&bytes[skew + len..]).all(|&byte| byte == 0xEE));
    bytes[skew..][..len].to_vec()
}

fn blocking_get(pair: &Pair, offset: usize, len: usize, skew: usize) -> Vec<u8> {
    between_margins(len, skew, |into| {
        pair.endpoint.get(into, &pair.area.key, offset, PATIENCE).unwrap();
    })
}

fn blocking_calls_are_exact_at_every_size_and_alignment(path: Path) {
    check_every_size(path, largest(path), |pair, data, at| pair.put(at, data), blocking_get);
}

fn try_put_is_exact_at_every_size_and_alignment(path: Path) {
    let put = |pair: &Pair, data: &[u8], at| {
        let mut data = data.to_vec();
        pair.endpoint.try_put(&data, &pair.area.key, at).unwrap();
        data.fill(0);
    };
    check_every_size(path, Endpoint::MAX_TRY_LEN, put, blocking_get);
}

fn check_buffers(path: Path, largest: usize, make: impl Fn(&Pair, usize) -> Buffer) {
    let put = |pair: &Pair, data: &[u8], at| {
        let mut buffer = make(pair, data.len());
        buffer.copy_from_slice(data);
        let transfer = pair.endpoint.start_put(buffer, &pair.area.key, at).unwrap();
        transfer.wait(PATIENCE).unwrap().copy_from_slice(&vec![0; data.len()]);
    };
    check_every_size(path, largest, put, |pair, at, len, _| {
        let transfer = pair.endpoint.start_get(make(pair, len), &pair.area.key, at).unwrap();
        transfer.wait(PATIENCE).unwrap().into_vec()
    });
}

fn owned_buffers_are_exact_at_every_size_and_alignment(path: Path) {
    check_buffers(path, largest(path), |_, len| vec![0; len].into());
}

fn pinned_buffers_are_exact_at_every_size_and_alignment(path: Path) {
    check_buffers(path, largest(path) / 16 + 1, |pair, len| {
        let mut buffer = pair.context.buffer(len + MARGIN).unwrap();
        buffer.set_len(len).unwrap();
        buffer
    });
}

fn raw_calls_are_exact_at_every_size_and_alignment(path: Path) {
    let put = |pair: &Pair, data: &[u8], at| {
        // SAFETY: the data outlives the wait.
        let request =
            unsafe { pair.endpoint.put_raw(data.as_ptr(), data.len(), &pair.area.key, at) };
        request.unwrap().wait(PATIENCE).unwrap();
    };
    check_every_size(path, largest(path), put, |pair, at, len, skew| {
        between_margins(len, skew, |into| {
            // SAFETY: the bytes are left alone until the flush has ended.
            unsafe { pair.endpoint.get_raw(into.as_mut_ptr(), len, &pair.area.key, at) }.unwrap();
            pair.endpoint.flush_local(PATIENCE).unwrap();
        })
    });
}

fn empty_regions_puts_and_gets_are_valid_and_do_nothing(path: Path) {
    let pair = Pair::new(path, 8);
    let (endpoint, empty) = (&pair.endpoint, pair.target.area(&pair.context, 0, Rights::ALL));
    assert!(empty.key.is_empty());
    for (key, offset) in [(&empty.key, 0), (&pair.area.key, 0), (&pair.area.key, 8)] {
        endpoint.put(&[], key, offset, PATIENCE).unwrap();
        endpoint.try_put(&[], key, offset).unwrap();
        endpoint.get(&mut [], key, offset, PATIENCE).unwrap();
        endpoint.start_put(vec![], key, offset).unwrap().wait(PATIENCE).unwrap();
        endpoint.start_get(vec![], key, offset).unwrap().wait(PATIENCE).unwrap();
        // SAFETY: there are no bytes.
        unsafe { endpoint.put_raw(std::ptr::null(), 0, key, offset) }.unwrap();
    }
    pair.flush();
    pair.assert_holds(0, &[0; 8]);
    endpoint.put_signal(&[], &empty.key, 0, Signal::set(7, &pair.area.key, 0), PATIENCE).unwrap();
    pair.flush();
    assert_eq!(pair.target.word(&pair.area, 0), 7);
}

fn a_transfer_gives_back_the_very_buffer_that_it_took(path: Path) {
    let pair = Pair::new(path, 100_000);
    let data = pattern(1, 100_000);
    let start = data.as_ptr();
    let buffer = pair.endpoint.start_put(data, &pair.area.key, 0).unwrap().wait(PATIENCE).unwrap();
    let refused = pair.endpoint.start_get(buffer, &pair.area.key, 1).unwrap_err();
    let data = refused.into_buffer().unwrap().into_vec();
    assert!(data.as_ptr() == start && data == pattern(1, 100_000));
}

/// Long enough to wrap every ring many times, at lengths that keep moving the point where it does.
fn a_stream_of_small_puts_arrives_whole(path: Path) {
    let data = pattern(2, path.scale(4 << 20));
    let pair = Pair::new(path, data.len());
    let (mut random, mut offset) = (fastrand::Rng::with_seed(2), 0);
    while offset < data.len() {
        let len = if random.bool() { 8 } else { random.usize(1..400) }.min(data.len() - offset);
        pair.put(offset, &data[offset..][..len]);
        offset += len;
    }
    pair.flush();
    pair.assert_holds(0, &data);
}

fn a_thousand_gets_can_be_outstanding(path: Path) {
    let (pair, data) = (Pair::new(path, 2000), pattern(3, 2000));
    pair.target.write(&pair.area, 0, &data);
    let get = |at| pair.endpoint.start_get(vec![0; 1 + at % 200], &pair.area.key, at).unwrap();
    for (at, transfer) in (0..1000).map(get).collect::<Vec<_>>().into_iter().enumerate().rev() {
        assert_eq!(*transfer.wait(PATIENCE).unwrap(), data[at..][..1 + at % 200]);
    }
}

fn a_key_works_through_any_worker_of_its_owner(path: Path) {
    let mut pair = Pair::connected(path, 8);
    let address = match path.is_loopback() {
        true => pair.address.clone(),
        false => pair.target.run((), |host, ()| {
            host.worker.insert(host.context.worker().unwrap()).address().to_vec()
        }),
    };
    pair.endpoint = pair.worker.connect(&address).unwrap();
    pair.assert_works();
}

fn registered_memory_is_given_back_with_what_peers_put(path: Path) {
    let mut pair = Pair::new(path, 0);
    let made = pair.target.run((), |host, ()| {
        host.keep(host.context.register(b"hello, there".to_vec(), Rights::WRITE).unwrap())
    });
    pair.area = Area::new(&pair.context, made);
    pair.put(7, b"world");
    pair.flush();
    let memory = pair.target.run(pair.area.index, |host, index| {
        host.regions[index].take().unwrap().unregister().unwrap()
    });
    assert_eq!(memory, b"hello, world");
}

fn raw_memory_can_be_registered_at_any_alignment(path: Path) {
    let mut pair = Pair::new(path, 16);
    let made = pair.target.run((), |host, ()| {
        let (builder, start) = (host.context.region_builder(Rights::ALL), host.region(0).as_ptr());
        // SAFETY: the bytes are inside a region, which is kept until this one has been dropped.
        host.keep(unsafe { builder.register_raw(start.add(3), 5) }.unwrap())
    });
    let inner = std::mem::replace(&mut pair.area, Area::new(&pair.context, made));
    pair.put(0, b"12345");
    pair.flush();
    pair.target.unregister(&pair.area);
    assert_eq!(pair.target.read(&inner, 0, 10), b"\x00\x00\x0012345\0\0");
}

fn both_sides_flood_each_other_with_gets(path: Path) {
    const LEN: usize = 100_000;
    fn flood(path: Path, worker: &rucx::Worker, address: &[u8], key: &[u8]) {
        let (endpoint, expected) = (worker.connect(address).unwrap(), pattern(4, LEN));
        let key = worker.context().unpack_key(key).unwrap();
        let get = |i| endpoint.start_get(vec![0; [8, 1000, LEN][i % 3]], &key, 0).unwrap();
        for transfer in (0..path.scale(1500)).map(get).collect::<Vec<_>>() {
            assert!(expected.starts_with(&transfer.wait(PATIENCE).unwrap()));
        }
    }
    let pair = Pair::new(path, LEN);
    let ours = path.region(&pair.context, LEN, Rights::READ);
    ours.write(0, &pattern(4, LEN)).unwrap();
    pair.target.write(&pair.area, 0, &pattern(4, LEN));
    let us = (pair.worker.address().to_vec(), ours.key().to_vec());
    let theirs = pair
        .target
        .begin(us, |host, (address, key)| flood(host.path, host.worker(), &address, &key));
    flood(path, &pair.worker, &pair.address, &pair.area.packed);
    theirs.end_serving(&pair.worker);
}

fn a_target_that_does_not_poll_pushes_back_and_loses_nothing(path: Path) {
    let (pair, data) = (Pair::connected(path, crate::OVERFLOW), pattern(5, crate::OVERFLOW));
    pair.target.set_serving(false);
    let mut accepted = 0;
    let refusal = data.chunks(Endpoint::MAX_TRY_LEN).find_map(|chunk| {
        pair.worker.progress();
        pair.endpoint
            .try_put(chunk, &pair.area.key, accepted)
            .map(|()| accepted += chunk.len())
            .err()
    });
    assert_eq!(refusal, Some(TryError::Full));
    pair.target.set_serving(true);
    pair.flush();
    pair.assert_holds(0, &data[..accepted]);
    pair.assert_holds(accepted, &[0; Endpoint::MAX_TRY_LEN]);
}

#[test]
fn mapped_memory_needs_nothing_from_its_owner_even_to_connect() {
    let mut pair = Pair::new(Path::Mapped, 4096);
    pair.target.peer().stop();
    pair.endpoint = pair.connect();
    pair.area.key = pair.context.unpack_key(&pair.area.packed).unwrap();
    pair.put(0, b"mapped");
    pair.flush();
    assert_eq!(blocking_get(&pair, 0, 6, 0), b"mapped");
    pair.endpoint.clone().close(PATIENCE).unwrap();
    pair.target.peer().resume();
    pair.assert_holds(0, b"mapped");
}
