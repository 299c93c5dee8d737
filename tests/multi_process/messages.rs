//! Public messages: any length, in order, with replies and back-pressure.
#![expect(unsafe_code, reason = "tests the raw calls")]

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
    mpsc,
};

use rucx::{Endpoint, ErrorKind, TryError, Worker};

use crate::{
    MOMENT, OVERFLOW,
    support::{PATIENCE, Pair, Path, kind, on_paths, pattern},
};

on_paths! {
    every: [
        messages_of_any_length_and_form_are_echoed_in_order,
        a_handler_knows_its_sender_and_keeps_one_reply_endpoint,
        a_message_behind_a_fence_finds_the_data_in_place,
        a_message_with_no_handler_fails_only_its_endpoint,
        a_handler_can_be_replaced_and_removed,
        a_raw_send_declines_a_header_past_the_limit,
    ],
    remote: [
        a_slow_handler_pushes_back_and_loses_nothing,
        a_message_over_the_peers_limit_is_refused_at_once,
        flushed_messages_are_handled_after_their_endpoint_has_closed,
    ],
}

pub(crate) const ECHO: u16 = 1;
const REPLY: u16 = u16::MAX;

/// The replies that come back from a target that echoes.
pub(crate) struct Echoes(mpsc::Receiver<(Vec<u8>, Vec<u8>)>);

impl Echoes {
    pub(crate) fn new(pair: &Pair) -> Self {
        pair.target.run((), |host, ()| {
            host.worker().on_message(ECHO, |message| {
                let data = message.take_data();
                message
                    .reply_endpoint()
                    .unwrap()
                    .start_send(REPLY, message.header(), data)
                    .unwrap();
            });
        });
        Self::listen(&pair.worker)
    }

    pub(crate) fn listen(worker: &Worker) -> Self {
        let (sender, receiver) = mpsc::channel();
        worker.on_message(REPLY, move |message| {
            assert_eq!(message.id(), REPLY);
            let _test_is_over = sender.send((message.header().to_vec(), message.take_data()));
        });
        Self(receiver)
    }

    pub(crate) fn comes_with_no_poll(&self) -> bool {
        self.0.recv_timeout(PATIENCE).is_ok()
    }

    /// The next header and data, if they have come.
    pub(crate) fn poll(&self) -> Option<(Vec<u8>, Vec<u8>)> {
        self.0.try_recv().ok()
    }

    /// Waits with no naps, so a lost wake-up shows as a missed deadline.
    #[track_caller]
    pub(crate) fn next(&self, worker: &Worker) -> (Vec<u8>, Vec<u8>) {
        loop {
            match self.poll() {
                Some(reply) => return reply,
                None => worker.wait(PATIENCE).unwrap(),
            }
        }
    }
}

fn messages_of_any_length_and_form_are_echoed_in_order(path: Path) {
    let pair = Pair::new(path, 0);
    let (endpoint, echoes) = (&pair.endpoint, Echoes::new(&pair));
    let lens = [0, 1, 8, 256, 257, 8192, 65_536, 65_537, (1 << 20) + 1, path.scale(3 << 20)];
    let sent: Vec<_> = [0, 1, 300, Endpoint::MAX_HEADER_LEN]
        .into_iter()
        .flat_map(|header| lens.map(|len| (pattern(len, header), pattern(header, len))))
        .collect();
    for (index, (header, data)) in sent.iter().enumerate() {
        match (index + index / lens.len()) % 4 {
            0 if data.len() <= Endpoint::MAX_TRY_LEN => {
                endpoint.try_send(ECHO, header, data).unwrap()
            }
            1 => _ = endpoint.start_send(ECHO, header, data.clone()).unwrap(),
            // SAFETY: the data outlives its echo.
            2 => _ = unsafe { endpoint.send_raw(ECHO, header, data.as_ptr(), data.len()) }.unwrap(),
            _ => endpoint.send(ECHO, header, data, PATIENCE).unwrap(),
        }
    }
    for (index, message) in sent.iter().enumerate() {
        assert!(echoes.next(&pair.worker) == *message, "message {index}");
    }
}

