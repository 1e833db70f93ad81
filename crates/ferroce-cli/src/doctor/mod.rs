//! `ferroce doctor`.

mod host;
mod peer;
mod program;

use std::io::{self, Write};
use std::process::ExitCode;

use crate::backend::{Outcome, conclude};
use crate::peer::look_up;

#[derive(clap::Args)]
pub struct Doctor {
    /// Also check the way to a HOST or HOST:PORT, or whether a PROGRAM gets RDMA
    #[arg(value_name = "HOST|PROGRAM")]
    subject: Option<String>,
}

/// What one check found.
struct Finding {
    subject: &'static str,
    verdict: Verdict,
    fact: String,
}

enum Verdict {
    Fine,
    /// It works, and this would make it faster.
    Slow(String),
    /// It does not work, and this would mend it.
    Broken(String),
}

impl Finding {
    fn fine(subject: &'static str, fact: impl ToString) -> Self {
        Self { subject, verdict: Verdict::Fine, fact: fact.to_string() }
    }

    fn slow(subject: &'static str, fact: impl ToString, remedy: impl ToString) -> Self {
        Self { subject, verdict: Verdict::Slow(remedy.to_string()), fact: fact.to_string() }
    }

    fn broken(subject: &'static str, fact: impl ToString, remedy: impl ToString) -> Self {
        Self { subject, verdict: Verdict::Broken(remedy.to_string()), fact: fact.to_string() }
    }
}

impl Doctor {
    pub fn execute(self) -> ExitCode {
        conclude("doctor", self.run())
    }

    fn run(self) -> Outcome {
        let engine = ferroce_host::engine()?;
        let mut broken = print(&host::check(&engine))?;
        if let Some(subject) = &self.subject {
            let program = match subject.contains('/') {
                true => Some(subject.into()),
                false => program::find(subject).filter(|_| look_up(subject, 0).is_err()),
            };
            broken += print(&match program {
                Some(path) => program::check(&path)?,
                None => peer::check(&engine, subject)?,
            })?;
        }
        if broken > 0 { Err(format!("{broken} of the checks failed").into()) } else { Ok(()) }
    }
}

/// Returns how many are broken.
fn print(findings: &[Finding]) -> io::Result<usize> {
    let out = &mut io::stdout().lock();
    for Finding { subject, verdict, fact } in findings {
        let (word, remedy) = match verdict {
            Verdict::Fine => ("ok", None),
            Verdict::Slow(remedy) => ("slow", Some(remedy)),
            Verdict::Broken(remedy) => ("FAIL", Some(remedy)),
        };
        writeln!(out, "{word:<5} {subject:<15} {fact}")?;
        if let Some(remedy) = remedy {
            writeln!(out, "{:21} -> {remedy}", "")?;
        }
    }
    Ok(findings.iter().filter(|finding| matches!(finding.verdict, Verdict::Broken(_))).count())
}
