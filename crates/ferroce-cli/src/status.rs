//! `ferroce status`: the listeners, connections and queue pairs of the user's processes.

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use ferroce_host::instruments::remote;
use ferroce_host::instruments::report::{IdReport, QpReport, Report};
use serde::Serialize;
use serde_json::json;

use crate::backend::{Outcome, conclude};

const INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const HEADINGS: [&str; 11] = [
    "PID", "NAME", "STATE", "SPACE", "DEVICE", "LOCAL", "PEER", "QP", "SENT", "RECEIVED", "RESENT",
];

#[derive(clap::Args)]
pub struct Status {
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Print again every second, with rates
    #[arg(long)]
    watch: bool,
}

#[derive(Serialize)]
struct Process {
    pid: u32,
    name: String,
    /// Why it gave no report.
    error: Option<String>,
    #[serde(flatten)]
    report: Report,
}

/// By process and queue pair: when its counters were read, and the bytes sent and received.
type Readings = HashMap<(u32, u32), (Instant, u64, u64)>;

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

fn process((pid, answer): (u32, Result<String, ferroce_types::Error>)) -> Process {
    let answer = answer.map_err(|error| printable(error.cause())).and_then(|text| {
        serde_json::from_str(&text).map_err(|_| "its report cannot be read".to_owned())
    });
    let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    Process {
        pid,
        name: printable(String::from_utf8_lossy(&name).trim_end_matches('\n')),
        error: answer.as_ref().err().cloned(),
        report: answer.unwrap_or_default(),
    }
}

fn add_rates(processes: &mut [Process], time: Instant, before: &Readings) -> Readings {
    let mut readings = Readings::new();
    for process in processes {
        for qp in &mut process.report.queue_pairs {
            let key = (process.pid, qp.number);
            readings.insert(key, (time, qp.sent_bytes, qp.received_bytes));
            let Some(&(then, sent, received)) = before.get(&key) else { continue };
            let rate = |now: u64, earlier| {
                Some((now.saturating_sub(earlier) as f64 / (time - then).as_secs_f64()) as u64)
            };
            qp.sent_bytes_per_second = rate(qp.sent_bytes, sent);
            qp.received_bytes_per_second = rate(qp.received_bytes, received);
        }
    }
    readings
}

fn table(processes: &[Process]) -> String {
    let (mut rows, mut notes) = (vec![HEADINGS.map(String::from)], String::new());
    for process in processes {
        let Report { ids, queue_pairs, drops, .. } = &process.report;
        let mut unowned: HashMap<_, _> = queue_pairs.iter().map(|qp| (qp.number, qp)).collect();
        for id in ids {
            rows.push(row(process, Some(id), id.qp.and_then(|number| unowned.remove(&number))));
        }
        let rest = queue_pairs.iter().filter(|qp| unowned.contains_key(&qp.number));
        rows.extend(rest.map(|qp| row(process, None, Some(qp))));
        if ids.is_empty() && queue_pairs.is_empty() {
            rows.push(row(process, None, None));
        }
        let who = format!("{} ({})", process.pid, process.name);
        if let Some(error) = &process.error {
            notes += &format!("{who}: {error}\n");
        }
        for (cause, count) in drops {
            notes += &format!("{who} dropped {count}: {}\n", printable(cause));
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
fn row(
    process: &Process,
    id: Option<&IdReport>,
    qp: Option<&QpReport>,
) -> [String; HEADINGS.len()] {
    let (device, peer) = match (id, qp) {
        (Some(id), _) => (id.device.clone(), id.peer.clone()),
        (None, Some(QpReport { device, peer, peer_qp, .. })) => {
            let peer = peer.as_ref().zip(*peer_qp);
            (
                Some(device.clone()),
                peer.map(|(address, number)| format!("{address} QP {number:#x}")),
            )
        }
        (None, None) => (None, None),
    };
    let traffic = |bytes, rate: Option<u64>| {
        size(bytes) + &rate.map(|rate| format!(" ({}/s)", size(rate))).unwrap_or_default()
    };
    let cells = [
        Some(process.pid.to_string()),
        Some(process.name.clone()),
        id.map(|id| id.state.clone()),
        id.map(|id| id.port_space.clone()),
        device,
        id.and_then(|id| id.local.clone()),
        peer,
        qp.map(|qp| format!("{:#x} {} {}", qp.number, qp.r#type, qp.state)),
        qp.map(|qp| traffic(qp.sent_bytes, qp.sent_bytes_per_second)),
        qp.map(|qp| traffic(qp.received_bytes, qp.received_bytes_per_second)),
        qp.map(|qp| qp.retransmitted_packets.to_string()),
    ];
    cells.map(|cell| cell.map_or("-".into(), |text| printable(&text)))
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