fn a_raw_send_declines_a_header_past_the_limit(path: Path) {
    let pair = Pair::connected(path, 8);
    let echoes = Echoes::new(&pair);
    for len in [Endpoint::MAX_HEADER_LEN + 1, 1 << 16] {
        pair.endpoint.send(ECHO, b"short", &[], PATIENCE).unwrap();
        assert_eq!(echoes.next(&pair.worker).0, b"short");
        pair.flush();
        // SAFETY: the byte is static.
        assert!(!unsafe { pair.endpoint.raw().send_now(ECHO, &vec![0; len], &7, 1, false) });
    }
}

fn a_handler_knows_its_sender_and_keeps_one_reply_endpoint(path: Path) {
    let pair = Pair::new(path, 0);
    let echoes = Echoes::listen(&pair.worker);
    pair.target.run((), |host, ()| {
        host.worker().on_message(ECHO, |message| {
            let endpoint = message.reply_endpoint().unwrap();
            endpoint
                .try_send(REPLY, endpoint.id().to_string().as_bytes(), message.sender())
                .unwrap();
        });
    });
    let other = pair.connect();
    let [first, again, another] = [&pair.endpoint, &pair.endpoint, &other].map(|endpoint| {
        endpoint.send(ECHO, &[], &[], PATIENCE).unwrap();
        let (reply_endpoint, sender) = echoes.next(&pair.worker);
        assert_eq!(sender, pair.worker.address());
        reply_endpoint
    });
    assert!(first == again && first != another);
}

fn a_message_behind_a_fence_finds_the_data_in_place(path: Path) {
    const LEN: usize = 500_000;
    let pair = Pair::new(path, LEN);
    let echoes = Echoes::listen(&pair.worker);
    pair.target.run((), |host, ()| {
        let region = host.regions[0].take().unwrap();
        host.worker().on_message(ECHO, move |message| {
            let tail = region.load::<[u8; 8]>(LEN - 8).unwrap();
            message.reply_endpoint().unwrap().try_send(REPLY, &[], &tail).unwrap();
        });
    });
    for round in 0..4 {
        pair.endpoint.start_put(pattern(round, LEN), &pair.area.key, 0).unwrap();
        pair.endpoint.fence();
        pair.endpoint.try_send(ECHO, &[], &[]).unwrap();
        assert_eq!(echoes.next(&pair.worker).1, pattern(round, LEN)[LEN - 8..]);
    }
}

fn send_and_flush(endpoint: &Endpoint, id: u16) -> rucx::Result<()> {
    endpoint.send(id, &[], b"hello", PATIENCE)?;
    endpoint.flush(PATIENCE)
}

fn a_message_with_no_handler_fails_only_its_endpoint(path: Path) {
    let pair = Pair::connected(path, 8);
    let error = send_and_flush(&pair.connect(), 77).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("no handler"), "{error}");
    pair.assert_works();
}

fn a_handler_can_be_replaced_and_removed(path: Path) {
    let pair = Pair::new(path, 0);
    let echoes = Echoes::new(&pair);
    pair.target.run((), |host, ()| {
        host.worker().on_message(ECHO, |message| {
            message.worker().remove_handler(ECHO);
            message.reply_endpoint().unwrap().try_send(REPLY, &[], b"last").unwrap();
        });
    });
    send_and_flush(&pair.endpoint, ECHO).unwrap();
    assert_eq!(echoes.next(&pair.worker).1, b"last");
    assert_eq!(kind(send_and_flush(&pair.endpoint, ECHO)), ErrorKind::Unsupported);
}

