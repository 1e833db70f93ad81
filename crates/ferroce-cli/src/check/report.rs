//! The findings of all processes, with their lines, and with their repeats folded.

use std::collections::HashMap;

use ferroce_check::record::{Frame, Record};
use ferroce_check::{Finding, Level, Proof, Rule};

use super::journals::{Journal, Journals};
use super::suppressions::Suppressions;
use super::symbols::{Line, Symbols};
use super::text;

/// Findings whose calls agree in this many frames are one.
const TELLING_FRAMES: usize = 3;

/// A finding, as the first process to make it saw it.
pub struct Entry {
    pub finding: Finding<Vec<Line>>,
    pub process: u32,
    pub count: u64,
    is_suppressed: bool,
}

impl Entry {
    /// The innermost line of the call at fault.
    pub fn line(&self) -> Option<&Line> {
        self.finding.places.first()?.1.first()
    }
}

pub struct Report {
    /// `check` or `strict`.
    pub label: &'static str,
    pub shows_notes: bool,
    /// How many processes used RDMA, and how many of their journals could not be read whole.
    pub processes: usize,
    pub damaged: usize,
    symbols: Symbols,
    suppressions: Suppressions,
    entries: Vec<Entry>,
    known: HashMap<(Rule, Level, String), usize>,
}

impl Report {
    pub fn new(label: &'static str, suppressions: Suppressions) -> Self {
        let (symbols, entries, known) = Default::default();
        Self {
            label,
            shows_notes: false,
            processes: 0,
            damaged: 0,
            symbols,
            suppressions,
            entries,
            known,
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| !entry.is_suppressed)
    }

    pub fn suppressed(&self) -> usize {
        self.entries.len() - self.entries().count()
    }

    /// Shows a record at once if nothing can undo it, since the program may never end.
    pub fn note(&mut self, journal: &Journal, record: &Record) {
        if let Record::Finding(_, finding) = record
            && finding.rule.proof() == Proof::Seen
        {
            self.add(journal.id, finding, 0);
        }
    }

    /// Takes the counts of a run that is over, and the findings that depend on how it ended.
    pub fn conclude(&mut self, journals: &Journals, failed: bool) {
        self.processes = journals.iter().count();
        self.damaged = journals.iter().filter(|journal| journal.is_damaged).count();
        let mut suspects = Vec::new();
        for journal in journals.iter() {
            for (finding, count) in standing(journal) {
                match finding.rule.proof() {
                    Proof::Failure => suspects.push((journal.id, finding, count)),
                    // The program went on without what it asked for, which it may have meant to.
                    Proof::Refused if !failed => {
                        let level = finding.level.min(Level::Warning);
                        self.add(journal.id, &Finding { level, ..finding.clone() }, count);
                    }
                    _ => self.add(journal.id, finding, count),
                }
            }
        }
        if failed && self.entries().all(|entry| entry.finding.level < Level::Error) {
            suspects.into_iter().for_each(|(id, finding, count)| self.add(id, finding, count));
        }
    }

    /// Whether the same finding has been added.
    pub fn has(&mut self, finding: &Finding<Vec<Frame>>) -> bool {
        let key = key(&self.with_lines(finding));
        self.known.contains_key(&key)
    }

    pub fn add(&mut self, process: u32, finding: &Finding<Vec<Frame>>, count: u64) {
        let finding = self.with_lines(finding);
        let index = *self.known.entry(key(&finding)).or_insert(self.entries.len());
        if index == self.entries.len() {
            let is_suppressed = self.suppressions.cover(&finding);
            let entry = Entry { finding, process, count: 0, is_suppressed };
            if !is_suppressed && (self.shows_notes || entry.finding.level > Level::Note) {
                text::show(self.label, &entry);
            }
            self.entries.push(entry);
        }
        self.entries[index].count += count;
    }

    fn with_lines(&mut self, finding: &Finding<Vec<Frame>>) -> Finding<Vec<Line>> {
        let Finding { rule, level, detail, places } = finding;
        let places = places.iter().map(|(role, stack)| (role.clone(), self.symbols.lines(stack)));
        Finding { rule: *rule, level: *level, detail: detail.clone(), places: places.collect() }
    }
}

/// The findings that a process has not withdrawn, with their counts.
pub fn standing(journal: &Journal) -> impl Iterator<Item = (&Finding<Vec<Frame>>, u64)> {
    let tallies = journal.tallies();
    journal.records.iter().filter_map(move |record| {
        let Record::Finding(index, finding) = record else { return None };
        let least = u64::from(finding.rule.proof() == Proof::Seen);
        let count = tallies.get(*index).map_or(1, |count| least.max(*count));
        (count > 0).then_some((finding, count))
    })
}

fn key(finding: &Finding<Vec<Line>>) -> (Rule, Level, String) {
    let lines = finding.places.iter().flat_map(|(_, lines)| lines.iter().take(TELLING_FRAMES));
    (finding.rule, finding.level, lines.map(|line| format!("{line}\n")).collect())
}
