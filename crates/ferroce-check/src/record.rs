//! What a checked process tells the command: a line for each record, with tabs between its fields.

use std::fmt::Display;

use crate::{Finding, Level, Rule};

/// Changes whenever the records do, since a Rust program carries a ferroce of its own.
pub const VERSION: &str = "1";

/// A return address, as its file has it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frame {
    /// The executable or shared object.
    pub module: String,
    /// The address before relocation.
    pub address: u64,
}

/// One line of a process's journal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// The first line: the process's ID, and its command line.
    Process(u32, String),
    /// A finding, and the index of its tally.
    Finding(usize, Finding<Vec<Frame>>),
    /// A call that a sweep can fail: its function, its number among that function's, its stack.
    Call(String, u64, Vec<Frame>),
    /// The call that the sweep chose has failed.
    Failed,
    /// The process has destroyed something since.
    Tidied,
}

impl Record {
    /// Its line, with the line's end.
    pub fn encode(&self) -> String {
        let mut line = String::new();
        let mut put = |fields: &[&dyn Display]| {
            line.extend(fields.iter().map(|it| it.to_string().replace(['\t', '\n'], " ") + "\t"));
        };
        let mut stacks: Vec<(&str, &[Frame])> = Vec::new();
        match self {
            Self::Process(id, command) => put(&[&"process", &VERSION, id, command]),
            Self::Finding(tally, Finding { rule, level, detail, places }) => {
                put(&[&"finding", tally, rule, &level.name(), detail]);
                stacks.extend(places.iter().map(|(role, stack)| (role.as_str(), stack.as_slice())));
            }
            Self::Call(function, number, stack) => {
                put(&[&"call", number]);
                stacks.push((function, stack));
            }
            Self::Failed => put(&[&"failed"]),
            Self::Tidied => put(&[&"tidied"]),
        }
        for (label, frames) in stacks {
            put(&[&label, &frames.len()]);
            frames.iter().for_each(|frame| put(&[&frame.module, &frame.address]));
        }
        line.pop();
        line + "\n"
    }

    /// Reads a line. `None` if it is damaged, or another release's.
    pub fn decode(line: &str) -> Option<Self> {
        let fields = &mut line.trim_end_matches('\n').split('\t');
        Some(match fields.next()? {
            "process" if fields.next()? == VERSION => {
                Self::Process(fields.next()?.parse().ok()?, fields.next()?.to_owned())
            }
            "finding" => {
                let (tally, rule) = (fields.next()?.parse().ok()?, Rule::named(fields.next()?)?);
                let level = fields.next()?;
                let level = Level::ALL.into_iter().find(|known| known.name() == level)?;
                let detail = fields.next()?.to_owned();
                let places = std::iter::from_fn(|| labelled_stack(fields)).collect();
                Self::Finding(tally, Finding { rule, level, detail, places })
            }
            "call" => {
                let number = fields.next()?.parse().ok()?;
                let (function, stack) = labelled_stack(fields)?;
                Self::Call(function, number, stack)
            }
            "failed" => Self::Failed,
            "tidied" => Self::Tidied,
            _ => return None,
        })
    }
}

fn labelled_stack<'a>(fields: &mut impl Iterator<Item = &'a str>) -> Option<(String, Vec<Frame>)> {
    let (label, count) = (fields.next()?.to_owned(), fields.next()?.parse::<usize>().ok()?);
    let frame = |_| {
        Some(Frame { module: fields.next()?.to_owned(), address: fields.next()?.parse().ok()? })
    };
    Some((label, (0..count).map(frame).collect::<Option<_>>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_back_as_they_were_and_others_do_not() {
        let stack = vec![Frame { module: "/opt/my programs/a".into(), address: 0x1234 }];
        let places = vec![("made".into(), stack.clone()), ("posted".into(), vec![])];
        let finding =
            Finding { rule: Rule::Leak, level: Level::Note, detail: "a: b".into(), places };
        for record in [
            Record::Process(7, "a -b".into()),
            Record::Finding(3, finding),
            Record::Call("ibv_reg_mr".into(), 2, stack),
            Record::Failed,
            Record::Tidied,
        ] {
            assert_eq!(Record::decode(&record.encode()), Some(record));
        }
        assert_eq!(Record::Process(7, "a\tb\nc".into()).encode(), "process\t1\t7\ta b c\n");
        for line in ["", "process\t0\t7\ta", "finding\t1\tunheard-of\terror\tx", "call\t1\tf\t9"] {
            assert_eq!(Record::decode(line), None);
        }
    }
}
