//! The core's addresses and keys: raw, and as changes to a real one under a checksum that holds.

use std::{sync::LazyLock, time::Duration};

use rucx::{AtomicOp, Config, Context, PACKED_PREFIX, Rights};

const PATIENCE: Duration = Duration::from_secs(10);

/// It has only `self`, so no address or key leads out of this process.
static CONTEXT: LazyLock<Context> =
    LazyLock::new(|| Config::default().transports("self").open().unwrap());

/// `real` with another body, and sealed again. The first byte of `input` says how much is cut from
/// the body's end, and the rest is xor-ed over it, so that it may also grow.
fn altered(real: &[u8], input: &[u8]) -> Vec<u8> {
    let (&cut, changes) = input.split_first().unwrap_or((&0, &[]));
    let mut bytes = real[..(real.len() - 4).saturating_sub(cut.into()).max(PACKED_PREFIX)].to_vec();
    bytes.resize(bytes.len().max(PACKED_PREFIX + changes.len().min(4096)), 0);
    bytes[PACKED_PREFIX..].iter_mut().zip(changes).for_each(|(byte, change)| *byte ^= change);
    let len = (bytes.len() + 4) as u16;
    bytes[5..7].copy_from_slice(&len.to_le_bytes());
    bytes[7] = bytes[..7].iter().fold(0, |check, byte| check ^ byte);
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// An address is refused, or gives an endpoint that can be used.
pub fn address(bytes: &[u8]) {
    let worker = CONTEXT.worker().unwrap();
    assert_eq!(altered(worker.address(), &[]), worker.address(), "the frame has changed");
    let _ = rucx::packed_len(bytes);
    for address in [bytes, &altered(worker.address(), bytes)] {
        if let Ok(endpoint) = worker.connect(address) {
            endpoint.lanes().unwrap();
            let _ = endpoint.try_send(0, b"header", b"data");
        }
    }
}

/// Whatever a key claims, it changes no region that is read-only.
pub fn key(bytes: &[u8]) {
    let worker = CONTEXT.worker().unwrap();
    let regions = [CONTEXT.register(vec![0; 64], Rights::READ), CONTEXT.allocate(64, Rights::READ)];
    for region in regions.map(Result::unwrap) {
        for packed in [bytes, &altered(region.key(), bytes)] {
            let Ok(key) = CONTEXT.unpack_key(packed) else { continue };
            let (endpoint, last) =
                (worker.connect(worker.address()).unwrap(), key.len().saturating_sub(8));
            let _ = endpoint.get(&mut [0; 8], &key, last, PATIENCE);
            let _ = endpoint.put(&[1; 8], &key, last, PATIENCE);
            let _ = endpoint.fetch(AtomicOp::Add(1u64), &key, 0, PATIENCE);
        }
        assert_eq!(region.load::<[u8; 64]>(0).unwrap(), [0; 64]);
    }
}
