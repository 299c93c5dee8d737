//! What a worker stores of messages and streams that nobody has received is bounded.

use std::rc::Rc;

use fastrand::Rng;
use ucp_core::{
    Buffer, ErrorKind, Order, Received, Tags,
    raw::{Delivery, Memory},
};
use uct_sim::{Fault, Model, Network};

use crate::support::*;

/// What one sender may have on its way, beyond the receiver's budget.
const CREDIT: usize = 4 << 20;

fn receiver(network: &Rc<Network>, budget: usize) -> Rank {
    let mut rank = Rank::new(network);
    rank.worker = rank.context.worker_builder().unexpected_budget(budget).build().unwrap();
    rank.resume();
    rank
}

#[test]
fn unmatched_messages_past_the_budget_hold_up_nothing_and_keep_their_order() {
    const BUDGET: usize = 1 << 20;
    const COUNT: u64 = 240;
    for (seed, lane) in (0..).zip([windows(), Model::stream().send_queue(true), Model::rc()]) {
        let network = Rc::new(Network::new(seed, [lane.fault(Fault::Full, 0.05)]));
        let (sender, receiver) = (Rank::new(&network), receiver(&network, BUDGET));
        let (path, mut random) = (sender.path_to(&receiver), Rng::with_seed(seed));
        let mut send = |tag| {
            let data = vec![tag as u8; random.usize(30_000..60_000)];
            path.ep.start_send_tagged(tag, data).unwrap()
        };
        let sends: Vec<_> = (0..COUNT).map(&mut send).collect();
        path.put(0, 1);
        path.ep.flush(PATIENCE).unwrap();
        let snapshot = receiver.worker.snapshot().unwrap();
        assert_eq!((path.word(0), snapshot.unexpected_messages), (1, COUNT as usize));
        assert!(snapshot.stored_bytes as usize <= BUDGET + CREDIT + (1 << 17), "{snapshot}");

        let mut into = vec![0; 60_000];
        for (tag, send) in (0..).zip(sends) {
            let received = receiver.worker.receive(Tags::ANY, &mut into, PATIENCE).unwrap();
            assert_eq!(received.tag, tag);
            assert!(into[..received.len] == *send.wait(PATIENCE).unwrap());
        }
        assert_eq!(receiver.worker.snapshot().unwrap().stored_bytes, 0);
    }
}

#[test]
fn a_starved_writer_gets_credit_though_another_peer_took_the_first_room() {
    let network = Rc::new(Network::new(0, [Model::stream()]));
    let ([writer, other], reader) = ([(); 2].map(|()| Rank::new(&network)), receiver(&network, 0));
    let [out, aside] = [&writer, &other].map(|rank| rank.path_to(&reader).ep);
    let back = reader.worker.connect(writer.worker.address()).unwrap();
    let write = out.start_write_stream(vec![1; 3 * CREDIT]).unwrap();
    aside.on_failure(drop);
    network.run_until_idle();

    reader.stall();
    aside.send_tagged(0, &[], PATIENCE).unwrap();
    network.run_until_idle();
    let mut into = vec![0; 3 * CREDIT];
    let mut read = back.start_read_stream(into.clone()).wait(PATIENCE).unwrap().0.len;
    reader.resume();
    network.run_until_idle();
    reader.worker.receive(0, &mut [], PATIENCE).unwrap();

    while read < into.len() {
        read += back.read_stream(&mut into, PATIENCE).unwrap();
    }
    write.wait(PATIENCE).unwrap();
}

#[test]
fn a_queue_keeps_a_bounded_amount_from_peers_that_have_gone_and_all_from_those_that_stay() {
    const LEN: usize = 100 << 10;
    let network = Rc::new(Network::new(0, [Model::stream()]));
    let (sender, receiver) = (Rank::new(&network), receiver(&network, 5 * LEN));
    let mut queue = receiver.worker.message_queue(1);
    let connect = || sender.worker.connect(receiver.worker.address()).unwrap();
    let stays = connect();
    for round in 0..2 {
        for number in 1..=8 {
            let leaves = connect();
            leaves.send(1, &[number], &[0; LEN], PATIENCE).unwrap();
            stays.send(1, &[0], &[0; LEN], PATIENCE).unwrap();
            leaves.close(PATIENCE).unwrap();
            network.run_until_idle();
        }
        let kept = std::iter::from_fn(|| queue.try_receive()).map(|it| it.header()[0]);
        assert_eq!(kept.collect::<Vec<_>>(), [1, 0, 2, 0, 3, 0, 4, 0, 0, 0, 0, 8, 0]);
        assert_eq!(queue.dropped(), 3 * (round + 1));
    }
}

