//! Running commands, and what they printed.

use std::path::PathBuf;
use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use rustix::process::{Pid, Signal, kill_process};

use crate::waiting::holds_by;

/// A running [`Job`](crate::Job). Dropping it kills it, and shows its output if the test is failing.
#[derive(Debug)]
pub struct Process {
    child: Child,
    name: String,
    directory: PathBuf,
    deadline: Instant,
}

impl Process {
    pub(crate) fn new(child: Child, name: String, directory: PathBuf, limit: Duration) -> Self {
        Self { child, name, directory, deadline: Instant::now() + limit }
    }

    /// The command's process ID; for the guest, that of its stand-in on this machine.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Whether the command has yet to end.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// The standard output so far. C programs hold theirs back unless run under `stdbuf -oL`.
    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    /// The standard error so far.
    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    /// Waits for `condition`, and panics with `what` if the command ends or runs out of time first.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        let mut held = false;
        let in_time = holds_by(self.deadline, || {
            let ended = !self.is_running();
            held = condition(self);
            held || ended
        });
        assert!(in_time, "{}: timed out waiting until {what}", self.name);
        assert!(held, "{}: ended before {what}", self.name);
    }

    /// Waits until the command has printed `text` on either stream.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        let printed = |this: &Self| this.stdout().contains(text) || this.stderr().contains(text);
        self.wait_until(&format!("it prints {text:?}"), printed);
    }

    /// Waits for the end, whatever the status.
    #[track_caller]
    pub fn wait(mut self) -> Output {
        self.finish()
    }

    /// Waits for the end, and requires status 0.
    #[track_caller]
    pub fn succeeds(mut self) -> Output {
        let output = self.finish();
        assert!(output.status.success(), "{}: {}", self.name, output.status);
        output
    }

    pub(crate) fn stdout_path(&self) -> PathBuf {
        self.directory.join("stdout")
    }

    #[track_caller]
    fn finish(&mut self) -> Output {
        assert!(holds_by(self.deadline, || !self.is_running()), "{}: timed out", self.name);
        Output { status: self.child.wait().unwrap(), stdout: self.stdout(), stderr: self.stderr() }
    }

    fn read(&self, stream: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.directory.join(stream)).unwrap_or_default()).into()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let state = if self.is_running() { "was still running" } else { "had ended" };
        let _ = self.child.kill();
        let status = self.child.wait();
        if let (true, Ok(status)) = (thread::panicking(), status) {
            let output = Output { status, stdout: self.stdout(), stderr: self.stderr() };
            eprintln!("\n{} {state}, {output}", self.name);
        }
    }
}

/// How a command ended. Its `Display` form suits a failure message.
#[derive(Debug, Clone)]
pub struct Output {
    /// The exit status or fatal signal.
    pub status: ExitStatus,
    /// All of the standard output.
    pub stdout: String,
    /// All of the standard error.
    pub stderr: String,
}

impl fmt::Display for Output {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LINES_SHOWN: usize = 100;
        writeln!(formatter, "{}", self.status)?;
        for (stream, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            if text.contains('\0') {
                continue;
            }
            for line in text.lines().skip(text.lines().count().saturating_sub(LINES_SHOWN)) {
                writeln!(formatter, "  {stream}| {line}")?;
            }
        }
        Ok(())
    }
}
