//! The table, which is also Markdown, and the JSON.

use serde_json::{Value, json};

use crate::row::{Outcome, Samples};

pub const HEADING: &str = "\
| Row                     | ferroce                | Peer             | Its figure             | Ratio | Goal            |
|-------------------------|------------------------|------------------|------------------------|-------|-----------------|";

pub fn line(outcome: &Outcome) -> String {
    let row = outcome.row;
    let cell = |samples: &Samples| {
        format!("{} ± {} {}", rounded(samples.median()), rounded(samples.spread()), row.unit.symbol)
    };
    let goal = row.goal.map(|goal| {
        let bound = if row.unit.more_is_better { '≥' } else { '≤' };
        let verdict = if outcome.meets_goal() == Some(true) { "met" } else { "MISSED" };
        format!("{bound} {} {verdict}", rounded(goal))
    });
    format!(
        "| {:<23} | {:<22} | {:<16} | {:<22} | {:<5} | {:<15} |",
        row.name,
        cell(&outcome.ours),
        row.peer.map_or("", |(name, _)| name),
        outcome.theirs.as_ref().map(cell).unwrap_or_default(),
        outcome.ratio().map(rounded).unwrap_or_default(),
        goal.unwrap_or_default(),
    )
}

pub fn json(outcomes: &[Outcome]) -> Value {
    let side = |samples: &Samples| json!({ "median": samples.median(), "spread": samples.spread(), "samples": samples.0 });
    let describe = |outcome: &Outcome| {
        let row = outcome.row;
        json!({
            "name": row.name,
            "work": row.work,
            "unit": row.unit.symbol,
            "more_is_better": row.unit.more_is_better,
            "ferroce": side(&outcome.ours),
            "peer_name": row.peer.map(|(name, _)| name),
            "peer": outcome.theirs.as_ref().map(side),
            "ratio": outcome.ratio(),
            "goal": row.goal,
            "goal_met": outcome.meets_goal(),
        })
    };
    outcomes.iter().map(describe).collect()
}

/// About three significant digits.
pub fn rounded(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 100.0.. => 0,
        10.0.. => 1,
        0.1.. => 2,
        _ => 3,
    };
    format!("{value:.decimals$}")
}
