//! What a transport says about itself, and what it makes of other addresses.

use crate::{
    AtomicKind, AtomicSet, ConnId, ErrorKind, MIN_MESSAGE, Width,
    conformance::{
        Fixture,
        pair::{Pair, Who},
        traffic::noise,
    },
};

/// Spoilt copies of an address or key, each with the kind of error that it must get.
pub(super) fn spoilt(sound: &[u8]) -> Vec<(Vec<u8>, ErrorKind)> {
    let mut copies: Vec<_> =
        (0..sound.len()).map(|len| (sound[..len].to_vec(), ErrorKind::Malformed)).collect();
    copies.push(([sound, &[0]].concat(), ErrorKind::Malformed));
    for step in [1, 0x80, 0xff] {
        let mut other = sound.to_vec();
        other[0] = other[0].wrapping_add(step);
        copies.push((other, ErrorKind::VersionMismatch));
    }
    copies
}

pub fn capabilities_are_consistent(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let offers = pair.offers.clone();
    assert!(offers.max_message == 0 || offers.max_message >= MIN_MESSAGE, "{offers:?}");
    assert!(offers.max_message > 0 || !offers.carries_acknowledgements, "{offers:?}");
    assert!(offers.max_message > 0 || offers.max_buffered > 0, "it offers nothing: {offers:?}");
    let has_atomics = offers.atomics != AtomicSet::NONE;
    if has_atomics || offers.max_short > 0 || offers.max_buffered > 0 || offers.max_zero_copy > 0 {
        assert!(offers.max_buffered >= 8, "RMA needs buffered calls: {offers:?}");
    }
    assert!(
        offers.max_zero_copy == 0 || offers.min_zero_copy <= offers.max_zero_copy,
        "{offers:?}"
    );
    assert_eq!(offers.atomics.contains(AtomicKind::CompareSwap, Width::U64), has_atomics);
    pair.link();
    assert_eq!(pair.origin.transport().capabilities(), offers, "capabilities never change");
}

pub fn domains_have_names(fixture: &Fixture) {
    assert!((1..=255).contains(&fixture.origin.name().len()));
    assert_eq!(fixture.origin.name(), fixture.target.name());
    assert!(!fixture.origin.device().is_empty() && !fixture.target.device().is_empty());
}

pub fn an_address_names_one_interface_for_its_life(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    assert!((1..=1024).contains(&pair.address.len()));
    pair.origin.transport().reaches(&pair.address).expect("the origin reaches the target");
    pair.linger(Who::Both);
    assert_eq!(pair.target().log.events(), [], "`reaches` makes no traffic");
    pair.link();
    assert_eq!(pair.target().transport().address(), pair.address);
    assert_ne!(pair.open(&*pair.fixture.target).transport().address(), pair.address);
}

pub fn cut_lengthened_and_other_version_addresses_are_refused(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    for (address, kind) in spoilt(&pair.address) {
        let reached = pair.origin.transport().reaches(&address);
        assert_eq!(reached.map_err(|error| error.kind()), Err(kind), "reaches({address:?})");
        let connected = pair.origin.call().connect(ConnId(0), &address);
        assert_eq!(connected.map_err(|error| error.kind()), Err(kind), "connect({address:?})");
    }
    // The refusals left nothing behind, under that id or any other.
    pair.linger(Who::Both);
    assert_eq!(pair.origin.log.events(), []);
    assert_eq!(pair.connect(), ConnId(0));
}

/// These bytes could name anyone, so they go only to `reaches`, which makes no traffic.
pub fn damaged_addresses_cause_no_panic(fixture: &Fixture) {
    let pair = Pair::new(fixture);
    let origin = pair.origin.transport();
    let judge = |address: &[u8]| {
        if let Err(error) = origin.reaches(address) {
            assert!(!error.to_string().is_empty(), "the refusal of {address:?} gives no reason");
        }
    };
    for at in 0..pair.address.len() {
        for byte in [0, 0xff, pair.address[at] ^ 1, pair.address[at] ^ 0x80] {
            let mut address = pair.address.clone();
            address[at] = byte;
            judge(&address);
        }
    }
    for seed in 0..200 {
        judge(&[&pair.address[..1], noise(seed, pair.address.len() - 1)].concat());
        judge(&[&pair.address[..1], noise(seed, seed)].concat());
    }
    assert!(origin.reaches(&[&pair.address[..1], noise(0, 1 << 20)].concat()).is_err());
    origin.reaches(&pair.address).expect("the sound address is still reached");
}
