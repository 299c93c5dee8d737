//! The target's side of software RMA: batches of messages, and replies that have to wait.

use ucp_core::{Armed, ErrorKind, FlushMode};
use uct_sim::{Fault, Model};

use crate::support::*;

/// Has the target find all that `post` sends in one poll.
fn in_one_batch(pair: &Pair, post: impl FnOnce()) {
    pair.target.stall();
    post();
    pair.network.run_until_idle();
    pair.target.resume();
    pair.network.run_until_idle();
}

#[test]
fn a_put_behind_a_refused_one_in_the_same_batch_never_runs() {
    let pair = Pair::new([rings()]);
    let (_, stale) = pair.heap();
    in_one_batch(&pair, || {
        pair.path.put(0, 1);
        pair.path.ep.try_put(&[1], &stale, 0).unwrap();
        pair.path.put(0, 2);
    });
    assert_eq!((kind(pair.path.ep.flush(PATIENCE)), pair.path.word(0)), (ErrorKind::Revoked, 1));
}

#[test]
fn each_connection_in_a_batch_of_puts_is_acknowledged() {
    let pair = Pair::new([rings()]);
    let second = pair.origin.worker.connect(pair.target.worker.address()).unwrap();
    for _ in 0..2 {
        in_one_batch(&pair, || {
            pair.path.put(0, 1);
            second.try_put(&[1], &pair.path.key, 8).unwrap();
        });
        pair.origin.worker.flush(PATIENCE).unwrap();
    }
}

#[test]
fn a_short_get_whose_reply_has_to_wait_misses_the_put_behind_its_fence() {
    for len in [8, 64] {
        let Pair { path, target, network, origin: _origin } = Pair::new([Model::ugni_smsg()]);
        target.node.port(0).choke();
        let get = path.ep.start_get(vec![9; len], &path.key, 0).unwrap();
        path.ep.fence();
        path.put(0, 1);
        network.run_until_idle();
        assert_eq!(path.word(0), 1, "the put needn't wait for the reply");
        target.node.port(0).unchoke();
        assert_eq!(*get.wait(PATIENCE).unwrap(), vec![0; len]);
    }
}

#[test]
fn a_target_that_owes_all_the_replies_it_may_still_takes_puts() {
    let pair = Pair::new([Model::stream().queue_depth(1000)]);
    pair.target.node.port(0).choke();
    (0..256).for_each(|_| _ = pair.path.ep.start_get(vec![0; 8], &pair.path.key, 0).unwrap());
    pair.network.run_until_idle();
    pair.path.put(8, 1);
    pair.network.run_until_idle();
    assert_eq!(pair.path.word(8), 1);
    pair.target.node.port(0).unchoke();
    pair.path.ep.flush(PATIENCE).unwrap();
}

#[test]
fn a_reply_is_retried_on_a_transport_with_no_pending_queue() {
    let pair = Pair::new([Model::ugni_smsg().pending_queue(false)]);
    pair.target.node.port(0).inject(Fault::Full, 1);
    pair.path.ep.get(&mut [0; 8], &pair.path.key, 0, PATIENCE).unwrap();
    assert_eq!(pair.target.node.port(0).injected(Fault::Full), 0);
}

#[test]
fn a_target_may_sleep_while_its_replies_wait_for_room() {
    let pair = Pair::new([Model::ugni_smsg()]);
    pair.target.node.port(0).choke();
    let get = pair.path.ep.start_get(vec![0; 8], &pair.path.key, 0).unwrap();
    pair.network.run_until_idle();
    assert_ne!(pair.target.worker.arm().unwrap(), Armed::Busy);
    pair.target.node.port(0).unchoke();
    get.wait(PATIENCE).unwrap();
}

#[test]
fn one_poll_at_the_target_sends_its_replies_off_on_a_transport_that_batches() {
    let pair = Pair::new([Model::stream()]);
    pair.path.ep.get(&mut [0; 8], &pair.path.key, 0, PATIENCE).unwrap();
    pair.target.stall();
    pair.path.put(0, 1);
    let mut flush = pair.path.ep.start_flush(FlushMode::Remote).unwrap();
    assert!(pair.is_stuck(&mut flush));
    pair.target.worker.progress();
    flush.wait(PATIENCE).unwrap();
}

#[test]
fn a_transport_may_take_answers_at_once_or_later_whether_or_not_it_carries_acknowledgements() {
    for (at_once, carries) in [(false, false), (false, true), (true, false), (true, true)] {
        let pair = Pair::new([rings().answers_at_once(at_once).carries_acknowledgements(carries)]);
        for round in 1..=3 {
            (0..round).for_each(|word| pair.path.put(8 * word, round as u64));
            pair.path.ep.flush(PATIENCE).unwrap();
            let mut word = [0; 8];
            pair.path.ep.get(&mut word, &pair.path.key, 0, PATIENCE).unwrap();
            assert_eq!(usize::from_ne_bytes(word), round);
        }
    }
}

#[test]
fn an_origin_asks_for_no_more_copies_than_its_target_keeps() {
    let pair = Pair::new([Model::stream().queue_depth(1000)]).in_program_order();
    let get = || pair.path.ep.start_get(vec![9; LEN], &pair.path.key, 0).unwrap();
    // After a write has waited for a long get, the next ones are copied as they arrive.
    drop(get());
    pair.path.put(0, 0);
    pair.path.ep.flush(PATIENCE).unwrap();
    pair.target.node.port(0).choke();
    let gets = [(); 100].map(|()| get());
    pair.network.run_until_idle();
    pair.target.node.port(0).unchoke();
    assert!(gets.into_iter().all(|get| *get.wait(PATIENCE).unwrap() == [0; LEN]));
}
