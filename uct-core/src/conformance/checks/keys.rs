//! What a device does with a key that doesn't grant the access.

use super::flush::fence;
use crate::{
    Atomic, AtomicKind, AtomicSet, ConnId, DeviceKey, Flush, FlushScope, Result, Rights, Width,
    conformance::{
        Event, Fixture,
        pair::{Pair, Who},
        region::Region,
    },
};

const LEN: usize = 4096;

fn put(pair: &mut Pair, conn: ConnId, key: DeviceKey) -> Result<()> {
    pair.put(conn, &[0xaa; 8], key)
}

fn get(pair: &mut Pair, conn: ConnId, key: DeviceKey) -> Result<()> {
    pair.get(conn, 8, key).map(drop)
}

/// Checks that `access` fails its own connection, stops what is fenced behind it, and does no more.
#[track_caller]
fn is_rejected(
    pair: &mut Pair,
    (region, key): (&Region, DeviceKey),
    access: impl FnOnce(&mut Pair, ConnId, DeviceKey) -> Result<()>,
) {
    let (mut sound, sound_key) = pair.remote(16, Rights::ALL).expect("it has RMA");
    let (conn, bystander) = (pair.connect(), pair.connect());
    let seen = pair.origin.log.events().len();
    pair.doom(conn);
    let outcome = access(pair, conn, key)
        .and_then(|()| fence(pair, conn))
        .and_then(|()| put(pair, conn, sound_key))
        .and_then(|()| pair.flush(conn, FlushScope::Remote));
    assert!(outcome.is_err(), "a flush succeeded after an access that the key doesn't grant");
    let heard = &pair.origin.log.events()[seen..];
    assert!(!heard.iter().any(|event| matches!(event, Event::Fetched(..) | Event::Closed(_))));
    if heard.iter().any(|event| matches!(event, Event::Failed(..))) {
        let check = pair.origin.call().flush_iface(FlushScope::Remote, None);
        assert_ne!(check, Ok(Flush::Done), "the interface's check hides a lost operation");
    }
    pair.disconnect(conn);

    put(pair, bystander, sound_key.at(8)).expect("another connection is unharmed");
    sound.will_hold(8, &[0xaa; 8]);
    pair.flush_iface(FlushScope::Remote);
    pair.linger(Who::Both);
    region.verify("memory that a rejected access named");
    sound.verify("memory that a put behind a rejected access named");
    pair.disconnect(bystander);
}

pub fn a_revoked_key_fails_only_its_connection(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some((mut region, key)) = pair.remote(LEN, Rights::ALL) else { return };
    region.registration = None;
    is_rejected(&mut pair, (&region, key), put);
    is_rejected(&mut pair, (&region, key), get);
}

pub fn an_access_out_of_bounds_fails_only_its_connection(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some((region, key)) = pair.remote(LEN, Rights::ALL) else { return };
    is_rejected(&mut pair, (&region, key.at(LEN as u64 - 7)), put);
    is_rejected(&mut pair, (&region, key.at(8u64.wrapping_neg())), put);
    is_rejected(&mut pair, (&region, key.at(LEN as u64)), get);
}

pub fn an_access_without_the_right_fails_only_its_connection(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some((region, key)) = pair.remote(LEN, Rights::READ) else { return };
    is_rejected(&mut pair, (&region, key), put);
    let (region, key) = pair.remote(LEN, Rights::WRITE).expect("it has RMA");
    is_rejected(&mut pair, (&region, key), get);
    if pair.offers.atomics != AtomicSet::NONE {
        let (region, key) = pair.remote(LEN, Rights::READ | Rights::WRITE).expect("it has RMA");
        let swap = Atomic::new(AtomicKind::CompareSwap, Width::U64, 1, 0);
        is_rejected(&mut pair, (&region, key), |pair, conn, key| {
            let token = pair.token();
            pair.atomic(conn, swap, key, Some(token))
        });
    }
}

pub fn an_interface_flush_ends_when_a_connection_fails(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let Some((mut region, key)) = pair.remote(LEN, Rights::ALL) else { return };
    let (conn, bystander) = (pair.connect(), pair.connect());
    put(&mut pair, bystander, key).expect("the put is posted");
    region.will_hold(0, &[0xaa; 8]);
    pair.doom(conn);
    let posted = put(&mut pair, conn, key.at(LEN as u64));
    if posted.is_err() {
        pair.disconnect(conn);
    }
    pair.flush_iface(FlushScope::Remote);
    region.verify("the target's memory after a flush of the interface");
    let failed = pair.origin.log.events().iter().any(|event| matches!(event, Event::Failed(..)));
    assert!(posted.is_err() || failed, "the interface was flushed before the failure was reported");
}
