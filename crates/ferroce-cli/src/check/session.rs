//! Runs the program with the checks on, and follows its processes' journals meanwhile.

use std::ffi::OsString;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use ferroce_check::Adapter;
use ferroce_host::instruments::{check, settings};
use rustix::process::{Pid, Signal, kill_process};

use super::journals::{Folder, Journals};
use super::report::Report;
use super::suppressions::Suppressions;
use crate::backend::Outcome;
use crate::child;

/// How long a program has to end after it was asked to.
const GRACE: Duration = Duration::from_secs(2);

pub struct Session {
    pub report: Report,
    pub timeout: Option<Duration>,
    /// Whether standard output is kept from the program.
    pub keeps_stdout: bool,
    words: Vec<OsString>,
    variables: Vec<(String, OsString)>,
    folder: Folder,
}

/// How a run ended.
pub struct Ending {
    pub status: ExitStatus,
    pub timed_out: bool,
    pub journals: Journals,
}

impl Session {
    pub fn new(
        label: &'static str,
        words: &[OsString],
        mut variables: Vec<(String, OsString)>,
        suppressions: Suppressions,
    ) -> io::Result<Self> {
        let folder = Folder::new()?;
        variables.push((settings::STRICT.into(), "1".into()));
        // A Rust program would otherwise choose the host's adapter, where nothing is checked.
        variables.push(("FERROCE_BACKEND".into(), "software".into()));
        let (report, words) = (Report::new(label, suppressions), words.to_vec());
        Ok(Self { report, timeout: None, keeps_stdout: false, words, variables, folder })
    }

    /// Holds the program to a profile, or to a saved description. Returns the adapter's name.
    pub fn imitate(&mut self, adapter: Option<String>) -> Outcome<String> {
        let given = adapter.unwrap_or("common".to_owned());
        let explain = |cause: String| format!("adapter {given:?}: {cause}");
        let mut value = OsString::from(&given);
        if Adapter::named(&given).is_none() && fs::exists(&given).unwrap_or(true) {
            // It may be a pipe, and the program may change its directory or its user.
            let copy = self.folder.path.join("adapter");
            fs::write(&copy, fs::read(&given).map_err(|error| explain(error.to_string()))?)?;
            fs::set_permissions(&copy, std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
            value = copy.into();
        }
        let (name, _) = check::adapter(&value.to_string_lossy()).map_err(explain)?;
        self.variables.push((settings::ADAPTER.into(), value));
        Ok(name)
    }

    /// The program, with its findings bound for `folder`.
    pub fn command(&self, folder: &Folder) -> Command {
        let mut command = Command::new(&self.words[0]);
        command.args(&self.words[1..]).envs(self.variables.iter().cloned());
        command.env(settings::CHECK_FOLDER, &folder.path).env_remove(settings::SWEEP);
        if self.keeps_stdout {
            command.stdout(io::stderr());
        }
        command
    }

    pub fn run(&mut self) -> io::Result<Ending> {
        self.run_with(&[])
    }

    pub fn run_with(&mut self, variables: &[(&str, &str)]) -> io::Result<Ending> {
        let mut command = self.command(&self.folder);
        let (began, mut journals, mut overdue) = (Instant::now(), Journals::default(), Vec::new());
        let lateness = || self.timeout.and_then(|timeout| began.elapsed().checked_sub(timeout));
        let mut follow =
            || journals.follow(&self.folder.path, |from, it| self.report.note(from, it));
        let status = child::watch(command.envs(variables.iter().copied()), |child, _| {
            follow();
            match lateness() {
                Some(_) if overdue.is_empty() => {
                    overdue = child::family(child);
                    signal(&overdue, Signal::TERM);
                }
                Some(late) if late > GRACE => signal(&child::family(child), Signal::KILL),
                _ => {}
            }
        })?;
        let timed_out = !overdue.is_empty();
        // A script's children outlive it, and would keep its pipes and their ports.
        loop {
            overdue.retain(|process| child::is_running(process.as_raw_pid() as u32));
            if overdue.is_empty() || lateness() > Some(GRACE) {
                break;
            }
            thread::sleep(Duration::from_millis(10));
        }
        signal(&overdue, Signal::KILL);
        follow();
        self.report.conclude(&journals, timed_out || !status.success());
        Ok(Ending { status, timed_out, journals })
    }
}

fn signal(processes: &[Pid], signal: Signal) {
    processes.iter().for_each(|process| _ = kill_process(*process, signal));
}
