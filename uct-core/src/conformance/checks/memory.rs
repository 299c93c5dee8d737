//! What a domain allocates, registers and maps.
#![expect(unsafe_code, reason = "asks for an allocation at a fixed address")]

use super::addresses::spoilt;
use crate::{
    Allocation, Atomic, AtomicKind, ErrorKind, Mapping, Pages, Placement, Reach, Rights, Width,
    conformance::{
        Fixture,
        pair::Pair,
        traffic::{assert_same_bytes, noise},
    },
};

const LEN: usize = 1 << 16;

/// Memory of the target's. `None` if its domain leaves allocating to others.
fn allocate(pair: &Pair, len: usize) -> Option<Allocation> {
    let allocated = pair.fixture.target.allocate(len, Rights::ALL, Placement::ANYWHERE);
    let allocation = allocated.expect("a small allocation succeeds or is declined");
    if allocation.is_none() {
        let unpacked = pair.fixture.origin.unpack(&[], len, Rights::ALL);
        assert!(unpacked.is_err(), "an empty key unpacks to {unpacked:?}");
    }
    allocation
}

#[track_caller]
fn map(pair: &Pair, allocation: &Allocation) -> Mapping {
    match pair.fixture.origin.unpack(&allocation.pack(), allocation.memory().len(), Rights::ALL) {
        Ok(Reach::Mapped(mapping)) => mapping,
        other => panic!("an allocation's key unpacks to {other:?}"),
    }
}

#[track_caller]
fn assert_zeroed(allocation: &Allocation, what: &str) {
    let memory = allocation.memory();
    assert_same_bytes(&memory.view().to_vec(), &vec![0; memory.len()], what);
}

#[track_caller]
fn assert_shared(allocation: &Allocation, mapping: &Mapping) {
    let (owner, peer) = (allocation.memory(), mapping.memory());
    assert!(mapping.is_live());
    assert_eq!(peer.len(), owner.len());
    for (seed, writer, reader) in [(1, owner, peer), (2, peer, owner)] {
        writer.copy_from(noise(seed, owner.len()).into());
        assert_same_bytes(&reader.view().to_vec(), noise(seed, owner.len()), "shared memory");
    }
}

pub fn allocations_are_zeroed_aligned_and_mapped(fixture: &Fixture) {
    let pair = Pair::new(fixture);
    let mut kept = Vec::new();
    for len in [1, 8, 4095, 4096, 4097, LEN, (1 << 20) + 1] {
        let Some(allocation) = allocate(&pair, len) else { return };
        assert_eq!(allocation.memory().len(), len);
        assert!(allocation.memory().as_ptr().addr().is_multiple_of(rustix::param::page_size()));
        assert!(allocation.pack().len() <= 255);
        assert_zeroed(&allocation, "a new allocation");
        let mapping = map(&pair, &allocation);
        assert_shared(&allocation, &mapping);
        if len >= 8 {
            let swap = |value| Atomic::new(AtomicKind::Swap, Width::U64, value, 0);
            allocation.memory().atomic(0, swap(7));
            assert_eq!(mapping.memory().atomic(0, swap(8)), Some(7), "the mapping is aligned too");
        }
        kept.push(allocation);
    }
}

pub fn a_freed_allocation_is_not_live_and_never_reused(fixture: &Fixture) {
    let pair = Pair::new(fixture);
    let Some(neighbour) = allocate(&pair, LEN) else { return };
    let freed = allocate(&pair, LEN).expect("it allocates");
    let (packed, stale, sound) = (freed.pack(), map(&pair, &freed), map(&pair, &neighbour));
    assert_shared(&freed, &stale);
    drop(freed);
    assert!(!stale.is_live() && sound.is_live());
    for seed in 0..40 {
        let successor = allocate(&pair, LEN).expect("it allocates");
        stale.memory().copy_from(noise(seed, LEN).into());
        assert_zeroed(&successor, "an allocation after a late store to an older one");
        assert!(!stale.is_live(), "a later allocation revived a freed one");
        match pair.fixture.origin.unpack(&packed, LEN, Rights::ALL) {
            Ok(Reach::Mapped(mapping)) => {
                assert!(!mapping.is_live(), "a stale key maps live memory")
            }
            Ok(other) => panic!("a stale key unpacks to {other:?}"),
            Err(error) => assert_ne!(error.kind(), ErrorKind::VersionMismatch, "{error}"),
        }
    }
    assert_zeroed(&neighbour, "an allocation after late stores to its neighbour");
}

