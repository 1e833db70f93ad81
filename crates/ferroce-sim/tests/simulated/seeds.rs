//! The random scenario.

use ferroce_sim::scenario::{self, Tally};

#[test]
fn two_thousand_seeds_break_no_rule() {
    let mut total = Tally::default();
    (0..2000).for_each(|seed| total.add(&scenario::run(seed)));
    // A scenario that had stopped doing one of these would pass too easily.
    for what in [
        "reliable messages",
        "unreliable messages",
        "connections made",
        "disconnections",
        "completions, failed",
        "completions, timed out",
        "crashes",
        "stops",
        "partitions",
        "devices removed",
        "loans pulled",
        "direct wake-ups",
        "changes during a READ",
        "windows closed during a WRITE",
        "regions taken back during a pull",
        "flushes after delivery",
    ] {
        assert!(total.0.get(what) > Some(&200), "too few {what}:\n{total}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    (0..50).for_each(|seed| assert_eq!(scenario::run(seed), scenario::run(seed), "seed {seed}"));
}
