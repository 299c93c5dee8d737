//! Streams of bytes between paired endpoints, by blocking calls and through Tokio's traits.

use std::{io, sync::OnceLock};

use rucx::{
    Endpoint, ErrorKind,
    tokio::{Stream, drive},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    MOMENT,
    support::{Host, PATIENCE, Pair, Path, kind, on_paths, pattern, run_async},
};

on_paths! {
    unmapped: [
        bytes_come_back_in_order_however_they_are_cut,
        each_endpoint_has_the_stream_of_its_own_pair,
        a_read_that_gave_up_loses_nothing,
        what_was_written_is_read_before_the_writers_death_is,
        a_writer_that_leaves_with_no_room_for_its_goodbye_has_not_finished,
        a_stream_that_was_cut_before_its_first_byte_has_not_finished,
        a_finished_stream_takes_no_more_bytes,
        a_departed_writers_bytes_wait_for_an_endpoint_that_is_yet_to_be_made,
        a_read_on_a_reply_endpoint_hears_of_its_peers_death,
        tokio_shuts_down_a_stream_whose_pair_has_closed,
        dropping_a_tokio_stream_ends_it,
        tokio_reads_and_writes_a_stream_at_once,
        tokio_reports_a_dead_peer_and_a_write_after_shutdown,
    ],
}

/// Sends back all that it reads.
fn echo(host: &mut Host, (): ()) {
    let mut bytes = vec![0; 50_000];
    while let len @ 1.. = host.endpoint().read_stream(&mut bytes, PATIENCE).unwrap() {
        host.endpoint().write_stream(&bytes[..len], PATIENCE).unwrap();
    }
    host.endpoint().finish_stream().unwrap().wait(PATIENCE).unwrap();
}

fn write(pair: &Pair, bytes: &[u8]) {
    let writing = pair.target.begin(bytes.to_vec(), |host, bytes| {
        host.endpoint().write_stream(&bytes, PATIENCE).unwrap();
        host.endpoint().flush(PATIENCE).unwrap();
    });
    writing.end_serving(&pair.worker);
}

fn bytes_come_back_in_order_however_they_are_cut(path: Path) {
    let (pair, mut random) = (Pair::both_ways(path, 8), fastrand::Rng::with_seed(1));
    let (sent, echoing) = (pattern(1, path.scale(2 << 20)), pair.target.begin((), echo));
    let mut cut = || 1 << random.u32(..18) | random.usize(..8);
    let mut rest = &sent[..];
    while let Some(piece) = rest.split_off(..cut().min(rest.len())).filter(|it| !it.is_empty()) {
        pair.endpoint.write_stream(piece, PATIENCE).unwrap();
    }
    pair.endpoint.finish_stream().unwrap().wait(PATIENCE).unwrap();
    let (mut received, mut bytes) = (Vec::<u8>::new(), vec![0; 1 << 18]);
    while let len @ 1.. = pair.endpoint.read_stream(&mut bytes[..cut()], PATIENCE).unwrap() {
        received.extend(&bytes[..len]);
    }
    assert!(received == sent);
    echoing.end_serving(&pair.worker);
}

fn each_endpoint_has_the_stream_of_its_own_pair(path: Path) {
    let pair = Pair::both_ways(path, 8);
    let writing = pair.target.begin(pair.worker.address().to_vec(), |host, origin| {
        let second = host.worker().connect(&origin).unwrap();
        second.write_stream(b"second", PATIENCE).unwrap();
        second.close(PATIENCE).unwrap();
    });
    writing.end_serving(&pair.worker);
    write(&pair, b"first");
    for (endpoint, expected) in [(&pair.connect(), "second"), (&pair.endpoint, "first")] {
        let (_, bytes) = endpoint.start_read_stream(vec![0; 8]).wait(PATIENCE).unwrap();
        assert_eq!(*bytes, *expected.as_bytes());
    }
}

