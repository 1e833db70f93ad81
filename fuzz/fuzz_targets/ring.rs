//! The contents of a local link's shared memory.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ferroce_sim::fuzz::ring(bytes);
});
