//! Clean-up that also happens when the test is killed.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

/// A shell that waits for a pipe from this process to close, and then cleans up.
#[derive(Debug)]
pub(crate) struct Janitor(Child);

impl Janitor {
    /// Runs `set_up`, in a new process group and under the words of `launcher`. `clean_up` follows
    /// when the janitor is dropped or this process ends. Both scripts get `arguments`.
    pub(crate) fn start(
        launcher: &[&str],
        set_up: &str,
        clean_up: &str,
        arguments: &[&str],
    ) -> Self {
        let script = format!(
            "trap '' PIPE; exec 2>&1; if {set_up}; then echo ready; exec >/dev/null 2>&1; read -r _; fi; {clean_up}"
        );
        let mut child = Command::new("env")
            .arg(format!("PATH={}", crate::job::PATH))
            .args(launcher)
            .args(["sh", "-c", &script, "janitor"])
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()
            .expect("cannot start a shell");
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
        let janitor = Self(child);
        let mut said = Vec::new();
        loop {
            match lines.next() {
                Some(line) if line == "ready" => return janitor,
                Some(line) => said.push(line),
                None => panic!(
                    "{launcher:?} `{set_up}` failed; this needs root and scripts/install-packages\n{}",
                    said.join("\n")
                ),
            }
        }
    }

    /// The shell's process ID, which is also that of its process group.
    pub(crate) fn id(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        // Waiting closes the pipe first.
        let _ = self.0.wait();
    }
}
