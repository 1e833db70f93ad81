//! Findings for programs: ferroce's own JSON, and SARIF 2.1.0.

use ferroce_check::{Finding, Level, Rule};
use serde_json::{Value, json};

use super::report::{Entry, Report};
use super::session::Ending;
use super::symbols::{Line, shorten};

pub fn json(report: &Report, ending: &Ending, adapter: &str, seed: u64, status: u8) -> Value {
    let frame = |Line { function, source, frame }: &Line| {
        json!({
            "function": function,
            "file": source.as_ref().map(|(file, _)| file),
            "line": source.as_ref().map(|(_, line)| line),
            "module": frame.module,
            "address": frame.address,
        })
    };
    let place = |(role, lines): &(String, Vec<Line>)| json!({ "role": role, "frames": Value::from_iter(lines.iter().map(frame)) });
    let finding = |Entry { finding, process, count, .. }: &Entry| {
        let Finding { rule, level, detail, places } = finding;
        json!({
            "rule": rule.name(),
            "level": level.name(),
            "detail": detail,
            "statement": rule.statement(),
            "effect": rule.effect(),
            "mend": rule.mend(),
            "process": process,
            "count": count,
            "places": Value::from_iter(places.iter().map(place)),
        })
    };
    json!({
        "status": status,
        "program_status": super::code_of(ending.status),
        "timed_out": ending.timed_out,
        "adapter": adapter,
        "seed": seed,
        "processes": report.processes,
        "suppressed": report.suppressed(),
        "findings": Value::from_iter(report.entries().map(finding)),
    })
}

pub fn sarif(report: &Report) -> Value {
    let rule = |rule: &Rule| {
        json!({
            "id": rule.name(),
            "shortDescription": { "text": rule.statement() },
            "fullDescription": { "text": format!("{} An adapter: {}", rule.statement(), rule.effect()) },
            "help": { "text": rule.mend() },
            "defaultConfiguration": { "level": level(rule.level()) },
        })
    };
    let driver = json!({
        "name": "ferroce check",
        "version": env!("CARGO_PKG_VERSION"),
        "rules": Value::from_iter(Rule::ALL.iter().map(rule)),
    });
    json!({
        "$schema": "https://json.schemastore.org/sarif-2.1.0.json",
        "version": "2.1.0",
        "runs": [{ "tool": { "driver": driver }, "results": Value::from_iter(report.entries().map(result)) }],
    })
}

fn level(level: Level) -> &'static str {
    if level == Level::Suspect { "warning" } else { level.name() }
}

fn result(Entry { finding, count, .. }: &Entry) -> Value {
    let Finding { rule, detail, places, .. } = finding;
    // Code scanning shows a result only at a file of the repository.
    let is_ours =
        |line: &&Line| line.source.as_ref().is_some_and(|it| !shorten(&it.0).starts_with('/'));
    let mut chosen = places.iter().filter_map(|(role, lines)| {
        let mut location = location(lines.iter().find(is_ours).or(lines.first())?);
        location["message"] = json!({ "text": role });
        Some(location)
    });
    let stack = |(role, lines): &(String, Vec<Line>)| {
        let frames = lines.iter().map(|line| json!({ "location": location(line) }));
        json!({ "message": { "text": role }, "frames": Value::from_iter(frames) })
    };
    json!({
        "ruleId": rule.name(),
        "level": level(finding.level),
        "message": { "text": format!("{detail}. {}", rule.mend()) },
        "occurrenceCount": count.max(&1),
        "locations": Value::from_iter(chosen.next()),
        "relatedLocations": Value::from_iter(chosen),
        "stacks": Value::from_iter(places.iter().map(stack)),
    })
}

fn location(Line { function, source, frame }: &Line) -> Value {
    let path = shorten(source.as_ref().map_or(&frame.module, |(file, _)| file));
    let mut uri = if path.starts_with('/') { "file://" } else { "" }.to_owned();
    uri.extend(path.bytes().map(|byte| match byte {
        _ if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) => {
            char::from(byte).to_string()
        }
        _ => format!("%{byte:02X}"),
    }));
    let mut physical = json!({ "artifactLocation": { "uri": uri } });
    match source {
        Some((_, line)) => physical["region"] = json!({ "startLine": line.max(&1) }),
        None => physical["address"] = json!({ "relativeAddress": frame.address }),
    }
    let logical = function.iter().map(|name| json!({ "name": name, "kind": "function" }));
    json!({ "physicalLocation": physical, "logicalLocations": Value::from_iter(logical) })
}
