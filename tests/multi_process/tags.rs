//! Tagged messages: matching, rendezvous, probes, and what ends a receive early.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{self, Wake, Waker},
};

use rucx::{ErrorKind, FlushMode, Tags};

use crate::{
    MOMENT, OVERFLOW,
    support::{PATIENCE, Pair, Path, Target, kind, on_paths, pattern},
};

on_paths! {
    every: [a_receive_that_gave_up_takes_no_message],
    unmapped: [
        messages_of_any_length_arrive_before_or_after_their_receives,
        exact_and_masked_receives_match_in_the_order_that_they_were_posted,
        an_unmatched_message_holds_up_nothing,
        a_synchronous_send_ends_only_with_its_receive,
        a_message_that_is_too_long_fails_only_its_receive,
        a_claimed_message_goes_to_no_other_receive,
        a_sender_that_dies_with_its_data_fails_the_receive,
        messages_past_the_budget_wait_at_their_sender_in_order,
    ],
}

/// Has the target start a send to the origin.
fn send(pair: &Pair, tag: usize, len: usize) {
    pair.target.run((tag, len), |host, (tag, len)| {
        drop(host.endpoint().start_send_tagged(tag as u64, pattern(tag, len)).unwrap());
    });
}

#[track_caller]
fn assert_receives(pair: &Pair, tags: impl Into<Tags>, tag: usize, len: usize) {
    let mut into = vec![0; len + 1];
    let received = pair.worker.receive(tags, &mut into, PATIENCE).unwrap();
    assert_eq!((received.tag, received.len), (tag as u64, len));
    assert!(into[..len] == pattern(tag, len) && into[len] == 0, "{len} bytes differ");
}

fn await_arrival(pair: &Pair, tag: u64) {
    pair.worker.wait_until(PATIENCE, || pair.worker.probe(tag).is_some()).unwrap();
}

fn messages_of_any_length_arrive_before_or_after_their_receives(path: Path) {
    let pair = Pair::both_ways(path, 8);
    for (tag, len) in [0, 1, 8, 1025, 8193, 70_000, 600_000].into_iter().enumerate() {
        let mut receive = pair.worker.start_receive(tag as u64, vec![0; len + 3]);
        send(&pair, tag, len);
        let (received, data) = receive.wait(PATIENCE).unwrap();
        assert!(received.tag == tag as u64 && *data == pattern(tag, len), "{len} bytes differ");

        send(&pair, tag, len);
        await_arrival(&pair, tag as u64);
        assert_eq!(pair.worker.probe(Tags::ANY).unwrap().len, len);
        assert_receives(&pair, tag as u64, tag, len);
    }
}

fn exact_and_masked_receives_match_in_the_order_that_they_were_posted(path: Path) {
    let pair = Pair::both_ways(path, 8);
    let wanted = [Tags::masked(0x10, 0xf0), 0x11.into(), Tags::ANY, 0x11.into()];
    let receives = wanted.map(|tags| pair.worker.start_receive(tags, vec![0; 8]));
    for (tag, len) in [(0x11, 1), (0x21, 2), (0x11, 3), (0x11, 4)] {
        send(&pair, tag, len);
    }
    let lengths = receives.map(|mut receive| receive.wait(PATIENCE).unwrap().0.len);
    assert_eq!(lengths, [1, 3, 2, 4]);
}

fn an_unmatched_message_holds_up_nothing(path: Path) {
    let pair = Pair::new(path, 8);
    let mut long = pair.endpoint.start_send_tagged(1, vec![0; 1 << 20]).unwrap();
    pair.endpoint.send_tagged(2, b"unwanted", PATIENCE).unwrap();
    pair.endpoint.send_tagged(3, b"wanted", PATIENCE).unwrap();
    pair.assert_works();
    pair.worker.flush(PATIENCE).unwrap();
    let len = pair
        .target
        .run((), |host, ()| host.worker().receive(3, &mut [0; 8], PATIENCE).unwrap().len);
    assert_eq!((len, long.has_ended()), (6, false));
}

