//! The findings that the user knows of, and wants left out.

use std::fs;
use std::path::PathBuf;

use ferroce_check::{Finding, Rule};

use super::symbols::Line;
use crate::backend::Outcome;

/// Each a rule, or any, and a text that a frame must hold.
#[derive(Default)]
pub struct Suppressions(Vec<(Option<Rule>, String)>);

impl Suppressions {
    pub fn read(files: &[PathBuf]) -> Outcome<Self> {
        let mut all = Vec::new();
        for file in files {
            let name = file.display();
            let bytes = fs::read(file).map_err(|error| format!("{name}: {error}"))?;
            let text = encoding_rs::UTF_8.decode(&bytes).0.replace("\r\n", "\n");
            for (line, number) in text.split(['\r', '\n']).zip(1..) {
                let line = line.split('#').next().unwrap_or_default().trim();
                let (rule, text) = line.split_once(':').unwrap_or((line, ""));
                let rule = match rule.trim() {
                    _ if line.is_empty() => continue,
                    "*" => None,
                    rule => Some(Rule::named(rule).ok_or_else(|| {
                        let rules: Vec<_> = Rule::ALL.iter().map(|rule| rule.name()).collect();
                        let rules = rules.join(", ");
                        format!("{name}:{number}: expected RULE or RULE:TEXT, and {rule:?} is not * or one of {rules}")
                    })?),
                };
                all.push((rule, text.trim().trim_matches('*').to_owned()));
            }
        }
        Ok(Self(all))
    }

    pub fn cover(&self, finding: &Finding<Vec<Line>>) -> bool {
        let lines = || finding.places.iter().flat_map(|(_, lines)| lines);
        let holds = |line: &Line, text: &str| {
            let source = line.source.iter().map(|(file, line)| format!("{file}:{line}"));
            let mut names = source.chain(line.function.clone()).chain([line.frame.module.clone()]);
            // Line 1 is not line 12.
            let is_whole = |rest: &str| !(text.contains(':') && rest.starts_with(char::is_numeric));
            names.any(|name| name.split(text).skip(1).any(is_whole))
        };
        self.0.iter().any(|(rule, text)| {
            rule.is_none_or(|rule| rule == finding.rule)
                && (text.is_empty() || lines().any(|line| holds(line, text)))
        })
    }
}