fn a_read_that_gave_up_loses_nothing(path: Path) {
    let (pair, mut bytes) = (Pair::both_ways(path, 8), [0; 8]);
    assert_eq!(kind(pair.endpoint.read_stream(&mut bytes, MOMENT)), ErrorKind::TimedOut);
    drop(pair.endpoint.start_read_stream(vec![0; 8]));
    write(&pair, b"late");
    assert_eq!(pair.endpoint.read_stream(&mut bytes, PATIENCE), Ok(4));
}

fn what_was_written_is_read_before_the_writers_death_is(path: Path) {
    let (mut pair, mut bytes) = (Pair::both_ways(path, 8), [0; 8]);
    pair.assert_works();
    write(&pair, b"last");
    pair.target.kill();
    pair.worker.wait_until(PATIENCE, || pair.endpoint.error().is_some()).unwrap();
    assert_eq!(pair.endpoint.read_stream(&mut bytes, PATIENCE), Ok(4));
    assert_eq!(kind(pair.endpoint.read_stream(&mut bytes, PATIENCE)), ErrorKind::PeerLost);
}

fn a_writer_that_leaves_with_no_room_for_its_goodbye_has_not_finished(path: Path) {
    let (pair, mut bytes) = (Pair::both_ways(path, 8), vec![0; 1 << 20]);
    pair.assert_works();
    write(&pair, b"first");
    pair.target.run((), |host, ()| {
        // Short ones, which fill a ring as well as a socket.
        (0..100_000).for_each(|_| drop(host.endpoint().start_write_stream(vec![0; 200])));
        (host.endpoint, host.worker) = (None, None);
    });
    let mut reads = std::iter::repeat_with(|| pair.endpoint.read_stream(&mut bytes, PATIENCE));
    assert_eq!(kind(reads.find(|it| !matches!(it, Ok(1..))).unwrap()), ErrorKind::PeerLost);
}

fn a_stream_that_was_cut_before_its_first_byte_has_not_finished(path: Path) {
    let pair = Pair::both_ways(path, 8);
    pair.assert_works();
    let greeting = pair.target.begin((), |host, ()| {
        host.endpoint().send_tagged(1, b"", PATIENCE).unwrap();
        host.endpoint().flush(PATIENCE).unwrap();
    });
    greeting.end_serving(&pair.worker);
    pair.target.run((), |host, ()| {
        (0..100_000).for_each(|_| drop(host.endpoint().start_send_tagged(1, vec![0; 200])));
        drop(host.endpoint().start_write_stream(b"never".to_vec()));
        (host.endpoint, host.worker) = (None, None);
    });
    pair.worker.wait_until(PATIENCE, || pair.endpoint.error().is_some()).unwrap();
    assert_eq!(kind(pair.endpoint.read_stream(&mut [0; 8], PATIENCE)), ErrorKind::PeerLost);
}

fn a_departed_writers_bytes_wait_for_an_endpoint_that_is_yet_to_be_made(path: Path) {
    for is_killed in [true, false] {
        let mut pair = Pair::both_ways(path, 8);
        pair.assert_works();
        write(&pair, b"first");
        let writing = pair.target.begin(pair.worker.address().to_vec(), |host, address| {
            let second = host.worker().connect(&address).unwrap();
            second.write_stream(b"second", PATIENCE).and_then(|()| second.flush(PATIENCE)).unwrap();
            // It is still open when its worker goes.
            static KEPT: OnceLock<Endpoint> = OnceLock::new();
            KEPT.set(second).unwrap();
        });
        writing.end_serving(&pair.worker);
        if is_killed {
            pair.target.kill()
        } else {
            pair.target.leave()
        }
        let has_gone = || pair.worker.peers().is_empty() && pair.endpoint.error().is_some();
        pair.worker.wait_until(PATIENCE, has_gone).unwrap();
        assert_eq!(pair.connect().read_stream(&mut [0; 8], PATIENCE), Ok(6));
        assert_eq!(pair.endpoint.read_stream(&mut [0; 8], PATIENCE), Ok(5));
    }
}

