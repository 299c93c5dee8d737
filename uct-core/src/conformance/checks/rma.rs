//! Puts, gets and atomics.

use super::messages::lengths;
use crate::{
    Atomic, AtomicKind, AtomicSet, DeviceKey, FlushScope, Rights, Width,
    conformance::{
        Fixture,
        pair::{Pair, Who},
        region::Direction,
        traffic::{assert_same_bytes, noise, scramble},
    },
};

/// The longest put or get that the kit tries.
const LONGEST_TRANSFER: usize = 1 << 20;

/// Lengths from 1 to `longest`, each with its own place at an odd offset, and the room for them all.
fn layout(dense: usize, longest: usize) -> (Vec<(usize, usize)>, usize) {
    let mut all = lengths(dense, longest.min(1 << 16));
    all.push(longest.min(LONGEST_TRANSFER));
    let mut end = 0;
    let place = |len| {
        let offset = end;
        end += len + 3;
        (offset, len)
    };
    let places = all.into_iter().filter(|&len| len > 0).map(place).collect();
    // The last transfer ends with the region.
    (places, end.max(4) - 3)
}

pub fn short_and_buffered_puts_write_exactly_their_bytes(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    for short in [true, false] {
        let longest = if short { pair.offers.max_short } else { pair.offers.max_buffered };
        let (places, len) = layout(70, longest);
        let Some((mut region, key)) = pair.remote(len, Rights::WRITE) else { return };
        let conn = pair.connect();
        for (offset, len) in places {
            let (data, to) = (noise(1000 + offset, len), key.at(offset as u64));
            let posted =
                if short { pair.put(conn, data, to) } else { pair.put_buffered(conn, data, to) };
            posted.expect("the put is posted");
            region.will_hold(offset, data);
        }
        pair.flush(conn, FlushScope::Remote).expect("the flush succeeds");
        region.verify("the target's memory after a flush");
    }
}

pub fn buffered_gets_read_exactly_their_bytes(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let (places, len) = layout(70, pair.offers.max_buffered);
    let Some((region, key)) = pair.remote(len, Rights::READ) else { return };
    let conn = pair.connect();
    let tokens: Vec<_> = places
        .iter()
        .map(|&(offset, len)| {
            pair.get(conn, len, key.at(offset as u64)).expect("the get is posted")
        })
        .collect();
    for (token, (offset, len)) in tokens.into_iter().zip(places) {
        assert_same_bytes(&pair.fetched(token), region.expected(offset, len), "a get's data");
    }
    pair.linger(Who::Both);
    region.verify("memory that was only read");
}

fn zero_copy_moves_its_bytes(fixture: &Fixture, direction: Direction) {
    let mut pair = Pair::new(fixture);
    let longest = pair.offers.max_zero_copy.min(LONGEST_TRANSFER);
    let conn = pair.connect();
    let remote = pair.remote(longest + 8, Rights::ALL);
    if longest == 0 {
        let key = remote.as_ref().map_or(DeviceKey { address: 0, handle: 0 }, |remote| remote.1);
        let local = pair.buffer(8);
        assert_eq!(pair.zero_copy(conn, direction, &local, key), None, "zero-copy is not offered");
        return;
    }
    let (mut remote, key) = remote.expect("zero-copy is RMA");
    let shortest = pair.offers.min_zero_copy.clamp(1, longest);
    for len in [shortest, shortest.midpoint(longest), longest] {
        for registered in [true, false] {
            let mut local = if registered { pair.local(len) } else { pair.buffer(len) };
            let Some(token) = pair.zero_copy(conn, direction, &local, key.at(5)) else {
                assert!(!registered, "a registered buffer of {len} bytes was declined");
                continue;
            };
            pair.wait_until_reported(token);
            match direction {
                Direction::Put => remote.will_hold(5, local.expected(0, len)),
                Direction::Get => local.will_hold(0, remote.expected(5, len)),
            }
            local.verify("the lent buffer when its token is reported");
            // The buffer is the caller's again.
            local.write(0, noise(999, len));
            pair.flush(conn, FlushScope::Remote).expect("the flush succeeds");
            remote.verify("the target's memory after a flush");
            local.verify("a buffer whose loan is over");
        }
    }
    pair.linger(Who::Both);
}

