//! The fuzz targets' bodies, on seeded input.

use ferroce_sim::{Random, fuzz};
use ferroce_wire::mad::{CmMad, Reply, Request};

#[test]
fn parsers_survive_random_and_damaged_input() {
    let mad = |message| CmMad { transaction: 1, modifier: 0, message }.emit().to_vec();
    let samples = [
        vec![0; 300],
        mad(Request::default().into()),
        mad(Reply::default().into()),
        include_bytes!("../../../ferroce-subnet/tests/data/version-1.toml").to_vec(),
    ];
    let mut accepted = 0;
    for seed in 0..10_000 {
        let mut random = Random(seed);
        let mut bytes = samples[random.below(samples.len())].clone();
        for _ in 0..random.pick(&[1, 3, 30, 300]) {
            let end = random.pick(&[20, bytes.len()]);
            bytes[random.below(end)] = random.bits() as u8;
        }
        if random.chance(30) {
            bytes.truncate(random.below(bytes.len()));
        }
        accepted += fuzz::parsers(&bytes);
    }
    assert!(accepted > 1000, "only {accepted} inputs were accepted");
}

#[test]
fn live_engines_survive_changed_packets() {
    let sent: usize = (0..500).map(|seed| fuzz::packets(&Random(seed).bytes(300))).sum();
    assert!(sent > 5000, "only {sent} packets were changed");
}

#[test]
fn a_peer_that_scribbles_in_the_shared_memory_does_no_harm() {
    let corrupt = (0..500).filter(|seed| fuzz::ring(&Random(*seed).bytes(240))).count();
    assert!(corrupt > 50, "only {corrupt} links were found corrupt");
}