pub fn a_mapping_outlives_its_allocation_and_interfaces(fixture: &Fixture) {
    let pair = Pair::new(fixture);
    let Some(allocation) = allocate(&pair, LEN) else { return };
    let mapping = map(&pair, &allocation);
    drop(pair);
    assert_shared(&allocation, &mapping);
    drop(allocation);
    let copy = mapping.clone();
    drop(mapping);
    copy.memory().copy_from(noise(3, LEN).into());
    assert!(!copy.is_live());
}

pub fn a_fixed_allocation_is_in_place_and_mapped_elsewhere(fixture: &Fixture) {
    let pair = Pair::new(fixture);
    let reserved = Pages::anonymous(LEN, Placement::ANYWHERE).expect("there is memory");
    reserved.memory().copy_from(noise(4, LEN).into());
    let address = reserved.memory().as_ptr().expose_provenance();
    // SAFETY: the range is `reserved`, which is forgotten unless the domain declines.
    let placement = unsafe { Placement::fixed(address) };
    let reserved = std::mem::ManuallyDrop::new(reserved);
    let allocated = pair.fixture.target.allocate(LEN, Rights::ALL, placement);
    let Some(allocation) = allocated.expect("a fixed allocation succeeds or is declined") else {
        let reserved = std::mem::ManuallyDrop::into_inner(reserved);
        let left = reserved.memory().view().to_vec();
        return assert_same_bytes(&left, noise(4, LEN), "a range that the domain declined");
    };
    assert_eq!(allocation.memory().as_ptr().addr(), address);
    assert_zeroed(&allocation, "a fixed allocation");
    let mapping = map(&pair, &allocation);
    assert_shared(&allocation, &mapping);
    // The range is the caller's to map again, and a late store would land in whatever came next.
    assert_ne!(mapping.memory().as_ptr().addr(), address, "the mapping is the caller's own range");
    drop(allocation);
    assert!(!mapping.is_live());
    mapping.memory().copy_from(noise(5, LEN).into());
}

pub fn a_key_maps_no_more_than_was_allocated(fixture: &Fixture) {
    let pair = Pair::new(fixture);
    let Some(allocation) = allocate(&pair, LEN) else { return };
    for len in [1 << 40, isize::MAX as usize, usize::MAX] {
        let unpacked = pair.fixture.origin.unpack(&allocation.pack(), len, Rights::ALL);
        assert!(unpacked.is_err(), "{LEN} bytes unpack as {len}: {unpacked:?}");
    }
}

pub fn an_impossible_allocation_is_refused(fixture: &Fixture) {
    let pair = Pair::new(fixture);
    for len in [1 << 60, isize::MAX as usize, usize::MAX] {
        let allocated = pair.fixture.target.allocate(len, Rights::ALL, Placement::ANYWHERE);
        assert!(!matches!(allocated, Ok(Some(_))), "{len} bytes were allocated");
    }
    if let Some(allocation) = allocate(&pair, LEN) {
        assert_shared(&allocation, &map(&pair, &allocation));
    }
}

pub fn cut_lengthened_and_other_version_keys_are_refused(fixture: &Fixture) {
    let mut pair = Pair::new(fixture);
    let allocation = allocate(&pair, LEN);
    let region = pair.register(&*pair.fixture.target.clone(), LEN, Rights::ALL);
    let unpack = |packed: &[u8]| pair.fixture.origin.unpack(packed, LEN, Rights::ALL);
    let registered = region.registration.as_ref().map(|registration| registration.pack());
    for packed in allocation.iter().map(Allocation::pack).chain(registered) {
        assert!((1..=255).contains(&packed.len()));
        if let Reach::Device(key) = unpack(&packed).expect("a sound key unpacks") {
            let owner = region.memory().as_ptr().addr() as u64;
            assert_eq!(key.address % 8, owner % 8, "a device key is aligned as its memory is");
        }
        for (bytes, kind) in spoilt(&packed) {
            let refusal = unpack(&bytes).map(drop).map_err(|error| error.kind());
            assert_eq!(refusal, Err(kind), "unpack({bytes:?})");
        }
        // Random fields could name another process, so the garbage is the extremes.
        for filler in [0, 0xff] {
            let mut garbage = vec![filler; packed.len()];
            garbage[0] = packed[0];
            let is_live = matches!(unpack(&garbage), Ok(Reach::Mapped(m)) if m.is_live());
            assert!(garbage == packed || !is_live, "{garbage:?} maps live memory");
        }
    }
    assert!(unpack(&[]).is_err() && unpack(&[0xff; 4096]).is_err());
}
