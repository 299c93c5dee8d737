//! Public messages, and what acknowledgements cost.

use std::time::Duration;

use ucp_core::{ErrorKind, Signal};
use uct_sim::Model;

use crate::support::*;

#[test]
fn messages_of_every_shape_are_handled_whole_and_in_order() {
    on_every_mix(|pair| {
        let heard = Log::new();
        let write = heard.writer();
        pair.target.worker.on_message(7, move |m| write((m.header().to_vec(), m.take_data())));
        let shapes = [(0, 0), (1, 0), (0, 1), (8192, 3), (300, 20_000), (0, 300_000)];
        let sent = shapes.map(|(header, data)| (noise(header), noise(data)));
        sent.iter()
            .for_each(|(header, data)| pair.path.ep.send(7, header, data, PATIENCE).unwrap());
        pair.path.ep.flush(PATIENCE).unwrap();
        pair.network.run_until_idle();
        assert!(heard.take() == sent);
    });
}

#[test]
fn a_handler_can_reply() {
    on_every_mix(|pair| {
        pair.target.worker.on_message(1, |message| {
            message.reply_endpoint().unwrap().try_send(2, &[], message.data()).unwrap();
        });
        let heard = Log::new();
        let write = heard.writer();
        pair.origin.worker.on_message(2, move |message| write(message.data()[0]));
        (0..5).for_each(|n| pair.path.ep.try_send(1, &[], &[n]).unwrap());
        pair.network.run_until_idle();
        assert_eq!(heard.take(), [0, 1, 2, 3, 4]);
    });
}

#[test]
fn a_message_with_no_handler_fails_its_endpoint_and_nothing_behind_it_runs() {
    let pair = Pair::new([Model::stream()]);
    pair.path.ep.try_send(9, &[], &[0; 1000]).unwrap();
    pair.path.fill(1);
    assert_eq!(kind(pair.path.ep.flush(PATIENCE)), ErrorKind::Unsupported);
    assert!(pair.path.is_filled(0));
}

#[test]
fn a_message_past_the_peers_limit_is_refused_at_once() {
    let pair = Pair::new([Model::stream()]);
    let small = pair.target.context.worker_builder().max_message(100).build().unwrap();
    let ep = pair.origin.worker.connect(small.address()).unwrap();
    assert_eq!(kind(ep.try_send(1, &[0], &[0; 100])), ErrorKind::LimitExceeded);
    ep.try_send(1, &[0], &[0; 99]).unwrap();
}

#[test]
fn a_sender_waits_for_a_slow_handler_after_a_mebibyte() {
    let pair = Pair::new([Model::stream().delivers_parts(false)]);
    let (sent, origin, mut patience) = (Log::new(), pair.port(0), Duration::from_secs(1));
    let write = sent.writer();
    pair.target.worker.on_message(1, move |message| {
        // The first time, the worker goes on receiving for a long while and handles nothing.
        message.worker().wait_until(std::mem::take(&mut patience), || false).unwrap_err();
        write(origin.counters().messages);
    });
    (0..100).for_each(|_| _ = pair.path.ep.start_send(1, &[], vec![0; (64 << 10) - 256]).unwrap());
    pair.network.run_until_idle();
    let sent = sent.take();
    // The sender's address goes first, and sixteen of these, each a head and its data, fill the window.
    assert_eq!((sent[0], sent.len()), (33, 100));
}

#[test]
fn messages_that_skip_the_queue_keep_to_the_limit_and_the_credit() {
    let pair = Pair::new([Model::stream()]);
    let small = pair.target.context.worker_builder().max_message(768).build().unwrap();
    let ep = pair.origin.worker.connect(small.address()).unwrap();
    let handled = Log::new();
    let write = handled.writer();
    small.on_message(1, move |message| write(message.data().len()));
    // The target takes each in, and handles none. 1,024 fill the window, and the rest wait.
    for count in 0..1100 {
        if count == 100 {
            assert_eq!(kind(ep.try_send(1, &[], &[0; 769])), ErrorKind::LimitExceeded);
        }
        ep.try_send(1, &[], &[0; 768]).unwrap();
        pair.network.run_until_idle();
        small.raw().serve();
    }
    small.progress();
    assert_eq!(handled.take(), [768; 1024]);
    for _ in 0..10 {
        small.progress();
        pair.network.run_until_idle();
    }
    assert_eq!(handled.take(), [768; 76]);
}

