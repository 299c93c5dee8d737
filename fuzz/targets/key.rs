//! Region keys: the core's, and each transport's part of one.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    rucx_fuzz::one_of(&[rucx_fuzz::packed::key, uct_shm::fuzz::key, uct_verbs::fuzz::key], bytes);
});
