//! Byte streams between paired endpoints.

use std::time::Duration;

use ucp_core::{ErrorKind, Order};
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

#[test]
fn a_write_that_its_worker_cuts_short_is_no_end_of_the_stream() {
    for (len, end) in [(100, Ok(0)), (8 << 20, Err(ErrorKind::PeerLost))] {
        let Pair { path, origin, target, network } = Pair::new([Model::stream()]);
        let back = target.worker.connect(origin.worker.address()).unwrap();
        back.on_failure(drop);
        network.run_until_idle();
        target.stall();
        drop(path.ep.start_write_stream(vec![0; len]).unwrap());
        network.run_until_idle();
        drop((origin, path));
        target.resume();
        let mut into = vec![0; 1 << 20];
        let mut reads = std::iter::repeat_with(|| back.read_stream(&mut into, PATIENCE));
        let last = reads.find(|it| !matches!(it, Ok(1..))).unwrap();
        assert_eq!(last.map_err(|error| error.kind()), end);
    }
}

#[test]
fn the_progress_that_ends_a_read_after_waiting_for_its_writer_counts_that() {
    let Pair { path, origin, target, network } = Pair::new([Model::stream()]);
    let mut read = path.ep.start_read_stream(vec![0; 8]);
    network.run_until_idle();
    origin.stall();
    drop(target);
    network.run_until_idle();
    while origin.worker.progress() > 0 {}
    assert!(!read.has_ended());
    network.run_for(Duration::from_millis(30));
    assert!(origin.worker.progress() > 0 && read.has_ended());
}

#[test]
fn bytes_are_read_though_their_writer_left_before_the_reader_connected() {
    for lane in [windows(), Model::stream(), Model::rc()] {
        let Pair { path, origin, target, network } = Pair::new([lane]);
        let back = target.worker.connect(origin.worker.address()).unwrap();
        target.stall();
        path.ep.write_stream(b"last", PATIENCE).unwrap();
        drop((origin, path));
        network.run_until_idle();
        target.resume();
        assert_eq!(back.read_stream(&mut [0; 8], PATIENCE), Ok(4));
    }
}

#[test]
fn a_read_from_an_unreachable_peer_ends_with_its_worker() {
    let Pair { path, origin, target, network } = Pair::new([windows()]);
    let back = target.worker.connect(origin.worker.address()).unwrap();
    drop((origin, path));
    network.run_until_idle();
    let mut read = back.start_read_stream(vec![0; 8]);
    drop(target);
    assert!(read.has_ended());
}

#[test]
fn bytes_of_an_endpoint_that_has_closed_wait_for_a_reader_that_is_yet_to_be_made() {
    let Pair { path, origin, target, network } = Pair::new([Model::stream()]);
    path.ep.write_stream(b"early", PATIENCE).unwrap();
    path.ep.close(PATIENCE).unwrap();
    network.run_until_idle();
    let back = target.worker.connect(origin.worker.address()).unwrap();
    assert_eq!(back.read_stream(&mut [0; 8], PATIENCE), Ok(5));
}
