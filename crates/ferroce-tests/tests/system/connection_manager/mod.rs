//! The connection manager across processes, namespaces and changing devices.

mod calls;
mod devices;
mod hosts;
mod load;
mod namespaces;
mod peers;
mod ports;
mod spaces;

use std::fs;

use ferroce_tests::{Host, Job, Process, c_program};

/// A run of `c/cm_steps.c`.
fn steps(host: &Host, steps: impl AsRef<str>) -> Job<'_> {
    host.rdma(format!("{} {}", c_program("cm_steps"), steps.as_ref()))
}

/// What the steps print.
#[track_caller]
fn run(host: &Host, line: impl AsRef<str>) -> String {
    steps(host, line).succeeds().stdout
}

/// Runs the steps, and leaves their process waiting.
#[track_caller]
fn hold(host: &Host, line: impl AsRef<str>) -> Process {
    let mut process = steps(host, format!("{} await never", line.as_ref())).spawn();
    process.wait_for_output("awaiting never");
    process
}

/// How a new client's connection request ends: "ESTABLISHED 0", for instance.
#[track_caller]
fn connect(host: &Host, address: impl std::fmt::Display, port: u16) -> String {
    let output = run(host, format!("id tcp connect {address} {port}"));
    output.lines().last().unwrap().trim_start_matches("id 1: ").to_owned()
}

/// Lets the steps go on that wait for `file`.
fn release(host: &Host, file: &str) {
    fs::write(host.home().join(file), "").unwrap();
}

/// The port in the first line that starts with `prefix`.
#[track_caller]
fn port_after(output: &str, prefix: &str) -> u16 {
    let line = output.lines().find(|line| line.starts_with(prefix));
    line.and_then(|line| line.rsplit(' ').next()?.parse().ok()).expect(output)
}

#[track_caller]
fn assert_has(output: &str, text: impl AsRef<str>) {
    assert!(output.contains(text.as_ref()), "no {:?} in:\n{output}", text.as_ref());
}