pub fn a_zero_copy_put_is_done_with_its_buffer_when_reported(fixture: &Fixture) {
    zero_copy_moves_its_bytes(fixture, Direction::Put);
}

pub fn a_zero_copy_get_has_filled_its_buffer_when_reported(fixture: &Fixture) {
    zero_copy_moves_its_bytes(fixture, Direction::Get);
}

pub fn disconnect_ends_every_loan(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let len = pair.offers.max_zero_copy.clamp(8, 1 << 18);
    let Some((_remote, key)) = pair.remote(len, Rights::ALL) else { return };
    let conn = pair.connect();
    let mut buffers: Vec<_> = (0..4).map(|_| pair.local(len)).collect();
    for buffer in &buffers {
        if pair.zero_copy(conn, Direction::Get, buffer, key).is_none() {
            pair.get(conn, 8, key).expect("the get is posted");
        }
    }
    pair.start_flush(conn, FlushScope::Remote).expect("the flush starts");
    pair.disconnect(conn);
    for buffer in &mut buffers {
        buffer.write(0, noise(999, len));
    }
    // The audit objects if a token of the old connection is reported on the new one.
    assert_eq!(pair.connect(), conn);
    let token = pair.get(conn, 8, key).expect("the get is posted");
    pair.wait_until_reported(token);
    pair.linger(Who::Both);
    for buffer in &buffers {
        buffer.verify("a buffer whose connection was released");
    }
}

/// The bytes of a word, in this host's order.
fn word_bytes(value: u64, width: Width) -> Vec<u8> {
    match width {
        Width::U32 => (value as u32).to_ne_bytes().to_vec(),
        Width::U64 => value.to_ne_bytes().to_vec(),
    }
}

pub fn atomics_change_one_word_and_return_its_old_value(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let remote = pair.remote(64, Rights::ALL);
    if pair.offers.atomics == AtomicSet::NONE {
        let key = remote.as_ref().map_or(DeviceKey { address: 0, handle: 0 }, |remote| remote.1);
        let swap = Atomic::new(AtomicKind::CompareSwap, Width::U64, 1, 0);
        return pair.expect_refusal(|pair, conn| pair.atomic(conn, swap, key, None));
    }
    let (mut region, key) = remote.expect("atomics are RMA");
    let conn = pair.connect();
    let offered = pair.offers.atomics;
    for width in [Width::U32, Width::U64] {
        for &kind in AtomicKind::ALL.iter().filter(|&&kind| offered.contains(kind, width)) {
            for round in 0..4 {
                let (fetches, matches) = (round & 1 == 0, round & 2 == 0);
                // The top bits are set, so that an addition wraps.
                let top = !(width.mask() >> 1);
                let old = (scramble(round) | top) & width.mask();
                let compare = if matches { old } else { old ^ top };
                let compare = if kind == AtomicKind::CompareSwap { compare } else { 0 };
                let atomic = Atomic::new(kind, width, scramble(round + 9) | top, compare);
                let offset = width.bytes() * (1 + round as usize);
                region.write(offset, &word_bytes(old, width));
                let token = fetches.then(|| pair.token());
                pair.atomic(conn, atomic, key.at(offset as u64), token).expect("it is posted");
                if let Some(token) = token {
                    assert_eq!(pair.fetched(token), word_bytes(old, width), "{atomic:?} fetched");
                }
                pair.flush(conn, FlushScope::Remote).expect("the flush succeeds");
                region.will_hold(offset, &word_bytes(atomic.result(old), width));
                region.verify(&format!("the target's memory after {atomic:?}"));
            }
        }
    }
}
