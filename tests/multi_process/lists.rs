//! Lists of blocks between two regions, and typed transfers.

use std::sync::{Arc, mpsc};

use rucx::{Block, ErrorKind, Region, Rights};

use crate::{
    OVERFLOW,
    support::{PATIENCE, Pair, Path, kind, on_paths, pattern},
};

on_paths! {
    every: [
        scattered_blocks_go_and_come_back_and_touch_nothing_else,
        long_blocks_that_overfill_the_transport_go_and_come_back,
        a_strided_list_moves_a_column,
        a_notice_finds_every_block_in_place,
        one_bad_block_refuses_the_whole_list,
        an_empty_list_still_sends_its_notice,
        plain_data_keeps_its_type,
    ],
    served: [a_dropped_list_keeps_its_region_until_it_has_ended],
}

const NOTICE: u16 = 1;
const VERDICT: u16 = 2;

fn local(pair: &Pair, bytes: Vec<u8>) -> Arc<Region> {
    Arc::new(pair.context.register(bytes, Rights::NONE).unwrap())
}

const SLOT: usize = 40 << 10;

fn scattered_blocks_go_and_come_back_and_touch_nothing_else(path: Path) {
    go_and_come_back(path, 64, |index, random| [0, 1, 8, random.usize(..SLOT - 8)][index % 4]);
}

/// These go several to a call, in runs that a short one ends now and then.
fn long_blocks_that_overfill_the_transport_go_and_come_back(path: Path) {
    go_and_come_back(path, 400, |index, random| match index % 100 {
        90 => 100,
        _ => random.usize(SLOT / 4..SLOT - 8),
    });
}

fn go_and_come_back(path: Path, count: usize, len_of: fn(usize, &mut fastrand::Rng) -> usize) {
    let (count, mut random) = (path.scale(count), fastrand::Rng::with_seed(1));
    let pair = Pair::new(path, count * SLOT);
    let mut places: Vec<_> = (0..count).collect();
    random.shuffle(&mut places);
    let blocks = places.into_iter().enumerate().map(|(from, to)| {
        let len = len_of(from, &mut random);
        Block { local: from * SLOT + 1, remote: to * SLOT + random.usize(..8), len }
    });
    let (blocks, source) = (Vec::from_iter(blocks), pattern(1, count * SLOT));
    let (mut there, mut back) = (vec![0; source.len()], vec![0; source.len()]);
    for &Block { local, remote, len } in &blocks {
        there[remote..][..len].copy_from_slice(&source[local..][..len]);
        back[local..][..len].copy_from_slice(&source[local..][..len]);
    }

    let (from, into) = (local(&pair, source), local(&pair, vec![0; back.len()]));
    let put = pair.endpoint.start_put_list(&from, blocks.clone(), &pair.area.key, None);
    put.unwrap().wait(PATIENCE).unwrap();
    pair.flush();
    pair.assert_holds(0, &there);
    let get = pair.endpoint.start_get_list(&into, blocks, &pair.area.key, None);
    get.unwrap().wait(PATIENCE).unwrap();
    assert!(Arc::into_inner(into).unwrap().unregister().unwrap() == back);
}

fn a_strided_list_moves_a_column(path: Path) {
    let pair = Pair::new(path, 16 * 16);
    let column = Block { local: 0, remote: 3, len: 1 }.strided(16, 1, 16);
    let from = local(&pair, (1..=16).collect());
    drop(pair.endpoint.start_put_list(&from, column, &pair.area.key, None).unwrap());
    pair.flush();
    let expected = (0..=255u8).map(|at| if at % 16 == 3 { at / 16 + 1 } else { 0 });
    pair.assert_holds(0, &Vec::from_iter(expected));
}

