//! The core's wire messages and replies, fed to a real worker.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rucx_fuzz::puppet::run(bytes).unwrap_or_default());
