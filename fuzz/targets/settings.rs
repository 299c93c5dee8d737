//! Settings, and what a launcher says.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    rucx_fuzz::one_of(&[rucx_fuzz::settings::set, rucx::fuzz::settings, rucx::fuzz::pmi], bytes);
});