#[test]
fn an_empty_write_ends_though_its_stream_has_no_credit() {
    let network = Rc::new(Network::new(0, [Model::stream()]));
    let (writer, reader) = (Rank::new(&network), receiver(&network, 0));
    let out = writer.path_to(&reader).ep;
    out.write_stream(&vec![1; CREDIT], PATIENCE).unwrap();
    network.run_until_idle();
    out.write_stream(&[], PATIENCE).unwrap();
}

#[test]
fn a_message_that_waits_in_a_queue_holds_back_only_its_own_credit() {
    let pair = Pair::new([Model::stream()]);
    let _queue = pair.target.worker.message_queue(1);
    pair.target.worker.on_message(2, |_| {});
    for _ in 0..40 {
        pair.target.stall();
        pair.path.ep.send(1, &[], &[], PATIENCE).unwrap();
        pair.path.ep.send(2, &[], &[0; 64 << 10], PATIENCE).unwrap();
        pair.network.run_until_idle();
        pair.target.resume();
        pair.path.ep.flush(PATIENCE).unwrap();
    }
}

#[test]
fn a_stream_that_is_read_flows_while_other_data_fill_the_store() {
    for lane in [windows(), Model::stream()] {
        let network = Rc::new(Network::new(0, [lane]));
        let (writer, reader) = (Rank::new(&network), receiver(&network, 1 << 20));
        let [unread, read] = [(); 2].map(|()| writer.path_to(&reader).ep);
        let backs = [(); 2].map(|()| reader.worker.connect(writer.worker.address()).unwrap());
        let _stuck = unread.start_write_stream(vec![0; 2 * CREDIT]).unwrap();
        let _sends = [(); 64].map(|()| read.start_send_tagged(0, vec![0; 100 << 10]).unwrap());
        network.run_until_idle();

        // Each way of reading, after the writer has had to wait.
        let reads: [&dyn Fn() -> Vec<u8>; 3] = [
            &|| backs[1].raw().take_stream_bytes().unwrap().unwrap(),
            &|| backs[1].start_read_stream(vec![0; CREDIT]).wait(PATIENCE).map(filled).unwrap(),
            &|| backs[1].start_read_stream(vec![0; 50_000]).wait(PATIENCE).map(filled).unwrap(),
        ];
        for read_some in reads {
            let (write, mut all) = (read.start_write_stream(noise(3 * CREDIT)).unwrap(), vec![]);
            while all.len() < 3 * CREDIT {
                network.run_until_idle();
                let stored = reader.worker.snapshot().unwrap().stored_bytes as usize;
                // Three windows, each of which its last piece may overdraw.
                assert!(stored <= (1 << 20) + 3 * (CREDIT + (1 << 17)), "{stored}");
                all.extend(read_some());
            }
            assert!(all == *write.wait(PATIENCE).unwrap());
        }
    }
}

#[test]
fn each_unread_write_counts_for_the_word_that_marks_its_end() {
    let network = Rc::new(Network::new(0, [windows()]));
    let (writer, reader) = (Rank::new(&network), receiver(&network, 1 << 20));
    let (out, back) = (writer.path_to(&reader).ep, reader.path_to(&writer).ep);
    let stored = || reader.worker.snapshot().unwrap().stored_bytes;
    (0..100).for_each(|_| out.write_stream(&[1], PATIENCE).unwrap());
    out.flush(PATIENCE).unwrap();
    assert_eq!(stored(), 900);
    assert_eq!((back.read_stream(&mut [0; 40], PATIENCE), stored()), (Ok(40), 540));
    back.close(PATIENCE).unwrap();
    assert_eq!(stored(), 0);
}

