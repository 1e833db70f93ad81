//! Runs a range of the simulator's seeds, or replays one with its log.
#![forbid(unsafe_code)]

use std::process::ExitCode;

use ferroce_sim::scenario::{self, Tally};
use tracing::{Event, Metadata, Subscriber, field, span};

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|text| text.parse()).collect();
    let seeds = match numbers.as_deref() {
        Ok(&[seed]) => {
            tracing::subscriber::set_global_default(Printer).expect("no log is set up yet");
            seed..seed + 1
        }
        Ok(&[first, count]) => first..first + count,
        _ => {
            eprintln!("usage: ferroce-sim SEED, or ferroce-sim FIRST COUNT");
            return ExitCode::from(2);
        }
    };
    let (mut total, mut failures) = (Tally::default(), 0);
    for seed in seeds {
        match std::panic::catch_unwind(|| scenario::run(seed)) {
            Ok(tally) => total.add(&tally),
            Err(_) => failures += 1,
        }
        if failures == 10 {
            break;
        }
    }
    println!("{total}{failures} seeds failed");
    if failures == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Prints every message.
struct Printer;

impl Subscriber for Printer {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |_: &field::Field, value: &dyn std::fmt::Debug| println!("{value:?}"));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
