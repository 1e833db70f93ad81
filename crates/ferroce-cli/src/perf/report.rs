//! The results, as a table or as JSON.

use std::io::{self, Write};

use ferroce::{Address, BackendKind};
use serde_json::{Value, json};

use super::client::Measurement;
use crate::backend::Outcome;

const PERCENTILES: [(&str, f64); 4] = [("p50", 0.5), ("p99", 0.99), ("p999", 0.999), ("max", 1.0)];

impl Measurement {
    fn per_second(&self) -> f64 {
        self.operations as f64 / self.elapsed.as_secs_f64()
    }

    fn bytes_per_second(&self) -> f64 {
        self.per_second() * f64::from(self.plan.size)
    }

    fn microseconds(&self, share: f64) -> Option<f64> {
        let index = (self.times.len().checked_sub(1)? as f64 * share).round() as usize;
        Some(self.times[index].as_nanos() as f64 / 1e3)
    }

    fn to_json(&self) -> Value {
        let times = PERCENTILES.map(|(name, share)| (name.into(), json!(self.microseconds(share))));
        json!({
            "test": self.plan.test.name(),
            "bytes": self.plan.size,
            "operations": self.operations,
            "seconds": self.elapsed.as_secs_f64(),
            "operations_per_second": self.per_second(),
            "bytes_per_second": self.bytes_per_second(),
            "microseconds": Value::Object(times.into_iter().collect()),
        })
    }

    fn to_cells(&self) -> Vec<String> {
        let mut cells = vec![self.plan.test.name(), self.plan.size.to_string()];
        cells.push(format!("{:.0}", self.per_second()));
        cells.push(format!("{:.1}", self.bytes_per_second() / 1e6));
        let time =
            |(_, share)| self.microseconds(share).map_or("-".into(), |it| format!("{it:.2}"));
        cells.extend(PERCENTILES.map(time));
        cells
    }
}

pub fn print(kind: BackendKind, server: Address, results: &[Measurement], json: bool) -> Outcome {
    let out = &mut io::stdout().lock();
    if json {
        let results: Vec<_> = results.iter().map(Measurement::to_json).collect();
        let (backend, server) = (kind.to_string(), server.to_string());
        let all = json!({ "backend": backend, "server": server, "results": results });
        return Ok(writeln!(out, "{all:#}")?);
    }
    writeln!(out, "Against {server}, on the {kind} back end:\n")?;
    let titles = ["TEST", "BYTES", "PER SECOND", "MB/s", "P50 µs", "P99 µs", "P99.9 µs", "MAX µs"];
    for row in [titles.map(String::from).to_vec()]
        .into_iter()
        .chain(results.iter().map(Measurement::to_cells))
    {
        let numbers: String = row[1..].iter().map(|cell| format!("{cell:>11}")).collect();
        writeln!(out, "{:<8}{numbers}", row[0])?;
    }
    Ok(())
}
