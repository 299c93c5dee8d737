//! Serving peers when the program seldom polls: by its few polls, and by a thread.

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

#[test]
fn one_poll_takes_all_that_goes_straight_to_its_place_and_little_that_waits() {
    const PIECE: usize = 16 << 10;
    const PIECES: usize = 32;
    let context = Path::Heap.context();
    let [origin, target] = [(); 2].map(|()| context.worker().unwrap());
    let endpoint = origin.connect(target.address()).unwrap();
    let send = || (0..PIECES).for_each(|_| endpoint.send_tagged(0, &[1; PIECE], PATIENCE).unwrap());
    let receive =
        || (0..PIECES).map(|_| target.start_receive(0, vec![0; PIECE])).collect::<Vec<_>>();
    let settle = || while origin.progress() + target.progress() > 0 {};
    drop(endpoint.start_send_tagged(1, Vec::new()).unwrap());
    settle();
    // With a lookout on duty, and then without.
    for arms in [false, true] {
        let prepare = || {
            settle();
            arms.then(|| target.arm().unwrap());
        };
        let mut receives = receive();
        prepare();
        send();
        target.progress();
        assert_eq!(target.snapshot().unwrap().posted_receives, 0);
        receives.iter_mut().for_each(|it| drop(it.wait(PATIENCE).unwrap()));

        prepare();
        send();
        target.progress();
        assert!((2..PIECES / 2).contains(&target.snapshot().unwrap().unexpected_messages));
        receive().iter_mut().for_each(|it| drop(it.wait(PATIENCE).unwrap()));
    }
}
