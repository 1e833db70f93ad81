//! `ferroce check`: runs a program under the checks, and reports what its processes found.

mod journals;
mod machine;
mod report;
mod session;
mod suppressions;
mod sweep;
mod symbols;
mod text;

use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;
use std::{env, fs, io};

use ferroce_check::Level;
use ferroce_host::instruments::{check, settings};

use self::session::Session;
use self::suppressions::Suppressions;
use crate::backend::Outcome;
use crate::instruments::{Instruments, checked, finish_capture};
use crate::{library, run};

#[derive(clap::Args)]
pub struct Check {
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    /// `common`, `connectx`, `e810`, `netxtreme`, `soft-roce`, `ferroce`, or a file with the output
    /// of `ibv_devinfo -v`; by default `common` [env: FERROCE_ADAPTER]
    #[arg(long, value_name = "NAME|FILE")]
    adapter: Option<String>,
    /// Pin this much in place of `ulimit -l`, such as 64M or unlimited [env: FERROCE_LOCKED_MEMORY]
    #[arg(long, value_name = "SIZE", value_parser = checked(check::size))]
    locked_memory: Option<String>,
    /// Keep the rules and the limits, on a device that is not hostile [env: FERROCE_GENTLE]
    #[arg(long)]
    gentle: bool,
    /// Run the program again with each of its calls failing in turn
    #[arg(long)]
    sweep: bool,
    /// End a run, and fail, after this many seconds
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// The least level that gives a failing status
    #[arg(long, value_enum, value_name = "LEVEL", default_value = "warning")]
    fail_on: Threshold,
    /// Leave out the findings that this file lists, as RULE or RULE:TEXT
    #[arg(long, value_name = "FILE")]
    suppressions: Vec<PathBuf>,
    /// Show notes in full
    #[arg(long)]
    notes: bool,
    /// Print the findings as JSON; the program's own output goes to standard error
    #[arg(long)]
    json: bool,
    /// Write the findings to a SARIF file, for code scanning
    #[arg(long, value_name = "FILE")]
    sarif: Option<PathBuf>,
    #[command(flatten)]
    instruments: Instruments,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Threshold {
    Error,
    Warning,
    Note,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.trim_end_matches('s').parse().ok().map(Duration::try_from_secs_f64);
    time.and_then(Result::ok).filter(|it| !it.is_zero()).ok_or("expected seconds, such as 30")
}

impl Check {
    pub fn execute(self) -> ExitCode {
        self.check().unwrap_or_else(|error| {
            eprintln!("ferroce check: {error}");
            run::OWN_FAILURE.into()
        })
    }

    fn check(&self) -> Outcome<ExitCode> {
        let mut variables = library::environment(self.instruments.prepare()?)?;
        let given = |name: &str| {
            let flag = variables.iter().find(|(known, _)| *known == name).map(|it| it.1.clone());
            flag.or(env::var_os(name))
                .filter(|it| !it.is_empty())
                .map(|it| it.display().to_string())
        };
        let (given_seed, adapter) = (given(settings::SEED), given(settings::ADAPTER));
        let seed = match &given_seed {
            Some(seed) => settings::seed(seed)?,
            None => RandomState::new().hash_one(0) % 1_000_000,
        };
        variables.push((settings::SEED.into(), seed.to_string().into()));
        variables.extend(self.gentle.then(|| (settings::GENTLE.into(), "1".into())));
        variables.extend(
            self.locked_memory.iter().map(|it| (settings::LOCKED_MEMORY.into(), it.into())),
        );

        let capture = run::capture_of(&variables);
        let suppressions = Suppressions::read(&self.suppressions)?;
        let mut session = Session::new("check", &self.command, variables, suppressions)?;
        let adapter = session.imitate(self.adapter.clone().or(adapter))?;
        // A run may be long, so a file that cannot be written is refused first.
        self.write_sarif(&session)?;
        (session.timeout, session.keeps_stdout, session.report.shows_notes) =
            (self.timeout, self.json, self.notes);
        let ending = match if self.sweep { sweep::run(&mut session) } else { session.run() } {
            Ok(ending) => ending,
            Err(error) => return Ok(run::could_not_start(&self.command[0], &error)),
        };

        let least = match self.fail_on {
            Threshold::Error => Level::Error,
            Threshold::Warning => Level::Warning,
            Threshold::Note => Level::Note,
        };
        let found = session.report.entries().any(|entry| entry.finding.level >= least);
        let own = if capture.is_none_or(|file| finish_capture(&file)) {
            u8::from(found || ending.timed_out)
        } else {
            run::OWN_FAILURE
        };
        let status = if ending.status.success() { own } else { code_of(ending.status) };
        text::summarise(&session.report, &ending);
        if status != 0 {
            text::say(&format!(
                "To repeat: {}\n",
                repetition(given_seed.is_none().then_some(seed))
            ));
        }
        self.write_sarif(&session)?;
        if self.json {
            let whole = machine::json(&session.report, &ending, &adapter, seed, status);
            io::Write::write_all(&mut io::stdout(), format!("{whole:#}\n").as_bytes())?;
        }
        Ok(status.into())
    }

    fn write_sarif(&self, session: &Session) -> Outcome {
        let Some(file) = &self.sarif else { return Ok(()) };
        let written = fs::write(file, format!("{:#}\n", machine::sarif(&session.report)));
        Ok(written.map_err(|error| format!("{}: {error}", file.display()))?)
    }
}

/// `ferroce run --strict`: the same checks, with the program's own status.
pub fn strictly(
    command: &[OsString],
    variables: Vec<(String, OsString)>,
) -> Outcome<io::Result<ExitStatus>> {
    let mut session = Session::new("strict", command, variables, Suppressions::default())?;
    session.imitate(env::var(settings::ADAPTER).ok().filter(|name| !name.is_empty()))?;
    Ok(session.run().map(|ending| {
        if session.report.entries().next().is_some() {
            text::summarise(&session.report, &ending);
        }
        ending.status
    }))
}

/// A status as shells give it.
fn code_of(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// This command's line for a shell, with the seed that it chose.
fn repetition(seed: Option<u64>) -> String {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "_-+=:,./@%".contains(it);
    let quoted = |word: String| match !word.is_empty() && word.chars().all(is_plain) {
        true => word,
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    let mut words: Vec<_> = env::args_os().map(|it| quoted(it.display().to_string())).collect();
    if let Some((seed, place)) = seed.zip(words.iter().skip(1).position(|word| word == "check")) {
        words.insert(place + 2, format!("--seed {seed}"));
    }
    words.join(" ")
}
