//! Byte streams between paired endpoints.

use std::time::Duration;

use ucp_core::Order;
use uct_sim::Model;

use crate::support::*;

#[test]
fn an_empty_read_behind_another_ends_at_once_and_takes_nothing() {
    let pair = Pair::new([Model::stream()]);
    let back = pair.target.worker.connect(pair.origin.worker.address()).unwrap();
    let mut reads = [8, 0, 4000].map(|room| back.start_read_stream(vec![0; room]));
    assert_eq!(reads.each_mut().map(|read| read.has_ended()), [false, true, false]);
    pair.path.ep.write_stream(&noise(4008), PATIENCE).unwrap();
    let [first, empty, last] = reads.map(|mut read| read.wait(PATIENCE).unwrap().1.into_vec());
    assert!(!last.is_empty() && noise(4008).starts_with(&[first, empty, last].concat()));
}

#[test]
fn crossed_endpoints_pair_two_by_two() {
    let worker = &Pair::new([Model::loopback(), Model::stream()]).origin.worker.clone();
    let ends = [(); 4].map(|()| worker.raw().connect_crossed(Order::Relaxed).unwrap());
    for (number, end) in (0..).zip(&ends) {
        end.write_stream(&[number], PATIENCE).unwrap();
    }
    let read = ends.map(|end| {
        let mut bytes = [0; 4];
        (end.read_stream(&mut bytes, PATIENCE).unwrap(), bytes[0])
    });
    assert_eq!(read, [(1, 1), (1, 0), (1, 3), (1, 2)]);
}

#[test]
fn a_stream_whose_writer_has_gone_lasts_while_its_bytes_keep_coming() {
    const COUNT: usize = 10;
    let Pair { path, origin, target, network } =
        Pair::new([Model::stream().gap(Duration::from_millis(8))]);
    let back = target.worker.connect(origin.worker.address()).unwrap();
    back.on_failure(drop);
    path.ep.write_stream(&[1], PATIENCE).unwrap();
    network.run_until_idle();
    (1..COUNT).for_each(|_| path.ep.write_stream(&[1], PATIENCE).unwrap());
    drop((origin, path));
    let mut read = 0;
    while let len @ 1.. = back.read_stream(&mut [0; COUNT], PATIENCE).unwrap() {
        read += len;
    }
    assert_eq!(read, COUNT);
}