fn a_synchronous_send_ends_only_with_its_receive(path: Path) {
    let pair = Pair::connected(path, 8);
    let mut sending = pair.endpoint.start_send_tagged_sync(7, b"sync".to_vec()).unwrap();
    pair.flush();
    assert!(!sending.has_ended());
    let receiving = pair.target.begin((), |host, ()| {
        let mut into = vec![0; 4];
        host.worker().receive(7, &mut into, PATIENCE).map(|_| into).unwrap()
    });
    sending.wait(PATIENCE).unwrap();
    assert_eq!(receiving.end_serving(&pair.worker), b"sync");
}

fn a_message_that_is_too_long_fails_only_its_receive(path: Path) {
    let pair = Pair::both_ways(path, 8);
    for len in [9, 20_000, 600_000] {
        let mut memory = [7; 16];
        send(&pair, 1, len);
        send(&pair, 1, 8);
        assert_eq!(kind(pair.worker.receive(1, &mut memory[..8], PATIENCE)), ErrorKind::Truncated);
        assert_eq!(memory[8..], [7; 8]);
        assert_receives(&pair, 1, 1, 8);
    }
}

fn a_claimed_message_goes_to_no_other_receive(path: Path) {
    let pair = Pair::both_ways(path, 8);
    for len in [8, 600_000] {
        send(&pair, 5, len);
        await_arrival(&pair, 5);
        let claimed = pair.worker.claim(Tags::ANY).unwrap();
        assert_eq!((claimed.info().len, pair.worker.probe(5)), (len, None));
        send(&pair, 5, 3);
        assert_receives(&pair, 5, 5, 3);
        assert!(*claimed.start_receive(vec![0; len]).wait(PATIENCE).unwrap().1 == pattern(5, len));
    }
}

fn a_receive_that_gave_up_takes_no_message(path: Path) {
    let pair = Pair::both_ways(path, 8);
    assert!(pair.worker.receive(1, &mut [0; 8], MOMENT).unwrap_err().was_taken_back());
    let mut cancelled = pair.worker.start_receive(1, vec![0; 8]);
    assert!(cancelled.cancel());
    assert_eq!(kind(cancelled.wait(PATIENCE)), ErrorKind::Cancelled);
    assert_eq!(cancelled.into_buffer().unwrap().len(), 8);
    drop(pair.worker.start_receive(Tags::ANY, vec![0; 8]));
    send(&pair, 1, 8);
    assert_receives(&pair, 1, 1, 8);
}

fn a_sender_that_dies_with_its_data_fails_the_receive(path: Path) {
    let mut pair = Pair::both_ways(path, 8);
    let len = path.scale(OVERFLOW);
    send(&pair, 1, len);
    await_arrival(&pair, 1);
    pair.target.peer().stop();
    let mut receive = pair.worker.start_receive(1, vec![0; len]);
    pair.target.kill();
    assert_eq!(kind(receive.wait(PATIENCE)), ErrorKind::PeerLost);
}

fn messages_past_the_budget_wait_at_their_sender_in_order(path: Path) {
    const LEN: usize = 32 << 10;
    const COUNT: usize = 256;
    let target = Target::spawn(path);
    let worker = path.context().worker_builder().unexpected_budget(LEN).build().unwrap();
    let pair = Pair::join(&worker, target, 8).connect_back();
    let sending = pair.target.begin((), |host, ()| {
        for tag in 0..COUNT {
            drop(host.endpoint().start_send_tagged(tag as u64, pattern(tag, LEN)).unwrap());
        }
        host.endpoint().start_flush(FlushMode::Remote).unwrap().wait(PATIENCE).unwrap();
    });
    sending.end_serving(&worker);
    let snapshot = worker.snapshot().unwrap();
    assert_eq!(snapshot.unexpected_messages, COUNT);
    assert!(snapshot.stored_bytes < (COUNT * LEN * 3 / 4) as u64, "{snapshot}");
    (0..COUNT).for_each(|tag| assert_receives(&pair, Tags::ANY, tag, LEN));
}

