//! One transfer that passes what 31 bits, and 32, can count.

use crate::support::{PATIENCE, Pair, Path, pattern};

const BLOCK: usize = 1 << 20;

/// Calls `visit` with each block's offset and bytes, which begin with that offset.
fn for_each_block(len: usize, mut visit: impl FnMut(usize, &[u8])) {
    let mut block = pattern(1, BLOCK);
    for offset in (0..len).step_by(BLOCK) {
        block[..8].copy_from_slice(&offset.to_ne_bytes());
        visit(offset, &block[..BLOCK.min(len - offset)]);
    }
}

fn put_and_get(path: Path, len: usize) {
    let (pair, patience) = (Pair::new(path, 1 + len), 5 * PATIENCE);
    let mut data = Vec::with_capacity(len);
    for_each_block(len, |_, block| data.extend_from_slice(block));
    let put = pair.endpoint.start_put(data, &pair.area.key, 1).unwrap();
    let mut data = put.wait(patience).unwrap();
    pair.flush();
    pair.target.run(len, |host, len| {
        let mut found = vec![0; BLOCK];
        for_each_block(len, |offset, block| {
            host.region(0).read(1 + offset, &mut found[..block.len()]).unwrap();
            assert!(found.starts_with(block), "the put is wrong at {offset}");
        });
    });
    let zeros = vec![0; BLOCK];
    data.chunks_mut(BLOCK).for_each(|block| block.copy_from_slice(&zeros[..block.len()]));
    pair.endpoint.get(&mut data, &pair.area.key, 1, patience).unwrap();
    for_each_block(len, |offset, block| {
        assert!(data[offset..].starts_with(block), "the get is wrong at {offset}");
    });
}

macro_rules! exact {
    ($($test:ident: $path:ident, $gibibytes:literal;)*) => {$(
        #[test]
        #[ignore = "needs up to 9 GiB of memory"]
        fn $test() {
            put_and_get(Path::$path, ($gibibytes << 30) + 4099);
        }
    )*};
}

exact! {
    over_4_gib_is_exact_on_mapped_memory: Mapped, 4;
    over_4_gib_is_exact_through_rings: Heap, 4;
    over_4_gib_is_exact_on_tcp: Tcp, 4;
    over_2_gib_is_exact_on_loopback: Loopback, 2;
}
