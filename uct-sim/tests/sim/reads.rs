//! Long messages that the receiver's devices read from the sender's buffer.

use std::{rc::Rc, time::Duration};

use ucp_core::{CloseMode, Endpoint, ErrorKind, Receiving, Transfer};
use uct_sim::{Fault, Hold, Model, Network};

use crate::support::{Log, PATIENCE, Pair, Rank, kind, noise};

const LEN: usize = (1 << 20) + 5;

fn rails<const N: usize>() -> [Model; N] {
    [(); N].map(|()| Model::rc().costly_connections(true))
}

fn start(pair: &Pair) -> (Transfer, Receiving) {
    let receive = pair.target.worker.start_receive(1, vec![0; LEN + 9]);
    (pair.path.ep.start_send_tagged(1, noise(LEN)).unwrap(), receive)
}

fn finish((send, mut receive): (Transfer, Receiving)) {
    let (received, bytes) = receive.wait(PATIENCE).unwrap();
    assert!(received.len == LEN && bytes[..] == noise(LEN));
    send.wait(PATIENCE).unwrap();
}

/// Whether the sender's messages have carried a good part of one long message.
fn has_copied(pair: &Pair) -> bool {
    pair.ports().map(|port| port.counters().bytes).sum::<u64>() > 4096
}

/// A message whose reads are in flight, and stay so.
fn held(pair: &Pair) -> (Transfer, Receiving) {
    finish(start(pair));
    pair.target.node.port(0).hold(Hold::Everything);
    let mut both = start(pair);
    pair.network.run_until_idle();
    assert!(!both.1.has_ended());
    both
}

#[test]
fn a_long_message_is_read_on_as_many_rails_as_both_workers_allow() {
    for (at_sender, at_receiver, expected) in [(2, 2, 2), (1, 4, 1), (4, 1, 1), (3, 9, 3)] {
        let network = Rc::new(Network::new(0, rails::<4>()));
        let [origin, target] = [at_sender, at_receiver].map(|count| {
            let mut rank = Rank::new(&network);
            rank.worker =
                rank.context.worker_builder().max_rendezvous_rails(count).build().unwrap();
            rank.resume();
            rank
        });
        let pair = Pair { path: origin.path_to(&target), origin, target, network };
        (0..2).for_each(|_| finish(start(&pair)));
        let read_on = (0..4).filter(|&lane| pair.target.node.port(lane).counters().zero_copy > 0);
        assert_eq!((read_on.count(), has_copied(&pair)), (expected, false));
    }
}

#[test]
fn what_cannot_be_read_is_copied() {
    use Fault::*;
    for fault in [RegisterError, UnpackError, Declined, ConnectError, LateConnectError, PostError] {
        let pair = Pair::new(rails::<1>());
        let at = if fault == RegisterError { &pair.origin } else { &pair.target };
        at.node.port(0).inject(fault, 1);
        finish(start(&pair));
        assert!(has_copied(&pair), "{fault:?}");
    }
}

#[test]
fn a_read_whose_rail_breaks_is_copied_and_loses_nothing() {
    let pair = Pair::new(rails::<1>());
    let both = held(&pair);
    pair.target.node.port(0).break_connections();
    pair.target.node.port(0).release();
    finish(both);
    pair.target.worker.flush(PATIENCE).unwrap();
}

#[test]
fn a_read_holds_up_neither_later_messages_nor_a_flush() {
    let pair = Pair::new(rails::<1>());
    let both = held(&pair);
    let entries = pair.target.worker.snapshot().unwrap().endpoints;
    assert_eq!(entries.iter().map(|it| it.receiving).collect::<Vec<_>>(), [true]);
    pair.path.ep.send_tagged(2, b"later", PATIENCE).unwrap();
    assert_eq!(pair.target.worker.receive(2, &mut [0; 5], PATIENCE).unwrap().len, 5);
    pair.origin.worker.flush(PATIENCE).unwrap();
    pair.target.worker.flush(PATIENCE).unwrap();
    pair.target.node.port(0).release();
    finish(both);
}

#[test]
fn a_close_waits_for_a_message_that_is_being_read() {
    let pair = Pair::new(rails::<1>());
    let both = held(&pair);
    let mut close = pair.path.ep.clone().start_close(CloseMode::Flush).unwrap();
    assert!(pair.is_stuck(&mut close));
    pair.target.node.port(0).release();
    finish(both);
    close.wait(PATIENCE).unwrap();
}

