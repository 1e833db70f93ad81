//! Commands that are about to run on a host.

use std::env;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::{Host, Output, Process, UNPRIVILEGED_USER, scratch_directory};

pub(crate) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A command for a [`Host`]. Its environment holds only `PATH`, `HOME`, what [`Self::env`] adds,
/// and the test's own `FERROCE_LOG`.
#[derive(Debug)]
#[must_use = "a job does nothing until it is run"]
pub struct Job<'a> {
    host: &'a Host,
    words: Vec<String>,
    variables: Vec<String>,
    user: u32,
    limit: Duration,
}

impl<'a> Job<'a> {
    pub(crate) fn new(host: &'a Host, line: &str) -> Self {
        let words = line.split_whitespace().map(String::from).collect();
        let variables = env::var("FERROCE_LOG").map(|filter| format!("FERROCE_LOG={filter}"));
        let variables = variables.into_iter().collect();
        Self { host, words, variables, user: UNPRIVILEGED_USER, limit: Duration::from_secs(60) }
    }

    /// Adds one argument, which may hold spaces.
    pub fn arg(mut self, argument: impl Into<String>) -> Self {
        self.words.push(argument.into());
        self
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: &str, value: impl AsRef<str>) -> Self {
        self.variables.push(format!("{name}={}", value.as_ref()));
        self
    }

    /// Puts a command such as `prlimit --nofile=1024` in front.
    pub fn under(mut self, line: impl AsRef<str>) -> Self {
        self.words.splice(..0, line.as_ref().split_whitespace().map(String::from));
        self
    }

    /// Runs as this user and group ID.
    pub fn as_user(mut self, user: u32) -> Self {
        self.user = user;
        self
    }

    /// Allows this long from the start, in place of a minute.
    pub fn limit_seconds(mut self, seconds: u64) -> Self {
        self.limit = Duration::from_secs(seconds);
        self
    }

    /// Starts the command.
    pub fn spawn(self) -> Process {
        let directory = scratch_directory();
        let launcher = self.host.launcher(self.user);
        let child = Command::new(&launcher[0])
            .args(&launcher[1..])
            .arg("env")
            .arg(format!("HOME={}", self.host.home().display()))
            .args(&self.variables)
            .args(&self.words)
            .env_clear()
            .env("PATH", PATH)
            .current_dir(self.host.home())
            .stdin(Stdio::null())
            .stdout(File::create(directory.join("stdout")).unwrap())
            .stderr(File::create(directory.join("stderr")).unwrap())
            .process_group(self.host.id().cast_signed())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {}: {error}", launcher[0]));
        let name = format!("[{}] {}", self.host.ipv4(), self.words.join(" "));
        Process::new(child, name, directory, self.limit)
    }

    /// Starts a server, and waits until the host has a new RDMA or TCP listener.
    #[track_caller]
    pub fn serve(self) -> Process {
        let host = self.host;
        let before = host.listeners();
        let mut server = self.spawn();
        server.wait_until("it listens", |_| !host.listeners().is_subset(&before));
        server
    }

    /// Runs the command to its end, whatever its status.
    #[track_caller]
    pub fn output(self) -> Output {
        self.spawn().wait()
    }

    /// Runs the command to its end, and requires status 0.
    #[track_caller]
    pub fn succeeds(self) -> Output {
        self.spawn().succeeds()
    }
}
