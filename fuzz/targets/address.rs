//! Worker addresses: the core's, and each transport's part of one.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    rucx_fuzz::one_of(
        &[
            rucx_fuzz::packed::address,
            uct_shm::fuzz::address,
            uct_tcp::fuzz::address,
            uct_verbs::fuzz::address,
        ],
        bytes,
    );
});