#[test]
fn a_receive_fails_if_its_sender_takes_the_buffer_back_even_though_all_was_read() {
    let pair = Pair::new(rails::<1>());
    finish(start(&pair));
    let (send, mut receive) = start(&pair);
    pair.origin.stall();
    pair.network.run_until_idle();
    assert_eq!(pair.target.node.port(0).counters().zero_copy, 2);
    assert!(!receive.has_ended());
    pair.path.ep.clone().start_close(CloseMode::Force).unwrap().wait(PATIENCE).unwrap();
    assert_eq!(kind(send.wait(PATIENCE)), ErrorKind::Cancelled);
    assert_eq!(kind(receive.wait(PATIENCE)), ErrorKind::PeerLost);
}

#[test]
fn a_receive_that_is_being_read_ends_with_its_sender_or_its_worker() {
    for sender_dies in [true, false] {
        let pair = Pair::new(rails::<1>());
        let (_send, mut receive) = held(&pair);
        let Pair { origin, target, network, path: _path } = pair;
        if sender_dies {
            origin.crash()
        } else {
            drop(target)
        }
        network.run_until_idle();
        assert!(receive.has_ended() && receive.wait(PATIENCE).is_err());
    }
}

/// The target's endpoint for replies, on the origin's connection.
fn way_back(pair: &Pair) -> Endpoint {
    let made = Log::new();
    let write = made.writer();
    pair.target.worker.on_message(1, move |it| write(it.reply_endpoint().unwrap().clone()));
    pair.path.ep.send(1, &[], &[], PATIENCE).unwrap();
    pair.network.run_until_idle();
    made.take().remove(0)
}

#[test]
fn an_offer_that_is_withdrawn_under_a_read_fails_nothing_of_the_readers_own() {
    for (lanes, is_reply) in [vec![Model::rc()], vec![Model::rc(), Model::ugni_smsg()]]
        .into_iter()
        .flat_map(|lanes| [(lanes.clone(), true), (lanes, false)])
    {
        let pair = Pair::new(lanes);
        let (there, back) = (pair.path.ep.clone(), way_back(&pair));
        let ((sender, offerer), (receiver, own), mode) = match is_reply {
            true => ((&pair.target, back), (&pair.origin, there), CloseMode::Force),
            false => ((&pair.origin, there), (&pair.target, back), CloseMode::Leave),
        };
        let path = receiver.path_to(sender);
        own.put(&[1], &path.key, 0, PATIENCE).unwrap();
        own.flush(PATIENCE).unwrap();
        let send = offerer.start_send_tagged(1, noise(LEN)).unwrap();
        pair.network.run_until_idle();

        receiver.node.port(0).hold(Hold::Everything);
        let mut receive = receiver.worker.start_receive(1, vec![0; LEN]);
        pair.network.run_for(Duration::from_millis(1));
        own.try_put(&[2], &path.key, 0).unwrap();
        let close = offerer.start_close(mode).unwrap();
        assert_eq!(kind(send.wait(PATIENCE)), ErrorKind::Cancelled);
        receiver.node.port(0).release();

        assert_eq!(kind(receive.wait(PATIENCE)), ErrorKind::PeerClosed);
        own.flush(PATIENCE).unwrap();
        assert_eq!((path.word(0), receiver.node.port(0).counters().zero_copy > 0), (2, true));
        drop(close);
    }
}

#[test]
fn a_claimed_reply_that_has_been_withdrawn_is_neither_read_nor_waited_for() {
    let pair = Pair::new(rails::<1>());
    let back = way_back(&pair);
    let _send = back.start_send_tagged(1, noise(LEN)).unwrap();
    pair.network.run_until_idle();
    let claimed = pair.origin.worker.claim(1).unwrap();
    back.start_close(CloseMode::Force).unwrap().wait(PATIENCE).unwrap();
    pair.network.run_until_idle();
    let mut receive = claimed.start_receive(vec![0; LEN]);
    assert_eq!(kind(receive.wait(PATIENCE)), ErrorKind::PeerClosed);
    assert_eq!(pair.port(0).counters().zero_copy, 0);
}
