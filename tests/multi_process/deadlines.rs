//! What a missed deadline leaves behind.

use std::time::{Duration, Instant};

use rucx::{AtomicOp, Deadline, ErrorKind, Signal};

use crate::{
    MOMENT, OVERFLOW,
    support::{PATIENCE, Pair, Path, kind, on_paths},
};

on_paths! {
    every: [
        a_wait_lasts_until_its_deadline_in_each_form,
        a_deadline_too_far_to_represent_is_never,
    ],
    served: [
        a_call_that_sent_nothing_never_happens,
        a_put_that_sent_a_part_fails_its_endpoint,
        a_get_that_gave_up_leaves_its_memory_alone,
        a_fetch_that_gave_up_still_takes_effect_once,
        a_transfer_that_timed_out_can_be_waited_for_again,
    ],
}

fn a_wait_lasts_until_its_deadline_in_each_form(path: Path) {
    let pair = Pair::connected(path, 8);
    let forms: [fn() -> Deadline; 3] =
        [|| MOMENT.into(), || (Instant::now() + MOMENT).into(), || Some(MOMENT).into()];
    for form in forms {
        let start = Instant::now();
        assert_eq!(kind(pair.worker.wait_until(form(), || false)), ErrorKind::TimedOut);
        assert!(start.elapsed() >= MOMENT);
    }
    assert_eq!(kind(pair.worker.wait_until(Duration::ZERO, || false)), ErrorKind::TimedOut);
    pair.worker.wait_until(Duration::ZERO, || true).unwrap();
}

fn a_deadline_too_far_to_represent_is_never(path: Path) {
    let (pair, start) = (Pair::new(path, 8), Instant::now());
    for far in [Duration::MAX, Duration::from_secs(i64::MAX as u64 / 2)] {
        let until = start.elapsed() + MOMENT / 4;
        pair.worker.wait_until(far, || start.elapsed() > until).unwrap();
    }
}

fn a_call_that_sent_nothing_never_happens(path: Path) {
    let pair = Pair::connected(path, 16 + OVERFLOW);
    let (endpoint, key) = (&pair.endpoint, &pair.area.key);
    pair.target.peer().stop();
    endpoint.start_put(vec![0; OVERFLOW], key, 16).unwrap();
    let results = [
        endpoint.put(&[1; 8], key, 0, MOMENT),
        endpoint.put_signal(&[1; 8], key, 0, Signal::add(1, key, 8), MOMENT),
        endpoint.atomic(AtomicOp::Add(1u64), key, 8, MOMENT),
        endpoint.fetch(AtomicOp::Add(1u64), key, 8, MOMENT).map(drop),
        endpoint.send(1, b"unheard", b"of", MOMENT),
    ];
    for error in results.map(Result::unwrap_err) {
        assert_eq!((error.kind(), error.endpoint()), (ErrorKind::TimedOut, None));
        assert!(error.to_string().contains("nothing was sent"), "{error}");
    }
    pair.target.peer().resume();
    pair.worker.flush(PATIENCE).unwrap();
    pair.assert_holds(0, &[0; 16]);
    pair.assert_works();
}

fn a_put_that_sent_a_part_fails_its_endpoint(path: Path) {
    let mut pair = Pair::connected(path, 8 + OVERFLOW);
    let (endpoint, key) = (&pair.endpoint, &pair.area.key);
    pair.target.peer().stop();
    let error = endpoint
        .put_signal(&vec![0; OVERFLOW], key, 8, Signal::set(1, key, 0), MOMENT)
        .unwrap_err();
    assert_eq!((error.kind(), error.endpoint()), (ErrorKind::TimedOut, Some(endpoint.id())));
    pair.target.peer().resume();
    assert_eq!(endpoint.flush(PATIENCE), Err(error.clone()));
    assert_eq!(pair.worker.flush(PATIENCE).unwrap_err().losses(), [error]);
    pair.assert_holds(0, &[0; 8]);
    pair.endpoint = pair.connect();
    pair.assert_works();
}

fn a_get_that_gave_up_leaves_its_memory_alone(path: Path) {
    let pair = Pair::connected(path, 1 << 22);
    for len in [8, 1 << 22] {
        let mut into = vec![9; len];
        pair.target.peer().stop();
        assert_eq!(
            kind(pair.endpoint.get(&mut into, &pair.area.key, 0, MOMENT)),
            ErrorKind::TimedOut
        );
        pair.target.peer().resume();
        pair.flush();
        assert!(into == vec![9; len]);
    }
    pair.assert_works();
}

fn a_fetch_that_gave_up_still_takes_effect_once(path: Path) {
    let pair = Pair::connected(path, 8);
    let add = |deadline| pair.endpoint.fetch(AtomicOp::Add(1u64), &pair.area.key, 0, deadline);
    pair.target.peer().stop();
    let error = add(MOMENT).unwrap_err();
    assert!(error.to_string().contains("still runs"), "{error}");
    pair.target.peer().resume();
    assert_eq!(add(PATIENCE), Ok(1));
}

fn a_transfer_that_timed_out_can_be_waited_for_again(path: Path) {
    let pair = Pair::connected(path, 8);
    pair.target.peer().stop();
    let get = pair.endpoint.start_get(vec![9; 8], &pair.area.key, 0).unwrap();
    let late = get.wait(MOMENT).unwrap_err();
    assert_eq!(late.error().kind(), ErrorKind::TimedOut);
    let get = late.into_buffer().expect_err("the buffer is still in use");
    pair.target.peer().resume();
    assert_eq!(*get.wait(PATIENCE).unwrap(), [0; 8]);
}