fn a_read_on_a_reply_endpoint_hears_of_its_peers_death(path: Path) {
    let (mut pair, worker) = (Pair::new(path, 8), path.context().worker().unwrap());
    let mut queue = worker.message_queue(0);
    let greeting = pair.target.begin(worker.address().to_vec(), |host, address| {
        let endpoint = host.endpoint.insert(host.worker().connect(&address).unwrap());
        endpoint.send(0, &[], &[], PATIENCE).and_then(|()| endpoint.flush(PATIENCE)).unwrap();
    });
    let back = queue.receive(PATIENCE).unwrap().reply_endpoint().unwrap().clone();
    greeting.end_serving(&worker);
    let mut read = back.start_read_stream(vec![0; 8]);
    pair.target.kill();
    let kind = kind(read.wait(PATIENCE));
    assert!(matches!(kind, ErrorKind::PeerLost | ErrorKind::Unreachable), "{kind:?}");
}

fn a_finished_stream_takes_no_more_bytes(path: Path) {
    let pair = Pair::both_ways(path, 8);
    (0..2).for_each(|_| pair.endpoint.finish_stream().unwrap().wait(PATIENCE).unwrap());
    assert_eq!(kind(pair.endpoint.write_stream(b"late", PATIENCE)), ErrorKind::Closed);
}

fn tokio_shuts_down_a_stream_whose_pair_has_closed(path: Path) {
    let pair = Pair::both_ways(path, 8);
    pair.assert_works();
    write(&pair, b"last");
    pair.target.leave();
    pair.worker.wait_until(PATIENCE, || pair.endpoint.error().is_some()).unwrap();
    run_async(async {
        let (mut stream, mut text) = (Stream::new(pair.endpoint.clone()), String::new());
        assert_eq!(stream.write(b"late").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        stream.shutdown().await.unwrap();
        stream.read_to_string(&mut text).await.unwrap();
        assert_eq!(text, "last");
    });
}

fn dropping_a_tokio_stream_ends_it(path: Path) {
    let pair = Pair::both_ways(path, 8);
    pair.target.run((), |host, ()| drop(Stream::new(host.endpoint.take().unwrap())));
    assert_eq!(pair.endpoint.read_stream(&mut [0; 8], PATIENCE), Ok(0));
}

fn tokio_reads_and_writes_a_stream_at_once(path: Path) {
    let pair = Pair::both_ways(path, 8);
    let (sent, echoing) = (pattern(1, path.scale(6 << 20)), pair.target.begin((), echo));
    let mut received = Vec::new();
    run_async(async {
        tokio::spawn(drive(pair.worker.clone()));
        let (mut reader, mut writer) = tokio::io::split(Stream::new(pair.endpoint.clone()));
        let writing = async {
            let (short, long) = sent.split_at(3000);
            for piece in short.chunks(3).chain([long]) {
                writer.write_all(piece).await?;
            }
            writer.shutdown().await
        };
        let reading = async {
            received.push(reader.read_u8().await?);
            reader.read_to_end(&mut received).await
        };
        tokio::try_join!(writing, reading).unwrap();
    });
    assert!(received == sent);
    echoing.end_serving(&pair.worker);
}

fn tokio_reports_a_dead_peer_and_a_write_after_shutdown(path: Path) {
    let mut pair = Pair::both_ways(path, 8);
    run_async(async {
        tokio::spawn(drive(pair.worker.clone()));
        let mut stream = Stream::new(pair.endpoint.clone());
        stream.shutdown().await.unwrap();
        assert_eq!(stream.write(b"late").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        tokio::time::timeout(MOMENT, stream.read_u8()).await.unwrap_err();
        pair.target.kill();
        let error = stream.read_u8().await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
        assert_eq!(error.downcast::<rucx::Error>().unwrap().kind(), ErrorKind::PeerLost);
    });
}