/// The messages and replies that 100 rounds of `round` take, after 20 to settle down.
fn traffic(lane: Model, round: impl Fn(&Pair)) -> (u64, u64) {
    let pair = Pair::new([lane]);
    let mut totals = [20, 100].into_iter().map(|rounds| {
        (0..rounds).for_each(|_| round(&pair));
        pair.network.counters()
    });
    let (before, after) = (totals.next().unwrap(), totals.next().unwrap());
    (after.messages - before.messages, after.replies - before.replies)
}

#[test]
fn a_put_and_its_flush_take_one_message_and_one_reply() {
    let round = |pair: &Pair| {
        pair.path.put(0, 1);
        pair.path.ep.flush(PATIENCE).unwrap();
    };
    assert_eq!(traffic(Model::ugni_smsg(), round), (100, 100));
    assert_eq!(traffic(rings(), round), (100, 0));
}

#[test]
fn puts_that_are_never_flushed_soon_stop_asking_for_acknowledgements() {
    let round = |pair: &Pair| {
        pair.path.put(0, 1);
        pair.network.run_until_idle();
    };
    assert_eq!(traffic(Model::ugni_smsg(), round), (100, 0));
}

#[test]
fn lone_puts_ask_again_once_flushes_follow_them() {
    let pair = Pair::new([Model::ugni_smsg()]);
    for flushes in [false, true] {
        for _ in 0..20 {
            pair.path.put(0, 1);
            flushes.then(|| pair.path.ep.flush(PATIENCE).unwrap());
            pair.network.run_until_idle();
        }
    }
    let counters = pair.path.ep.lanes().unwrap()[0].counters;
    assert_eq!((counters.messages - counters.ack_requests, counters.bytes), (40, 320));
    assert_eq!(counters.ack_requests, 1);
}

#[test]
fn a_burst_of_puts_and_its_flush_take_one_more_message_and_one_reply() {
    let round = |pair: &Pair| {
        (0..4).for_each(|word| pair.path.put(8 * word, 1));
        pair.path.ep.flush(PATIENCE).unwrap();
    };
    assert_eq!(traffic(Model::ugni_smsg(), round), (200, 100));
}

#[test]
fn a_reply_or_a_signal_spares_a_flush_its_own_message() {
    let get = |pair: &Pair| {
        (0..2).for_each(|word| pair.path.put(8 * word, 1));
        pair.path.ep.start_get(vec![0; 8], &pair.path.key, 0).unwrap();
        pair.path.ep.flush(PATIENCE).unwrap();
    };
    let signal = |Pair { path, .. }: &Pair| {
        path.ep.try_put_signal(&[1], &path.key, 0, Signal::add(1, &path.key, FLAG)).unwrap();
        path.ep.flush(PATIENCE).unwrap();
    };
    assert_eq!(traffic(Model::ugni_smsg(), get), (200, 100));
    assert_eq!(traffic(Model::ugni_smsg(), signal), (200, 100));
}

#[test]
fn a_message_larger_than_the_window_needs_no_credit_once_it_has_begun() {
    let pair = Pair::new([Model::stream()]);
    let heard = Log::new();
    let write = heard.writer();
    pair.target.worker.on_message(1, move |message| write(message.data().len()));
    for header in [&[][..], &[1]] {
        pair.path.ep.send(1, header, &vec![0; 2 << 20], PATIENCE).unwrap();
    }
    pair.network.run_until_idle();
    assert_eq!(heard.take(), [2 << 20; 2]);
}

#[test]
fn an_offer_needs_no_header() {
    let (pair, heard) = (Pair::new([Model::stream()]), Log::new());
    let write = heard.writer();
    pair.target.worker.on_message(1, move |message| write(message.take_data()));
    pair.path.ep.start_offer(1, &[], noise(9)).unwrap().wait(PATIENCE).unwrap();
    pair.network.run_until_idle();
    assert_eq!(heard.take(), [noise(9)]);
}

#[test]
fn an_endpoint_says_that_it_waits_for_the_response_to_a_call() {
    let pair = Pair::new([Model::stream()]);
    let _unread = pair.target.worker.message_queue(1);
    let _call = pair.path.ep.start_call(1, &[], vec![7]).unwrap();
    pair.path.ep.flush(PATIENCE).unwrap();
    let status = &pair.origin.worker.snapshot().unwrap().endpoints[0].status;
    assert_eq!((status.in_flight, status.waits_for), (1, Some("the response to a call")));
}
