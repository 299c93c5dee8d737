//! Flush and fence. The audit checks that a flush is reported after the tokens before it.

use crate::{
    ConnId, DeviceKey, Flush, FlushScope, Rights, Route,
    conformance::{
        Fixture,
        pair::{Pair, Who},
        region::{Direction, Region},
        traffic::{accepted, assert_same_bytes, letter, noise},
    },
};

const SCOPES: [FlushScope; 2] = [FlushScope::Local, FlushScope::Remote];

/// The size of the region that [`mixed_work`] needs.
const WORK_AREA: usize = 1 << 16;

/// Posts `count` puts and gets of every kind on bytes of their own, and returns the lent buffer.
fn mixed_work(
    pair: &mut Pair,
    conn: ConnId,
    (region, key): (&mut Region, DeviceKey),
    count: usize,
) -> Region {
    let half = WORK_AREA / 2;
    let local = pair.local(pair.offers.max_zero_copy.clamp(1, half));
    if pair.zero_copy(conn, Direction::Put, &local, key.at(half as u64)).is_some() {
        region.will_hold(half, local.expected(0, local.len()));
    }
    let seed = pair.token().0 as u16 as usize;
    for number in 0..count {
        let (offset, len) = (number * 64, pair.offers.max_buffered.min(1 + number % 64));
        if number % 3 == 1 {
            pair.get(conn, len, key.at(offset as u64)).expect("the get is posted");
        } else {
            let data = noise(seed + number, len);
            pair.put(conn, data, key.at(offset as u64)).expect("the put is posted");
            region.will_hold(offset, data);
        }
    }
    local
}

pub fn a_flush_with_nothing_before_it_is_done_at_once(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let conn = pair.connect();
    for scope in SCOPES {
        assert_eq!(pair.start_flush(conn, scope), Ok(None));
        for token in [None, Some(pair.token())] {
            assert_eq!(pair.origin.call().flush_iface(scope, token), Ok(Flush::Done));
        }
    }
    pair.linger(Who::Both);
}

pub fn a_remote_flush_makes_earlier_puts_visible(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some((mut region, key)) = pair.remote(WORK_AREA, Rights::ALL) else { return };
    let conn = pair.connect();
    for (round, count) in [1, 1, 2, 2, 3, 3, 40, 40, 500, 500].into_iter().enumerate() {
        let _lent = mixed_work(&mut pair, conn, (&mut region, key), count);
        // A local flush in between must not make the remote one think that there is nothing to do.
        if round % 2 == 1 {
            pair.flush(conn, FlushScope::Local).expect("the flush succeeds");
        }
        pair.flush(conn, FlushScope::Remote).expect("the flush succeeds");
        region.verify("the target's memory after a flush");
    }
    pair.linger(Who::Both);
}

pub fn many_flushes_may_be_outstanding(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some((mut region, key)) = pair.remote(8 * 300, Rights::ALL) else { return };
    let conn = pair.connect();
    let mut flushes = Vec::new();
    for number in 0..300 {
        pair.put(conn, noise(500 + number, 8), key.at(8 * number as u64)).expect("it is posted");
        region.will_hold(8 * number, noise(500 + number, 8));
        for scope in [FlushScope::Remote, SCOPES[number % 2]] {
            let token = pair.start_flush(conn, scope).expect("the flush starts");
            flushes.push((token, if scope == FlushScope::Remote { 8 * (number + 1) } else { 0 }));
        }
    }
    for (token, covered) in flushes {
        token.into_iter().for_each(|token| pair.wait_until_reported(token));
        let visible = region.memory().view().chunk(0, covered).to_vec();
        assert_same_bytes(&visible, region.expected(0, covered), "memory that a flush covers");
    }
    pair.linger(Who::Both);
}

pub fn later_operations_do_not_hold_up_a_flush(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some((region, key)) = pair.remote(16, Rights::ALL) else { return };
    let conn = pair.connect();
    let data = noise(500, 8);
    pair.put(conn, data, key).expect("the put is posted");
    let flush = pair.start_flush(conn, FlushScope::Remote).expect("the flush starts");
    pair.wait(Who::Both, "a flush amid later puts", |pair| {
        pair.origin.attempt(Route::Outgoing(conn), |side| {
            accepted(side.call().put_buffered(conn, data.into(), key.at(8)))
        });
        flush.is_none_or(|token| !pair.origin.audit.tokens.contains_key(&token))
    });
    assert_eq!(region.memory().view().chunk(0, 8).to_vec(), data, "the put before the flush");
    pair.flush(conn, FlushScope::Remote).expect("the flush succeeds");
}