fn a_slow_handler_pushes_back_and_loses_nothing(path: Path) {
    const LEN: usize = Endpoint::MAX_TRY_LEN;
    static HANDLED: AtomicUsize = AtomicUsize::new(0);
    let pair = Pair::connected(path, 8);
    // The first call of the handler keeps the worker receiving, until the area's word is set.
    pair.target.run((), |host, ()| {
        let release = Arc::new(host.regions[0].take().unwrap());
        host.worker().on_message(ECHO, move |message| {
            message.worker().wait_until(PATIENCE, || release.load::<u64>(0) != Ok(0)).unwrap();
            assert_eq!(message.header(), HANDLED.fetch_add(1, SeqCst).to_ne_bytes());
        });
    });
    let send = |number: usize| pair.endpoint.try_send(ECHO, &number.to_ne_bytes(), &[0; LEN]);
    let mut sent = 0;
    while send(sent).is_ok() || {
        pair.worker.wait_until(MOMENT, || false).unwrap_err();
        send(sent).inspect_err(|error| assert_eq!(*error, TryError::Full)).is_ok()
    } {
        sent += 1;
        assert!(sent * LEN < OVERFLOW / 4, "the target holds {sent} messages");
    }
    pair.connect().put(&[1], &pair.area.key, 0, PATIENCE).unwrap();
    pair.flush();
    pair.target.run(sent, |host, sent| {
        host.worker().wait_until(PATIENCE, || HANDLED.load(SeqCst) == sent).unwrap();
    });
}

fn a_message_over_the_peers_limit_is_refused_at_once(path: Path) {
    let mut pair = Pair::new(path, 0);
    pair.target.run((), |host, ()| {
        host.worker = Some(host.context.worker_builder().max_message(100).build().unwrap());
    });
    pair.endpoint = pair.worker.connect(&pair.target.address()).unwrap();
    let echoes = Echoes::new(&pair);
    let send = |len| pair.endpoint.send(ECHO, &[1; 40], &vec![2; len], PATIENCE);
    assert_eq!(kind(send(61)), ErrorKind::LimitExceeded);
    send(60).unwrap();
    assert_eq!(echoes.next(&pair.worker).1, [2; 60]);
}

fn flushed_messages_are_handled_after_their_endpoint_has_closed(path: Path) {
    let pair = Pair::new(path, 0);
    let echoes = Echoes::new(&pair);
    (0..50).for_each(|number| pair.endpoint.try_send(ECHO, &[], &[number]).unwrap());
    pair.endpoint.close(PATIENCE).unwrap();
    (0..50).for_each(|number| assert_eq!(echoes.next(&pair.worker).1, [number]));
}

#[test]
fn a_workers_messages_to_itself_keep_their_order_and_push_back() {
    const LENS: [usize; 6] = [0, 8, 1024, 1025, 9000, 300_000];
    let (pair, mut random) = (Pair::connected(Path::Loopback, 8), fastrand::Rng::with_seed(1));
    let (endpoint, echoes) = (&pair.endpoint, Echoes::listen(&pair.worker));
    for count in [1, 3, 10, 300] {
        let message =
            |at| (pattern(at, random.usize(..40)), pattern(at, *random.choice(&LENS).unwrap()));
        let sent: Vec<_> = (0..count).map(message).collect();
        for (header, data) in &sent {
            // An offer's data come later, and those behind it have to wait for that.
            match random.u8(..8) {
                0 => _ = endpoint.start_offer(REPLY, header, data.clone()).unwrap(),
                _ => _ = endpoint.start_send(REPLY, header, data.clone()).unwrap(),
            }
        }
        for (index, message) in sent.iter().enumerate() {
            assert!(echoes.next(&pair.worker) == *message, "message {index} of {count}");
        }
    }
    let is_taken = |_: &usize| endpoint.try_send(REPLY, &[], &[7; 1000]).is_ok();
    let taken = (0..OVERFLOW).take_while(is_taken).count();
    // A MiB of credit, and a queue of 256.
    assert!((256..1300).contains(&taken), "{taken} messages with no poll");
    (0..taken).for_each(|_| assert_eq!(echoes.next(&pair.worker).1, [7; 1000]));
    endpoint.send(REPLY, &[], &[8], PATIENCE).unwrap();
    assert_eq!(echoes.next(&pair.worker).1, [8]);
}
