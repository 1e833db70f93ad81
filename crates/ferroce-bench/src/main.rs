//! Measures ferroce beside its peers, in turns and within one run. `scripts/bench` starts this.

#![forbid(unsafe_code)]

mod chart;
mod echo;
mod measure;
mod report;
mod row;
mod rows;

use std::path::PathBuf;
use std::process::ExitCode;
use std::{fs, panic};

use clap::Parser;

use crate::row::{Outcome, Row, Samples};

/// Measures a release build of ferroce beside its peers. Figures move between runs; compare ratios.
#[derive(Parser)]
#[command(name = "scripts/bench")]
struct Arguments {
    /// Only the rows whose names start with one of these
    names: Vec<String>,
    /// How often to measure each side of a row
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Print JSON, with every sample, in place of the table
    #[arg(long)]
    json: bool,
    /// Draw the ratios in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// List the rows, and measure nothing
    #[arg(long)]
    list: bool,
}

fn main() -> ExitCode {
    if let Some(outcome) = echo::play() {
        outcome.unwrap();
        return ExitCode::SUCCESS;
    }
    let Arguments { names, runs, json, chart, list } = Arguments::parse();
    let mut rows = rows::all();
    if let Some(name) =
        names.iter().find(|name| !rows.iter().any(|row| row.name.starts_with(*name)))
    {
        eprintln!("no row's name starts with {name}; --list shows them");
        return ExitCode::from(2);
    }
    rows.retain(|row| names.is_empty() || names.iter().any(|name| row.name.starts_with(name)));
    if list {
        rows.iter().for_each(|row| println!("{:<26} {}", row.name, row.describe()));
        return ExitCode::SUCCESS;
    }

    if !json {
        println!("{}", report::HEADING);
    }
    let mut outcomes = Vec::new();
    for row in &rows {
        // The harness has printed the cause of a failure.
        let Ok(outcome) = panic::catch_unwind(|| run(row, runs)) else {
            eprintln!("{}: FAILED", row.name);
            continue;
        };
        if !json {
            println!("{}", report::line(&outcome));
        }
        outcomes.push(outcome);
    }
    if json {
        println!("{:#}", report::json(&outcomes));
    } else {
        println!(
            "\nMedians of {runs}; ± is half the range. The ratio is ferroce's median over the peer's."
        );
    }
    if let Some(path) = chart
        && let Err(error) = fs::write(&path, chart::draw(&outcomes))
    {
        eprintln!("cannot write {}: {error}", path.display());
        return ExitCode::FAILURE;
    }
    if outcomes.len() == rows.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// The sides take turns, so that a change in the machine's mood reaches both.
fn run(row: &Row, runs: u32) -> Outcome<'_> {
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..runs {
        ours.push((row.measure)());
        theirs.extend(row.peer.map(|(_, measure)| measure()));
    }
    Outcome { row, ours: Samples(ours), theirs: row.peer.map(|_| Samples(theirs)) }
}