pub fn an_interface_flush_covers_every_connection(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let mut remotes: Vec<_> = (0..3).filter_map(|_| pair.remote(WORK_AREA, Rights::ALL)).collect();
    let _idle = pair.connect();
    let conns: Vec<_> = remotes.iter().map(|_| pair.connect()).collect();
    for scopes in [&[FlushScope::Remote][..], &SCOPES] {
        let mut lent = Vec::new();
        for (&conn, (region, key)) in conns.iter().zip(&mut remotes) {
            lent.push(mixed_work(&mut pair, conn, (region, *key), 9));
        }
        scopes.iter().for_each(|&scope| pair.flush_iface(scope));
        for (region, _) in &remotes {
            region.verify("the target's memory after a flush of the interface");
        }
        assert_eq!(pair.origin.call().flush_iface(FlushScope::Remote, None), Ok(Flush::Done));
    }
    pair.linger(Who::Both);
}

pub fn an_interface_check_is_done_only_if_everything_is(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some((mut region, key)) = pair.remote(WORK_AREA, Rights::ALL) else { return };
    let conn = pair.connect();
    let check = |pair: &mut Pair, region: &Region| {
        for scope in SCOPES {
            if pair.origin.call().flush_iface(scope, None).expect("it checks") == Flush::Done {
                assert_eq!(pair.origin.audit.tokens.len(), 0, "tokens out at `Done`, {scope:?}");
                if scope == FlushScope::Remote {
                    region.verify("the target's memory when the check says `Done`");
                }
            }
        }
    };
    for count in [1, 9] {
        let _lent = mixed_work(&mut pair, conn, (&mut region, key), count);
        pair.wait(Who::Both, "every token's report", |pair| {
            check(pair, &region);
            pair.origin.audit.tokens.is_empty()
        });
        pair.flush(conn, FlushScope::Remote).expect("the flush succeeds");
    }
}

/// Orders as the core does: by a fence, or by a flush if the transport has none.
pub(super) fn fence(pair: &mut Pair, conn: ConnId) -> crate::Result<()> {
    if pair.origin.call().fence(conn) { Ok(()) } else { pair.flush(conn, FlushScope::Remote) }
}

pub fn a_fence_orders_a_put_before_a_later_get_and_put(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some((mut region, key)) = pair.remote(WORK_AREA, Rights::ALL) else { return };
    let conn = pair.connect();
    let len = pair.offers.max_buffered.min(WORK_AREA);
    let tail = key.at(len as u64 - 8);
    for round in 0..16 {
        let data = noise(500 + round, len);
        pair.put(conn, data, key).expect("the put is posted");
        fence(&mut pair, conn).expect("the fence succeeds");
        let token = pair.get(conn, 8, tail).expect("the get is posted");
        fence(&mut pair, conn).expect("the fence succeeds");
        pair.put(conn, &[round as u8; 8], tail).expect("the put is posted");
        pair.flush(conn, FlushScope::Remote).expect("the flush succeeds");
        assert_eq!(pair.fetched(token), data[len - 8..], "a get between two fenced puts");
        region.will_hold(0, data);
        region.will_hold(len - 8, &[round as u8; 8]);
        region.verify("the target's memory after fenced puts");
    }
}

pub fn a_fence_orders_a_get_before_everything_later(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some((mut region, key)) = pair.remote(WORK_AREA, Rights::ALL) else { return };
    let conn = pair.connect();
    let len = pair.offers.max_buffered.min(WORK_AREA);
    let mut local = pair.local(pair.offers.max_zero_copy.clamp(1, WORK_AREA));
    // A backlog of gets gives the put time to overtake the last of them.
    for backlog in [1, 2, 8, 32] {
        let earlier: Vec<_> =
            (0..backlog).map(|_| pair.get(conn, len, key).expect("the get is posted")).collect();
        if backlog > 1 && pair.zero_copy(conn, Direction::Get, &local, key).is_some() {
            local.will_hold(0, region.expected(0, local.len()));
        }
        fence(&mut pair, conn).expect("the fence succeeds");
        pair.put(conn, &[backlog; 8], key.at(len as u64 - 8)).expect("the put is posted");
        let later = pair.get(conn, 1, key).expect("the get is posted");
        pair.wait_until_reported(later);
        assert_eq!(pair.origin.audit.tokens.len(), 0, "a get behind a fence was reported early");
        pair.flush(conn, FlushScope::Remote).expect("the flush succeeds");
        for token in earlier {
            assert_same_bytes(
                &pair.fetched(token),
                region.expected(0, len),
                "a get before a fence",
            );
        }
        local.verify("a get before a fence");
        region.will_hold(len - 8, &[backlog; 8]);
    }
}

pub fn a_fence_orders_puts_before_a_later_message(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some((mut region, key)) = pair.remote(WORK_AREA, Rights::ALL) else { return };
    let Some(link) = pair.link() else { return };
    for round in 0..8 {
        let _lent = mixed_work(&mut pair, link.conn, (&mut region, key), 9);
        fence(&mut pair, link.conn).expect("the fence succeeds");
        pair.carry(link.messages(), &[letter(round, 8)]);
        region.verify("the target's memory when a fenced message arrives");
        pair.flush(link.conn, FlushScope::Remote).expect("the flush succeeds");
    }
}