#[test]
fn a_workers_messages_to_itself_keep_their_order_and_its_budget() {
    const LENS: [usize; 5] = [0, 8, 3000, 40_000, 600_000];
    const BUDGET: usize = 1 << 20;
    let path = Path::Loopback;
    let worker = path.context().worker_builder().unexpected_budget(BUDGET).build().unwrap();
    let (endpoint, mut random) =
        (worker.connect(worker.address()).unwrap(), fastrand::Rng::with_seed(1));
    for count in [1, 3, 10, 30, 1000] {
        let lens: Vec<_> = (0..count).map(|_| *random.choice(&LENS).unwrap()).collect();
        let receive = |&len: &usize| worker.start_receive(Tags::ANY, vec![0; len]);
        let (early, late) = lens.split_at(random.usize(..=count.min(20)));
        let receives: Vec<_> = early.iter().map(receive).collect();
        let send = |(tag, &len)| endpoint.start_send_tagged(tag as u64, pattern(tag, len)).unwrap();
        let sends: Vec<_> = lens.iter().enumerate().map(send).collect();
        endpoint.flush(PATIENCE).unwrap();
        assert!(worker.snapshot().unwrap().stored_bytes < 4 * BUDGET as u64);
        for (tag, mut receive) in receives.into_iter().chain(late.iter().map(receive)).enumerate() {
            let (received, data) = receive.wait(PATIENCE).unwrap();
            assert!(
                received.tag == tag as u64 && *data == pattern(tag, lens[tag]),
                "message {tag}"
            );
        }
        sends.into_iter().for_each(|send| drop(send.wait(PATIENCE).unwrap()));
    }
}

#[test]
fn a_message_to_the_own_worker_wakes_or_fails_its_receive_as_any_other() {
    struct Woken(AtomicBool);

    impl Wake for Woken {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }

    let (pair, woken) = (Pair::connected(Path::Loopback, 8), Arc::new(Woken(false.into())));
    let (_driver, waker) = (pair.worker.promise_progress(), Waker::from(woken.clone()));
    let mut receive = pin!(pair.worker.start_receive(1, vec![0; 8]));
    assert!(receive.as_mut().poll(&mut task::Context::from_waker(&waker)).is_pending());
    (0..100).for_each(|_| _ = pair.worker.progress());
    drop(pair.endpoint.start_send_tagged(1, vec![7; 8]).unwrap());
    pair.worker.progress();
    assert!(woken.0.load(SeqCst));
    assert_eq!(*receive.wait(PATIENCE).unwrap().1, [7; 8]);

    let mut receive = pair.worker.start_receive(2, vec![0; 7]);
    pair.endpoint.send_tagged(2, &[7; 8], PATIENCE).unwrap();
    assert_eq!(kind(receive.wait(PATIENCE)), ErrorKind::Truncated);
}

#[test]
#[expect(unsafe_code, reason = "only a raw call can ask for this")]
fn over_tcp_messages_that_are_copied_within_their_calls_are_not_gathered() {
    use rucx::raw::{Delivery, Memory};

    let pair = Pair::connected(Path::Tcp, 8);
    pair.endpoint.send_tagged(1, b"first", PATIENCE).unwrap();
    pair.flush();
    let sent = || pair.endpoint.lanes().unwrap().iter().map(|it| it.counters.messages).sum::<u64>();
    let before = sent();
    for _ in 0..10 {
        // SAFETY: the bytes are a constant.
        let data = unsafe { Memory::contiguous(b"now".as_ptr(), 3) };
        assert!(pair.endpoint.raw().send_tagged(1, data, Delivery::Copied).unwrap().is_none());
    }
    assert_eq!(sent() - before, 10);
}
