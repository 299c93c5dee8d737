//! Whatever is dropped or forgotten, in whatever order, nothing in use is freed and nothing ends twice.
//! AddressSanitizer gives these tests most of their teeth.

use std::{any::Any, mem, sync::mpsc};

use rucx::{AtomicOp, ErrorKind, FlushMode};

use crate::{
    OVERFLOW,
    support::{PATIENCE, Pair, Path, kind, on_paths, pattern},
};

on_paths! {
    every: [
        dropped_requests_and_keys_leave_their_operations_running,
        a_forgotten_transfer_still_completes,
        handles_can_be_dropped_in_any_order_in_mid_transfer,
    ],
    remote: [an_endpoint_that_outlives_its_worker_fails_every_call],
    served: [dropping_the_worker_ends_each_request_once],
}

fn dropped_requests_and_keys_leave_their_operations_running(path: Path) {
    let len = path.scale(4 << 20);
    let pair = Pair::new(path, 8 + len);
    let key = pair.context.unpack_key(&pair.area.packed).unwrap();
    drop(pair.endpoint.start_put(pattern(1, len), &key, 8).unwrap());
    drop(pair.endpoint.start_get(pair.context.buffer(len).unwrap(), &key, 8).unwrap());
    drop(pair.endpoint.start_fetch(AtomicOp::Add(1u64), &key, 0).unwrap());
    drop(pair.endpoint.start_flush(FlushMode::Remote).unwrap());
    drop(key);
    let reused = [(); 2].map(|()| vec![0xAA_u8; len]);
    pair.flush();
    pair.assert_holds(0, &[&1u64.to_ne_bytes()[..], &pattern(1, len)].concat());
    assert!(reused.iter().all(|bytes| *bytes == vec![0xAA; len]));
}

fn a_forgotten_transfer_still_completes(path: Path) {
    let pair = Pair::new(path, 1 << 20);
    let endpoint = pair.connect();
    let transfer = endpoint.start_put(pattern(2, 1 << 20), &pair.area.key, 0).unwrap();
    // Never dropped, yet still reachable, so that a leak checker can report the library's own leaks.
    static FORGOTTEN: std::sync::Mutex<Vec<Box<dyn Any + Send>>> =
        std::sync::Mutex::new(Vec::new());
    FORGOTTEN.lock().unwrap().push(Box::new((transfer, endpoint)));
    pair.worker.flush(PATIENCE).unwrap();
    pair.assert_holds(0, &pattern(2, 1 << 20));
}

fn handles_can_be_dropped_in_any_order_in_mid_transfer(path: Path) {
    let len = path.scale(1 << 20);
    let (bystander, mut random) = (Pair::connected(path, len), fastrand::Rng::with_seed(3));
    for _ in 0..path.scale(40) {
        let context = path.context();
        let worker = context.worker().unwrap();
        let region = path.region(&context, len, rucx::Rights::ALL);
        let (address, packed) = match path.is_loopback() {
            true => (worker.address(), region.key()),
            false => (&bystander.address[..], &bystander.area.packed[..]),
        };
        let (endpoint, key) =
            (worker.connect(address).unwrap(), context.unpack_key(packed).unwrap());
        if random.bool() {
            endpoint.get(&mut [0], &key, 0, PATIENCE).unwrap();
        }
        let mut handles: Vec<Box<dyn Any>> = vec![
            Box::new(endpoint.start_get(context.buffer(len).unwrap(), &key, 0).unwrap()),
            Box::new(endpoint.start_put(vec![0; len - 8], &key, 8).unwrap()),
            Box::new(worker.start_flush(FlushMode::Remote).unwrap()),
        ];
        handles.extend([Box::new(endpoint), Box::new(key), Box::new(region), Box::new(context)]
            as [Box<dyn Any>; 4]);
        let mut worker = Some(worker);
        random.shuffle(&mut handles);
        let worker_goes = random.usize(..=handles.len());
        for (index, handle) in handles.into_iter().enumerate() {
            worker.take_if(|_| index == worker_goes);
            worker.as_ref().map(rucx::Worker::progress);
            drop(handle);
        }
    }
    bystander.assert_works();
}

fn an_endpoint_that_outlives_its_worker_fails_every_call(path: Path) {
    let pair = Pair::connected(path, 8);
    let unused = pair.connect();
    drop(pair.worker);
    for endpoint in [pair.endpoint, unused] {
        assert_eq!(kind(endpoint.try_put(&[1], &pair.area.key, 0)), ErrorKind::Closed);
        assert_eq!(kind(endpoint.get(&mut [0], &pair.area.key, 0, PATIENCE)), ErrorKind::Closed);
        assert_eq!(endpoint.error().map(|error| error.kind()), Some(ErrorKind::Closed));
        endpoint.fence();
        endpoint.close(PATIENCE).expect("nothing was lost");
    }
    assert_eq!(pair.target.word(&pair.area, 0), 0);
}

fn dropping_the_worker_ends_each_request_once(path: Path) {
    let mut pair = Pair::connected(path, OVERFLOW);
    let (endpoint, key, (sender, ended)) = (&pair.endpoint, &pair.area.key, mpsc::channel());
    pair.target.peer().stop();
    let get = endpoint.start_get(vec![0; 8], key, 0).unwrap();
    let put = endpoint.start_put(vec![0; OVERFLOW], key, 0).unwrap();
    put.on_complete(&pair.worker, move |result| sender.send(kind(result)).unwrap());
    let mut flush = pair.worker.start_flush(FlushMode::Remote).unwrap();
    drop(mem::replace(&mut pair.worker, pair.context.worker().unwrap()));
    assert_eq!(ended.try_iter().collect::<Vec<_>>(), [ErrorKind::Closed]);
    assert_eq!(kind(flush.test().unwrap()), ErrorKind::Closed);
    assert_eq!(*get.wait(PATIENCE).unwrap_err().into_buffer().unwrap(), [0; 8]);
}