fn filled((received, buffer): (Received, Buffer)) -> Vec<u8> {
    buffer[..received.len].to_vec()
}

#[test]
fn bytes_for_an_endpoint_that_has_closed_are_dropped() {
    let network = Rc::new(Network::new(0, [Model::stream()]));
    let (writer, reader) = (Rank::new(&network), receiver(&network, 0));
    let paired = || [writer.path_to(&reader).ep, reader.path_to(&writer).ep];
    let crossed = || [(); 2].map(|()| reader.worker.raw().connect_crossed(Order::Relaxed).unwrap());
    for (is_kept, [out, back]) in [(false, paired()), (true, paired()), (false, crossed())] {
        let mut write = out.start_write_stream(vec![0; 3 * CREDIT]).unwrap();
        network.run_until_idle();
        assert!(!write.has_ended());
        let kept = is_kept.then(|| back.clone());
        back.close(PATIENCE).unwrap();
        write.wait(PATIENCE).unwrap();
        out.flush(PATIENCE).unwrap();
        assert_eq!(reader.worker.snapshot().unwrap().stored_bytes, 0);
        kept.inspect(|it| assert_eq!(kind(it.read_stream(&mut [0], PATIENCE)), ErrorKind::Closed));
    }
}

#[test]
#[expect(unsafe_code, reason = "only a raw call can ask for this")]
fn a_message_that_must_bring_its_data_holds_up_nothing_at_a_full_store() {
    static DATA: [u8; 8192] = [7; 8192];
    let network = Rc::new(Network::new(0, [Model::stream()]));
    let (sender, receiver) = (Rank::new(&network), receiver(&network, 0));
    let path = sender.path_to(&receiver);
    // SAFETY: the data are static.
    let data = || unsafe { Memory::contiguous(DATA.as_ptr().cast_mut(), DATA.len()) };
    let send = |delivery| path.ep.raw().send_tagged(0, data(), delivery);
    let mut count = 0;
    while send(Delivery::Copied).is_ok() {
        // Bursts, which run ahead of the news that the store is full.
        count += 1 + (0..600).take_while(|_| send(Delivery::Copied).is_ok()).count();
        network.run_until_idle();
        assert_eq!(receiver.worker.snapshot().unwrap().unexpected_messages, count);
    }
    assert_eq!(sender.worker.snapshot().unwrap().endpoints[0].status.offers, 0);
    assert!(count <= CREDIT / DATA.len(), "{count}");
    assert_eq!(kind(send(Delivery::Copied)), ErrorKind::WouldBlock);
    assert!(send(Delivery::Eager).unwrap().is_some());
    path.put(0, 1);
    path.ep.flush(PATIENCE).unwrap();
    for _ in 0..=count {
        let mut into = [0; DATA.len()];
        receiver.worker.receive(0, &mut into, PATIENCE).unwrap();
        assert!(into == DATA);
    }
}

#[test]
fn offers_that_wait_for_their_handler_hold_up_nothing() {
    let pair = Pair::new([Model::stream()]);
    pair.target.worker.on_message_or_offer(0, |_| {});
    pair.target.stall();
    let _offers = [(); 3].map(|()| pair.path.ep.start_offer(0, &[], vec![0; 2 << 20]).unwrap());
    let mut flush = pair.path.start_flush();
    for _ in 0..4 {
        pair.network.run_until_idle();
        pair.target.worker.raw().serve();
    }
    flush.wait(PATIENCE).unwrap();
}

#[test]
fn writers_that_starve_each_other_end_once_both_are_dropped() {
    let network = Rc::new(Network::new(0, [Model::stream()]));
    let ranks = [(); 2].map(|()| receiver(&network, 0));
    let ends = [0, 1].map(|at| ranks[at].path_to(&ranks[1 - at]).ep);
    let writes = ends.each_ref().map(|ep| ep.start_write_stream(vec![0; 3 * CREDIT]).unwrap());
    network.run_until_idle();
    drop((writes, ends));
    for rank in &ranks {
        rank.worker.flush(PATIENCE).unwrap();
        assert_eq!(rank.worker.snapshot().unwrap().stored_bytes, 0);
    }
}
