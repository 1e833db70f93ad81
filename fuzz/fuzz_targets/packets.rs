//! Changed packets, fed to live engines.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ferroce_sim::fuzz::packets(bytes);
});