fn a_notice_finds_every_block_in_place(path: Path) {
    const LEN: usize = 256 << 10;
    let (pair, (sender, verdicts)) = (Pair::new(path, LEN), mpsc::channel());
    pair.target.run(pair.area.index, |host, index| {
        let region = host.regions[index].take().unwrap();
        host.worker().on_message(NOTICE, move |notice| {
            let mut found = vec![0; LEN];
            region.read(0, &mut found).unwrap();
            let is_whole = found == pattern(notice.header()[0].into(), LEN);
            notice.reply_endpoint().unwrap().try_send(VERDICT, &[is_whole.into()], &[]).unwrap();
        });
    });
    pair.worker.on_message(VERDICT, move |verdict| sender.send(verdict.header()[0]).unwrap());
    for round in 1..5 {
        let from = local(&pair, pattern(round.into(), LEN));
        let blocks = Block { local: 0, remote: 0, len: LEN / 8 }.strided(8, LEN / 8, LEN / 8);
        let notice = Some((NOTICE, &[round][..]));
        drop(pair.endpoint.start_put_list(&from, blocks, &pair.area.key, notice).unwrap());
        let mut verdict = None;
        let has_come = || verdicts.try_recv().map(|it| verdict = Some(it)).is_ok();
        pair.worker.wait_until(PATIENCE, has_come).unwrap();
        assert_eq!(verdict, Some(1));
    }
}

fn one_bad_block_refuses_the_whole_list(path: Path) {
    let pair = Pair::connected(path, 64);
    let (from, good) = (local(&pair, vec![1; 64]), Block { local: 0, remote: 8, len: 8 });
    for (bad, place) in [
        (Block { local: 57, ..good }, "block 1, local side"),
        (Block { remote: usize::MAX, ..good }, "block 1, remote side"),
    ] {
        let error =
            pair.endpoint.start_put_list(&from, [good, bad], &pair.area.key, None).unwrap_err();
        assert!(error.kind() == ErrorKind::OutOfBounds && error.to_string().contains(place));
    }
    let read_only = pair.target.area(&pair.context, 64, Rights::READ);
    let refused = pair.endpoint.start_put_list(&from, [good], &read_only.key, None);
    assert_eq!(kind(refused), ErrorKind::PermissionDenied);
    pair.flush();
    pair.assert_holds(0, &[0; 64]);
}

fn an_empty_list_still_sends_its_notice(path: Path) {
    let pair = Pair::new(path, 8);
    let (echoes, into) = (crate::messages::Echoes::new(&pair), local(&pair, vec![]));
    for notice in [None, Some((crate::messages::ECHO, &b"none"[..]))] {
        let get = pair.endpoint.start_get_list(&into, [], &pair.area.key, notice);
        get.unwrap().wait(PATIENCE).unwrap();
    }
    assert_eq!(echoes.next(&pair.worker).0, b"none");
}

fn a_dropped_list_keeps_its_region_until_it_has_ended(path: Path) {
    let pair = Pair::connected(path, OVERFLOW);
    let (from, whole) = (local(&pair, pattern(1, OVERFLOW)), OVERFLOW / 2);
    let (watched, blocks) =
        (Arc::downgrade(&from), Block { local: 0, remote: 0, len: whole }.strided(2, whole, whole));
    pair.target.set_serving(false);
    drop((pair.endpoint.start_put_list(&from, blocks, &pair.area.key, None).unwrap(), from));
    assert_eq!(watched.strong_count(), 1);
    pair.target.set_serving(true);
    pair.flush();
    assert_eq!(watched.strong_count(), 0);
    pair.assert_holds(0, &pattern(1, OVERFLOW));
}

fn plain_data_keeps_its_type(path: Path) {
    let (pair, values, mut back) = (Pair::new(path, 64), [1.5, -0.0, f64::MAX], [0f64; 2]);
    pair.endpoint.put_typed(&values[..], &pair.area.key, 3, PATIENCE).unwrap();
    pair.flush();
    pair.endpoint.get_typed(&mut back[..], &pair.area.key, 11, PATIENCE).unwrap();
    assert_eq!(back.map(f64::to_bits), [values[1].to_bits(), values[2].to_bits()]);
    let past_the_end = pair.endpoint.get_typed(&mut back, &pair.area.key, 49, PATIENCE);
    assert_eq!(kind(past_the_end), ErrorKind::OutOfBounds);
}
