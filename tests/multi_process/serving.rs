//! The thread that serves a worker's peers while its program doesn't poll.

use std::{
    thread,
    time::{Duration, Instant},
};

use rucx::Rights;

use crate::support::{PATIENCE, Path};

/// After a poll the thread pauses for 12 ms. A busy machine can only make this take more tries.
#[test]
fn a_peer_that_waits_ends_the_threads_pause() {
    // More than the pool holds.
    let data = vec![1; 3 << 20];
    let [here, there] = [(); 2].map(|()| Path::Heap.context());
    let (origin, target) =
        (here.worker().unwrap(), there.worker_builder().serving_thread(true).build().unwrap());
    let region = there.register(vec![0; data.len()], Rights::ALL).unwrap();
    let (endpoint, key) =
        (origin.connect(target.address()).unwrap(), here.unpack_key(region.key()).unwrap());
    let ways: [&dyn Fn(); 3] = [
        &|| endpoint.get(&mut [0; 8], &key, 0, PATIENCE).unwrap(),
        &|| endpoint.put(&[1], &key, 0, PATIENCE).and_then(|()| endpoint.flush(PATIENCE)).unwrap(),
        &|| endpoint.put(&data, &key, 0, PATIENCE).unwrap(),
    ];
    for wait in ways {
        let (start, mut quick_in_a_row) = (Instant::now(), 0);
        while quick_in_a_row < 3 {
            assert!(start.elapsed() < PATIENCE);
            // So that the thread is asleep on duty, and the poll sends it away.
            endpoint.flush(PATIENCE).unwrap();
            thread::sleep(Duration::from_millis(1));
            target.progress();
            thread::sleep(Duration::from_millis(1));
            let began = Instant::now();
            wait();
            let is_quick = began.elapsed() < Duration::from_millis(8);
            quick_in_a_row = if is_quick { quick_in_a_row + 1 } else { 0 };
        }
    }
}
