//! Packets, MADs, private data, route headers, the kernel's replies and the subnet file.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ferroce_sim::fuzz::parsers(bytes);
    ferroce_host::netlink::fuzz(bytes);
});
