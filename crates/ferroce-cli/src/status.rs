//! `ferroce status`: the listeners, connections and queue pairs of the user's processes.

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use ferroce_host::instruments::remote;
use serde_json::{Value, json};

use crate::backend::{Outcome, conclude};

const INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const HEADINGS: [&str; 11] = [
    "PID", "NAME", "STATE", "SPACE", "DEVICE", "LOCAL", "PEER", "QP", "SENT", "RECEIVED", "RESENT",
];
/// The counters of a queue pair's bytes, each with the member that `--watch` adds for its rate.
const RATES: [(&str, &str); 2] =
    [("sent_bytes", "sent_bytes_per_second"), ("received_bytes", "received_bytes_per_second")];

#[derive(clap::Args)]
pub struct Status {
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Print again every second, with rates
    #[arg(long)]
    watch: bool,
}

/// When each counter was read, and its value, by process, queue pair and name.
type Readings = HashMap<(Option<u64>, Option<u64>, &'static str), (Instant, u64)>;

impl Status {
    pub fn execute(self) -> ExitCode {
        conclude("status", self.show())
    }

    fn show(self) -> Outcome {
        let (mut out, mut readings) = (io::stdout().lock(), Readings::new());
        loop {
            let time = Instant::now();
            let mut processes: Vec<_> = remote::statuses()?.into_iter().map(process).collect();
            readings = add_rates(&mut processes, time, &readings);
            let text = match (self.json, self.watch, out.is_terminal()) {
                (true, ..) => format!("{}\n", json!({ "processes": processes })),
                (_, true, true) => format!("{CLEAR_SCREEN}{}", table(&processes)),
                (_, true, false) => format!("{}\n", table(&processes)),
                _ => table(&processes),
            };
            out.write_all(text.as_bytes())?;
            if !self.watch {
                return Ok(());
            }
            std::thread::sleep(INTERVAL.saturating_sub(time.elapsed()));
        }
    }
}

/// Escapes whatever a terminal might act on.
pub fn printable(text: &str) -> String {
    let plain = |it: char| matches!(it, ' '..='~');
    text.chars()
        .map(|it| if plain(it) { it.into() } else { it.escape_debug().to_string() })
        .collect()
}

fn process((id, answer): (u32, Result<String, ferroce_types::Error>)) -> Value {
    let report = answer.map_err(|error| printable(error.cause())).and_then(|text| {
        let report = serde_json::from_str(&text).ok().filter(Value::is_object);
        report.ok_or_else(|| "its report cannot be read".to_owned())
    });
    let error = json!(report.as_ref().err());
    let empty = json!({ "faults_allowed": false, "ids": [], "queue_pairs": [], "drops": {} });
    let mut process = report.unwrap_or(empty);
    let name = std::fs::read(format!("/proc/{id}/comm")).unwrap_or_default();
    process["pid"] = id.into();
    process["name"] = printable(String::from_utf8_lossy(&name).trim_end_matches('\n')).into();
    process["error"] = error;
    process
}

fn add_rates(processes: &mut [Value], time: Instant, before: &Readings) -> Readings {
    let mut readings = Readings::new();
    for process in processes {
        let id = process["pid"].as_u64();
        for qp in process["queue_pairs"].as_array_mut().into_iter().flatten() {
            for (counter, rate) in RATES {
                let Some(count) = qp[counter].as_u64() else { continue };
                let key = (id, qp["number"].as_u64(), counter);
                readings.insert(key, (time, count));
                if let Some(&(then, earlier)) = before.get(&key) {
                    let bytes = count.saturating_sub(earlier) as f64;
                    qp[rate] = ((bytes / (time - then).as_secs_f64()) as u64).into();
                }
            }
        }
    }
    readings
}

fn table(processes: &[Value]) -> String {
    let (mut rows, mut notes) = (vec![HEADINGS.map(String::from)], String::new());
    for process in processes {
        let list = |name: &str| process[name].as_array().into_iter().flatten();
        let mut unowned: HashMap<_, _> =
            list("queue_pairs").map(|qp| (qp["number"].as_u64(), qp)).collect();
        let before = rows.len();
        for id in list("ids") {
            rows.push(row(process, id, unowned.remove(&id["qp"].as_u64()).unwrap_or(&Value::Null)));
        }
        let rest = list("queue_pairs").filter(|qp| unowned.contains_key(&qp["number"].as_u64()));
        rows.extend(rest.map(|qp| row(process, &Value::Null, qp)));
        if rows.len() == before {
            rows.push(row(process, &Value::Null, &Value::Null));
        }
        let who = format!("{} ({})", process["pid"], cell(&process["name"]));
        if let Some(error) = process["error"].as_str() {
            notes += &format!("{who}: {error}\n");
        }
        for (cause, count) in process["drops"].as_object().into_iter().flatten() {
            notes += &format!("{who} dropped {}: {}\n", cell(count), printable(cause));
        }
    }
    let widths: [_; HEADINGS.len()] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].len()).max().unwrap_or(0));
    let line = |row: &[String; HEADINGS.len()]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).chain([notes]).collect()
}

/// An id, a queue pair, or both.
fn row(process: &Value, id: &Value, qp: &Value) -> [String; HEADINGS.len()] {
    let device = if id.is_null() { &qp["device"] } else { &id["device"] };
    let peer = match qp["peer_qp"].as_u64() {
        Some(number) if id.is_null() => format!("{} QP {number:#x}", cell(&qp["peer"])),
        _ => cell(&id["peer"]),
    };
    let pair = qp["number"].as_u64().map_or(cell(qp), |number| {
        format!("{number:#x} {} {}", cell(&qp["type"]), cell(&qp["state"]))
    });
    let [sent, received] = RATES.map(|(counter, rate)| {
        let rate = qp[rate].as_u64().map(|rate| format!(" ({}/s)", size(rate)));
        qp[counter].as_u64().map_or(cell(&Value::Null), size) + &rate.unwrap_or_default()
    });
    let [process, name, state, space, device, local] =
        [&process["pid"], &process["name"], &id["state"], &id["port_space"], device, &id["local"]]
            .map(cell);
    let resent = cell(&qp["retransmitted_packets"]);
    [process, name, state, space, device, local, peer, pair, sent, received, resent]
}

fn cell(value: &Value) -> String {
    match value {
        Value::String(text) => printable(text),
        Value::Number(number) => number.to_string(),
        _ => "-".to_owned(),
    }
}

fn size(bytes: u64) -> String {
    match (bytes.max(1).ilog10() / 3).min(4) {
        0 => format!("{bytes} B"),
        power => {
            let unit = ["kB", "MB", "GB", "TB"][power as usize - 1];
            format!("{:.1} {unit}", bytes as f64 / 1000_f64.powi(power.cast_signed()))
        }
    }
}
