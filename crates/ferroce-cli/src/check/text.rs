//! Findings and the summary, for people.

use std::io::{self, Write};
use std::os::unix::process::ExitStatusExt;

use ferroce_check::{Finding, Level};

use super::report::{Entry, Report};
use super::session::Ending;

const SHOWN_FRAMES: usize = 6;

/// Writes to standard error in one piece, since the program writes there too.
pub fn say(text: &str) {
    _ = io::stderr().write_all(text.as_bytes());
}

pub fn show(label: &str, Entry { finding, process, .. }: &Entry) {
    let Finding { rule, level, detail, places } = finding;
    let mut text = format!("ferroce[{process}] {label}: {}: {detail} [{rule}]\n", level.name());
    for (role, lines) in places {
        text += &format!("  {role} in\n");
        text.extend(lines.iter().take(SHOWN_FRAMES).map(|line| format!("      {line}\n")));
        if lines.is_empty() {
            text += "      a thread of ferroce's own\n";
        }
    }
    text += &format!("  The rule:   {}\n", rule.statement());
    text += &format!("  An adapter: {}\n", rule.effect());
    text += &format!("  To mend:    {}\n\n", rule.mend());
    say(&text);
}

fn counted(count: usize, what: &str) -> String {
    let plural = if what.ends_with('s') { "es" } else { "s" };
    format!("{count} {what}{}", if count == 1 { "" } else { plural })
}

pub fn summarise(report: &Report, ending: &Ending) {
    let of = |level| report.entries().filter(move |entry| entry.finding.level == level);
    let counts = Level::ALL.map(|level| (of(level).count(), level.name()));
    let mut parts: Vec<_> = counts
        .into_iter()
        .filter(|it| it.0 > 0)
        .map(|(count, name)| counted(count, name))
        .collect();
    if parts.is_empty() {
        parts.push("no findings".to_owned());
    }
    let mut text = match report.processes {
        0 => "nothing was checked, since no process used RDMA through ferroce".to_owned(),
        count => format!("{} in {}", parts.join(", "), counted(count, "process")),
    };
    if report.suppressed() > 0 {
        text += &format!(", and {} suppressed", report.suppressed());
    }
    text += &match (ending.status.code(), ending.status.signal()) {
        _ if ending.timed_out => ". The program was ended at the timeout.\n".to_owned(),
        (Some(0), _) => ". The program succeeded.\n".to_owned(),
        (Some(code), _) => format!(". The program failed with status {code}.\n"),
        (None, signal) => format!(". The program was ended by signal {}.\n", signal.unwrap_or(0)),
    };

    let mut rows: Vec<(&Entry, u64)> = Vec::new();
    for entry in Level::ALL.into_iter().flat_map(of) {
        let Finding { rule, level, .. } = entry.finding;
        let is_alike = |it: &Entry| (it.finding.rule, it.finding.level) == (rule, Level::Note);
        match rows.iter_mut().find(|(first, _)| is_alike(first) && level == Level::Note) {
            Some((_, count)) if !report.shows_notes => *count += entry.count,
            _ => rows.push((entry, entry.count)),
        }
    }
    for (entry, count) in rows {
        let Finding { rule, level, .. } = entry.finding;
        let line = entry.line().map(ToString::to_string).unwrap_or_default();
        text += &format!("  {:<8}{rule:<23}{count:>6}x  {line}\n", level.name());
    }
    if of(Level::Suspect).next().is_some() {
        text += "A suspect is what the device did before the program failed. `ferroce check --gentle` runs without.\n";
    }
    let mut serious = report.entries().filter(|entry| entry.finding.level > Level::Note);
    if serious.any(|entry| entry.line().is_some_and(|line| line.source.is_none())) {
        text +=
            "For files and lines, build with -g, or install the package of debugging symbols.\n";
    }
    if report.damaged > 0 {
        let processes = counted(report.damaged, "process");
        text += &format!(
            "The findings of {processes} could not all be read. Is it another release of ferroce?\n"
        );
    }
    say(&format!("ferroce {}: {text}", report.label));
}
